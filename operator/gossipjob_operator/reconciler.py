"""One job's loop: look, decide, write the status, act. Each job has its own, so none waits for another."""

import asyncio
import contextlib
import logging
import secrets
import time
from datetime import UTC, datetime

from gossipjob_operator import diagnosis, manifests, metrics
from gossipjob_operator.cache import Cache, JobKey
from gossipjob_operator.client import (
    API_FAILURES,
    CLAIMS,
    JOBS,
    PODS,
    POLICIES,
    SECRETS,
    SERVICES,
    UNREACHABLE,
    ApiError,
    Client,
    Kind,
)
from gossipjob_operator.decide import Plan, decide
from gossipjob_operator.events import post_events
from gossipjob_operator.job import Job
from gossipjob_operator.pod import STOP_DEADLINE, Pod
from gossipjob_operator.poller import Poller
from gossipjob_operator.resource import Json
from gossipjob_operator.status import Is, Note, Slot, State
from gossipjob_operator.worker_pod import worker_pod
from gossipjob_operator.world import World

logger = logging.getLogger(__name__)

AT_ONCE = 16  # A job's share of the connections.
PODS_A_PASS = 128  # A large job looks up this often, to notice that it was suspended or deleted.
REST_SECONDS = 0.1  # Between passes, so that a burst of changes makes one write.
LONGEST_RETRY_SECONDS = 15


class Refused(Exception):
    def __init__(self, note: Note) -> None:
        super().__init__(note.message)
        self.note = note


