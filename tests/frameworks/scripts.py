"""One small task for each framework, with the same options, and a diary of what each worker did.

Both learn to count: sample `i` is `i, i + 1, ...`, so a batch's first column names its samples.
"""

import json
import math
import os
import runpy
import sys
import time
from pathlib import Path

import lightning
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from gossipjob.integrations.huggingface import GossipTrainer
from gossipjob.integrations.lightning import GossipStrategy

SAMPLES, BATCH, RATE = 96, 4, 0.02
ROWS = (torch.arange(SAMPLES)[:, None] + torch.arange(5)) % SAMPLES
UNTRAINED_LOSS = math.log(SAMPLES)


class Diary:
    """Notes each micro-batch and evaluation. It slows the worker for as long as there is a file "slow"."""

    def __init__(self, pause=0.0):
        self.entries, self._pause = [], pause

    def note(self, kind, **facts):
        self.entries.append({"kind": kind, **facts})
        with Path(f"diary-{os.getpid()}.jsonl").open("a") as file:
            print(json.dumps(self.entries[-1]), file=file)
        time.sleep(0.1 if Path("slow").exists() else self._pause)


def diary_of(worker, kind):
    lines = (worker.log.parent / f"diary-{worker.process.pid}.jsonl").read_text().split("\n")[:-1]
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self._samples = samples

    def __iter__(self):
        return iter(self._samples)


class HuggingFace:
    """A tiny GPT-2, on the Trainer's default schedule: a straight line down to zero."""

    def __init__(self, diary, *, gossip=True, epochs=3, steps=-1, accumulate=1, stream=False, **arguments):
        torch.manual_seed(0)
        no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id"])
        shape = {"vocab_size": SAMPLES, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **no_dropout, **no_tokens))
        self.model.register_forward_pre_hook(self._note_batch, with_kwargs=True)
        self._diary = diary
        defaults = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 5, "use_cpu": True}
        settings = transformers.TrainingArguments(
            output_dir=f"saved-{os.getpid()}",
            num_train_epochs=epochs,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=SAMPLES,
            gradient_accumulation_steps=accumulate,
            learning_rate=RATE,
            **defaults | arguments,
        )
        samples = [{"input_ids": row, "labels": row} for row in ROWS]
        self.trainer = (GossipTrainer if gossip else transformers.Trainer)(
            self.model, settings, train_dataset=Stream(samples) if stream else samples, eval_dataset=samples
        )

    @property
    def gossip(self):
        return self.trainer.gossip

    def train(self, **options):
        return self.trainer.train(**options)

    @staticmethod
    def load(export):
        return transformers.AutoModelForCausalLM.from_pretrained(export)

    @staticmethod
    def loss_of(model):
        settings = transformers.TrainingArguments(output_dir="evaluation", use_cpu=True)
        samples = [{"input_ids": row, "labels": row} for row in ROWS]
        return transformers.Trainer(model, settings).evaluate(samples)["eval_loss"]

    def _note_batch(self, model, _, inputs):
        state, rate = self.trainer.state, self.trainer.optimizer.param_groups[0]["lr"]
        if model.training:
            samples = inputs["input_ids"][:, 0].tolist()
            self._diary.note(
                "batch", step=state.global_step, epoch=int(state.epoch), rate=rate, samples=samples
            )
        else:
            self._diary.note("evaluation", step=state.global_step)


class Counter(lightning.LightningModule):
    diary = None

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(SAMPLES, 32), nn.BatchNorm1d(32), nn.Linear(32, SAMPLES))

    def forward(self, rows):
        return nn.functional.cross_entropy(self.layers(rows[:, :-1].flatten()), rows[:, 1:].flatten())

    def training_step(self, rows):
        rate, samples = self.trainer.optimizers[0].param_groups[0]["lr"], rows[:, 0].tolist()
        self.diary.note("batch", step=self.global_step, epoch=self.current_epoch, rate=rate, samples=samples)
        return self(rows)

    def validation_step(self, rows):
        self.diary.note("evaluation", step=self.global_step)
        self.log("eval_loss", self(rows))

    def configure_optimizers(self):
        optimizer, steps = torch.optim.Adam(self.parameters(), RATE), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Lightning:
    """A BatchNorm network, on the same schedule."""

    def __init__(
        self,
        diary,
        *,
        gossip=True,
        epochs=3,
        steps=-1,
        accumulate=1,
        stream=False,
        module=Counter,
        **arguments,
    ):
        torch.manual_seed(0)
        self.model = module()
        self.model.diary = diary
        self._loader = DataLoader(Stream(ROWS) if stream else ROWS, BATCH)
        defaults = {
            "accelerator": "cpu",
            "gradient_clip_val": 1.0,
            "num_sanity_val_steps": 0,
            "logger": False,
        }
        self.trainer = lightning.Trainer(
            default_root_dir=f"saved-{os.getpid()}",
            max_epochs=epochs if steps < 0 else None,
            max_steps=steps,
            accumulate_grad_batches=accumulate,
            **{"strategy": GossipStrategy(whole_streams=stream) if gossip else "auto"} | defaults | arguments,
        )

    @property
    def gossip(self):
        return self.trainer.strategy.gossip

    def train(self, **options):
        self.trainer.fit(self.model, self._loader, DataLoader(ROWS, SAMPLES), **options)

    @staticmethod
    def load(export):
        return Counter.load_from_checkpoint(export / "model.ckpt")

    @staticmethod
    def loss_of(model):
        return model.eval()(ROWS).item()


def train(framework, pause=0.0, **options):
    task = framework(Diary(pause), **options)
    task.train()
    weights = {name: tensor.clone() for name, tensor in task.model.state_dict().items()}
    save_file(weights, f"last-{task.gossip.rank}.safetensors")


def example(path, flags):
    sys.argv = [str(path), *flags]
    runpy.run_path(str(path), run_name="__main__")
