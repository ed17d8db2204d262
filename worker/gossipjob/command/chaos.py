"""Kills and freezes the command's own workers, so that a user can watch the job hold."""

import random
import signal
import time
from collections.abc import Callable, Sequence
from itertools import cycle

from gossipjob.command.process import Process
from gossipjob.contract import Phase

_EVERY_SECONDS = 10
_FREEZE_SECONDS = (2, 15)  # some shorter than the default timeout, some longer


class Chaos:
    def __init__(self, note: Callable[[int, str, str], None]) -> None:
        self._note = note
        self._faults = cycle([signal.SIGKILL, signal.SIGSTOP])
        self._strike_at: float | None = None
        self._frozen: dict[Process, float] = {}

    def tick(self, processes: Sequence[Process]) -> None:
        now = time.monotonic()
        for process in [process for process, thaw_at in self._frozen.items() if now >= thaw_at]:
            del self._frozen[process]
            process.signal(signal.SIGCONT)
            self._note(process.index, "thawed", "by chaos")

        stepping = [each for each in processes if each.reading and each.reading.phase == Phase.STEPPING]
        victims = [each for each in stepping if each not in self._frozen]
        if len(victims) < 2:  # one must survive to carry the weights
            return
        self._strike_at = self._strike_at or now + _EVERY_SECONDS / 2
        if now >= self._strike_at:
            self._strike_at = now + _EVERY_SECONDS
            victim, fault = random.choice(victims), next(self._faults)
            victim.signal(fault)
            if fault == signal.SIGSTOP:
                seconds = random.uniform(*_FREEZE_SECONDS)
                self._frozen[victim] = now + seconds
                self._note(victim.index, "frozen", f"by chaos, for {seconds:.0f} s")
