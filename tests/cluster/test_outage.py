"""The API server goes away. This needs the cluster of cluster.sh, and runs on its node."""

import time
import urllib.request

from tests.cluster.kube import ROOT, crashes, run

CLUSTER = ROOT / "tests/cluster/cluster.sh"
OUTAGE_SECONDS = 120


def test_two_minutes_without_the_api_server(ns, system):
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

    job.until(lambda status: crashes(status) == {0: 1}, workers="3/3", seconds=240)
    after = job.live()
    assert sorted(name.split("-")[1] for name in after) == ["0", "1", "2"]
    assert after["job-2-0"] == before["job-2-0"]

    # An evicted stand-in is gone in a moment: only a live watch sees it go, and says why.
    ns.evict("job-2-0")
    assert "job-2-0" in job.until_event("Disrupted")
    assert crashes(job.until(workers="3/3")) == {0: 1}
