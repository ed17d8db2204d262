"""A real Prometheus, with the documented configuration, watches an fp16 job. The tests share that job."""

import json
import math
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from tests.cluster.kube import WORKER_IMAGE, create_namespace, eventually, kubectl, run
from tests.monitoring import ALERTS, DASHBOARDS, MONITORING, documented, panel_queries, served

pytestmark = pytest.mark.usefixtures("late_setup")

ADDRESS = "127.0.0.1:9090"  # in the node's own network namespace

# While /tmp/overflow exists, ten steps get inputs beyond fp16's range.
SCRIPT = """
import os, time, torch, gossipjob
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", 1024.0)
loss_fn = lambda model, x: (model(x) - x.sum(1, keepdim=True).tanh()).float().square().mean()
spoilt = 0
with gossipjob.Trainer(model, optimizer, loss_fn, steps=10**6, precision="fp16", scaler=scaler) as trainer:
    while True:
        spoil = spoilt < 10 and os.path.exists("/tmp/overflow")
        spoilt += spoil
        trainer.train_step([torch.randn(16, 8) * (1e6 if spoil else 1)])
        trainer.gossip.report(spoilt=spoilt)
        time.sleep(0.03)
"""


def api(path, **parameters):
    try:
        with urlopen(f"http://{ADDRESS}/api/v1/{path}?{urlencode(parameters)}", timeout=30) as response:
            return json.load(response)["data"]
    except HTTPError as error:
        raise OSError(error.read()) from None


def values(query, *labels):
    """A query's result now, keyed by these labels."""
    result = api("query", query=query)["result"]
    return {" ".join(each["metric"][name] for name in labels): float(each["value"][1]) for each in result}


def tripped(job):
    """The alerts whose expression is true for the job now, each with its worker."""
    own = f'and on (namespace) gossip_steps_total{{namespace="{job.namespace.name}"}}'
    return {
        (name, each["metric"].get("worker"))
        for name, rule in ALERTS.items()
        for each in api("query", query=f"({rule['expr']}) {own}")["result"]
    }


