"""A spectrometer's file or a spectral library as a table, with a row for each spectrum."""

from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.formats.cubes.files import header_of, is_cube
from hsinet.formats.spectrometers import is_spectrometer_file, read_spectra
from hsinet.formats.spectrometers.unread import check_readable
from hsinet.formats.tables.assemble import assemble
from hsinet.formats.tables.headers import Columns
from hsinet.formats.tables.origin import Origin
from hsinet.formats.tables.table import Table


def is_instrument_file(path: Path) -> bool:
    """By the suffix, other than a bare counter. A cube, or a format that is not read, is refused."""
    check_readable(path)
    if path.suffix.lower() not in (".csv", ".txt", ".dat") and is_cube(path):
        raise InputError(f"{path} is a cube, not a table. Turn it into one with hsinet extract.")
    known = is_spectrometer_file(path) and not path.suffix[1:].isdigit()
    return known or header_of(path) == path


def read_instrument_file(path: Path) -> Table:
    spectra = read_spectra(path)
    nm = spectra[0].wavelengths
    if not all(np.array_equal(spectrum.wavelengths, nm) for spectrum in spectra):
        raise InputError(
            f"The spectra in {path} differ in wavelengths. Make them a table with hsinet extract."
        )
    facts = pd.DataFrame([{"id": spectrum.name, **spectrum.facts} for spectrum in spectra])
    notes = list(dict.fromkeys(note for spectrum in spectra for note in spectrum.notes))
    columns = Columns(Bands.of(nm), facts.shape[1] + np.arange(len(nm)), list(range(facts.shape[1])), notes)
    origin = Origin(str(path), "row", np.arange(len(spectra)) + 1)
    values = np.array([spectrum.values for spectrum in spectra])
    return assemble(list(facts), columns, [cells for _, cells in facts.items()], values, origin)
