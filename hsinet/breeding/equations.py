"""Henderson's mixed-model equations for any fixed effects, random terms and traits, and their restricted likelihood.

Where markers give the only random term, one eigendecomposition makes the records independent instead. Each step of the
search then costs almost nothing (Kang et al. 2008, Genetics 178: 1709).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.linalg import lapack

from hsinet.breeding.covariances import RandomTerm, indicators
from hsinet.breeding.elimination import SINGULAR, Absorption, Factor, inverse_and_log_det, product
from hsinet.breeding.relatives.kinship import Genomic
from hsinet.breeding.search import Slopes, Surface
from hsinet.errors import InputError

_LEAST_RATIO = 1e-8  # stands in for zero, by which the equations cannot be divided
_HELD = 1e30  # on its diagonal, this holds a fixed effect at zero
_FLOATS_AT_ONCE = 2**21
_FLOATS_KEPT = 2**26
_MOST_FIXED_CELLS = 5_000_000  # records × fixed columns, which the rotation holds dense
_SINGLE_PRECISION_FROM = 2_000  # lines; the decomposition is then twice as fast, and good to 5 digits
_COSTLY_CORE = 1_200


class EffectOrder:
    """Where each effect stands in the equations: the ``fixed`` columns, blocks first, then the terms in reverse.

    ``stratum`` (records,) says which residual variance a record has, in codes from 0. By default there is one.
    """

    def __init__(
        self,
        fixed: sparse.csr_array,
        blocks: int,
        terms: Sequence[RandomTerm],
        stratum: np.ndarray | None = None,
        traits: int = 1,
    ) -> None:
        self.fixed = fixed
        self.blocks = blocks
        self.terms = terms
        self.traits = traits
        self.stratum = np.zeros(fixed.shape[0], int) if stratum is None else stratum
        self.strata = int(self.stratum.max()) + 1
        self.incidence = [term.incidence for term in terms]
        self.matrix = sparse.hstack([fixed, *reversed(self.incidence)], "csr")
        self.size = self.matrix.shape[1]
        ends = self.size - np.cumsum([0, *(term.size for term in terms)])
        self.spans = [slice(int(start), int(stop)) for start, stop in zip(ends[1:], ends, strict=False)]
        self.kinship = terms[0].kinship
        self.correlations = sum(term.field.correlations for term in terms if term.field)

    @cached_property
    def plan(self) -> Absorption:
        pattern = abs(self.matrix).T @ abs(self.matrix)
        is_dense = isinstance(self.kinship, Genomic)
        for term, span in zip(self.terms, self.spans, strict=True):
            if term.field or (term.kinship and not is_dense):
                row, column = term.structure.cells
                cells = row + span.start, column + span.start
                pattern += sparse.csr_array((np.ones(len(row)), cells), pattern.shape)
        return Absorption(pattern, (np.arange(self.size) >= self.spans[0].start) & is_dense, self.traits)

    @property
    def has_markers_alone(self) -> bool:
        """Whether a rotation can make the records independent."""
        is_alone = len(self.terms) == 1 and self.terms[0].weights is None and self.strata == 1
        return (
            isinstance(self.kinship, Genomic) and is_alone and np.prod(self.fixed.shape) <= _MOST_FIXED_CELLS
        )

    def independent(self, known: np.ndarray) -> np.ndarray:
        """The fixed columns (columns,) that the ``known`` records tell from those before them."""
        blocks = self.fixed[known][:, : self.blocks]
        others = self.fixed[known][:, self.blocks :]
        count = blocks.sum(0)
        kept = np.zeros(others.shape[1], bool)
        if len(kept):
            cross = (blocks.T @ others).toarray()
            gram = (others.T @ others).toarray()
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


def row_codes(columns: np.ndarray) -> np.ndarray:
    """Codes (records,) that are equal where the rows of a mask are, in the order of first appearance."""
    if columns.all():
        return np.zeros(len(columns), int)
    codes = np.zeros(len(columns), int)
    for byte in np.packbits(columns, axis=1).T:
        codes = pd.factorize(codes * 256 + byte)[0]
    return codes


@cache
def symmetric_basis(traits: int) -> np.ndarray:
    """(entries, traits, traits) what each entry of the upper triangle adds to a symmetric matrix."""
    first, second = np.triu_indices(traits)
    basis = np.zeros((len(first), traits, traits))
    basis[np.arange(len(first)), first, second] = basis[np.arange(len(first)), second, first] = 1
    return basis


class Parameters(NamedTuple):
    """A batch of models' covariances among the traits, which are positive definite."""

    terms: np.ndarray  # (batch, terms, traits, traits)
    residuals: np.ndarray  # (batch, strata, traits, traits)
    correlations: np.ndarray  # (batch, 2) of the field, or (batch, 0)


