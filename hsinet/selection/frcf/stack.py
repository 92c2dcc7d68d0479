"""Family-rank cross-fitted multi-task regression (FRCF-MTR), from the base learners' predictions onwards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hsinet.breeding.cells import Design
from hsinet.errors import number, whole
from hsinet.evaluation.splits import deal
from hsinet.selection.family_scale import Calibration, LabValues, fit_line, means_and_contrasts, shrinkage
from hsinet.selection.frcf.head import HeadSearch, MultiTaskHead, fit_heads

_WEIGHT_STEP = 0.125


@dataclass(frozen=True)
class Gate:
    """Weighs the head against the anchor, trait by trait, on inner partitions.

    Attributes:
        improved, gain: The head is used only if so many partitions improve, with this mean relative gain in RMSE.
        most: The head's greatest weight.
        trust: A prior, counted in families, that the weight is 1. Twenty families alone choose it erratically.
    """

    partitions: int = 3
    improved: int = 2
    gain: float | None = 0.005
    most: float = 0.75
    trust: float = 0.0

    def __post_init__(self) -> None:
        whole("gate.improved", self.improved, 0, whole("gate.partitions", self.partitions, most=100))
        number("gate.gain", self.gain or 0, below=1)
        number("gate.most", self.most, below=1 + 1e-9)
        number("gate.trust", self.trust)

    def decide(self, anchor: np.ndarray, head: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Judge held-out predictions (partitions, families, traits), giving (5, traits).

        The rows are the weight, the partitions improved and the relative gain; then, for the resulting blend, the
        slope (0 to 1) of the targets on it and the R² of that line.
        """
        known = ~np.isnan(targets)
        count = known.sum(0).clip(1)
        weights = np.arange(0, self.most + 1e-9, _WEIGHT_STEP)
        blends = anchor + weights[:, None, None, None] * (head - anchor)
        rmse = np.sqrt((np.where(known, blends - targets, 0) ** 2).sum(2) / count)
        traits = np.arange(targets.shape[1])
        best = (rmse.mean(1) * np.sqrt(1 + self.trust * (1 - weights[:, None]) ** 2 / count)).argmin(0)
        gains = (rmse[0] - rmse[best, :, traits].T) / np.where(rmse[0] > 0, rmse[0], 1)
        improved, gain = (gains > 0).sum(0), gains.mean(0)
        best *= (improved >= self.improved) & (self.gain is None or gain >= self.gain)
        chosen = (anchor + weights[best] * (head - anchor)).reshape(-1, len(traits))
        repeated = np.tile(targets, (len(anchor), 1))
        slope, level = fit_line(chosen, repeated, fit_line(chosen, repeated)[0].clip(0, 1))
        left, total = (
            np.nansum((repeated - fit) ** 2, 0)
            for fit in (level + slope * chosen, np.nansum(targets, 0) / count)
        )
        explained = (slope > 0) * (total - left) / np.where(total > 0, total, 1)
        return np.stack([weights[best], improved, gain, slope, explained])


@dataclass(frozen=True)
class Method:
    """The settings of FRCF-MTR."""

    on_trees: bool  # whether the head learns from trees (ours) or from family means (the paper)
    search: HeadSearch
    gate: Gate
    inner_folds: int
    refit_blups: bool  # whether each fold estimates its training targets, or takes those of all trees


