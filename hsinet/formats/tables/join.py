"""Join a lab sheet's columns to a table by id. Conflicting cells are refused only when their column is used."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import Bands
from hsinet.formats.numbers import MISSING, is_number, parse_with_either_mark
from hsinet.formats.tables.labels import as_text, header_key, label_key, to_labels
from hsinet.formats.tables.matching import Match, first_row_by_id, match_ids
from hsinet.formats.tables.numbers import NO_NAME
from hsinet.formats.tables.table import Table

_WHOLE_FLOAT = r"^([0-9]+)\.0$"  # a name such as 7 that another program saved as 7.0
_SPACED_WELL = r"^([A-Za-z])[ -]([0-9]+)$"


def identifiers(table: Table, column: str) -> np.ndarray:
    """Return a column's cells as ids, shape (rows,): text, or None where the cell is empty.

    Spellings of one id, such as ``F12`` and ``f12``, are merged, and the table's notes then say so.
    """

    def note(changes: str) -> None:
        """Add a sentence on merged spellings to the table's notes, unless it is already there."""
        sentence = f"In {column!r}, {changes}."
        if sentence not in table.notes:
            table.notes.append(sentence)

    return to_labels(table.cells(column), NO_NAME, note)


def add_combined_keys(table: Table, names: Sequence[str]) -> Table:
    """Return the table with a new column for each id in ``names`` that combines its columns, such as ``tray:well``.

    The new cells look like ``T1_A1``, as the ids from ``extract`` do. A cell is empty if any of its parts is. But if
    the first part is written only in the first row of each group, it is copied down, with a note.
    """
    for name in names:
        headers = [] if table.find(name) else table.parts(name)
        if not headers:
            continue
        keys, *later = (_key_part(table, header) for header in headers)
        later = [part.str.replace(_SPACED_WELL, r"\1\2", regex=True) for part in later]
        ending = later[0]
        for before, part in pairwise(later):
            is_row_letter = before.dropna().str.fullmatch("[A-Za-z]").all()
            ending = ending + ("" if is_row_letter else "_") + part
        if _is_named_only_once(keys, ending):
            table.notes.append(
                f"In {table.source}, an empty cell of {headers[0]!r} takes the value of the cell above it."
            )
            keys = keys.ffill()
        keys = keys + "_" + ending
        table = replace(table, facts=table.facts.assign(**{name: keys}))
    return table


def _key_part(table: Table, header: str) -> pd.Series:
    """Return one column of a combined id, such as ``tray`` of ``tray:well``, as text. ``7.0`` becomes ``7``."""
    return pd.Series(identifiers(table, header), dtype="str").str.replace(_WHOLE_FLOAT, r"\1", regex=True)


def _is_named_only_once(trays: pd.Series, wells: pd.Series) -> bool:
    """Whether each tray is named only in its first row, as happens when merged cells are saved as CSV."""
    if not (trays.isna() & wells.notna()).any() or pd.isna(trays.iloc[0]) or not trays.dropna().is_unique:
        return False
    return bool((trays.ffill() + "_" + wells).dropna().is_unique)


def two_column_advice(table: Table, sheet: Table) -> str:
    """Return a sentence that advises ``--id A:B``, if two shared columns identify the sheet's rows; otherwise ""."""
    # Only the first few columns are tried.
    shared = [
        name for name in sheet.facts.columns[:50] if table.find(name) and not sheet.facts[name].is_unique
    ]
    for pair in combinations(shared[:8], 2):
        if not sheet.facts[list(pair)].dropna().duplicated().any():
            return f" To join on two columns, add --id {shlex.quote(':'.join(pair))}."
    return ""


def find_key_column(table: Table, sheet: Table, names: Sequence[str]) -> str | None:
    """Return the header of a lab sheet's id column, or None if it cannot be found.

    It is the column that has one of ``names``. If there is none, it is the only column whose cells match the table's
    ids and are not numbers.
    """
    if column := next(filter(None, map(sheet.find, names)), None):
        return column
    text_columns = [
        name
        for name, found in _candidate_id_columns(table, sheet).items()
        if not any(map(is_number, found.keys))
    ]
    return text_columns[0] if len(text_columns) == 1 else None


