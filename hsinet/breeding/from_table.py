"""From a table's rows to a trial's trees: what is left out, and which rows are one tree."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hsinet.breeding.cells import Design
from hsinet.breeding.design.building import model_of
from hsinet.breeding.design.factors import Factors, coded, crossed, two_roles
from hsinet.breeding.relatives.matching import relatives_of
from hsinet.breeding.terms import Terms
from hsinet.breeding.trial import Trial
from hsinet.data.samples import complete_rows, first_cut, refuse_cut
from hsinet.errors import InputError, some
from hsinet.formats.tables import Table

MOST_BLOCKS, MOST_CELLS = 2_000, 10_000_000
Note = Callable[[str], None]
_OCCASIONS = ("fixed", "covariate", "random")


def trial_of(table: Table, targets: Sequence[str], terms: Terms, auxiliary: Sequence[str] = ()) -> Trial:
    """Gather the rows that have a family, and a place in the design if they have lab values, into trees."""
    note, factors = table.note, Factors.of(table, terms)
    traits = list(dict.fromkeys(map(table.column, targets)))
    roles = [*traits, *map(table.column, auxiliary), *factors.used]
    if twice := [name for name in roles if roles.count(name) > 1]:
        raise two_roles(twice[0])
    numbers = np.column_stack([np.empty((len(table), 0)), *map(table.numbers, [*traits, *auxiliary])])
    assayed = ~np.isnan(numbers[:, : len(traits)]).all(1)
    groups, ids = factors.columns[factors.group], _individuals(table, factors, terms.related)

    # Candidates need no place to be ranked, and a tree in a pedigree needs no family.
    needed = factors.of_flags("site", "block", "subject", *_OCCASIONS)
    lacking = {repr(name): pd.isna(labels) & assayed for name, labels in needed.items()}
    homeless, relatives = pd.isna(groups), None
    if terms.related and not homeless.all():
        relatives = relatives_of(terms, ids, groups, factors.only("sire"), assayed, table.source, note)
        homeless = homeless & (relatives.individual < 0)
    kept = complete_rows(
        table,
        {repr(terms.group): homeless, **lacking},
        lambda what, rows: (
            f"Left out {rows.sum()} rows with no {what}; the first is {table.where(int(rows.argmax()))}."
        ),
    )
    if not (kept & pd.notna(groups)).any():
        raise InputError(f"{table.source}: no row has a value in {some([terms.group, *needed])}.")
    rows = np.flatnonzero(kept)[np.argsort(pd.isna(groups[kept]), kind="stable")]
    table, numbers, factors = table.take(rows), numbers[rows], factors[rows]
    _refuse_straddling(table, factors)
    place = factors.only("place")
    place, blocks = coded(
        np.full(len(rows), "", object) if place is None else np.where(pd.isna(place), "", place)
    )
    family, families = coded(groups[rows])
    if len(blocks) > MOST_BLOCKS or len(families) * len(blocks) > MOST_CELLS:
        raise InputError(
            f"{table.source}: {len(families):,} families in {len(blocks):,} blocks are past the limit of "
            f"{MOST_BLOCKS:,} blocks and {MOST_CELLS:,} family×block cells. Check --group and --block."
        )

    tree = _trees(table, factors, crossed(family, place), numbers[:, : len(traits)], terms.related)
    first = np.unique(tree, return_index=True)[1]
    rows, design = rows[first], Design(family[first], place[first], len(families), len(blocks))
    if relatives is not None:
        relatives = replace(relatives, individual=relatives.individual[rows])
    model = model_of(factors[first], design, families, ids[rows], relatives, terms.plots)
    values, others = np.hsplit(_means(numbers, tree), [len(traits)])
    trees = slice(np.count_nonzero(design.family >= 0))
    return Trial(
        design[trees], families, blocks, traits, values[trees], _means(table.spectra, tree)[trees], table.bands,
        others[trees], tuple(auxiliary), ids[rows][trees], rows, values[trees.stop :], terms, factors[first], model,
    )  # fmt: skip


def _individuals(table: Table, factors: Factors, related: bool) -> np.ndarray:
    """Each row's individual: its subject, or else its id, or else its number."""
    names = table.ids if (subjects := factors.only("subject")) is None else subjects
    if names is None or (
        not related and _same(names, factors.columns[factors.group]) and not pd.Index(names).is_unique
    ):
        names = np.full(len(table), None)  # ids that name clones or lines do not tell their trees apart
    names = names.copy()
    nameless = pd.isna(names)
    names[nameless] = [f"row {row + 1}" for row in table.rows[nameless].tolist()]
    return names


