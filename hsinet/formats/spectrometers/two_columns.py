"""One spectrum as text: a wavelength and a value on each line, with any settings above and remarks below."""

import re
import unicodedata
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.axis import UNIT, could_be_light, named_unit, nanometres
from hsinet.formats.missing import missing_values
from hsinet.formats.spectrometers.spectrum import Spectrum, damaged, scaled, without_repeats
from hsinet.formats.text import instrument_lines

_LEAST_RUN = 3  # lines: a setting may hold two numbers too
_HEAD_BYTES = 50_000
_NUMBER = r"[+-]?(?:[0-9]++(?:[.,][0-9]*+)?|[.,][0-9]++)(?:e[+-]?[0-9]++)?"
_PAIR = re.compile(rf"\s*+({_NUMBER})(?:\s*+[;,]\s*+|\s++)({_NUMBER}|nan)[\s;,]*+", re.IGNORECASE)
_THOUSANDS = re.compile(r"^( *[1-9][0-9]?)[,. '’]([0-9]{3}[.,][0-9]+(?=[\t;,] *[-+0-9]))")
_FAMILIAR = "an ASD, SVC, Spectral Evolution, OPUS, JCAMP-DX, SPC, ENVI, TIFF or MATLAB file"


def is_text_spectrum(path: Path) -> bool:
    """Whether a file starts like one spectrum, and not like a table or a lab sheet of two columns."""
    if not path.is_file():
        return False
    with path.open("rb") as handle:
        lines = instrument_lines(handle.read(_HEAD_BYTES))
    above, pairs = _split(lines)
    axis = np.array([pair[0] for pair in pairs if pair])
    if above and re.match(r"(?i)\W*(id|sample|plot|tree|no)\b", above[-1]) and not _unit(above):
        return False
    return could_be_light(axis, _unit(above))


def read_two_columns(raw: bytes, path: Path) -> list[Spectrum]:
    """The line above the numbers, or a setting such as ``XUNITS``, may name the unit and the quantity."""
    lines = instrument_lines(raw)
    above, pairs = _split(lines)
    if not pairs:
        raise InputError(
            f"{path} is not {_FAMILIAR}, nor text with a wavelength and a value on each line. Export it as one of "
            "these. A table of many spectra needs no extract: give it to train or predict."
        )
    for number, pair in enumerate(pairs, len(above)):
        if pair is None and lines[number].strip():
            raise damaged(path, f"line {number + 1} should hold two numbers, not {lines[number][:60]!r}")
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
    if (missing := missing_values(values)) is not None:
        values[missing] = np.nan
    heading = _told(above, r"y.?(units?|axis)|(processing|measurement|data).?(mode|type)")
    values, quantity, notes = scaled(values, heading, path, "put 'Wavelength, % {}' above the numbers")
    spectrum = Spectrum(path.stem, nanometres(axis, unit, notes, "wavelengths"), values, quantity, notes)
    one_detector = (np.diff(axis) >= 0).all() or (np.diff(axis) <= 0).all()
    return [without_repeats(spectrum) if one_detector else spectrum]


def _split(lines: list[str]) -> tuple[list[str], list[tuple[float, float] | None]]:
    """The lines above the first run of pairs, and from there to the last numbers each line's, if it has one."""
    pairs = [_pair(line) for line in lines]
    filled = [number for number, line in enumerate(lines) if line.strip()]
    runs = zip(*(filled[shift:] for shift in range(_LEAST_RUN)), strict=False)
    first = next((run[0] for run in runs if all(pairs[number] for number in run)), None)
    if first is None:
        return lines, []
    # One spoilt line near the top must not turn the points above it into settings.
    first = next(
        (n for n in range(max(first - _LEAST_RUN, 0), first) if pairs[n] and lines[n + 1][:1].isdigit()),
        first,
    )
    last = max(
        number
        for number in filled
        if pairs[number] or re.fullmatch(r"[-\d\s.,;'\"]*\d[\d\s.,;'\"]*", lines[number][:80])
    )
    return lines[:first], pairs[first : last + 1]


def _pair(line: str) -> tuple[float, float] | None:
    line = unicodedata.normalize("NFKC", line).replace('"', "") if len(line) < 200 else ""
    line = _THOUSANDS.sub(r"\1\2", line)
    if not re.search(r"[\s;]", line.strip()):
        line = line.replace(",", " ")  # nothing else parts the columns, so it is no decimal mark
    found = _PAIR.fullmatch(line)
    return (float(found[1].replace(",", ".")), float(found[2].replace(",", "."))) if found else None


def _unit(above: list[str]) -> str:
    return named_unit(_told(above, rf"x.?(units?|axis)|(?:{UNIT})\s*$"))  # PerkinElmer gives it a line


def _told(above: list[str], setting: str) -> str:
    """The settings of this name, and the headings just above the numbers, without the names of files."""
    lines = [line[:200] for line in above if line.strip()]
    named = [line for line in lines if re.match(rf"(?i)\W*(?:{setting})", line)]
    headings = [line for line in lines[-2:] if not re.search("[:=]", line)]
    return re.sub(r"[^\s;,]+\.(?:asd|[0-9]{3})\b", "", " ".join(named + headings))
