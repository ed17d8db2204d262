"""Makes the final model out of the workers' weights."""

import logging

import torch
from torch import Tensor

from gossipjob.contract import Phase
from gossipjob.rules.ledger import Standing
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")

# Replicas are close, and the mean of this many has little of their noise left. All 256 would take long.
_MOST_AVERAGED = 16
# Whole weights are fetched if that takes a moment, or at most this share of the time spent training.
_MOMENT_SECONDS, _TIME_SHARE = 1.0, 0.01
# After this many sweeps of an edge, little of anyone's work is not yet in every worker's weights.
_ENOUGH_SWEEPS = 16


def average(worker: Worker, mean: dict[str, Tensor]) -> dict[str, Tensor]:
    """Workers count equally for what they mix. A value that all share stays exactly as it is.

    A worker that has stopped or is slow goes on mixing, but its buffers, such as BatchNorm's statistics,
    are those of older weights. So buffers count by recent work, and integer ones are the busiest worker's.
    """
    types = {name: tensor.dtype for name, tensor in mean.items()}
    works = [worker.recent_work(worker.mesh.me)]
    peers = worker.others(Phase.WAITING)[: _MOST_AVERAGED - 1]
    whole = _is_worth_fetching_weights(worker, len(peers))
    if not whole:
        log.info("the link is slow and gossip has mixed well, so the final model is one worker's weights")
    request = worker.request("weights" if whole else "buffers")
    for peer in peers if whole or request.unmixed else []:
        fetched = worker.fetch(peer, request)
        if not fetched or worker.ledger.standing(fetched.ledger, worker.slack) != Standing.LEVEL:
            continue
        worker.ledger = worker.ledger.merge(fetched.ledger)
        works.append(work := worker.recent_work(peer))
        for name, theirs in fetched.state.items():
            if torch.equal(mean[name], theirs):
                continue  # as a frozen base is, which in fp32 could fill the memory
            if theirs.is_floating_point():
                share = work / sum(works) if name in request.unmixed and any(works) else 1 / len(works)
                ours = mean[name].to(torch.promote_types(types[name], torch.float32))
                mean[name] = ours.where(ours == theirs, ours.lerp(theirs.to(ours.dtype), share))
            elif work > max(works[:-1]):
                mean[name] = theirs
    return {name: tensor.to(types[name]) for name, tensor in mean.items()}


def _is_worth_fetching_weights(worker: Worker, peers: int) -> bool:
    """Not on a slow link once gossip has mixed them well: their mean is then hardly better than any one."""
    channels = [edge.channel for edge in worker.mesh.edges.values()]
    rates = [each.bytes_per_second for each in channels if each.bytes_per_second]
    if not rates or max(each.sweeps for each in channels) < _ENOUGH_SWEEPS:
        return True
    seconds = peers * sum(each.nbytes for each in worker.replica.trained.values()) / max(rates)
    return seconds <= max(_MOMENT_SECONDS, _TIME_SHARE * sum(worker.vitals.seconds.values()))
