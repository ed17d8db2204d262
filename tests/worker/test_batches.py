"""Which samples a worker trains on: alone, and in a job through faults."""

import signal
import time
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

import gossipjob
from gossipjob import Gossip, GossipError
from gossipjob.batches import Feed
from gossipjob.contract import EXIT_TERMINATED
from gossipjob.rules.ledger import Ledger
from gossipjob.rules.membership import Member
from gossipjob.settings import Settings
from tests.worker import scripts
from tests.worker.job import QUICK, assert_exit
from tests.worker.probes import (
    assert_epochs_are_whole_with_few_repeats,
    note_samples,
    seen_batches,
)
from tests.worker.scripts import linear


def batches(dataset, steps, **options):
    with Gossip(*linear(), steps=steps) as gossip:
        seen = []
        for batch in gossip.batches(dataset, **options):
            seen.append(batch.tolist())
            gossip.step()
    return seen


@pytest.mark.parametrize("loader_workers", [0, 2])
@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_each_epoch_is_a_new_order_of_the_whole_dataset(loader_workers, drop_last, sizes):
    seen = batches(range(10), 2 * len(sizes), batch_size=4, drop_last=drop_last, num_workers=loader_workers)
    assert list(map(len, seen)) == 2 * sizes
    first, second = (
        [sample for batch in epoch for sample in batch] for epoch in (seen[: len(sizes)], seen[len(sizes) :])
    )
    assert len(set(first)) == len(set(second)) == sum(sizes)
    assert first != second


@pytest.mark.parametrize(
    ("loader", "given", "like"),
    [
        ({"batch_size": 4}, {}, {"shuffle": False}),
        ({"batch_size": 4}, {"shuffle": True, "seed": 3}, {"seed": 3}),
        ({"batch_size": 4, "shuffle": True, "drop_last": True}, {}, {"drop_last": True}),
        ({"batch_size": 4, "sampler": DistributedSampler(range(10), 2, 1, seed=5)}, {}, {"seed": 5}),
        ({"batch_sampler": BatchSampler(RandomSampler(range(10)), 4, True)}, {}, {"drop_last": True}),
    ],
)
def test_a_loader_gives_what_its_dataset_and_options_would(loader, given, like):
    assert batches(DataLoader(range(10), **loader), 6, **given) == batches(range(10), 6, batch_size=4, **like)


def test_a_loader_keeps_its_collate_function_and_its_processes():
    def collate(samples):
        return torch.tensor([sum(samples), torch.utils.data.get_worker_info().num_workers])

    loader = DataLoader(range(4), 2, collate_fn=collate, num_workers=1, persistent_workers=True)
    assert batches(loader, 3) == [[1, 1], [5, 1], [1, 1]]


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def test_any_loader_can_be_read_as_a_stream_of_its_batches():
    assert batches(Doubling(range(9), 2, sampler=[3, 1, 2]), 3, batch_size=None) == [[6, 2], [4], [6, 2]]


def test_a_new_call_goes_on_where_the_last_left_off():
    with Gossip(*linear(), steps=6) as gossip:
        seen = Counter()
        while not gossip.done:
            for batch in islice(gossip.batches(range(6), num_workers=1), 2):
                seen[batch.item()] += 1
                gossip.step()
    assert seen == Counter(range(6))


@pytest.mark.parametrize("kind", [list, set])
def test_two_datasets_of_one_size_are_each_read_whole(kind):
    with Gossip(*linear(), steps=4) as gossip:
        seen = []
        for pair in zip(gossip.batches(kind(range(4))), gossip.batches(kind(range(4, 8))), strict=False):
            seen += map(int, pair)
            gossip.step()
    assert sorted(seen) == list(range(8))


