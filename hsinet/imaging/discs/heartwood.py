"""The heartwood boundary: the closed path across which the wood changes most, and for good.

Nothing is assumed of heartwood's colour. The mixture of channels that best tells the two sides of a path apart
(Fisher's discriminant) and the best path under that mixture are found in turn.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import ndimage

from hsinet.imaging.discs.colour import whitening
from hsinet.imaging.discs.geometry import around, closed_path, follow, resampled, unfold

CLEAR_CONTRAST = 7  # from here up, a boundary is beyond doubt
_WINDOW = 0.14  # of the radius: the wood compared on either side of a path, enough to average rings out
_RANGE = (0.1, 0.97)  # of the radius: where the boundary may lie
_GUESSES = 3
_THIN_RING = 0.93  # of the radius: one more guess, for a rind of sapwood
_UNSEEN = 1.0  # on a cut ray, a boundary must show half its usual step, or it lies beyond the cut
_NOISE_FLOOR = 0.003  # in log units, so that a noiseless image does not make much of nothing
Verdict = Literal["heartwood", "none", "unsure"]
_FAINT = 0.6  # of the least contrast: enough for a boundary that has every other mark of heartwood
_STRICT = 1.5  # of the least contrast: needed on a piece of a disc, or round a small core
_BULGE = 0.14  # of the radius: more than the lobes of heartwood reach beyond its narrower side
_DARK_CORE = 0.2  # in log brightness, of the inner wood against the outer


@dataclass(frozen=True, eq=False)
class Heartwood:
    """A heartwood boundary, as radii from the pith, and the evidence for it."""

    radii: np.ndarray  # (angles,)
    contrast: float  # the step at the boundary, in units of the steps elsewhere on the same rays
    support: float  # the share of the boundary along which at least half of that step is seen
    depth: float  # its mean distance from the pith, as a share of the radius
    darker: bool  # whether the wood inside it is


@dataclass(frozen=True, eq=False)
class _Likeness:
    """(angles, steps) samples, seen along the discriminant."""

    place: np.ndarray  # −1 is sapwood and 1 is heartwood
    astray: np.ndarray  # the squared distance off the discriminant's axis, in deviations
    separation: float  # half the distance between the tissues, in deviations
    channels: int

    def trust(self, past_the_ends: bool = True) -> np.ndarray:
        """1 for wood, falling to 0 for what is like neither tissue."""
        beyond = past_the_ends * self.separation * np.maximum(np.abs(self.place) - 1, 0)
        limit = (self.channels**0.5 + 3) ** 2 + self.separation**2 / 4
        return np.clip(2 - (self.astray + beyond**2) / limit, 0, 1)

    @property
    def doubt(self) -> float:
        """Scales a path's stiffness: where the tissues are far apart, the path may follow every lobe."""
        return float(np.clip(1.5 / self.separation, 0.1, 1))


