"""Decides, once a step, which exchanges end, which are answered and which begin. It never waits."""

from collections.abc import Sequence

from torch import Tensor

from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.channel import Channel, Message
from gossipjob.rules.mixing import MixingRule

_MEASURE_EVERY = 32  # steps between measurements of the consensus distance


class Mixer:
    def __init__(self, arithmetic: Arithmetic, rule: MixingRule, most_bits: int) -> None:
        self.rule = rule
        self.distance: Tensor | None = None  # to a peer's weights, relative to the norm of these
        self._arithmetic = arithmetic
        self._channels: set[Channel] = set()  # those that may have a reference
        self._most_bits = most_bits
        self._step = 0
        self._measured_at = -_MEASURE_EVERY
        self._credit = 0  # answers count too, so a worker sends `codes_a_step` codes a step on average

    def step(
        self, channels: Sequence[Channel], *, now: float, pace: float, stepping: bool = True
    ) -> list[tuple[Channel, Message]]:
        """Mix what has arrived, and return the messages to send. A worker not `stepping` only answers."""
        self._arithmetic.weights.refresh()
        for channel in [channel for channel in self._channels if channel.closed]:
            self._arithmetic.forget(channel.key)  # before another takes its place, to bound memory
            self._channels.remove(channel)
        channels = [channel for channel in channels if not channel.closed]
        self._channels.update(channels)
        self._step += 1
        allowance = self.rule.codes_a_step
        self._credit = min(max(self._credit, -2 * allowance), allowance) + allowance
        outbox = []

        def send(channel: Channel, offer: Message | None) -> None:
            # An offer that waited is as late for its sender as the steps that the sender took meanwhile.
            waited = (now - offer.announced_at) / offer.terms.pace if offer else 0.0
            share = self.rule.share(
                in_flight=sum(other.own is not None for other in channels),
                lateness=max(waited, channel.lateness),
                offer=offer.terms if offer else None,
                stepping=stepping,
            )
            message = channel.compose(
                self._arithmetic,
                share,
                most_bits=self._most_bits,
                pace=pace / allowance,
                divisible=self.rule.divisible,
            )
            self.rule.depart(self._arithmetic, channel, message)
            self._credit -= message.terms.share > 0
            channel.sent_at_step = self._step
            outbox.append((channel, message))

        for channel in channels:
            self._settle(channel)
        for channel in channels:
            if channel.inbox and not channel.own:
                send(channel, channel.inbox[0])
                self._settle(channel)
        for channel in sorted(channels, key=lambda channel: channel.sent_at_step):
            idle = not channel.own and not channel.inbox
            if stepping and idle and (self._credit > 0 or not channel.primed):
                send(channel, None)
        return outbox

    def _settle(self, channel: Channel) -> None:
        if not (channel.own and channel.inbox and channel.inbox[0].arrived):
            return
        own, peer = channel.advance(self._arithmetic.weights.blocks)
        channel.lateness = self._step - channel.sent_at_step
        if peer.code and peer.terms.share and self._step >= self._measured_at + _MEASURE_EVERY:
            self.distance = self._arithmetic.distance(channel.key, peer.terms.start, peer.code)
            self._measured_at = self._step
        self.rule.settle(self._arithmetic, channel, own, peer)
        peer.code = None  # the edge's threads hold the message until the next
