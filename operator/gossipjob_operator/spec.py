"""What a user asks for. The API server enforces every bound and rule here, through the generated CRD."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gossipjob.contract import BIT_WIDTHS, MAX_PEERS, MAX_WORKERS, Rule
from gossipjob_operator.resource import Json, Model

MAX_GPUS = 16
MAX_SECONDS = 10 * 365 * 24 * 3600
DNS_NAME = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"


def rule(cel: str, otherwise: str) -> Json:
    return {"rule": cel, "message": otherwise}


def rules(*each: Json) -> Json:
    return {"x-kubernetes-validations": list(each)}


def fixed(field: str, *, unless_suspended: bool = False) -> Json:
    unchanged = f"self.{field} == oldSelf.{field}"
    if unless_suspended:
        advice = "can change only while the job is suspended: set suspend to true first"
        return rule(f"oldSelf.suspend || {unchanged}", f"{field} {advice}")
    return rule(unchanged, f"{field} cannot change: create a new job instead")


class Output(Model):
    """Where the model, the summary and the checkpoints go. Set exactly one field."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                "[has(self.claimName), has(self.url), has(self.discard) && self.discard].exists_one(x, x)",
                "set exactly one of claimName, url and discard: true",
            )
        )
    )

    claim_name: str | None = Field(default=None, max_length=253, pattern=DNS_NAME)
    """A PersistentVolumeClaim, mounted at /output. The job writes to the folder that has its name.
    Unless the claim is ReadWriteMany, all workers run on one node."""

    url: str | None = Field(
        default=None,
        max_length=2048,
        json_schema_extra=rules(
            rule("self.matches('^[a-z][a-z0-9+]*://.')", "must be a URL, such as s3://bucket/folder")
        ),
    )
    """A folder as an fsspec URL, such as s3://bucket/run-1 or gs://bucket/run-1."""

    discard: bool | None = None
    """Keep nothing: the model and the checkpoints go with the pods."""


class Gossip(Model):
    """How workers mix their weights. A field that is set wins over the script's argument to Gossip."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                f"!has(self.fanout) || (has(self.rule) && self.rule == '{Rule.PUSH_SUM}')",
                f"fanout needs rule: {Rule.PUSH_SUM}",
            )
        )
    )

    rule: Literal[Rule.PAIR, Rule.PUSH_SUM] | None = None
    """pair averages with one peer at a time; push-sum sends shares to several. Default: pair."""

    fanout: int | None = Field(default=None, ge=1, le=MAX_PEERS)
    """With push-sum, the peers that a worker sends to in a round. Default: 1."""

    bits: int | None = Field(default=None, json_schema_extra={"enum": list(BIT_WIDTHS)})
    """The most bits sent for a weight in an exchange. Slow links use fewer. Default: 2."""

    boost: bool | None = None
    """Raise the rate of optimizers like Adam, so that DDP's stays the right one. Set it to false if the
    rate was tuned under gossip. Default: true."""

    timeout_seconds: int | None = Field(default=None, ge=1, le=3600)
    """How long a silent peer is waited for before its edge is closed. Default: 10."""


class Checkpoint(Model):
    """When the job saves, and what it starts from."""

    interval_seconds: int | None = Field(default=None, ge=1, le=MAX_SECONDS)
    """The time between checkpoints. Default: 60."""

    resume_from: str | None = Field(default=None, min_length=1, max_length=2048)
    """Another job's checkpoint, as a path in the pod or a URL, that seeds this job's output."""


class Spec(Model):
    """The job that is wanted."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                f"self.workers * self.gpusPerWorker <= {MAX_WORKERS}",
                f"workers times gpusPerWorker must be at most {MAX_WORKERS}: lower one of them",
            ),
            *(fixed(field) for field in ("command", "gpusPerWorker", "output", "gossip", "checkpoint")),
            *(fixed(field, unless_suspended=True) for field in ("image", "template")),
        )
    )

    workers: int = Field(
        le=MAX_WORKERS,
        json_schema_extra=rules(rule("self >= 1", "must be at least 1: to pause a job, set suspend to true")),
    )
    """How many pods train. `kubectl scale` changes it on a running job. The job's budget of steps
    follows the number that it started with."""

    image: str = Field(max_length=1024, pattern=r"^\S+$")
    """The workers' image. It needs the gossipjob package."""

    command: list[Annotated[str, Field(max_length=65536)]] = Field(min_length=1, max_length=256)
    """What a worker runs, as in a container's command."""

    output: Output

    gpus_per_worker: int = Field(default=0, ge=0, le=MAX_GPUS)
    """The nvidia.com/gpu limit of each pod. The command runs once for each GPU, as one worker."""

    suspend: bool = False
    """True makes the workers save and leave. False again resumes from the checkpoint."""

    backoff_limit: int = Field(default=6, ge=0, le=1000)
    """The job fails when one worker crashes more often than this with no job progress in between.
    Preemption, eviction and deletion are not crashes."""

    hang_timeout_seconds: int = Field(default=1800, ge=1, le=MAX_SECONDS)
    """A worker that takes no step for this long is replaced, and that counts as a crash. Also how long
    the others may run on after the first worker has exited with the final model."""

    active_deadline_seconds: int | None = Field(default=None, ge=1, le=MAX_SECONDS)
    """The job fails this long after it started or last resumed. Default: never."""

    ttl_seconds_after_finished: int | None = Field(default=None, ge=0, le=MAX_SECONDS)
    """The job and its pods are deleted this long after it ends. Its output stays. Default: never."""

    gossip: Gossip = Gossip()

    checkpoint: Checkpoint = Checkpoint()

    template: Json = Field(default={})
    """A pod template for all else: volumes, env, resources, tolerations, sidecars, labels. The container
    named `worker` is the one that trains. What is set here replaces the operator's defaults."""
