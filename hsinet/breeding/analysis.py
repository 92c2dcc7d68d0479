"""The analysis of a trial's lab values: variances, heritabilities and family BLUPs, with checks on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from hsinet.breeding import diagnostics
from hsinet.breeding.design_check import check_design
from hsinet.breeding.diagnostics import SiteOrders
from hsinet.breeding.family_model import Estimates
from hsinet.breeding.from_table import may_be_plots_of_crosses, trial_of
from hsinet.breeding.joint import JointFit, correlations_of, fit_jointly, refuse_too_large
from hsinet.breeding.mixed_model import SeparateFit, TrialFit, bootstrap_within_families
from hsinet.breeding.model_choice import (
    with_field_if_better,
    with_residuals_by_site,
    with_residuals_by_site_if_better,
)
from hsinet.breeding.model_terms import with_specific_term
from hsinet.breeding.relatives.kinship import Genomic
from hsinet.breeding.relatives.matching import PARENT
from hsinet.breeding.search import CEILING
from hsinet.breeding.trial import Trial
from hsinet.data.columns import Role, groups_by_header, role_of
from hsinet.errors import InputError, number, one_of, some, whole
from hsinet.formats.tables import Table

_SIGNIFICANCE = 0.05
_ASSUMED_SHARE = 0.5
_LEAST_RESIDUAL = 0.1  # of single trees, as a share of the additive variance
_RELATIVES = {4: "half-sib families", 2: "full-sib families", 1: "clones or inbred lines"}
_FACTORS = "4 for half-sibs, 2 for full-sibs, 1 for clones or lines"


@dataclass(frozen=True)
class AnalysisSettings:
    """The settings of a trial's analysis. The first four are those under ``heritability``."""

    # h² over the genetic share of the variance; auto is 4 for families, and 1 for clones, lines and relatives
    factor: float | str
    interval: str  # profile or within_families
    level: float
    draws: int  # of the bootstrap within families
    tissues: list[str]  # traits that differ only in such a prefix are compared within trees
    seed: int
    traits: str = "separate"  # or joint
    shrinkage: float | str = "auto"  # of a joint fit's covariances
    residual: str = "auto"  # shared or by_site
    unit: str = "auto"  # of crosses, what is listed: the parents or the crosses

    def __post_init__(self) -> None:
        if self.factor != "auto":
            number("heritability.factor", self.factor, least=1)
        number("heritability.level", self.level, least=0.5, below=1)
        one_of("heritability.interval", self.interval, ("profile", "within_families"))
        whole("heritability.draws", self.draws, least=20, most=100_000)
        whole("seed", self.seed, least=0, most=2**32 - 1)
        one_of("traits", self.traits, ("joint", "separate"))
        one_of("residual", self.residual, ("auto", "shared", "by_site"))
        if self.shrinkage != "auto":
            number("shrinkage", self.shrinkage, least=0, below=1e6)
        if not isinstance(self.tissues, list) or not all(isinstance(name, str) for name in self.tissues):
            raise InputError("tissues must be a list of names, such as tissues=[bark,wood].")


