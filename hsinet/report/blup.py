"""The report of ``hsinet blup``. The report of ``hsinet select`` reuses several of its sections."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.diagnostics import BEST_SHARE, SiteRankings
from hsinet.breeding.joint import JointFit, covariance_to_correlation
from hsinet.data.columns import TrialNouns
from hsinet.errors import first_few
from hsinet.report.page import Mark, Page, PageTable, Part, Section, Verdict, format_p_value, join_names
from hsinet.report.plot import BLUE, GREY, Plot, draw_plot, legend_above, shorten_name, shorten_names

_NAMED_BEST = 5  # groups that are listed for each site
# Genetic, between sites; below it, selecting for each site usually gains more.
_MIN_CORRELATION_FOR_ONE_LIST = 0.8
_UNEQUAL_SD_RATIO = 3  # a site with so many times the SD of another dominates the ranking
_MIN_VALUES_FOR_SD = 20  # at one site; fewer give an SD that is too uncertain to compare
# The next limits keep the page readable and small.
_MAX_NAMED_ROWS = 40  # families whose names label a plot's axis
_MAX_PLOTS = 12  # in one section
_MAX_PLOTTED_ROWS = 1000  # families in one plot
_MAX_TOOLTIPS = 10_000  # positions of a field map that show their value under the pointer
_MAX_LABELLED = 12  # traits whose correlations are written into the plot
_DIVERGING = "RdBu"
_DEFAULT_WORDS = TrialNouns()  # families and trees
# The columns of blups.csv that hold more than the additive BLUP, and what each adds.
_WHOLE_VALUES = {
    "with_population": "the population's effect",
    "whole_value": "the non-additive and fixed effects that belong to each",
}


def blup_page(analysis: TrialAnalysis) -> Page:
    """The report page of ``hsinet blup``: the conclusions, the BLUPs, the heritabilities and the model."""
    words = analysis.trial.words
    sections = [
        *_effects_sections(analysis),
        heritability_section(analysis.components, analysis.concordance, words),
        *design_sections(analysis),
        *spectrum_and_tissue_sections(analysis.tissue_contrasts, analysis.band_heritability, words),
    ]
    answer = [*blup_answer(analysis), *sites_answer(analysis)]
    return Page(words.substitute_nouns("Family effects and heritability"), answer, sections, analysis.notes)


def _effects_sections(analysis: TrialAnalysis) -> list[Section]:
    """The report's section on the groups' BLUPs, and for crosses the one on the parents' combining abilities."""
    words = analysis.trial.words
    blups = analysis.blups
    sections = []
    if analysis.unit != "parents":
        text = words.substitute_nouns(
            "A BLUP is the best estimate of how far a family lies above or below the trial's mean, in the trait's "
            "units. It is corrected for the design, and shrunk towards zero where few trees were measured. blups.csv "
            "has all the BLUPs, and individuals.csv has the breeding values."
        )
        for column, part in _WHOLE_VALUES.items():
            if column in blups:
                blups = blups.assign(blup=blups[column], pev=blups[f"pev_{column}"])
                text += f" The values shown here include {part} (column {column} in blups.csv)."
        parts = _effects_parts(analysis, blups, words.group)
        sections.append(Section(words.substitute_nouns("Family effects"), [text, *parts]))
    if analysis.unit != "groups":  # a trial of crosses
        text = (
            "A parent's general combining ability (GCA) is what it adds to each of its crosses, in the trait's "
            "units. parents.csv has the GCA of every parent."
        )
        sections.append(Section("Parents", [text, *_effects_parts(analysis, analysis.parents, "parent")]))
    return sections


def _effects_parts(analysis: TrialAnalysis, blups: pd.DataFrame, noun: str) -> list[Part]:
    """The parts of a section on BLUPs: a plot for each trait whose BLUPs vary, and one table of all traits.

    ``blups`` has the columns of ``blups.csv``, and ``noun`` is the word for its groups, such as "family" or "parent".
    """
    trial = analysis.trial
    plots: list[Part] = []
    for trait, mean, is_proportion in zip(
        trial.traits, analysis.components["mean"], trial.is_binary, strict=True
    ):
        of_trait = blups[blups.target == trait]
        if of_trait.blup.any() and len(plots) < _MAX_PLOTS:
            plots.append(
                _effects_plot(trait, of_trait, noun, (-mean, 1 - mean) if is_proportion else (None, None))
            )
    wide = blups.pivot(index="group", columns="target", values="blup").loc[blups.group.unique()]
    wide = wide[trial.traits].reset_index(names=noun, allow_duplicates=True)
    for flag in blups.filter(["check", "candidate"]):
        wide.insert(
            wide.shape[1], flag, blups.drop_duplicates("group")[flag].to_numpy(), allow_duplicates=True
        )
    return [*plots, wide.iloc[np.argsort(-wide.iloc[:, 1].to_numpy(), kind="stable")]]


