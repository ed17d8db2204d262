"""`Gossip` around a script's own loop, as a job of one worker in this process."""

import json
import multiprocessing
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gossipjob import Gossip, GossipError
from tests.worker.scripts import linear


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
    with Gossip(*linear(), steps=1) as gossip:
        gossip.step()
    with pytest.raises(GossipError, match="already trained a job"), Gossip(*linear(), steps=1):
        pass


def test_gossip_steps_the_scheduler_and_says_so_to_a_script_that_does_too():
    model, optimizer = linear()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with pytest.raises(GossipError, match="script steps the scheduler"):  # noqa: SIM117
        with Gossip(model, optimizer, steps=9, scheduler=scheduler) as gossip:
            gossip.step()
            assert optimizer.param_groups[0]["lr"] == 0.05
            scheduler.step()
            gossip.step()


def test_state_that_cannot_be_saved_is_refused_before_training():
    with pytest.raises(GossipError, match="cannot save user/odd, which is a object"):
        Gossip(*linear(), steps=9, state={"odd": object()}).__enter__()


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


@pytest.mark.parametrize(("forgets", "warnings"), [(True, 1), (False, 0)])
def test_a_loop_with_no_gossip_step_is_told_so_once(logged, forgets, warnings):
    model, optimizer = linear()
    with Gossip(model, optimizer, steps=50) as gossip:
        for _ in range(50):
            optimizer.step()
            if not forgets:
                gossip.step()
    assert logged.text.count("with no gossip.step()") == warnings


def test_an_optimizer_may_keep_state_that_is_of_no_parameter():
    model, optimizer = linear()
    optimizer.state["k"] = torch.zeros(1)  # as MADGRAD does
    with Gossip(model, optimizer, steps=1, out="out") as gossip:
        gossip.step()
    assert Path("out/model.safetensors").exists()