def find_heartwood(
    colours: np.ndarray, rings: np.ndarray, pith: complex, outer: np.ndarray, cut: np.ndarray
) -> Heartwood:
    """The best candidate within the (angles,) radii ``outer``. Its contrast says whether to believe it.

    On the rays that are ``cut`` short by a saw or by the frame, the heartwood may reach the edge.
    """
    size = outer.mean()
    steps = int(np.clip(size, 40, 100))
    step = np.maximum(0.99 * resampled(around(outer, 3), min(len(outer), 120)) - 1, 1) / steps
    blur = 0.5 * size / steps
    blurred = ndimage.gaussian_filter(colours, (blur, blur, 0), truncate=2) if blur > 1 else colours
    radii = np.outer(step, np.arange(steps) + 0.5)
    (values, _), (ringed, _) = unfold(blurred, pith, radii), unfold(rings, pith, radii)
    values[..., 0] -= _slope_of_light(values[..., 0])
    candidates = []
    cut = resampled(cut * 1.0, len(values)) > 0.5
    if cut.mean() > 0.9:  # with no edge of its own in view, every ray must tell what it can
        cut[:] = False
    starts = [(ring, 0) for ring in _guesses(values[~cut])]
    for start, gap in (*starts, (steps // 2, steps // 4), (int(_THIN_RING * steps), 0)):
        found = _climb(values, cut, start, gap)
        is_label = _is_label(found.radii, values[..., 0], ringed[..., 0])
        candidates.append(replace(found, contrast=0) if is_label else found)
        if _merit(candidates[-1]) >= CLEAR_CONTRAST:
            break
    found = max(candidates, key=_merit)
    boundary = resampled(around(found.radii * step, 2), len(outer))
    beyond = resampled((found.radii == steps - 1) * 1.0, len(outer)) > 0.5
    return replace(found, radii=np.where(beyond, outer, _settled(colours, pith, boundary, outer, ~beyond)))


def _merit(candidate: Heartwood) -> float:
    """Of two clear boundaries, a label on the pith or a rind of bark has the thinner side."""
    depth = candidate.depth
    return min(candidate.contrast, CLEAR_CONTRAST) * min(depth / 0.3, (1.15 - depth) / 0.3, 1)


def _is_label(path: np.ndarray, brightness: np.ndarray, rings: np.ndarray) -> bool:
    """Whether the path goes round a small, pale patch that hides the rings."""
    steps = np.arange(rings.shape[1])
    within, without = steps < 0.7 * path[:, None], steps >= path[:, None]
    small, pale = path.mean() < 0.3 * len(steps), brightness[within].mean() > brightness[without].mean()
    return bool(small and pale and rings[within].mean() < 0.5 * rings[without].mean() - 0.02)


def _slope_of_light(brightness: np.ndarray) -> np.ndarray:
    angles, steps = brightness.shape
    turn = 2 * np.pi * np.arange(angles) / angles
    design = np.column_stack([np.ones(angles), np.cos(turn), np.sin(turn)])
    depth = (np.arange(steps) + 0.5) / steps
    slopes = np.median(((brightness - np.median(brightness, axis=0)) / depth)[:, steps // 4 :], axis=1)
    return np.outer(design @ np.linalg.lstsq(design, slopes)[0], depth)


def _guesses(values: np.ndarray) -> list[int]:
    """The steps at which the profile of the whole disc changes most."""
    _, steps, channels = values.shape
    smooth = ndimage.uniform_filter1d(values[::2], max(2, round(_WINDOW * steps / 2)), axis=1)
    profile = np.median(smooth, axis=0)
    matrix = whitening((smooth - profile)[:, ::2].reshape(-1, channels), _NOISE_FLOOR)
    whitened = ((profile - profile.mean(0)) @ matrix).T
    change = np.linalg.norm(_steps(whitened, np.ones_like(whitened)), axis=0) * _allowed(steps)
    peaks = np.flatnonzero(change == ndimage.maximum_filter1d(change, steps // 6))
    peaks = peaks[_allowed(steps)[peaks]]
    return peaks[np.argsort(-change[peaks])][:_GUESSES].tolist()


def _climb(values: np.ndarray, cut: np.ndarray, start: int, gap: int) -> Heartwood:
    """Find and measure a path, as each ray's first step of sapwood.

    The first discriminant compares the wood ``gap`` steps inside and outside the ring at ``start``.
    """
    angles, steps, _ = values.shape
    offsets, rays = np.arange(round(1.2 * _WINDOW * steps)), np.flatnonzero(~cut)
    path = np.full(angles, start)
    for away in (offsets + gap, offsets):
        sides = (np.clip(path[rays, None] + offsets, 0, steps - 1) for offsets in (-1 - away, away))
        likeness = _likeness(values, *(values[rays[:, None], side] for side in sides))
        change = _steps(np.clip(likeness.place, -2.5, 2.5), likeness.trust())
        score = np.where(_allowed(steps), np.minimum(change, 2 + 0.3 * (change - 2)), -9)
        score[cut, -2:] = _UNSEEN - 1e-3, _UNSEEN
        path = closed_path(score, likeness.doubt * 0.3 * angles / 120 * (100 / steps) ** 2, reach=5)

    change = _steps(likeness.place, likeness.trust(past_the_ends=False))
    step, distance = change[rays, path[rays]], (np.arange(steps) + 0.5 - path[rays, None]) / steps
    elsewhere = change[rays][(np.abs(distance) > 1.1 * _WINDOW) & _allowed(steps)]
    trend = np.median(elsewhere)
    usual = 1.48 * np.median(np.abs(elsewhere - trend)) + 0.15 / likeness.separation
    within, without = (np.abs(distance - side) < 0.18 for side in (-0.18, 0.18))
    inner, outer = (np.median(likeness.place[rays][side]) for side in (within, without))
    height = min(np.median(step) - max(trend, 0), inner - outer)
    depth = float(path[rays].mean() / steps)
    length = min((depth - 0.05) / 0.25, 1)  # a short path finds a step more easily by chance
    darker = bool(np.median(values[rays, :, 0][within]) < np.median(values[rays, :, 0][without]))
    return Heartwood(
        path, float(length * height / usual), float(np.mean(step > np.median(step) / 2)), depth, darker
    )


def _settled(
    colours: np.ndarray, pith: complex, boundary: np.ndarray, outer: np.ndarray, seen: np.ndarray
) -> np.ndarray:
    """Move the boundary, at full resolution, to where heartwood-like pixels give way to sapwood-like ones."""
    moves = np.arange(-24, 25)
    radii = boundary[:, None] + moves / 24 * max(3, 0.07 * outer.mean())
    radii = np.clip(radii, 0.5, np.maximum(outer[:, None] - 1, 0.5))
    values, _ = unfold(colours, pith, radii)
    sides = (np.s_[:, :18:2], np.s_[:, -17::2])
    likeness = _likeness(values, *(values[seen][side] for side in sides))
    place, trust = np.clip(likeness.place, -3, 3), likeness.trust()
    inner, outer = (
        around((place * trust)[side].mean(1), 15) / around(trust[side].mean(1) + 1e-6, 15) for side in sides
    )
    vote = np.clip(place - (inner + outer)[:, None] / 2, -1, 1) * trust
    sharpness = np.pad(vote[:, :-4] - vote[:, 4:], ((0, 0), (2, 2)))
    score = vote.cumsum(1) - vote / 2 + 2 * sharpness - 0.003 * moves**2
    return around(follow(radii, score, stiffness=2 * likeness.doubt, reach=4), 1.5)


def _likeness(values: np.ndarray, within: np.ndarray, without: np.ndarray) -> _Likeness:
    sides = [side.reshape(-1, values.shape[2]) for side in (within, without)]
    sides = [side[:: 1 + len(side) // 1000] for side in sides]
    heart, sap = (np.median(side, axis=0) for side in sides)
    matrix = whitening(np.concatenate([sides[0] - heart, sides[1] - sap]), _NOISE_FLOOR)
    half = (heart - sap) @ matrix / 2
    separation = float(np.linalg.norm(half)) + 1e-6
    whitened = (values - (heart + sap) / 2) @ matrix
    along = whitened @ (half / separation)
    astray = np.einsum("ijk,ijk->ij", whitened, whitened) - along**2
    return _Likeness(along / separation, astray, separation, len(matrix))


def _steps(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Before each step of (rows, steps), the weighted mean just inside less that just outside."""
    steps = values.shape[1]
    lag = (np.arange(steps)[:, None] + 0.5 - np.arange(steps)) / (_WINDOW * steps)
    kernels = (np.maximum(1 - lag**2, 0) * side for side in (lag < 0, lag > 0))
    inner, outer = ((values * weights) @ kernel / (weights @ kernel + 0.3) for kernel in kernels)
    return inner - outer


def _allowed(steps: int) -> np.ndarray:
    depth = np.arange(steps) / steps
    return (depth >= _RANGE[0]) & (depth <= _RANGE[1])


def verdict(
    found: Heartwood, outer: np.ndarray, cut: np.ndarray, darkening: float, colour: bool, min_contrast: float
) -> Verdict:
    """Judge the likeliest boundary.

    Args:
        found: That boundary.
        outer: (angles,) radii of the wood's edge.
        cut: Which rays end on a sawn face or on the frame.
        darkening: How much darker the inner wood is than the outer, in log brightness.
        colour: Whether the image has only a photograph's bands, in which heartwood is the darker tissue.
        min_contrast: The contrast that suffices on a whole disc.
    """
    whole = cut.mean() < 0.25
    if found.contrast >= min_contrast * (1 if whole and found.depth > 0.25 else _STRICT):
        return "unsure" if _bulges(found.radii / outer, cut) else "heartwood"
    hinted = found.contrast >= _FAINT * min_contrast and (found.darker or not colour)
    if whole and hinted and colour and found.depth > 0.6 and found.support >= 0.85:
        return "unsure" if _bulges(found.radii / outer, cut) else "heartwood"
    # With no boundary in view the wood may as well be all heartwood, its sapwood cut or weathered away.
    return "none" if whole and not hinted and darkening < _DARK_CORE else "unsure"


def _bulges(depths: np.ndarray, cut: np.ndarray) -> bool:
    """Whether a stretch of the boundary lies far nearer to the bark than the rest, as round wet sapwood.

    ``depths`` are its (angles,) radii, as shares of the wood's. Those near a ``cut`` tell nothing.
    """
    depths = depths[around(cut * 1.0, 5) < 0.05]
    return bool(len(depths) and np.ptp(np.quantile(depths, [0.25, 0.95])) > _BULGE)
