import math
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gossipjob import Gossip, Trainer, reminders
from gossipjob.boost import boost
from gossipjob.clipping import Clipper
from tests.worker.pair import run_pair


def clipped(norms, boost, limit=1.0):
    """The norms that are left of gradients with these."""
    x = nn.Parameter(torch.zeros(2))
    clipper = Clipper()
    clipper.boost, left = boost, []
    for norm in norms:
        x.grad = norm * torch.tensor([0.6, 0.8])
        assert clipper.clip([x], limit).item() == pytest.approx(norm, rel=1e-5, nan_ok=True)
        left.append(x.grad.norm().item())
    return left


NORMS = st.lists(st.just(0.0) | st.floats(1e-3, 1e6), min_size=1, max_size=20)


@given(NORMS)
def test_with_no_boost_it_clips_as_torch_does(norms):
    assert clipped(norms, 1, limit=3) == pytest.approx([min(norm, 3) for norm in norms], rel=1e-4)


@given(NORMS, st.floats(1, 8))
def test_it_never_cuts_more_than_torch_nor_lets_through_over_twice_the_boost(norms, boost):
    for norm, left in zip(norms, clipped(norms, boost), strict=True):
        assert min(norm, 1) * 0.999 <= left <= min(norm, 2 * boost) * 1.001


def test_ordinary_batches_keep_their_proportions_around_the_boosted_limit():
    assert clipped([6, 14] * 60, boost=2)[-2:] == pytest.approx([1.2, 2.8], rel=0.03)


@pytest.mark.parametrize("spike", [1e9, math.inf, math.nan])
def test_a_spike_or_an_overflow_hardly_changes_later_steps(spike):
    assert clipped([10, spike, 10], boost=2)[-1] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("first", "left"), [(math.inf, 2), (math.nan, 2), (0, 2), (1e9, 1)])
def test_an_odd_first_norm_is_ignored_or_at_worst_leaves_torchs_limit(first, left):
    assert clipped([first, 10], boost=2)[-1] == pytest.approx(left, rel=1e-3)


def test_groups_are_clipped_apart_and_measured_together():
    small, large = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    clipper = Clipper()
    clipper.boost = 2
    small.grad, large.grad = torch.tensor([5.0]), torch.tensor([12.0])
    clipper.clip([small], 1)
    clipper.clip(iter([large]), 1)
    assert [small.grad.item(), large.grad.item()] == pytest.approx([2, 2])
    clipper.clip([small, large], math.inf)
    assert clipper.take_measures() == {"grad_norm": 13, "clipped": True}
    assert clipper.take_measures() == {}


def test_a_norm_within_the_boosted_limit_does_not_count_as_clipped():
    x, clipper = nn.Parameter(torch.zeros(1)), Clipper()
    x.grad, clipper.boost = torch.tensor([1.5]), 2
    clipper.clip([x], 1)
    assert clipper.take_measures() == {"grad_norm": 1.5, "clipped": False}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"norm_type": math.inf, "foreach": False}])
def test_one_worker_gets_torchs_very_bits(dtype, options):
    torch.manual_seed(0)
    model, twin = nn.Linear(9, 9).to(dtype), nn.Linear(9, 9).to(dtype)
    with Gossip(model, torch.optim.SGD(model.parameters()), steps=1) as gossip:
        for _ in range(10):
            model.weight.grad = torch.randn(9, 9).to(dtype)
            twin.weight.grad = model.weight.grad.clone()
            norm = gossip.clip_grad_norm_(model.weight, 0.7, **options)
            assert norm == nn.utils.clip_grad_norm_(twin.weight, 0.7, **options)
            assert torch.equal(model.weight.grad, twin.weight.grad)


@pytest.mark.parametrize("gradient", [torch.ones(1).bfloat16(), torch.zeros(1), torch.tensor([math.inf])])
def test_norms_that_are_alike_with_no_clipping_bring_no_reminder(gradient, monkeypatch):
    monkeypatch.setattr(reminders, "log", log := Mock())
    x = nn.Parameter(torch.zeros_like(gradient))
    x.grad, optimizer = gradient, torch.optim.SGD([x])
    with reminders.remind_of_clipping(optimizer):
        for _ in range(64):
            optimizer.step()
    log.warning.assert_not_called()


def down_a_slope(way):
    """Every gradient is 10, and is clipped."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    slopes = torch.full([100, 1], 10.0)
    if way == "trainer":
        trainer = Trainer(model, optimizer, nn.Linear.forward, steps=100, max_grad_norm=1, device="cpu")
        trainer.fit(slopes, 1)
        return
    with Gossip(model, optimizer, steps=100, boost=way != "unboosted") as gossip:
        clip = nn.utils.clip_grad_norm_ if way == "torch" else gossip.clip_grad_norm_
        for batch in gossip.batches(slopes):
            model(batch).backward()
            clip(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            gossip.step()


@pytest.mark.parametrize("way", ["gossip", "trainer", "unboosted", "torch"])
def test_a_job_raises_the_limit_by_its_boost_or_says_that_it_cannot(job, way):
    logs = run_pair(job, down_a_slope, way=way)
    raised = sum(boost(2, step, 100) for step in range(100)) / 100
    assert raised > 1.3
    assert -job.model()["weight"].item() == pytest.approx(
        raised if way in ("gossip", "trainer") else 1, rel=0.1
    )
    assert [log.count("Call gossip.clip_grad_norm_") for log in logs] == [way == "torch"] * 2
