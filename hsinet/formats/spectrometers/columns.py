"""Read spectra that are stored as columns of text: SVC, Spectral Evolution, and plain files of two columns."""

import re
import unicodedata
from contextlib import suppress
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import UNIT, could_be_wavelengths, to_nanometres, unit_in_heading
from hsinet.formats.numbers import MISSING, PLAIN_DIGITS, fills_to_nan, parse_number, read_numbers
from hsinet.formats.spectrometers.spectrum import (
    Spectrum,
    average_repeated_wavelengths,
    damaged_file_error,
    divide_by_white,
    scale_to_fractions,
)
from hsinet.formats.text import instrument_lines


def read_sig(raw: bytes, path: Path) -> list[Spectrum]:
    """Read an SVC .sig file, whose columns are wavelength, reference, target, and reflectance in percent."""
    _, lines = _split_at_marker(raw, "data=", path)
    nm, _, _, percent = _parse_columns(lines, 4, path)
    return [Spectrum(path.stem, nm, percent / 100, "reflectance")]


def read_sed(raw: bytes, path: Path) -> list[Spectrum]:
    """Read a Spectral Evolution .sed file as reflectance from 0 to 1.

    The reflectance column's name says whether it is in percent. If there is no such column, the target column is
    divided by the reference column.
    """
    header, lines = _split_at_marker(raw, "Data:", path)
    names = [name.strip() for name in lines[0][1].strip().split("\t")]
    columns = _parse_columns(lines[1:], len(names), path)
    nm = columns[0]
    declared = re.search(r"^Channels: *([0-9]{1,9})", header, re.MULTILINE)
    if declared and int(declared[1]) != len(nm):
        raise damaged_file_error(path, f"it declares {declared[1]} channels and holds {len(nm)}")

    def find_column(pattern: str) -> int | None:
        """Return the position of the first column after the wavelengths whose name matches ``pattern``, or None."""
        return next(
            (i for i, name in enumerate(names) if i and re.search(pattern, name, re.IGNORECASE)), None
        )

    stored = find_column(r"^reflect|^tgt\./ref\.")
    if stored is not None:
        if not re.search(r"%|\[1[.,]0\]", names[stored]):
            raise InputError(
                f"{path}: the column {names[stored]!r} does not say whether it is percent or a fraction. "
                "Name it 'Reflect. %' or 'Reflect. [1.0]'."
            )
        scale = 100 if "%" in names[stored] else 1
        return [Spectrum(path.stem, nm, columns[stored] / scale, "reflectance")]
    target = find_column(r"\(target\)")
    white = find_column(r"\(ref\.?\)")
    if target is None or white is None:
        raise damaged_file_error(
            path, f"its columns ({first_few(names)}) hold neither reflectance nor target and reference"
        )
    note = "There is no reflectance column, so the target column is divided by the white reference column."
    return [Spectrum(path.stem, nm, divide_by_white(columns[target], columns[white]), "reflectance", [note])]


def _split_at_marker(raw: bytes, marker: str, path: Path) -> tuple[str, list[tuple[int, str]]]:
    """Split a text file at the line ``marker``. Returns the header, and each non-blank line below with its number."""
    lines = instrument_lines(raw)
    start = next(
        (i + 1 for i, line in enumerate(lines) if line.strip().lower() == marker.lower()), len(lines)
    )
    below = [(place, line) for place, line in enumerate(lines[start:], start + 1) if line.strip()]
    if len(below) < 2:
        raise damaged_file_error(path, f"it has no rows below a line {marker!r}")
    return "\n".join(lines[:start]), below


def _parse_columns(lines: list[tuple[int, str]], width: int, path: Path) -> np.ndarray:
    """Parse numbered lines of ``width`` numbers each into an array (width, lines). A comma is a decimal mark."""
    with suppress(ValueError):
        values = read_numbers("\n".join(line for _, line in lines), width * len(lines))
        if len(values) == width * len(lines) and all(len(line.split()) == width for _, line in lines):
            return np.array([fills_to_nan(column) for column in values.reshape(-1, width).T])
    place, line = next(((place, line) for place, line in lines if not _is_row(line, width)), lines[0])
    raise damaged_file_error(path, f"line {place} should hold {width} numbers, not {line.strip()[:60]!r}")


def _is_row(line: str, width: int) -> bool:
    """Whether a line consists of exactly ``width`` numbers, separated by white space."""
    cells = line.split()
    return len(cells) == width and None not in map(parse_number, cells)


_MIN_DATA_LINES = 3  # in a row, since a single line of settings may hold two numbers too
_HEAD_BYTES = 50_000  # enough to recognise a file
_NUMBER = r"[+-]?(?:[0-9]++(?:[.,][0-9]*+)?|[.,][0-9]++)(?:e[+-]?[0-9]++)?"
_MISSING_WORD = "|".join(map(re.escape, sorted(MISSING - {""})))
_PAIR = re.compile(rf"\s*+({_NUMBER})(?:\s*+[;,]\s*+|\s++)({_NUMBER}|{_MISSING_WORD})[\s;,]*+", re.IGNORECASE)
_THOUSANDS = re.compile(r"^( *[1-9][0-9]?)[,. '’]([0-9]{3}[.,][0-9]+(?=[\t;,] *[-+0-9]))")
_KNOWN_FORMATS = "an ASD, SVC, Spectral Evolution, OPUS, JCAMP-DX, SPC, ENVI, TIFF or MATLAB file"


