"""Read MATLAB files of versions 5 to 7 through SciPy: their arrays, their wavelengths and any cube."""

import io
import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import could_be_wavelengths, to_nanometres, unit_in_heading
from hsinet.formats.cubes.cube import Cube, PackedCube
from hsinet.formats.cubes.envi import header_from_fields, layout_fields

# Limits on a file's unpacked size, so that a small file cannot fill the memory.
_ALWAYS_ALLOWED_BYTES = 2**25
_MAX_COMPRESSION_RATIO = 200
_MAX_BYTES = 2**31
# The codes of the MAT-file format: first the types of elements, then the classes of arrays.
_MATRIX = 14
_COMPRESSED = 15
_NUMBER_OR_TEXT_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_CELL, _STRUCT, _OBJECT, _TEXT, _SPARSE = range(1, 6)
Arrays = dict[str, np.ndarray]


def read_arrays(file: Path) -> Arrays:
    """Return a MATLAB file's numeric and text arrays by name, without their axes of length one.

    A field of a struct is named like ``data.x``.
    """
    state = file.stat()
    return _load_arrays(file, (state.st_mtime_ns, state.st_ctime_ns, state.st_size))


def find_wavelengths(
    arrays: Arrays, lengths: tuple[int, ...], file: Path
) -> tuple[str, np.ndarray, list[str]] | None:
    """Find the vector of wavelengths among ``arrays``. Its length must be one of ``lengths``.

    Returns its name, its values in nm and notes on what was assumed; or None if no vector fits. Several different
    vectors that fit are refused, unless only one is named like wavelengths.
    """
    found = {
        name: values.astype(float)
        for name, values in arrays.items()
        if values.ndim == 1 and len(values) in lengths and is_wavelength_axis(values, unit_in_heading(name))
    }
    named = [
        name for name in found if any(word in name.lower() for word in ("wav", "wl", "lambda", "axis", "nm"))
    ]
    names = named or list(found)
    if not names:
        return None
    name = names[0]
    if any(not np.array_equal(found[other], found[name]) for other in names):
        raise InputError(
            f"{file} has several vectors that may be wavelengths: {first_few(names)}. Save it again with only one "
            "of them."
        )
    notes: list[str] = []
    nm = to_nanometres(found[name], unit_in_heading(name), notes, f"values of {name!r}")
    return name, nm, notes


def is_wavelength_axis(values: np.ndarray, unit: str = "") -> bool:
    """Whether ``values`` rise or fall strictly, and could be wavelengths or wavenumbers."""
    if values.dtype.kind not in "iuf" or not could_be_wavelengths(values.astype(float), unit):
        return False
    steps = np.diff(values.astype(float))
    return bool((steps > 0).all() or (steps < 0).all())


def is_matlab_cube(file: Path) -> bool:
    """Whether a file is a MATLAB file whose largest array has three axes."""
    try:
        return file.suffix.lower() == ".mat" and bool(_cube_names(read_arrays(file)))
    except (InputError, OSError):  # the fault is reported when the file is read
        return False


def open_matlab_cube(file: Path) -> Cube:
    """Open the only three-axis array of a MATLAB file as a cube.

    The bands are the last axis whose length equals the number of wavelengths in the file. If the file has no
    wavelengths, they are the array's last axis.
    """
    arrays = read_arrays(file)
    cubes = _cube_names(arrays)
    if len(cubes) != 1:
        raise InputError(
            f"{file} must hold one cube (an array with three axes), but has {first_few(cubes) or 'none'}. "
            "Save one cube per file."
        )
    values = arrays[cubes[0]]
    fields: dict[str, str | list[str]] = {}
    notes: list[str] = []
    if axis := find_wavelengths(arrays, values.shape, file):
        _, nm, notes = axis
        values = np.moveaxis(values, 2 - values.shape[::-1].index(len(nm)), 2)
        fields = {"wavelength": list(map(str, nm)), "wavelength units": "nm"}
    values = values.astype(np.int16) if values.dtype == np.int8 else values
    header = header_from_fields({**layout_fields(values.shape, values.dtype, "bsq"), **fields}, file)
    return PackedCube(replace(header, notes=(*header.notes, *notes)), file, lambda: values)


def _cube_names(arrays: Arrays) -> list[str]:
    """Return the names of the three-axis arrays that are the largest in the file, which excludes a colour preview."""
    largest = max((values.size for values in arrays.values()), default=0)
    return [
        name
        for name, values in arrays.items()
        if values.ndim == 3 and values.size == largest and values.dtype.kind != "U"
    ]


