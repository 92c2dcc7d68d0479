"""A table prepared for training: what is predicted from which bands, the arrays, and the cross-validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hsinet.evaluation.splits import Member
from hsinet.formats.bands import Bands
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.tables import Table


@dataclass(frozen=True, eq=False)
class Task:
    """What one model predicts, and from which bands: one or more numeric targets, or one target with classes."""

    bands: Bands
    targets: tuple[str, ...]
    classes: tuple[str, ...] = ()

    @property
    def outputs(self) -> int:
        """The number of the model's outputs: one per class, or else one per numeric target."""
        return len(self.classes or self.targets)


def output_columns(tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Return, by target, the names of the columns that ``predict`` writes.

    The first is the target's own name. The bounds of its interval follow or, for classes, a probability per class.
    """
    several_classifiers = sum(bool(task.classes) for task in tasks) > 1
    columns = {}
    for task in tasks:
        for target in task.targets:
            if task.classes:
                prefix = f"p_{target}_" if several_classifiers else "p_"
                columns[target] = [target, *(f"{prefix}{name}" for name in task.classes)]
            else:
                columns[target] = [target, f"{target}_lower", f"{target}_upper"]
    return columns


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """The rows that have a spectrum but no value for a task's targets, for semi-supervised training."""

    x: np.ndarray  # (unlabelled rows, bands)
    units: np.ndarray  # (3, unlabelled rows) codes of the group, the sample and the user's own fold
    row_units: np.ndarray  # (3, rows) the same three codes for the task's labelled rows

    def spectra_for_training(self, train: np.ndarray) -> np.ndarray:
        """Return the unlabelled spectra that a fit may use without seeing its held-out data.

        ``train`` (rows,) marks the fit's labelled training rows. A spectrum is left out if it shares its group or
        sample with a held-out row, or if no training row is in its fold.
        """
        group, sample, fold = self.units
        row_group, row_sample, row_fold = self.row_units
        is_related = np.isin(group, row_group[~train]) | np.isin(sample, row_sample[~train])
        return self.x[np.isin(fold, row_fold[train]) & ~is_related]


@dataclass(frozen=True, eq=False)
class Samples:
    """The spectra, target values and groups of one task. Each fit selects its training rows from them by a mask."""

    task: Task
    x: np.ndarray  # (rows, bands) raw float64 spectra; a row without one has a placeholder, and y is NaN
    y: np.ndarray  # (rows, outputs) float64 in the traits' units, or one-hot; NaN where missing
    groups: np.ndarray  # (rows,) codes
    inner_fold_count: int = 5
    ids: np.ndarray | None = None  # (rows,) text, if the table has ids
    group_names: np.ndarray | None = None  # (rows,) text, if it has a column of groups
    unlabelled: Unlabelled | None = None  # if the user asked for such rows

    @cached_property
    def labels(self) -> np.ndarray | None:
        """The class code of each row, with -1 where it is missing. None for regression."""
        return np.where(np.isnan(self.y[:, 0]), -1, self.y.argmax(1)) if self.task.classes else None

    @cached_property
    def known(self) -> np.ndarray:
        """A mask (rows,) of the rows with a value for at least one target. Without targets, it marks all rows."""
        return ~np.isnan(self.y).all(1) | (not self.task.targets)

    def unlabelled_rows(self, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the unlabelled spectra that a fit on the rows ``train`` (rows,) may use, and their targets.

        The targets are placeholders: NaN in regression, and -1 in classification.
        """
        x = self.unlabelled.spectra_for_training(train) if self.unlabelled else self.x[:0]
        if self.task.classes:
            return x, np.full(len(x), -1)
        return x, np.full((len(x), self.task.outputs), np.nan)

    def known_spectra(self, columns: np.ndarray | None = None) -> np.ndarray:
        """Return the spectra of the rows that have a target value, in the given ascending ``columns`` or in all.

        If no row or column is left out, the result is ``x`` itself and not a copy.
        """
        if columns is not None and len(columns) < self.x.shape[1]:
            return self.x[np.ix_(self.known, columns)]
        return self.x if self.known.all() else self.x[self.known]

    def inner_folds(self, member: Member) -> np.ndarray:
        """Return each row's inner fold for one fit. Rows that are held out, or have no target value, get -1."""
        usable = replace(member, train=member.train & self.known)
        return usable.inner_folds(self.groups, self.inner_fold_count, self.labels)

    def validation_folds(self, folds: np.ndarray) -> np.ndarray:
        """Return the numbers of the inner folds that a model can use for validation instead of training.

        A fold that has over half the rows of a class or a target is needed for training. If all folds do, those with
        the smallest such share are returned. With only one fold, the result is empty.

        Args:
            folds: (rows,) each row's inner fold, or -1.
        """
        if folds.max() < 1:
            return np.zeros(0, int)
        counted = self.y == 1 if self.task.classes else ~np.isnan(self.y)
        counts = np.array([counted[folds == fold].sum(0) for fold in range(folds.max() + 1)])
        shares = (counts / counts.sum(0).clip(1)).max(1, initial=0)
        return np.flatnonzero(shares <= max(0.5, shares.min()))


@dataclass(frozen=True, eq=False)
class Study:
    """The usable rows of a table, divided into tasks, with the outer folds on which all models are validated."""

    table: Table  # the rows that have a spectrum, a group and at least one target
    targets: list[str]  # as the table spells them, in the order given
    group_column: str | None  # as the table spells it
    group_names: np.ndarray  # (rows,) text; the id or the row's number where there is no group column
    tasks: list[Samples]
    folds: list[Member]
    scan_method: ScanMethod | None = None  # the settings with which the table was extracted from scans
    samples: np.ndarray | None = None  # (rows,) codes, which the repeat scans or pixels of one sample share

    @property
    def groups(self) -> np.ndarray:
        """The group code of each row."""
        return self.tasks[0].groups
