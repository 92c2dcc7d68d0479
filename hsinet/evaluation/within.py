"""Scores within batches: whether a model tells apart samples from the same date, site, block or lab.

Spectra show when and where they were taken. If the target also differs between batches, a model can score well just by
recognising the batch. So each batch's mean is subtracted from the observed and from the predicted values, and these
deviations are scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hsinet.data.columns import DesignColumn, design_columns, is_binned_from
from hsinet.data.copies import combination_codes
from hsinet.evaluation.comparison import compare_with_baseline, judge_loss_reduction
from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.study import Study

# A column is a batch of a target if it alone predicts the target with a cross-validated R² of at least _CLEAR_R2, or
# with an R² of at least _MIN_R2 that is significant.
_MIN_R2 = 0.02
_CLEAR_R2 = 0.15
_MAX_ITERATIONS = 200  # of subtracting the batch means, which converges slowly for unbalanced crossed columns


@dataclass(frozen=True, eq=False)
class Batches:
    """The columns, such as date or site, that predict one target without any spectrum. There may be none.

    Attributes:
        levels: By column name, strongest first, each row's batch as a code (samples,).
        alone: By column name, the cross-validated R² of predicting the target from that column alone.
    """

    levels: dict[str, np.ndarray]  # (samples,) codes
    alone: dict[str, float]  # the R² of the column by itself

    @classmethod
    def find_by_target(cls, study: Study, targets: Sequence[HeldOut]) -> dict[str, "Batches"]:
        """Find the batch columns of each target, and return them by the target's name.

        Only the observed values are used, so all models on the same folds get the same columns.

        A batch column, such as the date or the site, predicts the target without any spectrum.
        """
        table = study.table
        columns = design_columns(table, [held.target for held in targets])
        samples = np.arange(len(table)) if table.ids is None else combination_codes(table.ids)
        levels = {column.name: column.levels for column in columns}
        by_target = {}
        for held in targets:
            rows, first = np.unique(held.rows, return_index=True)
            observed = _observed_and_predicted(held)[0][first]
            r2 = {}
            for column in columns:
                # A group column such as the family is no batch, since its differences are what is to be predicted.
                # A group column that is named like a date or a site is a batch, and is tested sample by sample.
                is_batch_and_group = column.by_name and column.name == study.group_column
                units = samples if is_batch_and_group else study.groups
                if column.by_name or not _restates_target(
                    column, rows, held.observed[first], bool(held.classes)
                ):
                    r2[column.name] = _r2_of_column(observed, column.levels[rows], units[rows])
            strongest_first = sorted(r2, key=lambda name: -r2[name])
            alone = {name: r2[name] for name in strongest_first if r2[name]}
            by_target[held.target] = cls({name: levels[name] for name in alone}, alone)
        return by_target

    @property
    def names(self) -> list[str]:
        """The names of the batch columns. Of several columns that group the rows alike, only the first is listed."""
        distinct: dict[bytes, str] = {}
        for name, levels in self.levels.items():
            distinct.setdefault(levels.tobytes(), name)
        return list(distinct.values())

    def within(self, held: HeldOut, column: str | None = None) -> HeldOut:
        """Subtract the batch means from the observed and from the predicted values.

        Args:
            held: One target's held-out predictions. They are returned unchanged if the target has no batch columns.
            column: The column whose batch means are subtracted. By default all batch columns are used together.

        Returns:
            The deviations, always as a regression. In classification, each entry becomes one entry per class, with 0 or
                1 as its observed value and the class probability as its prediction.
        """
        if not self.levels:
            return held
        factors = [self.levels[name][held.rows] for name in ([column] if column else self.names)]
        cells = combination_codes(*factors)
        if cells.max() < len(np.unique(held.rows)) / 2:  # the combinations have two rows or more on average
            factors = [cells]
        factors = [combination_codes(levels, held.repeat) for levels in factors]
        observed, predicted = (
            _subtract_level_means(values, factors).ravel() for values in _observed_and_predicted(held)
        )
        outputs = len(held.classes) or 1
        return HeldOut(
            target=held.target,
            classes=(),
            rows=np.repeat(held.rows, outputs),
            repeat=np.repeat(held.repeat, outputs),
            fold=np.repeat(held.fold, outputs),
            observed=observed,
            predicted=predicted,
            guessed=np.zeros_like(observed),
            probabilities=np.zeros((len(observed), 0)),
        )

    def scores(self, held: HeldOut, column: str) -> dict[str, float]:
        """Return the scores within the batches of one column, and ``r2_alone``: that column's R² without spectra."""
        scores = self.within(held, column).scores()
        kept = ("r2",) if held.classes else ("rmse", "r2", "mae", "pearson", "spearman")
        return {key: scores[key] for key in kept} | {"r2_alone": self.alone[column]}

    def verdict(self, held: HeldOut, groups: np.ndarray) -> dict[str, Any]:
        """Judge whether the predictions beat the baseline within batches.

        A batch is the rows of one date, site, block or lab. The baseline predicts each batch's mean.

        Returns:
            ``vs_guess`` (``"better"``, ``"within noise"`` or ``"no better"``), ``within`` (the names of the batch
                columns) and, if there are any such columns, the ``r2`` within them.
        """
        deviations = self.within(held)
        verdict = {"vs_guess": compare_with_baseline(deviations, groups), "within": self.names}
        return verdict | ({"r2": deviations.scores()["r2"]} if self.levels else {})


