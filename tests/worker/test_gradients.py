"""The all-reduce among a worker's processes gives what one process would get of the whole batch."""

import os
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gossipjob import Gossip, Trainer, gradients
from gossipjob.io.siblings import Siblings
from tests.worker import kinds, scripts
from tests.worker.devices import DEVICES, own_device
from tests.worker.job import Job, assert_exit
from tests.worker.probes import (
    fingerprint,
    lines,
    write,
)


class Awkward(nn.Module):
    """All that an all-reduce can trip on. Which branch is used depends on the sample, and one never is."""

    def __init__(self):
        super().__init__()
        self.never, self.table = nn.Linear(4, 4), nn.Embedding(10, 4, sparse=True)
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.shared, self.head = nn.Linear(4, 4), nn.Linear(4, 1).double()

    def loss(self, sample):
        hidden = self.branches[int(sample) % 2](self.table(sample % 10)).tanh()
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden, use_reentrant=True)
        return checkpoint(lambda x: self.head(x.double()), hidden, use_reentrant=True).square().mean()


def awkward(style, device, accumulate):
    gradients._BUCKET_BYTES = 64
    torch.manual_seed(int(os.environ["GOSSIP_PROCESS"]))
    model = Awkward().to(device := own_device(device))
    groups = [{"params": model.never.parameters(), "weight_decay": 1}]
    groups.append({"params": [each for name, each in model.named_parameters() if "never" not in name]})
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.5)
    rounds, take_part = [], gradients.Gradients.take_part
    gradients.Gradients.take_part = lambda *arguments: rounds.append(1) or take_part(*arguments)
    with Gossip(model, optimizer, steps=6) as gossip:
        samples = gossip.batches(range(100), shuffle=False)
        while not gossip.done:
            for left in reversed(range(accumulate)):
                quiet = style == "always no_sync" or (style == "no_sync" and left)
                with gossip.no_sync() if quiet else nullcontext():
                    (model.loss(next(samples).to(device)) / accumulate).backward()
            assert model.table.weight.grad.is_sparse
            optimizer.step()
            optimizer.zero_grad()
            gossip.step()
            write(f"trail-{gossip.process}", fingerprint(model))
    gossip.report(rounds=len(rounds))


@pytest.fixture(scope="module")
def awkward_alone(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("alone")) as job:
        assert_exit(
            job.start_processes(0, 1, processes=1, script=awkward, style="plain", device="cpu", accumulate=4)
        )
        return job.model()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("style", "rounds"), [("no_sync", 6), ("plain", 12), ("always no_sync", 6)])
def test_two_processes_equal_one_with_twice_the_batch(job, awkward_alone, style, rounds, device):
    assert_exit(job.start_processes(0, 1, script=awkward, style=style, device=device, accumulate=2))
    torch.testing.assert_close(job.model(), awkward_alone, atol=1e-5, rtol=0)
    assert lines(job, "trail-0") == lines(job, "trail-1")
    assert (job.summary()["rounds"], job.summary()["worker_steps"]) == (rounds, 6)


def test_two_processes_that_each_see_half_of_a_task_learn_all_of_it(job):
    names = ["tied", "lora", "channels last", "mixed types"]  # `Awkward` is the other kinds
    assert_exit(job.start_processes(0, 1, script=kinds.train, names=names, steps=80))
    untrained, trained, x = kinds.build(names), kinds.build(names), kinds.inputs(80, size=512)
    trained.load_state_dict(job.model())
    assert [name for name in names if trained[name].loss(x) > 0.05 * untrained[name].loss(x)] == []


def overlapping():
    gradients._BUCKET_BYTES = 64
    model, events, start_sum = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), [], Siblings.start_sum
    Siblings.start_sum = lambda *arguments: events.append("all-reduce") or start_sum(*arguments)
    with Gossip(model, torch.optim.SGD(model.parameters()), steps=1) as gossip:
        hidden = model[0](torch.ones(4))
        hidden.register_hook(lambda _: events.append("backward"))
        model[1](hidden).sum().backward()
    assert events == ["all-reduce", "backward", "all-reduce"], gossip


def test_the_all_reduce_starts_while_backward_is_running(job):
    assert_exit(job.start_processes(0, 1, script=overlapping))


def uneven(half_weights, device):
    """Micro-batches of unequal sizes, of which process 1 at times has none."""
    torch.manual_seed(0)
    model, data = nn.Linear(8, 1), scripts.make_data()[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"precision": "bf16", "half_weights": True} if half_weights else {}
    trainer = Trainer(
        model,
        optimizer,
        lambda model, x: model(x).square().mean(),
        steps=6,
        device=own_device(device),
        **options,
    )
    with trainer:
        while not (gossip := trainer.gossip).done:
            shares = [[data[:3], data[3:10]], [data[10:12], data[12:40]] if gossip.job_step % 2 else []]
            trainer.train_step(shares[gossip.process] if gossip.processes > 1 else shares[0] + shares[1])
            write(
                f"trail-{gossip.processes}-{gossip.process}", [each.tolist() for each in model.parameters()]
            )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("half_weights", "tolerance"), [(False, 1e-5), (True, 3e-3)])
def test_trainer_weighs_every_sample_of_the_worker_alike(job, half_weights, tolerance, device):
    options = {"script": uneven, "half_weights": half_weights, "device": device}
    assert_exit(
        job.start_processes(0, 1, **options)
        + job.start_processes(0, 1, 1, {"OUT": "alone", "LISTEN": "", "PEERS": ""}, **options)
    )
    torch.testing.assert_close(job.model(), job.saved("alone/model"), atol=tolerance, rtol=0)
    assert lines(job, "trail-2-0") == lines(job, "trail-2-1")


def clipping(stands_in):
    """Process 1 leaves out its backward pass, as a script does after a loss that is not finite."""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with Gossip(model, optimizer, steps=1) as gossip:
        if not gossip.process:
            model(torch.ones(4)).backward()
        elif stands_in:
            gossip.average_gradients()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        gossip.step()
        write("weights", fingerprint(model))


def test_a_backward_pass_that_one_process_skips_is_an_error_as_it_would_not_clip(job):
    for each in job.start_processes(0, 1, script=clipping, stands_in=False):
        assert each.exit_code() == 1
        assert "gossip.average_gradients()" in each.log.read_text()
    assert_exit(job.start_processes(0, 1, script=clipping, stands_in=True))
    first, second = lines(job, "weights")
    assert first == second


def clipping_unevenly():
    """Its backward passes only accumulate, and one process also measures the norm."""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Gossip(model, optimizer, steps=5) as gossip:
        while not gossip.done:
            with gossip.no_sync():
                model(torch.randn(4)).square().backward()
            if gossip.process:
                gossip.clip_grad_norm_(model.parameters(), torch.inf)
            write(f"norms-{gossip.process}", gossip.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
            optimizer.zero_grad()
            gossip.step()


def test_all_processes_clip_the_same_mean(job):
    assert_exit(job.start_processes(0, 1, script=clipping_unevenly))
    assert len(lines(job, "norms-0")) == 5
    assert lines(job, "norms-0") == lines(job, "norms-1")