def missing_key_error(table: Table, sheet: Table, names: Sequence[str]) -> InputError:
    """Build the error for a lab sheet that has no id column with one of ``names``, and suggest the ``--id`` to use."""
    for name in filter(table.parts, names):
        lacking = [part for part in name.split(":") if not sheet.find(part)]
        return InputError(
            f"{sheet.source} has no column {first_few(lacking)} to join on. Its columns are "
            f"{first_few(sheet.facts, 12)}. If it has other names for these columns, add them: --id "
            f"{shlex.quote(name + '=COLUMN:COLUMN')}"
        )
    fault = f"{sheet.source} has no column {' or '.join(map(repr, names))} to join on."
    if advice := two_column_advice(table, sheet):
        return InputError(fault + advice)
    fits = _candidate_id_columns(table, sheet)
    if fits:
        best = max(fits, key=lambda name: fits[name].count)
        advice = (
            f"Its column {best!r} matches the ids of {fits[best].count} of {len(table)} rows. If it is the id column, "
            "add it"
        )
    else:
        best = "COLUMN"
        advice = f"Its columns are {first_few(sheet.facts, 12)}. Add the name of the one that holds the ids"
    return InputError(f"{fault} {advice}: --id {shlex.quote('='.join([*names, best]))}")


def join_sheet(table: Table, ours: str, sheet: Table, theirs: str) -> tuple[Table, np.ndarray]:
    """Add a lab sheet's columns to the table's rows (a left join), and note how many rows matched.

    Ids that match nothing at all, or that can be matched in two ways, are refused. If the two files give different
    values for a cell, the error is stored, and is raised only if that column is used.

    Args:
        table: The table that keeps all its rows.
        ours: The table's id column.
        sheet: The lab sheet.
        theirs: The sheet's id column.

    Returns:
        The joined table, and each row's sample (rows,): its id, without a final scan number (the ``_2`` of
            ``A7_2``) if the sheet's ids have none.
    """
    ids = identifiers(table, ours)
    sheet_ids = identifiers(sheet, theirs)
    found = match_ids(ids, sheet_ids, scan_numbers=not (table.parts(ours) and sheet.parts(theirs)))
    if not found.count:
        raise InputError(
            f"No {ours!r} of {table.source} ({first_few(filter(None, ids), 3)}) is among the {theirs!r} of "
            f"{sheet.source} ({first_few(filter(None, sheet_ids), 3)}). Write the ids the same way in both files, "
            "or name other id columns, as in --id 'TABLE_COLUMN=SHEET_COLUMN'."
        )
    if found.rival is not None:
        row = int(np.argmax((found.rival.rows >= 0) & (found.rival.rows != found.rows)))
        raise InputError(
            f"{table.where(row)}: {ids[row]!r} may be a scan of sample {found.keys[row]!r}, or be sample "
            f"{found.rival.keys[row]!r}, in the {theirs!r} of {sheet.source}. Write the ids the same way in both "
            "files. Or add a column with the sheet's ids to the table, and name it, as in --id sample."
        )
    index = first_row_by_id(sheet_ids)
    first = np.array([index[label_key(name)] if name else row for row, name in enumerate(sheet_ids)])
    repeats = np.flatnonzero(first != np.arange(len(sheet)))
    table.notes.extend([*sheet.notes, *_join_notes(ids, found, sheet, theirs, sheet_ids, first)])
    facts = dict(table.facts.items())
    joined = dict(table.joined)
    conflicts = dict(table.conflicts)
    # The parts of a combined key are not compared again: one file may write A01 and the other A1.
    matched = [name for name in sheet.parts(theirs) if table.find(name)]
    advice = two_column_advice(table, sheet) if len(repeats) else ""
    for name in sheet.facts.columns.drop([theirs, *matched]):
        cells, messages, source_rows = _merge_duplicate_ids(sheet, name, sheet_ids, first, repeats, advice)
        if sheet.parts(theirs) and header_key(name) == "id" and table.find(name):
            name = "sheet_id"  # the user's own names for the samples
        cells = cells.reindex(found.rows).reset_index(drop=True)
        messages = np.append(messages, np.array(None))[found.rows]
        origin = sheet.origin.take(source_rows[found.rows])
        existing = table.find(name)
        if existing is None or not facts[existing].notna().any():
            name = existing or name
            facts[name] = cells
            joined[name] = origin
        else:
            name = existing
            facts[name], clashes = _merge_columns(facts[name], cells)
            for row in clashes:
                messages[row] = (
                    f"{name!r} of {ids[row]!r} is {as_text(facts[name][row])!r} in "
                    f"{joined.get(name, table.origin).where(row)}, but {as_text(cells[row])!r} in "
                    f"{origin.where(row)}. Correct one of the values, or rename one of the two columns."
                )
        if any(messages):
            conflicts[name] = np.where(messages.astype(bool), messages, conflicts.get(name, messages))
    table = replace(table, facts=pd.DataFrame(facts), joined=joined, conflicts=conflicts)
    if len(sheet.bands) and len(table.bands):
        table.notes.append(f"The spectra in {sheet.source} are left out, because {table.source} has its own.")
    elif len(sheet.bands):
        if len(repeats):
            raise InputError(
                f"{sheet.source} has repeat scans (several spectra with one id), so it cannot be joined to another "
                f"table. Swap the two files: give it as the main table, and add --join {table.source}."
            )
        spectra = np.where(found.rows[:, None] >= 0, sheet.spectra[found.rows], np.nan)
        table = replace(table, spectra=spectra, bands=sheet.bands)
    return table, found.samples


