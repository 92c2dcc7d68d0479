"""The joint REML fit of several traits, with an unstructured covariance matrix between the traits in every term.

Each covariance matrix is searched as its symmetric square root. It may then become singular, and the order of the
traits does not matter. The curvature of the deviance is approximated by the average information.

Few families cannot support many covariances. So a prior may pull each term's matrix towards one that has the traits'
own variances and part of their phenotypic correlations (compare Meyer and Kirkpatrick 2010, Genetics 185: 1097).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from hsinet.breeding.covariances import MAX_KNOTS, Field, RandomTerm, indicators
from hsinet.breeding.elimination import TooLarge
from hsinet.breeding.equations import (
    EquationLayout,
    Equations,
    LikelihoodSums,
    Parameters,
    Solution,
    rotated_sums_function,
    symmetric_basis,
    to_solution,
)
from hsinet.breeding.family_model import Estimates
from hsinet.breeding.mixed_model import (
    GROUP_ROLES,
    INITIAL_CORRELATION,
    MixedModel,
    Predictions,
    SeparateFit,
    TrialFit,
    centre_and_spread,
)
from hsinet.breeding.search import bfgs_update, coordinate_of_correlation, correlation_at, generalised_inverse

# Past these limits, a joint fit would take too much time or memory.
MAX_TRAITS = 24
MAX_PARAMETERS = 1_500  # variances and covariances
MAX_WORKING_VALUES = 200_000_000  # records × traits × parameters; 1.6 GB
USUAL_SHRINKAGE = 2.0  # the prior's weight under ``shrinkage=auto``, in groups for each trait
# In groups for each genetic covariance. Below the first, ``auto`` always uses the prior. Below the second, it does so
# if a genetic correlation comes out as ±1.
_FEW_GROUPS = 12
_MANY_GROUPS = 50
# The prior expects the phenotypic correlation matrix to this power. That makes 0.5 into 0.37, and 0.98 into 0.92.
_TARGET_POWER = 0.7
# The next two are in units of each trait's phenotypic variance.
_VARIANCE_FLOOR = 1e-6  # is added to each variance, since the equations divide by it
_MIN_INITIAL_VARIANCE = 0.02  # a square root that starts at zero could not move
_MAX_STEPS = 200  # of Newton's method; a guard against a search that does not converge
_COSTLY_EQUATIONS = 3_000  # core equations × traits; a larger search stops at a looser tolerance
_MAX_STEP_LENGTH = 0.5  # in an entry of a square root; a correlation's coordinate may move 4 times as far
# In standard errors. Removing the prior by one Newton step can overshoot where a term has few levels.
_MAX_PRIOR_CORRECTION = 0.7


def fit_jointly(
    model: MixedModel,
    values: np.ndarray,
    per_group: np.ndarray | None = None,
    shrinkage: float | str = "auto",
    given: "Mapping[str, np.ndarray] | Covariances | None" = None,
    separate: SeparateFit | None = None,
) -> "JointFit":
    """Fit several traits together by REML, with covariances between them in every term.

    If no trait has replicates or relatives, all variance counts as genetic.

    Args:
        model: The trial's terms.
        values: (records, traits), NaN where missing. Only the values of one record share a residual.
        per_group: (families, more traits) further traits with one value for each group. Their model has a mean, the
            group's genetic and population effects, and a residual.
        shrinkage: The weight of a prior that makes the covariances more stable, as a number of groups (families) for
            each trait; 0 for plain REML. ``auto`` is 0 where there are many groups.
        given: Covariances to use instead of estimating them. Either a :class:`Covariances`, or matrices by the name
            of the term, including ``residual``. A term that is left out is 0, and ``rho`` holds a field's two
            correlations.
        separate: The separate fit of ``values``, if the caller has it already.
    """
    values = model.pad_records(values)
    per_group = np.zeros((model.design.families, 0)) if per_group is None else per_group
    traits = values.shape[1] + per_group.shape[1]
    lazy_separate = _LazySeparateFit(model, values, separate)
    model = _limit_field_knots(model, traits)
    layout = _joint_layout(model, traits, per_group.shape[1] > 0)
    all_values = values
    if per_group.shape[1]:
        all_values = np.full((layout.matrix.shape[0], traits), np.nan)
        all_values[: len(values), : values.shape[1]] = values
        all_values[len(values) :, values.shape[1] :] = per_group
    centre, spread = centre_and_spread(all_values)

    if isinstance(given, Covariances):
        start = given
    elif given is not None:
        start = _given_covariances(model, layout, given)
    else:
        start = _initial_covariances(model, lazy_separate.fit, spread, layout.strata)
    # Each trait is fitted in units of its phenotypic standard deviation.
    pooled = start.pooled(_stratum_shares(layout, all_values))
    unit = np.sqrt(np.einsum("k,kii->i", model.phenotypic_weights, pooled))
    unit = np.where(unit > 0, unit, np.where(spread > 0, spread, 1))
    equations = Equations(layout, ((all_values - centre) / unit)[:, None])
    search = CovarianceSearch(equations, start.scaled(1 / unit))
    if given is None:
        family = model.design.family
        correlations = _phenotypic_correlations(
            np.column_stack([lazy_separate.fit.adjusted_values(), per_group[family[family >= 0]]])
        )
        has_heritability = np.r_[lazy_separate.fit.estimable, np.zeros(per_group.shape[1], bool)]
        groups_per_covariance = model.design.families / (traits * (traits + 1) / 2)
        if shrinkage == "auto":
            weight = USUAL_SHRINKAGE if groups_per_covariance < _FEW_GROUPS else 0.0
        else:
            weight = float(shrinkage)
        search.run(weight * traits, correlations, has_heritability)
        # Plain REML gave a singular genetic covariance matrix, so search again with the prior.
        if shrinkage == "auto" and not weight and groups_per_covariance < _MANY_GROUPS and search.is_singular:
            search = CovarianceSearch(equations, start.scaled(1 / unit))
            search.run(USUAL_SHRINKAGE * traits, correlations, has_heritability)
    return JointFit(model, lazy_separate, search, centre, unit, np.arange(traits))


def refuse_too_large(model: MixedModel, traits: int) -> None:
    """Raise :class:`TooLarge`, before anything is fitted, if the model cannot fit so many traits together."""
    _joint_layout(_limit_field_knots(model, traits), traits, False)


class Covariances(NamedTuple):
    """The parameters of a joint fit: each term's covariance matrix between traits, and the field's correlations."""

    matrices: np.ndarray  # (terms + strata, traits, traits), the residuals' last
    has_term: np.ndarray  # (terms + strata, traits) which traits have each term; other rows and columns are 0
    correlations: np.ndarray  # (2,) of the field, or (0,)

    def scaled(self, factors: np.ndarray) -> "Covariances":
        """The covariances after each trait's values are multiplied by its entry in ``factors`` (traits,)."""
        return self._replace(matrices=self.matrices * np.outer(factors, factors))

    def pooled(self, shares: np.ndarray) -> np.ndarray:
        """The covariance matrices (terms + 1, traits, traits), with the sites' residual matrices averaged into one.

        ``shares`` (strata, traits) is the share of each trait's values in each stratum (a site with its own residual).
        """
        roots = np.sqrt(shares)
        residual = np.einsum("sa,sab,sb->ab", roots, self.matrices[-len(shares) :], roots)
        return np.concatenate([self.matrices[: -len(shares)], residual[None]])


