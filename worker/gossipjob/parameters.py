"""Which of a model's parameters are mixed, and the refusal of those that could not be."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gossipjob.errors import GossipError

# By name, as importing these takes seconds, and not every build of torch has them.
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


class Parameters:
    def __init__(self, model: nn.Module, optimizer: Optimizer, masters: Mapping[Tensor, Tensor]) -> None:
        self._model, self._optimizer, self._masters = model, optimizer, masters
        _refuse_wrappers(model, optimizer)
        self._trainable = self._find_trainable()
        _refuse_unmixable(self._trainable)
        self._forms = {name: _form(tensor) for name, tensor in self._trainable.items()}
        self.mixed = _without_aliases(self._trainable)
        self._check_fully()

    def names(self) -> dict[Tensor, str]:
        """Frozen parameters too, as an optimizer may hold them."""
        return {self._masters.get(each, each): plain(name) for name, each in self._model.named_parameters()}

    def check(self) -> None:
        """Refuse a change that would leave a parameter unmixed. It is cheap enough for every step."""
        if self._glance() != self._seen:
            self._check_fully()

    def _glance(self) -> list[object]:
        """Changes with all that `_check_fully` looks at, and spares it `named_parameters`, which is slow."""
        modules = self._modules
        held = [each for module in modules for each in module._parameters.values() if each is not None]
        return [
            [child for module in modules for child in module._modules.values()],
            [id(each) for each in held if each.requires_grad],
            [each.data_ptr() for each in self._trainable.values()],
            [len(group["params"]) for group in self._optimizer.param_groups],
        ]

    def _check_fully(self) -> None:
        for name, tensor in self._find_trainable().items():
            if self._trainable.get(name) is not tensor:
                raise GossipError(
                    f"{name} was replaced or unfrozen after Gossip started, so it would not be mixed. "
                    "Create every parameter, and set requires_grad on all that will ever train, beforehand."
                )
            if _form(tensor) != self._forms[name]:
                raise GossipError(
                    f"{name} changed after Gossip started, from {self._forms[name]} to {_form(tensor)}. "
                    "Resize the model, move it and choose its memory format beforehand."
                )
        trainable = set(self._trainable.values())
        for tensor in (each for group in self._optimizer.param_groups for each in group["params"]):
            if tensor.requires_grad and tensor not in trainable:
                raise GossipError(
                    f"the optimizer has a parameter {list(tensor.shape)} that the model has not, so it would "
                    "not be mixed. Put all that trains in one module, such as an `nn.ModuleDict`."
                )
        self._modules = list(self._model.modules())
        self._seen = self._glance()

    def _find_trainable(self) -> dict[str, Tensor]:
        named = self._model.named_parameters()
        return {plain(name): self._masters.get(each, each) for name, each in named if each.requires_grad}


def plain(name: str) -> str:
    """The name that an uncompiled model has for it."""
    return name.replace("_orig_mod.", "")


def _form(tensor: Tensor) -> str:
    order = "" if tensor.is_contiguous() else f" with strides {tensor.stride()}"
    return f"{list(tensor.shape)}{order} on {tensor.device}"


def _without_aliases(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Two parameters that are tied by their `.data` would get each correction twice, and overshoot."""
    first_names: dict[tuple[int, int], str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault((tensor.data_ptr() or id(tensor), tensor.numel()), name)
    return {name: tensors[name] for name in first_names.values()}


def _refuse_wrappers(model: nn.Module, optimizer: Optimizer) -> None:
    for module in model.modules():
        if wrapper := _WRAPPERS & _classes(module):
            raise GossipError(
                f"the model is wrapped in {min(wrapper)}, whose work Gossip does. "
                "Remove the wrapper, and give Gossip the plain model."
            )
    if "ZeroRedundancyOptimizer" in _classes(optimizer):
        raise GossipError("ZeroRedundancyOptimizer shards state that a worker needs whole. Use a plain one.")


def _refuse_unmixable(trainable: Mapping[str, Tensor]) -> None:
    if any(map(nn.parameter.is_lazy, trainable.values())):
        raise GossipError("the model has lazy parameters. Run one batch through it before Gossip.")
    if not any(tensor.numel() for tensor in trainable.values()):
        raise GossipError("the model has no parameter that requires a gradient.")
    if len(devices := {str(tensor.device) for tensor in trainable.values()}) > 1:
        raise GossipError(f"the model is spread over {sorted(devices)}. A worker needs it on one device.")
    for name, tensor in trainable.items():
        if "DTensor" in _classes(tensor):
            raise GossipError(f"{name} is sharded, as a DTensor. Give Gossip the whole, plain model.")
        if tensor.is_complex():
            raise GossipError(f"{name} is complex. Store it with `torch.view_as_real`.")
        if tensor.layout != torch.strided:
            raise GossipError(f"{name} is sparse. Make it with `.to_dense()`; its gradient may stay sparse.")
        if torch.empty_like(tensor, device="meta").stride() != tensor.stride() and not tensor.is_contiguous():
            raise GossipError(f"{name} is a slice of a larger tensor. Make it with `.contiguous()`.")


def _classes(value: Any) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}
