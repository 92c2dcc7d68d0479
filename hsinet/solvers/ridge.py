"""Ridge regression for a batch of problems, at many strengths at once, with the residuals of held-out folds.

Any leading axes are the batch, and the targets have them too. Rows come sorted by fold, and ``sizes`` counts the rows
of each. No function here fits an intercept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.pca import gram
from hsinet.numerics.threads import card_bytes

_FEW_STRENGTHS = 4
_FAINT = 1e-10  # of the largest eigenvalue
CHOLESKY_COPIES = 3  # of a matrix, for each strength


class RidgePath(NamedTuple):
    """Ridge fits at every strength. One too weak to be factorised has no weights, and infinite residuals."""

    weights: Tensor  # (..., strengths, features or rows, outputs), learnt from all rows
    residuals: Tensor  # (..., strengths, rows, outputs), each by a fit that left its fold out


def by_cholesky(matrices: Tensor, strengths: Tensor) -> bool:
    """Whether a Cholesky factor for each strength is quicker than one eigendecomposition for all.

    A GPU factorises a whole batch at once, but finds eigenvectors one matrix at a time. A CPU gains only if there
    are few strengths.
    """
    if CHOLESKY_COPIES * 8 * len(strengths) * matrices.numel() > card_bytes():
        return len(strengths) == 1
    return matrices.device.type != "cpu" or len(strengths) <= _FEW_STRENGTHS


def dual_path(kernel: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor) -> RidgePath:
    """From kernels (..., rows, rows), without refitting.

    With A = (K + αI)⁻¹, a fold's held-out residuals are A[fold, fold]⁻¹ (Ay)[fold]: An, Liu and Venkatesh (2007),
    Pattern Recognition 40: 2154-2162.
    """
    sizes = list(sizes)
    if by_cholesky(kernel, strengths):
        factors, failed = _factorised(kernel, strengths)
        weights = _solved(factors, y[..., None, :, :], failed)
        blocks = _inverse_blocks(factors, sizes)
    else:
        vectors, inverse = _decomposed(kernel, strengths)
        weights, failed = _through(vectors, inverse, y), y.new_zeros((), dtype=torch.bool)
        roots = inverse.sqrt()[..., None, :]
        blocks = [gram(fold * roots) for fold in vectors.contiguous()[..., None, :, :].split(sizes, -2)]
    residuals = []
    for block, part in zip(blocks, weights.split(sizes, -2), strict=True):
        # Not linalg.solve: on several threads, MKL's batched LU hangs or errs (pytorch/pytorch#142815).
        factors, pivot = torch.linalg.cholesky_ex(block)
        failed = failed | (pivot > 0)
        residuals.append(_solved(factors, part))
    return RidgePath(weights, _infinite(torch.cat(residuals, -2), failed))


def primal_path(
    features: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor, basis: Tensor | None = None
) -> RidgePath:
    """From each fold's cross-products of the features (..., rows, features): linear in the rows.

    ``basis`` (..., features, directions) stands for ``features @ basis`` in place of the features, without forming it.
    """
    if (
        basis is not None and features.shape[-2] < 2 * len(sizes) * features.shape[-1]
    ):  # forming it is quicker
        weights, residuals = primal_path(features @ basis, y, sizes, strengths)
        return RidgePath(times(basis, weights), residuals)
    folds, targets = features.mT.split(list(sizes), -1), y.split(list(sizes), -2)
    squares = torch.stack([gram(fold) for fold in folds])
    products = torch.stack([fold @ target for fold, target in zip(folds, targets, strict=True)])
    if basis is not None:
        squares, products = basis.mT @ squares @ basis, basis.mT @ products
    weights, failed = ridge_weights(_without_each(squares), _without_each(products), strengths)
    *inner, whole = (weights if basis is None else times(basis, weights)).unbind()
    fitted = torch.cat([times(fold.mT, fit) for fold, fit in zip(folds, inner, strict=True)], -2)
    return RidgePath(whole, _infinite(y[..., None, :, :] - fitted, failed.any(0)))


def ridge_weights(squares: Tensor, products: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
    """``(squares + strength · I)⁻¹ products`` (..., strengths, features, outputs), and which of them failed."""
    if by_cholesky(squares, strengths):
        factors, failed = _factorised(squares, strengths)
        return _solved(factors, products[..., None, :, :], failed), failed
    vectors, inverse = _decomposed(squares, strengths)
    return _through(vectors, inverse, products), inverse.new_zeros(inverse.shape[:-1], dtype=torch.bool)


def ridge_solve(squares: Tensor, products: Tensor, strength: Tensor) -> Tensor:
    """``(squares + strength · I)⁻¹ products`` for a single strength, however weak."""
    weights, failed = ridge_weights(squares, products, strength[None])
    if failed.any():
        by_axes = _through(*_decomposed(squares, strength[None]), products)
        weights = torch.where(failed[..., None, None], by_axes, weights)
    return weights.squeeze(-3)


def squared_errors(residuals: Tensor, pooled: bool) -> Tensor:
    """(..., outputs) from (..., rows, outputs). Pooled outputs, such as classes, share one sum."""
    errors = residuals.square().sum(-2).nan_to_num(torch.inf, torch.inf)
    return errors.sum(-1, keepdim=True).expand_as(errors) if pooled else errors


def landmark_basis(kernel: Tensor) -> Tensor:
    """What turns kernel values against landmarks into Nyström features, from the landmarks' own kernels.

    Williams and Seeger (2001), NIPS 13. Directions too faint to survive squaring are left out.
    """
    unit = torch.eye(kernel.shape[-1], dtype=kernel.dtype, device=kernel.device)
    trace = kernel.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    if not torch.linalg.cholesky_ex(kernel - _FAINT * trace * unit).info.any():  # then none is too faint
        return torch.linalg.solve_triangular(torch.linalg.cholesky(kernel).mT, unit, upper=True)
    values, vectors = torch.linalg.eigh(kernel)
    kept = values > _FAINT * values[..., -1:].clamp(min=1e-300)
    faint = int((~kept).sum(-1).min())
    return vectors[..., faint:] * torch.where(kept, values.rsqrt(), 0)[..., None, faint:]


def squared_distances(x: Tensor, support: Tensor) -> Tensor:
    """(..., rows, support) between centred points (..., rows, features) and (..., support, features)."""
    if x is support:
        products = gram(x)
        left = right = products.diagonal(dim1=-2, dim2=-1).clone()
    else:
        products = x @ support.mT
        left, right = (torch.linalg.vector_norm(points, dim=-1).square() for points in (x, support))
    return products.mul_(-2).add_(left[..., None]).add_(right[..., None, :]).clamp_(min=0)


def times(matrix: Tensor, weights: Tensor) -> Tensor:
    """(..., rows, features) times (..., strengths, features, outputs), without a copy for each strength."""
    abreast = matrix @ weights.transpose(-3, -2).flatten(-2)
    return abreast.unflatten(-1, (weights.shape[-3], -1)).transpose(-3, -2)


def _decomposed(squares: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvectors, and the inverses' eigenvalues (..., strengths, size)."""
    values, vectors = torch.linalg.eigh(squares)
    return vectors, (values.clamp(min=0)[..., None, :] + strengths[:, None]).reciprocal_()


