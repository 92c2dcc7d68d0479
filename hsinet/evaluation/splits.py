"""The one splitter. Every partition, outer or inner, deals out whole groups.

Groups are integer codes that follow the sorted group names, so no partition depends on the order of the rows.
:class:`Splitter` makes the outer folds, and :func:`nest` the inner fits on which a sweep chooses its settings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from hsinet.errors import InputError, one_of, whole
from hsinet.idle import IdleRule

MAX_MEMBER_ROWS = 200_000_000  # folds × repeats × rows


@dataclass(frozen=True, eq=False)
class Member:
    """One fit: its training rows, its seed, and the settings in which it differs from its pack."""

    train: np.ndarray  # (rows,) bool
    seed: int = 0
    outer: np.ndarray | None = None  # (rows,) the partition that it comes from, if any
    repeat: int = 0
    fold: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)

    def inner_folds(self, groups: np.ndarray, folds: int, classes: np.ndarray | None = None) -> np.ndarray:
        """Each training row's inner fold, and -1 elsewhere. Only the training rows have a say."""
        return deal(groups, folds, self.seed + 1, classes, rows=self.train, within=self.outer)


def deal(
    groups: np.ndarray,
    folds: int,
    seed: int,
    classes: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    within: np.ndarray | None = None,
) -> np.ndarray:
    """Shuffle the groups and deal them round like cards, class by class. Returns each row's fold.

    Args:
        groups: (rows,) group codes.
        folds: With fewer groups than this, the last folds stay empty.
        classes: (rows,) class codes, -1 for none. A mixed group counts for the class of which it holds
            the largest share, so that rare classes are spread first.
        rows: (rows,) which rows to deal; the others get -1.
        within: (rows,) an outer partition, dealt one fold after another. Inner folds then cut each outer fold
            at the same places whichever is held out, and PLS computes each piece's cross-products once.

    >>> deal(np.array([0, 0, 1, 2, 3, 3]), folds=2, seed=0).tolist()
    [1, 1, 0, 1, 0, 0]
    """
    rows = np.ones(len(groups), bool) if rows is None else rows
    count = int(groups.max()) + 1
    keys = [np.random.default_rng([seed, 0]).random(count)]
    if within is not None:
        outer = np.zeros(count, int)
        outer[groups[rows]] = within[rows]
        keys.append(np.random.default_rng([seed, 1]).random(outer.max() + 1)[outer])
    if classes is not None and (known := rows & (classes >= 0)).any():
        tally = np.zeros((count, classes[known].max() + 1))
        np.add.at(tally, (groups[known], classes[known]), 1)
        keys.append((tally / tally.sum(0).clip(1)).argmax(1))
    order = np.lexsort(keys)
    order = order[np.bincount(groups[rows], minlength=count)[order] > 0]
    fold = np.full(count, -1)
    fold[order] = np.arange(len(order)) % folds
    return np.where(rows, fold[groups], -1)


