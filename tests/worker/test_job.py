"""Jobs of several real processes in which nothing goes wrong."""

import time
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch

import gossipjob
from gossipjob.contract import Phase
from tests.worker import scripts
from tests.worker.job import eventually


def assert_equal(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (1, {}),
        (2, {"bits": 1}),
        (3, {}),
        (5, {}),
        (3, {"rule": "push-sum"}),
        (6, {"rule": "push-sum", "fanout": 2}),
    ],
    ids=str,
)
def test_workers_agree_before_they_train_and_after(job, workers, options):
    started = job.start_all(workers, steps=200, **options)
    assert [worker.exit_code() for worker in started] == [0] * workers
    for index in range(workers):
        assert_equal(job.saved(f"first-{index}"), job.saved("first-0"))
        assert_equal(job.saved(f"last-{index}"), job.model())
    assert scripts.loss_of(job.model()) < scripts.loss_of(job.saved("first-0")) / 4
    summary = job.summary()
    assert (summary["workers"], summary["job_step"]) == (workers, 200)
    assert 200 * workers <= summary["worker_steps"] < 300 * workers
    assert sum(summary[f"leader_{index}"] for index in range(workers)) == 1


def drift(steps, pause, **options):
    """Each step of worker i adds i to a weight. What the final model holds shows what was mixed."""
    model = torch.nn.Embedding(1, 600, _weight=torch.zeros(1, 600))
    with gossipjob.Gossip(model, torch.optim.SGD(model.parameters()), steps=steps, **options) as gossip:
        taken = 0
        while not gossip.done:
            model.weight.data += gossip.index
            taken += 1
            time.sleep(pause)
            gossip.step()
        scripts.save(f"own-{gossip.index}", {"weight": model.weight, "taken": torch.tensor(taken)})


def test_pairs_stay_close_while_they_step_and_the_final_model_is_their_exact_mean(job):
    workers = job.start_all(3, script=drift, steps=300, pause=0.005, env={"TIMEOUT": 60})
    assert [worker.exit_code() for worker in workers] == [0] * 3
    own = [job.saved(f"own-{index}") for index in range(3)]
    mean = sum(index * each["taken"].item() for index, each in enumerate(own)) / 3
    # Unmixed, they would be 300 away. The one that is last to stop may leave one correction unmatched.
    assert all((each["weight"] - mean).abs().mean() < 75 for each in own)
    assert job.model()["weight"].mean().item() == pytest.approx(mean, rel=0.02)


def test_push_sum_workers_stay_close_while_they_step(job):
    workers = job.start_all(3, script=drift, steps=300, pause=0.005, rule="push-sum", env={"TIMEOUT": 60})
    assert [worker.exit_code() for worker in workers] == [0] * 3
    assert all(
        (job.saved(f"own-{index}")["weight"] - job.model()["weight"]).abs().mean() < 75 for index in range(3)
    )


def note_samples(gossip, samples, **_):
    with Path(f"samples-{gossip.index}").open("a") as file:
        print(*samples.tolist(), file=file)


def seen_batches(job):
    return Counter(line for file in job.folder.glob("samples-*") for line in file.read_text().splitlines())


def assert_epochs_are_whole_with_few_repeats(job, epochs):
    model = torch.nn.Linear(1, 1)
    with gossipjob.Gossip(model, torch.optim.SGD(model.parameters()), steps=1) as alone:
        batches = islice(alone.batches(range(scripts.SAMPLES), 8), epochs * scripts.SAMPLES // 8)
        expected = {" ".join(map(str, batch.tolist())) for batch in batches}
    seen = seen_batches(job)
    assert not expected - seen.keys()
    assert 1 - len(seen) / seen.total() < 0.02


def test_workers_seeded_alike_share_each_epoch_out(job):
    workers = job.start_all(4, steps=250, seed=0, pause=0.02, on_step=note_samples)
    assert [worker.exit_code() for worker in workers] == [0] * 4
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
    assert [worker.exit_code() for worker in workers] == [0, 0]
    assert any("began with the same batch" in each.log.read_text() for each in workers) == private_generator


def first_stops_early(gossip, taken, **_):
    return gossip.index == 0 and taken == 5


def test_a_worker_whose_loop_ends_early_waits_and_the_others_spend_its_share(job):
    workers = job.start_all(3, steps=200, on_step=first_stops_early)
    assert [worker.exit_code() for worker in workers] == [0] * 3
    assert job.summary()["job_step"] == 200
    assert_equal(job.saved("last-0"), job.model())


def test_the_job_ends_when_no_loop_is_left(job):
    workers = job.start_all(3)
    workers[2].takes_steps()
    job.end_loops()
    assert [worker.exit_code() for worker in workers] == [0] * 3
    assert 0 < job.summary()["job_step"] < scripts.ENDLESS


def test_workers_with_outputs_of_their_own_still_end_with_one_model(job):
    workers = [job.start(index, 3, steps=50, env={"OUT": job.folder / f"out-{index}"}) for index in range(3)]
    assert [worker.exit_code() for worker in workers] == [0] * 3
    for index in range(3):
        assert_equal(job.saved(f"out-{index}/model"), job.saved("last-0"))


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
