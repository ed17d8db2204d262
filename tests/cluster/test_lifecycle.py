"""A healthy job, from its first pod to its deletion."""

import json
import time

from tests.cluster.kube import SMALL_IMAGE, eventually, template

SIDECAR = {"name": "sidecar", "image": SMALL_IMAGE, "command": ["sleep", "infinity"]}


def test_a_pod_has_the_template_and_safe_defaults(ns):
    ns.create("ConfigMap", "notes", data={"note": "hello"})
    worker = {
        "env": [{"name": "MINE", "value": "worker $(GOSSIP_INDEX)"}],
        "volumeMounts": [{"name": "notes", "mountPath": "/notes"}],
        "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": 2}},
    }
    volumes = [{"name": "notes", "configMap": {"name": "notes"}}]
    labels = {"kueue.x-k8s.io/queue-name": "team"}
    given = template(worker, [SIDECAR], volumes=volumes, imagePullSecrets=[{"name": "registry"}])
    job = ns.submit(
        template=given | {"metadata": {"labels": labels}},
        output={"url": "s3://bucket/$(HOME)"},
        gossip={"bits": 4},
    )
    job.until(state="Running")

    pod = job.pods()["job-0-0"]
    assert labels.items() <= pod["metadata"]["labels"].items()
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    env = json.loads(ns.kubectl("logs", "job-0-0", "-c", "worker"))
    expected = {
        "MINE": "worker 0",
        "OMP_NUM_THREADS": "2",
        "GOSSIP_BITS": "4",
        "GOSSIP_OUT": "s3://bucket/$(HOME)",
    }
    assert expected.items() <= env.items()
    assert len(env["GOSSIP_SECRET"]) == 64

    def inside(code):
        return ns.kubectl(
            "exec", "job-0-0", "--", "python", "-c", f"import os, socket; print({code})"
        ).strip()

    assert (
        inside("open('/notes/note').read(), os.getuid(), os.path.exists('/run/secrets')")
        == "hello 1000 False"
    )
    assert int(inside("os.statvfs('/dev/shm').f_blocks * os.statvfs('/dev/shm').f_frsize")) > 2**30
    peers = env["GOSSIP_PEERS"].removesuffix(":7400")
    assert inside(f"socket.gethostbyname({peers!r})") + ":7400" == env["GOSSIP_LISTEN"]


def test_a_job_that_stands_still_is_not_written_to(ns):
    ns.submit(order="step/1").until(workers="1/1", step=1)
    before = ns.get("gossipjob", "job")
    time.sleep(3)  # Three polls.
    assert ns.get("gossipjob", "job") == before


def test_scaling_touches_no_other_pod(ns):
    job = ns.submit(workers=2)
    job.until(workers="2/2")
    first = job.live()
    job.scale(4)
    job.until(workers="4/4")
    assert first.items() <= job.live().items()
    assert json.loads(ns.kubectl("logs", "job-3-0"))["GOSSIP_WORKERS"] == "2"

    job.scale(1)
    eventually(lambda: job.pods().keys() == {"job-0-0"})
    assert job.live()["job-0-0"] == first["job-0-0"]
    assert "lastCrash" not in job.until(workers="1/1", active=1)


def test_gpus_are_shared_out_and_freed(ns, gpus):
    """There are four GPUs. Each step here needs the one before to have freed them."""
    hog = ns.submit("hog", gpusPerWorker=1)
    hog.until(state="Running")
    first = ns.submit("first", workers=2, gpusPerWorker=2, template=template(sidecars=[SIDECAR]))
    status = first.until(state="Running", workers="1/2", reason="Unschedulable")
    assert "Insufficient nvidia.com/gpu" in status["message"]
    hog.change(activeDeadlineSeconds=1)
    first.until(workers="2/2")
    eventually(lambda: len(ns.kubectl("logs", "first-1-0").splitlines()) == 2)
    processes = [json.loads(line) for line in ns.kubectl("logs", "first-1-0").splitlines()]
    names = ("GOSSIP_INDEX", "GOSSIP_WORKERS", "GOSSIP_PROCESS", "CUDA_VISIBLE_DEVICES")
    assert sorted([env[name] for name in names] for env in processes) == [
        ["1", "2", "0", "0"],
        ["1", "2", "1", "1"],
    ]

    first.change(suspend=True)
    first.until(state="Suspended", active=0)
    second = ns.submit("second", gpusPerWorker=gpus, order="exit/0", template=template(sidecars=[SIDECAR]))
    second.until(state="Complete")
    first.change(suspend=False)
    first.until(state="Running", workers="2/2")
    assert "told to exit" in ns.kubectl("logs", "second-0-0", "-c", "worker")


def test_after_the_first_exit_0_the_rest_end_by_themselves(ns):
    job = ns.submit(workers=3)
    job.until(workers="3/3")
    for index in range(3):
        ns.tell(f"job-{index}-0", "step/1000")
    ns.tell("job-1-0", "exit/0")
    job.until(state="Finishing")
    ns.kubectl("delete", "pod", "job-2-0")
    job.until(state="Finishing", active=1)
    assert job.live().keys() == {"job-0-0"}

    ns.tell("job-0-0", "exit/0")
    ns.kubectl("wait", "gossipjob/job", "--for=condition=Complete", "--timeout=120s")
    job.change(ttlSecondsAfterFinished=1)
    eventually(lambda: not ns.names("gossipjobs,pods,services,secrets,networkpolicies"))


def test_a_deadline_fails_the_job_and_ends_its_pods(ns):
    job = ns.submit()
    job.until(state="Running")
    job.change(activeDeadlineSeconds=5)
    job.until(state="Failed", reason="DeadlineExceeded")
    job.until_live()
    assert "GOSSIP_INDEX" in ns.kubectl("logs", "job-0-0")


def test_a_read_write_once_claim_keeps_workers_on_one_node(ns, dead_node):
    ns.claim("models")
    job = ns.submit(output={"claimName": "models"})
    job.until(state="Running")
    assert "ReadWriteMany claim or to output.url" in job.until_event("ReadWriteOnce")

    # Left to itself, the scheduler would put these two on different nodes.
    apart = {
        "labelSelector": {"matchLabels": {"gossipjob.dev/name": "apart"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    spread = template(affinity=affinity, tolerations=[{"operator": "Exists"}])
    job = ns.submit("apart", workers=2, output={"claimName": "models"}, template=spread)
    status = job.until(reason="Unschedulable")
    assert "all workers run on one node" in status["message"]


def test_a_deleted_network_policy_comes_back(ns):
    ns.submit().until(state="Running")
    (policy,) = ns.names("networkpolicies")
    ns.kubectl("delete", policy, "--wait=false")
    eventually(lambda: ns.names("networkpolicies") == [policy])


def test_a_job_can_take_the_name_of_one_just_deleted(ns):
    old = ns.submit()
    old.until(state="Running")
    before = old.live()
    ns.kubectl("delete", "gossipjob", "job", "--wait=false")
    new = ns.submit()
    new.until(state="Running")
    assert len(new.live()) == 1
    assert new.live() != before
