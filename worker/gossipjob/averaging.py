"""Makes the final model out of the workers' weights."""

import torch
from torch import Tensor

from gossipjob.contract import Phase
from gossipjob.rules.ledger import Standing
from gossipjob.worker import Worker

# Replicas are close, and the mean of this many has little of their noise left. All 256 would take long.
_MOST_AVERAGED = 16


def average(worker: Worker, mean: dict[str, Tensor]) -> dict[str, Tensor]:
    """Integer buffers stay this worker's, and a value that all share stays exactly as it is."""
    types = {name: tensor.dtype for name, tensor in mean.items()}
    count = 1
    for peer in worker.others(Phase.WAITING)[: _MOST_AVERAGED - 1]:
        fetched = worker.fetch(peer, "weights")
        if not fetched or worker.ledger.standing(fetched[1], worker.slack) != Standing.LEVEL:
            continue
        worker.ledger = worker.ledger.merge(fetched[1])
        count += 1
        for name, theirs in fetched[0].items():
            if theirs.is_floating_point():
                ours = mean[name].to(torch.promote_types(types[name], torch.float32))
                mean[name] = ours.where(ours == theirs, ours.lerp(theirs.to(ours.dtype), 1 / count))
    return {name: tensor.to(types[name]) for name, tensor in mean.items()}
