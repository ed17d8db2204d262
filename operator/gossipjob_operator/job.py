"""A GossipJob as the API server holds it, and the names of the things that it owns."""

from datetime import datetime

from gossipjob_operator.resource import NAME_LABEL, UID_LABEL, Model
from gossipjob_operator.spec import Spec
from gossipjob_operator.status import Slot, Status


class Metadata(Model):
    name: str
    namespace: str
    uid: str
    generation: int
    resource_version: str
    deletion_timestamp: datetime | None = None


class Job(Model):
    metadata: Metadata
    spec: Spec
    status: Status = Status()

    @property
    def labels(self) -> dict[str, str]:
        """On all that the job owns. The uid keeps it apart from a deleted job of the same name."""
        return {NAME_LABEL: self.metadata.name, UID_LABEL: self.metadata.uid}

    @property
    def network_name(self) -> str:
        """Of the Service, the Secret and the NetworkPolicy: a DNS label whatever the job is called."""
        return f"gossip-{self.metadata.name.replace('.', '-')[:46]}-{self.metadata.uid[:8]}"

    @property
    def processes(self) -> int:
        """In each pod."""
        return max(1, self.spec.gpus_per_worker)

    def pod_name(self, slot: Slot) -> str:
        return f"{self.metadata.name}-{slot.index}-{slot.attempt}"
