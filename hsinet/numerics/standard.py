"""Standardise the rows of one fit."""

import torch
from torch import Tensor

from hsinet.numerics.moments import inverse_spread

_ROWS = 256  # squared at a time, so that no second copy of the table is made


def standardised(x: Tensor, scale: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """``(x - mean) * gain`` for (rows, columns), then mean and gain. A constant column gets a gain of 0."""
    mean = x.mean(0)
    centred = x - mean
    variance = sum(piece.square().sum(0) for piece in centred.split(_ROWS)) / max(len(x) - 1, 1)
    rounding = 1e-24 * (variance + mean.square()).max()
    gain = inverse_spread(torch.where(variance > rounding, variance, 0), scale)
    return centred.mul_(gain), mean, gain
