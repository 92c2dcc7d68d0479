"""A trial's model in words, and what its fit has to say for itself."""

import numpy as np

from hsinet.breeding.fit import TrialFit
from hsinet.breeding.relatives.kinship import Genomic
from hsinet.breeding.search import CEILING
from hsinet.breeding.trial import Trial
from hsinet.errors import some

_RELATIVES = {4: "half-sib families", 2: "full-sib families", 1: "clones or inbred lines"}
_FACTORS = "4 for half-sibs, 2 for full-sibs, 1 for clones or lines"


def model_in_words(trial: Trial, fit: TrialFit, factor: float) -> str:
    """The fixed and random terms, where relationships come from, and how h² is defined."""
    named, model = trial.factors.named, trial.model
    places = " within ".join(reversed(named["site"] + named["block"]))
    fixed = [places or "the mean", *named["fixed"], *(f"a slope on {name}" for name in named["covariate"])]
    fitted = [term for term, used in zip(model.random, fit.estimated.max(0), strict=False) if used]
    random = [
        {"genetic": "additive genetic value" if model.group_is != "family" else term.name}.get(
            term.role, term.name.replace(":", "×")
        )
        for term in fitted
    ]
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


def why_unestimable(trial: Trial, position: int) -> str:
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


def findings(trial: Trial, fit: TrialFit, h2: np.ndarray) -> list[str]:
    """Notes on terms that were left out, and on variances at their bounds."""
    model, named = trial.model, trial.factors.named
    one_block = (trial.cells.count.sum(1) > 0).sum(1) == 1
    single_trees = trial.cells.count.max((1, 2)) == 1
    plots = model.place("plots")
    left_out = (
        ~one_block
        & (bool(named["block"]) and trial.terms.plots)
        & (plots is None or ~fit.estimated[:, plots])
    )
    no_sites = "there is one site" if len(model.sites) < 2 else "no family has two records on one site"
    holds_for = {
        f"{some(named['place'])} has one value, so the block and family×block terms are left out": one_block
        & bool(named["place"]),
        "Family×block is left out, as single-tree plots cannot tell it from the residual": left_out
        & single_trees,
        "Family×block is left out, as too few families share two blocks to tell it from family": (
            left_out & ~single_trees & model.plain
        ),
        "Family×block is left out, as the design cannot tell it from the other terms": (
            left_out & ~single_trees & (not model.plain)
        ),
        f"Family×site is left out, as {no_sites}": np.full(
            len(h2), bool(named["site"]) and model.place("site") is None
        ),
    }
    for place, term in enumerate(model.random[1:], 1):
        name = {"plots": "Family×block", "site": "Family×site"}.get(term.role, f"The {term.name!r}")
        holds_for[f"{name} variance is at its boundary, zero"] = fit.estimated[:, place] & (
            fit.ratios[:, place] == 0
        )
        if term.role != "plots":
            holds_for[
                f"{name} variance is left out, as the design cannot tell it from the others"
            ] = ~fit.estimated[:, place]
    exact = (fit.point >= CEILING).any(1)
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