def is_text_spectrum(path: Path) -> bool:
    """Whether a text file starts like one spectrum, and not like a table or a lab sheet of two columns."""
    if not path.is_file():
        return False
    with path.open("rb") as handle:
        lines = instrument_lines(handle.read(_HEAD_BYTES))
    above, pairs = _split_two_columns(lines)
    axis = np.array([pair[0] for pair in pairs if pair])
    if above and re.match(r"(?i)\W*(id|sample|plot|tree|no)\b", above[-1]) and not _wavelength_unit(above):
        return False
    return could_be_wavelengths(axis, _wavelength_unit(above))


def read_two_columns(raw: bytes, path: Path) -> list[Spectrum]:
    """Read a text file that has a wavelength and a value on each line.

    The line above the numbers, or a setting such as ``XUNITS``, may name the unit and the quantity.
    """
    lines = instrument_lines(raw)
    above, pairs = _split_two_columns(lines)
    if not pairs:
        raise InputError(
            f"{path} is not {_KNOWN_FORMATS}, nor text with a wavelength and a value on each line. Export it as one of "
            "these formats. If it is a table of many spectra, skip hsinet extract, and give the file directly to "
            "hsinet train or hsinet predict."
        )
    for place, pair in enumerate(pairs, len(above)):
        if pair is None and lines[place].strip():
            raise damaged_file_error(
                path, f"line {place + 1} should hold two numbers, not {lines[place][:60]!r}"
            )
    axis, values = np.array(list(filter(None, pairs))).T
    if above and re.fullmatch(r"(?i)\W*(refl|abs|trans)[^,;\t]*[,;\t]\W*wave[^,;\t]*", above[-1]):
        axis, values = values, axis
    unit = _wavelength_unit(above)
    if not could_be_wavelengths(axis, unit):
        raise InputError(
            f"The first column of {path} runs from {axis[0]:g} to {axis[-1]:g}, which does not look like wavelengths. "
            "Export the file with wavelengths, or name their unit in a line above the numbers, as in 'Wavelength (nm)'."
        )
    if re.search(r"(?i)raman.{0,3}shift", " ".join(above)):
        raise InputError(
            f"{path} holds Raman shifts, which are not wavelengths. hsinet does not read Raman spectra."
        )
    heading = _header_text(above, r"y.?(units?|axis)|(processing|measurement|data).?(mode|type)")
    values, quantity, notes = scale_to_fractions(
        fills_to_nan(values), heading, path, "put 'Wavelength, % {}' above the numbers"
    )
    spectrum = Spectrum(path.stem, to_nanometres(axis, unit, notes, "wavelengths"), values, quantity, notes)
    # Wavelengths that step back come from overlapping detectors, which are separated later.
    one_detector = (np.diff(axis) >= 0).all() or (np.diff(axis) <= 0).all()
    return [average_repeated_wavelengths(spectrum) if one_detector else spectrum]


def _split_two_columns(lines: list[str]) -> tuple[list[str], list[tuple[float, float] | None]]:
    """Split a two-column file into its header lines and its data.

    The data have one entry for each line, from the first line of numbers to the last. An entry is a pair of numbers,
    or None for a blank or damaged line.
    """
    pairs = [_parse_pair(line) for line in lines]
    filled = [place for place, line in enumerate(lines) if line.strip()]
    runs = zip(*(filled[shift:] for shift in range(_MIN_DATA_LINES)), strict=False)
    first = next((run[0] for run in runs if all(pairs[place] for place in run)), None)
    if first is None:
        return lines, []
    # One damaged line near the top must not turn the points above it into header lines.
    first = next(
        (n for n in range(max(first - _MIN_DATA_LINES, 0), first) if pairs[n] and lines[n + 1][:1].isdigit()),
        first,
    )
    last = max(
        place
        for place in filled
        if pairs[place] or re.fullmatch(r"[-\d\s.,;'\"]*\d[\d\s.,;'\"]*", lines[place][:80])
    )
    return lines[:first], pairs[first : last + 1]


def _parse_pair(line: str) -> tuple[float, float] | None:
    """Parse a line that holds exactly two numbers, with any common separator or decimal mark; else return None."""
    if len(line) >= 200:
        return None
    if not line.isascii():
        line = unicodedata.normalize("NFKC", line).translate(PLAIN_DIGITS)
    line = line.replace('","', ";").replace('"', "")
    line = _THOUSANDS.sub(r"\1\2", line)
    if not re.search(r"[\s;]", line.strip()):
        # Nothing else separates the columns, so the comma is not a decimal mark.
        line = line.replace(",", " ")
    found = _PAIR.fullmatch(line)
    if not found:
        return None
    value = np.nan if found[2].lower() in MISSING else float(found[2].replace(",", "."))
    return float(found[1].replace(",", ".")), value


def _wavelength_unit(above: list[str]) -> str:
    """Return the wavelength unit that the header lines ``above`` the numbers name, or ""."""
    # PerkinElmer writes the unit alone on a line.
    return unit_in_heading(_header_text(above, rf"x.?(units?|axis)|(?:{UNIT})\s*$"))


def _header_text(above: list[str], setting: str) -> str:
    """Join the header lines that may name a unit: those that match the pattern ``setting``, and the column headings.

    File names are removed, so that their letters are not mistaken for a unit.
    """
    lines = [line[:200] for line in above if line.strip()]
    named = [line for line in lines if re.match(rf"(?i)\W*(?:{setting})", line)]
    headings = [line for line in lines[-2:] if not re.search("[:=]", line)]
    return re.sub(r"[^\s;,]+\.(?:asd|[0-9]{3})\b", "", " ".join(named + headings))
