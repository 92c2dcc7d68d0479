"""Marker files: from calls, however they are coded, to counts of one allele and the relationships that they give."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.linalg import blas

from hsinet.breeding.relatives import kinship
from hsinet.breeding.relatives.kinship import MOST_INDIVIDUALS, PLINK_COLUMNS, Genomic
from hsinet.data.columns import DESIGN, RELATIVES, REPEATS, Role, role_of
from hsinet.errors import InputError, some
from hsinet.formats.numbers import MISSING
from hsinet.formats.tables import limits
from hsinet.formats.tables.labels import as_text, summary_rows
from hsinet.formats.tables.read import Source

MOST_MARKERS = 1_000_000
_CALLS_AT_ONCE = 2**22
_NO_CALL = MISSING | {
    "n", "nn", "n/n", "n:n", "./.", ".|.", "-/-", "-:-", "??", "?/?", "?:?", "nc", "nocall", "00",
}  # fmt: skip
_MISSING_CODES = (-999, -99, -9, 99, 999)
_MOST_COPIES = 12
_AMBIGUOUS = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"}  # IUPAC's heterozygotes
_PAIR = re.compile(r"([A-Z])[/|:]?([A-Z])|([0-9])[/|]([0-9])")
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]{1,2})?")
_LETTERS = 20  # is added to a count that was read from letters, so that it differs from every number
_MARKERS_SAMPLED = 500  # to find the coding
_COMMON = 0.1  # a call belongs to the coding if a larger share of the markers has it
_MOST_MISFITS = 0.25  # the share of the columns that may hold something else
_MOST_STRAYS = 0.2  # the share of a marker's cells that may; a column with more is no marker
_INBRED = 0.05  # inbred lines have a smaller share of heterozygous calls
_EDGE = 20  # columns at each end whose headers are looked at
_OTHER_ROLES = (*RELATIVES, *REPEATS, *DESIGN, Role.SEX)
_FLOATS_AT_ONCE = 2**25
_CODINGS = (
    "Calls are counts (0/1/2, -1/0/1 or fractions) or pairs of alleles (AG, A/G, 0/1), and NA where missing."
)
_LAYOUT = (
    "Save the markers as CSV, with a row for each individual: its name, then a column for each marker. "
    "plink --recode A also writes such a file."
)


def read_markers(source: Source, encoding: str | None = None) -> tuple[Genomic, list[str]]:
    """The relationships ``G = WWᵀ/m`` of m markers, each centred and divided by its SD, and notes on the reading.

    A missing call counts as the marker's mean. Markers that do not vary are left out. A symmetric matrix holds no
    calls, and is read as by :func:`read_kinship`.
    """
    content = kinship.read_content(source, encoding, _LAYOUT)
    if matrix := kinship.recognised_matrix(content, source):
        genomic, notes = kinship.relationships_of(matrix)
        return genomic, [f"{matrix.source} is a kinship matrix, so it is used as --kinship.", *notes]
    dosages = _from_text(content, Path(str(source))) if isinstance(content, bytes) else _from_frame(content)
    names = kinship.checked_names(dosages.names, dosages.source, _LAYOUT)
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


class Dosages:
    """The calls of up to ``rows`` individuals, which are added a few rows at a time.

    Most markers decide the coding. A column or cell that does not fit it is left out, and named in the ``notes``.
    """

    def __init__(self, source: str, markers: list[str], rows: int) -> None:
        self.source = source
        self.markers = markers
        self.names: list[str] = []
        self.notes: list[str] = []
        self.inbred = False  # whether hardly any call is heterozygous; known once they are standardised
        self._values = np.empty((rows, len(markers)), np.float32)  # infinite where a cell is no call at all
        self._counted = np.zeros(len(markers), np.uint8)  # each marker's first allele, once one is seen
        self._seen = np.zeros(0, np.float32)  # the distinct values
        self._unreadable: dict[int, str] = {}  # by column, the text of the first cell that is no call

    def add(self, names: list[str], codes: np.ndarray, calls: list[str]) -> None:
        """Add rows, whose ``codes`` (rows, markers) point into the distinct ``calls``."""
        numbers = np.full(len(calls), np.nan, np.float32)
        alleles = np.zeros((2, len(calls)), np.uint8)
        for code, call in enumerate(calls):
            if call.lower() in _NO_CALL:
                continue
            number = float(call.replace(",", ".")) if _NUMBER.fullmatch(call) else np.nan
            letters = _AMBIGUOUS.get(call.upper(), call.upper() * 2 if len(call) == 1 else call.upper())
            if -1.01 <= number <= _MOST_COPIES or number in _MISSING_CODES:
                numbers[code] = number
            elif call.upper() == "H":  # heterozygous, beside A and B
                numbers[code] = _LETTERS + 1
            elif pair := _PAIR.fullmatch(letters):
                numbers[code] = _LETTERS
                alleles[:, code] = [ord(allele) for allele in pair.groups() if allele]
            else:
                numbers[code] = np.inf
        self._seen = np.union1d(self._seen, numbers)
        values = numbers[codes]
        if np.isinf(numbers).any():
            unreadable = np.isinf(values)
            for column in np.flatnonzero(unreadable.any(0)).tolist():
                self._unreadable.setdefault(column, calls[codes[unreadable[:, column].argmax(), column]])
        if alleles.any():
            first, second = alleles[:, codes]
            earliest = first[(first > 0).argmax(0), np.arange(len(self.markers))]
            self._counted = np.where(self._counted > 0, self._counted, earliest)
            for allele in (first, second):
                values += (allele == self._counted) & (allele > 0)
        self._values[len(self.names) : len(self.names) + len(names)] = values
        self.names += names

    def standardised(self) -> Iterator[np.ndarray]:
        """Some markers at a time (individuals, markers), with mean 0 and variance 1, and 0 for a missing call."""
        values = self._values[: len(self.names)]
        columns = np.flatnonzero(~self._named_otherwise())
        sample = values[:, np.sort(np.random.default_rng(0).permutation(columns)[:_MARKERS_SAMPLED])]
        coding = Coding.of(sample, self.source)
        calls = sample[(sample >= coding.low) & (sample <= coding.high)]
        heterozygous = (calls > coding.low + 0.5) & (calls < calls.max(initial=0) - 0.5)
        self.inbred = bool(heterozygous.sum() < _INBRED * len(calls))
        remarks: list[str] = []
        if coding.misfits(self._seen).any():
            columns, remarks = self._without_misfits(columns, coding)
        if len(columns) < len(self.markers):
            others = some(np.delete(np.array(self.markers, dtype=object), columns))
            remarks.append(f"These columns of {self.source} are no markers, and are left out: {others}.")

        codes: set[int] = set()
        called = np.zeros(len(values))
        flat = 0
        for chunk in self._chunks(columns):
            whole = chunk[-1] - chunk[0] == len(chunk) - 1  # a slice is much faster to copy
            markers = values[:, chunk[0] : chunk[-1] + 1].copy() if whole else values.take(chunk, axis=1)
            missing = np.isnan(markers)
            for code in np.intersect1d(coding.missing, self._seen):
                coded = markers == code
                missing |= coded
                codes |= {int(code)} if coded.any() else set()
            markers[missing] = 0
            called += markers.shape[1] - missing.sum(1)
            markers -= (markers.sum(0, float) / (len(values) - missing.sum(0)).clip(1)).astype(np.float32)
            markers[missing] = 0
            spread = np.sqrt(np.einsum("ij,ij->j", markers, markers, dtype=float) / max(1, len(values) - 1))
            varying = spread > 1e-5
            flat += int((~varying).sum())
            if varying.any():
                markers /= np.where(varying, spread, 1).astype(np.float32)
                yield markers if varying.all() else np.ascontiguousarray(markers[:, varying])

        note = f"Read {self.source}: {len(values):,} individuals, {len(columns):,} markers"
        self.notes += [note + (f", of which {flat:,} do not vary." if flat else "."), *remarks]
        share = 1 - called.mean() / max(1, len(columns))
        if share >= 0.00005 or codes:
            among = f", with those coded {some(sorted(codes))}," if codes else ""
            self.notes.append(
                f"{share:.2%} of the calls{among} are missing, and count as their marker's mean."
            )
        if (poor := called < len(columns) / 2).any():
            self.notes.append(f"Over half the calls are missing for {some(np.array(self.names)[poor])}.")

    def _chunks(self, columns: np.ndarray) -> list[np.ndarray]:
        at_once = max(1, _FLOATS_AT_ONCE // len(self.names))
        return [columns[start : start + at_once] for start in range(0, len(columns), at_once)]

    def _named_otherwise(self) -> np.ndarray:
        """(columns,) those whose header says that they are no marker, such as ``sex`` or PLINK's ``snp1_HET``."""
        others = np.array([name.endswith("_HET") for name in self.markers])
        for column in {*range(len(others))[:_EDGE], *range(len(others))[-_EDGE:]}:
            name = self.markers[column]
            if not re.search("[0-9]", name):
                others[column] |= role_of(name) in _OTHER_ROLES
        return others

    def _without_misfits(self, columns: np.ndarray, coding: "Coding") -> tuple[np.ndarray, list[str]]:
        """The ``columns`` that are markers, and a note on their stray cells, which are made missing."""
        values = self._values[: len(self.names)]
        counts = np.concatenate([coding.misfits(values[:, chunk]).sum(0) for chunk in self._chunks(columns)])
        if (counts > 0).mean() > _MOST_MISFITS:
            raise InputError(
                f"{self.source}: {self._first_misfit(columns[counts > 0][0], coding)}, which is no marker call, or "
                f"not coded like the others. {_CODINGS} Give each individual a row, and delete the columns that are "
                "not markers."
            )
        is_marker = counts <= max(1, _MOST_STRAYS * len(values))
        strayed = columns[is_marker & (counts > 0)]
        notes = []
        if len(strayed):
            examples = "; ".join(self._first_misfit(column, coding) for column in strayed[:3])
            notes.append(
                f"In {self.source}, cells that are not coded like the others count as missing "
                f"({counts[is_marker].sum():,} in all): {examples}."
            )
        for column in strayed:
            values[coding.misfits(values[:, column]), column] = np.nan
        return columns[is_marker], notes

    def _first_misfit(self, column: int, coding: "Coding") -> str:
        row = int(coding.misfits(self._values[: len(self.names), column]).argmax())
        value = self._values[row, column]
        if np.isinf(value):
            cell = repr(self._unreadable[column][:30])
        else:
            cell = "alleles" if value >= _LETTERS else f"{value:g}"
        return f"{self.names[row]!r} has {cell} at {self.markers[column]!r}"


