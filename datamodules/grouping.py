"""The groups and the user's own folds, with the checks that no group or sample is split between folds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hsinet.data.columns import find_group
from hsinet.data.samples import (
    RepeatFinder,
    fill_labels_by_sample,
    lowest_label_per_unit,
    merge_groups_sharing_samples,
    note_repeats,
    refuse_id_in_two_groups,
    refuse_split_unit,
    rows_outside_first_part,
    sample_display_names,
    sample_keys,
)
from hsinet.errors import InputError, first_few
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task, output_columns
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import rows_matching

# "held out" sorts first, so a sample with scans on both sides stays held out.
_HELD_OUT, _TRAINING = "held out", "learnt from"

# A stray row is a repeat scan outside its sample's group or fold. Above this share of the rows, the strays are part
# of the design, and not a few data errors.
_MAX_STRAY_SHARE = 1 / 3


@dataclass(frozen=True, eq=False)
class Grouping:
    """The group and the sample of each row. Outer and inner folds keep both whole."""

    column: str | None  # the header of the group column; None if rows are validated one by one
    guessed: bool  # the user did not name the column
    names: np.ndarray  # (rows,) the group, or else the id or row number; None if a named column is empty
    # (rows,) group codes that do not depend on the row order; −1 where a named column is empty
    codes: np.ndarray
    samples: np.ndarray  # (rows,) sample codes, which repeat scans share

    @classmethod
    def from_table(
        cls,
        table: Table,
        values: dict[str, np.ndarray],
        group: str | None,
        fold_labels: np.ndarray | None,
        bands: np.ndarray | None,
    ) -> "Grouping":
        """Find the group and the sample of each row of a table.

        Repeat scans belong to one sample. Notes on the table report them, and any group column that hsinet chose
        itself.

        Args:
            table: The table.
            values: Each target's values: floats, or text for classes.
            group: The value of ``--group``: a column, ``"none"``, or None to look for a column by its name.
            fold_labels: (rows,) the user's own folds, if there are any.
            bands: A mask of the bands that the models read.
        """
        column, labels = find_group(table, values, fold_labels) if group is None else (None, None)
        if group is not None and group.casefold() != "none":
            column = table.column(group)
            labels = table.groups(column)
        if column is not None and labels is not None:
            refuse_id_in_two_groups(table, labels, column)
        samples = RepeatFinder.from_table(table, list(values.values()), bands).samples(labels, fold_labels)
        note_repeats(table, samples)
        if labels is not None:
            labels = fill_labels_by_sample(labels, samples)
            if group is None and rows_outside_first_part(samples, labels).mean() > _MAX_STRAY_SHARE:
                table.note(
                    f"{column!r} is not used as the group: repeat scans of one sample have different values there."
                )
                column = None
                labels = None
        if labels is None:
            codes = pd.factorize(sample_keys(table, samples), sort=True)[0]
            return cls(None, False, sample_display_names(table, samples), codes, samples)

        codes, names = pd.factorize(labels, sort=True)
        if group is None:
            table.note(
                f"No --group was given, so {column!r} is used: each of its {len(names):,} groups is held out "
                "whole. Name another column with --group, or add --group none to validate row by row."
            )
            gaps = codes < 0
            if gaps.any():
                table.note(
                    f"{gaps.sum():,} rows have no {column!r}, so each of their samples is a group of its own."
                )
                codes[gaps] = len(names) + pd.factorize(sample_keys(table, samples)[gaps], sort=True)[0]
                labels = np.where(gaps, f"no {column}: " + sample_display_names(table, samples), labels)
        return cls(column, group is None, labels, codes, samples)

    def take(self, rows: np.ndarray) -> "Grouping":
        """Return the grouping of the chosen rows, with their samples numbered afresh."""
        samples = pd.factorize(self.samples[rows])[0]
        return replace(self, names=self.names[rows], codes=self.codes[rows], samples=samples)

    def with_whole_samples(
        self, table: Table, fold_labels: np.ndarray | None
    ) -> tuple["Grouping", np.ndarray]:
        """Keep all scans of each sample within one group and one of the user's folds.

        Groups that share a sample are held out together. Where that is not possible, the sample stays in its first
        fold or group, and its other rows are left out.

        Returns:
            The grouping of the rows that stay, and a mask (rows,) of those rows.
        """
        kept = np.ones(len(table), bool)
        if self.column is None and fold_labels is None:
            return self, kept
        if fold_labels is not None:
            advice = "Hold out all scans of a sample together."
            kept = ~_rows_to_leave_out(table, self.samples, fold_labels, "parts of --test or --fold", advice)
        grouping = self.take(kept)
        codes = merge_groups_sharing_samples(grouping.codes, grouping.samples)
        linked = np.flatnonzero(codes != grouping.codes)
        if linked.size:
            table.note(
                f"One sample appears under two names in {self.column!r}, so those groups are held out together. "
                f"Check {grouping.names[linked[0]]!r} and {grouping.names[grouping.codes == codes[linked[0]]][0]!r}."
            )
        if self.guessed:  # no row is left out for the sake of a column that the user did not name
            first_group = lowest_label_per_unit(codes, grouping.samples).astype(int)
            names = grouping.names
            moved = first_group != codes
            if moved.any():
                table.note(
                    f"{moved.sum():,} rows repeat a sample of another {self.column!r}, and are held out "
                    "with that group."
                )
                unmoved_names = np.where(moved, np.array(None), names)
                names = np.where(moved, lowest_label_per_unit(unmoved_names, grouping.samples), names)
            return replace(grouping, names=names, codes=first_group), kept
        advice = "Choose a --group that is the same for all scans of a sample, or --group none."
        what = f"groups of {self.column!r}"
        stay = ~_rows_to_leave_out(table.take(kept), grouping.samples, codes, what, advice)
        kept[kept] = stay
        return replace(grouping, codes=codes).take(stay), kept


def _rows_to_leave_out(
    table: Table, samples: np.ndarray, labels: np.ndarray, what: str, advice: str
) -> np.ndarray:
    """Return a mask (rows,) of the repeat scans that lie in another group or fold than their sample.

    A note reports them, or InputError is raised if there are too many. ``what`` names the groups or folds in the
    message, and ``advice`` ends the error.
    """
    stray = rows_outside_first_part(samples, labels)
    if stray.any():
        row = int(stray.argmax())
        original = int(np.argmax((samples == samples[row]) & ~stray))
        example = f"{table.where(row)} repeats {table.where(original)}"
        if stray.mean() > _MAX_STRAY_SHARE:
            raise InputError(
                f"Scans of the same samples lie in different {what}, so the scores would be too good. This affects "
                f"{stray.sum():,} of {len(stray):,} rows; for example, {example}. {advice}"
            )
        table.note(f"Left out {stray.sum():,} rows, so that no sample lies in different {what}: {example}.")
    return stray


def fold_names(table: Table, fold: str | None, test: Sequence[str]) -> np.ndarray | None:
    """Return each row's fold (rows,) as text, from ``--test`` or ``--fold``. None if the user gave neither."""
    if test:
        return np.where(rows_matching(table, "--test", test), _HELD_OUT, _TRAINING).astype(object)
    return None if fold is None else table.labels(fold)


