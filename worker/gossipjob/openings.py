"""Notices a script whose workers all draw the same batches, as one with its own seeded loader does."""

import logging
import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gossipjob.counters import Counter
from gossipjob.io.wire import raw_bytes
from gossipjob.worker import Worker

log = logging.getLogger("gossipjob")


class Opening:
    """Fingerprints the first batch that the model trains on."""

    def __init__(self, model: nn.Module) -> None:
        self._inputs: Any = None
        self._hook = model.register_forward_pre_hook(self._keep, with_kwargs=True)

    def close(self) -> None:
        self._hook.remove()
        self._inputs = None

    def fingerprint(self) -> int:
        """Zero if the model has seen no tensor, and once closed."""
        checksum = 0
        for leaf in tree_leaves(self._inputs):
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                checksum = zlib.crc32(raw_bytes(leaf.detach().cpu().contiguous()), checksum)
        return checksum

    def _keep(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self._inputs = args, kwargs


class Twins:
    """Looks for this worker's opening among its own processes, and in the job's ledger."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._warned = False

    def begin(self, fingerprints: list[int]) -> None:
        """With one from each of the worker's processes, before its first step is counted."""
        own, *others = fingerprints
        if own:
            self._worker.counter = replace(self._worker.counter, opening=f"{own:x}")
            if own in others:
                self._warn("two processes of this worker")

    def check(self) -> None:
        own, counters = self._worker.counter, map(Counter.of, self._worker.ledger.counts)
        twins = (each for each in counters if each.opening == own.opening and each.worker != own.worker)
        if own.opening and not self._warned and any(twins):
            self._warn("two workers")

    def _warn(self, who: str) -> None:
        self._warned = True
        log.warning(
            "%s began with the same batch, so they probably repeat each other's data. "
            "Use gossip.batches, or seed the loader with gossip.rank and gossip.job_step.",
            who,
        )
