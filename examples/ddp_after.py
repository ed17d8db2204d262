"""Tells the arms of a spiral apart. Run it with: gossipjob run --workers 4 examples/ddp_after.py"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gossipjob

MICRO_BATCHES = 2
EVALUATE_EVERY = 100

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--compile", metavar="BACKEND", help="for torch.compile, such as inductor")
args = parser.parse_args()


def spiral(size):
    arm, radius = torch.randint(3, [size]), torch.rand(size).sqrt()
    angle = 2 * torch.pi * (arm / 3 + radius) + 0.2 * torch.randn(size)
    return TensorDataset(3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm)


@torch.no_grad()
def accuracy(model, dataset):
    points, arms = (tensor.to(device) for tensor in dataset.tensors)
    return (model(points).argmax(1) == arms).float().mean().item()


torch.manual_seed(0)
train, test = spiral(20_000), spiral(2_000)
device = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)).to(device)
if args.compile:
    model = torch.compile(model, backend=args.compile)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=args.steps)
scaler = torch.amp.GradScaler(device)
loader = DataLoader(train, batch_size=16, shuffle=True)

with gossipjob.Gossip(model, optimizer, steps=args.steps, scheduler=scheduler, scaler=scaler) as gossip:
    for number, (points, arms) in enumerate(gossip.batches(loader), 1):
        with torch.autocast(device, torch.float16):
            loss = nn.functional.cross_entropy(model(points.to(device)), arms.to(device))
        scaler.scale(loss / MICRO_BATCHES).backward()
        if number % MICRO_BATCHES:
            continue
        scaler.unscale_(optimizer)
        gossip.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        gossip.step(loss=loss)
        if number % (MICRO_BATCHES * EVALUATE_EVERY) == 0 and gossip.leader:
            print(f"step {scheduler.last_epoch}: accuracy {accuracy(model, test):.3f}")

print(f"final accuracy {accuracy(model, test):.3f}")
