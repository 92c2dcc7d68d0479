"""The binary formats of spectrometers: ASD, Bruker OPUS and GRAMS .spc.

Galactic and Thermo GRAMS .spc files ("Universal Data Format Specification", 1997), new and old.

The packages on PyPI that are still kept read only the new form.
"""

import struct
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.bands import could_be_light, nanometres
from hsinet.formats.numbers import without_fills
from hsinet.formats.spectrometers.spectrum import Spectrum, damaged, ratio, scaled

_TAGS = (b"ASD", *(b"as%d" % version for version in range(2, 9)))
_HEADER = struct.Struct("<186x B 4x f f B 4x H 238x f f 32x")  # kind, first nm, step, format, bands, joins
_REFERENCE = struct.Struct("<h 16x H")  # whether one was taken, the length of its description
_FORMATS = {0: "<f4", 2: "<f8"}
_VERSION_1_KINDS = {1: "reflectance", 2: "radiance", 4: "irradiance", 6: "transmittance", 8: "absorbance"}


def read_asd(raw: bytes, path: Path) -> list[Spectrum]:
    if raw[:3] not in _TAGS:
        raise InputError(
            f"{path} has the version tag {raw[:3].decode('latin-1')!r}, and hsinet reads the ASD versions "
            "'ASD' and 'as2' to 'as8'. Export its spectrum as text."
        )

    def part(start: int, size: int) -> bytes:
        if len(raw) < start + size:
            raise damaged(path, f"it ends after {len(raw)} bytes, where {start + size} or more are due")
        return raw[start : start + size]

    kind, first, step, code, count, *joins = _HEADER.unpack(part(0, _HEADER.size))
    if code not in _FORMATS:
        raise damaged(path, f"its number format ({code}) is unknown")
    dtype = np.dtype(_FORMATS[code])
    size = count * dtype.itemsize
    nm = first + step * np.arange(count)
    values = np.frombuffer(part(_HEADER.size, size), dtype).astype(float)
    quantity = _VERSION_1_KINDS.get(kind, "counts")
    if raw[:3] != b"ASD":  # later versions store counts, whatever kind they declare
        end = _HEADER.size + size
        taken, described = _REFERENCE.unpack(part(end, _REFERENCE.size))
        quantity = "counts"
        if taken:
            white = np.frombuffer(part(end + _REFERENCE.size + described, size), dtype).astype(float)
            values, quantity = ratio(values, white), "transmittance" if kind == 6 else "reflectance"
    if quantity == "counts":
        return [
            Spectrum(path.stem, nm, values, quantity, ["There is no white reference: these are raw counts."])
        ]
    inside = {
        join for join in joins if min((nm <= join).sum(), (nm > join).sum()) >= 2
    }  # one detector has none
    return [Spectrum(path.stem, nm, values, quantity, joins=tuple(sorted(inside)))]


MAGIC = b"\x0a\x0a\xfe\xfe"
_QUANTITIES = {"a": "absorbance", "r": "reflectance", "t": "transmittance", "logr": "absorbance"}
_MOST_BLOCKS = 1000


def read_opus(raw: bytes, path: Path) -> list[Spectrum]:
    """Where OPUS kept several versions of the spectrum, this is the last, which OPUS itself shows."""
    import brukeropus

    _check_sizes(raw, path)
    try:
        file = brukeropus.read_opus(str(path))
        key = next((key for key in _QUANTITIES if key in file.data_keys), None)
        if key is not None:
            block = getattr(file, key)
            nm, values = block.wl * 1000, block.y.astype(float)
    except Exception as error:  # the library has no exception of its own for a damaged file
        raise damaged(path, "its OPUS blocks are damaged") from error
    if key is None:
        raise InputError(
            f"{path} holds no single absorbance, reflectance or transmittance spectrum "
            f"(its blocks: {some(file.all_data_keys) or 'none'}). Save one from OPUS."
        )
    if len(nm) != len(values):
        raise damaged(path, f"it declares {len(nm)} points and holds {len(values)}")
    notes = (
        ["Of the versions of the spectrum in the file, the last is read."]
        if f"{key}_2" in file.data_keys
        else []
    )
    return [Spectrum(path.stem, nm, values, _QUANTITIES[key], notes)]


