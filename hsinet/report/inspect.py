"""The report of ``inspect``: which scans to check, then the spectra by group and their principal components."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hsinet.errors import first_few
from hsinet.evaluation.inspection import MIN_SAMPLES, SpectraSummary
from hsinet.formats.bands import Bands, are_numbered
from hsinet.formats.numbers import HUGE
from hsinet.imaging.regions import COLOURS
from hsinet.report.page import Mark, Page, PageTable, Part, Section, Verdict
from hsinet.report.plot import BLUE, GREY, Plot, draw_plot, legend_above, shorten_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COLOURED = len(COLOURS)  # groups
_MOST_LINES = 100  # mean spectra in a plot
_MOST_POINTS = 5000  # of a plot; the odd scans come first
_MOST_LINE_POINTS = 500  # bands in a line; a longer spectrum is thinned
_MOST_LISTED = 1000  # odd scans in the table
_MOST_DRAWN_ODD = 6  # odd spectra in a plot


@dataclass(frozen=True, eq=False)
class Grouping:
    """The groups of rows that the report compares, such as the sites or the dates."""

    header: str | None  # None if all rows make one group
    names: np.ndarray  # (groups,)
    codes: np.ndarray  # (rows,) into the names

    @property
    def is_coloured(self) -> bool:
        """Whether there are several groups, but few enough to give each its own colour."""
        return 1 < len(self.names) <= _MOST_COLOURED


def inspection_answer(
    overviews: Sequence[SpectraSummary], grouping: Grouping, samples: pd.DataFrame, outliers: pd.DataFrame
) -> list[str]:
    """The opening paragraphs of the report of ``inspect``: which scans to check, and then the other findings.

    ``overviews`` has one entry for each tissue, and ``samples`` has each row's ``id``. A scan is *odd* if it has a data
    error or is an outlier, and otherwise *ordinary*.
    """
    ids = samples["id"].array
    scanned = np.any([overview.scanned for overview in overviews], 0)
    paragraphs = []
    has_copies = False
    for overview in overviews:
        spectra = f"{overview.tissue} spectra".strip()
        scans, odd = (np.bincount(grouping.codes, rows) for rows in (overview.scanned, overview.odd))
        # A group is named if over half of its scans are odd, and at least three.
        is_mostly_odd = (odd > scans / 2) & (odd >= 3)
        if grouping.header and is_mostly_odd.any():
            paragraphs.append(
                f"Most {spectra} of {first_few(grouping.names[is_mostly_odd], 4)} are odd. That may be another "
                "material, or a change in the instrument."
            )
        share = overview.share_between_groups
        if np.isfinite(share):
            paragraphs.append(
                f"{grouping.header!r} explains {share:.0%} of the variation among the ordinary {spectra}."
            )
        copies = [pair for pair in overview.copies() if ids[pair[0]] != ids[pair[1]]]
        if copies:
            has_copies = True
            first, second = copies[0]
            paragraphs.append(
                f"Exact copies of another sample's {spectra}: {len(copies):,}. For example, {ids[first]!r} equals "
                f"{ids[second]!r}."
            )
    if not scanned.all():
        paragraphs.append(f"Rows without a spectrum: {(~scanned).sum():,} ({first_few(ids[~scanned], 4)}).")
    return [_verdict(overviews, int(scanned.sum()), outliers, has_copies), *paragraphs]


def _verdict(
    overviews: Sequence[SpectraSummary], scans: int, outliers: pd.DataFrame, has_copies: bool
) -> Verdict:
    """The decision of ``inspect``: whether the scans can be used, and which to correct or check.

    ``scans`` is the number of scans, and ``has_copies`` says whether two samples have identical spectra. ``outliers``
    lists the *odd* scans: those with a data error, and those that are unlike the others.
    """
    odd = outliers.drop_duplicates("row")
    is_faulty = odd["distance"].isna()  # a scan with a data error gets no distance
    too_few = ""
    if all(np.isnan(overview.distances).all() for overview in overviews):
        too_few = f"With under {MIN_SAMPLES} usable samples, the scans are not compared with each other."
    if odd.empty and has_copies:
        return Verdict(
            Mark.LIMITED, "Check the scans that are copies of others.", "No scan is odd otherwise."
        )
    if odd.empty and too_few:
        return Verdict(Mark.LIMITED, f"No scan of {scans:,} has a clear fault.", too_few)
    if odd.empty:
        return Verdict(
            Mark.YES,
            f"All {scans:,} scans look sound.",
            "No scan has a clear fault, and each is like the others.",
        )
    reasons = [f"{row.id!r}: {row.reason}." for row in odd[is_faulty].head(3).itertuples()]
    if is_faulty.sum() > 3:
        reasons.append(f"Others with such a fault: {is_faulty.sum() - 3:,}.")
    if not is_faulty.all():
        reasons.append(
            f"Unlike the others: {first_few(odd['id'][~is_faulty], 5)}. A rare sample can be correct."
        )
    if is_faulty.any():
        decision = f"Correct or repeat {is_faulty.sum():,} of {scans:,} scans"
        decision += "." if is_faulty.all() else f", and check {(~is_faulty).sum():,} more."
        return Verdict(Mark.NO, decision, *reasons, too_few)
    return Verdict(Mark.LIMITED, f"Check {len(odd):,} of {scans:,} scans before you use them.", *reasons)


def group_table(overviews: Sequence[SpectraSummary], grouping: Grouping) -> pd.DataFrame:
    """A table with a row for each group: its number of scans, and how many are odd (faulty, or outliers)."""
    table = pd.DataFrame({grouping.header or "group": grouping.names})
    for name, masks in (("scans", [o.scanned for o in overviews]), ("odd", [o.odd for o in overviews])):
        counts = np.bincount(grouping.codes[np.any(masks, 0)], minlength=len(table))
        table.insert(table.shape[1], name, counts, allow_duplicates=True)
    return table


def inspection_page(
    overviews: Sequence[SpectraSummary],
    grouping: Grouping,
    samples: pd.DataFrame,
    outliers: pd.DataFrame,
    answer: Sequence[str],
    notes: Sequence[str],
) -> Page:
    """The report of ``inspect``: the odd scans (faulty, or outliers), the spectra by group, and the PCA."""
    if grouping.header is None:
        samples = samples.drop(columns="group")
    odd_parts: list[Part] = [
        _odd_spectra_plot(overview, samples) for overview in overviews if overview.odd.any()
    ]
    odd_parts += [
        _distances_plot(overview, samples) for overview in overviews if np.isfinite(overview.distances).any()
    ]
    if len(outliers):
        columns = ["id", "reason", "distance", *["group"] * bool(grouping.header), "tissue", "row"]
        shown = outliers.head(_MOST_LISTED).filter(columns).astype(object).fillna("")
        odd_parts.append(PageTable(shown, "outliers", download=outliers))
    if len(outliers) > _MOST_LISTED:
        odd_parts.append(
            f"The table has the worst {_MOST_LISTED:,}, and its download has all {len(outliers):,}."
        )

    usable = [overview for overview in overviews if overview.ordinary.any()]
    by_group: list[Part] = [_mean_spectra_plot(overview, grouping) for overview in usable]
    if grouping.header:
        by_group.append(PageTable(group_table(overviews, grouping), "groups"))
    components = [
        plot
        for overview in usable
        if len(overview.shares) > 1
        for plot in (_pca_scores_plot(overview, grouping, samples), _loadings_plot(overview))
    ]
    sections = [
        Section(f"Spectra by {grouping.header}" if grouping.header else "Spectra", by_group),
        Section("Principal components", components),
    ]
    sections.insert(0 if len(outliers) else 2, Section("Odd scans", odd_parts))
    return Page("A look at the spectra", answer, [section for section in sections if section.parts], notes)


def _with_tissue(overview: SpectraSummary, words: str) -> str:
    """Put the tissue's name before the words, if the table has named tissues."""
    return f"{overview.tissue} {words}".strip()


