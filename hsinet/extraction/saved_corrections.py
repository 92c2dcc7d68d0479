"""The corrections beside a table, as one kind of region sees them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hsinet.errors import InputError, some
from hsinet.formats.stored.corrections import (
    Corrections,
    corrections_file,
    read_corrections,
    write_corrections,
)
from hsinet.formats.stored.extract_record import Record, ScanRows
from hsinet.formats.stored.settings import CLASS, KIND


@dataclass(frozen=True)
class SavedCorrections:
    """The corrections of a table's scans under one ``roi``. Without a table there are none."""

    table: Path | None
    roi: str

    @classmethod
    def of(cls, table: Path | None, record: Record) -> "SavedCorrections":
        roi = record.settings.get("roi", {})
        kind = str(roi.get(CLASS) or roi.get(KIND))
        return cls(table, "whole" if kind == "auto" else kind)  # the default now and in 0.1.0 share theirs

    def read(self, name: str) -> Corrections:
        return read_corrections(corrections_file(self.table, name), self.roi) if self.table else Corrections()

    def write(self, name: str, corrections: Corrections) -> None:
        if self.table:
            write_corrections(corrections_file(self.table, name), corrections, self.roi)

    def pin(self, name: str, rows: ScanRows) -> None:
        if (tied := pinned(saved := self.read(name), rows)) != saved:
            self.write(name, tied)

    def set_aside(self, names: list[str]) -> list[str]:
        """Mark the corrections as this kind's, before the table changes to another. Returns a note, if any."""
        corrected = []
        for name in names:
            with suppress(InputError):  # a damaged file is named when its scan is read
                self.write(name, corrections := self.read(name))
                corrected += [name] * corrections.by_hand
        note = (
            f"The verdicts and corrections of {some(corrected)} were made under roi={self.roi}, and are kept "
            "for it. Review the new masks."
        )
        return [note] if corrected else []


def pinned(corrections: Corrections, rows: ScanRows) -> Corrections:
    """Before masks change: tie an acceptance to those behind ``rows``, and each plant to its number there."""
    plants = {number: tuple(box) for number, *box in rows.plants} | corrections.plants
    seen = corrections.seen or (rows.masks if corrections.verdict == "accepted" else "")
    return replace(corrections, plants=plants, seen=seen)
