"""Tables of very many rows, such as pixels, reduced to a few rows that a linear method cannot tell from them."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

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
