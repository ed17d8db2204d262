"""Compares gossip with each framework's own DDP, on the Hugging Face and Lightning examples.

    python bench/frameworks.py --text tinyshakespeare.txt

Every row runs the example's own source. For DDP, only the trainer's or the strategy's name is changed.
In the `killed` row, worker 0 gets SIGKILL when half of the budget is spent, and the command replaces it.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
METHODS = ["untrained", "ddp", "gossip", "killed"]
# Without the two limits, malloc hands every large tensor back to the kernel, which is slow on a CPU.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
# Gossip writes a summary by itself. The other rows get these lines at the script's end.
SUMMARISE = """
import json, os
if os.environ["RANK"] == "0":
    steps = trainer.global_step if hasattr(trainer, "global_step") else trainer.state.global_step
    size = getattr(trainer, "args", trainer).world_size
    Path("summary.json").write_text(json.dumps(metrics | {"worker_steps": steps * size}))
"""


@dataclass(frozen=True, kw_only=True)
class Task:
    script: Path
    arguments: list[str]
    metric: str
    training: str  # how the line that trains begins
    to_ddp: dict[str, str]

    def without_gossip(self, workers, *, train):
        source = self.script.read_text()
        edits = self.to_ddp | ({} if train else {self.training: f"# {self.training}"})
        for old, new in edits.items():
            assert source.count(old) == 1, f"{self.script} must have {old!r} once"
            source = source.replace(old, new.format(workers=workers))
        return source + SUMMARISE


def tasks(args):
    return {
        "cnn": Task(
            script=EXAMPLES / "lightning_cnn.py",
            arguments=[f"--epochs={args.epochs}"],
            metric="test_accuracy",
            training="trainer.fit(",
            to_ddp={"GossipStrategy()": '"ddp", devices={workers}'},
        ),
        "fine-tune": Task(
            script=EXAMPLES / "huggingface_finetune.py",
            arguments=[f"--text={args.text and args.text.resolve()}", f"--steps={args.steps}"],
            metric="eval_loss",
            training="trainer.train(",
            to_ddp={"gossipjob.integrations.huggingface import": "transformers import Trainer as"},
        ),
    }


def kill_midway(job, out):
    """Returns whether worker 0 was killed."""
    history = out / "history.jsonl"
    while job.poll() is None:
        rows = list(map(json.loads, history.read_text().split("\n")[:-1])) if history.exists() else []
        if any(row.get("progress", 0) >= 0.5 for row in rows):
            os.kill(next(row["pid"] for row in rows if "pid" in row and row["index"] == 0), signal.SIGKILL)
            return True
        time.sleep(0.2)
    return False


def measure(task, method, seed, workers):
    """The task's metric, and the steps that all workers took."""
    with TemporaryDirectory() as folder:
        out, script = Path(folder), task.script
        if method in ("gossip", "killed"):
            # The workers may share a few cores, and start far apart.
            command = ["gossipjob", "run", f"--workers={workers}", f"--out={out}", "--timeout=30"]
        else:
            processes = workers if method == "ddp" else 1
            script = out / "script.py"
            script.write_text(task.without_gossip(processes, train=method == "ddp"))
            command = ["torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={processes}"]
        command = [sys.executable, "-m", *command, script, *task.arguments, f"--seed={seed}"]
        with (
            (out / "log").open("w") as log,
            subprocess.Popen(command, cwd=out, env=os.environ | ENVIRONMENT, stdout=log, stderr=log) as job,
        ):
            as_planned = method != "killed" or kill_midway(job, out)
        if job.returncode or not as_planned:
            sys.exit(f"{(out / 'log').read_text()}\nThe {method} run failed, or ended before the kill.")
        summary = json.loads((out / "summary.json").read_text())
        return summary[task.metric], summary["worker_steps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="what the fine-tune trains on")
    parser.add_argument("--tasks", nargs="+", choices=["cnn", "fine-tune"], default=["cnn", "fine-tune"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=2, help="of the CNN")
    parser.add_argument("--steps", type=int, default=60, help="of the fine-tune")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    if "fine-tune" in args.tasks and not args.text:
        parser.error("the fine-tune needs --text")

    print("| Task | Method | Steps taken | Metric | Mean | By seed |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in args.tasks:
        task = tasks(args)[name]
        for method in args.methods:
            runs = [measure(task, method, seed, args.workers) for seed in args.seeds]
            values, taken = zip(*runs, strict=True)
            by_seed = " ".join(f"{value:.4f}" for value in values)
            steps = fmean(taken) / args.workers
            print(
                f"| {name} | {method} | {steps:.1f} | {task.metric} | {fmean(values):.4f} | {by_seed} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
