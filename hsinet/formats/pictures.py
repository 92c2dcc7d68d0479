"""Photographs."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.gdal import opened

if TYPE_CHECKING:
    from PIL import Image

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
COLOUR_WAVELENGTHS = np.array([465.0, 550.0, 610.0])  # nominal nm of blue, green and red
MOST_PICTURE_PIXELS = 80_000_000
_FILL = -9999


def read_photograph(file: Path) -> tuple[np.ndarray, int]:
    """An upright picture, and the value of its white.

    The picture is (lines, samples, 3) blue, green and red, or (lines, samples, 1) if it is stored as grey.
    Transparent pixels are −9999.
    """
    picture = open_picture(file)
    if _is_deep_colour_png(file):
        values = _deep_png(file)
        colours = values[..., [2, 1, 0] if values.shape[2] > 2 else [0]]
        has_alpha = values.shape[2] in (2, 4)
        return _without(colours, values[..., -1] < 2**15) if has_alpha else colours, 2**16 - 1
    if picture.mode.startswith("I;16"):
        values = np.asarray(picture)[..., None]
        return _without(values, values[..., 0] == picture.info.get("transparency")), 2**16 - 1
    if picture.mode in ("I", "F"):
        raise InputError(f"{file} holds 32-bit values, whose white is unknown. Save it with 8 or 16 bits.")
    if picture.mode in ("1", "L", "LA"):
        values = np.asarray(picture.convert("LA"))
        return _without(values[..., :1], values[..., 1] < 128), 255
    if not picture.has_transparency_data:
        return np.asarray(picture.convert("RGB"))[..., ::-1], 255
    values = np.asarray(picture.convert("RGBA"))
    return _without(values[..., 2::-1], values[..., 3] < 128), 255


def _is_deep_colour_png(file: Path) -> bool:
    """Whether it has several channels of 16 bits, which Pillow would cut to 8."""
    with file.open("rb") as handle:
        start = handle.read(26)
    return start.startswith(b"\x89PNG") and start[24] == 16 and start[25] != 0


def _deep_png(file: Path) -> np.ndarray:
    """(lines, samples, channels), upright."""
    from PIL import Image, ImageOps

    with opened(file, "PNG") as dataset:
        planes = dataset.read()
    with Image.open(file) as picture:
        exif = picture.getexif().tobytes()
    channels = [Image.fromarray(channel) for channel in planes]
    for channel in channels:
        channel.info["exif"] = exif
    return np.dstack([np.asarray(ImageOps.exif_transpose(channel)) for channel in channels])


def _unreadable(file: Path, error: Exception) -> InputError:
    return InputError(f"{file} cannot be read as a picture ({error}). Save or copy it again.")


def _without(values: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    if hidden.any():
        values = values.astype(np.promote_types(values.dtype, np.int16))
        values[hidden] = _FILL
    return values


def _too_large(file: Path) -> InputError:
    return InputError(f"{file} has over {MOST_PICTURE_PIXELS:,} pixels. Save a smaller copy.")


def open_picture(file: Path) -> "Image.Image":
    """The picture as Pillow reads it, turned upright."""
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as picture:
            if picture.width * picture.height > MOST_PICTURE_PIXELS:
                raise Image.DecompressionBombError
            return ImageOps.exif_transpose(picture)
    except Image.DecompressionBombError:
        raise _too_large(file) from None
    except (OSError, SyntaxError) as error:
        raise _unreadable(file, error) from error