def _through(vectors: Tensor, inverse: Tensor, right: Tensor) -> Tensor:
    return times(vectors, inverse[..., None] * (vectors.mT @ right)[..., None, :, :])


def _factorised(squares: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
    """Cholesky factors (..., strengths, size, size), and which matrices were too nearly singular to have one."""
    shifted = torch.stack([squares] * len(strengths), -3)
    shifted.diagonal(dim1=-2, dim2=-1).add_(strengths[:, None])
    factors, pivot = torch.linalg.cholesky_ex(shifted.mT)  # LAPACK's own order, which saves a transposition
    return factors, pivot > 0


def _solved(factors: Tensor, right: Tensor, failed: Tensor | None = None) -> Tensor:
    half = torch.linalg.solve_triangular(factors, right, upper=False)
    solved = torch.linalg.solve_triangular(factors.mT, half, upper=True)
    return solved if failed is None else solved.masked_fill_(failed[..., None, None], 0)


def _inverse_blocks(factors: Tensor, sizes: list[int]) -> list[Tensor]:
    """The diagonal blocks of (LLᵀ)⁻¹. Each is the Gram matrix of a fold's columns of L⁻¹, which begin at the fold."""
    blocks = []
    for size in sizes:
        unit = torch.eye(factors.shape[-1], size, dtype=factors.dtype, device=factors.device)
        blocks.append(gram(torch.linalg.solve_triangular(factors, unit, upper=False).mT))
        factors = factors[..., size:, size:]
    return blocks


def _without_each(parts: Tensor) -> Tensor:
    """The sum of (folds, ...) less each fold in turn, and then the whole sum."""
    sums = parts.new_empty(len(parts) + 1, *parts.shape[1:])
    torch.sub(torch.sum(parts, 0, out=sums[-1]), parts, out=sums[:-1])
    return sums


def _infinite(residuals: Tensor, failed: Tensor) -> Tensor:
    return residuals.masked_fill_(failed[..., None, None], torch.inf)
