"""Many parameters seen as one vector of blocks, read and changed a bucket at a time.

Parameters keep their own storage: views into one flat buffer would break cuDNN's RNNs and safetensors.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gossipjob.rules.codec import BLOCK

# Blocks a bucket: on a CPU few enough to stay in cache, on a GPU enough to hide kernel launches.
_CPU_BUCKET = 1024
_GPU_BUCKET = 65536


class Weights:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.numel()]
        self._starts = [0, *accumulate(tensor.numel() for tensor in self._tensors)]
        self.device = self._tensors[0].device
        self.blocks = -(-self._starts[-1] // BLOCK)
        self._padding = torch.zeros(-self._starts[-1] % BLOCK, device=self.device)
        self._pointers: list[int] = []
        self._flat: list[Tensor] = []
        self.refresh()

    def refresh(self) -> None:
        """Follow parameters that have moved to new storage, as an RNN's do when cuDNN flattens them."""
        pointers = [tensor.data_ptr() for tensor in self._tensors]
        if pointers != self._pointers:
            self._pointers = pointers
            # In storage order, which makes channels-last weights flat too.
            self._flat = [tensor.data.as_strided([tensor.numel()], [1]) for tensor in self._tensors]

    def buckets(self, start: int, stop: int) -> Iterator[tuple[slice, slice]]:
        """Cut a span of blocks into buckets, each as its place in the vector and its place in the span."""
        size = _CPU_BUCKET if self.device.type == "cpu" else _GPU_BUCKET
        for first in range(start, stop, size):
            last = min(first + size, stop)
            yield slice(first, last), slice(first - start, last - start)

    def read(self, blocks: slice) -> Tensor:
        """A copy in fp32, a block a row."""
        padding = [self._padding] if blocks.stop == self.blocks else []
        return torch.cat(self._views(blocks) + padding).float().view(-1, BLOCK)

    def add(self, blocks: slice, change: Tensor, factor: float) -> None:
        views = self._views(blocks)
        sizes = [view.numel() for view in views]
        torch._foreach_add_(views, change.view(-1)[: sum(sizes)].split_with_sizes(sizes), alpha=factor)

    def _views(self, blocks: slice) -> list[Tensor]:
        start, stop = blocks.start * BLOCK, min(blocks.stop * BLOCK, self._starts[-1])
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1) - 1
        views = self._flat[first : last + 1]
        views[-1] = views[-1][: stop - self._starts[last]]
        views[0] = views[0][start - self._starts[first] :]
        return views
