"""Keeps the cache true, and one reconciler running for each job in it."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

from gossipjob_operator import metrics
from gossipjob_operator.cache import Cache, JobKey
from gossipjob_operator.client import API_FAILURES, JOBS, PODS, POLICIES, SERVICES, Client, Kind
from gossipjob_operator.poller import Poller
from gossipjob_operator.reconciler import Reconciler
from gossipjob_operator.resource import NAME_LABEL, Json

logger = logging.getLogger(__name__)

SELECTORS = {PODS: NAME_LABEL, SERVICES: NAME_LABEL, POLICIES: NAME_LABEL, JOBS: ""}
"""What is watched. The API server does the filtering, so other workloads cost the operator nothing."""

RESYNC_SECONDS = 60
SETTLE_SECONDS = 2  # so that the events of one lost watch lead to one list


class _Running(NamedTuple):
    reconciler: Reconciler
    task: asyncio.Task[None]


class Controller:
    def __init__(self, client: Client, namespaces: Sequence[str], poll_seconds: float) -> None:
        self._client = client
        self._scopes: Sequence[str | None] = namespaces or [None]
        self._poll_seconds = poll_seconds
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True), auto_decompress=False
        )
        self._cache = Cache(self._wake)
        self._running: dict[JobKey, _Running] = {}
        self._relisted = asyncio.Event()
        self._resyncing: asyncio.Task[None] | None = None

    @property
    def jobs(self) -> int:
        return len(self._running)

    async def start(self) -> None:
        """No job is reconciled before all pods are known."""
        await self._resync()
        self._resyncing = asyncio.create_task(self._keep_resyncing())
        for key in self._cache.job_keys():
            self._wake(key)

    async def close(self) -> None:
        tasks = [each.task for each in self._running.values()] + (
            [self._resyncing] if self._resyncing else []
        )
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._http.close()
        await self._client.close()

    def observe(self, kind: Kind, change: str | None, body: Json) -> None:
        """An event from a watch. Its type is None when kopf lost the watch and had to list again."""
        self._cache.put(kind, body, deleted=change == "DELETED")
        if change is None:
            self._relisted.set()

    def _wake(self, key: JobKey) -> None:
        """Tell a job's reconciler of a change. One starts for a new job, and ends with its job."""
        if not self._resyncing:
            return  # `start` has not seen all pods yet.
        job = self._cache.get(key, JOBS, key.name)
        uid = job["metadata"]["uid"] if job else None
        if key in self._running and self._running[key].reconciler.uid != uid:
            self._running.pop(key).task.cancel()
            metrics.forget(key)
        if key in self._running:
            self._running[key].reconciler.changed.set()
        elif uid:
            reconciler = Reconciler(key, uid, self._cache, self._client, Poller(self._client, self._http))
            self._running[key] = _Running(reconciler, asyncio.create_task(reconciler.run(self._poll_seconds)))

    async def _keep_resyncing(self) -> None:
        """kopf does not report what was deleted while its watch was down; only a list of our own shows it.

        The same list bounds the harm of a watch that has gone quiet for any other reason.
        """
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RESYNC_SECONDS):
                    await self._relisted.wait()
            await asyncio.sleep(SETTLE_SECONDS)
            self._relisted.clear()
            try:
                await self._resync()
            except Exception as error:
                is_bug = not isinstance(error, API_FAILURES)
                logger.warning("cannot list, will retry: %r", error, exc_info=is_bug)
                self._relisted.set()

    async def _resync(self) -> None:
        for kind, selector in SELECTORS.items():
            for namespace in self._scopes:
                listed, version = set(), 0
                async for page in self._client.pages(kind.path(namespace), labelSelector=selector):
                    version = int(page["metadata"]["resourceVersion"])
                    for body in page["items"]:
                        listed.add((body["metadata"]["namespace"], body["metadata"]["name"]))
                        self._cache.put(kind, body)
                self._cache.prune(kind, namespace, listed, version)
