"""Which row of a lab sheet belongs to each scan."""

import re
from dataclasses import dataclass, replace

import numpy as np

from hsinet.formats.tables.labels import label_key

_SCAN_NUMBER = re.compile(r"(?<=.)_[0-9]{1,5}$")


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


def match(ids: np.ndarray, sheet_ids: np.ndarray) -> Match:
    """Look ids up whole, or else ``LMP-406_2`` as a scan of ``LMP-406``. Either side may write ``406``.

    ``F3_14`` may also be tree 14 of family 3. That reading is taken if it pairs all ids one to one.
    """
    index = first_rows(sheet_ids)
    whole = _look_up(ids, ids, index)
    if whole.count == len(ids):
        return whole
    samples = np.array([name and _SCAN_NUMBER.sub("", name) for name in ids], dtype=object)
    if (whole.rows >= 0)[samples != ids].any():
        return whole
    best = max(whole, _look_up(samples, samples, index), key=lambda found: found.count)
    if not best.count:
        short = first_rows(_without_prefix(sheet_ids))
        readings = [_look_up(names, _without_prefix(names), index) for names in (ids, samples)]
        readings += [_look_up(names, names, short) for names in (ids, samples)]
        best = max(readings, key=lambda found: found.count)
    if best.count and best.samples is ids:
        return best

    endings = _endings(ids)
    by_ending = _look_up(ids, endings, index)
    scanned = len(set(ids) - {None})
    for found in (by_ending, _look_up(ids, ids, first_rows(_endings(sheet_ids)))):
        if found.partners == scanned == len(index) > best.partners:
            return found
    if not by_ending.count and best.count:
        by_ending = _look_up(ids, endings, first_rows(_without_prefix(sheet_ids)))
    # Scan numbers start again with each sample, and a sheet of samples is mostly used.
    running = len(set(endings) - {None}) > 0.9 * scanned and len(set(samples)) > 1
    differ = best.count and ((by_ending.rows >= 0) & (by_ending.rows != best.rows)).any()
    return replace(best, rival=by_ending) if differ and (running or 2 * best.partners <= len(index)) else best


def _look_up(samples: np.ndarray, keys: np.ndarray, index: dict[str, int]) -> Match:
    return Match(np.array([index.get(label_key(key or ""), -1) for key in keys]), samples, keys)


def _without_prefix(ids: np.ndarray) -> np.ndarray:
    """The ids from their first digit on, if what comes before is the same in all."""
    prefixes = {re.split("[0-9]", name, maxsplit=1)[0].casefold() for name in ids if name}
    skipped = len(prefixes.pop()) if len(prefixes) == 1 else 0
    return np.array([(name and name[skipped:]) or None for name in ids], dtype=object)


def _endings(ids: np.ndarray) -> np.ndarray:
    """The number after each id's last ``_``, or None."""
    endings = (name and _SCAN_NUMBER.search(name) for name in ids)
    return np.array([ending[0][1:] if ending else None for ending in endings], dtype=object)
