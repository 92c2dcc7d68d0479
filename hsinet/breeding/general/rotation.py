"""The likelihood when markers give the only random term: one eigendecomposition makes the records independent.

After it each step of the search costs almost nothing (Kang et al. 2008, Genetics 178: 1709).
"""

import numpy as np
from scipy import linalg

from hsinet.breeding.general.equations import EffectOrder, patterns
from hsinet.breeding.search import Slopes, Surface

MOST_FIXED_CELLS = 5_000_000  # records × fixed columns, which are held dense
_SINGLE_PRECISION_FROM = 2_000  # lines; the decomposition is then twice as fast, and good to 5 digits


def rotated_surface(layout: EffectOrder, relationships: np.ndarray, values: np.ndarray) -> Surface:
    """The likelihoods of standardised ``values`` (records, batch). Those that miss the same records share the work."""
    rotated = {}
    for trials in patterns(~np.isnan(values)):
        known = ~np.isnan(values[:, trials[0]])
        fixed = layout.fixed[known][:, layout.independent(known)].toarray()
        columns = np.hstack([fixed, values[known][:, trials]])
        eigenvalues, columns = _rotate(layout, relationships, known, columns)
        x, freedom = columns[:, : fixed.shape[1]], known.sum() - fixed.shape[1]
        for trial, y in zip(trials, columns[:, fixed.shape[1] :].T, strict=True):
            rotated[trial] = eigenvalues, x, y, freedom

    def slopes(trials: np.ndarray, ratios: np.ndarray) -> Slopes:
        sums = [_sums(*rotated[trial], ratio) for trial, ratio in zip(trials, ratios[:, 0], strict=True)]
        squares, freedom, log_det, trace, quadratic, information = np.array(sums).T
        return Slopes.of(
            squares, freedom, log_det, trace[:, None], quadratic[:, None], information[:, None, None]
        )

    return Surface(slopes, np.arange(values.shape[1]), np.zeros(0), values.shape[1])


def _rotate(
    layout: EffectOrder, relationships: np.ndarray, known: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lines' means on the eigenvectors, then the records' departures from them, which have no genetic variance."""
    lines, line, count = np.unique(layout.terms[0].level[known], return_inverse=True, return_counts=True)
    if not len(lines):
        return np.zeros(0), columns
    root = np.sqrt(count)
    means = layout.incidence[0][known][:, lines].T @ columns / count[:, None]
    weighted = relationships[np.ix_(lines, lines)] * root * root[:, None]
    if len(lines) >= _SINGLE_PRECISION_FROM:
        weighted = weighted.astype(np.float32)
    eigenvalues, vectors = linalg.eigh(weighted.T, overwrite_a=True, check_finite=False, driver="evd")
    within = (columns - means[line])[count[line] > 1]
    rotated = np.vstack([vectors.T @ (root[:, None] * means), within])
    return np.r_[eigenvalues.clip(0), np.zeros(len(within))], rotated


def _sums(eigenvalues: np.ndarray, x: np.ndarray, y: np.ndarray, freedom: int, ratio: float) -> list[float]:
    """What :meth:`Slopes.of` takes, for one trial."""
    weight = 1 / (1 + ratio * eigenvalues)
    weighted = x * weight[:, None]
    normal = weighted.T @ x
    spread = np.linalg.solve(normal, weighted.T)

    def project(vector: np.ndarray) -> np.ndarray:
        return np.asarray(weight * vector - weighted @ (spread @ vector))

    scaled = project(y)
    working = eigenvalues * scaled
    log_det = np.linalg.slogdet(normal)[1] - np.log(weight).sum()
    trace = eigenvalues @ (weight - np.einsum("ij,ji->i", weighted, spread))
    return [scaled @ (scaled / weight), freedom, log_det, trace, working @ scaled, working @ project(working)]
