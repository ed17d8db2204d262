"""Train PyTorch models by gossip: `Gossip` goes around your own loop, and `Trainer` is the loop."""

from importlib import import_module
from typing import TYPE_CHECKING

from gossipjob.errors import GossipError
from gossipjob.settings import world_size

if TYPE_CHECKING:
    from gossipjob.gossip import Gossip
    from gossipjob.trainer import StepResult, Trainer

__all__ = ["Gossip", "GossipError", "StepResult", "Trainer", "world_size"]

_MODULES = {"Gossip": "gossip", "StepResult": "trainer", "Trainer": "trainer"}


def __getattr__(name: str) -> object:
    # On first use, so that the command and the operator start without torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'gossipjob' has no attribute {name!r}")
    return getattr(import_module(f"gossipjob.{_MODULES[name]}"), name)
