"""Skill beyond the batch: whether predictions tell apart samples of one date, site, block or lab.

Spectra show when and where they were taken. Where that also moves the target, a model scores well by recognising the
batch. So observed and predicted values are both taken as deviations from their batch's mean, and scored again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hsinet.data.columns import DesignColumn, cut_from, design_columns
from hsinet.data.copies import crossed
from hsinet.evaluation.comparison import against_guess, verdict_of_gains
from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.study import Study

# A column explains a target if it saves the first share of a guess's loss beyond doubt, or the second at all.
_LEAST_SHARE = 0.02
_PLAIN_SHARE = 0.15
_MOST_SWEEPS = 200


@dataclass(frozen=True, eq=False)
class Batches:
    """The columns that explain one target without any spectrum, the strongest first. There may be none."""

    levels: dict[str, np.ndarray]  # (samples,) codes
    alone: dict[str, float]  # the R² of the column by itself

    @classmethod
    def of(cls, study: Study, targets: Sequence[HeldOut]) -> dict[str, "Batches"]:
        """By target. Only the observed values count, so all models on the same folds get the same columns."""
        table = study.table
        groups = study.groups
        group_column = study.group_column
        columns = design_columns(table, [held.target for held in targets])
        found = {}
        samples = np.arange(len(table)) if table.ids is None else crossed(table.ids)
        levels = {column.name: column.levels for column in columns}
        for held in targets:
            rows, first = np.unique(held.rows, return_index=True)
            observed = _outputs(held)[0][first]
            shares = {}
            for column in columns:
                # Differences between held-out families are the aim. Those between held-out dates are not.
                units = samples if column.by_name and column.name == group_column else groups
                if column.by_name or not _derived(column, rows, held.observed[first], bool(held.classes)):
                    shares[column.name] = _explained(observed, column.levels[rows], units[rows])
            strongest_first = sorted(shares, key=lambda name: -shares[name])
            alone = {name: shares[name] for name in strongest_first if shares[name]}
            found[held.target] = cls({name: levels[name] for name in alone}, alone)
        return found

    @property
    def names(self) -> list[str]:
        """The columns, without those that only spell another differently."""
        distinct: dict[bytes, str] = {}
        for name, levels in self.levels.items():
            distinct.setdefault(levels.tobytes(), name)
        return list(distinct.values())

    def within(self, held: HeldOut, column: str | None = None) -> HeldOut:
        """The predictions as deviations within one column, or within all together; unchanged if there is none.

        Classes become numbers: an entry for each class, with 0 or 1 observed and its probability predicted.
        """
        if not self.levels:
            return held
        factors = [self.levels[name][held.rows] for name in ([column] if column else self.names)]
        cells = crossed(*factors)
        if cells.max() < len(np.unique(held.rows)) / 2:  # rows enough to compare within each combination
            factors = [cells]
        factors = [crossed(levels, held.repeat) for levels in factors]
        observed, predicted = (_deviations(values, factors).ravel() for values in _outputs(held))
        place = (np.repeat(array, len(held.classes) or 1) for array in (held.rows, held.repeat, held.fold))
        nothing = np.zeros((len(observed), 0))
        return HeldOut(held.target, (), *place, observed, predicted, np.zeros_like(observed), nothing)  # type: ignore[call-arg]

    def scores(self, held: HeldOut, column: str) -> dict[str, float]:
        """The scores within a column, and ``r2_alone``, which the column reaches without spectra."""
        scores = self.within(held, column).scores()
        kept = ("r2",) if held.classes else ("rmse", "r2", "mae", "pearson", "spearman")
        return {key: scores[key] for key in kept} | {"r2_alone": self.alone[column]}

    def verdict(self, held: HeldOut, groups: np.ndarray) -> dict[str, Any]:
        """``vs_guess``, the columns ``within`` which it holds and, if there are any, the ``r2`` there."""
        judged = self.within(held)
        verdict = {"vs_guess": against_guess(judged, groups), "within": self.names}
        return verdict | ({"r2": judged.scores()["r2"]} if self.levels else {})


def within_batches(study: Study, targets: Sequence[HeldOut]) -> list[HeldOut]:
    """A model's predictions for each target, as they are to be judged."""
    batches = Batches.of(study, targets)
    return [batches[held.target].within(held) for held in targets]


def _outputs(held: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    """Observed and predicted, (entries, outputs)."""
    if held.classes:
        return np.eye(len(held.classes))[held.observed], held.probabilities
    return held.observed[:, None], held.predicted[:, None]


def _derived(column: DesignColumn, rows: np.ndarray, observed: np.ndarray, classes: bool) -> bool:
    """Whether a column restates the target: its ranges, or its classes under other names or merged."""
    levels = column.levels[rows]
    if pd.Series(levels).groupby(observed).nunique().max() == 1 and len(np.unique(observed)) < len(rows) / 10:
        return True
    return not classes and cut_from(levels, observed)


def _explained(observed: np.ndarray, levels: np.ndarray, units: np.ndarray) -> float:
    """The R² of predicting each row by the other units at its level, or 0 where that is no clear gain.

    A column that is constant in each unit and differs between them, as the group itself, thus explains nothing.
    """
    levels = crossed(levels)
    units = crossed(units)
    if levels.max() == 0 or units.max() == 0:
        return 0.0
    cells = crossed(levels, units)
    ones = np.ones(len(observed))
    others = len(observed) - _totals(ones, units)
    # The guess counts as a row, to steady small levels.
    alike = _totals(ones, levels) - _totals(ones, cells) + 1
    guess_loss, loss, total = np.zeros((3, len(observed)))
    for column in observed.T:
        values = column - column.mean()
        guess = (values.sum() - _totals(values, units)) / others
        by_level = (_totals(values, levels) - _totals(values, cells) + guess) / alike
        guess_loss += np.square(values - guess)
        loss += np.square(values - by_level)
        total += np.square(values)
    share = 1 - loss.sum() / total.sum() if total.any() else 0.0
    if share < _LEAST_SHARE:
        return 0.0
    sure = share >= _PLAIN_SHARE or verdict_of_gains(np.bincount(units, guess_loss - loss)) == "better"
    return float(share) if sure else 0.0


def _totals(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """For each row of ``values`` (rows,) or (rows, columns), the sums over its level."""
    if values.ndim == 1:
        return np.bincount(levels, values)[levels]
    return np.column_stack([np.bincount(levels, column) for column in values.T])[levels]


def _deviations(values: np.ndarray, factors: Sequence[np.ndarray]) -> np.ndarray:
    """The residuals from additive effects of the factors, by taking out each one's means in turn."""
    tiny = 1e-9 * np.abs(values).max()
    for _ in range(_MOST_SWEEPS):
        before = values
        for levels in factors:
            values = values - _totals(values, levels) / np.bincount(levels)[levels, None]
        if np.abs(values - before).max() <= tiny:
            break
    return values if np.abs(values).max() > tiny else np.zeros_like(values)
