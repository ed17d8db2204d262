"""A worker's first process, and often its only one. It alone talks to peers, the output and Prometheus.

While it joins, gossips or finishes, the other processes do as it orders, until it tells them
where the job stands. What a script sees of that changes at no other time, so all processes see the same.
"""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

from torch import Tensor

from gossipjob import finishing, joining, leaving, openings
from gossipjob.contract import Phase
from gossipjob.errors import GossipError
from gossipjob.lockstep import Lockstep, Note
from gossipjob.rules.ledger import Ledger
from gossipjob.rules.membership import Member
from gossipjob.schedules import Schedules
from gossipjob.telemetry import Telemetry
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")

_MOST_REPORTED = 100
_FIRST_CHECK_STEP = 20
_CHECK_EVERY_SECONDS = 10


class FirstProcess:
    def __init__(self, worker: Worker, telemetry: Telemetry, lockstep: Lockstep) -> None:
        self.me = worker.mesh.me
        self.members: list[Member] = []  # those who train
        self.done = False
        self.late = False  # the job had finished before this worker came
        self.worker = worker
        self.lockstep = lockstep
        self.sigterm = worker.sigterm
        self._led = False  # at the last step before the end
        self._made_model: bool | None = None  # None until the job has finished
        self._schedules = Schedules(worker)
        self._twins = openings.Twins(worker)
        self._telemetry = telemetry

    @property
    def ledger(self) -> Ledger:
        return self.worker.ledger

    @property
    def leader(self) -> bool:
        if self._made_model is not None:
            return self._made_model
        worker, phase = self.worker, self.worker.mesh.me.phase
        if self.done and phase == Phase.STEPPING:  # the lead does not pass on as each reaches the block's end
            return self._led or worker.place(Phase.STEPPING, Phase.WAITING, Phase.FINISHED) == 0
        return worker.is_first(phase)

    def spend(self, activity: str) -> None:
        self.worker.vitals.spend(activity)

    def join(self) -> None:
        worker = self.worker
        with self._in_charge():
            self.late = not joining.join(worker)
            if self.late:
                finishing.take_final_model(worker)
                log.log(
                    logging.INFO if worker.settings.run else logging.WARNING,  # it may be meant as a new run
                    "%s holds this job's final model already, so there is nothing to train. "
                    "To train anew, choose another output.",
                    worker.settings.out,
                )
        self._telemetry.begin()
        self._checked_at = time.monotonic()

    def step(
        self,
        notes: list[Note],
        batches: Mapping[str, Iterable[int]],
        measures: Mapping[str, Tensor | float],
    ) -> None:
        worker, vitals = self.worker, self.worker.vitals
        if not vitals.steps:
            self._twins.begin([note.opening for note in notes])
        if any(note.terminated for note in notes):
            self.sigterm.received = True
        vitals.samples += sum(note.samples for note in notes)
        vitals.step(measures)
        self._schedules.check()
        leading = self.leader  # before the news, as a peer that has seen the end tells of that first
        with self._in_charge():
            worker.gossip(batches)
            if self.sigterm.received and not self._is_done():
                leaving.leave(worker)
            if worker.checkpoints.saw_work > worker.ledger.work:
                joining.take_better_checkpoint(worker)
        if not self.done:
            self._led = leading
        worker.checkpoints.follow(worker.ledger, worker.place(Phase.STEPPING))
        if worker.checkpoints.is_due:
            worker.checkpoint()
        overdue = time.monotonic() > self._checked_at + _CHECK_EVERY_SECONDS
        if overdue or vitals.steps == _FIRST_CHECK_STEP or self.done:
            self._check()

    def finish(self, export: finishing.Export | None) -> None:
        worker = self.worker
        with self._in_charge():
            if self.lockstep.broken_off:  # so some processes have taken a step more than others
                worker.share_state()
            if self.late:
                finishing.take_final_model(worker)  # again, as a loop that ignores `done` has trained it
            self._made_model = not self.late and finishing.finish(worker, export)
        self._summarise({})
        log.info("finished at step %d; the model is in %s", self.ledger.job_step, worker.settings.out)

    def abandon(self, error: BaseException) -> None:
        """The script has raised an exception. The other processes may be anywhere, so they get no orders."""
        worker = self.worker
        # After SIGTERM it probably comes of the signal, which may also kill a DataLoader's children.
        if self.sigterm.received and worker.mesh.me.phase == Phase.STEPPING:
            worker.siblings.part()
            leaving.leave(worker)
        if isinstance(error, KeyboardInterrupt) and not worker.others(Phase.STEPPING):
            leaving.save_now(worker)

    def report(self, values: Mapping[str, Tensor | float | str]) -> None:
        vitals = self.worker.vitals
        if len(values.keys() | vitals.reported.keys()) > _MOST_REPORTED:
            raise GossipError(
                f"gossip.report takes {_MOST_REPORTED} names at most, as each is a time series."
            )
        vitals.report(values)
        if self._made_model is not None:
            self._summarise({} if self.late else values)  # a late worker has none of the script's state

    @contextmanager
    def _in_charge(self) -> Iterator[None]:
        worker, siblings = self.worker, self.worker.siblings
        try:
            yield
        except SystemExit:  # after SIGTERM
            siblings.order("leave")
            raise
        known, self.members = self.members, worker.mesh.members(Phase.STEPPING, Phase.JOINING)
        self.done = self._is_done()
        if siblings.count > 1:
            news = None if self.members == known else [asdict(each) for each in (self.me, *self.members)]
            siblings.order(
                "go on", ledger=self.ledger.to_json(), members=news, done=self.done, late=self.late
            )

    def _is_done(self) -> bool:
        finished = self.late or self._made_model is not None or self.worker.checkpoints.saw_model
        return finished or self.ledger.spent

    def _check(self) -> None:
        self._checked_at = time.monotonic()
        self._twins.check()
        now = self._telemetry.reading()
        loss = "" if now.loss is None else f", loss {now.loss:.4f}"
        peers = "1 peer" if now.peers == 1 else f"{now.peers} peers"
        log.info("step %d of %d%s, %s", now.job_step, self.ledger.steps, loss, peers)

    def _summarise(self, fresh: Mapping[str, object]) -> None:
        worker, ledger = self.worker, self.worker.ledger
        worker.vitals.flush()
        reported = {name: _json_value(value) for name, value in worker.vitals.reported.items()}
        facts = {
            "job_id": ledger.lineage,
            "workers": ledger.workers,
            "steps": ledger.steps,
            "job_step": ledger.job_step,
            "worker_steps": ledger.work // ledger.processes,
            "loss": worker.vitals.latest.get("loss"),
        }
        with worker.output.explaining("write the summary to"):
            worker.output.summarise(facts | reported, {name: reported[name] for name in fresh})


def _json_value(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value
