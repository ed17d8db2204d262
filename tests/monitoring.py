"""What the tests of metrics, alerts and dashboards read from the docs and the chart."""

import json
import re
from pathlib import Path
from string import Template

import yaml
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[1]
MONITORING = ROOT / "charts/gossipjob/monitoring"
DASHBOARDS = {file.name: json.loads(file.read_text()) for file in sorted(MONITORING.glob("dashboards/*"))}
PANELS = [panel for board in DASHBOARDS.values() for panel in board["panels"] if panel["type"] != "row"]
RULE_GROUPS = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in RULE_GROUPS for rule in group["rules"]}


def documented(prefix):
    """Each metric's type and own label, by name."""
    table = (ROOT / "docs/monitoring.md").read_text()
    rows = re.findall(rf"^\| `({prefix}\w+)` \| (\w+) \| (?:`(\w+)` )?\|", table, re.MULTILINE)
    return {name: (kind, label) for name, kind, label in rows}


def served(page, prefix):
    """The same, from a page of metrics."""
    metrics = {}
    for family in text_string_to_metric_families(page):
        labels = {label for sample in family.samples for label in sample.labels}
        own = " ".join(labels - {"worker", "namespace", "gossipjob", "le"})
        if family.name.startswith(prefix):
            metrics[family.name + "_total" * (family.type == "counter")] = (family.type, own)
    return metrics


def panel_queries(**variables):
    """Each query's panel, its text as Grafana would send it, and whether it asks for one instant."""
    for panel in PANELS:
        for target in panel["targets"]:
            yield panel["title"], Template(target["expr"]).substitute(variables), target["instant"]