def blup_answer(analysis: TrialAnalysis) -> list[str]:
    """The report's verdicts on which traits differ between the groups: clearly, within chance, or not at all."""
    trial = analysis.trial
    reported = analysis.reported_values
    components = analysis.components
    words = trial.words
    specific = trial.model.term_index("specific")  # the non-additive genetic effect, if the model has one
    has_values = trial.assays.T > 0
    if analysis.unit == "parents":
        words = replace(words, group="parent")
        reliability = analysis.parents.groupby("target").reliability.mean()[trial.traits].to_numpy()
        components = components.assign(
            var_group=reported(lambda fit: fit.variances[:, 0]), reliability=reliability
        )
    elif specific:  # judge the whole genetic value, additive and non-additive
        components = components.assign(
            var_group=reported(lambda fit: fit.merit.variance.mean(1)),
            reliability=reported(lambda fit: fit.merit.reliability.mean(1, where=has_values)),
            p=analysis.effects.p_value(0, specific),
        )
    has_no_variance = components.var_group == 0
    clear = components[~has_no_variance & (components.p < 0.05)]
    unclear = components[~has_no_variance & (components.p >= 0.05)]
    answer: list[str] = []
    if len(clear):
        additive = "Additive heritability" if specific else "Heritability"
        answer.append(
            Verdict(
                Mark.YES,
                f"{words.groups.capitalize()} differ in {first_few(clear.target)}.",
                words.substitute_nouns(
                    f"{additive} is {_format_range(clear.h2)}, and the mean reliability of a family's BLUP is "
                    f"{_format_range(clear.reliability)} (1 would mean no error)."
                ),
            )
        )
    if len(unclear):
        answer.append(
            Verdict(
                Mark.LIMITED,
                f"For {first_few(unclear.target)}, the differences between {words.groups} could be due to chance "
                f"(reliability {_format_range(unclear.reliability)}), so their ranking is uncertain.",
            )
        )
    if has_no_variance.any():
        traits = first_few(components.target[has_no_variance])
        answer.append(
            Verdict(
                Mark.NO,
                f"The {words.groups} cannot be ranked on {traits}: the {words.group} variance is zero.",
            )
        )
    return answer


def sites_answer(analysis: TrialAnalysis) -> list[str]:
    """The report's verdicts on whether one ranking suits all sites, with warnings on sites whose scales differ.

    The ranking is by the selection index if there is one, and else by each trait.
    """
    groups = analysis.trial.words.groups
    answer = []
    if analysis.coefficients is None:
        answer = [
            _sites_verdict(comparison, repr(trait), "highest", groups)
            for trait, comparison in analysis.site_rankings.items()
        ]
    elif analysis.index_site_rankings:
        first, *others = np.flatnonzero(analysis.coefficients)
        subject = "the index" if others else repr(analysis.trial.traits[first])
        answer = [_sites_verdict(analysis.index_site_rankings, subject, "best", groups)]
    return answer + _unequal_spread_warnings(analysis)


def design_sections(analysis: TrialAnalysis) -> list[Section]:
    """The report's section on the model, and those on genetic correlations, the field and the sites, if they apply."""
    terms = [term.replace("residual:", "residual at ").replace(":", "×") for term in analysis.variances.term]
    variances = analysis.variances.assign(term=terms)
    variances = variances.rename(columns={"target": "trait", "standard_error": "standard error"})
    parts: list[Part] = [analysis.model_in_words, *_missing_values_sentence(analysis)]
    if len(variances):
        parts += [
            "Variances are in the trait's units, squared. These variances are also in variances.csv.",
            variances,
        ]
    return [
        Section("The model", parts),
        *_correlation_sections(analysis),
        *_field_sections(analysis),
        *_site_sections(analysis),
    ]


