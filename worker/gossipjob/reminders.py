"""Notices a loop that leaves out a call to Gossip. Each hook is to be removed at the first such call."""

import logging
import math
from itertools import count

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gossipjob.clipping import total_norm

log = logging.getLogger("gossipjob")

_STEPS = 20


def remind_of_step(optimizer: Optimizer) -> RemovableHandle:
    """Without it, a script would train for ever in silence."""
    taken = count(1)

    def remind(*_: object) -> None:
        if next(taken) == _STEPS:
            log.warning(
                f"the optimizer has taken {_STEPS} steps with no gossip.step(), so nothing is mixed and the "
                "job will not end. Call gossip.step() after each optimizer step."
            )

    return optimizer.register_step_post_hook(remind)


def remind_of_clipping(optimizer: Optimizer) -> RemovableHandle:
    """Only clipping makes a norm the same time after time. Reading it syncs, so ever more rarely."""
    taken, seen = count(1), list[float]()

    def remind(*_: object) -> None:
        if (step := next(taken)) < 8 or step.bit_count() > 1:
            return
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        norm = total_norm([each.grad for each in parameters if each.grad is not None])
        if norm.dtype.itemsize < 4 or not 0 < norm < torch.inf:  # such norms are often alike by chance
            return
        seen.append(norm.item())
        if sum(math.isclose(seen[-1], each, rel_tol=1e-4) for each in seen) == 3:
            log.warning(
                f"the script clips each worker's own gradient to {seen[-1]:.3g}, which learns less than "
                "clipping their mean, as DDP does. Call gossip.clip_grad_norm_ in place of torch's."
            )

    return optimizer.register_step_pre_hook(remind)
