"""The choice of bands by wavelength."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.preprocessing.step import Layout, Learnt, Step

Ranges = Sequence[Sequence[float]] | Sequence[float]


class BandChoice(Step):
    """The first step: keeps the ``columns`` within ``keep`` and outside ``drop``, and finds their stretches."""

    linear = True

    def __init__(self, keep: Ranges, drop: Ranges) -> None:
        self.keep, self.drop = _ranges("preprocess.keep", keep), _ranges("preprocess.drop", drop)

    def bind(self, layout: Layout) -> Layout:
        bands = layout.bands
        wanted = _inside(bands, self.keep) if len(self.keep) else np.ones(len(bands), bool)
        self.columns = np.flatnonzero(wanted & ~_inside(bands, self.drop))
        if not len(self.columns):
            span = f"{bands.wavelengths.min():g} to {bands.wavelengths.max():g} nm"
            raise InputError(
                f"preprocess.keep and preprocess.drop leave none of the bands, which span {span}."
            )
        kept = bands[self.columns]
        stretches = [
            slice(tissue.start + start, tissue.start + stop)
            for tissue in kept.tissues.values()
            for start, stop in pairwise(_breaks(self.columns[tissue], kept.wavelengths[tissue]))
        ]
        return Layout(kept, stretches)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        if len(self.columns) == x.shape[-1]:
            return x
        return x[..., torch.as_tensor(self.columns, device=x.device)]


def _breaks(columns: np.ndarray, wavelengths: np.ndarray) -> list[int]:
    """Where stretches start and end: at dropped ranges, and at holes that the table came with."""
    steps = np.pad(np.diff(wavelengths), 1, constant_values=np.inf)
    holes = steps[1:-1] > 5 * np.maximum(steps[:-2], steps[2:])
    return [0, *(np.flatnonzero((np.diff(columns) > 1) | holes) + 1).tolist(), len(columns)]


def _inside(bands: Bands, ranges: np.ndarray) -> np.ndarray:
    nm = bands.wavelengths[:, None]
    return np.count_nonzero((nm >= ranges[:, 0]) & (nm <= ranges[:, 1]), axis=1) > 0


def _ranges(name: str, ranges: Ranges | None) -> np.ndarray:
    try:
        return np.sort(np.array(ranges or (), dtype=float).reshape(-1, 2))
    except (TypeError, ValueError):
        raise InputError(
            f"{name} takes ranges in nm, such as [[1100,1350],[1450,2400]], not {ranges!r}."
        ) from None
