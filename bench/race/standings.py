"""Who races in a scenario, and how they stand."""

from dataclasses import dataclass
from statistics import fmean

from bench.race.candidates import candidates
from bench.race.course import Course
from bench.race.methods import Alone, Gossip, Method
from bench.race.referee import Race
from bench.race.results import Results
from bench.race.score import Curve


@dataclass(frozen=True)
class Standing:
    method: Method
    results: list[dict]  # one a seed
    share: float


@dataclass(frozen=True)
class Heat:
    """All methods on one course, in one scenario."""

    course: Course
    scenario: str
    seeds: tuple[int, ...]

    @property
    def methods(self) -> list[Method]:
        return [Gossip(), *candidates(self.course.task, self.scenario)]

    def race(self, method: Method, seed: int) -> Race:
        # One worker has no link and meets no fault, so one run serves every scenario.
        return Race(self.course, "fast" if isinstance(method, Alone) else self.scenario, method, seed)

    def screening(self) -> list[Race]:
        """Gossip on every seed, and each rival's candidates on the first."""
        first = [self.race(method, self.seeds[0]) for method in self.methods]
        return first + [self.race(Gossip(), seed) for seed in self.seeds[1:]]

    def final(self, results: Results) -> list[Race]:
        """The rival that won the first seed, on the others."""
        curve = Curve(self.course, results)
        best = max(self._rivals(results), key=lambda each: curve.share(each.results[0]), default=None)
        return [self.race(best.method, seed) for seed in self.seeds[1:]] if best else []

    def best_rival(self, results: Results) -> Standing | None:
        """By its share on all the seeds that it ran, so it may not be the winner of the first."""
        return max(self._rivals(results), key=lambda each: each.share, default=None)

    def _rivals(self, results: Results) -> list[Standing]:
        return [each for each in self.standings(results).values() if each.method != Gossip()]

    def standings(self, results: Results) -> dict[str, Standing]:
        """For each method that has run, the candidate that did best on the first seed."""
        curve, best = Curve(self.course, results), {}
        screened = [method for method in self.methods if results.of(self.race(method, self.seeds[0]))]
        for method in screened:
            found = [result for seed in self.seeds if (result := results.of(self.race(method, seed)))]
            if method.name not in best or curve.share(found[0]) > curve.share(best[method.name].results[0]):
                best[method.name] = Standing(method, found, fmean(map(curve.share, found)))
        return best
