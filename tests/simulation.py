"""A whole job in one process: the shipped rules, on a simulated network that runs in rounds.

News travels one edge a round. A killed worker refuses calls at once; a frozen or cut-off one times out.
"""

import random
from collections import Counter

import torch

from gossipjob.contract import Phase
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.channel import Channel, Message
from gossipjob.rules.ledger import Ledger, Standing
from gossipjob.rules.membership import Member, Membership
from gossipjob.rules.mixer import Mixer
from gossipjob.rules.mixing import PairAveraging
from gossipjob.rules.plan import Done, Plan
from gossipjob.rules.topology import neighbours
from gossipjob.rules.weights import Weights

TIMEOUT = 8  # rounds
SLACK = 32  # steps of the job


class Decay:
    """The simplest learner: weights that each step pulls towards zero."""

    def __init__(self, values):
        self.weights = [torch.randn(values)]

    def step(self, ledger, workers):
        self.weights[0].mul_(0.99)


class Node:
    def __init__(self, id, index, learner):
        self.id, self.counter = id, id
        self.membership = Membership(Member(id=id, index=index, address=id))
        self.ledger = None
        self.told = self.membership.records, None  # what peers hear this round
        self.heard = {}
        self.wanted = None, set()
        self.silent = Counter()
        self.period, self.side, self.frozen_until = 1, 0, 0
        self.held, self.delay = None, 0
        self.learner = learner
        self.mixer = learner and Mixer(Arithmetic(Weights(learner.weights)), PairAveraging(), 2)
        self.channels = {}
        self.sent_bytes = 0

    def neighbours(self):
        if self.wanted[0] is not self.membership.live:
            live = self.membership.live
            self.wanted = live, neighbours(self.id, [member.id for member in live])
        return self.wanted[1]


class Simulation:
    def __init__(self, workers, seed, learner=lambda index: None):
        """Workers also train and mix what `learner` makes for each index."""
        self.random, self.now, self.workers, self.learner = random.Random(seed), 0, workers, learner
        torch.manual_seed(seed)
        self.nodes = {}
        self.trained = []  # for every step taken: its counter, its count, and its batch
        nodes = [self.start(index) for index in range(workers)]
        for node in nodes:
            node.ledger = Ledger(lineage="first", workers=workers, steps=10**9)
            node.membership.announce(phase=Phase.STEPPING)
        everyone = [node.membership.me for node in nodes]
        for node in nodes:
            node.membership.hear(everyone, now=0)

    def start(self, index):
        node = Node(self.random.randbytes(6).hex(), index, self.learner(index))
        self.nodes[node.id] = node
        return node

    def kill(self, node):
        del self.nodes[node.id]

    def run(self, rounds):
        for _ in range(rounds):
            self.now += 1
            for node in self.nodes.values():
                node.told = node.membership.records, node.ledger
            for node in [node for node in self.nodes.values() if node.frozen_until <= self.now]:
                peers = self._listen(node)
                if node.ledger is None:
                    self._join(node)
                elif self.now % node.period == 0:
                    self._step(node, peers)

    def _reach(self, node, id):
        peer = self.nodes.get(id)
        return peer if peer and peer.side == node.side and peer.frozen_until <= self.now else None

    def _greet(self, node, peer):
        peer.membership.hear(node.told[0].values(), self.now)
        node.membership.hear(peer.told[0].values(), self.now)

    def _listen(self, node):
        peers = []
        for id in sorted(node.neighbours()):
            if not (peer := self._reach(node, id)):
                node.silent[id] += 1 if id in self.nodes else TIMEOUT
                if node.silent[id] >= TIMEOUT:
                    del node.silent[id]
                    node.membership.declare_gone(node.membership.records[id], self.now)
            elif node.id not in peer.neighbours():
                self._greet(node, peer)
            else:
                if node.heard.get(id) is not peer.told[0]:
                    node.heard[id] = peer.told[0]
                    node.membership.hear(peer.told[0].values(), self.now)
                peers.append(peer)
        if not peers or self.random.random() < 1 / TIMEOUT:
            for id in self.random.choices(list(self.nodes), k=2):
                if peer := self._reach(node, id):
                    self._greet(node, peer)
        return peers

    def _join(self, node):
        known = (self._reach(node, member.id) for member in node.membership.live)
        if donors := [peer for peer in known if peer and peer.ledger]:
            self._adopt(node, self.random.choice(donors))
        elif self.random.random() < 1 / TIMEOUT:
            node.ledger = Ledger(lineage=node.id, workers=self.workers, steps=10**9)
        if node.ledger:
            node.membership.announce(phase=Phase.STEPPING)

    def _adopt(self, node, donor):
        node.ledger, node.counter, node.held = donor.ledger, f"{node.id}.{self.now}", None
        node.channels.clear()
        if node.learner:
            torch._foreach_copy_(node.learner.weights, donor.learner.weights)

    def _step(self, node, peers):
        slack = SLACK * len(node.membership.live)
        standings = {peer: node.ledger.standing(peer.told[1], slack) for peer in peers if peer.told[1]}
        if ahead := [peer for peer, standing in standings.items() if standing == Standing.BEHIND]:
            if node.ledger.standing(ahead[0].ledger, slack) == Standing.BEHIND:
                self._adopt(node, ahead[0])
            return
        level = [peer for peer, standing in standings.items() if standing == Standing.LEVEL]
        for peer in level:
            node.ledger = node.ledger.merge(peer.told[1])
        if node.held:
            batch, drawn_at = node.held
            node.delay = len(node.ledger.data.get("data", Done())) - drawn_at
            node.ledger = node.ledger.after_step(node.counter, {"data": [batch]})
            self.trained.append((node.counter, node.ledger.counts[node.counter], batch))
        done = node.ledger.data.get("data", Done())
        plan = Plan(node.membership.me, node.membership.live, self.workers)
        node.held = plan.draw(done, [], node.delay), len(done)
        if node.learner:
            node.learner.step(node.ledger, len(node.membership.live))
            self._mix(node, level)

    def _mix(self, node, peers):
        for peer in peers:
            ours, theirs = node.channels.get(peer), peer.channels.get(node)
            if not (ours and theirs):
                node.channels[peer], peer.channels[node] = (Channel(bytes_per_second=1e9) for _ in range(2))
        node.channels = {
            peer: channel for peer, channel in node.channels.items() if peer.id in node.neighbours()
        }
        far = {node.channels[peer]: peer.channels[node] for peer in peers if peer in node.channels}
        for channel, message in node.mixer.step(list(far), now=self.now, pace=node.period):
            far[channel].inbox.append(Message(message.terms, message.code, self.now, arrived=True))
            node.sent_bytes += len(message.code.data)

    def rounds_until_all_know(self):
        """How long it takes until every worker's members are exactly those alive."""
        started = self.now
        while any(
            {each.id for each in node.membership.live} != self.nodes.keys() for node in self.nodes.values()
        ):
            self.run(1)
            assert self.now < started + 200, "the workers never agree on who is alive"
        return self.now - started
