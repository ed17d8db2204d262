"""Averages gradients over the processes of a worker, a bucket at a time, while backward is still running.

This is DDP's method without its wrapper. DDP's reducer must see the output of the model's own `forward`, so
it misses a script that calls the parts of its model, and it cannot combine unused branches with reentrant
checkpointing. Hooks on the parameters see every gradient, however it came about.

The mean of gradients that are already averaged, plus new ones, is the mean of all. So a script that
accumulates without `no_sync` gets the same result, and only pays for more messages.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.optim import Optimizer

from gossipjob.io.siblings import Siblings
from gossipjob.replica import Replica

_BUCKET_BYTES = 25 * 2**20
# What a process holds for a parameter. The highest over the processes decides what all do.
_NOTHING, _SPARSE, _DENSE = range(3)

Marks = list[int]
"""For each bucket, whether it must be sent again, and then what is held for each of its parameters."""
Meet = Callable[[Marks, bool], list[Marks]]
"""Waits until the other processes are averaging too, and trades marks. True in the optimizer's step."""


class Gradients:
    def __init__(self, replica: Replica, siblings: Siblings, meet: Meet) -> None:
        self._siblings, self._meet = siblings, meet
        parameters: list[Tensor] = [each for each in replica.model.parameters() if each.requires_grad]
        self._buckets = _bucketed(parameters[::-1])  # in about the order in which backward fills them
        masters = replica.masters
        self._of_masters = _bucketed([masters[each] for each in parameters if each in masters])
        self._started = 0  # all must start their buckets in one order, whatever their backward does
        self._in_backward = False
        self._accumulating = False
        self._averaged = False
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))
            for bucket in self._buckets
            for parameter in bucket.parameters
        ]
        self._hooks.append(replica.optimizer.register_step_pre_hook(self._before_update))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def average(self) -> None:
        """Unless the last backward pass has done it."""
        if not self._averaged:
            self._finish()

    def expire(self) -> None:
        """The gradients have been used, so whatever is there next is new."""
        self._averaged = False

    def take_part(self, marks: list[Marks]) -> None:
        """All of the averaging that follows the meeting."""
        self._start_buckets(only_full=False)
        highest = map(max, zip(*marks, strict=True))
        for bucket in self._buckets + self._of_masters:
            bucket.finish(self._siblings, highest)
        self._started, self._in_backward, self._averaged = 0, False, True

    def _finish(self, *, updating: bool = False) -> None:
        self._start_buckets(only_full=False)
        own = [mark for bucket in self._buckets + self._of_masters for mark in bucket.marks()]
        self.take_part(self._meet(own, updating))

    def _on_gradient(self, bucket: "_Bucket", parameter: Tensor) -> None:
        self._averaged = False
        if self._accumulating:
            return
        if not self._in_backward:
            self._in_backward = True
            self._await_the_end()
        bucket.filled.add(parameter)
        bucket.stale = bucket.started  # as when two checkpointed parts share a weight
        self._start_buckets(only_full=True)

    def _await_the_end(self, *_: object) -> None:
        Variable._execution_engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of another, whose end is what counts.
        if outer := torch._C._current_autograd_node():
            outer.register_hook(self._await_the_end)
        elif self._in_backward:
            self._finish()

    def _before_update(self, _: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if any(map(callable, [*args[1:], *kwargs.values()])):  # a closure is yet to make them
            return
        if not self._averaged:
            self._finish(updating=True)
        self.expire()

    def _start_buckets(self, *, only_full: bool) -> None:
        while self._started < len(self._buckets):
            bucket = self._buckets[self._started]
            if only_full and len(bucket.filled) < len(bucket.parameters):
                return
            bucket.start(self._siblings)
            self._started += 1


class _Bucket:
    """Gradients of one dtype that travel together. They stay as they are until `finish`."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.filled: set[Tensor] = set()
        self.stale = False  # a gradient grew after the start
        self._sum: tuple[list[Tensor], torch.distributed.Work] | None = None

    @property
    def started(self) -> bool:
        return self._sum is not None

    def marks(self) -> Marks:
        gradients = (parameter.grad for parameter in self.parameters)
        held = (_NOTHING if each is None else _SPARSE if each.is_sparse else _DENSE for each in gradients)
        return [self.stale, *held]

    @torch.no_grad()
    def start(self, siblings: Siblings) -> None:
        sizes = [parameter.numel() for parameter in self.parameters]
        flat = torch.zeros(sum(sizes), dtype=_gradient_type(self.parameters[0]), device=siblings.device)
        pairs = zip(flat.split_with_sizes(sizes), self.parameters, strict=True)
        parts = [part.view_as(parameter) for part, parameter in pairs]
        pairs = zip(parts, self.parameters, strict=True)
        _copy([(part, each.grad.to_dense()) for part, each in pairs if each.grad is not None])
        # Divided first, as a sum in half precision could overflow.
        self._sum = parts, siblings.start_sum(flat.div_(siblings.count))

    @torch.no_grad()
    def finish(self, siblings: Siblings, highest: Iterator[int]) -> None:
        """Takes the processes' highest `marks`. A parameter that none has a gradient for keeps none."""
        stale, held = next(highest), [next(highest) for _ in self.parameters]
        if self._sum:
            siblings.wait(self._sum[1])
        if any(held) and (stale or not self._sum):
            self.start(siblings)
            assert self._sum
            siblings.wait(self._sum[1])
        dense = []
        for parameter, mean, mark in zip(
            self.parameters, self._sum[0] if self._sum else [], held, strict=False
        ):
            if mark == _SPARSE:
                parameter.grad = mean.to_sparse(1)
            elif mark == _DENSE:
                if parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = torch.empty_like(parameter, dtype=mean.dtype)
                dense.append((parameter.grad, mean))
        _copy(dense)
        self.filled, self.stale, self._sum = set(), False, None


def _bucketed(parameters: list[Tensor]) -> list[_Bucket]:
    """Ordered by their last parameters, since that is when each is full."""
    groups: list[list[Tensor]] = []
    room: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        group, left = room.get(dtype := _gradient_type(parameter), ([], 0))
        if left <= 0:
            groups.append(group := [])
            left = _BUCKET_BYTES
        group.append(parameter)
        room[dtype] = group, left - parameter.numel() * dtype.itemsize
    places = {parameter: place for place, parameter in enumerate(parameters)}
    return [_Bucket(group) for group in sorted(groups, key=lambda group: places[group[-1]])]


def _gradient_type(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
