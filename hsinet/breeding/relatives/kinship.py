"""Relationships as a dense matrix, and the reading of one that another program computed."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.linalg import lapack

from hsinet.breeding.elimination import invert
from hsinet.breeding.relatives.pedigree import Pedigree
from hsinet.data.columns import has_decimals
from hsinet.errors import InputError, some
from hsinet.formats.numbers import MISSING, is_number
from hsinet.formats.tables import limits
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.matching import name_codes
from hsinet.formats.tables.read import Source, read_cells

MOST_INDIVIDUALS = 8_000
RIDGE = 1e-5  # relationships from centred markers are singular
_ROUNDING = 0.011  # two cells that differ by less, as a share of the diagonal's mean, are equal
_USUAL_DIAGONAL = (0.8, 2.2)  # its mean is 1 + F, from about 1 in outbred individuals to 2 in inbred lines
_INBRED_DIAGONAL = 1.7
_MOST_NEGATIVE = 0.2  # the sum of the negative eigenvalues that can be repaired, as a share of the trace
_MATRIX_LAYOUT = (
    "Save the matrix as CSV, with a row for each individual: its name, then its relationship to each."
)


class Genomic:
    """Individuals and a dense matrix of their ``relationships`` (individuals, individuals).

    Args:
        markers: How many markers that vary gave the matrix; 0 if the user gave it.
        inbred: Whether the individuals look like inbred lines.
    """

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


def read_kinship(source: Source, encoding: str | None = None) -> tuple[Genomic, list[str]]:
    """The relationships in a square matrix, in one triangle of it or in a list of pairs, and notes on the reading."""
    return relationships_of(_matrix(read_cells(source, encoding), source))


def recognised_matrix(content: pd.DataFrame | bytes, source: Source) -> "Matrix | None":
    """The content as a matrix, if it is as good as symmetric, which a table of marker calls is not."""
    if not _looks_square(content):
        return None
    try:
        matrix = _matrix(content, source)
    except InputError:
        return None
    diagonal = matrix.values.diagonal()
    is_symmetric = matrix.unequal.mean() <= (0.02 if (diagonal > 0).all() else 0)
    return matrix if len(diagonal) > 3 and np.isfinite(diagonal).all() and is_symmetric else None


@dataclass(frozen=True, eq=False)
class Matrix:
    """A square table whose columns stand in the order of its rows. An empty cell is NaN."""

    source: str
    names: np.ndarray  # (individuals,)
    values: np.ndarray  # (individuals, individuals)

    @classmethod
    def of(
        cls, source: str, rows: Iterable[object], header: Iterable[object] | None, values: np.ndarray
    ) -> "Matrix":
        """Order the columns by their ``header``, and mirror a triangle. Headers such as ``V1`` are not used."""
        names = checked_names(rows, source, _MATRIX_LAYOUT)
        if len(names) != len(values):
            raise InputError(f"{source} has a quotation mark that is not closed. {_MATRIX_LAYOUT}")
        if (huge := (np.abs(values) > 1e12).any(1)).any():
            raise InputError(
                f"{source}: the row of {names[huge.argmax()]!r} has a value that is far too large."
            )
        order = None if header is None else _column_order(names, _as_names(header))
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


def relationships_of(matrix: Matrix) -> tuple[Genomic, list[str]]:
    """The checked relationships, on their usual scale and without negative eigenvalues, and notes on any change."""
    source = matrix.source
    names = matrix.names
    values = matrix.values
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
    as_in_r = _as_names(re.sub(r"^(?=[\d_])", "X", re.sub(r"[^\w.]", ".", name)) for name in names)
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


# Layouts of a matrix


def _looks_square(content: pd.DataFrame | bytes) -> bool:
    """Whether a table has about as many columns as rows, or its first two rows begin a triangle."""
    if isinstance(content, pd.DataFrame):
        return content.shape[1] - len(content) in (0, 1)
    head = list(islice(_matrix_lines(content), 2))
    if len(head) < 2:
        return False
    widths = [line.count(separator_of(head[1]).encode()) for line in head]
    return widths == [1, 2] or abs(max(widths) - content.count(b"\n")) <= 8


def _matrix_lines(data: bytes) -> Iterator[bytes]:
    """Without a title, which has one cell, and the remarks and the count of individuals that TASSEL writes first."""
    mark = separator_of(data.rstrip()[-200:].rpartition(b"\n")[2]).encode()
    return dropwhile(
        lambda line: line.startswith(b"##") or mark not in line.strip(mark + b" "), lines_of(data)
    )


def _matrix(content: pd.DataFrame | bytes, source: Source) -> Matrix:
    if isinstance(content, pd.DataFrame):
        return _matrix_from_frame(content)
    path = Path(str(source))
    lines = list(_matrix_lines(content))
    if len(lines) < 2:
        raise InputError(f"{path} has no relationships. {_MATRIX_LAYOUT}")
    separator = separator_of(lines[1])
    rows = csv.reader(
        (line.decode().strip(" ") for line in lines), delimiter=separator, skipinitialspace=True
    )
    first, second, last = (cells_of(lines[row], separator, path) for row in (0, 1, -1))
    if re.fullmatch(r"-?[0-9]+[.,][0-9]+(e.*)?", last[0]) and all(map(is_number, first)):
        raise InputError(f"{path} does not name its rows. {_MATRIX_LAYOUT}")
    try:
        if len(first) == len(second) == len(last) == 3 and len(lines) > 3:
            return _matrix_from_pairs(str(path), [[*row, "", ""][:3] for row in rows])
        limits.check(str(path), len(lines) - 1, MOST_INDIVIDUALS, "rows")
        # Without a header, the widest row has a name and then a cell for every row.
        has_header = max(len(first), len(last)) <= len(lines) or first[0] == ""
        header = next(rows)[1 - len(lines) :] if has_header else None
        count = len(lines) - has_header
        # Before the values there is a name, a row's number and a name, or nothing.
        leading = {count: 0, count + 2: 2}.get(max(len(second), len(last)), 1) if has_header else 1
        names = []
        values = np.full((count, count), np.nan)
        for place, row in enumerate(rows):
            names.append(header[place] if header and not leading else row[leading - 1])
            del row[:leading]
            if len(row) > count:
                raise InputError(
                    f"{path} has {count:,} rows, and one has {len(row):,} values. {_MATRIX_LAYOUT}"
                )
            values[place, : len(row)] = _numbers(row, str(path), names[-1])
    except (csv.Error, IndexError):
        raise InputError(f"{path} is not a square table. {_MATRIX_LAYOUT}") from None
    return Matrix.of(str(path), names, header, values)


def _matrix_from_frame(frame: pd.DataFrame) -> Matrix:
    source = "the kinship's DataFrame"
    if frame.shape[1] == 3 and len(frame) > 3:
        return _matrix_from_pairs(source, frame.map(as_text).to_numpy().tolist())
    if frame.shape[1] != len(frame):
        frame = with_names_as_index(frame)
    elif _is_unnamed(frame.index):
        if _is_unnamed(frame.columns):
            raise InputError(f"{source} does not name its rows. Use pd.DataFrame(values, index=names).")
        frame = frame.set_axis(frame.columns)
    if frame.shape[1] != len(frame) or frame.empty:
        raise InputError(
            f"{source} is not square: it has {len(frame):,} rows and {frame.shape[1]:,} columns."
        )
    limits.check(source, len(frame), MOST_INDIVIDUALS, "rows")
    values = frame.to_numpy()
    if values.dtype.kind != "f":
        rows = zip(values, frame.index, strict=True)
        values = np.array([_numbers(list(map(as_text, row)), source, name) for row, name in rows])
    return Matrix.of(source, frame.index, frame.columns, values.astype(float))


def _matrix_from_pairs(source: str, rows: list[list[str]]) -> Matrix:
    """From rows of two names and their relationship, with or without a header. Pairs without a row are unrelated."""
    if not all(rows[0]) or not is_number(rows[0][2].replace(",", ".")):
        rows = rows[1:]
    first, second, cells = np.array(rows, dtype=object).T
    codes, names = pd.factorize(np.r_[first, second])
    limits.check(source, len(names), MOST_INDIVIDUALS, "individuals")
    values = np.full((len(names), len(names)), np.nan)
    values[tuple(np.split(codes, 2))] = _numbers(cells.tolist(), source, "a pair")
    values[np.isnan(values) & np.isnan(values.T) & ~np.eye(len(names), dtype=bool)] = 0
    return Matrix.of(source, names, None, values)


def _numbers(cells: list[str], source: str, name: object) -> np.ndarray:
    """A row of relationships, with NaN for an empty cell."""
    with suppress(ValueError):
        return np.array(cells, float)
    try:
        return np.array(
            ["nan" if cell.strip().lower() in MISSING else cell.replace(",", ".") for cell in cells], float
        )
    except ValueError as error:
        cell = str(error).rpartition(": ")[2][:32]
        raise InputError(
            f"{source}: the row of {name!r} has {cell}, which is no number. {_MATRIX_LAYOUT}"
        ) from None


# Files and DataFrames with a row for each individual


def _as_names(cells: Iterable[object]) -> np.ndarray:
    return np.array(list(map(as_text, cells)), dtype=object)


def checked_names(cells: Iterable[object], source: str, layout: str) -> np.ndarray:
    """The rows' names. One that is empty or comes twice is refused, with ``layout`` as the cure."""
    names = _as_names(cells)
    faulty = pd.Series(name_codes(names)[0]).duplicated() | (names == "")
    if faulty.any():
        name = names[faulty.argmax()]
        fault = f"two rows for {name!r}" if name else "a row without a name"
        raise InputError(f"{source} has {fault}. {layout}")
    return names


