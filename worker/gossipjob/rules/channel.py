"""What the two ends of an edge keep in step, and the messages that do it.

An exchange is one message from each end, with the same number. Either end may open it, and if both do,
their messages simply cross. Each carries `code(weights - reference)` for the same span of blocks.
Both ends then move their shared reference alike, so what a code missed goes out with the next.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gossipjob.contract import BIT_WIDTHS
from gossipjob.rules.codec import BLOCK, Code, code_bytes
from gossipjob.rules.weights import Weights

# A reference starts at zero, so one sweep of fine codes, which mixes nothing, brings it near the weights.
_PRIMING_BITS = 8
# Below this many blocks a message's time is the link's delay, and a shorter one would gain nothing.
_LEAST_BLOCKS = 64


@dataclass(frozen=True, kw_only=True)
class Terms:
    """A message's header."""

    number: int
    start: int
    stop: int
    bits: int  # 0 when there is no code
    share: float  # how much the sender wants to mix, in its rule's sense
    reach: int  # how many blocks the sender's link can carry in the next exchange
    pace: float  # the sender's seconds a step


@dataclass
class Message:
    terms: Terms
    code: Code | None
    announced_at: float = 0.0
    arrived: bool = False  # a header comes ahead of its code, so that the answer need not wait for both


@dataclass(eq=False)
class Channel:
    inbox: deque[Message] = field(default_factory=deque)
    bytes_per_second: float | None = None  # None until the link has been timed
    own: Message | None = None  # this end's half of the exchange in flight
    sent_at_step: int = -1
    lateness: int = 0  # steps between the last exchange's reading of the weights and its correction
    number: int = 0
    primed: bool = False
    _start: int = 0
    _reach: int = _LEAST_BLOCKS
    _reference: Tensor | None = None

    def reference(self, weights: Weights) -> Tensor:
        if self._reference is None:
            self._reference = torch.zeros(weights.blocks, BLOCK, device=weights.device, dtype=torch.float32)
        return self._reference

    def compose(
        self, weights: Weights, share: float | None, *, most_bits: int, pace: float, divisible: bool
    ) -> Message:
        """This end's half of the next exchange. With no `share` it is a bare acknowledgement.

        Lateness hurts more than coarseness, so more than one bit is sent only if that takes under half a
        step, and the vector goes in parts if one bit takes well over a step.
        """
        start, stop = self._start, min(self._start + self._reach, weights.blocks)
        room = (self.bytes_per_second or 0) * pace  # what the link carries in a step
        fitting = [
            bits for bits in BIT_WIDTHS if code_bytes(weights.blocks - _LEAST_BLOCKS, bits) <= room / 2
        ]
        bits = min(max(fitting, default=1), most_bits) if self.primed else _PRIMING_BITS

        if not (self.primed or stop == weights.blocks):
            reach = max(_LEAST_BLOCKS, int(room / code_bytes(1, _PRIMING_BITS)))
        else:  # in equal parts, so that no step is spent on a sliver
            parts = (
                code_bytes(weights.blocks, 1) / max(room, code_bytes(_LEAST_BLOCKS, 1)) if divisible else 1
            )
            reach = math.ceil(weights.blocks / max(1, round(parts)))

        code = None
        if share is not None:
            code = Code.empty(stop - start, bits, weights.device)
            for blocks, rows in weights.buckets(start, stop):
                code.encode(rows, weights.read(blocks).sub_(self.reference(weights)[blocks]))
        terms = Terms(
            number=self.number,
            start=start,
            stop=stop,
            bits=bits if code else 0,
            share=share if share and self.primed else 0.0,
            reach=reach,
            pace=pace,
        )
        self.own = Message(terms, code)
        return self.own

    def advance(self, weights: Weights) -> tuple[Message, Message]:
        """End the exchange in flight, and return its two halves: this end's, then the peer's."""
        assert self.own is not None
        own, peer, self.own = self.own, self.inbox.popleft(), None
        ours, theirs = own.terms, peer.terms
        if (ours.number, ours.start, ours.stop) != (theirs.number, theirs.start, theirs.stop):
            raise OutOfStepError
        if not peer.code and (theirs.share or not own.code):
            raise OutOfStepError
        if peer.code:  # on the training thread, so that the copy is on the stream that decodes it
            peer.code = Code(peer.code.data.to(weights.device, non_blocking=True), peer.code.bits)
        self.number += 1
        self.primed |= ours.stop == weights.blocks
        self._start = ours.stop % weights.blocks
        self._reach = min(ours.reach, theirs.reach)
        return own, peer


class OutOfStepError(Exception):
    """The ends of this channel disagree. To go on would bias the pair silently, so it must be closed."""
