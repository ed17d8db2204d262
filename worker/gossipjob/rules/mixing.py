"""The two mixing rules: how much an exchange mixes, and what it does to the weights."""

from typing import Protocol

from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.channel import Channel, Message, OutOfStepError, Terms


class MixingRule(Protocol):
    weight: float  # this worker's part in the sum that the rule keeps
    codes_a_step: int
    divisible: bool  # whether an exchange may mix a part of the vector

    def share(self, *, in_flight: int, lateness: float, offer: Terms | None, stepping: bool) -> float | None:
        """The share for a new message, which answers `offer` if there is one. None sends no code."""

    def depart(self, arithmetic: Arithmetic, channel: Channel, own: Message) -> None:
        """Act on a message that is leaving."""

    def settle(self, arithmetic: Arithmetic, channel: Channel, own: Message, peer: Message) -> None:
        """Act on a finished exchange. Both ends must leave their references identical."""


class PairAveraging:
    """Each end moves towards the other by what the other moves back, so the pair's sum is kept."""

    SHARE = 1.1  # of the gap. More than all, as a coarse code understates it, and it grows meanwhile.

    weight = 1.0
    codes_a_step = 1
    divisible = True

    def share(self, *, in_flight: int, lateness: float, offer: Terms | None, stepping: bool) -> float:
        # Exchanges in flight all correct the same gap, and a late one corrects a gap that has moved.
        return self.SHARE / (1 + in_flight / 2) / max(1.0, lateness / 4)

    def depart(self, arithmetic: Arithmetic, channel: Channel, own: Message) -> None:
        pass

    def settle(self, arithmetic: Arithmetic, channel: Channel, own: Message, peer: Message) -> None:
        if not (own.code and peer.code):
            raise OutOfStepError
        share = min(own.terms.share, peer.terms.share)
        arithmetic.average(channel.key, own.terms.start, own.code, peer.code, share / 2)


class PushSum:
    """Stochastic gradient push. A worker hands a share of its numerator and weight to `fanout` peers a step.

    The numerator is never stored: it is `weight` times the parameters, which thus stay de-biased.
    What the sender gives up is the coded value that the receiver gains, so the job's numerators and its
    weights both keep their sums.
    """

    divisible = False  # one weight stands for the whole vector

    def __init__(self, fanout: int) -> None:
        self.weight = 1.0
        self.codes_a_step = fanout

    def share(self, *, in_flight: int, lateness: float, offer: Terms | None, stepping: bool) -> float | None:
        # Less than the even split of exact SGP, as what a code misses stays behind in what weight is left.
        share = self.weight / (self.codes_a_step + 2)
        if offer is None:
            return share
        # A worker that no longer pushes by itself would soak up the whole job's weight.
        return None if stepping else min(offer.share, share)

    def depart(self, arithmetic: Arithmetic, channel: Channel, own: Message) -> None:
        self._absorb(arithmetic, channel, own, -own.terms.share)

    def settle(self, arithmetic: Arithmetic, channel: Channel, own: Message, peer: Message) -> None:
        self._absorb(arithmetic, channel, peer, peer.terms.share)
        codes = [message.code for message in (own, peer) if message.code]
        arithmetic.average(channel.key, own.terms.start, codes[0], codes[-1], 0.0)

    def _absorb(self, arithmetic: Arithmetic, channel: Channel, message: Message, share: float) -> None:
        if share:
            assert message.code
            self.weight += share
            arithmetic.pull(channel.key, message.terms.start, message.code, share / self.weight)
