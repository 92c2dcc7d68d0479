"""A cube on disk, in any format: its layout, wavelengths, exposure settings and stored values."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hsinet.errors import InputError

MAX_BANDS = 20_000  # more suggests a damaged header
MAX_PIXELS = 20_000_000_000  # of a mosaic, which is read in windows
PIECE_VALUES = 4_000_000  # values that are read at a time
MAX_LINE_VALUES = 16_000_000  # samples × bands: at least one line must fit in memory
# The file's axes, slowest first, as positions in (lines, samples, bands).
AXES = {"bil": (0, 2, 1), "bip": (0, 1, 2), "bsq": (2, 0, 1)}

# The header keys for exposure: Specim (a time for each of two detectors), Resonon, PSI and HySpex, and others.
_SETTING = r"tint[12]?|shutter|integration[ _]?time|exposure(?:[ _]?time)?|gain"
_NUMBER = r"[+-]?[0-9]{1,12}(?:[.,][0-9]+)?(?:e[+-]?[0-9]{1,2})?"
_MILLISECONDS = {"s": 1e3, "sec": 1e3, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "usec": 1e-3, "ns": 1e-6}
_CALIBRATION_KEYS = ("description", "history", "label", "data units", "calibration type")

Window = tuple[slice, slice]  # lines and samples, each with its start and stop


class Georeference(NamedTuple):
    """A cube's georeference: an affine transform and a coordinate system, as rasterio objects."""

    transform: Any  # from (sample, line) of a pixel's corner to (x, y)
    crs: Any  # None if the coordinate system is unknown


@dataclass(frozen=True, eq=False)
class Header:
    """The layout, wavelengths and scaling that a cube's header declares. An impossible layout is refused."""

    file: Path
    shape: tuple[int, int, int]  # lines, samples, bands
    dtype: np.dtype
    interleave: str
    wavelengths: np.ndarray  # (bands,) nm, in the file's order; band numbers from 1 where it lists none
    offset: int = 0  # bytes before the first value
    bad_bands: tuple[int, ...] = ()  # counted from 0
    unnamed_bands: tuple[int, ...] = ()  # bands whose names give no wavelength, though the other names do
    ignore: float | None = None  # the stored value that means "no data"
    scale: float | None = None  # stored value of reflectance 1
    ceiling: float | None = None  # stored value at which the detector saturates
    gains: np.ndarray | None = None  # (bands,) value = stored × gain + offset, before division by `scale`
    offsets: np.ndarray | float = 0.0
    place: Georeference | None = None  # a GeoTIFF's own georeference
    block: tuple[int, int] | None = None  # the lines and samples of one compressed strip or tile
    white: int | None = None  # the stored value of white, if the bands are a picture's red, green and blue
    # For a TIFF of several pages, the axis of the bands: "first", "last" or "unknown". `shape` assumes "first".
    band_axis: str | None = None
    fields: Mapping[str, str | list[str]] = field(default_factory=dict)  # every key, in lower case
    notes: tuple[str, ...] = ()  # sentences that say what had to be assumed

    def __post_init__(self) -> None:
        """Refuse a header whose sizes, interleave or number of wavelengths are impossible."""
        lines, samples, bands = self.shape
        declared = f"{self.file} declares {lines:,} lines, {samples:,} samples and {bands:,} bands"
        if min(self.shape) < 1 or self.offset < 0:
            raise InputError(
                f"{declared}, at header offset {self.offset}. Each count must be at least 1, and the offset at least "
                "0. Correct the header."
            )
        if bands > MAX_BANDS or lines * samples > MAX_PIXELS or samples * bands > MAX_LINE_VALUES:
            raise InputError(
                f"{declared}. The limits are {MAX_BANDS:,} bands, {MAX_PIXELS:,} pixels and "
                f"{MAX_LINE_VALUES:,} values in a line. Correct the header, or cut the cube into parts."
            )
        if self.interleave not in AXES:
            raise InputError(
                f"{self.file} has the unknown interleave {self.interleave!r}. Change it to bil, bip or bsq."
            )
        if len(self.wavelengths) != bands:
            raise InputError(
                f"{declared}, but lists {len(self.wavelengths)} wavelengths. Correct the header."
            )

    @property
    def file_size(self) -> int:
        """The size in bytes that the data file must have."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def reflectance_scale(self, given: float | None = None) -> float | None:
        """Return the number by which to divide the values, after the gains, to get reflectance; None if unknown.

        ``given`` overrides the header's scale factor. If the gains already divide by that factor, the result is 1.
        """
        scale = given or self.scale
        if scale and self.gains is not None and np.allclose(self.gains * scale, 1):
            return 1.0
        return scale

    def mapped(self, data: Path | IO[bytes], mode: Any = "r") -> np.ndarray:
        """Memory-map the file ``data``, which has this header's layout, as an array (lines, samples, bands)."""
        axes = AXES[self.interleave]
        stored = np.memmap(data, self.dtype, mode, self.offset, tuple(self.shape[i] for i in axes))
        return np.asarray(stored).transpose(np.argsort(axes))