def _same(names: np.ndarray, others: np.ndarray | None) -> bool:
    return others is not None and np.array_equal(names, others)


def _refuse_straddling(table: Table, factors: Factors) -> None:
    """Refuse an individual in two families or places."""
    group, groups = factors.group, factors.columns[factors.group]
    for subject, subjects in factors.of_flags("subject").items():
        for name, labels in {group: groups, **factors.of_flags("place")}.items():
            cure = f"If those are two individuals, write --subject {name}:{subject}."
            cure += "" if name == group else " Name the occasions of measuring with --fixed."
            refuse_cut(table, subjects, labels, subject, name, cure)


def _trees(table: Table, factors: Factors, cell: np.ndarray, values: np.ndarray, related: bool) -> np.ndarray:
    """Number the rows, so that the repeat scans of a tree on one occasion share a number."""
    groups, subjects = factors.columns[factors.group], factors.only("subject")
    occasion = crossed(cell, *factors.of_flags("subject", *_OCCASIONS).values())
    tree = np.arange(len(table))
    if table.ids is not None and not any(_same(table.ids, names) for names in (groups, subjects)):
        tree = _trees_by_id(table, factors, cell, occasion, values)
    if related:
        return tree
    first = np.unique(tree, return_index=True)[1]
    return _without_copies(occasion[first], crossed(groups)[first], _means(values, tree), table.note)[tree]


def _means(values: np.ndarray, tree: np.ndarray) -> np.ndarray:
    """Each tree's mean (trees, columns). Trees are numbered in the order in which they first appear."""
    return values if tree[-1] == len(tree) - 1 else pd.DataFrame(values).groupby(tree).mean().to_numpy()


def _trees_by_id(
    table: Table, factors: Factors, cell: np.ndarray, occasion: np.ndarray, values: np.ndarray
) -> np.ndarray:
    named, note = pd.factorize(table.ids)[0], table.note
    tree = pd.factorize(np.where(named < 0, -1 - np.arange(len(named)), named))[0]
    if tree[-1] == len(tree) - 1:  # no id comes twice
        return tree
    if cut := first_cut(tree, cell):
        raise InputError(
            f"{table.where(cut[0])} has the id of {table.where(cut[1])}, but another family or "
            "block. Rows that share an id are repeat scans of one tree: correct the row, or name with --id a "
            "column that differs between trees."
        )
    if cut := first_cut(tree, occasion):
        if factors.only("subject") is None:
            raise InputError(
                f"{table.where(cut[0])} has the id of {table.where(cut[1])}, but differs in the design's columns. "
                "If one tree was measured repeatedly, name the column of ids with --subject."
            )
        tree = crossed(tree, occasion)
    note("Rows that share an id are repeat scans: they are averaged, and count once.")
    if differing := (pd.DataFrame(values).groupby(tree).nunique() > 1).any(axis=1).sum():
        note(f"The rows of {differing} ids hold different lab values, which were averaged.")
    return tree


def _without_copies(cell: np.ndarray, family: np.ndarray, values: np.ndarray, note: Note) -> np.ndarray:
    """Join rows that carry copies of one sample's lab values, which would pass for replication.

    They are copies if most rows equal another of their cell, and the values vary too finely for chance to do that.
    """
    rows = np.arange(len(cell))
    assayed = ~np.isnan(values).all(1)
    record = pd.DataFrame(values[assayed]).groupby(list(range(values.shape[1])), dropna=False).ngroup()
    if len(record) < 6:
        return rows
    sample = pd.factorize(cell[assayed] * len(cell) + record.to_numpy())[0]
    first = np.unique(sample, return_index=True)[1]
    twinned = np.mean(np.bincount(sample)[sample] > 1)
    tally = np.bincount(record.to_numpy()[first])
    chance = (tally * (tally - 1)).sum() / max(1, len(first) * (len(first) - 1))  # that two samples agree
    per_cell = len(np.unique(cell[assayed]))
    expected = 1 - (1 - chance) ** (len(sample) / per_cell - 1)
    replicated = len(first) > len(np.unique(family[assayed]))
    if twinned < 0.5 or expected > twinned / 4 or not replicated:
        return rows
    note(
        f"{len(sample)} rows hold copies of {len(first)} sets of lab values within a family and block. Each set "
        "counts once, as repeat scans of one sample do. To say which rows are one sample, use --id."
    )
    rows[assayed] = -1 - sample
    return pd.factorize(rows)[0]
