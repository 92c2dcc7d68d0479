"""Columns that were not named, yet are plainly part of the design. Fitted without them, a trial misleads.

A column counts if it explains what the model left over, and its name or a balanced layout shows that it was planned.
Any other column may be a second trait, and gets a note at most.
"""

import shlex
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import chdtr, fdtrc

from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.model_terms import has_one_group_in_a_place
from hsinet.breeding.terms import headers, nests
from hsinet.breeding.trial import Trial
from hsinet.data.columns import DESIGN, Role, has_decimals, is_ambiguous, plain_columns, role_of
from hsinet.data.copies import crossed
from hsinet.errors import InputError
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import header_in

_MOST_COLUMNS = 100
_MOST_PLACES = 200
# What the checks of a design look for, by the roles that a header may name.
_KINDS = {
    "subject": (Role.INDIVIDUAL,),
    "site": (Role.SITE, Role.YEAR),
    "replicate": (Role.REPLICATE,),
    "block": (Role.BLOCK,),
    "population": (Role.POPULATION, Role.ORIGIN, Role.SPECIES),
    "sire": (Role.FATHER,),
}
_NO_FACTORS = (Role.FOLD, Role.TRAIT, Role.REMARK)


@dataclass(frozen=True)
class MissingTerm:
    """A term that the table shows and the model lacks."""

    columns: list[str]
    what: str  # a sentence
    flags: list[str]  # that put it right


def check_design(trial: Trial, fit: TrialFit, table: Table) -> None:
    """Refuse a fit that lacks a term which ``table`` shows, with the flags to add. Lesser matters become notes."""
    columns = _unused_columns(trial, table)
    family = trial.design.family
    averaged, uneven = _averaged_occasions(trial, table)
    if averaged:  # its occasion is no fact about a tree, and averaging misleads only if some trees missed one
        columns.pop(averaged.columns[0], None)
        _note(table, None if uneven else averaged)
    if not (columns or uneven or trial.terms.population or len(trial.terms.places) > 1):
        return
    adjusted = fit.adjusted()
    left = adjusted - fit.merit.value.T[family]
    repeats = averaged if uneven else _repeated_rows(trial, columns, adjusted)
    repeats = repeats or _occasions_as_places(trial, columns, adjusted, table)
    found = [
        repeats,
        None if repeats else _missing_places(trial, columns, left),
        _missing_population(trial, columns, adjusted),
    ]
    if found[1] and not trial.terms.block and not trial.terms.subject and "--site" not in found[1].flags:
        _note(table, found.pop(1))  # to leave out the blocks costs precision, and is the user's choice
    for name, codes in columns.items() if trial.terms.block and not trial.terms.site else ():
        if _is_named(name, "site") and nests(trial.design.block, codes):
            table.note(
                f"The families' order may differ by {name!r}. Consider {shlex.join(['--site', name])}."
            )
    # Relationships hold some or all of what populations differ by. And a trait of whole families nests them too.
    if found[-1] and (trial.model.related or trial.terms.parent or not _names_ancestry(found[-1].columns[0])):
        _note(table, found.pop())
    if not any(found):
        found = [_numbered_in_populations(trial, columns, adjusted) or _recurring_positions(trial, columns)]
    if faults := [finding for finding in found if finding]:
        flags = shlex.join(flag for finding in faults for flag in finding.flags)
        unused = [name for finding in faults for name in finding.columns]
        declined = " ".join(shlex.join(["--ignore", name]) for name in unused)
        given = {"--group": True, "--site": trial.terms.site, "--block": trial.terms.block}
        replaced = [flag for flag, value in given.items() if value and flag in shlex.split(flags)]
        instead = f" in place of your {' and '.join(replaced)}" if replaced else ""
        raise InputError(
            f"{table.source}: {' '.join(finding.what for finding in faults)}\nAdd {flags}{instead}. "
            f"To fit the model as it is, add {declined}."
        )


