"""Build a Table from named columns: the steps that all file formats share.

A long export, as Field Book and Breedbase write, has a row for each plot and trait. It is turned into the usual
table, with a column for each trait.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import Bands
from hsinet.formats.cubes.files import find_header, is_cube
from hsinet.formats.headers import Columns, classify_columns
from hsinet.formats.numbers import is_number
from hsinet.formats.spectrometers import is_spectrometer_file, read_spectra
from hsinet.formats.spectrometers.spectrum import refuse_unsupported_format
from hsinet.formats.tables import limits
from hsinet.formats.tables.conditions import condition_column
from hsinet.formats.tables.labels import as_text, header_key, summary_rows, to_labels
from hsinet.formats.tables.numbers import NO_NAME, Origin, to_numbers
from hsinet.formats.tables.table import Table

_TRAIT = "(?:trait|(?:observation)?variable|parameter|analyte|measurement|merkmal)(?:name)?"
_VALUE = "(?:trait|observation|phenotype)?(?:value|result)|wert|valor|valeur"
# Headers of columns that describe a single reading, and so may differ between the traits of one plot.
_READING_DETAILS = (
    ".*(?:time|timestamp|date|notes?|remarks?|comments?|photo|device(?:name)?)|date.*|timetaken"
    "|person|collector|operator|observer|geocoordinates"
)
_COORDINATES = r"-?\d+\.\d+ ?[;,] ?-?\d+\.\d+.*"  # Field Book's location
_MAX_TRAITS = 1000


def table_from_frame(frame: pd.DataFrame, origin: Origin, unit: str = "", copy: bool = True) -> Table:
    """Build a Table from a DataFrame, by separating its spectral bands from its other columns.

    Args:
        frame: The cells, under their headers.
        origin: Where each row came from, for messages.
        unit: The unit of the band headers, if something else in the file states it.
        copy: If false, the spectra may share memory with ``frame``.
    """
    limits.check_shape(origin.source, *frame.shape)
    headers = [as_text(header) for header in frame.columns.tolist()]
    columns = classify_columns(headers, origin.source, unit, numbered=True)
    block = frame.iloc[:, as_slice(columns.spectrum)]
    if all(pd.api.types.is_numeric_dtype(kind) for kind in set(block.dtypes.tolist())):
        spectra = block.to_numpy(dtype=float)
        if copy:
            spectra = np.array(spectra, order="C")
    else:
        count = block.shape[1]

        def where(cell: int) -> str:
            """Describe the file, line and band of the cell at this position in the flattened spectra."""
            return f"{origin.where(cell // count)}: band {headers[columns.spectrum[cell % count]]}"

        cells = pd.Series(block.to_numpy(dtype=object).ravel()).infer_objects()
        spectra = to_numbers(cells, origin, where).reshape(block.shape)
    return assemble_table(headers, columns, [frame.iloc[:, i] for i in columns.facts], spectra, origin)


def assemble_table(
    headers: Sequence[str], columns: Columns, facts: Sequence[pd.Series], spectra: np.ndarray, origin: Origin
) -> Table:
    """Build a Table from parsed columns, without empty unnamed columns and without rows of totals.

    ``facts`` are the non-spectral columns in the order of ``columns.facts``, and ``spectra`` is (rows, bands). Two
    different columns with one name are refused only later, if that column is used.
    """
    limits.check(
        origin.source, max(map(len, headers), default=0), limits.HEADER_LETTERS, "letters in a header"
    )
    named: dict[str, pd.Series] = {}
    conflicts = {}
    for position, cells in zip(columns.facts, facts, strict=True):
        name = headers[position] or f"column {position + 1}"
        cells = cells.reset_index(drop=True).infer_objects()
        if name in named and not named[name].equals(cells):
            cause = f"{origin.source} has two different columns named {name!r}. Rename one of them."
            conflicts[name] = np.full(len(cells), cause, dtype=object)
        elif headers[position] or cells.notna().any():
            named[name] = cells
    rows = np.arange(len(spectra))
    frame = pd.DataFrame(named, index=pd.RangeIndex(len(rows)), copy=False)
    table = Table(frame, spectra, columns.bands, rows, origin, list(columns.notes), conflicts=conflicts)
    return table.without_totals(summary_rows(frame, spectra))


def as_slice(positions: np.ndarray) -> slice | np.ndarray:
    """Return consecutive ``positions`` as a slice, so that indexing makes no copy. Others are returned unchanged."""
    adjacent = len(positions) and (np.diff(positions) == 1).all()
    return slice(positions[0], positions[-1] + 1) if adjacent else positions


def pivot_long_table(table: Table, conditions: Sequence[str]) -> Table:
    """Pivot a long table, which has a row for each plot and trait, to one row per plot and one column per trait.

    The table is returned unchanged if it has no trait and value columns, or if one of the ``--where`` ``conditions``
    selects a trait. Otherwise a note is added to the table's notes.
    """
    trait = _find_header(table, _TRAIT)
    value = _find_header(table, _VALUE)
    if trait is None or value is None or any(condition_column(table, rule) == trait for rule in conditions):
        return table
    codes, names = pd.factorize(to_labels(table.facts[trait], NO_NAME))
    if not 0 < len(names) <= _MAX_TRAITS or all(map(is_number, names)):
        return table
    plots = _plot_codes(table, codes, [name for name in table.facts if name not in (trait, value)])
    first = np.unique(plots, return_index=True)[1]
    wide = table.take(first)
    facts = dict(wide.facts.items())
    joined = dict(wide.joined)
    conflicts = dict(wide.conflicts)

    # A column that differs between a plot's traits has no single value for the plot. It is refused if it is used.
    differing = table.facts.groupby(plots).nunique().max() > 1
    for name in table.facts:
        if differing[name] or (name == value and len(names) > 1):
            cause = (
                f"{table.source}: the column {name!r} mixes several traits, which are named in the column {trait!r}: "
                f"{first_few(names, 12)}. Use those names, as in --target {shlex.quote(names[0])}. Or keep only "
                f"the rows of one trait, with --where {shlex.quote(f'{trait}={names[0]}')}."
            )
            facts[name] = pd.Series(np.nan, wide.facts.index)
            conflicts[name] = np.full(len(wide), cause, object)
        elif facts[name].isna().any():
            facts[name] = table.facts[name].groupby(plots).first()
    for code, name in enumerate(names):
        rows = np.full(len(wide), -1)
        rows[plots[codes == code]] = np.flatnonzero(codes == code)
        header = f"{name} ({value})" if name in facts else name
        facts[header] = table.facts[value].reindex(rows).reset_index(drop=True)
        joined[header] = table.origin.take(np.where(rows < 0, first, rows))
    table.notes.append(
        f"Each name in the column {trait!r} of {table.source} is read as a trait: {first_few(names, 12)}. "
        f"That makes {len(wide):,} rows, with one column for each trait."
    )
    return replace(wide, facts=pd.DataFrame(facts), joined=joined, conflicts=conflicts)


def _find_header(table: Table, pattern: str) -> str | None:
    """Return the first header whose normalised form matches the regular expression ``pattern``, or None."""
    return next((name for name in table.facts if re.fullmatch(pattern, header_key(name))), None)


def _plot_codes(table: Table, traits: np.ndarray, headers: Sequence[str]) -> np.ndarray:
    """Return a code (rows,) for the plot or sample that each row of a long table belongs to.

    A long table has one row for each plot and trait. ``traits`` (rows,) are the integer codes of the rows' traits, and
    ``headers`` are the columns that may identify a plot. A second reading of a trait on the same plot gets a new code.
    """
    keys = {"": np.zeros(len(table), int)}
    for name in headers:
        cells = table.facts[name]
        is_position = cells.dropna().head(100).astype(str).str.fullmatch(_COORDINATES).any()
        follows_trait = cells.groupby(traits).nunique().max() <= 1  # as a unit of measurement does
        if not (re.fullmatch(_READING_DETAILS, header_key(name)) or is_position or follows_trait):
            keys[name] = pd.factorize(cells)[0]
    frame = pd.DataFrame(keys)
    if len(table.bands):
        frame[""] = pd.util.hash_pandas_object(pd.DataFrame(table.spectra), index=False)
    # A column without repeats only numbers the readings. It is ignored if the other columns tell most plots apart.
    shared = frame.loc[:, [not frame[name].is_unique for name in frame]]
    if shared.shape[1] and shared.assign(**{"\0": traits}).duplicated().mean() < 0.1:
        frame = shared
    place = frame.groupby(list(frame), sort=False).ngroup()
    reading = place.groupby([place, traits]).cumcount()
    return pd.factorize(place * len(table) + reading)[0]


def is_instrument_file(path: Path) -> bool:
    """Whether a file that was given as a table is a spectrometer's file or a spectral library, by its suffix.

    A suffix that is only a number, such as ``.001``, gives False. A cube, or a format that hsinet cannot read, is
    refused.
    """
    refuse_unsupported_format(path)
    if path.suffix.lower() not in (".csv", ".txt", ".dat") and is_cube(path):
        raise InputError(
            f"{path} is a cube, not a table. Make a table of spectra from it: "
            f"hsinet extract {shlex.quote(str(path))} --out spectra.csv"
        )
    known = is_spectrometer_file(path) and not path.suffix[1:].isdigit()
    return known or find_header(path) == path


def read_instrument_file(path: Path, encoding: str | None = None) -> Table:
    """Read a spectrometer's file or a spectral library as a Table, with one row for each spectrum."""
    spectra = read_spectra(path, encoding=encoding)
    nm = spectra[0].wavelengths
    if not all(np.array_equal(spectrum.wavelengths, nm) for spectrum in spectra):
        raise InputError(
            f"The spectra in {path} differ in wavelengths. Make a table from them: "
            f"hsinet extract {shlex.quote(str(path))} --out spectra.csv"
        )
    facts = pd.DataFrame([{"id": spectrum.name, **spectrum.facts} for spectrum in spectra])
    notes = list(dict.fromkeys(note for spectrum in spectra for note in spectrum.notes))
    fact_count = facts.shape[1]
    columns = Columns(
        Bands.from_wavelengths(nm), fact_count + np.arange(len(nm)), list(range(fact_count)), notes
    )
    origin = Origin(str(path), "row", np.arange(len(spectra)) + 1)
    values = np.array([spectrum.values for spectrum in spectra])
    return assemble_table(list(facts), columns, [cells for _, cells in facts.items()], values, origin)
