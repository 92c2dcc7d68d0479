"""The ``outside`` check for another instrument's spectra, from the old one's and the standards."""

from dataclasses import replace

import numpy as np
import torch

from hsinet.calibration.transfer.standards import Standards
from hsinet.evaluation.domain import Domain
from hsinet.models.inference.input_check import InputCheck
from hsinet.numerics.pca import principal_components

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
