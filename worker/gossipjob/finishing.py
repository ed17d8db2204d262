"""How a job ends.

One worker averages everyone's weights and publishes them by create-if-absent. If it dies the next does,
and if two try, the first wins. Every worker then loads what was published, so all hold the same.
The script's export reaches the output first, so a job that has its model has that too.
"""

import logging
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, TypeVar

from gossipjob.averaging import average
from gossipjob.contract import MODEL, Phase
from gossipjob.errors import GossipError
from gossipjob.io import exports
from gossipjob.io.output import DamagedError
from gossipjob.io.snapshot import Snapshot
from gossipjob.joining import foreign, is_finished, take_better_checkpoint
from gossipjob.leaving import leave, save_now
from gossipjob.rules.ledger import Ledger
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")

Export = Callable[[Path], object]
T = TypeVar("T")


def finish(worker: Worker, export: Export | None) -> bool:
    """Wait for the job's end and take its final weights. Returns whether this worker made them."""
    made = False
    if not worker.checkpoints.saw_model:
        worker.vitals.flush()
        worker.vitals.suspect = True
        worker.enter(Phase.WAITING)
        _wait_for_the_end(worker)
        made = _agree_on_a_model(worker, export)
    take_final_model(worker)
    worker.enter(Phase.FINISHED)
    deadline = time.monotonic() + worker.settings.timeout
    while worker.handover.busy or (worker.others(Phase.WAITING) and time.monotonic() < deadline):
        worker.pause()  # a peer that does not share this output will ask for the weights
    return made


def take_final_model(worker: Worker) -> None:
    output, settings = worker.output, worker.settings
    try:
        final = output.load(MODEL)
    except DamagedError as damage:
        _refuse(worker, str(damage))
    if found := foreign(worker, final):
        _refuse(worker, f"{output.url} holds a different job's model: {found}")
    ledger = Ledger.from_json(final.header["ledger"])
    # With no run id, only a worker that has peers can be a late one of the same run.
    same_run = final.header["run"] == settings.run and (settings.run or settings.peers)
    if ledger.lineage != worker.ledger.lineage and not same_run:
        _refuse(worker, f"{output.url} already holds a finished job")
    worker.replica.load_weights(final.tensors)
    worker.siblings.order("take weights", final.tensors)
    worker.ledger = worker.mesh.vouched = ledger


def _refuse(worker: Worker, cause: str) -> NoReturn:
    save_now(worker)
    kept = " This job's work is kept there as a checkpoint, for --resume." if worker.ledger.work else ""
    raise GossipError(f"{cause}. Choose another output, or remove that one.{kept}")


def _wait_for_the_end(worker: Worker) -> None:
    timeout = worker.settings.timeout
    worker.gossip(None)
    while not worker.ledger.spent and not worker.others(Phase.FINISHED):
        if worker.sigterm.received:
            leave(worker)
        if not worker.others(Phase.STEPPING, Phase.JOINING) and not _loss_is_in_doubt(worker):
            return
        worker.pause()
        worker.gossip(None)

    # The others will stop too, unless they are busy between two steps.
    deadline = time.monotonic() + timeout
    while worker.others(Phase.STEPPING) and time.monotonic() < deadline:
        worker.pause()
        worker.gossip(None)


def _loss_is_in_doubt(worker: Worker) -> bool:
    """A worker that was wrongly given up for gone needs a moment to say so."""
    present = {each.index for each in worker.mesh.members()}
    lately = time.monotonic() - worker.settings.timeout / 2
    return any(at > lately for index, at in worker.mesh.lost.items() if index not in present)


def _agree_on_a_model(worker: Worker, export: Export | None) -> bool:
    while True:
        worker.gossip(None)
        finished = worker.others(Phase.FINISHED)
        if (finished or worker.is_first(Phase.WAITING)) and is_finished(worker.output):
            return False
        if finished:
            if fetched := worker.fetch(secrets.choice(finished), worker.request("weights")):
                worker.ledger = fetched.ledger
                _publish(worker, fetched.state, export)
                return False
        elif worker.is_first(Phase.WAITING):
            take_better_checkpoint(worker)
            if own := worker.snapshot("weights"):
                return _publish(worker, average(worker, own.state()), export)
        worker.pause()


def _publish(worker: Worker, weights: dict[str, Any], export: Export | None) -> bool:
    output, model = worker.output, Snapshot(worker.header(), weights)
    if not export:
        return _persist(worker, lambda: output.save(MODEL, model))
    if not _persist(worker, lambda: exports.is_chosen(output)):
        worker.replica.load_weights(weights)
        save_now(worker)  # beforehand, as the export may change the model, or run out of memory
        with TemporaryDirectory(prefix="gossipjob-export-") as folder:
            _run_export(worker, export, Path(folder))
            _persist(worker, lambda: exports.offer(output, model, Path(folder)))
    return _persist(worker, lambda: exports.deliver(output))


def _run_export(worker: Worker, export: Export, folder: Path) -> None:
    try:
        export(folder)
    except (Exception, SystemExit) as error:
        log.exception("the export raised an exception")
        raise GossipError(
            f"the export failed with {error!r}, so the job is not finished. Its work is in a checkpoint in "
            f"{worker.output.url}: fix the export, and run the same command on the same output."
        ) from error


def _persist(worker: Worker, attempt: Callable[[], T]) -> T:
    """All the job's work is at stake, so wait for storage that is away or full."""
    deadline = time.monotonic() + 6 * worker.settings.timeout
    while True:
        try:
            with worker.output.explaining("save the final model to"):
                return attempt()
        except GossipError as error:
            if time.monotonic() > deadline:
                raise
            log.warning("%s; trying again", error)
            time.sleep(worker.settings.timeout / 2)
