"""The analysis of a trial's lab values: variances, heritabilities and family BLUPs, with checks on them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from hsinet.breeding import diagnostics
from hsinet.breeding.design_check import check_design
from hsinet.breeding.diagnostics import SiteOrders
from hsinet.breeding.mixed_model import TrialFit, bootstrap_within_families
from hsinet.breeding.relatives.kinship import Genomic
from hsinet.breeding.relatives.matching import PARENT
from hsinet.breeding.search import CEILING
from hsinet.breeding.trial import Trial
from hsinet.data.columns import groups_by_header
from hsinet.errors import InputError, number, one_of, some, whole
from hsinet.formats.tables import Table

_RELATIVES = {4: "half-sib families", 2: "full-sib families", 1: "clones or inbred lines"}
_FACTORS = "4 for half-sibs, 2 for full-sibs, 1 for clones or lines"


@dataclass(frozen=True)
class AnalysisSettings:
    """The settings of a trial's analysis. The first four are those under ``heritability``."""

    # h² over the genetic share of the variance; auto is 4 for families, and 1 for related individuals
    factor: float | str
    interval: str  # profile or within_families
    level: float
    draws: int  # of the bootstrap within families
    tissues: list[str]  # traits that differ only in such a prefix are compared within trees
    seed: int

    def __post_init__(self) -> None:
        if self.factor != "auto":
            number("heritability.factor", self.factor, least=1)
        number("heritability.level", self.level, least=0.5, below=1)
        one_of("heritability.interval", self.interval, ("profile", "within_families"))
        whole("heritability.draws", self.draws, least=20, most=100_000)
        whole("seed", self.seed, least=0, most=2**32 - 1)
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
    coefficients: np.ndarray | None = None  # (traits,) of the selection index, if there is one

    @classmethod
    def fit(cls, trial: Trial, rows: Table, settings: AnalysisSettings) -> Self:
        """Fit each trait whose variances can be estimated. Findings become notes of ``rows``."""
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
        trial, effects = _fit_estimable(trial, rows)
        check_design(trial, effects, rows)
        bounds, p = effects.share_interval(settings.level)
        if settings.interval == "within_families":
            draws = settings.draws, settings.level, settings.seed
            bounds = bootstrap_within_families(trial.design, trial.values, *draws, trial.terms.plots)
        h2, lower, upper = factor * np.vstack([effects.share, bounds])
        assays, trees = _tree_counts(trial)
        components = pd.DataFrame(
            {
                "target": trial.traits,
                "var_group": effects.groups.variance.mean(1),
                "var_group_block": effects.variance("plots"),
                "var_residual": effects.residual,
                "h2": h2,
                "h2_lower": lower,
                "h2_upper": upper,
                "p": p,
                "mean": effects.mean,
                "reliability": effects.reliability.mean(1, where=assays > 0),
                "groups": (assays > 0).sum(1),
                "trees": trees,
                "reml_deviance": effects.deviance,
            }
        )
        trait, family = np.nonzero((assays > 0) | trial.model.related)
        blups = pd.DataFrame(
            {
                "group": trial.families[family],
                "target": np.array(trial.traits, dtype=object)[trait],
                **{name: getattr(effects, name)[trait, family] for name in ("blup", "pev", "reliability")},
                "trees": assays[trait, family],
            }
        )
        if trial.terms.population:
            blups["with_population"] = effects.merit.value[trait, family]
            blups["pev_with_population"] = effects.merit.pev[trait, family]
        for note in _notes_on_terms(trial, effects, h2):
            rows.note(note)
        return cls(components, blups, rows.notes, trial, effects, settings, factor)

    @property
    def model_in_words(self) -> str:
        return _model_in_words(self.trial, self.effects, self.factor)

    @cached_property
    def variances(self) -> pd.DataFrame:
        """Each term's variance, with its standard error unless it is zero."""
        effects = self.effects
        trait, term = np.nonzero(effects.estimated)
        return pd.DataFrame(
            {
                "target": np.array(self.trial.traits, dtype=object)[trait],
                "term": np.array(effects.terms, dtype=object)[term],
                "variance": effects.variances[trait, term],
                "standard_error": effects.errors[trait, term],
            }
        )

    @cached_property
    def individuals(self) -> pd.DataFrame:
        """The breeding value of each tree, and of each relative that a file of relatives names."""
        model = self.trial.model
        found = self.effects.individuals(self.factor)
        ids = model.individuals
        groups = np.append(self.trial.families, "")[model.individual_group]
        values, reliability = found.value, found.reliability
        if model.kinship and model.group_is == "family" and self.factor == 4:  # add the mothers
            names = model.kinship.names
            parents = self.effects.relatives(np.arange(len(names)))
            ids = np.r_[ids, PARENT + names if pd.Index(names).isin(ids).any() else names]
            groups = np.r_[groups, np.full(len(names), "")]
            values = np.hstack([values, 2 * parents.value])
            reliability = np.hstack([reliability, parents.reliability])
        return pd.DataFrame(
            {
                "id": np.tile(ids, len(values)),
                "target": np.repeat(self.trial.traits, len(ids)),
                "breeding_value": values.ravel(),
                "reliability": reliability.ravel(),
                "group": np.tile(groups, len(values)),
            }
        )

    @cached_property
    def sites(self) -> pd.DataFrame:
        return diagnostics.site_values(self.trial, self.effects, self._directions)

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
        for trait, weights in zip(self.trial.traits, np.diag(self._directions), strict=True):
            if found := SiteOrders.of(self.trial, self.effects, weights):
                orders[trait] = found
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
        return diagnostics.tissue_contrasts(self.trial, self.effects, self.tissue_pairs, self.settings.seed)

    @cached_property
    def band_heritability(self) -> pd.DataFrame:
        bands = diagnostics.band_shares(self.trial).dropna()
        return bands.assign(h2=bands.pop("share") * self.factor)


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
        return 1.0 if model.related else 4.0
    if settings.factor != 1 and model.group_is in ("parent", "members"):
        raise InputError(
            f"heritability.factor={settings.factor} has no effect when each tree's relatives are known. Leave it out."
        )
    return float(settings.factor)


