"""Means and spreads over each member's own rows."""

import torch
from torch import Tensor


class Moments:
    """Column statistics of one block of spectra under many row masks, by matrix products."""

    def __init__(self, x: Tensor) -> None:
        """``x`` is (rows, bands), or (members, rows, bands) where members see different spectra."""
        self.origin = x.mean(-2, keepdim=True)  # any point near the data keeps the squares from cancelling
        self.x = x - self.origin
        self.squares = self.x.square()

    def __call__(self, train: Tensor) -> tuple[Tensor, Tensor]:
        """Mean (about ``origin``) and variance (n - 1), each (members, bands). A constant band gives 0."""
        count = train.sum(-1, keepdim=True).to(self.x.dtype)
        share = (train / count.clamp(min=1)).unsqueeze(-2)
        mean, second = (share @ self.x).squeeze(-2), (share @ self.squares).squeeze(-2)
        variance = second - mean.square()
        rounding = 1e-12 * second + 1e-26 * (second + self.origin.squeeze(-2).square()).amax(-1, keepdim=True)
        return mean, torch.where(variance > rounding, variance * count / (count - 1).clamp(min=1), 0)


def inverse_spread(variance: Tensor, scale: bool = True) -> Tensor:
    """What a centred column is multiplied by: 1/SD, or 1 without scaling. A constant column gets 0."""
    return torch.where(variance > 0, variance.rsqrt() if scale else 1, 0).to(variance.dtype)


def centre_targets(y: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centre each target on each member's training rows. No other row's value enters the arithmetic.

    Args:
        y: (rows, targets), NaN where missing.
        train: (members, rows) bool.

    Returns:
        Deviations (members, targets, rows), zero where a row is held out or missing; then the means and the
        variances (n - 1), each (members, targets).
    """
    known = train[:, None] & ~y.T.isnan()
    count = known.sum(-1)
    values = torch.where(known, y.T, 0)
    mean = values.sum(-1) / count.clamp(min=1)
    deviations = (values - mean[..., None]) * known
    variance = deviations.square().sum(-1) / (count - 1).clamp(min=1)
    varies = variance > 1e-27 * mean.square()
    return deviations * varies[..., None], mean, variance * varies
