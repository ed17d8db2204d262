"""The operator's copy of each job and of what it owns.

Watches, lists and the answers to the operator's own writes all feed it, in any order. One rule keeps it
right: the higher `resourceVersion` wins. A deletion is remembered as an empty entry, so that late news
cannot bring the object back.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gossipjob_operator.client import JOBS, PODS, Kind
from gossipjob_operator.pod import Pod, read_pod
from gossipjob_operator.resource import NAME_LABEL, Json


class JobKey(NamedTuple):
    namespace: str
    name: str


class _Entry(NamedTuple):
    version: int
    value: Json | Pod | None


class Cache:
    def __init__(self, on_change: Callable[[JobKey], None]) -> None:
        self._entries: defaultdict[JobKey, dict[tuple[Kind, str], _Entry]] = defaultdict(dict)
        self._on_change = on_change

    def job_keys(self) -> list[JobKey]:
        return list(self._entries)

    def get(self, key: JobKey, kind: Kind, name: str) -> Json | None:
        entry = self._entries.get(key, {}).get((kind, name))
        return entry.value if entry and isinstance(entry.value, dict) else None

    def pods(self, key: JobKey, owner: str) -> list[Pod]:
        values = (entry.value for entry in self._entries.get(key, {}).values())
        return [value for value in values if isinstance(value, Pod) and value.owner == owner]

    def put(self, kind: Kind, body: Json, *, deleted: bool = False) -> None:
        metadata = body["metadata"]
        job_name = metadata["name"] if kind is JOBS else metadata.get("labels", {}).get(NAME_LABEL, "")
        key, version = JobKey(metadata["namespace"], job_name), int(metadata["resourceVersion"])
        old = self._entries[key].get((kind, metadata["name"]))
        if old and (old.version > version or (old.version == version and not deleted)):
            return
        value = None if deleted else _keep(kind, body)
        self._entries[key][kind, metadata["name"]] = _Entry(version, value)
        if not old or old.value != value:
            self._on_change(key)

    def prune(self, kind: Kind, namespace: str | None, listed: set[tuple[str, str]], version: int) -> None:
        """Forget what a list taken at `version` did not have, unless the cache has newer word of it."""
        for key in self.job_keys():
            if namespace not in (None, key.namespace):
                continue
            entries = self._entries[key]
            for (its_kind, name), entry in list(entries.items()):
                if its_kind is kind and entry.version <= version and (key.namespace, name) not in listed:
                    del entries[kind, name]
                    self._on_change(key)
            if not entries:
                del self._entries[key]


def _keep(kind: Kind, body: Json) -> Json | Pod | None:
    """A job whole, the gist of a pod, and of anything else only that it exists."""
    if kind is PODS:
        return read_pod(body)
    return body | {"metadata": body["metadata"] | {"managedFields": None}} if kind is JOBS else {}
