"""What a study measures its runs by, and which of those measures its verdict is about."""

from collections.abc import Sequence
from dataclasses import dataclass

from kimijax.errors import UserError, suggest
from kimijax.evaluate.sets import COMMON
from kimijax.sweeps.grid import Cell, Design

_OF_TEXT = ("loss", "bits_per_byte")


@dataclass(frozen=True)
class Metric:
    """`of_set` names an evaluation set. Without one, it is of each run's own held-out data."""

    name: str
    of_set: str | None = None
    higher_is_better: bool = False

    @property
    def column(self) -> str:
        return f"{self.of_set}_{self.name}" if self.of_set else self.name

    def contents(self, cell: Cell) -> str:
        """A digest of what the cell's runs are scored on."""
        return cell.sets[self.of_set].contents if self.of_set else cell.corpus.contents


ACCURACY = Metric("accuracy", higher_is_better=True)


def metrics_of(design: Design) -> list[Metric]:
    """The verdict's own, then the main one of each other set."""
    cells = list(design.cells.values())
    _check_alike(cells)
    sets = cells[0].sets
    every = [Metric(name) for name in _OF_TEXT]
    if all(cell.corpus.task or cell.stages[-1].config.data.vision for cell in cells):
        every.append(ACCURACY)
    every += [Metric(key, name, up) for name in sets for key, up in sets[name].metrics.items()]
    named = {metric.column: metric for metric in every}

    # Losses per token mean nothing across tokenizers.
    one_tokenizer = len({cell.corpus.tokenizer.fingerprint for cell in cells}) == 1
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


def _check_alike(cells: Sequence[Cell]) -> None:
    first = cells[0]
    for cell in cells[1:]:
        ours, theirs = ({n: s.contents for n, s in c.sets.items()}.items() for c in (cell, first))
        for name, _ in sorted(ours ^ theirs):
            raise UserError(
                f"data.eval.{name} is not the same for arm {cell.arm.name} at {cell.rung} as for "
                f"{first.arm.name} at {first.rung}. State it once, in `base`."
            )