def test_a_stream_cycles_and_a_generator_ends_the_loop():
    assert batches({1, 2, 3}, 3, batch_size=2) == [[1, 2], [3], [1, 2]]
    assert batches((n for n in range(3)), 9, batch_size=2) == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("dataset", "options", "complaint"),
    [
        ([], {}, "has 0 samples"),
        ([1], {"batch_size": 2, "drop_last": True}, "too few for a batch of 2"),
        ([1], {"batch_size": 0}, "batch_size, not 0"),
        (iter([]), {}, "stream .* is empty"),
        ([1], {"sampler": [0]}, "takes no `sampler`"),
        (DataLoader([1], 2), {"batch_size": 3}, "batch size of its own"),
        (Doubling([1]), {}, "Doubling has an `__iter__` of its own"),
        (DataLoader([1], None), {}, "batch_size is None"),
        (DataLoader([1], batch_sampler=[[0]]), {}, "batch_sampler is a list"),
        (
            DataLoader([1], sampler=WeightedRandomSampler([1], 1)),
            {},
            "a WeightedRandomSampler.*loader yourself",
        ),
        (DataLoader([1, 2], sampler=RandomSampler([1])), {}, "a part of the dataset"),
    ],
)
def test_data_that_cannot_be_shared_out_is_refused(dataset, options, complaint):
    with pytest.raises(GossipError, match=complaint):
        batches(dataset, 1, **options)


def test_workers_seeded_alike_share_each_epoch_out(job):
    workers = job.start_all(4, steps=250, seed=0, pause=0.02, on_step=note_samples)
    assert_exit(workers)
    assert_epochs_are_whole_with_few_repeats(job, epochs=6)


def own_loop(private_generator):
    torch.manual_seed(0)
    model, generator = torch.nn.Linear(4, 1), torch.Generator().manual_seed(0) if private_generator else None
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gossipjob.Gossip(model, optimizer, steps=150) as gossip:
        while not gossip.done:
            model(torch.randn(8, 4, generator=generator)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.005)
            gossip.step()


@pytest.mark.parametrize("private_generator", [False, True])
def test_a_loop_seeded_alike_gets_different_batches_or_a_warning(job, private_generator):
    workers = job.start_all(2, script=own_loop, private_generator=private_generator)
    assert_exit(workers)
    assert any("began with the same batch" in each.log.read_text() for each in workers) == private_generator


def test_an_epoch_skips_no_sample_through_a_kill_and_a_join(job):
    options = {"steps": 330, "pause": 0.02, "on_step": note_samples, "loader": scripts.FORKED_LOADER}
    workers = job.start_all(3, **options)
    workers[0].takes_steps(40)
    workers[0].signal(signal.SIGKILL)
    workers[1].takes_steps(40)
    workers[0] = job.start(0, 3, **options)
    assert_exit(workers)
    assert_epochs_are_whole_with_few_repeats(job, epochs=7)


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(10**9))


def read_a_stream():
    model = torch.nn.Linear(1, 1)
    with gossipjob.Gossip(model, torch.optim.SGD(model.parameters()), steps=400) as gossip:
        for samples in gossip.batches(Numbers(), 2):
            note_samples(gossip, samples)
            time.sleep(0.02)
            gossip.step()


def test_a_stream_is_shared_out_through_a_kill_and_a_resume_at_another_size(job):
    first, *rest = job.start_all(3, script=read_a_stream, env=QUICK)
    first.takes_steps(50)
    first.signal(signal.SIGKILL)
    rest[0].takes_steps(100)
    for worker in rest:
        worker.signal(signal.SIGTERM)
    assert_exit(rest, EXIT_TERMINATED)
    assert_exit(job.start_all(4, script=read_a_stream))
    seen = seen_batches(job)
    assert {f"{2 * batch} {2 * batch + 1}" for batch in range(700)} <= seen.keys()
    assert 1 - len(seen) / seen.total() < 0.02


def test_a_slow_workers_batches_are_not_repeated_though_its_news_is_a_step_old():
    members = [Member(id=str(index), index=index, address="") for index in range(2)]
    ledger = Ledger(lineage="a", workers=2, steps=scripts.ENDLESS)
    slow, fast = views = [SimpleNamespace(me=me, members=members, ledger=ledger) for me in members]
    feeds, drawn = [Feed(view, Settings(), "data") for view in views], [[], []]

    def step(view, news):
        feed = feeds[index := view.me.index]
        view.ledger = view.ledger.merge(news).after_step(view.me.id, {"data": feed.trained()})
        own, numbers = feed.draw()
        feed.give(numbers, 1)
        drawn[index].append(own)

    for _ in range(50):
        old_news = fast.ledger
        for _ in range(20):
            step(fast, slow.ledger)
        step(slow, old_news)
    assert not set(drawn[0][4:]) & set(drawn[1])  # once it knows its pace
