"""Held-out loss by learning rate and width, with and without muP, for AdamW and for Muon.

python experiments/mup/run.py runs/mup    # repeat the command to resume
"""

import csv
import itertools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from kimijax import params, sharding
from kimijax.data import open_corpus
from kimijax.evaluate.perplexity import evaluate
from kimijax.models import LanguageModel
from kimijax.runs.stages import stages_of
from kimijax.runtime import process
from kimijax.train import RunConfig, load_run_config
from kimijax.train.sharded_batch import to_devices
from kimijax.train.step import TrainStep

HERE = Path(__file__).parent
OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
PARAMETRISATIONS = "standard", "muP"
WIDTHS, BASE_WIDTH = (32, 64, 128, 256), 64
FIRST_RATE = 2.0**-7
SETTINGS = {
    "model": {"layers": 2, "pattern": ["kda", "mla"]},
    "train": {"steps": 200, "batch_size": 8, "seq_len": 64, "eval_tokens": 32_768},
}


class Arm(NamedTuple):
    optimizer: str
    parametrisation: str
    width: int

    def config(self) -> RunConfig:
        config = load_run_config(HERE / "../../configs/english.yaml", SETTINGS)
        base_width = BASE_WIDTH if self.parametrisation == "muP" else None
        model = config.model.resized(self.width).override({"mup_base_width": base_width})
        return config.override({"model": model.to_raw(), "optimizer": self.optimizer})


ARMS = [Arm(*arm) for arm in itertools.product(OPTIMIZERS, PARAMETRISATIONS, WIDTHS)]
Curve = dict[float, float]
"""Loss by rate."""


def trainer(config: RunConfig) -> Callable[[float], float]:
    """A function from a rate to a run's held-out loss. All its runs share one compiled step."""
    corpus, train = open_corpus(config.data), config.train
    config = config.fitted_to(corpus.tokenizer)
    train_step = TrainStep(config, LanguageModel.outline(config.model))
    shape = {"batch_size": train.batch_size, "seq_len": train.seq_len}

    def loss_at(lr: float) -> float:
        [stage] = stages_of(config.override({"optimizer.lr": lr}))
        model = LanguageModel.create(config.model, config.seed)
        state = train_step.initial_state(params.arrays(model))
        batches = corpus.train_batches(seed=config.seed, **shape)
        for step, batch in zip(range(train.steps), batches, strict=False):
            state, _ = train_step.jitted(
                state, to_devices(batch), np.float32(stage.learning_rate(step))
            )
        held_out = corpus.eval_batches(max_tokens=train.eval_tokens, **shape)
        trained = params.with_arrays(model, state.weights)
        loss = evaluate(trained, held_out, corpus.token_bytes).loss
        return loss if math.isfinite(loss) else math.inf

    return loss_at


def next_rate(curve: Curve) -> float | None:
    """The grid doubles, and grows until the lowest loss has two rates on each side."""
    best = min(curve, key=curve.__getitem__, default=FIRST_RATE)
    wanted = (best * 2.0**power for power in (0, -1, 1, -2, 2))
    return next((lr for lr in wanted if lr not in curve), None)


def best_rate(curve: Curve) -> float:
    """The bottom of a parabola in log rate, through the lowest loss and its neighbours."""
    best = min(curve, key=curve.__getitem__)
    a, b, _ = np.polyfit([-1, 0, 1], [curve[best / 2], curve[best], curve[best * 2]], 2)
    return float(best * 2 ** (-b / (2 * a)))


def read(path: Path) -> dict[Arm, Curve]:
    curves: dict[Arm, Curve] = {arm: {} for arm in ARMS}
    rows = list(csv.reader(path.read_text().splitlines())) if path.exists() else []
    for optimizer, parametrisation, width, lr, loss in rows[1:]:
        curves[Arm(optimizer, parametrisation, int(width))][float(lr)] = float(loss)
    return curves


def write(curves: dict[Arm, Curve], path: Path) -> None:
    rows = [(*arm, *point) for arm, curve in curves.items() for point in sorted(curve.items())]
    lines = [",".join(map(str, row)) + "\n" for row in [(*Arm._fields, "lr", "loss"), *rows]]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".tmp").write_text("".join(lines))
    path.with_suffix(".tmp").replace(path)


def sweep(path: Path) -> dict[Arm, Curve]:
    curves = read(path)
    for arm in sorted(ARMS, key=lambda arm: arm.width):
        loss_at = trainer(arm.config())
        while lr := next_rate(curves[arm]):
            curves[arm][lr] = round(loss_at(lr), 5)
            print(*arm, lr, curves[arm][lr], flush=True)
            write(curves, path)
    return curves


def plot(curves: dict[Arm, Curve], path: Path) -> None:
    figure = Figure((9, 6.4), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey="row")
    colours = colormaps["viridis"](np.linspace(0.85, 0, len(WIDTHS)))
    for axes, names in zip(
        panels.flat, itertools.product(OPTIMIZERS, PARAMETRISATIONS), strict=True
    ):
        for width, colour in zip(WIDTHS, colours, strict=True):
            curve = curves[Arm(*names, width)]
            axes.semilogx(*zip(*sorted(curve.items()), strict=True), "o-", c=colour, label=width)
            axes.axvline(best_rate(curve), c=colour, ls=":")
        title = f"{OPTIMIZERS[names[0]]}, {names[1]}"
        axes.set(title=title, xlabel="optimizer.lr (dotted: the best)", ylabel="Held-out loss")
        axes.label_outer()
    panels[0, 1].legend(title="Width", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def tabulate(curves: dict[Arm, Curve]) -> None:
    print("| Optimizer | Parametrisation |", *(f"{width} |" for width in WIDTHS), "Spread |")
    print("|---" * (len(WIDTHS) + 3) + "|")
    for optimizer, parametrisation in itertools.product(OPTIMIZERS, PARAMETRISATIONS):
        row = [curves[Arm(optimizer, parametrisation, width)] for width in WIDTHS]
        rates = [best_rate(curve) for curve in row]
        cells = (f"{best_rate(curve):.4f} ({min(curve.values()):.3f}) |" for curve in row)
        spread = f"{max(rates) / min(rates):.1f}x |"
        print(f"| {OPTIMIZERS[optimizer]} | {parametrisation} |", *cells, spread)


def main(out: str = "runs/mup") -> None:
    process.reuse_cpu_memory()
    process.use_compile_cache()
    jax.set_mesh(sharding.single_device())
    curves = sweep(Path(out) / "results.csv")
    write(curves, HERE / "results/results.csv")
    plot(curves, HERE / "results/transfer.svg")
    tabulate(curves)


if __name__ == "__main__":
    main(*sys.argv[1:])
