"""What a person changed in one scan's masks: a small JSON file per scan, in a folder beside the table.

Positions are (x, y) = (column, row) in the scan's own pixels, so they still hold after a new ``extract``.
Corrections belong to one kind of region, ``roi``. Those made under other kinds wait in ``others``.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.atomic import replacing

# 2 had no edits or heartwood_switched. 1 had no roi, others, seen, plants, heartwood_aside or restoring strokes either.
FORMAT_VERSION = 3
VERDICTS = ("unreviewed", "accepted", "rejected")
EDITS = ("split", "merge", "name")

Point = tuple[float, float]
PlantBoxes = dict[int, tuple[int, ...]]  # a plant's number -> its first and end line, first and end sample


@dataclass(frozen=True)
class Stroke:
    """A brush stroke that leaves pixels out or, if it ``restores``, takes them back."""

    points: tuple[Point, ...]
    radius: float
    restores: bool = False

    def cover(self, shape: tuple[int, ...]) -> np.ndarray:
        """(lines, samples), true under the brush."""
        mask = np.zeros(shape, bool)
        self.draw(mask, True)
        return mask

    def draw(self, mask: np.ndarray, value: bool) -> None:
        """Set the pixels of a (lines, samples) mask that lie under the brush."""
        points = np.array(self.points) @ [1, 1j]
        for start, end in zip(points, [*points[1:], points[-1]], strict=True):
            corners = np.array([[start.imag, start.real], [end.imag, end.real]])
            low = np.clip(corners.min(0) - self.radius, 0, mask.shape).astype(int)
            high = np.clip(corners.max(0) + self.radius + 1, 0, mask.shape).astype(int)
            box = np.s_[low[0] : high[0], low[1] : high[1]]
            y, x = np.ogrid[box]
            offset, step = x + 1j * y - start, end - start
            along = np.clip((offset / step).real, 0, 1) if step else 0
            mask[box][np.abs(offset - along * step) <= self.radius] = value


@dataclass(frozen=True)
class Edit:
    """A line that splits or merges the objects that it crosses, or a point that names the object under it."""

    action: str  # one of EDITS
    points: tuple[Point, ...]
    name: str = ""

    def label_in(self, labels: np.ndarray) -> int:
        """The label under the first point, in a (lines, samples) image."""
        x, y = np.clip(np.rint(self.points[0]).astype(int), 0, np.array(labels.shape[::-1]) - 1)
        return int(labels[y, x])


@dataclass(frozen=True)
class Corrections:
    """What a reviewer changed in one scan.

    A field left at its default keeps the automatic answer.
    """

    shape: tuple[int, int] | None = None  # (lines, samples) of the scan that was corrected
    verdict: str = "unreviewed"
    strokes: tuple[Stroke, ...] = ()
    pith: Point | None = None
    heartwood: tuple[Point, ...] | None = None  # a closed outline; () says that there is no heartwood
    outer: tuple[Point, ...] | None = None
    clusters: dict[int, bool] = field(default_factory=dict)  # is this cluster plant?
    sizes: dict[str, float] = field(default_factory=dict)  # how far each is from the automatic answer
    heartwood_aside: tuple[Point, ...] = ()  # a drawn outline, while the heartwood is switched off
    plants: PlantBoxes = field(default_factory=dict)  # the numbers that plants have been given
    seen: str = ""  # the digest of the masks that were accepted
    heartwood_switched: bool = False  # whether `heartwood` was only switched on or off, and not drawn
    edits: tuple[Edit, ...] = ()  # in the order in which they were made

    @property
    def by_hand(self) -> bool:
        """Whether a person has judged or changed anything."""
        return replace(self, shape=None, plants={}) != Corrections()

    def painted(self, shape: tuple[int, int]) -> np.ndarray:
        """(lines, samples), true where the last stroke leaves pixels out."""
        return self._brushed(shape, restoring=False)

    def restored(self, shape: tuple[int, int]) -> np.ndarray:
        """(lines, samples), true where the last stroke takes pixels back."""
        return self._brushed(shape, restoring=True)

    def _brushed(self, shape: tuple[int, int], restoring: bool) -> np.ndarray:
        mask = np.zeros(shape, bool)
        for stroke in self.strokes:
            stroke.draw(mask, stroke.restores == restoring)
        return mask

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, content: Any, source: object) -> "Corrections":
        """Check and convert parsed JSON. ``source`` names it in a message."""
        try:
            if content["format_version"] <= FORMAT_VERSION:
                return _parsed(content)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(
                f"{source} is damaged ({error!r}). Delete it and review the scan again."
            ) from None
        raise InputError(f"{source} was written by a newer hsinet. Upgrade hsinet to read it.")


def corrections_file(table: Path, scan: str) -> Path:
    """Where the corrections of the scan with this id lie: ``spectra.csv.corrections/<id>.json``."""
    return table.with_name(f"{table.name}.corrections") / f"{quote(scan, safe=' ')}.json"


def read_corrections(file: Path, roi: str = "") -> Corrections:
    """A scan's corrections under this kind of region, or else the last ones made. With no file it has none."""
    kinds = _by_roi(file, roi)
    return kinds.get(roi or next(iter(kinds), ""), Corrections())


