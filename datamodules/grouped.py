"""From a table and the names of its columns to tasks and grouped folds."""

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
from hsinet.datamodules.rows import SampleRows, shuffled
from hsinet.errors import InputError, one_of, some, whole
from hsinet.evaluation.splits import Member, Splitter, refit
from hsinet.evaluation.study import Samples, Study, Task, Unlabelled
from hsinet.formats.bands import Bands, empty_tissues, tissue_of, with_stand_ins
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions, spelt
from hsinet.idle import IdleRule


class FoldLoaders(LightningDataModule):
    """Training, validation and test rows that share no group. A subclass gives :meth:`make_study`.

    A batch is raw spectra (batch, bands) with their targets (batch, targets), NaN where missing, both float32; or
    with their classes' codes (batch,).

    Args:
        test_fold: The number of the fold that is held out, from 0. None holds out nothing.
        batch_size: The rows in a batch.
        validate: Set aside one inner fold of the other groups for validation. False learns from them all.
    """

    study: Study

    def __init__(self, test_fold: int | None = 0, batch_size: int = 32, validate: bool = True) -> None:
        super().__init__()
        self.test_fold = test_fold
        self.batch_size = whole("batch_size", batch_size)
        self.validate = one_of("validate", validate, (True, False))

    def make_study(self) -> Study:
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "study"):
            self.study = self.make_study()

    def train_dataloader(self) -> DataLoader:
        samples, member = self._fold()
        learning = replace(member, train=member.train & ~self._validation(samples, member))
        return shuffled(SampleRows(samples, learning, for_training=True), self.batch_size)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        samples, member = self._fold()
        return self._in_order(self._validation(samples, member)) if self.validate else []

    def test_dataloader(self) -> DataLoader:
        if self.test_fold is None:
            raise InputError("test_fold=None holds out no rows to test on.")
        return self._in_order(~self._fold()[1].train)

    def predict_dataloader(self) -> DataLoader:
        """The test rows or, if there are none, all rows. ``dataset.rows`` are their places in ``study.table``."""
        return self._in_order(self._fold()[1].train) if self.test_fold is None else self.test_dataloader()

    def _fold(self) -> tuple[Samples, Member]:
        self.setup()
        samples, *others = self.study.tasks
        folds = self.study.folds
        if others:
            raise InputError(
                f"One model cannot learn both {some(samples.task.targets)} and {some(others[0].task.targets)}: it "
                "takes numbers of one tissue, or one column of classes. Make a data module for each."
            )
        if self.test_fold is None:
            return samples, refit(folds)
        return samples, folds[whole("test_fold", self.test_fold, least=0, most=len(folds) - 1)]

    def _validation(self, samples: Samples, member: Member) -> np.ndarray:
        if not self.validate:
            return np.zeros_like(member.train)
        folds = samples.inner_folds(member)
        if not len(spare := samples.spare_folds(folds)):
            raise InputError(
                "Only one group is left to learn from, and so none to validate on. Set validate=False."
            )
        return folds == spare[0]

    def _in_order(self, rows: np.ndarray) -> DataLoader:
        return DataLoader(SampleRows(self.study.tasks[0], Member(rows)), batch_size=self.batch_size)


MAX_CLASSES = 200


