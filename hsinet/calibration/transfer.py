"""Try each method with standards left out, choose one for each target, and make the new instrument's model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.special import chdtri, ndtri

from hsinet.calibration.standards import Standards, are_many
from hsinet.calibration.transfer_methods import Correction, Refit, methods
from hsinet.errors import InputError, some
from hsinet.evaluation.conformal import LEVELS
from hsinet.evaluation.domain import Domain
from hsinet.evaluation.held_out import expected_error
from hsinet.evaluation.splits import deal
from hsinet.inference.input_check import InputCheck
from hsinet.inference.predictor import TaskModel
from hsinet.numerics.arrays import principal_components
from hsinet.numerics.execution import as_tensor
from hsinet.progress import progress

_QUANTILE, _ALLOWANCE = 0.9, 2.0  # so that one bad scan among the standards does not open the limits


def moved_input_check(standards: Standards, folds: np.ndarray) -> InputCheck:
    """The model's domain as the new instrument sees it, with limits wide enough for standards that were left out."""
    held = [
        _moved(standards, folds != fold).distances(standards.measured[folds == fold])[:2]
        for fold in np.unique(folds)
    ]
    domain = _moved(standards, np.ones(len(folds), bool))
    limits = domain.limits * np.maximum(1, _ALLOWANCE * np.quantile(np.hstack(held), _QUANTILE, axis=1))
    bands = standards.grid.bands
    return InputCheck(bands, np.arange(len(bands)), replace(domain, limits=limits))


def _moved(standards: Standards, rows: np.ndarray) -> Domain:
    grid, new = standards.grid, standards.measured[rows]
    domain = grid.old.domain
    mean, std = grid.to_new(np.stack([domain.mean, domain.std]))
    patterns = grid.to_new((domain.axes * np.sqrt(domain.variances)).T * domain.std)
    if standards.old is not None:
        old = grid.to_new(standards.old[rows][:, grid.old.used])
        gain = np.sqrt(new.var(0).sum() / old.var(0).sum()) if np.ptp(old, axis=0).any() else 1.0
        differences = new - gain * old
        mean, std = gain * mean + differences.mean(0), gain * std
        patterns = np.vstack([gain * patterns, (differences - differences.mean(0)) / np.sqrt(len(new) - 1)])
    found = principal_components(torch.from_numpy(patterns / std), max(len(domain.variances), 1))
    axes, variances = found[0].numpy(), found[1].numpy() * max(len(patterns) - 1, 1)
    if standards.old is None:
        # Without pairs, a shift of up to one SD along a component is put down to the samples.
        shift = (new.mean(0) - mean) / std
        scores = shift @ axes
        mean = mean + (shift - axes @ (scores * variances / np.maximum(scores**2, variances))) * std
    return Domain(mean, std, axes, variances, domain.limits * [1, len(mean) / len(domain.mean)])


_PAIRED_FOLDS, _ASSAYED_FOLDS = 5, 20
_CLEAR_GAIN = 0.75  # an error of this share of another is smaller, however few the standards
_FAR = 5  # robust SDs
_LITTLE_GAIN = (
    0.85  # chance alone can bring the error of mispaired standards down to this share of the mean's
)


@dataclass(frozen=True, eq=False)
class TargetOutcome:
    """How one target fared. The arrays have a row for each scan of a standard, and a column for each output."""

    target: str
    classes: tuple[str, ...]
    method: str
    names: np.ndarray  # (rows,)
    mispaired: tuple[str, ...]  # the ids of the scans that were left out
    standards: int
    reference: np.ndarray
    left_out: dict[str, np.ndarray]  # by method, its answers for standards that it did not learn from
    margins: tuple[float, float] | None  # the 90% interval's half-width, before and after
    error_of_mean: float  # the RMSE of giving each standard the mean of those in the other folds
    expected: float  # the model's own RMSE before the transfer; infinite for classes
    accuracy: float  # a classifier's own held-out accuracy; NaN if the model does not record it

    def error(self, method: str) -> float:
        """The root mean square difference from the reference."""
        return float(np.sqrt(np.mean(np.square(self.left_out[method] - self.reference))))

    def bias(self, method: str) -> float:
        return float(np.mean(self.left_out[method] - self.reference))

    def agreement(self, method: str) -> float:
        """The share of scans that get the reference's class."""
        return float(np.mean(self.left_out[method].argmax(1) == self.reference.argmax(1)))

    @property
    def expected_accuracy(self) -> float:
        """The model's own accuracy, lowered as far as the new answers are less probable on the old instrument."""
        answers = self.left_out[self.method].argmax(1)
        probabilities = self.reference[np.arange(len(answers)), answers]
        return self.accuracy * float(probabilities.mean() / self.reference.max(1).mean())

    @property
    def spread(self) -> float:
        """The reference's SD: the error of giving every standard the same answer."""
        return float(np.sqrt(self.reference.var(0, ddof=1).mean()))

    @property
    def suspects(self) -> list[str]:
        """The standards that stay far from the others, as those with a wrong label do."""
        return list(dict.fromkeys([*self.mispaired, *self.far_standards()]))

    def far_standards(self, least: float = 0.0) -> list[str]:
        """Those that are far, and at least ``least``, from the line that most standards follow."""
        if self.classes:
            return []
        answers, reference = self.left_out[self.method][:, 0], self.reference[:, 0]
        candidates = [reference - slope * answers for slope in (1, _median_slope(answers, reference))]
        distance = min((np.abs(residuals - np.median(residuals)) for residuals in candidates), key=np.median)
        far = distance > max(_FAR * 1.4826 * np.median(distance), 0.5 * self.spread, least)
        return list(dict.fromkeys(self.names[far]))


