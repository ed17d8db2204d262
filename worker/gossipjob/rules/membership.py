"""Who is in the job. Records spread by gossip, and the higher version of a record wins.

Anyone who fails to reach a worker declares it gone. If it lives, it hears of this and answers with a
higher version, so a false death heals by itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from gossipjob.contract import Phase


@dataclass(frozen=True, kw_only=True)
class Member:
    id: str  # random for each process, because a replacement may overlap its predecessor
    index: int
    address: str
    phase: Phase = Phase.JOINING
    version: int = 0

    @property
    def precedence(self) -> tuple[int, str]:
        """The order in which members volunteer for a duty."""
        return self.index, self.id

    def supersedes(self, other: "Member") -> bool:
        return (self.version, self.phase == Phase.GONE) > (other.version, other.phase == Phase.GONE)


class Membership:
    """`records` and `live` are replaced and never changed, so any thread may read them."""

    def __init__(self, me: Member) -> None:
        self._id = me.id
        self._gone_at: dict[str, float] = {}
        self._publish({me.id: me})

    @property
    def me(self) -> Member:
        return self.records[self._id]

    def announce(self, **changes: Any) -> None:
        self._publish({**self.records, self._id: replace(self.me, version=self.me.version + 1, **changes)})

    def hear(self, news: Iterable[Member], now: float) -> None:
        """Merge records. Whatever order they come in, those who hear them all agree on who is alive."""
        changes: dict[str, Member] = {}
        for member in news:
            known = changes.get(member.id) or self.records.get(member.id)
            # The death of a stranger is no news; taking it in would keep records alive for ever.
            if not (member.supersedes(known) if known else member.phase != Phase.GONE):
                continue
            if member.id == self._id:
                member = replace(self.me, version=member.version + 1)
            self._gone_at.pop(member.id, None)
            if member.phase == Phase.GONE and member.id != self._id:
                self._gone_at[member.id] = now
            changes[member.id] = member
        if changes:
            self._publish(self.records | changes)

    def declare_gone(self, member: Member, now: float) -> None:
        """Has no effect if `member` has spoken since this record."""
        self.hear([replace(member, phase=Phase.GONE)], now)

    def forget(self, gone_before: float) -> None:
        """Drop old deaths, but keep an address for each vacant index: it may be beyond a partition."""
        last_of_index = {self.records[id].index: id for id in self._gone_at}
        for member in self.live:
            last_of_index.pop(member.index, None)
        old = {id for id, at in self._gone_at.items() if at < gone_before} - set(last_of_index.values())
        if old:
            self._publish({id: member for id, member in self.records.items() if id not in old})
            self._gone_at = {id: at for id, at in self._gone_at.items() if id not in old}

    def _publish(self, records: dict[str, Member]) -> None:
        live = (member for member in records.values() if member.phase != Phase.GONE)
        self.live = sorted(live, key=lambda member: member.precedence)
        self.records = records
