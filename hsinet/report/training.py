"""The report of ``train``: whether the spectra predict each target, the scores, the plots and the suspect samples.

``sweep``, ``benchmark`` and ``validate`` use parts of it.
"""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hsinet.errors import some
from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.metrics import class_accuracies
from hsinet.evaluation.suspects import LAB_VALUE, SCAN, error_limit
from hsinet.evaluation.within import Batches
from hsinet.formats.bands import Bands
from hsinet.report.page import DETAILED_TARGETS, Page, Section, cell, listed
from hsinet.report.plot import BLUE, GREY, ORANGE, PINK, Plot, drawing, shortened

_MOST_LABELS = 20
_NAME_WIDTH = 18  # letters
_MOST_CURVES = 12
_NAMED_PARTS = 5
_LAB_FIGURES = ("bias", "bias_p", "slope", "slope_p", "coverage")
_NAMES = {
    "rmse": "RMSE",
    "r2": "R²",
    "mae": "MAE",
    "rpd": "RPD",
    "rpiq": "RPIQ",
    "sep": "SEP",
    "bias_p": "p of bias",
    "slope_p": "p of slope",
    "pearson": "Pearson",
    "spearman": "Spearman",
}
_MOST_LISTED = 15
_MOST_NAMED_SUSPECTS = 5
_MOST_PLOTS = 4
_BEHIND_LABEL = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5}
_HEADERS = {"error_in_sd": "error in SDs", "t2": "T² / limit", "q": "Q / limit", "suspect": "in doubt"}
WEAK = 0.2  # an R² that is real, yet of little use


@dataclass(frozen=True)
class Finding:
    """All that the report knows of one target."""

    held: HeldOut
    column: int  # the target's place in its task
    bands: Bands
    diagnostics: Sequence[dict[str, np.ndarray]]  # of each fold, then of the refit
    sensitivity: np.ndarray | None  # (outputs, bands)
    blend: Mapping[str, float]  # the shares of the refit's parts, if it has any
    figures: Mapping[str, float]  # the scores, their tests and the coverage
    batches: Batches


def training_page(
    model: str,
    findings: Sequence[Finding],
    answer: Sequence[str],
    suspects: Section,
    group_column: str | None,
    groups: np.ndarray,
    notes: Sequence[str],
) -> Page:
    """The report on one model. ``groups`` names each sample's group."""
    held, shown = [finding.held for finding in findings], findings[:DETAILED_TARGETS]
    unseen = f"{group_column} groups" if group_column else "samples"
    method = (
        f"All figures are for {unseen} that the model never saw. {_counts(held, groups, group_column)} A guess "
        "ignores the spectra: it is the training rows' mean, or the commonest class."
    )
    if not group_column:
        method += (
            " Rows were not grouped. If samples are related, the figures flatter the model for new families."
        )
    if len(findings) > len(shown):
        method += f" The first {len(shown)} targets are shown in detail."
    sections = [Section("Scores", [summary_table(held), method])]
    sections += [Section(finding.held.target, _details(finding, group_column, groups)) for finding in shown]
    subject = held[0].target if len(held) == 1 else f"{len(held)} traits"
    return Page(f"Predicting {subject} from spectra: {model}", answer, [*sections, suspects], notes)


