"""Small routines on arrays that several packages need: scaling, PCA, tall tables and row masks."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

#: From this many rows on, a table is *tall*: copies of it would fill the memory, so fits avoid making any.
TALL_ROWS = 200_000
#: The size of the random sample of a tall table's rows on which hyperparameters are chosen.
TUNING_ROWS = 50_000
#: A tall table is read in chunks of this many rows.
CHUNK_ROWS = 4096
_CONSTANT_TOLERANCE = 1e-12  # a column is constant if its SD is under this fraction of the values' RMS
_SQUARING_ROWS = 256  # rows that are squared at a time, so that no second copy of the table is made


def standardise_columns(
    x: Tensor, scale: bool | Tensor = True, ddof: int = 1, real: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Centre each band of some spectra and, with ``scale``, divide it by its standard deviation.

    Args:
        x: (..., rows, bands).
        scale: Whether to divide by the standard deviation. A tensor gives one choice for each item of a batch.
        ddof: Subtracted from the number of rows when the variance is computed.
        real: (..., rows) bool, False for rows that only pad a batch. Such rows are ignored and become zero.

    Returns:
        ``(x - mean) * gain``, the mean (..., bands) and the gain (..., bands). A constant band has a gain of 0.
    """
    if real is None:
        mean = x.mean(-2)
        degrees_of_freedom = x.new_full((1,), x.shape[-2] - ddof)
        centred = x - mean.unsqueeze(-2)
    else:
        weights = real[..., None].to(x.dtype)
        count = real.sum(-1, keepdim=True)
        mean = (weights.mT @ x).squeeze(-2) / count.clamp(min=1)
        degrees_of_freedom = count - ddof
        centred = (x - mean.unsqueeze(-2)).mul_(weights)
    chunks = centred.split(_SQUARING_ROWS, -2) if x.device.type == "cpu" else [centred]
    variance = torch.stack([chunk.square().sum(-2) for chunk in chunks]).sum(0) / degrees_of_freedom.clamp(
        min=1
    )
    # Bands share a unit, so the largest band decides what counts as rounding error.
    largest_mean_square = (variance + mean.square()).amax(-1, keepdim=True)
    gain = inverse_sd(_zero_if_rounding_error(variance, largest_mean_square), scale)
    return centred.mul_(gain.unsqueeze(-2)), mean, gain


class Moments:
    """Computes each band's mean and variance for many subsets of one table's rows, by matrix products.

    Attributes:
        origin: (..., 1, bands) the mean of all rows.
        x: The spectra minus ``origin``.
    """

    def __init__(self, x: Tensor) -> None:
        """Keep the spectra ``x``: (rows, bands), or (members, rows, bands) if each member (fit) has its own."""
        self.origin = x.mean(-2, keepdim=True)  # any point near the data keeps the squares from cancelling
        self.x = x - self.origin
        self.squares = self.x.square()

    def __call__(self, train: Tensor) -> tuple[Tensor, Tensor]:
        """Return each band's mean and sample variance over the rows that ``train`` (members, rows) marks.

        Both are (members, bands), where a member is one fit. The mean is relative to ``origin``. A constant band has a
        variance of exactly 0.
        """
        count = train.sum(-1, keepdim=True).to(self.x.dtype)
        row_weights = (train / count.clamp(min=1)).unsqueeze(-2)
        mean = (row_weights @ self.x).squeeze(-2)
        mean_square = (row_weights @ self.squares).squeeze(-2)
        variance = mean_square - mean.square()
        variance = torch.where(variance > 1e-12 * mean_square, variance, 0)  # less is lost in the subtraction
        largest = (mean_square + self.origin.squeeze(-2).square()).amax(-1, keepdim=True)
        return mean, _zero_if_rounding_error(variance, largest) * count / (count - 1).clamp(min=1)


def inverse_sd(variance: Tensor, scale: bool | Tensor = True) -> Tensor:
    """Return the factor that scales a centred column: 1/SD, or 1 without ``scale``, or 0 if it is constant."""
    return torch.where(variance > 0, variance ** (-0.5 * scale), 0)


