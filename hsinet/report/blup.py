"""The page of ``hsinet blup``, and the sections that ``select`` borrows from it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.diagnostics import BEST_SHARE, SiteOrders
from hsinet.breeding.joint import JointFit, correlations_of
from hsinet.data.columns import Words
from hsinet.errors import some
from hsinet.report.page import Mark, Page, PageTable, Part, Section, Verdict, listed, p_value
from hsinet.report.plot import BLUE, GREY, Plot, drawing, legend_above, shortened, shortened_names

_NAMED_BEST = 5
_ONE_LIST = 0.8  # a genetic correlation
_UNEQUAL = 3  # a ratio of standard deviations
_MOST_NAMED = 40  # families that a plot names
_MOST_PLOTS = 12
_MOST_PLOTTED = 1000
_MOST_PLACES = 10_000  # that a map names at the pointer
_MOST_LABELLED = 12  # traits whose correlations are written into the plot
_DIVERGING = "RdBu"
_TREES = Words()
_WHOLE_VALUES = {"with_population": "the population's effect", "whole_value": "all that belongs to each"}


def blup_page(analysis: TrialAnalysis) -> Page:
    words = analysis.trial.words
    sections = [
        *_effects_sections(analysis),
        heritability_section(analysis.components, analysis.concordance, words),
        *design_sections(analysis),
        *spectrum_and_tissue_sections(analysis.tissue_contrasts, analysis.band_heritability, words),
    ]
    answer = [*blup_answer(analysis), *sites_answer(analysis)]
    return Page(words.reworded("Family effects and heritability"), answer, sections, analysis.notes)


def _effects_sections(analysis: TrialAnalysis) -> list[Section]:
    """The groups' values, and for crosses those of their parents."""
    words = analysis.trial.words
    blups = analysis.blups
    sections = []
    if analysis.unit != "parents":
        text = words.reworded(
            "A BLUP is a family's expected departure from the trial's mean, in the trait's units, after allowing "
            "for the design and for how few trees were measured. blups.csv holds them all, and individuals.csv the "
            "breeding values."
        )
        for column, part in _WHOLE_VALUES.items():
            if column in blups:
                blups = blups.assign(blup=blups[column], pev=blups[f"pev_{column}"])
                text += f" Those shown here include {part} ({column} in blups.csv)."
        parts = _effects_parts(analysis, blups, words.group)
        sections.append(Section(words.reworded("Family effects"), [text, *parts]))
    if analysis.unit != "groups":
        text = (
            "A parent's general combining ability (GCA) is what it adds to each of its crosses, in the trait's "
            "units. parents.csv holds them all."
        )
        sections.append(Section("Parents", [text, *_effects_parts(analysis, analysis.parents, "parent")]))
    return sections


def _effects_parts(analysis: TrialAnalysis, blups: pd.DataFrame, noun: str) -> list[Part]:
    """A plot for each trait that varies, and a table of all."""
    trial = analysis.trial
    plots: list[Part] = []
    for trait, mean, is_share in zip(trial.traits, analysis.components["mean"], trial.yes_or_no, strict=True):
        own = blups[blups.target == trait]
        if own.blup.any() and len(plots) < _MOST_PLOTS:
            plots.append(_effects_plot(trait, own, noun, (-mean, 1 - mean) if is_share else (None, None)))
    wide = blups.pivot(index="group", columns="target", values="blup").loc[blups.group.unique()]
    wide = wide[trial.traits].reset_index(names=noun, allow_duplicates=True)
    for mark in blups.filter(["check", "candidate"]):
        wide.insert(
            wide.shape[1], mark, blups.drop_duplicates("group")[mark].to_numpy(), allow_duplicates=True
        )
    return [*plots, wide.iloc[np.argsort(-wide.iloc[:, 1].to_numpy(), kind="stable")]]


