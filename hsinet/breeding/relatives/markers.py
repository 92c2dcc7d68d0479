"""Files with a row for each individual, of marker calls or of kinship, and the relationships that they give."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.linalg import blas

from hsinet.breeding.relatives.dosages import Dosages
from hsinet.breeding.relatives.kinship import Genomic, Matrix, relationships_of
from hsinet.data.columns import has_decimals
from hsinet.errors import InputError
from hsinet.formats.tables import limits
from hsinet.formats.tables.labels import as_text, summary_rows
from hsinet.formats.tables.limits import read_unpacked
from hsinet.formats.tables.matching import name_codes
from hsinet.formats.tables.numbers import MISSING, is_number
from hsinet.formats.tables.read import Source
from hsinet.formats.text import decode

MOST_INDIVIDUALS, MOST_MARKERS = 8_000, 1_000_000
_CALLS_AT_ONCE = 2**22
_PLINK = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]
_LAYOUT = (
    "Save the markers as CSV, with a row for each individual: its name, then a column for each marker. "
    "plink --recode A also writes such a file."
)
_MATRIX_LAYOUT = (
    "Save the matrix as CSV, with a row for each individual: its name, then its relationship to each."
)


def read_markers(source: Source, encoding: str | None = None) -> tuple[Genomic, list[str]]:
    """The relationships ``G = WWᵀ/m`` of m markers, each centred and divided by its SD, and notes on the reading.

    A missing call counts as the marker's mean. Markers that do not vary are left out. A symmetric matrix holds no
    calls, and is read as by :func:`read_kinship`.
    """
    content = source if isinstance(source, pd.DataFrame) else _text(Path(source), encoding, _LAYOUT)
    if _looks_square(content):
        try:
            matrix = _matrix(content, source)
        except InputError:
            matrix = None
        if matrix and matrix.is_recognised:
            genomic, notes = relationships_of(matrix)
            return genomic, [f"{matrix.source} is a kinship matrix, so it is used as --kinship.", *notes]
    dosages = (
        _from_frame(content) if isinstance(content, pd.DataFrame) else _from_text(content, Path(str(source)))
    )
    names = np.array(dosages.names, dtype=object)
    _check_names(names, dosages.source, _LAYOUT)
    if pd.Index(names).isin(dosages.markers).mean() > 0.5 and not "".join(names).isdecimal():
        raise InputError(
            f"{dosages.source} names the individuals in its header too, as a kinship matrix does, but it is not "
            "square and symmetric. Give it as --kinship to see where."
        )
    if (totals := summary_rows(pd.DataFrame({"id": names}), np.ones((len(names), 1)))).any():
        raise InputError(f"{dosages.source}: the row {names[totals.argmax()]!r} sums up others. Delete it.")
    product, count = np.zeros((len(names), len(names)), order="F"), 0
    for markers in dosages.standardised():
        product += blas.ssyrk(1.0, markers.T, trans=True)
        count += markers.shape[1]
    if not count:
        raise InputError(f"{dosages.source} has no marker that differs between individuals. {_LAYOUT}")
    relationships = np.ascontiguousarray((product + np.triu(product, 1).T) / count)
    return Genomic(names, relationships, count, dosages.inbred), dosages.notes


def read_kinship(source: Source, encoding: str | None = None) -> tuple[Genomic, list[str]]:
    """The relationships in a square matrix, in one triangle of it or in a list of pairs, and notes on the reading."""
    content = source if isinstance(source, pd.DataFrame) else _text(Path(source), encoding, _MATRIX_LAYOUT)
    return relationships_of(_matrix(content, source))


def _check_names(names: np.ndarray, source: str, layout: str) -> None:
    faulty = pd.Series(name_codes(names)[0]).duplicated() | (names == "")
    if faulty.any():
        name = names[faulty.argmax()]
        fault = f"two rows for {name!r}" if name else "a row without a name"
        raise InputError(f"{source} has {fault}. {layout}")


def _check_size(source: str, individuals: int, markers: int) -> None:
    if not individuals or not markers:
        raise InputError(f"{source} has no marker calls. {_LAYOUT}")
    if individuals > MOST_INDIVIDUALS:
        raise InputError(f"{source} has over {MOST_INDIVIDUALS:,} rows, which is hsinet's limit. {_LAYOUT}")
    limits.check(source, markers, MOST_MARKERS, "markers")
    limits.check(source, individuals * markers, limits.CELLS, "calls")


def _with_names_as_index(frame: pd.DataFrame) -> pd.DataFrame:
    if list(frame.columns[:6]) == _PLINK:
        return frame.iloc[:, 6:].set_axis(frame.IID)
    if frame.index.name is not None or frame.index.dtype.kind != "i" or not frame.shape[1]:
        return frame
    # Sorting or filtering leaves old row numbers in the index. They are names only if no column of names follows.
    first = frame.iloc[:, 0]
    has_names = first.nunique() > max(3, len(first) / 2) and not has_decimals(first)
    return frame.iloc[:, 1:].set_axis(first) if has_names or _is_unnamed(frame.index) else frame


def _is_unnamed(index: pd.Index) -> bool:
    """Whether these are just the positions that pandas gives to rows or columns without names."""
    return isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1


def _from_frame(frame: pd.DataFrame) -> Dosages:
    frame = _with_names_as_index(frame)
    _check_size("the markers' DataFrame", *frame.shape)
    dosages = Dosages("the markers' DataFrame", list(map(as_text, frame.columns)), len(frame))
    at_once = max(1, _CALLS_AT_ONCE // frame.shape[1])
    for start in range(0, len(frame), at_once):
        rows = frame.iloc[start : start + at_once]
        codes, calls = pd.factorize(rows.to_numpy().ravel())
        dosages.add(list(map(as_text, rows.index)), codes.reshape(rows.shape), [*map(as_text, calls), ""])
    return dosages


def _text(path: Path, encoding: str | None, layout: str) -> bytes:
    """The file in UTF-8."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    limits.check(str(path), path.stat().st_size, limits.BYTES, "bytes")
    data = read_unpacked(path)
    if data.startswith((b"##fileformat=VCF", b"rs#", b"PK\3\4", b"PAR1", b"\xd0\xcf", b"\x6c\x1b")):
        raise InputError(f"{path} is not a plain table. {layout}")
    if encoding or not data.isascii():
        data = decode(data, str(path), encoding).encode()
    return data if b"\n" in data else data.replace(b"\r", b"\n")


