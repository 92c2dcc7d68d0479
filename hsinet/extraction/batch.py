"""A table of spectra together with the scans that it comes from. ``extract`` fills it, and ``review`` reopens it."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import as_completed
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from hsinet.building import build
from hsinet.errors import InputError, first_few
from hsinet.extraction.scan_rows import ScanReader, content_digest, file_states, image_rows, try_read_rows
from hsinet.extraction.settings import ExtractSettings, settings_from_record
from hsinet.extraction.table import Extracted, join_rows
from hsinet.formats.atomic import unused_backup_name
from hsinet.formats.scan_files import ScanFiles
from hsinet.formats.stored.centroids import Centroids, read_centroids, write_centroids
from hsinet.formats.stored.corrections import Corrections, corrections_file
from hsinet.formats.stored.extract_record import (
    Record,
    SavedCorrections,
    ScanRows,
    centroids_file,
    read_record,
    read_rows,
    record_file,
    record_folder,
    write_rows,
)
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.scan import Scan
from hsinet.progress import log, progress

_VERSION = version("hsinet")
# Writes a table and its record: the file, the record, the rows by scan, and the result that holds the table.
TableWriter = Callable[[Path, Record, Mapping[str, ScanRows], Extracted], None]
_CENTROID_SCANS = 8  # enough to show a batch's variety when centroids are learnt


@dataclass
class Measurement:
    """One scan's segmentation, and the table rows that it gives."""

    segmentation: Segmentation
    rows: pd.DataFrame  # as in the table
    notes: list[str]
    verdict: str  # "unreviewed" if the masks have changed since they were accepted


