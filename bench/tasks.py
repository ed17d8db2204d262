"""The training tasks that the benchmarks share: a GPT, a CNN, and an LSTM on which gossip is never tuned.

    task = TASKS["cnn"](seed=0)
    task.draw_as(worker=3)
    for step in range(750):
        task.step(progress=step / 750)
    print(task.validation_loss())

A seed fixes the starting weights, so all workers of a job share them. Each task's peak rate is the best
of a sweep for DDP on 4 workers and 750 steps, which is one process on 4 times the batch.
"""

import gzip
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gossipjob.examples import gpt

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # from Debian's dataset-fashion-mnist
CONTEXT = 32
MAX_GRAD_NORM = 1.0


class Task(ABC):
    """One worker's model, optimizer and stream of batches."""

    peak_rate: float
    batch_size: int  # on each worker

    def __init__(self, seed: int, text: Path | None = None) -> None:
        self.seed = seed
        self.train, self.validation = self.read(text)
        torch.manual_seed(seed)
        self.model = self.make_model()
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.clip = nn.utils.clip_grad_norm_
        self.draw_as(worker=0)

    @abstractmethod
    def read(self, text: Path | None) -> tuple[Tensor, Tensor]:
        """Examples to train on and to validate on, a row each."""

    @abstractmethod
    def make_model(self) -> nn.Module: ...

    @abstractmethod
    def make_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer: ...

    @abstractmethod
    def loss(self, model: nn.Module, batch: Tensor) -> Tensor: ...

    def rate(self, progress: float) -> float:
        """A warm-up over the first twentieth, then a cosine down to a tenth."""
        progress = min(progress, 1.0)
        warm_up = min(0.02 + progress / 0.05, 1.0)
        return self.peak_rate * warm_up * (0.55 + 0.45 * math.cos(math.pi * progress))

    def draw_as(self, worker: int) -> None:
        """Start the stream of batches that belongs to this worker."""
        self._stream = torch.Generator().manual_seed(10_000 * self.seed + worker)

    def batch(self, size: int | None = None) -> Tensor:
        return self.train[torch.randint(len(self.train), [size or self.batch_size], generator=self._stream)]

    def backward(self, size: int | None = None) -> float:
        """The first half of a step. Returns the batch's loss."""
        loss = self.loss(self.model, self.batch(size))
        loss.backward()
        return loss.item()

    def update(self, progress: float) -> None:
        """The second half of a step."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate(progress)
        self.clip(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, progress: float, size: int | None = None) -> float:
        loss = self.backward(size)
        self.update(progress)
        return loss

    @torch.no_grad()
    def validation_loss(self) -> float:
        total = sum(self.loss(self.model, batch).item() * len(batch) for batch in self.validation.split(64))
        return total / len(self.validation)


class Gpt(Task):
    """The example's GPT on the given text, with AdamW."""

    peak_rate, batch_size = 1.5e-3, 8

    def read(self, text):
        return _windows(text)

    def make_model(self):
        return gpt.GPT(width=128)

    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, self.peak_rate, (0.9, 0.95), weight_decay=0.1, fused=True)

    def loss(self, model, batch):
        return gpt.loss_fn(model, batch)


class Cnn(Task):
    """Two convolutions and two linear layers on Fashion-MNIST, with momentum SGD."""

    peak_rate, batch_size = 0.06, 8

    def read(self, text):
        return _labelled_images("train"), _labelled_images("t10k")

    def make_model(self):
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.GroupNorm(4, 16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.GroupNorm(4, 32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )

    def make_optimizer(self, parameters):
        return torch.optim.SGD(parameters, self.peak_rate, momentum=0.9, weight_decay=1e-4, fused=True)

    def loss(self, model, batch):
        labels, pixels = batch[:, 0].long(), batch[:, 1:].reshape(-1, 1, 28, 28)
        return F.cross_entropy(model((pixels - 73.0) / 90), labels)


class Lstm(Task):
    """An LSTM on Python's language reference, with Adam. It is held out: tune nothing of gossip on it."""

    peak_rate, batch_size = 0.02, 4

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(256, 64)
            self.lstm = nn.LSTM(64, 192, batch_first=True)
            self.head = nn.Linear(192, 256)

        def forward(self, tokens: Tensor) -> Tensor:
            return self.head(self.lstm(self.tokens(tokens))[0])

    def read(self, text):
        return _windows(None)

    def make_model(self):
        return self.Model()

    def make_optimizer(self, parameters):
        return torch.optim.Adam(parameters, self.peak_rate, fused=True)

    def loss(self, model, batch):
        return gpt.loss_fn(model, batch)


TASKS: dict[str, type[Task]] = {"gpt": Gpt, "cnn": Cnn, "lstm": Lstm}


@cache
def _windows(text: Path | None) -> tuple[Tensor, Tensor]:
    """Every window of the first nine tenths, and about a thousand spread over the rest."""
    data = torch.frombuffer(bytearray(gpt.read_text(text)), dtype=torch.uint8)
    train, rest = data.tensor_split([len(data) - len(data) // 10])
    return train.unfold(0, CONTEXT + 1, 1), rest.unfold(0, CONTEXT + 1, max(CONTEXT, len(rest) // 1024))


@cache
def _labelled_images(part: str) -> Tensor:
    """A row holds the label, then the pixels."""

    def read(name: str, header: int) -> Tensor:
        path = FASHION_MNIST / f"{part}-{name}-ubyte.gz"
        if not path.exists():
            raise SystemExit(f"{path} is missing. Install it with: apt-get install dataset-fashion-mnist")
        return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)[header:]

    return torch.cat([read("labels-idx1", 8)[:, None], read("images-idx3", 16).view(-1, 28 * 28)], dim=1)
