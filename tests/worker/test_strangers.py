"""What reaches a worker's ports without the secret, or with it but malformed."""

import json
import random
import socket
import struct
import time
from contextlib import ExitStack, closing, suppress

import pytest

from gossipjob.io.pipe import Pipe
from gossipjob.io.server import Server
from gossipjob.io.wire import RefusedError, Wire
from tests.worker.job import assert_exit, eventually, listeners


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=10)


def assert_unharmed(job, workers):
    received = workers[0].metric("gossip_peer_received_bytes_total", peer="1")
    eventually(lambda: workers[0].metric("gossip_peer_received_bytes_total", peer="1") > received)
    joiner = job.start(2, 2)
    joiner.takes_steps()
    eventually(lambda: workers[0].reading().members == 3)
    job.end_loops()
    assert_exit([*workers, joiner])
    assert not any("Traceback" in worker.log.read_text() for worker in workers)


@pytest.fixture
def workers(job):
    workers = job.start_all(2)
    workers[0].takes_steps()
    eventually(lambda: workers[0].reading().peers == 1)
    return workers


def test_garbage_and_idle_connections_on_every_port_do_no_harm(job, workers):
    ports = {port for _, port in listeners(workers[0].process.pid)}
    assert len(ports - {workers[0].port, workers[0].metrics_port}) == 1  # Gloo's
    generator = random.Random(0)
    starts = [
        b"",
        b"gossipjb",
        b"gossipjb\0\1",
        b"GET /",
        b"GET /metrics HTTP/1.1\r\n",
        b"\xff" * 8,
        bytes(8),
    ]
    with ExitStack() as idle:
        for port in ports:
            for _ in range(150):
                with suppress(OSError), connect(port) as stranger:
                    size = generator.choice([0, 1, 7, 8, 40, 74, 4000, 2**20])
                    stranger.sendall(generator.choice(starts) + generator.randbytes(size))
            for _ in range(200):
                idle.enter_context(connect(port)).sendall(generator.randbytes(generator.randrange(2)))
        assert_unharmed(job, workers)


def test_without_the_secret_a_stranger_learns_nothing(workers):
    with connect(workers[0].port) as stranger:
        with pytest.raises(RefusedError):
            Wire(stranger, "a guess", 10, dialled=True)
        assert stranger.recv(1) == b""
    assert workers[0].reading().members == 2


ODD = [
    None,
    -1,
    0,
    1e999,
    2**70,
    "",
    "x" * 999,
    [],
    [[]],
    {},
    {"id": 1},
    [{"id": "x"}],
    [None],
    "state",
    "edge",
]


def mutated(frame, generator):
    """A copy in which one value, at any depth, is odd."""
    key = generator.choice(list(frame))
    deeper = isinstance(frame[key], dict) and frame[key] and generator.random() < 0.8
    return frame | {key: mutated(frame[key], generator) if deeper else generator.choice(ODD)}


def overhear_a_hello(job):
    """The job looks for more workers at its spare ports, and so shows what a well-formed hello holds."""
    with socket.create_server(("127.0.0.1", job.ports[3])) as seat:
        seat.settimeout(60)
        with seat.accept()[0] as connection:
            return Wire(connection, "the secret", 10, dialled=False).receive()


def test_malformed_hellos_after_the_proof_do_no_harm(job, workers):
    generator, hello = random.Random(0), overhear_a_hello(job) | {"id": "stranger"}
    frames = [b"", b"[]", b"{", b"\xff", b"[" * 10**5, b"{}"]
    frames += [json.dumps(mutated(hello, generator)).encode() for _ in range(200)]
    for body in [*(struct.pack("!I", len(frame)) + frame for frame in frames), b"\xff\xff\xff\xff"]:
        with connect(workers[0].port) as connection:
            Wire(connection, "the secret", 10, dialled=True)
            connection.sendall(body)
    assert_unharmed(job, workers)


def test_malformed_frames_on_an_edge_break_that_edge_alone(job, workers):
    generator, hello = random.Random(0), overhear_a_hello(job)
    with connect(workers[0].port) as connection:
        wire = Wire(connection, "the secret", 10, dialled=True)
        wire.send(hello | {"want": "weights", "digest": None})
        while "header" not in (frame := wire.receive()):
            pass
    terms = {"number": 0, "start": 0, "stop": 2, "bits": 0, "share": 0.5, "reach": 1, "pace": 1}
    proper = {"members": [], "ledger": frame["header"]["ledger"], "clock": 0, "echo": 0, "terms": terms}
    opened = 0
    for number in range(120):
        me = {
            "id": "0",
            "index": 7,
            "address": f"127.0.0.1:{job.ports[7]}",
            "phase": "waiting",
            "version": 2 * number,
        }
        with connect(workers[0].port) as connection, suppress(OSError, RuntimeError):
            wire = Wire(connection, "the secret", 10, dialled=True)
            wire.send(hello | {"want": "edge", "id": "0", "members": [me]})
            wire.receive()
            pipe = Pipe(wire, 10)
            opened += 1
            wire.send(mutated(proper, generator) if number else proper)
            time.sleep(0.02)  # for a step to act on it
            del pipe
    assert opened > 60
    assert workers[0].metric("gossip_peer_failures_total", reason="protocol")[0] > 10
    assert_unharmed(job, workers)


def test_an_answer_ends_though_a_forked_child_holds_its_connection():
    with ExitStack() as stack:

        def answer(connection):
            stack.enter_context(connection.dup())  # as a fork just after `accept` leaves it
            connection.sendall(b"all of it")

        server = stack.enter_context(closing(Server(socket.create_server(("127.0.0.1", 0)), answer)))
        server.start()
        with connect(server.address.port) as connection, connection.makefile("rb") as stream:
            assert stream.read() == b"all of it"


def test_listening_beyond_loopback_needs_a_secret(job):
    worker = job.start(0, 1, env={"LISTEN": f":{job.ports[0]}", "SECRET": ""})
    assert worker.exit_code() == 1
    assert "Set GOSSIP_SECRET" in worker.log.read_text()
