"""Starts real worker processes by hand, for tests to watch and to hurt."""

import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import closing, nullcontext, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file

from gossipjob.command.job import free_ports
from gossipjob.contract import Phase, Reading
from tests.worker import scripts

# Forked from a process that has imported torch, a worker starts in a moment.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "gossipjob.trainer"])

QUICK = {"TIMEOUT": 2}
"""The environment for a test that has to sit out a timeout."""


def assert_exit(workers, code=0):
    codes = [worker.exit_code() for worker in workers]
    assert codes == [code] * len(workers), codes


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def listeners(pid):
    """Where a process listens, as the kernel's hexadecimal host and the port."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    places = (row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets)
    return {(host, int(port, 16)) for host, port in places}


def _run(script, options, environment, folder, log, host):
    os.setpgid(0, 0)  # so that its DataLoader's children can be ended with it
    torch.set_num_threads(1)
    if host:
        host.enter()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = ["script", *options.pop("arguments", [])]
    with log.open("a") as file:
        os.dup2(file.fileno(), 2)
    script(**options)


class Worker:
    def __init__(self, process, port, metrics_port, log, host=None):
        self.inside_host = host.inside if host else nullcontext
        self.process, self.port, self.metrics_port, self.log = process, port, metrics_port, log

    def signal(self, number):
        os.kill(self.process.pid, number)

    def exit_code(self):
        self.process.join(120)
        return self.process.exitcode

    def get(self, path):
        with closing(HTTPConnection("127.0.0.1", self.metrics_port, timeout=10)) as connection:
            with self.inside_host():
                connection.connect()
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def reading(self):
        def read():
            assert self.process.is_alive(), self.log.read_text()
            try:
                return Reading(**json.loads(self.get("/status")))
            except (OSError, HTTPException):
                return None

        return eventually(read)

    def metric(self, name, /, **labels):
        """The values of the samples that have these labels."""
        samples = (
            each for family in text_string_to_metric_families(self.get("/metrics")) for each in family.samples
        )
        return [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]

    def takes_steps(self, count=20):
        eventually(lambda: self.reading().phase == Phase.STEPPING)
        goal = self.reading().steps + count
        eventually(lambda: self.reading().steps >= goal)


class Job:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        self.workers = []
        self._free = free_ports()
        self.ports = [next(self._free) for _ in range(8)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.process.kill()
            with suppress(ProcessLookupError):
                os.killpg(worker.process.pid, signal.SIGKILL)
            worker.process.join()
            print(f"--- {worker.log.name}\n{worker.log.read_text()}")

    def start(self, index, workers, script=scripts.regression, env=None, host=None, **options):
        metrics_port, log = next(self._free), self.folder / f"{len(self.workers)}-worker-{index}.log"
        log.touch()
        environment = {
            "INDEX": index,
            "WORKERS": workers,
            "LISTEN": f"127.0.0.1:{self.ports[index]}",
            "METRICS": f"127.0.0.1:{metrics_port}",
            "PEERS": ",".join(f"127.0.0.1:{port}" for port in self.ports),
            "SECRET": "the secret",
            "OUT": self.out,
        } | (env or {})
        environment = {f"GOSSIP_{name}": str(value) for name, value in environment.items()}
        process = CONTEXT.Process(target=_run, args=[script, options, environment, self.folder, log, host])
        process.start()
        self.workers.append(Worker(process, self.ports[index], metrics_port, log, host))
        return self.workers[-1]

    def start_all(self, workers, **options):
        return [self.start(index, workers, **options) for index in range(workers)]

    def start_processes(self, index, workers, processes=2, env=None, **options):
        """One worker, as `gossipjob.spawn` would start it, but forked, which is much quicker."""
        env = {"PROCESSES": processes, "MEETING": self.folder / f"meeting-{len(self.workers)}"} | (env or {})
        return [
            self.start(index, workers, env=env | {"PROCESS": each}, **options) for each in range(processes)
        ]

    def end_loops(self):
        (self.folder / "stop").touch()

    def ends_well(self, workers):
        self.end_loops()
        assert_exit(workers)
        assert scripts.loss_of(self.model()) < 0.25

    def saved(self, name):
        """What a script saved with `scripts.save`."""
        return load_file(self.folder / f"{name}.safetensors")

    def model(self):
        return load_file(self.out / "model.safetensors")

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def checkpoints(self):
        return sorted(self.out.glob("checkpoints/*.safetensors"))

    def saved_work(self):
        return max((int(path.name[:12]) for path in self.checkpoints()), default=0)
