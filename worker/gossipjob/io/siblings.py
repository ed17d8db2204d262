"""The links among the processes of one worker. A worker of one process has none, and its orders go nowhere.

Small facts go over loopback connections to the first process, so that agreeing on them never waits for a
GPU. The model's tensors go over NCCL, or Gloo on CPUs. That group is not torch's default one, which
frameworks would take as a sign to wrap the model in DDP. Only the training thread, or autograd on its
behalf, may call in here.
"""

import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gossipjob.errors import GossipError
from gossipjob.io.server import close_in_children
from gossipjob.io.wire import Wire
from gossipjob.settings import Address, Settings

# One process may evaluate or export for hours. A death needs no timeout: whoever started them sees it.
_PATIENCE = timedelta(days=7)
_LAST_WORD_SECONDS = 5
_LOOPBACK = "127.0.0.1"

_dist: Any = dist  # torch's stubs leave out most of its backends


class Siblings:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.number, self.count, self.device = settings.process, settings.processes, device
        self.parted = False
        self._wires: list[Wire] = []  # from the first process to each other, or from another to the first
        if self.count > 1:
            store = _dist.FileStore(settings.meeting, -1)
            store.set_timeout(_PATIENCE)
            self._wires = (
                [self._call_first(store)] if self.number else self._await_others(store, settings.timeout)
            )
            self._group = self._nccl(store) if device.type == "cuda" else self._gloo(store)

    def close(self) -> None:
        """Only when all are known to be closing too, as NCCL waits for them."""
        if self.count > 1:
            self._group.shutdown()
            del self._group

    def part(self) -> None:
        """Give up on the others, if there are any: they may be anywhere in the script, or dead."""
        self.parted = self.count > 1

    def gather(self, fact: Any) -> list[Any]:
        """Every process's piece of JSON, by its number."""
        with _noticing_loss():
            if self.number:
                self._wires[0].send({"fact": fact})
                return list(self._wires[0].receive()["facts"])
            facts = [fact, *(wire.receive()["fact"] for wire in self._wires)]
            for wire in self._wires:
                wire.send({"facts": facts})
            return facts

    def order(self, verb: str, tensors: Mapping[str, Tensor] | None = None, **details: Any) -> None:
        """On the first process: send the others JSON, and contiguous tensors on the host."""
        with _noticing_loss():
            for wire in [] if self.parted else self._wires:
                wire.send({"verb": verb, "details": details, "tensors": bool(tensors)})
                if tensors:
                    wire.send_tensors(tensors)

    def next_order(self) -> tuple[str, dict[str, Tensor], dict[str, Any]]:
        """On the other processes: wait for what the first gives to `order`."""
        with _noticing_loss():
            frame = self._wires[0].receive()
            return (
                frame["verb"],
                self._wires[0].receive_tensors() if frame["tensors"] else {},
                frame["details"],
            )

    def start_sum(self, tensor: Tensor) -> dist.Work:
        """Begin to add up a tensor on the model's device, in place. All get the same bits."""
        work: dist.Work = self._group.allreduce([tensor])
        return work

    def add_up(self, tensor: Tensor) -> None:
        self.wait(self.start_sum(tensor))

    def spread(self, tensor: Tensor, source: int) -> None:
        """Give all the values that one process has in a contiguous tensor on the model's device."""
        if tensor.numel():
            self.wait(self._group.broadcast(tensor.view(-1).view(torch.uint8), source))

    def follow(self, source: int, tensors: Iterable[Tensor]) -> None:
        """Give these tensors one process's values, with one message for each dtype."""
        by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            by_type[tensor.dtype].append(tensor.data)
        for alike in by_type.values():
            flat = torch.cat([tensor.reshape(-1).to(self.device) for tensor in alike])
            self.spread(flat, source)
            if self.number != source:
                parts = flat.split_with_sizes([tensor.numel() for tensor in alike])
                torch._foreach_copy_(
                    alike, [part.view_as(own) for part, own in zip(parts, alike, strict=True)]
                )

    def wait(self, work: dist.Work) -> None:
        """Over NCCL it is the CUDA stream that waits, and not the host."""
        with _noticing_loss():
            work.wait()

    def _await_others(self, store: Any, timeout: float) -> list[Wire]:
        wires: dict[int, Wire] = {}
        with socket.create_server((_LOOPBACK, 0)) as listener:
            store.set("secret", secret := secrets.token_hex(32))
            store.set("port", str(listener.getsockname()[1]))
            while len(wires) < self.count - 1:
                connection, _ = listener.accept()
                close_in_children(connection)
                with suppress(OSError):  # a stranger, who lacks the secret
                    wire = Wire(connection, secret, timeout, dialled=False)
                    connection.settimeout(None)
                    wires[wire.receive()["number"]] = wire
        return [wires[number] for number in sorted(wires)]

    def _call_first(self, store: Any) -> Wire:
        address, patience = Address(_LOOPBACK, int(store.get("port"))), _PATIENCE.total_seconds()
        with _noticing_loss():
            wire = Wire(Wire.connect(address, patience), store.get("secret").decode(), patience, dialled=True)
            wire.send({"number": self.number})
        return wire

    def _gloo(self, store: Any) -> Any:
        options = _dist.ProcessGroupGloo._Options()
        options._devices = [_dist.ProcessGroupGloo.create_device(hostname=_LOOPBACK, lazy_init=False)]
        options._threads, options._timeout = 1, _PATIENCE
        return _dist.ProcessGroupGloo(store, self.number, self.count, options)

    def _nccl(self, store: Any) -> Any:
        if not dist.is_nccl_available():
            raise GossipError("several GPUs in a worker need a torch that has NCCL. Use one GPU a worker.")
        options = _dist.ProcessGroupNCCL.Options()
        options._timeout = _PATIENCE
        group = _dist.ProcessGroupNCCL(store, self.number, self.count, options)
        # NCCL connects in its first call, where the host waits for all. That must not be in a backward pass
        # which another process skips, and a GPU that cannot take part should fail before the worker joins.
        group.allreduce([torch.zeros(1, device=self.device)]).wait()
        return group


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        time.sleep(_LAST_WORD_SECONDS)  # the one that failed must exit first, for its error to be shown
        raise GossipError(f"lost another process of this worker: {error}") from error
