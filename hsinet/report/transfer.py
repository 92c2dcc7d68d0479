"""The report of ``transfer``: how well a saved model does on another instrument, and by which correction."""

from collections.abc import Sequence

import pandas as pd

from hsinet.calibration.transfer import TargetOutcome
from hsinet.errors import some
from hsinet.report.page import Page, Section, cell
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
    """A paragraph for each target, and one on what to do next."""
    reference = "the old instrument's predictions" if paired else "the lab values"
    following = "Check it with hsinet validate, on assayed samples that were not among the standards."
    return [
        *(_transfer_verdict(outcome, reference, forced) for outcome in outcomes),
        f"The model is for the new instrument. {following}",
    ]


def _transfer_verdict(outcome: TargetOutcome, reference: str, forced: bool) -> str:
    method, changed = outcome.method, outcome.method != "none"
    why = ", as you asked" if forced else "" if changed else ", since no correction was clearly better"
    words = [f"{outcome.target}: {_METHOD_IN_WORDS[method]}{why}."]
    standards = f"{outcome.standards} standards" + (", left out in turn," if changed else "")
    if outcome.margins is None:
        before = f", against {outcome.agreement('none'):.0%} uncorrected" if changed else ""
        words.append(
            f"Of the {standards} {outcome.agreement(method):.0%} get the old instrument's class{before}."
        )
    else:
        before = f", against {cell(outcome.error('none'))} uncorrected" if changed else ""
        old, new = outcome.margins
        words.append(
            f"The {standards} differ from {reference} by {cell(outcome.error(method))} (RMSE){before}."
        )
        words.append(f"The 90% interval is now ±{cell(new)}; it was ±{cell(old)}.")
    if outcome.suspects:
        words.append(f"Check the labels and scans of {some(outcome.suspects)}, far from the other standards.")
    return " ".join(words)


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
        sections.append(Section("The standards", plots))
    title = f"Transfer of {', '.join(outcome.target for outcome in outcomes)} to another instrument"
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
