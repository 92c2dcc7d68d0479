"""Columns that were not named, yet are plainly part of the design. Fitted without them, a trial misleads.

A column counts if it explains what the model left over, and its name or a balanced layout shows that it was planned.
Any other column may be a second trait, and gets a note at most.
"""

import shlex

import numpy as np
import pandas as pd
from scipy.special import chdtr

from hsinet.breeding.design.evidence import MOST_PLACES, MissingTerm, explains, is_named, unused_columns
from hsinet.breeding.design.factors import crossed, nests
from hsinet.breeding.design.repeats import averaged_occasions, occasions_as_places, repeated_rows, same_plots
from hsinet.breeding.fit import TrialFit
from hsinet.breeding.trial import Trial
from hsinet.data.columns import DESIGN, Role, is_ambiguous, role_of
from hsinet.errors import InputError
from hsinet.formats.tables import Table


def check_design(trial: Trial, fit: TrialFit, table: Table) -> None:
    """Refuse a fit that lacks a term which ``table`` shows, with the flags to add. Lesser matters become notes."""
    columns, family = unused_columns(trial, table), trial.design.family
    averaged, uneven = averaged_occasions(trial, table)
    if averaged:  # its occasion is no fact about a tree, and averaging misleads only if some trees missed one
        columns.pop(averaged.columns[0], None)
        _note(table, None if uneven else averaged)
    if not (columns or uneven or trial.terms.population or len(trial.terms.places) > 1):
        return
    adjusted = fit.adjusted()
    left = adjusted - fit.merit.value.T[family]
    repeats = averaged if uneven else repeated_rows(trial, columns, adjusted)
    repeats = repeats or occasions_as_places(trial, columns, adjusted, table)
    found = [
        repeats,
        None if repeats else _places(trial, columns, left),
        _populations(trial, columns, adjusted),
    ]
    if found[1] and not trial.terms.block and not trial.terms.subject and "--site" not in found[1].flags:
        _note(table, found.pop(1))  # to leave out the blocks costs precision, and is the user's choice
    for name, codes in columns.items():
        if (
            is_named(name, "site")
            and trial.terms.block
            and not trial.terms.site
            and nests(trial.design.block, codes)
        ):
            _note(
                table, MissingTerm([name], f"The families' order may differ by {name!r}.", ["--site", name])
            )
    # Relationships hold some or all of what populations differ by. And a trait of whole families nests them too.
    if found[-1] and (trial.model.related or not _names_ancestry(found[-1].columns[0])):
        _note(table, found.pop())
    if not any(found):
        found = [_numbered_in_populations(trial, columns, adjusted)]
    if faults := [finding for finding in found if finding]:
        flags = shlex.join(flag for finding in faults for flag in finding.flags)
        declined = shlex.join(
            word for finding in faults for name in finding.columns for word in ("--ignore", name)
        )
        given = {"--group": True, "--site": trial.terms.site, "--block": trial.terms.block}
        replaced = [flag for flag, value in given.items() if value and flag in shlex.split(flags)]
        instead = f" in place of your {' and '.join(replaced)}" if replaced else ""
        raise InputError(
            f"{table.source}: {' '.join(finding.what for finding in faults)}\nAdd {flags}{instead}. "
            f"To fit the model as it is, add {declined}."
        )


def _names_ancestry(header: str) -> bool:
    role = role_of(header)
    return role in (Role.POPULATION, Role.FATHER) or (role is Role.ORIGIN and not is_ambiguous(header))


def _note(table: Table, finding: MissingTerm | None) -> None:
    if finding:
        table.note(f"{finding.what} Consider {shlex.join(finding.flags)}.")


