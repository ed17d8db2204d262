"""`Gossip`: what a training script wraps around its loop."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Self

from prometheus_client import CollectorRegistry
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from gossipjob import finishing, loaders
from gossipjob.batches import Feeds
from gossipjob.boost import Booster, boost
from gossipjob.clipping import Clipper
from gossipjob.contract import Env, Phase
from gossipjob.errors import GossipError, show_errors_in_one_line
from gossipjob.first import FirstProcess
from gossipjob.io.http import serve_http
from gossipjob.io.siblings import Siblings
from gossipjob.lockstep import Lockstep, Note
from gossipjob.openings import Opening
from gossipjob.others import OtherProcess
from gossipjob.reminders import remind_of_clipping, remind_of_step
from gossipjob.replica import Replica
from gossipjob.settings import Settings
from gossipjob.telemetry import Telemetry
from gossipjob.vitals import Vitals
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")

_finished_outputs: set[str] = set()


class Gossip:
    """Makes this process a worker of a job, or a part of one. Entering joins the job; leaving finishes it.

    Args:
        steps: How long to train, in the steps that DDP would take at the job's starting size.
        scheduler: Gossip steps it, in time with the job. The script must not.
        scaler: The script's `GradScaler`, whose overflows are counted and whose scale joiners get.
        state: More to carry through joins and checkpoints, by name: objects with a `state_dict`, or
            plain values, which are replaced in the dict.
        max_grad_norm: Where the script clips by itself, so that clipped steps can be counted.
        masters: For a model in half precision, each parameter's fp32 master. Gossip mixes and saves
            the masters, and copies them to the model after each step.
        export: Writes more final files, such as a config or adapters, into the folder that it is given.
            One worker calls it, with the final weights in the model. The job is not done until they are
            in the output's `export/`.
        out, rule, fanout, bits, boost: Defaults for the environment variables of those names.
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
        boost: bool | None = None,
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
        self._settings = Settings.read(out=out, rule=rule, fanout=fanout, bits=bits, boost=boost)
        self._replica = Replica(
            model,
            optimizer,
            scheduler=scheduler,
            scaler=scaler,
            state={} if state is None else state,
            masters=masters or {},
        )
        self._steps, self._max_grad_norm, self._export = steps, max_grad_norm, export
        self._clipper = Clipper()
        self._joined: FirstProcess | OtherProcess | None = None
        self._finished = False

    @property
    def index(self) -> int:
        return self._settings.index

    @property
    def workers(self) -> int:
        """The job's starting size."""
        return self._joined.ledger.workers if self._joined else self._settings.workers

    @property
    def process(self) -> int:
        """This process's number within its worker, from 0."""
        return self._settings.process

    @property
    def processes(self) -> int:
        """How many this worker has: one for each of its GPUs."""
        return self._settings.processes

    @property
    def rank(self) -> int:
        """As under DDP: a number that no other process of the job has."""
        return self._settings.rank

    @property
    def world_size(self) -> int:
        """As under DDP: how many processes the job started with."""
        return self._joined.ledger.world_size if self._joined else self._settings.world_size

    @property
    def job_step(self) -> int:
        """How far the job is, in DDP's steps. It may rise by more than one a step, or by none."""
        return self._role.ledger.job_step

    @property
    def progress(self) -> float:
        return self._role.ledger.progress

    @property
    def done(self) -> bool:
        return self._role.done or self._role.lockstep.broken_off

    @property
    def leader(self) -> bool:
        """True in one process, which changes if it dies. After the block, in the one that saved the model."""
        return self._role.leader

    @property
    def job_id(self) -> str:
        """The same on every worker, through restarts and resumes."""
        return self._role.ledger.lineage

    @property
    def out(self) -> str:
        return self._settings.out

    def __enter__(self) -> Self:
        if self._joined or self.out in _finished_outputs:
            raise GossipError(
                f"this process has already trained a job into {self.out}. Run one job a script."
            )
        _log_to_stderr()
        replica, settings = self._replica, self._settings
        with ExitStack() as closing:
            siblings = self._siblings = Siblings(settings, next(iter(replica.trained.values())).device)
            lockstep = Lockstep(replica, siblings)
            closing.callback(lockstep.close)
            self._booster = Booster(replica.optimizers if settings.boost else [])
            closing.callback(self._booster.close)
            role = (
                OtherProcess(replica, settings, siblings, lockstep)
                if settings.process
                else self._be_first(lockstep, closing)
            )
            closing.enter_context(role.sigterm.noting())
            self._opening = Opening(replica.model)
            closing.callback(self._opening.close)
            self._step_reminder = closing.enter_context(remind_of_step(replica.optimizer))
            self._clip_reminder = closing.enter_context(remind_of_clipping(replica.optimizer))
            role.join()
            self._joined, self._feeds = role, Feeds(role, settings)
            if not settings.boost or self.workers == 1:
                self._clip_reminder.remove()
            self._set_boost()
            self._tell_of_boost()
            self._closing = closing.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        role = self._role
        self._booster.restore()
        with self._closing:
            # `sys.exit()` ends the loop early. It must not skip the finish, as exit 0 promises a model.
            if error is not None and not (isinstance(error, SystemExit) and not error.code):
                role.abandon(error)
                return
            role.lockstep.end()
            role.finish(self._export)
            self._siblings.close()
            self._finished = True
            if self._settings.run or self._settings.peers:  # else the output itself refuses a second job
                _finished_outputs.add(self.out)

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
        read in its own order. A DataLoader brings its dataset, batch size, kind of order and options; with
        a `batch_size` of None, it is read as a stream of ready batches.
        """
        role = self._role
        arguments: dict[str, Any] = {"dataset": dataset, "batch_size": batch_size}
        if isinstance(dataset, DataLoader) and batch_size is not None:
            arguments = loaders.arguments_of(dataset)
            if batch_size not in (1, arguments["batch_size"]):
                raise GossipError(f"the DataLoader has a batch size of its own. Leave out {batch_size}.")
        order: dict[str, Any] = {
            name: value for name, value in {"shuffle": shuffle, "seed": seed}.items() if value is not None
        }

        def timed(source: Iterator[Any]) -> Iterator[Any]:
            while not self.done:
                role.spend("compute")
                if (batch := next(source, source)) is source:
                    return
                role.spend("data")
                yield batch

        return timed(self._feeds.load(**arguments | order | options))

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, **options: Any
    ) -> Tensor:
        """In place of torch's, with the limit that DDP has for the mean of all workers' gradients."""
        if max_norm != math.inf:
            self.average_gradients()  # the clipper remembers norms, and all processes' must be the same
            self._clip_reminder.remove()
        parameters = [parameters] if isinstance(parameters, Tensor) else parameters
        return self._clipper.clip(parameters, max_norm, norm_type=norm_type, **options)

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
        role = self._role
        if self._finished:
            raise GossipError("gossip.step() was called after the `with` block.")
        self._step_reminder.remove()
        if role.late:
            return
        role.spend("compute")
        self._booster.restore()
        self._replica.check_parameters()
        feeds = self._feeds.by_key
        if samples is None:
            samples = sum(feed.samples for feed in feeds.values())
        own = Note(samples, role.sigterm.received, opening=0 if feeds else self._opening.fingerprint())
        self._opening.close()
        batches = {key: feed.trained() for key, feed in feeds.items()}
        given = {"loss": loss, "grad_norm": grad_norm}
        measures = self._clipper.take_measures() | {
            name: each for name, each in given.items() if each is not None
        }
        if notes := role.lockstep.step(own):
            role.step(notes, batches, measures)
        self._set_boost()
        role.spend("gossip")

    def report(self, **values: Tensor | float | str) -> None:
        """Put values in the metrics and in `summary.json`. It may be called after the block too.

        In a worker of several processes, only the first one's count.
        """
        self._role.report(values)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside only accumulate, and spare this worker's processes an all-reduce."""
        return self._role.lockstep.no_sync()

    def average_gradients(self) -> None:
        """Average them over this worker's processes now, if no `backward()` outside `no_sync` just has."""
        self._role.lockstep.average_gradients()

    def sum_over_processes(self, value: float) -> float:
        """Add up a number over this worker's processes, all of which must call this."""
        return self._role.lockstep.sum(value)

    @property
    def _role(self) -> FirstProcess | OtherProcess:
        if self._joined is None:
            raise GossipError("the job is not joined yet. Use `with Gossip(...) as gossip:`.")
        return self._joined

    def _set_boost(self) -> None:
        if self._settings.boost:
            stepping = sum(member.phase == Phase.STEPPING for member in self._role.members)
            self._clipper.boost = boost(stepping, self.job_step, self._steps)
            self._booster.factor = self._clipper.boost if self._booster.optimizers else 1.0

    def _tell_of_boost(self) -> None:
        if self._booster.optimizers and self.workers > 1 and not self.process:
            most = boost(self.workers, self._steps, self._steps)
            log.info(
                "averaging shortens this optimizer's steps, so its rate is boosted within each, by up to "
                f"{most:.1f}x. {Env.BOOST}=off turns that off."
            )

    def _be_first(self, lockstep: Lockstep, closing: ExitStack) -> FirstProcess:
        vitals = Vitals(self._replica, self._max_grad_norm)
        closing.callback(vitals.close)
        worker = Worker(self._replica, vitals, self._siblings, self._settings, self._steps)
        closing.callback(worker.close)
        self._telemetry = Telemetry(worker, self._booster)
        if self._settings.metrics:
            registry = CollectorRegistry()
            registry.register(self._telemetry)
            closing.callback(serve_http(self._settings.metrics, registry, self._telemetry.reading).close)
        return FirstProcess(worker, self._telemetry, lockstep)


def _log_to_stderr() -> None:
    """Unless the script has set up logging itself: a pod with no output looks dead."""
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("gossipjob %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
