import pytest
from prometheus_client import REGISTRY, generate_latest

from gossipjob_operator import metrics
from gossipjob_operator.cache import JobKey
from gossipjob_operator.decide import decide
from gossipjob_operator.status import State
from gossipjob_operator.world import World
from tests.monitoring import documented, served
from tests.operator.builders import CRASHED, EVICTED, FINISHED, NOW, job, pod


@pytest.fixture(autouse=True)
def forget_the_jobs():
    yield
    for name in ("job", "other"):
        metrics.forget(JobKey("team", name))


def reconcile(before, *pods):
    plan = decide(before, World(pods=pods), NOW)
    after = before.model_copy(update={"status": plan.status})
    metrics.record(after, plan.losses)
    return after


def value(name, of="job", **labels):
    return REGISTRY.get_sample_value(f"gossipjob_{name}", {"namespace": "team", "gossipjob": of} | labels)


@pytest.mark.parametrize(
    ("spec", "pods", "state", "wanted", "ready"),
    [
        ({}, [], "Pending", 2, 0),
        ({}, [pod(0)], "Running", 2, 1),
        ({"suspend": True}, [pod(0)], "Suspended", 0, 0),
        ({}, [pod(0, 0, FINISHED)], "Complete", 0, 0),
    ],
)
def test_the_gauges_follow_the_status(spec, pods, state, wanted, ready):
    reconcile(job(), pod(0), pod(1))
    reconcile(job(**spec), *pods)
    assert [each for each in State if value("state", state=each)] == [state]
    assert (value("wanted_workers"), value("ready_workers")) == (wanted, ready)


def test_a_loss_counts_once_and_shrinking_is_none():
    pods = pod(0, 0, EVICTED), pod(1, 0, EVICTED), pod(2, 0, CRASHED), pod(3)
    reconcile(reconcile(job(workers=3), *pods), *pods)
    counts = [value("replacements_total", reason=reason) for reason in ("Disrupted", "Crashed", "Deleted")]
    assert counts == [2, 1, 0]


def test_a_deleted_job_takes_only_its_own_series():
    reconcile(job())
    reconcile(job("other"))
    metrics.forget(JobKey("team", "job"))
    assert 'gossipjob="job"' not in generate_latest().decode()
    assert value("wanted_workers", of="other") == 2


def test_the_docs_list_what_the_operator_serves():
    reconcile(job())
    assert served(generate_latest().decode(), "gossipjob_") == documented("gossipjob_")