class GroupedDataModule(FoldLoaders):
    """Spectra in groups. A subclass says where the table comes from.

    hsinet's commands take ``study`` whole. The dataloaders serve one of its folds to any Trainer.

    Args:
        target: The columns to predict. With none, targets have no columns, and ``predict_dataloader`` serves all rows.
        unlabelled: Also train on the rows that lack the target, but never on those of a held-out group or sample.
        group: The column whose groups stay whole. None looks for one by its name; ``"none"`` goes row by row.
        test: The rows of the one held-out fold, as ``"site=North"``.
        task: ``auto``, ``regression`` or ``classification``.
        own_tissue: Predict a target that belongs to a tissue from that tissue's bands alone.
        tissues: For each tissue, targets that belong to it although they do not start with its name.
        outliers: ``refuse``, ``drop`` or ``keep`` data errors; ``keep:NAME`` is for one target, or for ``spectra``.
        bands_in_use: Says which of the bands (a mask) the models look at. The others may hold anything.
        test_fold, batch_size, validate: See :class:`~hsinet.datamodules.grouped.FoldLoaders`.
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
            "except on a LightningModule of yours, whose training_step is given those rows.",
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
        self.unlabelled = one_of("data.unlabelled", unlabelled, (True, False))
        self.targets = [target] if isinstance(target, str) else list(target or ())
        self.group = group
        self.fold = fold
        self.splitter = splitter or Splitter()
        self.seed = seed
        self.test = spelt("--test", test)
        if self.test and fold is not None:
            raise InputError("--test and --fold both say which rows to hold out. Leave one of them out.")
        self.task = one_of("task", task, ("auto", "regression", "classification"))
        self.own_tissue = one_of("data.own_tissue", own_tissue, (True, False))
        self.tissues = tissues or {}
        if not isinstance(self.tissues, Mapping) or not all(
            isinstance(names, Sequence) for names in self.tissues.values()
        ):
            raise InputError("data.tissues lists targets by tissue, as in +data.tissues.heartwood=[HWL,HWC].")
        self.outliers = outliers
        self.bands_in_use = bands_in_use

    def read(self) -> Table:
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        if self.targets or stage != "predict":  # new spectra may be too few for folds
            super().setup(stage)

    def predict_dataloader(self) -> DataLoader:
        """As :meth:`FoldLoaders.predict_dataloader`. Without a target, it serves all of the table's rows."""
        if self.targets:
            return super().predict_dataloader()
        table = self.read()
        table.require_spectra()
        rows = np.arange(len(table))
        samples = Samples(Task(table.bands, ()), table.spectra, np.empty((len(table), 0)), rows)
        return DataLoader(SampleRows(samples, Member(rows >= 0)), batch_size=self.batch_size)

    def make_study(self) -> Study:
        table = self.read()
        if not len(table.bands):
            table.require_spectra()
        traits = [name for name in self.targets if self._is_numeric(table, name)]
        is_named = self.group is not None and self.group.casefold() != "none"
        table = screen_values(
            table, traits, self.outliers, [table.column(str(self.group))] if is_named else []
        )
        values = {name: self._values(table, name) for name in map(table.column, self.targets)}
        is_all_used = np.full(len(table), self.unlabelled or not values)
        measured = np.any([is_all_used, *map(pd.notna, values.values())], 0)
        in_use = self.bands_in_use(table.bands) if self.bands_in_use else None
        table = screen_spectra(table, self.outliers, measured, in_use)
        parts = fold_names(table, self.fold, self.test)
        # Before rows go, so that one gap does not reshuffle the rest.
        grouping = Grouping.of(table, values, self.group, parts, in_use)
        group = grouping.column
        values = {name: self._where_scanned(table, name, column) for name, column in values.items()}
        usable = np.flatnonzero(self._usable(table, values, grouping.codes, group))
        all_rows = (table, grouping) if self.unlabelled else None
        table = table.take(usable)
        grouping = grouping.take(usable)
        if parts is not None:
            refuse_cut_groups(
                table, parts[usable], self.fold, None if grouping.guessed else group, grouping.names
            )
        grouping, whole = grouping.with_whole_samples(table, None if parts is None else parts[usable])
        table = table.take(whole)
        usable = usable[whole]
        groups = grouping.codes
        filled = replace(table, spectra=with_stand_ins(table.spectra, table.bands))
        filled.require_spectra()
        tasks = self._tasks(filled, {name: column[usable] for name, column in values.items()}, groups)
        named = None if group is None else grouping.names
        tasks = [replace(samples, ids=table.ids, group_names=named) for samples in tasks]
        if all_rows:
            tasks = [_with_unlabelled(samples, *all_rows, parts, values, usable) for samples in tasks]
        check_names([samples.task for samples in tasks])
        classes = next((samples.labels for samples in tasks if samples.task.classes), None)
        own_folds = None if parts is None else fold_codes(table, parts[usable], self.fold)
        folds = self._splitter(table, group, groups).members(groups, self.seed, classes, own_folds)
        folds = folds[:1] if self.test else folds
        for samples in tasks:
            check_folds(table, samples, folds)
        return Study(table, list(values), group, grouping.names, tasks, folds, samples=grouping.samples)

    def _is_numeric(self, table: Table, name: str) -> bool:
        return self.task == "regression" or (self.task == "auto" and table.is_numeric(name))

    def _values(self, table: Table, name: str) -> np.ndarray:
        """A target as floats, or as text if it has classes."""
        values = table.numbers(name) if self._is_numeric(table, name) else table.classes(name)
        if pd.isna(values).all():
            raise InputError(f"{table.source}: the target {name!r} is empty in every row.")
        return values

    def _tissue(self, table: Table, target: str) -> str | None:
        """The one tissue to predict a target from, or None for all."""
        return tissue_of(target, table.bands, self.tissues) if self.own_tissue else None

    def _where_scanned(self, table: Table, name: str, values: np.ndarray) -> np.ndarray:
        """A target's values, but for rows that have a spectrum and lack a tissue that it is predicted from."""
        empty = empty_tissues(table.spectra, table.bands)
        source = self._tissue(table, name)
        for tissue in empty if source is None else [source]:
            lacking = empty[tissue] & ~np.all([*empty.values()], 0) & pd.notna(values)
            if count := np.count_nonzero(lacking):
                table.note(f"{count:,} rows lack the {tissue} spectrum, so their {name!r} is not used.")
                values = np.where(lacking, np.nan, values)
        if pd.isna(values).all():
            raise InputError(f"{table.source}: no row has both {name!r} and the spectra to predict it from.")
        return values

    def _splitter(self, table: Table, group: str | None, groups: np.ndarray) -> Splitter:
        """Groups that the user did not name may be fewer than the default folds. Each is then a fold."""
        found = group and self.group is None and self.fold is None and not self.test
        if found and (count := len(np.unique(groups))) < 5 == self.splitter.folds and count > 1:
            table.note(f"{group!r} has only {count} groups, so there are {count} folds.")
            return replace(self.splitter, folds=count)
        return self.splitter

    def _usable(
        self, table: Table, values: Mapping[str, np.ndarray], groups: np.ndarray, group: str | None
    ) -> np.ndarray:
        missing = {name: pd.isna(column) for name, column in values.items()}
        lacking = {
            "a spectrum": np.all([*empty_tissues(table.spectra, table.bands).values()], 0),
            repr(group): groups < 0,
        }
        if values:
            what = "any target" if len(values) > 1 else some(values)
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
            if count := np.count_nonzero(rows & usable):
                table.note(f"{count:,} rows lack {name!r}, and are left out for that target alone.")
        return usable

    def _tasks(self, table: Table, values: Mapping[str, np.ndarray], groups: np.ndarray) -> list[Samples]:
        """Numeric targets of one tissue make one task. A target with classes is a task of its own."""
        together: dict[tuple[str | None, str | None], list[str]] = {}
        for name, column in values.items():
            key = self._tissue(table, name), name if column.dtype == object else None
            together.setdefault(key, []).append(name)
        if not values:
            return [
                Samples(
                    Task(table.bands, ()),
                    table.spectra,
                    np.empty((len(table), 0)),
                    groups,
                    self.splitter.inner_folds,
                )
            ]
        tasks = []
        for (tissue, classified), names in together.items():
            columns = slice(None) if tissue is None else table.bands.tissues[tissue]
            classes: tuple[str, ...] = ()
            if classified is None:
                y = np.column_stack([values[name] for name in names])
            else:
                y, classes = _one_hot(table, classified, values[classified])
            task = Task(table.bands[columns], tuple(names), classes)
            x = np.ascontiguousarray(table.spectra[:, columns])
            tasks.append(Samples(task, x, y, groups, self.splitter.inner_folds))
        return tasks


