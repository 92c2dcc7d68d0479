"""Ridge regression at many strengths at once, with the residuals of held-out folds.

Rows come sorted by fold, and ``sizes`` counts the rows of each. No function here fits an intercept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.pca import gram


class RidgePath(NamedTuple):
    """Ridge fits at every strength."""

    weights: Tensor  # (strengths, features or rows, outputs), learnt from all rows
    residuals: Tensor  # (strengths, rows, outputs), each by a fit that left its fold out


def dual_path(kernel: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor) -> RidgePath:
    """From one eigendecomposition of the kernel (rows, rows).

    With A = (K + αI)⁻¹, a fold's held-out residuals are A[fold, fold]⁻¹ (Ay)[fold]: An, Liu and Venkatesh (2007),
    Pattern Recognition 40: 2154-2162.
    """
    values, vectors = torch.linalg.eigh(kernel)
    inverse = 1 / (values.clamp(min=0) + strengths[:, None])
    weights = _times(vectors, inverse[..., None] * (vectors.T @ y))
    residuals = []
    for fold, part in zip(
        vectors.contiguous().split(list(sizes)), weights.split(list(sizes), 1), strict=True
    ):
        # Not linalg.solve: on several threads, MKL's batched LU hangs or errs (pytorch/pytorch#142815).
        factors, failed = torch.linalg.cholesky_ex(gram(fold * inverse.sqrt()[:, None]))
        residuals.append(
            torch.cholesky_solve(part, factors).masked_fill_(failed[:, None, None] > 0, torch.inf)
        )
    return RidgePath(weights, torch.cat(residuals, 1))


def primal_path(
    features: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor, basis: Tensor | None = None
) -> RidgePath:
    """From each fold's cross-products of the features (rows, features): linear in the rows.

    ``basis`` (features, directions) stands for ``features @ basis`` in place of the features, without forming it.
    """
    folds, targets = features.split(list(sizes)), y.split(list(sizes))
    squares = torch.stack([gram(fold.T) for fold in folds])
    products = torch.stack([fold.T @ target for fold, target in zip(folds, targets, strict=True)])
    if basis is not None:
        squares, products = basis.T @ squares @ basis, basis.T @ products

    def solve(square: Tensor, product: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(square)
        inverse = 1 / (values.clamp(min=0) + strengths[:, None])
        weights = _times(vectors, inverse[..., None] * (vectors.T @ product))
        return weights if basis is None else _times(basis, weights)

    square, product = squares.sum(0), products.sum(0)
    residuals = [
        target - _times(fold, solve(square - fold_square, product - fold_product))
        for fold, target, fold_square, fold_product in zip(folds, targets, squares, products, strict=True)
    ]
    return RidgePath(solve(square, product), torch.cat(residuals, 1))


def ridge_solve(square: Tensor, product: Tensor, strength: Tensor) -> Tensor:
    """``(square + strength · I)⁻¹ product`` for a single strength. ``square`` is overwritten."""
    square.diagonal().add_(strength)
    return torch.linalg.solve(square, product)


def squared_errors(residuals: Tensor, pooled: bool) -> Tensor:
    """(candidates, outputs) from (candidates, rows, outputs). Pooled outputs, such as classes, share one sum."""
    errors = residuals.square().sum(1)
    return errors.sum(1, keepdim=True).expand_as(errors) if pooled else errors


def landmark_basis(kernel: Tensor) -> Tensor:
    """What turns kernel values against landmarks into Nyström features, from the landmarks' own kernel.

    Williams and Seeger (2001), NIPS 13. Directions too faint to survive squaring are left out.
    """
    values, vectors = torch.linalg.eigh(kernel)
    kept = values > 1e-10 * values[-1].clamp(min=1e-300)
    return vectors[:, kept] * values[kept].rsqrt()


def squared_distances(x: Tensor, support: Tensor) -> Tensor:
    """(rows, support) between centred points (rows, features) and (support, features)."""
    if x is support:
        products = gram(x)
        return (products.diagonal()[:, None] + products.diagonal()).sub_(products, alpha=2).clamp_(min=0)
    left, right = (torch.linalg.vector_norm(points, dim=1).square() for points in (x, support))
    return (left[:, None] + right).addmm_(x, support.T, alpha=-2).clamp_(min=0)


def _times(matrix: Tensor, weights: Tensor) -> Tensor:
    """(rows, features) times (strengths, features, outputs), as one matrix product."""
    return torch.tensordot(matrix, weights, ([1], [1])).transpose(0, 1)
