"""Scatter correction, tissue by tissue."""

import torch
from torch import Tensor

from hsinet.numerics.scaling import inverse_sd
from hsinet.preprocessing.step import Learnt, Step, joined


class SNV(Step):
    """Standard normal variate (Barnes, Dhanoa and Lister 1989, Applied Spectroscopy 43: 772-777)."""

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return joined([snv(x[..., tissue]) for tissue in self.layout.tissues])


class MSC(Step):
    """Multiplicative scatter correction against the mean of each member's training spectra."""

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        sums = (train[:, None].to(x.dtype) @ x.squeeze(0))[:, 0]
        return {"reference": sums / train.sum(1, keepdim=True)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        reference = learnt["reference"].to(x.dtype)
        return joined([_msc(x[..., tissue], reference[:, None, tissue]) for tissue in self.layout.tissues])


def snv(x: Tensor) -> Tensor:
    """Centre and scale each spectrum, (..., bands), by its own mean and SD (n - 1)."""
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=min(1, x.shape[-1] - 1))
    return (x - mean) * inverse_sd(variance)


def _msc(x: Tensor, reference: Tensor) -> Tensor:
    mean = reference.mean(-1, keepdim=True)
    pattern, centred = reference - mean, x - x.mean(-1, keepdim=True)
    gain = pattern.square().sum(-1, keepdim=True) / (pattern @ centred.squeeze(0).mT)
    return torch.addcmul(mean, centred, gain.nan_to_num(0, 0, 0).mT)
