"""A trial's mixed model, ``y = fixed effects + genetic term + other random terms + residual``, and its fit by REML.

:func:`model_of` makes the terms, so a new term is added there. :meth:`MixedModel.fit` picks the solver: cells for
families in blocks, a rotation for markers alone, and sparse equations for the rest. :class:`TrialFit` gives the
variances, and the effects of groups and individuals with their errors.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from hsinet.breeding.equations import (
    EffectOrder,
    RandomTerm,
    Solution,
    Solver,
    indicators,
    likelihood_surface,
    patterns,
)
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
from hsinet.breeding.relatives.matching import Relatives
from hsinet.breeding.search import (
    Surface,
    boundary_p,
    descend,
    deviance_without,
    first_point,
    genetic_share,
    profile,
    variance_errors,
)
from hsinet.breeding.terms import Factors, coded, nests
from hsinet.data.copies import crossed
from hsinet.errors import InputError

MOST_FIXED_LEVELS = 2_000
_CELLS_AT_ONCE = 2**20


def model_of(
    factors: Factors,
    design: Design,
    families: np.ndarray,
    ids: np.ndarray,
    relatives: Relatives | None,
    plots: bool,
) -> "MixedModel":
    """The model of these records. Where the records cannot tell two random terms apart, the earlier one stays."""
    group, family = factors.group, design.family
    if relatives is None:
        genetic = RandomTerm(group, "genetic", family, design.families, True)
        individual, names = pd.factorize(ids)
        weights = sparse.eye_array(design.families, format="csr")
    else:
        individual, names = relatives.individual, relatives.kinship.names
        genetic = RandomTerm("additive", "genetic", individual, len(names), True, relatives.kinship)
        weights = relatives.group_weights(family, families)

    def term(name: str, role: str, labels: np.ndarray, phenotypic: bool = True) -> RandomTerm:
        level, levels = pd.factorize(labels)
        return RandomTerm(name, role, level, len(levels), phenotypic)

    def within_groups(name: str, role: str, codes: np.ndarray) -> list[RandomTerm]:
        cells = np.where((family >= 0) & (codes >= 0), crossed(family, codes), np.nan)
        found = term(f"{group}:{name}", role, cells)
        return [found] if found.size < np.count_nonzero(found.level >= 0) else []

    random = [genetic]
    random += [term(name, "subject", labels) for name, labels in factors.of_flags("subject").items()]
    for name, labels in factors.of_flags("population").items():
        random.append(term(name, "population", labels, phenotypic=False))
    site, sites = np.full(len(family), -1), np.empty(0, object)
    for name, labels in factors.of_flags("site").items():
        site, sites = coded(labels)
        random += within_groups(name, "site", site) if len(sites) > 1 else []
    for name, labels in factors.of_flags("random").items():
        known = pd.notna(labels) & (family >= 0)
        random.append(term(name, "random", labels, nests(labels[known], family[known])))
    if plots and factors.named["block"] and design.blocks > 1:
        random += within_groups(factors.named["block"][-1], "plots", design.block)

    fixed, log_scale = _fixed_columns(factors, design)
    group_is = "family" if relatives is None else relatives.group_is
    return MixedModel(
        design, fixed, tuple(random), weights, group_is, names, individual, sites, site, log_scale
    )


def _fixed_columns(factors: Factors, design: Design) -> tuple[sparse.csr_array, float]:
    """The blocks, other factors and standardised covariates, and the log of the covariates' scales."""
    columns, log_scale = [indicators(design.block, design.blocks)], 0.0
    for labels in factors.of_flags("fixed").values():
        level, levels = pd.factorize(labels)
        columns.append(indicators(level, len(levels)))
    if (count := sum(part.shape[1] for part in columns[1:])) > MOST_FIXED_LEVELS:
        raise InputError(
            f"--fixed has {count:,} levels, and the limit is {MOST_FIXED_LEVELS:,}. Name a measurement with "
            "--covariate, and a factor of many levels with --random."
        )
    for name, values in factors.of_flags("covariate").items():
        known = values[~np.isnan(values)]
        if not len(known) or known.min() == known.max():
            raise InputError(f"--covariate {name} has no effect, since it does not vary. Leave it out.")
        columns.append(sparse.csr_array(np.nan_to_num((values - known.mean()) / known.std())[:, None]))
        log_scale += np.log(known.std())
    return sparse.hstack(columns, "csr"), log_scale


