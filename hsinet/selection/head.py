"""FRCF-MTR's multi-task head: its settings are chosen on folds of whole families."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError, number, whole
from hsinet.nn.pairs import PARTNERS, Pairs
from hsinet.nn.rank_head import RankLoss, solve
from hsinet.numerics.scaling import centre_targets, inverse_sd

_PAIRS = 8192  # about this many pairs of each trait judge a setting
_SCREENING_STEPS = 10  # of descent, where there is no closed form; the chosen head is fitted in full
_FLOATS_AT_ONCE = 2**24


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
        if not all(isinstance(each, Sequence) and each for each in (alphas, etas, ranks)):
            raise InputError("head.alphas, head.etas and head.ranks must be lists, such as [1,10].")
        self.loss, self.rank_weight = RankLoss(loss, temperature), number("head.rank_weight", rank_weight)
        self.alphas = [number("Each of head.alphas", each, least=1e-10) for each in alphas]
        self.etas = [number("Each of head.etas", each, below=100) for each in etas]
        self.ranks = [np.inf if each is None else whole("Each of head.ranks", each) for each in ranks]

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


def fit_head(
    features: np.ndarray, y: np.ndarray, folds: np.ndarray, search: HeadSearch
) -> tuple[MultiTaskHead, np.ndarray]:
    """Choose a setting on the first partition, and predict the other partitions' held-out rows with it.

    Args:
        features: (rows, features).
        y: (rows, traits), NaN where missing and in every row that is not for training.
        folds: (partitions, rows) inner folds.

    Returns:
        The head fitted to all training rows, and held-out predictions (partitions − 1, rows, traits).
    """
    taught = torch.from_numpy(~np.isnan(y).all(1))
    (x, centre, spread), (z, level, unit) = (_standardised(each, taught) for each in (features, y))
    x, partitions = x.nan_to_num(), torch.from_numpy(folds)
    own_x, own_z, grid = x[taught], z[taught], search.grid(y.shape[1])

    def fits(fold: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """One member for each fold of the partition, which it leaves out."""
        left_out = fold[taught] == torch.arange(int(fold.max()) + 1)[:, None]
        targets = torch.where(left_out[..., None], torch.nan, own_z)
        alpha, eta, rank = settings.T[..., None]
        return solve(
            own_x.expand(len(left_out), -1, -1),
            targets,
            alpha[..., None],
            eta,
            rank,
            search.loss,
            _SCREENING_STEPS,
        )

    def held_out(rows: Tensor, fold: Tensor, weight: Tensor, intercept: Tensor) -> Tensor:
        predicted = rows.new_zeros(len(weight), len(rows), y.shape[1])
        for each in range(weight.shape[1]):
            predicted[:, fold == each] = rows[fold == each] @ weight[:, each] + intercept[:, each]
        return predicted

    pairs = Pairs(own_z[None], min(PARTNERS, 1 + _PAIRS // len(own_z)))
    scores = []
    for settings in grid.split(max(1, _FLOATS_AT_ONCE // (own_z.numel() * PARTNERS))):
        predicted = held_out(own_x, partitions[0, taught], *fits(partitions[0], settings))[:, None]
        rmse = (pairs.errors(predicted).square().sum(2) / pairs.count.clamp(min=1)).sqrt()
        scores.append((rmse + search.rank_weight * pairs.discordance(predicted)).mean((1, 2)))
    best = grid[torch.cat(scores).round(decimals=10).argmin()][None]

    others = [held_out(x, fold, *fits(fold, best))[0] * unit + level for fold in partitions[1:]]
    alpha, eta, rank = best.T[..., None]
    weight, intercept = solve(own_x[None], own_z[None], alpha[..., None], eta, rank, search.loss)
    coefficients = inverse_sd(spread.square())[:, None] * weight[0, 0] * unit
    parts = centre, coefficients, intercept[0, 0, 0] * unit + level, best[0]
    return MultiTaskHead(*(each.numpy() for each in parts)), torch.stack(others).numpy()


def _standardised(values: np.ndarray, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The columns scaled by the mean and standard deviation of ``rows``, then those two."""
    columns = torch.tensor(values)
    _, (mean,), (variance,) = centre_targets(columns, rows[None])
    return (columns - mean) * inverse_sd(variance), mean, variance.sqrt()
