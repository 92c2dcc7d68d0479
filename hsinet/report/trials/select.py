"""The page of ``hsinet select``: the decision first, then its validation and the trial's model."""

import numpy as np
import pandas as pd

from hsinet.formats.tables.write import csv_bytes
from hsinet.report.page import Download, Page, Section
from hsinet.report.plot import BLUE, GREY, ORANGE, SKY, Plot
from hsinet.report.trials.blup import heritability_section, interval_plot, spectrum_and_tissue_sections
from hsinet.report.trials.design import design_sections
from hsinet.report.trials.select_answer import answer, names_of
from hsinet.report.trials.select_validation import relatives_sections, spectra_sections
from hsinet.selection.findings import Findings

_MOST_ROWS, _MOST_PLOTTED = 500, 1000


def selection_page(found: Findings) -> Page:
    lab = found.lab
    sections = [
        *([_ranking(found), _gain(found)] if found.ranking.selected.any() else []),
        *_sensitivity(found),
        *spectra_sections(found),
        *relatives_sections(found),
        heritability_section(lab.components, lab.concordance),
        *design_sections(lab),
        *spectrum_and_tissue_sections(lab.tissue_contrasts, lab.band_heritability),
    ]
    return Page(f"{found.decision.policy.unit.capitalize()} to keep", answer(found), sections, found.notes)


def _ranking(found: Findings) -> Section:
    ranked, traits = found.ranking[found.ranking["rank"].notna()], found.components.target
    # A limit per family can pass over many, so those kept come first whatever their rank.
    shown = ranked.sort_values("selected", ascending=False, kind="stable").head(_MOST_ROWS)
    names = {"family": shown.group}
    if found.decision.policy.unit == "individuals":
        names = {"individual": names_of(shown), "family": shown.group}
    columns = names | {
        "rank": shown["rank"],
        "keep": shown.selected,
        "assayed": shown.assayed,
        "index": _enough_digits(shown["index"]),
        "chance of top": shown.chance_top.map("{:.0%}".format),
    }
    values = shown.iloc[:, len(names) + 4 :].iloc[:, : len(traits)].apply(_enough_digits)
    table = pd.concat(
        [pd.DataFrame(columns), values.rename(columns=lambda name: name.replace("_", " "))], axis=1
    )
    text = (
        f"{_goal(found)} Chance of top is how likely each is to belong among the truly best. A trait's column is the "
        "trial's mean plus a BLUP (best linear unbiased prediction): the measured departure from that mean, pulled "
        "towards 0 as far as the evidence is weak. So a trait that hardly runs in families hardly moves the index."
    )
    if len(shown) < len(ranked):
        text += f" The table shows {len(shown):,} of {len(ranked):,}; the download has them all."
    download = Download(
        f"Download the full list ({len(found.ranking):,} rows, CSV)", "ranking.csv", csv_bytes(found.ranking)
    )
    return Section("The ranking", [download, _ranking_plot(found, ranked), text, table])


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
    best = f" of the {_MOST_PLOTTED:,} highest" if len(ranked) > _MOST_PLOTTED else ""
    ranked = ranked.head(_MOST_PLOTTED)
    colour = np.select(
        [ranked.selected & ranked.assayed, ranked.selected, ranked.assayed], [BLUE, ORANGE, GREY], SKY
    )
    bounds = {"value": ranked["index"], "lower": ranked.index_lower, "upper": ranked.index_upper}
    return interval_plot(
        f"The index{best}, with a {found.level:.0%} interval for each true value. 0 is the trial's mean.",
        "index (economic worth)" if found.decision.index.economic else "index (standard deviations)",
        pd.DataFrame({"group": names_of(ranked), "colour": colour, **bounds}),
        {BLUE: "keep", ORANGE: "keep, not assayed", GREY: "others", SKY: "others, not assayed"},
    )


def _gain(found: Findings) -> Section:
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


def _enough_digits(values: pd.Series) -> pd.Series:
    """Candidates differ little beside their mean, so the digits follow their range."""
    size = np.ptp(values) or abs(values.iloc[0]) or 1
    digits = max(0, 2 - int(np.floor(np.log10(size))))
    return values.map(lambda value: f"{value:,.{digits}f}")
