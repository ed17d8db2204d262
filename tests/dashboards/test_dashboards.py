"""What can be told of the dashboards and alerts with no Prometheus. The rest is in tests/cluster."""

import re
from itertools import product

import pytest

from tests.monitoring import ALERTS, DASHBOARDS, PANELS, ROOT, documented

QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_json_is_what_the_generator_writes():
    from dashboards.__main__ import FOLDER, render

    committed = {file.name: file.read_text() for file in FOLDER.iterdir()}
    assert committed == render(), "run: python -m dashboards"


def test_each_panel_has_a_unit_a_description_and_the_chosen_data_source():
    for panel in PANELS:
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert {each["datasource"]["uid"] for each in [panel, *panel["targets"]]} == {"${datasource}"}


def test_rates_follow_the_zoom():
    """The one other window is the whole range, by which a panel picks its workers."""
    windows = {window for query in QUERIES for window in re.findall(r"\[.*?\](?: @)?", query)}
    assert windows == {"[$__rate_interval]", "[$__range] @"}


def test_a_query_about_jobs_heeds_both_variables():
    for query in QUERIES:
        for name, selector in re.findall(r"\b(gossip\w*_\w+)(\{.*?\})?", query):
            assert "reconcile" in name or ("$namespace" in selector and "$job" in selector), query


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_tile_the_page(name):
    places = [panel["gridPos"] for panel in DASHBOARDS[name]["panels"]]
    cells = [
        cell
        for at in places
        for cell in product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert sorted(cells) == list(product(range(24), range(places[-1]["y"] + places[-1]["h"])))


def test_dashboards_alerts_and_runbooks_name_only_metrics_that_exist():
    texts = [*QUERIES, *(rule["expr"] for rule in ALERTS.values()), (ROOT / "docs/runbooks.md").read_text()]
    named = set(re.findall(r"\bgossip(?:job)?_\w+", " ".join(texts)))
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in named} <= documented("gossip").keys()


def test_each_alert_links_to_its_runbook():
    assert re.findall("^## (.*)", (ROOT / "docs/runbooks.md").read_text(), re.MULTILINE) == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbooks.md#{name.lower()}"
