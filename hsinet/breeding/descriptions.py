"""A trial's fitted model in words: its description for the report, and the notes on terms and traits."""

from typing import TYPE_CHECKING

import numpy as np

from hsinet.breeding.joint import JointFit
from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.relatives.kinship import Genomic
from hsinet.breeding.search import MAX_COORDINATE
from hsinet.breeding.trial import Trial
from hsinet.errors import first_few

if TYPE_CHECKING:
    from hsinet.breeding.analysis import TrialAnalysis

_RELATIVES_BY_FACTOR = {4: "half-sib families", 2: "full-sib families", 1: "clones or inbred lines"}
_FACTOR_ADVICE = "4 for half-sibs, 2 for full-sibs, 1 for clones or lines"
# How a group relates to the individuals of a kinship, by ``MixedModel.group_is``.
_GROUP_MEANINGS = {
    "family": "is one of those individuals, and stands for a family of sibs",
    "genotype": "is one of those individuals, such as a clone or a line",
    "parent": "is a parent, and its effect is half that parent's breeding value",
    "cross": "has two of those individuals as its parents",
    "members": "has the mean breeding value of its members",
}
Findings = dict[str, np.ndarray]  # by a note's text, a mask (traits,) of the traits that it is true of


def describe_model(trial: Trial, fit: TrialFit, factor: float) -> str:
    """A paragraph on a fitted model: its fixed and random terms, its relationships, and its definition of h².

    ``factor`` is the heritability factor, such as 4 for half-sib families.
    """
    model = trial.model
    if model.assumed_share:
        return trial.words.substitute_nouns(
            "Each family has only one value, so its genetic variance cannot be estimated. "
            f"It is assumed to be {model.assumed_share:.0%} of the total variance."
        )
    sentences = [
        *_describe_terms(trial, fit),
        *_describe_relationships(trial),
        *_describe_heritability(trial, fit, factor),
    ]
    if trial.terms.ignore:
        sentences.append(f"Columns left out with --ignore: {_join_with_and(list(trial.terms.ignore))}.")
    return " ".join(sentences)


def _fitted_term_names(trial: Trial, fit: TrialFit, only_phenotypic: bool = False) -> list[str]:
    """The display names of the random terms that some trait estimates, with the genetic term first.

    With ``only_phenotypic``, the others are named only if they count in the variance that h² is a share of.
    """
    model = trial.model
    fitted = [term for term, is_used in zip(model.random, fit.estimated.max(0), strict=False) if is_used]
    genetic = fitted[0].name if model.group_is in ("family", "cross") else "additive genetic value"
    others = [term.name.replace(":", "×") for term in fitted[1:] if term.phenotypic or not only_phenotypic]
    return [genetic, *others]


def _describe_terms(trial: Trial, fit: TrialFit) -> list[str]:
    """Sentences on how the model was fitted, on its fixed and random terms, and on which effects the ranking uses."""
    named = trial.factors.named
    model = trial.model
    words = trial.words
    sentences = ["Each trait was fitted by REML."]
    if isinstance(fit, JointFit) and len(fit.all_covariances.has_term[0]) > 1:
        sentences = ["The traits were fitted together by REML, with their covariances in every random term."]
        if fit.shrinkage:
            sentences.append(
                f"A prior with the weight of {fit.shrinkage:g} {words.groups} makes those covariances more stable."
            )
    places = " within ".join(reversed(named["site"] + named["block"]))
    fixed = [places or "the mean", *named["fixed"], *(f"a slope on {name}" for name in named["covariate"])]
    residual = "a residual for each site" if model.residual_by_site else "the residual"
    random = [*_fitted_term_names(trial, fit), residual]
    sentences.append(f"Fixed: {_join_with_and(fixed)}. Random: {_join_with_and(random)}.")
    if model.field:
        along = " and ".join(trial.factors.columns_for("row", "column"))
        sentences.append(f"The field is modelled as a smooth trend along {along} (AR1 × AR1).")
    specific = model.term_index("specific")
    if model.group_is == "cross":
        sentences.append(
            "A cross's value is the general combining ability (GCA) of both its parents, plus its specific combining "
            "ability (SCA)."
        )
    elif specific:
        sentences.append(
            f"The effect of {model.random[specific].name} is the non-additive genetic value. The ranking includes it."
        )
    for name, _ in model.group_level_fixed:
        sentences.append(
            f"The effect of {name} is the same within each {words.group}, so the ranking includes it."
        )
    return sentences


