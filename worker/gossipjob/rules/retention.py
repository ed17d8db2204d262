"""Which checkpoints to keep."""

from collections.abc import Collection


def keep(works: Collection[int]) -> set[int]:
    """Of checkpoints named by their work: the newest three, and the oldest of each doubling of age.

    So O(log) are kept, and however long ago a loss spike began, one from before it remains.
    """
    newest = max(works)
    oldest_by_age = {(newest - work).bit_length(): work for work in sorted(works, reverse=True)}
    return {*sorted(works)[-3:], *oldest_by_age.values()}
