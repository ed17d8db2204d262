"""The scripts in examples/ that show how to move from DDP, judged by the models that they train."""

import json
import os
import re
import runpy
import sys
from collections import Counter
from math import log
from pathlib import Path

import torch

from gossipjob.examples import gpt
from tests.worker.pair import run_pair

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    """Runs an example as `python` would. What it prints goes to the worker's log."""
    torch.set_num_threads(1)
    sys.stdout = sys.stderr
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def under_torchrun(name, rank, port):
    """With the environment that torchrun gives each of two processes."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    example(name)


def final_accuracy(logs):
    output = "".join(logs)
    assert re.search(r"^step \d+: accuracy", output, re.M)
    assert "WARNING" not in output
    [final] = set(re.findall(r"final accuracy (\S+)", output))
    return float(final)


def test_the_script_reaches_the_accuracy_by_gossip_that_it_did_under_ddp(job):
    steps = ["--steps", "200"]
    before = {"name": "ddp_before.py", "port": job.ports[7], "arguments": steps}
    ranks = [job.start(0, 1, under_torchrun, rank=rank, **before) for rank in range(2)]
    assert [rank.exit_code() for rank in ranks] == [0, 0]
    under_ddp = final_accuracy(rank.log.read_text() for rank in ranks)
    after = run_pair(job, example, name="ddp_after.py", arguments=[*steps, "--compile", "eager"])
    assert final_accuracy(after) > under_ddp - 0.02 > 0.95
    assert sorted(job.model()) == [f"{layer}.{name}" for layer in (0, 2, 4) for name in ("bias", "weight")]


def test_a_loop_that_does_all_by_hand_keeps_its_rate_its_records_and_its_id_through_a_restart(job):
    options = {"name": "nanogpt_style.py", "arguments": ["--steps", "150", "--width", "64"]}
    output = "".join(run_pair(job, example, stop_after=40, **options) + run_pair(job, example, **options))
    assert "WARNING" not in output  # of rates that differ, or of workers that draw the same batches
    assert set(re.findall(r"^job (\w+), step", output, re.M)) == {job.summary()["job_id"]}

    steps, losses = zip(*json.loads((job.out / "export/curve.json").read_text()), strict=True)
    assert list(steps) == sorted(steps)
    assert steps[0] < 40 < steps[-1]
    assert len(steps) <= 10
    model = gpt.GPT(**json.loads((job.out / "export/config.json").read_text()))
    model.load_state_dict(job.model())
    text = gpt.read_text(None)
    by_frequency_alone = -sum(count / len(text) * log(count / len(text)) for count in Counter(text).values())
    assert gpt.evaluate(model, gpt.split(text)[1]) < by_frequency_alone - 0.2 < losses[0]
