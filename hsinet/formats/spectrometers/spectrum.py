"""One measured spectrum."""

from dataclasses import dataclass, field

import numpy as np

from hsinet.errors import InputError


@dataclass(frozen=True, eq=False)
class Spectrum:
    """One measurement of a point spectrometer."""

    name: str
    wavelengths: np.ndarray  # (bands,) nm, strictly rising
    values: np.ndarray  # (bands,) reflectance and transmittance as fractions; NaN where undefined
    quantity: str  # "reflectance", "absorbance", "transmittance", "counts", ...
    notes: list[str] = field(default_factory=list)
    joins: tuple[float, ...] = ()  # nm, where the file says that one detector ends


def ratio(target: np.ndarray, white: np.ndarray) -> np.ndarray:
    """Target over white reference, NaN where the reference is zero."""
    return target / np.where(white != 0, white, np.nan)


def damaged(path: object, cause: str) -> InputError:
    return InputError(f"{path} cannot be read: {cause}. Copy or export it from the instrument again.")
