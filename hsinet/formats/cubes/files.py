"""Open a cube by the name of its header or of its data file, and convert it to ENVI."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, check_choice, first_few
from hsinet.formats.atomic import resolve_output_path
from hsinet.formats.cubes.band_names import wavelength_from_name
from hsinet.formats.cubes.cube import Cube, Header, PackedCube, exposure_settings, is_radiance
from hsinet.formats.cubes.envi import (
    NUMBERED_BANDS_NOTE,
    field_integer,
    field_numbers,
    header_from_fields,
    layout_fields,
    parse_envi,
    write_envi,
)
from hsinet.formats.cubes.gdal import envi_georeference_fields
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES, is_tiff_cube, open_tiff
from hsinet.formats.matlab import is_matlab_cube, open_matlab_cube
from hsinet.formats.text import instrument_lines

MAX_HEADER_BYTES = 1_000_000
DATA_SUFFIXES = (
    "", ".raw", ".img", ".dat", ".bil", ".bip", ".bsq", ".bin", ".hyspex", ".cube", ".spec", ".sli",
)  # fmt: skip
_COPIED_FIELDS = ("band names", "sensor type", "vimg1", "vimg2")  # `convert` keeps these as they are


def open_cube(file: Path | str) -> Cube:
    """Open an ENVI, PSI, TIFF or MATLAB cube, given its header or its data file. Pixels are read later, on demand."""
    file = Path(file)
    if not file.is_file():
        raise InputError(f"There is no file {file}. Check the path.")
    header_file = find_header(file)
    if header_file is None:
        if file.suffix.lower() in TIFF_SUFFIXES:
            return open_tiff(file)
        if file.suffix.lower() == ".mat":
            return open_matlab_cube(file)
        tried = dict.fromkeys([f"{file.name}.hdr", f"{file.stem}.hdr"])
        raise InputError(
            f"{file} has no header beside it. Tried {first_few(tried)}. Copy the scan's .hdr file into the same folder."
        )
    header = read_header(header_file)
    if "tiff" in str(header.fields.get("file type")).lower():
        data = _find_data_file(header, ("", *TIFF_SUFFIXES)) if file == header_file else file
        cube = open_tiff(data, header.fields)
        return replace(cube, header=replace(cube.header, file=header_file))
    return Cube(header, _find_data_file(header) if file == header_file else file)


def with_wavelengths(header: Header, band_wavelengths: Sequence[float | str]) -> Header:
    """Return the header with the user's ``band_wavelengths``: for each band, a number in nm or a colour's name."""
    if len(band_wavelengths) != header.shape[2]:
        raise InputError(
            f"{header.file} has {header.shape[2]} bands, and band_wavelengths= lists {len(band_wavelengths)}. "
            "List one for each band, in the file's order."
        )
    nm = [wavelength_from_name(band) if isinstance(band, str) else band for band in band_wavelengths]
    # Earlier notes about missing or assumed wavelengths no longer apply.
    notes = tuple(note for note in header.notes if "wavelength" not in note)
    return replace(header, wavelengths=np.array(nm, float), unnamed_bands=(), white=None, notes=notes)


def orient_band_axis(stack: Cube, band_axis: str | None, listed: int = 0) -> Cube:
    """Return a multi-page TIFF cube with the right axis as its bands. Any other cube is returned unchanged.

    Args:
        stack: The cube as it was opened, with one band for each page.
        band_axis: ``first`` if the pages are the bands, ``last`` if they are the lines, or None to go by the file.
        listed: The number of wavelengths that the user gave, which may also show the axis.
    """
    header = stack.header
    if header.band_axis is None:
        return stack
    height, width, pages = header.shape
    band_axis = band_axis or header.band_axis
    if band_axis == "unknown":
        count = listed or (0 if NUMBERED_BANDS_NOTE in header.notes else pages)
        # The number of wavelengths must match exactly one of the two axes.
        if (count == pages) == (count == width):
            raise InputError(
                f"{header.file} holds an array of {pages} × {height} × {width}, but does not say which axis has "
                f"the bands. Add band_axis=first for {pages} bands, or band_axis=last for {width}."
            )
        band_axis = "first" if count == pages else "last"
    if band_axis == "first":
        return stack
    fields = {key: value for key, value in header.fields.items() if key == "data ignore value"}
    transposed = header_from_fields(
        fields | layout_fields((pages, height, width), header.dtype, "bip"), header.file
    )
    return PackedCube(transposed, stack.data, lambda: stack.values().transpose(2, 0, 1))


def find_header(file: Path) -> Path | None:
    """Return the ``.hdr`` file of a cube, given that header or the cube's data file; None for any other file."""
    if file.suffix.lower() == ".hdr":
        return file
    is_tiff = file.suffix.lower() in TIFF_SUFFIXES
    stems = [file.name, file.stem] if is_tiff or file.suffix.lower() in DATA_SUFFIXES else [file.name]
    for stem in stems:
        for suffix in (".hdr", ".HDR"):
            header = file.with_name(stem + suffix)
            if header.is_file() and (not is_tiff or _has_file_type(header, "tiff")):
                return header
    return None


