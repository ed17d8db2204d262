"""torch's own methods. All rest on one process group, so a kill restarts them from a checkpoint."""

import itertools
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from bench.race.methods import Method
from bench.race.scenarios import WORKERS
from bench.race.worker import FORWARD_SHARE, Worker, save_whole, sleep_until

CHECKPOINT_SECONDS = 2


class Group:
    """Joins the process group and loads the checkpoint. Neither the store nor the file is on the link."""

    def __init__(self, worker: Worker) -> None:
        store = f"file://{worker.folder}/store-{worker.attempt}"
        dist.init_process_group("gloo", init_method=store, rank=worker.index, world_size=WORKERS)
        self._parts, self._path = (worker.task.model, worker.task.optimizer), worker.folder / "checkpoint"
        self._saves, self._saved_at = worker.index == 0 and worker.scenario.kills, time.monotonic()
        if self._path.exists():
            for part, state in zip(self._parts, torch.load(self._path), strict=True):
                part.load_state_dict(state)

    def checkpoint_if_due(self) -> None:
        if self._saves and time.monotonic() > self._saved_at + CHECKPOINT_SECONDS:
            save_whole([part.state_dict() for part in self._parts], self._path)
            self._saved_at = time.monotonic()


class Ddp(Method):
    name, survives_kills = "ddp", False

    def hook(self):
        """A communication hook, and its state."""
        return default_hooks.allreduce_hook, None

    def bytes_share(self) -> float:
        return 1

    def pace(self, scenario):
        talk = scenario.all_reduce_steps * self.bytes_share() + 100 * scenario.round_trip
        return WORKERS / max(scenario.slowness, FORWARD_SHARE * scenario.slowness + talk)

    def train(self, worker):
        group, task = Group(worker), worker.task
        # One bucket: PowerSGD's chains of all-reduces may cross on Gloo when there are more.
        model = DistributedDataParallel(task.model, init_sync=False, bucket_cap_mb=1000)
        hook, state = debugging_hooks.noop_hook, None

        # torch refuses its bf16 hook on Gloo by name. Under another name it runs.
        def overlapped(_, bucket):
            sleep_until(worker.backward_begins)
            return hook(state, bucket)

        model.register_comm_hook(None, overlapped)
        for _ in range(2):  # DDP lays out its bucket anew after the first pass
            task.loss(model, task.batch()).backward()
        task.optimizer.zero_grad()
        hook, state = self.hook()

        worker.start()
        for step in itertools.count():
            # Replicas stay alike only if they read the same time.
            if (progress := worker.agree(f"progress-{worker.attempt}-{step}", worker.progress)) >= 1:
                break
            worker.step(model, progress)
            group.checkpoint_if_due()
        worker.finish()


class DdpBf16(Ddp):
    name = "ddp-bf16"

    def hook(self):
        return default_hooks.bf16_compress_hook, None

    def bytes_share(self):
        return 1 / 2


@dataclass(frozen=True, kw_only=True)
class PowerSgd(Ddp):
    name = "powersgd"

    rank: int
    bf16: bool = False

    def hook(self):
        state = powerSGD_hook.PowerSGDState(
            None,
            self.rank,
            start_powerSGD_iter=2,
            orthogonalization_epsilon=1e-8,
            batch_tensors_with_same_shape=True,
        )
        state.iter = 2  # the bucket is settled, so it may compress from the first step
        hook = powerSGD_hook.powerSGD_hook
        return default_hooks.bf16_compress_wrapper(hook) if self.bf16 else hook, state

    def bytes_share(self):
        return 0.01 * self.rank / (2 if self.bf16 else 1)


@dataclass(frozen=True, kw_only=True)
class LocalSgd(Method):
    """PostLocalSGD, local from the first step: on a slow link, a start under DDP would eat the run."""

    name, survives_kills = "localsgd", False

    period: int

    def pace(self, scenario):
        return super().pace(scenario) * self.period / (self.period + scenario.all_reduce_steps)

    def train(self, worker):
        group, task, period = Group(worker), worker.task, self.period // worker.slowness
        averager = PeriodicModelAverager(period, warmup_steps=period - 1)
        task.optimizer = PostLocalSGDOptimizer(task.optimizer, averager)
        worker.start()
        while True:
            for _ in range(period):
                if worker.time_is_up:
                    average_parameters(task.model.parameters(), None)
                    break
                worker.step()
            if worker.time_is_up:
                break
            group.checkpoint_if_due()
        worker.finish()
