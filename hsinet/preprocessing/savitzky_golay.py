"""Smoothing and derivatives by the filter of Savitzky and Golay (1964), Analytical Chemistry 36: 1627-1639."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.preprocessing.step import Layout, Learnt, Step, joined

_TILE = 64
_DENSE_BANDS = 512  # up to here, a GPU filters in one product


@dataclass
class SavitzkyGolay(Step):
    """The filter, stretch by stretch. Without a ``window``, each stretch gets one of a ``share`` of its length."""

    window: int | None
    order: int
    derivative: int
    share: float = 0.02
    linear = True

    def bind(self, layout: Layout) -> Layout:
        shortest = min(stretch.stop - stretch.start for stretch in layout.stretches)
        if self.window is not None and shortest < self.window:
            raise InputError(
                f"preprocess.window={self.window} is wider than a stretch of {shortest} bands. "
                "Narrow the window, or use preprocess=autoscale."
            )
        return super().bind(layout)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return joined([self._filtered(x[..., stretch]) for stretch in self.layout.stretches])

    def _filtered(self, x: Tensor) -> Tensor:
        if self.window is None and x.shape[-1] < 20:
            return x
        window = self.window or max(5, self.order + 1, int(self.share * x.shape[-1] + 1e-9)) | 1
        return savitzky_golay(x, window, self.order, self.derivative)


def savitzky_golay(x: Tensor, window: int, order: int, derivative: int) -> Tensor:
    """Filter (..., bands) as ``scipy.signal.savgol_filter`` does, per band step and with its fitted edges."""
    if x.device.type != "cpu" and x.shape[-1] <= _DENSE_BANDS:
        return x @ x.new_tensor(_matrix(x.shape[-1], window, order, derivative))
    half, inner = window // 2, x.shape[-1] - window + 1
    fits, tile = map(x.new_tensor, _weights(window, order, derivative))
    # A float64 convolution is slow, so tiles of the spectrum meet one small banded matrix instead.
    tiles = nn.functional.pad(x, (0, -inner % _TILE)).unfold(-1, _TILE + window - 1, _TILE)
    middle = (tiles.reshape(-1, len(tile)) @ tile).view(*x.shape[:-1], -1)[..., :inner]
    return torch.cat([x[..., :window] @ fits[:half].T, middle, x[..., -window:] @ fits[half + 1 :].T], -1)


@lru_cache(16)
def _matrix(bands: int, window: int, order: int, derivative: int) -> np.ndarray:
    fits, matrix = _weights(window, order, derivative)[0], np.zeros((bands, bands))
    for band in range(bands):
        first = min(max(band - window // 2, 0), bands - window)
        matrix[first : first + window, band] = fits[band - first]
    return matrix


@lru_cache
def _weights(window: int, order: int, derivative: int) -> tuple[np.ndarray, np.ndarray]:
    half = max(window // 2, 1)
    powers = np.vander((np.arange(window) - window // 2) / half, order + 1, increasing=True)
    falling = [math.perm(power, derivative) for power in range(derivative, order + 1)]
    slopes = powers[:, : order + 1 - derivative] * falling / half**derivative
    fits = slopes @ np.linalg.pinv(powers)[derivative:]  # row i gives the derivative at the window's band i
    tile = np.zeros((_TILE + window - 1, _TILE))
    for column in range(_TILE):
        tile[column : column + window, column] = fits[window // 2]
    return fits, tile
