from hypothesis import given, settings
from hypothesis import strategies as st

from gossipjob_operator.cache import Cache, JobKey
from gossipjob_operator.client import PODS, SERVICES
from tests.operator.builders import UID

KEY = JobKey("team", "job")


def body(name, version, uid="pod"):
    metadata = {
        "name": name,
        "namespace": KEY.namespace,
        "uid": uid,
        "resourceVersion": str(version),
        "labels": {"gossipjob.dev/name": KEY.name},
        "ownerReferences": [{"kind": "GossipJob", "uid": UID}],
    }
    return {"metadata": metadata, "spec": {}}


# One name's life: created, changed, deleted, and created again. 9 < 10 only as numbers.
LIFE = [(8, "old", False), (9, "old", False), (10, "old", True), (11, "new", False)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(LIFE), min_size=1))
def test_the_newest_word_wins_in_any_order(news):
    cache = Cache(lambda key: None)
    for version, uid, deleted in news:
        cache.put(PODS, body("job-0-0", version, uid), deleted=deleted)
    _, uid, deleted = max(news)
    assert [pod.uid for pod in cache.pods(KEY, UID)] == ([] if deleted else [uid])


def test_a_list_removes_what_a_watch_missed_and_nothing_newer():
    woken = []
    cache = Cache(woken.append)
    for name, version in (("job-0-0", 1), ("job-1-0", 2), ("job-2-0", 9)):
        cache.put(PODS, body(name, version))
    cache.put(SERVICES, body("service", 1))
    woken.clear()

    cache.prune(PODS, "elsewhere", set(), version=5)
    cache.prune(PODS, None, {("team", "job-0-0")}, version=5)
    assert [pod.name for pod in cache.pods(KEY, UID)] == ["job-0-0", "job-2-0"]
    assert cache.get(KEY, SERVICES, "service") is not None
    assert woken == [KEY]


def test_deleted_jobs_leave_nothing_behind():
    cache = Cache(lambda key: None)
    cache.put(PODS, body("job-0-0", 1), deleted=True)
    cache.prune(PODS, None, set(), version=2)
    assert cache.job_keys() == []
