"""The contact sheet: one HTML page with a thumbnail of every scan and its masks, to check by eye."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hsinet.extraction.table import WAITING, Extracted
from hsinet.formats.atomic import atomic_write
from hsinet.formats.stored.extract_record import ScanRows, record_folder
from hsinet.report.page import Mark, Verdict, join_names, render
from hsinet.report.plot import data_url


@dataclass
class Tile:
    """One scan on the contact sheet, the HTML page that shows a thumbnail of every scan with its masks."""

    name: str
    jpeg: bytes
    confidence: float | None
    rows: Sequence[Mapping[str, Any]]  # the scan's rows of the table, without the spectra
    waits: bool = False  # whether the scan gets no spectra until its masks are reviewed

    @property
    def data_url(self) -> str:
        return data_url("image/jpeg", self.jpeg)

    @property
    def shows_plots(self) -> bool:
        """Whether the scan is a field's mosaic, which is shown at full width."""
        return "imaged_share" in self.rows[0]  # only the rows of field plots have this column

    @property
    def remarks(self) -> list[str]:
        """Short captions for a scan's thumbnail: its review state, empty regions, and pixels that were left out."""
        remarks = ["waits for review: the mask is a guess, so there are no spectra yet"] if self.waits else []
        if empty := [row["region"] for row in self.rows if row.get("empty")]:
            remarks.append(f"empty: {' '.join(empty)}")
        remarks += [
            f"no {key.removesuffix('_pixels')}"
            for key in ("heartwood_pixels", "pixels")
            if not remarks and self.rows[0].get(key) == 0
        ]
        # An unfit pixel resembles no cluster of plant or background.
        for kind in ("saturated", "dead", "unfit"):
            if count := sum(row.get(f"{kind}_pixels", 0) for row in self.rows):
                remarks.append(f"{count:,} px {kind}")
        return remarks + [
            verdict for verdict in ("accepted", "rejected") if self.rows[0].get("review") == verdict
        ]


def _verdict(tiles: Sequence[Tile], failed: int) -> Verdict:
    """The paragraph that opens the page of thumbnails: whether the table of spectra is ready to use.

    The table is not ready if some scans wait for review, or if ``failed``, the number of unread files, is above 0.
    """
    waiting = [tile.name for tile in tiles if tile.waits]
    tasks = []
    if waiting:
        tasks.append(f"review {join_names(waiting, most=4)}")
    if failed:
        tasks.append(f"see why {failed:,} {'file is' if failed == 1 else 'files are'} not in it")
    if not tasks:
        return Verdict(Mark.YES, "If the masks below look right, use the table.", "No scan waits for review.")
    reason = (
        f"{len(waiting):,} of {len(tiles):,} scans have no spectra until they are reviewed."
        if waiting
        else ""
    )
    mark = Mark.NO if len(waiting) == len(tiles) else Mark.LIMITED
    return Verdict(mark, f"Before you use the table, {', and '.join(tasks)}.", reason)


def write_contact_sheet(table: Path, scans: Mapping[str, ScanRows], result: Extracted) -> None:
    """Write ``masks.html``, a page with a thumbnail of each scan and its masks. The least certain masks come first.

    The page goes into the folder that ``extract`` keeps beside ``table``, and its path is stored in
    ``result.contact_sheet``. Nothing is written if no scan has a thumbnail.
    """
    tiles = [
        Tile(name, rows.thumbnail, rows.confidence, rows.facts, WAITING in rows.notes)
        for name, rows in scans.items()
        if rows.thumbnail
    ]
    if not tiles:
        return
    tiles.sort(key=lambda tile: math.inf if tile.confidence is None else tile.confidence)
    page = render(
        "masks.html",
        table=table.name,
        verdict=_verdict(tiles, len(result.failures)),
        tiles=tiles,
        failures=list(result.failures.values()),
        notes=result.notes,
    )
    result.contact_sheet = record_folder(table) / "masks.html"
    with atomic_write(result.contact_sheet) as draft:
        draft.write_text(page, encoding="utf-8")
