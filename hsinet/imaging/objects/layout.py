"""Which object lies in which well of a grid, or has which number in reading order.

Positions are complex: sample + 1j · line. Where the objects leave their names open to doubt, the doubt is put in
words, and the tray waits for a person.
"""

import itertools
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from hsinet.errors import some
from hsinet.imaging.foreground import rim_of
from hsinet.imaging.objects.mask import ObjectMask
from hsinet.imaging.objects.splitting import Shapes

_TURNS = np.radians(np.arange(-20, 20.1, 0.5))  # how far a tray may be turned
_STRAIGHT = 12  # pairs of neighbours in line that a turn of one radian must gain
_LEAST_REGULARITY = 0.5  # of rows or columns; a scatter of 0.19 wells about their lines gives this
_POSSIBLE = 0.3  # a spacing with this regularity may be the true one; on a full tray it suffices
_LEAST_PITCH = 0.7  # of an object's extent
_IN_VIEW = 0.25  # of a well: how far inside the tray's edge each well's centre must lie
_ASTRAY = 0.42  # of a well: so far off its centre, an object might belong to an empty neighbour
_SPILL = 0.25  # of an object: if so much lies in an empty well, it might be two objects
_FOREIGN = 3  # times the usual area: so large a thing outside the grid is a label or the like
_DOUBLE = 1.5  # times the usual area: so large an object may be two, if its shape is unusual too
_NO_OBJECT = "No object was found."


