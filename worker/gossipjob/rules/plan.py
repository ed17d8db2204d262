"""Which worker trains on which batch, with no coordinator and no claims.

The job's batches are numbered from 0 through all its epochs, and the set of those done is gossiped.
Batch `k` belongs to the worker with index `k % seats`. If the job moves on and leaves it undone, it
passes to another worker, then to another, for ever longer terms. So at each moment a batch has one
owner, and fast workers take over from slow and dead ones. Time is the count of batches done.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Self

from gossipjob.rules.membership import Member


@dataclass(frozen=True)
class Done:
    """A growing set of batch numbers: all below `floor`, and `floor + i` for each bit `i` of `mask`."""

    floor: int = 0
    mask: int = 0

    def __len__(self) -> int:
        return self.floor + self.mask.bit_count()

    def __contains__(self, number: int) -> bool:
        return number < self.floor or bool(self.mask >> (number - self.floor) & 1)

    def __or__(self, other: Self) -> Self:
        floor = max(self.floor, other.floor)
        mask = self.mask >> (floor - self.floor) | other.mask >> (floor - other.floor)
        full = (mask ^ (mask + 1)).bit_length() - 1  # the run of ones at the bottom
        return type(self)(floor + full, mask >> full)

    def plus(self, numbers: Iterable[int]) -> Self:
        mask = sum({1 << (number - self.floor) for number in numbers if number >= self.floor})
        return self | type(self)(self.floor, mask)

    def missing(self, below: int) -> Iterator[int]:
        holes = ~self.mask & ((1 << max(0, below - self.floor)) - 1)
        return (self.floor + place for place, bit in enumerate(reversed(f"{holes:b}")) if bit == "1")


class Plan:
    def __init__(self, me: Member, members: Sequence[Member], workers: int, processes: int = 1) -> None:
        """`members` are those who train, in order. The job started with `workers`, of `processes` each."""
        self._me = me
        self._members = members
        self._seats = max(workers, members[-1].index + 1)
        self._seated: dict[int, list[Member]] = {}
        for member in members:
            self._seated.setdefault(member.index, []).append(member)
        # What the job gets done while news crosses it, and the length of a batch's first terms.
        self._hearsay = processes * len(members) * 2 * (len(members) - 1).bit_length()
        self._term = 6 * max(1, self._hearsay)

    def draw(self, done: Done, held: Collection[int], delay: int) -> int:
        """This worker's oldest batch that is neither done nor `held`, if it can be done within `delay`.

        A batch counts only if it stays this worker's from when the last owner could have finished it
        unheard until this worker will have, so batches repeat only when views of the members differ.
        """
        earliest, latest = len(done) - self._hearsay, len(done) + delay + self._hearsay // 2
        if len(self._members) == 1:
            return next(number for number in count(done.floor) if number not in done and number not in held)
        for number in done.missing(below=earliest - self._term + 1):
            turn = self._turn(number, earliest)
            if turn == self._turn(number, latest) and number not in held and self._owns(number, turn):
                return number
        first = max(done.floor, latest - self._term + 1)
        first += (self._me.index - first) % self._seats
        return next(
            number
            for number in count(first, self._seats)
            if number not in done and number not in held and self._owns(number, 0)
        )

    def _turn(self, number: int, time: int) -> int:
        return (max(0, time - number) // self._term).bit_length()

    def _owns(self, number: int, turn: int) -> bool:
        lap, seat = divmod(number, self._seats)
        if turn == 0:
            owners = self._seated[seat]
        else:
            # Laps spread a seat's batches evenly over the other seats. Going by seat, and not by order,
            # leaves most batches with their owner when a member comes or goes.
            others = max(1, self._seats - 1)
            owners = self._seated.get((seat + 1 + (lap + turn) % others) % self._seats) or list(self._members)
            lap //= others
        return owners[(lap + turn) % len(owners)].id == self._me.id