def subtract_batch_means(study: Study, targets: Sequence[HeldOut]) -> list[HeldOut]:
    """Return each target's held-out predictions with its batch means subtracted, if it has batch columns.

    A batch column, such as the date or the site, predicts the target without any spectrum.
    """
    batches = Batches.find_by_target(study, targets)
    return [batches[held.target].within(held) for held in targets]


def _observed_and_predicted(held: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    """Return the observed and the predicted values (entries, outputs). Classes are one-hot and probabilities."""
    if held.classes:
        return np.eye(len(held.classes))[held.observed], held.probabilities
    return held.observed[:, None], held.predicted[:, None]


def _restates_target(column: DesignColumn, rows: np.ndarray, observed: np.ndarray, classes: bool) -> bool:
    """Return whether a column was made from the target: by cutting it into ranges, or renaming or merging classes."""
    levels = column.levels[rows]
    target_fixes_level = pd.Series(levels).groupby(observed).nunique().max() == 1
    # If most values are distinct, each has one level by chance. So require over ten rows per value on average.
    if target_fixes_level and len(np.unique(observed)) < len(rows) / 10:
        return True
    return not classes and is_binned_from(levels, observed)


def _r2_of_column(observed: np.ndarray, levels: np.ndarray, units: np.ndarray) -> float:
    """Return the leave-one-unit-out R² of predicting a target from one column, or 0 if it is small or insignificant.

    Each row is predicted by the mean of the rows that have its level and belong to other units. So a column with a
    separate level for each unit explains nothing.

    Args:
        observed: (rows, outputs) the target's values.
        levels: (rows,) the column's values, as codes.
        units: (rows,) the groups or samples that are left out in turn, as codes.
    """
    levels = combination_codes(levels)
    units = combination_codes(units)
    if levels.max() == 0 or units.max() == 0:
        return 0.0
    cells = combination_codes(levels, units)
    ones = np.ones(len(observed))
    rows_in_other_units = len(observed) - _level_sums(ones, units)
    # The overall mean counts as one more row of each level, which shrinks the means of small levels.
    rows_at_level = _level_sums(ones, levels) - _level_sums(ones, cells) + 1
    baseline_loss, loss, total_squares = np.zeros((3, len(observed)))
    for output in observed.T:
        values = output - output.mean()
        overall_mean = (values.sum() - _level_sums(values, units)) / rows_in_other_units
        level_mean = (_level_sums(values, levels) - _level_sums(values, cells) + overall_mean) / rows_at_level
        baseline_loss += np.square(values - overall_mean)
        loss += np.square(values - level_mean)
        total_squares += np.square(values)
    r2 = 1 - loss.sum() / total_squares.sum() if total_squares.any() else 0.0
    if r2 < _MIN_R2:
        return 0.0
    is_clear = r2 >= _CLEAR_R2 or judge_loss_reduction(np.bincount(units, baseline_loss - loss)) == "better"
    return float(r2) if is_clear else 0.0


def _level_sums(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Replace each row of ``values``, (rows,) or (rows, columns), by the sum over all rows of its level."""
    if values.ndim == 1:
        return np.bincount(levels, values)[levels]
    return np.column_stack([np.bincount(levels, column) for column in values.T])[levels]


def _subtract_level_means(values: np.ndarray, factors: Sequence[np.ndarray]) -> np.ndarray:
    """Return the residuals of ``values`` (rows, columns) from an additive model of the ``factors``.

    Each factor is an array of level codes (rows,). Their level means are subtracted in turn until nothing changes.
    Residuals that are only rounding error are returned as exact zeros.
    """
    tolerance = 1e-9 * np.abs(values).max()
    for _ in range(_MAX_ITERATIONS):
        before = values
        for levels in factors:
            values = values - _level_sums(values, levels) / np.bincount(levels)[levels, None]
        if np.abs(values - before).max() <= tolerance:
            break
    return values if np.abs(values).max() > tolerance else np.zeros_like(values)
