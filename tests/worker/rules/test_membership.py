from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from gossipjob.contract import MAX_PEERS, Phase
from gossipjob.rules.membership import Member, Membership
from gossipjob.rules.topology import neighbours

ids = st.sets(st.binary(min_size=6, max_size=6).map(bytes.hex), min_size=1, max_size=40)


def member(id, index=0, **fields):
    return Member(id=id, index=index, address=f"{id}:1", **fields)


def graph(members):
    return {frozenset([me, peer]) for me in members for peer in neighbours(me, members)}


@given(ids)
def test_the_graph_is_symmetric_connected_and_sparse(members):
    peers = {me: neighbours(me, members) for me in members}
    assert all(me in peers[peer] for me in members for peer in peers[me])
    assert all(min(2, len(members) - 1) <= len(each) <= MAX_PEERS for each in peers.values())
    reached = {min(members)}
    for _ in members:
        reached |= {peer for me in reached for peer in peers[me]}
    assert reached == members


def test_a_loss_among_many_opens_few_edges():
    members = {f"{i * 2654435761 % 2**32:08x}" for i in range(64)}
    before = graph(members)
    opened = [len(graph(members - {lost}) - before) for lost in sorted(members)[:20]]
    assert sum(opened) / len(opened) < 4


@given(st.permutations([(0, Phase.JOINING), (1, Phase.STEPPING), (1, Phase.GONE), (2, Phase.WAITING)]))
def test_the_highest_version_wins_in_any_order(records):
    membership = Membership(member("me"))
    for version, phase in records:
        membership.hear([member("peer", 1, version=version, phase=phase)], now=0)
    assert membership.records["peer"].phase == Phase.WAITING


def test_a_false_death_is_refuted():
    accused, accuser = Membership(member("a")), Membership(member("b", 1))
    accuser.hear([accused.me], now=0)
    accuser.declare_gone(accused.me, now=0)
    assert accuser.live == [accuser.me]
    accused.hear(accuser.records.values(), now=1)
    accuser.hear(accused.records.values(), now=1)
    assert [each.id for each in accuser.live] == ["a", "b"]


def test_churn_leaves_one_record_for_each_vacant_index():
    membership = Membership(member("me"))
    for n in range(100):
        membership.hear([peer := member(f"peer{n}", 1 + n % 2)], now=n)
        membership.hear([replace(peer, phase=Phase.GONE)], now=n)
    membership.hear([member("replacement", 2)], now=100)
    membership.forget(gone_before=200)
    assert set(membership.records) == {"me", "peer98", "replacement"}
