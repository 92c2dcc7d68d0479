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
from hsinet.breeding.elimination import (
    SINGULAR_MESSAGE,
    EliminationPlan,
    SparseFactorisation,
    block_product,
    inverse_and_log_det,
)
from hsinet.breeding.relatives.kinship import Genomic
from hsinet.breeding.search import Derivatives, LikelihoodSurface
from hsinet.errors import InputError

_MIN_RATIO = 1e-8  # replaces a variance ratio of zero, since the equations divide by it
_HUGE_DIAGONAL = 1e30  # added to a fixed effect's diagonal entry, this holds the effect at zero
_FLOATS_PER_CHUNK = 2**21  # 16 MB
_MAX_CACHED_FLOATS = 2**26  # 512 MB of solutions that are kept for reuse
_MAX_FIXED_CELLS = 5_000_000  # records × fixed columns, which the rotation holds dense
_SINGLE_PRECISION_FROM = 2_000  # lines; the decomposition is then twice as fast, and good to 5 digits
_COSTLY_CORE = 1_200  # equations; with a field and a larger core, a profile likelihood would take too long


class EquationLayout:
    """The design matrix of a mixed model, and the position of each effect in its equations.

    The fixed effects come first. The random terms follow in reverse order, so that the genetic term is last.

    Args:
        fixed: (records, columns) the fixed effects' design matrix.
        blocks: How many of its first columns are blocks.
        terms: The random terms, with the genetic one first.
        stratum: (records,) which residual variance each record has, as codes from 0. By default all share one.
        traits: How many traits are fitted together.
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
        # Each term's equations, in the order of ``terms``.
        self.spans = [slice(int(start), int(stop)) for start, stop in zip(ends[1:], ends, strict=False)]
        self.kinship = terms[0].kinship
        self.correlations = sum(term.field.correlations for term in terms if term.field)

    @cached_property
    def plan(self) -> EliminationPlan:
        """The order in which the equations are eliminated. Raises ``TooLarge`` if too many would remain."""
        pattern = abs(self.matrix).T @ abs(self.matrix)
        is_dense = isinstance(self.kinship, Genomic)
        for term, span in zip(self.terms, self.spans, strict=True):
            if term.field or (term.kinship and not is_dense):
                row, column = term.structure.cells
                cells = row + span.start, column + span.start
                pattern += sparse.csr_array((np.ones(len(row)), cells), pattern.shape)
        return EliminationPlan(pattern, (np.arange(self.size) >= self.spans[0].start) & is_dense, self.traits)

    @property
    def has_markers_alone(self) -> bool:
        """Whether a dense kinship gives the only random term, so that a rotation can make the records independent."""
        has_one_simple_term = len(self.terms) == 1 and self.terms[0].weights is None and self.strata == 1
        is_small_enough = np.prod(self.fixed.shape) <= _MAX_FIXED_CELLS
        return isinstance(self.kinship, Genomic) and has_one_simple_term and is_small_enough

    def estimable_fixed_columns(self, known: np.ndarray) -> np.ndarray:
        """A mask (columns,) of fixed columns that are linearly independent over the records where ``known`` is true.

        Every block that has a record is kept. The other columns are chosen by a pivoted Cholesky factorisation.
        """
        blocks = self.fixed[known][:, : self.blocks]
        others = self.fixed[known][:, self.blocks :]
        count = blocks.sum(0)
        kept = np.zeros(others.shape[1], bool)
        if len(kept):
            cross = (blocks.T @ others).toarray()
            gram = (others.T @ others).toarray()
            scale = np.sqrt(gram.diagonal().clip(1e-300))
            within_blocks = (gram - cross.T @ (cross / count.clip(1)[:, None])) / scale / scale[:, None]
            if within_blocks.diagonal().max() > 1e-9:
                _, order, rank, _ = lapack.dpstrf(within_blocks, tol=1e-9)
                kept[order[:rank] - 1] = True
        return np.r_[count > 0, kept]

    def term_contrasts(self, term: int, weights: sparse.sparray) -> sparse.csr_array:
        """Widen ``weights`` (count, levels) on the random term at position ``term`` to contrasts (count, equations)."""
        levels = np.arange(self.size)[self.spans[term]]
        return sparse.csr_array(weights @ indicators(levels, self.size))


def columns_by_pattern(known: np.ndarray) -> list[np.ndarray]:
    """Group the identical columns of the mask ``known`` (records, batch). Returns each group's column positions."""
    groups: dict[bytes, list[int]] = {}
    for position, column in enumerate(np.packbits(known, axis=0).T):
        groups.setdefault(column.tobytes(), []).append(position)
    return list(map(np.array, groups.values()))