@dataclass(repr=False)
class TrialAnalysis:
    """The mixed model of a trial, fitted to all its trees, and the tables that follow from it."""

    components: pd.DataFrame
    blups: pd.DataFrame
    notes: list[str]
    trial: Trial
    effects: TrialFit
    settings: AnalysisSettings
    factor: float  # h² over the genetic term's share of the variance
    # (traits,) whether the tables report the trait's separate fit, because the joint fit would report the prior
    is_reported_separately: np.ndarray
    coefficients: np.ndarray | None = None  # (traits,) of the selection index, if there is one

    @classmethod
    def fit(
        cls,
        trial: Trial,
        rows: Table,
        settings: AnalysisSettings,
        unreplicated: bool = False,
        whole_value: bool = False,
    ) -> Self:
        """Fit each trait whose variances can be estimated. Findings become notes of ``rows``.

        Args:
            unreplicated: Whether to accept one value for each group, without relatives. Half its variance is then
                taken to be genetic.
            whole_value: Whether related clones or lines that have replicates also get an effect of their own.
        """
        if not trial.traits:
            raise InputError("Name at least one trait with --target.")
        factor = _factor(trial, settings)
        if trial.model.group_is == "genotype" and factor != 1:
            trial = _as_families(trial, rows)
            if settings.factor == "auto":
                rows.note(
                    f"Each {trial.factors.group!r} is taken for a parent, and its rows for half-sibs. If they are "
                    "copies of one clone or line, set heritability.factor=1."
                )
        is_replicated = trial.assays.max() > 1
        if (
            whole_value
            and is_replicated
            and trial.model.group_is == "genotype"
            and not trial.model.place("specific")
        ):
            trial = trial.with_model(with_specific_term(trial.model, trial.factors.group))
        if settings.residual == "by_site":
            trial = with_residuals_by_site(trial)
        if unreplicated and not is_replicated and not trial.model.related and trial.assays.sum(0).min() > 2:
            model = replace(trial.model.without_field(), residual_by_site=False, assumed_share=_ASSUMED_SHARE)
            trial = trial.with_model(model)
            tests = np.repeat([[0], [1], [np.nan]], len(trial.traits), 1)
            return cls._of(trial, trial.fit(), settings, 1.0, rows.notes, tests)

        is_joint = settings.traits == "joint" and len(trial.traits) > 1
        if is_joint:
            refuse_too_large(trial.model, len(trial.traits))
        trial, separate = _fit_estimable(trial, rows)
        residual = separate.residual + separate.local_field_variance
        is_too_alike = residual < _LEAST_RESIDUAL * separate.variances[:, 0]
        if is_too_alike.any() and may_be_plots_of_crosses(rows, trial.terms):
            # Full-sibs that are this much alike do not segregate.
            crosses = trial_of(rows, trial.traits, trial.terms.as_crosses(), trial.auxiliary_names)
            return cls.fit(crosses, rows, settings)
        as_asked = separate  # a field would hide a term that is missing
        if settings.interval != "within_families":  # that bootstrap knows only families in blocks
            trial, separate = with_field_if_better(trial, separate, is_joint, rows.note)
        check_design(trial, as_asked, rows)
        if settings.residual == "auto":
            trial, separate = with_residuals_by_site_if_better(trial, separate, is_joint, rows.note)
        effects: TrialFit = separate
        if is_joint and len(trial.traits) > 1:
            effects = fit_jointly(trial.model, trial.records, shrinkage=settings.shrinkage, separate=separate)
        bounds, p = separate.share_interval(settings.level)
        if settings.interval == "within_families":
            draws = settings.draws, settings.level, settings.seed
            bounds = bootstrap_within_families(trial.design, trial.values, *draws, trial.terms.plots)
        analysis = cls._of(trial, effects, settings, factor, rows.notes, np.vstack([factor * bounds, p]))
        for note in _notes_on_terms(analysis):
            rows.note(note)
        return analysis

    @classmethod
    def _of(
        cls,
        trial: Trial,
        effects: TrialFit,
        settings: AnalysisSettings,
        factor: float,
        notes: list[str],
        tests: np.ndarray,
    ) -> Self:
        """The analysis of a fit. ``tests`` (3, traits) are the bounds of h² and its p, from each trait's own values."""
        is_reported_separately = _has_variance_from_prior(effects, p=tests[2])
        empty = pd.DataFrame()
        analysis = cls(empty, empty, notes, trial, effects, settings, factor, is_reported_separately)
        components = analysis.reported_table(lambda fit: _components_table(trial, fit, factor, tests))
        analysis.components = components.assign(mean=effects.mean, reml_deviance=effects.deviance)
        if analysis.unit == "parents":
            analysis.blups = analysis.parents
        else:
            analysis.blups = analysis.reported_table(lambda fit: _groups_table(trial, fit))
        return analysis

    def reported_values(self, values_of: Callable[[TrialFit], np.ndarray]) -> np.ndarray:
        """The array (traits, ...) that ``values_of`` gives for a fit, with each trait's row from its reported fit.

        A trait's reported fit is ``effects``, or ``separate`` where ``is_reported_separately``.
        """
        values = values_of(self.effects).copy()
        if self.is_reported_separately.any():
            values[self.is_reported_separately] = values_of(self.separate)[self.is_reported_separately]
        return values

    def reported_table(self, table_of: Callable[[TrialFit], pd.DataFrame]) -> pd.DataFrame:
        """The table that ``table_of`` gives for a fit, with each ``target``'s rows from that trait's reported fit."""
        table = table_of(self.effects)
        if not self.is_reported_separately.any() or table.empty:
            return table
        separate_table = table_of(self.separate)
        parts = []
        for trait, is_separate in zip(self.trial.traits, self.is_reported_separately, strict=True):
            source = separate_table if is_separate else table
            parts.append(source[source.target == trait])
        return pd.concat(parts, ignore_index=True)

    def with_fit(self, effects: TrialFit) -> Self:
        """The analysis whose tables come from another fit, of which the first traits are the trial's."""
        tests = self.components[["h2_lower", "h2_upper", "p"]].to_numpy().T
        shown = effects[: len(self.trial.traits)]
        analysis = self._of(self.trial, shown, self.settings, self.factor, self.notes, tests)
        analysis.coefficients = self.coefficients
        return analysis

    @property
    def separate(self) -> SeparateFit:
        """The fit of each trait on its own."""
        return self.effects.separate

    @property
    def unit(self) -> str:
        """What ``blups`` lists. For crosses that is ``parents`` or ``crosses``, and else ``groups``."""
        if self.trial.model.group_is != "cross":
            return "groups"
        if self.settings.unit in ("parents", "crosses"):
            return self.settings.unit
        return "parents" if self.trial.terms.from_sire else "crosses"

    @property
    def model_in_words(self) -> str:
        return _model_in_words(self.trial, self.effects, self.factor)

    @cached_property
    def variances(self) -> pd.DataFrame:
        """``variances.csv``: each term's variance in each trait, with its standard error unless it is zero."""
        return self.reported_table(lambda fit: _variances_table(self.trial, fit))

    @cached_property
    def covariances(self) -> pd.DataFrame:
        """Each term's covariance of each pair of traits that were fitted together, and of each with itself."""
        effects = self.effects
        model = self.trial.model
        columns = ["term", "trait_1", "trait_2", "covariance", "correlation", "standard_error"]
        if not isinstance(effects, JointFit) or model.assumed_share:
            return pd.DataFrame(columns=columns)
        terms = [
            *effects.terms[:-1],
            *("residual:" + model.sites if model.residual_by_site else ["residual"]),
        ]
        covariances = effects.by_stratum
        correlations = correlations_of(covariances)
        cells = np.nonzero(np.triu(effects.has_evidence))
        traits = np.array(self.trial.traits, dtype=object)
        names = np.array(terms, dtype=object)[cells[0]], traits[cells[1]], traits[cells[2]]
        values = covariances[cells], correlations[cells], effects.errors_by_stratum[cells]
        return pd.DataFrame(dict(zip(columns, [*names, *values], strict=True)))

    @cached_property
    def field(self) -> pd.DataFrame:
        """The field's trend at each position, in each trait's units."""
        model = self.trial.model
        traits = self.trial.traits
        columns = ["field", "row", "column", "target", "trend"]
        if model.field is None:
            return pd.DataFrame(columns=columns)
        places = pd.DataFrame(model.field.positions, columns=columns[1:3])
        places.insert(0, "field", np.array(model.field_names, dtype=object)[model.field.site])
        places = places.dropna().drop_duplicates()
        trend = self.effects.trend()[places.index]
        parts = [
            places.assign(target=trait, trend=values) for trait, values in zip(traits, trend.T, strict=True)
        ]
        return pd.concat(parts, ignore_index=True)

    @cached_property
    def field_correlations(self) -> pd.DataFrame:
        """How alike the trend is in plots that are one row apart, and one column apart."""
        columns = ["target", "along", "correlation", "standard_error"]
        rows = []
        if self.trial.model.field:
            correlations = self.effects.field_correlations
            errors = self.effects.field_correlation_errors
            for place in np.flatnonzero(self.effects.variance("field") > 0):
                for axis, flag in enumerate(("row", "column")):
                    if self.trial.model.field.has_axis[axis]:
                        rows.append(
                            (self.trial.traits[place], flag, correlations[place, axis], errors[place, axis])
                        )
        return pd.DataFrame(rows, columns=columns)

    @cached_property
    def parents(self) -> pd.DataFrame:
        """``parents.csv``: the general combining ability of each parent of crosses, in the columns of ``blups``."""
        return self.reported_table(lambda fit: _parents_table(self.trial, fit))

    @cached_property
    def individuals(self) -> pd.DataFrame:
        """``individuals.csv``: the breeding value of each tree, and of each relative that a file of relatives names.

        Plots of crosses are not individuals, so for those the table lists the parents.
        """
        return self.reported_table(lambda fit: _individuals_table(self.trial, fit, self.factor))

    @cached_property
    def sites(self) -> pd.DataFrame:
        return self.reported_table(lambda fit: diagnostics.site_values(self.trial, fit, self._directions))

    @cached_property
    def site_agreement(self) -> pd.DataFrame:
        """A row for each trait, with the site that agrees least."""
        rows = [
            (trait, found.correlation, found.p, found.odd_site, found.best_shared[found.odd_site])
            for trait, found in self.site_orders.items()
        ]
        return pd.DataFrame(rows, columns=["target", "genetic_correlation", "p", "site", "best_shared"])

    @cached_property
    def site_orders(self) -> dict[str, SiteOrders]:
        """By trait, where the sites can be compared."""
        orders = {}
        for position, weights in enumerate(np.diag(self._directions)):
            fit = self.separate if self.is_reported_separately[position] else self.effects
            comparison = SiteOrders.of(self.trial, fit, weights)
            if comparison:
                orders[self.trial.traits[position]] = comparison
        return orders

    @cached_property
    def index_orders(self) -> SiteOrders | None:
        """The same for the selection index."""
        if self.coefficients is None:
            return None
        return SiteOrders.of(self.trial, self.effects, self.coefficients)

    @property
    def _directions(self) -> np.ndarray:
        """(traits,) −1 where less is better, and else 1."""
        if self.coefficients is None:
            return np.ones(len(self.trial.traits))
        return np.where(self.coefficients < 0, -1.0, 1.0)

    @cached_property
    def concordance(self) -> pd.DataFrame:
        return diagnostics.concordance(self.trial).dropna()

    @property
    def tissue_pairs(self) -> list[tuple[int, int]]:
        """The traits that differ only in their tissue."""
        tissues = [*self.trial.bands.tissues, *self.settings.tissues]
        return diagnostics.tissue_pairs(self.trial.traits, tissues)

    @cached_property
    def tissue_contrasts(self) -> pd.DataFrame:
        blups = self.reported_values(lambda fit: fit.blup)
        return diagnostics.tissue_contrasts(self.trial, blups, self.tissue_pairs, self.settings.seed)

    @cached_property
    def band_heritability(self) -> pd.DataFrame:
        bands = diagnostics.band_shares(self.trial).dropna()
        return bands.assign(h2=bands.pop("share") * self.factor)


