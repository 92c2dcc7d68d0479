"""One target's held-out predictions, and all that follows from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd

from hsinet.data.names import sample_names
from hsinet.evaluation.conformal import LEVELS, margins
from hsinet.evaluation.metrics import classification_scores, confusion, regression_scores
from hsinet.evaluation.splits import Member, deal
from hsinet.evaluation.study import Study
from hsinet.formats.tables import Table


@dataclass(frozen=True, eq=False)
class HeldOut:
    """One target's held-out predictions: an entry each time a row with a value was held out. Classes are codes."""

    target: str
    classes: tuple[str, ...]
    rows: np.ndarray  # positions among the samples
    repeat: np.ndarray
    fold: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray
    guessed: np.ndarray  # the training rows' mean, or the commonest class of all entries
    probabilities: np.ndarray  # (entries, classes)

    @property
    def loss(self) -> np.ndarray:
        """Each entry's squared error or, with classes, 1 if it is wrong."""
        if self.classes:
            return (self.observed != self.predicted) * 1.0
        return (self.predicted - self.observed) ** 2

    @property
    def baseline(self) -> "HeldOut":
        """The same for a model that never looks at the spectra."""
        return replace(self, predicted=self.guessed)

    def confusion(self) -> np.ndarray:
        return confusion(self.observed, self.predicted, len(self.classes))

    def named_confusion(self) -> dict[str, dict[str, int]]:
        """The counts by observed class, then by predicted class."""
        rows = (dict(zip(self.classes, row, strict=True)) for row in self.confusion().tolist())
        return dict(zip(self.classes, rows, strict=True))

    def scores(self) -> dict[str, float]:
        if self.classes:
            return classification_scores(self.confusion())
        return regression_scores(self.observed, self.predicted)

    def by(self, keys: np.ndarray) -> Iterator["HeldOut"]:
        """The entries for each value of ``keys`` in turn, such as ``self.repeat``."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)[2:]}
        for key in np.unique(keys):
            chosen = np.flatnonzero(keys == key)
            yield replace(self, **{name: array[chosen] for name, array in arrays.items()})

    def averaged(self, units: np.ndarray) -> "HeldOut | None":
        """An entry for each repeat and unit, from the mean of its rows' predictions or class probabilities.

        ``units`` (samples,) holds codes from 0. None if no unit has several rows, or if one has different values.
        """
        entries, _ = pd.factorize(self.repeat * (units.max() + 1) + units[self.rows])
        counts = np.bincount(entries)
        last = np.zeros(len(counts), int)
        last[entries] = np.arange(len(entries))
        if len(counts) == len(entries) or (self.observed != self.observed[last][entries]).any():
            return None
        outputs = self.probabilities.T if self.classes else [self.predicted]
        means = np.column_stack([np.bincount(entries, values) / counts for values in outputs])
        arrays = {field.name: getattr(self, field.name)[last] for field in fields(self)[2:]}
        arrays["predicted"] = means.argmax(1) if self.classes else means[:, 0]
        arrays["probabilities"] = means[:, : len(self.classes)]
        return replace(self, **arrays)


def scan_units(study: Study) -> Iterator[tuple[str, np.ndarray]]:
    """What several rows may share a label by, the likeliest first: its name, and codes (rows,)."""
    for header in filter(None, map(study.table.find, ("pixel_scan", "scan"))):
        codes = pd.factorize(study.table.cells(header))[0]
        if codes.min() >= 0:
            yield "scan", codes
    if study.samples is not None:
        yield "sample", study.samples
    if study.group_column:
        yield study.group_column, study.groups


def held_out(
    targets: Sequence[str],
    classes: tuple[str, ...],
    y: np.ndarray,
    folds: Sequence[Member],
    predictions: np.ndarray,
) -> list[HeldOut]:
    """Collect ``predictions`` (folds, rows, outputs) by target, in the order of repeat and row."""
    train = np.stack([member.train for member in folds])
    repeats, numbers = np.array([[member.repeat, member.fold] for member in folds]).T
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
            # Not each fold's own: holding out a class's groups makes another the commonest, which is then wrong
            # more often than chance, so that a coin would seem to beat the guess.
            guessed = np.full_like(observed, np.bincount(observed, minlength=1).argmax())
        place = (rows, repeats[member], numbers[member])
        probabilities = outputs[:, : len(classes)]
        results.append(HeldOut(target, classes, *place, observed, predicted, guessed, probabilities))
    return results


def sample_columns(table: Table, groups: np.ndarray) -> pd.DataFrame:
    """The ``row``, ``id`` and ``group`` of each sample."""
    names = sample_names(table)
    ids = table.rows.astype(str) if names is None else names
    return pd.DataFrame({"row": table.rows, "id": ids, "group": groups})


def prediction_rows(samples: pd.DataFrame, model: str, held: HeldOut) -> pd.DataFrame:
    """One target's lines of ``predictions.csv``."""
    values = {"observed": held.observed, "predicted": held.predicted}
    if held.classes:
        values = {key: pd.array(held.classes, str).take(codes) for key, codes in values.items()}
        values |= {f"p_{label}": p for label, p in zip(held.classes, held.probabilities.T, strict=True)}
    place = {"repeat": held.repeat, "fold": held.fold, "model": model, "target": held.target}
    named = samples if np.array_equal(held.rows, samples.index) else samples.take(held.rows)
    return pd.concat([named.reset_index(drop=True), pd.DataFrame(place | values, copy=False)], axis=1)