def transferred(
    part: TaskModel, standards: Standards, targets: Sequence[str], refit: Refit | None, method: str | None
) -> tuple[list[TaskModel], list[TargetOutcome]]:
    """The new instrument's model for ``targets``, as a part for each method in use. ``method`` forces one."""
    task, none = part.model.task, Correction.none(part.model, standards)
    tried = [
        (name, learn)
        for name, learn in methods(standards, part(standards.new), refit)
        if method is None or name in ("none", method)
    ]
    folds = deal(standards.samples, _ASSAYED_FOLDS if standards.old is None else _PAIRED_FOLDS, seed=0)
    with progress("Leaving standards out", len(tried) * (folds.max() + 1)) as advance:
        answers = [_left_out(standards, folds, partial(learn, none), advance) for _, learn in tried]

    accuracy = float(part.record.accuracy[0]) if task.classes and part.record else np.nan
    chosen, margins, outcomes = {}, {}, []
    for target in targets:
        columns = slice(None) if task.classes else [task.targets.index(target)]
        known = ~np.isnan(standards.reference[:, columns]).any(1)
        reference, samples = standards.reference[known][:, columns], standards.samples[known]
        given = [answer[known][:, columns] for answer in answers]
        losses = [_by_sample(np.square(answer - reference).mean(1), samples) for answer in given]
        losses = [loss.clip(1e-10 * reference.var()) for loss in losses]  # rounding does not choose
        best: dict[str, int] = {}  # of each method's variants
        for number in sorted(range(len(tried)), key=lambda number: losses[number].mean()):
            best.setdefault(tried[number][0], number)
        best = {name: best[name] for name, _ in tried}
        name = method or choose({name: losses[number] for name, number in best.items()})
        chosen[target], widths, expected = best[name], None, np.inf
        if not task.classes:
            before = part.margins[task.targets.index(target)]
            expected = expected_error(before)[0]
            margins[target] = renewed_margins(before, losses[best[name]], paired=standards.old is not None)
            widths = float(np.interp(0.9, LEVELS, before)), float(np.interp(0.9, LEVELS, margins[target]))
        left_out = {name: given[number] for name, number in best.items()}
        outcomes.append(
            TargetOutcome(
                target,
                task.classes,
                name,
                standards.names[known],
                standards.mispaired,
                len(losses[0]),
                reference,
                left_out,
                widths,
                _error_of_mean(reference, folds[known]),
                expected,
                accuracy,
            )
        )
    _refuse_unreliable(outcomes, standards)

    record = standards.record
    if np.isfinite(accuracy):  # validate is to expect what the transfer's report says
        record = replace(record, accuracy=np.array([outcomes[0].expected_accuracy, record.accuracy[1]]))
    parts = []
    input_check = moved_input_check(standards, folds)
    for number in dict.fromkeys(chosen.values()):
        alike = tuple(target for target in targets if chosen[target] == number)
        model = tried[number][1](none, np.ones(len(folds), bool)).module(standards, alike)
        rows = np.reshape([margins[target] for target in alike if target in margins], (-1, len(LEVELS)))
        parts.append(TaskModel(part.settings, model, input_check, rows, record))
    return parts, outcomes


def choose(losses: dict[str, np.ndarray]) -> str:
    """The method to use, from each one's squared errors (standards,).

    A change must be clearly better than none, and a slope than a bias: chance would favour them half the time.
    """
    contenders = [name for name in losses if name != "slope" or _clearly_less(losses[name], losses["bias"])]
    best = min(contenders, key=lambda name: losses[name].mean())
    return best if _clearly_less(losses[best], losses["none"]) else "none"


