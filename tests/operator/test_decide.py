import pytest

from gossipjob.contract import Phase
from gossipjob_operator.decide import decide
from gossipjob_operator.ledger import nodes_to_avoid
from gossipjob_operator.report import duration
from gossipjob_operator.status import Is, Note
from gossipjob_operator.world import World
from tests.operator.builders import (
    CRASHED,
    EVICTED,
    FINISHED,
    NOW,
    TERMINATED,
    at,
    job,
    pending,
    pod,
    reading,
)

CLAIM = {"claimName": "models"}


def plan_for(job, *pods, now=NOW, **world):
    return decide(job, World(pods=pods, **world), now)


def after(plan, **spec):
    """The job once the plan's status is written."""
    return job(status=plan.status, **spec)


def actions(plan):
    return " ".join(
        [f"+{slot.index}-{slot.attempt}" for slot in plan.create]
        + [f"stop:{pod.index}-{pod.attempt}" for pod in plan.stop]
        + [f"delete:{pod.index}-{pod.attempt}" for pod in plan.delete]
    )


@pytest.mark.parametrize(
    ("spec", "pods", "state", "expected"),
    [
        ({}, [], "Pending", "+0-0 +1-0"),
        ({}, [pod(0), pod(1)], "Running", ""),
        ({}, [pod(0), pending(1)], "Running", ""),
        ({"workers": 1}, [pod(0, ready=False)], "Pending", ""),
        ({"workers": 1}, [pod(0, ready=False, silent=True)], "Running", ""),
        ({"workers": 3}, [pod(0), pod(1)], "Running", "+2-0"),
        ({"workers": 1}, [pod(0), pod(1), pending(2)], "Running", "delete:1-0 delete:2-0"),
        ({"backoffLimit": 0}, [pod(0), pod(1, 0, EVICTED)], "Running", "+1-1"),
        ({}, [pod(0), pod(1, 0, EVICTED, terminal=False, gone_by=at(-999))], "Running", "+1-1"),
        ({}, [pod(0), pod(1, 0, CRASHED)], "Running", ""),
        ({}, [pod(0), pod(1, 0, CRASHED, terminal=False)], "Running", "stop:1-0"),
        ({}, [pod(0), pod(1, 0, CRASHED), pod(1, 1, CRASHED), pod(1, 2)], "Running", "delete:1-0"),
        ({}, [pod(0), pod(1, 0), pod(1, 1)], "Running", "stop:1-0"),
        ({"workers": 1, "backoffLimit": 0}, [pod(0), pod(1, 0, CRASHED)], "Running", ""),
        ({"backoffLimit": 0}, [pod(0), pod(1, 0, CRASHED)], "Failed", "stop:0-0"),
        ({"backoffLimit": 0}, [pending(0), pod(1, 0, CRASHED)], "Failed", "delete:0-0"),
        ({"suspend": True}, [], "Suspended", ""),
        ({"suspend": True}, [pod(0), pending(1)], "Suspended", "delete:0-0 delete:1-0"),
        ({}, [pod(0, 0, FINISHED), pod(1)], "Finishing", ""),
        ({}, [pod(0, 0, FINISHED, terminal=False), pod(1)], "Finishing", "stop:0-0"),
        ({}, [pod(0, 0, FINISHED), pending(1)], "Complete", "delete:1-0"),
        ({}, [pod(0, 0, FINISHED), pod(1, 0, EVICTED)], "Complete", ""),
        ({"backoffLimit": 0}, [pod(0, 0, FINISHED), pod(1, 0, CRASHED)], "Complete", ""),
        ({"suspend": True}, [pod(0, 0, FINISHED), pod(1)], "Complete", "stop:1-0"),
        ({}, [pod(0), pod(1, 0, FINISHED), pod(1, 1)], "Running", ""),
        ({"output": CLAIM}, [], "Pending", ""),
    ],
)
def test_pods_decide_the_state_and_the_actions(spec, pods, state, expected):
    plan = plan_for(job(**spec), *pods)
    assert (plan.status.state, actions(plan)) == (state, expected)

    again = plan_for(after(plan, **spec), *pods, now=at(1))
    assert (again.status, again.events, actions(again)) == (plan.status, [], expected)


def test_a_job_that_is_being_deleted_is_left_alone():
    doomed = job()
    metadata = doomed.metadata.model_copy(update={"deletion_timestamp": NOW})
    plan = plan_for(doomed.model_copy(update={"metadata": metadata}))
    assert (plan.status, actions(plan)) == (doomed.status, "")


def crash_repeatedly(times, step=lambda attempt: 0, lifetime=1, ending=CRASHED, **spec):
    """The plan after each crash of worker 1, while worker 0 reports `step`."""
    current, plans = job(**spec), []
    for attempt in range(times):
        crashed = pod(1, attempt, ending, started_at=at(-lifetime))
        plans.append(plan_for(current, pod(0), crashed, readings={"job-0-0": reading(step(attempt))}))
        current = after(plans[-1], **spec)
    return plans


