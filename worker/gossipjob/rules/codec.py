"""Codes values in a few bits each: evenly spaced levels around zero, with one scale a block."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

BLOCK = 256

# The gap between levels that suits normal values best, as a multiple of their mean magnitude.
_GAP = {1: 2.0, 2: 1.25, 4: 0.42}


def code_bytes(blocks: int, bits: int) -> int:
    return blocks * (4 + BLOCK * bits // 8)


@dataclass(frozen=True)
class Code:
    """Coded blocks in one run of bytes, as they travel: every scale, then every packed level."""

    data: Tensor
    bits: int

    @classmethod
    def empty(cls, blocks: int, bits: int, device: torch.device, *, pinned: bool = False) -> Self:
        size = code_bytes(blocks, bits)
        return cls(torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned), bits)

    @property
    def blocks(self) -> int:
        return len(self.data) // code_bytes(1, self.bits)

    @property
    def scales(self) -> Tensor:
        return self.data[: 4 * self.blocks].view(torch.float32).view(-1, 1)

    @property
    def packed(self) -> Tensor:
        return self.data[4 * self.blocks :].view(self.blocks, -1)

    def is_finite(self) -> bool:
        """Whether every value is. One that is not makes its block's scale so. Syncs a GPU."""
        return bool((self.scales * 2**self.bits).isfinite().all())

    def encode(self, rows: slice, values: Tensor) -> None:
        """Code `values`, a block a row, which this overwrites.

        What the code misses of a block is always smaller than the block, so sending the remainder
        again and again delivers all of it.
        """
        half = 2 ** (self.bits - 1)
        if self.bits in _GAP:
            scales = values.abs().mean(1, keepdim=True).mul_(_GAP[self.bits])
        else:
            scales = values.abs().amax(1, keepdim=True).div_(half)
        self.scales[rows] = scales
        values.div_(scales.clamp_min_(torch.finfo(torch.float32).tiny)).add_(half).clamp_(0, 2 * half - 1)
        # By way of int32, because torch's direct cast from float to bytes is not vectorised.
        lanes = values.int().view(len(values), 8 // self.bits, -1).unbind(1)
        packed = lanes[0]
        for lane in range(1, len(lanes)):
            packed = packed.add(lanes[lane], alpha=1 << lane * self.bits)
        self.packed[rows] = packed

    def decode(self, rows: slice) -> Tensor:
        """The values, a block a row. Each is rounded once, so every device gets the same bits."""
        packed = self.packed[rows].int().unsqueeze(1)
        levels = (packed >> _shifts(self.bits, packed.device)).bitwise_and_(2**self.bits - 1)
        return levels.view(-1, BLOCK).float().sub_((2**self.bits - 1) / 2).mul_(self.scales[rows])


@cache
def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.int32, device=device).view(-1, 1)
