"""Dense relationship matrices (:class:`Genomic`), and the reading of a kinship matrix that another program wrote."""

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

from hsinet.breeding.elimination import invert_in_place
from hsinet.breeding.relatives.pedigree import Pedigree
from hsinet.data.columns import has_decimals
from hsinet.errors import InputError, first_few
from hsinet.formats.numbers import MISSING, is_number
from hsinet.formats.tables import limits
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.matching import name_codes
from hsinet.formats.tables.read import Source, read_cells

MAX_INDIVIDUALS = 8_000  # their matrix takes 512 MB, and a fit needs several copies
RIDGE = 1e-5  # is added to the diagonal, since relationships from centred markers are singular
_ROUNDING = 0.011  # two cells that differ by less, as a share of the diagonal's mean, are equal
_USUAL_DIAGONAL = (0.8, 2.2)  # its mean is 1 + F, from about 1 in outbred individuals to 2 in inbred lines
_INBRED_DIAGONAL = 1.7  # a higher mean of the diagonal shows inbred lines
_MAX_NEGATIVE_SHARE = 0.2  # the sum of the negative eigenvalues that can be repaired, as a share of the trace
_MATRIX_LAYOUT = (
    "Save the matrix as CSV, with a row for each individual: its name, then its relationship to each."
)


