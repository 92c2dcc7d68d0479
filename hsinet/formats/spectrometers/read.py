"""Recognise the format of a spectrometer's file, and read its spectra into one common form."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.files import find_header
from hsinet.formats.spectrometers.binary import OPUS_MAGIC, read_asd, read_opus, read_spc
from hsinet.formats.spectrometers.columns import read_sed, read_sig, read_two_columns
from hsinet.formats.spectrometers.jcamp import read_jcamp
from hsinet.formats.spectrometers.libraries import read_envi_library, read_matlab
from hsinet.formats.spectrometers.spectrum import (
    Spectrum,
    damaged_file_error,
    make_wavelengths_increasing,
    refuse_unsupported_format,
    splice_detectors,
)

_MAX_BYTES = 256 * 2**20
_READERS: dict[str, Callable[[bytes, Path], list[Spectrum]]] = {
    ".asd": read_asd,
    ".sig": read_sig,
    ".sed": read_sed,
    ".spc": read_spc,
    ".mat": read_matlab,
    ".sli": read_envi_library,
    **dict.fromkeys((".jdx", ".dx", ".jcm", ".jcamp"), read_jcamp),
}


def is_spectrometer_file(path: Path | str) -> bool:
    """Whether a file's suffix is that of a spectrometer. OPUS and old ASD files end in a number, such as ``.001``.

    The content is not checked, so that a damaged file is reported when it is read, and not skipped.
    """
    suffix = Path(path).suffix.lower()
    return suffix in _READERS or bool(re.fullmatch(r"\.[0-9]{1,4}", suffix) and not Path(path).is_dir())


def read_spectra(
    path: Path | str,
    *,
    joins: Sequence[float] | None = None,
    splice: bool = False,
    encoding: str | None = None,
) -> list[Spectrum]:
    """Read the spectra in a point spectrometer's file, each with increasing wavelengths in nm.

    Args:
        path: The spectrometer's file.
        joins: The wavelengths in nm at which one detector ends and the next begins. The jump there is removed.
        splice: Remove the jumps at the wavelengths that the file itself states, unless ``joins`` is given.
        encoding: The encoding of the names in a spectral library's header; by default UTF-8.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    refuse_unsupported_format(path)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(
            f"{path} is over {_MAX_BYTES // 2**20} MiB, hsinet's limit for a spectrometer's file. Export fewer "
            "spectra per file, or export a table as CSV."
        )
    raw = path.read_bytes()
    reader = _choose_reader(raw, path)
    if reader is read_envi_library:
        reader = partial(read_envi_library, encoding=encoding)
    spectra = []
    with np.errstate(all="ignore"):
        for stored in reader(raw, path):
            spectrum = make_wavelengths_increasing(stored, path)
            stated_joins = spectrum.joins if splice else ()
            joins_to_remove = stated_joins if joins is None else joins
            if len(joins_to_remove):
                spectrum = splice_detectors(spectrum, joins_to_remove, path)
            if np.isinf(spectrum.values).any():
                raise damaged_file_error(path, "its values are infinite or undefined")
            spectra.append(spectrum)
    if all(np.isnan(spectrum.values).all() for spectrum in spectra):
        raise damaged_file_error(path, "its values are infinite or undefined")
    return spectra


def _choose_reader(raw: bytes, path: Path) -> Callable[[bytes, Path], list[Spectrum]]:
    """Choose the reading function for a spectrometer's file, by its first bytes and its suffix."""
    if raw.startswith(OPUS_MAGIC):
        return read_opus
    if reader := _READERS.get(path.suffix.lower()):
        return reader
    if find_header(path):
        return read_envi_library
    if raw.lstrip()[:7].upper() == b"##TITLE":
        return read_jcamp
    return read_asd if raw[:2].lower() == b"as" and b"\0" in raw[:200] else read_two_columns
