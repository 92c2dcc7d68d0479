"""Formats that hsinet does not read, and what to export in their place."""

from pathlib import Path

from hsinet.errors import InputError

_SPECTRA, _CUBE, _TABLE = "JCAMP-DX, SPC or CSV", "an ENVI cube or a GeoTIFF", "CSV"
UNREAD = {
    suffix: (name, export)
    for suffixes, name, export in [
        (".spa .spg .srs", "a Thermo OMNIC", f"{_SPECTRA} from OMNIC"),
        (".nir .cal .anl", "a FOSS", "text or JCAMP-DX from WinISI, Vision or Mosaic"),
        (".sp .fsm", "a PerkinElmer", f"{_SPECTRA} from Spectrum"),
        (".jws", "a JASCO", f"{_SPECTRA} from Spectra Manager"),
        (".dsw .bsw .a2r", "an Agilent", _SPECTRA),
        (".procspec", "an Ocean Optics", "text from OceanView or SpectraSuite"),
        (".raw8 .rfl8 .abs8 .trm8", "an Avantes", "text from AvaSoft"),
        (".sam", "a VIAVI MicroNIR", _TABLE),
        (".unsb .00d", "an Unscrambler", _TABLE),
        (".cu3 .cu3s", "a Cubert", _CUBE),
        (".h5 .hdf5 .he5 .hdf .nc", "an HDF or NetCDF", f"{_CUBE}, or a table as CSV"),
        (".rds .rda .rdata", "an R", "CSV, with write.csv"),
        (".npy .npz", "a NumPy", "CSV or an ENVI cube, with the wavelengths"),
        (".sav .dta .sas7bdat .jmp", "a statistics program's", _TABLE),
    ]
    for suffix in suffixes.split()
}


def check_readable(path: Path) -> None:
    """Refuse a file of such a format by name. Text is let through, whatever it is called."""
    if path.suffix.lower() in UNREAD:
        with path.open("rb") as handle:
            start = handle.read(4096)
        if b"\0" in start or not start[:16].isascii():
            name, export = UNREAD[path.suffix.lower()]
            raise InputError(f"{path} is {name} file, which hsinet does not read. Export it as {export}.")
