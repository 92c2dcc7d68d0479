"""Columns that were not named, yet are plainly part of the design. Fitted without them, a trial misleads.

A column counts if its layout is that of a design factor, and it explains what the model left over.
"""

import re
import shlex
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtr, fdtrc

from hsinet.breeding.design.factors import crossed, headers, nests
from hsinet.breeding.fit import TrialFit
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import header_key

_MOST_COLUMNS, _MOST_PLACES = 100, 200
_NAMES = {
    "subject": "tree|plant|individual|indiv|subject|ramet|stem|seedling|animal|tag",
    "site": "site|loc|location|locality|env|environment|county|trial|test|field|farm|station|year|season",
    "replicate": "rep|replicate|replication|set",
    "population": "pop|population|prov|provenance|origin|race|subrace|region|(seed)?source|geneticgroup|(sub)?species",
    "sire": "sire|father|dad|male",
    "fold": "fold|split",
}


@dataclass(frozen=True)
class MissingTerm:
    columns: list[str]
    what: str  # a sentence
    flags: list[str]  # that put it right


def check_design(trial: Trial, fit: TrialFit, table: Table) -> None:
    """Refuse a fit that lacks a term which ``table`` shows, with the flags to add. Lesser matters become notes."""
    columns, family = _unused_columns(trial, table), trial.design.family
    if not columns:
        return
    adjusted = fit.adjusted()
    left = adjusted - fit.merit.value.T[family]
    repeats = _repeats(trial, columns, adjusted)
    found = [
        repeats,
        None if repeats else _places(trial, columns, left),
        _populations(trial, columns, adjusted),
    ]
    if found[1] and not trial.terms.block and not trial.terms.subject and "--site" not in found[1].flags:
        _note(table, found.pop(1))  # to leave out the blocks costs precision, and is the user's choice
    for name, codes in columns.items():
        if (
            _is_named(name, "site")
            and trial.terms.block
            and not trial.terms.site
            and nests(trial.design.block, codes)
        ):
            _note(
                table, MissingTerm([name], f"The families' order may differ by {name!r}.", ["--site", name])
            )
    if trial.model.related and found[-1]:  # relationships hold some or all of what populations differ by
        _note(table, found.pop())
    if faults := [finding for finding in found if finding]:
        flags = shlex.join(flag for finding in faults for flag in finding.flags)
        declined = shlex.join(
            word for finding in faults for name in finding.columns for word in ("--ignore", name)
        )
        instead = " in place of your --block" if "--block" in flags and trial.terms.block else ""
        raise InputError(
            f"{table.source}: {' '.join(finding.what for finding in faults)}\nAdd {flags}{instead}. "
            f"To fit the model as it is, add {declined}."
        )


def _note(table: Table, finding: MissingTerm | None) -> None:
    if finding:
        table.note(f"{finding.what} Consider {shlex.join(finding.flags)}.")


def _is_named(header: str, kind: str) -> bool:
    return bool(re.fullmatch(f"({_NAMES[kind]})s?(id|no|nr|num|number|name|code)?", header_key(header)))


def _unused_columns(trial: Trial, table: Table) -> dict[str, np.ndarray]:
    """The trees' codes (−1 where empty) in the columns that could be factors: text, dates or whole numbers."""
    declined = {name for factor in trial.terms.ignore for name in headers(table, factor)}
    if both := declined & trial.factors.used:
        raise InputError(f"{both.pop()!r} is both in the model and under --ignore. Choose one.")
    taken = {*declined, *trial.factors.used, *trial.traits, *map(table.column, trial.auxiliary_names)}
    columns = {}
    for name in [name for name in table.facts if name not in taken and not _is_named(name, "fold")][
        :_MOST_COLUMNS
    ]:
        codes, levels = pd.factorize(table.facts[name].iloc[trial.rows[: len(trial.values)]])
        measured = pd.Series(levels[:50]).astype(str).str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").mean() > 0.5
        known = np.count_nonzero(codes >= 0)
        if (
            2 <= len(levels) <= known / 1.2
            and 2 * known > len(codes)
            and (not measured or _is_named(name, "subject"))
        ):
            columns[name] = codes
    return columns


