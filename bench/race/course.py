"""A task and the time allowed for it: what races must share to be compared."""

import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.tasks import TASKS, Task


class Cost(NamedTuple):
    """The CPU seconds of the two halves of a step."""

    backward: float
    update: float


@dataclass(frozen=True)
class Course:
    task: str
    text: Path | None
    seconds: float
    step_seconds: float

    @property
    def key(self) -> dict:
        return {"task": self.task, "text": self.text and self.text.name}

    def make_task(self, seed: int) -> Task:
        return TASKS[self.task](seed, self.text)


@cache
def cost_of(course: Course) -> Cost:
    task, samples = course.make_task(seed=0), []
    for _ in range(9):
        began = time.process_time()
        task.backward()
        between = time.process_time()
        task.update(progress=0)
        samples.append((between - began, time.process_time() - between))
    return Cost(*map(median, zip(*samples, strict=True)))