def effective_rows(held: HeldOut, groups: np.ndarray) -> float:
    """How many independent rows the entries are worth, where those of a group err alike. ``groups`` is (samples,)."""
    codes = pd.factorize(groups[held.rows])[0]
    count = codes.max() + 1
    rows = len(np.unique(held.rows))
    errors = held.loss if held.classes else held.predicted - held.observed
    errors = errors - errors.mean()
    between = np.square(np.bincount(codes, errors)).sum() * count / max(count - 1, 1)
    if count == 1 or not between:
        return float(count if count == 1 else rows)
    return float(np.clip(len(errors) * np.square(errors).sum() / between, count, rows))


def line_tests(held: HeldOut, groups: np.ndarray) -> dict[str, float]:
    """Two-sided p of t tests that the bias is 0, and that the slope of observed on predicted is 1."""
    from scipy.special import stdtr  # here, so that applying a saved model does not load SciPy

    count = effective_rows(held, groups)
    errors = held.predicted - held.observed
    spread = held.predicted - held.predicted.mean()
    with np.errstate(all="ignore"):
        t_bias = errors.mean() / errors.std() * np.sqrt(count - 1)
        # The slope is 1 just where the errors do not go with the predictions.
        r = np.mean(spread * (errors - errors.mean())) / (spread.std() * errors.std())
        t_slope = r * np.sqrt((count - 2) / max(1 - r**2, 1e-300))
    return {
        "bias_p": float(2 * stdtr(count - 1, -abs(t_bias))),
        "slope_p": float(2 * stdtr(count - 2, -abs(t_slope))),
    }


def scatter_test(sep: float, rows: float, expected: float, expected_rows: int) -> float:
    """One-sided p of the F test that the SEP is no greater than the error that the calibration expects."""
    from scipy.special import fdtrc

    return float(fdtrc(rows - 1, expected_rows, (sep / max(expected, 1e-150)) ** 2))


def expected_error(half_widths: np.ndarray) -> tuple[float, int]:
    """The held-out RMSE behind a model's intervals, and the number of residuals that it rests on.

    The half-widths at all ``LEVELS`` are the sorted residuals themselves or, beyond a thousand, an even sample.
    """
    residuals = np.unique(half_widths)
    return float(np.sqrt(np.mean(residuals**2))), len(residuals)


def crossed_coverage(held: HeldOut, groups: np.ndarray, level: float = 0.9) -> float:
    """The share of held-out entries inside intervals that were made from the other groups' residuals."""
    errors = held.predicted - held.observed
    groups = groups[held.rows]
    if len(np.unique(groups)) < 2:
        return np.nan
    parts = deal(groups, 5, seed=0)
    covered = 0
    for part in np.unique(parts):
        rest = parts != part
        half_width = np.interp(level, LEVELS, margins(errors[rest], groups[rest], held.rows[rest]))
        covered += int(np.count_nonzero(np.abs(errors[~rest]) <= half_width))
    return covered / len(errors)


def held_out_figures(held: HeldOut, groups: np.ndarray) -> dict[str, float]:
    """The scores of a cross-validation with, for numbers, the tests and the coverage that ``validate`` gives."""
    if held.classes:
        return held.scores()
    return held.scores() | line_tests(held, groups) | {"coverage": crossed_coverage(held, groups)}
