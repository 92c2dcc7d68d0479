"""The user's own outer folds: a column of them (``--fold``), or the rows of a single one (``--test``)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hsinet.data.samples import refuse_cut
from hsinet.errors import InputError
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import chosen_rows

_HELD, _LEARNT = "held out", "learnt from"


def fold_names(table: Table, fold: str | None, test: Sequence[str]) -> np.ndarray | None:
    """(rows,) each row's fold in words, or None if the user named no folds."""
    if test:
        return np.where(chosen_rows(table, "--test", test), _HELD, _LEARNT).astype(object)
    return None if fold is None else table.labels(fold)


def fold_codes(
    table: Table, names: np.ndarray, fold: str | None, group: str | None, groups: np.ndarray
) -> np.ndarray:
    """(rows,) codes for the folds in ``names``, which must keep groups whole. The rows of ``--test`` get 0."""
    if fold is None:
        _check_test(table, names == _HELD, group, groups)
        return (names != _HELD).astype(int)
    header = table.column(fold)
    if (missing := pd.isna(names)).any():
        raise InputError(f"{table.where(int(missing.argmax()))}: {header!r} is empty. Give every row a fold.")
    cure = "Folds must keep groups and repeat scans whole: change the folds, or drop --fold."
    if group is not None:
        refuse_cut(table, groups, names, group, header, cure)
    if table.ids is not None:
        refuse_cut(table, table.ids, names, "id", header, cure)
    codes, folds = pd.factorize(table.numbers(header) if table.is_numeric(header) else names, sort=True)
    if len(folds) < 2:
        raise InputError(f"{table.source}: {header!r} has one value. --fold needs at least two.")
    return codes


def _check_test(table: Table, held: np.ndarray, group: str | None, groups: np.ndarray) -> None:
    """``groups`` names what holds rows together: the group, or else the id or the very same spectrum."""
    if not held.any():
        raise InputError(f"{table.source}: none of the rows of --test has a spectrum, a target and a group.")
    if held.all():
        raise InputError(
            f"{table.source}: --test holds out every usable row, which leaves none to learn from."
        )
    if (cut := held & pd.Series(groups).isin(groups[~held]).to_numpy()).any():
        row = int(cut.argmax())
        if group is not None:
            what = f"{group} {groups[row]!r}"
            cure = "Hold out whole groups or, to test on other rows of known groups, use --group none."
        elif table.ids is not None and table.ids[row] is not None:
            what, cure = "its id", "Hold out all scans of a sample, or name another column with --id."
        else:
            what, cure = "its very spectrum", "Delete one of the copies."
        raise InputError(
            f"{table.where(row)} is held out by --test, but rows with {what} would be learnt from. {cure}"
        )
    table.note(f"--test holds out {held.sum():,} of {len(held):,} rows, and the others are learnt from.")
