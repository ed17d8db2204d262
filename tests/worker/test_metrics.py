import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from prometheus_client import generate_latest
from torch.utils._python_dispatch import TorchDispatchMode

from gossipjob import Gossip, Trainer
from gossipjob.command.job import free_ports
from tests.monitoring import documented, served
from tests.worker.job import Worker, eventually


@pytest.fixture
def scraped(monkeypatch):
    """The metrics port of a worker in this process."""
    port = next(free_ports())
    monkeypatch.setenv("GOSSIP_METRICS", f"127.0.0.1:{port}")
    return Worker(None, None, port, None)


INPUTS = [torch.tensor([[3.0, 4.0]]), torch.tensor([[torch.inf, 0]]), torch.tensor([[30.0, 40.0]])]


def assert_tells_of_the_inputs(scraped):
    expected = {
        "gossip_steps_total": 3,
        "gossip_overflows_total": 1,
        "gossip_loss_scale": 8,
        "gossip_grad_norm": 50,
        "gossip_step_grad_norm_sum": 55,
        "gossip_step_grad_norm_count": 2,
        "gossip_clipped_steps_total": 1,
        "gossip_progress_ratio": 0.3,
        "gossip_learning_rate": 0.01,
        "gossip_members": 1,
    }
    assert {name: scraped.metric(name)[0] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("fused", [False, True])
def test_an_own_loop_serves_unscaled_grad_norms_and_overflows(scraped, fused):
    model, scaler = torch.nn.Linear(2, 1, bias=False), torch.amp.GradScaler("cpu", 16.0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    with Gossip(model, optimizer, steps=10, scaler=scaler, max_grad_norm=10) as gossip:
        for x in INPUTS:
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            gossip.step()
        gossip.report(**{'a "name"\n{x}': 7, "text": "not a number"})
        assert_tells_of_the_inputs(scraped)
        assert (
            scraped.metric("gossip_reported")
            == scraped.metric("gossip_reported", name='a "name"\n{x}')
            == [7]
        )


def test_the_trainer_serves_the_same(scraped):
    model, scaler = torch.nn.Linear(2, 1, bias=False), torch.amp.GradScaler("cpu", 16.0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    options = {"precision": "fp16", "scaler": scaler, "max_grad_norm": 10, "device": "cpu"}
    with Trainer(model, optimizer, lambda model, x: model(x).sum(), steps=10, **options) as trainer:
        for x in INPUTS:
            trainer.train_step([x])
        assert_tells_of_the_inputs(scraped)
        assert scraped.metric("gossip_samples_total") == [3]


def overflow_once(gossip, model, **_):
    if gossip.index == 1 and Path("overflow").exists():
        Path("overflow").unlink()
        model[0].weight.grad[0, 0] = torch.inf


def test_peers_show_their_health_and_an_overflow_stays_with_its_worker(job):
    workers = job.start_all(3, on_step=overflow_once)
    workers[0].takes_steps(100)
    (job.folder / "overflow").touch()
    eventually(lambda: workers[1].metric("gossip_overflows_total") == [1])
    workers[1].takes_steps()
    assert [worker.metric("gossip_overflows_total") for worker in workers] == [[0], [1], [0]]
    assert workers[0].metric("gossip_peer_up") == [1, 1]
    assert min(workers[0].metric("gossip_peer_sent_bytes_total")) > 0
    assert 0 < eventually(lambda: workers[0].metric("gossip_consensus_distance_ratio"))[0] < 0.5

    workers[2].signal(signal.SIGKILL)
    eventually(lambda: workers[0].metric("gossip_members") == [2])
    assert workers[0].metric("gossip_peer_up", peer="2") == [0]
    job.start(2, 3).takes_steps()
    eventually(lambda: workers[0].metric("gossip_peer_up") == [1, 1])


def first_stops_when_told(gossip, **_):
    return gossip.index == 0 and Path("told").exists()


def test_a_checkpoints_age_is_served_by_the_leader_alone_also_once_its_loop_has_ended(job):
    def serving():
        return [len(worker.metric("gossip_checkpoint_age_seconds")) for worker in workers]

    workers = job.start_all(2, on_step=first_stops_when_told)
    workers[1].takes_steps(1)
    eventually(lambda: serving() == [1, 0])
    (job.folder / "told").touch()
    eventually(lambda: serving() == [0, 1])


def report_a_value(gossip, **_):
    gossip.report(answer=42)


def test_the_docs_list_what_a_worker_serves(job):
    worker, _ = job.start_all(2, on_entry=report_a_value)
    worker.takes_steps()
    eventually(lambda: worker.metric("gossip_consensus_distance_ratio"))
    # With no GPU it has no sample, and so no label.
    expected = documented("gossip_") | {"gossip_gpu_memory_bytes": ("gauge", "")}
    page = worker.get("/metrics")
    assert served(page, "gossip_") == expected
    assert all('worker="0"' in line for line in page.splitlines() if not line.startswith("#"))


def test_series_stay_bounded_while_peers_come_and_go(job):
    stayer = job.start(0, 2, env={"TIMEOUT": 3})
    stayer.takes_steps()
    for index in map(str, range(100, 110)):
        visitor = job.start(1, 2, env={"INDEX": index, "TIMEOUT": 3})
        eventually(lambda peer=index: stayer.metric("gossip_peer_sent_bytes_total", peer=peer))
        visitor.signal(signal.SIGKILL)
        visitor.exit_code()
        eventually(lambda: stayer.metric("gossip_members") == [1])
    eventually(lambda: not stayer.metric("gossip_peer_sent_bytes_total"))
    assert set(re.findall(r'peer="(\d+)"', stayer.get("/metrics"))) == set(map(str, range(102, 110)))


@contextmanager
def after_a_step(device):
    model, scaler = torch.nn.Linear(2, 1).to(device), torch.amp.GradScaler(device, 16.0)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01))
    options = {"precision": "fp16", "scaler": scaler, "device": device}
    with Trainer(model, optimizer, lambda model, x: model(x).sum(), steps=10, **options) as trainer:
        trainer.train_step(INPUTS[:1])
        trainer.gossip.report(tensor=torch.ones((), device=device))
        yield trainer.gossip


def test_a_scrape_runs_no_tensor_operation():
    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *_):
            raise AssertionError(operation)

    with after_a_step("cpu") as gossip, Forbid():  # It holds in this thread only, so not through the port.
        page = generate_latest(gossip._telemetry).decode()
    assert 'gossip_reported{name="tensor",worker="0"} 1.0' in page


@pytest.mark.gpu
def test_a_scrape_tells_the_gpus_memory_and_does_not_sync(scraped):
    with after_a_step("cuda"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert scraped.metric("gossip_gpu_memory_bytes", kind="allocated")[0] > 0
        finally:
            torch.cuda.set_sync_debug_mode("default")