class Genomic:
    """The genomic relationships of some individuals, as a dense matrix G.

    Args:
        names: (individuals,).
        relationships: (individuals, individuals). A small ridge is added to its diagonal, in place.
        markers: How many varying markers the matrix was computed from; 0 if the user gave the matrix.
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
    def _inverse_and_log_det(self) -> tuple[np.ndarray, float]:
        """The inverse of the relationship matrix and the log of its determinant, which one factorisation gives."""
        inverse = self.relationships.copy()
        return inverse, invert_in_place(inverse)

    @property
    def precision(self) -> np.ndarray:
        """(individuals, individuals) the inverse of the relationship matrix."""
        return self._inverse_and_log_det[0]

    @property
    def log_det(self) -> float:
        """The log determinant of the relationship matrix."""
        return self._inverse_and_log_det[1]

    def covariance_of(self, weights: sparse.csr_array) -> np.ndarray:
        """The covariances ``WGWᵀ`` (count, count) of weighted sums of individuals, where G is the relationship matrix.

        W is ``weights`` (count, individuals).
        """
        return np.asarray(weights @ (weights @ self.relationships).T)

    def variances(self, weights: sparse.csr_array) -> np.ndarray:
        """The variance (count,) of each weighted sum of individuals: the diagonal of ``WGWᵀ``.

        W is ``weights`` (count, individuals), and G is the relationship matrix.
        """
        return np.asarray(weights.multiply(weights @ self.relationships).sum(1))


Kinship: TypeAlias = Pedigree | Genomic


def read_kinship(source: Source, encoding: str | None = None) -> tuple[Genomic, list[str]]:
    """Read a kinship matrix from a file or a DataFrame. Returns the relationships, and notes for the user.

    The matrix may be square, a triangle, or a list of pairs with their relationship.
    """
    return validate_matrix(_parse_matrix(read_cells(source, encoding), source))


def try_read_matrix(content: pd.DataFrame | bytes, source: Source) -> "SquareTable | None":
    """Read a marker file's ``content`` as a kinship matrix, if it is one. Returns None if it is not.

    A kinship matrix is square and (nearly) symmetric, which a table of marker calls is not.
    """
    if not _looks_square(content):
        return None
    try:
        matrix = _parse_matrix(content, source)
    except InputError:
        return None
    diagonal = matrix.values.diagonal()
    # Up to 2% of the cells may be asymmetric, but only if the whole diagonal is positive.
    is_symmetric = matrix.is_asymmetric.mean() <= (0.02 if (diagonal > 0).all() else 0)
    return matrix if len(diagonal) > 3 and np.isfinite(diagonal).all() and is_symmetric else None


@dataclass(frozen=True, eq=False)
class SquareTable:
    """A kinship matrix as it was read and before it is checked, with the columns in the order of the rows."""

    source: str
    names: np.ndarray  # (individuals,)
    values: np.ndarray  # (individuals, individuals), NaN for an empty cell

    @classmethod
    def from_values(
        cls, source: str, rows: Iterable[object], header: Iterable[object] | None, values: np.ndarray
    ) -> "SquareTable":
        """Build the table from ``values`` (individuals, individuals), of which only one triangle need be filled.

        ``rows`` are the individuals' names. If ``header`` has the same names, the columns are put in the rows' order.
        Other headers, such as ``V1``, are ignored. ``source`` names the file in messages. ``values`` may be changed in
        place. Faulty names or huge values raise an ``InputError``.
        """
        names = validate_row_names(rows, source, _MATRIX_LAYOUT)
        if len(names) != len(values):
            raise InputError(f"{source} has a quotation mark that is not closed. {_MATRIX_LAYOUT}")
        huge = (np.abs(values) > 1e12).any(1)
        if huge.any():
            raise InputError(
                f"{source}: the row of {names[huge.argmax()]!r} has a value that is far too large for a relationship. "
                "Correct it."
            )
        order = None if header is None else _column_order(names, _as_names(header))
        if order is not None and (order != np.arange(len(order))).any():
            values = values[:, order]
        # A triangle that is all zeros or empty is filled from the other triangle.
        above = np.triu(np.ones(values.shape, bool), 1)
        for triangle in (above, above.T):
            if not np.nan_to_num(values[triangle]).any() and np.nan_to_num(values[triangle.T]).any():
                values[triangle] = np.nan
        return cls(source, names, np.where(np.isnan(values), values.T, values))

    @property
    def is_asymmetric(self) -> np.ndarray:
        """(individuals, individuals) which cells differ from the cell across the diagonal by more than rounding."""
        tolerance = _ROUNDING * max(self.values.diagonal().mean(), 1e-9)
        return np.asarray(np.abs(self.values - self.values.T) > tolerance)


def validate_matrix(matrix: SquareTable) -> tuple[Genomic, list[str]]:
    """Check a kinship matrix that was read, and repair what is harmless. Returns the relationships, and notes.

    A matrix on an unusual scale is divided by the mean of its diagonal, and small negative eigenvalues are set to 0.
    A missing, asymmetric or impossible cell raises an ``InputError``.
    """
    source = matrix.source
    names = matrix.names
    values = matrix.values
    diagonal = values.diagonal()
    if not (diagonal > 0).all():
        raise InputError(
            f"{source}: the relationship of {first_few(names[~(diagonal > 0)], 3)} to itself is missing or not "
            "above 0. Give relationships, not distances, with the columns in the order of the rows."
        )
    _refuse_faulty_cell(matrix, ~np.isfinite(values), "is missing. Fill it in; 0 means unrelated")
    _refuse_faulty_cell(
        matrix,
        matrix.is_asymmetric,
        "differs from the cell on the other side of the diagonal. Correct one of the two",
    )
    scale = diagonal.mean()
    # A relationship cannot exceed the geometric mean of its two diagonal values. 10% and rounding are allowed.
    too_large = np.abs(values) > 1.1 * np.sqrt(np.outer(diagonal, diagonal)) + _ROUNDING * scale
    _refuse_faulty_cell(
        matrix, too_large, "is impossibly large, compared with their two diagonal values. Correct it"
    )

    notes = [f"Read {source}: the relationships of {len(names):,} individuals."]
    values = np.ascontiguousarray((values + values.T) / 2)
    has_usual_scale = _USUAL_DIAGONAL[0] <= scale <= _USUAL_DIAGONAL[1]
    if not has_usual_scale:
        values /= scale
        notes.append(
            f"The diagonal of {source} has a mean of {scale:.3g}, where relationships have 1 to 2. The matrix is "
            "divided by that mean, which sets the scale of h² and does not change the ranking."
        )
    cholesky_failed = lapack.dpotrf(values + np.diag(np.full(len(names), RIDGE / 2)), overwrite_a=True)[1]
    if cholesky_failed:
        eigenvalues, vectors = linalg.eigh(values, check_finite=False, driver="evd")
        if -eigenvalues.clip(max=0).sum() > _MAX_NEGATIVE_SHARE * eigenvalues.sum():
            raise InputError(
                f"{source} is not a valid relationship matrix: it has large negative eigenvalues, down to "
                f"{eigenvalues[0]:.3g}. Compute it again from one set of markers, or give the markers with --markers."
            )
        vectors *= np.sqrt(eigenvalues.clip(0))
        values = vectors @ vectors.T
        notes.append(
            f"{source} has negative eigenvalues, down to {eigenvalues[0]:.2g}, as rounding or missing calls can "
            "cause. These eigenvalues are set to 0."
        )
    return Genomic(names, values, 0, bool(has_usual_scale and scale > _INBRED_DIAGONAL)), notes


def _column_order(names: np.ndarray, header: np.ndarray) -> np.ndarray | None:
    """For each row name, the position of the same name in ``header``; None unless the header has exactly those names.

    R's changes to headers are recognised: it writes ``X7`` for ``7``, and ``L.1`` for ``L-1``.
    """
    as_in_r = _as_names(re.sub(r"^(?=[\d_])", "X", re.sub(r"[^\w.]", ".", name)) for name in names)
    for spellings in (names, as_in_r):
        columns, rows = name_codes(header, spellings)
        if np.array_equal(columns, np.arange(len(names))) and np.array_equal(np.sort(rows), columns):
            return rows
    return None


def _refuse_faulty_cell(matrix: SquareTable, faulty: np.ndarray, fault: str) -> None:
    """Raise an ``InputError`` that names the first cell in the mask ``faulty``, if any, and ends with ``fault``."""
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
    widths = [line.count(_guess_separator(head[1]).encode()) for line in head]
    # The numbers of columns and of lines may differ by up to 8.
    return widths == [1, 2] or abs(max(widths) - content.count(b"\n")) <= 8


def _matrix_lines(data: bytes) -> Iterator[bytes]:
    """Yield a kinship file's lines, without a leading title or the remarks and the count that TASSEL writes first."""
    mark = _guess_separator(data.rstrip()[-200:].rpartition(b"\n")[2]).encode()
    return dropwhile(
        lambda line: line.startswith(b"##") or mark not in line.strip(mark + b" "), nonempty_lines(data)
    )


