"""The head of FRCF-MTR: a reduced-rank ridge regression from all base learners' predictions to all traits.

``nn/rank_head.py`` has the loss and its solver. This module chooses the head's settings by inner cross-validation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError, check_integer, check_number
from hsinet.nn.rank_head import PARTNERS, Pairs, RankLoss, solve_rank_head
from hsinet.numerics.arrays import centre_targets, even_slices, inverse_sd, padded_rows
from hsinet.numerics.execution import parallel_map

_SCORING_PAIRS = 8192  # about this many pairs of rows for each trait are enough to score a setting's order
_SCREENING_STEPS = 10  # of gradient descent for each setting of the grid; the chosen head is fitted in full
_MAX_FLOATS = 2**24  # in the working arrays of one batch of fits: 128 MB
_MAX_PAIR_FLOATS = 2**20  # in the arrays of pairs; more would not fit in the processor's cache


class HeadSearch:
    """The grid of head settings to try: the ridge penalty α, the weight η of the pair loss, and the rank.

    The best setting has the least ``standardised RMSE + rank_weight × share of discordant pairs`` on held-out rows.
    The arguments are the settings under ``head`` in ``configs/select.yaml``. A rank of None is the full rank.
    """

    def __init__(
        self,
        loss: str,
        temperature: float,
        alphas: Sequence[float],
        etas: Sequence[float],
        ranks: Sequence[int | None],
        rank_weight: float,
    ) -> None:
        """Check and store the settings to try for the *head*, a reduced-rank ridge regression of all traits.

        ``alphas`` are ridge penalties, and ``ranks`` are ranks (None for full rank). ``etas`` are weights of a loss on
        the order of pairs of rows, whose form ``loss`` and ``temperature`` set. When settings are compared,
        ``rank_weight`` times the share of wrongly ordered pairs is added to the RMSE.
        """
        if not all(isinstance(values, Sequence) and values for values in (alphas, etas, ranks)):
            raise InputError(
                "head.alphas, head.etas and head.ranks must be lists that are not empty, such as 'head.alphas=[1,10]'."
            )
        self.loss = RankLoss(loss, temperature)
        self.rank_weight = check_number("head.rank_weight", rank_weight)
        self.alphas = [check_number("Each of head.alphas", alpha, least=1e-10) for alpha in alphas]
        self.etas = [check_number("Each of head.etas", eta, below=100) for eta in etas]
        self.ranks = [np.inf if rank is None else check_integer("Each of head.ranks", rank) for rank in ranks]

    def grid(self, trait_count: int) -> Tensor:
        """All combinations (settings, 3) of the ridge penalty α, the weight η of the pairwise loss, and the rank.

        The lowest η and the highest rank come first, so that they are chosen when scores are equal.
        """
        ranks = sorted({min(rank, trait_count) for rank in self.ranks}, reverse=True)
        return torch.tensor(list(product(self.alphas, sorted(self.etas), ranks)), dtype=torch.float64)


@dataclass(frozen=True)
class MultiTaskHead:
    """A fitted head: a linear map from the base learners' predictions to all traits."""

    centre: np.ndarray  # (features,) the training means, which also replace missing features
    coefficients: np.ndarray  # (features, traits)
    intercept: np.ndarray  # (traits,)
    setting: np.ndarray  # (3,) the chosen α, η and rank

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Predict (rows, traits) from ``features`` (rows, features)."""
        return np.nan_to_num(features - self.centre) @ self.coefficients + self.intercept


class HeadFit(NamedTuple):
    """A head that was fitted to all its training rows, and its cross-validated predictions."""

    head: MultiTaskHead
    # (partitions − 1, rows, traits) on the inner partitions that did not choose its setting
    held_out: np.ndarray


def fit_heads(
    features: Sequence[np.ndarray], y: Sequence[np.ndarray], folds: Sequence[np.ndarray], search: HeadSearch
) -> list[HeadFit]:
    """For each outer fold, fit a *head*: a reduced-rank ridge regression from ``features`` to all traits.

    A partition is one random split into inner folds. Each head is tuned on its first partition, and cross-validated on
    the others. The heads are computed in batches, but no head depends on another.

    Args:
        features: For each head, (rows, features).
        y: For each head, (rows, traits): NaN where missing, and in every row that is not for training.
        folds: For each head, (partitions, rows): each row's inner fold in each partition.
    """
    grid = search.grid(y[0].shape[1])
    # To score the predicted order, each row is compared with some other rows, its partners. Only heads with the same
    # number of partners can share a batch.
    heads_by_partners: dict[int, list[int]] = {}
    for position, values in enumerate(y):
        training_rows = int((~np.isnan(values).all(1)).sum())
        partners = min(PARTNERS, 1 + _SCORING_PAIRS // training_rows)
        heads_by_partners.setdefault(partners, []).append(position)
    batch_size = max(1, _MAX_FLOATS // (2 * len(grid) * y[0].size * PARTNERS))
    batches = [
        (partners, positions[part])
        for partners, positions in heads_by_partners.items()
        for part in even_slices(len(positions), batch_size)
    ]

    def fit_batch(batch: tuple[int, list[int]]) -> dict[int, HeadFit]:
        """Fit one batch of regressions (heads), and return the fits by position.

        ``batch`` holds the number of rows that each row is compared with to score the order, and the heads' positions.
        """
        partners, positions = batch
        tensors = [
            torch.from_numpy(np.stack([arrays[i] for i in positions])) for arrays in (features, y, folds)
        ]
        return dict(zip(positions, _HeadBatch(search, *tensors).fit(grid, partners), strict=True))

    fits: dict[int, HeadFit] = {}
    for batch_fits in parallel_map(fit_batch, batches, grid.device):
        fits |= batch_fits
    return [fits[position] for position in range(len(y))]


class _HeadBatch:
    """The standardised data of several heads that are fitted in the same tensor operations.

    Args:
        features: (heads, rows, features).
        y: (heads, rows, traits), NaN where missing or not for training.
        folds: (heads, partitions, rows) inner folds.
    """

    def __init__(self, search: HeadSearch, features: Tensor, y: Tensor, folds: Tensor) -> None:
        """Standardise the data of several regressions (heads), and gather each one's training rows.

        ``features`` and ``y`` are (heads, rows, columns), and ``y`` is NaN outside training. ``folds`` (heads,
        partitions, rows) has each row's inner fold in each random split.
        """
        self.search = search
        is_training = ~y.isnan().all(2)
        x, self.x_mean, self.x_sd = _standardise(features, is_training)
        y, self.y_mean, self.y_sd = _standardise(y, is_training)
        self.x = x.nan_to_num()
        fold_numbers = torch.arange(int(folds.max()) + 1, device=folds.device)
        self.in_fold = folds[:, :, None] == fold_numbers[:, None]  # (heads, partitions, folds, rows)

        # The same for the training rows only, padded to one length with rows that have no targets.
        rows, is_real = padded_rows(is_training)
        head = torch.arange(len(rows), device=rows.device)[:, None]
        self.train_x = self.x[head, rows]
        self.train_y = y[head, rows].masked_fill(~is_real[..., None], torch.nan)
        self.train_in_fold = self.in_fold.take_along_dim(rows[:, None, None], -1)

    def fit(self, grid: Tensor, partners: int) -> list[HeadFit]:
        """Tune each head (a reduced-rank ridge regression), cross-validate it, and fit it to all its training rows.

        A row of ``grid`` is a ridge penalty α, a weight η of the pairwise loss, and a rank. ``partners`` is the number
        of rows that each row is compared with, to score the predicted order. The results are in the traits' own units.
        """
        best = self._choose_settings(grid, partners)
        # The first split into inner folds chose the settings, so only the other splits give held-out predictions.
        fold_fits = self._fit_without_each_fold(slice(1, None), best[None])
        held_out = _predict_held_out(self.x, self.in_fold[:, 1:], *fold_fits)[0]
        held_out = held_out * self.y_sd[:, None, None] + self.y_mean[:, None, None]

        alpha, eta, rank = best[None].unbind(-1)
        weight, intercept = solve_rank_head(
            self.train_x, self.train_y, alpha[..., None], eta, rank, self.search.loss
        )
        coefficients = inverse_sd(self.x_sd.square())[..., None] * weight[0] * self.y_sd[:, None]
        intercepts = intercept[0, :, 0] * self.y_sd + self.y_mean
        fields = [tensor.numpy() for tensor in (self.x_mean, coefficients, intercepts, best)]
        heads = [MultiTaskHead(*of_head) for of_head in zip(*fields, strict=True)]
        return [HeadFit(*fit) for fit in zip(heads, held_out.numpy(), strict=True)]

    def _choose_settings(self, grid: Tensor, partners: int) -> Tensor:
        """Choose from ``grid`` each regression's ridge penalty, weight of the pairwise loss, and rank: (heads, 3).

        The score is cross-validated on the first split into inner folds. It is the RMSE plus ``rank_weight`` times the
        share of wrongly ordered pairs, where each row is paired with ``partners`` other rows.
        """
        pairs = Pairs(self.train_y, partners)
        scored_at_once = max(1, _MAX_PAIR_FLOATS // (self.train_y.numel() * PARTNERS))
        # The logistic loss forms the pairs of every fold at each step of its descent. The squared loss needs pairs
        # only for the score, so it can fit many more settings at once.
        fits_at_once = (
            scored_at_once if self.search.loss.form == "logistic" else _MAX_FLOATS // self.train_y.numel()
        )
        fold_count = self.in_fold.shape[2]
        scores = []
        for settings in grid.split(max(1, fits_at_once // fold_count)):
            fold_fits = self._fit_without_each_fold(
                slice(0, 1), settings[:, None].expand(-1, len(self.x), -1)
            )
            predicted = _predict_held_out(self.train_x, self.train_in_fold[:, :1], *fold_fits)[:, :, 0]
            rmse = (pairs.errors(predicted).square().sum(2) / pairs.count.clamp(min=1)).sqrt()
            discordance = torch.cat([pairs.discordance(part) for part in predicted.split(scored_at_once)])
            scores.append((rmse + self.search.rank_weight * discordance).mean(2))
        # The scores are rounded, so that floating-point error cannot decide between equal ones.
        return grid[torch.cat(scores).round(decimals=10).argmin(0)]

    def _fit_without_each_fold(self, partitions: slice, settings: Tensor) -> tuple[Tensor, Tensor]:
        """Fit each ridge regression (head) once without each inner fold of these ``partitions`` (random splits).

        ``settings`` (settings, heads, 3) holds the ridge penalty, the weight of the pairwise loss, and the rank.

        Returns:
            Weights (settings, fits, features, traits) and intercepts (settings, fits, 1, traits). The fits are ordered
            by head, then by partition, then by fold.
        """
        is_left_out = self.train_in_fold[:, partitions].flatten(1, 2)
        fits_per_head = is_left_out.shape[1]
        x = self.train_x[:, None].expand(-1, fits_per_head, -1, -1).flatten(0, 1)
        y = torch.where(is_left_out[..., None], torch.nan, self.train_y[:, None]).flatten(0, 1)
        alpha, eta, rank = settings[:, :, None].expand(-1, -1, fits_per_head, -1).flatten(1, 2).unbind(-1)
        return solve_rank_head(x, y, alpha[..., None], eta, rank, self.search.loss, _SCREENING_STEPS)


def _predict_held_out(x: Tensor, in_fold: Tensor, weight: Tensor, intercept: Tensor) -> Tensor:
    """Predict each row by the linear fit that left out its inner fold. A row that is in no fold gets 0.

    A head is one of the regressions in the batch, and a partition is one random split of its rows into folds.

    Args:
        x: (heads, rows, features).
        in_fold: (heads, partitions, folds, rows) whether a row is in a fold.
        weight, intercept: (settings, fits, features or 1, traits), with a fit for each head, partition and fold.

    Returns:
        (settings, heads, partitions, rows, traits).
    """
    coefficients = torch.cat([weight, intercept], -2).unflatten(1, in_fold.shape[:3])
    x_by_fold = torch.nn.functional.pad(x, (0, 1), value=1)[:, None, None] * in_fold[..., None]
    return torch.einsum("hpkrf,shpkft->shprt", x_by_fold, coefficients)


def _standardise(values: Tensor, is_training: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Standardise ``values`` (regressions, rows, columns) by the mean and SD of each regression's training rows.

    Returns:
        The standardised values, then the means and the standard deviations, each (regressions, columns).
    """
    _, mean, variance = centre_targets(values, is_training)
    return (values - mean[:, None]) * inverse_sd(variance)[:, None], mean, variance.sqrt()
