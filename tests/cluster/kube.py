"""The cluster as a user meets it: through kubectl and helm."""

import json
import secrets
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/gossipjob"
SYSTEM = "gossipjob-system"
OPERATOR = "deployment/gossipjob-operator"
SMALL_IMAGE = "gossipjob-operator:0.1.0"  # It has Python and the contract, and no torch.
WORKER_IMAGE = "gossipjob-worker:0.1.0"
STAND_IN = Path(__file__).with_name("stand_in.py").read_text()
PATIENCE = 120


class CommandError(Exception):
    pass


def run(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise CommandError(done.stderr or done.stdout)
    return done.stdout


def kubectl(*arguments, body=None):
    if body is None:
        return run("kubectl", *arguments)
    return run("kubectl", *arguments, "-f", "-", stdin=json.dumps(body))


def install_chart(*arguments, chart=CHART):
    options = ("--namespace", SYSTEM, "--create-namespace", "--wait", "--reset-values", "--set=pollSeconds=1")
    run("helm", "upgrade", "--install", "gossipjob", chart, *options, *arguments)


def eventually(check, seconds=PATIENCE):
    """The first true value of `check`."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.2)
    return value


def manifest(name="job", order="wait", **spec):
    """A job of stand-ins, unless `spec` says otherwise."""
    defaults = {
        "workers": 1,
        "image": SMALL_IMAGE,
        "command": ["python", "-c", STAND_IN, order],
        "output": {"discard": True},
    }
    return {
        "apiVersion": "gossipjob.dev/v1alpha1",
        "kind": "GossipJob",
        "metadata": {"name": name},
        "spec": defaults | spec,
    }


def template(worker=None, sidecars=(), **spec):
    return {"spec": spec | {"containers": [{"name": "worker"} | (worker or {}), *sidecars]}}


def create_namespace(name=None, *, restricted=True):
    namespace = Namespace(name or f"test-{secrets.token_hex(4)}")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"} if restricted else {}
    metadata = {"name": namespace.name, "labels": labels}
    kubectl("apply", body={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    eventually(lambda: "serviceaccount/default" in namespace.names("serviceaccounts"))
    return namespace


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *arguments, body=None):
        return kubectl("--namespace", self.name, *arguments, body=body)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "-o", "json", *arguments))

    def names(self, kinds):
        return self.kubectl("get", kinds, "-o", "name").split()

    def create(self, kind, name, api="v1", **fields):
        self.kubectl("create", body={"apiVersion": api, "kind": kind, "metadata": {"name": name}} | fields)

    def claim(self, name):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        self.create("PersistentVolumeClaim", name, spec=spec)

    def submit(self, name="job", **spec):
        self.kubectl("apply", body=manifest(name, **spec))
        return Job(self, name)

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        kubectl("create", "--raw", f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction", body=eviction)

    def tell(self, pod, order, port=9400):
        """Give a stand-in an order. Any worker answers `status`."""
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}:{port}/proxy/{order}"
        return json.loads(kubectl("get", "--raw", path))


class Job:
    def __init__(self, namespace, name):
        self.namespace, self.name = namespace, name

    def status(self):
        """Empty until the operator has seen the latest spec."""
        job = self.namespace.get("gossipjob", self.name)
        status = job.get("status", {})
        return status if status.get("observedGeneration") == job["metadata"]["generation"] else {}

    def until(self, test=lambda status: True, seconds=PATIENCE, **fields):
        """The first status that has the fields and passes the test."""

        def check():
            status = self.status()
            if status and fields.items() <= status.items() and test(status):
                return status
            assert "completionTime" not in status, f"the job has ended: {status}"
            return None

        return eventually(check, seconds)

    def change(self, **spec):
        self.namespace.kubectl(
            "patch", "gossipjob", self.name, "--type=merge", "-p", json.dumps({"spec": spec})
        )

    def scale(self, workers):
        self.namespace.kubectl("scale", f"gossipjob/{self.name}", f"--replicas={workers}")

    def pods(self):
        pods = self.namespace.get("pods", "-l", f"gossipjob.dev/name={self.name}")["items"]
        return {pod["metadata"]["name"]: pod for pod in pods}

    def live(self):
        """The uid, by name, of each pod that has not ended and is not being deleted."""
        return {
            name: pod["metadata"]["uid"]
            for name, pod in self.pods().items()
            if pod["status"]["phase"] in ("Pending", "Running") and "deletionTimestamp" not in pod["metadata"]
        }

    def until_live(self, *names):
        eventually(lambda: self.live().keys() == set(names))

    def until_event(self, reason):
        """The event's message."""
        selector = f"--field-selector=involvedObject.name={self.name},reason={reason}"
        return eventually(lambda: self.namespace.get("events", selector)["items"])[0]["message"]


def crashes(status):
    return {slot["index"]: slot["crashes"] for slot in status["slots"] if slot["crashes"]}
