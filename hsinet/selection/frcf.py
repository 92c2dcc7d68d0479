"""Family-rank cross-fitted multi-task regression (FRCF-MTR), from the base learners' predictions onwards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor

from hsinet.breeding.family_model import Design
from hsinet.errors import InputError, number, whole
from hsinet.evaluation.splits import deal
from hsinet.nn.rank_head import PARTNERS, Pairs, RankLoss, solve
from hsinet.numerics.arrays import centre_targets, even_slices, inverse_sd, padded_rows
from hsinet.numerics.execution import side_by_side
from hsinet.selection.family_scale import Calibration, LabValues, fit_line, means_and_contrasts, shrinkage

_PAIRS = 8192  # about this many pairs of each trait score a setting
_SCREENING_STEPS = 10  # of descent, where there is no closed form; the chosen head is fitted in full
_FLOATS_AT_ONCE = 2**24
_PAIR_FLOATS = 2**20  # more would fall out of the cache


class HeadSearch:
    """The grid of α, η and rank; the best has the least normalised RMSE + ``rank_weight`` × discordance."""

    def __init__(
        self,
        loss: str,
        temperature: float,
        alphas: Sequence[float],
        etas: Sequence[float],
        ranks: Sequence[int | None],
        rank_weight: float,
    ) -> None:
        if not all(isinstance(values, Sequence) and values for values in (alphas, etas, ranks)):
            raise InputError("head.alphas, head.etas and head.ranks must be lists, such as [1,10].")
        self.loss, self.rank_weight = RankLoss(loss, temperature), number("head.rank_weight", rank_weight)
        self.alphas = [number("Each of head.alphas", alpha, least=1e-10) for alpha in alphas]
        self.etas = [number("Each of head.etas", eta, below=100) for eta in etas]
        self.ranks = [np.inf if rank is None else whole("Each of head.ranks", rank) for rank in ranks]

    def grid(self, traits: int) -> Tensor:
        """(settings, 3). The fullest rank and the least η come first, and so win a tie."""
        ranks = sorted({min(rank, traits) for rank in self.ranks}, reverse=True)
        return torch.tensor(list(product(self.alphas, sorted(self.etas), ranks)), dtype=torch.float64)


@dataclass(frozen=True)
class MultiTaskHead:
    centre: np.ndarray  # (features,) which also stands in for a missing value
    coefficients: np.ndarray  # (features, traits)
    intercept: np.ndarray  # (traits,)
    setting: np.ndarray  # α, η and rank

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return np.nan_to_num(features - self.centre) @ self.coefficients + self.intercept


def fit_heads(
    features: Sequence[np.ndarray], y: Sequence[np.ndarray], folds: Sequence[np.ndarray], search: HeadSearch
) -> list[tuple[MultiTaskHead, np.ndarray]]:
    """A head for each outer fold. It chooses its setting on the first partition, and predicts the others with it.

    The heads share calls and nothing else.

    Args:
        features: For each, (rows, features).
        y: For each, (rows, traits): NaN where missing and in every row that is not for training.
        folds: For each, (partitions, rows) inner folds.

    Returns:
        Each head fitted to all its training rows, and held-out predictions (partitions − 1, rows, traits).
    """
    grid, alike = search.grid(y[0].shape[1]), dict[int, list[int]]()
    for place, values in enumerate(y):
        training_rows = int((~np.isnan(values).all(1)).sum())
        alike.setdefault(min(PARTNERS, 1 + _PAIRS // training_rows), []).append(place)
    most = max(1, _FLOATS_AT_ONCE // (2 * len(grid) * y[0].size * PARTNERS))
    jobs = [(partners, some[run]) for partners, some in alike.items() for run in even_slices(len(some), most)]

    def fit(job: tuple[int, list[int]]) -> list[tuple[int, tuple[MultiTaskHead, np.ndarray]]]:
        partners, numbers = job
        batch = (torch.from_numpy(np.stack([given[at] for at in numbers])) for given in (features, y, folds))
        return list(zip(numbers, _Heads(search, *batch).fit(grid, partners), strict=True))

    fitted = dict(chain.from_iterable(side_by_side(fit, jobs, grid.device)))
    return [fitted[place] for place in range(len(y))]


class _Heads:
    """A batch of heads. Every tensor leads with the heads, after the settings if it has any."""

    def __init__(self, search: HeadSearch, features: Tensor, y: Tensor, folds: Tensor) -> None:
        training = ~y.isnan().all(2)
        x, self.centre, self.x_sd = _standardised(features, training)
        z, self.y_mean, self.y_sd = _standardised(y, training)
        self.x, self.search = x.nan_to_num(), search
        # (heads, partitions, folds, rows)
        self.held = folds[:, :, None] == torch.arange(int(folds.max()) + 1, device=folds.device)[:, None]
        rows, real = padded_rows(training)
        head = torch.arange(len(rows), device=rows.device)[:, None]
        self.train_x, self.train_z = (
            self.x[head, rows],
            z[head, rows].masked_fill(~real[..., None], torch.nan),
        )
        self.train_held = self.held.take_along_dim(rows[:, None, None], -1)

    def fit(self, grid: Tensor, partners: int) -> list[tuple[MultiTaskHead, np.ndarray]]:
        pairs, scores = Pairs(self.train_z, partners), []
        at_once = max(1, _PAIR_FLOATS // (self.train_z.numel() * PARTNERS))
        # A logistic descent forms the pairs of every fold at each step. The rest form them only to be judged.
        logistic = self.search.loss.form == "logistic"
        fitted_at_once = (
            at_once if logistic else _FLOATS_AT_ONCE // self.train_z.numel()
        ) // self.held.shape[2]
        for settings in grid.split(max(1, fitted_at_once)):
            fits = self._fold_fits(slice(0, 1), settings[:, None].expand(-1, len(self.x), -1))
            predicted = _held_out(self.train_x, self.train_held[:, :1], *fits)[:, :, 0]
            rmse = (pairs.errors(predicted).square().sum(2) / pairs.count.clamp(min=1)).sqrt()
            discordance = torch.cat([pairs.discordance(some) for some in predicted.split(at_once)])
            scores.append((rmse + self.search.rank_weight * discordance).mean(2))
        best = grid[torch.cat(scores).round(decimals=10).argmin(0)]

        others = _held_out(self.x, self.held[:, 1:], *self._fold_fits(slice(1, None), best[None]))[0]
        others = others * self.y_sd[:, None, None] + self.y_mean[:, None, None]
        alpha, eta, rank = best[None].unbind(-1)
        weight, intercept = solve(self.train_x, self.train_z, alpha[..., None], eta, rank, self.search.loss)
        coefficients = inverse_sd(self.x_sd.square())[..., None] * weight[0] * self.y_sd[:, None]
        fields = self.centre, coefficients, intercept[0, :, 0] * self.y_sd + self.y_mean, best
        heads = [MultiTaskHead(*head) for head in zip(*(field.numpy() for field in fields), strict=True)]
        return list(zip(heads, others.numpy(), strict=True))

    def _fold_fits(self, partitions: slice, settings: Tensor) -> tuple[Tensor, Tensor]:
        """For ``settings`` (settings, heads, 3): a member for each fold of these partitions, which it leaves out."""
        held = self.train_held[:, partitions].flatten(1, 2)
        x = self.train_x[:, None].expand(-1, held.shape[1], -1, -1).flatten(0, 1)
        z = torch.where(held[..., None], torch.nan, self.train_z[:, None]).flatten(0, 1)
        alpha, eta, rank = settings[:, :, None].expand(-1, -1, held.shape[1], -1).flatten(1, 2).unbind(-1)
        return solve(x, z, alpha[..., None], eta, rank, self.search.loss, _SCREENING_STEPS)


def _held_out(x: Tensor, held: Tensor, weight: Tensor, intercept: Tensor) -> Tensor:
    """(settings, heads, partitions, rows, traits): each row of ``x`` by the member that left it out, if any."""
    lines = torch.cat([weight, intercept], -2).unflatten(1, held.shape[:3])
    by_fold = torch.nn.functional.pad(x, (0, 1), value=1)[:, None, None] * held[..., None]
    return torch.einsum("hpkrf,shpkft->shprt", by_fold, lines)


def _standardised(values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(heads, rows, columns) scaled by the mean and standard deviation of each head's ``rows``, then those two."""
    _, mean, variance = centre_targets(values, rows)
    return (values - mean[:, None]) * inverse_sd(variance)[:, None], mean, variance.sqrt()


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