def _parse_matrix(content: pd.DataFrame | bytes, source: Source) -> SquareTable:
    """Parse a kinship matrix from a DataFrame or a text file's bytes: square, a triangle, or a list of pairs.

    The header is optional, and a row may begin with its number before its name. Any other layout raises an
    ``InputError``.
    """
    if isinstance(content, pd.DataFrame):
        return _matrix_from_frame(content)
    path = Path(str(source))
    lines = list(_matrix_lines(content))
    if len(lines) < 2:
        raise InputError(f"{path} has no relationships. {_MATRIX_LAYOUT}")
    separator = _guess_separator(lines[1])
    rows = csv.reader(
        (line.decode().strip(" ") for line in lines), delimiter=separator, skipinitialspace=True
    )
    first, second, last = (
        _as_names(split_cells(lines[row].decode(), separator, str(path))) for row in (0, 1, -1)
    )
    if re.fullmatch(r"-?[0-9]+[.,][0-9]+(e.*)?", last[0]) and all(map(is_number, first)):
        raise InputError(f"{path} does not name its rows. {_MATRIX_LAYOUT}")
    try:
        if len(first) == len(second) == len(last) == 3 and len(lines) > 3:
            return _matrix_from_pairs(str(path), [[*row, "", ""][:3] for row in rows])
        limits.check(str(path), len(lines) - 1, MAX_INDIVIDUALS, "rows")
        # Without a header, the widest row has a name and then a cell for every row.
        has_header = max(len(first), len(last)) <= len(lines) or first[0] == ""
        header = next(rows)[1 - len(lines) :] if has_header else None
        count = len(lines) - has_header
        # How many cells come before the values: none, a row's number and a name, or else a name.
        leading = {count: 0, count + 2: 2}.get(max(len(second), len(last)), 1) if has_header else 1
        names = []
        values = np.full((count, count), np.nan)
        for index, row in enumerate(rows):
            names.append(header[index] if header and not leading else row[leading - 1])
            del row[:leading]
            if len(row) > count:
                raise InputError(
                    f"{path} is not square: it has {count:,} rows, and one has {len(row):,} values. {_MATRIX_LAYOUT}"
                )
            values[index, : len(row)] = _parse_numbers(row, str(path), names[-1])
    except (csv.Error, IndexError):
        raise InputError(f"{path} is not a square table. {_MATRIX_LAYOUT}") from None
    return SquareTable.from_values(str(path), names, header, values)