def _has_file_type(header: Path, file_type: str) -> bool:
    """Whether the ``file type`` line of an ENVI header contains ``file_type``. The other lines are not parsed."""
    if not header.is_file():
        return False
    with header.open("rb") as handle:
        text = "\n".join(instrument_lines(handle.read(MAX_HEADER_BYTES)))
    return re.search(rf"(?im)^[ \t]*file +type *=.*{file_type}", text) is not None


def is_cube(file: Path) -> bool:
    """Whether a file is a cube, or the header or the data of one."""
    if header := find_header(file):
        return not _has_file_type(header, "spectral library")
    return is_tiff_cube(file) or is_matlab_cube(file)


def cube_name(header: Path) -> str:
    """Return a cube's name from its header's path: ``a`` for both ``a.hdr`` and ``a.bil.hdr``."""
    inner = Path(header.stem)
    return inner.stem if inner.suffix.lower() in DATA_SUFFIXES + TIFF_SUFFIXES else inner.name


def read_header(file: Path | str) -> Header:
    """Read an ENVI or PSI header. Its data file need not exist."""
    file = Path(file)
    size = file.stat().st_size
    if size > MAX_HEADER_BYTES:
        raise InputError(
            f"{file} holds {size:,} bytes, but a header may hold at most {MAX_HEADER_BYTES:,}. Check that it is the "
            "scan's text header, and not its data file."
        )
    return _parse_header(file.read_bytes(), file)


@lru_cache(maxsize=1024)
def _parse_header(content: bytes, file: Path) -> Header:
    """Parse the bytes of an ENVI or PSI header that were read from ``file``."""
    text = "\n".join(instrument_lines(content)).strip()
    if text[:4].upper() == "ENVI":
        return parse_envi("ENVI" + text[4:] + "\n", file)
    if re.search(r"(?im)^[ \t]*NROWS\s", text):
        return _parse_psi(text, file)
    raise InputError(
        f"{file} is not an ENVI or PSI header: it neither starts with ENVI nor has a line NROWS. Copy the header "
        "from the camera's computer again."
    )


def _parse_psi(text: str, file: Path) -> Header:
    """Parse the text of a cube's header from PlantScreen, the imaging system of Photon Systems Instruments (PSI)."""
    # The instrument's computer may write decimal commas.
    keys, *listed = re.split(r"(?m)^[ \t]*wavelengths(?:_end)?[ \t]*$", text.lower().replace(",", "."))
    if not listed:
        raise InputError(f"{file} has no WAVELENGTHS list. Export the scan from PlantScreen again.")
    fields = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]+(\S+)", keys + "".join(listed[1:])))
    shape = (
        field_integer(fields, "nrows", file),
        field_integer(fields, "ncols", file),
        field_integer(fields, "nbands", file),
    )
    bits = field_integer(fields, "nbits", file)
    if not 8 <= bits <= 16:
        raise InputError(f"{file} has NBITS {bits}, but hsinet reads only 8 to 16 bits. Correct the header.")
    byte_order = "<" if fields.get("byteorder", "i") == "i" else ">"
    dtype = np.dtype("u1" if bits == 8 else f"{byte_order}u2")
    row_bytes = shape[1] * dtype.itemsize
    for key, expected in {
        "bandgapbytes": 0,
        "bandrowbytes": row_bytes,
        "totalrowbytes": row_bytes * shape[2],
    }.items():
        if field_integer(fields, key, file, default=expected) != expected:
            raise InputError(
                f"{file} has {key.upper()} {fields[key]}, where NCOLS, NBANDS and NBITS imply {expected}. "
                "hsinet does not read padded rows. Correct the header, or export the scan again."
            )
    wavelengths = field_numbers({"WAVELENGTHS": listed[0]}, "WAVELENGTHS", file, shape[2])
    return Header(
        file, shape, dtype, fields.get("layout", "bil"), wavelengths, ceiling=2**bits - 1, fields=fields
    )


