"""All that a decision knows besides the job itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from gossipjob.contract import Reading
from gossipjob_operator.pod import Pod
from gossipjob_operator.status import Note


@dataclass(frozen=True, kw_only=True)
class World:
    pods: Sequence[Pod] = ()
    readings: Mapping[str, Reading] = field(default_factory=dict)
    """From the latest poll, by pod uid, of those that answered."""
    frozen_since: Mapping[str, datetime] = field(default_factory=dict)
    """By pod uid: since when its worker has held its port open and not answered."""
    warnings: Mapping[str, Note] = field(default_factory=dict)
    """By pod uid: the kubelet's latest complaint about a pod that has not started."""
    access_modes: Sequence[str] | None = None
    """Of the output's claim. None if there is no such claim."""
    refusal: Note | None = None
    """Why the API server refused the last thing that the operator tried to create."""
