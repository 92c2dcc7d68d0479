"""Genomic relationships from marker calls: detects how the calls are coded, and converts them to allele counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import blas

from hsinet.breeding.relatives import kinship
from hsinet.breeding.relatives.kinship import MAX_INDIVIDUALS, Genomic
from hsinet.breeding.relatives.marker_files import (
    LAYOUT_ADVICE,
    LETTER_OFFSET,
    MAX_PLOIDY,
    Calls,
    MarkerFile,
    open_markers,
    read_call,
)
from hsinet.errors import InputError, first_few
from hsinet.formats.numbers import CODES
from hsinet.formats.tables import limits
from hsinet.formats.tables.read import Source, read_cells

MAX_MARKERS = 1_000_000  # bounds the memory; relationships hardly change beyond some thousands
# Numbers that mean a missing call, such as -9, in the precision of the stored calls.
_MISSING_CODES = tuple(np.array(CODES, np.float32).tolist())
_MARKERS_SAMPLED = 500  # enough to find the coding
_MIN_COMMON_SHARE = 0.1  # a call belongs to the coding if a larger share of the markers has it
_MAX_INVALID_COLUMNS = 0.25  # a file is refused if a larger share of its markers has invalid calls
_MAX_INVALID_CELLS = 0.2  # a column with a larger share of invalid calls is not a marker
_MAX_INBRED_HETEROZYGOSITY = 0.05  # inbred lines have a smaller share of heterozygous calls
_FLOATS_PER_CHUNK = 2**25  # 128 MB
_CODING_ADVICE = (
    "Calls are counts (0/1/2, -1/0/1 or fractions) or pairs of alleles (AG, A/G, 0/1), and NA where missing."
)


def read_markers(
    source: Source, encoding: str | None = None, known: Sequence[str] = ()
) -> tuple[Genomic, list[str]]:
    """Read marker calls, and compute the genomic relationships. Returns those, and notes for the user.

    The relationships are ``G = WWᵀ/m``, where W holds m markers, each centred and divided by its SD. A missing call
    counts as the marker's mean, and markers that do not vary are left out. A file that holds a symmetric matrix is
    read as a kinship matrix instead.

    Args:
        source: A file or a DataFrame.
        encoding: The file's text encoding, if it is known.
        known: The names in the trial, which show whether the individuals are the file's rows or its columns.
    """
    if not isinstance(source, pd.DataFrame) and Path(source).suffix.lower() in (".bed", ".pgen", ".bcf"):
        raise InputError(
            f"{source} is a binary file of PLINK or bcftools, which hsinet cannot read. Export it as VCF."
        )
    content = read_cells(source, encoding)
    matrix = kinship.try_read_matrix(content, source)
    if matrix:
        genomic, notes = kinship.validate_matrix(matrix)
        return genomic, [f"{matrix.source} is a kinship matrix, so it is used as --kinship.", *notes]
    dosages = Dosages(open_markers(content, str(source), known))
    names = kinship.validate_row_names(dosages.names, dosages.source, LAYOUT_ADVICE)
    if pd.Index(names).isin(dosages.markers).mean() > 0.5 and not "".join(names).isdecimal():
        raise InputError(
            f"{dosages.source} names the individuals in its header too, as a kinship matrix does, but it is not "
            "square and symmetric. If it is a kinship matrix, give it with --kinship, which reports what is wrong."
        )
    product = np.zeros((len(names), len(names)), order="F")  # only its upper triangle is filled
    count = 0
    for markers in dosages.standardised_chunks():
        is_fortran = markers.flags.f_contiguous  # BLAS would copy the other order
        product += blas.ssyrk(1.0, markers if is_fortran else markers.T, trans=not is_fortran)
        count += markers.shape[1]
    if not count:
        raise InputError(f"{dosages.source} has no marker that differs between individuals. {LAYOUT_ADVICE}")
    relationships = np.ascontiguousarray((product + np.triu(product, 1).T) / count)
    return Genomic(names, relationships, count, dosages.inbred), dosages.notes


class Dosages:
    """The calls of a marker file as allele counts (individuals, markers).

    The coding is inferred from the majority of the markers. A column or cell that does not fit it is left out, and
    named in ``notes``.
    """

    def __init__(self, file: MarkerFile) -> None:
        self.source = file.source
        self.markers: list[str] = [] if file.markers_in_rows else file.columns
        self.names: list[str] = file.columns if file.markers_in_rows else []
        self.notes: list[str] = []
        self.inbred = False  # whether hardly any call is heterozygous; known once they are standardised
        self._file = file
        shape = (file.max_rows, len(file.columns))
        _check_size(self.source, *(shape[::-1] if file.markers_in_rows else shape))
        values = np.empty(shape, np.float32)
        # (individuals, markers), infinite where a cell is not a call
        self._values = values.T if file.markers_in_rows else values
        # (markers,) the allele that is counted: the first that is seen
        self._counted_allele = np.zeros(self._values.shape[1], np.uint8)
        self._distinct_values = np.zeros(0, np.float32)  # the distinct values
        self._unreadable: dict[int, str] = {}  # by marker, the text of the first cell that is not a call
        for part in file.rows:
            self._store_calls(part)
        self._values = self._values[: len(self.names), : len(self.markers)]
        _check_size(self.source, *self._values.shape)

    def _store_calls(self, part: Calls) -> None:
        """Convert the next rows of the file to numbers, and append them to the stored values.

        A call in letters becomes ``LETTER_OFFSET`` plus its count of the marker's counted allele.
        """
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
        is_count = (numbers >= -1) & (numbers != 0) & (numbers <= MAX_PLOIDY)  # 00 is a missing call
        alleles = np.zeros((2, len(part.distinct)), np.uint8)
        for code in np.flatnonzero(~is_count).tolist():
            numbers[code], letters = read_call(part.distinct[code])
            if letters:
                alleles[:, code] = list(letters.encode())
        numbers = numbers.astype(np.float32)
        self._distinct_values = np.union1d(self._distinct_values, numbers)
        values = numbers[codes]
        if np.isinf(numbers).any():
            unreadable = np.isinf(values)
            for column in np.flatnonzero(unreadable.any(0)).tolist():
                call = part.distinct[codes[unreadable[:, column].argmax(), column]]
                self._unreadable.setdefault(markers.start + column, call)
        if alleles.any():
            first = alleles[0][codes]
            counted = self._counted_allele[markers]
            earliest = first[(first > 0).argmax(0), np.arange(len(counted))]
            counted[:] = np.where(counted > 0, counted, earliest)
            for allele in (first, alleles[1][codes]):
                values += (allele == counted) & (allele > 0)
        self._values[rows, markers] = values

    def standardised_chunks(self) -> Iterator[np.ndarray]:
        """Yield the varying markers in chunks (individuals, markers), each marker with mean 0 and variance 1.

        A missing call is 0. ``inbred`` and ``notes`` are complete once all chunks have been taken.
        """
        values = self._values
        coding = self._infer_coding()
        columns, remarks = self._marker_columns(coding)
        missing_codes: set[int] = set()
        calls_per_individual = np.zeros(len(values))
        constant_markers = 0
        for chunk in self._split_into_chunks(columns):
            if chunk[-1] - chunk[0] == len(chunk) - 1:  # a slice is much faster to copy
                markers = values[:, chunk[0] : chunk[-1] + 1].copy("K")
            else:
                markers = values.take(chunk, axis=1)
            missing = np.isnan(markers)
            for code in np.intersect1d(coding.missing, self._distinct_values):
                has_code = markers == code
                missing |= has_code
                if has_code.any():
                    missing_codes.add(int(code))
            markers[missing] = 0
            calls_per_individual += markers.shape[1] - missing.sum(1)
            markers -= (markers.sum(0, float) / (len(values) - missing.sum(0)).clip(1)).astype(np.float32)
            markers[missing] = 0
            spread = np.sqrt(np.einsum("ij,ij->j", markers, markers, dtype=float) / max(1, len(values) - 1))
            varying = spread > 1e-5
            constant_markers += int((~varying).sum())
            if varying.any():
                markers /= np.where(varying, spread, 1).astype(np.float32)
                yield markers if varying.all() else np.ascontiguousarray(markers[:, varying])

        note = f"Read {self.source}: {len(values):,} individuals, {len(columns):,} markers"
        note += f", of which {constant_markers:,} do not vary." if constant_markers else "."
        self.notes += [note, *remarks]
        self._note_missing_calls(calls_per_individual, len(columns), missing_codes)

    def _infer_coding(self) -> "Coding":
        """Infer how the calls are coded from a random sample of the markers, and set ``inbred`` from that sample."""
        chosen = np.random.default_rng(0).permutation(np.arange(len(self.markers)))[:_MARKERS_SAMPLED]
        sample = self._values[:, np.sort(chosen)]
        coding = Coding.infer(sample, self.source)
        calls = sample[(sample >= coding.low) & (sample <= coding.high)]
        heterozygous = (calls > coding.low + 0.5) & (calls < calls.max(initial=0) - 0.5)
        self.inbred = bool(heterozygous.sum() < _MAX_INBRED_HETEROZYGOSITY * len(calls))
        return coding

    def _marker_columns(self, coding: "Coding") -> tuple[np.ndarray, list[str]]:
        """The positions of the columns that hold valid calls, and notes on the cells, columns and rows left out."""
        columns = np.arange(len(self.markers))
        notes: list[str] = []
        if coding.is_invalid(self._distinct_values).any():
            columns, notes = self._drop_invalid_calls(columns, coding)
        others = [*self._file.others, *np.delete(np.array(self.markers, dtype=object), columns)]
        if others:
            notes.append(
                f"These columns of {self.source} hold no marker calls, and are left out: {first_few(others)}."
            )
        if self._file.left_out:
            notes.append(f"These rows of {self.source} are left out: {first_few(self._file.left_out)}.")
        return columns, notes

    def _note_missing_calls(self, calls_per_individual: np.ndarray, markers: int, codes: set[int]) -> None:
        """Append to ``notes`` the share of missing calls, and the individuals that lack over half of their calls.

        ``codes`` are the numbers, such as -9, that the file used for a missing call.
        """
        share = 1 - calls_per_individual.mean() / max(1, markers)
        if share >= 0.00005 or codes:  # a smaller share would print as 0.00%
            including = f", with those coded {first_few(sorted(codes))}," if codes else ""
            self.notes.append(
                f"{share:.2%} of the calls{including} are missing. Each is replaced by its marker's mean."
            )
        lacks_most = calls_per_individual < markers / 2
        if lacks_most.any():
            self.notes.append(
                f"Over half the marker calls are missing for {first_few(np.array(self.names)[lacks_most])}."
            )

    def _split_into_chunks(self, columns: np.ndarray) -> list[np.ndarray]:
        """Split the marker positions ``columns`` into consecutive chunks that each need only a little memory."""
        chunk_size = max(1, _FLOATS_PER_CHUNK // len(self.names))
        return [columns[start : start + chunk_size] for start in range(0, len(columns), chunk_size)]

    def _drop_invalid_calls(self, columns: np.ndarray, coding: "Coding") -> tuple[np.ndarray, list[str]]:
        """Drop the marker ``columns`` that have many cells which do not fit the ``coding``.

        In the other columns, such cells are set to missing, in place. Returns the remaining columns and notes. If too
        many columns have such cells, an ``InputError`` is raised.
        """
        values = self._values
        counts = np.concatenate(
            [coding.is_invalid(values[:, chunk]).sum(0) for chunk in self._split_into_chunks(columns)]
        )
        if (counts > 0).mean() > _MAX_INVALID_COLUMNS:
            raise InputError(
                f"{self.source}: {self._describe_first_invalid_call(columns[counts > 0][0], coding)}, which "
                f"is not a call in the file's coding. {_CODING_ADVICE} Delete the columns that are not calls."
            )
        is_marker = counts <= max(1, _MAX_INVALID_CELLS * len(values))
        with_invalid_cells = columns[is_marker & (counts > 0)]
        notes = []
        if len(with_invalid_cells):
            examples = "; ".join(
                self._describe_first_invalid_call(column, coding) for column in with_invalid_cells[:3]
            )
            notes.append(
                f"In {self.source}, cells that are not coded like the others are treated as missing "
                f"({counts[is_marker].sum():,} in all): {examples}."
            )
        for column in with_invalid_cells:
            values[coding.is_invalid(values[:, column]), column] = np.nan
        return columns[is_marker], notes

    def _describe_first_invalid_call(self, column: int, coding: "Coding") -> str:
        """Words for a message that name the individual, the value and the marker of a column's first invalid call."""
        row = int(coding.is_invalid(self._values[:, column]).argmax())
        value = self._values[row, column]
        if np.isinf(value):
            cell = repr(self._unreadable[column][:30])
        else:
            cell = "alleles" if value >= LETTER_OFFSET else f"{value:g}"
        return f"{self.names[row]!r} has {cell} at {self.markers[column]!r}"


