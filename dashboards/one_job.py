"""One job: whether it learns, and which worker or edge is at fault.

No panel grows with the job. Each shows the spread over all workers, or names the few that are worst.
"""

from grafana_foundation_sdk.builders import stat, table, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model

from dashboards.panels import Rows, fill, firing_alerts, frame, graph, grid, number, thresholds, transform

UID = "gossipjob-job"
JOB = 'namespace="$namespace", gossipjob="$job"'
NAMED_WORKERS = 5
SHOWN_EDGES = 30
DOWN = 10**9  # stands for the age of an edge that is down, and so sorts first


def one_job() -> model.Dashboard:
    rows: Rows = {
        "At a glance": [*_headlines(), _peer_matrix().span(16), firing_alerts(JOB).span(8)],
        "Learning": _learning(),
        "Mixed precision": _mixed_precision(),
        "Throughput": _throughput(),
        "Peers": _peers(),
        "Restarts and resources": _restarts(),
    }
    return fill(frame(UID, "gossipjob / Job", many=False), rows)


def _now(name: str) -> str:
    return f"gossip_{name}{{{JOB}}}"


def _rate(name: str) -> str:
    return f"rate({_now(name)}[$__rate_interval])"


def _increase(name: str) -> str:
    return f"increase({_now(name)}[$__rate_interval])"


def _spread(values: str) -> dict[str, str]:
    return {"highest": f"max({values})", "median": f"quantile(0.5, {values})", "lowest": f"min({values})"}


def _extremes(pick: str, values: str, over_range: str) -> dict[str, str]:
    """The lines of a few workers. They are picked once, as `topk` alone would pick anew at each point."""
    picked = f"{pick}({NAMED_WORKERS}, max by (worker) ({over_range}))"
    return {"worker {{worker}}": f"max by (worker) ({values}) and {picked}"}


def _highest(name: str) -> dict[str, str]:
    return _extremes("topk", _now(name), f"max_over_time({_now(name)}[$__range] @ end())")


def _headlines() -> list[stat.Panel]:
    progress = _now("progress_ratio")
    time_left = f"quantile(0.5, (1 - {progress}) / (deriv({progress}[$__rate_interval]) > 0))"
    missing = f"max(gossipjob_wanted_workers{{{JOB}}} - gossipjob_ready_workers{{{JOB}}})"
    return [
        number("Progress", "The share of the job's budget that is spent.", "percentunit", f"max({progress})"),
        number("Time left", "At the present speed.", "s", time_left),
        number("Loss", "The median of the workers' latest.", "none", f"quantile(0.5, {_now('loss')})"),
        number("Steps a second", "Of all workers together.", "short", f"sum({_rate('steps_total')})"),
        number("Workers", "Those that Prometheus reaches.", "none", f"count({_now('members')})"),
        number("Workers missing", "Wanted and not ready.", "none", missing, red_from=1),
        number(
            "Edges down",
            "Each end counts. A lost worker's edges count for five minutes, or until it is replaced.",
            "none",
            f"sum(1 - {_now('peer_up')})",
            red_from=1,
        ),
        number(
            "Checkpoint age",
            "The training that would be lost if all workers died now.",
            "s",
            f"max({_now('checkpoint_age_seconds')})",
        ),
    ]


def _peer_matrix() -> table.Panel:
    ages = f"{_now('peer_exchange_age_seconds')} or ({_now('peer_up')} == 0) + {DOWN}"
    down = model.DashboardRangeMapOptions(DOWN, 2 * DOWN, model.ValueMappingResult("down", "red"))
    no_edge = model.DashboardSpecialValueMapOptions(
        model.SpecialValueMatch.NULL, model.ValueMappingResult(" ", "transparent")
    )
    filled = style.TableColoredBackgroundCellOptions(mode=style.TableCellBackgroundDisplayMode.BASIC)
    return (
        grid(
            "Peer health",
            f"Time since a worker (row) last exchanged with a peer (column), for the {SHOWN_EDGES} worst "
            "ends of edges. A red row and column is a worker at fault; a lone pair of cells is a link.",
            "s",
            [f"topk({SHOWN_EDGES}, max by (worker, peer) ({ages}))"],
        )
        .with_transformation(
            transform(
                "groupingToMatrix",
                rowField="worker",
                columnField="peer",
                valueField="Value",
                emptyValue="null",
            )
        )
        .thresholds(thresholds("green", {10: "yellow", 60: "red"}))
        .mappings([model.RangeMap(down), model.SpecialValueMap(no_edge)])
        .override_by_field_type("number", [model.DynamicConfigValue("custom.cellOptions", filled)])
        .override_by_field_type("string", [model.DynamicConfigValue("unit", "string")])
        .min_width(50)
    )


