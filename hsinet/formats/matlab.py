"""MATLAB files up to version 7, through SciPy: their arrays, the axis among them, and a cube if there is one."""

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

from hsinet.errors import InputError, some
from hsinet.formats.bands import could_be_light, named_unit, nanometres
from hsinet.formats.cubes.cube import Cube, PackedCube
from hsinet.formats.cubes.envi import header_from, layout_fields

_SMALL, _RATIO, _MOST_BYTES = 2**25, 200, 2**31  # of a file once unpacked, as for tables
_MATRIX, _PACKED = 14, 15
_PLAIN = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}  # the types of an element of numbers or text
_CELL, _STRUCT, _OBJECT, _TEXT, _SPARSE = 1, 2, 3, 4, 5
Arrays = dict[str, np.ndarray]


def read_arrays(file: Path) -> Arrays:
    """Every array of numbers or of text, without its axes of length one. Fields are named ``data.x``."""
    state = file.stat()
    return _arrays(file, (state.st_mtime_ns, state.st_ctime_ns, state.st_size))


def find_axis(
    arrays: Arrays, lengths: tuple[int, ...], file: Path
) -> tuple[str, np.ndarray, list[str]] | None:
    """The name, the nm and the notes of the vector that rises or falls like an axis of one of these lengths."""
    found = {
        name: values.astype(float)
        for name, values in arrays.items()
        if values.ndim == 1 and len(values) in lengths and is_axis(values, named_unit(name))
    }
    named = [
        name for name in found if any(word in name.lower() for word in ("wav", "wl", "lambda", "axis", "nm"))
    ]
    if not (names := named or list(found)):
        return None
    if any(not np.array_equal(found[name], found[names[0]]) for name in names):
        raise InputError(
            f"{file} has several vectors that may be wavelengths: {some(names)}. Save it with one."
        )
    notes: list[str] = []
    return (
        names[0],
        nanometres(found[names[0]], named_unit(names[0]), notes, f"values of {names[0]!r}"),
        notes,
    )


def is_axis(values: np.ndarray, unit: str = "") -> bool:
    if values.dtype.kind not in "iuf" or not could_be_light(values.astype(float), unit):
        return False
    steps = np.diff(values.astype(float))
    return bool((steps > 0).all() or (steps < 0).all())


def is_matlab_cube(file: Path) -> bool:
    try:
        return file.suffix.lower() == ".mat" and bool(_cubes(read_arrays(file)))
    except (InputError, OSError):  # said when it is read
        return False


def open_matlab_cube(file: Path) -> Cube:
    """The one array of three axes. Its bands are the last, unless only another is as long as the wavelengths."""
    arrays = read_arrays(file)
    if len(cubes := _cubes(arrays)) != 1:
        raise InputError(f"{file} must hold one cube, and has {some(cubes) or 'none'}. Save one to a file.")
    values = arrays[cubes[0]]
    fields: dict[str, str | list[str]] = {}
    notes: list[str] = []
    if axis := find_axis(arrays, values.shape, file):
        _, nm, notes = axis
        values = np.moveaxis(values, 2 - values.shape[::-1].index(len(nm)), 2)
        fields = {"wavelength": list(map(str, nm)), "wavelength units": "nm"}
    values = values.astype(np.int16) if values.dtype == np.int8 else values
    header = header_from({**layout_fields(values.shape, values.dtype, "bsq"), **fields}, file)
    return PackedCube(replace(header, notes=(*header.notes, *notes)), file, lambda: values)


def _cubes(arrays: Arrays) -> list[str]:
    """The arrays of three axes that nothing in the file outgrows: a colour preview is not one."""
    largest = max((values.size for values in arrays.values()), default=0)
    return [
        name
        for name, values in arrays.items()
        if values.ndim == 3 and values.size == largest and values.dtype.kind != "U"
    ]


