"""A table as a command is given it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hsinet.errors import InputError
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
        for note in () if quiet else table.notes:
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
