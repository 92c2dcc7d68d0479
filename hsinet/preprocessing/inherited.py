"""A saved network's preprocessing, kept as it was learnt, for spectra on its wavelengths or on others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.formats.bands import Bands
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.step import Learnt, Step

GRID = "grid"


@dataclass
class Regrid(Step):
    """Spectra on other bands. What is interpolated is a spectrum's difference from the mean on those bands.

    So detail that coarse spectra lack comes from the mean, and beyond their ends the difference stays level.
    """

    sources: np.ndarray  # (2, bands) the given columns below and above each band
    weights: np.ndarray  # (2, bands)
    offset: np.ndarray  # (bands,)

    @classmethod
    def of(cls, given: Bands, grid: np.ndarray) -> "Regrid":
        """``grid`` (3, bands) has each band's wavelength, its tissue's number in ``given``, and its mean."""
        (wavelengths, tissues, mean), parts = grid, list(given.tissues.values())
        places, expected = np.zeros(len(mean)), np.zeros(len(given))
        for number in np.unique(tissues):
            part, own = parts[int(number)], tissues == number
            nm = given.wavelengths[part]
            places[own] = np.interp(wavelengths[own], nm, np.arange(part.start, part.stop))
            expected[part] = np.interp(nm, wavelengths[own], mean[own])
        sources = np.stack([np.floor(places), np.ceil(places)]).astype(int)
        weights = np.stack([1 - places % 1, places % 1])
        return cls(sources, weights, mean - (expected[sources] * weights).sum(0))

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        near = x[..., torch.as_tensor(self.sources, device=x.device)]
        return (near * x.new_tensor(self.weights)).sum(-2) + x.new_tensor(self.offset)


class Inherited(Preprocess):
    """Preprocessing that learns nothing: a network's weights suit only the scales and axes that they were trained on.

    Args:
        like: A preprocessing with the same settings.
        learnt: The saved one's buffers, and ``grid`` (1, 3, bands) for :class:`Regrid`.
    """

    def __init__(self, like: Preprocess, learnt: Mapping[str, Tensor]) -> None:
        super().__init__(**vars(like)["arguments"])
        self.learnt, self.own_steps = dict(learnt), self.steps

    def bind(self, bands: Bands, *args: Any, **wishes: Any) -> None:
        grid = self.learnt[GRID][0].cpu().numpy()
        regrid, self.steps = Regrid.of(bands, grid), self.own_steps
        super().bind(Bands(grid[0], np.array(list(bands.tissues))[grid[1].astype(int)]), *args, **wishes)
        self.steps = [regrid, *self.own_steps]
        self.columns = np.unique(regrid.sources[:, self.columns])
        self.bands = bands[self.columns]

    def fit(self, x: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self._remember({name: tensor.to(x.device) for name, tensor in self.learnt.items()})
        values = self.forward(x)
        self._remember({name: torch.cat([tensor] * len(train)) for name, tensor in self.named_buffers()})
        ones = values.new_ones(len(train), self.width)
        return values, 0 * ones, ones
