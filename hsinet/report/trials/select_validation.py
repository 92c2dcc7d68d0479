"""The sections of the selection report that say what spectra and relatives are worth."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from hsinet.report.page import Section
from hsinet.report.plot import GREY, Plot, drawing
from hsinet.report.trials.blup import p_value, shortened
from hsinet.report.trials.select_answer import p_in_words
from hsinet.selection.findings import Findings
from hsinet.selection.relatives import MOST_GROUPS_COMPARED

_MOST_PLOTS = 8
_NAMES = {
    "frcf_mtr": "FRCF-MTR",
    "tt_pls": "plain PLS (own tissue)",
    "tt_pls_5": "plain PLS, 5 components",
    "both_pls": "PLS on all tissues",
    "pls2": "PLS2",
    "kernel_ridge": "kernel ridge",
}


def spectra_sections(found: Findings) -> list[Section]:
    if not found.study or not found.decision.index.variance.any():
        return []
    return [_genetic_signal(found), _held_out(found), _models(found), *_auxiliary(found)]


def relatives_sections(found: Findings) -> list[Section]:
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
            "p": signal.p.map(p_value),
            "weight of spectra": signal.weight.map("{:.2f}".format),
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
    return Section("Do the spectra see the genetics?", [text, table])


def _held_out(found: Findings) -> Section:
    plots, traits = [], found.components.target
    observed, predicted = found.validation.observed, found.validation.values("frcf_mtr")
    for column in np.flatnonzero(found.decision.index.variance > 0)[:_MOST_PLOTS]:
        plot = Plot(f"{traits[column]}: each point is a family, predicted without its lab values.")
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
    return f"FRCF-MTR {verdict} plain PLS here: its squared error was {change} ({p_in_words(test['p'])}){caveat}."


def _auxiliary(found: Findings) -> list[Section]:
    if not len(found.ablation):
        return []
    text = (
        "The errors above are from spectra alone. The ranking also uses the best of these sets, if its cut in the "
        "error is more than chance."
    )
    shown = found.ablation.assign(
        relative=found.ablation.relative.map("{:.1%}".format),
        p_adjusted=found.ablation.p_adjusted.map(p_value),
    )
    table = shown.set_axis(["inputs", "error", "cut", "adjusted p", "used"], axis=1)
    return [Section("Do other measurements help?", [text, table])]
