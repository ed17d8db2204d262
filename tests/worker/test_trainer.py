import copy
import gc
import traceback
import weakref
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gossipjob import GossipError, Trainer, nested
from gossipjob.examples import gpt

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def mse(model, batch):
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1])


def batch_of(size):
    return torch.randn(size, 4), torch.randn(size, 2)


def small_model():
    return nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 2))


def sgd_trainer(model, loss_fn=mse, **options):
    return Trainer(
        model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, **{"steps": 9, "device": "cpu"} | options
    )


def test_one_worker_in_fp32_is_exactly_a_plain_loop():
    batches = gpt.split(gpt.read_text(None))[0][:240].split(8)
    plain = gpt.GPT(width=32)
    model = copy.deepcopy(plain)

    optimizer, scheduler = gpt.make_optimizer(plain, len(batches))
    expected = []
    for batch in batches:
        (loss := gpt.loss_fn(plain, batch)).backward()
        expected.append((loss.item(), nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    optimizer, scheduler = gpt.make_optimizer(model, len(batches))
    options = {"scheduler": scheduler, "max_grad_norm": 1.0, "device": "cpu", "out": "out"}
    with Trainer(model, optimizer, gpt.loss_fn, steps=len(batches), **options) as trainer:
        results = [
            trainer.train_step([batch])
            for batch in trainer.gossip.batches(batches, 1, shuffle=False, collate_fn=lambda one: one[0])
        ]
    assert [(each.loss.item(), each.grad_norm.item()) for each in results] == expected
    torch.testing.assert_close(load_file("out/model.safetensors"), plain.state_dict(), atol=0, rtol=0)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any))
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_unequal_micro_batches_equal_one_large_batch(sizes):
    def loss_and_logs(model, batch):
        return mse(model, batch), {"target": batch[1].mean(), "first": batch[0][:, 0].mean().item()}

    whole, (x, y) = small_model(), batch_of(sum(sizes))
    model = copy.deepcopy(whole)
    (loss := mse(whole, (x, y))).backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
    torch.optim.SGD(whole.parameters(), 0.1).step()

    with sgd_trainer(model, loss_and_logs, max_grad_norm=0.5) as trainer:
        result = trainer.train_step(zip(x.split(sizes), y.split(sizes), strict=True))
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    torch.testing.assert_close((result.loss, result.grad_norm, result.logs["target"]), (loss, norm, y.mean()))
    assert result.logs["first"] == pytest.approx(x[:, 0].mean().item(), abs=1e-6)


def test_sample_size_weighs_micro_batches_by_their_tokens():
    whole, tokens, targets = nn.Embedding(9, 9), torch.randint(9, (4, 6)), torch.randint(9, (4, 6))
    targets[0, 1:] = -100
    model = copy.deepcopy(whole)

    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten())

    loss_fn(whole, {"x": tokens, "y": targets}).backward()
    with sgd_trainer(model, loss_fn, sample_size=lambda batch: (batch["y"] != -100).sum()) as trainer:
        trainer.train_step([{"x": x, "y": y} for x, y in zip(tokens.split(2), targets.split(2), strict=True)])
    torch.testing.assert_close(model.weight, whole.weight - 0.1 * whole.weight.grad)


def test_nested_batches_move_whole_and_keep_their_types():
    Pair = namedtuple("Pair", "left right")

    @dataclass(frozen=True)
    class Record:
        value: object

    one = torch.ones(3)
    batch = OrderedDict(name="text", scalar=torch.tensor(1), rest=[Pair(one, (Record(one), None))])
    moved = nested.to_device(batch, torch.device("meta"))
    assert type(moved) is OrderedDict
    assert moved["name"] == "text"
    assert moved["rest"][0].left.is_meta
    assert moved["rest"][0].right[0].value.is_meta
    assert not batch["rest"][0].right[0].value.is_meta
    assert nested.length(batch) == 3


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.first, self.tied, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.tied.weight = self.first.weight

    def forward(self, x):
        return self.head(self.tied(self.first(self.frozen(x)).tanh()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("precision", "half_weights"),
    [("fp32", False), *((p, h) for p in ("bf16", "fp16") for h in (False, True))],
)
def test_tied_frozen_and_unused_parameters_train_as_in_a_plain_loop(device, precision, half_weights):
    plain, batch = Awkward(), batch_of(32)
    model, before = copy.deepcopy(plain), copy.deepcopy(plain.state_dict())
    options = {"precision": precision, "half_weights": half_weights, "device": device, "out": "out"}
    with sgd_trainer(model, steps=20, scaler=torch.amp.GradScaler(device, 256.0), **options) as trainer:
        while not trainer.gossip.done:
            trainer.train_step([batch])
            plain.zero_grad()
            mse(plain, batch).backward()
            torch.optim.SGD(plain.parameters(), 0.1).step()

    saved = load_file("out/model.safetensors")
    torch.testing.assert_close(saved, plain.state_dict(), atol=0.01, rtol=0)
    torch.testing.assert_close(saved, model.cpu().state_dict(), atol=0, rtol=0)
    assert model.tied.weight is model.first.weight
    assert all(torch.equal(saved[name], before[name]) for name in ("frozen.weight", "unused.weight"))
    assert (saved["first.weight"] - before["first.weight"]).abs().max() > 0.02


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_match_a_reference_written_by_hand_through_an_overflow(dtype, fused):
    model = small_model()
    steps = [[batch_of(3), batch_of(5)] for _ in range(8)]
    steps[3][1][1][0, 0] = torch.inf

    # No GradScaler, no optimizer and no gossipjob: half copies, fp32 sums, SGD with momentum 0.9.
    masters = {name: value.detach().clone() for name, value in model.named_parameters()}
    velocity, scale, losses = dict.fromkeys(masters, 0), 1024.0, []
    for micro_batches in steps:
        sums = dict.fromkeys(masters, 0)
        for x, y in micro_batches:
            half = {
                name: (value.clone() if name[0] == "1" else value.to(dtype))
                for name, value in masters.items()
            }
            output = torch.func.functional_call(
                model, {k: v.requires_grad_() for k, v in half.items()}, x.to(dtype)
            )
            losses.append(loss := nn.functional.mse_loss(output.float(), y) * len(x) / 8)
            (loss * scale).backward()
            sums = {name: sums[name] + half[name].grad.float() / scale for name in masters}
        if not all(each.isfinite().all() for each in sums.values()):
            scale /= 2
            continue
        velocity = {name: 0.9 * velocity[name] + sums[name] for name in masters}
        masters = {name: masters[name] - 0.01 * velocity[name] for name in masters}

    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=fused)
    precision, scaler = "fp16" if dtype == torch.float16 else "bf16", torch.amp.GradScaler("cpu", 1024.0)
    options = {"precision": precision, "half_weights": True, "scaler": scaler, "device": "cpu"}
    with Trainer(model, optimizer, mse, steps=8, **options) as trainer:
        assert [model[0].weight.dtype, model[1].weight.dtype] == [dtype, torch.float32]
        results = [trainer.train_step(micro_batches) for micro_batches in steps]
        assert all(each.grad is None for each in [*model.parameters(), *optimizer.param_groups[0]["params"]])
    assert [not each.grad_norm.isfinite() for each in results] == [step == 3 for step in range(8)]
    assert scaler.get_scale() == scale == 512
    torch.testing.assert_close(results[-1].loss, sum(losses[-2:]).detach())
    torch.testing.assert_close(model.state_dict(), masters, atol=1e-6, rtol=0)


