"""The tensor side of an edge: a Gloo group of two ranks, so that a failure breaks this edge alone.

Gloo admits whoever connects first, and aborts the process on a message longer than it expects. So its
addresses travel over the proven wire, its first message proves that wire's key, and every length is
announced beforehand.

Gloo also sends nothing until it hears that a receive is waiting, which costs a round trip. So receives
always wait ahead, on buffers of the longest message, which a shorter one may fill in part.
"""

import hmac
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gossipjob.io.wire import Wire, raw_bytes

# Gloo notices a dead peer between messages, and its timeout is for a whole one, so messages are short.
_CHUNK = 2**18
_FIRST_CHUNK = 1024
_MOST_WAITING = 32  # chunks, which is more than TCP's window
_FIRST, _REST, _NEVER = range(3)  # tags

_Gloo: Any = dist.ProcessGroupGloo  # torch's stubs leave out most of it


class Pipe:
    """Its methods raise RuntimeError when the peer is lost, and the pipe is then of no further use."""

    def __init__(self, wire: Wire, timeout: float) -> None:
        rank = int(wire.dialled)
        self._peer = 1 - rank
        self._sending: list[dist.Work] = []
        options = _Gloo._Options()
        # The address that the peer has just reached, as the host's name may resolve to loopback.
        device = _Gloo.create_device(hostname=wire.local_host, lazy_init=False)
        options._devices, options._threads, options._timeout = [device], 1, timedelta(seconds=timeout)
        self._store = _WireStore(wire)
        self._group = _Gloo(self._store, rank, 2, options)
        self._waiting: dict[int, deque[tuple[Tensor, dist.Work]]] = {_FIRST: deque(), _REST: deque()}
        self._expect(_FIRST, torch.empty(_FIRST_CHUNK, dtype=torch.uint8, device="cpu"))

        proofs = [hmac.digest(wire.session_key, bytes([end]), "sha256") for end in (rank, self._peer)]
        self.send(torch.frombuffer(bytearray(proofs[0]), dtype=torch.uint8))
        self.receive(proof := torch.empty(32, dtype=torch.uint8, device="cpu"))
        if not hmac.compare_digest(raw_bytes(proof), proofs[1]):
            raise RuntimeError("a stranger took the edge's place")
        self._flush()

    def send(self, data: Tensor) -> None:
        """Start sending bytes, once those before have left."""
        self._flush()
        self._sending = [
            self._group.send([chunk], self._peer, _REST if place else _FIRST)
            for place, chunk in enumerate(_chunks(data))
        ]

    def receive(self, data: Tensor) -> float | None:
        """Fill `data`, and return the link's bytes a second if there was enough to time."""
        first, *rest = _chunks(data)
        while len(self._waiting[_REST]) < min(len(rest), _MOST_WAITING):
            self._expect(_REST, torch.empty(_CHUNK, dtype=torch.uint8, device="cpu"))
        self._fill(_FIRST, first)
        started = time.perf_counter()  # from the first small chunk on, so that delay is not slowness
        for chunk in rest:
            self._fill(_REST, chunk)
        return (len(data) - _FIRST_CHUNK) / (time.perf_counter() - started) if rest else None

    def interrupt(self) -> None:
        """Wake the threads that wait on this pipe. Gloo's `abort` does nothing, but a timeout closes it."""
        with suppress(RuntimeError):
            never_sent = torch.empty(1, dtype=torch.uint8, device="cpu")
            self._group.recv([never_sent], self._peer, _NEVER).wait(timedelta(milliseconds=1))

    def _expect(self, tag: int, buffer: Tensor) -> None:
        self._waiting[tag].append((buffer, self._group.recv([buffer], self._peer, tag)))

    def _fill(self, tag: int, chunk: Tensor) -> None:
        buffer, work = self._waiting[tag].popleft()
        work.wait()
        chunk.numpy()[:] = buffer.numpy()[: chunk.numel()]  # torch would start a pool of threads for this
        self._expect(tag, buffer)

    def _flush(self) -> None:
        while self._sending:
            self._sending.pop(0).wait()


def _chunks(data: Tensor) -> list[Tensor]:
    cuts = [0, *range(_FIRST_CHUNK, len(data), _CHUNK), len(data)]
    return [data[start:stop] for start, stop in pairwise(cuts)]


class _WireStore(dist.Store):  # type: ignore[name-defined, misc]
    """The little of a store that Gloo's rendezvous uses, without a TCPStore that anyone could write to."""

    def __init__(self, wire: Wire) -> None:
        super().__init__()
        self._wire = wire
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        self._wire.send({key: value.hex()})

    def get(self, key: str) -> bytes:
        while key not in self._values:
            self._values |= {name: bytes.fromhex(value) for name, value in self._wire.receive().items()}
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
