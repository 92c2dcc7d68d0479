"""Henderson's mixed-model equations for any fixed effects and random terms, and their restricted likelihood.

Where markers give the only random term, one eigendecomposition makes the records independent instead. Each step of the
search then costs almost nothing (Kang et al. 2008, Genetics 178: 1709).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from hsinet.breeding.elimination import Absorption, Factor
from hsinet.breeding.relatives.kinship import Genomic, Kinship
from hsinet.breeding.search import Slopes, Surface

_LEAST_RATIO = 1e-8  # stands in for zero, by which the equations cannot be divided
_FLOATS_AT_ONCE = 2**21
_FLOATS_KEPT = 2**26
_MOST_FIXED_CELLS = 5_000_000  # records × fixed columns, which the rotation holds dense
_SINGLE_PRECISION_FROM = 2_000  # lines; the decomposition is then twice as fast, and good to 5 digits


@dataclass(frozen=True)
class RandomTerm:
    """A random factor. Its levels are independent, unless it has a ``kinship``."""

    name: str
    role: str  # genetic, subject, population, site, random or plots
    level: np.ndarray  # (records,) codes from 0, or −1 for none
    size: int
    phenotypic: bool  # whether it counts in the variance that h² is a share of
    kinship: Kinship | None = None


def indicators(level: np.ndarray, size: int) -> sparse.csr_array:
    """(rows, size) with a 1 at each row's level, unless that is −1."""
    rows = np.flatnonzero(level >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, level[rows])), (len(level), size))


class EffectOrder:
    """Where each effect stands in the equations: the ``fixed`` columns, blocks first, then the terms in reverse."""

    def __init__(self, fixed: sparse.csr_array, blocks: int, terms: Sequence[RandomTerm]) -> None:
        self.fixed, self.blocks, self.terms = fixed, blocks, terms
        self.incidence = [indicators(term.level, term.size) for term in terms]
        self.matrix = sparse.hstack([fixed, *reversed(self.incidence)], "csr")
        self.size = self.matrix.shape[1]
        ends = self.size - np.cumsum([0, *(term.size for term in terms)])
        self.spans = [slice(int(start), int(stop)) for start, stop in zip(ends[1:], ends, strict=False)]
        self.kinship = terms[0].kinship
        self.dense = isinstance(self.kinship, Genomic)

    @cached_property
    def plan(self) -> Absorption:
        pattern, genetic = abs(self.matrix).T @ abs(self.matrix), self.spans[0].start
        if self.kinship is not None and not self.dense:
            pattern += sparse.block_diag([sparse.csr_array((genetic, genetic)), abs(self.kinship.precision)])
        return Absorption(pattern, (np.arange(self.size) >= genetic) & self.dense)

    def independent(self, known: np.ndarray) -> np.ndarray:
        """The fixed columns (columns,) that the ``known`` records tell from those before them."""
        blocks, others = self.fixed[known][:, : self.blocks], self.fixed[known][:, self.blocks :]
        count, kept = blocks.sum(0), np.zeros(others.shape[1], bool)
        if len(kept):
            cross, gram = (blocks.T @ others).toarray(), (others.T @ others).toarray()
            scale = np.sqrt(gram.diagonal().clip(1e-300))
            left = (gram - cross.T @ (cross / count.clip(1)[:, None])) / scale / scale[:, None]
            if left.diagonal().max() > 1e-9:
                _, order, rank, _ = lapack.dpstrf(left, tol=1e-9)
                kept[order[:rank] - 1] = True
        return np.r_[count > 0, kept]

    def placed(self, term: int, weights: sparse.sparray) -> sparse.csr_array:
        """Weights (count, levels) on one term's levels, as contrasts (count, equations)."""
        levels = np.arange(self.size)[self.spans[term]]
        return sparse.csr_array(weights @ indicators(levels, self.size))


def patterns(known: np.ndarray) -> list[np.ndarray]:
    """The columns of ``known`` (records, batch), in sets that are alike."""
    sets: dict[bytes, list[int]] = {}
    for trial, column in enumerate(np.packbits(known, axis=0).T):
        sets.setdefault(column.tobytes(), []).append(trial)
    return list(map(np.array, sets.values()))


def likelihood_surface(layout: EffectOrder, values: np.ndarray) -> Surface:
    """The likelihoods of standardised ``values`` (records, batch), in which NaN marks a missing one."""
    is_small = np.prod(layout.fixed.shape) <= _MOST_FIXED_CELLS
    if isinstance(layout.kinship, Genomic) and len(layout.terms) == 1 and is_small:
        return _rotated_surface(layout, layout.kinship.relationships, values)
    equations = Equations(layout, values)
    phenotypic = np.array([term.phenotypic for term in layout.terms[1:]], float)
    return Surface(
        equations.slopes, np.arange(values.shape[1]), phenotypic, equations.at_once, tolerance=1e-5
    )