def write_corrections(file: Path, corrections: Corrections, roi: str = "") -> None:
    """Replace the corrections of this kind of region, and keep those of the others."""
    kinds = _by_roi(file, roi) | {roi: corrections}
    entries = [
        entry.to_json() | {"roi": kind}
        for kind, entry in sorted(kinds.items(), key=lambda pair: pair[0] != roi)
        if entry.by_hand or entry.plants
    ]
    if not entries:
        file.unlink(missing_ok=True)
        return
    with replacing(file) as draft:
        draft.write_text(json.dumps(entries[0] | {"others": entries[1:]}) + "\n", encoding="utf-8")


def _by_roi(file: Path, roi: str) -> dict[str, Corrections]:
    """All that a file holds. ``roi`` is the table's kind of region, for corrections that name none."""
    if not file.is_file():
        return {}
    try:
        content, kinds = json.loads(file.read_bytes()), {}
        for entry in (content, *content.get("others", ())):
            corrections = Corrections.from_json(entry, file)
            kinds[str(entry.get("roi") or _made_under(corrections, roi))] = corrections
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}). Delete it and review the scan again.") from None
    return kinds


def _made_under(corrections: Corrections, roi: str) -> str:
    """Version 1 kept one set of corrections through every change of ``roi``, so their content has to tell."""
    if roi not in ("disc", "foreground", "mask", "seedlings", "whole"):  # a user's class may edit anything
        return roi
    if (corrections.pith, corrections.outer, corrections.heartwood) != (None, None, None):
        return "disc"
    return "seedlings" if corrections.clusters else roi


def _parsed(content: dict[str, Any]) -> Corrections:
    shape, pith, heartwood, outer = (content[name] for name in ("shape", "pith", "heartwood", "outer"))
    if content["verdict"] not in VERDICTS:
        raise ValueError(f"the verdict must be one of {VERDICTS}")
    return Corrections(
        shape=None if shape is None else (int(shape[0]), int(shape[1])),
        verdict=content["verdict"],
        strokes=tuple(
            Stroke(_points(stroke["points"], 1), _number(stroke["radius"]), bool(stroke.get("restores")))
            for stroke in content["strokes"]
        ),
        pith=None if pith is None else _points([pith], 1)[0],
        heartwood=None if heartwood is None else _points(heartwood, 3 if heartwood else 0),
        outer=None if outer is None else _points(outer, 3),
        clusters={int(number): bool(plant) for number, plant in content["clusters"].items()},
        sizes={name: _number(size) for name, size in content["sizes"].items()},
        heartwood_aside=_points(content.get("heartwood_aside", []), 0),
        plants={
            int(number): (int(top), int(bottom), int(left), int(right))
            for number, (top, bottom, left, right) in content.get("plants", {}).items()
        },
        seen=str(content.get("seen", "")),
        heartwood_switched=bool(content.get("heartwood_switched")),
        edits=tuple(map(_edit, content.get("edits", ()))),
    )


def _edit(content: dict[str, Any]) -> Edit:
    if content["action"] not in EDITS:
        raise ValueError(f"an edit must be one of {EDITS}")
    return Edit(content["action"], _points(content["points"], 1), str(content.get("name", "")))


def _points(pairs: list[Any], least: int) -> tuple[Point, ...]:
    if len(pairs) < least:
        raise ValueError(f"expected at least {least} points, found {len(pairs)}")
    return tuple((_number(x), _number(y)) for x, y in pairs)


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not a number")
    return round(float(value), 2)
