"""A table made ready for learning: its tasks, and the folds on which all of them are validated."""

from dataclasses import dataclass

import numpy as np

from hsinet.evaluation.splits import Member
from hsinet.formats.stored.scan_method import ScanMethod
from hsinet.formats.tables import Table
from hsinet.models.data.samples import Samples


@dataclass(frozen=True, eq=False)
class Study:
    """The usable rows of a table, as tasks and outer folds."""

    table: Table  # the rows that have a spectrum, a group and at least one target
    targets: list[str]  # as the table spells them, in the order given
    group_column: str | None  # as the table spells it
    group_names: np.ndarray  # (rows,) text; the id or the row's number where there is no group column
    tasks: list[Samples]
    folds: list[Member]
    scan_method: ScanMethod | None = None  # how the table was extracted

    @property
    def groups(self) -> np.ndarray:
        """(rows,) codes."""
        return self.tasks[0].groups
