"""Exports with a row for each plot and trait, in columns such as ``trait`` and ``value``.

Field Book and Breedbase write these. They are turned into the usual table, with a column for each trait.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hsinet.errors import some
from hsinet.formats.tables.conditions import header_of
from hsinet.formats.tables.labels import header_key, to_labels
from hsinet.formats.tables.numbers import NO_NAME, is_number
from hsinet.formats.tables.table import Table

_TRAIT = "(?:trait|(?:observation)?variable|parameter|analyte|measurement|merkmal)(?:name)?"
_VALUE = "(?:trait|observation|phenotype)?(?:value|result)|wert|valor|valeur"
# Facts about one reading, in which the traits of a plot may differ.
_OF_A_READING = (
    ".*(?:time|timestamp|date|notes?|remarks?|comments?|photo|device(?:name)?)|date.*|timetaken"
    "|person|collector|operator|observer|geocoordinates"
)
_COORDINATES = r"-?\d+\.\d+ ?[;,] ?-?\d+\.\d+.*"  # Field Book's location
_MOST_TRAITS = 1000


def with_a_column_for_each_trait(table: Table, conditions: Sequence[str]) -> Table:
    """The table with a row for each plot or sample, if it is a long export and ``--where`` chooses no trait."""
    trait, value = (_header(table, pattern) for pattern in (_TRAIT, _VALUE))
    if trait is None or value is None or any(header_of(table, rule) == trait for rule in conditions):
        return table
    codes, names = pd.factorize(to_labels(table.facts[trait], NO_NAME, lambda _: None))
    if not 0 < len(names) <= _MOST_TRAITS or all(map(is_number, names)):
        return table
    unit = _units(table, codes, [name for name in table.facts if name not in (trait, value)])
    first = np.unique(unit, return_index=True)[1]
    wide = table.take(first)
    facts, joined, disputes = dict(wide.facts.items()), dict(wide.joined), dict(wide.disputes)

    # A column that differs between a plot's traits has no one value for it. It is refused if it is used.
    differing = table.facts.groupby(unit).nunique().max() > 1
    for name in table.facts:
        if differing[name] or (name == value and len(names) > 1):
            cause = (
                f"{table.source}: {name!r} belongs to several traits, which the column {trait!r} names: "
                f"{some(names, 12)}. Use those names, as in --target {shlex.quote(names[0])}. Or keep the rows of "
                f"one, with --where {shlex.quote(f'{trait}={names[0]}')}."
            )
            facts[name] = pd.Series(np.nan, wide.facts.index)
            disputes[name] = np.full(len(wide), cause, object)
        elif facts[name].isna().any():
            facts[name] = table.facts[name].groupby(unit).first()
    for code, name in enumerate(names):
        rows = np.full(len(wide), -1)
        rows[unit[codes == code]] = np.flatnonzero(codes == code)
        header = f"{name} ({value})" if name in facts else name
        facts[header] = table.facts[value].reindex(rows).reset_index(drop=True)
        joined[header] = table.origin.take(np.where(rows < 0, first, rows))
    table.notes.append(
        f"Each name in the column {trait!r} of {table.source} is read as a trait: {some(names, 12)}. "
        f"That makes {len(wide):,} rows."
    )
    return replace(wide, facts=pd.DataFrame(facts), joined=joined, disputes=disputes)


def _header(table: Table, pattern: str) -> str | None:
    return next((name for name in table.facts if re.fullmatch(pattern, header_key(name))), None)


def _units(table: Table, traits: np.ndarray, headers: Sequence[str]) -> np.ndarray:
    """(rows,) a code for each row's plot or sample. A trait's second reading there starts a second row."""
    keys = {"": np.zeros(len(table), int)}
    for name in headers:
        cells = table.facts[name]
        is_position = cells.dropna().head(100).astype(str).str.fullmatch(_COORDINATES).any()
        follows_trait = cells.groupby(traits).nunique().max() <= 1  # as a unit of measurement does
        if not (re.fullmatch(_OF_A_READING, header_key(name)) or is_position or follows_trait):
            keys[name] = pd.factorize(cells)[0]
    frame = pd.DataFrame(keys)
    if len(table.bands):
        frame[""] = pd.util.hash_pandas_object(pd.DataFrame(table.spectra), index=False)
    # A column that never repeats numbers the readings, if the others tell most plots apart.
    shared = frame.loc[:, [not frame[name].is_unique for name in frame]]
    if shared.shape[1] and shared.assign(**{"\0": traits}).duplicated().mean() < 0.1:
        frame = shared
    place = frame.groupby(list(frame), sort=False).ngroup()
    reading = place.groupby([place, traits]).cumcount()
    return pd.factorize(place * len(table) + reading)[0]
