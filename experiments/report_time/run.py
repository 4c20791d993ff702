"""Time to fit and report a quickstart-sized study, and one of 1,000 runs."""

import argparse
import tempfile
import time
from pathlib import Path

from kimijax.fit import compare, read_table
from kimijax.report import write_report
from tests.report.simulate import KIMI, simulate

STUDIES = {
    "8-runs": {"arms": {"baseline": {}, "kimi": KIMI}, "rungs": [32, 48, 64, 96]},
    "1000-runs": {
        "arms": {"baseline": {}}
        | {f"kimi_{n}": KIMI | {"optimizer.weight_decay": n / 200} for n in range(1, 20)},
        "rungs": [32, 48, 64, 96, 128],
        "seeds": 10,
    },
}


def measure(folder: Path) -> None:
    start, wall = time.process_time(), time.perf_counter()
    compare(read_table(folder / "results.csv").results(), "baseline").to_raw()
    fitted = time.process_time()
    page = write_report(folder)
    reported = time.process_time()
    print(
        f"{folder.name}: fit {fitted - start:.1f} s and report {reported - fitted:.1f} s "
        f"of processor time, {time.perf_counter() - wall:.1f} s on the clock; "
        f"the page has {page.stat().st_size / 1e6:.2f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep, and reuse, the studies"
    )
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        for name, study in STUDIES.items():
            folder = (keep or Path(scratch)) / name
            measure(folder if (folder / "report.html").exists() else simulate(folder, study))


if __name__ == "__main__":
    main()
