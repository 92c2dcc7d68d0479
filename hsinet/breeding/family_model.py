"""The fast fit of families in blocks: the trial's cells, their likelihood, and the variances and BLUPs.

The model is ``y = block + family + family×block + residual``. Variances are ratios to the residual's, which is
profiled out. A family's cell means then have the covariance ``diag(1/w) + ratio_family · 11ᵀ`` with
``w = n / (1 + ratio_interaction · n)``. That has a closed-form inverse, so the only matrix to invert has a row for
each block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TypeVar

import numpy as np

from hsinet.breeding.search import Slopes, Surface, descend, first_point

_CHUNK = 2**17  # cells worked on at once: small enough to stay in the processor's cache
Batch = TypeVar("Batch", "Cells", "FamilyEffects")


@dataclass(frozen=True)
class Cells:
    """A batch of trials: one for each trait, fold, bootstrap draw or wavelength."""

    count: np.ndarray  # (batch, families, blocks) trees
    mean: np.ndarray  # (batch, families, blocks); 0 where there is no tree
    within: np.ndarray  # (batch, families) sum of squares about the cell means

    def __len__(self) -> int:
        return len(self.count)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Cells":
        return Cells(self.count[chosen], self.mean[chosen], self.within[chosen])

    @property
    def at_once(self) -> int:
        """How many of these trials have small working arrays."""
        _, families, blocks = self.count.shape
        return max(1, _CHUNK // (max(families, blocks) * blocks))

    def freedom(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Degrees of freedom (batch,) for families after blocks, for family×block, and within cells."""
        filled = (self.count > 0).astype(float)
        per_family = filled.sum(2)
        per_block = filled.sum(1)
        # Blocks that share no family, even through other blocks, fall into sets: the Laplacian's null space.
        laplacian = -filled.mT @ (filled / np.maximum(per_family, 1)[..., None])
        np.einsum("nbb->nb", laplacian)[:] += per_block
        links = (np.linalg.eigvalsh(laplacian) > 1e-8).sum(1)
        families = (per_family > 0).sum(1)
        cells = per_family.sum(1)
        sets = (per_block > 0).sum(1) - links
        return families - sets, cells - families - links, self.count.sum((1, 2)) - cells


@dataclass(frozen=True)
class Design:
    """Where each tree stands."""

    family: np.ndarray  # (trees,) codes from 0
    block: np.ndarray  # (trees,) codes from 0; all 0 in a trial without blocks
    families: int
    blocks: int

    def __getitem__(self, trees: slice | np.ndarray) -> "Design":
        return Design(self.family[trees], self.block[trees], self.families, self.blocks)

    def cells(self, values: np.ndarray) -> Cells:
        """Summarise ``values`` (trees, batch), where NaN marks a missing one."""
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


def stack(batches: Sequence[Batch]) -> Batch:
    """One batch from several."""
    arrays = ([getattr(batch, field.name) for batch in batches] for field in fields(batches[0]))
    return type(batches[0])(*map(np.concatenate, arrays))


