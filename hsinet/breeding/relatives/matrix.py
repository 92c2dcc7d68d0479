"""From a kinship matrix as other programs write it to relationships that a model can use."""

import re
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from hsinet.breeding.relatives.kinship import RIDGE, Genomic
from hsinet.errors import InputError, some
from hsinet.formats.tables.lab_sheets.matching import name_codes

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
