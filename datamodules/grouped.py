"""Data modules that turn a table and the names of its columns into tasks and grouped folds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from hsinet.data.errors import Outliers, screen_spectra, screen_values
from hsinet.data.samples import complete_rows
from hsinet.datamodules.grouping import (
    Grouping,
    check_folds,
    check_names,
    fold_codes,
    fold_names,
    refuse_cut_groups,
)
from hsinet.datamodules.rows import SampleRows, shuffled_loader
from hsinet.errors import InputError, check_choice, check_integer, first_few
from hsinet.evaluation.splits import Member, Splitter, refit_member
from hsinet.evaluation.study import Samples, Study, Task, Unlabelled
from hsinet.formats.bands import Bands, empty_tissues, fill_empty_tissues, tissue_of_target
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions, normalise_conditions
from hsinet.idle import IdleRule


class FoldLoaders(LightningDataModule):
    """Dataloaders for training, validation and test rows that share no group. Implement :meth:`make_study`.

    A batch is a pair of raw spectra (batch, bands) and their targets. Numeric targets are float32 (batch, targets),
    with NaN where missing. Classes are integer codes (batch,).

    Args:
        test_fold: The index of the fold that is held out, from 0. None holds out nothing.
        batch_size: The number of rows in a batch.
        validate: Use one inner fold of the training groups for validation. False trains on all of them.
    """

    study: Study

    def __init__(self, test_fold: int | None = 0, batch_size: int = 32, validate: bool = True) -> None:
        super().__init__()
        self.test_fold = test_fold
        self.batch_size = check_integer("batch_size", batch_size)
        self.validate = check_choice("validate", validate, (True, False))

    def make_study(self) -> Study:
        """Return the study: the spectra, targets, groups and folds. :meth:`setup` calls this once."""
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        """On the first call, build ``self.study``: the spectra, targets, groups and folds."""
        if not hasattr(self, "study"):
            self.study = self.make_study()

    def train_dataloader(self) -> DataLoader:
        """Return a shuffled loader of the rows outside the test fold and the validation fold."""
        samples, member = self._current_fold()
        learning = replace(member, train=member.train & ~self._validation_rows(samples, member))
        return shuffled_loader(SampleRows(samples, learning, for_training=True), self.batch_size)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        """Return a loader of the validation rows, or an empty list if ``validate`` is False."""
        samples, member = self._current_fold()
        return self._ordered_loader(self._validation_rows(samples, member)) if self.validate else []

    def test_dataloader(self) -> DataLoader:
        """Return a loader of the held-out fold's rows."""
        if self.test_fold is None:
            raise InputError(
                "test_fold=None holds out no rows to test on. Give a fold's number, such as test_fold=0."
            )
        return self._ordered_loader(~self._current_fold()[1].train)

    def predict_dataloader(self) -> DataLoader:
        """Return a loader of the test rows, or of all rows if there is no test fold.

        Its ``dataset.rows`` holds the rows' positions in ``study.table``.
        """
        return (
            self._ordered_loader(self._current_fold()[1].train)
            if self.test_fold is None
            else self.test_dataloader()
        )

    def _current_fold(self) -> tuple[Samples, Member]:
        """Return the spectra and targets, and the fold (a ``Member``) that marks the training rows for ``test_fold``.

        Raise InputError if the targets need more than one model.
        """
        self.setup()
        samples, *others = self.study.tasks
        folds = self.study.folds
        if others:
            raise InputError(
                f"One model cannot learn both {first_few(samples.task.targets)} and "
                f"{first_few(others[0].task.targets)}: a model predicts either numeric targets of one "
                "tissue, or one column of classes. "
                "Make a data module for each."
            )
        if self.test_fold is None:
            return samples, refit_member(folds)
        return samples, folds[check_integer("test_fold", self.test_fold, least=0, most=len(folds) - 1)]

    def _validation_rows(self, samples: Samples, member: Member) -> np.ndarray:
        """Return a mask (rows,) of the inner fold that is used for validation. All False without ``validate``."""
        if not self.validate:
            return np.zeros_like(member.train)
        folds = samples.inner_folds(member)
        spare = samples.validation_folds(folds)
        if not len(spare):
            raise InputError(
                "Only one group is left for training, so none can be used for validation. Set validate=False."
            )
        return folds == spare[0]

    def _ordered_loader(self, rows: np.ndarray) -> DataLoader:
        """Return an unshuffled loader of the rows that the mask ``rows`` marks."""
        return DataLoader(SampleRows(self.study.tasks[0], Member(rows)), batch_size=self.batch_size)


_DEFAULT_FOLDS = 5  # as in configs/split/kfold.yaml
MAX_CLASSES = 200  # a column with more distinct values most likely holds names, not classes


