"""A cube on disk, whoever made it: its layout, its wavelengths and its numbers as they were stored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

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
    gains: np.ndarray | None = None  # (bands,) a value is stored × gain + offset, before any `scale`
    offsets: np.ndarray | float = 0.0
    geotags: tuple[Any, ...] = ()  # a GeoTIFF's own georeference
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

    def reflectance_scale(self, given: float | None = None) -> float | None:
        """What is left to divide by after the gains, which may state the same factor over again."""
        scale = given or self.scale
        return 1.0 if scale and self.gains is not None and np.allclose(self.gains * scale, 1) else scale

    def mapped(self, data: Path | IO[bytes], mode: Any = "r") -> np.ndarray:
        """A (lines, samples, bands) view of a file that is laid out as this header declares."""
        axes = AXES[self.interleave]
        stored = np.memmap(data, self.dtype, mode, self.offset, tuple(self.shape[i] for i in axes))
        return np.asarray(stored).transpose(np.argsort(axes))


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
        return self.header.mapped(self.data)


@dataclass(frozen=True, eq=False)
class PackedCube(Cube):
    """A cube inside a file of another format, whose reader has checked its size and gives its values."""

    read: Callable[[], np.ndarray]

    def __post_init__(self) -> None:
        pass

    def values(self) -> np.ndarray:
        return self.read()