class CellEquations:
    """The mixed-model equations of a batch of trials at given variance ``ratios`` (batch, 2)."""

    def __init__(self, count: np.ndarray, ratios: np.ndarray) -> None:
        self.weight = count / (1 + ratios[:, 1, None, None] * count)  # (batch, families, blocks)
        self.information = np.einsum("nfb->nf", self.weight)
        self.damping = 1 / (1 + ratios[:, :1] * self.information)
        self.gain = ratios[:, :1] * self.damping  # (batch, families): BLUP per unit of weighted deviation
        self.present = count.any(1)  # (batch, blocks)

    @cached_property
    def normal(self) -> np.ndarray:
        """XᵀV⁻¹X (batch, blocks, blocks), with a 1 on the diagonal for a block without trees."""
        normal = -(self.weight * self.gain[..., None]).mT @ self.weight
        np.einsum("nbb->nb", normal)[:] += np.einsum("nfb->nb", self.weight) + ~self.present
        return normal

    @cached_property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.normal)

    def solve(self, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Block effects, family BLUPs and what is left of the cell means (..., batch, families, blocks)."""
        weighted = self.weight * mean
        total = np.einsum("...fb->...f", weighted)
        right = (
            np.einsum("...fb->...b", weighted) - ((self.gain * total)[..., None, :] @ self.weight)[..., 0, :]
        )
        block = self.inverse @ right[..., None]
        family = self.gain * (total - (self.weight @ block)[..., 0])
        return block[..., 0], family, mean - block.mT - family[..., None]

    def leverage(self) -> tuple[np.ndarray, np.ndarray]:
        """``wᵀCw`` and ``(w²)ᵀCw`` (batch, families), where C is the covariance of the block effects."""
        product = (self.weight @ self.inverse) * self.weight
        return np.einsum("nfb->nf", product), np.einsum("nfb,nfb->nf", product, self.weight)


def cell_surface(cells: Cells) -> Surface:
    """The likelihoods of standardised trials, by the ratios of family and of family×block."""

    def slopes(trials: np.ndarray, ratios: np.ndarray) -> Slopes:
        return _slopes(cells if len(trials) == len(cells) else cells[trials], ratios)

    return Surface(slopes, np.arange(len(cells)), np.ones(1), cells.at_once)


def _slopes(cells: Cells, ratios: np.ndarray) -> Slopes:
    equations = CellEquations(cells.count, ratios)
    weight = equations.weight
    gain = equations.gain
    damping = equations.damping
    _, family, left = equations.solve(cells.mean)
    scaled = weight * left  # Py, on the cell means
    total = np.einsum("nfb->nf", scaled)
    freedom = np.einsum("nfb->n", cells.count) - equations.present.sum(1)
    squares = (
        cells.within.sum(1) + np.einsum("nfb,nfb->n", scaled, left) + np.einsum("nf,nf->n", family, total)
    )
    log_det = (
        np.einsum("nfb->n", np.log1p(ratios[:, 1, None, None] * cells.count))
        - np.log(damping).sum(1)
        + np.linalg.slogdet(equations.normal)[1]
    )

    leverage, squared_leverage = equations.leverage()
    squared = weight**2
    spread = np.einsum("nfb->nf", squared)
    trace_family = (damping * (equations.information - damping * leverage)).sum(1)
    trace_interaction = (
        equations.information - gain * (spread - 2 * squared_leverage + gain * spread * leverage)
    ).sum(1) - np.einsum("nbb,nb->n", equations.inverse, np.einsum("nfb->nb", squared))
    working = np.stack([np.broadcast_to(total[..., None], scaled.shape), scaled])
    quadratic = np.einsum("infb,nfb->ni", working, scaled)
    information = np.einsum("infb,jnfb->nij", working, weight * equations.solve(working)[2])
    trace = np.stack([trace_family, trace_interaction], 1)
    return Slopes.of(squares, freedom, log_det, trace, quadratic, information)


@dataclass(frozen=True)
class Estimates:
    """Best linear unbiased predictions (batch, ...), in the units of the values."""

    value: np.ndarray
    pev: np.ndarray  # prediction error variance, allowing for the estimated fixed effects
    variance: np.ndarray  # of the true effects
    # Where the batch holds traits that were fitted together: the covariances (units, traits, traits) of their errors,
    # and what the errors of the estimated covariances add to those.
    error_covariance: np.ndarray | None = None
    doubt: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: Sequence["Estimates"]) -> "Estimates":
        """The units of all the ``parts``, which come from one fit."""
        arrays = [[getattr(part, field.name) for part in parts] for field in fields(cls)]
        between_traits = (None if same[0] is None else np.concatenate(same) for same in arrays[3:])
        value, pev, variance = map(np.hstack, arrays[:3])
        return cls(value, pev, variance, *between_traits)

    @property
    def reliability(self) -> np.ndarray:
        """1 − PEV/variance, and 0 where the effects do not vary."""
        return np.maximum(self.variance - self.pev, 0) / np.where(self.variance > 0, self.variance, 1)


@dataclass(frozen=True)
class FamilyEffects:
    """Fits of ``y = block + family + family×block + residual``, in the units of the values."""

    variances: np.ndarray  # (batch, 3) family, family×block, residual
    mean: np.ndarray  # (batch,) over the blocks, with equal weight
    blup: np.ndarray  # (batch, families); 0 for a family without values
    pev: np.ndarray  # (batch, families) prediction error variance, allowing for the estimated block effects
    deviance: np.ndarray  # (batch,) −2 × the restricted log likelihood
    estimable: np.ndarray  # (batch,) whether the design tells families from blocks and from the residual
    interaction: np.ndarray  # (batch,) whether it tells family×block from both; if not, that variance is 0
    point: np.ndarray  # (batch, 2) where the search ended

    def __getitem__(self, chosen: slice | np.ndarray) -> "FamilyEffects":
        return FamilyEffects(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @property
    def free(self) -> np.ndarray:
        """(batch, 2) which coordinates of the ``point`` were estimated."""
        return np.column_stack([self.estimable, self.interaction])

    @property
    def family_share(self) -> np.ndarray:
        """σ²f / (σ²f + σ²fb + σ²e) (batch,): times 4, it is the heritability of half-sibs."""
        total = self.variances.sum(1)
        return self.variances[:, 0] / np.where(total > 0, total, 1)

    @property
    def reliability(self) -> np.ndarray:
        """1 − PEV/σ²f (batch, families), and 0 where families do not differ."""
        return Estimates(self.blup, self.pev, self.variances[:, :1]).reliability


def fit_reml(cells: Cells, plots: bool = True, point: np.ndarray | None = None) -> FamilyEffects:
    """Fit each trial of the batch. A term that a trial's design cannot estimate gets a variance of 0.

    Family×block is left out unless ``plots``. With another fit's ``point``, its variance ratios are kept.
    """
    chunks = (slice(start, start + cells.at_once) for start in range(0, len(cells), cells.at_once))
    return stack([_fit(cells[chunk], plots, None if point is None else point[chunk]) for chunk in chunks])


def standardised(cells: Cells) -> tuple[Cells, np.ndarray, np.ndarray]:
    """The trials with mean 0 and variance 1, their means and their standard deviations (0 if constant)."""
    trees = np.maximum(np.einsum("nfb->n", cells.count), 1)
    centre = np.einsum("nfb,nfb->n", cells.count, cells.mean) / trees
    deviation = (cells.mean - centre[:, None, None]) * (cells.count > 0)
    spread = np.sqrt((np.einsum("nfb,nfb->n", cells.count, deviation**2) + cells.within.sum(1)) / trees)
    spread[spread <= 1e-13 * np.abs(centre)] = 0
    unit = np.where(spread > 0, spread, np.inf)[:, None]
    return Cells(cells.count, deviation / unit[..., None], cells.within / unit**2), centre, spread


def _fit(cells: Cells, plots: bool, given: np.ndarray | None) -> FamilyEffects:
    cells, centre, spread = standardised(cells)
    among, across, within = cells.freedom()
    estimable = (among > 0) & (across + within > 0)
    interaction = estimable & (across > 0) & (within > 0) & plots
    free = np.stack([estimable, interaction], 1)
    surface = cell_surface(cells)
    start = first_point(free) if given is None else given
    point, deviance, _, _, residual = descend(surface, start, free & (given is None))

    ratios = surface.ratios(point)
    equations = CellEquations(cells.count, ratios)
    block, blup, _ = equations.solve(cells.mean)
    residual = residual * spread**2
    blocks = equations.present.sum(1)
    freedom = cells.count.sum((1, 2)) - blocks
    return FamilyEffects(
        variances=np.column_stack([ratios * residual[:, None], residual]),
        mean=centre + spread * block.sum(1) / np.maximum(blocks, 1),
        blup=blup * spread[:, None] + 0.0,
        pev=residual[:, None] * equations.gain * (1 + equations.gain * equations.leverage()[0]),
        deviance=deviance + 2 * freedom * np.log(np.where(spread > 0, spread, 1)),
        estimable=estimable,
        interaction=interaction,
        point=point,
    )
