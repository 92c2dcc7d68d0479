"""Add a lab sheet's columns to a table. A disagreement is refused when its cell is used, not before."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from hsinet.errors import InputError, some
from hsinet.formats.bands import Bands
from hsinet.formats.numbers import MISSING, is_number, number
from hsinet.formats.tables.labels import as_text, header_key, label_key, to_labels
from hsinet.formats.tables.matching import Match, first_rows, match
from hsinet.formats.tables.numbers import NO_NAME
from hsinet.formats.tables.table import Table

_WHOLE_FLOAT = r"^([0-9]+)\.0$"  # a program took the names for numbers
_SPACED_WELL = r"^([A-Za-z])[ -]([0-9]+)$"


def identifiers(table: Table, column: str) -> np.ndarray:
    """(rows,) text, or None where the cell is empty."""

    def note(twins: str) -> None:
        if (sentence := f"In {column!r}, {twins}.") not in table.notes:
            table.notes.append(sentence)

    return to_labels(table.cells(column), NO_NAME, note)


def with_combined_keys(table: Table, names: Sequence[str]) -> Table:
    """The table with a column for each name such as ``tray:well`` whose parts it has.

    Its cells read ``T1_A1``, as the ids that ``extract`` gives do. One is empty if any of its parts is.
    """
    for name in names:
        if table.find(name) or not (headers := table.parts(name)):
            continue
        keys, *later = (_key_part(table, header) for header in headers)
        later = [part.str.replace(_SPACED_WELL, r"\1\2", regex=True) for part in later]
        ending = later[0]
        for before, part in pairwise(later):
            is_row_letter = before.dropna().str.fullmatch("[A-Za-z]").all()
            ending = ending + ("" if is_row_letter else "_") + part
        if _heads_its_rows(keys, ending):
            table.notes.append(f"In {table.source}, an empty {headers[0]!r} is read as the one above it.")
            keys = keys.ffill()
        keys = keys + "_" + ending
        table = replace(table, facts=table.facts.assign(**{name: keys}))
    return table


def _key_part(table: Table, header: str) -> pd.Series:
    return pd.Series(identifiers(table, header), dtype="str").str.replace(_WHOLE_FLOAT, r"\1", regex=True)


def _heads_its_rows(trays: pd.Series, wells: pd.Series) -> bool:
    """Whether each tray is named only in its first row, as it is when merged cells are saved as CSV."""
    if not (trays.isna() & wells.notna()).any() or pd.isna(trays.iloc[0]) or not trays.dropna().is_unique:
        return False
    return bool((trays.ffill() + "_" + wells).dropna().is_unique)


def two_column_cure(table: Table, sheet: Table) -> str:
    """The advice to join on two columns, if both files have a pair that tells the sheet's rows apart."""
    shared = [
        name for name in sheet.facts.columns[:50] if table.find(name) and not sheet.facts[name].is_unique
    ]
    for pair in combinations(shared[:8], 2):
        if not sheet.facts[list(pair)].dropna().duplicated().any():
            return f" To join on two columns, add --id {shlex.quote(':'.join(pair))}."
    return ""


def key_column(table: Table, sheet: Table, names: Sequence[str]) -> str | None:
    """The sheet's column with one of these names, or else its only column that holds our ids as words."""
    if column := next(filter(None, map(sheet.find, names)), None):
        return column
    worded = [name for name, found in _fits(table, sheet).items() if not any(map(is_number, found.keys))]
    return worded[0] if len(worded) == 1 else None


def no_key(table: Table, sheet: Table, names: Sequence[str]) -> InputError:
    for name in filter(table.parts, names):
        lacking = [part for part in name.split(":") if not sheet.find(part)]
        return InputError(
            f"{sheet.source} has no column {some(lacking)} to join on. Its columns are {some(sheet.facts, 12)}. "
            f"If it calls them otherwise, add its names: --id {shlex.quote(name + '=COLUMN:COLUMN')}"
        )
    if cure := two_column_cure(table, sheet):
        return InputError(f"{sheet.source} has no column {' or '.join(map(repr, names))} to join on.{cure}")
    fits = _fits(table, sheet)
    best, cure = "COLUMN", f"Its columns are {some(sheet.facts, 12)}. Add the right name"
    if fits:
        best = max(fits, key=lambda name: fits[name].count)
        cure = f"Its column {best!r} fits {fits[best].count} of {len(table)} rows. If that is the one, add it"
    cure += f": --id {shlex.quote('='.join([*names, best]))}"
    return InputError(f"{sheet.source} has no column {' or '.join(map(repr, names))} to join on. {cure}")


