"""Each worker's readings and fate through time, as JSON lines in the output folder."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gossipjob.contract import Reading

HISTORY = "history.jsonl"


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
        with suppress(OSError), self._path.open("a") as file:  # a full disk must not stop the job
            file.writelines(json.dumps({"time": round(time.time(), 3), **row}) + "\n" for row in rows)
