"""Open a cube with its references, or a photograph, as a calibrated scan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import (
    Cube,
    Header,
    exposure_difference,
    exposure_ratio,
    exposure_settings,
    is_radiance,
)
from hsinet.formats.cubes.files import along_band_axis, is_cube, open_cube, with_wavelengths
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES, is_plain_picture
from hsinet.formats.pictures import COLOUR_WAVELENGTHS, PICTURE_SUFFIXES, read_photograph
from hsinet.formats.scan_files import darks_beside
from hsinet.imaging.scan import Columns, Scan

_GREY = "A grey picture is read as one band. If each band has its own file, stack them into one cube first."


def open_scan(
    file: Path | str,
    white: Path | str | None = None,
    dark: Path | str | None = None,
    *,
    wavelengths: Sequence[float] | None = None,
    saturation: float | None = None,
    scale: float | None = None,
    band_axis: str | None = None,
    band_wavelengths: Sequence[float | str] | None = None,
) -> Scan:
    """Reflectance is ``(raw − dark) / (white − dark)``, with each reference averaged over its lines.

    Each cube's own gains and offsets come first, and a white of another exposure is brought to the scan's.
    ``wavelengths`` is the lowest and highest nm to keep. ``saturation`` and ``scale`` are the stored values
    of a full detector and of reflectance 1, for headers that do not give them. ``band_axis`` says
    whether a TIFF's bands are its ``first`` or ``last`` axis, and ``band_wavelengths`` gives each band's nm or colour.
    """
    file = Path(file)
    is_picture = file.suffix.lower() in PICTURE_SUFFIXES and not is_cube(file)
    if is_picture and (file.suffix.lower() not in TIFF_SUFFIXES or is_plain_picture(file)):
        return _photograph(file, band_wavelengths)
    cube = along_band_axis(open_cube(file), band_axis, len(band_wavelengths or ()))
    header = cube.header  # the references are compared with the file's own wavelengths
    if band_wavelengths:
        cube = replace(cube, header=with_wavelengths(header, band_wavelengths))
    elif header.white:
        return _colour_mosaic(cube)
    kept = _kept_bands(cube.header, wavelengths)
    scan = Scan.uncalibrated(cube, kept, saturation)
    scale = header.reflectance_scale(scale)
    gains = np.ones(header.shape[2]) if header.gains is None else np.where(header.gains, header.gains, np.nan)

    def per_element(values: np.ndarray) -> np.ndarray:
        """(samples, kept bands), in the scene's memory order so that calibration runs along it."""
        spread = np.broadcast_to(values, header.shape[1:])[:, kept]
        return np.array(spread, np.float32, order="C" if header.interleave == "bip" else "F")

    if scale not in (None, 1):
        scan.suspects = ()
    level = _dark_level(dark, header, saturation)
    if dark or np.any(header.offsets):
        scan.dark = per_element((level - header.offsets) / gains)
    if white:
        signal = per_element(_white_signal(white, level, header, saturation, scan.notes) / gains)
        live = signal * np.sign(gains[kept]) > 0
        if live.mean() < 0.25:
            raise InputError(
                f"The white reference {white} is saturated or no brighter than the dark in "
                f"{1 - live.mean():.0%} of the detector. Check that --white and --dark are not swapped, or "
                "scan the white again."
            )
        scan.gain = np.divide(1, signal, out=np.full_like(signal, np.nan), where=live)
        # A white of another exposure may be off the scan's scale, and so tells nothing of its ceiling.
        if not exposure_difference(header, open_cube(white).header):
            scan.suspects = [ceiling for ceiling in scan.suspects if ceiling >= signal[live].max()]
        if not dark:
            scan.notes.append("There is no dark reference: it is taken as zero.")
    elif scale or header.gains is not None:
        scan.gain = per_element(gains / (scale or 1))
    if white or scale:
        scan.quantity = "reflectance"
    else:
        scan.notes.append("There is no white reference: values are relative, not reflectance.")
    if is_picture and not band_wavelengths:
        scan.notes.append(_GREY)
    if header.bad_bands:
        scan.notes.append(f"{len(header.bad_bands)} bands that the header marks as bad are left out.")
    return scan


