"""Compares gossip with real torch DDP on the built-in GPT: final loss, and bytes on the wire.

    python bench/quality.py --text tinyshakespeare.txt

Both use the example's model, optimizer settings and batches. DDP also runs with a share of the steps,
on a schedule of that length. Each job has a network namespace to itself, so the kernel's count of
loopback bytes is that job's traffic, headers and all.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import chain, count, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from gossipjob.examples import gpt

ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "sh", "-ec"]
COUNTING = 'ip link set lo up; "$@" >"$0/log" 2>&1 || { cat "$0/log"; exit 1; }; cat /proc/net/dev >"$0/net"'


def train_with_ddp(args):
    dist.init_process_group("gloo")
    train, validation = gpt.split(gpt.read_text(args.text))
    torch.manual_seed(args.seeds[0])
    model = gpt.GPT()
    optimizer, scheduler = gpt.make_optimizer(model, args.steps)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler(train, seed=args.seeds[0])

    def epoch(number):
        sampler.set_epoch(number)
        return DataLoader(train, gpt.BATCH_SIZE, sampler=sampler)

    for batch in islice(chain.from_iterable(map(epoch, count())), args.steps):
        gpt.loss_fn(ddp, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), gpt.MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    if dist.get_rank() == 0:
        summary = {"val_loss": gpt.evaluate(model, validation), "worker_steps": args.steps * args.workers}
        (args.ddp_out / "summary.json").write_text(json.dumps(summary))
    dist.destroy_process_group()


def measure(method, steps, seed, args):
    """The validation loss, the bytes sent, and the steps that all workers took."""
    job = [f"--steps={steps}", *([f"--text={args.text}"] if args.text else [])]
    with TemporaryDirectory() as out:
        if method == "ddp":
            command = ["torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={args.workers}"]
            command += [__file__, *job, f"--seeds={seed}", f"--workers={args.workers}", f"--ddp-out={out}"]
        else:
            command = ["gossipjob", "run", f"--workers={args.workers}", f"--out={out}", f"--rule={method}"]
            command += ["-m", gpt.__name__, *job, f"--seed={seed}"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [*ISOLATED, COUNTING, out, sys.executable, "-m", *command], env=environment, check=True
        )
        loopback = next(line for line in Path(out, "net").read_text().splitlines() if "lo:" in line)
        summary = json.loads(Path(out, "summary.json").read_text())
        return summary["val_loss"], int(loopback.partition(":")[2].split()[8]), summary["worker_steps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ddp-shares", type=float, nargs="*", default=[1, 0.7])
    parser.add_argument("--rules", nargs="*", default=["pair", "push-sum"])
    parser.add_argument("--ddp-out", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.ddp_out:
        train_with_ddp(args)
        return

    rows = [("ddp", round(share * args.steps)) for share in args.ddp_shares]
    rows += [(rule, args.steps) for rule in args.rules]
    print("| Method | Steps taken | Mean loss | By seed | MB sent | Share of the first row |")
    print("| --- | --- | --- | --- | --- | --- |")
    first = None
    for method, steps in rows:
        losses, sent, taken = zip(*(measure(method, steps, seed, args) for seed in args.seeds), strict=True)
        first = first or fmean(sent)
        by_seed = " ".join(f"{loss:.3f}" for loss in losses)
        print(
            f"| {method} | {fmean(taken) / args.workers:.0f} | {fmean(losses):.3f} | {by_seed} "
            f"| {fmean(sent) / 1e6:.0f} | {fmean(sent) / first:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
