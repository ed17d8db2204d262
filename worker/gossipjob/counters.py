"""The keys under which workers count their steps in the ledger."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Counter:
    worker: str  # its id
    fresh_starts: int = 0  # how often it has dropped steps of its own for a peer's state
    opening: str = ""  # a fingerprint of its first batch, which every later worker thus learns

    @property
    def key(self) -> str:
        return f"{self.worker}.{self.fresh_starts}:{self.opening}"

    @classmethod
    def of(cls, key: str) -> Self:
        """Any text will do: the steps of a job that was resumed on purpose are under "resumed"."""
        rest, _, opening = key.partition(":")
        worker, _, starts = rest.partition(".")
        return cls(worker, int(starts) if starts.isdecimal() else 0, opening)
