"""Spectra as columns of text: the files of SVC and Spectral Evolution, and plain files of two columns."""

import re
import unicodedata
from contextlib import suppress
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.bands import UNIT, could_be_light, named_unit, nanometres
from hsinet.formats.numbers import MISSING, PLAIN_DIGITS, number, read_numbers, without_fills
from hsinet.formats.spectrometers.spectrum import Spectrum, damaged, ratio, scaled, without_repeats
from hsinet.formats.text import instrument_lines


def read_sig(raw: bytes, path: Path) -> list[Spectrum]:
    """The columns are wavelength, reference, target, and reflectance in percent."""
    _, lines = _split(raw, "data=", path)
    nm, _, _, percent = _numbers(lines, 4, path)
    return [Spectrum(path.stem, nm, percent / 100, "reflectance")]


def read_sed(raw: bytes, path: Path) -> list[Spectrum]:
    """The reflectance column's name gives its unit. Without one, the target is divided by the reference."""
    header, lines = _split(raw, "Data:", path)
    names = [name.strip() for name in lines[0][1].strip().split("\t")]
    columns = _numbers(lines[1:], len(names), path)
    nm = columns[0]
    declared = re.search(r"^Channels: *([0-9]{1,9})", header, re.MULTILINE)
    if declared and int(declared[1]) != len(nm):
        raise damaged(path, f"it declares {declared[1]} channels and holds {len(nm)}")

    def find(pattern: str) -> int | None:
        return next(
            (i for i, name in enumerate(names) if i and re.search(pattern, name, re.IGNORECASE)), None
        )

    if (stored := find(r"^reflect|^tgt\./ref\.")) is not None:
        if not re.search(r"%|\[1[.,]0\]", names[stored]):
            raise InputError(
                f"{path}: the column {names[stored]!r} does not say whether it is percent or a fraction. "
                "Name it 'Reflect. %' or 'Reflect. [1.0]'."
            )
        return [
            Spectrum(path.stem, nm, columns[stored] / (100 if "%" in names[stored] else 1), "reflectance")
        ]
    target, white = find(r"\(target\)"), find(r"\(ref\.?\)")
    if target is None or white is None:
        raise damaged(path, f"its columns ({some(names)}) hold neither reflectance nor target and reference")
    note = "There is no reflectance column, so the target is divided by the reference."
    return [Spectrum(path.stem, nm, ratio(columns[target], columns[white]), "reflectance", [note])]


def _split(raw: bytes, marker: str, path: Path) -> tuple[str, list[tuple[int, str]]]:
    """The header, and the numbered lines below ``marker``. All that is read of them is ASCII."""
    lines = instrument_lines(raw)
    start = next(
        (i + 1 for i, line in enumerate(lines) if line.strip().lower() == marker.lower()), len(lines)
    )
    below = [(place, line) for place, line in enumerate(lines[start:], start + 1) if line.strip()]
    if len(below) < 2:
        raise damaged(path, f"it has no rows below a line {marker!r}")
    return "\n".join(lines[:start]), below


def _numbers(lines: list[tuple[int, str]], width: int, path: Path) -> np.ndarray:
    """(width, rows). A comma is a decimal mark: both formats follow the computer's locale."""
    with suppress(ValueError):
        values = read_numbers("\n".join(line for _, line in lines), width * len(lines))
        if len(values) == width * len(lines) and all(len(line.split()) == width for _, line in lines):
            return np.array([without_fills(column) for column in values.reshape(-1, width).T])
    place, line = next(((place, line) for place, line in lines if not _is_row(line, width)), lines[0])
    raise damaged(path, f"line {place} should hold {width} numbers, not {line.strip()[:60]!r}")


def _is_row(line: str, width: int) -> bool:
    cells = line.split()
    return len(cells) == width and None not in map(number, cells)


_LEAST_RUN = 3  # lines: a setting may hold two numbers too
_HEAD_BYTES = 50_000
_NUMBER = r"[+-]?(?:[0-9]++(?:[.,][0-9]*+)?|[.,][0-9]++)(?:e[+-]?[0-9]++)?"
_GAP = "|".join(map(re.escape, sorted(MISSING - {""})))
_PAIR = re.compile(rf"\s*+({_NUMBER})(?:\s*+[;,]\s*+|\s++)({_NUMBER}|{_GAP})[\s;,]*+", re.IGNORECASE)
_THOUSANDS = re.compile(r"^( *[1-9][0-9]?)[,. '’]([0-9]{3}[.,][0-9]+(?=[\t;,] *[-+0-9]))")
_FAMILIAR = "an ASD, SVC, Spectral Evolution, OPUS, JCAMP-DX, SPC, ENVI, TIFF or MATLAB file"