def row_pattern_codes(mask: np.ndarray) -> np.ndarray:
    """Number the distinct rows of ``mask`` (records, columns) in the order of first appearance. Returns (records,)."""
    if mask.all():
        return np.zeros(len(mask), int)
    codes = np.zeros(len(mask), int)
    for byte in np.packbits(mask, axis=1).T:
        codes = pd.factorize(codes * 256 + byte)[0]
    return codes


@cache
def symmetric_basis(traits: int) -> np.ndarray:
    """A basis (entries, traits, traits) of the symmetric matrices: a 0/1 matrix for each upper-triangle entry."""
    first, second = np.triu_indices(traits)
    basis = np.zeros((len(first), traits, traits))
    basis[np.arange(len(first)), first, second] = basis[np.arange(len(first)), second, first] = 1
    return basis


class Parameters(NamedTuple):
    """The positive definite covariance matrices between traits of a batch of models, and their field correlations."""

    terms: np.ndarray  # (batch, terms, traits, traits)
    residuals: np.ndarray  # (batch, strata, traits, traits)
    correlations: np.ndarray  # (batch, 2) of the field, or (batch, 0)


class LikelihoodSums(NamedTuple):
    """The sums that make up a batch of restricted likelihoods and their derivatives.

    :meth:`Derivatives.from_sums` defines them. The parameters are the upper triangles of the terms' covariances, then
    of the residuals', then the correlations.
    """

    squares: np.ndarray  # (batch,)
    freedom: np.ndarray  # (batch,)
    log_det: np.ndarray  # (batch,)
    trace: np.ndarray  # (batch, parameters)
    quadratic: np.ndarray  # (batch, parameters)
    information: np.ndarray  # (batch, parameters, parameters)


@dataclass(frozen=True)
class SolvedEquations:
    """A batch of mixed-model equations, factorised and solved at given parameters."""

    batch_index: np.ndarray  # (batch,) positions in the whole batch of values
    parameters: Parameters
    factor: SparseFactorisation
    effects: np.ndarray  # (equations, batch, traits, 1)
    precisions: np.ndarray  # (batch, terms, traits, traits) the inverses of the terms' covariances
    weights: np.ndarray  # (kinds, batch, traits, traits) the residual precisions, with 0 for a missing value
    log_det: np.ndarray  # (batch,) log|V| + log|XᵀV⁻¹X|