def _lines(data: bytes) -> Iterator[bytes]:
    return (line.rstrip(b"\r\n") for line in io.BytesIO(data) if line.strip(b"\r\n\t ,;"))


def _separator(line: bytes) -> str:
    return max(
        "\t;,| ", key=lambda mark: (mark in "\t;," and mark.encode() in line, line.count(mark.encode()))
    )


def _from_text(data: bytes, path: Path) -> Dosages:
    lines = _lines(data)
    head = list(islice(lines, 2))
    if len(head) < 2:
        raise InputError(f"{path} has no marker calls. {_LAYOUT}")
    separator = _separator(head[0])
    header, first = (_cells(line, separator, path) for line in head)
    if len(header) == len(first) - 1:
        header.insert(0, "")  # R's write.table gives its row names no header
    if len(header) != len(first) or not all(header[1:3]):
        raise InputError(
            f"{path} must begin with a row that names every marker, and then the calls. Its first two rows have "
            f"{sum(map(bool, header)):,} and {len(first):,} cells. Delete any title and empty column."
        )
    # The name comes first, but for PLINK's six columns, and for the row numbers that R and pandas put before it.
    numbered = (
        header[0] == ""
        and first[0] in ("0", "1")
        and re.fullmatch("(?i)id|name|line|gen.*", (header[1:2] and header[1]) or "")
    )
    place, leading = (1, 6) if header[:6] == _PLINK else (1, 2) if numbered else (0, 1)
    rows = data.count(b"\n") - data.endswith(b"\n")
    _check_size(str(path), rows, max(0, len(header) - leading))
    dosages = Dosages(str(path), header[leading:], rows)
    for names, calls in _chunks(chain(head[1:], lines), separator, place, leading, dosages):
        dosages.add(names, *_coded(calls, separator, names, dosages))
    return dosages


