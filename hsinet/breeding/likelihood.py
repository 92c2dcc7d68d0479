"""The restricted likelihood of ``y = block + family + family×block + residual``.

Variances are ratios to the residual's, which is profiled out. A family's cell means then have the covariance
``diag(1/w) + ratio_family · 11ᵀ`` with ``w = n / (1 + ratio_interaction · n)``, which inverts by hand, so the only
matrix to invert has a row for each block.
"""

from functools import cached_property

import numpy as np

from hsinet.breeding.cells import Cells
from hsinet.breeding.search import Slopes, Surface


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
    weight, gain, damping = equations.weight, equations.gain, equations.damping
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
