"""Marker calls, with a row for each individual, and the relationships that they show."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.linalg import blas

from hsinet.breeding.relatives.dosages import Dosages
from hsinet.breeding.relatives.kinship import Genomic
from hsinet.breeding.relatives.pedigree import keys
from hsinet.errors import InputError
from hsinet.formats.tables import limits
from hsinet.formats.tables.families import summary_rows
from hsinet.formats.tables.files.packed import read_unpacked
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.read import Source
from hsinet.formats.text import decode

MOST_INDIVIDUALS, MOST_MARKERS = 8_000, 1_000_000
_CALLS_AT_ONCE = 2**22
_PLINK = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]
_LAYOUT = "Save the markers as CSV, with a row for each individual: its name, then a column for each marker."


def read_markers(source: Source, encoding: str | None = None) -> tuple[Genomic, list[str]]:
    """The relationships ``G = WWᵀ/m`` of m markers, each centred and divided by its SD, and notes on the reading.

    A missing call counts as the marker's mean. Markers that do not vary are left out.
    """
    dosages = _from_frame(source) if isinstance(source, pd.DataFrame) else _from_file(Path(source), encoding)
    names = np.array(dosages.names, dtype=object)
    if (again := pd.Series(keys(names)).duplicated() | (names == "")).any():
        name = names[again.argmax()]
        fault = f"two rows for {name!r}" if name else "a row without a name"
        raise InputError(f"{dosages.source} has {fault}. {_LAYOUT}")
    if (totals := summary_rows(pd.DataFrame({"id": names}), np.ones((len(names), 1)))).any():
        raise InputError(f"{dosages.source}: the row {names[totals.argmax()]!r} sums up others. Delete it.")
    product, count = np.zeros((len(names), len(names)), order="F"), 0
    for markers in dosages.standardised():
        product += blas.ssyrk(1.0, markers.T, trans=True)
        count += markers.shape[1]
    if not count:
        raise InputError(f"{dosages.source} has no marker that differs between individuals. {_LAYOUT}")
    relationships = np.ascontiguousarray((product + np.triu(product, 1).T) / count)
    return Genomic(names, relationships, count), dosages.notes


def _check_size(source: str, individuals: int, markers: int) -> None:
    if not individuals or not markers:
        raise InputError(f"{source} has no marker calls. {_LAYOUT}")
    if individuals > MOST_INDIVIDUALS:
        raise InputError(f"{source} has over {MOST_INDIVIDUALS:,} rows, which is hsinet's limit. {_LAYOUT}")
    limits.check(source, markers, MOST_MARKERS, "markers")
    limits.check(source, individuals * markers, limits.CELLS, "calls")


def _from_frame(frame: pd.DataFrame) -> Dosages:
    if isinstance(frame.index, pd.RangeIndex) and frame.index.name is None and frame.shape[1]:
        frame = frame.iloc[:, 1:].set_axis(frame.iloc[:, 0])
    _check_size("the markers' DataFrame", *frame.shape)
    dosages = Dosages("the markers' DataFrame", list(map(as_text, frame.columns)), len(frame))
    at_once = max(1, _CALLS_AT_ONCE // frame.shape[1])
    for start in range(0, len(frame), at_once):
        rows = frame.iloc[start : start + at_once]
        codes, calls = pd.factorize(rows.to_numpy().ravel())
        dosages.add(list(map(as_text, rows.index)), codes.reshape(rows.shape), [*map(as_text, calls), ""])
    return dosages


def _from_file(path: Path, encoding: str | None) -> Dosages:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    limits.check(str(path), path.stat().st_size, limits.BYTES, "bytes")
    data = read_unpacked(path)
    if data.startswith((b"##fileformat=VCF", b"rs#", b"PK\3\4", b"PAR1", b"\xd0\xcf", b"\x6c\x1b")):
        raise InputError(f"{path} is not a plain table of calls. {_LAYOUT} plink --recode A also writes one.")
    if encoding or not data.isascii():
        data = decode(data, str(path), encoding).encode()
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    lines = (line.rstrip(b"\r\n") for line in io.BytesIO(data) if line.strip(b"\r\n\t ,;"))
    head = list(islice(lines, 2))
    if len(head) < 2:
        raise InputError(f"{path} has no marker calls. {_LAYOUT}")
    separator = max(
        "\t;,| ", key=lambda mark: (mark in "\t;," and mark.encode() in head[0], head[0].count(mark.encode()))
    )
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
        raise InputError(f"{path} is not a plain table of calls ({error}). {_LAYOUT}") from None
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
