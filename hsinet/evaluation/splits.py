"""Cross-validation splits. Every partition, outer or inner, keeps the rows of a group together.

Groups are integer codes in the order of the sorted group names, so no partition depends on the order of the rows.
:class:`Splitter` makes the outer folds.
:func:`plan_nested_fits` makes the inner fits on which a sweep chooses its settings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from hsinet.errors import InputError, check_choice, check_integer
from hsinet.idle import IdleRule

MAX_MEMBER_ROWS = 200_000_000  # the limit on folds × repeats × rows, since each fit stores a mask of all rows


@dataclass(frozen=True, eq=False)
class Member:
    """One fit of a model, such as one fold of a cross-validation: its training rows, its seed and its settings.

    Members that are fitted together form a *pack*.
    """

    train: np.ndarray  # (rows,) a mask of the training rows
    seed: int = 0
    outer: np.ndarray | None = None  # (rows,) each row's fold in the outer partition, if there is one
    repeat: int = 0
    fold: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)  # only those that differ within the pack

    def inner_folds(self, groups: np.ndarray, folds: int, classes: np.ndarray | None = None) -> np.ndarray:
        """Split this fit's training rows into inner folds. Returns each row's fold, and -1 for other rows.

        ``groups`` and ``classes`` (rows,) are codes. The classes of held-out rows do not affect the split.
        """
        return assign_folds(groups, folds, self.seed + 1, classes, rows=self.train, within=self.outer)


def assign_folds(
    groups: np.ndarray,
    folds: int,
    seed: int,
    classes: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    within: np.ndarray | None = None,
) -> np.ndarray:
    """Assign whole groups to folds at random, stratified by class. Returns each row's fold (rows,).

    The groups are shuffled, sorted by class, and then given to the folds in turn.

    Args:
        groups: (rows,) group codes.
        folds: The number of folds. With fewer groups than folds, the last folds stay empty.
        seed: The seed of the shuffle.
        classes: (rows,) class codes, or -1 for none. A group with several classes is sorted under the class of which
            it has the largest share, so that rare classes are spread over the folds.
        rows: (rows,) a mask of the rows to assign. The other rows get fold -1.
        within: (rows,) an outer partition, whose folds are assigned one after another. Each outer fold is then cut into
            the same pieces whichever fold is held out, and PLS computes each piece's cross-products once.

    >>> assign_folds(np.array([0, 0, 1, 2, 3, 3]), folds=2, seed=0).tolist()
    [1, 1, 0, 1, 0, 0]
    """
    rows = np.ones(len(groups), bool) if rows is None else rows
    group_count = int(groups.max()) + 1
    sort_keys = [np.random.default_rng([seed, 0]).random(group_count)]  # the last key is sorted by first
    if within is not None:
        outer_fold = np.zeros(group_count, int)
        outer_fold[groups[rows]] = within[rows]
        sort_keys.append(np.random.default_rng([seed, 1]).random(outer_fold.max() + 1)[outer_fold])
    if classes is not None:
        labelled = rows & (classes >= 0)
        if labelled.any():
            class_counts = np.zeros((group_count, classes[labelled].max() + 1))
            np.add.at(class_counts, (groups[labelled], classes[labelled]), 1)
            sort_keys.append((class_counts / class_counts.sum(0).clip(1)).argmax(1))
    order = np.lexsort(sort_keys)
    has_rows = np.bincount(groups[rows], minlength=group_count) > 0
    order = order[has_rows[order]]
    fold_of_group = np.full(group_count, -1)
    fold_of_group[order] = np.arange(len(order)) % folds
    return np.where(rows, fold_of_group[groups], -1)


@dataclass(frozen=True)
class Splitter:
    """Repeated k-fold cross-validation that keeps groups whole, and is stratified by class in classification.

    Attributes:
        folds: The number of outer folds. None leaves out one group at a time.
        repeats: How often the cross-validation is repeated, each time with new random folds.
        inner_folds: The number of folds within the training rows, on which models choose their own settings.
        rotate: Whether each fold is held out in turn. False holds out only one fold per repeat, which with five folds
            is an 80/20 split.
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
            check_integer("split.folds", self.folds, least=2)
        check_integer("split.repeats", self.repeats, most=1000)
        check_integer("split.inner_folds", self.inner_folds, least=2, most=100)
        check_choice("split.rotate", self.rotate, (True, False))

    def members(
        self, groups: np.ndarray, seed: int, classes: np.ndarray | None = None, own: np.ndarray | None = None
    ) -> list[Member]:
        """Return the outer folds: a :class:`Member` (a training mask and a seed) for each repeat and held-out fold.

        Args:
            groups: (rows,) group codes.
            seed: The run's seed.
            classes: (rows,) class codes to stratify by, if any.
            own: (rows,) the user's own fold codes. They replace the random folds, and each is held out once.
        """
        check_integer("seed", seed, least=0, most=2**32 - 1)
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
            partitions = [
                assign_folds(groups, self.folds, _repeat_seed(seed, n), classes) for n in range(self.repeats)
            ]
        folds_per_repeat = None if self.rotate or own is not None else 1
        held_out_folds = [np.unique(partition)[:folds_per_repeat] for partition in partitions]
        fits = sum(map(len, held_out_folds))
        if fits * len(groups) > MAX_MEMBER_ROWS:
            raise InputError(
                f"{fits:,} folds of {len(groups):,} rows exceed the limit of {MAX_MEMBER_ROWS:,} for folds × rows. "
                "Use fewer folds or repeats."
            )
        return [
            Member(partition != fold, _repeat_seed(seed, repeat), partition, repeat, int(fold))
            for repeat, partition in enumerate(partitions)
            for fold in held_out_folds[repeat]
        ]


