"""What the operator reports about a job. It is also all that the operator remembers across a restart."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from gossipjob_operator.resource import Model


class State(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    FINISHING = "Finishing"
    COMPLETE = "Complete"
    FAILED = "Failed"


class Is(StrEnum):
    """The types of condition."""

    RUNNING = "Running"
    WORKERS_READY = "WorkersReady"
    ON_ONE_NODE = "OnOneNode"
    SUSPENDED = "Suspended"
    TRAINED = "Trained"
    COMPLETE = "Complete"
    FAILED = "Failed"


@dataclass(frozen=True)
class Note:
    """Something to tell the user, in a condition or an event."""

    reason: str
    message: str
    warning: bool = False


class Condition(Model):
    """One fact about the job, in Kubernetes' standard form."""

    type: str
    """Running, WorkersReady, OnOneNode, Suspended, Trained, Complete or Failed."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in full."""
    last_transition_time: datetime
    """When the status last changed."""
    observed_generation: int
    """The generation of the spec that it describes."""


class Slot(Model):
    """The history of one worker index."""

    index: int
    """The worker's index."""
    attempt: int = 0
    """The worker's pod is named JOB-INDEX-ATTEMPT."""
    crashes: int = 0
    """Its crashes since the job last made progress, which backoffLimit bounds."""
    streak: int = 0
    """Its crashes and terminations since it last ran for ten minutes. Each doubles the next wait."""
    retry_time: datetime | None = None
    """The next pod is not created before this time."""


class FailingNode(Model):
    """A node on which workers have crashed."""

    name: str
    """The node's name."""
    crashes: int
    """How many workers crashed there."""


class Status(Model):
    """The job as the operator last saw it."""

    state: State | None = None
    """Pending, Running, Suspended, Finishing (the model is saved; some workers still run), Complete
    or Failed."""
    reason: str | None = None
    """Why the job is stuck, short of workers or failed, in one word."""
    message: str | None = None
    """Why the job is stuck, short of workers or failed, in full."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The standard conditions, for `kubectl wait`."""

    active: int = 0
    """Workers that have a pod which has not ended."""
    ready: int = 0
    """Workers whose script has entered Gossip."""
    workers: str | None = None
    """Ready and wanted workers, such as 3/4."""
    selector: str | None = None
    """The label selector of the job's pods."""
    starting_workers: int | None = None
    """The size that the job started with, which sets its budget of steps."""

    step: int | None = None
    """How far the job is, in the script's steps."""
    furthest_step: int = 0
    """The highest step seen. Only passing it counts as progress."""
    progress: str | None = None
    """The share of the budget that is done."""
    loss: str | None = None
    """One worker's recent training loss."""
    eta: str | None = None
    """The time left at the present speed."""

    start_time: datetime | None = None
    """When the job started or last resumed."""
    completion_time: datetime | None = None
    """When the job completed or failed."""

    slots: list[Slot] = Field(default=[])
    """The workers that have been replaced."""
    failing_nodes: list[FailingNode] = Field(default=[])
    """The latest nodes with crashes. New pods avoid those with two or more."""
    last_crash: str | None = None
    """The latest crash: its pod, exit code and last line of output."""

    def condition(self, kind: Is) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)

    def since(self, kind: Is) -> datetime | None:
        """When the condition became true; None if it is not."""
        found = self.condition(kind)
        return found.last_transition_time if found and found.status == "True" else None
