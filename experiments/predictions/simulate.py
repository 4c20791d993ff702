"""Count how often prediction intervals hold a new run, where the truth is known.

python -m experiments.predictions.simulate [--tables 200]
"""

import argparse

from tests.fit.simulate_laws import REACHES, WORLDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=200)
    tables = parser.parse_args().tables
    print("| Truth |", *(f"{reach}x |" for reach in REACHES))
    print("|---" * (len(REACHES) + 1) + "|")
    for name, world in WORLDS.items():
        cells = zip(*world.measure(tables), strict=True)
        print(f"| {name} |", *(f"{held:.0%}, {width:.1%} |" for held, width in cells), flush=True)


if __name__ == "__main__":
    main()
