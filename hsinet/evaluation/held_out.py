"""The held-out predictions of a cross-validation, and the scores, tests and tables that are computed from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd

from hsinet.data.names import sample_names
from hsinet.evaluation.conformal import COVERAGE_LEVELS, conformal_half_widths
from hsinet.evaluation.metrics import classification_scores, confusion_matrix, regression_scores
from hsinet.evaluation.splits import Member, assign_folds
from hsinet.evaluation.study import Study
from hsinet.formats.tables import Table


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The held-out predictions for one target.

    Each array has one entry for each time that a row with an observed value was held out. In classification,
    ``observed``, ``predicted`` and ``guessed`` hold positions in ``classes``.
    """

    target: str
    classes: tuple[str, ...]  # empty for regression
    rows: np.ndarray  # each entry's row in the study's table
    repeat: np.ndarray
    fold: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray
    guessed: np.ndarray  # the baseline's prediction: the training rows' mean, or the commonest class
    probabilities: np.ndarray  # (entries, classes)

    @property
    def loss(self) -> np.ndarray:
        """The loss of each entry: the squared error or, in classification, 1 for a wrong class and else 0."""
        if self.classes:
            return (self.observed != self.predicted) * 1.0
        return (self.predicted - self.observed) ** 2

    @property
    def baseline(self) -> "HeldOut":
        """The same entries as predicted by the baseline, which gives the mean or the commonest class."""
        return replace(self, predicted=self.guessed)

    @property
    def relative_loss(self) -> float:
        """The mean loss divided by the baseline's mean loss. Below 1 is better than the baseline."""
        return float(self.loss.mean() / (self.baseline.loss.mean() or 1))

    def confusion(self) -> np.ndarray:
        """Return the confusion matrix, with a row per observed class and a column per predicted class."""
        return confusion_matrix(self.observed, self.predicted, len(self.classes))

    def named_confusion(self) -> dict[str, dict[str, int]]:
        """Return the confusion matrix as ``{observed class: {predicted class: count}}``."""
        rows = (dict(zip(self.classes, row, strict=True)) for row in self.confusion().tolist())
        return dict(zip(self.classes, rows, strict=True))

    def scores(self) -> dict[str, float]:
        """Return the classification scores or the regression scores, by name, over all entries."""
        if self.classes:
            return classification_scores(self.confusion())
        return regression_scores(self.observed, self.predicted)

    def take(self, entries: np.ndarray) -> "HeldOut":
        """Return the entries at the given positions."""
        # All fields after `target` and `classes` are arrays with one value per entry.
        arrays = {field.name: getattr(self, field.name)[entries] for field in fields(self)[2:]}
        return replace(self, **arrays)

    def by(self, keys: np.ndarray) -> Iterator["HeldOut"]:
        """Split the entries by ``keys`` (entries,), such as ``self.repeat``, and yield the parts in sorted order."""
        for key in np.unique(keys):
            yield self.take(np.flatnonzero(keys == key))

    def average_by_unit(self, units: np.ndarray) -> "HeldOut | None":
        """Average the predictions, or the class probabilities, over the rows of each unit, such as a scan's pixels.

        Args:
            units: (samples,) each row's unit, as a code from 0.

        Returns:
            One entry for each repeat and unit. None if no unit has several rows, or if the rows of a unit have
            different observed values.
        """
        codes, _ = pd.factorize(self.repeat * (units.max() + 1) + units[self.rows])
        counts = np.bincount(codes)
        last_entry = np.zeros(len(counts), int)
        last_entry[codes] = np.arange(len(codes))
        if len(counts) == len(codes) or (self.observed != self.observed[last_entry][codes]).any():
            return None
        outputs = self.probabilities.T if self.classes else [self.predicted]
        means = np.column_stack([np.bincount(codes, values) / counts for values in outputs])
        predicted = means.argmax(1) if self.classes else means[:, 0]
        return replace(
            self.take(last_entry), predicted=predicted, probabilities=means[:, : len(self.classes)]
        )


