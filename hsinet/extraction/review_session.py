"""One sitting of ``review``: its order of scans, its changes and the way back from them."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction, Measured
from hsinet.formats.stored.corrections import Corrections, corrections_file, write_corrections
from hsinet.imaging.review.edits import changed
from hsinet.imaging.review.server import Json
from hsinet.imaging.review.view import png, scan_view, shown_step


@dataclass(frozen=True)
class _State:
    """A scan's corrections, with the labels of some clusters that all scans share."""

    number: int
    corrections: Corrections
    shared: dict[int, bool]


class ReviewSession:
    """What the review page talks to. Scans go by their number in its list, least confident first."""

    def __init__(self, extraction: Extraction, table: Path) -> None:
        if not extraction.scans:
            raise InputError(f"{table} comes from spectrometer files, which have no masks to review.")
        self._extraction, self._table = extraction, table
        self._confidence = {name: extraction.confidence(name) for name in extraction.scans}
        self._names = sorted(self._confidence, key=lambda name: _or_last(self._confidence[name]))
        self._history: list[_State] = []
        self._others_stale = False
        self._scan = lru_cache(maxsize=2)(extraction.scan)
        self._automatic = lru_cache(maxsize=2)(
            lambda name: extraction.measure(name, Corrections(), self._scan(name))
        )
        self.listing()  # a damaged corrections file is better refused now than in the page

    def listing(self) -> Json:
        scans = [
            {
                "name": name,
                "confidence": self._confidence[name],
                "verdict": self._extraction.corrections(name).verdict,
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
        """With ``everywhere``, the clusters named are relabelled for all scans, not for this one alone."""
        name, everywhere = self._name(number), change.pop("everywhere", False)
        before, automatic = self._extraction.corrections(name), self._automatic(name).segmentation
        after, shared = changed(before, change, automatic), {}
        if everywhere:
            shared = {cluster: after.clusters[cluster] for cluster in map(int, change.get("clusters", {}))}
            unshared = {cluster: plant for cluster, plant in after.clusters.items() if cluster not in shared}
            after = changed(replace(after, clusters=unshared), {}, automatic)
        back = _State(number, before, self._shared_labels(name, shared))
        measured = self._enter(_State(number, after, shared), back)
        self._history.append(back)
        return self._view(number, after, measured)

    def undo(self) -> Json:
        """Take back the last change, whichever scan it was made on."""
        if not self._history:
            raise InputError("There is nothing to undo.")
        state = self._history[-1]
        name = self._names[state.number]
        shared = self._shared_labels(name, state.shared)
        measured = self._enter(state, _State(state.number, self._extraction.corrections(name), shared))
        self._history.pop()
        return self._view(state.number, state.corrections, measured)

    def refresh(self) -> Json:
        """Bring the other scans in line with relabelled clusters."""
        if self._others_stale:
            failures = self._extraction.refresh().failures
            self._others_stale = False
            if failures:
                raise InputError(f"{self._table} lacks some scans. {' '.join(failures.values())}")
        return {}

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
        self._save(state)
        try:
            return self._extraction.update(name, scan)
        except Exception:
            self._save(back)
            with suppress(InputError, OSError):  # or the refused rows would go out with the next change
                self._extraction.update(name, scan)
            raise

    def _save(self, state: _State) -> None:
        file = corrections_file(self._table, self._names[state.number])
        if replace(state.corrections, shape=None) == Corrections():
            file.unlink(missing_ok=True)
        else:
            write_corrections(file, state.corrections)
        if state.shared:
            self._extraction.mark_clusters(state.shared)
            self._automatic.cache_clear()
            self._others_stale |= len(self._names) > 1

    def _view(self, number: int, corrections: Corrections, measured: Measured) -> Json:
        scan = self._scan(self._names[number])
        return scan_view(scan, measured.segmentation, corrections, measured.rows) | {
            "number": number,
            "notes": measured.notes,
            "canUndo": bool(self._history),
            "othersStale": self._others_stale,
        }

    def _name(self, number: int) -> str:
        if number >= len(self._names):
            raise InputError(f"There are only {len(self._names)} scans.")
        return self._names[number]


def _or_last(confidence: float | None) -> float:
    return math.inf if confidence is None else confidence
