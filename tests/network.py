"""Hosts on one machine: network namespaces on a switch that has no route out. Needs root."""

import ctypes
import fcntl
import multiprocessing
import os
import secrets
import struct
import subprocess
import time
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000
TICK_SECONDS = 0.001


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")


@contextmanager
def _inside(namespace):
    with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", namespace).open() as away:
        _set_namespace(away)
        try:
            yield
        finally:
            _set_namespace(home)


def _open_tap(namespace, name):
    """A new link whose far end is a file descriptor, read and written a frame at a time."""
    with _inside(namespace):
        tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI))
    return tap


def _relay(taps, seconds):
    """A switch that holds each frame for so long. To save CPU, it wakes once a tick, not once a frame."""
    held, tap_of, parent = deque(), {}, os.getppid()
    while os.getppid() == parent:
        now = time.monotonic()
        for tap in taps:
            with suppress(BlockingIOError):
                while frame := os.read(tap, 2048):
                    tap_of[frame[6:12]] = tap
                    held.append((now + seconds - TICK_SECONDS, tap, frame))  # half a tick is lost at each end
        while held and held[0][0] <= now:
            _, source, frame = held.popleft()
            for tap in [tap_of[frame[:6]]] if frame[:6] in tap_of else set(taps) - {source}:
                os.write(tap, frame)
        time.sleep(TICK_SECONDS)


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    port: str  # on the switch

    def enter(self):
        with Path("/run/netns", self.namespace).open() as namespace:
            _set_namespace(namespace)

    def inside(self):
        """Sockets that this thread makes meanwhile are the host's."""
        return _inside(self.namespace)


class Network:
    def __init__(self, size):
        self.switch = f"gossip-{secrets.token_hex(3)}"
        self.hosts = [Host(f"{self.switch}-{i}", f"10.77.0.{i + 1}", f"port{i}") for i in range(size)]
        self._relay = None

    def __enter__(self):
        ip("netns", "add", self.switch)
        for side in ("main", "apart"):
            ip("-n", self.switch, "link", "add", side, "up", "type", "bridge")
        for host in self.hosts:
            ip("netns", "add", host.namespace)
            far_end = ["peer", "eth0", "netns", host.namespace]
            ip("-n", self.switch, "link", "add", host.port, "up", "master", "main", "type", "veth", *far_end)
            ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", host.namespace, "link", "set", link, "up")
        return self

    def __exit__(self, *_):
        if self._relay:
            self._relay.kill()
            self._relay.join()
        for namespace in [self.switch, *(host.namespace for host in self.hosts)]:
            ip("netns", "delete", namespace)

    def split(self, *apart):
        """Packets between these hosts and the others vanish. With no hosts, the network is whole."""
        assert not self._relay, "a delayed network cannot be split"
        for host in self.hosts:
            ip("-n", self.switch, "link", "set", host.port, "master", "apart" if host in apart else "main")

    def shape(self, bits_per_second):
        """Limit each host's link, in each direction."""
        bucket = ["tbf", "rate", f"{bits_per_second:.0f}", "burst", "8kb", "latency", "100ms"]
        for host in self.hosts:
            for namespace, link in [(host.namespace, "eth0"), (self.switch, host.port)]:
                subprocess.run(
                    ["tc", "-n", namespace, "qdisc", "replace", "dev", link, "root", *bucket], check=True
                )

    def delay(self, round_trip):
        """Add so many seconds to a round trip. It is done in user space, as not every kernel has netem."""
        taps = []
        for host in self.hosts:
            bridge, tap = f"{host.port}-bridge", f"{host.port}-tap"
            taps.append(_open_tap(self.switch, tap))
            ip("-n", self.switch, "link", "add", bridge, "up", "type", "bridge")
            for link in (host.port, tap):
                ip("-n", self.switch, "link", "set", link, "up", "master", bridge)
        self._relay = multiprocessing.get_context("fork").Process(target=_relay, args=[taps, round_trip / 2])
        self._relay.start()
        for tap in taps:
            os.close(tap)
