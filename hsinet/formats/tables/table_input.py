"""A table as a command is given it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.tables.conditions import Conditions, spelt
from hsinet.formats.tables.read import Source, read_table, sources
from hsinet.formats.tables.table import Table


@dataclass(frozen=True, eq=False)
class TableInput:
    """The table, and the flags that say how to read it: the arguments of :func:`read_table`."""

    table: Source | None
    id: str | None = None
    join: Source | Sequence[Source] | None = None
    sheet: str | None = None
    where: Conditions | None = None
    encoding: str | None = None

    def read(self, quiet: bool = False, lab_only: Sequence[str] = ()) -> Table:
        """The table. What was read is logged, unless ``quiet``. ``lab_only`` is :func:`read_table`'s."""
        if self.table is None:
            raise InputError("Name a table to read, or set data=simulated.")
        reading: dict[str, Any] = {
            "id": self.id,
            "sheet": self.sheet,
            "where": self.where,
            "encoding": self.encoding,
        }
        table = read_table(self.table, join=self.join, lab_only=lab_only, **reading)
        if not quiet:
            table.notes.extend(_waiting_discs(table))
            for note in table.notes:
                logging.getLogger("hsinet").info(note)
        return table

    @property
    def sources(self) -> list[Source | None]:
        """The table and its lab sheets."""
        return [self.table, *sources(self.join)]

    @property
    def flags(self) -> dict[str, Any]:
        """The rest, for a run's record."""
        where = spelt("--where", self.where) or None
        return {"id": self.id, "sheet": self.sheet, "where": where, "encoding": self.encoding}


def _waiting_discs(table: Table) -> list[str]:
    """A note of the rows that ``extract`` left without spectra until they are reviewed."""
    if table.ids is None or not {"review", "has_heartwood"} <= set(table.facts.columns):
        return []
    unjudged = (table.facts["review"] == "unreviewed") & table.facts["has_heartwood"].isna()
    waiting = table.ids[unjudged.to_numpy(bool) & np.isnan(table.spectra).all(axis=1)]
    note = (
        f"Waiting for hsinet review, and without spectra until then: {len(waiting):,} of {len(table):,} discs "
        f"({some(waiting)})."
    )
    return [note] if len(waiting) else []
