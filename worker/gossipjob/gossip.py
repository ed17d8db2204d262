"""`Gossip`: what a training script wraps around its loop."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, Self

from prometheus_client import CollectorRegistry
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from gossipjob import finishing, joining, loaders
from gossipjob.batches import Feeds
from gossipjob.contract import Phase
from gossipjob.errors import GossipError, show_errors_in_one_line
from gossipjob.io.http import serve_http
from gossipjob.openings import Openings
from gossipjob.replica import Replica
from gossipjob.schedules import Schedules
from gossipjob.settings import Settings
from gossipjob.telemetry import Telemetry
from gossipjob.vitals import Vitals
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")

_MOST_REPORTED = 100
_CHECK_EVERY_SECONDS = 10
_finished_outputs: set[str] = set()


class Gossip:
    """Makes this process a worker of a job. Entering joins the job; leaving finishes it.

    Args:
        steps: How long to train, in the steps that DDP would take at the job's starting size.
        scheduler: Gossip steps it, in time with the job. The script must not.
        scaler: The script's `GradScaler`, whose overflows are counted and whose scale joiners get.
        state: More to carry through joins and checkpoints, by name: objects with a `state_dict`, or
            plain values, which are replaced in the dict.
        max_grad_norm: Where the script clips, so that clipped steps can be counted.
        masters: For a model in half precision, each parameter's fp32 master. Gossip mixes and saves
            the masters, and copies them to the model after each step.
        export: Writes more final files, such as a config or adapters, into the folder that it is given.
            One worker calls it, with the final weights in the model. The job is not done until they are
            in the output's `export/`.
        out, rule, fanout, bits: Defaults for the environment variables of those names.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        steps: int,
        scheduler: LRScheduler | None = None,
        scaler: GradScaler | None = None,
        state: MutableMapping[str, Any] | None = None,
        max_grad_norm: float | None = None,
        masters: Mapping[Tensor, Tensor] | None = None,
        export: finishing.Export | None = None,
        out: object = None,
        rule: str | None = None,
        fanout: int | None = None,
        bits: int | None = None,
    ) -> None:
        show_errors_in_one_line()
        if not isinstance(steps, int) or steps < 1:
            raise GossipError(f"steps is {steps!r}, but must be a whole number, 1 or more.")
        if not isinstance(state, MutableMapping | None):
            raise GossipError(
                f"state is a {type(state).__name__}, but must be a dict, such as {{'ema': ema}}."
            )
        if export is not None and not callable(export):
            raise GossipError(f"export is {export!r}, but must be a function that takes a folder.")
        self._settings = Settings.read(out=out, rule=rule, fanout=fanout, bits=bits)
        self._replica = Replica(
            model,
            optimizer,
            scheduler=scheduler,
            scaler=scaler,
            state={} if state is None else state,
            masters=masters or {},
        )
        self._model, self._steps, self._max_grad_norm = model, steps, max_grad_norm
        self._scheduler, self._export = scheduler, export
        self._joined: Worker | None = None
        self._late = False  # the job had finished before this worker came
        self._made_model: bool | None = None  # None until the job has finished

    @property
    def index(self) -> int:
        return self._settings.index

    @property
    def workers(self) -> int:
        """The job's starting size."""
        return self._joined.ledger.workers if self._joined else self._settings.workers

    @property
    def job_step(self) -> int:
        """How far the job is, in DDP's steps. It may rise by more than one a step, or by none."""
        return self._worker.ledger.job_step

    @property
    def progress(self) -> float:
        return self._worker.ledger.progress

    @property
    def done(self) -> bool:
        worker = self._worker
        return (
            worker.ledger.spent or worker.checkpoints.saw_model or self._late or self._made_model is not None
        )

    @property
    def leader(self) -> bool:
        """True on one worker, which changes if it dies. After the block, on the one that saved the model."""
        worker = self._worker
        return worker.is_first(worker.mesh.me.phase) if self._made_model is None else self._made_model

    @property
    def job_id(self) -> str:
        """The same on every worker, through restarts and resumes."""
        return self._worker.ledger.lineage

    @property
    def out(self) -> str:
        return self._settings.out

    def __enter__(self) -> Self:
        if self._joined or self.out in _finished_outputs:
            raise GossipError(
                f"this process has already trained a job into {self.out}. Run one job a script."
            )
        _log_to_stderr()
        with ExitStack() as closing:
            vitals = Vitals(self._replica, self._max_grad_norm)
            closing.callback(vitals.close)
            worker = self._joined = Worker(self._replica, vitals, self._settings, self._steps)
            closing.callback(worker.close)
            self._feeds = Feeds(worker)
            self._schedules = Schedules(worker, self._scheduler)
            self._telemetry = Telemetry(worker)
            if self._settings.metrics:
                registry = CollectorRegistry()
                registry.register(self._telemetry)
                closing.callback(serve_http(self._settings.metrics, registry, self._telemetry.reading).close)
            closing.enter_context(_noting_sigterm(worker))
            self._openings = Openings(self._model, worker)
            closing.callback(self._openings.close)

            self._late = not joining.join(worker)
            if self._late:
                finishing.take_final_model(worker)
                log.log(
                    logging.INFO if self._settings.run else logging.WARNING,  # it may be meant as a new run
                    "%s holds this job's final model already, so there is nothing to train. "
                    "To train anew, choose another output.",
                    self.out,
                )
            self._telemetry.begin()
            self._checked_at = time.monotonic()
            self._closing = closing.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        worker = self._worker
        with self._closing:
            # `sys.exit()` ends the loop early. It must not skip the finish, as exit 0 promises a model.
            if error is not None and not (isinstance(error, SystemExit) and not error.code):
                # SIGTERM to the whole process group kills a DataLoader's children, which raises.
                if worker.terminated and worker.mesh.me.phase == Phase.STEPPING:
                    finishing.leave(worker)
                if isinstance(error, KeyboardInterrupt) and not worker.others(Phase.STEPPING):
                    finishing.save_now(worker)
                return
            if self._late:
                finishing.take_final_model(worker)  # again, as a loop that ignores `done` has trained it
            self._made_model = not self._late and finishing.finish(worker, self._export)
            if self._settings.run or self._settings.peers:  # else the output itself refuses a second job
                _finished_outputs.add(self.out)
            self._summarise({})
            log.info("finished at step %d; the model is in %s", self.job_step, self.out)

    def batches(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Any]:
        """This worker's batches, through as many epochs as the job takes. `options` are DataLoader's.

        A dataset is shuffled by default, with a `seed` that must be the same on all workers. A stream is
        read in its own order. A DataLoader brings its dataset, batch size, kind of order and options.
        """
        worker = self._worker
        arguments: dict[str, Any] = {"dataset": dataset, "batch_size": batch_size}
        if isinstance(dataset, DataLoader):
            arguments = loaders.arguments_of(dataset)
            if batch_size not in (1, arguments["batch_size"]):
                raise GossipError(f"the DataLoader has a batch size of its own. Leave out {batch_size}.")
        order: dict[str, Any] = {
            name: value for name, value in {"shuffle": shuffle, "seed": seed}.items() if value is not None
        }

        def timed(source: Iterator[Any]) -> Iterator[Any]:
            while not self.done:
                worker.vitals.spend("compute")
                if (batch := next(source, source)) is source:
                    return
                worker.vitals.spend("data")
                yield batch

        return timed(self._feeds.load(**arguments | order | options))

    def step(
        self,
        *,
        loss: Tensor | float | None = None,
        grad_norm: Tensor | float | None = None,
        samples: int | None = None,
    ) -> None:
        """Call after each optimizer step, skipped ones too. Mixes weights and moves the scheduler.

        The arguments only feed the metrics. After SIGTERM, this raises `SystemExit(143)`.
        """
        worker, vitals = self._worker, self._worker.vitals
        if self._made_model is not None:
            raise GossipError("gossip.step() was called after the `with` block.")
        if self._late:
            return
        vitals.spend("compute")
        if not vitals.steps:
            if not self._feeds.by_key:
                self._openings.record()
            self._openings.close()
        vitals.samples += (
            sum(feed.samples for feed in self._feeds.by_key.values()) if samples is None else samples
        )
        vitals.step(loss, grad_norm)
        self._replica.check_parameters()
        self._schedules.check()
        worker.gossip({key: feed.trained() for key, feed in self._feeds.by_key.items()})
        if worker.terminated and not self.done:
            finishing.leave(worker)
        if worker.checkpoints.saw_work > worker.ledger.work:
            joining.take_better_checkpoint(worker)
        if worker.checkpoints.is_due(worker.ledger, worker.place(Phase.STEPPING)):
            worker.checkpoint()
        if time.monotonic() > self._checked_at + _CHECK_EVERY_SECONDS or vitals.steps == 20 or self.done:
            self._check()
        vitals.spend("gossip")

    def report(self, **values: Tensor | float | str) -> None:
        """Put values in the metrics and in `summary.json`. It may be called after the block too."""
        vitals = self._worker.vitals
        if len(values.keys() | vitals.reported.keys()) > _MOST_REPORTED:
            raise GossipError(
                f"gossip.report takes {_MOST_REPORTED} names at most, as each is a time series."
            )
        vitals.report(values)
        if self._made_model is not None:
            self._summarise({} if self._late else values)  # a late worker has none of the script's state

    @property
    def _worker(self) -> Worker:
        if self._joined is None:
            raise GossipError("the job is not joined yet. Use `with Gossip(...) as gossip:`.")
        return self._joined

    def _check(self) -> None:
        self._checked_at = time.monotonic()
        self._openings.check()
        now = self._telemetry.reading()
        loss = "" if now.loss is None else f", loss {now.loss:.4f}"
        log.info("step %d of %d%s, %d peers", now.job_step, self._steps, loss, now.peers)

    def _summarise(self, fresh: Mapping[str, object]) -> None:
        worker, ledger = self._worker, self._worker.ledger
        worker.vitals.flush()
        reported = {name: _json_value(value) for name, value in worker.vitals.reported.items()}
        facts = {
            "job_id": ledger.lineage,
            "workers": ledger.workers,
            "steps": ledger.steps,
            "job_step": ledger.job_step,
            "worker_steps": ledger.work,
            "loss": worker.vitals.latest.get("loss"),
        }
        with worker.output.explaining("write the summary to"):
            worker.output.summarise(facts | reported, {name: reported[name] for name in fresh})


@contextmanager
def _noting_sigterm(worker: Worker) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    process = os.getpid()

    def note(number: int, _: object) -> None:
        worker.terminated = True
        if os.getpid() != process:  # a forked child, such as a pool's, which expects to die of it
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    previous = signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def _json_value(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _log_to_stderr() -> None:
    """Unless the script has set up logging itself: a pod with no output looks dead."""
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("gossipjob %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
