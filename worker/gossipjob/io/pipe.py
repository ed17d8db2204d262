"""The tensor side of an edge: a Gloo group of two ranks, so that a failure breaks this edge alone.

Gloo admits whoever connects first, and aborts the process on a message longer than it expects. So its
addresses travel over the proven wire, its first message proves that wire's key, and every length is
announced beforehand.
"""

import hmac
import time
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

        proofs = [hmac.digest(wire.session_key, bytes([end]), "sha256") for end in (rank, self._peer)]
        self.send(torch.frombuffer(bytearray(proofs[0]), dtype=torch.uint8))
        self.receive(proof := torch.empty(32, dtype=torch.uint8, device="cpu"))
        if not hmac.compare_digest(raw_bytes(proof), proofs[1]):
            raise RuntimeError("a stranger took the edge's place")
        self._flush()

    def send(self, data: Tensor) -> None:
        """Start sending bytes, once those before have left."""
        self._flush()
        self._sending = [self._group.send([chunk], self._peer, 0) for chunk in _chunks(data)]

    def receive(self, data: Tensor) -> float | None:
        """Fill `data`, and return the link's bytes a second if there was enough to time."""
        first, *rest = [self._group.recv([chunk], self._peer, 0) for chunk in _chunks(data)]
        first.wait()
        started = time.perf_counter()  # from the first small chunk on, so that delay is not slowness
        for work in rest:
            work.wait()
        return (len(data) - _FIRST_CHUNK) / (time.perf_counter() - started) if rest else None

    def interrupt(self) -> None:
        """Wake the threads that wait on this pipe. Gloo's `abort` does nothing, but a timeout closes it."""
        with suppress(RuntimeError):
            never_sent = torch.empty(1, dtype=torch.uint8, device="cpu")
            self._group.recv([never_sent], self._peer, 1).wait(timedelta(milliseconds=1))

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