def _site_sections(analysis: TrialAnalysis) -> list[Section]:
    """The report's section on the agreement between sites, with each site's best groups; none for a single site."""
    agreement = analysis.site_agreement
    if agreement.empty:
        return []
    words = analysis.trial.words
    text = words.substitute_nouns(
        "A genetic correlation of 1 means that families rank the same at every site. Below "
        f"{_MIN_CORRELATION_FOR_ONE_LIST}, selecting for each site separately usually gains more. sites.csv has each "
        "family's value at each site."
    )
    tables = [pd.DataFrame({"trait": agreement.target, "genetic correlation": agreement.genetic_correlation})]
    if analysis.coefficients is None:  # there is no selection index, so list the best in each trait
        rows = [
            (trait, *row)
            for trait, comparison in analysis.site_rankings.items()
            for row in _best_groups_by_site(comparison)
        ]
        tables.append(pd.DataFrame(rows, columns=["trait", "site", words.groups, "highest there"]))
    elif analysis.index_site_rankings:
        rows = _best_groups_by_site(analysis.index_site_rankings)
        tables.append(pd.DataFrame(rows, columns=["site", words.groups, "best there, by the index"]))
    return [Section("Between sites", [text, *tables])]


def _missing_values_sentence(analysis: TrialAnalysis) -> list[str]:
    """A list with one sentence on how many records lack each trait; empty if none do."""
    trial = analysis.trial
    lacking = np.isnan(trial.records).sum(0)
    counts = [
        f"{count:,} have no {trait!r}" for trait, count in zip(trial.traits, lacking, strict=True) if count
    ]
    records = "records" if trial.terms.subject else trial.words.records
    return [f"Of {len(trial.records):,} {records}, {join_names(counts)}."] if counts else []


def _correlation_sections(analysis: TrialAnalysis) -> list[Section]:
    """The report's section on the correlations between traits; none unless the traits were fitted together."""
    effects = analysis.effects
    traits = analysis.trial.traits
    if not isinstance(effects, JointFit) or len(traits) < 2 or analysis.trial.model.assumed_share:
        return []
    # A trait without clear genetic variance has only the prior's genetic correlations, so those are not shown.
    is_hidden = analysis.is_reported_separately[:, None] | analysis.is_reported_separately
    genetic = np.where(is_hidden, np.nan, covariance_to_correlation(effects.genetic_covariance))
    errors = np.where(is_hidden, np.nan, effects.genetic_correlation_errors)
    first, second = np.triu_indices(len(traits), 1)
    names = np.array(traits, dtype=object)
    # A residual correlation is shown only for two traits that were measured on the same records.
    shares_records = effects.has_evidence[len(effects.model.random) :].any(0)
    residual = np.where(shares_records, covariance_to_correlation(effects.covariances[-1]), np.nan)
    pairs = pd.DataFrame(
        {
            "traits": names[first] + " and " + names[second],
            "genetic correlation": genetic[first, second],
            "standard error": errors[first, second],
            "residual correlation": residual[first, second],
        }
    )
    text = (
        "A genetic correlation shows how much one trait changes when you select for the other. covariances.csv has "
        "the covariances in every term."
    )
    if len(traits) == 2:
        return [Section("Between traits", [text, pairs])]
    return [Section("Between traits", [text, _correlation_plot(genetic, traits, pairs), pairs])]


def _correlation_plot(genetic: np.ndarray, traits: list[str], pairs: pd.DataFrame) -> Plot:
    """A heat map of the ``genetic`` correlations (traits, traits). ``pairs`` has a row for each pair of traits."""
    first, second = np.triu_indices(len(traits), 1)
    plot = Plot(
        "genetic correlations", "Genetic correlations between the traits.", pairs, wide=len(traits) > 6
    )
    plot.name_points(first, second)
    with draw_plot(plot, height=min(2.4 + 0.25 * len(traits), 7)) as axes:
        lower = np.where(np.tri(len(traits), k=-1), genetic, np.nan)
        axes.pcolormesh(range(len(traits)), range(len(traits)), lower, cmap=_DIVERGING, vmin=-1, vmax=1)
        for x, y, value in zip(first.tolist(), second.tolist(), genetic[first, second], strict=True):
            if len(traits) <= _MAX_LABELLED and not np.isnan(value):
                colour = "white" if abs(value) > 0.6 else "black"
                axes.text(x, y, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=7)
        labels = [shorten_name(trait, 16) for trait in traits]
        axes.set_xticks(range(len(traits) - 1), labels[:-1], rotation=40, ha="right")
        axes.set_yticks(range(1, len(traits)), labels[1:])
        axes.set(xlim=(-0.5, len(traits) - 1.5), ylim=(len(traits) - 0.5, 0.5))
        axes.grid(False)
    return plot


