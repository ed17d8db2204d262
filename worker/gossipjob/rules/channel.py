"""What the two ends of an edge keep in step, and the messages that do it.

An exchange is one message from each end, with the same number. Either end may open it, and if both do,
their messages simply cross. Each carries `code(weights - reference)` for the same span of blocks.
Both ends then move their shared reference alike, so what a code missed goes out with the next.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count

import torch

from gossipjob.contract import BIT_WIDTHS
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.codec import Code, code_bytes

# A reference starts at zero, so one sweep of fine codes first brings it near the weights.
_PRIMING_BITS = 8
# Below this many blocks a message's time is the link's delay, and a shorter one would gain nothing.
_LEAST_BLOCKS = 64
# How much of the time codes may keep a link busy. On a full one they queue, and arrive late.
_BUSY_SHARE = 0.9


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
    sweeps: int = 0  # how often exchanges have reached the vector's end
    closed: bool = False
    key: int = field(default_factory=count().__next__)  # names its reference
    _start: int = 0
    _reach: int = _LEAST_BLOCKS

    @property
    def primed(self) -> bool:
        return self.sweeps > 0

    def compose(
        self, arithmetic: Arithmetic, share: float | None, *, most_bits: int, pace: float, divisible: bool
    ) -> Message:
        """This end's half of the next exchange. With no `share` it is a bare acknowledgement.

        Lateness hurts more than coarseness, so a code is as fine as the link carries in a step with some to
        spare, and the vector goes in parts if one bit takes longer.
        """
        blocks = arithmetic.weights.blocks
        start, stop = self._start, min(self._start + self._reach, blocks)
        room = (self.bytes_per_second or 0) * pace * _BUSY_SHARE
        fitting = [bits for bits in BIT_WIDTHS if code_bytes(blocks - _LEAST_BLOCKS, bits) <= room]
        bits = min(max(fitting, default=1), most_bits) if self.primed else _PRIMING_BITS

        if self.primed or stop == blocks:  # in equal parts, so that no step is spent on a sliver
            parts = code_bytes(blocks, 1) / max(room, code_bytes(_LEAST_BLOCKS, 1)) if divisible else 1
            reach = math.ceil(blocks / math.ceil(parts))
        else:  # no longer than an ordinary code, which bounds the memory in flight
            room = min(room, code_bytes(blocks, most_bits))
            reach = max(_LEAST_BLOCKS, int(room / code_bytes(1, _PRIMING_BITS)))

        code = None if share is None else arithmetic.encode(self.key, start, stop, bits)
        terms = Terms(
            number=self.number,
            start=start,
            stop=stop,
            bits=bits if code else 0,
            share=share if share and (self.primed or divisible) else 0.0,
            reach=reach,
            pace=pace,
        )
        self.own = Message(terms, code)
        return self.own

    def advance(self, blocks: int) -> tuple[Message, Message]:
        """End the exchange in flight, and return its two halves: this end's, then the peer's."""
        assert self.own is not None
        own, peer, self.own = self.own, self.inbox.popleft(), None
        ours, theirs = own.terms, peer.terms
        if (ours.number, ours.start, ours.stop) != (theirs.number, theirs.start, theirs.stop):
            raise OutOfStepError
        if not peer.code and (theirs.share or not own.code):
            raise OutOfStepError
        if peer.code and peer.code.data.is_cuda:  # it came on a side stream, which would reuse its memory
            peer.code.data.record_stream(torch.cuda.current_stream(peer.code.data.device))
        self.number += 1
        self.sweeps += ours.stop == blocks
        self._start = ours.stop % blocks
        self._reach = min(ours.reach, theirs.reach)
        return own, peer


class OutOfStepError(Exception):
    """The ends of this channel disagree. To go on would bias the pair silently, so it must be closed."""
