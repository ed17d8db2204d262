"""Puts the script's own final files in the output, ahead of the model that marks the job as done.

Two workers may both take themselves for the one to finish, and either may die at any moment. So each
*offers* its model and files in a folder of its own, and the first whole offer is chosen by create-if-absent.
Anyone may then *deliver* that offer: whoever does it, and however often, the same bytes land.

A user who removes the model to have it made again begins a new *round*. The record of each round's choice
stays: it turns away a worker that thaws after the end, and tells the next round which files are ours.
"""

import json
import os
import secrets
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from gossipjob.contract import MODEL
from gossipjob.io.output import Output
from gossipjob.io.snapshot import Snapshot

FOLDER = "export"
_OFFERS = ".export/offers"


class _Choice(NamedTuple):
    offer: str
    files: list[str]


def is_chosen(output: Output) -> bool:
    return output.exists(_record(_round(output)))


def offer(output: Output, model: Snapshot, files: Path) -> None:
    place = f"{_OFFERS}/{secrets.token_hex(6)}"
    paths = (Path(folder, name) for folder, _, names in os.walk(files, followlinks=True) for name in names)
    names = sorted(path.relative_to(files).as_posix() for path in paths)
    for name in names:
        output.upload(files / name, f"{place}/{FOLDER}/{name}")
    output.save(f"{place}/{MODEL}", model)
    choice = json.dumps(_Choice(place, names)._asdict())
    output.create(_record(_round(output)), lambda path: path.write_text(choice))


def deliver(output: Output) -> bool:
    """Returns whether this worker was the one to put the model in place."""
    number = _round(output)
    try:
        made = not output.exists(MODEL) and _put_in_place(output, number)
    except OSError:
        if not output.exists(MODEL):
            raise
        made = False  # another was quicker, and has cleared the offers away
    with suppress(OSError):  # a bucket may rightly forbid deleting
        output.remove_folder(_OFFERS)
    return made


def _put_in_place(output: Output, number: int) -> bool:
    place, names = _choice(output, number)
    earlier = _choice(output, number - 1).files if number else []
    for name in set(earlier) - set(names):
        output.prune(f"{FOLDER}/{name}")
    for name in names:
        output.copy(f"{place}/{FOLDER}/{name}", f"{FOLDER}/{name}")
    return output.create(MODEL, lambda path: output.download(f"{place}/{MODEL}", path))


def _round(output: Output) -> int:
    """The number of the last round, from 0; or of a new one, if the last one's model has been removed."""
    new = next(number for number in count() if not output.exists(_record(number)))
    # In this order, as the model appears before its offer goes.
    if new and (output.exists(f"{_choice(output, new - 1).offer}/{MODEL}") or output.exists(MODEL)):
        return new - 1
    return new


def _record(number: int) -> str:
    return f".export/choice-{number}.json" if number else ".export/choice.json"


def _choice(output: Output, number: int) -> _Choice:
    return _Choice(**json.loads(output.read(_record(number))))
