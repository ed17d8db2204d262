"""All the tensor work of mixing: the weights against each edge's reference, a bucket at a time.

A reference is a vector that both ends of an edge hold, to the last bit, near their weights. Codes are of
the weights' distance from it, which is small. It starts at zero.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from gossipjob.contract import BIT_WIDTHS, MAX_PEERS
from gossipjob.rules.codec import BLOCK, Code, Rows, decode, encode
from gossipjob.rules.fusion import Fused
from gossipjob.rules.weights import Weights

log = logging.getLogger("gossipjob")

# Compiling takes seconds, which a model of fewer blocks would not win back.
_LEAST_FUSED = 2**15
# What references leave free for the script's later peaks: a share of the GPU, and bytes a weight for Adam's
# moments, which first meet the activations in the second step.
_HEADROOM, _MOMENTS = 0.1, 8


class Arithmetic:
    """An `edge` is any number that stands for one. Codes are on the weights' device."""

    def __init__(self, weights: Weights, *, hosted: bool | None = None) -> None:
        """By default, references are `hosted` in the host's memory if a GPU lacks room."""
        self.weights = weights
        self._hosted = hosted
        self._references: dict[int, dict[int, Tensor]] = defaultdict(dict)  # by edge, then by bucket
        self._fused_widths: list[int] = []
        # Once glibc has seen a large block freed, it stops handing each bucket's pages back to the kernel.
        torch.empty(2**24, dtype=torch.uint8, device="cpu")

    def fuse(self, most_bits: int, *, always: bool = False) -> None:
        """Compile kernels for a large model on a GPU now. In mid-job, the wait would leave it behind."""
        device = self.weights.device
        if not (always or (device.type == "cuda" and self.weights.blocks >= _LEAST_FUSED)):
            return
        self._fused_code, self._fused_meet = Fused(_code), Fused(_meet)
        self._fused_widths = [bits for bits in BIT_WIDTHS if bits <= most_bits][-2:]
        blocks = self.weights.bucket  # the usual size, for which the compiler tunes
        values, reference = (torch.zeros(blocks, BLOCK, dtype=torch.float32, device=device) for _ in range(2))
        for widths in product(self._fused_widths, repeat=2):
            self._fused_code(values, reference, widths[0])
            self._fused_meet(reference, *(Code.empty(blocks, bits, device).rows() for bits in widths))

    def encode(self, edge: int, start: int, stop: int, bits: int) -> Code:
        """The code of `weights - reference` in a span of blocks."""
        code = Code.empty(stop - start, bits, self.weights.device)
        for blocks, rows, reference in self._walk(edge, start, stop):
            work = self._fused_code if self._is_fused(reference, code) else _code
            torch._foreach_copy_(code.rows(rows), work(self.weights.read(blocks), reference, bits))
        return code

    def average(self, edge: int, start: int, own: Code, peer: Code, factor: float) -> None:
        """Add `factor * (peer - own)` to the weights, and the mean of the two codes to the reference."""
        for blocks, rows, reference in self._walk(edge, start, start + own.blocks, changing=True):
            work = self._fused_meet if self._is_fused(reference, own, peer) else _meet
            half_gap = work(reference, own.rows(rows), peer.rows(rows))
            if factor:
                self.weights.add(blocks, half_gap, 2 * factor)

    def pull(self, edge: int, start: int, code: Code, factor: float) -> None:
        """Move the weights that share of the way to those of the code's sender."""
        for blocks, _, gap in self._gaps(edge, start, code):
            self.weights.add(blocks, gap, factor)

    def distance(self, edge: int, start: int, code: Code) -> Tensor:
        """To the weights of the code's sender, relative to the norm of these."""
        squares = self._squares(edge, start, code)
        return (squares[0] / squares[1]).sqrt()

    def forget(self, edge: int) -> None:
        self._references.pop(edge, None)

    def _is_fused(self, reference: Tensor, *codes: Code) -> bool:
        """A single row would be compiled anew."""
        return all(code.bits in self._fused_widths for code in codes) and len(reference) > 1

    def _squares(self, edge: int, start: int, code: Code) -> Tensor:
        """The squared norms of the gap to the code's sender, and of these weights."""
        squares = torch.zeros(2, dtype=torch.float32, device=self.weights.device)
        for _, ours, gap in self._gaps(edge, start, code):
            squares += torch.stack([gap.norm(), ours.norm()]).square()
        return squares

    def _gaps(self, edge: int, start: int, code: Code) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for blocks, rows, reference in self._walk(edge, start, start + code.blocks):
            ours = self.weights.read(blocks)
            yield blocks, ours, decode(code.rows(rows)).add_(reference).sub_(ours)

    def _walk(
        self, edge: int, start: int, stop: int, *, changing: bool = False
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """A span's buckets: the place in the vector, the place in the span, and the reference there."""
        weights, stored = self.weights, self._references[edge]
        for blocks, rows in weights.buckets(start, stop):
            number, offset = divmod(blocks.start, weights.bucket)
            if number not in stored:
                stored[number] = self._zeros(min(weights.bucket, weights.blocks - number * weights.bucket))
            reference = stored[number][offset : offset + blocks.stop - blocks.start]
            # A hosted reference visits the device. One stream orders its copies, so the host need not wait.
            visiting = reference.to(weights.device, non_blocking=True, copy=bool(self._hosted))
            yield blocks, rows, visiting
            if changing and self._hosted:
                reference.copy_(visiting, non_blocking=True)

    @torch.inference_mode(False)  # or it could never be changed outside that mode
    def _zeros(self, blocks: int) -> Tensor:
        device = self.weights.device
        on_gpu = device.type == "cuda"
        if self._hosted is None:  # after the first step, when the script's own needs are known
            needed = (4 * MAX_PEERS / self.weights.shards + _MOMENTS) * self.weights.blocks * BLOCK
            self._hosted = on_gpu and _room(device) < needed
            if self._hosted:
                log.info("the GPU lacks room for gossip's references, so they stay in host memory")
        if self._hosted:
            return torch.zeros(blocks, BLOCK, dtype=torch.float32, device="cpu", pin_memory=on_gpu)
        return torch.zeros(blocks, BLOCK, dtype=torch.float32, device=device)


def _code(values: Tensor, reference: Tensor, bits: int) -> Rows:
    return encode(values - reference, bits)


def _meet(reference: Tensor, own: Rows, peer: Rows) -> Tensor:
    """Move the reference, alike to the last bit at both ends, and return half of `peer - own`."""
    theirs = decode(peer)
    both = decode(own).add_(theirs)
    reference.add_(both, alpha=0.5)
    return theirs.sub_(both, alpha=0.5)


def _room(gpu: torch.device) -> float:
    """The bytes that were free even at the script's peak, less the headroom."""
    free, total = torch.cuda.mem_get_info(gpu)
    given_back = torch.cuda.max_memory_reserved(gpu) - torch.cuda.memory_reserved(gpu)
    return free - given_back - _HEADROOM * total
