"""What the integrations share: Gossip's `with` block as separate calls, and DDP's arithmetic of epochs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from gossipjob.errors import GossipError
from gossipjob.gossip import Gossip
from gossipjob.loaders import arguments_of

_MOST_METRICS = 50  # of the names that `Gossip.report` takes; the rest are the script's


class HostedJob:
    """A job whose loop is a framework's, which calls in from its hooks. Making one joins the job."""

    def __init__(self, gossip: Gossip, steps: int) -> None:
        self._block = ExitStack()
        self.gossip = self._block.enter_context(gossip)
        self._steps = steps
        self._reached = 0
        self._loss: Tensor | None = None
        self._reported: set[str] = set()

    @property
    def position(self) -> int:
        """What the framework's step counter should say. It never falls, and ends at the last step."""
        self._reached = self._steps if self.gossip.done else max(self._reached, self.gossip.job_step)
        return self._reached

    def micro_batch(self, *, is_last: bool) -> AbstractContextManager[None]:
        """Around a backward pass, so that a worker's processes average their gradients once a step."""
        return nullcontext() if is_last else self.gossip.no_sync()

    def add_loss(self, part: Tensor) -> None:
        """One micro-batch's part of the step's loss."""
        self._loss = part.detach() if self._loss is None else self._loss + part.detach()

    def step(self, grad_norm: Tensor | float | None) -> Tensor | None:
        """Returns the step's loss. The last step finishes the job, so the last evaluation is of its model."""
        loss, self._loss = self._loss, None
        self.gossip.step(loss=loss, grad_norm=grad_norm)
        if self.gossip.done:
            self.finish()
        return loss

    def report(self, metrics: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, Tensor | float | int)}
        new = (name for name in numbers if name not in self._reported)
        self._reported.update(islice(new, _MOST_METRICS - len(self._reported)))
        self.gossip.report(**{name: numbers[name] for name in numbers.keys() & self._reported})

    def finish(self) -> None:
        self._block.close()

    def abandon(self, error: BaseException) -> None:
        self._block.__exit__(type(error), error, error.__traceback__)


def batches_per_epoch(loader: DataLoader[Any], processes: int) -> int:
    """How many batches each of DDP's processes would get of a dataset that has a length."""
    arguments = arguments_of(loader)
    whole, rest = divmod(len(arguments["dataset"]), (arguments["batch_size"] or 1) * processes)
    if count := whole + bool(rest and not arguments["drop_last"]):
        return count
    raise GossipError(f"the training set is too small to give each of {processes} processes a batch.")
