"""The REML search for the variances of single traits, and the standard errors, intervals and tests of those variances.

A *batch* of likelihoods is searched at once: one for each trait, fold, bootstrap draw or band. The parameters are
*ratios*: each random term's variance over the residual variance, which is profiled out. The genetic ratio comes first.
The ratios of the sites' residual variances may follow, and then the two correlations of a field trend.

The search moves a *point*, which has one transformed coordinate for each ratio. The curvature of the deviance is
approximated by the average information (Gilmour, Thompson and Cullis 1995).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

# A variance's coordinate is log(1 + _RATIO_SCALE · ratio). So a variance can be exactly zero, and a huge one is only a
# few steps away.
_RATIO_SCALE = 10.0
MAX_COORDINATE = float(np.log(1e8))  # a ratio of 10⁷: the residual variance is then as good as zero
_MAX_CORRELATION = 0.998  # nearer to 1, a field's equations lose their precision
# Above this ratio, the residual variance is treated as zero and has no standard error.
_RATIO_WITHOUT_RESIDUAL = 1e5
_COORDINATE_OF_HALF = 4.0  # the coordinate of a correlation of one half
_MAX_STEPS = 200  # of Newton's method; a guard against a search that does not converge
_MAX_PROFILE_STEPS = 40  # to find one end of an interval; enough even if every step is a bisection


class Derivatives(NamedTuple):
    """A batch of REML deviances at given variance ratios, with their derivatives by those ratios."""

    deviance: np.ndarray  # (batch,) −2 × the restricted log likelihood
    gradient: np.ndarray  # (batch, ratios)
    curvature: np.ndarray  # (batch, ratios, ratios)
    residual: np.ndarray  # (batch,) the residual variance σ²e
    quadratic: np.ndarray  # (batch, ratios) yᵀPVₖPy / σ²e
    freedom: np.ndarray  # (batch,) degrees of freedom: records less fixed effects

    @classmethod
    def from_sums(
        cls,
        squares: np.ndarray,
        freedom: np.ndarray,
        log_det: np.ndarray,
        trace: np.ndarray,
        quadratic: np.ndarray,
        information: np.ndarray,
    ) -> "Derivatives":
        """Compute the REML deviance and its derivatives from sums over the records, with σ²e profiled out.

        V is the covariance of the values y, Vₖ its derivative by ratio k, and P the REML projection matrix.

        Args:
            squares: (batch,) yᵀPy.
            freedom: (batch,) the number of records less that of fixed effects.
            log_det: (batch,) log|V| + log|XᵀV⁻¹X|.
            trace: (batch, ratios) tr(PVₖ).
            quadratic: (batch, ratios) yᵀPVₖPy.
            information: (batch, ratios, ratios) yᵀPVₖPVₗPy.
        """
        freedom = np.maximum(freedom, 1)
        residual = np.maximum(squares / freedom, 1e-20)  # values arrive with a variance of 1, or constant
        quadratic = quadratic / residual[:, None]
        curvature = information / residual[:, None, None]
        curvature -= quadratic[:, :, None] * quadratic[:, None, :] / freedom[:, None, None]
        deviance = freedom * (1 + np.log(2 * np.pi * residual)) + log_det
        return cls(deviance, trace - quadratic, curvature, residual, quadratic, freedom)


class Evaluation(NamedTuple):
    """A batch of search points, with the deviance there and its derivatives by the points' coordinates."""

    point: np.ndarray  # (batch, coordinates)
    deviance: np.ndarray  # (batch,)
    gradient: np.ndarray  # (batch, coordinates)
    curvature: np.ndarray  # (batch, coordinates, coordinates)
    residual: np.ndarray  # (batch,) the residual variance


