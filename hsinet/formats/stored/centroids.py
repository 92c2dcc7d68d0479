"""Read and write labelled cluster centroids: hsinet's JSON file, and the text file of the Scots pine paper."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.atomic import atomic_write
from hsinet.formats.text import instrument_lines

FORMAT_VERSION = 1
MAX_CENTROIDS = 1000
MAX_BYTES = 50_000_000
# The Scots pine paper's file.
_PUBLISHED_SHAPE = (85, 394)  # centroids, bands
_PUBLISHED_PLANTS = 23  # its first rows, which are plant
_PUBLISHED_RANGE = (449.66, 898.30)  # nm


@dataclass(frozen=True, eq=False)
class Centroids:
    """Cluster centres in reflectance, each labelled plant or background."""

    wavelengths: np.ndarray  # (bands,) nm
    spectra: np.ndarray  # (k, bands) reflectance
    labelled: np.ndarray  # (k,) true for plant, as published or as guessed when the clusters were fitted
    marks: dict[int, bool] = field(default_factory=dict)  # the labels that a reviewer changed, by cluster

    @property
    def plant(self) -> np.ndarray:
        """Whether each cluster is plant, shape (k,), after a reviewer's changes."""
        return np.array([self.marks.get(i, bool(plant)) for i, plant in enumerate(self.labelled)])


def read_centroids(file: Path | str, plants: int | None = None) -> Centroids:
    """Read labelled centroids from hsinet's ``centroids.json``, or from a text table as R writes it.

    The centroids are the mean spectra of pixel clusters, each labelled plant or background. If ``plants`` is N, the
    first N rows are labelled plant. hsinet's file and the Scots pine paper's file have their own labels.
    """
    file = Path(file)
    if not file.is_file():
        raise InputError(f"There is no centroid file {file}. Check the path.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{file} is over {MAX_BYTES:,} bytes, which is too large for centroids. Check that it is the right file."
        )
    try:
        read = _read_json if file.suffix == ".json" else _read_text
        wavelengths, spectra, labelled, marks = read(file)
        count, bands = spectra.shape
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is not a centroid file ({error}). It needs one row of numbers per centroid, under a "
            "line of column names, or it must be the centroids.json that extract wrote."
        ) from None
    if plants is not None:
        labelled = np.arange(count) < plants
        marks = {}
    if labelled is None or len(labelled) != count:
        raise InputError(
            f"{file} does not say which centroids are plant. Put the plant centroids in the first rows, and give "
            "their number, as in roi.plants=23."
        )
    if not (1 <= count <= MAX_CENTROIDS and np.isfinite(spectra).all()):
        raise InputError(
            f"{file} must hold 1 to {MAX_CENTROIDS} centroids, with no missing value. Correct the file."
        )
    if len(wavelengths) != bands or not (np.diff(wavelengths) > 0).all():
        raise InputError(
            f"{file} has {bands} bands, and needs one wavelength for each, in increasing order. List them in a file "
            "WLs.txt in the same folder: first a heading such as nm, then one wavelength per line."
        )
    return Centroids(wavelengths, spectra, labelled, marks)


def write_centroids(centroids: Centroids, file: Path) -> None:
    """Write cluster centroids, their labels (plant or not) and a reviewer's changes of label to a JSON file."""
    content = {
        "format_version": FORMAT_VERSION,
        "plant": centroids.labelled.tolist(),
        "marks": centroids.marks,
        "wavelengths": centroids.wavelengths.tolist(),
        "spectra": centroids.spectra.tolist(),
    }
    with atomic_write(file) as temporary:
        temporary.write_text(json.dumps(content) + "\n", encoding="utf-8")


# Wavelengths, spectra, labels (None if the file has none) and marks: the fields of `Centroids`, not yet checked.
_Parts = tuple[np.ndarray, np.ndarray, np.ndarray | None, dict[int, bool]]


def _read_json(file: Path) -> _Parts:
    """Read the wavelengths, spectra, labels and a reviewer's changed labels from hsinet's ``centroids.json``."""
    content = json.loads(file.read_bytes())
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{file} was written by a newer hsinet. Upgrade hsinet to read it.")
    wavelengths, spectra = (np.array(content[key], float) for key in ("wavelengths", "spectra"))
    marks = {int(number): bool(plant) for number, plant in content["marks"].items()}
    return wavelengths, spectra, np.array(content["plant"], bool), marks


def _read_text(file: Path) -> _Parts:
    """Read centroids that R's ``write.table`` saved, with their wavelengths from ``WLs.txt`` in the same folder.

    The values may be reflectance or reflectance × 10000. Only the Scots pine paper's own file has known labels.
    """
    spectra = _read_r_table(file)
    is_papers_file = spectra.shape == _PUBLISHED_SHAPE
    wavelength_file = file.with_name("WLs.txt")
    if wavelength_file.is_file():
        wavelengths = _read_r_table(wavelength_file).ravel()
    else:  # the paper's bands are evenly spaced to within 0.13 nm; any other file gets no wavelengths
        wavelengths = np.linspace(*_PUBLISHED_RANGE, _PUBLISHED_SHAPE[1] * is_papers_file)
    peak = spectra.max()
    if 2 < peak < 200:
        raise InputError(
            f"{file} has values up to {peak:g}, which is neither reflectance (0 to 1) nor reflectance × 10000. "
            "Rescale it to one of these."
        )
    labelled = np.arange(len(spectra)) < _PUBLISHED_PLANTS if is_papers_file else None
    return wavelengths, spectra / (10_000 if peak > 2 else 1), labelled, {}


def _read_r_table(file: Path) -> np.ndarray:
    """Read the numbers of a table from R's ``write.table`` as a 2-D array, without its header and row names."""
    names, *rows = filter(str.strip, instrument_lines(file.read_bytes()))
    if not rows or re.fullmatch(r"[-+.\deE\s]+", names):
        raise ValueError("it lacks a line of names, or rows of numbers")
    has_row_names = len(rows[0].split()) > len(names.split())
    return np.loadtxt([row.split(None, 1)[-1] for row in rows] if has_row_names else rows, ndmin=2)
