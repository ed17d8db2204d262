"""What a worker tells of itself. It is read when asked for, from values already on the host."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import chain

import torch
from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from gossipjob.boost import Booster
from gossipjob.contract import Phase, Reading
from gossipjob.io.edge import Edge
from gossipjob.worker import Worker

_FAILURE_REASONS = ("gloo", "non-finite", "protocol", "reset", "timeout", "unreachable")
_SHOW_LOST_PEER_SECONDS = 300

Samples = float | Mapping[str, float | None] | None
"""One value, or one for each value of a label. None is no sample."""


class Telemetry(Collector):
    def __init__(self, worker: Worker, booster: Booster) -> None:
        self._worker, self._booster = worker, booster
        self._began: tuple[float, float] | None = None
        self._process = ProcessCollector(registry=None)

    def begin(self) -> None:
        """The moment from which the job's speed is reckoned."""
        self._began = time.monotonic(), self._worker.ledger.progress

    def reading(self) -> Reading:
        mesh, vitals, ledger = self._worker.mesh, self._worker.vitals, self._worker.ledger
        now, eta = time.monotonic(), None
        if self._began and ledger.progress > self._began[1]:
            eta = (now - self._began[0]) * (1 - ledger.progress) / (ledger.progress - self._began[1])
        return Reading(
            index=mesh.me.index,
            phase=mesh.me.phase,
            progress=ledger.progress,
            job_step=ledger.job_step,
            eta_seconds=eta,
            members=len(mesh.members()),
            peers=len(mesh.edges),
            steps=vitals.steps,
            steps_per_second=vitals.speed,
            idle_seconds=now - vitals.active_at,
            loss=vitals.latest.get("loss"),
            grad_norm=vitals.latest.get("grad_norm"),
            overflows=vitals.overflows,
        )

    def collect(self) -> Iterator[Metric]:
        # The `peer` label names the same index, however the worker is scraped.
        index = {"worker": str(self._worker.mesh.me.index)}
        for family in chain(self._learning(), self._peers(), self._running(), self._process.collect()):
            kept = (sample for sample in family.samples if not sample.name.endswith("_created"))
            family.samples = [sample._replace(labels=sample.labels | index) for sample in kept]
            yield family

    def _learning(self) -> Iterator[Metric]:
        vitals, ledger = self._worker.vitals, self._worker.ledger
        latest = vitals.latest
        yield _metric("steps_total", "Steps that this worker took.", vitals.steps)
        yield _metric("samples_total", "Samples that this worker trained on.", vitals.samples)
        yield _metric("job_step", "The job's position, in DDP's steps.", ledger.job_step)
        yield _metric("progress_ratio", "The share of the job's budget that is spent.", ledger.progress)
        yield _metric("loss", "The latest finite loss.", latest.get("loss"))
        yield _metric("learning_rate", "The first parameter group's rate.", latest.get("learning_rate"))
        yield _metric("rate_boost", "What the rate is multiplied by within a step.", self._booster.factor)
        yield _metric(
            "grad_norm", "The latest finite gradient norm, before clipping.", latest.get("grad_norm")
        )
        yield from vitals.grad_norms.collect()
        yield _metric("clipped_steps_total", "Steps whose gradient was clipped.", vitals.clipped)
        yield _metric("overflows_total", "Steps skipped because a gradient overflowed.", vitals.overflows)
        yield _metric("loss_scale", "The dynamic loss scale.", latest.get("scale"))
        yield _metric("divergences_total", "Times the weights were not finite.", self._worker.divergences)
        numbers = {name: value for name, value in vitals.reported.items() if isinstance(value, int | float)}
        yield _metric("reported", "What the script passed to gossip.report.", numbers, "name")

    def _peers(self) -> Iterator[Metric]:
        worker, mesh, now = self._worker, self._worker.mesh, time.monotonic()
        edges = {str(edge.peer.index): edge for edge in mesh.edges.values()}
        alive = {member.index for member in mesh.members()}
        lost = [i for i, at in mesh.lost.items() if i not in alive and now - at < _SHOW_LOST_PEER_SECONDS]
        expected = [*lost, *(member.index for member in mesh.wanted.values())]
        up = dict.fromkeys(map(str, expected), 0.0) | dict.fromkeys(edges, 1.0)
        yield _metric(
            "peer_up", "1 if the edge to a neighbour is up; 0 if not, or it was lately lost.", up, "peer"
        )

        by_edge: list[tuple[str, str, Callable[[Edge], float | None]]] = [
            ("exchange_age_seconds", "Time since the last exchange.", lambda e: now - e.traffic.exchanged_at),
            ("round_trip_seconds", "The edge's latest round trip.", lambda e: e.traffic.round_trip_seconds),
            ("sent_bytes_total", "Bytes of coded weights sent.", lambda e: e.traffic.sent_bytes),
            ("received_bytes_total", "Bytes of coded weights received.", lambda e: e.traffic.received_bytes),
            ("value_size_bytes", "The last message's size for each weight.", _bytes_per_value),
            ("lateness_steps", "Steps that the last exchange took to land.", lambda e: e.channel.lateness),
        ]
        for name, description, read in by_edge:
            yield _metric(f"peer_{name}", description, {peer: read(e) for peer, e in edges.items()}, "peer")

        failures = {reason: mesh.failures[reason] for reason in _FAILURE_REASONS}
        yield _metric("peer_failures_total", "Edges that broke or would not open.", failures, "reason")
        yield _metric("members", "Live workers known, this one included.", len(alive))
        yield _metric(
            "push_sum_weight", "This worker's push-sum weight; 1 for pairs.", worker.mixer.rule.weight
        )
        yield _metric(
            "consensus_distance_ratio",
            "The distance to a peer's weights, over the norm of this worker's.",
            worker.vitals.latest.get("distance"),
        )

    def _running(self) -> Iterator[Metric]:
        worker, me = self._worker, self._worker.mesh.me
        yield _metric("starting_workers", "The job's starting size.", worker.ledger.workers)
        yield _metric(
            "phase", "1 for the worker's phase.", {each: each == me.phase for each in Phase}, "phase"
        )
        yield _metric("time_seconds_total", "Time spent in steps.", worker.vitals.seconds, "activity")

        checkpoints = worker.checkpoints
        yield _metric(
            "checkpoint_age_seconds",
            "On the leader alone: time since it took its last saved checkpoint, or began to lead.",
            checkpoints.age if me.phase == Phase.STEPPING else None,
        )
        interval = worker.settings.checkpoint_seconds
        yield _metric("checkpoint_interval_seconds", "The time set between checkpoints.", interval)
        yield _metric("checkpoint_failures_total", "Checkpoints that were not saved.", checkpoints.failures)

        device, memory = worker.mesh.weights.device, {}
        if device.type == "cuda":
            memory["allocated"] = torch.cuda.memory_allocated(device)
            memory["reserved"] = torch.cuda.memory_reserved(device)
        yield _metric("gpu_memory_bytes", "GPU memory that torch holds.", memory, "kind")


def _bytes_per_value(edge: Edge) -> float | None:
    """Prometheus's unit of size is the byte, even for less than one."""
    return (bits := edge.traffic.bits_per_value) and bits / 8


def _metric(name: str, description: str, samples: Samples, label: str | None = None) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gossip_{name}", description, labels=[label] if label else [])
    for key, value in (samples if isinstance(samples, Mapping) else {"": samples}).items():
        if value is not None:
            family.add_metric([str(key)] if label else [], value)
    return family
