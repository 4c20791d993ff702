"""Time per token and cache bytes by context length, for the 3:1 hybrid and for full MLA.

Reading a prompt is quadratic, and a million tokens would take a CPU hours. A step's work does not
depend on what the cache holds, so here the caches are filled with noise up to each length.
"""

import resource
import time
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from kimijax.decode import Completion, Request
from kimijax.decode.runner import ActiveRequest, ModelRunner
from kimijax.models import LanguageModel
from kimijax.runtime import process
from kimijax.train import load_run_config

LENGTHS = [2**power for power in (10, 12, 14, 15, 16, 17, 20)]
MODELS = {"3:1 hybrid": "bench-hybrid", "Full MLA": "bench-mla"}
ROUNDS, STEPS = 5, 4


class Contender:
    def __init__(self, preset: str) -> None:
        config = load_run_config(preset, {"model.mixers.mla.rope": None}).model
        self.runner = ModelRunner(LanguageModel.create(config), 1, LENGTHS[-1], 128)
        histories, states = self.runner.cache
        self.per_token = sum(x.nbytes for x in histories) // LENGTHS[-1]
        self.fixed = sum(x.nbytes for x in states)
        self.rng = np.random.default_rng(0)
        histories[:] = [
            jax.device_put(self.rng.random(x.shape, np.float32), x.sharding) for x in histories
        ]

    def seconds_per_token(self, length: int) -> float:
        tokens = [1] * (length - STEPS + 1)
        active = ActiveRequest(
            Completion(Request(tokens)), tokens, self.rng, slot=0, computed=length - STEPS
        )
        began = time.perf_counter()
        for _ in range(STEPS):
            [(token, logprob)] = self.runner.decode([active])
            assert np.isfinite(logprob)
            tokens.append(token)
        return (time.perf_counter() - began) / STEPS


def plot(ms: np.ndarray, megabytes: np.ndarray) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    panels = [
        (ms, "Milliseconds per token", "The paper, on GPUs: 2.2x faster at 1M"),
        (megabytes, "Cache, MB", "The paper: up to 75% smaller"),
    ]
    for axes, (values, label, claim), share in zip(
        figure.subplots(1, 2), panels, (1 / 2.2, 0.25), strict=True
    ):
        for name, column in zip(MODELS, values.T, strict=True):
            axes.loglog(LENGTHS, column, "o-", label=name)
        axes.plot(LENGTHS[-1], share * values[-1, 1], "k*", markersize=11, label=claim)
        ticks = {2**10: "1k", 2**12: "4k", 2**14: "16k", 2**17: "128k", 2**20: "1M"}
        axes.set_xticks([*ticks], [*ticks.values()])
        axes.set_xticks([], minor=True)
        axes.set(xlabel="Tokens in the cache", ylabel=label)
        axes.legend(frameon=False)
    figure.savefig(Path(__file__).with_name("length.svg"), metadata={"Date": None})


def main() -> None:
    process.reuse_cpu_memory()
    process.use_compile_cache()
    contenders = [Contender(preset) for preset in MODELS.values()]
    rounds = [
        [[contender.seconds_per_token(n) for contender in contenders] for n in LENGTHS]
        for _ in range(1 + ROUNDS)
    ]
    ms = 1e3 * np.median(rounds[1:], axis=0)
    sizes = np.array([[c.fixed + n * c.per_token for c in contenders] for n in LENGTHS]) / 1e6
    print("| Tokens | Hybrid, ms | MLA, ms | Speed-up | Hybrid, MB | MLA, MB | Saving |")
    print("|---|---|---|---|---|---|---|")
    for n, (fast, slow), (small, large) in zip(LENGTHS, ms, sizes, strict=True):
        speed = f"{fast:.1f} | {slow:.1f} | {slow / fast:.1f}x"
        print(f"| {n:,} | {speed} | {small:,.1f} | {large:,.1f} | {1 - small / large:.0%} |")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
    plot(ms, sizes)


if __name__ == "__main__":
    main()
