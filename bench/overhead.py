"""Measures what gossipjob adds to a step on one CPU core, with no padding.

python bench/overhead.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import torch

import gossipjob
from gossipjob.examples import gpt
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.channel import Channel, Message
from gossipjob.rules.mixer import Mixer
from gossipjob.rules.mixing import PairAveraging
from gossipjob.rules.weights import Weights


def mixing(millions, tensors, rounds):
    """CPU milliseconds a worker, a step and a million weights, to code, decode and mix at 2 bits."""
    replicas = [[torch.randn(millions * 10**6 // tensors) for _ in range(tensors)] for _ in range(2)]
    mixers = [Mixer(Arithmetic(Weights(replica)), PairAveraging(), 2) for replica in replicas]
    channels = [Channel(bytes_per_second=1e15) for _ in mixers]
    times = []
    while len(times) < rounds:
        began = time.process_time()
        for mixer, own, far in zip(mixers, channels, reversed(channels), strict=True):
            for _, message in mixer.step([own], now=0, pace=1):
                far.inbox.append(Message(message.terms, message.code, arrived=True))
        if channels[0].number > 8:  # past the first sweep, which is finer
            times.append(time.process_time() - began)
    return fmean(times) / 2 / millions * 1e3


def trainer_against_a_plain_loop():
    """Steps of the two alternate, so that both meet the same machine."""
    batch = gpt.split(gpt.read_text(None))[0][: gpt.BATCH_SIZE]
    plain, model = gpt.GPT(), gpt.GPT()
    optimizer, scheduler = gpt.make_optimizer(plain, 500)

    def plain_step():
        gpt.loss_fn(plain, batch).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), gpt.MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    its_optimizer, its_scheduler = gpt.make_optimizer(model, 500)
    options = {"steps": 500, "scheduler": its_scheduler, "max_grad_norm": gpt.MAX_GRAD_NORM, "device": "cpu"}
    with (
        tempfile.TemporaryDirectory() as out,
        gossipjob.Trainer(model, its_optimizer, gpt.loss_fn, out=out, **options) as trainer,
    ):
        times = {plain_step: [], (lambda: trainer.train_step([batch])): []}
        while not trainer.gossip.done:
            for step, taken in times.items():
                began = time.perf_counter()
                step()
                taken.append(time.perf_counter() - began)
    return [median(taken) for taken in times.values()]


FIRST_STEP = """
import time, torch
imported = time.monotonic()
import gossipjob
from gossipjob.examples import gpt
model = gpt.GPT()
optimizer, scheduler = gpt.make_optimizer(model, 2)
with gossipjob.Gossip(model, optimizer, steps=2, scheduler=scheduler) as gossip:
    gpt.loss_fn(model, torch.randint(256, [8, 65])).backward()
    optimizer.step()
    gossip.step()
    gossip.report(first_step=time.monotonic() - imported)
"""


def seconds_to_the_first_step(workers):
    """From `import torch` returning, under `gossipjob run`."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(FIRST_STEP)
        command = [sys.executable, "-m", "gossipjob", "run", f"--workers={workers}", f"--out={folder}/out"]
        subprocess.run([*command, script], check=True, capture_output=True)
        return json.loads(Path(folder, "out/summary.json").read_text())["first_step"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    plain, trainer = trainer_against_a_plain_loop()
    print(f"Trainer over a plain loop: {trainer / plain:.3f}, at {plain * 1e3:.1f} ms a step")
    for workers in (1, 2, 4):
        print(f"First step of {workers} workers: {seconds_to_the_first_step(workers):.2f} s")
    for millions, tensors, rounds in [(1, 10, 320), (1, 2000, 320), (100, 10, 16), (100, 2000, 16)]:
        print(
            f"{millions}M weights in {tensors} tensors: {mixing(millions, tensors, rounds):.2f} ms a million"
        )
