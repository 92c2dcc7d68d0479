"""The report of ``hsinet select``: the decision in words, then the ranking, its validation and the trial's model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr as normal_cdf

from hsinet.errors import first_few
from hsinet.formats.tables.labels import as_text
from hsinet.report.blup import (
    design_sections,
    heritability_section,
    interval_plot,
    sites_answer,
    spectrum_and_tissue_sections,
)
from hsinet.report.page import (
    Mark,
    Page,
    PageTable,
    Section,
    Verdict,
    format_p_value,
    format_value,
    join_names,
)
from hsinet.report.plot import BLUE, GREY, ORANGE, SKY, Plot, draw_plot, shorten_name
from hsinet.selection.assumptions import GENETIC_SHARE_OF_PREDICTED
from hsinet.selection.base_learners import ANCHOR
from hsinet.selection.findings import Findings
from hsinet.selection.outer_folds import FRCF
from hsinet.selection.validation import MAX_GROUPS_FOR_RELATEDNESS

# Limits that keep the opening short and the page small. The run's CSV files have everything.
_MAX_NAMES = 50  # of selected candidates in the opening; a longer list is cut to its first few
_NAMES_OF_LONG_LIST = 10
_MAX_UNASSAYED_NAMES = 8
_MAX_TRAITS_IN_TEXT = 6
_MAX_PLOTS = 8
_MAX_TRAIT_CELLS = 120_000  # candidates × traits in the ranking's table
_MAX_FILTER_CHOICES = 500  # a column with more distinct values gets no list to choose from
_MODEL_NAMES = {
    FRCF: "FRCF-MTR",
    ANCHOR: "plain PLS (own tissue)",
    "tt_pls_5": "plain PLS, 5 components",
    "both_pls": "PLS on all tissues",
    "pls2": "PLS2",
    "kernel_ridge": "kernel ridge",
}


def selection_page(findings: Findings) -> Page:
    """The whole report of a ``select`` run."""
    lab = findings.lab
    sections = []
    if findings.ranking.selected.any():
        sections += [_ranking_section(findings), _gain_section(findings)]
    if len(findings.sensitivity):
        sections.append(_sensitivity_section(findings))
    if findings.study and findings.validation.index.variance.any():
        sections += [
            _genetic_signal_section(findings),
            _held_out_section(findings),
            _models_section(findings),
        ]
        if len(findings.ablation):
            sections.append(_auxiliary_section(findings))
    if len(findings.sources):
        sections.append(_relatives_section(findings))
    sections += [
        _heritability_section(findings),
        *design_sections(lab),
        *spectrum_and_tissue_sections(lab.tissue_contrasts, lab.band_heritability, lab.trial.words),
    ]
    title = f"{_candidates_noun(findings).capitalize()} to keep"
    return Page(title, selection_answer(findings), sections, findings.notes)


# The opening paragraphs


def selection_answer(findings: Findings) -> list[str]:
    """The paragraphs that open a ``select`` report, and that the command prints.

    They say what to keep, how certain that is, what gain to expect, and how well spectra and relatives predict.
    """
    words = findings.lab.trial.words
    in_index = findings.decision.index.weights != 0
    index_traits = findings.components.target[in_index]
    if not findings.ranking.selected.any():
        return [
            Verdict(
                Mark.NO,
                f"The {_candidates_noun(findings)} cannot be ranked, so none is selected.",
                f"The genetic variance of {first_few(index_traits)} is estimated as zero: the {words.groups} "
                f"differ no more than the variation among their {words.records} explains. Measure more "
                f"{words.records} of each {words.group}, or choose another trait.",
            )
        ]
    paragraphs = [
        _choice_verdict(findings),
        *findings.advice,
        _certainty_text(findings),
        _gain_text(findings),
    ]
    has_no_variance = ~findings.lab.separate.merit.value[in_index].any(1)
    if has_no_variance.any():
        consequence = "The index depends on the other traits only."
        if findings.lab.settings.traits == "joint":
            consequence = "Such a trait gains only if it has a clear genetic correlation with another trait."
        paragraphs.append(
            f"The {words.groups} cannot be ranked on {first_few(index_traits[has_no_variance])} alone, because the "
            f"genetic variance is estimated as zero. {consequence}"
        )
    left_out = [note for note in findings.notes if note.startswith("A trait is left out")]
    paragraphs += [
        " ".join(left_out[:_MAX_TRAITS_IN_TEXT]),
        _spectra_text(findings),
        _relatives_text(findings),
    ]
    return [*filter(None, paragraphs), *sites_answer(findings.lab)]


def _candidate_noun(findings: Findings) -> str:
    """The word for one of the things that are ranked, such as "family", "line", "parent" or "individual"."""
    settings = findings.decision.settings
    return findings.lab.trial.words.group if settings.keeps_groups else settings.unit.removesuffix("s")


def _candidates_noun(findings: Findings) -> str:
    """The word for several of the things that are ranked, such as "families", "lines", "parents" or "individuals"."""
    settings = findings.decision.settings
    return findings.lab.trial.words.groups if settings.keeps_groups else settings.unit


def _candidate_names(ranking: pd.DataFrame) -> pd.Series:
    """The names of a ranking's candidates. They are its first column, which is ``group`` or ``id``."""
    return ranking.iloc[:, 0]


