"""Jobs of several real workers, under each framework."""

import signal
from collections import Counter

import pytest
import torch

from tests.frameworks import scripts
from tests.frameworks.scripts import BATCH, RATE, SAMPLES, UNTRAINED_LOSS, HuggingFace, Lightning, diary_of
from tests.worker.job import assert_exit, eventually
from tests.worker.probes import (
    assert_equal,
)

pytestmark = pytest.mark.parametrize("framework", [HuggingFace, Lightning])


def assert_finished_well(job, framework, workers, steps):
    assert_exit(workers)
    assert job.summary()["job_step"] == job.summary()["steps"] == steps

    exported = framework.load(job.out / "export")
    for weights in [job.model(), *(job.saved(f"last-{rank}") for rank in range(len(workers)))]:
        assert_equal(weights, exported.state_dict())
    assert framework.loss_of(exported) < UNTRAINED_LOSS / 10
    assert job.summary()["eval_loss"] == pytest.approx(framework.loss_of(exported), rel=1e-3)

    for batch in (batch for worker in job.workers for batch in diary_of(worker, "batch")):
        assert batch["rate"] == pytest.approx(RATE * (1 - batch["step"] / steps))


def test_uneven_workers_share_ddps_epochs(job, framework):
    epochs, per_epoch = 30, SAMPLES // (2 * BATCH * 2)
    workers = [
        job.start(index, 2, scripts.train, framework=framework, epochs=epochs, accumulate=2, pause=pause)
        for index, pause in enumerate([0.002, 0.02])
    ]
    assert_finished_well(job, framework, workers, epochs * per_epoch)

    batches = [batch for worker in workers for batch in diary_of(worker, "batch")]
    assert all(batch["epoch"] == batch["step"] // per_epoch for batch in batches)
    visits = Counter(sample for batch in batches for sample in batch["samples"])
    assert epochs <= visits.total() / SAMPLES < 1.15 * epochs
    assert min(visits[sample] for sample in range(SAMPLES)) > epochs / 2

    for worker in workers:
        evaluated = [entry["step"] // per_epoch for entry in diary_of(worker, "evaluation")]
        assert evaluated == sorted(set(evaluated))
        assert evaluated[0] > 0
        assert evaluated[-1] == epochs
        assert len(evaluated) > epochs / 2
    saved = [any(job.folder.glob(f"saved-{worker.process.pid}/checkpoint*")) for worker in workers]
    assert saved == [True, False]


def test_workers_of_two_processes_count_as_ddps_four(job, framework):
    options = {"script": scripts.train, "framework": framework, "epochs": 20, "accumulate": 2}
    processes = [process for index in range(2) for process in job.start_processes(index, 2, **options)]
    assert_finished_well(job, framework, processes, 20 * SAMPLES // (4 * BATCH * 2))

    first, second = (diary_of(process, "batch") for process in processes[:2])
    assert [batch["step"] for batch in first] == [batch["step"] for batch in second]
    assert not {tuple(batch["samples"]) for batch in first} & {tuple(batch["samples"]) for batch in second}


def test_a_job_outlives_a_kill_and_a_stop(job, framework):
    def start(index):
        return job.start(index, 2, scripts.train, framework=framework, steps=300, accumulate=2)

    (job.folder / "slow").touch()
    first, second = start(0), start(1)
    first.takes_steps(5)
    eventually(lambda: first.metric("gossip_peer_up") == [1])
    [loss], [norm] = first.metric("gossip_loss"), first.metric("gossip_grad_norm")
    assert 0 < loss < UNTRAINED_LOSS * 1.2
    assert 0 < norm != pytest.approx(1.0)  # as it would be after clipping
    assert first.metric("gossip_clipped_steps_total") > [0]
    assert first.metric("gossip_samples_total") >= [5 * 2 * BATCH]
    assert 0 < first.metric("gossip_learning_rate")[0] < RATE

    second.takes_steps(1)
    ours, theirs = ({tuple(each["samples"]) for each in diary_of(one, "batch")} for one in (first, second))
    assert len(ours & theirs) < len(ours) / 4

    first.signal(signal.SIGKILL)
    second.takes_steps(3)
    killed_at = second.reading().job_step
    (joiner := start(0)).takes_steps(3)
    assert diary_of(joiner, "batch")[0]["step"] >= killed_at

    stopped_at = joiner.reading().job_step
    for worker in (joiner, second):
        worker.signal(signal.SIGTERM)
    assert_exit((joiner, second), 143)
    assert not (job.out / "model.safetensors").exists()

    (job.folder / "slow").unlink()
    resumed = [start(0), start(1)]
    assert_finished_well(job, framework, resumed, 300)
    assert min(diary_of(worker, "batch")[0]["step"] for worker in resumed) >= stopped_at - 2

    late = start(1)  # it trains no more, and ends with the job's model
    assert late.exit_code() == 0
    torch.testing.assert_close(job.saved("last-1"), job.model())
