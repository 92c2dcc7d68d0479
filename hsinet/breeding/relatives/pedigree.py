"""Pedigrees: who descends from whom, as a file says it, and the additive relationships that follow."""

import re

import numpy as np
import pandas as pd
from scipy import sparse

from hsinet.breeding.terms import parent_names
from hsinet.data.columns import RELATIVES, Role, parent_side, role_of
from hsinet.errors import InputError, some
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.labels import header_key, label_key
from hsinet.formats.tables.numbers import mostly_numbers
from hsinet.formats.tables.read import Source

MOST_INDIVIDUALS = 1_000_000
MOST_GENERATIONS = 100
_PAIRS_AT_ONCE = 2_000
_ROWS_LOOKED_AT = 10_000  # to find the column of ids
_MANY_FATHERS = ("open", "polycross", "bulk", "bulk_open")
_LIST_SIGN = r"[,;+&|]| (?:and|or|AND|OR) "
_SIGN_IN_NAMES_TOO = r"[/\\: ]"


class Pedigree:
    """Individuals and their ``parents`` (individuals, 2), −1 where unknown. A ``generation`` follows its parents'.

    The relationships are ``A = TDTᵀ``, where T holds the share of genes from each ancestor and D the variance of
    Mendelian sampling, which allows for inbreeding (Henderson 1976).
    """

    def __init__(self, names: np.ndarray, parents: np.ndarray, generation: np.ndarray) -> None:
        self.names, self.parents = names, parents
        child, side = np.nonzero(parents >= 0)
        halves = np.full(len(child), 0.5), (child, parents[child, side])
        self._halves = sparse.csr_array(halves, (len(names), len(names)))
        identity = sparse.eye_array(len(names), format="csr")
        self._sampling = np.ones(len(names))
        diagonal = np.append(np.ones(len(names)), 0)  # 1 + F; an unknown parent's is the last
        for number in range(1, generation.max(initial=0) + 1):
            born = np.flatnonzero(generation == number)
            self._sampling[born] = (1 - diagonal[parents[born]].sum(1) / 4).clip(1e-6)
            born = born[(parents[born] >= 0).all(1)]
            pairs, cross = np.unique(parents[born] @ [len(names), 1], return_inverse=True)
            crosses = np.column_stack(np.divmod(pairs, len(names)))
            related = np.zeros(len(crosses))
            for start in range(0, len(crosses), _PAIRS_AT_ONCE):
                chunk = slice(start, start + _PAIRS_AT_ONCE)
                dams, sires = (self._genes(identity[side]) for side in crosses[chunk].T)
                related[chunk] = dams.multiply(sires) @ self._sampling
            diagonal[born] = 1 + related[cross] / 2
        self.diagonal = diagonal[:-1]
        departure = identity - self._halves
        self.precision = sparse.csr_array(departure.T @ sparse.diags_array(1 / self._sampling) @ departure)
        self.log_det = float(np.log(self._sampling).sum())

    def among(self, weights: sparse.csr_array) -> np.ndarray:
        """``WAWᵀ`` for ``weights`` (count, individuals)."""
        genes = self._genes(weights)
        return np.asarray((genes @ sparse.diags_array(self._sampling) @ genes.T).toarray())

    def variances(self, weights: sparse.csr_array) -> np.ndarray:
        """The diagonal of :meth:`among`."""
        return np.asarray(self._genes(weights).power(2) @ self._sampling)

    def _genes(self, weights: sparse.csr_array) -> sparse.csr_array:
        """``WT``."""
        genes = weights
        while (weights := weights @ self._halves).nnz:
            genes = genes + weights
        return genes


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
    _apply_cross_types(records, table)
    if (nameless := records.id.isna()).any():
        raise InputError(
            f"{table.where(int(nameless.argmax()))} has no {header!r}. Name it, or delete the row."
        )
    return records.assign(source=table.source)


def _apply_cross_types(records: pd.DataFrame, table: Table) -> None:
    """Set the fathers by Breedbase's ``Cross_Type``. For an open cross, it names a population as the father."""
    header = table.find("cross type")
    if header is None:
        return
    kinds = table.facts[header].astype("str").str.strip().str.lower()
    selfed = (kinds == "self").to_numpy() & records.sire.isna()
    records.loc[selfed, "sire"] = records.dam[selfed]
    is_population = (
        kinds.isin(_MANY_FATHERS).to_numpy() & records.sire.notna() & ~records.sire.isin(records.id)
    )
    if is_population.any():
        table.note(
            f"The fathers of open crosses count as unknown: {some(records.sire[is_population].unique(), 3)}."
        )
        records.loc[is_population, "sire"] = None


def _pedigree_columns(table: Table) -> tuple[str, dict[str, str]]:
    """The header of the individuals, and those of their ``dam`` and ``sire``."""
    filled = [name for name in table.facts if table.facts[name].notna().any()]
    parents = [(side, name) for name in table.facts if (side := parent_side(name))]
    sides = dict(parents)
    others = [name for name in filled if not parent_side(name) and role_of(name) is not Role.REMARK]
    fitness = {name: _fitness_as_ids(table, name, list(sides.values())) for name in others}
    ids = [name for name in others if fitness[name] == max(fitness.values())]
    # Beside one parent, a further column may be the other parent under a name that is not known.
    unknown = [name for name in others if name not in ids and role_of(name) in (None, *RELATIVES)]
    if len(ids) != 1 or len(sides) < len(parents) or len(sides) < (2 if unknown else 1):
        raise InputError(
            f"{table.source} needs one column each named id, dam and sire, in its first row. It has "
            f"{some(table.facts, 8) or 'none of them'}."
        )
    return ids[0], sides


def _fitness_as_ids(table: Table, header: str, parents: list[str]) -> tuple[bool, ...]:
    """The evidence that a column names the individuals, the strongest first."""
    cells = table.facts[header].head(_ROWS_LOOKED_AT)
    are_distinct = cells.nunique() > 0.9 * len(cells)
    are_words = not mostly_numbers(cells)  # numbers may equal those of the parents by chance
    names_parents = are_words and any(
        table.facts[name].head(_ROWS_LOOKED_AT).isin(cells.dropna()).any() for name in parents
    )
    return (
        are_distinct and names_parents,
        header_key(header) in ("id", "iid"),
        role_of(header) is Role.INDIVIDUAL,
        role_of(header) is Role.GENOTYPE,
        bool(re.fullmatch("ind|self|(progeny|offspring)?(id|name)?", header_key(header))),
        are_distinct,
        not re.fullmatch("column 1|no|nr|#|X|Unnamed: 0", header),  # the rows' numbers
    )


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
