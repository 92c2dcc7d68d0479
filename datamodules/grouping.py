"""What is held out whole: the groups and the user's own folds, and the checks that they can give an honest result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hsinet.data.columns import find_group
from hsinet.data.samples import (
    Rows,
    linked_groups,
    lowest,
    note_repeats,
    refuse_cut,
    refuse_id_in_two_groups,
    sample_names,
    shared_by_scans,
    shown_names,
    stray_rows,
)
from hsinet.errors import InputError, some
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task, output_columns
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import chosen_rows

_HELD, _LEARNT = "held out", "learnt from"  # in this order, a sample on both sides stays held out

_MOST_STRAY = 1 / 3  # of the rows: with more, the groups or folds cut the samples by design


@dataclass(frozen=True, eq=False)
class Grouping:
    """What holds a table's rows together in every fold, outer or inner."""

    column: str | None  # as the table spells it
    guessed: bool  # the user did not name the column
    names: np.ndarray  # (rows,) the group, or else the id or row number; None if a named column is empty
    codes: np.ndarray  # (rows,) whatever the rows' order; −1 if a named column is empty
    samples: np.ndarray  # (rows,) codes

    @classmethod
    def of(
        cls,
        table: Table,
        values: dict[str, np.ndarray],
        group: str | None,
        parts: np.ndarray | None,
        bands: np.ndarray | None,
    ) -> "Grouping":
        """The groups of ``--group``: a column, ``"none"``, or None to look for one.

        Args:
            values: Each target's values: floats, or text for classes.
            parts: (rows,) the user's own folds, if there are any.
            bands: A mask of the bands that the models look at.
        """
        column, labels = find_group(table, values, parts) if group is None else (None, None)
        if group is not None and group.casefold() != "none":
            column = table.column(group)
            labels = table.groups(column)
        if column is not None and labels is not None:
            refuse_id_in_two_groups(table, labels, column)
        samples = Rows.of(table, list(values.values()), bands).samples(labels, parts)
        note_repeats(table, samples)
        if labels is not None:
            labels = shared_by_scans(labels, samples)
            if group is None and stray_rows(samples, labels).mean() > _MOST_STRAY:
                table.note(f"{column!r} is not used as the group: the scans of one sample differ in it.")
                column = None
                labels = None
        if labels is None:
            codes = pd.factorize(sample_names(table, samples), sort=True)[0]
            return cls(None, False, shown_names(table, samples), codes, samples)

        codes, names = pd.factorize(labels, sort=True)
        if group is None:
            table.note(
                f"No --group was given, so {column!r} is used: each of its {len(names):,} groups is held out "
                "whole. Name another column with --group, or add --group none to validate row by row."
            )
            if (gaps := codes < 0).any():
                table.note(
                    f"{gaps.sum():,} rows have no {column!r}, so each of their samples is a group of its own."
                )
                codes[gaps] = len(names) + pd.factorize(sample_names(table, samples)[gaps], sort=True)[0]
                labels = np.where(gaps, f"no {column}: " + shown_names(table, samples), labels)
        return cls(column, group is None, labels, codes, samples)

    def take(self, rows: np.ndarray) -> "Grouping":
        samples = pd.factorize(self.samples[rows])[0]
        return replace(self, names=self.names[rows], codes=self.codes[rows], samples=samples)

    def with_whole_samples(self, table: Table, parts: np.ndarray | None) -> tuple["Grouping", np.ndarray]:
        """Keep each sample within one group and one of the user's folds.

        Groups that share a sample are held out together. Where that cannot be, the sample stays in its first fold
        or group, and its other rows are left out.

        Returns:
            The grouping of the rows that stay, and a mask (rows,) of them.
        """
        kept = np.ones(len(table), bool)
        if self.column is None and parts is None:
            return self, kept
        if parts is not None:
            cure = "Hold out all scans of a sample together."
            kept = ~_rows_to_leave_out(table, self.samples, parts, "parts of --test or --fold", cure)
        grouping = self.take(kept)
        codes = linked_groups(grouping.codes, grouping.samples)
        if (linked := np.flatnonzero(codes != grouping.codes)).size:
            table.note(
                f"One sample stands under two names in {self.column!r}, so those groups are held out together. "
                f"Check {grouping.names[linked[0]]!r} and {grouping.names[grouping.codes == codes[linked[0]]][0]!r}."
            )
        if self.guessed:  # a guess leaves out no row
            home = lowest(codes, grouping.samples).astype(int)
            names = grouping.names
            if (moved := home != codes).any():
                table.note(
                    f"{moved.sum():,} rows repeat a sample of another {self.column!r}, and count for that one."
                )
                at_home = np.where(moved, np.array(None), names)
                names = np.where(moved, lowest(at_home, grouping.samples), names)
            return replace(grouping, names=names, codes=home), kept
        cure = "Choose a --group that holds all scans of a sample, or --group none."
        what = f"groups of {self.column!r}"
        stay = ~_rows_to_leave_out(table.take(kept), grouping.samples, codes, what, cure)
        kept[kept] = stay
        return replace(grouping, codes=codes).take(stay), kept