@contextmanager
def prometheus(folder):
    """Only what differs outside a pod is changed, and the pace."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    for scrape in config["scrape_configs"]:
        scrape["kubernetes_sd_configs"][0]["kubeconfig_file"] = os.environ["KUBECONFIG"]
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    with subprocess.Popen(["prometheus", f"--web.listen-address={ADDRESS}"], cwd=folder) as server:
        try:
            yield
        finally:
            server.kill()


@pytest.fixture(scope="module")
def job(system, tmp_path_factory):
    ns = create_namespace()
    try:
        job = ns.submit("fp16", workers=3, image=WORKER_IMAGE, command=["python", "-c", SCRIPT])
        job.until(workers="3/3")
        # The overflow alert spares a worker's first 100 steps, until they have left its window.
        eventually(lambda: all(ns.tell(pod, "status")["steps"] > 100 for pod in job.live()))

        def scraped():
            with suppress(OSError):
                seen = values(
                    f'count_over_time(gossip_consensus_distance_ratio{{namespace="{ns.name}"}}[1m])', "pod"
                )
                return len(seen) == 3 and min(seen.values()) >= 4

        with prometheus(tmp_path_factory.mktemp("prometheus")):
            eventually(scraped)
            yield job
    finally:
        kubectl("delete", "namespace", ns.name, "--wait=false")


def targets(**labels):
    return [each for each in api("targets")["activeTargets"] if labels.items() <= each["labels"].items()]


def test_the_workers_and_the_operator_serve_what_the_docs_list_by_prometheuss_rules(job):
    (operator,) = targets(job="gossipjob-operator")
    (worker,) = targets(namespace=job.namespace.name, pod="fp16-0-0")
    for target, prefix in [(operator, "gossipjob_"), (worker, "gossip_")]:
        with urlopen(target["scrapeUrl"], timeout=30) as response:
            page = response.read().decode()
        run("promtool", "check", "metrics", stdin=page)
        assert served(page, prefix).keys() == documented(prefix).keys()


def test_a_healthy_job_trips_no_alert(job):
    eventually(lambda: not tripped(job) and not values(ALERTS["GossipJobOperatorDown"]["expr"]))
    assert {rule["health"] for group in api("rules")["groups"] for rule in group["rules"]} == {"ok"}


def test_every_query_of_every_panel_returns_data(job):
    def numbers(query, instant):
        if instant:
            return [each["value"][1] for each in api("query", query=query)["result"]]
        result = api("query_range", query=query, start=time.time() - 60, end=time.time(), step=1)["result"]
        return [value for each in result for _, value in each["values"]]

    def empty():
        queries = panel_queries(
            namespace=job.namespace.name, job=job.name, __rate_interval="10s", __range="1m"
        )
        return [
            (title, query)
            for title, query, instant in queries
            if not any(math.isfinite(float(value)) for value in numbers(query, instant))
        ]

    with suppress(AssertionError):  # The line below says more.
        eventually(lambda: not empty(), seconds=30)
    assert not empty()


def test_the_variables_offer_the_job(job):
    for board in DASHBOARDS.values():
        for variable, expected in zip(
            board["templating"]["list"][1:], [job.namespace.name, job.name], strict=True
        ):
            series, _, label = variable["query"].removeprefix("label_values(").rstrip(")").rpartition(", ")
            match = {"match[]": series.replace("$namespace", job.namespace.name)}
            assert expected in api(f"label/{label}/values", **match)


def test_a_worker_that_is_cut_off_shows_and_trips_its_alert(job):
    here = f'{{namespace="{job.namespace.name}"}}'
    peers = {name: pod["status"] for name, pod in job.pods().items()}
    container = peers.pop("fp16-2-0")["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    tasks = map(str.split, run("ctr", "--namespace=k8s.io", "tasks", "list").splitlines())
    pid = next(task[1] for task in tasks if task[0] == container)

    def route(verb):
        for peer in peers.values():
            run("nsenter", f"--target={pid}", "--net", "ip", "route", verb, "blackhole", peer["podIP"])

    route("add")
    try:
        down = {"0 2", "1 2", "2 0", "2 1"}
        eventually(lambda: values(f"gossip_peer_up{here} == 0", "worker", "peer").keys() == down)
        eventually(lambda: values(f"gossip_members{here}", "worker") == {"0": 2, "1": 2, "2": 1})
        eventually(lambda: tripped(job) == {("GossipJobWorkerIsolated", "2")})
        queries = panel_queries(namespace=job.namespace.name, job=job.name, __rate_interval="", __range="")
        matrix = next(query for title, query, _ in queries if title == "Peer health")
        assert {cell for cell, age in values(matrix, "worker", "peer").items() if age > 1e6} == down
    finally:
        route("delete")
    eventually(lambda: not tripped(job))


def test_a_forced_overflow_shows_and_trips_its_alert(job):
    job.namespace.kubectl("exec", "fp16-1-0", "--", "touch", "/tmp/overflow")
    overflows = f'gossip_overflows_total{{namespace="{job.namespace.name}"}}'
    eventually(lambda: values(overflows, "worker") == {"0": 0, "1": 10, "2": 0})
    eventually(lambda: ("GossipJobOverflowStorm", "1") in tripped(job))


def test_a_pod_is_one_target_and_a_job_is_counted_until_it_is_deleted(job):
    ns = job.namespace
    here = f'{{namespace="{ns.name}", gossipjob="two-gpus"}}'
    ns.submit("two-gpus", gpusPerWorker=2).until(workers="1/1")
    eventually(lambda: {each["scrapeUrl"][-12:] for each in targets(pod="two-gpus-0-0")} == {"9400/metrics"})
    eventually(lambda: values(f"gossipjob_state{here} > 0", "state") == {"Running": 1})
    ns.evict("two-gpus-0-0")
    eventually(lambda: values(f"gossipjob_replacements_total{here} > 0", "reason") == {"Disrupted": 1})
    ns.kubectl("delete", "gossipjob", "two-gpus")
    eventually(lambda: not api("query", query=f'{{__name__=~"gossipjob_.*", {here[1:]}')["result"])
