"""What the metrics cost a worker that is scraped every second: `python -m bench.metrics`.

Worker 0 trains the built-in GPT at full speed on a core of its own. Three slow peers, which give it a full
page of metrics, and the scraper share another. The cost is measured twice in one run:

- Directly: the CPU time of the bookkeeping in each step and of the scrapes, over the rest of the steps.
- By difference: in every other second there is no bookkeeping and no scrape, and step times are compared.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from prometheus_client import MetricsHandler

import gossipjob
from gossipjob.examples import gpt
from gossipjob.vitals import Vitals
from tests.worker.job import Job

CORES = sorted(os.sched_getaffinity(0))
STEPS = 10**6
WARM_UP_SECONDS = 5


def is_on(second: int) -> bool:
    return second % 2 == 0


def train(*, clip: bool, start: int, seconds: int) -> None:
    measured = os.environ["GOSSIP_INDEX"] == "0"
    os.sched_setaffinity(0, [CORES[0] if measured else CORES[-1]])
    torch.set_num_threads(1)
    second, cpu, durations = 0, Counter[str](), defaultdict(list)

    def meter(owner: type, method: str, part: str) -> None:
        work: Callable[..., None] = getattr(owner, method)

        def metered(*arguments: Any, **options: Any) -> None:
            if part == "scrapes" or is_on(second):
                began = time.thread_time()
                work(*arguments, **options)
                cpu[part] += (time.thread_time() - began) * (second >= start)

        setattr(owner, method, metered)

    if measured:
        meter(Vitals, "note", "bookkeeping")
        meter(Vitals, "_measure_norm", "grad norm")
        meter(MetricsHandler, "__init__", "scrapes")  # it serves the whole request

    model = gpt.GPT()
    optimizer, scheduler = gpt.make_optimizer(model, STEPS)
    with gossipjob.Gossip(model, optimizer, steps=STEPS, scheduler=scheduler) as gossip:
        for batch in gossip.batches(gpt.split(gpt.read_text(None))[0], gpt.BATCH_SIZE):
            second, began = int(time.time()), time.perf_counter()
            if second >= start + seconds:
                break
            (loss := gpt.loss_fn(model, batch)).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), gpt.MAX_GRAD_NORM) if clip else None
            optimizer.step()
            optimizer.zero_grad()
            gossip.step(loss=loss, grad_norm=norm)
            if second >= start:
                durations[second].append(time.perf_counter() - began)
            if not measured:
                time.sleep(0.3)
    if measured:
        Path("result.json").write_text(json.dumps([cpu, list(durations.values())]))


def measure(*, clip: bool, seconds: int) -> None:
    start = (int(time.time()) + 10 + WARM_UP_SECONDS) // 2 * 2
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder)) as job:
        worker, *_ = job.start_all(4, script=train, clip=clip, start=start, seconds=seconds)
        for second in filter(is_on, range(start, start + seconds)):
            time.sleep(max(0, second + 0.5 - time.time()))
            series = sum(not line.startswith("#") for line in worker.get("/metrics").splitlines())
        assert worker.exit_code() == 0
        cpu, durations = json.loads(Path(folder, "result.json").read_text())

    on, off = durations[::2], durations[1::2]
    rest = sum(map(sum, on)) - sum(cpu.values())
    extra = [statistics.mean(a) / statistics.mean(b) - 1 for a, b in zip(on, off, strict=True)]
    error = 2 * statistics.stdev(extra) / len(extra) ** 0.5
    print(f"{1000 * rest / sum(map(len, on)):.1f} ms a step, {series} series")
    print(*(f"{part} {each / rest:.2%}" for part, each in cpu.items()), sep=", ")
    print(
        f"directly {sum(cpu.values()) / rest:.2%}, by difference {statistics.mean(extra):.2%} ± {error:.2%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60, help="of seconds with and without metrics")
    parser.add_argument("--no-clip", action="store_true", help="so that Gossip measures the grad norm itself")
    arguments = parser.parse_args()
    measure(clip=not arguments.no_clip, seconds=2 * arguments.pairs)
