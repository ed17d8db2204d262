"""The script's objects that make up a worker's state: model, optimizer, scheduler, scaler and its own."""

import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gossipjob.errors import GossipError
from gossipjob.io.snapshot import Snapshot, savable_part
from gossipjob.io.wire import raw_bytes


class Replica:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        scheduler: LRScheduler | None,
        scaler: GradScaler | None,
        state: MutableMapping[str, Any],
        masters: Mapping[Tensor, Tensor],
    ) -> None:
        self.optimizer = optimizer
        self.scaler = scaler if scaler and scaler.is_enabled() else None
        self._model = model
        self._scheduler = scheduler
        self._state = state
        self._masters = masters
        self._halves = [half for half in masters if half.requires_grad]
        self._ticks = 0
        self._last_epoch = getattr(scheduler, "last_epoch", None)
        self.trained = self._trained()
        self._check()
        # Buffers can be poisoned too, but some, such as masks, are infinite by design.
        buffers = (
            name for name, each in self.tensors().items() if name not in self.trained and all_finite([each])
        )
        self.finite_names = [*self.trained, *buffers]

    def shapes(self) -> dict[str, str]:
        return {name: str(list(tensor.shape)) for name, tensor in self.tensors().items()}

    def layout(self) -> dict[str, str]:
        """The shapes, and all else that must be alike if two workers are to mix their vectors."""
        layout = self.shapes()
        for place, (name, tensor) in enumerate(self.trained.items()):
            order = "" if tensor.is_contiguous() else f", strides {tensor.stride()}"
            layout[f"trainable parameter {place}"] = f"({name}{order})"
        return layout

    def digest(self) -> str:
        digest = sha256()
        for tensor in self.tensors().values():
            digest.update(raw_bytes(tensor.cpu().contiguous()))
        return digest.hexdigest()

    def weights(self) -> dict[str, Any]:
        """The model's `state_dict`, with master weights in place and an uncompiled model's names."""
        entries = self._model.state_dict(keep_vars=True).items()
        return {
            _plain(name): self._masters.get(value, value).detach() if isinstance(value, Tensor) else value
            for name, value in entries
        }

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.weights().items() if isinstance(value, Tensor)}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        entries = self._model.state_dict(keep_vars=True)
        for name, value in entries.items():
            entries[name] = weights.get(_plain(name), value)
            if isinstance(value, Tensor) and value in self._masters:
                self._masters[value].detach().copy_(entries[name])
        self._model.load_state_dict(entries)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.weights(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler and savable_part(self._scheduler.state_dict()),
            "ticks": self._ticks,
            "scaler": self.scaler and self.scaler.state_dict(),
            "user": self._user_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, keep_settings: bool = False) -> None:
        """With `keep_settings`, the rates and the schedule stay as the script has set them."""
        self.load_weights(state["model"])
        groups = (self.optimizer.state_dict() if keep_settings else state["optimizer"])["param_groups"]
        self.optimizer.load_state_dict({**state["optimizer"], "param_groups": groups})
        if self._scheduler and state["scheduler"] and not keep_settings:
            self._scheduler.load_state_dict(self._scheduler.state_dict() | state["scheduler"])
            self._ticks, self._last_epoch = state["ticks"], getattr(self._scheduler, "last_epoch", None)
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        _restored(self._state, state["user"])

    def is_finite(self) -> bool:
        """Syncs a GPU, so it is for when something is already suspect, or about to be copied anyway."""
        moments = (value for entry in self.optimizer.state.values() for value in entry.values())
        tensors = self.tensors() | self.trained
        return all_finite([*map(tensors.get, self.finite_names), *moments])

    def copy_masters_to_model(self) -> None:
        if self._halves:
            with torch.no_grad():
                torch._foreach_copy_(self._halves, [self._masters[half] for half in self._halves])

    def move_schedule(self, job_step: int) -> None:
        if self._scheduler is None:
            return
        if getattr(self._scheduler, "last_epoch", None) != self._last_epoch:
            raise GossipError(
                "the script steps the scheduler, and so does Gossip. Remove `scheduler.step()`."
            )
        if self._ticks == 0 < job_step:
            # Ticking before the optimizer's first step is right after an overflow or a late start.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
        for _ in range(self._ticks, job_step):
            self._scheduler.step()
            self._ticks += 1
        self._last_epoch = getattr(self._scheduler, "last_epoch", None)

    def check_parameters(self) -> None:
        """Parameters that began to train after the start would drift apart unmixed."""
        for name, tensor in self._trained().items():
            if self.trained.get(name) is not tensor:
                raise GossipError(
                    f"{name} was replaced or unfrozen after Gossip started, so it would not be mixed. "
                    "Create every parameter, and set requires_grad on all that will ever train, beforehand."
                )

    def _user_state(self) -> dict[str, Any]:
        return {
            name: each.state_dict() if hasattr(each, "state_dict") else each
            for name, each in self._state.items()
        }

    def _trained(self) -> dict[str, Tensor]:
        named = self._model.named_parameters()
        return {_plain(name): self._masters.get(each, each) for name, each in named if each.requires_grad}

    def _check(self) -> None:
        for module in self._model.modules():
            if wrapper := _WRAPPERS.intersection(kind.__name__ for kind in type(module).__mro__):
                raise GossipError(f"the model is wrapped in {min(wrapper)}. Give Gossip the plain model.")
        if isinstance(self._scheduler, ReduceLROnPlateau):
            raise GossipError("ReduceLROnPlateau needs a metric. Step it yourself, and pass it in `state=`.")
        if any(map(nn.parameter.is_lazy, self.trained.values())):
            raise GossipError("the model has lazy parameters. Run one batch through it before Gossip.")
        if not any(tensor.numel() for tensor in self.trained.values()):
            raise GossipError("the model has no parameter that requires a gradient.")
        if len(devices := {str(tensor.device) for tensor in self.trained.values()}) > 1:
            raise GossipError(f"the model is spread over {sorted(devices)}. A worker needs it on one device.")
        if complex_names := [name for name, tensor in self.trained.items() if tensor.is_complex()]:
            raise GossipError(f"{complex_names[0]} is complex. Store it with `torch.view_as_real`.")
        for name, tensor in self.trained.items():
            if (
                torch.empty_like(tensor, device="meta").stride() != tensor.stride()
                and not tensor.is_contiguous()
            ):
                raise GossipError(f"{name} is a slice of a larger tensor. Make it with `.contiguous()`.")
        groups = self.optimizer.state_dict()["param_groups"]
        # What cannot be saved must fail now, not at the first checkpoint.
        Snapshot.of({"user": self._user_state(), "optimizer": groups})
        mixed = set(self.trained.values())
        for tensor in (each for group in self.optimizer.param_groups for each in group["params"]):
            if tensor.requires_grad and tensor not in mixed:
                raise GossipError(
                    f"the optimizer has a parameter {list(tensor.shape)} that the model has not, so it would "
                    "not be mixed. Put all that trains in one module, such as an `nn.ModuleDict`."
                )


_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


def _restored(value: Any, saved: Any) -> Any:
    """`saved`, put into `value` where it can be, so that tensors keep their device and aliases see it."""
    if hasattr(value, "load_state_dict"):
        value.load_state_dict(saved)
    elif isinstance(value, Tensor) and isinstance(saved, Tensor):
        value.data = saved.to(value.device) if value.shape != saved.shape else value.data.copy_(saved)
    elif isinstance(value, MutableMapping) and isinstance(saved, Mapping):
        for key, item in saved.items():
            value[key] = _restored(value.get(key), item)
    elif isinstance(value, list) and isinstance(saved, list):
        value[:] = map(_restored, [*value, *[None] * len(saved)], saved)
    else:
        return saved
    return value


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def all_finite(values: Iterable[object]) -> bool:
    tensors = (value for value in values if isinstance(value, Tensor) and value.is_floating_point())
    dense = (
        tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach() for tensor in tensors
    )
    return all(bound.isfinite() for tensor in dense if tensor.numel() for bound in tensor.aminmax())
