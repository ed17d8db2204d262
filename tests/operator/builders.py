"""Jobs, pods and readings for the tables."""

from datetime import UTC, datetime, timedelta

from gossipjob.contract import Phase, Reading
from gossipjob_operator.job import Job
from gossipjob_operator.pod import Ending, Outcome, Pod

UID = "0123abcd-0000-0000-0000-000000000000"
NOW = datetime(2030, 1, 1, tzinfo=UTC)

FINISHED = Ending(Outcome.FINISHED, "Finished", "exited with the final model")
EVICTED = Ending(Outcome.DISRUPTED, "Disrupted", "was evicted")
TERMINATED = Ending(Outcome.TERMINATED, "Terminated", "exited with code 143")
CRASHED = Ending(Outcome.CRASHED, "Crashed", "exited with code 1: ValueError")


def at(seconds):
    return NOW + timedelta(seconds=seconds)


def job(name="job", status=None, **spec):
    metadata = {"name": name, "namespace": "team", "uid": UID, "generation": 1, "resourceVersion": "1"}
    defaults = {"workers": 2, "image": "image:1", "command": ["train"], "output": {"discard": True}}
    return Job.model_validate({"metadata": metadata, "spec": defaults | spec, "status": status or {}})


def pod(index, attempt=0, ending=None, **fields):
    """Running and ready, or terminal if it has an ending, unless `fields` say otherwise."""
    name = f"job-{index}-{attempt}"
    defaults = {"uid": name, "node": "node", "started_at": NOW, "ready": not ending, "terminal": bool(ending)}
    return Pod(name=name, owner=UID, index=index, attempt=attempt, ending=ending, **defaults | fields)


def pending(index, attempt=0, **fields):
    return pod(index, attempt, started_at=None, ready=False, **fields)


def reading(step=0, **fields):
    unknown = dict.fromkeys(("eta_seconds", "steps_per_second", "loss", "grad_norm"))
    zero = dict.fromkeys(("index", "members", "peers", "steps", "idle_seconds", "overflows"), 0)
    return Reading(
        **unknown | zero | {"phase": Phase.STEPPING, "job_step": step, "progress": step / 100} | fields
    )
