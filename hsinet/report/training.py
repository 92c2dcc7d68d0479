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
from hsinet.report.page import DETAILED_TARGETS, Mark, Page, Part, Section, Verdict, format_value, join_names
from hsinet.report.plot import (
    BLUE,
    GREY,
    ORANGE,
    Plot,
    draw_plot,
    legend_above,
    shorten_name,
    shorten_names,
    spectrum_plot,
)
from hsinet.report.samples import Samples
from hsinet.training.recipe import fit_summary

UNDERFITTED = (
    "A network is underfitted if its error on its training rows is above ridge regression's on new rows."
)
UNDERFITTED_ADVICE = (
    "Give it more steps, such as model.steps=3000, or try another learning rate, such as model.lr=0.003."
)
_MOST_LABELS = 20  # classes or groups that a plot names
_NAME_WIDTH = 18  # letters
_MOST_CURVES = 12  # folds in a plot
_MOST_GROUPS = 500  # in a plot
_NAMED_PARTS = 5  # of a blended model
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
    """The results for one target, from which the report of ``train`` is written."""

    held: HeldOut
    column: int  # the target's position among the targets that one model predicts together
    bands: Bands
    # The diagnostics of each fold that has the refit's settings, and then those of the refit.
    diagnostics: Sequence[dict[str, np.ndarray]]
    importance: Plot | None  # of the bands
    blend: Mapping[str, float]  # if the final model is a weighted mean of smaller models, their weights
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
    """The report on one model: a table of scores, a section for each target, and the suspect samples.

    ``groups`` (samples,) names each sample's group, and ``answer`` holds the opening paragraphs.
    """
    held = [finding.held for finding in findings]
    shown = findings[:DETAILED_TARGETS]
    unseen = f"{group_column} groups" if group_column else "samples"
    method = (
        f"All figures are for {unseen} that the model never saw. {_held_out_counts(held, groups, group_column)} "
        "A guess ignores the spectra: it is the training rows' mean, or their most common class."
    )
    if not group_column:
        method += (
            " Rows were not grouped. If samples are related, the error for new families will be greater."
        )
    if len(findings) > len(shown):
        method += f" The first {len(shown)} targets are shown in detail."
    kinds = ([target for target in held if bool(target.classes) is classes] for classes in (False, True))
    tables = [summary_table(kind) for kind in kinds if kind]
    limits = limits_in_words([bool(target.classes) for target in held])
    sections = [Section("Scores", [*tables, method, limits])]
    sections += [
        Section(finding.held.target, _target_section_parts(finding, samples, group_column, groups))
        for finding in shown
    ]
    sections.append(samples.suspects_section())
    subject = held[0].target if len(held) == 1 else f"{len(held)} traits"
    return Page(f"Predicting {subject} from spectra: {model}", answer, sections, notes)


def training_answer(skills: Sequence[Skill], group_column: str | None) -> list[str]:
    """The opening paragraphs of the report of ``train``, which say what the model is good for.

    Each target gets a verdict. If there are several targets, a summary of all comes first.
    """
    verdicts: list[str] = [_target_verdict(skill, group_column) for skill in skills[:DETAILED_TARGETS]]
    if len(skills) == 1:
        return verdicts
    mark = joint_mark([skill.mark for skill in skills])
    return [Verdict(mark, uses_by_target(skills, "this model")), *verdicts]


def underfit_warning(targets: Sequence[str]) -> list[str]:
    """A list with one paragraph that warns that the network is underfitted for these targets. Empty for none."""
    if not targets:
        return []
    decision = (
        f"The network is underfitted for {join_names(targets, most=4)}, so it could reach better scores."
    )
    return [Verdict(Mark.LIMITED, decision, UNDERFITTED, UNDERFITTED_ADVICE)]


def _target_verdict(skill: Skill, group_column: str | None) -> Verdict:
    """The paragraph that says whether the model predicts one target, how well, and how certain that is.

    A *guess* always predicts the mean or the most common class. *Within noise* means not statistically significant. A
    *batch* is the rows of one date, site or the like, if such a column explains the target without spectra.
    """
    target = skill.held.target
    unseen = f"new {group_column} groups" if group_column else "new samples"
    batches = skill.batches.names if skill.batches else []
    where = f"within the same {join_names(batches)}" if batches else f"in {unseen}"
    if skill.vs_guess == "no better":
        decision = f"These spectra do not predict {target} {where}."
    elif skill.vs_guess == "within noise" and skill.mark is Mark.LIMITED:
        decision = f"These spectra may predict {target} {where}, but too few groups were held out to be sure."
    elif skill.vs_guess == "within noise":
        decision = f"Do not rely on this model for {target} {where}: its gain over a guess is within noise."
    else:
        decision = f"For {target} {where}, this model is {skill.use_and_error}."
    reasons = [_scores_within_batches(skill, unseen) if batches else _comparison_with_guess(skill)]
    if skill.vs_guess == "better" and skill.grade is NOTHING:
        reasons.append(
            "It is still better than a guess, so the mean prediction of many samples may be useful."
        )
    if skill.grade > NOTHING:
        reasons.append(
            _weakest_class_sentence(skill.held)
            if skill.held.classes
            else _error_quantile_sentence(skill.held)
        )
    return Verdict(skill.mark, decision, *reasons, skill.doubt)


