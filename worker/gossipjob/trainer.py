"""`Trainer`: the training loop, with micro-batches, mixed precision and clipping, over `Gossip`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gossipjob import nested
from gossipjob.clipping import total_norm
from gossipjob.errors import GossipError, show_errors_in_one_line
from gossipjob.gossip import Gossip
from gossipjob.half import HalfWeights

Precision = Literal["fp32", "bf16", "fp16"]
Logs = Mapping[str, Tensor | float]

_HALF_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class StepResult:
    """The tensors are on the device, so only reading one makes the host wait."""

    loss: Tensor
    grad_norm: Tensor  # unscaled, before clipping; not finite when the step overflowed
    logs: Logs


class Trainer:
    """Call `fit`; or, inside `with trainer:`, call `train_step` until `trainer.gossip.done`.

    Args:
        loss_fn: From the model and a micro-batch to its mean loss, or to that and a dict of logs.
        precision: `bf16` and `fp16` use autocast and dynamic loss scaling.
        half_weights: Keep the model in that precision too, beside fp32 masters, while it trains.
        max_grad_norm: The global norm to which DDP would clip the gradient.
        sample_size: What a micro-batch's loss is a mean over, such as its unmasked tokens. It gets the
            micro-batch before that moves to the device. By default, the length of the first tensor.
        empty_cache_every: Steps between calls to `torch.cuda.empty_cache`.
        device: By default the model's GPU, else CUDA if there is one, else the CPU.
        gossip_options: For `Gossip`, such as `scheduler`, `state`, `export` and `rule`.
    """

    gossip: Gossip

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: Callable[[Any, Any], Tensor | tuple[Tensor, Logs]],
        *,
        steps: int,
        precision: Precision = "fp32",
        half_weights: bool = False,
        max_grad_norm: float | None = None,
        sample_size: Callable[[Any], int | Tensor] = nested.length,
        empty_cache_every: int | None = None,
        device: torch.device | str | None = None,
        **gossip_options: Any,
    ) -> None:
        show_errors_in_one_line()
        if precision not in _HALF_TYPES:
            raise GossipError(f"precision is {precision!r}, but must be one of {', '.join(_HALF_TYPES)}.")
        if half_weights and precision == "fp32":
            raise GossipError("half weights need the precision bf16 or fp16, not fp32.")
        for name, value in {"max_grad_norm": max_grad_norm, "empty_cache_every": empty_cache_every}.items():
            if value is not None and not value > 0:
                raise GossipError(f"{name} is {value}, but must be positive, or None for never.")
        device = device or next((each.device for each in model.parameters() if each.is_cuda), None)
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.model = model.to(self.device)
        self.optimizer = optimizer
        if optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # moves its state to the device too
        self.scaler = gossip_options.pop("scaler", None) or GradScaler(
            self.device.type, enabled=precision != "fp32"
        )
        self._loss_fn = loss_fn
        self._half_type = _HALF_TYPES[precision]
        self._half_weights = half_weights
        self._half: HalfWeights | None = None
        self._max_grad_norm = max_grad_norm
        self._sample_size = sample_size
        self._empty_cache_every = empty_cache_every
        if half_weights and callable(export := gossip_options.get("export")):
            gossip_options["export"] = partial(self._export_masters, export)
        self._gossip_options: dict[str, Any] = dict(gossip_options, steps=steps)
        self._steps_taken = 0
        self._closing: ExitStack[Any] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as closing:
            if self._half_weights and self._half_type:
                self._half = HalfWeights(self.model, self._half_type)
                closing.callback(self._half.restore)
            masters = self._half.masters if self._half else None
            self.gossip = Gossip(
                self.model, self.optimizer, scaler=self.scaler, masters=masters, **self._gossip_options
            )
            closing.enter_context(self.gossip)
            self.optimizer.zero_grad()
            self._closing = closing.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        closing, self._closing = self._closing, None
        assert closing
        closing.__exit__(*failure)

    def fit(self, dataset: Any, batch_size: int, *, micro_batches: int = 1, **options: Any) -> None:
        """Run the whole job. A step takes `micro_batches` batches; `options` are for `Gossip.batches`."""
        if micro_batches < 1:
            raise GossipError(f"micro_batches is {micro_batches}, but must be 1 or more.")
        self.model.train()
        with self:
            batches = self.gossip.batches(
                dataset, batch_size, **{"pin_memory": self.device.type == "cuda"} | options
            )
            while group := list(islice(batches, micro_batches)):
                self.train_step(group)

    def autocast(self) -> torch.autocast:
        """The context in which the model runs. Use it to evaluate in mid-training."""
        return torch.autocast(self.device.type, self._half_type, enabled=self._half_type is not None)

    def train_step(self, micro_batches: Iterable[Any]) -> StepResult:
        """One optimizer step, the same as on the micro-batches joined into one, and then gossip.

        For a single batch, pass `[batch]`.
        """
        if self._closing is None:
            raise GossipError("train_step must be called inside `with trainer:`.")
        if isinstance(micro_batches, Tensor | Mapping):
            raise GossipError("train_step takes a list of micro-batches. For one, pass [batch].")
        sized = [(batch, size) for batch in micro_batches if (size := int(self._sample_size(batch)))]
        loss, logs = self._accumulate(sized)
        grad_norm = self._update()
        if logs:
            self.gossip.report(**logs)
        self.gossip.step(
            loss=loss if sized else None, grad_norm=grad_norm, samples=sum(size for _, size in sized)
        )
        self._steps_taken += 1
        if self._empty_cache_every and self._steps_taken % self._empty_cache_every == 0:
            torch.cuda.empty_cache()
        return StepResult(loss, grad_norm, logs)

    def _export_masters(self, export: Callable[[Path], object], folder: Path) -> None:
        """The export sees the model as the script will after the block: in fp32."""
        assert self._half
        self._half.restore()
        export(folder)

    def _accumulate(self, sized: list[tuple[Any, int]]) -> tuple[Tensor, Logs]:
        gossip, total = self.gossip, sum(size for _, size in sized)
        # The processes' gradients are averaged, so this weighs every sample of the worker alike.
        even_share = gossip.sum_over_processes(total) / gossip.processes
        mean_loss = torch.zeros((), device=self.device)
        logged: dict[str, list[tuple[Tensor | float, int]]] = defaultdict(list)
        for place, (batch, size) in enumerate(sized, start=1):
            with self.autocast():
                result = self._loss_fn(self.model, nested.to_device(batch, self.device))
            loss, logs = result if isinstance(result, tuple) else (result, {})
            if loss.numel() != 1:
                raise GossipError(f"loss_fn returned a loss of shape {list(loss.shape)}. Return its mean.")
            loss = loss.float().reshape(())  # in half precision, scaling the loss would overflow it
            with gossip.no_sync() if place < len(sized) else nullcontext():
                self.scaler.scale(loss * (size / even_share)).backward()
            if self._half:
                self._half.collect_gradients()
            mean_loss = mean_loss + loss.detach() * (size / total)
            for name, value in logs.items():
                logged[name].append((value.detach().float() if isinstance(value, Tensor) else value, size))
        if not sized:  # another process may have samples
            self.scaler.scale(mean_loss)  # a scaler sets itself up at its first use
            gossip.average_gradients()
            if self._half:
                self._half.collect_gradients()
        return mean_loss, {name: _weighted_mean(values) for name, values in logged.items()}

    def _update(self) -> Tensor:
        """Unscale, clip and step. A fused optimizer skips an overflow on the device, with no host sync."""
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        gradients = [each.grad for each in parameters if each.grad is not None]
        if not gradients:
            return torch.zeros((), device=self.device)
        self.scaler.unscale_(self.optimizer)
        limit = self._max_grad_norm
        grad_norm = total_norm(gradients) if limit is None else self.gossip.clip_grad_norm_(parameters, limit)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return grad_norm


def _weighted_mean(values: list[tuple[Tensor | float, int]]) -> Tensor | float:
    total = sum(size for _, size in values)
    return sum(value * (size / total) for value, size in values)
