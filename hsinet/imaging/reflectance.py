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
from hsinet.formats.cubes.files import is_cube, open_cube, orient_band_axis, with_wavelengths
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES, is_plain_picture
from hsinet.formats.pictures import COLOUR_WAVELENGTHS, PICTURE_SUFFIXES, read_photograph
from hsinet.formats.scan_files import darks_beside
from hsinet.imaging.scan import Columns, Scan

_GREY_PICTURE = (
    "A grey picture is read as one band. If each band has its own file, join them into one cube first."
)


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
    """Open a cube or a photograph as a ``Scan``, which calibrates its values as they are read.

    Reflectance is ``(raw − dark) / (white − dark)``, with each reference averaged over its lines. Each file's own
    gains and offsets are applied first. A white reference of another exposure is scaled to the scan's exposure.

    Args:
        file: The cube or photograph.
        white: The white reference. Without it or a scale, values are relative and not reflectance.
        dark: The dark reference; zero by default.
        wavelengths: The lowest and highest wavelength to keep, in nm.
        saturation: The stored value of a saturated detector, if the header does not give it.
        scale: The stored value of 100% reflectance, if the header does not give it.
        band_axis: Whether a TIFF's bands are its ``first`` or ``last`` axis.
        band_wavelengths: Each band's wavelength in nm, or its colour. They replace those in the file.
    """
    file = Path(file)
    is_picture = file.suffix.lower() in PICTURE_SUFFIXES and not is_cube(file)
    if is_picture and (file.suffix.lower() not in TIFF_SUFFIXES or is_plain_picture(file)):
        return _open_photograph(file, band_wavelengths)
    cube = orient_band_axis(open_cube(file), band_axis, len(band_wavelengths or ()))
    header = cube.header  # the references are compared with the file's own wavelengths
    if band_wavelengths:
        cube = replace(cube, header=with_wavelengths(header, band_wavelengths))
    elif header.white:
        return _open_colour_mosaic(cube)
    kept = _select_bands(cube.header, wavelengths)
    scan = Scan.uncalibrated(cube, kept, saturation)
    scale = header.reflectance_scale(scale)
    gains = np.ones(header.shape[2]) if header.gains is None else np.where(header.gains, header.gains, np.nan)

    def per_detector_element(values: np.ndarray) -> np.ndarray:
        """Broadcast values to (samples, kept bands), in the cube's memory order, which makes calibration faster."""
        spread = np.broadcast_to(values, header.shape[1:])[:, kept]
        return np.array(spread, np.float32, order="C" if header.interleave == "bip" else "F")

    if scale not in (None, 1):  # scaled reflectance is not checked for a camera's 12-bit or 14-bit limit
        scan.possible_ceilings = ()
    dark_level = _dark_level(dark, header, saturation)
    if dark or np.any(header.offsets):
        scan.dark = per_detector_element((dark_level - header.offsets) / gains)
    if white:
        signal = per_detector_element(
            _white_signal(white, dark_level, header, saturation, scan.notes) / gains
        )
        # A detector element works if its white is brighter than its dark. At least a quarter must work.
        live = signal * np.sign(gains[kept]) > 0
        if live.mean() < 0.25:
            raise InputError(
                f"The white reference {white} is saturated or no brighter than the dark in "
                f"{1 - live.mean():.0%} of the detector. Check that --white and --dark are not swapped, or "
                "scan the white reference again."
            )
        scan.gain = np.divide(1, signal, out=np.full_like(signal, np.nan), where=live)
        # A possible saturation level (ceiling) below the white's signal cannot be the true one. A white of another
        # exposure may be on another scale, so it is not used for this test.
        if not exposure_difference(header, open_cube(white).header):
            brightest = signal[live].max()
            scan.possible_ceilings = [ceiling for ceiling in scan.possible_ceilings if ceiling >= brightest]
        if not dark:
            scan.notes.append("There is no dark reference, so the dark signal is taken as zero.")
    elif scale or header.gains is not None:
        scan.gain = per_detector_element(gains / (scale or 1))
    if white or scale:
        scan.quantity = "reflectance"
    else:
        scan.notes.append("There is no white reference: values are relative, not reflectance.")
    if is_picture and not band_wavelengths:
        scan.notes.append(_GREY_PICTURE)
    if header.bad_bands:
        scan.notes.append(f"{len(header.bad_bands)} bands that the header marks as bad are left out.")
    return scan