def verdict(held: HeldOut, batches: Batches, groups: np.ndarray, group_column: str | None) -> str:
    """A paragraph on one target. ``groups`` holds each sample's group."""
    unseen = f"new {group_column} groups" if group_column else "new samples"
    found, scores, guess = batches.verdict(held, groups), held.scores(), held.baseline.scores()
    where = f"within the same {listed(batches.names)}" if batches.names else f"for {unseen}"
    if found["vs_guess"] == "no better":
        lead = f"These spectra do not predict {held.target} {where}."
    elif found["vs_guess"] == "within noise":
        lead = f"These spectra may predict {held.target} {where}, but the gain over a guess is within noise."
    elif found.get("r2", 1) < WEAK:
        lead = f"These spectra tell little about {held.target} {where}."
    else:
        lead = f"These spectra predict {held.target} {where} better than a guess."
    if batches.names:
        of_classes = " of the class probabilities" if held.classes else ""
        overall = f"accuracy of {scores['accuracy']:.1%}" if held.classes else f"R² of {cell(scores['r2'])}"
        there = f"There, R²{of_classes} is {cell(found['r2'])} for {unseen}."
        if np.isnan(found["r2"]):
            there = "It does not vary there."
        alone = listed([f"{name} alone gives R² {batches.alone[name]:.2f}" for name in batches.names])
        return (
            f"{lead} {there} The overall {overall} also counts the differences between batches: with no "
            f"spectrum, {alone}."
        )
    if held.classes:
        return (
            f"{lead} The model is right for {scores['accuracy']:.1%} of held-out rows (kappa {cell(scores['kappa'])}); "
            f"always naming the commonest class is right for {guess['accuracy']:.1%}."
        )
    return (
        f"{lead} The typical error (RMSE) is {cell(scores['rmse'])}, against {cell(guess['rmse'])} for guessing the "
        f"mean, and R² is {cell(scores['r2'])}."
    )


def summary_table(targets: Sequence[HeldOut]) -> pd.DataFrame:
    """A row per target: its main scores, beside those of the naive guess."""
    rows = []
    for held in targets:
        scores, guess = held.scores(), held.baseline.scores()
        shown = ("accuracy", "kappa", "macro_f1") if held.classes else ("rmse", "r2", "bias")
        row = {"target": held.target, "rows": len(np.unique(held.rows))} | {
            score_name(key): scores[key] for key in shown
        }
        rows.append(row | {f"{score_name(shown[0])} of a guess": guess[shown[0]]})
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return pd.DataFrame([[row.get(key, "") for key in columns] for row in rows], columns=columns)


def score_name(score: str) -> str:
    return _NAMES.get(score, score.replace("_f1", "-F1").replace("_", " "))


def _counts(targets: Sequence[HeldOut], groups: np.ndarray, group_column: str | None) -> str:
    """How many rows and groups were really held out, for any target."""
    rows, repeat, fold = np.hstack([(held.rows, held.repeat, held.fold) for held in targets])
    rows, folds, repeats = np.unique(rows), len(np.unique(fold)), len(np.unique(repeat))
    text = f"{len(rows):,} of {len(groups):,} rows"
    if (total := len(set(groups))) < len(groups):
        text += f", from {len(set(groups[rows])):,} of {total:,} {'groups' if group_column else 'samples'},"
    times = f", {repeats} times over" if repeats > 1 else ""
    return f"{text} were held out, in {folds} {'folds' if folds > 1 else 'fold'}{times}."


