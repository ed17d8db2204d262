"""Workers that come to a job: in mid-training, after its end, with a job of their own, or unlike it."""

import signal
import time
from pathlib import Path

import pytest
import torch
from torch import optim

import gossipjob
from gossipjob import Gossip
from gossipjob.contract import Phase
from gossipjob.io import wire
from tests.worker import kinds, pair, scripts
from tests.worker.job import QUICK, assert_exit, eventually
from tests.worker.probes import (
    assert_equal,
    assert_took_a_trained_state,
    note_samples,
    note_state,
    seen_batches,
    state_of,
)


def test_a_joiner_gets_the_whole_state_even_as_index_0(job):
    first, second = job.start_all(2, on_entry=note_state)
    second.takes_steps(200)
    job_id = state_of(job, 0)["job_id"]
    first.signal(signal.SIGKILL)
    first.exit_code()
    joiners = [job.start(index, 2, on_entry=note_state) for index in (0, 5)]
    for index, joiner in zip((0, 5), joiners, strict=True):
        joiner.takes_steps()
        assert_took_a_trained_state(job, index, least=50)
        assert state_of(job, index)["job_id"] == job_id
    job.ends_well([second, *joiners])


def train_half_weights():
    model = scripts.make_model()
    optimizer = torch.optim.Adam(masters := list(model.parameters()), 0.01)

    def loss_fn(model, batch):
        time.sleep(0.004)
        return torch.nn.functional.mse_loss(model(batch[0]).float(), batch[1])

    options = {"steps": scripts.ENDLESS, "precision": "bf16", "half_weights": True}
    with gossipjob.Trainer(model, optimizer, loss_fn, **options) as trainer:
        gossip = trainer.gossip
        scripts.save(f"half-{gossip.index}", {"half": model[0].weight, "master": masters[0]})
        for batch in gossip.batches(torch.utils.data.TensorDataset(*scripts.make_data()), 8):
            trainer.train_step([batch])
            assert torch.equal(model[0].weight, masters[0].bfloat16())  # after mixing too
            if Path("stop").exists():
                break


def test_a_joiner_gets_the_master_weights_and_gossip_mixes_them(job):
    first = job.start(0, 1, script=train_half_weights)
    first.takes_steps(100)
    second = job.start(1, 1, script=train_half_weights)
    second.takes_steps(100)
    untrained, joined = job.saved("half-0"), job.saved("half-1")
    assert not torch.equal(joined["master"], untrained["master"])
    assert torch.equal(joined["half"], joined["master"].bfloat16())
    assert not torch.equal(joined["half"].float(), joined["master"])
    assert eventually(lambda: second.metric("gossip_consensus_distance_ratio"))[0] < 0.5
    job.ends_well([first, second])
    assert job.model()["0.weight"].dtype == torch.float32


def test_a_late_worker_trains_nothing_and_another_run_is_refused(job):
    assert_exit(job.start_all(2, steps=30, env={"RUN": "a"}))
    model, summary = job.model(), job.summary()
    old_leader = int(summary["leader_1"])
    assert job.start(old_leader, 2, steps=30, env={"RUN": "a"}).exit_code() == 0
    assert job.summary() == summary
    assert job.start(2, 2, steps=30, on_step=note_samples, env={"RUN": "a"}).exit_code() == 0
    assert_equal(job.saved("last-2"), model)
    assert not seen_batches(job)

    rerun = job.start(0, 2, steps=30, env={"RUN": "b"})
    assert rerun.exit_code() == 1
    assert "already holds a finished job" in rerun.log.read_text()
    assert_equal(job.model(), model)


def test_two_founders_become_one_job_and_the_trained_one_wins(job):
    alone = {"PEERS": "", "TIMEOUT": 1}
    trained = job.start(0, 1, on_entry=note_state, env=alone)
    trained.takes_steps(600)
    fresh = job.start(1, 1, pause=0.05, env=alone | {"PEERS": f"127.0.0.1:{job.ports[2]}"})
    fresh.takes_steps(2)
    bridge = job.start(2, 1, env={"TIMEOUT": 1})
    eventually(lambda: fresh.reading().job_step > 600)
    job.ends_well([trained, fresh, bridge])
    assert job.summary()["job_id"] == state_of(job, 0)["job_id"]


def newer():
    wire.PROTOCOL = 99
    scripts.regression()


def test_a_different_worker_is_refused_with_the_difference_named(job):
    member = job.start(0, 1)
    member.takes_steps()
    env = QUICK | {"PEERS": f"127.0.0.1:{member.port}"}
    strangers = {
        "this model has 0.bias [16], the job's has 0.bias [32]": job.start(1, 1, env=env, width=16),
        f"this worker has steps = 5, the job has {scripts.ENDLESS}": job.start(2, 1, env=env, steps=5),
        "this worker has rule = push-sum, the job has pair": job.start(3, 1, env=env, rule="push-sum"),
        "secret is not the job's": job.start(4, 1, env=env | {"SECRET": "another"}),
        "this worker speaks protocol 99, the job speaks 2": job.start(5, 1, env=env, script=newer),
    }
    for complaint, stranger in strangers.items():
        assert stranger.exit_code() == 1
        assert complaint in stranger.log.read_text()
    assert member.reading().members == 1


def test_a_worker_starts_without_those_that_are_missing(job):
    assert job.start(2, 4, steps=20, env={"TIMEOUT": 1}).exit_code() == 0
    assert job.summary()["worker_steps"] == 80


@pytest.mark.parametrize("host", ["[::1]", "localhost", ""])
def test_addresses_may_be_ipv6_a_name_or_every_interface(job, host):
    first = job.start(0, 2, env={"LISTEN": f"{host}:{job.ports[0]}"})
    peer = f"{host or 'localhost'}:{job.ports[0]}"
    second = job.start(1, 2, env={"LISTEN": f"{host}:{job.ports[1]}", "PEERS": peer})
    eventually(lambda: sum(second.metric("gossip_peer_received_bytes_total")) if second.reading() else 0)
    assert first.reading().phase == Phase.STEPPING


def enter_with_state():
    torch.manual_seed(0)
    model, state = kinds.linear(), {"drawn": torch.tensor(pair.index())}
    with Gossip(model, optim.SGD(model.parameters()), steps=5, state=state) as gossip:
        scripts.save(f"state-{gossip.index}", state)
        while not gossip.done:
            gossip.step()


def test_workers_with_equal_weights_still_start_from_one_state(job):
    pair.run_pair(job, enter_with_state)
    assert_equal(job.saved("state-1"), job.saved("state-0"))
