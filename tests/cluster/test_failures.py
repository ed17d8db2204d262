"""Workers that are taken away, crash or hang, and jobs that cannot start."""

import pytest

from tests.cluster.kube import crashes, eventually, kubectl, template

ANYWHERE = [{"operator": "Exists"}]
NO_PULL = {"imagePullPolicy": "Never"}
MOUNT = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
ABSENT = {"name": "data", "configMap": {"name": "absent"}}


def test_eviction_deletion_and_sigterm_cost_nothing(ns):
    job = ns.submit(workers=4, backoffLimit=0)
    job.until(workers="4/4")
    untouched = job.live()["job-3-0"]
    ns.evict("job-0-0")
    ns.kubectl("delete", "pod", "job-1-0", "--wait=false")
    ns.tell("job-2-0", "exit/143")
    job.until_live("job-0-1", "job-1-1", "job-2-1", "job-3-0")
    assert "lastCrash" not in job.until(workers="4/4")
    assert job.live()["job-3-0"] == untouched
    assert "EvictionByEvictionAPI" in job.until_event("Disrupted")


def test_preemption_costs_nothing(ns, gpus):
    job = ns.submit(gpusPerWorker=gpus, backoffLimit=0)
    job.until(state="Running")
    urgent = template(priorityClassName="system-cluster-critical")
    ns.submit("urgent", gpusPerWorker=1, order="exit/0", template=urgent).until(state="Complete")
    job.until_live("job-0-1")
    assert "lastCrash" not in job.until(state="Running")
    assert "PreemptionByScheduler" in job.until_event("Disrupted")


def test_a_pod_stuck_terminating_on_a_lost_node_is_replaced(ns, dead_node):
    job = ns.submit(backoffLimit=0, template=template(nodeName=dead_node, tolerations=ANYWHERE))
    job.until_live("job-0-0")
    ns.kubectl("delete", "pod", "job-0-0", "--wait=false")
    job.until_live("job-0-1")
    assert "job-0-0" in job.pods()
    assert "lastCrash" not in job.status()


def test_a_crashing_script_backs_off_then_fails_with_its_error(ns):
    job = ns.submit(order="exit/3", backoffLimit=1)
    status = job.until(state="Failed", reason="BackoffLimitExceeded")
    assert "Pod job-0-1 exited with code 3: ValueError: told to exit" in status["message"]
    assert "Pod job-0-0 exited with code 3" in job.until_event("BackOff")
    assert "Traceback" in ns.kubectl("logs", "job-0-1")
    ns.kubectl("wait", "gossipjob/job", "--for=condition=Failed")


def test_crashes_with_progress_between_them_never_fail_the_job(ns):
    job = ns.submit(workers=2, backoffLimit=1)
    job.until(workers="2/2")
    ns.tell("job-1-0", "exit/1")
    job.until(lambda status: crashes(status) == {1: 1})
    job.until(workers="2/2")
    ns.tell("job-0-0", "step/10")
    job.until(step=10)
    ns.tell("job-1-1", "exit/1")
    assert crashes(job.until(state="Running", reason="BackOff")) == {1: 1}


def test_replacements_avoid_a_node_that_keeps_failing(ns, node, dead_node):
    liked = {
        "weight": 30,
        "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]},
    }
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [liked]}}
    job = ns.submit(order="exit/1", template=template(affinity=affinity, tolerations=ANYWHERE))
    third = eventually(lambda: job.pods().get("job-0-2", {}).get("spec", {}).get("nodeName"))
    assert third != node
    assert job.status()["failingNodes"][0] == {"name": node, "crashes": 2}


def test_workers_that_hang_are_replaced(ns):
    job = ns.submit(workers=4, hangTimeoutSeconds=3, template=template(terminationGracePeriodSeconds=1))
    job.until(workers="4/4")
    ns.tell("job-2-0", "freeze")
    ns.tell("job-3-0", "stall")
    job.until_live("job-0-0", "job-1-0", "job-2-1", "job-3-1")
    assert "took no step for 3 s" in job.until_event("Hung")
    assert "GOSSIP_INDEX" in ns.kubectl("logs", "job-3-0")


def test_an_oom_kill_is_named(ns):
    job = ns.submit(
        order="hoard", backoffLimit=0, template=template({"resources": {"limits": {"memory": "64Mi"}}})
    )
    assert "ran out of memory" in job.until(state="Failed")["message"]


@pytest.mark.parametrize(
    ("spec", "reason", "message"),
    [
        ({"image": "absent:1", "template": template(NO_PULL)}, "ImagePullFailed", "absent:1"),
        ({"template": template(MOUNT, volumes=[ABSENT])}, "FailedMount", 'configmap "absent" not found'),
        ({"template": template({"securityContext": {"runAsUser": 0}})}, "Refused", "violates PodSecurity"),
        ({"template": template(MOUNT)}, "Invalid", "volumeMounts"),
    ],
    ids=["image", "volume", "admission", "template"],
)
def test_why_a_job_is_stuck_is_in_its_status_and_events(ns, spec, reason, message):
    job = ns.submit(**spec)
    assert message in job.until(state="Pending", reason=reason)["message"]
    assert message in job.until_event(reason)


def test_a_job_waits_for_its_claim_and_its_quota(ns):
    ns.create("ResourceQuota", "small", spec={"hard": {"pods": "1"}})
    job = ns.submit(workers=2, output={"claimName": "models"})
    assert "models does not exist" in job.until(reason="ClaimNotFound")["message"]
    ns.claim("models")
    job.until(
        lambda status: "exceeded quota: small" in status["message"], workers="1/2", reason="QuotaExceeded"
    )
    ns.kubectl("delete", "resourcequota", "small")
    assert "reason" not in job.until(workers="2/2")


def test_a_job_whose_admission_hangs_delays_no_other(new_namespace):
    good, bad = new_namespace(), new_namespace()
    tarpit = good.submit("tarpit", template=template(terminationGracePeriodSeconds=1))
    tarpit.until(state="Running")
    good.tell("tarpit-0-0", "freeze")
    webhook = {
        "name": "tarpit.gossipjob.dev",
        "clientConfig": {"url": f"https://{tarpit.pods()['tarpit-0-0']['status']['podIP']}:9400"},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": bad.name}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
    }
    kind = "ValidatingWebhookConfiguration"
    bad.create(kind, bad.name, api="admissionregistration.k8s.io/v1", webhooks=[webhook])
    try:
        stuck = bad.submit(workers=1000, template=template(schedulerName="none"))
        stuck.until(state="Pending")
        good.submit(order="exit/0").until(state="Complete")
        assert stuck.status()["reason"] == "Starting"  # Its first request still hangs.
        good.kubectl("delete", "gossipjob", "tarpit")
        assert "failed calling webhook" in stuck.until(reason="Refused")["message"]
        bad.kubectl("delete", "gossipjob", "job")
    finally:
        kubectl("delete", kind, bad.name)
