"""The columns in which the user names the samples, so that results can carry those names."""

import re

import numpy as np
import pandas as pd

from hsinet.data.columns import DESIGN, RELATIVES, REPEATS, Role, has_decimals, plain_columns, role_of
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import header_key, to_labels
from hsinet.formats.tables.numbers import NO_NAME, mostly_numbers

_NAME = re.compile(r"(sheet|lab|scan|seed|file)?(id|name|label|code|barcode|no|number)")
_PLACES = ("well", "position")  # in a tray


def sample_names(table: Table) -> np.ndarray | None:
    """(rows,) the ids, or else the cells of a column that gives each row a name of its own; None if there is none.

    That column is headed like ``Sample Name``, ``plot`` or ``label``, or it is the first one and holds text.
    """
    if table.ids is not None:
        return table.ids
    columns = plain_columns(table)
    candidates = [header for header in columns if _names_samples(header) or role_of(header) in REPEATS]
    candidates += [header for header in columns if re.search(r"(?i)[ _.](id|name)$", header)]
    for header in list(columns)[:1]:
        if (
            role_of(header) in (None, Role.GENOTYPE)
            and header != "quantity"
            and not mostly_numbers(columns[header])
        ):
            candidates.append(header)
    for header in candidates:
        if columns[header].nunique() == len(table) and not has_decimals(columns[header]):
            return _as_names(columns[header])
    return None


def name_columns(table: Table) -> pd.DataFrame:
    """The other columns that say which sample a row is, as text.

    They are those that name a sample or its place in a tray, the parts of ``--id``, and the names in a joined sheet.
    """
    columns = plain_columns(table)
    places = [header for header in columns if header_key(header) in _PLACES]
    wanted = {table.find("tray"), *places} if places and table.find("tray") else set()
    for header, cells in columns.items():
        wanted.update(table.parts(header))
        is_joined_name = header in table.joined and (
            role_of(header) in (*RELATIVES, *REPEATS, *DESIGN) or not mostly_numbers(cells)
        )
        if _names_samples(header) or is_joined_name:
            wanted.add(header)
    wanted -= {table.find("id"), *table.disputes}
    names = {header: _as_names(cells) for header, cells in columns.items() if header in wanted}
    ids = sample_names(table)
    return pd.DataFrame(
        {header: cells for header, cells in names.items() if ids is None or not np.array_equal(cells, ids)},
        pd.RangeIndex(len(table)),
        dtype="str",
    )


def _names_samples(header: str) -> bool:
    return role_of(header) is Role.SAMPLE or _NAME.fullmatch(header_key(header)) is not None


def _as_names(cells: pd.Series) -> np.ndarray:
    return to_labels(cells, NO_NAME, lambda _: None)
