"""A table made ready for learning: its tasks, their samples, and the folds on which models are validated."""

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
    """Some numeric targets, or one target with classes, to be predicted from these bands."""

    bands: Bands
    targets: tuple[str, ...]
    classes: tuple[str, ...] = ()

    @property
    def outputs(self) -> int:
        return len(self.classes or self.targets)


def output_columns(tasks: Sequence[Task]) -> dict[str, list[str]]:
    """The columns that ``predict`` writes for each target: itself, then its interval or its probabilities."""
    several = sum(bool(task.classes) for task in tasks) > 1
    columns = {}
    for task in tasks:
        for target in task.targets:
            probabilities = [f"p_{target}_{name}" if several else f"p_{name}" for name in task.classes]
            columns[target] = [target, *(probabilities or [f"{target}_lower", f"{target}_upper"])]
    return columns


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """A table's rows that have a task's spectrum and none of its targets, and what ties them to the task's rows."""

    x: np.ndarray  # (unlabelled rows, bands)
    units: np.ndarray  # (3, unlabelled rows) the codes of each one's group, sample and fold of the user's own
    row_units: np.ndarray  # (3, rows) the same for the task's rows

    def beside(self, train: np.ndarray) -> np.ndarray:
        """The spectra that may be seen with the rows ``train`` (rows,): none of another row's group or sample."""
        group, sample, fold = self.units
        row_group, row_sample, row_fold = self.row_units
        is_related = np.isin(group, row_group[~train]) | np.isin(sample, row_sample[~train])
        return self.x[np.isin(fold, row_fold[train]) & ~is_related]


@dataclass(frozen=True, eq=False)
class Samples:
    """A task's data. Members choose their rows from it by mask."""

    task: Task
    x: np.ndarray  # (rows, bands) float64, as measured; a row that lacks its tissue has a stand-in, and no y
    y: np.ndarray  # (rows, outputs) float64 in the traits' units, or one-hot; NaN where missing
    groups: np.ndarray  # (rows,) codes
    inner_fold_count: int = 5
    ids: np.ndarray | None = None  # (rows,) text, if the table has ids
    group_names: np.ndarray | None = None  # (rows,) text, if it has a column of groups
    unlabelled: Unlabelled | None = None  # if the user asked for such rows

    @cached_property
    def labels(self) -> np.ndarray | None:
        """Class codes (rows,), -1 where missing; None for regression."""
        return np.where(np.isnan(self.y[:, 0]), -1, self.y.argmax(1)) if self.task.classes else None

    @cached_property
    def known(self) -> np.ndarray:
        """(rows,) which rows have a value for at least one target. In a task without targets, all count."""
        return ~np.isnan(self.y).all(1) | (not self.task.targets)

    def unlabelled_rows(self, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The spectra without a target that may be seen beside ``train`` (rows,), and NaN or the class -1 for each."""
        x = self.unlabelled.beside(train) if self.unlabelled else self.x[:0]
        return x, np.full(len(x), -1) if self.task.classes else np.full((len(x), self.task.outputs), np.nan)

    def known_spectra(self, columns: np.ndarray | None = None) -> np.ndarray:
        """Those of the ``known`` rows, in these rising columns. Not a copy, if that is all of them."""
        if columns is not None and len(columns) < self.x.shape[1]:
            return self.x[np.ix_(self.known, columns)]
        return self.x if self.known.all() else self.x[self.known]

    def inner_folds(self, member: Member) -> np.ndarray:
        """Each of the member's training rows' inner fold; -1 for other rows and for rows with no target."""
        usable = replace(member, train=member.train & self.known)
        return usable.inner_folds(self.groups, self.inner_fold_count, self.labels)

    def spare_folds(self, folds: np.ndarray) -> np.ndarray:
        """The inner folds that a model may validate on, and so not train on. With one training group, there is none.

        A fold that holds over half the rows of a class or a target is spared only if every fold holds as much.
        """
        if folds.max() < 1:
            return np.zeros(0, int)
        counted = self.y == 1 if self.task.classes else ~np.isnan(self.y)
        counts = np.array([counted[folds == fold].sum(0) for fold in range(folds.max() + 1)])
        shares = (counts / counts.sum(0).clip(1)).max(1, initial=0)
        return np.flatnonzero(shares <= max(0.5, shares.min()))


@dataclass(frozen=True, eq=False)
class Study:
    """The usable rows of a table, as tasks and outer folds."""

    table: Table  # the rows that have a spectrum, a group and at least one target
    targets: list[str]  # as the table spells them, in the order given
    group_column: str | None  # as the table spells it
    group_names: np.ndarray  # (rows,) text; the id or the row's number where there is no group column
    tasks: list[Samples]
    folds: list[Member]
    scan_method: ScanMethod | None = None  # how the table was extracted
    samples: np.ndarray | None = None  # (rows,) codes, which the repeat scans or pixels of one sample share

    @property
    def groups(self) -> np.ndarray:
        """(rows,) codes."""
        return self.tasks[0].groups
