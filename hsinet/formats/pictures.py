"""Colour photographs and label images."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import FILL
from hsinet.formats.cubes.files import is_cube, open_cube
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES, open_tiff, unseen_by_pillow

if TYPE_CHECKING:
    from PIL import Image

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
COLOUR_WAVELENGTHS = np.array([465.0, 550.0, 610.0])  # nominal nm of blue, green and red
MOST_PICTURE_PIXELS = 80_000_000


def read_photograph(file: Path) -> tuple[np.ndarray, int]:
    """(lines, samples, 3) blue, green and red, upright, and the value of white. ``FILL`` where transparent."""
    if file.suffix.lower() in TIFF_SUFFIXES and (white := unseen_by_pillow(file)):
        cube = open_tiff(file)
        if cube.header.shape[0] * cube.header.shape[1] > MOST_PICTURE_PIXELS:
            raise _too_large(file)
        values = np.broadcast_to(cube.values(), (*cube.header.shape[:2], 3))[..., ::-1]
        return _without(values, (values == cube.header.ignore).all(axis=2)), white
    picture = _opened(file)
    if _is_deep_colour_png(file):
        values = _deep_png(file)
        colours = values[..., [2, 1, 0] if values.shape[2] > 2 else [0, 0, 0]]
        has_alpha = values.shape[2] in (2, 4)
        return _without(colours, values[..., -1] < 2**15) if has_alpha else colours, 2**16 - 1
    if picture.mode.startswith("I;16"):
        values = np.repeat(np.asarray(picture)[..., None], 3, axis=2)
        return _without(values, values[..., 0] == picture.info.get("transparency")), 2**16 - 1
    if picture.mode in ("I", "F"):
        raise InputError(f"{file} holds 32-bit values, whose white is unknown. Save it with 8 or 16 bits.")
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
    from imagecodecs import PngError, png_decode
    from PIL import Image, ImageOps

    try:
        values = png_decode(file.read_bytes())
    except PngError as error:
        raise _unreadable(file, error) from error
    with Image.open(file) as picture:
        exif = picture.getexif().tobytes()
    channels = [Image.fromarray(channel) for channel in values.transpose(2, 0, 1)]
    for channel in channels:
        channel.info["exif"] = exif
    return np.dstack([np.asarray(ImageOps.exif_transpose(channel)) for channel in channels])


def _unreadable(file: Path, error: Exception) -> InputError:
    return InputError(f"{file} cannot be read as a picture ({error}). Save or copy it again.")


def _without(values: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    if hidden.any():
        values = values.astype(np.promote_types(values.dtype, np.int16))
        values[hidden] = FILL
    return values


def _too_large(file: Path) -> InputError:
    return InputError(f"{file} has over {MOST_PICTURE_PIXELS:,} pixels. Save a smaller copy.")


def read_labels(file: Path) -> np.ndarray:
    """(lines, samples) whole numbers from a picture, a ``.npy`` array or a one-band cube. 0 is background.

    In a colour picture, black and transparent pixels are 0 and any other colour is the number 0xRRGGBB.
    """
    if not file.is_file():
        raise InputError(f"There is no label image {file}.")
    if file.suffix.lower() == ".npy":
        try:
            labels = np.asarray(np.lib.format.open_memmap(file, mode="r"))  # checks the stated shape first
        except (ValueError, EOFError) as error:
            raise InputError(f"{file} is not a plain NumPy array: {error}") from error
    elif is_cube(file):
        labels = open_cube(file).values()
    elif file.suffix.lower() in (".jpg", ".jpeg"):
        raise InputError(f"{file} is a JPEG, which blurs labels into one another. Save the labels as PNG.")
    else:
        labels = _colour_numbers(_opened(file))
    labels = labels[..., 0] if labels.shape[2:] == (1,) else labels
    if labels.ndim != 2 or labels.dtype.kind not in "buif" or not ((labels >= 0) & (labels % 1 == 0)).all():
        raise InputError(f"{file} must be one layer of whole numbers, with 0 for the background.")
    return labels.astype(np.uint8 if labels.dtype.kind == "b" else np.min_scalar_type(int(labels.max())))


def _colour_numbers(picture: "Image.Image") -> np.ndarray:
    if len(picture.getbands()) == 1:
        return np.asarray(picture)
    red, green, blue, alpha = np.asarray(picture.convert("RGBA")).transpose(2, 0, 1)
    grey = ((red == green) & (green == blue) | (alpha == 0)).all()
    return (red if grey else (red.astype(np.uint32) << 8 | green) << 8 | blue) * (alpha > 0)


def _opened(file: Path) -> "Image.Image":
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
