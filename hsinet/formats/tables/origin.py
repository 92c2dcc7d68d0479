"""Where cells came from, so that a message can point at them."""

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

    def take(self, rows: np.ndarray | slice) -> "Origin":
        return replace(self, places=self.places[rows])

    def where(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.places[row]}"