def _candidate_id_columns(table: Table, sheet: Table) -> dict[str, Match]:
    """Find the sheet's columns that could hold the table's ids, and return the match for each by header.

    A column qualifies if it matches over half of the sheet's rows or over half of the table's samples.
    """
    assert table.ids is not None
    fits = {}
    for name in sheet.facts.columns[:50]:
        found = match_ids(table.ids, to_labels(sheet.facts[name], ()))
        if 2 * found.partners > min(len(sheet), len(set(found.samples))):
            fits[name] = found
    return fits


def _merge_duplicate_ids(
    sheet: Table, name: str, ids: np.ndarray, first: np.ndarray, repeats: np.ndarray, advice: str
) -> tuple[pd.Series, np.ndarray, np.ndarray]:
    """Merge the rows of a lab sheet that share an id, for its column ``name``.

    Args:
        sheet: The lab sheet.
        name: The column's header.
        ids: (rows,) the sheet's ids.
        first: (rows,) the first row with each row's id.
        repeats: The positions of the rows that repeat an earlier id.
        advice: Further advice for the message about a conflict.

    Returns:
        Three arrays (rows,): the cells, with each id's value in its first row; the message for an id whose rows
            conflict, or None; and the row from which each value came.
    """
    cells = sheet.facts[name]
    messages = sheet.conflicts.get(name, np.full(len(sheet), None)).copy()
    source_rows = np.arange(len(sheet))
    values = cells.tolist() if len(repeats) else []
    for row in repeats:
        kept = source_rows[first[row]]
        if is_blank(values[kept]) and not is_blank(values[row]):
            source_rows[first[row]] = row
        elif not is_blank(values[row]) and not _cells_agree(values[kept], values[row]):
            messages[first[row]] = (
                f"{sheet.origin.where(kept)} and {sheet.origin.unit} {sheet.origin.places[row]} share the id "
                f"{ids[row]!r}, with {as_text(values[kept])!r} and {as_text(values[row])!r} as {name!r}. "
                f"Keep only one of the rows, or replace them by their mean.{advice}"
            )
    return cells.iloc[source_rows].reset_index(drop=True), messages, source_rows


def _merge_columns(ours: pd.Series, theirs: pd.Series) -> tuple[pd.Series, list[int]]:
    """Return the column ``ours`` with its blank cells filled from ``theirs``, and the rows where the two conflict."""
    values = ours.tolist()
    clashes = []
    for row, other in enumerate(theirs.tolist()):
        if values[row] is other or is_blank(other):
            continue
        if is_blank(values[row]):
            values[row] = other
        elif not _cells_agree(values[row], other):
            clashes.append(row)
    return pd.Series(values, dtype=object).infer_objects(), clashes


def is_blank(cell: object) -> bool:
    """Whether a cell is empty or holds a word for "missing", such as ``NA``."""
    return bool(pd.isna(cell)) or as_text(cell).lower() in MISSING


def _cells_agree(one: object, other: object) -> bool:
    """Whether two cells hold the same name or number. ``1.50`` equals ``1,5``, but ``007`` differs from ``7``."""
    texts = as_text(one), as_text(other)
    if label_key(texts[0]) == label_key(texts[1]):
        return True
    values = [parse_with_either_mark(text) for text in texts]
    return values[0] is not None and values[0] == values[1] and not all(map(str.isdecimal, texts))


