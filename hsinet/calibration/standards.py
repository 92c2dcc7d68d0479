"""The standards: samples scanned on the new instrument, whose answers are known from the old one or from the lab."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.interpolate import interp1d
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from hsinet.calibration.external import lab_unit_factor, other_unit
from hsinet.calibration.sampling import spectral_scores
from hsinet.data.errors import SPECTRA, Outliers, action_for, screen_spectra, screen_values
from hsinet.data.samples import group_names
from hsinet.errors import InputError, some
from hsinet.evaluation.study import Samples, Study
from hsinet.formats.bands import Bands
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import label_key
from hsinet.inference.input_check import InputCheck
from hsinet.inference.predictor import Predictor, TaskModel
from hsinet.inference.training_record import TrainingRecord, assay_digests, sketch

_LEAST_COVERED = 0.5  # of the model's bands
LEAST_STANDARDS = 5
_MOST_OUTSIDE = 0.4
_NEARER = 1.3  # a scan belongs to another sample if that one's is so many times nearer than its own
# Spectra tell samples apart if a pair's distance is under this share of two samples' distance.
_DISTINCT = 0.5


@dataclass(frozen=True, eq=False)
class Regridding:
    """Interpolation between the bands of a new instrument that a model needs, and the model's."""

    old: InputCheck  # the model's
    matching: sparse.csr_array  # (table's bands, model's bands)
    columns: np.ndarray  # those of the table's bands that are read
    bands: Bands  # the same, under the model's names for the tissues

    @classmethod
    def of(cls, old: InputCheck, table: Table, paired: bool) -> "Regridding":
        """With ``paired`` standards the table may end short of the model's range: its last band then stands in."""
        reached = _within_reach(old, table) if paired else old
        matching = reached.matching(table.bands, table.source)
        rows, wanted = matching.nonzero()
        columns, first = np.unique(rows, return_index=True)
        return cls(
            old, matching, columns, Bands(table.bands.wavelengths[columns], old.bands.tissue[wanted[first]])
        )

    @property
    def matrix(self) -> sparse.csr_array:
        """(new bands, model's bands)."""
        return self.matching[self.columns]

    def to_new(self, x: np.ndarray) -> np.ndarray:
        """Spectra in the bands that the model uses (rows, used), at the new instrument's wavelengths."""
        used, moved = self.old.bands[self.old.used], np.empty((len(x), len(self.bands)))
        for tissue, part in used.tissues.items():
            nm, new = used.wavelengths[part], self.bands.tissue == tissue
            places = self.bands.wavelengths[new].clip(nm[0], nm[-1])
            moved[:, new] = interp1d(nm, x[:, part])(places) if len(nm) > 1 else x[:, part]
        return moved

    def blurred(self, x: np.ndarray) -> np.ndarray:
        """Spectra (rows, model's bands) with no more detail or range than the new instrument has."""
        return self.to_new(x[:, self.old.used]) @ self.matrix


def _within_reach(old: InputCheck, table: Table) -> InputCheck:
    """The model's check, with its wavelengths held within the table's range."""
    offered = {name.casefold(): part for name, part in table.bands.tissues.items()}
    wavelengths = old.bands.wavelengths.copy()
    for tissue, part in old.bands.tissues.items():
        given = table.bands.wavelengths[offered.get(tissue.casefold(), slice(None))]
        wavelengths[part] = wavelengths[part].clip(given.min(), given.max())
    needed = old.bands.wavelengths[old.used]
    if missed := np.count_nonzero(np.abs(wavelengths[old.used] - needed) > 0.01):
        words = (
            f"{table.source} runs from {table.bands.wavelengths.min():g} to {table.bands.wavelengths.max():g} nm, "
            f"and so lacks {missed:,} of the model's {len(needed):,} bands ({needed.min():g} to {needed.max():g} nm)."
        )
        if missed > (1 - _LEAST_COVERED) * len(needed):
            raise InputError(f"{words} Train again on the range that both have, with preprocess.keep.")
        table.note(f"{words} The errors include that loss.")
    return replace(old, bands=Bands(wavelengths, old.bands.tissue))