def _has_variance_from_prior(fit: TrialFit, p: np.ndarray) -> np.ndarray:
    """(traits,) whether a joint fit's prior raised a trait's genetic variance, and the data show no such variance.

    The prior gives every trait some genetic variance, even pure noise. The data show genetic variance if the trait's
    own values do (``p``, one for each trait), or if it has a significant genetic covariance with another trait.
    """
    is_from_prior = np.zeros(len(p), bool)
    if not isinstance(fit, JointFit) or not fit.shrinkage:
        return is_from_prior
    is_raised = fit.variances[:, 0] > fit.separate.variances[:, 0]
    for trait in np.flatnonzero(is_raised & (p >= _SIGNIFICANCE)).tolist():
        p_values = fit.genetic_covariance_p_values(trait)
        is_from_prior[trait] = all(value * len(p_values) >= _SIGNIFICANCE for value in p_values)  # Bonferroni
    return is_from_prior


# The tables of one fit


def _components_table(trial: Trial, fit: TrialFit, factor: float, tests: np.ndarray) -> pd.DataFrame:
    """A row for each trait, with its main variances, its heritability and the mean reliability of its BLUPs.

    ``tests`` (3, traits) holds the lower and the upper bound of h², and the p-value for h² = 0.
    """
    h2 = factor * fit.share
    lower, upper, p = tests
    if isinstance(fit, JointFit):  # the bounds are those of the separate fits, so they may not hold this h²
        lower = np.minimum(lower, h2)
        upper = np.maximum(upper, h2)
    per_family, total = _count_individuals(trial)
    group_effects = fit.merit if trial.model.group_is == "cross" else fit.groups
    return pd.DataFrame(
        {
            "target": trial.traits,
            "var_group": group_effects.variance.mean(1),
            "var_group_block": fit.variance("plots"),
            "var_residual": fit.residual,
            "h2": h2,
            "h2_lower": lower,
            "h2_upper": upper,
            "p": p,
            "mean": fit.mean,
            "reliability": group_effects.reliability.mean(1, where=per_family > 0),
            "groups": (per_family > 0).sum(1),
            "trees": total,
            "reml_deviance": fit.deviance,
        }
    )


