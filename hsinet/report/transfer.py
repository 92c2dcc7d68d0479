"""The report of ``transfer``: how well a saved model does on another instrument, and by which correction."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hsinet.calibration.transfer import TargetOutcome
from hsinet.errors import some
from hsinet.evaluation.metrics import classification_scores, confusion
from hsinet.report.grades import (
    MEASURING,
    RANKING,
    SCREENING,
    Grade,
    by_outcome,
    grade_of,
    joint_mark,
    limits_in_words,
)
from hsinet.report.page import Page, Section, Verdict, cell, listed
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, drawing, legend_above, shortened

_METHOD_IN_WORDS = {
    "none": "nothing was changed",
    "offset": "the instruments' mean difference is taken off each band",
    "pds": "each band is rebuilt from its neighbours (piecewise direct standardisation)",
    "refit": "the model was trained again, to ignore what differs between the instruments",
    "bias": "the bias is taken off each prediction",
    "slope": "each prediction is corrected for bias and slope",
}


def transfer_answer(outcomes: Sequence[TargetOutcome], paired: bool, forced: bool) -> list[str]:
    """What the model is good for on the new instrument, a paragraph for each target, and what to do next."""
    answer: list[str] = [_verdict(outcome, paired, forced) for outcome in outcomes]
    if len(outcomes) > 1:
        grades = {outcome: _grade(outcome, paired) for outcome in outcomes}
        uses = {}
        for outcome in sorted(outcomes, key=grades.__getitem__, reverse=True):
            error = (
                "" if outcome.classes else f" (RMSE about {cell(expected_scores(outcome, paired)['rmse'])})"
            )
            uses[outcome.target + error] = (
                f"the model on the new instrument is {_use(outcome, grades[outcome])}"
            )
        answer.insert(0, Verdict(joint_mark([grade.mark for grade in grades.values()]), by_outcome(uses)))
    following = "Check it with hsinet validate, on assayed samples that were not among the standards."
    return [*answer, f"The model is for the new instrument. {following}"]


def expected_scores(outcome: TargetOutcome, paired: bool) -> dict[str, float]:
    """What to expect on the new instrument, for samples that vary as the standards do.

    For numbers, that is the RMSE and RPD against the lab; for classes, the kappa against the old instrument.
    """
    if outcome.classes:
        answers = outcome.left_out[outcome.method].argmax(1)
        matrix = confusion(outcome.reference.argmax(1), answers, len(outcome.classes))
        return {"kappa": classification_scores(matrix)["kappa"]}
    error = outcome.error(outcome.method)
    if not paired:  # a few standards are no ground to expect less error than before
        rmse = max(error, outcome.expected)
        return {"rmse": rmse, "rpd": outcome.spread / (rmse or np.nan)}
    # The old instrument's predictions lack the model's own error, both in their spread and as a reference.
    rmse = float(np.hypot(error, outcome.expected))
    return {"rmse": rmse, "rpd": float(np.hypot(outcome.spread, outcome.expected)) / (rmse or np.nan)}


def _grade(outcome: TargetOutcome, paired: bool) -> Grade:
    scores = expected_scores(outcome, paired)
    if not outcome.classes:
        return grade_of(scores["rpd"], classes=False)
    grade = MEASURING if outcome.agreement(outcome.method) == 1 else grade_of(scores["kappa"], classes=True)
    return SCREENING if grade is RANKING else grade  # these errors come on top of the model's own


def _use(outcome: TargetOutcome, grade: Grade) -> str:
    """Agreement with the old instrument says nothing of how often either names the true class."""
    if not outcome.classes:
        return grade.for_numbers
    return "about as good as on the old one" if grade is MEASURING else "less reliable than on the old one"


def _verdict(outcome: TargetOutcome, paired: bool, forced: bool) -> Verdict:
    method = outcome.method
    changed = method != "none"
    grade = _grade(outcome, paired)
    opening = f"For {outcome.target} on the new instrument, this model is {_use(outcome, grade)}"
    why = ", as you asked" if forced else "" if changed else ", since no correction was clearly better"
    how = f"{_METHOD_IN_WORDS[method].capitalize()}{why}."
    standards = f"{outcome.standards} standards" + (", left out in turn," if changed else "")
    if outcome.margins is None:
        decision = (
            f"{opening}: of the {standards} {outcome.agreement(method):.0%} get the old instrument's class."
        )
        words = [how, f"Uncorrected, {outcome.agreement('none'):.0%} did." if changed else ""]
    else:
        scores = expected_scores(outcome, paired)
        decision = f"{opening}, with a typical error (RMSE) of about {cell(scores['rmse'])}."
        reference = "the old instrument's predictions" if paired else "the lab values"
        before = f", against {cell(outcome.error('none'))} uncorrected" if changed else ""
        old, new = outcome.margins
        words = [
            f"That is for samples that vary as the standards do (RPD {cell(scores['rpd'])}).",
            how,
            f"The {standards} differ from {reference} by {cell(outcome.error(method))} (RMSE){before}.",
            f"The 90% interval is now ±{cell(new)}; it was ±{cell(old)}.",
        ]
    if outcome.suspects:
        words.append(f"Check the labels and scans of {some(outcome.suspects)}, far from the other standards.")
    return Verdict(grade.mark, decision, *words)


def methods_table(outcomes: Sequence[TargetOutcome]) -> pd.DataFrame:
    """A row for each target, with the chosen method and each one's error."""
    return pd.DataFrame(
        {"target": outcome.target, "standards": outcome.standards, "chosen": outcome.method}
        | {f"RMSE {method}": outcome.error(method) for method in outcome.left_out}
        for outcome in outcomes
    )


