"""How often the 95% intervals cover the truth, and how often no gain gets a verdict."""

import argparse
import json
from collections import Counter
from dataclasses import replace

import numpy as np
from simulate import MAIN, WORLDS, World

from kimijax.errors import UserError
from kimijax.fit import compare


def coverage(world: World, seeds: int, studies: int, stream: int) -> dict[str, float]:
    """The share of studies in which each interval holds the truth. A refusal is a miss."""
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
        hits["trend"] += trend is None or trend.low <= world.drift <= trend.high
        hits["held-out rung"] += bool(ahead.low <= loss <= ahead.high)
    return {name: count / studies for name, count in hits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["main", "others"])
    parser.add_argument("--studies", type=int, default=2000)
    options = parser.parse_args()
    worlds = {"known gain": MAIN, "no gain": replace(MAIN, gain=1.0)}
    if options.which == "others":
        worlds = WORLDS
    for stream, (name, world) in enumerate(worlds.items()):
        for seeds in (1, 3):
            shares = coverage(world, seeds, options.studies, stream)
            print(json.dumps({"world": name, "seeds": seeds, **shares}), flush=True)


if __name__ == "__main__":
    main()
