"""Keeps the processes of a worker at the same place in the script.

They meet before whatever they do together, and each says what it has come for. So a script that runs
differently on one of them gets an error, where bare collectives would hang or mix up their messages.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass
from enum import StrEnum
from typing import Any

from torch import nn

from gossipjob.errors import GossipError
from gossipjob.gradients import Gradients, Marks
from gossipjob.io.siblings import Siblings
from gossipjob.replica import Replica


class _Place(StrEnum):
    BACKWARD = "a backward pass"
    UPDATE = "the optimizer's step"  # not the same, as only one of the two would go on to clip the mean
    SUM = "a sum over processes"
    STEP = "gossip.step()"
    END = "the end of its loop"


@dataclass(frozen=True)
class Note:
    """What a process brings to a step."""

    samples: int = 0
    terminated: bool = False
    opening: int = 0  # a fingerprint of its first batch, at its first step


class Lockstep:
    def __init__(self, replica: Replica, siblings: Siblings) -> None:
        self.broken_off = False  # one process's loop has ended before another's
        self._closed = False
        self._siblings = siblings
        self._gradients: Gradients | None = None
        self._buffers: list[tuple[nn.Module, str]] = []
        if siblings.count > 1:
            self._gradients = Gradients(replica, siblings, self._meet_to_average)
            self._buffers = [
                (module, name)
                for module in replica.model.modules()
                for name, _ in module.named_buffers(recurse=False)
                if name not in module._non_persistent_buffers_set
            ]

    def close(self) -> None:
        self._closed = True
        if self._gradients:
            self._gradients.close()
            self._gradients = None

    def no_sync(self) -> AbstractContextManager[None]:
        return self._gradients.no_sync() if self._gradients else nullcontext()

    def average_gradients(self) -> None:
        if self._gradients:
            self._gradients.average()

    def sum(self, value: float) -> float:
        if self._closed:  # with one process too, so that a script fails the same way on a laptop
            raise GossipError("sum_over_processes works inside the `with` block only, and not in `export`.")
        return float(sum(self._meet(_Place.SUM, float(value)))) if self._gradients else value

    def step(self, own: Note) -> list[Note] | None:
        """Every process's note, or None if one's loop has ended. As in DDP, buffers follow the first."""
        if not self._gradients:
            return [own]
        self._gradients.expire()
        notes = self._meet(_Place.STEP, [int(value) for value in astuple(own)])
        if self.broken_off:
            return None
        self._siblings.follow(0, (getattr(module, name) for module, name in self._buffers))
        return [Note(*note) for note in notes]

    def end(self) -> None:
        """Wait for the others' loops to end too, and see them through the step that they have begun."""
        while self._gradients and (others := self._gather(_Place.END, None)):
            self.broken_off = True
            if list(others) in ([_Place.BACKWARD], [_Place.UPDATE]):
                self._gradients.take_part(*others.values())
        self.close()

    def _meet_to_average(self, marks: Marks, updating: bool) -> list[Marks]:
        return self._meet(_Place.UPDATE if updating else _Place.BACKWARD, marks)

    def _meet(self, place: _Place, fact: Any) -> list[Any]:
        """The facts of all whose loop goes on."""
        by_place = self._gather(place, fact)
        if elsewhere := by_place.keys() - {place}:
            raise GossipError(
                f"the processes of this worker are out of step: one is at {place}, another at "
                f"{min(elsewhere)}. All must skip the same steps, and run as many backward passes. "
                "Put one that is a single process's own inside `with gossip.no_sync():`, and call "
                "`gossip.average_gradients()` in place of one that is skipped."
            )
        self.broken_off |= len(by_place[place]) < self._siblings.count
        return by_place[place]

    def _gather(self, place: _Place, fact: Any) -> dict[str, list[Any]]:
        by_place: dict[str, list[Any]] = {}
        for where, theirs in self._siblings.gather([place, fact]):
            if where != _Place.END:
                by_place.setdefault(where, []).append(theirs)
        return by_place
