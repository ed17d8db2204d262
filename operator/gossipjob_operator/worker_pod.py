"""A worker's pod: the user's template, with what the contract needs and a default for what it omits."""

from copy import deepcopy

from kubernetes.utils.quantity import parse_quantity

from gossipjob.contract import GOSSIP_PORT, METRICS_PORT, STATUS_PATH, Env
from gossipjob_operator.job import Job
from gossipjob_operator.ledger import nodes_to_avoid
from gossipjob_operator.manifests import SECRET_KEY, owned
from gossipjob_operator.resource import INDEX_LABEL, WORKER_CONTAINER, Json
from gossipjob_operator.status import Slot

GPU = "nvidia.com/gpu"
OUTPUT_VOLUME = "gossipjob-output"
OUTPUT_PATH = "/output"
SPARE_OUTPUT_PATH = "/gossipjob-output"
USER_ID = 1000
GRACE_SECONDS = 120  # Enough to save a large checkpoint. A worker that is done sooner leaves sooner.
LOST_NODE_SECONDS = 60  # Kubernetes would wait five minutes; a worker is cheaper to replace than that.
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def worker_pod(job: Job, slot: Slot, *, one_node: bool) -> Json:
    template = deepcopy(job.spec.template)
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        **template.get("spec", {}),
        "restartPolicy": "Never",
    }
    # As PID 1, a script would ignore SIGTERM until it installs a handler, and hold its GPU meanwhile.
    spec.setdefault("shareProcessNamespace", not spec.get("hostPID"))
    if spec.get("hostNetwork"):
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")

    given = spec.get("containers", [])
    worker = next((each for each in given if each["name"] == WORKER_CONTAINER), {"name": WORKER_CONTAINER})
    spec["containers"] = [worker, *(each for each in given if each is not worker)]
    _run(job, worker)
    # DataLoader passes batches through /dev/shm, which is 64 MiB unless it is mounted.
    _mount(spec, worker, "/dev/shm", {"name": "gossipjob-shm", "emptyDir": {"medium": "Memory"}})
    output = _mount_output(job, spec, worker)
    _set_environment(job, slot, spec, worker, output)
    _restrict(spec)
    _place(job, spec, one_node)

    metadata, ours = template.get("metadata", {}), owned(job, job.pod_name(slot))
    labels = metadata.get("labels", {}) | ours["labels"] | {INDEX_LABEL: str(slot.index)}
    return {"metadata": metadata | ours | {"labels": labels}, "spec": spec}


def _run(job: Job, worker: Json) -> None:
    spawn = ["python", "-m", "gossipjob.spawn", "--procs", str(job.processes), "--"]
    worker["image"] = job.spec.image
    worker["command"] = (spawn if job.processes > 1 else []) + job.spec.command
    if job.spec.gpus_per_worker:
        worker.setdefault("resources", {}).setdefault("limits", {})[GPU] = job.spec.gpus_per_worker
    ports = [
        {"name": "gossip", "containerPort": GOSSIP_PORT},
        {"name": "metrics", "containerPort": METRICS_PORT},
    ]
    _add_missing(worker, "ports", ports, key="containerPort")
    probe = {"httpGet": {"path": STATUS_PATH, "port": METRICS_PORT}, "periodSeconds": 3, "timeoutSeconds": 3}
    worker.setdefault("readinessProbe", probe)