def convert(
    scan: Path | str, *, out: Path | str, band_axis: str | None = None, overwrite: bool = False
) -> None:
    """Copy a cube of any readable format, with its values unchanged, to the ENVI header ``out`` and its ``.img``.

    Args:
        scan: The cube's header or its data file.
        out: The header to write.
        band_axis: ``first`` or ``last``, for a TIFF that does not say which axis has the bands.
        overwrite: Replace a cube at ``out``.
    """
    check_choice("band_axis", band_axis, (None, "first", "last"))
    cube = orient_band_axis(open_cube(scan), band_axis)
    out = Path(out)
    check_cube_output(out, overwrite, sources=[cube])
    header = cube.header
    optional = {
        "bit depth": header.ceiling and int(header.ceiling).bit_length(),
        "reflectance scale factor": header.scale,
        "data ignore value": header.ignore,
        "bbl": [int(i not in header.bad_bands) for i in range(header.shape[2])] if header.bad_bands else None,
        "data gain values": None if header.gains is None else header.gains.tolist(),
        "data offset values": None if header.gains is None else np.ravel(header.offsets).tolist(),
        "data units": "radiance" if is_radiance(header) else None,
        **envi_georeference_fields(header),
        **{key: header.fields[key] for key in _COPIED_FIELDS if key in header.fields},
        **exposure_settings(header),
    }
    fields = {key: value for key, value in optional.items() if value is not None}
    # A list of wavelengths can have no gap. So if a band has none, the copied band names give them instead.
    write_envi(out, cube.values(), [] if header.unnamed_bands else header.wavelengths, fields)


def check_cube_output(out: Path, overwrite: bool, sources: list[Cube]) -> None:
    """Refuse to write the cube ``out`` over one of its ``sources``, or over any other file without ``overwrite``."""
    if out.suffix.lower() != ".hdr":
        raise InputError(f"{out} must end in .hdr, because it names the ENVI header. Choose another --out.")
    resolve_output_path(out)
    for file in filter(Path.exists, (out, out.with_suffix(".img"))):
        if any(file.samefile(part) for cube in sources for part in (cube.header.file, cube.data)):
            raise InputError(f"{file} is part of the scan itself. Choose another --out.")
        if not overwrite:
            raise InputError(f"{file} exists. Choose another --out, or add --overwrite.")


def _find_data_file(header: Header, suffixes: tuple[str, ...] = DATA_SUFFIXES) -> Path:
    """Find the data file beside a header. Of several, the one whose size matches the header is chosen.

    The cube is refused if there is no data file, or if several have the right size.
    """
    folder = header.file.parent
    stem = header.file.stem
    names = [stem + suffix for suffix in suffixes]
    capitals = [stem + suffix.upper() for suffix in suffixes]
    for spelling in (names, capitals):
        # Strings are used because making Path objects here would take a tenth of the time for many scans.
        found = [folder / name for name in spelling if os.path.isfile(f"{folder}/{name}")]  # noqa: PTH113
        fitting = [file for file in found if file.stat().st_size == header.file_size]
        if len(fitting) > 1:
            raise InputError(
                f"{header.file} fits several data files: {first_few(f.name for f in fitting)}. Name the data file "
                "instead of the header."
            )
        if found:
            return (fitting or found)[0]
    raise InputError(
        f"{header.file} has no data file beside it. Tried {first_few(names, most=len(names))}. Copy the scan's "
        "data file into the same folder."
    )
