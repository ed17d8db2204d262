"""The operator's core: a pure function from a job, its world and the time to what should happen next.

The caller writes the plan's status first, and acts only if that write succeeds. Deciding again on the
result changes nothing, so a job at rest causes no writes.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from gossipjob.contract import Phase
from gossipjob_operator import diagnosis
from gossipjob_operator.hangs import hang
from gossipjob_operator.job import Job
from gossipjob_operator.ledger import Ledger
from gossipjob_operator.pod import Ending, Outcome, Pod
from gossipjob_operator.report import Report
from gossipjob_operator.resource import UID_LABEL
from gossipjob_operator.status import Is, Note, Slot, State, Status
from gossipjob_operator.world import World

DOUBT_SECONDS = 60  # for the readings to catch up with a worker's exit
EXITED_EARLY = Ending(
    Outcome.CRASHED,
    "ExitedEarly",
    "exited with 0 while the job was still training. Its command must pass on the script's exit code",
)


@dataclass(kw_only=True)
class Plan:
    status: Status
    events: list[Note] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)  # the reason for each pod that is written off now
    create: list[Slot] = field(default_factory=list)
    stop: list[Pod] = field(default_factory=list)  # end the containers, keep the logs
    delete: list[Pod] = field(default_factory=list)
    expired: bool = False  # delete the job itself
    wake_at: datetime | None = None  # when the passing of time alone changes the plan


def decide(job: Job, world: World, now: datetime) -> Plan:
    if job.metadata.deletion_timestamp:
        return Plan(status=job.status)  # Owner references do the rest.
    return _Decision(job, world, now).make()


class _Decision:
    """Reads the pods, then moves the job on through `run`, `suspend`, `finish` or `end`, then tidies up."""

    def __init__(self, job: Job, world: World, now: datetime) -> None:
        self.job, self.spec, self.world, self.now = job, job.spec, world, now
        self.pods = sorted(world.pods, key=lambda pod: (pod.index, pod.attempt))
        self.ledger = Ledger(job.status, self.pods)
        self.report = Report(job, now)
        self.plan = Plan(status=job.status)
        self.wanted = 0 if job.spec.suspend else job.spec.workers
        self.workers: list[Pod] = []  # the pods that may go on running

    def make(self) -> Plan:
        if not self.job.status.completion_time:
            self.read_progress()
            self.settle_pods()
            self.advance()
        if ended := self.report.status.completion_time:
            self.workers = []
            self.plan.expired = self.has_passed(ended, self.spec.ttl_seconds_after_finished)
        self.clear_away()
        ready = sum(pod.ready for pod in self.workers)
        self.report.set(
            active=len(self.workers),
            ready=ready,
            workers=f"{ready}/{self.spec.workers}",
            selector=f"{UID_LABEL}={self.job.metadata.uid}",
            **self.ledger.status_fields(),
        )
        self.plan.status, self.plan.events = self.report.status, self.report.events
        return self.plan

    def read_progress(self) -> None:
        readings = [each for each in self.world.readings.values() if each.phase != Phase.JOINING]
        if readings:
            furthest = max(readings, key=lambda reading: reading.job_step)
            self.ledger.reach(furthest.job_step)
            self.report.show_progress(furthest)

    def settle_pods(self) -> None:
        """Each current pod goes on as a worker, has finished the job, or is written off."""
        for pod in filter(self.ledger.is_current, self.pods):
            ending, trained = self.ending_of(pod), self.report.status.since(Is.TRAINED)
            if trained and pod.stopping:
                continue  # It finished, and `clear_away` has stopped its sidecars. That is no loss.
            if ending and ending.outcome is Outcome.FINISHED:
                if not trained:
                    self.report.mark(Is.TRAINED, True, Note("Trained", f"Pod {pod.name} {ending.detail}"))
            elif pod.index >= self.wanted:
                self.ledger.retire(pod)
            elif ending is None:
                self.workers.append(pod)
            else:
                self.plan.losses.append(ending.reason)
                self.report.events.append(self.ledger.write_off(pod, ending, self.now))

    def ending_of(self, pod: Pod) -> Ending | None:
        """None while it runs, and while its exit code 0 is in doubt."""
        ending = pod.ending or hang(pod, self.world, self.spec.hang_timeout_seconds, self.now)
        if ending and ending.outcome is Outcome.FINISHED and self.is_training():
            return EXITED_EARLY if self.has_passed(pod.ended_at or self.now, DOUBT_SECONDS) else None
        return ending

    def is_training(self) -> bool:
        """Whether a worker is in mid-job, so that another's exit code 0 cannot mean a final model."""
        readings = filter(None, (self.world.readings.get(pod.uid) for pod in self.pods if not pod.ending))
        return not self.report.status.since(Is.TRAINED) and any(
            each.phase == Phase.STEPPING and each.progress < 1 and each.idle_seconds < DOUBT_SECONDS / 2
            for each in readings
        )

    def advance(self) -> None:
        status, deadline = self.report.status, self.spec.active_deadline_seconds
        overdue = not self.spec.suspend and self.has_passed(status.start_time or self.now, deadline)
        if trained := status.since(Is.TRAINED):
            self.finish(overdue or self.has_passed(trained, self.spec.hang_timeout_seconds))
        elif self.ledger.crashes > self.spec.backoff_limit:
            message = f"{self.ledger.last_crash} (crash {self.ledger.crashes} with no progress in between)"
            self.end(Is.FAILED, Note("BackoffLimitExceeded", message, warning=True))
        elif overdue:
            message = f"The job ran past its activeDeadlineSeconds of {deadline}"
            self.end(Is.FAILED, Note("DeadlineExceeded", message, warning=True))
        elif self.spec.suspend or (status.since(Is.SUSPENDED) and self.is_saving()):
            self.suspend()
        else:
            self.run()

    def run(self) -> None:
        status = self.report.status
        if status.since(Is.SUSPENDED):
            self.report.mark(Is.SUSPENDED, False, Note("Resumed", "The job resumes"))
            self.ledger.start_afresh()
        begun = self.pods or status.slots  # The budget follows the size until a worker has been told it.
        self.report.set(
            start_time=status.start_time or self.now,
            starting_workers=(status.starting_workers if begun else None) or self.spec.workers,
        )
        if confined := diagnosis.confinement(self.job, self.world):
            self.report.mark(Is.ON_ONE_NODE, True, confined)
        elif status.since(Is.ON_ONE_NODE) and self.world.access_modes:
            self.report.mark(Is.ON_ONE_NODE, False, Note("ReadWriteMany", "Workers may run on any node"))

        filled = {pod.index for pod in self.workers}
        vacant = [self.ledger.slot(index) for index in range(self.wanted) if index not in filled]
        due = [slot for slot in vacant if not slot.retry_time or self.has_passed(slot.retry_time, 0)]
        if not diagnosis.missing_claim(self.job, self.world):
            self.plan.create = due
        self.describe_workers(backing_off=len(due) < len(vacant))

    def describe_workers(self, *, backing_off: bool) -> None:
        ready = sum(pod.ready for pod in self.workers)
        if ready == self.wanted:
            note = Note("WorkersReady", "All workers are ready")
        else:
            crash = self.ledger.last_crash if backing_off else None
            note = diagnosis.shortage(self.job, self.world, self.workers, crash)
        self.report.mark(Is.WORKERS_READY, ready == self.wanted, note, announce=note.reason != "Starting")
        self.report.explain(None if ready == self.wanted else note)
        if any(pod.ready or pod.silent for pod in self.workers):
            self.report.mark(Is.RUNNING, True, Note("Running", "Workers are training"))
            self.report.set(state=State.RUNNING)
        else:
            self.report.mark(Is.RUNNING, False, note, announce=False)
            self.report.set(state=State.PENDING, eta=None)

    def is_saving(self) -> bool:
        """Whether a worker is still leaving. A job that resumed before then would miss its checkpoint."""
        return any(
            pod.gone_by and not pod.terminal and not self.has_passed(pod.gone_by, 0) for pod in self.pods
        )

    def suspend(self) -> None:
        self.halt(State.SUSPENDED, Is.SUSPENDED, Note("Suspended", "The workers save and leave"))
        self.report.set(start_time=None)

    def finish(self, out_of_time: bool) -> None:
        """The model is durable. Workers that have started may still run the rest of their script."""
        self.workers = [pod for pod in self.workers if pod.started_at]
        self.report.set(state=State.FINISHING, progress="100%", eta=None)
        self.report.explain(None)
        if not self.workers and self.ledger.crashes:
            message = f"The job has trained its model, but a script then crashed. {self.ledger.last_crash}"
            self.end(Is.COMPLETE, Note("Complete", message, warning=True))
        elif not self.workers:
            self.end(Is.COMPLETE, Note("Complete", "The job has trained its model"))
        elif out_of_time:
            message = f"The job has trained its model. Pod {self.workers[0].name} ran on, and was stopped"
            self.end(Is.COMPLETE, Note("Complete", message))

    def end(self, kind: Is, note: Note) -> None:
        self.halt(State(kind), kind, note)
        self.report.set(completion_time=self.now)

    def halt(self, state: State, kind: Is, note: Note) -> None:
        for other in (Is.RUNNING, Is.WORKERS_READY):
            self.report.mark(other, False, note, announce=False)
        self.report.mark(kind, True, note)
        self.report.explain(note if note.warning else None)
        self.report.set(state=state, eta=None)

    def clear_away(self) -> None:
        """Free what every other pod holds, and keep one former pod of each index for its log."""
        working = {pod.uid for pod in self.workers}
        former = [pod for pod in self.pods if pod.uid not in working and not pod.gone_by]
        latest = {pod.index: pod for pod in former if pod.started_at or pod.ending}
        running = self.report.status.state is not State.FINISHING and not self.report.status.completion_time
        for pod in former:
            dismissed = running and pod.index >= self.wanted and not pod.ending
            if dismissed or latest.get(pod.index) is not pod:
                self.plan.delete.append(pod)
            elif not pod.terminal and not pod.stopping:
                self.plan.stop.append(pod)

    def has_passed(self, start: datetime, seconds: int | None) -> bool:
        """Whether it is `seconds` after `start`. If not yet, the plan asks to be woken then."""
        if seconds is None:
            return False
        moment = start + timedelta(seconds=seconds)
        if moment > self.now:
            self.plan.wake_at = min(moment, self.plan.wake_at or moment)
        return moment <= self.now
