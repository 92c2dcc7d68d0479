"""Turn predictions for single trees into predictions for families, on the scale of the families' BLUPs."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from hsinet.breeding.family_model import CellEquations, Design

if TYPE_CHECKING:  # a saved model ranks without importing SciPy
    from hsinet.breeding.mixed_model import TrialFit

# In standard errors: how far a fitted slope must be from 1 to be used at all. With about twenty families, a smaller
# difference is mostly noise.
_SLOPE_THRESHOLD = 2.5


@dataclass(frozen=True)
class FoldTargets:
    """The lab values and BLUPs that one outer fold may learn from. Those of held-out families are NaN."""

    design: Design  # the families and blocks of the scanned trees
    is_training: np.ndarray  # (families,) those that the fold learns from
    values: np.ndarray  # (scanned trees, traits) lab values
    blups: np.ndarray  # (families, traits)
    mean: np.ndarray  # (traits,) from which the BLUPs are departures
    # (traits, 2) the family and the family×block variance, each over the residual variance
    ratios: np.ndarray
    seed: int
    partition: np.ndarray  # (families,) each family's outer fold in this repeat, so that folds can share work
    # Whether this fold's estimates of site, block and field effects were subtracted.
    is_adjusted: bool = False

    @property
    def assayed_share(self) -> np.ndarray:
        """For each trait (traits,), the share of the training families' scanned trees that have a lab value."""
        in_training_family = ~np.isnan(self.blups[self.design.family])
        return (~np.isnan(self.values)).sum(0).clip(1) / in_training_family.sum(0).clip(1)


@dataclass(frozen=True)
class Calibration:
    """Turns trees' predictions into their families' BLUPs: an average by family, then a straight line for each trait.

    Without ``block_effects``, the average is the mean of the family's block means, as in the slash pine paper. With
    them, it is the BLUP of the trees' predictions, which allows for blocks and pulls small families towards the mean.
    """

    slope: np.ndarray  # (traits,)
    intercept: np.ndarray  # (traits,)
    # (traits, 2) the family and the family×block variance, each over the residual variance
    ratios: np.ndarray
    # (traits,) in the BLUP, a scanned tree counts as this fraction of a tree with a lab value
    share: np.ndarray
    # (traits, blocks) of the training predictions; NaN for a block without any
    block_effects: np.ndarray | None

    @classmethod
    def fit(
        cls, predicted: np.ndarray, targets: FoldTargets, as_blup: bool, prefer_unit_slope: bool = False
    ) -> "Calibration":
        """Fit, for each trait, a line from the training families' averaged tree predictions to their BLUPs.

        Args:
            predicted: (trees, traits) cross-fitted predictions.
            as_blup: Whether to average a family's trees by BLUP, and not by the mean of its block means.
            prefer_unit_slope: Whether to keep the slope at 1 unless the data clearly differ. That suits predictions
                which are already on the trait's scale.
        """
        block_effects = None
        if as_blup:
            training = targets.is_training[targets.design.family]
            block_effects = estimate_block_effects(
                predicted[training], targets.design[training], targets.ratios
            )
        trait_count = len(targets.mean)
        averaging = cls(
            np.ones(trait_count), np.zeros(trait_count), targets.ratios, targets.assayed_share, block_effects
        )
        averages = averaging(predicted, targets.design)
        fixed_slope = _slope_shrunk_to_one(averages, targets.blups) if prefer_unit_slope else None
        slope, intercept = fit_line(averages, targets.blups, fixed_slope)
        return replace(averaging, slope=slope, intercept=intercept)

    def __call__(self, predicted: np.ndarray, design: Design, same_blocks: bool = True) -> np.ndarray:
        """The families' predicted BLUPs (families, traits), from their trees' predictions (trees, traits).

        ``same_blocks`` says whether the block codes of ``design`` are those of the training trial. A family without
        trees gets a number that has no meaning.
        """
        if self.block_effects is None:  # average a family's trees by plain block means, and not by BLUP
            return self.intercept + self.slope * mean_of_block_means(predicted, design)
        effects = self.block_effects if same_blocks else np.full((len(self.slope), design.blocks), np.nan)
        in_new_block = np.isnan(effects[0, design.block])
        if in_new_block.any():
            # Differences among new blocks are estimated from their own trees. Their mean effect is set to that of the
            # training blocks, so that new families can be better or worse as a whole.
            new_effects = estimate_block_effects(predicted[in_new_block], design[in_new_block], self.ratios)
            new_effects += (np.nanmean(self.block_effects, 1) - np.nanmean(new_effects, 1))[:, None]
            effects = np.where(np.isnan(effects), new_effects, effects)
        # Subtract the block effects, and take each family's BLUP of the rest. A prediction carries less information
        # than a lab value, so each tree counts as the fraction ``share`` of a tree.
        cells = design.cells(predicted - effects[:, design.block].T)
        equations = CellEquations(cells.count * self.share[:, None, None], self.ratios)
        blups = equations.gain * (equations.weight * cells.mean).sum(2)
        return self.intercept + self.slope * blups.T


