"""Checks a fitted trial for design columns that the user did not name. A fit without them gives misleading results.

A column counts as part of the design if it explains variance that the model left unexplained, and if its header or
its balanced layout shows that it was planned. Any other column may be a second trait, and gets at most a note.
"""

import shlex
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import chdtr, fdtrc

from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.model_terms import has_one_group_per_position
from hsinet.breeding.terms import factor_headers, is_nested_in
from hsinet.breeding.trial import Trial
from hsinet.data.columns import (
    DESIGN,
    Role,
    has_decimals,
    is_ambiguous_header,
    role_of_header,
    scalar_columns,
)
from hsinet.data.copies import combination_codes
from hsinet.errors import InputError
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import condition_column

_MAX_COLUMNS = 100  # unused columns that are examined; this bounds the time on a wide table
_MAX_PLACES = 200  # a column with more levels is not taken for sites, blocks or dates
_MIN_ROWS_PER_LEVEL = 1.2  # with fewer on average, a column is an id or a measurement, and not a factor
# The kinds of design factor that are looked for, and the header roles that suggest each.
_ROLES_BY_KIND = {
    "subject": (Role.INDIVIDUAL,),
    "site": (Role.SITE, Role.YEAR),
    "replicate": (Role.REPLICATE,),
    "block": (Role.BLOCK,),
    "population": (Role.POPULATION, Role.ORIGIN, Role.SPECIES),
    "sire": (Role.FATHER,),
}
_ROLES_OF_NON_FACTORS = (Role.FOLD, Role.TRAIT, Role.REMARK)


@dataclass(frozen=True)
class MissingTerm:
    """A design term that the table has and the model lacks."""

    columns: list[str]  # the headers that show it, which the user can decline with --ignore
    description: str  # a sentence for the user
    flags: list[str]  # the command-line words that add the term


def check_design(trial: Trial, fit: TrialFit, table: Table) -> None:
    """Check that the model has every design term that ``table`` shows, such as repeated measures or populations.

    A missing term that only costs precision, or that is uncertain, becomes a note of ``table``.

    Raises:
        InputError: If a missing term would make the results wrong. The message gives the flags to add.
    """
    terms = trial.terms
    columns = _unused_columns(trial, table)
    averaged, is_unbalanced = _find_averaged_occasions(trial, table)
    if averaged:
        columns.pop(averaged.columns[0], None)  # after averaging, that column no longer describes a tree
        if not is_unbalanced:  # averaging gives wrong results only if some trees missed an occasion
            _add_note(table, averaged)
    if not (columns or is_unbalanced or terms.population or len(terms.places) > 1):
        return

    adjusted = fit.adjusted_values()
    residuals = adjusted - fit.merit.value.T[trial.design.family]
    repeats = averaged if is_unbalanced else _find_repeated_measures(trial, columns, adjusted)
    repeats = repeats or _find_dates_named_as_places(trial, columns, adjusted, table)
    places = None if repeats else _find_missing_sites_or_blocks(trial, columns, residuals)
    population = _find_missing_population(trial, columns, adjusted)

    if places and not terms.block and not terms.subject and "--site" not in places.flags:
        _add_note(table, places)  # leaving out the blocks only costs precision, and is the user's choice
        places = None
    if terms.block and not terms.site:
        for name, codes in columns.items():
            if _header_suggests(name, "site") and is_nested_in(trial.design.block, codes):
                table.note(
                    f"The ranking of the families may differ between the levels of {name!r}. To allow for that, add "
                    f"{shlex.join(['--site', name])}."
                )
    # Relationships already explain some of the differences between populations. And a column whose header does not mean
    # ancestry may be a trait of whole families.
    if population and (
        trial.model.related or terms.parent or not _header_means_ancestry(population.columns[0])
    ):
        _add_note(table, population)
        population = None

    missing = [term for term in (repeats, places, population) if term]
    if not missing:
        reused_names = _find_reused_family_names(trial, columns, adjusted) or _find_recurring_positions(
            trial, columns
        )
        missing = [reused_names] if reused_names else []
    if missing:
        raise InputError(f"{table.source}: {_describe_missing_terms(trial, missing)}")


