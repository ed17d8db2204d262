"""A TCP server that strangers cannot stall: a thread a connection, and the oldest makes room."""

import errno
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

from gossipjob.errors import GossipError
from gossipjob.settings import Address

_MOST_STRANGERS = 128

# A DataLoader's forked children would keep a dead worker's port taken and its edges seemingly alive.
_sockets: WeakSet[socket.socket] = WeakSet()
close_in_children = _sockets.add


def _close_inherited() -> None:
    for inherited in list(_sockets):
        if (descriptor := inherited.detach()) >= 0:  # `close` would wait for the files made of it
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_inherited)


def hang_up(connection: socket.socket) -> None:
    """Wake every thread that waits on a socket, which closing it would not."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def listen(address: Address, setting: str) -> socket.socket:
    try:
        if address.host:
            family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        else:
            family, where = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET, address
        both = family == socket.AF_INET6 and address.host in ("", "::")
        listener = socket.create_server(where, family=family, dualstack_ipv6=both, backlog=1024)
    except OSError as error:
        cause = "the port is taken" if error.errno == errno.EADDRINUSE else error.strerror
        raise GossipError(f"cannot listen on {address}: {cause}. Give {setting} another address.") from None
    close_in_children(listener)
    return listener


def ip_of(socket_address: tuple[str, int]) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(socket_address[0])
    return getattr(ip, "ipv4_mapped", None) or ip


class Server:
    def __init__(self, listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        """`handle` runs on a thread of its own, and the connection is closed when it returns."""
        self.address = Address(str(ip_of(listener.getsockname())), listener.getsockname()[1])
        self._listener = listener
        self._handle = handle
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        self._closed = False

    def start(self) -> None:
        threading.Thread(target=self._accept, name=f"gossip-accept-{self.address.port}", daemon=True).start()

    def trust(self, connection: socket.socket) -> None:
        """Never drop this connection to make room."""
        self._strangers.pop(connection, None)

    def close(self) -> None:
        self._closed = True
        for connection in [self._listener, *list(self._strangers)]:
            hang_up(connection)
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0.05)  # out of file descriptors, or closed
                continue
            close_in_children(connection)
            self._strangers[connection] = None
            for oldest in list(self._strangers)[:-_MOST_STRANGERS]:
                self._strangers.pop(oldest, None)
                hang_up(oldest)
            threading.Thread(target=self._serve, args=[connection], name="gossip-serve", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            try:
                self._handle(connection)
            finally:
                self._strangers.pop(connection, None)
                hang_up(connection)  # a child forked during `accept` has a copy, which would keep it open
