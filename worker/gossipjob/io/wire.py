"""A connection between two workers that have proved the job's secret to each other.

Until then only a few bytes of fixed size are read. Afterwards it carries JSON frames and raw tensors.
It is not encrypted.
"""

import hmac
import json
import secrets
import socket
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gossipjob.io.server import close_in_children, hang_up, ip_of
from gossipjob.settings import Address

PROTOCOL = 2
_GREETING = struct.Struct("!8sH32s")  # magic, protocol, nonce
_MAGIC = b"gossipjb"
_LENGTH = struct.Struct("!I")
_MOST_FRAME_BYTES = 2**28

MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
"""What reading a frame of the wrong shape can raise."""


class RefusedError(ConnectionError):
    """The other end is a worker, but not of this job. The message says how it differs."""


class Wire:
    def __init__(self, connection: socket.socket, secret: str, timeout: float, *, dialled: bool) -> None:
        """`timeout` bounds each silence, never a whole transfer, so a slow link is not a dead one."""
        self._socket = connection
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.dialled = dialled
        self.local_host = str(ip_of(connection.getsockname()))
        self.session_key = self._prove(secret.encode(errors="surrogateescape"))

    @staticmethod
    def connect(address: Address, timeout: float) -> socket.socket:
        connection = socket.create_connection(address, timeout)
        close_in_children(connection)
        return connection

    def send(self, frame: Mapping[str, Any]) -> None:
        body = json.dumps(frame, separators=(",", ":")).encode()
        self._write(memoryview(_LENGTH.pack(len(body)) + body))

    def receive(self) -> dict[str, Any]:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > _MOST_FRAME_BYTES:
            raise ValueError(f"a frame of {length} bytes is over the limit of {_MOST_FRAME_BYTES}")
        return dict(json.loads(self._read(length)))

    def send_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self.send({name: [str(tensor.dtype), tensor.shape] for name, tensor in tensors.items()})
        for tensor in tensors.values():
            self._write(raw_bytes(tensor))

    def receive_tensors(self) -> dict[str, Tensor]:
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
            for name, (dtype, shape) in self.receive().items()
        }
        for tensor in tensors.values():
            self._fill(raw_bytes(tensor))
        return tensors

    def hang_up(self) -> None:
        hang_up(self._socket)

    def _prove(self, secret: bytes) -> bytes:
        own_nonce = secrets.token_bytes(32)
        self._write(memoryview(_GREETING.pack(_MAGIC, PROTOCOL, own_nonce)))
        magic, protocol, nonce = _GREETING.unpack(self._read(_GREETING.size))
        if magic != _MAGIC:
            raise ConnectionError("not a gossipjob worker")
        if protocol != PROTOCOL:
            raise RefusedError(f"this worker speaks protocol {PROTOCOL}, the job speaks {protocol}")
        nonces = own_nonce + nonce if self.dialled else nonce + own_nonce
        dialler, listener, session_key = (
            hmac.digest(secret, role + nonces, "sha256") for role in (b"dial", b"hear", b"edge")
        )
        # The dialler goes first, so a stranger who connects gets nothing to guess the secret from.
        if self.dialled:
            self._write(memoryview(dialler))
        proved = hmac.compare_digest(self._read(32), listener if self.dialled else dialler)
        if not self.dialled:
            self._write(memoryview(listener if proved else bytes(32)))
        if not proved:
            raise RefusedError("this worker's secret is not the job's")
        return session_key

    def _write(self, data: memoryview) -> None:
        while data:  # not `sendall`, whose timeout is for the whole
            data = data[self._socket.send(data) :]

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self._fill(memoryview(data))
        return bytes(data)

    def _fill(self, space: memoryview) -> None:
        while space:
            if not (count := self._socket.recv_into(space)):
                raise ConnectionResetError("the peer hung up")
            space = space[count:]


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not a copy."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")