@dataclass(frozen=True)
class LikelihoodSurface:
    """A batch of restricted likelihoods, as functions of the search's points (batch, coordinates).

    A point's first coordinate stands for the ratio of the genetic variance to all the rest of the phenotypic variance.
    So it alone fixes the heritability, which makes the profile likelihood of h² easy to compute.
    """

    # Takes positions in the whole batch (count,) and variance ratios (count, ratios).
    derivatives_of: Callable[[np.ndarray, np.ndarray], Derivatives]
    batch_index: np.ndarray  # (batch,) each likelihood's position in the whole batch
    # (terms − 1,) 1 for each term after the first that is part of the phenotypic variance
    phenotypic: np.ndarray
    chunk_size: int  # how many likelihoods are evaluated together; this bounds the memory
    tolerance: float = 1e-7  # the search ends when no coordinate would move further than this
    # (whole batch, strata) the share of the records under each residual variance, if there are several
    all_stratum_shares: np.ndarray | None = None
    field: int | None = None  # the position of the field trend among the terms
    is_costly: bool = False  # whether the likelihood takes too long to trace its profile

    def __getitem__(self, chosen: slice | np.ndarray) -> "LikelihoodSurface":
        return replace(self, batch_index=self.batch_index[chosen])

    @property
    def terms(self) -> int:
        """The number of random terms, without the residual."""
        return len(self.phenotypic) + 1

    @property
    def stratum_shares(self) -> np.ndarray:
        """(batch, sites) the share of the records at each site that has its own residual variance.

        There are no columns if all records have the same residual variance.
        """
        if self.all_stratum_shares is None:
            return np.zeros((len(self.batch_index), 0))
        return self.all_stratum_shares[self.batch_index]

    def ratios(self, point: np.ndarray) -> np.ndarray:
        """Convert search coordinates (batch, coordinates) to variance ratios and field correlations.

        A ratio is a variance over the mean residual variance. The random terms come first, then any sites' residual
        variances, and then any field correlations.
        """
        ratios = np.expm1(point) / _RATIO_SCALE
        if point.shape[1] > self.terms:
            shares = self.stratum_shares
            end = self.terms + shares.shape[1]
            residuals = np.exp(point[:, self.terms : end])
            ratios[:, self.terms : end] = residuals / (residuals * shares).sum(1, keepdims=True)
            ratios[:, end:] = correlation_at(point[:, end:])[0]
        # The first coordinate is relative to all non-genetic variance, so convert it to the residual's unit.
        ratios[:, 0] *= self._non_genetic_variance(ratios)[0]
        return ratios

    def _non_genetic_variance(self, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The phenotypic minus the genetic variance (batch,), over the residual variance, and its gradient.

        The gradient is by the variance ``ratios``. Of a field trend, only the part that neighbours do not share is
        included.
        """
        gradient = np.zeros(ratios.shape)
        gradient[:, 1 : self.terms] = self.phenotypic
        if self.field is not None:
            gradient[:, self.field] = local_share(ratios[:, -2:])
        variance = 1 + (gradient * ratios).sum(1)
        if self.field is not None:
            local_variance = (gradient * ratios)[:, self.field, None]
            gradient[:, -2:] = -2 * ratios[:, -2:] * local_variance / (1 - ratios[:, -2:] ** 2)
        return variance, gradient

    def jacobian(self, point: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        """The derivatives (batch, ratios, coordinates) of the variance ``ratios`` by the coordinates of ``point``."""
        terms = self.terms
        jacobian = np.exp(point)[:, None, :] / _RATIO_SCALE * np.eye(point.shape[1])
        if point.shape[1] > terms:
            shares = self.stratum_shares
            end = terms + shares.shape[1]
            residuals = ratios[:, terms:end]
            centring = np.eye(end - terms) - (residuals * shares)[:, None, :]
            jacobian[:, terms:end, terms:end] = residuals[:, :, None] * centring
            np.einsum("nii->ni", jacobian)[:, end:] = correlation_at(point[:, end:])[1]
        non_genetic, gradient = self._non_genetic_variance(ratios)
        jacobian[:, 0, 0] *= non_genetic
        jacobian[:, 0] += (ratios[:, 0] / non_genetic)[:, None] * (gradient[:, None] @ jacobian)[:, 0]
        return jacobian

    def derivatives_at(self, ratios: np.ndarray) -> Derivatives:
        """The deviances and their derivatives at variance ``ratios`` (batch, ratios), computed chunk by chunk."""
        chunks = [slice(start, start + self.chunk_size) for start in range(0, len(ratios), self.chunk_size)]
        parts = [self.derivatives_of(self.batch_index[chunk], ratios[chunk]) for chunk in chunks]
        return parts[0] if len(parts) == 1 else Derivatives(*map(np.concatenate, zip(*parts, strict=True)))

    def evaluate(self, point: np.ndarray) -> Evaluation:
        """The deviance at ``point`` (batch, coordinates), with its gradient and curvature by the coordinates."""
        ratios = self.ratios(point)
        by_ratios = self.derivatives_at(ratios)
        jacobian = self.jacobian(point, ratios)
        gradient = (by_ratios.gradient[:, None] @ jacobian)[:, 0]
        curvature = jacobian.mT @ by_ratios.curvature @ jacobian
        return Evaluation(point, by_ratios.deviance, gradient, curvature, by_ratios.residual)


def genetic_share(coordinate: np.ndarray) -> np.ndarray:
    """Convert a search point's first coordinate to the genetic share of the phenotypic variance, from 0 to 1."""
    return np.expm1(coordinate) / (np.expm1(coordinate) + _RATIO_SCALE)


def coordinate_of_share(share: float) -> float:
    """Convert the genetic share of the phenotypic variance to a search point's first coordinate."""
    return math.log1p(_RATIO_SCALE * share / (1 - share))


def local_share(correlations: np.ndarray) -> np.ndarray:
    """The share of a field trend's variance that neighbouring plots do not predict.

    ``correlations`` (..., 2) are those of plots one row apart and one column apart. This share is part of the
    phenotypic variance. Otherwise a trend without correlation could absorb the residual, and so raise h².
    """
    return np.asarray((1 - correlations**2).prod(-1))


def correlation_at(coordinate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert a search coordinate to a field correlation, by a logistic curve. Also returns the curve's slope."""
    logistic = 1 / (1 + np.exp(_COORDINATE_OF_HALF - coordinate))
    return _MAX_CORRELATION * logistic, _MAX_CORRELATION * logistic * (1 - logistic)


def coordinate_of_correlation(correlation: np.ndarray) -> np.ndarray:
    """Convert a field correlation to its search coordinate. This is the inverse of :func:`correlation_at`."""
    return _COORDINATE_OF_HALF + np.log(correlation / (_MAX_CORRELATION - correlation))


def initial_point(free: np.ndarray) -> np.ndarray:
    """The point where a REML search starts: small variances for the ``free`` terms (batch, terms), and else zero."""
    return free * np.where(np.arange(free.shape[1]) == 0, 0.7, 0.3)


def minimise_deviance(surface: LikelihoodSurface, start: np.ndarray, free: np.ndarray) -> Evaluation:
    """Minimise each deviance of a batch by damped Newton steps that keep the variances within their bounds.

    Args:
        surface: The batch of likelihoods. Each one stops as soon as it has converged.
        start: (batch, coordinates) the initial points.
        free: (batch, coordinates) which coordinates may move.
    """
    point, deviance, gradient, curvature, residual = surface.evaluate(start.copy())
    damping = np.ones(len(point))
    for _ in range(_MAX_STEPS):
        step = _newton_step(point, gradient, curvature, free) * damping[:, None]
        moving = np.flatnonzero(np.abs(step).max(1) > surface.tolerance)
        if not len(moving):
            break
        tried = surface[moving].evaluate(_step_within_bounds(point[moving], step[moving]))
        rounding = 1e-13 * np.abs(deviance[moving])
        is_better = np.isfinite(tried.deviance) & (tried.deviance <= deviance[moving] + rounding)
        damping[moving] = np.where(is_better, 1, damping[moving] / 4)
        moved = moving[is_better]
        accepted = Evaluation(*(part[is_better] for part in tried))
        curvature[moved] = bfgs_update(
            accepted.curvature, accepted.point - point[moved], accepted.gradient - gradient[moved]
        )
        point[moved] = accepted.point
        deviance[moved] = accepted.deviance
        gradient[moved] = accepted.gradient
        residual[moved] = accepted.residual
    return Evaluation(point, deviance, gradient, curvature, residual)


def variance_standard_errors(surface: LikelihoodSurface, point: np.ndarray, free: np.ndarray) -> np.ndarray:
    """The standard errors (batch, ratios + 1) of the variances at the optimum ``point``, from the average information.

    They are in units of the mean residual variance, whose own error is the last column. Those of a field's
    correlations have no unit. A variance at zero has no error (NaN), and is treated as known for the other errors.
    """
    ratios = surface.ratios(point)
    derivatives = surface.derivatives_at(ratios)
    jacobian = surface.jacobian(point, ratios)
    has_error = free & (point > 0)
    covariance = 2 * generalised_inverse(jacobian.mT @ derivatives.curvature @ jacobian, has_error)

    # The estimate of σ²e changes with the ratios, and also has an independent error of its own.
    strata = slice(surface.terms, surface.terms + surface.stratum_shares.shape[1])
    variances = np.column_stack([ratios, np.ones(len(ratios))])
    variances[:, strata.stop : -1] = 0  # correlations do not scale with σ²e
    freedom = derivatives.freedom[:, None]
    residual_slopes = derivatives.quadratic / freedom
    by_ratios = (
        np.eye(variances.shape[1], point.shape[1]) - variances[:, :, None] * residual_slopes[:, None, :]
    )
    by_point = by_ratios @ jacobian
    squared_errors = ((by_point @ covariance) * by_point).sum(2) + 2 * variances**2 / freedom

    has_error[:, strata] = True
    # A correlation or a residual variance that is at its bound has no error either.
    has_error[:, strata.stop :] &= ratios[:, strata.stop :] < _MAX_CORRELATION - 1e-4
    has_residual = free[:, 0] & (ratios[:, : surface.terms] < _RATIO_WITHOUT_RESIDUAL).all(1)
    is_known = np.column_stack([has_error, has_residual]) & (squared_errors > 0)
    return np.sqrt(np.where(is_known, squared_errors, np.nan))


def generalised_inverse(matrices: np.ndarray, included: np.ndarray) -> np.ndarray:
    """The pseudo-inverses of symmetric ``matrices`` (..., size, size) over the ``included`` rows and columns.

    ``included`` is a mask (..., size). The other rows and columns of the result are 0.
    """
    is_included = included[..., :, None] & included[..., None, :]
    scale = np.sqrt(np.where(included, np.einsum("...ii->...i", matrices), 1).clip(1e-150))
    scale = scale[..., :, None] * scale[..., None, :]
    scaled = np.where(is_included, matrices / scale, np.eye(included.shape[-1]))
    return np.asarray(is_included * np.linalg.pinv(scaled, 1e-10, hermitian=True) / scale)


def profile_genetic_share(
    surface: LikelihoodSurface, optimum: np.ndarray, free: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The profile-likelihood interval of the genetic share of the variance, and the test that the share is zero.

    The interval contains the shares that a likelihood-ratio test would not reject.

    Args:
        surface: The batch of likelihoods.
        optimum: (batch, coordinates) the points of least deviance.
        free: (batch, coordinates) which coordinates were estimated.
        level: The confidence level, such as 0.95.

    Returns:
        The lower and upper bounds (2, batch), and the p-values (batch,).
    """
    surface = replace(surface, tolerance=surface.tolerance ** (3 / 4))  # the deviance is flat at an optimum
    other_free = free & (np.arange(free.shape[1]) > 0)
    best = surface.evaluate(optimum)
    critical = NormalDist().inv_cdf((1 + level) / 2)
    if surface.is_costly:  # such a trial is large, so its profile is nearly a parabola
        has_error = free & ((optimum > 0) | ~other_free)
        standard_error = np.sqrt(2 * generalised_inverse(best.curvature, has_error)[:, 0, 0])
        ends = optimum[:, 0] + critical * standard_error * np.array([[-1], [1]])
        p = boundary_p_value((optimum[:, 0] / standard_error.clip(1e-300)) ** 2)
        return genetic_share(ends.clip(0, MAX_COORDINATE)), p

    rise_at_zero = deviance_without(surface, optimum, free, 0) - best.deviance
    lower = _profile_bound(
        surface, best, other_free, critical, sought=rise_at_zero > critical**2, direction=-1
    )
    upper = _profile_bound(surface, best, other_free, critical, sought=free[:, 0], direction=1)
    return genetic_share(np.array([lower, upper])), boundary_p_value(rise_at_zero)


def _profile_bound(
    surface: LikelihoodSurface,
    best: Evaluation,
    other_free: np.ndarray,
    critical: float,
    sought: np.ndarray,
    direction: int,
) -> np.ndarray:
    """One end (batch,) of the profile-likelihood interval of the genetic share, as a search coordinate.

    It is the value of the first coordinate at which the deviance has risen by ``critical``². Newton's method runs on
    the square root of that rise, which is nearly linear, and is kept inside a bracket.

    Args:
        surface: The batch of likelihoods.
        best: Their optimum.
        other_free: (batch, coordinates) the coordinates that are optimised again at each value of the first.
        critical: The normal quantile of the confidence level.
        sought: (batch,) where to look for the bound. Elsewhere the result is 0.
        direction: −1 for the lower bound, and 1 for the upper.
    """
    bound = np.zeros(len(sought))
    first_step = np.minimum(critical * np.sqrt(2 / np.maximum(best.curvature[:, 0, 0], 1e-9)), 1.5)
    active = np.flatnonzero(sought)
    point = best.point[active]
    inside = best.point[active, 0]
    outside = np.full(len(active), MAX_COORDINATE if direction > 0 else 0.0)
    guess = inside + direction * first_step[active]
    for _ in range(_MAX_PROFILE_STEPS):
        if not len(active):
            break
        is_in_bracket = (guess - inside) * (guess - outside) < 0
        point[:, 0] = np.where(is_in_bracket, guess, (inside + outside) / 2)
        profiled = minimise_deviance(surface[active], point, other_free[active])
        coordinate = profiled.point[:, 0]
        bound[active] = coordinate
        root = np.sqrt(np.maximum(profiled.deviance - best.deviance[active], 0))
        inside = np.where(root < critical, coordinate, inside)
        outside = np.where(root < critical, outside, coordinate)
        with np.errstate(divide="ignore", invalid="ignore"):
            guess = coordinate + (critical - root) * 2 * root / profiled.gradient[:, 0]
        goes_on = (np.abs(root - critical) > 2 * surface.tolerance) & (np.abs(outside - inside) > 1e-6)
        active, point, inside, outside, guess = (
            values[goes_on] for values in (active, profiled.point, inside, outside, guess)
        )
    return bound


def deviance_without(
    surface: LikelihoodSurface, optimum: np.ndarray, free: np.ndarray, *terms: int
) -> np.ndarray:
    """The least deviance (batch,) when the variances at the positions ``terms`` are held at zero."""
    is_other = ~np.isin(np.arange(free.shape[1]), terms)
    return minimise_deviance(surface, optimum * is_other, free & is_other).deviance


def boundary_p_value(deviance_rise: np.ndarray) -> np.ndarray:
    """The p-values of likelihood-ratio tests that a variance is zero, from the rise of the deviance without it.

    Zero is the boundary of a variance, so the p-value is half that of χ²₁ (Self and Liang 1987).
    """
    return np.array([math.erfc(math.sqrt(rise / 2)) / 2 if rise > 1e-9 else 1.0 for rise in deviance_rise])


def _newton_step(
    point: np.ndarray, gradient: np.ndarray, curvature: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """A damped Newton step (batch, coordinates). A coordinate that its gradient pushes against a bound stays there.

    ``gradient`` and ``curvature`` are the deviance's at ``point``. ``free`` marks the coordinates that may move.
    """
    free = free & ~((point <= 0) & (gradient >= 0)) & ~((point >= MAX_COORDINATE) & (gradient <= 0))
    slope = gradient * free
    # The damping keeps a step under about 3 where the likelihood is flat, and vanishes at the optimum.
    diagonal = np.maximum(np.einsum("nii->ni", curvature), 0) * (1 + 1e-9) + np.abs(slope).sum(1)[:, None] / 6
    scale = np.sqrt(diagonal + 1e-12)
    scaled = np.clip(curvature / scale[:, :, None] / scale[:, None, :], -1 + 1e-9, 1 - 1e-9)
    scaled *= free[:, :, None] & free[:, None, :]
    np.einsum("nii->ni", scaled)[:] = 1
    return -np.linalg.solve(scaled, (slope / scale)[..., None])[..., 0] / scale


def _step_within_bounds(point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The points after ``step``, which is cut short where a positive variance would first reach zero."""
    crosses_zero = (point > 0) & (point + step < 0)
    allowed = np.divide(point, -step, out=np.ones_like(point), where=crosses_zero)
    fraction = allowed.min(1, keepdims=True)
    return np.where(
        crosses_zero & (allowed == fraction), 0, np.clip(point + fraction * step, 0, MAX_COORDINATE)
    )


def bfgs_update(curvature: np.ndarray, step: np.ndarray, gradient_change: np.ndarray) -> np.ndarray:
    """Correct curvatures (batch, size, size) by how the gradient changed over the last short ``step`` (batch, size).

    The average information alone converges slowly in small trials.
    """
    predicted_change = (curvature @ step[..., None])[..., 0]
    predicted = (predicted_change * step).sum(1)
    observed = (gradient_change * step).sum(1)
    is_usable = (predicted > 0) & (observed > 0) & (np.abs(step).max(1) < 0.5)

    def rank_one(change: np.ndarray, divisor: np.ndarray) -> np.ndarray:
        return change[:, :, None] * change[:, None, :] / np.where(is_usable, divisor, np.inf)[:, None, None]

    return curvature + rank_one(gradient_change, observed) - rank_one(predicted_change, predicted)
