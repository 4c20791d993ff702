"""Has a release store one of everything, with what it read back, in an archive for the tests.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/write.py tests/released/COMMIT.tar.xz

An archive is never written again. Each release that changes a format adds its own.
"""

import contextlib
import csv
import json
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

import kimijax
from kimijax.data import DataConfig, open_corpus

RUN = """
extends: tiny
model: {width: 16, layers: 2, pattern: [kda, mla], moe.experts: 4}
data.sources: [shards]
train: {steps: 60, batch_size: 4, seq_len: 32, log_every: 1, eval_tokens: 1024}
"""
STUDY = """
extends: smoke
base.data.sources: [shards]
base.train.eval_tokens: 1024
rungs: [{width: 8, tokens: 4096}, {width: 12, tokens: 8192}, {width: 16, tokens: 16384}]
"""
KIMIJAX = [sys.executable, "-m", "kimijax"]


def run(command):
    subprocess.run([*KIMIJAX, *command.split()], check=True)


def write_text():
    draw = random.Random(0)
    words = ["the", "a", "rung", "arm", "seed", "loss", "falls", "rises", "naïve", "模型"]
    texts = (" ".join(draw.choices(words, k=draw.randint(20, 80))) for _ in range(400))
    Path("text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def train_and_stop():
    process = subprocess.Popen([*KIMIJAX, "train", "run.yaml", "--out", "stopped"])
    metrics = Path("stopped/metrics.jsonl")
    while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 5):
        time.sleep(0.001)
    process.send_signal(signal.SIGTERM)
    process.wait()


def write_all():
    write_text()
    Path("run.yaml").write_text(RUN)
    Path("study.yaml").write_text(STUDY)
    run("prepare text.jsonl --tokenizer bpe:270 --set held_out=0.1 --out shards")
    train_and_stop()
    shutil.copytree("stopped", "finished")
    run("train run.yaml --out finished")
    run("ladder study.yaml --out study")
    run("export finished --out export-with-code")
    baseline = next(csv.DictReader(Path("study/results.csv").read_text().splitlines()))
    run(f"export study/{baseline['run']} --out export-deepseek-v3")
    run("import export-with-code --out imported")

    corpus = open_corpus(DataConfig(sources=["shards"]))
    tokens = next(corpus.train_batches(seed=0, batch_size=2, seq_len=32)).tokens
    models = ("finished", "imported", "export-with-code", "export-deepseek-v3")
    logits = {folder: kimijax.load(folder)(tokens).logits for folder in models}
    np.savez("expected.npz", tokens=tokens, fingerprint=corpus.fingerprint, **logits)


if __name__ == "__main__":
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        write_all()
        archive.add(".")
