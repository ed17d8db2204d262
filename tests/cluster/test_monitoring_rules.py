"""Alerts and dashboards on made-up series, with `promtool test rules`.

A sample is a minute. Each case changes a healthy job of four workers, and names all that ever fires.
"""

import json

import pytest

from tests.cluster.kube import run
from tests.monitoring import ALERTS, MONITORING, documented, panel_queries

pytestmark = pytest.mark.usefixtures("late_setup")

JOB = 'namespace="ml",gossipjob="gpt"'
STEPS = "gossip_steps_total"
OVERFLOWS = "gossip_overflows_total"
SCALE = "gossip_loss_scale"
NORMS = "gossip_step_grad_norm_sum"
MEMBERS = "gossip_members"
DISTANCE = "gossip_consensus_distance_ratio"
AGE = "gossip_checkpoint_age_seconds"
STEPPING, WAITING = 'gossip_phase{phase="stepping"}', 'gossip_phase{phase="waiting"}'
EDGE = 'gossip_peer_up{peer="9"}'
INTERVAL = "gossip_checkpoint_interval_seconds"
ERRORS = "gossipjob_reconcile_errors_total"
ALL = range(4)


def gauge(*spans):
    """From (value, minutes) spans. The last value holds to the end of the hour."""
    values = [value for value, minutes in spans for _ in range(minutes)]
    return values + [spans[-1][0]] * (61 - len(values))


def steady(value):
    return gauge((value, 0))


def counter(*spans):
    """From (rise a minute, minutes) spans."""
    rises = gauge(*spans)
    return [sum(rises[:minute]) for minute in range(len(rises))]


HEALTHY = {
    STEPS: counter((60, 0)),
    OVERFLOWS: counter((0, 33), (1, 1), (0, 0)),
    SCALE: gauge((1024, 33), (2048, 1), (1024, 0)),
    NORMS: counter((300, 3), (60, 0)),
    "gossip_step_grad_norm_count": counter((60, 0)),
    MEMBERS: steady(4),
    DISTANCE: steady(0.03),
    INTERVAL: steady(60),
    STEPPING: steady(1),
    WAITING: steady(0),
    EDGE: steady(1),
}


def worker(index, changes=None, *, born=0, gone=None):
    """A pod's series, with `changes` to a healthy worker's."""
    series = {}
    for name, values in (HEALTHY | (changes or {})).items():
        name, _, own = name.rstrip("}").partition("{")
        labels = f'{JOB},worker="{index}",pod="gpt-{index}-{born}",{own}'
        series[f"{name}{{{labels}}}"] = ["_"] * born + (values if gone is None else [*values[:gone], "stale"])
    return series


def operator(*states, furthest=1000):
    """Its series for a job that goes through (state, minutes) spans."""
    through = gauge(*states)
    return {
        ERRORS: steady(0),
        f"gossipjob_furthest_step{{{JOB}}}": steady(furthest),
        **{f'gossipjob_state{{{JOB},state="{s}"}}': [int(each == s) for each in through] for s in through},
    }


def job(changes=None, on=ALL, *, workers=ALL, gone=None):
    series = operator(("Running", 0))
    for index in workers:
        series |= worker(index, changes if index in on else None, gone=gone)
    return series


def preempted(minutes):
    """Worker 3 goes at minute 30, and its replacement comes so much later."""
    seen = {
        MEMBERS: gauge((4, 30), (3, minutes), (4, 0)),
        'gossip_peer_up{peer="3"}': gauge((1, 30), (0, 5), (1, 0)),
    }
    joining = {EDGE: gauge((0, 1), (1, 0)), MEMBERS: gauge((1, 1), (4, 0)), NORMS: counter((60, 0))}
    return job(seen, workers=range(3)) | worker(3, gone=30) | worker(3, joining, born=30 + minutes)


def ended(state, **options):
    return job(gone=20) | operator(("Running", 20), (state, 0), **options)


FIRST_OVERFLOWS = {OVERFLOWS: counter((12, 1), (0, 0)), SCALE: gauge((65536, 1), (16, 0))}
SLOW_FIRST_OVERFLOWS = {
    STEPS: counter((2, 0)),
    OVERFLOWS: counter((2, 8), (0, 0)),
    SCALE: gauge(*((65536 / 4**minute, 1) for minute in range(9))),
}
STOPS = {STEPS: counter((60, 20), (0, 0))}
WAITS = STOPS | {STEPPING: gauge((1, 20), (0, 0)), WAITING: gauge((0, 20), (1, 0))}