def _p_text(p: float) -> str:
    """A p-value as it stands in a sentence: ``p = 0.012`` or ``p < 0.001``."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def _choice_verdict(findings: Findings) -> Verdict:
    """The report's first paragraph: the names of the candidates to keep, and any warnings about that list."""
    ranking = findings.ranking
    settings = findings.decision.settings
    candidates = findings.decision.candidates
    groups = findings.lab.trial.words.groups
    noun = _candidates_noun(findings)
    kept = ranking[ranking.selected]
    selectable_count = candidates.is_selectable.sum()

    names = ", ".join(_candidate_names(kept))
    if len(kept) > _MAX_NAMES:
        first_names = ", ".join(_candidate_names(kept)[:_NAMES_OF_LONG_LIST])
        names = f"{first_names} and {len(kept) - _NAMES_OF_LONG_LIST:,} more (see ranking.csv)"
    these = "this one" if len(kept) == 1 else f"these {len(kept):,}"
    decision = f"Keep {these} of {selectable_count:,} {noun}: {names}."

    warning = _weak_evidence_warning(findings)
    remarks = [warning]
    if settings.unit == "individuals":
        limit = f", at most {settings.max_per_family} from each" if settings.max_per_family else ""
        remarks.append(
            f"The selected individuals come from {kept.group[kept.group != ''].nunique():,} {groups}{limit}. Their "
            f"status number is {findings.metrics['status_number']:.1f}: they have as much genetic diversity as that "
            "number of unrelated individuals."
        )
    unassayed = list(_candidate_names(kept)[~kept.assayed])
    if unassayed:
        who = (
            join_names(unassayed)
            if len(unassayed) <= _MAX_UNASSAYED_NAMES
            else f"{len(unassayed):,} of those kept"
        )
        lack, them = ("lacks", "it") if len(unassayed) == 1 else ("lack", "them")
        remarks.append(
            f"{who} {lack} lab values of at least one trait, so measure {them} to confirm the choice."
        )
    extrapolated = candidates.names["group"][
        candidates.extra_columns.get("outside", False) & ~candidates.is_assayed
    ]
    if len(extrapolated):
        remarks.append(
            f"The predictions for {first_few(extrapolated)} are unreliable, because their spectra are unlike those "
            f"of the {groups} with lab values."
        )
    ranked_count = ranking["rank"].notna().sum()
    if ranked_count > selectable_count:
        remarks.append(
            f"For comparison, the ranking also shows {ranked_count - selectable_count:,} that are checks or are not "
            "candidates."
        )
    if ranked_count < len(ranking):
        traits = first_few(findings.components.target)
        remarks.append(
            f"{len(ranking) - ranked_count:,} more cannot be ranked: they have no value of {traits}."
        )
    return Verdict(Mark.LIMITED if warning or findings.advice else Mark.YES, decision, *remarks)


