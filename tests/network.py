"""Hosts on one machine: network namespaces on a switch that has no route out. Needs root."""

import ctypes
import secrets
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    port: str  # on the switch

    def enter(self):
        with Path("/run/netns", self.namespace).open() as namespace:
            _set_namespace(namespace)

    @contextmanager
    def inside(self):
        """Sockets that this thread makes meanwhile are the host's."""
        with Path("/proc/thread-self/ns/net").open() as home:
            self.enter()
            try:
                yield
            finally:
                _set_namespace(home)


class Network:
    def __init__(self, size):
        self.switch = f"gossip-{secrets.token_hex(3)}"
        self.hosts = [Host(f"{self.switch}-{i}", f"10.77.0.{i + 1}", f"port{i}") for i in range(size)]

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
        for namespace in [self.switch, *(host.namespace for host in self.hosts)]:
            ip("netns", "delete", namespace)

    def split(self, *apart):
        """Packets between these hosts and the others vanish. With no hosts, the network is whole."""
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
