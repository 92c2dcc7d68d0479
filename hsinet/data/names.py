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
    role_of_header,
    scalar_columns,
)
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import header_key, to_labels
from hsinet.formats.tables.numbers import NO_NAME, mostly_numbers

_NAME = re.compile(r"(sheet|lab|scan|seed|file)?(id|name|label|code|barcode|no|number)")
# These name the samples only in a table that has no ids.
_OTHER_NAME = re.compile(
    r"(?i)^(scan|seed|file|probe|muestra|amostra|échantillon|样品|样本)$|[ _.](id|name)$|编号$"
)
_TRAY_POSITIONS = ("well", "position")


def sample_names(table: Table) -> np.ndarray | None:
    """Return each row's name, shape (rows,): its id, or else its cell in a column of unique names; else None."""
    if table.ids is not None:
        return table.ids
    return _first_unique_names(table, _candidate_name_columns(table))


def lab_names(table: Table) -> np.ndarray:
    """Return a name for each row, shape (rows,), by which the lab can find the sample.

    The first of these that exists is used: the name from :func:`sample_names`; a text column that is unique for each
    row; the sample column, which repeat scans share; the row's number.
    """
    names = sample_names(table)
    if names is None:
        text_columns = (
            header for header, cells in scalar_columns(table).items() if not mostly_numbers(cells)
        )
        names = _first_unique_names(table, text_columns)
    if names is None and (headers := columns_with_role(table, Role.SAMPLE)):
        names = None if has_decimals(table.facts[headers[0]]) else _as_names(table.facts[headers[0]])
    numbers = table.rows.astype(str).astype(object)
    return numbers if names is None else np.where(pd.isna(names), numbers, names)


def name_columns(table: Table) -> pd.DataFrame:
    """Return, as text, the columns other than the id that help a user to recognise each row's sample.

    They are the columns that name a sample or its position in a tray, the parts of ``--id``, and the names in a sheet
    added by ``--join``. If no column is unique for each row, as with repeat scans, every column that may hold names is
    included.
    """
    columns = scalar_columns(table)
    places = [header for header in columns if header_key(header) in _TRAY_POSITIONS]
    wanted = {table.find("tray"), *places} if places and table.find("tray") else set()
    for header, cells in columns.items():
        wanted.update(table.parts(header))
        is_joined_name = header in table.joined and (
            role_of_header(header) in (*RELATIVES, *REPEATS, *DESIGN) or not mostly_numbers(cells)
        )
        if _is_sample_name_header(header) or is_joined_name:
            wanted.add(header)
    ids = sample_names(table)
    if ids is None:
        wanted.update(_candidate_name_columns(table))
    wanted -= {table.find("id"), *table.conflicts}
    names = {header: _as_names(cells) for header, cells in columns.items() if header in wanted}
    return pd.DataFrame(
        {header: cells for header, cells in names.items() if ids is None or not np.array_equal(cells, ids)},
        pd.RangeIndex(len(table)),
        dtype="str",
    )


def _candidate_name_columns(table: Table) -> list[str]:
    """Return the headers of the columns that may name the samples, the most likely first.

    They are headers such as ``Sample Name``, ``plot`` or ``label``, and the first column if it holds text.
    """
    columns = scalar_columns(table)
    headers = [
        header for header in columns if _is_sample_name_header(header) or role_of_header(header) in REPEATS
    ]
    headers += filter(_OTHER_NAME.search, columns)
    for header, cells in list(columns.items())[:1]:
        is_unnamed = header == "column 1"  # as R and pandas write their row names
        # The column "quantity" says what the spectra measure, such as reflectance.
        may_name = header != "quantity" and (is_unnamed or role_of_header(header) in (None, Role.GENOTYPE))
        has_leading_zeros = cells.head(100).astype("str").str.fullmatch("0[0-9]+").any()
        if may_name and (has_leading_zeros or not mostly_numbers(cells)):
            headers.append(header)
    return headers


def _first_unique_names(table: Table, headers: Iterable[str]) -> np.ndarray | None:
    """Return the cells (rows,) of the first of these columns that has a different name in every row, or None."""
    for header in headers:
        cells = table.facts[header]
        if cells.nunique() == len(table) and not has_decimals(cells):
            return _as_names(cells)
    return None


def _is_sample_name_header(header: str) -> bool:
    """Whether a header, such as ``sample``, ``name`` or ``barcode``, says that its column names the samples."""
    return role_of_header(header) is Role.SAMPLE or _NAME.fullmatch(header_key(header)) is not None


def _as_names(cells: pd.Series) -> np.ndarray:
    """Convert a column to text labels (rows,), with None for missing cells."""
    return to_labels(cells, NO_NAME)
