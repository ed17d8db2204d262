"""Writes checkpoints in the background, thins the old ones, and finds the best to resume."""

import logging
import re
import threading
import time
from collections.abc import Iterator

from gossipjob.contract import MODEL
from gossipjob.errors import GossipError
from gossipjob.io.output import DamagedError, Output
from gossipjob.io.snapshot import Snapshot
from gossipjob.rules.ledger import Ledger
from gossipjob.rules.retention import keep

log = logging.getLogger("gossipjob")

FOLDER = "checkpoints"
_STAGGER_SECONDS = 2
_NAME = re.compile(r"(?P<work>\d+)-(?P<lineage>[0-9a-f]+)\.safetensors")


class Checkpoints:
    def __init__(self, output: Output, interval: float) -> None:
        self.failures = 0
        self.saw_model = False  # the job has finished, out of this worker's hearing
        self.saw_work = 0  # in the best checkpoint, when this worker last saved one
        self._output = output
        self._interval = interval
        self._begun_at = time.monotonic()
        self._job_saved, self._job_saved_at = 0, self._begun_at  # its work, and when this worker learnt of it
        self._place = 0
        self._safe_at: float | None = None
        self._writer: threading.Thread | None = None

    def follow(self, ledger: Ledger, place: int) -> None:
        """After each step: note the job's last save, and this worker's `place` in line to make the next."""
        now = time.monotonic()
        if ledger.saved != self._job_saved:
            self._job_saved, self._job_saved_at = ledger.saved, now
        self._place = place
        self._safe_at = None if place else self._safe_at or now

    @property
    def age(self) -> float | None:
        """How much training this worker answers for and has not saved. None unless it leads."""
        return None if (safe_at := self._safe_at) is None else time.monotonic() - safe_at

    @property
    def is_due(self) -> bool:
        """The leader keeps its own time, so one that has just taken over saves at once.

        The others step in one after another if the ledger shows no save, as the leader may be evaluating.
        """
        since = self._begun_at
        if self._place:
            since = max(since, self._job_saved_at + self._place * _STAGGER_SECONDS)
        writing = self._writer and self._writer.is_alive()
        return not writing and time.monotonic() >= since + self._interval

    def save(self, snapshot: Snapshot) -> None:
        self.wait()
        self._begun_at = time.monotonic()
        self._writer = threading.Thread(target=self._write, args=[snapshot], name="gossip-checkpoint")
        self._writer.start()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def most_work(self) -> int:
        with self._output.explaining("read"):
            return max((work for work, _, _ in self._stored()), default=0)

    def best(self) -> Snapshot | None:
        """The whole checkpoint with the most work. Clocks differ, and the latest may be a loser's."""
        with self._output.explaining("read"):
            stored = sorted(self._stored(), reverse=True)
        for _, _, name in stored:
            try:
                return self._output.load(name)
            except DamagedError as damage:
                log.warning("%s; trying the checkpoint before it", damage)
        if stored:
            raise GossipError(
                f"every checkpoint in {self._output.url} is damaged. Move them away to start anew."
            )
        return None

    def _write(self, snapshot: Snapshot) -> None:
        ledger = Ledger.from_json(snapshot.header["ledger"])
        try:
            with self._output.explaining("save a checkpoint to"):
                self._output.save(f"{FOLDER}/{ledger.work:012d}-{ledger.lineage}.safetensors", snapshot)
                self.saw_model = self._output.exists(MODEL)
            with self._output.explaining("read"):
                stored = list(self._stored())
            self._safe_at, self.saw_work = self._begun_at, max((work for work, _, _ in stored), default=0)
            with self._output.explaining("thin the checkpoints in"):
                own = {work: name for work, lineage, name in stored if lineage == ledger.lineage}
                for work in own.keys() - keep(own):
                    self._output.remove(own[work])
                self._output.sweep()
        except GossipError as error:
            self.failures += 1
            log.warning("%s; training goes on", error)

    def _stored(self) -> Iterator[tuple[int, str, str]]:
        for name in self._output.list(FOLDER):
            if match := _NAME.fullmatch(name):
                yield int(match["work"]), match["lineage"], f"{FOLDER}/{name}"