def _dark_level(dark: Path | str | None, scene: Header, saturation: float | None) -> np.ndarray | float:
    """(samples, bands) what the scene would hold without light, after its header's gains and offsets."""
    if not dark:
        return 0.0
    header, level = _reference(dark, scene, saturation)
    if (difference := exposure_difference(scene, header)) and np.nanmax(np.abs(level), initial=0):
        raise InputError(
            f"{scene.file} and the dark reference {header.file} were exposed differently ({difference}). "
            "Name a dark that was taken with the scan's settings."
        )
    return level


def _white_signal(
    white: Path | str, dark: np.ndarray | float, scene: Header, saturation: float | None, notes: list[str]
) -> np.ndarray:
    """(samples, bands) the white above its own dark, as it would be at the scene's exposure."""
    header, level = _reference(white, scene, saturation)
    difference = "" if is_radiance(scene) and is_radiance(header) else exposure_difference(scene, header)
    if exposure_settings(scene).keys() != exposure_settings(header).keys():
        notes.append(
            "Only one of scan and white states an exposure setting: they are taken to be alike in it."
        )
    if np.any(np.nan_to_num(dark)):
        fitting = (
            file
            for role, file in darks_beside(Path(white))
            if (difference or role == "whitedark") and not exposure_difference(header, open_cube(file).header)
        )
        if own := next(fitting, None):
            dark = _reference(own, scene, saturation)[1]
        elif difference:
            raise InputError(
                f"{scene.file} and the white reference {header.file} were exposed differently ({difference}), so "
                "each needs its own dark. Put the white's beside it, as WHITEDARKREF_NAME for WHITEREF_NAME or "
                "whitedarkref for white, or scan the white with the scan's settings."
            )
    if not difference:
        return level - dark
    notes.append(f"The scan and its white were exposed differently ({difference}), which is corrected for.")
    return (level - dark) * exposure_ratio(scene, header)


def _reference(file: Path | str, scene: Header, saturation: float | None) -> tuple[Header, np.ndarray]:
    """The reference's header, and its (samples, bands) mean over lines after its own gains and offsets."""
    cube = open_cube(file)
    band_axis = "first" if cube.header.shape[1:] == scene.shape[1:] else "last"
    header = along_band_axis(cube, band_axis).header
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
    states = (part.stat() for part in (header.file, cube.data))
    changed = tuple((state.st_mtime_ns, state.st_ctime_ns, state.st_size) for state in states)
    mean = _line_mean(cube.data.absolute(), band_axis, saturation, changed)
    return header, mean if header.gains is None else mean * header.gains + header.offsets


@lru_cache(maxsize=6)
def _line_mean(data: Path, band_axis: str, saturation: float | None, changed: object) -> np.ndarray:
    """NaN where no line has a usable value. A batch reads a reference once, unless it has ``changed``."""
    scan = Scan.uncalibrated(along_band_axis(open_cube(data), band_axis), slice(None), saturation)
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
    wanted[[*header.bad_bands, *header.unnamed_bands]] = False
    if not wanted.any():
        raise InputError(
            f"{header.file} has no good band from {low:g} to {high:g} nm: its bands run from "
            f"{header.wavelengths.min():g} to {header.wavelengths.max():g} nm. Check bbl and wavelengths=."
        )
    kept = np.flatnonzero(wanted)[np.unique(header.wavelengths[wanted], return_index=True)[1]]
    return slice(int(kept[0]), int(kept[-1]) + 1) if (np.diff(kept) == 1).all() else kept


def _photograph(file: Path, band_wavelengths: Sequence[float | str] | None) -> Scan:
    if band_wavelengths:
        raise InputError(f"band_wavelengths= is for cubes, and {file} is a photograph. Leave it out.")
    values, white = read_photograph(file)
    gain = np.broadcast_to(np.float32(1 / white), values.shape[1:])
    if values.shape[2] == 1:
        return Scan(file, lambda: values, np.ones(1), "relative", gain=gain, notes=[_GREY])
    return Scan(file, lambda: values, COLOUR_WAVELENGTHS, "colour", gain=gain)


def _colour_mosaic(cube: Cube) -> Scan:
    """A TIFF of red, green and blue, on the scale of a photograph. Unlike one, it can be read in windows."""
    header = cube.header
    gain = np.broadcast_to(np.float32(1 / (header.white or 1)), header.shape[1:])
    rising = slice(None, None, -1)
    return Scan(header.file, cube.values, COLOUR_WAVELENGTHS, "colour", rising, gain=gain, cube=cube)