@dataclass
class Layout:
    """The wells of a tray, and the objects in them."""

    names: list[str]  # of the wells, in reading order
    wells: np.ndarray  # (objects,) the index of each one's well; -1 if it is in none
    doubts: list[str]  # sentences; none if the tray adds up
    centres: np.ndarray | None = None  # (wells,) where a grid's wells lie
    regularity: float = 1.0  # 0 to 1
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Turn:
    """How a tray is turned: the unit steps along its rows and down its columns.

    They need not be at a right angle, since a line scanner's pixels are seldom square.
    """

    across: complex = 1
    down: complex = 1j

    @classmethod
    def of(cls, centres: np.ndarray) -> "_Turn":
        """The turn at which the most neighbours share a row or a column."""
        if len(centres) < 3:
            return cls()
        steps = _neighbours(centres, 20).ravel()
        steps = steps[:: 1 + len(steps) // 1500] / (0.15 * _spacing(centres) + 1e-9)
        turned = np.outer(np.exp(-1j * _TURNS), steps).astype(np.complex64)
        in_row, in_column = ((1 / (1 + gap * gap)).sum(axis=1) for gap in (turned.imag, turned.real))
        # With few objects, a small turn and a right angle are the likelier.
        doubt = _TURNS[:, None] ** 2 + _TURNS**2 + 4 * (_TURNS[:, None] - _TURNS) ** 2
        score = in_row[:, None] + in_column - _STRAIGHT * doubt
        across, down = np.exp(1j * _TURNS[list(np.unravel_index(score.argmax(), score.shape))])
        return cls(across, 1j * down)

    def apply(self, upright: np.ndarray) -> np.ndarray:
        return upright.real * self.across + upright.imag * self.down

    def undo(self, points: np.ndarray) -> np.ndarray:
        along, below = points / self.down, points / self.across
        return along.imag / (self.across / self.down).imag + 1j * below.imag / (self.down / self.across).imag


def well_names(rows: int, columns: int) -> list[str]:
    """A1, A2, ... in reading order. Rows after Z are AA, AB and so on, as on a plate of 1,536 wells."""
    letters = string.ascii_uppercase
    labels = [*letters, *map("".join, itertools.product(letters, repeat=2))]
    return [f"{labels[row]}{column + 1}" for row, column in np.ndindex(rows, columns)]


def counted_layout(shapes: Shapes, count: int, named: Mapping[int, str]) -> Layout:
    """Number the objects in reading order. Counting goes on from each that a person has ``named``, by its index."""
    found = len(shapes.area)
    if not found:
        return Layout([str(number + 1) for number in range(count)], np.zeros(0, int), [_NO_OBJECT])
    upright = _Turn.of(shapes.centre).undo(shapes.centre)
    height = max(float(np.median(shapes.extent.imag)), _spacing(shapes.centre))
    rows, offsets = _rows(upright.imag / height)
    if np.ptp(upright.real) < np.median(shapes.extent.real):  # one column, in which neighbours may lie close
        rows, offsets = upright.imag, np.zeros(found)
    wells = np.zeros(found, int)
    well = -1
    for index in np.lexsort((upright.real, rows)):
        well = int(named[index]) - 1 if index in named else well + 1
        wells[index] = well
    names = [str(number + 1) for number in range(max(count, wells.max() + 1))]
    layout = Layout(names, wells, _crowded(names, wells))
    if found != count:
        layout.doubts.append(f"roi.count is {count}, and the number of objects found is {found}.")
    elif len(names) > count:
        layout.doubts.append(f"The names run up to {names[-1]}, and roi.count is {count}.")
    elif double := [names[wells[index]] for index in _possible_pairs(shapes) if index not in named]:
        # The count proves nothing then, since a speck or a fragment may make up for the one that is lost.
        layout.doubts.append(f"Object {some(double)} may be two that touch.")
    elif np.mean(offsets > _ASTRAY / 2) > 1 / 3:
        layout.regularity = 0.5
        layout.notes.append("The objects lie in no clear rows. Tell them apart by centre_x and centre_y.")
    elif astray := [names[wells[index]] for index in np.flatnonzero(offsets > _ASTRAY) if index not in named]:
        layout.doubts.append(f"The row of object {some(astray)} is unclear.")
    return layout


def _possible_pairs(shapes: Shapes) -> np.ndarray:
    """The indices of the objects that are much larger than the others, and much less oval."""
    deficit = np.median(shapes.ovalness) - shapes.ovalness
    is_bent = deficit > max(0.1, 6 * np.median(np.abs(deficit)))
    return np.flatnonzero(is_bent & (shapes.area > _DOUBLE * np.median(shapes.area)))


def _rows(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each object's row from the top, and its distance from that row's middle, in rows.

    The rows are the peaks of the density of the places, whose unit is the least height of a row.
    """
    steps = np.arange(places.min() - 0.1, places.max() + 0.1, 0.02)
    density = ndimage.gaussian_filter1d(np.histogram(places, steps)[0] * 1.0, 12, mode="constant")
    middles = steps[:-1][(density == ndimage.maximum_filter1d(density, 51)) & (density > 0)]
    middles = middles[np.diff(middles, prepend=-np.inf) > 0.5]  # of equal neighbours, the first
    rows = np.searchsorted((middles[1:] + middles[:-1]) / 2, places)
    pitch = np.median(np.diff(middles)) if len(middles) > 1 else 1
    return rows, np.abs(places - middles[rows]) / max(pitch, 1)


@dataclass(frozen=True)
class _Lines:
    """One way to lay a grid's rows, or its columns, over the objects. Places are measured across the lines."""

    first: float  # the place of line 0
    pitch: float
    regularity: float  # 1 if the objects lie exactly on the lines, and near 0 if they ignore them

    def position(self, places: np.ndarray) -> np.ndarray:
        """Places as lines, with their fractions."""
        return (places - self.first) / self.pitch

    def index(self, places: np.ndarray) -> np.ndarray:
        return np.rint(self.position(places)).astype(int)

    def shifted(self, lines: int) -> "_Lines":
        """The same lines, with so many more before the first."""
        return replace(self, first=self.first - lines * self.pitch)


@dataclass(frozen=True)
class _Grid:
    """A grid of wells over a scan."""

    shape: tuple[int, int]
    turn: _Turn
    rows: _Lines
    columns: _Lines

    def position(self, points: np.ndarray) -> np.ndarray:
        """Positions in the scan as column + 1j · row, with their fractions."""
        upright = self.turn.undo(points)
        return self.columns.position(upright.real) + 1j * self.rows.position(upright.imag)

    def well(self, positions: np.ndarray) -> np.ndarray:
        """The index of the well at each column + 1j · row; -1 outside the grid."""
        row, column = np.rint(positions.imag).astype(int), np.rint(positions.real).astype(int)
        inside = _within(row, self.shape[0]) & _within(column, self.shape[1])
        return np.where(inside, row * self.shape[1] + column, -1)

    @property
    def centres(self) -> np.ndarray:
        """(wells,) positions in the scan."""
        row, column = np.indices(self.shape).reshape(2, -1)
        across = self.columns.first + self.columns.pitch * column
        return self.turn.apply(across + 1j * (self.rows.first + self.rows.pitch * row))


def grid_layout(
    labels: np.ndarray, shapes: Shapes, mask: ObjectMask, shape: tuple[int, int], named: Mapping[int, str]
) -> Layout:
    """Fit a grid of (rows, columns) to the objects. Those that a person has ``named``, by index, are fixed."""
    names = well_names(*shape)
    if not len(shapes.area):
        return Layout(names, np.zeros(0, int), [_NO_OBJECT])
    fixed = {index: names.index(name) for index, name in named.items()}
    grid, doubts = _fit_grid(shapes, mask.tray, shape, fixed)
    wells = grid.well(grid.position(shapes.centre))
    wells[list(fixed)] = list(fixed.values())
    doubts = doubts or _crowded(names, wells) + _doubts_of_empty_wells(
        grid, wells, labels, shapes, mask, named
    )
    layout = Layout(names, wells, doubts, grid.centres, min(grid.rows.regularity, grid.columns.regularity))
    if (wells < 0).any() and not doubts:
        layout.notes.append("What lies outside the grid, such as a label, is left out.")
    return layout


def _fit_grid(
    shapes: Shapes, tray: np.ndarray, shape: tuple[int, int], fixed: Mapping[int, int]
) -> tuple[_Grid, list[str]]:
    """The likeliest grid, and the doubts about it. ``fixed`` gives the wells of some objects, by index."""
    usual = shapes.area <= _FOREIGN * np.median(shapes.area)
    turn = _Turn.of(shapes.centre[usual])
    upright = turn.undo(shapes.centre)
    rim = turn.undo(_points(rim_of(tray)))
    least_regularity = _POSSIBLE if usual.sum() == shape[0] * shape[1] else _LEAST_REGULARITY
    chosen = []
    doubts = []
    for axis, (across, along, word) in enumerate(((np.imag, np.real, "row"), (np.real, np.imag, "column"))):
        places = across(upright[usual])
        count = shape[axis]
        # A line is in view if both of its ends are.
        sides = [
            across(rim)[np.abs(along(rim) - end) <= 1.5] for end in np.sort(along(upright[usual]))[[0, -1]]
        ]
        edges = np.array([max(side.min() for side in sides), min(side.max() for side in sides)])
        extent = complex(np.median(across(shapes.extent)), np.median(along(shapes.extent)))
        ways = _ways_to_lay(places + 1j * along(upright[usual]), count, edges, extent)
        fixed_lines = [divmod(well, shape[1])[axis] for well in fixed.values()]
        agreement = [np.sum(way.index(across(upright[list(fixed)])) == fixed_lines) for way in ways]
        ways = [way for way, agreed in zip(ways, agreement, strict=True) if agreed == max(agreement)]
        lines, is_sure = _choose(ways, count, edges)
        chosen.append(lines)
        placed = _within(lines.index(across(upright)), count) | ~usual
        placed[list(fixed)] = True
        if lines.regularity < least_regularity or not placed.all():
            doubts.append(f"The objects do not lie in {count} {word}{'s' * (count > 1)}.")
        elif not is_sure:
            doubts.append(f"Whole {word}s are empty, so it is unclear which {word} is which.")
    return _Grid(shape, turn, *chosen), doubts


def _ways_to_lay(points: np.ndarray, count: int, edges: np.ndarray, size: complex) -> list[_Lines]:
    """Every way in which ``count`` evenly spaced lines pass through the objects.

    The spacings are the peaks of a periodogram. If the objects need more lines, those at the ends that hold least
    fall outside.

    Args:
        points: (objects,) each one's place across the lines + 1j · its place along them.
        count: The number of lines.
        edges: The two places between which a line is in view.
        size: The usual object's extent across + 1j · along.
    """

    def shares_a_well(fit: _Lines) -> bool:
        order = np.lexsort((points.imag, fit.index(places)))
        same_line = np.diff(fit.index(places)[order]) == 0
        return bool(np.any(same_line & (np.diff(points.imag[order]) < size.imag / 2)))

    places = points.real
    extent = size.real
    span = np.ptp(places)
    if count == 1 and span < 2 * extent:
        return [_Lines(places.mean(), np.ptp(edges), 1)]
    if span < _LEAST_PITCH * extent:  # one line is filled, which tells no spacing
        pitches = np.ptp(edges) / count, _LEAST_PITCH * extent
        return [_Lines(places.mean(), pitch, 1).shifted(shift) for pitch in pitches for shift in range(count)]
    pitches = span / np.arange(0.5, np.clip(span / (_LEAST_PITCH * extent), 2, 2 * count + 4), 0.04)
    phases = (2 * np.pi * places / pitches[:, None]).astype(np.float32)
    waves = np.cos(phases).mean(axis=1) + 1j * np.sin(phases).mean(axis=1)
    height = np.abs(waves)
    fits = {}
    for peak in np.flatnonzero((height == ndimage.maximum_filter1d(height, 9)) & (height >= _POSSIBLE / 2)):
        index = np.rint(places / pitches[peak] - np.angle(waves[peak]) / (2 * np.pi)).astype(int)
        if np.ptp(index):
            first, pitch = np.polynomial.polynomial.polyfit(index - index.min(), places, 1)
            regularity = float(np.cos(2 * np.pi * (places - first) / pitch).mean())
            fits[(index - index.min()).tobytes()] = _Lines(first, pitch, regularity)
    best = max(fits.values(), key=lambda fit: fit.regularity, default=_Lines(places.mean(), 2 * span, 0))
    rivals = [fit for fit in fits.values() if fit.regularity >= _POSSIBLE]
    rivals = [fit for fit in rivals if fit is best or (fit.pitch >= extent and not shares_a_well(fit))]
    ways = [fit.shifted(shift) for fit in rivals for shift in range(count - fit.index(places).max())]
    surplus = best.index(places).max() + 1 - count
    if (ways and surplus <= 0) or any(min(_margins(way, count, edges)) >= 0 for way in ways):
        return ways
    ways = [best.shifted(-shift) for shift in range(max(surplus, 0) + 1)]
    return [max(ways, key=lambda way: _within(way.index(places), count).sum())]


def _margins(lines: _Lines, count: int, edges: np.ndarray) -> tuple[float, float]:
    """From the first and the last line to the tray's edges, in wells. Below 0, that line is out of view."""
    before, after = lines.position(edges)
    return -before, after - (count - 1)


def _choose(ways: list[_Lines], count: int, edges: np.ndarray) -> tuple[_Lines, bool]:
    """The best guess, which is in view, fits well and lies in the middle; and whether no other is possible."""

    def merit(way: _Lines) -> tuple[bool, float, float]:
        before, after = _margins(way, count, edges)
        return min(before, after) >= 0, round(way.regularity, 1), -abs(before - after)

    best = max(ways, key=merit)
    in_view = sum(merit(way)[0] for way in ways)
    return best, len(ways) == 1 or (in_view == 1 and min(_margins(best, count, edges)) >= _IN_VIEW)


def _doubts_of_empty_wells(
    grid: _Grid,
    wells: np.ndarray,
    labels: np.ndarray,
    shapes: Shapes,
    mask: ObjectMask,
    named: Mapping[int, str],
) -> list[str]:
    """An empty well is in doubt if a neighbour's object lies partly in it, or a patch as large as an object."""
    names = well_names(*grid.shape)
    is_empty = np.append(~np.isin(np.arange(len(names)), wells), False)  # -1 is outside the grid
    if not is_empty.any():
        return []
    positions = grid.position(shapes.centre)
    nearly_in = grid.well(positions.round() + (positions - positions.round()) * 0.5 / _ASTRAY)
    in_empty = is_empty[grid.well(grid.position(_points(labels > 0)))]
    spilt = np.bincount(labels[labels > 0] - 1, in_empty) / shapes.area
    unclear = np.flatnonzero(is_empty[nearly_in] | (spilt > _SPILL))
    doubts = []
    astray = [
        names[wells[index]] if wells[index] >= 0 else "no well" for index in unclear if index not in named
    ]
    if astray:
        doubts.append(f"What lies in {some(astray)} reaches far into an empty well.")
    shaded = np.bincount(
        grid.well(grid.position(_points(mask.unclear))) % len(is_empty), minlength=len(is_empty)
    )
    if hidden := [names[well] for well in np.flatnonzero(is_empty & (shaded > 0.5 * np.median(shapes.area)))]:
        doubts.append(f"What lies in {some(hidden)} was taken for a shadow or a stain.")
    return doubts


def _crowded(names: list[str], wells: np.ndarray) -> list[str]:
    crowded = [names[well] for well in np.flatnonzero(np.bincount(wells[wells >= 0]) > 1)]
    return [f"Several objects have the name {some(crowded)}."] if crowded else []


def _within(index: np.ndarray, count: int) -> np.ndarray:
    return (index >= 0) & (index < count)


def _points(mask: np.ndarray) -> np.ndarray:
    """The positions of a (lines, samples) mask's pixels."""
    y, x = np.divmod(np.flatnonzero(mask), mask.shape[1])
    return x + 1j * y


def _neighbours(centres: np.ndarray, most: int) -> np.ndarray:
    """(objects, at most ``most``) steps from each object to its nearest neighbours."""
    points = np.column_stack([centres.real, centres.imag])
    nearest = KDTree(points).query(points, range(2, min(most + 1, len(points)) + 1))[1]
    return centres[nearest] - centres[:, None]


def _spacing(centres: np.ndarray) -> float:
    """The usual distance from an object to its nearest neighbour."""
    return float(np.median(np.abs(_neighbours(centres, 1)))) if len(centres) > 1 else 0.0
