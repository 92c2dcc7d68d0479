"""A progeny trial, tree by tree."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hsinet.breeding.cells import Cells, Design
from hsinet.formats.bands import Bands


@dataclass(frozen=True)
class Trial:
    """A "tree" is whatever was sampled once, such as a tree or a plot. Its repeat scans are averaged."""

    design: Design
    families: np.ndarray  # (families,) names
    blocks: np.ndarray  # (blocks,) names; one empty name in a trial without blocks
    traits: list[str]
    values: np.ndarray  # (trees, traits), NaN where not assayed
    spectra: np.ndarray  # (trees, bands), NaN where not scanned
    bands: Bands
    auxiliary: np.ndarray  # (trees, columns) other measurements, NaN where missing
    auxiliary_names: tuple[str, ...] = ()

    @cached_property
    def cells(self) -> Cells:
        return self.design.cells(self.values)

    @property
    def assays(self) -> np.ndarray:
        """How many trees of each family have a value (families, traits)."""
        return self.cells.count.sum(2).T.astype(int)

    @cached_property
    def scanned(self) -> np.ndarray:
        """Which trees (trees,) have a whole spectrum."""
        return np.asarray(np.isfinite(self.spectra).all(1) & (len(self.bands) > 0))

    @property
    def scans(self) -> np.ndarray:
        """How many trees of each family (families,) have a whole spectrum."""
        return np.bincount(self.design.family[self.scanned], minlength=len(self.families))