@dataclass(frozen=True)
class Coding:
    """How a file codes its marker calls: as numbers from ``low`` to ``high``, or as one of the ``missing`` codes."""

    low: int
    high: int
    fractions: bool  # whether calls may lie between whole numbers, as imputed ones do
    missing: tuple[int, ...]

    @classmethod
    def infer(cls, values: np.ndarray, source: str) -> "Coding":
        """Infer the coding of most markers in ``values`` (individuals, markers): letters, -1/0/1, or counts from 0.

        Calls from 0 to 3 are ambiguous, and raise an ``InputError`` that names ``source``.
        """
        rounded = np.rint(values)
        markers_with_call = {call: (rounded == call).any(0).sum() for call in range(-1, MAX_PLOIDY + 1)}
        markers_in_letters = (np.abs(values - LETTER_OFFSET - 1) <= 1).any(0).sum()
        if markers_in_letters >= max(
            1, ((values >= -1) & (values <= MAX_PLOIDY) & (values != 0)).any(0).sum()
        ):
            return cls(LETTER_OFFSET, LETTER_OFFSET + 2, False, _MISSING_CODES)

        threshold = max(_MIN_COMMON_SHARE * values.shape[1], 1 if values.shape[1] > 2 else 0)
        common = {call for call, count in markers_with_call.items() if count > threshold}
        fractions = bool(
            ((values != rounded) & ~np.isnan(values)).any(0).sum() > _MIN_COMMON_SHARE * values.shape[1]
        )
        # In this coding, 5 and 9 cannot be counts, so they are read as missing calls.
        if -1 in common and 2 not in common:
            return cls(-1, 1, fractions, (*_MISSING_CODES, 5, 9))
        # The highest count is the ploidy, which is taken to be even.
        high = 2
        while common & {high + 1, high + 2}:
            high += 2
        if common >= {0, 3} and -1 not in common and markers_with_call[4] < 2:
            raise InputError(
                f"{source} has calls from 0 to 3, where 3 may be a count or a missing call. If 3 means missing, "
                "replace it with NA. If 3 is an allele count, divide all the calls by 2."
            )
        return cls(0, high, fractions, (*_MISSING_CODES, -1, *(code for code in (5, 9) if code > high)))

    def is_invalid(self, values: np.ndarray) -> np.ndarray:
        """A mask of the ``values`` that are neither a call in this coding nor missing."""
        invalid = (values < self.low - 0.5) | (values > self.high + 0.5)  # imputed fractions may overshoot
        if not self.fractions:
            invalid |= (values != np.rint(values)) & ~np.isnan(values)
        return np.asarray(invalid & ~np.isin(values, self.missing))


def _check_size(source: str, individuals: int, markers: int) -> None:
    """Raise an ``InputError`` if the marker file ``source`` is empty, or has too many individuals, markers or calls."""
    if not individuals or not markers:
        raise InputError(f"{source} has no marker calls. {LAYOUT_ADVICE}")
    if individuals > MAX_INDIVIDUALS:
        raise InputError(
            f"{source} has over {MAX_INDIVIDUALS:,} individuals, which is hsinet's limit. If its rows are markers, "
            "give the column of their names the header 'marker'."
        )
    limits.check(source, markers, MAX_MARKERS, "markers")
    limits.check(source, individuals * markers, limits.CELLS, "calls")
