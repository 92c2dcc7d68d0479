"""The files that ``extract`` keeps beside its table, in ``<table>.scans/``, for later runs and for reviews."""

import hashlib
import json
import os
import zipfile
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.formats.atomic import atomic_write
from hsinet.formats.scan_files import ScanFiles
from hsinet.formats.stored.corrections import (
    Corrections,
    corrections_file,
    read_corrections,
    write_corrections,
)
from hsinet.formats.stored.settings import CLASS, KIND, VERSION_1_KINDS, replace_targets_by_kinds

FORMAT_VERSION = 2  # version 1 named classes by their import paths
ROWS_VERSION = 1
_ARRAYS = ("spectra", "wavelengths", "pixel_places", "pixel_spectra")
_PATHS = ("file", "white", "dark", "mask")


@dataclass
class Record:
    """The settings and scans from which ``extract`` made a table.

    Paths are stored relative to the table, so that a project folder can be moved.
    """

    settings: dict[str, Any]  # with kinds: see hsinet.formats.stored.settings
    sources: dict[str, ScanFiles]
    id_pattern: str | None = None
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # by scan, why it is not in the table
    # Of the table as hsinet wrote it, or is about to write it.
    checksums: list[str] = field(default_factory=list)


@dataclass
class ScanRows:
    """The table rows that one scan gives, with what is needed to cache and review them."""

    facts: list[dict[str, Any]]  # one per row; "region" is added to the id
    spectra: np.ndarray  # (rows, tissues, bands); NaN where there was no pixel
    tissues: list[str]
    wavelengths: np.ndarray
    quantity: str
    notes: list[str]
    confidence: float | None = None
    thumbnail: bytes = b""  # JPEG of the scan under its masks
    stamp: str = ""  # a digest of everything that the rows depend on, to tell when they are out of date
    content: str = ""  # a digest that tells this scan from another with the same name
    masks: str = ""  # the digest of the masks that the rows come from
    plants: list[list[int]] = field(default_factory=list)  # the number and box of each plant that was found
    # The pixels that the setting pixels= sampled: (pixels, 4) row, tissue, line and sample; (pixels, bands) spectra.
    pixel_places: np.ndarray | None = None
    pixel_spectra: np.ndarray | None = None
    band_names: list[str] = field(default_factory=list)  # the file's, if they give no wavelengths


def record_folder(table: Path) -> Path:
    """Return ``<table>.scans``, the folder in which ``extract`` keeps a table's settings and cached rows."""
    return table.with_name(f"{table.name}.scans")


def record_file(table: Path) -> Path:
    """Return the path of the file that records how ``table`` was extracted."""
    return record_folder(table) / "record.json"


def centroids_file(table: Path) -> Path:
    """Return the path of the cluster centroids that were fitted when ``table`` was extracted."""
    return record_folder(table) / "centroids.json"


def write_record(record: Record, table: Path) -> None:
    """Save how ``table`` was extracted to ``<table>.scans/record.json``, with paths relative to the table."""
    content = {"format_version": FORMAT_VERSION, **asdict(record)}
    for source in content["sources"].values():
        source.update({key: _relative_path(source[key], table.parent) for key in _PATHS if source[key]})
    with atomic_write(record_file(table)) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_record(table: Path) -> Record | None:
    """Read the settings and the list of scans from which ``extract`` made ``table``.

    Returns None for a table that ``extract`` did not write. A damaged file, or one from a newer hsinet, is refused.
    """
    file = record_file(table)
    if not file.is_file():
        return None
    try:
        content = json.loads(file.read_bytes())
        version = content.pop("format_version")
        if version <= FORMAT_VERSION:
            if version == 1:
                content["settings"] = replace_targets_by_kinds(content["settings"], VERSION_1_KINDS)
            for name, source in content["sources"].items():
                if Path(name).anchor or ".." in Path(name).parts:  # output files are named after scans
                    raise ValueError(f"the scan name {name} leads out of its folder")
                paths = {
                    key: Path(os.path.normpath(table.parent / source[key])) for key in _PATHS if source[key]
                }
                content["sources"][name] = ScanFiles(**source | paths)
            return Record(**content)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is damaged ({error!r}). Delete it and extract again with --overwrite."
        ) from None
    raise InputError(f"{file} was written by a newer hsinet. Upgrade hsinet to read it.")


