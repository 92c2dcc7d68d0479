"""A table of spectra together with the scans behind it: what ``extract`` fills and ``review`` reopens."""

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
from hsinet.errors import InputError, some
from hsinet.extraction.scan_rows import Recipe, attempt, content_digest, file_states, image_rows
from hsinet.extraction.settings import ExtractSettings, reopened
from hsinet.extraction.table import Extracted, joined
from hsinet.formats.atomic import kept_name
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
_LEARNING_SCANS = 8


@dataclass
class Measured:
    """One scan's masks and the rows that they give."""

    segmentation: Segmentation
    rows: pd.DataFrame  # as in the table
    notes: list[str]
    verdict: str  # as it stands: an acceptance of other masks does not


class Extraction:
    """A batch of scans and the table that is made of them. Scans go by name: the file's stem, made unique.

    With no ``table``, nothing is read back or written. With one, ``write`` is called whenever it has changed.
    """

    def __init__(
        self, settings: ExtractSettings, record: Record, table: Path | None, write: TableWriter | None = None
    ) -> None:
        self.settings = settings
        self.record = record
        self.table = table
        self._write = write
        self.recipe = Recipe(settings, build(settings.roi))
        self.saved = SavedCorrections.of(table, record)
        self.remembered: dict[str, Corrections] = {}  # by a saved model, for scans that have no table
        stored = {name: read_rows(table, name) for name in record.sources} if table else {}
        self._rows = {name: rows for name, rows in stored.items() if rows}
        self._settings_stamp = json.dumps([_VERSION, method_of(record)], sort_keys=True)

    @classmethod
    def open(
        cls, table: Path | str, write: TableWriter, config_dir: Path | str | None = None
    ) -> "Extraction":
        """Reopen a table that ``extract`` wrote, with the same scans and settings, on this machine.

        ``config_dir`` holds the configs that name a ROI of the user's own.
        """
        path = Path(table).resolve()
        if not path.is_file() or (record := read_record(path)) is None:
            raise InputError(
                f"{table} is not a table that extract wrote, or {record_folder(path).name} is not beside it. "
                "Run hsinet extract first."
            )
        settings = reopened(record.settings, record_file(path), config_dir)
        opened = cls(settings, replace(record, settings=settings.recorded()), path, write)
        if lost := [source.file for source in opened.scans.values() if not source.file.is_file()]:
            raise InputError(
                f"The scans behind {table} have moved: {some(lost)}. Put them back, or extract again."
            )
        if opened.has_centroids:
            opened.use_centroids(read_centroids(centroids_file(path)))
        # Such as after a review that was cut short. Two checksums mean that a table was never put in place.
        if opened._stale().keys() - record.failures.keys() or len(record.checksums) > 1:
            opened.catch_up()
        return opened

    @property
    def scans(self) -> dict[str, ScanFiles]:
        """The cubes and photographs that have rows."""
        sources = (
            (name, source) for name, source in self.record.sources.items() if source.kind != "spectrometer"
        )
        return {
            name: source
            for name, source in sources
            if name in self._rows and name not in self.record.failures
        }

    @property
    def has_centroids(self) -> bool:
        return hasattr(self.recipe.roi, "centroids")

    def rows(self, name: str) -> ScanRows:
        """The scan's rows, as the table has them."""
        return self._rows[name]

    def scan(self, name: str) -> Scan:
        return self.recipe.open(self.record.sources[name])

    def corrections(self, name: str) -> Corrections:
        return self.remembered.get(name) or self.saved.read(name)

    def measure(self, name: str, corrections: Corrections, scan: Scan | None = None) -> Measured:
        """One scan under any corrections. Nothing is written."""
        return self._measured(name, corrections, scan, draw=False)[0]

    def update(self, name: str, scan: Scan | None = None) -> Measured:
        """Measure one scan under its saved corrections, and replace its rows in the table."""
        measured, rows = self._measured(name, self.corrections(name), scan, draw=True)
        if (saved := self.corrections(name)).verdict == "accepted" and not saved.seen:
            self.saved.write(name, replace(saved, seen=rows.masks))
        self._keep(name, rows, self._stamp(name))
        self._publish()
        return measured

    def refresh(self) -> Extracted:
        """Read every scan that is new, or whose files, settings or corrections changed. Write the table."""
        earlier = read_record(self.table) if self.table else None
        if earlier and (before := SavedCorrections.of(self.table, earlier)) != self.saved:
            self.record.notes += before.set_aside(list(earlier.sources))
        self.record.failures = {}
        stale = self._stale()
        if kept := len(self.record.sources) - len(stale):
            log.info("%d of %d files are unchanged since they were read.", kept, kept + len(stale))
        self.record.failures = self._read(stale)
        return self._publish()

    def catch_up(self) -> None:
        """Read again the table's scans that are out of date. One that cannot be read keeps its rows."""
        unread = self._read(
            {name: stamp for name, stamp in self._stale().items() if name not in self.record.failures}
        )
        self._publish()
        if unread:
            raise InputError(
                f"{self.table} is not up to date: the earlier rows of {some(list(unread))} are still in it. "
                f"{next(iter(unread.values()))} Put that right and try again, or stop and run extract again "
                "to leave such scans out."
            )

    def use_centroids(self, centroids: Centroids) -> None:
        self.recipe.roi.centroids = centroids  # type: ignore[attr-defined]
        digest = hashlib.sha256(centroids.spectra.tobytes() + centroids.plant.tobytes()).hexdigest()
        self._settings_stamp = json.dumps([_VERSION, method_of(self.record), digest], sort_keys=True)

    def mark_clusters(self, marks: Mapping[int, bool]) -> None:
        """Call these clusters plant or background in every scan. Follow it with ``catch_up``."""
        centroids = getattr(self.recipe.roi, "centroids", None)
        if not (centroids and self.table and all(0 <= number < len(centroids.spectra) for number in marks)):
            raise InputError(f"{self.table} has no clusters numbered {sorted(marks)}.")
        for name in self.scans:
            self.saved.pin(name, self._rows[name])
        merged = {**centroids.marks, **marks}
        marked = replace(
            centroids, marks={i: plant for i, plant in merged.items() if plant != centroids.labelled[i]}
        )
        write_centroids(marked, centroids_file(self.table))
        self.use_centroids(marked)

    def _stale(self) -> dict[str, str]:
        """The present stamp of each scan whose rows are missing or out of date."""
        stamps = ((name, self._stamp(name)) for name in self.record.sources)
        return {
            name: stamp for name, stamp in stamps if name not in self._rows or self._rows[name].stamp != stamp
        }

    def _read(self, stamps: dict[str, str]) -> dict[str, str]:
        """Read these scans and keep their rows. Returns why some could not be read."""
        failures = {}
        # The products are small, so BLAS's own threads would only fight with ours.
        with progress("Reading scans", len(stamps)) as advance, threadpool_limits(1, "blas"):
            for name, outcome in self._outcomes(list(stamps)):
                if isinstance(outcome, str):
                    failures[name] = outcome
                else:
                    self._keep(name, outcome, stamps[name])
                advance(1)
        return failures

    def _outcomes(self, names: list[str]) -> Iterator[tuple[str, ScanRows | str]]:
        jobs = {}
        for name in names:
            try:
                corrections = self._checked_corrections(name)
                jobs[name] = self.recipe, self.record.sources[name], corrections, bool(self.table)
            except (InputError, OSError) as error:
                yield name, str(error)
        if len(jobs) <= 1:
            yield from ((name, attempt(*job)) for name, job in jobs.items())
            return
        with build(self.settings.launcher) as executor:
            futures = {executor.submit(attempt, *job): name for name, job in jobs.items()}
            yield from ((futures[future], future.result()) for future in as_completed(futures))

    def _checked_corrections(self, name: str) -> Corrections:
        corrections = self.corrections(name)
        source = self.record.sources[name]
        earlier = self._rows.get(name)
        if self.table and earlier and corrections.by_hand and earlier.content != content_digest(source):
            raise InputError(
                f"{corrections_file(self.table, name)} was made for another scan than {source.file}, of the "
                "same name. Delete it, or choose another --out."
            )
        return corrections

    def _measured(
        self, name: str, corrections: Corrections, scan: Scan | None, draw: bool
    ) -> tuple[Measured, ScanRows]:
        source = self.record.sources[name]
        scan = scan or self.scan(name)
        found = self.recipe.segment(source, scan, corrections)
        rows = image_rows(source, scan, found, corrections, draw)
        table = joined(self.record, {name: rows}, {}, every_band=True).table
        measured = Measured(found, table, rows.notes, rows.facts[0]["review"])
        return measured, self.recipe.with_pixels(rows, scan, found) if draw else rows

    def _stamp(self, name: str) -> str:
        if self.table is None:
            return ""
        states = file_states(self.record.sources[name])
        corrections = corrections_file(self.table, name)
        corrected = corrections.read_bytes() if corrections.is_file() else b""
        return hashlib.sha256(f"{self._settings_stamp}{states}".encode() + corrected).hexdigest()

    def _keep(self, name: str, rows: ScanRows, stamp: str) -> None:
        rows.stamp = stamp
        self._rows[name] = rows
        self.record.failures.pop(name, None)
        if self.table:
            write_rows(rows, self.table, name)

    def joined(self) -> Extracted:
        """The table of the rows as they stand. Nothing is read or written."""
        done = {name: rows for name, rows in self._rows.items() if name not in self.record.failures}
        return joined(self.record, done, self.record.failures)

    def _publish(self) -> Extracted:
        result = self.joined()
        self.record.failures = dict(result.failures)
        if self.table and self._write and not result.table.empty:
            listed = [
                name for name in self.record.sources if name in self._rows and name not in result.failures
            ]
            self._write(self.table, self.record, {name: self._rows[name] for name in listed}, result)
        return result


