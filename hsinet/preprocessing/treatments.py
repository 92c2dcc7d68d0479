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
from hsinet.preprocessing.step import Layout, Learnt, Step, concat_bands

_TILE = 64  # output bands of one small matrix product on a CPU
_DENSE_BANDS = 512  # up to this many bands, a GPU filters with one dense matrix product


@dataclass
class SavitzkyGolay(Step):
    """A Savitzky-Golay filter on each stretch (run of bands without a gap).

    With ``window=None``, the window is the fraction ``share`` of the stretch.
    """

    window: int | None
    order: int
    derivative: int
    share: float = 0.02
    linear = True

    def bind(self, layout: Layout) -> Layout:
        """Store the bands' layout. Raise InputError if a fixed window is wider than a run of bands without gaps."""
        shortest = min(stretch.stop - stretch.start for stretch in layout.stretches)
        if self.window is not None and shortest < self.window:
            raise InputError(
                f"preprocess.window={self.window} is wider than a stretch of {shortest} bands (a part of the "
                "spectrum without gaps). Narrow the window to an odd number of bands, such as preprocess.window=5, "
                "or use preprocess=autoscale."
            )
        return super().bind(layout)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return concat_bands([self._filter_stretch(x[..., stretch]) for stretch in self.layout.stretches])

    def _filter_stretch(self, x: Tensor) -> Tensor:
        """Filter one run of bands (..., bands). With an automatic window, a run of under 20 is left unchanged."""
        if self.window is None and x.shape[-1] < 20:
            return x
        # "| 1" makes the automatic window odd.
        window = self.window or max(5, self.order + 1, int(self.share * x.shape[-1] + 1e-9)) | 1
        return savitzky_golay(x, window, self.order, self.derivative)


def savitzky_golay(x: Tensor, window: int, order: int, derivative: int) -> Tensor:
    """Filter spectra (..., bands) like ``scipy.signal.savgol_filter`` with ``mode="interp"`` and ``delta=1``."""
    if x.device.type != "cpu" and x.shape[-1] <= _DENSE_BANDS:
        return x @ x.new_tensor(_filter_matrix(x.shape[-1], window, order, derivative))
    half = window // 2
    inner = x.shape[-1] - window + 1  # the number of bands with a full window around them
    fits, tile = map(x.new_tensor, _filter_weights(window, order, derivative))
    # A float64 convolution is slow, so tiles of the spectrum are multiplied by one small banded matrix instead.
    tiles = nn.functional.pad(x, (0, -inner % _TILE)).unfold(-1, _TILE + window - 1, _TILE)
    middle = (tiles.reshape(-1, len(tile)) @ tile).view(*x.shape[:-1], -1)[..., :inner]
    return torch.cat([x[..., :window] @ fits[:half].T, middle, x[..., -window:] @ fits[half + 1 :].T], -1)


