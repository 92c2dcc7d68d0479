"""Galactic and Thermo GRAMS .spc files ("Universal Data Format Specification", 1997), new and old.

The packages on PyPI that are still kept read only the new form.
"""

import struct
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.axis import could_be_light, nanometres
from hsinet.formats.spectrometers.spectrum import Spectrum, damaged, scaled

_LITTLE, _BIG, _OLD = b"K", b"L", b"M"
_SHORT, _SEVERAL, _OWN_AXES, _LISTED_AXIS = 0x01, 0x04, 0x40, 0x80
_FLOAT = -128  # in place of an exponent
_SUBHEADER = 32
_MOST_SPECTRA = 100_000
_UNITS = {0: "", 1: "cm-1", 2: "um", 3: "nm"}
_QUANTITIES = {2: "absorbance", 10: "absorbance", 128: "transmittance", 129: "reflectance"}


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
        values = np.ldexp(values.astype(float), 0 if power == _FLOAT else power - 8 * dtype.itemsize)
        if not could_be_light(axis, _UNITS[x_code]):
            raise damaged(path, "it holds no run of wavelengths")
        values, quantity, notes = scaled(values, _QUANTITIES.get(y_code, ""), path, "export it as a table")
        nm = nanometres(axis, _UNITS[x_code], [] if x_code else notes, "wavelengths")
        spectra.append(
            Spectrum(f"{path.stem}_{number}" if count > 1 else path.stem, nm, values, quantity, notes)
        )
    return spectra
