"""All jobs: which need attention, and how the operator fares."""

from string import ascii_uppercase

from grafana_foundation_sdk.builders import table, timeseries
from grafana_foundation_sdk.models.dashboard import Dashboard, DynamicConfigValue

from dashboards import one_job
from dashboards.panels import Rows, fill, firing_alerts, frame, graph, grid, transform

JOBS = 'namespace=~"$namespace", gossipjob=~"$job"'
BY_JOB = "by (namespace, gossipjob)"


def all_jobs() -> Dashboard:
    rows: Rows = {
        "At a glance": [_jobs().span(18), firing_alerts(JOBS).span(6)],
        "Jobs": _totals(),
        "Operator": _operator(),
    }
    return fill(frame("gossipjob-jobs", "gossipjob / All jobs", many=True), rows)


def _jobs() -> table.Panel:
    columns = {
        "wanted": ("none", f"max {BY_JOB} (gossipjob_wanted_workers{{{JOBS}}})"),
        "ready": ("none", f"max {BY_JOB} (gossipjob_ready_workers{{{JOBS}}})"),
        "progress": ("percentunit", f"max {BY_JOB} (gossip_progress_ratio{{{JOBS}}})"),
        "loss": ("none", f"quantile {BY_JOB} (0.5, gossip_loss{{{JOBS}}})"),
        "steps a second": ("short", f"sum {BY_JOB} (rate(gossip_steps_total{{{JOBS}}}[$__rate_interval]))"),
        "edges down": ("none", f"sum {BY_JOB} (1 - gossip_peer_up{{{JOBS}}})"),
        "checkpoint age": ("s", f"max {BY_JOB} (gossip_checkpoint_age_seconds{{{JOBS}}})"),
    }
    state = f"group by (namespace, gossipjob, state) (gossipjob_state{{{JOBS}}} == 1)"
    # Grafana calls each query's column after its letter. The first has only its `state` label to show.
    names = {f"Value #{letter}": name for letter, name in zip(ascii_uppercase[1:], columns, strict=False)}
    url = (
        f"/d/{one_job.UID}?${{datasource:queryparam}}&${{__url_time_range}}"
        "&var-namespace=${__data.fields.namespace}&var-job=${__data.fields.gossipjob}"
    )
    queries = [state, *(query for _, query in columns.values())]
    panel = (
        grid("Jobs", "A job's name leads to its dashboard.", "string", queries)
        .with_transformation(transform("merge"))
        .with_transformation(
            transform("organize", excludeByName={"Time": True, "Value #A": True}, renameByName=names)
        )
        .override_by_name("gossipjob", [DynamicConfigValue("links", [{"title": "This job", "url": url}])])
    )
    for name, (unit, _) in columns.items():
        panel.override_by_name(name, [DynamicConfigValue("unit", unit)])
    return panel


def _totals() -> list[timeseries.Panel]:
    workers = {
        name: f"sum(max {BY_JOB} (gossipjob_{name}_workers{{{JOBS}}}))" for name in ("wanted", "ready")
    }
    states = f"sum by (state) (max by (namespace, gossipjob, state) (gossipjob_state{{{JOBS}}}))"
    replacements = f"sum by (reason) (increase(gossipjob_replacements_total{{{JOBS}}}[$__rate_interval]))"
    return [
        graph("Jobs by state", "An ended job counts until it is deleted.", "none", {"{{state}}": states}),
        graph("Workers", "Pods of all jobs. A lasting gap means a lack of room.", "none", workers),
        graph("Replacements", "Pods that were lost, by cause.", "short", {"{{reason}}": replacements}),
    ]


def _operator() -> list[timeseries.Panel]:
    buckets = "sum by (le) (rate(gossipjob_reconcile_duration_seconds_bucket[$__rate_interval]))"
    quantiles = {"99th percentile": 0.99, "median": 0.5}
    return [
        graph(
            "Reconcile time",
            "One pass over one job, with its calls to the API server.",
            "s",
            {name: f"histogram_quantile({q}, {buckets})" for name, q in quantiles.items()},
        ).span(12),
        graph(
            "Passes and errors",
            "A pass that fails is tried again. The operator's log has the cause.",
            "ops",
            {
                "passes": "sum(rate(gossipjob_reconcile_duration_seconds_count[$__rate_interval]))",
                "errors": "sum(rate(gossipjob_reconcile_errors_total[$__rate_interval]))",
            },
        ).span(12),
    ]
