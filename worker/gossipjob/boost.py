"""Makes up for what averaging takes from the step of an optimizer like Adam.

Adam divides by the size of the gradient that it sees. A worker's is noisier than DDP's mean of N, so the
mean of N workers' steps is up to sqrt(N) times shorter than DDP's step. The rate is multiplied by a boost
for the moment of each step only, so the script, its scheduler and checkpoints never see a changed one.
SGD divides by nothing, and gets none.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer

# By name, to cover other libraries' versions too.
_DIVIDING = re.compile("Adam|Adagrad|Adafactor|RMSprop|Muon|Lion")
_DECAYING_BY_THE_RATE = re.compile("AdamW|Adafactor|Muon|Lion")

_RAMP = 0.4  # of the job
_LEAST_SIGNAL = 0.02


def boost(workers: int, job_step: int, steps: int) -> float:
    """The size of one worker's gradient over that of their mean: 1 if all is signal, sqrt(N) if none.

    Training begins on signal that every batch shares, which then fades into the noise.
    """
    fading = max(0.0, 1 - job_step / (_RAMP * steps))
    signal = max(fading**2, _LEAST_SIGNAL)
    return float((signal + (1 - signal) / max(workers, 1)) ** -0.5)


class Booster:
    """Applies `factor` to the steps of those of the optimizers that need it."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.factor = 1.0
        self.optimizers = [each for each in optimizers if _DIVIDING.search(_kinds(each))]
        self._decaying = {  # by the rate, unless a group says otherwise
            each: getattr(each, "adam_w_mode", _DECAYING_BY_THE_RATE.search(_kinds(each)))
            for each in self.optimizers
        }
        self._originals: list[tuple[dict[str, Any], str, Any]] = []
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in self.optimizers]
        self._hooks += [each.register_step_post_hook(self.restore) for each in self.optimizers]

    def close(self) -> None:
        self.restore()
        for hook in self._hooks:
            hook.remove()

    def _before_step(self, optimizer: Optimizer, arguments: Any, options: dict[str, Any]) -> Any:
        self.restore()  # after a step that raised
        closure: Callable[[], Any] | None = options.get("closure", next(iter(arguments[1:]), None))
        if closure is None:
            self._apply(optimizer)
            return None

        def closure_then_boost() -> Any:  # a closure is the script's code, and must see the script's rate
            self.restore()
            loss = closure()
            self._apply(optimizer)
            return loss

        if "closure" in options:
            return arguments, options | {"closure": closure_then_boost}
        return (arguments[0], closure_then_boost, *arguments[2:]), options

    def _apply(self, optimizer: Optimizer) -> None:
        if self.factor == 1:
            return
        decoupled = self._decaying[optimizer]
        for group in optimizer.param_groups:
            if self._scale(group, "lr", self.factor) and group.get("decoupled_weight_decay", decoupled):
                self._scale(group, "weight_decay", 1 / self.factor)  # averaging takes nothing from the decay

    def _scale(self, group: dict[str, Any], name: str, factor: float) -> bool:
        if (value := group.get(name)) is not None:
            self._originals.append((group, name, value))
            group[name] = value * factor
        return value is not None

    def restore(self, *_: object) -> None:
        """After each step, and before anyone reads the optimizer if a step may have raised."""
        while self._originals:
            group, name, value = self._originals.pop()
            group[name] = value


def _kinds(optimizer: Optimizer) -> str:
    return " ".join(kind.__name__ for kind in type(optimizer).__mro__)
