"""Find out how a table of spectra was extracted, so that a model can remember it."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.formats.atomic import checksum
from hsinet.formats.stored.centroids import Centroids, read_centroids
from hsinet.formats.stored.corrections import Corrections
from hsinet.formats.stored.extract_record import (
    Record,
    SavedCorrections,
    ScanRows,
    centroids_file,
    read_record,
    read_rows,
    record_folder,
)
from hsinet.formats.stored.saved_model import FRAME_KEY, ScanMethod
from hsinet.formats.stored.settings import KIND
from hsinet.formats.tables import Table

_SAME = 2e-3  # of a spectrum's level: enough for a copy that was saved with three decimals
_BANDS, _SCANS = 12, 40  # to compare
# A column that one kind of region writes, the most telling first.
_SIGNS = {
    "roi": "auto",
    "heartwood_pixels": "disc",
    "tissue": "disc",
    "well": "objects",
    "empty": "seedlings",
    "imaged_share": "plots",
    "label": "mask",
    "confidence": "foreground",
}


def method_behind(sources: Iterable[object], table: Table) -> ScanMethod | None:
    """How ``table``, which was read from these files or DataFrames, was extracted; None if that cannot be told.

    An edited or renamed copy is known by its spectra, among the records in its folder and in the current one.
    With no record at all, the columns that ``extract`` writes still tell the kind of region.
    """
    if not len(table.bands):
        return None
    for source in (sources := list(sources)):
        if isinstance(source, pd.DataFrame) and FRAME_KEY in source.attrs:
            return ScanMethod.from_json(json.loads(source.attrs[FRAME_KEY]))
    files = [Path(source).resolve() for source in sources if isinstance(source, str | Path)]
    for file, record in _records(files):
        if checksum(file) in record.checksums:
            return _stored(file, record)
    if all(map(table.find, ("file", "quantity"))) or files:
        folders = dict.fromkeys([*(file.parent for file in files), Path.cwd()])
        near = [found.with_suffix("") for folder in folders for found in sorted(folder.glob("*.scans"))]
        misfits = [(_misfit(file, record, table), file, record) for file, record in _records([*files, *near])]
        if misfits and (best := min(misfits, key=lambda entry: entry[0]))[0] < _SAME:
            return _stored(*best[1:])
    return _by_columns(table)


def method_of_rows(
    record: Record,
    centroids: Centroids | None,
    corrections: Callable[[str], Corrections],
    rows: Callable[[str], ScanRows | None],
) -> ScanMethod:
    """The method of a record. ``corrections`` and ``rows`` give those of a scan by its name."""
    corrected: dict[str, dict[str, Corrections]] = {}
    for name, source in record.sources.items():
        if (
            name not in record.failures
            and (made := corrections(name)) != Corrections()
            and (read := rows(name))
        ):
            corrected.setdefault(source.file.stem, {})[read.content] = made
    settings = {
        key: value for key, value in record.settings.items() if key not in ("launcher", "pixels", "indices")
    }
    pixels = bool(record.settings.get("pixels"))
    return ScanMethod(settings["roi"][KIND], settings, pixels, record.id_pattern, centroids, corrected)


def note_other_region(method: ScanMethod | None, given: ScanMethod | None, table: Table) -> None:
    """Say so if ``table`` was extracted with another kind of region than the one that a model remembers."""
    if method is None or not method.settings or method.pixels or given is None:
        return
    kinds = set(table.facts["roi"]) if given.roi == "auto" and "roi" in table.facts else {given.roi}
    if "auto" != method.roi != given.roi and kinds != {method.roi}:
        table.note(
            f"{table.source} was extracted with roi={given.roi}, but the model learnt from roi={method.roi}. "
            "Unless the pixels are alike, give the scans themselves: they are then read as in training."
        )


def _records(tables: Iterable[Path]) -> Iterator[tuple[Path, Record]]:
    for table in dict.fromkeys(tables):
        with suppress(InputError, OSError):  # a damaged record tells nothing, and may be another table's
            if record_folder(table).is_dir() and (record := read_record(table)):
                yield table, record


def _stored(table: Path, record: Record) -> ScanMethod:
    learnt = record.settings["roi"][KIND] in ("seedlings", "own") and centroids_file(table).is_file()
    centroids = read_centroids(centroids_file(table)) if learnt else None
    saved = SavedCorrections.of(table, record)
    return method_of_rows(record, centroids, saved.read, lambda name: read_rows(table, name))


def _misfit(file: Path, record: Record, table: Table) -> float:
    """How near a spectrum of the record comes to one of the table's, as a share of its level."""
    tissue, columns = next(iter(table.bands.tissues.items()))
    picked = np.unique(np.linspace(columns.start, columns.stop - 1, _BANDS).astype(int))
    spectra, nm = table.spectra[:: len(table) // 20_000 + 1, picked], table.bands.wavelengths[picked]
    names, best = list(record.sources), np.inf
    for name in names[:: len(names) // _SCANS + 1]:
        if (rows := read_rows(file, name)) is None or (
            rows.pixel_spectra is None and tissue not in rows.tissues
        ):
            continue
        known = (
            rows.spectra[:, rows.tissues.index(tissue)] if rows.pixel_spectra is None else rows.pixel_spectra
        )
        for spectrum in known[: _SCANS if len(table) > 20_000 else 3]:
            values = np.interp(nm, rows.wavelengths, spectrum)
            misfits = np.abs(spectra - values).max(axis=1) / (np.abs(values).max() + 1e-30)
            best = np.fmin.reduce(misfits, initial=best)
    return float(best)


def _by_columns(table: Table) -> ScanMethod | None:
    names, pixels = set(table.facts), "pixel_scan" in table.facts
    if "review" not in names or not (pixels or "dead_pixels" in names):
        return None
    written = set(list(table.facts)[: list(table.facts).index("review")]) | (
        {"tissue"} & names if pixels else set()
    )
    return ScanMethod(next((roi for sign, roi in _SIGNS.items() if sign in written), "whole"), pixels=pixels)
