"""Open a cube by the name of its header or of its data file, and convert it to ENVI."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, one_of, some
from hsinet.formats.atomic import destination
from hsinet.formats.cubes.band_names import named_wavelength
from hsinet.formats.cubes.cube import Cube, Header, PackedCube, exposure_settings, is_radiance
from hsinet.formats.cubes.envi import (
    NUMBERED,
    header_from,
    layout_fields,
    numbers,
    parse_envi,
    whole,
    write_envi,
)
from hsinet.formats.cubes.gdal import envi_place_fields
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES, is_tiff_cube, open_tiff
from hsinet.formats.matlab import is_matlab_cube, open_matlab_cube
from hsinet.formats.text import instrument_lines

MOST_HEADER_BYTES = 1_000_000
DATA_SUFFIXES = (
    "",
    ".raw",
    ".img",
    ".dat",
    ".bil",
    ".bip",
    ".bsq",
    ".bin",
    ".hyspex",
    ".cube",
    ".spec",
    ".sli",
)
_COPIED = ("band names", "sensor type", "vimg1", "vimg2")


def open_cube(file: Path | str) -> Cube:
    """The cube that a header or a data file belongs to. No pixel is read yet."""
    file = Path(file)
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    if (header_file := header_of(file)) is None:
        if file.suffix.lower() in TIFF_SUFFIXES:
            return open_tiff(file)
        if file.suffix.lower() == ".mat":
            return open_matlab_cube(file)
        tried = dict.fromkeys([f"{file.name}.hdr", f"{file.stem}.hdr"])
        raise InputError(f"{file} has no header beside it. Tried {some(tried)}.")
    header = read_header(header_file)
    if "tiff" in str(header.fields.get("file type")).lower():
        cube = open_tiff(
            _data_of(header, ("", *TIFF_SUFFIXES)) if file == header_file else file, header.fields
        )
        return replace(cube, header=replace(cube.header, file=header_file))
    return Cube(header, _data_of(header) if file == header_file else file)


def with_wavelengths(header: Header, band_wavelengths: Sequence[float | str]) -> Header:
    """The header with the wavelength in nm, or the colour, that the user gives for each band."""
    if len(band_wavelengths) != header.shape[2]:
        raise InputError(
            f"{header.file} has {header.shape[2]} bands, and band_wavelengths= lists {len(band_wavelengths)}. "
            "List one for each band, in the file's order."
        )
    nm = [named_wavelength(band) if isinstance(band, str) else band for band in band_wavelengths]
    notes = tuple(note for note in header.notes if "wavelength" not in note)
    return replace(header, wavelengths=np.array(nm, float), unnamed_bands=(), white=None, notes=notes)


def along_band_axis(stack: Cube, band_axis: str | None, listed: int = 0) -> Cube:
    """A TIFF of several pages with the right axis as its bands. Any other cube is returned as it is.

    Args:
        band_axis: ``first`` if the pages are the bands, and ``last`` if they are the lines. None asks the file.
        listed: The number of wavelengths that the user gave, which may tell the axis too.
    """
    header = stack.header
    if header.band_axis is None:
        return stack
    height, width, pages = header.shape
    band_axis = band_axis or header.band_axis
    if band_axis == "unknown":
        count = listed or (0 if NUMBERED in header.notes else pages)
        if (count == pages) == (count == width):
            raise InputError(
                f"{header.file} holds an array of {pages} × {height} × {width}, and does not say which axis has "
                f"the bands. Add band_axis=first for {pages} bands, or band_axis=last for {width}."
            )
        band_axis = "first" if count == pages else "last"
    if band_axis == "first":
        return stack
    fields = {key: value for key, value in header.fields.items() if key == "data ignore value"}
    turned = header_from(fields | layout_fields((pages, height, width), header.dtype, "bip"), header.file)
    return PackedCube(turned, stack.data, lambda: stack.values().transpose(2, 0, 1))


def header_of(file: Path) -> Path | None:
    """The header that belongs to a file of a cube, or None for any other file."""
    if file.suffix.lower() == ".hdr":
        return file
    tiff = file.suffix.lower() in TIFF_SUFFIXES
    stems = [file.name, file.stem] if tiff or file.suffix.lower() in DATA_SUFFIXES else [file.name]
    tried = (file.with_name(stem + suffix) for stem in stems for suffix in (".hdr", ".HDR"))
    return next((found for found in tried if found.is_file() and (not tiff or has_type(found, "tiff"))), None)


def has_type(header: Path, file_type: str) -> bool:
    """Whether a header's ``file type`` has these words. It may be damaged otherwise."""
    if not header.is_file():
        return False
    with header.open("rb") as handle:
        text = "\n".join(instrument_lines(handle.read(MOST_HEADER_BYTES)))
    return re.search(rf"(?im)^[ \t]*file +type *=.*{file_type}", text) is not None


def is_cube(file: Path) -> bool:
    """Whether a file is a cube, or the header or the data of one."""
    if header := header_of(file):
        return not has_type(header, "spectral library")
    return is_tiff_cube(file) or is_matlab_cube(file)


def cube_name(header: Path) -> str:
    """``a`` for both ``a.hdr`` and ``a.bil.hdr``."""
    inner = Path(header.stem)
    return inner.stem if inner.suffix.lower() in DATA_SUFFIXES + TIFF_SUFFIXES else inner.name


