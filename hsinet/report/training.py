"""The report of ``train``: what the model is good for, its scores and its plots.

``sweep``, ``benchmark`` and ``validate`` use parts of it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.metrics import class_accuracies
from hsinet.evaluation.within import Batches
from hsinet.formats.bands import Bands
from hsinet.report.grades import NOTHING, Skill, joint_mark, limits_in_words, uses_by_target
from hsinet.report.page import DETAILED_TARGETS, Mark, Page, Part, Section, Verdict, cell, listed
from hsinet.report.plot import (
    BLUE,
    GREY,
    ORANGE,
    Plot,
    along_spectrum,
    drawing,
    legend_above,
    shortened,
    shortened_names,
)
from hsinet.report.samples import Samples
from hsinet.training.recipe import fit_summary

UNDERFITTED = "An underfitted network fits its own training rows worse than a ridge regression fits new ones."
_MOST_LABELS = 20
_NAME_WIDTH = 18  # letters
_MOST_CURVES = 12
_MOST_GROUPS = 500  # in a plot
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


@dataclass(frozen=True)
class Finding:
    """All that the report knows of one target."""

    held: HeldOut
    column: int  # the target's place in its task
    bands: Bands
    diagnostics: Sequence[
        dict[str, np.ndarray]
    ]  # of each fold that has the refit's settings, then of the refit
    importance: Plot | None  # of the bands
    blend: Mapping[str, float]  # the shares of the refit's parts, if it has any
    figures: Mapping[str, float]  # the scores, their tests and the coverage
    batches: Batches
    # Where a sample has several rows, such as pixels, the scores of its mean prediction.
    by_sample: Mapping[str, float] | None = None
    # The diagnostics of every outer fold, whatever setting it chose.
    all_folds: Sequence[dict[str, np.ndarray]] = ()


def training_page(
    model: str,
    findings: Sequence[Finding],
    answer: Sequence[str],
    samples: Samples,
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
    kinds = ([target for target in held if bool(target.classes) is classes] for classes in (False, True))
    tables = [summary_table(kind) for kind in kinds if kind]
    limits = limits_in_words([bool(target.classes) for target in held])
    sections = [Section("Scores", [*tables, method, limits])]
    sections += [
        Section(finding.held.target, _details(finding, samples, group_column, groups)) for finding in shown
    ]
    sections.append(samples.suspects_section())
    subject = held[0].target if len(held) == 1 else f"{len(held)} traits"
    return Page(f"Predicting {subject} from spectra: {model}", answer, sections, notes)


def training_answer(skills: Sequence[Skill], group_column: str | None) -> list[str]:
    """What the model is good for: a sentence on all targets if there are several, and a paragraph on each."""
    verdicts: list[str] = [_verdict(skill, group_column) for skill in skills[:DETAILED_TARGETS]]
    if len(skills) == 1:
        return verdicts
    mark = joint_mark([skill.mark for skill in skills])
    return [Verdict(mark, uses_by_target(skills, "this model")), *verdicts]


def underfit_warning(targets: Sequence[str]) -> list[str]:
    """A paragraph if a network is underfitted for any ``targets``, or none."""
    if not targets:
        return []
    decision = f"The network is underfitted for {listed(targets, most=4)}, so its scores are worse than they need be."
    cure = "Train it for longer (model.steps), or try another model.lr."
    return [Verdict(Mark.LIMITED, decision, UNDERFITTED, cure)]


def _verdict(skill: Skill, group_column: str | None) -> Verdict:
    target = skill.held.target
    unseen = f"new {group_column} groups" if group_column else "new samples"
    batches = skill.batches.names if skill.batches else []
    where = f"within the same {listed(batches)}" if batches else f"in {unseen}"
    if skill.vs_guess == "no better":
        decision = f"These spectra do not predict {target} {where}."
    elif skill.vs_guess == "within noise" and skill.mark is Mark.LIMITED:
        decision = f"These spectra may predict {target} {where}, but too few groups were held out to be sure."
    elif skill.vs_guess == "within noise":
        decision = f"Do not rely on this model for {target} {where}: its gain over a guess is within noise."
    else:
        decision = f"For {target} {where}, this model is {skill.use_and_error}."
    reasons = [_within_batches(skill, unseen) if batches else _against_guess(skill)]
    if skill.vs_guess == "better" and skill.grade is NOTHING:
        reasons.append("It is still better than a guess, so means of many samples may be of use.")
    if skill.grade > NOTHING:
        reasons.append(_weakest_class(skill.held) if skill.held.classes else _usual_miss(skill.held))
    return Verdict(skill.mark, decision, *reasons, skill.doubt)


def _against_guess(skill: Skill) -> str:
    scores, guess = skill.scores, skill.held.baseline.scores()
    told = skill.vs_guess == "better"  # the decision gave the model's own score
    if skill.held.classes:
        own = "" if told else f"It is right for {scores['accuracy']:.1%} of rows. "
        return (
            f"{own}Kappa is {cell(scores['kappa'])}, and always naming the commonest class is right for "
            f"{guess['accuracy']:.1%}."
        )
    own = "" if told else f"The typical error (RMSE) is {cell(scores['rmse'])}. "
    return (
        f"{own}Guessing the mean errs by {cell(guess['rmse'])}; R² is {cell(scores['r2'])} and RPD "
        f"{cell(scores['rpd'])}."
    )


def _within_batches(skill: Skill, unseen: str) -> str:
    assert skill.batches
    scores, r2 = skill.scores, skill.judged_scores["r2"]
    of_classes = " of the class probabilities" if skill.held.classes else ""
    there = (
        "It does not vary there." if np.isnan(r2) else f"There, R²{of_classes} is {cell(r2)} for {unseen}."
    )
    overall = f"accuracy of {scores['accuracy']:.1%}" if skill.held.classes else f"R² of {cell(scores['r2'])}"
    alone = listed([f"{name} alone gives R² {skill.batches.alone[name]:.2f}" for name in skill.batches.names])
    return f"{there} The overall {overall} also counts the differences between batches: with no spectrum, {alone}."


def _usual_miss(held: HeldOut) -> str:
    miss = np.quantile(np.abs(held.predicted - held.observed), 0.9)
    return f"Nine in ten predictions were within {cell(float(miss))} of the lab value."


def _weakest_class(held: HeldOut) -> str:
    """A sentence on the class that is found least often, which a good overall score can hide."""
    found = class_accuracies(held.confusion())
    weakest = int(np.nanargmin(found))
    if found[weakest] == 1:
        return ""
    return f"It is weakest for {held.classes[weakest]}, of which it finds {found[weakest]:.0%}."


def summary_table(targets: Sequence[HeldOut]) -> pd.DataFrame:
    """A row per target: its main scores, beside those of the naive guess."""
    rows = []
    for held in targets:
        scores, guess = held.scores(), held.baseline.scores()
        shown = ("accuracy", "kappa", "macro_f1") if held.classes else ("rmse", "r2", "rpd", "bias")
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


def _details(finding: Finding, samples: Samples, group_column: str | None, groups: np.ndarray) -> list[Part]:
    held, last = finding.held, finding.diagnostics[-1]
    outputs = slice(None) if held.classes else slice(finding.column, finding.column + 1)
    parts: list[Part] = [_score_table(held, finding.by_sample)]
    if not held.classes:
        parts.append(pd.DataFrame([{score_name(key): finding.figures[key] for key in _LAB_FIGURES}]))
    if finding.batches.names:
        parts.append(
            f"These columns explain {held.target} without any spectrum, and spectra often show them. For the scores "
            "within one, observed and predicted values are taken as deviations from the mean of their batch."
        )
        parts.append(_within_table(held, finding.batches))
    parts += [_class_table(held), confusion(held)] if held.classes else [samples.observed_predicted(held)]
    if group_column:
        parts.append(_error_by_group(held, group_column, groups[held.rows]))
    if "components" in last:
        fits = [fit for fit in [*finding.all_folds, last] if "components" in fit]
        *in_folds, refit = (int(fit["components"][outputs].max()) for fit in fits)
        span = " to ".join(map(str, dict.fromkeys([min(in_folds), max(in_folds)]))) if in_folds else ""
        elsewhere = f", and {span} in the folds" if span else ""
        parts.append(f"PLS components used: {refit} in the refit{elsewhere}.")
    if "inner_error" in last and np.isfinite(last["inner_error"]).all():
        errors = np.array([fit["inner_error"][outputs].mean(0) for fit in finding.diagnostics])
        parts.append(_error_by_components(held, errors, refit))
    if summary := fit_summary(finding.all_folds, finding.column):
        blend = (
            "" if summary["made_of"] == "network" else f" Its predictions are a blend: {summary['made_of']}."
        )
        parts.append(
            f"How the network was trained: {summary['recipe']}.{blend} recipes.csv has every setting."
        )
    if "losses" in last:
        parts.append(
            _learning_curves(held.target, [fit["losses"] for fit in finding.diagnostics], int(last["epochs"]))
        )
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
    if "vip" in last and not held.classes:
        caption = (
            "The refitted model's coefficients, on the spectra after any scatter correction or derivative."
        )
        slopes = last["coefficients"][finding.column]
        label = f"{shortened(held.target, _NAME_WIDTH)} per unit of signal"
        parts.append(along_spectrum(f"{held.target} coefficients", caption, finding.bands, slopes, label))
    if finding.importance:
        parts.append(finding.importance)
    return sorted(
        parts, key=lambda part: isinstance(part, Plot)
    )  # the plots last, where they stand side by side


def _score_table(held: HeldOut, by_sample: Mapping[str, float] | None) -> pd.DataFrame:
    rows = {"all held-out rows": held.scores()}
    if by_sample:
        rows["mean of each sample"] = {key: by_sample.get(key, np.nan) for key in held.scores()}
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


def confusion(held: HeldOut) -> Plot:
    matrix = held.confusion()
    count = len(matrix)
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    observed, predicted = (
        np.indices(matrix.shape).reshape(2, -1) if count <= _MOST_LABELS else matrix.nonzero()
    )
    classes = np.array(held.classes)
    cells = {
        "observed": classes[observed],
        "predicted": classes[predicted],
        "rows": matrix[observed, predicted],
    }
    caption = "Confusion matrix of held-out rows, shaded by the share of each observed class."
    plot = Plot(f"{held.target} confusion", caption, pd.DataFrame(cells), wide=count > 8)
    plot.name_points(predicted, observed)
    with drawing(plot, 7 if plot.wide else 3.4) as axes:
        edges = np.arange(count + 1) - 0.5
        axes.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1, rasterized=count > 35)
        ticks = range(0, count, math.ceil(count / 35))
        names = shortened_names(classes[ticks], _NAME_WIDTH)
        axes.set_xticks(ticks, names, rotation=90 if plot.wide else 40, ha="right", rotation_mode="anchor")
        axes.set_yticks(ticks, names)
        axes.set(xlabel="predicted", ylabel="observed", ylim=(count - 0.5, -0.5))
        for (row, column), value in np.ndenumerate(matrix if count <= _MOST_LABELS else []):
            if value or not plot.wide:
                colour = "white" if shares[row, column] > 0.55 else "black"
                size = 7 if plot.wide else 10
                axes.text(
                    column, row, value, ha="center", va="center", color=colour, size=size, in_layout=False
                )
    return plot


def _error_by_group(held: HeldOut, column: str, groups: np.ndarray) -> Plot:
    """``groups`` names each entry's group."""
    errors = pd.DataFrame({"model": held.loss, "a guess": held.baseline.loss}).groupby(groups).mean()
    errors = (100 * errors if held.classes else errors**0.5).sort_values("model")
    caption = f"Held-out error for each {column}. The line is the model's median."
    if len(errors) > _MOST_LABELS:
        worst = ", ".join(errors.index[:-6:-1])
        caption += f" Of the {len(errors):,}, it is worst for {worst}."
    median = errors["model"].median()
    places = np.unique(np.linspace(0, len(errors) - 1, _MOST_GROUPS).round().astype(int))
    if len(places) < len(errors):
        caption += f" {len(places):,} are drawn, evenly spaced in rank."
    errors = errors.iloc[places]
    plot = Plot(
        f"{held.target} error by {column}", caption, errors.reset_index(names=column, allow_duplicates=True)
    )
    plot.name_points(errors["model"], places + 1)
    with drawing(plot) as axes:
        size = 4 if len(errors) < 100 else 2
        axes.plot(errors["a guess"], places + 1, "D", color=ORANGE, markersize=size - 0.5, label="a guess")
        axes.plot(errors["model"], places + 1, "o", color=BLUE, markersize=size + 1, label="model")
        if len(errors) <= _MOST_LABELS:
            axes.set_yticks(places + 1, shortened_names(errors.index, _NAME_WIDTH), fontsize=8)
        else:
            axes.set_ylabel(f"{shortened(column, _NAME_WIDTH)}, by its error")
        axes.axvline(median, color=GREY, linewidth=1)
        axes.set_xlabel(
            "rows in the wrong class (%)" if held.classes else f"RMSE of {shortened(held.target, 24)}"
        )
        legend_above(axes)
    return plot


