"""Who has an edge to whom: a ring in one random order, and a matching in another.

Every worker derives the same graph from the same members. The ring keeps it connected, the matching
gives it a diameter of O(log N), and as both orders come from the ids, a join or a loss moves few edges.
"""

from collections.abc import Collection
from hashlib import sha256

from gossipjob.contract import MAX_PEERS


def neighbours(me: str, members: Collection[str]) -> set[str]:
    """At most `MAX_PEERS` of `members`, each of which also has `me` among its own."""
    if len(members) <= MAX_PEERS + 1:
        return set(members) - {me}
    ring = sorted(members)
    place = ring.index(me)
    partners: dict[str, str] = {}
    _match([(int.from_bytes(sha256(member.encode()).digest()), member) for member in ring], partners)
    return {ring[place - 1], ring[(place + 1) % len(ring)], partners.get(me, me)} - {me}


def _match(members: list[tuple[int, str]], partners: dict[str, str]) -> str | None:
    """Pair those whose hashes share the most bits, and return the one who is left over, if any."""
    if len(members) < 2:
        return members[0][1] if members else None
    left, right = (
        _match([(key >> 1, member) for key, member in members if key & 1 == bit], partners) for bit in (0, 1)
    )
    if left is None or right is None:
        return left or right
    partners[left], partners[right] = right, left
    return None
