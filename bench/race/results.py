"""The results file, a line of JSON a run, and how to fill it without overloading the machine."""

import json
import multiprocessing.connection
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from bench.race.referee import FORK


class Run(Protocol):
    """A race, or a point of DDP's curve."""

    key: dict
    load: float  # in cores

    def run(self) -> dict: ...


class Results:
    """Of lines with the same key, the last counts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._read()

    def matching(self, key: dict) -> list[dict]:
        return [line for line in self._lines if key.items() <= line["key"].items()]

    def of(self, run: Run) -> dict | None:
        return next(iter(self.matching(run.key)), None)

    def missing(self, runs: Iterable[Run]) -> list[Run]:
        return [run for run in runs if not self.of(run)]

    def fill(self, runs: Iterable[Run], cores: float) -> None:
        """Do these runs, side by side while their loads sum to at most `cores`. A heavier one runs alone."""
        waiting, running = sorted(runs, key=lambda run: -run.load), {}
        while waiting or running:
            for run in list(waiting):
                if not running or run.load + sum(load for _, load in running.values()) <= cores:
                    waiting.remove(run)
                    process = FORK.Process(target=self._record, args=[run])
                    process.start()
                    running[process.sentinel] = process, run.load
            for sentinel in multiprocessing.connection.wait(running):
                running.pop(sentinel)[0].join()
        self._read()

    def _record(self, run: Run) -> None:
        outcome = run.run()
        with self.path.open("ab", buffering=0) as file:  # one write, so that lines never mix
            file.write(f"{json.dumps({'key': run.key} | outcome)}\n".encode())
        names = (run.key.get(name) for name in ("task", "scenario", "method", "settings", "curve_steps"))
        facts = (f"{name} {value}" for name, value in outcome.items() if name != "trace")
        print(*filter(None, names), f"seed {run.key['seed']}:", ", ".join(facts), flush=True)

    def _read(self) -> None:
        lines = map(json.loads, self.path.read_text().splitlines())
        self._lines = list({json.dumps(line["key"], sort_keys=True): line for line in lines}.values())
