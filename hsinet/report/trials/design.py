"""What a report says of a trial's model: its terms and variances, and how far its sites agree."""

import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.sites import BEST_SHARE
from hsinet.report.page import Section

_MOST_ROWS = 200
_NAMED_BEST = 5
_ONE_LIST = 0.8  # a genetic correlation
_UNEQUAL = 3  # a ratio of standard deviations


def design_sections(analysis: TrialAnalysis) -> list[Section]:
    """The model, and the sites if there are several."""
    variances = analysis.variances.assign(term=analysis.variances.term.str.replace(":", "×"))
    variances = variances.rename(columns={"target": "trait", "standard_error": "standard error"})
    units = "Variances are in the trait's units, squared; variances.csv holds them all."
    sections = [Section("The model", [analysis.model_in_words, units, variances.head(_MOST_ROWS)])]
    if len(agreement := analysis.site_agreement):
        text = (
            "A genetic correlation of 1 means that families keep their order from site to site; below about 0.7, "
            "choosing for each site starts to pay. sites.csv has each family's value at each site."
        )
        correlations = pd.DataFrame(
            {"trait": agreement.target, "genetic correlation": agreement.genetic_correlation}
        )
        grown = analysis.sites[analysis.sites.target.isin(agreement.target)].dropna(subset="rank")
        best = [
            (trait, site, len(values), ", ".join(values.nsmallest(_NAMED_BEST, "rank").group))
            for (trait, site), values in grown.groupby(["target", "site"], sort=False)
        ]
        table = pd.DataFrame(best[:_MOST_ROWS], columns=["trait", "site", "families", "highest there"])
        sections.append(Section("Between sites", [text, correlations, table]))
    return sections


def sites_answer(analysis: TrialAnalysis) -> list[str]:
    """For each trait, whether the best families differ between sites."""
    answer = []
    for row in analysis.site_agreement.itertuples():
        correlation = f"the genetic correlation between sites is {row.genetic_correlation:.2f}"
        if row.p >= 0.05:
            answer.append(
                f"For {row.target!r}, {correlation}, and chance could explain how the sites' orders differ."
            )
        elif row.best_shared == 1:
            answer.append(
                f"For {row.target!r}, {correlation}, and each site has the same families at the top."
            )
        else:
            answer.append(
                f"The best families differ between sites for {row.target!r}: {correlation}. At {row.site!r}, "
                f"{row.best_shared:.0%} of the highest {BEST_SHARE:.0%} are also among the highest over all sites."
                + (
                    " That is slight: one list serves all the sites."
                    if row.genetic_correlation >= _ONE_LIST
                    else ""
                )
            )
    return answer + _unequal_spreads(analysis)


def _unequal_spreads(analysis: TrialAnalysis) -> list[str]:
    """The traits that vary so much more at one site that it rules the ranking."""
    trial, answer = analysis.trial, []
    if len(trial.model.sites) < 2:
        return []
    by_site = pd.DataFrame(analysis.effects.adjusted()).groupby(trial.model.site[: len(trial.values)])
    spreads = by_site.std().where(by_site.count() >= 20).drop(index=-1, errors="ignore")
    for trait, (_, spread) in zip(trial.traits, spreads.items(), strict=True):
        if spread.max() >= _UNEQUAL * spread.min() > 0:
            wide, narrow = trial.model.sites[[spread.idxmax(), spread.idxmin()]]
            answer.append(
                f"{trait!r} varies {spread.max() / spread.min():.1f} times as widely at {wide!r} as at {narrow!r}, so "
                f"{narrow!r} has little say, and the sites seem to agree less than they do. "
                "Is it in another unit, or of another age? Put the sites on one scale."
            )
    return answer
