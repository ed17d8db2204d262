"""Runs one race: lays the network, starts and kills workers, and judges the first final model."""

import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from bench.race.course import Course, cost_of
from bench.race.methods import Method
from bench.race.scenarios import LINKS, PAUSE, SCENARIOS, Scenario
from bench.race.worker import Worker
from bench.tasks import Task
from tests.network import Network

FORK = multiprocessing.get_context("fork")  # a child starts in milliseconds, with torch and the data loaded
TRACE_POINTS = 60


class RaceError(Exception):
    """A worker crashed, or no final model came."""


@dataclass(frozen=True)
class Race:
    course: Course
    scenario_name: str
    method: Method
    seed: int

    @property
    def scenario(self) -> Scenario:
        return (SCENARIOS | LINKS)[self.scenario_name]

    @property
    def key(self) -> dict:
        return self.course.key | {
            "planned_seconds": self.course.seconds,
            "step_seconds": self.course.step_seconds,
            "scenario": self.scenario_name,
            "method": self.method.name,
            "settings": self.method.settings,
            "seed": self.seed,
        }

    @property
    def load(self) -> float:
        """The cores that it should keep busy. The constants allow for the method and for the network."""
        step = sum(cost_of(self.course)) + 0.0015
        network = 0.1 if self.scenario.round_trip else 0.03
        return network + self.method.pace(self.scenario) * step / self.course.step_seconds

    def run(self) -> dict:
        """Call it in a process of its own, as the CPU time that it reports is that of all children."""
        task, scenario = self.course.make_task(self.seed), self.scenario
        task.peak_rate *= self.method.rate
        began, busy = time.monotonic(), _machine_cpu_seconds()
        with TemporaryDirectory() as name:
            folder = Path(name)
            try:
                with Network(self.method.workers) as network:
                    if scenario.round_trip:
                        network.delay(scenario.round_trip)
                    if scenario.all_reduce_steps:
                        weights = sum(each.numel() for each in task.model.parameters())
                        network.shape(scenario.bits_per_second(weights, self.course.step_seconds))
                    _Referee(self, task, network, folder).supervise()
            except RaceError as error:
                return {"error": str(error)}
            seconds, weights = min(map(torch.load, folder.glob("final-*")), key=lambda final: final[0])
            traces = [_read_trace(path) for path in sorted(folder.glob("trace-*"))]
        usage, elapsed = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic() - began
        machine_cores = (_machine_cpu_seconds() - busy) / elapsed
        task.model.load_state_dict(weights)
        if not np.isfinite(loss := task.validation_loss()):
            return {"error": "diverged"}
        return {
            "loss": round(loss, 4),
            "seconds": round(seconds, 2),
            "steps": [len(trace) for trace in traces],
            "cores": round((usage.ru_utime + usage.ru_stime) / elapsed, 2),
            "machine_cores": round(machine_cores, 2),
            "trace": _thin(np.concatenate(traces), self.course.seconds / TRACE_POINTS),
        }


class _Referee:
    def __init__(self, race: Race, task: Task, network: Network, folder: Path) -> None:
        self.race, self.task, self.network, self.folder = race, task, network, folder
        self.running: dict[int, multiprocessing.Process] = {}
        closing = 4 * race.scenario.all_reduce_steps * race.course.step_seconds
        self.deadline = time.monotonic() + race.course.seconds + closing + 20

    def supervise(self) -> None:
        """Returns when there is a final model."""
        everyone, seconds = range(self.race.method.workers), self.race.course.seconds
        try:
            self.start(everyone, attempt=0)
            self.wait_for((self.folder / "began").is_symlink)
            began = float((self.folder / "began").readlink().name)
            for attempt, (share, victim) in enumerate(self.race.scenario.kills, start=1):
                lost = [victim] if self.race.method.survives_kills else everyone
                self.wait_until(began + share * seconds)
                self.kill(lost)
                self.wait_until(began + (share + PAUSE) * seconds)
                self.start(lost, attempt)
            self.wait_for(lambda: any(self.folder.glob("final-*")))
        finally:
            self.kill(list(self.running))

    def start(self, indices, attempt: int) -> None:
        for index in indices:
            self.running[index] = FORK.Process(target=self.work, args=[index, attempt])
            self.running[index].start()

    def kill(self, indices) -> None:
        for index in indices:
            self.running[index].kill()
        for index in indices:
            self.running.pop(index).join()

    def wait_until(self, moment: float) -> None:
        self.wait_for(lambda: time.monotonic() >= moment)

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while True:
            # Look for crashes first: once one worker has finished, it is no fault if the others fall.
            crashed = [index for index, process in self.running.items() if process.exitcode]
            if condition():
                return
            if crashed:
                raise RaceError(f"worker {crashed[0]} crashed: {self.last_words(crashed[0])}")
            if time.monotonic() > self.deadline:
                raise RaceError(f"hung: {self.last_words(0)}")
            time.sleep(0.02)

    def log(self, index: int) -> Path:
        return self.folder / f"log-{index}"

    def last_words(self, index: int) -> str:
        return self.log(index).read_text(errors="replace")[-800:]

    def work(self, index: int, attempt: int) -> None:
        self.network.hosts[index].enter()
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        with self.log(index).open("a") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        course = self.race.course
        worker = Worker(
            index=index,
            attempt=attempt,
            task=self.task,
            scenario=self.race.scenario,
            addresses=[host.address for host in self.network.hosts],
            folder=self.folder,
            seconds=course.seconds,
            step_seconds=course.step_seconds,
            update_seconds=cost_of(course).update,
        )
        self.race.method.train(worker)


def _read_trace(path: Path) -> np.ndarray:
    """A row for each step: its time and its loss."""
    return np.array(path.read_text().split(), dtype=float).reshape(-1, 2)


def _thin(steps: np.ndarray, seconds: float) -> list[list[float]]:
    """The mean row of each stretch of so many seconds."""
    stretch = steps[:, 0] // seconds
    return [steps[stretch == each].mean(0).round(3).tolist() for each in np.unique(stretch)]


def _machine_cpu_seconds() -> float:
    user, nice, system, _idle, _waiting, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + sum(interrupts)) / os.sysconf("SC_CLK_TCK")
