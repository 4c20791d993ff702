"""Time `kimijax report` and `kimijax plan` in this checkout and in another, in turns."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5


def seconds(checkout: Path, command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-P", "-m", "kimijax", *command],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        capture_output=True,
        check=True,
    )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="another checkout of kimijax")
    parser.add_argument("study", type=Path, help="a finished study that both can read")
    arguments = parser.parse_args()
    checkouts = arguments.other.resolve(), Path(__file__).resolve().parents[2]
    with tempfile.TemporaryDirectory() as scratch:
        study = shutil.copytree(arguments.study, f"{scratch}/study")
        for command in (["report", study], ["plan", "kimi-k2"]):
            # The first round only fills the caches of bytecode and fonts.
            _, *rounds = ([seconds(each, command) for each in checkouts] for _ in range(ROUNDS + 1))
            other, this = map(statistics.median, zip(*rounds, strict=True))
            print(f"{command[0]}: {this:.2f} s here, {other:.2f} s there, ratio {this / other:.2f}")


if __name__ == "__main__":
    main()
