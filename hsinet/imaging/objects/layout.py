"""Name the objects on a tray: by the wells of a grid, or by numbers in reading order.

Positions are complex numbers, x + 1j · y, in pixels. Where the names are uncertain, the layout lists the problems in
words, and the tray gives no spectra until it is reviewed.
"""

import itertools
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from hsinet.errors import first_few
from hsinet.imaging.foreground import border_pixels
from hsinet.imaging.objects.mask import ObjectMask
from hsinet.imaging.objects.splitting import Shapes

_ANGLES = np.radians(np.arange(-20, 20.1, 0.5))  # the rotations of the tray that are tried
_ROTATION_PENALTY = 12  # aligned pairs of neighbours that a rotation must gain, per squared radian
_MIN_REGULARITY = 0.5  # of rows or columns; objects with a standard deviation of 0.19 wells give this
_POSSIBLE_REGULARITY = 0.3  # a spacing this regular may be the true one; on a full tray it is accepted
_MIN_PITCH = 0.7  # times an object's extent: rows or columns cannot be closer
_MIN_MARGIN = 0.25  # wells: how far inside the tray's edge the outer wells' centres must lie
_MAX_OFFSET = 0.42  # wells: an object further from its well's centre might belong to an empty neighbour
_MAX_OVERHANG = 0.25  # of an object's area: with more in an empty well, it might be two objects
_FOREIGN_AREA = 3  # times the median area: a larger thing outside the grid is a label or similar
_PAIR_AREA = 1.5  # times the median area: a larger object may be two, if its shape is unusual too
_NO_OBJECT = "No object was found in the scan."


