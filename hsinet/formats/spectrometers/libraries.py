"""Files of many spectra on one axis: ENVI spectral libraries and MATLAB matrices."""

from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.bands import SURELY_A_SPECTRUM, nanometres
from hsinet.formats.cubes.envi import parse_envi
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.matlab import Arrays, find_axis, is_axis, read_arrays
from hsinet.formats.numbers import without_fills
from hsinet.formats.spectrometers.spectrum import Spectrum
from hsinet.formats.text import instrument_lines

_MOST_VALUES = 64_000_000


def read_envi_library(raw: bytes, path: Path, encoding: str | None = None) -> list[Spectrum]:
    """One spectrum per line, with the header's ``spectra names`` as ids. ``encoding`` is the header's."""
    cube = open_cube(path)
    header = cube.header
    count, samples, bands = header.shape
    if samples > 1 or count * bands > _MOST_VALUES:
        raise InputError(f"{path} is not a spectral library of up to {_MOST_VALUES:,} values. Is it a cube?")
    values = without_fills(cube.values()[:, 0], header.ignore)
    if header.gains is not None:
        values = values * header.gains + header.offsets
    if scale := header.reflectance_scale():
        values, quantity, notes = values / scale, "reflectance", []
    else:
        quantity, notes = "relative", ["The header gives no reflectance scale factor: values are as stored."]
    if encoding:
        header = parse_envi(
            "\n".join([*instrument_lines(header.file.read_bytes(), encoding), ""]), header.file
        )
    names = header.fields.get("spectra names", [])
    if "\\x" in "".join(names):
        notes.append(
            f"The names in {header.file.name} are not UTF-8. Save it so, or name it as a table with --encoding."
        )
    names = [names] if isinstance(names, str) else names
    if len(names) not in (0, count):
        notes.append(f"The header has {len(names)} names for {count} spectra, so they are numbered.")
    good = np.delete(np.arange(bands), header.bad_bands)
    facts = {"id": names} if len(names) == count else {}
    return _spectra(
        path.stem, header.wavelengths[good], values[:, good], quantity, [*header.notes, *notes], facts
    )


def read_matlab(raw: bytes, path: Path) -> list[Spectrum]:
    """The spectra are the largest matrix and those with the same bands. Vectors as long as one are its facts."""
    arrays = read_arrays(path)
    numeric = {name: values for name, values in arrays.items() if values.dtype.kind != "U" and values.ndim}
    largest = max(numeric.values(), key=np.size, default=np.empty(0))
    if largest.ndim not in (1, 2) or largest.size < 3:
        raise InputError(f"{path} holds no matrix of spectra. Its arrays are: {some(arrays) or 'none'}.")
    if axis := find_axis(arrays, largest.shape, path):
        source, nm, notes = axis
    elif largest.ndim == 2 and is_axis(largest[:, 0]) and len(largest) >= SURELY_A_SPECTRUM:
        source = next(name for name, values in numeric.items() if values is largest)
        notes = []
        nm = nanometres(largest[:, 0].astype(float), "", notes, "wavelengths")
        numeric = {source: largest[:, 1:].T}
    else:
        source, nm = "", np.arange(1.0, largest.shape[-1] + 1)
        notes = [
            "The file holds no wavelengths: each row is taken as a spectrum, with bands numbered from 1."
        ]
    blocks = {
        name: np.atleast_2d(values if values.shape[-1] == len(nm) else values.T)
        for name, values in numeric.items()
        if values.ndim == largest.ndim
        and len(nm) in (values.shape if source else values.shape[-1:])
        and not (values.ndim == 1 and np.array_equal(values, arrays.get(source, ())))
    }
    if not blocks:
        raise InputError(f"{path} holds wavelengths, in {source!r}, and no spectra of that length.")
    notes.append(f"The spectra are those of {some(blocks)}" + (f", over {source!r}." if source else "."))
    others = {name: values for name, values in arrays.items() if name not in (*blocks, source)}
    # Blocks of one length are the same samples on several instruments. Others, such as glass standards, are not.
    stems = {max(map(len, blocks.values())): path.stem}
    spectra = []
    for name, block in blocks.items():
        stem = stems.setdefault(len(block), f"{path.stem}_{name}")
        facts = _facts(others, len(block)) | ({"variable": [name] * len(block)} if len(blocks) > 1 else {})
        spectra += _spectra(stem, nm, without_fills(block), "relative", notes, facts)
    return spectra


def _facts(arrays: Arrays, rows: int) -> dict[str, list[Any]]:
    """The vectors, and the columns of narrow matrices, that have a value for each of so many spectra."""
    facts = {}
    for name, values in arrays.items():
        if values.shape == (rows,):
            facts[name] = values.tolist()
        elif values.ndim == 2 and len(values) == rows and values.shape[1] < 100:
            facts |= {f"{name}_{number}": column.tolist() for number, column in enumerate(values.T, 1)}
    return facts


def _spectra(
    stem: str,
    nm: np.ndarray,
    block: np.ndarray,
    quantity: str,
    notes: list[str],
    facts: dict[str, list[Any]],
) -> list[Spectrum]:
    """A spectrum for each row, over rising wavelengths; of two bands at one wavelength, the first."""
    nm, columns = np.unique(nm, return_index=True)
    spectra = []
    for row, values in enumerate(block[:, columns]):
        told = {name: cells[row] for name, cells in facts.items()}
        name = str(told.get("id", f"{stem}_{row + 1}"))
        spectra.append(Spectrum(name, nm, values, quantity, notes, facts=told))
    return spectra
