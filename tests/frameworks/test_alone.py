"""A job of one worker does just what the framework does by itself, and refuses what no job could do."""

import json
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.plugins import MixedPrecision
from torch.amp import GradScaler
from transformers import EarlyStoppingCallback, Seq2SeqTrainer, Seq2SeqTrainingArguments

from gossipjob import Gossip, GossipError
from gossipjob.integrations.huggingface import GossipTrainer
from gossipjob.integrations.lightning import GossipStrategy
from tests.frameworks.scripts import (
    BATCH,
    RATE,
    ROWS,
    SAMPLES,
    UNTRAINED_LOSS,
    Counter,
    Diary,
    HuggingFace,
    Lightning,
    Stream,
)

IN_ORDER = {
    HuggingFace: {"train_sampling_strategy": "sequential"},
    Lightning: {"use_distributed_sampler": False},
}


class ByEpoch(Counter):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), RATE, momentum=0.9)
        halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        fading = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [halving, {"scheduler": fading, "interval": "step", "frequency": 3}]


class OnPlateau(Counter):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), RATE)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "eval_loss"}


class Manual(Counter):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        (HuggingFace, {"epochs": 1.5, "accumulate": 3, "bf16": True, "warmup_steps": 0.25}),
        (HuggingFace, {"steps": 30, "eval_strategy": "steps", "eval_steps": 7, "stream": True}),
        (Lightning, {"epochs": 2, "accumulate": 5, "precision": "bf16-mixed"}),
        (Lightning, {"epochs": 3, "accumulate": 2, "module": ByEpoch, "val_check_interval": 0.25}),
        (Lightning, {"steps": 30, "val_check_interval": 7, "check_val_every_n_epoch": None}),
        (Lightning, {"steps": 30, "val_check_interval": 7, "check_val_every_n_epoch": None, "stream": True}),
    ],
)
def test_it_equals_the_frameworks_own_run(framework, options):
    diaries = Diary(), Diary()
    plain = framework(diaries[0], gossip=False, **options, **IN_ORDER[framework])
    plain.train()
    ours = framework(diaries[1], **options, **IN_ORDER[framework])
    ours.train()

    if options.get("stream"):  # the job does not see where a stream starts again
        for entry in diaries[0].entries + diaries[1].entries:
            entry.pop("epoch", None)
    assert diaries[1].entries == diaries[0].entries
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())


def test_the_trainer_logs_its_own_losses():
    tasks = [
        HuggingFace(Diary(), gossip=gossip, epochs=1, **IN_ORDER[HuggingFace]) for gossip in (False, True)
    ]
    plain, ours = (task.train().training_loss for task in tasks)
    assert ours == pytest.approx(plain)
    plain, ours = (
        [each["loss"] for each in task.trainer.state.log_history if "loss" in each] for task in tasks
    )
    assert ours == pytest.approx(plain)


def test_it_mixes_into_another_trainer():
    class Mine(GossipTrainer, Seq2SeqTrainer):
        pass

    task = HuggingFace(Diary(), gossip=False)
    settings = Seq2SeqTrainingArguments("saved", max_steps=60, learning_rate=RATE, use_cpu=True)
    task.trainer = Mine(task.model, settings, train_dataset=task.trainer.train_dataset)
    task.train()
    assert task.loss_of(task.load(Path(task.gossip.out, "export"))) < UNTRAINED_LOSS / 2


def test_lightning_shuffles_as_its_ddp_does():
    Lightning(diary := Diary(), epochs=1).train()
    samples = [sample for entry in diary.entries for sample in entry.get("samples", [])]
    assert samples != sorted(samples) == list(range(SAMPLES))


def test_lightning_takes_an_iterable_of_ready_batches_as_they_are():
    task = Lightning(diary := Diary(), steps=2, stream=True)
    task.trainer.fit(task.model, Stream(ROWS.split(BATCH)))
    assert [entry["samples"] for entry in diary.entries] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_loader_that_lightnings_ddp_would_not_share_out_is_refused(monkeypatch):
    monkeypatch.setenv("GOSSIP_WORKERS", "2")
    monkeypatch.setenv("GOSSIP_LISTEN", "127.0.0.1:0")
    with pytest.raises(GossipError, match=r"use_distributed_sampler=False.*slicing by rank"):
        Lightning(Diary(), use_distributed_sampler=False).train()


