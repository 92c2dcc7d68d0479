"""The two text formats with a header above columns of numbers: SVC .sig and Spectral Evolution .sed."""

import re
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.spectrometers.spectrum import Spectrum, damaged, ratio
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
    if (declared := re.search(r"^Channels: *([0-9]{1,9})", header, re.MULTILINE)) and int(declared[1]) != len(
        nm
    ):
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
    below = [(number, line) for number, line in enumerate(lines[start:], start + 1) if line.strip()]
    if len(below) < 2:
        raise damaged(path, f"it has no rows below a line {marker!r}")
    return "\n".join(lines[:start]), below


def _numbers(lines: list[tuple[int, str]], width: int, path: Path) -> np.ndarray:
    """(width, rows). A comma is a decimal mark: both formats follow the computer's locale."""
    numbers: list[float] = []
    for number, line in lines:
        try:
            row = list(map(float, line.replace(",", ".").split()))
        except ValueError:
            row = []
        if len(row) != width:
            raise damaged(path, f"line {number} should hold {width} numbers, not {line.strip()[:60]!r}")
        numbers += row
    return np.reshape(numbers, (-1, width)).T
