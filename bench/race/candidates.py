"""The settings that each rival tries in each scenario. A rival that cannot win there tries only one."""

from dataclasses import replace

from bench.race.collectives import Ddp, DdpBf16, LocalSgd, PowerSgd
from bench.race.diloco import Diloco
from bench.race.methods import Alone, Gossip, Method
from bench.race.scenarios import LINKS

NAMES = [method.name for method in (Gossip, Ddp, DdpBf16, PowerSgd, LocalSgd, Diloco, Alone)]

# A unit of rank costs about a hundredth of an fp32 all-reduce, and two thirds of a step can hide it.
POWER_SGD = {
    "fast": [PowerSgd(rank=16)],
    "slow": [PowerSgd(rank=4), PowerSgd(rank=8, bf16=True)],
    "delay": [PowerSgd(rank=16)],  # its three all-reduces a step take a second at any rank
    "straggler": [PowerSgd(rank=12)],  # the most that hides behind the straggler's backward pass
    "spot": [PowerSgd(rank=12)],
    "crawl": [PowerSgd(rank=2, bf16=True), PowerSgd(rank=4, bf16=True)],
}

# Workers stand still while they average: on the slow link, for a third or a fifth of the time.
LOCAL_SGD_PERIODS = {
    "fast": [2],
    "slow": [40, 80],
    "delay": [40, 80],
    "straggler": [40, 80],
    "spot": [40],  # a restart loses the round
    "crawl": [272],  # two rounds, and the second ends with the run
}

# Each overlap just covers a fragment's all-reduce, so the link is busy and workers hardly wait.
DILOCO_SCHEDULES = {
    "fast": Diloco(fragments=1, interval=2, overlap=0, keep=0),
    "slow": Diloco(fragments=4, interval=6, overlap=5),
    "delay": Diloco(fragments=2, interval=20, overlap=18),  # each all-reduce pays several round trips
    "straggler": Diloco(fragments=5, interval=8, overlap=4),  # in whole steps of the straggler's
    "spot": Diloco(fragments=5, interval=8, overlap=4),
    "crawl": Diloco(fragments=8, interval=28, overlap=27, momentum=0, ends_with_own=True),
}

# The best of a sweep in a one-process simulation of the slow link's schedule.
DILOCO_TUNINGS = {
    "gpt": [{}],
    "cnn": [{"keep": 0}, {"outer_rate": 0.7, "momentum": 0.9}],
    "lstm": [{"keep": 0}, {"outer_rate": 0.7, "momentum": 0.9}],
}


def candidates(task: str, scenario: str) -> list[Method]:
    if scenario in LINKS:
        return [DdpBf16()]
    local_sgds = [LocalSgd(period=period) for period in LOCAL_SGD_PERIODS[scenario]]
    dilocos = _dilocos(task, scenario)
    # Averaging shortens Adam's step, and a clipped one, for them too. Gossip makes up for that by itself.
    doubled = [dilocos[0], local_sgds[0]] if scenario == "slow" else [dilocos[0]]
    return [
        Ddp(),
        DdpBf16(),
        *POWER_SGD[scenario],
        *local_sgds,
        *dilocos,
        *(replace(each, rate=2) for each in doubled if scenario != "fast"),
        Alone(),
        Alone(rate=0.5),  # a quarter of the batch may want a lower rate
    ]


def _dilocos(task: str, scenario: str) -> list[Diloco]:
    schedule = DILOCO_SCHEDULES[scenario]
    if scenario in ("fast", "crawl"):
        return [schedule]
    tuned = [replace(schedule, **tuning) for tuning in DILOCO_TUNINGS[task]]
    # To keep nothing of a long overlap would waste half of all steps.
    return [replace(each, keep=schedule.keep) for each in tuned] if scenario == "delay" else tuned