def _check_sizes(raw: bytes, path: Path) -> None:
    """brukeropus trusts the file's counts: it would read a cut file, or fill the memory."""
    start, _, count = struct.unpack_from("<3I", raw.ljust(24, b"\xff"), 12)
    entries = raw[start : start + 12 * count]
    if count > _MOST_BLOCKS or len(entries) < 12 * count:
        raise damaged(path, "its directory of blocks is damaged")
    if any(offset + 4 * words > len(raw) for words, offset in struct.iter_unpack("<4xII", entries)):
        raise damaged(path, f"it ends after {len(raw)} bytes, before its last block does")
    for after in raw.split(b"NPT\0")[1:]:
        if int.from_bytes(after[4:8], "little") > len(raw):
            raise damaged(path, "it declares more points than it has bytes")


_LITTLE, _BIG, _OLD = b"K", b"L", b"M"
_SHORT, _SEVERAL, _OWN_AXES, _LISTED_AXIS = 0x01, 0x04, 0x40, 0x80
_FLOAT = -128  # in place of an exponent
_SUBHEADER = 32
_MOST_SPECTRA = 100_000
_UNITS = {0: "", 1: "cm-1", 2: "um", 3: "nm"}
_QUANTITIES_SPC = {2: "absorbance", 10: "absorbance", 128: "transmittance", 129: "reflectance"}


def read_spc(raw: bytes, path: Path) -> list[Spectrum]:
    """One spectrum per subfile. Several are named ``stem_1``, ``stem_2``, ..."""
    version, place = raw[1:2], 0
    if version not in (_LITTLE, _BIG, _OLD):
        raise InputError(
            f"{path} is not a GRAMS SPC file: Shimadzu and others use .spc for formats of their own. "
            "Export it as text or JCAMP-DX."
        )
    order = ">" if version == _BIG else "<"

    def take(size: int) -> bytes:
        nonlocal place
        if not 0 < size <= len(raw) - place:
            raise damaged(path, f"it ends after {len(raw)} bytes, or declares no points")
        place += size
        return raw[place - size : place]

    if version == _OLD:
        flags, exponent, stated, first, last, x_code, y_code = struct.unpack("<Bxh3f2B206x", take(224))
        points = int(stated) if 0 < stated < len(raw) else 0
        count = (len(raw) - place) // (_SUBHEADER + points * (2 if flags & _SHORT else 4))
        flags &= _SHORT | _SEVERAL
    else:
        header = struct.unpack(f"{order}B2xbI2dI2B482x", take(512))
        flags, exponent, points, first, last, count, x_code, y_code = header
    if x_code not in _UNITS:
        raise InputError(f"{path} has an axis of type {x_code}, which is not of wavelengths or wavenumbers.")
    if not 0 < (count := count if flags & _SEVERAL else 1) <= _MOST_SPECTRA:
        raise damaged(path, f"it declares {count:,} spectra, and hsinet reads 1 to {_MOST_SPECTRA:,}")
    if flags & _LISTED_AXIS and not flags & _OWN_AXES:
        axis = np.frombuffer(take(4 * points), f"{order}f4").astype(float)
    else:
        axis = np.linspace(first, last, 0 if flags & _OWN_AXES else min(points, len(raw)))
    spectra = []
    for number in range(1, count + 1):
        own_exponent, own_points = struct.unpack(f"{order}xb14xI12x", take(_SUBHEADER))
        if flags & _OWN_AXES:
            axis = np.frombuffer(take(4 * own_points), f"{order}f4").astype(float)
        power = own_exponent if flags & _SEVERAL and exponent != _FLOAT else exponent
        dtype = np.dtype(order + ("f4" if power == _FLOAT else "i2" if flags & _SHORT else "i4"))
        values = np.frombuffer(take(dtype.itemsize * len(axis)), dtype)
        if version == _OLD and dtype == "<i4":  # the high half of each number comes first
            values = values.view("<u2").reshape(-1, 2)[:, ::-1].ravel().view(dtype)
        if power == _FLOAT:
            values = without_fills(values)
        else:
            values = np.ldexp(values.astype(float), power - 8 * dtype.itemsize)
        if not could_be_light(axis, _UNITS[x_code]):
            raise damaged(path, "it holds no run of wavelengths")
        values, quantity, notes = scaled(
            values, _QUANTITIES_SPC.get(y_code, ""), path, "export it as a table"
        )
        nm = nanometres(axis, _UNITS[x_code], [] if x_code else notes, "wavelengths")
        spectra.append(
            Spectrum(f"{path.stem}_{number}" if count > 1 else path.stem, nm, values, quantity, notes)
        )
    return spectra
