"""Samples that a lab sheet has and the scans lack. In a trial their values count, so they get rows of their own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from hsinet.formats.bands import Bands
from hsinet.formats.tables.lab_sheets.join import identifiers, is_blank, join_sheet
from hsinet.formats.tables.lab_sheets.matching import first_rows, match
from hsinet.formats.tables.labels import label_key
from hsinet.formats.tables.table import Table


class Join(NamedTuple):
    """A sheet, and the columns by which it is joined: ``ours`` of the table, and ``theirs`` of the sheet."""

    ours: str
    sheet: Table
    theirs: str


def with_lab_only_rows(table: Table, key: str, joins: Sequence[Join], traits: Sequence[str]) -> Table:
    """The joined ``table``, and then a row for each other sample that has a value of one of the ``traits``."""
    parts = [table]
    for join in joins:
        if len(part := _unmatched(join, parts, traits)):
            for other in joins:
                if _partners(part, other).size:
                    part = join_sheet(part, other.ours, other.sheet, other.theirs)[0]
            parts.append(part if join.ours == key else replace(part, ids=None))
    for part in parts[1:]:
        table = _appended(table, part)
    return table


def _partners(table: Table, join: Join) -> np.ndarray:
    """The rows of the sheet that are joined to ``table``."""
    if table.find(join.ours) is None:
        return np.empty(0, int)
    rows = match(identifiers(table, join.ours), identifiers(join.sheet, join.theirs)).rows
    return rows[rows >= 0]


def _unmatched(join: Join, parts: Sequence[Table], traits: Sequence[str]) -> Table:
    """The sheet's samples that have a value and are in none of the ``parts``, with their ids alone."""
    sheet, measured = join.sheet, np.zeros(len(join.sheet), bool)
    for column in filter(None, map(sheet.find, traits)):
        measured |= ~sheet.facts[column].map(is_blank).to_numpy(bool)
    ids, rows = identifiers(sheet, join.theirs), []
    if measured.any():
        first = first_rows(ids)
        candidates = {first[label_key(name)] for name in ids[measured] if name}
        rows = sorted(candidates.difference(*(_partners(part, join).tolist() for part in parts)))
    facts, origin = pd.DataFrame({join.ours: ids[rows]}, dtype=object), sheet.origin.take(np.array(rows, int))
    return Table(facts, np.empty((len(rows), 0)), Bands.of([]), sheet.rows[rows], origin, [], ids[rows])


def _appended(table: Table, part: Table) -> Table:
    """The rows of ``part`` below those of ``table``. Messages about them point at their own file."""
    assert table.ids is not None
    blank, others = np.full(len(table), None), np.full(len(part), None)
    places = [part.origin.where(row) for row in range(len(part))]
    headers = {name: table.find(name) or name for name in part.facts}
    origins = {headers[name]: origin for name, origin in part.joined.items()}
    causes = {headers[name]: column for name, column in part.disputes.items()}
    spectra = (
        part.spectra
        if len(part.bands) == len(table.bands)
        else np.full((len(part), len(table.bands)), np.nan)
    )
    return replace(
        table,
        facts=pd.concat([table.facts, part.facts.rename(columns=headers)], ignore_index=True),
        spectra=np.vstack([table.spectra, spectra]),
        rows=np.r_[table.rows, table.rows.max() + 1 + np.arange(len(part))],
        origin=table.origin.extended(places),
        ids=np.r_[table.ids, others if part.ids is None else part.ids],
        joined={
            name: origin.extended(
                list(map(origins[name].where, range(len(part)))) if name in origins else places
            )
            for name, origin in table.joined.items()
        },
        disputes={
            name: np.r_[table.disputes.get(name, blank), causes.get(name, others)]
            for name in {*table.disputes, *causes}
        },
    )
