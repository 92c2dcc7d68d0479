"""A trial's mixed model, ``y = fixed effects + genetic term + other random terms + residual``, and its fit by REML.

:meth:`MixedModel.fit` fits each trait on its own, and picks the solver: cells for families in blocks, a rotation for
markers alone, and sparse equations for the rest. ``joint.py`` fits traits together. Either fit is a :class:`TrialFit`,
which gives the variances, and the effects of groups and individuals with their errors.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from hsinet.breeding.covariances import Field, RandomTerm, indicators
from hsinet.breeding.elimination import block_matrix, inverse_and_log_det
from hsinet.breeding.equations import EffectOrder, Solution, Solver, patterns, row_codes
from hsinet.breeding.family_model import (
    Cells,
    Design,
    Estimates,
    FamilyEffects,
    cell_surface,
    fit_reml,
    stack,
    standardised,
)
from hsinet.breeding.relatives.kinship import Kinship
from hsinet.breeding.search import (
    CEILING,
    Surface,
    boundary_p,
    coordinate_of,
    coordinate_of_share,
    descend,
    deviance_without,
    first_point,
    genetic_share,
    local_share,
    profile,
    variance_errors,
)
from hsinet.data.copies import first_rows

GROUP_ROLES = ("genetic", "specific", "population")  # the terms that make up a group's whole value
FIRST_CORRELATION = 0.75  # of a field. From a low one, the search may end without a trend
_FIRST_FIELD = 2.4  # the coordinate of a variance that equals the residual's
_CELLS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class MixedModel:
    """A design, ready to be fitted to any values. Its *records* are the trial's trees, then those without a family."""

    design: Design  # of the records; the family is −1 where unknown
    fixed: sparse.csr_array  # (records, columns), the blocks first
    random: tuple[RandomTerm, ...]  # the genetic term first
    group_weights: sparse.csr_array  # (families, levels) each group's effect, from the genetic term's
    # "family", where the genetic term is the families' own; "cross", where it is their two parents'; else "genotype",
    # "parent" or "members"
    group_is: str
    individuals: np.ndarray  # (individuals,) names, with parents and other relatives that have no record
    individual_of: np.ndarray  # (records,)
    sites: np.ndarray  # (sites,) names; empty without sites
    site: np.ndarray  # (records,) codes, −1 for none
    log_scale: float = 0.0  # of the covariates, which are standardised
    # By name, the columns of each fixed factor that is constant within a group, and so is part of its value.
    of_groups: tuple[tuple[str, slice], ...] = ()
    parents: np.ndarray | None = None  # (levels,) the names of the genetic term's levels, for crosses
    residual_by_site: bool = False
    # The genetic share of the variance, where families have one value each and no relatives.
    assumed_share: float | None = None
    field_names: tuple[str, ...] = ()  # of each site, or block, that has a trend of its own

    @cached_property
    def layout(self) -> EffectOrder:
        return EffectOrder(self.fixed, self.design.blocks, self.random, self.stratum)

    @property
    def stratum(self) -> np.ndarray:
        """Which residual variance each record has (records,)."""
        return self.site.clip(0) * self.residual_by_site

    @property
    def kinship(self) -> Kinship | None:
        """The relationships among the genetic term's levels."""
        return self.random[0].kinship

    @property
    def related(self) -> bool:
        return self.kinship is not None

    @property
    def has_animal_model(self) -> bool:
        """Whether the genetic term's levels are the individuals themselves."""
        return self.related and self.group_is not in ("family", "cross")

    @property
    def field(self) -> Field | None:
        return next((term.field for term in self.random if term.field), None)

    @cached_property
    def plain(self) -> bool:
        """Whether it is just families in blocks."""
        only_plots = all(term.role == "plots" for term in self.random[1:]) and not self.residual_by_site
        is_family = self.group_is == "family" and not self.related
        return only_plots and is_family and self.fixed.shape[1] == self.design.blocks

    def place(self, role: str) -> int | None:
        """Where the term with this role stands among the random ones."""
        return next((place for place, term in enumerate(self.random) if term.role == role), None)

    def without_field(self) -> "MixedModel":
        """The model without its field, and without the rows and columns that came with that."""
        random = tuple(term for term in self.random if term.role not in ("field", "position"))
        return self if len(random) == len(self.random) else replace(self, random=random)

    @property
    def phenotypic_weights(self) -> np.ndarray:
        """How often each variance (terms + 1,) counts in that of one record. A cross has the GCA of two parents."""
        weights = np.array([*(term.phenotypic for term in self.random), True], float)
        weights[0] = 2 if self.group_is == "cross" else 1
        return weights

    @cached_property
    def individual_group(self) -> np.ndarray:
        """Each individual's family; −1 for parents and other relatives without a record."""
        family = np.full(len(self.individuals), -1)
        family[self.individual_of] = self.design.family
        return family

    @cached_property
    def group_variances(self) -> np.ndarray:
        """The variance (families,) of each group's effect, over the genetic term's."""
        weights = self.group_weights
        return self.kinship.variances(weights) if self.kinship else np.asarray(weights.power(2).sum(1))

    def mean_levels(self, role: str, owner: np.ndarray, count: int) -> sparse.csr_array:
        """Weights (count, levels) for this term's mean effect over the records of each ``owner`` (records,)."""
        place = self.place(role)
        assert place is not None
        return _row_means(indicators(owner, count).T @ self.random[place].incidence)

    def padded(self, values: np.ndarray) -> np.ndarray:
        """``values`` (records, batch), with NaN for the records past their last row."""
        return np.vstack([values, np.full((len(self.design.family) - len(values), values.shape[1]), np.nan)])

    def fit(
        self, values: np.ndarray, like: "TrialFit | None" = None, near: "SeparateFit | None" = None
    ) -> "SeparateFit":
        """Fit each column of ``values`` (records, batch) by REML, or else with the variance ratios of ``like``.

        NaN marks a missing value, and records past the last row are missing. The search may start ``near`` a fit
        of the same terms with one residual variance.
        """
        values = self.padded(values)
        given = None if like is None else like.separate.point
        centre, spread = centre_and_spread(values)
        scaled = (values - centre) / np.where(spread > 0, spread, np.inf)
        trials = np.arange(len(centre))
        if given is None and self.assumed_share:
            given = np.zeros((len(trials), 2 if self.plain else len(self.random)))
            given[:, 0] = coordinate_of_share(self.assumed_share)
        if self.plain:
            cells = self.design.cells(values)
            fit = fit_reml(cells, self.place("plots") is not None, given)
            surface = cell_surface(standardised(cells)[0])
            solver = Solver(self.layout, scaled, centre, spread)
            residual = fit.variances[:, -1]
            return SeparateFit(
                self, solver, trials, surface, fit.point, fit.free, residual, fit.deviance, fit
            )

        known = ~np.isnan(values)
        sets = patterns(known)
        noise = np.random.default_rng(0).normal(size=(len(values), 1))
        probes = np.where(known[:, [alike[0] for alike in sets]], noise, np.nan)
        solver = Solver(self.layout, np.hstack([scaled, probes]), centre, spread)
        surface = solver.surface()
        free = np.zeros((len(trials), len(self.random)), bool)
        freedom = np.zeros(len(trials))
        probed = _estimable(surface[len(trials) :], self.layout.correlations)
        for alike, *found in zip(sets, *probed, strict=True):
            free[alike], freedom[alike] = found
        surface = surface[trials]
        start, free = self._start(free, surface.shares)
        if near is not None and not near.plain:
            strata = np.arange(surface.terms, surface.terms + surface.shares.shape[1])
            start[:, np.delete(np.arange(start.shape[1]), strata)] = near.point
        point, deviance, _, _, residual = descend(
            surface, start if given is None else given, free & (given is None)
        )
        deviance += 2 * freedom * np.log(np.where(spread > 0, spread, 1)) + 2 * self.log_scale
        return SeparateFit(self, solver, trials, surface, point, free, residual * spread**2, deviance, None)

    def _start(self, free: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where a search starts, and which coordinates it moves, from the terms that are ``free`` (batch, terms).

        ``shares`` (batch, strata) are those of the records. The largest stratum's residual is the others' measure.
        """
        starts = [first_point(free), np.full(shares.shape, CEILING / 2)]
        moved = [free, free[:, :1] & (shares > 1e-8)]
        if shares.size:
            moved[1][np.arange(len(shares)), shares.argmax(1)] = False
        if self.field:
            place = self.place("field")
            starts[0][:, place] = _FIRST_FIELD * free[:, place]
            starts.append(
                np.tile(self.field.has_axis * coordinate_of(np.array(FIRST_CORRELATION)), (len(free), 1))
            )
            moved.append(free[:, place, None] & self.field.has_axis)
        return np.hstack(starts), np.hstack(moved)


def centre_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each column's known values. A constant's is exactly 0."""
    count = (~np.isnan(values)).sum(0).clip(1)
    centre = np.nansum(values, 0) / count
    spread = np.sqrt(np.nansum((values - centre) ** 2, 0) / count)
    spread[spread <= 1e-13 * np.abs(centre)] = 0
    return centre, spread


def _row_means(weights: sparse.csr_array) -> sparse.csr_array:
    """Counts (rows, columns) as shares of their row."""
    return sparse.csr_array(sparse.diags_array(1 / weights.sum(1).clip(1)) @ weights)


def _estimable(probes: Surface, correlations: int) -> tuple[np.ndarray, np.ndarray]:
    """Which variances (batch, terms) the records tell apart, and the degrees of freedom, from random values.

    A term adds no information if it is confounded with the fixed effects, the residual or the terms before it.
    """
    ratio = 0.1
    terms = probes.terms
    ratios = np.r_[np.full(terms, ratio), np.ones(probes.shares.shape[1]), np.full(correlations, 0.5)]
    found = probes.at(np.tile(ratios, (len(probes.trials), 1)))
    found = found._replace(quadratic=found.quadratic[:, :terms], curvature=found.curvature[:, :terms, :terms])
    # The curvature is what each term tells beside the total variance. What counts is what it tells beside the
    # residual, which is the total less the terms.
    outer = found.quadratic[:, :, None] * found.quadratic[:, None, :]
    gram = found.curvature + outer / found.freedom[:, None, None]
    shared = found.quadratic - ratio * gram.sum(2)
    residual = (found.freedom - ratio * (found.quadratic + shared).sum(1)).clip(1e-300)
    left = gram - shared[:, :, None] * shared[:, None, :] / residual[:, None, None]
    free = np.zeros(found.quadratic.shape, bool)
    least = 1e-9 * (found.freedom[:, None] + np.einsum("nii->ni", left))
    for term in range(terms):
        free[:, term] = left[:, term, term] > least[:, term]
        pivot = np.where(free[:, term], left[:, term, term], np.inf)
        left -= left[:, :, term, None] * left[:, None, term, :] / pivot[:, None, None]
    return free & free[:, :1] & (found.freedom > 1)[:, None], found.freedom


class Predictions(NamedTuple):
    """The effects of some units in one :class:`Solution`."""

    value: np.ndarray  # (units, traits)
    error: np.ndarray  # (units, traits, traits)
    doubt: np.ndarray | None


class TrialFit(ABC):
    """A batch of fits of one model: one for each trait, fold, draw or band. Effects are worked out when asked for."""

    model: MixedModel
    deviance: np.ndarray  # (batch,) −2 × the restricted log likelihood
    residual: np.ndarray  # (batch,) variance; the mean over the records, where it differs by site

    @abstractmethod
    def __getitem__(self, chosen: slice | np.ndarray) -> Self: ...

    @property
    @abstractmethod
    def separate(self) -> "SeparateFit":
        """The fit of each trait on its own."""

    @property
    @abstractmethod
    def estimated(self) -> np.ndarray:
        """(batch, terms) whether the design tells each variance from the rest. If not, that is 0."""

    @property
    @abstractmethod
    def variances(self) -> np.ndarray:
        """(batch, terms), the residual's last."""

    @property
    @abstractmethod
    def errors(self) -> np.ndarray:
        """The variances' standard errors (batch, terms); NaN for one at zero."""

    @property
    @abstractmethod
    def site_residuals(self) -> np.ndarray:
        """Each site's residual variance and its standard error (2, batch, sites), where the model has those."""

    @property
    @abstractmethod
    def field_correlations(self) -> np.ndarray:
        """(batch, 2) those of plots one row apart and one column apart, where the model has a field."""

    @property
    @abstractmethod
    def field_correlation_errors(self) -> np.ndarray: ...

    @abstractmethod
    def _solutions(self) -> Iterator[Solution]: ...

    @abstractmethod
    def _gathered(self, parts: Sequence[Predictions], variance: np.ndarray) -> Estimates:
        """The estimates of the whole batch, from the predictions of each solution."""

    def _by_trait(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """(..., batch) from an array (..., traits) for each solution."""
        return np.concatenate(parts, -1)

    @property
    def terms(self) -> tuple[str, ...]:
        return (*(term.name for term in self.model.random), "residual")

    @property
    def estimable(self) -> np.ndarray:
        """(batch,) whether the design tells the genetic variance from the rest."""
        return self.estimated[:, 0]

    def variance(self, role: str) -> np.ndarray:
        """The variance (batch,) of the term with this role; 0 if there is none."""
        place = self.model.place(role)
        return np.zeros(len(self.residual)) if place is None else self.variances[:, place]

    @property
    def phenotypic_variance(self) -> np.ndarray:
        """(batch,) of one record, less the design's and the populations' parts."""
        return np.asarray(self.variances @ self.model.phenotypic_weights + self.local_field_variance)

    @property
    def local_field_variance(self) -> np.ndarray:
        """(batch,) the part of the field's variance that neighbours do not share. It acts as a residual does."""
        return np.asarray(self.variance("field") * self._local_shares)

    @property
    def _local_shares(self) -> np.ndarray:
        return local_share(self.field_correlations) if self.model.field else np.zeros(len(self.residual))

    @property
    def share(self) -> np.ndarray:
        """The genetic term's share (batch,) of the phenotypic variance. For half-sib families, h² is 4 times that."""
        genetic = self.model.phenotypic_weights[0] * self.variances[:, 0]
        return np.asarray(genetic / self.phenotypic_variance.clip(1e-300))

    def share_interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The share's profile-likelihood interval (2, batch), and p (batch,) that it is zero.

        Both come from each trait's own values.
        """
        fit = self.separate
        bounds, p = profile(fit.surface, fit.point, fit.free, level)
        parents = self.model.phenotypic_weights[0]
        return parents * bounds / (1 + (parents - 1) * bounds), p

    def p_value(self, *terms: int) -> np.ndarray:
        """p (batch,) that these terms' variances are zero, by the likelihood ratio of each trait's own values.

        For several terms it is multiplied by their count, which is near the mixture of χ² that holds for them.
        """
        fit = self.separate
        least = fit.surface.evaluate(fit.point)[0]
        p = boundary_p(deviance_without(fit.surface, fit.point, fit.free, *terms) - least)
        return np.minimum(len(terms) * p, 1)

    @cached_property
    def mean(self) -> np.ndarray:
        """(batch,) over the blocks with equal weight, and over other fixed effects as the records have them."""
        fixed = self.model.fixed
        blocks = self.model.design.blocks
        means = []
        for solution in self._solutions():
            known = ~np.isnan(solution.departures[: fixed.shape[0]])
            weights = fixed.T @ known.astype(float) / known.sum(0).clip(1)
            counted = solution.error_scale.reshape(-1, solution.traits)[:blocks] > 0
            weights[:blocks] = counted / counted.sum(0).clip(1)
            for _, columns in self.model.of_groups:
                weights[columns] = self._usual_levels(columns)[:, None]
            effects = solution.effects.reshape(-1, solution.traits)[: len(weights)]
            means.append(solution.centre + (weights * effects).sum(0))
        return self._by_trait(means)

    @cached_property
    def groups(self) -> Estimates:
        """Each group's effect (batch, families) in the genetic term. A parent's is half its breeding value."""
        return self._estimates(self._own, self.variances[:, :1] * self.model.group_variances)

    @property
    def blup(self) -> np.ndarray:
        return self.groups.value

    @property
    def pev(self) -> np.ndarray:
        return self.groups.pev

    @property
    def reliability(self) -> np.ndarray:
        return self.groups.reliability

    @cached_property
    def merit(self) -> Estimates:
        """What ranks the groups (batch, families): their whole value.

        That is their effect in the genetic term, the rest of their genetic value, their population's effect, and
        fixed effects that are constant within a group.
        """
        model = self.model
        roles = [role for role in GROUP_ROLES[1:] if model.place(role) is not None]
        if not roles and not model.of_groups:
            return self.groups
        variance = self.variances[:, :1] * model.group_variances + self._variance_of_fixed
        for role in roles:
            levels = model.mean_levels(role, model.design.family, model.design.families)
            variance = variance + self.variance(role)[:, None] * levels.power(2).sum(1)
        return self._estimates(self._whole, variance)

    @cached_property
    def parents(self) -> Estimates:
        """The effect of each level of the genetic term (batch, levels). For crosses, that is the parents' GCA."""
        term = self.model.random[0]
        diagonal = term.kinship.diagonal if term.kinship else np.ones(term.size)
        return self._estimates(
            self.model.layout.placed(0, sparse.eye_array(term.size)), self.variances[:, :1] * diagonal
        )

    def relatives(self, levels: np.ndarray) -> Estimates:
        """The whole values (batch, levels) of these individuals of the kinship, which have no record."""
        kinship = self.model.kinship
        assert kinship is not None
        contrasts = self.model.layout.placed(0, indicators(levels, len(kinship.names)))
        variance = self.variances[:, :1] * kinship.diagonal[levels]
        variance += sum(self.variance(role)[:, None] for role in GROUP_ROLES[1:])
        return self._estimates(contrasts, variance, dict.fromkeys(GROUP_ROLES[1:], np.ones(len(levels))))

    @cached_property
    def by_site(self) -> Estimates:
        """The merit at each site (batch, sites, families)."""
        model = self.model
        sites = len(model.sites)
        families = model.design.families
        family = model.design.family
        cell = np.where((model.site >= 0) & (family >= 0), model.site * families + family, -1)
        local = self._of("site", cell, sites * families)
        contrasts = self._whole[np.tile(np.arange(families), sites)] + local
        variance = np.tile(self.merit.variance, sites) + self.variance("site")[:, None]
        found = self._estimates(contrasts, variance, {"site": 1 - local.sum(1)})  # a site may lack a family
        return Estimates(
            *(part.reshape(-1, sites, families) for part in (found.value, found.pev, found.variance))
        )

    def individuals(self, factor: float) -> Estimates:
        """Breeding values (batch, individuals), with their populations' effects.

        Where the genetic term is the families', the additive variance is ``factor`` times theirs. The part of it
        within families is predicted from a tree's own departure, as an individual-tree model would.
        """
        model = self.model
        genetic = self.variances[:, :1]
        count = len(model.individuals)
        owner = model.individual_of
        population = self._of("population", owner, count)
        if model.group_is == "parent":  # a mother is of her family's population
            mothers = sparse.diags_array((population.sum(1) == 0) * 2.0) @ model.group_weights.T
            population += mothers @ self._of("population", model.design.family, model.design.families)
        variance = self.variance("population")[:, None] * population.power(2).sum(1)
        if model.kinship and model.has_animal_model:
            contrasts = model.layout.placed(0, sparse.eye_array(count)) + population
            return self._estimates(contrasts, variance + genetic * model.kinship.diagonal)

        family = (self._own + self._of_fixed)[model.individual_group] + population
        variance = variance + self._variance_of_fixed + factor * model.phenotypic_weights[0] * genetic
        parts = [
            self._within_families(solution, family, factor, share)
            for solution, share in zip(self._solutions(), self._local_shares, strict=False)
        ]
        return self._gathered(parts, variance)

    def _within_families(
        self, solution: Solution, family: sparse.csr_array, factor: float, most_of_field: float
    ) -> Predictions:
        """The individuals' ``family`` contrasts, plus their own share of what is left of their values.

        A field in which neighbours hardly correlate may have taken the individuals' own effects. So as much of it as
        the additive variance needs counts as theirs, up to the share ``most_of_field``.
        """
        model = self.model
        traits = solution.traits
        count = len(model.individuals)
        owner = model.individual_of
        within = (factor - 1) * model.phenotypic_weights[0] * solution.covariances[0]
        subject = model.place("subject")
        if subject is not None and solution.has_term[subject].any():
            own = solution.covariances[subject]
            seen = np.ones((count, traits), bool)
            left = solution.for_each_trait(self._of("subject", owner, count))
            departures = np.zeros(count * traits)
        else:
            own = solution.covariances[-1]
            values = solution.departures[: len(owner)]
            cell = np.where(np.isnan(values), -1, owner[:, None] * traits + np.arange(traits))
            records = _row_means(indicators(cell.ravel(), count * traits).T)
            seen = records.sum(1).reshape(count, traits) > 0
            left = -records @ solution.for_each_trait(model.layout.matrix)
            departures = records @ np.nan_to_num(values).ravel()
        share = 0.0
        field = np.zeros((traits, traits))
        if (place := model.place("field")) is not None:
            field = solution.covariances[place]
            needed = (within - own).diagonal() / np.where(field.diagonal() > 0, field.diagonal(), np.inf)
            share = needed.max().clip(0, most_of_field)
            left = left + share * solution.for_each_trait(self._of("field", owner, count))
        slopes, error = _regression_within(within, own + share * field, seen)
        error += share * (1 - share) * slopes @ field @ slopes.mT
        slope = block_matrix(slopes, np.arange(count), np.arange(count), (count, count))
        contrasts = solution.for_each_trait(family) + slope @ left
        value = solution.values(contrasts) + (slope @ departures).reshape(count, traits)
        doubt = solution.doubt(contrasts)
        return Predictions(value, solution.errors(contrasts) + error, doubt)

    def adjusted(self) -> np.ndarray:
        """The trees' values (trees, batch) less the fixed effects and the design's random terms, about the mean."""
        layout = self.model.layout
        design = np.arange(layout.size) < layout.fixed.shape[1]
        for term, span in zip(layout.terms, layout.spans, strict=True):
            design[span] = term.role in ("random", "position", "field") and not term.phenotypic
        contrasts = layout.matrix @ sparse.diags_array(design.astype(float))
        if self.model.of_groups:
            contrasts -= self._of_fixed[self.model.design.family]
        return (self._less(sparse.csr_array(contrasts)) + self.mean)[self.model.design.family >= 0]

    def residuals(self) -> np.ndarray:
        """The records' values (records, batch) less all that was fitted."""
        return self._less(self.model.layout.matrix)

    def trend(self) -> np.ndarray:
        """The field's effect at each record (records, batch), with those of its row and column."""
        layout = self.model.layout
        contrasts = sparse.csr_array((len(self.model.site), layout.size))
        for place, term in enumerate(layout.terms):
            if term.role in ("field", "position"):
                contrasts += layout.placed(place, term.incidence)
        return self._by_trait([found.values(found.for_each_trait(contrasts)) for found in self._solutions()])

    def _less(self, contrasts: sparse.csr_array) -> np.ndarray:
        """The records' departures from their plain mean (records, batch), less a contrast for each."""
        return self._by_trait(
            [
                solution.departures[: contrasts.shape[0]]
                - solution.values(solution.for_each_trait(contrasts))
                for solution in self._solutions()
            ]
        )

    @cached_property
    def _own(self) -> sparse.csr_array:
        return self.model.layout.placed(0, self.model.group_weights)

    @cached_property
    def _whole(self) -> sparse.csr_array:
        design = self.model.design
        others = (self._of(role, design.family, design.families) for role in GROUP_ROLES[1:])
        return sparse.csr_array(sum(others, self._own + self._of_fixed))

    @cached_property
    def _of_fixed(self) -> sparse.csr_array:
        """Contrasts (families, equations): the fixed effects that belong to each group, less the usual ones."""
        model = self.model
        contrasts = sparse.csr_array((model.design.families, model.layout.size))
        for _, columns in model.of_groups:
            levels = _row_means(
                indicators(model.design.family, model.design.families).T @ model.fixed[:, columns]
            )
            departures = levels.toarray() - levels.sum(1)[:, None] * self._usual_levels(columns)
            places = np.arange(columns.start, columns.stop)
            contrasts += sparse.csr_array(departures) @ indicators(places, model.layout.size)
        return contrasts

    def _usual_levels(self, columns: slice) -> np.ndarray:
        """The share of the groups at each level of a fixed factor that is constant within them."""
        design = self.model.design
        records = indicators(design.family, design.families).T @ self.model.fixed[:, columns]
        groups = _row_means(records).sum(0)
        return np.asarray(groups / groups.sum())

    @cached_property
    def _variance_of_fixed(self) -> np.ndarray:
        """(batch, 1) how much those effects differ between the groups."""
        variance = np.zeros((len(self.residual), 1))
        if not self.model.of_groups:
            return variance
        found = self._estimates(self._of_fixed, variance)
        return np.asarray((found.value**2 + found.pev).mean(1, keepdims=True))

    def _of(self, role: str, owner: np.ndarray, count: int) -> sparse.csr_array:
        """Contrasts (count, equations): this term's mean effect over the records of each ``owner`` (records,)."""
        if (place := self.model.place(role)) is None:
            return sparse.csr_array((count, self.model.layout.size))
        return self.model.layout.placed(place, self.model.mean_levels(role, owner, count))

    def _estimates(
        self,
        contrasts: sparse.csr_array,
        variance: np.ndarray,
        unseen: Mapping[str, np.ndarray] | None = None,
    ) -> Estimates:
        """``unseen`` says, by role, how many effects (units,) each unit has that no record has."""
        parts = []
        for solution in self._solutions():
            rows = solution.for_each_trait(contrasts)
            error = solution.errors(rows)
            for role, counts in (unseen or {}).items():
                if (place := self.model.place(role)) is not None:
                    error += counts[:, None, None] * solution.covariances[place]
            parts.append(Predictions(solution.values(rows), error, solution.doubt(rows)))
        return self._gathered(parts, variance)


def _regression_within(
    within: np.ndarray, own: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The slopes of additive departures on individuals' own effects, and the errors (individuals, traits, traits).

    Args:
        within: The additive covariance within families (traits, traits).
        own: That of the individuals' own effects. It holds ``within``, so no more than it can be additive.
        seen: (individuals, traits) which of those effects have a value.
    """
    scale = np.sqrt(own.diagonal()).clip(1e-150)
    scales = np.outer(scale, scale)
    identity = np.eye(len(own))
    within = within / scales
    own = own / scales + 1e-12 * identity
    root = np.linalg.cholesky(own)
    shares, axes = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, within).T))
    axes = root @ axes
    additive = (axes * shares.clip(0, 1)) @ axes.T
    alike = row_codes(seen)
    seen = seen[first_rows(alike)]
    both = seen[:, :, None] & seen[:, None, :]
    slopes = additive @ (both * inverse_and_log_det(np.where(both, own, identity))[0])
    rest = identity - slopes
    error = rest @ within @ rest.mT + slopes @ (own - additive) @ slopes.mT
    return (slopes * scale[:, None] / scale)[alike], (error * scales)[alike]


@dataclass(frozen=True, eq=False)
class SeparateFit(TrialFit):
    """Fits of one trait each."""

    model: MixedModel
    solver: Solver
    trials: np.ndarray  # (batch,) into the solver's
    surface: Surface
    point: np.ndarray  # where the search ended
    free: np.ndarray  # which of its coordinates the design can estimate
    residual: np.ndarray
    deviance: np.ndarray
    plain: FamilyEffects | None  # of families in blocks, where that is the whole design

    def __getitem__(self, chosen: slice | np.ndarray) -> Self:
        names = ("trials", "surface", "point", "free", "residual", "deviance", "plain")
        parts = {name: getattr(self, name) for name in names}
        return replace(self, **{name: part[chosen] for name, part in parts.items() if part is not None})

    @property
    def separate(self) -> "SeparateFit":
        return self

    @property
    def estimated(self) -> np.ndarray:
        return np.column_stack([self.free[:, : len(self.model.random)], self.free[:, 0]])

    @cached_property
    def _ratios(self) -> np.ndarray:
        """As :class:`Solver` describes them."""
        ratios = self.surface.ratios(self.point)
        return ratios[:, : len(self.model.random)] if self.plain else ratios

    @cached_property
    def _errors(self) -> np.ndarray:
        return variance_errors(self.surface, self.point, self.free)

    @property
    def variances(self) -> np.ndarray:
        ratios = self._ratios[:, : len(self.model.random)]
        return np.column_stack([ratios * self.residual[:, None], self.residual])

    @property
    def errors(self) -> np.ndarray:
        return self._errors[:, [*range(len(self.model.random)), -1]] * self.residual[:, None]

    @property
    def site_residuals(self) -> np.ndarray:
        shares = self.surface.shares
        strata = slice(len(self.model.random), len(self.model.random) + shares.shape[1])
        found = np.array([self._ratios[:, strata], self._errors[:, strata]]) * self.residual[:, None]
        return np.where(shares > 1e-8, found, np.nan)

    @property
    def field_correlations(self) -> np.ndarray:
        return self._ratios[:, -2:]

    @property
    def field_correlation_errors(self) -> np.ndarray:
        return self._errors[:, -3:-1]

    @property
    def share(self) -> np.ndarray:
        return super().share if self.model.group_is == "cross" else genetic_share(self.point[:, 0])

    @cached_property
    def mean(self) -> np.ndarray:
        return self.plain.mean if self.plain else super().mean

    @cached_property
    def groups(self) -> Estimates:
        if not self.plain:
            return super().groups
        return Estimates(self.plain.blup, self.plain.pev, self.variances[:, :1] * self.model.group_variances)

    def _solutions(self) -> Iterator[Solution]:
        for trial, ratios, residual, has_term in zip(
            self.trials, self._ratios, self.residual, self.estimated, strict=True
        ):
            yield self.solver.solution(int(trial), ratios, residual, has_term)

    def _gathered(self, parts: Sequence[Predictions], variance: np.ndarray) -> Estimates:
        value = np.array([part.value[:, 0] for part in parts])
        return Estimates(value, np.array([part.error[:, 0, 0] for part in parts]), variance)


# Relationships among those that are kept or held out


def mean_relationship(model: MixedModel, chosen: np.ndarray, factor: float) -> float:
    """The mean additive relationship among the ``chosen`` (individuals,), each with itself too.

    Its inverse is their status number (Lindgren, Gea and Jefferson 1996). In a model of families, that of sibs is
    1 / ``factor``.
    """
    count = np.count_nonzero(chosen)
    if model.kinship and model.has_animal_model:
        return float(model.kinship.variances(sparse.csr_array(chosen[None] / count))[0])
    sibs = np.bincount(model.individual_group[chosen], minlength=model.design.families)
    pairs = sibs @ sibs
    if model.kinship:
        pairs = model.kinship.variances(sparse.csr_array(sibs[None]) @ model.group_weights)[0]
    return float(count + (pairs - sibs @ model.group_variances) / factor) / count**2


def mean_group_correlation(
    model: MixedModel, chosen: np.ndarray, untested: np.ndarray | None = None
) -> float:
    """The mean correlation among the effects of the ``chosen`` groups, each with itself too.

    ``chosen`` masks the families, and then any ``untested`` individuals of the kinship.
    """
    if model.group_is == "family" and not model.kinship:
        return 1 / np.count_nonzero(chosen)
    weights = model.group_weights
    variances = model.group_variances
    if untested is not None and model.kinship:
        weights = sparse.vstack([weights, indicators(untested, weights.shape[1])], "csr")
        variances = np.r_[variances, model.kinship.diagonal[untested]]
    shares = chosen / np.count_nonzero(chosen) / np.sqrt(variances)
    total = sparse.csr_array(shares[None]) @ weights
    return float(model.kinship.variances(total)[0] if model.kinship else total.power(2).sum())


def member_relationships(model: MixedModel, factor: float) -> np.ndarray:
    """The mean relationship (families, families) between two groups' members, where an average self is 1.

    The progeny of unrelated mothers are related if they share fathers.
    """
    kinship = model.kinship
    assert kinship is not None
    level = model.random[0].level
    members = indicators(model.design.family, model.design.families).T @ model.random[0].incidence
    shares = sparse.csr_array(sparse.diags_array(1 / members.sum(1)) @ members)
    return np.asarray(kinship.among(shares) / kinship.diagonal[level].mean() / factor)


# Intervals for families in blocks


def profile_interval(cells: Cells, fit: FamilyEffects, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
    """The profile-likelihood interval (2, batch) of the family share, and p that it is zero, from a trial's cells."""
    return profile(cell_surface(standardised(cells)[0]), fit.point, fit.free, level)


def bootstrap_within_families(
    design: Design,
    values: np.ndarray,
    draws: int = 200,
    level: float = 0.95,
    seed: int = 0,
    plots: bool = True,
) -> np.ndarray:
    """The slash pine paper's percentile interval (2, traits) of the family share, for ``values`` (trees, traits).

    A draw adds sampling error to every cell's mean. Family×block takes that up, but in a trial without blocks
    REML takes it for family variance, and the interval lies too high.
    """
    rng = np.random.default_rng(seed)
    order = np.argsort(design.family, kind="stable")
    sizes = np.bincount(design.family)
    first = (np.cumsum(sizes) - sizes)[design.family]
    size = sizes[design.family]
    at_once = max(1, _CELLS_AT_ONCE // (values.shape[1] * design.families * design.blocks))
    shares = []
    for start in range(0, draws, at_once):
        picks = (order[first + rng.integers(size)] for _ in range(min(at_once, draws - start)))
        cells = stack([design[trees].cells(values[trees]) for trees in picks])
        shares.append(fit_reml(cells, plots).family_share)
    return np.quantile(np.concatenate(shares).reshape(draws, -1), [(1 - level) / 2, (1 + level) / 2], axis=0)
