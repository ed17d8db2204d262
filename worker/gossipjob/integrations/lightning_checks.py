"""Refuses the settings of a Lightning `Trainer` that no job could honour."""

from typing import Any

from lightning.pytorch import Trainer, callbacks

from gossipjob.errors import GossipError

_UNUSABLE_CALLBACKS = (
    callbacks.BaseFinetuning,
    callbacks.BatchSizeFinder,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.ModelPruning,
    callbacks.StochasticWeightAveraging,
    callbacks.WeightAveraging,
)


def check_settings(trainer: Any) -> None:
    """Before anything is set up. A `Trainer` declares few of these attributes."""
    if trainer.ckpt_path:
        raise GossipError(
            "ckpt_path would load one worker's state. Remove it: the same command on the same output "
            "resumes the job."
        )
    if len(trainer.strategy.parallel_devices) > 1 or trainer.num_nodes > 1:
        raise GossipError(
            "a process has one device. Set devices=1 and num_nodes=1, and give the numbers to "
            "`gossipjob run`, as --procs-per-worker and --workers."
        )
    if trainer.strategy._layer_sync:
        raise GossipError("sync_batchnorm needs the workers in lockstep. Turn it off.")
    if not trainer.lightning_module.automatic_optimization:
        raise GossipError(
            "with manual optimization, Gossip cannot tell where a step ends. Use automatic optimization, "
            "or write the loop with `Gossip`."
        )
    if trainer.overfit_batches or trainer.reload_dataloaders_every_n_epochs:
        raise GossipError(
            "the job's batches are numbered once, over the whole training set. Remove overfit_batches "
            "and reload_dataloaders_every_n_epochs."
        )
    if unusable := [
        type(each).__name__ for each in trainer.callbacks if isinstance(each, _UNUSABLE_CALLBACKS)
    ]:
        raise GossipError(
            f"{', '.join(unusable)} would change one worker's weights, rate or steps, unknown to the job. "
            "Remove it."
        )


def check_optimization(trainer: Trainer) -> None:
    """Once the module has configured its optimizers."""
    if len(trainer.optimizers) != 1:
        raise GossipError(
            f"a worker needs one optimizer, not {len(trainer.optimizers)}. Give one several parameter "
            "groups, or write the loop with `Gossip`."
        )
    if any(each.reduce_on_plateau for each in trainer.lr_scheduler_configs):
        raise GossipError(
            "ReduceLROnPlateau follows each worker's own metrics, so their rates would part. Choose a "
            "schedule that follows steps or epochs."
        )
    if trainer.max_epochs == trainer.max_steps == -1:
        raise GossipError("a job needs a budget. Set the Trainer's max_epochs or max_steps.")
