"""Partial least squares for many row subsets at once, with every component count from one pass.

The recursion is the improved kernel algorithm of Dayal and MacGregor (1997), J. Chemometrics 11: 73-85, which
gives the same model as NIPALS. Symbols follow that paper: weights w, rotations r, loadings p and q, scores t.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.arrays import Moments, centre_targets, inverse_sd

Product = Callable[[Tensor], Tensor]  # (fits, vectors, bands) to the same shape
_PIECE_BYTES = 2**30
_MATVEC_COST = 12  # a matrix-vector product waits for memory: so many times a matrix product, per operation


class Covariances:
    """The cross-products of ``moments.x`` under each of the masks ``train`` (fits, rows).

    Wide tables go through the spectra, X(Xᵀv), in two matrix products for all fits. Tall tables are cut into
    pieces that no mask divides. Each piece's XᵀX is computed once, and a fit's is the sum of its pieces'.

    Args:
        products: How many times each fit will be multiplied.
        vectors: By how many vectors at a time.
    """

    def __init__(self, moments: Moments, train: Tensor, products: int, vectors: int) -> None:
        self.x, self.train = moments.x, train
        (fits, rows), bands = train.shape, self.x.shape[1]
        self.pieces: Tensor | None = None
        self.fit_bytes = 16 * vectors * rows
        through_spectra = 2 * fits * products * vectors * rows * (bands + 4 * _MATVEC_COST)
        through_pieces = (rows + fits * products * (vectors + _MATVEC_COST)) * bands**2
        if through_pieces > through_spectra:
            return
        packed = np.ascontiguousarray(np.packbits(train.cpu().numpy(), axis=0).T)
        patterns = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first, piece, sizes = np.unique(
            patterns, return_index=True, return_inverse=True, return_counts=True
        )
        count = len(sizes)
        if through_pieces + fits * count * bands**2 > through_spectra or 8 * count * bands**2 > _PIECE_BYTES:
            return
        self.holds = train[:, torch.as_tensor(first, device=train.device)].to(self.x.dtype)
        self.pieces = self.x.new_empty(count, bands, bands)
        self.fit_bytes = 8 * bands**2
        order = torch.as_tensor(piece.argsort(kind="stable"), device=train.device)
        for total, members in zip(self.pieces, order.split(sizes.tolist()), strict=True):
            block = self.x.index_select(0, members)
            torch.mm(block.T, block, out=total)

    def of(self, fits: slice, mean: Tensor) -> Product:
        """The product for some of the fits, whose column means are ``mean`` (fits, bands)."""
        train = self.train[fits, None].to(self.x.dtype)
        if self.pieces is not None:
            matrices = torch.tensordot(self.holds[fits], self.pieces, 1)
            matrices.baddbmm_(mean[..., None], mean[:, None] * train.sum(-1, keepdim=True), alpha=-1)
            return lambda vectors: torch.bmm(vectors, matrices)

        share, across = (train / train.sum(-1, keepdim=True).clamp(min=1)).mT, self.x.T

        def product(vectors: Tensor) -> Tensor:
            flat = vectors.flatten(0, 1)
            # In the first order of factors, a CPU sums the long axis a third faster.
            scores = (self.x @ flat.T).T.contiguous() if flat.device.type == "cpu" else flat @ across
            by_fit = scores.view(*vectors.shape[:2], -1)
            by_fit.sub_(torch.bmm(by_fit, share)).mul_(train)
            return (scores @ self.x).view_as(vectors)

        return product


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


def _components(product: Product, xy: Tensor, count: int, total: Tensor) -> tuple[Tensor, ...]:
    """Rotations (fits, models, count, bands), q (fits, models, count, targets) and tᵀt (fits, models, count).

    ``xy`` is (fits, models, targets, bands) and is deflated in place. ``total`` (fits,) is the trace of XᵀX.
    Once a model has used up the rank of its spectra or all its covariance, its further q and tᵀt are zero.
    """
    fits, models, targets, bands = xy.shape
    xy, least = xy.flatten(0, 1), (1e-15 * total[:, None]).expand(-1, models).reshape(-1, 1, 1)
    rotations, loadings = (xy.new_empty(len(xy), count, bands) for _ in range(2))
    by_fit, columns, yx = rotations.unflatten(0, (fits, models)).unbind(2), loadings.mT, xy.mT
    qs, tts = [], []
    for a, (r, loading) in enumerate(zip(rotations.split(1, 1), loadings.split(1, 1), strict=True)):
        w = xy if targets == 1 else torch.bmm(torch.linalg.eigh(torch.bmm(xy, yx))[1][..., -1:].mT, xy)
        size = torch.linalg.vector_norm(w, dim=-1, keepdim=True)
        if a == 0:
            floor, spent = 1e-14 * size, size == 0
        torch.div(w, size.masked_fill_(size <= floor, torch.inf), out=r)
        if a:
            r -= torch.bmm(torch.bmm(r, columns[..., :a]), rotations[:, :a])
        p, across = product(by_fit[a]).view_as(r), r.mT
        tt = torch.bmm(p, across)
        spent |= tt <= least
        tts.append(tt.masked_fill_(spent, torch.inf))
        qs.append(torch.bmm(xy, across).div_(tt))
        xy.addcmul_(qs[-1], p, value=-1)
        torch.div(p, tt, out=loading)
    q, tt = torch.cat(qs, -1).mT, torch.cat(tts, -1).nan_to_num(torch.nan, 0)[:, 0]
    return tuple(field.unflatten(0, (fits, models)) for field in (rotations, q, tt))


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
