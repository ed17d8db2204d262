"""Runs a job's workers on this machine until the final model is saved, or a script fails."""

import fcntl
import json
import math
import os
import random
import secrets
import shlex
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import fsspec

from gossipjob.command.chaos import Chaos
from gossipjob.command.display import Display
from gossipjob.command.history import History
from gossipjob.command.process import Process
from gossipjob.contract import EXIT_TERMINATED, MODEL, SUMMARY, Env
from gossipjob.errors import GossipError
from gossipjob.settings import Settings, fresh_folder

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 30
_MOST_FRUITLESS_DEATHS = 5


class LocalJob:
    def __init__(
        self,
        command: Sequence[str],
        *,
        workers: int,
        processes: int,
        out: str,
        settings: Mapping[Env, object],
        metrics_port: int | None,
    ) -> None:
        self._spawns = processes > 1
        spawn = [sys.executable, "-m", "gossipjob.spawn", f"--procs={processes}", "--"]
        self._command = [*spawn, *command] if self._spawns else command
        self._out = out = out if "://" in out else str(Path(out).expanduser().absolute())
        self._folder = Path(fresh_folder() if "://" in out else out)  # for logs, which stay on this machine
        self._environments = _environments(workers, processes, out, settings, metrics_port)
        self._processes: dict[int, Process] = {}
        self._signals: list[int] = []
        self._finished_at = math.inf  # when the first worker ended with the model saved
        self._furthest = 0.0
        self._fruitless_deaths: Counter[int] = Counter()

    def run(self, *, chaos: bool) -> int:
        """Returns the command's exit code."""
        with ExitStack() as stack:
            self._claim_folder(stack)
            self._note_signals(stack)
            self._history = History(self._folder)
            self._display = stack.enter_context(Display(len(self._environments)))
            stack.callback(self._stop)
            self._display.say(f"Starting. The output is {self._out}")
            for index in range(len(self._environments)):
                self._start(index)
            faults = Chaos(self._note) if chaos else None
            while self._processes and not self._signals:
                time.sleep(0.05)
                self._watch()
                if code := self._tend():
                    return code
                if faults:
                    faults.tick(list(self._processes.values()))
            if self._signals:
                advice = f"To resume, run the same command with --out {shlex.quote(self._out)}"
                self._display.say(f"Stopping. {advice}", to_stderr=True)
                return 128 + self._signals[0]
            storage, root = fsspec.url_to_fs(self._out)
            self._display.finish(json.loads(storage.cat_file(f"{root}/{SUMMARY}")))
            self._display.say(f"The model and summary are in {self._out}")
        return 0

    def _claim_folder(self, stack: ExitStack) -> None:
        try:
            (self._folder / "logs").mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((self._folder / "logs/.lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GossipError(f"another job is running in {self._folder}. Choose another --out.") from None
        except OSError as error:
            raise GossipError(
                f"cannot write to {self._folder}: {error.strerror}. Choose another --out."
            ) from None

    def _note_signals(self, stack: ExitStack) -> None:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]:
            previous = signal.signal(number, lambda number, _: self._signals.append(number))
            stack.callback(signal.signal, number, previous)

    def _start(self, index: int) -> None:
        def echo(text: str, to_stderr: bool) -> None:
            self._display.relay(index, text, to_stderr=to_stderr)

        log = self._folder / f"logs/worker-{index}.log"
        self._processes[index] = Process(self._command, self._environments[index], log, echo)
        self._history.event(index, "started", pid=self._processes[index].pid)

    def _watch(self) -> None:
        readings = {index: process.reading for index, process in self._processes.items()}
        self._display.show(readings)
        self._history.record(readings)
        progress = max((each.progress for each in readings.values() if each), default=0)
        if progress > self._furthest:
            self._furthest = progress
            self._fruitless_deaths.clear()

    def _tend(self) -> int | None:
        """Deal with the workers that have ended. Returns an exit code if the job has failed."""
        for index, process in list(self._processes.items()):
            if (code := process.exit_code()) is None:
                process.release_traceback(older_than=10)  # the script caught it, then
                if process.frozen and time.monotonic() > self._finished_at + _GRACE_SECONDS:
                    process.kill()
                continue
            del self._processes[index]
            process.release_traceback()
            if self._spawns and code - 128 in list(signal.Signals):
                code = 128 - code  # that signal killed one of the worker's processes
            if code == 0:
                self._check_model()
            elif code > 0 and code != EXIT_TERMINATED:
                if code > 2 or time.monotonic() > process.complained_at + 10:  # else it has said why
                    raise GossipError(f"worker {index} exited with code {code}. Its log is {process.log}.")
                return code
            elif self._finished_at == math.inf:
                self._replace(process, signal.Signals(-code if code < 0 else signal.SIGTERM).name)
        return None

    def _check_model(self) -> None:
        storage, root = fsspec.url_to_fs(self._out)
        if not all(storage.exists(f"{root}/{name}") for name in (MODEL, SUMMARY)):
            raise GossipError(
                "the script ended without saving a model. It must use gossipjob.Gossip or Trainer."
            )
        self._finished_at = min(self._finished_at, time.monotonic())

    def _replace(self, process: Process, cause: str) -> None:
        self._fruitless_deaths[process.index] += 1
        if self._fruitless_deaths[process.index] >= _MOST_FRUITLESS_DEATHS:
            raise GossipError(
                f"worker {process.index} died {_MOST_FRUITLESS_DEATHS} times with no progress, "
                f"last of {cause}. Its log is {process.log}."
            )
        self._note(process.index, "died", f"of {cause}; starting another")
        self._start(process.index)

    def _note(self, index: int, event: str, detail: str) -> None:
        self._history.event(index, event)
        self._display.say(f"worker {index} {event} {detail}")

    def _stop(self) -> None:
        """Let the workers save, unless the user signals again, and leave no process."""
        self._display.mute()
        for process in self._processes.values():
            process.signal(signal.SIGTERM)
            process.signal(signal.SIGCONT)
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self._processes.values():
            while process.exit_code() is None:
                if len(self._signals) > 1 or time.monotonic() > deadline:
                    process.kill()
                time.sleep(0.02)


def _environments(
    workers: int, processes: int, out: str, settings: Mapping[Env, object], metrics_port: int | None
) -> list[dict[str, str]]:
    metrics_ports = range(metrics_port, metrics_port + workers) if metrics_port else range(0)
    if taken := [port for port in metrics_ports if not _is_free(port)]:
        raise GossipError(f"port {taken[0]} is taken or not allowed. Choose another --metrics-port.")
    free = (port for port in free_ports() if port not in metrics_ports)
    listening = [f"{_LOOPBACK}:{next(free)}" for _ in range(workers)]
    shared: dict[str, object] = {
        "OMP_NUM_THREADS": max(1, _cores() // (workers * processes)),
        **os.environ,
        **{str(name): value for name, value in settings.items()},
        "PYTHONUNBUFFERED": 1,
        Env.WORKERS: workers,
        Env.PEERS: ",".join(listening),
        Env.SECRET: secrets.token_hex(32),
        Env.RUN: secrets.token_hex(8),
        Env.OUT: out,
    }
    gpus = _gpus()
    if 0 < len(gpus) < processes:
        raise GossipError(
            f"--procs-per-worker is {processes}, but needs a GPU for each and there are {len(gpus)}. "
            "Lower it, or set CUDA_VISIBLE_DEVICES= to train on CPUs."
        )
    environments = []
    for index in range(workers):
        own_gpus = [gpus[(index * processes + each) % len(gpus)] for each in range(processes) if gpus]
        own = {
            Env.INDEX: index,
            Env.LISTEN: listening[index],
            Env.METRICS: f"{_LOOPBACK}:{metrics_ports[index] if metrics_ports else next(free)}",
            **({"CUDA_VISIBLE_DEVICES": ",".join(own_gpus)} if gpus else {}),
        }
        environments.append({str(name): str(value) for name, value in (shared | own).items()})
    Settings.read(environments[0])  # a bad setting is refused now, and once
    return environments


def free_ports() -> Iterator[int]:
    """From below the range that the kernel gives to outgoing connections, so that they stay free."""
    ports = range(10000, 32768)
    return filter(_is_free, random.SystemRandom().sample(ports, len(ports)))


def _is_free(port: int) -> bool:
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except (OSError, OverflowError):
        return False
    return True


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return visible.split(",") if visible else []
    return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
