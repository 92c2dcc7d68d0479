"""Ridge regression for a batch of problems at many penalties at once, with the residuals of held-out folds.

A *strength* is a ridge penalty α. Any leading axes are the batch, and the targets have them too. Rows are sorted by
fold, and ``sizes`` lists the number of rows in each fold. The solvers fit no intercept.

:func:`kernel_errors` finds the held-out errors on a large kernel from products with the kernel alone. One Lanczos
basis for each fold and output serves every strength, since adding αI does not change a Krylov space
(Frommer and Maass 1999, SIAM J. Sci. Comput. 20: 1831-1850).

:func:`fit_pilot` is a quick ridge regression whose best strength and error decide how much a network is regularised.
Training a linear model with input noise of SD s equals ridge regression of strength n·s² (Bishop 1995, Neural
Computation 7: 108-116). So the best strength on inner folds gives a noise level that suits the table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.arrays import gram, principal_components
from hsinet.numerics.execution import gpu_batch_bytes

_FEW_STRENGTHS = 4  # up to this many, Cholesky factors are quicker on a CPU than one eigendecomposition
_MIN_EIGENVALUE = 1e-10  # relative to the largest; smaller ones are lost in rounding once they are squared
CHOLESKY_COPIES = 3  # how many copies of a matrix a Cholesky solve holds for each strength


class RidgePath(NamedTuple):
    """Ridge fits at every penalty. A fit whose matrix was too near singular has infinite residuals."""

    weights: Tensor  # (..., strengths, features or rows, outputs), learnt from all rows
    residuals: Tensor  # (..., strengths, rows, outputs), each by a fit that left its fold out


def prefers_cholesky(matrices: Tensor, strengths: Tensor) -> bool:
    """Return whether to solve by one Cholesky factor per ridge penalty, rather than by one eigendecomposition.

    A GPU computes the Cholesky factors of a whole batch at once, but eigenvectors one matrix at a time. On a CPU,
    Cholesky is quicker only for a few penalties. It is also avoided if its copies would need too much memory.
    """
    if CHOLESKY_COPIES * 8 * len(strengths) * matrices.numel() > gpu_batch_bytes():
        return len(strengths) == 1
    return matrices.device.type != "cpu" or len(strengths) <= _FEW_STRENGTHS


def dual_path(kernel: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor) -> RidgePath:
    """Fit kernel ridge regression at every penalty, and get each fold's held-out residuals without refitting.

    With A = (K + αI)⁻¹, a fold's held-out residuals are A[fold, fold]⁻¹ (Ay)[fold]: An, Liu and Venkatesh (2007),
    Pattern Recognition 40: 2154-2162.

    Args:
        kernel: (..., rows, rows), with the rows sorted by fold.
        y: (..., rows, outputs).
        sizes: The number of rows in each fold.
        strengths: (strengths,) the ridge penalties α.
    """
    sizes = list(sizes)
    if prefers_cholesky(kernel, strengths):
        factors, failed = _cholesky_factors(kernel, strengths)
        weights = _solve_by_cholesky(factors, y[..., None, :, :], failed)
        blocks = _inverse_blocks(factors, sizes)
    else:
        vectors, inverse = _eigen_inverses(kernel, strengths)
        weights = _solve_by_eigenvectors(vectors, inverse, y)
        failed = y.new_zeros((), dtype=torch.bool)
        roots = inverse.sqrt()[..., None, :]
        blocks = [gram(fold * roots) for fold in vectors.contiguous()[..., None, :, :].split(sizes, -2)]
    residuals = []
    for block, fold_weights in zip(blocks, weights.split(sizes, -2), strict=True):
        # Not linalg.solve: on several threads, MKL's batched LU hangs or errs (pytorch/pytorch#142815).
        factors, error_code = torch.linalg.cholesky_ex(block)
        failed = failed | (error_code > 0)
        residuals.append(_solve_by_cholesky(factors, fold_weights))
    return RidgePath(weights, _set_failed_to_infinity(torch.cat(residuals, -2), failed))


def primal_path(
    features: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor, basis: Tensor | None = None
) -> RidgePath:
    """Fit ridge regression at every penalty, with held-out residuals, from each fold's XᵀX and Xᵀy.

    The time is linear in the number of rows.

    Args:
        features: (..., rows, features), with the rows sorted by fold.
        y: (..., rows, outputs).
        sizes: The number of rows in each fold.
        strengths: (strengths,) the ridge penalties.
        basis: (..., features, directions). If given, the regression is on ``features @ basis``. The returned weights
            still apply to ``features``.
    """
    few_rows = features.shape[-2] < 2 * len(sizes) * features.shape[-1]
    if basis is not None and few_rows:  # projecting the rows is then quicker than projecting each fold's XᵀX
        weights, residuals = primal_path(features @ basis, y, sizes, strengths)
        return RidgePath(multiply_each(basis, weights), residuals)
    folds = features.mT.split(list(sizes), -1)
    targets = y.split(list(sizes), -2)
    xtx = torch.stack([gram(fold) for fold in folds])
    xty = torch.stack([fold @ target for fold, target in zip(folds, targets, strict=True)])
    if basis is not None:
        xtx = basis.mT @ xtx @ basis
        xty = basis.mT @ xty
    weights, failed = ridge_weights(_leave_one_out_sums(xtx), _leave_one_out_sums(xty), strengths)
    *fold_weights, full_weights = (weights if basis is None else multiply_each(basis, weights)).unbind()
    fitted = torch.cat(
        [multiply_each(fold.mT, fit) for fold, fit in zip(folds, fold_weights, strict=True)], -2
    )
    return RidgePath(full_weights, _set_failed_to_infinity(y[..., None, :, :] - fitted, failed.any(0)))


def ridge_weights(xtx: Tensor, xty: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
    """Solve ``(xtx + strength · I) weights = xty`` for each ridge penalty in ``strengths``.

    Returns:
        The weights (..., strengths, features, outputs), and a mask (..., strengths) of the systems that were too
        near singular. Their weights are zero.
    """
    if prefers_cholesky(xtx, strengths):
        factors, failed = _cholesky_factors(xtx, strengths)
        return _solve_by_cholesky(factors, xty[..., None, :, :], failed), failed
    vectors, inverse = _eigen_inverses(xtx, strengths)
    return _solve_by_eigenvectors(vectors, inverse, xty), inverse.new_zeros(
        inverse.shape[:-1], dtype=torch.bool
    )


def ridge_solve(xtx: Tensor, xty: Tensor, strength: Tensor) -> Tensor:
    """Return ``(xtx + strength · I)⁻¹ xty`` for one ridge penalty. If Cholesky fails, eigenvectors are used."""
    weights, failed = ridge_weights(xtx, xty, strength[None])
    if failed.any():
        fallback = _solve_by_eigenvectors(*_eigen_inverses(xtx, strength[None]), xty)
        weights = torch.where(failed[..., None, None], fallback, weights)
    return weights.squeeze(-3)


def squared_errors(residuals: Tensor, pooled: bool) -> Tensor:
    """Return the sums of squares (..., outputs) of ``residuals`` (..., rows, outputs). NaN becomes infinity.

    If ``pooled``, as for the classes of one target, every output gets the total of all outputs.
    """
    errors = residuals.square().sum(-2).nan_to_num(torch.inf, torch.inf)
    return errors.sum(-1, keepdim=True).expand_as(errors) if pooled else errors


def landmark_basis(kernel: Tensor) -> Tensor:
    """Return the matrix that turns kernel values against landmark rows into Nyström features.

    ``kernel`` (..., landmarks, landmarks) is the kernel among the landmarks, and the result is an inverse square
    root of it (Williams and Seeger 2001, NIPS 13). Directions with negligible eigenvalues are left out.
    """
    identity = torch.eye(kernel.shape[-1], dtype=kernel.dtype, device=kernel.device)
    trace = kernel.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    # If the kernel stays positive definite after this shift, it has no negligible eigenvalue.
    if not torch.linalg.cholesky_ex(kernel - _MIN_EIGENVALUE * trace * identity).info.any():
        return torch.linalg.solve_triangular(torch.linalg.cholesky(kernel).mT, identity, upper=True)
    values, vectors = torch.linalg.eigh(kernel)
    kept = values > _MIN_EIGENVALUE * values[..., -1:].clamp(min=1e-300)
    dropped = int((~kept).sum(-1).min())
    return vectors[..., dropped:] * torch.where(kept, values.rsqrt(), 0)[..., None, dropped:]


def squared_distances(x: Tensor, support: Tensor) -> Tensor:
    """Return the squared Euclidean distances (..., rows, support) between two sets of points.

    ``x`` is (..., rows, features) and ``support`` is (..., support, features). Centre them first, to keep precision.
    """
    if x is support:
        products = gram(x)
        left = right = products.diagonal(dim1=-2, dim2=-1).clone()
    else:
        products = x @ support.mT
        left, right = (torch.linalg.vector_norm(points, dim=-1).square() for points in (x, support))
    return products.mul_(-2).add_(left[..., None]).add_(right[..., None, :]).clamp_(min=0)


def multiply_each(matrix: Tensor, weights: Tensor) -> Tensor:
    """Multiply ``matrix`` (..., rows, features) by ``weights`` (..., strengths, features, outputs).

    The result is (..., strengths, rows, outputs). Unlike broadcasting, this does not copy the matrix for each strength
    (ridge penalty).
    """
    product = matrix @ weights.transpose(-3, -2).flatten(-2)
    return product.unflatten(-1, (weights.shape[-3], -1)).transpose(-3, -2)


def _eigen_inverses(xtx: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvectors of ``xtx``, and the eigenvalues of ``(xtx + αI)⁻¹`` for each α in ``strengths``."""
    values, vectors = torch.linalg.eigh(xtx)
    return vectors, (values.clamp(min=0)[..., None, :] + strengths[:, None]).reciprocal_()


