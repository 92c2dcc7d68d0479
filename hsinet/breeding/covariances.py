"""The random terms of a mixed model, and the structures that relate each term's levels.

A term's effects have the covariance ``K ⊗ G``, with K among its levels and G among the traits. A *structure* gives
K⁻¹ as the ``cells`` of its upper triangle, and their values. To add one, subclass :class:`Structure`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from hsinet.breeding.relatives.kinship import Genomic, Kinship

MAX_KNOTS = 2_700  # in all fields, times the traits that are fitted together; more would make a fit slow
_MAX_KNOTS_IN_LINE = 200  # along one axis, whose correlation matrix is held dense
_MAX_KNOTS_PER_RECORD = 6  # measured positions, as from a GPS, give each record its own row and column
_COMPLEX_STEP = 1e-30  # an imaginary step gives a derivative that is exact to rounding


def indicators(level: np.ndarray, size: int) -> sparse.csr_array:
    """The sparse one-hot matrix (rows, size) of the codes ``level`` (rows,). A code of −1 gives a row of zeros."""
    rows = np.flatnonzero(level >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, level[rows])), (len(level), size))


class Structure:
    """The covariance K among the levels of a random term. In this base class, the levels are independent: K = I."""

    correlations = 0  # how many parameters K has
    dense: np.ndarray | None = None  # the whole of K⁻¹, if it is not sparse; ``cells`` is then empty

    def __init__(self, size: int) -> None:
        self.cells = np.arange(size), np.arange(size)

    def precision(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The non-zero values of the inverse covariance K⁻¹ (cells, batch), and log|K| (batch,).

        ``correlations`` (batch, count) are K's parameters. If K has no parameters, the batch axis has the length 1.
        """
        return np.ones((len(self.cells[0]), 1)), np.zeros(1)

    def precision_derivatives(self, correlations: np.ndarray, which: int) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives of K⁻¹'s values and of log|K| by the correlation at position ``which``.

        K is the covariance among a random term's levels. The derivatives come from the complex-step method.
        """
        stepped = correlations + _COMPLEX_STEP * 1j * (np.arange(self.correlations) == which)
        values, log_det = self.precision(stepped)
        return values.imag / _COMPLEX_STEP, log_det.imag / _COMPLEX_STEP

    def effect_derivative(self, correlations: np.ndarray, which: int, effects: np.ndarray) -> np.ndarray:
        """``K′K⁻¹u`` for ``effects`` u (levels, batch, traits), where K′ is K's derivative by correlation ``which``.

        K is the covariance among a random term's levels. Only a subclass whose K has correlations implements this.
        """
        raise NotImplementedError


class Related(Structure):
    """The covariance structure of related individuals. K⁻¹ is sparse for a pedigree, and dense for markers."""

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
        """The non-zero values (cells, 1) of the inverse relationship matrix, and log|K|. Neither has parameters."""
        return self._values, self._log_det


class Field(Structure):
    """The covariance structure of a field trend: AR1 × AR1 within each site, and independent between sites.

    Two plots correlate by ``ρ_row^(rows apart) · ρ_column^(columns apart)``. The effects lie on a grid of *knots*.
    Every row and column gets knots, unless that makes too many. Then some are skipped, and a plot's trend is
    interpolated between the knots around it.

    Args:
        site: (records,) codes from 0.
        positions: (records, 2) rows and columns, NaN where unknown. They need not be evenly spaced.
        max_knots: The limit for the knots of all sites together.
    """

    correlations = 2

    def __init__(self, site: np.ndarray, positions: np.ndarray, max_knots: int = MAX_KNOTS) -> None:
        self.site = site
        self.positions = positions
        placed = np.flatnonzero(~np.isnan(positions).any(1) & (site >= 0))
        records_by_site = [placed[site[placed] == code] for code in np.unique(site[placed])]
        lines = [[np.unique(positions[records, axis]) for axis in (0, 1)] for records in records_by_site]
        # ``lines`` holds each site's distinct rows and distinct columns.
        # The unit of distance is the median step from one row, or column, to the next.
        steps = np.ones(2)
        for axis in (0, 1):
            gaps = np.concatenate([np.diff(pair[axis]) for pair in lines])
            steps[axis] = np.median(gaps) if len(gaps) else 1
        max_knots = min(max_knots, _MAX_KNOTS_PER_RECORD * len(placed))
        self.knots = [
            (rows / steps[0], columns / steps[1]) for rows, columns in _choose_knots(lines, max_knots)
        ]
        self.has_axis = np.array([any(len(pair[axis]) > 1 for pair in lines) for axis in (0, 1)])
        self.size = _count_knots(self.knots)

        entries = []
        cells = []
        start = 0
        first_of_chain = np.zeros(2, int)
        for records, (rows, columns) in zip(records_by_site, self.knots, strict=True):
            scaled = positions[records] / steps
            for row, row_share in _interpolation_weights(scaled[:, 0], rows):
                for column, column_share in _interpolation_weights(scaled[:, 1], columns):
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
        # For each knot of a chain, how many knots its site has along the other axis.
        self._across = [
            np.concatenate([np.full(len(pair[axis]), len(pair[1 - axis])) for pair in self.knots])
            for axis in (0, 1)
        ]

    def precision(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values of K⁻¹ at its ``cells`` (cells, batch), and log|K| (batch,), for ``correlations`` (batch, 2).

        K is the field trend's correlation matrix. K⁻¹ is the Kronecker product of two tridiagonal AR1 precision
        matrices, along the rows and along the columns.
        """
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

    def effect_derivative(self, correlations: np.ndarray, which: int, effects: np.ndarray) -> np.ndarray:
        """``K′K⁻¹u`` for ``effects`` u (knots, batch, traits), where K′ is K's derivative by correlation ``which``.

        K is the field trend's correlation matrix over its knots (grid points). ``which`` is 0 for the correlation
        between rows, and 1 for that between columns.
        """
        correlation = correlations[:, which, None, None]
        parts = []
        start = 0
        for pair in self.knots:
            shape = len(pair[0]), len(pair[1]), *effects.shape[1:]
            grid = effects[start : start + shape[0] * shape[1]].reshape(shape)
            start += shape[0] * shape[1]
            grid = np.moveaxis(grid, (2, which), (0, 1))  # (batch, along, across, traits)
            distance = np.abs(pair[which] - pair[which][:, None])
            correlation_matrix = correlation**distance
            derivative = (correlation_matrix * distance / correlation) @ np.linalg.solve(
                correlation_matrix, grid.reshape(*grid.shape[:2], -1)
            )
            parts.append(
                np.moveaxis(derivative.reshape(grid.shape), (0, 1), (2, which)).reshape(-1, *shape[2:])
            )
        return np.concatenate(parts)