def join_sheet(table: Table, ours: str, sheet: Table, theirs: str) -> tuple[Table, np.ndarray]:
    """A left join. Also returns each row's sample: its key, less any scan number that the sheet ignores."""
    ids, sheet_ids = identifiers(table, ours), identifiers(sheet, theirs)
    found = match(ids, sheet_ids, scan_numbers=not (table.parts(ours) and sheet.parts(theirs)))
    if not found.count:
        raise InputError(
            f"No {ours!r} of {table.source} ({some(filter(None, ids), 3)}) is among the {theirs!r} of "
            f"{sheet.source} ({some(filter(None, sheet_ids), 3)}). Write them alike, or choose another --id."
        )
    if found.rival is not None:
        row = int(np.argmax((found.rival.rows >= 0) & (found.rival.rows != found.rows)))
        raise InputError(
            f"{table.where(row)}: {ids[row]!r} may be a scan of sample {found.keys[row]!r}, or be sample "
            f"{found.rival.keys[row]!r}, in the {theirs!r} of {sheet.source}. Write the ids alike in both files, "
            "or add a column that holds the sheet's ids and name it with --id."
        )
    index = first_rows(sheet_ids)
    first = np.array([index[label_key(name)] if name else row for row, name in enumerate(sheet_ids)])
    repeats = np.flatnonzero(first != np.arange(len(sheet)))
    table.notes.extend([*sheet.notes, *_report(ids, found, sheet, theirs, sheet_ids, first)])
    facts = dict(table.facts.items())
    joined = dict(table.joined)
    disputes = dict(table.disputes)
    # The parts of a key have been matched, though one file may write A01 and the other A1.
    matched = [name for name in sheet.parts(theirs) if table.find(name)]
    cure = two_column_cure(table, sheet) if len(repeats) else ""
    for name in sheet.facts.columns.drop([theirs, *matched]):
        cells, causes, places = _one_per_id(sheet, name, sheet_ids, first, repeats, cure)
        if sheet.parts(theirs) and header_key(name) == "id" and table.find(name):
            name = "sheet_id"  # the user's own names for the samples
        cells = cells.reindex(found.rows).reset_index(drop=True)
        causes = np.append(causes, np.array(None))[found.rows]
        origin = sheet.origin.take(places[found.rows])
        if (existing := table.find(name)) is None or not facts[existing].notna().any():
            name = existing or name
            facts[name], joined[name] = cells, origin
        else:
            name = existing
            facts[name], clashes = _combine(facts[name], cells)
            for row in clashes:
                causes[row] = (
                    f"{name!r} of {ids[row]!r} is {as_text(facts[name][row])!r} in "
                    f"{joined.get(name, table.origin).where(row)}, but {as_text(cells[row])!r} in "
                    f"{origin.where(row)}. Correct one, or rename one of the two columns."
                )
        if any(causes):
            disputes[name] = np.where(causes.astype(bool), causes, disputes.get(name, causes))
    table = replace(table, facts=pd.DataFrame(facts), joined=joined, disputes=disputes)
    if len(sheet.bands) and len(table.bands):
        table.notes.append(f"The spectra in {sheet.source} are left out.")
    elif len(sheet.bands):
        if len(repeats):
            raise InputError(
                f"{sheet.source} has repeat scans. Name it as the table, and --join {table.source}."
            )
        spectra = np.where(found.rows[:, None] >= 0, sheet.spectra[found.rows], np.nan)
        table = replace(table, spectra=spectra, bands=sheet.bands)
    return table, found.samples


def _fits(table: Table, sheet: Table) -> dict[str, Match]:
    """The sheet's columns in which over half of its values, or of our ids, find a partner."""
    assert table.ids is not None
    fits = {}
    for name in sheet.facts.columns[:50]:
        found = match(table.ids, to_labels(sheet.facts[name], (), lambda _: None))
        if 2 * found.partners > min(len(sheet), len(set(found.samples))):
            fits[name] = found
    return fits