def _explains(
    values: np.ndarray, outer: np.ndarray, inner: np.ndarray, level: float, share: float = 0.1
) -> bool:
    """Whether splitting ``outer`` by ``inner`` removes this ``share`` of some trait's variance, beyond chance."""
    for trait in values.T:
        known = ~np.isnan(trait) & (inner >= 0)
        trait, sums = trait[known], []
        for codes in (crossed(outer[known]), crossed(outer[known], inner[known])):
            means = np.bincount(codes, trait) / np.bincount(codes)
            sums.append((((trait - means[codes]) ** 2).sum(), len(trait) - len(means)))
        (before, freedom), (after, rest) = sums
        if 0 < rest < freedom and after / rest < (1 - share) * before / freedom:
            ratio = (before - after) / (freedom - rest) / max(after / rest, 1e-300)
            if fdtrc(freedom - rest, rest, ratio) < level / values.shape[1]:
                return True
    return False


def _repeats(trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray) -> MissingTerm | None:
    """Rows of one individual or plot, which pass for independent trees."""
    family, count = trial.design.family, len(trial.values)
    cell, factors = crossed(family, trial.design.block), trial.factors
    recorded = ~np.isnan(trial.values).all(1)
    for name in sorted(columns, key=lambda name: not _is_named(name, "subject")):
        codes, named, term = columns[name], _is_named(name, "subject"), name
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
        if named and (nested or _explains(adjusted, cell, unit, 1e-4)):
            occasions = [
                other for other, times in columns.items()
                if times.max() < _MOST_PLACES and nests(crossed(unit, times)[rows], np.flatnonzero(rows))
            ]  # fmt: skip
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


def _places(trial: Trial, columns: dict[str, np.ndarray], left: np.ndarray) -> MissingTerm | None:
    """Sites or replicates across which the blocks' names recur, and occasions on which subjects were measured."""
    family, place, named = trial.design.family, trial.design.block, trial.factors.named
    found: dict[str, str] = {}
    for name in sorted(
        columns, key=lambda name: (not _is_named(name, "site"), not _is_named(name, "replicate"))
    ):
        codes = columns[name]
        cells, by_name = crossed(place, codes), _is_named(name, "site") or _is_named(name, "replicate")
        if (
            codes.max() >= _MOST_PLACES
            or 2 * cells.max() > len(cells)
            or cells.max() + 1 < 1.3 * len(np.unique(place))
        ):
            continue
        occasion = bool(trial.terms.subject) and not nests(trial.ids, codes)
        # Rows, columns or small blocks within complete replicates add precision, but nothing is wrong without them.
        refines = _coverage(place, family) > 0.8 and _coverage(cells, family) < 0.5
        if not (by_name or (not refines and not nests(family, codes) and _is_laid_out(codes, family))):
            continue
        if _explains(left, place, codes, 0.01 if by_name else 1e-4, 0.03 if by_name else 0.1):
            once = nests(crossed(codes, family), np.arange(len(family))) or re.search("(?i)bloc?k", name)
            nested = once or _is_named(name, "replicate") or named["site"] or "--site" in found.values()
            wide = "--site" if by_name or named["block"] else "--fixed"
            found[name], place = "--fixed" if occasion else "--block" if nested else wide, cells
    if not found:
        return None
    flags = [word for name, flag in found.items() for word in (flag, name)]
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


def _is_laid_out(codes: np.ndarray, family: np.ndarray) -> bool:
    """Whether a column is planned rather than observed: the table runs by it, or families are spread evenly over it."""
    if np.count_nonzero(np.diff(codes)) <= 2 * codes.max():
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
    for name in sorted(columns, key=lambda name: not _is_named(name, "population")):
        codes, by_name = pd.Series(columns[name]).where(columns[name] >= 0), _is_named(name, "population")
        of_family = codes.groupby(family).first().fillna(-1).astype(int)
        nested = (of_family[family].to_numpy() == codes)[codes.notna()].mean() >= 0.9
        if not nested or of_family.nunique() > len(of_family) / 1.5:
            continue
        if _explains(
            means.to_numpy(), np.zeros(len(means)), of_family.to_numpy(), 0.05 if by_name else 1e-3, 0.05
        ):
            flag = "--sire" if _is_named(name, "sire") and not trial.model.related else "--population"
            what = f"The families nest in {name!r}, whose differences would count as theirs and inflate heritability."
            return MissingTerm([name], what, [flag, name])
    return None
