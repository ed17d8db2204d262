"""The two mixing rules: how much an exchange mixes, and what it does to the weights."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from gossipjob.rules.channel import Channel, Message, OutOfStepError, Terms
from gossipjob.rules.weights import Weights


class MixingRule(Protocol):
    weight: float  # this worker's part in the sum that the rule keeps
    codes_a_step: int
    divisible: bool  # whether an exchange may mix a part of the vector

    def share(self, *, in_flight: int, lateness: float, offer: Terms | None, stepping: bool) -> float | None:
        """The share for a new message, which answers `offer` if there is one. None sends no code."""

    def depart(self, weights: Weights, channel: Channel, own: Message) -> None:
        """Act on a message that is leaving."""

    def settle(self, weights: Weights, channel: Channel, own: Message, peer: Message) -> None:
        """Act on a finished exchange. Both ends must leave their references identical."""


class PairAveraging:
    """Each end moves towards the other by what the other moves back, so the pair's sum is kept."""

    DAMPING = 0.8  # a correction is a step old when it lands, and a whole one would overshoot

    weight = 1.0
    codes_a_step = 1
    divisible = True

    def share(self, *, in_flight: int, lateness: float, offer: Terms | None, stepping: bool) -> float:
        # Exchanges in flight all correct the same gap, and a late one corrects a gap that has moved.
        return self.DAMPING / (1 + in_flight) / max(1.0, lateness / 2)

    def depart(self, weights: Weights, channel: Channel, own: Message) -> None:
        pass

    def settle(self, weights: Weights, channel: Channel, own: Message, peer: Message) -> None:
        if not (own.code and peer.code):
            raise OutOfStepError
        damping = min(own.terms.share, peer.terms.share)
        for blocks, rows in weights.buckets(own.terms.start, own.terms.stop):
            ours, theirs = own.code.decode(rows), peer.code.decode(rows)
            if damping:
                weights.add(blocks, theirs - ours, damping / 2)
            channel.reference(weights)[blocks].add_(ours.add_(theirs), alpha=0.5)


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

    def depart(self, weights: Weights, channel: Channel, own: Message) -> None:
        self._absorb(weights, channel, own, -own.terms.share)

    def settle(self, weights: Weights, channel: Channel, own: Message, peer: Message) -> None:
        self._absorb(weights, channel, peer, peer.terms.share)
        codes = [message.code for message in (own, peer) if message.code]
        for blocks, rows in weights.buckets(own.terms.start, own.terms.stop):
            first, *others = (code.decode(rows) for code in codes)
            channel.reference(weights)[blocks].add_(sum(others, first), alpha=1 / len(codes))

    def _absorb(self, weights: Weights, channel: Channel, message: Message, share: float) -> None:
        if share:
            self.weight += share
            for blocks, value in estimates(weights, channel, message):
                weights.add(blocks, value.sub_(weights.read(blocks)), share / self.weight)


def estimates(weights: Weights, channel: Channel, message: Message) -> Iterator[tuple[slice, Tensor]]:
    """The sender's weights as a message tells them, a bucket at a time."""
    assert message.code
    for blocks, rows in weights.buckets(message.terms.start, message.terms.stop):
        yield blocks, message.code.decode(rows).add_(channel.reference(weights)[blocks])