def _set_environment(job: Job, slot: Slot, spec: Json, worker: Json, output: str) -> None:
    gossip, checkpoint = job.spec.gossip, job.spec.checkpoint
    resources = worker.get("resources", {})
    cpus = resources.get("limits", {}).get("cpu") or resources.get("requests", {}).get("cpu") or 1
    values: dict[str, object] = {
        Env.INDEX: slot.index,
        Env.WORKERS: job.status.starting_workers,
        Env.PEERS: f"{job.network_name}.{job.metadata.namespace}.svc:{GOSSIP_PORT}",
        Env.METRICS: f":{METRICS_PORT}",
        Env.OUT: output,
        Env.RUN: job.metadata.uid,
        Env.RULE: gossip.rule,
        Env.FANOUT: gossip.fanout,
        Env.BITS: gossip.bits,
        Env.BOOST: {True: "on", False: "off", None: None}[gossip.boost],
        Env.TIMEOUT: gossip.timeout_seconds,
        Env.RESUME: checkpoint.resume_from,
        Env.CHECKPOINT_SECONDS: checkpoint.interval_seconds,
        # Left alone, torch starts a thread for each of the node's cores and is throttled.
        "OMP_NUM_THREADS": max(1, int(parse_quantity(cpus)) // job.processes),
        "PYTHONUNBUFFERED": 1,  # So that the log ends with the error, not with buffered output.
    }
    if not any("runAsUser" in each.get("securityContext", {}) for each in (spec, worker)):
        values |= {"HOME": "/tmp", "USER": "gossip"}  # The image may not know USER_ID; torch's caches ask.
    environment: list[Json] = [
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": Env.LISTEN, "value": f"$(POD_IP):{GOSSIP_PORT}"},
        {"name": Env.SECRET, "valueFrom": {"secretKeyRef": {"name": job.network_name, "key": SECRET_KEY}}},
        # Doubling keeps a dollar in a URL from being read as a variable.
        *({"name": name, "value": str(v).replace("$", "$$")} for name, v in values.items() if v is not None),
    ]
    # Ours go first, so that the template's can refer to them. A later entry of the same name wins.
    theirs = worker.get("env", [])
    replaced = {each["name"] for each in theirs} - {"POD_IP"}
    worker["env"] = [each for each in environment if each["name"] not in replaced] + theirs


def _mount(spec: Json, worker: Json, path: str, volume: Json) -> None:
    _add_missing(spec, "volumes", [volume], key="name")
    _add_missing(worker, "volumeMounts", [{"name": volume["name"], "mountPath": path}], key="mountPath")


def _mount_output(job: Job, spec: Json, worker: Json) -> str:
    """Returns where the worker is to write."""
    output, path = job.spec.output, OUTPUT_PATH
    if output.url:
        return output.url
    if output.claim_name:
        if any(mount["mountPath"].rstrip("/") == path for mount in worker.get("volumeMounts", [])):
            path = SPARE_OUTPUT_PATH  # Or the model would go to the template's volume, and be lost with it.
        _mount(spec, worker, path, _writable_volume(spec, output.claim_name))
    else:
        _mount(spec, worker, path, {"name": OUTPUT_VOLUME, "emptyDir": {}})
    return f"{path}/{job.metadata.name}"


def _writable_volume(spec: Json, claim: str) -> Json:
    """The template's volume for the claim if it has one, as the kubelet cannot mount a claim as two."""
    volumes: list[Json] = spec.get("volumes", [])
    for volume in volumes:
        source = volume.get("persistentVolumeClaim", {})
        if source.get("claimName") == claim:
            if source.pop("readOnly", False):
                _make_mounts_read_only(spec, volume["name"])
            return volume
    return {"name": OUTPUT_VOLUME, "persistentVolumeClaim": {"claimName": claim}}


def _make_mounts_read_only(spec: Json, volume_name: str) -> None:
    for container in _containers(spec):
        for mount in container.get("volumeMounts", []):
            if mount["name"] == volume_name:
                mount["readOnly"] = True


def _restrict(spec: Json) -> None:
    """Meet the restricted Pod Security level, except where the template asks for more."""
    containers = _containers(spec)
    users = [each.get("securityContext", {}).get("runAsUser") for each in (spec, *containers)]
    spec["securityContext"] = {
        "runAsNonRoot": 0 not in users,
        "runAsUser": USER_ID,
        "fsGroup": USER_ID,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    } | spec.get("securityContext", {})
    for container in containers:
        container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
        context = container.setdefault("securityContext", {})
        if not context.get("privileged"):
            context.setdefault("allowPrivilegeEscalation", False)
            context.setdefault("capabilities", {}).setdefault("drop", ["ALL"])


def _place(job: Job, spec: Json, one_node: bool) -> None:
    def add(kind: str, strength: str, term: Json) -> None:
        spec.setdefault("affinity", {}).setdefault(kind, {}).setdefault(strength, []).append(term)

    def near_peers(topology: str) -> Json:
        return {"labelSelector": {"matchLabels": job.labels}, "topologyKey": topology}

    if one_node:
        add("podAffinity", REQUIRED, near_peers("kubernetes.io/hostname"))
    else:
        zone = near_peers("topology.kubernetes.io/zone")
        add("podAffinity", PREFERRED, {"weight": 50, "podAffinityTerm": zone})
    # Only a preference: when the script is at fault every node fails, and the job must fail, not wait.
    if nodes := nodes_to_avoid(job.status):
        elsewhere = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
        add("nodeAffinity", PREFERRED, {"weight": 100, "preference": {"matchFields": elsewhere}})

    lost = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": LOST_NODE_SECONDS}
    tolerations = [lost | {"key": f"node.kubernetes.io/{taint}"} for taint in ("not-ready", "unreachable")]
    if job.spec.gpus_per_worker:
        tolerations.append({"key": GPU, "operator": "Exists", "effect": "NoSchedule"})
    _add_missing(spec, "tolerations", tolerations, key="key")


def _containers(spec: Json) -> list[Json]:
    return [*spec["containers"], *spec.get("initContainers", [])]


def _add_missing(parent: Json, field: str, defaults: list[Json], *, key: str) -> None:
    """Append the defaults whose key the list does not have yet."""
    items = parent.setdefault(field, [])
    taken = {item.get(key) for item in items}
    items.extend(item for item in defaults if item[key] not in taken)
