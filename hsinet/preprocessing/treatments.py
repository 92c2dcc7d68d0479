"""Treatments of spectra: smoothing, derivatives, and scatter and baseline correction."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.numerics.arrays import inverse_sd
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


class SNV(Step):
    """Standard normal variate (Barnes, Dhanoa and Lister 1989, Applied Spectroscopy 43: 772-777)."""

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return joined([snv(x[..., tissue]) for tissue in self.layout.tissues])


class BesideSNV(SNV):
    """The spectrum, and its SNV after it as further tissues. SNV removes scatter, and with it what scatter tells."""

    def bind(self, layout: Layout) -> Layout:
        self.layout, bands, width = layout, layout.bands, len(layout.bands)
        both = Bands(
            np.tile(bands.wavelengths, 2), np.r_[bands.tissue, np.char.add(bands.tissue.astype(str), " SNV")]
        )
        further = [slice(part.start + width, part.stop + width) for part in layout.stretches]
        return Layout(both, [*layout.stretches, *further])

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return torch.cat([x, super().transform(x, learnt)], -1)


class MSC(Step):
    """Multiplicative scatter correction against the mean of each member's training spectra."""

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        sums = (train[:, None].to(x.dtype) @ x.squeeze(0))[:, 0]
        return {"reference": sums / train.sum(1, keepdim=True)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        reference = learnt["reference"].to(x.dtype)
        return joined([_msc(x[..., tissue], reference[:, None, tissue]) for tissue in self.layout.tissues])


@dataclass
class Detrend(Step):
    """Subtraction of each spectrum's least-squares polynomial in wavelength (Barnes, Dhanoa and Lister 1989)."""

    degree: int
    linear = True

    def bind(self, layout: Layout) -> Layout:
        self.trends = _polynomials(layout, self.degree, f"preprocess.detrend={self.degree}")
        return super().bind(layout)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        pairs = zip(self.layout.tissues, self.trends, strict=True)
        return joined([_detrended(x[..., tissue], trends) for tissue, trends in pairs])


class EMSC(MSC):
    """Extended MSC, with a quadratic baseline (Martens and Stark 1991, J. Pharm. Biomed. Anal. 9: 625-635).

    Each spectrum is fitted as gain × reference + baseline, and becomes (spectrum - baseline) / gain.
    """

    def bind(self, layout: Layout) -> Layout:
        self.trends = _polynomials(layout, 2, "preprocess.scatter=emsc")
        return super().bind(layout)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        parts = []
        for tissue, trends in zip(self.layout.tissues, self.trends, strict=True):
            reference = learnt["reference"][:, None, tissue].to(x.dtype)
            pattern = _detrended(reference, trends)
            parts.append(_rescaled(_detrended(x[..., tissue], trends), pattern, reference - pattern))
        return joined(parts)


def snv(x: Tensor) -> Tensor:
    """Centre and scale each spectrum, (..., bands), by its own mean and SD (n - 1)."""
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=min(1, x.shape[-1] - 1))
    return (x - mean) * inverse_sd(variance)


def _msc(x: Tensor, reference: Tensor) -> Tensor:
    mean = reference.mean(-1, keepdim=True)
    return _rescaled(x - x.mean(-1, keepdim=True), reference - mean, mean)


def _rescaled(centred: Tensor, pattern: Tensor, baseline: Tensor) -> Tensor:
    """Spectra without their baselines, brought to the size of the reference's ``pattern`` and onto its baseline."""
    gain = pattern.square().sum(-1, keepdim=True) / (pattern @ centred.squeeze(0).mT)
    return torch.addcmul(baseline, centred, gain.nan_to_num(0, 0, 0).mT)


def _polynomials(layout: Layout, degree: int, setting: str) -> list[np.ndarray]:
    """For each tissue, an orthonormal basis (bands, degree + 1) of the polynomials in wavelength."""
    bases = []
    for tissue in layout.tissues:
        nm = layout.bands.wavelengths[tissue]
        if len(nm) < degree + 3:
            raise InputError(
                f"{setting} needs {degree + 3} bands or more, and a spectrum has only {len(nm)}."
            )
        bases.append(np.linalg.qr(np.vander((nm - nm.mean()) / np.ptp(nm), degree + 1))[0])
    return bases


def _detrended(x: Tensor, trends: np.ndarray) -> Tensor:
    basis = x.new_tensor(trends)
    return x - x @ basis @ basis.T
