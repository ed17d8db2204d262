"""How soon many jobs get their pods, against Indexed Jobs; and the operator's memory and idle writes.

    sudo .venv/bin/python -m bench.operator_scale 200 8

There is a control plane and no node, so no pod starts. The operator is a local process with the chart's
service account, and Kubernetes' Job controller has its default settings, rate limit included.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from kubernetes import client

from bench.operator_setup import enter_cluster, submit_gossip_job, submit_indexed_job, watch_creations
from tests.cluster.kube import CHART, SYSTEM, create_namespace, eventually, kubectl, run

UNRELATED_PODS = 5000
IDLE_SECONDS = 70  # Longer than the operator's period of listing.


@contextmanager
def operator():
    kubeconfig = json.loads(kubectl("config", "view", "--minify", "-o", "json"))
    kubeconfig["users"][0]["user"] = {"token": kubectl("create", "token", "gossipjob-operator", "-n", SYSTEM)}
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(kubeconfig, file)
        file.flush()
        command = [sys.executable, "-m", "gossipjob_operator", "--health-host=127.0.0.1"]
        process = subprocess.Popen(
            command, env=os.environ | {"KUBECONFIG": file.name}, stderr=subprocess.DEVNULL
        )
        try:
            eventually(lambda: ":8080" in run("ss", "-ltn"))
            yield process
        finally:
            process.terminate()
            process.wait()


def peak_mib(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) // 1024


def writes():
    """The API server's count of requests to write what the operator can write, refused ones included.

    Two kinds are left out, since only Kubernetes sends them: the status of pods, and changes to events.
    """
    total = 0
    for labels, count in re.findall(
        r"^apiserver_request_total\{(.*)\} (\S+)$", kubectl("get", "--raw", "/metrics"), re.M
    ):
        label = dict(re.findall(r'(\w+)="([^"]*)"', labels))
        ours = label["resource"] in ("gossipjobs", "services", "secrets", "networkpolicies")
        ours |= label["resource"] == "pods" and not label["subresource"]
        ours |= (label["group"], label["resource"], label["verb"]) == ("", "events", "POST")
        total += int(float(count)) if ours and label["verb"] not in ("GET", "LIST", "WATCH") else 0
    return total


def settle():
    """Wait until nothing has been written for five seconds."""

    def quiet():
        before = writes()
        time.sleep(5)
        return writes() == before

    eventually(quiet, seconds=300)


def seconds_to_pods(submit, jobs, workers):
    namespace = create_namespace(restricted=False).name
    created = watch_creations(namespace)
    start = time.monotonic()
    for number in range(jobs):
        submit(namespace, f"job-{number}", workers)
    eventually(lambda: len(created) >= jobs * workers, seconds=300)
    return created[-1] - start


def add_unrelated_pods():
    namespace, api = create_namespace(restricted=False).name, client.CoreV1Api()
    spec = {"schedulerName": "none", "containers": [{"name": "web", "image": "web:1"}]}

    def create(number):
        body = {"metadata": {"name": f"web-{number}"}, "spec": spec}
        api.create_namespaced_pod(namespace, body, _preload_content=False).read()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(create, range(UNRELATED_PODS)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", type=int)
    parser.add_argument("workers", type=int, help="of each job")
    shape = parser.parse_args()
    enter_cluster(node=False)
    run("helm", "install", "gossipjob", CHART, "--namespace", SYSTEM, "--create-namespace")
    with operator() as process:
        add_unrelated_pods()
        print(f"peak memory with {UNRELATED_PODS} unrelated pods and no job: {peak_mib(process)} MiB")
        ours = seconds_to_pods(submit_gossip_job, shape.jobs, shape.workers)
        settle()
        print(f"peak memory with the jobs too: {peak_mib(process)} MiB")
    before = writes()
    assert before > shape.jobs * shape.workers, "the count misses writes that did happen"
    with operator() as process:
        time.sleep(IDLE_SECONDS)
        print(
            f"restarted, then idle for {IDLE_SECONDS} s: {writes() - before} writes, {peak_mib(process)} MiB"
        )
    theirs = seconds_to_pods(submit_indexed_job, shape.jobs, shape.workers)
    print(f"all pods exist after: GossipJob {ours:.1f} s, Indexed Job {theirs:.1f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