def _describe_missing_terms(trial: Trial, missing: list[MissingTerm]) -> str:
    """The error message for ``missing`` design terms: what was found, the flags that add them, and how to decline."""
    flags = [flag for term in missing for flag in term.flags]
    declining = " ".join(shlex.join(["--ignore", name]) for term in missing for name in term.columns)
    given = {"--group": True, "--site": trial.terms.site, "--block": trial.terms.block}
    replaced = [flag for flag, value in given.items() if value and flag in flags]
    instead = f" in place of your {' and '.join(replaced)}" if replaced else ""
    return (
        f"{' '.join(term.description for term in missing)}\nAdd {shlex.join(flags)}{instead}. "
        f"To fit the model as it is, add {declining}."
    )


def _header_suggests(header: str, kind: str) -> bool:
    """Whether ``header`` names a design factor of this ``kind``, such as "site" or "subject" (an individual).

    An ambiguous header, such as "dead tree" or "border plant", does not name a subject.
    """
    return role_of_header(header) in _ROLES_BY_KIND[kind] and (
        kind != "subject" or not is_ambiguous_header(header)
    )


def _candidate_headers(trial: Trial, table: Table) -> list[str]:
    """The headers of the columns that could be missing design factors: not in the model, not ignored, and not traits.

    Raises an ``InputError`` for a column that is both in the model and under --ignore.
    """
    declined: set[str | None] = {
        name for factor in trial.terms.ignore for name in factor_headers(table, factor)
    }
    declined |= {condition_column(table, condition) for condition in trial.terms.check}
    conflicting = {table.find(name) for name in trial.terms.ignore} & trial.factors.used
    if conflicting:
        raise InputError(
            f"The column {conflicting.pop()!r} is both in the model and under --ignore. Remove it from one of the two."
        )
    taken = {*declined, *trial.factors.used, *trial.traits, *map(table.column, trial.auxiliary_names)}
    free = [name for name in table.facts if name not in taken][:_MAX_COLUMNS]
    free_columns = replace(table, facts=table.facts[free])
    return [
        name for name in scalar_columns(free_columns) if role_of_header(name) not in _ROLES_OF_NON_FACTORS
    ]


def _unused_columns(trial: Trial, table: Table) -> dict[str, np.ndarray]:
    """The columns that the model does not use and that could be design factors, as level codes (trees,) by header.

    Such a column holds text, dates or whole numbers, has repeated values, and is filled for most trees. An empty cell
    has the code −1.
    """
    columns = {}
    for name in _candidate_headers(trial, table):
        codes, levels = pd.factorize(table.facts[name].iloc[trial.rows[: len(trial.values)]])
        known = np.count_nonzero(codes >= 0)
        has_levels = 2 <= len(levels) <= known / _MIN_ROWS_PER_LEVEL and 2 * known > len(codes)
        if has_levels and (not has_decimals(table.facts[name]) or _header_suggests(name, "subject")):
            columns[name] = codes
    return columns


def _explains_variance(
    values: np.ndarray, outer: np.ndarray, inner: np.ndarray, level: float, share: float = 0.1
) -> bool:
    """Whether the factor ``inner``, within the factor ``outer``, explains a large and significant part of any trait.

    Args:
        values: (rows, traits), NaN where missing.
        outer, inner: (rows,) codes. Rows where ``inner`` is −1 are left out.
        level: The significance level of the F-test, which is divided among the traits.
        share: The part of the residual variance within ``outer`` that ``inner`` must remove.
    """
    for trait in values.T:
        known = ~np.isnan(trait) & (inner >= 0)
        before, df_before = _sum_of_squares_within(trait[known], combination_codes(outer[known]))
        after, df_after = _sum_of_squares_within(trait[known], combination_codes(outer[known], inner[known]))
        if 0 < df_after < df_before and after / df_after < (1 - share) * before / df_before:
            f_ratio = (before - after) / (df_before - df_after) / max(after / df_after, 1e-300)
            if fdtrc(df_before - df_after, df_after, f_ratio) < level / values.shape[1]:
                return True
    return False


