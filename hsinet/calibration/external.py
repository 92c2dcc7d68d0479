"""External validation: test a saved model against new lab values, to see whether the calibration still holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import betainc, ndtr

from hsinet.data.columns import grouping_columns, read_groups_leniently, target_values
from hsinet.data.errors import Outliers, screen_spectra, screen_values
from hsinet.data.samples import (
    RepeatFinder,
    fill_labels_by_sample,
    group_names,
    lowest_label_per_unit,
    merge_groups_sharing_samples,
    note_repeats,
    sample_display_names,
)
from hsinet.errors import InputError, first_few
from hsinet.evaluation.comparison import SIGNIFICANCE_LEVEL
from hsinet.evaluation.conformal import COVERAGE_LEVELS
from hsinet.evaluation.held_out import (
    HeldOut,
    bias_and_slope_tests,
    effective_sample_size,
    expected_error,
    sep_test,
)
from hsinet.evaluation.suspects import diagnose_samples
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import label_key
from hsinet.inference.predictor import Predictor, TaskModel
from hsinet.inference.training_record import TrainingRecord, assay_digests

_MIN_ROWS = 3  # the fewest new rows from which a slope and its error can be computed
ENOUGH_SAMPLES = 10  # with fewer independent samples, a calibration is never said to hold
# A fault must be both significant and beyond its limit. The tests of bias, slope and SEP follow ISO 12099.
BIAS_LIMIT = 0.6  # times the expected RMSE; a customary control limit of NIR labs
SEP_LIMIT = 1.3  # times the expected RMSE; a customary control limit of NIR labs
SLOPE_LIMIT = 0.1  # the slope is a fault if correcting it would lower the SEP by more than this share
COVERAGE_TOLERANCE = 0.1  # how far the intervals' coverage may fall below their level
_ACCURACY_TOLERANCE = 0.05  # how far a classifier's accuracy may fall below the expected accuracy
_LARGE_SHARE = 0.2  # of the rows; more rescanned or outlying rows than this affect the whole validation
_MIN_UNIT_FACTOR = 1.8  # a smaller factor could come from another population or another instrument's gain


@dataclass(frozen=True, eq=False)
class TargetValidation:
    """The external validation of one target: predictions for new rows, their lab values, and the tests on them."""

    held: HeldOut  # the predictions and the lab values of the new rows
    groups: np.ndarray  # (samples,) codes of the independent units
    expected: float  # the cross-validated RMSE or accuracy from training; NaN if the model does not store it
    expected_rows: int  # the number of training rows that ``expected`` is based on
    level: float  # the share of values that the prediction intervals should cover
    half_width: float  # of the prediction intervals at that level
    diagnosis: pd.DataFrame  # by row, the distance from the training spectra and whether the row is suspect
    training_rows: int  # the number of rows that were left out because the model was trained on them
    rescans: int  # the number of rows that are new scans of training samples
    # The factor by which the lab values seem to be in another unit, if they do.
    unit_factor: float | None = None

    @cached_property
    def samples(self) -> int:
        """The number of independent samples or groups that were tested."""
        return len(np.unique(self.groups[self.held.rows]))

    @cached_property
    def figures(self) -> dict[str, float]:
        """The scores on the new rows, the p value of each test (``*_p``), and the share of spectra ``outside``."""
        held = self.held
        # Rows of one group are correlated, so the tests count fewer rows. ``expected`` is the cross-validated RMSE or
        # accuracy from training, and a distance above 1 is outside the training range.
        rows = effective_sample_size(held, self.groups)
        figures = held.scores() | {"outside": float((self.diagnosis["distance"] > 1).mean())}
        if held.classes:
            # A one-sided z test of two proportions: the accuracy now, and the accuracy in training.
            accuracy = figures["accuracy"]
            pooled = (accuracy * rows + self.expected * self.expected_rows) / (rows + self.expected_rows)
            standard_error = np.sqrt(pooled * (1 - pooled) * (1 / rows + 1 / max(self.expected_rows, 1)))
            accuracy_p = float(ndtr((accuracy - self.expected) / (standard_error or 1)))
            return figures | {"expected_accuracy": self.expected, "accuracy_p": accuracy_p}
        coverage = float(np.mean(np.abs(held.predicted - held.observed) <= self.half_width))
        # The binomial probability that so few values, or fewer, lie inside their intervals.
        coverage_p = betainc(max(rows * (1 - coverage), 1e-12), rows * coverage + 1, 1 - self.level)
        return (
            figures
            | bias_and_slope_tests(held, self.groups)
            | {"sep_p": sep_test(figures["sep"], rows, self.expected, self.expected_rows)}
            | {"coverage": coverage, "coverage_p": float(coverage_p), "expected_rmse": self.expected}
        )

    @cached_property
    def sep_after_correction(self) -> float:
        """The standard error of prediction that would remain after the bias and the slope were corrected."""
        # There is no slope if the values are constant, as when one sample is scanned many times.
        if np.isnan(self.figures["slope"]):
            return self.figures["sep"]
        return float(self.held.observed.std(ddof=2) * np.sqrt(max(1 - self.figures["pearson"] ** 2, 0)))

    @cached_property
    def beyond_limits(self) -> list[str]:
        """The names of the scores that exceed their control limits, whether or not that is significant.

        The limits follow from ``expected``, the cross-validated RMSE or accuracy in training. SEP is the error without
        the bias. The slope is listed if the SEP is higher than expected, and correcting the slope would clearly lower
        it.
        """
        figures = self.figures
        if self.held.classes:
            return ["accuracy"] if figures["accuracy"] < self.expected - _ACCURACY_TOLERANCE else []
        beyond = {
            "bias": abs(figures["bias"]) > BIAS_LIMIT * self.expected,
            "slope": self.sep_after_correction < (1 - SLOPE_LIMIT) * figures["sep"]
            and figures["sep"] > self.expected,
            "sep": figures["sep"] > SEP_LIMIT * self.expected,
            "coverage": figures["coverage"] < self.level - COVERAGE_TOLERANCE,
        }
        return [name for name in beyond if beyond[name]]

    @cached_property
    def faults(self) -> list[str]:
        """The names of the scores that exceed their control limits and whose test is significant."""
        return [name for name in self.beyond_limits if self.figures[f"{name}_p"] < SIGNIFICANCE_LEVEL]

    @property
    def holds(self) -> bool | None:
        """Whether the calibration is still accurate on the new samples.

        It is False if a score is significantly beyond its limit. It is None (undecided) if a score is beyond its limit
        but not significantly, if samples are few, if many are new scans of training samples, or if the model does not
        store the error to expect.
        """
        if self.faults:
            return False
        unsure = (
            self.beyond_limits
            or self.samples < ENOUGH_SAMPLES
            or self.has_many_rescans
            or np.isnan(self.expected)
        )
        return None if unsure else True

    @property
    def has_many_rescans(self) -> bool:
        """Whether over 20% of the rows are new scans of training samples, so that good scores prove nothing."""
        return self.rescans > _LARGE_SHARE * len(self.held.rows)

    @property
    def shifted(self) -> bool:
        """Whether so many spectra are unlike the training spectra that a common cause is likely.

        Another instrument is such a cause.
        """
        # Over 20% of the rows, and more than two rows, must be outside the training range.
        return self.figures["outside"] > _LARGE_SHARE and self.figures["outside"] * len(self.held.rows) > 2

    def without_suspects(self) -> "TargetValidation":
        """Return this validation without the rows whose error or spectrum is unusual, unless that is every row."""
        is_ordinary = np.isin(self.held.rows, self.diagnosis.index[self.diagnosis["suspect"] == ""])
        return replace(self, held=self.held.take(np.flatnonzero(is_ordinary))) if is_ordinary.any() else self


def validate_task(
    part: TaskModel,
    targets: Sequence[str],
    table: Table,
    groups: np.ndarray,
    level: float,
    known_training_rows: np.ndarray,
) -> list[TargetValidation]:
    """Test a saved model on the rows of a table that have a lab value and that it was not trained on.

    Training rows are recognised by the model's ``record``, which holds fingerprints of its spectra, ids and lab values.

    Args:
        part: The model of one task: some numeric targets, or one target with classes.
        targets: Those of its targets to test.
        table: The new spectra with their lab values.
        groups: (rows,) the code of each row's independent unit.
        level: The level of the prediction intervals whose coverage is tested.
        known_training_rows: (rows,) a mask of training rows, in addition to those in the model's own record.

    Returns:
        The result for each target.
    """
    table, x, scanned = part.input_check.prepare_table(table, part.matching(table.bands, table.source))
    task = part.model.task
    record = part.record
    outputs = np.full((len(table), task.outputs), np.nan)
    distances = np.full((3, len(table)), np.nan)
    is_training_row = known_training_rows.copy()
    if len(x):
        x_used = x[:, part.input_check.used]
        outputs[scanned] = part.outputs(x)
        distances[:, scanned] = part.input_check.domain.distances(x_used)
        if record:
            is_training_row[scanned] |= record.contains_spectra(x_used)
            is_training_row |= record.contains_earlier_spectra(table.spectra, table.bands)
    if record and record.is_partial:
        table.note(
            "An earlier hsinet kept no record of this model's training spectra, only of ids and lab values. "
            "Make sure that this table has no training samples."
        )
    checks = []
    for target in targets:
        observed, classes = _lab_values(table, target, task.classes)
        assayed = ~np.isnan(observed) & ~np.isnan(outputs[:, 0])
        if record and record.is_partial and not classes:  # such a record knows only ids with lab values
            ids = table.rows.astype(str) if table.ids is None else table.ids
            is_training_row |= np.isin(assay_digests(target, ids, observed), record.assays) & assayed
        rows = _rows_to_test(table, target, assayed, is_training_row)
        column = task.targets.index(target)
        held = _as_held_out(target, classes, rows, observed[rows], outputs[rows], column)
        if classes:
            expected, expected_rows = record.accuracy if record else (np.nan, 0)
            half_width = np.nan
            unit_factor = None
        else:
            expected, expected_rows = expected_error(part.margins[column])
            half_width = float(np.interp(level, COVERAGE_LEVELS, part.margins[column]))
            unit_factor = lab_unit_factor(part, column, held.observed, held.predicted)
        checks.append(
            TargetValidation(
                held=held,
                groups=groups,
                expected=float(expected),
                expected_rows=int(expected_rows),
                level=level,
                half_width=half_width,
                diagnosis=diagnose_samples(held, distances, table.ids).loc[rows],
                training_rows=int((assayed & is_training_row).sum()),
                rescans=_count_rescans(held, table.ids, record) if record else 0,
                unit_factor=unit_factor,
            )
        )
    return checks


def _as_held_out(
    target: str,
    classes: tuple[str, ...],
    rows: np.ndarray,
    observed: np.ndarray,
    outputs: np.ndarray,
    column: int,
) -> HeldOut:
    """Return the predictions for new rows in the form of a cross-validation with a single fold.

    Args:
        target: The target's name.
        classes: The model's classes, followed by any that only the lab found. Empty for regression.
        rows: (rows,) the row numbers in the table.
        observed: (rows,) the lab values, or class codes.
        outputs: (rows, outputs) the model's predictions or class probabilities.
        column: The numeric target's column in ``outputs``.
    """
    if classes:
        observed = observed.astype(int)
        probabilities = np.pad(outputs, ((0, 0), (0, len(classes) - outputs.shape[1])))
        predicted = probabilities.argmax(1)
        baseline = np.full(len(rows), np.bincount(observed).argmax())
    else:
        probabilities = outputs[:, :0]
        predicted = outputs[:, column].copy()
        baseline = np.full(len(rows), observed.mean())
    zeros = np.zeros(len(rows), int)  # the repeat and the fold
    return HeldOut(target, classes, rows, zeros, zeros, observed, predicted, baseline, probabilities)


def _count_rescans(held: HeldOut, ids: np.ndarray | None, record: TrainingRecord) -> int:
    """Count the tested rows that have the id and the lab value of a training sample, and so are new scans of it.

    ``record.assays`` holds a hash of each training sample's id together with its lab value.
    """
    digests = assay_digests(held.target, None if ids is None else ids[held.rows], held.observed)
    count = int(np.isin(digests, record.assays).sum())
    # A new sample that reuses an id often has the same class by chance, so classes count only if nearly all match.
    return 0 if held.classes and count < 0.9 * len(held.rows) else count


def lab_unit_factor(part: TaskModel, column: int, lab: np.ndarray, predicted: np.ndarray) -> float | None:
    """Return the factor, such as 10, by which lab values seem to be in another unit than in training; or None.

    Another unit multiplies the values' size and their SD by the same factor. A real shift of the trait changes only
    their size, and another instrument changes only the predictions.

    Args:
        part: The task's model.
        column: The target's position among the model's outputs.
        lab: (rows,) the new lab values.
        predicted: (rows,) the model's predictions for the same rows.
    """
    error = expected_error(part.margins[column])[0]  # the model's cross-validated RMSE
    # Predictions for spectra that are simulated to resemble the training spectra.
    typical = part(part.input_check.simulated(64))[:, column]
    with np.errstate(all="ignore"):
        size_ratio = np.median(np.abs(lab)) / np.hypot(np.median(np.abs(typical)), error)
        sd_ratio = _robust_sd(lab) / np.hypot(_robust_sd(predicted), error)
        sd_follows_size = abs(np.log(sd_ratio / size_ratio)) < abs(np.log(sd_ratio))
    if not sd_follows_size or 1 / _MIN_UNIT_FACTOR < size_ratio < _MIN_UNIT_FACTOR:
        return None
    # Report a power of ten if the ratio is near one, and otherwise the ratio to two digits.
    power_of_ten = 10.0 ** np.round(np.log10(size_ratio))
    return float(power_of_ten if 1 / 1.4 < size_ratio / power_of_ten < 1.4 else f"{size_ratio:.2g}")


def describe_unit_factor(factor: float) -> str:
    """Return the part of a message that follows "The lab values", if they seem to be ``factor`` times too large."""
    return (
        f"are about {factor:g} times the predictions that the model usually makes, and so is their spread. "
        "Are they in another unit than in the training table? Convert them"
    )


def _robust_sd(values: np.ndarray) -> float:
    """Estimate the SD from the 16th and 84th percentiles, so that one wrong value has little effect."""
    low, high = np.quantile(values, [0.16, 0.84], method="nearest" if len(values) > 6 else "linear")
    return float(high - low) / 2


def _lab_values(table: Table, target: str, classes: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Read a target's lab values from a table, given the model's ``classes`` (empty for regression).

    Returns:
        The values or class codes (rows,), with NaN where missing; and the model's classes, followed by any other
            classes that the table has.
    """
    if not classes:
        return table.numbers(target), ()
    labels = pd.Series(table.classes(target))
    spelling = {label_key(name): name for name in classes}
    labels = labels.map(lambda label: spelling.get(label_key(label), label), na_action="ignore")
    others = sorted(set(labels.dropna()) - set(classes))
    if others and not labels.isin(classes).any():
        raise InputError(
            f"{table.source}: {target!r} holds {first_few(others)}, but the model's classes are {first_few(classes)}. "
            "Spell them as in the training table."
        )
    if others:
        table.note(
            f"The model never learnt the class {first_few(others)} of {target!r}. Those rows count as wrong."
        )
    classes = (*classes, *others)
    return labels.map({name: code for code, name in enumerate(classes)}).to_numpy(float), classes


