"""Instrument transfer: cross-validate each correction on the standards, and build a model with the best one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.special import chdtri, ndtri

from hsinet.calibration.standards import Standards, are_many_wrong
from hsinet.calibration.transfer_methods import Correction, Method, Refit, available_methods
from hsinet.errors import InputError, first_few
from hsinet.evaluation.conformal import COVERAGE_LEVELS
from hsinet.evaluation.domain import Domain
from hsinet.evaluation.held_out import expected_error
from hsinet.evaluation.splits import assign_folds
from hsinet.inference.input_check import InputCheck
from hsinet.inference.predictor import TaskModel
from hsinet.numerics.arrays import principal_components
from hsinet.numerics.execution import as_tensor
from hsinet.progress import progress

# The folds over the standards. Corrections from lab values cost almost nothing to fit, so they get more folds.
_PAIRED_FOLDS = 5
_LAB_FOLDS = 20
# The domain's limits are widened to _LIMIT_FACTOR times this quantile of the left-out standards' distances.
# It is not their maximum, so that one bad scan cannot widen the limits.
_LIMIT_QUANTILE = 0.9
_LIMIT_FACTOR = 2.0
# An RMSE below this share of another is clearly smaller, however few the standards are.
_CLEAR_RMSE_RATIO = 0.75
# By chance, mispaired standards can reach this share of the RMSE of predicting the mean.
_CHANCE_RMSE_RATIO = 0.85
_OUTLIER_SDS = 5  # a standard is an outlier if its residual exceeds this many robust SDs


def _transferred_input_check(standards: Standards, folds: np.ndarray) -> InputCheck:
    """Return the check of input spectra for the new instrument: its bands, and limits for an unusual spectrum.

    The standards are the samples that the transfer is fitted on, and ``folds`` (rows,) holds the fold of each scan. The
    limits of T² and Q are widened until standards that were left out of the fit lie well within them.
    """
    left_out_distances = [  # the first two distances are T² and Q, each over its limit
        _transferred_domain(standards, folds != fold).distances(standards.measured[folds == fold])[:2]
        for fold in np.unique(folds)
    ]
    domain = _transferred_domain(standards, np.ones(len(folds), bool))
    limits = domain.limits * np.maximum(
        1, _LIMIT_FACTOR * np.quantile(np.hstack(left_out_distances), _LIMIT_QUANTILE, axis=1)
    )
    bands = standards.grid.bands
    return InputCheck(bands, np.arange(len(bands)), replace(domain, limits=limits))


def _transferred_domain(standards: Standards, rows: np.ndarray) -> Domain:
    """Estimate a model's applicability domain (a PCA of its training spectra) as the new instrument would see it.

    The old domain is resampled to the new bands, and corrected by the transfer samples (standards) in the mask
    ``rows``. If these were scanned on both instruments, they give the new instrument's gain and offset, and the
    variation of their differences is added to the principal components. Otherwise they only shift the mean.
    """
    grid = standards.grid
    new = standards.measured[rows]
    domain = grid.old.domain
    mean, std = grid.to_new_bands(np.stack([domain.mean, domain.std]))
    patterns = grid.to_new_bands(domain.component_spectra())
    if standards.old is not None:
        old = grid.to_new_bands(standards.old[rows][:, grid.old.used])
        gain = np.sqrt(new.var(0).sum() / old.var(0).sum()) if np.ptp(old, axis=0).any() else 1.0
        differences = new - gain * old
        mean = gain * mean + differences.mean(0)
        std = gain * std
        patterns = np.vstack([gain * patterns, (differences - differences.mean(0)) / np.sqrt(len(new) - 1)])
    pca = principal_components(torch.from_numpy(patterns / std), max(len(domain.variances), 1))
    axes = pca[0].numpy()
    variances = pca[1].numpy() * max(len(patterns) - 1, 1)
    if standards.old is None:
        # Without pairs, a shift of up to one SD along a component is attributed to the samples, not the instrument.
        shift = (new.mean(0) - mean) / std
        scores = shift @ axes
        mean = mean + (shift - axes @ (scores * variances / np.maximum(scores**2, variances))) * std
    return Domain(mean, std, axes, variances, domain.limits * [1, len(mean) / len(domain.mean)])


@dataclass(frozen=True, eq=False)
class TargetOutcome:
    """The result of transferring one target: the chosen method, and each method's predictions for the standards.

    The arrays have a row for each scan of a standard, and a column for each output.
    """

    target: str
    classes: tuple[str, ...]
    method: str  # the chosen correction
    names: np.ndarray  # (rows,) the standards' ids
    mispaired: tuple[str, ...]  # the ids of scans that were left out because they look like other samples
    standards: int  # the number of samples
    reference: np.ndarray  # the lab values, or the model's predictions from the old instrument's scans
    left_out: dict[str, np.ndarray]  # by method, its cross-validated predictions
    margins: tuple[float, float] | None  # the 90% interval's half-width, before and after
    error_of_mean: float  # the RMSE of giving each standard the mean of those in the other folds
    expected: float  # the model's own RMSE before the transfer; infinite for classes
    accuracy: float  # a classifier's own held-out accuracy; NaN if the model does not record it

    def error(self, method: str) -> float:
        """Return the RMSE of one method's cross-validated predictions against the reference.

        The reference is the lab values, or else the model's predictions from the old instrument's scans.
        """
        return float(np.sqrt(np.mean(np.square(self.left_out[method] - self.reference))))

    def bias(self, method: str) -> float:
        """Return the mean of one method's cross-validated predictions minus the reference.

        The reference is the lab values, or else the model's predictions from the old instrument's scans.
        """
        return float(np.mean(self.left_out[method] - self.reference))

    def agreement(self, method: str) -> float:
        """Return the share of scans for which one method predicts the same class as the old instrument does."""
        return float(np.mean(self.left_out[method].argmax(1) == self.reference.argmax(1)))

    @property
    def expected_accuracy(self) -> float:
        """The accuracy to expect of a classifier on the new instrument.

        ``reference`` holds the class probabilities from the old instrument's scans. They say how likely the class that
        is now predicted is, and how likely the old instrument's own choice is. The original accuracy is multiplied by
        the ratio of these two means.
        """
        predicted = self.left_out[self.method].argmax(1)
        probabilities = self.reference[np.arange(len(predicted)), predicted]
        return self.accuracy * float(probabilities.mean() / self.reference.max(1).mean())

    @property
    def spread(self) -> float:
        """The SD of the transfer samples' reference values, which is the error of predicting one value for all."""
        return float(np.sqrt(self.reference.var(0, ddof=1).mean()))

    @property
    def suspects(self) -> list[str]:
        """The ids of transfer samples that may be mislabelled: they look like another sample, or have a large error."""
        return list(dict.fromkeys([*self.mispaired, *self.outlying_standards()]))

    def outlying_standards(self, least: float = 0.0) -> list[str]:
        """Return the ids of the transfer samples that lie far from a robust line of reference on predicted values.

        The residual must exceed 5 robust SDs, half the reference's SD, and ``least`` (in the target's unit). The list
        is empty for classes.
        """
        if self.classes:
            return []
        predicted = self.left_out[self.method][:, 0]
        reference = self.reference[:, 0]
        # Try a slope of 1 and a robust slope, and take the line with the smaller median residual.
        candidates = [
            reference - slope * predicted for slope in (1, _repeated_median_slope(predicted, reference))
        ]
        distance = min((np.abs(residuals - np.median(residuals)) for residuals in candidates), key=np.median)
        far = distance > max(_OUTLIER_SDS * 1.4826 * np.median(distance), 0.5 * self.spread, least)
        return list(dict.fromkeys(self.names[far]))


