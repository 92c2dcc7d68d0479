"""Additive relationships among individuals, from a pedigree, from markers or as the user gives them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from hsinet.breeding.elimination import invert
from hsinet.errors import InputError, some
from hsinet.formats.tables.matching import name_codes

RIDGE = 1e-5  # relationships from centred markers are singular
_PAIRS_AT_ONCE = 2_000


class Pedigree:
    """Individuals and their ``parents`` (individuals, 2), −1 where unknown. A ``generation`` follows its parents'.

    The relationships are ``A = TDTᵀ``, where T holds the share of genes from each ancestor and D the variance of
    Mendelian sampling, which allows for inbreeding (Henderson 1976).
    """

    dense = False

    def __init__(self, names: np.ndarray, parents: np.ndarray, generation: np.ndarray) -> None:
        self.names, self.parents = names, parents
        child, side = np.nonzero(parents >= 0)
        halves = np.full(len(child), 0.5), (child, parents[child, side])
        self._halves = sparse.csr_array(halves, (len(names), len(names)))
        identity = sparse.eye_array(len(names), format="csr")
        self._sampling = np.ones(len(names))
        diagonal = np.append(np.ones(len(names)), 0)  # 1 + F; an unknown parent's is the last
        for number in range(1, generation.max(initial=0) + 1):
            born = np.flatnonzero(generation == number)
            self._sampling[born] = (1 - diagonal[parents[born]].sum(1) / 4).clip(1e-6)
            born = born[(parents[born] >= 0).all(1)]
            pairs, cross = np.unique(parents[born] @ [len(names), 1], return_inverse=True)
            crosses = np.column_stack(np.divmod(pairs, len(names)))
            related = np.zeros(len(crosses))
            for start in range(0, len(crosses), _PAIRS_AT_ONCE):
                dams, sires = (
                    self._genes(identity[side]) for side in crosses[start : start + _PAIRS_AT_ONCE].T
                )
                related[start : start + _PAIRS_AT_ONCE] = dams.multiply(sires) @ self._sampling
            diagonal[born] = 1 + related[cross] / 2
        self.diagonal = diagonal[:-1]
        departure = identity - self._halves
        self.precision = sparse.csr_array(departure.T @ sparse.diags_array(1 / self._sampling) @ departure)
        self.log_det = float(np.log(self._sampling).sum())

    def among(self, weights: sparse.csr_array) -> np.ndarray:
        """``WAWᵀ`` for ``weights`` (count, individuals)."""
        genes = self._genes(weights)
        return np.asarray((genes @ sparse.diags_array(self._sampling) @ genes.T).toarray())

    def variances(self, weights: sparse.csr_array) -> np.ndarray:
        """The diagonal of :meth:`among`."""
        return np.asarray(self._genes(weights).power(2) @ self._sampling)

    def _genes(self, weights: sparse.csr_array) -> sparse.csr_array:
        """``WT``."""
        genes = weights
        while (weights := weights @ self._halves).nnz:
            genes = genes + weights
        return genes


class Genomic:
    """Individuals and a dense matrix of their ``relationships`` (individuals, individuals).

    Args:
        markers: How many markers that vary gave the matrix; 0 if the user gave it.
        inbred: Whether the individuals look like inbred lines.
    """

    dense = True

    def __init__(self, names: np.ndarray, relationships: np.ndarray, markers: int, inbred: bool) -> None:
        self.names = names
        self.relationships = relationships
        self.markers = markers
        self.inbred = inbred
        np.einsum("ii->i", relationships)[:] += RIDGE
        self.diagonal = relationships.diagonal()

    @cached_property
    def _inverted(self) -> tuple[np.ndarray, float]:
        inverse = self.relationships.copy()
        return inverse, invert(inverse)

    @property
    def precision(self) -> np.ndarray:
        return self._inverted[0]

    @property
    def log_det(self) -> float:
        return self._inverted[1]

    def among(self, weights: sparse.csr_array) -> np.ndarray:
        """``WGWᵀ`` for ``weights`` (count, individuals)."""
        return np.asarray(weights @ (weights @ self.relationships).T)

    def variances(self, weights: sparse.csr_array) -> np.ndarray:
        """The diagonal of :meth:`among`."""
        return np.asarray(weights.multiply(weights @ self.relationships).sum(1))


Kinship: TypeAlias = Pedigree | Genomic


_ROUNDING = 0.011  # two cells that differ by less, as a share of the diagonal's mean, are equal
_USUAL_DIAGONAL = (0.8, 2.2)  # its mean is 1 + F, from about 1 in outbred individuals to 2 in inbred lines
_INBRED_DIAGONAL = 1.7
_MOST_NEGATIVE = 0.2  # the sum of the negative eigenvalues that can be repaired, as a share of the trace


@dataclass(frozen=True, eq=False)
class Matrix:
    """A square table whose columns stand in the order of its rows. An empty cell is NaN."""

    source: str
    names: np.ndarray  # (individuals,)
    values: np.ndarray  # (individuals, individuals)

    @classmethod
    def of(cls, source: str, names: np.ndarray, header: np.ndarray | None, values: np.ndarray) -> "Matrix":
        """Order the columns by their ``header``, and mirror a triangle. Headers such as ``V1`` are not used."""
        order = None if header is None else _column_order(names, header)
        if order is not None and (order != np.arange(len(order))).any():
            values = values[:, order]
        above = np.triu(np.ones(values.shape, bool), 1)
        for triangle in (above, above.T):
            if not np.nan_to_num(values[triangle]).any() and np.nan_to_num(values[triangle.T]).any():
                values[triangle] = np.nan
        return cls(source, names, np.where(np.isnan(values), values.T, values))

    @property
    def unequal(self) -> np.ndarray:
        """Which cells differ from their mirror image."""
        tolerance = _ROUNDING * max(self.values.diagonal().mean(), 1e-9)
        return np.asarray(np.abs(self.values - self.values.T) > tolerance)

    @property
    def is_recognised(self) -> bool:
        """Whether it is as good as symmetric, which a table of marker calls is not."""
        diagonal = self.values.diagonal()
        most_unequal = 0.02 if (diagonal > 0).all() else 0
        return bool(len(diagonal) > 3 and np.isfinite(diagonal).all() and self.unequal.mean() <= most_unequal)


def relationships_of(matrix: Matrix) -> tuple[Genomic, list[str]]:
    """The checked relationships, on their usual scale and without negative eigenvalues, and notes on any change."""
    source, names, values = matrix.source, matrix.names, matrix.values
    diagonal = values.diagonal()
    if not (diagonal > 0).all():
        raise InputError(
            f"{source}: the relationship of {some(names[~(diagonal > 0)], 3)} to itself is missing or not above 0. "
            "Give relationships, not distances, with the columns in the order of the rows."
        )
    _refuse_cell(matrix, ~np.isfinite(values), "is missing. Fill it in; 0 means unrelated")
    _refuse_cell(
        matrix, matrix.unequal, "differs from the cell on the other side of the diagonal. Correct one"
    )
    scale = diagonal.mean()
    too_large = np.abs(values) > 1.1 * np.sqrt(np.outer(diagonal, diagonal)) + _ROUNDING * scale
    _refuse_cell(matrix, too_large, "is larger than their relationships to themselves allow. Correct it")

    notes = [f"Read {source}: the relationships of {len(names):,} individuals."]
    values = np.ascontiguousarray((values + values.T) / 2)
    usual = _USUAL_DIAGONAL[0] <= scale <= _USUAL_DIAGONAL[1]
    if not usual:
        values /= scale
        notes.append(
            f"The diagonal of {source} has a mean of {scale:.3g}, where relationships have 1 to 2. The matrix is "
            "divided by that mean, which sets the scale of h² and does not change the ranking."
        )
    if lapack.dpotrf(values + np.diag(np.full(len(names), RIDGE / 2)), overwrite_a=True)[1]:
        eigenvalues, vectors = linalg.eigh(values, check_finite=False, driver="evd")
        if -eigenvalues.clip(max=0).sum() > _MOST_NEGATIVE * eigenvalues.sum():
            raise InputError(
                f"{source} is no matrix of relationships: its eigenvalues go down to {eigenvalues[0]:.3g}, far below "
                "0. Compute it again from one set of markers, or give those with --markers."
            )
        vectors *= np.sqrt(eigenvalues.clip(0))
        values = vectors @ vectors.T
        notes.append(
            f"{source} has negative eigenvalues, down to {eigenvalues[0]:.2g}, as rounding or missing calls can "
            "cause. They are set to 0."
        )
    return Genomic(names, values, 0, bool(usual and scale > _INBRED_DIAGONAL)), notes


def _column_order(names: np.ndarray, header: np.ndarray) -> np.ndarray | None:
    """Each row's column, if the header has the rows' names. R writes ``X7`` for ``7``, and ``L.1`` for ``L-1``."""
    as_in_r = np.array(
        [re.sub(r"^(?=[\d_])", "X", re.sub(r"[^\w.]", ".", name)) for name in names], dtype=object
    )
    for spellings in (names, as_in_r):
        columns, rows = name_codes(header, spellings)
        if np.array_equal(columns, np.arange(len(names))) and np.array_equal(np.sort(rows), columns):
            return rows
    return None


def _refuse_cell(matrix: Matrix, faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        row, column = np.unravel_index(faulty.argmax(), faulty.shape)
        raise InputError(
            f"{matrix.source}: the relationship of {matrix.names[row]!r} and {matrix.names[column]!r} {fault}."
        )