def _is_named(header: str, kind: str) -> bool:
    """Whether a header names this kind of factor. "dead tree" and "border plant" name no subject."""
    return role_of(header) in _KINDS[kind] and (kind != "subject" or not is_ambiguous(header))


def _free_headers(trial: Trial, table: Table) -> list[str]:
    """The columns that are not in the model, were not declined, and may be factors by their names."""
    declined: set[str | None] = {name for factor in trial.terms.ignore for name in headers(table, factor)}
    declined |= {header_in(table, condition) for condition in trial.terms.check}
    if both := {table.find(name) for name in trial.terms.ignore} & trial.factors.used:
        raise InputError(f"{both.pop()!r} is both in the model and under --ignore. Choose one.")
    taken = {*declined, *trial.factors.used, *trial.traits, *map(table.column, trial.auxiliary_names)}
    free = [name for name in table.facts if name not in taken][:_MOST_COLUMNS]
    first = replace(table, facts=table.facts[free])
    return [name for name in plain_columns(first) if role_of(name) not in _NO_FACTORS]


def _unused_columns(trial: Trial, table: Table) -> dict[str, np.ndarray]:
    """The trees' codes (−1 where empty) in the columns that could be factors: text, dates or whole numbers."""
    columns = {}
    for name in _free_headers(trial, table):
        codes, levels = pd.factorize(table.facts[name].iloc[trial.rows[: len(trial.values)]])
        known = np.count_nonzero(codes >= 0)
        has_levels = 2 <= len(levels) <= known / 1.2 and 2 * known > len(codes)
        if has_levels and (not has_decimals(table.facts[name]) or _is_named(name, "subject")):
            columns[name] = codes
    return columns


def _explains(
    values: np.ndarray, outer: np.ndarray, inner: np.ndarray, level: float, share: float = 0.1
) -> bool:
    """Whether splitting ``outer`` by ``inner`` removes this ``share`` of some trait's variance, beyond chance."""
    for trait in values.T:
        known = ~np.isnan(trait) & (inner >= 0)
        trait = trait[known]
        sums = []
        for codes in (crossed(outer[known]), crossed(outer[known], inner[known])):
            means = np.bincount(codes, trait) / np.bincount(codes)
            sums.append((((trait - means[codes]) ** 2).sum(), len(trait) - len(means)))
        (before, freedom), (after, rest) = sums
        if 0 < rest < freedom and after / rest < (1 - share) * before / freedom:
            ratio = (before - after) / (freedom - rest) / max(after / rest, 1e-300)
            if fdtrc(freedom - rest, rest, ratio) < level / values.shape[1]:
                return True
    return False


def _repeated_rows(trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray) -> MissingTerm | None:
    """Rows of one individual or plot, which pass for independent trees."""
    family = trial.design.family
    count = len(trial.values)
    cell = crossed(family, trial.design.block)
    factors = trial.factors
    recorded = ~np.isnan(trial.values).all(1)
    for name in sorted(columns, key=lambda name: not _is_named(name, "subject")):
        codes = columns[name]
        named = _is_named(name, "subject")
        term = name
        rows = recorded & (codes >= 0)
        if trial.terms.subject or not rows.any():
            continue
        if not (nested := nests(codes[rows], cell[rows])):
            if not named:
                continue
            term = ":".join([*factors.named["place"], factors.group, name])  # trees are numbered in each plot
        unit = np.where(codes >= 0, crossed(cell, codes), -1)
        units = len(np.unique(unit[rows]))
        modelled = any(nests(random.level[:count][rows], unit[rows]) for random in trial.model.random)
        if units > rows.sum() / 1.2 or nests(family[rows], unit[rows]):
            continue
        occasions = [
            other for other, times in columns.items()
            if times.max() < _MOST_PLACES and _once_each(unit[rows], times[rows])
        ]  # fmt: skip
        telling = [other for other in occasions if _explains(adjusted, 0 * unit, columns[other], 1e-4, 0.03)]
        if (named and (nested or _explains(adjusted, cell, unit, 1e-4))) or (
            nested and telling and _same_plots(adjusted, family, unit, columns[telling[0]])
        ):
            occasions = telling or occasions
            return MissingTerm(
                [name, *occasions[:1]],
                f"{rows.sum():,} rows are repeated measures of {units:,} individuals, as {name!r} shows.",
                ["--subject", term, *(["--fixed", occasions[0]] if occasions else [])],
            )
        is_cell = bool(trial.terms.block) and nests(cell[rows], unit[rows])
        if nested and not modelled and not is_cell and _explains(adjusted, cell, unit, 1e-4):
            what = f"Rows that share a {name!r} are more alike than others of their family, so they are no replicates."
            return MissingTerm([name], what, ["--random", name])
    return None


