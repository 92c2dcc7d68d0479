"""From a table's rows to a trial: its trees, and which rows are left out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Design
from hsinet.breeding.terms import (
    Factors,
    Terms,
    coded,
    headers,
    names_testers,
    nests,
    pair_codes,
    parents_of_rows,
    refuse_two_roles,
)
from hsinet.breeding.trial import Trial
from hsinet.data.columns import (
    Role,
    Words,
    columns_with_role,
    guessed_groups,
    header_words,
    individual_columns,
    role_of,
    with_yes_or_no_as_numbers,
)
from hsinet.data.copies import crossed
from hsinet.data.samples import Rows, complete_rows, first_cut, id_codes, refuse_cut
from hsinet.errors import InputError, some
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import chosen_rows, header_in

if TYPE_CHECKING:  # the model and the relatives need SciPy, which a saved model does without
    from hsinet.breeding.mixed_model import MixedModel

MOST_BLOCKS = 2_000
MOST_CELLS = 10_000_000
_FEW_CELLS = 0.25  # as a share of all the family×block cells
Note = Callable[[str], None]
_OCCASIONS = ("fixed", "covariate", "random")


def trial_of(table: Table, targets: Sequence[str], terms: Terms, auxiliary: Sequence[str] = ()) -> Trial:
    """Gather the rows that have a family, and a place in the design if they have lab values, into trees."""
    note = table.note
    traits = list(dict.fromkeys(map(table.column, targets)))
    table = with_yes_or_no_as_numbers(table, traits)
    if terms.sire and _are_plots_of_crosses(table, terms):
        terms = terms.as_crosses()
    if terms.from_sire:
        note(
            f"The rows are taken for plots of crosses between {some(terms.parent)}, so both parents are ranked. If "
            "each row is a single tree, add a column 'tree' that names it."
        )
    factors = Factors.of(table, terms, [*traits, *map(table.column, auxiliary)])
    refuse_two_roles([*traits, *map(table.column, auxiliary), *factors.used])
    numbers = np.column_stack([np.empty((len(table), 0)), *map(table.numbers, [*traits, *auxiliary])])
    assayed = ~np.isnan(numbers[:, : len(traits)]).all(1)
    is_check = _rows_of(table, "--check", terms.check, False)
    is_candidate = _rows_of(table, "--candidates", terms.candidates, True)
    if terms.parent and terms.check:
        factors = _with_checks_as_parents(table, terms, factors, is_check)
    groups = factors.columns[factors.group]
    ids = _individuals(table, factors, terms.related)

    # Candidates need no place to be ranked, and a tree in a pedigree needs no family.
    needed = factors.of_flags("site", "block", "subject", *_OCCASIONS)
    lacking = {repr(name): pd.isna(labels) & assayed for name, labels in needed.items()}
    lacks_group = pd.isna(groups)
    relatives = None
    if terms.parent:
        lacking["parents"] = (
            np.all([pd.isna(names) for names in factors.of_flags("parent").values()], 0) & ~lacks_group
        )
        if terms.related and not lacks_group.all():
            from hsinet.breeding.relatives.matching import relatives_of

            both = np.concatenate(list(factors.of_flags("parent").values()))
            known = pd.notna(both)
            relatives = relatives_of(terms, both, both, None, known & np.tile(assayed, 2), table.source, note)
            relatives = replace(relatives, individual=relatives.individual.reshape(2, -1).T)
    elif terms.related and not lacks_group.all():
        from hsinet.breeding.relatives.matching import relatives_of

        relatives = relatives_of(terms, ids, groups, factors.only("sire"), assayed, table.source, note)
        lacks_group = lacks_group & (relatives.individual < 0)
    kept = complete_rows(
        table,
        {repr(terms.group): lacks_group, **lacking},
        lambda what, rows: (
            f"Left out {rows.sum()} rows with no {what}; the first is {table.where(int(rows.argmax()))}."
        ),
    )
    if not (kept & pd.notna(groups)).any():
        raise InputError(f"{table.source}: no row has a value in {some([terms.group, *needed])}.")
    rows = np.flatnonzero(kept)[np.argsort(pd.isna(groups[kept]), kind="stable")]
    table = table.take(rows)
    numbers = numbers[rows]
    factors = factors[rows]
    _refuse_conflicting_rows(table, factors)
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

    # A pedigree or markers that name the ids vouch for each of them.
    individual = relatives.individual[rows] if relatives and terms.sources and not terms.parent else None
    tree, spectra = _trees(table, factors, family, place, numbers[:, : len(traits)], individual)
    first = np.unique(tree, return_index=True)[1]
    checks = np.isin(np.arange(len(families)), family[is_check[rows]])
    if terms.check and not checks.any():
        raise InputError(
            f"{table.source}: the rows of --check have no {terms.group!r}, or no place in the design."
        )
    candidate_records = np.bincount(tree, is_candidate[rows] & ~is_check[rows]) > 0
    candidate_records &= ~np.append(checks, False)[family[first]]
    if not candidate_records.any():
        raise InputError(f"{table.source}: --check and --candidates leave no candidate. Check their values.")
    rows = rows[first]
    design = Design(family[first], place[first], len(families), len(blocks))
    if relatives is not None:
        relatives = replace(relatives, individual=relatives.individual[rows])
    factors = factors[first]
    words = Words.of(table, factors.group, bool(terms.parent))
    if terms.block and terms.plots and words.record == "plot" and _few_share_a_block(design, factors):
        terms = replace(terms, plots=False)
        if f"{factors.group}:{factors.named['block'][-1]}" not in factors.named["random"]:
            note(words.reworded("Family×block is left out, as most families have one plot in each block."))

    @cache
    def get_model() -> "MixedModel":
        from hsinet.breeding.model_terms import model_of

        return model_of(factors, design, families, ids[rows], relatives, terms)

    values, others = np.hsplit(_means(numbers, tree), [len(traits)])
    trees = slice(np.count_nonzero(design.family >= 0))
    return Trial(
        design[trees], families, blocks, traits, values[trees], _means(spectra, tree)[trees], table.bands,
        others[trees], tuple(auxiliary), ids[rows][trees], rows, values[trees.stop :], terms, factors, get_model,
        checks, candidate_records, words,
    )  # fmt: skip


def _few_share_a_block(design: Design, factors: Factors) -> bool:
    """Whether only a few groups have several records in a block, as checks do, or only reciprocal crosses.

    Those records are then plots of their own. Family×block stands for a plot that several records share.
    """
    if nests(crossed(design.family, design.block), np.arange(len(design.family))):
        return False
    cells = crossed(design.family, design.block, *factors.of_flags("parent").values())
    return bool((np.bincount(cells) > 1).mean() < _FEW_CELLS)


def _rows_of(table: Table, flag: str, conditions: Sequence[str], default: bool) -> np.ndarray:
    """(rows,) which rows meet a flag's conditions; all ``default`` if it has none."""
    return chosen_rows(table, flag, conditions) if conditions else np.full(len(table), default)