def _sum_of_squares_within(values: np.ndarray, codes: np.ndarray) -> tuple[float, int]:
    """The sum of squares of ``values`` about the mean of each level in ``codes``, and its degrees of freedom."""
    means = np.bincount(codes, values) / np.bincount(codes)
    return ((values - means[codes]) ** 2).sum(), len(values) - len(means)


def _find_repeated_measures(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray
) -> MissingTerm | None:
    """Find an unused column which shows that several rows are of one individual or plot, and so are not replicates.

    ``columns`` are the unused columns' codes by header, and ``adjusted`` (trees, traits) the values corrected for the
    design. Returns the column with the flags to add (--subject or --random), or None.
    """
    if trial.terms.subject:
        return None
    family = trial.design.family
    cell = combination_codes(family, trial.design.block)
    factors = trial.factors
    has_value = ~np.isnan(trial.values).all(1)
    for name in sorted(columns, key=lambda name: not _header_suggests(name, "subject")):
        codes = columns[name]
        rows = has_value & (codes >= 0)
        if not rows.any():
            continue
        has_subject_header = _header_suggests(name, "subject")
        is_nested = is_nested_in(codes[rows], cell[rows])
        if not (is_nested or has_subject_header):
            continue
        unit = np.where(codes >= 0, combination_codes(cell, codes), -1)
        units = len(np.unique(unit[rows]))
        # Skip a column whose units (trees or plots) have about one row each, or are whole families.
        if units > rows.sum() / _MIN_ROWS_PER_LEVEL or is_nested_in(family[rows], unit[rows]):
            continue

        # An occasion, such as a date, is a column in which no unit has the same level twice.
        occasions = [
            other
            for other, times in columns.items()
            if times.max() < _MAX_PLACES and _is_once_per_occasion(unit[rows], times[rows])
        ]
        with_effect = [
            other for other in occasions if _explains_variance(adjusted, 0 * unit, columns[other], 1e-4, 0.03)
        ]
        is_subject = has_subject_header and (is_nested or _explains_variance(adjusted, cell, unit, 1e-4))
        if not is_subject and is_nested and with_effect:
            is_subject = _stay_alike_across(adjusted, family, unit, columns[with_effect[0]])
        if is_subject:
            # Trees that are numbered anew in each plot are identified by the plot and the number.
            subject = name if is_nested else ":".join([*factors.named["place"], factors.group, name])
            occasions = with_effect or occasions
            return MissingTerm(
                [name, *occasions[:1]],
                f"The column {name!r} shows that {rows.sum():,} rows are repeated measures of {units:,} individuals.",
                ["--subject", subject, *(["--fixed", occasions[0]] if occasions else [])],
            )

        # The unit is not an individual, but it may be a plot that needs a random term.
        is_modelled = any(
            is_nested_in(term.level[: len(family)][rows], unit[rows]) for term in trial.model.random
        )
        is_cell = bool(trial.terms.block) and is_nested_in(cell[rows], unit[rows])
        if is_nested and not is_modelled and not is_cell and _explains_variance(adjusted, cell, unit, 1e-4):
            description = (
                f"Rows that share a {name!r} are more alike than other rows of their family, so they are not "
                "independent replicates."
            )
            return MissingTerm([name], description, ["--random", name])
    return None