def _same_plots(values: np.ndarray, outer: np.ndarray, inner: np.ndarray, across: np.ndarray) -> bool:
    """Whether the plots that ``inner`` names within ``outer`` stay alike ``across`` a column.

    They do if its levels are occasions, and not if they are places at which the plots' names recur.
    """
    record = crossed(outer, inner, across)
    first = np.unique(record, return_index=True)[1]
    means = pd.DataFrame(values).groupby(record).mean()
    return _explains(means.to_numpy(), outer[first], inner[first], 1e-4, 0.2)


def _occasions_as_places(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray, table: Table
) -> MissingTerm | None:
    """A --site or --block whose levels are years or dates, on which the same trees or plots were measured."""
    factors = trial.factors
    family = trial.design.family
    if trial.terms.subject:
        return None
    places = [part for name in trial.terms.places for part in headers(table, name)]
    codes = {name: crossed(factors.columns[name][: len(family)]) for name in places}
    for occasion, times in codes.items():
        others = [name for name in codes if name != occasion]
        plot = ":".join([factors.group, *others])
        cell = crossed(family, *(codes[name] for name in others))
        levels = (term.level[: len(family)] for term in trial.model.random[1:])
        if any(nests(level, cell) and not nests(level, times) for level in levels):
            continue
        has_plots = bool(others and trial.terms.block) and occasion != places[-1]
        has_plots &= plot not in trial.terms.ignore
        outer = crossed(family, *(codes[name] for name in others[:-1]))
        for name, tree in columns.items():
            nested = nests(tree, cell)
            is_tree = _is_named(name, "subject") or (nested and _once_each(tree, times))
            if is_tree and _same_plots(adjusted, outer if nested else cell, tree, times):
                flags = ["--subject", name if nested else f"{plot}:{name}", "--fixed", occasion]
                move = f"take {occasion!r} out of --site and --block, which are for places"
                what = (
                    f"The same individuals were measured in each {occasion!r}, as {name!r} shows. So {move}."
                )
                if not _is_named(name, "subject"):  # it may as well name clones, with a copy in each place
                    what = (
                        f"Rows that share a {name!r} are more alike than others of their family. If they are one "
                        f"individual, {move}, and use {shlex.join(flags)}. If they are copies of a clone:"
                    )
                    flags = ["--random", name]
                return MissingTerm([name, *[plot] * has_plots], what, flags)
        if has_plots and _same_plots(adjusted, outer, cell, times):
            what = f"The same plots seem to have been measured in each {occasion!r}, so its rows are no replicates."
            return MissingTerm([plot], what, ["--random", plot])
    return None


def _once_each(unit: np.ndarray, times: np.ndarray) -> bool:
    """Whether no unit has two rows on one occasion."""
    return bool(crossed(unit, times).max(initial=-1) == len(unit) - 1)


