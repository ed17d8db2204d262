import contextlib
import json
import os
from pathlib import Path

import pytest

from tests.cluster.kube import OPERATOR, SYSTEM, create_namespace, eventually, install_chart, kubectl

# A plain `pytest` must never install an operator into whichever cluster the kubeconfig names.
collect_ignore_glob = [] if "GOSSIPJOB_CLUSTER_TESTS" in os.environ else ["test_*"]


def pytest_collection_modifyitems(items):
    """First what needs no `late_setup`. The outage goes last, as the cluster is slow to recover from it."""
    items.sort(key=lambda item: (item.path.name == "test_outage.py", "late_setup" in item.fixturenames))


@pytest.fixture(scope="session")
def late_setup():
    """The worker's image and the monitoring tools, which `run` makes while the first tests run."""
    if "LATE_SETUP" in os.environ:  # A cluster that was given has its images already.
        outcome = eventually(Path(os.environ["LATE_SETUP"]).read_text, seconds=1800)
        assert outcome == "done\n", outcome


@pytest.fixture(scope="session")
def system():
    """The operator's namespace, with the chart installed."""
    namespace = create_namespace(SYSTEM)
    install_chart()
    return namespace


@pytest.fixture
def new_namespace(system):
    """Makes namespaces that admit only restricted pods. What they hold is shown if the test fails."""
    made = []

    def new():
        made.append(create_namespace())
        return made[-1]

    yield new
    for namespace in made:
        print(namespace.kubectl("get", "gossipjobs,pods,events", "-o", "wide"))
        kubectl("delete", "namespace", namespace.name, "--wait=false", "--ignore-not-found")


@pytest.fixture
def ns(new_namespace):
    return new_namespace()


@pytest.fixture
def operator_down(system):
    """A context in which no operator runs. It is given one second to end."""

    @contextlib.contextmanager
    def down():
        system.kubectl("scale", OPERATOR, "--replicas=0")
        try:
            system.kubectl("delete", "pods", "--all", "--grace-period=1")
            eventually(lambda: not system.names("pods"))
            yield
        finally:
            system.kubectl("scale", OPERATOR, "--replicas=1")
            system.kubectl("rollout", "status", OPERATOR)

    return down


@pytest.fixture(scope="session")
def node(system):
    """The name of a node that runs pods."""
    return system.get("pods")["items"][0]["spec"]["nodeName"]


@pytest.fixture(scope="session", autouse=True)
def gpus(node):
    """How many GPUs the node has, with no device behind them. Set early, for its kubelet to learn."""
    room = {"nvidia.com/gpu": "4"}
    patch = json.dumps({"status": {"capacity": room, "allocatable": room}})
    kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)
    return 4


@pytest.fixture
def dead_node():
    """A node with room for everything and no kubelet. Only pods that tolerate all taints go there."""
    name, room = "dead", {"cpu": "64", "memory": "256Gi", "pods": "100"}
    body = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "spec": {"taints": [{"key": "dead", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room},
    }
    kubectl("create", body=body)
    yield name
    kubectl("delete", "node", name)
