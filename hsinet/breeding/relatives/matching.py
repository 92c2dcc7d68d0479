"""Matches a trial's rows to the individuals of its pedigree, marker file or kinship matrix."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from hsinet.breeding.from_table import Note
from hsinet.breeding.relatives.kinship import MAX_INDIVIDUALS, Genomic, Kinship, read_kinship
from hsinet.breeding.relatives.markers import read_markers
from hsinet.breeding.relatives.pedigree import build_pedigree, find_parent_lists, read_pedigree
from hsinet.breeding.terms import Terms, unify_spellings
from hsinet.data.columns import guess_group_kind
from hsinet.errors import InputError, first_few
from hsinet.formats.tables.labels import find_similar_labels
from hsinet.formats.tables.matching import Match, match_ids

PARENT_PREFIX = "parent "  # goes before a parent's number, where a tree may have the same number
_NEARLY_ALL = 0.9  # a share of the names; the rest may be typing errors or omissions
_SHUFFLES = 100  # random renumberings of the trees, which show how many pedigree loops chance makes
_PEDIGREE_COLUMNS = ["id", "dam", "sire"]


@dataclass(frozen=True)
class Relatives:
    """The relationships of a trial's additive genetic term, and which related individual each row is."""

    kinship: Kinship
    individual: np.ndarray  # (rows,) positions in the kinship's names
    # What a group is: "genotype" (one individual), "parent" (of its rows) or "members" (the mean of its rows).
    group_is: str
    prefix: str = ""  # what goes before the parents' names in the kinship

    def group_weights(self, family: np.ndarray, families: np.ndarray) -> sparse.csr_array:
        """Weights (families, individuals) that give each group's effect as a sum of breeding values.

        A group that is a parent has the weight 1/2. Any other is the mean of its trees. ``family`` (rows,) holds
        positions in the names ``families``.
        """
        shape = len(families), len(self.kinship.names)
        if self.group_is == "parent":
            parent = _positions_in(_add_prefix(families, self.prefix), self.kinship.names)
            return sparse.csr_array((np.full(len(families), 0.5), (np.arange(len(families)), parent)), shape)
        group, member = np.unique(np.column_stack([family, self.individual])[family >= 0], axis=0).T
        return sparse.csr_array((1 / np.bincount(group)[group], (group, member)), shape)


def match_relatives(
    terms: Terms,
    ids: np.ndarray,
    groups: np.ndarray,
    sires: np.ndarray | None,
    recorded: np.ndarray,
    source: str,
    note: Note,
) -> Relatives:
    """Read the pedigree, markers or kinship matrix that ``terms`` names, and match the table's rows to it.

    Rows are matched by their ``ids`` or by their ``groups``, whichever the file lists.

    Args:
        terms: The user's flags.
        ids, groups: (rows,) the names of the individuals and of their groups. A group is None where unknown.
        sires: (rows,) the fathers that the table names, or None.
        recorded: (rows,) which rows have a lab value. Only those count in the share that must match.
        source: The table's name, for messages.
        note: Shows a note to the user.
    """
    recorded = recorded | ~recorded.any()
    if terms.relatives_from == "pedigree":
        return _match_to_pedigree(terms, ids, groups, sires, recorded, source, note)
    return _match_to_matrix(terms, ids, groups, recorded, note)


