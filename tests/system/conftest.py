"""Tests that need root or more programs: network namespaces, a small disk, an S3 server, a package index."""

from tests.worker.conftest import clean_surroundings, job  # noqa: F401
