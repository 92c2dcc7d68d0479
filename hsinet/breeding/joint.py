"""Traits that are fitted together, with unstructured covariances between them in every term.

Each covariance matrix is searched as its symmetric square root. It may then become singular, and the order of the
traits does not matter. The curvature is the average information.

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

from hsinet.breeding.covariances import MOST_KNOTS, Field, RandomTerm, indicators
from hsinet.breeding.elimination import TooLarge
from hsinet.breeding.equations import (
    EffectOrder,
    Equations,
    Parameters,
    Solution,
    Sums,
    rotated_sums,
    solution_of,
    symmetric_basis,
)
from hsinet.breeding.family_model import Estimates
from hsinet.breeding.mixed_model import (
    FIRST_CORRELATION,
    GROUP_ROLES,
    MixedModel,
    Predictions,
    SeparateFit,
    TrialFit,
    centre_and_spread,
)
from hsinet.breeding.search import coordinate_of, correlation_at, generalised_inverse, with_secant

MOST_TRAITS = 24
MOST_PARAMETERS = 1_500
MOST_WORKING_VALUES = 200_000_000  # records × traits × parameters
USUAL_SHRINKAGE = 2.0
# In groups for each genetic covariance. Auto shrinks with few, and with under many if a correlation comes out as ±1.
_FEW_GROUPS = 12
_MANY_GROUPS = 50
_TARGET_POWER = 0.7  # of the phenotypic correlation matrix; it makes 0.5 into 0.37, and 0.98 into 0.92
# Variances are in units of each trait's phenotypic variance.
_FLOOR = 1e-6  # is added to each, since the equations cannot be divided by zero
_LEAST_START = 0.02
_MOST_STEPS = 200
_COSTLY_EQUATIONS = 3_000
_LONGEST_STEP = 0.5  # of a square root; a correlation's coordinate may go four times as far
# In standard errors. Removing the prior by one Newton step can overshoot where a term has few levels.
_MAX_PRIOR_CORRECTION = 0.7


def fit_jointly(
    model: MixedModel,
    values: np.ndarray,
    per_group: np.ndarray | None = None,
    shrinkage: float | str = "auto",
    like: "JointFit | None" = None,
    given: "Mapping[str, np.ndarray] | Covariances | None" = None,
    separate: SeparateFit | None = None,
) -> "JointFit":
    """Fit traits together by REML. NaN marks a missing value.

    If no trait has replicates or relatives, all variance counts as genetic.

    Args:
        values: (records, traits). Only values of one record share a residual.
        per_group: (families, traits) more traits, with one value for each group. They have a mean, the terms of the
            group's value and a residual of their own.
        shrinkage: The prior's weight, in groups for each trait; 0 for plain REML. ``auto`` is 0 where groups are many.
        like: A fit of the same traits, whose covariances are kept.
        given: Instead, covariance matrices by the name of the term, with ``residual``. A term that is left out is 0.
            A field's two correlations are under ``rho``. It may also be a changed copy of a fit's ``found``.
        separate: The fit of each of ``values`` on its own, if that is at hand.
    """
    values = model.padded(values)
    per_group = np.zeros((model.design.families, 0)) if per_group is None else per_group
    traits = values.shape[1] + per_group.shape[1]
    own = _SeparateFits(model, values, separate)
    model = _with_knots_for(model, traits)
    layout = _layout(model, traits, per_group.shape[1] > 0)
    table = values
    if per_group.shape[1]:
        table = np.full((layout.matrix.shape[0], traits), np.nan)
        table[: len(values), : values.shape[1]] = values
        table[len(values) :, values.shape[1] :] = per_group
    centre, spread = centre_and_spread(table)

    if like is not None:
        start = like.found
    elif isinstance(given, Covariances):
        start = given
    elif given is not None:
        start = _given_covariances(model, layout, given)
    else:
        start = _separate_variances(model, own.fit, spread, layout.strata)
    unit = np.sqrt(np.einsum("k,kii->i", model.phenotypic_weights, start.pooled(_shares(layout, table))))
    unit = np.where(unit > 0, unit, np.where(spread > 0, spread, 1))
    equations = Equations(layout, ((table - centre) / unit)[:, None])
    search = Search(equations, start.scaled(1 / unit))
    if like is None and given is None:
        family = model.design.family
        correlations = _phenotypic_correlations(
            np.column_stack([own.fit.adjusted(), per_group[family[family >= 0]]])
        )
        has_heritability = np.r_[own.fit.estimable, np.zeros(per_group.shape[1], bool)]
        groups = model.design.families / (traits * (traits + 1) / 2)
        weight = USUAL_SHRINKAGE * (groups < _FEW_GROUPS) if shrinkage == "auto" else float(shrinkage)
        search.run(weight * traits, correlations, has_heritability)
        if shrinkage == "auto" and not weight and groups < _MANY_GROUPS and search.is_singular:
            search = Search(equations, start.scaled(1 / unit))
            search.run(USUAL_SHRINKAGE * traits, correlations, has_heritability)
    return JointFit(model, own, search, centre, unit, np.arange(traits))


def refuse_too_large(model: MixedModel, traits: int) -> None:
    """Raise :class:`TooLarge`, before anything is fitted, if so many traits cannot be fitted together."""
    _layout(_with_knots_for(model, traits), traits, False)


class Covariances(NamedTuple):
    """One model's parameters."""

    matrices: np.ndarray  # (terms + strata, traits, traits), the residuals' last
    has_term: np.ndarray  # (terms + strata, traits) which traits each has. The other rows and columns are 0
    correlations: np.ndarray  # (2,) of the field, or (0,)

    def scaled(self, factors: np.ndarray) -> "Covariances":
        """Those of the traits times ``factors`` (traits,)."""
        return self._replace(matrices=self.matrices * np.outer(factors, factors))

    def pooled(self, shares: np.ndarray) -> np.ndarray:
        """(terms + 1, traits, traits) with one residual, from the ``shares`` (strata, traits) of the values."""
        roots = np.sqrt(shares)
        residual = np.einsum("sa,sab,sb->ab", roots, self.matrices[-len(shares) :], roots)
        return np.concatenate([self.matrices[: -len(shares)], residual[None]])