def transfer_task(
    part: TaskModel, standards: Standards, targets: Sequence[str], refit: Refit | None, method: str | None
) -> tuple[list[TaskModel], list[TargetOutcome]]:
    """Transfer one task's model to the new instrument, with the correction that is best for each target.

    The standards are the samples that were scanned on the new instrument, and whose correct prediction is known.

    Args:
        part: The task's model for the old instrument.
        standards: The task's standards.
        targets: Those of its targets to transfer.
        refit: What is needed to train the model again, if that is possible.
        method: The correction to use. By default it is chosen by cross-validation on the standards.

    Returns:
        The new models, one for each correction that some target uses; and the result for each target.
    """
    task = part.model.task
    paired = standards.old is not None
    identity = Correction.identity(part.model, standards)
    # A method may have several variants under one name, such as PDS with different penalties.
    names: list[str] = []
    variants: list[Method] = []
    for name, variant in available_methods(standards, part(standards.new), refit):
        if method is None or name in ("none", method):
            names.append(name)
            variants.append(variant)
    folds = assign_folds(standards.samples, _PAIRED_FOLDS if paired else _LAB_FOLDS, seed=0)
    with progress("Leaving standards out", len(variants) * (folds.max() + 1)) as advance:
        predictions = [
            _cross_validate_method(standards, folds, partial(variant, identity), advance)
            for variant in variants
        ]

    accuracy = float(part.record.accuracy[0]) if task.classes and part.record else np.nan
    chosen_variant = {}
    margins = {}
    outcomes = []
    for target in targets:
        columns = slice(None) if task.classes else [task.targets.index(target)]
        known = ~np.isnan(standards.reference[:, columns]).any(1)
        reference = standards.reference[known][:, columns]
        predicted = [values[known][:, columns] for values in predictions]
        losses = [_loss_by_sample(values, reference, standards.samples[known]) for values in predicted]
        best_variant = _best_variants(names, losses)
        name = method or _choose_method({name: losses[number] for name, number in best_variant.items()})
        chosen_variant[target] = best_variant[name]
        half_widths = None
        expected = np.inf
        if not task.classes:
            before = part.margins[task.targets.index(target)]
            expected = expected_error(before)[0]
            margins[target] = _widened_margins(before, losses[best_variant[name]], paired)
            half_widths = (
                float(np.interp(0.9, COVERAGE_LEVELS, before)),
                float(np.interp(0.9, COVERAGE_LEVELS, margins[target])),
            )
        outcomes.append(
            TargetOutcome(
                target=target,
                classes=task.classes,
                method=name,
                names=standards.names[known],
                mispaired=standards.mispaired,
                standards=len(losses[0]),
                reference=reference,
                left_out={name: predicted[number] for name, number in best_variant.items()},
                margins=half_widths,
                error_of_mean=_error_of_mean(reference, folds[known]),
                expected=expected,
                accuracy=accuracy,
            )
        )
    _refuse_unreliable(outcomes, standards)

    record = standards.record
    if np.isfinite(accuracy):  # so that validate expects the accuracy that the transfer's report gives
        record = replace(record, accuracy=np.array([outcomes[0].expected_accuracy, record.accuracy[1]]))
    parts = []
    input_check = _transferred_input_check(standards, folds)
    for number in dict.fromkeys(chosen_variant.values()):
        its_targets = tuple(target for target in targets if chosen_variant[target] == number)
        correction = variants[number](identity, np.ones(len(folds), bool))
        model = correction.to_model(standards, its_targets)
        its_margins = np.reshape(
            [margins[target] for target in its_targets if target in margins], (-1, len(COVERAGE_LEVELS))
        )
        parts.append(TaskModel(part.settings, model, input_check, its_margins, record))
    return parts, outcomes


