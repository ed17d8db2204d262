"""Models whose weights could not all be mixed are refused, with the way out."""

import pytest
import torch
from torch import distributed, nn, optim

from gossipjob import Gossip, GossipError
from tests.worker import kinds
from tests.worker.scripts import linear


def wrapped_in_ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def wrapped_in_fsdp(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=distributed.init_device_mesh("cpu", (1,)))


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    "wrap",
    [
        wrapped_in_ddp,
        wrapped_in_fsdp,
        lambda model: torch.compile(wrapped_in_ddp(model), backend="eager"),
        lambda model: nn.Sequential(wrapped_in_fsdp(model)),
    ],
)
def test_a_model_in_ddp_or_fsdp_is_refused_before_it_joins(process_group, wrap):
    model = wrap(kinds.linear())
    with pytest.raises(GossipError, match=r"wrapped in (DistributedDataParallel|FSDP).* the plain model"):
        Gossip(model, optim.SGD(model.parameters()), steps=1)


@pytest.mark.filterwarnings("ignore:`torch.jit")  # from importing torch.distributed.optim
def test_sharded_weights_and_sharded_optimizers_are_refused(process_group):
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import distribute_module

    model = kinds.linear()
    with pytest.raises(GossipError, match="ZeroRedundancyOptimizer shards"):
        Gossip(model, ZeroRedundancyOptimizer(model.parameters(), optim.SGD), steps=1)
    distribute_module(model, distributed.init_device_mesh("cpu", (1,)))
    with pytest.raises(GossipError, match="weight is sharded"):
        Gossip(model, optim.SGD(model.parameters()), steps=1)


@pytest.mark.parametrize(
    ("make", "way_out"),
    [
        (lambda: nn.LazyLinear(2), "Run one batch"),
        (lambda: kinds.linear(dtype=torch.complex64), "view_as_real"),
        (lambda: nn.ParameterList([torch.eye(3).to_sparse()]), "to_dense"),
    ],
)
def test_a_parameter_that_cannot_be_mixed_is_refused_with_the_way_out(make, way_out):
    model = make()
    with pytest.raises(GossipError, match=way_out):
        Gossip(model, optim.SGD(model.parameters()), steps=1)


def test_a_sparse_buffer_is_refused_before_training_and_not_when_the_model_is_saved():
    model = kinds.linear()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    with pytest.raises(GossipError, match=r"graph is sparse.*persistent=False"):
        Gossip(model, optim.SGD(model.parameters()), steps=1)
    model.register_buffer("graph", model.graph, persistent=False)
    with Gossip(model, optim.SGD(model.parameters()), steps=1) as gossip:
        gossip.step()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda model, _: setattr(model[0], "bias", nn.Parameter(torch.ones(2))), "0.bias was replaced"),
        (lambda model, _: setattr(model, "0", nn.Conv2d(2, 2, 2)), "0.weight was replaced"),
        (lambda model, _: model.append(nn.Linear(2, 2)), "2.weight was replaced"),
        (lambda model, _: model[1].requires_grad_(), "1.weight was replaced or unfrozen"),
        (lambda model, _: model.load_state_dict(model.state_dict(), assign=True), "0.weight was replaced"),
        (lambda model, _: setattr(model[0].bias, "data", torch.ones(5)), r"from \[2\] on cpu to \[5\]"),
        (lambda model, _: model.to(memory_format=torch.channels_last), "0.weight changed .* with strides"),
        (lambda _, optimizer: optimizer.add_param_group({"params": nn.Parameter(torch.ones(7))}), r"\[7\]"),
    ],
)
def test_a_parameter_that_changes_after_joining_is_refused_at_the_next_step(change, complaint):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Linear(2, 2).requires_grad_(False))
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(GossipError, match=complaint), Gossip(model, optimizer, steps=99) as gossip:
        gossip.step()
        change(model, optimizer)
        gossip.step()
    assert gossip.job_step == 1


def test_a_layer_may_be_frozen_for_a_while():
    model = kinds.linear()
    with Gossip(model, optim.SGD(model.parameters()), steps=3) as gossip:
        for trains in (True, False, True):
            model.requires_grad_(trains)
            gossip.step()
    assert gossip.job_step == 3


def test_parameters_that_would_go_unmixed_are_refused_at_once():
    model, optimizer = linear()
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(7))})
    with pytest.raises(GossipError, match=r"optimizer has a parameter \[7\]"):
        Gossip(model, optimizer, steps=1)

    model.weight = nn.Parameter(torch.ones(4, 4)[:, :2])
    with pytest.raises(GossipError, match="weight is a slice"):
        Gossip(model, torch.optim.SGD(model.parameters()), steps=1)
