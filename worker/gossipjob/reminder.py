"""Notices a loop that never calls `gossip.step()`, and so would train for ever in silence."""

import logging
from itertools import count

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

log = logging.getLogger("gossipjob")

_STEPS = 20


def remind_of_step(optimizer: Optimizer) -> RemovableHandle:
    """Remove the hook at the first `gossip.step()`."""
    taken = count(1)

    def remind(*_: object) -> None:
        if next(taken) == _STEPS:
            log.warning(
                f"the optimizer has taken {_STEPS} steps with no gossip.step(), so nothing is mixed and the "
                "job will not end. Call gossip.step() after each optimizer step."
            )

    return optimizer.register_step_post_hook(remind)
