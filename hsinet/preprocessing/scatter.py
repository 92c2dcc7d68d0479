"""Scatter and baseline correction, tissue by tissue."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.numerics.scaling import inverse_sd
from hsinet.preprocessing.step import Layout, Learnt, Step, joined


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