def transfer_page(
    outcomes: Sequence[TargetOutcome], paired: bool, forced: bool, notes: Sequence[str]
) -> Page:
    reference = "the old instrument's prediction" if paired else "the lab value"
    judged = (
        f"Each method was judged on standards that it did not learn from, by the root mean square difference from "
        f"{reference}; for classes, from its probabilities."
    )
    meanings = " ".join(
        f"With {method}, {_METHOD_IN_WORDS[method]}." for method in list(outcomes[0].left_out)[1:]
    )
    sections = [Section("The methods tried", [judged, methods_table(outcomes), meanings])]
    if plots := [_agreement(outcome, reference) for outcome in outcomes if not outcome.classes]:
        sections.append(Section("The standards", [*plots, limits_in_words([()])]))
    title = f"Transfer of {listed([outcome.target for outcome in outcomes], most=4)} to another instrument"
    return Page(title, transfer_answer(outcomes, paired, forced), sections, notes)


def _agreement(outcome: TargetOutcome, reference: str) -> Plot:
    x = outcome.reference[:, 0]
    corrected = outcome.left_out[outcome.method][:, 0]
    data = pd.concat(
        pd.DataFrame(
            {
                "standard": outcome.names,
                "correction": method,
                "reference": x,
                "prediction": outcome.left_out[method][:, 0],
            }
        )
        for method in dict.fromkeys([outcome.method, "none"])
    )
    caption = f"{outcome.target}: a point for each scan. On the line, it agrees with {reference}."
    plot = Plot(f"{outcome.target} standards", caption, data)
    plot.name_points(data["reference"], data["prediction"])
    with drawing(plot) as axes:
        axes.axline((x.mean(), x.mean()), slope=1, color=GREY, linewidth=1)
        axes.scatter(x, outcome.left_out["none"], 22, "none", edgecolors=ORANGE, label="uncorrected")
        if outcome.method != "none":
            axes.scatter(x, corrected, 22, BLUE, label=f"{outcome.method}, left out")
        for name, *point in zip(outcome.names, x, corrected, strict=True):
            if name in outcome.suspects:
                axes.annotate(
                    shortened(name, 12), (point[0], point[1]), (4, 4), textcoords="offset points", fontsize=8
                )
        axes.set(xlabel=reference.removeprefix("the "), ylabel="new instrument's prediction")
        legend_above(axes)
    return plot