def _variances_table(trial: Trial, fit: TrialFit) -> pd.DataFrame:
    """A row for each trait and estimated term, with the term's variance and its standard error."""
    model = trial.model
    terms = list(fit.terms)
    variances = fit.variances
    errors = fit.errors
    is_estimated = fit.estimated & (not model.assumed_share)
    if model.residual_by_site:  # a row for each site replaces that of the mean residual
        site_variances, site_errors = fit.site_residuals
        terms[-1:] = "residual:" + model.sites
        variances = np.hstack([variances[:, :-1], site_variances])
        errors = np.hstack([errors[:, :-1], site_errors])
        is_estimated = np.hstack([is_estimated[:, :-1], ~np.isnan(site_variances)])
    trait, term = np.nonzero(is_estimated)
    return pd.DataFrame(
        {
            "target": np.array(trial.traits, dtype=object)[trait],
            "term": np.array(terms, dtype=object)[term],
            "variance": variances[trait, term],
            "standard_error": errors[trait, term],
        }
    )


def _parents_table(trial: Trial, fit: TrialFit) -> pd.DataFrame:
    """A row for each trait and parent, with its general combining ability. Empty unless the groups are crosses."""
    model = trial.model
    if model.parents is None:
        return pd.DataFrame(columns=["group", "target", "blup", "pev", "reliability", "trees"])
    counts = ((model.group_weights > 0).T @ trial.assays).T
    is_check = np.isin(model.parents, trial.families[trial.checks])
    is_listed = ((counts > 0) | model.related) & ~is_check
    return _effects_table(model.parents, trial.traits, fit.parents, counts, is_listed)