def is_text_spectrum(path: Path) -> bool:
    """Whether a file starts like one spectrum, and not like a table or a lab sheet of two columns."""
    if not path.is_file():
        return False
    with path.open("rb") as handle:
        lines = instrument_lines(handle.read(_HEAD_BYTES))
    above, pairs = _split_two_columns(lines)
    axis = np.array([pair[0] for pair in pairs if pair])
    if above and re.match(r"(?i)\W*(id|sample|plot|tree|no)\b", above[-1]) and not _unit(above):
        return False
    return could_be_light(axis, _unit(above))


def read_two_columns(raw: bytes, path: Path) -> list[Spectrum]:
    """The line above the numbers, or a setting such as ``XUNITS``, may name the unit and the quantity."""
    lines = instrument_lines(raw)
    above, pairs = _split_two_columns(lines)
    if not pairs:
        raise InputError(
            f"{path} is not {_FAMILIAR}, nor text with a wavelength and a value on each line. Export it as one of "
            "these. A table of many spectra needs no extract: give it to train or predict."
        )
    for place, pair in enumerate(pairs, len(above)):
        if pair is None and lines[place].strip():
            raise damaged(path, f"line {place + 1} should hold two numbers, not {lines[place][:60]!r}")
    axis, values = np.array(list(filter(None, pairs))).T
    if above and re.fullmatch(r"(?i)\W*(refl|abs|trans)[^,;\t]*[,;\t]\W*wave[^,;\t]*", above[-1]):
        axis, values = values, axis
    if not could_be_light(axis, unit := _unit(above)):
        raise InputError(
            f"The first column of {path} runs from {axis[0]:g} to {axis[-1]:g}, which is not a run of wavelengths. "
            "Export it with them, or name their unit in a line above, as in 'Wavelength (nm)'."
        )
    if re.search(r"(?i)raman.{0,3}shift", " ".join(above)):
        raise InputError(f"{path} holds Raman shifts, which are not wavelengths.")
    heading = _told(above, r"y.?(units?|axis)|(processing|measurement|data).?(mode|type)")
    values, quantity, notes = scaled(
        without_fills(values), heading, path, "put 'Wavelength, % {}' above the numbers"
    )
    spectrum = Spectrum(path.stem, nanometres(axis, unit, notes, "wavelengths"), values, quantity, notes)
    one_detector = (np.diff(axis) >= 0).all() or (np.diff(axis) <= 0).all()
    return [without_repeats(spectrum) if one_detector else spectrum]


def _split_two_columns(lines: list[str]) -> tuple[list[str], list[tuple[float, float] | None]]:
    """The lines above the first run of pairs, and from there to the last numbers each line's, if it has one."""
    pairs = [_pair(line) for line in lines]
    filled = [place for place, line in enumerate(lines) if line.strip()]
    runs = zip(*(filled[shift:] for shift in range(_LEAST_RUN)), strict=False)
    first = next((run[0] for run in runs if all(pairs[place] for place in run)), None)
    if first is None:
        return lines, []
    # One spoilt line near the top must not turn the points above it into settings.
    first = next(
        (n for n in range(max(first - _LEAST_RUN, 0), first) if pairs[n] and lines[n + 1][:1].isdigit()),
        first,
    )
    last = max(
        place
        for place in filled
        if pairs[place] or re.fullmatch(r"[-\d\s.,;'\"]*\d[\d\s.,;'\"]*", lines[place][:80])
    )
    return lines[:first], pairs[first : last + 1]


def _pair(line: str) -> tuple[float, float] | None:
    """The two numbers on a line, if it holds nothing else."""
    if len(line) >= 200:
        return None
    if not line.isascii():
        line = unicodedata.normalize("NFKC", line).translate(PLAIN_DIGITS)
    line = line.replace('","', ";").replace('"', "")
    line = _THOUSANDS.sub(r"\1\2", line)
    if not re.search(r"[\s;]", line.strip()):
        line = line.replace(",", " ")  # nothing else parts the columns, so it is no decimal mark
    found = _PAIR.fullmatch(line)
    if not found:
        return None
    value = np.nan if found[2].lower() in MISSING else float(found[2].replace(",", "."))
    return float(found[1].replace(",", ".")), value


def _unit(above: list[str]) -> str:
    return named_unit(_told(above, rf"x.?(units?|axis)|(?:{UNIT})\s*$"))  # PerkinElmer gives it a line


def _told(above: list[str], setting: str) -> str:
    """The settings of this name, and the headings just above the numbers, without the names of files."""
    lines = [line[:200] for line in above if line.strip()]
    named = [line for line in lines if re.match(rf"(?i)\W*(?:{setting})", line)]
    headings = [line for line in lines[-2:] if not re.search("[:=]", line)]
    return re.sub(r"[^\s;,]+\.(?:asd|[0-9]{3})\b", "", " ".join(named + headings))
