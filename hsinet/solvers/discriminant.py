"""Linear discriminant analysis with a shrunk covariance (Friedman 1989, JASA 84: 165-175)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hsinet.numerics.arrays import PIECE_ROWS, gram, same_products, standardised
from hsinet.solvers.ridge import ridge_weights, times

_SINGULAR = 1e-8  # of the mean within-class variance; the square of MASS::lda's tolerance


def within_classes(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' means (..., bands, classes), and each row's deviation from its own (..., rows, bands)."""
    means = (y.mT @ x).mT / y.sum(-2, keepdim=True).clamp(min=1)
    return means, (y @ -means.mT).add_(x)


def discriminants(x: Tensor, y: Tensor, shrinkages: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Slopes (..., shrinkages, bands, classes) and intercepts (..., shrinkages, 1, classes) of the log posteriors.

    The covariance is ``(1 - s) W + s mean(diag W) I``, with W pooled within classes (n - classes). Priors are the
    classes' shares of the rows. At s = 0, directions in which no class varies are ignored.

    Args:
        x: (..., rows, bands), centred.
        y: (..., rows, classes), one-hot. A row that pads a batch is zero in both.
    """
    return _from_deviations(*within_classes(x, y), y, shrinkages)


def tall_discriminants(
    x: Tensor, y: Tensor, mean: Tensor, gain: Tensor, shrinkage: float
) -> tuple[Tensor, Tensor]:
    """:func:`discriminants` of ``(x - mean) * gain``, for very many rows, of which no copy is made."""
    means = (y.T @ x) / y.sum(0).clamp(min=1)[:, None]
    pieces = zip(x.split(PIECE_ROWS), y.split(PIECE_ROWS), strict=True)
    within = same_products((spectra - classes @ means) * gain for spectra, classes in pieces)
    centred = ((means - mean) * gain).T * y.any(0)
    return _from_deviations(centred, within, y, [shrinkage])


def _from_deviations(
    means: Tensor, within: Tensor, y: Tensor, shrinkages: Sequence[float]
) -> tuple[Tensor, Tensor]:
    counts = y.sum(-2, keepdim=True)
    rows = counts.sum(-1, keepdim=True)
    if (
        unshrunk := max(shrinkages) == 0
    ):  # as in MASS::lda; the scale matters only where the covariance is singular
        within, _, gain = standardised(within)
        means = means * gain[..., None]
    freedom = (rows - (counts > 0).sum(-1, keepdim=True)).clamp(min=1)
    variance = torch.linalg.matrix_norm(within, keepdim=True).square() / (freedom * within.shape[-1])
    between = means.square().mean((-2, -1), keepdim=True).clamp(min=1e-300)
    variance = torch.where(variance > 1e-20 * between, variance, between)
    within /= (freedom * variance).sqrt()
    slopes = _unshrunk(within, means / variance, y) if unshrunk else None
    if slopes is None:
        solve = _shrunk if min(shrinkages) >= _SINGULAR else _along_axes
        slopes = solve(within, means / variance, within.new_tensor(shrinkages))
    priors = (counts / rows).log().clamp(min=-1e300)
    intercepts = priors[..., None, :, :] - (slopes * means[..., None, :, :]).sum(-2, keepdim=True) / 2
    return slopes * gain[..., None, :, None] if unshrunk else slopes, intercepts


def _shrunk(within: Tensor, means: Tensor, shrinkages: Tensor) -> Tensor:
    """``((1 - s) withinᵀ within + s I)⁻¹ means``: a ridge, which on wide tables goes by Woodbury's identity."""
    strengths, shrinkages = shrinkages / (1 - shrinkages), shrinkages[:, None, None]
    if within.shape[-2] >= within.shape[-1]:
        return ridge_weights(gram(within.mT), means, strengths)[0] / (1 - shrinkages)
    duals = ridge_weights(gram(within), within @ means, strengths)[0]
    return (means[..., None, :, :] - times(within.mT, duals)) / shrinkages


def _unshrunk(within: Tensor, means: Tensor, y: Tensor) -> Tensor | None:
    """The pseudo-inverse of ``withinᵀ within`` times the means, if ``within`` has all the rank that it can have."""
    wide = within.shape[-2] < within.shape[-1]
    # Each class's deviations sum to zero. Filling that gap in a wide table's products changes no answer.
    products = gram(within).add_(y @ y.mT) if wide else gram(within.mT)
    floor = torch.diag(products.new_full(products.shape[-1:], _SINGULAR))
    if torch.linalg.cholesky_ex(products - floor).info.any():
        return None
    factor = torch.linalg.cholesky(products)
    if not wide:
        return torch.cholesky_solve(means, factor)[..., None, :, :]
    return (within.mT @ torch.cholesky_solve(torch.cholesky_solve(within @ means, factor), factor))[
        ..., None, :, :
    ]


def _along_axes(within: Tensor, means: Tensor, shrinkages: Tensor) -> Tensor:
    """:func:`_shrunk` along the principal axes, of which those that hold only rounding count as having no variance."""
    wide, shrinkages = within.shape[-2] < within.shape[-1], shrinkages[:, None, None]
    values, vectors = torch.linalg.eigh(gram(within if wide else within.mT))
    kept = values > _SINGULAR
    # If wide, the axes are withinᵀ @ vectors, which is never formed.
    vectors = vectors * torch.where(kept, values.rsqrt() if wide else 1, 0)[..., None, :]
    rotated = (vectors.mT @ (within @ means if wide else means))[..., None, :, :]
    beyond = torch.where(shrinkages > 0, 1 / shrinkages, 0)  # the inverse variance in directions that W lacks
    variances = (1 - shrinkages) * values.clamp(min=_SINGULAR)[..., None, :, None] + shrinkages
    along = times(vectors, rotated * (1 / variances - beyond))
    return (times(within.mT, along) if wide else along) + means[..., None, :, :] * beyond