class Equations:
    """The mixed-model equations for a batch of standardised ``values`` (records, batch, traits). NaN is missing.

    Records of one *kind* have the same residual stratum and lack the same values, and so have the same weights.
    """

    def __init__(self, layout: EquationLayout, values: np.ndarray) -> None:
        self.layout = layout
        plan = layout.plan
        records, batch, traits = values.shape
        self.known = ~np.isnan(values)
        self.values = np.nan_to_num(values)[..., None]
        known = self.known.reshape(records, -1)
        same_pattern = columns_by_pattern(known)
        is_estimable = np.zeros((layout.fixed.shape[1], batch * traits), bool)
        for columns in same_pattern:
            is_estimable[:, columns] = layout.estimable_fixed_columns(known[:, columns[0]])[:, None]
        self.is_estimable = is_estimable.reshape(-1, batch, traits)  # the fixed effects that can be estimated
        self.freedom = self.known.sum((0, 2)) - self.is_estimable.sum((0, 2))

        kind = (
            row_pattern_codes(known[:, [columns[0] for columns in same_pattern]]) * layout.strata
            + layout.stratum
        )
        self.kind = pd.factorize(kind)[0]
        self._counts = np.bincount(self.kind)
        self._record_of_kind = np.zeros(len(self._counts), int)  # a record of each kind
        self._record_of_kind[self.kind] = np.arange(records)
        self._grams = self._grams_by_kind()
        self._slots = [
            plan.slots_of(*(span.start + index for index in term.structure.cells))
            for term, span in zip(layout.terms, layout.spans, strict=True)
        ]
        self._basis = symmetric_basis(traits)
        floats_per_item = (
            plan.slots + plan.pairs + len(plan.core) ** 2 + records * (len(layout.terms) + layout.strata - 1)
        )
        self.chunk_size = max(1, _FLOATS_PER_CHUNK // floats_per_item)
        self._last: SolvedEquations | None = None

    def _grams_by_kind(self) -> sparse.csc_array:
        """The Gram matrix ``WᵀW`` of the design matrix W over the records of each kind, as an array (slots, kinds).

        Records of one *kind* have the same residual variance and the same missing values. A *slot* is the storage
        position of one non-zero entry.
        """
        layout = self.layout
        matrix = self.layout.matrix
        kind_of_cell = np.repeat(self.kind, np.diff(matrix.indptr))
        column = matrix.indices
        keys = np.arange(layout.size)
        if len(self._counts) > 1:
            column, keys = pd.factorize(kind_of_cell * layout.size + matrix.indices)
        split_by_kind = sparse.csr_array((matrix.data, column, matrix.indptr), (matrix.shape[0], len(keys)))
        sums = (split_by_kind.T @ matrix).tocoo()
        kind, row = np.divmod(keys[sums.row], layout.size)
        upper = row <= sums.col
        cells = layout.plan.slots_of(row[upper], sums.col[upper]), kind[upper]
        return sparse.csc_array((sums.data[upper], cells), (layout.plan.slots, len(self._counts)))

    def solve(self, batch_index: np.ndarray, parameters: Parameters) -> SolvedEquations:
        """Solve the equations for the values at ``batch_index``, at the given covariances.

        The last result is cached, because the effects are usually wanted at the point where a search ended.
        """
        if not self._is_cached(batch_index, parameters):
            self._last = None  # free its memory first
            self._last = self._factorise_and_solve(batch_index, parameters)
        assert self._last is not None
        return self._last

    def _is_cached(self, batch_index: np.ndarray, parameters: Parameters) -> bool:
        """Whether the last solution was for these same values and parameters."""
        last = self._last
        if last is None:
            return False
        return all(map(np.array_equal, (batch_index, *parameters), (last.batch_index, *last.parameters)))

    def _factorise_and_solve(self, batch_index: np.ndarray, parameters: Parameters) -> SolvedEquations:
        """Build the mixed-model equations ``WᵀR⁻¹W + G⁻¹`` for the values at ``batch_index``, and solve them.

        W is the design matrix, R the residual covariance, and G the covariance of the random effects.
        """
        layout = self.layout
        traits = layout.traits
        known = self.known[self._record_of_kind][:, batch_index]
        both_known = known[..., None] & known[..., None, :]
        residuals = parameters.residuals[:, layout.stratum[self._record_of_kind]].swapaxes(0, 1)
        weights, log_dets = inverse_and_log_det(np.where(both_known, residuals, np.eye(traits)))
        weights *= both_known
        matrices = (self._grams @ weights.reshape(len(weights), -1)).reshape(-1, *weights.shape[1:])
        # A huge diagonal entry keeps a fixed effect that cannot be estimated at zero.
        is_held_at_zero = ~self.is_estimable[:, batch_index]
        matrices[: len(is_held_at_zero)] += _HUGE_DIAGONAL * is_held_at_zero[..., None] * np.eye(traits)
        log_det = self._counts @ log_dets - np.log(_HUGE_DIAGONAL) * is_held_at_zero.sum((0, 2))

        precisions, log_dets = inverse_and_log_det(parameters.terms)
        dense = None
        for index, (term, slots) in enumerate(zip(layout.terms, self._slots, strict=True)):
            entries, structure_log_det = term.structure.precision(parameters.correlations)
            matrices[slots] += entries[..., None, None] * precisions[:, index]
            log_det += term.size * log_dets[:, index] + traits * structure_log_det
            if term.structure.dense is not None:
                dense = term.structure.dense, precisions[:, index]
        factor = SparseFactorisation(layout.plan, matrices, dense)
        effects = factor.solve(
            _apply_to_first_axis(
                layout.matrix.T, block_product(weights[self.kind], self.values[:, batch_index])
            )
        )
        return SolvedEquations(
            batch_index, parameters, factor, effects, precisions, weights, log_det + factor.log_det
        )

    def sums(self, solved: SolvedEquations, with_residuals: bool = True) -> LikelihoodSums:
        """The sums that give the REML deviance of ``solved`` equations, its gradient and its average information.

        With ``with_residuals=False``, the derivatives by the residual covariances are left out. They are not needed
        where a single residual variance is profiled out.
        """
        layout = self.layout
        parameters = solved.parameters
        inverse = solved.factor.inverse()
        weights = solved.weights[self.kind]
        residuals = self.values[:, solved.batch_index] - _apply_to_first_axis(layout.matrix, solved.effects)
        weighted_residuals = block_product(weights, residuals)  # Py
        squares = np.einsum("rnti,rnti->n", residuals, weighted_residuals)
        traces = []
        correlation_traces = []
        for index, (term, span) in enumerate(zip(layout.terms, layout.spans, strict=True)):
            structure = term.structure
            effects = solved.effects[span]
            precision = solved.precisions[:, index]
            row, column = structure.cells
            multiplicity = np.where(row == column, 1, 2)[:, None]  # only the upper triangle is stored
            error_blocks = inverse[self._slots[index]]
            if structure.dense is None:
                entries = multiplicity * structure.precision(parameters.correlations)[0]
                error_trace = _weighted_sum(entries, error_blocks)  # tr(K⁻¹Cᵘᵘ)
                quadratic_form = _weighted_sum(entries, effects[row] * effects[column].mT)  # uᵀK⁻¹u
            else:
                corner = solved.factor.core_blocks[:, -term.size :, :, -term.size :]
                error_trace = _dense_trace(structure.dense, corner)
                quadratic_form = np.einsum(
                    "lnai,lnbi->nab", effects, _apply_to_first_axis(structure.dense, effects)
                )
            squares += (quadratic_form * precision).sum((1, 2))
            traces.append(_by_upper_triangle(term.size * precision - precision @ error_trace @ precision))
            for which in range(structure.correlations):
                entries, log_det = structure.precision_derivatives(parameters.correlations, which)
                slope = (_weighted_sum(multiplicity * entries, error_blocks) * precision).sum((1, 2))
                correlation_traces.append((layout.traits * log_det + slope)[:, None])
        if with_residuals:
            traces += self._residual_traces(solved, inverse)

        working_variates = self._working_variates(solved, weighted_residuals if with_residuals else None)
        weighted = block_product(weights, working_variates)
        right_side = _apply_to_first_axis(layout.matrix.T, weighted)
        information = _inner_products(working_variates, weighted) - _inner_products(
            right_side, solved.factor.solve(right_side)
        )
        trace = np.hstack(traces + correlation_traces)
        quadratic = _inner_products(working_variates, weighted_residuals)[..., 0]
        return LikelihoodSums(
            squares, self.freedom[solved.batch_index], solved.log_det, trace, quadratic, information
        )

    def effect_derivatives(self, solved: SolvedEquations) -> np.ndarray:
        """The derivatives (equations, batch, traits, parameters) of the solved effects by the covariance parameters."""
        layout = self.layout
        weights = solved.weights[self.kind]
        weighted_residuals = block_product(
            weights, self.values[:, solved.batch_index] - _apply_to_first_axis(layout.matrix, solved.effects)
        )
        working_variates = self._working_variates(solved, weighted_residuals)
        derivatives = -solved.factor.solve(
            _apply_to_first_axis(layout.matrix.T, block_product(weights, working_variates))
        )
        for index, columns, direct in self._direct_effect_derivatives(solved):
            derivatives[layout.spans[index], ..., columns] += direct
        return derivatives

    def _direct_effect_derivatives(self, solved: SolvedEquations) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Yield ``G′G⁻¹u`` for each random term's effects u, where G′ is the derivative of their covariance G.

        Each item is the term's position, the slice of the parameters, and the array (levels, batch, traits,
        parameters). A field yields a second item for its correlations.
        """
        entries = len(self._basis)
        for index, (term, span) in enumerate(zip(self.layout.terms, self.layout.spans, strict=True)):
            effects = solved.effects[span]
            weighted_effects = block_product(solved.precisions[:, index], effects)
            yield index, slice(index * entries, (index + 1) * entries), _basis_products(weighted_effects)
            count = term.structure.correlations
            if count:
                correlations = solved.parameters.correlations
                derivatives = [
                    term.structure.effect_derivative(correlations, which, effects[..., 0])
                    for which in range(count)
                ]
                yield index, slice(-count, None), np.stack(derivatives, -1)

    def _working_variates(self, solved: SolvedEquations, weighted_residuals: np.ndarray | None) -> np.ndarray:
        """The working variates ``V′Py`` (records, batch, traits, parameters), which give the average information.

        V′ is the derivative of the values' covariance by a parameter. Those of the residual covariances are only
        included if ``weighted_residuals`` (Py) is given.
        """
        layout = self.layout
        entries = len(self._basis)
        matrices = len(layout.terms) + (0 if weighted_residuals is None else layout.strata)
        shape = (
            len(self.kind),
            len(solved.batch_index),
            layout.traits,
            matrices * entries + layout.correlations,
        )
        working = np.zeros(shape)
        for index, columns, derivative in self._direct_effect_derivatives(solved):
            working[..., columns] = _apply_to_first_axis(layout.incidence[index], derivative)
        if weighted_residuals is not None:
            for stratum in range(layout.strata):
                records = layout.stratum == stratum
                start = (len(layout.terms) + stratum) * entries
                working[records, ..., start : start + entries] = _basis_products(weighted_residuals[records])
        return working

    def _residual_traces(self, solved: SolvedEquations, inverse: np.ndarray) -> list[np.ndarray]:
        """The traces tr(PV′) (batch, entries) that the REML gradient needs for the residual covariances.

        There is one array for each stratum (a site with its own residual variance). P is the REML projection matrix,
        and V′ the derivative of the values' covariance. ``inverse`` holds the non-zero blocks of the equations'
        inverse.
        """
        layout = self.layout
        weights = solved.weights
        multiplicity = np.where(np.arange(len(inverse)) < layout.size, 1, 2)[:, None, None, None]
        # The error covariances of the fitted values, summed over each kind of record (those with the same weights).
        errors = _apply_to_first_axis(self._grams.T, inverse * multiplicity)
        by_kind = self._counts[:, None, None, None] * weights - weights @ errors @ weights
        by_stratum = _apply_to_first_axis(
            indicators(layout.stratum[self._record_of_kind], layout.strata).T, by_kind
        )
        return [_by_upper_triangle(matrices) for matrices in by_stratum]


def _by_upper_triangle(matrices: np.ndarray) -> np.ndarray:
    """Convert derivatives by each cell of symmetric matrices (batch, traits, traits) to derivatives by each entry.

    The result is (batch, entries of the upper triangle). An off-diagonal entry is the sum of its two cells.
    """
    return np.asarray(np.einsum("nab,eab->ne", matrices, symmetric_basis(matrices.shape[-1])))


def _basis_products(vectors: np.ndarray) -> np.ndarray:
    """Multiply ``vectors`` (..., traits, 1) by each matrix of :func:`symmetric_basis`.

    Returns (..., traits, entries).
    """
    traits = vectors.shape[-2]
    return vectors if traits == 1 else np.tensordot(vectors[..., 0], symmetric_basis(traits).T, 1)


def _apply_to_first_axis(matrix: sparse.sparray | np.ndarray, values: np.ndarray) -> np.ndarray:
    """Multiply ``matrix`` (rows, size) by ``values`` (size, ...), and keep the other axes of ``values``."""
    return np.asarray(matrix @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])


def _inner_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The inner products (batch, count, count) of two sets of vectors (rows, batch, traits, count)."""
    left, right = (part.swapaxes(0, 1).reshape(part.shape[1], -1, part.shape[3]) for part in (left, right))
    return np.asarray(left.mT @ right)