def _describe_relationships(trial: Trial) -> list[str]:
    """Sentences on where the model's relationships come from, and on what a group is; none without relatives."""
    kinship = trial.model.kinship
    if not kinship:
        return []
    source = "the pedigree"
    if isinstance(kinship, Genomic):
        source = f"{kinship.markers:,} markers" if kinship.markers else "the kinship matrix"
    return [
        f"{len(kinship.names):,} individuals are related by {source}.",
        f"Each {trial.factors.group!r} {_GROUP_MEANINGS[trial.model.group_is]}.",
    ]


def _describe_heritability(trial: Trial, fit: TrialFit, factor: float) -> list[str]:
    """Sentences that give the formula of h² in this model, and say where its ``factor`` comes from."""
    model = trial.model
    parts = [*_fitted_term_names(trial, fit, only_phenotypic=True), "residual"]
    if model.group_is == "cross":
        parts[0] = "2 gca"
    if model.field:
        parts.append("the part of the field's trend that neighbours do not share")
    sentences = [
        f"Heritability is {factor:g} × {parts[0]} / ({' + '.join(parts)}), where each is a variance."
    ]
    if model.group_is in ("family", "genotype"):
        kind = (
            f" is that of {_RELATIVES_BY_FACTOR[int(factor)]}, and" if factor in _RELATIVES_BY_FACTOR else ""
        )
        sentences.append(f"The factor {factor:g}{kind} is set by heritability.factor ({_FACTOR_ADVICE}).")
    if model.term_index("population") is not None:
        population = trial.factors.named["population"][0]
        sentences.append(f"The ranking includes the effect of {population}, and heritability does not.")
    return sentences


def explain_unestimable(trial: Trial, position: int) -> str:
    """A message on why the genetic variance of the trait at ``position`` cannot be estimated, and what to do."""
    trait = repr(trial.traits[position])
    assays = trial.assays[:, position]
    families = np.count_nonzero(assays)
    if families < 2:
        return f"{trait} has values in {families} of the families, and at least 2 are needed."
    if trial.model.group_is == "cross":
        return (
            f"{trait} has too few crosses that share a parent, so general and specific combining ability cannot be "
            "separated. Add crosses. Or rank only the crosses: leave out --parent, and name their column with --group, "
            "such as --group cross."
        )
    if trial.model.related:
        return (
            f"{trait} has too few values from relatives, so additive and residual variance cannot be separated. "
            "Measure it on more relatives."
        )
    if assays.max() == 1:
        return (
            f"{trait} has one tree in each of {families} families, so family and residual variance cannot be "
            "separated. Check that --group names the families, or add replicates, --kinship, --markers or --pedigree."
        )
    if trial.model.is_plain:
        return (
            f"{trait} has too few families that share a block, so family, block and residual variance cannot be "
            "separated. Check that --block names the column of blocks, or leave --block out."
        )
    return (
        f"{trait} has too few families that share a site, a block and each --fixed level, so its genetic variance "
        "cannot be estimated. Leave out --site, --block or --fixed."
    )


def list_notes_on_terms(analysis: "TrialAnalysis") -> list[str]:
    """The notes on terms that were left out and on variances at zero. Each names the traits that it concerns."""
    trial = analysis.trial
    findings = (
        _omitted_terms(trial, analysis.effects) | _zero_variances(analysis) | _heritability_warnings(analysis)
    )
    traits = np.array(trial.traits, dtype=object)
    return [
        f"For {first_few(traits[applies])}, {trial.words.substitute_nouns(text)}."
        for text, applies in findings.items()
        if applies.any()
    ]


