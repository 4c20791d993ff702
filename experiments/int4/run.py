"""Train study.yaml, then score its exports: in full precision, rounded afterwards, and from QAT.

Usage: python run.py [STUDY_DIR]. It resumes, and writes results/ beside itself.
"""

import csv
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import kimijax
from kimijax.data import open_corpus
from kimijax.evaluate.perplexity import evaluate
from kimijax.export import export_model
from kimijax.sweeps import load_study, run_study
from kimijax.train import RunFolder

HERE = Path(__file__).parent
# The arm that is exported, and the format that it is rounded to then.
MODELS = {"full": ("full", None), "rounded": ("full", "int4"), "qat": ("qat", None)}
GAPS = {
    "Rounded after training, over full precision": ("rounded", "full"),
    "QAT, over full precision": ("qat", "full"),
    "QAT, over rounded after training": ("qat", "rounded"),
}


def held_out_loss(run: Path, quantize: str | None) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        model = kimijax.load(export_model(run, scratch, quantize=quantize, verified=False).out)
    config = RunFolder(run).config()
    corpus, train = open_corpus(config.data), config.train
    batches = corpus.eval_batches(
        batch_size=train.batch_size, seq_len=train.seq_len, max_tokens=train.eval_tokens
    )
    return evaluate(model, batches, corpus.token_bytes).loss


def compare(losses: dict[str, np.ndarray], figure: Path) -> None:
    """Student's interval for the mean of the differences within seeds."""
    _, axes = plt.subplots(figsize=(7.5, 2), layout="constrained")
    for name, (a, b) in GAPS.items():
        gaps = losses[a] - losses[b]
        low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
        print(f"| {name} | {gaps.mean():+.4f} | {low:+.4f} to {high:+.4f} |")
        axes.plot([low, high], [name, name], color="C0", linewidth=6, alpha=0.3)
        axes.plot(gaps, [name] * len(gaps), "o", color="C0")
    axes.axvline(0, color="grey", linewidth=1)
    axes.set(
        xlabel="Held-out loss, nats per token: each seed, and 95%", ylim=(len(GAPS) - 0.5, -0.5)
    )
    plt.savefig(figure, metadata={"Date": None})


def main(out: Path) -> None:
    if not (outcome := run_study(load_study(HERE / "study.yaml"), out)).to_raw()["complete"]:
        sys.exit(outcome.summary())
    with (out / "results.csv").open() as table:
        runs = {(row["arm"], int(row["seed"])): out / row["run"] for row in csv.DictReader(table)}
    seeds = sorted({seed for _, seed in runs})
    losses = {
        name: np.array([held_out_loss(runs[arm, seed], quantize) for seed in seeds])
        for name, (arm, quantize) in MODELS.items()
    }
    (results := HERE / "results").mkdir(exist_ok=True)
    with (results / "losses.csv").open("w") as table:
        rows = zip(seeds, *(x.round(6) for x in losses.values()), strict=True)
        csv.writer(table, lineterminator="\n").writerows([("seed", *losses), *rows])
    compare(losses, results / "gaps.svg")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/int4"))
