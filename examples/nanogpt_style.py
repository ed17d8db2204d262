"""A GPT loop that does all by hand: the rate, random batches, evaluation and its own records.

Run it with: gossipjob run examples/nanogpt_style.py
"""

import argparse
import json
import math
from pathlib import Path

import torch

import gossipjob
from gossipjob.examples.gpt import CONTEXT, GPT, loss_fn, read_text

parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path, help="by default, Python's language reference")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--width", type=int, default=128)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
data = torch.frombuffer(bytearray(read_text(args.text)), dtype=torch.uint8)
train, validation = (part.unfold(0, CONTEXT + 1, 1) for part in data.tensor_split([len(data) * 9 // 10]))
validation = validation[:: len(validation) // 64 + 1].to(device)

torch.manual_seed(0)  # Gossip reseeds each worker as it joins, so they still draw different batches
config = {"width": args.width, "layers": 2, "heads": 4}
model = GPT(**config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)

# What a worker that joins or resumes must know. Every worker keeps it, as any may be the one that is asked.
state = {"next_evaluation": 0, "curve": []}


def rate(step):
    warm_up = min((step + 1) / (0.05 * args.steps), 1.0)
    return 3e-3 * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / args.steps))


@torch.no_grad()
def validation_loss():
    return loss_fn(model, validation).item()


def export(folder):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "curve.json").write_text(json.dumps(state["curve"]))


with gossipjob.Gossip(model, optimizer, steps=args.steps, state=state, export=export) as gossip:
    while not gossip.done:
        if gossip.job_step >= state["next_evaluation"]:  # not `%`, as job_step may pass over a number
            state["next_evaluation"] += args.steps / 10
            state["curve"].append([gossip.job_step, val_loss := validation_loss()])
            if gossip.leader:
                print(f"job {gossip.job_id}, step {gossip.job_step}: validation loss {val_loss:.3f}")

        for group in optimizer.param_groups:
            group["lr"] = rate(gossip.job_step)
        loss = loss_fn(model, train[torch.randint(len(train), [8])].to(device))
        loss.backward()
        gossip.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        gossip.step(loss=loss)

gossip.report(val_loss=validation_loss())
