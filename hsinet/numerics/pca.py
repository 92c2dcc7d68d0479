"""Principal component analysis, by way of the smaller Gram matrix."""

import torch
from scipy.linalg import eigh
from torch import Tensor


def principal_components(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The leading axes of centred spectra (rows, bands): ``count`` of them, or as many as their rank allows.

    Returns:
        Orthonormal axes (bands, components), and the variance (n - 1) of the scores along them.
    """
    wide = 0 < len(centred) < centred.shape[1]
    products = gram(centred if wide else centred.T)
    size = len(products)
    if products.device.type == "cpu" and 20 * count <= size:  # SciPy can stop after a few
        values, vectors = map(torch.from_numpy, eigh(products, subset_by_index=(size - count, size - 1)))
    else:
        values, vectors = torch.linalg.eigh(products)
    rank = min(count, int((values > 1e-10 * values[-1] + 1e-20).sum()))
    values, vectors = values.flip(0)[:rank], vectors.flip(1)[:, :rank]
    axes = centred.T @ (vectors * values.rsqrt()) if wide else vectors
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # the same from any solver
    return axes * signs, values / max(len(centred) - 1, 1)


def gram(x: Tensor) -> Tensor:
    """``x @ x.mT``. It is symmetric, so a CPU copies nearly half of a large one, rather than compute it."""
    if x.shape[-2] < 200 or x.device.type != "cpu":
        return (torch.bmm if x.ndim == 3 else torch.matmul)(x, x.mT)
    upper, lower = x.chunk(2, -2)
    corner = upper @ lower.mT
    return torch.cat([torch.cat([gram(upper), corner], -1), torch.cat([corner.mT, gram(lower)], -1)], -2)
