"""Jobs of two workers at one pace, so that a busy machine cannot change who trains how much."""

import os
import signal
import time
from contextlib import suppress
from threading import BrokenBarrierError

from gossipjob import Gossip
from tests.worker.job import CONTEXT, assert_exit


def run_pair(job, script, *, stop_after=None, **options):
    """Returns their logs. With `stop_after`, both get SIGTERM at that step of theirs."""
    options |= {"work": script, "barrier": CONTEXT.Barrier(2), "stop_after": stop_after}
    workers = job.start_all(2, script=_at_one_pace, env={"TIMEOUT": 60}, **options)
    assert_exit(workers, 143 if stop_after else 0)
    return [worker.log.read_text() for worker in workers]


def index():
    """This worker's, for a script that needs it before `Gossip`."""
    return int(os.environ.get("GOSSIP_INDEX", 0))


def _at_one_pace(work, barrier, stop_after, **options):
    step, leave, taken = Gossip.step, Gossip.__exit__, 0

    def step_and_wait(gossip, **measures):
        nonlocal taken
        if (taken := taken + 1) == stop_after:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.002)  # for the threads that move the codes
        step(gossip, **measures)
        with suppress(BrokenBarrierError):
            barrier.wait()

    def release_and_leave(gossip, *failure):
        barrier.abort()
        return leave(gossip, *failure)

    Gossip.step, Gossip.__exit__ = step_and_wait, release_and_leave
    work(**options)