def refit_member(members: list[Member]) -> Member:
    """Return the member (a training mask and a seed) for the final fit on all rows.

    It takes its seed and its partition into folds from the last of the cross-validation's ``members``.
    """
    return Member(np.ones_like(members[-1].train), members[-1].seed, members[-1].outer, fold=-1)


def _repeat_seed(seed: int, repeat: int) -> int:
    """Derive the seed of one repeat of the cross-validation from the run's seed."""
    return int(np.random.SeedSequence([seed, repeat]).generate_state(1)[0])


# Nested cross-validation

# The number of outer folds that can serve as each other's validation folds. With fewer, a fit that leaves out two
# folds has too few training rows. More folds than the maximum are merged.
_MIN_RING_FOLDS = 4
_MAX_RING_FOLDS = 10

#: The validation errors on which one choice of settings is based, as pairs of (inner member, side).
ValidationSets = list[tuple[int, int]]


@dataclass
class Nesting:
    """The inner fits of a nested cross-validation, and which of their errors each outer fold may use.

    An inner fit holds out one or two sets of rows, which are called its *sides* 0 and 1.

    Attributes:
        members: The inner fits.
        sides: For each inner fit, each row's side (rows,), or -1 if the row is not scored.
        evidence: The sets of errors on which settings are chosen. The last set is the refit's, and has all errors.
        evidence_of: For each outer fold, and then for the refit, its position in ``evidence``.
    """

    members: list[Member] = field(default_factory=list)
    sides: list[np.ndarray] = field(default_factory=list)
    evidence: list[ValidationSets] = field(default_factory=list)
    evidence_of: list[int] = field(default_factory=list)

    def add_member(self, outer: Member, train: np.ndarray, sides: np.ndarray) -> int:
        """Add an inner fit with the seed and repeat of the ``outer`` fold, and return its position.

        ``train`` (rows,) marks its training rows. ``sides`` (rows,) is 0 or 1 for its two sets of held-out rows, and -1
        for a row that is not scored.
        """
        self.members.append(Member(train, outer.seed, outer.outer, outer.repeat, len(self.members)))
        self.sides.append(sides.astype(np.int8))
        return len(self.members) - 1


def plan_nested_fits(
    folds: Sequence[Member], groups: np.ndarray, classes: np.ndarray | None, validating: int, inner: int
) -> Nesting:
    """Plan the inner fits of a nested cross-validation, in which no outer fold helps to choose its own settings.

    A fit that leaves out the outer folds i and j serves twice: its errors on j score the settings for i, and its
    errors on i score the settings for j. So the K outer folds are arranged in a ring, and neighbours are left out
    in pairs. K fits then give each outer fold two validation folds, at the cost of a plain cross-validation.

    Args:
        folds: The outer folds, sorted by repeat.
        groups: (rows,) group codes.
        classes: (rows,) class codes to stratify by, if any.
        validating: The number of validation folds for each outer fold.
        inner: With too few outer folds for a ring, the number of inner folds that the training rows are split into.
    """
    nesting = Nesting()
    for _, same_repeat in groupby(folds, lambda fold: fold.repeat):
        repeat_folds = list(same_repeat)
        if len(repeat_folds) >= _MIN_RING_FOLDS:
            _add_ring(nesting, repeat_folds, validating)
        else:
            for fold in repeat_folds:
                _add_inner_folds(nesting, fold, fold.inner_folds(groups, inner, classes), validating)
    nesting.evidence_of.append(len(nesting.evidence))
    nesting.evidence.append([(member, side) for member in range(len(nesting.members)) for side in (0, 1)])
    return nesting