def refuse_cut_groups(
    table: Table, fold_labels: np.ndarray, fold: str | None, group: str | None, groups: np.ndarray
) -> None:
    """Raise InputError if the user's folds leave a row without a fold, or split a group or an id.

    ``fold_labels`` comes from :func:`fold_names`. ``fold`` is the column of ``--fold``, or None for ``--test``.
    """
    units = {} if group is None else {group: groups}
    units |= {} if table.ids is None else {"id": table.ids}
    if fold is not None:
        header = table.column(fold)
        missing = pd.isna(fold_labels)
        if missing.any():
            raise InputError(
                f"{table.where(int(missing.argmax()))}: {header!r} is empty. Give every row a fold."
            )
        advice = "Folds must keep groups and repeat scans whole: change the folds, or leave out --fold."
        for unit, names in units.items():
            refuse_split_unit(table, names, fold_labels, unit, header, advice)
        return
    held = fold_labels == _HELD_OUT
    for unit, names in units.items():
        is_also_in_training = pd.Series(names).isin(names[~held]).to_numpy()
        cut = held & pd.notna(names) & is_also_in_training
        if cut.any():
            row = int(cut.argmax())
            if unit == group:
                what = f"{group} {names[row]!r}"
                advice = "Hold out whole groups or, to test on other rows of known groups, use --group none."
            else:
                what = "its id"
                advice = "Hold out all scans of a sample, or name another column with --id."
            raise InputError(
                f"{table.where(row)} is held out by --test, but rows with {what} would be used for training. {advice}"
            )