def method_of(record: Record) -> dict[str, object]:
    """The settings that decide the result, unlike where the work runs."""
    settings = {key: value for key, value in record.settings.items() if key != "launcher"}
    # An earlier release did not know some settings that are now null.
    roi = {key: value for key, value in settings.get("roi", {}).items() if value is not None}
    return settings | {"roi": roi}


def choose_centroids(extraction: Extraction, file: Path | str | None, earlier: Record | None = None) -> None:
    """The user's file, or the set that these scans had before, or a new one. Marks stay with their set."""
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
        origin = "learnt from these scans and labelled by a guess, which hsinet review can correct"
    record.notes.append(f"{len(chosen.plant)} centroids, {chosen.plant.sum()} of them plant, {origin}.")
    extraction.use_centroids(chosen)
    if table is None or (saved and _same_centroids(saved, chosen)):
        return
    if saved:  # they may hold a person's labels
        kept = kept_name(centroids_file(table))
        shutil.copy2(centroids_file(table), kept)
        record.notes.append(f"The earlier centroids are kept as {kept}.")
    write_centroids(chosen, centroids_file(table))


def _same_centroids(first: Centroids, second: Centroids) -> bool:
    fields = ("wavelengths", "spectra", "plant")
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in fields)


def _learn_centroids(extraction: Extraction) -> Centroids:
    """Centroids from a few scans, which are spread over the batch."""
    from hsinet.imaging.seedlings import learn_centroids, plant_index

    names = list(extraction.record.sources)
    settings = extraction.settings
    stride = len(names) // _LEARNING_SCANS + 1
    scans = []
    errors = []
    for name in (name for start in range(stride) for name in names[start::stride]):
        try:
            scan = extraction.scan(name)
            plant_index(scan)
            scans.append(scan)
        except (InputError, OSError) as error:  # named among the failures later
            errors.append(error)
        if len(scans) == _LEARNING_SCANS:
            break
    if not scans:
        raise errors[0]
    return learn_centroids(scans, settings.roi["clusters"], settings.roi["threshold"], settings.seed)
