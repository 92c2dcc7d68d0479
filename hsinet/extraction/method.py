"""Find out how a table of spectra was extracted, so that a model trained on it can read new scans the same way."""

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

_SAME_SPECTRUM = 2e-3  # of a spectrum's maximum; allows for a copy that was saved with three decimals
_COMPARED_BANDS = 12  # evenly spaced; enough to recognise a spectrum
_COMPARED_SCANS = 40  # evenly spaced in a record, which limits the files that are read
# Columns that reveal which kind of region was used. The first that a table has decides.
_ROI_OF_COLUMN = {
    "roi": "auto",
    "heartwood_pixels": "disc",
    "tissue": "disc",
    "well": "objects",
    "empty": "seedlings",
    "imaged_share": "plots",
    "label": "mask",
    "confidence": "foreground",
}


def find_scan_method(sources: Iterable[object], table: Table) -> ScanMethod | None:
    """Find out how ``table``, read from the files or DataFrames ``sources``, was extracted from scans; else None.

    The method comes from the record (the settings and list of scans) that ``extract`` stored beside the table. An
    edited or renamed copy of the table is recognised by its spectra, among the records in its folder and in the
    current folder. Without any record, the table's columns still show the kind of region.
    """
    if not len(table.bands):
        return None
    sources = list(sources)
    for source in sources:
        if isinstance(source, pd.DataFrame) and FRAME_KEY in source.attrs:
            return ScanMethod.from_json(json.loads(source.attrs[FRAME_KEY]))
    files = [Path(source).resolve() for source in sources if isinstance(source, str | Path)]
    for file, record in _readable_records(files):
        if checksum(file) in record.checksums:
            return _stored_method(file, record)
    if all(map(table.find, ("file", "quantity"))) or files:
        folders = dict.fromkeys([*(file.parent for file in files), Path.cwd()])
        nearby = [found.with_suffix("") for folder in folders for found in sorted(folder.glob("*.scans"))]
        candidates = list(_readable_records([*files, *nearby]))
        mismatches = [_spectrum_mismatch(file, record, table) for file, record in candidates]
        if mismatches and min(mismatches) < _SAME_SPECTRUM:
            return _stored_method(*candidates[int(np.argmin(mismatches))])
    return _method_from_columns(table)


def build_scan_method(
    record: Record,
    centroids: Centroids | None,
    corrections: Callable[[str], Corrections],
    rows: Callable[[str], ScanRows | None],
) -> ScanMethod:
    """Collect what a saved model must remember of an extraction: its settings, centroids and corrections.

    ``record`` has the extraction's settings and its list of scans. ``corrections`` and ``rows`` look up a reviewer's
    corrections of a scan and its cached rows, by the scan's name.
    """
    # By the file's stem, then by the checksum of its content.
    corrected: dict[str, dict[str, Corrections]] = {}
    for name, source in record.sources.items():
        if name in record.failures:
            continue
        scan_corrections = corrections(name)
        if scan_corrections != Corrections() and (scan_rows := rows(name)):
            corrected.setdefault(source.file.stem, {})[scan_rows.content] = scan_corrections
    settings = {
        key: value for key, value in record.settings.items() if key not in ("launcher", "pixels", "indices")
    }
    pixels = bool(record.settings.get("pixels"))
    return ScanMethod(settings["roi"][KIND], settings, pixels, record.id_pattern, centroids, corrected)


def note_other_region(method: ScanMethod | None, given: ScanMethod | None, table: Table) -> None:
    """Add a note to ``table`` if it was extracted with another ``roi=`` than a model's training table was.

    ``method`` is how the training table was extracted, and ``given`` is how ``table`` was.
    """
    if method is None or not method.settings or method.pixels or given is None:
        return
    # With roi=auto, the column roi says which kind of region each scan got.
    kinds = set(table.facts["roi"]) if given.roi == "auto" and "roi" in table.facts else {given.roi}
    if method.roi not in ("auto", given.roi) and kinds != {method.roi}:
        table.note(
            f"{table.source} was extracted with roi={given.roi}, but the model learnt from roi={method.roi}. "
            "The two may average different pixels. To read the scans as in training, give the scans instead "
            "of the table."
        )


def _readable_records(tables: Iterable[Path]) -> Iterator[tuple[Path, Record]]:
    """Yield each of these table files with its record, skipping those that have no readable record.

    A record is the settings and list of scans that ``extract`` stores beside a table.
    """
    for table in dict.fromkeys(tables):
        with suppress(InputError, OSError):  # a damaged record may belong to an unrelated table
            if record_folder(table).is_dir() and (record := read_record(table)):
                yield table, record


def _stored_method(table: Path, record: Record) -> ScanMethod:
    """Read how a table was extracted from the files that ``extract`` stored beside it."""
    # "own" is a class of the user's, which may use centroids too.
    has_centroids = record.settings["roi"][KIND] in ("seedlings", "own") and centroids_file(table).is_file()
    centroids = read_centroids(centroids_file(table)) if has_centroids else None
    saved = SavedCorrections.from_record(table, record)
    return build_scan_method(record, centroids, saved.read, lambda name: read_rows(table, name))


def _spectrum_mismatch(file: Path, record: Record, table: Table) -> float:
    """How closely any spectrum of ``table`` matches one that is cached for the extracted table ``file``.

    The result is the best pair's largest difference in any compared band, relative to the spectrum's maximum. Near 0,
    ``table`` was made from ``file``. Only a sample of the scans and bands is compared.
    """
    tissue, columns = next(iter(table.bands.tissues.items()))
    bands = np.unique(np.linspace(columns.start, columns.stop - 1, _COMPARED_BANDS).astype(int))
    spectra = table.spectra[:: len(table) // 20_000 + 1, bands]
    wavelengths = table.bands.wavelengths[bands]
    # A large table is subsampled, so more cached spectra are needed to meet one of its rows.
    spectra_per_scan = 40 if len(table) > 20_000 else 3
    names = list(record.sources)
    best = np.inf
    for name in names[:: len(names) // _COMPARED_SCANS + 1]:
        rows = read_rows(file, name)
        if rows is None:
            continue
        if rows.pixel_spectra is not None:
            cached = rows.pixel_spectra
        elif tissue in rows.tissues:
            cached = rows.spectra[:, rows.tissues.index(tissue)]
        else:
            continue
        for spectrum in cached[:spectra_per_scan]:
            values = np.interp(wavelengths, rows.wavelengths, spectrum)
            mismatches = np.abs(spectra - values).max(axis=1) / (np.abs(values).max() + 1e-30)
            best = np.fmin.reduce(mismatches, initial=best)
    return float(best)


def _method_from_columns(table: Table) -> ScanMethod | None:
    """Infer a table's kind of region from the columns that ``extract`` writes; None if ``extract`` did not write it."""
    names = list(table.facts)
    has_pixel_rows = "pixel_scan" in names
    # For images, extract writes the column review, and either pixel_scan (pixels) or dead_pixels (mean spectra).
    if "review" not in names or not (has_pixel_rows or "dead_pixels" in names):
        return None
    written = names[: names.index("review")]  # later columns may be the user's own
    if has_pixel_rows and "tissue" in names:
        written.append("tissue")
    roi = next((roi for column, roi in _ROI_OF_COLUMN.items() if column in written), "whole")
    return ScanMethod(roi, pixels=has_pixel_rows)
