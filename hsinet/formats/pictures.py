"""Read photographs: JPEG, PNG, TIFF, BMP and WebP."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.gdal import open_raster

if TYPE_CHECKING:
    from PIL import Image

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
COLOUR_WAVELENGTHS = np.array([465.0, 550.0, 610.0])  # nominal nm of blue, green and red
MAX_PICTURE_PIXELS = 80_000_000  # a picture is read into memory at once
_TRANSPARENT = -9999  # a fill value, which later steps treat as missing


def read_photograph(file: Path) -> tuple[np.ndarray, int]:
    """Read a photograph, rotated as its EXIF data say. Returns its pixels, and the value of white (255 or 65535).

    The picture is (lines, samples, 3) blue, green and red, or (lines, samples, 1) if it is stored as grey.
    Transparent pixels are −9999.
    """
    picture = open_picture(file)
    if _is_16_bit_colour_png(file):
        values = _read_16_bit_png(file)
        colours = values[..., [2, 1, 0] if values.shape[2] > 2 else [0]]
        has_alpha = values.shape[2] in (2, 4)
        return _fill_transparent(colours, values[..., -1] < 2**15) if has_alpha else colours, 2**16 - 1
    if picture.mode.startswith("I;16"):
        values = np.asarray(picture)[..., None]
        return _fill_transparent(values, values[..., 0] == picture.info.get("transparency")), 2**16 - 1
    if picture.mode in ("I", "F"):
        raise InputError(
            f"{file} holds 32-bit values, so the value of white is unknown. Save it with 8 or 16 bits."
        )
    if picture.mode in ("1", "L", "LA"):
        values = np.asarray(picture.convert("LA"))
        return _fill_transparent(values[..., :1], values[..., 1] < 128), 255
    if not picture.has_transparency_data:
        return np.asarray(picture.convert("RGB"))[..., ::-1], 255
    values = np.asarray(picture.convert("RGBA"))
    return _fill_transparent(values[..., 2::-1], values[..., 3] < 128), 255


def _is_16_bit_colour_png(file: Path) -> bool:
    """Whether a file is a PNG with several 16-bit channels, which Pillow would reduce to 8 bits."""
    with file.open("rb") as handle:
        start = handle.read(26)
    # Byte 24 is the bit depth. Byte 25 is the colour type, which is 0 for grey without transparency.
    return start.startswith(b"\x89PNG") and start[24] == 16 and start[25] != 0


def _read_16_bit_png(file: Path) -> np.ndarray:
    """Read a 16-bit PNG with GDAL as an array (lines, samples, channels), rotated as its EXIF data say."""
    from PIL import Image, ImageOps

    with open_raster(file, "PNG") as dataset:
        planes = dataset.read()
    with Image.open(file) as picture:
        exif = picture.getexif().tobytes()
    channels = [Image.fromarray(channel) for channel in planes]
    for channel in channels:
        channel.info["exif"] = exif
    return np.dstack([np.asarray(ImageOps.exif_transpose(channel)) for channel in channels])


def _fill_transparent(values: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """Return the picture ``values`` with −9999 (no data) where the mask ``hidden`` (lines, samples) is true."""
    if hidden.any():
        values = values.astype(np.promote_types(values.dtype, np.int16))
        values[hidden] = _TRANSPARENT
    return values


def open_picture(file: Path) -> "Image.Image":
    """Open a picture with Pillow, rotated as its EXIF data say. A damaged or oversized file is refused."""
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as picture:
            if picture.width * picture.height > MAX_PICTURE_PIXELS:
                raise Image.DecompressionBombError
            return ImageOps.exif_transpose(picture)
    except Image.DecompressionBombError:
        raise InputError(f"{file} has over {MAX_PICTURE_PIXELS:,} pixels. Save a smaller copy.") from None
    except (OSError, SyntaxError) as error:
        raise InputError(f"{file} cannot be read as a picture ({error}). Save or copy it again.") from error
