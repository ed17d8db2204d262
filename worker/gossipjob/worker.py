"""Wires one worker's pure rules to its edges, output and metrics. All of it runs on the training thread."""

import logging
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gossipjob.contract import EXIT_TERMINATED, Phase, Rule
from gossipjob.counters import Counter
from gossipjob.errors import GossipError
from gossipjob.io.checkpoints import Checkpoints
from gossipjob.io.edge import Edge
from gossipjob.io.handover import Handover, Part, Request
from gossipjob.io.mesh import Mesh
from gossipjob.io.output import Output
from gossipjob.io.siblings import Siblings
from gossipjob.io.snapshot import Snapshot
from gossipjob.replica import Replica, all_finite
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.channel import OutOfStepError
from gossipjob.rules.identity import seal
from gossipjob.rules.ledger import Ledger, Standing
from gossipjob.rules.membership import Member
from gossipjob.rules.mixer import Mixer
from gossipjob.rules.mixing import PairAveraging, PushSum
from gossipjob.rules.weights import Weights
from gossipjob.settings import Settings
from gossipjob.shards import Shards
from gossipjob.sigterm import Sigterm
from gossipjob.vitals import Vitals

log = logging.getLogger("gossipjob")

HOLDERS = (Phase.STEPPING, Phase.WAITING)
"""The phases in which a worker has the job's state to give."""

# How many steps of the job two workers may be apart and still mix.
_SLACK_STEPS = 32
# About how far back, in steps of the job, the running statistics of a BatchNorm layer remember.
_RECENT_STEPS = 16


class Fetched(NamedTuple):
    state: dict[str, Any]
    ledger: Ledger


