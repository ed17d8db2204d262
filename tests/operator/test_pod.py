import pytest

from gossipjob_operator.pod import Outcome, read_pod
from tests.operator.builders import UID, at


def body(status, **metadata):
    owners = [{"kind": "GossipJob", "uid": UID}]
    metadata = {"name": "job-7-12-3", "uid": "pod", "ownerReferences": owners} | metadata
    return {"metadata": metadata, "spec": {}, "status": status}


def worker(ready=False, **state):
    sidecar = {"name": "sidecar", "state": {"terminated": {"exitCode": 9}}}
    return {"containerStatuses": [sidecar, {"name": "worker", "ready": ready, "state": state}]}


def exited(code, **fields):
    return worker(terminated={"exitCode": code} | fields)


def condition(kind, status, **fields):
    return {"conditions": [{"type": kind, "status": status} | fields]}


PREEMPTED = condition("DisruptionTarget", "True", reason="PreemptionByScheduler")
BAD_INIT = {"name": "fetch", "state": {"terminated": {"exitCode": 2, "message": "no such bucket"}}}


@pytest.mark.parametrize(
    ("pod", "outcome", "detail"),
    [
        (body(exited(0)), Outcome.FINISHED, "final model"),
        (body(exited(143)), Outcome.TERMINATED, "SIGTERM"),
        (body(exited(143) | PREEMPTED), Outcome.DISRUPTED, "PreemptionByScheduler"),
        (body(exited(137) | {"reason": "DeadlineExceeded"}), Outcome.TERMINATED, "activeDeadlineSeconds"),
        (body(exited(1, message="Traceback\nValueError: x\n\n")), Outcome.CRASHED, "code 1: ValueError: x"),
        (body(exited(137) | {"reason": "Evicted"} | PREEMPTED), Outcome.DISRUPTED, "disrupted"),
        (
            body(exited(1, message="torch.AcceleratorError: ECC\nCompile with DSA")),
            Outcome.CRASHED,
            "Error: ECC",
        ),
        (body(exited(1, message="OSError: caught\ngossipjob: cannot join")), Outcome.CRASHED, "cannot join"),
        (body(exited(137)), Outcome.CRASHED, "code 137"),
        (body(exited(137, reason="OOMKilled")), Outcome.CRASHED, "out of memory"),
        (body(exited(137, reason="ContainerStatusUnknown")), Outcome.DISRUPTED, "lost"),
        (body(exited(1) | PREEMPTED), Outcome.DISRUPTED, "PreemptionByScheduler"),
        (body(exited(0) | PREEMPTED), Outcome.DISRUPTED, "PreemptionByScheduler"),
        (body(exited(0), deletionTimestamp="2030-01-01T00:00:00Z"), Outcome.DISRUPTED, "deleted"),
        (
            body(exited(137) | {"reason": "Evicted", "message": "over its limit"}),
            Outcome.CRASHED,
            "over its limit",
        ),
        (body({"phase": "Failed", "reason": "Evicted", "message": "full"}), Outcome.CRASHED, "rejected"),
        (body({"phase": "Failed", "reason": "NodeShutdown"}), Outcome.DISRUPTED, "ended by its node"),
        (body({"phase": "Failed", "message": "no healthy GPU"}), Outcome.CRASHED, "no healthy GPU"),
        (body({"phase": "Failed", "initContainerStatuses": [BAD_INIT]}), Outcome.CRASHED, "no such bucket"),
    ],
)
def test_how_a_worker_ended(pod, outcome, detail):
    ending = read_pod(pod).ending
    assert ending.outcome is outcome
    assert detail in ending.detail


def test_a_sidecars_exit_is_not_the_workers():
    pod = read_pod(body(worker(ready=True, running={"startedAt": "2030-01-01T00:00:00Z"})))
    assert (pod.index, pod.attempt, pod.ready, pod.ending) == (12, 3, True, None)


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ({}, None),
        (worker(waiting={"reason": "ContainerCreating"}), None),
        (worker(waiting={"reason": "ErrImagePull"}), "ImagePullFailed"),
        (worker(waiting={"reason": "ImagePullBackOff"}), "ImagePullFailed"),
        (worker(waiting={"reason": "CreateContainerConfigError"}), "CreateContainerConfigError"),
        (condition("PodScheduled", "False", reason="SchedulingGated"), "SchedulingGated"),
    ],
)
def test_why_a_pod_has_not_started(status, reason):
    obstacle = read_pod(body(status)).obstacle
    assert (obstacle and obstacle.reason) == reason


@pytest.mark.parametrize(("unready_at", "silent"), [(-1, False), (0, False), (30, True)])
def test_a_worker_that_never_answered_is_not_silent(unready_at, silent):
    unready = condition("ContainersReady", "False", lastTransitionTime=at(unready_at).isoformat())
    status = worker(running={"startedAt": at(0).isoformat()}) | unready
    assert read_pod(body(status)).silent == silent
    assert read_pod(body(status)).unready_since == at(max(unready_at, 0))


def test_a_pod_that_only_borrows_the_label_is_ignored():
    assert read_pod(body({}, ownerReferences=[])) is None
    assert read_pod(body({}, name="debug")) is None