def _cells(line: bytes, separator: str, path: Path) -> list[str]:
    try:
        cells = next(csv.reader([line.decode().strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is not a plain table ({error}). Save it as CSV.") from None
    return list(map(as_text, cells))


def _chunks(
    lines: Iterator[bytes], separator: str, place: int, leading: int, dosages: Dosages
) -> Iterator[tuple[list[str], list[bytes]]]:
    """Some rows' names, and the rest of their lines."""
    start = re.compile(rf'(?:(?:"[^"]*")*+[^{separator}]*+[{separator}]){{{leading}}}'.encode())
    while chunk := list(islice(lines, max(1, _CALLS_AT_ONCE // len(dosages.markers)))):
        if separator == " ":
            chunk = [line.strip() if b"  " not in line else b" ".join(line.split()) for line in chunk]
        ends = [found.end() if (found := start.match(line)) else len(line) for line in chunk]
        names = [
            _cells(line[:end], separator, Path(dosages.source))[place:]
            for line, end in zip(chunk, ends, strict=True)
        ]
        yield (
            [cells[0] if cells else "" for cells in names],
            [line[end:] for line, end in zip(chunk, ends, strict=True)],
        )


def _coded(
    lines: list[bytes], separator: str, names: list[str], dosages: Dosages
) -> tuple[np.ndarray, list[str]]:
    """The lines' cells as codes (rows, markers) into the distinct calls."""
    markers, mark = len(dosages.markers), separator.encode()
    for name, line in zip(names, lines, strict=True):
        if (count := line.count(mark) + 1) != markers:
            raise InputError(
                f"{dosages.source}: the row of {name!r} has {count:,} calls, and the header {markers:,} markers. "
                "Complete the row; write NA for a missing call."
            )
    text = mark.join(lines)
    letters = np.frombuffer(text.replace(b"NA", b"?") + mark, np.uint8)
    if len(letters) == 2 * markers * len(lines) and (letters[1::2] == mark[0]).all():  # one letter a call
        seen = np.bincount(letters[::2]) > 0
        return letters[::2].reshape(-1, markers), [chr(code) * int(used) for code, used in enumerate(seen)]
    cells = pc.split_pattern(pa.array([text], pa.large_binary()), mark).flatten().dictionary_encode()
    calls = [call.decode().strip('" ') for call in cells.dictionary.to_pylist()]
    return cells.indices.to_numpy().reshape(-1, markers), calls


def _looks_square(content: pd.DataFrame | bytes) -> bool:
    """Whether a table has about as many columns as rows, or its first two rows begin a triangle."""
    if isinstance(content, pd.DataFrame):
        return content.shape[1] - len(content) in (0, 1)
    head = list(islice(_matrix_lines(content), 2))
    if len(head) < 2:
        return False
    widths = [line.count(_separator(head[1]).encode()) for line in head]
    return widths == [1, 2] or abs(max(widths) - content.count(b"\n")) <= 8


def _matrix_lines(data: bytes) -> Iterator[bytes]:
    """Without the remarks and the count of individuals that TASSEL writes first."""
    return dropwhile(lambda line: line.startswith(b"##") or line.strip().isdigit(), _lines(data))


def _matrix(content: pd.DataFrame | bytes, source: Source) -> Matrix:
    if isinstance(content, pd.DataFrame):
        return _matrix_from_frame(content)
    path = Path(str(source))
    lines = list(_matrix_lines(content))
    if len(lines) < 2:
        raise InputError(f"{path} has no relationships. {_MATRIX_LAYOUT}")
    separator = _separator(lines[1])
    rows = csv.reader(
        (line.decode().strip(" ") for line in lines), delimiter=separator, skipinitialspace=True
    )
    first, second, last = (_cells(lines[row], separator, path) for row in (0, 1, -1))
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
    return _named_matrix(str(path), names, header, values)


def _matrix_from_frame(frame: pd.DataFrame) -> Matrix:
    source = "the kinship's DataFrame"
    if frame.shape[1] == 3 and len(frame) > 3:
        return _matrix_from_pairs(source, frame.map(as_text).to_numpy().tolist())
    if frame.shape[1] != len(frame):
        frame = _with_names_as_index(frame)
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
    return _named_matrix(source, frame.index, frame.columns, values.astype(float))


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
    return _named_matrix(source, names, None, values)


def _named_matrix(
    source: str, rows: Iterable[object], header: Iterable[object] | None, values: np.ndarray
) -> Matrix:
    names = np.array(list(map(as_text, rows)), dtype=object)
    _check_names(names, source, _MATRIX_LAYOUT)
    if len(names) != len(values):
        raise InputError(f"{source} has a quotation mark that is not closed. {_MATRIX_LAYOUT}")
    huge = (np.abs(values) > 1e12).any(1)
    if huge.any():
        raise InputError(f"{source}: the row of {names[huge.argmax()]!r} has a value that is far too large.")
    columns = None if header is None else np.array(list(map(as_text, header)), dtype=object)
    return Matrix.of(source, names, columns, values)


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
