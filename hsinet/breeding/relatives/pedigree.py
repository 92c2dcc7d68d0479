"""Who descends from whom: read from a file, checked, and put in order."""

import re

import numpy as np
import pandas as pd

from hsinet.breeding.relatives.kinship import Pedigree
from hsinet.data.columns import Role, parent_side, role_of
from hsinet.errors import InputError, some
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.labels import header_key, label_key, to_labels
from hsinet.formats.tables.numbers import MISSING
from hsinet.formats.tables.read import Source

MOST_INDIVIDUALS, MOST_GENERATIONS = 1_000_000, 100
_UNKNOWN = MISSING | {
    "*", "-1", "-9", "-99", "-999", "-9999", "unknown", "unk", "none", "missing", "op", "o.p.", "open",
    "open pollinated", "open-pollinated", "wind", "polymix", "pmx", "polycross", "mix", "mixed",
    "pollen mix", "bulk", "unknown father", "unknown sire",
}  # fmt: skip
_LIST_SIGN = r"[,;+&|]| (?:and|or|AND|OR) "
_SIGN_IN_NAMES_TOO = r"[/\\: ]"


def read_pedigree(source: Source, encoding: str | None = None) -> pd.DataFrame:
    """Columns ``id``, ``dam`` and ``sire``, None where unknown, and ``source``, the file's name."""
    table = read_table(source, encoding=None if isinstance(source, pd.DataFrame) else encoding)
    if len(table) > MOST_INDIVIDUALS:
        raise InputError(
            f"{table.source} has over {MOST_INDIVIDUALS:,} individuals, which is hsinet's limit."
        )
    header, sides = _pedigree_columns(table)
    records = pd.DataFrame({"id": table.labels(header), "dam": None, "sire": None}, dtype=object)
    for side, name in sides.items():
        records[side] = pd.Series(parent_names(table, name, records.id.to_numpy()), dtype=object)
    if (nameless := records.id.isna()).any():
        raise InputError(
            f"{table.where(int(nameless.argmax()))} has no {header!r}. Name it, or delete the row."
        )
    return records.assign(source=table.source)


def _pedigree_columns(table: Table) -> tuple[str, dict[str, str]]:
    """The header of the individuals, and those of their ``dam`` and ``sire``. A file of two columns has one parent."""
    parents = [(side, name) for name in table.facts if (side := parent_side(name))]
    others = [name for name in table.facts.dropna(axis=1, how="all") if not parent_side(name)]
    ids = (
        [name for name in others if header_key(name) == "id"]
        or [name for name in others if role_of(name) is Role.INDIVIDUAL]
        or [name for name in others if role_of(name) is Role.GENOTYPE]
        or [
            name
            for name in others
            if re.fullmatch("ind|self|(progeny|offspring)?(id|name)?", header_key(name))
        ]
        or others
    )
    sides = dict(parents)
    if len(ids) != 1 or len(sides) < len(parents) or len(sides) < (1 if table.facts.shape[1] == 2 else 2):
        raise InputError(
            f"{table.source} needs one column each named id, dam and sire, in its first row. It has "
            f"{some(table.facts, 8) or 'none of them'}."
        )
    return ids[0], sides


def parent_names(table: Table, column: str, ids: np.ndarray | None) -> np.ndarray:
    """(rows,) parents, None where unknown or open-pollinated. That includes 0, unless it is a founder's id."""
    names = to_labels(table.cells(column), _UNKNOWN, lambda twins: table.note(f"In {column!r}, {twins}."))
    zero = pd.Series(names, dtype=str).str.fullmatch(r"0+(\.0)?").to_numpy()
    founder = ids is not None and (ids == "0").any() and pd.isna(names[ids == "0"]).all()
    if zero.any() and not founder:
        table.note(f"In {column!r}, 0 stands for an unknown parent ({zero.sum():,} rows).")
        names[zero] = None
    return names


