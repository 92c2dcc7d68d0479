"""The grade of a calibration, which says what it is good for: measuring, ranking, rough screening or nothing.

Numbers are graded by the RPD, which is the SD of the lab values over the held-out RMSE. 1.4 and 2 are the limits that
are commonly cited from Chang et al. (2001), who classed soil calibrations by them; 3 is hsinet's. Classes are graded by
Cohen's kappa, at the limits commonly cited from Landis and Koch (1977) for moderate, substantial and almost perfect
agreement. The use that goes with each limit is hsinet's own choice, so a verdict also gives the error itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.within import Batches
from hsinet.report.page import Mark, format_value, join_names


@dataclass(frozen=True, order=True)
class Grade:
    """A use of a calibration, with the lowest scores that allow it. A greater grade is a better one."""

    least_rpd: float
    least_kappa: float
    for_numbers: str  # completes "the model is …"
    for_classes: str
    mark: Mark

    def words(self, classes: bool) -> str:
        """The grade as the end of the sentence "the model is …", for a classifier (``classes``) or a regression."""
        return self.for_classes if classes else self.for_numbers


MEASURING = Grade(3, 0.8, "good enough for measuring", "good enough for naming the class", Mark.YES)
RANKING = Grade(
    2,
    0.6,
    "good enough for ranking but not for measuring",
    "good enough for sorting but not for a final answer",
    Mark.YES,
)
SCREENING = Grade(1.4, 0.4, "good only for rough screening", "good only for rough screening", Mark.LIMITED)
NOTHING = Grade(0, 0, "too weak even for rough screening", "too weak even for rough screening", Mark.NO)


def grade_of(score: float, classes: bool) -> Grade:
    """The best grade that a score reaches. The score is a kappa for ``classes``, or else an RPD. NaN is the worst.

    >>> grade_of(3.3, classes=False).for_numbers, grade_of(0.5, classes=True).for_classes
    ('good enough for measuring', 'good only for rough screening')
    """
    shown = float(f"{score:.3g}")  # as printed, so that "RPD 3.00" never stands beside "not for measuring"
    for grade in (MEASURING, RANKING, SCREENING):
        if shown >= (grade.least_kappa if classes else grade.least_rpd):
            return grade
    return NOTHING


def limits_in_words(classes: Sequence[bool]) -> str:
    """A paragraph that states the limits of the grades and their sources.

    ``classes`` has an entry for each target, which is True if the target is a class and not a number.
    """
    sentences = []
    if not all(classes):
        sentences.append(
            f"Measuring needs an RPD (the SD of the lab values over the RMSE) of at least {MEASURING.least_rpd}. "
            f"Ranking needs {RANKING.least_rpd}, and rough screening needs {SCREENING.least_rpd}. "
            "The last two limits are commonly cited from Chang et al. (2001), for soils."
        )
    if any(classes):
        sentences.append(
            f"Naming the class needs a kappa (the agreement beyond chance) of at least {MEASURING.least_kappa}. "
            f"Sorting needs {RANKING.least_kappa}, and rough screening needs {SCREENING.least_kappa}. "
            "These limits are commonly cited from Landis and Koch (1977)."
        )
    sentences.append("These grades are only hsinet's own guide: compare the error with what your work needs.")
    return " ".join(sentences)


@dataclass(frozen=True, eq=False)
class Skill:
    """The held-out predictions for one target, with their grade: what the model is good for, such as ranking.

    A *guess* is the baseline that always predicts the mean, or the most common class.
    """

    held: HeldOut
    groups: np.ndarray  # (samples,) the group of each sample; groups are independent of each other
    batches: Batches | None = None  # columns such as the date that explain the target without spectra
    vs_guess: str = "better"  # "better", "within noise" or "no better" than ignoring the spectra

    @cached_property
    def scores(self) -> dict[str, float]:
        return self.held.scores()

    @cached_property
    def judged(self) -> HeldOut:
        """The predictions that are graded.

        If a column such as the date explains the target, the predictions and the lab values are taken as deviations
        from the mean of their batch (the rows of one date).
        """
        return self.batches.within(self.held) if self.batches else self.held

    @cached_property
    def judged_scores(self) -> dict[str, float]:
        """The scores that decide the grade. They are computed within batches, such as dates, if there are any."""
        return self.scores if self.judged is self.held else self.judged.scores()

    @cached_property
    def grade(self) -> Grade:
        """What the model is good for. It is the lowest grade unless the model clearly beats predicting the mean.

        For classes, the model must clearly beat predicting the most common class.
        """
        return self._grade(1.0) if self.vs_guess == "better" else NOTHING

    @property
    def mark(self) -> Mark:
        """The symbol (✓, ! or ✗) of the grade. It is ! if the scores look useful but may be chance."""
        is_uncertain = self.vs_guess == "within noise" and self._grade(1.0) > NOTHING
        return Mark.LIMITED if is_uncertain else self.grade.mark

    @property
    def use(self) -> str:
        """What the model is good for, as the end of the sentence "the model is …"."""
        if self.vs_guess != "better":
            return "not clearly better than a guess"
        return self.grade.words(bool(self.held.classes))

    @property
    def use_and_error(self) -> str:
        """What the model is good for and its error, as the end of the sentence "the model is …"."""
        return f"{self.use}, {error_phrase(self.scores)}"

    @property
    def doubt(self) -> str:
        """A sentence that warns if the true grade could be lower, because few groups were held out. Else empty."""
        lower = self._grade(self._upper_loss_factor()) if self.grade > NOTHING else NOTHING
        if lower >= self.grade:
            return ""
        return f"With more samples, the model may prove {lower.words(bool(self.held.classes))}."

    def _grade(self, factor: float) -> Grade:
        """The grade that the predictions would earn if their mean loss were multiplied by ``factor``.

        A grade says what a model is good for: measuring, ranking, rough screening or nothing. It follows from kappa for
        classes, and from the RPD for numbers. A batch is the rows of one date, site or the like.
        """
        overall = self.scores
        within = self.judged_scores
        if self.held.classes:
            # Within batches, classes have an R² of their probabilities, which like kappa runs from chance to 1.
            agreement = np.min([overall["kappa"], within.get("r2", 1)])
            return grade_of(1 - factor * (1 - agreement), classes=True)
        grade = grade_of(_rpd(within) / factor**0.5, classes=False)
        if grade is MEASURING and grade_of(_rpd(overall) / factor**0.5, classes=False) < MEASURING:
            return RANKING  # the model orders the samples of a batch well, but gets the batch's mean wrong
        return grade

    def _upper_loss_factor(self) -> float:
        """The factor by which the true loss may exceed the measured loss, at one-sided 95% confidence.

        The model's loss is divided by the loss of a guess (the mean, or the most common class). The standard error of
        the log of this ratio comes from the delta method, with whole groups as the independent units.
        """
        held = self.judged
        codes = pd.factorize(self.groups[held.rows])[0]
        loss = np.bincount(codes, held.loss)
        guess = np.bincount(codes, held.baseline.loss)
        if not (loss.any() and guess.any()):
            return 1.0
        count = len(loss)
        if count == 1:
            return np.inf
        error = np.sqrt(np.square(loss / loss.sum() - guess / guess.sum()).sum() * count / (count - 1))
        return float(np.exp(stdtrit(count - 1, 0.95) * error))


def _rpd(scores: Mapping[str, float]) -> float:
    """The RPD, which is infinite for predictions without error."""
    return np.inf if scores["r2"] == 1 else scores["rpd"]


def error_phrase(scores: Mapping[str, float], about: str = "") -> str:
    """The RMSE or the accuracy as a phrase, such as "with a typical error (RMSE) of 0.250".

    ``about`` is a text to put before the number, such as "about ".
    """
    if "accuracy" in scores:
        return f"with {about}{scores['accuracy']:.1%} of rows right"
    return f"with a typical error (RMSE) of {about}{format_value(scores['rmse'])}"


def short_error(scores: Mapping[str, float], about: str = "") -> str:
    """The RMSE or the accuracy as a short phrase. ``about`` is put before the number.

    >>> short_error({"rmse": 0.25}, "about "), short_error({"accuracy": 0.9})
    ('RMSE about 0.250', '90.0% right')
    """
    if "accuracy" in scores:
        return f"{about}{scores['accuracy']:.1%} right"
    return f"RMSE {about}{format_value(scores['rmse'])}"


def joint_mark(marks: Sequence[Mark]) -> Mark:
    """One symbol (✓, ! or ✗) for several decisions: their common symbol, or ``LIMITED`` (!) if they differ."""
    return marks[0] if len(set(marks)) == 1 else Mark.LIMITED


def outcome_sentence(outcomes: Mapping[str, str]) -> str:
    """One sentence that states the outcome for each target. Targets with the same outcome are named together.

    >>> outcome_sentence({"N": "it holds", "C": "it fails", "P": "it holds"})
    'For N and P, it holds; for C, it fails.'
    """
    targets: dict[str, list[str]] = {}
    for target, outcome in outcomes.items():
        targets.setdefault(outcome, []).append(target)
    clauses = [f"{join_names(names, most=4)}, {outcome}" for outcome, names in targets.items()]
    return f"For {'; for '.join(clauses)}."


def uses_by_target(skills: Sequence[Skill], subject: str) -> str:
    """One sentence that says for each target what the model is good for, with its error. The best comes first.

    ``subject`` is what the sentence calls the model, such as "this model".
    """
    outcomes = {}
    for skill in sorted(skills, key=lambda skill: skill.grade, reverse=True):
        outcomes[f"{skill.held.target} ({short_error(skill.scores)})"] = f"{subject} is {skill.use}"
    return outcome_sentence(outcomes)
