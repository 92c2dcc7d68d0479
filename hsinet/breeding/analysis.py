"""The analysis of a trial's lab values: chooses and fits the mixed model, and gives ``hsinet blup`` its tables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from hsinet.breeding import diagnostics
from hsinet.breeding.descriptions import describe_model, explain_unestimable, list_notes_on_terms
from hsinet.breeding.design_check import check_design
from hsinet.breeding.diagnostics import SiteRankings
from hsinet.breeding.family_model import Estimates
from hsinet.breeding.from_table import build_trial, may_be_plots_of_crosses
from hsinet.breeding.joint import JointFit, covariance_to_correlation, fit_jointly, refuse_too_large
from hsinet.breeding.mixed_model import SeparateFit, TrialFit, bootstrap_within_families
from hsinet.breeding.model_choice import (
    add_field_trend_if_better,
    add_site_residuals_if_better,
    with_site_residuals,
)
from hsinet.breeding.model_terms import with_specific_term
from hsinet.breeding.relatives.kinship import Genomic
from hsinet.breeding.relatives.matching import PARENT_PREFIX
from hsinet.breeding.trial import Trial
from hsinet.data.columns import Role, guess_group_kind, role_of_header
from hsinet.errors import InputError, check_choice, check_integer, check_number
from hsinet.formats.tables import Table

_SIGNIFICANCE = 0.05
_ASSUMED_SHARE = 0.5  # the genetic share of the variance, where it cannot be estimated
# As a share of the additive variance. Single trees of a cross segregate, so they have a larger residual than this.
_MIN_RESIDUAL_OF_TREES = 0.1


@dataclass(frozen=True)
class AnalysisSettings:
    """The settings of a trial's analysis. The first four are those under ``heritability`` in the config."""

    # h² over the genetic share of the variance; auto is 4 for families, and 1 for clones, lines and relatives
    factor: float | str
    interval: str  # how the interval of h² is found: profile (likelihood) or within_families (bootstrap)
    level: float  # the confidence level of that interval
    draws: int  # the number of bootstrap samples
    tissues: list[str]  # traits that differ only in such a prefix are compared within trees
    seed: int
    traits: str = "separate"  # separate, or joint to fit the traits together
    shrinkage: float | str = "auto"  # the weight of the prior on a joint fit's covariances
    residual: str = "auto"  # auto, shared (one residual variance) or by_site
    unit: str = "auto"  # what is ranked in a trial of crosses: auto, parents or crosses

    def __post_init__(self) -> None:
        """Refuse a setting that is out of range."""
        if self.factor != "auto":
            check_number("heritability.factor", self.factor, least=1)
        check_number("heritability.level", self.level, least=0.5, below=1)
        check_choice("heritability.interval", self.interval, ("profile", "within_families"))
        check_integer("heritability.draws", self.draws, least=20, most=100_000)
        check_integer("seed", self.seed, least=0, most=2**32 - 1)
        check_choice("traits", self.traits, ("joint", "separate"))
        check_choice("residual", self.residual, ("auto", "shared", "by_site"))
        if self.shrinkage != "auto":
            check_number("shrinkage", self.shrinkage, least=0, below=1e6)
        if not isinstance(self.tissues, list) or not all(isinstance(name, str) for name in self.tissues):
            raise InputError("tissues must be a list of names, such as tissues=[bark,wood].")


