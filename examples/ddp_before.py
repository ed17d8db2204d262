"""Tells the arms of a spiral apart. Run it with: torchrun --nproc-per-node 4 examples/ddp_before.py"""

import argparse
import itertools
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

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


def epochs(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


@torch.no_grad()
def accuracy(model, dataset):
    points, arms = (tensor.to(device) for tensor in dataset.tensors)
    return (model(points).argmax(1) == arms).float().mean().item()


torch.manual_seed(0)
train, test = spiral(20_000), spiral(2_000)
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")

model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)).to(device)
model = nn.parallel.DistributedDataParallel(model)
if args.compile:
    model = torch.compile(model, backend=args.compile)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=args.steps)
scaler = torch.amp.GradScaler(device)
loader = DataLoader(train, batch_size=16, sampler=DistributedSampler(train))

batches = itertools.islice(epochs(loader), args.steps * MICRO_BATCHES)
for number, (points, arms) in enumerate(batches, 1):
    with torch.autocast(device, torch.float16):
        loss = nn.functional.cross_entropy(model(points.to(device)), arms.to(device))
    scaler.scale(loss / MICRO_BATCHES).backward()
    if number % MICRO_BATCHES:
        continue
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    scheduler.step()
    if number % (MICRO_BATCHES * EVALUATE_EVERY) == 0 and torch.distributed.get_rank() == 0:
        print(f"step {scheduler.last_epoch}: accuracy {accuracy(model, test):.3f}")

print(f"final accuracy {accuracy(model, test):.3f}")
torch.distributed.destroy_process_group()