def _averaged_occasions(trial: Trial, table: Table) -> tuple[MissingTerm | None, bool]:
    """Occasions over which an id's values were averaged as if of repeat scans, and whether some ids missed one."""
    if table.ids is None or trial.terms.subject or len(trial.records) == len(table):
        return None, False
    values = np.column_stack([table.numbers(trait) for trait in trial.traits])
    tree = pd.factorize(table.ids)[0]
    rows = (tree >= 0) & ~np.isnan(values).all(1)
    values = pd.DataFrame(values[rows])
    tree = crossed(tree[rows])
    facts = table.facts[rows]
    if not len(tree) or values.groupby(tree).nunique().max(axis=None) < 2:
        return None, False
    left = (values - values.groupby(tree).transform("mean")).to_numpy()
    columns = {name: pd.factorize(facts[name])[0] for name in _free_headers(trial, table)}
    ids = [name for name, codes in columns.items() if nests(codes, tree) and nests(tree, codes)]
    for name, codes in columns.items():
        few = codes.max() < min(_MOST_PLACES, len(codes) / 10)
        if ids and few and _once_each(tree, codes) and _explains(left, 0 * tree, codes, 1e-6):
            what = f"Rows that share an id differ by {name!r}, so they are repeated measures rather than repeat scans."
            missed = len(tree) < (tree.max() + 1) * (codes.max() + 1)
            return MissingTerm([name], what, ["--subject", ids[0], "--fixed", name]), missed
    return None, False


def _names_ancestry(header: str) -> bool:
    role = role_of(header)
    return role in (Role.POPULATION, Role.FATHER) or (
        role in (Role.ORIGIN, Role.SPECIES) and not is_ambiguous(header)
    )


def _note(table: Table, finding: MissingTerm | None) -> None:
    if finding:
        table.note(f"{finding.what} Consider {shlex.join(finding.flags)}.")


def _missing_places(trial: Trial, columns: dict[str, np.ndarray], left: np.ndarray) -> MissingTerm | None:
    """Sites or replicates across which the blocks' names recur, and occasions on which subjects were measured."""
    family = trial.design.family
    place = trial.design.block
    named = trial.factors.named
    found: dict[str, str] = {}
    order = {name: (not _is_named(name, "site"), not _is_named(name, "replicate")) for name in columns}
    for name in sorted(columns, key=order.__getitem__):
        codes = columns[name]
        cells = crossed(place, codes)
        by_name = _is_named(name, "site") or _is_named(name, "replicate")
        if by_name and is_ambiguous(name):
            by_name = not nests(family, codes) and _is_laid_out(name, codes, family)
        is_too_fine = codes.max() >= _MOST_PLACES or 2 * cells.max() > len(cells)
        if is_too_fine or cells.max() + 1 < 1.3 * len(np.unique(place)):
            continue
        occasion = bool(trial.terms.subject) and not nests(trial.ids, codes)
        # Rows, columns or small blocks within complete replicates add precision, but nothing is wrong without them.
        refines = _coverage(place, family) > 0.8 and _coverage(cells, family) < 0.5
        if not (by_name or (not refines and not nests(family, codes) and _is_laid_out(name, codes, family))):
            continue
        if _explains(left, place, codes, 0.01 if by_name else 1e-4, 0.03 if by_name else 0.1):
            once = nests(crossed(codes, family), np.arange(len(family))) or _is_named(name, "block")
            nested = once or _is_named(name, "replicate") or named["site"] or "--site" in found.values()
            wide = "--site" if by_name or named["block"] else "--fixed"
            if _is_named(name, "site") and not once:  # a second such column, as the years of a location
                nested = False
            if named["block"] and not occasion:
                within = left - pd.DataFrame(left).groupby(cells).transform("mean").to_numpy()
                site = crossed(family, trial.model.site[: len(family)])
                occasion = _same_plots(within, site, trial.design.block, codes)
            found[name] = "--fixed" if occasion else "--block" if nested else wide
            place = cells
    if not found:
        return None
    sites = [name for name, flag in found.items() if flag == "--site"]
    flags = ["--site", ":".join(named["site"] + sites)] if sites else []
    flags += [word for name, flag in found.items() if flag != "--site" for word in (flag, name)]
    listed = " and ".join(map(repr, found))
    if not named["block"] or set(found.values()) == {"--fixed"}:
        return MissingTerm(
            list(found), f"The values differ by {listed}, which the model counts as error.", flags
        )
    flags += [word for name in named["block"] for word in ("--block", name)] if "--block" in flags else []
    finest = named["block"][-1]
    what = f"The names in {finest!r} recur across {listed}, so different places count as one."
    return MissingTerm(list(found), what, flags)