class Sums(NamedTuple):
    """What a batch of likelihoods and their derivatives are made of, as :meth:`Slopes.of` describes them.

    The parameters are the upper triangles of the terms' covariances, then of the residuals', then the correlations.
    """

    squares: np.ndarray  # (batch,)
    freedom: np.ndarray  # (batch,)
    log_det: np.ndarray  # (batch,)
    trace: np.ndarray  # (batch, parameters)
    quadratic: np.ndarray  # (batch, parameters)
    information: np.ndarray  # (batch, parameters, parameters)


@dataclass(frozen=True)
class Solved:
    """A batch of equations at given parameters, factorised and solved."""

    trials: np.ndarray
    parameters: Parameters
    factor: Factor
    effects: np.ndarray  # (equations, batch, traits, 1)
    precisions: np.ndarray  # (batch, terms, traits, traits) the inverses of the terms' covariances
    weights: np.ndarray  # (kinds, batch, traits, traits) those of the residuals', with 0 for a missing value
    log_det: np.ndarray  # (batch,) log|V| + log|XᵀV⁻¹X|


class Equations:
    """The equations of a batch of standardised ``values`` (records, batch, traits), in which NaN marks a missing one.

    Records of one *kind* have the same stratum and lack the same values, and so have the same weights.
    """

    def __init__(self, layout: EffectOrder, values: np.ndarray) -> None:
        self.layout = layout
        plan = layout.plan
        records, batch, traits = values.shape
        self.known = ~np.isnan(values)
        self.values = np.nan_to_num(values)[..., None]
        known = self.known.reshape(records, -1)
        sets = patterns(known)
        active = np.zeros((layout.fixed.shape[1], batch * traits), bool)
        for alike in sets:
            active[:, alike] = layout.independent(known[:, alike[0]])[:, None]
        self.active = active.reshape(-1, batch, traits)  # the fixed effects that can be estimated
        self.freedom = self.known.sum((0, 2)) - self.active.sum((0, 2))

        kind = row_codes(known[:, [alike[0] for alike in sets]]) * layout.strata + layout.stratum
        self.kind = pd.factorize(kind)[0]
        self._counts = np.bincount(self.kind)
        self._example = np.zeros(len(self._counts), int)  # a record of each kind
        self._example[self.kind] = np.arange(records)
        self._grams = self._grams_by_kind()
        self._slots = [
            plan.slots_of(*(span.start + index for index in term.structure.cells))
            for term, span in zip(layout.terms, layout.spans, strict=True)
        ]
        self._basis = symmetric_basis(traits)
        floats = (
            plan.slots + plan.pairs + len(plan.core) ** 2 + records * (len(layout.terms) + layout.strata - 1)
        )
        self.at_once = max(1, _FLOATS_AT_ONCE // floats)
        self._last: Solved | None = None

    def _grams_by_kind(self) -> sparse.csc_array:
        """``WᵀW`` over the records of each kind (slots, kinds), where W is the design matrix."""
        layout = self.layout
        matrix = self.layout.matrix
        kind_of_cell = np.repeat(self.kind, np.diff(matrix.indptr))
        column = matrix.indices
        keys = np.arange(layout.size)
        if len(self._counts) > 1:
            column, keys = pd.factorize(kind_of_cell * layout.size + matrix.indices)
        apart = sparse.csr_array((matrix.data, column, matrix.indptr), (matrix.shape[0], len(keys)))
        sums = (apart.T @ matrix).tocoo()
        kind, row = np.divmod(keys[sums.row], layout.size)
        upper = row <= sums.col
        cells = layout.plan.slots_of(row[upper], sums.col[upper]), kind[upper]
        return sparse.csc_array((sums.data[upper], cells), (layout.plan.slots, len(self._counts)))

    def solved(self, trials: np.ndarray, parameters: Parameters) -> Solved:
        """The equations of these trials. A search ends where its effects are wanted, so the last one is kept."""
        last = self._last
        if last and all(map(np.array_equal, (trials, *parameters), (last.trials, *last.parameters))):
            return last
        self._last = last = None  # its memory is needed
        self._last = self._solve(trials, parameters)
        return self._last

    def _solve(self, trials: np.ndarray, parameters: Parameters) -> Solved:
        layout = self.layout
        traits = layout.traits
        known = self.known[self._example][:, trials]
        both = known[..., None] & known[..., None, :]
        residuals = parameters.residuals[:, layout.stratum[self._example]].swapaxes(0, 1)
        weights, log_dets = inverse_and_log_det(np.where(both, residuals, np.eye(traits)))
        weights *= both
        matrices = (self._grams @ weights.reshape(len(weights), -1)).reshape(-1, *weights.shape[1:])
        held = ~self.active[:, trials]
        matrices[: len(held)] += _HELD * held[..., None] * np.eye(traits)
        log_det = self._counts @ log_dets - np.log(_HELD) * held.sum((0, 2))

        precisions, log_dets = inverse_and_log_det(parameters.terms)
        dense = None
        for place, (term, slots) in enumerate(zip(layout.terms, self._slots, strict=True)):
            entries, among_levels = term.structure.precision(parameters.correlations)
            matrices[slots] += entries[..., None, None] * precisions[:, place]
            log_det += term.size * log_dets[:, place] + traits * among_levels
            if term.structure.dense is not None:
                dense = term.structure.dense, precisions[:, place]
        factor = Factor(layout.plan, matrices, dense)
        effects = factor.solve(_times(layout.matrix.T, product(weights[self.kind], self.values[:, trials])))
        return Solved(trials, parameters, factor, effects, precisions, weights, log_det + factor.log_det)

    def sums(self, solved: Solved, with_residuals: bool = True) -> Sums:
        """A single residual variance is profiled out, and its derivative is not needed: see ``with_residuals``."""
        layout = self.layout
        parameters = solved.parameters
        inverse = solved.factor.inverse()
        weights = solved.weights[self.kind]
        left = self.values[:, solved.trials] - _times(layout.matrix, solved.effects)
        scaled = product(weights, left)  # Py
        squares = np.einsum("rnti,rnti->n", left, scaled)
        traces = []
        of_correlations = []
        for place, (term, span) in enumerate(zip(layout.terms, layout.spans, strict=True)):
            structure = term.structure
            effects = solved.effects[span]
            precision = solved.precisions[:, place]
            row, column = structure.cells
            twice = np.where(row == column, 1, 2)[:, None]
            errors = inverse[self._slots[place]]
            if structure.dense is None:
                entries = twice * structure.precision(parameters.correlations)[0]
                error = _weighted_sum(entries, errors)  # tr(K⁻¹Cᵘᵘ)
                form = _weighted_sum(entries, effects[row] * effects[column].mT)  # uᵀK⁻¹u
            else:
                corner = solved.factor.core_blocks[:, -term.size :, :, -term.size :]
                error = _dense_trace(structure.dense, corner)
                form = np.einsum("lnai,lnbi->nab", effects, _times(structure.dense, effects))
            squares += (form * precision).sum((1, 2))
            traces.append(_entries(term.size * precision - precision @ error @ precision))
            for which in range(structure.correlations):
                entries, log_det = structure.slopes(parameters.correlations, which)
                slope = (_weighted_sum(twice * entries, errors) * precision).sum((1, 2))
                of_correlations.append((layout.traits * log_det + slope)[:, None])
        if with_residuals:
            traces += self._residual_traces(solved, inverse)

        working = self._working_variates(solved, scaled if with_residuals else None)
        weighted = product(weights, working)
        right = _times(layout.matrix.T, weighted)
        information = _inner(working, weighted) - _inner(right, solved.factor.solve(right))
        trace = np.hstack(traces + of_correlations)
        quadratic = _inner(working, scaled)[..., 0]
        return Sums(squares, self.freedom[solved.trials], solved.log_det, trace, quadratic, information)

    def effect_slopes(self, solved: Solved) -> np.ndarray:
        """The derivatives (equations, batch, traits, parameters) of the effects by the parameters."""
        layout = self.layout
        weights = solved.weights[self.kind]
        scaled = product(weights, self.values[:, solved.trials] - _times(layout.matrix, solved.effects))
        working = self._working_variates(solved, scaled)
        slopes = -solved.factor.solve(_times(layout.matrix.T, product(weights, working)))
        for place, columns, moved in self._moved_effects(solved):
            slopes[layout.spans[place], ..., columns] += moved
        return slopes

    def _moved_effects(self, solved: Solved) -> Iterator[tuple[int, slice, np.ndarray]]:
        """``G′G⁻¹u`` (levels, batch, traits, parameters) of each term, after its place and its parameters' columns."""
        count = len(self._basis)
        for place, (term, span) in enumerate(zip(self.layout.terms, self.layout.spans, strict=True)):
            effects = solved.effects[span]
            scaled = product(solved.precisions[:, place], effects)
            yield place, slice(place * count, (place + 1) * count), _by_entry(scaled)
            if own := term.structure.correlations:
                correlations = solved.parameters.correlations
                moved = [term.structure.moved(correlations, which, effects[..., 0]) for which in range(own)]
                yield place, slice(-own, None), np.stack(moved, -1)

    def _working_variates(self, solved: Solved, scaled: np.ndarray | None) -> np.ndarray:
        """``V′Py`` (records, batch, traits, parameters). Those of the residuals need Py, as ``scaled``."""
        layout = self.layout
        count = len(self._basis)
        matrices = len(layout.terms) + (0 if scaled is None else layout.strata)
        shape = len(self.kind), len(solved.trials), layout.traits, matrices * count + layout.correlations
        working = np.zeros(shape)
        for place, columns, moved in self._moved_effects(solved):
            working[..., columns] = _times(layout.incidence[place], moved)
        if scaled is not None:
            for stratum in range(layout.strata):
                records = layout.stratum == stratum
                start = (len(layout.terms) + stratum) * count
                working[records, ..., start : start + count] = _by_entry(scaled[records])
        return working

    def _residual_traces(self, solved: Solved, inverse: np.ndarray) -> list[np.ndarray]:
        """tr(PV′) (batch, entries) for the residual covariances of each stratum."""
        layout = self.layout
        weights = solved.weights
        twice = np.where(np.arange(len(inverse)) < layout.size, 1, 2)[:, None, None, None]
        errors = _times(self._grams.T, inverse * twice)  # of the fitted values, summed over each kind
        by_kind = self._counts[:, None, None, None] * weights - weights @ errors @ weights
        by_stratum = _times(indicators(layout.stratum[self._example], layout.strata).T, by_kind)
        return [_entries(matrices) for matrices in by_stratum]


def _entries(matrices: np.ndarray) -> np.ndarray:
    """Derivatives by the cells of symmetric matrices (batch, traits, traits), as those by their entries."""
    return np.asarray(np.einsum("nab,eab->ne", matrices, symmetric_basis(matrices.shape[-1])))


def _by_entry(vectors: np.ndarray) -> np.ndarray:
    """Each matrix of the basis times ``vectors`` (..., traits, 1), as (..., traits, entries)."""
    traits = vectors.shape[-2]
    return vectors if traits == 1 else np.tensordot(vectors[..., 0], symmetric_basis(traits).T, 1)


def _times(matrix: sparse.sparray | np.ndarray, values: np.ndarray) -> np.ndarray:
    """A matrix times the first axis of ``values``."""
    return np.asarray(matrix @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])