class Reconciler:
    def __init__(self, key: JobKey, uid: str, cache: Cache, client: Client, poller: Poller) -> None:
        self.uid = uid
        self.changed = asyncio.Event()
        self._key, self._cache, self._client, self._poller = key, cache, client, poller
        self._access_modes: list[str] | None = None
        self._refusal: Note | None = None
        self._refusals = 0
        self._create_after = 0.0

    async def run(self, poll_seconds: float) -> None:
        await asyncio.gather(self._keep_reconciling(), self._keep_polling(poll_seconds))

    async def _keep_reconciling(self) -> None:
        failures = 0
        while True:
            self.changed.clear()
            try:
                with metrics.RECONCILE_SECONDS.time(), metrics.RECONCILE_ERRORS.count_exceptions():
                    wait, failures = await self.reconcile(), 0
            except Exception as error:
                failures += 1
                wait = _retry_seconds(failures)
                await self._complain(error, announce=failures == 1)
            await asyncio.sleep(REST_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self.changed.wait()

    async def _keep_polling(self, seconds: float) -> None:
        """Apart from the passes, so that a worker that is slow to answer never delays a replacement."""
        while True:
            await asyncio.sleep(seconds)
            try:
                job = self._job()
                if job.status.completion_time:
                    return
                await self._poller.read_workers(job, self._pods())
                await self._poller.read_warnings(job, self._pods())
            except Exception as error:
                await self._complain(error, announce=False)
            self.changed.set()

    async def reconcile(self) -> float | None:
        """One pass. Returns the seconds until the next is due, or None if that takes a change."""
        job = self._job()
        await self._find_claim(job)
        plan = self._decide(job)
        if plan.status.state is State.FAILED and not job.status.completion_time:
            # Progress since the last poll would forgive the crashes.
            await self._poller.read_workers(job, self._pods())
            plan = self._decide(job)

        if plan.status != job.status and not await self._write_status(job, plan):
            return None  # The job has changed, and the watch is about to say how.
        job = job.model_copy(update={"status": plan.status})
        metrics.record(job, plan.losses)
        try:
            await self._act(job, plan)
        finally:
            await post_events(self._client, job, plan.events)

        waits = [(plan.wake_at - datetime.now(UTC)).total_seconds()] if plan.wake_at else []
        if self._refusal:
            waits.append(self._create_after - time.monotonic())
        return min(waits, default=None)

    def _job(self) -> Job:
        return Job.model_validate(self._cache.get(self._key, JOBS, self._key.name))

    def _pods(self) -> list[Pod]:
        return self._cache.pods(self._key, self.uid)

    def _decide(self, job: Job) -> Plan:
        world = World(
            pods=self._pods(),
            readings=self._poller.readings,
            frozen_since=self._poller.frozen_since,
            warnings=self._poller.warnings,
            access_modes=self._access_modes,
            refusal=self._refusal,
        )
        return decide(job, world, datetime.now(UTC).replace(microsecond=0))

    async def _find_claim(self, job: Job) -> None:
        name = job.spec.output.claim_name
        stale = self._access_modes is None or job.status.since(Is.SUSPENDED)  # It may have been made anew.
        if name and stale and not job.status.completion_time:
            claim = await self._client.get(CLAIMS.path(self._key.namespace, name))
            self._access_modes = claim["spec"]["accessModes"] if claim else None

    async def _write_status(self, job: Job, plan: Plan) -> bool:
        """Succeeds only on the version that was decided on, so even two operators count an end once."""
        changes = {
            "metadata": {"resourceVersion": job.metadata.resource_version},
            "status": plan.status.model_dump(mode="json"),
        }
        written = await self._client.patch(JOBS.path(*self._key, "status"), changes)
        self._remember(JOBS, written)
        return written is not None

    async def _act(self, job: Job, plan: Plan) -> None:
        if plan.expired:
            await self._client.delete(JOBS.path(*self._key), self.uid)
            return
        if time.monotonic() >= self._create_after:
            await self._try_creating(job, plan.create[:PODS_A_PASS])
        endings = [(self._stop, pod) for pod in plan.stop] + [(self._delete, pod) for pod in plan.delete]
        for start in range(0, len(endings), AT_ONCE):
            await asyncio.gather(*(end(pod) for end, pod in endings[start : start + AT_ONCE]))

    async def _try_creating(self, job: Job, slots: list[Slot]) -> None:
        """A refusal is kept for the next pass to report, and holds further tries back for a while."""
        before = self._refusal
        try:
            if slots or job.status.active:
                await self._create_network(job)
            await self._create_pods(job, slots)
            self._refusal, self._refusals = None, 0
        except Refused as refused:
            self._refusal, self._refusals = refused.note, self._refusals + 1
            self._create_after = time.monotonic() + _retry_seconds(self._refusals)
        if self._refusal != before:
            self.changed.set()

    async def _create_network(self, job: Job) -> None:
        if self._cache.get(self._key, POLICIES, job.network_name) is None:
            await self._create(POLICIES, manifests.network_policy(job))
        # The operator may not read Secrets. It makes the Service last, as proof that the Secret is there.
        if self._cache.get(self._key, SERVICES, job.network_name) is None:
            await self._create(SECRETS, manifests.secret(job, secrets.token_hex(32)))
            await self._create(SERVICES, manifests.service(job))

    async def _create_pods(self, job: Job, slots: list[Slot]) -> None:
        """In batches that double, so that a job whose pods are refused costs one request a try."""
        size = 1
        while slots:
            batch, slots, size = slots[:size], slots[size:], min(2 * size, AT_ONCE)
            results = await asyncio.gather(*(self._create_pod(job, s) for s in batch), return_exceptions=True)
            if error := next(filter(None, results), None):
                raise error

    async def _create_pod(self, job: Job, slot: Slot) -> None:
        one_node = job.status.since(Is.ON_ONE_NODE) is not None
        if await self._create(PODS, worker_pod(job, slot, one_node=one_node)):
            return
        name = job.pod_name(slot)
        holder = await self._client.get(PODS.path(self._key.namespace, name))
        if not holder or not job.labels.items() <= holder["metadata"].get("labels", {}).items():
            raise Refused(diagnosis.refusal(PODS.name, 409, f"{name} exists, and is not this job's"))
        self._remember(PODS, holder)

    async def _create(self, kind: Kind, manifest: Json) -> bool:
        try:
            created = await self._client.create(kind, manifest)
        except ApiError as error:
            raise Refused(diagnosis.refusal(kind.name, error.code, str(error))) from error
        if kind is not SECRETS:
            self._remember(kind, created)
        return created is not None

    async def _stop(self, pod: Pod) -> None:
        changes = {"metadata": {"uid": pod.uid}, "spec": {"activeDeadlineSeconds": STOP_DEADLINE}}
        self._remember(PODS, await self._client.patch(PODS.path(self._key.namespace, pod.name), changes))

    async def _delete(self, pod: Pod) -> None:
        self._remember(PODS, await self._client.delete(PODS.path(self._key.namespace, pod.name), pod.uid))

    def _remember(self, kind: Kind, body: Json | None) -> None:
        """The next pass must see this pass's writes, however far behind the watch is."""
        if body:
            self._cache.put(kind, body)

    async def _complain(self, error: Exception, *, announce: bool) -> None:
        is_bug = not isinstance(error, API_FAILURES)
        logger.warning("%s/%s: will retry after %r", *self._key, error, exc_info=is_bug)
        if announce and not isinstance(error, UNREACHABLE):
            note = Note("OperatorError", str(error), warning=True)
            with contextlib.suppress(ValueError):  # The job itself may be what cannot be read.
                await post_events(self._client, self._job(), [note])


def _retry_seconds(failures: int) -> float:
    return float(min(2 ** (failures - 1), LONGEST_RETRY_SECONDS))