@dataclass(frozen=True, eq=False)
class Standards:
    """The standards for one task, with a row for each scan on the new instrument."""

    grid: Regridding
    names: np.ndarray  # (rows,) text
    samples: np.ndarray  # (rows,) codes from 0; repeat scans share one
    measured: np.ndarray  # (rows, new bands)
    reference: np.ndarray  # (rows, outputs) what the model should answer; NaN where that is unknown
    record: TrainingRecord  # the model's, with the standards, for the new instrument's bands
    old: np.ndarray | None = None  # (rows, model's bands) the sample's mean spectrum on the old instrument
    mispaired: tuple[str, ...] = ()  # the ids of scans that were left out, since they are of other samples
    is_confirmed: bool = False  # whether the spectra themselves show that the pairs are right

    @property
    def new(self) -> np.ndarray:
        """(rows, model's bands) the new instrument's scans, resampled."""
        return self.measured @ self.grid.matrix


def standards_from_pairs(
    model: Predictor, targets: list[str], new: Table, old: Table, outliers: Outliers
) -> dict[int, Standards]:
    """By the number of a model's part, its standards. The notes on both tables gather in ``new``."""
    parts = _parts_for(model, targets)
    new.notes.extend(old.notes)
    new, old = matched_by_id(new, replace(old, notes=new.notes))
    new = _screen_bands_in_use(new, parts.values(), outliers, paired=True)
    old = _screen_bands_in_use(old, parts.values(), outliers, paired=False)
    trusted = action_for(new, outliers, SPECTRA) == "keep"
    return {number: paired(part, new, old, trusted) for number, part in parts.items()}


def standards_from_lab(
    model: Predictor, targets: list[str], table: Table, outliers: Outliers, asked: bool
) -> tuple[dict[int, Standards], list[str]]:
    """By the number of a model's part, its standards; and those ``targets`` that lab values can move.

    A target that they cannot move is refused if the user ``asked`` for it, and is otherwise left out.
    """
    classes = {part.model.task.targets[0] for part in model.parts if part.model.task.classes}
    usable = [
        name
        for name in targets
        if name not in classes and table.find(name) and table.cells(name).notna().any()
    ]
    reasons = [
        f"{name!r} has classes, which need the same samples on both instruments"
        if name in classes
        else f"{table.source} has no values for {name!r}"
        for name in targets
        if name not in usable
    ]
    if reasons and (asked or not usable):
        raise InputError(
            f"There is nothing to correct the model by: {'; '.join(reasons)}. The model predicts "
            f"{some(model.targets)}, and the table has {some(table.facts) or 'only bands'}. "
            "Add the old instrument's scans of these samples with --old, or their lab values with --join."
        )
    if reasons:
        table.note(f"The new model predicts only {some(usable)}: {'; '.join(reasons)}.")
    table = screen_values(table, usable, outliers)
    lab = pd.DataFrame({name: table.numbers(name) for name in usable})
    parts = _parts_for(model, usable)
    table = _screen_bands_in_use(table, parts.values(), outliers, paired=False)
    return {number: assayed(part, table, lab) for number, part in parts.items()}, usable


def _parts_for(model: Predictor, targets: list[str]) -> dict[int, TaskModel]:
    return {
        number: part for number, part in enumerate(model.parts) if {*part.model.task.targets} & {*targets}
    }


def _screen_bands_in_use(table: Table, parts: Iterable[TaskModel], outliers: Outliers, paired: bool) -> Table:
    """The table after ``outliers``, which looks only at the bands that are read."""
    if not len(table.bands):
        table.require_spectra()
    in_use = np.zeros(len(table.bands), bool)
    for part in parts:
        in_use[Regridding.of(part.input_check, table, paired).columns] = True
    return screen_spectra(table, outliers, in_use=in_use)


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
    new, x, rows = part.input_check.admit_converted(new, grid.matching)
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
    measured = new.spectra[rows[both]][:, grid.columns]
    record = _record(part, grid, measured, old_x[:, part.input_check.used], [])
    wrong, is_confirmed = _mispaired(grid, measured, keys, means)
    mispaired = tuple(keys.index[wrong].unique())
    if are_many(len(mispaired), keys.nunique()):
        raise InputError(
            f"The ids do not pair the same samples: for {len(mispaired)} of the {keys.nunique()} standards "
            f"({some(mispaired)}), the scan in {new.source} is much more like another sample's scan in {old.source} "
            "than like its own. Are the ids one row off, or in another order? Correct them."
        )
    if mispaired:
        new.note(f"Left out the new scans of {some(mispaired)}: they look like other samples' old scans.")
        keys, measured = keys[~wrong], measured[~wrong]
        _require_enough(keys.nunique(), f"{new.source} and {old.source} have", "that are rightly paired")
    old_x = means.loc[keys].to_numpy()
    samples = pd.factorize(keys, sort=True)[0]
    names = keys.index.to_numpy()
    return Standards(grid, names, samples, measured, part(old_x), record, old_x, mispaired, is_confirmed)