class Equations:
    """The equations of a batch of standardised ``values`` (records, batch), in which NaN marks a missing one."""

    def __init__(self, layout: EffectOrder, values: np.ndarray) -> None:
        self.layout, plan, kinship = layout, layout.plan, layout.kinship
        self.known, self.values = ~np.isnan(values), np.nan_to_num(values)
        self.active = np.ones((layout.size, values.shape[1]), bool)  # the others' solutions are held at 0
        self.pattern, sets = np.zeros(values.shape[1], int), patterns(self.known)
        self.grams = np.zeros((plan.slots, len(sets)))
        for pattern, trials in enumerate(sets):
            known, independent = self.known[:, trials[0]], layout.independent(self.known[:, trials[0]])
            self.active[: len(independent), trials], self.pattern[trials] = independent[:, None], pattern
            rows = layout.matrix[known] @ sparse.diags_array(self.active[:, trials[0]].astype(float))
            slots, sums = plan.entries(rows.T @ rows)
            self.grams[slots, pattern] = sums
            self.grams[np.flatnonzero(~independent), pattern] = 1
        self.freedom = self.known.sum(0) - self.active[: layout.fixed.shape[1]].sum(0)
        # Each term's K⁻¹ as slots and values; that of markers is dense, and goes to the core instead.
        self.precisions = [
            (np.arange(span.start, span.stop), np.ones(span.stop - span.start)) for span in layout.spans
        ]
        if kinship is not None:
            precision = sparse.csr_array((1, 1)) if layout.dense else kinship.precision
            self.precisions[0] = plan.entries(precision, layout.spans[0].start)
        floats = plan.slots + plan.pairs + len(plan.core) ** 2 + len(values) * len(layout.terms)
        self.at_once = max(1, _FLOATS_AT_ONCE // floats)

    def solved(self, trials: np.ndarray, ratios: np.ndarray) -> tuple[Factor, np.ndarray]:
        """The factorised equations at these ratios (trials, terms), and their solutions (equations, trials)."""
        layout, ratios = self.layout, ratios.clip(_LEAST_RATIO)
        matrices = self.grams[:, self.pattern[trials]]
        for (slots, entries), ratio in zip(self.precisions, ratios.T, strict=True):
            matrices[slots] += entries[:, None] / ratio
        dense = (layout.kinship.precision, 1 / ratios[:, 0]) if layout.kinship and layout.dense else None
        factor = Factor(layout.plan, matrices, dense)
        right = (layout.matrix.T @ self.values[:, trials]) * self.active[:, trials]
        return factor, factor.solve(right[..., None])[..., 0]

    def slopes(self, trials: np.ndarray, ratios: np.ndarray) -> Slopes:
        layout, known, ratios = self.layout, self.known[:, trials], ratios.clip(_LEAST_RATIO)
        factor, solution = self.solved(trials, ratios)
        inverse = factor.inverse()
        traces, forms = np.zeros((2, *ratios.shape))  # tr(K⁻¹Cᵘᵘ) and uᵀK⁻¹u
        working = np.zeros((*known.shape, len(layout.terms)))
        for place, (term, span) in enumerate(zip(layout.terms, layout.spans, strict=True)):
            effects, (slots, entries) = solution[span], self.precisions[place]
            traces[:, place] = np.where(slots < layout.size, entries, 2 * entries) @ inverse[slots]
            if term.kinship and layout.dense:
                corner = factor.core_inverse[:, -term.size :, -term.size :]
                traces[:, place] = np.einsum("ij,nij->n", term.kinship.precision, corner)
            weighted = term.kinship.precision @ effects if term.kinship else effects
            forms[:, place] = (effects * weighted).sum(0)
            working[..., place] = known * (layout.incidence[place] @ effects) / ratios[:, place]

        left = known * (self.values[:, trials] - layout.matrix @ solution)
        right = (layout.matrix.T @ working.reshape(len(known), -1)).reshape(layout.size, *ratios.shape)
        right *= self.active[:, trials, None]
        information = working.transpose(1, 2, 0) @ working.swapaxes(0, 1)
        information -= right.transpose(1, 2, 0) @ factor.solve(right).swapaxes(0, 1)
        sizes = np.array([term.size for term in layout.terms])
        log_det = factor.log_det + np.log(ratios) @ sizes + (layout.kinship.log_det if layout.kinship else 0)
        squares = (left**2).sum(0) + (forms / ratios).sum(1)
        trace = (sizes - traces / ratios) / ratios
        return Slopes.of(squares, self.freedom[trials], log_det, trace, forms / ratios**2, information)


@dataclass(frozen=True)
class Solution:
    """One trial's effects. A *contrast* is a row of weights on them."""

    factor: Factor
    effects: np.ndarray  # (equations,) in the values' units, about their plain mean
    counted: np.ndarray  # (equations,) false for an effect that is held at zero
    mean: float

    def values(self, contrasts: sparse.csr_array) -> np.ndarray:
        return np.asarray(contrasts @ self.effects + 0.0)

    def errors(self, contrasts: sparse.csr_array) -> np.ndarray:
        """Their prediction error variances, over the residual variance."""
        counted = sparse.csr_array(contrasts @ sparse.diags_array(self.counted.astype(float)))
        return self.factor.variances(0, counted)


class Solver:
    """Solves for a batch of values, which are ``centre + spread · scaled`` (records, batch), a trial at a time."""

    def __init__(
        self, layout: EffectOrder, scaled: np.ndarray, centre: np.ndarray, spread: np.ndarray
    ) -> None:
        self.layout, self.scaled, self.centre, self.spread = layout, scaled, centre, spread
        self._kept: dict[int, Solution] = {}

    @cached_property
    def _equations(self) -> Equations:
        return Equations(self.layout, self.scaled)

    def values(self, trial: int) -> np.ndarray:
        return np.asarray(self.centre[trial] + self.spread[trial] * self.scaled[:, trial])

    def solution(self, trial: int, ratios: np.ndarray) -> Solution:
        """At the trial's variance ``ratios``, which must be the same whenever it is asked for."""
        if trial not in self._kept:
            plan = self.layout.plan
            if (len(self._kept) + 1) * (len(plan.core) ** 2 + plan.slots) > _FLOATS_KEPT:
                self._kept.clear()
            self._kept[trial] = self._solve(trial, ratios)
        return self._kept[trial]

    def _solve(self, trial: int, ratios: np.ndarray) -> Solution:
        layout, equations = self.layout, self._equations
        factor, solved = equations.solved(np.array([trial]), ratios[None])
        counted, known = equations.active[:, trial].copy(), equations.known[:, trial]
        for span, ratio in zip(layout.spans, ratios, strict=True):
            counted[span] = ratio > 0
        effects = solved[:, 0] * counted * self.spread[trial]
        weights = layout.fixed.T @ known.astype(float) / max(1, known.sum())
        weights[: layout.blocks] = counted[: layout.blocks] / max(1, counted[: layout.blocks].sum())
        return Solution(factor, effects, counted, self.centre[trial] + weights @ effects[: len(weights)])


# Markers alone


def _rotated_surface(layout: EffectOrder, relationships: np.ndarray, values: np.ndarray) -> Surface:
    """The likelihoods of standardised ``values`` (records, batch). Those that miss the same records share the work."""
    rotated = {}
    for trials in patterns(~np.isnan(values)):
        known = ~np.isnan(values[:, trials[0]])
        fixed = layout.fixed[known][:, layout.independent(known)].toarray()
        columns = np.hstack([fixed, values[known][:, trials]])
        eigenvalues, columns = _rotate(layout, relationships, known, columns)
        x, freedom = columns[:, : fixed.shape[1]], known.sum() - fixed.shape[1]
        for trial, y in zip(trials, columns[:, fixed.shape[1] :].T, strict=True):
            rotated[trial] = eigenvalues, x, y, freedom

    def slopes(trials: np.ndarray, ratios: np.ndarray) -> Slopes:
        sums = [_sums(*rotated[trial], ratio) for trial, ratio in zip(trials, ratios[:, 0], strict=True)]
        squares, freedom, log_det, trace, quadratic, information = np.array(sums).T
        return Slopes.of(
            squares, freedom, log_det, trace[:, None], quadratic[:, None], information[:, None, None]
        )

    return Surface(slopes, np.arange(values.shape[1]), np.zeros(0), values.shape[1])


def _rotate(
    layout: EffectOrder, relationships: np.ndarray, known: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lines' means on the eigenvectors, then the records' departures from them, which have no genetic variance."""
    lines, line, count = np.unique(layout.terms[0].level[known], return_inverse=True, return_counts=True)
    if not len(lines):
        return np.zeros(0), columns
    root = np.sqrt(count)
    means = layout.incidence[0][known][:, lines].T @ columns / count[:, None]
    weighted = relationships[np.ix_(lines, lines)] * root * root[:, None]
    if len(lines) >= _SINGLE_PRECISION_FROM:
        weighted = weighted.astype(np.float32)
    eigenvalues, vectors = linalg.eigh(weighted.T, overwrite_a=True, check_finite=False, driver="evd")
    within = (columns - means[line])[count[line] > 1]
    rotated = np.vstack([vectors.T @ (root[:, None] * means), within])
    return np.r_[eigenvalues.clip(0), np.zeros(len(within))], rotated


def _sums(eigenvalues: np.ndarray, x: np.ndarray, y: np.ndarray, freedom: int, ratio: float) -> list[float]:
    """What :meth:`Slopes.of` takes, for one trial."""
    weight = 1 / (1 + ratio * eigenvalues)
    weighted = x * weight[:, None]
    normal = weighted.T @ x
    spread = np.linalg.solve(normal, weighted.T)

    def project(vector: np.ndarray) -> np.ndarray:
        return np.asarray(weight * vector - weighted @ (spread @ vector))

    scaled = project(y)
    working = eigenvalues * scaled
    log_det = np.linalg.slogdet(normal)[1] - np.log(weight).sum()
    trace = eigenvalues @ (weight - np.einsum("ij,ji->i", weighted, spread))
    return [scaled @ (scaled / weight), freedom, log_det, trace, working @ scaled, working @ project(working)]