def _best_variants(names: Sequence[str], losses: Sequence[np.ndarray]) -> dict[str, int]:
    """Return, by method name, the position of that method's variant with the lowest mean loss."""
    best: dict[str, int] = {}
    for number in sorted(range(len(names)), key=lambda number: losses[number].mean()):
        best.setdefault(names[number], number)
    return {name: best[name] for name in names}


def _choose_method(losses: dict[str, np.ndarray]) -> str:
    """Return the name of the correction to use, given each method's squared errors (standards,).

    A correction must be clearly better than ``none``, and ``slope`` clearly better than ``bias``. Otherwise chance
    would favour the more complex method half of the time.
    """
    # "none" corrects nothing, "bias" adds a constant, and "slope" fits a line to the lab values.
    contenders = [
        name for name in losses if name != "slope" or _is_clearly_smaller(losses[name], losses["bias"])
    ]
    best = min(contenders, key=lambda name: losses[name].mean())
    return best if _is_clearly_smaller(losses[best], losses["none"]) else "none"


def _widened_margins(before: np.ndarray, losses: np.ndarray, paired: bool) -> np.ndarray:
    """Return the half-widths of the prediction intervals at ``COVERAGE_LEVELS`` after a transfer.

    The standards (the samples that the transfer was fitted on) are few, and the method was chosen on them. So their
    error is taken at its upper 80% confidence limit.

    For ``paired`` standards, that error is a difference between instruments, and is added to the model's own error in
    quadrature. An error against the lab already includes the model's, so the larger of the two is used.

    Args:
        before: (levels,) the half-widths before the transfer.
        losses: (standards,) the cross-validated squared errors of the chosen method.
        paired: Whether the reference is the old instrument, and not the lab.
    """
    error = np.sqrt(losses.sum() / chdtri(len(losses), 0.8))
    half_widths_of_error = error * ndtri((1 + COVERAGE_LEVELS.clip(max=0.999)) / 2)
    return np.hypot(before, half_widths_of_error) if paired else np.maximum(before, half_widths_of_error)


