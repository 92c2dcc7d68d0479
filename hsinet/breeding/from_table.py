"""From a table's rows to a trial's trees: what is left out, and which rows are one tree."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from hsinet.breeding.cells import Design
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError, some
from hsinet.evaluation.groups import complete_rows, first_cut
from hsinet.formats.tables import Table

MOST_BLOCKS, MOST_CELLS = 2_000, 10_000_000
Note = Callable[[str], None]


def trial_of(
    table: Table,
    targets: Sequence[str],
    group: str,
    block: str | None,
    auxiliary: Sequence[str] = (),
) -> Trial:
    """Gather the rows that have a family, and a block if they have lab values, into trees."""
    note = table.note
    traits = list(dict.fromkeys(map(table.column, targets)))
    roles = [*traits, *(table.column(name) for name in (group, block, *auxiliary) if name is not None)]
    if twice := [name for name in roles if roles.count(name) > 1]:
        raise InputError(f"{twice[0]!r} is named for two roles. Give each flag a column of its own.")
    numbers = np.column_stack([np.empty((len(table), 0)), *map(table.numbers, [*traits, *auxiliary])])
    family = table.groups(group)
    place = np.full(len(table), "", dtype=object) if block is None else table.labels(block)
    assayed = ~np.isnan(numbers[:, : len(traits)]).all(1)
    place = np.where(pd.isna(place) & ~assayed, "", place)  # candidates need no block to be ranked

    kept = complete_rows(
        table,
        {repr(group): pd.isna(family), repr(block): pd.isna(place)},
        lambda what, rows: (
            f"Left out {rows.sum()} rows with no {what}; the first is {table.where(int(rows.argmax()))}."
        ),
    )
    if not kept.any():
        raise InputError(f"{table.source}: no row has a value in {some(filter(None, (group, block)))}.")
    table, numbers = table.take(kept), numbers[kept]
    (family, families), (place, blocks) = _codes(family[kept]), _codes(place[kept])
    if len(blocks) > MOST_BLOCKS or len(families) * len(blocks) > MOST_CELLS:
        raise InputError(
            f"{table.source}: {len(families):,} families in {len(blocks):,} blocks are past the limit of "
            f"{MOST_BLOCKS:,} blocks and {MOST_CELLS:,} family×block cells. Check --group and --block."
        )

    cell = family * len(blocks) + place
    by_id = table.ids is not None and not np.array_equal(table.ids, families[family])
    tree = _trees_by_id(table, cell, numbers[:, : len(traits)], note) if by_id else np.arange(len(table))
    first = np.unique(tree, return_index=True)[1]
    tree = _without_copies(cell[first], family[first], _means(numbers[:, : len(traits)], tree), note)[tree]
    first = np.unique(tree, return_index=True)[1]
    values, others = np.hsplit(_means(numbers, tree), [len(traits)])
    design = Design(family[first], place[first], len(families), len(blocks))
    spectra = _means(table.spectra, tree)
    return Trial(design, families, blocks, traits, values, spectra, table.bands, others, tuple(auxiliary))


def _codes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes into the names, which are sorted as people count: F2 before F10."""

    def order(name: str) -> tuple[list[str], str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name

    names = np.array(sorted(pd.unique(labels), key=order), dtype=object)
    return pd.Index(names).get_indexer(labels), names


def _means(values: np.ndarray, tree: np.ndarray) -> np.ndarray:
    """Each tree's mean (trees, columns). Trees are numbered in the order in which they first appear."""
    return values if tree[-1] == len(tree) - 1 else pd.DataFrame(values).groupby(tree).mean().to_numpy()


def _trees_by_id(table: Table, cell: np.ndarray, values: np.ndarray, note: Note) -> np.ndarray:
    named = pd.factorize(table.ids)[0]
    tree = pd.factorize(np.where(named < 0, -1 - np.arange(len(named)), named))[0]
    if tree[-1] == len(tree) - 1:  # no id comes twice
        return tree
    if cut := first_cut(tree, cell):
        raise InputError(
            f"{table.where(cut[0])} has the id of {table.where(cut[1])}, but another family or "
            "block. Rows that share an id are repeat scans of one tree: correct the row, or name with --id a "
            "column that differs between trees."
        )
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
