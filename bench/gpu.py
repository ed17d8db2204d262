"""Measures what gossip costs on a GPU, with a GPT of GPT-2's size in bf16. From the root:

    make bench-gpu

The peer is an echo: each code goes down to pinned memory and comes back up, as it would for a real edge.
With `--device cpu --layers 1 --tokens 64` it checks itself on a machine with no GPU.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

import gossipjob
from gossipjob.examples.gpt import Block
from gossipjob.io.download import Download, upload
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.channel import Channel, Message
from gossipjob.rules.codec import Code
from gossipjob.rules.mixer import Mixer
from gossipjob.rules.mixing import PairAveraging
from gossipjob.rules.weights import Weights

VOCABULARY, WIDTH = 50304, 768


def make_gpt(args):
    blocks = (Block(WIDTH, heads=12) for _ in range(args.layers))
    tokens, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    tokens.weight = head.weight
    model = nn.Sequential(tokens, *blocks, nn.LayerNorm(WIDTH), head).to(args.device)
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def loss_fn(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def plain_stepper(model, optimizer, batch):
    scaler = torch.amp.GradScaler(batch.device.type)

    def step():
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = loss_fn(model, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


class Echo:
    """A worker's mixing, with three edges whose peers answer every code with the same one."""

    def __init__(self, model, fused=True, hosted=False):
        self.weights = Weights(list(model.parameters()))
        arithmetic = Arithmetic(self.weights, hosted=hosted)
        if fused:
            arithmetic.fuse(most_bits=2)
        self.mixer = Mixer(arithmetic, PairAveraging(), 2)
        self.channels = [Channel(bytes_per_second=1e15) for _ in range(3)]
        self.link = ThreadPoolExecutor(1)
        while not all(channel.primed and channel.number > 8 for channel in self.channels):
            self.step_and_drain()

    def step(self):
        for channel, message in self.mixer.step(self.channels, now=0, pace=1):
            self.link.submit(self._answer, channel, message.terms, Download(message.code.data, aside=True))

    def step_and_drain(self):
        self.step()
        self.link.submit(int).result()

    def _answer(self, channel, terms, download):
        code = Code(upload(download.result()[0], self.weights.device), terms.bits)
        channel.inbox.append(Message(terms, code, arrived=True))


def milliseconds(args, *parts):
    """A round's, from runs of several with no wait between them."""
    device, times = torch.get_device_module(args.device), []
    for _ in range(4):
        device.synchronize()
        began = time.perf_counter()
        for part in parts * args.rounds:
            part()
        device.synchronize()
        times.append((time.perf_counter() - began) / args.rounds * 1e3)
    return median(times[1:])


def kernel_milliseconds(args, echo):
    """The GPU's time for a step's mixing, less copies to and from the host. Those of codes run
    beside the step; those of hosted references do not, and show in what is added to it.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(args.rounds):
            echo.step_and_drain()
        torch.cuda.synchronize()
    events = (event for event in profile.key_averages() if "Pinned" not in event.key)
    return sum(event.self_device_time_total for event in events) / args.rounds / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=32768, help="of a step")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    if (on_gpu := args.device != "cpu") and not torch.cuda.is_available():
        raise SystemExit("this needs a CUDA build of torch, and a GPU.")
    length = min(args.tokens, 1024)
    batch = torch.randint(VOCABULARY, [args.tokens // length, length + 1], device=args.device)
    model, optimizer = make_gpt(args)
    count, step = sum(each.numel() for each in model.parameters()), plain_stepper(model, optimizer, batch)
    plain = milliseconds(args, step)
    print(f"{count / 1e6:.0f}M weights; a step with GradScaler and fused AdamW takes {plain:.1f} ms")

    for name, options in {"fused": {}, "not fused": {"fused": False}, "hosted": {"hosted": True}}.items():
        before = torch.cuda.memory_allocated() if on_gpu else 0
        echo = Echo(model, **options)
        print(f"{name}: adds {milliseconds(args, step, echo.step) / plain - 1:.1%} to a step")
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
            kernels = kernel_milliseconds(args, echo)
            peak = (torch.cuda.max_memory_allocated() - before) / count
            print(f"  {kernels:.2f} ms of kernels a step, and a peak of {peak:.1f} GPU bytes a weight")
        echo.link.shutdown()
        del echo

    options = {"steps": 10**6, "precision": "bf16", "half_weights": True, "max_grad_norm": 1.0}
    with (
        tempfile.TemporaryDirectory() as out,
        gossipjob.Trainer(model, optimizer, loss_fn, device=args.device, out=out, **options) as trainer,
    ):
        half = milliseconds(args, lambda: trainer.train_step([batch]))
    print(f"Trainer with half weights: {half / plain:.3f} of the plain step")


if __name__ == "__main__":
    main()