@lru_cache(maxsize=1)
def _arrays(file: Path, changed: object) -> Arrays:
    from scipy.io import loadmat

    room = min(_MOST_BYTES, max(_SMALL, _RATIO * file.stat().st_size))
    with file.open("rb") as handle:
        start = handle.read(128)
        if start[124:] not in (b"\0\1IM", b"\1\0MI") or file.stat().st_size > room:
            raise InputError(
                f"{file} is not a MATLAB file of version 5 to 7, under 2 GiB. If it is of version 7.3, save it "
                "again with save(name, '-v7'), or export a table as CSV and a cube with enviwrite."
            )
        raw = handle.read()
    order, unpacked = "<" if start.endswith(b"IM") else ">", io.BytesIO()
    unpacked.write(start)
    try:
        for kind, body in _elements(memoryview(raw), order):
            whole = zlib.decompressobj().decompress(body, room + 1) if kind == _PACKED else None
            if (room := room - len(whole or body)) < 0:
                raise InputError(f"{file} unpacks to over {_RATIO} times its size or 2 GiB, hsinet's limits.")
            if whole is not None:
                ((kind, body),) = _elements(memoryview(whole), order)
            _check_matrix(kind, body, order)
            unpacked.writelines([struct.pack(f"{order}2I", kind, len(body)), body])
        with warnings.catch_warnings(action="ignore"):
            variables = loadmat(unpacked, squeeze_me=True)
        return {
            inner: values
            for name, value in variables.items()
            if not name.startswith("__")
            for inner, values in _flattened(name, value)
        }
    except InputError:
        raise
    except Exception as error:  # SciPy has no exception of its own for a damaged file
        raise InputError(f"{file} is a damaged MATLAB file ({error}). Save or copy it again.") from error


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """The type and the bytes of each tagged element."""
    while len(data):
        kind, size = struct.unpack_from(f"{order}2I", data)
        if kind >> 16:  # up to four bytes lie inside the tag
            yield kind & 0xFFFF, data[4 : 4 + (kind >> 16)]
            size = 0
        elif size > len(data) - 8:
            raise ValueError("it ends early")
        else:
            yield kind, data[8 : 8 + size]
        data = data[8 + size + (0 if kind == _PACKED else -size % 8) :]


def _check_matrix(kind: int, body: memoryview, order: str) -> None:
    """SciPy trusts an array's tags: with a wrong one it crashes the program, or fills the memory."""
    if kind != _MATRIX:
        raise ValueError("an array is missing")
    if not (parts := list(_elements(body, order))):
        return
    (flags,), kinds = struct.unpack_from(f"{order}I", parts[0][1]), [kind for kind, _ in parts]
    category, nested = flags & 0xFF, kinds.count(_MATRIX)
    plain = {_CELL: 3, _STRUCT: 5, _OBJECT: 6, _TEXT: 4, _SPARSE: 6, 16: 3, 17: 4}.get(category, 4)
    plain += bool(flags & 0x800 and _SPARSE <= category < 16)  # an imaginary part
    sound = len(parts[0][1]) == 8 and len(parts) == plain + nested and set(kinds[:plain]) <= _PLAIN
    if category < 16:
        count = math.prod(np.frombuffer(parts[1][1], f"{order}u4").tolist())
        if category in (_STRUCT, _OBJECT):
            (letters,) = struct.unpack(f"{order}I", parts[plain - 2][1])
            sound &= count <= len(body) and nested == count * (len(parts[plain - 1][1]) // letters)
        else:
            sound &= nested == count * (category == _CELL) and (count <= len(body) or category == _SPARSE)
    if not sound or (category >= 16 and nested != 1):
        raise ValueError("an array's parts do not fit its kind")
    for part in parts[plain:]:
        _check_matrix(*part, order)


def _flattened(name: str, value: object) -> Iterator[tuple[str, np.ndarray]]:
    if not isinstance(value, np.ndarray) or not value.size:
        return
    if value.dtype.names:
        for field in value.dtype.names if value.size == 1 else ():
            yield from _flattened(f"{name}.{field}", value[field].item())
    elif value.dtype.kind in "iufU":
        yield name, np.char.strip(value) if value.dtype.kind == "U" else value
    elif value.dtype.kind == "O" and all(isinstance(cell, str) for cell in value.flat):
        yield name, value.astype(str)
    elif value.dtype.kind == "O":
        for number, cell in enumerate(value.flat, 1):
            yield from _flattened(f"{name}.{number}", cell)