def sum_errors(y: np.ndarray, predicted: np.ndarray, sides: np.ndarray, classes: bool) -> np.ndarray:
    """Sum the errors of one inner fit over each of its two sets of held-out rows.

    Args:
        y: (rows, outputs) the observed values, or one-hot classes. NaN is missing.
        predicted: (rows, outputs) the predicted values or class probabilities.
        sides: (rows,) 0 or 1 for the two held-out sets, and -1 for a row that is not scored.
        classes: Whether the outputs are the classes of one target.

    Returns:
        (2, targets, 3): the number of values, the sum of squared errors, and the number of misclassified rows. In
        classification, the squared errors are those of the Brier score.
    """
    sums = []
    for side in (0, 1):
        y_true = y[sides == side]
        y_pred = predicted[sides == side]
        known = ~np.isnan(y_true)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.where(known, (y_pred - y_true) ** 2, 0).sum(0)
        misclassified = np.count_nonzero(known[:, 0] & (y_true.argmax(1) != y_pred.argmax(1)))
        by_output = np.column_stack([known.sum(0), squares, np.zeros_like(squares)])
        sums.append([[by_output[0, 0], squares.sum(), misclassified]] if classes else by_output)
    return np.array(sums)


def _add_ring(nesting: Nesting, folds: Sequence[Member], validating: int) -> None:
    """Add to ``nesting`` the inner fits of one repeat. Each fit leaves out a pair of outer folds.

    The folds are arranged in a ring, and each fold is paired with its ``validating`` nearest neighbours. An outer
    fold's settings are chosen by the errors on those neighbours (its *evidence*), which are listed as pairs of the
    fit's number and the neighbour's position in the pair.
    """
    ring_size = min(len(folds), _MAX_RING_FOLDS)
    ring_position = np.zeros(len(folds[0].train), int)  # of each row
    for index, fold in enumerate(folds):
        ring_position[~fold.train] = index % ring_size
    nesting.evidence_of += [len(nesting.evidence) + index % ring_size for index in range(len(folds))]
    steps = [sign * step for step in range(1, ring_size) for sign in (1, -1)]  # 1, -1, 2, -2, ...
    member_of_pair: dict[tuple[int, int], int] = {}
    for outer in range(ring_size):
        evidence = []
        for step in steps[: min(validating, ring_size - 1)]:
            neighbour = (outer + step) % ring_size
            pair = min(outer, neighbour), max(outer, neighbour)
            if pair not in member_of_pair:
                sides = np.select([ring_position == position for position in pair], [0, 1], -1)
                member_of_pair[pair] = nesting.add_member(folds[0], sides < 0, sides)
            evidence.append((member_of_pair[pair], pair.index(neighbour)))
        nesting.evidence.append(evidence)


def _add_inner_folds(nesting: Nesting, fold: Member, inner: np.ndarray, validating: int) -> None:
    """Add to ``nesting`` the inner fits of one outer fold. Each holds out one of the first ``validating`` inner folds.

    ``inner`` (rows,) holds each training row's inner fold, and -1 for the other rows.
    """
    if inner.max() < 1:
        raise InputError(
            f"Fold {fold.fold} trains on one group, so no group is left for comparing the settings. "
            "A sweep needs more groups: choose another --group, or more folds."
        )
    evidence = []
    for number in range(min(validating, inner.max() + 1)):
        is_held_out = inner == number
        sides = np.where(is_held_out, 0, -1)
        evidence.append((nesting.add_member(fold, fold.train & ~is_held_out, sides), 0))
    nesting.evidence_of.append(len(nesting.evidence))
    nesting.evidence.append(evidence)