def _stay_alike_across(values: np.ndarray, outer: np.ndarray, inner: np.ndarray, across: np.ndarray) -> bool:
    """Whether each plot or tree keeps similar ``values`` at all levels of the column ``across``.

    That is so if the levels are dates on which the same plots were measured, and not if they are places that only
    reuse the plots' names. ``inner`` names the plots within ``outer``, such as the family. ``values`` is
    (rows, traits), and the other arguments are codes (rows,).
    """
    record = combination_codes(outer, inner, across)
    first = np.unique(record, return_index=True)[1]
    means = pd.DataFrame(values).groupby(record).mean()
    # The plots must explain 20% of the variance, with p below 0.0001.
    return _explains_variance(means.to_numpy(), outer[first], inner[first], 1e-4, 0.2)


def _find_dates_named_as_places(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray, table: Table
) -> MissingTerm | None:
    """Find a --site or --block column that really holds dates, on which the same trees or plots were measured.

    ``columns`` are the unused columns' codes by header, and ``adjusted`` (trees, traits) the corrected values. Returns
    the column with the flags to add, or None.
    """
    factors = trial.factors
    family = trial.design.family
    if trial.terms.subject:
        return None
    places = [part for name in trial.terms.places for part in factor_headers(table, name)]
    codes = {name: combination_codes(factors.columns[name][: len(family)]) for name in places}
    for occasion, times in codes.items():
        others = [name for name in codes if name != occasion]
        plot = ":".join([factors.group, *others])
        cell = combination_codes(family, *(codes[name] for name in others))
        levels = (term.level[: len(family)] for term in trial.model.random[1:])
        # Skip this column if a random term already links the rows of one plot across its levels.
        if any(is_nested_in(level, cell) and not is_nested_in(level, times) for level in levels):
            continue
        has_plots = bool(others and trial.terms.block) and occasion != places[-1]
        has_plots &= plot not in trial.terms.ignore
        outer = combination_codes(family, *(codes[name] for name in others[:-1]))
        for name, tree in columns.items():
            nested = is_nested_in(tree, cell)
            is_tree = _header_suggests(name, "subject") or (nested and _is_once_per_occasion(tree, times))
            if is_tree and _stay_alike_across(adjusted, outer if nested else cell, tree, times):
                flags = ["--subject", name if nested else f"{plot}:{name}", "--fixed", occasion]
                advice = f"take {occasion!r} out of --site and --block, which are for places"
                description = (
                    f"The column {name!r} shows that the same individuals were measured in each {occasion!r}. "
                    f"So {advice}."
                )
                if not _header_suggests(name, "subject"):
                    # The column may also name clones, with a copy in each place.
                    description = (
                        f"Rows that share a {name!r} are more alike than other rows of their family. If they are one "
                        f"individual, {advice}, and use {shlex.join(flags)}. If they are copies of a clone:"
                    )
                    flags = ["--random", name]
                return MissingTerm([name, plot] if has_plots else [name], description, flags)
        if has_plots and _stay_alike_across(adjusted, outer, cell, times):
            description = (
                f"The same plots seem to have been measured in each {occasion!r}, so those rows are not independent "
                "replicates."
            )
            return MissingTerm([plot], description, ["--random", plot])
    return None


def _is_once_per_occasion(unit: np.ndarray, times: np.ndarray) -> bool:
    """Whether no tree or plot (codes ``unit``) has two rows on the same occasion (codes ``times``)."""
    return bool(combination_codes(unit, times).max(initial=-1) == len(unit) - 1)