@lru_cache(16)
def _filter_matrix(bands: int, window: int, order: int, derivative: int) -> np.ndarray:
    """Return the matrix (bands, bands) that applies a Savitzky-Golay filter as ``spectra @ matrix``."""
    fits = _filter_weights(window, order, derivative)[0]
    matrix = np.zeros((bands, bands))
    for band in range(bands):
        first = min(max(band - window // 2, 0), bands - window)
        matrix[first : first + window, band] = fits[band - first]
    return matrix


@lru_cache
def _filter_weights(window: int, order: int, derivative: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of a Savitzky-Golay filter.

    Returns:
        A matrix (window, window) whose row i gives the filtered value at the window's band i, and a banded matrix
            (_TILE + window - 1, _TILE) that applies the central row to ``_TILE`` positions at once.
    """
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
        return concat_bands([snv(x[..., tissue]) for tissue in self.layout.tissues])


class BesideSNV(SNV):
    """The spectrum followed by its SNV, as extra tissues. This keeps the information in scatter that SNV removes."""

    def bind(self, layout: Layout) -> Layout:
        """Return a layout with every tissue twice: as it is, and then under its name with ``SNV`` added."""
        self.layout = layout
        bands = layout.bands
        width = len(bands)
        both = Bands(
            np.tile(bands.wavelengths, 2), np.r_[bands.tissue, np.char.add(bands.tissue.astype(str), " SNV")]
        )
        snv_stretches = [slice(part.start + width, part.stop + width) for part in layout.stretches]
        return Layout(both, [*layout.stretches, *snv_stretches])

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return torch.cat([x, super().transform(x, learnt)], -1)


class MSC(Step):
    """Multiplicative scatter correction against the mean of each fit's training spectra."""

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        """Return each fit's mean training spectrum, as ``reference`` (fits, bands)."""
        sums = (train[:, None].to(x.dtype) @ x.squeeze(0))[:, 0]
        return {"reference": sums / train.sum(1, keepdim=True)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        """Correct each tissue's offset and gain against the reference spectrum."""
        reference = learnt["reference"].to(x.dtype)
        return concat_bands(
            [_msc(x[..., tissue], reference[:, None, tissue]) for tissue in self.layout.tissues]
        )


@dataclass
class Detrend(Step):
    """Subtraction of each spectrum's least-squares polynomial in wavelength (Barnes, Dhanoa and Lister 1989)."""

    degree: int
    linear = True

    def bind(self, layout: Layout) -> Layout:
        """Prepare the polynomials for each tissue's wavelengths. Raise InputError if a tissue has too few bands."""
        self.trends = _polynomial_bases(layout, self.degree, f"preprocess.detrend={self.degree}")
        return super().bind(layout)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        """Subtract the polynomial baseline from each tissue's spectrum."""
        pairs = zip(self.layout.tissues, self.trends, strict=True)
        return concat_bands([_detrend(x[..., tissue], trends) for tissue, trends in pairs])


class EMSC(MSC):
    """Extended MSC, with a quadratic baseline (Martens and Stark 1991, J. Pharm. Biomed. Anal. 9: 625-635).

    Each spectrum is fitted as gain × reference + baseline, and is then given the gain and baseline of the reference.
    """

    def bind(self, layout: Layout) -> Layout:
        """Prepare the quadratic baselines for each tissue. Raise InputError if a tissue has too few bands."""
        self.trends = _polynomial_bases(layout, 2, "preprocess.scatter=emsc")
        return super().bind(layout)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        """Replace each tissue's quadratic baseline and gain by those of the reference spectrum."""
        parts = []
        for tissue, trends in zip(self.layout.tissues, self.trends, strict=True):
            reference = learnt["reference"][:, None, tissue].to(x.dtype)
            pattern = _detrend(reference, trends)
            parts.append(_remove_gain(_detrend(x[..., tissue], trends), pattern, reference - pattern))
        return concat_bands(parts)


def snv(x: Tensor) -> Tensor:
    """Return the standard normal variate of spectra (..., bands): each centred and divided by its sample SD."""
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=min(1, x.shape[-1] - 1))
    return (x - mean) * inverse_sd(variance)


def _msc(x: Tensor, reference: Tensor) -> Tensor:
    """Return spectra after multiplicative scatter correction against each fit's ``reference`` spectrum."""
    mean = reference.mean(-1, keepdim=True)
    return _remove_gain(x - x.mean(-1, keepdim=True), reference - mean, mean)


def _remove_gain(centred: Tensor, pattern: Tensor, baseline: Tensor) -> Tensor:
    """Divide baseline-free spectra by their least-squares gain on ``pattern``, and add ``baseline``.

    ``pattern`` and ``baseline`` are the two parts of the reference spectrum. A spectrum with a gain of 0 becomes the
    baseline.
    """
    inverse_gain = pattern.square().sum(-1, keepdim=True) / (pattern @ centred.squeeze(0).mT)
    return torch.addcmul(baseline, centred, inverse_gain.nan_to_num(0, 0, 0).mT)


def _polynomial_bases(layout: Layout, degree: int, setting: str) -> list[np.ndarray]:
    """Return, for each tissue, an orthonormal basis (bands, degree + 1) of the polynomials in wavelength.

    ``setting`` is named in the error if a tissue has too few bands.
    """
    bases = []
    for tissue in layout.tissues:
        nm = layout.bands.wavelengths[tissue]
        if len(nm) < degree + 3:
            raise InputError(
                f"{setting} needs {degree + 3} bands or more, and a spectrum has only {len(nm)}."
            )
        bases.append(np.linalg.qr(np.vander((nm - nm.mean()) / np.ptp(nm), degree + 1))[0])
    return bases


def _detrend(x: Tensor, trends: np.ndarray) -> Tensor:
    """Subtract from spectra (..., bands) their projection onto the orthonormal basis ``trends``."""
    basis = x.new_tensor(trends)
    return x - x @ basis @ basis.T
