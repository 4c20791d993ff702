"""Simulated studies with a known gain. Nothing here is shared with the fitter."""

from dataclasses import dataclass, replace

import numpy as np

from kimijax.fit import Result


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

        results, held_out = [], []
        for arm, index, rung, budget in np.ndindex(2, seeds, self.rungs + 1, len(self.budgets)):
            name = ("baseline", "variant")[arm]
            seed = index if self.paired else index + arm * seeds
            size = self.span ** (rung / (self.rungs - 1))
            flops = self.smallest * size * self.budgets[budget] * self.flops_ratio**arm
            noise = (
                offset("run", arm, seed, rung, budget)
                + offset("trunk", arm, seed, rung)
                + offset("seed_at_rung", seed, rung)
                + offset("seed_in_arm", seed, arm)
                + offset("misfit", rung, budget)
            )
            loss = self.mean_loss(name, flops) + noise * size**-self.shrink + offset("seed", seed)
            off_balance = np.log(self.budgets[budget] / np.median(self.budgets)) - 0.5
            loss += self.imbalance * off_balance**2 * size**-self.exponent
            result = Result(name, flops, float(loss), seed)
            if self.labelled:
                result = replace(result, rung=rung, trunk=f"{name}-{seed}-{rung}")
            if rung < self.rungs and not (arm and rng.random() < self.missing):
                results.append(result)
            elif rung == self.rungs and arm and budget == 0:
                held_out.append(result)
        return results, held_out


PLAIN = World()
PAIRED = World(seed=0.006, seed_at_rung=0.004, shrink=0.15)
FULL = replace(PAIRED, budgets=(1, 2, 4), trunk=0.004, run=0.002)
QUICKSTART = World(
    rungs=4, smallest=1e11, span=30, floor=1.2, excess=1.9, exponent=0.17, gain=3.0, run=0.02,
    misfit=0.03,
)  # fmt: skip

MAIN = replace(FULL, budgets=(1, 3))

WORLDS = {
    "three branches per trunk": FULL,
    "the same, rungs and trunks unnamed": replace(FULL, labelled=False),
    "trunk noise dominant": replace(FULL, trunk=0.008, run=0.0005),
    "branches with no trunk noise": replace(PLAIN, budgets=(1, 2, 4)),
    "branches off the compute curve": replace(FULL, imbalance=0.05),
    "independent noise": PLAIN,
    "no floor": replace(PLAIN, floor=0.0, excess=3.8, exponent=0.054),
    "paired seeds, no trunks": PAIRED,
    "seed offsets 10x the noise": replace(PAIRED, seed=0.04, seed_at_rung=0.04),
    "seed offsets on all rungs only": replace(PAIRED, seed=0.02, seed_at_rung=0.0),
    "noise shrinks 6x": replace(PAIRED, shrink=0.35),
    "heavy tails": replace(PAIRED, tails=4),
    "different seeds per arm": replace(PAIRED, paired=False, seed=0.0),
    "a seed's luck differs by arm": replace(PAIRED, seed_in_arm=0.004),
    "missing rows, unmatched FLOPs": replace(PAIRED, missing=0.15, flops_ratio=1.3, labelled=False),
    "8 rungs, unnamed": replace(PAIRED, rungs=8, labelled=False),
    "3 rungs": replace(PAIRED, rungs=3),
    "4 tiny rungs, 3x gain, misfit": QUICKSTART,
    "the same, gain shrinking": replace(QUICKSTART, drift=0.8),
}
