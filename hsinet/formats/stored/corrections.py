"""A reviewer's corrections to one scan's masks: a small JSON file per scan, in a folder beside the table.

Positions are (x, y) = (column, row) in the scan's own pixels, so they stay valid after a new ``extract``.
Corrections belong to one kind of region (``roi``). Those made under other kinds are kept under the key ``others``.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.atomic import atomic_write

# Version 2 had no edits or heartwood_switched. Version 1 also had no roi, others, seen, plants, heartwood_aside or
# restoring strokes.
FORMAT_VERSION = 3
VERDICTS = ("unreviewed", "accepted", "rejected")
EDITS = ("split", "merge", "name")

Point = tuple[float, float]
PlantBoxes = dict[int, tuple[int, ...]]  # by plant number: (first line, end line, first sample, end sample)


@dataclass(frozen=True)
class Stroke:
    """A brush stroke that excludes pixels from a mask or, if ``restores`` is true, includes them again."""

    points: tuple[Point, ...]
    radius: float
    restores: bool = False

    def cover(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a mask of ``shape`` (lines, samples) that is true for the pixels under this brush stroke."""
        mask = np.zeros(shape, bool)
        self.draw(mask, True)
        return mask

    def draw(self, mask: np.ndarray, value: bool) -> None:
        """Set the pixels of ``mask`` (lines, samples) that lie under this brush stroke to ``value``, in place."""
        points = np.array(self.points) @ [1, 1j]  # as complex numbers x + iy
        for start, end in zip(points, [*points[1:], points[-1]], strict=True):
            corners = np.array([[start.imag, start.real], [end.imag, end.real]])
            low = np.clip(corners.min(0) - self.radius, 0, mask.shape).astype(int)
            high = np.clip(corners.max(0) + self.radius + 1, 0, mask.shape).astype(int)
            box = np.s_[low[0] : high[0], low[1] : high[1]]
            y, x = np.ogrid[box]
            offset = x + 1j * y - start
            step = end - start
            # How far along the segment, from 0 to 1, the point nearest to each pixel lies.
            along = np.clip((offset / step).real, 0, 1) if step else 0
            mask[box][np.abs(offset - along * step) <= self.radius] = value


@dataclass(frozen=True)
class Edit:
    """A line that splits or merges the objects that it crosses, or a point that names the object under it."""

    action: str  # one of EDITS
    points: tuple[Point, ...]
    name: str = ""

    def label_in(self, labels: np.ndarray) -> int:
        """Return the value of the label image ``labels`` (lines, samples) at this edit's first point."""
        x, y = np.clip(np.rint(self.points[0]).astype(int), 0, np.array(labels.shape[::-1]) - 1)
        return int(labels[y, x])


@dataclass(frozen=True)
class Corrections:
    """A reviewer's verdict on one scan and changes to its masks. A field at its default keeps the automatic result."""

    shape: tuple[int, int] | None = None  # (lines, samples) of the scan that was corrected
    verdict: str = "unreviewed"
    strokes: tuple[Stroke, ...] = ()
    pith: Point | None = None
    heartwood: tuple[Point, ...] | None = None  # a closed outline; () says that there is no heartwood
    outer: tuple[Point, ...] | None = None
    clusters: dict[int, bool] = field(default_factory=dict)  # whether a cluster is plant, by its number
    sizes: dict[str, float] = field(
        default_factory=dict
    )  # how far each correction is from the automatic result
    heartwood_aside: tuple[Point, ...] = ()  # a drawn outline, while the heartwood is switched off
    plants: PlantBoxes = field(default_factory=dict)  # the numbers that plants have been given
    seen: str = ""  # the digest of the masks that were accepted
    heartwood_switched: bool = False  # whether `heartwood` was only switched on or off, and not drawn
    edits: tuple[Edit, ...] = ()  # in the order in which they were made

    @property
    def is_reviewed(self) -> bool:
        """Whether a reviewer has given a verdict or changed anything."""
        return replace(self, shape=None, plants={}) != Corrections()

    def painted(self, shape: tuple[int, int]) -> np.ndarray:
        """Return a mask (lines, samples) of the pixels that were excluded with the brush, and not restored later."""
        return self._brush_mask(shape, restoring=False)

    def restored(self, shape: tuple[int, int]) -> np.ndarray:
        """Return a mask (lines, samples) of the pixels that were restored with the brush, and not excluded later."""
        return self._brush_mask(shape, restoring=True)

    def _brush_mask(self, shape: tuple[int, int], restoring: bool) -> np.ndarray:
        """Return a mask of the pixels that a reviewer's brush strokes restore (if ``restoring``) or exclude (if not).

        Where strokes overlap, the last stroke decides.
        """
        mask = np.zeros(shape, bool)
        for stroke in self.strokes:
            stroke.draw(mask, stroke.restores == restoring)
        return mask

    def to_json(self) -> dict[str, Any]:
        """Convert the corrections to a dict that can be saved as JSON, with the format's version."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, content: Any, source: object) -> "Corrections":
        """Check parsed JSON and build the corrections from it. ``source`` names its file in error messages."""
        try:
            if content["format_version"] <= FORMAT_VERSION:
                return _parse_corrections(content)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(
                f"{source} is damaged ({error!r}). Delete it and review the scan again."
            ) from None
        raise InputError(f"{source} was written by a newer hsinet. Upgrade hsinet to read it.")


def corrections_file(table: Path, scan: str) -> Path:
    """Return the path of a scan's corrections beside its table: ``spectra.csv.corrections/<scan>.json``."""
    return table.with_name(f"{table.name}.corrections") / f"{quote(scan, safe=' ')}.json"


