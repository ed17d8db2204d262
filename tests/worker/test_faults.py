"""Jobs of several real processes that are killed, frozen, poisoned and restarted."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch

import gossipjob
from gossipjob.contract import EXIT_TERMINATED, Phase
from gossipjob.io import output, pipe, wire
from tests.worker import scripts
from tests.worker.job import eventually
from tests.worker.test_job import (
    assert_epochs_are_whole_with_few_repeats,
    assert_equal,
    note_samples,
    seen_batches,
)

QUICK = {"TIMEOUT": 2}


def ends_well(job, workers):
    job.end_loops()
    assert [worker.exit_code() for worker in workers] == [0] * len(workers)
    assert scripts.loss_of(job.model()) < 0.25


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
    ends_well(job, workers)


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
    ends_well(job, workers)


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
    ends_well(job, workers)


def note_rate(gossip, optimizer, **_):
    with Path(f"rates-{gossip.index}").open("a") as file:
        print(gossip.job_step, optimizer.param_groups[0]["lr"], file=file)


def test_fast_workers_do_more_and_the_rate_follows_the_job_on_all(job):
    workers = [
        job.start(index, 3, steps=300, pause=0.004 if index else 0.1, on_step=note_rate) for index in range(3)
    ]
    assert [worker.exit_code() for worker in workers] == [0] * 3
    slow, fast, _ = ((job.folder / f"rates-{index}").read_text().splitlines() for index in range(3))
    assert len(fast) > 2 * len(slow)
    for line in slow + fast:
        step, rate = map(float, line.split())
        assert rate == pytest.approx(0.01 * (1 - 0.9 * step / 300))


def note_state(gossip, model, optimizer, scheduler, scaler, state, **_):
    found = {
        "job_id": gossip.job_id,
        "job_step": gossip.job_step,
        "workers": gossip.workers,
        "adam_step": max((each["step"].item() for each in optimizer.state.values()), default=0),
        "schedule": scheduler.last_epoch,
        "scale": scaler.get_scale(),
        "batches_tracked": model[1].num_batches_tracked.item(),
        "furthest": state["furthest"],
    }
    Path(f"state-{gossip.index}.json").write_text(json.dumps(found))


def state_of(job, index):
    return json.loads((job.folder / f"state-{index}.json").read_text())


def assert_took_a_trained_state(job, index, least):
    state = state_of(job, index)
    assert min(state["job_step"], state["adam_step"], state["batches_tracked"], state["furthest"]) >= least
    assert state["schedule"] == state["job_step"]
    assert state["scale"] > 65536
    assert scripts.loss_of(job.saved(f"first-{index}")) < 0.3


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
    ends_well(job, [second, *joiners])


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
    workers = job.start_all(3, script=die_in, target=pipe.Pipe, name="send")
    for worker in workers:
        worker.takes_steps(50)
    (job.folder / "armed").touch()
    survivors = survivors_of_one_death(job, workers)
    eventually(lambda: all(worker.reading().members == 2 for worker in survivors))
    sent = survivors[0].metric("gossip_peer_sent_bytes_total")
    eventually(lambda: survivors[0].metric("gossip_peer_sent_bytes_total") > sent)
    ends_well(job, survivors)


def test_a_joiner_whose_donor_dies_asks_another(job):
    donors = job.start_all(2, script=die_in, target=wire.Wire, name="send_tensors")
    donors[1].takes_steps(200)
    (job.folder / "armed").touch()
    joiner = job.start(2, 2, on_entry=note_state)
    joiner.takes_steps()
    assert_took_a_trained_state(job, 2, least=50)
    ends_well(job, [*survivors_of_one_death(job, donors), joiner])


@pytest.mark.parametrize(
    ("target", "name"), [(wire.Wire, "send_tensors"), (output.Output, "save"), (output.Output, "load")]
)
def test_the_job_finishes_whoever_dies_in_mid_finish(job, target, name):
    workers = job.start_all(3, script=die_in, target=target, name=name)
    for worker in workers:
        worker.takes_steps(100)
    (job.folder / "armed").touch()
    job.end_loops()
    codes = [worker.exit_code() for worker in workers]
    assert sorted(codes) == [-signal.SIGKILL, 0, 0]
    for index in (index for index, code in enumerate(codes) if code == 0):
        assert_equal(job.saved(f"last-{index}"), job.model())
    assert job.summary()["job_step"] > 50


def test_a_late_worker_trains_nothing_and_another_run_is_refused(job):
    assert [each.exit_code() for each in job.start_all(2, steps=30, env={"RUN": "a"})] == [0, 0]
    model, summary = job.model(), job.summary()
    assert (
        job.start(int(summary["leader_1"]), 2, steps=30, env={"RUN": "a"}).exit_code() == 0
    )  # the old leader's index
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
    ends_well(job, [trained, fresh, bridge])
    assert job.summary()["job_id"] == state_of(job, 0)["job_id"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"width": 16}, "this model has 0.bias [16], the job's has 0.bias [32]"),
        ({"steps": 5}, f"this worker has steps = 5, the job has {scripts.ENDLESS}"),
        ({"rule": "push-sum"}, "this worker has rule = push-sum, the job has pair"),
        ({"env": {"SECRET": "another"}}, "secret is not the job's"),
        ({"script": "newer"}, "this worker speaks protocol 99, the job speaks 2"),
    ],
    ids=["model", "steps", "rule", "secret", "protocol"],
)
def test_a_different_worker_is_refused_with_the_difference_named(job, options, complaint):
    member = job.start(0, 1)
    member.takes_steps()
    options = (
        options | {"env": QUICK | options.get("env", {})} | ({"script": newer} if "script" in options else {})
    )
    stranger = job.start(1, 1, **options)
    assert stranger.exit_code() == 1
    assert complaint in stranger.log.read_text()
    assert member.reading().members == 1


def newer():
    wire.PROTOCOL = 99
    scripts.regression()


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
    ends_well(job, workers)


def poison_all(model, **_):
    if Path("poison").exists():
        model[0].weight.data.fill_(torch.nan)


def test_if_all_diverge_the_job_fails_clearly_and_keeps_a_good_checkpoint(job):
    workers = job.start_all(3, on_step=poison_all, env=QUICK | {"CHECKPOINT_SECONDS": 0.1})
    eventually(job.checkpoints)
    (job.folder / "poison").touch()
    assert [worker.exit_code() for worker in workers] == [1] * 3
    assert all("training diverged" in worker.log.read_text() for worker in workers)
    assert not (job.out / "model.safetensors").exists()
    for path in job.checkpoints():
        assert all(each.isfinite().all() for each in job.saved(path.with_suffix("")).values())


def test_after_sigkill_to_all_the_job_resumes_at_another_size(job):
    options = {"on_entry": note_state, "env": QUICK | {"CHECKPOINT_SECONDS": 0.2}}
    workers = job.start_all(3, **options)
    eventually(lambda: job.checkpoints() and int(job.checkpoints()[-1].name[:12]) > 600)
    job_id = state_of(job, 0)["job_id"]
    for worker in workers:
        worker.signal(signal.SIGKILL)
    assert [worker.exit_code() for worker in workers] == [-signal.SIGKILL] * 3
    saved = int(job.checkpoints()[-1].name[:12]) // 3

    workers = job.start_all(2, **options)
    for index, worker in enumerate(workers):
        worker.takes_steps()
        assert_took_a_trained_state(job, index, least=50)
        assert state_of(job, index).items() >= {"job_id": job_id, "workers": 3}.items()
    assert min(state_of(job, index)["job_step"] for index in range(2)) == saved
    ends_well(job, workers)


def test_sigterm_to_one_saves_nothing_and_to_all_saves_everything(job):
    first, *rest = job.start_all(4)
    rest[0].takes_steps(100)
    first.signal(signal.SIGTERM)
    assert first.exit_code() == EXIT_TERMINATED
    assert not job.checkpoints()

    position = rest[0].reading().job_step
    for worker in rest:
        worker.signal(signal.SIGTERM)
    assert [worker.exit_code() for worker in rest] == [EXIT_TERMINATED] * 3
    assert int(job.checkpoints()[-1].name[:12]) // 4 >= position
    assert not (job.out / "model.safetensors").exists()


def test_sigterm_reaches_a_worker_that_is_still_joining(job):
    worker = job.start(1, 4, env={"TIMEOUT": 600})
    assert worker.reading().phase == Phase.JOINING
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == EXIT_TERMINATED


def test_an_epoch_skips_no_sample_through_a_kill_and_a_join(job):
    options = {"steps": 330, "pause": 0.02, "on_step": note_samples, "loader": {"num_workers": 1}}
    workers = job.start_all(3, **options)
    workers[0].takes_steps(40)
    workers[0].signal(signal.SIGKILL)
    workers[1].takes_steps(40)
    workers[0] = job.start(0, 3, **options)
    assert [worker.exit_code() for worker in workers] == [0] * 3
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
    assert [worker.exit_code() for worker in rest] == [EXIT_TERMINATED] * 2
    assert [worker.exit_code() for worker in job.start_all(4, script=read_a_stream)] == [0] * 4
    seen = seen_batches(job)
    assert {f"{2 * batch} {2 * batch + 1}" for batch in range(700)} <= seen.keys()
    assert 1 - len(seen) / seen.total() < 0.02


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
    ends_well(job, [first, second])
    assert job.model()["0.weight"].dtype == torch.float32


def test_others_save_checkpoints_while_the_leader_evaluates(job):
    job.start_all(2, on_step=evaluate_at_length, env={"CHECKPOINT_SECONDS": 0.5})
    eventually((job.folder / "evaluating").exists)
    eventually(lambda: job.checkpoints() and int(job.checkpoints()[-1].name[:12]) > 500)


@pytest.mark.parametrize("interval", [0.2, 600], ids=["at its next save", "at the finish"])
def test_a_stale_survivor_yields_to_a_better_checkpoint(job, interval):
    stale = job.start(0, 2, env=QUICK | {"CHECKPOINT_SECONDS": interval})
    runner = job.start(1, 2, env=QUICK | {"CHECKPOINT_SECONDS": 0.2})
    stale.takes_steps(5)
    stale.signal(signal.SIGSTOP)
    goal = 2 * runner.reading().job_step + 1000
    eventually(lambda: job.checkpoints() and int(job.checkpoints()[-1].name[:12]) > goal)
    runner.signal(signal.SIGKILL)
    runner.exit_code()
    if interval == 600:
        job.end_loops()
    stale.signal(signal.SIGCONT)
    eventually(lambda: "took the checkpoint" in stale.log.read_text())
    ends_well(job, [stale])
    assert job.summary()["worker_steps"] > goal


def slow_to_unwind(**options):
    try:
        scripts.regression(**options)
    finally:
        eventually(Path("unwound").exists)


def test_sigterm_to_one_process_group_after_another_still_saves(job):
    workers = job.start_all(2, script=slow_to_unwind, loader={"num_workers": 1})
    for worker in workers:
        worker.takes_steps(30)
        position = worker.reading().job_step
        os.killpg(worker.process.pid, signal.SIGTERM)
        eventually(lambda worker=worker: "left at step" in worker.log.read_text())
    assert int(job.checkpoints()[-1].name[:12]) // 2 >= position
    (job.folder / "unwound").touch()
    assert [worker.exit_code() for worker in workers] == [EXIT_TERMINATED] * 2
