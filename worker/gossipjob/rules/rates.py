"""Notices a peer that trains at another learning rate than this worker did at the same step of the job.

That is what a schedule does if it follows a worker's own count of steps: a replacement warms up again, and
a slow worker never reaches the end. Peers are at different steps at any moment, so a peer's rates are held
until this worker has passed their step, and are then judged by its own record.
"""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

_REMEMBERED_STEPS = 256
_TOLERANCE = 0.01
_STRIKES = 5  # in a row, since a joiner's first step may be at a rate that it took over


class Rates(NamedTuple):
    """Each parameter group's rate in one step."""

    job_step: int
    by_group: tuple[float, ...]


@dataclass(frozen=True)
class Mismatch:
    peer: int
    job_step: int
    group: int
    ours: float
    theirs: float


class RateWatch:
    """Never reports rates that are one function of `job_step`, nor a monotonic one of `progress`."""

    def __init__(self) -> None:
        self._own: deque[Rates] = deque(maxlen=_REMEMBERED_STEPS)
        self._held: dict[int, Rates] = {}
        self._judged: dict[int, int] = {}
        self._strikes: Counter[int] = Counter()

    def step(self, own: Rates, peers: Mapping[int, Rates]) -> Mismatch | None:
        """Take this worker's rates, and the latest that were heard of each peer, by index."""
        if self._own and own.job_step < self._own[-1].job_step:
            self._own.clear()
        self._own.append(own)
        for peer, rates in peers.items():
            if rates.job_step != self._judged.get(peer):
                self._held.setdefault(peer, rates)
        for peer in [peer for peer, rates in self._held.items() if rates.job_step < own.job_step]:
            theirs = self._held.pop(peer)
            self._judged[peer] = theirs.job_step
            if around := self._around(theirs.job_step):
                mismatch = _compare(peer, theirs, around)
                self._strikes[peer] = self._strikes[peer] + 1 if mismatch else 0
                if self._strikes[peer] >= _STRIKES:
                    return mismatch
        return None

    def _around(self, job_step: int) -> list[Rates]:
        """This worker's rates at that step, with the one before and the one after. Empty if it lacks any."""
        found: list[Rates] = []
        for rates in reversed(self._own):
            found = [rates] if rates.job_step > job_step else [rates, *found]
            if rates.job_step < job_step:
                return found if len(found) > 2 else []
        return []


def _compare(peer: int, theirs: Rates, around: list[Rates]) -> Mismatch | None:
    own_by_group = zip(*(rates.by_group for rates in around), strict=False)
    for group, (rate, own) in enumerate(zip(theirs.by_group, own_by_group, strict=False)):
        if not min(own) * (1 - _TOLERANCE) <= rate <= max(own) * (1 + _TOLERANCE):
            return Mismatch(peer, theirs.job_step, group, ours=own[1], theirs=rate)
    return None