def are_many(wrong: int, standards: int) -> bool:
    """Whether so many standards are wrong that it is no single swap of two labels, and the rest are in doubt too."""
    return wrong > max(2, standards / 10)


def _mispaired(
    grid: Regridding, measured: np.ndarray, keys: pd.Series, old: pd.DataFrame
) -> tuple[np.ndarray, bool]:
    """(rows,) which new scans are of another sample than their id says; and whether the spectra confirm the rest.

    The samples are paired again by their spectra alone, so that the sum of the distances is least. A sample is
    mispaired if its own partner is clearly further than the one that it then gets. Where scans of one sample
    differ nearly as much as samples do, as after another grinding, the spectra cannot tell, and none is named.

    Args:
        measured, keys: The new scans (rows, new bands), and their ids.
        old: By id, the mean of the old scans in the model's bands.
    """
    new_means = pd.DataFrame(measured).groupby(keys.to_numpy()).mean()
    new_x = new_means.to_numpy()
    old_x = grid.to_new(old.loc[new_means.index].to_numpy()[:, grid.old.used])
    scores = spectral_scores(np.vstack([new_x - new_x.mean(0) + old_x.mean(0), old_x]), grid.bands)
    distances = cdist(*np.split(scores, 2))
    nearest = distances[linear_sum_assignment(np.square(distances))]
    can_tell = np.median(nearest) < _DISTINCT * np.median(distances)
    wrong = can_tell & (distances.diagonal() > _NEARER * nearest + 1e-6)
    is_confirmed = np.median(distances.diagonal()) < _DISTINCT * np.median(distances)
    return keys.isin(new_means.index[wrong]).to_numpy(), bool(is_confirmed)


def _record(
    part: TaskModel, grid: Regridding, measured: np.ndarray, old_scans: np.ndarray, assays: list[np.ndarray]
) -> TrainingRecord:
    """The part's record, with the standards' new scans, their old scans (rows, used bands) and their assays."""
    assert part.record is not None
    earlier = replace(
        part.record,
        sketches=np.vstack([part.record.sketches, sketch(old_scans)]),
        assays=np.concatenate([part.record.assays, *assays]),
    )
    moved = replace(earlier, sketches=sketch(measured), other_bands=())
    return moved.after(earlier, grid.bands, grid.old.bands[grid.old.used])


def assayed(part: TaskModel, new: Table, lab: pd.DataFrame) -> Standards:
    """Standards with ``lab`` values, a column for each target that is to be moved."""
    grid = Regridding.of(part.input_check, new, paired=False)
    new, x, rows = part.input_check.admit_converted(new, grid.matching)
    values = lab.reindex(columns=list(part.model.task.targets)).to_numpy(float)[rows]
    has_value = ~np.isnan(values).all(1)
    x, rows, values = x[has_value], rows[has_value], values[has_value]
    samples = pd.factorize(group_names(new, None)[rows], sort=True)[0]
    assays = []
    for column, target in enumerate(part.model.task.targets):
        if target not in lab:
            continue
        known = ~np.isnan(values[:, column])
        _require_enough(
            len(np.unique(samples[known])), f"{new.source} has", f"with a lab value for {target!r}"
        )
        if factor := lab_unit_factor(part, column, values[known, column], part(x[known])[:, column]):
            source = new.joined.get(new.column(target), new.origin).source
            raise InputError(
                f"The values of {target!r} in {source} {other_unit(factor)}, and transfer again."
            )
        assays.append(
            assay_digests(target, None if new.ids is None else new.ids[rows[known]], values[known, column])
        )
    names = new.rows.astype(str) if new.ids is None else new.ids
    measured = new.spectra[rows][:, grid.columns]
    record = _record(part, grid, measured, x[:0, part.input_check.used], assays)
    return Standards(grid, names[rows], samples, measured, values, record)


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


def training_samples(study: Study, part: TaskModel) -> Samples:
    """The study's samples for a refit of this part. They must be the very spectra that it learnt from."""
    task = part.model.task
    check = part.input_check
    for samples in study.tasks:
        found = samples.task
        same_outputs = found.targets == task.targets and found.classes == task.classes
        if same_outputs and found.bands.headers == task.bands.headers:
            std = samples.x[samples.known][:, check.used].std(0)
            varying = std > 0.02 * std.mean()  # the domain keeps the others' SDs above a floor
            if np.allclose(std[varying], check.domain.std[varying], rtol=1e-5, atol=0):
                return samples
    raise InputError(f"{study.table.source} does not hold the spectra that the model was trained on.")
