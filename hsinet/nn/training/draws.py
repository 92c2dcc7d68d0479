"""Counter-based random numbers: a hash of a network's key and of where in its training it stands.

They need no generator, so a captured graph can draw them, and they are the same in any pack and on any device.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

LIMIT = 2**32  # keys and draws are whole numbers below this


def draw(keys: Tensor, counter: Tensor | int) -> Tensor:
    """Each key's random number for a counter below 2³¹. The two broadcast, and a draw serves as a key in turn.

    >>> draw(torch.tensor([[1], [2]]), torch.arange(3)).unique().numel()
    6
    """
    bits = (keys + counter * 0x9E3779B9) & (LIMIT - 1)
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & (LIMIT - 1)
    return bits ^ (bits >> 16)


def uniforms(offsets: Tensor, width: int, most: int) -> Tensor:
    """Numbers in [0, 1), of shape (..., width), for ``offsets`` (...) below ``most``.

    Drawing a number for every unit is slower than the layer that uses it. So one long row is drawn once, and each
    offset takes the stretch that starts there.
    """
    return _stretches(offsets, width, most, "random")


def normals(offsets: Tensor, width: int, most: int) -> Tensor:
    """As :func:`uniforms`, from the standard normal distribution."""
    return _stretches(offsets, width, most, "standard_normal")


def _stretches(offsets: Tensor, width: int, most: int, distribution: str) -> Tensor:
    row = _row(distribution, 1 << (width + most).bit_length(), offsets.device)
    return torch.nn.functional.embedding(offsets, row.unfold(0, width, 1))


@cache  # for good: a captured graph reads the row without holding on to it
def _row(distribution: str, count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        numbers = getattr(np.random.default_rng(0), distribution)(count, dtype=np.float32)
        return torch.as_tensor(numbers, device=device)
