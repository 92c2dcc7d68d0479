"""The rows that ``--where`` and ``--test`` name, as COL=VALUE."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from hsinet.errors import InputError, some
from hsinet.formats.numbers import number
from hsinet.formats.tables.labels import as_text, label_key
from hsinet.formats.tables.table import Table

Conditions: TypeAlias = str | Sequence[str] | Mapping[str, Any]


def spelt(flag: str, given: Conditions | None) -> list[str]:
    """Conditions as the command line has them.

    >>> spelt("--where", {"site": ["A", "B"], "year": 2021.0})
    ['site=A', 'site=B', 'year=2021']
    """
    if isinstance(given, Mapping):
        return [f"{column}={as_text(value)}" for column, values in given.items() for value in _listed(values)]
    conditions = [] if given is None else _listed(given)
    for condition in conditions:
        if not isinstance(condition, str) or "=" not in condition:
            raise InputError(
                f"{flag} takes a column and a value, as in {flag} site=North, not {condition!r}."
            )
    return conditions


def header_in(table: Table, condition: str) -> str | None:
    """The table's column that a condition is about, if it has it."""
    return table.find(_parts(table, condition)[0])


def chosen_rows(table: Table, flag: str, conditions: Sequence[str]) -> np.ndarray:
    """(rows,) which rows hold, in each column that is named, one of the values named for it."""
    for condition in conditions:
        if not _holding(table, condition).any():
            name, value = _parts(table, condition)
            values = dict.fromkeys(filter(None, map(as_text, table.cells(name).dropna().unique())))
            hint = f" Repeat {flag} for several values." if "," in value else ""
            raise InputError(
                f"{flag} {condition} matches no row of {table.source}. "
                f"{table.column(name)!r} holds {some(values, 12) or 'nothing'}.{hint}"
            )
    if not (rows := _meeting(table, conditions)).any():
        raise InputError(
            f"No row of {table.source} meets all of {some(conditions)} at once. Leave out one {flag}."
        )
    return rows


def without_rivals(sheet: Table, key: str, conditions: Sequence[str]) -> Table:
    """Of a lab sheet's rows with one id, such as one a year, those that meet the conditions; or else the first."""
    if not (stated := [rule for rule in conditions if header_in(sheet, rule)]):
        return sheet
    meets, ids = _meeting(sheet, stated), sheet.facts[key].map(as_text).map(label_key)
    return sheet.take(meets | (~ids.isin(ids[meets]) & ~ids.duplicated()).to_numpy())


def _meeting(table: Table, conditions: Sequence[str]) -> np.ndarray:
    by_column: dict[str | None, np.ndarray] = {}
    for condition in conditions:
        header = header_in(table, condition)
        by_column[header] = by_column.get(header, False) | _holding(table, condition)
    return np.logical_and.reduce(list(by_column.values()))


def _holding(table: Table, condition: str) -> np.ndarray:
    """(rows,) which rows meet one condition: by the same name, whatever its case, or by the same number."""
    name, value = _parts(table, condition)
    cells = table.cells(name)
    codes, distinct = pd.factorize(cells)
    shown = distinct.to_numpy() if cells.dtype == np.float32 else distinct.tolist()
    texts = [as_text(cell) for cell in shown]
    same = [label_key(text) == label_key(value) for text in texts]
    if not any(same) and value.isalpha():  # label_key keeps the case of a short name, since Aa is not AA
        same = [text.casefold() == value.casefold() for text in texts]
    if (wanted := _value(value)) is not None:
        coded = any(same) and value.isdecimal()  # where both 7 and 007 occur, they are two names
        equal = [_value(text) == wanted and not (coded and text.isdecimal()) for text in texts]
        same = [by_name or by_number for by_name, by_number in zip(same, equal, strict=True)]
    return np.array([*same, not value])[codes]


def _parts(table: Table, condition: str) -> tuple[str, str]:
    """The column's name and the value, either of which may hold an ``=`` of its own."""
    cuts = [place for place, letter in enumerate(condition) if letter == "="]
    cut = next((place for place in cuts if table.find(condition[:place])), cuts[0])
    return condition[:cut], as_text(condition[cut + 1 :])


def _value(text: str) -> float | None:
    return number(text.replace(",", "."), ".")


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