def _field_sections(analysis: TrialAnalysis) -> list[Section]:
    """The report's section on the field trend, with a map for each trait and field; none without a trend."""
    named = analysis.trial.factors.named
    labels = [next(iter(named[flag]), "") for flag in ("column", "row")]
    maps = [part for _, part in analysis.field.groupby(["target", "field"], sort=False) if part.trend.any()]
    if not maps:
        return []
    text = (
        "The trend shows how much higher or lower each position is than its block's mean, in the trait's units. The "
        "values are corrected for it before they are ranked. field.csv has the trend at each position."
    )
    if len(maps) > _MAX_PLOTS:
        text += f" The first {_MAX_PLOTS} of {len(maps):,} maps are drawn."
    correlations = analysis.field_correlations.set_axis(
        ["trait", "plots apart by one", "correlation", "standard error"], axis=1
    )
    return [
        Section("The field", [text, *(_field_map(part, labels) for part in maps[:_MAX_PLOTS]), correlations])
    ]


def _field_map(places: pd.DataFrame, labels: list[str]) -> Plot:
    """A colour map of one trait's trend over one field.

    ``places`` are that field's rows of ``field.csv``. ``labels`` are the user's headers for the field's columns and
    rows.
    """
    trait = places.target.iloc[0]
    field = places.field.iloc[0]
    title = f"{trait} at {field}" if field else trait
    data = places[["row", "column", "trend"]].iloc[:: 1 + len(places) // _MAX_TOOLTIPS]
    plot = Plot(f"{title} trend", f"{title}: the field's trend.", data)
    plot.name_points(data.column, data.row)
    largest = places.trend.abs().max()
    colours: dict[str, Any] = {"cmap": _DIVERGING, "vmin": -largest, "vmax": largest, "rasterized": True}
    with draw_plot(plot) as axes:
        if places.row.nunique() * places.column.nunique() <= 4 * len(places):
            grid = places.pivot(index="row", columns="column", values="trend")
            drawn: Any = axes.pcolormesh(_cell_edges(grid.columns), _cell_edges(grid.index), grid, **colours)
        else:  # positions that lie on no grid
            drawn = axes.scatter(
                places.column, places.row, 9, places.trend, marker="s", linewidths=0, **colours
            )
        axes.figure.colorbar(drawn, ax=axes, label=shorten_name(trait))
        axes.set(xlabel=labels[0], ylabel=labels[1])
        axes.locator_params(integer=True)
        axes.grid(False)
    return plot


def _cell_edges(positions: pd.Index) -> np.ndarray:
    """The edges (positions + 1,) of a map's cells, halfway between the ascending ``positions`` of their centres."""
    centres = positions.to_numpy(float)
    half = np.diff(centres).min() / 2 if len(centres) > 1 else 0.5
    return np.r_[centres[0] - half, (centres[1:] + centres[:-1]) / 2, centres[-1] + half]


def _best_groups_by_site(comparison: SiteRankings) -> list[tuple[object, ...]]:
    """A table row for each site: its name, how many groups grew there, and the names of its best groups."""
    return [
        (site, len(ranking), ", ".join(ranking[:_NAMED_BEST]))
        for site, ranking in comparison.rankings.items()
    ]


def _sites_verdict(comparison: SiteRankings, subject: str, top: str, groups: str) -> str:
    """The verdict on whether one ranking suits all sites, for one trait or for the index.

    Args:
        comparison: The sites' rankings.
        subject: The trait's quoted name, or "the index".
        top: The adjective for the top of the ranking: "highest" or "best".
        groups: The user's word for the groups, such as "families".
    """
    correlation = f"The genetic correlation between sites is {comparison.correlation:.2f}"
    one_list = f"For {subject}, one list serves all the sites."
    site = comparison.least_typical_site
    shared = comparison.best_shared[site]  # the share of that site's best groups that are best overall too
    if comparison.p >= 0.05:  # the correlation is not significantly below 1
        return Verdict(
            Mark.YES, one_list, f"{correlation}, and the sites' rankings may differ only by chance."
        )
    if shared == 1:
        return Verdict(
            Mark.YES, one_list, f"{correlation}, and the same {groups} are the {top} at each site."
        )
    if comparison.correlation >= _MIN_CORRELATION_FOR_ONE_LIST:
        return Verdict(Mark.YES, one_list, f"{correlation}, so the sites' rankings differ only slightly.")
    return Verdict(
        Mark.LIMITED,
        f"The {top} {groups} differ between sites for {subject}, so a list for each site gains more than one list.",
        f"{correlation}. At {site!r}, {shared:.0%} of the {top} {BEST_SHARE:.0%} of the {groups} are also among the "
        f"{top} over all sites. sites.csv has each site's ranking.",
    )


def _unequal_spread_warnings(analysis: TrialAnalysis) -> list[str]:
    """A warning for each trait whose standard deviation is so much larger at one site that it dominates the ranking."""
    trial = analysis.trial
    warnings = []
    if len(trial.model.sites) < 2:
        return []
    by_site = pd.DataFrame(analysis.effects.adjusted_values()).groupby(trial.model.site[: len(trial.values)])
    spreads = by_site.std().where(by_site.count() >= _MIN_VALUES_FOR_SD).drop(index=-1, errors="ignore")
    is_compared = ~trial.is_binary  # a share has no unit, and its spread follows its mean
    if analysis.coefficients is not None:
        is_compared &= analysis.coefficients != 0
    spreads = spreads.loc[:, is_compared]
    for position, spread in spreads.items():
        trait = trial.traits[position]
        if spread.max() >= _UNEQUAL_SD_RATIO * spread.min() > 0:
            wide, narrow = trial.model.sites[[spread.idxmax(), spread.idxmin()]]
            warnings.append(
                f"{trait!r} varies {spread.max() / spread.min():.1f} times as widely at {wide!r} as at {narrow!r}. "
                "So the sites do not count equally in the ranking, and seem to agree less than they do. If the sites "
                "measured this trait in different units or at different ages, convert their values to one scale."
            )
    return warnings


def heritability_section(
    components: pd.DataFrame, concordance: pd.DataFrame, words: TrialNouns = _DEFAULT_WORDS
) -> Section:
    """The report's section on heritability: a plot of each trait's h² with its interval, and a table.

    ``components`` and ``concordance`` are the tables of those names, and ``words`` the user's words for families and
    trees.
    """
    data = components[["target", "h2", "h2_lower", "h2_upper"]].set_axis(
        ["trait", "h²", "from", "to"], axis=1
    )
    plot = Plot("heritability", "Heritability of each trait, with its interval.", data, wide=True)
    with draw_plot(plot, height=1.0 + 0.28 * len(components)) as axes:
        position = np.arange(len(components))
        axes.hlines(position, components.h2_lower, components.h2_upper, color=GREY)
        axes.plot(components.h2, position, "o", color=BLUE, clip_on=False, zorder=3)
        plot.name_points(components.h2, position)
        axes.set_yticks(position, map(shorten_name, components.target))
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
        f"These estimates come from up to {components.trees.max():,} trees in {components.groups.max():,} families. "
        "A small p shows that the families really differ."
    )
    if len(concordance):
        text += " Concordance is the rank correlation of family means between odd and even blocks."
    table = PageTable(shown.filter(list(columns)).rename(columns=columns), "traits", {"p": format_p_value})
    return Section("How much of each trait is inherited", [plot, words.substitute_nouns(text), table])


