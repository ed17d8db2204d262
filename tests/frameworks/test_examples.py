"""The examples, as jobs of two workers on small stand-ins for their downloads."""

import gzip
import re
import runpy
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.frameworks import scripts
from tests.worker.job import assert_exit

ROOT = Path(__file__).parents[2]
FINETUNE, CNN = ROOT / "examples/huggingface_finetune.py", ROOT / "examples/lightning_cnn.py"


def run(job, path, *flags):
    workers = [job.start(index, 2, scripts.example, path=path, flags=flags) for index in range(2)]
    assert_exit(workers)


def test_the_fine_tune_loads_with_from_pretrained(job):
    words = ["to", "be", "or", "not"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="to").save_pretrained("base")
    config = transformers.GPT2Config(vocab_size=4, n_embd=64, n_layer=1, n_head=2, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    Path("text").write_text("to be or not " * 500)

    run(job, FINETUNE, "--text=text", "--model=base", "--context=8", "--steps=150")

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.out / "export")
    model = transformers.AutoModelForCausalLM.from_pretrained(job.out / "export")
    logits = model(tokenizer("to be or", return_tensors="pt")["input_ids"]).logits
    assert tokenizer.decode(logits[0].argmax(1)) == "be or not"
    assert job.summary()["eval_loss"] < 1


def test_the_cnn_loads_with_load_from_checkpoint(job):
    labels = torch.arange(1280, dtype=torch.uint8) % 10
    images = torch.randint(100, (1280, 28, 28), dtype=torch.uint8)
    images[torch.arange(1280), 2 * labels.long()] = 255  # a bright row tells the class
    for part in ("train", "t10k"):
        for kind, header, values in [("images-idx3", 16, images), ("labels-idx1", 8, labels)]:
            Path(f"{part}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(bytes(header) + values.numpy().tobytes(), 1)
            )

    run(job, CNN, "--data=.", "--epochs=6")

    assert job.summary()["steps"] == 6 * 1280 // (2 * 64)
    assert job.summary()["test_accuracy"] > 0.95
    model = runpy.run_path(str(CNN))["Classifier"].load_from_checkpoint(job.out / "export/model.ckpt")
    assert (model.eval()(images[:, None]).argmax(1) == labels).float().mean() > 0.95


def test_the_docs_quote_the_examples():
    lines = {line.strip() for path in (FINETUNE, CNN) for line in path.read_text().splitlines()}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.DOTALL)
    assert blocks
    assert {line.strip() for block in blocks for line in block.splitlines()} <= lines