@dataclass(frozen=True)
class Coding:
    """The values that a file's markers take: from ``low`` to ``high``, or one of the ``missing`` codes."""

    low: int
    high: int
    fractions: bool
    missing: tuple[int, ...]

    @classmethod
    def of(cls, values: np.ndarray, source: str) -> "Coding":
        """The coding of most columns of ``values`` (individuals, markers)."""
        rounded = np.rint(values)
        holders = {call: (rounded == call).any(0).sum() for call in range(-1, _MOST_COPIES + 1)}
        letters = (np.abs(values - _LETTERS - 1) <= 1).any(0).sum()
        if letters >= max(1, ((values >= -1) & (values <= _MOST_COPIES) & (values != 0)).any(0).sum()):
            return cls(_LETTERS, _LETTERS + 2, False, _MISSING_CODES)

        rare = max(_COMMON * values.shape[1], 1 if values.shape[1] > 2 else 0)
        common = {call for call, count in holders.items() if count > rare}
        fractions = bool(((values != rounded) & ~np.isnan(values)).any(0).sum() > _COMMON * values.shape[1])
        if -1 in common and 2 not in common:
            return cls(-1, 1, fractions, (*_MISSING_CODES, 5, 9))
        high = 2
        while common & {high + 1, high + 2}:
            high += 2
        if common >= {0, 3} and -1 not in common and holders[4] < 2:
            raise InputError(
                f"{source} has calls from 0 to 3, where 3 may be a count or a missing call. Write NA if it is "
                "missing; if it is a count, halve all the calls."
            )
        return cls(0, high, fractions, (*_MISSING_CODES, -1, *(code for code in (5, 9) if code > high)))

    def misfits(self, values: np.ndarray) -> np.ndarray:
        """Which of the ``values`` are neither a call nor missing."""
        misfits = (values < self.low - 0.5) | (values > self.high + 0.5)  # imputed fractions may overshoot
        if not self.fractions:
            misfits |= (values != np.rint(values)) & ~np.isnan(values)
        return np.asarray(misfits & ~np.isin(values, self.missing))


