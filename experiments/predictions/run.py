"""Leave the top of real ladders out, and count how often the prediction intervals hold it.

python -m experiments.predictions.run TABLE...
"""

import argparse
from pathlib import Path

import numpy as np

from tests.fit.backtest import LAWS, Trial, backtest, read

HEADER = """\
| Table | Law | Fits | Predictions | Held | Median width | Median miss | Median reach |
|---|---|---|---|---|---|---|---|"""


def line(table: str, law: str, fits: list[list[Trial]]) -> str:
    every = [trial for each in fits for trial in each]
    width, miss, reach = np.median([(t.width, t.miss, t.reach) for t in every], axis=0)
    held = np.mean([trial.held for trial in every])
    return (
        f"| {table} | {law} | {len(fits)} | {len(every)} | {held:.0%} | {width:.1%} | {miss:.1%} "
        f"| {reach:.2g}x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    tables = parser.parse_args().tables
    print(HEADER)
    for path in tables:
        for name, arms in read(path).items():
            for law in [*LAWS, "isoflop", "comparison"]:
                if fits := backtest(law, arms):
                    print(line(name, law, fits), flush=True)


if __name__ == "__main__":
    main()
