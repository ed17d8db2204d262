"""What the operator tells Prometheus of each job, and of itself."""

from collections.abc import Sequence

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from gossipjob_operator.cache import JobKey
from gossipjob_operator.job import Job
from gossipjob_operator.status import State

disable_created_metrics()  # They would double each counter's series.

RECONCILE_SECONDS = Histogram("gossipjob_reconcile_duration_seconds", "The time of one pass over a job.")
RECONCILE_ERRORS = Counter("gossipjob_reconcile_errors_total", "Passes that failed.")

_JOB = ["namespace", "gossipjob"]
_STATE = Gauge("gossipjob_state", "1 for the job's state.", [*_JOB, "state"])
_WANTED = Gauge("gossipjob_wanted_workers", "Pods that the job should have now.", _JOB)
_READY = Gauge("gossipjob_ready_workers", "Pods whose script has entered Gossip.", _JOB)
_FURTHEST = Gauge("gossipjob_furthest_step", "The highest step seen.", _JOB)
_REPLACEMENTS = Counter("gossipjob_replacements_total", "Pods that were lost.", [*_JOB, "reason"])
_REASONS = (
    "Crashed",
    "Deleted",
    "Disrupted",
    "Evicted",
    "ExitedEarly",
    "Hung",
    "OOMKilled",
    "Rejected",
    "Terminated",
)


def record(job: Job, losses: Sequence[str]) -> None:
    """Call once the job's status is written, so that a decision which is made again counts once."""
    key, status = (job.metadata.namespace, job.metadata.name), job.status
    for state in State:
        _STATE.labels(*key, state).set(state is status.state)
    _WANTED.labels(*key).set(job.spec.workers if status.state in (State.PENDING, State.RUNNING) else 0)
    _READY.labels(*key).set(status.ready)
    _FURTHEST.labels(*key).set(status.furthest_step)
    # Every reason starts at zero, as Prometheus sees no increase in a series' first sample.
    for reason in {*_REASONS, *losses}:
        _REPLACEMENTS.labels(*key, reason).inc(losses.count(reason))


def forget(key: JobKey) -> None:
    for metric in (_STATE, _WANTED, _READY, _FURTHEST, _REPLACEMENTS):
        metric.remove_by_labels(dict(zip(_JOB, key, strict=True)))
