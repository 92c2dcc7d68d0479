"""Read the binary formats of spectrometers: ASD, Bruker OPUS and GRAMS .spc.

The .spc reader follows Galactic's "Universal Data Format Specification" (1997). It reads the old form of that format
too, which the maintained packages on PyPI do not.
"""

import struct
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import could_be_wavelengths, to_nanometres
from hsinet.formats.numbers import fills_to_nan
from hsinet.formats.spectrometers.spectrum import (
    Spectrum,
    damaged_file_error,
    divide_by_white,
    scale_to_fractions,
)

# ASD

_ASD_TAGS = (b"ASD", *(b"as%d" % version for version in range(2, 9)))
_ASD_HEADER = struct.Struct(
    "<186x B 4x f f B 4x H 238x f f 32x"
)  # kind, first nm, step, format, bands, joins
_ASD_REFERENCE = struct.Struct("<h 16x H")  # whether one was taken, the length of its description
_ASD_NUMBER_FORMATS = {0: "<f4", 2: "<f8"}
_ASD_QUANTITIES = {1: "reflectance", 2: "radiance", 4: "irradiance", 6: "transmittance", 8: "absorbance"}


def read_asd(raw: bytes, path: Path) -> list[Spectrum]:
    """Read the spectrum of an ASD file. If the file has a white reference, the sample's readings are divided by it."""
    if raw[:3] not in _ASD_TAGS:
        raise InputError(
            f"{path} has the version tag {raw[:3].decode('latin-1')!r}, and hsinet reads the ASD versions "
            "'ASD' and 'as2' to 'as8'. Export its spectrum as text."
        )

    def read_bytes(start: int, size: int) -> bytes:
        """Return ``size`` bytes of the file from the offset ``start``, or refuse a file that is too short."""
        if len(raw) < start + size:
            raise damaged_file_error(
                path, f"it ends after {len(raw)} bytes, but should have at least {start + size}"
            )
        return raw[start : start + size]

    kind, first, step, code, count, *joins = _ASD_HEADER.unpack(read_bytes(0, _ASD_HEADER.size))
    if code not in _ASD_NUMBER_FORMATS:
        raise damaged_file_error(path, f"its number format ({code}) is unknown")
    dtype = np.dtype(_ASD_NUMBER_FORMATS[code])
    size = count * dtype.itemsize
    nm = first + step * np.arange(count)
    values = np.frombuffer(read_bytes(_ASD_HEADER.size, size), dtype).astype(float)
    quantity = _ASD_QUANTITIES.get(kind, "counts")
    if raw[:3] != b"ASD":  # later versions store counts, whatever kind they declare
        end = _ASD_HEADER.size + size
        has_reference, description_bytes = _ASD_REFERENCE.unpack(read_bytes(end, _ASD_REFERENCE.size))
        quantity = "counts"
        if has_reference:
            white = np.frombuffer(
                read_bytes(end + _ASD_REFERENCE.size + description_bytes, size), dtype
            ).astype(float)
            values, quantity = divide_by_white(values, white), "transmittance" if kind == 6 else "reflectance"
    if quantity == "counts":
        note = "The file has no white reference, so its values are raw counts, not reflectance."
        return [Spectrum(path.stem, nm, values, quantity, [note])]
    # A join is the wavelength at which one detector ends. An instrument with one detector states joins outside its
    # range, and those are dropped.
    inside = {join for join in joins if min((nm <= join).sum(), (nm > join).sum()) >= 2}
    return [Spectrum(path.stem, nm, values, quantity, joins=tuple(sorted(inside)))]


# Bruker OPUS

OPUS_MAGIC = b"\x0a\x0a\xfe\xfe"
_OPUS_QUANTITIES = {"a": "absorbance", "r": "reflectance", "t": "transmittance", "logr": "absorbance"}
_MAX_OPUS_BLOCKS = 1000


def read_opus(raw: bytes, path: Path) -> list[Spectrum]:
    """Read the spectrum of a Bruker OPUS file. Of several versions, it reads the last, as OPUS does."""
    import brukeropus

    _check_opus_sizes(raw, path)
    try:
        file = brukeropus.read_opus(str(path))
        key = next((key for key in _OPUS_QUANTITIES if key in file.data_keys), None)
        if key is not None:
            block = getattr(file, key)
            nm = block.wl * 1000
            values = block.y.astype(float)
    except Exception as error:  # the library has no exception of its own for a damaged file
        raise damaged_file_error(path, "its OPUS blocks are damaged") from error
    if key is None:
        raise InputError(
            f"{path} holds no single absorbance, reflectance or transmittance spectrum "
            f"(its blocks: {first_few(file.all_data_keys) or 'none'}). In OPUS, save one such spectrum in a file "
            "of its own."
        )
    if len(nm) != len(values):
        raise damaged_file_error(path, f"it declares {len(nm)} points and holds {len(values)}")
    notes = []
    if f"{key}_2" in file.data_keys:
        notes.append("The file holds several versions of the spectrum. The last one is read.")
    return [Spectrum(path.stem, nm, values, _OPUS_QUANTITIES[key], notes)]


