"""The job's folder or bucket. A file there is whole or absent, whoever dies and whenever."""

import fcntl
import json
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from gossipjob.contract import SUMMARY
from gossipjob.errors import GossipError
from gossipjob.io.snapshot import Snapshot
from gossipjob.io.wire import raw_bytes

FORMAT = 1
_PARTIAL = ".partial-"


class DamagedError(GossipError):
    """A file is torn, or was not written by gossipjob."""


class Output:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or "/"
        with self.explaining("use"):
            self._fs, self._root = fsspec.url_to_fs(url)
        self._local = isinstance(self._fs, LocalFileSystem)

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except GossipError:
            raise
        except Exception as error:  # each kind of storage has errors of its own
            raise GossipError(f"cannot {verb} {self.url}: {error}") from error

    def probe(self) -> None:
        """Fail now, and not at the end of the job, if nothing can be written here."""
        name = f".probe-{secrets.token_hex(6)}"
        with self.explaining("write to"):
            self._put(name, lambda path: path.write_text("probe"))
        with suppress(OSError):  # a bucket may rightly forbid deleting
            self.remove(name)

    def holds(self, url: str) -> bool:
        """Whether `url` is of a file in this output, however the two are spelled."""
        return bool(self._fs._strip_protocol(url).startswith(self._path("")))

    def exists(self, name: str) -> bool:
        self._fs.invalidate_cache()
        return bool(self._fs.exists(self._path(name)))

    def is_file(self, name: str) -> bool:
        return bool(self._fs.isfile(self._path(name)))

    def list(self, folder: str) -> list[str]:
        self._fs.invalidate_cache()
        try:
            return [path.rpartition("/")[2] for path in self._fs.ls(self._path(folder), detail=False)]
        except FileNotFoundError:
            return []

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def prune(self, name: str) -> None:
        """Remove a file, if it is still one, and the folders that this leaves empty."""
        if self.is_file(name):
            self.remove(name)
        with suppress(OSError):  # at the first that is not empty
            for folder in Path(name).parents[:-1] if self._local else ():
                Path(self._root, folder).rmdir()

    def remove_folder(self, name: str) -> None:
        self._fs.invalidate_cache()
        self._fs.rm(self._path(name), recursive=True)

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(self._path(name)))

    def upload(self, source: Path, name: str) -> None:
        if self._local:
            self._put(name, lambda path: shutil.copyfile(source, path))
        else:
            self._fs.put_file(str(source), self._path(name))

    def download(self, name: str, target: Path) -> None:
        if self._local:
            with suppress(OSError):  # a link saves the copy, where the file system has them
                os.link(self._path(name), target)
                return
        self._fs.get_file(self._path(name), str(target))

    def copy(self, source: str, name: str) -> None:
        self._put(name, lambda path: self.download(source, path))

    def create(self, name: str, write: Callable[[Path], object]) -> bool:
        """Store the file that `write` makes, unless there is one of that name. Returns whether it did."""
        try:
            self._put(name, write, exclusive=True)
        except OSError:  # which kind means "it exists" differs from one store to the next
            if self.exists(name):
                return False
            raise
        return True

    def save(self, name: str, snapshot: Snapshot) -> bool:
        """Write a safetensors file, unless there is one of that name. Returns whether it did."""
        header = {**snapshot.header, "format": FORMAT, "crc32": _checksum(snapshot)}

        def write(path: Path) -> None:
            path.touch()
            mode = path.stat().st_mode  # safetensors would leave the file readable by its owner alone
            save_file(snapshot.tensors, path, {"format": "pt", "gossipjob": json.dumps(header)})
            path.chmod(mode)

        return self.create(name, write)

    def load(self, name: str) -> Snapshot:
        where = f"{self.url}/{name}"
        with self.explaining("read"), self._fetched(name) as path:
            try:
                with safe_open(path, "pt") as file:
                    header = json.loads((file.metadata() or {})["gossipjob"])
                    names = file.keys()
                    # Copied, as a mapped file that another worker deletes can crash this one.
                    snapshot = Snapshot(header, {key: file.get_tensor(key).clone() for key in names})
            except KeyError:
                raise DamagedError(f"{where} was not written by gossipjob") from None
            except (SafetensorError, ValueError) as error:
                raise DamagedError(f"{where} is damaged ({error})") from None
        if header["format"] > FORMAT:
            raise GossipError(
                f"{where} has format {header['format']}, newer than {FORMAT}. Upgrade gossipjob."
            )
        if header["crc32"] != _checksum(snapshot):
            raise DamagedError(f"{where} is damaged (its checksum is wrong)")
        return snapshot

    def summarise(self, defaults: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """Put `values` in the summary, and those `defaults` that it lacks."""
        with self._locked():
            old = json.loads(self.read(SUMMARY)) if self.exists(SUMMARY) else None
            if (new := {**defaults, **(old or {}), **values}) != old:
                text = json.dumps(new, indent=2) + "\n"
                self._put(SUMMARY, lambda path: path.write_text(text))

    def sweep(self) -> None:
        """Delete what writers that were killed long ago left half written."""
        for partial in Path(self._root).glob(f"{_PARTIAL}*") if self._local else ():
            with suppress(OSError):
                if partial.stat().st_mtime < time.time() - 3600:
                    shutil.rmtree(partial)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _put(self, name: str, write: Callable[[Path], object], *, exclusive: bool = False) -> None:
        target = self._path(name)
        if self._local:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=_PARTIAL, dir=self._root if self._local else None) as folder:
            write(partial := Path(folder) / "file")
            if self._local:
                _commit(partial, Path(target), exclusive)
            else:
                self._fs.put_file(str(partial), target, mode="create" if exclusive else "overwrite")

    @contextmanager
    def _fetched(self, name: str) -> Iterator[str]:
        if self._local:
            yield self._path(name)
            return
        with TemporaryDirectory() as folder:
            self._fs.get_file(self._path(name), path := f"{folder}/file")
            yield path

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._local:
            yield
            return
        with Path(self._path(".summary.lock")).open("w") as lock:
            with suppress(OSError):  # not every network file system has locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _commit(partial: Path, target: Path, exclusive: bool) -> None:
    _sync(partial)
    try:
        os.link(partial, target) if exclusive else partial.replace(target)
    except OSError:
        if not exclusive or target.exists():
            raise
        partial.replace(target)  # a mounted bucket or an SMB share has no hard links
    with suppress(OSError):  # nor can every one sync a folder
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(snapshot: Snapshot) -> int:
    checksum = 0
    for name in sorted(snapshot.tensors):
        checksum = zlib.crc32(raw_bytes(snapshot.tensors[name]), checksum)
    return checksum
