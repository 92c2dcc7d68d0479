"""From marker calls, however they are coded, to counts of one allele."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hsinet.data.columns import DESIGN, RELATIVES, REPEATS, role_of
from hsinet.errors import InputError, some
from hsinet.formats.tables.numbers import MISSING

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
_OTHER_ROLES = (*RELATIVES, *REPEATS, *DESIGN)
_FLOATS_AT_ONCE = 2**25
_CODINGS = (
    "Calls are counts (0/1/2, -1/0/1 or fractions) or pairs of alleles (AG, A/G, 0/1), and NA where missing."
)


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
                others[column] |= name.casefold() in ("sex", "gender") or role_of(name) in _OTHER_ROLES
        return others

    def _without_misfits(self, columns: np.ndarray, coding: Coding) -> tuple[np.ndarray, list[str]]:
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

    def _first_misfit(self, column: int, coding: Coding) -> str:
        row = int(coding.misfits(self._values[: len(self.names), column]).argmax())
        value = self._values[row, column]
        if np.isinf(value):
            cell = repr(self._unreadable[column][:30])
        else:
            cell = "alleles" if value >= _LETTERS else f"{value:g}"
        return f"{self.names[row]!r} has {cell} at {self.markers[column]!r}"