def write_rows(rows: ScanRows, table: Path, name: str) -> None:
    """Cache the rows of the scan ``name`` in an ``.npz`` file in the folder ``<table>.scans``."""
    content: dict[str, Any] = dict(vars(rows), format_version=ROWS_VERSION)
    arrays = {key: content.pop(key) for key in _ARRAYS}
    arrays = {key: array for key, array in arrays.items() if array is not None}
    arrays["thumbnail"] = np.frombuffer(content.pop("thumbnail"), np.uint8)
    arrays["rest"] = np.frombuffer(json.dumps(content, default=np.generic.item).encode(), np.uint8)
    with atomic_write(_rows_file(table, name)) as temporary:
        np.savez(temporary, **arrays)


def read_rows(table: Path, name: str) -> ScanRows | None:
    """Read the cached rows of the scan ``name``.

    Returns None if they are missing, damaged or of another format version. The scan is then extracted again.
    """
    try:
        with _rows_file(table, name).open("rb") as handle, np.load(handle, allow_pickle=False) as stored:
            # The arrays are written uncompressed, so together they cannot be larger than the file.
            if sum(member.file_size for member in stored.zip.infolist()) > os.fstat(handle.fileno()).st_size:
                return None
            content = json.loads(stored["rest"].tobytes())
            if content.pop("format_version") != ROWS_VERSION:
                return None
            arrays = {key: stored[key] for key in _ARRAYS if key in stored}
            return ScanRows(**content, **arrays, thumbnail=stored["thumbnail"].tobytes())
    except (EOFError, KeyError, MemoryError, OSError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        return None


def _rows_file(table: Path, name: str) -> Path:
    """Return the path of the cached rows of the scan ``name``. The name is hashed, as it may hold any character."""
    return record_folder(table) / "rows" / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:24]}.npz"


def _relative_path(file: Path, folder: Path) -> str:
    """Return the path of ``file`` relative to ``folder``, with forward slashes. It stays absolute on another drive."""
    return Path(os.path.relpath(file, folder) if file.drive == folder.drive else file).as_posix()


@dataclass(frozen=True)
class SavedCorrections:
    """Reads and writes the corrections of a table's scans for one kind of region. Without a table there are none."""

    table: Path | None
    roi: str

    @classmethod
    def from_record(cls, table: Path | None, record: Record) -> "SavedCorrections":
        """Return the reader and writer of a reviewer's corrections for ``table``.

        ``record`` has the settings with which the table was extracted, which name the kind of region (``roi``).
        """
        roi = record.settings.get("roi", {})
        kind = str(roi.get(CLASS) or roi.get(KIND))
        # The default, "auto", shares its corrections with "whole", which was the default in hsinet 0.1.0.
        return cls(table, "whole" if kind == "auto" else kind)

    def read(self, name: str) -> Corrections:
        """Return the saved corrections of the scan ``name``."""
        return read_corrections(corrections_file(self.table, name), self.roi) if self.table else Corrections()

    def write(self, name: str, corrections: Corrections) -> None:
        """Save the corrections of the scan ``name``. Without a table, nothing is saved."""
        if self.table:
            write_corrections(corrections_file(self.table, name), corrections, self.roi)

    def pin(self, name: str, rows: ScanRows) -> None:
        """Save the present plant numbers, and a hash of any accepted masks, in the corrections of the scan ``name``.

        Both come from ``rows``, the scan's latest results. Plants then keep their numbers when the masks change.
        """
        saved = self.read(name)
        updated = pin_corrections(saved, rows)
        if updated != saved:
            self.write(name, updated)

    def set_aside(self, names: list[str]) -> list[str]:
        """Save these scans' corrections under the present kind of region (``roi``), before the user changes that kind.

        They are then kept, but not applied to the new masks. Returns a list with one note that names the scans that a
        reviewer corrected, or an empty list if there are none.
        """
        corrected = []
        for name in names:
            with suppress(InputError):  # a damaged file is named when its scan is read
                corrections = self.read(name)
                self.write(name, corrections)
                if corrections.is_reviewed:
                    corrected.append(name)
        note = (
            f"The verdicts and corrections of {first_few(corrected)} were made under roi={self.roi}, and are kept "
            "for when you use that setting again. Review the new masks."
        )
        return [note] if corrected else []


def pin_corrections(corrections: Corrections, rows: ScanRows) -> Corrections:
    """Return a reviewer's corrections with the plant numbers of ``rows`` and, if accepted, a hash of the masks.

    ``rows`` are the scan's latest results. Call this before the masks change. Plants then keep their numbers, and the
    verdict "accepted" applies only to the masks that the reviewer saw.
    """
    plants = {number: tuple(box) for number, *box in rows.plants} | corrections.plants
    seen = corrections.seen or (rows.masks if corrections.verdict == "accepted" else "")
    return replace(corrections, plants=plants, seen=seen)
