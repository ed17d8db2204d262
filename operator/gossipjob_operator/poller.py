"""Asks a job's workers how they are doing, and the kubelet's events why one has not started."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from pydantic import ConfigDict, TypeAdapter, ValidationError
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
        self.readings: dict[str, Sequence[Reading]] = {}
        self.warnings: dict[str, Note] = {}
        self._client, self._http = client, http
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._alive_at: dict[str, float] = {}
        self._starting: set[str] = set()

    async def read_workers(self, job: Job, pods: Sequence[Pod]) -> None:
        now = time.monotonic()
        ready = [pod for pod in pods if pod.ready and pod.ip and not pod.ending]
        ready.sort(key=lambda pod: (pod.started_at, pod.index))  # A newcomer may not know the progress yet.
        self._alive_at = {pod.uid: self._alive_at.get(pod.uid, float("-inf")) for pod in ready}
        timeout = job.spec.hang_timeout_seconds
        due = [
            pod for n, pod in enumerate(ready) if n < WITNESSES or now - self._alive_at[pod.uid] >= timeout
        ]
        answers = await asyncio.gather(*(self._read_pod(pod, job.processes) for pod in due))
        self.readings = {pod.uid: readings for pod, readings in zip(due, answers, strict=True) if readings}
        for uid, readings in self.readings.items():
            idle = (each.idle_seconds for each in readings if each.phase == Phase.STEPPING)
            self._alive_at[uid] = now - max(idle, default=0)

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

    async def _read_pod(self, pod: Pod, processes: int) -> list[Reading]:
        async with self._turns:
            answers = [await self._read(pod.ip or "", METRICS_PORT + rank) for rank in range(processes)]
        return [reading for reading in answers if reading]

    async def _read(self, host: str, port: int) -> Reading | None:
        """A user's code answers, so the answer is bounded, checked, and cannot send the operator on."""
        url = URL.build(scheme="http", host=host, port=port, path=STATUS_PATH)
        try:
            async with self._http.get(url, timeout=TIMEOUT, allow_redirects=False) as response:
                try:
                    await response.content.readexactly(LONGEST_ANSWER)
                except asyncio.IncompleteReadError as whole:
                    return _READING.validate_json(whole.partial)
        except (aiohttp.ClientError, TimeoutError, ValidationError):
            pass
        return None