def _weighted_sum(weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Sum ``blocks`` (cells, batch, traits, traits) over the cells, with ``weights`` (cells, batch)."""
    return np.asarray(np.einsum("cn,cnab->nab", weights, blocks))


def _dense_trace(matrix: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Sum ``blocks`` (batch, levels, traits, levels, traits) over all pairs of levels, weighted by ``matrix``.

    ``matrix`` is (levels, levels), and the result is (batch, traits, traits).
    """
    if blocks.shape[2] == 1:
        return np.asarray(np.einsum("ij,niajb->nab", matrix, blocks))
    return np.asarray((matrix[:, None, None, :] @ blocks).sum((1, 3)))


@dataclass(frozen=True)
class Solution:
    """The estimated effects of one fit, of one trait or of several together, in the units of the values.

    A *contrast* is a row of weights on the effects. In contrasts and in effects, the trait changes fastest.
    """

    factor: SparseFactorisation
    effects: np.ndarray  # (equations × traits,) as departures from ``centre``
    # (equations × traits,) converts the factorisation's standard errors to the values' units; 0 for an effect that is
    # held at zero
    error_scale: np.ndarray
    departures: np.ndarray  # (records, traits) the values less ``centre``; NaN where missing
    centre: np.ndarray  # (traits,) the unweighted mean of the values
    covariances: np.ndarray  # (terms + 1, traits, traits), with the residual's last
    has_term: np.ndarray  # (terms + 1, traits) whether each variance was estimated
    # (equations × traits, count) how the effects change with each independent error of the estimated covariances
    effect_deviations: np.ndarray | None = None

    @property
    def traits(self) -> int:
        return len(self.centre)

    def for_each_trait(self, contrasts: sparse.csr_array) -> sparse.csr_array:
        """Repeat one trait's ``contrasts`` (units, equations) for every trait: (units × traits, equations × traits)."""
        if self.traits == 1:
            return contrasts
        return sparse.csr_array(sparse.kron(contrasts, sparse.eye_array(self.traits), "csr"))

    def values(self, contrasts: sparse.csr_array) -> np.ndarray:
        """The estimates (units, traits) of ``contrasts`` (units × traits, equations × traits)."""
        return np.asarray(contrasts @ self.effects + 0.0).reshape(-1, self.traits)

    def prediction_errors(self, contrasts: sparse.csr_array) -> np.ndarray:
        """The prediction error covariances (units, traits, traits) of ``contrasts`` (weighted sums of the effects).

        They assume that the model's covariances are known exactly.
        """
        return self.factor.covariances(sparse.csr_array(contrasts @ sparse.diags_array(self.error_scale)))

    def estimation_errors(self, contrasts: sparse.csr_array) -> np.ndarray | None:
        """The extra error covariances (units, traits, traits) of ``contrasts`` from estimating the model's covariances.

        Returns None for a fit that does not compute them.
        """
        if self.effect_deviations is None:
            return None
        changes = (contrasts @ self.effect_deviations).reshape(
            -1, self.traits, self.effect_deviations.shape[1]
        )
        return np.asarray(changes @ changes.mT)


def to_solution(
    equations: Equations,
    solved: SolvedEquations,
    centre: np.ndarray,
    spread: np.ndarray,
    covariances: np.ndarray,
    has_term: np.ndarray,
) -> Solution:
    """Convert the solved equations of one standardised data set to a :class:`Solution` in the values' units.

    Raises an ``InputError`` if the equations were singular.

    Args:
        equations: The equations of the standardised values.
        solved: Their solution, for a batch of one.
        centre, spread: (traits,) the values are ``centre + spread · standardised``.
        covariances: (terms + 1, traits, traits) in the values' units. A term without variance gets effects of zero.
        has_term: (terms + 1, traits) whether each variance was estimated.
    """
    if np.isinf(solved.log_det[0]):
        raise InputError(SINGULAR_MESSAGE)
    layout = equations.layout
    [item] = solved.batch_index
    has_effect = np.zeros((layout.size, layout.traits))
    has_effect[: layout.fixed.shape[1]] = equations.is_estimable[:, item]
    for span, covariance in zip(layout.spans, covariances, strict=False):
        has_effect[span] = covariance.diagonal() > 0
    effects = solved.effects[:, 0, :, 0] * has_effect * spread
    departures = np.where(equations.known[:, item], equations.values[:, item, :, 0] * spread, np.nan)
    return Solution(
        solved.factor,
        effects.ravel(),
        (has_effect * spread).ravel(),
        departures,
        centre,
        covariances,
        has_term,
    )


class SingleTraitSolver:
    """Gives the likelihoods and the effects of a batch of traits that are each fitted alone.

    The values are ``centre + spread · scaled``, where ``scaled`` is (records, batch). A fit's *ratios* are each
    term's variance over the mean residual variance. If each site has its own residual variance, those variances over
    their mean follow. The field's correlations come last.
    """

    def __init__(
        self, layout: EquationLayout, scaled: np.ndarray, centre: np.ndarray, spread: np.ndarray
    ) -> None:
        self.layout = layout
        self.scaled = scaled
        self.centre = centre
        self.spread = spread
        self._solutions: dict[int, Solution] = {}

    @cached_property
    def _equations(self) -> Equations:
        """The mixed-model equations of the whole batch, which are built when first needed."""
        return Equations(self.layout, self.scaled[..., None])

    def surface(self) -> LikelihoodSurface:
        """The restricted likelihoods of all the batch's traits, as functions of their variances."""
        layout = self.layout
        if layout.has_markers_alone:
            assert isinstance(layout.kinship, Genomic)
            return _rotated_surface(layout, layout.kinship.relationships, self.scaled)
        equations = self._equations

        def derivatives_of(batch_index: np.ndarray, ratios: np.ndarray) -> Derivatives:
            """The deviances and their derivatives for the traits at ``batch_index``, at their variance ``ratios``."""
            solved = equations.solve(batch_index, self._parameters(ratios))
            return Derivatives.from_sums(*equations.sums(solved, with_residuals=layout.strata > 1))

        # The share of each trait's values at each site, if the sites have their own residual variances.
        shares = np.zeros((self.scaled.shape[1], 0))
        if layout.strata > 1:
            counts = (indicators(layout.stratum, layout.strata).T @ equations.known[..., 0]).T
            shares = (counts + 1e-9) / (counts + 1e-9).sum(1, keepdims=True)
        # A large model with a field trend is slow, so its search stops earlier and gives no profile likelihood.
        is_costly = layout.correlations > 0 and len(layout.plan.core) > _COSTLY_CORE
        return LikelihoodSurface(
            derivatives_of,
            np.arange(self.scaled.shape[1]),
            np.array([term.phenotypic for term in layout.terms[1:]], float),
            equations.chunk_size,
            tolerance=2e-2 if is_costly else 1e-5,
            all_stratum_shares=shares,
            field=next((index for index, term in enumerate(layout.terms) if term.field), None),
            is_costly=is_costly,
        )

    def solution(self, item: int, ratios: np.ndarray, residual: float, has_term: np.ndarray) -> Solution:
        """The effects of the trait at position ``item`` of the batch, at its variance ``ratios`` and ``residual``.

        The result is cached by ``item``, so the other arguments must be the same in every call for that trait.
        """
        if item not in self._solutions:
            plan = self.layout.plan
            if (len(self._solutions) + 1) * (len(plan.core) ** 2 + plan.slots) > _MAX_CACHED_FLOATS:
                self._solutions.clear()
            batch_index = np.array([item])
            solved = self._equations.solve(batch_index, self._parameters(ratios[None]))
            variances = np.r_[ratios[: len(self.layout.terms)], 1][:, None, None] * residual
            solution = to_solution(
                self._equations,
                solved,
                self.centre[batch_index],
                self.spread[batch_index],
                variances,
                has_term[:, None],
            )
            self._solutions[item] = replace(
                solution, error_scale=(solution.error_scale > 0) * np.sqrt(residual)
            )
        return self._solutions[item]

    def _parameters(self, ratios: np.ndarray) -> Parameters:
        """Convert variance ``ratios`` (batch, ratios) to the 1 × 1 covariance matrices that the equations take."""
        layout = self.layout
        terms, residuals, correlations = np.hsplit(
            ratios, [len(layout.terms), ratios.shape[1] - layout.correlations]
        )
        if layout.strata == 1:
            residuals = np.ones((len(ratios), 1))
        return Parameters(terms.clip(_MIN_RATIO)[..., None, None], residuals[..., None, None], correlations)


# The fast path where markers give the only random term


def _rotated_surface(
    layout: EquationLayout, relationships: np.ndarray, values: np.ndarray
) -> LikelihoodSurface:
    """The restricted likelihoods of standardised ``values`` (records, batch), if a kinship is the only random term.

    The records are rotated to be independent. Traits that lack the same records share one eigendecomposition.
    """
    rotated = {}
    for batch_index in columns_by_pattern(~np.isnan(values)):
        known = ~np.isnan(values[:, batch_index[0]])
        fixed = layout.fixed[known][:, layout.estimable_fixed_columns(known)].toarray()
        columns = np.hstack([fixed, values[known][:, batch_index]])
        eigenvalues, columns = _rotate_records(layout, relationships, known, columns)
        x = columns[:, : fixed.shape[1]]
        freedom = known.sum() - fixed.shape[1]
        for item, y in zip(batch_index, columns[:, fixed.shape[1] :].T, strict=True):
            rotated[item] = _RotatedRecords(eigenvalues, y[:, None], x, np.zeros(x.shape[1], int), freedom)

    def derivatives_of(batch_index: np.ndarray, ratios: np.ndarray) -> Derivatives:
        """The deviances and their derivatives for the traits at ``batch_index``, at their variance ``ratios``."""
        sums = [
            rotated[item].sums(ratio[None], np.eye(1))
            for item, ratio in zip(batch_index, ratios, strict=True)
        ]
        squares, freedom, log_det, trace, quadratic, information = map(
            np.concatenate, zip(*sums, strict=True)
        )
        return Derivatives.from_sums(
            squares, freedom, log_det, trace[:, :1], quadratic[:, :1], information[:, :1, :1]
        )

    return LikelihoodSurface(derivatives_of, np.arange(values.shape[1]), np.zeros(0), values.shape[1])


def _rotate_records(
    layout: EquationLayout, relationships: np.ndarray, known: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate ``columns`` (known records, count) so that the rows are independent under the kinship ``relationships``.

    The first rows are the lines' means, projected on the eigenvectors. The records' departures from their line's mean
    follow, and have no genetic variance.

    Returns:
        Each row's eigenvalue, which multiplies the genetic variance, and the rotated columns.
    """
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


def rotated_sums_function(equations: Equations) -> Callable[[Parameters], LikelihoodSums] | None:
    """A fast function from covariances to the sums of the REML likelihood, for a multi-trait fit with markers alone.

    It rotates the records by the kinship's eigenvectors. Returns None unless the kinship is the only random term, each
    line has one record and few values are missing. Each missing value becomes a fixed effect of its own, which leaves
    the likelihood of the other values as it is.
    """
    layout = equations.layout
    if not layout.has_markers_alone:
        return None
    assert isinstance(layout.kinship, Genomic)
    rows = equations.known[:, 0].any(1)
    known = equations.known[rows, 0]
    is_estimable = equations.is_estimable[:, 0]
    has_replicates = len(np.unique(layout.terms[0].level[rows])) < len(known)
    fixed_effects = (~known).sum() + is_estimable.sum()
    if has_replicates or fixed_effects > known.size / 3:
        return None
    column, trait = np.nonzero(is_estimable)
    record, missing_trait = np.nonzero(~known)
    fixed = sparse.hstack([layout.fixed[rows][:, column], indicators(record, len(known)).T]).toarray()
    columns = np.hstack([equations.values[rows, 0, :, 0], fixed])
    eigenvalues, columns = _rotate_records(layout, layout.kinship.relationships, rows, columns)
    y, x = np.hsplit(columns, [layout.traits])
    records = _RotatedRecords(eigenvalues, y, x, np.r_[trait, missing_trait], equations.freedom[0])
    return lambda parameters: records.sums(parameters.terms[0, 0], parameters.residuals[0, 0])


class _RotatedRecords(NamedTuple):
    """Records after a rotation that makes them independent.

    Each has the covariance ``eigenvalue · genetic + residual``.
    """

    eigenvalues: np.ndarray  # (records,)
    y: np.ndarray  # (records, traits)
    x: np.ndarray  # (records, fixed effects)
    trait: np.ndarray  # (fixed effects,) the trait of each
    freedom: int

    def sums(self, genetic: np.ndarray, residual: np.ndarray) -> LikelihoodSums:
        """The likelihood sums, as a batch of one, at the ``genetic`` and ``residual`` covariances (traits, traits)."""
        eigenvalues = self.eigenvalues[:, None, None]
        weights, log_dets = inverse_and_log_det(eigenvalues * genetic + residual)
        weighted = weights[:, :, self.trait] * self.x[:, None]
        normal = np.zeros((len(self.trait), len(self.trait)))
        for trait in range(len(genetic)):
            normal[self.trait == trait] = self.x[:, self.trait == trait].T @ weighted[:, trait]
        root = np.linalg.cholesky(normal)
        basis = weighted.reshape(self.y.size, len(root)) @ np.linalg.inv(root).T

        def project(vectors: np.ndarray) -> np.ndarray:
            """Multiply ``vectors`` (records, traits, count) by the REML projection matrix P."""
            fitted = basis @ (basis.T @ vectors.reshape(self.y.size, vectors.shape[-1]))
            return block_product(weights, vectors) - fitted.reshape(vectors.shape)

        weighted_residuals = project(self.y[..., None])
        by_record = basis.reshape(weighted.shape)
        diagonal = weights - by_record @ by_record.mT  # of P
        trace = _by_upper_triangle(np.array([(eigenvalues * diagonal).sum(0), diagonal.sum(0)])).ravel()
        working = np.concatenate(
            [eigenvalues * _basis_products(weighted_residuals), _basis_products(weighted_residuals)], -1
        )
        flat = working.reshape(self.y.size, len(trace))
        squares = (
            weighted_residuals * block_product(eigenvalues * genetic + residual, weighted_residuals)
        ).sum()
        log_det = log_dets.sum() + 2 * np.log(root.diagonal()).sum()
        information = flat.T @ project(working).reshape(flat.shape)
        sums = squares, self.freedom, log_det, trace, weighted_residuals.ravel() @ flat, information
        return LikelihoodSums(*(np.array([part]) for part in sums))
