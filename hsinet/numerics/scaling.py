"""Centring and scaling of columns, with one rule for a constant column: it gets a gain of 0."""

import torch
from torch import Tensor

_ROUNDING = 1e-12  # a column is constant if its SD is under this share of the numbers' size
_ROWS = 256  # squared at a time, so that no second copy of the table is made


def standardised(
    x: Tensor, scale: bool | Tensor = True, ddof: int = 1, real: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """``(x - mean) * gain`` for spectra (..., rows, bands), then the mean and the gain of :func:`inverse_sd`.

    Rows that are not ``real`` (..., rows) only pad a batch. They do not count, and become zero.
    """
    if real is None:
        mean, freedom = x.mean(-2), x.new_full((1,), x.shape[-2] - ddof)
        centred = x - mean.unsqueeze(-2)
    else:
        weights, count = real[..., None].to(x.dtype), real.sum(-1, keepdim=True)
        mean, freedom = (weights.mT @ x).squeeze(-2) / count.clamp(min=1), count - ddof
        centred = (x - mean.unsqueeze(-2)).mul_(weights)
    pieces = centred.split(_ROWS, -2) if x.device.type == "cpu" else [centred]
    variance = torch.stack([piece.square().sum(-2) for piece in pieces]).sum(0) / freedom.clamp(min=1)
    gain = inverse_sd(_above_rounding(variance, (variance + mean.square()).amax(-1, keepdim=True)), scale)
    return centred.mul_(gain.unsqueeze(-2)), mean, gain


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
        variance = torch.where(variance > 1e-12 * second, variance, 0)  # less is lost in the subtraction
        largest = (second + self.origin.squeeze(-2).square()).amax(-1, keepdim=True)
        return mean, _above_rounding(variance, largest) * count / (count - 1).clamp(min=1)


def inverse_sd(variance: Tensor, scale: bool | Tensor = True) -> Tensor:
    """What a centred column is multiplied by: 1/SD, or 1 without scaling. A constant column gets 0."""
    return torch.where(variance > 0, variance ** (-0.5 * scale), 0)


def centre_targets(y: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centre each target on each member's training rows. No other row's value enters the arithmetic.

    Args:
        y: (rows, targets) or (members, rows, targets), NaN where missing.
        train: (members, rows) bool.

    Returns:
        Deviations (members, targets, rows), zero where a row is held out or missing; then the means and the
        variances (n - 1), each (members, targets).
    """
    known = train[:, None] & ~y.mT.isnan()
    count = known.sum(-1)
    values = torch.where(known, y.mT, 0)
    mean = values.sum(-1) / count.clamp(min=1)
    deviations = (values - mean[..., None]) * known
    variance = deviations.square().sum(-1) / (count - 1).clamp(min=1)
    variance = _above_rounding(variance, mean.square())
    return deviations * (variance > 0)[..., None], mean, variance


def _above_rounding(variance: Tensor, mean_square: Tensor) -> Tensor:
    """The variance, or 0 if it is only rounding. Bands share a unit, so the largest counts; targets do not."""
    return torch.where(variance > _ROUNDING**2 * mean_square, variance, 0)