def scaled(framework, scaler):
    """Neither framework makes a scaler for a CPU by itself."""
    if framework is Lightning:
        return Lightning(Diary(), epochs=2, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    task = HuggingFace(Diary(), epochs=2, fp16=True)
    task.trainer.accelerator.scaler, task.trainer.accelerator.native_amp = scaler, True
    return task


@pytest.mark.parametrize("framework", [HuggingFace, Lightning])
def test_overflows_are_counted_and_norms_unscaled(framework):
    task = scaled(framework, scaler := GradScaler("cpu", init_scale=2.0**24))
    task.train()
    reading = task.gossip._telemetry.reading()
    assert reading.overflows > 0
    assert scaler.get_scale() == 2.0 ** (24 - reading.overflows)
    assert 0.01 < reading.grad_norm < 10
    assert task.gossip.job_step == 2 * SAMPLES // BATCH


@pytest.mark.parametrize("framework", [HuggingFace, Lightning])
def test_stopping_early_finishes_the_job(framework):
    if framework is Lightning:
        task = Lightning(Diary(), epochs=9, callbacks=callbacks.EarlyStopping("eval_loss", 99, patience=1))
    else:
        task = HuggingFace(Diary(), epochs=9, metric_for_best_model="loss")
        task.trainer.add_callback(EarlyStoppingCallback(1, 99))
    task.train()
    out = Path(task.gossip.out)
    assert json.loads((out / "summary.json").read_text())["job_step"] == 2 * SAMPLES // BATCH
    torch.testing.assert_close(framework.load(out / "export").state_dict(), task.model.state_dict())


@pytest.mark.parametrize("framework", [HuggingFace, Lightning])
def test_an_exception_leaves_the_job_unfinished(framework):
    class Failing(Diary):
        def note(self, kind, step, **_):
            assert step < 5

    task = framework(Failing())
    with pytest.raises(AssertionError):
        task.train()
    assert not Path(task.gossip.out, "model.safetensors").exists()


def test_sigterm_before_the_join_is_no_success():
    class Terminating(Callback):
        def on_train_start(self, *_):
            signal.raise_signal(signal.SIGTERM)

    task = Lightning(Diary(), callbacks=Terminating())
    with pytest.raises(SystemExit, match="143"):
        task.train()
    assert not Path(task.gossip.out, "model.safetensors").exists()


@pytest.mark.parametrize(
    ("framework", "options", "words"),
    [
        (HuggingFace, {"load_best_model_at_end": True}, "load_best_model_at_end"),
        (HuggingFace, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (HuggingFace, {"lr_scheduler_type": "reduce_lr_on_plateau"}, "ReduceLROnPlateau"),
        (HuggingFace, {"optim": "schedule_free_adamw"}, "schedule_free_adamw"),
        (HuggingFace, {"train_sampling_strategy": "group_by_length"}, "LengthGroupedSampler"),
        (Lightning, {"devices": 2}, "devices=1"),
        (Lightning, {"sync_batchnorm": True}, "sync_batchnorm"),
        (Lightning, {"epochs": -1}, "needs a budget"),
        (Lightning, {"module": OnPlateau}, "ReduceLROnPlateau"),
        (Lightning, {"module": Manual, "gradient_clip_val": None}, "manual optimization"),
        (Lightning, {"callbacks": [callbacks.WeightAveraging()]}, "WeightAveraging"),
        (Lightning, {"reload_dataloaders_every_n_epochs": 1}, "reload_dataloaders"),
        (Lightning, {"stream": True}, "max_steps"),
        (Lightning, {"stream": True, "steps": 5, "strategy": GossipStrategy()}, "whole_streams"),
    ],
)
def test_what_cannot_work_is_refused(framework, options, words):
    task = framework(diary := Diary(), **options)
    with pytest.raises(GossipError, match=words):
        task.train()
    assert not diary.entries


def test_a_frameworks_own_resume_is_refused():
    with pytest.raises(GossipError, match="same command on the same output"):
        HuggingFace(Diary()).train(resume_from_checkpoint=True)
    (plain := Lightning(Diary(), gossip=False, steps=1)).train()
    with pytest.raises(GossipError, match="same command on the same output"):
        Lightning(Diary()).train(ckpt_path=plain.trainer.checkpoint_callback.best_model_path)


@pytest.mark.parametrize("framework", [HuggingFace, Lightning])
def test_the_frameworks_clipping_goes_through_gossip(framework, monkeypatch):
    limits, clip = [], Gossip.clip_grad_norm_

    def spy(gossip, parameters, max_norm):
        limits.append(max_norm)
        return clip(gossip, parameters, max_norm)

    monkeypatch.setattr(Gossip, "clip_grad_norm_", spy)
    framework(Diary(0), steps=3, accumulate=2).train()
    assert limits == [1.0] * 3
