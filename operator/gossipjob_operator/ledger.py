"""Which pod is each worker's, and what its predecessors' ends have cost.

An index has one current pod, named after the attempt in its slot. When that pod ends, one status write
both counts the end and moves to the next attempt, and only then is the next pod created. So wherever the
operator is killed, an end is counted once, and a repeated creation meets a 409 instead of making a twin.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from gossipjob_operator.pod import Ending, Outcome, Pod
from gossipjob_operator.status import FailingNode, Note, Slot, Status

FIRST_BACKOFF = timedelta(seconds=5)
LONGEST_BACKOFF = timedelta(minutes=5)
HEALTHY_RUN = timedelta(minutes=10)
NODES_REMEMBERED = 16
CRASHES_TO_AVOID_NODE = 2


class Ledger:
    """A working copy of the status's accounts, for one decision."""

    def __init__(self, status: Status, pods: Sequence[Pod]) -> None:
        self._slots = {slot.index: slot for slot in status.slots}
        self._nodes = {node.name: node.crashes for node in status.failing_nodes}
        self._furthest_step = status.furthest_step
        self.last_crash = status.last_crash
        for pod in pods:  # A status that is behind the pods must not bring an old attempt back.
            if pod.attempt > self.slot(pod.index).attempt:
                self._update(pod.index, attempt=pod.attempt)

    def slot(self, index: int) -> Slot:
        return self._slots.get(index) or Slot(index=index)

    def is_current(self, pod: Pod) -> bool:
        return pod.attempt == self.slot(pod.index).attempt

    @property
    def crashes(self) -> int:
        """The worst worker's, so that one outage which hits them all is one crash at any size."""
        return max((slot.crashes for slot in self._slots.values()), default=0)

    def reach(self, step: int) -> None:
        """New ground forgives all crashes. Repeating the steps since a checkpoint does not."""
        if step > self._furthest_step:
            self._furthest_step = step
            for index in self._slots:
                self._update(index, crashes=0)

    def start_afresh(self) -> None:
        """On a resume. The user may have mended the job, and without a checkpoint it starts over."""
        self._furthest_step = 0
        for index in self._slots:
            self._update(index, crashes=0, streak=0, retry_time=None)

    def retire(self, pod: Pod) -> None:
        """Move on to the next attempt, at no cost."""
        self._update(pod.index, attempt=pod.attempt + 1, retry_time=None)

    def write_off(self, pod: Pod, ending: Ending, now: datetime) -> Note:
        """Move on to the next attempt: at once after a disruption, and after a wait if it was a crash.

        A termination gets the benefit of the doubt once. In a row, they come of the job itself.
        """
        self.retire(pod)
        message = f"Pod {pod.name} {ending.detail}"
        if ending.outcome is Outcome.DISRUPTED:
            return Note(ending.reason, message)

        slot = self.slot(pod.index)
        was_healthy = pod.started_at is not None and now - pod.started_at >= HEALTHY_RUN
        streak = 1 if was_healthy else slot.streak + 1
        self._update(pod.index, streak=streak)
        if ending.outcome is Outcome.TERMINATED and streak == 1:
            return Note(ending.reason, message)

        wait = min(FIRST_BACKOFF * 2 ** min(streak - 1, 16), LONGEST_BACKOFF)
        self._update(pod.index, crashes=slot.crashes + 1, retry_time=now + wait)
        if pod.node:
            self._nodes[pod.node] = self._nodes.pop(pod.node, 0) + 1  # The latest goes last.
        self.last_crash = message
        return Note(ending.reason, message, warning=True)

    def status_fields(self) -> dict[str, object]:
        nodes = [FailingNode(name=name, crashes=crashes) for name, crashes in self._nodes.items()]
        return {
            "slots": [self._slots[index] for index in sorted(self._slots)],
            "failing_nodes": nodes[-NODES_REMEMBERED:],
            "furthest_step": self._furthest_step,
            "last_crash": self.last_crash,
        }

    def _update(self, index: int, **changes: object) -> None:
        self._slots[index] = self.slot(index).model_copy(update=changes)


def nodes_to_avoid(status: Status) -> list[str]:
    return [node.name for node in status.failing_nodes if node.crashes >= CRASHES_TO_AVOID_NODE]