def with_names_as_index(frame: pd.DataFrame) -> pd.DataFrame:
    """The values alone, under the individuals' names."""
    if frame.index.name is not None or frame.index.dtype.kind != "i" or not frame.shape[1]:
        return frame
    # Sorting or filtering leaves old row numbers in the index. They are names only if no column of names follows.
    first = frame.iloc[:, 0]
    has_names = first.nunique() > max(3, len(first) / 2) and not has_decimals(first)
    return frame.iloc[:, 1:].set_axis(first) if has_names or _is_unnamed(frame.index) else frame


def _is_unnamed(index: pd.Index) -> bool:
    """Whether these are just the positions that pandas gives to rows or columns without names."""
    return isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1


def lines_of(data: bytes) -> Iterator[bytes]:
    """The lines that hold a cell."""
    return (line.rstrip(b"\r\n") for line in io.BytesIO(data) if line.strip(b"\r\n\t ,;"))


def separator_of(line: bytes) -> str:
    return max(
        "\t;,| ", key=lambda mark: (mark in "\t;," and mark.encode() in line, line.count(mark.encode()))
    )


def cells_of(line: bytes, separator: str, path: Path) -> list[str]:
    try:
        cells = next(csv.reader([line.decode().strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is not a plain table ({error}). Save it as CSV.") from None
    return list(map(as_text, cells))
