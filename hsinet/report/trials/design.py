"""What a report says of a trial's model: its terms and variances, and how far its sites agree."""

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.sites import BEST_SHARE, SiteOrders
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
        tables = [correlations]
        if analysis.coefficients is None:
            rows = [
                (trait, *row)
                for trait, found in analysis.site_orders.items()
                for row in _first_by_site(found)
            ]
            tables.append(
                pd.DataFrame(rows[:_MOST_ROWS], columns=["trait", "site", "families", "highest there"])
            )
        elif analysis.index_orders:
            rows = _first_by_site(analysis.index_orders)
            tables.append(
                pd.DataFrame(rows[:_MOST_ROWS], columns=["site", "families", "best there, by the index"])
            )
        sections.append(Section("Between sites", [text, *tables]))
    return sections


def _first_by_site(found: SiteOrders) -> list[tuple[object, ...]]:
    return [(site, len(order), ", ".join(order[:_NAMED_BEST])) for site, order in found.orders.items()]


def sites_answer(analysis: TrialAnalysis) -> list[str]:
    """Whether the first families differ between sites: the best by the index, or else the highest in each trait."""
    answer = []
    if analysis.coefficients is None:
        answer = [_verdict(found, repr(trait), "highest") for trait, found in analysis.site_orders.items()]
    elif analysis.index_orders:
        first, *others = np.flatnonzero(analysis.coefficients)
        subject = "the index" if others else repr(analysis.trial.traits[first])
        answer = [_verdict(analysis.index_orders, subject, "best")]
    return answer + _unequal_spreads(analysis)


def _verdict(found: SiteOrders, subject: str, first: str) -> str:
    """``first`` is the word for the families that lead in the ``subject``, a trait or the index."""
    correlation = f"the genetic correlation between sites is {found.correlation:.2f}"
    shared = found.best_shared[found.odd_site]
    if found.p >= 0.05:
        return f"For {subject}, {correlation}, and chance could explain how the sites' orders differ."
    if shared == 1:
        return f"For {subject}, {correlation}, and the same families are the {first} at each site."
    slight = " That is slight: one list serves all the sites." if found.correlation >= _ONE_LIST else ""
    return (
        f"The {first} families differ between sites for {subject}: {correlation}. At {found.odd_site!r}, "
        f"{shared:.0%} of the {first} {BEST_SHARE:.0%} are also among the {first} over all sites.{slight}"
    )


def _unequal_spreads(analysis: TrialAnalysis) -> list[str]:
    """The traits that vary so much more at one site that it rules the ranking."""
    trial, answer = analysis.trial, []
    if len(trial.model.sites) < 2:
        return []
    by_site = pd.DataFrame(analysis.effects.adjusted()).groupby(trial.model.site[: len(trial.values)])
    spreads = by_site.std().where(by_site.count() >= 20).drop(index=-1, errors="ignore")
    if analysis.coefficients is not None:
        spreads = spreads.loc[:, analysis.coefficients != 0]
    for place, spread in spreads.items():
        trait = trial.traits[place]
        if spread.max() >= _UNEQUAL * spread.min() > 0:
            wide, narrow = trial.model.sites[[spread.idxmax(), spread.idxmin()]]
            answer.append(
                f"{trait!r} varies {spread.max() / spread.min():.1f} times as widely at {wide!r} as at {narrow!r}, so "
                f"{narrow!r} has little say, and the sites seem to agree less than they do. "
                "Is it in another unit, or of another age? Put the sites on one scale."
            )
    return answer
