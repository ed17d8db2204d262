"""The order of a pass, on which the ledger rests: the status first, and actions only once it is written."""

import asyncio
from itertools import count

import pytest

from gossipjob_operator import metrics
from gossipjob_operator.cache import Cache, JobKey
from gossipjob_operator.client import JOBS, PODS
from gossipjob_operator.poller import Poller
from gossipjob_operator.reconciler import Reconciler
from gossipjob_operator.status import Slot
from gossipjob_operator.worker_pod import worker_pod
from tests.operator.builders import UID, job

KEY = JobKey("team", "job")


class ApiServer:
    """A job that has shrunk to one worker, whose pod was preempted. It notes each request."""

    def __init__(self):
        self.requests, self.outage, self._versions = [], None, count(1)
        self.job = self.stored(job(workers=1).model_dump(mode="json"))
        preempted, surplus = (worker_pod(job(), Slot(index=index), one_node=False) for index in (0, 1))
        preempted["status"] = {"phase": "Failed", "reason": "Preempting"}
        self.cache = Cache(lambda key: None)
        self.cache.put(JOBS, self.job)
        for pod in (preempted, surplus):
            self.cache.put(PODS, self.stored(pod))

    def stored(self, body):
        version = str(next(self._versions))
        return body | {"metadata": {"uid": version} | body["metadata"] | {"resourceVersion": version}}

    def reconcile(self):
        asyncio.run(Reconciler(KEY, UID, self.cache, self, Poller(self, None)).reconcile())

    async def patch(self, path, changes):
        self.requests.append(f"patch {path.rpartition('/')[2]}")
        await asyncio.sleep(0)  # An action that does not wait for the answer would run now.
        if self.outage:
            raise self.outage
        if changes["metadata"]["resourceVersion"] != self.job["metadata"]["resourceVersion"]:
            return None
        self.job = self.stored(self.job | {"status": changes["status"]})
        return self.job

    async def create(self, kind, body):
        self.requests.append(f"create {body['metadata']['name'] if kind is PODS else kind.name}")
        return self.stored(body)

    async def delete(self, path, uid):
        self.requests.append(f"delete {path.rpartition('/')[2]}")


@pytest.fixture
def api():
    yield ApiServer()
    metrics.forget(KEY)


def test_the_status_is_written_then_acted_on_then_announced(api):
    api.reconcile()
    assert api.requests == [
        "patch status",
        "create NetworkPolicy",
        "create Secret",
        "create Service",
        "create job-0-1",
        "delete job-1-0",
        "create Event",
    ]


def test_nothing_is_done_if_the_job_has_changed_since_the_decision(api):
    api.job = api.stored(api.job)
    api.reconcile()
    assert api.requests == ["patch status"]


def test_nothing_is_done_if_the_write_fails(api):
    api.outage = TimeoutError()
    with pytest.raises(TimeoutError):
        api.reconcile()
    assert api.requests == ["patch status"]
