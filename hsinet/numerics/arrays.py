"""Small routines on arrays that several packages need: scaling, PCA, tall tables and row masks."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

_ROUNDING = 1e-12  # a column is constant if its SD is under this share of the numbers' size
_ROWS = 256  # squared at a time, so that no second copy of the table is made


def standardised(
    x: Tensor, scale: bool | Tensor = True, ddof: int = 1, real: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """``(x - mean) * gain`` for spectra (..., rows, bands), then the mean and the gain of :func:`inverse_sd`.

    Rows that are not ``real`` (..., rows) only pad a batch. They do not count, and become zero.
    """
    if real is None:
        mean, freedom = x.mean(-2), x.new_full((1,), x.shape[-2] - ddof)
        centred = x - mean.unsqueeze(-2)
    else:
        weights, count = real[..., None].to(x.dtype), real.sum(-1, keepdim=True)
        mean, freedom = (weights.mT @ x).squeeze(-2) / count.clamp(min=1), count - ddof
        centred = (x - mean.unsqueeze(-2)).mul_(weights)
    pieces = centred.split(_ROWS, -2) if x.device.type == "cpu" else [centred]
    variance = torch.stack([piece.square().sum(-2) for piece in pieces]).sum(0) / freedom.clamp(min=1)
    gain = inverse_sd(_above_rounding(variance, (variance + mean.square()).amax(-1, keepdim=True)), scale)
    return centred.mul_(gain.unsqueeze(-2)), mean, gain


class Moments:
    """Column statistics of one block of spectra under many row masks, by matrix products."""

    def __init__(self, x: Tensor) -> None:
        """``x`` is (rows, bands), or (members, rows, bands) where members see different spectra."""
        self.origin = x.mean(-2, keepdim=True)  # any point near the data keeps the squares from cancelling
        self.x = x - self.origin
        self.squares = self.x.square()

    def __call__(self, train: Tensor) -> tuple[Tensor, Tensor]:
        """Mean (about ``origin``) and variance (n - 1), each (members, bands). A constant band gives 0."""
        count = train.sum(-1, keepdim=True).to(self.x.dtype)
        share = (train / count.clamp(min=1)).unsqueeze(-2)
        mean, second = (share @ self.x).squeeze(-2), (share @ self.squares).squeeze(-2)
        variance = second - mean.square()
        variance = torch.where(variance > 1e-12 * second, variance, 0)  # less is lost in the subtraction
        largest = (second + self.origin.squeeze(-2).square()).amax(-1, keepdim=True)
        return mean, _above_rounding(variance, largest) * count / (count - 1).clamp(min=1)


def inverse_sd(variance: Tensor, scale: bool | Tensor = True) -> Tensor:
    """What a centred column is multiplied by: 1/SD, or 1 without scaling. A constant column gets 0."""
    return torch.where(variance > 0, variance ** (-0.5 * scale), 0)


def centre_targets(y: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centre each target on each member's training rows. No other row's value enters the arithmetic.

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
    variance = _above_rounding(variance, mean.square())
    return deviations * (variance > 0)[..., None], mean, variance


def _above_rounding(variance: Tensor, mean_square: Tensor) -> Tensor:
    """The variance, or 0 if it is only rounding. Bands share a unit, so the largest counts; targets do not."""
    return torch.where(variance > _ROUNDING**2 * mean_square, variance, 0)


def principal_components(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The leading axes of centred spectra (rows, bands): ``count`` of them, or as many as their rank allows.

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


TALL_ROWS = 200_000  # from here on, copies of the table are what fills the memory
CHOOSING_ROWS = 50_000  # on which a tall table's settings are chosen
PIECE_ROWS = 4096


def same_products(pieces: Iterable[Tensor]) -> Tensor:
    """A few rows that sum to zero and have the XᵀX of all the pieces (rows, columns) together."""
    triangles: list[Tensor] = []
    for piece in pieces:
        triangles = [torch.linalg.qr(torch.cat([*triangles, piece]), mode="r").R]
    return torch.cat([triangles[0], -triangles[0]]) / math.sqrt(2)


def same_moments(take: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """A few rows with the means and covariances of ``take(rows)``, which is read in pieces."""
    pieces = rows.split(PIECE_ROWS)
    mean = torch.stack([take(piece).sum(0) for piece in pieces]).sum(0) / len(rows)
    deviations = same_products(take(piece) - mean for piece in pieces)
    return mean + deviations * math.sqrt((len(deviations) - 1) / max(len(rows) - 1, 1))


def padded_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of each mask (members, rows), as an index (members, most) and which of its entries are real.

    Padding repeats a member's first row, so it never brings in a row that the member must not see.
    """
    counts = mask.sum(1, keepdim=True)
    real = torch.arange(int(counts.max()), device=mask.device) < counts
    index = torch.zeros_like(real, dtype=torch.long).masked_scatter_(real, mask.nonzero()[:, 1])
    return torch.where(real, index, index[:, :1]), real


def even_slices(count: int, most: int) -> list[slice]:
    """The fewest runs of at most ``most`` that cover ``count``, and of about one size."""
    size = math.ceil(count / math.ceil(count / most))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