def may_be_plots_of_crosses(table: Table, terms: Terms) -> bool:
    """Whether rows with a ``sire`` need not be single trees: no column names them, and they have both parents."""
    if (
        not terms.sire
        or terms.subject
        or terms.numbering
        or individual_columns(table)
        or not table.find(terms.group)
    ):
        return False
    known = _known_parents(table, terms)
    names_trees = table.ids is not None and not _plot_columns(table, terms)
    return not names_trees and bool((known[:, 0] == known[:, 1]).all())


def _known_parents(table: Table, terms: Terms) -> np.ndarray:
    """(rows, 2) whether each row has its ``group``, and its ``sire``."""
    return np.asarray(pd.notna(parents_of_rows(table, replace(terms.as_crosses(), numbering="shared"))))


def _plot_columns(table: Table, terms: Terms) -> list[str]:
    """The columns that name each row as a plot, or each cross as one genotype, such as a hybrid."""
    parents = [table.column(name) for name in terms.as_crosses().parent]
    known = _known_parents(table, terms).all(1)
    found = []
    for name in set(columns_with_role(table, Role.PLOT, Role.GENOTYPE)) - set(parents):
        if role_of(name) is Role.PLOT:
            is_named = nests(_codes(table, [*parents, *terms.places, name]), np.arange(len(table)))
        else:
            is_named = nests(_codes(table, parents)[known], _codes(table, [name])[known])
        if is_named:
            found.append(name)
    return found


def _are_plots_of_crosses(table: Table, terms: Terms) -> bool:
    """Whether the columns show that rows with a ``sire`` are plots of crosses, and not single trees.

    They do if they name plots or hybrids; or if a parent is called a line or a tester; or if the parents are called
    female and male, as in crops, and no cross has two rows in one place.
    """
    if not may_be_plots_of_crosses(table, terms):
        return False
    crosses = terms.as_crosses()
    if _plot_columns(table, terms) or Role.GENOTYPE in map(role_of, crosses.parent) or names_testers(crosses):
        return True
    has_crop_names = all({"female", "male"}.intersection(header_words(name)) for name in crosses.parent)
    cells = _codes(table, [*crosses.parent, *terms.places, *terms.fixed])
    return has_crop_names and nests(cells, np.arange(len(table)))


