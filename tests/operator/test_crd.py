import re
import tomllib
from pathlib import Path

import yaml

from gossipjob_operator.crd import chart_template, crd

ROOT = Path(__file__).parents[2]
PARTS = crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]


def fields(schema, path):
    """Each field's path and schema, down to where the template becomes a Pod's."""
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}", field
        if not path.startswith("spec.template."):
            yield from fields(field, f"{path}.{name}")


def test_the_charts_crd_is_the_generated_one():
    up_to_date = (ROOT / "charts/gossipjob/templates/crd.yaml").read_text() == chart_template()
    assert up_to_date, "run: python -m gossipjob_operator.crd > charts/gossipjob/templates/crd.yaml"


def test_every_field_has_a_description():
    found = dict([*fields(PARTS["spec"], "spec"), *fields(PARTS["status"], "status")])
    assert {"spec.gossip.bits", "spec.template.spec.volumes", "status.slots.attempt"} <= found.keys()
    assert [path for path, field in found.items() if not field.get("description")] == []


def test_the_reference_lists_the_fields_of_the_spec():
    paths = {path.removeprefix("spec.") for path, _ in fields(PARTS["spec"], "spec")}
    groups = {"output", "gossip", "checkpoint"}
    expected = {path for path in paths if not path.startswith("template.")} - groups
    section = (ROOT / "docs/gossipjob.md").read_text().split("## Spec")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| `([\w.]+)`", section, re.MULTILINE)) == expected


def test_the_chart_and_the_examples_name_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((ROOT / "charts/gossipjob/Chart.yaml").read_text())["appVersion"] == version
    examples = "".join(path.read_text() for path in ROOT.glob("examples/*.yaml"))
    assert set(re.findall(r"gossipjob-worker:(\S+)", examples)) == {version}
