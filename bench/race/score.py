"""The share of the limit, and the curve of DDP's from which it is read."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from bench.race.course import Course
from bench.race.results import Results
from bench.race.scenarios import WORKERS

LENGTHS = (0.02, 0.06, 0.15, 0.3, 0.5, 0.75, 1.1)  # of DDP's schedules, as shares of the limit


@dataclass(frozen=True)
class CurvePoint:
    """DDP's loss after a whole schedule. One process on the joint batch does the same sum, with no clock."""

    course: Course
    steps: int
    seed: int
    load = 1.0

    @property
    def key(self) -> dict:
        return self.course.key | {"method": "curve", "curve_steps": self.steps, "seed": self.seed}

    def run(self) -> dict:
        task = self.course.make_task(self.seed)
        for step in range(self.steps):
            task.step((step + 1) / self.steps, WORKERS * task.batch_size)
        return {"loss": round(task.validation_loss(), 4)}


def curve_points(course: Course, seeds: list[int]) -> list[CurvePoint]:
    lengths = sorted({1} | {max(1, round(share * course.seconds / course.step_seconds)) for share in LENGTHS})
    return [CurvePoint(course, steps, seed) for steps in lengths for seed in seeds]


class Curve:
    """The mean of every seed on file. It never rises, as DDP could have taken the shorter schedule."""

    def __init__(self, course: Course, results: Results) -> None:
        points = results.matching(course.key | {"method": "curve"})
        self.steps = [point.steps for point in curve_points(course, seeds=[0])]
        means = [fmean(p["loss"] for p in points if p["key"]["curve_steps"] == steps) for steps in self.steps]
        self.losses = np.minimum.accumulate(means)

    def steps_for(self, loss: float) -> float:
        """Loss falls about evenly with the logarithm of the steps. Past the curve's end, this is its end."""
        return float(np.exp(np.interp(-loss, -self.losses, np.log(self.steps), left=-np.inf)))

    def share(self, result: dict) -> float:
        """A run that failed reached nothing."""
        if "error" in result:
            return 0.0
        return self.steps_for(result["loss"]) * result["key"]["step_seconds"] / result["seconds"]
