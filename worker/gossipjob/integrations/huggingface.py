"""`GossipTrainer`: the Hugging Face `Trainer` as a worker of a job.

It is a subclass because a callback can neither choose the batches, nor set the number of steps, nor see
an exception. The Trainer's own loop runs, with its step and epoch counters set to the job's.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader
from transformers import DefaultFlowCallback, Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.optimization import GreedyLR
from transformers.trainer_utils import TrainOutput, has_length
from transformers.training_args import OptimizerNames

from gossipjob.errors import GossipError, show_errors_in_one_line
from gossipjob.gossip import Gossip
from gossipjob.integrations.hosted import HostedJob, batches_per_epoch
from gossipjob.settings import Settings


class GossipTrainer(Trainer):
    """Takes `Trainer`'s arguments. For another trainer, write `class Mine(GossipTrainer, Seq2SeqTrainer)`.

    Args:
        gossip_options: For `Gossip`, such as `state`, `out` and `bits`.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, gossip_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        show_errors_in_one_line()
        settings = Settings.read()
        self._rank, self._world_size = settings.rank, settings.world_size
        self._gossip_options = dict(gossip_options or {})
        self._job: HostedJob | None = None
        self._grad_norm: Tensor | float | None = None
        self._recent_loss, self._whole_loss = _Mean(), _Mean()
        super().__init__(*args, **kwargs)
        self.remove_callback(DefaultFlowCallback)
        self.callback_handler.callbacks.insert(0, _JobFlow(self))

    @property
    def gossip(self) -> Gossip:
        return self._joined.gossip

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        if self._job:
            raise GossipError("this trainer has trained its job. Run one job a script.")
        if resume_from_checkpoint:
            raise GossipError(
                "resume_from_checkpoint would load one worker's state. Remove it: the same command on the "
                "same output resumes the job."
            )
        _check(self.args)
        try:
            output = super().train(None, *args, **kwargs)
        except BaseException as error:
            if self._job:
                self._job.abandon(error)
            raise
        return output._replace(training_loss=output.metrics["train_loss"])

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader[Any]) -> Any:
        """DDP's plan at the job's starting size, but with epochs that last until `_JobFlow` ends them."""
        self._loader = getattr(dataloader, "base_dataloader", dataloader)  # without accelerate's wrapper
        share: Any = dataloader
        if has_length(dataloader):
            share = range(batches_per_epoch(self._loader, self._world_size))
        epochs, self._steps_per_epoch, *totals, _, steps = super().set_initial_training_values(args, share)
        return epochs, sys.maxsize, *totals, sys.maxsize, steps

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) * self._world_size

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        return super().num_examples(self._loader if isinstance(dataloader, range) else dataloader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, items = super().get_batch_samples(self._batches, num_batches, device)
        self.control.should_training_stop |= not batches
        return batches, items

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._joined.micro_batch(is_last=self.accelerator.sync_gradients):
            loss = super().training_step(*args, **kwargs)
        self._joined.add_loss(loss)
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # The Trainer divides this worker's losses by the job's steps, which may be more or fewer.
        for name, mean in [("loss", self._recent_loss), ("train_loss", self._whole_loss)]:
            if name in logs:
                logs[name] = mean.take()
        super().log(logs, start_time)

    def is_world_process_zero(self) -> bool:
        """As under DDP, the job's first process feeds the trackers, and writes to `output_dir`."""
        return self._rank == 0

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.is_world_process_zero():
            super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            super()._save_checkpoint(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        return self.gossip.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Tensor | float | None:
        self._grad_norm = super()._get_grad_norm(*args, **kwargs)  # type: ignore[no-untyped-call]
        return self._grad_norm

    @property
    def _joined(self) -> HostedJob:
        if self._job is None:
            raise GossipError("the job is not joined yet. `trainer.train()` joins it.")
        return self._job

    def _join(self) -> None:
        if isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR):
            raise GossipError(
                f"{type(self.lr_scheduler).__name__} follows each worker's own evaluations, so their rates "
                "would part. Choose a schedule that follows the steps."
            )
        steps = self.state.max_steps
        gossip = Gossip(
            self.model,
            self.optimizer.optimizer,  # without accelerate's wrapper
            steps=steps,
            scheduler=self.lr_scheduler,
            scaler=self.accelerator.scaler,
            **{"export": self._export, **self._gossip_options},
        )
        self._job = HostedJob(gossip, steps)
        self.lr_scheduler = _SteppedByGossip(self.lr_scheduler)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        self._batches = gossip.batches(self._loader, seed=seed)
        self._initial_global_step = self._job.position

    def _step(self) -> None:
        if (loss := self._joined.step(self._grad_norm)) is not None:
            self._recent_loss.add(loss)
            self._whole_loss.add(loss)

    def _export(self, folder: Path) -> None:
        super().save_model(str(folder), _internal_call=True)


def _check(args: TrainingArguments) -> None:
    if args.world_size > 1:
        raise GossipError(
            "a launcher has made this process one of DDP's. Start the script with `gossipjob run`, not "
            "torchrun or accelerate."
        )
    if args.n_gpu > 1:
        raise GossipError(
            f"this process sees {args.n_gpu} GPUs, which would mean DataParallel. Give it one, with "
            "`gossipjob run --procs-per-worker` or CUDA_VISIBLE_DEVICES."
        )
    if args.deepspeed or args.fsdp:
        raise GossipError("a worker holds the whole model. Remove `deepspeed` and `fsdp`.")
    if args.load_best_model_at_end:
        raise GossipError(
            "load_best_model_at_end would give each worker a model other than the job's. Turn it off; "
            "worker 0's best checkpoint stays in output_dir."
        )
    if args.auto_find_batch_size:
        raise GossipError(
            "auto_find_batch_size would start the job again with other steps. Turn it off, and set "
            "per_device_train_batch_size."
        )
    if args.enable_jit_checkpoint:
        raise GossipError(
            "enable_jit_checkpoint takes SIGTERM from Gossip, which saves the job then. Turn it off."
        )
    optimizer = OptimizerNames(args.optim).value
    if any(kind in optimizer for kind in ("layerwise", "lomo", "schedule_free")):
        raise GossipError(
            f"optim={optimizer!r} keeps weights or rates where Gossip cannot reach them. Choose another."
        )


class _JobFlow(DefaultFlowCallback):
    """Logs, evaluates, saves and ends by the job's steps, which pass by none or several at a time."""

    def __init__(self, trainer: GossipTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._trainer._join()
        self._move(state, self._trainer._joined.position)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        before = state.global_step - 1  # the Trainer has counted this worker's step
        self._trainer._step()
        self._move(state, before)
        for step in range(before + 1, self._trainer._joined.position + 1):
            self._move(state, step)
            super().on_step_end(args, state, control)
            control.should_epoch_stop |= step % self._trainer._steps_per_epoch == 0

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._trainer._job:
            self._trainer._job.report(kwargs["metrics"])

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._trainer._joined.finish()

    def _move(self, state: TrainerState, step: int) -> None:
        state.global_step, state.epoch = step, step / self._trainer._steps_per_epoch


class _SteppedByGossip:
    """The scheduler as the Trainer gets it: all there, but deaf to `step`."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler

    def step(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)


class _Mean:
    """Of finite losses. It stays on their device until it is taken."""

    def __init__(self) -> None:
        self._sum: Tensor | float = 0.0
        self._count: Tensor | int = 0

    def add(self, loss: Tensor) -> None:
        self._sum = self._sum + loss.float().nan_to_num(0, 0, 0)
        self._count = self._count + loss.isfinite().long()

    def take(self) -> float:
        mean = float(self._sum / self._count) if self._count else math.nan
        self._sum, self._count = 0.0, 0
        return mean
