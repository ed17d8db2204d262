"""Races gossip against torch's own data-parallel methods on shaped links. Needs root. From the root:

    python -m bench.race --text tinyshakespeare.txt

Four workers, each in a network namespace, train the example's GPT for the same time, with the learning
rate on the clock. A sleep pads each step, and stands in for an accelerator. The score is the share of the
limit: the steps that DDP needs for the loss reached, over the steps that fit the time if talk is free.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.utils import average_parameters

import gossipjob
from gossipjob.examples import gpt
from tests.network import Network

WORKERS, STEP_SECONDS = 4, 0.06
# How many steps an fp32 all-reduce takes, and how many times slower the last worker is.
SCENARIOS = {"fast": (0, 1), "slow": (20, 1), "straggler": (20, 4), "crawl": (200, 1)}
METHODS = ["gossip", "ddp", "powersgd-2", "powersgd-4", "localsgd-16", "localsgd-32", "alone"]


class Task:
    def __init__(self, args, seed):
        self.train, self.validation = gpt.split(gpt.read_text(args.text))
        torch.manual_seed(seed)
        self.model = gpt.GPT(width=args.width)
        self.optimizer, self._schedule = gpt.make_optimizer(self.model, 1000)

    def step(self, progress, model=None, batch_size=gpt.BATCH_SIZE):
        rate = self._schedule.base_lrs[0] * self._schedule.lr_lambdas[0](1000 * min(progress, 1))
        self.optimizer.param_groups[0]["lr"] = rate
        gpt.loss_fn(model or self.model, self.train[torch.randint(len(self.train), [batch_size])]).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), gpt.MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def loss(self):
        return gpt.evaluate(self.model, self.validation)


def work(args):
    """One worker. The first writes its loss, and the time from its first step to the final model."""
    (method, _, setting), index = args.methods[0].partition("-"), int(os.environ["RANK"])
    task = Task(args, args.seeds[0])

    def step(model=None):
        time.sleep(args.sleep)
        task.step((time.monotonic() - began) / args.seconds, model)
        return time.monotonic() - began >= args.seconds

    if method in ("gossip", "alone"):
        with gossipjob.Gossip(task.model, task.optimizer, steps=10**6) as gossip:
            began = time.monotonic()
            while not step():
                gossip.step()
    else:
        dist.init_process_group("gloo")
        torch.manual_seed(1000 * args.seeds[0] + index)
        ddp = torch.nn.parallel.DistributedDataParallel(task.model)
        if method == "ddp":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)  # the bf16 one needs NCCL
        elif method == "powersgd":
            state = powerSGD_hook.PowerSGDState(None, int(setting), start_powerSGD_iter=2)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        local = method == "localsgd"
        dist.barrier()
        began, over = time.monotonic(), torch.zeros(1)
        while not over:
            with ddp.no_sync() if local else nullcontext():
                over += sum(step(ddp) for _ in range(int(setting) if local else 1))
            if local:
                average_parameters(task.model.parameters(), None)
            dist.all_reduce(over)
        dist.destroy_process_group()
    if index == 0:
        seconds = time.monotonic() - began
        (args.worker_out / "result.json").write_text(json.dumps([task.loss(), seconds]))


def race(args, scenario, method, seed, compute):
    all_reduce_steps, slowness = SCENARIOS[scenario]
    size = 1 if method == "alone" else WORKERS
    with Network(size) as network, TemporaryDirectory() as out:
        if all_reduce_steps:  # a ring all-reduce of 4 workers sends 48 bits a weight
            weights = sum(each.numel() for each in gpt.GPT(width=args.width).parameters())
            network.shape(48 * weights / (all_reduce_steps * STEP_SECONDS))
        first, processes = network.hosts[0].address, []
        for index, host in enumerate(network.hosts):
            environment = f"""RANK={index} WORLD_SIZE={size} MASTER_ADDR={first} MASTER_PORT=7000
                GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=1 GOSSIP_INDEX={index} GOSSIP_WORKERS={size}
                GOSSIP_PEERS={first}:7400 GOSSIP_LISTEN=:7400 GOSSIP_SECRET=race GOSSIP_OUT={out}"""
            sleep = STEP_SECONDS * (slowness if index == WORKERS - 1 else 1) - compute
            command = ["ip", "netns", "exec", host.namespace, "env", *environment.split(), sys.executable]
            command += ["-m", "bench.race", *sys.argv[1:], f"--methods={method}", f"--seeds={seed}"]
            command += [f"--sleep={sleep}", f"--worker-out={out}"]
            processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        for process in processes:
            complaints = process.communicate()[1]
            assert process.returncode == 0, complaints
        return json.loads(Path(out, "result.json").read_text())


def ddp_curve(args, seed):
    """DDP's loss after whole schedules of several lengths. One process on the joint batch is the same sum."""
    lengths = [round(share * args.seconds / STEP_SECONDS) for share in (0.02, 0.1, 0.2, 0.35, 0.55, 0.75, 1)]
    losses = []
    for steps in lengths:
        task = Task(args, seed)
        for step in range(steps):
            task.step(step / steps, batch_size=WORKERS * gpt.BATCH_SIZE)
        losses.append(task.loss())
    return lengths, losses


def compute_seconds(args):
    task, times = Task(args, 0), []
    for _ in range(30):
        began = time.monotonic()
        task.step(0)
        times.append(time.monotonic() - began)
    return median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--seconds", type=float, default=50)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--methods", nargs="+", default=METHODS, help="a suffix is a rank or a period")
    parser.add_argument("--sleep", type=float, help=argparse.SUPPRESS)
    parser.add_argument("--worker-out", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.worker_out:
        work(args)
        return

    compute, curves = compute_seconds(args), [ddp_curve(args, seed) for seed in args.seeds]
    lengths, losses = curves[0][0], np.mean([curve[1] for curve in curves], axis=0)
    print(
        "DDP:", ", ".join(f"{loss:.3f} in {steps} steps" for steps, loss in zip(lengths, losses, strict=True))
    )
    print("| Scenario | Method | Loss | Seconds | Share of the limit |\n| --- | --- | --- | --- | --- |")
    for scenario in args.scenarios:
        for method in args.methods:
            runs = [race(args, scenario, method, seed, compute) for seed in args.seeds]
            loss, seconds = map(fmean, zip(*runs, strict=True))
            share = np.interp(-loss, -losses, lengths, left=0) * STEP_SECONDS / seconds
            print(f"| {scenario} | {method} | {loss:.3f} | {seconds:.1f} | {share:.2f} |", flush=True)


if __name__ == "__main__":
    main()
