"""`Gossip` around a script's own loop, as a job of one worker in this process."""

import json
import multiprocessing
import signal
import sys
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

from gossipjob import Gossip, GossipError, world_size
from gossipjob.settings import Address, Settings


def linear():
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def batches(dataset, steps, **options):
    with Gossip(*linear(), steps=steps) as gossip:
        seen = []
        for batch in gossip.batches(dataset, **options):
            seen.append(batch.tolist())
            gossip.step()
    return seen


def test_with_no_output_set_each_run_saves_to_a_new_folder():
    for _ in range(2):
        model, optimizer = linear()
        with Gossip(torch.compile(model), optimizer, steps=2) as gossip:
            assert (gossip.index, gossip.workers, gossip.leader, gossip.progress) == (0, 1, True, 0)
            while not gossip.done:
                gossip.step(loss=0.5)
            gossip.report(during=np.float32(1.5), name="text")
        gossip.report(after=torch.tensor(2), odd=float("nan"))
        torch.testing.assert_close(load_file(f"{gossip.out}/model.safetensors"), model.state_dict())
    assert len(list(Path("runs").iterdir())) == 2
    assert json.loads(Path(gossip.out, "summary.json").read_text()) == {
        "job_id": gossip.job_id,
        "workers": 1,
        "steps": 2,
        "job_step": 2,
        "worker_steps": 2,
        "loss": 0.5,
        "during": 1.5,
        "name": "text",
        "after": 2,
        "odd": None,
    }


@pytest.mark.parametrize(
    ("error", "finishes"), [(ValueError(), False), (SystemExit(3), False), (SystemExit(0), True)]
)
def test_only_a_clean_exit_finishes_the_job(error, finishes):
    with pytest.raises(type(error)), Gossip(*linear(), steps=9, out="out") as gossip:
        gossip.step()
        raise error
    assert Path("out/model.safetensors").exists() == finishes


def test_a_sum_over_processes_that_have_parted_is_refused():
    with Gossip(*linear(), steps=1) as gossip:
        assert gossip.sum_over_processes(3) == 3
    with pytest.raises(GossipError, match="inside the `with` block only"):
        gossip.sum_over_processes(3)


def test_a_second_job_in_one_script_is_not_passed_off_as_the_first(monkeypatch):
    monkeypatch.setenv("GOSSIP_RUN", "one run")
    monkeypatch.setenv("GOSSIP_OUT", str(Path("out").absolute()))
    batches(range(4), 1)
    with pytest.raises(GossipError, match="already trained a job"):
        batches(range(4), 1)


def test_gossip_steps_the_scheduler_and_says_so_to_a_script_that_does_too():
    model, optimizer = linear()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with pytest.raises(GossipError, match="script steps the scheduler"):  # noqa: SIM117
        with Gossip(model, optimizer, steps=9, scheduler=scheduler) as gossip:
            gossip.step()
            assert optimizer.param_groups[0]["lr"] == 0.05
            scheduler.step()
            gossip.step()


def test_parameters_that_would_go_unmixed_are_refused():
    model, optimizer = linear()
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(7))})
    with pytest.raises(GossipError, match=r"optimizer has a parameter \[7\]"):
        Gossip(model, optimizer, steps=1)

    model, optimizer = linear()
    model.bias.requires_grad_(False)
    with (
        pytest.raises(GossipError, match="bias was replaced or unfrozen"),
        Gossip(model, optimizer, steps=1) as gossip,
    ):
        model.bias.requires_grad_(True)
        gossip.step()

    model.weight = nn.Parameter(torch.ones(4, 4)[:, :2])
    with pytest.raises(GossipError, match="weight is a slice"):
        Gossip(model, torch.optim.SGD(model.parameters()), steps=1)


def test_state_that_cannot_be_saved_is_refused_before_training():
    with pytest.raises(GossipError, match="cannot save user/odd, which is a object"):
        Gossip(*linear(), steps=9, state={"odd": object()}).__enter__()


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


def test_a_forked_child_still_dies_of_sigterm():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with Gossip(*linear(), steps=1):
        child = context.Process(target=lambda: (started.set(), time.sleep(60)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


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


def test_torchrun_is_refused_unless_it_starts_one_process_or_the_workers_can_meet():
    torchrun = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4"}
    with pytest.raises(GossipError, match=r"torchrun has started 4 processes.*gossipjob run"):
        Settings.read(torchrun)
    assert Settings.read(torchrun | {"WORLD_SIZE": "1"}).workers == 1
    assert Settings.read(torchrun | {"GOSSIP_WORKERS": "4", "GOSSIP_LISTEN": ":1"}).workers == 4


def test_the_world_size_is_known_before_there_is_a_gossip(monkeypatch):
    assert world_size() == 1
    for name, value in {"WORKERS": "3", "LISTEN": ":1", "PROCESSES": "2", "MEETING": "file"}.items():
        monkeypatch.setenv(f"GOSSIP_{name}", value)
    assert world_size() == 6


def test_settings_are_read_as_people_type_them():
    environment = {
        "GOSSIP_PEERS": " a:1, [::1]:2,::1:3 b:4,\n",
        "GOSSIP_LISTEN": ":5",
        "GOSSIP_INDEX": " 2\r",
    }
    settings = Settings.read(
        environment | {"GOSSIP_BITS": "", "GOSSIP_RULE": "pair"}, rule="push-sum", bits=4
    )
    assert settings.peers == (("a", 1), ("::1", 2), ("::1", 3), ("b", 4))
    assert (settings.listen, settings.index, settings.rule, settings.bits) == (Address("", 5), 2, "pair", 4)


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("WORKERS", "four", "GOSSIP_WORKERS is 'four', but must be a whole number"),
        ("WORKERS", "4", "needs GOSSIP_LISTEN"),
        ("INDEX", "1", "needs GOSSIP_PEERS"),
        ("PEERS", "host", "must be host:port"),
        ("PEERS", "http://host:1", "must be host:port"),
        ("LISTEN", "a..b:1", "must be host:port"),
        ("METRICS", ":70000", "must be host:port"),
        ("BITS", "3", "one of"),
        ("BOOST", "2", "on or off"),
        ("TIMEOUT", "nan", "from 1 to 3600"),
        ("OUT", "nowhere://x", "cannot use nowhere://x"),
        ("OUT", f"{sys.executable}/x", "cannot write to"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, complaint):
    monkeypatch.setenv(f"GOSSIP_{name}", value)
    with pytest.raises(GossipError, match=complaint):
        batches([1], 1)
