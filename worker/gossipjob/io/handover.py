"""Gives this worker's state to a peer that asks, and asks for a peer's.

The training thread takes the copy, between steps, so that it is consistent. Another thread sends it
while training goes on. One copy exists at a time, which bounds memory; whoever is turned away asks another.
"""

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import cache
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


class Handover:
    def __init__(self, mesh: Mesh) -> None:
        self.untrained_digest: str | None = None  # of this worker's weights, until they first change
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

    def fetch(
        self, peer: Member, part: Part, unmixed: Mapping[str, Tensor]
    ) -> tuple[Snapshot, Ledger] | None:
        """A peer's state or weights, and its ledger. None if it cannot give them now.

        Those of this worker's `unmixed` tensors that the peer has alike, such as a frozen base, are not sent.
        """
        held = Snapshot.of({"model": unmixed} if part == "state" else unmixed).tensors
        digests = {name: _digest(tensor) for name, tensor in held.items()}
        try:
            with self._mesh.call(peer.address, part, digest=self.untrained_digest, held=digests) as (wire, _):
                while "header" not in (frame := wire.receive()):
                    pass
                snapshot = Snapshot(frame["header"], held | wire.receive_tensors())
                return snapshot, Ledger.from_json(wire.receive())
        except LOST as error:
            log.debug("worker %d did not give its %s: %s", peer.index, part, error)
            return None

    def _serve(self, wire: Wire, hello: Mapping[str, Any]) -> None:
        if self._mesh.vouched is None or not self._places.acquire(blocking=False):
            return
        # Workers that start from the same seed or the same pretrained model have nothing to send.
        alike = hello["want"] == "state" and hello["digest"] and hello["digest"] == self.untrained_digest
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
