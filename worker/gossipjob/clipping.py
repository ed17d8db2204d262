"""Clips one worker's gradient so that the mean of all is about what DDP's clipping would leave.

DDP clips the mean of N gradients. A worker's own is noisier, and so larger: held to the same limit, it is
cut shorter, and the batches with the most to teach are cut the most. So the limit is raised by the
`boost`, and it is the worker's usual norm that is held to it, which scales ordinary batches alike.
"""

import logging
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

log = logging.getLogger("gossipjob")

_SPIKE = 2  # times the usual norm, past which a gradient is not ordinary
_FOLLOWING = 0.05  # how far each norm moves the usual one


def total_norm(gradients: list[Tensor]) -> Tensor:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    return torch.nn.utils.get_total_norm(dense)


def leeway(norm: Tensor, usual: Tensor, boost: float) -> Tensor:
    """What the script's limit is multiplied by: at least 1, at most twice the boost, and 1 with no boost."""
    return (boost * norm / usual).nan_to_num(1).clamp(1, boost * min(boost, _SPIKE))


def follow(usual: Tensor, norm: Tensor) -> Tensor:
    """The usual norm after one more. A spike moves it little, and an overflow not at all."""
    moved = usual.lerp(norm.minimum(_SPIKE * usual), _FOLLOWING).where(usual > 0, norm)
    return moved.where(norm.isfinite(), usual)


class Clipper:
    """All its work stays on the device, but for a few looks at a script that clips by itself."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.boost = 1.0
        self._usual: dict[Tensor, Tensor] = {}  # by the first parameter, as a script may clip in groups
        self._norms: list[Tensor] = []
        self._steps = 0
        self._seen: list[float] = []
        self._hook = optimizer.register_step_pre_hook(self._look_for_own_clipping)

    def clip(self, parameters: Iterable[Tensor], limit: float) -> Tensor:
        self._hook.remove()
        parameters = list(parameters)
        gradients = [each.grad for each in parameters if each.grad is not None]
        norm = total_norm(gradients)
        if gradients:
            key, exact = parameters[0], norm.float()
            usual = self._usual[key] = follow(self._usual.get(key, torch.zeros_like(exact)), exact)
            torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm / leeway(exact, usual, self.boost))
            self._norms.append(norm)
        return norm

    def take_norm(self) -> Tensor | None:
        """Of all that was clipped since the last call, before it was."""
        norms, self._norms = self._norms, []
        return total_norm(norms) if len(norms) > 1 else next(iter(norms), None)

    def close(self) -> None:
        self._hook.remove()

    def _look_for_own_clipping(self, optimizer: Optimizer, *_: object) -> None:
        """Only clipping makes a norm the same time after time. Reading it syncs, so ever more rarely."""
        self._steps += 1
        if self._steps.bit_count() > 1 or self._steps < 8 or self.boost == 1:
            return
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        norm = total_norm([each.grad for each in parameters if each.grad is not None]).item()
        self._seen.append(norm)
        if norm and sum(math.isclose(norm, each, rel_tol=1e-4) for each in self._seen) == 3:
            log.warning(
                f"the script clips each worker's own gradient to {norm:.3g}, which learns less than clipping "
                "their mean, as DDP does. Call gossip.clip_grad_norm_ in place of torch's."
            )
