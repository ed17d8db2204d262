"""Fine-tunes distilgpt2 on a text file with the Hugging Face Trainer.

    gossipjob run --workers 4 --out runs/tuned examples/huggingface_finetune.py --text book.txt

`AutoModelForCausalLM.from_pretrained("runs/tuned/export")` then loads the result.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from gossipjob.integrations.huggingface import GossipTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--context", type=int, default=64, help="tokens in a sample")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token  # GPT-2 has none, and the Trainer's collator asks for one
model = AutoModelForCausalLM.from_pretrained(args.model)

tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
if len(tokens) < (least := 10 * args.context):
    parser.error(f"{args.text} is too short, at {len(tokens)} tokens. It needs {least}.")
samples = [{"input_ids": each, "labels": each} for each in tokens.unfold(0, args.context, args.context)]
cut = len(samples) * 9 // 10
train, held_out = samples[:cut], samples[cut:]
validation = held_out[:: -(-len(held_out) // 64)]  # 64 samples at most, from all over the last tenth

settings = TrainingArguments(
    output_dir="runs/trainer",
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-4,
    warmup_steps=0.1,
    weight_decay=0.01,
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    save_strategy="no",  # the job keeps checkpoints of its own
    logging_steps=10,
    disable_tqdm=True,
    seed=args.seed,
)
trainer = GossipTrainer(
    model, settings, train_dataset=train, eval_dataset=validation, processing_class=tokenizer
)
trainer.train()
metrics = trainer.evaluate()  # also goes to summary.json
