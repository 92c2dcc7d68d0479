"""``hsinet extract``: from cubes, photographs or spectrometer files to a table of spectra."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from hsinet.config.scans import File, ScanFlags, model_extraction
from hsinet.errors import InputError, some
from hsinet.extraction.batch import Extraction, choose_centroids, method_of
from hsinet.extraction.method import method_of_rows
from hsinet.extraction.table import WAITING, Extracted
from hsinet.formats.atomic import checksum, claim, destination, naming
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
    """Read files and folders of scans into ``.table``: ``id``, the other facts, then the bands.

    A file that cannot be read is named in ``.failures`` and in a warning; if none can be, that is an error.

    Args:
        scans: Cubes, photographs or spectrometer files, or folders of them.
        out: The table to write. A second call then reads only what is new, has changed or has failed.
            A name that ends in ``.hdr`` asks for maps of the ``indices=`` instead, whose files are ``.maps``.
        white, dark: The reference scans, where they are not found beside the cubes.
        mask: Label images, which imply ``roi=mask``.
        centroids: Labelled centroids, which imply ``roi=seedlings``.
        plots: The polygons of a mosaic's plots, which imply ``roi=plots``: GeoJSON, a shapefile or a GeoPackage.
        plot_id: Their field that gives each plot's id; by default ``id``. ``"row:column"`` joins two.
        id_pattern: How file names split into columns, such as ``"{family}_{id}"``.
        overrides: Settings, such as ``["roi=disc"]``.
        overwrite: Replace a table at ``out`` that was edited or made in another way.
        config_dir: The configs of your own ROI.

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
            raise InputError(f"--id-pattern is for tables, and --out {out} asks for maps. Leave it out.")
        return Extracted(pd.DataFrame(), maps=_index_maps(sources, flags, out, overwrite))
    table = None if out is None else destination(out)
    if table and table.is_file() and not overwrite and not flags.names_roi:
        flags = _with_earlier_default(flags, table)
    settings, record = flags.plan(sources)
    if id_pattern is not None:
        IdPattern(id_pattern)
        record.id_pattern = id_pattern
    with contextlib.ExitStack() as held:
        earlier = None
        extraction = Extraction(settings, record, table, _write_table)
        if table:
            check_suffix(table)
            table.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(naming(table))
            held.enter_context(claim(table))
            earlier = read_record(table)
            if table.exists():
                _check_replaceable(table, record, earlier, overwrite)
                record.checksums = [checksum(table)]
        if extraction.has_centroids:
            choose_centroids(extraction, centroids, earlier)
        result = extraction.refresh()
    _announce(result)
    centres = getattr(extraction.recipe.roi, "centroids", None)
    method = method_of_rows(record, centres, extraction.corrections, extraction.rows)
    result.table.attrs[FRAME_KEY] = json.dumps(method.to_json())
    return result


def _index_maps(scans: Sequence[File], flags: ScanFlags, out: File, overwrite: bool) -> list[Path]:
    from hsinet.report.maps import write_maps

    settings, record = replace(flags, method=ScanMethod("whole")).plan(scans, maps=True)
    if not settings.indices:
        raise InputError(
            f"--out {out} asks for maps. Name what to map, as in 'indices=[ndvi]', or use --out FILE.csv for a table."
        )
    extraction = Extraction(settings, record, None)
    if extraction.has_centroids:
        choose_centroids(extraction, flags.centroids)
    return write_maps(None, extraction, list(record.sources), record.notes, some(scans), out, overwrite)


def scans_table(
    model: Any, scans: Sequence[File], flags: ScanFlags, given: TableInput, cure: str = ""
) -> tuple[Table, Extracted]:
    """The scans' table, with the lab sheets and conditions of ``given``; and what ``extract`` has to tell.

    ``cure`` is added to the error if no scan can be used.
    """
    extraction = model_extraction(model, scans, flags)
    extracted = extraction.refresh()
    if cure and extracted.table.empty:
        raise InputError(f"{extracted.failure_list()}\n{cure}")
    if any(note.endswith(WAITING) for note in extracted.notes):
        extracted.notes.append("To review them, extract the scans to a table, and then give that table.")
    source = str(scans[0]) if len(scans) == 1 else "the set of scans"
    return _model_table(model, extraction, extracted, given, source), extracted


