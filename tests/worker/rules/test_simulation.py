import math
from collections import Counter
from functools import reduce

import pytest
import torch

from gossipjob.rules.ledger import Ledger, Standing
from tests.simulation import SLACK, Decay, Simulation


def strike(job, faults):
    node = job.random.choice(list(job.nodes.values()))
    match job.random.choice(faults):
        case "kill" if sum(each.ledger is not None for each in job.nodes.values()) > 1:
            job.kill(node)
        case "replace" if sum(each.ledger is not None for each in job.nodes.values()) > 1:
            job.kill(node)
            job.start(node.membership.me.index)
        case "join":
            job.start(job.random.randrange(job.workers + 2))
        case "freeze":
            node.frozen_until = job.now + job.random.randrange(60)
        case "lag":
            node.period = job.random.choice([1, 2, 4, 8])
        case "split":
            for each in job.nodes.values():
                each.side = job.random.randrange(2)


def heal(job):
    for node in job.nodes.values():
        node.side, node.frozen_until, node.period = 0, 0, 1
    job.rounds_until_all_know()
    job.run(20)


def check_books(job):
    """There is one job, and its progress and data position count exactly the steps that it kept."""
    ledgers = [node.ledger for node in job.nodes.values()]
    assert all(ledgers[0].standing(other, SLACK * len(ledgers)) == Standing.LEVEL for other in ledgers)
    final = reduce(Ledger.merge, ledgers)
    kept = Counter(batch for key, count, batch in job.trained if count <= final.counts.get(key, 0))
    assert kept.total() == final.work
    assert len(kept) == len(final.data["data"])
    assert all(batch in final.data["data"] for batch in kept)
    return final, kept


@pytest.mark.parametrize("hundred", range(20))
def test_any_schedule_of_faults_ends_in_one_job_with_true_books(hundred):
    for seed in range(100 * hundred, 100 * hundred + 100):
        mixing = seed % 50 == 0
        job = Simulation(2 + seed % 5, seed, lambda _, mixing=mixing: Decay(300) if mixing else None)
        job.run(5)
        for _ in range(4):
            strike(job, ["kill", "replace", "join", "freeze", "lag", "split"])
            job.run(job.random.choice([1, 5, 45]))
        most = max(node.ledger.work for node in job.nodes.values() if node.ledger)
        heal(job)
        assert check_books(job)[0].work > most, seed
        if mixing and len(job.nodes) > 1:
            job.run(60)
            assert (
                torch.stack([node.learner.weights[0] for node in job.nodes.values()]).std(0).mean() < 0.01
            ), seed


@pytest.mark.parametrize("seed", range(12))
def test_without_partitions_no_batch_is_skipped_and_few_repeat(seed):
    job = Simulation(workers=3 + seed % 6, seed=seed)
    for _ in range(8):
        strike(job, ["kill", "replace", "replace", "join", "lag"])
        job.run(150)
    heal(job)
    final, kept = check_books(job)
    assert 1 - len(kept) / kept.total() < 0.02
    assert final.data["data"].floor > 0.8 * len(kept)


def test_a_job_of_256_costs_a_worker_what_one_of_16_does_and_news_is_quick():
    sent = {}
    for workers in (16, 256):
        job = Simulation(workers, seed=0, learner=lambda _: Decay(256))
        job.run(20)
        nodes = list(job.nodes.values())
        assert max(len(node.channels) for node in nodes) == 3
        sent[workers] = sum(node.sent_bytes for node in nodes) / workers
        job.kill(nodes[0])
        assert job.rounds_until_all_know() <= 2 * math.log2(workers)
        job.start(0)
        assert job.rounds_until_all_know() <= 2 * math.log2(workers)
    assert sent[256] == pytest.approx(sent[16], rel=0.05)
