"""From a pod's eviction to its replacement's creation: a GossipJob against an Indexed Job.

    sudo .venv/bin/python -m bench.operator_replacement

Each trial evicts one running pod of a new job, so the Indexed Job's back-off is at its shortest.
"""

import statistics
import time
from functools import partial

from kubernetes import client

from bench.operator_setup import enter_cluster, submit_gossip_job, submit_indexed_job, watch_creations
from tests.cluster.kube import create_namespace, eventually, install_chart, kubectl

TRIALS = 3
WORKERS = 4
IGNORE_DISRUPTION = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
CONTENDERS = {
    "GossipJob": submit_gossip_job,
    "Indexed Job": submit_indexed_job,
    "Indexed Job that ignores disruptions": partial(submit_indexed_job, podFailurePolicy=IGNORE_DISRUPTION),
    "Indexed Job with back-off per index": partial(submit_indexed_job, backoffLimitPerIndex=6),
}


def trial(submit):
    namespace = create_namespace(restricted=False)
    created = watch_creations(namespace.name)
    submit(namespace.name, "job", WORKERS)
    running = ("pods", "--field-selector=status.phase=Running")
    eventually(lambda: len(namespace.get(*running)["items"]) == WORKERS)
    victim = namespace.get(*running)["items"][0]["metadata"]["name"]

    evict = client.CoreV1Api().create_namespaced_pod_eviction
    start = time.monotonic()
    evict(victim, namespace.name, {"metadata": {"name": victim}}, _preload_content=False)
    eventually(lambda: len(created) > WORKERS)
    kubectl("delete", "namespace", namespace.name, "--wait=false")
    return created[WORKERS] - start


def main():
    enter_cluster(node=True)
    install_chart("--set=pollSeconds=10")
    seconds = {name: [] for name in CONTENDERS}
    for _ in range(TRIALS):
        for name, submit in CONTENDERS.items():
            seconds[name].append(trial(submit))
    ours = statistics.median(seconds["GossipJob"])
    for name, each in seconds.items():
        median = statistics.median(each)
        print(f"{name:40} median {median:7.3f} s ({min(each):.3f} to {max(each):.3f})  {median / ours:6.0f}x")


if __name__ == "__main__":
    main()
