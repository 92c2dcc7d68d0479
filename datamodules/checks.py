"""Refuse names, groups and folds that cannot give an honest result."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hsinet.errors import InputError, some
from hsinet.evaluation.splits import Member
from hsinet.formats.tables import Table
from hsinet.models.data.samples import Samples, Task, output_columns


def check_folds(table: Table, samples: Samples, folds: Sequence[Member]) -> None:
    """Refuse folds that leave nothing to learn from or to test on. Name those that can learn only a constant."""
    if samples.labels is not None:
        pairs = np.unique((samples.groups * samples.task.outputs + samples.labels)[samples.known])
        if len(pairs) == samples.task.outputs:
            raise InputError(
                f"Each class of {samples.task.targets[0]!r} lies within one group, so a held-out class is never one "
                "that the model has seen. Choose a --group that has several groups in each class."
            )
    tested = ~np.all([member.train for member in folds], 0)
    columns = samples.y.T if samples.labels is None else [np.where(samples.known, samples.labels, np.nan)]
    for name, column in zip(samples.task.targets, columns, strict=True):
        known, flat = ~np.isnan(column), []
        if not (known & tested).any():
            raise InputError(f"No row with {name!r} is ever held out. Use split=kfold, or more repeats.")
        for member in folds:
            values = column[member.train & known]
            if not len(values):
                raise InputError(
                    f"Every row with {name!r} falls in fold {member.fold}, which leaves none to learn from. "
                    "It needs values in more groups."
                )
            if values.min() == values.max():
                flat.append(member.fold)
        if flat:
            where = f"fold {some(dict.fromkeys(flat))}"
            table.note(
                f"{name!r} is constant in the training rows of {where}: that value is predicted there."
            )
    if samples.labels is not None:
        seen = np.all([np.nansum(samples.y[member.train], 0) > 0 for member in folds], 0)
        if unseen := [label for label, known in zip(samples.task.classes, seen, strict=True) if not known]:
            table.note(f"All rows of class {some(unseen)} fall in one fold, where it cannot be learnt.")


def check_names(tasks: Sequence[Task]) -> None:
    """Refuse targets that would give two columns of ``predict`` one name."""
    columns = ["id", "outside", *(name for names in output_columns(tasks).values() for name in names)]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(
            f"predict would write two columns named {twice[0]!r}: it adds id, outside, TARGET_lower, TARGET_upper "
            "and p_CLASS to the targets. Rename that target."
        )