def _weak_evidence_warning(findings: Findings) -> str:
    """A warning if the genetic variance was assumed, or if no trait differs significantly; otherwise ""."""
    trial = findings.lab.trial
    words = trial.words
    if trial.model.assumed_share:
        return (
            f"With one row for each {words.group}, genetic differences cannot be separated from differences between "
            f"plots. So the values and the gain assume that {GENETIC_SHARE_OF_PREDICTED:.0%} of the variation that the "
            f"spectra predict is genetic, and {trial.model.assumed_share:.0%} of the other variation. If you know the "
            "heritability, set assumed_share to it. To estimate these shares from the data, give each plot its own "
            "row, or add --markers."
        )
    # If the model also has a non-additive ("specific") genetic effect, test it together with the additive one (term 0).
    specific_term = trial.model.term_index("specific")
    p = findings.components.p if specific_term is None else findings.lab.effects.p_value(0, specific_term)
    groups_differ = (p[findings.decision.index.weights != 0] < 0.05).any()
    if groups_differ or (findings.study and findings.study.spectra_help):
        return ""
    within = " within their populations" if trial.terms.population else ""
    return (
        f"This list is only a best guess. These data cannot rank the {words.groups}{within} with confidence: in every "
        "trait of the index, their differences could be due to chance."
    )


def _certainty_text(findings: Findings) -> str:
    """A paragraph on how many of the selected candidates are expected to be truly above average, and truly the best."""
    decision = findings.decision
    effects = decision.candidates.effects
    score = decision.index.coefficients @ effects.value
    standard_error = decision.index.standard_errors(effects).of_index.clip(1e-300)
    mean_score = score[decision.candidates.is_selectable].mean()
    chance_above_average = normal_cdf((score - mean_score) / standard_error)[decision.selected]
    chance_top = findings.ranking.chance_top[findings.ranking.selected]
    count = len(chance_top)
    if count == 1:
        return (
            f"The selected {_candidate_noun(findings)} is truly the best with a chance of {chance_top.sum():.0%}, and "
            f"truly above average with a chance of {chance_above_average.sum():.0%}."
        )
    return (
        f"How sure is this list? Expect about {chance_above_average.sum():,.0f} of the {count:,} to be truly above "
        f"average, and about {chance_top.sum():,.0f} to be truly among the best {count:,}. Each one's chance of being "
        f"among the best is between {chance_top.min():.0%} and {chance_top.max():.0%}."
    )


def _gain_text(findings: Findings) -> str:
    """A paragraph on the expected gain in the index's traits, the gain over any checks, and changes in other traits."""
    decision = findings.decision
    in_index = decision.index.weights != 0
    if decision.has_no_support[in_index].all():  # their genetic variance comes only from the prior
        return (
            "No gain can be promised, since these data show no genetic variance in the traits of the index."
        )
    if not findings.gain.gain.any():
        return "No gain is expected, since all candidates are kept."
    reference = _candidate_noun(findings)
    if decision.settings.unit == "individuals":
        reference = "individual's breeding value"
    elif not decision.candidates.is_eligible.all():
        reference = "candidate"
    selected_for = findings.gain[in_index]
    others = findings.gain[~in_index]
    text = f"Expected gain over the average {reference}, in each trait's units: "
    text += _list_gains(selected_for.target, selected_for.gain, selected_for.percent)
    if "over_checks" in selected_for:
        text += " Over the checks: "
        text += _list_gains(selected_for.target, selected_for.over_checks, selected_for.over_checks_percent)
    if others.gain.any():
        text += " Traits that are not selected for change too: "
        text += _list_gains(others.target, others.gain, others.percent)
    return text


def _list_gains(traits: pd.Series, gains: pd.Series, percents: pd.Series) -> str:
    """The gains that are not 0 as text, such as ``height +1.20 (+4.5%) and lignin -0.310 (-1.1%).``"""
    items = []
    for trait, gain, percent in zip(traits, gains, percents, strict=True):
        if gain:
            sign = "+" if gain > 0 else ""
            in_percent = "" if np.isnan(percent) else f" ({percent:+z.1f}%)"
            items.append(f"{trait} {sign}{format_value(gain)}{in_percent}")
    if len(items) > _MAX_TRAITS_IN_TEXT:
        items[_MAX_TRAITS_IN_TEXT:] = [f"{len(items) - _MAX_TRAITS_IN_TEXT} more in gain.csv"]
    return f"{join_names(items or ['none'])}."


