"""A plain PyTorch loop that trains by gossip. Run it with: gossipjob run examples/own_loop.py"""

import torch
from torch import nn

import gossipjob

torch.manual_seed(0)
x = torch.randn(10_000, 16)
dataset = torch.utils.data.TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())

model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=1000)

with gossipjob.Gossip(model, optimizer, steps=1000, scheduler=scheduler) as gossip:
    for inputs, labels in gossip.batches(dataset, batch_size=32):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        gossip.step(loss=loss)

# Every worker now holds the same final weights, and they are saved.
inputs, labels = dataset.tensors
gossip.report(accuracy=(model(inputs).argmax(1) == labels).float().mean())
