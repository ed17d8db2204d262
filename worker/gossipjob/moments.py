"""Carries an optimizer's state to another process, where torch's own loading would silently get it wrong."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gossipjob.errors import GossipError


def state_of(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Any]:
    return {**optimizer.state_dict(), "order": _order(optimizer, names)}


def restore(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    names: Mapping[Tensor, str],
    *,
    keep_settings: bool = False,
) -> None:
    """With `keep_settings`, the rates and all else in the groups stay as the script has set them."""
    state, own = dict(saved), optimizer.state_dict()["param_groups"]
    order, saved_order = _order(optimizer, names), state.pop("order", [])
    groups = own if keep_settings else state["param_groups"]
    if (sizes := _sizes(own)) != _sizes(groups):
        raise GossipError(
            f"this optimizer has groups of {sizes} parameters, the job's has {_sizes(groups)}. "
            "Add every group before Gossip; one that must wait can have a rate of 0."
        )
    # Torch matches moments by place, but groups made from a set are in another order in each process.
    if order != saved_order and sorted(set(order)) == sorted(saved_order):
        places = {name: place for place, name in enumerate(saved_order)}
        groups = [
            {**group, "params": [places[order[place]] for place in ours["params"]]}
            for group, ours in zip(groups, own, strict=True)
        ]
    optimizer.load_state_dict({**state, "param_groups": groups})
    _follow_memory_formats(optimizer)


def _order(optimizer: Optimizer, names: Mapping[Tensor, str]) -> list[str]:
    return [names.get(each, "") for group in optimizer.param_groups for each in group["params"]]


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _follow_memory_formats(optimizer: Optimizer) -> None:
    """Moments arrive contiguous, and a fused optimizer would read them as if they were channels-last."""
    for parameter, moments in optimizer.state.items():
        if not isinstance(parameter, Tensor) or parameter.is_contiguous():
            continue
        for name, moment in moments.items():
            if isinstance(moment, Tensor) and moment.shape == parameter.shape and not moment.is_sparse:
                moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
