"""The report of ``inspect``: which scans to check, then the spectra by group and their principal components."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hsinet.errors import some
from hsinet.evaluation.inspection import LEAST_SAMPLES, Overview
from hsinet.formats.bands import Bands, are_numbered
from hsinet.formats.numbers import HUGE
from hsinet.imaging.regions import COLOURS
from hsinet.report.page import Mark, Page, PageTable, Part, Section, Verdict
from hsinet.report.plot import BLUE, GREY, Plot, drawing, legend_above, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COLOURED = len(COLOURS)  # groups
_MOST_LINES = 100
_MOST_POINTS = 5000  # of a plot; the odd scans come first
_MOST_LINE_POINTS = 500
_MOST_LISTED = 1000
_MOST_DRAWN_ODD = 6


@dataclass(frozen=True, eq=False)
class Grouping:
    """The groups that are compared."""

    header: str | None  # None if all rows make one group
    names: np.ndarray  # (groups,)
    codes: np.ndarray  # (rows,) into the names

    @property
    def is_coloured(self) -> bool:
        return 1 < len(self.names) <= _MOST_COLOURED


def inspection_answer(
    overviews: Sequence[Overview], grouping: Grouping, samples: pd.DataFrame, outliers: pd.DataFrame
) -> list[str]:
    """The decision, then what else was seen. ``samples`` has each row's ``id``."""
    ids = samples["id"].array
    scanned = np.any([overview.scanned for overview in overviews], 0)
    paragraphs = []
    has_copies = False
    for overview in overviews:
        spectra = f"{overview.tissue} spectra".strip()
        scans, odd = (np.bincount(grouping.codes, rows) for rows in (overview.scanned, overview.odd))
        if grouping.header and (apart := (odd > scans / 2) & (odd >= 3)).any():
            paragraphs.append(
                f"Most {spectra} of {some(grouping.names[apart], 4)} are odd. That may be another material, or a "
                "change in the instrument."
            )
        if np.isfinite(share := overview.share_between_groups):
            paragraphs.append(
                f"{grouping.header!r} explains {share:.0%} of the variation among the ordinary {spectra}."
            )
        if copies := [pair for pair in overview.copies() if ids[pair[0]] != ids[pair[1]]]:
            has_copies = True
            first, second = copies[0]
            paragraphs.append(
                f"Exact copies of another sample's {spectra}: {len(copies):,}. For example, {ids[first]!r} equals "
                f"{ids[second]!r}."
            )
    if not scanned.all():
        paragraphs.append(f"Rows without a spectrum: {(~scanned).sum():,} ({some(ids[~scanned], 4)}).")
    return [_verdict(overviews, int(scanned.sum()), outliers, has_copies), *paragraphs]


def _verdict(overviews: Sequence[Overview], scans: int, outliers: pd.DataFrame, has_copies: bool) -> Verdict:
    odd = outliers.drop_duplicates("row")
    is_faulty = odd["distance"].isna()
    too_few = ""
    if all(np.isnan(overview.distances).all() for overview in overviews):
        too_few = f"With under {LEAST_SAMPLES} sound samples, they are not compared with each other."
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
            "None has a clear fault, and none is unlike the others.",
        )
    reasons = [f"{row.id!r}: {row.reason}." for row in odd[is_faulty].head(3).itertuples()]
    if is_faulty.sum() > 3:
        reasons.append(f"Others with such a fault: {is_faulty.sum() - 3:,}.")
    if not is_faulty.all():
        reasons.append(f"Unlike the others: {some(odd['id'][~is_faulty], 5)}. A rare sample may be right.")
    if is_faulty.any():
        decision = f"Correct or repeat {is_faulty.sum():,} of {scans:,} scans"
        decision += "." if is_faulty.all() else f", and check {(~is_faulty).sum():,} more."
        return Verdict(Mark.NO, decision, *reasons, too_few)
    return Verdict(Mark.LIMITED, f"Check {len(odd):,} of {scans:,} scans before you use them.", *reasons)


def group_table(overviews: Sequence[Overview], grouping: Grouping) -> pd.DataFrame:
    """The counts of each group's scans and of its odd ones."""
    table = pd.DataFrame({grouping.header or "group": grouping.names})
    for name, masks in (("scans", [o.scanned for o in overviews]), ("odd", [o.odd for o in overviews])):
        counts = np.bincount(grouping.codes[np.any(masks, 0)], minlength=len(table))
        table.insert(table.shape[1], name, counts, allow_duplicates=True)
    return table


