"""One worker process: its log, its status, and the certainty that it does not outlive the command."""

import json
import math
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO

from gossipjob.contract import STATUS_PATH, Env, Reading
from gossipjob.orphans import die_with_parent
from gossipjob.settings import Address

_POLL_SECONDS = 0.5
_TRACEBACK_STARTS = ("Traceback (most recent", "Exception Group Traceback", 'File "')


class Process:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        echo: Callable[[str, bool], None],
    ) -> None:
        """`echo` gets each line that the worker prints, and whether it went to stderr."""
        self.index = int(environment[Env.INDEX])
        self.log = log
        self.reading: Reading | None = None  # None while it does not answer
        self.frozen = False  # its port is open, but it does not answer
        self.complained_at = -math.inf  # when it last wrote to stderr
        self._traceback: deque[str] = deque(maxlen=500)  # held back, as every worker may raise the same
        self._traceback_at = 0.0
        self._echo = echo
        self._popen = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C goes to the command, which stops workers in good order
            preexec_fn=die_with_parent,
        )
        pipes = [(self._popen.stdout, False), (self._popen.stderr, True)]
        self._readers = [threading.Thread(target=self._relay, args=pipe, daemon=True) for pipe in pipes]
        poller = threading.Thread(
            target=self._poll, args=[Address.parse(environment[Env.METRICS])], daemon=True
        )
        for thread in [*self._readers, poller]:
            thread.start()

    @property
    def pid(self) -> int:
        return self._popen.pid

    def exit_code(self) -> int | None:
        """Negative for a signal. Once there is one, the worker's children are gone and its output is read."""
        if self._popen.returncode is None and self._popen.poll() is not None:
            self.kill()
        return self._popen.returncode

    def signal(self, number: int) -> None:
        if number not in (signal.SIGSTOP, signal.SIGCONT):
            self._popen.send_signal(number)
        elif self._popen.returncode is None:  # nobody can pass these on to the worker's processes
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, number)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.wait()
        for reader in self._readers:
            reader.join(2)

    def release_traceback(self, *, older_than: float = 0) -> None:
        if time.monotonic() - self._traceback_at >= older_than and self._traceback:
            self._echo("\n".join(self._traceback.popleft() for _ in range(len(self._traceback))), True)

    def _relay(self, pipe: IO[bytes], is_stderr: bool) -> None:
        with pipe:
            for raw in pipe:
                # Of a line that a progress bar has drawn again and again, the last drawing.
                line = raw.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
                # A full disk must not block the worker on its pipe.
                with suppress(OSError), self.log.open("a", encoding="utf-8") as log:
                    print(line, file=log)
                if not is_stderr:
                    self._echo(line, False)
                elif not line.startswith("gossipjob INFO"):  # the display says as much
                    self._complain(line)

    def _complain(self, line: str) -> None:
        self.complained_at = time.monotonic()
        if self._traceback:
            self._traceback.append(line)
        elif line.lstrip(" +").startswith(_TRACEBACK_STARTS):
            self._traceback_at = self.complained_at
            self._traceback.append(line)
        else:
            self._echo(line, True)

    def _poll(self, address: Address) -> None:
        while self._popen.returncode is None:
            try:
                with closing(HTTPConnection(*address, timeout=2)) as connection:
                    connection.request("GET", STATUS_PATH)
                    self.reading = Reading(**json.load(connection.getresponse()))
                self.frozen = False
            except (OSError, HTTPException, ValueError, TypeError) as error:
                self.reading, self.frozen = None, isinstance(error, TimeoutError)
            time.sleep(_POLL_SECONDS)
