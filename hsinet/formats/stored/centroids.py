"""Labelled centroids: hsinet's own JSON file, and the Scots pine paper's text file as it was published."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.atomic import replacing
from hsinet.formats.text import instrument_lines

FORMAT_VERSION = 1
MOST_CENTROIDS = 1000
MOST_BYTES = 50_000_000
_PUBLISHED_SHAPE, _PUBLISHED_PLANTS, _PUBLISHED_RANGE = (85, 394), 23, (449.66, 898.30)


@dataclass(frozen=True, eq=False)
class Centroids:
    """Cluster centres in reflectance, each labelled plant or background."""

    wavelengths: np.ndarray  # (bands,) nm
    spectra: np.ndarray  # (k, bands) reflectance
    labelled: np.ndarray  # (k,) true for plant, as published or as guessed when they were learnt
    marks: dict[int, bool] = field(default_factory=dict)  # what a person changed since

    @property
    def plant(self) -> np.ndarray:
        return np.array([self.marks.get(i, bool(plant)) for i, plant in enumerate(self.labelled)])


def read_centroids(file: Path | str, plants: int | None = None) -> Centroids:
    """``plants`` says that the first so many rows are plant; the paper's file and hsinet's need none."""
    file = Path(file)
    if not file.is_file():
        raise InputError(f"There is no centroid file {file}.")
    if file.stat().st_size > MOST_BYTES:
        raise InputError(f"{file} is over {MOST_BYTES:,} bytes, which is too large for centroids.")
    try:
        wavelengths, spectra, labelled, marks = (_own if file.suffix == ".json" else _published)(file)
        count, bands = spectra.shape
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is not a centroid file ({error}). It needs one row of numbers per centroid, under a "
            "line of names, or it must be the centroids.json that extract wrote."
        ) from None
    if plants is not None:
        labelled, marks = np.arange(count) < plants, {}
    if labelled is None or len(labelled) != count:
        raise InputError(
            f"{file} does not say which centroids are plant. Put them first and add roi.plants=N."
        )
    if not (1 <= count <= MOST_CENTROIDS and np.isfinite(spectra).all()):
        raise InputError(f"{file} must hold 1 to {MOST_CENTROIDS} centroids, with no missing value.")
    if len(wavelengths) != bands or not (np.diff(wavelengths) > 0).all():
        raise InputError(
            f"{file} has {bands} bands, so it needs as many rising wavelengths in WLs.txt beside it."
        )
    return Centroids(wavelengths, spectra, labelled, marks)


def write_centroids(centroids: Centroids, file: Path) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "plant": centroids.labelled.tolist(),
        "marks": centroids.marks,
        "wavelengths": centroids.wavelengths.tolist(),
        "spectra": centroids.spectra.tolist(),
    }
    with replacing(file) as draft:
        draft.write_text(json.dumps(content) + "\n", encoding="utf-8")


_Parts = tuple[np.ndarray, np.ndarray, np.ndarray | None, dict[int, bool]]


def _own(file: Path) -> _Parts:
    content = json.loads(file.read_bytes())
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{file} was written by a newer hsinet. Upgrade hsinet to read it.")
    wavelengths, spectra = (np.array(content[key], float) for key in ("wavelengths", "spectra"))
    marks = {int(number): bool(plant) for number, plant in content["marks"].items()}
    return wavelengths, spectra, np.array(content["plant"], bool), marks


def _published(file: Path) -> _Parts:
    """As R's ``write.table`` leaves it, in reflectance × 10000 or × 1, with ``WLs.txt`` beside it."""
    spectra = _r_table(file)
    published = spectra.shape == _PUBLISHED_SHAPE
    if (listed := file.with_name("WLs.txt")).is_file():
        wavelengths = _r_table(listed).ravel()
    else:  # the paper's bands are even to within 0.13 nm
        wavelengths = np.linspace(*_PUBLISHED_RANGE, _PUBLISHED_SHAPE[1] * published)
    if 2 < (peak := spectra.max()) < 200:
        raise InputError(
            f"{file} peaks at {peak:g}: neither reflectance nor reflectance × 10000. Rescale it."
        )
    labelled = np.arange(len(spectra)) < _PUBLISHED_PLANTS if published else None
    return wavelengths, spectra / (10_000 if peak > 2 else 1), labelled, {}


def _r_table(file: Path) -> np.ndarray:
    """The numbers under a line of names. A row with one field more than there are names starts with its own."""
    names, *rows = filter(str.strip, instrument_lines(file.read_bytes()))
    if not rows or re.fullmatch(r"[-+.\deE\s]+", names):
        raise ValueError("there are no names, or no numbers")
    named = len(rows[0].split()) > len(names.split())
    return np.loadtxt([row.split(None, 1)[-1] for row in rows] if named else rows, ndmin=2)