def fold_codes(table: Table, fold_labels: np.ndarray, fold: str | None) -> np.ndarray:
    """Return integer codes (rows,) for the labels from :func:`fold_names`. The rows of ``--test`` get 0."""
    if fold is not None:
        header = table.column(fold)
        codes, folds = pd.factorize(
            table.numbers(header) if table.is_numeric(header) else fold_labels, sort=True
        )
        if len(folds) < 2:
            raise InputError(f"{table.source}: {header!r} has one value. --fold needs at least two.")
        return codes
    held = fold_labels == _HELD_OUT
    if not held.any():
        raise InputError(f"{table.source}: none of the rows of --test has a spectrum, a target and a group.")
    if held.all():
        raise InputError(
            f"{table.source}: --test holds out every usable row, which leaves none to learn from."
        )
    table.note(
        f"--test holds out {held.sum():,} of {len(held):,} rows, and the others are used for training."
    )
    return (~held).astype(int)


def check_folds(table: Table, samples: Samples, folds: Sequence[Member]) -> None:
    """Raise InputError if the folds leave a target nothing to train on or to test on.

    A note names the folds whose training rows have a constant target, or lack a class.
    """
    if samples.labels is not None:
        pairs = np.unique((samples.groups * samples.task.outputs + samples.labels)[samples.known])
        # There are as many (group, class) pairs as classes only if each class occurs in one group.
        if len(pairs) == samples.task.outputs:
            raise InputError(
                f"Each class of {samples.task.targets[0]!r} lies within one group, so a held-out class is always "
                "missing from the training rows. Choose a --group that has several groups in each class."
            )
    tested = ~np.all([member.train for member in folds], 0)
    columns = samples.y.T if samples.labels is None else [np.where(samples.known, samples.labels, np.nan)]
    for name, column in zip(samples.task.targets, columns, strict=True):
        known = ~np.isnan(column)
        constant_folds = []
        if not (known & tested).any():
            raise InputError(f"No row with {name!r} is ever held out. Use split=kfold, or more repeats.")
        for member in folds:
            values = column[member.train & known]
            if not len(values):
                raise InputError(
                    f"Every row with {name!r} falls in fold {member.fold}, which leaves none to learn from. "
                    "This target needs values in more groups."
                )
            if values.min() == values.max():
                constant_folds.append(member.fold)
        if constant_folds:
            where = f"fold {first_few(dict.fromkeys(constant_folds))}"
            table.note(
                f"{name!r} is constant in the training rows of {where}, so that fold's model predicts this value."
            )
    if samples.labels is not None:
        seen = np.all([np.nansum(samples.y[member.train], 0) > 0 for member in folds], 0)
        unseen = [label for label, known in zip(samples.task.classes, seen, strict=True) if not known]
        if unseen:
            table.note(
                f"All rows of class {first_few(unseen)} fall in one fold, so that fold's model cannot learn the class."
            )


def check_names(tasks: Sequence[Task]) -> None:
    """Raise InputError if the targets' names would give the output of ``predict`` two columns with one name."""
    columns = ["id", "outside", *(name for names in output_columns(tasks).values() for name in names)]
    twice = [name for name, count in Counter(columns).items() if count > 1]
    if twice:
        raise InputError(
            f"predict would write two columns named {twice[0]!r}: it adds id, outside, TARGET_lower, TARGET_upper "
            "and p_CLASS to the targets. Rename that target."
        )
