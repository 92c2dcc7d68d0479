"""A trial's records, matched to its pedigree, markers or kinship matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from hsinet.breeding.relatives.kinship import MOST_INDIVIDUALS, Genomic, Kinship, read_kinship
from hsinet.breeding.relatives.markers import read_markers
from hsinet.breeding.relatives.pedigree import lists_of_parents, pedigree_of, read_pedigree
from hsinet.breeding.terms import Terms
from hsinet.data.columns import groups_by_header
from hsinet.errors import InputError, some
from hsinet.formats.tables.labels import lookalikes
from hsinet.formats.tables.matching import Match, match, name_codes

PARENT = "parent "  # stands before a parent's number, where a tree may have the same one
_NEARLY_ALL = 0.9
_SHUFFLES = 100  # of the trees' numbers, to see how many loops chance makes
_ROLES = ["id", "dam", "sire"]
Note = Callable[[str], None]


@dataclass(frozen=True)
class Relatives:
    """The relationships behind a trial's additive term."""

    kinship: Kinship
    individual: np.ndarray  # (rows,) into the kinship's names
    # What a group is: "genotype", one individual; "parent", of its rows; or "members", just their mean.
    group_is: str
    prefix: str = ""  # of the parents' names in the kinship

    def group_weights(self, family: np.ndarray, families: np.ndarray) -> sparse.csr_array:
        """Each group's effect as a sum of breeding values (families, individuals). A parent passes on half its own."""
        shape = len(families), len(self.kinship.names)
        if self.group_is == "parent":
            parent = _find(_prefixed(families, self.prefix), self.kinship.names)
            return sparse.csr_array((np.full(len(families), 0.5), (np.arange(len(families)), parent)), shape)
        group, member = np.unique(np.column_stack([family, self.individual])[family >= 0], axis=0).T
        return sparse.csr_array((1 / np.bincount(group)[group], (group, member)), shape)


def relatives_of(
    terms: Terms,
    ids: np.ndarray,
    groups: np.ndarray,
    sires: np.ndarray | None,
    recorded: np.ndarray,
    source: str,
    note: Note,
) -> Relatives:
    """Match rows by their individuals' ``ids`` or by their ``groups``, whichever the file names.

    Groups and ``sires`` are None where unknown. ``recorded`` masks the rows that have a value.
    """
    recorded = recorded | ~recorded.any()
    if terms.relatives_from != "pedigree":
        return _from_matrix(terms, ids, groups, recorded, note)

    records = pd.DataFrame(columns=[*_ROLES, "source"], dtype=object)
    if terms.pedigree is not None:
        records = read_pedigree(terms.pedigree, terms.encoding)
    own, dams, fathers = (records[role].to_numpy(dtype=object) for role in _ROLES)
    sires = np.full(len(ids), None) if sires is None else sires
    sires = np.where(_is_selfed(sires), groups, sires)
    fathers = np.where(_is_selfed(fathers), dams, fathers)
    sires, dams, fathers = _without_lists([sires, dams, fathers], np.r_[ids, groups, own], note)
    (groups, trees, sires), columns = _spelt_alike([groups, ids, sires], [own, dams, fathers])
    columns = _with_trees_as_in_table(columns, trees, groups)
    records = _records(columns[0], columns[1], columns[2], records.source.to_numpy())
    listed = _distinct(np.concatenate(columns))
    example = _example(columns[0], own)

    side = _side_of_groups(columns, trees, groups)
    unknown = np.full(len(ids), None)
    if terms.sire or side:
        group_is = "parent"
        parents = (unknown, groups) if side == "sire" and not terms.sire else (groups, sires)
        rows = _records(trees, *parents, source)
        if len(records):
            wanted = {"mothers": groups, "fathers": sires} if terms.sire else {}
            wanted |= {"trees": trees[recorded]} if side else {}
            # Beside the table's own parents, a file may hold the ancestry of just a few.
            youngest = columns[0][_find(columns[0], np.r_[columns[1], columns[2]]) < 0]
            is_used = _share(youngest, np.concatenate([groups, sires, trees if side else unknown])) >= 0.5
            _count_matches(terms, wanted, listed, example, note, may_be_few=is_used)
    elif _by_id(terms, trees, groups, listed):
        group_is = "members"
        rows = _records(trees, unknown, unknown, source)
        _count_matches(terms, {"trees": trees[recorded]}, listed, example, note)
    else:
        group_is = "genotype"
        rows = _records(groups, unknown, unknown, source)
        if groups_by_header(terms.group) != "genotypes" and not _share(groups, columns[0]):
            listed = _distinct(columns[0])  # as parents alone, the groups get no relatives from the file
        _count_matches(terms, {"groups": groups[recorded]}, listed, example, note)

    prefix = ""
    if group_is == "parent" and _numbered_separately(terms, rows, records, bool(side), source):
        note("Parents and trees are numbered separately, so parent 7 is not taken for tree 7.")
        prefix = PARENT
        rows = _with_prefix(rows, trees)
        records = _with_prefix(records, trees if side else unknown)
    pedigree = pedigree_of(pd.concat([records, rows.dropna(subset="id")], ignore_index=True))
    _note_lookalikes(pedigree.names, terms, note)
    individual = _find(rows.id.to_numpy(), pedigree.names)
    both = np.intersect1d(individual, pedigree.parents)
    if terms.sire and both.size:
        note(
            f"{len(both):,} trees are also parents in the trial, as their ids say: {some(pedigree.names[both], 3)}."
        )
    if prefix:
        pedigree.names[individual] = ids  # tree 007 keeps its spelling beside parent 7
    return Relatives(pedigree, individual, group_is, prefix)


