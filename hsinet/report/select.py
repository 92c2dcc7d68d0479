"""The page of ``hsinet select``: the decision first, then its validation and the trial's model."""

import math
from collections.abc import Callable, Mapping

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
from hsinet.selection.validation import MOST_GROUPS_COMPARED

_MOST_NAMED = 50
_FIRST_NAMED = 10  # of a longer list
_MOST_TRAITS = 6
_SLIGHT_WEIGHT = 0.3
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
        heritability_section(lab.components, lab.concordance),
        *design_sections(lab),
        *spectrum_and_tissue_sections(lab.tissue_contrasts, lab.band_heritability),
    ]
    return Page(f"{found.decision.policy.unit.capitalize()} to keep", answer(found), sections, found.notes)


def answer(found: Findings) -> list[str]:
    index, unit = found.decision.index, found.decision.policy.unit
    traits = found.components[index.weights != 0]
    flat = index.variance[index.weights != 0] == 0
    if not found.ranking.selected.any():
        return [
            Verdict(
                Mark.NO,
                f"The {unit} cannot be ranked, so none is selected.",
                f"In the lab values of {some(traits.target)} the families differ no more than the trees within them "
                "do: the family variance is zero. Assay more trees in each family, or choose another trait.",
            )
        ]
    paragraphs = [_choice(found), _certainty(found), _expected_gain(found)]
    if not (traits.p < 0.05).any():
        within = " within their populations" if found.lab.trial.terms.population else ""
        doubt = Verdict(
            Mark.LIMITED,
            f"These data cannot rank the families{within} with confidence: for no trait do they differ by more than "
            "chance could make them.",
            "The list below is a best guess.",
        )
        paragraphs = [doubt, *map(str, paragraphs)]
    if flat.any():
        paragraphs.append(
            f"The families cannot be ranked on {some(traits.target[flat])}, where the family variance is zero. "
            "The index rests on the other traits."
        )
    if left_out := [note for note in found.notes if note.startswith("A trait is left out")]:
        paragraphs.append(" ".join(left_out[:_MOST_TRAITS]))
    return [*paragraphs, *_worth_of_spectra(found), *_worth_of_relatives(found), *sites_answer(found.lab)]


def _row_names(ranking: pd.DataFrame) -> pd.Series:
    """What the ranking's rows are called: its first column, ``group`` or ``id``."""
    return ranking.iloc[:, 0]


