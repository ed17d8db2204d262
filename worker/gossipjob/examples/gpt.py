"""Train a small byte-level GPT on a text file or folder, then print its validation loss and a sample."""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR

import gossipjob

CONTEXT = 64
BATCH_SIZE = 8  # on each worker
MAX_GRAD_NORM = 1.0


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class GPT(nn.Module):
    def __init__(self, width: int = 128, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions[: tokens.size(1)]
        return self.head(self.blocks(x))  # type: ignore[no-any-return]


def loss_fn(model: nn.Module, windows: Tensor) -> Tensor:
    """Nats a byte, predicting each from those before it."""
    tokens = windows.long()
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def make_optimizer(model: nn.Module, steps: int) -> tuple[torch.optim.Optimizer, LambdaLR]:
    """AdamW with a short warm-up, then a cosine down to a tenth. The settings are tuned for DDP."""

    def rate(step: int) -> float:
        warm_up = min((step + 1) / (0.05 * steps), 1.0)
        return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    return optimizer, LambdaLR(optimizer, rate)


def read_text(path: Path | None) -> bytes:
    """A file, or a folder's text files in order. With no path, the language reference inside Python."""
    if path is None:
        paragraphs = (" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
        return "\n".join(dict.fromkeys(paragraphs)).encode()  # once each, as topics repeat each other
    files = [path]
    if path.is_dir():
        visible = (file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path)}")
        files = sorted(file for file in visible if file.is_file())
    texts = []
    for file in files:
        text = file.read_text(encoding="utf-8-sig", errors="surrogateescape")
        if "\0" not in text:
            texts.append(text)
        elif file == path:
            sys.exit(f"{file} is binary or UTF-16. Save it as UTF-8 text.")
        else:
            print(f"skipping {file}, which is binary or UTF-16", file=sys.stderr)
    return "\n".join(texts).encode(errors="surrogateescape")


def split(text: bytes) -> tuple[Tensor, Tensor]:
    """Windows to train on, and windows from the last tenth to validate on."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    train, validation = data.tensor_split([len(data) - len(data) // 10])
    return train.unfold(0, CONTEXT + 1, CONTEXT), validation.unfold(0, CONTEXT + 1, CONTEXT)


@torch.no_grad()
def evaluate(model: GPT, windows: Tensor) -> float:
    windows = windows[:: math.ceil(len(windows) / 4096)].to(model.positions.device)  # spread over a long text
    return sum(loss_fn(model, batch).item() * len(batch) for batch in windows.split(32)) / len(windows)


@torch.no_grad()
def generate(model: GPT, prompt: Tensor, length: int = 300) -> str:
    tokens = prompt.long().to(model.positions.device)
    for _ in range(length):
        logits = model(tokens[None, -CONTEXT:])[0, -1]
        tokens = torch.cat([tokens, torch.multinomial((logits / 0.7).softmax(0), 1)])
    text = bytes(tokens[len(prompt) :].tolist()).decode(errors="replace")
    return "".join(char for char in text if char.isprintable() or char == "\n")


def main() -> None:
    parser = argparse.ArgumentParser("gpt", usage=argparse.SUPPRESS, description=__doc__)
    parser.add_argument("--text", type=Path, help="a file or folder (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=1000, help="as DDP counts them (default: 1000)")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--half-weights", action="store_true", help="keep the model in that precision too")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be 1 or more")
    try:
        text = read_text(args.text)
    except OSError as error:
        sys.exit(f"cannot read {error.filename}: {error.strerror}.")
    if len(text) < (least := 10 * (CONTEXT + 1)):
        fault = f"too short, at {len(text)} bytes" if text else "empty"
        sys.exit(f"{args.text} is {fault}. It needs {least} bytes of text.")
    train, validation = split(text)

    torch.manual_seed(args.seed)
    model = GPT()
    optimizer, scheduler = make_optimizer(model, args.steps)
    trainer = gossipjob.Trainer(
        model,
        optimizer,
        loss_fn,
        steps=args.steps,
        scheduler=scheduler,
        precision=args.precision,
        half_weights=args.half_weights,
        max_grad_norm=MAX_GRAD_NORM,
    )
    trainer.fit(train, BATCH_SIZE, seed=args.seed)

    val_loss = evaluate(model, validation)
    trainer.gossip.report(val_loss=val_loss)
    if trainer.gossip.leader:
        print(f"validation loss {val_loss:.4f} nats a byte\n\n{generate(model, validation[0])}")


if __name__ == "__main__":
    main()
