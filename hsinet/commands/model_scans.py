"""Scans for a saved model: they are read as those of its training table were."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.commands.extract import announced
from hsinet.config.scans import File, ScanFlags
from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction, choose_centroids
from hsinet.extraction.scan_rows import content_digest
from hsinet.extraction.table import WAITING, Extracted
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.scan_files import IdPattern, find_scans
from hsinet.formats.stored.extract_record import Record, SavedCorrections
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.stored.settings import CLASS, KIND
from hsinet.formats.tables import Table
from hsinet.formats.tables.read import TableInput
from hsinet.inference.predictor import Predictor

_SAME_NM = 0.01


def scans_table(
    model: Any, scans: Sequence[File], flags: ScanFlags, given: TableInput, cure: str = ""
) -> tuple[Table, Extracted]:
    """The scans' table, with the lab sheets and conditions of ``given``; and what ``extract`` has to tell.

    ``cure`` is added to the error if no scan can be used.
    """
    extracted = model_extraction(model, scans, flags).refresh()
    if cure and extracted.table.empty:
        raise InputError(f"{extracted.failure_list()}\n{cure}")
    if any(note.endswith(WAITING) for note in extracted.notes):
        extracted.notes.append("To review them, extract the scans to a table, and then give that table.")
    announced(extracted)
    # extract has told what it read, and the user knows of no DataFrame.
    table = replace(given, table=extracted.table).read(quiet=True)
    origin = replace(table.origin, source=str(scans[0]) if len(scans) == 1 else "the set of scans")
    return replace(table, origin=origin, notes=table.notes[1:]), extracted


def model_extraction(model: Any, scans: Sequence[File], flags: ScanFlags, maps: bool = False) -> Extraction:
    """The scans, ready to be read with the model's region, settings, centroids and corrections. Flags prevail."""
    method = _method_for(model, scans, flags, maps)
    if method and method.settings.get("wavelengths") and not method.centroids:  # they end with the range
        parts = model.parts if isinstance(model, Predictor) else [model]
        needed = np.concatenate([part.input_check.bands.wavelengths for part in parts])
        method = _covering(method, needed, scans, flags)
    settings, record = replace(flags, method=method).plan(scans, maps)
    extraction = Extraction(settings, record, None)
    if settings.pixels:
        raise InputError("pixels= draws rows to train on. For a prediction at each pixel, use --out map.hdr.")
    roi = record.settings["roi"][KIND]
    if any(source.kind != "spectrometer" for source in record.sources.values()):
        record.notes += _notes(model.scan_method, roi, flags.names_roi, maps)
    if method and method.id_pattern and _fits(method.id_pattern, record):
        record.id_pattern = method.id_pattern
    if extraction.has_centroids:
        if method and method.centroids and flags.centroids is None:
            extraction.use_centroids(method.centroids)
        else:
            choose_centroids(extraction, flags.centroids)
    if method and SavedCorrections.of(None, Record(method.settings, {})) == extraction.saved:
        for name, source in record.sources.items():
            made = method.corrections.get(source.file.stem, {})
            if made and (digest := content_digest(source)) in made:
                extraction.remembered[name] = made[digest]
    if count := sum(corrections.by_hand for corrections in extraction.remembered.values()):
        record.notes.append(
            f"Scans that keep the verdicts and corrections that they had in training: {count:,}."
        )
    return extraction


def _method_for(model: Any, scans: Sequence[File], flags: ScanFlags, maps: bool) -> ScanMethod | None:
    """What the model remembers, or else ``roi=disc`` for cubes if it has spectra of heartwood or sapwood."""
    method: ScanMethod | None = model.scan_method
    if method and maps and method.pixels and method.roi == "mask" and not flags.names_roi:
        # The masks gave examples to learn from. The map is of the whole scan.
        return replace(
            method, roi="whole", settings=method.settings | {"roi": {KIND: "whole"}}, corrections={}
        )
    tissues = model.tissues if isinstance(model, Predictor) else model.input_check.bands.tissues
    if (method and method.settings) or not {"heartwood", "sapwood"} & {name.casefold() for name in tissues}:
        return method
    sources = find_scans(scans, flags.white, flags.dark, flags.mask)[0]
    return ScanMethod("disc") if all(source.kind == "cube" for source in sources.values()) else method


def _covering(method: ScanMethod, needed: np.ndarray, scans: Sequence[File], flags: ScanFlags) -> ScanMethod:
    """On another instrument's grid, the remembered range takes in the next band beyond each end of the model's."""
    sources = find_scans(scans, flags.white, flags.dark, flags.mask)[0].values()
    for source in (source for source in sources if source.kind == "cube"):
        with suppress(InputError, TypeError, ValueError):  # the extraction names a faulty cube or setting
            grid = np.sort(open_cube(source.file).header.wavelengths)
            low, high = method.settings["wavelengths"]
            below, above = grid[grid <= needed.min() + _SAME_NM], grid[grid >= needed.max() - _SAME_NM]
            widened = [float(min([low, *below[-1:]])), float(max([high, *above[:1]]))]
            return replace(method, settings=method.settings | {"wavelengths": widened})
    return method


def _notes(method: ScanMethod | None, roi: str, chosen: bool, maps: bool) -> list[str]:
    if method is None or not method.settings:
        unknown = f"The model has no record of how its table was extracted, so scans are read with roi={roi}"
        return [] if chosen else [f"{unknown} and the default settings. Add any others that you used."]
    if roi == method.roi:
        own = method.settings["roi"].get(CLASS)
        return [f"Scans are read as for the model's training table, with {own or f'roi={roi}'}."]
    return (
        [] if maps and method.pixels else [f"The model learnt from roi={method.roi}, and this is roi={roi}."]
    )


def _fits(pattern: str, record: Record) -> bool:
    try:
        return all(
            IdPattern(pattern).parts(Path(source.file)) is not None for source in record.sources.values()
        )
    except InputError as error:
        record.notes.append(f"The training table's --id-pattern is not used. {error}")
        return False
