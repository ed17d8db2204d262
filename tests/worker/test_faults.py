"""Jobs of several real processes that are killed, frozen, poisoned and restarted."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

from gossipjob.io import output, pipe, wire
from tests.worker import scripts
from tests.worker.job import QUICK, assert_exit, eventually
from tests.worker.probes import (
    assert_equal,
    assert_took_a_trained_state,
    note_state,
)


@pytest.mark.parametrize("rule", ["pair", "push-sum"])
def test_survivors_rewire_and_step_on_down_to_one(job, rule):
    workers = job.start_all(5, rule=rule, env=QUICK)
    workers[0].takes_steps()
    while len(workers) > 1:
        workers.pop(0).signal(signal.SIGKILL)
        for worker in workers:
            eventually(lambda worker=worker: worker.reading().members == len(workers))
            eventually(lambda worker=worker: worker.reading().peers == len(workers) - 1)
            worker.takes_steps()
    assert workers[0].metric("gossip_peer_up", peer="3") == [0]
    job.ends_well(workers)


def test_a_frozen_worker_holds_nobody_up_and_catches_up_when_it_thaws(job):
    frozen, *others = workers = job.start_all(3, env=QUICK)
    frozen.takes_steps()
    frozen.signal(signal.SIGSTOP)
    eventually(lambda: others[0].reading().members == 2)
    others[0].takes_steps(500)
    position = others[0].reading().job_step
    frozen.signal(signal.SIGCONT)
    eventually(lambda: frozen.reading().job_step > position and frozen.reading().peers == 2)
    assert "fell behind" in frozen.log.read_text()
    job.ends_well(workers)


def evaluate_at_length(gossip, taken, **_):
    if gossip.index == 0 and taken == 30:
        Path("evaluating").touch()
        eventually(Path("evaluated").exists)


def test_a_long_evaluation_is_not_death(job):
    workers = job.start_all(3, on_step=evaluate_at_length, env=QUICK)
    eventually((job.folder / "evaluating").exists)
    time.sleep(3 * QUICK["TIMEOUT"])
    assert workers[1].metric("gossip_peer_up", peer="0") == [1]
    assert "lost worker 0" not in workers[1].log.read_text()
    (job.folder / "evaluated").touch()
    workers[0].takes_steps()
    job.ends_well(workers)


def note_rate(gossip, optimizer, **_):
    with Path(f"rates-{gossip.index}").open("a") as file:
        print(gossip.job_step, optimizer.param_groups[0]["lr"], file=file)


def test_fast_workers_do_more_and_the_rate_follows_the_job_on_all(job):
    workers = [
        job.start(index, 3, steps=300, pause=0.004 if index else 0.1, on_step=note_rate) for index in range(3)
    ]
    assert_exit(workers)
    slow, fast, _ = ((job.folder / f"rates-{index}").read_text().splitlines() for index in range(3))
    assert len(fast) > 2 * len(slow)
    for line in slow + fast:
        step, rate = map(float, line.split())
        assert rate == pytest.approx(0.01 * (1 - 0.9 * step / 300))


def die_in(target, name, **options):
    """The job's script, in a process that is killed on the first call of a method once "armed" exists."""
    method = getattr(target, name)

    def fatal(*args, **kwargs):
        try:
            Path("armed").unlink()
        except FileNotFoundError:
            return method(*args, **kwargs)
        return os.kill(os.getpid(), signal.SIGKILL)

    setattr(target, name, fatal)
    scripts.regression(**options)


def survivors_of_one_death(job, workers):
    eventually(
        lambda: not all(worker.process.is_alive() and not worker.process.exitcode for worker in workers)
    )
    return [worker for worker in workers if worker.process.exitcode != -signal.SIGKILL]