def _learning() -> list[timeseries.Panel]:
    buckets = f"sum by (le) ({_rate('step_grad_norm_bucket')})"
    quantiles = {"highest": 1, "99th percentile": 0.99, "median": 0.5}
    return [
        graph("Loss", "Each worker's latest batch.", "none", _spread(_now("loss"))),
        graph(
            "Grad norm",
            "Over every step, so no spike is missed. Each line is as coarse as the histogram's buckets.",
            "none",
            {name: f"histogram_quantile({q}, {buckets})" for name, q in quantiles.items()},
            log=True,
        ),
        graph(
            "Highest grad norms",
            "The workers with the highest peaks.",
            "none",
            _highest("grad_norm"),
            log=True,
        ),
        graph(
            "Learning rate",
            "Of the first parameter group: as the script sets it, and as the optimizer steps with it.",
            "sci",
            {
                "the script's": f"quantile(0.5, {_now('learning_rate')})",
                "boosted": f"quantile(0.5, {_now('learning_rate')} * {_now('rate_boost')})",
            },
        ),
        graph(
            "Clipped steps",
            "The share of steps whose gradient was clipped.",
            "percentunit",
            {"clipped": f"sum({_rate('clipped_steps_total')}) / sum({_rate('steps_total')})"},
        ),
        graph(
            "Reported values",
            "What the script passed to gossip.report, as a mean over workers.",
            "none",
            {"{{name}}": f"avg by (name) ({_now('reported')})"},
        ),
    ]


def _mixed_precision() -> list[timeseries.Panel]:
    share = f"{_rate('overflows_total')} / {_rate('steps_total')}"
    in_range = f"increase({_now('overflows_total')}[$__range] @ end())"
    return [
        graph(
            "Overflows",
            "The share of steps skipped, on the workers with the most. A few at the start are normal.",
            "percentunit",
            _extremes("topk", share, in_range),
        ),
        graph("Loss scale", "It halves at each overflow.", "short", _spread(_now("loss_scale")), log=True),
        graph(
            "Divergences",
            "Times that a worker's weights were not finite, and it took a peer's.",
            "short",
            {"divergences": f"sum({_increase('divergences_total')})"},
        ),
    ]


def _throughput() -> list[timeseries.Panel]:
    steps, seconds = _rate("steps_total"), _rate("time_seconds_total")
    in_range = f"deriv({_now('steps_total')}[$__range] @ end())"  # `rate` would take a newcomer for slow
    return [
        graph(
            "Samples a second",
            "Of all workers together.",
            "short",
            {"samples": f"sum({_rate('samples_total')})"},
        ),
        graph(
            "Slowest workers",
            "Steps a second, beside the job's median.",
            "short",
            _extremes("bottomk", steps, in_range) | {"median": f"quantile(0.5, {steps})"},
        ),
        graph(
            "Where the time goes",
            "Computing, waiting for data, and gossip's part of a step.",
            "percentunit",
            {"{{activity}}": f"sum by (activity) ({seconds}) / scalar(sum({seconds}))"},
        ),
    ]


def _peers() -> list[timeseries.Panel]:
    traffic = {way: f"sum({_rate(f'peer_{way}_bytes_total')})" for way in ("sent", "received")}
    failures = f"sum by (reason) ({_increase('peer_failures_total')})"
    return [
        graph(
            "Consensus distance",
            "How far apart peers' weights are, as a share of their norm.",
            "percentunit",
            _spread(_now("consensus_distance_ratio")),
        ),
        graph("Members seen", "The lines part when the job is split.", "none", _spread(_now("members"))),
        graph("Edge failures", "Edges that broke or would not open.", "short", {"{{reason}}": failures}),
        graph("Round trip", "The workers with the slowest edges.", "s", _highest("peer_round_trip_seconds")),
        graph(
            "Lateness",
            "Steps that an exchange takes to land. One is best; many slow the learning.",
            "none",
            _spread(_now("peer_lateness_steps")),
        ),
        graph(
            "Bits a value",
            "It falls to fit a slow link.",
            "none",
            _spread("8 * " + _now("peer_value_size_bytes")),
        ),
        graph("Traffic", "Coded weights, over all edges.", "Bps", traffic).span(12),
        graph(
            "Push-sum weight",
            "Always 1 when peers mix in pairs. Near 0, a worker sends and does not receive.",
            "none",
            _spread(_now("push_sum_weight")),
        ).span(12),
    ]


def _restarts() -> list[timeseries.Panel]:
    replacements = f"sum by (reason) (increase(gossipjob_replacements_total{{{JOB}}}[$__rate_interval]))"
    host = f'label_replace(max(process_resident_memory_bytes{{{JOB}}}), "kind", "host", "", "")'
    panels = [
        graph(
            "Workers",
            "Pods, as the operator counts them.",
            "none",
            {name: f"max(gossipjob_{name}_workers{{{JOB}}})" for name in ("wanted", "ready")},
        ),
        graph("Replacements", "Pods that were lost, by cause.", "short", {"{{reason}}": replacements}),
        graph(
            "Checkpoint failures",
            "Checkpoints that could not be written.",
            "short",
            {"failures": f"sum({_increase('checkpoint_failures_total')})"},
        ),
        graph(
            "Memory",
            "The fullest worker's: allocated and reserved on its GPU, and resident on its host.",
            "bytes",
            {"{{kind}}": f"max by (kind) ({_now('gpu_memory_bytes')}) or {host}"},
        ),
    ]
    return [panel.span(6) for panel in panels]
