"""The report of ``validate``: whether a saved model is still accurate on samples with new lab values."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hsinet.calibration.external import (
    BIAS_LIMIT,
    COVERAGE_TOLERANCE,
    ENOUGH_SAMPLES,
    SEP_LIMIT,
    SLOPE_LIMIT,
    TargetValidation,
    describe_unit_factor,
)
from hsinet.report import training
from hsinet.report.grades import Skill, joint_mark, limits_in_words, outcome_sentence
from hsinet.report.page import (
    DETAILED_TARGETS,
    Mark,
    Page,
    Part,
    Section,
    Verdict,
    format_p_value,
    format_value,
    join_names,
)
from hsinet.report.samples import Samples
from hsinet.report.training import score_name

_STATES = {True: "holds", False: "does not hold", None: "cannot tell"}
_OUTCOMES = {
    True: "the calibration still holds",
    False: "the calibration no longer holds",
    None: "it is not clear whether the calibration still holds",
}
_SHOWN = ("bias", "slope", "sep", "rpd", "rpiq", "coverage")


def validation_page(
    model: str, checks: Sequence[TargetValidation], answer: list[str], samples: Samples, notes: Sequence[str]
) -> Page:
    """The report of ``validate``: a summary table, the tests and plots for each target, and the suspect samples."""
    method = (
        "Bias is the mean of predicted minus observed, and SEP is the SD of that difference. The slope is from the "
        "regression of observed on predicted. RPD and RPIQ are the SD and the interquartile range of the lab values, "
        "divided by the RMSEP. A test fails if its value is beyond the limit and p is under 0.05. For the slope, the "
        "limit applies to the share of the SEP that a correction of the slope would remove."
    )
    numbers = any(not check.held.classes for check in checks)
    kinds = ([check for check in checks if bool(check.held.classes) is classes] for classes in (False, True))
    tables = [summary_table(kind) for kind in kinds if kind]
    limits = limits_in_words([bool(check.held.classes) for check in checks])
    sections = [Section("Figures", [*tables, *([method] if numbers else []), limits])]
    sections += [
        Section(check.held.target, _target_section_parts(check, samples))
        for check in checks[:DETAILED_TARGETS]
    ]
    return Page(
        f"A calibration against new lab values: {model}",
        answer,
        [*sections, samples.suspects_section()],
        notes,
    )


def summary_table(checks: Sequence[TargetValidation]) -> pd.DataFrame:
    """A table with a row for each target: whether the calibration is still accurate, and the main scores."""
    rows = []
    for check in checks:
        row = {"target": check.held.target, "calibration": _STATES[check.holds], "rows": len(check.held.rows)}
        if check.held.classes:
            row |= {
                "accuracy": check.figures["accuracy"],
                "expected": check.expected,
                "kappa": check.figures["kappa"],
            }
        else:
            row |= {"RMSEP": check.figures["rmse"], "expected": check.expected}
            row |= {score_name(key): check.figures[key] for key in _SHOWN}
        rows.append(row)
    return pd.DataFrame(rows).astype(object).fillna("")


def validation_answer(checks: Sequence[TargetValidation]) -> list[str]:
    """The opening paragraphs of the report of ``validate``, which say whether the calibration is still accurate.

    Each target gets a verdict. If there are several targets, a summary of all comes first.
    """
    verdicts = [_target_verdict(check) for check in checks]
    if len(checks) == 1:
        return [*verdicts]
    worst_first = sorted(checks, key=lambda check: [False, None, True].index(check.holds))
    outcomes = outcome_sentence({check.held.target: _OUTCOMES[check.holds] for check in worst_first})
    marks = [verdict.mark for verdict in verdicts]
    mark = Mark.NO if Mark.NO in marks else joint_mark(marks)
    return [Verdict(mark, outcomes), *verdicts]


def _target_verdict(check: TargetValidation) -> Verdict:
    """The paragraph on one target: whether the calibration is still accurate, what it is good for, and what to do.

    ``check.holds`` is True if the calibration is still accurate, False if it fails a test, and None if that is unclear.
    """
    target = check.held.target
    figures = check.figures
    count = len(check.held.rows)
    skill = Skill(check.held, check.groups)
    if check.held.classes:
        expected = "" if np.isnan(check.expected) else f", where {check.expected:.1%} was expected"
        found = f"On {count:,} rows it is right for {figures['accuracy']:.1%}{expected}."
    else:
        expected = f", where {format_value(check.expected)} was expected"
        found = f"On {count:,} rows its error (RMSEP) is {format_value(figures['rmse'])}{expected}."
    if check.holds and not np.ptp(check.held.observed):
        mark = Mark.LIMITED
        decision = f"The calibration for {target} still holds, but these samples all have the same lab value."
        words = [found, "They cannot show whether the calibration can distinguish samples."]
    elif check.holds:
        mark = Mark.YES if skill.mark is Mark.YES else Mark.LIMITED
        joint = "and" if mark is Mark.YES else "but"
        decision = (
            f"The calibration for {target} still holds, {joint} on these samples it is {skill.use_and_error}."
        )
        words = [f"This accuracy was measured on {count:,} rows{expected}.", skill.doubt]
    elif check.holds is None:
        mark = Mark.LIMITED
        decision = f"It is not clear whether the calibration for {target} still holds."
        words = [found, _why_unclear(check)]
    else:
        mark = Mark.NO
        faults = join_names([_describe_failure(check, name) for name in check.faults])
        decision = f"The calibration for {target} no longer holds: {faults}."
        words = [found, _advice(check)]
    if check.training_rows:
        words.append(f"{check.training_rows:,} more rows were in the training table, and were left out.")
    if check.rescans:
        words.append(
            f"{check.rescans:,} of the rows are new scans of training samples. They test the instrument, but "
            "their error is lower than it would be for new samples."
        )
    return Verdict(mark, decision, *words)


def shifted_spectra_warning(checks: Sequence[TargetValidation]) -> list[str]:
    """A list with one paragraph of advice if many spectra are unlike the training spectra. Otherwise empty."""
    shares = [check.figures["outside"] for check in checks if check.shifted]
    if not shares:
        return []
    return [
        f"{max(shares):.0%} of the spectra are unlike the training spectra. If the instrument or the preparation of "
        "samples has changed, scan some samples both ways, and give them to hsinet transfer as --old and --new."
    ]


def _describe_failure(check: TargetValidation, name: str) -> str:
    """A clause that says in plain words how the calibration fails the test ``name``, such as "bias"."""
    value = check.figures[name]
    return {
        "bias": f"it reads {format_value(abs(value))} too {'high' if value > 0 else 'low'}",
        "slope": f"it {'understates' if value > 1 else 'overstates'} differences (slope {format_value(value)})",
        "sep": f"its scatter has grown (SEP {format_value(value)})",
        "coverage": f"its {check.level:.0%} intervals cover {value:.0%}",
        "accuracy": "it names the wrong class more often",
    }[name]


def _why_unclear(check: TargetValidation) -> str:
    """A sentence that says why the validation cannot decide whether the calibration is still accurate."""
    if np.isnan(check.expected):
        return "This model does not record its accuracy: compare with the report of its training."
    if check.beyond_limits:
        signs = join_names([_describe_failure(check, name) for name in check.beyond_limits])
        return f"{signs[0].upper()}{signs[1:]}, but that may be chance. Assay more samples."
    if check.has_many_rescans:
        return "No test fails, but only samples that are new to the model can confirm the calibration."
    return (
        f"No test fails, but a decision needs {ENOUGH_SAMPLES} unrelated samples or groups, and this table has "
        f"{check.samples}."
    )


def _advice(check: TargetValidation) -> str:
    """What the user should do about a calibration that failed its validation. The simplest likely remedy is given."""
    doubtful = np.count_nonzero(check.diagnosis["suspect"] != "")
    # Suspect samples are blamed only if they are at most a fifth of the rows.
    if 0 < doubtful <= len(check.held.rows) / 5 and not check.without_suspects().faults:
        return "Check the suspect samples first: on the other samples, no test fails."
    if check.unit_factor:  # the lab values seem to be in another unit
        return f"The lab values {describe_unit_factor(check.unit_factor)}, and check again."
    has_bias_or_slope = bool({"bias", "slope"} & set(check.beyond_limits))
    if has_bias_or_slope and check.sep_after_correction <= SEP_LIMIT * check.expected:
        return (
            "Unless the lab's method has changed, correct it: run hsinet transfer with this table as --new, "
            f"which should bring the error to about {format_value(check.sep_after_correction)}."
        )
    not_enough = "A correction of bias and slope is not enough. " if has_bias_or_slope else ""
    if check.shifted:  # many spectra are unlike the training spectra
        return (
            f"{not_enough}Scan some samples on both instruments, and give them to hsinet transfer as --old and --new. "
            "If the material is new, train again with these samples."
        )
    # The predictions hardly follow the lab values, although the expected RMSE is well below the lab values' SD.
    if (
        not check.held.classes
        and check.figures["pearson"] < 0.2
        and check.expected < 0.7 * check.held.observed.std()
    ):
        return (
            "Predictions and lab values are hardly related. Check that the ids name the right samples; "
            "if they do, train again with these samples."
        )
    return f"{not_enough}Add these samples to the training table and train again; hsinet sample picks more to assay."


def _target_section_parts(check: TargetValidation, samples: Samples) -> list[Part]:
    """The tables and plots of one target's section: each test with its limit, and the plots of errors."""
    held = check.held
    figures = check.figures
    if held.classes:
        shown = ("accuracy", "kappa", "macro_f1", "balanced_accuracy")
        return [
            pd.DataFrame([{score_name(key): figures[key] for key in shown}]),
            training.confusion_plot(held),
        ]
    limits = {
        "bias": f"±{format_value(BIAS_LIMIT * check.expected)}",
        "slope": f"{SLOPE_LIMIT:.0%} of SEP",
        "sep": format_value(SEP_LIMIT * check.expected),
        "coverage": f"{check.level - COVERAGE_TOLERANCE:.2f}",
    }
    outcomes = dict.fromkeys(check.beyond_limits, "unclear") | dict.fromkeys(check.faults, "fails")
    tests = [
        [
            score_name(key),
            outcomes.get(key, "passes"),
            figures[key],
            format_p_value(figures[f"{key}_p"]),
            limit,
        ]
        for key, limit in limits.items()
    ]
    return [
        pd.DataFrame(tests, columns=["test", "outcome", "value", "p", "limit"]),
        samples.observed_predicted(held),
        samples.errors_in_order(held, check.half_width, check.level),
    ]
