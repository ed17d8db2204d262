"""The ledger's promise, held against an operator that dies mid-pass and sees an old world."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from gossipjob_operator.decide import decide
from gossipjob_operator.status import Is, Status
from gossipjob_operator.world import World
from tests.operator.builders import CRASHED, EVICTED, at, job, pod

WORKERS = 3
INDEX = st.integers(0, WORKERS - 1)
MOVES = st.one_of(
    st.tuples(st.sampled_from(["crash", "evict", "vanish"]), INDEX),
    st.tuples(st.just("scale"), st.integers(0, WORKERS)),
    st.tuples(st.just("reconcile"), st.integers(0, 4), st.integers(0, 3)),
)


class Cluster:
    """An API server that refuses a second pod of a name, and a watch that may be behind."""

    def __init__(self):
        self.status, self.workers, self.clock = Status(), WORKERS, 0
        self.pods, self.history = {}, [{}]
        self.crashes = [0] * WORKERS

    def running(self, index):
        return [each for each in self.pods.values() if each.index == index and not each.ending]

    def end(self, index, ending):
        current = next((slot.attempt for slot in self.status.slots if slot.index == index), 0)
        victim = self.pods.get(f"job-{index}-{current}")
        if victim and not victim.ending:
            self.pods[victim.name] = pod(index, current, ending, uid=victim.uid)
            return True
        return False

    def crash(self, index):
        self.crashes[index] += index < self.workers and self.end(index, CRASHED)

    def evict(self, index):
        self.end(index, EVICTED)

    def vanish(self, index):
        for each in self.running(index):
            del self.pods[each.name]

    def scale(self, workers):
        self.reconcile()  # A crash is forgiven if its worker is scaled away before it is seen.
        self.workers = workers

    def reconcile(self, actions_before_death=99, lag=0):
        self.clock += 1000
        self.history.append(dict(self.pods))
        seen = self.history[max(0, len(self.history) - 1 - lag)]
        spec = {"workers": self.workers or 1, "suspend": not self.workers, "backoffLimit": 1000}
        plan = decide(job(status=self.status, **spec), World(pods=list(seen.values())), at(self.clock))
        if self.status.since(Is.SUSPENDED) and not plan.status.since(Is.SUSPENDED):
            self.crashes = [0] * WORKERS  # A resume forgives.
        self.status = plan.status
        actions = [(self.create, slot) for slot in plan.create] + [(self.stop, each) for each in plan.stop]
        actions += [(self.delete, each) for each in plan.delete]
        for act, target in actions[:actions_before_death]:
            act(target)
        return actions

    def create(self, slot):
        made = pod(slot.index, slot.attempt, uid=f"{slot.index}@{self.clock}")
        self.pods.setdefault(made.name, made)

    def stop(self, target):
        if target.name in self.pods:
            self.pods[target.name] = replace(target, ending=target.ending or EVICTED, terminal=True)

    def delete(self, target):
        self.pods.pop(target.name, None)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(MOVES, max_size=30))
def test_each_index_ends_with_one_pod_and_each_crash_is_counted_once(moves):
    cluster = Cluster()
    for move, *arguments in moves:
        getattr(cluster, move)(*arguments)
    for _ in range(3):
        cluster.reconcile()

    assert [len(cluster.running(index)) for index in range(WORKERS)] == [
        index < cluster.workers for index in range(WORKERS)
    ]
    counted = {slot.index: slot.crashes for slot in cluster.status.slots}
    assert [counted.get(index, 0) for index in range(WORKERS)] == cluster.crashes
    settled = cluster.status
    assert (cluster.reconcile(), cluster.status) == ([], settled)