def _solve_by_eigenvectors(vectors: Tensor, inverse: Tensor, right: Tensor) -> Tensor:
    """Return ``V diag(inverse) Vᵀ right`` for each ridge penalty, where V are the eigenvectors ``vectors``."""
    return multiply_each(vectors, inverse[..., None] * (vectors.mT @ right)[..., None, :, :])


def _cholesky_factors(xtx: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factors (..., strengths, size, size) of ``xtx + αI``, and a mask of those that failed."""
    shifted = torch.stack([xtx] * len(strengths), -3)
    shifted.diagonal(dim1=-2, dim2=-1).add_(strengths[:, None])
    # The matrices are symmetric, and their transposes have LAPACK's memory order, which saves a copy.
    factors, error_code = torch.linalg.cholesky_ex(shifted.mT)
    return factors, error_code > 0


def _solve_by_cholesky(factors: Tensor, right: Tensor, failed: Tensor | None = None) -> Tensor:
    """Solve ``L Lᵀ x = right`` for Cholesky ``factors`` L. The solution is zero where ``failed`` is True."""
    half = torch.linalg.solve_triangular(factors, right, upper=False)
    solved = torch.linalg.solve_triangular(factors.mT, half, upper=True)
    return solved if failed is None else solved.masked_fill_(failed[..., None, None], 0)


def _inverse_blocks(factors: Tensor, sizes: list[int]) -> list[Tensor]:
    """Return the diagonal blocks of (LLᵀ)⁻¹, of these ``sizes``, for Cholesky ``factors`` L.

    Each block is the Gram matrix of its columns of L⁻¹. Those columns are zero above the block, which saves work.
    """
    blocks = []
    for size in sizes:
        identity = torch.eye(factors.shape[-1], size, dtype=factors.dtype, device=factors.device)
        blocks.append(gram(torch.linalg.solve_triangular(factors, identity, upper=False).mT))
        factors = factors[..., size:, size:]
    return blocks


def _leave_one_out_sums(parts: Tensor) -> Tensor:
    """Return (folds + 1, ...) sums of ``parts`` (folds, ...): one without each fold, and last the sum of all."""
    sums = parts.new_empty(len(parts) + 1, *parts.shape[1:])
    torch.sub(torch.sum(parts, 0, out=sums[-1]), parts, out=sums[:-1])
    return sums


def _set_failed_to_infinity(residuals: Tensor, failed: Tensor) -> Tensor:
    """Overwrite the residuals (..., rows, outputs) of the ``failed`` fits (...) with infinity, and return them."""
    return residuals.masked_fill_(failed[..., None, None], torch.inf)


_MIN_LANCZOS_STEPS = 48  # before convergence is first checked
_STEPS_BETWEEN_CHECKS = 16  # each check costs an eigendecomposition
_LANCZOS_TOLERANCE = 1e-4  # the residual norm of a converged solution, relative to the targets' norm
_WEAKER_STRENGTHS = 2  # this many strengths below the best one must have converged too


def kernel_errors(kernel: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor) -> Tensor:
    """Return kernel ridge regression's held-out squared errors (strengths, outputs), for choosing the best strength.

    The ridge penalties ``strengths`` must be in ascending order. A large kernel on a CPU is solved by Lanczos
    iteration, and the errors at strengths well below the best are then only approximate. Otherwise, or if the
    iteration does not converge, the errors come from :func:`dual_path`.
    """
    # With more steps than this, an eigendecomposition is quicker.
    max_steps = len(y) // (4 + y.shape[1]) if kernel.device.type == "cpu" else 0
    if max_steps >= _MIN_LANCZOS_STEPS + _STEPS_BETWEEN_CHECKS:
        errors = _lanczos_errors(kernel, y, sizes, strengths, max_steps)
        if errors is not None:
            return errors
    return squared_errors(dual_path(kernel, y, sizes, strengths).residuals, pooled=False)


def _lanczos_errors(
    kernel: Tensor, y: Tensor, sizes: Sequence[int], strengths: Tensor, max_steps: int
) -> Tensor | None:
    """Return kernel ridge regression's held-out squared errors (strengths, outputs), by Lanczos iteration.

    ``strengths`` are the ridge penalties. The result is None if the solutions near the best penalty have not converged
    after ``max_steps``.
    """
    outputs = y.shape[1]
    blocks = [y.new_ones(1, size) for size in sizes]
    held_out = torch.block_diag(*blocks)[:, None, None]  # (folds, 1, 1, rows)
    train = 1 - held_out
    vector = y.T[:, None] * train  # (folds, outputs, 1, rows)
    basis, images = (y.new_empty(len(sizes), outputs, max_steps, len(y)) for _ in range(2))
    norm = target_norm = torch.linalg.vector_norm(vector, dim=-1, keepdim=True)
    rounding_norm = 1e-13 * kernel.trace()  # a shorter vector means that the Krylov space is complete
    min_norm = y.new_zeros(())
    for step in range(1, max_steps + 1):
        unit = torch.mul(vector, torch.where(norm > min_norm, 1 / norm, 0), out=basis[:, :, step - 1 : step])
        image = images[:, :, step - 1 : step].copy_((unit.reshape(-1, len(y)) @ kernel).view_as(unit))
        so_far = basis[:, :, :step]
        vector = image * train
        for _ in range(2):  # once is not enough to keep the basis orthogonal
            vector -= (vector @ so_far.mT) @ so_far
        norm = torch.linalg.vector_norm(vector, dim=-1, keepdim=True)
        min_norm = rounding_norm
        if step < _MIN_LANCZOS_STEPS or step % _STEPS_BETWEEN_CHECKS:
            continue
        values, axes = torch.linalg.eigh(so_far @ images[:, :, :step].mT)
        coordinates = (axes[:, :, :1] / (values.clamp(min=0)[:, :, None] + strengths[:, None])) @ axes.mT
        # The held-out predictions, (outputs, strengths, rows).
        predicted = ((coordinates * target_norm) @ images[:, :, :step]).mul_(held_out).sum(0)
        errors = squared_errors(y - predicted.permute(1, 2, 0), False)
        unconverged = ((coordinates[..., -1:] * norm).abs() > _LANCZOS_TOLERANCE).any(0)[..., 0].T
        needed = (
            torch.arange(len(strengths), device=y.device)[:, None] >= errors.argmin(0) - _WEAKER_STRENGTHS
        )
        if not (unconverged & needed).any():
            return errors
    return None


PILOT_ROWS = 1000  # the pilot uses at most this many rows; more would hardly change its result
_PILOT_COMPONENTS = 96  # the principal components that it regresses on
_QUADRATIC_COMPONENTS = 8  # the first components, whose pairwise products are tried as extra features
_QUADRATIC_ERROR_RATIO = 0.9  # the products are used if they bring the RMSE below this fraction


class Pilot(NamedTuple):
    """The result of the pilot: a quick ridge regression that decides how much a network is regularised."""

    noise: float  # the SD of input noise that has the same effect as its best ridge penalty
    error: float  # its held-out RMSE, in SDs of the target


DEFAULT_PILOT = Pilot(0.1, 0.5)  # used if there are too few folds, or no variance, to run a pilot


def noise_grid(like: Tensor, length: float) -> Tensor:
    """Return the SDs of input noise to try, for input vectors whose root mean square norm is ``length``.

    They rise in steps of √2, from ``length`` / 4096 to ``length``. The result has the dtype and device of ``like``.
    """
    return length / 4 * 2 ** (torch.arange(-20, 5, dtype=like.dtype, device=like.device) / 2)


def fit_pilot(x: Tensor, y: Tensor, sizes: Sequence[int], pooled: bool) -> Pilot:
    """Tune a ridge regression on inner folds, and return its best penalty as a noise level, with its error.

    This quick regression (the pilot) decides how much a network is regularised: input noise of SD s acts like a ridge
    penalty of rows × s². A linear model would mistake a non-linear trait for noise, so quadratic features are tried
    too.

    Args:
        x: (rows, width) a network's inputs, sorted by inner fold.
        y: (rows, outputs) without missing values.
        sizes: The number of rows in each inner fold.
        pooled: Whether the outputs share one error, as classes do. Otherwise their geometric mean is used.
    """
    x, y = (values.double() - values.double().mean(0) for values in (x, y))
    length = float(x.square().sum(1).mean().sqrt())
    variances = y.square().mean(0)
    if len(sizes) < 2 or not (length > 0 and variances.any()):
        return DEFAULT_PILOT
    x = x @ principal_components(x, _PILOT_COMPONENTS)[0]
    count = min(_QUADRATIC_COMPONENTS, x.shape[1])
    left, right = torch.triu_indices(count, count, device=x.device)
    products = x[:, left] * x[:, right] / length
    noises = noise_grid(x, length)

    def tune_ridge(features: Tensor) -> Pilot:
        """Return the noise level whose ridge penalty is best for these features, and its held-out error."""
        errors = primal_path(features, y, sizes, len(x) * noises.square()).residuals.square().mean(-2)
        if pooled:
            relative_errors = errors.sum(1, keepdim=True) / variances.sum()
        else:
            relative_errors = (errors / variances)[:, variances > 0]
        log_error, best = relative_errors.nan_to_num(torch.inf).clamp(min=1e-12).log().mean(1).min(0)
        return Pilot(float(noises[best]), min(1.0, float((log_error / 2).exp())))

    linear = tune_ridge(x)
    quadratic = tune_ridge(torch.cat([x, products - products.mean(0)], 1))
    if quadratic.error < _QUADRATIC_ERROR_RATIO * linear.error:
        return Pilot(min(linear.noise, quadratic.noise), quadratic.error)
    return linear
