"""Warns, once each, of learning rates that differ between workers, and of a schedule that runs too fast."""

import logging
from dataclasses import replace

from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, CyclicLR

from gossipjob.rules.rates import Rates, RateWatch
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")


class Schedules:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        scheduler = worker.replica.scheduler
        self._may_collapse = not isinstance(scheduler, CosineAnnealingWarmRestarts | CyclicLR | None)
        self._peak = 0.0
        self._watch: RateWatch | None = RateWatch()

    def check(self) -> None:
        """After an optimizer step, and before the job's position moves on."""
        worker, ledger = self._worker, self._worker.ledger
        groups = worker.replica.optimizer.param_groups
        own = Rates(ledger.job_step, tuple(_on_host(group.get("lr")) for group in groups))
        worker.ledger = replace(ledger, rates=own)
        self._compare_with_peers(own)
        if self._may_collapse and ledger.progress < 0.1:
            self._look_for_collapse(own)

    def _compare_with_peers(self, own: Rates) -> None:
        worker, ledger = self._worker, self._worker.ledger
        peers = {
            edge.peer.index: theirs.rates
            for edge in worker.mesh.edges.values()
            if (theirs := edge.ledger) and theirs.rates and theirs.lineage == ledger.lineage
        }
        if self._watch and (found := self._watch.step(own, peers)):
            self._watch = None
            log.warning(
                f"the learning rate differs between workers: at step {found.job_step} of the job, parameter "
                f"group {found.group} had {found.ours:.3g} here and {found.theirs:.3g} on worker "
                f"{found.peer}. Pass the scheduler to Gossip, or compute the rate from gossip.job_step, "
                "not from the script's own count of steps."
            )

    def _look_for_collapse(self, own: Rates) -> None:
        rate = max(own.by_group)
        self._peak = max(self._peak, rate)
        if rate < self._peak / 50:
            self._may_collapse = False
            log.warning(
                f"the learning rate has fallen from {self._peak:.3g} to {rate:.3g} by step {own.job_step} of "
                f"{self._worker.ledger.steps}. Gossip ticks the scheduler once a step: if its lengths are in "
                "epochs, multiply them by the steps in an epoch."
            )


def _on_host(rate: Tensor | float | None) -> float:
    """Zero for an optimizer that has no rate, and for one on a GPU, as reading it would sync."""
    return 0.0 if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)