def _individuals_table(trial: Trial, fit: TrialFit, factor: float) -> pd.DataFrame:
    """A row for each trait and individual, with its breeding value. ``factor`` is the heritability factor."""
    model = trial.model
    ids, groups = np.zeros((2, 0), object)
    values, reliability = np.zeros((2, len(trial.traits), 0))
    parents = model.parents
    if parents is None:
        individuals = fit.individuals(factor)
        ids = model.individuals
        groups = np.append(trial.families, "")[model.individual_group]
        values = individuals.value
        reliability = individuals.reliability
        if model.kinship and model.group_is == "family" and factor == 4:  # the kinship is among the mothers
            parents = model.kinship.names
    if parents is not None:
        shares_a_name = pd.Index(parents).isin(ids).any()
        ids = np.r_[ids, PARENT + parents if shares_a_name else parents]
        groups = np.r_[groups, np.full(len(parents), "")]
        values = np.hstack([values, 2 * fit.parents.value])  # a parent passes on half its breeding value
        reliability = np.hstack([reliability, fit.parents.reliability])
    return pd.DataFrame(
        {
            "id": np.tile(ids, len(values)),
            "target": np.repeat(trial.traits, len(ids)),
            "breeding_value": values.ravel(),
            "reliability": reliability.ravel(),
            "group": np.tile(groups, len(values)),
        }
    )


def _effects_table(
    names: np.ndarray, traits: list[str], effects: Estimates, counts: np.ndarray, shown: np.ndarray
) -> pd.DataFrame:
    """A row for each trait and name that is ``shown`` (traits, names), with the ``counts`` of their values."""
    trait, unit = np.nonzero(shown)
    return pd.DataFrame(
        {
            "group": names[unit],
            "target": np.array(traits, dtype=object)[trait],
            "blup": effects.value[shown],
            "pev": effects.pev[shown],
            "reliability": effects.reliability[shown],
            "trees": counts[shown],
        }
    )


def _groups_table(trial: Trial, effects: TrialFit) -> pd.DataFrame:
    """``blups.csv``: a row for each trait and group, with its BLUP and the columns that this design adds."""
    assays = _count_individuals(trial)[0]
    model = trial.model
    merit = effects.merit
    is_cross = model.group_is == "cross"
    shown = (assays > 0) | model.related | is_cross
    if isinstance(effects, JointFit):
        shown |= merit.reliability > 1e-6
    table = _effects_table(trial.families, trial.traits, merit if is_cross else effects.groups, assays, shown)
    if trial.terms.population:
        table["with_population"] = merit.value[shown]
        table["pev_with_population"] = merit.pev[shown]
    if is_cross:
        table["sca"] = (merit.value - effects.groups.value)[shown]
    elif model.of_groups or model.place("specific"):
        table["whole_value"] = merit.value[shown]
        table["pev_whole_value"] = merit.pev[shown]
    family = np.nonzero(shown)[1]
    if trial.terms.check:
        table["check"] = trial.checks[family]
        of_checks = pd.DataFrame(merit.value).where(shown & trial.checks).mean(axis=1).to_numpy()
        table["over_checks"] = (merit.value - of_checks[:, None])[shown]
    if trial.terms.candidates:
        table["candidate"] = trial.candidates[family]
    return table


