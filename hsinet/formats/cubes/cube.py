"""A cube on disk, whoever made it: its layout, its wavelengths, its exposure and its numbers as stored."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hsinet.errors import InputError

MOST_BANDS = 20_000
MOST_PIXELS = 20_000_000_000  # of a mosaic that is read in windows
PIECE_VALUES = 4_000_000  # that are read at a time
MOST_LINE_VALUES = 16_000_000  # samples × bands: one line is the least that is held in memory
# The file's axes, slowest first, as positions in (lines, samples, bands).
AXES = {"bil": (0, 2, 1), "bip": (0, 1, 2), "bsq": (2, 0, 1)}

# Specim (a time for each of two detectors), Resonon, PSI and HySpex, and others.
_SETTING = r"tint[12]?|shutter|integration[ _]?time|exposure(?:[ _]?time)?|gain"
_NUMBER = r"[+-]?[0-9]{1,12}(?:[.,][0-9]+)?(?:e[+-]?[0-9]{1,2})?"
_MILLISECONDS = {"s": 1e3, "sec": 1e3, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "usec": 1e-3, "ns": 1e-6}
_CALIBRATION_KEYS = ("description", "history", "label", "data units", "calibration type")

Window = tuple[slice, slice]  # lines and samples, each with its start and stop


class Place(NamedTuple):
    """Where a cube lies on a map, in rasterio's types."""

    transform: Any  # from (sample, line) of a pixel's corner to (x, y)
    crs: Any  # None if the coordinate system is unknown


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
    unnamed_bands: tuple[int, ...] = ()  # those whose names give no wavelength, where the others' do
    ignore: float | None = None  # the stored value that means "no data"
    scale: float | None = None  # stored value of reflectance 1
    ceiling: float | None = None  # stored value at which the detector saturates
    gains: np.ndarray | None = None  # (bands,) a value is stored × gain + offset, before any `scale`
    offsets: np.ndarray | float = 0.0
    place: Place | None = None  # a GeoTIFF's own georeference
    block: tuple[int, int] | None = None  # the lines and samples that are packed together
    white: int | None = None  # the stored value of white, if the bands are a picture's red, green and blue
    # Of a stack of pages: "first", "last" or "unknown". `shape` is as for "first".
    band_axis: str | None = None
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
        header = self.header
        found = self.data.stat().st_size
        # Padding is harmless, but a whole line too many means that a count in the header is wrong.
        spare = found - header.file_size
        line = (header.file_size - header.offset) // header.shape[0]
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

    def window(self, window: Window) -> np.ndarray:
        """(lines, samples, bands) of a part of the cube. No more of the file is read than it needs."""
        return self.values()[window]


@dataclass(frozen=True, eq=False)
class PackedCube(Cube):
    """A cube inside a file of another format, whose reader has checked its size and gives its values."""

    read: Callable[[], np.ndarray]
    read_window: Callable[[Window], np.ndarray] | None = None

    def __post_init__(self) -> None:
        pass

    def values(self) -> np.ndarray:
        return self.read()

    def window(self, window: Window) -> np.ndarray:
        return self.read_window(window) if self.read_window else self.read()[window]


def windows(shape: tuple[int, ...], block: tuple[int, int] | None) -> list[Window]:
    """Windows that cover a (lines, samples, bands) cube and cut none of its blocks. Each is read at once.

    Without blocks, a file is mapped and not copied, and its windows are larger.
    """
    lines, samples, bands = shape
    block_lines, block_samples = block or (1, samples)
    blocks = max(1, PIECE_VALUES * (1 if block else 4) // (block_lines * block_samples * bands))
    across = min(math.isqrt(blocks), math.ceil(samples / block_samples))
    height = block_lines * (blocks // across)
    width = block_samples * across
    return [
        (slice(top, min(top + height, lines)), slice(left, min(left + width, samples)))
        for top in range(0, lines, height)
        for left in range(0, samples, width)
    ]


@lru_cache(maxsize=64)
def exposure_settings(header: Header) -> Mapping[str, float]:
    """The times and the gain that a header states, as keys or inside its description. A time with a unit is in ms."""
    lines = [f"{key} = {value}" for key, value in header.fields.items() if key != "description"]
    text = "\n".join([str(header.fields.get("description", "")), *lines]).lower()
    found = re.findall(
        rf"(?m)(?:^|, )[ \t]*({_SETTING}) ?(?:[(\[](\w+)[)\]])? *[=:] *({_NUMBER}) ?(\w*)", text
    )
    settings = {
        re.sub("[ _]", "", key): float(value.replace(",", ".")) * _MILLISECONDS.get(before or after, 1)
        for key, before, value, after in found
    }
    return {key: value for key, value in settings.items() if value > 0 or key == "gain"}


def exposure_difference(first: Header, second: Header) -> str:
    """The settings that both state and that differ, as ``tint 20 against 10``; empty if there are none."""
    ours, theirs = exposure_settings(first), exposure_settings(second)
    return ", ".join(
        f"{key} {value:g} against {theirs[key]:g}"
        for key, value in ours.items()
        if key in theirs and not np.isclose(value, theirs[key], rtol=1e-3)
    )


def is_radiance(header: Header) -> bool:
    """Whether the maker's software has calibrated the cube, and so divided by its exposure already."""
    told = " ".join([header.file.stem, *(str(header.fields.get(key, "")) for key in _CALIBRATION_KEYS)])
    return re.search(r"(?i)radiance|radiometric|_(rad|rdn)[_ .]", told) is not None


def exposure_ratio(scene: Header, white: Header) -> np.ndarray:
    """(bands,) how many times more signal the same light gives in ``scene`` than in ``white``."""
    ours, theirs = exposure_settings(scene), exposure_settings(white)

    def refuse(cause: str) -> InputError:
        return InputError(
            f"{scene.file} and the white reference {white.file} were exposed differently "
            f"({exposure_difference(scene, white)}), and {cause}. Scan the white with the scan's settings."
        )

    if scene.gains is not None or white.gains is not None:
        raise refuse("their data gain values may or may not allow for that")
    ratio = np.ones(scene.shape[2])
    for key in (key for key in ours if key in theirs and ours[key] != theirs[key]):
        if key == "gain":
            if "shutter" not in ours and not re.search(r"(?i)resonon|pika", str(scene.fields)):
                raise refuse("the unit of this camera's gain is unknown")
            ratio *= 10 ** (np.clip(ours[key] - theirs[key], -200, 200) / 20)  # Resonon states decibels
        elif key in ("tint1", "tint2") and "tint2" in ours:
            span = re.findall(r"[0-9]{1,9}", str(scene.fields.get(f"vimg{key[-1]}", "")))
            if len(span) != 2 or not 1 <= int(span[0]) <= int(span[1]) <= len(ratio):
                raise refuse(f"the header does not say which bands {key} is for")
            ratio[int(span[0]) - 1 : int(span[1])] *= ours[key] / theirs[key]
        else:
            ratio *= ours[key] / theirs[key]
    return ratio
