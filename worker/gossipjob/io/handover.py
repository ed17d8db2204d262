"""Gives this worker's state to a peer that asks, and asks for a peer's.

The training thread takes the copy, between steps, so that it is consistent. Another thread sends it
while training goes on. One copy exists at a time, which bounds memory; whoever is turned away asks another.
"""

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from typing import Any, Literal

from torch import Tensor

from gossipjob.io.mesh import LOST, Mesh
from gossipjob.io.snapshot import Snapshot
from gossipjob.io.wire import Wire, raw_bytes
from gossipjob.rules.ledger import Ledger
from gossipjob.rules.membership import Member

log = logging.getLogger("gossipjob")

Part = Literal["state", "weights", "buffers", "nothing"]  # "buffers" has frozen parameters too

_MOST_RECEIVERS = 3


@dataclass(frozen=True)
class Request:
    """What a worker asks its peers for, and what it has that they need not send.

    Hashing a frozen base takes seconds, so one request serves every try until the script runs again. No
    longer: a script can change a tensor through `.data`, and leave no sign of it.
    """

    part: Part
    unmixed: Mapping[str, Tensor]
    untrained_digest: str | None = None

    @cached_property
    def held(self) -> dict[str, Tensor]:
        return Snapshot.of({"model": self.unmixed} if self.part == "state" else self.unmixed).tensors

    @cached_property
    def details(self) -> dict[str, Any]:
        digests = {name: _digest(tensor) for name, tensor in self.held.items()}
        return {"digest": self.untrained_digest, "held": digests}


class Handover:
    def __init__(self, mesh: Mesh) -> None:
        self.untrained_digest: str | None = None  # of the state that this worker brought, if it kept that
        self._mesh = mesh
        self._requests: queue.SimpleQueue[tuple[Part, Future[Snapshot | None]]] = queue.SimpleQueue()
        self._places = threading.Semaphore(_MOST_RECEIVERS)
        self._sending: set[Future[Snapshot | None]] = set()
        mesh.services["state"] = mesh.services["weights"] = mesh.services["buffers"] = self._serve

    @property
    def busy(self) -> bool:
        return bool(self._sending)

    def answer(self, take: Callable[[Part], Snapshot | None]) -> None:
        """On the training thread: let `take` copy what peers are waiting for, if any are."""
        if self._requests.empty() or self.busy:
            return
        take_once = cache(take)
        while not self._requests.empty():
            part, promise = self._requests.get()
            if promise.set_running_or_notify_cancel():
                self._sending.add(promise)
                promise.set_result(take_once(part))

    def fetch(self, peer: Member, request: Request) -> tuple[Snapshot, Ledger] | None:
        """A part of a peer's state, and its ledger. None if it cannot give them now."""
        try:
            with self._mesh.call(peer.address, request.part, **request.details) as (wire, _):
                while "header" not in (frame := wire.receive()):
                    pass
                snapshot = Snapshot(frame["header"], request.held | wire.receive_tensors())
                return snapshot, Ledger.from_json(wire.receive())
        except LOST as error:
            log.debug("worker %d did not give its %s: %s", peer.index, request.part, error)
            return None

    def _serve(self, wire: Wire, hello: Mapping[str, Any]) -> None:
        if (vouched := self._mesh.vouched) is None:
            return
        # Workers that start from the same seed or the same pretrained model have nothing to send.
        alike = not vouched.work and hello["digest"] and hello["digest"] == self.untrained_digest
        if not self._places.acquire(blocking=False):
            return
        promise: Future[Snapshot | None] = Future()
        try:
            self._requests.put(("nothing" if alike else hello["want"], promise))
            beats = 0
            while not wait([promise], self._mesh.timeout / 4).done:
                beats += 1
                if beats >= 4 and promise.cancel():
                    return  # this worker is busy between two steps, perhaps for minutes
                wire.send({})
            if snapshot := promise.result():
                wanted = _not_held(snapshot.tensors, hello.get("held", {}), wire)
                wire.send({"header": snapshot.header})
                wire.send_tensors(wanted)
                # The ledger as it is now, or on a slow link the receiver would be behind again, for ever.
                if (ledger := self._mesh.vouched) and ledger.lineage == snapshot.header["ledger"]["lineage"]:
                    wire.send(ledger.to_json())
        finally:
            if not promise.cancel():
                promise.add_done_callback(self._sending.discard)
            self._places.release()


def _not_held(tensors: Mapping[str, Tensor], digests: Mapping[str, str], wire: Wire) -> dict[str, Tensor]:
    wanted = dict(tensors)
    for name in tensors.keys() & digests:
        wire.send({})  # a sign of life, as a large model takes longer to hash than the timeout
        if _digest(tensors[name]) == digests[name]:
            del wanted[name]
    return wanted


def _digest(tensor: Tensor) -> str:
    return f"{tensor.dtype} {sha256(raw_bytes(tensor)).hexdigest()}"
