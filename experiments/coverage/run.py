"""How often the 95% intervals hold the truth, and how often they give a verdict."""

import argparse
import json

from tests.fit.simulate import WORLDS, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", help="by name; all by default")
    parser.add_argument("--studies", type=int, default=1000)
    options = parser.parse_args()
    for name in options.worlds or WORLDS:
        found = measure(WORLDS[name], options.studies, stream=list(WORLDS).index(name))
        print(json.dumps({"world": name, **found}), flush=True)


if __name__ == "__main__":
    main()