def _with_unlabelled(
    samples: Samples,
    table: Table,
    grouping: Grouping,
    parts: np.ndarray | None,
    values: Mapping[str, np.ndarray],
    usable: np.ndarray,
) -> Samples:
    """The samples, with the rows that lack their targets. The other arguments are for all rows of the table.

    ``parts`` names the user's own folds, and ``usable`` the samples' rows. A row without a group may belong to a
    held-out one, and is left out.
    """
    rows = np.flatnonzero(
        np.all([pd.isna(values[name]) for name in samples.task.targets], 0) & (grouping.codes >= 0)
    )
    x = table.spectra[np.ix_(rows, np.isin(table.bands.tissue, list(samples.task.bands.tissues)))]
    has_spectrum = np.isfinite(x).all(1)
    folds = np.zeros(len(table), int) if parts is None else pd.factorize(parts)[0]
    units = np.stack([grouping.codes, grouping.samples, folds])
    table.note(f"{has_spectrum.sum():,} rows without {some(samples.task.targets)} may be seen in training.")
    return replace(
        samples, unlabelled=Unlabelled(x[has_spectrum], units[:, rows[has_spectrum]], units[:, usable])
    )


def _one_hot(table: Table, name: str, labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    codes, classes = pd.factorize(labels, sort=True)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{table.source}: the classes in {name!r} are {some(classes)}. A classifier needs 2 to {MAX_CLASSES}."
        )
    return np.where(codes[:, None] < 0, np.nan, np.eye(len(classes))[codes]), tuple(classes)
