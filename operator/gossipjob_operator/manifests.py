"""The objects that a job owns, as JSON for the API server."""

from gossipjob.contract import GOSSIP_PORT, METRICS_PORT
from gossipjob_operator.job import Job
from gossipjob_operator.resource import API_VERSION, KIND, Json

SECRET_KEY = "secret"


def reference(job: Job) -> Json:
    return {"apiVersion": API_VERSION, "kind": KIND, "name": job.metadata.name, "uid": job.metadata.uid}


def owned(job: Job, name: str) -> Json:
    """Metadata under which Kubernetes deletes an object with its job, whether or not the operator runs."""
    return {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": job.labels,
        "ownerReferences": [reference(job) | {"controller": True}],
    }


def secret(job: Job, value: str) -> Json:
    return {"metadata": owned(job, job.network_name), "immutable": True, "stringData": {SECRET_KEY: value}}


def service(job: Job) -> Json:
    """One name for all workers. It lists those that are not ready too, or none would find another."""
    return {
        "metadata": owned(job, job.network_name),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": job.labels,
            "ports": [{"name": "gossip", "port": GOSSIP_PORT}],
        },
    }


def network_policy(job: Job) -> Json:
    """Gloo picks its own ports, so peers may reach any. All others reach only the metrics."""
    peers = {"matchLabels": job.labels}
    return {
        "metadata": owned(job, job.network_name),
        "spec": {
            "podSelector": peers,
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": peers}]},
                {"ports": [{"port": METRICS_PORT}]},
            ],
        },
    }
