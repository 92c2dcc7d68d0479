"""A trial's records, matched to its pedigree or markers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from hsinet.breeding.relatives.kinship import Genomic, Kinship
from hsinet.breeding.relatives.markers import MOST_INDIVIDUALS, read_markers
from hsinet.breeding.relatives.pedigree import keys, pedigree_of, read_pedigree
from hsinet.breeding.terms import Terms
from hsinet.errors import InputError, some
from hsinet.formats.tables.labels import lookalikes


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
            parent = _find(self.prefix + families, self.kinship.names)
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
    note: Callable[[str], None],
) -> Relatives:
    """Match rows by their individuals' ``ids`` or by their ``groups``, whichever the file names.

    Groups and ``sires`` are None where unknown. ``recorded`` masks the rows that have a value.
    """
    if terms.markers is not None:
        genomic, notes = read_markers(terms.markers, terms.encoding)
        for sentence in notes:
            note(sentence)
        by_id = _by_id(ids, groups, genomic.names)
        names = _matched("--markers", ids if by_id else groups, recorded, genomic.names, note)
        genomic = _with_unrelated(
            genomic, pd.unique(names[(_find(names, genomic.names) < 0) & pd.notna(names)])
        )
        return Relatives(genomic, _find(names, genomic.names), "members" if by_id else "genotype")

    records = [] if terms.pedigree is None else [read_pedigree(terms.pedigree, terms.encoding)]
    parents: dict[str, np.ndarray | None] = {"dam": None, "sire": None}
    prefix = ""
    if sires is not None:
        if not records and _numbered_separately(ids, groups):
            prefix = "parent "
            note("Parents and trees are numbered separately, so parent 7 is not taken for tree 7.")
            groups, sires = (
                np.array([name and prefix + name for name in side], object) for side in (groups, sires)
            )
        names, group_is, parents = ids, "parent", {"dam": groups, "sire": sires}
        listed = records[0].id.to_numpy() if records else None
        if listed is not None and (_find(np.r_[ids, groups, sires], listed) < 0).all():
            raise InputError(
                f"--pedigree names none of the trees or parents in {source}: it has {some(listed, 3)}."
            )
    else:
        listed = pd.unique(records[0][["id", "dam", "sire"]].to_numpy(dtype=object).ravel("F"))
        listed = listed[pd.notna(listed)]
        side = _side_of_groups(records[0], ids, groups)
        by_id = bool(side) or _by_id(ids, groups, listed)
        names, group_is = (ids, "parent" if side else "members") if by_id else (groups, "genotype")
        if side:
            parents[side] = groups
        else:
            _matched("--pedigree", names, recorded, listed, note)
    rows = pd.DataFrame({"id": names, **parents, "source": source}, dtype=object)
    pedigree = pedigree_of(pd.concat([*records, rows[pd.notna(names)]], ignore_index=True))
    for first, second in lookalikes(pedigree.names):
        note(f"In the pedigree, names as alike as {first!r} and {second!r} are taken for two individuals.")
    individual = _find(names, pedigree.names)
    if sires is not None and (both := np.intersect1d(individual, pedigree.parents)).size:
        note(
            f"{len(both):,} trees are also parents in the trial, as their ids say: {some(pedigree.names[both], 3)}."
        )
    return Relatives(pedigree, individual, group_is, prefix)


def _numbered_separately(ids: np.ndarray, dams: np.ndarray) -> bool:
    """Whether the dams' numbers are those of trees that have dams themselves, as no generations could be."""
    known = pd.notna(dams)
    distinct = pd.unique(dams[known])
    shared = distinct[_find(distinct, ids[known]) >= 0]
    return len(shared) >= max(3, 0.9 * len(distinct)) and all(name.isdecimal() for name in shared)


def _find(names: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """Where each name stands in ``listed``, or −1."""
    known = pd.Index(keys(listed), dtype=object)
    first = np.flatnonzero(~known.duplicated())
    return np.append(first, -1)[known[first].get_indexer(keys(names))]


def _by_id(ids: np.ndarray, groups: np.ndarray, listed: np.ndarray) -> bool:
    """Whether a file is about individuals. Numbers that are both plots' and lines' are taken for the lines'."""
    groups = pd.unique(groups[pd.notna(groups)])
    of_ids, of_groups = ((_find(names, listed) >= 0).mean() for names in (pd.unique(ids), groups))
    if of_groups >= 0.5 and (_find(groups, ids) >= 0).mean() >= 0.5:
        return False
    return bool(of_ids >= 0.5 or of_ids > of_groups)


def _side_of_groups(records: pd.DataFrame, ids: np.ndarray, groups: np.ndarray) -> str | None:
    """``dam`` or ``sire``, if that is what the groups are to most of the rows that the pedigree lists."""
    row = _find(ids, records.id.to_numpy())
    listed = (row >= 0) & pd.notna(groups)
    for side in ("dam", "sire") if 2 * listed.sum() >= pd.notna(groups).sum() else ():
        if (keys(records[side].to_numpy()[row[listed]]) == keys(groups[listed])).mean() > 0.5:
            return side
    return None


def _matched(
    flag: str, names: np.ndarray, recorded: np.ndarray, listed: np.ndarray, note: Callable[[str], None]
) -> np.ndarray:
    """The names, if the file has at least half of those with a value."""
    wanted = pd.unique(names[pd.notna(names) & (recorded | ~recorded.any())])
    absent = wanted[_find(wanted, listed) < 0]
    if 2 * len(absent) > len(wanted):
        raise InputError(
            f"{flag} lacks {len(absent):,} of the trial's {len(wanted):,} names, such as {some(absent, 3)}; it has "
            f"{some(listed, 3)}. It needs a row for each group or each id, spelt as in the table."
        )
    if len(absent):
        note(f"{flag} lacks {some(absent)}: they count as unrelated to all others.")
    return names


def _with_unrelated(genomic: Genomic, names: np.ndarray) -> Genomic:
    if not len(names):
        return genomic
    if len(genomic.names) + len(names) > MOST_INDIVIDUALS:
        raise InputError(
            f"--markers takes at most {MOST_INDIVIDUALS:,} individuals, with those that it lacks."
        )
    relationships = linalg.block_diag(genomic.relationships, np.eye(len(names)))
    return Genomic(np.r_[genomic.names, names], relationships, genomic.markers)