def _lacks_residual(fit: TrialFit) -> np.ndarray:
    """(traits,) whether the residual variance is at its boundary, zero. A field may rightly take its place."""
    is_at_ceiling = fit.separate.point[:, : len(fit.model.random)] >= CEILING
    return np.asarray(is_at_ceiling.any(1) & (fit.model.field is None))


def _factor(trial: Trial, settings: AnalysisSettings) -> float:
    """The heritability factor. Settings that this design cannot follow are refused."""
    model = trial.model
    if settings.interval == "within_families" and not model.plain:
        raise InputError(
            "heritability.interval=within_families is for families in blocks alone. Leave it out."
        )
    if settings.factor == "auto":
        if model.group_is == "genotype":
            return 4.0 if _groups_are_mothers(trial) else 1.0
        # An accession may be seed from one mother. The rows of a clone, a line or a variety are copies.
        header = trial.factors.group.rpartition(":")[2]
        are_copies = role_of(header) is Role.GENOTYPE and trial.words.group != "accession"
        return 1.0 if model.related or model.group_is == "cross" or are_copies else 4.0
    if settings.factor != 1 and model.group_is in ("parent", "members"):
        raise InputError(
            f"heritability.factor={settings.factor} has no effect when each tree's relatives are known. Leave it out."
        )
    return float(settings.factor)


def _groups_are_mothers(trial: Trial) -> bool:
    """Whether the groups that a file of relatives names are parents of half-sibs, and not clones or lines.

    Their column's name tells, or the layout, or that they are inbred. Where nothing does, the user is asked.
    """
    model = trial.model
    group = trial.factors.group
    named = groups_by_header(group)
    trees = pd.Series(trial.ids).groupby(trial.design.family).nunique()
    if named == "genotypes" or (named != "parents" and trees.median() <= 1):
        return False
    if isinstance(model.kinship, Genomic):
        if model.kinship.inbred and named is None:
            return False
        may_be_others = model.kinship.inbred
    else:  # a family with two known parents may be a cross
        assert model.kinship is not None
        crosses = (model.kinship.parents[np.unique(model.individual_of)] >= 0).all(1)
        may_be_others = crosses.mean() > 0.5
    if named == "parents" or (named == "families" and not may_be_others):
        return True
    raise InputError(
        f"--{trial.terms.relatives_from} names each {group!r}, such as {trial.families[0]!r}, and not its rows. What "
        "are those rows? If they are half-sibs, with that parent, set heritability.factor=4. If they are copies of "
        "one clone or line, set heritability.factor=1. If they are full-sibs, name the mothers with --group "
        "and the fathers with --sire."
    )


def _as_families(trial: Trial, rows: Table) -> Trial:
    """The trial whose genetic term is the effect of related families. Its individuals are then the trees."""
    ids = trial.ids
    if trial.factors.only("subject") is None and not pd.Index(ids).is_unique:  # the ids name the families
        ids = np.array([f"row {row + 1}" for row in rows.rows[trial.rows].tolist()], dtype=object)
    individual_of, individuals = pd.factorize(ids)
    genetic, *others = trial.model.random
    model = replace(
        trial.model,
        random=(replace(genetic, name=trial.factors.group), *others),
        group_is="family",
        individuals=individuals,
        individual_of=individual_of,
    )
    return replace(trial.with_model(model), ids=ids)


def _fit_estimable(trial: Trial, rows: Table) -> tuple[Trial, SeparateFit]:
    """The trial less the traits that cannot be fitted, and its fit. A term that no trait can estimate is refused."""
    effects = trial.fit()
    reasons = [
        trial.words.reworded(_why_unestimable(trial, position))
        for position in np.flatnonzero(~effects.estimable).tolist()
    ]
    if not effects.estimable.any():
        raise InputError(f"{rows.source}: {reasons[0]}")
    for reason in reasons:
        rows.note(f"A trait is left out: {reason}")
    for term, estimated in zip(trial.model.random, effects.estimated.max(0), strict=False):
        flag = "random" if term.role == "specific" else term.role
        if (
            flag in ("subject", "population", "random")
            and term.name in trial.factors.named[flag]
            and not estimated
        ):
            raise InputError(
                f"{rows.source}: --{flag} {term.name} has no effect, since its {term.size:,} levels cannot be "
                "told from the residual or from the other terms. Leave it out."
            )
    return trial.of_traits(effects.estimable), effects[effects.estimable]


