"""The random terms of a mixed model, and the structures that relate each term's levels.

A term's effects have the covariance ``K ⊗ G``, with K among its levels and G among the traits. A *structure* gives
K⁻¹ as the ``cells`` of its upper triangle, and their values. To add one, subclass :class:`Structure`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from hsinet.breeding.relatives.kinship import Genomic, Kinship

MOST_KNOTS = 2_700  # of all fields, times the traits that are fitted together
_MOST_KNOTS_IN_LINE = 200
_MOST_KNOTS_FOR_A_RECORD = (
    6  # measured positions, as from a GPS, give each record a row and a column of its own
)
_TINY = 1e-30  # an imaginary step gives a derivative that is exact to rounding


def indicators(level: np.ndarray, size: int) -> sparse.csr_array:
    """(rows, size) with a 1 at each row's level, unless that is −1."""
    rows = np.flatnonzero(level >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, level[rows])), (len(level), size))


class Structure:
    """Independent levels, and the base class of the other structures."""

    correlations = 0  # how many parameters K has
    dense: np.ndarray | None = None  # K⁻¹ as a whole, in place of cells

    def __init__(self, size: int) -> None:
        self.cells = np.arange(size), np.arange(size)

    def precision(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values (cells, batch or 1) of K⁻¹, and log|K| (batch or 1,), at ``correlations`` (batch, count)."""
        return np.ones((len(self.cells[0]), 1)), np.zeros(1)

    def slopes(self, correlations: np.ndarray, which: int) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives of :meth:`precision` by one of the correlations."""
        stepped = correlations + _TINY * 1j * (np.arange(self.correlations) == which)
        values, log_det = self.precision(stepped)
        return values.imag / _TINY, log_det.imag / _TINY

    def moved(self, correlations: np.ndarray, which: int, effects: np.ndarray) -> np.ndarray:
        """``K′K⁻¹u`` for effects u (levels, batch, traits), with the derivative by one of the correlations."""
        raise NotImplementedError


class Related(Structure):
    """Individuals that are related by a pedigree, whose K⁻¹ is sparse, or by a dense matrix."""

    def __init__(self, kinship: Kinship) -> None:
        self._log_det = np.array([kinship.log_det])
        upper = sparse.coo_array((0, 0))
        if isinstance(kinship, Genomic):
            self.dense = kinship.precision
        else:
            upper = sparse.triu(kinship.precision, format="coo")
        self.cells = upper.row, upper.col
        self._values = upper.data[:, None]

    def precision(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._values, self._log_det


class Field(Structure):
    """An AR1 × AR1 trend in each site: plots correlate by ``ρ_row^rows apart · ρ_column^columns apart``.

    The effects lie on a grid of *knots*. Every row and column has one, unless that makes more than ``most`` in all.
    Then some are passed over, and a plot's trend is interpolated between the knots around it.

    Args:
        site: (records,) codes from 0.
        positions: (records, 2) rows and columns, NaN where unknown. They need not be evenly spaced.
    """

    correlations = 2

    def __init__(self, site: np.ndarray, positions: np.ndarray, most: int = MOST_KNOTS) -> None:
        self.site = site
        self.positions = positions
        placed = np.flatnonzero(~np.isnan(positions).any(1) & (site >= 0))
        members = [placed[site[placed] == code] for code in np.unique(site[placed])]
        lines = [[np.unique(positions[records, axis]) for axis in (0, 1)] for records in members]
        # Distances count in the usual step from one row, or column, to the next.
        steps = np.ones(2)
        for axis in (0, 1):
            gaps = np.concatenate([np.diff(pair[axis]) for pair in lines])
            steps[axis] = np.median(gaps) if len(gaps) else 1
        most = min(most, _MOST_KNOTS_FOR_A_RECORD * len(placed))
        self.knots = [(rows / steps[0], columns / steps[1]) for rows, columns in _thinned(lines, most)]
        self.has_axis = np.array([any(len(pair[axis]) > 1 for pair in lines) for axis in (0, 1)])
        self.size = _count(self.knots)

        entries = []
        cells = []
        start = 0
        first_of_chain = np.zeros(2, int)
        for records, (rows, columns) in zip(members, self.knots, strict=True):
            scaled = positions[records] / steps
            for row, row_share in _neighbours(scaled[:, 0], rows):
                for column, column_share in _neighbours(scaled[:, 1], columns):
                    entries.append((row_share * column_share, records, start + row * len(columns) + column))
            cells.append(_grid_cells(len(rows), len(columns)) + np.r_[start, start, first_of_chain][:, None])
            start += len(rows) * len(columns)
            first_of_chain += 2 * len(rows), 2 * len(columns)
        share, record, knot = map(np.concatenate, zip(*entries, strict=True))
        self.incidence = sparse.csr_array((share, (record, knot)), (len(site), self.size))
        self.incidence.eliminate_zeros()
        first, second, *self._in_chain = np.hstack(cells)
        self.cells = first, second
        # Along each axis, all sites' knots make one chain. A site's last knot has no link to the next.
        self._gaps = [
            np.concatenate([np.r_[np.diff(pair[axis]), 0] for pair in self.knots]) for axis in (0, 1)
        ]
        self._across = [
            np.concatenate([np.full(len(pair[axis]), len(pair[1 - axis])) for pair in self.knots])
            for axis in (0, 1)
        ]

    def precision(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = np.ones((1, 1))
        log_det = np.zeros(1)
        for axis, gaps in enumerate(self._gaps):
            link = correlations[:, axis] ** gaps[:, None] * (gaps[:, None] > 0)
            innovation = 1 - link**2
            diagonal = 1 / innovation + 1 / np.roll(innovation, 1, axis=0) - 1
            chain = np.stack([diagonal, -link / innovation], 1).reshape(-1, len(correlations))
            values = values * chain[self._in_chain[axis]]
            log_det = log_det + self._across[axis] @ np.log(innovation)
        return values, log_det

    def moved(self, correlations: np.ndarray, which: int, effects: np.ndarray) -> np.ndarray:
        correlation = correlations[:, which, None, None]
        parts = []
        start = 0
        for pair in self.knots:
            shape = len(pair[0]), len(pair[1]), *effects.shape[1:]
            grid = effects[start : start + shape[0] * shape[1]].reshape(shape)
            start += shape[0] * shape[1]
            grid = np.moveaxis(grid, (2, which), (0, 1))  # (batch, along, across, traits)
            distance = np.abs(pair[which] - pair[which][:, None])
            among = correlation**distance
            moved = (among * distance / correlation) @ np.linalg.solve(
                among, grid.reshape(*grid.shape[:2], -1)
            )
            parts.append(np.moveaxis(moved.reshape(grid.shape), (0, 1), (2, which)).reshape(-1, *shape[2:]))
        return np.concatenate(parts)


def _count(knots: list) -> int:
    return sum(len(rows) * len(columns) for rows, columns in knots)


def _thinned(lines: list[list[np.ndarray]], most: int) -> list[list[np.ndarray]]:
    """Each site's rows and columns that get knots: the outer ones, and every so many between them."""
    longest = np.array([[len(line) for line in pair] for pair in lines]).max(0)
    strides = -(-longest // _MOST_KNOTS_IN_LINE)
    while True:
        knots = [
            [np.union1d(line[::stride], line[-1:]) for line, stride in zip(pair, strides, strict=True)]
            for pair in lines
        ]
        can_thin = strides < longest - 1
        if _count(knots) <= most or not can_thin.any():
            return knots
        strides[np.lexsort((-longest, strides, ~can_thin))[0]] += 1


def _neighbours(positions: np.ndarray, knots: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The knot before each position and the one after it, each with its share in a linear interpolation."""
    place = np.interp(positions, knots, np.arange(len(knots)))
    before = place.astype(int)
    return [(before, 1 + before - place), (np.minimum(before + 1, len(knots) - 1), place - before)]


def _grid_cells(rows: int, columns: int) -> np.ndarray:
    """(4, cells) the pairs of knots that touch, also corner to corner, and their places in the two chains.

    A chain holds each knot's diagonal value, and then its link to the next knot.
    """
    row, column = np.divmod(np.arange(rows * columns), columns)
    cells = []
    for down, right in ((0, 0), (0, 1), (1, -1), (1, 0), (1, 1)):
        knot = np.flatnonzero((row + down < rows) & (column + right >= 0) & (column + right < columns))
        in_chains = 2 * row[knot] + down, 2 * column[knot] + right
        cells.append(np.array([knot, knot + down * columns + right, *in_chains]))
    return np.hstack(cells)


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """A random factor. Its levels are independent, unless it has a ``kinship`` or is a ``field``."""

    name: str
    # genetic, specific (the rest of a group's genetic value), subject, population, site, random, plots, field, or
    # position (a field's rows or columns)
    role: str
    level: np.ndarray  # (records,) codes from 0, or −1 for none
    size: int
    phenotypic: bool  # whether it counts in the variance that h² is a share of
    kinship: Kinship | None = None
    field: Field | None = None
    weights: sparse.csr_array | None = None  # (records, size), where a record has several levels

    @classmethod
    def of_field(cls, field: Field) -> "RandomTerm":
        none = np.full(len(field.site), -1)
        return cls("field", "field", none, field.size, False, field=field, weights=field.incidence)

    @cached_property
    def incidence(self) -> sparse.csr_array:
        return indicators(self.level, self.size) if self.weights is None else self.weights

    @cached_property
    def structure(self) -> Structure:
        return self.field or (Related(self.kinship) if self.kinship else Structure(self.size))
