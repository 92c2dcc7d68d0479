"""Find the heartwood's boundary: the closed path across which the wood changes most, and stays changed.

Nothing is assumed about the heartwood's colour. Two steps alternate: find the combination of channels that best
separates the two sides of a path (Fisher's discriminant), and find the best path for that combination.

The work is done on polar samples of shape (angles, steps): ``steps`` points along each ray, from the pith to the
wood's edge. A *cut* ray ends on a sawn face or on the image's border.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import ndimage

from hsinet.imaging.discs.colour import robust_whitening
from hsinet.imaging.discs.geometry import (
    best_closed_path,
    resample_boundary,
    sample_polar,
    smooth_circular,
    trace_boundary,
)

CLEAR_CONTRAST = 7  # a boundary with this contrast is certain, and ends the search
_WINDOW = 0.14  # of the radius: the wood compared on either side of a path, enough to average rings out
_RANGE = (0.1, 0.97)  # of the radius: where the boundary may lie
_PROFILE_STARTS = 3  # starting circles that are taken from the radial profile
_THIN_RING = 0.93  # of the radius: one more starting circle, for a thin rim of sapwood
# Half of the change from heartwood to sapwood. If a cut ray shows less, the boundary is taken to lie beyond the cut.
_CUT_RAY_SCORE = 1.0
# The smallest standard deviation, in log units, so that tiny changes in an image without noise stay small.
_NOISE_FLOOR = 0.003
_FAINT = 0.6  # times min_contrast: enough for a boundary that has every other sign of heartwood
_STRICT = 1.5  # times min_contrast: needed on a piece of a disc, or round a small heartwood
_MAX_BULGE = 0.14  # of the radius: the distance of true heartwood's boundary from the pith varies by less
_DARK_CORE = 0.2  # log brightness: inner wood that is this much darker than the outer may be heartwood
Verdict = Literal["heartwood", "none", "unsure"]


@dataclass(frozen=True, eq=False)
class Heartwood:
    """A candidate heartwood boundary, as radii from the pith, and the evidence for it."""

    radii: np.ndarray  # (angles,)
    contrast: float  # the change of colour at the boundary, in standard deviations of the changes elsewhere
    support: float  # the share of the rays that show at least half of the median change
    relative_radius: float  # the mean distance from the pith, as a share of the wood's radius
    darker: bool  # whether the wood inside the boundary is darker than the wood outside


@dataclass(frozen=True, eq=False)
class _Discriminant:
    """Polar samples, projected on the axis that separates heartwood from sapwood. The arrays are (angles, steps)."""

    score: np.ndarray  # the position on that axis: −1 is sapwood and 1 is heartwood
    squared_residual: np.ndarray  # the squared distance from the axis, in standard deviations
    separation: float  # half the distance between the two tissues, in standard deviations
    channels: int

    def weights(self, penalise_extremes: bool = True) -> np.ndarray:
        """A weight for each pixel sample: 1 for wood, falling to 0 for outliers unlike both heartwood and sapwood.

        A score of 1 is heartwood and −1 is sapwood. With ``penalise_extremes``, a score far beyond these also makes a
        sample an outlier.
        """
        excess = penalise_extremes * self.separation * np.maximum(np.abs(self.score) - 1, 0)
        limit = (self.channels**0.5 + 3) ** 2 + self.separation**2 / 4
        return np.clip(2 - (self.squared_residual + excess**2) / limit, 0, 1)

    @property
    def stiffness_factor(self) -> float:
        """A factor from 0.1 to 1 on the penalty for bends in the heartwood's boundary.

        It is small if heartwood and sapwood differ clearly, so that the boundary can follow every lobe.
        """
        return float(np.clip(1.5 / self.separation, 0.1, 1))


def find_heartwood(
    colours: np.ndarray, rings: np.ndarray, pith: complex, outer: np.ndarray, cut: np.ndarray
) -> Heartwood:
    """Find the most likely heartwood boundary in a stem disc. ``judge_heartwood`` decides whether it is real.

    A boundary is fitted from each of several starting circles, and the best one is refined at full resolution.

    Args:
        colours: The image, from ``wood_colours``.
        rings: The image's ``ring_strength``: near 1 on growth rings, and near −1 on radial cracks.
        pith: The pith, as x + iy.
        outer: (angles,) the radii of the wood's outer edge, in pixels.
        cut: (angles,) true for rays that end on a sawn face or the image's border, which heartwood may reach.
    """
    mean_radius = outer.mean()
    steps = int(np.clip(mean_radius, 40, 100))
    ray_lengths = 0.99 * resample_boundary(smooth_circular(outer, 3), min(len(outer), 120)) - 1
    step_lengths = np.maximum(ray_lengths, 1) / steps
    blur = 0.5 * mean_radius / steps
    blurred = ndimage.gaussian_filter(colours, (blur, blur, 0), truncate=2) if blur > 1 else colours
    radii = np.outer(step_lengths, np.arange(steps) + 0.5)
    values, _ = sample_polar(blurred, pith, radii)
    polar_rings, _ = sample_polar(rings, pith, radii)
    values[..., 0] -= _illumination_gradient(values[..., 0])
    cut = resample_boundary(cut * 1.0, len(values)) > 0.5
    if cut.mean() > 0.9:  # the stem's own edge is not in view, so all rays are needed as evidence
        cut[:] = False

    # Each start is a circle's radius and a gap to skip on both sides of it, in steps along a ray.
    starts = [(start, 0) for start in _starting_radii(values[~cut])]
    starts.append((steps // 2, steps // 4))  # the inner wood against the outer, for a gradual boundary
    starts.append((int(_THIN_RING * steps), 0))
    candidates = []
    for start, gap in starts:
        candidate = _fit_boundary(values, cut, start, gap)
        if _surrounds_paper_label(candidate.radii, values[..., 0], polar_rings[..., 0]):
            candidate = replace(candidate, contrast=0)
        candidates.append(candidate)
        if _candidate_score(candidate) >= CLEAR_CONTRAST:
            break
    best = max(candidates, key=_candidate_score)

    boundary = resample_boundary(smooth_circular(best.radii * step_lengths, 2), len(outer))
    reaches_edge = resample_boundary((best.radii == steps - 1) * 1.0, len(outer)) > 0.5
    refined = _refine_boundary(colours, pith, boundary, outer, ~reaches_edge)
    return replace(best, radii=np.where(reaches_edge, outer, refined))


def _candidate_score(candidate: Heartwood) -> float:
    """The score that ranks candidate heartwood boundaries: their contrast, reduced near the pith or the bark.

    The contrast says how clearly the colour changes at a boundary. A clear boundary near the pith is more likely the
    edge of a paper label, and one near the bark is more likely the bark's edge.
    """
    radius = candidate.relative_radius
    return min(candidate.contrast, CLEAR_CONTRAST) * min(radius / 0.3, (1.15 - radius) / 0.3, 1)


def _surrounds_paper_label(path: np.ndarray, brightness: np.ndarray, rings: np.ndarray) -> bool:
    """Whether a path round the pith encloses a small, pale patch without growth rings, which is a paper label.

    ``brightness`` and the ring strength ``rings`` are (angles, steps) samples along rays from the pith. ``path`` is
    the index of one sample on each ray.
    """
    steps = np.arange(rings.shape[1])
    inner = steps < 0.7 * path[:, None]
    outer = steps >= path[:, None]
    is_small = path.mean() < 0.3 * len(steps)
    is_pale = brightness[inner].mean() > brightness[outer].mean()
    return bool(is_small and is_pale and rings[inner].mean() < 0.5 * rings[outer].mean() - 0.02)


def _illumination_gradient(brightness: np.ndarray) -> np.ndarray:
    """Estimate uneven lighting in (angles, steps) polar samples of log brightness, for the caller to subtract.

    The estimate grows linearly along each ray, with a slope that is a constant plus one sine wave round the disc.
    """
    angles, steps = brightness.shape
    angle = 2 * np.pi * np.arange(angles) / angles
    design = np.column_stack([np.ones(angles), np.cos(angle), np.sin(angle)])
    radius = (np.arange(steps) + 0.5) / steps
    slopes = np.median(((brightness - np.median(brightness, axis=0)) / radius)[:, steps // 4 :], axis=1)
    return np.outer(design @ np.linalg.lstsq(design, slopes)[0], radius)


def _starting_radii(values: np.ndarray) -> list[int]:
    """Choose the radii of the circles from which the search for the heartwood's boundary starts.

    ``values`` is (angles, steps, channels) colours along rays from the pith. The result is the indices of the steps at
    which the median ray changes most, with the largest change first.
    """
    _, steps, channels = values.shape
    smooth = ndimage.uniform_filter1d(values[::2], max(2, round(_WINDOW * steps / 2)), axis=1)
    profile = np.median(smooth, axis=0)
    matrix = robust_whitening((smooth - profile)[:, ::2].reshape(-1, channels), _NOISE_FLOOR)
    whitened = ((profile - profile.mean(0)) @ matrix).T
    change = np.linalg.norm(_radial_change(whitened, np.ones_like(whitened)), axis=0) * _allowed_steps(steps)
    peaks = np.flatnonzero(change == ndimage.maximum_filter1d(change, steps // 6))
    peaks = peaks[_allowed_steps(steps)[peaks]]
    return peaks[np.argsort(-change[peaks])][:_PROFILE_STARTS].tolist()


def _fit_boundary(values: np.ndarray, cut: np.ndarray, start: int, gap: int) -> Heartwood:
    """Fit a heartwood boundary to polar samples, beginning with a circle, and measure the evidence for it.

    Two rounds each fit a linear discriminant to the colours on both sides of the boundary, and then move the boundary
    to where the discriminant changes most. A *step* is the index of a sample along a ray from the pith.

    Args:
        values: (angles, steps, channels) colours.
        cut: (angles,) true for rays that end on a sawn face or the image's border.
        start: The step at which the first circle lies.
        gap: How many steps on each side of that circle the first discriminant skips.

    Returns:
        The boundary, whose ``radii`` are not yet in pixels: they are each ray's first step of sapwood.
    """
    angles, steps, _ = values.shape
    offsets = np.arange(round(1.2 * _WINDOW * steps))
    rays = np.flatnonzero(~cut)
    path = np.full(angles, start)
    for distances in (offsets + gap, offsets):
        inner_steps = np.clip(path[rays, None] - 1 - distances, 0, steps - 1)
        outer_steps = np.clip(path[rays, None] + distances, 0, steps - 1)
        discriminant = _fit_discriminant(
            values, values[rays[:, None], inner_steps], values[rays[:, None], outer_steps]
        )
        change = _radial_change(np.clip(discriminant.score, -2.5, 2.5), discriminant.weights())
        # The two tissues are 2 apart. A larger change is probably a defect, so its excess counts little.
        score = np.where(_allowed_steps(steps), np.minimum(change, 2 + 0.3 * (change - 2)), -9)
        # A ray that ends on a cut may be all heartwood, so its last steps get a fixed score.
        score[cut, -2:] = _CUT_RAY_SCORE - 1e-3, _CUT_RAY_SCORE
        stiffness = discriminant.stiffness_factor * 0.3 * angles / 120 * (100 / steps) ** 2
        path = best_closed_path(score, stiffness, reach=5)
    return _measure_boundary(path, rays, discriminant, values[..., 0])


def _measure_boundary(
    path: np.ndarray, rays: np.ndarray, discriminant: _Discriminant, brightness: np.ndarray
) -> Heartwood:
    """Measure the evidence that a closed ``path`` round the pith is the boundary of heartwood.

    ``brightness`` is (angles, steps) log brightness along rays from the pith, and ``path`` is the index of one step on
    each ray. Only the rays with the indices ``rays`` are used. The main evidence is the contrast: the change of colour
    on the path, in standard deviations of the changes elsewhere.
    """
    steps = brightness.shape[1]
    change = _radial_change(discriminant.score, discriminant.weights(penalise_extremes=False))
    on_path = change[rays, path[rays]]
    offset = (np.arange(steps) + 0.5 - path[rays, None]) / steps  # from the path, as a share of the radius
    elsewhere = change[rays][(np.abs(offset) > 1.1 * _WINDOW) & _allowed_steps(steps)]
    trend = np.median(elsewhere)
    robust_sd = 1.48 * np.median(np.abs(elsewhere - trend)) + 0.15 / discriminant.separation

    # The change must last: it must also show between wide bands inside and outside the path, unlike a dark ring.
    inner = np.abs(offset + 0.18) < 0.18
    outer = np.abs(offset - 0.18) < 0.18
    lasting_change = np.median(discriminant.score[rays][inner]) - np.median(discriminant.score[rays][outer])
    height = min(np.median(on_path) - max(trend, 0), lasting_change)
    relative_radius = float(path[rays].mean() / steps)
    # A short path finds a change more easily by chance, so its contrast is reduced.
    length_factor = min((relative_radius - 0.05) / 0.25, 1)
    return Heartwood(
        path,
        contrast=float(length_factor * height / robust_sd),
        support=float(np.mean(on_path > np.median(on_path) / 2)),
        relative_radius=relative_radius,
        darker=bool(np.median(brightness[rays][inner]) < np.median(brightness[rays][outer])),
    )


def _refine_boundary(
    colours: np.ndarray, pith: complex, boundary: np.ndarray, outer: np.ndarray, visible: np.ndarray
) -> np.ndarray:
    """Adjust a heartwood boundary at full resolution, to where the colour changes from heartwood to sapwood.

    ``boundary`` and the wood's edge ``outer`` are (angles,) radii in pixels, as is the result. The two tissues'
    colours are estimated on the rays that are true in ``visible``.
    """
    # 49 positions on each ray, within 7% of the mean radius (at least 3 pixels) of the present boundary.
    moves = np.arange(-24, 25)
    radii = boundary[:, None] + moves / 24 * max(3, 0.07 * outer.mean())
    radii = np.clip(radii, 0.5, np.maximum(outer[:, None] - 1, 0.5))
    values, _ = sample_polar(colours, pith, radii)
    sides = (np.s_[:, :18:2], np.s_[:, -17::2])
    discriminant = _fit_discriminant(values, *(values[visible][side] for side in sides))
    position = np.clip(discriminant.score, -3, 3)
    weights = discriminant.weights()
    # Each tissue's colour may drift round the disc, so the midpoint between them is estimated locally.
    heart_level, sap_level = (
        smooth_circular((position * weights)[side].mean(1), 15)
        / smooth_circular(weights[side].mean(1) + 1e-6, 15)
        for side in sides
    )
    vote = np.clip(position - (heart_level + sap_level)[:, None] / 2, -1, 1) * weights
    sharpness = np.pad(vote[:, :-4] - vote[:, 4:], ((0, 0), (2, 2)))
    # A good position has heartwood inside it, a sharp change at it, and is near the present boundary.
    score = vote.cumsum(1) - vote / 2 + 2 * sharpness - 0.003 * moves**2
    return smooth_circular(
        trace_boundary(radii, score, stiffness=2 * discriminant.stiffness_factor, reach=4), 1.5
    )


def _fit_discriminant(values: np.ndarray, inner: np.ndarray, outer: np.ndarray) -> _Discriminant:
    """Fit a robust linear discriminant to samples of heartwood (``inner``) and sapwood (``outer``).

    Returns the projection of (angles, steps, channels) ``values`` on it. The samples are (..., channels).
    """
    sides = [side.reshape(-1, values.shape[2]) for side in (inner, outer)]
    sides = [side[:: 1 + len(side) // 1000] for side in sides]
    heart, sap = (np.median(side, axis=0) for side in sides)
    matrix = robust_whitening(np.concatenate([sides[0] - heart, sides[1] - sap]), _NOISE_FLOOR)
    half_gap = (heart - sap) @ matrix / 2
    separation = float(np.linalg.norm(half_gap)) + 1e-6
    whitened = (values - (heart + sap) / 2) @ matrix
    projection = whitened @ (half_gap / separation)
    squared_residual = np.einsum("ijk,ijk->ij", whitened, whitened) - projection**2
    return _Discriminant(projection / separation, squared_residual, separation, len(matrix))


def _radial_change(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Measure how much (rays, steps) ``values`` fall at each step along rays from the pith, as an edge filter.

    The result is the weighted mean just inside each step minus the weighted mean just outside it. Each mean covers the
    share ``_WINDOW`` of the ray. ``weights`` has the shape of ``values``.
    """
    steps = values.shape[1]
    lag = (np.arange(steps)[:, None] + 0.5 - np.arange(steps)) / (_WINDOW * steps)
    kernels = (np.maximum(1 - lag**2, 0) * side for side in (lag < 0, lag > 0))
    inner, outer = ((values * weights) @ kernel / (weights @ kernel + 0.3) for kernel in kernels)
    return inner - outer


