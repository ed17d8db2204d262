"""The poller against a real HTTP server on loopback."""

import asyncio
import dataclasses
import json
import socket

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gossipjob_operator import poller
from tests.operator.builders import job, pod, reading


def answer(**fields):
    return json.dumps(dataclasses.asdict(reading(7)) | fields)


@pytest.fixture
def poll(monkeypatch):
    """Polls `workers` pods that all give one answer. Returns each round's readings."""

    async def rounds(text, workers=1, count=1, **response):
        async def respond(request):
            return web.Response(text=text, **response)

        async with RawTestServer(respond) as server, aiohttp.ClientSession() as http:
            monkeypatch.setattr(poller, "METRICS_PORT", server.port)
            subject, results = poller.Poller(None, http), []
            for _ in range(count):
                pods = [pod(index, ip=server.host) for index in range(workers)]
                await subject.read_workers(job(hangTimeoutSeconds=600), pods)
                results.append(subject.readings)
            return results

    return lambda *arguments, **options: asyncio.run(rounds(*arguments, **options))


def test_a_newer_worker_may_say_more(poll):
    (readings,) = poll(answer(added_later=1))
    assert readings["job-0-0"].job_step == 7


@pytest.mark.parametrize(
    "text",
    ["", "<html>", answer(job_step="many"), answer(progress=float("nan")), answer(padding="x" * 70000)],
    ids=["empty", "html", "type", "nan", "huge"],
)
def test_a_bad_answer_is_no_reading(poll, text):
    assert poll(text) == [{}]


@pytest.mark.parametrize(("idle_seconds", "polled"), [(0, [20, 2]), (600, [20, 20])])
def test_only_workers_that_could_have_hung_are_asked_again(poll, idle_seconds, polled):
    assert [len(each) for each in poll(answer(idle_seconds=idle_seconds), workers=20, count=2)] == polled


@pytest.mark.parametrize(
    ("listening", "probe_fails", "frozen"),
    [(True, True, True), (True, False, False), (False, True, False)],
    ids=["frozen", "cut off from the operator alone", "past its training"],
)
def test_a_freeze_is_an_open_port_that_nobody_gets_an_answer_from(
    monkeypatch, listening, probe_fails, frozen
):
    async def frozen_since():
        async with aiohttp.ClientSession() as http:
            subject = poller.Poller(None, http)
            await subject.read_workers(
                job(), [pod(0, ip="127.0.0.1", ready=not probe_fails, silent=probe_fails)]
            )
            return subject.frozen_since

    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        monkeypatch.setattr(poller, "METRICS_PORT", port.getsockname()[1])
        if listening:
            port.listen()
            monkeypatch.setattr(poller, "TIMEOUT", aiohttp.ClientTimeout(total=0.05))
        assert bool(asyncio.run(frozen_since())) == frozen