def _find_averaged_occasions(trial: Trial, table: Table) -> tuple[MissingTerm | None, bool]:
    """Find a column, such as a date, that shows that rows averaged as repeat scans are really repeated measures.

    Such a column differs between the rows of one id, and affects their values.

    Returns:
        The missing term or None, and whether some ids lack one of the occasions.
    """
    if table.ids is None or trial.terms.subject or len(trial.records) == len(table):
        return None, False
    values = np.column_stack([table.numbers(trait) for trait in trial.traits])
    tree = pd.factorize(table.ids)[0]
    rows = (tree >= 0) & ~np.isnan(values).all(1)
    values = pd.DataFrame(values[rows])
    tree = combination_codes(tree[rows])
    facts = table.facts[rows]
    if not len(tree) or values.groupby(tree).nunique().max(axis=None) < 2:
        return None, False
    within_id = (values - values.groupby(tree).transform("mean")).to_numpy()
    columns = {name: pd.factorize(facts[name])[0] for name in _candidate_headers(trial, table)}
    id_columns = [
        name for name, codes in columns.items() if is_nested_in(codes, tree) and is_nested_in(tree, codes)
    ]
    for name, codes in columns.items():
        has_few_levels = codes.max() < min(_MAX_PLACES, len(codes) / 10)
        if (
            id_columns
            and has_few_levels
            and _is_once_per_occasion(tree, codes)
            and _explains_variance(within_id, 0 * tree, codes, 1e-6)
        ):
            description = (
                f"The values of rows that share an id depend on {name!r}, so those rows are repeated measures and not "
                "repeat scans."
            )
            is_unbalanced = len(tree) < (tree.max() + 1) * (codes.max() + 1)
            return MissingTerm(
                [name], description, ["--subject", id_columns[0], "--fixed", name]
            ), is_unbalanced
    return None, False


def _header_means_ancestry(header: str) -> bool:
    """Whether ``header`` clearly names a population, a father, an origin or a species."""
    role = role_of_header(header)
    return role in (Role.POPULATION, Role.FATHER) or (
        role in (Role.ORIGIN, Role.SPECIES) and not is_ambiguous_header(header)
    )


def _add_note(table: Table, missing: MissingTerm) -> None:
    """Tell the user, in a note of ``table``, about a design term that the model may be missing."""
    table.note(f"{missing.description} Consider adding {shlex.join(missing.flags)}.")


def _find_missing_sites_or_blocks(
    trial: Trial, columns: dict[str, np.ndarray], residuals: np.ndarray
) -> MissingTerm | None:
    """Find unused columns of sites, replicates, blocks or dates that explain the model's ``residuals`` (trees, traits).

    A typical case is blocks that are numbered anew at each site, where the user named only the blocks. Returns the
    columns with the flag that each needs (--site, --block or --fixed), or None.
    """
    family = trial.design.family
    place = trial.design.block  # becomes finer with each column that is found
    named = trial.factors.named
    flag_by_column: dict[str, str] = {}

    def sites_first(name: str) -> tuple[bool, bool]:
        return not _header_suggests(name, "site"), not _header_suggests(name, "replicate")

    for name in sorted(columns, key=sites_first):
        codes = columns[name]
        if not _is_missing_place(name, codes, family, place, residuals):
            continue
        cells = combination_codes(place, codes)
        is_occasion = bool(trial.terms.subject) and not is_nested_in(trial.ids, codes)
        if named["block"] and not is_occasion:
            within = residuals - pd.DataFrame(residuals).groupby(cells).transform("mean").to_numpy()
            family_at_site = combination_codes(family, trial.model.site[: len(family)])
            is_occasion = _stay_alike_across(within, family_at_site, trial.design.block, codes)

        has_each_family_once = is_nested_in(combination_codes(codes, family), np.arange(len(family)))
        has_site = bool(named["site"]) or "--site" in flag_by_column.values()
        # A second column with a site's header, such as the years of a location, is part of the site.
        is_within_site = not _header_suggests(name, "site") and (
            has_site or _header_suggests(name, "replicate")
        )
        if is_occasion:
            flag_by_column[name] = "--fixed"
        elif has_each_family_once or _header_suggests(name, "block") or is_within_site:
            flag_by_column[name] = "--block"
        elif named["block"] or _is_site_or_replicate(name, codes, family):
            flag_by_column[name] = "--site"
        else:
            flag_by_column[name] = "--fixed"
        place = cells
    return _describe_missing_places(flag_by_column, named) if flag_by_column else None