def _omitted_terms(trial: Trial, fit: TrialFit) -> Findings:
    """Which traits lack the block, family×block or family×site term that the user's flags imply, and why.

    Returns a mask (traits,) for the text of each note.
    """
    model = trial.model
    named = trial.factors.named
    has_one_block = (trial.cells.count.sum(1) > 0).sum(1) == 1
    has_single_trees = trial.cells.count.max((1, 2)) == 1
    plots = model.term_index("plots")
    wants_plots = bool(named["block"]) and trial.terms.plots
    lacks_plots = ~has_one_block & wants_plots & (plots is None or ~fit.estimated[:, plots])
    lacks_sites = bool(named["site"]) and model.term_index("site") is None

    single = "one plot in each block" if trial.words.record == "plot" else "single-tree plots"
    plots_reason = "the design cannot separate it from the other terms"
    if model.is_plain:
        plots_reason = "too few families share two blocks to separate it from the family term"
    sites_reason = "there is one site" if len(model.sites) < 2 else "no family has two records on one site"
    return {
        f"{first_few(named['place'])} has one value, so the block and family×block terms are left out": (
            has_one_block & bool(named["place"])
        ),
        f"the family×block term is left out, as it cannot be separated from the residual with {single}": (
            lacks_plots & has_single_trees
        ),
        f"the family×block term is left out, as {plots_reason}": lacks_plots & ~has_single_trees,
        f"the family×site term is left out, as {sites_reason}": np.full(len(trial.traits), lacks_sites),
    }


def _zero_variances(analysis: "TrialAnalysis") -> Findings:
    """For each non-genetic random term, which traits estimate its variance as zero, and which cannot estimate it.

    Returns a mask (traits,) for the text of each note.
    """
    variances = analysis.reported_values(lambda fit: fit.variances)
    findings = {}
    for index, term in enumerate(analysis.trial.model.random[1:], 1):
        if term.role == "position":  # beside a field trend, rows or columns often have no variance
            continue
        name = {"plots": "the family×block", "site": "the family×site"}.get(term.role, f"the {term.name!r}")
        is_estimated = analysis.effects.estimated[:, index]
        is_zero = is_estimated & (variances[:, index] == 0)
        findings[f"{name} variance is estimated as zero (its boundary)"] = is_zero
        if term.role != "plots":
            text = f"{name} variance is left out, as the design cannot separate it from the others"
            findings[text] = ~is_estimated
    return findings


def _heritability_warnings(analysis: "TrialAnalysis") -> Findings:
    """Which traits have no genetic variance, no residual variance, or a heritability above 1.

    Returns a mask (traits,) for the text of each note. One more note is for traits whose separate fit is reported.
    """
    model = analysis.trial.model
    h2 = analysis.components.h2.to_numpy()
    specific = analysis.reported_values(lambda fit: fit.variance("specific"))
    has_no_genetics = (h2 == 0) & (specific == 0)
    # A variance ratio at its upper bound means no residual variance. With a field trend that is no fault, since the
    # trend may take the place of the residual.
    has_huge_ratio = (analysis.separate.point[:, : len(model.random)] >= MAX_COORDINATE).any(1)
    has_no_residual = has_huge_ratio & (analysis.effects.model.field is None)
    return {
        "the data show no clear genetic variance, alone or through another trait. The joint fit's values would come "
        "mostly from its prior (shrinkage), so the heritability, variances and BLUPs are those of a separate fit": (
            analysis.is_reported_separately
        ),
        "the family variance is estimated as zero (its boundary), so all BLUPs are 0 and families cannot be ranked": (
            has_no_genetics
        ),
        f"the {model.random[0].name} variance is estimated as zero (its boundary)": (h2 == 0)
        & ~has_no_genetics,
        "the values do not vary within a family and block. If they are copies of one measurement, heritability and "
        "reliability are too high": has_no_residual & (not model.related),
        "the residual variance is estimated as zero (its boundary), so heritability and reliability are probably too "
        "high. Relatives may be closer than stated, or share their environment": has_no_residual
        & model.related,
        "heritability is above 1. The cause may be chance, families that share their environment, or relatives that "
        "are closer than assumed. For closer relatives, set the factor, such as heritability.factor=2 "
        f"({_FACTOR_ADVICE})": h2 > 1,
    }


def _join_with_and(items: list[str]) -> str:
    """Join words for a sentence, as in "a, b and c"."""
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
