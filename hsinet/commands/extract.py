"""``hsinet extract``: from cubes, photographs or spectrometer files to a table of spectra."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from hsinet.config.scans import File, ScanFlags, model_extraction
from hsinet.errors import InputError, first_few
from hsinet.extraction.batch import Extraction, choose_centroids, result_settings
from hsinet.extraction.method import build_scan_method
from hsinet.extraction.table import WAITING, Extracted
from hsinet.formats.atomic import checksum, lock_output, name_file_in_disk_errors, resolve_output_path
from hsinet.formats.scan_files import IdPattern
from hsinet.formats.stored.extract_record import Record, ScanRows, read_record, record_folder
from hsinet.formats.stored.saved_model import FRAME_KEY, ScanMethod
from hsinet.formats.stored.settings import KIND
from hsinet.formats.tables import Table, write_table
from hsinet.formats.tables.read import TableInput
from hsinet.formats.tables.write import check_suffix
from hsinet.progress import log
from hsinet.report.masks import write_contact_sheet
from hsinet.runs.replacing import ExtractOutput


def extract(
    scans: File | Sequence[File],
    *,
    out: File | None = None,
    white: File | None = None,
    dark: File | None = None,
    mask: File | None = None,
    centroids: File | None = None,
    plots: File | None = None,
    plot_id: str | None = None,
    id_pattern: str | None = None,
    overrides: Sequence[str] | None = None,
    overwrite: bool = False,
    config_dir: File | None = None,
) -> Extracted:
    """Read scans into a table of spectra: one row for each region, with ``id``, other columns, then the bands.

    The table is the result's ``.table``. A file that cannot be read is named in ``.failures`` and in a warning. If
    no file can be read, ``InputError`` is raised.

    Args:
        scans: Cubes, photographs or spectrometer files, or folders of them.
        out: The table to write. A second call then reads only what is new, has changed or has failed.
            A name that ends in ``.hdr`` asks for maps of the ``indices=`` instead, listed in the result's ``.maps``.
        white, dark: The reference scans, where they are not found beside the cubes.
        mask: Label images, which imply ``roi=mask``.
        centroids: Labelled centroids, which imply ``roi=seedlings``.
        plots: The polygons of a mosaic's plots, which imply ``roi=plots``: GeoJSON, a shapefile or a GeoPackage.
        plot_id: The polygons' attribute that gives each plot's id; by default ``id``. ``"row:column"`` joins two.
        id_pattern: How file names split into columns, such as ``"{family}_{id}"``.
        overrides: Settings, such as ``["roi=disc"]``.
        overwrite: Replace a table at ``out`` that was edited or made in another way.
        config_dir: The folder with the configs of your own region of interest.

    Example:
        >>> import tempfile, numpy as np
        >>> from hsinet.formats.cubes.envi import write_envi
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = write_envi(f"{folder}/tree1.hdr", np.full((4, 4, 3), 0.5, np.float32), [500, 600, 700])
        ...     extract(folder).table["id"].tolist()
        ['tree1']
    """
    flags = ScanFlags(white, dark, mask, centroids, overrides, config_dir, plots, plot_id)
    sources = [scans] if isinstance(scans, File) else scans
    if out is not None and Path(out).suffix.lower() == ".hdr":
        if id_pattern is not None:
            raise InputError(
                f"--id-pattern is for tables, but --out {out} asks for maps. Leave out --id-pattern."
            )
        return Extracted(pd.DataFrame(), maps=_write_index_maps(sources, flags, out, overwrite))
    table = None if out is None else resolve_output_path(out)
    if table and table.is_file() and not overwrite and not flags.is_roi_chosen:
        flags = _keep_earlier_whole_roi(flags, table)
    settings, record = flags.plan(sources)
    if id_pattern is not None:
        IdPattern(id_pattern)  # checks the pattern before any scan is read
        record.id_pattern = id_pattern
    with contextlib.ExitStack() as stack:
        earlier = None
        extraction = Extraction(settings, record, table, _write_table)
        if table:
            check_suffix(table)
            table.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(name_file_in_disk_errors(table))
            stack.enter_context(lock_output(table))
            earlier = read_record(table)
            if table.exists():
                _check_replaceable(table, record, earlier, overwrite)
                record.checksums = [checksum(table)]
        if extraction.has_centroids:
            choose_centroids(extraction, centroids, earlier)
        result = extraction.refresh()
    _log_result(result)
    used_centroids = getattr(extraction.reader.roi, "centroids", None)
    method = build_scan_method(record, used_centroids, extraction.corrections, extraction.rows)
    result.table.attrs[FRAME_KEY] = json.dumps(method.to_json())
    return result


def _write_index_maps(scans: Sequence[File], flags: ScanFlags, out: File, overwrite: bool) -> list[Path]:
    """Write a map of the vegetation indices in the setting ``indices`` for each scan, and return the files."""
    from hsinet.report.maps import write_maps

    settings, record = replace(flags, method=ScanMethod("whole")).plan(scans, maps=True)
    if not settings.indices:
        raise InputError(
            f"--out {out} asks for maps. Name what to map, as in 'indices=[ndvi]', or use --out FILE.csv for a table."
        )
    extraction = Extraction(settings, record, None)
    if extraction.has_centroids:
        choose_centroids(extraction, flags.centroids)
    return write_maps(None, extraction, list(record.sources), record.notes, first_few(scans), out, overwrite)


def extract_for_model(
    model: Any, scans: Sequence[File], flags: ScanFlags, given: TableInput, advice: str = ""
) -> tuple[Table, Extracted]:
    """Extract scans in the way that a saved model's training scans were, for that model to predict.

    Args:
        model: The saved model.
        scans: The files or folders.
        flags: The user's references, masks and settings.
        given: The lab sheets to join to the table, and the conditions on its rows.
        advice: A sentence to add to the error if no scan can be used.

    Returns:
        The table, and the extraction's own result with its notes and failures.
    """
    extraction = model_extraction(model, scans, flags)
    extracted = extraction.refresh()
    if advice and extracted.table.empty:
        raise InputError(f"{extracted.failure_message()}\n{advice}")
    if any(note.endswith(WAITING) for note in extracted.notes):
        extracted.notes.append(
            "To review these scans, run hsinet extract SCANS --out spectra.csv, and then hsinet review spectra.csv. "
            "Then give spectra.csv in place of the scans."
        )
    source = str(scans[0]) if len(scans) == 1 else "the set of scans"
    return _table_for_model(model, extraction, extracted, given, source), extracted


def table_with_shares(
    model: Any, source: object, table: Table, given: TableInput, config_dir: File | None
) -> Table:
    """For a pixel classifier, add class shares to a table that ``extract`` wrote, by classifying its scans' pixels.

    A class's *share* is the fraction of a region's pixels that get this class. ``table`` was read from the file
    ``source``, with the lab sheets and conditions of ``given``. For any other kind of model or source, ``table`` is
    returned unchanged.
    """
    from hsinet.extraction.shares import classifies_pixels

    # ``extract`` writes the column dead_pixels if the rows are regions, and not single pixels.
    if not (isinstance(source, File) and classifies_pixels(model) and "dead_pixels" in table.facts):
        return table
    file = Path(source).resolve()
    if read_record(file) is None:
        return table
    with lock_output(file):
        extraction = _reopen_unedited(source, config_dir)
    return _table_for_model(model, extraction, extraction.current_table(), given, str(source))


def _table_for_model(
    model: Any, extraction: Extraction, extracted: Extracted, given: TableInput, source: str
) -> Table:
    """Turn an extraction's result into the ``Table`` that a model predicts, and log the extraction's notes.

    For a pixel classifier, each class's share of a region's pixels is added to ``extracted``. The lab sheets and
    conditions of ``given`` are applied. ``source`` is the table's name in messages.
    """
    from hsinet.extraction.shares import add_shares, classifies_pixels

    # The column dead_pixels is there if the rows are regions, and not single pixels.
    if classifies_pixels(model) and "dead_pixels" in extracted.table:
        add_shares(model, extraction, extracted)
    _log_result(extracted)
    # The first note says that a DataFrame was read. It is dropped, since the user gave scans.
    table = replace(given, table=extracted.table).read(quiet=True)
    origin = replace(table.origin, source=source)
    return replace(table, origin=origin, notes=table.notes[1:])


def scans_to_map(model: Any, source: File, flags: ScanFlags) -> tuple[Extraction, list[str], list[str]]:
    """Prepare the scans whose pixels a model will predict. Returns their extraction, their names and notes.

    ``source`` is a cube or a folder, which is read as the model's training scans were. Or it is a table that
    ``extract`` wrote, whose own settings and corrections are used.
    """
    if not (Path(source).is_file() and record_folder(Path(source)).is_dir()):
        extraction = model_extraction(model, [source], flags, maps=True)
        return extraction, list(extraction.record.sources), extraction.record.notes
    if any(
        (flags.white, flags.dark, flags.mask, flags.centroids, flags.plots, flags.plot_id, flags.overrides)
    ):
        raise InputError(
            f"{source} is mapped as it was extracted, with the same references, masks and settings. "
            "Leave out those flags and settings, or give the scans instead of the table."
        )
    with lock_output(Path(source).resolve()):
        extraction = _reopen_unedited(source, flags.config_dir)
    return extraction, list(extraction.scans), []


def open_extraction(table: Path | str, config_dir: File | None = None) -> Extraction:
    """Reopen a table that ``extract`` wrote, to correct its masks."""
    record = read_record(Path(table).resolve())
    if record and record.settings.get("roi", {}).get(KIND) == "plots":
        raise InputError(f"{table} is made from polygons. Correct them in a GIS, and run extract again.")
    return _reopen_unedited(table, config_dir)


def _reopen_unedited(table: Path | str, config_dir: File | None) -> Extraction:
    """Reopen the extraction of a table that ``extract`` wrote. Raises ``InputError`` if the table was edited since."""
    file = Path(table).resolve()
    if record := read_record(file):
        ExtractOutput(file, record)  # raises if the table was edited
    return Extraction.open(table, _write_table, config_dir)


def _write_table(table: Path, record: Record, scans: Mapping[str, ScanRows], result: Extracted) -> None:
    """Write an extraction's table with its record, and the contact sheet that shows its masks.

    The *record* stores the settings and scans from which the table was made. The *contact sheet* is an HTML page with a
    thumbnail of each scan.
    """
    with ExtractOutput(table, record).writing() as draft:
        write_table(result.table, draft)
    write_contact_sheet(table, scans, result)


def _check_replaceable(table: Path, record: Record, earlier: Record | None, overwrite: bool) -> None:
    """Raise ``InputError`` if replacing the existing ``table`` would lose anything.

    A *record* lists the settings and scans of an extraction: ``record`` is the new one, and ``earlier`` the table's.
    Without ``overwrite``, the table must be unedited, and ``earlier`` must have the same settings and no scan that
    ``record`` lacks.
    """
    ExtractOutput(table, earlier or record, overwrite, [source.file for source in record.sources.values()])
    if overwrite or earlier is None:
        return
    gone = [
        name for name in earlier.sources if name not in earlier.failures and _is_gone(name, earlier, record)
    ]
    if result_settings(earlier) != result_settings(record):
        reason = "was made with other settings"
    elif gone:
        reason = f"contains scans that this command was not given ({first_few(gone)})"
    else:
        return
    raise InputError(f"{table} exists and {reason}. Choose another --out, or add --overwrite.")


def _is_gone(name: str, earlier: Record, record: Record) -> bool:
    """Whether the scan ``name`` of the ``earlier`` extraction is missing from the new one, or is now another file.

    ``record`` lists the scans of the new extraction. A scan that was only moved is not gone.
    """
    file = earlier.sources[name].file
    return name not in record.sources or (file.exists() and record.sources[name].file != file)


def _keep_earlier_whole_roi(flags: ScanFlags, table: Path) -> ScanFlags:
    """Return ``flags`` with ``roi=whole`` if the existing ``table`` was made with that setting, and log a note.

    ``roi=whole`` averages the whole image, and was the default in hsinet 0.1.0.
    """
    earlier = read_record(table)
    if earlier is None or earlier.settings.get("roi") != {KIND: "whole"}:
        return flags
    log.info(f"{table.name} was made with roi=whole, so that is used again. For roi=auto, add --overwrite.")
    return replace(flags, method=ScanMethod("whole"))


def _log_result(result: Extracted) -> None:
    """Log an extraction's notes and failures. Raises ``InputError`` if it has no rows."""
    if result.table.empty:
        raise InputError(result.failure_message())
    for note in result.notes:
        log.info(note)
    if result.failures:
        log.warning(result.failure_message())