def _from_matrix(
    terms: Terms, ids: np.ndarray, groups: np.ndarray, recorded: np.ndarray, note: Note
) -> Relatives:
    """The relatives that markers or a kinship matrix give. Those that the file lacks count as unrelated."""
    if terms.markers is None:
        genomic, notes = read_kinship(terms.sources[0], terms.encoding)
    else:
        genomic, notes = read_markers(terms.markers, terms.encoding, _distinct(np.r_[groups, ids]).tolist())
    for sentence in notes:
        note(sentence)
    (groups, ids), (listed,) = _spelt_alike([groups, ids], [genomic.names])
    example = _example(listed, genomic.names)
    by_id = _by_id(terms, ids, groups, listed)
    names = ids if by_id else groups
    _count_matches(terms, {"trees" if by_id else "groups": names[recorded]}, listed, example, note)
    absent = _distinct(names[_find(names, listed) < 0])
    genomic.names = np.r_[listed, absent]
    if len(genomic.names) > MOST_INDIVIDUALS:
        raise InputError(
            f"--{terms.relatives_from} takes at most {MOST_INDIVIDUALS:,} individuals, with those that it lacks."
        )
    if len(absent):
        _note_lookalikes(genomic.names, terms, note)
        own = 1 if genomic.markers else genomic.diagonal.mean()
        relationships = linalg.block_diag(genomic.relationships, own * np.eye(len(absent)))
        genomic = Genomic(genomic.names, relationships, genomic.markers, genomic.inbred)
    return Relatives(genomic, _find(names, genomic.names), "members" if by_id else "genotype")


# Names


def _distinct(names: np.ndarray) -> np.ndarray:
    return np.asarray(pd.unique(names[pd.notna(names)]), dtype=object)