def blup_answer(analysis: TrialAnalysis) -> list[str]:
    """Which traits differ between the groups, in plain words."""
    trial = analysis.trial
    reported = analysis.reported_values
    components = analysis.components
    words = trial.words
    specific = trial.model.place("specific")
    grown = trial.assays.T > 0
    if analysis.unit == "parents":
        words = replace(words, group="parent")
        reliability = analysis.parents.groupby("target").reliability.mean()[trial.traits].to_numpy()
        components = components.assign(
            var_group=reported(lambda fit: fit.variances[:, 0]), reliability=reliability
        )
    elif specific:
        components = components.assign(
            var_group=reported(lambda fit: fit.merit.variance.mean(1)),
            reliability=reported(lambda fit: fit.merit.reliability.mean(1, where=grown)),
            p=analysis.effects.p_value(0, specific),
        )
    flat = components.var_group == 0
    clear = components[~flat & (components.p < 0.05)]
    unclear = components[~flat & (components.p >= 0.05)]
    answer: list[str] = []
    if len(clear):
        additive = "Additive heritability" if specific else "Heritability"
        answer.append(
            Verdict(
                Mark.YES,
                f"{words.groups.capitalize()} differ in {some(clear.target)}.",
                words.reworded(
                    f"{additive} is {_span(clear.h2)}, and the mean reliability of a family's BLUP is "
                    f"{_span(clear.reliability)} (1 would be certain)."
                ),
            )
        )
    if len(unclear):
        answer.append(
            Verdict(
                Mark.LIMITED,
                f"For {some(unclear.target)}, the differences between {words.groups} are no larger than chance could "
                f"make them (reliability {_span(unclear.reliability)}), so their order is uncertain.",
            )
        )
    if flat.any():
        traits = some(components.target[flat])
        answer.append(
            Verdict(
                Mark.NO,
                f"The {words.groups} cannot be ranked on {traits}: the {words.group} variance is zero.",
            )
        )
    return answer


def sites_answer(analysis: TrialAnalysis) -> list[str]:
    """Whether one list serves all the sites: of the best by the index, or else of the highest in each trait."""
    groups = analysis.trial.words.groups
    answer = []
    if analysis.coefficients is None:
        answer = [
            _verdict(found, repr(trait), "highest", groups) for trait, found in analysis.site_orders.items()
        ]
    elif analysis.index_orders:
        first, *others = np.flatnonzero(analysis.coefficients)
        subject = "the index" if others else repr(analysis.trial.traits[first])
        answer = [_verdict(analysis.index_orders, subject, "best", groups)]
    return answer + _unequal_spreads(analysis)


