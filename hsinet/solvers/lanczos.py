"""The held-out errors of ridge regression on a large kernel, from products with the kernel alone.

One Lanczos basis for each fold and output serves every strength, since adding αI leaves a Krylov space as it is
(Frommer and Maass 1999, SIAM J. Sci. Comput. 20: 1831-1850). Its k vectors span what k components of PLS do.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hsinet.solvers.ridge import dual_path, squared_errors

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
