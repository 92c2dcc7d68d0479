"""Recognise a spectrometer's file and bring its spectra to one form."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.files import header_of
from hsinet.formats.spectrometers.binary import MAGIC, read_asd, read_opus, read_spc
from hsinet.formats.spectrometers.columns import read_sed, read_sig, read_two_columns
from hsinet.formats.spectrometers.jcamp import read_jcamp
from hsinet.formats.spectrometers.libraries import read_envi_library, read_matlab
from hsinet.formats.spectrometers.spectrum import Spectrum, check_readable, damaged, rising, spliced

_MOST_BYTES = 256 * 2**20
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
    """By the suffix alone, so that a damaged file is reported. OPUS and old ASD files end in a counter."""
    suffix = Path(path).suffix.lower()
    return suffix in _READERS or bool(re.fullmatch(r"\.[0-9]{1,4}", suffix) and not Path(path).is_dir())


def read_spectra(
    path: Path | str,
    *,
    joins: Sequence[float] | None = None,
    splice: bool = False,
    encoding: str | None = None,
) -> list[Spectrum]:
    """The file's spectra, over rising nanometres.

    Args:
        path: The spectrometer's file. Its values are kept as stored, but for the steps named below.
        joins: The nm at which to remove a step between detectors.
        splice: Remove the steps at the joins that the file states.
        encoding: That of the names in a spectral library's header; by default UTF-8.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    check_readable(path)
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(
            f"{path} is over {_MOST_BYTES // 2**20} MiB, hsinet's limit for a spectrometer's file."
        )
    raw = path.read_bytes()
    reader = _reader(raw, path)
    if reader is read_envi_library:
        reader = partial(read_envi_library, encoding=encoding)
    spectra = []
    with np.errstate(all="ignore"):
        for stored in reader(raw, path):
            spectrum = rising(stored, path)
            if len(at := joins if joins is not None else spectrum.joins if splice else ()):
                spectrum = spliced(spectrum, at, path)
            if np.isinf(spectrum.values).any():
                raise damaged(path, "its values are infinite or undefined")
            spectra.append(spectrum)
    if all(np.isnan(spectrum.values).all() for spectrum in spectra):
        raise damaged(path, "its values are infinite or undefined")
    return spectra


def _reader(raw: bytes, path: Path) -> Callable[[bytes, Path], list[Spectrum]]:
    if raw.startswith(MAGIC):
        return read_opus
    if reader := _READERS.get(path.suffix.lower()):
        return reader
    if header_of(path):
        return read_envi_library
    if raw.lstrip()[:7].upper() == b"##TITLE":
        return read_jcamp
    return read_asd if raw[:2].lower() == b"as" and b"\0" in raw[:200] else read_two_columns
