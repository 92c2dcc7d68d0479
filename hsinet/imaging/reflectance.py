"""Open a cube with its references, or a photograph, as a calibrated scan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import Header
from hsinet.formats.cubes.exposure import exposure_difference
from hsinet.formats.cubes.files import is_cube, open_cube
from hsinet.formats.pictures import COLOUR_WAVELENGTHS, PICTURE_SUFFIXES, read_photograph
from hsinet.imaging.references import dark_level, white_signal
from hsinet.imaging.scan import Columns, Scan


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

    Each cube's own gains and offsets come first, and a white of another exposure is brought to the scan's.
    ``wavelengths`` is the lowest and highest nm to keep. ``saturation`` and ``scale`` are the stored values
    of a full detector and of reflectance 1, for headers that do not give them.
    """
    file = Path(file)
    if file.suffix.lower() in PICTURE_SUFFIXES and not is_cube(file):
        return _photograph(file)
    cube = open_cube(file)
    header, kept = cube.header, _kept_bands(cube.header, wavelengths)
    scan = Scan.uncalibrated(cube, kept, saturation)
    scale = header.reflectance_scale(scale)
    gains = np.ones(header.shape[2]) if header.gains is None else np.where(header.gains, header.gains, np.nan)

    def per_element(values: np.ndarray) -> np.ndarray:
        """(samples, kept bands), in the scene's memory order so that calibration runs along it."""
        spread = np.broadcast_to(values, header.shape[1:])[:, kept]
        return np.array(spread, np.float32, order="C" if header.interleave == "bip" else "F")

    if scale not in (None, 1):
        scan.suspects = ()
    level = dark_level(dark, header, saturation)
    if dark or np.any(header.offsets):
        scan.dark = per_element((level - header.offsets) / gains)
    if white:
        signal = per_element(white_signal(white, level, header, saturation, scan.notes) / gains)
        live = signal * np.sign(gains[kept]) > 0
        if live.mean() < 0.25:
            raise InputError(
                f"The white reference {white} is saturated or no brighter than the dark in "
                f"{1 - live.mean():.0%} of the detector. Check that --white and --dark are not swapped, or "
                "scan the white again."
            )
        scan.gain = np.divide(1, signal, out=np.full_like(signal, np.nan), where=live)
        if not exposure_difference(
            header, open_cube(white).header
        ):  # else the white may well be off the scale
            scan.suspects = [ceiling for ceiling in scan.suspects if ceiling >= signal[live].max()]
        if not dark:
            scan.notes.append("There is no dark reference: it is taken as zero.")
    elif scale or header.gains is not None:
        scan.gain = per_element(gains / (scale or 1))
    if white or scale:
        scan.quantity = "reflectance"
    else:
        scan.notes.append("There is no white reference: values are relative, not reflectance.")
    if header.bad_bands:
        scan.notes.append(f"{len(header.bad_bands)} bands that the header marks as bad are left out.")
    return scan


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
    values, white = read_photograph(file)
    gain = np.broadcast_to(np.float32(1 / white), values.shape[1:])
    return Scan(file, lambda: values, COLOUR_WAVELENGTHS, "colour", gain=gain)
