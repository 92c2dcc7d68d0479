"""The page of ``hsinet blup``, and the sections that ``select`` borrows from it."""

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.diagnostics import BEST_SHARE, SiteOrders
from hsinet.errors import some
from hsinet.report.page import Page, Section, p_value
from hsinet.report.plot import BLUE, GREY, Plot, drawing, shortened

_MOST_ROWS = 200
_NAMED_BEST = 5
_ONE_LIST = 0.8  # a genetic correlation
_UNEQUAL = 3  # a ratio of standard deviations
_MOST_NAMED = 40  # families that a plot names
_MOST_PLOTS = 12
_MOST_FAMILIES = 500


def blup_page(analysis: TrialAnalysis) -> Page:
    components, blups = analysis.components, analysis.blups
    explanation = (
        "A BLUP is a family's expected departure from the trial's mean, in the trait's units, after allowing for "
        "the design and for how few trees were measured. blups.csv holds them all, and individuals.csv each "
        "individual's breeding value."
    )
    if "with_population" in blups:
        blups = blups.assign(blup=blups.with_population, pev=blups.pev_with_population)
        explanation += " Those shown here include the population's effect (with_population in blups.csv)."
    varying = components.target[components.target.isin(blups.target[blups.blup != 0])]
    plots = [_effects_plot(name, blups[blups.target == name]) for name in varying[:_MOST_PLOTS]]
    wide = blups.pivot(index="group", columns="target", values="blup").loc[blups.group.unique()]
    wide = wide[components.target].reset_index(names="family", allow_duplicates=True)
    if len(wide) > _MOST_FAMILIES:
        explanation += f" The table has the first {_MOST_FAMILIES} of {len(wide):,} families."
    sections = [
        heritability_section(components, analysis.concordance),
        *design_sections(analysis),
        Section("Family effects", [explanation, *plots, wide.head(_MOST_FAMILIES)]),
        *spectrum_and_tissue_sections(analysis.tissue_contrasts, analysis.band_heritability),
    ]
    answer = [*blup_answer(components), *sites_answer(analysis)]
    return Page("Family effects and heritability", answer, sections, analysis.notes)


def blup_answer(components: pd.DataFrame) -> list[str]:
    """Which traits differ between families, in plain words."""
    flat = components.var_group == 0
    clear, unclear = components[~flat & (components.p < 0.05)], components[~flat & (components.p >= 0.05)]
    answer = []
    if len(clear):
        answer.append(
            f"Families differ in {some(clear.target)}. Heritability is {_span(clear.h2)}, and the mean "
            f"reliability of a family's BLUP is {_span(clear.reliability)} (1 would be certain)."
        )
    if len(unclear):
        answer.append(
            f"For {some(unclear.target)}, the differences between families are no larger than chance could "
            f"make them (reliability {_span(unclear.reliability)}), so their order is uncertain."
        )
    if flat.any():
        answer.append(
            f"The families cannot be ranked on {some(components.target[flat])}: the family variance is zero."
        )
    return answer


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


def heritability_section(components: pd.DataFrame, concordance: pd.DataFrame) -> Section:
    plot = Plot("Heritability of each trait, with its interval.", wide=True)
    with drawing(plot, height=1.0 + 0.28 * len(components)) as axes:
        position = np.arange(len(components))
        axes.hlines(position, components.h2_lower, components.h2_upper, color=GREY)
        axes.plot(components.h2, position, "o", color=BLUE, clip_on=False, zorder=3)
        axes.set_yticks(position, map(shortened, components.target))
        axes.set(xlabel="heritability, h²", ylim=(len(components) - 0.5, -0.5))
        axes.set_xlim(0, max(1, 1.03 * components.h2_upper.max()))
    columns = {
        "target": "trait", "mean": "mean", "h2": "h²", "reliability": "reliability", "p": "p",
        "spearman": "concordance",
    }  # fmt: skip
    shown = (
        components.merge(concordance[["target", "spearman"]], how="left") if len(concordance) else components
    )
    text = (
        f"From up to {components.trees.max():,} trees in {components.groups.max():,} families. "
        "p tests that the families do not differ."
    )
    if len(concordance):
        text += " Concordance is the rank correlation of family means between odd and even blocks."
    table = shown.assign(p=shown.p.map(p_value)).filter(list(columns)).rename(columns=columns)
    return Section("How much of each trait runs in families", [plot, text, table])


def spectrum_and_tissue_sections(contrasts: pd.DataFrame, bands: pd.DataFrame) -> list[Section]:
    sections = []
    if len(contrasts):
        table = pd.DataFrame(
            {
                "first − second": contrasts["first"] + " − " + contrasts.second,
                "difference": contrasts.difference,
                "95% from": contrasts.lower,
                "to": contrasts.upper,
                "adjusted p": contrasts.p_adjusted.map(p_value),
                "BLUP correlation": contrasts.blup_pearson,
                "of ranks": contrasts.blup_spearman,
            }
        )
        text = (
            "Mean differences within trees, in the trait's units, and how alike the tissues order families."
        )
        sections.append(Section("Between tissues", [text, table]))
    if len(bands):
        plot = Plot("The heritability of the measured signal at each band.", wide=True)
        with drawing(plot, height=2.8) as axes:
            tissues = bands.groupby("tissue", sort=False)
            lines = [axes.plot(t.wavelength, t.h2, "o-" if len(t) < 30 else "-")[0] for _, t in tissues]
            axes.set(xlabel="wavelength (nm)", ylabel="heritability, h²", ylim=(0, None))
            if len(lines) > 1:
                axes.legend(lines, bands.tissue.unique())
        sections.append(Section("Along the spectrum", [plot]))
    return sections


def interval_plot(caption: str, label: str, families: pd.DataFrame, legend: dict[str, str]) -> Plot:
    """Families from the highest down: columns group, value, lower, upper and colour, which ``legend`` explains."""
    named = len(families) <= _MOST_NAMED
    plot = Plot(caption, wide=len(legend) > 1)
    with drawing(plot, height=max(2.2, 1.0 + 0.16 * len(families)) if named else 3.4) as axes:
        rank = np.arange(1, len(families) + 1)
        axes.axvline(0, color=GREY, linewidth=0.6)
        width = min(1.5, 100 / len(rank))
        axes.hlines(rank, families.lower, families.upper, list(families.colour), alpha=0.5, linewidth=width)
        for place, (colour, meaning) in enumerate(legend.items()):
            if (these := (families.colour == colour).to_numpy()).any():
                x, y, size = families.value[these], rank[these], 5 if named else 2.5
                axes.plot(x, y, "o", color=colour, ms=size, label=meaning, zorder=9 - place)
        if named:
            axes.set_yticks(rank, [shortened(name, 20) for name in families.group], fontsize=8)
        axes.set(xlabel=label, ylabel="" if named else "rank", ylim=(len(rank) + 0.8, 0.2))
        if len(legend) > 1:
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, handletextpad=0.1)
    return plot


def _effects_plot(trait: str, blups: pd.DataFrame) -> Plot:
    blups = blups.sort_values("blup", ascending=False)
    reach = 1.96 * np.sqrt(blups.pev)
    families = blups.assign(value=blups.blup, lower=blups.blup - reach, upper=blups.blup + reach, colour=BLUE)
    caption = f"{trait}: BLUPs with 95% intervals."
    return interval_plot(caption, f"{shortened(trait)} − trial mean", families, {BLUE: "BLUP"})


def _span(values: pd.Series) -> str:
    low, high = f"{values.min():.2f}", f"{values.max():.2f}"
    return low if low == high else f"{low} to {high}"