def three_level_variances(fit: "TrialFit") -> np.ndarray:
    """Sum a fit's variance components into three (traits, 3): between families, plots and trees in a plot."""
    plots = fit.variance("plots") + fit.variance("site")
    genetic_between_families = np.minimum(fit.groups.variance.mean(1), fit.variances[:, 0])
    trees = np.maximum(fit.phenotypic_variance - plots - genetic_between_families, fit.residual)
    return np.column_stack([fit.merit.variance.mean(1), plots, trees])


def variance_ratios(fit: "TrialFit") -> np.ndarray:
    """A fit's variances between families and between plots (traits, 2), each over its variance between trees."""
    variances = three_level_variances(fit)
    return np.asarray(variances[:, :2] / variances[:, 2:].clip(1e-300))


def shrinkage_factors(design: Design, ratios: np.ndarray, share: np.ndarray | float = 1.0) -> np.ndarray:
    """The factor (families, traits), from 0 to 1, that turns a family's mean departure into its BLUP.

    Args:
        ratios: (traits, 2) the family and the family×block variance, each over the residual variance.
        share: The fraction of the design's trees that have a value, for all traits or for each.
    """
    tree_counts = design.cells(np.zeros((len(design.family), 1))).count
    equations = CellEquations(tree_counts * np.reshape(share, (-1, 1, 1)), ratios)
    return (1 - equations.damping).T


def estimate_block_effects(values: np.ndarray, design: Design, ratios: np.ndarray) -> np.ndarray:
    """The blocks' fixed effects (traits, blocks) on ``values`` (trees, traits); NaN for a block without trees.

    Families and plots are random, with the variance ``ratios`` (traits, 2) to the residual.
    """
    cells = design.cells(values)
    equations = CellEquations(cells.count, ratios)
    return np.where(equations.present, equations.solve(cells.mean)[0], np.nan)


def mean_of_block_means(values: np.ndarray, design: Design) -> np.ndarray:
    """Each family's mean (families, columns) of ``values`` (trees, columns), in which its blocks count equally."""
    cells = design.cells(values)
    return (cells.mean.sum(2) / (cells.count > 0).sum(2).clip(1)).T


def means_and_contrasts(
    values: np.ndarray, design: Design, blocks: np.ndarray, same_blocks: bool
) -> np.ndarray:
    """Features (families, features) of each family: its means of ``values``, then differences between its blocks.

    With two blocks, a contrast is the first block's mean minus the second's. With more, it is each block's mean minus
    the family's. A contrast that cannot be computed is 0.

    Args:
        values: (trees, columns) predictions from the trees' spectra.
        blocks: The codes of the training blocks.
        same_blocks: Whether the block codes of ``design`` are those of the training trial. If not, all contrasts are 0.
    """
    means = mean_of_block_means(values, design)
    if same_blocks:
        cells = design.cells(values)
        block_means = np.where(cells.count > 0, cells.mean, np.nan)[..., blocks]
    else:
        block_means = np.full((*means.T.shape, len(blocks)), np.nan)
    contrasts = block_means - means.T[..., None] if len(blocks) > 2 else -np.diff(block_means, axis=2)
    return np.hstack([means, *np.nan_to_num(contrasts)])


def fit_line(x: np.ndarray, y: np.ndarray, slope: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares slope and intercept (..., traits) of ``y`` on ``x``, both (..., rows, traits).

    Rows where ``y`` is NaN are ignored. A negative slope would reverse a ranking, so it is set to 0. If ``slope`` is
    given, only the intercept is fitted.
    """
    known = ~np.isnan(y)
    count = known.sum(-2, keepdims=True).clip(1)
    x_mean = np.where(known, x, 0).sum(-2, keepdims=True) / count
    y_mean = np.where(known, y, 0).sum(-2, keepdims=True) / count
    if slope is None:
        x_centred = np.where(known, x - x_mean, 0)
        y_centred = np.where(known, y - y_mean, 0)
        x_squares = (x_centred**2).sum(-2)
        x_is_constant = x_squares <= 1e-24 * np.where(known, x**2, 0).sum(-2)  # but for rounding error
        slope = (x_centred * y_centred).sum(-2).clip(0) / np.where(x_is_constant, np.inf, x_squares)
    return slope, y_mean[..., 0, :] - slope * x_mean[..., 0, :]


def _slope_shrunk_to_one(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The slope (traits,) of ``y`` on ``x`` (families, traits), shrunk towards 1 by a non-negative garrote.

    With t the statistic for a slope other than 1, the fitted difference from 1 is multiplied by ``1 − (threshold/t)²``,
    or by 0 if that is negative. A slope fitted to twenty families is mostly noise. But the true slope can be well above
    1, as when all trees of a family share one bulk assay.
    """
    slope, intercept = fit_line(x, y)
    degrees_of_freedom = np.maximum((~np.isnan(y)).sum(0) - 2, 1)
    residual_variance = np.nansum((y - intercept - slope * x) ** 2, 0) / degrees_of_freedom
    unit_slope_intercept = fit_line(x, y, np.ones_like(slope))[1]
    unit_slope_squares = np.nansum((y - unit_slope_intercept - x) ** 2, 0)
    extra_squares = unit_slope_squares - residual_variance * degrees_of_freedom  # t² × the residual variance
    return 1 + (slope - 1) * (1 - _SLOPE_THRESHOLD**2 * residual_variance / extra_squares.clip(1e-200)).clip(
        0
    )