def _matrix_from_frame(frame: pd.DataFrame) -> SquareTable:
    """Read a kinship matrix from a DataFrame, which is square or a list of pairs.

    A square one has the names in its index, its first column or its header. Any other layout raises an ``InputError``.
    """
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
    limits.check(source, len(frame), MAX_INDIVIDUALS, "rows")
    values = frame.to_numpy()
    if values.dtype.kind != "f":
        rows = zip(values, frame.index, strict=True)
        values = np.array([_parse_numbers(list(map(as_text, row)), source, name) for row, name in rows])
    return SquareTable.from_values(source, frame.index, frame.columns, values.astype(float))


def _matrix_from_pairs(source: str, rows: list[list[str]]) -> SquareTable:
    """Build a kinship matrix from ``rows`` that each hold two names and their relationship, below an optional header.

    Pairs that have no row are unrelated.
    """
    if not all(rows[0]) or not is_number(rows[0][2].replace(",", ".")):
        rows = rows[1:]
    first, second, cells = np.array(rows, dtype=object).T
    codes, names = pd.factorize(np.r_[first, second])
    limits.check(source, len(names), MAX_INDIVIDUALS, "individuals")
    values = np.full((len(names), len(names)), np.nan)
    values[tuple(np.split(codes, 2))] = _parse_numbers(cells.tolist(), source, "a pair")
    values[np.isnan(values) & np.isnan(values.T) & ~np.eye(len(names), dtype=bool)] = 0
    return SquareTable.from_values(source, names, None, values)


def _parse_numbers(cells: list[str], source: str, name: object) -> np.ndarray:
    """Convert the ``cells`` of one row to numbers, with NaN for an empty one. Decimal commas are accepted.

    ``source`` and ``name`` are the file and the row, for the error message.
    """
    with suppress(ValueError):
        return np.array(cells, float)
    try:
        return np.array(
            ["nan" if cell.strip().lower() in MISSING else cell.replace(",", ".") for cell in cells], float
        )
    except ValueError as error:
        cell = str(error).rpartition(": ")[2][:32]
        raise InputError(
            f"{source}: the row of {name!r} has {cell}, which is not a number. {_MATRIX_LAYOUT}"
        ) from None


# Files and DataFrames with a row for each individual


def _as_names(cells: Iterable[object]) -> np.ndarray:
    """The cells as an array of text, such as "7" for the number 7."""
    return np.array(list(map(as_text, cells)), dtype=object)


def validate_row_names(cells: Iterable[object], source: str, layout: str) -> np.ndarray:
    """The rows' names as an array of text. An empty or repeated name raises an ``InputError``.

    The message begins with ``source``, the file, and ends with ``layout``, which says how the file should look.
    """
    names = _as_names(cells)
    faulty = pd.Series(name_codes(names)[0]).duplicated() | (names == "")
    if faulty.any():
        name = names[faulty.argmax()]
        fault = f"two rows for {name!r}" if name else "a row without a name"
        raise InputError(f"{source} has {fault}. {layout}")
    return names


def with_names_as_index(frame: pd.DataFrame) -> pd.DataFrame:
    """The DataFrame with the individuals' names as its index. Names in the first column are moved to the index."""
    if frame.index.name is not None or frame.index.dtype.kind != "i" or not frame.shape[1]:
        return frame
    # Sorting or filtering leaves old row numbers in the index. They are names only if no column of names follows.
    first = frame.iloc[:, 0]
    # Names are mostly distinct. Marker calls have about 3 values, and relationships have decimals.
    has_names = first.nunique() > max(3, len(first) / 2) and not has_decimals(first)
    return frame.iloc[:, 1:].set_axis(first) if has_names or _is_unnamed(frame.index) else frame


def _is_unnamed(index: pd.Index) -> bool:
    """Whether these are just the positions that pandas gives to rows or columns without names."""
    return isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1


def nonempty_lines(data: bytes) -> Iterator[bytes]:
    """Yield the lines of a text file that hold more than separators and spaces, without their line ends."""
    return (line.rstrip(b"\r\n") for line in io.BytesIO(data) if line.strip(b"\r\n\t ,;"))


def _guess_separator(line: bytes) -> str:
    """The character that separates the cells of ``line``.

    It is the commonest of tab, semicolon and comma. If the line has none of those, it is ``|`` or a space.
    """
    return max(
        "\t;,| ", key=lambda mark: (mark in "\t;," and mark.encode() in line, line.count(mark.encode()))
    )


def split_cells(line: str, separator: str, source: str) -> list[str]:
    """Split one line of a CSV-like file into its cells, respecting quotation marks. ``source`` names the file."""
    try:
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{source} is not a plain table ({error}). Save it as CSV.") from None
