"""Measures what faults cost a job of 4 workers, each against an undisturbed run. Run from the root:

python -m bench.faults (stall | straggler | kills | soak | scale) [--text FILE]
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import cycle, pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from tests.simulation import Decay, Simulation


class Run:
    def __init__(self, out, process):
        self.out, self.process = out, process

    def pids(self):
        """Each index's latest process."""
        rows = map(json.loads, (self.out / "history.jsonl").read_text().split("\n")[:-1])
        return {row["index"]: row["pid"] for row in rows if "pid" in row}

    def step_ends(self, index):
        return [float(line) for log in self.out.glob(f"steps-{index}-*") for line in log.read_text().split()]

    def step_times(self, indices):
        """Without each worker's first 20, in which torch warms up."""
        return [b - a for index in indices for a, b in pairwise(self.step_ends(index)[20:])]

    def is_running_after(self, seconds):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is None

    def summary(self):
        assert self.process.wait() == 0
        return json.loads((self.out / "summary.json").read_text())


@contextmanager
def running(args, *script_flags, flags=()):
    with TemporaryDirectory() as out:
        script = [
            Path(__file__).with_name("padded.py"),
            *script_flags,
            *([f"--text={args.text}"] * bool(args.text)),
        ]
        command = [sys.executable, "-m", "gossipjob", "run", f"--out={out}", *flags, *script]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                run = Run(Path(out), process)
                while not run.step_ends(0) and run.is_running_after(0.1):
                    pass
                yield run
            finally:
                process.terminate()


def stall(args):
    print("| Worker 0 is | Survivors' median step | Their slowest | Ratio |\n| --- | --- | --- | --- |")
    faults = {"undisturbed": None, "killed and replaced": signal.SIGKILL, "frozen for 25 s": signal.SIGSTOP}
    for name, fault in faults.items():
        with running(args, "--steps=600") as run:
            time.sleep(5)
            if fault:
                os.kill(run.pids()[0], fault)
            if fault == signal.SIGSTOP:
                time.sleep(25)
                os.kill(run.pids()[0], signal.SIGCONT)
            run.summary()
            usual, slowest = median(times := run.step_times([1, 2, 3])), max(times)
            print(
                f"| {name} | {usual * 1e3:.1f} ms | {slowest * 1e3:.1f} ms | {slowest / usual:.2f} |",
                flush=True,
            )


def straggler(args):
    speeds = []
    for slowness in (1, 4):
        with running(args, "--steps=400", f"--last-is-slower={slowness}") as run:
            run.summary()
            speeds.append(1 / fmean(run.step_times([0, 1, 2])))
    print(f"steps a second: {speeds[0]:.2f} among equals, {speeds[1]:.2f} beside one 4x slower")
    print(f"ratio {speeds[1] / speeds[0]:.3f}")


def kills(args):
    losses = {False: [], True: []}
    for seed in range(3):
        for killing in losses:
            with running(args, "--steps=1000", f"--seed={seed}") as run:
                victims, count = cycle(range(4)), 0
                while killing and run.is_running_after(10):
                    with suppress(ProcessLookupError):
                        os.kill(run.pids()[next(victims)], signal.SIGKILL)
                        count += 1
                losses[killing].append(run.summary()["val_loss"])
                print(f"seed {seed}, {count} kills: loss {losses[killing][-1]:.4f}", flush=True)
    print(f"ratio of mean losses {fmean(losses[True]) / fmean(losses[False]):.4f}")


def soak(args):
    """Chaos would replace every process within minutes, and hide a leak. So worker 0 is never killed."""
    print("| Minute | Worker 0's MiB | Threads | File descriptors |\n| --- | --- | --- | --- |")
    with running(args, f"--steps={args.minutes * 850}") as run:
        began, samples = time.monotonic(), []
        faults = cycle((index, fault) for fault in (signal.SIGKILL, signal.SIGSTOP) for index in (1, 2, 3, 0))
        freezes = cycle([2, 15, 5])
        while run.is_running_after(10):
            with suppress(ProcessLookupError, FileNotFoundError):
                process = Path(f"/proc/{run.pids()[0]}")
                resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
                samples.append(
                    [resident, *(len(list((process / part).iterdir())) for part in ("task", "fd"))]
                )
                index, fault = next(faults)
                os.kill(run.pids()[index], fault if index else signal.SIGSTOP)
                if fault == signal.SIGSTOP or not index:
                    time.sleep(next(freezes))
                    os.kill(run.pids()[index], signal.SIGCONT)
            if len(samples) == 12:
                cells = " | ".join(f"{median(column):.0f}" for column in zip(*samples, strict=True))
                print(f"| {(time.monotonic() - began) / 60:.0f} | {cells} |", flush=True)
                samples = []
        print(f"ended after {(time.monotonic() - began) / 60:.1f} minutes: {run.summary()}")


def scale(_):
    print("| Workers | Most edges | Tensor bytes a step | Rounds for a loss | For a join |")
    print("| --- | --- | --- | --- | --- |")
    for workers in (4, 16, 64, 256):
        job = Simulation(workers, seed=0, learner=lambda _: Decay(2560))
        job.run(10)
        nodes = list(job.nodes.values())
        before = sum(node.sent_bytes for node in nodes)
        job.run(40)
        sent = (sum(node.sent_bytes for node in nodes) - before) / workers / 40
        edges = max(len(node.channels) for node in nodes)
        job.kill(nodes[0])
        loss = job.rounds_until_all_know()
        job.start(0)
        print(f"| {workers} | {edges} | {sent:.0f} | {loss} | {job.rounds_until_all_know()} |", flush=True)


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (stall, straggler, kills, soak, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--minutes", type=int, default=20, help="roughly, for the soak")
    args = parser.parse_args()
    benchmarks[args.benchmark](args)
