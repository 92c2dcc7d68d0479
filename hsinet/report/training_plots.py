"""The plots of a model's validation."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd

from hsinet.evaluation.held_out import HeldOut
from hsinet.formats.bands import Bands
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, drawing

_MOST_LABELS = 20
_MOST_CURVES = 12


def observed_predicted(held: HeldOut) -> Plot:
    averaged = ", averaged over the repeats" if len(np.unique(held.repeat)) > 1 else ""
    plot = Plot(f"Each point is a held-out row{averaged}. A perfect model lies on the line.")
    points = pd.DataFrame({"observed": held.observed, "predicted": held.predicted}).groupby(held.rows).mean()
    with drawing(plot) as axes:
        size, alpha = (4, 0.65) if len(points) < 1000 else (2, 0.25)
        axes.plot(
            points["observed"], points["predicted"], "o", markersize=size, alpha=alpha, markeredgewidth=0
        )
        axes.axline((held.observed.mean(),) * 2, slope=1, color=GREY, linewidth=1)
        axes.set(xlabel=f"observed {short(held.target, 32)}", ylabel=f"predicted {short(held.target, 26)}")
    return plot


def errors_in_order(held: HeldOut, half_width: float, level: float) -> Plot:
    plot = Plot(
        f"Errors in the table's order, which shows any drift. The band should hold {level:.0%} of them."
    )
    with drawing(plot) as axes:
        axes.axhspan(-half_width, half_width, color=GREY, alpha=0.15, linewidth=0)
        axes.axhline(0, color=GREY, linewidth=1)
        size = 4 if len(held.rows) < 1000 else 2
        axes.plot(
            held.rows + 1, held.predicted - held.observed, "o", markersize=size, alpha=0.65, markeredgewidth=0
        )
        axes.locator_params("x", integer=True)
        axes.set(xlabel="row", ylabel="predicted less observed")
    return plot


def confusion(held: HeldOut) -> Plot:
    matrix = held.confusion()
    count, shares = len(matrix), matrix / matrix.sum(1, keepdims=True).clip(1)
    plot = Plot(
        "Confusion matrix of held-out rows, shaded by the share of each observed class.", wide=count > 8
    )
    with drawing(plot, 7 if plot.wide else 3.4) as axes:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        ticks = range(0, count, math.ceil(count / 35))
        names = [short(held.classes[tick]) for tick in ticks]
        axes.set_xticks(ticks, names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(ticks, names)
        axes.set(xlabel="predicted", ylabel="observed")
        for (row, column), value in np.ndenumerate(matrix if count <= _MOST_LABELS else []):
            axes.text(
                column, row, value, ha="center", va="center", color="w" if shares[row, column] > 0.55 else "k"
            )
    return plot


def error_by_group(held: HeldOut, column: str, groups: np.ndarray) -> Plot:
    """``groups`` names each entry's group."""
    errors = pd.DataFrame({"model": held.loss, "guess": held.baseline.loss}).groupby(groups).mean()
    errors = (100 * errors if held.classes else errors**0.5).sort_values("model")
    few = len(errors) <= _MOST_LABELS
    worst = ", ".join(short(name) for name in errors.index[:-6:-1])
    plot = Plot(
        f"Held-out error for each {column}. The line is the model's median."
        + ("" if few else f" Of the {len(errors):,}, it is worst for {worst}.")
    )
    with drawing(plot) as axes:
        if few:
            places = np.arange(len(errors))
            axes.barh(places, errors["model"], label="model")
            axes.plot(errors["guess"], places, "D", color=ORANGE, markersize=4, label="a guess")
            axes.set_yticks(places, [short(name) for name in errors.index], fontsize=8)
        else:
            bins = np.linspace(0, errors.max(axis=None) or 1, 21).tolist()
            axes.hist(errors["model"], bins, label="model")
            axes.hist(errors["guess"], bins, histtype="step", color=ORANGE, linewidth=1.5, label="a guess")
            axes.locator_params("y", integer=True)
            axes.set_ylabel(f"number of {short(column)} groups")
        axes.axvline(errors["model"].median(), color=GREY, linewidth=1)
        axes.set_xlabel(
            "rows in the wrong class (%)" if held.classes else f"RMSE of {short(held.target, 28)}"
        )
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, borderaxespad=0)
    return plot


def error_by_components(held: HeldOut, errors: np.ndarray, chosen: int) -> Plot:
    """``errors`` is (folds and then the refit, components)."""
    plot = Plot(
        f"Error on the inner folds, for outer folds (grey) and all rows (blue). The refit uses {chosen}."
    )
    with drawing(plot) as axes:
        counts = np.arange(1, errors.shape[1] + 1)
        axes.plot(counts, errors[:-1][:_MOST_CURVES].T, color=GREY, alpha=0.4, linewidth=1)
        axes.plot(counts, errors[-1], "o-", color=BLUE, markevery=[chosen - 1])
        axes.locator_params("x", integer=True)
        axes.set(
            xlabel="PLS components",
            ylabel=f"RMSE of {'class scores' if held.classes else short(held.target)}",
        )
    return plot


def learning_curves(losses: Sequence[np.ndarray], kept: int) -> Plot:
    """``losses`` is (epochs, training and validation) for each fold and then the refit."""
    plot = Plot(f"Learning curves of the folds (faint) and of the refit, which keeps epoch {kept}.")
    with drawing(plot) as axes:
        for curve, faint in [*((fold, True) for fold in losses[:-1][:_MOST_CURVES]), (losses[-1], False)]:
            for values, colour, name in zip(
                curve.T, (BLUE, ORANGE), ("training", "inner validation"), strict=True
            ):
                if np.isfinite(values).any():
                    style = {"alpha": 0.2, "linewidth": 0.8} if faint else {"label": name}
                    axes.plot(np.arange(len(values)) + 1, values, color=colour, **style)
        axes.locator_params("x", integer=True)
        top = np.nanmax([curve[0] for curve in losses])
        axes.set(xlabel="epoch", ylabel="loss", ylim=(0, 1.2 * top or 1))
        axes.legend()
    return plot


def by_wavelength(bands: Bands, values: np.ndarray, unit: str, caption: str, line: float) -> Plot:
    plot = Plot(caption)
    with drawing(plot) as axes:
        for tissue, part in bands.tissues.items():
            nm = bands.wavelengths[part]
            holes = np.flatnonzero(np.diff(nm) > 5 * np.ptp(nm) / len(nm)) + 1
            broken = (np.insert(series, holes, np.nan) for series in (nm, values[part]))
            axes.plot(*broken, "o-" if len(nm) < 30 else "-", linewidth=1, label=tissue)
        axes.axhline(line, color=GREY, linewidth=0.8)
        axes.set(xlabel="wavelength (nm)", ylabel=textwrap.fill(unit, 36, max_lines=2))
        if len(bands.tissues) > 1:
            axes.legend()
    return plot


def short(name: str, most: int = 18) -> str:
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-(most // 2) :]}"