def _rows_to_test(table: Table, target: str, assayed: np.ndarray, is_training_row: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows that have a lab value and a spectrum (``assayed``) and are not training rows.

    Too few such rows raise an ``InputError``. Notes tell the user how many rows were left out, and why.
    """
    rows = np.flatnonzero(assayed & ~is_training_row)
    training_count = np.count_nonzero(assayed & is_training_row)
    if len(rows) < _MIN_ROWS and training_count:
        raise InputError(
            f"{table.source}: {training_count:,} of the {assayed.sum():,} rows with {target!r} are rows that the model "
            "was trained on, so they cannot test it. Validate on new samples. The saved model is also trained on the "
            "rows of --test. To keep rows for validate, leave them out of training with --where."
        )
    if len(rows) < _MIN_ROWS:
        raise InputError(
            f"{table.source} has {len(rows)} rows with both a spectrum and {target!r}. Validation needs at least "
            f"{_MIN_ROWS}, and 20 or more to be of much use. Add the lab's sheet with --join."
        )
    if training_count:
        table.note(f"Left out {training_count:,} rows for {target!r}: the model was trained on them.")
    lacking = np.count_nonzero(~assayed)
    if lacking:
        table.note(f"Left out {lacking:,} of {len(table):,} rows, which lack {target!r} or a spectrum.")
    return rows


def targets_to_check(model: Predictor, table: Table, asked: list[str]) -> list[str]:
    """Return the targets to validate: those ``asked`` for, or else all that have lab values in the table."""
    if asked:
        return model.resolve_targets(asked)
    present = [name for name in model.targets if table.find(name) and table.cells(name).notna().any()]
    if not present:
        raise InputError(
            f"{table.source} has no lab values for {first_few(model.targets)}, which the model predicts. Its columns "
            f"are {first_few(table.facts)}. Name them as in the training table, or add the lab's sheet with --join."
        )
    absent = [name for name in model.targets if name not in present]
    if absent:
        table.note(
            f"{table.source} has no lab values for {first_few(absent)}, so the model is not checked for that target."
        )
    return present


def screen_new_rows(table: Table, parts: list[tuple[TaskModel, list[str]]], outliers: Outliers) -> Table:
    """Look for data errors in the lab values and bands that will be used, and treat them as ``outliers`` says.

    ``parts`` holds each task's model with the names of its targets that are validated.
    """
    if not len(table.bands):
        table.require_spectra()
    in_use = np.zeros(len(table.bands), bool)
    for part, _ in parts:
        in_use[part.input_check.matching(table.bands, table.source).bands_read] = True
    traits = [name for part, names in parts if not part.model.task.classes for name in names]
    table = screen_values(table, traits, outliers)
    assayed = np.any([table.cells(name).notna() for _, names in parts for name in names], 0)
    return screen_spectra(table, outliers, assayed, in_use)


def independent_units(table: Table, group: str | None, targets: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Find which rows are independent of each other in the tests: different groups, or else different samples.

    Args:
        table: The new rows.
        group: The column of groups, or ``"none"``. By default, a column with a header such as "family" is used, if it
            has ten groups or more.
        targets: The targets that are validated.

    Returns:
        Each row's unit as a name (rows,), and as a code (rows,). A sample without a group is a unit by itself.
    """
    labels = None
    if group is None:
        for name in grouping_columns(table):
            if name not in map(table.column, targets) and table.facts[name].nunique() >= ENOUGH_SAMPLES:
                table.note(
                    f"The tests treat rows of one {name!r} as related, not independent. --group none turns that off."
                )
                labels = read_groups_leniently(table, name)
                break
    elif group.casefold() != "none":
        labels = group_names(table, table.column(group))
    samples = RepeatFinder.from_table(table, [target_values(table, name) for name in targets]).samples(labels)
    note_repeats(table, samples)
    if labels is None:
        return sample_display_names(table, samples), samples
    labels = fill_labels_by_sample(labels, samples)
    codes = pd.factorize(labels)[0]
    codes = merge_groups_sharing_samples(np.where(codes < 0, len(codes) + samples, codes), samples)
    return labels, pd.factorize(lowest_label_per_unit(codes, samples))[0]
