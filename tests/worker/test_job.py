"""Jobs of several real processes in which nothing goes wrong."""

import time

import pytest
import torch

import gossipjob
from gossipjob.contract import Phase
from gossipjob.io import handover
from tests.worker import pair, scripts
from tests.worker.job import assert_exit, eventually
from tests.worker.probes import (
    assert_equal,
    lines,
    write,
)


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
    assert_exit(started)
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
    assert_exit(workers)
    own = [job.saved(f"own-{index}") for index in range(3)]
    mean = sum(index * each["taken"].item() for index, each in enumerate(own)) / 3
    # Unmixed, they would be 300 away. The one that is last to stop may leave one correction unmatched.
    assert all((each["weight"] - mean).abs().mean() < 75 for each in own)
    assert job.model()["weight"].mean().item() == pytest.approx(mean, rel=0.02)


def test_push_sum_workers_stay_close_while_they_step(job):
    workers = job.start_all(3, script=drift, steps=300, pause=0.005, rule="push-sum", env={"TIMEOUT": 60})
    assert_exit(workers)
    assert all(
        (job.saved(f"own-{index}")["weight"] - job.model()["weight"]).abs().mean() < 75 for index in range(3)
    )


def first_stops_early(gossip, taken, **_):
    return gossip.index == 0 and taken == 5


def test_a_worker_whose_loop_ends_early_waits_and_the_others_spend_its_share(job):
    workers = job.start_all(3, steps=200, on_step=first_stops_early)
    assert_exit(workers)
    assert job.summary()["job_step"] == 200
    assert_equal(job.saved("last-0"), job.model())


def ask_who_leads_after_the_loop():
    with gossipjob.Gossip(*scripts.linear(), steps=20) as gossip:
        while not gossip.done:
            time.sleep(0.004)
            gossip.step()
        if gossip.index:
            eventually(lambda: gossip._role.worker.others(Phase.WAITING))
        gossip.report(**{f"leader_{gossip.index}": gossip.leader})


def test_the_lead_does_not_pass_on_between_the_loops_end_and_the_blocks(job):
    assert_exit(job.start_all(2, script=ask_who_leads_after_the_loop))
    assert [job.summary()[f"leader_{index}"] for index in range(2)] == [True, False]


def ask_who_leads_after_a_loop_that_the_first_left():
    with gossipjob.Gossip(*scripts.linear(), steps=20) as gossip:
        if gossip.index:
            eventually(lambda: gossip._role.worker.others(Phase.WAITING))
            while not gossip.done:
                gossip.step()
            gossip.report(leader=gossip.leader)


def test_the_lead_stays_to_the_end_with_a_worker_that_took_it_over(job):
    assert_exit(job.start_all(2, script=ask_who_leads_after_a_loop_that_the_first_left))
    assert job.summary()["leader"] is True


def note_hashes():
    digest = handover._digest
    handover._digest = lambda tensor: write(f"hashed-{pair.index()}") or digest(tensor)
    scripts.regression(steps=20, seed=0)


def test_the_finisher_hashes_what_is_not_mixed_once_for_all_its_peers(job):
    assert_exit(job.start_all(3, script=note_hashes, env={"TIMEOUT": 60}))
    assert len(lines(job, "hashed-0")) == len(list(scripts.make_model().buffers()))


def test_the_job_ends_when_no_loop_is_left(job):
    workers = job.start_all(3)
    workers[2].takes_steps()
    job.end_loops()
    assert_exit(workers)
    assert 0 < job.summary()["job_step"] < scripts.ENDLESS


def test_workers_with_outputs_of_their_own_still_end_with_one_model(job):
    workers = [job.start(index, 3, steps=50, env={"OUT": job.folder / f"out-{index}"}) for index in range(3)]
    assert_exit(workers)
    for index in range(3):
        assert_equal(job.saved(f"out-{index}/model"), job.saved("last-0"))
