"""Builds a :class:`Trial` from a table: it leaves out incomplete rows, and merges repeat scans into trees."""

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
    encode_labels,
    factor_headers,
    has_tester_column,
    is_nested_in,
    pair_codes,
    parents_by_row,
    refuse_two_roles,
)
from hsinet.breeding.trial import Trial
from hsinet.data.columns import (
    Role,
    TrialNouns,
    columns_with_role,
    encode_binary_traits,
    header_words,
    individual_columns,
    read_groups_leniently,
    role_of_header,
)
from hsinet.data.copies import combination_codes
from hsinet.data.samples import RepeatFinder, complete_rows, find_split_unit, id_codes, refuse_split_unit
from hsinet.errors import InputError, first_few
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import condition_column, rows_matching

if TYPE_CHECKING:  # the model and the relatives need SciPy, which a saved model does without
    from hsinet.breeding.mixed_model import MixedModel
    from hsinet.breeding.relatives.matching import Relatives

# The fast fit holds a dense matrix of blocks × blocks, and an array of families × blocks.
MAX_BLOCKS = 2_000
MAX_CELLS = 10_000_000
# The share of family×block cells that need several plots, for that term to be fitted.
_MIN_REPLICATED_CELLS = 0.25
# The columns of these flags may separate the repeated measures of one tree.
_OCCASION_FLAGS = ("fixed", "covariate", "random")
Note = Callable[[str], None]  # shows a note to the user


def build_trial(table: Table, targets: Sequence[str], terms: Terms, auxiliary: Sequence[str] = ()) -> Trial:
    """Build a :class:`Trial` from a table with a row for each tree, plot or scan.

    Repeat scans of one tree are averaged. A row is left out, with a note, if it has no family, or if it has lab values
    but lacks a design column.

    Args:
        table: The rows. Notes for the user are added to it.
        targets: The columns of the traits.
        terms: The design columns and the files of relatives.
        auxiliary: The columns of other measurements, which are carried along and not fitted.
    """
    traits = list(dict.fromkeys(map(table.column, targets)))
    table = encode_binary_traits(table, traits)
    if terms.sire and _are_plots_of_crosses(table, terms):
        terms = terms.as_crosses()
    if terms.from_sire:
        table.note(
            f"The rows are treated as plots of crosses between {first_few(terms.parent)}, so both parents are "
            "ranked. If each row is a single tree, add a column 'tree' with the trees' names."
        )
    measured = [*traits, *map(table.column, auxiliary)]
    factors = Factors.from_table(table, terms, measured)
    refuse_two_roles([*measured, *factors.used])
    numbers = np.column_stack([np.empty((len(table), 0)), *map(table.numbers, [*traits, *auxiliary])])
    is_assayed = ~np.isnan(numbers[:, : len(traits)]).all(1)
    is_check = _rows_meeting(table, "--check", terms.check, default=False)
    is_candidate = _rows_meeting(table, "--candidates", terms.candidates, default=True)
    if terms.parent and terms.check:
        factors = _with_checks_as_parents(table, terms, factors, is_check)
    ids = _individual_names(table, factors, terms.related)
    relatives = _match_relatives(table, terms, factors, ids, is_assayed)

    # From here on, the table has only the usable rows. ``rows`` holds their positions in the whole table.
    rows = _usable_rows(table, terms, factors, relatives, is_assayed)
    table = table.take(rows)
    numbers = numbers[rows]
    factors = factors[rows]
    _refuse_conflicting_rows(table, factors)
    block, blocks = _encode_blocks(factors, len(rows))
    family, families = encode_labels(factors.columns[factors.group])
    if len(blocks) > MAX_BLOCKS or len(families) * len(blocks) > MAX_CELLS:
        raise InputError(
            f"{table.source}: {len(families):,} families in {len(blocks):,} blocks are too many. The limits are "
            f"{MAX_BLOCKS:,} blocks and {MAX_CELLS:,} family×block cells. Check that --group and --block name the "
            "right columns."
        )

    # Rows that a pedigree or a marker file lists as different individuals are never merged as repeat scans.
    individual = relatives.individual[rows] if relatives and terms.sources and not terms.parent else None
    tree, spectra = _group_rows_into_trees(
        table, factors, family, block, numbers[:, : len(traits)], individual
    )
    first = np.unique(tree, return_index=True)[1]
    checks = np.isin(np.arange(len(families)), family[is_check[rows]])
    if terms.check and not checks.any():
        raise InputError(
            f"{table.source}: every row that --check selects lacks its {terms.group!r} or another design column. "
            "Fill in those cells."
        )
    candidate_records = np.bincount(tree, is_candidate[rows] & ~is_check[rows]) > 0
    candidate_records &= ~np.append(checks, False)[family[first]]
    if not candidate_records.any():
        raise InputError(
            f"{table.source}: --check and --candidates leave no candidate to rank. Check the values in those flags."
        )

    # From here on, there is one row for each record.
    rows = rows[first]
    design = Design(family[first], block[first], len(families), len(blocks))
    if relatives is not None:
        relatives = replace(relatives, individual=relatives.individual[rows])
    factors = factors[first]
    words = TrialNouns.from_table(table, factors.group, bool(terms.parent))
    if terms.block and terms.plots and words.record == "plot" and _has_few_replicated_cells(design, factors):
        terms = replace(terms, plots=False)
        if f"{factors.group}:{factors.named['block'][-1]}" not in factors.named["random"]:
            table.note(
                words.substitute_nouns(
                    "The family×block term is left out, as most families have one plot in each block."
                )
            )

    @cache
    def get_model() -> "MixedModel":
        from hsinet.breeding.model_terms import build_mixed_model

        return build_mixed_model(factors, design, families, ids[rows], relatives, terms)

    values, auxiliary_values = np.hsplit(_mean_by_tree(numbers, tree), [len(traits)])
    trees = slice(np.count_nonzero(design.family >= 0))
    return Trial(
        design=design[trees],
        families=families,
        blocks=blocks,
        traits=traits,
        values=values[trees],
        spectra=_mean_by_tree(spectra, tree)[trees],
        bands=table.bands,
        auxiliary=auxiliary_values[trees],
        auxiliary_names=tuple(auxiliary),
        ids=ids[rows][trees],
        rows=rows,
        values_without_family=values[trees.stop :],
        terms=terms,
        factors=factors,
        get_model=get_model,
        checks=checks,
        candidate_records=candidate_records,
        words=words,
    )


