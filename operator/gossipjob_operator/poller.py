"""Asks a job's workers how they are doing, and the kubelet's events why one has not started."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import aiohttp
from pydantic import ConfigDict, TypeAdapter
from yarl import URL

from gossipjob.contract import METRICS_PORT, STATUS_PATH, Phase, Reading
from gossipjob_operator.client import EVENTS, Client
from gossipjob_operator.job import Job
from gossipjob_operator.pod import Pod
from gossipjob_operator.status import Note

WITNESSES = 2  # Every worker knows the job's progress, so a few speak for all.
AT_ONCE = 16
TIMEOUT = aiohttp.ClientTimeout(total=3)
LONGEST_ANSWER = 65536


@dataclass(frozen=True, kw_only=True)
class _FiniteReading(Reading):
    __pydantic_config__ = ConfigDict(allow_inf_nan=False)


_READING = TypeAdapter(_FiniteReading)


class Poller:
    """For one job. A worker that stepped recently cannot hang before its timeout, so it is left alone."""

    def __init__(self, client: Client, http: aiohttp.ClientSession) -> None:
        self.readings: dict[str, Reading] = {}
        self.frozen_since: dict[str, datetime] = {}
        self.warnings: dict[str, Note] = {}
        self._client, self._http = client, http
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._alive_at: dict[str, datetime] = {}
        self._starting: set[str] = set()

    async def read_workers(self, job: Job, pods: Sequence[Pod]) -> None:
        now, timeout = datetime.now(UTC), job.spec.hang_timeout_seconds
        workers = [pod for pod in pods if (pod.ready or pod.silent) and not pod.ending]
        # The oldest first, as a newcomer may not know the progress yet.
        workers.sort(key=lambda pod: (pod.silent, pod.started_at, pod.index))
        self._alive_at = {pod.uid: self._alive_at[pod.uid] for pod in workers if pod.uid in self._alive_at}

        def in_doubt(pod: Pod) -> bool:
            alive_at = self._alive_at.get(pod.uid)
            return pod.silent or alive_at is None or (now - alive_at).total_seconds() >= timeout

        due = workers[:WITNESSES] + list(filter(in_doubt, workers[WITNESSES:]))
        answers = await asyncio.gather(*(self._ask(pod) for pod in due))
        was_frozen, self.readings, self.frozen_since = self.frozen_since, {}, {}
        for pod, answer in zip(due, answers, strict=True):
            self._alive_at.pop(pod.uid, None)
            if isinstance(answer, Reading):
                self.readings[pod.uid] = answer
                idle = answer.idle_seconds if answer.phase == Phase.STEPPING else 0
                self._alive_at[pod.uid] = now - timedelta(seconds=min(max(0, idle), timeout))
            # It takes a second witness, the kubelet's probe, to rule out that the network is at fault.
            # A closed port is not frozen: the script is outside Gossip.
            elif isinstance(answer, TimeoutError) and pod.silent:
                self.frozen_since[pod.uid] = was_frozen.get(pod.uid, now)

    async def read_warnings(self, job: Job, pods: Sequence[Pod]) -> None:
        """A volume that will not mount shows only in events. Look at one pod that was slow last time too."""
        starting = {
            pod.uid for pod in pods if pod.node and not (pod.started_at or pod.ending or pod.obstacle)
        }
        slow, self._starting = starting & self._starting, starting
        if not slow:
            return
        uid = next(iter(slow & self.warnings.keys()), min(slow))
        selector = f"involvedObject.uid={uid},type=Warning"
        found = await self._client.get(EVENTS.path(job.metadata.namespace), fieldSelector=selector) or {}
        events = [each for each in found.get("items", []) if each.get("reason") != "FailedScheduling"]
        if events:
            latest = max(events, key=lambda event: event.get("lastTimestamp") or "")
            self.warnings = {uid: Note(latest["reason"], latest.get("message", ""), warning=True)}

    async def _ask(self, pod: Pod) -> Reading | Exception:
        async with self._turns:
            try:
                return await self._read(pod.ip or "")
            except (TimeoutError, aiohttp.ClientError, ValueError) as error:
                return error

    async def _read(self, host: str) -> Reading:
        """A user's code answers, so the answer is bounded, checked, and cannot send the operator on."""
        url = URL.build(scheme="http", host=host, port=METRICS_PORT, path=STATUS_PATH)
        async with self._http.get(url, timeout=TIMEOUT, allow_redirects=False) as response:
            try:
                await response.content.readexactly(LONGEST_ANSWER)
            except asyncio.IncompleteReadError as whole:
                return _READING.validate_json(whole.partial)
        raise ValueError("the answer is too long")
