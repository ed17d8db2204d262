"""Draws a job's history as one picture: is it learning, and what befell which worker?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gossipjob.command.history import Entry, read_history
from gossipjob.contract import Phase
from gossipjob.errors import GossipError

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError:
    raise GossipError(
        "a report needs matplotlib. Install it, or gossipjob with its `report` extra."
    ) from None

_FORMATS = (".png", ".svg", ".pdf")
_MARKS = {"died": ("X", "crimson"), "frozen": ("s", "steelblue"), "joined": ("^", "seagreen")}
_COLOURS = 10  # more workers than this share colours, and get no legend
_MOST_RULED = 40  # more events than this would hide the curves behind their lines

Grid = NDArray[np.float64]
"""A row for each worker and a column for each moment. NaN where the worker was not stepping."""


def write_report(folder: Path, to: Path) -> None:
    if to.suffix.lower() not in _FORMATS:
        raise GossipError(f"cannot draw to {to}: its name must end in one of {', '.join(_FORMATS)}.")
    history = read_history(folder)
    if not any(entry.event == Phase.STEPPING for entry in history):
        raise GossipError(f"there is nothing to draw: no worker was seen stepping in {folder}.")
    try:
        draw(history, title=folder.resolve().name).savefig(to)
    except OSError as error:
        raise GossipError(f"cannot write {to}: {error.strerror}. Choose another --to.") from None


def draw(history: Sequence[Entry], title: str) -> Figure:
    workers = sorted({entry.worker for entry in history})
    times = sorted({entry.seconds for entry in history if entry.event in set(Phase)})
    grids = _tabulate(history, workers, times)

    figure = Figure(figsize=(9, 7.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(5, sharex=True, height_ratios=[1, 3, 2, 1.5, 2])
    fates, loss, norm, overflows, speed = panels
    lines = loss.plot(times, grids["loss"].T, linewidth=0.9)
    norm.plot(times, grids["grad_norm"].T, linewidth=0.9)
    if (grids["grad_norm"] > 0).any():
        norm.set_yscale("log", base=2)
        norm.yaxis.set_major_formatter("{x:g}")
    overflows.plot(times, _running_total(grids["overflows"]).T, drawstyle="steps-post")
    # A worker that has stopped stepping still tells the speed of its last steps.
    speeds = np.minimum(grids["steps_per_second"], 1 / grids["idle_seconds"].clip(1e-9))
    speed.stackplot(times, np.nan_to_num(speeds), colors=[line.get_color() for line in lines], alpha=0.8)
    _mark(list(_events(history)), fates, panels[1:])

    for panel, name in zip(
        panels, ["worker", "loss", "grad norm", "overflows", "steps a second"], strict=True
    ):
        panel.set_ylabel(name)
        panel.spines[["top", "right"]].set_visible(False)
    for panel in (fates, overflows):
        panel.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    fates.set_ylim(workers[-1] + 0.7, workers[0] - 0.7)
    overflows.set_ylim(-0.1, max(1, overflows.get_ylim()[1]))
    speed.set_xlabel("seconds")
    figure.align_ylabels()
    if len(workers) <= _COLOURS:
        loss.legend(lines, [f"worker {worker}" for worker in workers], ncols=5, frameon=False)
    return figure


def _tabulate(history: Sequence[Entry], workers: list[int], times: list[float]) -> dict[str, Grid]:
    rows, columns = ({key: place for place, key in enumerate(keys)} for keys in (workers, times))
    grids: dict[str, Grid] = defaultdict(lambda: np.full((len(workers), len(times)), np.nan))
    for entry in history:
        if entry.event == Phase.STEPPING:
            for name, value in entry.values.items():
                grids[name][rows[entry.worker], columns[entry.seconds]] = value
    return grids


def _running_total(counts: Grid) -> Grid:
    """Each worker's count through all its processes, each of which starts from zero."""
    totals = np.zeros_like(counts)
    for total, count in zip(totals, counts, strict=True):
        known = ~np.isnan(count)
        rise = np.diff(count[known], prepend=0)
        total[known] = np.where(rise < 0, count[known], rise)
    return totals.cumsum(axis=1)


def _events(history: Sequence[Entry]) -> Iterator[Entry]:
    """A worker has joined when a new process of it is first seen stepping."""
    starting = set()
    for entry in history:
        if entry.event == "started":
            starting.add(entry.worker)
        elif entry.event == Phase.STEPPING and entry.worker in starting:
            starting.remove(entry.worker)
            yield entry._replace(event="joined")
        elif entry.event in _MARKS:
            yield entry


def _mark(events: list[Entry], fates: Axes, others: Sequence[Axes]) -> None:
    for name, (marker, colour) in _MARKS.items():
        if marked := [(entry.seconds, entry.worker) for entry in events if entry.event == name]:
            times, workers = zip(*marked, strict=True)
            fates.scatter(times, workers, marker=marker, color=colour, label=name)
            for panel in others if len(events) <= _MOST_RULED else []:
                across = panel.get_xaxis_transform()
                panel.vlines(times, 0, 1, transform=across, color=colour, alpha=0.3, linewidth=0.8)
    if events:
        fates.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(_MARKS), frameon=False, borderpad=0)
