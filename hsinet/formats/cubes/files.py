"""Open a cube by the name of its header or of its data file, and convert it to ENVI."""

from functools import lru_cache
from pathlib import Path

from hsinet.errors import InputError, some
from hsinet.formats.cubes.cube import Cube, Header
from hsinet.formats.cubes.envi import parse_envi, write_envi
from hsinet.formats.cubes.psi import is_psi, parse_psi
from hsinet.formats.text import instrument_lines

MOST_HEADER_BYTES = 1_000_000
DATA_SUFFIXES = ("", ".raw", ".img", ".dat", ".bil", ".bip", ".bsq", ".bin", ".hyspex", ".cube", ".spec")


def header_of(file: Path) -> Path | None:
    """The header that belongs to a file of a cube, or None for any other file."""
    if file.suffix.lower() == ".hdr":
        return file
    stems = [file.name, file.stem] if file.suffix.lower() in DATA_SUFFIXES else [file.name]
    tried = (file.with_name(stem + suffix) for stem in stems for suffix in (".hdr", ".HDR"))
    return next(filter(Path.is_file, tried), None)


def cube_name(header: Path) -> str:
    """``a`` for both ``a.hdr`` and ``a.bil.hdr``."""
    inner = Path(header.stem)
    return inner.stem if inner.suffix.lower() in DATA_SUFFIXES else inner.name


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
    if is_psi(text):
        return parse_psi(text, file)
    raise InputError(f"{file} is not an ENVI or PSI header: text that starts with ENVI or holds NROWS.")


def open_cube(file: Path | str) -> Cube:
    """The cube that a header or a data file belongs to. No pixel is read yet."""
    file = Path(file)
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    if (header_file := header_of(file)) is None:
        tried = dict.fromkeys([f"{file.name}.hdr", f"{file.stem}.hdr"])
        raise InputError(f"{file} has no header beside it. Tried {some(tried)}.")
    header = read_header(header_file)
    return Cube(header, _data_of(header) if file == header_file else file)


def convert(scan: Path | str, *, out: Path | str, overwrite: bool = False) -> None:
    """Copy a PSI cube, value for value, to the ENVI header ``out`` and its ``.img``.

    Args:
        scan: The cube's header or its data file.
        out: The header to write.
        overwrite: Replace a cube at ``out``.
    """
    cube, out = open_cube(scan), Path(out)
    check_free(out, overwrite, sources=[cube])
    header = cube.header
    optional = {
        "bit depth": header.ceiling and int(header.ceiling).bit_length(),
        "reflectance scale factor": header.scale,
        "data ignore value": header.ignore,
        "bbl": [int(i not in header.bad_bands) for i in range(header.shape[2])] if header.bad_bands else None,
    }
    write_envi(out, cube.values(), header.wavelengths, {k: v for k, v in optional.items() if v is not None})


def check_free(out: Path, overwrite: bool, sources: list[Cube]) -> None:
    """Refuse to write a cube over one that it is made from, or over any file unasked."""
    if out.suffix.lower() != ".hdr":
        raise InputError(f"{out} must end in .hdr: it names the ENVI header.")
    for file in filter(Path.exists, (out, out.with_suffix(".img"))):
        if any(file.samefile(part) for cube in sources for part in (cube.header.file, cube.data)):
            raise InputError(f"{file} is part of the scan itself. Choose another --out.")
        if not overwrite:
            raise InputError(f"{file} exists. Choose another --out, or add --overwrite.")


def _data_of(header: Header) -> Path:
    names = [header.file.stem + suffix for suffix in DATA_SUFFIXES]
    capitals = [header.file.stem + suffix.upper() for suffix in DATA_SUFFIXES]
    for spelling in (names, capitals):
        found = [file for name in spelling if (file := header.file.with_name(name)).is_file()]
        fitting = [file for file in found if file.stat().st_size == header.file_size]
        if len(fitting) > 1:
            raise InputError(
                f"{header.file} fits {some(f.name for f in fitting)}. Name the data file instead."
            )
        if found:
            return (fitting or found)[0]
    raise InputError(f"{header.file} has no data file beside it. Tried {some(names, most=len(names))}.")
