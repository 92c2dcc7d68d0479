"""Open a cube with its references, or a photograph, as a calibrated scan."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import Cube, Header
from hsinet.formats.cubes.files import header_of, open_cube
from hsinet.formats.pictures import COLOUR_WAVELENGTHS, PICTURE_SUFFIXES, read_photograph
from hsinet.imaging.scan import Columns, Scan

_CAMERA_CEILINGS = (2**12 - 1, 2**14 - 1)  # headers seldom say that 16 bits hold fewer
_EXPOSURE_FIELDS = ("integrationtime", "tint", "tint1", "tint2", "shutter")  # PSI, Specim, Resonon
_MOST_MAPPED = 400_000_000  # bytes that stay mapped between passes; a larger file is let go piece by piece


def open_scan(
    file: Path | str,
    white: Path | str | None = None,
    dark: Path | str | None = None,
    *,
    wavelengths: Sequence[float] | None = None,
    saturation: float | None = None,
    scale: float | None = None,
) -> Scan:
    """Reflectance is ``(raw − dark) / (white − dark)``, with each reference averaged over its lines.

    ``wavelengths`` is the lowest and highest nm to keep. ``saturation`` and ``scale`` are the stored values
    of a full detector and of reflectance 1, for headers that do not give them.
    """
    file = Path(file)
    if file.suffix.lower() in PICTURE_SUFFIXES and not header_of(file):
        return _photograph(file)
    cube = open_cube(file)
    header, kept = cube.header, _kept_bands(cube.header, wavelengths)
    scale = scale or header.scale
    scan = _uncalibrated(cube, kept, saturation)
    if scale not in (None, 1):
        scan.suspects = ()
    if dark:
        scan.dark = _reference(dark, header, kept, saturation)
    if white:
        signal = _reference(white, header, kept, saturation) - (0 if scan.dark is None else scan.dark)
        live = signal > 0
        if live.mean() < 0.25:
            raise InputError(
                f"The white reference {white} is saturated or no brighter than the dark in "
                f"{1 - live.mean():.0%} of the detector. Check that --white and --dark are not swapped, or "
                "scan the white again."
            )
        scan.gain = np.divide(1, signal, out=np.full_like(signal, np.nan), where=live)
        scan.quantity = "reflectance"
        scan.suspects = [ceiling for ceiling in scan.suspects if ceiling >= signal[live].max()]
        exposed = open_cube(white).header.fields
        if any(
            exposed.get(key, value) != value for key in _EXPOSURE_FIELDS if (value := header.fields.get(key))
        ):
            scan.notes.append(
                "The white reference had another exposure time, so reflectance is off by their ratio."
            )
        if not dark:
            scan.notes.append("There is no dark reference: it is taken as zero.")
    elif scale:
        scan.gain = np.broadcast_to(np.float32(1 / scale), (header.shape[1], len(scan.wavelengths)))
        scan.quantity = "reflectance"
    else:
        scan.notes.append("There is no white reference: values are relative, not reflectance.")
    if header.bad_bands:
        scan.notes.append(f"{len(header.bad_bands)} bands that the header marks as bad are left out.")
    return scan


def _uncalibrated(cube: Cube, kept: Columns, saturation: float | None) -> Scan:
    header, counts = cube.header, cube.header.dtype.kind in "ui"
    declared = saturation or header.ceiling
    return Scan(
        header.file,
        cache(cube.values) if header.file_size <= _MOST_MAPPED else cube.values,
        header.wavelengths[kept],
        "relative",
        kept,
        ceiling=declared or (np.iinfo(header.dtype).max if counts else None),
        suspects=_CAMERA_CEILINGS if counts and not declared else (),
        ignore=header.ignore,
        notes=list(header.notes),
    )


def _reference(file: Path | str, scene: Header, kept: Columns, saturation: float | None) -> np.ndarray:
    """The (samples, bands) mean over lines, in the scene's memory order so that calibration runs along it."""
    cube = open_cube(file)
    header = cube.header
    if header.shape[1:] != scene.shape[1:]:
        raise InputError(
            f"The reference {header.file} is {header.shape} in lines, samples and bands, but {scene.file} is "
            f"{scene.shape}. Samples and bands must agree: use a reference with the scan's crop and binning."
        )
    if (header.scale or 1) != (scene.scale or 1):
        raise InputError(
            f"{scene.file} and the reference {header.file} declare different reflectance scale factors. "
            "A cube that is calibrated already needs no references."
        )
    numbered = np.array_equal(header.wavelengths, np.arange(1, header.shape[2] + 1))
    if not numbered and (gap := np.abs(header.wavelengths - scene.wavelengths).max()) > 0.5:
        raise InputError(
            f"The wavelengths of the reference {header.file} differ from those of {scene.file} by up to "
            f"{gap:.3g} nm. Use a reference from the same camera and settings."
        )
    changed = cube.data.stat()
    mean = _line_mean(header, cube.data, saturation, (changed.st_mtime_ns, changed.st_ctime_ns))
    return np.array(mean[:, kept], order="C" if scene.interleave == "bip" else "F")


@lru_cache(maxsize=4)
def _line_mean(header: Header, data: Path, saturation: float | None, changed: object) -> np.ndarray:
    """NaN where no line has a usable value. A batch reads a reference once, unless it has ``changed``."""
    scan = _uncalibrated(Cube(header, data), slice(None), saturation)
    total, count = 0.0, 0
    for lines in scan.spans():
        raw = scan.raw(lines)
        usable = scan.usable(raw)
        total = total + raw.sum(axis=0, dtype=np.float64, where=usable)
        count = count + (len(raw) if usable is True else np.sum(usable, axis=0))
    with np.errstate(invalid="ignore"):
        return np.divide(total, count).astype(np.float32)


def _kept_bands(header: Header, limits: Sequence[float] | None) -> Columns:
    """The good bands within the limits, by rising wavelength; of two at one wavelength, the first."""
    low, high = limits or (0, np.inf)
    wanted = (header.wavelengths >= low) & (header.wavelengths <= high)
    wanted[list(header.bad_bands)] = False
    if not wanted.any():
        raise InputError(
            f"{header.file} has no good band from {low:g} to {high:g} nm: its bands run from "
            f"{header.wavelengths.min():g} to {header.wavelengths.max():g} nm. Check bbl and wavelengths=."
        )
    kept = np.flatnonzero(wanted)[np.unique(header.wavelengths[wanted], return_index=True)[1]]
    return slice(int(kept[0]), int(kept[-1]) + 1) if (np.diff(kept) == 1).all() else kept


def _photograph(file: Path) -> Scan:
    values = read_photograph(file)
    gain = np.broadcast_to(np.float32(1 / np.iinfo(values.dtype).max), values.shape[1:])
    return Scan(file, lambda: values, COLOUR_WAVELENGTHS, "colour", gain=gain)
