"""`GossipStrategy`: a Lightning `Trainer` as a worker of a job.

Lightning's own loop runs. After each step, its counters are set to where DDP's would be at the job's
position, so epochs end, validation runs and training stops by the job's steps and not by this worker's.
"""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from gossipjob.clipping import total_norm
from gossipjob.contract import EXIT_TERMINATED
from gossipjob.errors import GossipError, show_errors_in_one_line
from gossipjob.gossip import Gossip
from gossipjob.integrations import lightning_checks
from gossipjob.integrations.hosted import HostedJob, batches_per_epoch
from gossipjob.settings import Settings

_NEVER = sys.maxsize  # as an interval


class GossipStrategy(SingleDeviceStrategy):
    """Takes the place of `strategy="ddp"`. Its rank and world size are the job's.

    Args:
        whole_streams: Says that an `IterableDataset` gives every worker the same samples, for Gossip to
            share out. Under DDP it must shard itself, and doing both would lose most of the data.
        gossip_options: For `Gossip`, such as `state`, `out` and `bits`.
    """

    strategy_name = "gossip"

    def __init__(self, *, whole_streams: bool = False, **gossip_options: Any) -> None:
        show_errors_in_one_line()
        super().__init__()
        settings = Settings.read()
        self.global_rank, self.world_size = settings.rank, settings.world_size
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
        # The Trainer fills in these three from its arguments.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes = 1
        self._layer_sync: object = None
        self._whole_streams, self._gossip_options = whole_streams, gossip_options
        self._job: HostedJob | None = None

    @property
    def gossip(self) -> Gossip:
        return self._joined.gossip

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0]

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def setup(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer  # which declares few of its attributes
        if trainer.training:
            if self._job:
                raise GossipError("this trainer has trained its job. Run one job a script.")
            lightning_checks.check_settings(trainer)
        super().setup(trainer)

    def process_dataloader(self, dataloader: Any) -> object:
        trainer = self._module.trainer  # a script may ask for its loader before `setup`
        if not trainer.training:
            return dataloader
        if isinstance(dataloader, DataLoader) and not isinstance(dataloader.dataset, IterableDataset):
            order = _ddps_order(trainer, dataloader)
            return _Share(self, dataloader, batches_per_epoch(dataloader, self.world_size), order)
        if not self._whole_streams:
            raise GossipError(
                "Gossip shares out a stream's batches itself. Remove any sharding by rank from the stream, "
                "then pass GossipStrategy(whole_streams=True)."
            )
        if trainer.max_steps < 0:
            raise GossipError("a stream's epochs cannot be counted. Set the Trainer's max_steps.")
        options = {} if isinstance(dataloader, DataLoader) else {"batch_size": None}  # it gives ready batches
        return _Share(self, dataloader, trainer.max_steps * trainer.accumulate_grad_batches, options)

    def on_train_start(self) -> None:
        trainer, configs = self._trainer, self.lr_scheduler_configs
        lightning_checks.check_optimization(trainer)
        steps = int(trainer.estimated_stepping_batches)
        self._steps_per_epoch = -(-int(trainer.num_training_batches) // trainer.accumulate_grad_batches)
        self._validation_interval = trainer.val_check_batch
        by_norm = trainer.gradient_clip_algorithm != "value"
        gossip = Gossip(
            self._module,
            self.optimizers[0],
            steps=steps,
            scheduler=_Schedules(self._module, configs, self._steps_per_epoch) if configs else None,
            scaler=getattr(self.precision_plugin, "scaler", None),
            max_grad_norm=(by_norm and trainer.gradient_clip_val) or None,
            **{"export": self._export, **self._gossip_options},
        )
        self._job = HostedJob(gossip, steps)
        if type(self.precision_plugin).clip_grad_by_norm is Precision.clip_grad_by_norm:  # not the user's own
            self.precision_plugin.clip_grad_by_norm = self._clip  # type: ignore[method-assign]
        if trainer.received_sigterm:  # before Gossip listened for it; Lightning would exit with 0
            raise SystemExit(EXIT_TERMINATED)
        self.lr_scheduler_configs = [replace(each, frequency=_NEVER) for each in configs]
        self._catch_up()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._trainer.val_check_batch = _NEVER  # unless this batch ends a step that makes validation due

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._joined.add_loss(closure_loss)
        with self._joined.micro_batch(is_last=not self._trainer.fit_loop._should_accumulate()):
            return super().backward(closure_loss, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        grad_norm = None

        def measuring() -> Any:
            nonlocal grad_norm
            loss = closure()
            grad_norm = self._grad_norm()  # here, as Lightning clips next
            return loss

        output = super().optimizer_step(optimizer, measuring, *args, **kwargs)
        self._joined.step(grad_norm)
        self._end_step_at(self._joined.position)
        return output

    def on_validation_end(self) -> None:
        if self._job:
            self._job.report(self._trainer.callback_metrics)

    on_test_end = on_validation_end

    def on_train_end(self) -> None:
        self._joined.finish()

    def on_exception(self, exception: BaseException) -> None:
        if self._job:
            self._job.abandon(exception)

    @property
    def _joined(self) -> HostedJob:
        if self._job is None:
            raise GossipError("the job is not joined yet. `trainer.fit()` joins it, after on_train_start.")
        return self._job

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module
        return self.lightning_module

    def _batches(self, loader: Any, options: dict[str, Any]) -> Iterator[Any]:
        yield from self.gossip.batches(loader, **options)
        self._joined.finish()  # the job has ended between two steps, or a stream has run dry
        self._catch_up()

    def _clip(self, optimizer: Optimizer, clip_val: float) -> None:
        self.gossip.clip_grad_norm_(self.precision_plugin.main_params(optimizer), clip_val)

    def _grad_norm(self) -> Tensor | None:
        gradients = [each.grad for each in self._module.parameters() if each.grad is not None]
        if not gradients:
            return None
        norm, scaler = total_norm(gradients), getattr(self.precision_plugin, "scaler", None)
        return norm / scaler.scale(torch.ones_like(norm)) if scaler else norm

    def _catch_up(self) -> None:
        position = self._joined.position
        self._set_counters(step=position, epoch=position // self._steps_per_epoch)

    def _end_step_at(self, position: int) -> None:
        """Make it seem that the step under way is the job's step `position`."""
        trainer, before = self._trainer, self._trainer.global_step
        epoch, steps_in = divmod(position, self._steps_per_epoch)
        if epoch > trainer.current_epoch:  # Lightning must see this worker's epoch end
            epoch, steps_in = epoch - 1, self._steps_per_epoch
        self._set_counters(step=position - 1, epoch=epoch)  # it has yet to count this step

        progress, fetcher = trainer.fit_loop.epoch_loop.batch_progress, trainer.fit_loop._data_fetcher
        progress.current.ready = fetcher.fetched = self._batches_in(max(1, steps_in))
        progress.is_last_batch = fetcher.done = fetcher.fetched == trainer.num_training_batches
        if self._validation_interval and self._validations_by(position) > self._validations_by(before):
            trainer.val_check_batch = 1

    def _set_counters(self, *, step: int, epoch: int) -> None:
        loop = self._trainer.fit_loop
        loop.epoch_progress.current.processed = loop.epoch_progress.current.completed = epoch
        loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop.epoch_loop._batches_that_stepped = step

    def _batches_in(self, steps: int) -> int:
        """The batches in a run's first `steps`. An epoch's last step may have fewer than the others."""
        epochs, rest = divmod(steps, self._steps_per_epoch)
        return int(epochs * self._trainer.num_training_batches + rest * self._trainer.accumulate_grad_batches)

    def _validations_by(self, step: int) -> int:
        """How often DDP would have reached its `val_check_interval` by then."""
        if self._trainer.check_val_every_n_epoch is None:
            return int(self._batches_in(step) // self._validation_interval)
        epochs, batches = divmod(self._batches_in(step), self._trainer.num_training_batches)
        each_epoch = self._trainer.num_training_batches // self._validation_interval
        return int(epochs * each_epoch + batches // self._validation_interval)

    def _export(self, folder: Path) -> None:
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
        torch.save(checkpoint, folder / "model.ckpt")


def _ddps_order(trainer: Trainer, loader: DataLoader[Any]) -> dict[str, Any]:
    """DDP puts a sampler that shuffles in place of any but a DistributedSampler."""
    if isinstance(loader.sampler, DistributedSampler):
        return {}
    if trainer._accelerator_connector.use_distributed_sampler:
        return {"shuffle": True, "seed": int(os.environ.get("PL_GLOBAL_SEED", 0))}
    if trainer.world_size > 1:
        raise GossipError(
            "with use_distributed_sampler=False, DDP reads all of this loader on every rank, while "
            "Gossip would share it out. Remove any slicing by rank, and turn that setting on."
        )
    return {}


class _Share:
    """A training loader as Lightning gets it: as long as under DDP, and with this worker's batches."""

    def __init__(self, strategy: GossipStrategy, loader: Any, length: int, options: dict[str, Any]) -> None:
        self._loader, self._length = loader, length
        self._batches = strategy._batches(loader, options)  # one for all epochs; it starts after the join

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Schedules(LRScheduler):
    """The module's schedulers as one that ticks every step, whatever their intervals."""

    def __init__(
        self, module: LightningModule, configs: list[LRSchedulerConfig], steps_per_epoch: int
    ) -> None:
        self._module, self._configs, self._steps_per_epoch = module, configs, steps_per_epoch
        self.last_epoch = 0

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        epochs, steps_in = divmod(self.last_epoch, self._steps_per_epoch)
        for config in self._configs:
            if config.interval == "epoch":
                due = not steps_in and epochs % config.frequency == 0
            else:  # Lightning counts this frequency in the batches of the epoch
                trainer = self._module.trainer
                batches = steps_in * trainer.accumulate_grad_batches or trainer.num_training_batches
                due = batches % config.frequency == 0
            if due:
                self._module.lr_scheduler_step(config.scheduler, None)

    def state_dict(self) -> dict[str, Any]:
        """Flat, so that an entry that cannot be saved is left out alone."""
        state = {"last_epoch": self.last_epoch}
        for place, config in enumerate(self._configs):
            state |= {f"{place}/{name}": value for name, value in config.scheduler.state_dict().items()}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for place, config in enumerate(self._configs):
            own = {name: value for name, value in state_dict.items() if name.startswith(f"{place}/")}
            config.scheduler.load_state_dict({name.partition("/")[2]: value for name, value in own.items()})