def _p_in_words(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def _choice(found: Findings) -> Verdict:
    ranking, policy = found.ranking, found.decision.policy
    kept, ranked = ranking[ranking.selected], ranking["rank"].notna().sum()
    named = _row_names(kept)[: _MOST_NAMED if len(kept) <= _MOST_NAMED else _FIRST_NAMED]
    more = f" and {len(kept) - len(named):,} more (see ranking.csv)" if len(kept) > len(named) else ""
    these = "this one" if len(kept) == 1 else f"these {len(kept):,}"
    decision = f"Keep {these} of {ranked:,} {policy.unit}: {', '.join(named)}{more}."
    text = ""
    if policy.unit == "individuals":
        limit = f", at most {policy.max_per_family} from each" if policy.max_per_family else ""
        text += (
            f" They come from {kept.group[kept.group != ''].nunique():,} families{limit}. Their status number is "
            f"{found.metrics['status_number']:.1f}: they hold the diversity of that many unrelated individuals."
        )
    if len(unassayed := _row_names(kept)[~kept.assayed]):
        who = listed(list(unassayed)) if len(unassayed) <= 8 else f"{len(unassayed):,} of them"
        lack = "it lacks" if len(unassayed) == 1 else "they lack"
        text += f" Confirm {who} by measuring: {lack} lab values of at least one trait."
    if len(unlike := _doubtful(found)):
        text += f" Predictions for {some(unlike)} are doubtful: the spectra are unlike the assayed families'."
    if ranked < len(ranking):
        text += f" {len(ranking) - ranked:,} more cannot be ranked: nothing was measured on them."
    return Verdict(Mark.YES, decision, text.strip())


def _doubtful(found: Findings) -> np.ndarray:
    """The families that lean on spectra unlike those that the model learnt from."""
    candidates = found.decision.candidates
    return np.asarray(candidates.names["group"][candidates.facts.get("outside", False) & ~candidates.assayed])


def _certainty(found: Findings) -> str:
    decision, chance = found.decision, found.ranking.chance_top[found.ranking.selected]
    effects, count = decision.candidates.effects, len(chance)
    score, doubt = decision.index.coefficients @ effects.value, decision.index.errors(effects)[1].clip(1e-300)
    above = ndtr((score - score[decision.candidates.known].mean()) / doubt)[decision.selected]
    if count == 1:
        return (
            f"Its chance of truly being the best is {chance.sum():.0%}, and above average {above.sum():.0%}."
        )
    return (
        f"How sure is this list? Expect about {above.sum():,.0f} of the {count:,} to be truly above average, and about "
        f"{chance.sum():,.0f} to be truly among the best {count:,}. Each one's chance of belonging there is "
        f"{chance.min():.0%} to {chance.max():.0%}."
    )


def _expected_gain(found: Findings) -> str:
    gains = found.gain[(found.decision.index.weights != 0) & (found.gain.gain != 0)]
    changes = [
        f"{row.target} {'+' * (row.gain > 0)}{cell(row.gain)}"
        + ("" if np.isnan(row.percent) else f" ({row.percent:+z.1f}%)")
        for row in gains.head(_MOST_TRAITS).itertuples()
    ]
    more = [f"{len(gains) - _MOST_TRAITS} more in gain.csv"] if len(gains) > _MOST_TRAITS else []
    if not changes:
        return "No gain is expected, since all are kept."
    what = "family" if found.decision.policy.unit == "families" else "individual's breeding value"
    return f"Expected gain over the average {what}, in each trait's units: {listed(changes + more)}."


def _worth_of_spectra(found: Findings) -> list[str]:
    if not (study := found.study):
        return []
    others = "a group's relatives" if found.held_out_sources else "other trees of the same family"
    top = f"ith the lab values hidden, they found {study.top_found:.0%} of the lab's top fifth"
    if study.helps:
        return [
            f"Spectra can rank families here: they predict the lab values of {others}, and not just of the tree that "
            f"was scanned ({_p_in_words(study.p)}), so they count for whatever was not assayed. W{top}."
        ]
    weight = study.signal.weight[found.decision.index.weights != 0].max()
    say = "count for little in the ranking" if weight < _SLIGHT_WEIGHT else "count only in part"
    reason = (
        f"Whatever they say of the tree that was scanned, chance could explain how well they predict {others} "
        f"({_p_in_words(study.p)})."
    )
    if study.p < 0.05:
        few = (
            "too few families were held out to try them"
            if np.isnan(study.top_found)
            else f"w{top}, as chance could"
        )
        reason = f"They see some of the genetics ({_p_in_words(study.p)}), but {few}."
    return [
        f"Spectra cannot rank families here, as far as this trial can show, so rely on the lab values. {reason} "
        f"They {say}."
    ]


def _worth_of_relatives(found: Findings) -> list[str]:
    if not len(found.sources):
        return []
    sources = found.sources[found.decision.index.weights != 0].set_index("target").mean()
    name, relatives = sources.index[0], sources.iloc[0]
    mean = " on average over the traits" if np.count_nonzero(found.decision.index.weights) > 1 else ""
    if np.isnan(relatives):
        return []
    text = (
        f"For groups whose lab values were hidden, predictions from the {name} correlate with those values by "
        f"{relatives:.2f}{mean}."
    )
    if "both" in sources and not np.isnan(sources["both"]):
        text += (
            f" Spectra alone reach {sources['spectra']:.2f} and both together {sources['both']:.2f}: the spectra add "
            f"{sources['both'] - relatives:z.2f}, and the {name} {sources['both'] - sources['spectra']:z.2f}."
        )
    return [text]


def _spectra_sections(found: Findings) -> list[Section]:
    if not found.study or not found.decision.index.variance.any():
        return []
    return [_genetic_signal(found), _held_out(found), _models(found), *_auxiliary(found)]


def _relatives_sections(found: Findings) -> list[Section]:
    if not len(found.sources):
        return []
    text = "Correlations between a group's own lab values, hidden in turn, and their prediction."
    if found.study:
        text += (
            " A spectrum from the same plot as the lab value shares that plot's surroundings, which flatters the "
            "columns of the spectra and of both. The ranking leaves that part out: it uses only what relatives' "
            "spectra have in common."
        )
    table = found.sources.rename(columns={"target": "trait", "ranking": "as ranked"})
    return [Section(f"What the {table.columns[1]} can predict", [text, _relatedness(found), table])]


def _relatedness(found: Findings) -> str:
    if found.lab.trial.model.related and not found.relatedness:
        return (
            f"With over {MOST_GROUPS_COMPARED:,} groups, how related the hidden ones were is not worked out."
        )
    if not found.relatedness:
        kin = ", but for their populations" if found.lab.trial.terms.population else ""
        return f"With no pedigree or markers, the hidden families count as unrelated to the others{kin}."
    return (
        f"A hidden group's closest relative among those learnt from had a relationship of "
        f"{found.relatedness['closest']:.2f} on average, and all of them {found.relatedness['mean']:z.2f} (0.25 is a "
        "half-sib's, 0.5 a full-sib's). Expect less accuracy for groups that are less related."
    )


def _genetic_signal(found: Findings) -> Section:
    signal = found.genetic_signal
    table = pd.DataFrame(
        {
            "trait": signal.target,
            "genetic correlation": signal.genetic_correlation,
            "p": signal.p,
            "weight of spectra": signal.weight,
        }
    )
    text = (
        "A tree's spectrum and its lab value share that tree's surroundings, so they can agree without telling "
        "anything of its family. The genetic correlation leaves that out: it compares the spectra of some trees with "
        "the lab values of their relatives in other plots. The weight is that correlation, discounted for its doubt; "
        "at 0 the ranking ignores the spectra."
    )
    if len(found.cross_block):
        across = found.cross_block.set_index("target").reindex(signal.target)
        table["other blocks, from spectra"] = across.spectra.to_numpy()
        table["from lab values"] = across.lab.to_numpy()
        text += (
            " The last two columns are how well one block's trees predict the family's lab values in the other "
            "blocks, as a correlation: from their spectra, and from assaying those same trees."
        )
    formats = {"p": p_value, "weight of spectra": "{:.2f}".format}
    return Section("Do the spectra see the genetics?", [text, PageTable(table, "genetic signal", formats)])


def _held_out(found: Findings) -> Section:
    plots, traits = [], found.components.target
    observed, predicted = found.validation.observed, found.validation.values("frcf_mtr")
    for column in np.flatnonzero(found.decision.index.variance > 0)[:_MOST_PLOTS]:
        points = {"from the lab": observed[:, column], "from spectra": predicted[:, column]}
        plot = Plot(
            f"{traits[column]} held out",
            f"{traits[column]}: each point is a family, predicted without its lab values.",
            pd.DataFrame({"family": found.validation.families, **points}),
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
    text = (
        f"Each family's lab values were hidden in turn, {'once' if repeats == 1 else f'{repeats} times over'}, and "
        "predicted from the spectra of the same trees. The typical error (RMSE) is in the trait's units. R² is 1 for "
        "perfect predictions, and 0 for those no better than the mean. Gain captured is the share of the lab's own "
        "gain that choosing by spectra achieved."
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
        "towards 0 as far as the evidence is weak. So a trait that hardly runs in families hardly moves the index."
    )
    return Section(
        "The ranking", [_ranking_plot(found, ranked), *_cut(ranked), text, _ranking_table(found, ranked)]
    )


def _cut(ranked: pd.DataFrame) -> list[str]:
    """A paragraph on the last one kept and the best one left, unless all are kept."""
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
    standing = ranked[["rank", "selected", "assayed", "index", "chance_top"]]
    standing = standing.rename(columns={"selected": "keep", "chance_top": "chance of top"})
    after = ranked.columns.get_loc("assayed") + 1
    count = min(len(found.components), max(1, _MOST_TRAIT_CELLS // len(ranked)))
    traits = ranked.iloc[:, after : after + count].rename(columns=lambda name: name.replace("_", " "))
    formats = {name: _enough_digits(values) for name, values in traits.items()}
    formats |= {"index": _enough_digits(ranked["index"]), "chance of top": "{:.0%}".format}
    table = pd.concat(
        [who.iloc[:, :1], standing.iloc[:, :2], who.iloc[:, 1:], standing.iloc[:, 2:], traits], axis=1
    )
    return PageTable(table, "ranking", formats, ["keep", *who.columns[1:]], ranked.selected, found.ranking)


def _whereabouts(found: Findings, ranked: pd.DataFrame) -> pd.DataFrame:
    """Each candidate's name, and the columns of the design that have one value for it, such as a tree's block."""
    trial = found.lab.trial
    if found.decision.policy.unit == "individuals":
        names = pd.DataFrame({"individual": _row_names(ranked), "family": ranked.group})
        owners = trial.model.individuals[trial.model.individual_of]
    else:
        names = pd.DataFrame({"family": ranked.group})
        owners = trial.factors.columns[trial.factors.group]
    design = pd.DataFrame(trial.factors.of_flags("sire", "population", "site", "block", "fixed", "random"))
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
    per = {"phenotypic": "standard deviation between trees", "blups": "standard deviation of the BLUPs"}
    unit = "unit of the trait" if index.economic else per[found.decision.policy.index_sd]
    return f"The index rewards {'; '.join(wishes)}. Weights are per {unit}."


def _ranking_plot(found: Findings, ranked: pd.DataFrame) -> Plot:
    colours = np.select(
        [ranked.selected & ranked.assayed, ranked.selected, ranked.assayed], [BLUE, ORANGE, GREY], SKY
    )
    unit = "individual" if found.decision.policy.unit == "individuals" else "family"
    rows = ranked[[ranked.columns[0], "index", "index_lower", "index_upper", "rank", "selected"]]
    cut = int(ranked["rank"][ranked.selected].max())
    line = " None below the dashed line is kept." if cut < len(ranked) else ""
    return interval_plot(
        "index",
        f"The index, with a {found.level:.0%} interval for each true value. 0 is the trial's mean.{line}",
        "index (economic worth)" if found.decision.index.economic else "index (standard deviations)",
        rows.set_axis([unit, "index", "from", "to", "rank", "keep"], axis=1),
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
        }
    )
    text = "How far those kept are expected to lie above the average candidate, in the trait's units. "
    if found.decision.policy.unit == "individuals":
        text += "It is their mean breeding value, which the offspring of crosses among them inherit."
    else:
        text += "It is what new plants of these same families would show, on sites like the trial's."
    return Section("Expected gain", [text, table])


def _sensitivity(found: Findings) -> list[Section]:
    if not len(found.sensitivity):
        return []
    rows = found.sensitivity.drop_duplicates("doubled")
    still = rows.still_selected.map(f"{{:,}} of {found.ranking.selected.sum():,}".format)
    table = pd.DataFrame({"weight doubled": rows.doubled, "still kept": still})
    return [Section("Does the choice depend on the weights?", [table])]


def _enough_digits(values: pd.Series) -> Callable[[float], str]:
    """How to word these values. Candidates differ little beside their mean, so the digits follow their range."""
    size = np.ptp(values) or abs(values.iloc[0]) or 1
    digits = max(0, 2 - int(np.floor(np.log10(size))))
    return f"{{:z,.{digits}f}}".format