def table_with_shares(
    model: Any, source: object, table: Table, given: TableInput, config_dir: File | None
) -> Table:
    """For a classifier of pixels, a table of mean spectra that ``extract`` wrote, with the shares in its scans.

    ``table`` was read from ``source``. For any other model or source, it is returned as it is.
    """
    from hsinet.extraction.shares import classifies_pixels

    if not (isinstance(source, File) and classifies_pixels(model) and "dead_pixels" in table.facts):
        return table
    if read_record(file := Path(source).resolve()) is None:
        return table
    with claim(file):
        extraction = _reopen(source, config_dir)
    return _model_table(model, extraction, extraction.joined(), given, str(source))


def _model_table(
    model: Any, extraction: Extraction, extracted: Extracted, given: TableInput, source: str
) -> Table:
    from hsinet.extraction.shares import add_shares, classifies_pixels

    if classifies_pixels(model) and "dead_pixels" in extracted.table:
        add_shares(model, extraction, extracted)
    _announce(extracted)
    # extract has told what it read, and the user knows of no DataFrame.
    table = replace(given, table=extracted.table).read(quiet=True)
    origin = replace(table.origin, source=source)
    return replace(table, origin=origin, notes=table.notes[1:])


def scans_to_map(model: Any, source: File, flags: ScanFlags) -> tuple[Extraction, list[str], list[str]]:
    """The extraction that maps are drawn from, the names of its scans, and the notes on how they are read.

    ``source`` is a cube or a folder, which is read as the model's training scans were. Or it is a table that
    ``extract`` wrote, which brings its own settings and corrections.
    """
    if not (Path(source).is_file() and record_folder(Path(source)).is_dir()):
        extraction = model_extraction(model, [source], flags, maps=True)
        return extraction, list(extraction.record.sources), extraction.record.notes
    if any(
        (flags.white, flags.dark, flags.mask, flags.centroids, flags.plots, flags.plot_id, flags.overrides)
    ):
        raise InputError(f"{source} is mapped as it was extracted. Leave out references and settings.")
    with claim(Path(source).resolve()):
        extraction = _reopen(source, flags.config_dir)
    return extraction, list(extraction.scans), []


def open_extraction(table: Path | str, config_dir: File | None = None) -> Extraction:
    """Reopen a table that ``extract`` wrote, to correct its masks."""
    record = read_record(Path(table).resolve())
    if record and record.settings.get("roi", {}).get(KIND) == "plots":
        raise InputError(f"{table} is made from polygons. Correct them in a GIS, and run extract again.")
    return _reopen(table, config_dir)


def _reopen(table: Path | str, config_dir: File | None) -> Extraction:
    """An edited table is refused."""
    file = Path(table).resolve()
    if record := read_record(file):
        ExtractOutput(file, record)
    return Extraction.open(table, _write_table, config_dir)


def _write_table(table: Path, record: Record, scans: Mapping[str, ScanRows], result: Extracted) -> None:
    with ExtractOutput(table, record).writing() as draft:
        write_table(result.table, draft)
    write_contact_sheet(table, scans, result)


def _check_replaceable(table: Path, record: Record, earlier: Record | None, overwrite: bool) -> None:
    """Without ``overwrite``, a table is replaced only by a fuller one that is made in the same way."""
    ExtractOutput(table, earlier or record, overwrite, [source.file for source in record.sources.values()])
    if overwrite or earlier is None:
        return
    gone = [
        name for name in earlier.sources if name not in earlier.failures and _is_gone(name, earlier, record)
    ]
    if method_of(earlier) != method_of(record):
        reason = "was made with other settings"
    elif gone:
        reason = f"holds scans that are not named now ({some(gone)})"
    else:
        return
    raise InputError(f"{table} exists and {reason}. Choose another --out, or add --overwrite.")


def _is_gone(name: str, earlier: Record, record: Record) -> bool:
    file = earlier.sources[name].file
    return name not in record.sources or (file.exists() and record.sources[name].file != file)


def _with_earlier_default(flags: ScanFlags, table: Path) -> ScanFlags:
    """A table of whole scans, which were the default in 0.1.0, goes on as it began."""
    if (earlier := read_record(table)) is None or earlier.settings.get("roi") != {KIND: "whole"}:
        return flags
    log.info(f"{table.name} was made with roi=whole, which it keeps. For the default, add --overwrite.")
    return replace(flags, method=ScanMethod("whole"))


def _announce(result: Extracted) -> None:
    """Log a result's notes and failures. One without rows is an error."""
    if result.table.empty:
        raise InputError(result.failure_list())
    for note in result.notes:
        log.info(note)
    if result.failures:
        log.warning(result.failure_list())