class GroupedDataModule(FoldLoaders):
    """A data module for spectra in groups, such as families. A subclass implements :meth:`read`.

    hsinet's commands use its whole ``study``. Its dataloaders serve one fold to any Lightning Trainer.

    Args:
        target: The columns to predict. With none, ``predict_dataloader`` serves all rows, with empty targets.
        group: The column of groups that no fold splits. None looks for one by its name, and ``"none"`` validates row
            by row.
        fold: A column with your own folds. The rows of each value are held out in turn.
        test: The rows of a single held-out fold, as in ``"site=North"``.
        splitter: Makes the folds. None gives five grouped folds.
        seed: The seed of the folds.
        task: ``auto``, ``regression`` or ``classification``.
        own_tissue: Predict a target that belongs to a tissue only from that tissue's bands.
        tissues: For each tissue, the targets that belong to it although they do not start with its name.
        outliers: What to do with data errors: ``refuse``, ``drop`` or ``keep``. ``keep:NAME`` keeps those of one
            target, and ``keep:spectra`` those of the spectra.
        bands_in_use: A function that returns a mask of the bands that the models read. Only those are checked.
        test_fold: The index of the fold that the dataloaders hold out, from 0. None holds out nothing.
        batch_size: The number of rows in a batch.
        validate: Use one inner fold of the training groups for validation.
        unlabelled: Also train on rows that lack the target, except those of a held-out group or sample.
    """

    idle_rules = (
        IdleRule(
            "data.own_tissue",
            lambda use: bool(use.tasks) and not any(any(samples.task.bands.tissues) for samples in use.tasks),
            "without bands of several tissues, named like heartwood_1069.5.",
        ),
        IdleRule(
            "data.tissues.*",
            lambda use: use["data.own_tissue"] is False,
            "when all tissues predict every target. Set data.own_tissue=true.",
        ),
        IdleRule(
            "data.unlabelled",
            lambda use: not use.may_have_training_step,
            "except on a LightningModule of yours, whose training_step gets the rows without a target.",
            unless="data.unlabelled=false",
        ),
    )

    def __init__(
        self,
        target: str | Sequence[str] | None = None,
        group: str | None = None,
        fold: str | None = None,
        test: Conditions | None = None,
        splitter: Splitter | None = None,
        seed: int = 0,
        task: str = "auto",
        own_tissue: bool = True,
        tissues: Mapping[str, Sequence[str]] | None = None,
        outliers: Outliers = "refuse",
        bands_in_use: Callable[[Bands], np.ndarray] | None = None,
        test_fold: int | None = 0,
        batch_size: int = 32,
        validate: bool = True,
        unlabelled: bool = False,
    ) -> None:
        super().__init__(test_fold, batch_size, validate)
        self.unlabelled = check_choice("data.unlabelled", unlabelled, (True, False))
        self.targets = [target] if isinstance(target, str) else list(target or ())
        self.group = group
        self.fold = fold
        self.splitter = splitter or Splitter()
        self.seed = seed
        self.test = normalise_conditions("--test", test)
        if self.test and fold is not None:
            raise InputError("--test and --fold both say which rows to hold out. Leave one of them out.")
        self.task = check_choice("task", task, ("auto", "regression", "classification"))
        self.own_tissue = check_choice("data.own_tissue", own_tissue, (True, False))
        self.tissues = tissues or {}
        if not isinstance(self.tissues, Mapping) or not all(
            isinstance(names, Sequence) for names in self.tissues.values()
        ):
            raise InputError("data.tissues lists targets by tissue, as in +data.tissues.heartwood=[HWL,HWC].")
        self.outliers = outliers
        self.bands_in_use = bands_in_use

    def read(self) -> Table:
        """Return the table of spectra, targets and groups."""
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        """Build ``self.study`` (the data and folds), except for predicting spectra that have no targets."""
        if self.targets or stage != "predict":  # new spectra may be too few for folds
            super().setup(stage)

    def predict_dataloader(self) -> DataLoader:
        """Return a loader of the test rows. Without a target or a test fold, it serves all rows."""
        if self.targets:
            return super().predict_dataloader()
        table = self.read()
        table.require_spectra()
        rows = np.arange(len(table))
        samples = Samples(Task(table.bands, ()), table.spectra, np.empty((len(table), 0)), rows)
        return DataLoader(SampleRows(samples, Member(rows >= 0)), batch_size=self.batch_size)

    def make_study(self) -> Study:
        """Read and check the table, leave out unusable rows, and return the study: its data and grouped folds.

        The targets are divided into tasks, each of which one model predicts. Notes on the table say what was left out.
        """
        table, values, in_use = self._read_and_screen()
        fold_labels = fold_names(table, self.fold, self.test)
        # Group before any row is left out, so that one missing value does not change the other rows' folds.
        grouping = Grouping.from_table(table, values, self.group, fold_labels, in_use)
        group = grouping.column
        values = {name: self._mask_missing_tissues(table, name, column) for name, column in values.items()}

        usable = np.flatnonzero(self._usable_rows(table, values, grouping.codes, group))
        all_rows = (table, grouping) if self.unlabelled else None
        table = table.take(usable)
        grouping = grouping.take(usable)
        usable_labels = None if fold_labels is None else fold_labels[usable]
        if usable_labels is not None:
            refuse_cut_groups(
                table, usable_labels, self.fold, None if grouping.guessed else group, grouping.names
            )
        grouping, kept = grouping.with_whole_samples(table, usable_labels)
        table = table.take(kept)
        usable = usable[kept]

        groups = grouping.codes
        filled = replace(table, spectra=fill_empty_tissues(table.spectra, table.bands))
        filled.require_spectra()
        tasks = self._make_tasks(filled, {name: column[usable] for name, column in values.items()}, groups)
        group_names = None if group is None else grouping.names
        tasks = [replace(samples, ids=table.ids, group_names=group_names) for samples in tasks]
        if all_rows:
            tasks = [
                _add_unlabelled_rows(samples, *all_rows, fold_labels, values, usable) for samples in tasks
            ]
        check_names([samples.task for samples in tasks])

        classes = next((samples.labels for samples in tasks if samples.task.classes), None)
        own_folds = None if fold_labels is None else fold_codes(table, fold_labels[usable], self.fold)
        folds = self._adapt_splitter(table, group, groups).members(groups, self.seed, classes, own_folds)
        folds = folds[:1] if self.test else folds
        for samples in tasks:
            check_folds(table, samples, folds)
        return Study(table, list(values), group, grouping.names, tasks, folds, samples=grouping.samples)

    def _read_and_screen(self) -> tuple[Table, dict[str, np.ndarray], np.ndarray | None]:
        """Read the table, and apply the ``outliers`` setting to errors in its targets and spectra.

        Returns:
            The table, each target's values by its header, and a mask of the bands in use (None for all).
        """
        table = self.read()
        if not len(table.bands):
            table.require_spectra()
        traits = [name for name in self.targets if self._is_numeric(table, name)]
        is_group_named = self.group is not None and self.group.casefold() != "none"
        group_columns = [table.column(str(self.group))] if is_group_named else []
        table = screen_values(table, traits, self.outliers, group_columns)
        values = {name: self._target_values(table, name) for name in map(table.column, self.targets)}
        is_all_used = np.full(len(table), self.unlabelled or not values)
        used_rows = np.any([is_all_used, *map(pd.notna, values.values())], 0)
        in_use = self.bands_in_use(table.bands) if self.bands_in_use else None
        return screen_spectra(table, self.outliers, used_rows, in_use), values, in_use

    def _is_numeric(self, table: Table, name: str) -> bool:
        """Whether the target ``name`` is treated as numbers rather than as classes."""
        return self.task == "regression" or (self.task == "auto" and table.is_numeric(name))

    def _target_values(self, table: Table, name: str) -> np.ndarray:
        """Return a target's column (rows,) as floats, or as text if it holds classes."""
        values = table.numbers(name) if self._is_numeric(table, name) else table.classes(name)
        if pd.isna(values).all():
            raise InputError(f"{table.source}: the target {name!r} is empty in every row.")
        return values

    def _source_tissue(self, table: Table, target: str) -> str | None:
        """Return the tissue whose bands predict a target, or None if all tissues do."""
        return tissue_of_target(target, table.bands, self.tissues) if self.own_tissue else None

    def _mask_missing_tissues(self, table: Table, name: str, values: np.ndarray) -> np.ndarray:
        """Return a target's values, with NaN in rows that have a spectrum but lack a tissue that the target needs.

        A note gives the number of such rows. Raise InputError if no value is left.
        """
        empty = empty_tissues(table.spectra, table.bands)
        source = self._source_tissue(table, name)
        for tissue in empty if source is None else [source]:
            lacking = empty[tissue] & ~np.all([*empty.values()], 0) & pd.notna(values)
            count = np.count_nonzero(lacking)
            if count:
                table.note(f"{count:,} rows lack the {tissue} spectrum, so their {name!r} is not used.")
                values = np.where(lacking, np.nan, values)
        if pd.isna(values).all():
            raise InputError(f"{table.source}: no row has both {name!r} and the spectra to predict it from.")
        return values

    def _adapt_splitter(self, table: Table, group: str | None, groups: np.ndarray) -> Splitter:
        """Return the splitter, with fewer folds if there are too few groups for the default of five.

        This is done, with a note, only if hsinet chose the group column itself. Each group is then one fold.
        """
        is_guessed = group and self.group is None and self.fold is None and not self.test
        count = len(np.unique(groups))
        if is_guessed and self.splitter.folds == _DEFAULT_FOLDS and 1 < count < _DEFAULT_FOLDS:
            table.note(f"{group!r} has only {count} groups, so there are {count} folds.")
            return replace(self.splitter, folds=count)
        return self.splitter

    def _usable_rows(
        self, table: Table, values: Mapping[str, np.ndarray], groups: np.ndarray, group: str | None
    ) -> np.ndarray:
        """Return a mask (rows,) of the rows with a spectrum, a group and at least one target.

        Notes on the table say how many rows are left out. Raise InputError if a target has no usable row.
        """
        missing = {name: pd.isna(column) for name, column in values.items()}
        lacking = {
            "a spectrum": np.all([*empty_tissues(table.spectra, table.bands).values()], 0),
            repr(group): groups < 0,
        }
        if values:
            what = "any target" if len(values) > 1 else first_few(values)
            lacking[f"a value for {what}"] = np.all([*missing.values()], 0)
        usable = complete_rows(
            table,
            lacking,
            lambda what, rows: f"Left out {rows.sum():,} of {len(rows):,} rows, which lack {what}.",
        )
        if not usable.any():
            raise InputError(f"{table.source}: no row has a spectrum, a target and a group.")
        for name, rows in missing.items():
            if rows[usable].all():
                raise InputError(f"{table.source}: no row with {name!r} has a spectrum and a group.")
            count = np.count_nonzero(rows & usable)
            if count:
                table.note(f"{count:,} rows lack {name!r}, and are left out for that target alone.")
        return usable

    def _make_tasks(
        self, table: Table, values: Mapping[str, np.ndarray], groups: np.ndarray
    ) -> list[Samples]:
        """Divide the targets into tasks, and return each task's data. One model is fitted for each task.

        The numeric targets of one tissue form a task, and each target with classes is a task of its own.
        """
        targets_by_task: dict[tuple[str | None, str | None], list[str]] = {}
        for name, column in values.items():
            key = self._source_tissue(table, name), name if column.dtype == object else None
            targets_by_task.setdefault(key, []).append(name)
        if not values:
            no_targets = np.empty((len(table), 0))
            return [
                Samples(Task(table.bands, ()), table.spectra, no_targets, groups, self.splitter.inner_folds)
            ]
        tasks = []
        for (tissue, class_target), names in targets_by_task.items():
            columns = slice(None) if tissue is None else table.bands.tissues[tissue]
            classes: tuple[str, ...] = ()
            if class_target is None:
                y = np.column_stack([values[name] for name in names])
            else:
                y, classes = _one_hot(table, class_target, values[class_target])
            task = Task(table.bands[columns], tuple(names), classes)
            x = np.ascontiguousarray(table.spectra[:, columns])
            tasks.append(Samples(task, x, y, groups, self.splitter.inner_folds))
        return tasks