def _is_site_or_replicate(name: str, codes: np.ndarray, family: np.ndarray) -> bool:
    """Whether the column ``name`` holds sites or replicates, by its header. An ambiguous one must look planned too."""
    if not (_header_suggests(name, "site") or _header_suggests(name, "replicate")):
        return False
    return not is_ambiguous_header(name) or (
        not is_nested_in(family, codes) and _looks_planned(name, codes, family)
    )


def _is_missing_place(
    name: str, codes: np.ndarray, family: np.ndarray, place: np.ndarray, residuals: np.ndarray
) -> bool:
    """Whether the column ``name`` is a planned factor that splits the model's blocks, and explains its residuals.

    ``codes``, ``family`` and ``place`` (the blocks) are codes (trees,), and ``residuals`` is (trees, traits).
    """
    cells = combination_codes(place, codes)
    # Too fine: too many levels, or under 2 trees in each new block. Splits few: under 30% more blocks than before.
    is_too_fine = codes.max() >= _MAX_PLACES or 2 * cells.max() > len(cells)
    splits_few_places = cells.max() + 1 < 1.3 * len(np.unique(place))
    if is_too_fine or splits_few_places:
        return False
    if _is_site_or_replicate(name, codes, family):
        return _explains_variance(residuals, place, codes, level=0.01, share=0.03)
    # Rows, columns or small blocks within complete replicates add precision, but nothing is wrong without them.
    if (
        _share_of_families_per_place(place, family) > 0.8
        and _share_of_families_per_place(cells, family) < 0.5
    ):
        return False
    is_planned = not is_nested_in(family, codes) and _looks_planned(name, codes, family)
    return is_planned and _explains_variance(residuals, place, codes, level=1e-4, share=0.1)


def _describe_missing_places(flag_by_column: dict[str, str], named: dict[str, list[str]]) -> MissingTerm:
    """The message and the flags for columns that the model lacks, and that each need --site, --block or --fixed.

    ``named`` has the headers that the user already gave, by flag.
    """
    sites = [name for name, flag in flag_by_column.items() if flag == "--site"]
    flags = ["--site", ":".join(named["site"] + sites)] if sites else []
    for name, flag in flag_by_column.items():
        if flag != "--site":
            flags += [flag, name]
    listed = " and ".join(map(repr, flag_by_column))
    if not named["block"] or set(flag_by_column.values()) == {"--fixed"}:
        description = f"The values differ by {listed}. The model lacks that term, and so treats it as noise."
        return MissingTerm(list(flag_by_column), description, flags)
    if "--block" in flags:  # the user's blocks are nested in the new ones
        for name in named["block"]:
            flags += ["--block", name]
    description = (
        f"The names in {named['block'][-1]!r} recur across {listed}, so different blocks with the same name would be "
        "merged."
    )
    return MissingTerm(list(flag_by_column), description, flags)


def _find_recurring_positions(trial: Trial, columns: dict[str, np.ndarray]) -> MissingTerm | None:
    """Find an unused design column, such as the replicate, whose levels all use the same row and column numbers.

    Without that column, the trends of several fields would be merged into one.
    """
    field = trial.model.field
    family = trial.design.family
    if field is None or not (trial.terms.row and trial.terms.column):
        return None
    placed = np.flatnonzero(~np.isnan(field.positions[: len(family)]).any(1))
    place = combination_codes(field.site[placed], *field.positions[placed].T)
    if has_one_group_per_position(family[placed], place):
        return None
    for name, codes in columns.items():
        if role_of_header(name) in DESIGN and has_one_group_per_position(
            family[placed], place, codes[placed]
        ):
            description = (
                f"The same row and column positions recur across {name!r}, so fields would be merged."
            )
            return MissingTerm([name], description, ["--fixed" if trial.terms.block else "--block", name])
    return None


def _share_of_families_per_place(places: np.ndarray, family: np.ndarray) -> float:
    """The share of all families that an average block or site (codes ``places``) contains; 1 for complete blocks."""
    return float(
        (combination_codes(places, family).max() + 1) / len(np.unique(places)) / len(np.unique(family))
    )