def _match_to_pedigree(
    terms: Terms,
    ids: np.ndarray,
    groups: np.ndarray,
    sires: np.ndarray | None,
    recorded: np.ndarray,
    source: str,
    note: Note,
) -> Relatives:
    """Build one pedigree from the table's own parents and from any pedigree file, and find each row in it.

    The file may list the trees, the groups, or only their ancestors. The arguments are as in :func:`match_relatives`.
    """
    records = pd.DataFrame(columns=[*_PEDIGREE_COLUMNS, "source"], dtype=object)
    if terms.pedigree is not None:
        records = read_pedigree(terms.pedigree, terms.encoding)
    file_ids, file_dams, file_sires = (records[role].to_numpy(dtype=object) for role in _PEDIGREE_COLUMNS)
    sires = np.full(len(ids), None) if sires is None else sires
    sires = np.where(_is_selfed(sires), groups, sires)
    file_sires = np.where(_is_selfed(file_sires), file_dams, file_sires)
    sires, file_dams, file_sires = _blank_parent_lists(
        [sires, file_dams, file_sires], np.r_[ids, groups, file_ids], note
    )
    (groups, trees, sires), file_columns = _match_spellings(
        [groups, ids, sires], [file_ids, file_dams, file_sires]
    )
    file_columns = _match_tree_names(file_columns, trees, groups)
    records = _pedigree_records(file_columns[0], file_columns[1], file_columns[2], records.source.to_numpy())
    listed = _distinct_names(np.concatenate(file_columns))
    example = _example_of_respelling(file_columns[0], file_ids)

    role_of_groups = _parent_role_of_groups(file_columns, trees, groups)
    unknown = np.full(len(ids), None)
    if terms.sire or role_of_groups:  # the groups are parents of the trees
        group_is = "parent"
        parents = (unknown, groups) if role_of_groups == "sire" and not terms.sire else (groups, sires)
        rows = _pedigree_records(trees, *parents, source)
        if len(records):
            wanted = {"mothers": groups, "fathers": sires} if terms.sire else {}
            wanted |= {"trees": trees[recorded]} if role_of_groups else {}
            # The table names parents too, so the file may give the ancestry of only a few of them. It is accepted if
            # the trial has at least half of its youngest individuals (those that are not parents in the file).
            youngest = file_columns[0][
                _positions_in(file_columns[0], np.r_[file_columns[1], file_columns[2]]) < 0
            ]
            is_used = (
                _share_listed(youngest, np.concatenate([groups, sires, trees if role_of_groups else unknown]))
                >= 0.5
            )
            _report_matches(terms, wanted, listed, example, note, may_be_few=is_used)
    elif _file_lists_individuals(terms, trees, groups, listed):
        group_is = "members"
        rows = _pedigree_records(trees, unknown, unknown, source)
        _report_matches(terms, {"trees": trees[recorded]}, listed, example, note)
    else:
        group_is = "genotype"
        rows = _pedigree_records(groups, unknown, unknown, source)
        if guess_group_kind(terms.group) != "genotypes" and not _share_listed(groups, file_columns[0]):
            # Groups that the file names only as parents get no relatives from it, so those are not matches.
            listed = _distinct_names(file_columns[0])
        _report_matches(terms, {"groups": groups[recorded]}, listed, example, note)

    prefix = ""
    if group_is == "parent" and _parents_are_numbered_separately(
        terms, rows, records, bool(role_of_groups), source
    ):
        note("Parents and trees are numbered separately, so parent 7 and tree 7 are different individuals.")
        prefix = PARENT_PREFIX
        rows = _prefix_parents(rows, trees)
        records = _prefix_parents(records, trees if role_of_groups else unknown)
    pedigree = build_pedigree(pd.concat([records, rows.dropna(subset="id")], ignore_index=True))
    _note_lookalikes(pedigree.names, terms, note)
    individual = _positions_in(rows.id.to_numpy(), pedigree.names)
    trees_that_are_parents = np.intersect1d(individual, pedigree.parents)
    if terms.sire and trees_that_are_parents.size:
        note(
            f"{len(trees_that_are_parents):,} trees are also parents in the trial, since their ids appear as parents: "
            f"{first_few(pedigree.names[trees_that_are_parents], 3)}."
        )
    if prefix:
        pedigree.names[individual] = ids  # tree 007 keeps its spelling beside parent 7
    return Relatives(pedigree, individual, group_is, prefix)


