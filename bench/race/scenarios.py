"""The links and the faults that a race may have."""

from dataclasses import dataclass

WORKERS = 4
PAUSE = 0.1  # from a kill until the replacement starts, as a share of the run


@dataclass(frozen=True, kw_only=True)
class Scenario:
    all_reduce_steps: float = 0  # how long the link takes over one in fp32; 0 leaves it unshaped
    round_trip: float = 0  # in seconds
    slowness: int = 1  # of the last worker
    kills: tuple[tuple[float, int], ...] = ()  # when, as a share of the run, and which worker

    def bits_per_second(self, weights: int, step_seconds: float) -> float:
        ring_bits = 32 * 2 * (WORKERS - 1) / WORKERS
        return ring_bits * weights / (self.all_reduce_steps * step_seconds)

    def slowness_of(self, index: int) -> int:
        return self.slowness if index == WORKERS - 1 else 1


SCENARIOS = {
    "fast": Scenario(),
    "slow": Scenario(all_reduce_steps=20),
    "delay": Scenario(all_reduce_steps=20, round_trip=0.05),
    "straggler": Scenario(all_reduce_steps=20, slowness=4),
    "spot": Scenario(all_reduce_steps=20, slowness=4, kills=((0.3, 1), (0.6, 2))),
    "crawl": Scenario(all_reduce_steps=200),
}
# Between `fast` and `slow`, to find where gossip overtakes DDP. These run only when named.
LINKS = {f"link-{steps:g}": Scenario(all_reduce_steps=steps) for steps in (1, 1.5, 2, 3, 4, 8)}