def _comparison_with_guess(skill: Skill) -> str:
    """Sentences that compare the model's scores with those of always predicting the mean or the commonest class."""
    scores = skill.scores
    guess = skill.held.baseline.scores()
    is_score_stated = skill.vs_guess == "better"  # by the decision, which comes before these sentences
    if skill.held.classes:
        own = "" if is_score_stated else f"It is right for {scores['accuracy']:.1%} of rows. "
        return (
            f"{own}Kappa is {format_value(scores['kappa'])}, and always naming the most common class is right for "
            f"{guess['accuracy']:.1%}."
        )
    own = "" if is_score_stated else f"The typical error (RMSE) is {format_value(scores['rmse'])}. "
    return (
        f"{own}Guessing the mean gives an error of {format_value(guess['rmse'])}. R² is "
        f"{format_value(scores['r2'])} and RPD {format_value(scores['rpd'])}."
    )


def _scores_within_batches(skill: Skill, unseen: str) -> str:
    """Sentences that give R² within batches, and explain why the overall score is higher.

    A *batch* is the rows of one date, site or the like. ``unseen`` names what was held out, such as "new samples".
    """
    assert skill.batches
    scores = skill.scores
    r2 = skill.judged_scores["r2"]
    of_classes = " of the class probabilities" if skill.held.classes else ""
    there = (
        "The target does not vary there."
        if np.isnan(r2)
        else f"There, R²{of_classes} is {format_value(r2)} for {unseen}."
    )
    overall = (
        f"accuracy of {scores['accuracy']:.1%}"
        if skill.held.classes
        else f"R² of {format_value(scores['r2'])}"
    )
    alone = join_names(
        [f"{name} alone gives R² {skill.batches.alone[name]:.2f}" for name in skill.batches.names]
    )
    return (
        f"{there} The overall {overall} includes the differences between batches: with no spectrum, {alone}."
    )


def _error_quantile_sentence(held: HeldOut) -> str:
    """A sentence that gives the 90% quantile of the absolute errors."""
    miss = np.quantile(np.abs(held.predicted - held.observed), 0.9)
    return f"Nine in ten predictions were within {format_value(float(miss))} of the lab value."


def _weakest_class_sentence(held: HeldOut) -> str:
    """A sentence on the class with the lowest recall, which a good overall score can hide. Empty if all are 100%."""
    found = class_accuracies(held.confusion())
    weakest = int(np.nanargmin(found))
    if found[weakest] == 1:
        return ""
    return f"It is weakest for {held.classes[weakest]}, of which it finds {found[weakest]:.0%}."


def summary_table(targets: Sequence[HeldOut]) -> pd.DataFrame:
    """A table with a row for each target: the model's main scores, and the RMSE or accuracy of a guess.

    A guess always predicts the mean, or the most common class.
    """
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
    """The name of a score in a report, from its key in ``metrics.json``: ``r2`` becomes R²."""
    return _NAMES.get(score, score.replace("_f1", "-F1").replace("_", " "))


def _held_out_counts(targets: Sequence[HeldOut], groups: np.ndarray, group_column: str | None) -> str:
    """A sentence that says how many rows and groups were held out for any target, and in how many folds."""
    rows, repeat, fold = np.hstack([(held.rows, held.repeat, held.fold) for held in targets])
    rows = np.unique(rows)
    folds = len(np.unique(fold))
    repeats = len(np.unique(repeat))
    text = f"{len(rows):,} of {len(groups):,} rows"
    total = len(set(groups))
    if total < len(groups):
        text += f", from {len(set(groups[rows])):,} of {total:,} {'groups' if group_column else 'samples'},"
    times = f", {repeats} times over" if repeats > 1 else ""
    return f"{text} were held out, in {folds} {'folds' if folds > 1 else 'fold'}{times}."


