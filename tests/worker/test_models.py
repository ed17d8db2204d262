"""Each kind of model and each optimizer, judged by what a job makes of it."""

import os
import re
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn import functional as F

from gossipjob import Gossip, GossipError
from gossipjob.io.wire import Wire
from tests.worker import kinds, scripts
from tests.worker.job import Job
from tests.worker.pair import index, run_pair
from tests.worker.probes import (
    assert_equal,
)

STEPS = 200
BASE = 2**20  # frozen weights


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Every kind, after a job that is stopped, then resumed by one worker and joined by the other."""
    model = kinds.build(kinds.KINDS)
    with Job(tmp_path_factory.mktemp("kinds")) as job:
        options = {"names": list(kinds.KINDS), "steps": STEPS}
        run_pair(job, kinds.train, stop_after=20, **options)
        resumer, joiner = run_pair(job, kinds.train, **options)
        assert "resumed the job" in resumer
        assert "took the job's state" in joiner
        for worker in range(2):
            assert_equal(job.saved(f"last-{worker}"), job.model())
        model.load_state_dict(job.model())
    return model


def test_every_optimizer_of_torch_is_among_the_kinds():
    classes = (each for each in vars(optim).values() if isinstance(each, type))
    assert {each.__name__ for each in classes if issubclass(each, optim.Optimizer)} == {
        "Optimizer",
        *kinds.OPTIMIZERS,
    }


@pytest.mark.parametrize("name", kinds.KINDS)
def test_two_workers_that_each_see_half_of_a_task_learn_all_of_it(trained, name):
    x = kinds.inputs(seed=STEPS, size=512)
    assert trained[name].loss(x) < 0.05 * kinds.build(kinds.KINDS)[name].loss(x)


def test_frozen_weights_end_as_the_founder_had_them(trained):
    assert_equal(trained["lora"].layer.weight, kinds.build(kinds.KINDS)["lora"].layer.weight)


def test_each_group_keeps_its_own_rate(trained):
    turned = [dial.mean().item() for dial in trained["groups"].dials]
    assert turned == pytest.approx([1e-4 * STEPS / 2, 1e-3 * STEPS / 2], rel=0.1)


@pytest.mark.parametrize("name", kinds.KINDS)
def test_a_checkpoint_loses_nothing(name):
    whole = kinds.train([name], 6, out="whole")
    with pytest.raises(KeyboardInterrupt):
        kinds.train([name], 6, out="parts", interrupt_at=3)
    parts = kinds.train([name], 6, out="parts", seed=1)
    assert_equal(parts.state_dict(), whole.state_dict())
    assert_equal(load_file("parts/model.safetensors"), whole.state_dict())


def resumed(save, load):
    """Takes a step with the optimizer that `save` makes, and resumes it with the one that `load` makes."""
    torch.manual_seed(0)
    model = nn.Sequential(kinds.linear(), kinds.linear())
    first, second = save(*model.parameters()), load(*model.parameters())
    with pytest.raises(KeyboardInterrupt), Gossip(model, first, steps=2, out="out") as gossip:
        model(kinds.inputs(0)).square().sum().backward()
        first.step()
        gossip.step()
        raise KeyboardInterrupt
    with Gossip(model, second, steps=2, out="out"):
        return [[each.state[parameter] for parameter in model.parameters()] for each in (first, second)]


def test_moments_find_their_parameters_in_groups_that_a_set_has_put_in_another_order():
    assert_equal(*resumed(lambda a, b: optim.Adam([a, b]), lambda a, b: optim.Adam([b, a])))


def test_an_optimizer_with_other_groups_than_the_jobs_is_told_so():
    with pytest.raises(GossipError, match=r"groups of \[1\] parameters, the job's has \[1, 1\]"):
        resumed(lambda a, b: optim.Adam([{"params": a}, {"params": b}]), lambda a, b: optim.Adam([a]))


def make_cnn():
    model = nn.Sequential(
        nn.Conv2d(4, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(128, kinds.WIDTH)
    )
    model.register_buffer("ids", torch.tensor([2**62 + 1, -3]))
    model.register_buffer("mask", torch.tensor([True, False]))
    return model


def images(seed, size=64):
    x = kinds.inputs(seed, size=size)
    return x.view(-1, 4, 2, 2) + 3, x @ kinds.TEACHER


def train_cnn(quitter):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = make_cnn()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.005)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    with Gossip(model, optimizer, steps=STEPS, scheduler=scheduler) as gossip:
        while not gossip.done and not (gossip.index == quitter and gossip.job_step > 5):
            x, y = images(2 * gossip.job_step + gossip.index)
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            gossip.step()


@pytest.mark.parametrize("quitter", [None, 0, 1])
def test_batch_norm_statistics_suit_the_final_weights_even_if_a_loop_ends_early(job, quitter):
    run_pair(job, train_cnn, quitter=quitter)
    model, (x, y) = make_cnn(), images(seed=2 * STEPS, size=4096)
    model.load_state_dict(final := job.model())
    as_saved = F.mse_loss(model.eval()(x), y)
    optim.swa_utils.update_bn([x], model)
    ideal = F.mse_loss(model.eval()(x), y)
    assert ideal < 0.1 * y.var()
    assert as_saved < ideal + 0.01 * y.var()
    assert final["1.num_batches_tracked"] > STEPS / 2
    assert_equal(
        {name: final[name] for name in ("ids", "mask")}, dict(make_cnn().named_buffers(recurse=False))
    )


def train_adapters(same_base):
    """Notes the size of each state and each set of weights that it gives to a peer."""
    send_tensors = Wire.send_tensors

    def noting(wire, tensors):
        with Path("given").open("a") as file:
            print(sum(tensor.nbytes for tensor in tensors.values()), file=file)
        send_tensors(wire, tensors)

    Wire.send_tensors = noting
    torch.manual_seed(0 if same_base else index())
    model = kinds.Lora()
    model.rest_of_the_base = nn.Parameter(torch.randn(BASE), requires_grad=False)
    model.up.data += index()
    optimizer = model.optimizer()
    with Gossip(model, optimizer, steps=40) as gossip:
        scripts.save(f"base-{gossip.index}", {"rest_of_the_base": model.rest_of_the_base})
        while not gossip.done:
            model.loss(kinds.inputs(gossip.job_step, gossip.index)).backward()
            optimizer.step()
            optimizer.zero_grad()
            gossip.step()
        with urlopen(f"http://{os.environ['GOSSIP_METRICS']}/metrics") as page:
            Path(f"metrics-{gossip.index}").write_bytes(page.read())


@pytest.mark.parametrize("same_base", [True, False])
def test_lora_sends_the_adapters_alone_and_the_base_only_to_a_worker_that_lacks_it(job, same_base):
    run_pair(job, train_adapters, same_base=same_base)
    at_the_join, at_the_end = map(int, Path("given").read_text().split())
    assert (at_the_join > 4 * BASE) == (not same_base)
    assert at_the_end < BASE / 100
    [mixed] = re.findall(r"^gossip_peer_sent_bytes_total\S* (\S+)", Path("metrics-0").read_text(), re.M)
    assert 0 < float(mixed) < BASE / 4  # less than a single code of the base
    for worker in range(2):
        assert_equal(job.saved(f"base-{worker}")["rest_of_the_base"], job.model()["rest_of_the_base"])


def pretrained(dtype):
    """Weights as large as a language model's, and a task that is a small change away from them."""
    generator = torch.Generator().manual_seed(0)
    model = nn.Linear(64, 64, bias=False, dtype=dtype)
    weight = (0.02 * torch.randn(64, 64, generator=generator)).bfloat16().float()
    model.weight.data.copy_(weight)
    return model, weight + 0.002 * torch.randn(64, 64, generator=generator)