def _spectra_text(findings: Findings) -> str:
    """A paragraph on whether the spectra can rank families, and how accurately; "" for a trial without spectra."""
    study = findings.study
    if not study:
        return ""
    model = findings.lab.trial.model
    words = findings.lab.trial.words
    p = _p_text(study.index_p_value)
    accuracy = (
        f"The accuracy of spectra alone is {study.accuracy:.2f}: that is the expected correlation between their "
        "predictions and the true genetic values."
    )
    if not study.spectra_help:
        size = "is clear, but small" if study.index_p_value < 0.05 else "could be due to chance"
        return words.substitute_nouns(
            "Spectra cannot rank families here, as far as this trial can show, so rely on the lab values. The genetic "
            f"correlation between the lab values and their predictions from spectra {size} ({p}). {accuracy} The "
            "ranking gives the spectra only the weight that this accuracy justifies."
        )

    if model.assumed_share or study.joint.scans.are_copied:
        # There is one row or one spectrum for each family, so genetics and environment are hard to separate.
        predicted = "the lab values of families that were not in the calibration"
        sentences = (
            [] if model.assumed_share else [accuracy, "A family's single spectrum is counted only once."]
        )
        sentences.append(
            "If the spectra and the lab values come from the same trees, part of their agreement may be due to the "
            "environment of those trees."
        )
    else:
        others = "its relatives" if model.related else "other trees of the same family"
        predicted = f"the lab values not only of the tree that was scanned, but also of {others}"
        sentences = [accuracy]
    if not np.isnan(study.top_fifth_found):
        sentences.append(
            f"In cross-validation, spectra alone found {study.top_fifth_found:.0%} of the families that the lab values "
            "put in the best fifth."
        )
    return words.substitute_nouns(
        f"Spectra can rank families here: they predict {predicted} ({p}). {' '.join(sentences)}"
    )


def _relatives_noun(findings: Findings) -> str:
    """The report's word for the source of relationships: "markers", "kinship", "pedigree" or the parents' crosses."""
    terms = findings.lab.trial.terms
    return "parents' other crosses" if terms.parent and not terms.sources else terms.relatives_from


def _relatives_text(findings: Findings) -> str:
    """A paragraph on how well relatives predicted held-out groups, and what spectra add; "" without related groups."""
    if not len(findings.sources):
        return ""
    in_index = findings.decision.index.weights != 0
    correlations = findings.sources[in_index].set_index("target").mean()
    from_relatives = correlations.iloc[0]  # the first source is the markers, kinship or pedigree
    if np.isnan(from_relatives):
        return ""
    source = _relatives_noun(findings)
    groups = findings.lab.trial.words.groups
    if from_relatives > 0:
        on_average = ", on average over the traits" if in_index.sum() > 1 else ""
        text = (
            f"In cross-validation, predictions from the {source} have a correlation of {from_relatives:.2f} with the "
            f"lab values of held-out {groups}{on_average}."
        )
    else:
        text = f"In cross-validation, the {source} did not predict the lab values of held-out {groups}."
    if not np.isnan(correlations.get("ranking", np.nan)):
        added = correlations["ranking"] - max(from_relatives, 0)
        text += (
            f" The correlation is {correlations['spectra']:.2f} for spectra alone, and {correlations['ranking']:.2f} "
            f"for the ranking, which uses both, so the spectra add {added:z.2f}."
        )
    return text


# The ranking and its gain


def _ranking_section(findings: Findings) -> Section:
    """The section with a plot and a table of all ranked candidates."""
    ranked = findings.ranking[findings.ranking["rank"].notna()]
    text = (
        f"{_index_text(findings)} “Chance of top” is the probability that a candidate truly belongs among the best. "
        "Each trait's column shows the trial's mean plus the candidate's BLUP (best linear unbiased prediction). A "
        "BLUP is the measured difference from the mean, shrunk towards 0 where the data are few or noisy. "
    )
    if findings.decision.settings.index_sd == "blups":
        text += (
            "The index divides each trait by the standard deviation of its BLUPs. That undoes the shrinkage, so a low "
            "heritability does not lower a trait's weight."
        )
    else:
        text += "So a trait with a low heritability has little effect on the index."
    parts = [_ranking_plot(findings, ranked), *_cut_paragraph(ranked), text, _ranking_table(findings, ranked)]
    return Section("The ranking", parts)