def _places(trial: Trial, columns: dict[str, np.ndarray], left: np.ndarray) -> MissingTerm | None:
    """Sites or replicates across which the blocks' names recur, and occasions on which subjects were measured."""
    family, place, named = trial.design.family, trial.design.block, trial.factors.named
    found: dict[str, str] = {}
    for name in sorted(
        columns, key=lambda name: (not is_named(name, "site"), not is_named(name, "replicate"))
    ):
        codes = columns[name]
        cells, by_name = crossed(place, codes), is_named(name, "site") or is_named(name, "replicate")
        if by_name and is_ambiguous(name):
            by_name = not nests(family, codes) and _is_laid_out(name, codes, family)
        if (
            codes.max() >= MOST_PLACES
            or 2 * cells.max() > len(cells)
            or cells.max() + 1 < 1.3 * len(np.unique(place))
        ):
            continue
        occasion = bool(trial.terms.subject) and not nests(trial.ids, codes)
        # Rows, columns or small blocks within complete replicates add precision, but nothing is wrong without them.
        refines = _coverage(place, family) > 0.8 and _coverage(cells, family) < 0.5
        if not (by_name or (not refines and not nests(family, codes) and _is_laid_out(name, codes, family))):
            continue
        if explains(left, place, codes, 0.01 if by_name else 1e-4, 0.03 if by_name else 0.1):
            once = nests(crossed(codes, family), np.arange(len(family))) or is_named(name, "block")
            nested = once or is_named(name, "replicate") or named["site"] or "--site" in found.values()
            wide = "--site" if by_name or named["block"] else "--fixed"
            if is_named(name, "site") and not once:  # a second such column, as the years of a location
                nested = False
            if named["block"] and not occasion:
                within = left - pd.DataFrame(left).groupby(cells).transform("mean").to_numpy()
                site = crossed(family, trial.model.site[: len(family)])
                occasion = same_plots(within, site, trial.design.block, codes)
            found[name], place = "--fixed" if occasion else "--block" if nested else wide, cells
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


def _coverage(places: np.ndarray, family: np.ndarray) -> float:
    """The share of the families that a place holds, on average."""
    return float((crossed(places, family).max() + 1) / len(np.unique(places)) / len(np.unique(family)))


def _is_laid_out(name: str, codes: np.ndarray, family: np.ndarray) -> bool:
    """Whether a column is planned rather than observed: families are spread evenly over it.

    For a column that is named like a part of the design, it is enough that the table runs by it.
    """
    if (
        role_of(name) in (*DESIGN, Role.POPULATION, Role.ORIGIN)
        and np.count_nonzero(np.diff(codes)) <= 2 * codes.max()
    ):
        return True
    level, group = crossed(codes), crossed(family)
    cell = crossed(level, group)
    first = np.unique(cell, return_index=True)[1]
    expected = np.bincount(level)[level[first]] * np.bincount(group)[group[first]] / len(codes)
    chi_squared = (np.bincount(cell) ** 2 / expected).sum() - len(codes)
    return bool(chdtr(level.max() * group.max(), max(chi_squared, 0)) < 1e-3)


def _populations(trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray) -> MissingTerm | None:
    """A column in which the families nest, and whose differences pass for theirs."""
    if trial.terms.population:
        return None
    family = trial.design.family
    means = pd.DataFrame(adjusted).groupby(family).mean()
    for name in sorted(columns, key=lambda name: not _names_ancestry(name)):
        codes, by_name = pd.Series(columns[name]).where(columns[name] >= 0), is_named(name, "population")
        of_family = codes.groupby(family).first().fillna(-1).astype(int)
        nested = (of_family[family].to_numpy() == codes)[codes.notna()].mean() >= 0.9
        if not nested or of_family.nunique() > len(of_family) / 1.5:
            continue
        if explains(
            means.to_numpy(), np.zeros(len(means)), of_family.to_numpy(), 0.05 if by_name else 1e-3, 0.05
        ):
            flag = "--sire" if is_named(name, "sire") and not trial.model.related else "--population"
            what = f"The families nest in {name!r}, whose differences would count as theirs and inflate heritability."
            return MissingTerm([name], what, [flag, name])
    return None


def _numbered_in_populations(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray
) -> MissingTerm | None:
    """Families whose names start afresh in each population, so that strangers count as one family."""
    family, group, given = trial.design.family, trial.factors.group, trial.factors.named["population"]
    populations = {name: codes for name, codes in columns.items() if is_named(name, "population")}
    if given:
        populations = {given[0]: pd.factorize(trial.factors.columns[given[0]][: len(family)])[0]}
    for name, codes in populations.items():
        term, known = f"{name}:{group}", codes >= 0
        if trial.model.related or term in trial.terms.ignore:
            continue
        recurring = pd.Series(codes[known]).groupby(family[known]).nunique() > 1
        if recurring.mean() <= 0.5:
            continue
        # Two unplanned classes within each family are more likely something observed of its trees.
        planned = codes.max() > 1 or _is_laid_out(name, codes[known], family[known])
        if given or (planned and explains(adjusted, family, codes, 1e-3, 0.03)):
            what = f"Most names in {group!r} recur across {name!r}, so different families count as one."
            return MissingTerm([term], what, ["--group", term, *([] if given else ["--population", name])])
    return None
