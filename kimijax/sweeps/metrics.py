"""The metrics by which a study measures its runs, and the one that its verdict is about."""

from collections.abc import Sequence
from dataclasses import dataclass

from kimijax.errors import UserError, suggest
from kimijax.evaluate.sets import COMMON
from kimijax.sweeps.grid import Design, GridPoint

_OF_TEXT = ("loss", "bits_per_byte")


@dataclass(frozen=True)
class Metric:
    """A metric is measured on the evaluation set `of_set`, or else on a run's own held-out data."""

    name: str
    of_set: str | None = None
    higher_is_better: bool = False

    @property
    def column(self) -> str:
        return f"{self.of_set}_{self.name}" if self.of_set else self.name

    def contents(self, point: GridPoint) -> str:
        """Return a digest of what the point's runs are scored on."""
        return point.sets[self.of_set].contents if self.of_set else point.corpus.contents


def metrics_of(design: Design) -> list[Metric]:
    """Return the metric of the verdict, and then the main metric of each other evaluation set."""
    points = list(design.points.values())
    _check_alike(points)
    sets = points[0].sets
    every = [Metric(name) for name in _OF_TEXT]
    if all(point.corpus.task or point.stages[-1].config.data.vision for point in points):
        every.append(Metric("accuracy", higher_is_better=True))
    every += [Metric(key, name, up) for name in sets for key, up in sets[name].metrics.items()]
    named = {metric.column: metric for metric in every}

    # Losses per token mean nothing across tokenizers.
    one_tokenizer = len({point.corpus.tokenizer.fingerprint for point in points}) == 1
    unit = "loss" if one_tokenizer else "bits_per_byte"
    for name, each in sets.items():
        named[name] = named[f"{name}_{unit if each.is_text else next(iter(each.metrics))}"]
    if COMMON in sets and sets[COMMON].is_text:
        named |= {name: named[f"{COMMON}_{name}"] for name in _OF_TEXT}

    asked = design.study.metric or unit
    if asked not in named:
        raise UserError(f"metric: the runs have no {asked!r}. {suggest(asked, named)}")
    if named[asked].name == "loss" and not one_tokenizer:
        raise UserError(
            f"metric: {asked} is per token, and the arms have different tokenizers. "
            f"Use {asked.removesuffix('loss')}bits_per_byte."
        )
    return list(dict.fromkeys([named[asked], *(named[name] for name in sets)]))


def _check_alike(points: Sequence[GridPoint]) -> None:
    first = points[0]
    for point in points[1:]:
        ours, theirs = ({n: s.contents for n, s in c.sets.items()}.items() for c in (point, first))
        for name, _ in sorted(ours ^ theirs):
            raise UserError(
                f"data.eval.{name} is not the same for arm {point.arm.name} at {point.rung} as for "
                f"{first.arm.name} at {first.rung}. State it once, in `base`."
            )