def _inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The inner products (batch, count, count) of two sets of vectors (rows, batch, traits, count)."""
    left, right = (part.swapaxes(0, 1).reshape(part.shape[1], -1, part.shape[3]) for part in (left, right))
    return np.asarray(left.mT @ right)


def _weighted_sum(weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Of ``blocks`` (cells, batch, traits, traits). Only its symmetric part is ever used."""
    return np.asarray(np.einsum("cn,cnab->nab", weights, blocks))


def _dense_trace(matrix: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """The same for a whole ``matrix`` and ``blocks`` (batch, levels, traits, levels, traits)."""
    if blocks.shape[2] == 1:
        return np.asarray(np.einsum("ij,niajb->nab", matrix, blocks))
    return np.asarray((matrix[:, None, None, :] @ blocks).sum((1, 3)))


@dataclass(frozen=True)
class Solution:
    """The effects of one fit, of one trait or of several together, in the units of the values.

    A *contrast* is a row of weights on the effects. Rows and effects run over the traits fastest.
    """

    factor: Factor
    effects: np.ndarray  # (equations × traits,) about the plain mean
    # (equations × traits,) the size of one unit of the factor's errors; 0 for an effect that is held at zero
    error_scale: np.ndarray
    departures: np.ndarray  # (records, traits) of the values from their plain mean; NaN where missing
    centre: np.ndarray  # (traits,) that mean
    covariances: np.ndarray  # (terms + 1, traits, traits), the residual's last
    has_term: np.ndarray  # (terms + 1, traits) whether each was estimated
    # (equations × traits, count) independent changes of the effects, from the errors of the covariances
    drift: np.ndarray | None = None

    @property
    def traits(self) -> int:
        return len(self.centre)

    def for_each_trait(self, contrasts: sparse.csr_array) -> sparse.csr_array:
        """Contrasts (units × traits, equations × traits) from those (units, equations) of one trait."""
        if self.traits == 1:
            return contrasts
        return sparse.csr_array(sparse.kron(contrasts, sparse.eye_array(self.traits), "csr"))

    def values(self, contrasts: sparse.csr_array) -> np.ndarray:
        """(units, traits)."""
        return np.asarray(contrasts @ self.effects + 0.0).reshape(-1, self.traits)

    def errors(self, contrasts: sparse.csr_array) -> np.ndarray:
        """Their prediction error covariances (units, traits, traits)."""
        return self.factor.covariances(sparse.csr_array(contrasts @ sparse.diags_array(self.error_scale)))

    def doubt(self, contrasts: sparse.csr_array) -> np.ndarray | None:
        """What the errors of the covariances add to those."""
        if self.drift is None:
            return None
        changes = (contrasts @ self.drift).reshape(-1, self.traits, self.drift.shape[1])
        return np.asarray(changes @ changes.mT)


def solution_of(
    equations: Equations,
    solved: Solved,
    centre: np.ndarray,
    spread: np.ndarray,
    covariances: np.ndarray,
    has_term: np.ndarray,
) -> Solution:
    """Of one trial, whose values are ``centre + spread · standardised`` (traits,).

    ``covariances`` are in the units of the values. A term that has no variance there has no effects.
    """
    if np.isinf(solved.log_det[0]):
        raise InputError(SINGULAR)
    layout = equations.layout
    [trial] = solved.trials
    counted = np.zeros((layout.size, layout.traits))
    counted[: layout.fixed.shape[1]] = equations.active[:, trial]
    for span, covariance in zip(layout.spans, covariances, strict=False):
        counted[span] = covariance.diagonal() > 0
    effects = solved.effects[:, 0, :, 0] * counted * spread
    departures = np.where(equations.known[:, trial], equations.values[:, trial, :, 0] * spread, np.nan)
    return Solution(
        solved.factor, effects.ravel(), (counted * spread).ravel(), departures, centre, covariances, has_term
    )


class Solver:
    """The fits of a batch of single traits, whose values are ``centre + spread · scaled`` (records, batch).

    A fit's *ratios* are each term's variance over the mean residual variance. Then come each stratum's residual
    variance over that, if there are several, and the field's correlations.
    """

    def __init__(
        self, layout: EffectOrder, scaled: np.ndarray, centre: np.ndarray, spread: np.ndarray
    ) -> None:
        self.layout = layout
        self.scaled = scaled
        self.centre = centre
        self.spread = spread
        self._kept: dict[int, Solution] = {}

    @cached_property
    def _equations(self) -> Equations:
        return Equations(self.layout, self.scaled[..., None])

    def surface(self) -> Surface:
        """The likelihoods of all the columns."""
        layout = self.layout
        if layout.has_markers_alone:
            assert isinstance(layout.kinship, Genomic)
            return _rotated_surface(layout, layout.kinship.relationships, self.scaled)
        equations = self._equations

        def slopes(trials: np.ndarray, ratios: np.ndarray) -> Slopes:
            solved = equations.solved(trials, self._parameters(ratios))
            return Slopes.of(*equations.sums(solved, with_residuals=layout.strata > 1))

        shares = np.zeros((self.scaled.shape[1], 0))
        if layout.strata > 1:
            counts = (indicators(layout.stratum, layout.strata).T @ equations.known[..., 0]).T
            shares = (counts + 1e-9) / (counts + 1e-9).sum(1, keepdims=True)
        is_costly = layout.correlations > 0 and len(layout.plan.core) > _COSTLY_CORE
        return Surface(
            slopes,
            np.arange(self.scaled.shape[1]),
            np.array([term.phenotypic for term in layout.terms[1:]], float),
            equations.at_once,
            tolerance=2e-2 if is_costly else 1e-5,
            strata=shares,
            field=next((place for place, term in enumerate(layout.terms) if term.field), None),
            is_costly=is_costly,
        )

    def solution(self, trial: int, ratios: np.ndarray, residual: float, has_term: np.ndarray) -> Solution:
        """At the trial's ``ratios`` and ``residual`` variance, which must be the same whenever it is asked for."""
        if trial not in self._kept:
            plan = self.layout.plan
            if (len(self._kept) + 1) * (len(plan.core) ** 2 + plan.slots) > _FLOATS_KEPT:
                self._kept.clear()
            trials = np.array([trial])
            solved = self._equations.solved(trials, self._parameters(ratios[None]))
            variances = np.r_[ratios[: len(self.layout.terms)], 1][:, None, None] * residual
            found = solution_of(
                self._equations,
                solved,
                self.centre[trials],
                self.spread[trials],
                variances,
                has_term[:, None],
            )
            self._kept[trial] = replace(found, error_scale=(found.error_scale > 0) * np.sqrt(residual))
        return self._kept[trial]

    def _parameters(self, ratios: np.ndarray) -> Parameters:
        layout = self.layout
        terms, residuals, correlations = np.hsplit(
            ratios, [len(layout.terms), ratios.shape[1] - layout.correlations]
        )
        if layout.strata == 1:
            residuals = np.ones((len(ratios), 1))
        return Parameters(terms.clip(_LEAST_RATIO)[..., None, None], residuals[..., None, None], correlations)


# Markers alone


def _rotated_surface(layout: EffectOrder, relationships: np.ndarray, values: np.ndarray) -> Surface:
    """The likelihoods of standardised ``values`` (records, batch). Those that miss the same records share the work."""
    rotated = {}
    for trials in patterns(~np.isnan(values)):
        known = ~np.isnan(values[:, trials[0]])
        fixed = layout.fixed[known][:, layout.independent(known)].toarray()
        columns = np.hstack([fixed, values[known][:, trials]])
        eigenvalues, columns = _rotate(layout, relationships, known, columns)
        x = columns[:, : fixed.shape[1]]
        freedom = known.sum() - fixed.shape[1]
        for trial, y in zip(trials, columns[:, fixed.shape[1] :].T, strict=True):
            rotated[trial] = _Rotated(eigenvalues, y[:, None], x, np.zeros(x.shape[1], int), freedom)

    def slopes(trials: np.ndarray, ratios: np.ndarray) -> Slopes:
        sums = [
            rotated[trial].sums(ratio[None], np.eye(1)) for trial, ratio in zip(trials, ratios, strict=True)
        ]
        squares, freedom, log_det, trace, quadratic, information = map(
            np.concatenate, zip(*sums, strict=True)
        )
        return Slopes.of(squares, freedom, log_det, trace[:, :1], quadratic[:, :1], information[:, :1, :1])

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


def rotated_sums(equations: Equations) -> Callable[[Parameters], Sums] | None:
    """The same for one batch of several traits, if each line has one record and few values are missing.

    A missing value becomes a fixed effect of its own, which leaves the likelihood of the others as it is.
    """
    layout = equations.layout
    if not layout.has_markers_alone:
        return None
    assert isinstance(layout.kinship, Genomic)
    rows = equations.known[:, 0].any(1)
    known = equations.known[rows, 0]
    active = equations.active[:, 0]
    if (
        len(np.unique(layout.terms[0].level[rows])) < len(known)
        or (~known).sum() + active.sum() > known.size / 3
    ):
        return None
    column, trait = np.nonzero(active)
    record, lacking = np.nonzero(~known)
    fixed = sparse.hstack([layout.fixed[rows][:, column], indicators(record, len(known)).T]).toarray()
    columns = np.hstack([equations.values[rows, 0, :, 0], fixed])
    eigenvalues, columns = _rotate(layout, layout.kinship.relationships, rows, columns)
    y, x = np.hsplit(columns, [layout.traits])
    records = _Rotated(eigenvalues, y, x, np.r_[trait, lacking], equations.freedom[0])
    return lambda parameters: records.sums(parameters.terms[0, 0], parameters.residuals[0, 0])


class _Rotated(NamedTuple):
    """Independent records, whose genetic covariances are their ``eigenvalues`` times that of the traits."""

    eigenvalues: np.ndarray  # (records,)
    y: np.ndarray  # (records, traits)
    x: np.ndarray  # (records, fixed effects)
    trait: np.ndarray  # (fixed effects,) the trait of each
    freedom: int

    def sums(self, genetic: np.ndarray, residual: np.ndarray) -> Sums:
        """A batch of one, at these covariances (traits, traits)."""
        eigenvalues = self.eigenvalues[:, None, None]
        weights, log_dets = inverse_and_log_det(eigenvalues * genetic + residual)
        weighted = weights[:, :, self.trait] * self.x[:, None]
        normal = np.zeros((len(self.trait), len(self.trait)))
        for trait in range(len(genetic)):
            normal[self.trait == trait] = self.x[:, self.trait == trait].T @ weighted[:, trait]
        root = np.linalg.cholesky(normal)
        basis = weighted.reshape(self.y.size, len(root)) @ np.linalg.inv(root).T

        def project(vectors: np.ndarray) -> np.ndarray:
            fitted = basis @ (basis.T @ vectors.reshape(self.y.size, vectors.shape[-1]))
            return product(weights, vectors) - fitted.reshape(vectors.shape)

        scaled = project(self.y[..., None])
        by_record = basis.reshape(weighted.shape)
        diagonal = weights - by_record @ by_record.mT  # of P
        trace = _entries(np.array([(eigenvalues * diagonal).sum(0), diagonal.sum(0)])).ravel()
        working = np.concatenate([eigenvalues * _by_entry(scaled), _by_entry(scaled)], -1)
        flat = working.reshape(self.y.size, len(trace))
        squares = (scaled * product(eigenvalues * genetic + residual, scaled)).sum()
        log_det = log_dets.sum() + 2 * np.log(root.diagonal()).sum()
        information = flat.T @ project(working).reshape(flat.shape)
        found = squares, self.freedom, log_det, trace, scaled.ravel() @ flat, information
        return Sums(*(np.array([part]) for part in found))