def fine_tuning_step(model, optimizer, goal, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        x, noise = torch.randn(2, 32, 64, generator=generator)
        F.mse_loss(model(x.to(model.weight.dtype)).float(), x @ goal.T + 0.01 * noise).backward()
    optimizer.step()
    optimizer.zero_grad()


def fine_tune(dtype, rate):
    torch.set_num_threads(1)
    model, goal = pretrained(dtype)
    optimizer = optim.AdamW(model.parameters(), rate)
    with Gossip(model, optimizer, steps=STEPS) as gossip:
        while not gossip.done:
            fine_tuning_step(model, optimizer, goal, [2 * gossip.job_step + gossip.index])
            gossip.step()
        scripts.save(f"own-{gossip.index}", model.state_dict())


@pytest.mark.parametrize("rate", [2e-5, 1e-4])
def test_pure_bf16_weights_gain_what_they_would_under_ddp_at_fine_tuning_rates(job, rate):
    run_pair(job, fine_tune, dtype=torch.bfloat16, rate=rate)
    model, goal = pretrained(torch.bfloat16)

    def error(weight):
        return (weight.float() - goal).square().mean().item()

    before, optimizer = error(model.weight), optim.AdamW(model.parameters(), rate)
    for step in range(STEPS):  # what DDP does, in one process
        fine_tuning_step(model, optimizer, goal, [2 * step, 2 * step + 1])
    assert error(model.weight) < 0.9 * before
    assert before - error(job.model()["weight"]) > 0.9 * (before - error(model.weight))