@dataclass(frozen=True)
class Stack:
    """A fitted FRCF-MTR. Its features (trees, columns) are each learner's traits in turn, the anchor's first."""

    anchor: Calibration
    head: MultiTaskHead
    after_head: Calibration | None  # None if the head works on families
    blocks: np.ndarray  # those that the training families stood in
    gate: np.ndarray  # (5, traits) from Gate.decide
    usual_shrinkage: np.ndarray  # (traits,) of the training families' BLUPs

    @classmethod
    def fit_all(
        cls, features: Sequence[np.ndarray], labs: Sequence[LabValues], method: Method
    ) -> list["Stack"]:
        """One for each outer fold. Its ``features`` must be cross-fitted for its training families."""
        design = labs[0].design
        families, partitions = np.arange(design.families), range(1 + method.gate.partitions)
        folds = [
            np.stack(
                [
                    deal(families, method.inner_folds, lab.seed + 2 + at, rows=lab.training)
                    for at in partitions
                ]
            )
            for lab in labs
        ]
        blocks = [np.unique(design.block[lab.training[design.family]]) for lab in labs]
        if method.on_trees:
            by_tree = [by_family[:, design.family] for by_family in folds]
            heads = fit_heads(features, [lab.values for lab in labs], by_tree, method.search)
        else:
            means = [
                means_and_contrasts(trees, design, used, same_blocks=True)
                for trees, used in zip(features, blocks, strict=True)
            ]
            heads = fit_heads(means, [lab.targets for lab in labs], folds, method.search)
        return [cls._gated(method, *fold) for fold in zip(features, labs, folds, blocks, heads, strict=True)]

    @classmethod
    def _gated(
        cls,
        method: Method,
        features: np.ndarray,
        lab: LabValues,
        folds: np.ndarray,
        blocks: np.ndarray,
        fitted: tuple[MultiTaskHead, np.ndarray],
    ) -> "Stack":
        """Bring a fitted head to the families' scale, and weigh it against the anchor."""
        (head, held_out), design, traits, after_head = fitted, lab.design, len(lab.mean), None
        if method.on_trees:
            after_head = Calibration.fit(head(features), lab, as_blup=True, calibrated=True)
            held_out = np.stack([after_head(partition, design) for partition in held_out])
        anchor = Calibration.fit(features[:, :traits], lab, method.on_trees)
        means = replace(anchor, slope=np.ones(traits))(features[:, :traits], design)
        gate = method.gate.decide(_held_out_lines(means, lab.targets, folds[1:]), held_out, lab.targets)
        known = ~np.isnan(lab.targets)
        usual = (shrinkage(design, lab.ratios, anchor.share) * known).sum(0) / known.sum(0).clip(1)
        return cls(anchor, head, after_head, blocks, gate, usual)

    def __call__(self, features: np.ndarray, design: Design, same_blocks: bool = True) -> np.ndarray:
        """The BLUP (families, traits) that each family would have, if assayed as the training families were."""
        anchor = self.anchor(features[:, : len(self.anchor.slope)], design, same_blocks)
        if self.after_head:
            head = self.after_head(self.head(features), design, same_blocks)
        else:
            head = self.head(means_and_contrasts(features, design, self.blocks, same_blocks))
        return anchor + self.gate[0] * (head - anchor)

    def for_trees(self, features: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Each tree's predicted departure (trees, traits) from the training trees' ``mean``, before any shrinkage.

        A head that learnt from families takes each tree for a family.
        """
        if not self.after_head:
            trees = np.arange(len(features))
            return self(features, Design(trees, 0 * trees, len(trees), 1), same_blocks=False)
        anchor = features[:, : len(mean)]
        return anchor + self.gate[0] * (self.head(features) - anchor) - mean

    def effects(
        self, features: np.ndarray, design: Design, same_blocks: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Family effects and their reliabilities (families, traits), as a model saved by version 0.1 gives them.

        A reliability is that of assaying the same trees, times the share of that which the spectra explained on
        the gate's partitions. Predictions that spread too widely there are pulled in, if need be to 0.
        """
        ratios, share = self.anchor.ratios, self.anchor.share
        full, usual = shrinkage(design, ratios), self.usual_shrinkage
        used = shrinkage(design, ratios, share) if self.after_head else usual
        # If few scanned trees are assayed, even perfect spectra explain only part of the BLUPs.
        explained = np.clip(self.gate[4] / (share + (1 - share) * usual), 0, 1)
        lift = self.gate[3] * full / np.where(used > 0, used, np.inf)
        return self(features, design, same_blocks) * lift, explained * full


def _held_out_lines(means: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """The anchor (partitions, families, traits), each fold by a line through the other folds."""
    left_out = folds[:, None] == np.arange(folds.max() + 1)[:, None]
    slope, intercept = fit_line(means, np.where(left_out[..., None], np.nan, targets))
    partition = np.arange(len(folds))[:, None]
    return intercept[partition, folds] + slope[partition, folds] * means
