"""The geometry of a disc's image: smaller copies, polar coordinates about the pith, and closed paths in those.

A boundary is (angles,) radii in pixels, on evenly spaced rays from the pith.
"""

from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, sparse
from skimage.measure import approximate_polygon


def shrink(image: np.ndarray, factor: int) -> np.ndarray:
    """Means of ``factor`` × ``factor`` blocks; rows and columns left over are dropped."""
    lines, samples = (side // factor * factor for side in image.shape[:2])
    rows = sum((image[start:lines:factor] for start in range(1, factor)), image[:lines:factor])
    blocks = sum((rows[:, start:samples:factor] for start in range(1, factor)), rows[:, :samples:factor])
    return blocks / factor**2


def enlarged(point: complex, factor: float) -> complex:
    """Where a point x + iy of a shrunken image lies in the full one; ``1 / factor`` goes the other way."""
    return point * factor + (factor - 1) / 2 * (1 + 1j)


def grown(mask: np.ndarray, factor: int, shape: tuple[int, ...]) -> np.ndarray:
    """A shrunken mask at the full ``shape``."""
    rows, columns = (
        np.minimum(np.arange(side) // factor, small - 1)
        for side, small in zip(shape, mask.shape, strict=True)
    )
    return mask[rows][:, columns]


def rays(count: int) -> np.ndarray:
    """Unit steps x + iy."""
    return np.exp(2j * np.pi * np.arange(count) / count)


def outline(pith: complex, radii: np.ndarray) -> np.ndarray:
    points = pith + radii * rays(len(radii))
    return np.column_stack([points.real, points.imag])


def radii_of(points: np.ndarray, pith: complex, count: int) -> np.ndarray:
    """An outline as a boundary on ``count`` rays."""
    offset = points @ [1, 1j] - pith
    return np.maximum(np.interp(np.angle(rays(count)), np.angle(offset), np.abs(offset), period=2 * np.pi), 1)


def resampled(radii: np.ndarray, count: int) -> np.ndarray:
    """A boundary on another number of rays."""
    return np.interp(np.arange(count) / count, np.arange(len(radii)) / len(radii), radii, period=1)


def unfold(image: np.ndarray, pith: complex, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sample (lines, samples[, channels]) bilinearly at (angles, steps) radii.

    Returns (angles, steps, channels) values, and (angles, steps), true where the sample is in the frame.
    """
    lines, samples = image.shape[:2]
    points = pith + radii * rays(len(radii))[:, None]
    x, y = np.clip(points.real, 0, samples - 1.001).ravel(), np.clip(points.imag, 0, lines - 1.001).ravel()
    column, row = x.astype(np.int32), y.astype(np.int32)
    right, down = (x - column).astype(np.float32), (y - row).astype(np.float32)
    weights = np.column_stack(
        [(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down]
    )
    corners = (row * samples + column)[:, None] + np.array([0, 1, samples, samples + 1], np.int32)
    starts = np.arange(0, corners.size + 1, 4, dtype=np.int32)
    sampler = sparse.csr_array((weights.ravel(), corners.ravel(), starts), shape=(len(x), lines * samples))
    framed = np.abs(points.real.ravel() - x) + np.abs(points.imag.ravel() - y) <= 0.5
    values = sampler @ image.reshape(lines * samples, -1)
    return values.reshape(*radii.shape, -1), framed.reshape(radii.shape)


def closed_path(score: np.ndarray, stiffness: float, reach: int = 3) -> np.ndarray:
    """One column per row of (angles, steps), with the greatest sum less ``stiffness`` × squared moves.

    Dynamic programming. An open path, half a turn each way, settles where the first row is crossed; the answer
    is the best closed path through that point. No move exceeds ``reach`` columns.
    """
    count = len(score)
    cost = stiffness * np.arange(-reach, reach + 1.0) ** 2
    anchor = _best_path(score[np.arange(-(count // 2), count // 2) % count], cost)[count // 2]
    pinned = np.full((1, score.shape[1]), -np.inf)
    pinned[0, anchor] = 0
    return _best_path(np.concatenate([pinned, score[1:], pinned]), cost)[:-1]


def follow(radii: np.ndarray, score: np.ndarray, stiffness: float, reach: int = 3) -> np.ndarray:
    """The boundary along the closed path through samples at (angles, steps) ``radii``."""
    return radii[np.arange(len(radii)), closed_path(score, stiffness, reach)]


def around(values: np.ndarray, degrees: float) -> np.ndarray:
    """Smooth along the first axis, which goes once round the disc, by a Gaussian of this deviation."""
    return ndimage.gaussian_filter1d(values, degrees * len(values) / 360, axis=0, mode="wrap", truncate=3)


def _best_path(score: np.ndarray, cost: np.ndarray) -> np.ndarray:
    reach, steps = len(cost) // 2, score.shape[1]
    total = np.full((len(score), steps + 2 * reach), -np.inf)
    total[:, reach:-reach] = score
    moves, best, costs = sliding_window_view(total, steps, axis=1), total[:, reach:-reach], cost[:, None]
    for row in range(1, len(score)):
        best[row] += np.maximum.reduce(moves[row - 1] - costs)
    path = [int(best[-1].argmax())]
    for row in range(len(score) - 2, -1, -1):
        path.append(path[-1] + int((moves[row, :, path[-1]] - cost).argmax()) - reach)
    return np.array(path[::-1])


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
