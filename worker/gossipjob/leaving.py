"""How a worker leaves a job that has not ended, without losing the job's work."""

import logging
import time
from typing import NoReturn

from gossipjob.contract import EXIT_TERMINATED, Phase
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")

# Of the job. More than could come of the last steps of peers that have had the signal too.
_MARGIN_STEPS = 8


def leave(worker: Worker) -> NoReturn:
    """After SIGTERM: go when a peer is seen to step on, or else when the job's work is in a checkpoint."""
    worker.enter(Phase.LEAVING)
    worker.siblings.order("leave")
    worker.siblings.part()  # whatever becomes of the other processes, this one can save
    work, margin = worker.ledger.work, _MARGIN_STEPS * worker.live_processes
    if not _peers_step_on(worker, to=work + margin):
        _see_to_a_checkpoint(worker, least=max(1, work - margin))
    worker.close()  # now, as the script may take long to unwind, and others may be waiting their turn
    log.info("left at step %d", worker.ledger.job_step)
    raise SystemExit(EXIT_TERMINATED)


def save_now(worker: Worker) -> None:
    worker.checkpoint()
    worker.checkpoints.wait()


def _peers_step_on(worker: Worker, to: int) -> bool:
    deadline = time.monotonic() + worker.settings.timeout / 5
    while worker.others(Phase.STEPPING) and time.monotonic() < deadline:
        if worker.ledger.work >= to:
            return True
        worker.gossip(None)
        worker.pause()
    return False


def _see_to_a_checkpoint(worker: Worker, least: int) -> None:
    """The first of those who leave saves. The others stay until it has, in case it dies."""
    while not worker.is_first(Phase.LEAVING):
        if worker.checkpoints.most_work() >= least:
            return
        time.sleep(worker.settings.timeout / 50)
    save_now(worker)