def _index_text(findings: Findings) -> str:
    """Two sentences that say which traits the index raises and lowers, with what weights, and in which unit."""
    index = findings.decision.index
    goals = []
    for trait, weight in zip(findings.components.target, index.weights, strict=True):
        if weight:
            goal = f"{'less' if weight < 0 else 'more'} {trait}"
            goals.append(f"{goal} (weight {abs(weight):g})" if abs(weight) != 1 or index.economic else goal)
    if index.economic:
        unit = "unit of the trait"
    elif findings.decision.settings.index_sd == "blups":
        unit = "standard deviation of the trait's BLUPs"
    else:
        unit = f"standard deviation of the trait between {findings.lab.trial.words.records}"
    return f"The index rewards {'; '.join(goals)}. Each weight is per {unit}."


def _cut_paragraph(ranked: pd.DataFrame) -> list[str]:
    """A paragraph that names the last candidate kept and the best one not kept. There is none if all are kept."""
    selectable = ranked[ranked.chance_top.notna()]
    if selectable.selected.all():
        return []
    format_index = _formatter_for_range(selectable["index"])

    def describe_row(row: pd.Series) -> str:
        """A row of the ranking as text: the candidate's name, with its rank and its index."""
        return f"{row.iloc[0]} (rank {row['rank']:,}, index {format_index(row['index'])})"

    last_kept = describe_row(selectable[selectable.selected].iloc[-1])
    best_not_kept = describe_row(selectable[~selectable.selected].iloc[0])
    return [f"The last one kept is {last_kept}. The best one not kept is {best_not_kept}."]


def _ranking_plot(findings: Findings, ranked: pd.DataFrame) -> Plot:
    """A plot of each ranked candidate's index and its interval, coloured by whether it is kept and has lab values."""
    colours = np.select(
        [ranked.selected & ranked.assayed, ranked.selected, ranked.assayed], [BLUE, ORANGE, GREY], SKY
    )
    rows = ranked[[ranked.columns[0], "index", "index_lower", "index_upper", "rank", "selected"]]
    last_rank_kept = int(ranked["rank"][ranked.selected].max())
    level = findings.decision.settings.level
    caption = (
        f"Each candidate's index, with a {level:.0%} interval for its true value. The trial's mean is 0."
    )
    if last_rank_kept < len(ranked):
        caption += " No candidate below the dashed line is kept."
    return interval_plot(
        "index",
        caption,
        "index (economic value)" if findings.decision.index.economic else "index (standard deviations)",
        rows.set_axis([_candidate_noun(findings), "index", "from", "to", "rank", "keep"], axis=1),
        {BLUE: "keep", ORANGE: "keep, not assayed", GREY: "others", SKY: "others, not assayed"},
        colours,
        last_rank_kept,
    )