@dataclass(frozen=True)
class Splitter:
    """Repeated grouped k-fold, stratified for classes.

    Attributes:
        folds: None leaves one group out at a time.
        inner_folds: The folds on which models choose their own settings.
        rotate: False holds out only one fold per repeat: with five folds, an 80/20 split.
    """

    folds: int | None = 5
    repeats: int = 1
    inner_folds: int = 5
    rotate: bool = True
    idle_rules = (
        IdleRule(
            "split split.folds split.repeats split.rotate",
            lambda use: use.own_folds,
            "with --fold or --test, which say what is held out.",
            unless="split=kfold split.repeats=1 split.rotate=true",
        ),
        IdleRule(
            "split.repeats",
            lambda use: use["split.folds"] is None,
            "when each group is left out in turn, which can be done in only one way.",
            unless="split.repeats=1",
        ),
        IdleRule(
            "split.inner_folds",
            lambda use: not use.needs_inner_folds,
            "here, since the model chooses nothing on inner folds.",
        ),
        IdleRule(
            "seed",
            lambda use: (
                (use.own_folds or use["split.folds"] is None)
                and not (use.needs_inner_folds or use.model_class.is_random or use["data.design"])
            ),
            "here: neither the folds nor the model are random.",
        ),
    )

    def __post_init__(self) -> None:
        if self.folds is not None:
            whole("split.folds", self.folds, least=2)
        whole("split.repeats", self.repeats, most=1000)
        whole("split.inner_folds", self.inner_folds, least=2, most=100)
        one_of("split.rotate", self.rotate, (True, False))

    def members(
        self, groups: np.ndarray, seed: int, classes: np.ndarray | None = None, own: np.ndarray | None = None
    ) -> list[Member]:
        """One member per repeat and fold. ``own`` (rows,) holds the user's fold codes, each held out once."""
        whole("seed", seed, least=0, most=2**32 - 1)
        present, compact = np.unique(groups, return_inverse=True)
        if len(present) < 2:
            raise InputError("There is only one group, so none can be held out. Choose another --group.")
        if own is not None or self.folds is None:
            partitions = [compact if own is None else own]
        elif self.folds > len(present):
            raise InputError(
                f"{self.folds} folds need at least {self.folds} groups, but there are only {len(present)}. "
                f"Set split.folds={len(present)} or fewer, or split=leave_group_out."
            )
        else:
            partitions = [deal(groups, self.folds, _seed(seed, n), classes) for n in range(self.repeats)]
        most = None if self.rotate or own is not None else 1
        held = [np.unique(partition)[:most] for partition in partitions]
        if (fits := sum(map(len, held))) * len(groups) > MAX_MEMBER_ROWS:
            raise InputError(
                f"{fits:,} folds of {len(groups):,} rows pass the limit of {MAX_MEMBER_ROWS:,} for folds × rows. "
                "Use fewer folds or repeats."
            )
        return [
            Member(partition != fold, _seed(seed, repeat), partition, repeat, int(fold))
            for repeat, partition in enumerate(partitions)
            for fold in held[repeat]
        ]


def refit(members: list[Member]) -> Member:
    """The member that learns from all rows, to stand beside the given folds."""
    return Member(np.ones_like(members[-1].train), members[-1].seed, members[-1].outer, fold=-1)


def _seed(seed: int, repeat: int) -> int:
    return int(np.random.SeedSequence([seed, repeat]).generate_state(1)[0])


# Nested cross-validation

_RING = range(4, 11)  # fewer folds leave too little to train on; more are joined into blocks

Evidence = list[tuple[int, int]]  # the errors behind one choice: (member, which side of its held-out rows)


@dataclass
class Nesting:
    """The inner fits of a nested cross-validation, and which of their errors count for each choice."""

    members: list[Member] = field(default_factory=list)
    sides: list[np.ndarray] = field(default_factory=list)  # per member (rows,): 0 or 1 if scored, else -1
    evidence: list[Evidence] = field(default_factory=list)  # the last one is the refit's, and has all
    evidence_of: list[int] = field(default_factory=list)  # for each outer fold, and then for the refit

    def _add(self, like: Member, train: np.ndarray, sides: np.ndarray) -> int:
        self.members.append(Member(train, like.seed, like.outer, like.repeat, len(self.members)))
        self.sides.append(sides.astype(np.int8))
        return len(self.members) - 1


def nest(
    folds: Sequence[Member], groups: np.ndarray, classes: np.ndarray | None, validating: int, inner: int
) -> Nesting:
    """Give each outer fold ``validating`` folds of its training rows. ``inner`` cuts those if there is no ring.

    No outer fold helps choose the setting that predicts it. A fit that leaves out the outer folds i and j serves
    twice: its errors on j score settings for i, and its errors on i score them for j. With the folds in a ring, K fits
    per setting thus give each of K folds two validation folds, at the price of plain cross-validation.
    """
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
        truth = y[sides == side]
        guess = predicted[sides == side]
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
