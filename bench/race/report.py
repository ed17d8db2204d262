"""A task's tables and its plot."""

import math
import os
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.race.candidates import NAMES
from bench.race.results import Results
from bench.race.score import Curve
from bench.race.standings import Heat, Standing

COLOURS = dict(zip(NAMES, ["C3", "C0", "C9", "C2", "C1", "C4", "C7"], strict=True))


def tables(heats: list[Heat], results: Results) -> str:
    course, curve = heats[0].course, Curve(heats[0].course, results)
    columns = [heat.standings(results) for heat in heats]
    rivals = [heat.best_rival(results) for heat in heats]
    shares = [
        [name, *(_cell(column.get(name)) for column in columns)]
        for name in NAMES
        if any(name in column for column in columns)
    ]
    leads = [_lead(column.get("gossip"), rival) for column, rival in zip(columns, rivals, strict=True)]
    winners = [
        [heat.scenario, rival.method.name, rival.method.settings]
        for heat, rival in zip(heats, rivals, strict=True)
        if rival
    ]
    points = ", ".join(
        f"{loss:.3f} in {steps}" for steps, loss in zip(curve.steps, curve.losses, strict=True)
    )
    return "\n\n".join(
        [
            f"## {course.task}",
            f"The share of the limit, in {course.seconds:g} s of {1000 * course.step_seconds:g} ms steps. "
            f"Brackets count the seeds of a mean. DDP's loss is {points} steps.",
            _table(
                ["Method", *(heat.scenario for heat in heats)], [*shares, ["gossip / best rival", *leads]]
            ),
            _table(["Scenario", "Best rival", "Its settings"], winners),
            *_overloads(heats, results),
        ]
    )


def plot(heats: list[Heat], results: Results, path: Path) -> None:
    """Training loss against time on the first seed, a panel a scenario."""
    across = min(3, len(heats))
    down = math.ceil(len(heats) / across)
    figure = Figure(figsize=(max(7, 4.2 * across), 3.2 * down + 0.8), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False).flatten()
    lines = {}
    for heat, panel in zip(heats, panels, strict=False):
        panel.set_title(heat.scenario)
        panel.grid(alpha=0.25)
        for name, standing in heat.standings(results).items():
            if trace := (result := standing.results[0]).get("trace"):
                style = {"linewidth": 2.2, "zorder": 3} if name == "gossip" else {"linewidth": 1.2}
                (lines[name],) = panel.plot(*_smooth(np.array(trace)).T, color=COLOURS[name], **style)
                panel.plot(result["seconds"], result["loss"], "o", color=COLOURS[name], markersize=4)
    for panel in panels[len(heats) :]:
        panel.remove()
    losses = Curve(heats[0].course, results).losses
    span = losses[1] - losses[-1]  # the first steps' steep fall would flatten the rest
    panels[0].set_ylim(losses[-1] - 0.2 * span, losses[1])
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(NAMES), frameon=False)
    figure.supxlabel("seconds (a dot is the final model, at its validation loss)")
    figure.supylabel(f"{heats[0].course.task}: training loss, smoothed")
    figure.savefig(path, dpi=110)


def _overloads(heats: list[Heat], results: Results) -> list[str]:
    """A warning, if any race had hardly any CPU to spare."""
    races = {heat.race(method, seed) for heat in heats for method in heat.methods for seed in heat.seeds}
    busy = {
        f"{race.method.name} on {race.scenario_name}"
        for race in races
        if (results.of(race) or {}).get("machine_cores", 0) > 0.95 * os.cpu_count()
    }
    return [f"The machine was overloaded during: {', '.join(sorted(busy))}."] if busy else []


def _smooth(trace: np.ndarray, reach: int = 2) -> np.ndarray:
    """Each row becomes the mean of those near it, in time as in loss."""
    return np.array([trace[max(0, row - reach) : row + reach + 1].mean(0) for row in range(len(trace))])


def _cell(standing: Standing | None) -> str:
    if standing is None:
        return ""
    seeds, failures = len(standing.results), sum("error" in result for result in standing.results)
    if failures == seeds:
        return "failed"
    note = f"{seeds}, {failures} failed" if failures else seeds
    return f"{standing.share:.2f}" + (f" ({note})" if seeds > 1 else "")


def _lead(gossip: Standing | None, rival: Standing | None) -> str:
    return f"**{gossip.share / rival.share:.2f}x**" if gossip and rival and rival.share else ""


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
