"""A cube on disk, whoever made it: its layout, its wavelengths and its numbers as they were stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hsinet.errors import InputError

MOST_BANDS = 20_000
MOST_PIXELS = 200_000_000
MOST_LINE_VALUES = 16_000_000  # samples × bands: one line is the least that is held in memory
# The file's axes, slowest first, as positions in (lines, samples, bands).
AXES = {"bil": (0, 2, 1), "bip": (0, 1, 2), "bsq": (2, 0, 1)}


@dataclass(frozen=True, eq=False)
class Header:
    """What a header file declares. Impossible or oversized layouts are refused."""

    file: Path
    shape: tuple[int, int, int]  # lines, samples, bands
    dtype: np.dtype
    interleave: str
    wavelengths: np.ndarray  # (bands,) nm, in the file's order; band numbers from 1 where it lists none
    offset: int = 0  # bytes before the first value
    bad_bands: tuple[int, ...] = ()  # counted from 0
    ignore: float | None = None  # the stored value that means "no data"
    scale: float | None = None  # stored value of reflectance 1
    ceiling: float | None = None  # stored value at which the detector saturates
    fields: Mapping[str, str | list[str]] = field(default_factory=dict)  # every key, in lower case
    notes: tuple[str, ...] = ()  # what had to be assumed

    def __post_init__(self) -> None:
        lines, samples, bands = self.shape
        declared = f"{self.file} declares {lines:,} lines, {samples:,} samples and {bands:,} bands"
        if min(self.shape) < 1 or self.offset < 0:
            raise InputError(f"{declared}, at offset {self.offset}. Correct the header.")
        if bands > MOST_BANDS or lines * samples > MOST_PIXELS or samples * bands > MOST_LINE_VALUES:
            raise InputError(
                f"{declared}. The limits are {MOST_BANDS:,} bands, {MOST_PIXELS:,} pixels and "
                f"{MOST_LINE_VALUES:,} values in a line. Correct the header, or cut the cube into parts."
            )
        if self.interleave not in AXES:
            raise InputError(f"{self.file} has the interleave {self.interleave!r}. Write bil, bip or bsq.")
        if len(self.wavelengths) != bands:
            raise InputError(
                f"{declared}, but lists {len(self.wavelengths)} wavelengths. Correct the header."
            )

    @property
    def file_size(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Cube:
    """A header and its data file, whose size agrees with it."""

    header: Header
    data: Path

    def __post_init__(self) -> None:
        header, found = self.header, self.data.stat().st_size
        # Padding is harmless, but a whole line too many means that a count in the header is wrong.
        spare, line = found - header.file_size, (header.file_size - header.offset) // header.shape[0]
        if not 0 <= spare < line:
            shape = " × ".join(map(str, header.shape))
            cure = "Copy the file again, or correct" if spare < 0 else "Correct lines, samples or bands in"
            raise InputError(
                f"{self.data} holds {found} bytes, but its header implies {header.file_size} "
                f"({shape} {header.dtype.name}). {cure} {header.file.name}."
            )

    def values(self) -> np.ndarray:
        """A read-only (lines, samples, bands) view of the file. What was read is let go with the view."""
        header, axes = self.header, AXES[self.header.interleave]
        stored = np.memmap(self.data, header.dtype, "r", header.offset, tuple(header.shape[i] for i in axes))
        return np.asarray(stored).transpose(np.argsort(axes))
