"""Train the post-train preset on three seeds, and once with three times the SFT, then tabulate.

Usage: python run.py [FOLDER]. It resumes, and writes results/ beside itself.
"""

import asyncio
import csv
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

import kimijax
from kimijax.data.chat import Chat
from kimijax.decode import Engine
from kimijax.rl.collector import Collector
from kimijax.rl.tasks import task_pools
from kimijax.rollouts import EnginePolicy
from kimijax.train import RunFolder, load_run_config, train

RESULTS = Path(__file__).parent / "results"
RUNS = {f"seed-{seed}": {"seed": seed} for seed in range(3)}
RUNS["long-sft"] = {"stages.sft.steps": 2400, "stages.rl.steps": 1}


def habits(run: RunFolder) -> dict[str, float]:
    """The episodes of the evaluation before RL, parted by whether they show any working."""
    config = run.config()
    stage = config.stage_configs()["rl"]
    model = kimijax.load(run.checkpoints / str(config.stages["sft"].steps))
    engine = Engine(model, max_length=stage.train.seq_len, slots=stage.rl.slots)
    pools, _ = task_pools(stage.rl.environments, config.data.held_out)
    collector = Collector(stage.rl, pools, seed=0, steps=1, episodes=0)
    [episodes] = asyncio.run(
        collector.evaluate(EnginePolicy(engine, Chat(run.tokenizer())))
    ).values()
    worked = [e.reward for e in episodes if e.messages[-1].get("reasoning_content")]
    bare = [e.reward for e in episodes if not e.messages[-1].get("reasoning_content")]
    return {
        "prompts": len(episodes),
        "bare_share": len(bare) / len(episodes),
        "bare_accuracy": statistics.fmean(bare),
        "worked_accuracy": statistics.fmean(worked),
    }


def main(out: Path) -> None:
    _, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained")
    table = []
    for name, changes in RUNS.items():
        train(load_run_config("post-train", changes), out / name)
        run = RunFolder(out / name)
        rows = [row for row in run.metrics() if "eval_loss" in row]
        sft, rl = ([r for r in rows if ("eval_accuracy" in r) == played] for played in (0, 1))
        scores = {"sft_loss": sft[-1]["eval_loss"], "before": rl[0]["eval_accuracy"], **habits(run)}
        if name.startswith("seed"):
            scores["after"] = rl[-1]["eval_accuracy"]
            left.plot([r["step"] for r in sft], [r["eval_loss"] for r in sft], label=name)
            right.plot([r["step"] for r in rl], [r["eval_accuracy"] for r in rl])
        table.append({"run": name} | {key: round(value, 4) for key, value in scores.items()})
    left.set(title="SFT", xlabel="Step", ylabel="Held-out loss", ylim=(0, None))
    right.set(title="RL", xlabel="Step", ylabel="Held-out accuracy", ylim=(0, 1.02))
    left.legend()
    RESULTS.mkdir(exist_ok=True)
    plt.savefig(RESULTS / "curves.svg", metadata={"Date": None})
    with (RESULTS / "scores.csv").open("w") as file:
        writer = csv.DictWriter(file, table[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/post_train"))
