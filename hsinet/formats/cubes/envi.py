"""ENVI headers and cubes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.atomic import replacing
from hsinet.formats.bands import named_unit, nanometres, stated_unit
from hsinet.formats.cubes.band_names import named_wavelengths
from hsinet.formats.cubes.cube import MOST_BANDS, Header
from hsinet.formats.numbers import read_numbers

Fields = Mapping[str, str | list[str]]
PLACE_FIELDS = ("map info", "coordinate system string", "projection info", "pixel size", "x start", "y start")
NUMBERED = "The file gives no wavelengths, so bands are numbered from 1. To give them, use band_wavelengths=."
_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
_ENTRY = re.compile(r"(?m)^([^=\n]*+)=(?:\s*+\{([^}]*+)(\}?)|(.*))")
_KEPT_WHOLE = re.compile(r"description|wavelength|bbl|.* values")  # a comma in these may be a decimal mark
_NO_UNIT = ("", "unknown", "index", "<unspecified>")


def parse_envi(text: str, file: Path) -> Header:
    """The header that ``text``, read from ``file``, declares."""
    fields = _fields(text, file)
    is_library = "spectral library" in str(fields.get("file type", "")).lower()
    if is_library and whole(fields, "bands", file, default=1) == 1:  # a spectrum in each line
        fields |= {"samples": "1", "bands": fields.get("samples", ""), "interleave": "bip"}
    return header_from(fields, file)


def header_from(fields: Fields, file: Path) -> Header:
    """The header that these ENVI fields declare. Readers of other formats describe their cubes in them too."""
    notes: list[str] = []
    shape = whole(fields, "lines", file), whole(fields, "samples", file), whole(fields, "bands", file)
    code = whole(fields, "data type", file)
    if code not in _TYPES:
        raise InputError(f"{file} has data type {code}. Save the cube with whole or real numbers.")
    if any(numbers(fields, f"{size} frame offsets", file).any() for size in ("major", "minor")):
        raise InputError(f"{file} has frame offsets, which are not read. Save the cube without them.")
    if "interleave" not in fields and shape[2] > 1:
        raise InputError(f"{file} gives no interleave. Add a line such as 'interleave = bil'.")
    if "byte order" not in fields:
        notes.append("The header gives no byte order: little-endian is assumed.")
    if (order := whole(fields, "byte order", file, default=0)) not in (0, 1):
        raise InputError(f"{file} has byte order {order}. Write 0 (little-endian) or 1 (big-endian).")
    good = numbers(fields, "bbl", file, shape[2])
    if len(good) not in (0, shape[2]):
        raise InputError(f"{file} has {shape[2]} bands, but {len(good)} entries in bbl. Correct the header.")
    scale, depth = _number(fields, "reflectance scale factor", file), _number(fields, "bit depth", file)
    if scale is not None and not 0 < scale < np.inf:
        raise InputError(f"{file} has reflectance scale factor {scale:g}. It must be above zero.")
    dtype = np.dtype("<>"[order] + _TYPES[code])
    counts = dtype.kind in "ui" and scale in (None, 1) and depth is not None and 8 <= depth <= 32
    gains, offsets, scale = _gains(fields, shape[2], scale, file)
    if gains is not None:
        notes.append("The gains and offsets that the file states are applied.")
        good = (gains != 0) * (good if len(good) else 1)
    wavelengths = _wavelengths(fields, shape[2], file, notes)
    return Header(
        file,
        shape,
        dtype,
        str(fields.get("interleave", "bsq")).lower(),
        np.nan_to_num(wavelengths),
        offset=whole(fields, "header offset", file, default=0),
        bad_bands=tuple(np.flatnonzero(good == 0).tolist()),
        unnamed_bands=tuple(np.flatnonzero(np.isnan(wavelengths)).tolist()),
        ignore=_number(fields, "data ignore value", file),
        scale=scale,
        ceiling=2**depth - 1 if counts and depth else None,
        gains=gains,
        offsets=offsets,
        fields=fields,
        notes=tuple(notes),
    )


def layout_fields(shape: Sequence[int], dtype: np.dtype, interleave: str) -> dict[str, str]:
    """The fields that say how a (lines, samples, bands) array is stored."""
    codes = {name: str(code) for code, name in _TYPES.items()}
    return dict(zip(("lines", "samples", "bands"), map(str, shape), strict=True)) | {
        "header offset": "0",
        "file type": "ENVI Standard",
        "data type": codes[dtype.str[1:]],
        "interleave": interleave,
        "byte order": str(int(dtype.str[0] == ">")),
    }


def numbers(fields: Fields, key: str, file: Path, count: int | None = None) -> np.ndarray:
    """The numbers under a key; none where it is absent. ``count`` is how many are expected."""
    value = fields.get(key, [])
    try:
        return read_numbers(value if isinstance(value, str) else " ".join(value), count)
    except ValueError as error:
        raise InputError(f"{file}: {key} must hold numbers ({error}). Correct the header.") from None


def whole(fields: Fields, key: str, file: Path, default: int | None = None) -> int:
    """The whole number under a key."""
    value = _number(fields, key, file)
    if value is None and default is not None:
        return default
    if value is None or not value.is_integer():
        raise InputError(f"{file} needs a whole number for {key!r}. Correct the header.")
    return int(value)


@contextmanager
def writing_envi(
    file: Path | str, shape: Sequence[int], dtype: Any, fields: Mapping[str, Any]
) -> Iterator[Any]:
    """Yield a function that appends (lines, samples, bands) pieces to a BIL cube.

    ``file`` is the header; the data take its name with ``.img``. Both appear once the block ends well.
    """
    file, stored = Path(file), np.dtype(dtype).newbyteorder("<")
    layout = layout_fields(shape, stored, "bil")
    text = "".join(f"{key} = {_written(value)}\n" for key, value in {**layout, **fields}.items())
    with replacing(file) as header, replacing(file.with_suffix(".img")) as data, data.open("wb") as handle:
        header.write_text("ENVI\n" + text, encoding="utf-8")
        yield lambda piece: handle.write(np.ascontiguousarray(piece.transpose(0, 2, 1), stored).data)


def write_envi(
    file: Path | str, values: np.ndarray, wavelengths: Any, fields: Mapping[str, Any] | None = None
) -> None:
    """Write a (lines, samples, bands) array, with wavelengths in nm, as ``file`` and its ``.img``."""
    axis = {"wavelength units": "nm", "wavelength": np.asarray(wavelengths).tolist()}
    with writing_envi(file, values.shape, values.dtype, {**(fields or {}), **axis}) as append:
        for line in values:
            append(line[None])


def _written(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    # The format has no quoting, so its own punctuation cannot stand in an item.
    return "{" + ", ".join(re.sub(r"[,{}\s]+", " ", str(item)).strip() for item in value) + "}"


def _fields(text: str, file: Path) -> dict[str, str | list[str]]:
    """Each ``key = value`` and ``key = {a, b}`` that has a value, under its key in lower case."""
    text = re.sub(r"(?m)^;(?=Exposure \(ms\) =)", "", text)  # Headwall writes its settings as comments
    text = re.sub(r"(?m)^[ \t]*;.*\n?", "", text)
    fields: dict[str, str | list[str]] = {}
    for entry in _ENTRY.finditer(text):
        key = " ".join(entry[1].lower().split())
        if entry[2] is None:
            fields[key] = entry[4].partition(";")[0].strip()
        elif not entry[3]:
            raise InputError(f"{file} has a '{{' that is never closed. Correct the header.")
        elif _KEPT_WHOLE.fullmatch(key):
            fields[key] = entry[2].strip()
        else:
            fields[key] = [item.strip() for item in entry[2].strip().removesuffix(",").split(",")]
    return {key: value for key, value in fields.items() if any(value)}


def _number(fields: Fields, key: str, file: Path) -> float | None:
    found = numbers(fields, key, file, 1)
    if len(found) > 1:
        raise InputError(f"{file} has {len(found)} values for {key!r}, where one is expected.")
    return float(found[0]) if len(found) else None


def _gains(fields: Fields, bands: int, scale: float | None, file: Path) -> tuple[Any, Any, float | None]:
    """Gains, offsets and the scale factor that is left. Those to reflectance go before those to radiance."""
    for kind, unit in (("data reflectance", 1.0), ("data", scale)):
        gains, offsets = (
            numbers(fields, f"{kind} {part} values", file, bands) for part in ("gain", "offset")
        )
        if {len(gains), len(offsets)} - {0, 1, bands} or not np.isfinite([*gains, *offsets]).all():
            raise InputError(f"{file} needs {bands} {kind} gain and offset values, one for each band.")
        if (gains != 1).any() or offsets.any():
            gains = np.resize(gains if len(gains) else 1.0, min(bands, MOST_BANDS))
            return gains, np.resize(offsets if len(offsets) else 0.0, len(gains)), unit
    return None, 0.0, scale


def _wavelengths(fields: Fields, bands: int, file: Path, notes: list[str]) -> np.ndarray:
    """(bands,) nm, from the list or else from the bands' names. NaN for a band whose name gives none."""
    listed = numbers(fields, "wavelength", file, bands)
    counted = np.arange(1.0, min(bands, MOST_BANDS) + 1)
    stated = str(fields.get("wavelength units", "")).lower()
    if not len(listed) or (stated in _NO_UNIT and np.array_equal(listed, counted)):
        names = fields.get("band names", [])
        names = [names] if isinstance(names, str) else names
        if len(names) == bands and (named := named_wavelengths(names, notes)) is not None:
            return named
        notes.append(NUMBERED)
        return counted
    if not (np.isfinite(listed) & (listed > 0)).all():
        raise InputError(f"{file} lists a wavelength that is not above zero. Correct the header.")
    unit = stated_unit(stated)
    if stated in _NO_UNIT:
        unit = named_unit(str(fields.get("z plot titles", "")))
    elif not unit:
        raise InputError(f"{file} has wavelength units {stated!r}. Write nm, micrometers or wavenumber.")
    if not unit:
        is_small = listed.max() < 30 and (listed % 1).any()
        unit = "um" if is_small else "nm"
        notes.append(
            f"The wavelength unit is unknown: {'micrometres' if is_small else 'nanometres'} are assumed."
        )
    return nanometres(listed, unit, notes, "wavelengths").round(6)
