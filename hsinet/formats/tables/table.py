"""A table of samples: facts about each, and its spectrum."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from hsinet.errors import InputError, some, suggest
from hsinet.formats.bands import Bands
from hsinet.formats.numbers import MISSING
from hsinet.formats.tables.labels import as_text, header_key, lookalikes, to_labels, unknown_codes
from hsinet.formats.tables.numbers import NO_NAME, Origin, first_unusable, mostly_numbers, to_numbers


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A table of spectra and facts, with one row per scan or sample, as ``read_table`` returns it.

    Read a column through ``groups``, ``labels``, ``classes`` or ``numbers``.
    """

    facts: pd.DataFrame  # the columns that are not bands, as the file has them
    spectra: np.ndarray  # (rows, bands) float64, NaN for gaps
    bands: Bands
    rows: np.ndarray  # (rows,) 0-based among the input's data rows
    origin: Origin
    notes: list[str]  # shared with tables taken from this one; reading a column may add to it
    ids: np.ndarray | None = None  # (rows,) text or None
    joined: Mapping[str, Origin] = field(default_factory=dict)  # the columns that came from another file
    # (rows,) why a cell is unusable, or None
    disputes: Mapping[str, np.ndarray] = field(default_factory=dict)
    screened: bool = False  # the setting ``outliers`` decides on codes such as -9999, so they pass here

    @property
    def source(self) -> str:
        return self.origin.source

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Table({self.source!r}, {len(self)} rows, {len(self.bands)} bands, {some(self.facts)})"

    def find(self, name: str) -> str | None:
        """The real header for ``name``, forgiving case and spaces, or None."""
        for same in (as_text, header_key):
            matches = [header for header in self.facts.columns if same(header) == same(name)]
            if len(matches) > 1:
                raise InputError(
                    f"{self.source}: {name!r} could mean {some(matches)}. Type one of them exactly."
                )
            if matches:
                return matches[0]
        return None

    def column(self, name: str) -> str:
        """The real header for ``name``, which must be there."""
        if (header := self.find(name)) is not None:
            return header
        if name in self.bands.headers:
            raise InputError(
                f"{self.source}: {name!r} is read as a band. Give it a name that is no wavelength."
            )
        sources = dict.fromkeys([self.source, *(origin.source for origin in self.joined.values())])
        raise InputError(
            f"There is no column {name!r} in {' or '.join(sources)}. {suggest(name, self.facts)}"
        )

    def parts(self, name: str) -> list[str]:
        """The headers that a name such as ``tray:well`` joins; none unless the table has them all."""
        headers = [self.find(part) for part in name.split(":")] if ":" in name else []
        return list(filter(None, headers)) if all(headers) else []

    def groups(self, name: str) -> np.ndarray:
        """(rows,) families or other groups, None where missing or coded as unknown: ``0``, ``NA``, ``unknown``."""
        names, header = self._names(name, NO_NAME), self.column(name)
        if codes := unknown_codes(names, header, self.where, self.note):
            unknown = pd.Series(names).isin(codes).to_numpy()
            self.note(
                f"In {header!r}, {unknown.sum():,} rows hold a code for unknown ({some(codes)}), which is no group."
            )
            names[unknown] = None
        return names

    def labels(self, name: str) -> np.ndarray:
        """(rows,) names of blocks or folds, None where missing. ``007`` is not ``7``, and ``NA`` is a name."""
        labels = self._names(name, NO_NAME)
        if count := np.count_nonzero(labels == "NA"):
            self.note(
                f"In {self.column(name)!r}, NA is a name ({count} rows). Empty the cells that are unknown."
            )
        return labels

    def classes(self, name: str) -> np.ndarray:
        """(rows,) classes, None where missing: ``NA``, ``n/a``, ``.``, and ``-`` unless there is a ``+``."""
        signs = self.cells(name).isin(["+"]).any()
        return self._names(name, MISSING - {"-", "--"} if signs else MISSING)

    def is_numeric(self, name: str) -> bool:
        """Whether this is a numeric trait. A stray word does not change that: ``numbers`` names its row."""
        return mostly_numbers(self.facts[self.column(name)])

    def numbers(self, name: str) -> np.ndarray:
        """(rows,) float64, NaN where missing."""
        cells = self.cells(name)
        origin = self.joined.get(cells.name, self.origin)

        def where(row: int) -> str:
            return f"{origin.where(row)}{self.named(row)}: {cells.name!r}"

        values = to_numbers(cells, origin, where)
        if fault := first_unusable(values, not self.screened):
            raise InputError(f"{where(fault[0])} {fault[1]}. Correct it, or leave the cell empty.")
        return values

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "Table":
        """The rows at these positions, or under this mask."""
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
            disputes={name: causes[chosen] for name, causes in self.disputes.items()},
        )

    def without_totals(self, totals: np.ndarray) -> "Table":
        """The table less the rows under this mask, which sum up others."""
        if totals.any():
            first = self.origin.where(int(totals.argmax()))
            self.notes.append(f"Left out {totals.sum():,} rows of totals or means; the first is {first}.")
        return self.take(~totals)

    def where(self, row: int) -> str:
        """Words that lead the user to the row at this position: ``scans.csv, line 12 (id 'A7')``."""
        return self.origin.where(row) + self.named(row)

    def require_spectra(self) -> None:
        """Refuse a table without bands, or with a gap, an infinity or a code such as -9999 in a spectrum."""
        if not len(self.bands):
            raise InputError(
                f"{self.source} has no spectra: its headers ({some(self.facts)}) are not wavelengths. "
                "Give each band a column, named like 1069.5, X1069.5, Wave_1069 or 1069 nm."
            )
        gaps = np.isnan(self.spectra)
        if gaps.any():
            cell = int(gaps.argmax())
            fault = "has no value"
            cure = (
                f"{gaps.any(1).sum()} of {len(self)} rows have gaps, in {gaps.any(0).sum()} of "
                f"{len(self.bands)} bands. Delete those rows or bands."
            )
        elif unusable := first_unusable(self.spectra, not self.screened):
            cell, fault = unusable
            cure = "Delete the row or the band."
        else:
            return
        row, band = divmod(cell, len(self.bands))
        raise InputError(
            f"{self.where(row)}: at band {self.bands.headers[band]} the spectrum {fault}. {cure}"
        )

    def cells(self, name: str) -> pd.Series:
        """A column as the file has it, unless two rows or files disagree about it."""
        header = self.column(name)
        if cause := next(filter(None, self.disputes.get(header, ())), None):
            raise InputError(cause)
        return self.facts[header]

    def _names(self, name: str, missing: Collection[str]) -> np.ndarray:
        cells = self.cells(name)
        names = to_labels(cells, missing, lambda twins: self.note(f"In {cells.name!r}, {twins}."))
        for first, second in lookalikes(names):
            if first.casefold() == second.casefold():
                raise InputError(
                    f"{self.where(int(np.argmax(names == second)))}: {cells.name!r} holds {second!r}, "
                    f"and other rows {first!r}. Spell them alike if they are the same, or else rename one."
                )
            self.note(f"In {cells.name!r}, names as alike as {first!r} and {second!r} are kept apart.")
        return names

    def named(self, row: int) -> str:
        """The row's id, to follow its place in a message; nothing if it has none."""
        return "" if self.ids is None or self.ids[row] is None else f" (id {self.ids[row]!r})"

    def note(self, note: str) -> None:
        """Keep and log what came to light after the table was read."""
        if note not in self.notes:
            self.notes.append(note)
            logging.getLogger("hsinet").info(note)