def _recurring_positions(trial: Trial, columns: dict[str, np.ndarray]) -> MissingTerm | None:
    """Sites or replicates across which the named rows and columns recur, so that several fields would count as one."""
    field = trial.model.field
    family = trial.design.family
    if field is None or not (trial.terms.row and trial.terms.column):
        return None
    placed = np.flatnonzero(~np.isnan(field.positions[: len(family)]).any(1))
    place = crossed(field.site[placed], *field.positions[placed].T)
    if has_one_group_in_a_place(family[placed], place):
        return None
    for name, codes in columns.items():
        if role_of(name) in DESIGN and has_one_group_in_a_place(family[placed], place, codes[placed]):
            what = f"The positions recur across {name!r}, so different fields would count as one."
            return MissingTerm([name], what, ["--fixed" if trial.terms.block else "--block", name])
    return None


def _coverage(places: np.ndarray, family: np.ndarray) -> float:
    """The share of the families that a place holds, on average."""
    return float((crossed(places, family).max() + 1) / len(np.unique(places)) / len(np.unique(family)))


def _is_laid_out(name: str, codes: np.ndarray, family: np.ndarray) -> bool:
    """Whether a column is planned rather than observed: families are spread evenly over it.

    For a column that is named like a part of the design, it is enough that the table runs by it.
    """
    is_sorted = np.count_nonzero(np.diff(codes)) <= 2 * codes.max()
    if is_sorted and role_of(name) in (*DESIGN, *_KINDS["population"]):
        return True
    level = crossed(codes)
    group = crossed(family)
    cell = crossed(level, group)
    first = np.unique(cell, return_index=True)[1]
    expected = np.bincount(level)[level[first]] * np.bincount(group)[group[first]] / len(codes)
    chi_squared = (np.bincount(cell) ** 2 / expected).sum() - len(codes)
    return bool(chdtr(level.max() * group.max(), max(chi_squared, 0)) < 1e-3)


def _missing_population(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray
) -> MissingTerm | None:
    """A column in which the families nest, and whose differences pass for theirs."""
    if trial.terms.population:
        return None
    family = trial.design.family
    means = pd.DataFrame(adjusted).groupby(family).mean()
    for name in sorted(columns, key=lambda name: not _names_ancestry(name)):
        codes = pd.Series(columns[name]).where(columns[name] >= 0)
        by_name = _is_named(name, "population")
        of_family = codes.groupby(family).first().fillna(-1).astype(int)
        nested = (of_family[family].to_numpy() == codes)[codes.notna()].mean() >= 0.9
        if not nested or of_family.nunique() > len(of_family) / 1.5:
            continue
        level = 0.05 if by_name else 1e-3
        if _explains(means.to_numpy(), np.zeros(len(means)), of_family.to_numpy(), level, 0.05):
            flag = (
                "--sire"
                if _is_named(name, "sire") and not (trial.model.related or trial.terms.parent)
                else "--population"
            )
            what = f"The families nest in {name!r}, whose differences would count as theirs and inflate heritability."
            return MissingTerm([name], what, [flag, name])
    return None


def _numbered_in_populations(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray
) -> MissingTerm | None:
    """Families whose names start afresh in each population, so that strangers count as one family."""
    family = trial.design.family
    group = trial.factors.group
    given = trial.factors.named["population"]
    populations = {name: codes for name, codes in columns.items() if _is_named(name, "population")}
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
        planned = codes.max() > 1 or _is_laid_out(name, codes[known], family[known])
        if given or (planned and _explains(adjusted, family, codes, 1e-3, 0.03)):
            what = f"Most names in {group!r} recur across {name!r}, so different families count as one."
            return MissingTerm([term], what, ["--group", term, *([] if given else ["--population", name])])
    return None
