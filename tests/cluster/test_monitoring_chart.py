"""The chart's monitoring objects, and whether they and the dashboards fit their published schemas."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.cluster.kube import CHART, run
from tests.monitoring import ALERTS, DASHBOARDS, PANELS

pytestmark = pytest.mark.usefixtures("late_setup")

WITH_CRDS = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]
PLUGINS = {"stat": "Stat", "table": "Table", "timeseries": "TimeSeries"}

# In JSON, an enum is its string.
PRELUDE = "type Json<T> = T extends string ? `${T}` : T extends object ? {[K in keyof T]: Json<T[K]>} : T;\n"


def rendered(*arguments):
    """The monitoring objects, by kind."""
    objects = {}
    for each in filter(None, yaml.safe_load_all(run("helm", "template", "gj", CHART, *arguments))):
        if each["kind"] in ("ConfigMap", "PodMonitor", "PrometheusRule"):
            objects.setdefault(each["kind"], []).append(each)
    return objects


@pytest.fixture
def type_errors(tmp_path):
    """What the TypeScript compiler says of (module, type, value) triples. A key too many is an error."""
    (tmp_path / "node_modules").symlink_to(Path(os.environ["MONITORING_TOOLS"], "node_modules"))

    def check(triples):
        lines = (
            f'const value{number}: Json<import("{module}").{name}> = {json.dumps(value)};'
            for number, (module, name, value) in enumerate(triples)
        )
        (tmp_path / "check.mts").write_text(PRELUDE + "\n".join(lines))
        options = ["--strict", "--noEmit", "--skipLibCheck", "--module", "preserve", "--target", "es2022"]
        command = ["node_modules/.bin/tsc", *options, "check.mts"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode and done.stdout + done.stderr

    return check


def panel_types(panel):
    kind = panel["type"]
    module = f"@grafana/schema/dist/esm/raw/composable/{kind}/panelcfg/x/{PLUGINS[kind]}PanelCfg_types.gen"
    if "options" in panel:
        yield module, "Options", panel["options"]
    if custom := panel["fieldConfig"]["defaults"].get("custom"):
        yield module, "FieldConfig", custom


def test_the_dashboards_fit_grafanas_schema(type_errors):
    boards = [("@grafana/schema", "Dashboard", board) for board in DASHBOARDS.values()]
    assert not type_errors([*boards, *(triple for panel in PANELS for triple in panel_types(panel))])


def test_that_check_can_fail(type_errors):
    graph = next(panel for panel in PANELS if panel["type"] == "timeseries")
    misspelt = {"schemaVersion": 41, "panels": [graph | {"gridPosition": {}}]}
    unknown_mode = graph | {"options": graph["options"] | {"tooltip": {"mode": "several", "sort": "asc"}}}
    errors = type_errors([("@grafana/schema", "Dashboard", misspelt), *panel_types(unknown_mode)])
    assert "gridPosition" in errors and "several" in errors


def test_the_monitors_and_rules_fit_prometheus_operators_schema(type_errors):
    objects = rendered(*WITH_CRDS)
    module = "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1"
    triples = [
        (f"{module}/{kind}", f"I{kind}", each)
        for kind in objects
        if kind != "ConfigMap"
        for each in objects[kind]
    ]
    assert len(triples) == 3 and not type_errors(triples)


def test_without_the_crds_there_are_only_the_dashboards(system):
    assert rendered().keys() == {"ConfigMap"}
    installed = system.get("configmaps", "--selector=grafana_dashboard=1")["items"]
    assert {name: json.loads(text) for each in installed for name, text in each["data"].items()} == DASHBOARDS


def test_the_values_reach_the_objects():
    values = "monitoring.labels.release=stack,monitoring.runbookUrl=https://wiki/a: b,watchNamespaces={ml}"
    objects = rendered(*WITH_CRDS, f"--set={values}")
    (workers, operator), (rule,) = objects["PodMonitor"], objects["PrometheusRule"]
    assert {each["metadata"]["labels"]["release"] for each in (workers, operator, rule)} == {"stack"}
    assert workers["spec"]["namespaceSelector"] == {"matchNames": ["ml"]}
    assert workers["spec"]["podMetricsEndpoints"][0]["relabelings"][2]["targetLabel"] == "gossipjob"
    rules = {each["alert"]: each for group in rule["spec"]["groups"] for each in group["rules"]}
    assert {name: each["expr"] for name, each in rules.items()} == {n: a["expr"] for n, a in ALERTS.items()}
    assert rules["GossipJobStalled"]["annotations"]["runbook_url"] == "https://wiki/a: b#gossipjobstalled"

    assert not rendered(
        *WITH_CRDS, "--set=monitoring.podMonitors=false,monitoring.alerts=false,monitoring.dashboards=false"
    )
