"""A copy of nested state, as JSON and named tensors. Reading one runs no code: nothing is pickled."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gossipjob.errors import GossipError

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


@dataclass(frozen=True)
class Snapshot:
    header: dict[str, Any]  # plain JSON; its "state" stands for the nested state
    tensors: dict[str, Tensor]  # on the host, contiguous, and shared with nothing

    @classmethod
    def of(cls, state: Mapping[str, Any], **header: Any) -> Self:
        tensors: dict[str, Tensor] = {}
        return cls({**header, "state": _flatten(state, "", tensors)}, tensors)

    def state(self) -> dict[str, Any]:
        return dict(_unflatten(self.header["state"], self.tensors))


def savable_part(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without the entries that cannot be saved, such as a scheduler's reference to its settings."""
    part = {}
    for name, value in state.items():
        with suppress(GossipError):
            _flatten(value, name, {})
            part[name] = value
    return part


def _flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Scalars stand for themselves, and all else becomes [kind, content]."""

    def inner(key: object, item: Any) -> Any:
        return _flatten(item, f"{path}/{key}" if path else str(key), tensors)

    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.generic():
            return value.item()
        case bytes():
            return ["bytes", value.hex()]
        case Tensor() if value.is_sparse:  # as SGD's momentum is, for a sparse embedding
            return ["sparse", [_flatten(value.to_dense(), path, tensors), value.sparse_dim()]]
        case Tensor():
            while path in tensors:  # the keys 1 and "1"
                path += "'"
            tensors[path] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return ["tensor", path]
        case np.ndarray():
            return ["array", _flatten(torch.from_numpy(value.copy()), path, tensors)]
        case Mapping():
            pairs = [[inner("key", key), inner(key, item)] for key, item in value.items()]
            return ["counter" if isinstance(value, Counter) else "dict", pairs]
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return [kind, [inner(place, item) for place, item in enumerate(value)]]
    raise GossipError(
        f"cannot save {path}, which is a {type(value).__name__}. "
        "State may hold tensors, arrays, numbers, text, and lists and dicts of them."
    )


def _unflatten(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    match node:
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["sparse", [dense, dimensions]]:
            return _unflatten(dense, tensors).to_sparse(dimensions)
        case ["tensor", name]:
            return tensors[name]
        case ["array", tensor]:
            return _unflatten(tensor, tensors).numpy()
        case ["dict" | "counter" as kind, pairs]:
            items = {_unflatten(key, tensors): _unflatten(item, tensors) for key, item in pairs}
            return Counter(items) if kind == "counter" else items
        case [kind, items]:
            return _SEQUENCES[kind](_unflatten(item, tensors) for item in items)
    return node
