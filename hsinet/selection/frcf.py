"""Family-rank cross-fitted multi-task regression (FRCF-MTR), which predicts families' BLUPs from their spectra.

1. Base learners predict each tree's traits from its spectrum, without having seen its family (``base_learners.py``).
   The first of them is the *anchor*: PLS on each trait's own tissue.
2. The *head* regresses all traits on all these predictions (``head.py``).
3. Both the anchor's and the head's predictions are averaged by family, on the scale of BLUPs (``family_scale.py``).
4. The *gate* chooses a weight w for each trait by cross-validation. The result is ``anchor + w × (head − anchor)``.

This module has the gate, and :class:`Stack`, which joins steps 2 to 4.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hsinet.breeding.family_model import Design
from hsinet.errors import check_integer, check_number
from hsinet.evaluation.splits import assign_folds
from hsinet.selection.family_scale import (
    Calibration,
    FoldTargets,
    fit_line,
    means_and_contrasts,
    shrinkage_factors,
)
from hsinet.selection.head import HeadFit, HeadSearch, MultiTaskHead, fit_heads

# Between the weights that the gate tries; a few dozen families cannot tell finer ones apart.
_WEIGHT_STEP = 0.125


class GateResult(NamedTuple):
    """The weight that the gate gave to the head, and its evidence. Each field is (traits,)."""

    weight: np.ndarray  # of the head; the anchor has the rest
    partitions_improved: np.ndarray  # in how many partitions the best blend had less RMSE than the anchor
    gain: np.ndarray  # the best blend's mean reduction of the anchor's RMSE, as a fraction
    slope: np.ndarray  # of the BLUPs on the held-out predictions at the chosen weight, from 0 to 1
    r2: np.ndarray  # of that line


@dataclass(frozen=True)
class Gate:
    """The rule that weighs FRCF-MTR's head against its anchor, for each trait. The defaults are the paper's.

    Attributes:
        partitions: The number of inner cross-validations on which weights are compared.
        improved: The head gets no weight unless the best blend beats the anchor in this many partitions.
        gain: The head gets no weight unless the RMSE falls by this fraction on average. None sets no such limit.
        most: The largest weight that the head can get.
        trust: The strength, counted in families, of a prior that the weight is 1. Without it, the weight that twenty
            families choose is very noisy.
    """

    partitions: int = 3
    improved: int = 2
    gain: float | None = 0.005
    most: float = 0.75
    trust: float = 0.0

    def __post_init__(self) -> None:
        """Refuse settings under ``gate`` that are outside their ranges."""
        partitions = check_integer("gate.partitions", self.partitions, most=100)
        check_integer("gate.improved", self.improved, least=0, most=partitions)
        check_number("gate.gain", self.gain or 0, below=1)
        check_number("gate.most", self.most, below=1 + 1e-9)
        check_number("gate.trust", self.trust)

    def choose_weights(self, anchor: np.ndarray, head: np.ndarray, blups: np.ndarray) -> GateResult:
        """Choose each trait's weight w in the blend ``anchor + w × (head − anchor)``, by held-out RMSE.

        The *anchor* is plain PLS, and the *head* is a regression on the predictions of several calibrations. The weight
        is 0 unless the best blend beats the anchor in ``self.improved`` partitions (repeats of the cross-validation),
        and lowers the RMSE by the fraction ``self.gain``. ``self.most`` is the largest weight.

        Args:
            anchor, head: (partitions, families, traits) held-out predictions of the BLUPs.
            blups: (families, traits), NaN where unknown.
        """
        known = ~np.isnan(blups)
        family_count = known.sum(0).clip(1)
        weights = np.arange(0, self.most + 1e-9, _WEIGHT_STEP)
        blends = anchor + weights[:, None, None, None] * (head - anchor)
        squared_errors = np.where(known, blends - blups, 0) ** 2
        rmse = np.sqrt(squared_errors.sum(2) / family_count)  # (weights, partitions, traits)
        # A prior, as strong as ``self.trust`` families, favours weights near 1.
        prior_penalty = np.sqrt(1 + self.trust * (1 - weights[:, None]) ** 2 / family_count)
        best = (rmse.mean(1) * prior_penalty).argmin(0)

        anchor_rmse = rmse[0]
        best_rmse = rmse[best, :, np.arange(blups.shape[1])].T
        gains = (anchor_rmse - best_rmse) / np.where(anchor_rmse > 0, anchor_rmse, 1)
        partitions_improved = (gains > 0).sum(0)
        mean_gain = gains.mean(0)
        uses_head = (partitions_improved >= self.improved) & (self.gain is None or mean_gain >= self.gain)
        weight = np.where(uses_head, weights[best], 0)
        slope, r2 = _calibration_slope_and_r2(anchor + weight * (head - anchor), blups)
        return GateResult(weight, partitions_improved, mean_gain, slope, r2)


def _calibration_slope_and_r2(predicted: np.ndarray, blups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope, limited to 0 to 1, and the R² (each (traits,)) of the line from held-out predictions to the BLUPs.

    ``predicted`` is (partitions, families, traits), and ``blups`` is (families, traits), with NaN where unknown.
    """
    x = predicted.reshape(-1, blups.shape[1])
    y = np.tile(blups, (len(predicted), 1))
    slope, intercept = fit_line(x, y, slope=fit_line(x, y)[0].clip(0, 1))
    mean = np.nansum(blups, 0) / (~np.isnan(blups)).sum(0).clip(1)
    residual_squares = np.nansum((y - (intercept + slope * x)) ** 2, 0)
    total_squares = np.nansum((y - mean) ** 2, 0)
    r2 = (slope > 0) * (total_squares - residual_squares) / np.where(total_squares > 0, total_squares, 1)
    return slope, r2


