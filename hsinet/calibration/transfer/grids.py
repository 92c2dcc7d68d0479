"""The way from another instrument's wavelengths to a model's, and back."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.interpolate import interp1d

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.formats.tables import Table
from hsinet.models.inference.input_check import InputCheck

_LEAST_COVERED = 0.5  # of the model's bands


@dataclass(frozen=True, eq=False)
class Regridding:
    """Interpolation between the bands of a new instrument that a model needs, and the model's."""

    old: InputCheck  # the model's
    matching: sparse.csr_array  # (table's bands, model's bands)
    columns: np.ndarray  # those of the table's bands that are read
    bands: Bands  # the same, under the model's names for the tissues

    @classmethod
    def of(cls, old: InputCheck, table: Table, paired: bool) -> "Regridding":
        """With ``paired`` standards the table may end short of the model's range: its last band then stands in."""
        reached = _within_reach(old, table) if paired else old
        matching = reached.matching(table.bands, table.source)
        rows, wanted = matching.nonzero()
        columns, first = np.unique(rows, return_index=True)
        return cls(
            old, matching, columns, Bands(table.bands.wavelengths[columns], old.bands.tissue[wanted[first]])
        )

    @property
    def matrix(self) -> sparse.csr_array:
        """(new bands, model's bands)."""
        return self.matching[self.columns]

    def to_new(self, x: np.ndarray) -> np.ndarray:
        """Spectra in the bands that the model uses (rows, used), at the new instrument's wavelengths."""
        used, moved = self.old.bands[self.old.used], np.empty((len(x), len(self.bands)))
        for tissue, part in used.tissues.items():
            nm, new = used.wavelengths[part], self.bands.tissue == tissue
            places = self.bands.wavelengths[new].clip(nm[0], nm[-1])
            moved[:, new] = interp1d(nm, x[:, part])(places) if len(nm) > 1 else x[:, part]
        return moved

    def blurred(self, x: np.ndarray) -> np.ndarray:
        """Spectra (rows, model's bands) with no more detail or range than the new instrument has."""
        return self.to_new(x[:, self.old.used]) @ self.matrix


def _within_reach(old: InputCheck, table: Table) -> InputCheck:
    """The model's check, with its wavelengths held within the table's range."""
    offered = {name.casefold(): part for name, part in table.bands.tissues.items()}
    wavelengths = old.bands.wavelengths.copy()
    for tissue, part in old.bands.tissues.items():
        given = table.bands.wavelengths[offered.get(tissue.casefold(), slice(None))]
        wavelengths[part] = wavelengths[part].clip(given.min(), given.max())
    needed = old.bands.wavelengths[old.used]
    if missed := np.count_nonzero(np.abs(wavelengths[old.used] - needed) > 0.01):
        words = (
            f"{table.source} runs from {table.bands.wavelengths.min():g} to {table.bands.wavelengths.max():g} nm, "
            f"and so lacks {missed:,} of the model's {len(needed):,} bands ({needed.min():g} to {needed.max():g} nm)."
        )
        if missed > (1 - _LEAST_COVERED) * len(needed):
            raise InputError(f"{words} Train again on the range that both have, with preprocess.keep.")
        table.note(f"{words} The errors include that loss.")
    return replace(old, bands=Bands(wavelengths, old.bands.tissue))
