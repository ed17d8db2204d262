"""Batches as loaders make them: tensors nested in dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gossipjob.errors import GossipError


def to_device(batch: Any, device: torch.device) -> Any:
    return _map(batch, lambda leaf: leaf.to(device, non_blocking=device.type == "cuda"))


def length(batch: Any) -> int:
    """That of the first tensor that has one."""
    lengths: list[int] = []
    _map(batch, lambda leaf: lengths.extend(leaf.shape[:1]) if isinstance(leaf, Tensor) else None)
    if not lengths:
        raise GossipError(
            f"a micro-batch, a {type(batch).__name__}, has no tensor to count. Pass `sample_size=`."
        )
    return lengths[0]


def _map(node: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the same types, with `change` applied to all in it that can move to a device."""
    if isinstance(node, Tensor | PackedSequence):
        return change(node)
    if isinstance(node, Mapping):
        changed = copy.copy(node) if isinstance(node, MutableMapping) else {}
        changed.update({key: _map(item, change) for key, item in node.items()})
        return changed
    if isinstance(node, list | tuple):
        items = [_map(item, change) for item in node]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        record = copy.copy(node)
        for field in dataclasses.fields(node):
            object.__setattr__(record, field.name, _map(getattr(node, field.name), change))
        return record
    return change(node) if hasattr(node, "to") else node
