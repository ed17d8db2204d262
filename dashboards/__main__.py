"""Writes each dashboard into the chart, as JSON."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.all_jobs import all_jobs
from dashboards.one_job import one_job

FOLDER = Path(__file__).parents[1] / "charts/gossipjob/monitoring/dashboards"


def render() -> dict[str, str]:
    """Each file's text, by name."""
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {f"{each.uid}.json": encoder.encode(each) + "\n" for each in (all_jobs(), one_job())}


if __name__ == "__main__":
    for name, text in render().items():
        (FOLDER / name).write_text(text)