def _groups_are_mothers(trial: Trial) -> bool:
    """Whether the groups that a file of relatives names are parents of half-sibs, and not clones or lines.

    Their column's name tells, or the layout, or that they are inbred. Where nothing does, the user is asked.
    """
    model, group = trial.model, trial.factors.group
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
    return replace(trial, get_model=lambda: model, ids=ids)


def _fit_estimable(trial: Trial, rows: Table) -> tuple[Trial, TrialFit]:
    """The trial less the traits that cannot be fitted, and its fit. A term that no trait can estimate is refused."""
    effects = trial.fit()
    reasons = [_why_unestimable(trial, position) for position in np.flatnonzero(~effects.estimable).tolist()]
    if not effects.estimable.any():
        raise InputError(f"{rows.source}: {reasons[0]}")
    for reason in reasons:
        rows.note(f"A trait is left out: {reason}")
    for term, estimated in zip(trial.model.random, effects.estimated.max(0), strict=False):
        if term.role in ("subject", "population", "random") and not estimated:
            raise InputError(
                f"{rows.source}: --{term.role} {term.name} has no effect, since its {term.size:,} levels cannot be "
                "told from the residual or from the other terms. Leave it out."
            )
    return trial.of_traits(effects.estimable), effects[effects.estimable]


def _tree_counts(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """How many individuals have a value, in each family (traits, families) and in all (traits,)."""
    known, family = ~np.isnan(trial.records), trial.model.design.family
    if (subjects := trial.factors.only("subject")) is not None:
        known &= pd.DataFrame(known).groupby(subjects, dropna=False).cumsum().to_numpy() == 1
    counts = np.array([np.bincount(family + 1, trait, len(trial.families) + 1) for trait in known.T], int)
    return counts[:, 1:], counts.sum(1)


# The analysis in words


def _model_in_words(trial: Trial, fit: TrialFit, factor: float) -> str:
    """The fixed and random terms, where relationships come from, and how h² is defined."""
    named, model = trial.factors.named, trial.model
    places = " within ".join(reversed(named["site"] + named["block"]))
    fixed = [places or "the mean", *named["fixed"], *(f"a slope on {name}" for name in named["covariate"])]
    fitted = [term for term, used in zip(model.random, fit.estimated.max(0), strict=False) if used]
    random = [term.name.replace(":", "×") for term in fitted]
    random[0] = fitted[0].name if model.group_is == "family" else "additive genetic value"
    words = [
        f"Each trait was fitted by REML. Fixed: {_listed(fixed)}. Random: {_listed([*random, 'the residual'])}."
    ]
    if kinship := model.kinship:
        source = "the pedigree"
        if isinstance(kinship, Genomic):
            source = f"{kinship.markers:,} markers" if kinship.markers else "the kinship matrix"
        meaning = {
            "family": "is one of them, and stands for a family of sibs",
            "genotype": "is one of them, as a clone or a line is",
            "parent": "is a parent, and its effect is half that parent's breeding value",
            "members": "has the mean breeding value of its members",
        }
        words.append(f"{len(kinship.names):,} individuals are related by {source}.")
        words.append(f"Each {trial.factors.group!r} {meaning[model.group_is]}.")
    total = " + ".join(
        [*(name for name, term in zip(random, fitted, strict=True) if term.phenotypic), "residual"]
    )
    words.append(f"Heritability is {factor:g} × {random[0]} / ({total}), in variances.")
    if model.group_is in ("family", "genotype"):
        kind = f" is that of {_RELATIVES[int(factor)]}, and" if factor in _RELATIVES else ""
        words.append(f"The factor {factor:g}{kind} is set by heritability.factor ({_FACTORS}).")
    if model.place("population") is not None:
        words.append(
            f"The effect of {named['population'][0]} counts in a family's rank, and not in heritability."
        )
    if trial.terms.ignore:
        words.append(f"Left out on request: {_listed(list(trial.terms.ignore))}.")
    return " ".join(words)


def _why_unestimable(trial: Trial, position: int) -> str:
    """Why this trait's genetic variance cannot be told from the rest, and the cure."""
    trait, assays = repr(trial.traits[position]), trial.assays[:, position]
    families = np.count_nonzero(assays)
    if families < 2:
        return f"{trait} has values in {families} of the families, and at least 2 are needed."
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


def _notes_on_terms(trial: Trial, fit: TrialFit, h2: np.ndarray) -> list[str]:
    """Notes on terms that were left out, and on variances at their bounds."""
    model, named = trial.model, trial.factors.named
    one_block = (trial.cells.count.sum(1) > 0).sum(1) == 1
    single_trees = trial.cells.count.max((1, 2)) == 1
    plots = model.place("plots")
    asked_for = bool(named["block"]) and trial.terms.plots
    left_out = ~one_block & asked_for & (plots is None or ~fit.estimated[:, plots])
    no_blocks = f"{some(named['place'])} has one value, so the block and family×block terms are left out"
    no_plots = "the design cannot tell it from the other terms"
    if model.plain:
        no_plots = "too few families share two blocks to tell it from family"
    no_sites = "there is one site" if len(model.sites) < 2 else "no family has two records on one site"
    lacks_sites = bool(named["site"]) and model.place("site") is None
    holds_for = {
        no_blocks: one_block & bool(named["place"]),
        "Family×block is left out, as single-tree plots cannot tell it from the residual": left_out
        & single_trees,
        f"Family×block is left out, as {no_plots}": left_out & ~single_trees,
        f"Family×site is left out, as {no_sites}": np.full(len(h2), lacks_sites),
    }
    for place, term in enumerate(model.random[1:], 1):
        name = {"plots": "Family×block", "site": "Family×site"}.get(term.role, f"The {term.name!r}")
        estimated = fit.estimated[:, place]
        holds_for[f"{name} variance is at its boundary, zero"] = estimated & (fit.variances[:, place] == 0)
        if term.role != "plots":
            holds_for[
                f"{name} variance is left out, as the design cannot tell it from the others"
            ] = ~estimated
    exact = (fit.separate.point[:, : len(model.random)] >= CEILING).any(1)
    holds_for |= {
        "Family variance is at its boundary, zero, so every BLUP is 0 and the families cannot be ranked": h2
        == 0,
        "Values do not vary within a family and block, so heritability and reliability are overstated if they "
        "are copies of one measurement": exact & (not model.related),
        "The residual variance is at its boundary, zero, so heritability and reliability are likely overstated: "
        "relatives may be closer than stated, or share their surroundings": exact & model.related,
        f"Heritability is above 1, which suggests relatives closer than assumed (set heritability.factor: {_FACTORS}), "
        "families that share their surroundings, or chance": h2 > 1,
    }
    traits = np.array(trial.traits, dtype=object)
    return [f"{finding}: {some(traits[holds])}." for finding, holds in holds_for.items() if holds.any()]


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
