"""Shows a job's progress: live on a terminal, and as plain lines anywhere else."""

import os
import sys
import threading
import time
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from gossipjob.contract import Reading

_SECONDS_BETWEEN_LINES = 5
_COLUMNS = ("worker", "phase", "steps", "steps/s", "loss", "grad norm", "overflows", "peers")


class Display:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._readings: dict[int, Reading] = {}  # the last that each gave
        self._silent: set[int] = set()
        live = Live(auto_refresh=False, transient=True, console=Console(force_terminal=True))
        self._live = live if sys.stdout.isatty() else None
        self._shown_at = 0.0
        self._first_to_say: dict[str, int] = {}
        self._muted = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, readings: Mapping[int, Reading | None]) -> None:
        self._readings |= {index: reading for index, reading in readings.items() if reading}
        self._silent = {index for index, reading in readings.items() if not reading}
        if time.monotonic() - self._shown_at >= (0.25 if self._live else _SECONDS_BETWEEN_LINES):
            self._draw()

    def finish(self, summary: Mapping[str, object]) -> None:
        """The last readings are from some time before the end, so the summary takes their place."""
        values = {
            name: f"{value:.5g}" if isinstance(value, float) else value for name, value in summary.items()
        }
        self.say("100%  " + ", ".join(f"{name} {value}" for name, value in values.items()))

    def say(self, text: str, *, to_stderr: bool = False) -> None:
        stream = sys.__stderr__ if to_stderr else sys.stdout
        assert stream
        try:
            if self._live and (not to_stderr or sys.stderr.isatty()):
                self._live.console.print(Text.from_ansi(text), soft_wrap=True)
            else:
                print(text, file=stream, flush=True)
        except OSError:  # Ctrl-C kills a `| tee` first, while the workers have yet to save
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or the flush at exit would fail too

    def relay(self, index: int, text: str, *, to_stderr: bool) -> None:
        """Show what a worker printed, but an error or a warning only from the first that gives it."""
        with self._lock:
            if len(self._first_to_say) > 10_000:
                self._first_to_say.clear()
            if not to_stderr or (not self._muted and self._first_to_say.setdefault(text, index) == index):
                self.say(text, to_stderr=to_stderr)

    def mute(self) -> None:
        """Leave errors to the logs from now on: the one that stopped the job has been shown."""
        self._muted = True

    def _draw(self) -> None:
        current = [reading for index, reading in self._readings.items() if index not in self._silent]
        if not (self._live or any(reading.steps for reading in current)):
            return
        self._shown_at = time.monotonic()
        furthest = max(current or self._readings.values(), key=lambda each: each.progress, default=None)
        progress, eta = (furthest.progress, furthest.eta_seconds) if furthest else (0.0, None)
        losses = [reading.loss for reading in current if reading.loss is not None]
        eta_text = "-" if eta is None else timedelta(seconds=round(eta))
        headline = (
            f"{progress:4.0%}  ETA {eta_text}  loss {_number(fmean(losses) if losses else None, '.4f')}"
        )
        if self._live:
            bar = Table.grid(padding=(0, 1))
            bar.add_row(ProgressBar(total=1, completed=progress, width=36), headline)
            self._live.update(Group(bar, self._table()), refresh=True)
        else:
            self.say("\n".join([headline, *(self._line(index) for index in range(self._workers))]))

    def _table(self) -> Table:
        table = Table(box=None, header_style="dim")
        for column in _COLUMNS:
            table.add_column(column, justify="left" if column == "phase" else "right")
        for index in range(self._workers):
            table.add_row(*self._cells(index), style="yellow" if index in self._silent else None)
        return table

    def _line(self, index: int) -> str:
        return "  " + ", ".join(
            f"{name} {cell}" for name, cell in zip(_COLUMNS, self._cells(index), strict=False)
        )

    def _cells(self, index: int) -> list[str]:
        reading = self._readings.get(index)
        if not reading or index in self._silent:
            return [str(index), "no answer" if reading else "starting"]
        return [
            str(index),
            reading.phase,
            str(reading.steps),
            _number(reading.steps_per_second, ".1f"),
            _number(reading.loss, ".4f"),
            _number(reading.grad_norm, ".3g"),
            str(reading.overflows),
            str(reading.peers),
        ]


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
