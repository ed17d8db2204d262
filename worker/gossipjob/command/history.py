"""Each worker's readings and fate through time, as JSON lines in the output folder."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from gossipjob.contract import Reading
from gossipjob.errors import GossipError

HISTORY = "history.jsonl"
_DRAWN = ("loss", "grad_norm", "overflows", "steps_per_second", "idle_seconds")


class Entry(NamedTuple):
    """One line of a history."""

    seconds: float
    worker: int
    event: str  # what befell the worker; for a reading, its phase
    values: dict[str, float]  # NaN where unknown


class History:
    def __init__(self, folder: Path) -> None:
        self._path = folder / HISTORY
        self._began_at = self._recorded_at = time.monotonic()

    def event(self, index: int, event: str, **details: Any) -> None:
        self._append([{"index": index, "event": event, **details}])

    def record(self, readings: Mapping[int, Reading | None]) -> None:
        now = time.monotonic()
        # Ever less often, so that a month's history is not much longer than an hour's.
        if now - self._recorded_at >= max(0.5, (now - self._began_at) / 2000):
            self._recorded_at = now
            self._append([asdict(reading) for reading in readings.values() if reading])

    def _append(self, rows: list[dict[str, Any]]) -> None:
        now = round(time.time(), 3)
        with suppress(OSError), self._path.open("a") as file:  # a full disk must not stop the job
            file.writelines(json.dumps({"time": now, **row}) + "\n" for row in rows)


def read_history(folder: Path) -> list[Entry]:
    """Time counts from the first line, and stands still between a stop and a resume."""
    path = folder / HISTORY
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise GossipError(
            f"cannot read {path}: {error.strerror}. Give the --out of `gossipjob run`."
        ) from None
    entries: list[Entry] = []
    origin = 0.0
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            continue  # torn by a kill or a full disk, and after a resume no longer the last
        try:
            entry = _parse(row)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise GossipError(f"line {number} of {path} is not one that `gossipjob run` writes.") from None
        if not entries:
            origin = entry.seconds
        elif entry.event == "started" and entries[-1].event != "died":
            origin = entry.seconds - entries[-1].seconds
        entries.append(entry._replace(seconds=entry.seconds - origin))
    return entries


def _parse(row: dict[str, Any]) -> Entry:
    values = {name: math.nan if row.get(name) is None else float(row[name]) for name in _DRAWN}
    return Entry(float(row["time"]), int(row["index"]), str(row.get("event") or row["phase"]), values)
