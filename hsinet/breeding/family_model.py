"""The fast REML fit of families in blocks, which works on the means of the family×block cells.

The model is ``y = block + family + family×block + residual``. Variances are ratios to the residual's, which is
profiled out. A family's cell means then have the covariance ``diag(1/w) + ratio_family · 11ᵀ`` with ``w = n / (1 +
ratio_interaction · n)``. That has a closed-form inverse, so the only matrix to invert has a row for each block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TypeVar

import numpy as np

from hsinet.breeding.search import Derivatives, LikelihoodSurface, initial_point, minimise_deviance

_CELLS_PER_CHUNK = 2**17  # few enough to stay in the processor's cache
Batch = TypeVar("Batch", "Cells", "FamilyEffects")


@dataclass(frozen=True)
class Cells:
    """The family×block cell statistics of a batch of data sets: one for each trait, fold, bootstrap draw or band."""

    count: np.ndarray  # (batch, families, blocks) trees
    mean: np.ndarray  # (batch, families, blocks); 0 where there is no tree
    within: np.ndarray  # (batch, families) sum of squares about the cell means

    def __len__(self) -> int:
        return len(self.count)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Cells":
        return Cells(self.count[chosen], self.mean[chosen], self.within[chosen])

    @property
    def chunk_size(self) -> int:
        """How many data sets of the batch are fitted together, so that their arrays fit in the CPU's cache."""
        _, families, blocks = self.count.shape
        return max(1, _CELLS_PER_CHUNK // (max(families, blocks) * blocks))

    def degrees_of_freedom(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The degrees of freedom (batch,) of families after blocks, of family×block, and within the cells."""
        filled = (self.count > 0).astype(float)
        per_family = filled.sum(2)
        per_block = filled.sum(1)
        # Shared families link the blocks into connected sets. The rank of that graph's Laplacian is the number of
        # blocks less the number of sets.
        laplacian = -filled.mT @ (filled / np.maximum(per_family, 1)[..., None])
        np.einsum("nbb->nb", laplacian)[:] += per_block
        rank = (np.linalg.eigvalsh(laplacian) > 1e-8).sum(1)
        families = (per_family > 0).sum(1)
        cells = per_family.sum(1)
        connected_sets = (per_block > 0).sum(1) - rank
        return families - connected_sets, cells - families - rank, self.count.sum((1, 2)) - cells


@dataclass(frozen=True)
class Design:
    """The family and the block of each tree, as integer codes."""

    family: np.ndarray  # (trees,) codes from 0
    block: np.ndarray  # (trees,) codes from 0; all 0 in a trial without blocks
    families: int
    blocks: int

    def __getitem__(self, trees: slice | np.ndarray) -> "Design":
        return Design(self.family[trees], self.block[trees], self.families, self.blocks)

    def cells(self, values: np.ndarray) -> Cells:
        """The count, mean and sum of squares of ``values`` (trees, batch) in each family×block cell. NaN is missing."""
        batch = values.shape[1]
        size = self.families * self.blocks
        known = ~np.isnan(values.T)
        cell = (self.family * self.blocks + self.block + size * np.arange(batch)[:, None])[known]
        measured = values.T[known]
        count = np.bincount(cell, minlength=batch * size).astype(float)
        mean = np.bincount(cell, measured, batch * size) / np.maximum(count, 1)
        within = np.bincount(cell // self.blocks, (measured - mean[cell]) ** 2, batch * self.families)
        shape = (batch, self.families, self.blocks)
        return Cells(count.reshape(shape), mean.reshape(shape), within.reshape(shape[:2]))


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Join batches of one dataclass into a single batch, by concatenating each array field."""
    arrays = ([getattr(batch, field.name) for batch in batches] for field in fields(batches[0]))
    return type(batches[0])(*map(np.concatenate, arrays))


class CellEquations:
    """The mixed-model equations of families in blocks, for a batch of data sets at given variance ratios.

    Args:
        count: (batch, families, blocks) the trees in each cell.
        ratios: (batch, 2) the family variance and the family×block variance, each over the residual variance.
    """

    def __init__(self, count: np.ndarray, ratios: np.ndarray) -> None:
        self.weight = count / (1 + ratios[:, 1, None, None] * count)  # (batch, families, blocks)
        self.information = np.einsum("nfb->nf", self.weight)  # (batch, families) a family's total weight
        self.damping = 1 / (
            1 + ratios[:, :1] * self.information
        )  # (batch, families) 1 − the BLUP's shrinkage
        self.gain = ratios[:, :1] * self.damping  # (batch, families): BLUP per unit of weighted deviation
        self.present = count.any(1)  # (batch, blocks)

    @cached_property
    def normal(self) -> np.ndarray:
        """The normal matrix XᵀV⁻¹X (batch, blocks, blocks) of the block effects.

        An empty block has 1 on the diagonal.
        """
        normal = -(self.weight * self.gain[..., None]).mT @ self.weight
        np.einsum("nbb->nb", normal)[:] += np.einsum("nfb->nb", self.weight) + ~self.present
        return normal

    @cached_property
    def inverse(self) -> np.ndarray:
        """The inverse of the normal matrix: the covariance of the block effects, in units of the residual variance."""
        return np.linalg.inv(self.normal)

    def solve(self, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Solve the equations for the cell means ``mean`` (..., batch, families, blocks).

        Returns:
            The block effects (..., batch, blocks), the family BLUPs (..., batch, families), and the residuals of the
            cell means, in the shape of ``mean``.
        """
        weighted = self.weight * mean
        total = np.einsum("...fb->...f", weighted)
        right_side = (
            np.einsum("...fb->...b", weighted) - ((self.gain * total)[..., None, :] @ self.weight)[..., 0, :]
        )
        block = self.inverse @ right_side[..., None]
        family = self.gain * (total - (self.weight @ block)[..., 0])
        return block[..., 0], family, mean - block.mT - family[..., None]

    def leverage(self) -> tuple[np.ndarray, np.ndarray]:
        """``wᵀCw`` and ``(w²)ᵀCw`` (batch, families): how much the error of the block effects affects each family.

        w holds a family's weights in the family×block cells, and C is the covariance of the block effects.
        """
        product = (self.weight @ self.inverse) * self.weight
        return np.einsum("nfb->nf", product), np.einsum("nfb,nfb->nf", product, self.weight)


def cell_surface(cells: Cells) -> LikelihoodSurface:
    """The restricted likelihoods of standardised ``cells``, as functions of the family and family×block variances."""

    def derivatives_of(batch_index: np.ndarray, ratios: np.ndarray) -> Derivatives:
        return _cell_derivatives(cells if len(batch_index) == len(cells) else cells[batch_index], ratios)

    return LikelihoodSurface(derivatives_of, np.arange(len(cells)), np.ones(1), cells.chunk_size)


def _cell_derivatives(cells: Cells, ratios: np.ndarray) -> Derivatives:
    """The REML deviance of families in blocks, and its derivatives, from the family×block ``cells``.

    ``ratios`` (batch, 2) are the family variance and the family×block variance, each over the residual variance.
    """
    equations = CellEquations(cells.count, ratios)
    weight = equations.weight
    gain = equations.gain
    damping = equations.damping
    _, family, residuals = equations.solve(cells.mean)
    weighted_residuals = weight * residuals  # Py, on the cell means
    family_sums = np.einsum("nfb->nf", weighted_residuals)
    freedom = np.einsum("nfb->n", cells.count) - equations.present.sum(1)
    squares = (
        cells.within.sum(1)
        + np.einsum("nfb,nfb->n", weighted_residuals, residuals)
        + np.einsum("nf,nf->n", family, family_sums)
    )
    log_det = (
        np.einsum("nfb->n", np.log1p(ratios[:, 1, None, None] * cells.count))
        - np.log(damping).sum(1)
        + np.linalg.slogdet(equations.normal)[1]
    )

    leverage, squared_leverage = equations.leverage()
    squared_weight = weight**2
    sum_of_squared_weights = np.einsum("nfb->nf", squared_weight)
    trace_family = (damping * (equations.information - damping * leverage)).sum(1)
    trace_interaction = (
        equations.information
        - gain * (sum_of_squared_weights - 2 * squared_leverage + gain * sum_of_squared_weights * leverage)
    ).sum(1) - np.einsum("nbb,nb->n", equations.inverse, np.einsum("nfb->nb", squared_weight))
    working_variates = np.stack(
        [np.broadcast_to(family_sums[..., None], weighted_residuals.shape), weighted_residuals]
    )
    quadratic = np.einsum("infb,nfb->ni", working_variates, weighted_residuals)
    information = np.einsum("infb,jnfb->nij", working_variates, weight * equations.solve(working_variates)[2])
    trace = np.stack([trace_family, trace_interaction], 1)
    return Derivatives.from_sums(squares, freedom, log_det, trace, quadratic, information)


@dataclass(frozen=True)
class Estimates:
    """Best linear unbiased predictions (BLUPs), such as those of families, with their errors, in the values' units."""

    value: np.ndarray  # (batch, units)
    pev: np.ndarray  # (batch, units) prediction error variance, allowing for the estimated fixed effects
    variance: np.ndarray  # (batch, units) the variance of the true effects
    # The next two are (units, traits, traits), and only set where the batch holds traits that were fitted together.
    error_covariance: np.ndarray | None = None  # of the prediction errors, if the covariances were known
    estimation_error: np.ndarray | None = None  # the further covariance from having estimated the covariances

    @classmethod
    def concatenate(cls, parts: Sequence["Estimates"]) -> "Estimates":
        """Join the estimates of several sets of units, which all come from one fit."""
        arrays = [[getattr(part, field.name) for part in parts] for field in fields(cls)]
        value, pev, variance = map(np.hstack, arrays[:3])
        covariances = (None if matrices[0] is None else np.concatenate(matrices) for matrices in arrays[3:])
        return cls(value, pev, variance, *covariances)

    @property
    def reliability(self) -> np.ndarray:
        """The reliability of each BLUP, ``1 − PEV / variance``. It is 0 where the effects do not vary."""
        return np.maximum(self.variance - self.pev, 0) / np.where(self.variance > 0, self.variance, 1)


@dataclass(frozen=True)
class FamilyEffects:
    """A batch of fits of ``y = block + family + family×block + residual``, in the units of the values."""

    variances: np.ndarray  # (batch, 3) family, family×block, residual
    mean: np.ndarray  # (batch,) over the blocks, with equal weight
    blup: np.ndarray  # (batch, families); 0 for a family without values
    pev: np.ndarray  # (batch, families) prediction error variance, allowing for the estimated block effects
    deviance: np.ndarray  # (batch,) −2 × the restricted log likelihood
    estimable: np.ndarray  # (batch,) whether the design separates families from blocks and from the residual
    interaction: np.ndarray  # (batch,) whether the family×block variance can be estimated; if not, it is 0
    point: np.ndarray  # (batch, 2) the search coordinates of the optimum

    def __getitem__(self, chosen: slice | np.ndarray) -> "FamilyEffects":
        return FamilyEffects(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @property
    def free(self) -> np.ndarray:
        """(batch, 2) whether the family variance, and whether the family×block variance, could be estimated."""
        return np.column_stack([self.estimable, self.interaction])

    @property
    def family_share(self) -> np.ndarray:
        """(batch,) the family variance over the sum of all three variances. For half-sibs, h² is 4 times this."""
        total = self.variances.sum(1)
        return self.variances[:, 0] / np.where(total > 0, total, 1)


def fit_reml(cells: Cells, plots: bool = True, point: np.ndarray | None = None) -> FamilyEffects:
    """Fit families in blocks to each data set of a batch by REML. A variance that cannot be estimated is 0.

    Args:
        cells: The cell statistics, from :meth:`Design.cells`.
        plots: Whether to fit a family×block term.
        point: The ``point`` of another fit, whose variance ratios are then kept and not estimated.
    """
    chunks = (slice(start, start + cells.chunk_size) for start in range(0, len(cells), cells.chunk_size))
    return concatenate_batches(
        [_fit_chunk(cells[chunk], plots, None if point is None else point[chunk]) for chunk in chunks]
    )


def standardise_cells(cells: Cells) -> tuple[Cells, np.ndarray, np.ndarray]:
    """Scale each data set to mean 0 and variance 1.

    Returns:
        The scaled cells, the means (batch,) and the standard deviations (batch,), which are 0 for constant values.
    """
    trees = np.maximum(np.einsum("nfb->n", cells.count), 1)
    centre = np.einsum("nfb,nfb->n", cells.count, cells.mean) / trees
    deviation = (cells.mean - centre[:, None, None]) * (cells.count > 0)
    spread = np.sqrt((np.einsum("nfb,nfb->n", cells.count, deviation**2) + cells.within.sum(1)) / trees)
    spread[spread <= 1e-13 * np.abs(centre)] = 0
    unit = np.where(spread > 0, spread, np.inf)[:, None]
    return Cells(cells.count, deviation / unit[..., None], cells.within / unit**2), centre, spread


def _fit_chunk(cells: Cells, plots: bool, fixed_point: np.ndarray | None) -> FamilyEffects:
    """Fit families in blocks by REML to one chunk of a batch. The arguments are as in :func:`fit_reml`.

    With ``plots``, a family×block term is fitted. With ``fixed_point``, the variance ratios are given and not
    estimated.
    """
    cells, centre, spread = standardise_cells(cells)
    family_df, interaction_df, within_df = cells.degrees_of_freedom()
    estimable = (family_df > 0) & (interaction_df + within_df > 0)
    interaction = estimable & (interaction_df > 0) & (within_df > 0) & plots
    free = np.stack([estimable, interaction], 1)
    surface = cell_surface(cells)
    start = initial_point(free) if fixed_point is None else fixed_point
    optimum = minimise_deviance(surface, start, free & (fixed_point is None))

    ratios = surface.ratios(optimum.point)
    equations = CellEquations(cells.count, ratios)
    block, blup, _ = equations.solve(cells.mean)
    residual = optimum.residual * spread**2
    blocks = equations.present.sum(1)
    freedom = cells.count.sum((1, 2)) - blocks
    return FamilyEffects(
        variances=np.column_stack([ratios * residual[:, None], residual]),
        mean=centre + spread * block.sum(1) / np.maximum(blocks, 1),
        blup=blup * spread[:, None] + 0.0,  # adding 0.0 turns −0.0 into 0.0
        pev=residual[:, None] * equations.gain * (1 + equations.gain * equations.leverage()[0]),
        deviance=optimum.deviance + 2 * freedom * np.log(np.where(spread > 0, spread, 1)),
        estimable=estimable,
        interaction=interaction,
        point=optimum.point,
    )