@dataclass(frozen=True)
class FrcfSettings:
    """The settings of FRCF-MTR, apart from its base learners."""

    # Whether the head learns from single trees (the default), or from family means (the paper).
    on_trees: bool
    search: HeadSearch
    gate: Gate
    inner_folds: int
    # Whether each outer fold estimates the BLUPs that it learns from, or takes those of all trees.
    refit_blups: bool


@dataclass(frozen=True)
class Stack:
    """A fitted FRCF-MTR without its base learners: it turns their predictions for trees into families' BLUPs.

    Its *features* (trees, columns) are the predictions of all traits by each base learner in turn, the anchor first,
    followed by any auxiliary measurements. Saved models store the fields under these names.
    """

    anchor: Calibration  # from the anchor's predictions for trees to families' BLUPs
    head: MultiTaskHead
    # The same for the head's predictions; None if the head learnt from family means.
    after_head: Calibration | None
    blocks: np.ndarray  # the codes of the training families' blocks
    gate: np.ndarray  # (5, traits) the fields of a GateResult
    usual_shrinkage: np.ndarray  # (traits,) the mean shrinkage factor of the training families' BLUPs

    @classmethod
    def fit_folds(
        cls, features: Sequence[np.ndarray], folds: Sequence[FoldTargets], settings: FrcfSettings
    ) -> list["Stack"]:
        """For each outer fold, fit a stack: a model that combines several calibrations' predictions into family BLUPs.

        ``features`` has those predictions (trees, columns) for each fold. They come from fits that did not see the
        tree's family. A stack's *head*, a ridge regression on the features, learns from single trees' lab values if
        ``settings.on_trees``, and else from family means and BLUPs.
        """
        design = folds[0].design
        inner_folds = [_inner_partitions(fold, settings) for fold in folds]
        blocks = [np.unique(design.block[fold.is_training[design.family]]) for fold in folds]
        if settings.on_trees:
            inner_folds_of_trees = [of_families[:, design.family] for of_families in inner_folds]
            heads = fit_heads(
                features, [fold.values for fold in folds], inner_folds_of_trees, settings.search
            )
        else:
            family_features = [
                means_and_contrasts(of_trees, design, fold_blocks, same_blocks=True)
                for of_trees, fold_blocks in zip(features, blocks, strict=True)
            ]
            heads = fit_heads(family_features, [fold.blups for fold in folds], inner_folds, settings.search)
        return [
            cls._from_head(settings, *of_fold)
            for of_fold in zip(features, folds, inner_folds, blocks, heads, strict=True)
        ]

    @classmethod
    def _from_head(
        cls,
        settings: FrcfSettings,
        features: np.ndarray,
        fold: FoldTargets,
        inner_folds: np.ndarray,
        blocks: np.ndarray,
        head_fit: HeadFit,
    ) -> "Stack":
        """Complete one outer fold's model from its fitted *head*, a regression on several calibrations' predictions.

        The *anchor* is plain PLS, whose predictions are the first columns of ``features``. The predictions of both are
        averaged by family and scaled to BLUPs. The *gate* then chooses, by inner cross-validation, how to blend the
        two.
        """
        design = fold.design
        trait_count = len(fold.mean)
        head, head_held_out = head_fit
        after_head = None
        if settings.on_trees:  # the head predicts single trees, which must still be averaged by family
            after_head = Calibration.fit(head(features), fold, as_blup=True, prefer_unit_slope=True)
            head_held_out = np.stack([after_head(partition, design) for partition in head_held_out])

        anchor_features = features[:, :trait_count]
        anchor = Calibration.fit(anchor_features, fold, as_blup=settings.on_trees)
        anchor_averages = replace(anchor, slope=np.ones(trait_count))(anchor_features, design)
        anchor_held_out = _cross_validate_line(anchor_averages, fold.blups, inner_folds[1:])
        gate = settings.gate.choose_weights(anchor_held_out, head_held_out, fold.blups)

        has_blup = ~np.isnan(fold.blups)
        shrinkage = shrinkage_factors(design, fold.ratios, anchor.share)
        mean_shrinkage = (shrinkage * has_blup).sum(0) / has_blup.sum(0).clip(1)
        return cls(anchor, head, after_head, blocks, np.stack(gate), mean_shrinkage)

    @property
    def gate_result(self) -> GateResult:
        """The stored array ``gate`` as named fields: each trait's blending weight, and the scores that chose it.

        The weight is that of the combined calibrations (the *head*). Plain PLS has the rest.
        """
        return GateResult(*self.gate)

    def predict_families(self, features: np.ndarray, design: Design, same_blocks: bool = True) -> np.ndarray:
        """Predict the BLUP (families, traits) that each family would get if it were assayed like the training families.

        The result is a weighted mean of the *anchor* (plain PLS) and the *head* (a regression on all ``features``).

        Args:
            features: (trees, columns) several calibrations' predictions from spectra, those of plain PLS first.
            design: The trees' families and blocks.
            same_blocks: Whether the block codes of ``design`` are those of the training trial.
        """
        anchor = self.anchor(features[:, : len(self.anchor.slope)], design, same_blocks)
        if self.after_head:  # the head learnt from single trees; otherwise it learnt from family means
            head = self.after_head(self.head(features), design, same_blocks)
        else:
            head = self.head(means_and_contrasts(features, design, self.blocks, same_blocks))
        return anchor + self.gate_result.weight * (head - anchor)

    def predict_trees(self, features: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Predict each tree's departure (trees, traits) from the training ``mean`` (traits,).

        ``features`` are several calibrations' predictions from spectra. The result is a weighted mean of the *anchor*
        (plain PLS, the first columns) and the *head* (a regression on all features).
        """
        if not self.after_head:  # the head learnt from family means, so treat each tree as a family
            trees = np.arange(len(features))
            return self.predict_families(features, Design(trees, 0 * trees, len(trees), 1), same_blocks=False)
        anchor = features[:, : len(mean)]
        return anchor + self.gate_result.weight * (self.head(features) - anchor) - mean

    def effects_without_link(self, features: np.ndarray, design: Design) -> tuple[np.ndarray, np.ndarray]:
        """New families' effects and their reliabilities, each (families, traits), for a model saved by version 0.1.

        Such a model has no ``GeneticLink``, the mixed model that turns predictions from spectra into genetic effects.
        So it uses ``gate``, the line from held-out predictions to BLUPs in its inner cross-validation. The effects are
        multiplied by that line's slope (0 to 1). A reliability is the one that lab values of the same trees would give,
        times the share of variance that the line explained.
        """
        ratios = self.anchor.ratios
        assayed_share = self.anchor.share
        gate = self.gate_result
        shrinkage_if_assayed = shrinkage_factors(design, ratios)
        shrinkage_applied = self.usual_shrinkage
        if self.after_head:
            shrinkage_applied = shrinkage_factors(design, ratios, assayed_share)
        # If few scanned trees were assayed, even perfect spectra would explain only this share of the BLUPs.
        best_possible_r2 = assayed_share + (1 - assayed_share) * self.usual_shrinkage
        explained = np.clip(gate.r2 / best_possible_r2, 0, 1)
        scale = gate.slope * shrinkage_if_assayed / np.where(shrinkage_applied > 0, shrinkage_applied, np.inf)
        effects = self.predict_families(features, design, same_blocks=False) * scale
        return effects, explained * shrinkage_if_assayed


def _inner_partitions(fold: FoldTargets, settings: FrcfSettings) -> np.ndarray:
    """Each family's inner fold (partitions, families) within one outer fold; −1 for a family that is not in training.

    A partition is one random split into inner folds. The first is used to tune the *head*, a regression on several
    calibrations. The others are used to choose the head's weight against plain PLS (the *gate*).
    """
    families = np.arange(fold.design.families)
    first_seed = fold.seed + 2  # the base learners' inner folds use seed + 1
    seeds = range(first_seed, first_seed + 1 + settings.gate.partitions)
    return np.stack(
        [assign_folds(families, settings.inner_folds, seed, rows=fold.is_training) for seed in seeds]
    )


def _cross_validate_line(x: np.ndarray, y: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Predict ``y`` from ``x``, both (families, traits), by a straight line fitted to the families of the other folds.

    ``folds`` is (partitions, families), and the result is (partitions, families, traits).
    """
    is_left_out = folds[:, None] == np.arange(folds.max() + 1)[:, None]
    slope, intercept = fit_line(x, np.where(is_left_out[..., None], np.nan, y))
    partition = np.arange(len(folds))[:, None]
    return intercept[partition, folds] + slope[partition, folds] * x
