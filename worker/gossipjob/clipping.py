"""Clips one worker's gradient so that the mean of all is about what DDP's clipping would leave.

DDP clips the mean of N gradients. A worker's own is noisier, and so larger: held to the same limit, it is
cut shorter, and the batches with the most to teach are cut the most. So the limit is raised by the
`boost`, and it is the worker's usual norm that is held to it, which scales ordinary batches alike.
"""

import logging
import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gossipjob.contract import Env

log = logging.getLogger("gossipjob")

_SPIKE = 2  # times the usual norm, past which a gradient is not ordinary
_FOLLOWING = 0.05  # how far each norm moves the usual one


def total_norm(gradients: list[Tensor], **options: Any) -> Tensor:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    return torch.nn.utils.get_total_norm(dense, **options)


def leeway(norm: Tensor, usual: Tensor, boost: float) -> Tensor:
    """What the script's limit is multiplied by: at least 1, at most twice the boost, and 1 with no boost."""
    return (boost * norm / usual).nan_to_num(1).clamp(1, boost * min(boost, _SPIKE))


def follow(usual: Tensor, norm: Tensor) -> Tensor:
    """The usual norm after one more. A spike moves it little, and an overflow not at all."""
    moved = usual.lerp(norm.minimum(_SPIKE * usual), _FOLLOWING).where(usual > 0, norm)
    return moved.where(norm.isfinite(), usual)


class Clipper:
    """All its work stays on the device."""

    def __init__(self) -> None:
        self.boost = 1.0
        self._usual: dict[Tensor, Tensor] = {}  # by the first parameter, as a script may clip in groups
        self._measures: list[tuple[Tensor, Tensor]] = []
        self._told = False

    def clip(self, parameters: Iterable[Tensor], limit: float, **options: Any) -> Tensor:
        """Returns the norm from before. `options` are for taking it."""
        parameters = list(parameters)
        gradients = [each.grad for each in parameters if each.grad is not None]
        norm = total_norm(gradients, **options)
        if not gradients or limit == math.inf:  # a script that only measures may do so in one process
            return norm
        key, exact = parameters[0], norm.float()
        usual = self._usual[key] = follow(self._usual.get(key, torch.zeros_like(exact)), exact)
        judged = (norm / leeway(exact, usual, self.boost)).to(norm.dtype)
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, judged)
        self._measures.append((norm, judged > limit))
        if self.boost > 1 and not self._told:
            self._told = True
            log.info(
                f"the limit for clipping is boosted, for one worker's noise. {Env.BOOST}=off turns that off."
            )
        return norm

    def take_measures(self) -> dict[str, Tensor]:
        """The norm of all that it was given since the last call, and whether it cut any."""
        measures, self._measures = self._measures, []
        if not measures:
            return {}
        norms, cuts = zip(*measures, strict=True)
        return {"grad_norm": reduce(torch.hypot, norms), "clipped": reduce(torch.logical_or, cuts)}
