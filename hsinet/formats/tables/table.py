"""The Table: each sample's spectrum, and its other columns (the facts)."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from hsinet.errors import InputError, first_few, suggest_choice
from hsinet.formats.bands import Bands
from hsinet.formats.numbers import MISSING
from hsinet.formats.tables.labels import (
    as_text,
    find_similar_labels,
    find_unknown_codes,
    header_key,
    to_labels,
)
from hsinet.formats.tables.numbers import NO_NAME, Origin, first_unusable, mostly_numbers, to_numbers


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A table with one row per scan or sample: the spectra, and all other columns (``facts``).

    Read a column through ``groups``, ``labels``, ``classes`` or ``numbers``.
    """

    facts: pd.DataFrame  # the columns that are not bands, as the file has them
    spectra: np.ndarray  # (rows, bands) float64, NaN for gaps
    bands: Bands
    rows: np.ndarray  # (rows,) each row's position among the file's data rows, from 0
    origin: Origin
    notes: list[str]  # shared with tables taken from this one; reading a column may add to it
    ids: np.ndarray | None = None  # (rows,) text or None
    joined: Mapping[str, Origin] = field(default_factory=dict)  # the columns that came from another file
    # By header, (rows,) the error message for each cell on which two rows or files conflict, or None.
    conflicts: Mapping[str, np.ndarray] = field(default_factory=dict)
    # If true, codes such as -9999 are not refused here: the setting ``outliers`` decides.
    screened: bool = False

    @property
    def source(self) -> str:
        """The name of the table's file, for messages."""
        return self.origin.source

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Table({self.source!r}, {len(self)} rows, {len(self.bands)} bands, {first_few(self.facts)})"

    def find(self, name: str) -> str | None:
        """Return the header of the non-spectral column ``name``, ignoring case and spaces, or None if there is none."""
        for same in (as_text, header_key):
            matches = [header for header in self.facts.columns if same(header) == same(name)]
            if len(matches) > 1:
                raise InputError(
                    f"{self.source}: {name!r} could mean {first_few(matches)}. Type one of them exactly."
                )
            if matches:
                return matches[0]
        return None

    def column(self, name: str) -> str:
        """Return the header of the column ``name``, ignoring case and spaces. A missing column is refused."""
        header = self.find(name)
        if header is not None:
            return header
        if name in self.bands.headers:
            raise InputError(
                f"{self.source}: the column {name!r} is read as a band. Give it a header that does not look like a "
                "wavelength."
            )
        sources = dict.fromkeys([self.source, *(origin.source for origin in self.joined.values())])
        raise InputError(
            f"There is no column {name!r} in {' or '.join(sources)}. {suggest_choice(name, self.facts)}"
        )

    def parts(self, name: str) -> list[str]:
        """Return the headers of the columns in a combined name such as ``tray:well``; empty if any is missing."""
        headers = [self.find(part) for part in name.split(":")] if ":" in name else []
        return list(filter(None, headers)) if all(headers) else []

    def groups(self, name: str) -> np.ndarray:
        """Return a column of families or other groups as text, shape (rows,).

        Empty cells, and codes for unknown such as ``0``, ``NA`` or ``unknown``, become None. A note reports the codes.
        """
        names = self._text_labels(name, NO_NAME)
        header = self.column(name)
        codes = find_unknown_codes(names, header, self.where, self.note)
        if codes:
            unknown = pd.Series(names).isin(codes).to_numpy()
            self.note(
                f"In {header!r}, {unknown.sum():,} rows hold a code for unknown ({first_few(codes)}), so they have "
                "no group."
            )
            names[unknown] = None
        return names

    def labels(self, name: str) -> np.ndarray:
        """Return a column of names, such as blocks or folds, as text, shape (rows,), with None for empty cells.

        ``007`` differs from ``7``, and ``NA`` is a name.
        """
        labels = self._text_labels(name, NO_NAME)
        if count := np.count_nonzero(labels == "NA"):
            self.note(
                f"In {self.column(name)!r}, NA is read as a name ({count} rows). If it means unknown, empty those "
                "cells."
            )
        return labels

    def classes(self, name: str) -> np.ndarray:
        """Return a column of classes as text, shape (rows,), with None for missing cells.

        ``NA``, ``n/a`` and ``.`` are missing. So is ``-``, unless the column also has ``+``.
        """
        signs = self.cells(name).isin(["+"]).any()
        return self._text_labels(name, MISSING - {"-", "--"} if signs else MISSING)

    def is_numeric(self, name: str) -> bool:
        """Whether the column ``name`` holds mostly numbers. A few words among them are allowed here."""
        return mostly_numbers(self.facts[self.column(name)])

    def numbers(self, name: str) -> np.ndarray:
        """Return a column as float64, shape (rows,), with NaN for missing cells. Other text is refused."""
        cells = self.cells(name)
        origin = self.joined.get(cells.name, self.origin)

        def where(row: int) -> str:
            """Describe a cell for a message: its file, line, id and column."""
            return f"{origin.where(row)}{self.named(row)}: {cells.name!r}"

        values = to_numbers(cells, origin, where)
        if fault := first_unusable(values, not self.screened):
            raise InputError(f"{where(fault[0])} {fault[1]}. Correct it, or leave the cell empty.")
        return values

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "Table":
        """Return a table of the selected ``rows``, which are positions, a slice or a mask."""
        everything = np.arange(len(self))
        chosen = everything[rows]
        if np.array_equal(chosen, everything):
            return self
        return replace(
            self,
            facts=self.facts.iloc[chosen].reset_index(drop=True),
            spectra=self.spectra[chosen],
            rows=self.rows[chosen],
            origin=self.origin.take(chosen),
            ids=None if self.ids is None else self.ids[chosen],
            joined={name: origin.take(chosen) for name, origin in self.joined.items()},
            conflicts={name: causes[chosen] for name, causes in self.conflicts.items()},
        )

    def without_totals(self, totals: np.ndarray) -> "Table":
        """Return the table without the rows of totals or means that the mask ``totals`` marks, and add a note."""
        if totals.any():
            first = self.origin.where(int(totals.argmax()))
            self.notes.append(f"Left out {totals.sum():,} rows of totals or means; the first is {first}.")
        return self.take(~totals)

    def where(self, row: int) -> str:
        """Describe where the user can find the row at this position, as in ``scans.csv, line 12 (id 'A7')``."""
        return self.origin.where(row) + self.named(row)

    def require_spectra(self) -> None:
        """Refuse a table without bands, or with a missing value, an infinity or a code such as -9999 in a spectrum."""
        if not len(self.bands):
            raise InputError(
                f"{self.source} has no spectra: its headers ({first_few(self.facts)}) are not wavelengths. "
                "Give each band a column, named like 1069.5, X1069.5, Wave_1069 or 1069 nm."
            )
        gaps = np.isnan(self.spectra)
        if gaps.any():
            cell = int(gaps.argmax())
            fault = "has no value"
            advice = (
                f"{gaps.any(1).sum()} of {len(self)} rows have gaps, in {gaps.any(0).sum()} of "
                f"{len(self.bands)} bands. Delete those rows or bands."
            )
        elif unusable := first_unusable(self.spectra, not self.screened):
            cell, fault = unusable
            advice = "Delete the row or the band."
        else:
            return
        row, band = divmod(cell, len(self.bands))
        raise InputError(
            f"{self.where(row)}: at band {self.bands.headers[band]} the spectrum {fault}. {advice}"
        )

    def cells(self, name: str) -> pd.Series:
        """Return a column as the file has it. It is refused if two rows or files give conflicting values for it."""
        header = self.column(name)
        if cause := next(filter(None, self.conflicts.get(header, ())), None):
            raise InputError(cause)
        return self.facts[header]

    def _text_labels(self, name: str, missing: Collection[str]) -> np.ndarray:
        """Return a column as text labels (rows,), with None for the ``missing`` words.

        Similar names, such as ``F-07`` and ``F7``, get a note. Short names that differ only in case, such as ``Aa`` and
        ``AA``, are refused.
        """
        cells = self.cells(name)
        names = to_labels(cells, missing, lambda changes: self.note(f"In {cells.name!r}, {changes}."))
        for first, second in find_similar_labels(names):
            if first.casefold() == second.casefold():
                raise InputError(
                    f"{self.where(int(np.argmax(names == second)))}: {cells.name!r} holds {second!r}, "
                    f"and other rows {first!r}. If they are the same, use one spelling. If not, rename one of them."
                )
            self.note(
                f"In {cells.name!r}, the similar names {first!r} and {second!r} are kept apart. If they are the same, "
                "use one spelling."
            )
        return names

    def named(self, row: int) -> str:
        """Return `` (id 'A7')`` for the row at this position, to append to a message; "" if the row has no id."""
        return "" if self.ids is None or self.ids[row] is None else f" (id {self.ids[row]!r})"

    def note(self, note: str) -> None:
        """Add a sentence to the table's notes and log it, unless it is already there."""
        if note not in self.notes:
            self.notes.append(note)
            logging.getLogger("hsinet").info(note)
