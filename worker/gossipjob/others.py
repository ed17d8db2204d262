"""A worker's processes after the first. Inside Gossip they carry out its orders, until told to go on."""

from gossipjob.contract import EXIT_TERMINATED
from gossipjob.io.edge import parse_members
from gossipjob.io.siblings import Siblings
from gossipjob.io.snapshot import Snapshot
from gossipjob.joining import diversify_randomness
from gossipjob.lockstep import Lockstep
from gossipjob.replica import Replica
from gossipjob.rules.ledger import Ledger
from gossipjob.rules.membership import Member
from gossipjob.settings import Settings
from gossipjob.shards import Shards
from gossipjob.sigterm import Sigterm


class OtherProcess:
    """Has the attributes of `FirstProcess`, as that last told them, and its methods."""

    leader = False
    ledger: Ledger
    me: Member
    members: list[Member]
    done: bool
    late: bool

    def __init__(self, replica: Replica, settings: Settings, siblings: Siblings, lockstep: Lockstep) -> None:
        self.lockstep = lockstep
        self.sigterm = Sigterm()
        self._replica, self._settings, self._siblings = replica, settings, siblings
        self._shards = Shards(list(replica.trained.values()), siblings)
        if settings.listen:
            self._shards.fuse(settings.bits)

    def spend(self, activity: str) -> None:
        """The first process keeps the time for all."""

    def report(self, values: object) -> None:
        """Only the first process has metrics and writes the summary."""

    def join(self) -> None:
        self._obey()
        diversify_randomness(self._settings, self.ledger.work)

    def step(self, *_: object) -> None:
        self._obey()
        self._replica.copy_masters_to_model()
        self._replica.move_schedule(self.ledger.job_step)

    def finish(self, export: object) -> None:
        self._obey()

    def abandon(self, error: BaseException) -> None:
        """After SIGTERM, this exit code gives the first process time to save."""
        if self.sigterm.received:
            raise SystemExit(EXIT_TERMINATED) from error

    def _obey(self) -> None:
        while True:
            verb, tensors, details = self._siblings.next_order()
            match verb:
                case "take state":
                    self._replica.load_state_dict(Snapshot(details, tensors).state())
                case "take weights":
                    self._replica.load_weights(tensors)
                case "mix":
                    self._shards.obey(**details)
                case "leave":
                    raise SystemExit(EXIT_TERMINATED)
                case "go on":
                    self.ledger = Ledger.from_json(details["ledger"])
                    self.done, self.late = details["done"], details["late"]
                    if details["members"]:
                        self.me, *self.members = parse_members(details["members"])
                    return