def _looks_planned(name: str, codes: np.ndarray, family: np.ndarray) -> bool:
    """Whether the column ``name`` looks like a planned design factor, and not like an observation.

    It does if the families are spread over its levels more evenly than by chance. For a column with the header of a
    design factor, it is enough that the table is sorted by it. ``codes`` and ``family`` are (trees,).
    """
    is_sorted = np.count_nonzero(np.diff(codes)) <= 2 * codes.max()
    if is_sorted and role_of_header(name) in (*DESIGN, *_ROLES_BY_KIND["population"]):
        return True
    level = combination_codes(codes)
    group = combination_codes(family)
    cell = combination_codes(level, group)
    first = np.unique(cell, return_index=True)[1]
    expected = np.bincount(level)[level[first]] * np.bincount(group)[group[first]] / len(codes)
    chi_squared = (np.bincount(cell) ** 2 / expected).sum() - len(codes)
    # The lower tail of χ²: the counts are closer to the expected counts than chance would make them.
    return bool(chdtr(level.max() * group.max(), max(chi_squared, 0)) < 1e-3)


def _find_missing_population(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray
) -> MissingTerm | None:
    """Find an unused column, such as the provenance, that groups the families and explains their means.

    Without that column, its differences would count as family variance. ``adjusted`` is (trees, traits).
    """
    if trial.terms.population:
        return None
    family = trial.design.family
    means = pd.DataFrame(adjusted).groupby(family).mean()
    for name in sorted(columns, key=lambda name: not _header_means_ancestry(name)):
        codes = pd.Series(columns[name]).where(columns[name] >= 0)
        code_of_family = codes.groupby(family).first().fillna(-1).astype(int)
        agrees_with_family = (code_of_family[family].to_numpy() == codes)[codes.notna()]
        is_nested = agrees_with_family.mean() >= 0.9  # a few cells may be mistyped
        # A population must have at least 1.5 families on average.
        if not is_nested or code_of_family.nunique() > len(code_of_family) / 1.5:
            continue
        level = 0.05 if _header_suggests(name, "population") else 1e-3
        if _explains_variance(means.to_numpy(), np.zeros(len(means)), code_of_family.to_numpy(), level, 0.05):
            is_sire = _header_suggests(name, "sire") and not (trial.model.related or trial.terms.parent)
            description = (
                f"Each {trial.factors.group!r} belongs to one {name!r}. Without that column, its differences would "
                f"count as differences between {trial.words.groups}, and heritability would be too high."
            )
            return MissingTerm([name], description, ["--sire" if is_sire else "--population", name])
    return None


def _find_reused_family_names(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray
) -> MissingTerm | None:
    """Find a column of populations that use the same family names, so that unrelated families would be merged.

    ``columns`` are the unused columns' codes by header, and ``adjusted`` (trees, traits) the corrected values. Returns
    the finding with the flags to add, or None.
    """
    family = trial.design.family
    group = trial.factors.group
    given = trial.factors.named["population"]
    populations = {name: codes for name, codes in columns.items() if _header_suggests(name, "population")}
    if given:
        populations = {given[0]: pd.factorize(trial.factors.columns[given[0]][: len(family)])[0]}
    for name, codes in populations.items():
        term = f"{name}:{group}"
        known = codes >= 0
        if trial.model.related or term in trial.terms.ignore:
            continue
        recurring = pd.Series(codes[known]).groupby(family[known]).nunique() > 1
        if recurring.mean() <= 0.5:
            continue
        # Two unplanned classes within each family are more likely something observed of its trees.
        planned = codes.max() > 1 or _looks_planned(name, codes[known], family[known])
        if given or (planned and _explains_variance(adjusted, family, codes, 1e-3, 0.03)):
            description = (
                f"Most names in {group!r} recur across {name!r}, so different families with the same name would be "
                "merged."
            )
            return MissingTerm(
                [term], description, ["--group", term, *([] if given else ["--population", name])]
            )
    return None