def _details(
    finding: Finding, group_column: str | None, groups: np.ndarray
) -> list[str | pd.DataFrame | Plot]:
    held, last = finding.held, finding.diagnostics[-1]
    outputs = slice(None) if held.classes else slice(finding.column, finding.column + 1)
    parts: list[str | pd.DataFrame | Plot] = [_score_table(held)]
    if not held.classes:
        parts.append(pd.DataFrame([{score_name(key): finding.figures[key] for key in _LAB_FIGURES}]))
    if finding.batches.names:
        parts.append(
            f"These columns explain {held.target} without any spectrum, and spectra often show them. For the scores "
            "within one, observed and predicted values are taken as deviations from the mean of their batch."
        )
        parts.append(_within_table(held, finding.batches))
    parts += [_class_table(held), confusion(held)] if held.classes else [observed_predicted(held)]
    if group_column:
        parts.append(_error_by_group(held, group_column, groups[held.rows]))
    if "components" in last:
        *in_folds, refit = (int(fit["components"][outputs].max()) for fit in finding.diagnostics)
        span = " to ".join(map(str, dict.fromkeys([min(in_folds), max(in_folds)]))) if in_folds else ""
        elsewhere = f", and {span} in the folds" if span else ""
        parts.append(f"PLS components used: {refit} in the refit{elsewhere}.")
    if "inner_error" in last and np.isfinite(last["inner_error"]).all():
        errors = np.array([fit["inner_error"][outputs].mean(0) for fit in finding.diagnostics])
        parts.append(_error_by_components(held, errors, refit))
    if "losses" in last:
        parts.append(_learning_curves([fit["losses"] for fit in finding.diagnostics], int(last["epochs"])))
    if finding.blend:
        shares = pd.Series(finding.blend).nlargest(_NAMED_PARTS).map("{:.0%}".format)
        parts.append(
            f"The refitted model blends {len(finding.blend)} views of the spectrum. These weigh most:"
        )
        parts.append(shares.rename_axis("view").reset_index(name="weight"))
    if "out_of_bag_accuracy" in last:
        parts.append(
            f"Out of bag, the refitted forest is right for {float(last['out_of_bag_accuracy']):.1%} of rows."
        )
    if "vip" in last:
        caption = "Variable importance in projection. Bands above the line carry more than an average share."
        parts.append(
            _by_wavelength(finding.bands, np.sqrt(np.mean(last["vip"][outputs] ** 2, 0)), "VIP", caption, 1)
        )
        if not held.classes:
            caption = "The refitted model's coefficients, on the spectra after any scatter correction or derivative."
            unit = f"{held.target} per unit of signal"
            parts.append(
                _by_wavelength(finding.bands, last["coefficients"][finding.column], unit, caption, 0)
            )
    elif "importance" in last:
        caption = "How much each band matters to the refitted model."
        parts.append(
            _by_wavelength(finding.bands, last["importance"][outputs].mean(0), "importance", caption, 0)
        )
    elif finding.sensitivity is not None:
        caption = "Mean absolute gradient: how far the prediction moves when one band moves by its SD."
        unit = f"change in {'probability' if held.classes else held.target}"
        parts.append(_by_wavelength(finding.bands, finding.sensitivity[outputs].mean(0), unit, caption, 0))
    return parts


def _score_table(held: HeldOut) -> pd.DataFrame:
    rows = {"all held-out rows": held.scores()}
    if len(np.unique(held.repeat)) > 1:
        repeats = pd.DataFrame([repeat.scores() for repeat in held.by(held.repeat)])
        rows |= {"mean of repeats": repeats.mean().to_dict(), "SD of repeats": repeats.std().to_dict()}
    return pd.DataFrame(rows).T.rename(columns=score_name).rename_axis("").reset_index()


def _class_table(held: HeldOut) -> pd.DataFrame:
    over = "repeats" if len(np.unique(held.repeat)) > 1 else "folds"
    parts = held.by(held.repeat if over == "repeats" else held.fold)
    sds = pd.DataFrame([class_accuracies(part.confusion()) for part in parts]).std()
    matrix = held.confusion()
    with np.errstate(invalid="ignore"):
        f1 = 2 * matrix.diagonal() / (matrix.sum(0) + matrix.sum(1))
    accuracies = [
        f"{cell(mean)} ± {cell(sd)}" for mean, sd in zip(class_accuracies(matrix), sds, strict=True)
    ]
    return pd.DataFrame(
        {
            "class": held.classes,
            "times held out": matrix.sum(1),
            f"accuracy ± SD of {over}": accuracies,
            "F1": f1,
        }
    )


