"""The work that a worker's weights contain, and what follows when two workers' ledgers meet.

Weights that trained apart for long are ruined by averaging. So workers mix only while their ledgers
are level; otherwise the one with less work takes the other's state, and what it had done alone no
longer counts. This one rule covers a second founder, a healed partition, a freeze and a long evaluation.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Self

from gossipjob.rules.plan import Done
from gossipjob.rules.rates import Rates


class Standing(Enum):
    LEVEL = auto()
    AHEAD = auto()
    BEHIND = auto()


@dataclass(frozen=True, kw_only=True)
class Ledger:
    lineage: str  # random, chosen by whoever founded these weights
    workers: int  # the job's starting size
    steps: int
    processes: int = 1  # in each worker, at the start
    counts: Mapping[str, int] = field(default_factory=dict)  # each has one writer, and only grows
    data: Mapping[str, Done] = field(default_factory=dict)  # by dataset
    saved: int = 0  # the work at the last checkpoint that anyone began
    rates: Rates | None = field(default=None, compare=False)  # of these weights' last step; never merged

    @cached_property
    def work(self) -> int:
        """Steps of single processes, so that the budget holds when a job goes on with other GPUs a worker."""
        return sum(self.counts.values())

    @property
    def world_size(self) -> int:
        return self.workers * self.processes

    @property
    def job_step(self) -> int:
        return min(self.work // self.world_size, self.steps)

    @property
    def progress(self) -> float:
        return min(self.work / (self.steps * self.world_size), 1.0)

    @property
    def spent(self) -> bool:
        return self.job_step == self.steps

    def after_step(self, counter: str, batches: Mapping[str, Iterable[int]], processes: int = 1) -> Self:
        return replace(
            self,
            counts={**self.counts, counter: self.counts.get(counter, 0) + processes},
            data={**self.data, **{key: self.data.get(key, Done()).plus(new) for key, new in batches.items()}},
        )

    def merge(self, other: Self) -> Self:
        """All the work in either. Order and repetition make no difference."""
        counts = {key: count for key, count in other.counts.items() if count > self.counts.get(key, 0)}
        data = {key: done | self.data.get(key, Done()) for key, done in other.data.items()}
        saved = max(self.saved, other.saved)
        return replace(self, counts={**self.counts, **counts}, data={**self.data, **data}, saved=saved)

    def standing(self, other: Self, slack: float) -> Standing:
        """Level if neither has more than `slack` steps that the other lacks. Else exactly one is ahead."""
        ours, theirs = self._lead(other), other._lead(self)
        if self.lineage == other.lineage and max(sum(ours.values()), sum(theirs.values())) <= slack:
            return Standing.LEVEL
        # Each side sees the other a little late. In a near tie both would think themselves ahead.
        if abs(self.work - other.work) > min(slack / 2, max(self.work, other.work) / 10):
            ahead = self.work > other.work
        else:
            ahead = (self.lineage, _busiest(ours)) > (other.lineage, _busiest(theirs))
        return Standing.AHEAD if ahead else Standing.BEHIND

    def _lead(self, other: Self) -> dict[str, int]:
        gaps = ((key, count - other.counts.get(key, 0)) for key, count in self.counts.items())
        return {key: gap for key, gap in gaps if gap > 0}

    def to_json(self) -> dict[str, Any]:
        data = {key: [done.floor, f"{done.mask:x}"] for key, done in self.data.items()}
        return {
            "lineage": self.lineage,
            "workers": self.workers,
            "steps": self.steps,
            "processes": self.processes,
            "counts": self.counts,
            "data": data,
            "saved": self.saved,
            "rates": self.rates,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        rates = fields.get("rates")
        return cls(
            lineage=str(fields["lineage"]),
            workers=int(fields["workers"]),
            steps=int(fields["steps"]),
            processes=int(fields.get("processes", 1)),
            counts={key: int(count) for key, count in fields["counts"].items()},
            data={key: Done(int(floor), int(mask, 16)) for key, (floor, mask) in fields["data"].items()},
            saved=int(fields["saved"]),
            rates=Rates(int(rates[0]), tuple(map(float, rates[1]))) if rates else None,
        )


def _busiest(lead: Mapping[str, int]) -> str:
    """A name for one side of a split that stays the same while that side steps on."""
    most = max(lead.values(), default=0)
    return max((key for key, gap in lead.items() if 2 * gap > most), default="")