@dataclass(repr=False)
class TrialAnalysis:
    """The mixed model of a trial, fitted to all its trees, and the tables that follow from it."""

    components: pd.DataFrame  # a row for each trait: its variances, heritability and mean reliability
    blups: pd.DataFrame  # a row for each trait and group (or parent)
    notes: list[str]
    trial: Trial
    effects: TrialFit  # the fit, which is joint with ``traits=joint``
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
        """Choose the trial's model, check its design, and fit each trait whose variances can be estimated.

        A field trend, or a residual variance for each site, is added where it fits better. A design column that the
        model needs and lacks raises an ``InputError``.

        Args:
            trial: The trial.
            rows: The table that it was built from. Notes for the user are added to it.
            settings: The settings of the analysis.
            unreplicated: Whether to accept one value for each group, without relatives. Half its variance is then
                assumed to be genetic.
            whole_value: Whether related clones or lines that have replicates also get a non-additive effect.
        """
        if not trial.traits:
            raise InputError("Name at least one trait with --target, such as --target height.")
        factor = _heritability_factor(trial, settings)
        trial = _apply_settings_to_model(trial, rows, settings, factor, whole_value)
        has_one_value_per_group = trial.assays.max() <= 1 and not trial.model.related
        if unreplicated and has_one_value_per_group and trial.assays.sum(0).min() > 2:
            model = replace(trial.model.without_field(), residual_by_site=False, assumed_share=_ASSUMED_SHARE)
            trial = trial.with_model(model)
            # The interval of h² is from 0 to 1, and there is no p-value.
            tests = np.repeat([[0], [1], [np.nan]], len(trial.traits), 1)
            return cls._from_fit(trial, trial.fit(), settings, 1.0, rows.notes, tests)

        is_joint = settings.traits == "joint" and len(trial.traits) > 1
        if is_joint:
            refuse_too_large(trial.model, len(trial.traits))
        trial, separate = _fit_estimable_traits(trial, rows)
        residual = separate.residual + separate.local_field_variance
        is_too_alike = residual < _MIN_RESIDUAL_OF_TREES * separate.variances[:, 0]
        if is_too_alike.any() and may_be_plots_of_crosses(rows, trial.terms):
            # Full-sibs that are this much alike do not segregate, so the rows are plots of hybrids.
            crosses = build_trial(rows, trial.traits, trial.terms.as_crosses(), trial.auxiliary_names)
            return cls.fit(crosses, rows, settings)

        # The design is checked on this fit, since an added trend could hide a missing term.
        as_requested = separate
        if settings.interval != "within_families":  # that bootstrap works only for families in blocks
            trial, separate = add_field_trend_if_better(trial, separate, is_joint, rows.note)
        check_design(trial, as_requested, rows)
        if settings.residual == "auto":
            trial, separate = add_site_residuals_if_better(trial, separate, is_joint, rows.note)
        effects: TrialFit = separate
        if is_joint and len(trial.traits) > 1:
            effects = fit_jointly(trial.model, trial.records, shrinkage=settings.shrinkage, separate=separate)

        bounds, p = separate.share_interval(settings.level)
        if settings.interval == "within_families":
            bounds = bootstrap_within_families(
                trial.design, trial.values, settings.draws, settings.level, settings.seed, trial.terms.plots
            )
        analysis = cls._from_fit(
            trial, effects, settings, factor, rows.notes, np.vstack([factor * bounds, p])
        )
        for note in list_notes_on_terms(analysis):
            rows.note(note)
        return analysis

    @classmethod
    def _from_fit(
        cls,
        trial: Trial,
        effects: TrialFit,
        settings: AnalysisSettings,
        factor: float,
        notes: list[str],
        tests: np.ndarray,
    ) -> Self:
        """Build the analysis and its main tables from the finished fit ``effects``.

        ``tests`` (3, traits) holds the lower and the upper bound of h², and the p-value for h² = 0, from each trait's
        own values.
        """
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
        """The array (traits, ...) that ``values_of`` gives for a fit, with each trait's row from the fit chosen for it.

        That is the main fit (``effects``), or the fit of the trait alone where ``is_reported_separately`` is true.
        """
        values = values_of(self.effects).copy()
        if self.is_reported_separately.any():
            values[self.is_reported_separately] = values_of(self.separate)[self.is_reported_separately]
        return values

    def reported_table(self, table_of: Callable[[TrialFit], pd.DataFrame]) -> pd.DataFrame:
        """The table that ``table_of`` gives for a fit, with each trait's rows from the fit chosen for that trait.

        That is the main fit (``effects``), or the fit of the trait alone where ``is_reported_separately`` is true.
        """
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
        """A copy of the analysis whose tables come from another fit. That fit's first traits must be the trial's."""
        tests = self.components[["h2_lower", "h2_upper", "p"]].to_numpy().T
        shown = effects[: len(self.trial.traits)]
        analysis = self._from_fit(self.trial, shown, self.settings, self.factor, self.notes, tests)
        analysis.coefficients = self.coefficients
        return analysis

    @property
    def separate(self) -> SeparateFit:
        """The fit of each trait alone. It is ``effects`` itself, unless the traits were fitted together."""
        return self.effects.separate

    @property
    def unit(self) -> str:
        """What the rows of ``blups`` are: "parents" or "crosses" in a trial of crosses, and else "groups"."""
        if self.trial.model.group_is != "cross":
            return "groups"
        if self.settings.unit in ("parents", "crosses"):
            return self.settings.unit
        return "parents" if self.trial.terms.from_sire else "crosses"

    @property
    def model_in_words(self) -> str:
        """A paragraph that describes the fitted model's terms, its relationships and its definition of h²."""
        return describe_model(self.trial, self.effects, self.factor)

    @cached_property
    def variances(self) -> pd.DataFrame:
        """``variances.csv``: each random term's variance in each trait, with its standard error unless it is zero."""
        return self.reported_table(lambda fit: _variances_table(self.trial, fit))

    @cached_property
    def covariances(self) -> pd.DataFrame:
        """``covariances.csv``: each random term's covariance for each pair of traits. Empty without a joint fit."""
        effects = self.effects
        model = self.trial.model
        if not isinstance(effects, JointFit) or model.assumed_share:
            return pd.DataFrame(
                columns=["term", "trait_1", "trait_2", "covariance", "correlation", "standard_error"]
            )
        residuals = "residual:" + model.sites if model.residual_by_site else ["residual"]
        terms = np.array([*effects.terms[:-1], *residuals], dtype=object)
        traits = np.array(self.trial.traits, dtype=object)
        cells = np.nonzero(np.triu(effects.has_evidence))
        term, first, second = cells
        return pd.DataFrame(
            {
                "term": terms[term],
                "trait_1": traits[first],
                "trait_2": traits[second],
                "covariance": effects.stratum_covariances[cells],
                "correlation": covariance_to_correlation(effects.stratum_covariances)[cells],
                "standard_error": effects.stratum_covariance_errors[cells],
            }
        )

    @cached_property
    def field(self) -> pd.DataFrame:
        """``field.csv``: the fitted field trend at each position, in each trait's units. Empty without a trend."""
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
        """``field_correlations.csv``: the field trend's correlation between adjacent rows, and adjacent columns."""
        field = self.trial.model.field
        rows = []
        if field:
            correlations = self.effects.field_correlations
            errors = self.effects.field_correlation_errors
            for trait in np.flatnonzero(self.effects.variance("field") > 0):
                for axis in np.flatnonzero(field.has_axis):
                    along = ("row", "column")[axis]
                    rows.append(
                        (self.trial.traits[trait], along, correlations[trait, axis], errors[trait, axis])
                    )
        return pd.DataFrame(rows, columns=["target", "along", "correlation", "standard_error"])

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
        """``sites.csv``: each group's value and rank at each site. Empty with fewer than two sites."""
        return self.reported_table(lambda fit: diagnostics.site_values(self.trial, fit, self._directions))

    @cached_property
    def site_agreement(self) -> pd.DataFrame:
        """``site_agreement.csv``: each trait's genetic correlation between sites, and the site that agrees least."""
        rows = []
        for trait, comparison in self.site_rankings.items():
            site = comparison.least_typical_site
            rows.append((trait, comparison.correlation, comparison.p, site, comparison.best_shared[site]))
        return pd.DataFrame(rows, columns=["target", "genetic_correlation", "p", "site", "best_shared"])

    @cached_property
    def site_rankings(self) -> dict[str, SiteRankings]:
        """Each site's ranking of the groups, by trait. Traits that cannot be compared between sites are left out."""
        rankings = {}
        for position, weights in enumerate(np.diag(self._directions)):
            fit = self.separate if self.is_reported_separately[position] else self.effects
            comparison = SiteRankings.from_fit(self.trial, fit, weights)
            if comparison:
                rankings[self.trial.traits[position]] = comparison
        return rankings

    @cached_property
    def index_site_rankings(self) -> SiteRankings | None:
        """Each site's ranking of the groups by the selection index; None without an index or comparable sites."""
        if self.coefficients is None:
            return None
        return SiteRankings.from_fit(self.trial, self.effects, self.coefficients)

    @property
    def _directions(self) -> np.ndarray:
        """(traits,) −1 for a trait in which lower values are better, by the selection index, and else 1."""
        if self.coefficients is None:
            return np.ones(len(self.trial.traits))
        return np.where(self.coefficients < 0, -1.0, 1.0)

    @cached_property
    def concordance(self) -> pd.DataFrame:
        """``concordance.csv``: each trait's rank correlation of family means between odd and even blocks."""
        return diagnostics.concordance(self.trial).dropna()

    @property
    def tissue_pairs(self) -> list[tuple[int, int]]:
        """The pairs of positions of traits whose names differ only in their tissue prefix."""
        tissues = [*self.trial.bands.tissues, *self.settings.tissues]
        return diagnostics.tissue_pairs(self.trial.traits, tissues)

    @cached_property
    def tissue_contrasts(self) -> pd.DataFrame:
        """``tissue_contrasts.csv``: the mean difference between two tissues' values of a trait, within trees."""
        blups = self.reported_values(lambda fit: fit.blup)
        return diagnostics.tissue_contrasts(self.trial, blups, self.tissue_pairs, self.settings.seed)

    @cached_property
    def band_heritability(self) -> pd.DataFrame:
        """``band_heritability.csv``: the heritability of the spectra themselves, at evenly spaced bands."""
        bands = diagnostics.band_shares(self.trial).dropna()
        return bands.assign(h2=bands.pop("share") * self.factor)


