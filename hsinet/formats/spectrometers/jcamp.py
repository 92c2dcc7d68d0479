"""Read JCAMP-DX files (McDonald and Wilks 1988, Applied Spectroscopy 42, 151–162).

The jcamp package is not used: it reads A0J1B0 as 10, 11, 20 (it is 10, 21, 20), and ignores failed check values.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.bands import parse_unit_field, to_nanometres
from hsinet.formats.numbers import fills_to_nan, normalise_separators, parse_number, read_numbers
from hsinet.formats.spectrometers.spectrum import (
    Spectrum,
    average_repeated_wavelengths,
    damaged_file_error,
    scale_to_fractions,
)
from hsinet.formats.text import instrument_lines

_MAX_POINTS = 2_000_000  # in a file; repeat counts could otherwise fill the memory
_PLAIN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-][0-9]+)?"
_TOKEN = re.compile(rf"([@A-Ia-i%J-Rj-rS-Zs])([0-9]*\.?[0-9]*)|({_PLAIN}|\?)|([^\s,;])")
_COMMA_IN_ABSCISSA = re.compile(r"^( *[0-9]+),(?=[0-9]+ *[@A-Ia-i+-])")
# A point; a comma that is not between digits; two commas in one number; or a first line such as "400,12".
_NO_DECIMAL_COMMA = re.compile(r"\.|(?<![0-9]),|,(?![0-9])|,[0-9]+,|\A *[0-9]+,[0-9]+ *(\n|\Z)")
_DIGITS = list(map(str, range(-9, 10)))
_VALUE = dict(zip("ihgfedcba@ABCDEFGHI", _DIGITS, strict=True))
_DIFFERENCE = dict(zip("rqponmlkj%JKLMNOPQR", _DIGITS, strict=True))
_REPEAT = dict(zip("STUVWXYZs", "123456789", strict=True))


def read_jcamp(raw: bytes, path: Path) -> list[Spectrum]:
    """Read a JCAMP-DX file, with one spectrum for each data block. Several are named ``stem_1``, ``stem_2``, ..."""
    blocks = [block for block in _iter_blocks(raw, path) if "XYDATA" in block or "XYPOINTS" in block]
    if not blocks:
        raise damaged_file_error(path, "it has no ##XYDATA or ##XYPOINTS")
    spectra: list[Spectrum] = []
    points_left = _MAX_POINTS
    for count, block in enumerate(blocks, 1):
        x, y = _read_points(block, points_left, path)
        points_left -= len(x)
        name = path.stem if len(blocks) == 1 else f"{path.stem}_{count}"
        nm = _x_to_nanometres(x, block.get("XUNITS", ""), path)
        values, quantity, notes = scale_to_fractions(y, block.get("YUNITS", ""), path, "write ##YUNITS=% {}")
        spectra.append(average_repeated_wavelengths(Spectrum(name, nm, values, quantity, notes)))
    return spectra


def _iter_blocks(raw: bytes, path: Path) -> Iterator[dict[str, str]]:
    """Yield each block of a JCAMP-DX file as a dict from label to text. Labels are upper case, without punctuation."""
    text = re.sub(r"\$\$.*", "", "\n".join(instrument_lines(raw)))
    block: dict[str, str] = {}
    for record in re.split(r"(?m)^[ \t]*##", text)[1:]:
        label, _, value = record.partition("=")
        label = re.sub(r"[\s/_-]", "", label).upper()
        if label in ("TITLE", "END"):
            yield block
            block = {}
        else:
            block[label] = value.strip()
    if block:
        raise damaged_file_error(path, "it ends before ##END")


def _read_points(block: dict[str, str], max_points: int, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y values of one JCAMP-DX block, multiplied by its scale factors.

    Compressed data that would expand to over ``max_points`` values are refused, and so is a damaged block.
    """

    def header_number(label: str, default: str = "") -> float:
        """Return the finite number in the block's line ``##label=``, or refuse the file."""
        text = block.get(label, default)[:40]
        value = parse_number(text)
        if value is None or not math.isfinite(value):
            raise damaged_file_error(path, f"##{label} should be a number, not {text!r}")
        return value

    form, *lines = block.get("XYDATA", block.get("XYPOINTS", "")).split("\n")
    form = "".join(form.split()).upper()
    lines = list(filter(str.strip, lines))
    declared = int(header_number("NPOINTS")) if "NPOINTS" in block else None
    if form == "(X++(Y..Y))":
        y = _parse_plain_values(lines, declared)
        if y is None:
            y = _decode_compressed_values(lines, max_points, path)
        if len(y) != declared and _has_decimal_commas(lines):
            y = _decode_compressed_values([line.replace(",", ".") for line in lines], max_points, path)
        x = np.linspace(header_number("FIRSTX"), header_number("LASTX"), len(y))
    elif form == "(XY..XY)":
        try:
            x, y = read_numbers(" ".join(lines), 2 * (declared or len(lines))).reshape(-1, 2).T
        except ValueError:
            raise damaged_file_error(path, "its points are not pairs of numbers") from None
        x = x * header_number("XFACTOR", "1")
    else:
        raise damaged_file_error(path, f"its data has the form {form[:40]!r}, not (X++(Y..Y)) or (XY..XY)")
    if declared not in (None, len(y)):
        raise damaged_file_error(path, f"it declares {declared:g} points and holds {len(y)}")
    factor = header_number("YFACTOR", "1")
    # Among scaled integers, a value such as -9999 is a real reading and not a code for "no data".
    return x, fills_to_nan(y) if factor == 1 else y * factor


