"""Simulated studies with a known gain. No noise or curve here is shared with the fitter."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kimijax.errors import UserError
from kimijax.fit import Result, compare
from kimijax.sweeps.config import Tuning
from kimijax.sweeps.lr_search import fit_rule, search


@dataclass(frozen=True)
class World:
    """A ladder's design, its true law and its noise (nats, at the smallest rung)."""

    rungs: int = 5
    smallest: float = 2e17
    span: float = 150.0
    budgets: tuple[float, ...] = (1.0,)
    floor: float = 1.6
    excess: float = 2.24  # loss above the floor at the smallest rung
    exponent: float = 0.0941
    gain: float = 1.2
    drift: float = 1.0  # factor on the gain per tenfold compute

    run: float = 0.004  # each endpoint's own
    trunk: float = 0.0  # shared by one run's branches
    seed: float = 0.0  # shared by a seed's runs in both arms, on every rung
    seed_at_rung: float = 0.0  # the same, drawn anew on each rung
    seed_in_arm: float = 0.0  # shared by a seed's runs in one arm
    misfit: float = 0.0  # shared by every arm and seed at one point
    shrink: float = 0.0  # noise falls as compute to this power
    tails: float = np.inf  # degrees of freedom of Student's t
    imbalance: float = 0.0  # nats times the squared log of a budget off the middle one
    surface: bool = False  # whether loss is a sum of powers of size and of tokens

    tuned_rungs: int = 0  # with none, every run has its best rate
    rate_exponents: tuple[float, float] = (-0.1, -0.5)  # of size, for each arm's best rate
    mistuning: float = 0.03  # the share of the loss that a squared error in log rate costs

    paired: bool = True
    labelled: bool = True  # whether rows name their rung and trunk
    missing: float = 0.0  # chance that a row of the variant is lost
    flops_ratio: float = 1.0  # the variant's FLOPs over the baseline's

    def mean_loss(self, arm: str, flops: float) -> float:
        decades = np.log10(flops / (self.smallest * self.span**0.5))
        gain = self.gain * self.drift**decades if arm == "variant" else 1.0
        return self.floor + self.excess * (gain * flops / self.smallest) ** -self.exponent

    def study(self, seeds: int, rng: np.random.Generator) -> list[Result]:
        return self.study_with_held_out(seeds, rng)[0]

    def study_with_held_out(
        self, seeds: int, rng: np.random.Generator
    ) -> tuple[list[Result], list[Result]]:
        """The ladder, and the variant's first branch on the rung above it."""
        draws: dict[tuple, float] = {}

        def offset(source: str, *group: object) -> float:
            if (source, *group) not in draws:
                plain = np.isinf(self.tails)
                draws[source, *group] = rng.normal() if plain else rng.standard_t(self.tails)
            return getattr(self, source) * draws[source, *group]

        @functools.cache
        def best_rate(arm: int, rung: int) -> float:
            smallest = 0.004 * np.exp(draws.setdefault(("rate", arm), rng.uniform(-0.7, 0.7)))
            return smallest * self._params(rung) ** self.rate_exponents[arm]

        def trained(arm: int, seed: int, rung: int, budget: int, rate: float | None) -> Result:
            name = ("baseline", "variant")[arm]
            size = self._params(rung) ** 2
            flops = self.smallest * size * self.budgets[budget] * self.flops_ratio**arm
            noise = (
                offset("run", arm, seed, rung, budget, rate)
                + offset("trunk", arm, seed, rung, rate)
                + offset("seed_at_rung", seed, rung)
                + offset("seed_in_arm", seed, arm)
                + offset("misfit", rung, budget)
            )
            loss = self.mean_loss(name, flops)
            if self.surface:  # Even the first budget has more tokens than is best for its size.
                excess = np.cosh(self.exponent * np.log(5 * self.budgets[budget]))
                loss = self.floor + (loss - self.floor) * excess
            loss += noise * size**-self.shrink + offset("seed", seed)
            off_balance = np.log(self.budgets[budget] / np.median(self.budgets)) - 0.5
            loss += self.imbalance * off_balance**2 * size**-self.exponent
            if rate:  # One that is too high costs more than one that is too low.
                miss = np.log(rate / best_rate(arm, rung))
                loss *= 1 + self.mistuning * miss**2 * (1.25 if miss > 0 else 0.75)
            result = Result(name, flops, float(loss), seed)
            if self.labelled:
                result = replace(result, rung=rung, trunk=f"{name}-{seed}-{rung}")
            return result

        rates = [self._tuned(functools.partial(trained, arm, 0)) for arm in range(2)]
        results, held_out = [], []
        for arm, index, rung, budget in np.ndindex(2, seeds, self.rungs + 1, len(self.budgets)):
            seed = index if self.paired else index + arm * seeds
            rate, regret = rates[arm][rung]
            result = replace(trained(arm, seed, rung, budget, rate), tuning_regret=regret)
            if rung < self.rungs and not (arm and rng.random() < self.missing):
                results.append(result)
            elif rung == self.rungs and arm and budget == 0:
                held_out.append(result)
        return results, held_out

    def _params(self, rung: int) -> float:
        """Over the smallest rung's."""
        return self.span ** (rung / (self.rungs - 1) / 2)

    def _tuned(self, trained: Callable[..., Result]) -> list[tuple[float | None, float | None]]:
        """Each rung's rate and its regret, as a study's own search and rule give them."""
        sizes = [round(1e7 * self._params(rung)) for rung in range(self.rungs + 1)]
        grid = Tuning(rates=(0.002, 0.004, 0.008))
        curves = [
            search(grid, sizes[rung], lambda rate, rung=rung: trained(rung, 0, rate).loss)
            for rung in range(self.tuned_rungs)
        ]
        if not (rule := fit_rule(curves)):
            return [(None, None)] * len(sizes)
        above = [(rule.at(size), rule.regret(size, rule.at(size))) for size in sizes[len(curves) :]]
        return [(curve.best, curve.regret) for curve in curves] + above


