"""The fits on which settings are chosen, so that no outer fold helps choose the setting that predicts it.

A fit that leaves out the outer folds i and j serves twice: its errors on j score settings for i, and its errors
on i score them for j. With the folds in a ring, K fits per setting thus give each of K folds two validation folds.
That is the price of plain cross-validation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from hsinet.errors import InputError
from hsinet.evaluation.splits import Member

_RING = range(4, 11)  # fewer folds leave too little to train on; more are joined into blocks

Evidence = list[tuple[int, int]]  # the errors behind one choice: (member, which side of its held-out rows)


@dataclass
class Nesting:
    """The inner fits of a nested cross-validation, and which of their errors count for each choice."""

    members: list[Member] = field(default_factory=list)
    sides: list[np.ndarray] = field(default_factory=list)  # per member (rows,): 0 or 1 if scored, else -1
    evidence: list[Evidence] = field(
        default_factory=list
    )  # the last one, for the refit, has all the evidence
    evidence_of: list[int] = field(default_factory=list)  # for each outer fold, and then for the refit

    def _add(self, like: Member, train: np.ndarray, sides: np.ndarray) -> int:
        self.members.append(Member(train, like.seed, like.outer, like.repeat, len(self.members)))
        self.sides.append(sides.astype(np.int8))
        return len(self.members) - 1


def nest(
    folds: Sequence[Member], groups: np.ndarray, classes: np.ndarray | None, validating: int, inner: int
) -> Nesting:
    """Give each outer fold ``validating`` folds of its training rows. ``inner`` cuts those if there is no ring."""
    nesting = Nesting()
    for _, alike in groupby(folds, lambda fold: fold.repeat):
        if len(repeat := list(alike)) >= _RING[0]:
            _add_ring(nesting, repeat, validating)
        else:
            for fold in repeat:
                _add_inner(nesting, fold, fold.inner_folds(groups, inner, classes), validating)
    nesting.evidence_of.append(len(nesting.evidence))
    nesting.evidence.append([(member, side) for member in range(len(nesting.members)) for side in (0, 1)])
    return nesting


def tally(y: np.ndarray, predicted: np.ndarray, sides: np.ndarray, classes: bool) -> np.ndarray:
    """(sides, targets, 3): the count of values, their squared errors' sum, and the count of wrong classes.

    ``y`` and ``predicted`` are (rows, outputs). With classes, the squared errors add up to the Brier score.
    """
    sums = []
    for side in (0, 1):
        truth, guess = y[sides == side], predicted[sides == side]
        known = ~np.isnan(truth)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.where(known, (guess - truth) ** 2, 0).sum(0)
        wrong = np.count_nonzero(known[:, 0] & (truth.argmax(1) != guess.argmax(1)))
        tallies = np.column_stack([known.sum(0), squares, np.zeros_like(squares)])
        sums.append([[tallies[0, 0], squares.sum(), wrong]] if classes else tallies)
    return np.array(sums)


def _add_ring(nesting: Nesting, folds: Sequence[Member], validating: int) -> None:
    count = min(len(folds), _RING[-1])
    block = np.zeros(len(folds[0].train), int)
    for index, fold in enumerate(folds):
        block[~fold.train] = index % count
    nesting.evidence_of += [len(nesting.evidence) + index % count for index in range(len(folds))]
    steps = [sign * step for step in range(1, count) for sign in (1, -1)][: min(validating, count - 1)]
    pairs: dict[tuple[int, int], int] = {}
    for outer in range(count):
        scored = []
        for other in ((outer + step) % count for step in steps):
            pair = min(outer, other), max(outer, other)
            if pair not in pairs:
                sides = np.select([block == side for side in pair], [0, 1], -1)
                pairs[pair] = nesting._add(folds[0], sides < 0, sides)
            scored.append((pairs[pair], pair.index(other)))
        nesting.evidence.append(scored)


def _add_inner(nesting: Nesting, fold: Member, inner: np.ndarray, validating: int) -> None:
    if inner.max() < 1:
        raise InputError(
            f"Fold {fold.fold} trains on one group, which leaves none to choose a setting on. "
            "A sweep needs more groups: choose another --group, or more folds."
        )
    held = [inner == number for number in range(min(validating, inner.max() + 1))]
    nesting.evidence_of.append(len(nesting.evidence))
    nesting.evidence.append([(nesting._add(fold, fold.train & ~rows, rows - 1), 0) for rows in held])