CASES = {
    "a healthy job": (job({AGE: steady(45)}, on=[0]), []),
    "a preemption": (preempted(1), []),
    "a preemption with no room for long": (preempted(15), []),
    "fp16's first overflows": (job(FIRST_OVERFLOWS), []),
    "the same at two steps a minute": (job(SLOW_FIRST_OVERFLOWS), []),
    "a finished job": (ended("Complete"), []),
    "a failed job": (ended("Failed"), ["Failed"]),
    "a suspended job": (ended("Suspended"), []),
    "a script that evaluates after training": (ended("Running"), []),
    "a new job that waits for room": (operator(("Pending", 0), furthest=0), []),
    "a pause of ten minutes": (job({STEPS: counter((60, 20), (0, 10), (60, 0))}), []),
    "workers that hang": (job(STOPS), ["Stalled"]),
    "all workers lost": (ended("Pending"), ["Stalled"]),
    "a scaler that probes often": (job({OVERFLOWS: counter((1, 0))}), []),
    "a scale that collapses": (job({SCALE: gauge((1024, 30), (1, 0))}, on=[1]), ["OverflowStorm 1"]),
    "a third of steps skipped": (job({OVERFLOWS: counter((0, 30), (20, 0))}, on=[1]), ["OverflowStorm 1"]),
    "one spike in the grad norm": (job({NORMS: counter((60, 30), (10**6, 1), (60, 0))}, on=[2]), []),
    "a grad norm that triples": (job({NORMS: counter((60, 30), (180, 0))}), []),
    "a grad norm that explodes": (
        job({NORMS: counter((60, 30), (3000, 0))}, on=[2]),
        ["GradNormExploding 2"],
    ),
    "a job of one worker": (job({MEMBERS: steady(1), EDGE: ["_"]}, workers=[0]), []),
    "edges down for two minutes": (job({EDGE: gauge((1, 30), (0, 2), (1, 0))}, on=[3]), []),
    "edges that never open": (job({EDGE: steady(0)}, on=[3]), ["WorkerIsolated 3"]),
    "two of five split off": (
        job({MEMBERS: gauge((5, 30), (2, 0))}, on=[3, 4], workers=range(5)),
        ["WorkerIsolated 3", "WorkerIsolated 4"],
    ),
    "a gap in the first minutes": (job({DISTANCE: gauge((0.5, 5), (0.03, 0))}), []),
    "replicas that part": (job({DISTANCE: gauge((0.03, 30), (0.4, 0))}), ["ReplicasDrifting"]),
    "a worker a third slower": (job({STEPS: counter((40, 0))}, on=[2]), []),
    "a leader whose data has ended": (job(WAITS | {AGE: counter((0, 20), (60, 0))}, on=[0]), []),
    "a worker four times slower": (job({STEPS: counter((15, 0))}, on=[2]), ["Straggler 2"]),
    "hourly checkpoints": (job({AGE: counter((60, 0)), INTERVAL: steady(3600)}, on=[0]), []),
    "checkpoints that fail": (job({AGE: counter((60, 0))}, on=[0]), ["CheckpointStale"]),
    "an operator's restart": ({ERRORS: gauge((0, 20), ("stale", 1), ("_", 3), (0, 0))}, []),
    "an operator that is gone": ({ERRORS: [0, 0, "stale"]}, ["OperatorDown"]),
}


def promtool(folder, series, expectations, *, rules=(), minute=60):
    """`expectations` maps a query to the label sets of its result, each with the value 1."""
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": " ".join(map(str, v))} for name, v in series.items()],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": s, "value": 1} for s in sets],
            }
            for query, sets in expectations.items()
        ],
    }
    file = folder / "case.json"
    file.write_text(json.dumps({"rule_files": list(map(str, rules)), "tests": [case]}))
    return run("promtool", "test", "rules", file)


@pytest.mark.parametrize(("series", "expected"), CASES.values(), ids=CASES)
def test_what_fires(tmp_path, series, expected):
    ever = 'group by (alertname, worker) (max_over_time(ALERTS{alertstate="firing"}[1h]))'
    alerts = (each.partition(" ") for each in expected)
    labels = [f'{{alertname="GossipJob{name}"' + f',worker="{i}"' * bool(i) + "}" for name, _, i in alerts]
    assert "SUCCESS" in promtool(tmp_path, series, {ever: labels}, rules=[MONITORING / "alerts.yaml"])


def test_every_alert_has_a_case_that_fires_it():
    assert {f"GossipJob{each.split()[0]}" for _, fired in CASES.values() for each in fired} == ALERTS.keys()


def test_the_dashboards_show_an_operator_that_is_down(tmp_path):
    queries = panel_queries(namespace="ml", job="gpt", __rate_interval="", __range="")
    shown = {query: ['{alertname="GossipJobOperatorDown"}'] for _, query, _ in queries if "ALERTS" in query}
    assert len(shown) == 2
    assert "SUCCESS" in promtool(tmp_path, {}, shown, rules=[MONITORING / "alerts.yaml"])


def test_no_panel_of_a_job_is_crowded_at_256_workers(tmp_path):
    series = {}
    for index in range(256):
        for name, (kind, label) in documented("gossip_").items():
            values = [(index + step) % 256 for step in (1, 2, 3)] if label == "peer" else ["a", "b"]
            if kind == "histogram":
                name, label, values = f"{name}_bucket", "le", [1, "+Inf"]
            for own in [f'{label}="{value}"' for value in values] if label else [""]:
                series[f'{name}{{{JOB},worker="{index}",{own}}}'] = [f"{index}+1x2"]
    queries = panel_queries(namespace="ml", job="gpt", __rate_interval="2m", __range="2m")
    of_workers = [query for _, query, _ in queries if "gossip_" in query]
    assert "SUCCESS" in promtool(
        tmp_path, series, {f"count({q}) <= bool 30": ["{}"] for q in of_workers}, minute=2
    )