def read_header(file: Path | str) -> Header:
    """An ENVI or PSI header, with or without its data."""
    file = Path(file)
    if (size := file.stat().st_size) > MOST_HEADER_BYTES:
        raise InputError(
            f"{file} holds {size:,} bytes, and a header may hold {MOST_HEADER_BYTES:,}. Is it one?"
        )
    return _parsed(file.read_bytes(), file)


@lru_cache(maxsize=1024)
def _parsed(content: bytes, file: Path) -> Header:
    text = "\n".join(instrument_lines(content)).strip()
    if text[:4].upper() == "ENVI":
        return parse_envi("ENVI" + text[4:] + "\n", file)
    if re.search(r"(?im)^[ \t]*NROWS\s", text):
        return _parse_psi(text, file)
    raise InputError(f"{file} is not an ENVI or PSI header: text that starts with ENVI or holds NROWS.")


def _parse_psi(text: str, file: Path) -> Header:
    """The header that PSI's PlantScreen writes."""
    # The instrument's computer may write decimal commas.
    keys, *listed = re.split(r"(?m)^[ \t]*wavelengths(?:_end)?[ \t]*$", text.lower().replace(",", "."))
    if not listed:
        raise InputError(f"{file} has no WAVELENGTHS list. Export the scan from PlantScreen again.")
    fields = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]+(\S+)", keys + "".join(listed[1:])))
    shape = whole(fields, "nrows", file), whole(fields, "ncols", file), whole(fields, "nbands", file)
    if not 8 <= (bits := whole(fields, "nbits", file)) <= 16:
        raise InputError(f"{file} has NBITS {bits}. Only 8 to 16 are known.")
    dtype = np.dtype("u1" if bits == 8 else "<u2" if fields.get("byteorder", "i") == "i" else ">u2")
    row = shape[1] * dtype.itemsize
    for key, plain in {"bandgapbytes": 0, "bandrowbytes": row, "totalrowbytes": row * shape[2]}.items():
        if whole(fields, key, file, default=plain) != plain:
            raise InputError(
                f"{file} has {key.upper()} {fields[key]}, where NCOLS, NBANDS and NBITS imply {plain}. "
                "Padded rows are not read: correct the header, or export the scan again."
            )
    wavelengths = numbers({"WAVELENGTHS": listed[0]}, "WAVELENGTHS", file, shape[2])
    return Header(
        file, shape, dtype, fields.get("layout", "bil"), wavelengths, ceiling=2**bits - 1, fields=fields
    )


def convert(
    scan: Path | str, *, out: Path | str, band_axis: str | None = None, overwrite: bool = False
) -> None:
    """Copy a cube, value for value, to the ENVI header ``out`` and its ``.img``.

    Args:
        scan: The cube's header or its data file.
        out: The header to write.
        band_axis: ``first`` or ``last``, for a TIFF that does not say which axis has the bands.
        overwrite: Replace a cube at ``out``.
    """
    one_of("band_axis", band_axis, (None, "first", "last"))
    cube = along_band_axis(open_cube(scan), band_axis)
    out = Path(out)
    check_free(out, overwrite, sources=[cube])
    header = cube.header
    optional = {
        "bit depth": header.ceiling and int(header.ceiling).bit_length(),
        "reflectance scale factor": header.scale,
        "data ignore value": header.ignore,
        "bbl": [int(i not in header.bad_bands) for i in range(header.shape[2])] if header.bad_bands else None,
        "data gain values": None if header.gains is None else header.gains.tolist(),
        "data offset values": None if header.gains is None else np.ravel(header.offsets).tolist(),
        "data units": "radiance" if is_radiance(header) else None,
        **envi_place_fields(header),
        **{key: header.fields[key] for key in _COPIED if key in header.fields},
        **exposure_settings(header),
    }
    fields = {key: value for key, value in optional.items() if value is not None}
    # The names then say it again, since a list of wavelengths can have no gap.
    write_envi(out, cube.values(), [] if header.unnamed_bands else header.wavelengths, fields)


def check_free(out: Path, overwrite: bool, sources: list[Cube]) -> None:
    """Refuse to write a cube over one that it is made from, or over any file unasked."""
    if out.suffix.lower() != ".hdr":
        raise InputError(f"{out} must end in .hdr: it names the ENVI header.")
    destination(out)
    for file in filter(Path.exists, (out, out.with_suffix(".img"))):
        if any(file.samefile(part) for cube in sources for part in (cube.header.file, cube.data)):
            raise InputError(f"{file} is part of the scan itself. Choose another --out.")
        if not overwrite:
            raise InputError(f"{file} exists. Choose another --out, or add --overwrite.")


def _data_of(header: Header, suffixes: tuple[str, ...] = DATA_SUFFIXES) -> Path:
    folder = header.file.parent
    stem = header.file.stem
    names = [stem + suffix for suffix in suffixes]
    capitals = [stem + suffix.upper() for suffix in suffixes]
    for spelling in (names, capitals):
        # Text, since a batch of scans would spend a tenth of its time on making these paths.
        found = [folder / name for name in spelling if os.path.isfile(f"{folder}/{name}")]  # noqa: PTH113
        fitting = [file for file in found if file.stat().st_size == header.file_size]
        if len(fitting) > 1:
            raise InputError(
                f"{header.file} fits {some(f.name for f in fitting)}. Name the data file instead."
            )
        if found:
            return (fitting or found)[0]
    raise InputError(f"{header.file} has no data file beside it. Tried {some(names, most=len(names))}.")
