"""Finds the other workers, and keeps an edge open to each neighbour.

Every connection opens with a hello, in which both ends check that they are of one job and trade all that
they know of its members. A neighbour without an edge is called at once, and is gone if it does not answer.
Now and then someone else is called too, which is how workers meet and partitions heal.
"""

import json
import logging
import random
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from hashlib import sha256
from typing import Any

from gossipjob.contract import Env, Phase
from gossipjob.errors import GossipError
from gossipjob.io.edge import Edge, parse_members
from gossipjob.io.server import Server, ip_of, listen
from gossipjob.io.wire import MALFORMED, RefusedError, Wire
from gossipjob.rules.identity import Identity, difference
from gossipjob.rules.ledger import Ledger
from gossipjob.rules.membership import Member, Membership
from gossipjob.rules.topology import neighbours
from gossipjob.rules.weights import Weights
from gossipjob.settings import Address, Settings

log = logging.getLogger("gossipjob")

LOST = (OSError, *MALFORMED)
"""What a call to another worker raises when it fails."""


class Mesh:
    def __init__(self, settings: Settings, identity: Identity, weights: Weights) -> None:
        self.timeout = settings.timeout
        self.weights = weights
        self.vouched: Ledger | None = None  # the ledger that peers are told; None while joining or diverged
        self.poisoned = False  # an edge found this worker's weights not finite, and sent none
        self.edges: dict[str, Edge] = {}  # by peer id; replaced and never changed, like `wanted`
        self.wanted: dict[str, Member] = {}
        self.lost: dict[int, float] = {}  # when each neighbour's index was found gone
        self.failures: Counter[str] = Counter()
        self.refusal: str | None = None  # why another worker last turned this one away
        self.explored = threading.Event()  # every address in the settings has been tried
        self.services: dict[str, Callable[[Wire, Mapping[str, Any]], None]] = {}

        self._settings = settings
        self._identity = identity
        self._fingerprint = sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        self._lock = threading.RLock()
        self._changed = threading.Event()
        self._closed = threading.Event()
        self._calling: dict[str, float] = {}  # by peer id, when it may be called again
        self._wires: dict[Wire, threading.Thread] = {}
        self._own_addresses: set[str] = set()
        self._server = settings.listen and Server(_listen_safely(settings), self._answer)
        address = str(self._server.address) if self._server else ""
        self._membership = Membership(Member(id=secrets.token_hex(6), index=settings.index, address=address))

    @property
    def me(self) -> Member:
        return self._membership.me

    @property
    def records(self) -> Mapping[str, Member]:
        return self._membership.records

    def members(self, *phases: Phase) -> list[Member]:
        """The live ones, in order, this worker included. With `phases`, only those in one of them."""
        return [member for member in self._membership.live if not phases or member.phase in phases]

    def start(self) -> None:
        if not self._server:
            self.explored.set()
            return
        self._server.start()
        _spawn(self._tend_edges)
        _spawn(self._explore)

    def announce(self, phase: Phase) -> None:
        with self._changing():
            self._membership.announce(phase=phase)

    def hear(self, news: list[Member]) -> None:
        with self._changing():
            self._membership.hear(news, time.monotonic())

    def close(self) -> None:
        self._closed.set()
        self.announce(Phase.GONE)
        if self._server:
            self._server.close()
        edges = list(self.edges.values())
        for edge in edges:
            edge.close()
        # A thread that is still inside torch when Python exits would abort the process.
        self._join_threads(self.timeout / 20)  # time for a goodbye
        for edge in edges:
            edge.sever()
        for wire in list(self._wires):
            wire.hang_up()
        self._join_threads(self.timeout)

    @contextmanager
    def call(self, address: str, want: str, **details: Any) -> Iterator[tuple[Wire, str]]:
        """Say hello to whoever is at `address`, and yield the wire and their id. Raises one of `LOST`."""
        with Wire.connect(Address.parse(address), self.timeout) as connection:
            wire = Wire(connection, self._settings.secret, self.timeout, dialled=True)
            with self._using(wire):
                wire.send(self._hello() | {"want": want} | details)
                reply = wire.receive()
                if "identity" in reply:
                    raise RefusedError(difference(self._identity, reply["identity"]))
                self.hear(parse_members(reply["members"]))
                yield wire, reply["id"]

    def _answer(self, connection: socket.socket) -> None:
        assert self._server
        with suppress(*LOST):
            wire = Wire(connection, self._settings.secret, self.timeout, dialled=False)
            self._server.trust(connection)
            with self._using(wire):
                hello = wire.receive()
                if hello["job"] != self._fingerprint:
                    wire.send({"identity": self._identity})
                    return
                self.hear(parse_members(hello["members"]))
                wire.send(self._hello())
                if hello["want"] == "edge":
                    self._run_edge(wire, hello["id"])
                elif service := self.services.get(hello["want"]):
                    service(wire, hello)

    def _hello(self) -> dict[str, Any]:
        members = [asdict(member) for member in self.records.values()]
        return {"job": self._fingerprint, "id": self.me.id, "members": members}

    @contextmanager
    def _using(self, wire: Wire) -> Iterator[None]:
        with self._changing():
            if self._closed.is_set():
                raise ConnectionAbortedError
            self._wires[wire] = threading.current_thread()
            # A worker that listens on every interface learns from its connections where it can be reached.
            assert self._server
            own = ip_of(Address.parse(self.me.address))
            everywhere = ip_of(self._server.address).is_unspecified
            address = str(Address(wire.local_host, self._server.address.port))
            if everywhere and (own.is_unspecified or own.is_loopback) and address != self.me.address:
                self._membership.announce(address=address)
        try:
            yield
        finally:
            del self._wires[wire]

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock, and act on any change to the members."""
        with self._lock:
            before = self.records
            yield
            if self.records is before:
                return
            live = {member.id: member for member in self._membership.live}
            for peer in self.wanted.values():
                if peer.id not in live and peer.phase not in (Phase.FINISHED, Phase.LEAVING):
                    log.info("lost worker %d at %s", peer.index, peer.address)
                    self.lost = {**dict(list(self.lost.items())[-7:]), peer.index: time.monotonic()}
            self.wanted = {id: live[id] for id in neighbours(self.me.id, live)} if self.me.id in live else {}
            for id, edge in self.edges.items():
                edge.nudge() if id in self.wanted else edge.close()
            self._changed.set()

    def _tend_edges(self) -> None:
        while not self._closed.is_set():
            self._changed.wait(self.timeout / 50)
            self._changed.clear()
            with self._changing():
                now = time.monotonic()
                self._membership.forget(gone_before=now - 30 * self.timeout)
                self._calling = {id: at for id, at in self._calling.items() if at > now}
                for id in self.wanted.keys() - self.edges.keys() - self._calling.keys():
                    self._calling[id] = float("inf")
                    _spawn(self._call_neighbour, self.wanted[id])

    def _call_neighbour(self, peer: Member) -> None:
        """The lower id opens the edge. The higher only makes sure that the lower is there, and knows."""
        want, answered, started = "edge" if self.me.id < peer.id else "hello", False, time.monotonic()
        with suppress(*LOST), self.call(peer.address, want) as (wire, id):
            answered = id == peer.id
            if answered and want == "edge":
                self._run_edge(wire, id)
        with self._changing():
            self._calling[peer.id] = started + self.timeout / 50
            if not answered and self.records.get(peer.id) == peer and not self._closed.is_set():
                self.failures["unreachable"] += 1
                self._membership.declare_gone(peer, time.monotonic())
        self._changed.set()

    def _run_edge(self, wire: Wire, id: str) -> None:
        if not (peer := self.wanted.get(id)):
            return
        try:
            edge = Edge(wire, peer, self)
        except RuntimeError as error:
            if id in self.wanted and not self.failures["gloo"]:
                log.warning("no edge to worker %d; Gloo needs every TCP port open: %s", peer.index, error)
            self.failures["gloo"] += 1
            return
        with self._lock:
            if old := self.edges.get(id):
                old.close()
            self.edges = {**self.edges, id: edge}
            edge.nudge() if id in self.wanted else edge.close()
        edge.run()
        with self._lock:
            self.edges = {key: other for key, other in self.edges.items() if other is not edge}
            if edge.failure and id in self.wanted:
                self.failures[edge.failure] += 1
        self._changed.set()

    def _explore(self) -> None:
        pause = self.timeout / 500
        while not self._closed.is_set():
            live = {member.address for member in self.members() if member.id != self.me.id}
            known = {member.address for member in self.records.values()} | _resolve(self._settings.peers)
            unmet = list(known - live - self._own_addresses - {self.me.address})
            chosen = random.SystemRandom().sample(unmet, min(len(unmet), 4 if live else 16))
            if live and self.explored.is_set():
                chosen.append(secrets.choice(list(live)))
            visits = [_spawn(self._visit, address) for address in chosen]
            deadline = time.monotonic() + self.timeout / 5
            for visit in visits:
                visit.join(max(0, deadline - time.monotonic()))
            self.explored.set()
            self._closed.wait(pause)
            pause = min(pause * 1.5, self.timeout / 5)

    def _visit(self, address: str) -> None:
        try:
            with self.call(address, "hello") as (_, id):
                if id == self.me.id:
                    self._own_addresses.add(address)
        except RefusedError as refusal:
            self.refusal = f"{refusal} (at {address})"
        except LOST:
            pass  # not there yet, or no longer

    def _join_threads(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in set(self._wires.copy().values()) - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))


def _listen_safely(settings: Settings) -> socket.socket:
    assert settings.listen
    listener = listen(settings.listen, Env.LISTEN)
    if not settings.secret and not ip_of(listener.getsockname()).is_loopback:
        listener.close()
        raise GossipError(
            f"listening on {settings.listen} would let anyone read and change the weights. "
            f"Set {Env.SECRET} to the same random text on every worker."
        )
    return listener


def _resolve(peers: tuple[Address, ...]) -> set[str]:
    addresses = set()
    for peer in peers:
        with suppress(OSError):  # a name may not resolve until its worker is up
            for *_, where in socket.getaddrinfo(peer.host or None, peer.port, type=socket.SOCK_STREAM):
                addresses.add(str(Address(str(where[0]), peer.port)))
    return addresses


def _spawn(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=f"gossip{work.__name__}", daemon=True)
    thread.start()
    return thread