def test_a_death_in_mid_exchange_breaks_one_edge(job):
    workers = job.start_all(3, script=die_in, target=pipe.Pipe, name="send", env=QUICK)
    for worker in workers:
        worker.takes_steps(50)
    (job.folder / "armed").touch()
    survivors = survivors_of_one_death(job, workers)
    eventually(lambda: all(worker.reading().members == 2 for worker in survivors))
    sent = survivors[0].metric("gossip_peer_sent_bytes_total")
    eventually(lambda: survivors[0].metric("gossip_peer_sent_bytes_total") > sent)
    job.ends_well(survivors)


def test_a_joiner_whose_donor_dies_asks_another(job):
    donors = job.start_all(2, script=die_in, target=wire.Wire, name="send_tensors", env=QUICK)
    donors[1].takes_steps(200)
    (job.folder / "armed").touch()
    joiner = job.start(2, 2, on_entry=note_state, env=QUICK)
    joiner.takes_steps()
    assert_took_a_trained_state(job, 2, least=50)
    job.ends_well([*survivors_of_one_death(job, donors), joiner])


@pytest.mark.parametrize(
    ("target", "name"), [(wire.Wire, "send_tensors"), (output.Output, "save"), (output.Output, "load")]
)
def test_the_job_finishes_whoever_dies_in_mid_finish(job, target, name):
    workers = job.start_all(3, script=die_in, target=target, name=name, env=QUICK)
    for worker in workers:
        worker.takes_steps(100)
    (job.folder / "armed").touch()
    job.end_loops()
    codes = [worker.exit_code() for worker in workers]
    assert sorted(codes) == [-signal.SIGKILL, 0, 0]
    for index in (index for index, code in enumerate(codes) if code == 0):
        assert_equal(job.saved(f"last-{index}"), job.model())
    assert job.summary()["job_step"] > 50


def poison(gossip, model, **_):
    if (flag := Path(f"poison-{gossip.index}")).exists():
        name = flag.read_text()
        flag.unlink()
        model.state_dict()[name].view(-1)[0] = torch.inf


@pytest.mark.parametrize("name", ["0.weight", "1.running_var"])
def test_a_diverged_worker_takes_a_peers_state_and_infects_nobody(job, name):
    workers = job.start_all(3, on_step=poison, env={"CHECKPOINT_SECONDS": 1})
    workers[1].takes_steps(100)
    (job.folder / "ready").write_text(name)
    (job.folder / "ready").rename(job.folder / "poison-0")
    eventually(lambda: workers[0].metric("gossip_divergences_total") == [1])
    workers[0].takes_steps(100)
    assert [worker.metric("gossip_divergences_total") for worker in workers] == [[1], [0], [0]]
    job.ends_well(workers)


def poison_second(gossip, model, **_):
    if gossip.index:
        model[0].weight.data.fill_(torch.nan)


def first_never_steps(gossip, **_):
    return gossip.index == 0


def test_a_worker_that_diverges_in_its_first_step_gets_the_untrained_weights_back(job):
    workers = job.start_all(2, steps=5, seed=0, on_entry=poison_second, on_step=first_never_steps)
    assert_exit(workers)
    assert workers[1].log.read_text().count("diverged") == 1


def poison_all(model, **_):
    if Path("poison").exists():
        model[0].weight.data.fill_(torch.nan)


def test_if_all_diverge_the_job_fails_clearly_and_keeps_a_good_checkpoint(job):
    workers = job.start_all(3, on_step=poison_all, env=QUICK | {"CHECKPOINT_SECONDS": 0.1})
    eventually(job.checkpoints)
    (job.folder / "poison").touch()
    assert_exit(workers, 1)
    assert all("training diverged" in worker.log.read_text() for worker in workers)
    assert not (job.out / "model.safetensors").exists()
    for path in job.checkpoints():
        assert all(each.isfinite().all() for each in job.saved(path.with_suffix("")).values())


def test_others_save_checkpoints_while_the_leader_evaluates(job):
    job.start_all(2, on_step=evaluate_at_length, env={"CHECKPOINT_SECONDS": 0.5})
    eventually((job.folder / "evaluating").exists)
    eventually(lambda: job.saved_work() > 500)
