"""The API server goes away. This needs the cluster of cluster.sh, and runs on its node."""

import time
import urllib.request

from gossipjob_operator.controller import RESYNC_SECONDS
from tests.cluster.kube import ROOT, crashes, eventually, run

CLUSTER = ROOT / "tests/cluster/cluster.sh"
# Longer than the operator's period of listing, its liveness probe's 60 s, and kopf's default 54 s of retries.
OUTAGE_SECONDS = RESYNC_SECONDS + 5


def test_a_minute_without_the_api_server(ns):
    job = ns.submit(workers=3)
    job.until(workers="3/3")
    before, crasher = job.live(), job.pods()["job-0-0"]["status"]["podIP"]

    run(CLUSTER, "api", "stop")
    try:
        urllib.request.urlopen(f"http://{crasher}:9400/exit/1").close()
        time.sleep(OUTAGE_SECONDS)
    finally:
        run(CLUSTER, "api", "start")
    # Before the watches are back, so that only a list can show it.
    ns.kubectl("delete", "pod", "job-1-0", "--force")

    job.until(lambda status: crashes(status) == {0: 1}, active=3)
    eventually(lambda: sorted(name.split("-")[1] for name in job.live()) == ["0", "1", "2"])
    assert job.live()["job-2-0"] == before["job-2-0"]

    # The periodic list could stand in for a dead watch in one of these rounds, but not in both.
    for index in (1, 2):
        job.change(backoffLimit=10 + index)
        job.until(seconds=RESYNC_SECONDS / 4)
        (victim,) = (name for name in job.live() if name.startswith(f"job-{index}-"))
        ns.kubectl("delete", "pod", victim, "--wait=false")
        eventually(lambda: len(job.live()) == 3, seconds=RESYNC_SECONDS / 4)
    assert crashes(job.status()) == {0: 1}
