"""A worker's settings, read from its environment and checked once."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from gossipjob.contract import BIT_WIDTHS, MAX_PEERS, Env, Rule
from gossipjob.errors import GossipError


class Address(NamedTuple):
    host: str  # empty for every interface
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, colon, port = text.strip().rpartition(":")
        if not colon or "/" in host or not 0 <= int(port) <= 65535:
            raise ValueError(text)
        host.encode("idna")  # raises on what no resolver would take
        return cls(host.removeprefix("[").removesuffix("]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def fresh_folder() -> str:
    """An output for a job that was given none."""
    return str(Path("runs") / datetime.now().strftime("%Y%m%d-%H%M%S-%f"))


@dataclass(frozen=True, kw_only=True)
class Settings:
    index: int = 0
    workers: int = 1
    peers: tuple[Address, ...] = ()
    listen: Address | None = None
    metrics: Address | None = None
    secret: str = field(default="", repr=False)
    out: str = field(default_factory=fresh_folder)
    run: str = ""
    resume: str = ""
    rule: Rule = Rule.PAIR
    fanout: int = 1
    bits: int = 2
    boost: bool = True
    timeout: float = 10.0
    checkpoint_seconds: float = 60.0
    process: int = 0
    processes: int = 1
    meeting: str = ""  # a file through which the worker's processes find each other

    @property
    def rank(self) -> int:
        return self.index * self.processes + self.process

    @property
    def world_size(self) -> int:
        return self.workers * self.processes

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ, **from_script: object) -> Self:
        """The environment wins over the script, as whoever starts a worker knows its surroundings."""
        values = {}
        for variable, (parse, expected) in _PARSERS.items():
            key = variable.name.lower()
            name, given = str(variable), environment.get(variable, "").strip() or None
            if given is None:
                name, given = key, None if from_script.get(key) is None else str(from_script[key])
            if given is None:
                continue
            try:
                values[key] = parse(given)
            except ValueError:
                raise GossipError(f"{name} is {given!r}, but must be {expected}.") from None
        settings = cls(**values)
        if (settings.workers > 1 or settings.peers) and not settings.listen:
            raise GossipError(f"a job of several workers needs {Env.LISTEN}, the host:port to listen on.")
        by_torchrun = "TORCHELASTIC_RUN_ID" in environment and environment.get("WORLD_SIZE", "1") != "1"
        if by_torchrun and not settings.listen:
            raise GossipError(
                f"torchrun has started {environment['WORLD_SIZE']} processes, and each would train a model "
                "of its own. Start the script with `gossipjob run --workers N`."
            )
        if settings.index and not settings.peers:
            raise GossipError(f"worker {settings.index} needs {Env.PEERS}, another worker's host:port.")
        if settings.process >= settings.processes or (settings.processes > 1 and not settings.meeting):
            raise GossipError(
                f"this is process {settings.process} of {settings.processes}, but has no others to meet. "
                "Start a worker's processes with `python -m gossipjob.spawn --procs N -- COMMAND`."
            )
        return settings


def world_size() -> int:
    """How many processes the job starts with, for a script that needs it before it has a `Gossip`."""
    return Settings.read().world_size


def _checked(parse: Callable[[str], Any], allowed: Callable[[Any], bool]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        if not allowed(value := parse(text)):
            raise ValueError(text)
        return value

    return checked


def _switch(text: str) -> bool:
    if text.lower() not in ("on", "true", "1", "off", "false", "0"):
        raise ValueError(text)
    return text.lower() in ("on", "true", "1")


def _addresses(text: str) -> tuple[Address, ...]:
    return tuple(Address.parse(item) for item in text.replace(",", " ").split())


_PARSERS: dict[Env, tuple[Callable[[str], Any], str]] = {
    Env.INDEX: (_checked(int, lambda n: 0 <= n < 2**16), "a whole number from 0 to 65535"),
    Env.WORKERS: (_checked(int, lambda n: 1 <= n <= 2**16), "a whole number from 1 to 65536"),
    Env.PEERS: (_addresses, "host:port addresses with commas between them"),
    Env.LISTEN: (Address.parse, "host:port"),
    Env.METRICS: (Address.parse, "host:port"),
    Env.SECRET: (str, "text"),
    Env.OUT: (str, "a folder or URL"),
    Env.RUN: (str, "text"),
    Env.RESUME: (str, "a checkpoint's path or URL"),
    Env.RULE: (Rule, " or ".join(Rule)),
    Env.FANOUT: (_checked(int, lambda n: 1 <= n <= MAX_PEERS), f"from 1 to {MAX_PEERS}"),
    Env.BITS: (_checked(int, BIT_WIDTHS.__contains__), f"one of {BIT_WIDTHS}"),
    Env.BOOST: (_switch, "on or off"),
    Env.TIMEOUT: (_checked(float, lambda s: 1 <= s <= 3600), "from 1 to 3600 seconds"),
    Env.CHECKPOINT_SECONDS: (_checked(float, lambda s: s > 0), "a positive number of seconds"),
    Env.PROCESS: (_checked(int, lambda n: n >= 0), "a whole number, 0 or more"),
    Env.PROCESSES: (_checked(int, lambda n: n >= 1), "a whole number, 1 or more"),
    Env.MEETING: (str, "a file's path"),
}