class _SeparateFits:
    """The fit of each trait on its own, made when it is first needed."""

    def __init__(self, model: MixedModel, values: np.ndarray, fit: SeparateFit | None) -> None:
        self._model = model
        self.values = values
        self._fit = fit

    @property
    def fit(self) -> SeparateFit:
        if self._fit is None:
            self._fit = self._model.fit(self.values)
        return self._fit


def _with_knots_for(model: MixedModel, traits: int) -> MixedModel:
    """The model, with fewer knots in its field if the traits together would have too many."""
    field = model.field
    if field is None or field.size * traits <= MOST_KNOTS:
        return model
    coarser = RandomTerm.of_field(Field(field.site, field.positions, MOST_KNOTS // traits))
    return replace(model, random=tuple(coarser if term.field else term for term in model.random))


def _layout(model: MixedModel, traits: int, has_group_records: bool) -> EffectOrder:
    """The model's equations, with one more record for each group if asked. The first block is those records' mean."""
    fixed = model.fixed
    terms = list(model.random)
    stratum = model.stratum
    parameters = (len(terms) + stratum.max() + 1) * traits * (traits + 1) // 2
    if (
        traits > MOST_TRAITS
        or parameters > MOST_PARAMETERS
        or len(stratum) * traits * parameters > MOST_WORKING_VALUES
    ):
        raise TooLarge(
            f"{traits} traits on {len(stratum):,} records, with {parameters:,} variances and covariances, are too "
            f"many to fit together. The limits are {MOST_TRAITS} traits, {MOST_PARAMETERS:,} variances and "
            f"covariances, and {MOST_WORKING_VALUES:,} for the three numbers multiplied. Name fewer traits, or set "
            "traits=separate."
        )
    if has_group_records:
        design = model.design
        first = np.zeros(design.families, int)
        fixed = sparse.vstack([fixed, indicators(first, fixed.shape[1])], "csr")
        stratum = np.r_[stratum, first]
        for place, term in enumerate(terms):
            rows = sparse.csr_array((design.families, term.size))
            if term.role == "genetic":
                rows = model.group_weights
            elif term.role in GROUP_ROLES:
                rows = model.mean_levels(term.role, design.family, design.families)
            terms[place] = replace(term, weights=sparse.vstack([term.incidence, rows], "csr"))
    layout = EffectOrder(fixed, model.design.blocks, terms, stratum, traits)
    _ = layout.plan  # one that is too large is refused before any trait is fitted
    return layout


def _shares(layout: EffectOrder, table: np.ndarray) -> np.ndarray:
    """The share of each trait's values in each stratum (strata, traits)."""
    counts = indicators(layout.stratum, layout.strata).T @ ~np.isnan(table)
    return np.asarray(counts / counts.sum(0).clip(1))


def _given_covariances(
    model: MixedModel, layout: EffectOrder, given: Mapping[str, np.ndarray]
) -> Covariances:
    none = np.zeros((layout.traits, layout.traits))
    names = [term.name for term in model.random] + ["residual"] * layout.strata
    if unknown := set(given) - {*names, "rho"}:
        raise ValueError(f"The model has no term {unknown.pop()!r}.")
    matrices = np.array([none + given.get(name, none) for name in names])
    correlations = np.asarray(given.get("rho", np.full(layout.correlations, FIRST_CORRELATION)), float)
    return Covariances(matrices, np.einsum("kii->ki", matrices) > 0, correlations)


def _separate_variances(model: MixedModel, fit: SeparateFit, spread: np.ndarray, strata: int) -> Covariances:
    """The variances of a separate ``fit``, and which terms each trait has. ``spread`` has the groups' traits too."""
    terms = len(model.random)
    count = len(fit.residual)
    variances = np.zeros((terms + strata, len(spread)))
    has_term = np.zeros(variances.shape, bool)
    variances[:terms, :count] = fit.variances[:, :-1].T
    has_term[:terms, :count] = fit.estimated[:, :-1].T
    variances[terms:, :count] = np.nan_to_num(fit.site_residuals[0].T) if strata > 1 else fit.residual
    has_term[terms:, :count] = variances[terms:, :count] > 0

    # A trait with one value for each group shares its variance equally between the terms that it may have.
    of_groups = np.array([term.role in GROUP_ROLES for term in model.random])
    has_independent_groups = model.place("specific") is not None or (
        model.group_is == "family" and not model.related
    )
    has_term[:terms, count:] = of_groups[:, None]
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
        weights = fit.variance("field") / fit.residual.clip(1e-300) + 1e-9
        correlations = np.average(fit.field_correlations, 0, weights).clip(0.3 * model.field.has_axis, 0.95)
    return Covariances(matrices, has_term, correlations)


def _phenotypic_correlations(departures: np.ndarray) -> np.ndarray:
    """(traits, traits) over the records (records, traits) that have both traits, made positive definite."""
    known = ~np.isnan(departures)
    pairs = known.T.astype(float) @ known
    correlations = (
        np.nan_to_num(pd.DataFrame(departures).corr(min_periods=3).to_numpy()) * pairs / (pairs + 2)
    )
    np.fill_diagonal(correlations, 1)
    eigenvalues, vectors = np.linalg.eigh(correlations)
    return correlations_of((vectors * eigenvalues.clip(max(0.002, -eigenvalues[0]))) @ vectors.T)


def correlations_of(covariances: np.ndarray) -> np.ndarray:
    """Of matrices (..., traits, traits); NaN for a trait without variance."""
    deviations = np.sqrt(np.einsum("...ii->...i", covariances))
    scale = deviations[..., :, None] * deviations[..., None, :]
    return np.asarray((covariances / np.where(scale > 0, scale, np.nan)).clip(-1, 1))


class Likelihood(NamedTuple):
    """The deviance at some covariances, and its derivatives by the parameters that :class:`Sums` describes."""

    deviance: float
    gradient: np.ndarray
    curvature: np.ndarray


class Search:
    """The search for the covariances of standardised traits. It keeps the best that it has found as ``covariances``."""

    def __init__(self, equations: Equations, start: Covariances) -> None:
        self.equations = equations
        self.covariances = start
        self.basis = symmetric_basis(equations.layout.traits)
        self._upper = np.triu_indices(equations.layout.traits)
        self._both = start.has_term[:, :, None] & start.has_term[:, None, :]
        self.free = np.r_[self._both[:, *self._upper].ravel(), np.ones(len(start.correlations), bool)]
        self.was_run = False
        self.shrinkage = 0.0  # the prior's weight
        self._target_precisions = np.zeros(start.matrices.shape)
        self._likelihood: Likelihood | None = None

    @property
    def likelihood(self) -> Likelihood:
        """At the best covariances."""
        if self._likelihood is None:
            self._likelihood = self._evaluate(self.covariances)
        return self._likelihood

    @property
    def is_singular(self) -> bool:
        """Whether some sum of the traits has no genetic variance."""
        has_term = self.covariances.has_term[0]
        genetic = self.covariances.matrices[0][np.ix_(has_term, has_term)]
        return bool((np.linalg.eigvalsh(genetic) < 100 * _FLOOR).any())

    def parameters(self, covariances: Covariances) -> Parameters:
        layout = self.equations.layout
        matrices = covariances.matrices + _FLOOR * np.eye(layout.traits)
        terms, residuals = np.split(matrices[None], [len(layout.terms)], axis=1)
        return Parameters(terms, residuals, covariances.correlations[None])

    def run(self, shrinkage: float, phenotypic: np.ndarray, has_heritability: np.ndarray) -> None:
        """Minimise the deviance, plus the prior's penalty, by damped Newton steps.

        Args:
            shrinkage: The prior's weight, in groups.
            phenotypic: The traits' correlations (traits, traits), from which the search starts.
            has_heritability: (traits,) whether the first genetic variance is an estimate.
        """
        self.was_run = True
        start = self.covariances
        variances = np.einsum("kii->ki", start.matrices)
        self.covariances = start._replace(matrices=self._matrices(variances.clip(_LEAST_START), phenotypic))
        if shrinkage:
            self._set_prior(shrinkage, variances, phenotypic, has_heritability)
        eigenvalues, vectors = np.linalg.eigh(self.covariances.matrices)
        roots = (vectors * np.sqrt(eigenvalues.clip(0))[:, None, :]) @ vectors.mT * self._both
        point = np.r_[roots[:, *self._upper].ravel(), coordinate_of(start.correlations)]
        value, gradient, curvature = self._at_point(point, self.covariances, self.likelihood)
        limits = np.where(np.arange(len(point)) < len(point) - len(start.correlations), 1, 4) * _LONGEST_STEP
        tolerance = 1e-3 if shrinkage else 1e-6  # of the deviance
        if len(self.equations.layout.plan.core) * len(phenotypic) > _COSTLY_EQUATIONS:
            tolerance = 0.05  # the estimates are then within a quarter of a standard error of the best
        damping = 0.0
        for _ in range(_MOST_STEPS):
            step = self._newton_step(gradient, curvature, damping, limits)
            if -gradient @ step / 2 < tolerance:
                break
            covariances = self._covariances_at(point + step)
            likelihood = self._evaluate(covariances)
            found = self._at_point(point + step, covariances, likelihood)
            if not found[0] <= value:
                damping = max(8 * damping, 0.02)
                continue
            damping /= 10
            curvature = found[2]
            if np.abs(step).max() < 0.1:
                curvature = with_secant(curvature[None], step[None], (found[1] - gradient)[None])[0]
            point = point + step
            value, gradient, _ = found
            self.covariances = covariances
            self._likelihood = likelihood

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """The covariance (parameters, parameters) of the parameters' errors, with the prior's help."""
        curvature = self.likelihood.curvature + self._penalty(self.covariances).curvature
        return 2 * generalised_inverse(curvature, self.free)

    @cached_property
    def sampling_covariance(self) -> np.ndarray:
        """The same from the likelihood alone. A variance at zero is taken as known, with its covariances."""
        inside = np.einsum("kii->ki", self.covariances.matrices) > _FLOOR
        inside = (inside[:, :, None] & inside[:, None, :])[:, *self._upper].ravel()
        return 2 * generalised_inverse(
            self.likelihood.curvature, self.free & self._with_correlations(inside, True)
        )

    @cached_property
    def unconstrained_covariance(self) -> np.ndarray:
        """The parameters' error covariance from the likelihood alone, in which a variance at zero is free too."""
        return 2 * generalised_inverse(self.likelihood.curvature, self.free)

    @cached_property
    def standard_errors(self) -> np.ndarray:
        """(parameters,) NaN for one that the data cannot tell from the others."""
        covariance = self.sampling_covariance
        is_estimable = np.einsum("ij,ji->i", covariance, self.likelihood.curvature) / 2 > 1 - 1e-3
        return np.where(is_estimable, np.sqrt(covariance.diagonal().clip(0)), np.nan)

    def as_matrices(self, parameters: np.ndarray) -> np.ndarray:
        """(terms + strata, traits, traits) from a value for each parameter."""
        count = len(self._both)
        matrices = np.zeros(self._both.shape)
        entries = parameters[: count * len(self.basis)].reshape(count, -1)
        matrices[:, *self._upper] = matrices[:, *self._upper[::-1]] = entries
        return matrices

    def _with_correlations(self, entries: np.ndarray, value: float) -> np.ndarray:
        return np.r_[entries, np.full(len(self.covariances.correlations), value)]

    def _matrices(self, variances: np.ndarray, correlations: np.ndarray) -> np.ndarray:
        deviations = np.sqrt(variances)
        return np.asarray(deviations[:, :, None] * correlations * deviations[:, None, :] * self._both)

    def _set_prior(
        self, shrinkage: float, variances: np.ndarray, phenotypic: np.ndarray, has_heritability: np.ndarray
    ) -> None:
        """A Wishart prior. Its variances are a little above the separate estimates, of which some are 0 by chance."""
        information = np.einsum("kii->ki", self.as_matrices(self.likelihood.curvature.diagonal()))
        squared_errors = (2 / information.clip(1e-300)).clip(max=1)
        variances = np.sqrt(variances**2 + squared_errors / 4)
        # Traits that correlate closely have much the same heritability. Without that, the noise in their separate
        # estimates would pass for a genetic contrast between them.
        terms = len(self.equations.layout.terms)
        pooled = np.outer(has_heritability, has_heritability) | np.eye(len(phenotypic), dtype=bool)
        alike = phenotypic**2 * pooled * self._both[:terms]
        variances[:terms] = (alike @ variances[:terms, :, None])[..., 0] / alike.sum(2).clip(1)
        eigenvalues, vectors = np.linalg.eigh(phenotypic)
        correlations = np.tile(phenotypic, (len(variances), 1, 1))
        correlations[:terms] = correlations_of((vectors * eigenvalues**_TARGET_POWER) @ vectors.T)
        targets = self._matrices(variances, correlations)
        self.shrinkage = shrinkage
        self._target_precisions = self._inverses(targets)[0]

    def _inverses(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverses and log determinants, over the traits that each term has."""
        identity = np.eye(matrices.shape[1])
        matrices = np.where(self._both, matrices + _FLOOR * identity, identity)
        return np.linalg.inv(matrices) * self._both, np.linalg.slogdet(matrices)[1]

    @cached_property
    def _sums(self) -> Callable[[Parameters], Sums]:
        equations = self.equations
        rotated = rotated_sums(equations) if self.was_run else None
        return rotated or (lambda parameters: equations.sums(equations.solved(np.zeros(1, int), parameters)))

    def _evaluate(self, covariances: Covariances) -> Likelihood:
        sums = self._sums(self.parameters(covariances))
        deviance = sums.log_det + sums.squares + sums.freedom * np.log(2 * np.pi)
        return Likelihood(deviance[0], (sums.trace - sums.quadratic)[0], sums.information[0])

    def _penalty(self, covariances: Covariances) -> Likelihood:
        """``weight · (tr(T⁻¹G) − log|G|)`` over the matrices G and their targets T."""
        inverses, log_dets = self._inverses(covariances.matrices)
        value = self.shrinkage * ((self._target_precisions * covariances.matrices).sum() - log_dets.sum())
        flat = self.basis.reshape(len(self.basis), -1)
        gradient = self.shrinkage * ((self._target_precisions - inverses).reshape(len(inverses), -1) @ flat.T)
        between = (inverses[:, None] @ self.basis @ inverses[:, None]).reshape(
            len(inverses), *flat.shape
        ) @ flat.T
        correlations = np.zeros((len(covariances.correlations),) * 2)
        curvature = linalg.block_diag(*(self.shrinkage * between), correlations)
        return Likelihood(value, self._with_correlations(gradient.ravel(), 0), curvature)

    def _covariances_at(self, point: np.ndarray) -> Covariances:
        roots = self.as_matrices(point)
        correlations = correlation_at(point[len(roots) * len(self.basis) :])[0]
        return Covariances(roots @ roots, self.covariances.has_term, correlations)

    def _at_point(self, point: np.ndarray, covariances: Covariances, likelihood: Likelihood) -> Likelihood:
        """The penalised deviance, with its derivatives by the point's coordinates."""
        penalty = self._penalty(covariances)
        gradient = (likelihood.gradient + penalty.gradient) * self.free
        roots = self.as_matrices(point)
        halves = roots[:, None] @ self.basis
        jacobians = (halves + halves.mT)[..., *self._upper].mT
        slopes = np.diag(correlation_at(point[len(roots) * len(self.basis) :])[1])
        jacobian = linalg.block_diag(*jacobians, slopes)
        curvature = jacobian.T @ (likelihood.curvature + penalty.curvature) @ jacobian
        # The square adds a curvature of its own. Its positive part brings a variance to zero in a few steps.
        by_cell = self.as_matrices(gradient) * (1 + np.eye(roots.shape[1])) / 2
        eigenvalues, vectors = np.linalg.eigh(by_cell)
        rising = (vectors * eigenvalues.clip(0)[:, None, :]) @ vectors.mT
        flat = self.basis.reshape(len(self.basis), -1)
        of_squares = 2 * (rising[:, None] @ self.basis).reshape(len(roots), *flat.shape) @ flat.T
        curvature += linalg.block_diag(*of_squares, 0 * slopes)
        return Likelihood(likelihood.deviance + penalty.deviance, gradient @ jacobian, curvature)

    def _newton_step(
        self, gradient: np.ndarray, curvature: np.ndarray, damping: float, limits: np.ndarray
    ) -> np.ndarray:
        """The added diagonal keeps a step near its ``limits`` on a flat likelihood, and vanishes at the optimum."""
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


class _Solved:
    """The solution at the end of a search, in the units of the values. It is made when first needed."""

    def __init__(self, search: Search, centre: np.ndarray, unit: np.ndarray) -> None:
        self._search = search
        self._centre = centre
        self._unit = unit

    @cached_property
    def shares(self) -> np.ndarray:
        equations = self._search.equations
        return _shares(equations.layout, np.where(equations.known[:, 0], 0, np.nan))

    @cached_property
    def found(self) -> Covariances:
        """A variance that is below the floor is exactly 0."""
        found = self._search.covariances
        inside = np.einsum("kii->ki", found.matrices) > _FLOOR
        matrices = found.matrices * inside[:, :, None] * inside[:, None, :]
        return found._replace(matrices=matrices).scaled(self._unit)

    @cached_property
    def solution(self) -> Solution:
        search = self._search
        equations = self._search.equations
        terms = len(equations.layout.terms)
        solved = equations.solved(np.zeros(1, int), search.parameters(search.covariances))
        has_term = np.vstack([self.found.has_term[:terms], self.found.has_term[terms:].any(0)])
        solution = solution_of(
            equations, solved, self._centre, self._unit, self.found.pooled(self.shares), has_term
        )
        drift = np.zeros((len(solution.effects), 1))
        if search.was_run:
            eigenvalues, vectors = np.linalg.eigh(search.uncertainty)
            slopes = equations.effect_slopes(solved).reshape(len(drift), -1)
            drift = solution.error_scale[:, None] * (slopes @ (vectors * np.sqrt(eigenvalues.clip(0))))
        return replace(solution, drift=drift)


class JointFit(TrialFit):
    """One fit of several traits. Its batch is the traits that are ``shown``."""

    def __init__(
        self,
        model: MixedModel,
        own: _SeparateFits,
        search: Search,
        centre: np.ndarray,
        unit: np.ndarray,
        shown: np.ndarray,
        solved: _Solved | None = None,
    ) -> None:
        self.model = model
        self.shown = shown
        self._own_fits = own
        self._search = search
        self._centre = centre
        self._unit = unit
        self._solved = solved or _Solved(search, centre, unit)
        self.residual = self.variances[:, -1]

    def __getitem__(self, chosen: slice | np.ndarray) -> Self:
        parts = self.model, self._own_fits, self._search, self._centre, self._unit
        return type(self)(*parts, self.shown[chosen], self._solved)

    @property
    def found(self) -> Covariances:
        """Of all the traits, in their units."""
        return self._solved.found

    @cached_property
    def deviance(self) -> np.ndarray:  # type: ignore[override]
        """That of all the traits together, once for each."""
        equations = self._search.equations
        freedom = equations.known.sum((0, 1)) - equations.active.sum((0, 1))
        of_covariates = 2 * self.model.log_scale * self._own_fits.values.shape[1]
        total = self._search.likelihood.deviance + 2 * freedom @ np.log(self._unit) + of_covariates
        return np.full(len(self.shown), total)

    @cached_property
    def separate(self) -> SeparateFit:
        """Of the traits of single records."""
        return self._own_fits.fit[self.shown[self.shown < self._own_fits.values.shape[1]]]

    @property
    def estimated(self) -> np.ndarray:
        terms = len(self.model.random)
        has_term = self.found.has_term
        estimated = np.vstack([has_term[:terms], has_term[terms:].any(0)]).T
        if not estimated[:, -1].any():
            estimated[:] = False
        return estimated[self.shown]

    @cached_property
    def covariances(self) -> np.ndarray:
        """(terms, traits, traits), the residual's last. Where that differs by site, it is their mean."""
        return self._of_shown(self.found.pooled(self._solved.shares))

    @cached_property
    def covariance_errors(self) -> np.ndarray:
        """Their standard errors. NaN marks a variance at zero, and what the data cannot tell from the rest."""
        errors = self.errors_by_stratum[: len(self.model.random) + 1].copy()
        if self.model.residual_by_site:
            roots = np.sqrt(self._solved.shares[:, self.shown])
            parts = roots[:, :, None] * self.errors_by_stratum[len(self.model.random) :] * roots[:, None, :]
            errors[-1] = np.sqrt(np.nansum(parts**2, 0))
        return errors

    @property
    def by_stratum(self) -> np.ndarray:
        """The covariances (terms + strata, traits, traits), with each site's residual apart."""
        return self._of_shown(self.found.matrices)

    @cached_property
    def errors_by_stratum(self) -> np.ndarray:
        errors = self._search.as_matrices(self._search.standard_errors)
        return self._of_shown(errors * np.outer(self._unit, self._unit))

    @property
    def has_evidence(self) -> np.ndarray:
        """(terms + strata, traits, traits) which covariances the data say anything about."""
        information = self._search.likelihood.curvature.diagonal() * self._search.free
        return self._of_shown(self._search.as_matrices(information)) > 1e-9

    @property
    def shrinkage(self) -> float:
        return self._search.shrinkage

    @property
    def variances(self) -> np.ndarray:
        return np.asarray(np.einsum("kii->ik", self.covariances))

    @property
    def errors(self) -> np.ndarray:
        return np.asarray(np.einsum("kii->ik", self.covariance_errors))

    @property
    def site_residuals(self) -> np.ndarray:
        both = np.array([self.by_stratum, self.errors_by_stratum])[:, len(self.model.random) :]
        return np.where(self._solved.shares.T[self.shown] > 0, np.einsum("nkii->nik", both), np.nan)

    @property
    def field_correlations(self) -> np.ndarray:
        return np.tile(self.found.correlations, (len(self.shown), 1))

    @property
    def field_correlation_errors(self) -> np.ndarray:
        return np.tile(self._search.standard_errors[-2:], (len(self.shown), 1))

    @cached_property
    def _group_parts(self) -> np.ndarray:
        """How much of each covariance matrix (terms + strata,) an average group's whole value has."""
        parts = np.zeros(len(self.found.matrices))
        parts[: len(self.model.random)] = [term.role in GROUP_ROLES for term in self.model.random]
        parts[0] = self.model.group_variances.mean()
        return parts

    @property
    def genetic_covariance(self) -> np.ndarray:
        """(traits, traits) of the groups' whole values."""
        return np.tensordot(self._group_parts, self.by_stratum, 1)

    @property
    def genetic_correlation_errors(self) -> np.ndarray:
        """The standard errors (traits, traits) of their correlations, from the likelihood, by the delta method."""
        search = self._search
        parts = np.c_[
            np.kron(self._group_parts, np.eye(len(search.basis))),
            np.zeros((len(search.basis), len(self.found.correlations))),
        ]
        covariance = parts @ search.sampling_covariance @ parts.T
        genetic = np.tensordot(self._group_parts, self.found.scaled(1 / self._unit).matrices, 1)
        variances = np.where(genetic.diagonal() > 0, genetic.diagonal(), np.nan)
        relative = np.einsum("eii->ei", search.basis) / variances
        slopes = search.basis / np.sqrt(np.outer(variances, variances))
        slopes -= correlations_of(genetic) * (relative[:, :, None] + relative[:, None, :]) / 2
        errors = np.sqrt((np.tensordot(covariance, slopes, 1) * slopes).sum(0).clip(0))
        return self._of_shown(errors[None])[0]

    def genetic_test(self, first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
        """The genetic covariance of two weighted sums of the traits (traits,), and its standard error.

        Both come from the likelihood alone: one Newton step takes back what the prior and the bounds did.
        """
        search = self._search
        weights = np.zeros((2, len(self._unit)))
        weights[:, self.shown] = first, second
        weights *= self._unit
        by_entry = np.einsum("a,eab,b->e", weights[0], search.basis, weights[1])
        contrast = np.r_[np.outer(self._group_parts, by_entry).ravel(), 0 * self.found.correlations]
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
        unit_vectors = np.eye(len(self.shown))
        p_values = []
        for other in np.delete(unit_vectors, trait, axis=0):
            covariance, standard_error = self.genetic_test(unit_vectors[trait], other)
            direction = np.sign(self.genetic_covariance[trait] @ other)
            z = direction * covariance / standard_error if standard_error > 0 else -np.inf
            p_values.append(NormalDist().cdf(-z))
        return p_values

    def _of_shown(self, matrices: np.ndarray) -> np.ndarray:
        return matrices[:, self.shown[:, None], self.shown]

    def _solutions(self) -> Iterator[Solution]:
        yield self._solved.solution

    def _by_trait(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return parts[0][..., self.shown]

    def _gathered(self, parts: Sequence[Predictions], variance: np.ndarray) -> Estimates:
        [(value, error, doubt)] = parts
        assert doubt is not None
        error = self._of_shown(error)
        return Estimates(
            value.T[self.shown], np.einsum("nii->in", error), variance, error, self._of_shown(doubt)
        )
