"""Least squares with shared noise: a linear mixed model, fitted by restricted likelihood.

Noise is a sum of sources, each drawing one offset per group of rows. Their variances come from
the residuals, and Satterthwaite's degrees of freedom carry the doubt about them into intervals.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, sparse

from kimijax.fit.results import Estimate

# A short ladder says little about how large each shared source is beside a row's own noise, so
# the log of that ratio has a wide normal prior.
_RATIO_CENTRE, _RATIO_SPREAD = -2.0, 4.0
# Shared sources that are really absent still claim a little variance, at the expense of the rows'
# own. This slope of the prior on its log gives that back.
_OWN_NOISE_TILT = 0.25
_LARGEST_LOG_RATIO = 20.0
_SMALLEST_LOG_VARIANCE = 2 * np.log(1e-7)
_SPARSE_ABOVE_ROWS = 150


@dataclass(frozen=True)
class Source:
    """A kind of noise. Rows with the same `group` share one draw of it.

    The prior never holds down a source that `may_dominate`, lest it narrow the intervals.
    """

    name: str
    group: Callable[[Any], Hashable]
    may_dominate: bool = False


@dataclass(frozen=True)
class Sources:
    """Which offsets reach which rows. The first source is each row's own noise."""

    kinds: list[Source]
    loadings: Any  # [rows, offsets], dense or sparse
    counts: Int[np.ndarray, " sources"]
    scale: Float[np.ndarray, " rows"]

    @classmethod
    def of(
        cls, groups: Mapping[Source, Sequence[Hashable]], scale: Float[np.ndarray, " rows"]
    ) -> Self:
        """From each row's group under each source, and the relative size of each row's noise."""
        numbers = np.array([number_groups(labels) for labels in groups.values()])
        counts = numbers.max(axis=1) + 1
        columns = (numbers + (counts.cumsum() - counts)[:, None]).ravel()
        rows = np.tile(np.arange(len(scale)), len(groups))
        loadings = np.zeros((len(scale), counts.sum()))
        loadings[rows, columns] = scale[rows]
        large = len(scale) > _SPARSE_ABOVE_ROWS
        return cls(list(groups), sparse.csr_array(loadings) if large else loadings, counts, scale)

    @cached_property
    def blocks(self) -> list[slice]:
        """Each source's columns of the loadings."""
        return [slice(*ends) for ends in itertools.pairwise([0, *self.counts.cumsum()])]

    def totals(self, values: Float[np.ndarray, " offsets"]) -> Float[np.ndarray, " sources"]:
        """Sums over each source's offsets."""
        return np.add.reduceat(values, self.counts.cumsum() - self.counts)

    def covariance(
        self, variances: Float[np.ndarray, " sources"]
    ) -> Float[np.ndarray, "rows rows"]:
        product = (self.loadings * np.repeat(variances, self.counts)) @ self.loadings.T
        return product.toarray() if sparse.issparse(product) else product


def number_groups(labels: Sequence[Hashable]) -> tuple[int, ...]:
    """Labels as numbers in order of appearance, so that equal groupings compare equal."""
    seen: dict[Hashable, int] = {}
    return tuple(seen.setdefault(label, len(seen)) for label in labels)


@dataclass(frozen=True)
class Noise:
    """The variance of each source, and the covariance of the estimates of their logs."""

    sources: Sources
    variances: Float[np.ndarray, " sources"]
    doubt: Float[np.ndarray, "sources sources"]

    @classmethod
    def guess(cls, sources: Sources, deviation: float) -> Self:
        count = len(sources.kinds)
        return cls(sources, np.full(count, deviation**2), np.eye(count))

    def deviations(self) -> dict[str, float]:
        """Each source's standard deviation, where the rows' scale is 1."""
        names = [kind.name for kind in self.sources.kinds]
        return dict(zip(names, np.sqrt(self.variances).tolist(), strict=True))

    @cached_property
    def whitener(self) -> Float[np.ndarray, "rows rows"]:
        """The matrix that turns residuals into independent ones of variance 1."""
        root = np.linalg.cholesky(self.sources.covariance(self.variances))
        return linalg.lapack.dtrtri(root, lower=True)[0]

    @cached_property
    def precision(self) -> Float[np.ndarray, "rows rows"]:
        return self.whitener.T @ self.whitener

    def estimate(
        self, value: float, variance: float, parts: Float[np.ndarray, " sources"]
    ) -> Estimate:
        """An estimate whose `variance` owes `parts` to the sources."""
        freedom = 2 * variance**2 / max(parts @ self.doubt @ parts, 1e-100)
        return Estimate(
            float(value), float(np.sqrt(max(variance, 0))), float(np.clip(freedom, 1, 1e6))
        )


