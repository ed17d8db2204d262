"""Codes values in a few bits each: evenly spaced levels around zero, with one scale a block.

Each block's largest value, its peak, also goes whole. Coarse levels clip it at both ends of an edge
alike, so without that the very weights on which two workers differ most would hardly mix.

`encode` and `decode` run as they stand on a CPU, and `torch.compile` fuses the same lines for a GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

BLOCK = 256

# A peak is an fp32 whose lowest bits give way to its place in the block.
_PLACE = BLOCK - 1
_SIZE = 0x7FFFFFFF & ~_PLACE  # without the sign too
# The gap between levels that suits normal values best, as a multiple of their mean magnitude.
_GAP = {1: 2.0, 2: 1.25, 4: 0.42}


def code_bytes(blocks: int, bits: int) -> int:
    return blocks * (8 + BLOCK * bits // 8)


class Rows(NamedTuple):
    """Coded blocks, one a row."""

    scales: Tensor
    peaks: Tensor
    levels: Tensor  # packed in bytes, so their width tells the bits


@dataclass(frozen=True)
class Code:
    """Coded blocks in one run of bytes, as they travel: every scale, every peak, every packed level."""

    data: Tensor
    bits: int

    @classmethod
    def empty(cls, blocks: int, bits: int, device: torch.device, *, pinned: bool = False) -> Self:
        size = code_bytes(blocks, bits)
        return cls(torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned), bits)

    @property
    def blocks(self) -> int:
        return self.data.numel() // code_bytes(1, self.bits)

    def rows(self, span: slice = slice(None)) -> Rows:
        """A view of some of the blocks."""
        blocks = self.blocks
        parts = self.data.tensor_split([4 * blocks, 8 * blocks])
        scales, peaks, levels = (part.view(blocks, -1)[span] for part in parts)
        return Rows(scales.view(torch.float32), peaks.view(torch.int32), levels)

    def is_finite(self) -> bool:
        """Whether every value is, of a code on the host."""
        scale, peak = np.abs(self.data.numpy()[: 8 * self.blocks].view(np.float32)).reshape(2, -1).max(1)
        return bool(float(scale) * 2**self.bits + float(peak) <= torch.finfo(torch.float32).max)


def encode(values: Tensor, bits: int) -> Rows:
    """Code `values`, a block a row, which this overwrites.

    What the code misses of a block is always smaller than the block, so sending the remainder again and
    again delivers all of it.
    """
    half, sizes = 2 ** (bits - 1), values.view(torch.int32) & _SIZE
    total = sizes.view(torch.float32).sum(1, keepdim=True)
    # With its place in each size's lowest bits, `amax` finds both, several times faster than `argmax`.
    keys = sizes.bitwise_or_(_steps(BLOCK, 1, values)).amax(1, keepdim=True)
    peaks = values.gather(1, (keys & _PLACE).long()).view(torch.int32) & ~_PLACE | keys
    largest = (keys & _SIZE).view(torch.float32)
    scales = (total - largest) * (_GAP[bits] / (BLOCK - 1)) if bits in _GAP else largest / half
    # Eight bits shorter, so that a level times its scale is exact.
    scales = (scales.view(torch.int32) & -256).view(torch.float32)

    values.mul_(1 / scales.clamp_min(torch.finfo(torch.float32).tiny)).add_(half).clamp_(0, 2 * half - 1)
    # By way of int16, because torch's direct cast from float to bytes is not vectorised.
    merged, *lanes = values.short().view(-1, 8 // bits, BLOCK * bits // 8).unbind(1)
    for number, lane in enumerate(lanes, start=1):
        merged = merged.add(lane, alpha=1 << number * bits)
    return Rows(scales, peaks, merged.byte())


def decode(rows: Rows) -> Tensor:
    """The values, a block a row. Nothing is rounded, so every device and compiler gets the same bits."""
    scales, peaks, packed = rows
    bits = int(packed.size(1)) * 8 // BLOCK
    # Lane by lane, so that torch's loops are long.
    levels = (packed >> _steps(8, bits, packed).byte().view(-1, 1, 1)).bitwise_and_(2**bits - 1)
    values = levels.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format).view(-1, BLOCK)
    values.sub_((2**bits - 1) / 2).mul_(scales)
    places, largest = peaks & _PLACE, (peaks & ~_PLACE).view(torch.float32)
    if torch.compiler.is_compiling():  # a scatter costs little by itself, but cannot be fused
        return torch.where(_steps(BLOCK, 1, packed) == places, largest, values)
    return values.scatter_(1, places.long(), largest)


def _steps(stop: int, step: int, beside: Tensor) -> Tensor:
    return torch.arange(0, stop, step, dtype=torch.int32, device=beside.device)