@dataclass(frozen=True, eq=False)
class Cube:
    """A header and its uncompressed data file. A file whose size does not match the header is refused."""

    header: Header
    data: Path

    def __post_init__(self) -> None:
        """Refuse a data file whose size does not match its header."""
        header = self.header
        found = self.data.stat().st_size
        # Padding is harmless, but a whole line too many means that a count in the header is wrong.
        extra_bytes = found - header.file_size
        line_bytes = (header.file_size - header.offset) // header.shape[0]
        if not 0 <= extra_bytes < line_bytes:
            shape = " × ".join(map(str, header.shape))
            advice = (
                "Copy the file again, or correct" if extra_bytes < 0 else "Correct lines, samples or bands in"
            )
            raise InputError(
                f"{self.data} holds {found} bytes, but its header implies {header.file_size} "
                f"({shape} {header.dtype.name}). {advice} {header.file.name}."
            )

    def values(self) -> np.ndarray:
        """Return the stored values as a read-only, memory-mapped array (lines, samples, bands)."""
        return self.header.mapped(self.data)

    def window(self, window: Window) -> np.ndarray:
        """Return the stored values (lines, samples, bands) in a rectangle, and read no more of the file than needed."""
        return self.values()[window]


@dataclass(frozen=True, eq=False)
class PackedCube(Cube):
    """A cube inside a container such as TIFF or MATLAB, whose values come from that format's reading functions."""

    read: Callable[[], np.ndarray]
    read_window: Callable[[Window], np.ndarray] | None = None

    def __post_init__(self) -> None:
        """Skip the size check of a plain cube: the reader of the container has made its own."""

    def values(self) -> np.ndarray:
        """Return all stored values (lines, samples, bands)."""
        return self.read()

    def window(self, window: Window) -> np.ndarray:
        """Return the stored values (lines, samples, bands) in a rectangle."""
        return self.read_window(window) if self.read_window else self.read()[window]


def split_into_windows(shape: tuple[int, ...], block: tuple[int, int] | None) -> list[Window]:
    """Divide a cube of ``shape`` (lines, samples, bands) into rectangles that are small enough to read at once.

    ``block`` is the lines and samples of a compressed strip or tile, which no rectangle cuts. If it is None, the
    file is memory-mapped, and the rectangles are larger.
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
    """Return the exposure times and the gain that a header states, in its keys or in its description.

    A time that has a unit is converted to ms. Times that are not above zero are left out.
    """
    lines = [f"{key} = {value}" for key, value in header.fields.items() if key != "description"]
    text = "\n".join([str(header.fields.get("description", "")), *lines]).lower()
    found = re.findall(
        rf"(?m)(?:^|, )[ \t]*({_SETTING}) ?(?:[(\[](\w+)[)\]])? *[=:] *({_NUMBER}) ?(\w*)", text
    )
    settings = {
        re.sub("[ _]", "", key): float(value.replace(",", "."))
        * _MILLISECONDS.get(unit_before or unit_after, 1)
        for key, unit_before, value, unit_after in found
    }
    return {key: value for key, value in settings.items() if value > 0 or key == "gain"}


def exposure_difference(first: Header, second: Header) -> str:
    """Describe how two headers' exposure settings differ, as in ``tint 20 against 10``; "" if they do not."""
    first_settings = exposure_settings(first)
    second_settings = exposure_settings(second)
    return ", ".join(
        f"{key} {value:g} against {second_settings[key]:g}"
        for key, value in first_settings.items()
        if key in second_settings and not np.isclose(value, second_settings[key], rtol=1e-3)
    )


def is_radiance(header: Header) -> bool:
    """Whether a cube's name or header says that it is calibrated to radiance, and so corrected for exposure."""
    text = " ".join([header.file.stem, *(str(header.fields.get(key, "")) for key in _CALIBRATION_KEYS)])
    return re.search(r"(?i)radiance|radiometric|_(rad|rdn)[_ .]", text) is not None


def exposure_ratio(scene: Header, white: Header) -> np.ndarray:
    """Return how many times more signal the same light gives in ``scene`` than in ``white``, shape (bands,).

    The ratio comes from the two headers' exposure times and gains. If they are not enough to calculate it, the
    scan is refused.
    """
    scene_settings = exposure_settings(scene)
    white_settings = exposure_settings(white)

    def refusal(cause: str) -> InputError:
        """Build the error for different exposures that cannot be corrected. ``cause`` says why not."""
        return InputError(
            f"{scene.file} and the white reference {white.file} were exposed differently "
            f"({exposure_difference(scene, white)}), and {cause}. Scan the white reference again with the same "
            "settings as the scan."
        )

    if scene.gains is not None or white.gains is not None:
        raise refusal("it is unknown whether their data gain values already correct for that")
    ratio = np.ones(scene.shape[2])
    for key in (
        key for key in scene_settings if key in white_settings and scene_settings[key] != white_settings[key]
    ):
        if key == "gain":
            if "shutter" not in scene_settings and not re.search(r"(?i)resonon|pika", str(scene.fields)):
                raise refusal("the unit of this camera's gain is unknown")
            # Resonon cameras state the gain in decibels.
            ratio *= 10 ** (np.clip(scene_settings[key] - white_settings[key], -200, 200) / 20)
        elif key in ("tint1", "tint2") and "tint2" in scene_settings:
            # Specim states a time for each of two detectors. vimg1 and vimg2 give each detector's first and last band.
            span = re.findall(r"[0-9]{1,9}", str(scene.fields.get(f"vimg{key[-1]}", "")))
            if len(span) != 2 or not 1 <= int(span[0]) <= int(span[1]) <= len(ratio):
                raise refusal(f"the header does not say which bands {key} is for")
            ratio[int(span[0]) - 1 : int(span[1])] *= scene_settings[key] / white_settings[key]
        else:
            ratio *= scene_settings[key] / white_settings[key]
    return ratio
