"""Puts the script's own final files in the output, ahead of the model that marks the job as done.

Two workers may both take themselves for the one to finish, and either may die at any moment. So each
*offers* its model and files in a folder of its own, and the first whole offer is chosen by create-if-absent.
Anyone may then *deliver* that offer: whoever does it, and however often, the same bytes land.
"""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

from gossipjob.contract import MODEL
from gossipjob.io.output import Output
from gossipjob.io.snapshot import Snapshot

FOLDER = "export"
_OFFERS = ".export/offers"
_CHOICE = ".export/choice.json"  # it stays, or a worker that thaws after the end would be chosen too


def is_chosen(output: Output) -> bool:
    if not output.exists(_CHOICE):
        return False
    if output.exists(f"{_choice(output)[0]}/{MODEL}") or output.exists(MODEL):
        return True
    output.remove(_CHOICE)  # it was delivered, and the user has removed the model to have it made again
    return False


def offer(output: Output, model: Snapshot, files: Path) -> None:
    place = f"{_OFFERS}/{secrets.token_hex(6)}"
    paths = (Path(folder, name) for folder, _, names in os.walk(files, followlinks=True) for name in names)
    names = sorted(path.relative_to(files).as_posix() for path in paths)
    for name in names:
        output.upload(files / name, f"{place}/{FOLDER}/{name}")
    output.save(f"{place}/{MODEL}", model)
    output.create(_CHOICE, lambda path: path.write_text(json.dumps({"offer": place, "files": names})))


def deliver(output: Output) -> bool:
    """Returns whether this worker was the one to put the model in place."""
    place, names = _choice(output)
    try:
        for name in names:
            output.copy(f"{place}/{FOLDER}/{name}", f"{FOLDER}/{name}")
        made = output.create(MODEL, lambda path: output.download(f"{place}/{MODEL}", path))
    except OSError:
        if not output.exists(MODEL):
            raise
        made = False  # another was quicker, and has cleared the offers away
    with suppress(OSError):  # a bucket may rightly forbid deleting
        output.remove_folder(_OFFERS)
    return made


def _choice(output: Output) -> tuple[str, list[str]]:
    choice = json.loads(output.read(_CHOICE))
    return choice["offer"], choice["files"]