def _dark_level(dark: Path | str | None, scan_header: Header, saturation: float | None) -> np.ndarray | float:
    """The (samples, bands) mean of the dark reference, or 0 without one. Its exposure must match the scan's."""
    if not dark:
        return 0.0
    header, level = _read_reference(dark, scan_header, saturation)
    difference = exposure_difference(scan_header, header)
    if difference and np.nanmax(np.abs(level), initial=0):  # a dark of only zeros suits any exposure
        raise InputError(
            f"{scan_header.file} and the dark reference {header.file} were exposed differently ({difference}). "
            "Use a dark reference that was taken with the scan's settings."
        )
    return level


def _white_signal(
    white: Path | str,
    dark: np.ndarray | float,
    scan_header: Header,
    saturation: float | None,
    notes: list[str],
) -> np.ndarray:
    """The (samples, bands) white reference minus its dark level, scaled to the scan's exposure.

    ``dark`` is the scan's dark level. It is used unless the white reference has its own dark reference beside it.
    Remarks for the user are appended to ``notes``.
    """
    header, level = _read_reference(white, scan_header, saturation)
    # Radiance does not depend on the exposure.
    are_radiance = is_radiance(scan_header) and is_radiance(header)
    difference = "" if are_radiance else exposure_difference(scan_header, header)
    if exposure_settings(scan_header).keys() != exposure_settings(header).keys():
        notes.append(
            "An exposure setting is stated for only one of the scan and its white reference. "
            "Both are assumed to have the same setting."
        )
    if np.any(np.nan_to_num(dark)):
        matching_darks = (
            file
            for role, file in darks_beside(Path(white))
            if (difference or role == "whitedark") and not exposure_difference(header, open_cube(file).header)
        )
        if own_dark := next(matching_darks, None):
            dark = _read_reference(own_dark, scan_header, saturation)[1]
        elif difference:
            raise InputError(
                f"{scan_header.file} and the white reference {header.file} were exposed differently ({difference}), so "
                "each needs its own dark reference. Put one for the white reference in the same folder: call it "
                "WHITEDARKREF_NAME if the white is called WHITEREF_NAME, or whitedarkref if it is called white. "
                "Or scan the white reference again with the scan's settings."
            )
    if not difference:
        return level - dark
    notes.append(
        f"The scan and its white reference were exposed differently ({difference}). hsinet corrects for this."
    )
    return (level - dark) * exposure_ratio(scan_header, header)


def _read_reference(
    file: Path | str, scan_header: Header, saturation: float | None
) -> tuple[Header, np.ndarray]:
    """Read a white or dark reference, and check that its size, scale and wavelengths match the scan's.

    Returns:
        The reference's header, and its (samples, bands) mean over lines, with its own gains and offsets applied.
    """
    cube = open_cube(file)
    band_axis = "first" if cube.header.shape[1:] == scan_header.shape[1:] else "last"
    header = orient_band_axis(cube, band_axis).header
    if header.shape[1:] != scan_header.shape[1:]:
        raise InputError(
            f"The reference {header.file} is {header.shape} in lines, samples and bands, but {scan_header.file} is "
            f"{scan_header.shape}. Samples and bands must agree: use a reference with the scan's crop and binning."
        )
    if (header.scale or 1) != (scan_header.scale or 1):
        raise InputError(
            f"{scan_header.file} and the reference {header.file} declare different reflectance scale factors. "
            "A cube that is calibrated already needs no references."
        )
    # A reference that has only band numbers has no wavelengths to compare.
    numbered = np.array_equal(header.wavelengths, np.arange(1, header.shape[2] + 1))
    gap = np.abs(header.wavelengths - scan_header.wavelengths).max()
    if not numbered and gap > 0.5:  # nm
        raise InputError(
            f"The wavelengths of the reference {header.file} differ from those of {scan_header.file} by up to "
            f"{gap:.3g} nm. Use a reference from the same camera and settings."
        )
    states = (part.stat() for part in (header.file, cube.data))
    file_state = tuple((state.st_mtime_ns, state.st_ctime_ns, state.st_size) for state in states)
    mean = _mean_over_lines(cube.data.absolute(), band_axis, saturation, file_state)
    return header, mean if header.gains is None else mean * header.gains + header.offsets


