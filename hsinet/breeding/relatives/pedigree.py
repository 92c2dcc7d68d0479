"""Pedigrees: reading a file of individuals and their parents, and the additive relationships that follow from it."""

import re

import numpy as np
import pandas as pd
from scipy import sparse

from hsinet.breeding.terms import parent_names
from hsinet.data.columns import RELATIVES, Role, parent_side, role_of_header
from hsinet.errors import InputError, first_few
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.labels import header_key, label_key
from hsinet.formats.tables.numbers import mostly_numbers
from hsinet.formats.tables.read import Source

# Limits far above any real pedigree, which bound the time and the memory.
MAX_INDIVIDUALS = 1_000_000
MAX_GENERATIONS = 100
_PAIRS_PER_CHUNK = 2_000  # pairs of parents whose relationship is computed together
_SAMPLE_ROWS = 10_000  # the first rows, which are enough to find the column of ids
_OPEN_CROSS_TYPES = ("open", "polycross", "bulk", "bulk_open")  # Breedbase's crosses with many fathers
_LIST_SEPARATOR = r"[,;+&|]| (?:and|or|AND|OR) "
_AMBIGUOUS_SEPARATOR = r"[/\\: ]"  # these also occur within names


class Pedigree:
    """The additive relationships of a pedigree's individuals, with their sparse inverse (``precision``).

    The relationships are ``A = TDTᵀ``, where T holds the share of genes from each ancestor and D the variance of
    Mendelian sampling, which allows for inbreeding (Henderson 1976).

    Args:
        names: (individuals,).
        parents: (individuals, 2) the positions of the dam and the sire; −1 where unknown.
        generation: (individuals,) 0 for founders, and else higher than that of both parents.
    """

    def __init__(self, names: np.ndarray, parents: np.ndarray, generation: np.ndarray) -> None:
        self.names = names
        self.parents = parents
        child, side = np.nonzero(parents >= 0)
        halves = np.full(len(child), 0.5), (child, parents[child, side])
        self._parent_halves = sparse.csr_array(halves, (len(names), len(names)))
        identity = sparse.eye_array(len(names), format="csr")
        self._mendelian_variance = np.ones(len(names))
        diagonal = np.append(np.ones(len(names)), 0)  # 1 + F; the last entry is for an unknown parent
        for number in range(1, generation.max(initial=0) + 1):
            born = np.flatnonzero(generation == number)
            self._mendelian_variance[born] = (1 - diagonal[parents[born]].sum(1) / 4).clip(1e-6)
            born = born[(parents[born] >= 0).all(1)]
            pairs, cross = np.unique(parents[born] @ [len(names), 1], return_inverse=True)
            crosses = np.column_stack(np.divmod(pairs, len(names)))
            parents_relationship = np.zeros(len(crosses))
            for start in range(0, len(crosses), _PAIRS_PER_CHUNK):
                chunk = slice(start, start + _PAIRS_PER_CHUNK)
                dams, sires = (self._ancestor_shares(identity[side]) for side in crosses[chunk].T)
                parents_relationship[chunk] = dams.multiply(sires) @ self._mendelian_variance
            diagonal[born] = 1 + parents_relationship[cross] / 2
        self.diagonal = diagonal[:-1]
        departure = identity - self._parent_halves
        self.precision = sparse.csr_array(
            departure.T @ sparse.diags_array(1 / self._mendelian_variance) @ departure
        )
        self.log_det = float(np.log(self._mendelian_variance).sum())

    def covariance_of(self, weights: sparse.csr_array) -> np.ndarray:
        """The covariances ``WAWᵀ`` (count, count) of weighted sums of individuals, where A is the relationship matrix.

        W is ``weights`` (count, individuals).
        """
        genes = self._ancestor_shares(weights)
        return np.asarray((genes @ sparse.diags_array(self._mendelian_variance) @ genes.T).toarray())

    def variances(self, weights: sparse.csr_array) -> np.ndarray:
        """The variance (count,) of each weighted sum of individuals: the diagonal of ``WAWᵀ``.

        W is ``weights`` (count, individuals), and A is the relationship matrix.
        """
        return np.asarray(self._ancestor_shares(weights).power(2) @ self._mendelian_variance)

    def _ancestor_shares(self, weights: sparse.csr_array) -> sparse.csr_array:
        """The share of genes ``WT`` (count, individuals) that each weighted sum of individuals has from each ancestor.

        An individual counts as its own ancestor, with a share of 1.
        """
        shares = weights
        from_generation = weights @ self._parent_halves
        while from_generation.nnz:
            shares = shares + from_generation
            from_generation = from_generation @ self._parent_halves
        return shares


