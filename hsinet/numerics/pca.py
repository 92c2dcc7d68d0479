"""Principal components of one member's training spectra."""

import torch
from torch import Tensor

from hsinet.solvers.ridge import gram


def principal_axes(z: Tensor, count: int) -> Tensor:
    """The leading axes (bands, count) of centred spectra (rows, bands); zero beyond their rank.

    They are orthogonal and share one length, at which the scores' mean variance is that of the bands.
    """
    wide = len(z) < z.shape[1]
    values, vectors = torch.linalg.eigh(gram(z if wide else z.T))
    values, vectors = values.flip(0)[:count], vectors.flip(1)[:, :count]
    real = values > 1e-10 * values[0]
    axes = z.T @ (vectors * torch.where(real, values.rsqrt(), 0)) if wide else vectors * real
    axes *= axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # the same sign from any solver
    return torch.nn.functional.pad(axes * (count / z.shape[1]) ** 0.5, (0, count - len(values)))