def _is_clearly_smaller(loss: np.ndarray, other: np.ndarray) -> bool:
    """Return whether the squared errors ``loss`` (standards,) are clearly smaller than ``other``.

    Their mean must be lower by one standard error of the paired differences, or their RMSE by a quarter.
    """
    gain = other - loss
    return bool(
        gain.mean() > gain.std(ddof=1) / np.sqrt(len(gain))
        or loss.mean() < _CLEAR_RMSE_RATIO**2 * other.mean()
    )


def _refuse_unreliable(outcomes: Sequence[TargetOutcome], standards: Standards) -> None:
    """Refuse a transfer that is no better than predicting the mean, or whose lab values seem to be on wrong rows."""
    # Suspect wrong ids if the spectra do not confirm the pairs, and every target's error is both near that of
    # predicting the mean and over twice the model's error before the transfer (``expected``).
    may_be_chance = not standards.is_confirmed and all(
        outcome.error(outcome.method) > max(_CHANCE_RMSE_RATIO * outcome.error_of_mean, 2 * outcome.expected)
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
        elif standards.old is None:  # there are no scans from the old instrument, only lab values
            fault = _describe_lab_value_fault(outcome)
        if fault:
            others = ", or transfer only the other targets with --target" if len(outcomes) > 1 else ""
            raise InputError(
                f"The transfer of {outcome.target!r} {fault}. Check that the ids name the right samples, and are "
                "not one row off or in another order. If they are right, use more standards that span the trait's "
                f"range (the command hsinet sample picks them){others}."
            )


def _describe_lab_value_fault(outcome: TargetOutcome) -> str | None:
    """Return the part of a message that says why the lab values seem to be on wrong rows, or None if they do not."""
    # The uncorrected predictions (the method "none") must rise with the lab values.
    if np.cov(outcome.left_out["none"][:, 0], outcome.reference[:, 0])[0, 1] < 0:
        return (
            "would reverse the model's ranking: the higher it predicts a standard, the lower the lab value is"
        )
    # An outlier's residual must exceed both three times the model's earlier RMSE and the lab values' SD.
    far = outcome.outlying_standards(least=max(3 * outcome.expected, outcome.spread))
    if are_many_wrong(len(far), outcome.standards):
        return f"has {len(far)} of {outcome.standards} standards far from the line of the others ({first_few(far)})"
    return None


def _repeated_median_slope(x: np.ndarray, y: np.ndarray) -> float:
    """Return Siegel's repeated median slope of ``y`` on ``x``, which tolerates up to half of the points being wrong."""
    subsample = slice(None, None, len(x) // 200 + 1)
    rise, run = (np.subtract.outer(values[subsample], values[subsample]) for values in (y, x))
    if not run.any():
        return 1.0
    return float(np.median(np.nanmedian(rise / np.where(run != 0, run, np.nan), axis=1)))


def _error_of_mean(values: np.ndarray, folds: np.ndarray) -> float:
    """Return the RMSE of predicting each row of ``values`` (rows, outputs) by the mean of the other folds."""
    means = np.empty_like(values)
    for fold in np.unique(folds):
        means[folds == fold] = values[folds != fold].mean(0)
    return float(np.sqrt(np.mean(np.square(means - values))))


def _loss_by_sample(predicted: np.ndarray, reference: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return each sample's mean squared error over its scans and outputs. ``samples`` (rows,) holds codes.

    The errors have a tiny floor, so that rounding cannot decide between methods that are all exact.
    """
    codes = np.unique(samples, return_inverse=True)[1]
    squared_errors = np.square(predicted - reference).mean(1)
    return (np.bincount(codes, squared_errors) / np.bincount(codes)).clip(1e-10 * reference.var())


def _cross_validate_method(
    standards: Standards,
    folds: np.ndarray,
    fit: Callable[[np.ndarray], Correction],
    advance: Callable[[float], None],
) -> np.ndarray:
    """Predict each fold of the transfer samples by a correction that was fitted on the other folds: (rows, outputs).

    ``fit`` maps a mask of the standards' rows to a correction. ``advance`` moves the progress bar.
    """
    predicted = np.empty_like(standards.reference)
    for fold in np.unique(folds):
        correction = fit(folds != fold)
        model = correction.to_model(standards, correction.model.task.targets)
        predicted[folds == fold] = model.predict(as_tensor(standards.measured[folds == fold]))[0].numpy()
        advance(1)
    return predicted