def _parse_plain_values(lines: list[str], declared: int | None) -> np.ndarray | None:
    """Parse data lines as uncompressed y values. Returns None unless that gives the ``declared`` number of values.

    This is tried first because ``E`` is an exponent in plain numbers, but a digit in compressed ones.
    """
    if declared is not None:
        rows = normalise_separators("\n".join(lines), declared + len(lines)).split("\n")
        with suppress(ValueError):
            y = read_numbers(" ".join(cell for row in rows for cell in row.split()[1:]), declared)
            return y if len(y) == declared else None
    return None


def _has_decimal_commas(lines: list[str]) -> bool:
    """Whether the data lines have commas, and all of them can be decimal marks instead of separators."""
    text = "\n".join(lines)
    return "," in text and not _NO_DECIMAL_COMMA.search(text)


def _decode_compressed_values(lines: list[str], max_points: int, path: Path) -> np.ndarray:
    """Decode the y values from the compressed data lines of a JCAMP-DX file (section 5 of the standard).

    A letter starts a value (SQZ), a difference from the previous value (DIF), or a repeat count (DUP). After a line
    that ends in a difference, the next line starts by repeating the last value, as a check. A final line with only that
    check is ignored, since some programs write zero or a rounded value there.
    """
    ordinates: list[float] = []
    step = None
    for line_number, line in enumerate(lines, 1):
        starts_with_check = step is not None
        step = None
        values: list[float] = []
        line = _COMMA_IN_ABSCISSA.sub(r"\1.", line)
        for letter, digits, plain, invalid in _TOKEN.findall(line)[1:]:
            if plain or letter in _VALUE:
                values.append(math.nan if plain == "?" else float(plain or _VALUE[letter] + digits))
                step = None
            elif invalid or not values:
                raise damaged_file_error(path, f"the line {line[:40]!r} is not in a JCAMP-DX number form")
            elif letter in _DIFFERENCE:
                step = float(_DIFFERENCE[letter] + digits)
                values.append(values[-1] + step)
            else:
                count = float(_REPEAT[letter] + digits)
                if count + len(values) + len(ordinates) > max_points:
                    raise InputError(
                        f"{path} has over {_MAX_POINTS:,} points, which is hsinet's limit. Export fewer spectra "
                        "per file."
                    )
                values += [values[-1] + i * (step or 0) for i in range(1, int(count))]
        if starts_with_check and line_number == len(lines) and len(values) == 1:
            break
        if starts_with_check and values and not math.isclose(values.pop(0), ordinates[-1], abs_tol=1e-9):
            raise damaged_file_error(
                path, f"the line {line[:40]!r} does not start with the value that ended the line before"
            )
        ordinates += values
    return np.array(ordinates)


def _x_to_nanometres(x: np.ndarray, field: str, path: Path) -> np.ndarray:
    """Convert x values to nm, given the text of the file's ``##XUNITS`` in ``field``."""
    if unit := parse_unit_field(field):
        return to_nanometres(x, unit, [])
    raise InputError(
        f"{path} has ##XUNITS={field[:40]!r}, which hsinet does not read. Export the spectrum in 1/CM, NANOMETERS or "
        "MICROMETERS."
    )
