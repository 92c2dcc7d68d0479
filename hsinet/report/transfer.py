"""The report of ``transfer``: how well a saved model does on another instrument, and by which correction."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hsinet.calibration.transfer import TargetOutcome
from hsinet.errors import first_few
from hsinet.report.grades import (
    error_phrase,
    grade_of,
    joint_mark,
    limits_in_words,
    outcome_sentence,
    short_error,
)
from hsinet.report.page import (
    DETAILED_TARGETS,
    Mark,
    Page,
    PageTable,
    Part,
    Section,
    Verdict,
    format_value,
    join_names,
)
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, draw_plot, label_points, legend_above, shorten_name

_MOST_LABELS = 10  # of suspect standards, in a plot
_METHOD_IN_WORDS = {
    "none": "nothing was changed",
    "offset": "the instruments' mean difference is subtracted from each band",
    "pds": "each band is rebuilt from its neighbours (piecewise direct standardisation)",
    "refit": "the model was trained again, to ignore what differs between the instruments",
    "bias": "the bias is subtracted from each prediction",
    "slope": "each prediction is corrected for bias and slope",
}


def transfer_answer(outcomes: Sequence[TargetOutcome], paired: bool, forced: bool) -> list[str]:
    """The opening paragraphs of the report of ``transfer``: how good the model is on the new instrument.

    The *standards* are the few samples that were scanned on the new instrument to learn the correction.

    Args:
        outcomes: The result of the transfer for each target.
        paired: Whether the standards were scanned on both instruments. Otherwise they have lab values.
        forced: Whether the user chose the method of correction.
    """
    verdicts = {outcome: _target_verdict(outcome, paired, forced) for outcome in outcomes}
    answer: list[str] = [verdicts[outcome] for outcome in outcomes[:DETAILED_TARGETS]]
    if len(outcomes) > 1:
        uses = {}
        for outcome in sorted(outcomes, key=lambda outcome: list(Mark).index(verdicts[outcome].mark)):
            scores = expected_scores(outcome, paired)
            error = f" ({short_error(scores, 'about ')})" if scores else ""
            uses[outcome.target + error] = (
                f"the model on the new instrument is {_mark_and_grade(outcome, paired)[1]}"
            )
        mark = joint_mark([verdict.mark for verdict in verdicts.values()])
        answer.insert(0, Verdict(mark, outcome_sentence(uses)))
    following = "Check it with hsinet validate, on assayed samples that were not among the standards."
    return [*answer, f"The model is for the new instrument. {following}"]


def expected_scores(outcome: TargetOutcome, paired: bool) -> dict[str, float]:
    """The scores to expect on the new instrument, for samples that vary as much as the standards.

    These are ``rmse`` and ``rpd`` against the lab, or ``accuracy`` and ``kappa`` for classes. The result is empty if
    the scores cannot be estimated. The *standards* are the samples from which the correction was learnt, and ``paired``
    says whether they were scanned on both instruments.
    """
    if outcome.classes:
        return _expected_class_scores(outcome)
    # ``outcome.expected`` is the model's RMSE before the transfer, and ``outcome.spread`` is the SD of the reference.
    error = outcome.error(outcome.method)
    if not paired:  # a few standards cannot show that the error is lower than on the old instrument
        rmse = max(error, outcome.expected)
        return {"rmse": rmse, "rpd": outcome.spread / (rmse or np.nan)}
    # The reference is the old instrument's prediction, not the lab. So add the model's own error to both terms.
    rmse = float(np.hypot(error, outcome.expected))
    return {"rmse": rmse, "rpd": float(np.hypot(outcome.spread, outcome.expected)) / (rmse or np.nan)}


def _expected_class_scores(outcome: TargetOutcome) -> dict[str, float]:
    """The accuracy and the kappa to expect of a classifier on the new instrument.

    The result is empty if the model does not record its accuracy, or if the standards (the samples that were used
    for the transfer) are all of one class.
    """
    accuracy = outcome.expected_accuracy
    if np.isnan(accuracy) or not np.ptp(outcome.reference.argmax(1)):
        return {}
    answers = outcome.left_out[outcome.method].argmax(1)
    # The accuracy that the same predictions would reach by chance.
    chance = float(outcome.reference.mean(0)[answers].mean())
    return {"accuracy": accuracy, "kappa": (accuracy - chance) / (1 - chance)}


def _mark_and_grade(outcome: TargetOutcome, paired: bool) -> tuple[Mark, str]:
    """The symbol (✓, ! or ✗) for the model on the new instrument, and words that say what it is good for.

    The words complete the sentence "the model is …". ``paired`` says that the standards were scanned on both
    instruments.
    """
    scores = expected_scores(outcome, paired)
    if not scores:
        return Mark.LIMITED, "of unknown accuracy"
    classes = bool(outcome.classes)
    grade = grade_of(scores["kappa" if classes else "rpd"], classes)
    return grade.mark, grade.words(classes)


def _target_verdict(outcome: TargetOutcome, paired: bool, forced: bool) -> Verdict:
    """The paragraph on one target: the expected error, the correction used, and how well the standards agree.

    The *standards* are the samples from which the correction was learnt. ``paired`` says whether they were scanned on
    both instruments, and ``forced`` whether the user chose the correction.
    """
    scores = expected_scores(outcome, paired)
    mark, use = _mark_and_grade(outcome, paired)
    error = f", {error_phrase(scores, 'about ')}" if scores else ""
    decision = f"For {outcome.target} on the new instrument, this model is {use}{error}."
    if scores:
        basis = (
            f"kappa {format_value(scores['kappa'])}"
            if outcome.classes
            else f"RPD {format_value(scores['rpd'])}"
        )
        words = [f"This applies to samples that vary as the standards do ({basis})."]
    elif np.isnan(outcome.accuracy):
        words = ["The model does not record its accuracy: see the report of its training."]
    else:
        words = ["The standards are all of one class, so they cannot test the other classes."]

    method = outcome.method
    changed = method != "none"
    if forced:
        why = ", as you asked"
    elif changed:
        why = ""
    else:
        why = ", since no correction was clearly better"
    words.append(f"{_METHOD_IN_WORDS[method].capitalize()}{why}.")
    standards = f"{outcome.standards:,} standards" + (", left out in turn," if changed else "")
    if outcome.margins is None:  # a classifier has no prediction intervals
        before = f", against {outcome.agreement('none'):.0%} uncorrected" if changed else ""
        words.append(
            f"The {standards} get the old instrument's class in {outcome.agreement(method):.0%} of scans{before}."
        )
    else:
        reference = "the old instrument's predictions" if paired else "the lab values"
        before = f", against {format_value(outcome.error('none'))} uncorrected" if changed else ""
        old, new = outcome.margins
        words.append(
            f"The {standards} differ from {reference} by {format_value(outcome.error(method))} (RMSE){before}."
        )
        words.append(f"The 90% interval is now ±{format_value(new)}; it was ±{format_value(old)}.")
    if outcome.suspects:
        words.append(
            f"Check the labels and scans of {first_few(outcome.suspects)}, which are far from the other standards."
        )
    return Verdict(mark, decision, *words)


def methods_table(outcomes: Sequence[TargetOutcome]) -> pd.DataFrame:
    """A table with a row for each target: the chosen correction, and the RMSE of each correction that was tried."""
    return pd.DataFrame(
        {"target": outcome.target, "standards": outcome.standards, "chosen": outcome.method}
        | {f"RMSE {method}": outcome.error(method) for method in outcome.left_out}
        for outcome in outcomes
    )


def transfer_page(
    outcomes: Sequence[TargetOutcome], paired: bool, forced: bool, notes: Sequence[str]
) -> Page:
    """The report of ``transfer``. The arguments are those of :func:`transfer_answer`, and the run's notes.

    ``paired`` says that the standards were scanned on both instruments, and ``forced`` that the user chose the method.
    """
    reference = "the old instrument's prediction" if paired else "the lab value"
    judged = (
        "Each method was tested on standards that were left out of its fit. The score is the root mean square "
        f"difference from {reference}. For classes, the probabilities are compared."
    )
    meanings = " ".join(
        f"With {method}, {_METHOD_IN_WORDS[method]}." for method in list(outcomes[0].left_out)[1:]
    )
    standards: list[Part] = [
        _class_table(outcome) if outcome.classes else _agreement_plot(outcome, reference)
        for outcome in outcomes[:DETAILED_TARGETS]
    ]
    limits = limits_in_words([bool(outcome.classes) for outcome in outcomes])
    sections = [
        Section("The methods tried", [judged, methods_table(outcomes), meanings]),
        Section("The standards", [*standards, limits]),
    ]
    title = (
        f"Transfer of {join_names([outcome.target for outcome in outcomes], most=4)} to another instrument"
    )
    return Page(title, transfer_answer(outcomes, paired, forced), sections, notes)


def _class_table(outcome: TargetOutcome) -> PageTable:
    """A table of each standard's predicted class on both instruments. Disagreements come first, highlighted.

    The *standards* are the samples from which the correction was learnt.
    """
    classes = np.array(outcome.classes)
    old = classes[outcome.reference.argmax(1)]
    new = classes[outcome.left_out[outcome.method].argmax(1)]
    frame = pd.DataFrame({"standard": outcome.names, f"{outcome.target}, old instrument": old, "new": new})
    if outcome.method != "none":
        frame["uncorrected"] = classes[outcome.left_out["none"].argmax(1)]
    order = np.argsort(old == new, kind="stable")
    return PageTable(frame.iloc[order], f"{outcome.target} standards", highlighted=(old != new)[order])


def _agreement_plot(outcome: TargetOutcome, reference: str) -> Plot:
    """A plot of the new instrument's predictions for the standards, before and after the correction.

    The *standards* are the samples from which the correction was learnt. ``reference`` names what is on the x axis: the
    lab value, or the old instrument's prediction.
    """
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
    with draw_plot(plot) as axes:
        axes.axline((x.mean(), x.mean()), slope=1, color=GREY, linewidth=1)
        axes.scatter(x, outcome.left_out["none"], 22, "none", edgecolors=ORANGE, label="uncorrected")
        if outcome.method != "none":
            axes.scatter(x, corrected, 22, BLUE, label=f"{outcome.method}, left out")
        axes.set_xlabel(f"{shorten_name(outcome.target, 18)}: {reference.removeprefix('the ')}")
        axes.set_ylabel("new instrument's prediction")
        suspects = np.flatnonzero(np.isin(outcome.names, outcome.suspects))[:_MOST_LABELS]
        labels = {int(row): shorten_name(outcome.names[row], 12) for row in suspects}
        label_points(axes, np.column_stack([x, corrected]), labels)
        legend_above(axes)
    return plot