PLAIN = World()
PAIRED = World(seed=0.006, seed_at_rung=0.004, shrink=0.15)
FULL = replace(PAIRED, budgets=(1, 2, 4), trunk=0.004, run=0.002)
QUICKSTART = World(
    rungs=4, smallest=1e11, span=30, floor=1.2, excess=1.9, exponent=0.17, gain=3.0, run=0.02,
    misfit=0.03,
)  # fmt: skip

MAIN = replace(FULL, budgets=(1, 3))

WORLDS = {
    "main": MAIN,
    "three branches per trunk": FULL,
    "the same, rungs and trunks unnamed": replace(FULL, labelled=False),
    "trunk noise dominant": replace(FULL, trunk=0.008, run=0.0005),
    "branches with no trunk noise": replace(PLAIN, budgets=(1, 2, 4)),
    "branches off the compute curve": replace(FULL, imbalance=0.05),
    "a surface in size and tokens, 3x gain": replace(
        FULL, budgets=(1, 3, 10), surface=True, exponent=0.15, gain=3.0
    ),
    "independent noise": PLAIN,
    "no floor": replace(PLAIN, floor=0.0, excess=3.8, exponent=0.054),
    "paired seeds, no trunks": PAIRED,
    "seed offsets 10x the noise": replace(PAIRED, seed=0.04, seed_at_rung=0.04),
    "seed offsets on all rungs only": replace(PAIRED, seed=0.02, seed_at_rung=0.0),
    "noise shrinks 6x": replace(PAIRED, shrink=0.35),
    "heavy tails": replace(PAIRED, tails=4),
    "different seeds per arm": replace(PAIRED, paired=False, seed=0.0),
    "a seed's luck differs by arm": replace(PAIRED, seed_in_arm=0.004),
    "the same, unpaired noise": replace(PLAIN, seed_in_arm=0.004),
    "best rates scale differently": replace(PAIRED, tuned_rungs=2),
    "the same, tuned on one rung": replace(PAIRED, tuned_rungs=1),
    "the same, tuned on every rung": replace(PAIRED, tuned_rungs=5),
    "missing rows, unmatched FLOPs": replace(PAIRED, missing=0.15, flops_ratio=1.3, labelled=False),
    "8 rungs, unnamed": replace(PAIRED, rungs=8, labelled=False),
    "3 rungs": replace(PAIRED, rungs=3),
    "4 tiny rungs, 3x gain, misfit": QUICKSTART,
    "the same, gain shrinking": replace(QUICKSTART, drift=0.8),
}


def shares(world: World, seeds: int, studies: int, stream: int) -> Counter[str]:
    """The share of studies in which each thing happens. A refusal holds nothing."""
    rng = np.random.default_rng([stream, seeds])
    hits: Counter[str] = Counter()
    for _ in range(studies):
        results, held_out = world.study_with_held_out(seeds, rng)
        try:
            comparison = compare(results, "baseline")
        except UserError:
            continue
        verdict = comparison.verdicts["variant"]
        trend = verdict.trend
        loss = np.mean([result.loss for result in held_out])
        ahead = comparison.predict("variant", held_out[0].flops, seeds=seeds, branch=0)
        hits["multiplier"] += verdict.low <= world.gain <= verdict.high
        hits["trend"] += trend is not None and trend.low <= world.drift <= trend.high
        hits["held-out rung"] += bool(ahead.low <= loss <= ahead.high)
        hits[verdict.outcome] += 1
    return Counter({name: count / studies for name, count in hits.items()})


def measure(world: World, studies: int, stream: int) -> dict[str, float]:
    three, one = (shares(world, seeds, studies, stream) for seeds in (3, 1))
    equal = shares(replace(world, gain=1.0, drift=1.0), 1, studies, stream + 1000)
    return {
        **{name: three[name] for name in ("multiplier", "trend", "held-out rung")},
        "power": three["better"],
        "power with one seed": one["better"],
        "false verdicts with one seed": equal["better"] + equal["worse"],
    }
