"""The command: choose the races, do those that are not on file, and report."""

import argparse
import os
from pathlib import Path

import torch

import bench.race
from bench.race import report
from bench.race.candidates import NAMES
from bench.race.course import Course
from bench.race.referee import Race
from bench.race.results import Results
from bench.race.scenarios import LINKS, SCENARIOS
from bench.race.score import curve_points
from bench.race.standings import Heat
from bench.tasks import TASKS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench.race",
        description=bench.race.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--text", type=Path, help="for the GPT (default: Python's language reference)")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--scenarios", nargs="+", choices=SCENARIOS | LINKS, default=list(SCENARIOS))
    add("--methods", nargs="+", choices=NAMES, default=NAMES, help="to run; the report has all on file")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--seconds", type=float, default=45.0, help="of a run (default: 45)")
    add("--step-seconds", type=float, default=0.06, help="what a step is padded to (default: 0.06)")
    add("--cores", type=float, default=1.0, help="races run side by side up to this load (default: 1)")
    add("--results", type=Path, default=Path("runs/race/results.jsonl"), help="the report goes beside it")
    add("--redo", nargs="+", choices=NAMES, default=[], help="run these methods even if they are on file")
    add("--only-curves", action="store_true", help="compute DDP's curves, which need no quiet machine")
    add("--dry-run", action="store_true", help="say how much is left to run, and report what is on file")
    return parser.parse_args()


def main() -> None:
    args = parse()
    # With no GPU and one thread, this process can be forked after it has trained.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHFT_USE_OTEL="false")
    torch.set_num_threads(1)
    results = Results(args.results)
    courses = [
        Course(task, args.text if task == "gpt" else None, args.seconds, args.step_seconds)
        for task in args.tasks
    ]
    heats = [Heat(course, name, tuple(args.seeds)) for course in courses for name in args.scenarios]

    for course in courses:
        course.make_task(seed=0)  # read the data once, for all children
        results.fill(results.missing(curve_points(course, args.seeds)), args.cores)
    if args.only_curves:
        return
    if os.geteuid() and not args.dry_run:
        raise SystemExit("network namespaces need root. Run this with sudo.")

    def run(stage: str, races: list[Race]) -> None:
        races = [race for race in dict.fromkeys(races) if race.method.name in args.methods]
        races = [race for race in races if race.method.name in args.redo or not results.of(race)]
        minutes = sum(min(1, race.load / args.cores) for race in races) * (args.seconds + 2) / 60
        print(f"{stage}: {len(races)} races, about {minutes:.0f} minutes", flush=True)
        if not args.dry_run:
            results.fill(races, args.cores)

    run("Screening", [race for heat in heats for race in heat.screening()])
    run("The best rivals' other seeds", [race for heat in heats for race in heat.final(results)])

    for course in courses:
        own = [heat for heat in heats if heat.course == course]
        stem = f"{args.results.with_suffix('')}-{course.task}"
        Path(f"{stem}.md").write_text((tables := report.tables(own, results)) + "\n")
        report.plot(own, results, Path(f"{stem}.png"))
        print(f"\n{tables}\n\nWrote {stem}.md and .png")


if __name__ == "__main__":
    main()
