"""Measures what a step of gossip is worth beside one of DDP, in jobs too large to run. From the root:

    python -m bench.worth --text tinyshakespeare.txt --workers 16

One process drives every worker through the shipped rules, on a fast simulated network. The worth is the
share of the steps in which DDP reaches the same validation loss, both on whole schedules at the same rate.
"""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from bench.tasks import TASKS
from gossipjob.boost import Booster, boost
from gossipjob.clipping import Clipper
from tests.simulation import Simulation


def make_task(args, seed):
    task = TASKS[args.task](seed, args.text)
    task.peak_rate = args.rate or task.peak_rate
    return task


class Learner:
    def __init__(self, args, seed, index):
        self.task, self.steps, self.boosted = make_task(args, seed), args.steps, args.boost
        self.task.draw_as(index)
        self.weights = [each.data for each in self.task.model.parameters()]
        self.booster, self.clipper = Booster([self.task.optimizer]), Clipper()
        self.task.clip = self.clipper.clip

    def step(self, ledger, workers):
        if self.boosted:
            self.booster.factor = self.clipper.boost = boost(workers, ledger.job_step, self.steps)
        self.task.step(ledger.job_step / self.steps)


def gossip(args, seed):
    job = Simulation(args.workers, seed, lambda index: Learner(args, seed, index))
    nodes = list(job.nodes.values())
    for node in nodes[: args.slow]:
        node.period = 8
    while len(job.trained) < args.steps * args.workers:
        job.run(1)
    averaged = [node.learner for node in nodes[:16]]  # as at the end of a job
    for own, *others in zip(*(learner.weights for learner in averaged), strict=True):
        own.copy_(torch.stack([own, *others]).mean(0))
    return averaged[0].task.validation_loss()


def ddp(args, seed, steps):
    """One process on the joint batch does the same sum."""
    task = make_task(args, seed)
    for step in range(steps):
        for _ in range(0, args.workers, 4):  # a few workers' batches at a time, which stay in cache
            (task.loss(task.model, task.batch(4 * task.batch_size)) * 4 / args.workers).backward()
        task.update(step / steps)
    return task.validation_loss()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--task", choices=TASKS, default="gpt")
    add("--text", type=Path)
    add("--workers", type=int, default=16, choices=[4, 8, 16, 32, 64, 128, 256])
    add("--slow", type=int, default=0, help="how many of them are 8x slower")
    add("--steps", type=int, default=400)
    add("--rate", type=float, help="the peak, for both (default: DDP's best at 4 workers)")
    add("--boost", action=argparse.BooleanOptionalAction, default=True)
    add("--seeds", type=int, nargs="+", default=[0])
    add("--shares", type=float, nargs="*", default=[0.5, 0.75, 1], help="of the steps, for DDP's curve")
    args = parser.parse_args()
    torch.set_num_threads(1)

    loss = fmean(gossip(args, seed) for seed in args.seeds)
    print(f"gossip in {args.steps} steps: {loss:.3f}", flush=True)
    curve = []
    for steps in (round(share * args.steps) for share in args.shares):
        curve.append(fmean(ddp(args, seed, steps) for seed in args.seeds))
        print(f"DDP in {steps} steps: {curve[-1]:.3f}", flush=True)
    if curve:
        worth = np.interp(-loss, -np.array(curve), args.shares, left=np.nan, right=np.nan)
        print("the loss is off DDP's curve; try other --shares" if np.isnan(worth) else f"worth {worth:.2f}")


if __name__ == "__main__":
    main()