@dataclass
class Layout:
    """The wells of a tray, and which well each object lies in."""

    names: list[str]  # of the wells, in reading order
    wells: np.ndarray  # (objects,) the index of each object's well; -1 if it is in none
    problems: list[str]  # sentences that say why the names are uncertain; empty if they are certain
    centres: np.ndarray | None = None  # (wells,) the positions of a grid's wells
    regularity: float = 1.0  # 1 if the objects lie exactly in rows and columns, near 0 if at random
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _TrayAxes:
    """The directions of a tray's rows and columns in the scan, as complex unit vectors.

    They need not be at a right angle, since a line scanner's pixels are seldom square.
    """

    across: complex = 1
    down: complex = 1j

    @classmethod
    def estimate(cls, centres: np.ndarray) -> "_TrayAxes":
        """Estimate a tray's axes from its objects' centres: those along which the most neighbours are aligned."""
        if len(centres) < 3:
            return cls()
        offsets = _neighbour_offsets(centres, 20).ravel()
        # Use at most 1,500 offsets. The unit, 15% of the objects' spacing, is the tolerance for being aligned.
        offsets = offsets[:: 1 + len(offsets) // 1500] / (0.15 * _median_spacing(centres) + 1e-9)
        rotated = np.outer(np.exp(-1j * _ANGLES), offsets).astype(np.complex64)
        in_row, in_column = ((1 / (1 + gap * gap)).sum(axis=1) for gap in (rotated.imag, rotated.real))
        # The penalty favours a small rotation and a right angle, which decides when there are few objects.
        penalty = _ANGLES[:, None] ** 2 + _ANGLES**2 + 4 * (_ANGLES[:, None] - _ANGLES) ** 2
        score = in_row[:, None] + in_column - _ROTATION_PENALTY * penalty
        across, down = np.exp(1j * _ANGLES[list(np.unravel_index(score.argmax(), score.shape))])
        return cls(across, 1j * down)

    def to_scan(self, upright: np.ndarray) -> np.ndarray:
        """Convert complex positions along the tray's axes to positions in the scan."""
        return upright.real * self.across + upright.imag * self.down

    def to_tray(self, points: np.ndarray) -> np.ndarray:
        """Convert complex positions in the scan to positions along the tray's axes, which undoes its rotation."""
        x = (points / self.down).imag / (self.across / self.down).imag
        return x + 1j * (points / self.across).imag / (self.down / self.across).imag


def well_names(rows: int, columns: int) -> list[str]:
    """The names of a grid's wells in reading order: A1, A2, and so on. The rows after Z are AA, AB, and so on."""
    letters = string.ascii_uppercase
    labels = [*letters, *map("".join, itertools.product(letters, repeat=2))]
    return [f"{labels[row]}{column + 1}" for row, column in np.ndindex(rows, columns)]


def counted_layout(shapes: Shapes, count: int, named: Mapping[int, str]) -> Layout:
    """Number a tray's objects in reading order, and list any reason why the numbers may be wrong.

    Args:
        shapes: The objects that were found.
        count: The number of objects that the user expects.
        named: The numbers that a reviewer gave, by object index. The next objects are numbered on from each of them.
    """
    found = len(shapes.area)
    if not found:
        return Layout([str(number + 1) for number in range(count)], np.zeros(0, int), [_NO_OBJECT])
    upright = _TrayAxes.estimate(shapes.centre).to_tray(shapes.centre)
    row_height = max(float(np.median(shapes.extent.imag)), _median_spacing(shapes.centre))
    rows, offsets = _group_into_rows(upright.imag / row_height)
    if np.ptp(upright.real) < np.median(shapes.extent.real):  # one column, in which neighbours may lie close
        rows = upright.imag
        offsets = np.zeros(found)
    wells = np.zeros(found, int)
    well = -1
    for index in np.lexsort((upright.real, rows)):
        well = int(named[index]) - 1 if index in named else well + 1
        wells[index] = well
    names = [str(number + 1) for number in range(max(count, wells.max() + 1))]
    layout = Layout(names, wells, _duplicate_name_problems(names, wells))
    pairs = [names[wells[index]] for index in _possible_pairs(shapes) if index not in named]
    off_row = [names[wells[index]] for index in np.flatnonzero(offsets > _MAX_OFFSET) if index not in named]
    if found != count:
        layout.problems.append(f"The number of objects found is {found}, but roi.count is {count}.")
    elif len(names) > count:
        layout.problems.append(f"The objects are numbered up to {names[-1]}, but roi.count is {count}.")
    elif pairs:
        # The total can be right even so, if a speck or a fragment was taken for an object.
        layout.problems.append(f"Object {first_few(pairs)} may be two that touch.")
    elif np.mean(offsets > _MAX_OFFSET / 2) > 1 / 3:  # over a third lie far from their row's middle
        layout.regularity = 0.5
        layout.notes.append(
            "The objects lie in no clear rows, so their numbers follow no clear order. "
            "Identify them by the columns centre_x and centre_y."
        )
    elif off_row:
        layout.problems.append(f"It is unclear in which row of the tray object {first_few(off_row)} lies.")
    return layout


def _possible_pairs(shapes: Shapes) -> np.ndarray:
    """The indices of objects that may be two touching ones: much larger than the median, and much less oval."""
    deficit = np.median(shapes.ovalness) - shapes.ovalness
    is_irregular = deficit > max(0.1, 6 * np.median(np.abs(deficit)))
    return np.flatnonzero(is_irregular & (shapes.area > _PAIR_AREA * np.median(shapes.area)))


def _group_into_rows(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group objects into rows, which are the peaks of the density of their vertical positions.

    ``positions`` is (objects,), in units of the smallest possible row height.

    Returns:
        Each object's row, counted from the top, and its distance from that row's middle as a share of the rows'
            spacing.
    """
    bin_edges = np.arange(positions.min() - 0.1, positions.max() + 0.1, 0.02)
    # The density is smoothed over about a quarter of a row's height. Peaks are at least half a height apart.
    density = ndimage.gaussian_filter1d(np.histogram(positions, bin_edges)[0] * 1.0, 12, mode="constant")
    middles = bin_edges[:-1][(density == ndimage.maximum_filter1d(density, 51)) & (density > 0)]
    middles = middles[np.diff(middles, prepend=-np.inf) > 0.5]  # of equal neighbours, the first
    rows = np.searchsorted((middles[1:] + middles[:-1]) / 2, positions)
    pitch = np.median(np.diff(middles)) if len(middles) > 1 else 1
    return rows, np.abs(positions - middles[rows]) / max(pitch, 1)


@dataclass(frozen=True)
class _GridLines:
    """Evenly spaced parallel lines: a grid's rows, or its columns. Positions are in pixels across the lines."""

    first: float  # the position of line 0
    pitch: float  # the distance from one line to the next
    regularity: float  # 1 if the objects lie exactly on the lines, and near 0 if they lie at random

    def position(self, positions: np.ndarray) -> np.ndarray:
        """Convert positions in pixels to fractional line numbers."""
        return (positions - self.first) / self.pitch

    def index(self, positions: np.ndarray) -> np.ndarray:
        """The number of the grid line that is nearest to each position."""
        return np.rint(self.position(positions)).astype(int)

    def shifted(self, lines: int) -> "_GridLines":
        """These grid lines renumbered, so that line 0 starts ``lines`` spacings earlier."""
        return replace(self, first=self.first - lines * self.pitch)


@dataclass(frozen=True)
class _Grid:
    """A grid of wells, of ``shape`` (rows, columns), placed on a scan."""

    shape: tuple[int, int]
    axes: _TrayAxes
    rows: _GridLines
    columns: _GridLines

    def position(self, points: np.ndarray) -> np.ndarray:
        """Convert complex positions in the scan to fractional grid coordinates, column + 1j · row."""
        upright = self.axes.to_tray(points)
        return self.columns.position(upright.real) + 1j * self.rows.position(upright.imag)

    def well(self, positions: np.ndarray) -> np.ndarray:
        """The index, in reading order, of the well at each coordinate column + 1j · row; -1 outside the grid."""
        row = np.rint(positions.imag).astype(int)
        column = np.rint(positions.real).astype(int)
        inside = _in_range(row, self.shape[0]) & _in_range(column, self.shape[1])
        return np.where(inside, row * self.shape[1] + column, -1)

    @property
    def centres(self) -> np.ndarray:
        """The complex position of each well's centre in the scan, in reading order."""
        row, column = np.indices(self.shape).reshape(2, -1)
        across = self.columns.first + self.columns.pitch * column
        return self.axes.to_scan(across + 1j * (self.rows.first + self.rows.pitch * row))


def grid_layout(
    labels: np.ndarray, shapes: Shapes, mask: ObjectMask, shape: tuple[int, int], named: Mapping[int, str]
) -> Layout:
    """Fit a grid of wells to a tray's objects, and list any reason why the assignment may be wrong.

    Args:
        labels: The (lines, samples) label image of the objects.
        shapes: Their sizes and positions.
        mask: Where the tray is, and which patches may hide an object.
        shape: The grid's rows and columns.
        named: The wells that a reviewer gave, by object index. They are never changed.
    """
    names = well_names(*shape)
    if not len(shapes.area):
        return Layout(names, np.zeros(0, int), [_NO_OBJECT])
    fixed = {index: names.index(name) for index, name in named.items()}
    grid, problems = _fit_grid(shapes, mask.tray, shape, fixed)
    wells = grid.well(grid.position(shapes.centre))
    wells[list(fixed)] = list(fixed.values())
    if not problems:
        problems = _duplicate_name_problems(names, wells)
        problems += _empty_well_problems(grid, wells, labels, shapes, mask, named)
    layout = Layout(names, wells, problems, grid.centres, min(grid.rows.regularity, grid.columns.regularity))
    if (wells < 0).any() and not problems:
        layout.notes.append("Objects outside the grid, such as a paper label, are left out.")
    return layout


def _fit_grid(
    shapes: Shapes, tray: np.ndarray, shape: tuple[int, int], fixed: Mapping[int, int]
) -> tuple[_Grid, list[str]]:
    """Find the most likely grid of ``shape`` (rows, columns) through a tray's objects, and list any doubts about it.

    Rows and columns are fitted separately. ``tray`` is the (lines, samples) mask in which the wells must lie, and
    ``fixed`` gives the known wells of some objects, by object index.
    """
    normal_size = shapes.area <= _FOREIGN_AREA * np.median(shapes.area)
    axes = _TrayAxes.estimate(shapes.centre[normal_size])
    upright = axes.to_tray(shapes.centre)
    centres = upright[normal_size]
    rim = axes.to_tray(_pixel_positions(border_pixels(tray)))
    is_full = normal_size.sum() == shape[0] * shape[1]
    min_regularity = _POSSIBLE_REGULARITY if is_full else _MIN_REGULARITY
    chosen = []
    problems = []
    for axis, (across, along, word) in enumerate(((np.imag, np.real, "row"), (np.real, np.imag, "column"))):
        count = shape[axis]
        # A grid line is on the tray if both of its ends are.
        ends = np.sort(along(centres))[[0, -1]]
        rim_at_ends = [across(rim)[np.abs(along(rim) - end) <= 1.5] for end in ends]
        edges = np.array([max(side.min() for side in rim_at_ends), min(side.max() for side in rim_at_ends)])
        extent = complex(np.median(across(shapes.extent)), np.median(along(shapes.extent)))
        candidates = _candidate_lines(across(centres) + 1j * along(centres), count, edges, extent)

        # Keep the candidates that agree best with the reviewer's names.
        fixed_lines = [divmod(well, shape[1])[axis] for well in fixed.values()]
        agreement = [np.sum(lines.index(across(upright[list(fixed)])) == fixed_lines) for lines in candidates]
        candidates = [
            lines for lines, agreed in zip(candidates, agreement, strict=True) if agreed == max(agreement)
        ]
        lines, is_certain = _choose_lines(candidates, count, edges)
        chosen.append(lines)

        is_placed = _in_range(lines.index(across(upright)), count) | ~normal_size
        is_placed[list(fixed)] = True
        if lines.regularity < min_regularity or not is_placed.all():
            problems.append(
                f"The objects do not lie in {count} {word}{'s' * (count > 1)}, as roi.grid says they do."
            )
        elif not is_certain:
            problems.append(
                f"Whole {word}s of the tray are empty, so it is unclear which {word} is the first."
            )
    return _Grid(shape, axes, *chosen), problems


def _candidate_lines(points: np.ndarray, count: int, edges: np.ndarray, size: complex) -> list[_GridLines]:
    """Every plausible placement of ``count`` evenly spaced lines (a grid's rows or columns) through the objects.

    If the objects need more than ``count`` lines, only the placement that covers the most objects is returned.

    Args:
        points: (objects,) each object's position across the lines + 1j · its position along them.
        count: The number of lines.
        edges: The positions of the tray's two edges, across the lines.
        size: The median object's extent across the lines + 1j · its extent along them.
    """
    positions = points.real
    extent = size.real
    span = np.ptp(positions)
    if count == 1 and span < 2 * extent:
        return [_GridLines(positions.mean(), np.ptp(edges), 1)]
    if span < _MIN_PITCH * extent:  # all objects lie on one line, so the spacing is unknown
        pitches = (np.ptp(edges) / count, _MIN_PITCH * extent)
        return [
            _GridLines(positions.mean(), pitch, 1).shifted(shift)
            for pitch in pitches
            for shift in range(count)
        ]

    def puts_two_in_one_well(fit: _GridLines) -> bool:
        """Whether these grid lines put two objects on one line, closer along it than half an object's size."""
        order = np.lexsort((points.imag, fit.index(positions)))
        same_line = np.diff(fit.index(positions)[order]) == 0
        return bool(np.any(same_line & (np.diff(points.imag[order]) < size.imag / 2)))

    fits = _fit_spacings(positions, count, extent)
    best = max(fits, key=lambda fit: fit.regularity, default=_GridLines(positions.mean(), 2 * span, 0))
    plausible = [fit for fit in fits if fit.regularity >= _POSSIBLE_REGULARITY]
    plausible = [
        fit for fit in plausible if fit is best or (fit.pitch >= extent and not puts_two_in_one_well(fit))
    ]
    # If the objects span fewer lines than the grid has, the empty lines may be at either end.
    candidates = [
        fit.shifted(shift) for fit in plausible for shift in range(count - fit.index(positions).max())
    ]
    surplus = best.index(positions).max() + 1 - count
    if (candidates and surplus <= 0) or any(min(_margins(lines, count, edges)) >= 0 for lines in candidates):
        return candidates
    candidates = [best.shifted(-shift) for shift in range(max(surplus, 0) + 1)]
    return [max(candidates, key=lambda lines: _in_range(lines.index(positions), count).sum())]


def _fit_spacings(positions: np.ndarray, count: int, extent: float) -> list[_GridLines]:
    """Fit evenly spaced lines (a grid's rows or columns) to the (objects,) positions of a tray's objects.

    Each peak of the positions' periodogram gives one least-squares fit. The expected ``count`` of lines and the
    objects' ``extent`` in pixels set the smallest spacing that is tried.
    """
    span = np.ptp(positions)
    pitches = span / np.arange(0.5, np.clip(span / (_MIN_PITCH * extent), 2, 2 * count + 4), 0.04)
    phases = (2 * np.pi * positions / pitches[:, None]).astype(np.float32)
    waves = np.cos(phases).mean(axis=1) + 1j * np.sin(phases).mean(axis=1)
    amplitude = np.abs(waves)
    is_peak = (amplitude == ndimage.maximum_filter1d(amplitude, 9)) & (amplitude >= _POSSIBLE_REGULARITY / 2)
    fits = {}  # by the assignment of objects to lines, which several peaks may share
    for peak in np.flatnonzero(is_peak):
        index = np.rint(positions / pitches[peak] - np.angle(waves[peak]) / (2 * np.pi)).astype(int)
        index -= index.min()
        if index.any():
            first, pitch = np.polynomial.polynomial.polyfit(index, positions, 1)
            regularity = float(np.cos(2 * np.pi * (positions - first) / pitch).mean())
            fits[index.tobytes()] = _GridLines(first, pitch, regularity)
    return list(fits.values())


def _margins(lines: _GridLines, count: int, edges: np.ndarray) -> tuple[float, float]:
    """The distances, in well spacings, from the first and the last of ``count`` grid lines to the tray's two ``edges``.

    A negative distance means that the line lies outside the tray.
    """
    before, after = lines.position(edges)
    return -before, after - (count - 1)


def _choose_lines(candidates: list[_GridLines], count: int, edges: np.ndarray) -> tuple[_GridLines, bool]:
    """Choose among placements of a grid's rows or columns, and say whether the choice is certain.

    A placement is preferred if it lies on the tray, then if it is more regular, then if it is nearer the middle.
    The choice is certain if there is one candidate, or only one that lies on the tray, with a clear margin.
    """

    def preference(lines: _GridLines) -> tuple[bool, float, float]:
        """The sort key of a placement: whether it lies on the tray, its regularity, and how well it is centred."""
        before, after = _margins(lines, count, edges)
        return min(before, after) >= 0, round(lines.regularity, 1), -abs(before - after)

    best = max(candidates, key=preference)
    on_tray = sum(preference(lines)[0] for lines in candidates)
    return best, len(candidates) == 1 or (on_tray == 1 and min(_margins(best, count, edges)) >= _MIN_MARGIN)


def _empty_well_problems(
    grid: _Grid,
    wells: np.ndarray,
    labels: np.ndarray,
    shapes: Shapes,
    mask: ObjectMask,
    named: Mapping[int, str],
) -> list[str]:
    """Warnings for the reviewer about wells of a tray that were found empty, but may contain an object.

    A well is doubtful if a neighbouring object lies partly in it, or if it contains a shadow or faint patch of over
    half an object's area. ``wells`` gives each object's well; the other arguments are those of ``grid_layout``.
    """
    names = well_names(*grid.shape)
    is_empty = np.append(~np.isin(np.arange(len(names)), wells), False)  # index -1 is outside the grid
    if not is_empty.any():
        return []
    problems = []

    positions = grid.position(shapes.centre)
    # Stretch each offset so that an object beyond _MAX_OFFSET lands in the neighbouring well.
    nearly_in = grid.well(positions.round() + (positions - positions.round()) * 0.5 / _MAX_OFFSET)
    in_empty_well = is_empty[grid.well(grid.position(_pixel_positions(labels > 0)))]
    overhang = np.bincount(labels[labels > 0] - 1, in_empty_well) / shapes.area
    overhanging = [
        names[wells[index]] if wells[index] >= 0 else "no well"
        for index in np.flatnonzero(is_empty[nearly_in] | (overhang > _MAX_OVERHANG))
        if index not in named
    ]
    if overhanging:
        problems.append(
            f"The object in {first_few(overhanging)} reaches far into an empty well, and may belong there."
        )

    unclear_wells = grid.well(grid.position(_pixel_positions(mask.unclear)))
    unclear_area = np.bincount(unclear_wells % len(is_empty), minlength=len(is_empty))
    may_hold_object = is_empty & (unclear_area > 0.5 * np.median(shapes.area))
    if may_hold_object.any():
        listed = first_few([names[well] for well in np.flatnonzero(may_hold_object)])
        problems.append(f"A patch in well {listed} was taken for a shadow or a stain, but may be an object.")
    return problems


def _duplicate_name_problems(names: list[str], wells: np.ndarray) -> list[str]:
    """A sentence that names the wells with more than one object, in a list; an empty list if there are none."""
    crowded = [names[well] for well in np.flatnonzero(np.bincount(wells[wells >= 0]) > 1)]
    return [f"Several objects have the name {first_few(crowded)}."] if crowded else []


def _in_range(index: np.ndarray, count: int) -> np.ndarray:
    return (index >= 0) & (index < count)


def _pixel_positions(mask: np.ndarray) -> np.ndarray:
    """The positions x + 1j · y of the true pixels of a (lines, samples) mask."""
    y, x = np.divmod(np.flatnonzero(mask), mask.shape[1])
    return x + 1j * y


def _neighbour_offsets(centres: np.ndarray, most: int) -> np.ndarray:
    """The complex offsets (objects, neighbours) from each centre to its ``most`` nearest other centres."""
    points = np.column_stack([centres.real, centres.imag])
    nearest = KDTree(points).query(points, range(2, min(most + 1, len(points)) + 1))[1]
    return centres[nearest] - centres[:, None]


def _median_spacing(centres: np.ndarray) -> float:
    """The median distance from an object's centre to its nearest neighbour's; 0 for a single object."""
    return float(np.median(np.abs(_neighbour_offsets(centres, 1)))) if len(centres) > 1 else 0.0