def _check_opus_sizes(raw: bytes, path: Path) -> None:
    """Refuse an OPUS file that declares more blocks or points than it holds.

    brukeropus trusts those counts, so it would read a truncated file or fill the memory.
    """
    # The header gives the offset and the length of the directory of blocks, which has 12 bytes for each block.
    start, _, count = struct.unpack_from("<3I", raw.ljust(24, b"\xff"), 12)
    entries = raw[start : start + 12 * count]
    if count > _MAX_OPUS_BLOCKS or len(entries) < 12 * count:
        raise damaged_file_error(path, "its directory of blocks is damaged")
    if any(offset + 4 * words > len(raw) for words, offset in struct.iter_unpack("<4xII", entries)):
        raise damaged_file_error(path, f"it ends after {len(raw)} bytes, before its last block does")
    for after in raw.split(b"NPT\0")[1:]:  # the parameter NPT is the number of points
        if int.from_bytes(after[4:8], "little") > len(raw):
            raise damaged_file_error(path, "it declares more points than it has bytes")


# GRAMS .spc

# The second byte of a file gives its version.
_LITTLE_ENDIAN = b"K"
_BIG_ENDIAN = b"L"
_OLD_FORMAT = b"M"
# The bits of the first byte.
_SHORT = 0x01  # values have 16 bits
_SEVERAL = 0x04  # there are several subfiles
_OWN_AXES = 0x40  # each subfile lists its own axis
_LISTED_AXIS = 0x80  # the axis is listed, and not evenly spaced
_FLOAT = -128  # as the exponent, this means that values are floats
_SUBHEADER_BYTES = 32
_MAX_SPC_SPECTRA = 100_000
_SPC_UNITS = {0: "", 1: "cm-1", 2: "um", 3: "nm"}
_SPC_QUANTITIES = {2: "absorbance", 10: "absorbance", 128: "transmittance", 129: "reflectance"}


def read_spc(raw: bytes, path: Path) -> list[Spectrum]:
    """Read a GRAMS .spc file, with one spectrum for each subfile. Several are named ``stem_1``, ``stem_2``, ..."""
    version = raw[1:2]
    position = 0
    if version not in (_LITTLE_ENDIAN, _BIG_ENDIAN, _OLD_FORMAT):
        raise InputError(
            f"{path} is not a GRAMS SPC file: Shimadzu and others use .spc for formats of their own. "
            "Export it as text or JCAMP-DX."
        )
    order = ">" if version == _BIG_ENDIAN else "<"

    def read_next(size: int) -> bytes:
        """Return the next ``size`` bytes of the file and move past them, or refuse a file that is too short."""
        nonlocal position
        if not 0 < size <= len(raw) - position:
            raise damaged_file_error(path, f"it ends after {len(raw)} bytes, or declares no points")
        position += size
        return raw[position - size : position]

    if version == _OLD_FORMAT:
        flags, exponent, stated, first, last, x_code, y_code = struct.unpack("<Bxh3f2B206x", read_next(224))
        points = int(stated) if 0 < stated < len(raw) else 0
        count = (len(raw) - position) // (_SUBHEADER_BYTES + points * (2 if flags & _SHORT else 4))
        flags &= _SHORT | _SEVERAL
    else:
        header = struct.unpack(f"{order}B2xbI2dI2B482x", read_next(512))
        flags, exponent, points, first, last, count, x_code, y_code = header
    if x_code not in _SPC_UNITS:
        raise InputError(
            f"{path} has an x axis of type {x_code}, which is neither wavelengths nor wavenumbers. Export the "
            "spectrum over nm or cm-1."
        )
    if not flags & _SEVERAL:
        count = 1
    if not 0 < count <= _MAX_SPC_SPECTRA:
        raise damaged_file_error(
            path, f"it declares {count:,} spectra, and hsinet reads 1 to {_MAX_SPC_SPECTRA:,}"
        )
    if flags & _LISTED_AXIS and not flags & _OWN_AXES:
        axis = np.frombuffer(read_next(4 * points), f"{order}f4").astype(float)
    else:
        axis = np.linspace(first, last, 0 if flags & _OWN_AXES else min(points, len(raw)))
    spectra = []
    for number in range(1, count + 1):
        own_exponent, own_points = struct.unpack(f"{order}xb14xI12x", read_next(_SUBHEADER_BYTES))
        if flags & _OWN_AXES:
            axis = np.frombuffer(read_next(4 * own_points), f"{order}f4").astype(float)
        power = own_exponent if flags & _SEVERAL and exponent != _FLOAT else exponent
        integer_type = "i2" if flags & _SHORT else "i4"
        dtype = np.dtype(order + ("f4" if power == _FLOAT else integer_type))
        values = np.frombuffer(read_next(dtype.itemsize * len(axis)), dtype)
        if version == _OLD_FORMAT and dtype == "<i4":  # the high half of each number comes first
            values = values.view("<u2").reshape(-1, 2)[:, ::-1].ravel().view(dtype)
        bits = 8 * dtype.itemsize
        # Integers are fixed-point numbers: value = integer × 2^(exponent − bits).
        values = fills_to_nan(values) if power == _FLOAT else np.ldexp(values.astype(float), power - bits)
        if not could_be_wavelengths(axis, _SPC_UNITS[x_code]):
            raise damaged_file_error(path, "its x axis holds no wavelengths")
        values, quantity, notes = scale_to_fractions(
            values, _SPC_QUANTITIES.get(y_code, ""), path, "export it as a table"
        )
        nm = to_nanometres(axis, _SPC_UNITS[x_code], [] if x_code else notes, "wavelengths")
        spectra.append(
            Spectrum(f"{path.stem}_{number}" if count > 1 else path.stem, nm, values, quantity, notes)
        )
    return spectra