def _target_section_parts(
    finding: Finding, samples: Samples, group_column: str | None, groups: np.ndarray
) -> list[Part]:
    """The tables, paragraphs and plots of one target's section. The plots come last, and stand side by side."""
    held = finding.held
    parts: list[Part] = [_score_table(held, finding.by_sample)]
    if not held.classes:
        parts.append(pd.DataFrame([{score_name(key): finding.figures[key] for key in _LAB_FIGURES}]))
    if finding.batches.names:
        parts.append(
            f"These columns explain {held.target} without any spectrum, and spectra often reveal them. For the scores "
            "within a column, observed and predicted values are taken as deviations from the mean of their batch."
        )
        parts.append(_within_table(held, finding.batches))
    parts += (
        [_class_table(held), confusion_plot(held)] if held.classes else [samples.observed_predicted(held)]
    )
    if group_column:
        parts.append(_error_by_group_plot(held, group_column, groups[held.rows]))
    parts += _model_parts(finding)
    return sorted(parts, key=lambda part: isinstance(part, Plot))


def _model_parts(finding: Finding) -> list[Part]:
    """The tables, paragraphs and plots that describe the fitted model, such as its PLS components or learning curves.

    A part is included if the *refit* (the final fit on all rows) stored its numbers in ``finding.diagnostics``. A
    *view* is one preprocessed version or wavelength range of the spectrum, with its own small model.
    """
    held = finding.held
    last = finding.diagnostics[-1]  # of the refit
    outputs = slice(None) if held.classes else slice(finding.column, finding.column + 1)
    parts: list[Part] = []
    if "components" in last:
        fits = [fit for fit in [*finding.all_folds, last] if "components" in fit]
        *in_folds, refit = (int(fit["components"][outputs].max()) for fit in fits)
        span = " to ".join(map(str, dict.fromkeys([min(in_folds), max(in_folds)]))) if in_folds else ""
        elsewhere = f", and {span} in the folds" if span else ""
        parts.append(f"PLS components used: {refit} in the refit{elsewhere}.")
    if "inner_error" in last and np.isfinite(last["inner_error"]).all():
        errors = np.array([fit["inner_error"][outputs].mean(0) for fit in finding.diagnostics])
        parts.append(_error_by_components_plot(held, errors, refit))
    if summary := fit_summary(finding.all_folds, finding.column):
        blend = (
            "" if summary["made_of"] == "network" else f" Its predictions are a blend: {summary['made_of']}."
        )
        parts.append(
            f"How the network was trained: {summary['recipe']}.{blend} recipes.csv has every setting."
        )
    if "losses" in last:
        parts.append(
            _learning_curves_plot(
                held.target, [fit["losses"] for fit in finding.diagnostics], int(last["epochs"])
            )
        )
    if finding.blend:
        shares = pd.Series(finding.blend).nlargest(_NAMED_PARTS).map("{:.0%}".format)
        parts.append(
            f"The refitted model blends {len(finding.blend)} views of the spectrum. A view is one preprocessed "
            "version or wavelength range. The largest weights are:"
        )
        parts.append(shares.rename_axis("view").reset_index(name="weight"))
    if "out_of_bag_accuracy" in last:
        parts.append(
            f"Out of bag, the refitted forest is right for {float(last['out_of_bag_accuracy']):.1%} of rows."
        )
    if "vip" in last and not held.classes:  # VIP is the variable importance in projection, of PLS
        caption = (
            "The refitted model's coefficients, on the spectra after any scatter correction or derivative."
        )
        slopes = last["coefficients"][finding.column]
        label = f"{shorten_name(held.target, _NAME_WIDTH)} per unit of signal"
        parts.append(spectrum_plot(f"{held.target} coefficients", caption, finding.bands, slopes, label))
    if finding.importance:
        parts.append(finding.importance)
    return parts


def _score_table(held: HeldOut, by_sample: Mapping[str, float] | None) -> pd.DataFrame:
    """A table of all held-out scores of one target. More rows give them by sample, and their spread over repeats."""
    rows = {"all held-out rows": held.scores()}
    if by_sample:
        rows["mean of each sample"] = {key: by_sample.get(key, np.nan) for key in held.scores()}
    if len(np.unique(held.repeat)) > 1:
        repeats = pd.DataFrame([repeat.scores() for repeat in held.by(held.repeat)])
        rows |= {"mean of repeats": repeats.mean().to_dict(), "SD of repeats": repeats.std().to_dict()}
    return pd.DataFrame(rows).T.rename(columns=score_name).rename_axis("").reset_index()


