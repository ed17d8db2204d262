"""The little that the operator needs to know about a pod, read once from the API's JSON."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum, auto

from gossipjob.contract import EXIT_TERMINATED, error_line
from gossipjob_operator.resource import KIND, WORKER_CONTAINER, Json
from gossipjob_operator.status import Note

STOP_DEADLINE = 1
"""Setting `activeDeadlineSeconds` to this ends a pod's containers and, unlike deletion, keeps its logs."""

# A pod's `status.reason` when the kubelet ended it for no fault of the script's.
TAKEN_AWAY = {"Preempting", "Shutdown", "NodeShutdown", "Terminated"}
# A container's reason when its node restarted or its runtime lost track of it.
LOST = {"ContainerStatusUnknown", "Unknown"}
STARTING = {"ContainerCreating", "PodInitializing"}
PULL_ERRORS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}


class Outcome(Enum):
    FINISHED = auto()
    DISRUPTED = auto()  # the cluster took it away
    TERMINATED = auto()  # it was told to leave, which may be the job's own doing
    CRASHED = auto()


@dataclass(frozen=True, slots=True)
class Ending:
    """How a worker ended. Its pod may linger, for a sidecar or on a lost node."""

    outcome: Outcome
    reason: str
    detail: str  # completes "Pod NAME ..."


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod:
    name: str
    uid: str
    owner: str  # the job's uid
    index: int
    attempt: int
    node: str | None = None
    ip: str | None = None
    started_at: datetime | None = None  # the worker's container
    ended_at: datetime | None = None
    ready: bool = False
    unready_since: datetime | None = None  # while its container runs
    silent: bool = False  # it answered its probe once, and no longer does
    obstacle: Note | None = None  # why it has not started
    ending: Ending | None = None
    terminal: bool = False  # no container runs, and it holds no resources
    stopping: bool = False  # it has the STOP_DEADLINE
    gone_by: datetime | None = None  # it is being deleted, and this is the end of its grace period


def read_pod(body: Json) -> Pod | None:
    """None for a pod that no GossipJob made."""
    metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
    owner = _find(metadata.get("ownerReferences"), kind=KIND)
    numbers = re.search(r"-(\d+)-(\d+)$", metadata["name"])
    if not owner or not numbers:
        return None
    worker = _find(status.get("containerStatuses"), name=WORKER_CONTAINER)
    state = worker.get("state", {})
    started_at = _time((state.get("running") or state.get("terminated") or {}).get("startedAt"))
    unready = _find(status.get("conditions"), type="ContainersReady", status="False")
    unready_at = None if worker.get("ready") else _time(unready.get("lastTransitionTime"))
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        owner=owner["uid"],
        index=int(numbers[1]),
        attempt=int(numbers[2]),
        node=spec.get("nodeName"),
        ip=status.get("podIP"),
        started_at=started_at,
        ended_at=_time(state.get("terminated", {}).get("finishedAt")),
        ready=worker.get("ready", False),
        unready_since=max(started_at, unready_at) if started_at and unready_at else None,
        silent=bool(started_at and unready_at and unready_at > started_at),
        obstacle=_obstacle(status),
        ending=_ending(metadata, status, state.get("terminated")),
        terminal=status.get("phase") in ("Succeeded", "Failed"),
        stopping=spec.get("activeDeadlineSeconds") == STOP_DEADLINE,
        gone_by=_time(metadata.get("deletionTimestamp")),
    )


def _ending(metadata: Json, status: Json, exited: Json | None) -> Ending | None:
    # Disruption comes first: whatever code a worker exits with when it is taken away says nothing of
    # the script. If it had in fact finished, its replacement finds the final model and exits with 0.
    if target := _find(status.get("conditions"), type="DisruptionTarget", status="True"):
        return Ending(Outcome.DISRUPTED, "Disrupted", f"was disrupted ({target.get('reason')})")
    if "deletionTimestamp" in metadata:
        return Ending(Outcome.DISRUPTED, "Deleted", "was deleted")
    # An eviction under a node's pressure has the condition above. Without it, the pod broke a storage
    # limit of its own, or was turned away on arrival. Replacing those at once would spin.
    if status.get("reason") == "Evicted" and status.get("containerStatuses"):
        return Ending(Outcome.CRASHED, "Evicted", f"was evicted: {status.get('message')}")
    if status.get("reason") in TAKEN_AWAY:
        return Ending(Outcome.DISRUPTED, "Disrupted", f"was ended by its node: {status.get('message')}")
    if status.get("reason") == "DeadlineExceeded":
        return Ending(Outcome.TERMINATED, "Terminated", "ran past the template's activeDeadlineSeconds")
    if exited:
        return _exit(exited)
    if status.get("phase") != "Failed":
        return None
    for container in reversed(status.get("initContainerStatuses", [])):
        if (exited := container.get("state", {}).get("terminated")) and exited["exitCode"]:
            end = _exit(exited)
            return replace(end, detail=f"has an init container, {container['name']}, that {end.detail}")
    return Ending(Outcome.CRASHED, "Rejected", f"was rejected by its node: {status.get('message')}")


def _exit(exited: Json) -> Ending:
    code, reason = exited["exitCode"], exited.get("reason")
    if code == 0:
        return Ending(Outcome.FINISHED, "Finished", "exited with the final model")
    if code == EXIT_TERMINATED:
        detail = f"exited with code {code}, as on SIGTERM, but was neither evicted nor deleted"
        return Ending(Outcome.TERMINATED, "Terminated", detail)
    if reason in LOST:
        return Ending(Outcome.DISRUPTED, "Disrupted", "was lost by its node")
    if reason == "OOMKilled":
        detail = f"ran out of memory (exit code {code}): raise the memory limit in the template"
        return Ending(Outcome.CRASHED, "OOMKilled", detail)
    # The kubelet puts the end of the log in `message`, so the operator needs no right to read logs.
    line = error_line(exited.get("message", ""))[:500]
    return Ending(Outcome.CRASHED, "Crashed", f"exited with code {code}{line and f': {line}'}")


def _obstacle(status: Json) -> Note | None:
    if unscheduled := _find(status.get("conditions"), type="PodScheduled", status="False"):
        reason = unscheduled.get("reason", "Unschedulable")
        return Note(reason, unscheduled.get("message", ""), warning=reason != "SchedulingGated")
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container.get("state", {}).get("waiting", {})
        reason = waiting.get("reason")
        if reason and reason not in STARTING:
            # One name for the pull errors, because the kubelet alternates between them.
            reason = "ImagePullFailed" if reason in PULL_ERRORS else reason
            return Note(reason, waiting.get("message", ""), warning=True)
    return None


def _find(items: list[Json] | None, **fields: str) -> Json:
    return next((item for item in items or [] if fields.items() <= item.items()), {})


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
