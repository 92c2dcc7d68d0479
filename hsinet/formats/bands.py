"""The wavelength axis that tables, cubes and saved models share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

SHORTEST_NM = 180


@dataclass(frozen=True, eq=False)
class Bands:
    """Which wavelength of which tissue each column of a block of spectra holds.

    The columns of one tissue are adjacent and their wavelengths rise. A lone spectrum has the tissue ``""``.
    """

    wavelengths: np.ndarray  # (bands,) nm
    tissue: np.ndarray  # (bands,) text

    @classmethod
    def of(cls, wavelengths: Sequence[float] | np.ndarray, tissue: str = "") -> "Bands":
        """The bands of one spectrum."""
        return cls(np.asarray(wavelengths, dtype=float), np.full(len(wavelengths), tissue))

    def __len__(self) -> int:
        return len(self.wavelengths)

    def __getitem__(self, columns: slice | np.ndarray) -> "Bands":
        return Bands(self.wavelengths[columns], self.tissue[columns])

    @property
    def tissues(self) -> dict[str, slice]:
        """Each tissue's columns, in the table's order."""
        names, starts, counts = np.unique(self.tissue, return_index=True, return_counts=True)
        return {str(names[i]): slice(int(starts[i]), int(starts[i] + counts[i])) for i in starts.argsort()}

    @property
    def headers(self) -> list[str]:
        """Column names as hsinet writes them: ``1069.5`` or ``heartwood_1069.5``; ``band_7`` if numbered."""
        pairs = zip(self.tissue, self.wavelengths, strict=True)
        numbered = "band_" if are_numbered(self.wavelengths) else ""
        unit = "nm" if (self.wavelengths > 3000).any() and not numbered else ""  # bare, they look like cm⁻¹
        return [f"{tissue}{'_' if tissue else ''}{numbered}{nm:.10g}{unit}" for tissue, nm in pairs]


def are_numbered(wavelengths: np.ndarray) -> bool:
    """Whether these are the numbers of bands whose wavelengths are unknown."""
    return bool(len(wavelengths) and wavelengths.min() < SHORTEST_NM and not (wavelengths % 1).any())