def _match_to_matrix(
    terms: Terms, ids: np.ndarray, groups: np.ndarray, recorded: np.ndarray, note: Note
) -> Relatives:
    """Read markers or a kinship matrix, and find each row's individual or group in it.

    Names that the file lacks are added as unrelated individuals. The arguments are as in :func:`match_relatives`.
    """
    if terms.markers is None:
        genomic, notes = read_kinship(terms.sources[0], terms.encoding)
    else:
        genomic, notes = read_markers(
            terms.markers, terms.encoding, _distinct_names(np.r_[groups, ids]).tolist()
        )
    for sentence in notes:
        note(sentence)
    (groups, ids), (listed,) = _match_spellings([groups, ids], [genomic.names])
    example = _example_of_respelling(listed, genomic.names)
    by_id = _file_lists_individuals(terms, ids, groups, listed)
    names = ids if by_id else groups
    _report_matches(terms, {"trees" if by_id else "groups": names[recorded]}, listed, example, note)
    absent = _distinct_names(names[_positions_in(names, listed) < 0])
    genomic.names = np.r_[listed, absent]
    if len(genomic.names) > MAX_INDIVIDUALS:
        raise InputError(
            f"--{terms.relatives_from} and the trial together name {len(genomic.names):,} individuals, and the "
            f"limit is {MAX_INDIVIDUALS:,}. Leave out the trial's rows that the file lacks, or use a smaller file."
        )
    if len(absent):
        _note_lookalikes(genomic.names, terms, note)
        diagonal = 1 if genomic.markers else genomic.diagonal.mean()
        relationships = linalg.block_diag(genomic.relationships, diagonal * np.eye(len(absent)))
        genomic = Genomic(genomic.names, relationships, genomic.markers, genomic.inbred)
    return Relatives(genomic, _positions_in(names, genomic.names), "members" if by_id else "genotype")


# Names


def _distinct_names(names: np.ndarray) -> np.ndarray:
    """The distinct ``names`` in the order of first appearance, without None."""
    return np.asarray(pd.unique(names[pd.notna(names)]), dtype=object)


