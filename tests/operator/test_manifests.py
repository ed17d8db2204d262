import re
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gossipjob_operator.manifests import network_policy
from gossipjob_operator.spec import DNS_NAME
from gossipjob_operator.status import Slot
from gossipjob_operator.worker_pod import worker_pod
from tests.operator.builders import UID, job


def build(worker=None, pod=None, **spec):
    template = {"spec": (pod or {}) | {"containers": [{"name": "worker"} | (worker or {})]}}
    made = job(status={"startingWorkers": 4}, template=template, **spec)
    return worker_pod(made, Slot(index=5, attempt=1), one_node=False)["spec"]


def env(spec):
    return {each["name"]: each.get("value") for each in spec["containers"][0]["env"]}


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return all(any(contains(each, item) for each in whole) for item in part)
    return whole == part


def test_all_of_the_template_survives_unchanged():
    near_cache = {"weight": 1, "podAffinityTerm": {"topologyKey": "rack"}}
    template = {
        "metadata": {"labels": {"kueue.x-k8s.io/queue-name": "a"}, "annotations": {"b": "c"}},
        "spec": {
            "automountServiceAccountToken": True,
            "terminationGracePeriodSeconds": 5,
            "securityContext": {"runAsUser": 7, "fsGroup": 8},
            "affinity": {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [near_cache]}},
            "tolerations": [{"key": "node.kubernetes.io/unreachable", "tolerationSeconds": 1}],
            "volumes": [{"name": "shm", "emptyDir": {"sizeLimit": "1Gi"}}],
            "initContainers": [{"name": "fetch", "image": "curl"}],
            "containers": [
                {"name": "sidecar", "image": "proxy", "securityContext": {"privileged": True}},
                {
                    "name": "worker",
                    "args": ["--fast"],
                    "env": [{"name": "OMP_NUM_THREADS", "value": "3"}],
                    "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
                    "resources": {"limits": {"memory": "1Gi"}},
                },
            ],
        },
    }
    made = job(template=deepcopy(template), gpusPerWorker=1)
    pod = worker_pod(made, Slot(index=0), one_node=False)
    assert contains(pod, template)
    assert made.spec.template == template
    worker, sidecar = pod["spec"]["containers"]
    assert [mount["mountPath"] for mount in worker["volumeMounts"]] == ["/dev/shm", "/output"]
    assert env(pod["spec"])["OMP_NUM_THREADS"] == "3"
    assert sidecar["securityContext"] == {"privileged": True}


def test_optional_settings_reach_the_worker_only_when_set():
    settings = {"gossip": {"rule": "push-sum", "fanout": 2, "bits": 1, "boost": False, "timeoutSeconds": 3}}
    settings["checkpoint"] = {"intervalSeconds": 9, "resumeFrom": "gs://a/$b"}
    assert dict(env(build(**settings)).items() - env(build()).items()) == {
        "GOSSIP_RULE": "push-sum",
        "GOSSIP_FANOUT": "2",
        "GOSSIP_BITS": "1",
        "GOSSIP_BOOST": "off",
        "GOSSIP_TIMEOUT": "3",
        "GOSSIP_CHECKPOINT_SECONDS": "9",
        "GOSSIP_RESUME": "gs://a/$$b",
    }
    assert {"GOSSIP_INDEX": "5", "GOSSIP_WORKERS": "4", "GOSSIP_RUN": UID}.items() <= env(build()).items()


@pytest.mark.parametrize(
    ("resources", "gpus", "threads"),
    [
        ({}, 0, "1"),
        ({"limits": {"cpu": "500m"}}, 0, "1"),
        ({"limits": {"cpu": 3.5}, "requests": {"cpu": 1}}, 0, "3"),
        ({"requests": {"cpu": "4"}}, 1, "4"),
        ({"limits": {"cpu": 16}}, 4, "4"),
    ],
)
def test_threads_match_the_cpus(resources, gpus, threads):
    assert env(build({"resources": resources}, gpusPerWorker=gpus))["OMP_NUM_THREADS"] == threads


def test_a_template_may_ask_for_root():
    assert build()["securityContext"]["runAsNonRoot"]
    assert not build({"securityContext": {"runAsUser": 0}})["securityContext"]["runAsNonRoot"]
    assert "HOME" not in env(build(pod={"securityContext": {"runAsUser": 0}}))


def test_a_claim_that_the_template_mounts_too_is_one_volume():
    data = {"name": "data", "persistentVolumeClaim": {"claimName": "shared"}}
    spec = build(pod={"volumes": [data]}, output={"claimName": "shared"})
    assert [volume for volume in spec["volumes"] if "persistentVolumeClaim" in volume] == [data]
    assert {"name": "data", "mountPath": "/output"} in spec["containers"][0]["volumeMounts"]


def test_workers_prefer_one_zone():
    (term,) = build()["affinity"]["podAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert term["podAffinityTerm"]["topologyKey"] == "topology.kubernetes.io/zone"


def test_strangers_reach_the_metrics_port_and_no_other():
    made = job(gpusPerWorker=2)
    pod = worker_pod(made, Slot(index=0), one_node=False)
    metrics = [p["containerPort"] for p in pod["spec"]["containers"][0]["ports"] if "metrics" in p["name"]]
    policy = network_policy(made)["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert policy["ingress"] == [
        {"from": [{"podSelector": policy["podSelector"]}]},
        {"ports": [{"port": port} for port in metrics]},
    ]
    assert metrics == [9400]


@settings(derandomize=True, deadline=None)
@given(st.from_regex(DNS_NAME, fullmatch=True), st.integers(1, 63))
def test_any_job_name_gives_a_valid_service_name(name, repeats):
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,61}[a-z0-9]", job((name * repeats)[:63]).network_name)


def test_the_template_can_neither_displace_the_output_claim_nor_make_it_read_only():
    volumes = [
        {"name": "scratch", "emptyDir": {}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}},
    ]
    mounts = [{"name": "scratch", "mountPath": "/output/"}, {"name": "data", "mountPath": "/data"}]
    spec = build({"volumeMounts": mounts}, {"volumes": volumes}, output={"claimName": "models"})
    [worker] = spec["containers"]
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "models"}} in spec["volumes"]
    assert {"name": "data", "mountPath": "/data", "readOnly": True} in worker["volumeMounts"]
    assert {"name": "data", "mountPath": "/gossipjob-output"} in worker["volumeMounts"]
    assert {"name": "GOSSIP_OUT", "value": "/gossipjob-output/job"} in worker["env"]