# Layouts of a marker file


def _check_size(source: str, individuals: int, markers: int) -> None:
    if not individuals or not markers:
        raise InputError(f"{source} has no marker calls. {_LAYOUT}")
    if individuals > MOST_INDIVIDUALS:
        raise InputError(f"{source} has over {MOST_INDIVIDUALS:,} rows, which is hsinet's limit. {_LAYOUT}")
    limits.check(source, markers, MOST_MARKERS, "markers")
    limits.check(source, individuals * markers, limits.CELLS, "calls")


def _from_frame(frame: pd.DataFrame) -> Dosages:
    frame = kinship.with_names_as_index(frame)
    _check_size("the markers' DataFrame", *frame.shape)
    dosages = Dosages("the markers' DataFrame", list(map(as_text, frame.columns)), len(frame))
    at_once = max(1, _CALLS_AT_ONCE // frame.shape[1])
    for start in range(0, len(frame), at_once):
        rows = frame.iloc[start : start + at_once]
        codes, calls = pd.factorize(rows.to_numpy().ravel())
        dosages.add(list(map(as_text, rows.index)), codes.reshape(rows.shape), [*map(as_text, calls), ""])
    return dosages


def _from_text(data: bytes, path: Path) -> Dosages:
    lines = kinship.lines_of(data)
    head = list(islice(lines, 2))
    if len(head) < 2:
        raise InputError(f"{path} has no marker calls. {_LAYOUT}")
    separator = kinship.separator_of(head[0])
    header, first = (kinship.cells_of(line, separator, path) for line in head)
    if len(header) == len(first) - 1:
        header.insert(0, "")  # R's write.table gives its row names no header
    if len(header) != len(first) or not all(header[1:3]):
        raise InputError(
            f"{path} must begin with a row that names every marker, and then the calls. Its first two rows have "
            f"{sum(map(bool, header)):,} and {len(first):,} cells. Delete any title and empty column."
        )
    # The name comes first, but for PLINK's six columns, and for the row numbers that R and pandas put before it.
    is_numbered = header[0] == "" and first[0] in ("0", "1")
    numbered = is_numbered and len(header) > 1 and re.fullmatch("(?i)id|name|line|gen.*", header[1])
    place, leading = (1, 6) if header[:6] == PLINK_COLUMNS else (1, 2) if numbered else (0, 1)
    rows = data.count(b"\n") - data.endswith(b"\n")
    _check_size(str(path), rows, max(0, len(header) - leading))
    dosages = Dosages(str(path), header[leading:], rows)
    for names, calls in _chunks(chain(head[1:], lines), separator, place, leading, dosages):
        dosages.add(names, *_coded(calls, separator, names, dosages))
    return dosages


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
            kinship.cells_of(line[:end], separator, Path(dosages.source))[place:]
            for line, end in zip(chunk, ends, strict=True)
        ]
        calls = [line[end:] for line, end in zip(chunk, ends, strict=True)]
        yield [cells[0] if cells else "" for cells in names], calls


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
