import logging
import os

import pytest
import torch
from hypothesis import settings

from gossipjob.contract import Env
from tests.worker.job import Job

pytest.register_assert_rewrite("tests.worker.probes")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    for name in os.environ.keys() & set(Env):
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


@pytest.fixture
def logged(caplog, monkeypatch):
    """`caplog` for gossipjob's logger, which stops propagating once a job has given it a handler."""
    monkeypatch.setattr(logging.getLogger("gossipjob"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("gossipjob"), "propagate", False)
    return caplog