def lists_of_parents(parents: np.ndarray, individuals: np.ndarray) -> list[str]:
    """The cells among ``parents`` that list several, such as ``P1,P2,P3`` for a mix of pollen.

    A cell that is one of the ``individuals`` is a name, whatever signs it holds. Another is a list if its parts are
    known names, or if they are written alike and no individual's name has such a form.
    """
    cells = pd.Series(pd.unique(parents[pd.notna(parents)]), dtype=str)
    signed = cells[cells.str.contains(f"{_LIST_SIGN}|{_SIGN_IN_NAMES_TOO}")].tolist()
    if not signed:
        return []
    own = {label_key(name) for name in pd.unique(individuals) if name}
    known = own | set(map(label_key, cells))
    forms = {_form(name) for name in own if not name.isalnum()}
    lists = []
    for cell in signed:
        plain_list = re.search(_LIST_SIGN, cell)
        pieces = re.split(_LIST_SIGN if plain_list else "/" if "/" in cell else _SIGN_IN_NAMES_TOO, cell)
        parts = [label_key(piece.strip(" ()[]{}'\"")) for piece in pieces if piece.strip()]
        if len(parts) < 2 or label_key(cell) in own:
            continue
        if plain_list:
            alike = len(set(map(_form, parts))) == 1 or all(part[-1:].isdigit() for part in parts)
        else:
            stems = {re.sub("[0-9]+", "0", part) for part in parts}
            alike = len(stems) == 1 and "0" in min(stems) and (len(parts) > 2 or not parts[0].isdecimal())
        if known.issuperset(parts) or (alike and _form(cell) not in forms):
            lists.append(cell)
    return lists


def _form(name: str) -> str:
    """How a name is written: ``a0/a0`` for ``CML312/CML444``."""
    return re.sub("[0-9]+", "0", re.sub(r"[^\W\d]+", "a", name))


def pedigree_of(records: pd.DataFrame) -> Pedigree:
    """From records in any order, with one spelling of each name. A parent without a record is a founder."""
    spelt = records[["id", "dam", "sire"]].to_numpy(dtype=object).T
    codes, distinct = pd.factorize(spelt.ravel())
    names = np.asarray(distinct, dtype=object)
    child, *sides = codes.reshape(spelt.shape)
    parents = np.full((len(distinct), 2), -1)
    for side, (role, parent) in enumerate(zip(("dam", "sire"), sides, strict=True)):
        known = parent >= 0
        parents[child[known], side] = parent[known]
        if (differing := known & (parents[child, side] != parent)).any():
            row = int(differing.argmax())
            other = np.flatnonzero(known & (child == child[row]))[-1]
            raise InputError(
                f"{names[child[row]]!r} has {role} {names[parent[row]]!r} in {records.source.iloc[row]}, and "
                f"{names[parent[other]]!r} in {records.source.iloc[other]}. Correct one of the two rows."
            )
    return Pedigree(names, parents, _generations(names, parents, " and ".join(records.source.unique())))


def _generations(names: np.ndarray, parents: np.ndarray, source: str) -> np.ndarray:
    generation, waiting = np.append(np.full(len(names), -1), 0), np.arange(len(names))
    for number in range(MOST_GENERATIONS):
        ready = (generation[parents[waiting]] >= 0).all(1)
        if not ready.any():
            break
        generation[waiting[ready]], waiting = number, waiting[~ready]
    else:
        if len(waiting):
            raise InputError(f"{source} has over {MOST_GENERATIONS} generations, which is hsinet's limit.")
    if not len(waiting):
        return generation[:-1]
    line: dict[int, None] = {}
    ancestor = int(waiting[0])
    while ancestor not in line:
        line[ancestor] = None
        ancestor = int(parents[ancestor, generation[parents[ancestor]].argmin()])
    loop = list(line)[list(line).index(ancestor) :]
    through = f"ancestor, through {some(names[loop[1:]])}" if len(loop) > 1 else "parent"
    raise InputError(
        f"{source}: {names[ancestor]!r} is its own {through}. Correct that loop. If trees and parents are numbered "
        "separately, add --numbering separate."
    )