def test_the_wait_doubles_up_to_five_minutes_and_then_the_job_fails():
    *waiting, last = crash_repeatedly(9, backoffLimit=8)
    assert [plan.wake_at for plan in waiting] == [at(s) for s in (5, 10, 20, 40, 80, 160, 300, 300)]
    assert {plan.status.reason for plan in waiting} == {"BackOff"}
    assert actions(plan_for(after(waiting[0]), pod(0), now=at(5))) == "+1-1"
    assert (last.status.state, last.status.reason) == ("Failed", "BackoffLimitExceeded")
    assert "job-1-8 exited with code 1: ValueError" in last.status.message


def test_a_long_run_resets_the_wait():
    assert {plan.wake_at for plan in crash_repeatedly(3, lifetime=600)} == {at(5)}


def test_terminations_in_a_row_are_crashes():
    first, second, third = crash_repeatedly(3, ending=TERMINATED, backoffLimit=1)
    assert (actions(first), first.status.last_crash) == ("+1-1", None)
    assert (actions(second), second.wake_at) == ("", at(10))
    assert (third.status.state, third.status.reason) == ("Failed", "BackoffLimitExceeded")
    assert "job-1-2 exited with code 143" in third.status.message


@pytest.mark.parametrize(("ending", "lifetime"), [(TERMINATED, 600), (EVICTED, 1)])
def test_rare_terminations_and_any_number_of_disruptions_cost_nothing(ending, lifetime):
    plans = crash_repeatedly(3, ending=ending, lifetime=lifetime, backoffLimit=0)
    assert [actions(plan) for plan in plans] == ["+1-1", "+1-2", "+1-3"]


def test_one_bad_gpu_never_fails_a_job_that_progresses():
    plans = crash_repeatedly(200, step=lambda attempt: attempt + 1, backoffLimit=1)
    assert {plan.status.state for plan in plans} == {"Running"}
    assert [nodes_to_avoid(plan.status) for plan in plans[:2]] == [[], ["node"]]


def test_repeating_old_steps_is_not_progress():
    steps = [50, 20, 50]
    assert crash_repeatedly(3, step=steps.__getitem__, backoffLimit=2)[-1].status.state == "Failed"


def test_an_outage_that_crashes_every_worker_is_one_crash():
    pods = [pod(index, 0, CRASHED, node=f"node-{index}") for index in range(512)]
    plan = plan_for(job(workers=512, backoffLimit=1), *pods)
    assert (plan.status.state, len(plan.status.failing_nodes)) == ("Pending", 16)


@pytest.mark.parametrize(
    ("answer", "frozen_since", "hung"),
    [
        (reading(idle_seconds=59), {}, False),
        (reading(idle_seconds=60), {}, True),
        (reading(idle_seconds=999, phase=Phase.WAITING), {}, False),
        (reading(idle_seconds=999, phase=Phase.JOINING), {}, True),
        (None, {}, False),
        (None, {"job-0-0": at(-59)}, False),
        (None, {"job-0-0": at(-60)}, True),
    ],
)
def test_only_a_worker_that_should_be_stepping_can_hang(answer, frozen_since, hung):
    world = {"readings": {"job-0-0": answer} if answer else {}, "frozen_since": frozen_since}
    plan = plan_for(job(workers=1, hangTimeoutSeconds=60), pod(0, started_at=at(-999)), **world)
    assert actions(plan) == ("stop:0-0" if hung else "")
    assert ("Hung" in [event.reason for event in plan.events]) == hung


def test_the_starting_size_is_that_of_the_first_run():
    queued = plan_for(job(workers=2, suspend=True))
    started = plan_for(after(queued, workers=4))
    assert plan_for(after(started, workers=8), pod(0)).status.starting_workers == 4
    assert plan_for(after(started, workers=3)).status.starting_workers == 3  # no pod was ever made


@pytest.mark.parametrize(
    ("timeout", "seconds", "hung"), [(60, 599, False), (60, 600, True), (999, 998, False)]
)
def test_a_script_that_stays_outside_gossip_hangs_too(timeout, seconds, hung):
    outside = pod(0, ready=False, unready_since=at(-seconds))
    assert actions(plan_for(job(workers=1, hangTimeoutSeconds=timeout), outside)) == (
        "stop:0-0" if hung else ""
    )


@pytest.mark.parametrize(
    ("other", "seconds", "state", "crashed"),
    [
        (reading(5), 59, "Running", False),
        (reading(5), 60, "Running", True),
        (reading(100), 0, "Finishing", False),
        (reading(5, phase=Phase.WAITING), 0, "Finishing", False),
        (reading(99, idle_seconds=30), 0, "Finishing", False),
    ],
)
def test_exit_0_is_no_finish_while_another_worker_is_in_mid_job(other, seconds, state, crashed):
    pods = pod(0, 0, FINISHED, ended_at=NOW), pod(1)
    plan = plan_for(job(), *pods, now=at(seconds), readings={"job-0-0": reading(4), "job-1-0": other})
    assert (plan.status.state, actions(plan), bool(plan.status.last_crash)) == (state, "", crashed)


