import time

import pytest
import torch

import gossipjob
from tests.network import Network
from tests.worker import scripts
from tests.worker.job import assert_exit, eventually
from tests.worker.probes import (
    note_state,
    state_of,
)


@pytest.fixture
def network():
    with Network(4) as network:
        yield network


def start(job, network, index, workers=4, timeout=2, **options):
    """As on separate machines: all listen on every interface, and know only the first two's addresses."""
    peers = ",".join(f"{host.address}:7400" for host in network.hosts[:2])
    env = {"LISTEN": ":7400", "PEERS": peers, "TIMEOUT": timeout}
    return job.start(index, workers, host=network.hosts[index], env=env, **options)


@pytest.mark.parametrize("apart", [(0,), (2, 3)], ids=["one and three", "two and two"])
def test_both_sides_go_on_and_heal_into_one_job_without_the_losers_work(job, network, apart):
    workers = [start(job, network, index, pause=0.01) for index in range(4)]
    eventually(lambda: all(worker.reading().peers == 3 and worker.reading().steps > 50 for worker in workers))

    network.split(*(network.hosts[index] for index in apart))
    sizes = [len(apart) if index in apart else 4 - len(apart) for index in range(4)]
    eventually(lambda: [worker.reading().members for worker in workers] == sizes)
    for worker in workers:
        worker.takes_steps(100)
    furthest = max(worker.reading().job_step for worker in workers)

    network.split()
    eventually(lambda: all(worker.reading().peers == 3 for worker in workers))
    for worker in workers:
        worker.takes_steps(50)
    assert min(worker.reading().job_step for worker in workers) > furthest
    taken = sum(worker.reading().steps for worker in workers)
    job.ends_well(workers)
    assert job.summary()["worker_steps"] < taken - 100
    assert sum("fell behind" in worker.log.read_text() for worker in workers) >= len(apart)


def test_a_job_that_finishes_during_a_partition_has_one_model(job, network):
    workers = [start(job, network, index, steps=250, pause=0.01) for index in range(4)]
    workers[0].takes_steps()
    network.split(network.hosts[0])
    assert_exit(workers)
    assert len({scripts.loss_of(job.saved(f"last-{index}")) for index in range(4)}) == 1


def test_on_a_slow_link_a_join_outlasts_the_timeout_and_parts_of_the_vector_mix(job, network):
    network.shape(8e6)  # the state is 4 MB, so it takes twice the timeout
    options = {"workers": 1, "width": 27_000, "pause": 0.03, "on_entry": note_state}
    first = start(job, network, 0, **options)
    first.takes_steps(30)
    second = start(job, network, 1, **options)
    second.takes_steps(1)
    assert state_of(job, 1)["adam_step"] >= 30
    eventually(lambda: second.metric("gossip_consensus_distance_ratio"))
    network.shape(2e6)  # now one bit a weight takes five steps
    eventually(lambda: second.metric("gossip_peer_value_size_bytes")[0] < 1 / 8)
    second.takes_steps(30)
    assert sum(first.metric("gossip_peer_failures_total") + second.metric("gossip_peer_failures_total")) == 0
    assert "fell behind" not in second.log.read_text()


def drift(steps):
    """Worker 0 stands still, and worker 1 adds 1 to each of a million weights at every step."""
    model = torch.nn.Linear(1000, 1000, bias=False)
    torch.nn.init.zeros_(model.weight)
    model.register_buffer("whose", torch.zeros(()))
    with gossipjob.Gossip(model, torch.optim.SGD(model.parameters(), 1.0), steps=scripts.ENDLESS) as gossip:
        model.whose.fill_(gossip.index)
        for _ in range(steps):
            model.weight.data += gossip.index
            time.sleep(0.04)
            gossip.step()


@pytest.mark.parametrize(("steps", "fetches"), [(1, True), (150, False)])
def test_on_a_slow_link_the_end_fetches_weights_only_if_they_have_not_mixed(job, network, steps, fetches):
    network.shape(20e6)  # the weights take 1.6 s
    workers = [
        start(job, network, index, workers=2, timeout=10, script=drift, steps=steps) for index in (0, 1)
    ]
    assert_exit(workers)
    assert ("the final model is one worker's weights" in workers[0].log.read_text()) != fetches
    assert job.model()["weight"].mean().item() == pytest.approx(steps / 2, rel=0.1)
    assert 0 < job.model()["whose"] < 1
