"""What a refusal costs, how the cost grows below the limits, and what checksums add to a read."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from unittest import mock

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
HUNDRED = list(range(1, 101))
TASK = "--set data.task=palindrome"
PAST_LIMITS = {
    "An alias bomb": ("plan input.yaml", lambda: BOMB),
    "2,000 nested lists": ("plan input.yaml", lambda: "a: " + "[" * 2000 + "]" * 2000),
    "20,240,101 seeds": ("plan smoke --set seeds=20240101", str),
    "A grid of a million points": (
        "plan input.yaml",
        lambda: f"extends: smoke\ngrid: {dict.fromkeys('abc', HUNDRED)}",
    ),
    "A billion layers": ("train tiny --set model.layers=1000000000", str),
    "A width of a million": (f"train tiny {TASK} --set model.width=1048576", str),
    "A million rows of results": ("fit input.csv", lambda: "flops,loss\n" + "1e18,3\n" * 10**6),
    "A line of 200 MB": ("prepare input.jsonl", lambda: '{"text": "' + "a" * 2 * 10**8 + '"}'),
}


def words(count: int) -> str:
    return random.randbytes(3 * count).hex(" ", 3)


def conversations(count: int) -> str:
    turns = (
        [{"role": r, "content": words(30)} for r in ("user", "assistant")] for _ in range(count)
    )
    return "".join(json.dumps({"messages": messages}) + "\n" for messages in turns)


CHAT = "--set data.format=chat --set data.tokenizer=bytes+chat"
GROWING = {
    "Layers of a model, in `plan`": (
        61,
        f"plan input.yaml {TASK}",
        lambda n: f"extends: tiny\nmodel.layers: {n}",
    ),
    "Seeds of a study with 6 runs to each, in `plan`": (
        30,
        "plan input.yaml",
        lambda n: f"extends: smoke\nseeds: {n}",
    ),
    "Points of its grid, in `plan`": (
        10,
        "plan input.yaml",
        lambda n: f"extends: smoke\ngrid.optimizer.weight_decay: {[i / n for i in range(n)]}",
    ),
    "Rows of a CSV of text, in `prepare`": (
        50_000,
        "prepare input.csv",
        lambda n: "text\n" + "".join(f"{words(30)}\n" for _ in range(n)),
    ),
    "Conversations, in `plan`": (5000, f"plan tiny {CHAT} --data input.jsonl", conversations),
}


def measure(command: str, content: Callable[[], str]) -> tuple[str, bool]:
    """The seconds and peak memory of a fresh process with an empty cache, and if it succeeded."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if not (writer := os.fork()):  # A child starts with its parent's peak, so we stay small.
            for name in (word for word in command.split() if word.startswith("input.")):
                Path(name).write_text(content())
            os._exit(0)
        os.waitpid(writer, 0)
        start, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen(
            [sys.executable, "-m", "kimijax", *command.split()],
            env=os.environ | {"KIMIJAX_CACHE": "cache"},
            stdout=quiet,
            stderr=quiet,
        )
        _, status, usage = os.wait4(process.pid, 0)
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1000:,.0f} MB", not status


def added_by_checks(checked: Callable[[], object], unchecked: Callable[[], object]) -> str:
    """The median over alternating reads, from the page cache, where checks weigh the most."""

    def seconds(read: Callable[[], object]) -> float:
        start = time.perf_counter()
        read()
        return time.perf_counter() - start

    pairs = [(seconds(checked), seconds(unchecked)) for _ in range(16)][1:]
    share = statistics.median(slow / fast - 1 for slow, fast in pairs)
    return f"{statistics.median(fast for _, fast in pairs):.2f} s | {share:+.1%}"


def checksum_costs() -> None:
    import jax
    from orbax.checkpoint._src.serialization.types import NoCompression

    import kimijax
    from kimijax import checkpoint, params
    from kimijax.data import DataConfig, open_corpus, prepare_corpus
    from kimijax.export import export_model
    from kimijax.export.hf import safetensors
    from kimijax.models import LanguageModel
    from kimijax.storage import integrity
    from kimijax.train import RunFolder, RunRecord, load_run_config

    def batches(count: int = 100) -> None:
        corpus = open_corpus(DataConfig(sources=["shards"]))
        rows = corpus.train_batches(seed=0, batch_size=32, seq_len=2048)
        for _ in range(count):
            next(rows)

    def without(target: object, name: str, plain: Callable, read: Callable) -> Callable:
        return mock.patch.object(target, name, plain)(read)

    prepare_corpus(DataConfig(), Path("shards"))
    plain = without(integrity.CheckedArray, "read", lambda a, i, j: a._array[i:j], batches)
    print(f"| 100 batches of 32 x 2,048 tokens | {added_by_checks(batches, plain)} |")

    config = load_run_config("tiny", {"model.vocab_size": 257})
    config = config.override({"model": config.model.resized(1024, 8).to_raw()})
    weights = params.arrays(LanguageModel.create(config.model))
    codecs = {"run": checkpoint._Checksummed, "plain": NoCompression, "zstd": lambda: None}
    for name, codec in codecs.items():
        (folder := RunFolder(name)).write_setup(config, None)
        folder.write_record(RunRecord("finished", 0, 0, 0.0))
        with mock.patch.object(checkpoint, "_Checksummed", codec):
            writer = checkpoint.Writer(folder.checkpoints)
        writer.save(1, {}, weights=weights)
        writer.close()
    export_model("run", "export", verified=False)

    def load(path: str) -> Callable[[], object]:
        return lambda: jax.block_until_ready(kimijax.load(path))

    size = f"{sum(weight.nbytes for weight in weights.values()) / 1e6:.0f} MB"
    print(f"| Loading a checkpoint of {size} | {added_by_checks(load('run'), load('plain'))} |")
    print(f"| The same, against Orbax's default | {added_by_checks(load('run'), load('zstd'))} |")
    plain = without(safetensors, "_SUMS", "absent", load("export"))
    print(f"| Loading its export | {added_by_checks(load('export'), plain)} |")


def main() -> None:
    print("| Input | Refused in |\n|---|---|")
    for name, (command, content) in PAST_LIMITS.items():
        cost, succeeded = measure(command, content)
        print(f"| {name} | {'NOT REFUSED' if succeeded else cost} |", flush=True)
    print("\n| Input | Usual size | At that size | At ten times it |\n|---|---|---|---|")
    for name, (usual, command, write) in GROWING.items():
        results = [measure(command, lambda n=n, f=write: f(n)) for n in (usual, 10 * usual)]
        costs = " | ".join(cost if succeeded else "FAILED" for cost, succeeded in results)
        print(f"| {name} | {usual:,} | {costs} |", flush=True)
    print("\n| Read | Without checks | They add |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        checksum_costs()


if __name__ == "__main__":
    main()
