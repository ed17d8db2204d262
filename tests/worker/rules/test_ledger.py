import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipjob.rules.ledger import Ledger, Standing
from gossipjob.rules.plan import Done
from gossipjob.rules.retention import keep

numbers = st.sets(st.integers(0, 70))


def ledger(lineage="a", **counts):
    return Ledger(lineage=lineage, workers=4, steps=100, counts=counts)


ledgers = st.builds(
    Ledger,
    lineage=st.just("a"),
    workers=st.just(4),
    steps=st.just(100),
    counts=st.dictionaries(st.sampled_from("wxyz"), st.integers(1, 200)),
    data=st.dictionaries(st.sampled_from("pq"), numbers.map(Done().plus)),
)


@given(numbers, numbers)
def test_done_is_a_set(first, second):
    done, expected = Done().plus(first) | Done().plus(second), first | second
    assert {number for number in range(80) if number in done} == expected
    assert len(done) == len(expected)
    assert list(done.missing(below=50)) == sorted(set(range(50)) - expected)


@given(ledgers, ledgers, ledgers)
def test_merging_ignores_order_and_repetition(a, b, c):
    assert a.merge(b).merge(c) == c.merge(a.merge(b).merge(a))
    assert Ledger.from_json(json.loads(json.dumps(a.to_json()))) == a


@given(ledgers, ledgers, st.integers(0, 100))
def test_two_workers_are_level_or_exactly_one_yields(a, b, slack):
    standings = {a.standing(b, slack), b.standing(a, slack)}
    assert standings in ({Standing.LEVEL}, {Standing.AHEAD, Standing.BEHIND})


@pytest.mark.parametrize("lineage", ["0", "z"])
def test_untrained_weights_never_displace_trained_ones(lineage):
    assert ledger(lineage).standing(ledger(x=1), slack=1000) == Standing.BEHIND


def test_a_near_tie_has_a_loser_though_each_side_sees_the_other_late():
    left, right = ledger(x=503), ledger(y=503)
    seen = {left.standing(ledger(y=500), 100), right.standing(ledger(x=500), 100)}
    assert seen == {Standing.AHEAD, Standing.BEHIND}


def test_the_budget_is_shared():
    assert (ledger(x=300, y=99).job_step, ledger(x=300, y=99).spent) == (99, False)
    assert (ledger(x=300, y=150).job_step, ledger(x=300, y=150).progress) == (100, 1.0)


@given(st.integers(1, 5000))
def test_few_checkpoints_are_kept_but_some_of_every_age(gap):
    kept = set()
    for n in range(1, 1001):
        kept = keep(kept | {n * gap})
    ages = sorted(1000 - work // gap for work in kept)
    assert ages[:3] == [0, 1, 2]
    assert len(ages) < 16
    assert all(any(age <= other <= 4 * age for other in ages) for age in (4, 16, 64, 256))
