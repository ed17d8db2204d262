"""The settings that each rival tries in each scenario."""

from bench.race.collectives import Ddp, DdpBf16, LocalSgd, PowerSgd
from bench.race.diloco import Diloco
from bench.race.methods import Alone, Gossip, Method
from bench.race.scenarios import LINKS

NAMES = [method.name for method in (Gossip, Ddp, DdpBf16, PowerSgd, LocalSgd, Diloco, Alone)]


def candidates(task: str, scenario: str) -> list[Method]:
    if scenario in LINKS:
        return [DdpBf16()]
    return [
        Ddp(),
        DdpBf16(),
        PowerSgd(rank=4),
        PowerSgd(rank=8, bf16=True),
        LocalSgd(period=32),
        Diloco(fragments=4, interval=8, overlap=5, keep=0.5, outer_rate=1, momentum=0.5),
        Alone(),
    ]
