"""A worker for the fault benchmarks: a narrow GPT whose steps are padded with a sleep.

The sleep stands in for an accelerator, so that four workers fit on two cores. Each step's end is logged.
"""

import argparse
import os
import time
from pathlib import Path

import torch

import gossipjob
from gossipjob.examples import gpt

parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--step-seconds", type=float, default=0.06)
parser.add_argument("--last-is-slower", type=float, default=1)
args = parser.parse_args()

train, validation = gpt.split(gpt.read_text(args.text))
torch.manual_seed(args.seed)
model = gpt.GPT(width=64)
optimizer, scheduler = gpt.make_optimizer(model, args.steps)

with gossipjob.Gossip(model, optimizer, steps=args.steps, scheduler=scheduler) as gossip:
    padded = args.step_seconds * (args.last_is_slower if gossip.index == gossip.workers - 1 else 1)
    with Path(gossip.out, f"steps-{gossip.index}-{os.getpid()}").open("w", buffering=1) as log:
        for batch in gossip.batches(train, gpt.BATCH_SIZE, seed=args.seed):
            began = time.monotonic()
            (loss := gpt.loss_fn(model, batch)).backward()
            gossip.clip_grad_norm_(model.parameters(), gpt.MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(max(0, began + padded - time.monotonic()))  # gossip's own time comes on top
            gossip.step(loss=loss)
            print(time.time(), file=log)

gossip.report(val_loss=gpt.evaluate(model, validation))