def averaging_units(study: Study) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the units in which several rows may share one observed value: scans, samples, then groups.

    Each item is the unit's name, such as ``"scan"``, and each row's unit as a code (rows,).
    """
    for header in filter(None, map(study.table.find, ("pixel_scan", "scan"))):
        codes = pd.factorize(study.table.cells(header))[0]
        if codes.min() >= 0:
            yield "scan", codes
    if study.samples is not None:
        yield "sample", study.samples
    if study.group_column:
        yield study.group_column, study.groups


def collect_held_out(
    targets: Sequence[str],
    classes: tuple[str, ...],
    y: np.ndarray,
    folds: Sequence[Member],
    predictions: np.ndarray,
) -> list[HeldOut]:
    """Collect the held-out predictions of all folds into one :class:`HeldOut` for each target.

    Args:
        targets: The targets' names.
        classes: The class names, or empty for regression.
        y: (rows, outputs) the observed values, or one-hot classes. NaN is missing.
        folds: The outer folds. Each holds out the rows that it does not train on.
        predictions: (folds, rows, outputs) each fold's predictions.

    Returns:
        An item per target, whose entries are sorted by repeat and then by row.
    """
    train = np.stack([member.train for member in folds])
    repeats, fold_numbers = np.array([[member.repeat, member.fold] for member in folds]).T
    means = None if classes else (train @ np.nan_to_num(y)) / (train @ (1.0 * ~np.isnan(y)))
    results = []
    for column, target in enumerate(targets):
        member, rows = np.nonzero(~train & ~np.isnan(y[:, column]))
        order = np.argsort(repeats[member] * len(y) + rows, kind="stable")
        member = member[order]
        rows = rows[order]
        outputs = predictions[member, rows]
        if means is not None:
            observed = y[rows, column]
            predicted = outputs[:, column]
            guessed = means[member, column]
        else:
            observed = y.argmax(1)[rows]
            predicted = outputs.argmax(1)
            # The commonest class of all entries, not of each fold. Holding out the groups of one class makes another
            # class the commonest, so a fold's own baseline would be worse than chance, and too easy to beat.
            guessed = np.full_like(observed, np.bincount(observed, minlength=1).argmax())
        results.append(
            HeldOut(
                target=target,
                classes=classes,
                rows=rows,
                repeat=repeats[member],
                fold=fold_numbers[member],
                observed=observed,
                predicted=predicted,
                guessed=guessed,
                probabilities=outputs[:, : len(classes)],
            )
        )
    return results


def sample_columns(table: Table, groups: np.ndarray) -> pd.DataFrame:
    """Return the columns ``row``, ``id`` and ``group`` that identify each row of a table in output files."""
    names = sample_names(table)
    ids = table.rows.astype(str) if names is None else names
    return pd.DataFrame({"row": table.rows, "id": ids, "group": groups})


def prediction_rows(samples: pd.DataFrame, model: str, held: HeldOut) -> pd.DataFrame:
    """Return the rows of ``predictions.csv`` for one model and one target.

    Args:
        samples: The ``row``, ``id`` and ``group`` of every row of the table, from :func:`sample_columns`.
        model: The model's name.
        held: The model's held-out predictions.
    """
    values = {"observed": held.observed, "predicted": held.predicted}
    if held.classes:
        values = {key: pd.array(held.classes, str).take(codes) for key, codes in values.items()}
        values |= {f"p_{label}": p for label, p in zip(held.classes, held.probabilities.T, strict=True)}
    origin = {"repeat": held.repeat, "fold": held.fold, "model": model, "target": held.target}
    names = samples if np.array_equal(held.rows, samples.index) else samples.take(held.rows)
    return pd.concat([names.reset_index(drop=True), pd.DataFrame(origin | values, copy=False)], axis=1)


def effective_sample_size(held: HeldOut, groups: np.ndarray) -> float:
    """Return the number of independent rows that would give the mean error as precisely as these held-out rows.

    Errors within a group are correlated, so the result lies between the number of groups and the number of rows.
    ``groups`` (samples,) holds each sample's group.
    """
    codes = pd.factorize(groups[held.rows])[0]
    group_count = codes.max() + 1
    if group_count == 1:
        return 1.0
    row_count = len(np.unique(held.rows))
    errors = held.loss if held.classes else held.predicted - held.observed
    errors = errors - errors.mean()
    between_groups = np.square(np.bincount(codes, errors)).sum() * group_count / (group_count - 1)
    if not between_groups:
        return float(row_count)
    return float(np.clip(len(errors) * np.square(errors).sum() / between_groups, group_count, row_count))


def bias_and_slope_tests(held: HeldOut, groups: np.ndarray) -> dict[str, float]:
    """Test that the bias is 0, and that the slope of observed on predicted values is 1.

    Both are two-sided t tests on the effective sample size. Their p values are returned as ``bias_p`` and ``slope_p``.
    ``groups`` (samples,) holds each sample's group.
    """
    from scipy.special import stdtr  # imported here, so that applying a saved model does not load SciPy

    count = effective_sample_size(held, groups)
    errors = held.predicted - held.observed
    centred = held.predicted - held.predicted.mean()
    with np.errstate(all="ignore"):
        t_bias = errors.mean() / errors.std() * np.sqrt(count - 1)
        # The slope is 1 exactly if the errors are uncorrelated with the predictions.
        r = np.mean(centred * (errors - errors.mean())) / (centred.std() * errors.std())
        t_slope = r * np.sqrt((count - 2) / max(1 - r**2, 1e-300))
    return {
        "bias_p": float(2 * stdtr(count - 1, -abs(t_bias))),
        "slope_p": float(2 * stdtr(count - 2, -abs(t_slope))),
    }


def sep_test(sep: float, rows: float, expected: float, expected_rows: int) -> float:
    """Return the p value of a one-sided F test that new samples have no larger errors than expected.

    Args:
        sep: The standard error of prediction on the new samples.
        rows: The effective number of new samples.
        expected: The model's cross-validated RMSE.
        expected_rows: The number of residuals that ``expected`` was computed from.
    """
    from scipy.special import fdtrc

    return float(fdtrc(rows - 1, expected_rows, (sep / max(expected, 1e-150)) ** 2))


def expected_error(half_widths: np.ndarray) -> tuple[float, int]:
    """Recover a model's cross-validated RMSE, and its number of residuals, from its stored intervals.

    ``half_widths`` (levels,) are the intervals' half-widths at ``COVERAGE_LEVELS``. They are the sorted absolute
    residuals themselves or, if there were over a thousand, an evenly spaced sample of those residuals.
    """
    residuals = np.unique(half_widths)
    return float(np.sqrt(np.mean(residuals**2))), len(residuals)


def cross_validated_coverage(held: HeldOut, groups: np.ndarray, level: float = 0.9) -> float:
    """Return the share of held-out values that lie inside their prediction intervals at ``level``.

    The groups are split into five folds, and each fold's intervals come from the residuals of the other folds. The
    result is NaN if there is only one group.
    """
    errors = held.predicted - held.observed
    groups = groups[held.rows]
    if len(np.unique(groups)) < 2:
        return np.nan
    folds = assign_folds(groups, 5, seed=0)
    covered = 0
    for fold in np.unique(folds):
        others = folds != fold
        half_width = np.interp(
            level, COVERAGE_LEVELS, conformal_half_widths(errors[others], groups[others], held.rows[others])
        )
        covered += int(np.count_nonzero(np.abs(errors[~others]) <= half_width))
    return covered / len(errors)


def scores_and_tests(held: HeldOut, groups: np.ndarray) -> dict[str, float]:
    """Return a target's cross-validated scores. Regression also gets ``bias_p``, ``slope_p`` and ``coverage``."""
    if held.classes:
        return held.scores()
    return (
        held.scores()
        | bias_and_slope_tests(held, groups)
        | {"coverage": cross_validated_coverage(held, groups)}
    )
