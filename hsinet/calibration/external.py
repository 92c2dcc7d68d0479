"""External validation: a saved model against new lab values, and whether the calibration still holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import betainc, ndtr

from hsinet.data.columns import grouping_columns, guessed_groups, target_values
from hsinet.data.errors import Outliers, screen_spectra, screen_values
from hsinet.data.samples import (
    Rows,
    group_names,
    linked_groups,
    lowest,
    note_repeats,
    shared_by_scans,
    shown_names,
)
from hsinet.errors import InputError, some
from hsinet.evaluation.comparison import LEVEL
from hsinet.evaluation.conformal import LEVELS
from hsinet.evaluation.held_out import HeldOut, effective_rows, expected_error, line_tests, scatter_test
from hsinet.evaluation.suspects import diagnose
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import label_key
from hsinet.inference.predictor import Predictor, TaskModel
from hsinet.inference.training_record import assay_digests

LEAST_ROWS = 3
ENOUGH_SAMPLES = 10
# A fault must be significant and also matter. The first two are the customary control limits of NIR labs.
BIAS_LIMIT = 0.6  # times the expected error
SEP_LIMIT = 1.3  # times the expected error
_MANY = 0.2  # a share of the rows
SLOPE_GAIN = 0.1  # the share of the SEP that a corrected slope would save
_LEAST_UNIT = 1.8  # a smaller factor cannot be told from another population or another instrument's gain
COVERAGE_SLACK = 0.1
_ACCURACY_SLACK = 0.05


@dataclass(frozen=True, eq=False)
class Check:
    """One target's predictions for new rows, beside the lab's values and what the calibration expects."""

    held: HeldOut
    groups: np.ndarray  # (samples,) codes of the independent units
    expected: float  # the RMSE or accuracy that training found; NaN if the model does not say
    expected_rows: int
    level: float
    half_width: float
    diagnosis: pd.DataFrame
    training_rows: int  # that were left out
    rescans: int  # rows that are new scans of training samples
    unit_factor: float | None = None  # see lab_unit_factor

    @cached_property
    def samples(self) -> int:
        return len(np.unique(self.groups[self.held.rows]))

    @cached_property
    def figures(self) -> dict[str, float]:
        held, rows = self.held, effective_rows(self.held, self.groups)
        figures = held.scores() | {"outside": float((self.diagnosis["distance"] > 1).mean())}
        if held.classes:
            right = figures["accuracy"]
            pooled = (right * rows + self.expected * self.expected_rows) / (rows + self.expected_rows)
            sd = np.sqrt(pooled * (1 - pooled) * (1 / rows + 1 / max(self.expected_rows, 1)))
            p = float(ndtr((right - self.expected) / (sd or 1)))
            return figures | {"expected_accuracy": self.expected, "accuracy_p": p}
        coverage = float(np.mean(np.abs(held.predicted - held.observed) <= self.half_width))
        at_most = betainc(max(rows * (1 - coverage), 1e-12), rows * coverage + 1, 1 - self.level)  # binomial
        return (
            figures
            | line_tests(held, self.groups)
            | {"sep_p": scatter_test(figures["sep"], rows, self.expected, self.expected_rows)}
            | {"coverage": coverage, "coverage_p": float(at_most), "expected_rmse": self.expected}
        )

    @cached_property
    def sep_on_line(self) -> float:
        """The scatter that a correction of bias and slope would leave."""
        if np.isnan(self.figures["slope"]):  # one check sample, scanned many times
            return self.figures["sep"]
        return float(self.held.observed.std(ddof=2) * np.sqrt(max(1 - self.figures["pearson"] ** 2, 0)))

    @cached_property
    def beyond_limits(self) -> list[str]:
        """The figures that are bad enough to matter, whether or not chance could explain them."""
        figures = self.figures
        if self.held.classes:
            return ["accuracy"] if figures["accuracy"] < self.expected - _ACCURACY_SLACK else []
        beyond = {
            "bias": abs(figures["bias"]) > BIAS_LIMIT * self.expected,
            "slope": self.sep_on_line < (1 - SLOPE_GAIN) * figures["sep"] and figures["sep"] > self.expected,
            "sep": figures["sep"] > SEP_LIMIT * self.expected,
            "coverage": figures["coverage"] < self.level - COVERAGE_SLACK,
        }
        return [name for name in beyond if beyond[name]]

    @cached_property
    def faults(self) -> list[str]:
        """Those of them that chance does not explain."""
        return [name for name in self.beyond_limits if self.figures[f"{name}_p"] < LEVEL]

    @property
    def holds(self) -> bool | None:
        """None where the new samples are too few to tell, or where there is nothing to compare with."""
        if self.faults:
            return False
        unsure = (
            self.beyond_limits or self.samples < ENOUGH_SAMPLES or self.flattered or np.isnan(self.expected)
        )
        return None if unsure else True

    @property
    def flattered(self) -> bool:
        """Whether so many rows are rescanned training samples that good figures prove nothing."""
        return self.rescans > _MANY * len(self.held.rows)

    @property
    def shifted(self) -> bool:
        """Whether so many spectra are outside that the cause is common to them, as another instrument is."""
        return self.figures["outside"] > _MANY and self.figures["outside"] * len(self.held.rows) > 2

    def without_suspects(self) -> "Check":
        sound = np.isin(self.held.rows, self.diagnosis.index[self.diagnosis["suspect"] == ""])
        return replace(self, held=list(self.held.by(sound))[-1])


def check(
    part: TaskModel,
    targets: Sequence[str],
    table: Table,
    groups: np.ndarray,
    level: float,
    listed: np.ndarray,
) -> list[Check]:
    """Check these of one part's targets on the table's rows that have a lab value and were not trained on.

    ``listed`` (rows,) marks training rows that are known other than by the model's own record.
    """
    table, x, scanned = part.input_check.admit_converted(table, part.matching(table.bands, table.source))
    task, used = part.model.task, x[:, part.input_check.used]
    outputs, distances = np.full((len(table), task.outputs), np.nan), np.full((3, len(table)), np.nan)
    seen, record = listed.copy(), part.record
    if len(x):
        outputs[scanned], distances[:, scanned] = part.outputs(x), part.input_check.domain.distances(used)
        if record:
            seen[scanned] |= record.holds(used)
            seen |= record.holds_on_other_bands(table.spectra, table.bands)
    if record and record.is_partial:
        table.note(
            "An earlier hsinet kept no record of this model's training spectra, only of ids and lab values. "
            "Make sure that none is left in this table."
        )
    checks = []
    for target in targets:
        observed, classes = _observed(table, target, task.classes)
        assayed = ~np.isnan(observed) & ~np.isnan(outputs[:, 0])
        if record and record.is_partial and not classes:  # ids with their lab values are all that it knows
            ids = table.rows.astype(str) if table.ids is None else table.ids
            seen |= np.isin(assay_digests(target, ids, observed), record.assays) & assayed
        rows = _new_rows(table, target, assayed, seen)
        column, once = task.targets.index(target), np.zeros(len(rows), int)
        if classes:
            codes = observed[rows].astype(int)
            probabilities = np.pad(outputs[rows], ((0, 0), (0, len(classes) - task.outputs)))
            values = codes, probabilities.argmax(1), once + np.bincount(codes).argmax(), probabilities
            accuracy, count = record.accuracy if record else (np.nan, 0)
            expected, half_width = (float(accuracy), int(count)), np.nan
        else:
            values = observed[rows], outputs[rows, column], once + observed[rows].mean(), outputs[rows, :0]
            expected = expected_error(part.margins[column])
            half_width = float(np.interp(level, LEVELS, part.margins[column]))
        held = HeldOut(target, classes, rows, once, once, *values)
        diagnosis = diagnose(held, distances, table.ids).loc[rows]
        digests = assay_digests(target, None if table.ids is None else table.ids[rows], held.observed)
        rescans = int(np.isin(digests, record.assays).sum()) if record else 0
        if classes and rescans < 0.9 * len(rows):  # numbers used again as ids often meet the same class
            rescans = 0
        left_out = int((assayed & seen).sum())
        unit = None if classes else lab_unit_factor(part, column, held.observed, held.predicted)
        checks.append(Check(held, groups, *expected, level, half_width, diagnosis, left_out, rescans, unit))
    return checks


def lab_unit_factor(part: TaskModel, column: int, lab: np.ndarray, predicted: np.ndarray) -> float | None:
    """The factor by which lab values seem to be in another unit than the training table's, such as 10; or None.

    Another unit multiplies the values' size and their spread alike. A true shift of the trait changes only their
    size, and another instrument changes only the predictions.

    Args:
        part, column: The model, and the number of the target among its outputs.
        lab, predicted: (rows,) the lab values, and the model's answers for the same rows.
    """
    error = expected_error(part.margins[column])[0]
    usual = part(part.input_check.simulated(64))[:, column]
    with np.errstate(all="ignore"):
        size = np.median(np.abs(lab)) / np.hypot(np.median(np.abs(usual)), error)
        spread = _spread(lab) / np.hypot(_spread(predicted), error)
        is_alike = abs(np.log(spread / size)) < abs(np.log(spread))
    if not is_alike or 1 / _LEAST_UNIT < size < _LEAST_UNIT:
        return None
    power = 10.0 ** np.round(np.log10(size))
    return float(power if 1 / 1.4 < size / power < 1.4 else f"{size:.2g}")


def other_unit(factor: float) -> str:
    """The words that follow "The lab values" where they have a :func:`lab_unit_factor`."""
    return (
        f"are about {factor:g} times the predictions that the model usually makes, and so is their spread. "
        "Are they in another unit than in the training table? Convert them"
    )


def _spread(values: np.ndarray) -> float:
    """An SD that one wrong value does not decide."""
    low, high = np.quantile(values, [0.16, 0.84], method="nearest" if len(values) > 6 else "linear")
    return float(high - low) / 2


def _observed(table: Table, target: str, classes: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    """The lab's values or class codes, NaN where missing; and the model's classes, followed by any others."""
    if not classes:
        return table.numbers(target), ()
    labels, spelling = pd.Series(table.classes(target)), {label_key(name): name for name in classes}
    labels = labels.map(lambda label: spelling.get(label_key(label), label), na_action="ignore")
    others = sorted(set(labels.dropna()) - set(classes))
    if others and not labels.isin(classes).any():
        raise InputError(
            f"{table.source}: {target!r} holds {some(others)}, but the model's classes are {some(classes)}. "
            "Spell them as in the training table."
        )
    if others:
        table.note(
            f"The model never learnt the class {some(others)} of {target!r}. Those rows count as wrong."
        )
    classes = (*classes, *others)
    return labels.map({name: code for code, name in enumerate(classes)}).to_numpy(float), classes


def _new_rows(table: Table, target: str, assayed: np.ndarray, seen: np.ndarray) -> np.ndarray:
    rows, old = np.flatnonzero(assayed & ~seen), np.count_nonzero(assayed & seen)
    if len(rows) < LEAST_ROWS and old:
        raise InputError(
            f"{table.source}: {old:,} of the {assayed.sum():,} rows with {target!r} are rows that the model was "
            "trained on, so they cannot test it. Validate on new samples. A saved model has learnt from its --test "
            "rows too; to keep rows back for validate, train with --where."
        )
    if len(rows) < LEAST_ROWS:
        raise InputError(
            f"{table.source} has {len(rows)} rows with both a spectrum and {target!r}. Validation needs at least "
            f"{LEAST_ROWS}, and 20 or more to be of much use. Add the lab's sheet with --join."
        )
    if old:
        table.note(f"Left out {old:,} rows for {target!r}: the model was trained on them.")
    if lacking := np.count_nonzero(~assayed):
        table.note(f"Left out {lacking:,} of {len(table):,} rows, which lack {target!r} or a spectrum.")
    return rows


def targets_to_check(model: Predictor, table: Table, asked: list[str]) -> list[str]:
    """The targets to check, as the model spells them."""
    if asked:
        return model.targets_named(asked)
    present = [name for name in model.targets if table.find(name) and table.cells(name).notna().any()]
    if not present:
        raise InputError(
            f"{table.source} has no lab values for {some(model.targets)}, which the model predicts. Its columns "
            f"are {some(table.facts)}. Name them as in the training table, or add the lab's sheet with --join."
        )
    if absent := [name for name in model.targets if name not in present]:
        table.note(
            f"{table.source} has no lab values for {some(absent)}, so the model is not checked for that."
        )
    return present


def screen_new_rows(table: Table, parts: list[tuple[TaskModel, list[str]]], outliers: Outliers) -> Table:
    """The table with the setting ``outliers`` applied to the values and bands that the model meets."""
    if not len(table.bands):
        table.require_spectra()
    in_use = np.zeros(len(table.bands), bool)
    for part, _ in parts:
        in_use[part.input_check.matching(table.bands, table.source).nonzero()[0]] = True
    traits = [name for part, names in parts if not part.model.task.classes for name in names]
    table = screen_values(table, traits, outliers)
    assayed = np.any([table.cells(name).notna() for _, names in parts for name in names], 0)
    return screen_spectra(table, outliers, assayed, in_use)


def independent_units(table: Table, group: str | None, targets: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's independent unit, as a name and as a code. A sample without a group is one by itself."""
    labels = None
    if group is None:
        for name in grouping_columns(table):
            if name not in map(table.column, targets) and table.facts[name].nunique() >= ENOUGH_SAMPLES:
                table.note(
                    f"The tests allow for rows of one {name!r} being alike. --group none turns that off."
                )
                labels = guessed_groups(table, name)
                break
    elif group.casefold() != "none":
        labels = group_names(table, table.column(group))
    samples = Rows.of(table, [target_values(table, name) for name in targets]).samples(labels)
    note_repeats(table, samples)
    if labels is None:
        return shown_names(table, samples), samples
    labels = shared_by_scans(labels, samples)
    codes = pd.factorize(labels)[0]
    codes = linked_groups(np.where(codes < 0, len(codes) + samples, codes), samples)
    return labels, pd.factorize(lowest(codes, samples))[0]
