"""Averaging neighbouring bands, where a spectrum is finer than a model can use."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from hsinet.preprocessing.step import Layout, Learnt, Step, joined


@dataclass
class Average(Step):
    """Means of as many neighbours as leave the longest tissue about ``most`` bands. No mean crosses a stretch's end."""

    most: int
    linear = True

    def bind(self, layout: Layout) -> Layout:
        self.layout, self.step = layout, neighbours(layout.tissues, self.most)
        firsts = [np.arange(part.start, part.stop, self.step) for part in layout.stretches]
        ends = pairwise([0, *accumulate(map(len, firsts))])
        return Layout(layout.bands[np.concatenate(firsts)], [slice(*pair) for pair in ends])

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return averaged(x, self.layout.stretches, self.step)


def neighbours(tissues: list[slice], most: int) -> int:
    """How many bands make one, so that no tissue keeps more than ``most``."""
    return math.ceil(max(part.stop - part.start for part in tissues) / most)


def averaged(x: Tensor, stretches: list[slice], step: int) -> Tensor:
    """The means of every ``step`` bands of (..., bands), stretch by stretch."""
    if step == 1:
        return x
    return joined([torch.avg_pool1d(x[..., part], step, ceil_mode=True) for part in stretches])
