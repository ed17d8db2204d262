"""Why a job does not have the workers that it wants, in words for its status."""

from collections.abc import Sequence

from gossipjob_operator.job import Job
from gossipjob_operator.pod import Pod
from gossipjob_operator.status import Note
from gossipjob_operator.world import World


def missing_claim(job: Job, world: World) -> Note | None:
    """No pod is made before the claim exists, because its access modes decide where pods may go."""
    claim = job.spec.output.claim_name
    if claim and world.access_modes is None:
        message = f"The PersistentVolumeClaim {claim} does not exist in {job.metadata.namespace}: create it"
        return Note("ClaimNotFound", message, warning=True)
    return None


def confinement(job: Job, world: World) -> Note | None:
    """Why all workers must share a node, if they must."""
    if not world.access_modes or "ReadWriteMany" in world.access_modes:
        return None
    mode = "ReadWriteOnce" if "ReadWriteOnce" in world.access_modes else world.access_modes[0]
    effect = "only one worker can run" if mode == "ReadWriteOncePod" else "all workers run on one node"
    return Note(
        mode,
        f"The claim {job.spec.output.claim_name} is {mode}, so {effect}. "
        "To use several nodes, write to a ReadWriteMany claim or to output.url",
    )


def shortage(job: Job, world: World, workers: Sequence[Pod], crash: str | None) -> Note:
    """The first reason, the most fundamental first. `crash` is the latest, while a worker waits it out."""
    if blocker := missing_claim(job, world) or world.refusal:
        return blocker
    for pod in workers:
        if obstacle := pod.obstacle or (None if pod.started_at else world.warnings.get(pod.uid)):
            message = f"Pod {pod.name}: {obstacle.message}"
            if obstacle.reason == "Unschedulable" and (confined := confinement(job, world)):
                message += f" {confined.message}"
            return Note(obstacle.reason, message, obstacle.warning)
    if crash:
        return Note("BackOff", f"Waiting to replace a crashed worker. {crash}", warning=True)
    if silent := next((pod for pod in workers if pod.silent), None):
        return Note("NotAnswering", f"Pod {silent.name} has left its training loop, or is frozen")
    return Note("Starting", "Waiting for workers to start and enter Gossip")


def refusal(kind: str, code: int, message: str) -> Note:
    """The API server's answer to a creation, under a reason that a user can act on."""
    if "quota" in message and code == 403:
        reason = "QuotaExceeded"
    else:
        reason = {409: "NameTaken", 422: "Invalid"}.get(code, "Refused")
    return Note(reason, f"Cannot create a {kind}: {message}", warning=True)