@dataclass(frozen=True, eq=False)
class MixedModel:
    """A design, ready to be fitted to any values. Its *records* are the trial's trees, then those without a family."""

    design: Design  # of the records; the family is −1 where unknown
    fixed: sparse.csr_array  # (records, columns), the blocks first
    random: tuple[RandomTerm, ...]  # the genetic term first
    group_weights: sparse.csr_array  # (families, levels) each group's effect, from the genetic term's
    # "family", where the genetic term is the families' own; else "genotype", "parent" or "members"
    group_is: str
    individuals: np.ndarray  # (individuals,) names, with parents and other relatives that have no record
    individual_of: np.ndarray  # (records,)
    sites: np.ndarray  # (sites,) names; empty without sites
    site: np.ndarray  # (records,) codes, −1 for none
    log_scale: float = 0.0  # of the covariates, which are standardised

    @cached_property
    def layout(self) -> EffectOrder:
        return EffectOrder(self.fixed, self.design.blocks, self.random)

    @property
    def kinship(self) -> Kinship | None:
        """The relationships among the genetic term's levels."""
        return self.random[0].kinship

    @property
    def related(self) -> bool:
        return self.kinship is not None

    @cached_property
    def plain(self) -> bool:
        """Whether it is just families in blocks."""
        only_plots = all(term.role == "plots" for term in self.random[1:])
        return only_plots and not self.related and self.fixed.shape[1] == self.design.blocks

    def place(self, role: str) -> int | None:
        """Where the term with this role stands among the random ones."""
        return next((place for place, term in enumerate(self.random) if term.role == role), None)

    @cached_property
    def individual_group(self) -> np.ndarray:
        """Each individual's family; −1 for parents and other relatives without a record."""
        family = np.full(len(self.individuals), -1)
        family[self.individual_of] = self.design.family
        return family

    @cached_property
    def group_variances(self) -> np.ndarray:
        """The variance (families,) of each group's effect, over the genetic term's."""
        return self.kinship.variances(self.group_weights) if self.kinship else np.ones(self.design.families)

    def fit(self, values: np.ndarray, like: "TrialFit | None" = None) -> "TrialFit":
        """Fit each column of ``values`` (records, batch) by REML, or else with the variance ratios of ``like``.

        NaN marks a missing value, and records past the last row are missing.
        """
        missing = np.full((len(self.design.family) - len(values), values.shape[1]), np.nan)
        values = np.vstack([values, missing])
        known, given = ~np.isnan(values), None if like is None else like.point
        count = known.sum(0).clip(1)
        centre = np.nansum(values, 0) / count
        spread = np.sqrt(np.nansum((values - centre) ** 2, 0) / count)
        spread[spread <= 1e-13 * np.abs(centre)] = 0
        scaled = (values - centre) / np.where(spread > 0, spread, np.inf)
        trials, solver = np.arange(len(centre)), Solver(self.layout, scaled, centre, spread)
        if self.plain:
            cells = self.design.cells(values)
            fit = fit_reml(cells, self.place("plots") is not None, given)
            surface = cell_surface(standardised(cells)[0])
            residual = fit.variances[:, -1]
            return TrialFit(self, solver, trials, surface, fit.point, fit.free, residual, fit.deviance, fit)

        sets = patterns(known)
        noise = np.random.default_rng(0).normal(size=(len(values), 1))
        probes = np.where(known[:, [alike[0] for alike in sets]], noise, np.nan)
        surface = likelihood_surface(self.layout, np.hstack([scaled, probes]))
        free, freedom = np.zeros((len(trials), len(self.random)), bool), np.zeros(len(trials))
        for alike, *found in zip(sets, *_estimable(surface[len(trials) :], len(self.random)), strict=True):
            free[alike], freedom[alike] = found
        surface, start = surface[trials], first_point(free) if given is None else given
        point, deviance, _, _, residual = descend(surface, start, free & (given is None))
        deviance += 2 * freedom * np.log(np.where(spread > 0, spread, 1)) + 2 * self.log_scale
        return TrialFit(self, solver, trials, surface, point, free, residual * spread**2, deviance, None)