def _find(names: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """Where each name first stands in ``listed``, or −1."""
    known = pd.Index(listed, dtype=object)
    first = np.flatnonzero(~known.duplicated() & known.notna())
    return np.append(first, -1)[known[first].get_indexer(pd.Index(names, dtype=object))]


def _share(names: np.ndarray, listed: np.ndarray) -> float:
    """The share of the distinct names that are ``listed``."""
    names = _distinct(names)
    return np.count_nonzero(_find(names, listed) >= 0) / max(1, len(names))


def _prefixed(names: np.ndarray, prefix: str) -> np.ndarray:
    return np.array([name and prefix + name for name in names], dtype=object) if prefix else names


def _records(ids: np.ndarray, dams: np.ndarray, sires: np.ndarray, source: np.ndarray | str) -> pd.DataFrame:
    return pd.DataFrame({"id": ids, "dam": dams, "sire": sires, "source": source}, dtype=object)


def _with_prefix(records: pd.DataFrame, trees: np.ndarray) -> pd.DataFrame:
    """The records, in which every name is a parent's, but for the ids that are ``trees``."""
    ids, dams, sires = (records[role].to_numpy() for role in _ROLES)
    ids = np.where(_find(ids, trees) >= 0, ids, _prefixed(ids, PARENT))
    return _records(ids, _prefixed(dams, PARENT), _prefixed(sires, PARENT), records.source.to_numpy())


def _is_selfed(sires: np.ndarray) -> np.ndarray:
    return pd.Series(sires, dtype=object).isin(["self", "Self", "SELF", "selfed", "Selfed"]).to_numpy()


def _without_lists(parents: list[np.ndarray], individuals: np.ndarray, note: Note) -> list[np.ndarray]:
    """The columns of ``parents``, with None for a cell that lists several."""
    lists = np.array(lists_of_parents(np.concatenate(parents), individuals), dtype=object)
    if not len(lists):
        return parents
    note(
        f"A cell that lists several parents counts as an unknown parent: {some(lists, 3)}. If that is one "
        "individual's name, give it a row of its own in --pedigree."
    )
    return [np.where(_find(column, lists) >= 0, np.array(None), column) for column in parents]


def _spelt_alike(
    table: list[np.ndarray], file: list[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The columns of names of the ``table`` and of a ``file``, with the table's spelling for each individual.

    Names are matched as ``--join`` matches ids. The table's first two columns are its groups and its ids.
    """
    codes = name_codes(*table, *file)
    all_codes = np.concatenate(codes)
    first = np.unique(all_codes[all_codes >= 0], return_index=True)[1]
    spellings = np.append(np.concatenate([*table, *file])[all_codes >= 0][first], np.array(None))
    columns = [spellings[column] for column in codes]
    table, file = columns[: len(table)], columns[len(table) :]
    listed = _distinct(np.concatenate(file))
    if not len(listed) or any(_share(column, listed) >= 0.5 for column in table):
        return table, file

    # Only where whole names fail may one side lack a prefix or a scan's number.
    groups, ids, *sires = table
    for names in (_distinct(np.concatenate([groups, *sires])), _distinct(ids)):
        found = _loose_match(names, listed)
        if found is None:
            continue
        paired = found.rows >= 0
        samples = names if found.partners == found.count else found.samples
        table = [groups if sires else _renamed(groups, names, samples), _renamed(ids, names, samples), *sires]
        return table, [_renamed(column, listed[found.rows[paired]], samples[paired]) for column in file]
    return table, file


def _with_trees_as_in_table(
    pedigree: list[np.ndarray], trees: np.ndarray, groups: np.ndarray
) -> list[np.ndarray]:
    """A pedigree's columns. If it lacks the prefix of the trees' ids, their mothers can show that it means them."""
    own, dams, sires = pedigree
    names = _distinct(trees)
    if _share(groups, np.r_[dams, sires]) < 0.5 or _share(names, own) >= 0.5:
        return pedigree
    found = _loose_match(names, own)
    if found is None or found.partners < found.count:
        return pedigree
    paired = found.rows >= 0
    renamed = [_renamed(own, own[found.rows[paired]], names[paired]), dams, sires]
    if not _side_of_groups(renamed, trees, groups):
        return pedigree
    offspring = paired & (_find(own[found.rows], groups) < 0)
    parents = (_renamed(side, own[found.rows[offspring]], names[offspring]) for side in (dams, sires))
    return [renamed[0], *parents]


def _loose_match(names: np.ndarray, listed: np.ndarray) -> Match | None:
    """The pairing that ``--join`` would make, if it has no rival and covers half of the names."""
    if names[0].startswith("row "):  # trees without ids
        return None
    found = match(names, listed)
    return None if found.rival or 2 * found.count < len(names) else found


def _renamed(column: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    place = _find(column, old)
    return np.where(place >= 0, new[place], column)


def _example(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The first name that the table and the file spell differently, for a note."""
    differing = np.flatnonzero(ours != theirs)
    return f" ({ours[differing[0]]!r} as {theirs[differing[0]]!r})" if len(differing) else ""


def _note_lookalikes(names: np.ndarray, terms: Terms, note: Note) -> None:
    for first, second in lookalikes(names):
        note(
            f"In the {terms.relatives_from}, names as alike as {first!r} and {second!r} are taken for two individuals."
        )


def _count_matches(
    terms: Terms,
    wanted: dict[str, np.ndarray],
    listed: np.ndarray,
    example: str,
    note: Note,
    may_be_few: bool = False,
) -> None:
    """Note how many ``wanted`` names of each kind the file has. Refuse it, unless it has half of one kind."""
    flag = f"--{terms.relatives_from}"
    names = {kind: _distinct(column) for kind, column in wanted.items() if pd.notna(column).any()}
    if not names:
        return
    absent = {kind: own[_find(own, listed) < 0] for kind, own in names.items()}
    counts = [f"{len(own) - len(absent[kind]):,} of {len(own):,} {kind}" for kind, own in names.items()]
    kind = min(names, key=lambda kind: len(absent[kind]) / len(names[kind]))
    if 2 * len(absent[kind]) > len(names[kind]) and not may_be_few:
        raise InputError(
            f"{flag} lacks {len(absent[kind]):,} of the trial's {len(names[kind]):,} names, such as "
            f"{some(absent[kind], 3)}; it has {some(listed, 3)}. It needs a row for each group or each id, spelt as "
            "in the table."
        )
    sentence = f"{flag} matches {', '.join(counts)}{example}"
    if len(absent[kind]):
        unrelated = "they count as unrelated to all others"
        if may_be_few:
            unrelated = "their ancestry is what the table says"
        sentence += f". It lacks {some(absent[kind])}: {unrelated}"
    note(sentence + ".")


# Whom a file is about


def _side_of_groups(pedigree: list[np.ndarray], ids: np.ndarray, groups: np.ndarray) -> str | None:
    """``dam`` or ``sire``, if that is what the groups are to most of the rows that the pedigree's columns list."""
    row = _find(ids, pedigree[0])
    listed = (row >= 0) & pd.notna(groups)
    for side, parents in zip(_ROLES[1:], pedigree[1:], strict=True):
        if 2 * np.sum(parents[row[listed]] == groups[listed]) > listed.sum():
            return side
    return None


def _by_id(terms: Terms, ids: np.ndarray, groups: np.ndarray, listed: np.ndarray) -> bool:
    """Whether a file is about the table's individuals, and not about its groups."""
    if ((ids == groups) | pd.isna(groups)).all():
        return False
    of_ids = _share(ids, listed)
    of_groups = _share(groups, listed)
    if min(of_ids, of_groups) < 0.5 or _share(groups, ids) < 0.5:
        return of_ids >= 0.5 or of_ids > of_groups
    # The same names are both individuals' and groups', so the file may mean either.
    if terms.numbering:
        return terms.numbering == "shared"
    if groups_by_header(terms.group) == "genotypes" or _share(listed, groups) >= _NEARLY_ALL:
        return False
    if not _are_numbers(_distinct(groups)).all() or min(of_ids, _share(listed, ids)) >= _NEARLY_ALL:
        return True
    raise InputError(
        f"The numbers in --{terms.relatives_from}, such as {some(listed, 3)}, are both ids and values of "
        f"{terms.group!r}. If they mean the trees, add --numbering shared. If they mean the groups, add "
        "--numbering separate."
    )


def _are_numbers(names: np.ndarray) -> np.ndarray:
    return pd.Series(names, dtype=str).str.fullmatch("[0-9]{1,18}").to_numpy(bool)


def _numbered_separately(
    terms: Terms, rows: pd.DataFrame, records: pd.DataFrame, lists_trees: bool, source: str
) -> bool:
    """Whether it is by chance that parents have the numbers of trees. It is refused where nothing tells.

    Args:
        rows: The table's trees, with their parents.
        records: The pedigree file's.
        lists_trees: Whether the file has the table's trees, and not just their ancestors.
    """
    if terms.numbering:
        return terms.numbering == "separate"
    trees = _distinct(rows.id.to_numpy())
    trees = trees[_are_numbers(trees)]
    if not len(trees):
        return False
    listed = records.id.to_numpy()
    is_listed_tree = _find(listed, trees) >= 0
    if lists_trees and not is_listed_tree.all() and records.id.is_unique:
        return False  # a file with a row for each tree and each ancestor has one series of numbers
    if not lists_trees and (is_listed_tree & records.dam.notna()).sum() >= 3:
        return True  # it gives those numbers other mothers than the table does

    both = pd.concat([rows, records])
    codes, names = pd.factorize(both[_ROLES].to_numpy(dtype=object).T.ravel())
    child, *parents = codes.reshape(3, -1)
    parent = np.concatenate(parents)
    child = np.tile(child, 2)[parent >= 0]
    parent = parent[parent >= 0]
    is_tree = _find(names, trees) >= 0
    shared = np.unique(parent[is_tree[parent]])
    if 2 * np.isin(shared, child).sum() <= len(shared):
        return False  # the trees that are parents are mostly founders, or there are none

    # In one series, parents are mostly numbered before their offspring. Numbers that meet by chance make loops.
    numbered = _are_numbers(names)
    number = np.where(numbered, names, "0").astype(np.int64)
    if _fill_gaps(number[numbered & ~is_tree], number[is_tree], len(shared)):
        return False
    in_order = (number[parent] < number[child])[numbered[parent] & numbered[child]].mean()
    in_loops = _count_in_loops(child, parent, len(names))
    if in_loops and len(shared) < 3:
        return False  # the loop is refused as a data error
    if in_loops and _share(rows.dam.to_numpy(), trees) >= _NEARLY_ALL:
        return True  # there is no first generation
    founders_first = 2 * np.sum(number[~is_tree] < number[shared].min()) > np.sum(~is_tree)
    if in_order >= 0.99 and founders_first and not in_loops:
        return False
    if _fewer_loops_than_by_chance(in_loops, child, parent, is_tree):
        return False
    if in_loops and in_order < _NEARLY_ALL:
        return True
    raise InputError(
        f"{source}: {len(shared):,} parents have the number of a tree, such as {some(names[shared], 3)}. Are they "
        "those trees? If so, add --numbering shared. If parents and trees are numbered separately, add "
        "--numbering separate."
    )


def _fill_gaps(others: np.ndarray, trees: np.ndarray, parents_among_trees: int) -> bool:
    """Whether most gaps in the numbers of the ``trees`` are those of ``others``, far more than chance would fill."""
    gaps = np.ptp(trees) + 1 - len(trees)
    filled = np.count_nonzero((others > trees.min()) & (others < trees.max()))
    return bool(filled >= 10 and filled / gaps > max(0.5, 2 * parents_among_trees / len(trees)))


def _count_in_loops(child: np.ndarray, parent: np.ndarray, individuals: int) -> int:
    """How many of the links from a ``child`` to a ``parent`` lie on a loop."""
    descent = sparse.csr_array((np.ones(len(child)), (child, parent)), (individuals, individuals))
    loop = connected_components(descent, connection="strong")[1]
    return int(np.count_nonzero(loop[child] == loop[parent]))


def _fewer_loops_than_by_chance(
    in_loops: int, child: np.ndarray, parent: np.ndarray, is_tree: np.ndarray
) -> bool:
    """Whether more links lie on loops whenever the parents among the trees are drawn at random."""
    rng = np.random.default_rng(0)
    drawn = np.arange(len(is_tree))
    for _ in range(_SHUFFLES):
        drawn[is_tree] = rng.permutation(drawn[is_tree])
        if _count_in_loops(child, drawn[parent], len(is_tree)) <= in_loops:
            return False
    return True
