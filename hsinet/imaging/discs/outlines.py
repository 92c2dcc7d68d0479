"""Closed outlines, as (points, 2) arrays of (x, y) = (column, row) in pixels."""

from itertools import pairwise

import numpy as np
from skimage.measure import approximate_polygon


def inside(outline: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(lines, samples), true where the pixel's centre lies within the outline, by the even-odd rule."""
    start, end = outline, np.roll(outline, -1, axis=0)
    rows = np.arange(shape[0])[:, None]
    row, edge = np.nonzero((start[:, 1] <= rows) != (end[:, 1] <= rows))
    step = (end - start)[edge]
    x = start[edge, 0] + (row - start[edge, 1]) * step[:, 0] / step[:, 1]
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (row, np.ceil(np.clip(x, 0, shape[1])).astype(int)), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def mean_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The mean distance from the points of each outline to the other outline, in pixels."""
    return float(_distances(first, second).mean() + _distances(second, first).mean()) / 2


def cut_rays(points: np.ndarray, pith: complex, count: int) -> np.ndarray:
    """Which of ``count`` rays from the pith end on a long, straight stretch: a sawn face, or the frame."""
    size = np.linalg.norm(points - points.mean(0), axis=1).mean()
    start = np.linalg.norm(points - points.mean(0), axis=1).argmax()  # a corner, if there is one
    closed = np.roll(points, -start, axis=0)[[*range(len(points)), 0]]
    corners = approximate_polygon(closed, max(0.02 * size, 0.7)) @ [1, 1j]
    turns, cut = 2 * np.pi * np.arange(count) / count, np.zeros(count, bool)
    for first, last in pairwise(corners):
        if abs(last - first) > 0.75 * size:
            cut |= (turns - np.angle(first - pith)) % (2 * np.pi) <= np.angle(
                (last - pith) / (first - pith)
            ) % (2 * np.pi)
    return cut


def roundness(outline: np.ndarray) -> float:
    """1 for an oval or a gently lobed stem, falling to 0 for a rectangle."""
    points = outline @ [1, 1j]
    weights = np.abs(np.roll(points, -1) - np.roll(points, 1)) + 1e-9
    offset = points - np.average(points, weights=weights)
    turns = np.outer(np.angle(offset), [0, 1, 2, 3])
    design, logs = np.hstack([np.cos(turns), np.sin(turns)]), np.log(np.abs(offset) + 1e-9)
    miss = np.average(np.abs(logs - design @ np.linalg.lstsq(design, logs)[0]), weights=weights)
    return float(np.clip(2 - miss / 0.035, 0, 1))


def _distances(points: np.ndarray, outline: np.ndarray) -> np.ndarray:
    start = outline @ [1, 1j]
    step = np.roll(start, -1) - start
    offset = (points @ [1, 1j])[:, None] - start
    along = np.clip((offset * step.conj()).real / np.maximum(np.abs(step) ** 2, 1e-12), 0, 1)
    return np.abs(offset - along * step).min(1)
