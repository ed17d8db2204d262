"""The script's objects that make up a worker's state: model, optimizer, scheduler, scaler and its own."""

import json
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_leaves

from gossipjob import moments
from gossipjob.errors import GossipError
from gossipjob.io.snapshot import Snapshot, savable_part
from gossipjob.io.wire import raw_bytes
from gossipjob.parameters import Parameters, plain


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
        self.model = model
        self.scheduler = scheduler
        self._state = state
        self.masters = masters
        self._halves = [half for half in masters if half.requires_grad]
        self._ticks = 0
        self._last_epoch = getattr(scheduler, "last_epoch", None)
        self._parameters = Parameters(model, optimizer, masters)
        self.trained = self._parameters.mixed
        self._check()
        # Buffers can be poisoned too, but some, such as masks, are infinite by design.
        buffers = (
            name for name, each in self.tensors().items() if name not in self.trained and all_finite([each])
        )
        self.finite_names = [*self.trained, *buffers]

    @property
    def optimizers(self) -> list[Optimizer]:
        """Muon and SparseAdam need a second one, which the script passes in `state`."""
        return [self.optimizer, *(each for each in self._state.values() if isinstance(each, Optimizer))]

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
        """Of the weights and the script's own state, which are all that untrained workers can differ in."""
        own = Snapshot.of(self._user_state())
        digest = sha256(json.dumps(own.header).encode())
        for tensor in [*self.tensors().values(), *own.tensors.values()]:
            digest.update(raw_bytes(tensor.cpu().contiguous()))
        return digest.hexdigest()

    def weights(self) -> dict[str, Any]:
        """The model's `state_dict`, with master weights in place and an uncompiled model's names."""
        entries = self.model.state_dict(keep_vars=True).items()
        return {
            plain(name): self.masters.get(value, value).detach() if isinstance(value, Tensor) else value
            for name, value in entries
        }

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.weights().items() if isinstance(value, Tensor)}

    def unmixed(self) -> dict[str, Tensor]:
        """The buffers, and frozen parameters such as the base under LoRA's adapters."""
        mixed = {each.data_ptr() for each in self.trained.values()}  # a tied weight has several names
        return {name: each for name, each in self.tensors().items() if each.data_ptr() not in mixed}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        entries = self.model.state_dict(keep_vars=True)
        for name, value in entries.items():
            entries[name] = weights.get(plain(name), value)
            if isinstance(value, Tensor) and value in self.masters:
                self.masters[value].detach().copy_(entries[name])
        self.model.load_state_dict(entries)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.weights(),
            "optimizer": moments.state_of(self.optimizer, self._parameters.names()),
            "scheduler": self.scheduler and savable_part(self.scheduler.state_dict()),
            "ticks": self._ticks,
            "scaler": self.scaler and self.scaler.state_dict(),
            "user": self._user_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, keep_settings: bool = False) -> None:
        """With `keep_settings`, the rates and the schedule stay as the script has set them."""
        self.load_weights(state["model"])
        names, user = self._parameters.names(), dict(state["user"])
        moments.restore(self.optimizer, state["optimizer"], names, keep_settings=keep_settings)
        for name, each in self._state.items():
            if isinstance(each, Optimizer) and name in user:
                moments.restore(each, user.pop(name), names, keep_settings=keep_settings)
            elif keep_settings and _counts_ticks(each) and name in user:
                _allow_early_ticks()
                for _ in range(each.last_epoch, user.pop(name)["last_epoch"]):
                    each.step()
        if self.scheduler and state["scheduler"] and not keep_settings:
            self.scheduler.load_state_dict(self.scheduler.state_dict() | state["scheduler"])
            self._ticks, self._last_epoch = state["ticks"], getattr(self.scheduler, "last_epoch", None)
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        _restored(self._state, user)

    def is_finite(self) -> bool:
        """Syncs a GPU, so it is for when something is already suspect, or about to be copied anyway."""
        averages = tree_leaves([list(optimizer.state.values()) for optimizer in self.optimizers])
        tensors = self.tensors() | self.trained
        return all_finite([*map(tensors.get, self.finite_names), *averages])

    def copy_masters_to_model(self) -> None:
        if self._halves:
            with torch.no_grad():
                torch._foreach_copy_(self._halves, [self.masters[half] for half in self._halves])

    def move_schedule(self, job_step: int) -> None:
        if self.scheduler is None:
            return
        if getattr(self.scheduler, "last_epoch", None) != self._last_epoch:
            raise GossipError(
                "the script steps the scheduler, and so does Gossip. Remove `scheduler.step()`."
            )
        if self._ticks == 0 < job_step:
            _allow_early_ticks()
        for _ in range(self._ticks, job_step):
            self.scheduler.step()
            self._ticks += 1
        self._last_epoch = getattr(self.scheduler, "last_epoch", None)

    def check_parameters(self) -> None:
        """Parameters that began to train after the start would drift apart unmixed."""
        self._parameters.check()

    def _user_state(self) -> dict[str, Any]:
        def saved(value: Any) -> Any:
            if isinstance(value, Optimizer):
                return moments.state_of(value, self._parameters.names())
            return value.state_dict() if hasattr(value, "state_dict") else value

        return {name: saved(value) for name, value in self._state.items()}

    def _check(self) -> None:
        """What cannot be saved must fail now, not at the first checkpoint or the end."""
        if isinstance(self.scheduler, ReduceLROnPlateau):
            raise GossipError("ReduceLROnPlateau needs a metric. Step it yourself, and pass it in `state=`.")
        for name, tensor in self.tensors().items():
            if tensor.layout != torch.strided:
                raise GossipError(f"{name} is sparse. Make it a buffer with `persistent=False`, or dense.")
        extras = {name: value for name, value in self.weights().items() if not isinstance(value, Tensor)}
        groups = self.optimizer.state_dict()["param_groups"]
        Snapshot.of({"model": extras, "user": self._user_state(), "optimizer": groups})


def _counts_ticks(value: object) -> bool:
    by_ticks = isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)
    return by_ticks and hasattr(value, "last_epoch")


def _allow_early_ticks() -> None:
    """Ticking before the optimizer's first step is right after an overflow, a late start or a resume."""
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")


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


def all_finite(values: Iterable[object]) -> bool:
    tensors = (value for value in values if isinstance(value, Tensor) and value.is_floating_point())
    dense = (
        tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach() for tensor in tensors
    )
    return all(bound.isfinite() for tensor in dense if tensor.numel() for bound in tensor.aminmax())