def test_updates_too_small_for_half_precision_add_up_in_the_masters():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    with sgd_trainer(
        model, lambda model, x: model(x).mean(), steps=64, precision="bf16", half_weights=True
    ) as trainer:
        while not trainer.gossip.done:
            trainer.train_step([torch.full((1, 1), 2.0**-8)])
        assert model.weight.item() == pytest.approx(1 - 6.4 * 2**-8, abs=2**-8)


def test_a_scale_stuck_at_its_floor_is_a_clear_failure(tmp_path):
    trainer = sgd_trainer(small_model(), steps=1000, precision="fp16", out="out")
    with pytest.raises(GossipError, match="loss scale fell below its floor"):
        trainer.fit([(torch.ones(4), torch.full((2,), torch.nan))], 1)
    assert trainer.gossip.job_step < 40
    assert not (tmp_path / "out/model.safetensors").exists()


def test_each_steps_graph_is_freed_without_the_collector():
    activations = []

    def loss_and_logs(model, batch):
        activations.append(weakref.ref(hidden := model(batch[0])))
        return (hidden * hidden).mean(), {"with_a_graph": (hidden * hidden).sum()}

    gc.disable()
    try:
        with sgd_trainer(small_model(), loss_and_logs) as trainer:
            result = trainer.train_step([batch_of(2), batch_of(2)])
            assert [each() for each in activations] == [None, None]
    finally:
        gc.enable()
    assert not any(each.requires_grad for each in (result.loss, result.grad_norm, *result.logs.values()))


@pytest.mark.parametrize(("fused", "reads"), [(True, False), (False, True)])
@pytest.mark.parametrize("half_weights", [False, True])
def test_a_step_with_a_fused_optimizer_reads_no_value_from_the_device(fused, reads, half_weights):
    readers = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._local_scalar_dense.default:
                names = [frame.name for frame in traceback.extract_stack()]
                if "_read_oldest" not in names:  # which reads copies that have already reached the host
                    readers.add(tuple(names[-6:]))
            return operator(*args, **kwargs or {})

    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    options = {"precision": "fp16", "half_weights": half_weights, "max_grad_norm": 1, "device": "cpu"}
    with Trainer(model, optimizer, mse, steps=9, **options) as trainer, Spy():
        for _ in range(9):
            trainer.train_step([batch_of(2), batch_of(3)])
    assert bool(readers) == reads, readers


@pytest.mark.gpu
@pytest.mark.parametrize("half_weights", [False, True])
def test_cuda_itself_sees_no_sync_in_a_step(half_weights):
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with Trainer(model, optimizer, mse, steps=9, precision="fp16", half_weights=half_weights) as trainer:
        trainer.train_step([batch_of(2)])
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = [trainer.train_step([batch_of(2)]) for _ in range(8)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert results[-1].loss.is_cuda


def test_the_cache_is_emptied_every_so_many_steps(monkeypatch):
    emptied_at = []
    trainer = sgd_trainer(small_model(), empty_cache_every=4)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied_at.append(trainer.gossip.job_step))
    trainer.fit(torch.utils.data.TensorDataset(*batch_of(10)), 2, micro_batches=3)
    assert emptied_at == [4, 8]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"half_weights": True}, "need the precision bf16 or fp16"),
        ({"max_grad_norm": 0}, "max_grad_norm is 0"),
        ({"steps": 0}, "steps is 0"),
        ({"rule": "ring"}, "rule is 'ring', but must be pair or push-sum"),
    ],
)
def test_bad_options_are_named(options, complaint):
    with pytest.raises(GossipError, match=complaint):
        sgd_trainer(small_model(), **options).fit([batch_of(1)], 1)