@dataclass(frozen=True)
class Regression:
    """`targets = design @ coefficients + noise`; `ridge` is the precision of a prior at zero."""

    design: Float[np.ndarray, "rows coefficients"]
    targets: Float[np.ndarray, " rows"]
    ridge: Float[np.ndarray, " coefficients"]
    noise: Noise

    @cached_property
    def _weighted(self) -> Float[np.ndarray, "rows coefficients"]:
        return self.noise.precision @ self.design

    @cached_property
    def covariance(self) -> Float[np.ndarray, "coefficients coefficients"]:
        return np.linalg.inv(self.design.T @ self._weighted + np.diag(self.ridge))

    @cached_property
    def influence(self) -> Float[np.ndarray, "rows coefficients"]:
        """How much each target moves each coefficient."""
        return self._weighted @ self.covariance

    @cached_property
    def projector(self) -> Float[np.ndarray, "rows rows"]:
        """The precision of whatever the coefficients cannot explain."""
        return self.noise.precision - self.influence @ self._weighted.T

    def parts(self, weights: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " sources"]:
        """Each source's part in the variance of `weights @ targets`."""
        sources = self.noise.sources
        return self.noise.variances * sources.totals((sources.loadings.T @ weights) ** 2)

    def estimate(self, value: float, gradient: Float[np.ndarray, " coefficients"]) -> Estimate:
        """The error of a value that depends on the coefficients with this gradient."""
        variance = float(gradient @ self.covariance @ gradient)
        weights = self.influence @ gradient
        plain = self.noise.estimate(value, variance, self.parts(weights))
        return replace(plain, error=math.sqrt(plain.error**2 + self._weight_doubt(weights)))

    def _weight_doubt(self, weights: Float[np.ndarray, " rows"]) -> float:
        """The variance added by weighting rows with estimated noise (Kenward and Roger, 1997)."""
        sources = self.noise.sources
        owned = np.repeat(np.diag(self.noise.variances), sources.counts, axis=0)
        shifts = sources.loadings @ (owned * (sources.loadings.T @ weights)[:, None])
        return 2 * max(float(np.sum(self.noise.doubt * (shifts.T @ self.projector @ shifts))), 0)

    def with_fitted_noise(self, tolerance: float = 1e-4) -> "Regression":
        """Maximise the restricted likelihood, times the prior, by Fisher scoring."""
        sources = self.noise.sources
        count = len(sources.kinds)
        ratios = np.eye(count)[1:] - np.eye(count)[0]
        prior = ratios.T @ ratios / _RATIO_SPREAD**2 + 1e-9 * np.eye(count)
        caps = [0 if kind.may_dominate else np.inf for kind in sources.kinds[1:]]
        current = self
        for iteration in range(40):
            logs = np.log(current.noise.variances)
            score, information = current.score()
            # A variance that is heading for zero has this extra curvature in its log.
            curvature = information + prior + np.diag(np.maximum(-score, 0))
            score -= ratios.T @ np.minimum(ratios @ logs - _RATIO_CENTRE, caps) / _RATIO_SPREAD**2
            score[0] += _OWN_NOISE_TILT
            step = np.linalg.solve(curvature, score)
            # Full steps can cycle when the data are few, so the longest step allowed shrinks.
            step /= max(1.0, np.abs(step).max() / (4.0 * 0.9**iteration))
            own = max(logs[0] + step[0], _SMALLEST_LOG_VARIANCE)
            moved = own + np.clip(ratios @ (logs + step), -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
            moved = np.append(own, moved)
            if abs(score @ (moved - logs)) < tolerance:
                break
            current = replace(self, noise=replace(self.noise, variances=np.exp(moved)))
        return replace(self, noise=replace(current.noise, doubt=np.linalg.inv(information + prior)))

    def score(self) -> tuple[Float[np.ndarray, " sources"], Float[np.ndarray, "sources sources"]]:
        """The restricted likelihood's gradient in the log variances, and its information."""
        sources, variances = self.noise.sources, self.noise.variances
        projected = sources.loadings.T @ self.projector
        excess = sources.totals((projected @ self.targets) ** 2)
        squares = np.empty((len(variances), len(variances)))
        for index, block in enumerate(sources.blocks):
            overlap = projected[block] @ sources.loadings
            excess[index] -= np.trace(overlap[:, block])
            squares[index] = sources.totals(np.einsum("ij,ij->j", overlap, overlap))
        return variances * excess / 2, np.outer(variances, variances) * squares / 2
