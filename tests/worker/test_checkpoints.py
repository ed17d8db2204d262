import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import lr_scheduler

from gossipjob import Gossip, GossipError
from gossipjob.io import output
from gossipjob.io.snapshot import Snapshot

DATA = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))


def train(out, *, stop_at=None, steps=12, width=3, rate=0.1, optimizer=torch.optim.AdamW):
    """Each call is a new run. It is interrupted at `stop_at`, which saves a checkpoint."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width))
    optimizer = optimizer(model.parameters(), rate)
    stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 5])]
    scheduler = lr_scheduler.SequentialLR(optimizer, stages, [3])
    average, trained = nn.Linear(4, 4), []
    state = {"average": average, "count": 0, "nested": {"sums": [total := torch.zeros(())]}}
    scheduler.settings = object()
    with (
        suppress(KeyboardInterrupt),
        Gossip(model, optimizer, steps=steps, scheduler=scheduler, state=state, out=out) as job,
    ):
        for batch in job.batches(DATA, 4):
            trained.append(
                (
                    job.job_step,
                    optimizer.param_groups[0]["lr"],
                    state["count"],
                    average.bias[0].item(),
                    total.item(),
                )
            )
            model(batch).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            state["count"] += 1
            total += 2
            average.bias.data += 1
            job.step()
            if job.job_step == stop_at:
                raise KeyboardInterrupt
    return trained


def checkpoints(out):
    return sorted(Path(out).glob("checkpoints/*"))


def contents(out):
    return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adagrad])
def test_a_resumed_job_is_exactly_the_uninterrupted_one(optimizer):
    whole = train("whole", optimizer=optimizer)
    parts = [train("parts", stop_at=stop, optimizer=optimizer) for stop in (2, 7, None)]
    assert [step for part in parts for step in part] == whole
    torch.testing.assert_close(
        *(load_file(f"{out}/model.safetensors") for out in ("whole", "parts")), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-9] + b"\1" * 9]
)
def test_a_torn_checkpoint_falls_back_to_the_one_before(damage, logged):
    train("out", stop_at=2)
    train("out", stop_at=5)
    older, newer = checkpoints("out")
    newer.write_bytes(damage(newer.read_bytes()))
    assert train("out", stop_at=3)[0][0] == 2
    assert f"{newer} is damaged" in logged.text

    for path in checkpoints("out"):
        path.write_bytes(damage(older.read_bytes()))
    with pytest.raises(GossipError, match="every checkpoint in out is damaged"):
        train("out")


def test_old_checkpoints_thin_out():
    for stop in range(1, 41):
        train("out", steps=50, stop_at=stop)
    steps = [int(path.name[:12]) for path in checkpoints("out")]
    assert (steps[0], steps[-3:]) == (1, [38, 39, 40])
    assert 5 < len(steps) < 10


@pytest.mark.parametrize("stop_at", [5, None], ids=["unfinished", "finished"])
@pytest.mark.parametrize(
    ("change", "arguments", "complaint"),
    [
        ({"width": 5}, ["--token", "hunter2"], r"this model has 0.bias \[5\], the job's has 0.bias \[3\]"),
        ({"steps": 20}, ["--token", "hunter2"], "steps = 20, the job has 12"),
        ({}, ["--token", "other"], "argument 2 is 'other'"),
        ({}, [], "has 0 arguments, the job's had 2"),
    ],
)
def test_a_different_job_is_refused_and_nothing_is_touched(
    monkeypatch, stop_at, change, arguments, complaint
):
    monkeypatch.setattr(sys, "argv", ["script", "--token", "hunter2"])
    train("out", stop_at=stop_at)
    before = contents("out")
    assert not any(b"hunter2" in data for data in before.values())
    monkeypatch.setattr(sys, "argv", ["script", *arguments])
    with pytest.raises(GossipError, match=complaint + (".*--resume" if stop_at else "")):
        train("out", **change)
    assert contents("out") == before


def test_a_finished_output_and_a_strangers_model_are_refused():
    train("out")
    with pytest.raises(GossipError, match="already holds a finished job"):
        train("out")
    save_file({"precious": torch.ones(1)}, "out/model.safetensors")
    with pytest.raises(GossipError, match="was not written by gossipjob"):
        train("out")
    assert list(load_file("out/model.safetensors")) == ["precious"]


def test_any_checkpoint_resumes_on_purpose_with_new_settings(monkeypatch):
    train("old", stop_at=2)
    train("old", stop_at=9)
    fresh = train("fresh", steps=20, rate=0.5)
    monkeypatch.setenv("GOSSIP_RESUME", str(checkpoints("old")[0]))
    assert train("new", steps=20, rate=0.5, stop_at=4) + train("new", steps=20, rate=0.5) == fresh[2:]
    with pytest.raises(GossipError, match="inside the output"):
        train(Path("old").absolute())
    with pytest.raises(GossipError, match="leave nothing to do"):
        train("short", steps=2)


@pytest.mark.parametrize("source", ["old", "old/checkpoints/", "nowhere"])
def test_resuming_what_is_no_file_names_it(monkeypatch, source):
    train("old", stop_at=2)
    monkeypatch.setenv("GOSSIP_RESUME", source)
    with pytest.raises(GossipError, match=f"cannot resume {source}: it is not a file"):
        train("new")


def rates_with_schedulers_in_state(out, rate, stop_at=None):
    model, rates = nn.Linear(4, 1), []
    first, second = (torch.optim.SGD([parameter], rate) for parameter in model.parameters())
    schedulers = [lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (first, second)]
    state = {"second": second, "first's": schedulers[0], "second's": schedulers[1]}
    with suppress(KeyboardInterrupt), Gossip(model, first, steps=6, state=state, out=out) as job:
        while not job.done:
            rates.append([optimizer.param_groups[0]["lr"] for optimizer in (first, second)])
            for each in (first, second, *schedulers, job):
                each.step()
            if job.job_step == stop_at:
                raise KeyboardInterrupt
    return rates


def test_optimizers_and_schedulers_in_state_resume_on_purpose_at_the_scripts_rates(monkeypatch):
    rates_with_schedulers_in_state("old", 1.0, stop_at=3)
    fresh = rates_with_schedulers_in_state("fresh", 0.1)
    monkeypatch.setenv("GOSSIP_RESUME", str(checkpoints("old")[0]))
    assert rates_with_schedulers_in_state("new", 0.1) == fresh[3:]


def test_a_checkpoint_of_format_1_resumes(monkeypatch):
    """The file was written by `train("out", stop_at=7)`. Users have files like it, so never make it anew."""
    monkeypatch.setattr(sys, "argv", ["script"])
    Path("out/checkpoints").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("format-1.safetensors"), "out/checkpoints/7-0.safetensors")
    assert train("out") == train("whole")[7:]
    resumed, whole = (load_file(f"{out}/model.safetensors")["0.weight"] for out in ("out", "whole"))
    torch.testing.assert_close(resumed, whole, atol=1e-3, rtol=0)


def test_a_newer_format_is_refused_not_skipped(monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(output, "FORMAT", 2)
        train("out", stop_at=2)
    with pytest.raises(GossipError, match="has format 2, newer than 1"):
        train("out")


def test_of_racing_writers_the_first_wins_and_others_may_read_its_file():
    def write(number):
        return output.Output("out").save("file", Snapshot({}, {"x": torch.full((10**5,), number)}))

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(write, range(8)))
    assert sum(won) == 1
    assert (load_file("out/file")["x"] == won.index(True)).all()
    assert os.listdir("out") == ["file"]  # noqa: PTH208
    Path("plain").touch()
    assert Path("out/file").stat().st_mode == Path("plain").stat().st_mode
