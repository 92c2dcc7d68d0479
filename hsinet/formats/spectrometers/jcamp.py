"""JCAMP-DX (McDonald and Wilks 1988, Applied Spectroscopy 42, 151–162).

The jcamp package reads A0J1B0 as 10, 11, 20 (it is 10, 21, 20) and carries on when a check value fails.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.bands import nanometres, stated_unit
from hsinet.formats.numbers import number, read_numbers, spaced_numbers, without_fills
from hsinet.formats.spectrometers.spectrum import Spectrum, damaged, scaled, without_repeats
from hsinet.formats.text import instrument_lines

_MOST_POINTS = 2_000_000  # in a file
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
    """One spectrum per block. Several are named ``stem_1``, ``stem_2``, ..."""
    blocks = [block for block in _blocks(raw, path) if "XYDATA" in block or "XYPOINTS" in block]
    if not blocks:
        raise damaged(path, "it has no ##XYDATA or ##XYPOINTS")
    spectra: list[Spectrum] = []
    room = _MOST_POINTS
    for count, block in enumerate(blocks, 1):
        x, y = _points(block, room, path)
        room -= len(x)
        name = path.stem if len(blocks) == 1 else f"{path.stem}_{count}"
        nm = _nanometres(x, block.get("XUNITS", ""), path)
        values, quantity, notes = scaled(y, block.get("YUNITS", ""), path, "write ##YUNITS=% {}")
        spectra.append(without_repeats(Spectrum(name, nm, values, quantity, notes)))
    return spectra


def _blocks(raw: bytes, path: Path) -> Iterator[dict[str, str]]:
    """Each block's records, by label without its spaces and dashes."""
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
        raise damaged(path, "it ends before ##END")


def _points(block: dict[str, str], room: int, path: Path) -> tuple[np.ndarray, np.ndarray]:
    def stated(label: str, default: str = "") -> float:
        text = block.get(label, default)[:40]
        value = number(text)
        if value is None or not math.isfinite(value):
            raise damaged(path, f"##{label} should be a number, not {text!r}")
        return value

    form, *lines = block.get("XYDATA", block.get("XYPOINTS", "")).split("\n")
    form = "".join(form.split()).upper()
    lines = list(filter(str.strip, lines))
    declared = int(stated("NPOINTS")) if "NPOINTS" in block else None
    if form == "(X++(Y..Y))":
        y = _plain_ordinates(lines, declared)
        if y is None:
            y = _ordinates(lines, room, path)
        if len(y) != declared and _has_decimal_commas(lines):
            y = _ordinates([line.replace(",", ".") for line in lines], room, path)
        x = np.linspace(stated("FIRSTX"), stated("LASTX"), len(y))
    elif form == "(XY..XY)":
        try:
            x, y = read_numbers(" ".join(lines), 2 * (declared or len(lines))).reshape(-1, 2).T
        except ValueError:
            raise damaged(path, "its points are not pairs of numbers") from None
        x = x * stated("XFACTOR", "1")
    else:
        raise damaged(path, f"its data has the form {form[:40]!r}, not (X++(Y..Y)) or (XY..XY)")
    if declared not in (None, len(y)):
        raise damaged(path, f"it declares {declared:g} points and holds {len(y)}")
    factor = stated("YFACTOR", "1")
    return x, without_fills(y) if factor == 1 else y * factor  # scaled integers use their whole range


def _plain_ordinates(lines: list[str], declared: int | None) -> np.ndarray | None:
    """The values, if the lines hold the declared count of plain numbers. Otherwise ``E`` is a compressed digit."""
    if declared is not None:
        rows = spaced_numbers("\n".join(lines), declared + len(lines)).split("\n")
        with suppress(ValueError):
            y = read_numbers(" ".join(cell for row in rows for cell in row.split()[1:]), declared)
            return y if len(y) == declared else None
    return None


def _has_decimal_commas(lines: list[str]) -> bool:
    """Whether each comma stands within a number of its own, so that something else parts the numbers."""
    text = "\n".join(lines)
    return "," in text and not _NO_DECIMAL_COMMA.search(text)


def _ordinates(lines: list[str], room: int, path: Path) -> np.ndarray:
    """Unpack section 5's forms. After a line that ends in a difference, the next repeats its last value.

    The closing line holds nothing but that check, and some writers put a zero or a rounded value there.
    """
    ordinates: list[float] = []
    step = None
    for place, line in enumerate(lines, 1):
        check, step = step is not None, None
        values: list[float] = []
        line = _COMMA_IN_ABSCISSA.sub(r"\1.", line)
        for letter, digits, plain, stray in _TOKEN.findall(line)[1:]:
            if plain or letter in _VALUE:
                values.append(math.nan if plain == "?" else float(plain or _VALUE[letter] + digits))
                step = None
            elif stray or not values:
                raise damaged(path, f"the line {line[:40]!r} is not in a JCAMP-DX number form")
            elif letter in _DIFFERENCE:
                step = float(_DIFFERENCE[letter] + digits)
                values.append(values[-1] + step)
            elif (count := float(_REPEAT[letter] + digits)) + len(values) + len(ordinates) > room:
                raise InputError(f"{path} has over {_MOST_POINTS:,} points, which is hsinet's limit.")
            else:
                values += [values[-1] + i * (step or 0) for i in range(1, int(count))]
        if check and place == len(lines) and len(values) == 1:
            break
        if check and values and not math.isclose(values.pop(0), ordinates[-1], abs_tol=1e-9):
            raise damaged(path, f"the line {line[:40]!r} does not start with the value that ended the last")
        ordinates += values
    return np.array(ordinates)


def _nanometres(x: np.ndarray, field: str, path: Path) -> np.ndarray:
    if unit := stated_unit(field):
        return nanometres(x, unit, [])
    raise InputError(f"{path} has ##XUNITS={field[:40]!r}; hsinet reads 1/CM, NANOMETERS and MICROMETERS.")
