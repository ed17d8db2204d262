"""Decides, once a step, which exchanges end, which are answered and which begin. It never waits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gossipjob.rules.channel import Channel, Message
from gossipjob.rules.mixing import MixingRule, estimates
from gossipjob.rules.weights import Weights

_MEASURE_EVERY = 32  # steps between measurements of the consensus distance


class Mixer:
    def __init__(self, weights: Weights, rule: MixingRule, most_bits: int) -> None:
        self.rule = rule
        self.distance: Tensor | None = None  # to a peer's weights, relative to the norm of these
        self._weights = weights
        self._most_bits = most_bits
        self._step = 0
        self._measured_at = -_MEASURE_EVERY
        self._credit = 0  # answers count too, so a worker sends `codes_a_step` codes a step on average

    def step(
        self, channels: Sequence[Channel], *, now: float, pace: float, stepping: bool = True
    ) -> list[tuple[Channel, Message]]:
        """Mix what has arrived, and return the messages to send. A worker not `stepping` only answers."""
        self._weights.refresh()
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
                self._weights,
                share,
                most_bits=self._most_bits,
                pace=pace / allowance,
                divisible=self.rule.divisible,
            )
            self.rule.depart(self._weights, channel, message)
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
        own, peer = channel.advance(self._weights)
        channel.lateness = self._step - channel.sent_at_step
        if peer.terms.share and self._step >= self._measured_at + _MEASURE_EVERY:
            self._measure(channel, peer)
        self.rule.settle(self._weights, channel, own, peer)

    def _measure(self, channel: Channel, peer: Message) -> None:
        gaps, norms = [], []
        for blocks, theirs in estimates(self._weights, channel, peer):
            ours = self._weights.read(blocks)
            gaps.append(theirs.sub_(ours).norm())
            norms.append(ours.norm())
        self.distance = torch.stack(gaps).norm() / torch.stack(norms).norm()
        self._measured_at = self._step
