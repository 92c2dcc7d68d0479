"""Partial least squares for many row subsets at once, with every component count from one pass.

The recursion is the improved kernel algorithm of Dayal and MacGregor (1997), J. Chemometrics 11: 73-85, which
gives the same model as NIPALS. Symbols follow that paper: weights w, rotations r, loadings p and q, scores t.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.scaling import Moments, centre_targets, inverse_sd
from hsinet.solvers.covariance import Covariances, Product


class PLSPath(NamedTuple):
    """PLS fits at every component count. With a components: ``y_mean + Σ_{i<a} (x · steps[i] - offsets[i])``."""

    steps: Tensor  # (fits, targets, components, bands), in the units of x and y
    offsets: Tensor  # (fits, targets, components)
    y_mean: Tensor  # (fits, targets)
    explained: Tensor  # (fits, targets, components) each component's sum of squares
    std: Tensor  # (fits, bands) what each band was divided by
    variance: Tensor  # (fits, targets)


def pls_path(
    moments: Moments,
    covariances: Covariances,
    fits: slice,
    y: Tensor,
    components: int,
    scale: bool,
    joint: bool,
) -> PLSPath:
    """Fit some of the masks in ``covariances``.

    Args:
        y: (rows, targets). Only ``joint`` fits may have gaps (NaN) in their training rows.
        scale: Autoscale spectra and targets, as scikit-learn's ``scale=True`` does.
        joint: One set of components for all targets (PLS2), rather than one each (PLS1).
    """
    x, train = moments.x, covariances.train[fits]
    mean, variance = moments(train)
    gain = inverse_sd(variance, scale)[:, None]
    deviations, y_mean, y_variance = centre_targets(y, train)
    y_gain = inverse_sd(y_variance, scale)
    xy = (deviations @ x) * gain * y_gain[..., None]
    product = covariances.of(fits, mean)
    total = (variance * gain[:, 0].square()).sum(-1) * (train.sum(-1) - 1)
    rotations, q, tt = _components(
        lambda r: product(r * gain).mul_(gain), xy[:, None] if joint else xy[:, :, None], components, total
    )
    rotations *= gain[:, None]
    known = train[:, None] & ~y.T.isnan()
    if joint and (known != train[:, None]).any():
        steps, offsets, explained = _regress_on_own_rows(
            x, (rotations * (tt > 0)[..., None])[:, 0], deviations, known
        )
    else:
        q = q.mT.flatten(1, 2) * inverse_sd(y_gain.square())[..., None]  # (fits, targets, components)
        steps = rotations * q[..., None] if joint else rotations.mul_(q[..., None])
        offsets, explained = torch.einsum("ftab,fb->fta", steps, mean), q.square() * tt
    return PLSPath(steps, offsets, y_mean, explained, inverse_sd(gain[:, 0].square()), y_variance)


def _components(product: Product, xy: Tensor, count: int, total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotations (fits, models, count, bands), q (fits, models, count, targets) and tᵀt (fits, models, count).

    ``xy`` is (fits, models, targets, bands) and is deflated in place. ``total`` (fits,) is the trace of XᵀX.
    Once a model has used up the rank of its spectra or all its covariance, its further q and tᵀt are zero.
    """
    fits, models, targets, bands = xy.shape
    rotations, loadings = (xy.new_empty(fits, models, count, bands) for _ in range(2))
    qs, tts = xy.new_empty(fits, models, count, targets), xy.new_empty(fits, models, count)
    for a in range(count):
        w = xy if targets == 1 else torch.linalg.eigh(xy @ xy.mT).eigenvectors[..., -1:].mT @ xy
        size = torch.linalg.vector_norm(w, dim=-1, keepdim=True)
        if a == 0:
            floor, alive = 1e-14 * size, size > 0
        r = torch.mul(w, torch.where(size > floor, 1 / size, 0), out=rotations[:, :, a : a + 1])
        if a:
            r -= (r @ loadings[:, :, :a].mT) @ rotations[:, :, :a]
        p = product(r[:, :, 0])[:, :, None]
        tt = r @ p.mT
        alive = alive & (tt > 1e-15 * total[:, None, None, None])
        inverse = torch.where(alive, 1 / tt, 0)
        q = (r @ xy.mT) * inverse
        xy.addcmul_(q.mT, p, value=-1)
        torch.mul(p, inverse, out=loadings[:, :, a : a + 1])
        qs[:, :, a], tts[:, :, a] = q[:, :, 0], (tt * alive)[:, :, 0, 0]
    return rotations, qs, tts


def _regress_on_own_rows(
    x: Tensor, rotations: Tensor, deviations: Tensor, known: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """PLS2 with gaps: the components are shared, and each target meets them on its own rows alone.

    The scores are not orthogonal on those rows. A Cholesky factor makes them so, one component after another.
    """
    scores, known = (rotations @ x.T)[:, None], known[:, :, None]
    centre = (scores * known).sum(-1, keepdim=True) / known.sum(-1, keepdim=True).clamp(min=1)
    scores = (scores - centre) * known
    gram = scores @ scores.mT
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal.copy_(torch.where(diagonal > 0, diagonal * (1 + 1e-12), 1))
    factor = torch.linalg.cholesky(gram)
    q, rotations, centre = (
        torch.linalg.solve_triangular(factor, right, upper=False)
        for right in (scores @ deviations[..., None], rotations[:, None], centre)
    )
    return rotations * q, (centre * q)[..., 0], q[..., 0].square()


def vip(steps: Tensor, explained: Tensor) -> Tensor:
    """Variable importance in projection (..., bands), from steps (..., components, bands) in scaled units.

    The rotations span the weights one by one, so orthonormalising the steps gives the weights back.
    """
    weights = torch.linalg.qr(steps.mT).Q
    share = explained / explained.sum(-1, keepdim=True).clamp(min=1e-300)
    return (steps.shape[-1] * (weights.square() @ share[..., None])[..., 0]).sqrt()
