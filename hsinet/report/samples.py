"""The parts of a report that show single samples: plots of their errors, and the list of suspect samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hsinet.errors import first_few
from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.suspects import LAB_VALUE, SCAN, error_limit
from hsinet.report.page import DETAILED_TARGETS, PageTable, Section
from hsinet.report.plot import (
    BLUE,
    GREY,
    ORANGE,
    PINK,
    Plot,
    draw_plot,
    label_points,
    legend_above,
    shorten_name,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED_POINTS = 60_000  # points with a tooltip on one page; each takes about 60 bytes
_MOST_NAMED_IN_A_PLOT = 10_000
_MOST_LISTED = 1000  # suspects of each kind
_MOST_NUMBERED = 10  # suspects of each kind, in a plot
_MOST_PLOTS = 4
_HEADERS = {"error_in_sd": "error in SDs", "t2": "T² / limit", "q": "Q / limit", "suspect": "in doubt"}


def suspects_sentence(outliers: pd.DataFrame) -> list[str]:
    """A list with one paragraph that names the samples whose lab value or scan looks wrong. Empty for none."""
    words = []
    for kind, advice in ((LAB_VALUE, "Check the lab value of"), (SCAN, "Check the scan of")):
        ids = outliers.loc[outliers["suspect"] == kind, "id"].unique()
        if len(ids):
            words.append(f"{advice} {first_few(ids, most=4)}.")
    if not words:
        return []
    return [" ".join([*words, "These samples are included in all scores, and outliers.csv lists them."])]


@dataclass(frozen=True, eq=False)
class Samples:
    """The samples of a table, with their names and outlier diagnoses. It draws the plots that name samples."""

    ids: np.ndarray  # (samples,) the name of each sample
    rows: np.ndarray  # (samples,) as in the column ``row`` of the outliers
    diagnoses: Sequence[pd.DataFrame]  # one for each target, as evaluation.suspects.diagnose gives them
    outliers: pd.DataFrame  # as outliers.csv

    def observed_predicted(self, held: HeldOut) -> Plot:
        """A scatter plot of the predicted against the observed values of one target, with the suspects marked."""
        averaged = ", averaged over the repeats" if len(np.unique(held.repeat)) > 1 else ""
        points = pd.DataFrame({"observed": held.observed, "predicted": held.predicted})
        points = points.groupby(held.rows).mean().assign(suspect=self._suspect_kinds(held.target))
        plot = self._plot_with_names(
            f"{held.target} observed predicted",
            f"Each point is a held-out row{averaged}. A perfect model lies on the line.",
            points,
            (points["observed"], points["predicted"]),
            (points["predicted"] - points["observed"]).abs(),
        )
        with draw_plot(plot) as axes:
            _draw_points(axes, points["observed"], points["predicted"], points["suspect"])
            axes.axline((held.observed.mean(),) * 2, slope=1, color=GREY, linewidth=1)
            axes.set_xlabel(f"observed {shorten_name(held.target, 32)}")
            axes.set_ylabel(f"predicted {shorten_name(held.target, 24)}")
        return plot

    def errors_in_order(self, held: HeldOut, half_width: float, level: float) -> Plot:
        """A plot of each row's prediction error, in the order of the table.

        ``held`` must have one prediction for each row. The shaded band is ± ``half_width``, the prediction interval
        whose confidence is ``level``.
        """
        points = pd.DataFrame({"row": held.rows + 1, "error": held.predicted - held.observed}, held.rows)
        points["suspect"] = self._suspect_kinds(held.target)
        plot = self._plot_with_names(
            f"{held.target} errors",
            f"Errors in the table's order, to show any drift. The grey band should contain {level:.0%} of them.",
            points,
            (points["row"], points["error"]),
            points["error"].abs(),
        )
        with draw_plot(plot) as axes:
            axes.axhspan(-half_width, half_width, color=GREY, alpha=0.15, linewidth=0)
            axes.axhline(0, color=GREY, linewidth=1)
            _draw_points(axes, points["row"], points["error"], points["suspect"])
            axes.locator_params("x", integer=True)
            axes.set(xlabel="row", ylabel="predicted minus observed")
        return plot

    def suspects_section(self) -> Section:
        """The report's section on suspect samples: advice, a plot for each of the first targets, and a table."""
        if self.outliers.empty:
            return Section("Suspect samples", ["No lab value or scan looks wrong."])
        advice = (
            "A lab value is in doubt if the spectrum is ordinary but the prediction is far from that value. Look for "
            "a typing error or swapped samples, or assay the sample again. A scan is in doubt if it is unlike the "
            "others, or if only another scan of the sample agrees with the lab. Scan that sample again. Remove a row "
            "only if you find the cause, because a rare sample can be correct."
        )
        listed = self.outliers.groupby("suspect").head(_MOST_LISTED).dropna(axis=1, how="all")
        if len(listed) < len(self.outliers):
            advice += (
                f" The table has the worst {len(listed):,}, and outliers.csv has all {len(self.outliers):,}."
            )
        shown = listed.drop(columns=["row", "group", "distance"], errors="ignore").astype(object).fillna("")
        shown.insert(1, "no.", listed.index + 1)
        table = PageTable(
            shown.rename(columns=_HEADERS), "outliers", filters=["target", "in doubt"], download=self.outliers
        )
        plotted = [frame for frame in self.diagnoses if frame["target"].iloc[0] in set(listed["target"])]
        return Section("Suspect samples", [advice, *map(self._suspects_plot, plotted[:_MOST_PLOTS]), table])

    def _suspect_numbers(self, frame: pd.DataFrame) -> dict[int, str]:
        """The labels of one target's worst suspects, which are the samples whose lab value or scan looks wrong.

        ``frame`` has a row for each sample. The result maps a position in ``frame`` to the sample's number in the
        report's table of suspects.
        """
        listed = self.outliers.assign(number=self.outliers.index + 1)
        listed = listed[(listed["target"] == frame["target"].iloc[0]) | (listed["suspect"] == SCAN)]
        listed = listed.groupby("suspect").head(_MOST_NUMBERED)
        numbers = dict(zip(listed["row"], listed["number"].astype(str), strict=True))
        rows = self.rows[frame.index]
        return {int(place): numbers[rows[place]] for place in np.flatnonzero(np.isin(rows, list(numbers)))}

    def _suspect_kinds(self, target: str) -> pd.Series:
        """For each sample, what looks wrong for this target: the lab value, the scan, or nothing (an empty text)."""
        return next(frame["suspect"] for frame in self.diagnoses if frame["target"].iloc[0] == target)

    def _plot_with_names(
        self, name: str, caption: str, points: pd.DataFrame, at: tuple[pd.Series, pd.Series], size: pd.Series
    ) -> Plot:
        """An undrawn plot whose points show the sample's name as a tooltip.

        ``points`` has the tooltips' values, indexed by sample position, and ``at`` has their x and y. If there are too
        many points, only the suspects and the points with the greatest ``size`` get a tooltip.
        """
        # The page's limit on tooltips is shared among its plots, at two plots for each target.
        plots = 2 * min(len(self.diagnoses), DETAILED_TARGETS)
        most = min(_MOST_NAMED_IN_A_PLOT, _MOST_NAMED_POINTS // plots)
        named = points.index
        if len(points) > most:
            named = size.mask(points["suspect"] != "", np.inf).nlargest(most).index.sort_values()
            caption += f" Only the {most:,} most extreme points have names, and are in the CSV."
        data = points.loc[named].rename(columns=_HEADERS)
        data.insert(0, "sample", self.ids[named])
        plot = Plot(name, caption, data)
        plot.name_points(at[0][named], at[1][named])
        return plot

    def _suspects_plot(self, frame: pd.DataFrame) -> Plot:
        """The outlier plot for one target: each sample's error against its spectral distance, or else Q against T².

        ``frame`` has a row for each sample. Q and T² are used if a suspect sample has no standardised error, as for
        classes.
        """
        target = frame["target"].iloc[0]
        errors = frame["error_in_sd"]
        doubtful = frame["suspect"] != ""
        by_error = errors.notna().any() and errors[doubtful].notna().all()
        x = frame["distance" if by_error else "t2"].clip(1e-3)
        y = errors if by_error else frame["q"].clip(1e-3)
        limit = error_limit(errors.count())
        size = np.fmax(errors.abs() / limit, frame["distance"])
        points = frame[["distance", "error_in_sd", "suspect"] if by_error else ["t2", "q", "suspect"]]
        caption = f"Suspects for {target}. The dashed lines are the limits. The numbers refer to the table."
        plot = self._plot_with_names(f"{target} suspects", caption, points, (x, y), size)
        with draw_plot(plot) as axes:
            _draw_points(axes, x, y, frame["suspect"])
            for height in (-limit, limit) if by_error else (1,):
                axes.axhline(height, color=GREY, linewidth=0.8, linestyle="--")
            axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
            axes.set(xscale="log", yscale="linear" if by_error else "log")
            axes.set_xlabel("distance of the spectrum" if by_error else "T² over its limit")
            axes.set_ylabel(
                f"error of {shorten_name(target, 18)}, in SDs" if by_error else "Q over its limit"
            )
            axes.margins(0.1)
            label_points(axes, np.column_stack([x, y]), self._suspect_numbers(frame))
        return plot


def _draw_points(axes: "Axes", x: pd.Series, y: pd.Series, suspect_kinds: pd.Series) -> None:
    """Draw the ordinary samples in blue, and the suspect ones over them in a colour for each kind."""
    ordinary = ~suspect_kinds.isin([LAB_VALUE, SCAN])
    faint: dict[str, Any] = (
        {"markersize": 4, "alpha": 0.6} if len(x) < 1000 else {"markersize": 2, "alpha": 0.25}
    )
    axes.plot(x[ordinary], y[ordinary], "o", color=BLUE, markeredgewidth=0, **faint)
    for kind, colour, marker in ((LAB_VALUE, ORANGE, "o"), (SCAN, PINK, "s")):
        rows = suspect_kinds == kind
        if rows.any():
            size = faint["markersize"] + 1
            axes.plot(x[rows], y[rows], marker, color=colour, markersize=size, label=f"doubtful {kind}")
    if not ordinary.all():
        legend_above(axes)
