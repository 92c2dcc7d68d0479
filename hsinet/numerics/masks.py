"""Index the member axis: rows under masks of one shape, and runs of members."""

import math

import torch
from torch import Tensor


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