def _rows_to_leave_out(
    table: Table, samples: np.ndarray, parts: np.ndarray, what: str, cure: str
) -> np.ndarray:
    """(rows,) the repeats that lie in another part than their sample. If they are many, the parts are refused."""
    stray = stray_rows(samples, parts)
    if stray.any():
        row = int(stray.argmax())
        original = int(np.argmax((samples == samples[row]) & ~stray))
        example = f"{table.where(row)} repeats {table.where(original)}"
        if stray.mean() > _MOST_STRAY:
            raise InputError(
                f"Scans of the same samples lie in different {what}, so the scores would be too good. This holds "
                f"for {stray.sum():,} of {len(stray):,} rows; for example, {example}. {cure}"
            )
        table.note(f"Left out {stray.sum():,} rows, so that no sample lies in different {what}: {example}.")
    return stray


def fold_names(table: Table, fold: str | None, test: Sequence[str]) -> np.ndarray | None:
    """(rows,) each row's fold in words, or None if the user named no folds."""
    if test:
        return np.where(chosen_rows(table, "--test", test), _HELD, _LEARNT).astype(object)
    return None if fold is None else table.labels(fold)


def refuse_cut_groups(
    table: Table, parts: np.ndarray, fold: str | None, group: str | None, groups: np.ndarray
) -> None:
    """Refuse folds that leave a row without a fold, or that cut a group or an id. ``parts`` are :func:`fold_names`."""
    units = {} if group is None else {group: groups}
    units |= {} if table.ids is None else {"id": table.ids}
    if fold is not None:
        header = table.column(fold)
        if (missing := pd.isna(parts)).any():
            raise InputError(
                f"{table.where(int(missing.argmax()))}: {header!r} is empty. Give every row a fold."
            )
        cure = "Folds must keep groups and repeat scans whole: change the folds, or drop --fold."
        for unit, names in units.items():
            refuse_cut(table, names, parts, unit, header, cure)
        return
    held = parts == _HELD
    for unit, names in units.items():
        if (cut := held & pd.notna(names) & pd.Series(names).isin(names[~held]).to_numpy()).any():
            row = int(cut.argmax())
            if unit == group:
                what = f"{group} {names[row]!r}"
                cure = "Hold out whole groups or, to test on other rows of known groups, use --group none."
            else:
                what = "its id"
                cure = "Hold out all scans of a sample, or name another column with --id."
            raise InputError(
                f"{table.where(row)} is held out by --test, but rows with {what} would be learnt from. {cure}"
            )


def fold_codes(table: Table, parts: np.ndarray, fold: str | None) -> np.ndarray:
    """(rows,) codes for the folds that :func:`fold_names` gave. The rows of ``--test`` get 0."""
    if fold is not None:
        header = table.column(fold)
        codes, folds = pd.factorize(table.numbers(header) if table.is_numeric(header) else parts, sort=True)
        if len(folds) < 2:
            raise InputError(f"{table.source}: {header!r} has one value. --fold needs at least two.")
        return codes
    held = parts == _HELD
    if not held.any():
        raise InputError(f"{table.source}: none of the rows of --test has a spectrum, a target and a group.")
    if held.all():
        raise InputError(
            f"{table.source}: --test holds out every usable row, which leaves none to learn from."
        )
    table.note(f"--test holds out {held.sum():,} of {len(held):,} rows, and the others are learnt from.")
    return (~held).astype(int)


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
        known = ~np.isnan(column)
        flat = []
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
