"""White and dark references: which dark goes with which exposure, and their means over lines."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import Header
from hsinet.formats.cubes.exposure import exposure_difference, exposure_ratio, exposure_settings, is_radiance
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.scan_files import darks_beside
from hsinet.imaging.scan import Scan


def dark_level(dark: Path | str | None, scene: Header, saturation: float | None) -> np.ndarray | float:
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


def white_signal(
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
    states = (part.stat() for part in (header.file, cube.data))
    changed = tuple((state.st_mtime_ns, state.st_ctime_ns, state.st_size) for state in states)
    mean = _line_mean(cube.data.absolute(), saturation, changed)
    return header, mean if header.gains is None else mean * header.gains + header.offsets


@lru_cache(maxsize=6)
def _line_mean(data: Path, saturation: float | None, changed: object) -> np.ndarray:
    """NaN where no line has a usable value. A batch reads a reference once, unless it has ``changed``."""
    scan = Scan.uncalibrated(open_cube(data), slice(None), saturation)
    total, count = 0.0, 0
    for lines in scan.spans():
        raw = scan.raw(lines)
        usable = scan.usable(raw)
        total = total + raw.sum(axis=0, dtype=np.float64, where=usable)
        count = count + (len(raw) if usable is True else np.sum(usable, axis=0))
    with np.errstate(invalid="ignore"):
        return np.divide(total, count).astype(np.float32)
