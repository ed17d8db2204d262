"""What a method is, and the two that need no other library: gossip, and one worker alone."""

import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

import gossipjob
from bench.race.scenarios import WORKERS, Scenario
from bench.race.worker import Worker


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A way to train. Its fields are its settings."""

    name: ClassVar[str]
    workers: ClassVar[int] = WORKERS
    survives_kills: ClassVar[bool] = True

    rate: float = 1  # times DDP's

    @abstractmethod
    def train(self, worker: Worker) -> None:
        """Call `worker.start()`, step until the time is up, and call `worker.finish()`."""

    def pace(self, scenario: Scenario) -> float:
        """About how many steps all workers take in the time of one. It only predicts the load on the CPU."""
        return sum(1 / scenario.slowness_of(index) for index in range(self.workers))

    @property
    def settings(self) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)


class Gossip(Method):
    name = "gossip"

    def train(self, worker):
        task, out = worker.task, worker.folder / "out"
        os.environ.update(
            GOSSIP_INDEX=str(worker.index),
            GOSSIP_WORKERS=str(WORKERS),
            GOSSIP_PEERS=",".join(f"{address}:7400" for address in worker.addresses),
            GOSSIP_LISTEN=":7400",
            GOSSIP_SECRET="race",
            GOSSIP_OUT=str(out),
        )
        limit = round(worker.seconds / worker.step_seconds)
        with gossipjob.Gossip(task.model, task.optimizer, steps=limit) as gossip:
            task.clip = gossip.clip_grad_norm_
            worker.start()
            while not worker.time_is_up and not gossip.done:
                gossip.step(loss=worker.step())
        age = time.time() - (out / "model.safetensors").stat().st_mtime
        worker.finish(ended=time.monotonic() - age)


class Alone(Method):
    name, workers = "alone", 1

    def train(self, worker):
        worker.start()
        while not worker.time_is_up:
            worker.step()
        worker.finish()
