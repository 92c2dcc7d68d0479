"""Linear discriminant analysis with a shrunk covariance (Friedman 1989, JASA 84: 165-175)."""

import torch
from torch import Tensor

from hsinet.numerics.pca import gram

_SINGULAR = 1e-8  # of the mean within-class variance; the square of MASS::lda's tolerance


def within_classes(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' means (bands, classes), and each row's deviation from its own (rows, bands)."""
    means = (y.T @ x).T / y.sum(0).clamp(min=1)
    return means, x.addmm(y, means.T, alpha=-1)


def discriminants(x: Tensor, y: Tensor, shrinkages: Tensor) -> tuple[Tensor, Tensor]:
    """Slopes (shrinkages, bands, classes) and intercepts (shrinkages, 1, classes) of the log posteriors.

    The covariance is ``(1 - s) W + s mean(diag W) I``, with W pooled within classes (n - classes). Priors are the
    classes' shares of the rows. At s = 0, directions in which no class varies are ignored.

    Args:
        x: (rows, bands), centred.
        y: (rows, classes), one-hot.
    """
    counts = y.sum(0)
    means, within = within_classes(x, y)
    within /= (len(x) - counts.count_nonzero()).clamp(min=1) ** 0.5
    wide = len(x) < x.shape[1]
    products = gram(within if wide else within.T)
    variance, between = products.trace() / x.shape[1], means.square().mean().clamp(min=1e-300)
    variance = torch.where(variance > 1e-20 * between, variance, between)
    values, vectors = torch.linalg.eigh(products)
    kept = values > _SINGULAR * variance
    values, vectors = values[kept], vectors[:, kept]
    if wide:  # W's eigenvectors are then within.T @ vectors, which is never formed
        vectors = vectors * values.rsqrt()
    shrinkages = shrinkages[:, None, None]
    rotated, floor = vectors.T @ (within @ means if wide else means), shrinkages * variance
    beyond = torch.where(floor > 0, 1 / floor, 0)  # the inverse variance in directions that W lacks
    along = vectors @ (rotated * (1 / ((1 - shrinkages) * values[:, None] + floor) - beyond))
    slopes = (within.T @ along if wide else along) + means * beyond
    priors = (counts / len(x)).log().clamp(min=-1e300)
    return slopes, priors - (slopes * means).sum(1, keepdim=True) / 2