def _positions_in(names: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """The position of each of ``names`` in ``listed``: the first if it is there twice, and −1 if it is absent."""
    known = pd.Index(listed, dtype=object)
    first = np.flatnonzero(~known.duplicated() & known.notna())
    return np.append(first, -1)[known[first].get_indexer(pd.Index(names, dtype=object))]


def _share_listed(names: np.ndarray, listed: np.ndarray) -> float:
    """The share of the distinct ``names`` that occur in ``listed``, from 0 to 1."""
    names = _distinct_names(names)
    return np.count_nonzero(_positions_in(names, listed) >= 0) / max(1, len(names))


def _add_prefix(names: np.ndarray, prefix: str) -> np.ndarray:
    """The ``names`` with ``prefix`` before each. None stays None."""
    return np.array([name and prefix + name for name in names], dtype=object) if prefix else names


def _pedigree_records(
    ids: np.ndarray, dams: np.ndarray, sires: np.ndarray, source: np.ndarray | str
) -> pd.DataFrame:
    """A pedigree as a table with the columns ``id``, ``dam``, ``sire`` and ``source``, the file of each row."""
    return pd.DataFrame({"id": ids, "dam": dams, "sire": sires, "source": source}, dtype=object)


def _prefix_parents(records: pd.DataFrame, trees: np.ndarray) -> pd.DataFrame:
    """A copy of the pedigree ``records`` with ``PARENT_PREFIX`` before every name, except ids that are ``trees``."""
    ids, dams, sires = (records[role].to_numpy() for role in _PEDIGREE_COLUMNS)
    ids = np.where(_positions_in(ids, trees) >= 0, ids, _add_prefix(ids, PARENT_PREFIX))
    return _pedigree_records(
        ids, _add_prefix(dams, PARENT_PREFIX), _add_prefix(sires, PARENT_PREFIX), records.source.to_numpy()
    )


def _is_selfed(sires: np.ndarray) -> np.ndarray:
    """Which of the ``sires`` are the word "self" or "selfed", which means that the mother is also the father."""
    return pd.Series(sires, dtype=object).isin(["self", "Self", "SELF", "selfed", "Selfed"]).to_numpy()


def _blank_parent_lists(parents: list[np.ndarray], individuals: np.ndarray, note: Note) -> list[np.ndarray]:
    """The columns ``parents``, with None in each cell that lists several parents, as for a mix of pollen.

    A note names those cells. A cell that is the name of one of the ``individuals`` is kept.
    """
    lists = np.array(find_parent_lists(np.concatenate(parents), individuals), dtype=object)
    if not len(lists):
        return parents
    note(
        f"A cell that lists several parents is treated as an unknown parent: {first_few(lists, 3)}. If such a cell is "
        "one individual's name, give that individual a row of its own in the --pedigree file."
    )
    return [np.where(_positions_in(column, lists) >= 0, np.array(None), column) for column in parents]


def _match_spellings(
    table: list[np.ndarray], file: list[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Give each individual one spelling in the name columns of the ``table`` and of a ``file`` of relatives.

    The table's columns are its groups, its ids and any fathers, and its spelling is the one that is kept. Names are
    matched as ``--join`` matches ids. Returns the new columns of the table, and those of the file.
    """
    columns = unify_spellings(*table, *file)
    file = columns[len(table) :]
    table = columns[: len(table)]
    listed = _distinct_names(np.concatenate(file))
    if not len(listed) or any(_share_listed(column, listed) >= 0.5 for column in table):
        return table, file

    # Whole names did not match, so try again, allowing one side to lack a prefix or a scan's number.
    groups, ids, *sires = table
    for names in (_distinct_names(np.concatenate([groups, *sires])), _distinct_names(ids)):
        pairing = _loose_match(names, listed)
        if pairing is None:
            continue
        paired = pairing.rows >= 0
        samples = names if pairing.partners == pairing.count else pairing.samples
        table = [
            groups if sires else _replace_names(groups, names, samples),
            _replace_names(ids, names, samples),
            *sires,
        ]
        return table, [
            _replace_names(column, listed[pairing.rows[paired]], samples[paired]) for column in file
        ]
    return table, file


def _match_tree_names(pedigree: list[np.ndarray], trees: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Rename a pedigree's trees to the table's ids, where the two differ by a prefix, such as ``17`` for ``T17``.

    This is only done if the pedigree then gives those ``trees`` their ``groups`` as parents. ``pedigree`` is the
    columns id, dam and sire, and so is the result.
    """
    ids, dams, sires = pedigree
    names = _distinct_names(trees)
    if _share_listed(groups, np.r_[dams, sires]) < 0.5 or _share_listed(names, ids) >= 0.5:
        return pedigree
    pairing = _loose_match(names, ids)
    if pairing is None or pairing.partners < pairing.count:
        return pedigree
    paired = pairing.rows >= 0
    renamed = [_replace_names(ids, ids[pairing.rows[paired]], names[paired]), dams, sires]
    if not _parent_role_of_groups(renamed, trees, groups):
        return pedigree
    offspring = paired & (_positions_in(ids[pairing.rows], groups) < 0)
    parents = (_replace_names(side, ids[pairing.rows[offspring]], names[offspring]) for side in (dams, sires))
    return [renamed[0], *parents]


def _loose_match(names: np.ndarray, listed: np.ndarray) -> Match | None:
    """Pair ``names`` with the ``listed`` ones as ``--join`` would, allowing for a prefix or a scan's number.

    Returns None if the pairing is ambiguous, or covers less than half of the names.
    """
    if names[0].startswith("row "):  # trees without ids
        return None
    pairing = match_ids(names, listed)
    return None if pairing.rival or 2 * pairing.count < len(names) else pairing


def _replace_names(column: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The ``column`` with each name that is in ``old`` replaced by the name at the same position in ``new``."""
    position = _positions_in(column, old)
    return np.where(position >= 0, new[position], column)


def _example_of_respelling(in_table: np.ndarray, in_file: np.ndarray) -> str:
    """Text such as ``('T7' as 't7')`` for the first name that the table and the file spell differently; else empty."""
    differing = np.flatnonzero(in_table != in_file)
    return f" ({in_table[differing[0]]!r} as {in_file[differing[0]]!r})" if len(differing) else ""


def _note_lookalikes(names: np.ndarray, terms: Terms, note: Note) -> None:
    """Add a note on ``names`` that are nearly the same, and so may be typing errors, but count as different."""
    for first, second in find_similar_labels(names):
        note(
            f"In the {terms.relatives_from}, names as alike as {first!r} and {second!r} are treated as different "
            "individuals. If they are the same individual, spell the names alike."
        )


def _report_matches(
    terms: Terms,
    wanted: dict[str, np.ndarray],
    listed: np.ndarray,
    example: str,
    note: Note,
    may_be_few: bool = False,
) -> None:
    """Add a note on how many of the trial's names a file of relatives has, or refuse the file if it has too few.

    Args:
        terms: The user's flags.
        wanted: The trial's names by kind, such as "trees" or "mothers". The file must have half the names of one kind.
        listed: The file's names.
        example: Text that shows a difference of spelling, or an empty string.
        note: Shows the note to the user.
        may_be_few: Whether to accept the file however few names it has.
    """
    flag = f"--{terms.relatives_from}"
    names = {kind: _distinct_names(column) for kind, column in wanted.items() if pd.notna(column).any()}
    if not names:
        return
    absent = {kind: of_kind[_positions_in(of_kind, listed) < 0] for kind, of_kind in names.items()}
    counts = [
        f"{len(of_kind) - len(absent[kind]):,} of {len(of_kind):,} {kind}" for kind, of_kind in names.items()
    ]
    kind = min(names, key=lambda kind: len(absent[kind]) / len(names[kind]))
    if 2 * len(absent[kind]) > len(names[kind]) and not may_be_few:
        raise InputError(
            f"{flag} lacks {len(absent[kind]):,} of the trial's {len(names[kind]):,} names, such as "
            f"{first_few(absent[kind], 3)}; it has {first_few(listed, 3)}. It needs a row for each group or each "
            "id, spelt as in the table."
        )
    sentence = f"{flag} matches {', '.join(counts)}{example}"
    if len(absent[kind]):
        consequence = "they are treated as unrelated to all others"
        if may_be_few:
            consequence = "only the parents that the table gives them are used"
        sentence += f". It lacks {first_few(absent[kind])}: {consequence}"
    note(sentence + ".")


# Whether a file lists the trees, the groups or their ancestors


def _parent_role_of_groups(pedigree: list[np.ndarray], ids: np.ndarray, groups: np.ndarray) -> str | None:
    """Whether a pedigree gives most rows their group as "dam" or as "sire". Returns that word, or None for neither.

    ``pedigree`` is the columns id, dam and sire. Only the rows whose ``ids`` it lists count.
    """
    row = _positions_in(ids, pedigree[0])
    listed = (row >= 0) & pd.notna(groups)
    for side, parents in zip(_PEDIGREE_COLUMNS[1:], pedigree[1:], strict=True):
        if 2 * np.sum(parents[row[listed]] == groups[listed]) > listed.sum():
            return side
    return None


def _file_lists_individuals(terms: Terms, ids: np.ndarray, groups: np.ndarray, listed: np.ndarray) -> bool:
    """Whether the names ``listed`` in a file of relatives mean the table's single trees (``ids``), not its ``groups``.

    If the same numbers name both trees and groups, and the data do not decide, an ``InputError`` asks for --numbering.
    """
    if ((ids == groups) | pd.isna(groups)).all():
        return False
    share_of_ids = _share_listed(ids, listed)
    share_of_groups = _share_listed(groups, listed)
    if min(share_of_ids, share_of_groups) < 0.5 or _share_listed(groups, ids) < 0.5:
        return share_of_ids >= 0.5 or share_of_ids > share_of_groups
    # The same names are both individuals' and groups', so the file may mean either.
    if terms.numbering:
        return terms.numbering == "shared"
    if guess_group_kind(terms.group) == "genotypes" or _share_listed(listed, groups) >= _NEARLY_ALL:
        return False
    if (
        not _are_numbers(_distinct_names(groups)).all()
        or min(share_of_ids, _share_listed(listed, ids)) >= _NEARLY_ALL
    ):
        return True
    raise InputError(
        f"The numbers in --{terms.relatives_from}, such as {first_few(listed, 3)}, are both ids and values of "
        f"{terms.group!r}. If they mean the trees, add --numbering shared. If they mean the groups, add "
        "--numbering separate."
    )


def _are_numbers(names: np.ndarray) -> np.ndarray:
    """Which of the ``names`` consist of digits only."""
    return pd.Series(names, dtype=str).str.fullmatch("[0-9]{1,18}").to_numpy(bool)


def _parents_are_numbered_separately(
    terms: Terms, rows: pd.DataFrame, records: pd.DataFrame, lists_trees: bool, source: str
) -> bool:
    """Whether parents and trees each have their own numbering, so that parent 7 and tree 7 are different individuals.

    The evidence is the order of the numbers, and the loops that a shared numbering would make in the pedigree. If it
    does not decide, an ``InputError`` asks the user for --numbering.

    Args:
        terms: The user's flags.
        rows: The table's trees with their parents, as pedigree records.
        records: The pedigree file's records.
        lists_trees: Whether the file has the table's trees, and not only their ancestors.
        source: The table's name, for the message.
    """
    if terms.numbering:
        return terms.numbering == "separate"
    trees = _distinct_names(rows.id.to_numpy())
    trees = trees[_are_numbers(trees)]
    if not len(trees):
        return False
    listed = records.id.to_numpy()
    is_listed_tree = _positions_in(listed, trees) >= 0
    if lists_trees and not is_listed_tree.all() and records.id.is_unique:
        return False  # a file with a row for each tree and each ancestor has one series of numbers
    if not lists_trees and (is_listed_tree & records.dam.notna()).sum() >= 3:
        return True  # the file gives those numbers other mothers than the table does

    both = pd.concat([rows, records])
    codes, names = pd.factorize(both[_PEDIGREE_COLUMNS].to_numpy(dtype=object).T.ravel())
    child, *parents = codes.reshape(3, -1)
    parent = np.concatenate(parents)
    child = np.tile(child, 2)[parent >= 0]
    parent = parent[parent >= 0]
    is_tree = _positions_in(names, trees) >= 0
    shared = np.unique(parent[is_tree[parent]])
    if 2 * np.isin(shared, child).sum() <= len(shared):
        return False  # the trees that are parents are mostly founders, or there are none

    # In one series, parents are mostly numbered before their offspring. Numbers that meet by chance make loops.
    numbered = _are_numbers(names)
    number = np.where(numbered, names, "0").astype(np.int64)
    if _others_fill_number_gaps(number[numbered & ~is_tree], number[is_tree], len(shared)):
        return False
    in_order = (number[parent] < number[child])[numbered[parent] & numbered[child]].mean()
    in_loops = _count_links_in_loops(child, parent, len(names))
    if in_loops and len(shared) < 3:
        return False  # the loop is refused as a data error
    if in_loops and _share_listed(rows.dam.to_numpy(), trees) >= _NEARLY_ALL:
        return True  # nearly every mother would be a tree of the trial, so there would be no first generation
    founders_first = 2 * np.sum(number[~is_tree] < number[shared].min()) > np.sum(~is_tree)
    if in_order >= 0.99 and founders_first and not in_loops:
        return False
    if _fewer_loops_than_by_chance(in_loops, child, parent, is_tree):
        return False
    if in_loops and in_order < _NEARLY_ALL:
        return True
    raise InputError(
        f"{source}: {len(shared):,} parents have the number of a tree, such as {first_few(names[shared], 3)}. Are they "
        "those trees? If so, add --numbering shared. If parents and trees are numbered separately, add "
        "--numbering separate."
    )


def _others_fill_number_gaps(others: np.ndarray, trees: np.ndarray, parents_among_trees: int) -> bool:
    """Whether the id numbers of the ``others`` (ancestors) fill most gaps between the id numbers of the ``trees``.

    That shows that both are numbered in one series. The others must fill far more gaps than chance would, judging by
    how many of the trees' numbers are also parents' numbers.
    """
    gaps = np.ptp(trees) + 1 - len(trees)
    filled = np.count_nonzero((others > trees.min()) & (others < trees.max()))
    return bool(filled >= 10 and filled / gaps > max(0.5, 2 * parents_among_trees / len(trees)))


def _count_links_in_loops(child: np.ndarray, parent: np.ndarray, individuals: int) -> int:
    """How many links of a pedigree lie on a loop, in which an individual is its own ancestor.

    ``child`` and ``parent`` (links,) are codes below ``individuals``.
    """
    descent = sparse.csr_array((np.ones(len(child)), (child, parent)), (individuals, individuals))
    loop = connected_components(descent, connection="strong")[1]
    return int(np.count_nonzero(loop[child] == loop[parent]))


def _fewer_loops_than_by_chance(
    in_loops: int, child: np.ndarray, parent: np.ndarray, is_tree: np.ndarray
) -> bool:
    """Whether a pedigree has fewer links on loops (``in_loops``) than after every one of many random renumberings.

    A renumbering shuffles which of the trees (mask ``is_tree``) are the parents. ``child`` and ``parent`` are the
    links.
    """
    rng = np.random.default_rng(0)
    drawn = np.arange(len(is_tree))
    for _ in range(_SHUFFLES):
        drawn[is_tree] = rng.permutation(drawn[is_tree])
        if _count_links_in_loops(child, drawn[parent], len(is_tree)) <= in_loops:
            return False
    return True
