"""Read files that hold many spectra with the same wavelengths: ENVI spectral libraries and MATLAB matrices."""

from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import MIN_SPECTRUM_BANDS, to_nanometres
from hsinet.formats.cubes.envi import parse_envi
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.matlab import Arrays, find_wavelengths, is_wavelength_axis, read_arrays
from hsinet.formats.numbers import fills_to_nan
from hsinet.formats.spectrometers.spectrum import Spectrum
from hsinet.formats.text import instrument_lines

_MAX_VALUES = 64_000_000  # 512 MB as float64


def read_envi_library(raw: bytes, path: Path, encoding: str | None = None) -> list[Spectrum]:
    """Read an ENVI spectral library, with its ``spectra names`` as ids. ``encoding`` is that of the header."""
    cube = open_cube(path)
    header = cube.header
    count, samples, bands = header.shape
    if samples > 1 or count * bands > _MAX_VALUES:
        raise InputError(
            f"{path} is not a spectral library of up to {_MAX_VALUES:,} values. If it is a cube, read it with "
            "hsinet extract."
        )
    values = fills_to_nan(cube.values()[:, 0], header.ignore)
    if header.gains is not None:
        values = values * header.gains + header.offsets
    notes = []
    if scale := header.reflectance_scale():
        values = values / scale
        quantity = "reflectance"
    else:
        quantity = "relative"
        notes.append("The header gives no reflectance scale factor, so the values are used as stored.")
    if encoding:
        header = parse_envi(
            "\n".join([*instrument_lines(header.file.read_bytes(), encoding), ""]), header.file
        )
    names = header.fields.get("spectra names", [])
    if "\\x" in "".join(names):
        notes.append(
            f"The names in {header.file.name} are not UTF-8. Save the header as UTF-8, or give the library as a "
            "table and name its encoding with --encoding."
        )
    names = [names] if isinstance(names, str) else names
    if len(names) not in (0, count):
        notes.append(
            f"The header has {len(names)} names for {count} spectra, so the spectra get numbers instead of names."
        )
    good = np.delete(np.arange(bands), header.bad_bands)
    facts = {"id": names} if len(names) == count else {}
    return _build_spectra(
        path.stem, header.wavelengths[good], values[:, good], quantity, [*header.notes, *notes], facts
    )


def read_matlab(raw: bytes, path: Path) -> list[Spectrum]:
    """Read the spectra of a MATLAB file: its largest matrix, and any other matrix with the same bands.

    Vectors with one value for each spectrum, such as lab values, are stored with the spectra, in ``facts``.
    """
    arrays = read_arrays(path)
    numeric = {name: values for name, values in arrays.items() if values.dtype.kind != "U" and values.ndim}
    largest = max(numeric.values(), key=np.size, default=np.empty(0))
    if largest.ndim not in (1, 2) or largest.size < 3:
        raise InputError(
            f"{path} holds no matrix of spectra. Its arrays are: {first_few(arrays) or 'none'}. Save it with one "
            "row for each spectrum, and a vector of wavelengths."
        )
    if axis := find_wavelengths(arrays, largest.shape, path):
        source, nm, notes = axis
    elif largest.ndim == 2 and is_wavelength_axis(largest[:, 0]) and len(largest) >= MIN_SPECTRUM_BANDS:
        source = next(name for name, values in numeric.items() if values is largest)
        notes = []
        nm = to_nanometres(largest[:, 0].astype(float), "", notes, "wavelengths")
        numeric = {source: largest[:, 1:].T}
    else:
        source = ""
        nm = np.arange(1.0, largest.shape[-1] + 1)
        notes = [
            "The file holds no wavelengths: each row is taken as a spectrum, with bands numbered from 1."
        ]
    blocks = {}
    for name, values in numeric.items():
        has_bands = len(nm) in (values.shape if source else values.shape[-1:])
        is_the_axis = values.ndim == 1 and np.array_equal(values, arrays.get(source, ()))
        if values.ndim == largest.ndim and has_bands and not is_the_axis:
            blocks[name] = np.atleast_2d(values if values.shape[-1] == len(nm) else values.T)
    if not blocks:
        raise InputError(
            f"{path} holds wavelengths, in {source!r}, but no spectra of that length. Save it again with both."
        )
    with_axis = f", with the wavelengths in {source!r}" if source else ""
    notes.append(f"The spectra are read from {first_few(blocks)}{with_axis}.")
    others = {name: values for name, values in arrays.items() if name not in (*blocks, source)}
    # Matrices with equally many rows are the same samples on several instruments, and share their ids. Others, such as
    # glass standards, get ids of their own.
    stems = {max(map(len, blocks.values())): path.stem}
    spectra = []
    for name, block in blocks.items():
        stem = stems.setdefault(len(block), f"{path.stem}_{name}")
        facts = _per_row_columns(others, len(block)) | (
            {"variable": [name] * len(block)} if len(blocks) > 1 else {}
        )
        spectra += _build_spectra(stem, nm, fills_to_nan(block), "relative", notes, facts)
    return spectra


def _per_row_columns(arrays: Arrays, rows: int) -> dict[str, list[Any]]:
    """Return, by name, the MATLAB arrays that have one value for each of ``rows`` spectra, such as lab values.

    A matrix with fewer than 100 columns gives one entry for each column.
    """
    facts = {}
    for name, values in arrays.items():
        if values.shape == (rows,):
            facts[name] = values.tolist()
        elif values.ndim == 2 and len(values) == rows and values.shape[1] < 100:
            facts |= {f"{name}_{number}": column.tolist() for number, column in enumerate(values.T, 1)}
    return facts


def _build_spectra(
    stem: str,
    nm: np.ndarray,
    block: np.ndarray,
    quantity: str,
    notes: list[str],
    facts: dict[str, list[Any]],
) -> list[Spectrum]:
    """Build a Spectrum from each row of ``block`` (rows, bands), with the bands sorted by their wavelengths ``nm``.

    Of two bands at one wavelength, the first is kept. ``facts`` are other columns, with one value for each row. A row
    without an ``id`` there is named ``stem_N``.
    """
    nm, columns = np.unique(nm, return_index=True)
    spectra = []
    for row, values in enumerate(block[:, columns]):
        row_facts = {name: cells[row] for name, cells in facts.items()}
        name = str(row_facts.get("id", f"{stem}_{row + 1}"))
        spectra.append(Spectrum(name, nm, values, quantity, notes, facts=row_facts))
    return spectra
