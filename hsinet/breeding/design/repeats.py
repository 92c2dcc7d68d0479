"""Trees and plots that were measured more than once, and would pass for replicates."""

import shlex

import numpy as np
import pandas as pd

from hsinet.breeding.design.evidence import MOST_PLACES, MissingTerm, explains, free_headers, is_named
from hsinet.breeding.design.factors import crossed, headers, nests
from hsinet.breeding.trial import Trial
from hsinet.formats.tables import Table


def repeated_rows(trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray) -> MissingTerm | None:
    """Rows of one individual or plot, which pass for independent trees."""
    family, count = trial.design.family, len(trial.values)
    cell, factors = crossed(family, trial.design.block), trial.factors
    recorded = ~np.isnan(trial.values).all(1)
    for name in sorted(columns, key=lambda name: not is_named(name, "subject")):
        codes, named, term = columns[name], is_named(name, "subject"), name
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
            if times.max() < MOST_PLACES and _once_each(unit[rows], times[rows])
        ]  # fmt: skip
        telling = [other for other in occasions if explains(adjusted, 0 * unit, columns[other], 1e-4, 0.03)]
        if (named and (nested or explains(adjusted, cell, unit, 1e-4))) or (
            nested and telling and same_plots(adjusted, family, unit, columns[telling[0]])
        ):
            occasions = telling or occasions
            return MissingTerm(
                [name, *occasions[:1]],
                f"{rows.sum():,} rows are repeated measures of {units:,} individuals, as {name!r} shows.",
                ["--subject", term, *(["--fixed", occasions[0]] if occasions else [])],
            )
        is_cell = bool(trial.terms.block) and nests(cell[rows], unit[rows])
        if nested and not modelled and not is_cell and explains(adjusted, cell, unit, 1e-4):
            what = f"Rows that share a {name!r} are more alike than others of their family, so they are no replicates."
            return MissingTerm([name], what, ["--random", name])
    return None


def same_plots(values: np.ndarray, outer: np.ndarray, inner: np.ndarray, across: np.ndarray) -> bool:
    """Whether the plots that ``inner`` names within ``outer`` stay alike ``across`` a column.

    They do if its levels are occasions, and not if they are places at which the plots' names recur.
    """
    record = crossed(outer, inner, across)
    first, means = np.unique(record, return_index=True)[1], pd.DataFrame(values).groupby(record).mean()
    return explains(means.to_numpy(), outer[first], inner[first], 1e-4, 0.2)


def occasions_as_places(
    trial: Trial, columns: dict[str, np.ndarray], adjusted: np.ndarray, table: Table
) -> MissingTerm | None:
    """A --site or --block whose levels are years or dates, on which the same trees or plots were measured."""
    factors, family = trial.factors, trial.design.family
    places = (
        [] if trial.terms.subject else [part for name in trial.terms.places for part in headers(table, name)]
    )
    codes = {name: crossed(factors.columns[name][: len(family)]) for name in places}
    for occasion, times in codes.items():
        others = [name for name in codes if name != occasion]
        plot, cell = ":".join([factors.group, *others]), crossed(family, *(codes[name] for name in others))
        levels = (term.level[: len(family)] for term in trial.model.random[1:])
        if any(nests(level, cell) and not nests(level, times) for level in levels):
            continue
        has_plots = (
            bool(others and trial.terms.block) and occasion != places[-1] and plot not in trial.terms.ignore
        )
        outer = crossed(family, *(codes[name] for name in others[:-1]))
        for name, tree in columns.items():
            nested = nests(tree, cell)
            is_tree = is_named(name, "subject") or (nested and _once_each(tree, times))
            if is_tree and same_plots(adjusted, outer if nested else cell, tree, times):
                flags = ["--subject", name if nested else f"{plot}:{name}", "--fixed", occasion]
                move = f"take {occasion!r} out of --site and --block, which are for places"
                what = (
                    f"The same individuals were measured in each {occasion!r}, as {name!r} shows. So {move}."
                )
                if not is_named(name, "subject"):  # it may as well name clones, with a copy in each place
                    what = (
                        f"Rows that share a {name!r} are more alike than others of their family. If they are one "
                        f"individual, {move}, and use {shlex.join(flags)}. If they are copies of a clone:"
                    )
                    flags = ["--random", name]
                return MissingTerm([name, *[plot] * has_plots], what, flags)
        if has_plots and same_plots(adjusted, outer, cell, times):
            what = f"The same plots seem to have been measured in each {occasion!r}, so its rows are no replicates."
            return MissingTerm([plot], what, ["--random", plot])
    return None


def _once_each(unit: np.ndarray, times: np.ndarray) -> bool:
    """Whether no unit has two rows on one occasion."""
    return bool(crossed(unit, times).max(initial=-1) == len(unit) - 1)


def averaged_occasions(trial: Trial, table: Table) -> tuple[MissingTerm | None, bool]:
    """Occasions over which an id's values were averaged as if of repeat scans, and whether some ids missed one."""
    if table.ids is None or trial.terms.subject or len(trial.records) == len(table):
        return None, False
    values, tree = (
        np.column_stack([table.numbers(trait) for trait in trial.traits]),
        pd.factorize(table.ids)[0],
    )
    rows = (tree >= 0) & ~np.isnan(values).all(1)
    values, tree, facts = pd.DataFrame(values[rows]), crossed(tree[rows]), table.facts[rows]
    if not len(tree) or values.groupby(tree).nunique().max(axis=None) < 2:
        return None, False
    left = (values - values.groupby(tree).transform("mean")).to_numpy()
    columns = {name: pd.factorize(facts[name])[0] for name in free_headers(trial, table)}
    ids = [name for name, codes in columns.items() if nests(codes, tree) and nests(tree, codes)]
    for name, codes in columns.items():
        few = codes.max() < min(MOST_PLACES, len(codes) / 10)
        if ids and few and _once_each(tree, codes) and explains(left, 0 * tree, codes, 1e-6):
            what = f"Rows that share an id differ by {name!r}, so they are repeated measures rather than repeat scans."
            missed = len(tree) < (tree.max() + 1) * (codes.max() + 1)
            return MissingTerm([name], what, ["--subject", ids[0], "--fixed", name]), missed
    return None, False