def spectrum_and_tissue_sections(
    contrasts: pd.DataFrame, bands: pd.DataFrame, words: TrialNouns = _DEFAULT_WORDS
) -> list[Section]:
    """The report's sections on the differences between tissues, and on the heritability along the spectrum.

    ``contrasts`` and ``bands`` are the tables ``tissue_contrasts`` and ``band_heritability``. An empty one gets no
    section.
    """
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
            "The table gives the mean difference between two tissues of the same tree, in the trait's units. The "
            "correlations show whether both tissues rank the families alike."
        )
        sections.append(
            Section(
                "Between tissues",
                [words.substitute_nouns(text), PageTable(table, formats={"adjusted p": format_p_value})],
            )
        )
    if len(bands):
        data = bands[["wavelength", "tissue", "h2"]].rename(columns={"h2": "h²"})
        plot = Plot(
            "band heritability", "The heritability of the measured signal at each band.", data, wide=True
        )
        plot.name_points(bands.wavelength, bands.h2)
        with draw_plot(plot, height=2.8) as axes:
            tissues = bands.groupby("tissue", sort=False)
            lines = [
                axes.plot(tissue.wavelength, tissue.h2, "o-" if len(tissue) < 30 else "-")[0]
                for _, tissue in tissues
            ]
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
    """Plot ranked candidates from the first down, each as a point with its interval.

    Of very many, an even sample is drawn.

    Args:
        name, caption: As for :class:`Plot`.
        label: The label of the value axis.
        rows: The candidates in rank order. The columns are a name, a value, its lower and upper bound, and then any
            others to show under the pointer.
        legend: What each colour means.
        colours: A colour for each row, or one for all.
        cut: A dashed line is drawn below this rank, unless it is 0.
    """
    count = len(rows)
    shows_names = count <= _MAX_NAMED_ROWS
    rank = np.unique(np.linspace(1, count, min(count, _MAX_PLOTTED_ROWS)).round().astype(int))
    if len(rank) < count:
        caption += f" {len(rank):,} of the {count:,} are drawn, evenly spaced in rank."
    rows = rows.iloc[rank - 1]
    colours = np.broadcast_to(colours, count)[rank - 1]
    names, value, lower, upper = (rows.iloc[:, column].to_numpy() for column in range(4))
    plot = Plot(name, caption, rows, wide=len(legend) > 1)
    plot.name_points(value, rank)
    with draw_plot(plot, height=max(2.2, 1.0 + 0.16 * count) if shows_names else 3.4) as axes:
        axes.axvline(0, color=GREY, linewidth=0.6)
        bar: dict[str, Any] = {"alpha": 0.5, "linewidth": min(1.5, 100 / len(rank))}
        for layer, (colour, meaning) in enumerate(legend.items()):
            has_colour = colours == colour
            if has_colour.any():
                # One broken line draws far faster than a line for each candidate.
                ends = np.column_stack([lower, upper, np.full(len(rank), np.nan)])[has_colour]
                axes.plot(ends.ravel(), rank[has_colour].repeat(3), color=colour, **bar)
                dot: dict[str, Any] = {"markersize": 5 if shows_names else 2.5, "zorder": 9 - layer}
                axes.plot(value[has_colour], rank[has_colour], "o", color=colour, label=meaning, **dot)
        if 0 < cut < count:
            axes.axhline(cut + 0.5, color="black", linewidth=0.8, linestyle="--")
        if shows_names:
            axes.set_yticks(rank, shorten_names(list(names), 20), fontsize=8)
        margin = max(0.8, 0.02 * count)
        axes.set(xlabel=label, ylabel="" if shows_names else "rank", ylim=(count + margin, 1 - margin))
        if len(legend) > 1:
            legend_above(axes)
    return plot


