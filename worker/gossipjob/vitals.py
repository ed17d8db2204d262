"""Follows loss, grad norm and loss scale without a host sync: on a GPU they are read a step or so late."""

import math
import time
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import Any

import numpy as np
import torch
from prometheus_client import Histogram
from torch import Tensor
from torch.optim import Optimizer

from gossipjob.clipping import total_norm
from gossipjob.errors import GossipError
from gossipjob.io.download import Download
from gossipjob.replica import Replica

SCALE_FLOOR = 2.0**-14


class Vitals:
    def __init__(self, replica: Replica, max_grad_norm: float | None) -> None:
        self.latest: dict[str, float] = {}
        self.reported: dict[str, Any] = {}
        self.steps = 0
        self.samples = 0
        self.overflows = 0
        self.clipped = 0
        self.seconds = dict.fromkeys(["compute", "data", "gossip"], 0.0)
        self.grad_norms = Histogram(
            "gossip_step_grad_norm",
            "The gradient norm of every step, so that a spike between scrapes is kept.",
            buckets=[digit * 10.0**power for power in range(-3, 5) for digit in (1, 2, 5)],
            registry=None,
        )
        self.suspect = False  # a value was not finite, so the weights may not be
        self.active_at = time.monotonic()
        self._spent_until = self.active_at
        self._replica = replica
        self._max_grad_norm = math.inf if max_grad_norm is None else max_grad_norm
        self._durations: deque[float] = deque(maxlen=15)
        self._pending: deque[tuple[bool, dict[str, Any], list[str], Download]] = deque()
        self._one = torch.ones((), device=next(iter(replica.trained.values())).device)
        self._measured_norm: Tensor | None = None
        self._hook = replica.optimizer.register_step_pre_hook(self._measure_norm)

    @property
    def pace(self) -> float:
        """Seconds a step, of late."""
        return max(median(self._durations.copy() or [1.0]), 1e-6)

    @property
    def speed(self) -> float | None:
        """Steps a second, of late."""
        durations = self._durations.copy()
        return len(durations) / sum(durations) if any(durations) else None

    def spend(self, activity: str) -> None:
        """Count the time since the last call as spent on `activity`."""
        now = time.monotonic()
        self.seconds[activity] += now - self._spent_until
        self._spent_until = now

    def start(self) -> None:
        """Take the state that this worker has just been given as the baseline."""
        self.flush()
        if scaler := self._replica.scaler:
            self.latest["scale"] = scaler.get_scale()
        self.active_at = self._spent_until = time.monotonic()

    def step(self, measures: Mapping[str, Tensor | float]) -> None:
        """Takes any of `loss`, `grad_norm` and `clipped`."""
        now = time.monotonic()
        self._durations.append(now - self.active_at)
        self.active_at = now
        self.steps += 1
        if "grad_norm" in measures:
            self._hook.remove()  # the script measures it, so the pass over the gradients can go
        scaler, measured, self._measured_norm = self._replica.scaler, self._measured_norm, None
        self.note(
            **{"grad_norm": measured, **measures},
            scale=scaler.scale(self._one) if scaler else None,  # `get_scale` would sync
            learning_rate=self._replica.optimizer.param_groups[0].get("lr"),
        )

    def note(self, **values: Tensor | float | None) -> None:
        self._enqueue(False, {name: value for name, value in values.items() if value is not None})

    def report(self, values: Mapping[str, Any]) -> None:
        plain = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()
        }
        for name, value in plain.items():
            if not isinstance(value, Tensor | float | int | str):
                raise GossipError(f"cannot report {name}, a {type(value).__name__}. Give a number or text.")
        self._enqueue(True, plain)

    def flush(self) -> None:
        while self._pending:
            self._read_oldest()

    def close(self) -> None:
        self._hook.remove()

    def _enqueue(self, by_user: bool, values: dict[str, Any]) -> None:
        names = [name for name, value in values.items() if isinstance(value, Tensor)]
        self._pending.append((by_user, values, names, Download(*(values.pop(name) for name in names))))
        while self._pending and self._pending[0][-1].ready:
            self._read_oldest()

    def _read_oldest(self) -> None:
        by_user, values, names, download = self._pending.popleft()
        for name, tensor in zip(names, download.result(), strict=True):
            values[name] = tensor.item() if tensor.numel() == 1 else tensor.float().mean().item()
        if by_user:
            self.reported = self.reported | values
            return
        values = {name: float(value) for name, value in values.items()}
        overflowed = values.get("scale", math.inf) < self.latest.get("scale", 0)
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        # A finite loss clears the weights, which spares an ordinary overflow the check and its sync.
        self.suspect |= "loss" not in finite and (overflowed or len(finite) < len(values))
        self.overflows += overflowed
        self.latest = self.latest | finite
        if "grad_norm" in finite:
            self.grad_norms.observe(finite["grad_norm"])
            self.clipped += bool(finite.get("clipped", finite["grad_norm"] > self._max_grad_norm))

    def check_scale(self) -> None:
        if self.latest.get("scale", 1.0) < SCALE_FLOOR:
            raise GossipError(
                f"the loss scale fell below its floor of {SCALE_FLOOR:.1e}, and gradients still overflow, so "
                "the loss or its gradient is not finite. Check the data, lower the rate, or use bf16 or fp32."
            )

    def _measure_norm(self, optimizer: Optimizer, *_: object) -> None:
        gradients = [each.grad for each in self._replica.trained.values() if each.grad is not None]
        if gradients:
            # A fused optimizer unscales by itself, later.
            scale = getattr(optimizer, "grad_scale", None)
            self._measured_norm = total_norm(gradients) if scale is None else total_norm(gradients) / scale
