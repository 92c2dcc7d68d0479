"""What a person changed in one scan's masks: a small JSON file per scan, in a folder beside the table.

Positions are (x, y) = (column, row) in the scan's own pixels, so they still hold after a new ``extract``.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.atomic import replacing

FORMAT_VERSION = 1
VERDICTS = ("unreviewed", "accepted", "rejected")

Point = tuple[float, float]


@dataclass(frozen=True)
class Stroke:
    """A brush stroke that leaves pixels out."""

    points: tuple[Point, ...]
    radius: float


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

    def painted(self, shape: tuple[int, int]) -> np.ndarray:
        """(lines, samples), true under a stroke."""
        mask = np.zeros(shape, bool)
        for stroke in self.strokes:
            points = np.array(stroke.points) @ [1, 1j]
            for start, end in zip(points, [*points[1:], points[-1]], strict=True):
                corners = np.array([[start.imag, start.real], [end.imag, end.real]])
                low = np.clip(corners.min(0) - stroke.radius, 0, shape).astype(int)
                high = np.clip(corners.max(0) + stroke.radius + 1, 0, shape).astype(int)
                box = np.s_[low[0] : high[0], low[1] : high[1]]
                y, x = np.ogrid[box]
                offset, step = x + 1j * y - start, end - start
                along = np.clip((offset / step).real, 0, 1) if step else 0
                mask[box] |= np.abs(offset - along * step) <= stroke.radius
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


def read_corrections(file: Path) -> Corrections:
    """A scan with no file has no corrections."""
    if not file.is_file():
        return Corrections()
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is damaged ({error}). Delete it and review the scan again.") from None
    return Corrections.from_json(content, file)


def write_corrections(file: Path, corrections: Corrections) -> None:
    with replacing(file) as draft:
        draft.write_text(json.dumps(corrections.to_json()) + "\n", encoding="utf-8")


def _parsed(content: dict[str, Any]) -> Corrections:
    shape, pith, heartwood, outer = (content[name] for name in ("shape", "pith", "heartwood", "outer"))
    if content["verdict"] not in VERDICTS:
        raise ValueError(f"the verdict must be one of {VERDICTS}")
    return Corrections(
        shape=None if shape is None else (int(shape[0]), int(shape[1])),
        verdict=content["verdict"],
        strokes=tuple(
            Stroke(_points(stroke["points"], 1), _number(stroke["radius"])) for stroke in content["strokes"]
        ),
        pith=None if pith is None else _points([pith], 1)[0],
        heartwood=None if heartwood is None else _points(heartwood, 3 if heartwood else 0),
        outer=None if outer is None else _points(outer, 3),
        clusters={int(number): bool(plant) for number, plant in content["clusters"].items()},
        sizes={name: _number(size) for name, size in content["sizes"].items()},
    )


def _points(pairs: list[Any], least: int) -> tuple[Point, ...]:
    if len(pairs) < least:
        raise ValueError(f"expected at least {least} points, found {len(pairs)}")
    return tuple((_number(x), _number(y)) for x, y in pairs)


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not a number")
    return round(float(value), 2)