def read_pedigree(source: Source, encoding: str | None = None) -> pd.DataFrame:
    """Read a pedigree from a file or a DataFrame, whatever its columns are called.

    Returns a table with ``id``, ``dam`` and ``sire`` (None where unknown), and ``source``, the file's name. Unclear
    columns, a row without an id, or too many individuals raise an ``InputError``.
    """
    table = read_table(source, encoding=None if isinstance(source, pd.DataFrame) else encoding)
    if len(table) > MAX_INDIVIDUALS:
        raise InputError(
            f"{table.source} has over {MAX_INDIVIDUALS:,} individuals, which is hsinet's limit. Keep only the trial's "
            "individuals and their ancestors."
        )
    header, sides = _pedigree_columns(table)
    records = pd.DataFrame({"id": table.labels(header), "dam": None, "sire": None}, dtype=object)
    for side, name in sides.items():
        records[side] = pd.Series(parent_names(table, name, records.id.to_numpy()), dtype=object)
    _apply_cross_types(records, table)
    nameless = records.id.isna()
    if nameless.any():
        raise InputError(
            f"{table.where(int(nameless.argmax()))} has no {header!r}. Fill in that name, or delete the row."
        )
    return records.assign(source=table.source)


def _apply_cross_types(records: pd.DataFrame, table: Table) -> None:
    """Correct the sires in the pedigree ``records``, in place, by a Breedbase export's ``Cross_Type`` column, if any.

    A selfed individual gets its dam as sire. For an open cross, Breedbase names a population as the sire, which becomes
    unknown. A note of ``table`` names those populations.
    """
    header = table.find("cross type")
    if header is None:
        return
    kinds = table.facts[header].astype("str").str.strip().str.lower()
    selfed = (kinds == "self").to_numpy() & records.sire.isna()
    records.loc[selfed, "sire"] = records.dam[selfed]
    is_population = (
        kinds.isin(_OPEN_CROSS_TYPES).to_numpy() & records.sire.notna() & ~records.sire.isin(records.id)
    )
    if is_population.any():
        table.note(
            "The fathers of open crosses are populations, so they are treated as unknown: "
            f"{first_few(records.sire[is_population].unique(), 3)}."
        )
        records.loc[is_population, "sire"] = None


def _pedigree_columns(table: Table) -> tuple[str, dict[str, str]]:
    """Find a pedigree table's columns of ids and of parents.

    Returns the header of the ids, and the parents' headers under "dam" and "sire". Raises an ``InputError`` if the
    columns are not clear.
    """
    filled = [name for name in table.facts if table.facts[name].notna().any()]
    parents = [
        (side, name) for side, name in zip(map(parent_side, table.facts), table.facts, strict=True) if side
    ]
    sides = dict(parents)
    others = [name for name in filled if not parent_side(name) and role_of_header(name) is not Role.REMARK]
    evidence = {name: _evidence_for_id_column(table, name, list(sides.values())) for name in others}
    ids = [name for name in others if evidence[name] == max(evidence.values())]
    # Beside one parent, a further column may be the other parent under a name that is not known.
    unknown = [name for name in others if name not in ids and role_of_header(name) in (None, *RELATIVES)]
    if len(ids) != 1 or len(sides) < len(parents) or len(sides) < (2 if unknown else 1):
        raise InputError(
            f"{table.source} needs one column each named id, dam and sire, in its first row. The file has "
            f"{first_few(table.facts, 8) or 'none of them'}."
        )
    return ids[0], sides


def _evidence_for_id_column(table: Table, header: str, parents: list[str]) -> tuple[bool, ...]:
    """Signs that the column ``header`` holds a pedigree's ids.

    The strongest sign is first, so that ``max`` of these tuples picks the best column. ``parents`` are the headers of
    the columns of parents.
    """
    cells = table.facts[header].head(_SAMPLE_ROWS)
    are_distinct = cells.nunique() > 0.9 * len(cells)
    are_words = not mostly_numbers(cells)  # numbers may equal those of the parents by chance
    names_parents = are_words and any(
        table.facts[name].head(_SAMPLE_ROWS).isin(cells.dropna()).any() for name in parents
    )
    return (
        are_distinct and names_parents,
        header_key(header) in ("id", "iid"),
        role_of_header(header) is Role.INDIVIDUAL,
        role_of_header(header) is Role.GENOTYPE,
        bool(re.fullmatch("ind|self|(progeny|offspring)?(id|name)?", header_key(header))),
        are_distinct,
        not re.fullmatch("column 1|no|nr|#|X|Unnamed: 0", header),  # the rows' numbers
    )


