"""What a job of several workers keeps when they are stopped or killed."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from gossipjob.contract import EXIT_TERMINATED, Phase
from tests.worker import scripts
from tests.worker.job import QUICK, assert_exit, eventually
from tests.worker.probes import (
    assert_took_a_trained_state,
    note_state,
    state_of,
)


def test_after_sigkill_to_all_the_job_resumes_at_another_size(job):
    options = {"on_entry": note_state, "env": QUICK | {"CHECKPOINT_SECONDS": 0.2}}
    workers = job.start_all(3, **options)
    eventually(lambda: job.saved_work() > 600)
    job_id = state_of(job, 0)["job_id"]
    for worker in workers:
        worker.signal(signal.SIGKILL)
    assert_exit(workers, -signal.SIGKILL)
    saved = job.saved_work() // 3

    workers = job.start_all(2, **options)
    for index, worker in enumerate(workers):
        worker.takes_steps()
        assert_took_a_trained_state(job, index, least=50)
        assert state_of(job, index).items() >= {"job_id": job_id, "workers": 3}.items()
    assert min(state_of(job, index)["job_step"] for index in range(2)) == saved
    job.ends_well(workers)


def test_sigterm_to_one_saves_nothing_and_to_all_saves_everything(job):
    first, *rest = job.start_all(4)
    rest[0].takes_steps(100)
    first.signal(signal.SIGTERM)
    assert first.exit_code() == EXIT_TERMINATED
    assert not job.checkpoints()

    position = rest[0].reading().job_step
    for worker in rest:
        worker.signal(signal.SIGTERM)
    assert_exit(rest, EXIT_TERMINATED)
    assert job.saved_work() // 4 >= position
    assert not (job.out / "model.safetensors").exists()


def test_sigterm_reaches_a_worker_that_is_still_joining(job):
    worker = job.start(1, 4, env={"TIMEOUT": 600})
    assert worker.reading().phase == Phase.JOINING
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == EXIT_TERMINATED


def slow_to_unwind(**options):
    try:
        scripts.regression(**options)
    finally:
        eventually(Path("unwound").exists)


def test_sigterm_to_one_process_group_after_another_still_saves(job):
    workers = job.start_all(2, script=slow_to_unwind, loader=scripts.FORKED_LOADER)
    for worker in workers:
        worker.takes_steps(30)
        position = worker.reading().job_step
        os.killpg(worker.process.pid, signal.SIGTERM)
        eventually(lambda worker=worker: "left at step" in worker.log.read_text())
    assert job.saved_work() // 2 >= position
    (job.folder / "unwound").touch()
    assert_exit(workers, EXIT_TERMINATED)


@pytest.mark.parametrize("interval", [0.2, 600], ids=["at its next save", "at the finish"])
def test_a_stale_survivor_yields_to_a_better_checkpoint(job, interval):
    stale = job.start(0, 2, env=QUICK | {"CHECKPOINT_SECONDS": interval})
    runner = job.start(1, 2, env=QUICK | {"CHECKPOINT_SECONDS": 0.2})
    stale.takes_steps(5)
    stale.signal(signal.SIGSTOP)
    goal = 2 * runner.reading().job_step + 1000
    eventually(lambda: job.saved_work() > goal)
    runner.signal(signal.SIGKILL)
    runner.exit_code()
    if interval == 600:
        job.end_loops()
    stale.signal(signal.SIGCONT)
    eventually(lambda: "took the checkpoint" in stale.log.read_text())
    job.ends_well([stale])
    assert job.summary()["worker_steps"] > goal


def outlive_the_loader(taken, **_):
    if taken == 3:
        Path("in mid-step").touch()
        eventually(lambda: not multiprocessing.active_children())
        Path("step went on").touch()


def test_a_loaders_children_that_die_of_sigterm_do_not_break_off_the_step(job):
    worker = job.start(0, 1, on_step=outlive_the_loader, loader=scripts.FORKED_LOADER)
    eventually((job.folder / "in mid-step").exists)
    os.killpg(worker.process.pid, signal.SIGTERM)
    assert worker.exit_code() == EXIT_TERMINATED
    assert (job.folder / "step went on").exists()
    assert job.saved_work() == 4
