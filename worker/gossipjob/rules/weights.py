"""Many parameters seen as one vector of blocks, read and changed a bucket at a time.

Parameters keep their own storage: views into one flat buffer would break cuDNN's RNNs and safetensors.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import ceil

import torch
from torch import Tensor

from gossipjob.rules.codec import BLOCK

# Blocks a bucket: on a CPU few enough to stay in cache, on a GPU enough to hide kernel launches.
_CPU_BUCKET = 2048
_GPU_BUCKET = 32768
# With more parameters than this in a bucket, a copy costs less than making a view for each.
_MANY = 64


class Weights:
    def __init__(self, tensors: Sequence[Tensor], shards: int = 1) -> None:
        """The buckets are equal, and there are as many for each of the `shards` that split the work."""
        self.shards = shards
        self._tensors = [tensor for tensor in tensors if tensor.numel()]
        self._starts = [0, *accumulate(tensor.numel() for tensor in self._tensors)]
        self.device = self._tensors[0].device
        self.blocks = ceil(self._starts[-1] / BLOCK)
        largest = _CPU_BUCKET if self.device.type == "cpu" else _GPU_BUCKET
        buckets = shards * ceil(self.blocks / (shards * largest))
        self.bucket = ceil(self.blocks / buckets)
        self._padding = torch.zeros(-self._starts[-1] % BLOCK, dtype=torch.float32, device=self.device)
        self._buffer = torch.empty(self.bucket, BLOCK, dtype=torch.float32, device=self.device)
        self._coarse = any(tensor.element_size() < 4 for tensor in self._tensors)
        self._dice = torch.Generator(self.device)  # of its own, to leave the script's random numbers alone
        self._pointers: list[int] = []
        # With thousands of parameters, making views would cost more than the arithmetic.
        self.views = lru_cache(maxsize=buckets + 16)(self._views)
        self._staging = lru_cache(maxsize=buckets + 16)(self._staging_views)
        self.refresh()

    def refresh(self) -> None:
        """Follow parameters that have moved to new storage, as an RNN's do when cuDNN flattens them."""
        pointers = list(map(Tensor.data_ptr, self._tensors))
        if pointers != self._pointers:
            self._pointers = pointers
            self.views.cache_clear()

    def buckets(self, start: int, stop: int) -> Iterator[tuple[slice, slice]]:
        """Cut a span of blocks at the buckets' borders: each piece's place in the vector, and in the span."""
        borders = range(start - start % self.bucket + self.bucket, stop, self.bucket)
        for first, last in pairwise([start, *borders, stop]):
            yield slice(first, last), slice(first - start, last - start)

    def read(self, blocks: slice) -> Tensor:
        """A bucket's values in fp32, a block a row, which last until the next call. Do not change them."""
        views = self.views(blocks.start, blocks.stop)
        if len(views) == 1 and blocks.stop < self.blocks:
            return views[0].float().view(-1, BLOCK)
        values = self._buffer[: blocks.stop - blocks.start]
        torch.cat([*views, self._padding] if blocks.stop == self.blocks else views, out=values.view(-1))
        return values

    def add(self, blocks: slice, change: Tensor, factor: float) -> None:
        views = self.views(blocks.start, blocks.stop)
        if len(views) > _MANY:
            self._buffer[: len(change)].copy_(change)
            changes = self._staging(blocks.start, blocks.stop)
        else:
            changes = _parts(change, views)
        if not self._coarse:
            torch._foreach_add_(views, changes, alpha=factor)
            return
        for view, piece in zip(views, changes, strict=True):
            exact = view.add(piece, alpha=factor)
            view.copy_(exact if view.element_size() >= 4 else self._rounded(exact, view.dtype))

    def _rounded(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Up or down by chance, and right on average. To the nearest, small corrections would all be lost."""
        limits = torch.finfo(dtype)
        power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
        spacing = power_of_two.clamp_min_(limits.tiny).mul_(limits.eps)
        steps = values / spacing
        below, chance = steps.floor(), torch.empty_like(steps).uniform_(generator=self._dice)
        return (below + (chance < steps - below)) * spacing

    def _views(self, first_block: int, last_block: int) -> list[Tensor]:
        """The parameters' parts in these blocks."""
        start, stop = first_block * BLOCK, min(last_block * BLOCK, self._starts[-1])
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1) - 1
        # In storage order, which makes channels-last weights flat too.
        views = [tensor.data.as_strided([tensor.numel()], [1]) for tensor in self._tensors[first : last + 1]]
        views[-1] = views[-1][: stop - self._starts[last]]
        views[0] = views[0][start - self._starts[first] :]
        return views

    def _staging_views(self, first_block: int, last_block: int) -> list[Tensor]:
        return _parts(self._buffer, self.views(first_block, last_block))


def _parts(values: Tensor, like: list[Tensor]) -> list[Tensor]:
    sizes = [view.numel() for view in like]
    return list(values.view(-1)[: sum(sizes)].split_with_sizes(sizes))