class Worker:
    def __init__(
        self, replica: Replica, vitals: Vitals, siblings: Siblings, settings: Settings, steps: int
    ) -> None:
        self.replica = replica
        self.vitals = vitals
        self.siblings = siblings
        self.settings = settings
        self.arguments = sys.argv[1:]
        self.identity = {"tensors": replica.shapes(), "steps": steps}
        self.ledger = Ledger(
            lineage=secrets.token_hex(8), workers=settings.workers, processes=settings.processes, steps=steps
        )
        self.sigterm = Sigterm()
        self.divergences = 0
        self._earlier = (self.ledger, self.ledger)  # the first is `_RECENT_STEPS` to twice that old

        tensors = list(replica.trained.values())
        self._shards = Shards(tensors, siblings) if siblings.count > 1 else None
        arithmetic = self._shards or Arithmetic(Weights(tensors))
        if settings.listen:  # else it will never mix
            arithmetic.fuse(settings.bits)
        rule = PushSum(settings.fanout) if settings.rule == Rule.PUSH_SUM else PairAveraging()
        self.mixer = Mixer(arithmetic, rule, settings.bits)
        self.output = Output(settings.out)
        self.checkpoints = Checkpoints(self.output, settings.checkpoint_seconds)
        self.mesh = Mesh(
            settings, {"tensors": replica.layout(), "steps": steps, "rule": settings.rule}, arithmetic.weights
        )
        self.handover = Handover(self.mesh)
        self.counter = Counter(self.mesh.me.id)

    @property
    def live_processes(self) -> int:
        """The work that one step of every live worker adds to the ledger."""
        return len(self.mesh.members()) * self.settings.processes

    @property
    def slack(self) -> float:
        """Ledgers that differ by no more steps than this are level. Quick steps need more, for jitter."""
        return self.live_processes * max(_SLACK_STEPS, self.settings.timeout / 5 / self.vitals.pace)

    def close(self) -> None:
        self.mesh.close()
        self.checkpoints.wait()

    def enter(self, phase: Phase) -> None:
        self.mesh.announce(phase)
        self.vitals.active_at = time.monotonic()

    def is_first(self, phase: Phase) -> bool:
        return self.mesh.me.phase == phase and self.place(phase) == 0

    def place(self, *phases: Phase) -> int:
        """How many workers in these phases come before this one for a duty."""
        return sum(member.precedence < self.mesh.me.precedence for member in self.mesh.members(*phases))

    def others(self, *phases: Phase) -> list[Member]:
        return [member for member in self.mesh.members(*phases) if member.id != self.mesh.me.id]

    def recent_work(self, member: Member) -> int:
        """What `member` has done in the job's last few dozen steps."""
        now, then = self.ledger.counts, self._earlier[0].counts
        keys = (key for key in now if Counter.of(key).worker == member.id)
        return sum(max(0, now[key] - then.get(key, 0)) for key in keys)

    def pause(self) -> None:
        """One turn of a loop that waits for other workers."""
        if self.sigterm.received and self.mesh.me.phase == Phase.JOINING:
            raise SystemExit(EXIT_TERMINATED)
        self.handover.answer(self.snapshot)
        time.sleep(0.005)

    def gossip(self, batches: Mapping[str, Iterable[int]] | None) -> None:
        """One round: after a step on `batches`, or with None while this worker only answers its peers."""
        if self.vitals.suspect or self.mesh.poisoned:
            self.vitals.suspect = False
            if self.mesh.poisoned or not self.replica.is_finite():
                self._recover()
                batches = None
        self.vitals.check_scale()
        level = self._compare_ledgers()
        if level is not None and batches is not None:
            self.ledger = self.ledger.after_step(self.counter.key, batches, self.settings.processes)
        if self.ledger.job_step >= self._earlier[1].job_step + _RECENT_STEPS:
            self._earlier = (self._earlier[1], self.ledger)
        self.mesh.vouched = self.ledger
        self._mix(level or [], stepping=batches is not None and not self.ledger.spent)
        self.replica.copy_masters_to_model()
        self.replica.move_schedule(self.ledger.job_step)
        self.handover.answer(self.snapshot)

    def snapshot(self, part: Part) -> Snapshot | None:
        """A copy to send or to save. None if there is nothing that others may rely on."""
        if self.mesh.vouched is None:
            return None
        if not self.replica.is_finite():
            self.vitals.suspect = True
            return None
        contents: dict[Part, Callable[[], Mapping[str, Any]]] = {
            "state": self.replica.state_dict,
            "weights": self.replica.tensors,
            "buffers": self.replica.unmixed,
            "nothing": dict,
        }
        return Snapshot.of(contents[part](), **self.header())

    def checkpoint(self) -> None:
        """Begin to save, if there is anything worth it."""
        if self.ledger.work and (snapshot := self.snapshot("state")):
            self.ledger = replace(self.ledger, saved=self.ledger.work)
            self.checkpoints.save(snapshot)

    def header(self) -> dict[str, Any]:
        return {
            "identity": self.identity,
            "arguments": seal(self.arguments, self.ledger.lineage),
            "run": self.settings.run,
            "ledger": self.ledger.to_json(),
        }

    def request(self, part: Part, untrained_digest: str | None = None) -> Request:
        return Request(part, self.replica.unmixed(), untrained_digest)

    def fetch(self, peer: Member, request: Request) -> Fetched | None:
        """None if the peer cannot give it now, or it is not finite."""
        if not (answer := self.handover.fetch(peer, request)):
            return None
        snapshot, ledger = answer
        state = snapshot.state()
        weights = state.get("model", {}) if request.part == "state" else state
        return Fetched(state, ledger) if all_finite(map(weights.get, self.replica.finite_names)) else None

    def adopt(self, state: Mapping[str, Any], ledger: Ledger, *, keep_settings: bool = False) -> None:
        """Drop this worker's state, and the work that only it knew of, for the job's."""
        if state:
            self.replica.load_state_dict(state, keep_settings=keep_settings)
            self.handover.untrained_digest = None
        if ledger.counts.get(self.counter.key, 0) != self.ledger.counts.get(self.counter.key, 0):
            # A new key, or a stale copy would bring the dropped steps back.
            self.counter = replace(self.counter, fresh_starts=self.counter.fresh_starts + 1)
        for edge in self.mesh.edges.values():
            if edge.channel.own or edge.channel.number:
                edge.close()  # its reference is of the old weights
        self.mixer.rule.weight = 1.0
        self.mesh.poisoned = False
        self.ledger = self.mesh.vouched = ledger
        self.replica.move_schedule(ledger.job_step)
        self.share_state()
        self.vitals.start()

    def share_state(self) -> None:
        """Make this worker's other processes equal to this one."""
        if self.siblings.count > 1:
            snapshot = Snapshot.of(self.replica.state_dict())
            self.siblings.order("take state", snapshot.tensors, **snapshot.header)

    def take_from_any(self, request: Request) -> bool:
        """Try once to take the job's state from a peer that has it."""
        holders = self.others(*HOLDERS)
        if fetched := holders and self.fetch(donor := secrets.choice(holders), request):
            self.adopt(*fetched)
            log.info("took the job's state from worker %d, at step %d", donor.index, self.ledger.job_step)
        return bool(fetched)

    def _compare_ledgers(self) -> list[Edge] | None:
        """Merge the ledgers of level peers, and return their edges. None if a peer's state was taken."""
        level, ahead, slack = [], [], self.slack
        for edge in self.mesh.edges.values():
            if (theirs := edge.ledger) and not edge.closed:
                standing = self.ledger.standing(theirs, slack)
                if standing == Standing.LEVEL:
                    level.append((edge, theirs))
                elif standing == Standing.BEHIND:
                    ahead.append(edge.peer)
        if ahead:
            self.mesh.vouched = None
            fetched = self.fetch(donor := secrets.choice(ahead), self.request("state"))
            if fetched and self.ledger.standing(fetched.ledger, slack) == Standing.BEHIND:
                self.adopt(*fetched)
                log.info("fell behind; took worker %d's state, at step %d", donor.index, self.ledger.job_step)
                return None
        for _, theirs in level:
            self.ledger = self.ledger.merge(theirs)
        return [edge for edge, _ in level]

    def _mix(self, edges: list[Edge], *, stepping: bool) -> None:
        if not edges or self.siblings.parted:
            return
        by_channel = {edge.channel: edge for edge in edges}
        now, pace = time.monotonic(), self.vitals.pace
        try:
            outbox = self.mixer.step(list(by_channel), now=now, pace=pace, stepping=stepping)
        except OutOfStepError:
            for edge in edges:  # the step's other messages are lost with it
                edge.close("protocol")
            outbox = []
        if self._shards:
            self._shards.reunite()
        for channel, message in outbox:
            by_channel[channel].send(message)
        if self.mixer.distance is not None:
            self.vitals.note(distance=self.mixer.distance)
            self.mixer.distance = None

    def _recover(self) -> None:
        """Replace weights that are not finite with a peer's."""
        self.divergences += 1
        phase, self.mesh.vouched = self.mesh.me.phase, None
        self.enter(Phase.JOINING)
        patience = self.settings.timeout / 5 if self.others() else 0
        seen_at = time.monotonic()
        request = self.request("state")
        while not self.take_from_any(request):
            if self.others(*HOLDERS):
                seen_at = time.monotonic()
            elif time.monotonic() >= seen_at + patience:
                raise GossipError(
                    "training diverged: the weights are no longer finite, and no worker has healthy ones. "
                    f"Any checkpoints in {self.output.url} are from before it. Try a lower learning rate."
                )
            self.pause()
        log.warning("worker %d diverged, and took a peer's state", self.settings.index)
        self.enter(phase)
