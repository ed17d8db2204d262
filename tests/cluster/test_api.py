"""What the API server accepts and rejects by itself, and what kubectl shows."""

import json

import pytest
import yaml

from tests.cluster.kube import CHART, ROOT, CommandError, kubectl, manifest, run, template


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"wokers": 2}, 'unknown field "spec.wokers"'),
        ({"workers": 0}, "set suspend to true"),
        ({"workers": 1025}, "less than or equal to 1024"),
        ({"workers": 200, "gpusPerWorker": 8}, "workers times gpusPerWorker must be at most 1024"),
        ({"command": []}, "spec.command"),
        ({"output": None}, "spec.output: Required"),
        ({"output": {"discard": False}}, "exactly one of claimName, url and discard"),
        ({"output": {"claimName": "a", "url": "s3://b"}}, "exactly one of claimName, url and discard"),
        ({"output": {"url": "bucket/folder"}}, "such as s3://bucket/folder"),
        ({"gossip": {"bits": 3}}, "supported values"),
        ({"gossip": {"fanout": 2}}, "fanout needs rule: push-sum"),
        ({"template": {"spec": {"tolerationz": []}}}, 'unknown field "spec.template.spec.tolerationz"'),
        ({"template": {"spec": {"restartPolicy": "Always"}}}, "must be Never"),
        ({"template": {"spec": {"containers": [{"name": "trainer"}]}}}, "name it worker"),
        ({"template": template({"image": "other"})}, "in spec.image and spec.command"),
        ({"template": template({"env": [{"name": "GOSSIP_INDEX", "value": "0"}]})}, "that the operator sets"),
        ({"template": template({"resources": {"limits": {"memory": "2GB"}}})}, "limits.memory"),
        ({"name": "x" * 64}, "shorten metadata.name to at most 63"),
    ],
)
def test_a_bad_spec_is_rejected_with_advice(system, spec, message):
    with pytest.raises(CommandError, match=message):
        system.kubectl("create", "--dry-run=server", body=manifest(**spec))


def test_what_defines_the_job_cannot_change(ns):
    job = ns.submit(template=template({"resources": {"limits": {"cpu": 0.5}}}))
    larger = template({"resources": {"limits": {"cpu": 1}}})
    for change, message in [
        ({"command": ["true"]}, "command cannot change"),
        ({"gpusPerWorker": 1}, "gpusPerWorker cannot change"),
        ({"output": {"discard": None, "url": "s3://b"}}, "output cannot change"),
        ({"gossip": {"bits": 4}}, "gossip cannot change"),
        ({"checkpoint": {"intervalSeconds": 5}}, "checkpoint cannot change"),
        ({"image": "other"}, "image can change only while the job is suspended"),
        ({"template": larger}, "template can change only while the job is suspended"),
    ]:
        with pytest.raises(CommandError, match=message):
            job.change(**change)
    with pytest.raises(CommandError, match="set suspend to true"):
        job.scale(0)

    job.change(suspend=True, backoffLimit=1)
    job.until(state="Suspended")
    job.change(suspend=False, template=larger)
    job.until(state="Running")
    (name,) = job.live()
    assert job.pods()[name]["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "1"}


def test_any_accepted_name_works(ns):
    jobs = [ns.submit(name) for name in ("7", "v1.2", "x" * 45 + ".y" * 9, "job", "job-0")]
    for job in jobs:
        job.until(state="Running")
        job.until_event("Running")


def test_get_shows_the_job_at_a_glance_and_wait_works(ns):
    job = ns.submit(workers=2, order="step/420")
    ns.kubectl("wait", "gossipjob/job", "--for=condition=WorkersReady", "--timeout=120s")
    job.until(step=420)
    header, row = (line.split() for line in ns.kubectl("get", "gossipjobs").splitlines())
    assert header == ["NAME", "STATE", "WORKERS", "PROGRESS", "LOSS", "ETA", "REASON", "AGE"]
    assert row[:6] == ["job", "Running", "2/2", "42%", "2.5", "1m30s"]


def test_explain_documents_the_fields(system):
    assert "Preemption, eviction and deletion" in " ".join(kubectl("explain", "gossipjob.spec").split())


def test_the_crd_fits_client_side_apply(system):
    crd = yaml.safe_load(run("helm", "template", CHART, "--show-only", "templates/crd.yaml"))
    applied = json.loads(kubectl("apply", "--dry-run=server", "-o", "json", body=crd))
    assert "kubectl.kubernetes.io/last-applied-configuration" in applied["metadata"]["annotations"]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_accepted(system, example):
    assert "created (server dry run)" in system.kubectl("apply", "--dry-run=server", "-f", example)