def _error_by_components(held: HeldOut, errors: np.ndarray, chosen: int) -> Plot:
    """``errors`` is (folds and then the refit, components)."""
    counts = np.arange(1, errors.shape[1] + 1)
    folds = {f"fold {number}": fold for number, fold in enumerate(errors[:-1][:_MOST_CURVES], 1)}
    plot = Plot(
        f"{held.target} error by components",
        f"Error on the inner folds, for outer folds (grey) and all rows (blue). The refit uses {chosen}.",
        pd.DataFrame({"components": counts, "RMSE": errors[-1]} | folds),
    )
    plot.name_points(counts, errors[-1])
    with drawing(plot) as axes:
        axes.plot(counts, errors[:-1][:_MOST_CURVES].T, color=GREY, alpha=0.4, linewidth=1)
        axes.plot(counts, errors[-1], "o-", color=BLUE, markevery=[chosen - 1])
        axes.locator_params("x", integer=True)
        axes.set(
            xlabel="PLS components",
            ylabel=f"RMSE of {'class scores' if held.classes else shortened(held.target, _NAME_WIDTH)}",
        )
    return plot


def _learning_curves(target: str, losses: Sequence[np.ndarray], kept: int) -> Plot:
    """``losses`` is (epochs, training and validation) for each fold and then the refit."""
    names = ["training", "inner validation"]
    curves = {f"fold {number}": fold for number, fold in enumerate(losses[:-1][:_MOST_CURVES], 1)}
    curves["refit"] = losses[-1]
    frames = [
        pd.DataFrame({"epoch": np.arange(len(curve)) + 1, "fit": fit, "on": name, "loss": values})
        for fit, curve in curves.items()
        for name, values in zip(names, curve.T, strict=True)
    ]
    data = pd.concat(frames).dropna()
    caption = f"Learning curves of the folds (faint) and of the refit, which keeps epoch {kept}."
    plot = Plot(f"{target} learning curves", caption, data)
    plot.name_points(data["epoch"], data["loss"])
    with drawing(plot) as axes:
        for (fit, name), curve in data.groupby(["fit", "on"], sort=False):
            style = {"label": name} if fit == "refit" else {"alpha": 0.2, "linewidth": 0.8}
            axes.plot(curve["epoch"], curve["loss"], color=BLUE if name == "training" else ORANGE, **style)
        axes.locator_params("x", integer=True)
        top = np.nanmax([curve[0] for curve in losses])
        axes.set(xlabel="epoch", ylabel="loss", ylim=(0, 1.2 * top or 1))
        legend_above(axes)
    return plot