def find_parent_lists(parents: np.ndarray, individuals: np.ndarray) -> list[str]:
    """Find the cells among ``parents`` that list several parents, such as ``P1,P2,P3`` for a mix of pollen.

    A cell that equals one of the ``individuals`` is a name, whatever characters it has. Another cell is a list if its
    parts are known names, or if they follow one pattern and no individual's name looks like the whole cell.
    """
    cells = pd.Series(pd.unique(parents[pd.notna(parents)]), dtype=str)
    with_separator = cells[cells.str.contains(f"{_LIST_SEPARATOR}|{_AMBIGUOUS_SEPARATOR}")].tolist()
    if not with_separator:
        return []
    individual_keys = {label_key(name) for name in pd.unique(individuals) if name}
    known = individual_keys | set(map(label_key, cells))
    name_patterns = {_name_pattern(name) for name in individual_keys if not name.isalnum()}
    lists = []
    for cell in with_separator:
        has_list_separator = re.search(_LIST_SEPARATOR, cell)
        fallback = "/" if "/" in cell else _AMBIGUOUS_SEPARATOR
        pieces = re.split(_LIST_SEPARATOR if has_list_separator else fallback, cell)
        parts = [label_key(piece.strip(" ()[]{}'\"")) for piece in pieces if piece.strip()]
        if len(parts) < 2 or label_key(cell) in individual_keys:
            continue
        if has_list_separator:
            parts_are_alike = len(set(map(_name_pattern, parts))) == 1 or all(
                part[-1:].isdigit() for part in parts
            )
        else:
            stems = {re.sub("[0-9]+", "0", part) for part in parts}
            parts_are_alike = (
                len(stems) == 1 and "0" in min(stems) and (len(parts) > 2 or not parts[0].isdecimal())
            )
        if known.issuperset(parts) or (parts_are_alike and _name_pattern(cell) not in name_patterns):
            lists.append(cell)
    return lists


def _name_pattern(name: str) -> str:
    """The pattern of a name, such as ``a0/a0`` for ``CML312/CML444``: letters become ``a``, and digits ``0``."""
    return re.sub("[0-9]+", "0", re.sub(r"[^\W\d]+", "a", name))


def build_pedigree(records: pd.DataFrame) -> Pedigree:
    """Build a :class:`Pedigree` from the table ``records``, with the columns ``id``, ``dam``, ``sire`` and ``source``.

    The rows may be in any order. Each name must have one spelling. A parent without a record is a founder. An
    individual with two different dams or sires raises an ``InputError``, and so does one that is its own ancestor.
    """
    name_columns = records[["id", "dam", "sire"]].to_numpy(dtype=object).T
    codes, distinct = pd.factorize(name_columns.ravel())
    names = np.asarray(distinct, dtype=object)
    child, *sides = codes.reshape(name_columns.shape)
    parents = np.full((len(distinct), 2), -1)
    for side, (role, parent) in enumerate(zip(("dam", "sire"), sides, strict=True)):
        known = parent >= 0
        parents[child[known], side] = parent[known]
        differing = known & (parents[child, side] != parent)
        if differing.any():
            row = int(differing.argmax())
            other = np.flatnonzero(known & (child == child[row]))[-1]
            raise InputError(
                f"{names[child[row]]!r} has {role} {names[parent[row]]!r} in {records.source.iloc[row]}, and "
                f"{names[parent[other]]!r} in {records.source.iloc[other]}. Correct one of the two rows."
            )
    return Pedigree(
        names, parents, _generation_numbers(names, parents, " and ".join(records.source.unique()))
    )


def _generation_numbers(names: np.ndarray, parents: np.ndarray, source: str) -> np.ndarray:
    """(individuals,) each one's generation: 0 for a founder, and else one more than that of its later parent.

    ``parents`` (individuals, 2) is −1 where unknown. A loop in the pedigree raises an ``InputError``.
    """
    generation = np.append(np.full(len(names), -1), 0)  # the last entry is that of an unknown parent
    waiting = np.arange(len(names))
    for number in range(MAX_GENERATIONS):
        is_ready = (generation[parents[waiting]] >= 0).all(1)
        if not is_ready.any():
            break
        generation[waiting[is_ready]] = number
        waiting = waiting[~is_ready]
    else:
        if len(waiting):
            raise InputError(
                f"{source} has over {MAX_GENERATIONS} generations, which is hsinet's limit. Leave out the oldest ones."
            )
    if not len(waiting):
        return generation[:-1]

    # Individuals that got no generation descend from a loop. Follow such parents until one of them appears twice.
    visited: dict[int, None] = {}
    ancestor = int(waiting[0])
    while ancestor not in visited:
        visited[ancestor] = None
        ancestor = int(parents[ancestor, generation[parents[ancestor]].argmin()])
    loop = list(visited)[list(visited).index(ancestor) :]
    through = f"ancestor, through {first_few(names[loop[1:]])}" if len(loop) > 1 else "parent"
    raise InputError(
        f"{source}: {names[ancestor]!r} is its own {through}. Correct that loop. If trees and parents are numbered "
        "separately, add --numbering separate."
    )
