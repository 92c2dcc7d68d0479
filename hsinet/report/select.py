"""The page of ``hsinet select``: the decision first, then its validation and the trial's model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr

from hsinet.errors import some
from hsinet.report.blup import (
    design_sections,
    heritability_section,
    interval_plot,
    sites_answer,
    spectrum_and_tissue_sections,
)
from hsinet.report.page import Mark, Page, PageTable, Section, Verdict, cell, listed, p_value
from hsinet.report.plot import BLUE, GREY, ORANGE, SKY, Plot, drawing, shortened
from hsinet.selection.findings import Findings
from hsinet.selection.joint_model import GENETIC_SHARE_OF_PREDICTED
from hsinet.selection.validation import MOST_GROUPS_COMPARED

_MOST_NAMED = 50
_FIRST_NAMED = 10  # of a longer list
_MOST_TRAITS = 6
_MOST_PLOTS = 8
_NAMES = {
    "frcf_mtr": "FRCF-MTR",
    "tt_pls": "plain PLS (own tissue)",
    "tt_pls_5": "plain PLS, 5 components",
    "both_pls": "PLS on all tissues",
    "pls2": "PLS2",
    "kernel_ridge": "kernel ridge",
}
_MOST_TRAIT_CELLS = 120_000  # in the ranking's table, which keeps the page small


def selection_page(found: Findings) -> Page:
    lab = found.lab
    sections = [
        *([_ranking_section(found), _gain_section(found)] if found.ranking.selected.any() else []),
        *_sensitivity(found),
        *_spectra_sections(found),
        *_relatives_sections(found),
        _heritability_section(found),
        *design_sections(lab),
        *spectrum_and_tissue_sections(lab.tissue_contrasts, lab.band_heritability, lab.trial.words),
    ]
    return Page(f"{_unit_words(found)[1].capitalize()} to keep", answer(found), sections, found.notes)


def answer(found: Findings) -> list[str]:
    """The decision, then how sure it is, what it gains and what the spectra and relatives are worth."""
    words, weighted = found.lab.trial.words, found.decision.index.weights != 0
    traits = found.components[weighted]
    if not found.ranking.selected.any():
        return [
            Verdict(
                Mark.NO,
                f"The {_unit_words(found)[1]} cannot be ranked, so none is selected.",
                f"In the lab values of {some(traits.target)} the {words.groups} differ no more than the "
                f"{words.records} within them do: the genetic variance is zero. Measure more {words.records} of each "
                f"{words.group}, or choose another trait.",
            )
        ]
    paragraphs = [_choice(found), *found.advice, _certainty(found), *_expected_gain(found)]
    flat = ~found.lab.separate.merit.value[weighted].any(1)
    if flat.any():
        others = "The index rests on the other traits."
        if found.lab.settings.traits == "joint":
            others = "A gain there is expected only where a genetic correlation with another trait is clear."
        paragraphs.append(
            f"The {words.groups} cannot be ranked on {some(traits.target[flat])} alone, where the genetic variance is "
            f"zero. {others}"
        )
    if left_out := [note for note in found.notes if note.startswith("A trait is left out")]:
        paragraphs.append(" ".join(left_out[:_MOST_TRAITS]))
    return [*paragraphs, *_worth_of_spectra(found), *_worth_of_relatives(found), *sites_answer(found.lab)]


def _unit_words(found: Findings) -> tuple[str, str]:
    """What one and several of the candidates are called."""
    words, policy = found.lab.trial.words, found.decision.policy
    if policy.keeps_groups:
        return words.group, words.groups
    return policy.unit.removesuffix("s"), policy.unit


def _row_names(ranking: pd.DataFrame) -> pd.Series:
    """What the ranking's rows are called: its first column, ``group`` or ``id``."""
    return ranking.iloc[:, 0]