def renewed_margins(before: np.ndarray, losses: np.ndarray, paired: bool) -> np.ndarray:
    """The intervals' half-widths at ``LEVELS``, given the left-out standards' squared errors.

    A difference between instruments adds to the model's own error. An error against the lab includes it, yet a few
    standards are no ground for a narrower interval than before. They are few, and the best method was chosen
    on them, so their error counts at its upper 80% confidence limit.
    """
    error = np.sqrt(losses.sum() / chdtri(len(losses), 0.8))
    reach = error * ndtri((1 + LEVELS.clip(max=0.999)) / 2)
    return np.hypot(before, reach) if paired else np.maximum(before, reach)


def _clearly_less(loss: np.ndarray, other: np.ndarray) -> bool:
    gain = other - loss
    return bool(
        gain.mean() > gain.std(ddof=1) / np.sqrt(len(gain)) or loss.mean() < _CLEAR_GAIN**2 * other.mean()
    )


def _refuse_unreliable(outcomes: Sequence[TargetOutcome], standards: Standards) -> None:
    """Refuse a transfer that does no better than the mean, or whose lab values are on the wrong rows."""
    # Wrong ids spoil every target. A model that was weak before the transfer is never much better than the mean.
    may_be_chance = not standards.is_confirmed and all(
        outcome.error(outcome.method) > max(_LITTLE_GAIN * outcome.error_of_mean, 2 * outcome.expected)
        for outcome in outcomes
    )
    for outcome in outcomes:
        error = outcome.error(outcome.method)
        fault = None
        if error >= outcome.error_of_mean or may_be_chance:
            fault = (
                f"would do {'no' if error >= outcome.error_of_mean else 'hardly'} better than giving every sample "
                f"the mean: by the method {outcome.method}, its error on standards that were left out is "
                f"{error:.3g}, and the mean's is {outcome.error_of_mean:.3g}"
            )
        elif standards.old is None:
            fault = _fault_in_lab_values(outcome)
        if fault:
            others = ", or move only the other targets with --target" if len(outcomes) > 1 else ""
            raise InputError(
                f"The transfer of {outcome.target!r} {fault}. Check that the ids name the right samples, and are "
                "not one row off or in another order. If they are right, use more standards that span the trait's "
                f"range (hsinet sample picks them){others}."
            )


def _fault_in_lab_values(outcome: TargetOutcome) -> str | None:
    """The words for lab values that a line fits, although they are on the wrong rows."""
    if np.cov(outcome.left_out["none"][:, 0], outcome.reference[:, 0])[0, 1] < 0:
        return (
            "would reverse the model's ranking: the higher it predicts a standard, the lower the lab value is"
        )
    far = outcome.far_standards(least=max(3 * outcome.expected, outcome.spread))
    if are_many(len(far), outcome.standards):
        return (
            f"has {len(far)} of {outcome.standards} standards far from the line of the others ({some(far)})"
        )
    return None


def _median_slope(x: np.ndarray, y: np.ndarray) -> float:
    """Siegel's repeated median: a slope of ``y`` on ``x`` that holds until half of the points are wrong."""
    some_rows = slice(None, None, len(x) // 200 + 1)
    rise, run = (np.subtract.outer(values[some_rows], values[some_rows]) for values in (y, x))
    if not run.any():
        return 1.0
    return float(np.median(np.nanmedian(rise / np.where(run != 0, run, np.nan), axis=1)))


def _error_of_mean(values: np.ndarray, folds: np.ndarray) -> float:
    """The RMSE of giving each row of ``values`` (rows, outputs) the mean of the rows in the other folds."""
    means = np.empty_like(values)
    for fold in np.unique(folds):
        means[folds == fold] = values[folds != fold].mean(0)
    return float(np.sqrt(np.mean(np.square(means - values))))


def _by_sample(values: np.ndarray, samples: np.ndarray) -> np.ndarray:
    codes = np.unique(samples, return_inverse=True)[1]
    return np.bincount(codes, values) / np.bincount(codes)


def _left_out(
    standards: Standards,
    folds: np.ndarray,
    learn: Callable[[np.ndarray], Correction],
    advance: Callable[[float], None],
) -> np.ndarray:
    """(rows, outputs) each fold's answers, under the correction that the other folds give."""
    answers = np.empty_like(standards.reference)
    for fold in np.unique(folds):
        correction = learn(folds != fold)
        model = correction.module(standards, correction.model.task.targets)
        answers[folds == fold] = model.predict(as_tensor(standards.measured[folds == fold]))[0].numpy()
        advance(1)
    return answers
