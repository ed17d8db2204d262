"""A tiny model of each kind that people train, and a script that trains any number of them side by side.

Each of two workers sees only its half of a task's inputs. So a model learns the task only if it is mixed:
the mean of two that trained apart keeps a quarter of its first loss.
"""

from functools import partial

import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gossipjob
from tests.worker import pair, scripts

WIDTH = 16
TEACHER = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / WIDTH**0.5


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, bias=False, **options)


class Kind(nn.Module):
    """Learns to multiply by `TEACHER`."""

    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, x):
        return self.layer(x)

    def optimizer(self):
        return optim.Adam(self.parameters(), 0.03)

    def loss(self, x):
        return F.mse_loss(self(x).float(), x @ TEACHER)


class Tied(Kind):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(WIDTH, WIDTH, _weight=torch.eye(WIDTH)), linear()
        self.head.weight = self.tokens.weight

    def forward(self, x):
        return self.head(self.layer(x @ self.tokens(torch.arange(WIDTH))))


class TiedByData(Kind):
    def __init__(self):
        super().__init__()
        self.twins = nn.ParameterList(self.layer.weight.data for _ in range(3))

    def forward(self, x):
        return x @ sum(self.twins, self.layer.weight).T / 4


class Lora(Kind):
    def __init__(self):
        super().__init__()
        self.layer.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.eye(WIDTH)), nn.Parameter(torch.zeros(WIDTH, WIDTH))

    def forward(self, x):
        return self.layer(x) + x @ self.down @ self.up


class Branches(Kind):
    """Each half of the inputs has its own expert, so on each worker one never gets a gradient."""

    def __init__(self):
        super().__init__()
        self.layer = nn.ModuleList(nn.Linear(WIDTH // 2, WIDTH) for _ in range(2))

    def forward(self, x):
        return sum(expert(half) for expert, half in zip(self.layer, x.chunk(2, 1), strict=True) if half.any())


class Recomputed(Kind):
    def __init__(self):
        super().__init__()
        self.wrapped = checkpoint_wrapper(linear())  # its parameter has two names, one for `state_dict`
        nn.init.eye_(self.wrapped.weight)

    def forward(self, x):
        return checkpoint(self.layer, self.wrapped(x), use_reentrant=False)


class ChannelsLast(Kind):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(4, WIDTH, 2).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.layer(x.view(-1, 4, 2, 2)).flatten(1)

    def optimizer(self):
        return optim.AdamW(self.parameters(), 0.03, fused=True)


class MixedTypes(Kind):
    def __init__(self):
        super().__init__()
        types = torch.float64, torch.float32, torch.bfloat16, torch.float16
        self.layer = nn.ModuleList(nn.Linear(WIDTH, WIDTH // 4, dtype=dtype) for dtype in types)

    def forward(self, x):
        return torch.cat([part(x.to(part.weight.dtype)).float() for part in self.layer], 1)

    def optimizer(self):
        return optim.SGD(self.parameters(), 2.0)


class Groups(Kind):
    """The loss falls by each dial's value, so a dial turns by the sum of its group's rates."""

    def __init__(self):
        super().__init__()
        self.dials = nn.ParameterList(torch.zeros(256) for _ in range(2))

    def optimizer(self):
        rates = {self.layer.weight: 2.0, self.dials[0]: 1e-4, self.dials[1]: 1e-3}
        return optim.SGD({"params": [parameter], "lr": rate} for parameter, rate in rates.items())

    def loss(self, x):
        turned = sum(self.dials).sum()
        return super().loss(x) - turned + turned.detach()


class Table(Kind):
    """Looks up only the rows that the batch uses."""

    def __init__(self, optimizer, sparse=False, **settings):
        super().__init__()
        self.layer = nn.Embedding(WIDTH, WIDTH, sparse=sparse, _weight=self.layer.weight.data)
        self.optimizer = lambda: optimizer(self.parameters(), **settings)

    def forward(self, x):
        rows = x.any(0).nonzero().flatten()
        return x[:, rows] @ self.layer(rows)


OPTIMIZERS = {
    "AdamW": partial(Table, optim.AdamW, lr=0.03),
    "Adadelta": partial(Table, optim.Adadelta, lr=10),
    "Adafactor": partial(Table, optim.Adafactor, lr=0.1),
    "Adagrad": partial(Table, optim.Adagrad, lr=0.2),
    "Adam": partial(Table, optim.Adam, lr=0.03, amsgrad=True),
    "Adamax": partial(Table, optim.Adamax, lr=0.05),
    "ASGD": partial(Table, optim.ASGD, lr=2.0),
    "LBFGS": partial(Table, optim.LBFGS, lr=0.5, max_iter=3, history_size=4, line_search_fn="strong_wolfe"),
    "Muon": partial(Table, optim.Muon, lr=0.1, momentum=0.7, weight_decay=0),
    "NAdam": partial(Table, optim.NAdam, lr=0.03),
    "RAdam": partial(Table, optim.RAdam, lr=0.2),
    "RMSprop": partial(Table, optim.RMSprop, lr=0.02, centered=True),
    "Rprop": partial(Table, optim.Rprop),
    "SGD": partial(Table, optim.SGD, lr=0.5, momentum=0.9, nesterov=True),
    "SparseAdam": partial(Table, optim.SparseAdam, sparse=True, lr=0.03),
}
MODELS = {
    "tied": Tied,
    "tied by data": TiedByData,
    "lora": Lora,
    "branches": Branches,
    "recomputed": Recomputed,
    "channels last": ChannelsLast,
    "mixed types": MixedTypes,
    "groups": Groups,
    "sparse SGD": partial(Table, optim.SGD, sparse=True, lr=0.5, momentum=0.8),
    "sparse Adagrad": partial(Table, optim.Adagrad, sparse=True, lr=0.2),
}
KINDS = OPTIMIZERS | MODELS


def build(names, seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict({name: KINDS[name]() for name in names})


def inputs(seed, half=None, size=32):
    x = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(seed))
    if half is not None:
        x.chunk(2, 1)[1 - half].zero_()
    return x


def train(names, steps, *, interrupt_at=None, seed=0, **options):
    """The first kind's optimizer is Gossip's, and the others travel in `state`. Rates are set by hand."""
    torch.set_num_threads(1)
    model = build(names, seed + pair.index())
    optimizers = {name: kind.optimizer() for name, kind in model.items()}
    peaks = {name: [group["lr"] for group in each.param_groups] for name, each in optimizers.items()}
    first, *others = names
    state = {name: optimizers[name] for name in others}
    with gossipjob.Gossip(model, optimizers[first], steps=steps, state=state, **options) as gossip:
        while not gossip.done:
            x = inputs(gossip.job_step, gossip.rank if gossip.world_size > 1 else None)
            for name, optimizer in optimizers.items():
                for group, peak in zip(optimizer.param_groups, peaks[name], strict=True):
                    group["lr"] = peak * (1 - gossip.progress)
                optimizer.step(partial(_backward, model[name], x))
            gossip.step()
            if gossip.job_step == interrupt_at:
                raise KeyboardInterrupt  # which saves a checkpoint
    scripts.save(f"last-{gossip.rank}", {key: each.contiguous() for key, each in model.state_dict().items()})
    return model


def _backward(kind, x):
    kind.zero_grad()
    (loss := kind.loss(x)).backward()
    return loss
