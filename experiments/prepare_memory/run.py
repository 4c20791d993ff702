"""Peak memory of `kimijax prepare` on some text and on ten times as much."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

CASES = [
    ("one-file.txt", "bytes"),
    ("lines.jsonl", "bytes"),
    ("documents.jsonl.zst", "bytes"),
    ("documents.parquet", "bytes"),
    ("one-file.txt", "bpe:4096"),
]


def documents(megabytes: int) -> Iterator[str]:
    """The built-in corpus, over and over, with a number that makes each document different."""
    from kimijax.data import Source, read_documents

    size = 0
    for number, text in enumerate(itertools.cycle(read_documents(Source(path="python")))):
        if size >= megabytes * 10**6:
            return
        size += len(text.encode())
        yield f"# {number}\n{text}"


def write(path: Path, megabytes: int) -> None:
    import pyarrow.parquet
    import zstandard

    texts = documents(megabytes)
    if path.suffix == ".parquet":  # One row group, which is the hardest case for a reader.
        pyarrow.parquet.write_table(pyarrow.table({"text": list(texts)}), path, write_batch_size=16)
        return
    if path.name == "lines.jsonl":
        texts = (line for text in texts for line in text.splitlines())
    if path.suffix != ".txt":
        texts = (json.dumps({"text": text}) + "\n" for text in texts)
    opener = zstandard.open if path.suffix == ".zst" else open
    with opener(path, "wt", encoding="utf-8") as file:
        for text in texts:
            file.write(text)


def measure(name: str, tokenizer: str, megabytes: int) -> tuple[float, float]:
    """Peak resident megabytes and CPU seconds of one `prepare`, on Linux."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        # A child starts with its parent's peak, so the parent must never hold the text.
        command = [sys.executable, __file__, f"--megabytes={megabytes}", f"--write={path}"]
        subprocess.run(command, check=True)
        command = [sys.executable, "-m", "kimijax", "prepare", str(path), "--out", f"{folder}/out"]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen([*command, "--tokenizer", tokenizer], stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"prepare failed on {name}")
    return usage.ru_maxrss * 1024 / 10**6, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=10, help="the smaller of the two sizes")
    parser.add_argument("--write", type=Path, help="only write this input file")
    arguments = parser.parse_args()
    size = arguments.megabytes
    if arguments.write:
        write(arguments.write, size)
        return
    print(f"| Input | Tokenizer | Peak on {size} MB | Peak on {10 * size} MB | MB per CPU second |")
    print("|---|---|---|---|---|")
    for name, tokenizer in CASES:
        small, _ = measure(name, tokenizer, size)
        large, seconds = measure(name, tokenizer, 10 * size)
        cells = (
            name,
            tokenizer,
            f"{small:.0f} MB",
            f"{large:.0f} MB",
            f"{10 * size / seconds:.1f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