def _caption(overview: SpectraSummary, text: str) -> str:
    """A plot's caption, which begins with the tissue's name if the table has named tissues."""
    return f"{overview.tissue.capitalize()}. {text}" if overview.tissue else text


def _line_data(bands: Bands, lines: np.ndarray, names: Sequence[str]) -> pd.DataFrame:
    """A plot's data for the ``lines`` (lines, bands): a column for each line. Very many bands are thinned evenly."""
    frame = pd.DataFrame(
        np.column_stack([bands.wavelengths, lines.T.clip(-HUGE, HUGE)]), columns=["wavelength", *names]
    )
    return frame.iloc[:: len(bands) // _MOST_LINE_POINTS + 1]


def _lines_with_gaps(bands: Bands, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The x (points,) and y (points, lines) with which to plot ``lines``, with NaN where bands are left out."""
    holes = bands.holes
    return np.insert(bands.wavelengths, holes, np.nan), np.insert(lines.T, holes, np.nan, axis=0)


def _label_spectral_axes(axes: "Axes", bands: Bands, label: str) -> None:
    axes.set(xlabel="band" if are_numbered(bands.wavelengths) else "wavelength (nm)", ylabel=label)


def _draw_legend(axes: "Axes", handles: Sequence[object], names: Sequence[str]) -> None:
    """Draw a legend with shortened names. Passing the names keeps matplotlib from hiding those that begin with _."""
    longest = max(map(len, names))
    legend_above(axes, handles, [shorten_name(name, 20) for name in names], columns=2 if longest > 9 else 3)


def _usual_range(overview: SpectraSummary) -> np.ndarray:
    """The 2.5% and 97.5% quantiles at each band, as (2, bands), of the scans that are neither faulty nor outliers.

    At most 1,000 scans are used, evenly spaced in the table.
    """
    rows = np.flatnonzero(overview.ordinary)
    return np.quantile(overview.spectra[rows[:: len(rows) // 1000 + 1]], [0.025, 0.975], axis=0)


def _clip_to_plot(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Clip values to a margin around the ``usual`` ones. A code such as 65535 would otherwise compress the plot."""
    margin = np.ptp(usual) / 2
    return values.clip(usual.min() - margin, usual.max() + margin)


def _shade_range(axes: "Axes", bands: Bands, limits: np.ndarray) -> None:
    """Shade the area between the lower and the upper ``limits`` (2, bands) in grey."""
    x, y = _lines_with_gaps(bands, limits)
    axes.fill_between(x, *y.T, color=GREY, alpha=0.2, linewidth=0)


def _mean_spectra_plot(overview: SpectraSummary, grouping: Grouping) -> Plot:
    """A plot of each group's mean spectrum, over the range of the ordinary scans (neither faulty nor outliers)."""
    drawn = np.sort(np.argsort(-overview.counts, kind="stable")[:_MOST_LINES])
    names = grouping.names[drawn].tolist()
    caption = "Each group's mean spectrum" if grouping.header else "The mean spectrum"
    if len(drawn) < len(grouping.names):
        caption = f"The mean spectra of the {_MOST_LINES} largest groups"
    caption = _caption(overview, f"{caption}. The grey area contains 95% of the ordinary scans.")
    data = _line_data(overview.bands, overview.means[drawn], names)
    plot = Plot(_with_tissue(overview, "mean spectra"), caption, data, wide=True)
    with draw_plot(plot, height=4) as axes:
        _shade_range(axes, overview.bands, _usual_range(overview))
        if len(drawn) > _MOST_COLOURED:
            some_bands = slice(None, None, len(overview.bands) // _MOST_LINE_POINTS + 1)
            lines = _lines_with_gaps(overview.bands[some_bands], overview.means[drawn, some_bands])
            axes.plot(*lines, color=BLUE, linewidth=0.6, alpha=0.5)
        else:
            lines = _lines_with_gaps(overview.bands, overview.means[drawn])
            handles = axes.plot(
                *lines, "o-" if len(overview.bands) < 30 else "-", linewidth=1.2, markersize=3
            )
            if grouping.header:
                _draw_legend(axes, handles, names)
        _label_spectral_axes(axes, overview.bands, "value")
    return plot


def _odd_spectra_plot(overview: SpectraSummary, samples: pd.DataFrame) -> Plot:
    """A plot of the most unusual spectra, over the range of the ordinary scans (neither faulty nor outliers)."""
    rows = np.flatnonzero(overview.odd)
    # ``distances[2]`` is the larger of T² and Q, each over its limit. Faulty scans have NaN there, and come first.
    rows = rows[
        np.argsort(-np.nan_to_num(overview.distances[2, rows], nan=1e300), kind="stable")[:_MOST_DRAWN_ODD]
    ]
    names = samples["id"].iloc[rows].tolist()
    spectra = np.where(np.isfinite(overview.spectra[rows]), overview.spectra[rows], np.nan)
    caption = "The oddest scans. The grey area contains 95% of the ordinary ones."
    plot = Plot(
        _with_tissue(overview, "odd spectra"),
        _caption(overview, caption),
        _line_data(overview.bands, spectra, names),
    )
    with draw_plot(plot, height=3.8) as axes:
        if overview.ordinary.any():
            usual = _usual_range(overview)
            _shade_range(axes, overview.bands, usual)
            spectra = _clip_to_plot(spectra, usual)
            if not np.array_equal(spectra, overview.spectra[rows], equal_nan=True):
                plot.caption += " Values far outside are cut off."
        _draw_legend(axes, axes.plot(*_lines_with_gaps(overview.bands, spectra), linewidth=1), names)
        _label_spectral_axes(axes, overview.bands, "value")
    return plot


def _rows_to_draw(overview: SpectraSummary, has_point: np.ndarray) -> tuple[np.ndarray, str]:
    """The rows to draw in a scatter plot, and a sentence for its caption if they are only a sample.

    ``has_point`` (rows,) marks the rows that can be drawn. If they are too many, a random sample is drawn. Odd scans
    (faulty, or outliers) are taken first, and fill up to a fifth of the sample.
    """
    rows = np.random.default_rng(0).permutation(np.flatnonzero(has_point))
    if len(rows) <= _MOST_POINTS:
        return np.sort(rows), ""
    odd = rows[overview.odd[rows]][: _MOST_POINTS // 5]
    drawn = np.r_[odd, rows[~overview.odd[rows]][: _MOST_POINTS - len(odd)]]
    return np.sort(drawn), f" Of {len(rows):,} scans, {len(drawn):,} are drawn."


def _distances_plot(overview: SpectraSummary, samples: pd.DataFrame) -> Plot:
    """A plot of each scan's distance from the other scans, in the order of the table.

    The distance is the larger of T² and Q, each divided by its limit. So a scan above 1 is an outlier.
    """
    rows, remark = _rows_to_draw(overview, np.isfinite(overview.distances[2]))
    data = samples.iloc[rows].assign(distance=overview.distances[2, rows].clip(1e-3))
    caption = f"Each scan's distance from the others, in the table's order. Above the line it is odd.{remark}"
    plot = Plot(_with_tissue(overview, "distances"), _caption(overview, caption), data)
    plot.name_points(data["row"], data["distance"])
    with draw_plot(plot, height=3.8) as axes:
        odd = overview.odd[rows]
        axes.plot(data["row"][~odd], data["distance"][~odd], "o", color=BLUE, **_marker_style(len(rows)))
        axes.plot(data["row"][odd], data["distance"][odd], "kx")
        axes.axhline(1, color=GREY, linewidth=1)
        axes.locator_params("x", integer=True, nbins=5)
        axes.set(xlabel="row", ylabel="distance / limit", yscale="log")
    return plot


def _pca_scores_plot(overview: SpectraSummary, grouping: Grouping, samples: pd.DataFrame) -> Plot:
    """A scatter plot of the scans on the first two principal components, coloured by group."""
    has_point = overview.scanned.copy()
    has_point[list(overview.faults)] = False
    rows, remark = _rows_to_draw(overview, has_point)
    x, y = overview.scores[rows, :2].T
    odd = overview.odd[rows]
    places = [_clip_to_plot(values, values[~odd]) for values in (x, y)]
    caption = "Each point is a scan, and near points have similar spectra."
    caption += " A cross is an odd scan; a far one is drawn at the edge." * bool(odd.any()) + remark
    plot = Plot(
        _with_tissue(overview, "scores"), _caption(overview, caption), samples.iloc[rows].assign(PC1=x, PC2=y)
    )
    plot.name_points(*places)
    with draw_plot(plot, height=4) as axes:
        codes = grouping.codes[rows] if grouping.is_coloured else np.zeros(len(rows), int)
        handles = []
        for code in range(len(grouping.names) if grouping.is_coloured else 1):
            handles += axes.plot(
                *(values[~odd & (codes == code)] for values in places), "o", **_marker_style(len(rows))
            )
        axes.plot(*(values[odd] for values in places), "kx")
        if grouping.is_coloured:
            _draw_legend(axes, handles, grouping.names.tolist())
        axes.set(xlabel=f"PC1 ({overview.shares[0]:.0%})", ylabel=f"PC2 ({overview.shares[1]:.0%})")
    return plot


def _loadings_plot(overview: SpectraSummary) -> Plot:
    """A plot of the loadings of the first three principal components against wavelength."""
    loadings = overview.loadings.T[:3]
    names = [f"PC{place}" for place in range(1, len(loadings) + 1)]
    caption = _caption(overview, "The bands that make each component of the centred spectra.")
    plot = Plot(_with_tissue(overview, "loadings"), caption, _line_data(overview.bands, loadings, names))
    with draw_plot(plot, height=4) as axes:
        _draw_legend(axes, axes.plot(*_lines_with_gaps(overview.bands, loadings), linewidth=1), names)
        axes.axhline(0, color=GREY, linewidth=0.8)
        _label_spectral_axes(axes, overview.bands, "loading")
    return plot


def _marker_style(count: int) -> dict[str, Any]:
    """The matplotlib style for a scatter plot of ``count`` points: smaller markers for many points."""
    return {"markersize": 5 if count < 500 else 3, "markeredgewidth": 0, "alpha": 0.75}
