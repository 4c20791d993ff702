"""`python -m pallas_kernels`: check, tune and time the kernels, with only JAX installed."""

import argparse
import json
import logging
import sys

from pallas_kernels import backends, doctor
from pallas_kernels.self_check import HangError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pallas_kernels", description=doctor.__doc__)
    parser.add_argument("--op", action="append", choices=backends.OPS, help="only this; repeatable")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    logger = logging.getLogger("pallas_kernels")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        report = doctor.examine(arguments.op or backends.OPS)
    except HangError as error:
        sys.exit(f"error: {error}")
    print(report.summary(), file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        print(json.dumps(report.to_raw()))
    sys.exit(not report.ok)


if __name__ == "__main__":
    main()
