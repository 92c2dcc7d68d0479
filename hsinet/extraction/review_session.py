"""One run of ``review``: the order of its scans, the reviewer's changes, and undo and redo."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction, Measurement
from hsinet.extraction.table import WAITING
from hsinet.formats.stored.corrections import Corrections
from hsinet.formats.stored.extract_record import pin_corrections
from hsinet.imaging.review.server import Json
from hsinet.imaging.review.view import apply_change, display_step, encode_png, scan_view


@dataclass(frozen=True)
class _State:
    """One step of the undo history: a scan's corrections, and any cluster labels that changed for all scans."""

    number: int  # the scan's position in the list
    corrections: Corrections
    shared: dict[int, bool]  # by cluster: whether it is plant
    tab: object  # the id of the browser tab that made the change


class ReviewSession:
    """The state behind the review page. Every change is saved, and the table rewritten, as it is made.

    Scans are identified by their position in the page's list: those that need review first, then by rising
    confidence.
    """

    def __init__(self, extraction: Extraction, table: Path) -> None:
        """Order the scans for review, and start an empty undo history. Raises ``InputError`` if no scan has masks."""
        if not extraction.scans:
            raise InputError(f"{table} comes from spectrometer files, which have no masks to review.")
        self._extraction = extraction
        self._table = table
        self._confidence = {name: extraction.rows(name).confidence for name in extraction.scans}
        self._names = sorted(self._confidence, key=self._review_order)
        self._changes: Counter[int | None] = Counter()  # by scan; the key None is for changes to all scans
        self._undoable: list[_State] = []
        self._redoable: list[_State] = []
        self._others_stale = False  # whether other scans must be read again, because clusters were relabelled
        self._scan = lru_cache(maxsize=2)(extraction.scan)
        # A scan's result without any corrections.
        self._automatic = lru_cache(maxsize=2)(
            lambda name: extraction.measure(name, Corrections(), self._scan(name))
        )

    def listing(self) -> Json:
        """The review page's list: the table's name, and an entry for each scan.

        An entry has the scan's name, its masks' confidence, the reviewer's verdict, and ``waits``, which says whether
        the scan gives no spectra until it is reviewed.
        """
        scans = [
            {
                "name": name,
                "confidence": self._confidence[name],
                "verdict": self._extraction.rows(name).facts[0]["review"],
                "waits": self._needs_review(name),
            }
            for name in self._names
        ]
        return {"table": self._table.name, "scans": scans}

    def view(self, number: int) -> Json:
        """Everything that the review page draws for the scan at position ``number``, with its saved corrections."""
        name = self._scan_name(number)
        corrections = self._extraction.corrections(name)
        if corrections == Corrections():
            return self._build_view(number, corrections, self._automatic(name))
        return self._build_view(
            number, corrections, self._extraction.measure(name, corrections, self._scan(name))
        )

    def picture(self, number: int) -> bytes:
        """A PNG of the scan at position ``number``, without masks."""
        scan = self._scan(self._scan_name(number))
        return encode_png(scan.preview(display_step(scan)))

    def change(self, number: int, change: Json) -> Json:
        """Apply and save a reviewer's change to the scan at position ``number``, and return the page's new data.

        Besides the keys of ``apply_change``, ``change`` may have three keys, which are removed from it. ``everywhere``
        relabels the clusters in all scans. ``tab`` identifies the browser's tab. ``revision`` is the number of this
        scan's changes that the tab has seen; if it is out of date, the change is refused.
        """
        name = self._scan_name(number)
        everywhere = change.pop("everywhere", False)
        tab = change.pop("tab", None)
        if change.pop("revision", self._revision(number)) != self._revision(number):
            raise InputError(
                f"{name} was changed in another tab, so this tab was out of date and your last change was not "
                "made. It now shows what is saved."
            )
        before = self._extraction.corrections(name)
        automatic = self._automatic(name).segmentation
        # pin_corrections stores the plants' numbers and the accepted masks' checksum before the masks change.
        after = apply_change(pin_corrections(before, self._extraction.rows(name)), change, automatic)
        shared = {}
        if everywhere:  # move these clusters' labels from this scan's corrections to those of all scans
            shared = {cluster: after.clusters[cluster] for cluster in map(int, change.get("clusters", {}))}
            unshared = {cluster: plant for cluster, plant in after.clusters.items() if cluster not in shared}
            after = apply_change(replace(after, clusters=unshared), {}, automatic)
        previous = _State(number, before, self._shared_labels(name, shared), tab)
        measurement = self._apply_state(_State(number, after, shared, tab), previous)
        self._undoable.append(previous)
        self._redoable.clear()
        return self._build_view(number, after, measurement)

    def undo(self, request: Json) -> Json:
        """Undo the last change, on whichever scan it was made, and return the review page's data for that scan."""
        return self._move_in_history("undo", self._undoable, self._redoable, request)

    def redo(self, request: Json) -> Json:
        """Redo the change that was last undone, and return the review page's data for its scan."""
        return self._move_in_history("redo", self._redoable, self._undoable, request)

    def refresh(self) -> Json:
        """Read the other scans again if clusters were relabelled for all of them, and return the list of scans.

        The result's ``lapsed`` names the scans that were accepted, but whose masks have changed since.
        """
        if self._others_stale:
            self._extraction.update_stale_scans()
            self._others_stale = False
        listing = self.listing()
        lapsed = [
            scan["name"]
            for scan in listing["scans"]
            if scan["verdict"] == "unreviewed"
            and self._extraction.corrections(scan["name"]).verdict == "accepted"
        ]
        return listing | {"lapsed": lapsed}

    def _move_in_history(self, word: str, source: list[_State], target: list[_State], request: Json) -> Json:
        """Undo or redo one change, as ``word`` says, and return the review page's data for its scan.

        The last state in the list ``source`` is restored and removed, and the current state is appended to ``target``.
        ``request`` names the browser's ``tab``, and the number of ``changes`` that it has seen. A tab cannot undo
        another tab's change.
        """
        if not source:
            raise InputError(f"There is nothing to {word}.")
        state = source[-1]
        changes = self._changes.total()
        if request.get("tab") != state.tab or request.get("changes", changes) != changes:
            raise InputError(f"The last change was made in another tab, so this tab cannot {word} it.")
        name = self._names[state.number]
        shared = self._shared_labels(name, state.shared)
        previous = replace(state, corrections=self._extraction.corrections(name), shared=shared)
        measurement = self._apply_state(state, previous)
        source.pop()
        target.append(previous)
        return self._build_view(state.number, state.corrections, measurement)

    def _needs_review(self, name: str) -> bool:
        """Whether the scan ``name`` gives no spectra until a reviewer accepts or corrects its masks."""
        return WAITING in self._extraction.rows(name).notes

    def _review_order(self, name: str) -> tuple[bool, float]:
        """The sort key of a scan in the page's list: those that need review first, then by rising confidence."""
        confidence = self._confidence[name]
        return not self._needs_review(name), math.inf if confidence is None else confidence

    def _revision(self, number: int) -> int:
        """The number of changes so far that affected the scan at position ``number``.

        A browser tab that has seen another number is out of date.
        """
        return self._changes[number] + self._changes[None]  # None is the key for changes to all scans

    def _shared_labels(self, name: str, clusters: dict[int, bool]) -> dict[int, bool]:
        """For each of these clusters, whether it is currently labelled as plant for all scans."""
        return {
            cluster: bool(self._automatic(name).segmentation.editable["plant"][cluster])
            for cluster in clusters
        }

    def _apply_state(self, state: _State, previous: _State) -> Measurement:
        """Save the corrections in ``state`` and update the table. If that fails, ``previous`` is saved again."""
        name = self._names[state.number]
        scan = self._scan(name)
        try:
            self._save(state)
            measurement = self._extraction.update(name, scan)
        except Exception:
            self._save(previous)
            # Restore the scan's rows too. Otherwise the next change would write the rows of this failed change.
            with suppress(InputError, OSError):
                self._extraction.update(name, scan)
            raise
        # Count the change for this scan or, under the key None, for all scans.
        self._changes[None if state.shared else state.number] += 1
        return measurement

    def _save(self, state: _State) -> None:
        """Write one scan's corrections to their file, and save any cluster labels for all scans (``state.shared``)."""
        if state.shared:  # this comes first, because it records which masks each scan was accepted with
            self._extraction.mark_clusters(state.shared)
            self._automatic.cache_clear()
            self._others_stale |= len(self._names) > 1
        self._extraction.saved.write(self._names[state.number], state.corrections)

    def _build_view(self, number: int, corrections: Corrections, measurement: Measurement) -> Json:
        """The review page's data for one scan: its drawing, the list of scans, and the state of undo and redo."""
        scan = self._scan(self._names[number])
        view = scan_view(scan, measurement.segmentation, corrections, measurement.rows) | self.listing()
        view["scans"][number]["verdict"] = measurement.verdict
        return view | {
            "number": number,
            "revision": self._revision(number),
            "notes": [note for note in measurement.notes if note not in (WAITING, *view["problems"])],
            "changes": self._changes.total(),
            "canUndo": bool(self._undoable),
            "canRedo": bool(self._redoable),
            "othersStale": self._others_stale,
        }

    def _scan_name(self, number: int) -> str:
        """The name of the scan at position ``number`` in the page's list."""
        if number >= len(self._names):
            raise InputError(f"There are only {len(self._names)} scans.")
        return self._names[number]