def inspection_page(
    overviews: Sequence[Overview],
    grouping: Grouping,
    samples: pd.DataFrame,
    outliers: pd.DataFrame,
    answer: Sequence[str],
    notes: Sequence[str],
) -> Page:
    if grouping.header is None:
        samples = samples.drop(columns="group")
    odd_parts: list[Part] = [_odd_spectra(overview, samples) for overview in overviews if overview.odd.any()]
    odd_parts += [
        _distances(overview, samples) for overview in overviews if np.isfinite(overview.distances).any()
    ]
    if len(outliers):
        columns = ["id", "reason", "distance", *["group"] * bool(grouping.header), "tissue", "row"]
        shown = outliers.head(_MOST_LISTED).filter(columns).astype(object).fillna("")
        odd_parts.append(PageTable(shown, "outliers", download=outliers))
    if len(outliers) > _MOST_LISTED:
        odd_parts.append(f"The table has the worst {_MOST_LISTED:,}, and its download all {len(outliers):,}.")

    usable = [overview for overview in overviews if overview.ordinary.any()]
    by_group: list[Part] = [_mean_spectra(overview, grouping) for overview in usable]
    if grouping.header:
        by_group.append(PageTable(group_table(overviews, grouping), "groups"))
    components = [
        plot
        for overview in usable
        if len(overview.shares) > 1
        for plot in (_scores(overview, grouping, samples), _loadings(overview))
    ]
    sections = [
        Section(f"Spectra by {grouping.header}" if grouping.header else "Spectra", by_group),
        Section("Principal components", components),
    ]
    sections.insert(0 if len(outliers) else 2, Section("Odd scans", odd_parts))
    return Page("A look at the spectra", answer, [section for section in sections if section.parts], notes)


def _named(overview: Overview, words: str) -> str:
    return f"{overview.tissue} {words}".strip()


def _caption(overview: Overview, text: str) -> str:
    return f"{overview.tissue.capitalize()}. {text}" if overview.tissue else text