def _count_individuals(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """How many individuals have a value, in each family (traits, families) and in all (traits,)."""
    known = ~np.isnan(trial.records)
    family = trial.model.design.family
    if (subjects := trial.factors.only("subject")) is not None:
        known &= pd.DataFrame(known).groupby(subjects, dropna=False).cumsum().to_numpy() == 1
    counts = np.array([np.bincount(family + 1, trait, len(trial.families) + 1) for trait in known.T], int)
    return counts[:, 1:], counts.sum(1)


# The analysis in words


def _model_in_words(trial: Trial, fit: TrialFit, factor: float) -> str:
    """The fixed and random terms, where relationships come from, and how h² is defined."""
    named = trial.factors.named
    model = trial.model
    places = " within ".join(reversed(named["site"] + named["block"]))
    fixed = [places or "the mean", *named["fixed"], *(f"a slope on {name}" for name in named["covariate"])]
    if model.assumed_share:
        return trial.words.reworded(
            "Each family has one value, so its genetic part cannot be told from the rest. "
            f"It is taken to be {model.assumed_share:.0%} of the variance."
        )
    fitted = [term for term, used in zip(model.random, fit.estimated.max(0), strict=False) if used]
    random = [term.name.replace(":", "×") for term in fitted]
    random[0] = fitted[0].name if model.group_is in ("family", "cross") else "additive genetic value"
    residual = "a residual for each site" if model.residual_by_site else "the residual"
    opening = "Each trait was fitted by REML."
    if isinstance(fit, JointFit) and len(fit.found.has_term[0]) > 1:
        opening = "The traits were fitted together by REML, with their covariances in every random term."
        if fit.shrinkage:
            opening += f" Those are shrunk, with the weight of {fit.shrinkage:g} {trial.words.groups}."
    words = [f"{opening} Fixed: {_listed(fixed)}. Random: {_listed([*random, residual])}."]
    if model.field:
        along = " and ".join(trial.factors.of_flags("row", "column"))
        words.append(f"The field is a smooth trend along {along} (AR1 × AR1).")
    if model.group_is == "cross":
        words.append("A cross's value is the GCA of both its parents, plus its SCA.")
    elif place := model.place("specific"):
        words.append(f"The effect of {model.random[place].name} counts in the ranking, and not as additive.")
    words += [
        f"The effect of {name} is the same throughout each {trial.words.group}, so it counts in the ranking."
        for name, _ in model.of_groups
    ]
    if kinship := model.kinship:
        source = "the pedigree"
        if isinstance(kinship, Genomic):
            source = f"{kinship.markers:,} markers" if kinship.markers else "the kinship matrix"
        meaning = {
            "family": "is one of them, and stands for a family of sibs",
            "genotype": "is one of them, as a clone or a line is",
            "parent": "is a parent, and its effect is half that parent's breeding value",
            "cross": "has two of them as its parents",
            "members": "has the mean breeding value of its members",
        }
        words.append(f"{len(kinship.names):,} individuals are related by {source}.")
        words.append(f"Each {trial.factors.group!r} {meaning[model.group_is]}.")
    if model.group_is == "cross":
        random[0] = "2 gca"
    total = " + ".join(
        [*(name for name, term in zip(random, fitted, strict=True) if term.phenotypic), "residual"]
    )
    if model.field:
        total += " + the field's part that neighbours do not share"
    words.append(f"Heritability is {factor:g} × {random[0]} / ({total}), in variances.")
    if model.group_is in ("family", "genotype"):
        kind = f" is that of {_RELATIVES[int(factor)]}, and" if factor in _RELATIVES else ""
        words.append(f"The factor {factor:g}{kind} is set by heritability.factor ({_FACTORS}).")
    if model.place("population") is not None:
        words.append(
            f"The effect of {named['population'][0]} counts in the ranking, and not in heritability."
        )
    if trial.terms.ignore:
        words.append(f"Left out on request: {_listed(list(trial.terms.ignore))}.")
    return " ".join(words)


def _why_unestimable(trial: Trial, position: int) -> str:
    """Why this trait's genetic variance cannot be told from the rest, and the cure."""
    trait = repr(trial.traits[position])
    assays = trial.assays[:, position]
    families = np.count_nonzero(assays)
    if families < 2:
        return f"{trait} has values in {families} of the families, and at least 2 are needed."
    if trial.model.group_is == "cross":
        return f"{trait} has too few crosses that share a parent to tell general from specific combining ability."
    if trial.model.related:
        return f"{trait} has too few values from relatives to tell additive from residual variance."
    if assays.max() == 1:
        return (
            f"{trait} has one tree in each of {families} families, so family and residual variance cannot be told "
            "apart. Check that --group names the families, or add replicates, --kinship, --markers or --pedigree."
        )
    if trial.model.plain:
        return (
            f"{trait} has too few families that share a block, so family, block and residual variance cannot "
            "be told apart. Check --block, or leave it out."
        )
    return f"{trait} has too few families that share a site, a block and each --fixed level. Leave one of those out."


def _notes_on_terms(analysis: TrialAnalysis) -> list[str]:
    """Notes on terms that were left out, on variances at their bounds, and on traits that are reported separately."""
    trial = analysis.trial
    fit = analysis.effects
    h2 = analysis.components.h2.to_numpy()
    variances = analysis.reported_values(lambda fit: fit.variances)
    model = trial.model
    named = trial.factors.named
    one_block = (trial.cells.count.sum(1) > 0).sum(1) == 1
    single_trees = trial.cells.count.max((1, 2)) == 1
    plots = model.place("plots")
    asked_for = bool(named["block"]) and trial.terms.plots
    left_out = ~one_block & asked_for & (plots is None or ~fit.estimated[:, plots])
    no_blocks = f"{some(named['place'])} has one value, so the block and family×block terms are left out"
    no_plots = "the design cannot tell it from the other terms"
    if model.plain:
        no_plots = "too few families share two blocks to tell it from family"
    one_in_each = "one plot in each block" if trial.words.record == "plot" else "single-tree plots"
    no_sites = "there is one site" if len(model.sites) < 2 else "no family has two records on one site"
    lacks_sites = bool(named["site"]) and model.place("site") is None
    holds_for = {
        no_blocks: one_block & bool(named["place"]),
        f"Family×block is left out, as {one_in_each} cannot tell it from the residual": left_out
        & single_trees,
        f"Family×block is left out, as {no_plots}": left_out & ~single_trees,
        f"Family×site is left out, as {no_sites}": np.full(len(h2), lacks_sites),
    }
    for place, term in enumerate(model.random[1:], 1):
        if term.role == "position":  # beside a field, rows or columns often have no variance
            continue
        name = {"plots": "Family×block", "site": "Family×site"}.get(term.role, f"The {term.name!r}")
        estimated = fit.estimated[:, place]
        holds_for[f"{name} variance is at its boundary, zero"] = estimated & (variances[:, place] == 0)
        if term.role != "plots":
            holds_for[
                f"{name} variance is left out, as the design cannot tell it from the others"
            ] = ~estimated
    exact = _lacks_residual(fit)
    is_flat = (h2 == 0) & (analysis.reported_values(lambda fit: fit.variance("specific")) == 0)
    holds_for |= {
        "These traits show no clear genetic variance, alone or through another trait. The joint fit would only repeat "
        "its prior (shrinkage), so their heritability, variances and BLUPs come from a fit of each trait alone": (
            analysis.is_reported_separately
        ),
        "Family variance is at its boundary, zero, so every BLUP is 0 and the families cannot be ranked": is_flat,
        f"The {model.random[0].name} variance is at its boundary, zero": (h2 == 0) & ~is_flat,
        "Values do not vary within a family and block, so heritability and reliability are overstated if they "
        "are copies of one measurement": exact & (not model.related),
        "The residual variance is at its boundary, zero, so heritability and reliability are likely overstated: "
        "relatives may be closer than stated, or share their surroundings": exact & model.related,
        "Heritability is above 1, which suggests relatives closer than assumed "
        f"(set heritability.factor: {_FACTORS}), families that share their surroundings, or chance": h2 > 1,
    }
    traits = np.array(trial.traits, dtype=object)
    return [
        f"{trial.words.reworded(finding)}: {some(traits[holds])}."
        for finding, holds in holds_for.items()
        if holds.any()
    ]


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
