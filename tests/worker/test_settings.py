"""A worker's environment, as people and launchers set it."""

import sys

import pytest

from gossipjob import Gossip, GossipError, world_size
from gossipjob.settings import Address, Settings
from tests.worker.scripts import linear


def test_torchrun_is_refused_unless_it_starts_one_process_or_the_workers_can_meet():
    torchrun = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4"}
    with pytest.raises(GossipError, match=r"torchrun has started 4 processes.*gossipjob run"):
        Settings.read(torchrun)
    assert Settings.read(torchrun | {"WORLD_SIZE": "1"}).workers == 1
    assert Settings.read(torchrun | {"GOSSIP_WORKERS": "4", "GOSSIP_LISTEN": ":1"}).workers == 4


def test_the_world_size_is_known_before_there_is_a_gossip(monkeypatch):
    assert world_size() == 1
    for name, value in {"WORKERS": "3", "LISTEN": ":1", "PROCESSES": "2", "MEETING": "file"}.items():
        monkeypatch.setenv(f"GOSSIP_{name}", value)
    assert world_size() == 6


def test_settings_are_read_as_people_type_them():
    environment = {
        "GOSSIP_PEERS": " a:1, [::1]:2,::1:3 b:4,\n",
        "GOSSIP_LISTEN": ":5",
        "GOSSIP_INDEX": " 2\r",
    }
    settings = Settings.read(
        environment | {"GOSSIP_BITS": "", "GOSSIP_RULE": "pair"}, rule="push-sum", bits=4
    )
    assert settings.peers == (("a", 1), ("::1", 2), ("::1", 3), ("b", 4))
    assert (settings.listen, settings.index, settings.rule, settings.bits) == (Address("", 5), 2, "pair", 4)


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("WORKERS", "four", "GOSSIP_WORKERS is 'four', but must be a whole number"),
        ("WORKERS", "4", "needs GOSSIP_LISTEN"),
        ("INDEX", "1", "needs GOSSIP_PEERS"),
        ("PEERS", "host", "must be host:port"),
        ("PEERS", "http://host:1", "must be host:port"),
        ("LISTEN", "a..b:1", "must be host:port"),
        ("METRICS", ":70000", "must be host:port"),
        ("BITS", "3", "one of"),
        ("BOOST", "2", "on or off"),
        ("TIMEOUT", "nan", "from 1 to 3600"),
        ("OUT", "nowhere://x", "cannot use nowhere://x"),
        ("OUT", f"{sys.executable}/x", "cannot write to"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, complaint):
    monkeypatch.setenv(f"GOSSIP_{name}", value)
    with pytest.raises(GossipError, match=complaint), Gossip(*linear(), steps=1):
        pass
