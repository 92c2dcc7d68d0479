"""What a report says of a trial's model: its terms and variances, and how far its sites agree."""

import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.sites import BEST_SHARE
from hsinet.report.page import Section

_MOST_ROWS = 200
_NAMED_BEST = 5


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
            )
    return answer