def _has_variance_from_prior(fit: TrialFit, p: np.ndarray) -> np.ndarray:
    """(traits,) whether a trait's genetic variance in a multi-trait fit comes from the prior, and not from the data.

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
    """The table of variance components: a row for each trait, with its variances, h² and mean BLUP reliability.

    ``tests`` (3, traits) holds the lower and the upper bound of h², and the p-value for h² = 0.
    """
    h2 = factor * fit.share
    lower, upper, p = tests
    if isinstance(
        fit, JointFit
    ):  # the bounds are those of the separate fits, so this h² may lie outside them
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
    """A table with a row for each trait and individual, and that individual's breeding value.

    ``factor`` is the additive variance over the family variance, such as 4 for half-sibs. The parents of crosses, or
    the mothers of related half-sib families, get rows too.
    """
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
        ids = np.r_[ids, PARENT_PREFIX + parents if shares_a_name else parents]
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
    names: np.ndarray, traits: list[str], effects: Estimates, counts: np.ndarray, is_listed: np.ndarray
) -> pd.DataFrame:
    """A long table of BLUPs, with a row for each trait and name where ``is_listed`` (traits, names) is true.

    ``counts`` (traits, names) is the number of trees with a value.
    """
    trait, unit = np.nonzero(is_listed)
    return pd.DataFrame(
        {
            "group": names[unit],
            "target": np.array(traits, dtype=object)[trait],
            "blup": effects.value[is_listed],
            "pev": effects.pev[is_listed],
            "reliability": effects.reliability[is_listed],
            "trees": counts[is_listed],
        }
    )


def _groups_table(trial: Trial, fit: TrialFit) -> pd.DataFrame:
    """``blups.csv``: a row for each trait and group (family, clone, line or cross), with its BLUP.

    Some designs add columns: the value with the population's effect, the specific combining ability (SCA), the whole
    value (with non-additive and fixed effects), and the difference from the mean of the check varieties.
    """
    counts = _count_individuals(trial)[0]
    model = trial.model
    whole = fit.merit  # the groups' whole values, by which they are ranked
    is_cross = model.group_is == "cross"
    is_listed = (counts > 0) | model.related | is_cross
    if isinstance(fit, JointFit):
        is_listed |= whole.reliability > 1e-6  # a family without values can be predicted from other traits
    table = _effects_table(trial.families, trial.traits, whole if is_cross else fit.groups, counts, is_listed)
    if trial.terms.population:
        table["with_population"] = whole.value[is_listed]
        table["pev_with_population"] = whole.pev[is_listed]
    if is_cross:
        table["sca"] = (whole.value - fit.groups.value)[is_listed]
    elif model.group_level_fixed or model.term_index("specific"):
        table["whole_value"] = whole.value[is_listed]
        table["pev_whole_value"] = whole.pev[is_listed]
    family = np.nonzero(is_listed)[1]
    if trial.terms.check:
        table["check"] = trial.checks[family]
        mean_of_checks = pd.DataFrame(whole.value).where(is_listed & trial.checks).mean(axis=1).to_numpy()
        table["over_checks"] = (whole.value - mean_of_checks[:, None])[is_listed]
    if trial.terms.candidates:
        table["candidate"] = trial.candidates[family]
    return table


def _apply_settings_to_model(
    trial: Trial, rows: Table, settings: AnalysisSettings, factor: float, whole_value: bool
) -> Trial:
    """The trial with its model changed as the user's settings ask.

    Related groups become families of sibs unless the heritability ``factor`` is 1; a note in ``rows`` says so if the
    factor was chosen automatically. With ``whole_value``, replicated clones or lines get a non-additive effect. With
    ``residual=by_site``, each site gets its own residual variance.
    """
    if trial.model.group_is == "genotype" and factor != 1:
        trial = _with_related_families(trial, rows)
        if settings.factor == "auto":
            rows.note(
                f"Each {trial.factors.group!r} is treated as a parent, and its rows as half-sib offspring. If the rows "
                "are copies of one clone or line, set heritability.factor=1."
            )
    has_replicated_genotypes = trial.model.group_is == "genotype" and trial.assays.max() > 1
    if whole_value and has_replicated_genotypes and not trial.model.term_index("specific"):
        trial = trial.with_model(with_specific_term(trial.model, trial.factors.group))
    if settings.residual == "by_site":
        trial = with_site_residuals(trial)
    return trial


def _heritability_factor(trial: Trial, settings: AnalysisSettings) -> float:
    """The factor that turns the genetic term's share of the variance into h²: 4 for half-sib families, 1 for clones.

    It is ``settings.factor``, or follows from the design if that is "auto". A heritability setting that does not suit
    the design raises an ``InputError``.
    """
    model = trial.model
    if settings.interval == "within_families" and not model.is_plain:
        raise InputError(
            "heritability.interval=within_families works only for families in blocks alone, and this model has "
            "further terms or relatives. Leave the setting out."
        )
    if settings.factor == "auto":
        if model.group_is == "genotype":
            return 4.0 if _groups_are_mothers(trial) else 1.0
        # An accession may be seed from one mother. The rows of a clone, a line or a variety are copies.
        header = trial.factors.group.rpartition(":")[2]
        are_copies = role_of_header(header) is Role.GENOTYPE and trial.words.group != "accession"
        return 1.0 if model.related or model.group_is == "cross" or are_copies else 4.0
    if settings.factor != 1 and model.group_is in ("parent", "members"):
        raise InputError(
            f"heritability.factor={settings.factor} has no effect when each tree's relatives are known. Leave it out."
        )
    return float(settings.factor)


def _groups_are_mothers(trial: Trial) -> bool:
    """Whether the groups that a file of relatives names are parents of half-sib families, and not clones or lines.

    The evidence is the group column's header, the number of trees in a group, and whether the groups are inbred. If
    that does not decide, an ``InputError`` asks the user.
    """
    model = trial.model
    group = trial.factors.group
    header_meaning = guess_group_kind(group)
    trees = pd.Series(trial.ids).groupby(trial.design.family).nunique()
    if header_meaning == "genotypes" or (header_meaning != "parents" and trees.median() <= 1):
        return False
    if isinstance(model.kinship, Genomic):
        if model.kinship.inbred and header_meaning is None:
            return False
        may_be_lines_or_crosses = model.kinship.inbred
    else:  # a family with two known parents may be a cross
        assert model.kinship is not None
        has_both_parents = (model.kinship.parents[np.unique(model.individual_of)] >= 0).all(1)
        may_be_lines_or_crosses = has_both_parents.mean() > 0.5
    if header_meaning == "parents" or (header_meaning == "families" and not may_be_lines_or_crosses):
        return True
    raise InputError(
        f"--{trial.terms.relatives_from} lists each {group!r}, such as {trial.families[0]!r}, but not how the rows "
        f"of one {group!r} are related. If they are half-sibs, with that parent, set heritability.factor=4. If they "
        "are copies of one clone or line, set heritability.factor=1. If they are full-sibs, name the mothers with "
        "--group and the fathers with --sire, such as --group mother --sire father."
    )


def _with_related_families(trial: Trial, rows: Table) -> Trial:
    """A copy of the trial in which the related groups are treated as families of sibs, and not as clones or lines.

    The genetic term is then the families' effect, and the model's individuals are the single trees.
    """
    ids = trial.ids
    if trial.factors.single_column("subject") is None and not pd.Index(ids).is_unique:
        # The ids name the families, so each tree is named after its row.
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


def _fit_estimable_traits(trial: Trial, rows: Table) -> tuple[Trial, SeparateFit]:
    """Fit the traits separately, and drop with a note each trait whose genetic variance cannot be estimated.

    Returns the trial and the fit of the remaining traits. An ``InputError`` is raised if none remains, or if the user
    named a random term that no trait can estimate.
    """
    effects = trial.fit()
    reasons = [
        trial.words.substitute_nouns(explain_unestimable(trial, position))
        for position in np.flatnonzero(~effects.estimable).tolist()
    ]
    if not effects.estimable.any():
        raise InputError(f"{rows.source}: {reasons[0]}")
    for reason in reasons:
        rows.note(f"A trait is left out: {reason}")
    for term, estimated in zip(trial.model.random, effects.estimated.max(0), strict=False):
        # A non-additive (specific) term is asked for with --random.
        flag = "random" if term.role == "specific" else term.role
        is_users_term = flag in ("subject", "population", "random") and term.name in trial.factors.named[flag]
        if is_users_term and not estimated:
            raise InputError(
                f"{rows.source}: --{flag} {term.name} has no effect, since the variance of its {term.size:,} levels "
                "cannot be separated from the residual or from the other terms. Leave it out."
            )
    return trial.select_traits(effects.estimable), effects[effects.estimable]


def _count_individuals(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """How many individuals have a value of each trait: in each family (traits, families), and in total (traits,).

    An individual that was measured repeatedly counts once.
    """
    known = ~np.isnan(trial.records)
    family = trial.model.design.family
    subjects = trial.factors.single_column("subject")
    if subjects is not None:
        known &= pd.DataFrame(known).groupby(subjects, dropna=False).cumsum().to_numpy() == 1
    counts = np.array([np.bincount(family + 1, trait, len(trial.families) + 1) for trait in known.T], int)
    return counts[:, 1:], counts.sum(1)
