"""Puts SIGTERM off until the worker is between two steps, where its state is fit to save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Sigterm:
    def __init__(self) -> None:
        self.received = False
        self._process = os.getpid()

    @contextmanager
    def noting(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only it may handle signals
            yield
            return
        previous = signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # a forked child, such as a pool's, which expects to die of it
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.received = True
        # A DataLoader's children may die of the same signal. Its handler would then raise at any line, as in
        # mid-step or mid-save. Without that, it raises only if the script asks it for a batch.
        # It is not put back, as it could still raise while the script unwinds.
        signal.signal(signal.SIGCHLD, lambda *_: None)
