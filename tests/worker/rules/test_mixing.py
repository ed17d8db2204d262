import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gossipjob.contract import BIT_WIDTHS
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.channel import Channel, Message, OutOfStepError
from gossipjob.rules.codec import BLOCK, code_bytes
from gossipjob.rules.mixer import Mixer
from gossipjob.rules.mixing import PairAveraging, PushSum
from gossipjob.rules.topology import neighbours
from gossipjob.rules.weights import Weights

RULES = {"pair": PairAveraging, "push to one": lambda: PushSum(1), "push to three": lambda: PushSum(3)}


class Network:
    """Workers that step in a random order, on edges that hold each message for a random time."""

    def __init__(self, size, rule, bits, delay, seed, values=300, bytes_per_step=1e9):
        torch.manual_seed(seed)
        self.random, self.delay, self.now = random.Random(seed), delay, 0.0
        self.x = [torch.randn(values) for _ in range(size)]
        self.arithmetics = [Arithmetic(Weights([x])) for x in self.x]
        self.mixers = [
            Mixer(each, RULES[rule](), width) for each, width in zip(self.arithmetics, bits, strict=False)
        ]
        ids = [str(i) for i in range(size)]
        ends = {
            (int(a), int(b)): Channel(bytes_per_second=bytes_per_step)
            for a in ids
            for b in sorted(neighbours(a, ids))
        }
        self.channels = [[end for (a, _), end in ends.items() if a == i] for i in range(size)]
        self.far_end = {end: ends[b, a] for (a, b), end in ends.items()}
        self.in_transit, self.sent = [], []

    def run(self, steps, stepping=lambda i: True):
        for _ in range(steps * len(self.x)):
            self.now += 1 / len(self.x)
            for arrival, message in self.in_transit:
                message.arrived = arrival <= self.now
            self.in_transit = [each for each in self.in_transit if not each[1].arrived]
            i = self.random.randrange(len(self.x))
            outbox = self.mixers[i].step(self.channels[i], now=self.now, pace=1, stepping=stepping(i))
            for channel, message in outbox:
                self.sent.append(message)
                self.far_end[channel].inbox.append(copy := Message(message.terms, message.code, self.now))
                self.in_transit.append((self.now + self.random.uniform(0, self.delay), copy))

    def drain(self):
        while any(channel.own or channel.inbox for channel in self.far_end):
            self.run(1, stepping=lambda i: False)

    def numerator(self):
        return sum(x.double() * mixer.rule.weight for x, mixer in zip(self.x, self.mixers, strict=True))

    def references(self):
        return {key: each for arithmetic in self.arithmetics for key, each in arithmetic._references.items()}

    def spread(self):
        return torch.stack(self.x).std(0).mean().item()


networks = st.builds(
    Network,
    size=st.integers(2, 7),
    rule=st.sampled_from(list(RULES)),
    bits=st.lists(st.sampled_from(BIT_WIDTHS), min_size=7, max_size=7),
    delay=st.sampled_from([0, 1, 4]),
    seed=st.integers(0, 999),
)


@given(networks, st.integers(1, 40))
def test_sums_and_weight_are_kept_under_any_order_delay_and_width(network, steps):
    before = network.numerator()
    network.run(steps)
    network.drain()
    torch.testing.assert_close(network.numerator(), before, atol=1e-4, rtol=0)
    assert sum(mixer.rule.weight for mixer in network.mixers) == pytest.approx(len(network.x), abs=1e-12)
    references = network.references()
    for channel, far in network.far_end.items():
        assert channel.number == far.number
        assert not channel.number or torch.equal(references[channel.key][0], references[far.key][0])


@given(networks)
@settings(max_examples=20)
def test_workers_reach_consensus_on_their_mean(network):
    mean = torch.stack(network.x).mean(0)
    for _ in range(100):
        network.run(25)
        if (gap := (torch.stack(network.x) - mean).abs().max()) < 1e-3:
            break
    assert gap < 1e-3


@pytest.mark.parametrize("rule", RULES)
def test_one_huge_gap_among_small_ones_closes_too(rule):
    network = Network(4, rule, [2] * 4, delay=1, seed=0)
    network.run(100)
    network.x[0][5] += 100
    network.run(100)
    assert max(x[5] for x in network.x) - min(x[5] for x in network.x) < 0.1


@pytest.mark.parametrize("rule", ["pair", "push to one"])
def test_a_worker_sends_at_most_about_one_code_a_step(rule):
    network = Network(4, rule, [2] * 4, delay=0, seed=0)
    network.run(200)
    assert 0.7 < sum(message.code is not None for message in network.sent) / (4 * 200) < 1.05


def test_push_sum_rotates_over_its_peers_and_is_directed():
    network = Network(4, "push to one", [2] * 4, delay=0, seed=0)
    network.run(100)
    assert min(channel.number for channel in network.far_end) > 30
    assert sum(message.code is None for message in network.sent) > 200
    assert len({mixer.rule.weight for mixer in network.mixers}) == 4


def test_a_push_sum_worker_that_only_answers_does_not_soak_up_the_weight():
    network = Network(4, "push to one", [2] * 4, delay=0, seed=0)
    held = []  # by the others, which swings from step to step with what is in flight
    for _ in range(300):
        network.run(1, stepping=lambda i: i != 0)
        held.append(sum(mixer.rule.weight for mixer in network.mixers[1:]))
    assert sum(held[200:]) / 100 > 1


@pytest.mark.parametrize(
    ("room", "bits", "parts"), [(9, 2, 1), (2.1, 2, 1), (1.8, 1, 1), (0.8, 1, 2), (0.3, 1, 4)]
)
def test_bits_follow_the_link_and_below_one_a_part_is_sent(room, bits, parts):
    blocks = 3000
    network = Network(2, "pair", [2, 2], 0, 0, blocks * BLOCK, bytes_per_step=room * code_bytes(blocks, 1))
    before, spread = network.numerator(), network.spread()
    network.run(110)
    network.drain()
    last = network.sent[-1].terms
    assert (last.bits, last.stop - last.start) == (bits, blocks // parts)
    assert network.spread() < spread / 10
    torch.testing.assert_close(network.numerator(), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("delay", "bits"), [(0.5, 8), (2, 8), (6, 8), (2, 1)])
def test_late_corrections_do_not_overshoot_in_a_larger_job(delay, bits):
    network = Network(12, "pair", [bits] * 12, delay, seed=0)
    spread = network.spread()
    network.run(round(40 + 25 * delay))
    assert network.spread() < spread / 10


def test_a_closed_edge_gives_up_its_reference_before_another_gets_one():
    network = Network(4, "pair", [2] * 4, delay=0, seed=0)
    network.run(5)
    old, *others = network.channels[0]
    old.closed = True
    network.mixers[0].step([*others, new := Channel()], now=9, pace=1)
    assert network.arithmetics[0]._references.keys() == {channel.key for channel in [*others, new]}


def test_ends_that_are_out_of_step_never_mix():
    network = Network(2, "pair", [2, 2], delay=0, seed=0)
    network.run(5)
    network.drain()
    [(channel, message)] = network.mixers[0].step(network.channels[0], now=9, pace=1)
    channel.inbox.append(Message(replace(message.terms, number=99), message.code, arrived=True))
    before = network.x[0].clone()
    with pytest.raises(OutOfStepError):
        network.mixers[0].step(network.channels[0], now=10, pace=1)
    assert torch.equal(network.x[0], before)