def _within_table(held: HeldOut, batches: Batches) -> pd.DataFrame:
    """A row for each column that explains the target, and one for all together."""
    rows = {name: (batches.alone[name], batches.within(held, name).scores()) for name in batches.names}
    if len(rows) > 1:
        rows["all of these"] = ("", batches.within(held).scores())  # type: ignore[assignment]
    shown = {"r2": "R² of the spectra within it"} | (
        {} if held.classes else {"rmse": "RMSE", "pearson": "Pearson"}
    )
    return pd.DataFrame(
        [[name, share, *(scores[key] for key in shown)] for name, (share, scores) in rows.items()],
        columns=["column", "R² of the column alone", *shown.values()],
    )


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
        axes.set(
            xlabel=f"observed {shortened(held.target, 32)}", ylabel=f"predicted {shortened(held.target, 26)}"
        )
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
        names = [shortened(held.classes[tick], _NAME_WIDTH) for tick in ticks]
        axes.set_xticks(ticks, names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(ticks, names)
        axes.set(xlabel="predicted", ylabel="observed")
        for (row, column), value in np.ndenumerate(matrix if count <= _MOST_LABELS else []):
            axes.text(
                column, row, value, ha="center", va="center", color="w" if shares[row, column] > 0.55 else "k"
            )
    return plot


def _error_by_group(held: HeldOut, column: str, groups: np.ndarray) -> Plot:
    """``groups`` names each entry's group."""
    errors = pd.DataFrame({"model": held.loss, "guess": held.baseline.loss}).groupby(groups).mean()
    errors = (100 * errors if held.classes else errors**0.5).sort_values("model")
    few = len(errors) <= _MOST_LABELS
    worst = ", ".join(shortened(name, _NAME_WIDTH) for name in errors.index[:-6:-1])
    plot = Plot(
        f"Held-out error for each {column}. The line is the model's median."
        + ("" if few else f" Of the {len(errors):,}, it is worst for {worst}.")
    )
    with drawing(plot) as axes:
        if few:
            places = np.arange(len(errors))
            axes.barh(places, errors["model"], label="model")
            axes.plot(errors["guess"], places, "D", color=ORANGE, markersize=4, label="a guess")
            axes.set_yticks(places, [shortened(name, _NAME_WIDTH) for name in errors.index], fontsize=8)
        else:
            bins = np.linspace(0, errors.max(axis=None) or 1, 21).tolist()
            axes.hist(errors["model"], bins, label="model")
            axes.hist(errors["guess"], bins, histtype="step", color=ORANGE, linewidth=1.5, label="a guess")
            axes.locator_params("y", integer=True)
            axes.set_ylabel(f"number of {shortened(column, _NAME_WIDTH)} groups")
        axes.axvline(errors["model"].median(), color=GREY, linewidth=1)
        axes.set_xlabel(
            "rows in the wrong class (%)" if held.classes else f"RMSE of {shortened(held.target, 28)}"
        )
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, borderaxespad=0)
    return plot


def _error_by_components(held: HeldOut, errors: np.ndarray, chosen: int) -> Plot:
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
            ylabel=f"RMSE of {'class scores' if held.classes else shortened(held.target, _NAME_WIDTH)}",
        )
    return plot


def _learning_curves(losses: Sequence[np.ndarray], kept: int) -> Plot:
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


def _by_wavelength(bands: Bands, values: np.ndarray, unit: str, caption: str, line: float) -> Plot:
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
    plots = [_suspects_plot(frame, ids) for frame in plotted[:_MOST_PLOTS]]
    return Section(
        "Suspect samples", [advice, *plots, shown.astype(object).fillna("").rename(columns=_HEADERS)]
    )


def _suspects_plot(frame: pd.DataFrame, ids: np.ndarray) -> Plot:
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
        axes.set_ylabel(
            f"error of {shortened(target, _NAME_WIDTH)}, in SDs" if by_error else "Q over its limit"
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.margins(0.08)
        axes.autoscale_view()
        size = np.fmax(errors.abs() / limit, frame["distance"])[frame["suspect"] != ""]
        worst = size.sort_values(ascending=False).groupby(frame["suspect"]).head(_MOST_NAMED_SUSPECTS)
        placed: list[np.ndarray] = []
        for row in worst.index:
            at = (axes.transData + axes.transAxes.inverted()).transform((x[row], y[row]))
            if all((np.abs(at - other) > (0.3, 0.05)).any() for other in placed):  # clear of the other labels
                placed.append(at)
                side = {"xytext": (-4, 4), "ha": "right"} if at[0] > 0.5 else {"xytext": (4, 4), "ha": "left"}
                name, point = shortened(str(ids[row]), _NAME_WIDTH), (x[row], y[row])
                axes.annotate(name, point, textcoords="offset points", bbox=_BEHIND_LABEL, fontsize=8, **side)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, borderaxespad=0)
    return plot
