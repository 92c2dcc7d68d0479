"""Where cells came from, so that a message can point at them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Origin:
    """The file that a table's rows came from, and their places in it."""

    source: str
    unit: str  # "line", "row" or "column"
    places: np.ndarray  # (rows,) as the user's editor counts them
    decimal: str | None = None  # the decimal mark that the file's numbers prove
    doubted: str = ","  # the marks that may set off thousands (1,234) where nothing proves one
    elsewhere: np.ndarray | None = None  # (rows,) the file and place of a row from another file, or None

    def take(self, rows: np.ndarray | slice) -> "Origin":
        elsewhere = None if self.elsewhere is None else self.elsewhere[rows]
        return replace(self, places=self.places[rows], elsewhere=elsewhere)

    def extended(self, wheres: Sequence[str]) -> "Origin":
        """With further rows, from these places in other files."""
        elsewhere = np.full(len(self.places), None) if self.elsewhere is None else self.elsewhere
        places = np.pad(self.places, (0, len(wheres)), "edge")
        return replace(self, places=places, elsewhere=np.r_[elsewhere, np.array(wheres, object)])

    def where(self, row: int) -> str:
        if self.elsewhere is not None and self.elsewhere[row]:
            return str(self.elsewhere[row])
        return f"{self.source}, {self.unit} {self.places[row]}"
