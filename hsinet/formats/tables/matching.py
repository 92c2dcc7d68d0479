"""Match ids to the rows of another file: a lab sheet, a pedigree, markers or a kinship matrix."""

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
    keys: np.ndarray  # (scans,) the text that was looked up in the sheet
    rival: "Match | None" = None  # another way to match the ids, which cannot be ruled out

    @property
    def count(self) -> int:
        """The number of scans that have a row in the sheet."""
        return int(np.count_nonzero(self.rows >= 0))

    @property
    def partners(self) -> int:
        """The number of the sheet's rows that are matched by at least one scan."""
        return len(np.unique(self.rows[self.rows >= 0]))


def first_row_by_id(ids: np.ndarray) -> dict[str, int]:
    """Map each id to the first row that has it. The keys are normalised by ``label_key``, so ``F12`` is ``f12``."""
    return {label_key(name): row for row, name in reversed(list(enumerate(ids))) if name is not None}


def name_codes(*columns: np.ndarray) -> list[np.ndarray]:
    """Give the names in several columns shared integer codes, with −1 for None. Spellings of one name share a code.

    Spreadsheets drop leading zeros, so ``007`` in one column is ``7`` in another, unless one column has both.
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
        has_both_forms = np.zeros(len(keys), bool)
        for column in np.split(codes, ends):
            has_both_forms |= np.bincount(unpadded[pd.unique(column[column >= 0])], minlength=len(keys)) > 1
        merged = pd.factorize(np.where(has_both_forms[unpadded], -1 - np.arange(len(keys)), unpadded))[0]
        codes = np.append(merged, -1)[codes]
    return np.split(codes, ends)


def match_ids(ids: np.ndarray, sheet_ids: np.ndarray, scan_numbers: bool = True) -> Match:
    """Match a table's ``ids`` to a lab sheet's ids, even if only one of the files writes a scan number or a prefix.

    Whole ids are tried first. Next, ``LMP-406_2`` is tried as a scan of ``LMP-406``, and either side may write only
    ``406``. ``F3_14`` may also be tree 14 of family 3, which is accepted if it pairs all ids one to one.

    If ``scan_numbers`` is false, an id's last number is always part of the sample's name, as a well's number is.
    If a second way of matching cannot be ruled out, it is returned in the result's ``rival``.
    """
    by_whole_id = _look_up(ids, ids, sheet_ids)
    if by_whole_id.count == len(ids):
        return by_whole_id
    if not scan_numbers:
        short_ours = _look_up(ids, _strip_common_prefix(ids), sheet_ids)
        short_theirs = _look_up(ids, ids, _strip_common_prefix(sheet_ids))
        return (
            by_whole_id if by_whole_id.count else max(short_ours, short_theirs, key=lambda found: found.count)
        )
    samples = np.array([name and _SCAN_NUMBER.sub("", name) for name in ids], dtype=object)
    is_scan = samples != ids
    if (by_whole_id.rows >= 0)[is_scan].any():
        return by_whole_id
    best = by_whole_id
    if is_scan.any():
        best = max(by_whole_id, _look_up(samples, samples, sheet_ids), key=lambda found: found.count)
    if not best.count:
        short = _strip_common_prefix(sheet_ids)
        alternatives = [_look_up(names, _strip_common_prefix(names), sheet_ids) for names in (ids, samples)]
        alternatives += [_look_up(names, names, short) for names in (ids, samples)]
        best = max(alternatives, key=lambda found: found.count)
    if best.count and best.samples is ids:
        return best

    endings = _last_numbers(ids)
    by_ending = _look_up(ids, endings, sheet_ids)
    id_count = len(set(ids) - {None})
    sheet_id_count = len(first_row_by_id(sheet_ids))
    for found in (by_ending, _look_up(ids, ids, _last_numbers(sheet_ids))):
        if found.partners == id_count == sheet_id_count > best.partners:
            return found
    if not by_ending.count and best.count:
        by_ending = _look_up(ids, endings, _strip_common_prefix(sheet_ids))
    # Scan numbers restart with each sample, and most rows of a sheet of samples get used. If either is untrue here,
    # the last numbers may be the sheet's ids instead.
    is_running_number = len(set(endings) - {None}) > 0.9 * id_count and len(set(samples)) > 1
    do_matches_differ = best.count and ((by_ending.rows >= 0) & (by_ending.rows != best.rows)).any()
    return (
        replace(best, rival=by_ending)
        if do_matches_differ and (is_running_number or 2 * best.partners <= sheet_id_count)
        else best
    )


def _look_up(samples: np.ndarray, keys: np.ndarray, sheet_ids: np.ndarray) -> Match:
    """Find the first row of a lab sheet that has each of ``keys`` as its id, or −1 if there is none.

    The returned Match also stores ``samples``, the name of each key's sample, unchanged.
    """
    theirs, ours = name_codes(sheet_ids, keys)
    codes, rows = np.unique(theirs, return_index=True)
    first = np.full(len(sheet_ids) + len(keys) + 1, -1)
    first[codes[codes >= 0]] = rows[codes >= 0]
    return Match(first[ours], samples, keys)


def _strip_common_prefix(ids: np.ndarray) -> np.ndarray:
    """Strip the text before the first digit from each id, if that text is the same in all ids."""
    prefixes = {re.split("[0-9]", name, maxsplit=1)[0].casefold() for name in ids if name}
    skipped = len(prefixes.pop()) if len(prefixes) == 1 else 0
    return np.array([(name and name[skipped:]) or None for name in ids], dtype=object)


def _last_numbers(ids: np.ndarray) -> np.ndarray:
    """Return the number after each id's last ``_``, as text, or None where there is no such number."""
    endings = (name and _SCAN_NUMBER.search(name) for name in ids)
    return np.array([ending[0][1:] if ending else None for ending in endings], dtype=object)