def _join_notes(
    ids: np.ndarray, found: Match, sheet: Table, theirs: str, sheet_ids: np.ndarray, first: np.ndarray
) -> list[str]:
    """Return the notes on a join: how many rows matched, and examples of unmatched and duplicate ids.

    ``ids`` are the table's ids, and ``sheet_ids`` come from the lab sheet's column ``theirs``. ``first`` gives, for
    each row of the sheet, the first row with the same id.
    """
    matched = np.flatnonzero(found.rows >= 0)
    differing = matched[ids[matched] != sheet_ids[found.rows[matched]]]
    example = (differing if len(differing) else matched)[0]
    name = ids[example]
    partner = sheet_ids[found.rows[example]]
    how = f" ({name!r} as {partner!r})" if label_key(name) != label_key(partner) else ""
    notes = [f"Joined {sheet.source} on {theirs!r}{how}: {found.count} of {len(ids)} rows matched."]
    only_in_table = dict.fromkeys(filter(None, found.samples[found.rows < 0]))
    only_in_sheet = dict.fromkeys(filter(None, sheet_ids[~np.isin(first, found.rows)]))
    duplicates = dict.fromkeys(sheet_ids[first != np.arange(len(first))])
    for what, names in (
        ("Not in the sheet", only_in_table),
        ("Only in the sheet", only_in_sheet),
        ("Duplicate in the sheet", duplicates),
    ):
        if names:
            notes[0] += f" {what}: {first_few(names, 3)}."
    if {name.lstrip("0") for name in only_in_table} & {name.lstrip("0") for name in only_in_sheet}:
        notes.append(
            "Some unmatched ids differ only in leading zeros, such as 007 and 7. A spreadsheet program may have "
            "dropped the zeros: write the ids the same way in both files."
        )
    return notes


class Join(NamedTuple):
    """A lab sheet and the id columns on which it is joined: ``ours`` in the table, and ``theirs`` in the sheet."""

    ours: str
    sheet: Table
    theirs: str


def add_lab_only_rows(table: Table, key: str, joins: Sequence[Join], traits: Sequence[str]) -> Table:
    """Return the table with a new row for each sample that is only in a lab sheet and has a value of ``traits``.

    These samples were not scanned. ``table`` is already joined to the sheets in ``joins``, and ``key`` is its id
    column.
    """
    parts = [table]
    for join in joins:
        if len(part := _lab_only_samples(join, parts, traits)):
            for other in joins:
                if _matched_sheet_rows(part, other).size:
                    part = join_sheet(part, other.ours, other.sheet, other.theirs)[0]
            parts.append(part if join.ours == key else replace(part, ids=None))
    for part in parts[1:]:
        table = _append_rows(table, part)
    return table


def _matched_sheet_rows(table: Table, join: Join) -> np.ndarray:
    """Return the positions of the lab sheet's rows that match a row of ``table``."""
    if table.find(join.ours) is None:
        return np.empty(0, int)
    rows = match_ids(identifiers(table, join.ours), identifiers(join.sheet, join.theirs)).rows
    return rows[rows >= 0]


def _lab_only_samples(join: Join, parts: Sequence[Table], traits: Sequence[str]) -> Table:
    """Return a table of the ids in a lab sheet that have a value of ``traits`` and match no table in ``parts``."""
    sheet = join.sheet
    measured = np.zeros(len(sheet), bool)
    for column in filter(None, map(sheet.find, traits)):
        measured |= ~sheet.facts[column].map(is_blank).to_numpy(bool)
    ids = identifiers(sheet, join.theirs)
    rows = []
    if measured.any():
        first = first_row_by_id(ids)
        candidates = {first[label_key(name)] for name in ids[measured] if name}
        rows = sorted(candidates.difference(*(_matched_sheet_rows(part, join).tolist() for part in parts)))
    facts = pd.DataFrame({join.ours: ids[rows]}, dtype=object)
    origin = sheet.origin.take(np.array(rows, int))
    return Table(
        facts, np.empty((len(rows), 0)), Bands.from_wavelengths([]), sheet.rows[rows], origin, [], ids[rows]
    )


def _append_rows(table: Table, part: Table) -> Table:
    """Return ``table`` with the rows of ``part`` appended. Messages about the new rows still name their own file."""
    assert table.ids is not None
    blank = np.full(len(table), None)
    blank_part = np.full(len(part), None)
    places = [part.origin.where(row) for row in range(len(part))]
    headers = {name: table.find(name) or name for name in part.facts}
    origins = {headers[name]: origin for name, origin in part.joined.items()}
    part_conflicts = {headers[name]: column for name, column in part.conflicts.items()}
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
        ids=np.r_[table.ids, blank_part if part.ids is None else part.ids],
        joined={
            name: origin.extended(
                list(map(origins[name].where, range(len(part)))) if name in origins else places
            )
            for name, origin in table.joined.items()
        },
        conflicts={
            name: np.r_[table.conflicts.get(name, blank), part_conflicts.get(name, blank_part)]
            for name in {*table.conflicts, *part_conflicts}
        },
    )
