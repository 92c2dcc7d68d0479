"""Read ENVI headers, and write ENVI cubes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.atomic import atomic_write
from hsinet.formats.bands import parse_unit_field, to_nanometres, unit_in_heading
from hsinet.formats.cubes.band_names import wavelengths_from_names
from hsinet.formats.cubes.cube import MAX_BANDS, Header
from hsinet.formats.numbers import read_numbers

Fields = Mapping[str, str | list[str]]
GEOREFERENCE_FIELDS = (
    "map info",
    "coordinate system string",
    "projection info",
    "pixel size",
    "x start",
    "y start",
)
NUMBERED_BANDS_NOTE = (
    "The file gives no wavelengths, so bands are numbered from 1. To give the wavelengths, list one for each band, as "
    "in 'band_wavelengths=[450,560,650]'."
)
_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
_ENTRY = re.compile(r"(?m)^([^=\n]*+)=(?:\s*+\{([^}]*+)(\}?)|(.*))")
_UNSPLIT_KEYS = re.compile(r"description|wavelength|bbl|.* values")  # a comma in these may be a decimal mark
_NO_UNIT = ("", "unknown", "index", "<unspecified>")


def parse_envi(text: str, file: Path) -> Header:
    """Parse the text of an ENVI header, of a cube or a spectral library. ``file`` is where the text came from."""
    fields = _parse_fields(text, file)
    is_library = "spectral library" in str(fields.get("file type", "")).lower()
    if is_library and field_integer(fields, "bands", file, default=1) == 1:  # a spectrum in each line
        fields |= {"samples": "1", "bands": fields.get("samples", ""), "interleave": "bip"}
    return header_from_fields(fields, file)


def header_from_fields(fields: Fields, file: Path) -> Header:
    """Check ENVI ``fields`` and build a :class:`Header`. The TIFF and MATLAB readers use such fields too."""
    notes: list[str] = []
    shape = (
        field_integer(fields, "lines", file),
        field_integer(fields, "samples", file),
        field_integer(fields, "bands", file),
    )
    code = field_integer(fields, "data type", file)
    if code not in _TYPES:
        raise InputError(
            f"{file} has data type {code}, which hsinet does not read. Save the cube as integers or floats."
        )
    if any(field_numbers(fields, f"{size} frame offsets", file).any() for size in ("major", "minor")):
        raise InputError(f"{file} has frame offsets, which hsinet does not read. Save the cube without them.")
    if "interleave" not in fields and shape[2] > 1:
        raise InputError(f"{file} gives no interleave. Add a line such as 'interleave = bil'.")
    if "byte order" not in fields:
        notes.append("The header gives no byte order, so little-endian (byte order = 0) is assumed.")
    byte_order = field_integer(fields, "byte order", file, default=0)
    if byte_order not in (0, 1):
        raise InputError(
            f"{file} has byte order {byte_order}. Change it to 0 (little-endian) or 1 (big-endian)."
        )
    is_good_band = field_numbers(fields, "bbl", file, shape[2])
    if len(is_good_band) not in (0, shape[2]):
        raise InputError(
            f"{file} has {shape[2]} bands, but {len(is_good_band)} entries in bbl, the list of bad bands. "
            "Correct the header."
        )
    scale = _field_number(fields, "reflectance scale factor", file)
    bit_depth = _field_number(fields, "bit depth", file)
    if scale is not None and not 0 < scale < np.inf:
        raise InputError(
            f"{file} has reflectance scale factor {scale:g}, which must be above zero. Correct the header."
        )
    dtype = np.dtype("<>"[byte_order] + _TYPES[code])
    holds_raw_counts = (
        dtype.kind in "ui" and scale in (None, 1) and bit_depth is not None and 8 <= bit_depth <= 32
    )
    gains, offsets, scale = _read_gains(fields, shape[2], scale, file)
    if gains is not None:
        notes.append("The stored values are converted with the gains and offsets that the file states.")
        # A band with a gain of zero is marked as bad.
        is_good_band = (gains != 0) * (is_good_band if len(is_good_band) else 1)
    wavelengths = _read_wavelengths(fields, shape[2], file, notes)
    return Header(
        file,
        shape,
        dtype,
        str(fields.get("interleave", "bsq")).lower(),
        np.nan_to_num(wavelengths),
        offset=field_integer(fields, "header offset", file, default=0),
        bad_bands=tuple(np.flatnonzero(is_good_band == 0).tolist()),
        unnamed_bands=tuple(np.flatnonzero(np.isnan(wavelengths)).tolist()),
        ignore=_field_number(fields, "data ignore value", file),
        scale=scale,
        ceiling=2**bit_depth - 1 if holds_raw_counts and bit_depth else None,
        gains=gains,
        offsets=offsets,
        fields=fields,
        notes=tuple(notes),
    )


def layout_fields(shape: Sequence[int], dtype: np.dtype, interleave: str) -> dict[str, str]:
    """Return the ENVI header fields that describe how an array of ``shape`` (lines, samples, bands) is stored."""
    codes = {name: str(code) for code, name in _TYPES.items()}
    return dict(zip(("lines", "samples", "bands"), map(str, shape), strict=True)) | {
        "header offset": "0",
        "file type": "ENVI Standard",
        "data type": codes[dtype.str[1:]],
        "interleave": interleave,
        "byte order": str(int(dtype.str[0] == ">")),
    }


def field_numbers(fields: Fields, key: str, file: Path, count: int | None = None) -> np.ndarray:
    """Parse the header field ``key`` as a list of numbers, which is empty if the field is absent.

    ``count`` is the expected length. It is only used to tell decimal commas from separators.
    """
    value = fields.get(key, [])
    try:
        return read_numbers(value if isinstance(value, str) else " ".join(value), count)
    except ValueError as error:
        raise InputError(f"{file}: {key} must hold numbers ({error}). Correct the header.") from None


def field_integer(fields: Fields, key: str, file: Path, default: int | None = None) -> int:
    """Parse the header field ``key`` as an integer. A missing field is refused unless there is a ``default``."""
    value = _field_number(fields, key, file)
    if value is None and default is not None:
        return default
    if value is None or not value.is_integer():
        raise InputError(f"{file} needs a whole number for {key!r}. Correct the header.")
    return int(value)


@contextmanager
def open_envi_writer(
    file: Path | str, shape: Sequence[int], dtype: Any, fields: Mapping[str, Any]
) -> Iterator[Any]:
    """Write an ENVI cube piece by piece: yield a function that appends an array (some lines, samples, bands).

    ``file`` is the header, and the data file has the same name with ``.img``. ``shape`` is that of the whole cube,
    and ``fields`` are further header fields. Both files appear only if the block raises no error.
    """
    file = Path(file)
    stored = np.dtype(dtype).newbyteorder("<")
    layout = layout_fields(shape, stored, "bil")
    text = "".join(f"{key} = {_format_value(value)}\n" for key, value in {**layout, **fields}.items())
    with (
        atomic_write(file) as header,
        atomic_write(file.with_suffix(".img")) as data,
        data.open("wb") as handle,
    ):
        header.write_text("ENVI\n" + text, encoding="utf-8")
        yield lambda piece: handle.write(np.ascontiguousarray(piece.transpose(0, 2, 1), stored).data)


def write_envi(
    file: Path | str, values: np.ndarray, wavelengths: Any, fields: Mapping[str, Any] | None = None
) -> None:
    """Write ``values`` (lines, samples, bands) as an ENVI cube: the header ``file`` and its ``.img``.

    ``wavelengths`` are in nm, and ``fields`` are further header fields.
    """
    axis = {"wavelength units": "nm", "wavelength": np.asarray(wavelengths).tolist()}
    with open_envi_writer(file, values.shape, values.dtype, {**(fields or {}), **axis}) as append:
        for line in values:
            append(line[None])


def _format_value(value: Any) -> str:
    """Format a value for an ENVI header. A list becomes ``{a, b}``."""
    if not isinstance(value, list):
        return str(value)
    # ENVI has no quoting, so an item cannot hold commas or braces.
    return "{" + ", ".join(re.sub(r"[,{}\s]+", " ", str(item)).strip() for item in value) + "}"


def _parse_fields(text: str, file: Path) -> dict[str, str | list[str]]:
    """Parse the ``key = value`` and ``key = {a, b}`` entries of a header. Keys become lower case."""
    text = re.sub(r"(?m)^;(?=Exposure \(ms\) =)", "", text)  # Headwall writes its settings as comments
    text = re.sub(r"(?m)^[ \t]*;.*\n?", "", text)
    fields: dict[str, str | list[str]] = {}
    for entry in _ENTRY.finditer(text):
        key = " ".join(entry[1].lower().split())
        if entry[2] is None:
            fields[key] = entry[4].partition(";")[0].strip()
        elif not entry[3]:
            raise InputError(f"{file} has a '{{' that is never closed. Correct the header.")
        elif _UNSPLIT_KEYS.fullmatch(key):
            fields[key] = entry[2].strip()
        else:
            fields[key] = [item.strip() for item in entry[2].strip().removesuffix(",").split(",")]
    return {key: value for key, value in fields.items() if any(value)}


def _field_number(fields: Fields, key: str, file: Path) -> float | None:
    """Parse the header field ``key`` as a single number; None if it is absent."""
    found = field_numbers(fields, key, file, 1)
    if len(found) > 1:
        raise InputError(
            f"{file} has {len(found)} values for {key!r}, where one is expected. Correct the header."
        )
    return float(found[0]) if len(found) else None


def _read_gains(fields: Fields, bands: int, scale: float | None, file: Path) -> tuple[Any, Any, float | None]:
    """Return a header's gains (bands,), its offsets, and the reflectance scale factor to apply after them.

    Gains to reflectance are preferred to gains to radiance. Without either, the result is ``(None, 0.0, scale)``.
    """
    for kind, unit in (("data reflectance", 1.0), ("data", scale)):
        gains = field_numbers(fields, f"{kind} gain values", file, bands)
        offsets = field_numbers(fields, f"{kind} offset values", file, bands)
        if {len(gains), len(offsets)} - {0, 1, bands} or not np.isfinite([*gains, *offsets]).all():
            raise InputError(
                f"{file} needs {bands} {kind} gain and offset values, one for each band. Correct the header."
            )
        if (gains != 1).any() or offsets.any():
            gains = np.resize(gains if len(gains) else 1.0, min(bands, MAX_BANDS))
            return gains, np.resize(offsets if len(offsets) else 0.0, len(gains)), unit
    return None, 0.0, scale


def _read_wavelengths(fields: Fields, bands: int, file: Path, notes: list[str]) -> np.ndarray:
    """Return a header's wavelengths (bands,) in nm: from its list, or else its band names, or else 1, 2, 3, ...

    A band whose name gives no wavelength, though the other names do, gets NaN. Assumptions are appended to ``notes``.
    """
    listed = field_numbers(fields, "wavelength", file, bands)
    band_numbers = np.arange(1.0, min(bands, MAX_BANDS) + 1)
    stated = str(fields.get("wavelength units", "")).lower()
    if not len(listed) or (stated in _NO_UNIT and np.array_equal(listed, band_numbers)):
        names = fields.get("band names", [])
        names = [names] if isinstance(names, str) else names
        named = wavelengths_from_names(names, notes) if len(names) == bands else None
        if named is not None:
            return named
        notes.append(NUMBERED_BANDS_NOTE)
        return band_numbers
    if not (np.isfinite(listed) & (listed > 0)).all():
        raise InputError(f"{file} lists a wavelength that is not above zero. Correct the header.")
    unit = parse_unit_field(stated)
    if stated in _NO_UNIT:
        unit = unit_in_heading(str(fields.get("z plot titles", "")))
    elif not unit:
        raise InputError(
            f"{file} has the unknown wavelength units {stated!r}. Change them to nm, micrometers or wavenumber."
        )
    if not unit:
        is_small = listed.max() < 30 and (listed % 1).any()
        unit = "um" if is_small else "nm"
        notes.append(
            f"The wavelength unit is unknown: {'micrometres' if is_small else 'nanometres'} are assumed."
        )
    return to_nanometres(listed, unit, notes, "wavelengths").round(6)