def design_sections(analysis: TrialAnalysis) -> list[Section]:
    """The model; and the genetic correlations, the field and the sites, where it has those."""
    words = analysis.trial.words
    terms = [term.replace("residual:", "residual at ").replace(":", "×") for term in analysis.variances.term]
    variances = analysis.variances.assign(term=terms)
    variances = variances.rename(columns={"target": "trait", "standard_error": "standard error"})
    parts: list[Part] = [analysis.model_in_words, *_missing_values(analysis)]
    if len(variances):
        parts += ["Variances are in the trait's units, squared; variances.csv holds them all.", variances]
    sections = [Section("The model", parts), *_correlation_sections(analysis), *_field_sections(analysis)]
    if len(agreement := analysis.site_agreement):
        text = words.reworded(
            f"A genetic correlation of 1 means that families keep their order from site to site; below {_ONE_LIST}, "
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
            tables.append(pd.DataFrame(rows, columns=["trait", "site", words.groups, "highest there"]))
        elif analysis.index_orders:
            rows = _first_by_site(analysis.index_orders)
            tables.append(pd.DataFrame(rows, columns=["site", words.groups, "best there, by the index"]))
        sections.append(Section("Between sites", [text, *tables]))
    return sections


def _missing_values(analysis: TrialAnalysis) -> list[str]:
    """How many records lack each trait, if any do."""
    trial = analysis.trial
    lacking = np.isnan(trial.records).sum(0)
    counts = [
        f"{count:,} have no {trait!r}" for trait, count in zip(trial.traits, lacking, strict=True) if count
    ]
    records = "records" if trial.terms.subject else trial.words.records
    return [f"Of {len(trial.records):,} {records}, {listed(counts)}."] if counts else []


def _correlation_sections(analysis: TrialAnalysis) -> list[Section]:
    """The genetic correlations of traits that were fitted together."""
    effects = analysis.effects
    traits = analysis.trial.traits
    if not isinstance(effects, JointFit) or len(traits) < 2 or analysis.trial.model.assumed_share:
        return []
    # A trait without clear genetic variance has only the prior's genetic correlations, so those are not shown.
    is_hidden = analysis.is_reported_separately[:, None] | analysis.is_reported_separately
    genetic = np.where(is_hidden, np.nan, correlations_of(effects.genetic_covariance))
    errors = np.where(is_hidden, np.nan, effects.genetic_correlation_errors)
    first, second = np.triu_indices(len(traits), 1)
    names = np.array(traits, dtype=object)
    shares_records = effects.has_evidence[len(effects.model.random) :].any(0)
    residual = np.where(shares_records, correlations_of(effects.covariances[-1]), np.nan)
    pairs = pd.DataFrame(
        {
            "traits": names[first] + " and " + names[second],
            "genetic correlation": genetic[first, second],
            "standard error": errors[first, second],
            "residual correlation": residual[first, second],
        }
    )
    text = (
        "A genetic correlation says how one trait follows when you select for the other. covariances.csv has the "
        "covariances in every term."
    )
    if len(traits) == 2:
        return [Section("Between traits", [text, pairs])]
    plot = Plot(
        "genetic correlations", "Genetic correlations between the traits.", pairs, wide=len(traits) > 6
    )
    plot.name_points(first, second)
    with drawing(plot, height=min(2.4 + 0.25 * len(traits), 7)) as axes:
        lower = np.where(np.tri(len(traits), k=-1), genetic, np.nan)
        axes.pcolormesh(range(len(traits)), range(len(traits)), lower, cmap=_DIVERGING, vmin=-1, vmax=1)
        for x, y, value in zip(first.tolist(), second.tolist(), genetic[first, second], strict=True):
            if len(traits) <= _MOST_LABELLED and not np.isnan(value):
                colour = "white" if abs(value) > 0.6 else "black"
                axes.text(x, y, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=7)
        labels = [shortened(trait, 16) for trait in traits]
        axes.set_xticks(range(len(traits) - 1), labels[:-1], rotation=40, ha="right")
        axes.set_yticks(range(1, len(traits)), labels[1:])
        axes.set(xlim=(-0.5, len(traits) - 1.5), ylim=(len(traits) - 0.5, 0.5))
        axes.grid(False)
    return [Section("Between traits", [text, plot, pairs])]


def _field_sections(analysis: TrialAnalysis) -> list[Section]:
    """A map of the trend for each trait and field that has one."""
    named = analysis.trial.factors.named
    labels = [next(iter(named[flag]), "") for flag in ("column", "row")]
    maps = [part for _, part in analysis.field.groupby(["target", "field"], sort=False) if part.trend.any()]
    if not maps:
        return []
    text = (
        "The trend is how much higher or lower each place is than its block, in the trait's units. It is taken out "
        "of the values before they are ranked. field.csv holds it."
    )
    if len(maps) > _MOST_PLOTS:
        text += f" The first {_MOST_PLOTS} of {len(maps):,} maps are drawn."
    correlations = analysis.field_correlations.set_axis(
        ["trait", "from one to the next", "correlation", "standard error"], axis=1
    )
    return [
        Section("The field", [text, *(_field_map(part, labels) for part in maps[:_MOST_PLOTS]), correlations])
    ]


def _field_map(places: pd.DataFrame, labels: list[str]) -> Plot:
    """``places`` are rows of ``field.csv``, and ``labels`` the headers of the columns and of the rows."""
    trait = places.target.iloc[0]
    field = places.field.iloc[0]
    title = f"{trait} at {field}" if field else trait
    data = places[["row", "column", "trend"]].iloc[:: 1 + len(places) // _MOST_PLACES]
    plot = Plot(f"{title} trend", f"{title}: the field's trend.", data)
    plot.name_points(data.column, data.row)
    reach = places.trend.abs().max()
    colours: dict[str, Any] = {"cmap": _DIVERGING, "vmin": -reach, "vmax": reach, "rasterized": True}
    with drawing(plot) as axes:
        if places.row.nunique() * places.column.nunique() <= 4 * len(places):
            grid = places.pivot(index="row", columns="column", values="trend")
            drawn: Any = axes.pcolormesh(_edges(grid.columns), _edges(grid.index), grid, **colours)
        else:  # positions that lie on no grid
            drawn = axes.scatter(
                places.column, places.row, 9, places.trend, marker="s", linewidths=0, **colours
            )
        axes.figure.colorbar(drawn, ax=axes, label=shortened(trait))
        axes.set(xlabel=labels[0], ylabel=labels[1])
        axes.locator_params(integer=True)
        axes.grid(False)
    return plot


def _edges(positions: pd.Index) -> np.ndarray:
    """Of the cells around ascending positions."""
    centres = positions.to_numpy(float)
    half = np.diff(centres).min() / 2 if len(centres) > 1 else 0.5
    return np.r_[centres[0] - half, (centres[1:] + centres[:-1]) / 2, centres[-1] + half]


def _first_by_site(found: SiteOrders) -> list[tuple[object, ...]]:
    return [(site, len(order), ", ".join(order[:_NAMED_BEST])) for site, order in found.orders.items()]


def _verdict(found: SiteOrders, subject: str, first: str, groups: str) -> str:
    """``first`` is the word for the ``groups`` that lead in the ``subject``, a trait or the index."""
    correlation = f"The genetic correlation between sites is {found.correlation:.2f}"
    one_list = f"For {subject}, one list serves all the sites."
    shared = found.best_shared[found.odd_site]
    if found.p >= 0.05:
        return Verdict(
            Mark.YES, one_list, f"{correlation}, and chance could explain how the sites' orders differ."
        )
    if shared == 1:
        return Verdict(
            Mark.YES, one_list, f"{correlation}, and the same {groups} are the {first} at each site."
        )
    if found.correlation >= _ONE_LIST:
        return Verdict(Mark.YES, one_list, f"{correlation}, so the sites' orders differ only slightly.")
    return Verdict(
        Mark.LIMITED,
        f"The {first} {groups} differ between sites for {subject}, so a list for each site gains more than one list.",
        f"{correlation}. At {found.odd_site!r}, {shared:.0%} of the {first} {BEST_SHARE:.0%} are also among the "
        f"{first} over all sites. sites.csv has the lists.",
    )


def _unequal_spreads(analysis: TrialAnalysis) -> list[str]:
    """The traits that vary so much more at one site that it rules the ranking."""
    trial = analysis.trial
    answer = []
    if len(trial.model.sites) < 2:
        return []
    by_site = pd.DataFrame(analysis.effects.adjusted()).groupby(trial.model.site[: len(trial.values)])
    spreads = by_site.std().where(by_site.count() >= 20).drop(index=-1, errors="ignore")
    is_compared = ~trial.yes_or_no  # a share has no unit, and its spread follows its mean
    if analysis.coefficients is not None:
        is_compared &= analysis.coefficients != 0
    spreads = spreads.loc[:, is_compared]
    for place, spread in spreads.items():
        trait = trial.traits[place]
        if spread.max() >= _UNEQUAL * spread.min() > 0:
            wide, narrow = trial.model.sites[[spread.idxmax(), spread.idxmin()]]
            answer.append(
                f"{trait!r} varies {spread.max() / spread.min():.1f} times as widely at {wide!r} as at {narrow!r}, so "
                "the sites do not count equally, and seem to agree less than they do. "
                "Is it in another unit, or of another age? Put the sites on one scale."
            )
    return answer


def heritability_section(
    components: pd.DataFrame, concordance: pd.DataFrame, words: Words = _TREES
) -> Section:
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
    return Section("How much of each trait is inherited", [plot, words.reworded(text), table])


def spectrum_and_tissue_sections(
    contrasts: pd.DataFrame, bands: pd.DataFrame, words: Words = _TREES
) -> list[Section]:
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
        sections.append(
            Section(
                "Between tissues", [words.reworded(text), PageTable(table, formats={"adjusted p": p_value})]
            )
        )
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
        bar: dict[str, Any] = {"alpha": 0.5, "linewidth": min(1.5, 100 / len(rank))}
        for place, (colour, meaning) in enumerate(legend.items()):
            if (these := colours == colour).any():
                # One broken line draws far faster than a line for each candidate.
                ends = np.column_stack([lower, upper, np.full(len(rank), np.nan)])[these]
                axes.plot(ends.ravel(), rank[these].repeat(3), color=colour, **bar)
                dot: dict[str, Any] = {"markersize": 5 if named else 2.5, "zorder": 9 - place}
                axes.plot(value[these], rank[these], "o", color=colour, label=meaning, **dot)
        if 0 < cut < count:
            axes.axhline(cut + 0.5, color="black", linewidth=0.8, linestyle="--")
        if named:
            axes.set_yticks(rank, shortened_names(list(names), 20), fontsize=8)
        margin = max(0.8, 0.02 * count)
        axes.set(xlabel=label, ylabel="" if named else "rank", ylim=(count + margin, 1 - margin))
        if len(legend) > 1:
            legend_above(axes)
    return plot


def _effects_plot(
    trait: str, blups: pd.DataFrame, noun: str, limits: tuple[float | None, float | None]
) -> Plot:
    """``limits`` are those that a departure from the mean cannot pass, as for a share."""
    blups = blups.sort_values("blup", ascending=False)
    reach = 1.96 * np.sqrt(blups.pev)
    rows = pd.DataFrame({"BLUP": blups.blup, "from": blups.blup - reach, "to": blups.blup + reach}).clip(
        *limits
    )
    rows.insert(0, noun, blups.group)
    caption = f"{trait}: BLUPs with 95% intervals."
    label = f"{shortened(trait)} − trial mean"
    name = f"{trait} GCA" if noun == "parent" else f"{trait} BLUPs"
    if "check" not in blups:
        return interval_plot(name, caption, label, rows, {BLUE: "BLUP"})
    return interval_plot(
        name, caption, label, rows, {BLUE: noun, GREY: "check"}, np.where(blups.check, GREY, BLUE)
    )


def _span(values: pd.Series) -> str:
    low = f"{values.min():.2f}"
    high = f"{values.max():.2f}"
    return low if low == high else f"{low} to {high}"