def _one_per_id(
    sheet: Table, name: str, ids: np.ndarray, first: np.ndarray, repeats: np.ndarray, cure: str
) -> tuple[pd.Series, np.ndarray, np.ndarray]:
    """The column with each id's value in its first row; any cause to doubt it; the row it came from."""
    cells = sheet.facts[name]
    causes = sheet.disputes.get(name, np.full(len(sheet), None)).copy()
    places = np.arange(len(sheet))
    values = cells.tolist() if len(repeats) else []
    for row in repeats:
        kept = places[first[row]]
        if is_blank(values[kept]) and not is_blank(values[row]):
            places[first[row]] = row
        elif not is_blank(values[row]) and not _agree(values[kept], values[row]):
            causes[first[row]] = (
                f"{sheet.origin.where(kept)} and {sheet.origin.unit} {sheet.origin.places[row]} share the id "
                f"{ids[row]!r}, with {as_text(values[kept])!r} and {as_text(values[row])!r} as {name!r}. "
                f"Keep one row, or their mean.{cure}"
            )
    return cells.iloc[places].reset_index(drop=True), causes, places


def _combine(ours: pd.Series, theirs: pd.Series) -> tuple[pd.Series, list[int]]:
    """Our cells with the gaps filled from theirs, and the rows in which the two differ."""
    values, clashes = ours.tolist(), []
    for row, other in enumerate(theirs.tolist()):
        if values[row] is other or is_blank(other):
            continue
        if is_blank(values[row]):
            values[row] = other
        elif not _agree(values[row], other):
            clashes.append(row)
    return pd.Series(values, dtype=object).infer_objects(), clashes


def is_blank(cell: object) -> bool:
    return bool(pd.isna(cell)) or as_text(cell).lower() in MISSING


def _agree(one: object, other: object) -> bool:
    """``1.50`` agrees with ``1,5``, but ``007`` does not with ``7``."""
    texts = as_text(one), as_text(other)
    if label_key(texts[0]) == label_key(texts[1]):
        return True
    values = [number(text.replace(",", "."), ".") for text in texts]
    return values[0] is not None and values[0] == values[1] and not all(map(str.isdecimal, texts))


def _report(
    ids: np.ndarray, found: Match, sheet: Table, theirs: str, sheet_ids: np.ndarray, first: np.ndarray
) -> list[str]:
    matched = np.flatnonzero(found.rows >= 0)
    differing = matched[ids[matched] != sheet_ids[found.rows[matched]]]
    example = (differing if len(differing) else matched)[0]
    name, partner = ids[example], sheet_ids[found.rows[example]]
    how = f" ({name!r} as {partner!r})" if label_key(name) != label_key(partner) else ""
    notes = [f"Joined {sheet.source} on {theirs!r}{how}: {found.count} of {len(ids)} rows matched."]
    lonely = dict.fromkeys(filter(None, found.samples[found.rows < 0]))
    unused = dict.fromkeys(filter(None, sheet_ids[~np.isin(first, found.rows)]))
    twice = dict.fromkeys(sheet_ids[first != np.arange(len(first))])
    for what, names in (
        ("Not in the sheet", lonely),
        ("Only in the sheet", unused),
        ("Duplicate in the sheet", twice),
    ):
        if names:
            notes[0] += f" {what}: {some(names, 3)}."
    if {name.lstrip("0") for name in lonely} & {name.lstrip("0") for name in unused}:
        notes.append(
            "Some unmatched ids differ only in leading zeros (007 is not 7), which spreadsheets drop."
        )
    return notes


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
    sheet = join.sheet
    measured = np.zeros(len(sheet), bool)
    for column in filter(None, map(sheet.find, traits)):
        measured |= ~sheet.facts[column].map(is_blank).to_numpy(bool)
    ids = identifiers(sheet, join.theirs)
    rows = []
    if measured.any():
        first = first_rows(ids)
        candidates = {first[label_key(name)] for name in ids[measured] if name}
        rows = sorted(candidates.difference(*(_partners(part, join).tolist() for part in parts)))
    facts = pd.DataFrame({join.ours: ids[rows]}, dtype=object)
    origin = sheet.origin.take(np.array(rows, int))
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
