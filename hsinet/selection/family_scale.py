"""From predictions for trees to predictions for families, on the scale of the BLUPs."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from hsinet.breeding.family_model import CellEquations, Design

if TYPE_CHECKING:  # a saved model ranks without SciPy
    from hsinet.breeding.mixed_model import TrialFit

_CLEAR = 2.5  # standard errors


@dataclass(frozen=True)
class LabValues:
    """All that one fit may know of the lab values. Other families' values are NaN here."""

    design: Design  # of the scanned trees
    training: np.ndarray  # (families,) bool
    values: np.ndarray  # (trees, traits)
    targets: np.ndarray  # (families, traits) BLUPs
    mean: np.ndarray  # (traits,) what the BLUPs are departures from
    ratios: np.ndarray  # (traits, 2) family and family×block variance over the residual's
    seed: int
    partition: np.ndarray  # (families,) the outer folds that it comes from, so that learners can share work
    adjusted: bool = False  # whether the values are less the design's effects, as this fit estimates them

    @property
    def assayed_share(self) -> np.ndarray:
        """The share (traits,) of the training families' scanned trees that have a value."""
        in_training = ~np.isnan(self.targets[self.design.family])
        return (~np.isnan(self.values)).sum(0).clip(1) / in_training.sum(0).clip(1)


@dataclass(frozen=True)
class Calibration:
    """Average each family's trees, then apply a line for each trait.

    The paper averages the blocks' means with equal weight. With ``block_effects`` the average is instead the BLUP
    of the trees' predictions, which allows for blocks and pulls small families towards the mean.
    """

    slope: np.ndarray  # (traits,)
    intercept: np.ndarray  # (traits,)
    ratios: np.ndarray  # (traits, 2)
    share: np.ndarray  # (traits,) each scanned tree counts for this much of an assayed one
    block_effects: np.ndarray | None  # (traits, blocks) of the training predictions; NaN if it had none

    @classmethod
    def fit(
        cls, predicted: np.ndarray, lab: LabValues, as_blup: bool, calibrated: bool = False
    ) -> "Calibration":
        """From cross-fitted ``predicted`` (trees, traits). If ``calibrated`` already, the slope stays near 1."""
        ones, share, effects = np.ones(len(lab.mean)), lab.assayed_share, None
        if as_blup:
            training = lab.training[lab.design.family]
            effects = block_effects(predicted[training], lab.design[training], lab.ratios)
        plain = cls(ones, 0 * ones, lab.ratios, share, effects)
        means = plain(predicted, lab.design)
        slope, intercept = fit_line(means, lab.targets, _near_one(means, lab.targets) if calibrated else None)
        return replace(plain, slope=slope, intercept=intercept)

    def __call__(self, predicted: np.ndarray, design: Design, same_blocks: bool = True) -> np.ndarray:
        """(trees, traits) to (families, traits). A family without trees gets a number that means nothing."""
        if self.block_effects is None:
            return self.intercept + self.slope * equal_block_means(predicted, design)[0]
        effects = self.block_effects if same_blocks else np.full((len(self.slope), design.blocks), np.nan)
        # New blocks are compared among themselves, and together keep their level against the training blocks.
        if (new := np.isnan(effects[0, design.block])).any():
            levels = block_effects(predicted[new], design[new], self.ratios)
            levels += (np.nanmean(self.block_effects, 1) - np.nanmean(levels, 1))[:, None]
            effects = np.where(np.isnan(effects), levels, effects)
        cells = design.cells(predicted - effects[:, design.block].T)
        equations = CellEquations(cells.count * self.share[:, None, None], self.ratios)
        return self.intercept + self.slope * (equations.gain * (equations.weight * cells.mean).sum(2)).T


def family_variances(fit: "TrialFit") -> np.ndarray:
    """Any design's variances (batch, 3) as those of families in blocks: between families, their plots, and trees."""
    plots = fit.variance("plots") + fit.variance("site")
    between = np.minimum(fit.groups.variance.mean(1), fit.variances[:, 0])
    trees = np.maximum(fit.phenotypic_variance - plots - between, fit.residual)
    return np.column_stack([fit.merit.variance.mean(1), plots, trees])


def variance_ratios(fit: "TrialFit") -> np.ndarray:
    """The first two of those (batch, 2) over the third."""
    variances = family_variances(fit)
    return np.asarray(variances[:, :2] / variances[:, 2:].clip(1e-300))


def shrinkage(design: Design, ratios: np.ndarray, share: np.ndarray | float = 1.0) -> np.ndarray:
    """How much of its mean's departure a family's BLUP keeps (families, traits), if ``share`` of it is assayed."""
    count = design.cells(np.zeros((len(design.family), 1))).count
    equations = CellEquations(count * np.reshape(share, (-1, 1, 1)), ratios)
    return (1 - equations.damping).T


def equal_block_means(values: np.ndarray, design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Each family's mean of its blocks' means (families, columns), and those (columns, families, blocks)."""
    cells = design.cells(values)
    filled = cells.count > 0
    return (cells.mean.sum(2) / filled.sum(2).clip(1)).T, np.where(filled, cells.mean, np.nan)


def means_and_contrasts(
    values: np.ndarray, design: Design, blocks: np.ndarray, same_blocks: bool
) -> np.ndarray:
    """The paper's features (families, features): means, then contrasts between ``blocks``, 0 where unknown."""
    means, cells = equal_block_means(values, design)
    cells = cells[..., blocks] if same_blocks else np.full((*cells.shape[:2], len(blocks)), np.nan)
    contrasts = cells - means.T[..., None] if len(blocks) > 2 else -np.diff(cells, axis=2)
    return np.hstack([means, *np.nan_to_num(contrasts)])


def fit_line(x: np.ndarray, y: np.ndarray, slope: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Least squares down axis −2, where ``y`` is known. The slope is never negative: that would reverse a ranking."""
    known = ~np.isnan(y)
    count = known.sum(-2, keepdims=True).clip(1)
    x_mean, y_mean = (np.where(known, values, 0).sum(-2, keepdims=True) / count for values in (x, y))
    if slope is None:
        dx, dy = np.where(known, x - x_mean, 0), np.where(known, y - y_mean, 0)
        squares = (dx**2).sum(-2)
        flat = squares <= 1e-24 * np.where(known, x**2, 0).sum(-2)
        slope = (dx * dy).sum(-2).clip(0) / np.where(flat, np.inf, squares)
    return slope, y_mean[..., 0, :] - slope * x_mean[..., 0, :]


def _near_one(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A slope of 1, unless the fitted one is clearly another; then most of the way there (a non-negative garrote).

    A slope fitted to twenty families is mostly noise. But predictions calibrated on trees spread too little between
    families if their errors average out, as when a family's trees share one bulk assay.
    """
    slope, intercept = fit_line(x, y)
    count = (~np.isnan(y)).sum(0)
    noise = np.nansum((y - intercept - slope * x) ** 2, 0) / np.maximum(count - 2, 1)
    level = fit_line(x, y, np.ones_like(slope))[1]
    gain = np.nansum((y - level - x) ** 2, 0) - noise * np.maximum(count - 2, 1)  # t² times the noise
    return 1 + (slope - 1) * (1 - _CLEAR**2 * noise / gain.clip(1e-200)).clip(0)


def block_effects(predicted: np.ndarray, design: Design, ratios: np.ndarray) -> np.ndarray:
    """The blocks' levels (traits, blocks) at these variance ratios; NaN for a block without trees."""
    cells = design.cells(predicted)
    equations = CellEquations(cells.count, ratios)
    return np.where(equations.present, equations.solve(cells.mean)[0], np.nan)
