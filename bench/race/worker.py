"""What a method trains with: a task whose steps are padded, and the race's clock.

Workers and the referee share a folder. It is off the link, so keeping time costs no method anything.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from bench.race.scenarios import WORKERS, Scenario
from bench.tasks import Task

FORWARD_SHARE = 1 / 3  # of a step


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def save_whole(value: object, path: Path) -> None:
    """A kill leaves all of the file or none."""
    torch.save(value, partial := path.with_name(f"partial-{path.name}"))
    partial.replace(path)


@dataclass(kw_only=True)
class Worker:
    index: int
    attempt: int  # how many kills came before this process
    task: Task
    scenario: Scenario
    addresses: list[str]
    folder: Path
    seconds: float
    step_seconds: float
    update_seconds: float  # what the task's own optimizer takes, which the padding leaves room for

    def __post_init__(self) -> None:
        self.slowness = self.scenario.slowness_of(self.index)
        self.backward_begins = 0.0
        self.task.draw_as(self.attempt * WORKERS + self.index)
        self._trace = (self.folder / f"trace-{self.index}").open("a", buffering=1)

    def start(self) -> None:
        """Wait until all are ready. The clock starts with the first to go."""
        (self.folder / f"ready-{self.index}").touch()
        while len(list(self.folder.glob("ready-*"))) < len(self.addresses):
            time.sleep(0.002)
        self._began = self.agree("began", time.monotonic())

    def agree(self, question: str, answer: float) -> float:
        """The answer of whichever worker gave one first."""
        link = self.folder / question
        with suppress(FileExistsError):
            link.symlink_to(repr(answer))
        return float(link.readlink().name)

    @property
    def progress(self) -> float:
        return (time.monotonic() - self._began) / self.seconds

    @property
    def time_is_up(self) -> bool:
        return self.progress >= 1

    def step(self, model: nn.Module | None = None, progress: float | None = None) -> float:
        """One padded step, through a wrapper of the task's model if given. Returns the batch's loss."""
        began, length = time.monotonic(), self.slowness * self.step_seconds
        self.backward_begins = began + FORWARD_SHARE * length
        loss = self.task.loss(model or self.task.model, self.task.batch())
        loss.backward()
        sleep_until(began + length - self.update_seconds)
        self.task.update(self.progress if progress is None else progress)
        print(time.monotonic() - self._began, loss.item(), file=self._trace)
        return loss.item()

    def finish(self, ended: float | None = None) -> None:
        """Hand in the task's model as the final one. The first to do so ends the race."""
        seconds = (ended or time.monotonic()) - self._began
        save_whole((seconds, self.task.model.state_dict()), self.folder / f"final-{self.index}")