class Extraction:
    """A batch of scans and the table of spectra that is made from them.

    Each scan's rows are cached beside the table with a *stamp*: a hash of the settings, the files' sizes and times,
    and the corrections. A scan is read again only if its stamp changes. A scan's name is its file's stem, made
    unique.

    Args:
        settings: How scans become rows.
        record: The scans' files, and what is stored about the table.
        table: The table's file. With None, nothing is cached or written.
        write: Called to write the table whenever it has changed.
    """

    def __init__(
        self, settings: ExtractSettings, record: Record, table: Path | None, write: TableWriter | None = None
    ) -> None:
        """Build the region of interest, and load any rows that an earlier extraction cached beside the table."""
        self.settings = settings
        self.record = record
        self.table = table
        self._table_writer = write
        self.reader = ScanReader(settings, build(settings.roi))
        self.saved = SavedCorrections.from_record(table, record)
        self.remembered: dict[str, Corrections] = {}  # corrections stored in a saved model, by scan
        stored = {name: read_rows(table, name) for name in record.sources} if table else {}
        self._rows = {name: rows for name, rows in stored.items() if rows}
        self._settings_stamp = json.dumps([_VERSION, result_settings(record)], sort_keys=True)

    @classmethod
    def open(
        cls, table: Path | str, write: TableWriter, config_dir: Path | str | None = None
    ) -> "Extraction":
        """Reopen a table that ``extract`` wrote, with its scans and settings, and update it if it is out of date.

        ``config_dir`` holds the configs of the user's own ROI class, if the table was made with one.
        """
        path = Path(table).resolve()
        record = read_record(path) if path.is_file() else None
        if record is None:
            raise InputError(
                f"{table} is not a table that extract wrote, or its folder {record_folder(path).name} is not beside "
                "it. Make the table first, as in: hsinet extract scans/ --out spectra.csv"
            )
        settings = settings_from_record(record.settings, record_file(path), config_dir)
        opened = cls(settings, replace(record, settings=settings.recorded()), path, write)
        if lost := [source.file for source in opened.scans.values() if not source.file.is_file()]:
            raise InputError(
                f"The scans that {table} was made from have moved: {first_few(lost)}. Put them back, or extract again."
            )
        if opened.has_centroids:
            opened.use_centroids(read_centroids(centroids_file(path)))
        # Rows are out of date after an interrupted review. The record (the stored settings and list of scans) has
        # two checksums of the table if writing the table was interrupted.
        if opened._stale_stamps().keys() - record.failures.keys() or len(record.checksums) > 1:
            opened.update_stale_scans()
        return opened

    @property
    def scans(self) -> dict[str, ScanFiles]:
        """The files of each cube or photograph that has rows in the table, by the scan's name."""
        return {
            name: source
            for name, source in self.record.sources.items()
            if source.kind != "spectrometer" and name in self._rows and name not in self.record.failures
        }

    @property
    def has_centroids(self) -> bool:
        """Whether the region of interest needs k-means centroids, as ``roi=seedlings`` does."""
        return hasattr(self.reader.roi, "centroids")

    def rows(self, name: str) -> ScanRows:
        """The cached rows of the scan ``name``."""
        return self._rows[name]

    def scan(self, name: str) -> Scan:
        """Open the scan ``name`` with its white and dark references."""
        return self.reader.open(self.record.sources[name])

    def corrections(self, name: str) -> Corrections:
        """The reviewer's corrections of the scan ``name``: those stored in a model, or else those beside the table."""
        return self.remembered.get(name) or self.saved.read(name)

    def measure(self, name: str, corrections: Corrections, scan: Scan | None = None) -> Measurement:
        """Find the regions of the scan ``name`` with a reviewer's corrections, and average their spectra.

        Nothing is saved. Pass ``scan`` if it is open already.
        """
        return self._measure(name, corrections, scan, for_saving=False)[0]

    def update(self, name: str, scan: Scan | None = None) -> Measurement:
        """Segment and average the scan ``name`` with its saved corrections, replace its rows, and write the table.

        If the reviewer has just accepted the scan, the checksum of the accepted masks is saved in its corrections.
        """
        measured, rows = self._measure(name, self.corrections(name), scan, for_saving=True)
        saved = self.corrections(name)
        if saved.verdict == "accepted" and not saved.seen:  # `seen` is the checksum of the accepted masks
            self.saved.write(name, replace(saved, seen=rows.masks))
        self._store_rows(name, rows, self._input_stamp(name))
        self._write_table()
        return measured

    def refresh(self) -> Extracted:
        """Read every scan that is new, or whose files, settings or corrections changed. Write and return the table.

        A scan that cannot be read is left out, and listed in the result's ``failures``.
        """
        earlier = read_record(self.table) if self.table else None  # the last extraction's settings and scans
        if earlier:
            earlier_corrections = SavedCorrections.from_record(self.table, earlier)
            # Corrections that were made with another roi= are kept for that roi, and are not applied.
            if earlier_corrections != self.saved:
                self.record.notes += earlier_corrections.set_aside(list(earlier.sources))
        self.record.failures = {}
        stale = self._stale_stamps()
        unchanged = len(self.record.sources) - len(stale)
        if unchanged:
            log.info(
                "%d of %d files are unchanged since they were read.", unchanged, len(self.record.sources)
            )
        self.record.failures = self._read_scans(stale)
        return self._write_table()

    def update_stale_scans(self) -> None:
        """Read again the table's scans whose rows are out of date, and write the table.

        If a scan cannot be read, its old rows stay in the table, and ``InputError`` is raised afterwards.
        """
        stale = {
            name: stamp for name, stamp in self._stale_stamps().items() if name not in self.record.failures
        }
        failures = self._read_scans(stale)
        self._write_table()
        if failures:
            raise InputError(
                f"{self.table} is not up to date: the earlier rows of {first_few(list(failures))} are still in it. "
                f"{next(iter(failures.values()))} Fix that and try again. Or stop, and run hsinet extract again, "
                "which leaves out the scans that cannot be read."
            )

    def use_centroids(self, centroids: Centroids) -> None:
        """Give the region of interest these k-means centroids.

        Their checksum becomes part of the cache's key, so rows that were cached with other centroids are out of date.
        """
        self.reader.roi.centroids = centroids  # type: ignore[attr-defined]
        digest = hashlib.sha256(centroids.spectra.tobytes() + centroids.plant.tobytes()).hexdigest()
        self._settings_stamp = json.dumps([_VERSION, result_settings(self.record), digest], sort_keys=True)

    def mark_clusters(self, marks: Mapping[int, bool]) -> None:
        """Label clusters as plant (True) or background (False) for all scans, and save the centroids.

        The table is not changed until ``update_stale_scans`` is called.
        """
        centroids = getattr(self.reader.roi, "centroids", None)
        if not (centroids and self.table and all(0 <= number < len(centroids.spectra) for number in marks)):
            raise InputError(f"{self.table} has no clusters numbered {sorted(marks)}.")
        # Before the masks change, save each scan's plant numbers and the checksum of its accepted masks.
        for name in self.scans:
            self.saved.pin(name, self._rows[name])
        # The `marks` are the reviewer's labels. Only those that differ from the original label are stored.
        merged = {**centroids.marks, **marks}
        changed = {
            cluster: plant for cluster, plant in merged.items() if plant != centroids.labelled[cluster]
        }
        marked = replace(centroids, marks=changed)
        write_centroids(marked, centroids_file(self.table))
        self.use_centroids(marked)

    def _stale_stamps(self) -> dict[str, str]:
        """The current stamp of each scan whose cached rows are missing or out of date, by the scan's name.

        A stamp is a hash of the settings, files and corrections that the rows depend on.
        """
        stamps = ((name, self._input_stamp(name)) for name in self.record.sources)
        return {
            name: stamp for name, stamp in stamps if name not in self._rows or self._rows[name].stamp != stamp
        }

    def _read_scans(self, stamps: dict[str, str]) -> dict[str, str]:
        """Read the scans named in ``stamps``, and cache their rows. Returns each failed scan's error message, by name.

        ``stamps`` gives each scan's hash of its settings, files and corrections, which is cached with its rows.
        """
        failures = {}
        # The matrix products are small, so BLAS's threads would only compete with those that read scans.
        with progress("Reading scans", len(stamps)) as advance, threadpool_limits(1, "blas"):
            for name, outcome in self._read_in_parallel(list(stamps)):
                if isinstance(outcome, str):
                    failures[name] = outcome
                else:
                    self._store_rows(name, outcome, stamps[name])
                advance(1)
        return failures

    def _read_in_parallel(self, names: list[str]) -> Iterator[tuple[str, ScanRows | str]]:
        """Read the named scans in parallel, on the workers that the setting ``launcher`` chooses.

        As each scan finishes, yields its name with its rows or with an error message.
        """
        jobs = {}
        for name in names:
            try:
                corrections = self._checked_corrections(name)
                jobs[name] = self.reader, self.record.sources[name], corrections, bool(self.table)
            except (InputError, OSError) as error:
                yield name, str(error)
        if len(jobs) <= 1:
            yield from ((name, try_read_rows(*job)) for name, job in jobs.items())
            return
        with build(self.settings.launcher) as executor:
            futures = {executor.submit(try_read_rows, *job): name for name, job in jobs.items()}
            yield from ((futures[future], future.result()) for future in as_completed(futures))

    def _checked_corrections(self, name: str) -> Corrections:
        """The reviewer's corrections of the scan ``name``.

        Raises ``InputError`` if they were made on a different scan with the same name, as the file's checksum shows.
        """
        corrections = self.corrections(name)
        source = self.record.sources[name]
        earlier = self._rows.get(name)
        if self.table and earlier and corrections.is_reviewed and earlier.content != content_digest(source):
            raise InputError(
                f"{corrections_file(self.table, name)} was made for another scan than {source.file}, although both "
                "have the same name. Delete that corrections file, or write to another table, as in --out new.csv."
            )
        return corrections

    def _measure(
        self, name: str, corrections: Corrections, scan: Scan | None, for_saving: bool
    ) -> tuple[Measurement, ScanRows]:
        """Segment and average the scan ``name``. Returns the measurement, and its rows in the form that is cached.

        With ``for_saving``, those rows also hold the thumbnail, the checksums and any sampled pixels.
        """
        source = self.record.sources[name]
        scan = scan or self.scan(name)
        segmentation = self.reader.segment(source, scan, corrections)
        rows = image_rows(source, scan, segmentation, corrections, for_saving)
        table = join_rows(self.record, {name: rows}, {}, every_band=True).table
        measurement = Measurement(segmentation, table, rows.notes, rows.facts[0]["review"])
        if for_saving:
            rows = self.reader.add_sampled_pixels(rows, scan, segmentation)
        return measurement, rows

    def _input_stamp(self, name: str) -> str:
        """A hash of all that a scan's rows depend on: the settings, its files' sizes and times, and its corrections."""
        if self.table is None:
            return ""
        states = file_states(self.record.sources[name])
        corrections = corrections_file(self.table, name)
        corrected = corrections.read_bytes() if corrections.is_file() else b""
        return hashlib.sha256(f"{self._settings_stamp}{states}".encode() + corrected).hexdigest()

    def _store_rows(self, name: str, rows: ScanRows, stamp: str) -> None:
        """Keep a scan's rows in memory and, if there is a table, in the cache beside it.

        ``stamp`` is the hash of the rows' inputs, and is set on ``rows``. Any earlier failure of the scan is forgotten.
        """
        rows.stamp = stamp
        self._rows[name] = rows
        self.record.failures.pop(name, None)
        if self.table:
            write_rows(rows, self.table, name)

    def current_table(self) -> Extracted:
        """Join the scans' rows in memory into one table. No scan is read, and nothing is written."""
        done = {name: rows for name, rows in self._rows.items() if name not in self.record.failures}
        return join_rows(self.record, done, self.record.failures)

    def _write_table(self) -> Extracted:
        """Join the scans' rows into one table and return it. It is also written, if it has a file and any rows."""
        result = self.current_table()
        self.record.failures = dict(result.failures)
        if self.table and self._table_writer and not result.table.empty:
            listed = [
                name for name in self.record.sources if name in self._rows and name not in result.failures
            ]
            self._table_writer(self.table, self.record, {name: self._rows[name] for name in listed}, result)
        return result


