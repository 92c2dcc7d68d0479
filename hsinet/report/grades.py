"""What a calibration is good for: measuring, ranking, rough screening or nothing.

Numbers are graded by the RPD, which is the SD of the lab values over the held-out RMSE. 1.4 and 2 are the limits that
are commonly cited from Chang et al. (2001), who classed soil calibrations by them; 3 is hsinet's. Classes are graded by
Cohen's kappa, at the limits commonly cited from Landis and Koch (1977) for moderate, substantial and almost perfect
agreement. The uses that go with the limits are hsinet's own reading, so a verdict also gives the error itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.within import Batches
from hsinet.report.page import Mark, cell, listed


@dataclass(frozen=True, order=True)
class Grade:
    """One of the four uses. A greater grade is a better one."""

    least_rpd: float
    least_kappa: float
    for_numbers: str  # completes "the model is …"
    for_classes: str
    mark: Mark

    def words(self, classes: bool) -> str:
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
    """The best use that an RPD allows or, for ``classes``, a kappa. An undefined score allows none.

    >>> grade_of(3.3, classes=False).for_numbers, grade_of(0.5, classes=True).for_classes
    ('good enough for measuring', 'good only for rough screening')
    """
    shown = float(f"{score:.3g}")  # or "RPD 3.00" could stand beside "not for measuring"
    for grade in (MEASURING, RANKING, SCREENING):
        if shown >= (grade.least_kappa if classes else grade.least_rpd):
            return grade
    return NOTHING


def limits_in_words(classes: Sequence[bool]) -> str:
    """A paragraph on the limits of the grades, with their sources. ``classes`` marks the targets with classes."""
    sentences = []
    if not all(classes):
        sentences.append(
            f"Measuring needs an RPD (the SD of the lab values over the RMSE) of {MEASURING.least_rpd}, ranking "
            f"{RANKING.least_rpd} and rough screening {SCREENING.least_rpd}. The last two limits are commonly cited "
            "from Chang et al. (2001), for soils."
        )
    if any(classes):
        sentences.append(
            f"Naming the class needs a kappa (the agreement beyond chance) of {MEASURING.least_kappa}, sorting "
            f"{RANKING.least_kappa} and rough screening {SCREENING.least_kappa}. These limits are commonly cited "
            "from Landis and Koch (1977)."
        )
    sentences.append("The uses are hsinet's own rule of thumb: compare the error with what your work needs.")
    return " ".join(sentences)


@dataclass(frozen=True, eq=False)
class Skill:
    """One target's held-out predictions, graded."""

    held: HeldOut
    groups: np.ndarray  # (samples,) each sample's independent unit
    batches: Batches | None = None  # if some explain the target, only skill within them counts
    vs_guess: str = "better"  # as evaluation.comparison.against_guess words it

    @cached_property
    def scores(self) -> dict[str, float]:
        return self.held.scores()

    @cached_property
    def judged(self) -> HeldOut:
        """The predictions within the batches, or as they are if there are none."""
        return self.batches.within(self.held) if self.batches else self.held

    @cached_property
    def judged_scores(self) -> dict[str, float]:
        return self.scores if self.judged is self.held else self.judged.scores()

    @cached_property
    def grade(self) -> Grade:
        return self._grade(1.0) if self.vs_guess == "better" else NOTHING

    @property
    def mark(self) -> Mark:
        is_open = self.vs_guess == "within noise" and self._grade(1.0) > NOTHING
        return Mark.LIMITED if is_open else self.grade.mark

    @property
    def use(self) -> str:
        """What the model is good for, to follow "it is"."""
        if self.vs_guess != "better":
            return "not clearly better than a guess"
        return self.grade.words(bool(self.held.classes))

    @property
    def use_and_error(self) -> str:
        """:attr:`use`, and within what error."""
        return f"{self.use}, {with_error(self.scores)}"

    @property
    def doubt(self) -> str:
        """A sentence if so few groups were held out that the true grade may well be lower; or nothing."""
        lower = self._grade(self._most_loss()) if self.grade > NOTHING else NOTHING
        if lower >= self.grade:
            return ""
        return f"With more samples it may prove {lower.words(bool(self.held.classes))}."

    def _grade(self, factor: float) -> Grade:
        """The grade if the mean loss were ``factor`` times what it is."""
        overall, within = self.scores, self.judged_scores
        if self.held.classes:
            # Within batches, classes have an R² of their probabilities, which like kappa runs from chance to 1.
            agreement = np.min([overall["kappa"], within.get("r2", 1)])
            return grade_of(1 - factor * (1 - agreement), classes=True)
        grade = grade_of(_rpd(within) / factor**0.5, classes=False)
        if grade is MEASURING and grade_of(_rpd(overall) / factor**0.5, classes=False) < MEASURING:
            return RANKING  # it orders the samples of a batch, but misses the batch's level
        return grade

    def _most_loss(self) -> float:
        """The upper 95% limit of the loss's share of a guess's, as a multiple of the share that was found.

        It is the delta method's limit for the log of a ratio of two sums, over whole groups.
        """
        held = self.judged
        codes = pd.factorize(self.groups[held.rows])[0]
        loss, guess = np.bincount(codes, held.loss), np.bincount(codes, held.baseline.loss)
        if not (loss.any() and guess.any()):
            return 1.0
        if (count := len(loss)) == 1:
            return np.inf
        error = np.sqrt(np.square(loss / loss.sum() - guess / guess.sum()).sum() * count / (count - 1))
        return float(np.exp(stdtrit(count - 1, 0.95) * error))


def _rpd(scores: Mapping[str, float]) -> float:
    """The RPD, which is infinite for predictions without error."""
    return np.inf if scores["r2"] == 1 else scores["rpd"]


def with_error(scores: Mapping[str, float], about: str = "") -> str:
    """The main score as the end of a sentence. ``about`` is a word that goes before the number."""
    if "accuracy" in scores:
        return f"with {about}{scores['accuracy']:.1%} of rows right"
    return f"with a typical error (RMSE) of {about}{cell(scores['rmse'])}"


def short_error(scores: Mapping[str, float], about: str = "") -> str:
    """The main score in the fewest words.

    >>> short_error({"rmse": 0.25}, "about "), short_error({"accuracy": 0.9})
    ('RMSE about 0.250', '90.0% right')
    """
    if "accuracy" in scores:
        return f"{about}{scores['accuracy']:.1%} right"
    return f"RMSE {about}{cell(scores['rmse'])}"


def joint_mark(marks: Sequence[Mark]) -> Mark:
    """The mark of several decisions: theirs if they agree, and otherwise a warning."""
    return marks[0] if len(set(marks)) == 1 else Mark.LIMITED


def by_outcome(outcomes: Mapping[str, str]) -> str:
    """A sentence that gives each outcome after its targets, in the order in which they first come.

    >>> by_outcome({"N": "it holds", "C": "it fails", "P": "it holds"})
    'For N and P, it holds; for C, it fails.'
    """
    targets: dict[str, list[str]] = {}
    for target, outcome in outcomes.items():
        targets.setdefault(outcome, []).append(target)
    return (
        "For "
        + "; for ".join(f"{listed(names, most=4)}, {outcome}" for outcome, names in targets.items())
        + "."
    )


def uses_by_target(skills: Sequence[Skill], subject: str) -> str:
    """A sentence on what the ``subject``, a model, is good for and within what error, the best targets first."""
    outcomes = {}
    for skill in sorted(skills, key=lambda skill: skill.grade, reverse=True):
        outcomes[f"{skill.held.target} ({short_error(skill.scores)})"] = f"{subject} is {skill.use}"
    return by_outcome(outcomes)