def _class_table(held: HeldOut) -> pd.DataFrame:
    """A table with a row for each class: how often it was held out, its accuracy (recall) and its F1."""
    over = "repeats" if len(np.unique(held.repeat)) > 1 else "folds"
    parts = held.by(held.repeat if over == "repeats" else held.fold)
    sds = pd.DataFrame([class_accuracies(part.confusion()) for part in parts]).std()
    matrix = held.confusion()
    with np.errstate(invalid="ignore"):
        f1 = 2 * matrix.diagonal() / (matrix.sum(0) + matrix.sum(1))
    accuracies = [
        f"{format_value(mean)} ± {format_value(sd)}"
        for mean, sd in zip(class_accuracies(matrix), sds, strict=True)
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
    """A table of the scores within batches, which are the rows of one date, site or the like.

    It has a row for each column that explains the target without spectra. If there are several such columns, a last row
    takes them together.
    """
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


def confusion_plot(held: HeldOut) -> Plot:
    """The plot of the confusion matrix of one target's held-out predictions."""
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
    with draw_plot(plot, 7 if plot.wide else 3.4) as axes:
        edges = np.arange(count + 1) - 0.5
        axes.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1, rasterized=count > 35)
        ticks = range(0, count, math.ceil(count / 35))
        names = shorten_names(classes[ticks], _NAME_WIDTH)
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


def _error_by_group_plot(held: HeldOut, column: str, groups: np.ndarray) -> Plot:
    """A plot of the held-out error in each group, for the model and for a guess (the mean, or the commonest class).

    ``groups`` names the group of each prediction in ``held``, and ``column`` is the header of those names.
    """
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
    with draw_plot(plot) as axes:
        size = 4 if len(errors) < 100 else 2
        axes.plot(errors["a guess"], places + 1, "D", color=ORANGE, markersize=size - 0.5, label="a guess")
        axes.plot(errors["model"], places + 1, "o", color=BLUE, markersize=size + 1, label="model")
        if len(errors) <= _MOST_LABELS:
            axes.set_yticks(places + 1, shorten_names(errors.index, _NAME_WIDTH), fontsize=8)
        else:
            axes.set_ylabel(f"{shorten_name(column, _NAME_WIDTH)}, by its error")
        axes.axvline(median, color=GREY, linewidth=1)
        axes.set_xlabel(
            "rows in the wrong class (%)" if held.classes else f"RMSE of {shorten_name(held.target, 24)}"
        )
        legend_above(axes)
    return plot


def _error_by_components_plot(held: HeldOut, errors: np.ndarray, chosen: int) -> Plot:
    """A plot of the inner validation error against the number of PLS components.

    ``errors`` is (fits, components): the outer folds, and then the *refit*, which is the final fit on all rows.
    ``chosen`` is the refit's number of components.
    """
    counts = np.arange(1, errors.shape[1] + 1)
    folds = {f"fold {number}": fold for number, fold in enumerate(errors[:-1][:_MOST_CURVES], 1)}
    plot = Plot(
        f"{held.target} error by components",
        f"Error on the inner folds, for outer folds (grey) and all rows (blue). The refit uses {chosen}.",
        pd.DataFrame({"components": counts, "RMSE": errors[-1]} | folds),
    )
    plot.name_points(counts, errors[-1])
    with draw_plot(plot) as axes:
        axes.plot(counts, errors[:-1][:_MOST_CURVES].T, color=GREY, alpha=0.4, linewidth=1)
        axes.plot(counts, errors[-1], "o-", color=BLUE, markevery=[chosen - 1])
        axes.locator_params("x", integer=True)
        axes.set(
            xlabel="PLS components",
            ylabel=f"RMSE of {'class scores' if held.classes else shorten_name(held.target, _NAME_WIDTH)}",
        )
    return plot


def _learning_curves_plot(target: str, losses: Sequence[np.ndarray], kept: int) -> Plot:
    """A plot of a network's training and validation loss by epoch.

    ``losses`` has an array (epochs, 2) for each fold, and then one for the *refit*, which is the final fit on all rows.
    The refit keeps its weights from the epoch ``kept``.
    """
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
    with draw_plot(plot) as axes:
        for (fit, name), curve in data.groupby(["fit", "on"], sort=False):
            style = {"label": name} if fit == "refit" else {"alpha": 0.2, "linewidth": 0.8}
            axes.plot(curve["epoch"], curve["loss"], color=BLUE if name == "training" else ORANGE, **style)
        axes.locator_params("x", integer=True)
        top = np.nanmax([curve[0] for curve in losses])
        axes.set(xlabel="epoch", ylabel="loss", ylim=(0, 1.2 * top or 1))
        legend_above(axes)
    return plot
