"""From marker calls, however they are coded, to counts of one allele."""

import re
from collections.abc import Iterator

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.tables.numbers import MISSING

_NO_CALL = MISSING | {
    "n",
    "nn",
    "n/n",
    "n:n",
    "./.",
    ".|.",
    "-/-",
    "-:-",
    "??",
    "?/?",
    "?:?",
    "nc",
    "nocall",
    "00",
}
_MISSING_CODES = (-999, -99, -9, 99, 999)
_MOST_COPIES = 12
_AMBIGUOUS = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"}  # IUPAC's heterozygotes
_PAIR = re.compile(r"([A-Z])[/|:]?([A-Z])|([0-9])[/|]([0-9])")
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]{1,2})?")
_FLOATS_AT_ONCE = 2**25
_CODINGS = (
    "Calls are counts (0/1/2, -1/0/1 or fractions) or pairs of alleles (AG, A/G, 0/1), and NA where missing."
)


class Dosages:
    """The calls of up to ``rows`` individuals, which are added a few rows at a time."""

    def __init__(self, source: str, markers: list[str], rows: int) -> None:
        self.source, self.markers = source, markers
        self.names: list[str] = []
        self.notes: list[str] = []
        self._values = np.empty((rows, len(markers)), np.float32)
        self._counted = np.zeros(len(markers), np.uint8)  # each marker's first allele, once one is seen
        self._numbers: set[int] = set()  # the calls that were numbers, rounded
        self._letters = False

    def add(self, names: list[str], codes: np.ndarray, calls: list[str]) -> None:
        """Add rows, whose ``codes`` (rows, markers) point into the distinct ``calls``."""
        numbers, alleles = np.full(len(calls), np.nan, np.float32), np.zeros((2, len(calls)), np.uint8)
        for code, call in enumerate(calls):
            if call.lower() in _NO_CALL:
                continue
            number = float(call.replace(",", ".")) if _NUMBER.fullmatch(call) else np.nan
            letters = _AMBIGUOUS.get(call.upper(), call.upper() * 2 if len(call) == 1 else call.upper())
            if -1.01 <= number <= _MOST_COPIES or number in _MISSING_CODES:
                numbers[code] = number
            elif call.upper() == "H":  # heterozygous, beside A and B
                numbers[code] = 1
            elif pair := _PAIR.fullmatch(letters):
                alleles[:, code] = [ord(allele) for allele in pair.groups() if allele]
            else:
                row, marker = np.argwhere(codes == code)[0]
                raise InputError(
                    f"{self.source}: {names[row]!r} has {call[:30]!r} at {self.markers[marker]!r}, which is no marker "
                    f"call. {_CODINGS} Give each individual a row, and delete the columns that are not markers."
                )
            if np.isfinite(number):
                self._numbers.add(round(number))
        values = numbers[codes]
        if alleles.any():
            self._letters, (first, second) = True, alleles[:, codes]
            earliest = first[(first > 0).argmax(0), np.arange(len(self.markers))]
            self._counted = np.where(self._counted > 0, self._counted, earliest)
            values = np.where(
                first > 0, (first == self._counted).astype(np.float32) + (second == self._counted), values
            )
        self._values[len(self.names) : len(self.names) + len(names)] = values
        self.names += names

    def standardised(self) -> Iterator[np.ndarray]:
        """Some markers at a time (individuals, markers), with mean 0 and variance 1, and 0 for a missing call."""
        values, codes, called = (
            self._values[: len(self.names)],
            self._missing_codes(),
            np.zeros(len(self.names)),
        )
        at_once, flat = max(1, _FLOATS_AT_ONCE // len(values)), 0
        for start in range(0, len(self.markers), at_once):
            markers = values[:, start : start + at_once].copy()
            missing = np.isnan(markers)
            for code in codes:
                missing |= markers == code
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
        note = f"Read {self.source}: {len(values):,} individuals, {len(self.markers):,} markers"
        self.notes.append(note + (f", of which {flat:,} do not vary." if flat else "."))
        if share := 1 - called.sum() / values.size:
            among = f", with those coded {some(codes)}," if codes else ""
            self.notes.append(
                f"{share:.2%} of the calls{among} are missing, and count as their marker's mean."
            )
        if (poor := called < len(self.markers) / 2).any():
            self.notes.append(f"Over half the calls are missing for {some(np.array(self.names)[poor])}.")

    def _missing_codes(self) -> list[int]:
        """The numbers that stand apart from the counts, and so mean "no call"."""
        seen = self._numbers
        if self._letters:
            if others := seen - {0, *_MISSING_CODES}:
                raise InputError(
                    f"{self.source} mixes alleles with numbers ({some(sorted(others))}). {_CODINGS}"
                )
            if 0 in seen:
                raise InputError(f"{self.source} mixes alleles with 0. If that is a missing call, write NA.")
        codes = seen & set(_MISSING_CODES) | {
            code for code in (5, 9) if code in seen and code - 1 not in seen
        }
        top = max(seen - codes, default=0)
        if top == 3 and -1 not in seen and 0 in seen:
            raise InputError(
                f"{self.source} has calls from 0 to 3, where 3 may be a count or a missing call. Write NA if it is "
                "missing; if it is a count, halve all the calls."
            )
        if top > 4 and not seen & {top - 1, top - 2}:
            raise InputError(
                f"{self.source} has calls of {some(sorted(seen))}, which are no counts. {_CODINGS}"
            )
        return sorted(codes | ({-1} & seen if top >= 2 else set()))
