"""A quick ridge regression, whose strength and error say how much to hold a network back.

Training a linear model under input noise of SD s is ridge regression of strength n·s² (Bishop 1995, Neural
Computation 7: 108-116). So the strength that is best on inner folds gives the noise that suits the table. A trait that
no straight line follows would be taken for noise, so products of the first components are tried too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.pca import principal_components
from hsinet.solvers.ridge import primal_path

ROWS = 1000  # more would hardly change the answer
_MOST_INPUTS, _CURVED_INPUTS = 96, 8


class Pilot(NamedTuple):
    """What ridge regression found."""

    noise: float  # the SD of input noise that equals its best strength
    error: float  # its held-out RMSE, in SDs of the target


UNKNOWN = Pilot(0.1, 0.5)  # where there are no folds to try it on


def noise_grid(like: Tensor, length: float) -> Tensor:
    """The SDs of noise that are tried on inputs of this root mean square length."""
    return length / 4 * 2 ** (torch.arange(-20, 5, dtype=like.dtype, device=like.device) / 2)


def pilot(x: Tensor, y: Tensor, sizes: Sequence[int], pooled: bool) -> Pilot:
    """From a network's inputs (rows, width) and targets without gaps, sorted into inner folds of these sizes.

    Several numeric targets get their geometric mean. ``pooled`` outputs, such as classes, share one error.
    """
    x, y = (values.double() - values.double().mean(0) for values in (x, y))
    length, variances = float(x.square().sum(1).mean().sqrt()), y.square().mean(0)
    if len(sizes) < 2 or not (length > 0 and variances.any()):
        return UNKNOWN
    x = x @ principal_components(x, _MOST_INPUTS)[0]
    left, right = torch.triu_indices(*[min(_CURVED_INPUTS, x.shape[1])] * 2, device=x.device)
    products, noises = x[:, left] * x[:, right] / length, noise_grid(x, length)

    def best_of(features: Tensor) -> Pilot:
        errors = primal_path(features, y, sizes, len(x) * noises.square()).residuals.square().mean(-2)
        shares = (
            errors.sum(1, keepdim=True) / variances.sum()
            if pooled
            else (errors / variances)[:, variances > 0]
        )
        least, best = shares.nan_to_num(torch.inf).clamp(min=1e-12).log().mean(1).min(0)
        return Pilot(float(noises[best]), min(1.0, float((least / 2).exp())))

    straight, curved = best_of(x), best_of(torch.cat([x, products - products.mean(0)], 1))
    return (
        Pilot(min(straight.noise, curved.noise), curved.error)
        if curved.error < 0.9 * straight.error
        else straight
    )
