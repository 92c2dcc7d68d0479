"""PSI PlantScreen headers: a key, a space and a value on each line, then the list of band centres."""

import re
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import Header
from hsinet.formats.cubes.envi import numbers, whole


def is_psi(text: str) -> bool:
    return re.search(r"(?im)^[ \t]*NROWS\s", text) is not None


def parse_psi(text: str, file: Path) -> Header:
    """The header that ``text``, read from ``file``, declares."""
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
    wavelengths = numbers({"WAVELENGTHS": listed[0]}, "WAVELENGTHS", file)
    return Header(
        file, shape, dtype, fields.get("layout", "bil"), wavelengths, ceiling=2**bits - 1, fields=fields
    )
