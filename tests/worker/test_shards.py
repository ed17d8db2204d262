"""A worker's processes share the work of mixing, and get what one process would."""

import time
from contextlib import suppress
from threading import BrokenBarrierError

import pytest
import torch
from torch import nn

from gossipjob import Gossip
from gossipjob.io.siblings import Siblings
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.weights import Weights
from gossipjob.settings import Settings
from gossipjob.shards import Shards
from tests.worker import scripts
from tests.worker.devices import DEVICES, own_device
from tests.worker.job import CONTEXT, Job, assert_exit
from tests.worker.probes import (
    assert_equal,
    fingerprint,
    lines,
    write,
)


def whole_batch(rule, barrier):
    """Each step of a worker is on the same 64 samples, which its processes share."""
    torch.manual_seed(0)
    model, (x, y) = nn.Sequential(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 1)), scripts.make_data()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=80)
    with Gossip(model, optimizer, steps=80, scheduler=scheduler, rule=rule) as gossip:
        scripts.save(f"untrained-{gossip.rank}", model.state_dict())
        rows = torch.arange(128).chunk(gossip.world_size)[gossip.rank]
        while not gossip.done:
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            write(f"trail-{gossip.index}-{gossip.process}", fingerprint(model))
            time.sleep(0.002)  # for the threads that move the codes
            gossip.step()
            with suppress(BrokenBarrierError):
                barrier.wait()  # so that each worker does half of the job on a busy machine too
        barrier.abort()
    gossip.report(loss=nn.functional.mse_loss(model(x[:128]), y[:128]))


@pytest.mark.parametrize("rule", ["pair", "push-sum"])
def test_two_workers_of_two_processes_match_two_of_one_with_twice_the_batch(tmp_path, rule):
    moves, losses = [], []
    for processes in (1, 2):
        (folder := tmp_path / str(processes)).mkdir()
        with Job(folder) as job:
            options = {"script": whole_batch, "rule": rule, "barrier": CONTEXT.Barrier(2 * processes)}
            assert_exit(
                job.start_processes(0, 2, processes, **options)
                + job.start_processes(1, 2, processes, **options)
            )
            untrained, summary = job.saved("untrained-0"), job.summary()
            moves.append(torch.cat([(job.model()[name] - untrained[name]).flatten() for name in untrained]))
            losses.append(summary["loss"])
            assert (summary["workers"], summary["job_step"]) == (2, 80)
            assert summary["worker_steps"] == pytest.approx(160, abs=10)
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert (moves[1] - moves[0]).norm() < 0.03 * moves[0].norm()
    for index in range(2):
        assert lines(job, f"trail-{index}-0") == lines(job, f"trail-{index}-1")


def mix(tensors, arithmetic):
    """A peer's code is met in every way, over spans that cut through buckets."""
    peer = Arithmetic(Weights([tensor + 0.5 for tensor in tensors]))
    results = []
    for start, stop, bits in [(0, 8, 8), (1, 8, 2), (4, 6, 1), (0, 8, 2)]:
        own, theirs = arithmetic.encode(7, start, stop, bits), peer.encode(7, start, stop, bits)
        results += [own.data, arithmetic.distance(7, start, theirs)]
        arithmetic.pull(7, start, theirs, 0.1)
        arithmetic.average(7, start, own, theirs, 0.4)
        peer.average(7, start, theirs, own, 0.4)
    return results


def sharding(device):
    def make():
        torch.manual_seed(0)
        kernel = torch.randn(5, 5, 5, 5).to(memory_format=torch.channels_last)
        return [each.to(own_device(device)) for each in (torch.randn(700), kernel, torch.randn(500).double())]

    whole, shared, siblings = make(), make(), Siblings(Settings.read(), own_device(device))
    expected, shards = mix(whole, Arithmetic(Weights(whole))), Shards(shared, siblings)
    if siblings.number:
        while (order := siblings.next_order())[0] == "mix":
            shards.obey(**order[2])
    else:
        torch.testing.assert_close(mix(shared, shards), expected)
        shards.reunite()
        siblings.order("go on")
    assert_equal(shared, whole)
    assert sum(map(len, shards._references[7].values())) == 4
    siblings.close()


@pytest.mark.parametrize("device", DEVICES)
def test_shared_mixing_gives_the_same_bits_with_half_of_each_reference(job, device):
    assert_exit(job.start_processes(0, 1, script=sharding, device=device))
