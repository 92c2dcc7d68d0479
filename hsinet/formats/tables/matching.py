"""Which row of another file belongs to each id: of a lab sheet, a pedigree, markers or a kinship matrix."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hsinet.formats.tables.labels import label_key

_SCAN_NUMBER = re.compile(r"(?<=.)_[0-9]{1,5}$")
_LEADING_ZEROS = r"(^|[^0-9.,])0+([0-9])"


@dataclass(frozen=True, eq=False)
class Match:
    """A pairing of scans with the rows of a lab sheet."""

    rows: np.ndarray  # (scans,) the first row of the sheet with the scan's key, or -1
    samples: np.ndarray  # (scans,) the ids, without their scan numbers if the sheet names samples
    keys: np.ndarray  # (scans,) what was looked up
    rival: "Match | None" = None  # another reading of the ids, which cannot be ruled out

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.rows >= 0))

    @property
    def partners(self) -> int:
        """How many of the sheet's ids are used."""
        return len(np.unique(self.rows[self.rows >= 0]))


def first_rows(ids: np.ndarray) -> dict[str, int]:
    return {label_key(name): row for row, name in reversed(list(enumerate(ids))) if name is not None}


def name_codes(*columns: np.ndarray) -> list[np.ndarray]:
    """A code for each name in each column, or −1 for None. The spellings of one name share a code.

    Spreadsheets drop leading zeros, so ``007`` in one column is ``7`` in another, unless some column holds both.
    Codes count from 0 in the order of first appearance.

    >>> [codes.tolist() for codes in name_codes(np.array(["007", "08", "8"]), np.array(["7", "8"]))]
    [[0, 1, 2], [0, 2]]
    """
    ends = np.cumsum([len(column) for column in columns])[:-1]
    spelling, spellings = pd.factorize(np.concatenate(columns, dtype=object))
    key, keys = pd.factorize(np.array([label_key(name) for name in spellings], dtype=object))
    codes = np.append(key, -1)[spelling]
    texts = pd.Series(keys, dtype=str)
    # Two spellings of one number differ in length.
    if texts.str.len().nunique() > 1 and texts.str.contains(_LEADING_ZEROS.replace("(", "(?:")).any():
        unpadded = pd.factorize(texts.str.replace(_LEADING_ZEROS, r"\1\2", regex=True))[0]
        twins = np.zeros(len(keys), bool)
        for column in np.split(codes, ends):
            twins |= np.bincount(unpadded[pd.unique(column[column >= 0])], minlength=len(keys)) > 1
        merged = pd.factorize(np.where(twins[unpadded], -1 - np.arange(len(keys)), unpadded))[0]
        codes = np.append(merged, -1)[codes]
    return np.split(codes, ends)


def match(ids: np.ndarray, sheet_ids: np.ndarray, scan_numbers: bool = True) -> Match:
    """Look ids up whole, or else ``LMP-406_2`` as a scan of ``LMP-406``. Either side may write ``406``.

    ``F3_14`` may also be tree 14 of family 3. That reading is taken if it pairs all ids one to one.
    Without ``scan_numbers``, the last number of an id is always a part of the sample's name, as a well's is.
    """
    whole = _look_up(ids, ids, sheet_ids)
    if whole.count == len(ids):
        return whole
    if not scan_numbers:
        short_ours = _look_up(ids, _without_prefix(ids), sheet_ids)
        short_theirs = _look_up(ids, ids, _without_prefix(sheet_ids))
        return whole if whole.count else max(short_ours, short_theirs, key=lambda found: found.count)
    samples = np.array([name and _SCAN_NUMBER.sub("", name) for name in ids], dtype=object)
    is_scan = samples != ids
    if (whole.rows >= 0)[is_scan].any():
        return whole
    best = whole
    if is_scan.any():
        best = max(whole, _look_up(samples, samples, sheet_ids), key=lambda found: found.count)
    if not best.count:
        short = _without_prefix(sheet_ids)
        readings = [_look_up(names, _without_prefix(names), sheet_ids) for names in (ids, samples)]
        readings += [_look_up(names, names, short) for names in (ids, samples)]
        best = max(readings, key=lambda found: found.count)
    if best.count and best.samples is ids:
        return best

    endings = _endings(ids)
    by_ending = _look_up(ids, endings, sheet_ids)
    scanned = len(set(ids) - {None})
    listed = len(first_rows(sheet_ids))
    for found in (by_ending, _look_up(ids, ids, _endings(sheet_ids))):
        if found.partners == scanned == listed > best.partners:
            return found
    if not by_ending.count and best.count:
        by_ending = _look_up(ids, endings, _without_prefix(sheet_ids))
    # Scan numbers start again with each sample, and a sheet of samples is mostly used.
    running = len(set(endings) - {None}) > 0.9 * scanned and len(set(samples)) > 1
    differ = best.count and ((by_ending.rows >= 0) & (by_ending.rows != best.rows)).any()
    return replace(best, rival=by_ending) if differ and (running or 2 * best.partners <= listed) else best


def _look_up(samples: np.ndarray, keys: np.ndarray, sheet_ids: np.ndarray) -> Match:
    theirs, ours = name_codes(sheet_ids, keys)
    codes, rows = np.unique(theirs, return_index=True)
    first = np.full(len(sheet_ids) + len(keys) + 1, -1)
    first[codes[codes >= 0]] = rows[codes >= 0]
    return Match(first[ours], samples, keys)


def _without_prefix(ids: np.ndarray) -> np.ndarray:
    """The ids from their first digit on, if what comes before is the same in all."""
    prefixes = {re.split("[0-9]", name, maxsplit=1)[0].casefold() for name in ids if name}
    skipped = len(prefixes.pop()) if len(prefixes) == 1 else 0
    return np.array([(name and name[skipped:]) or None for name in ids], dtype=object)


def _endings(ids: np.ndarray) -> np.ndarray:
    """The number after each id's last ``_``, or None."""
    endings = (name and _SCAN_NUMBER.search(name) for name in ids)
    return np.array([ending[0][1:] if ending else None for ending in endings], dtype=object)
