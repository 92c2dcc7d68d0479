"""The columns in which the user names the samples, so that results can carry those names."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from hsinet.data.columns import (
    DESIGN,
    RELATIVES,
    REPEATS,
    Role,
    columns_with_role,
    has_decimals,
    plain_columns,
    role_of,
)
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import header_key, to_labels
from hsinet.formats.tables.numbers import NO_NAME, mostly_numbers

_NAME = re.compile(r"(sheet|lab|scan|seed|file)?(id|name|label|code|barcode|no|number)")
# These name the samples only in a table that has no ids.
_OTHER_NAME = re.compile(
    r"(?i)^(scan|seed|file|probe|muestra|amostra|échantillon|样品|样本)$|[ _.](id|name)$|编号$"
)
_PLACES = ("well", "position")  # in a tray


def sample_names(table: Table) -> np.ndarray | None:
    """(rows,) the ids, or else the cells of a column that gives each row a name of its own; None if there is none."""
    if table.ids is not None:
        return table.ids
    return _first_with_distinct_cells(table, _possible_names(table))


def lab_names(table: Table) -> np.ndarray:
    """(rows,) what the lab calls each row.

    That is its name by :func:`sample_names`; or else a text that only this row has; or else the name of its sample,
    which repeat scans share; or else its number.
    """
    names = sample_names(table)
    if names is None:
        texts = (header for header, cells in plain_columns(table).items() if not mostly_numbers(cells))
        names = _first_with_distinct_cells(table, texts)
    if names is None and (headers := columns_with_role(table, Role.SAMPLE)):
        names = None if has_decimals(table.facts[headers[0]]) else _as_names(table.facts[headers[0]])
    numbers = table.rows.astype(str).astype(object)
    return numbers if names is None else np.where(pd.isna(names), numbers, names)


def name_columns(table: Table) -> pd.DataFrame:
    """The other columns that say which sample a row is, as text.

    They are those that name a sample or its place in a tray, the parts of ``--id``, and the names in a joined sheet.
    If no column gives each row a name of its own, as with repeat scans, all that may hold names are among them.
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
    ids = sample_names(table)
    if ids is None:
        wanted.update(_possible_names(table))
    wanted -= {table.find("id"), *table.disputes}
    names = {header: _as_names(cells) for header, cells in columns.items() if header in wanted}
    return pd.DataFrame(
        {header: cells for header, cells in names.items() if ids is None or not np.array_equal(cells, ids)},
        pd.RangeIndex(len(table)),
        dtype="str",
    )


def _possible_names(table: Table) -> list[str]:
    """The headers of the columns that may name the samples, the most likely first.

    They are headers such as ``Sample Name``, ``plot`` or ``label``, and the first one if its column holds names.
    """
    columns = plain_columns(table)
    headers = [header for header in columns if _names_samples(header) or role_of(header) in REPEATS]
    headers += filter(_OTHER_NAME.search, columns)
    for header, cells in list(columns.items())[:1]:
        is_unnamed = header == "column 1"  # as R and pandas write their row names
        may_name = header != "quantity" and (is_unnamed or role_of(header) in (None, Role.GENOTYPE))
        has_leading_zeros = cells.head(100).astype("str").str.fullmatch("0[0-9]+").any()
        if may_name and (has_leading_zeros or not mostly_numbers(cells)):
            headers.append(header)
    return headers


def _first_with_distinct_cells(table: Table, headers: Iterable[str]) -> np.ndarray | None:
    """(rows,) the names in the first of these columns in which each row has a name of its own."""
    for header in headers:
        cells = table.facts[header]
        if cells.nunique() == len(table) and not has_decimals(cells):
            return _as_names(cells)
    return None


def _names_samples(header: str) -> bool:
    return role_of(header) is Role.SAMPLE or _NAME.fullmatch(header_key(header)) is not None


def _as_names(cells: pd.Series) -> np.ndarray:
    return to_labels(cells, NO_NAME, lambda _: None)
