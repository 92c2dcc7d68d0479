"""A fitted mixed model: its variances, and the effects of groups and individuals with their errors."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from hsinet.breeding.equations import Solution, Solver, indicators
from hsinet.breeding.family_model import (
    Cells,
    Design,
    FamilyEffects,
    cell_surface,
    fit_reml,
    stack,
    standardised,
)
from hsinet.breeding.search import CEILING, Surface, descend, genetic_share, variance_errors

if TYPE_CHECKING:
    from hsinet.breeding.mixed_model import MixedModel


_MOST_STEPS = 40
_CELLS_AT_ONCE = 2**20


def profile_interval(cells: Cells, fit: FamilyEffects, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
    """:func:`profile` for trials of families in blocks."""
    free = np.column_stack([fit.estimable, fit.interaction])
    return profile(cell_surface(standardised(cells)[0]), fit.point, free, level)


def profile(
    surface: Surface, optimum: np.ndarray, free: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The profile-likelihood interval (2, batch) of the genetic share, and p (batch,) that the share is zero.

    The interval holds the shares that a likelihood-ratio test would not reject.
    """
    surface = replace(surface, tolerance=surface.tolerance ** (3 / 4))  # the deviance is flat at an optimum
    estimable, others = free[:, 0], free & (np.arange(free.shape[1]) > 0)
    least, _, curvature, _ = surface.evaluate(optimum)
    at_zero = deviance_without(surface, optimum, free, 0) - least
    p = boundary_p(at_zero)

    critical = NormalDist().inv_cdf((1 + level) / 2)
    reach = np.minimum(critical * np.sqrt(2 / np.maximum(curvature[:, 0, 0], 1e-9)), 1.5)
    bounds = np.zeros((2, len(optimum)))
    for end, (limit, sought) in enumerate([(0.0, at_zero > critical**2), (CEILING, estimable)]):
        # Newton's method on the root of the deviance, which is nearly straight, kept inside a bracket.
        trials = np.flatnonzero(sought)
        point, inside = optimum[trials], optimum[trials, 0]
        outside, guess = np.full(len(trials), limit), inside + (2 * end - 1) * reach[trials]
        for _ in range(_MOST_STEPS):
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


def deviance_without(surface: Surface, optimum: np.ndarray, free: np.ndarray, term: int) -> np.ndarray:
    """The least deviance (batch,) with this term's variance at zero."""
    others = np.arange(free.shape[1]) != term
    return descend(surface, optimum * others, free & others)[1]


def boundary_p(rise: np.ndarray) -> np.ndarray:
    """p that a variance is zero, if that raises the deviance so much: half that of χ²₁ (Self and Liang 1987)."""
    return np.array([math.erfc(math.sqrt(value / 2)) / 2 if value > 1e-9 else 1.0 for value in rise])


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
        shares.append(
            fit_reml(stack([design[trees].cells(values[trees]) for trees in picks]), plots).family_share
        )
    return np.quantile(np.concatenate(shares).reshape(draws, -1), [(1 - level) / 2, (1 + level) / 2], axis=0)


@dataclass(frozen=True)
class Estimates:
    """Best linear unbiased predictions (batch, ...), in the units of the values."""

    value: np.ndarray
    pev: np.ndarray  # prediction error variance, allowing for the estimated fixed effects
    variance: np.ndarray  # of the true effects

    @property
    def reliability(self) -> np.ndarray:
        """1 − PEV/variance, and 0 where the effects do not vary."""
        return np.maximum(self.variance - self.pev, 0) / np.where(self.variance > 0, self.variance, 1)


@dataclass(frozen=True, eq=False)
class TrialFit:
    """A batch of fits of one model: one for each trait, fold, draw or band. Effects are worked out when asked for."""

    model: "MixedModel"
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
        return replace(
            self, **{name: part[chosen] for name in names if (part := getattr(self, name)) is not None}
        )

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

    @cached_property
    def site_p(self) -> np.ndarray:
        """p (batch,) that the group×site variance is zero; 1 in a model without it."""
        term = self.model.place("site")
        return np.ones(len(self.trials)) if term is None else self.p_value(term)

    def p_value(self, term: int) -> np.ndarray:
        """p (batch,) that this term's variance is zero, by the likelihood ratio."""
        least = self.surface.evaluate(self.point)[0]
        return boundary_p(deviance_without(self.surface, self.point, self.free, term) - least)

    @cached_property
    def mean(self) -> np.ndarray:
        """(batch,) over the blocks with equal weight, and over other fixed effects as the records have them."""
        return (
            self.plain.mean
            if self.plain
            else np.array([self._solution(fit).mean for fit in range(len(self.trials))])
        )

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
        merit, local = (
            self._own + self._of("population", family, families),
            self._of("site", cell, sites * families),
        )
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
        within, own = (
            (factor - 1) * genetic[:, 0],
            np.where(repeated, self.variance("subject"), self.residual),
        )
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
                value[fit] = slope[fit] * (
                    records @ np.nan_to_num(values - self.solver.centre[self.trials[fit]])
                )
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