def _match_relatives(
    table: Table, terms: Terms, factors: Factors, ids: np.ndarray, is_assayed: np.ndarray
) -> "Relatives | None":
    """Match the table's rows to the pedigree, markers or kinship matrix. Returns None if the user gave none.

    For plots of crosses the two parents are matched, and the result's ``individual`` is (rows, 2).
    """
    groups = factors.columns[factors.group]
    if not terms.related or pd.isna(groups).all():
        return None
    from hsinet.breeding.relatives.matching import match_relatives

    if not terms.parent:
        sires = factors.single_column("sire")
        return match_relatives(terms, ids, groups, sires, is_assayed, table.source, table.note)
    parents = np.concatenate(list(factors.columns_for("parent").values()))
    has_value = pd.notna(parents) & np.tile(is_assayed, 2)
    relatives = match_relatives(terms, parents, parents, None, has_value, table.source, table.note)
    return replace(relatives, individual=relatives.individual.reshape(2, -1).T)


def _usable_rows(
    table: Table, terms: Terms, factors: Factors, relatives: "Relatives | None", is_assayed: np.ndarray
) -> np.ndarray:
    """The positions of the rows that the trial can use, with those that have no family last.

    A row needs a family, unless a file of relatives names it. It needs the other design columns only if it has lab
    values, since a candidate with only a spectrum can be ranked without them. A note says how many rows are left out.
    An ``InputError`` is raised if no row with a family remains.
    """
    groups = factors.columns[factors.group]
    needed = factors.columns_for("site", "block", "subject", *_OCCASION_FLAGS)
    lacking = {repr(name): pd.isna(labels) & is_assayed for name, labels in needed.items()}
    lacks_group = pd.isna(groups)
    if terms.parent:
        lacking["parents"] = _lacks_both_parents(factors) & ~lacks_group
    elif relatives is not None:
        lacks_group = lacks_group & (relatives.individual < 0)

    def describe(what: str, rows: np.ndarray) -> str:
        return f"Left out {rows.sum()} rows with no {what}; the first is {table.where(int(rows.argmax()))}."

    kept = complete_rows(table, {repr(terms.group): lacks_group, **lacking}, describe)
    if not (kept & pd.notna(groups)).any():
        raise InputError(
            f"{table.source}: no row has a value in {first_few([terms.group, *needed])}. Fill in the design "
            "columns, or check that the flags name the right ones."
        )
    return np.flatnonzero(kept)[np.argsort(pd.isna(groups[kept]), kind="stable")]