@lru_cache(maxsize=1)
def _load_arrays(file: Path, changed: object) -> Arrays:
    """Unpack, check and load a MATLAB file's arrays. ``changed`` (its times and size) is only a cache key.

    A file that is damaged, too large or of another version is refused.
    """
    from scipy.io import loadmat

    bytes_left = min(_MAX_BYTES, max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * file.stat().st_size))
    with file.open("rb") as handle:
        start = handle.read(128)
        # The header ends with the format's version and a mark of the byte order.
        if start[124:] not in (b"\0\1IM", b"\1\0MI") or file.stat().st_size > bytes_left:
            raise InputError(
                f"{file} is not a MATLAB file of version 5 to 7, under 2 GiB. If it is of version 7.3, save it "
                "again with save(name, '-v7'). Or export a table as CSV, or a cube with MATLAB's enviwrite."
            )
        raw = handle.read()
    order = "<" if start.endswith(b"IM") else ">"
    unpacked = io.BytesIO()
    unpacked.write(start)
    try:
        for kind, body in _iter_elements(memoryview(raw), order):
            decompressed = (
                zlib.decompressobj().decompress(body, bytes_left + 1) if kind == _COMPRESSED else None
            )
            bytes_left -= len(decompressed or body)
            if bytes_left < 0:
                raise InputError(
                    f"{file} unpacks to over {_MAX_COMPRESSION_RATIO} times its size or over 2 GiB, which are "
                    "hsinet's limits. Export a table as CSV, or a cube with MATLAB's enviwrite."
                )
            if decompressed is not None:
                ((kind, body),) = _iter_elements(memoryview(decompressed), order)
            _check_matrix(kind, body, order)
            unpacked.writelines([struct.pack(f"{order}2I", kind, len(body)), body])
        with warnings.catch_warnings(action="ignore"):
            variables = loadmat(unpacked, squeeze_me=True)
        return {
            inner: values
            for name, value in variables.items()
            if not name.startswith("__")
            for inner, values in _flatten(name, value)
        }
    except InputError:
        raise
    except Exception as error:  # SciPy has no exception of its own for a damaged file
        raise InputError(f"{file} is a damaged MATLAB file ({error}). Save or copy it again.") from error


def _iter_elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield the type code and the bytes of each tagged element in MAT-file ``data``. ``order`` is the byte order."""
    while len(data):
        kind, size = struct.unpack_from(f"{order}2I", data)
        if kind >> 16:  # up to four bytes lie inside the tag
            yield kind & 0xFFFF, data[4 : 4 + (kind >> 16)]
            size = 0
        elif size > len(data) - 8:
            raise ValueError("it ends early")
        else:
            yield kind, data[8 : 8 + size]
        # Uncompressed elements are padded to a multiple of 8 bytes.
        data = data[8 + size + (0 if kind == _COMPRESSED else -size % 8) :]


def _check_matrix(kind: int, body: memoryview, order: str) -> None:
    """Raise ValueError unless a MAT-file element is a well-formed array, and so are the arrays nested in it.

    SciPy trusts an array's tags, so a wrong tag would crash the program or fill the memory.
    """
    if kind != _MATRIX:
        raise ValueError("an array is missing")
    parts = list(_iter_elements(body, order))
    if not parts:
        return
    (flags,) = struct.unpack_from(f"{order}I", parts[0][1])
    kinds = [kind for kind, _ in parts]
    array_class = flags & 0xFF
    nested = kinds.count(_MATRIX)
    # The number of elements that come before any nested arrays. Classes 16 and 17 are functions and opaque objects.
    leading = {_CELL: 3, _STRUCT: 5, _OBJECT: 6, _TEXT: 4, _SPARSE: 6, 16: 3, 17: 4}.get(array_class, 4)
    leading += bool(flags & 0x800 and _SPARSE <= array_class < 16)  # an imaginary part
    is_valid = (
        len(parts[0][1]) == 8
        and len(parts) == leading + nested
        and set(kinds[:leading]) <= _NUMBER_OR_TEXT_TYPES
    )
    # The array's dimensions must agree with its number of nested arrays, and with its size in bytes.
    if array_class < 16:
        count = math.prod(np.frombuffer(parts[1][1], f"{order}u4").tolist())
        if array_class in (_STRUCT, _OBJECT):
            (name_length,) = struct.unpack(f"{order}I", parts[leading - 2][1])
            is_valid &= count <= len(body) and nested == count * (len(parts[leading - 1][1]) // name_length)
        else:
            is_valid &= nested == count * (array_class == _CELL) and (
                count <= len(body) or array_class == _SPARSE
            )
    if not is_valid or (array_class >= 16 and nested != 1):
        raise ValueError("an array's parts do not fit its kind")
    for part in parts[leading:]:
        _check_matrix(*part, order)


def _flatten(name: str, value: object) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (name, array) for each numeric or text array in a MATLAB variable, looking inside structs and cells."""
    if not isinstance(value, np.ndarray) or not value.size:
        return
    if value.dtype.names:
        for field in value.dtype.names if value.size == 1 else ():
            yield from _flatten(f"{name}.{field}", value[field].item())
    elif value.dtype.kind in "iufU":
        yield name, np.char.strip(value) if value.dtype.kind == "U" else value
    elif value.dtype.kind == "O" and all(isinstance(cell, str) for cell in value.flat):
        yield name, value.astype(str)
    elif value.dtype.kind == "O":
        for number, cell in enumerate(value.flat, 1):
            yield from _flatten(f"{name}.{number}", cell)
