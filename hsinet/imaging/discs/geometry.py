"""Geometry for images of stem discs: downsampling, polar coordinates about the pith, and closed paths in them.

Points are complex numbers x + iy, in pixels. A *boundary* is an (angles,) array of radii, on evenly spaced rays from
the pith. An *outline* is a closed polygon, as a (points, 2) array of x and y.
"""

from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, sparse
from skimage.measure import approximate_polygon


def downsample(image: np.ndarray, factor: int) -> np.ndarray:
    """Reduce an image to the means of its ``factor`` × ``factor`` blocks. Rows and columns left over are dropped."""
    lines, samples = (side // factor * factor for side in image.shape[:2])
    rows = sum((image[start:lines:factor] for start in range(1, factor)), image[:lines:factor])
    blocks = sum((rows[:, start:samples:factor] for start in range(1, factor)), rows[:, :samples:factor])
    return blocks / factor**2


def upsample_point(point: complex, factor: float) -> complex:
    """Convert a point x + iy from an image downsampled by ``factor`` to the full image.

    Pass ``1 / factor`` to convert in the other direction.
    """
    return point * factor + (factor - 1) / 2 * (1 + 1j)


def upsample_mask(mask: np.ndarray, factor: int, shape: tuple[int, ...]) -> np.ndarray:
    """Enlarge a mask that was downsampled by ``factor`` to the full image's ``shape``, by repeating its pixels."""
    rows, columns = (
        np.minimum(np.arange(side) // factor, small - 1)
        for side, small in zip(shape, mask.shape, strict=True)
    )
    return mask[rows][:, columns]


def ray_directions(count: int) -> np.ndarray:
    """``count`` complex unit vectors, evenly spaced round a circle."""
    return np.exp(2j * np.pi * np.arange(count) / count)


def outline(pith: complex, radii: np.ndarray) -> np.ndarray:
    """Convert a boundary, given as radii on evenly spaced rays from ``pith``, to a (points, 2) polygon of x and y."""
    points = pith + radii * ray_directions(len(radii))
    return np.column_stack([points.real, points.imag])


def outline_to_radii(points: np.ndarray, pith: complex, count: int) -> np.ndarray:
    """Convert a (points, 2) polygon to its distances from ``pith`` on ``count`` evenly spaced rays.

    Each distance is at least 1 pixel.
    """
    offset = points @ [1, 1j] - pith
    return np.maximum(
        np.interp(np.angle(ray_directions(count)), np.angle(offset), np.abs(offset), period=2 * np.pi), 1
    )


def resample_boundary(radii: np.ndarray, count: int) -> np.ndarray:
    """Interpolate values on evenly spaced rays, such as a boundary's radii, to ``count`` evenly spaced rays."""
    return np.interp(np.arange(count) / count, np.arange(len(radii)) / len(radii), radii, period=1)


def sample_polar(image: np.ndarray, pith: complex, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sample an image along evenly spaced rays from ``pith``, by bilinear interpolation.

    Args:
        image: (lines, samples) or (lines, samples, channels).
        pith: The centre, as x + iy.
        radii: (angles, steps) the distances at which each ray is sampled, in pixels.

    Returns:
        The (angles, steps, channels) values, and an (angles, steps) mask of the samples that lie within the image.
    """
    lines, samples = image.shape[:2]
    points = pith + radii * ray_directions(len(radii))[:, None]
    x = np.clip(points.real, 0, samples - 1.001).ravel()
    y = np.clip(points.imag, 0, lines - 1.001).ravel()
    column = x.astype(np.int32)
    row = y.astype(np.int32)
    right = (x - column).astype(np.float32)
    down = (y - row).astype(np.float32)
    # One sparse product interpolates all channels at once. Each of its rows weights four neighbouring pixels.
    weights = np.column_stack(
        [(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down]
    )
    corners = (row * samples + column)[:, None] + np.array([0, 1, samples, samples + 1], np.int32)
    starts = np.arange(0, corners.size + 1, 4, dtype=np.int32)
    sampler = sparse.csr_array((weights.ravel(), corners.ravel(), starts), shape=(len(x), lines * samples))
    in_image = np.abs(points.real.ravel() - x) + np.abs(points.imag.ravel() - y) <= 0.5
    values = sampler @ image.reshape(lines * samples, -1)
    return values.reshape(*radii.shape, -1), in_image.reshape(radii.shape)


def best_closed_path(score: np.ndarray, stiffness: float, reach: int = 3) -> np.ndarray:
    """Find the smooth closed path with the highest score through an (angles, steps) array, by dynamic programming.

    The path picks one column in each row, and returns from the last row to the first. It maximises the sum of
    ``score`` minus ``stiffness`` × the squared moves between rows. No move exceeds ``reach`` columns. The first row's
    column is chosen first, from the best path that need not close and has that row in its middle.

    Returns:
        (angles,) the column in each row.
    """
    count = len(score)
    cost = stiffness * np.arange(-reach, reach + 1.0) ** 2
    anchor = _best_path(score[np.arange(-(count // 2), count // 2) % count], cost)[count // 2]
    pinned = np.full((1, score.shape[1]), -np.inf)
    pinned[0, anchor] = 0
    return _best_path(np.concatenate([pinned, score[1:], pinned]), cost)[:-1]


def trace_boundary(radii: np.ndarray, score: np.ndarray, stiffness: float, reach: int = 3) -> np.ndarray:
    """The (angles,) radii of the smooth closed boundary with the highest total ``score``.

    ``radii`` and ``score`` are (angles, steps): the candidate distances on each ray, and how good each is.
    ``stiffness`` penalises squared moves between neighbouring rays, and no move exceeds ``reach`` steps.
    """
    return radii[np.arange(len(radii)), best_closed_path(score, stiffness, reach)]


def smooth_circular(values: np.ndarray, degrees: float) -> np.ndarray:
    """Smooth values whose first axis goes once round a circle, with a Gaussian filter.

    ``degrees`` is the filter's standard deviation.
    """
    return ndimage.gaussian_filter1d(values, degrees * len(values) / 360, axis=0, mode="wrap", truncate=3)


def _best_path(score: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The column in each row of ``score`` that maximises the total score minus the costs of moving (Viterbi).

    ``cost`` has 2 × reach + 1 entries, for the moves from −reach to +reach columns between consecutive rows.
    """
    reach = len(cost) // 2
    padded = np.full((len(score), score.shape[1] + 2 * reach), -np.inf)
    padded[:, reach:-reach] = score
    # `best` and `moves` share the memory of `padded`. The loop stores there the best total of a path to each cell.
    best = padded[:, reach:-reach]
    moves = sliding_window_view(padded, score.shape[1], axis=1)
    costs = cost[:, None]
    for row in range(1, len(score)):
        best[row] += np.maximum.reduce(moves[row - 1] - costs)
    path = [int(best[-1].argmax())]
    for row in range(len(score) - 2, -1, -1):
        path.append(path[-1] + int((moves[row, :, path[-1]] - cost).argmax()) - reach)
    return np.array(path[::-1])


def polygon_mask(outline: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A (lines, samples) mask of the pixels whose centres lie inside a (points, 2) polygon, by the even-odd rule."""
    start = outline
    end = np.roll(outline, -1, axis=0)
    rows = np.arange(shape[0])[:, None]
    row, edge = np.nonzero((start[:, 1] <= rows) != (end[:, 1] <= rows))
    step = (end - start)[edge]
    x = start[edge, 0] + (row - start[edge, 1]) * step[:, 0] / step[:, 1]
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (row, np.ceil(np.clip(x, 0, shape[1])).astype(int)), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def mean_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The mean distance between two (points, 2) polygons, in pixels: the average of both directions."""
    return (
        float(_distances_to_outline(first, second).mean() + _distances_to_outline(second, first).mean()) / 2
    )


def cut_rays(points: np.ndarray, pith: complex, count: int) -> np.ndarray:
    """Mark which of ``count`` rays from the pith end on a long, straight side of the wood's outline ``points``.

    Such a side is a sawn face or the image's border, and not the natural edge of the stem.
    """
    distances = np.linalg.norm(points - points.mean(0), axis=1)
    radius = distances.mean()
    start = distances.argmax()  # a corner, if there is one
    closed = np.roll(points, -start, axis=0)[[*range(len(points)), 0]]
    corners = approximate_polygon(closed, max(0.02 * radius, 0.7)) @ [1, 1j]
    angles = 2 * np.pi * np.arange(count) / count
    cut = np.zeros(count, bool)
    for first, last in pairwise(corners):
        if abs(last - first) > 0.75 * radius:  # a long side
            side_angle = np.angle((last - pith) / (first - pith)) % (2 * np.pi)
            cut |= (angles - np.angle(first - pith)) % (2 * np.pi) <= side_angle
    return cut


def roundness(outline: np.ndarray) -> float:
    """How round a (points, 2) polygon is: 1 for an oval or a gently lobed stem, falling to 0 for a rectangle.

    It measures how well three harmonics of the angle fit the logarithm of the radius.
    """
    points = outline @ [1, 1j]
    weights = np.abs(np.roll(points, -1) - np.roll(points, 1)) + 1e-9
    offset = points - np.average(points, weights=weights)
    harmonics = np.outer(np.angle(offset), [0, 1, 2, 3])
    design = np.hstack([np.cos(harmonics), np.sin(harmonics)])
    log_radii = np.log(np.abs(offset) + 1e-9)
    residuals = log_radii - design @ np.linalg.lstsq(design, log_radii)[0]
    mean_residual = np.average(np.abs(residuals), weights=weights)
    # A mean misfit of up to 3.5% of the radius gives 1, and one of 7% or more gives 0.
    return float(np.clip(2 - mean_residual / 0.035, 0, 1))


def _distances_to_outline(points: np.ndarray, outline: np.ndarray) -> np.ndarray:
    """The distance from each of (points, 2) ``points`` to the nearest side of the closed polygon ``outline``."""
    start = outline @ [1, 1j]
    step = np.roll(start, -1) - start
    offset = (points @ [1, 1j])[:, None] - start
    along = np.clip((offset * step.conj()).real / np.maximum(np.abs(step) ** 2, 1e-12), 0, 1)
    return np.abs(offset - along * step).min(1)
