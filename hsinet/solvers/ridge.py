"""Ridge regression for a batch of problems, at many strengths at once, with the residuals of held-out folds.

Any leading axes are the batch, and the targets have them too. Rows come sorted by fold, and ``sizes`` counts the rows
of each. No function here fits an intercept.

:func:`kernel_errors` finds the held-out errors on a large kernel from products with the kernel alone. One Lanczos
basis for each fold and output serves every strength, since adding αI leaves a Krylov space as it is
(Frommer and Maass 1999, SIAM J. Sci. Comput. 20: 1831-1850). Its k vectors span what k components of PLS do.

:func:`pilot` is a quick ridge regression, whose strength and error say how much to regularise a network.
Training a linear model under input noise of SD s is ridge regression of strength n·s² (Bishop 1995, Neural
Computation 7: 108-116). So the strength that is best on inner folds gives the noise that suits the table. A trait that
no straight line follows would be taken for noise, so products of the first components are tried too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.arrays import gram, principal_components
from hsinet.numerics.execution import card_bytes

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


_LEAST_STEPS, _MORE_STEPS = 48, 16
_SETTLED = 1e-4  # of the targets' norm: what is left of a solution's residual
_WEAKER = 2  # strengths below the best that must have settled too


def kernel_errors(kernel: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor) -> Tensor:
    """Squared errors (strengths, outputs) of the held-out folds, to find each output's best. Strengths rise.

    The weakest strengths converge last, and are not waited for once they do worse than the best. Where the steps
    would cost more than an eigendecomposition, this is :func:`~hsinet.solvers.ridge.dual_path`.
    """
    most = len(y) // (4 + y.shape[1]) if kernel.device.type == "cpu" else 0
    errors = _by_lanczos(kernel, y, sizes, strengths, most) if most >= _LEAST_STEPS + _MORE_STEPS else None
    return (
        squared_errors(dual_path(kernel, y, sizes, strengths).residuals, False) if errors is None else errors
    )


def _by_lanczos(
    kernel: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor, most: int
) -> Tensor | None:
    """None if the best strength has not settled after ``most`` steps."""
    outputs, blocks = y.shape[1], [y.new_ones(1, size) for size in sizes]
    held = torch.block_diag(*blocks)[:, None, None]  # (folds, 1, 1, rows)
    train = 1 - held
    vector = y.T[:, None] * train  # (folds, outputs, 1, rows)
    basis, images = (y.new_empty(len(sizes), outputs, most, len(y)) for _ in range(2))
    norm = first = torch.linalg.vector_norm(vector, dim=-1, keepdim=True)
    floor, spent = 1e-13 * kernel.trace(), y.new_zeros(())
    for step in range(1, most + 1):
        unit = torch.mul(vector, torch.where(norm > spent, 1 / norm, 0), out=basis[:, :, step - 1 : step])
        image = images[:, :, step - 1 : step].copy_((unit.reshape(-1, len(y)) @ kernel).view_as(unit))
        so_far, vector = basis[:, :, :step], image * train
        for _ in range(2):  # once is not enough to keep the basis orthogonal
            vector -= (vector @ so_far.mT) @ so_far
        norm, spent = torch.linalg.vector_norm(vector, dim=-1, keepdim=True), floor
        if step < _LEAST_STEPS or step % _MORE_STEPS:
            continue
        values, axes = torch.linalg.eigh(so_far @ images[:, :, :step].mT)
        along = (axes[:, :, :1] / (values.clamp(min=0)[:, :, None] + strengths[:, None])) @ axes.mT
        predicted = ((along * first) @ images[:, :, :step]).mul_(held).sum(0)  # (outputs, strengths, rows)
        errors = squared_errors(y - predicted.permute(1, 2, 0), False)
        unsettled = ((along[..., -1:] * norm).abs() > _SETTLED).any(0)[..., 0].T
        needed = torch.arange(len(strengths), device=y.device)[:, None] >= errors.argmin(0) - _WEAKER
        if not (unsettled & needed).any():
            return errors
    return None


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
