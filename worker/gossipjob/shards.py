"""Shares the tensor work of mixing among the processes of a worker.

The vector's buckets are dealt out in turn, so that any span has work for all. A process codes and corrects
its own buckets, and keeps only their part of each reference. The first process decides what is done, and
orders the others to make the same call. Corrected buckets are then copied to all, which keeps them
bit-identical whatever the arithmetic does.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gossipjob.io.siblings import Siblings
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.codec import Code
from gossipjob.rules.weights import Weights


class Shards(Arithmetic):
    def __init__(self, tensors: Sequence[Tensor], siblings: Siblings) -> None:
        super().__init__(Weights(tensors, shards=siblings.count))
        self._siblings = siblings
        self._corrected: set[tuple[int, int, int]] = set()  # spans within a bucket, with their owners

    def obey(self, method: str, arguments: list[Any]) -> None:
        """On the other processes: make the call that the first is making."""
        self.weights.refresh()
        device = self.weights.device
        getattr(self, method)(
            *(Code.empty(**each, device=device) if isinstance(each, dict) else each for each in arguments)
        )

    def encode(self, edge: int, start: int, stop: int, bits: int) -> Code:
        self._together("encode", edge, start, stop, bits)
        code = super().encode(edge, start, stop, bits)
        for blocks, rows in self.weights.buckets(start, stop):
            if not self._owns(blocks):
                torch._foreach_zero_(code.rows(rows))
        self._siblings.add_up(code.data)  # each byte is one process's, plus zeros
        return code

    def average(self, edge: int, start: int, own: Code, peer: Code, factor: float) -> None:
        self._together("average", edge, start, own, peer, factor)
        super().average(edge, start, own, peer, factor)
        if factor:
            self._note_corrected(start, start + own.blocks)

    def pull(self, edge: int, start: int, code: Code, factor: float) -> None:
        self._together("pull", edge, start, code, factor)
        super().pull(edge, start, code, factor)
        self._note_corrected(start, start + code.blocks)

    def forget(self, edge: int) -> None:
        self._together("forget", edge)
        super().forget(edge)

    def reunite(self) -> None:
        """Give every process the corrected buckets. Until then, each may read only its own."""
        if self._corrected:
            self._together("reunite")
            for start, stop, owner in sorted(self._corrected):
                self._siblings.follow(owner, self.weights.views(start, stop))
            self._corrected.clear()

    def _squares(self, edge: int, start: int, code: Code) -> Tensor:
        self._together("_squares", edge, start, code)
        self._siblings.add_up(squares := super()._squares(edge, start, code))
        return squares

    def _walk(
        self, edge: int, start: int, stop: int, *, changing: bool = False
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        for blocks, rows in self.weights.buckets(start, stop):
            if self._owns(blocks):
                for _, _, reference in super()._walk(edge, blocks.start, blocks.stop, changing=changing):
                    yield blocks, rows, reference

    def _together(self, method: str, *arguments: Code | float) -> None:
        """On the first process, order the same call of the others. On all, pass its codes round."""
        if not self._siblings.number:
            plain = [
                {"blocks": each.blocks, "bits": each.bits} if isinstance(each, Code) else each
                for each in arguments
            ]
            self._siblings.order("mix", method=method, arguments=plain)
        for each in arguments:
            if isinstance(each, Code):
                self._siblings.spread(each.data, 0)

    def _owner(self, blocks: slice) -> int:
        return int(blocks.start // self.weights.bucket % self.weights.shards)

    def _owns(self, blocks: slice) -> bool:
        return self._owner(blocks) == self._siblings.number

    def _note_corrected(self, start: int, stop: int) -> None:
        spans = (blocks for blocks, _ in self.weights.buckets(start, stop))
        self._corrected |= {(each.start, each.stop, self._owner(each)) for each in spans}
