"""``hsinet extract``: from cubes, photographs or spectrometer files to a table of spectra."""

import contextlib
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsinet.building import Config
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.idle import refuse_idle
from hsinet.commands.settings.uses import Use
from hsinet.errors import InputError, some
from hsinet.extraction.batch import Extraction, centroids_file, method_of
from hsinet.extraction.table import Extracted
from hsinet.formats.atomic import checksum, kept_name
from hsinet.formats.locks import claim
from hsinet.formats.scan_files import Source, find_scans
from hsinet.formats.scan_names import IdPattern
from hsinet.formats.stored.centroids import Centroids, read_centroids, write_centroids
from hsinet.formats.stored.extract_record import Record, read_record
from hsinet.formats.tables.write import check_suffix
from hsinet.progress import log

File = Path | str
_LEARNING_SCANS = 8


def extract(
    scans: File | Sequence[File],
    *,
    out: File | None = None,
    white: File | None = None,
    dark: File | None = None,
    mask: File | None = None,
    centroids: File | None = None,
    id_pattern: str | None = None,
    overrides: Sequence[str] | None = None,
    overwrite: bool = False,
    config_dir: File | None = None,
) -> Extracted:
    """Read files and folders of scans into ``.table``: ``id``, the other facts, then the bands.

    A file that cannot be read is named in ``.failures`` and in a warning; if none can be, that is an error.
    With ``out``, a second call reads only what is new, has changed or has failed.
    """
    config = scan_settings(overrides, config_dir, mask=mask, centroids=centroids)
    sources, notes = find_scans([scans] if isinstance(scans, File) else list(scans), white, dark, mask)
    refuse_idle(overrides, [scan_use(config, sources.values(), centroids)])
    if id_pattern is not None:
        IdPattern(id_pattern)
    record = Record(config, sources, id_pattern, notes)
    with contextlib.ExitStack() as held:
        table, earlier = None if out is None else Path(out).resolve(), None
        extraction = Extraction(record, table)
        if table:
            check_suffix(table)
            table.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(claim(table))
            earlier = read_record(table)
            _check_replaceable(table, record, earlier, overwrite)
        if extraction.has_centroids:
            choose_centroids(extraction, centroids, earlier)
        result = extraction.refresh()
    if result.table.empty:
        raise InputError(failure_list(result))
    for note in result.notes:
        log.info(note)
    if result.failures:
        log.warning(failure_list(result))
    return result


def scan_settings(
    overrides: Sequence[str] | None, config_dir: File | None, mask: File | None, centroids: File | None
) -> Config:
    """``--mask`` implies ``roi=mask``, and ``--centroids`` implies ``roi=seedlings``."""
    given = [overrides] if isinstance(overrides, str) else list(overrides or ())
    for flag, file, roi in (("--mask", mask, "roi=mask"), ("--centroids", centroids, "roi=seedlings")):
        chosen = [each for each in given if each.startswith("roi=")]
        if file is not None and chosen and chosen[-1] != roi:
            raise InputError(f"{flag} is for {roi}, not {chosen[-1]}. Leave one of them out.")
        if file is not None and not chosen:
            given.insert(0, roi)
    return settings("extract", given, config_dir)


def scan_use(config: Config, sources: Iterable[Source], centroids: File | None, maps: bool = False) -> Use:
    """What decides which of the settings for scans have an effect."""
    kinds = {(source.kind, source.white is not None) for source in sources}
    present = {kind for kind, _ in kinds}
    facts = {
        "cubes": "cube" in present,
        "uncalibrated": ("cube", False) in kinds,
        "images": present != {"spectrometer"},
        "spectrometer": "spectrometer" in present,
    }
    return Use("extract", config, facts | {"centroids": centroids, "maps": maps})


def with_implied_roi(
    tissues: Iterable[str], overrides: Sequence[str] | None, mask: File | None, centroids: File | None
) -> list[str]:
    """The overrides for reading cubes into a model of these tissues: heartwood or sapwood implies ``roi=disc``."""
    given = [overrides] if isinstance(overrides, str) else list(overrides or ())
    chosen = mask or centroids or any(each.startswith("roi=") for each in given)
    wood = {"heartwood", "sapwood"} & {tissue.casefold() for tissue in tissues}
    return ["roi=disc", *given] if wood and not chosen else given


def choose_centroids(extraction: Extraction, file: File | None, earlier: Record | None = None) -> None:
    """The user's file, or the set that these scans had before, or a new one. Marks stay with their set."""
    table, record = extraction.table, extraction.record
    roi = record.settings["roi"]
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
        chosen = _learnt(extraction)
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


def failure_list(result: Extracted) -> str:
    reasons = list(result.failures.values())
    if len(reasons) == 1 and result.table.empty:
        return reasons[0]
    return "\n  ".join([f"{len(reasons)} file{'s' * (len(reasons) > 1)} could not be used:", *reasons])


def _learnt(extraction: Extraction) -> Centroids:
    from hsinet.imaging.centroid_sets import learn_centroids, plant_index

    names, config = list(extraction.record.sources), extraction.record.settings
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
    return learn_centroids(scans, config["roi"]["clusters"], config["roi"]["threshold"], config["seed"])


def _check_replaceable(table: Path, record: Record, earlier: Record | None, overwrite: bool) -> None:
    """Without ``overwrite``, a table is replaced only by a fuller one that is made in the same way."""
    if not table.exists():
        return
    if table.is_dir():
        raise InputError(f"{table} is a folder. Name a file with --out.")
    if any(source.file.exists() and table.samefile(source.file) for source in record.sources.values()):
        raise InputError(f"{table} is one of the scans. Choose another --out.")
    record.checksums = [checksum(table)]
    if overwrite:
        return
    if earlier is None or record.checksums[0] not in earlier.checksums:
        reason = "is not as extract left it"
    elif method_of(earlier) != method_of(record):
        reason = "was made with other settings"
    elif gone := [
        name
        for name, source in earlier.sources.items()
        if name not in earlier.failures
        and (
            name not in record.sources or (source.file.exists() and record.sources[name].file != source.file)
        )
    ]:
        reason = f"holds scans that are not named now ({some(gone)})"
    else:
        return
    raise InputError(f"{table} exists and {reason}. Choose another --out, or add --overwrite.")
