"""One sitting of ``review``: its order of scans, its changes and the way back from them."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction, Measured
from hsinet.extraction.table import WAITING
from hsinet.formats.stored.corrections import Corrections
from hsinet.formats.stored.extract_record import pinned
from hsinet.imaging.review.server import Json
from hsinet.imaging.review.view import changed, png, scan_view, shown_step


@dataclass(frozen=True)
class _State:
    """A scan's corrections, with the labels of some clusters that all scans share."""

    number: int
    corrections: Corrections
    shared: dict[int, bool]
    tab: object  # the browser's tab that left this state


class ReviewSession:
    """What the review page talks to. Scans go by their number in its list, least sure first."""

    def __init__(self, extraction: Extraction, table: Path) -> None:
        if not extraction.scans:
            raise InputError(f"{table} comes from spectrometer files, which have no masks to review.")
        self._extraction, self._table = extraction, table
        self._confidence = {name: extraction.rows(name).confidence for name in extraction.scans}
        self._names = sorted(
            self._confidence, key=lambda name: (not self._waits(name), _or_last(self._confidence[name]))
        )
        self._changes: Counter[int | None] = Counter()  # by scan; None counts those that reach every scan
        self._undoable: list[_State] = []
        self._redoable: list[_State] = []
        self._others_stale = False
        self._scan = lru_cache(maxsize=2)(extraction.scan)
        self._automatic = lru_cache(maxsize=2)(
            lambda name: extraction.measure(name, Corrections(), self._scan(name))
        )

    def listing(self) -> Json:
        scans = [
            {
                "name": name,
                "confidence": self._confidence[name],
                "verdict": self._extraction.rows(name).facts[0]["review"],
                "waits": self._waits(name),
            }
            for name in self._names
        ]
        return {"table": self._table.name, "scans": scans}

    def view(self, number: int) -> Json:
        name = self._name(number)
        corrections = self._extraction.corrections(name)
        if corrections == Corrections():
            return self._view(number, corrections, self._automatic(name))
        return self._view(number, corrections, self._extraction.measure(name, corrections, self._scan(name)))

    def picture(self, number: int) -> bytes:
        scan = self._scan(self._name(number))
        return png(scan.preview(shown_step(scan)))

    def change(self, number: int, change: Json) -> Json:
        """With ``everywhere``, the clusters named are relabelled for all scans, not for this one alone.

        A change that names the ``revision`` that it was made on is refused once there is a later one.
        """
        name = self._name(number)
        everywhere = change.pop("everywhere", False)
        tab = change.pop("tab", None)
        if change.pop("revision", self._revision(number)) != self._revision(number):
            raise InputError(
                f"{name} was changed in another tab, so this tab was out of date and your last change was not "
                "made. It now shows what is saved."
            )
        before, automatic = self._extraction.corrections(name), self._automatic(name).segmentation
        after, shared = changed(pinned(before, self._extraction.rows(name)), change, automatic), {}
        if everywhere:
            shared = {cluster: after.clusters[cluster] for cluster in map(int, change.get("clusters", {}))}
            unshared = {cluster: plant for cluster, plant in after.clusters.items() if cluster not in shared}
            after = changed(replace(after, clusters=unshared), {}, automatic)
        back = _State(number, before, self._shared_labels(name, shared), tab)
        measured = self._enter(_State(number, after, shared, tab), back)
        self._undoable.append(back)
        self._redoable.clear()
        return self._view(number, after, measured)

    def undo(self, request: Json) -> Json:
        """Take back the last change, whichever scan it was made on."""
        return self._step("undo", self._undoable, self._redoable, request)

    def redo(self, request: Json) -> Json:
        """Make the change again that was last taken back."""
        return self._step("redo", self._redoable, self._undoable, request)

    def refresh(self) -> Json:
        """Bring the other scans in line with relabelled clusters. ``lapsed`` names those that lost a verdict."""
        if self._others_stale:
            self._extraction.catch_up()
            self._others_stale = False
        listing = self.listing()
        lapsed = [
            scan["name"]
            for scan in listing["scans"]
            if scan["verdict"] == "unreviewed"
            and self._extraction.corrections(scan["name"]).verdict == "accepted"
        ]
        return listing | {"lapsed": lapsed}

    def _step(self, word: str, source: list[_State], target: list[_State], request: Json) -> Json:
        """Go to the last state of ``source``, and put the way back on ``target``.

        The request names its ``tab``, and the number of ``changes`` that it knows of.
        """
        if not source:
            raise InputError(f"There is nothing to {word}.")
        state, changes = source[-1], self._changes.total()
        if request.get("tab") != state.tab or request.get("changes", changes) != changes:
            raise InputError(f"The last change was made in another tab, so this tab cannot {word} it.")
        name = self._names[state.number]
        shared = self._shared_labels(name, state.shared)
        back = replace(state, corrections=self._extraction.corrections(name), shared=shared)
        measured = self._enter(state, back)
        source.pop()
        target.append(back)
        return self._view(state.number, state.corrections, measured)

    def _waits(self, name: str) -> bool:
        """Whether the scan has no spectra until someone has looked at it."""
        return WAITING in self._extraction.rows(name).notes

    def _revision(self, number: int) -> int:
        return self._changes[number] + self._changes[None]

    def _shared_labels(self, name: str, clusters: dict[int, bool]) -> dict[int, bool]:
        """Whether each of these clusters is plant for all scans, as things stand."""
        return {
            cluster: bool(self._automatic(name).segmentation.editable["plant"][cluster])
            for cluster in clusters
        }

    def _enter(self, state: _State, back: _State) -> Measured:
        """Save a state and put it in the table. If that fails, the saved files go ``back``."""
        name = self._names[state.number]
        scan = self._scan(name)
        try:
            self._save(state)
            measured = self._extraction.update(name, scan)
        except Exception:
            self._save(back)
            with suppress(InputError, OSError):  # or the refused rows would go out with the next change
                self._extraction.update(name, scan)
            raise
        self._changes[None if state.shared else state.number] += 1
        return measured

    def _save(self, state: _State) -> None:
        if state.shared:  # first, as it ties each acceptance to the masks as they were
            self._extraction.mark_clusters(state.shared)
            self._automatic.cache_clear()
            self._others_stale |= len(self._names) > 1
        self._extraction.saved.write(self._names[state.number], state.corrections)

    def _view(self, number: int, corrections: Corrections, measured: Measured) -> Json:
        scan = self._scan(self._names[number])
        view = scan_view(scan, measured.segmentation, corrections, measured.rows) | self.listing()
        view["scans"][number]["verdict"] = measured.verdict
        return view | {
            "number": number,
            "revision": self._revision(number),
            "notes": [note for note in measured.notes if note not in (WAITING, *view["doubts"])],
            "changes": self._changes.total(),
            "canUndo": bool(self._undoable),
            "canRedo": bool(self._redoable),
            "othersStale": self._others_stale,
        }

    def _name(self, number: int) -> str:
        if number >= len(self._names):
            raise InputError(f"There are only {len(self._names)} scans.")
        return self._names[number]


def _or_last(confidence: float | None) -> float:
    return math.inf if confidence is None else confidence
