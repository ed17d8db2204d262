"""Installing, upgrading and removing the operator, and living without it."""

import shutil

import pytest

from tests.cluster.kube import (
    CHART,
    ROOT,
    SYSTEM,
    CommandError,
    crashes,
    eventually,
    install_chart,
    kubectl,
    run,
)

AS_OPERATOR = f"--as=system:serviceaccount:{SYSTEM}:gossipjob-operator"


def can(who, *action):
    try:
        return kubectl("auth", "can-i", who, *action).strip() == "yes"
    except CommandError:
        return False


def test_the_chart_and_the_workflow_pass_their_linters():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART)
    assert run("actionlint", *ROOT.glob(".github/workflows/*.yaml")) == ""


def test_an_unknown_value_is_rejected():
    with pytest.raises(CommandError, match="watchNamespace"):
        run("helm", "template", CHART, "--set", "watchNamespace=a")


@pytest.mark.parametrize("tag", ["20300101", "v1.2"])
def test_the_images_tag_is_kept_as_written(tag):
    rendered = run("helm", "template", CHART, "--values=-", stdin=f"image: {{tag: {tag}}}")
    assert f'image: "gossipjob-operator:{tag}"' in rendered


def test_the_operator_cannot_read_secrets_or_edit_jobs(system):
    assert can(AS_OPERATOR, "create", "secrets")
    for action in (
        "get secrets",
        "list secrets",
        "patch gossipjobs",
        "create pods --subresource=exec",
        "list nodes",
    ):
        assert not can(AS_OPERATOR, *action.split())


def test_editors_can_run_jobs_and_viewers_only_see_them(ns):
    for role in ("edit", "view"):
        ns.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    here = ("gossipjobs", "-n", ns.name)
    eventually(lambda: can("--as=edit", "create", *here) and can("--as=view", "list", *here))
    assert can("--as=edit", "patch", *here, "--subresource=scale")
    assert not can("--as=edit", "patch", *here, "--subresource=status")
    assert not can("--as=view", "create", *here)


def test_the_operator_catches_up_and_deletion_does_not_need_it(new_namespace, operator_down):
    ns, doomed = new_namespace(), new_namespace()
    ns.claim("models")
    job, deleted = ns.submit(workers=3), ns.submit("deleted", output={"claimName": "models"})
    doomed.submit().until(state="Running")
    job.until(workers="3/3")
    deleted.until(state="Running")
    before = job.live()

    with operator_down():
        ns.tell("job-0-0", "exit/1")
        ns.kubectl("delete", "pod", "job-1-0")
        ns.kubectl("delete", "gossipjob", "deleted")
        kubectl("delete", "namespace", doomed.name)
        eventually(lambda: not deleted.pods())
        assert ns.get("persistentvolumeclaim", "models")["status"]["phase"] == "Bound"

    job.until_live("job-0-1", "job-1-0", "job-2-0")
    assert crashes(job.until(workers="3/3")) == {0: 1}
    assert job.live()["job-2-0"] == before["job-2-0"]


def test_upgrade_and_uninstall_disturb_no_job(new_namespace, system, tmp_path):
    served, other = new_namespace(), new_namespace()
    job = served.submit(workers=2)
    job.until(workers="2/2")
    before = job.live()
    newer = shutil.copytree(CHART, tmp_path / "chart")
    crd = newer / "templates/crd.yaml"
    crd.write_text(crd.read_text().replace("shortNames: [gj]", "shortNames: [gj, newer]"))

    try:
        install_chart(f"--set=watchNamespaces={{{served.name}}}", chart=newer)
        assert "newer" in system.get("crd", "gossipjobs.gossipjob.dev")["spec"]["names"]["shortNames"]
        eventually(lambda: len(system.names("pods")) == 1)
        assert not can(AS_OPERATOR, "list", "pods", "-n", other.name)
        ignored = other.submit()
        job.scale(3)
        job.until(workers="3/3")
        assert not ignored.status()

        run("helm", "uninstall", "gossipjob", "--namespace", SYSTEM, "--wait")
        assert job.status()["state"] == "Running"
    finally:
        install_chart()
    ignored.until(state="Running")
    assert before.items() <= job.live().items()
