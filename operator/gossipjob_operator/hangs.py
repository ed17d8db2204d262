"""When a pod that still runs is given up."""

from datetime import datetime

from gossipjob.contract import Phase
from gossipjob_operator.pod import Ending, Outcome, Pod
from gossipjob_operator.world import World

SLOW_START_SECONDS = 600  # allowed outside Gossip, however short the job's hang timeout


def hang(pod: Pod, world: World, timeout: int, now: datetime) -> Ending | None:
    """A worker hangs if it says that it is not stepping when it should be, or cannot say."""
    limit = max(timeout, SLOW_START_SECONDS)
    if pod.unready_since and (now - pod.unready_since).total_seconds() >= limit:
        return _hung(f"did not answer from inside Gossip for {limit} s")
    reading = world.readings.get(pod.uid)
    idle = reading.idle_seconds if reading and reading.phase in (Phase.STEPPING, Phase.JOINING) else 0
    frozen = (now - world.frozen_since.get(pod.uid, now)).total_seconds()
    if max(idle, frozen) >= timeout:
        return _hung(f"took no step for {timeout} s")
    return None


def _hung(detail: str) -> Ending:
    return Ending(Outcome.CRASHED, "Hung", f"{detail} (hangTimeoutSeconds)")