def _allowed_steps(steps: int) -> np.ndarray:
    """A mask of the steps along a ray at which the heartwood's boundary may lie: not at the pith, nor at the bark."""
    radius = np.arange(steps) / steps
    return (radius >= _RANGE[0]) & (radius <= _RANGE[1])


def judge_heartwood(
    candidate: Heartwood,
    outer: np.ndarray,
    cut: np.ndarray,
    darkening: float,
    is_rgb: bool,
    min_contrast: float,
) -> Verdict:
    """Decide whether a stem disc has heartwood: the answer is ``"heartwood"``, ``"none"`` or ``"unsure"``.

    The main evidence is the candidate boundary's contrast: its change of colour, in standard deviations of the changes
    elsewhere. A piece of a disc, or a small heartwood, needs more contrast.

    Args:
        candidate: The most likely boundary.
        outer: (angles,) the radii of the wood's outer edge.
        cut: (angles,) true for rays that end on a sawn face or the image's border.
        darkening: How much darker the inner wood is than the outer, in log brightness.
        is_rgb: Whether the image has only a photograph's bands, in which heartwood is the darker tissue.
        min_contrast: The contrast that is enough on a whole disc.
    """
    is_whole_disc = cut.mean() < 0.25
    needed = min_contrast * (1 if is_whole_disc and candidate.relative_radius > 0.25 else _STRICT)
    is_possible = candidate.contrast >= _FAINT * min_contrast and (candidate.darker or not is_rgb)
    # In a photograph, a faint boundary is enough if it is wide, and at least 85% of the rays show it.
    has_other_signs = (
        is_whole_disc and is_rgb and candidate.relative_radius > 0.6 and candidate.support >= 0.85
    )
    if candidate.contrast >= needed or (is_possible and has_other_signs):
        return "unsure" if _has_bulge(candidate.radii / outer, cut) else "heartwood"
    # A piece without a boundary could also be all heartwood, with its sapwood cut or weathered away.
    return "none" if is_whole_disc and not is_possible and darkening < _DARK_CORE else "unsure"


def _has_bulge(relative_radii: np.ndarray, cut: np.ndarray) -> bool:
    """Whether part of a boundary lies much nearer to the bark than the rest, which suggests a patch of wet sapwood.

    ``relative_radii`` is (angles,), as shares of the wood's radius. ``cut`` marks the rays that end on a sawn face or
    the image's border. They and their neighbours are ignored.
    """
    relative_radii = relative_radii[smooth_circular(cut * 1.0, 5) < 0.05]
    return bool(len(relative_radii) and np.ptp(np.quantile(relative_radii, [0.25, 0.95])) > _MAX_BULGE)
