"""The centroids that a batch of seedling scans is labelled by: given, kept from before, or learnt."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction
from hsinet.formats.atomic import kept_name
from hsinet.formats.stored.centroids import Centroids, read_centroids, write_centroids
from hsinet.formats.stored.extract_record import Record, centroids_file

_LEARNING_SCANS = 8


def choose_centroids(extraction: Extraction, file: Path | str | None, earlier: Record | None = None) -> None:
    """The user's file, or the set that these scans had before, or a new one. Marks stay with their set."""
    table, record = extraction.table, extraction.record
    roi = extraction.settings.roi
    saved = read_centroids(centroids_file(table)) if table and centroids_file(table).is_file() else None
    same_batch = earlier is None or (
        earlier.sources.keys() & record.sources.keys()
        and all(earlier.settings["roi"].get(key) == roi[key] for key in ("clusters", "threshold"))
        and all(earlier.settings[key] == record.settings[key] for key in ("seed", "wavelengths", "scale"))
    )
    if file is not None:
        chosen = read_centroids(file, roi["plants"])
        if saved and np.array_equal(saved.spectra, chosen.spectra):
            chosen = replace(chosen, marks=chosen.marks | saved.marks)
        origin = f"from {file}"
    elif saved and table and (same_batch or saved.marks):
        chosen, origin = saved, f"as before (delete {centroids_file(table)} to learn new ones)"
    else:
        chosen = _learn(extraction)
        origin = "learnt from these scans and labelled by a guess, which hsinet review can correct"
    record.notes.append(f"{len(chosen.plant)} centroids, {chosen.plant.sum()} of them plant, {origin}.")
    extraction.use_centroids(chosen)
    if table is None or (saved and _same_centroids(saved, chosen)):
        return
    if saved:  # they may hold a person's labels
        shutil.copy2(centroids_file(table), kept := kept_name(centroids_file(table)))
        record.notes.append(f"The earlier centroids are kept as {kept}.")
    write_centroids(chosen, centroids_file(table))


def _same_centroids(first: Centroids, second: Centroids) -> bool:
    fields = ("wavelengths", "spectra", "plant")
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in fields)


def _learn(extraction: Extraction) -> Centroids:
    from hsinet.imaging.seedlings.centroid_sets import learn_centroids, plant_index

    names, settings = list(extraction.record.sources), extraction.settings
    stride, scans, errors = len(names) // _LEARNING_SCANS + 1, [], []
    for name in (name for start in range(stride) for name in names[start::stride]):
        try:
            plant_index(scan := extraction.scan(name))
            scans.append(scan)
        except (InputError, OSError) as error:  # named among the failures later
            errors.append(error)
        if len(scans) == _LEARNING_SCANS:
            break
    if not scans:
        raise errors[0]
    return learn_centroids(scans, settings.roi["clusters"], settings.roi["threshold"], settings.seed)