def _p_in_words(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def _choice(found: Findings) -> Verdict:
    ranking, policy, words = found.ranking, found.decision.policy, found.lab.trial.words
    kept, contenders = ranking[ranking.selected], found.decision.candidates.contenders.sum()
    named = _row_names(kept)[: _MOST_NAMED if len(kept) <= _MOST_NAMED else _FIRST_NAMED]
    more = f" and {len(kept) - len(named):,} more (see ranking.csv)" if len(kept) > len(named) else ""
    these = "this one" if len(kept) == 1 else f"these {len(kept):,}"
    decision = f"Keep {these} of {contenders:,} {_unit_words(found)[1]}: {', '.join(named)}{more}."
    doubt = _doubt_of_choice(found)
    reasons = [doubt]
    if policy.unit == "individuals":
        limit = f", at most {policy.max_per_family} from each" if policy.max_per_family else ""
        reasons.append(
            f"They come from {kept.group[kept.group != ''].nunique():,} {words.groups}{limit}. Their status number is "
            f"{found.metrics['status_number']:.1f}: they hold the diversity of that many unrelated individuals."
        )
    if len(unassayed := _row_names(kept)[~kept.assayed]):
        who = listed(list(unassayed)) if len(unassayed) <= 8 else f"{len(unassayed):,} of them"
        lack = "it lacks" if len(unassayed) == 1 else "they lack"
        reasons.append(f"Confirm {who} by measuring: {lack} lab values of at least one trait.")
    if len(unlike := _doubtful(found)):
        reasons.append(
            f"Predictions for {some(unlike)} are doubtful: the spectra are unlike those of the assayed {words.groups}."
        )
    ranked = ranking["rank"].notna().sum()
    if ranked > contenders:
        reasons.append(
            f"The ranking also shows {ranked - contenders:,} that may not be kept, for comparison."
        )
    if ranked < len(ranking):
        traits = some(found.components.target)
        reasons.append(f"{len(ranking) - ranked:,} more cannot be ranked: they have no value of {traits}.")
    return Verdict(Mark.LIMITED if doubt or found.advice else Mark.YES, decision, *reasons)


def _doubt_of_choice(found: Findings) -> str:
    """Why the list is less sure than usual, or nothing."""
    trial = found.lab.trial
    words = trial.words
    if trial.model.assumed_share:
        return (
            f"With one row for each {words.group}, genetics cannot be told from the plot. The values and the gain "
            f"assume that {GENETIC_SHARE_OF_PREDICTED:.0%} of what the spectra predict is genetic, and "
            f"{trial.model.assumed_share:.0%} of the rest. Set assumed_share if you know better. To estimate it, "
            "give each plot a row, or add --markers."
        )
    specific = trial.model.place("specific")
    p = found.components.p if specific is None else found.lab.effects.p_value(0, specific)
    if (p[found.decision.index.weights != 0] < 0.05).any() or (found.study and found.study.helps):
        return ""
    within = " within their populations" if trial.terms.population else ""
    return (
        f"This is a best guess. These data cannot rank the {words.groups}{within} with confidence: for no trait do "
        "they differ by more than chance could make them."
    )


def _doubtful(found: Findings) -> np.ndarray:
    """The families that lean on spectra unlike those that the model learnt from."""
    candidates = found.decision.candidates
    return np.asarray(candidates.names["group"][candidates.facts.get("outside", False) & ~candidates.assayed])


def _certainty(found: Findings) -> str:
    decision, chance = found.decision, found.ranking.chance_top[found.ranking.selected]
    effects, count = decision.candidates.effects, len(chance)
    score, doubt = decision.index.coefficients @ effects.value, decision.index.errors(effects)[1].clip(1e-300)
    above = ndtr((score - score[decision.candidates.contenders].mean()) / doubt)[decision.selected]
    if count == 1:
        return (
            f"Its chance of truly being the best is {chance.sum():.0%}, and above average {above.sum():.0%}."
        )
    return (
        f"How sure is this list? Expect about {above.sum():,.0f} of the {count:,} to be truly above average, and about "
        f"{chance.sum():,.0f} to be truly among the best {count:,}. Each one's chance of belonging there is "
        f"{chance.min():.0%} to {chance.max():.0%}."
    )


def _expected_gain(found: Findings) -> list[str]:
    """The gain in the index's traits, over the checks too; then the change in the other traits."""
    gain, weighted = found.gain, found.decision.index.weights != 0
    if found.decision.has_no_support[weighted].all():
        return ["No gain can be promised, since these data show no genetic variance in what is selected for."]
    if not gain.gain.any():
        return ["No gain is expected, since all are kept."]
    what = _unit_words(found)[0]
    if found.decision.policy.unit == "individuals":
        what = "individual's breeding value"
    elif not found.decision.candidates.eligible.all():
        what = "candidate"
    text = f"Expected gain over the average {what}, in each trait's units: "
    text += _changes(gain.target[weighted], gain.gain[weighted], gain.percent[weighted])
    if "over_checks" in gain:
        text += " Over the checks: "
        text += _changes(
            gain.target[weighted], gain.over_checks[weighted], gain.over_checks_percent[weighted]
        )
    if gain.gain[~weighted].any():
        text += " Traits that are not selected for change too: "
        text += _changes(gain.target[~weighted], gain.gain[~weighted], gain.percent[~weighted])
    return [text]


def _changes(traits: pd.Series, gains: pd.Series, percents: pd.Series) -> str:
    changes = [
        f"{trait} {'+' * (gain > 0)}{cell(gain)}" + ("" if np.isnan(percent) else f" ({percent:+z.1f}%)")
        for trait, gain, percent in zip(traits, gains, percents, strict=True)
        if gain
    ]
    if len(changes) > _MOST_TRAITS:
        changes[_MOST_TRAITS:] = [f"{len(changes) - _MOST_TRAITS} more in gain.csv"]
    return f"{listed(changes or ['none'])}."


def _worth_of_spectra(found: Findings) -> list[str]:
    if not (study := found.study):
        return []
    model, words = found.lab.trial.model, found.lab.trial.words
    p = _p_in_words(study.p)
    worth = "In the model that ranks, spectra alone give a family's genetic value with an accuracy of "
    worth += f"{study.accuracy:.2f}."
    if not study.helps:
        reason = f"Chance could explain the genetic correlation between the two ({p})."
        if study.p < 0.05:
            reason = f"The genetic correlation between the two is clear ({p}), but small."
        text = "Spectra cannot rank families here, as far as this trial can show, so rely on the lab values."
        return [words.reworded(f"{text} {reason} {worth} They count only that far.")]
    others = "its relatives" if model.related else "other trees of the same family"
    predict = f"the lab values of {others}, and not just of the tree that was scanned"
    if model.assumed_share or study.joint.scans.copied:
        predict = "the lab values of families that they did not learn from"
        doubt = (
            "If the spectra come from the same trees as those values, part of that may be their environment."
        )
        worth = doubt if model.assumed_share else f"{worth} Each family's one spectrum counts once. {doubt}"
    text = f"Spectra can rank families here: they predict {predict} ({p}). {worth}"
    if not np.isnan(study.top_found):
        text += f" With the lab values hidden, they found {study.top_found:.0%} of the lab's top fifth."
    return [words.reworded(text)]


def _relatives_in_words(found: Findings) -> str:
    terms = found.lab.trial.terms
    return "parents' other crosses" if terms.parent and not terms.sources else terms.relatives_from


def _worth_of_relatives(found: Findings) -> list[str]:
    if not len(found.sources):
        return []
    sources = found.sources[found.decision.index.weights != 0].set_index("target").mean()
    name, relatives = _relatives_in_words(found), sources.iloc[0]
    mean = " on average over the traits" if np.count_nonzero(found.decision.index.weights) > 1 else ""
    if np.isnan(relatives):
        return []
    text = (
        f"For {found.lab.trial.words.groups} whose lab values were hidden, predictions from the {name} correlate with "
        f"those values by {relatives:.2f}{mean}."
    )
    if relatives <= 0:
        text = f"The {name} did not predict the lab values of hidden {found.lab.trial.words.groups}."
    if "ranking" in sources and not np.isnan(sources["ranking"]):
        text += (
            f" Spectra alone reach {sources['spectra']:.2f}, and the ranking, which has both, "
            f"{sources['ranking']:.2f}: the spectra add {sources['ranking'] - max(relatives, 0):z.2f}."
        )
    return [text]


def _spectra_sections(found: Findings) -> list[Section]:
    if not found.study or not found.validation.index.variance.any():
        return []
    return [_genetic_signal(found), _held_out(found), _models(found), *_auxiliary(found)]


def _relatives_sections(found: Findings) -> list[Section]:
    if not len(found.sources):
        return []
    group = found.lab.trial.words.group
    text = f"Correlations between each {group}'s own lab values, hidden in turn, and their prediction."
    if found.study:
        text += (
            " A spectrum from the same plot as the lab value shares that plot's surroundings, which flatters the "
            "columns of the spectra and of both. The ranking predicts the genetic value, without that part."
        )
    table = found.sources.rename(columns={"target": "trait", "ranking": "as ranked"})
    return [Section(f"What the {_relatives_in_words(found)} can predict", [text, _relatedness(found), table])]


def _relatedness(found: Findings) -> str:
    if found.lab.trial.model.related and not found.relatedness:
        return (
            f"With over {MOST_GROUPS_COMPARED:,} groups, how related the hidden ones were is not worked out."
        )
    if found.lab.unit != "groups" and not found.relatedness:
        return "Expect less accuracy for crosses whose parents were not tested."
    if not found.relatedness:
        kin = ", but for their populations" if found.lab.trial.terms.population else ""
        groups = found.lab.trial.words.groups
        return f"With no pedigree or markers, the hidden {groups} count as unrelated to the others{kin}."
    return (
        f"A hidden group's closest relative among those learnt from had a relationship of "
        f"{found.relatedness['closest']:.2f} on average, and all of them {found.relatedness['mean']:z.2f} (0.25 is a "
        "half-sib's, 0.5 a full-sib's). Expect less accuracy for groups that are less related."
    )


def _heritability_section(found: Findings) -> Section:
    lab = found.lab
    section = heritability_section(lab.components, lab.concordance, lab.trial.words)
    if lab.effects is lab.separate or lab.settings.shrinkage == 0:
        return section
    text = "Each heritability comes from that trait's own values, and not from the shrunk variances below."
    return replace(section, parts=[*section.parts, text])


def _genetic_signal(found: Findings) -> Section:
    signal, words = found.genetic_signal, found.lab.trial.words
    table = pd.DataFrame(
        {
            "trait": signal.target,
            "genetic correlation": signal.genetic_correlation,
            "p": signal.p,
            "accuracy": signal.accuracy,
        }
    )
    text = (
        "One tree's spectrum and lab value share its surroundings, so they can agree without telling anything of its "
        "family. The model that ranks therefore has each prediction from spectra as a trait of its own, and uses its "
        "genetic correlation with the lab's trait. The accuracy is the correlation that this model expects between a "
        "family's true value and its prediction from spectra alone."
    )
    if found.lab.trial.model.assumed_share:
        text += " With one row for each family, both figures rest on assumed genetic shares."
    if len(found.cross_block):
        across = found.cross_block.set_index("target").reindex(signal.target)
        table["other blocks, from spectra"] = across.spectra.to_numpy()
        table["from lab values"] = across.lab.to_numpy()
        text += (
            " The last two columns are how well one block's trees predict the family's lab values in the other "
            "blocks, as a correlation: from their spectra, and from assaying those same trees."
        )
    text = words.reworded(text)
    formats = {"p": p_value, "accuracy": "{:.2f}".format}
    return Section("Do the spectra see the genetics?", [text, PageTable(table, "genetic signal", formats)])


def _held_out(found: Findings) -> Section:
    plots = []
    traits, words = found.components.target, found.lab.trial.words
    observed, predicted = found.validation.observed, found.validation.values("frcf_mtr")
    for column in np.flatnonzero(found.validation.index.variance > 0)[:_MOST_PLOTS]:
        points = {"from the lab": observed[:, column], "from spectra": predicted[:, column]}
        plot = Plot(
            f"{traits[column]} held out",
            f"{traits[column]}: each point is one {words.group}, predicted without its lab values.",
            pd.DataFrame({words.group: found.validation.families, **points}),
        )
        plot.name_points(*points.values())
        with drawing(plot, height=3.0) as axes:
            axes.axline((np.nanmean(observed[:, column]),) * 2, slope=1, color=GREY, linewidth=0.8)
            axes.plot(
                observed[:, column],
                predicted[:, column],
                "o",
                ms=5 if len(observed) < 100 else 2.5,
                alpha=0.8,
            )
            axes.set(xlabel=f"{shortened(traits[column])}, from the lab", ylabel="from spectra")
            axes.locator_params(nbins=5)
        plots.append(plot)
    scores = pd.DataFrame(found.metrics["models"]["frcf_mtr"]).T
    columns = {
        "rmse": "typical error",
        "r2": "R²",
        "spearman": "rank correlation",
        "capture": "gain captured",
    }
    table = scores[list(columns)].rename(columns=columns).reset_index(names="trait")
    repeats = len(found.validation.folds)
    text = words.reworded(
        f"Each family's lab values were hidden in turn, {'once' if repeats == 1 else f'{repeats} times over'}, and "
        "predicted from its spectra. The typical error (RMSE) is in the trait's units. R² is 1 for perfect "
        "predictions, and 0 for those no better than the mean. Gain captured is the share of the lab's own gain that "
        "choosing by spectra achieved."
    )
    related = [] if len(found.sources) else [_relatedness(found)]
    return Section("How well spectra stand in for the lab", [text, *related, table, *plots])


def _models(found: Findings) -> Section:
    rows, tests = [], found.metrics["comparisons"]
    for name, index in found.metrics["index"].items():
        test = tests.get(name)
        rows.append(
            {
                "model": _NAMES.get(name, name),
                "error": test["rival_nse"] if test else tests["tt_pls"]["nse"],
                "FRCF-MTR's cut": test["reduction"] if test else "",
                "95% interval": f"{test['lower']:.3f} to {test['upper']:.3f}" if test else "",
                "p": p_value(test["p"]) if test else "",
                "gain captured": index["capture"],
                "top found": index["overlap"],
            }
        )
    text = (
        "The ranking uses FRCF-MTR (family-rank cross-fitted multi-task regression), which blends several "
        "calibrations and lets the traits inform each other. PLS (partial least squares) is the usual single "
        "calibration. The error is the squared error over the variance of the BLUPs: 0 is perfect, and 1 is no better "
        "than the mean. The last two columns are for choosing on the index."
    )
    return Section("Against simpler models", [text, _against_pls(tests["tt_pls"]), pd.DataFrame(rows)])


def _against_pls(test: Mapping[str, float]) -> str:
    if math.isnan(test["p"]):
        return "FRCF-MTR and plain PLS could not be compared."
    change = f"{abs(test['relative']):.1%} {'lower' if test['relative'] >= 0 else 'higher'}"
    verdict, caveat = "did not clearly beat", ""
    if not test["leader_beats_guess"]:
        caveat = ", and neither came clearly closer to the lab values than the trial's mean does"
    elif test["p"] < 0.05:
        verdict = "beat" if test["relative"] > 0 else "did worse than"
    return f"FRCF-MTR {verdict} plain PLS here: its squared error was {change} ({_p_in_words(test['p'])}){caveat}."


def _auxiliary(found: Findings) -> list[Section]:
    if not len(found.ablation):
        return []
    text = (
        "The errors above are from spectra alone. The ranking also uses the best of these sets, if its cut in the "
        "error is more than chance."
    )
    shown = found.ablation.set_axis(["inputs", "error", "cut", "adjusted p", "used"], axis=1)
    table = PageTable(shown, formats={"cut": "{:.1%}".format, "adjusted p": p_value})
    return [Section("Do other measurements help?", [text, table])]


def _ranking_section(found: Findings) -> Section:
    ranked = found.ranking[found.ranking["rank"].notna()]
    text = (
        f"{_goal(found)} Chance of top is how likely each is to belong among the truly best. A trait's column is the "
        "trial's mean plus a BLUP (best linear unbiased prediction): the measured departure from that mean, pulled "
        "towards 0 as far as the evidence is weak. So a trait with a low heritability hardly moves the index."
    )
    return Section(
        "The ranking", [_ranking_plot(found, ranked), *_cut(ranked), text, _ranking_table(found, ranked)]
    )


def _cut(ranked: pd.DataFrame) -> list[str]:
    """A paragraph on the last one kept and the best one left, unless all are kept."""
    ranked = ranked[ranked.chance_top.notna()]  # the candidates
    if ranked.selected.all():
        return []
    worded = _enough_digits(ranked["index"])
    last, first = (
        f"{row.iloc[0]} (rank {row['rank']:,}, index {worded(row['index'])})"
        for row in (ranked[ranked.selected].iloc[-1], ranked[~ranked.selected].iloc[0])
    )
    return [f"The last one kept is {last}. The best one not kept is {first}."]


def _ranking_table(found: Findings, ranked: pd.DataFrame) -> PageTable:
    # A limit per family can pass over many, so those kept come first whatever their rank.
    ranked = ranked.sort_values("selected", ascending=False, kind="stable")
    who = _whereabouts(found, ranked)
    if "candidate" in ranked:
        who["entry"] = np.select([ranked.check, ranked.candidate], ["check", "candidate"], "other")
    standing = ranked[["rank", "selected", "assayed", "index", "chance_top"]]
    standing = standing.rename(columns={"selected": "keep", "chance_top": "chance of top"})
    after = ranked.columns.get_loc("assayed") + 1
    count = min(len(found.components), max(1, _MOST_TRAIT_CELLS // len(ranked)))
    traits = ranked.iloc[:, after : after + count].rename(columns=lambda name: name.replace("_", " "))
    formats = {name: _enough_digits(values) for name, values in traits.items()}
    formats |= {"index": _enough_digits(ranked["index"]), "chance of top": _percent}
    table = pd.concat(
        [who.iloc[:, :1], standing.iloc[:, :2], who.iloc[:, 1:], standing.iloc[:, 2:], traits], axis=1
    )
    return PageTable(table, "ranking", formats, ["keep", *who.columns[1:]], ranked.selected, found.ranking)


def _whereabouts(found: Findings, ranked: pd.DataFrame) -> pd.DataFrame:
    """Each candidate's name, and the columns of the design that have one value for it, such as a tree's block."""
    trial = found.lab.trial
    if found.decision.policy.unit == "individuals":
        names = pd.DataFrame({"individual": _row_names(ranked), trial.words.group: ranked.group})
        owners = trial.model.individuals[trial.model.individual_of]
    elif found.decision.policy.unit == "parents":
        return pd.DataFrame({"parent": ranked.group})
    else:
        names = pd.DataFrame({trial.words.group: ranked.group})
        owners = trial.factors.columns[trial.factors.group]
    flags = ("sire", "population", "site", "block", "row", "column", "fixed", "random")
    design = pd.DataFrame(trial.factors.of_flags(*flags))
    design = design.drop(columns=[trial.factors.group, *names], errors="ignore")
    if design.empty:
        return names
    by_owner = design.groupby(owners)
    places = by_owner.first().loc[:, by_owner.nunique().max() == 1]
    return names.join(places.reindex(_row_names(ranked)).set_axis(names.index).fillna(""))


def _goal(found: Findings) -> str:
    index = found.decision.index
    wishes = [
        f"{'less' if weight < 0 else 'more'} {name}"
        + (f" (weight {abs(weight):g})" if abs(weight) != 1 or index.economic else "")
        for name, weight in zip(found.components.target, index.weights, strict=True)
        if weight
    ]
    per = {
        "phenotypic": f"standard deviation between {found.lab.trial.words.records}",
        "blups": "standard deviation of the BLUPs",
    }
    unit = "unit of the trait" if index.economic else per[found.decision.policy.index_sd]
    return f"The index rewards {'; '.join(wishes)}. Weights are per {unit}."


def _ranking_plot(found: Findings, ranked: pd.DataFrame) -> Plot:
    colours = np.select(
        [ranked.selected & ranked.assayed, ranked.selected, ranked.assayed], [BLUE, ORANGE, GREY], SKY
    )
    rows = ranked[[ranked.columns[0], "index", "index_lower", "index_upper", "rank", "selected"]]
    cut = int(ranked["rank"][ranked.selected].max())
    line = " None below the dashed line is kept." if cut < len(ranked) else ""
    return interval_plot(
        "index",
        f"The index, with a {found.level:.0%} interval for each true value. 0 is the trial's mean.{line}",
        "index (economic worth)" if found.decision.index.economic else "index (standard deviations)",
        rows.set_axis([_unit_words(found)[0], "index", "from", "to", "rank", "keep"], axis=1),
        {BLUE: "keep", ORANGE: "keep, not assayed", GREY: "others", SKY: "others, not assayed"},
        colours,
        cut,
    )


def _gain_section(found: Findings) -> Section:
    gain = found.gain
    table = pd.DataFrame(
        {
            "trait": gain.target,
            "gain": gain.gain,
            "in percent": gain.percent.map("{:+z.1f}%".format).where(gain.percent.notna(), ""),
            f"{found.level:.0%} from": gain.gain_lower,
            "to": gain.gain_upper,
            "trial's mean": gain["mean"],
            "selected for": found.decision.index.weights != 0,
        }
    )
    if "over_checks" in gain:
        table["over the checks"] = gain.over_checks
        table["checks' mean"] = gain.checks_mean
    text = "How far those kept are expected to lie above the average candidate, in the trait's units. "
    if found.decision.policy.unit == "individuals":
        text += "It is their mean breeding value, which the offspring of crosses among them inherit."
    elif found.decision.policy.unit == "parents":
        text += "It is their mean general combining ability. A cross between two of them gains twice that."
    else:
        groups = found.lab.trial.words.groups
        text += f"It is what new plants of these same {groups} would show, on sites like the trial's."
    return Section("Expected gain", [text, table])


def _sensitivity(found: Findings) -> list[Section]:
    if not len(found.sensitivity):
        return []
    rows = found.sensitivity.drop_duplicates("doubled")
    still = rows.still_selected.map(f"{{:,}} of {found.ranking.selected.sum():,}".format)
    table = pd.DataFrame({"weight doubled": rows.doubled, "still kept": still})
    return [Section("Does the choice depend on the weights?", [table])]


def _percent(share: float) -> str:
    return "" if np.isnan(share) else f"{share:.0%}"


def _enough_digits(values: pd.Series) -> Callable[[float], str]:
    """How to word these values. Candidates differ little beside their mean, so the digits follow their range."""
    size = np.ptp(values) or abs(values.iloc[0]) or 1
    digits = max(0, 2 - int(np.floor(np.log10(size))))
    return f"{{:z,.{digits}f}}".format