def _lacks_both_parents(factors: Factors) -> np.ndarray:
    """(rows,) which rows have an unknown parent in both columns of --parent."""
    return np.asarray(np.all([pd.isna(names) for names in factors.columns_for("parent").values()], 0))


def _encode_blocks(factors: Factors, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's block code, and the blocks' names. Rows without a site or a block share the empty name."""
    labels = factors.single_column("place")
    if labels is None:
        return encode_labels(np.full(rows, "", object))
    return encode_labels(np.where(pd.isna(labels), "", labels))


def _has_few_replicated_cells(design: Design, factors: Factors) -> bool:
    """Whether some, but only a few, groups have several records in one block, as checks or reciprocal crosses do.

    Such records are separate plots. A family×block term would be wrong, since it models one plot that several records
    share.
    """
    if is_nested_in(combination_codes(design.family, design.block), np.arange(len(design.family))):
        return False
    cells = combination_codes(design.family, design.block, *factors.columns_for("parent").values())
    return bool((np.bincount(cells) > 1).mean() < _MIN_REPLICATED_CELLS)


def _rows_meeting(table: Table, flag: str, conditions: Sequence[str], default: bool) -> np.ndarray:
    """(rows,) which rows meet the ``conditions`` of a flag such as --check. All are ``default`` if there are none."""
    return rows_matching(table, flag, conditions) if conditions else np.full(len(table), default)


def may_be_plots_of_crosses(table: Table, terms: Terms) -> bool:
    """Whether rows that were given with --group and --sire could be plots of crosses, and not single trees.

    They could if no column names single trees, and no row has only one of its two parents.
    """
    if not terms.sire or terms.subject or terms.numbering:
        return False
    if individual_columns(table) or not table.find(terms.group):
        return False
    has_mother, has_father = _has_parents(table, terms).T
    ids_name_trees = table.ids is not None and not _plot_columns(table, terms)
    return not ids_name_trees and bool((has_mother == has_father).all())


def _has_parents(table: Table, terms: Terms) -> np.ndarray:
    """(rows, 2) whether each row has a known mother (in --group), and a known father (in --sire)."""
    return np.asarray(pd.notna(parents_by_row(table, replace(terms.as_crosses(), numbering="shared"))))


def _plot_columns(table: Table, terms: Terms) -> list[str]:
    """The headers of the columns that name plots (a different one in each row) or hybrids (one for each cross)."""
    parents = [table.column(name) for name in terms.as_crosses().parent]
    known = _has_parents(table, terms).all(1)
    plot_columns = []
    for name in set(columns_with_role(table, Role.PLOT, Role.GENOTYPE)) - set(parents):
        if role_of_header(name) is Role.PLOT:
            is_named = is_nested_in(
                _combination_codes(table, [*parents, *terms.places, name]), np.arange(len(table))
            )
        else:
            is_named = is_nested_in(
                _combination_codes(table, parents)[known], _combination_codes(table, [name])[known]
            )
        if is_named:
            plot_columns.append(name)
    return plot_columns


def _are_plots_of_crosses(table: Table, terms: Terms) -> bool:
    """Whether the table's columns show that rows given with --sire are plots of crosses, and not single trees.

    Any of three signs is enough: a column names plots or hybrids; a column of parents is headed line or tester; or
    those columns are headed female and male, as in crops, and no cross has two rows in one block.
    """
    if not may_be_plots_of_crosses(table, terms):
        return False
    crosses = terms.as_crosses()
    if (
        _plot_columns(table, terms)
        or Role.GENOTYPE in map(role_of_header, crosses.parent)
        or has_tester_column(crosses)
    ):
        return True
    has_crop_names = all({"female", "male"}.intersection(header_words(name)) for name in crosses.parent)
    cells = _combination_codes(table, [*crosses.parent, *terms.places, *terms.fixed])
    return has_crop_names and is_nested_in(cells, np.arange(len(table)))


def _combination_codes(table: Table, factors: Sequence[str]) -> np.ndarray:
    """(rows,) an integer code for each distinct combination of values in the columns of ``factors``."""
    return combination_codes(
        *(table.facts[name].to_numpy() for factor in factors for name in factor_headers(table, factor))
    )


def _with_checks_as_parents(table: Table, terms: Terms, factors: Factors, is_check: np.ndarray) -> Factors:
    """A copy of ``factors`` in which each check variety without parents is its own mother and father.

    A check's name comes from --group, or else from a column such as ``hybrid``, or else from the column of --check.
    """
    parents = factors.columns_for("parent")
    lacks_both = is_check & _lacks_both_parents(factors)
    groups = factors.columns[factors.group]
    for column in [
        *columns_with_role(table, Role.GENOTYPE, Role.FAMILY),
        condition_column(table, terms.check[0]),
    ]:
        if column:
            groups = np.where(lacks_both & pd.isna(groups), read_groups_leniently(table, column), groups)
    new_parents = {name: np.where(lacks_both, groups, names) for name, names in parents.items()}
    return replace(factors, columns=factors.columns | new_parents | {factors.group: groups})


def _individual_names(table: Table, factors: Factors, related: bool) -> np.ndarray:
    """(rows,) the name of each row's individual: its --subject, or else its id, or else "row 7" for the 7th row.

    ``related`` says that the user gave relationships, such as a pedigree or markers.
    """
    subjects = factors.single_column("subject")
    names = table.ids if subjects is None else subjects
    names_groups = not related and _are_same_names(factors.columns[factors.group], names)
    if names is None or (names_groups and not pd.Index(names).is_unique):
        names = np.full(len(table), None)  # ids that name clones or lines do not identify single trees
    names = names.copy()
    nameless = pd.isna(names)
    names[nameless] = [f"row {row + 1}" for row in table.rows[nameless].tolist()]
    return names


def _are_same_names(names: np.ndarray, others: np.ndarray | None) -> bool:
    """Whether ``others`` is given, and has the same name as ``names`` in every row."""
    return others is not None and np.array_equal(names, others)


def _refuse_conflicting_rows(table: Table, factors: Factors) -> None:
    """Raise an ``InputError`` if one cross has two pairs of parents, or one individual is in two families or blocks."""
    group = factors.group
    groups = factors.columns[factors.group]
    parents = factors.columns_for("parent")
    if parents:
        conflict = find_split_unit(
            combination_codes(groups), pair_codes(np.column_stack(list(parents.values())))
        )
        if conflict:
            raise InputError(
                f"{table.where(conflict[0])} has the same {group!r} as {table.where(conflict[1])}, but other parents. "
                "Correct the row, or leave out --group: crosses are then named after their parents."
            )
    for subject, subjects in factors.columns_for("subject").items():
        for name, labels in {group: groups, **factors.columns_for("place")}.items():
            advice = f"If those are two individuals, write --subject {name}:{subject}."
            advice += (
                ""
                if name == group
                else " If the column holds dates, name it with --fixed, as in --fixed year."
            )
            refuse_split_unit(table, subjects, labels, subject, name, advice)


def _group_rows_into_trees(
    table: Table,
    factors: Factors,
    family: np.ndarray,
    block: np.ndarray,
    values: np.ndarray,
    individual: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows that are repeat scans of one tree on one occasion, from their ids, lab values and spectra.

    Notes of ``table`` say which rows were merged, and which spectra are not used.

    Args:
        table, factors: The rows and their design columns.
        family, block: (rows,) codes.
        values: (rows, traits) the lab values.
        individual: (rows,) positions in a file of relatives, or None. Rows that differ in it are never one tree.

    Returns:
        Each row's tree code, and the spectra (rows, bands), with NaN for one that was copied from another family.
    """
    groups = factors.columns[factors.group]
    subjects = factors.single_column("subject")
    cell = combination_codes(family, block)
    occasion = combination_codes(cell, *factors.columns_for("subject", *_OCCASION_FLAGS).values())
    tree_by_id = np.arange(len(table))
    if table.ids is not None and not any(_are_same_names(table.ids, names) for names in (groups, subjects)):
        tree_by_id = _tree_codes_from_ids(table, factors, cell, occasion, values)
    if not values.shape[1]:
        return tree_by_id, table.spectra
    occasion = combination_codes(occasion, *factors.columns_for("sire").values())
    if individual is not None:
        occasion = combination_codes(occasion, individual)
    tree, misplaced = RepeatFinder.from_table(table, list(values.T)).records(
        tree_by_id, family, block, occasion
    )
    if tree.max() < tree_by_id.max():
        table.note(
            f"{tree_by_id.max() - tree.max():,} rows have the same lab values or spectra as another row of their "
            "family and block, so they are treated as copies of one sample. To say which rows are one "
            "sample, name the column of sample ids with --id, such as --id tree."
        )
    if not misplaced.any():
        return tree, table.spectra
    table.note(
        f"{misplaced.sum():,} rows repeat the spectrum and the lab values of a row of another family, so their "
        f"spectra are not used. The first is {table.where(int(misplaced.argmax()))}."
    )
    return tree, np.where(misplaced[:, None], np.nan, table.spectra)


def _mean_by_tree(values: np.ndarray, tree: np.ndarray) -> np.ndarray:
    """Average ``values`` (rows, columns) over the rows of each tree. Returns (trees, columns).

    ``tree`` (rows,) numbers the trees in the order in which they first appear.
    """
    # If the last code is that of the last row, each row is its own tree.
    return values if tree[-1] == len(tree) - 1 else pd.DataFrame(values).groupby(tree).mean().to_numpy()


def _tree_codes_from_ids(
    table: Table, factors: Factors, cell: np.ndarray, occasion: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """(rows,) tree codes in which rows that share an id, on one occasion, are repeat scans of one tree.

    ``cell`` and ``occasion`` (rows,) are codes: of the family×block cell, and of the cell combined with the other
    design columns, such as a date. An id in two cells raises an ``InputError``. So does an id on two occasions, unless
    there is a --subject. A note of ``table`` says that rows are averaged.
    """
    assert table.ids is not None
    tree = id_codes(table.ids)
    if tree[-1] == len(tree) - 1:  # no id comes twice
        return tree
    conflict = find_split_unit(tree, cell)
    if conflict:
        raise InputError(
            f"{table.where(conflict[0])} has the same id as {table.where(conflict[1])}, but another family or block. "
            "Rows that share an id must be repeat scans of one tree. Correct the row, or use --id to name a column "
            "that is different for each tree, such as --id tree."
        )
    conflict = find_split_unit(tree, occasion)
    if conflict:
        if factors.single_column("subject") is None:
            raise InputError(
                f"{table.where(conflict[0])} has the same id as {table.where(conflict[1])}, but another value in a "
                "--fixed, --covariate or --random column. If one tree was measured repeatedly, name the column of ids "
                "with --subject, such as --subject tree."
            )
        tree = combination_codes(tree, occasion)
    table.note("Rows that share an id are repeat scans: they are averaged, and count once.")
    differing = (pd.DataFrame(values).groupby(tree).nunique() > 1).any(axis=1).sum()
    if differing:
        table.note(f"For {differing} ids, the repeated rows hold different lab values, which were averaged.")
    return tree