class _LazySeparateFit:
    """Holds the separate fit of each trait, and computes it only when it is first needed."""

    def __init__(self, model: MixedModel, values: np.ndarray, fit: SeparateFit | None) -> None:
        self._model = model
        self.values = values
        self._fit = fit

    @property
    def fit(self) -> SeparateFit:
        """The REML fit of each trait alone."""
        if self._fit is None:
            self._fit = self._model.fit(self.values)
        return self._fit


def _limit_field_knots(model: MixedModel, traits: int) -> MixedModel:
    """The model with a coarser grid in its field trend, if grid points (knots) × traits would exceed ``MAX_KNOTS``."""
    field = model.field
    if field is None or field.size * traits <= MAX_KNOTS:
        return model
    coarser = RandomTerm.from_field(Field(field.site, field.positions, MAX_KNOTS // traits))
    return replace(model, random=tuple(coarser if term.field else term for term in model.random))


def _joint_layout(model: MixedModel, traits: int, has_group_records: bool) -> EquationLayout:
    """The layout of the equations for fitting ``traits`` traits together. Raises :class:`TooLarge` past the limits.

    With ``has_group_records``, one record is appended for each group, for traits with one value per group. The
    first block's effect serves as the mean of those records.
    """
    fixed = model.fixed
    terms = list(model.random)
    stratum = model.stratum
    parameters = (len(terms) + stratum.max() + 1) * traits * (traits + 1) // 2
    if (
        traits > MAX_TRAITS
        or parameters > MAX_PARAMETERS
        or len(stratum) * traits * parameters > MAX_WORKING_VALUES
    ):
        raise TooLarge(
            f"{traits} traits on {len(stratum):,} records, with {parameters:,} variances and covariances, are too "
            f"many to fit together. The limits are {MAX_TRAITS} traits, {MAX_PARAMETERS:,} variances and "
            f"covariances, and {MAX_WORKING_VALUES:,} for traits × records × covariances. Name fewer traits, or set "
            "traits=separate."
        )
    if has_group_records:
        design = model.design
        first_code = np.zeros(design.families, int)
        fixed = sparse.vstack([fixed, indicators(first_code, fixed.shape[1])], "csr")
        stratum = np.r_[stratum, first_code]
        for index, term in enumerate(terms):
            rows = sparse.csr_array((design.families, term.size))
            if term.role == "genetic":
                rows = model.group_weights
            elif term.role in GROUP_ROLES:
                rows = model.mean_levels(term.role, design.family, design.families)
            terms[index] = replace(term, weights=sparse.vstack([term.incidence, rows], "csr"))
    layout = EquationLayout(fixed, model.design.blocks, terms, stratum, traits)
    _ = layout.plan  # raises TooLarge now, before any trait is fitted
    return layout


def _stratum_shares(layout: EquationLayout, values: np.ndarray) -> np.ndarray:
    """(strata, traits) the share of each trait's known ``values`` (records, traits) in each residual stratum.

    A stratum is a site with its own residual variance, or the whole trial if there is only one such variance.
    """
    counts = indicators(layout.stratum, layout.strata).T @ ~np.isnan(values)
    return np.asarray(counts / counts.sum(0).clip(1))


def _given_covariances(
    model: MixedModel, layout: EquationLayout, given: Mapping[str, np.ndarray]
) -> Covariances:
    """Convert covariance matrices that are ``given`` by the names of their terms to :class:`Covariances`."""
    zeros = np.zeros((layout.traits, layout.traits))
    names = [term.name for term in model.random] + ["residual"] * layout.strata
    unknown = set(given) - {*names, "rho"}
    if unknown:
        raise ValueError(f"The model has no term {unknown.pop()!r}.")
    matrices = np.array([zeros + given.get(name, zeros) for name in names])
    correlations = np.asarray(given.get("rho", np.full(layout.correlations, INITIAL_CORRELATION)), float)
    return Covariances(matrices, np.einsum("kii->ki", matrices) > 0, correlations)


def _initial_covariances(model: MixedModel, fit: SeparateFit, spread: np.ndarray, strata: int) -> Covariances:
    """The covariances from which a multi-trait search starts: diagonal, with the variances of the separate ``fit``.

    The result also says which random terms each trait has. ``spread`` (traits,) holds the standard deviations of the
    fit's traits, and then of those with one value for each group. ``strata`` is the number of residual variances.
    """
    terms = len(model.random)
    count = len(fit.residual)
    variances = np.zeros((terms + strata, len(spread)))
    has_term = np.zeros(variances.shape, bool)
    variances[:terms, :count] = fit.variances[:, :-1].T
    has_term[:terms, :count] = fit.estimated[:, :-1].T
    variances[terms:, :count] = np.nan_to_num(fit.site_residuals[0].T) if strata > 1 else fit.residual
    has_term[terms:, :count] = variances[terms:, :count] > 0

    # For a trait with one value for each group, the variance is divided equally among the terms that it can have.
    is_group_term = np.array([term.role in GROUP_ROLES for term in model.random])
    has_independent_groups = model.term_index("specific") is not None or (
        model.group_is == "family" and not model.related
    )
    has_term[:terms, count:] = is_group_term[:, None]
    has_term[terms, count:] = not has_independent_groups
    unreplicated = np.flatnonzero(~fit.estimable)
    has_term[0, unreplicated] = True
    has_term[terms:, unreplicated] &= fit.estimable.any() or bool(model.assumed_share)
    totals = np.r_[fit.phenotypic_variance, spread[count:] ** 2]
    for trait in [*unreplicated, *range(count, len(spread))]:
        parts = has_term[:terms, trait].sum() + has_term[terms:, trait].any()
        variances[:, trait] = has_term[:, trait] * totals[trait] / parts
    has_term &= totals > 1e-12 * spread**2
    has_term &= spread > 0

    matrices = (variances * has_term)[:, :, None] * np.eye(len(spread))
    correlations = np.zeros(0)
    if model.field:
        # Average the traits' field correlations, with more weight for a trait with a stronger trend.
        weights = fit.variance("field") / fit.residual.clip(1e-300) + 1e-9
        correlations = np.average(fit.field_correlations, 0, weights).clip(0.3 * model.field.has_axis, 0.95)
    return Covariances(matrices, has_term, correlations)


def _phenotypic_correlations(values: np.ndarray) -> np.ndarray:
    """A positive definite correlation matrix (traits, traits) of ``values`` (records, traits), which may have NaN.

    Each correlation comes from the records that have both traits, and is shrunk towards 0 where those are few.
    """
    known = ~np.isnan(values)
    pairs = known.T.astype(float) @ known
    pairwise = np.nan_to_num(pd.DataFrame(values).corr(min_periods=3).to_numpy())
    correlations = pairwise * pairs / (pairs + 2)
    np.fill_diagonal(correlations, 1)
    eigenvalues, vectors = np.linalg.eigh(correlations)
    # Pairwise correlations can give negative eigenvalues, so raise the smallest ones above zero.
    positive = eigenvalues.clip(max(0.002, -eigenvalues[0]))
    return covariance_to_correlation((vectors * positive) @ vectors.T)


def covariance_to_correlation(covariances: np.ndarray) -> np.ndarray:
    """Convert covariance matrices (..., traits, traits) to correlations. A trait without variance gets NaN."""
    deviations = np.sqrt(np.einsum("...ii->...i", covariances))
    scale = deviations[..., :, None] * deviations[..., None, :]
    return np.asarray((covariances / np.where(scale > 0, scale, np.nan)).clip(-1, 1))


class Deviance(NamedTuple):
    """A deviance (−2 × log likelihood) or a penalty, with its gradient and curvature by the parameters."""

    deviance: float
    gradient: np.ndarray
    curvature: np.ndarray


class CovarianceSearch:
    """The REML search for the covariances of standardised traits. ``covariances`` holds the best ones found so far.

    Its *parameters* are the upper triangles of the covariance matrices, followed by the field's correlations. Until
    :meth:`run` is called, the covariances are those of ``start``.
    """

    def __init__(self, equations: Equations, start: Covariances) -> None:
        self.equations = equations
        self.covariances = start
        self.basis = symmetric_basis(equations.layout.traits)
        self._upper = np.triu_indices(equations.layout.traits)
        self._has_pair = start.has_term[:, :, None] & start.has_term[:, None, :]
        self.free = np.r_[self._has_pair[:, *self._upper].ravel(), np.ones(len(start.correlations), bool)]
        self.was_run = False
        self.shrinkage = 0.0  # the prior's weight
        self._target_precisions = np.zeros(start.matrices.shape)
        self._likelihood: Deviance | None = None

    @property
    def likelihood(self) -> Deviance:
        """The deviance and its derivatives at the current ``covariances``, without the prior."""
        if self._likelihood is None:
            self._likelihood = self._evaluate(self.covariances)
        return self._likelihood

    @property
    def is_singular(self) -> bool:
        """Whether the genetic covariance matrix is singular, as it is with a genetic correlation of ±1."""
        has_term = self.covariances.has_term[0]
        genetic = self.covariances.matrices[0][np.ix_(has_term, has_term)]
        return bool((np.linalg.eigvalsh(genetic) < 100 * _VARIANCE_FLOOR).any())

    def parameters(self, covariances: Covariances) -> Parameters:
        """Convert ``covariances`` to the positive definite batch of one that the equations take."""
        layout = self.equations.layout
        matrices = covariances.matrices + _VARIANCE_FLOOR * np.eye(layout.traits)
        terms, residuals = np.split(matrices[None], [len(layout.terms)], axis=1)
        return Parameters(terms, residuals, covariances.correlations[None])

    def run(self, shrinkage: float, phenotypic: np.ndarray, has_heritability: np.ndarray) -> None:
        """Search for the covariances between traits by damped Newton steps, and store the best in ``covariances``.

        The search minimises the REML deviance plus the prior's penalty.

        Args:
            shrinkage: The prior's weight, as a number of groups (families); 0 for no prior.
            phenotypic: The traits' correlations (traits, traits), from which the search starts.
            has_heritability: (traits,) whether the starting genetic variance is an estimate, and not a placeholder.
        """
        self.was_run = True
        start = self.covariances
        variances = np.einsum("kii->ki", start.matrices)
        self.covariances = start._replace(
            matrices=self._covariance_matrices(variances.clip(_MIN_INITIAL_VARIANCE), phenotypic)
        )
        if shrinkage:
            self._set_prior(shrinkage, variances, phenotypic, has_heritability)
        eigenvalues, vectors = np.linalg.eigh(self.covariances.matrices)
        roots = (vectors * np.sqrt(eigenvalues.clip(0))[:, None, :]) @ vectors.mT * self._has_pair
        point = np.r_[roots[:, *self._upper].ravel(), coordinate_of_correlation(start.correlations)]
        value, gradient, curvature = self._penalised_deviance(point, self.covariances, self.likelihood)
        limits = (
            np.where(np.arange(len(point)) < len(point) - len(start.correlations), 1, 4) * _MAX_STEP_LENGTH
        )
        tolerance = 1e-3 if shrinkage else 1e-6  # of the deviance
        if len(self.equations.layout.plan.core) * len(phenotypic) > _COSTLY_EQUATIONS:
            tolerance = 0.05  # the estimates are then within a quarter of a standard error of the best
        damping = 0.0
        for _ in range(_MAX_STEPS):
            step = self._newton_step(gradient, curvature, damping, limits)
            expected_gain = -gradient @ step / 2
            if expected_gain < tolerance:
                break
            covariances = self._covariances_at(point + step)
            likelihood = self._evaluate(covariances)
            tried = self._penalised_deviance(point + step, covariances, likelihood)
            if not tried.deviance <= value:  # worse, or NaN
                damping = max(8 * damping, 0.02)
                continue
            damping /= 10
            curvature = tried.curvature
            # After a short step, the gradient's change improves the approximate curvature.
            if np.abs(step).max() < 0.1:
                curvature = bfgs_update(curvature[None], step[None], (tried.gradient - gradient)[None])[0]
            point = point + step
            value = tried.deviance
            gradient = tried.gradient
            self.covariances = covariances
            self._likelihood = likelihood

    @cached_property
    def posterior_covariance(self) -> np.ndarray:
        """The error covariance (parameters, parameters) of the estimates, from the likelihood and the prior."""
        curvature = self.likelihood.curvature + self._penalty(self.covariances).curvature
        return 2 * generalised_inverse(curvature, self.free)

    @cached_property
    def sampling_covariance(self) -> np.ndarray:
        """The error covariance (parameters, parameters) of the estimates, from the likelihood alone.

        A variance at zero is treated as known exactly, and so are its covariances.
        """
        has_variance = np.einsum("kii->ki", self.covariances.matrices) > _VARIANCE_FLOOR
        is_interior = (has_variance[:, :, None] & has_variance[:, None, :])[:, *self._upper].ravel()
        included = self.free & self._append_correlations(is_interior, True)
        return 2 * generalised_inverse(self.likelihood.curvature, included)

    @cached_property
    def unconstrained_covariance(self) -> np.ndarray:
        """The parameters' error covariance from the likelihood alone, where a variance at zero also has an error."""
        return 2 * generalised_inverse(self.likelihood.curvature, self.free)

    @cached_property
    def standard_errors(self) -> np.ndarray:
        """(parameters,) the estimates' standard errors; NaN for a parameter that the data cannot identify."""
        covariance = self.sampling_covariance
        # For an identified parameter, the pseudo-inverse times the curvature has 1 on the diagonal.
        is_estimable = np.einsum("ij,ji->i", covariance, self.likelihood.curvature) / 2 > 1 - 1e-3
        return np.where(is_estimable, np.sqrt(covariance.diagonal().clip(0)), np.nan)

    def as_matrices(self, parameters: np.ndarray) -> np.ndarray:
        """Unpack a vector of upper triangles into symmetric matrices (random terms + residuals, traits, traits)."""
        count = len(self._has_pair)
        matrices = np.zeros(self._has_pair.shape)
        entries = parameters[: count * len(self.basis)].reshape(count, -1)
        matrices[:, *self._upper] = matrices[:, *self._upper[::-1]] = entries
        return matrices

    def _append_correlations(self, entries: np.ndarray, value: float) -> np.ndarray:
        """Extend a vector of covariance ``entries`` to all parameters, with ``value`` for each field correlation."""
        return np.r_[entries, np.full(len(self.covariances.correlations), value)]

    def _covariance_matrices(self, variances: np.ndarray, correlations: np.ndarray) -> np.ndarray:
        """Build covariance matrices (terms + strata, traits, traits) from ``variances`` and ``correlations``.

        Entries are 0 for the traits that lack a term.
        """
        deviations = np.sqrt(variances)
        return np.asarray(deviations[:, :, None] * correlations * deviations[:, None, :] * self._has_pair)

    def _set_prior(
        self, shrinkage: float, variances: np.ndarray, phenotypic: np.ndarray, has_heritability: np.ndarray
    ) -> None:
        """Set the weight and the target matrices of the Wishart prior on each term's covariances.

        The targets' variances are a little above the separate estimates, since some of those are 0 by chance. Their
        correlations are a weakened form of the ``phenotypic`` ones.

        Args:
            shrinkage: The prior's weight, as a number of groups (families).
            variances: (terms + strata, traits) the separate estimates.
            phenotypic: (traits, traits) the traits' phenotypic correlations.
            has_heritability: (traits,) which traits' variances may be averaged with those of correlated traits.
        """
        information = np.einsum("kii->ki", self.as_matrices(self.likelihood.curvature.diagonal()))
        squared_errors = (2 / information.clip(1e-300)).clip(max=1)
        variances = np.sqrt(variances**2 + squared_errors / 4)
        # Traits that correlate closely have much the same heritability. So their variances are averaged.
        # Otherwise the noise in their separate estimates would look like a genetic contrast between them.
        terms = len(self.equations.layout.terms)
        may_pool = np.outer(has_heritability, has_heritability) | np.eye(len(phenotypic), dtype=bool)
        weights = phenotypic**2 * may_pool * self._has_pair[:terms]
        variances[:terms] = (weights @ variances[:terms, :, None])[..., 0] / weights.sum(2).clip(1)
        eigenvalues, vectors = np.linalg.eigh(phenotypic)
        correlations = np.tile(phenotypic, (len(variances), 1, 1))
        correlations[:terms] = covariance_to_correlation((vectors * eigenvalues**_TARGET_POWER) @ vectors.T)
        targets = self._covariance_matrices(variances, correlations)
        self.shrinkage = shrinkage
        self._target_precisions = self._inverses(targets)[0]

    def _inverses(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse and the log determinant of each term's covariance matrix, over the traits that have the term."""
        identity = np.eye(matrices.shape[1])
        matrices = np.where(self._has_pair, matrices + _VARIANCE_FLOOR * identity, identity)
        return np.linalg.inv(matrices) * self._has_pair, np.linalg.slogdet(matrices)[1]

    @cached_property
    def _sums_function(self) -> Callable[[Parameters], LikelihoodSums]:
        """The function from covariances to likelihood sums. A search uses the fast rotation where that is possible."""
        equations = self.equations

        def from_equations(parameters: Parameters) -> LikelihoodSums:
            return equations.sums(equations.solve(np.zeros(1, int), parameters))

        from_rotation = rotated_sums_function(equations) if self.was_run else None
        return from_rotation or from_equations

    def _evaluate(self, covariances: Covariances) -> Deviance:
        """The REML deviance at ``covariances``, with its gradient and average information, without the prior."""
        sums = self._sums_function(self.parameters(covariances))
        deviance = sums.log_det + sums.squares + sums.freedom * np.log(2 * np.pi)
        return Deviance(deviance[0], (sums.trace - sums.quadratic)[0], sums.information[0])

    def _penalty(self, covariances: Covariances) -> Deviance:
        """The prior's penalty on the deviance, with its derivatives.

        It is ``weight · (tr(T⁻¹G) − log|G|)``, summed over each covariance matrix G and its target T.
        """
        inverses, log_dets = self._inverses(covariances.matrices)
        value = self.shrinkage * ((self._target_precisions * covariances.matrices).sum() - log_dets.sum())
        flat_basis = self.basis.reshape(len(self.basis), -1)
        gradient = self.shrinkage * (
            (self._target_precisions - inverses).reshape(len(inverses), -1) @ flat_basis.T
        )
        hessians = (inverses[:, None] @ self.basis @ inverses[:, None]).reshape(
            len(inverses), *flat_basis.shape
        ) @ flat_basis.T
        correlation_block = np.zeros((len(covariances.correlations),) * 2)
        curvature = linalg.block_diag(*(self.shrinkage * hessians), correlation_block)
        return Deviance(value, self._append_correlations(gradient.ravel(), 0), curvature)

    def _covariances_at(self, point: np.ndarray) -> Covariances:
        """Convert a search ``point``, which holds the square roots of the covariance matrices, to covariances."""
        roots = self.as_matrices(point)
        correlations = correlation_at(point[len(roots) * len(self.basis) :])[0]
        return Covariances(roots @ roots, self.covariances.has_term, correlations)

    def _penalised_deviance(
        self, point: np.ndarray, covariances: Covariances, likelihood: Deviance
    ) -> Deviance:
        """The deviance plus the prior's penalty at a search ``point``, with derivatives by the point's coordinates.

        ``covariances`` are those at the point, and ``likelihood`` is their deviance without the prior.
        """
        penalty = self._penalty(covariances)
        gradient = (likelihood.gradient + penalty.gradient) * self.free
        roots = self.as_matrices(point)
        halves = roots[:, None] @ self.basis
        jacobians = (halves + halves.mT)[..., *self._upper].mT
        correlation_slopes = np.diag(correlation_at(point[len(roots) * len(self.basis) :])[1])
        jacobian = linalg.block_diag(*jacobians, correlation_slopes)
        curvature = jacobian.T @ (likelihood.curvature + penalty.curvature) @ jacobian
        # Squaring the roots adds a curvature of its own. Its positive part brings a variance to zero in a few steps.
        by_cell = self.as_matrices(gradient) * (1 + np.eye(roots.shape[1])) / 2
        eigenvalues, vectors = np.linalg.eigh(by_cell)
        positive_part = (vectors * eigenvalues.clip(0)[:, None, :]) @ vectors.mT
        flat_basis = self.basis.reshape(len(self.basis), -1)
        squaring_curvature = (
            2 * (positive_part[:, None] @ self.basis).reshape(len(roots), *flat_basis.shape) @ flat_basis.T
        )
        curvature += linalg.block_diag(*squaring_curvature, 0 * correlation_slopes)
        return Deviance(likelihood.deviance + penalty.deviance, gradient @ jacobian, curvature)

    def _newton_step(
        self, gradient: np.ndarray, curvature: np.ndarray, damping: float, limits: np.ndarray
    ) -> np.ndarray:
        """A damped Newton step (parameters,), in which no coordinate moves further than its entry in ``limits``.

        The damping shortens the step where the likelihood is flat, and vanishes at the optimum.
        """
        free = np.flatnonzero(self.free)
        matrix = curvature[np.ix_(free, free)]
        added = (
            np.abs(matrix.diagonal()) * (damping + 1e-9)
            + (1 + damping) * np.abs(gradient / limits)[free]
            + 1e-6
        )
        eigenvalues, vectors = np.linalg.eigh((matrix + matrix.T) / 2 + np.diag(added))
        step = np.zeros(len(gradient))
        step[free] = -vectors @ (gradient[free] @ vectors / np.abs(eigenvalues).clip(1e-6))
        return np.asarray(step / max(1, np.abs(step / limits).max()))


class _LazySolution:
    """The covariances and effects at the end of a search, in the units of the values, computed when first needed."""

    def __init__(self, search: CovarianceSearch, centre: np.ndarray, unit: np.ndarray) -> None:
        self._search = search
        self._centre = centre
        self._unit = unit

    @cached_property
    def shares(self) -> np.ndarray:
        """(strata, traits) the share of each trait's values in each residual stratum."""
        equations = self._search.equations
        return _stratum_shares(equations.layout, np.where(equations.known[:, 0], 0, np.nan))

    @cached_property
    def all_covariances(self) -> Covariances:
        """The estimated covariances in the traits' units. A variance below the numerical floor is set to exactly 0."""
        covariances = self._search.covariances
        has_variance = np.einsum("kii->ki", covariances.matrices) > _VARIANCE_FLOOR
        matrices = covariances.matrices * has_variance[:, :, None] * has_variance[:, None, :]
        return covariances._replace(matrices=matrices).scaled(self._unit)

    @cached_property
    def solution(self) -> Solution:
        """The solved effects, with how they would change under the errors of the estimated covariances."""
        search = self._search
        equations = self._search.equations
        terms = len(equations.layout.terms)
        solved = equations.solve(np.zeros(1, int), search.parameters(search.covariances))
        has_term = np.vstack(
            [self.all_covariances.has_term[:terms], self.all_covariances.has_term[terms:].any(0)]
        )
        solution = to_solution(
            equations, solved, self._centre, self._unit, self.all_covariances.pooled(self.shares), has_term
        )
        deviations = np.zeros((len(solution.effects), 1))
        if search.was_run:
            eigenvalues, vectors = np.linalg.eigh(search.posterior_covariance)
            slopes = equations.effect_derivatives(solved).reshape(len(deviations), -1)
            deviations = solution.error_scale[:, None] * (slopes @ (vectors * np.sqrt(eigenvalues.clip(0))))
        return replace(solution, effect_deviations=deviations)


class JointFit(TrialFit):
    """The fit of several traits together, with covariances between them.

    Its batch is the traits at the positions ``trait_index``. Indexing it gives the same fit, showing fewer traits.
    """

    def __init__(
        self,
        model: MixedModel,
        separate: _LazySeparateFit,
        search: CovarianceSearch,
        centre: np.ndarray,
        unit: np.ndarray,
        trait_index: np.ndarray,
        solved: _LazySolution | None = None,
    ) -> None:
        """Store a finished ``search`` for the covariances, which was made on ``(values - centre) / unit``.

        ``centre`` and ``unit`` (all traits,) are each trait's mean and, normally, its phenotypic standard deviation.
        ``trait_index`` has the positions of the traits that this fit shows. ``separate`` holds the fit of each trait
        alone. ``solved`` lets an indexed fit share the solution of the fit that it came from.
        """
        self.model = model
        self.trait_index = trait_index
        self._separate = separate
        self._search = search
        self._centre = centre
        self._unit = unit
        self._solved = solved or _LazySolution(search, centre, unit)
        self.residual = self.variances[:, -1]

    def __getitem__(self, chosen: slice | np.ndarray) -> Self:
        """This same fit, showing only the ``chosen`` traits. Nothing is fitted again."""
        parts = self.model, self._separate, self._search, self._centre, self._unit
        return type(self)(*parts, self.trait_index[chosen], self._solved)

    @property
    def all_covariances(self) -> Covariances:
        """The covariances of all the fitted traits, in their units, including traits that indexing has left out."""
        return self._solved.all_covariances

    @cached_property
    def deviance(self) -> np.ndarray:  # type: ignore[override]
        """(batch,) the REML deviance of all the traits together, repeated for each trait."""
        equations = self._search.equations
        freedom = equations.known.sum((0, 1)) - equations.is_estimable.sum((0, 1))
        of_covariates = 2 * self.model.log_scale * self._separate.values.shape[1]
        total = self._search.likelihood.deviance + 2 * freedom @ np.log(self._unit) + of_covariates
        return np.full(len(self.trait_index), total)

    @cached_property
    def separate(self) -> SeparateFit:
        """The fit of each trait alone. Traits that have one value for each group are left out."""
        return self._separate.fit[self.trait_index[self.trait_index < self._separate.values.shape[1]]]

    @property
    def estimated(self) -> np.ndarray:
        """(traits, terms) whether each variance was estimated. All are false if no trait has a residual variance."""
        terms = len(self.model.random)
        has_term = self.all_covariances.has_term
        estimated = np.vstack([has_term[:terms], has_term[terms:].any(0)]).T
        if not estimated[:, -1].any():
            estimated[:] = False
        return estimated[self.trait_index]

    @cached_property
    def covariances(self) -> np.ndarray:
        """(terms, traits, traits) each random term's covariance matrix between the traits, and last the residual's.

        If each site has its own residual matrix, the last is their mean.
        """
        return self._select_traits(self.all_covariances.pooled(self._solved.shares))

    @cached_property
    def covariance_errors(self) -> np.ndarray:
        """(terms, traits, traits) the standard errors of the covariances between traits.

        An error is NaN if the covariance is zero or the data cannot identify it. If each site has its own residual
        matrix, the last errors are those of their mean.
        """
        errors = self.stratum_covariance_errors[: len(self.model.random) + 1].copy()
        if self.model.residual_by_site:
            roots = np.sqrt(self._solved.shares[:, self.trait_index])
            parts = (
                roots[:, :, None]
                * self.stratum_covariance_errors[len(self.model.random) :]
                * roots[:, None, :]
            )
            errors[-1] = np.sqrt(np.nansum(parts**2, 0))
        return errors

    @property
    def stratum_covariances(self) -> np.ndarray:
        """(random terms + strata, traits, traits) the covariance matrices, with one residual matrix for each site."""
        return self._select_traits(self.all_covariances.matrices)

    @cached_property
    def stratum_covariance_errors(self) -> np.ndarray:
        """The standard errors of the covariance matrices between traits: each random term's, then each residual's.

        The shape is that of :attr:`stratum_covariances`.
        """
        errors = self._search.as_matrices(self._search.standard_errors)
        return self._select_traits(errors * np.outer(self._unit, self._unit))

    @property
    def has_evidence(self) -> np.ndarray:
        """(random terms + residuals, traits, traits) which covariances the data give any information about."""
        information = self._search.likelihood.curvature.diagonal() * self._search.free
        return self._select_traits(self._search.as_matrices(information)) > 1e-9

    @property
    def shrinkage(self) -> float:
        """The weight of the prior on this fit's covariances, as a number of groups (families); 0 for plain REML."""
        return self._search.shrinkage

    @property
    def variances(self) -> np.ndarray:
        """(traits, terms) each term's variance: the diagonals of the covariance matrices."""
        return np.asarray(np.einsum("kii->ik", self.covariances))

    @property
    def errors(self) -> np.ndarray:
        """(traits, terms) the standard errors of the variances; NaN for a variance of zero."""
        return np.asarray(np.einsum("kii->ik", self.covariance_errors))

    @property
    def site_residuals(self) -> np.ndarray:
        """(2, traits, sites) each site's residual variance and its standard error; NaN where a site lacks the trait."""
        both = np.array([self.stratum_covariances, self.stratum_covariance_errors])[
            :, len(self.model.random) :
        ]
        return np.where(self._solved.shares.T[self.trait_index] > 0, np.einsum("nkii->nik", both), np.nan)

    @property
    def field_correlations(self) -> np.ndarray:
        """(traits, 2) the field trend's row and column correlations, which all traits of a joint fit share."""
        return np.tile(self.all_covariances.correlations, (len(self.trait_index), 1))

    @property
    def field_correlation_errors(self) -> np.ndarray:
        """(traits, 2) the standard errors of the field trend's two correlations, which all traits share."""
        return np.tile(self._search.standard_errors[-2:], (len(self.trait_index), 1))

    @cached_property
    def _whole_value_weights(self) -> np.ndarray:
        """The weight of each covariance matrix in the covariance of an average group's total genetic value.

        The shape is (random terms + residuals,). Only the genetic, non-additive and population terms have a weight.
        """
        parts = np.zeros(len(self.all_covariances.matrices))
        parts[: len(self.model.random)] = [term.role in GROUP_ROLES for term in self.model.random]
        parts[0] = self.model.group_variances.mean()
        return parts

    @property
    def genetic_covariance(self) -> np.ndarray:
        """(traits, traits) the covariance between traits of the groups' whole genetic values."""
        return np.tensordot(self._whole_value_weights, self.stratum_covariances, 1)

    @property
    def genetic_correlation_errors(self) -> np.ndarray:
        """(traits, traits) the standard errors of the genetic correlations, by the delta method, without the prior."""
        search = self._search
        parts = np.c_[
            np.kron(self._whole_value_weights, np.eye(len(search.basis))),
            np.zeros((len(search.basis), len(self.all_covariances.correlations))),
        ]
        covariance = parts @ search.sampling_covariance @ parts.T
        genetic = np.tensordot(
            self._whole_value_weights, self.all_covariances.scaled(1 / self._unit).matrices, 1
        )
        variances = np.where(genetic.diagonal() > 0, genetic.diagonal(), np.nan)
        relative = np.einsum("eii->ei", search.basis) / variances
        slopes = search.basis / np.sqrt(np.outer(variances, variances))
        slopes -= covariance_to_correlation(genetic) * (relative[:, :, None] + relative[:, None, :]) / 2
        errors = np.sqrt((np.tensordot(covariance, slopes, 1) * slopes).sum(0).clip(0))
        return self._select_traits(errors[None])[0]

    def genetic_test(self, first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
        """The genetic covariance of two weighted sums of the traits, without the prior, and its standard error.

        ``first`` and ``second`` (traits,) are the weights. One Newton step, of limited length, removes the effect of
        the prior and of the bounds from the fitted covariance.
        """
        search = self._search
        weights = np.zeros((2, len(self._unit)))
        weights[:, self.trait_index] = first, second
        weights *= self._unit
        by_entry = np.einsum("a,eab,b->e", weights[0], search.basis, weights[1])
        contrast = np.r_[
            np.outer(self._whole_value_weights, by_entry).ravel(), 0 * self.all_covariances.correlations
        ]
        covariance = search.unconstrained_covariance
        fitted = first @ self.genetic_covariance @ second
        without_prior = fitted - contrast @ covariance @ search.likelihood.gradient / 2
        standard_error = float(np.sqrt(max(contrast @ covariance @ contrast, 0)))
        limit = _MAX_PRIOR_CORRECTION * standard_error
        return float(fitted + np.clip(without_prior - fitted, -limit, limit)), standard_error

    def genetic_covariance_p_values(self, trait: int) -> list[float]:
        """For each other trait, the p-value for no genetic covariance with the trait at position ``trait``.

        Each test is one-sided, in the direction of the fitted covariance, and is not corrected for the other tests.
        """
        unit_vectors = np.eye(len(self.trait_index))
        p_values = []
        for other in np.delete(unit_vectors, trait, axis=0):
            covariance, standard_error = self.genetic_test(unit_vectors[trait], other)
            direction = np.sign(self.genetic_covariance[trait] @ other)
            z = direction * covariance / standard_error if standard_error > 0 else -np.inf
            p_values.append(NormalDist().cdf(-z))
        return p_values

    def _select_traits(self, matrices: np.ndarray) -> np.ndarray:
        """The rows and columns of ``matrices`` (count, all traits, all traits) for the traits in ``trait_index``."""
        return matrices[:, self.trait_index[:, None], self.trait_index]

    def _solutions(self) -> Iterator[Solution]:
        """Yield the one solution that holds the effects of all traits."""
        yield self._solved.solution

    def _join_traits(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The columns for the traits in ``trait_index``, from the only array (..., all traits) in ``parts``."""
        return parts[0][..., self.trait_index]

    def _combine_predictions(self, parts: Sequence[Predictions], variance: np.ndarray) -> Estimates:
        """The BLUPs (traits, units) and their error covariances, for the traits in ``trait_index``.

        ``parts`` has one item, since all traits are solved together. ``variance`` is that of the true effects.
        """
        [(value, error, estimation_error)] = parts
        assert estimation_error is not None
        error = self._select_traits(error)
        return Estimates(
            value.T[self.trait_index],
            np.einsum("nii->in", error),
            variance,
            error,
            self._select_traits(estimation_error),
        )
