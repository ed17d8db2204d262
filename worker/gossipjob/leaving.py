"""How a worker leaves a job that has not ended, without losing the job's work."""

import logging
import signal
import threading
import time
from typing import NoReturn

from gossipjob.contract import EXIT_TERMINATED, Phase
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")


def leave(worker: Worker) -> NoReturn:
    """After SIGTERM: go when a peer is seen to step on, or else when the job's work is in a checkpoint."""
    if threading.current_thread() is threading.main_thread():
        # A DataLoader's children may die of the same signal, and its handler would raise in mid-save.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    worker.enter(Phase.LEAVING)
    worker.siblings.order("leave")
    worker.siblings.part()  # whatever becomes of the other processes, this one can save
    deadline = time.monotonic() + worker.settings.timeout / 5
    # More than could come of the last steps of peers that have had the signal too.
    work, margin = worker.ledger.work, 8 * worker.live_processes
    while (
        worker.others(Phase.STEPPING) and worker.ledger.work < work + margin and time.monotonic() < deadline
    ):
        worker.gossip(None)
        worker.pause()
    if not worker.others(Phase.STEPPING) or worker.ledger.work < work + margin:
        while not worker.is_first(Phase.LEAVING) and worker.checkpoints.most_work() < max(1, work - margin):
            time.sleep(worker.settings.timeout / 50)
        if worker.is_first(Phase.LEAVING):
            save_now(worker)
    worker.close()  # now, as the script may take long to unwind, and others may be waiting their turn
    log.info("left at step %d", worker.ledger.job_step)
    raise SystemExit(EXIT_TERMINATED)


def save_now(worker: Worker) -> None:
    worker.checkpoint()
    worker.checkpoints.wait()