def _line_data(bands: Bands, lines: np.ndarray, names: Sequence[str]) -> pd.DataFrame:
    """A row for each band, or for evenly spaced ones if there are many, and a column for each of the lines."""
    frame = pd.DataFrame(
        np.column_stack([bands.wavelengths, lines.T.clip(-HUGE, HUGE)]), columns=["wavelength", *names]
    )
    return frame.iloc[:: len(bands) // _MOST_LINE_POINTS + 1]


def _broken(bands: Bands, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The x (points,) and y (points, lines) to draw, with a break where bands are left out."""
    holes = bands.holes
    return np.insert(bands.wavelengths, holes, np.nan), np.insert(lines.T, holes, np.nan, axis=0)


def _label_spectral_axes(axes: "Axes", bands: Bands, label: str) -> None:
    axes.set(xlabel="band" if are_numbered(bands.wavelengths) else "wavelength (nm)", ylabel=label)


def _legend(axes: "Axes", handles: Sequence[object], names: Sequence[str]) -> None:
    """Names are passed with their handles, as Matplotlib would hide one that starts with an underscore."""
    longest = max(map(len, names))
    legend_above(axes, handles, [shortened(name, 20) for name in names], columns=2 if longest > 9 else 3)


def _usual_range(overview: Overview) -> np.ndarray:
    """(2, bands) what 95% of the ordinary scans stay within."""
    rows = np.flatnonzero(overview.ordinary)
    return np.quantile(overview.spectra[rows[:: len(rows) // 1000 + 1]], [0.025, 0.975], axis=0)


def _within_reach(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """The values, with far ones moved to the plot's edge. A code such as 65535 would squeeze all others together."""
    margin = np.ptp(usual) / 2
    return values.clip(usual.min() - margin, usual.max() + margin)


def _shade(axes: "Axes", bands: Bands, limits: np.ndarray) -> None:
    x, y = _broken(bands, limits)
    axes.fill_between(x, *y.T, color=GREY, alpha=0.2, linewidth=0)


def _mean_spectra(overview: Overview, grouping: Grouping) -> Plot:
    drawn = np.sort(np.argsort(-overview.counts, kind="stable")[:_MOST_LINES])
    names = grouping.names[drawn].tolist()
    caption = "Each group's mean spectrum" if grouping.header else "The mean spectrum"
    if len(drawn) < len(grouping.names):
        caption = f"The mean spectra of the {_MOST_LINES} largest groups"
    caption = _caption(overview, f"{caption}. The grey area holds 95% of the ordinary scans.")
    data = _line_data(overview.bands, overview.means[drawn], names)
    plot = Plot(_named(overview, "mean spectra"), caption, data, wide=True)
    with drawing(plot, height=4) as axes:
        _shade(axes, overview.bands, _usual_range(overview))
        if len(drawn) > _MOST_COLOURED:
            some_bands = slice(None, None, len(overview.bands) // _MOST_LINE_POINTS + 1)
            lines = _broken(overview.bands[some_bands], overview.means[drawn, some_bands])
            axes.plot(*lines, color=BLUE, linewidth=0.6, alpha=0.5)
        else:
            lines = _broken(overview.bands, overview.means[drawn])
            handles = axes.plot(
                *lines, "o-" if len(overview.bands) < 30 else "-", linewidth=1.2, markersize=3
            )
            if grouping.header:
                _legend(axes, handles, names)
        _label_spectral_axes(axes, overview.bands, "value")
    return plot


def _odd_spectra(overview: Overview, samples: pd.DataFrame) -> Plot:
    rows = np.flatnonzero(overview.odd)
    rows = rows[
        np.argsort(-np.nan_to_num(overview.distances[2, rows], nan=1e300), kind="stable")[:_MOST_DRAWN_ODD]
    ]
    names = samples["id"].iloc[rows].tolist()
    spectra = np.where(np.isfinite(overview.spectra[rows]), overview.spectra[rows], np.nan)
    caption = "The oddest scans. The grey area holds 95% of the ordinary ones."
    plot = Plot(
        _named(overview, "odd spectra"),
        _caption(overview, caption),
        _line_data(overview.bands, spectra, names),
    )
    with drawing(plot, height=3.8) as axes:
        if overview.ordinary.any():
            usual = _usual_range(overview)
            _shade(axes, overview.bands, usual)
            spectra = _within_reach(spectra, usual)
            if not np.array_equal(spectra, overview.spectra[rows], equal_nan=True):
                plot.caption += " Values far outside are cut off."
        _legend(axes, axes.plot(*_broken(overview.bands, spectra), linewidth=1), names)
        _label_spectral_axes(axes, overview.bands, "value")
    return plot


def _drawn_rows(overview: Overview, has_point: np.ndarray) -> tuple[np.ndarray, str]:
    """The rows to draw, with the odd ones among them, and a sentence if they are not all."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(has_point))
    if len(rows) <= _MOST_POINTS:
        return np.sort(rows), ""
    odd = rows[overview.odd[rows]][: _MOST_POINTS // 5]
    drawn = np.r_[odd, rows[~overview.odd[rows]][: _MOST_POINTS - len(odd)]]
    return np.sort(drawn), f" Of {len(rows):,} scans, {len(drawn):,} are drawn."


def _distances(overview: Overview, samples: pd.DataFrame) -> Plot:
    rows, remark = _drawn_rows(overview, np.isfinite(overview.distances[2]))
    data = samples.iloc[rows].assign(distance=overview.distances[2, rows].clip(1e-3))
    caption = f"Each scan's distance from the others, in the table's order. Above the line it is odd.{remark}"
    plot = Plot(_named(overview, "distances"), _caption(overview, caption), data)
    plot.name_points(data["row"], data["distance"])
    with drawing(plot, height=3.8) as axes:
        odd = overview.odd[rows]
        axes.plot(data["row"][~odd], data["distance"][~odd], "o", color=BLUE, **_dots(len(rows)))
        axes.plot(data["row"][odd], data["distance"][odd], "kx")
        axes.axhline(1, color=GREY, linewidth=1)
        axes.locator_params("x", integer=True, nbins=5)
        axes.set(xlabel="row", ylabel="distance / limit", yscale="log")
    return plot


def _scores(overview: Overview, grouping: Grouping, samples: pd.DataFrame) -> Plot:
    has_point = overview.scanned.copy()
    has_point[list(overview.faults)] = False
    rows, remark = _drawn_rows(overview, has_point)
    x, y = overview.scores[rows, :2].T
    odd = overview.odd[rows]
    places = [_within_reach(values, values[~odd]) for values in (x, y)]
    caption = "Each point is a scan, and near points have similar spectra."
    caption += " A cross is an odd scan; a far one is drawn at the edge." * bool(odd.any()) + remark
    plot = Plot(
        _named(overview, "scores"), _caption(overview, caption), samples.iloc[rows].assign(PC1=x, PC2=y)
    )
    plot.name_points(*places)
    with drawing(plot, height=4) as axes:
        codes = grouping.codes[rows] if grouping.is_coloured else np.zeros(len(rows), int)
        handles = []
        for code in range(len(grouping.names) if grouping.is_coloured else 1):
            handles += axes.plot(
                *(values[~odd & (codes == code)] for values in places), "o", **_dots(len(rows))
            )
        axes.plot(*(values[odd] for values in places), "kx")
        if grouping.is_coloured:
            _legend(axes, handles, grouping.names.tolist())
        axes.set(xlabel=f"PC1 ({overview.shares[0]:.0%})", ylabel=f"PC2 ({overview.shares[1]:.0%})")
    return plot


def _loadings(overview: Overview) -> Plot:
    loadings = overview.loadings.T[:3]
    names = [f"PC{place}" for place in range(1, len(loadings) + 1)]
    caption = _caption(overview, "The bands that make each component of the centred spectra.")
    plot = Plot(_named(overview, "loadings"), caption, _line_data(overview.bands, loadings, names))
    with drawing(plot, height=4) as axes:
        _legend(axes, axes.plot(*_broken(overview.bands, loadings), linewidth=1), names)
        axes.axhline(0, color=GREY, linewidth=0.8)
        _label_spectral_axes(axes, overview.bands, "loading")
    return plot


def _dots(count: int) -> dict[str, Any]:
    return {"markersize": 5 if count < 500 else 3, "markeredgewidth": 0, "alpha": 0.75}
