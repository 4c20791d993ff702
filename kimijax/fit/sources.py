"""The kinds of noise in a ladder, and which rows share each."""

from collections.abc import Sequence

from kimijax.fit.layout import Row
from kimijax.fit.noise import Source, number_groups

Groups = dict[Source, tuple[int, ...]]

# The curve's misfit, which no seed changes. It is common to the arms, so it cancels from their
# difference and leaves only doubt about the curve's slope.
POINT = Source("point", lambda row: (row.size, row.branch))
BUDGET = Source("budget", lambda row: row.branch)
SOURCES = (
    Source("run", id),
    POINT,
    BUDGET,
    Source("seed", lambda row: row.result.seed),
    Source("seed at a size", lambda row: (row.result.seed, row.size)),
    Source("seed at a point", lambda row: (row.result.seed, row.size, row.branch)),
    Source("trunk", lambda row: row.trunk, may_dominate=True),
)
# Each size draws its weights afresh, so luck that follows one arm up the ladder is rare. Allowing
# for it leaves as few degrees of freedom as seeds, so that is done only when the residuals show it.
ARM_LUCK = Source(
    "seed in an arm", lambda row: (row.result.seed, row.result.arm), may_dominate=True
)
ARM_LUCK_EVIDENCE = 1.6


def distinct_groups(rows: Sequence[Row], sources: Sequence[Source]) -> Groups:
    """The sources that these rows can tell apart, from each other and from the arms."""
    arms = [row.result.arm for row in rows]
    groups: Groups = {}
    for source in sources:
        numbers = number_groups([source.group(row) for row in rows])
        varies_in_an_arm = len(set(zip(arms, numbers, strict=True))) > len(set(arms))
        if varies_in_an_arm and numbers not in groups.values():
            groups[source] = numbers
    return groups