def read_corrections(file: Path, roi: str = "") -> Corrections:
    """Read a reviewer's corrections to a scan's masks, for the kind of region ``roi``, such as ``disc``.

    If ``roi`` is "", the latest corrections are read. The result is empty if there is no file, or if the file has no
    corrections for that kind.
    """
    kinds = _read_by_roi(file, roi)
    return kinds.get(roi or next(iter(kinds), ""), Corrections())


def write_corrections(file: Path, corrections: Corrections, roi: str = "") -> None:
    """Save a reviewer's corrections to a scan's masks, for the kind of region ``roi``, such as ``disc``.

    Corrections for other kinds of region stay in the file. The file is deleted if no corrections remain.
    """
    kinds = _read_by_roi(file, roi) | {roi: corrections}
    entries = [
        entry.to_json() | {"roi": kind}
        for kind, entry in sorted(kinds.items(), key=lambda pair: pair[0] != roi)
        if entry.is_reviewed or entry.plants
    ]
    if not entries:
        file.unlink(missing_ok=True)
        return
    with atomic_write(file) as temporary:
        temporary.write_text(json.dumps(entries[0] | {"others": entries[1:]}) + "\n", encoding="utf-8")


def _read_by_roi(file: Path, roi: str) -> dict[str, Corrections]:
    """Read all of a reviewer's corrections in a file, by kind of region, such as ``disc``.

    For an old entry that names no kind, the kind is guessed, with ``roi`` as the default. A damaged file is refused.
    """
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
        kinds = {}
        for entry in (content, *content.get("others", ())):
            corrections = Corrections.from_json(entry, file)
            kinds[str(entry.get("roi") or _guess_roi(corrections, roi))] = corrections
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}). Delete it and review the scan again.") from None
    return kinds


def _guess_roi(corrections: Corrections, roi: str) -> str:
    """Guess the kind of region under which version 1 corrections were made; ``roi`` is the table's present kind.

    Version 1 did not store the kind. Outlines and a pith imply ``disc``, and cluster labels imply ``seedlings``.
    """
    if roi not in ("disc", "foreground", "mask", "seedlings", "whole"):  # a user's class may edit anything
        return roi
    if (corrections.pith, corrections.outer, corrections.heartwood) != (None, None, None):
        return "disc"
    return "seedlings" if corrections.clusters else roi


def _parse_corrections(content: dict[str, Any]) -> Corrections:
    """Build corrections from the parsed JSON of any format version, and check each value."""
    shape, pith, heartwood, outer = (content[name] for name in ("shape", "pith", "heartwood", "outer"))
    if content["verdict"] not in VERDICTS:
        raise ValueError(f"the verdict must be one of {VERDICTS}")
    return Corrections(
        shape=None if shape is None else (int(shape[0]), int(shape[1])),
        verdict=content["verdict"],
        strokes=tuple(
            Stroke(
                _parse_points(stroke["points"], 1),
                _parse_number(stroke["radius"]),
                bool(stroke.get("restores")),
            )
            for stroke in content["strokes"]
        ),
        pith=None if pith is None else _parse_points([pith], 1)[0],
        heartwood=None if heartwood is None else _parse_points(heartwood, 3 if heartwood else 0),
        outer=None if outer is None else _parse_points(outer, 3),
        clusters={int(number): bool(plant) for number, plant in content["clusters"].items()},
        sizes={name: _parse_number(size) for name, size in content["sizes"].items()},
        heartwood_aside=_parse_points(content.get("heartwood_aside", []), 0),
        plants={
            int(number): (int(top), int(bottom), int(left), int(right))
            for number, (top, bottom, left, right) in content.get("plants", {}).items()
        },
        seen=str(content.get("seen", "")),
        heartwood_switched=bool(content.get("heartwood_switched")),
        edits=tuple(map(_parse_edit, content.get("edits", ()))),
    )


def _parse_edit(content: dict[str, Any]) -> Edit:
    """Build an :class:`Edit` from its parsed JSON."""
    if content["action"] not in EDITS:
        raise ValueError(f"an edit must be one of {EDITS}")
    return Edit(content["action"], _parse_points(content["points"], 1), str(content.get("name", "")))


def _parse_points(pairs: list[Any], least: int) -> tuple[Point, ...]:
    """Convert JSON (x, y) pairs to points. Raises ValueError if there are fewer than ``least``."""
    if len(pairs) < least:
        raise ValueError(f"expected at least {least} points, found {len(pairs)}")
    return tuple((_parse_number(x), _parse_number(y)) for x, y in pairs)


def _parse_number(value: Any) -> float:
    """Round a JSON number to two decimals. Raises ValueError if it is NaN or infinite."""
    if not math.isfinite(value):
        raise ValueError(f"{value} is not a number")
    return round(float(value), 2)
