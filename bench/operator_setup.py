"""What the two operator benchmarks share: a cluster of their own, and a job of each kind to compare."""

import os
import subprocess
import sys
import tempfile
import threading
import time

from kubernetes import client, config, watch

from tests.cluster.kube import ROOT, SMALL_IMAGE, manifest

CLUSTER = ROOT / "tests/cluster/cluster.sh"
COMMAND = ["sleep", "infinity"]


def enter_cluster(*, node):
    """Runs this script again inside a new cluster, and exits with it. Inside, it returns."""
    if "CLUSTER_DIR" in os.environ:
        config.load_kube_config()
        return
    with tempfile.TemporaryDirectory(prefix="gossip-cluster.") as folder:
        env = os.environ | {"CLUSTER_DIR": folder, "CLUSTER_NODE": str(int(node))}

        def cluster(*arguments, **options):
            subprocess.run([CLUSTER, *arguments], env=env, cwd=ROOT, check=True, **options)

        try:
            cluster("install", stdout=subprocess.DEVNULL)
            cluster("up", stdout=subprocess.DEVNULL)
            if node:
                cluster("build", SMALL_IMAGE, "--quiet", "--target=operator", ".", stdout=subprocess.DEVNULL)
            cluster("exec", sys.executable, *sys.orig_argv[1:])
        finally:
            cluster("down")
    sys.exit()


def submit_gossip_job(namespace, name, workers):
    body = manifest(name, workers=workers, command=COMMAND)
    client.CustomObjectsApi().create_namespaced_custom_object(
        "gossipjob.dev", "v1alpha1", namespace, "gossipjobs", body
    )


def submit_indexed_job(namespace, name, workers, **spec):
    worker = {"name": "worker", "image": SMALL_IMAGE, "command": COMMAND}
    pod = {"restartPolicy": "Never", "shareProcessNamespace": True, "containers": [worker]}
    sizes = {"completionMode": "Indexed", "completions": workers, "parallelism": workers}
    body = {"metadata": {"name": name}, "spec": sizes | {"template": {"spec": pod}} | spec}
    client.BatchV1Api().create_namespaced_job(namespace, body)


def watch_creations(namespace):
    """A list that grows by the time at which each new pod of the namespace is seen."""
    times = []

    def follow():
        # The server drops a watcher that falls behind, and `stream` resumes where that happened.
        for event in watch.Watch(return_type="object").stream(
            client.CoreV1Api().list_namespaced_pod, namespace
        ):
            if event["type"] == "ADDED":
                times.append(time.monotonic())

    threading.Thread(target=follow, daemon=True).start()
    return times