def _effects_plot(
    trait: str, blups: pd.DataFrame, noun: str, limits: tuple[float | None, float | None]
) -> Plot:
    """Plot one trait's BLUPs from the highest down, with 95% intervals.

    ``noun`` is the word for a row of ``blups``, such as "family". The intervals are cut at ``limits``, which keeps
    those of a proportion within 0 and 1.
    """
    blups = blups.sort_values("blup", ascending=False)
    half_width = 1.96 * np.sqrt(blups.pev)
    rows = pd.DataFrame(
        {"BLUP": blups.blup, "from": blups.blup - half_width, "to": blups.blup + half_width}
    ).clip(*limits)
    rows.insert(0, noun, blups.group)
    caption = f"{trait}: BLUPs with 95% intervals."
    label = f"{shorten_name(trait)} − trial mean"
    name = f"{trait} GCA" if noun == "parent" else f"{trait} BLUPs"
    if "check" not in blups:
        return interval_plot(name, caption, label, rows, {BLUE: "BLUP"})
    return interval_plot(
        name, caption, label, rows, {BLUE: noun, GREY: "check"}, np.where(blups.check, GREY, BLUE)
    )


def _format_range(values: pd.Series) -> str:
    """The range of ``values`` as text, such as "0.25 to 0.40", or one number if both ends round alike."""
    low = f"{values.min():.2f}"
    high = f"{values.max():.2f}"
    return low if low == high else f"{low} to {high}"
