"""The one error that gossipjob raises, and how it reaches the user."""

import sys
from functools import cache
from types import TracebackType


class GossipError(Exception):
    """Something that the user can fix. The message names the cause and the way out."""


@cache
def show_errors_in_one_line() -> None:
    """Print an uncaught `GossipError` without a traceback, which would only bury the message."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, GossipError):
            print(f"gossipjob: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = hook