def centre_targets(y: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centre each target on the training rows of each member (fit). No other row's value affects the result.

    Args:
        y: (rows, targets) or (members, rows, targets), NaN where missing.
        train: (members, rows) bool.

    Returns:
        Deviations (members, targets, rows), zero where a row is held out or missing; then the means and the
        variances (n - 1), each (members, targets).
    """
    known = train[:, None] & ~y.mT.isnan()
    count = known.sum(-1)
    values = torch.where(known, y.mT, 0)
    mean = values.sum(-1) / count.clamp(min=1)
    deviations = (values - mean[..., None]) * known
    variance = deviations.square().sum(-1) / (count - 1).clamp(min=1)
    variance = _zero_if_rounding_error(variance, mean.square())
    return deviations * (variance > 0)[..., None], mean, variance


def _zero_if_rounding_error(variance: Tensor, mean_square: Tensor) -> Tensor:
    """Return the variance, with 0 where it is only rounding error for values of this mean square."""
    return torch.where(variance > _CONSTANT_TOLERANCE**2 * mean_square, variance, 0)


def principal_components(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the first ``count`` principal axes of centred spectra (rows, bands), or fewer if the rank is lower.

    Returns:
        Orthonormal axes (bands, components), and the variance (n - 1) of the scores along them.
    """
    wide = 0 < len(centred) < centred.shape[1]
    products = gram(centred if wide else centred.T)
    size = len(products)
    if products.device.type == "cpu" and 20 * count <= size:  # SciPy can stop after a few
        from scipy.linalg import eigh  # slow to import, and predicting does not need it

        values, vectors = map(torch.from_numpy, eigh(products, subset_by_index=(size - count, size - 1)))
    else:
        values, vectors = torch.linalg.eigh(products)
    # Much smaller eigenvalues than the largest are treated as zero.
    rank = min(count, int((values > 1e-10 * values[-1] + 1e-20).sum()))
    values, vectors = values.flip(0)[:rank], vectors.flip(1)[:, :rank]
    axes = centred.T @ (vectors * values.rsqrt()) if wide else vectors
    # Make each axis's largest entry positive, so that any solver gives the same signs.
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    return axes * signs, values / max(len(centred) - 1, 1)


def gram(x: Tensor) -> Tensor:
    """Return the Gram matrix ``x @ x.mT``. On a CPU, a large one is built from blocks, using its symmetry."""
    if x.shape[-2] < 200 or x.device.type != "cpu":
        return (torch.bmm if x.ndim == 3 else torch.matmul)(x, x.mT)
    upper, lower = x.chunk(2, -2)
    corner = upper @ lower.mT
    return torch.cat([torch.cat([gram(upper), corner], -1), torch.cat([corner.mT, gram(lower)], -1)], -2)


def compress_keeping_products(chunks: Iterable[Tensor]) -> Tensor:
    """Compress a table into a few rows that have the same XᵀX, and whose columns sum to zero.

    The table comes as chunks (rows, columns), so it need not be in memory at once. The result has at most twice as
    many rows as columns.
    """
    triangles: list[Tensor] = []
    for chunk in chunks:
        triangles = [torch.linalg.qr(torch.cat([*triangles, chunk]), mode="r").R]
    return torch.cat([triangles[0], -triangles[0]]) / math.sqrt(2)


def compress_keeping_moments(read_rows: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Compress a table into a few rows that have the same column means and sample covariances.

    The table is ``read_rows(rows)``, where ``rows`` are row numbers. It is read in chunks, to save memory.
    """
    chunks = rows.split(CHUNK_ROWS)
    mean = torch.stack([read_rows(chunk).sum(0) for chunk in chunks]).sum(0) / len(rows)
    deviations = compress_keeping_products(read_rows(chunk) - mean for chunk in chunks)
    return mean + deviations * math.sqrt((len(deviations) - 1) / max(len(rows) - 1, 1))


def padded_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the row masks (members, rows) of several fits (members) into row numbers, padded to the same length.

    Returns:
        The row numbers (members, longest), and a mask of that shape which is False for padding. Padding repeats a
        member's first row, so it never brings in a row that the member must not see.
    """
    counts = mask.sum(1, keepdim=True)
    real = torch.arange(int(counts.max()), device=mask.device) < counts
    index = torch.zeros_like(real, dtype=torch.long).masked_scatter_(real, mask.nonzero()[:, 1])
    return torch.where(real, index, index[:, :1]), real


def targets_by_known_rows(y: Tensor) -> list[tuple[Tensor, list[int]]]:
    """Group the targets of ``y`` (..., rows, targets) that have values, and not NaN, in exactly the same rows.

    Returns:
        For each group, the mask (..., rows) of those rows and the targets' column numbers. A target without any value
        is in no group.
    """
    known = ~y.isnan()
    groups: dict[bytes, list[int]] = {}
    for target in range(y.shape[-1]):
        if known[..., target].any():
            groups.setdefault(known[..., target].cpu().numpy().tobytes(), []).append(target)
    return [(known[..., targets[0]], targets) for targets in groups.values()]


def fold_sizes(folds: np.ndarray) -> list[int]:
    """Return the number of rows in each fold that occurs in ``folds`` (rows,), in ascending order of the folds."""
    return np.unique(folds, return_counts=True)[1].tolist()


def even_slices(count: int, most: int) -> list[slice]:
    """Split ``range(count)`` into the fewest slices of at most ``most`` items, all of about the same size.

    >>> even_slices(10, 4)
    [slice(0, 4, None), slice(4, 8, None), slice(8, 10, None)]
    """
    size = math.ceil(count / math.ceil(count / most))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
