"""The status and the events that one decision leaves behind."""

from datetime import datetime

from gossipjob.contract import Reading
from gossipjob_operator.job import Job
from gossipjob_operator.status import Condition, Is, Note, Status

LONGEST_MESSAGE = 1000  # An event's limit is 1,024.


class Report:
    """Starts as the job's last status. A condition that changes becomes an event, so none repeats."""

    def __init__(self, job: Job, now: datetime) -> None:
        self.status: Status = job.status
        self.events: list[Note] = []
        self._generation = job.metadata.generation
        self._now = now
        self.set(observed_generation=self._generation)

    def set(self, **fields: object) -> None:
        self.status = self.status.model_copy(update=fields)

    def explain(self, note: Note | None) -> None:
        """Say what is wrong where `kubectl get` shows it."""
        self.set(reason=note and note.reason, message=note and note.message[:LONGEST_MESSAGE])

    def mark(self, kind: Is, holds: bool, note: Note, *, announce: bool = True) -> None:
        old = self.status.condition(kind)
        kept = old if old and old.status == str(holds) else None
        new = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=note.reason,
            message=note.message[:LONGEST_MESSAGE],
            last_transition_time=kept.last_transition_time if kept else self._now,
            observed_generation=self._generation,
        )
        self.set(
            conditions=list(({each.type: each for each in self.status.conditions} | {kind: new}).values())
        )
        if announce and (kept is None or kept.reason != new.reason):
            self.events.append(note)

    def show_progress(self, reading: Reading) -> None:
        """Only when the step has moved: the ETA of a job that stands still is not worth a write."""
        if reading.job_step != self.status.step:
            self.set(
                step=reading.job_step,
                progress=f"{int(100 * min(max(reading.progress, 0), 1))}%",
                loss=None if reading.loss is None else f"{reading.loss:.4g}",
                eta=None if reading.eta_seconds is None else duration(reading.eta_seconds),
            )


def duration(seconds: float) -> str:
    """In two units at most, as kubectl prints an age."""
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    day, hour = divmod(hours, 24)
    if day:
        return f"{day}d{hour}h"
    if hour:
        return f"{hour}h{minute}m"
    return f"{minute}m{second}s" if minute else f"{second}s"
