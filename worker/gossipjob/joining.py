"""How a worker gets the job's state: from a live peer, else from a checkpoint, else by founding the job.

The waits here are bounded by the timeout. They let workers that start together take their first step
together; whoever comes later joins a running job.
"""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256

import numpy as np
import torch

from gossipjob.contract import MODEL, Env, Phase
from gossipjob.errors import GossipError
from gossipjob.io.checkpoints import FOLDER
from gossipjob.io.output import Output
from gossipjob.io.snapshot import Snapshot
from gossipjob.rules.identity import argument_difference, difference
from gossipjob.rules.ledger import Ledger
from gossipjob.settings import Settings
from gossipjob.worker import HOLDERS, Worker

log = logging.getLogger("gossipjob")


def join(worker: Worker) -> bool:
    """Returns whether there is training left to do; if not, the output holds the final model."""
    mesh, settings, output = worker.mesh, worker.settings, worker.output
    if is_finished(output):
        return False
    output.probe()
    if settings.listen:
        worker.handover.untrained_digest = worker.replica.digest()
    mesh.start()
    deadline = time.monotonic() + settings.timeout
    expected = max(settings.workers, settings.index + 1)

    request = worker.request("state", worker.handover.untrained_digest)
    while not worker.take_from_any(request):
        gathered = mesh.explored.is_set() and len(mesh.members()) >= expected
        may_found = worker.is_first(Phase.JOINING) and not worker.others(*HOLDERS)
        if may_found and (gathered or time.monotonic() > deadline):
            del request  # it may hold a copy of a frozen base, and a checkpoint is about to load
            if is_finished(output):
                return False
            _found(worker)
            break
        worker.pause()

    worker.enter(Phase.STEPPING)
    if worker.ledger.work == 0 or worker.is_first(Phase.STEPPING):
        _wait_for(worker, lambda: not mesh.members(Phase.JOINING) and _edges_are_ready(worker))
    diversify_randomness(settings, worker.ledger.work)
    worker.vitals.start()
    return True


def is_finished(output: Output) -> bool:
    with output.explaining("read"):
        return output.exists(MODEL)


def foreign(worker: Worker, stored: Snapshot) -> str | None:
    """How the job that stored this file differs from this worker's, if it does."""
    header = stored.header
    if found := difference(worker.identity, header["identity"]):
        return found
    lineage = header["ledger"]["lineage"]
    if lineage == worker.ledger.lineage or (header["run"] and header["run"] == worker.settings.run):
        return None  # the workers of one job may each have arguments of their own
    return argument_difference(worker.arguments, header["arguments"], lineage)


def take_better_checkpoint(worker: Worker) -> None:
    """The workers that were far ahead of this one may have died, and left only their checkpoint."""
    worker.checkpoints.saw_work = 0
    enough = worker.ledger.work + worker.slack
    if worker.checkpoints.most_work() > enough and (checkpoint := worker.checkpoints.best()):
        ledger = Ledger.from_json(checkpoint.header["ledger"])
        if ledger.work > enough and not foreign(worker, checkpoint):
            log.info("fell behind; took the checkpoint of step %d", ledger.job_step)
            worker.adopt(checkpoint.state(), ledger)


def _found(worker: Worker) -> None:
    settings, url = worker.settings, worker.output.url
    if worker.mesh.refusal and not worker.others():
        raise GossipError(f"cannot join: {worker.mesh.refusal}. Start every worker alike.")
    if settings.resume and worker.output.holds(settings.resume):
        raise GossipError(f"{settings.resume} is inside the output {url}. Resume it into a new output.")

    if checkpoint := worker.checkpoints.best():
        if found := foreign(worker, checkpoint):
            raise GossipError(
                f"{url} holds a different job: {found}. Choose another output; to go on from this job on "
                f"purpose, also pass one of {url}/{FOLDER}/* to --resume or {Env.RESUME}."
            )
        worker.adopt(checkpoint.state(), Ledger.from_json(checkpoint.header["ledger"]))
        log.info("resumed the job at step %d", worker.ledger.job_step)
    elif settings.resume:
        _resume_on_purpose(worker)
    else:
        worker.adopt({}, worker.ledger)
        log.info("founded the job; its output is %s", url)


def _resume_on_purpose(worker: Worker) -> None:
    """Begin a new job from another's checkpoint, with this script's budget, rates and schedule."""
    source = worker.settings.resume
    checkpoint = _load_checkpoint(source)
    if found := difference({"tensors": worker.identity["tensors"]}, checkpoint.header["identity"]):
        raise GossipError(f"cannot resume {source}: {found}.")
    old, new = Ledger.from_json(checkpoint.header["ledger"]), worker.ledger
    if old.job_step >= new.steps:
        raise GossipError(f"{source} is at step {old.job_step}, so {new.steps} steps leave nothing to do.")
    ledger = replace(new, counts={"resumed": old.job_step * new.world_size}, data=old.data)
    worker.adopt(checkpoint.state(), ledger, keep_settings=True)
    log.info("resumed %s at step %d", source, ledger.job_step)


def _load_checkpoint(url: str) -> Snapshot:
    folder, slash, name = url.rpartition("/")
    storage = Output(folder + slash or ".")
    with storage.explaining("read"):
        if not storage.is_file(name):
            raise GossipError(
                f"cannot resume {url}: it is not a file. Name one of a job's {FOLDER}/*. "
                "To go on with a job as it was, give its folder as the output."
            )
    checkpoint = storage.load(name)
    if "state" not in checkpoint.header:
        raise GossipError(f"{url} is a final model, not a checkpoint. Load it in the script instead.")
    return checkpoint


def _edges_are_ready(worker: Worker) -> bool:
    edges = worker.mesh.edges
    return all(id in edges and edges[id].ledger for id in worker.mesh.wanted)


def _wait_for(worker: Worker, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + worker.settings.timeout
    while not condition() and time.monotonic() < deadline and not worker.sigterm.received:
        worker.pause()


def diversify_randomness(settings: Settings, work: int) -> None:
    """A script that seeds every worker alike, or one that restarts, must not draw the same batches again."""
    if not (settings.rank or work):
        return
    seed = int.from_bytes(sha256(f"{torch.initial_seed()} {settings.rank} {work}".encode()).digest()[:4])
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
