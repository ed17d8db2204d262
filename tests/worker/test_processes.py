"""Workers of several real processes, which all-reduce among themselves and count as one peer."""

import os
import signal
from collections import Counter

import pytest
import torch
from torch import nn

from gossipjob import Gossip
from gossipjob.rules.arithmetic import Arithmetic
from tests.worker import scripts
from tests.worker.job import assert_exit, eventually
from tests.worker.probes import (
    assert_equal,
    fingerprint,
    lines,
    write,
)


def fusing():
    Arithmetic.fuse = lambda arithmetic, bits: write("fused", arithmetic.weights.shards, bits)
    own_loop()


def test_every_process_compiles_its_kernels_if_its_worker_may_have_peers(job):
    alone = job.start_processes(0, 1, 1, {"OUT": "alone", "LISTEN": "", "PEERS": ""}, script=fusing)
    assert_exit(job.start_processes(0, 1, env={"BITS": 4}, script=fusing) + alone)
    assert lines(job, "fused") == ["2 4", "2 4"]


def watch(gossip, model, optimizer, scaler, state, samples, taken, **_):
    facts = gossip.job_step, optimizer.param_groups[0]["lr"], scaler.get_scale(), state["furthest"]
    write(f"trail-{os.environ['GOSSIP_MEETING'][-1]}-{gossip.process}", *facts, fingerprint(model[0]))
    write("samples", *samples.tolist())


def overflow_on_one(gossip, model, **_):
    def spoil(gradient):
        return gradient * (torch.inf if gossip.process and gossip.job_step == 3 else 1)

    model[0].weight.register_hook(spoil)


def test_an_overflow_on_one_process_is_skipped_by_both(job):
    assert_exit(job.start_processes(0, 1, steps=6, on_entry=overflow_on_one, on_step=watch))
    trail = [line.split() for line in lines(job, "trail-0-0")]
    assert lines(job, "trail-0-0") == lines(job, "trail-0-1")
    assert (float(trail[4][2]), trail[4][-1]) == (float(trail[3][2]) / 2, trail[3][-1])
    assert len({line[-1] for line in trail}) == 5


def test_a_replaced_worker_takes_the_jobs_state_on_all_its_processes_and_no_batch_is_lost(job):
    options = {"on_step": watch, "loader": scripts.FORKED_LOADER}
    survivor, victim = job.start_processes(0, 2, **options), job.start_processes(1, 2, **options)
    victim[0].takes_steps(40)
    assert (victim[0].reading().members, victim[0].reading().peers) == (2, 1)
    for each in victim:
        each.signal(signal.SIGKILL)
    replacement = job.start_processes(1, 2, **options)
    eventually(lambda: (job.folder / "trail-4-0").exists() and len(lines(job, "trail-4-0")) > 50)
    job.end_loops()
    assert_exit(survivor + replacement)
    for worker in (0, 4):
        first, second = (lines(job, f"trail-{worker}-{process}") for process in range(2))
        assert first[:-2] == second[: len(first) - 2]
    assert int(first[0].split()[0]) >= 30
    assert_equal(job.saved("last-1"), job.model())
    batches = Counter(lines(job, "samples"))
    assert len(batches) > 0.9 * batches.total()
    samples = Counter(sample for batch in batches for sample in batch.split())
    assert len(samples) == scripts.SAMPLES


def test_sigterm_to_any_process_saves_and_the_job_resumes_with_another_number_of_them(job):
    first, second = job.start_processes(0, 1, steps=300, on_step=watch)
    first.takes_steps(5)
    second.signal(signal.SIGTERM)
    assert (first.exit_code(), second.exit_code()) == (143, 143)
    taken = len(lines(job, "trail-0-0"))
    assert_exit(job.start_processes(0, 1, processes=1, steps=300, pause=0, on_step=watch))
    assert len(lines(job, "trail-2-0")) == 2 * (300 - taken)
    assert set(Counter(" ".join(lines(job, "samples")).split()).values()) == {6}


def test_sigterm_that_also_kills_the_loaders_children_still_saves(job):
    processes = job.start_processes(0, 1, loader=scripts.FORKED_LOADER)
    eventually(lambda: "INFO step" in processes[0].log.read_text())
    for each in processes:
        os.killpg(each.process.pid, signal.SIGTERM)
    assert_exit(processes, 143)
    assert job.checkpoints()


def streaming():
    model = nn.Linear(1, 1)
    with Gossip(model, torch.optim.SGD(model.parameters()), steps=9) as gossip:
        for batch in gossip.batches((number for number in range(7)), None):
            write(f"seen-{gossip.process}", batch)
            gossip.step()


def test_processes_share_a_stream_and_stop_together_at_its_end(job):
    assert_exit(job.start_processes(0, 1, script=streaming))
    assert [lines(job, f"seen-{process}") for process in range(2)] == [["0", "2", "4"], ["1", "3", "5"]]


def own_loop(stops=None, skips=None, seed_by=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Gossip(model, optimizer, steps=10) as gossip:
        generator = seed_by and torch.Generator().manual_seed(getattr(gossip, seed_by))
        while not gossip.done and (gossip.process, gossip.job_step) != (stops, 4):
            if (gossip.process, gossip.job_step) != (skips, 4):
                model(torch.randn(8, 4, generator=generator)).sin().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            gossip.step()
            write(f"trail-{gossip.process}", fingerprint(model))
    scripts.save(f"last-{gossip.process}", model.state_dict())
    write("leaders", gossip.leader)


@pytest.mark.parametrize("process", [0, 1])
def test_when_one_loop_ends_early_the_workers_other_does_too(job, process):
    assert_exit(job.start_processes(0, 1, script=own_loop, stops=process))
    assert job.summary()["job_step"] == 4
    assert lines(job, "trail-0")[:4] == lines(job, "trail-1")[:4]
    assert sorted(lines(job, "leaders")) == ["False", "True"]
    for each in range(2):
        assert_equal(job.saved(f"last-{each}"), job.model())


def test_a_step_that_one_process_skips_is_an_error_and_no_hang(job):
    for each in job.start_processes(0, 1, script=own_loop, skips=1):
        assert each.exit_code() == 1
        assert "out of step" in each.log.read_text()


@pytest.mark.parametrize(("seed_by", "warned"), [(None, False), ("rank", False), ("index", True)])
def test_processes_that_draw_the_same_batches_are_warned(job, seed_by, warned):
    assert_exit(processes := job.start_processes(0, 1, script=own_loop, seed_by=seed_by))
    assert ("two processes of this worker began with the same" in processes[0].log.read_text()) == warned