def result_settings(record: Record) -> dict[str, object]:
    """The settings that affect an extracted table, from the ``record`` that is stored beside it.

    The launcher (where the work runs) and the ``roi`` settings that are null are left out.
    """
    settings = {key: value for key, value in record.settings.items() if key != "launcher"}
    # An earlier release did not know some settings that are now null.
    roi = {key: value for key, value in settings.get("roi", {}).items() if value is not None}
    return settings | {"roi": roi}


def choose_centroids(extraction: Extraction, file: Path | str | None, earlier: Record | None = None) -> None:
    """Choose the k-means centroids for ``roi=seedlings``, give them to the extraction, and save them beside its table.

    In order of preference, they come from the user's ``file``, from the earlier extraction of the same batch, or are
    learnt from the scans. ``earlier`` has the settings and scans of that earlier extraction. A reviewer's labels
    (``marks``) stay with the centroids that they were made for. A note says where the centroids came from, and
    centroids that are replaced are kept in a backup file.
    """
    table = extraction.table
    record = extraction.record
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
        chosen = saved
        origin = f"as before (delete {centroids_file(table)} to learn new ones)"
    else:
        chosen = _learn_centroids(extraction)
        origin = "learnt from these scans and labelled automatically (check the labels with hsinet review)"
    record.notes.append(f"{len(chosen.plant)} centroids, {chosen.plant.sum()} of them plant, {origin}.")
    extraction.use_centroids(chosen)
    if table is None or (saved and _same_centroids(saved, chosen)):
        return
    if saved:  # keep a copy, since they may hold a reviewer's labels
        kept = unused_backup_name(centroids_file(table))
        shutil.copy2(centroids_file(table), kept)
        record.notes.append(f"The earlier centroids are kept as {kept}.")
    write_centroids(chosen, centroids_file(table))


def _same_centroids(first: Centroids, second: Centroids) -> bool:
    """Whether two sets of centroids have the same wavelengths, spectra and plant labels."""
    fields = ("wavelengths", "spectra", "plant")
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in fields)


def _learn_centroids(extraction: Extraction) -> Centroids:
    """Learn k-means centroids from up to eight usable scans, spread evenly over the extraction's batch."""
    from hsinet.imaging.seedlings import learn_centroids, plant_index

    names = list(extraction.record.sources)
    settings = extraction.settings
    stride = len(names) // _CENTROID_SCANS + 1
    scans = []
    errors = []
    # Try every stride-th scan first, and then the scans between them.
    for name in (name for start in range(stride) for name in names[start::stride]):
        try:
            scan = extraction.scan(name)
            plant_index(scan)  # raises if the scan lacks the bands or the scale for it
            scans.append(scan)
        except (InputError, OSError) as error:  # the scan is reported later, when it is read
            errors.append(error)
        if len(scans) == _CENTROID_SCANS:
            break
    if not scans:
        raise errors[0]
    return learn_centroids(scans, settings.roi["clusters"], settings.roi["threshold"], settings.seed)
