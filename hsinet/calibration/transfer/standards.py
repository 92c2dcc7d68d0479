"""The standards: samples scanned on the new instrument, whose answers are known from the old one or from the lab."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from hsinet.calibration.sampling import spectral_scores
from hsinet.calibration.transfer.grids import Regridding
from hsinet.data.samples import group_names
from hsinet.errors import InputError, some
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import label_key
from hsinet.models.inference.predictor import TaskModel

LEAST_STANDARDS = 5
_MOST_OUTSIDE = 0.4


@dataclass(frozen=True, eq=False)
class Standards:
    """The standards for one task, with a row for each scan on the new instrument."""

    grid: Regridding
    names: np.ndarray  # (rows,) text
    samples: np.ndarray  # (rows,) codes from 0; repeat scans share one
    measured: np.ndarray  # (rows, new bands)
    reference: np.ndarray  # (rows, outputs) what the model should answer; NaN where that is unknown
    old: np.ndarray | None = None  # (rows, model's bands) the sample's mean spectrum on the old instrument

    @property
    def new(self) -> np.ndarray:
        """(rows, model's bands) the new instrument's scans, resampled."""
        return self.measured @ self.grid.matrix

    def mispaired(self) -> np.ndarray:
        """(rows,) new scans that are far from their own sample's old scan, and much nearer another's."""
        if self.old is None:
            return np.zeros(len(self.names), bool)
        old = self.grid.to_new(self.old[:, self.grid.old.used])
        centred = np.vstack([self.measured - self.measured.mean(0), old - old.mean(0)])
        distances = cdist(*np.split(spectral_scores(centred + old.mean(0), self.grid.bands), 2))
        own = distances.diagonal()
        return (own > 2 * np.median(own)) & (own > 2 * distances.min(1) + 1e-6)


def matched_by_id(new: Table, old: Table) -> tuple[Table, Table]:
    """The rows of both tables whose id is in the other too."""
    new_keys, old_keys = _keys(new), _keys(old)
    in_old, in_new = (
        (keys.notna() & keys.isin(others)).to_numpy()
        for keys, others in ((new_keys, old_keys), (old_keys, new_keys))
    )
    shared, most = new_keys[in_old].nunique(), min(new_keys.nunique(), old_keys.nunique())
    if shared < min(LEAST_STANDARDS, most) or not shared:
        raise InputError(
            f"The ids do not match: {new.source} and {old.source} have {shared or 'none'} in common. --new has "
            f"{some(new_keys[~in_old].dropna().index.unique(), 3)}, and --old has "
            f"{some(old_keys[~in_new].dropna().index.unique(), 3)}. Give a sample the same id in both, or name "
            "a column that they share with --id."
        )
    if not in_old.all():
        unmatched = new_keys.index[~in_old].dropna().unique()
        new.note(
            f"Left out {(~in_old).sum():,} new scans whose id is empty or not in {old.source}: {some(unmatched)}."
        )
    return new.take(in_old), old.take(in_new)


def paired(part: TaskModel, new: Table, old: Table, trusted: bool) -> Standards:
    """Standards that both instruments scanned. The model should answer as it does for the old one's scans.

    Those answers are worth little for scans unlike its training spectra, which are refused unless ``trusted``.
    """
    grid = Regridding.of(part.input_check, new, paired=True)
    x, rows = part.input_check.admit(new, grid.matching)
    old_x, old_rows = part.input_check.admit(old, part.matching(old.bands, old.source))
    means = pd.DataFrame(old_x).groupby(_keys(old).to_numpy()[old_rows]).mean()
    both = _keys(new).iloc[rows].isin(means.index).to_numpy()
    keys = _keys(new).iloc[rows[both]]
    _require_enough(keys.nunique(), f"{new.source} and {old.source} have", "scanned on both instruments")
    if (share := part.input_check.outside(old_x).mean()) > _MOST_OUTSIDE:
        finding = (
            f"{share:.0%} of the standards' scans in --old ({old.source}) are unlike the training spectra."
        )
        if not trusted:
            swapped = (
                " Those in --new are like them: are the two swapped?"
                if part.input_check.outside(x).mean() < share / 2
                else ""
            )
            raise InputError(
                f"{finding}{swapped} --old must be from the instrument that the model was trained on, and from no "
                "other: choose its rows with --old-where. If it is, use more typical samples, or add outliers=keep."
            )
        new.note(f"{finding} Kept, by outliers=keep.")
    old_x = means.loc[keys].to_numpy()
    measured = new.spectra[rows[both]][:, grid.columns]
    return Standards(
        grid, keys.index.to_numpy(), pd.factorize(keys, sort=True)[0], measured, part(old_x), old_x
    )


def assayed(part: TaskModel, new: Table, lab: pd.DataFrame) -> Standards:
    """Standards with ``lab`` values, a column for each target that is to be moved."""
    grid = Regridding.of(part.input_check, new, paired=False)
    rows = part.input_check.admit(new, grid.matching)[1]
    values = lab.reindex(columns=list(part.model.task.targets)).to_numpy(float)
    rows = rows[~np.isnan(values[rows]).all(1)]
    samples = pd.factorize(group_names(new, None)[rows], sort=True)[0]
    for target, column in zip(part.model.task.targets, values[rows].T, strict=True):
        if target in lab:
            count = len(np.unique(samples[~np.isnan(column)]))
            _require_enough(count, f"{new.source} has", f"with a lab value for {target!r}")
    names = new.rows.astype(str) if new.ids is None else new.ids
    return Standards(grid, names[rows], samples, new.spectra[rows][:, grid.columns], values[rows])


def _keys(table: Table) -> pd.Series:
    """What the ids are matched by, indexed by the ids as they are written."""
    if table.ids is None:
        raise InputError(
            f"{table.source} has no column named 'id', so its scans cannot be paired. Name the column of sample "
            f"names with --id. It has {some(table.facts) or 'only bands'}."
        )
    return pd.Series([name and label_key(name) for name in table.ids], table.ids, object)


def _require_enough(count: int, subject: str, kind: str) -> None:
    if count < LEAST_STANDARDS:
        raise InputError(
            f"Too few standards: {subject} {count} {'sample' if count == 1 else 'samples'} {kind}. A transfer needs at "
            f"least {LEAST_STANDARDS}, and 15 are better. hsinet sample picks them."
        )
