"""The part of a report that names doubtful lab values and scans."""

import numpy as np
import pandas as pd

from hsinet.calibration.suspects import LAB_VALUE, SCAN, error_limit
from hsinet.errors import some
from hsinet.report.page import Section
from hsinet.report.plot import BLUE, GREY, ORANGE, PINK, Plot, drawing
from hsinet.report.training_plots import short

_MOST_LISTED, _MOST_LABELS, _MOST_PLOTS = 15, 5, 4
_BEHIND_LABEL = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5}
_HEADERS = {"error_in_sd": "error in SDs", "t2": "T² / limit", "q": "Q / limit", "suspect": "in doubt"}


def suspects_sentence(outliers: pd.DataFrame) -> list[str]:
    """One paragraph that names the suspects, or none."""
    words = []
    for kind, advice in ((LAB_VALUE, "Check the lab value of"), (SCAN, "Check the scan of")):
        if len(ids := outliers.loc[outliers["suspect"] == kind, "id"].unique()):
            words.append(f"{advice} {some(ids, most=4)}.")
    return [" ".join([*words, "They count in all figures; outliers.csv lists them."])] if words else []


def suspects_section(outliers: pd.DataFrame, diagnoses: list[pd.DataFrame], ids: np.ndarray) -> Section:
    """``diagnoses`` has a frame for each target, and ``ids`` names the samples. Targets with suspects are plotted."""
    if outliers.empty:
        return Section("Suspect samples", ["No lab value or scan stands out."])
    advice = (
        "A lab value is in doubt where the spectrum is ordinary and the prediction far off: look for a typing error "
        "or a swap, or assay it again. A scan is in doubt where it is unlike the others, or where another scan of the "
        "sample agrees with the lab: scan it again. Remove a row only for a reason; a rare sample may be right."
    )
    shown = outliers.groupby("suspect").head(_MOST_LISTED).drop(columns=["row", "group", "distance"])
    plotted = [frame for frame in diagnoses if frame["target"].iloc[0] in set(outliers["target"])]
    plots = [_plot(frame, ids) for frame in plotted[:_MOST_PLOTS]]
    return Section(
        "Suspect samples", [advice, *plots, shown.astype(object).fillna("").rename(columns=_HEADERS)]
    )


def _plot(frame: pd.DataFrame, ids: np.ndarray) -> Plot:
    """Errors against distances or, where some rows have no error in SDs, Q against T²."""
    target, errors = frame["target"].iloc[0], frame["error_in_sd"]
    by_error = errors.notna().any() and errors[frame["suspect"] != ""].notna().all()
    x, y = (frame["distance"], errors) if by_error else (frame["t2"], frame["q"].clip(1e-3))
    x = x.clip(1e-3)
    plot = Plot(f"Suspects for {target}. The dashed lines are the limits.")
    with drawing(plot) as axes:
        for kind, colour, marker in (("", BLUE, "."), (LAB_VALUE, ORANGE, "o"), (SCAN, PINK, "s")):
            if (rows := frame["suspect"] == kind).any():
                style = {"label": f"doubtful {kind}"} if kind else {"alpha": 0.5, "markeredgewidth": 0}
                axes.plot(x[rows], y[rows], marker, color=colour, markersize=6, **style)
        limit = error_limit(errors.count())
        for height in (-limit, limit) if by_error else (1,):
            axes.axhline(height, color=GREY, linewidth=0.8, linestyle="--")
        axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
        axes.set(xscale="log", yscale="linear" if by_error else "log")
        axes.set_xlabel("distance of the spectrum" if by_error else "T² over its limit")
        axes.set_ylabel(f"error of {short(target)}, in SDs" if by_error else "Q over its limit")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.margins(0.08)
        axes.autoscale_view()
        size = np.fmax(errors.abs() / limit, frame["distance"])[frame["suspect"] != ""]
        worst = size.sort_values(ascending=False).groupby(frame["suspect"]).head(_MOST_LABELS)
        placed: list[np.ndarray] = []
        for row in worst.index:
            at = (axes.transData + axes.transAxes.inverted()).transform((x[row], y[row]))
            if all((np.abs(at - other) > (0.3, 0.05)).any() for other in placed):  # clear of the other labels
                placed.append(at)
                side = {"xytext": (-4, 4), "ha": "right"} if at[0] > 0.5 else {"xytext": (4, 4), "ha": "left"}
                name, point = short(str(ids[row])), (x[row], y[row])
                axes.annotate(name, point, textcoords="offset points", bbox=_BEHIND_LABEL, fontsize=8, **side)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, borderaxespad=0)
    return plot
