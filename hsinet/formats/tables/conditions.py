"""Select rows by the conditions ``COLUMN=VALUE`` that ``--where`` and ``--test`` take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from hsinet.errors import InputError, first_few
from hsinet.formats.numbers import parse_with_either_mark
from hsinet.formats.tables.labels import as_text, label_key
from hsinet.formats.tables.table import Table

Conditions: TypeAlias = str | Sequence[str] | Mapping[str, Any]


def normalise_conditions(flag: str, given: Conditions | None) -> list[str]:
    """Convert conditions on rows to a list of ``COLUMN=VALUE`` strings.

    A condition in another form is refused, with a message that names ``flag``.

    >>> normalise_conditions("--where", {"site": ["A", "B"], "year": 2021.0})
    ['site=A', 'site=B', 'year=2021']
    """
    if isinstance(given, Mapping):
        return [
            f"{column}={as_text(value)}" for column, values in given.items() for value in _as_list(values)
        ]
    conditions = [] if given is None else _as_list(given)
    for condition in conditions:
        if not isinstance(condition, str) or "=" not in condition:
            raise InputError(
                f"{flag} takes a column and a value, as in {flag} site=North, not {condition!r}."
            )
    return conditions


def condition_column(table: Table, condition: str) -> str | None:
    """Return the header of the column that a ``COLUMN=VALUE`` condition names, or None if the table lacks it."""
    return table.find(_split_condition(table, condition)[0])


def rows_matching(table: Table, flag: str, conditions: Sequence[str]) -> np.ndarray:
    """Return a mask (rows,) of the rows that meet the ``COLUMN=VALUE`` conditions given with ``flag``.

    A row must match one of the values given for each column. A condition that matches no row is refused.
    """
    for condition in conditions:
        if not _match_condition(table, condition).any():
            name, value = _split_condition(table, condition)
            values = dict.fromkeys(filter(None, map(as_text, table.cells(name).dropna().unique())))
            hint = (
                f" Repeat {flag} for several values, as in {flag} site=A {flag} site=B."
                if "," in value
                else ""
            )
            raise InputError(
                f"{flag} {condition} matches no row of {table.source}. "
                f"The column {table.column(name)!r} holds {first_few(values, 12) or 'nothing'}.{hint}"
            )
    rows = _match_all(table, conditions)
    if not rows.any():
        raise InputError(
            f"No row of {table.source} meets all of {first_few(conditions)} at once. Leave out one {flag} condition."
        )
    return rows


def filter_duplicate_ids(sheet: Table, key: str, conditions: Sequence[str]) -> Table:
    """Choose among a lab sheet's rows with the same id, such as one for each year, by the ``--where`` conditions.

    ``key`` is the id column. The rows that meet the conditions are kept. An id with no such row keeps its first row.
    """
    applicable = [rule for rule in conditions if condition_column(sheet, rule)]
    if not applicable:
        return sheet
    meets = _match_all(sheet, applicable)
    ids = sheet.facts[key].map(as_text).map(label_key)
    return sheet.take(meets | (~ids.isin(ids[meets]) & ~ids.duplicated()).to_numpy())


def _match_all(table: Table, conditions: Sequence[str]) -> np.ndarray:
    """Return a mask (rows,) of the rows that meet the ``COLUMN=VALUE`` conditions.

    Conditions on the same column are combined with OR, and conditions on different columns with AND.
    """
    by_column: dict[str | None, np.ndarray] = {}
    for condition in conditions:
        header = condition_column(table, condition)
        by_column[header] = by_column.get(header, False) | _match_condition(table, condition)
    return np.logical_and.reduce(list(by_column.values()))


def _match_condition(table: Table, condition: str) -> np.ndarray:
    """Return a mask (rows,) of the rows that meet one ``COLUMN=VALUE`` condition.

    A cell matches if it has the same text, in upper or lower case, or if it is the same number.
    """
    name, value = _split_condition(table, condition)
    cells = table.cells(name)
    codes, distinct = pd.factorize(cells)
    shown = distinct.to_numpy() if cells.dtype == np.float32 else distinct.tolist()
    texts = [as_text(cell) for cell in shown]
    same = [label_key(text) == label_key(value) for text in texts]
    if not any(same) and value.isalpha():  # label_key keeps the case of a short name, since Aa is not AA
        same = [text.casefold() == value.casefold() for text in texts]
    wanted = parse_with_either_mark(value)
    if wanted is not None:
        is_exact_code = any(same) and value.isdecimal()  # where both 7 and 007 occur, they are two names
        equal = [
            parse_with_either_mark(text) == wanted and not (is_exact_code and text.isdecimal())
            for text in texts
        ]
        same = [by_name or by_number for by_name, by_number in zip(same, equal, strict=True)]
    return np.array([*same, not value])[codes]  # an empty cell has the code -1, and matches an empty value


def _split_condition(table: Table, condition: str) -> tuple[str, str]:
    """Split ``COLUMN=VALUE`` into the column's name and the value, either of which may itself contain ``=``."""
    cuts = [place for place, letter in enumerate(condition) if letter == "="]
    cut = next((place for place in cuts if table.find(condition[:place])), cuts[0])
    return condition[:cut], as_text(condition[cut + 1 :])


def _as_list(values: Any) -> list[Any]:
    """Return an iterable as a list, and a string or any other single value as a list of one."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