def _count_knots(knots: list) -> int:
    """The number of knots (grid points of a field trend) at all sites, from each site's grid rows and columns."""
    return sum(len(rows) * len(columns) for rows, columns in knots)


def _choose_knots(lines: list[list[np.ndarray]], max_knots: int) -> list[list[np.ndarray]]:
    """Choose the rows and columns of each site's grid for a field trend, with at most ``max_knots`` points in all.

    ``lines`` holds each site's rows and columns, which are thinned evenly. The first and the last row and column of a
    site are always kept.
    """
    longest = np.array([[len(line) for line in pair] for pair in lines]).max(0)
    strides = -(-longest // _MAX_KNOTS_IN_LINE)
    while True:
        knots = [
            [np.union1d(line[::stride], line[-1:]) for line, stride in zip(pair, strides, strict=True)]
            for pair in lines
        ]
        can_thin = strides < longest - 1
        if _count_knots(knots) <= max_knots or not can_thin.any():
            return knots
        # Thin the axis that has been thinned least so far, or the longer axis if they are equal.
        strides[np.lexsort((-longest, strides, ~can_thin))[0]] += 1


def _interpolation_weights(positions: np.ndarray, knots: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The indices and weights for linear interpolation at ``positions`` between the grid points ``knots``.

    Returns two pairs (indices, weights): for the knot before each position, and for the knot after it.
    """
    fractional_index = np.interp(positions, knots, np.arange(len(knots)))
    before = fractional_index.astype(int)
    return [
        (before, 1 + before - fractional_index),
        (np.minimum(before + 1, len(knots) - 1), fractional_index - before),
    ]


def _grid_cells(rows: int, columns: int) -> np.ndarray:
    """The non-zero upper entries of a grid's precision matrix: each knot (grid point) with itself and its neighbours.

    Neighbours include the diagonal ones. The result is (4, entries): the two knots, and then the entry's positions in
    the row chain and in the column chain. A chain lists each knot's diagonal value, followed by its link to the next
    knot.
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
    """One random term of a mixed model. Its levels are independent, unless it has a ``kinship`` or is a ``field``."""

    name: str
    # One of: genetic, specific (the non-additive rest of a group's genetic value), subject, population, site
    # (group×site), random, plots (group×block), field, and position (a field's rows or columns).
    role: str
    level: np.ndarray  # (records,) codes from 0, or −1 for none
    size: int  # the number of levels
    phenotypic: bool  # whether it counts in the variance that h² is a share of
    kinship: Kinship | None = None
    field: Field | None = None
    weights: sparse.csr_array | None = None  # (records, size), where a record has several levels

    @classmethod
    def from_field(cls, field: Field) -> "RandomTerm":
        """The random term of a field trend, whose levels are the points of the field's grid."""
        no_level = np.full(len(field.site), -1)
        return cls("field", "field", no_level, field.size, False, field=field, weights=field.incidence)

    @cached_property
    def incidence(self) -> sparse.csr_array:
        """The design matrix Z (records, levels) of this term."""
        return indicators(self.level, self.size) if self.weights is None else self.weights

    @cached_property
    def structure(self) -> Structure:
        """The covariance structure among this term's levels."""
        if self.field:
            return self.field
        return Related(self.kinship) if self.kinship else Structure(self.size)
