"""The link to one peer. Its own threads move its messages, so that a step never waits for the network.

Every frame also carries the sender's ledger and what is new about the members. An idle edge sends
such frames by itself, and they are its heartbeat.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import torch

from gossipjob.contract import BIT_WIDTHS, Phase
from gossipjob.io.download import Download, upload
from gossipjob.io.pipe import Pipe
from gossipjob.io.wire import MALFORMED, Wire
from gossipjob.rules.channel import Channel, Message, Terms
from gossipjob.rules.codec import BLOCK, Code
from gossipjob.rules.ledger import Ledger
from gossipjob.rules.membership import Member
from gossipjob.rules.weights import Weights

_BEATS_PER_TIMEOUT = 40


class Home(Protocol):
    """The worker at this end, as an edge sees it."""

    timeout: float
    weights: Weights
    vouched: Ledger | None
    poisoned: bool

    @property
    def records(self) -> Mapping[str, Member]: ...

    def hear(self, news: list[Member]) -> None: ...


@dataclass
class Traffic:
    sent_bytes: int = 0
    received_bytes: int = 0
    bits_per_value: float | None = None  # of the whole vector, so under 1 when a part was sent
    round_trip_seconds: float | None = None
    exchanged_at: float = field(default_factory=time.monotonic)


class Edge:
    def __init__(self, wire: Wire, peer: Member, home: Home) -> None:
        self.peer = peer
        self.channel = Channel()
        self.ledger: Ledger | None = None  # the peer's latest
        self.traffic = Traffic()
        self.failure: str | None = None  # why, unless one end closed it on purpose
        self._wire = wire
        self._home = home
        self._pipe = Pipe(wire, home.timeout)
        self._outbox: queue.SimpleQueue[tuple[Terms, Download | None] | None] = queue.SimpleQueue()
        self._announced: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._told: Mapping[str, Member] = {}
        self._clock_gap: float | None = None  # the peer's clock in its last frame, less ours on arrival
        self._rates: deque[float] = deque(maxlen=15)

    @property
    def closed(self) -> bool:
        return self.channel.closed

    def run(self) -> None:
        """Serve the edge until it closes."""
        helpers = [
            threading.Thread(target=self._guard, args=[work], name=f"gossip{work.__name__}", daemon=True)
            for work in (self._write, self._receive_codes)
        ]
        for helper in helpers:
            helper.start()
        self._guard(self._read)
        self._announced.put(None)
        for helper in helpers:
            helper.join()
        del self._pipe  # its threads and sockets, now and not when the collector gets to it

    def send(self, message: Message) -> None:
        self._outbox.put((message.terms, Download(message.code.data, aside=True) if message.code else None))

    def nudge(self) -> None:
        """Send the news now."""
        self._outbox.put(None)

    def close(self, failure: str | None = None) -> None:
        if not self.closed:
            self.channel.closed, self.failure = True, failure
            self.nudge()

    def sever(self) -> None:
        """Close without a goodbye, and wake its threads whatever they wait for."""
        self.close()
        self._wire.hang_up()
        if pipe := getattr(self, "_pipe", None):
            pipe.interrupt()

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (OSError, RuntimeError) as error:
            self.close("timeout" if isinstance(error, TimeoutError) or "Timed out" in str(error) else "reset")
        except MALFORMED:
            self.close("protocol")
        finally:
            self.sever()

    def _write(self) -> None:
        while not self.closed:
            try:
                item = self._outbox.get(timeout=self._home.timeout / _BEATS_PER_TIMEOUT)
            except queue.Empty:
                item = None
            terms, download = item or (None, None)
            code = Code(download.result()[0], terms.bits) if terms and download else None
            if code and not code.is_finite():
                self._home.poisoned = True
                break
            self._wire.send(self._news() | {"terms": terms and vars(terms)})
            if code:
                self._pipe.send(code.data)
                self.traffic.sent_bytes += len(code.data)
                self.traffic.bits_per_value = 8 * len(code.data) / (self._home.weights.blocks * BLOCK)
        self._wire.send(self._news() | {"bye": True})

    def _news(self) -> dict[str, Any]:
        records, ledger, now = self._home.records, self._home.vouched, time.monotonic()
        fresh = [] if records is self._told else [m for m in records.values() if self._told.get(m.id) != m]
        self._told = records
        return {
            "members": [asdict(member) for member in fresh],
            "ledger": ledger and ledger.to_json(),
            "clock": now,
            "echo": None if self._clock_gap is None else now + self._clock_gap,
        }

    def _read(self) -> None:
        while True:
            frame, now = self._wire.receive(), time.monotonic()
            self._clock_gap = frame["clock"] - now
            if frame["echo"] is not None:
                self.traffic.round_trip_seconds = max(0.0, now - frame["echo"])
            self.ledger = frame["ledger"] and Ledger.from_json(frame["ledger"])
            if frame["members"]:
                self._home.hear(parse_members(frame["members"]))
            if frame.get("bye"):
                return
            if frame["terms"]:
                message = Message(self._checked(Terms(**frame["terms"])), None, announced_at=now)
                self.channel.inbox.append(message)
                self._announced.put(message)

    def _checked(self, terms: Terms) -> Terms:
        counts = terms.number, terms.start, terms.stop, terms.bits, terms.reach
        spans_weights = 0 <= terms.start < terms.stop <= self._home.weights.blocks and terms.reach > 0
        sane = terms.bits in (0, *BIT_WIDTHS) and 0 <= terms.share < 2**20 and terms.pace > 0
        in_turn = len(self.channel.inbox) < 2  # a peer can be one exchange ahead, and no more
        if not (all(isinstance(each, int) for each in counts) and spans_weights and sane and in_turn):
            raise ValueError(terms)
        return terms

    def _receive_codes(self) -> None:
        """Apart from `_read`, so that news does not wait behind a long code on a slow link."""
        while message := self._announced.get():
            if message.terms.bits:
                message.code = self._receive_code(message.terms)
                if not message.code:
                    self.close("non-finite")
                    return
            self.traffic.exchanged_at = time.monotonic()
            message.arrived = True

    def _receive_code(self, terms: Terms) -> Code | None:
        """On the weights' device. None if it is not finite."""
        device, host = self._home.weights.device, torch.device("cpu")
        code = Code.empty(terms.stop - terms.start, terms.bits, host, pinned=device.type == "cuda")
        if rate := self._pipe.receive(code.data):
            self._rates.append(rate)
            # Most codes share the link with another. The fastest were only timed late.
            self.channel.bytes_per_second = sorted(self._rates)[len(self._rates) * 3 // 4]
        self.traffic.received_bytes += len(code.data)
        return Code(upload(code.data, device), code.bits) if code.is_finite() else None


def parse_members(records: list[dict[str, Any]]) -> list[Member]:
    return [
        Member(
            id=str(record["id"]),
            index=int(record["index"]),
            address=str(record["address"]),
            phase=Phase(record["phase"]),
            version=int(record["version"]),
        )
        for record in records
    ]