def _ranking_table(findings: Findings, ranked: pd.DataFrame) -> PageTable:
    """The report's table of candidates: name, rank, where to find each one, its index, and its value in each trait."""
    # With max_per_family, some of those kept can have a low rank. They are still listed first.
    ranked = ranked.sort_values("selected", ascending=False, kind="stable")
    names = _candidate_names(ranked).rename(_candidate_noun(findings))
    choice = ranked[["rank", "selected"]].rename(columns={"selected": "keep"})
    scores = ranked[["assayed", "index", "chance_top"]].rename(columns={"chance_top": "chance of top"})
    locations = _candidate_locations(findings, ranked)
    if "candidate" in ranked:
        locations["entry"] = np.select([ranked.check, ranked.candidate], ["check", "candidate"], "other")
    locations = locations.drop(columns=names.name, errors="ignore")

    first_trait = ranked.columns.get_loc("assayed") + 1
    trait_count = min(len(findings.components), max(1, _MAX_TRAIT_CELLS // len(ranked)))
    traits = ranked.iloc[:, first_trait : first_trait + trait_count]
    traits = traits.rename(columns=lambda name: name.replace("_", " "))
    formats = {name: _formatter_for_range(values) for name, values in traits.items()}
    formats |= {"index": _formatter_for_range(ranked["index"]), "chance of top": _format_percent}
    filters = ["keep", *locations.columns[locations.nunique() <= _MAX_FILTER_CHOICES]]
    table = pd.concat([names, choice, locations, scores, traits], axis=1)
    return PageTable(table, "ranking", formats, filters, ranked.selected, findings.ranking)


def _candidate_locations(findings: Findings, ranked: pd.DataFrame) -> pd.DataFrame:
    """For each row of ``ranked``, the text columns that locate the candidate, such as a tree's family, block and x, y.

    A column is shown only if no candidate has two values in it. So a family has its sire or origin, but no block.
    """
    trial = findings.lab.trial
    unit = findings.decision.settings.unit
    shown = pd.DataFrame(index=ranked.index)
    if unit == "parents":
        return shown
    if unit == "individuals":
        shown[trial.words.group] = ranked.group
        candidate_of_record = trial.model.individuals[trial.model.individual_of]
    else:
        candidate_of_record = trial.factors.columns[trial.factors.group]
    by_candidate = findings.locations.groupby(candidate_of_record)
    names = _candidate_names(ranked)
    for header in findings.locations.columns.difference(shown.columns, sort=False):
        if by_candidate[header].nunique().max() == 1:
            values = by_candidate[header].first().reindex(names)
            text = values.astype(object).map(as_text).where(values.notna(), "").to_numpy()
            if not np.array_equal(text, names):  # a column of tree numbers may be the id itself
                shown[header] = text
    return shown


def _gain_section(findings: Findings) -> Section:
    """The section with the table of expected gains, and what the gain means for the kind of candidate that is kept."""
    gain = findings.gain
    settings = findings.decision.settings
    table = pd.DataFrame(
        {
            "trait": gain.target,
            "gain": gain.gain,
            "in percent": gain.percent.map("{:+z.1f}%".format).where(gain.percent.notna(), ""),
            f"{settings.level:.0%} from": gain.gain_lower,
            "to": gain.gain_upper,
            "trial's mean": gain["mean"],
            "selected for": findings.decision.index.weights != 0,
        }
    )
    if "over_checks" in gain:
        table["over the checks"] = gain.over_checks
        table["checks' mean"] = gain.checks_mean
    text = "The gain is the expected difference between those kept and the average candidate, in the trait's units. "
    if settings.unit == "individuals":
        text += (
            "It is a difference in mean breeding value, so offspring of crosses among those kept inherit it."
        )
    elif settings.unit == "parents":
        text += "It is a difference in general combining ability, so a cross of two kept parents gains twice as much."
    else:
        groups = findings.lab.trial.words.groups
        text += f"New plants of the kept {groups} are expected to show this gain, on sites like those of the trial."
    return Section("Expected gain", [text, table])


def _sensitivity_section(findings: Findings) -> Section:
    """The section on how many of the selected candidates stay selected when some traits' weights are doubled."""
    rows = findings.sensitivity.drop_duplicates("doubled")
    selected_count = findings.ranking.selected.sum()
    still_kept = [f"{count:,} of {selected_count:,}" for count in rows.still_selected]
    table = pd.DataFrame({"weight doubled": rows.doubled, "still kept": still_kept})
    return Section("Does the choice depend on the weights?", [table])


def _format_percent(share: float) -> str:
    """A share from 0 to 1 as a whole percentage, or an empty text for NaN."""
    return "" if np.isnan(share) else f"{share:.0%}"


def _formatter_for_range(values: pd.Series) -> Callable[[float], str]:
    """A function that formats numbers with enough decimals to show the range of ``values`` to three digits.

    Candidates differ little compared with their mean, so three significant digits of each value could all be equal.
    """
    size = np.ptp(values) or abs(values.iloc[0]) or 1
    decimals = max(0, 2 - int(np.floor(np.log10(size))))
    return f"{{:z,.{decimals}f}}".format


# The validation of spectra and relatives


def _genetic_signal_section(findings: Findings) -> Section:
    """The section on each trait's genetic correlation with its prediction from spectra."""
    signal = findings.genetic_signal
    trial = findings.lab.trial
    table = signal.rename(columns={"target": "trait", "genetic_correlation": "genetic correlation"})
    text = (
        "A spectrum and a lab value from the same tree share its environment, so they can agree even if the spectrum "
        "says nothing about the family. The ranking therefore treats each prediction from spectra as a further trait, "
        "and uses only its genetic correlation with the measured trait. The accuracy is the expected correlation "
        "between a family's true genetic value and its prediction from spectra alone."
    )
    if trial.model.assumed_share:
        text += (
            " With one row for each family, the genetic correlation and the accuracy are not estimated from the data "
            "alone: they depend on the assumed genetic shares."
        )
    if len(findings.cross_block):
        cross_block = findings.cross_block.set_index("target").reindex(signal.target)
        table["other blocks, from spectra"] = cross_block.spectra.to_numpy()
        table["from lab values"] = cross_block.lab.to_numpy()
        text += (
            " The last two columns are correlations that show how well the trees of one block predict their family's "
            "lab values in the other blocks: first from the spectra of these trees, then from their lab values."
        )
    formats = {"p": format_p_value, "accuracy": "{:.2f}".format}
    parts = [trial.words.substitute_nouns(text), PageTable(table, "genetic signal", formats)]
    return Section("Do the spectra predict genetic differences?", parts)


def _held_out_section(findings: Findings) -> Section:
    """The section with the scores of the main model of spectra (``FRCF``) on held-out families, with scatter plots."""
    scores = pd.DataFrame(findings.metrics["models"][FRCF]).T
    headers = {
        "rmse": "typical error",
        "r2": "R²",
        "spearman": "rank correlation",
        "capture": "gain captured",
    }
    table = scores[list(headers)].rename(columns=headers).reset_index(names="trait")
    repeats = len(findings.validation.folds)
    times = "once" if repeats == 1 else f"{repeats} times"
    text = findings.lab.trial.words.substitute_nouns(
        f"Each family was left out of the calibration {times}, and its values were then predicted from its spectra. "
        "The typical error (RMSE) is in the trait's units. R² is 1 for perfect predictions, and 0 for predictions no "
        "better than the mean. “Gain captured” is the gain from selecting by spectra, as a share of the gain from "
        "selecting by lab values."
    )
    # If the report has a section on relatives, this paragraph stands there instead.
    relatedness = [] if len(findings.sources) else [_relatedness_text(findings)]
    columns = np.flatnonzero(findings.validation.index.variance > 0)[:_MAX_PLOTS]
    plots = [_held_out_plot(findings, int(column)) for column in columns]
    return Section("How well spectra predict the lab values", [text, *relatedness, table, *plots])


def _held_out_plot(findings: Findings, column: int) -> Plot:
    """A scatter plot of held-out families' predicted against observed values, for the trait at position ``column``."""
    trait = findings.components.target[column]
    group = findings.lab.trial.words.group
    observed = findings.validation.observed[:, column]
    predicted = findings.validation.ensemble_values(FRCF)[:, column]
    plot = Plot(
        f"{trait} held out",
        f"{trait}: each point is one {group}, predicted without its lab values.",
        pd.DataFrame(
            {group: findings.validation.families, "from the lab": observed, "from spectra": predicted}
        ),
    )
    plot.name_points(observed, predicted)
    with draw_plot(plot, height=3.0) as axes:
        mean = np.nanmean(observed)
        axes.axline((mean, mean), slope=1, color=GREY, linewidth=0.8)
        axes.plot(observed, predicted, "o", markersize=5 if len(observed) < 100 else 2.5, alpha=0.8)
        axes.set(xlabel=f"{shorten_name(trait)}, from the lab", ylabel="from spectra")
        axes.locator_params(nbins=5)
    return plot


def _models_section(findings: Findings) -> Section:
    """The section that compares the held-out error of FRCF-MTR with that of each simpler model."""
    comparisons = findings.metrics["comparisons"]
    rows = []
    for name, index_scores in findings.metrics["index"].items():
        comparison = comparisons.get(name)  # None for FRCF-MTR itself
        rows.append(
            {
                "model": _MODEL_NAMES.get(name, name),
                "error": comparison["rival_nse"] if comparison else comparisons[ANCHOR]["nse"],
                "FRCF-MTR lower by": comparison["reduction"] if comparison else "",
                "95% interval": f"{comparison['lower']:.3f} to {comparison['upper']:.3f}"
                if comparison
                else "",
                "p": format_p_value(comparison["p"]) if comparison else "",
                "gain captured": index_scores["capture"],
                "top found": index_scores["overlap"],
            }
        )
    text = (
        "The ranking predicts from spectra by FRCF-MTR (family-rank cross-fitted multi-task regression), which "
        "combines several calibrations and predicts all traits together. PLS (partial least squares) is the usual "
        "single calibration. The column “error” is the mean squared error divided by the variance of the BLUPs: 0 is "
        "perfect, and 1 is no better than the mean. The last two columns score selection on the index: the share of "
        "the possible gain that a model achieved, and the share of the best candidates that it found."
    )
    return Section(
        "Against simpler models", [text, _comparison_with_pls(comparisons[ANCHOR]), pd.DataFrame(rows)]
    )


def _comparison_with_pls(comparison: Mapping[str, float]) -> str:
    """A sentence on whether FRCF-MTR beat plain PLS, from their entry in ``metrics["comparisons"]``.

    FRCF-MTR is the model of spectra that the ranking uses. ``relative`` is the share by which its error is lower.
    """
    if math.isnan(comparison["p"]):
        return "FRCF-MTR and plain PLS could not be compared, because too few families have a held-out error."
    relative = comparison["relative"]
    change = f"{abs(relative):.1%} {'lower' if relative >= 0 else 'higher'}"
    outcome = "did not clearly beat"
    caveat = ""
    if not comparison["leader_beats_guess"]:
        caveat = " Neither model predicted the lab values clearly better than the trial's mean does."
    elif comparison["p"] < 0.05:
        outcome = "beat" if relative > 0 else "did worse than"
    return f"FRCF-MTR {outcome} plain PLS here: its squared error was {change} ({_p_text(comparison['p'])}).{caveat}"


def _auxiliary_section(findings: Findings) -> Section:
    """The section on whether the sets of ``--auxiliary`` columns lowered the held-out error."""
    text = (
        "The errors in the sections above are those of the spectra alone. This table adds each set of --auxiliary "
        "columns to the spectra. The ranking uses the best set, but only if it lowers the error significantly."
    )
    shown = findings.ablation.set_axis(["inputs", "error", "error lower by", "adjusted p", "used"], axis=1)
    table = PageTable(shown, formats={"error lower by": "{:.1%}".format, "adjusted p": format_p_value})
    return Section("Do other measurements help?", [text, table])


def _relatives_section(findings: Findings) -> Section:
    """The section on how well relatives, and any spectra, predicted the lab values of held-out groups."""
    groups = findings.lab.trial.words.groups
    text = f"The table shows correlations between the lab values of held-out {groups} and their predictions."
    if findings.study:
        text += (
            " A spectrum and a lab value from the same plot share that plot's environment, so the columns “spectra” "
            "and “both” overstate the genetic accuracy. The column “as ranked” is for predictions of the genetic "
            "value only."
        )
    table = findings.sources.rename(columns={"target": "trait", "ranking": "as ranked"})
    return Section(
        f"What the {_relatives_noun(findings)} can predict", [text, _relatedness_text(findings), table]
    )


def _relatedness_text(findings: Findings) -> str:
    """A paragraph on how related the held-out groups were to the training groups, which the accuracy depends on."""
    trial = findings.lab.trial
    if findings.relatedness:
        return (
            f"On average, a held-out group had a relationship of {findings.relatedness['closest']:.2f} to its closest "
            f"relative among the training groups, and of {findings.relatedness['mean']:z.2f} to all of them (half-sibs "
            "have 0.25, and full-sibs 0.5). Expect a lower accuracy for new groups that are less related."
        )
    if trial.model.related:
        return (
            "The relationships between held-out and training groups are not computed, because the trial has over "
            f"{MAX_GROUPS_FOR_RELATEDNESS:,} groups."
        )
    if findings.lab.unit != "groups":  # a trial of crosses
        return "Expect a lower accuracy for new crosses whose parents were not in this trial."
    exception = ", except that they may share a population" if trial.terms.population else ""
    return (
        f"Without a pedigree or markers, the held-out {trial.words.groups} are treated as unrelated to the "
        f"others{exception}."
    )


def _heritability_section(findings: Findings) -> Section:
    """The heritability section of ``blup``'s report, with a remark if the ranking uses other (shrunk) variances."""
    lab = findings.lab
    section = heritability_section(lab.components, lab.concordance, lab.trial.words)
    if lab.effects is lab.separate or lab.settings.shrinkage == 0:  # no prior has shrunk the variances
        return section
    text = (
        "Each heritability comes from a fit of that trait alone, and not from the shrunk variances of the fit of all "
        "traits together."
    )
    return replace(section, parts=[*section.parts, text])
