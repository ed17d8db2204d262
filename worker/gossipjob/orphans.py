"""Makes sure that a training process does not outlive whoever started it, and keep its GPU."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_with_parent() -> None:
    """For `Popen`'s `preexec_fn`."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
