"""Variances by REML and family BLUPs, for a batch of traits, folds, draws or wavelengths at once."""

from dataclasses import dataclass, fields

import numpy as np

from hsinet.breeding.cells import Cells
from hsinet.breeding.likelihood import CellEquations, cell_surface
from hsinet.breeding.search import descend, first_point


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
    def family_share(self) -> np.ndarray:
        """σ²f / (σ²f + σ²fb + σ²e) (batch,): times 4, it is the heritability of half-sibs."""
        total = self.variances.sum(1)
        return self.variances[:, 0] / np.where(total > 0, total, 1)

    @property
    def reliability(self) -> np.ndarray:
        """1 − PEV/σ²f (batch, families), and 0 where families do not differ."""
        family = self.variances[:, :1]
        return np.maximum(family - self.pev, 0) / np.where(family > 0, family, 1)


def fit_reml(cells: Cells, plots: bool = True, point: np.ndarray | None = None) -> FamilyEffects:
    """Fit each trial of the batch. A term that a trial's design cannot estimate gets a variance of 0.

    Family×block is left out unless ``plots``. With another fit's ``point``, its variance ratios are kept.
    """
    parts = [_fit(cells[chunk], plots, None if point is None else point[chunk]) for chunk in cells.chunks()]
    return FamilyEffects(
        *(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(FamilyEffects))
    )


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
    surface, start = cell_surface(cells), first_point(free) if given is None else given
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