@lru_cache(maxsize=6)
def _mean_over_lines(data: Path, band_axis: str, saturation: float | None, file_state: object) -> np.ndarray:
    """The (samples, bands) mean of a reference cube over its lines; NaN where no line has a usable value.

    The result is cached, so a batch reads each reference once. ``file_state`` is only part of the cache's key: it
    makes a changed file be read again.
    """
    scan = Scan.uncalibrated(orient_band_axis(open_cube(data), band_axis), slice(None), saturation)
    total = 0.0
    count = 0
    for lines in scan.line_slices():
        raw = scan.raw(lines)
        usable = scan.usable(raw)
        total = total + raw.sum(axis=0, dtype=np.float64, where=usable)
        count = count + (len(raw) if usable is True else np.sum(usable, axis=0))
    with np.errstate(invalid="ignore"):
        return np.divide(total, count).astype(np.float32)


def _select_bands(header: Header, limits: Sequence[float] | None) -> Columns:
    """The index of the file's bands to use: the good bands within ``limits`` (nm), by ascending wavelength.

    Of two bands at one wavelength, the first is used. Consecutive bands are returned as a slice, which avoids
    copies.
    """
    low, high = limits or (0, np.inf)
    wanted = (header.wavelengths >= low) & (header.wavelengths <= high)
    wanted[[*header.bad_bands, *header.unnamed_bands]] = False
    if not wanted.any():
        raise InputError(
            f"{header.file} has no good band from {low:g} to {high:g} nm: its bands run from "
            f"{header.wavelengths.min():g} to {header.wavelengths.max():g} nm. Set 'wavelengths=[LOW,HIGH]' "
            "to a range that includes some of them, and check the header's list of bad bands (bbl)."
        )
    kept = np.flatnonzero(wanted)[np.unique(header.wavelengths[wanted], return_index=True)[1]]
    return slice(int(kept[0]), int(kept[-1]) + 1) if (np.diff(kept) == 1).all() else kept


def _open_photograph(file: Path, band_wavelengths: Sequence[float | str] | None) -> Scan:
    """Open a colour or grey photograph as a scan with values from 0 to 1."""
    if band_wavelengths:
        raise InputError(f"band_wavelengths= is for cubes, but {file} is a photograph. Remove the setting.")
    values, white = read_photograph(file)
    gain = np.broadcast_to(np.float32(1 / white), values.shape[1:])
    if values.shape[2] == 1:
        return Scan(file, lambda: values, np.ones(1), "relative", gain=gain, notes=[_GREY_PICTURE])
    return Scan(file, lambda: values, COLOUR_WAVELENGTHS, "colour", gain=gain)


def _open_colour_mosaic(cube: Cube) -> Scan:
    """Open an RGB TIFF as a scan of blue, green and red from 0 to 1. It can be read in windows."""
    header = cube.header
    gain = np.broadcast_to(np.float32(1 / (header.white or 1)), header.shape[1:])
    rising = slice(None, None, -1)  # reverses red, green and blue, so that the wavelengths rise
    return Scan(header.file, cube.values, COLOUR_WAVELENGTHS, "colour", rising, gain=gain, cube=cube)
