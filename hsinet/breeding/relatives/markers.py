"""Markers: from calls, however they are coded, to counts of one allele and the relationships that they give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import blas

from hsinet.breeding.relatives import kinship
from hsinet.breeding.relatives.kinship import MOST_INDIVIDUALS, Genomic
from hsinet.breeding.relatives.marker_files import (
    LAYOUT,
    LETTERS,
    MOST_COPIES,
    Calls,
    MarkerFile,
    open_markers,
    read_call,
)
from hsinet.errors import InputError, some
from hsinet.formats.numbers import CODES
from hsinet.formats.tables import limits
from hsinet.formats.tables.read import Source, read_cells

MOST_MARKERS = 1_000_000
_MISSING_CODES = tuple(np.array(CODES, np.float32).tolist())  # as the calls are stored
_MARKERS_SAMPLED = 500  # to find the coding
_COMMON = 0.1  # a call belongs to the coding if a larger share of the markers has it
_MOST_MISFITS = 0.25  # the share of the columns that may hold something else
_MOST_STRAYS = 0.2  # the share of a marker's cells that may; a column with more is no marker
_INBRED = 0.05  # inbred lines have a smaller share of heterozygous calls
_FLOATS_AT_ONCE = 2**25
_CODINGS = (
    "Calls are counts (0/1/2, -1/0/1 or fractions) or pairs of alleles (AG, A/G, 0/1), and NA where missing."
)


def read_markers(
    source: Source, encoding: str | None = None, known: Sequence[str] = ()
) -> tuple[Genomic, list[str]]:
    """The relationships ``G = WWᵀ/m`` of m markers, each centred and divided by its SD, and notes on the reading.

    A missing call counts as the marker's mean. Markers that do not vary are left out. A symmetric matrix holds no
    calls, and is read as by :func:`read_kinship`. ``known`` are the names in the trial, which show whether the
    individuals are the file's rows or its columns.
    """
    if not isinstance(source, pd.DataFrame) and Path(source).suffix.lower() in (".bed", ".pgen", ".bcf"):
        raise InputError(
            f"{source} is a binary file of PLINK or bcftools, which is not read. Export it as VCF."
        )
    content = read_cells(source, encoding)
    if matrix := kinship.recognised_matrix(content, source):
        genomic, notes = kinship.relationships_of(matrix)
        return genomic, [f"{matrix.source} is a kinship matrix, so it is used as --kinship.", *notes]
    dosages = Dosages(open_markers(content, str(source), known))
    names = kinship.checked_names(dosages.names, dosages.source, LAYOUT)
    if pd.Index(names).isin(dosages.markers).mean() > 0.5 and not "".join(names).isdecimal():
        raise InputError(
            f"{dosages.source} names the individuals in its header too, as a kinship matrix does, but it is not "
            "square and symmetric. Give it as --kinship to see where."
        )
    product, count = np.zeros((len(names), len(names)), order="F"), 0
    for markers in dosages.standardised():
        is_fortran = markers.flags.f_contiguous  # BLAS would copy the other order
        product += blas.ssyrk(1.0, markers if is_fortran else markers.T, trans=not is_fortran)
        count += markers.shape[1]
    if not count:
        raise InputError(f"{dosages.source} has no marker that differs between individuals. {LAYOUT}")
    relationships = np.ascontiguousarray((product + np.triu(product, 1).T) / count)
    return Genomic(names, relationships, count, dosages.inbred), dosages.notes


class Dosages:
    """A file's calls, as numbers.

    Most markers decide the coding. A column or cell that does not fit it is left out, and named in the ``notes``.
    """

    def __init__(self, file: MarkerFile) -> None:
        self.source = file.source
        self.markers: list[str] = [] if file.markers_in_rows else file.columns
        self.names: list[str] = file.columns if file.markers_in_rows else []
        self.notes: list[str] = []
        self.inbred = False  # whether hardly any call is heterozygous; known once they are standardised
        self._file = file
        shape = (file.most_rows, len(file.columns))
        _check_size(self.source, *(shape[::-1] if file.markers_in_rows else shape))
        values = np.empty(shape, np.float32)
        # (individuals, markers), infinite where a cell is no call at all
        self._values = values.T if file.markers_in_rows else values
        # (markers,) the allele that is counted: the first that is seen
        self._counted = np.zeros(self._values.shape[1], np.uint8)
        self._seen = np.zeros(0, np.float32)  # the distinct values
        self._unreadable: dict[int, str] = {}  # by marker, the text of the first cell that is no call
        for part in file.rows:
            self._add(part)
        self._values = self._values[: len(self.names), : len(self.markers)]
        _check_size(self.source, *self._values.shape)

    def _add(self, part: Calls) -> None:
        if self._file.markers_in_rows:
            codes = part.codes.T
            rows = slice(0, len(self.names))
            markers = slice(len(self.markers), len(self.markers) + len(part.names))
            self.markers += part.names
        else:
            codes = part.codes
            rows = slice(len(self.names), len(self.names) + len(part.names))
            markers = slice(0, len(self.markers))
            self.names += part.names
        # Imputed calls can be millions of distinct fractions, so plain counts are read at once.
        numbers = pd.to_numeric(np.array(part.distinct, object), errors="coerce").astype(float)
        is_count = (numbers >= -1) & (numbers != 0) & (numbers <= MOST_COPIES)  # 00 is a missing call
        alleles = np.zeros((2, len(part.distinct)), np.uint8)
        for code in np.flatnonzero(~is_count).tolist():
            numbers[code], letters = read_call(part.distinct[code])
            if letters:
                alleles[:, code] = list(letters.encode())
        numbers = numbers.astype(np.float32)
        self._seen = np.union1d(self._seen, numbers)
        values = numbers[codes]
        if np.isinf(numbers).any():
            unreadable = np.isinf(values)
            for column in np.flatnonzero(unreadable.any(0)).tolist():
                call = part.distinct[codes[unreadable[:, column].argmax(), column]]
                self._unreadable.setdefault(markers.start + column, call)
        if alleles.any():
            first = alleles[0][codes]
            counted = self._counted[markers]
            earliest = first[(first > 0).argmax(0), np.arange(len(counted))]
            counted[:] = np.where(counted > 0, counted, earliest)
            for allele in (first, alleles[1][codes]):
                values += (allele == counted) & (allele > 0)
        self._values[rows, markers] = values

    def standardised(self) -> Iterator[np.ndarray]:
        """Some markers at a time (individuals, markers), with mean 0 and variance 1, and 0 for a missing call."""
        values = self._values
        columns = np.arange(len(self.markers))
        sample = values[:, np.sort(np.random.default_rng(0).permutation(columns)[:_MARKERS_SAMPLED])]
        coding = Coding.of(sample, self.source)
        calls = sample[(sample >= coding.low) & (sample <= coding.high)]
        heterozygous = (calls > coding.low + 0.5) & (calls < calls.max(initial=0) - 0.5)
        self.inbred = bool(heterozygous.sum() < _INBRED * len(calls))
        remarks: list[str] = []
        if coding.misfits(self._seen).any():
            columns, remarks = self._without_misfits(columns, coding)
        if others := [*self._file.others, *np.delete(np.array(self.markers, dtype=object), columns)]:
            what = "calls" if self._file.markers_in_rows else "markers"
            remarks.append(f"These columns of {self.source} are no {what}, and are left out: {some(others)}.")
        if self._file.left_out:
            remarks.append(f"These rows of {self.source} are left out: {some(self._file.left_out)}.")

        codes: set[int] = set()
        called = np.zeros(len(values))
        flat = 0
        for chunk in self._chunks(columns):
            whole = chunk[-1] - chunk[0] == len(chunk) - 1  # a slice is much faster to copy
            markers = values[:, chunk[0] : chunk[-1] + 1].copy("K") if whole else values.take(chunk, axis=1)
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

    def _without_misfits(self, columns: np.ndarray, coding: "Coding") -> tuple[np.ndarray, list[str]]:
        """The ``columns`` that are markers, and a note on their stray cells, which are made missing."""
        values = self._values
        counts = np.concatenate([coding.misfits(values[:, chunk]).sum(0) for chunk in self._chunks(columns)])
        if (counts > 0).mean() > _MOST_MISFITS:
            raise InputError(
                f"{self.source}: {self._first_misfit(columns[counts > 0][0], coding)}, which is no marker call, or "
                f"not coded like the others. {_CODINGS} Delete the columns that are not calls."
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
        row = int(coding.misfits(self._values[:, column]).argmax())
        value = self._values[row, column]
        if np.isinf(value):
            cell = repr(self._unreadable[column][:30])
        else:
            cell = "alleles" if value >= LETTERS else f"{value:g}"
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
        holders = {call: (rounded == call).any(0).sum() for call in range(-1, MOST_COPIES + 1)}
        letters = (np.abs(values - LETTERS - 1) <= 1).any(0).sum()
        if letters >= max(1, ((values >= -1) & (values <= MOST_COPIES) & (values != 0)).any(0).sum()):
            return cls(LETTERS, LETTERS + 2, False, _MISSING_CODES)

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


def _check_size(source: str, individuals: int, markers: int) -> None:
    if not individuals or not markers:
        raise InputError(f"{source} has no marker calls. {LAYOUT}")
    if individuals > MOST_INDIVIDUALS:
        raise InputError(
            f"{source} has over {MOST_INDIVIDUALS:,} individuals, which is hsinet's limit. If its rows are markers, "
            "head their names 'marker'."
        )
    limits.check(source, markers, MOST_MARKERS, "markers")
    limits.check(source, individuals * markers, limits.CELLS, "calls")