def _codes(table: Table, factors: Sequence[str]) -> np.ndarray:
    """(rows,) a code for each combination of these columns' cells."""
    return crossed(*(table.facts[name].to_numpy() for factor in factors for name in headers(table, factor)))


def _with_checks_as_parents(table: Table, terms: Terms, factors: Factors, is_check: np.ndarray) -> Factors:
    """The factors, in which a check without parents is both its own parents.

    Where no ``group`` names it, a column such as ``hybrid`` does, or else the column of ``check``.
    """
    parents = factors.of_flags("parent")
    lacks_both = is_check & np.all([pd.isna(names) for names in parents.values()], 0)
    groups = factors.columns[factors.group]
    for column in [*columns_with_role(table, Role.GENOTYPE, Role.FAMILY), header_in(table, terms.check[0])]:
        if column:
            groups = np.where(lacks_both & pd.isna(groups), guessed_groups(table, column), groups)
    own = {name: np.where(lacks_both, groups, names) for name, names in parents.items()}
    return replace(factors, columns=factors.columns | own | {factors.group: groups})


def _individuals(table: Table, factors: Factors, related: bool) -> np.ndarray:
    """Each row's individual: its subject, or else its id, or else its number."""
    names = table.ids if (subjects := factors.only("subject")) is None else subjects
    names_groups = not related and _same(factors.columns[factors.group], names)
    if names is None or (names_groups and not pd.Index(names).is_unique):
        names = np.full(len(table), None)  # ids that name clones or lines do not tell their trees apart
    names = names.copy()
    nameless = pd.isna(names)
    names[nameless] = [f"row {row + 1}" for row in table.rows[nameless].tolist()]
    return names


def _same(names: np.ndarray, others: np.ndarray | None) -> bool:
    return others is not None and np.array_equal(names, others)


def _refuse_conflicting_rows(table: Table, factors: Factors) -> None:
    """Refuse a cross with two pairs of parents, and an individual in two families or places."""
    group = factors.group
    groups = factors.columns[factors.group]
    if parents := factors.of_flags("parent"):
        pair = pair_codes(np.column_stack(list(parents.values())))
        if cut := first_cut(crossed(groups), pair):
            raise InputError(
                f"{table.where(cut[0])} has the {group!r} of {table.where(cut[1])}, but other parents. Correct the "
                "row, or leave out --group: crosses are then named after their parents."
            )
    for subject, subjects in factors.of_flags("subject").items():
        for name, labels in {group: groups, **factors.of_flags("place")}.items():
            cure = f"If those are two individuals, write --subject {name}:{subject}."
            cure += "" if name == group else " Name the occasions of measuring with --fixed."
            refuse_cut(table, subjects, labels, subject, name, cure)


def _trees(
    table: Table,
    factors: Factors,
    family: np.ndarray,
    place: np.ndarray,
    values: np.ndarray,
    individual: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Number the rows, so that the repeat scans of a tree on one occasion share a number. Also the spectra to use."""
    groups = factors.columns[factors.group]
    subjects = factors.only("subject")
    cell = crossed(family, place)
    occasion = crossed(cell, *factors.of_flags("subject", *_OCCASIONS).values())
    known = np.arange(len(table))
    if table.ids is not None and not any(_same(table.ids, names) for names in (groups, subjects)):
        known = _trees_by_id(table, factors, cell, occasion, values)
    if not values.shape[1]:
        return known, table.spectra
    occasion = crossed(occasion, *factors.of_flags("sire").values())
    if individual is not None:
        occasion = crossed(occasion, individual)
    tree, misplaced = Rows.of(table, list(values.T)).records(known, family, place, occasion)
    if tree.max() < known.max():
        table.note(
            f"{known.max() - tree.max():,} rows are copies of others in their family and block, as their lab values "
            "or spectra show. Each sample counts once. To say which rows are one sample, use --id."
        )
    if not misplaced.any():
        return tree, table.spectra
    table.note(
        f"{misplaced.sum():,} rows repeat the spectrum and the lab values of a row of another family, so their "
        f"spectra are not used. The first is {table.where(int(misplaced.argmax()))}."
    )
    return tree, np.where(misplaced[:, None], np.nan, table.spectra)


def _means(values: np.ndarray, tree: np.ndarray) -> np.ndarray:
    """Each tree's mean (trees, columns). Trees are numbered in the order in which they first appear."""
    return values if tree[-1] == len(tree) - 1 else pd.DataFrame(values).groupby(tree).mean().to_numpy()


def _trees_by_id(
    table: Table, factors: Factors, cell: np.ndarray, occasion: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """(rows,) a code for each tree, so that rows which share an id on one occasion are its repeat scans."""
    assert table.ids is not None
    tree = id_codes(table.ids)
    note = table.note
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
