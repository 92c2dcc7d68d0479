"""FRCF-MTR's multi-task head: its settings are chosen on folds of whole families."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError, number, whole
from hsinet.nn.pairs import PARTNERS, Pairs
from hsinet.nn.rank_head import RankLoss, solve
from hsinet.numerics.masks import even_slices, padded_rows
from hsinet.numerics.scaling import centre_targets, inverse_sd
from hsinet.numerics.threads import side_by_side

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
