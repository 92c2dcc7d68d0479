"""The report on one model's validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hsinet.calibration.within import Batches
from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.metrics import class_accuracies
from hsinet.formats.bands import Bands
from hsinet.report import training_plots as plots
from hsinet.report.page import Page, Section, cell
from hsinet.report.plot import Plot
from hsinet.report.verdict import within_table

_DETAILED_TARGETS, _NAMED_PARTS = 12, 5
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
    diagnostics: Sequence[dict[str, np.ndarray]]  # of each fold, then of the refit
    sensitivity: np.ndarray | None  # (outputs, bands)
    blend: Mapping[str, float]  # the shares of the refit's parts, if it has any
    figures: Mapping[str, float]  # the scores, their tests and the coverage
    batches: Batches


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
    held, shown = [finding.held for finding in findings], findings[:_DETAILED_TARGETS]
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
        parts.append(within_table(held, finding.batches))
    parts += [_class_table(held), plots.confusion(held)] if held.classes else [plots.observed_predicted(held)]
    if group_column:
        parts.append(plots.error_by_group(held, group_column, groups[held.rows]))
    if "components" in last:
        *in_folds, refit = (int(fit["components"][outputs].max()) for fit in finding.diagnostics)
        span = " to ".join(map(str, dict.fromkeys([min(in_folds), max(in_folds)]))) if in_folds else ""
        elsewhere = f", and {span} in the folds" if span else ""
        parts.append(f"PLS components used: {refit} in the refit{elsewhere}.")
    if "inner_error" in last and np.isfinite(last["inner_error"]).all():
        errors = np.array([fit["inner_error"][outputs].mean(0) for fit in finding.diagnostics])
        parts.append(plots.error_by_components(held, errors, refit))
    if "losses" in last:
        parts.append(
            plots.learning_curves([fit["losses"] for fit in finding.diagnostics], int(last["epochs"]))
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
    if "vip" in last:
        caption = "Variable importance in projection. Bands above the line carry more than an average share."
        parts.append(
            plots.by_wavelength(
                finding.bands, np.sqrt(np.mean(last["vip"][outputs] ** 2, 0)), "VIP", caption, 1
            )
        )
        if not held.classes:
            caption = "The refitted model's coefficients, on the spectra after any scatter correction or derivative."
            unit = f"{held.target} per unit of signal"
            parts.append(
                plots.by_wavelength(finding.bands, last["coefficients"][finding.column], unit, caption, 0)
            )
    elif "importance" in last:
        caption = "How much each band matters to the refitted model."
        parts.append(
            plots.by_wavelength(finding.bands, last["importance"][outputs].mean(0), "importance", caption, 0)
        )
    elif finding.sensitivity is not None:
        caption = "Mean absolute gradient: how far the prediction moves when one band moves by its SD."
        unit = f"change in {'probability' if held.classes else held.target}"
        parts.append(
            plots.by_wavelength(finding.bands, finding.sensitivity[outputs].mean(0), unit, caption, 0)
        )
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


def score_name(score: str) -> str:
    return _NAMES.get(score, score.replace("_f1", "-F1").replace("_", " "))
