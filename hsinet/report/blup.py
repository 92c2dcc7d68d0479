"""The page of ``hsinet blup``, and the sections that ``select`` borrows from it."""

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.diagnostics import BEST_SHARE, SiteOrders
from hsinet.errors import some
from hsinet.report.page import Mark, Page, PageTable, Section, Verdict, p_value
from hsinet.report.plot import BLUE, GREY, Plot, drawing, legend_above, shortened

_NAMED_BEST = 5
_ONE_LIST = 0.8  # a genetic correlation
_UNEQUAL = 3  # a ratio of standard deviations
_MOST_NAMED = 40  # families that a plot names
_MOST_PLOTS = 12
_MOST_PLOTTED = 1000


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
    sections = [
        heritability_section(components, analysis.concordance),
        *design_sections(analysis),
        Section("Family effects", [explanation, *plots, wide]),
        *spectrum_and_tissue_sections(analysis.tissue_contrasts, analysis.band_heritability),
    ]
    answer = [*blup_answer(components), *sites_answer(analysis)]
    return Page("Family effects and heritability", answer, sections, analysis.notes)


def blup_answer(components: pd.DataFrame) -> list[str]:
    """Which traits differ between families, in plain words."""
    flat = components.var_group == 0
    clear, unclear = components[~flat & (components.p < 0.05)], components[~flat & (components.p >= 0.05)]
    answer: list[str] = []
    if len(clear):
        answer.append(
            Verdict(
                Mark.YES,
                f"Families differ in {some(clear.target)}.",
                f"Heritability is {_span(clear.h2)}, and the mean reliability of a family's BLUP is "
                f"{_span(clear.reliability)} (1 would be certain).",
            )
        )
    if len(unclear):
        answer.append(
            Verdict(
                Mark.LIMITED,
                f"For {some(unclear.target)}, the differences between families are no larger than chance could "
                f"make them (reliability {_span(unclear.reliability)}), so their order is uncertain.",
            )
        )
    if flat.any():
        traits = some(components.target[flat])
        answer.append(
            Verdict(Mark.NO, f"The families cannot be ranked on {traits}: the family variance is zero.")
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
    sections = [Section("The model", [analysis.model_in_words, units, variances])]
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
            tables.append(pd.DataFrame(rows, columns=["trait", "site", "families", "highest there"]))
        elif analysis.index_orders:
            rows = _first_by_site(analysis.index_orders)
            tables.append(pd.DataFrame(rows, columns=["site", "families", "best there, by the index"]))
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
    data = components[["target", "h2", "h2_lower", "h2_upper"]].set_axis(
        ["trait", "h²", "from", "to"], axis=1
    )
    plot = Plot("heritability", "Heritability of each trait, with its interval.", data, wide=True)
    with drawing(plot, height=1.0 + 0.28 * len(components)) as axes:
        position = np.arange(len(components))
        axes.hlines(position, components.h2_lower, components.h2_upper, color=GREY)
        axes.plot(components.h2, position, "o", color=BLUE, clip_on=False, zorder=3)
        plot.name_points(components.h2, position)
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
    table = PageTable(shown.filter(list(columns)).rename(columns=columns), "traits", {"p": p_value})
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
                "adjusted p": contrasts.p_adjusted,
                "BLUP correlation": contrasts.blup_pearson,
                "of ranks": contrasts.blup_spearman,
            }
        )
        text = (
            "Mean differences within trees, in the trait's units, and how alike the tissues order families."
        )
        sections.append(Section("Between tissues", [text, PageTable(table, formats={"adjusted p": p_value})]))
    if len(bands):
        data = bands[["wavelength", "tissue", "h2"]].rename(columns={"h2": "h²"})
        plot = Plot(
            "band heritability", "The heritability of the measured signal at each band.", data, wide=True
        )
        plot.name_points(bands.wavelength, bands.h2)
        with drawing(plot, height=2.8) as axes:
            tissues = bands.groupby("tissue", sort=False)
            lines = [axes.plot(t.wavelength, t.h2, "o-" if len(t) < 30 else "-")[0] for _, t in tissues]
            axes.set(xlabel="wavelength (nm)", ylabel="heritability, h²", ylim=(0, None))
            if len(lines) > 1:
                legend_above(axes, lines, bands.tissue.unique())
        sections.append(Section("Along the spectrum", [plot]))
    return sections


def interval_plot(
    name: str,
    caption: str,
    label: str,
    rows: pd.DataFrame,
    legend: dict[str, str],
    colours: np.ndarray | str = BLUE,
    cut: int = 0,
) -> Plot:
    """Candidates from the highest down, each with its interval. Of very many, an even sample is drawn.

    Args:
        name, caption: As for :class:`Plot`.
        label: Of the axis of values.
        rows: A name, a value and its two bounds, and then any other columns to show at the pointer.
        legend: What each colour means.
        colours: (rows,) or one for all.
        cut: The rank below which a line is drawn, if any.
    """
    count = len(rows)
    named = count <= _MOST_NAMED
    rank = np.unique(np.linspace(1, count, min(count, _MOST_PLOTTED)).round().astype(int))
    if len(rank) < count:
        caption += f" {len(rank):,} of the {count:,} are drawn, evenly spaced in rank."
    rows = rows.iloc[rank - 1]
    colours = np.broadcast_to(colours, count)[rank - 1]
    names, value, lower, upper = (rows.iloc[:, column].to_numpy() for column in range(4))
    plot = Plot(name, caption, rows, wide=len(legend) > 1)
    plot.name_points(value, rank)
    with drawing(plot, height=max(2.2, 1.0 + 0.16 * count) if named else 3.4) as axes:
        axes.axvline(0, color=GREY, linewidth=0.6)
        bar = {"alpha": 0.5, "linewidth": min(1.5, 100 / len(rank))}
        for place, (colour, meaning) in enumerate(legend.items()):
            if (these := colours == colour).any():
                # One broken line draws far faster than a line for each candidate.
                ends = np.column_stack([lower, upper, np.full(len(rank), np.nan)])[these]
                axes.plot(ends.ravel(), rank[these].repeat(3), color=colour, **bar)
                dot = {"markersize": 5 if named else 2.5, "zorder": 9 - place}
                axes.plot(value[these], rank[these], "o", color=colour, label=meaning, **dot)
        if 0 < cut < count:
            axes.axhline(cut + 0.5, color="black", linewidth=0.8, linestyle="--")
        if named:
            axes.set_yticks(rank, [shortened(name, 20) for name in names], fontsize=8)
        margin = max(0.8, 0.02 * count)
        axes.set(xlabel=label, ylabel="" if named else "rank", ylim=(count + margin, 1 - margin))
        if len(legend) > 1:
            legend_above(axes)
    return plot


def _effects_plot(trait: str, blups: pd.DataFrame) -> Plot:
    blups = blups.sort_values("blup", ascending=False)
    reach = 1.96 * np.sqrt(blups.pev)
    families = pd.DataFrame(
        {"family": blups.group, "BLUP": blups.blup, "from": blups.blup - reach, "to": blups.blup + reach}
    )
    caption = f"{trait}: BLUPs with 95% intervals."
    label = f"{shortened(trait)} − trial mean"
    return interval_plot(f"{trait} BLUPs", caption, label, families, {BLUE: "BLUP"})


def _span(values: pd.Series) -> str:
    low, high = f"{values.min():.2f}", f"{values.max():.2f}"
    return low if low == high else f"{low} to {high}"