def _add_unlabelled_rows(
    samples: Samples,
    table: Table,
    grouping: Grouping,
    fold_labels: np.ndarray | None,
    values: Mapping[str, np.ndarray],
    usable: np.ndarray,
) -> Samples:
    """Return one model's ``samples`` with the rows added that have a spectrum but none of its targets.

    A row without a group is left out, since it might belong to a held-out group. A note gives the number added.

    Args:
        samples: The labelled rows.
        table, grouping, values: The table, its groups and its targets, before any row was left out.
        fold_labels: (rows,) the user's own folds in that table, if any.
        usable: The positions of the samples' rows in that table.
    """
    rows = np.flatnonzero(
        np.all([pd.isna(values[name]) for name in samples.task.targets], 0) & (grouping.codes >= 0)
    )
    x = table.spectra[np.ix_(rows, np.isin(table.bands.tissue, list(samples.task.bands.tissues)))]
    has_spectrum = np.isfinite(x).all(1)
    folds = np.zeros(len(table), int) if fold_labels is None else pd.factorize(fold_labels)[0]
    units = np.stack([grouping.codes, grouping.samples, folds])
    table.note(
        f"{has_spectrum.sum():,} rows without {first_few(samples.task.targets)} may be seen in training, "
        "as unlabelled spectra."
    )
    return replace(
        samples, unlabelled=Unlabelled(x[has_spectrum], units[:, rows[has_spectrum]], units[:, usable])
    )


def _one_hot(table: Table, name: str, labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the one-hot matrix (rows, classes) of a target, with NaN rows where missing, and the class names."""
    codes, classes = pd.factorize(labels, sort=True)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{table.source}: the classes in {name!r} are {first_few(classes)}. A classifier needs 2 to {MAX_CLASSES}."
        )
    return np.where(codes[:, None] < 0, np.nan, np.eye(len(classes))[codes]), tuple(classes)
