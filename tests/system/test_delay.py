import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from tests.network import Network


def test_a_delayed_network_slows_each_round_trip_and_loses_nothing():
    with Network(3) as network:
        network.delay(0.1)
        network.shape(50e6)
        near, _, far = network.hosts
        with far.inside():
            server = socket.create_server((far.address, 7000))
        with near.inside():
            client = socket.create_connection((far.address, 7000), timeout=10)
        with server, client, server.accept()[0] as peer, peer.makefile("rb") as incoming:
            peer.settimeout(10)
            trips = []
            for _ in range(5):
                began = time.monotonic()
                client.sendall(b"?")
                peer.sendall(incoming.read(1))
                client.recv(1)
                trips.append(time.monotonic() - began)
            assert 0.09 < min(trips) < 0.19

            message = random.randbytes(1_000_000)
            with ThreadPoolExecutor() as pool:
                pool.submit(client.sendall, message)
                assert incoming.read(len(message)) == message
