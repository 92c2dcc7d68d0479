"""From a table's rows to groups: which rows belong together, and which are left out."""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.formats.tables import Table


def group_names(table: Table, group: str | None) -> np.ndarray:
    """(rows,) what holds rows together: the group, or else the id, or else having the very same spectrum."""
    if group is not None:
        names = table.groups(group)
        if table.ids is None:
            return names
        cure = "Rows that share an id are repeat scans of one sample. Correct it, or name another column with --id."
        refuse_cut(table, table.ids, names, "id", group, cure)
        if pd.notna(names).all():
            return names
        # One scan's group is that of all scans with its id.
        return pd.Series(names).fillna(pd.Series(names).groupby(table.ids).transform("first")).to_numpy()
    names = np.full(len(table), None) if table.ids is None else table.ids.copy()
    for row in np.flatnonzero(pd.isna(names)):
        names[row] = hashlib.sha1(table.spectra[row].tobytes(), usedforsecurity=False).hexdigest()
    return names


def first_cut(units: np.ndarray, parts: np.ndarray) -> tuple[int, int] | None:
    """The first row whose unit, such as an id, already lay in another part, such as a group; then that earlier row.

    >>> first_cut(np.array(["a", "b", "a"]), np.array([1, 1, 2]))
    (2, 0)
    """
    rows = np.flatnonzero(pd.notna(units) & pd.notna(parts))
    unit = pd.factorize(units[rows])[0]
    earliest = rows[np.unique(unit, return_index=True)[1][unit]]
    cut = np.flatnonzero(parts[rows] != parts[earliest])
    return (int(rows[cut[0]]), int(earliest[cut[0]])) if len(cut) else None


def refuse_cut(table: Table, units: np.ndarray, parts: np.ndarray, unit: str, part: str, cure: str) -> None:
    """Refuse a unit whose rows lie in two parts."""
    if cut := first_cut(units, parts):
        row, earlier = cut
        raise InputError(
            f"{table.where(row)}: {unit} {units[row]!r} has {part!r} {parts[row]!r} here and {parts[earlier]!r} in "
            f"another row. {cure}"
        )


def complete_rows(
    table: Table, lacking: Mapping[str, np.ndarray], wording: Callable[[str, np.ndarray], str]
) -> np.ndarray:
    """(rows,) which rows lack nothing. A note counts the others, under the first thing that they lack."""
    complete = np.ones(len(table), bool)
    for what, rows in lacking.items():
        if (left_out := rows & complete).any():
            table.note(wording(what, left_out))
        complete &= ~rows
    return complete