def _estimable(probes: Surface, terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Which variances (batch, terms) the records tell apart, and the degrees of freedom, from random values.

    A term adds no information if it is confounded with the fixed effects, the residual or the terms before it.
    """
    ratio = 0.1
    found = probes.at(np.full((len(probes.trials), terms), ratio))
    # The curvature is what each term tells beside the total variance. What counts is what it tells beside the
    # residual, which is the total less the terms.
    outer = found.quadratic[:, :, None] * found.quadratic[:, None, :]
    gram = found.curvature + outer / found.freedom[:, None, None]
    shared = found.quadratic - ratio * gram.sum(2)
    residual = (found.freedom - ratio * (found.quadratic + shared).sum(1)).clip(1e-300)
    left = gram - shared[:, :, None] * shared[:, None, :] / residual[:, None, None]
    free = np.zeros(found.gradient.shape, bool)
    least = 1e-9 * (found.freedom[:, None] + np.einsum("nii->ni", left))
    for term in range(terms):
        free[:, term] = left[:, term, term] > least[:, term]
        pivot = np.where(free[:, term], left[:, term, term], np.inf)
        left -= left[:, :, term, None] * left[:, None, term, :] / pivot[:, None, None]
    return free & free[:, :1] & (found.freedom > 1)[:, None], found.freedom


@dataclass(frozen=True, eq=False)
class TrialFit:
    """A batch of fits of one model: one for each trait, fold, draw or band. Effects are worked out when asked for."""

    model: MixedModel
    solver: Solver
    trials: np.ndarray  # (batch,) into the solver's
    surface: Surface
    point: np.ndarray  # where the search ended
    free: np.ndarray  # which of its coordinates the design can estimate
    residual: np.ndarray  # (batch,) variance
    deviance: np.ndarray  # (batch,) −2 × the restricted log likelihood
    plain: FamilyEffects | None  # of families in blocks, where that is the whole design

    def __getitem__(self, chosen: slice | np.ndarray) -> "TrialFit":
        names = ("trials", "surface", "point", "free", "residual", "deviance", "plain")
        parts = {name: getattr(self, name) for name in names}
        return replace(self, **{name: part[chosen] for name, part in parts.items() if part is not None})

    @property
    def terms(self) -> tuple[str, ...]:
        return (*(term.name for term in self.model.random), "residual")

    @property
    def estimable(self) -> np.ndarray:
        """(batch,) whether the design tells the genetic variance from the rest."""
        return self.free[:, 0]

    @property
    def estimated(self) -> np.ndarray:
        """The same for each term (batch, terms). One that it does not has a variance of 0."""
        return np.column_stack([self.free[:, : len(self.model.random)], self.estimable])

    @cached_property
    def ratios(self) -> np.ndarray:
        """Each random term's variance over the residual's (batch, terms − 1)."""
        return self.surface.ratios(self.point)[:, : len(self.model.random)]

    @property
    def variances(self) -> np.ndarray:
        """(batch, terms), the residual's last."""
        return np.column_stack([self.ratios * self.residual[:, None], self.residual])

    def variance(self, role: str) -> np.ndarray:
        """The variance (batch,) of the term with this role; 0 if there is none."""
        place = self.model.place(role)
        return np.zeros(len(self.trials)) if place is None else self.variances[:, place]

    @cached_property
    def errors(self) -> np.ndarray:
        """The variances' standard errors (batch, terms); NaN for one at zero."""
        errors = variance_errors(self.surface, self.point, self.free) * self.residual[:, None]
        return errors[:, [*range(len(self.model.random)), -1]]

    @property
    def phenotypic_variance(self) -> np.ndarray:
        """(batch,) of one record, less the design's and the populations' parts."""
        return np.asarray(self.variances @ np.array([*(term.phenotypic for term in self.model.random), True]))

    @property
    def share(self) -> np.ndarray:
        """The genetic term's share (batch,) of the phenotypic variance. For half-sib families, h² is 4 times that."""
        return genetic_share(self.point[:, 0])

    def share_interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The share's profile-likelihood interval (2, batch), and p (batch,) that it is zero."""
        return profile(self.surface, self.point, self.free, level)

    def p_value(self, term: int) -> np.ndarray:
        """p (batch,) that this term's variance is zero, by the likelihood ratio."""
        least = self.surface.evaluate(self.point)[0]
        return boundary_p(deviance_without(self.surface, self.point, self.free, term) - least)

    @cached_property
    def mean(self) -> np.ndarray:
        """(batch,) over the blocks with equal weight, and over other fixed effects as the records have them."""
        if self.plain:
            return self.plain.mean
        return np.array([self._solution(fit).mean for fit in range(len(self.trials))])

    @cached_property
    def groups(self) -> Estimates:
        """Each group's own effect (batch, families). A parent's is half its breeding value."""
        variance = self.variances[:, :1] * self.model.group_variances
        if self.plain:
            return Estimates(self.plain.blup, self.plain.pev, variance)
        return self._estimates(self._own, variance)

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
        """What ranks the groups (batch, families): their own effects and their populations'."""
        if self.model.place("population") is None:
            return self.groups
        population = self._of("population", self.model.design.family, self.model.design.families)
        variance = self.groups.variance + self.variance("population")[:, None] * population.power(2).sum(1)
        return self._estimates(self._own + population, variance)

    def relatives(self, levels: np.ndarray) -> Estimates:
        """The genetic effects (batch, levels) of these individuals of the kinship, whose population is not known."""
        kinship = self.model.kinship
        assert kinship is not None
        contrasts = self.model.layout.placed(0, indicators(levels, len(kinship.names)))
        own = self._estimates(contrasts, self.variances[:, :1] * kinship.diagonal[levels])
        population = self.variance("population")[:, None]
        return Estimates(own.value, own.pev + population, own.variance + population)

    @cached_property
    def by_site(self) -> Estimates:
        """The merit at each site (batch, sites, families)."""
        model, sites, families = self.model, len(self.model.sites), self.model.design.families
        family = model.design.family
        cell = np.where((model.site >= 0) & (family >= 0), model.site * families + family, -1)
        merit = self._own + self._of("population", family, families)
        local = self._of("site", cell, sites * families)
        extra = self.variance("site")[:, None]
        contrasts = merit[np.tile(np.arange(families), sites)] + local
        found = self._estimates(contrasts, np.tile(self.merit.variance, sites) + extra)
        pev = found.pev + extra * (1 - local.sum(1))  # a family that a site does not have
        return Estimates(*(part.reshape(-1, sites, families) for part in (found.value, pev, found.variance)))

    def individuals(self, factor: float) -> Estimates:
        """Breeding values (batch, individuals), with their populations' effects.

        Where the genetic term is the families', the additive variance is ``factor`` times theirs. The part of it
        within families is predicted from a tree's own departure, as an individual-tree model would.
        """
        model, genetic = self.model, self.variances[:, :1]
        count, owner = len(model.individuals), model.individual_of
        population = self._of("population", owner, count)
        if model.group_is == "parent":  # a mother is of her family's population
            mothers = sparse.diags_array((population.sum(1) == 0) * 2.0) @ model.group_weights.T
            population += mothers @ self._of("population", model.design.family, model.design.families)
        variance = self.variance("population")[:, None] * population.power(2).sum(1)
        if model.kinship and model.group_is != "family":
            contrasts = model.layout.placed(0, sparse.eye_array(count)) + population
            return self._estimates(contrasts, variance + genetic * model.kinship.diagonal)

        family, subject = self._own[model.individual_group] + population, model.place("subject")
        repeated = np.zeros(len(genetic), bool) if subject is None else self.free[:, subject]
        within = (factor - 1) * genetic[:, 0]
        own = np.where(repeated, self.variance("subject"), self.residual)
        slope = within / np.maximum(within, own).clip(1e-300)
        value, pev = np.zeros((2, len(genetic), count))
        for fit in range(len(genetic)):
            solution, values = self._solution(fit), self.solver.values(self.trials[fit])
            records = indicators(np.where(np.isnan(values), -1, owner), count).T
            records = sparse.diags_array(1 / records.sum(1).clip(1)) @ records
            if repeated[fit]:
                contrasts, seen = family + slope[fit] * self._of("subject", owner, count), np.ones(count)
            else:
                contrasts, seen = family - slope[fit] * (records @ model.layout.matrix), records.sum(1)
                departures = np.nan_to_num(values - self.solver.centre[self.trials[fit]])
                value[fit] = slope[fit] * (records @ departures)
            value[fit] += solution.values(contrasts)
            pev[fit] = self.residual[fit] * solution.errors(contrasts) + within[fit] * (1 - slope[fit] * seen)
        return Estimates(value, pev, variance + factor * genetic)

    def adjusted(self) -> np.ndarray:
        """The trees' values (trees, batch) less the fixed effects and the design's random terms, about the mean."""
        layout = self.model.layout
        design = np.arange(layout.size) < layout.fixed.shape[1]
        for term, span in zip(layout.terms, layout.spans, strict=True):
            design[span] = term.role == "random" and not term.phenotypic
        contrasts = sparse.csr_array(layout.matrix @ sparse.diags_array(design.astype(float)))
        columns = [
            self.solver.values(trial) - self.solver.centre[trial] - self._solution(fit).values(contrasts)
            for fit, trial in enumerate(self.trials)
        ]
        return (np.column_stack(columns) + self.mean)[self.model.design.family >= 0]

    @cached_property
    def _own(self) -> sparse.csr_array:
        return self.model.layout.placed(0, self.model.group_weights)

    def _of(self, role: str, owner: np.ndarray, count: int) -> sparse.csr_array:
        """Contrasts (count, equations): this term's mean effect over the records of each ``owner`` (records,)."""
        layout = self.model.layout
        if (place := self.model.place(role)) is None:
            return sparse.csr_array((count, layout.size))
        records = indicators(owner, count).T @ layout.incidence[place]
        return layout.placed(place, sparse.diags_array(1 / records.sum(1).clip(1)) @ records)

    def _solution(self, fit: int) -> Solution:
        return self.solver.solution(int(self.trials[fit]), self.ratios[fit])

    def _estimates(self, contrasts: sparse.csr_array, variance: np.ndarray) -> Estimates:
        value, pev = np.zeros((2, *variance.shape))
        for fit, residual in enumerate(self.residual):
            solution = self._solution(fit)
            value[fit], pev[fit] = solution.values(contrasts), residual * solution.errors(contrasts)
        return Estimates(value, pev, variance)


# Relationships among those that are kept or held out


def mean_relationship(model: MixedModel, chosen: np.ndarray, factor: float) -> float:
    """The mean additive relationship among the ``chosen`` (individuals,), each with itself too.

    Its inverse is their status number (Lindgren, Gea and Jefferson 1996). In a model of families, that of sibs is
    1 / ``factor``.
    """
    count = np.count_nonzero(chosen)
    if model.kinship and model.group_is != "family":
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
    if not model.kinship:
        return 1 / np.count_nonzero(chosen)
    weights, variances = model.group_weights, model.group_variances
    if untested is not None:
        weights = sparse.vstack([weights, indicators(untested, weights.shape[1])], "csr")
        variances = np.r_[variances, model.kinship.diagonal[untested]]
    shares = chosen / np.count_nonzero(chosen) / np.sqrt(variances)
    return float(model.kinship.variances(sparse.csr_array(shares[None]) @ weights)[0])


def member_relationships(model: MixedModel, factor: float) -> np.ndarray:
    """The mean relationship (families, families) between two groups' members, where an average self is 1.

    The progeny of unrelated mothers are related if they share fathers.
    """
    kinship = model.kinship
    assert kinship is not None
    level = model.random[0].level
    members = indicators(model.design.family, model.design.families).T @ indicators(level, len(kinship.names))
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
    first, size = (np.cumsum(sizes) - sizes)[design.family], sizes[design.family]
    at_once = max(1, _CELLS_AT_ONCE // (values.shape[1] * design.families * design.blocks))
    shares = []
    for start in range(0, draws, at_once):
        picks = (order[first + rng.integers(size)] for _ in range(min(at_once, draws - start)))
        cells = stack([design[trees].cells(values[trees]) for trees in picks])
        shares.append(fit_reml(cells, plots).family_share)
    return np.quantile(np.concatenate(shares).reshape(draws, -1), [(1 - level) / 2, (1 + level) / 2], axis=0)
