"""The parts of a report in which each sample can be told from the others: plots of errors, and the suspects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hsinet.errors import some
from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.suspects import LAB_VALUE, SCAN, error_limit
from hsinet.report.page import DETAILED_TARGETS, PageTable, Section
from hsinet.report.plot import BLUE, GREY, ORANGE, PINK, Plot, drawing, label_points, legend_above, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED_POINTS = 60_000  # of a page; each takes about 60 bytes
_MOST_NAMED_IN_A_PLOT = 10_000
_MOST_LISTED = 1000  # suspects of each kind
_MOST_NUMBERED = 10  # suspects of each kind, in a plot
_MOST_PLOTS = 4
_HEADERS = {"error_in_sd": "error in SDs", "t2": "T² / limit", "q": "Q / limit", "suspect": "in doubt"}


def suspects_sentence(outliers: pd.DataFrame) -> list[str]:
    """One paragraph that names the suspects, or none."""
    words = []
    for kind, advice in ((LAB_VALUE, "Check the lab value of"), (SCAN, "Check the scan of")):
        if len(ids := outliers.loc[outliers["suspect"] == kind, "id"].unique()):
            words.append(f"{advice} {some(ids, most=4)}.")
    if not words:
        return []
    return [" ".join([*words, "Suspects count in all figures, and outliers.csv lists them."])]


@dataclass(frozen=True, eq=False)
class Samples:
    """A table's samples, as a report shows them."""

    ids: np.ndarray  # (samples,) what the lab calls each
    rows: np.ndarray  # (samples,) as in the column ``row`` of the outliers
    diagnoses: Sequence[pd.DataFrame]  # one for each target, as evaluation.suspects.diagnose gives them
    outliers: pd.DataFrame  # as outliers.csv

    def observed_predicted(self, held: HeldOut) -> Plot:
        averaged = ", averaged over the repeats" if len(np.unique(held.repeat)) > 1 else ""
        points = pd.DataFrame({"observed": held.observed, "predicted": held.predicted})
        points = points.groupby(held.rows).mean().assign(suspect=self._doubts(held.target))
        plot = self._plot(
            f"{held.target} observed predicted",
            f"Each point is a held-out row{averaged}. A perfect model lies on the line.",
            points,
            (points["observed"], points["predicted"]),
            (points["predicted"] - points["observed"]).abs(),
        )
        with drawing(plot) as axes:
            _draw_points(axes, points["observed"], points["predicted"], points["suspect"])
            axes.axline((held.observed.mean(),) * 2, slope=1, color=GREY, linewidth=1)
            axes.set_xlabel(f"observed {shortened(held.target, 32)}")
            axes.set_ylabel(f"predicted {shortened(held.target, 24)}")
        return plot

    def errors_in_order(self, held: HeldOut, half_width: float, level: float) -> Plot:
        """For predictions that have one entry for each row. ``half_width`` is that of the intervals at ``level``."""
        points = pd.DataFrame({"row": held.rows + 1, "error": held.predicted - held.observed}, held.rows)
        points["suspect"] = self._doubts(held.target)
        plot = self._plot(
            f"{held.target} errors",
            f"Errors in the table's order, which shows any drift. The band should hold {level:.0%} of them.",
            points,
            (points["row"], points["error"]),
            points["error"].abs(),
        )
        with drawing(plot) as axes:
            axes.axhspan(-half_width, half_width, color=GREY, alpha=0.15, linewidth=0)
            axes.axhline(0, color=GREY, linewidth=1)
            _draw_points(axes, points["row"], points["error"], points["suspect"])
            axes.locator_params("x", integer=True)
            axes.set(xlabel="row", ylabel="predicted less observed")
        return plot

    def suspects_section(self) -> Section:
        """The advice, a plot for each of the first targets that have suspects, and the list."""
        if self.outliers.empty:
            return Section("Suspect samples", ["No lab value or scan stands out."])
        advice = (
            "A lab value is in doubt where the spectrum is ordinary and the prediction far off: look for a typing "
            "error or a swap, or assay it again. A scan is in doubt where it is unlike the others, or where another "
            "scan of the sample agrees with the lab: scan it again. Remove a row only for a reason; a rare sample may "
            "be right."
        )
        listed = self.outliers.groupby("suspect").head(_MOST_LISTED).dropna(axis=1, how="all")
        if len(listed) < len(self.outliers):
            advice += (
                f" The table has the worst {len(listed):,}, and outliers.csv all {len(self.outliers):,}."
            )
        shown = listed.drop(columns=["row", "group", "distance"], errors="ignore").astype(object).fillna("")
        shown.insert(1, "no.", listed.index + 1)
        table = PageTable(
            shown.rename(columns=_HEADERS), "outliers", filters=["target", "in doubt"], download=self.outliers
        )
        plotted = [frame for frame in self.diagnoses if frame["target"].iloc[0] in set(listed["target"])]
        return Section("Suspect samples", [advice, *map(self._suspects_plot, plotted[:_MOST_PLOTS]), table])

    def _numbers(self, frame: pd.DataFrame) -> dict[int, str]:
        """The first suspects' numbers in the table, by their places in a target's diagnosis."""
        listed = self.outliers.assign(number=self.outliers.index + 1)
        listed = listed[(listed["target"] == frame["target"].iloc[0]) | (listed["suspect"] == SCAN)]
        listed = listed.groupby("suspect").head(_MOST_NUMBERED)
        numbers = dict(zip(listed["row"], listed["number"].astype(str), strict=True))
        rows = self.rows[frame.index]
        return {int(place): numbers[rows[place]] for place in np.flatnonzero(np.isin(rows, list(numbers)))}

    def _doubts(self, target: str) -> pd.Series:
        """By each sample's position, what is in doubt about it; or an empty text."""
        return next(frame["suspect"] for frame in self.diagnoses if frame["target"].iloc[0] == target)

    def _plot(
        self, name: str, caption: str, points: pd.DataFrame, at: tuple[pd.Series, pd.Series], size: pd.Series
    ) -> Plot:
        """A plot whose ``points``, indexed by the samples' positions, have names. ``at`` is their x and y.

        Of very many, the suspects and those of the greatest ``size`` have names: the others hide one another.
        """
        plots = 2 * min(len(self.diagnoses), DETAILED_TARGETS)
        most = min(_MOST_NAMED_IN_A_PLOT, _MOST_NAMED_POINTS // plots)
        named = points.index
        if len(points) > most:
            named = size.mask(points["suspect"] != "", np.inf).nlargest(most).index.sort_values()
            caption += f" Only the {most:,} that lie farthest out have names, and are in the CSV."
        data = points.loc[named].rename(columns=_HEADERS)
        data.insert(0, "sample", self.ids[named])
        plot = Plot(name, caption, data)
        plot.name_points(at[0][named], at[1][named])
        return plot

    def _suspects_plot(self, frame: pd.DataFrame) -> Plot:
        """Errors against distances or, where some rows have no error in SDs, Q against T²."""
        target = frame["target"].iloc[0]
        errors = frame["error_in_sd"]
        doubtful = frame["suspect"] != ""
        by_error = errors.notna().any() and errors[doubtful].notna().all()
        x = frame["distance" if by_error else "t2"].clip(1e-3)
        y = errors if by_error else frame["q"].clip(1e-3)
        limit = error_limit(errors.count())
        size = np.fmax(errors.abs() / limit, frame["distance"])
        points = frame[["distance", "error_in_sd", "suspect"] if by_error else ["t2", "q", "suspect"]]
        caption = (
            f"Suspects for {target}. The dashed lines are the limits, and the numbers those of the table."
        )
        plot = self._plot(f"{target} suspects", caption, points, (x, y), size)
        with drawing(plot) as axes:
            _draw_points(axes, x, y, frame["suspect"])
            for height in (-limit, limit) if by_error else (1,):
                axes.axhline(height, color=GREY, linewidth=0.8, linestyle="--")
            axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
            axes.set(xscale="log", yscale="linear" if by_error else "log")
            axes.set_xlabel("distance of the spectrum" if by_error else "T² over its limit")
            axes.set_ylabel(f"error of {shortened(target, 18)}, in SDs" if by_error else "Q over its limit")
            axes.margins(0.1)
            label_points(axes, np.column_stack([x, y]), self._numbers(frame))
        return plot


def _draw_points(axes: "Axes", x: pd.Series, y: pd.Series, doubts: pd.Series) -> None:
    """The sound samples in blue, and the suspects over them."""
    sound = ~doubts.isin([LAB_VALUE, SCAN])
    faint: dict[str, Any] = (
        {"markersize": 4, "alpha": 0.6} if len(x) < 1000 else {"markersize": 2, "alpha": 0.25}
    )
    axes.plot(x[sound], y[sound], "o", color=BLUE, markeredgewidth=0, **faint)
    for kind, colour, marker in ((LAB_VALUE, ORANGE, "o"), (SCAN, PINK, "s")):
        if (rows := doubts == kind).any():
            size = faint["markersize"] + 1
            axes.plot(x[rows], y[rows], marker, color=colour, markersize=size, label=f"doubtful {kind}")
    if not sound.all():
        legend_above(axes)
