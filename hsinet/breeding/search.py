"""The search for the variances that maximise a restricted likelihood, and their errors and tests.

A batch of trials is searched at once. Variances are ratios to the residual's, which is profiled out. The first is
the genetic one. After the terms' ratios may come those of the sites' residuals, and then the correlations of a
field. The curvature is the average information of Gilmour, Thompson and Cullis (1995).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

# The search runs on log(1 + _KNEE · ratio): a variance can be exactly zero, and a huge one is a few steps away.
_KNEE = 10.0
CEILING = float(np.log(1e8))
_HIGHEST_CORRELATION = 0.998  # nearer to 1, a field's equations lose their precision
_RATIO_WITHOUT_RESIDUAL = 1e5
_EVEN = 4.0  # the coordinate of a correlation of one half
_MOST_STEPS = 200
_MOST_PROFILE_STEPS = 40


class Slopes(NamedTuple):
    """A batch of likelihoods at given variance ratios, and their derivatives by those ratios."""

    deviance: np.ndarray  # (batch,) −2 × the restricted log likelihood
    gradient: np.ndarray  # (batch, terms)
    curvature: np.ndarray  # (batch, terms, terms)
    residual: np.ndarray  # (batch,) the residual variance
    quadratic: np.ndarray  # (batch, terms) yᵀP ZKZᵀ Py / σ²e
    freedom: np.ndarray  # (batch,) records less fixed effects

    @classmethod
    def of(
        cls,
        squares: np.ndarray,
        freedom: np.ndarray,
        log_det: np.ndarray,
        trace: np.ndarray,
        quadratic: np.ndarray,
        information: np.ndarray,
    ) -> "Slopes":
        """From yᵀPy, log|V| + log|XᵀV⁻¹X|, and with Vₖ = ZKZᵀ: tr(PVₖ), yᵀPVₖPy and yᵀPVₖPVₗPy."""
        freedom = np.maximum(freedom, 1)
        residual = np.maximum(squares / freedom, 1e-20)  # values arrive with a variance of 1, or constant
        quadratic = quadratic / residual[:, None]
        curvature = information / residual[:, None, None]
        curvature -= quadratic[:, :, None] * quadratic[:, None, :] / freedom[:, None, None]
        deviance = freedom * (1 + np.log(2 * np.pi * residual)) + log_det
        return cls(deviance, trace - quadratic, curvature, residual, quadratic, freedom)


@dataclass(frozen=True)
class Surface:
    """The likelihoods of a batch of trials. The first coordinate of a *point* (batch, terms) alone fixes h²."""

    slopes: Callable[[np.ndarray, np.ndarray], Slopes]  # of the trials with these numbers, at these ratios
    trials: np.ndarray  # (batch,)
    phenotypic: np.ndarray  # (terms − 1,) which terms after the first count in the phenotypic variance
    at_once: int  # trials whose working arrays fit in a little memory
    tolerance: float = 1e-7  # of a point
    # (all trials, strata) the share of the records that each residual variance has, where there are several
    strata: np.ndarray | None = None
    field: int | None = None  # the place of that term
    is_costly: bool = False  # whether the likelihood takes too long to trace its profile

    def __getitem__(self, chosen: slice | np.ndarray) -> "Surface":
        return replace(self, trials=self.trials[chosen])

    @property
    def terms(self) -> int:
        return len(self.phenotypic) + 1

    @property
    def shares(self) -> np.ndarray:
        """(batch, strata), with no column where all records have one residual variance."""
        return np.zeros((len(self.trials), 0)) if self.strata is None else self.strata[self.trials]

    def ratios(self, point: np.ndarray) -> np.ndarray:
        ratios = np.expm1(point) / _KNEE
        if point.shape[1] > self.terms:
            shares = self.shares
            end = self.terms + shares.shape[1]
            residuals = np.exp(point[:, self.terms : end])
            ratios[:, self.terms : end] = residuals / (residuals * shares).sum(1, keepdims=True)
            ratios[:, end:] = correlation_at(point[:, end:])[0]
        ratios[:, 0] *= self._rest(ratios)[0]
        return ratios

    def _rest(self, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The phenotypic variance less the genetic one (batch,), and its derivatives by the ratios."""
        slopes = np.zeros(ratios.shape)
        slopes[:, 1 : self.terms] = self.phenotypic
        if self.field is not None:
            slopes[:, self.field] = local_share(ratios[:, -2:])
        rest = 1 + (slopes * ratios).sum(1)
        if self.field is not None:
            local = (slopes * ratios)[:, self.field, None]
            slopes[:, -2:] = -2 * ratios[:, -2:] * local / (1 - ratios[:, -2:] ** 2)
        return rest, slopes

    def jacobian(self, point: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        """The derivatives (batch, ratios, coordinates) of the ``ratios`` at a point."""
        terms = self.terms
        jacobian = np.exp(point)[:, None, :] / _KNEE * np.eye(point.shape[1])
        if point.shape[1] > terms:
            shares = self.shares
            end = terms + shares.shape[1]
            residuals = ratios[:, terms:end]
            within = np.eye(end - terms) - (residuals * shares)[:, None, :]
            jacobian[:, terms:end, terms:end] = residuals[:, :, None] * within
            np.einsum("nii->ni", jacobian)[:, end:] = correlation_at(point[:, end:])[1]
        rest, slopes = self._rest(ratios)
        jacobian[:, 0, 0] *= rest
        jacobian[:, 0] += (ratios[:, 0] / rest)[:, None] * (slopes[:, None] @ jacobian)[:, 0]
        return jacobian

    def at(self, ratios: np.ndarray) -> Slopes:
        chunks = [slice(start, start + self.at_once) for start in range(0, len(ratios), self.at_once)]
        parts = [self.slopes(self.trials[chunk], ratios[chunk]) for chunk in chunks]
        return parts[0] if len(parts) == 1 else Slopes(*map(np.concatenate, zip(*parts, strict=True)))

    def evaluate(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The deviance, its gradient and curvature by the point's coordinates, and σ²e."""
        ratios = self.ratios(point)
        found = self.at(ratios)
        jacobian = self.jacobian(point, ratios)
        gradient = (found.gradient[:, None] @ jacobian)[:, 0]
        return found.deviance, gradient, jacobian.mT @ found.curvature @ jacobian, found.residual


def genetic_share(coordinate: np.ndarray) -> np.ndarray:
    """The genetic variance over the phenotypic at a point's first coordinate."""
    return np.expm1(coordinate) / (np.expm1(coordinate) + _KNEE)


def coordinate_of_share(share: float) -> float:
    """The inverse of :func:`genetic_share`."""
    return math.log1p(_KNEE * share / (1 - share))


def local_share(correlations: np.ndarray) -> np.ndarray:
    """The share of a field's variance that the plots before a plot do not predict, from its ``correlations`` (..., 2).

    That share counts as phenotypic variance. Otherwise a field without correlation would raise h² at will.
    """
    return np.asarray((1 - correlations**2).prod(-1))


def correlation_at(coordinate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A field's correlation at a point's coordinate, and its derivative."""
    logistic = 1 / (1 + np.exp(_EVEN - coordinate))
    return _HIGHEST_CORRELATION * logistic, _HIGHEST_CORRELATION * logistic * (1 - logistic)


def coordinate_of(correlation: np.ndarray) -> np.ndarray:
    """The inverse of :func:`correlation_at`."""
    return _EVEN + np.log(correlation / (_HIGHEST_CORRELATION - correlation))


def first_point(free: np.ndarray) -> np.ndarray:
    """Where a search starts: small variances for the terms that are ``free`` (batch, terms)."""
    return free * np.where(np.arange(free.shape[1]) == 0, 0.7, 0.3)


def descend(surface: Surface, start: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, ...]:
    """Minimise the deviance over the coordinates that are ``free`` (batch, terms), by bounded Newton steps.

    Gives the point, then what :meth:`Surface.evaluate` gives there. Each trial stops on its own.
    """
    point = start.copy()
    deviance, gradient, curvature, residual = surface.evaluate(point)
    damping = np.ones(len(point))
    for _ in range(_MOST_STEPS):
        step = _newton_step(point, gradient, curvature, free) * damping[:, None]
        moving = np.flatnonzero(np.abs(step).max(1) > surface.tolerance)
        if not len(moving):
            break
        trial = _stop_at_bounds(point[moving], step[moving])
        found = surface[moving].evaluate(trial)
        better = np.isfinite(found[0]) & (found[0] <= deviance[moving] + 1e-13 * np.abs(deviance[moving]))
        damping[moving] = np.where(better, 1, damping[moving] / 4)
        moved = moving[better]
        curvature[moved] = with_secant(
            found[2][better], trial[better] - point[moved], found[1][better] - gradient[moved]
        )
        point[moved] = trial[better]
        deviance[moved] = found[0][better]
        gradient[moved] = found[1][better]
        residual[moved] = found[3][better]
    return point, deviance, gradient, curvature, residual


def variance_errors(surface: Surface, point: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Standard errors (batch, ratios + 1) of the variances over the mean residual's, which is the last.

    They come from the average information. A variance at zero has none, and the others' take it as known. A
    correlation's is its own.
    """
    ratios = surface.ratios(point)
    found = surface.at(ratios)
    jacobian = surface.jacobian(point, ratios)
    inside = free & (point > 0)
    covariance = 2 * generalised_inverse(jacobian.mT @ found.curvature @ jacobian, inside)
    # σ²e follows the ratios along the profile, and has an independent error of its own.
    strata = slice(surface.terms, surface.terms + surface.shares.shape[1])
    relative = np.column_stack([ratios, np.ones(len(ratios))])
    relative[:, strata.stop : -1] = 0
    drift = found.quadratic / found.freedom[:, None]
    jacobian = (
        np.eye(relative.shape[1], point.shape[1]) - relative[:, :, None] * drift[:, None, :]
    ) @ jacobian
    squared = ((jacobian @ covariance) * jacobian).sum(2) + 2 * relative**2 / found.freedom[:, None]
    inside[:, strata] = True
    # A correlation or a residual variance that is at its bound has no error either.
    inside[:, strata.stop :] &= ratios[:, strata.stop :] < _HIGHEST_CORRELATION - 1e-4
    has_residual = free[:, 0] & (ratios[:, : surface.terms] < _RATIO_WITHOUT_RESIDUAL).all(1)
    return np.sqrt(np.where(np.column_stack([inside, has_residual]) & (squared > 0), squared, np.nan))


def generalised_inverse(matrices: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Of curvatures (..., count, count), over the coordinates that are ``inside`` (..., count). The rest is 0."""
    both = inside[..., :, None] & inside[..., None, :]
    scale = np.sqrt(np.where(inside, np.einsum("...ii->...i", matrices), 1).clip(1e-150))
    scale = scale[..., :, None] * scale[..., None, :]
    scaled = np.where(both, matrices / scale, np.eye(inside.shape[-1]))
    return np.asarray(both * np.linalg.pinv(scaled, 1e-10, hermitian=True) / scale)


def profile(
    surface: Surface, optimum: np.ndarray, free: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The profile-likelihood interval (2, batch) of the genetic share, and p (batch,) that the share is zero.

    The interval holds the shares that a likelihood-ratio test would not reject.
    """
    surface = replace(surface, tolerance=surface.tolerance ** (3 / 4))  # the deviance is flat at an optimum
    estimable = free[:, 0]
    others = free & (np.arange(free.shape[1]) > 0)
    least, _, curvature, _ = surface.evaluate(optimum)
    critical = NormalDist().inv_cdf((1 + level) / 2)
    if surface.is_costly:  # such a trial is large, so its profile is nearly a parabola
        error = np.sqrt(2 * generalised_inverse(curvature, free & ((optimum > 0) | ~others))[:, 0, 0])
        ends = optimum[:, 0] + critical * error * np.array([[-1], [1]])
        return genetic_share(ends.clip(0, CEILING)), boundary_p((optimum[:, 0] / error.clip(1e-300)) ** 2)

    at_zero = deviance_without(surface, optimum, free, 0) - least
    p = boundary_p(at_zero)
    reach = np.minimum(critical * np.sqrt(2 / np.maximum(curvature[:, 0, 0], 1e-9)), 1.5)
    bounds = np.zeros((2, len(optimum)))
    for end, (limit, sought) in enumerate([(0.0, at_zero > critical**2), (CEILING, estimable)]):
        # Newton's method on the root of the deviance, which is nearly straight, kept inside a bracket.
        trials = np.flatnonzero(sought)
        point = optimum[trials]
        inside = optimum[trials, 0]
        outside = np.full(len(trials), limit)
        guess = inside + (2 * end - 1) * reach[trials]
        for _ in range(_MOST_PROFILE_STEPS):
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


def deviance_without(surface: Surface, optimum: np.ndarray, free: np.ndarray, *terms: int) -> np.ndarray:
    """The least deviance (batch,) with these terms' variances at zero."""
    others = ~np.isin(np.arange(free.shape[1]), terms)
    return descend(surface, optimum * others, free & others)[1]


def boundary_p(rise: np.ndarray) -> np.ndarray:
    """p that a variance is zero, if that raises the deviance so much: half that of χ²₁ (Self and Liang 1987)."""
    return np.array([math.erfc(math.sqrt(value / 2)) / 2 if value > 1e-9 else 1.0 for value in rise])


def _newton_step(
    point: np.ndarray, gradient: np.ndarray, curvature: np.ndarray, free: np.ndarray
) -> np.ndarray:
    free = free & ~((point <= 0) & (gradient >= 0)) & ~((point >= CEILING) & (gradient <= 0))
    slope = gradient * free
    # The damping keeps a step under about 3 where the likelihood is flat, and vanishes at the optimum.
    diagonal = np.maximum(np.einsum("nii->ni", curvature), 0) * (1 + 1e-9) + np.abs(slope).sum(1)[:, None] / 6
    root = np.sqrt(diagonal + 1e-12)
    scaled = np.clip(curvature / root[:, :, None] / root[:, None, :], -1 + 1e-9, 1 - 1e-9)
    scaled *= free[:, :, None] & free[:, None, :]
    np.einsum("nii->ni", scaled)[:] = 1
    return -np.linalg.solve(scaled, (slope / root)[..., None])[..., 0] / root


def _stop_at_bounds(point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Go along ``step`` until a variance that was positive is exactly zero."""
    crossing = (point > 0) & (point + step < 0)
    room = np.divide(point, -step, out=np.ones_like(point), where=crossing)
    reach = room.min(1, keepdims=True)
    return np.where(crossing & (room == reach), 0, np.clip(point + reach * step, 0, CEILING))


def with_secant(curvature: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """A BFGS update. Average information alone converges slowly in small trials."""
    along = (curvature @ step[..., None])[..., 0]
    expected = (along * step).sum(1)
    seen = (change * step).sum(1)
    usable = (expected > 0) & (seen > 0) & (np.abs(step).max(1) < 0.5)
    gained = change[:, :, None] * change[:, None, :] / np.where(usable, seen, np.inf)[:, None, None]
    lost = along[:, :, None] * along[:, None, :] / np.where(usable, expected, np.inf)[:, None, None]
    return curvature + gained - lost
