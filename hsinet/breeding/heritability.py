"""How sure the family share of the variance is: intervals, and a test that families differ at all."""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from hsinet.breeding.cells import Cells, Design, stack
from hsinet.breeding.likelihood import cell_surface
from hsinet.breeding.reml import FamilyEffects, fit_reml, standardised
from hsinet.breeding.search import CEILING, Surface, descend, genetic_share

_MOST_STEPS = 40
_CELLS_AT_ONCE = 2**20


def profile_interval(cells: Cells, fit: FamilyEffects, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
    """:func:`profile` for trials of families in blocks."""
    free = np.column_stack([fit.estimable, fit.interaction])
    return profile(cell_surface(standardised(cells)[0]), fit.point, free, level)


def profile(
    surface: Surface, optimum: np.ndarray, free: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The profile-likelihood interval (2, batch) of the genetic share, and p (batch,) that the share is zero.

    The interval holds the shares that a likelihood-ratio test would not reject.
    """
    surface = replace(surface, tolerance=surface.tolerance ** (3 / 4))  # the deviance is flat at an optimum
    estimable, others = free[:, 0], free & (np.arange(free.shape[1]) > 0)
    least, _, curvature, _ = surface.evaluate(optimum)
    at_zero = deviance_without(surface, optimum, free, 0) - least
    p = boundary_p(at_zero)

    critical = NormalDist().inv_cdf((1 + level) / 2)
    reach = np.minimum(critical * np.sqrt(2 / np.maximum(curvature[:, 0, 0], 1e-9)), 1.5)
    bounds = np.zeros((2, len(optimum)))
    for end, (limit, sought) in enumerate([(0.0, at_zero > critical**2), (CEILING, estimable)]):
        # Newton's method on the root of the deviance, which is nearly straight, kept inside a bracket.
        trials = np.flatnonzero(sought)
        point, inside = optimum[trials], optimum[trials, 0]
        outside, guess = np.full(len(trials), limit), inside + (2 * end - 1) * reach[trials]
        for _ in range(_MOST_STEPS):
            if not len(trials):
                break
            point[:, 0] = np.where((guess - inside) * (guess - outside) < 0, guess, (inside + outside) / 2)
            point, deviance, gradient, _, _ = descend(surface[trials], point, others[trials])
            bounds[end, trials] = at = point[:, 0]
            root = np.sqrt(np.maximum(deviance - least[trials], 0))
            inside, outside = np.where(root < critical, (at, outside), (inside, at))
            with np.errstate(divide="ignore", invalid="ignore"):
                guess = at + (critical - root) * 2 * root / gradient[:, 0]
            going = (np.abs(root - critical) > 2 * surface.tolerance) & (np.abs(outside - inside) > 1e-6)
            trials, point, inside, outside, guess = (
                a[going] for a in (trials, point, inside, outside, guess)
            )
    return genetic_share(bounds), p


def deviance_without(surface: Surface, optimum: np.ndarray, free: np.ndarray, term: int) -> np.ndarray:
    """The least deviance (batch,) with this term's variance at zero."""
    others = np.arange(free.shape[1]) != term
    return descend(surface, optimum * others, free & others)[1]


def boundary_p(rise: np.ndarray) -> np.ndarray:
    """p that a variance is zero, if that raises the deviance so much: half that of χ²₁ (Self and Liang 1987)."""
    return np.array([math.erfc(math.sqrt(value / 2)) / 2 if value > 1e-9 else 1.0 for value in rise])


def bootstrap_within_families(
    design: Design,
    values: np.ndarray,
    draws: int = 200,
    level: float = 0.95,
    seed: int = 0,
    plots: bool = True,
) -> np.ndarray:
    """The slash pine paper's percentile interval (2, traits) of the family share, for ``values`` (trees, traits).

    A draw adds sampling error to every cell's mean. Family×block takes that up, but in a trial without blocks
    REML takes it for family variance, and the interval lies too high.
    """
    rng = np.random.default_rng(seed)
    order = np.argsort(design.family, kind="stable")
    sizes = np.bincount(design.family)
    first, size = (np.cumsum(sizes) - sizes)[design.family], sizes[design.family]
    at_once = max(1, _CELLS_AT_ONCE // (values.shape[1] * design.families * design.blocks))
    shares = []
    for start in range(0, draws, at_once):
        picks = (order[first + rng.integers(size)] for _ in range(min(at_once, draws - start)))
        shares.append(
            fit_reml(stack([design[trees].cells(values[trees]) for trees in picks]), plots).family_share
        )
    return np.quantile(np.concatenate(shares).reshape(draws, -1), [(1 - level) / 2, (1 + level) / 2], axis=0)