def test_a_crash_after_the_finish_is_named():
    plan = plan_for(job(), pod(0, 0, CRASHED), pod(1, 0, FINISHED))
    assert plan.status.state == "Complete"
    assert "job-0-0 exited with code 1" in plan.status.message


def test_a_finished_pod_is_not_lost_when_its_sidecar_is_stopped():
    finishing = plan_for(job(), pod(0, 0, FINISHED, terminal=False), pod(1))
    plan = plan_for(after(finishing), pod(0, 0, TERMINATED, stopping=True), pod(1))
    assert (plan.status, plan.losses, plan.events) == (finishing.status, [], [])


def test_a_resume_forgives_crashes_and_reads_the_claim_anew():
    once = {"access_modes": ["ReadWriteOnce"], "readings": {"job-0-0": reading(90)}}
    crashed = plan_for(job(output=CLAIM), pod(0), pod(1, 0, CRASHED), **once)
    suspended = plan_for(after(crashed, output=CLAIM, suspend=True))
    resumed = plan_for(after(suspended, output=CLAIM), access_modes=["ReadWriteMany"])
    assert (actions(resumed), resumed.status.furthest_step) == ("+0-0 +1-1", 0)
    assert suspended.status.since(Is.ON_ONE_NODE)
    assert not resumed.status.since(Is.ON_ONE_NODE)


def test_a_resume_waits_for_the_old_workers_to_save_but_not_for_ever():
    resumed = after(plan_for(job(workers=1, suspend=True), pod(0)), workers=1)
    leaving = pod(0, 0, EVICTED, terminal=False, gone_by=at(120))
    waiting = plan_for(resumed, leaving)
    assert (actions(waiting), waiting.wake_at) == ("", at(120))
    assert actions(plan_for(resumed)) == actions(plan_for(resumed, leaving, now=at(120))) == "+0-1"


def test_the_deadline_runs_from_the_last_resume():
    spec = {"workers": 1, "activeDeadlineSeconds": 100}
    started = plan_for(job(**spec), pod(0))
    assert started.wake_at == at(100)
    assert plan_for(after(started, **spec), pod(0), now=at(100)).status.reason == "DeadlineExceeded"

    suspended = plan_for(after(started, suspend=True, **spec), now=at(500))
    assert plan_for(after(suspended, **spec), now=at(600)).wake_at == at(700)


def test_workers_that_outstay_the_finish_are_stopped_and_then_the_job_expires():
    spec = {"hangTimeoutSeconds": 60, "ttlSecondsAfterFinished": 10}
    finishing = plan_for(job(**spec), pod(0, 0, FINISHED), pod(1))
    assert finishing.wake_at == at(60)
    complete = plan_for(after(finishing, **spec), pod(1), now=at(60))
    assert (complete.status.state, actions(complete), complete.wake_at) == ("Complete", "stop:1-0", at(70))
    assert not complete.expired
    assert plan_for(after(complete, **spec), now=at(70)).expired


@pytest.mark.parametrize(
    ("pods", "world", "reason", "message"),
    [
        ([], {"access_modes": None}, "ClaimNotFound", "models does not exist in team"),
        ([], {"refusal": Note("QuotaExceeded", "no room", True)}, "QuotaExceeded", "no room"),
        ([pending(0, obstacle=Note("Unschedulable", "full.", True))], {}, "Unschedulable", "job-0-0: full."),
        (
            [pending(0, obstacle=Note("Unschedulable", "full.", True))],
            {"access_modes": ["ReadWriteOnce"]},
            "Unschedulable",
            "all workers run on one node. To use several nodes",
        ),
        (
            [pending(0, obstacle=Note("Unschedulable", "in use.", True))],
            {"access_modes": ["ReadWriteOncePod"]},
            "Unschedulable",
            "only one worker can run",
        ),
        ([pending(0)], {"warnings": {"job-0-0": Note("FailedMount", "gone", True)}}, "FailedMount", "gone"),
    ],
)
def test_a_stuck_job_says_why_once(pods, world, reason, message):
    world = {"access_modes": ["ReadWriteMany"]} | world
    plan = plan_for(job(output=CLAIM), *pods, **world)
    assert plan.status.reason == plan.status.condition(Is.WORKERS_READY).reason == reason
    assert message in plan.status.message
    assert [event.reason for event in plan.events if event.warning] == [reason]
    assert plan_for(after(plan, output=CLAIM), *pods, **world).events == []


def test_progress_comes_from_the_furthest_worker_and_is_written_only_when_it_moves():
    readings = {"a": reading(42, loss=2.34567, eta_seconds=3700), "b": reading(41)}
    plan = plan_for(job(), pod(0), pod(1), readings=readings)
    assert (plan.status.progress, plan.status.loss, plan.status.eta) == ("42%", "2.346", "1h1m")
    for later in (reading(42, eta_seconds=9999), reading(0, phase=Phase.JOINING)):
        assert plan_for(after(plan), pod(0), pod(1), readings={"a": later}).status == plan.status


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.2, "0s"), (59.6, "1m0s"), (86399, "23h59m"), (90000, "1d1h")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text
