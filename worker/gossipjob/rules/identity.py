"""What makes two jobs the same job, and the words for how they differ."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

Identity = Mapping[str, Any]
"""Plain JSON: `tensors` maps names to descriptions, and every other key is a setting."""


def difference(ours: Identity, theirs: Identity) -> str | None:
    """The first thing in which this worker differs from the job, or None."""
    for name in sorted(ours["tensors"].keys() | theirs["tensors"].keys()):
        own, other = ours["tensors"].get(name), theirs["tensors"].get(name)
        if own != other:
            here, there = (f"{name} {shape}" if shape else f"no {name}" for shape in (own, other))
            return f"this model has {here}, the job's has {there}"
    for key in sorted(ours.keys() - {"tensors"}):
        if ours[key] != theirs.get(key):
            return f"this worker has {key} = {ours[key]}, the job has {theirs.get(key)}"
    return None


def seal(arguments: Sequence[str], salt: str) -> list[str]:
    """A script's arguments in a form fit to store: they may hold tokens, and outputs get shared."""
    return [sha256(f"{salt}{argument!a}".encode()).hexdigest()[:16] for argument in arguments]


def argument_difference(arguments: Sequence[str], sealed: Sequence[str], salt: str) -> str | None:
    for place, (own, other) in enumerate(zip(seal(arguments, salt), sealed, strict=False)):
        if own != other:
            return f"the script's argument {place + 1} is {arguments[place]!r}, the job's was another"
    if len(arguments) != len(sealed):
        return f"the script has {len(arguments)} arguments, the job's had {len(sealed)}"
    return None
