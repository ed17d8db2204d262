import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import fsspec
import pytest
import torch
from safetensors.torch import load

from gossipjob.command.job import free_ports
from gossipjob.io.output import Output
from gossipjob.io.snapshot import Snapshot
from tests.worker import scripts
from tests.worker.job import QUICK, assert_exit, eventually
from tests.worker.probes import (
    assert_took_a_trained_state,
    note_state,
)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A SeaweedFS server on loopback, with a bucket. Yields the environment that reaches it."""
    folder, free = tmp_path_factory.mktemp("s3"), free_ports()
    ports = {
        f"{part}.port{kind}": next(free)
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    environment = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
    }
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += [
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=256",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name, value in environment.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

        def is_ready():
            with suppress(Exception):
                fsspec.filesystem("s3").makedirs("bucket", exist_ok=True)
                Output("s3://bucket").probe()
                return True

        try:
            eventually(is_ready)
            yield environment
        finally:
            server.kill()
            server.wait()


def with_environment(environment, **options):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        scripts.regression(**options)


def test_a_job_checkpoints_resumes_and_finishes_on_s3(job, s3):
    env = QUICK | {"OUT": "s3://bucket/job", "CHECKPOINT_SECONDS": 0.1}
    options = {"script": with_environment, "environment": s3, "env": env, "on_entry": note_state}
    output = Output("s3://bucket/job")
    workers = job.start_all(2, **options)
    eventually(lambda: int(max(output.list("checkpoints"), default="0")[:12]) > 2000)
    for worker in workers:
        worker.signal(signal.SIGKILL)
        worker.exit_code()
    assert len(output.list("checkpoints")) < 14

    workers = job.start_all(3, **options)
    workers[2].takes_steps()
    assert_took_a_trained_state(job, 2, least=300)
    job.end_loops()
    assert_exit(workers)
    bucket = fsspec.filesystem("s3")
    torch.testing.assert_close(load(bucket.cat_file("bucket/job/model.safetensors")), job.saved("last-1"))
    assert json.loads(bucket.cat_file("bucket/job/summary.json"))["job_step"] > 1000


@pytest.mark.parametrize("megabytes", [1, 120], ids=["one request", "multipart"])
def test_the_first_model_on_s3_stays(s3, megabytes):
    output = Output(f"s3://bucket/race-{megabytes}")

    def write(number):
        return output.save(
            "file", Snapshot({}, {"x": torch.full((megabytes * 2**20,), number, dtype=torch.uint8)})
        )

    assert write(0)
    with ThreadPoolExecutor(2) as pool:
        assert not any(pool.map(write, [1, 2]))
    assert not output.load("file").tensors["x"].any()


def test_a_missing_bucket_is_found_before_training(job, s3):
    worker = job.start(0, 1, script=with_environment, environment=s3, env={"OUT": "s3://Not_A_Bucket/job"})
    assert worker.exit_code() == 1
    assert "s3://Not_A_Bucket/job" in worker.log.read_text().splitlines()[-1]
    assert not list(job.folder.glob("first-*"))


@pytest.fixture
def small_disk(job):
    job.out.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", job.out], check=True)
    yield
    subprocess.run(["umount", "--lazy", job.out], check=True)


def test_a_full_disk_loses_nothing_and_the_job_ends_once_there_is_room(job, small_disk):
    worker = job.start(0, 1, env={"CHECKPOINT_SECONDS": 0.1})
    eventually(lambda: len(job.checkpoints()) > 2)

    def fill_disk():
        with suppress(OSError), (job.out / "ballast").open("ab", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))
        return worker.metric("gossip_checkpoint_failures_total")[0] > 3

    eventually(fill_disk)
    worker.takes_steps()
    assert len([Output(str(path.parent)).load(path.name) for path in job.checkpoints()]) > 2

    fill_disk()
    job.end_loops()
    eventually(lambda: "cannot save the final model" in worker.log.read_text())
    assert worker.process.is_alive()
    (job.out / "ballast").unlink()
    assert worker.exit_code() == 0
    assert scripts.loss_of(job.model()) < 0.25
