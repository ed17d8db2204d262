"""What a script derives from the job's position: its learning rate, and its experiment tracker's run."""

import math
import random
import signal
import time
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import pytest
import torch

from gossipjob import Gossip
from gossipjob.rules.rates import Rates, RateWatch
from tests.worker.job import assert_exit, eventually


def warm_then_cosine(step):
    return min(1, (step + 1) / 20) * (1 + math.cos(step / 100)) / 2


def mismatches(rate, seed):
    """Workers of speeds 4, 4 and 1 who hear of the job, and of each other, late."""
    chance, watches, latest = random.Random(seed), [RateWatch() for _ in range(3)], {}
    work, taken = [0] * 3, [0] * 3
    for total in range(900):
        (index,) = chance.choices(range(3), [4, 4, 1])
        work[index] = max(work[index] + 1, total - chance.randrange(8))
        taken[index] += 1
        own = Rates(work[index] // 3, (1.0, rate(work[index] / 3, taken[index])))
        if found := watches[index].step(own, {peer: each for peer, each in latest.items() if peer != index}):
            yield found
        latest[index] = own


@pytest.mark.parametrize(
    ("rate", "reported"),
    [
        (lambda position, _: warm_then_cosine(int(position)), False),
        (lambda position, _: warm_then_cosine(position), False),
        (lambda position, _: random.Random(int(position)).random(), False),
        (lambda _, taken: warm_then_cosine(taken), True),
    ],
    ids=["job_step", "progress", "erratic", "own count"],
)
def test_only_a_rate_that_ignores_the_job_is_a_mismatch(rate, reported):
    for seed in range(10):
        assert {found.group for found in mismatches(rate, seed)} == ({1} if reported else set())


def skewed(clock):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if clock == "scheduler" else None
    with Gossip(model, optimizer, steps=200, scheduler=scheduler) as gossip:
        taken = 0
        while not gossip.done:
            if not scheduler:
                optimizer.param_groups[0]["lr"] = 0.9 ** (gossip.job_step if clock == "job_step" else taken)
            optimizer.step()
            time.sleep(0.012 if gossip.index else 0.003)
            gossip.step()
            taken += 1


@pytest.mark.parametrize(("clock", "most"), [("scheduler", 0), ("job_step", 0), ("own count", 1)])
def test_a_rate_that_differs_between_skewed_workers_is_reported_once(job, clock, most):
    workers = job.start_all(2, script=skewed, clock=clock)
    assert_exit(workers)
    assert max(worker.log.read_text().count("learning rate differs") for worker in workers) == most


@pytest.mark.parametrize(("length", "warnings"), [(5, 1), (100, 0)], ids=["in epochs", "in steps"])
def test_a_schedule_in_epochs_is_reported(length, warnings, logged):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    with Gossip(model, optimizer, steps=100, scheduler=scheduler) as gossip:
        while not gossip.done:
            gossip.step()
    assert logged.text.count("learning rate has fallen") == warnings


def constant_gradient(**options):
    """Adam's step is then exactly its rate, so a step's length tells the boost."""
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with Gossip(model, optimizer, steps=100, **options) as gossip:
        boosts = []
        while not gossip.done:
            before, model.weight.grad = model.weight.item(), torch.ones(1, 1)
            optimizer.step()
            boosts.append((before - model.weight.item()) / optimizer.param_groups[0]["lr"])
            time.sleep(0.003)
            gossip.step()
    gossip.report(**{f"boost_{gossip.index}": max(boosts)})


@pytest.mark.parametrize(("options", "boost"), [({}, 1.4), ({"boost": False}, 1)])
def test_adams_step_is_boosted_unless_that_is_turned_off(job, options, boost):
    workers = job.start_all(2, script=constant_gradient, **options)
    assert_exit(workers)
    assert max(job.summary()[f"boost_{index}"] for index in range(2)) == pytest.approx(boost, abs=0.01)
    assert ("rate is boosted" in workers[0].log.read_text()) == (boost > 1)


def test_an_optimizer_step_that_raises_leaves_no_boost_in_the_schedule_or_a_checkpoint(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("gossipjob.gossip.boost", lambda *_: 3.0)
    model = torch.nn.Linear(1, 1)
    optimizer, resumed = (torch.optim.Adam(model.parameters(), 1.0) for _ in range(2))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with suppress(KeyboardInterrupt), Gossip(model, optimizer, steps=9, scheduler=scheduler, out="o") as job:
        optimizer.register_step_pre_hook(interrupt)
        with suppress(KeyboardInterrupt):
            optimizer.step()
        job.step()
        optimizer.step()
    with Gossip(model, resumed, steps=9, out="o"):
        assert resumed.param_groups[0]["lr"] == 0.5


def track(gossip, **_):
    if gossip.leader:
        with Path("tracker").open("a") as file:
            file.write(f"{gossip.job_id} {gossip.index}\n")


def test_one_tracker_run_goes_on_through_a_failover_and_a_resume(job):
    def entries():
        file = job.folder / "tracker"
        return [tuple(line.split()) for line in file.read_text().splitlines()] if file.exists() else []

    first, second = job.start_all(2, on_step=track)
    eventually(entries)
    second.takes_steps()
    first.signal(signal.SIGKILL)
    eventually(lambda: entries()[-1][1] == "1")
    second.signal(signal.SIGTERM)
    assert second.exit_code() == 143
    last = job.start(0, 1, on_step=track)
    eventually(lambda: entries()[-1][1] == "0")
    job.end_loops()
    assert last.exit_code() == 0
    run = job.summary()["job_id"]
    assert [entry for entry, _ in groupby(entries())] == [(run, "0"), (run, "1"), (run, "0")]
