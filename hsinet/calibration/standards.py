"""Prepare the standards for an instrument transfer.

A standard is a sample that was scanned on the new instrument, and whose correct prediction is known: either from its
scan on the old instrument (a *paired* standard), or from a lab value.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.interpolate import interp1d
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from hsinet.calibration.external import describe_unit_factor, lab_unit_factor
from hsinet.calibration.sampling import spectral_scores
from hsinet.data.errors import SPECTRA, Outliers, outlier_action, screen_spectra, screen_values
from hsinet.data.samples import group_names
from hsinet.errors import InputError, first_few
from hsinet.evaluation.study import Samples, Study
from hsinet.formats.bands import Bands
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import label_key
from hsinet.inference.input_check import BandMatching, InputCheck
from hsinet.inference.predictor import Predictor, TaskModel
from hsinet.inference.training_record import TrainingRecord, assay_digests, sketch_spectra

_MIN_COVERED_SHARE = 0.5  # the new instrument must cover this share of the bands that the model uses
_MIN_STANDARDS = 5  # with fewer, the methods cannot be compared on standards that are left out
# If a larger share of the old scans is outside the model's domain, they probably come from another instrument.
_MAX_OUTSIDE_SHARE = 0.4
# A scan is mispaired if its own partner is this many times as far away as its best match.
_MISPAIRED_RATIO = 1.3
# Spectra can identify samples if matched scans are closer than this share of the distance between different samples.
_DISTINCT_RATIO = 0.5


@dataclass(frozen=True, eq=False)
class Regridding:
    """Resampling, in both directions, between a new instrument's bands and a model's bands."""

    old: InputCheck  # the model's bands and domain
    matching: BandMatching  # from all the table's bands to the model's bands
    columns: np.ndarray  # the positions of the table's bands that the model needs: the "new bands"
    bands: Bands  # those bands, with the model's tissue names

    @classmethod
    def from_table(cls, old: InputCheck, table: Table, paired: bool) -> "Regridding":
        """Match the bands of a table from the new instrument to those of the model's input check ``old``.

        With ``paired`` (the same samples were scanned on both instruments), the table may cover a shorter range than
        the model. The table's first or last band is then used for the wavelengths beyond it.
        """
        check = _clip_to_table_range(old, table) if paired else old
        matching = check.matching(table.bands, table.source)
        columns, first = np.unique(matching.rows, return_index=True)
        tissues = old.bands.tissue[matching.columns[first]]
        return cls(old, matching, columns, Bands(table.bands.wavelengths[columns], tissues))

    @property
    def matrix(self) -> sparse.csr_array:
        """The matrix (new bands, model's bands) that resamples the new instrument's spectra for the model."""
        return self.matching.matrix[self.columns]

    def to_new_bands(self, x: np.ndarray) -> np.ndarray:
        """Interpolate spectra (rows, bands that the model uses) linearly to the new instrument's bands."""
        used = self.old.bands[self.old.used]
        resampled = np.empty((len(x), len(self.bands)))
        for tissue, part in used.tissues.items():
            nm = used.wavelengths[part]
            in_tissue = self.bands.tissue == tissue
            new_nm = self.bands.wavelengths[in_tissue].clip(nm[0], nm[-1])
            resampled[:, in_tissue] = interp1d(nm, x[:, part])(new_nm) if len(nm) > 1 else x[:, part]
        return resampled

    def at_new_resolution(self, x: np.ndarray) -> np.ndarray:
        """Resample spectra (rows, model's bands) to the new instrument's bands and back.

        This removes the fine detail that the new instrument cannot measure.
        """
        return self.to_new_bands(x[:, self.old.used]) @ self.matrix


def _clip_to_table_range(old: InputCheck, table: Table) -> InputCheck:
    """Return a model's input check with its wavelengths clipped to the range of a table's bands.

    A table that lacks some of the model's bands gets a note. One that lacks over half of them is refused.
    """
    offered = {name.casefold(): part for name, part in table.bands.tissues.items()}
    wavelengths = old.bands.wavelengths.copy()
    for tissue, part in old.bands.tissues.items():
        given = table.bands.wavelengths[offered.get(tissue.casefold(), slice(None))]
        wavelengths[part] = wavelengths[part].clip(given.min(), given.max())
    needed = old.bands.wavelengths[old.used]
    missed = np.count_nonzero(np.abs(wavelengths[old.used] - needed) > 0.01)
    if missed:
        message = (
            f"{table.source} runs from {table.bands.wavelengths.min():g} to {table.bands.wavelengths.max():g} nm, "
            f"and so lacks {missed:,} of the model's {len(needed):,} bands ({needed.min():g} to {needed.max():g} nm)."
        )
        if missed > (1 - _MIN_COVERED_SHARE) * len(needed):
            raise InputError(f"{message} Train again on the range that both have, with preprocess.keep.")
        table.note(f"{message} The reported errors include the effect of the missing bands.")
    return replace(old, bands=Bands(wavelengths, old.bands.tissue))


@dataclass(frozen=True, eq=False)
class Standards:
    """The transfer standards of one task. Each array has a row for each scan on the new instrument."""

    grid: Regridding
    names: np.ndarray  # (rows,) text
    samples: np.ndarray  # (rows,) codes from 0; repeat scans share one
    measured: np.ndarray  # (rows, new bands)
    reference: np.ndarray  # (rows, outputs) what the model should predict; NaN where that is unknown
    record: TrainingRecord  # the transferred model's record of training rows, which includes the standards
    old: np.ndarray | None = None  # (rows, model's bands) the sample's mean spectrum on the old instrument
    mispaired: tuple[str, ...] = ()  # the ids of scans that were left out, since they are of other samples
    is_confirmed: bool = False  # whether the spectra themselves show that the pairs are right

    @property
    def new(self) -> np.ndarray:
        """The new instrument's scans, resampled to the model's bands: (rows, model's bands)."""
        return self.measured @ self.grid.matrix


def standards_from_pairs(
    model: Predictor, targets: list[str], new: Table, old: Table, outliers: Outliers
) -> dict[int, Standards]:
    """Prepare the standards (the samples that a transfer is fitted on) from their scans on both instruments.

    The scans are paired by id, and data errors are treated as ``outliers`` says. The notes on both tables are added to
    ``new``.

    Returns:
        The standards for each task that has one of ``targets``, by the task's position in ``model.parts``.
    """
    parts = _parts_with_targets(model, targets)
    new.notes.extend(old.notes)
    new, old = _keep_shared_ids(new, replace(old, notes=new.notes))
    new = _screen_bands_in_use(new, parts.values(), outliers, paired=True)
    old = _screen_bands_in_use(old, parts.values(), outliers, paired=False)
    keep_outliers = outlier_action(new, outliers, SPECTRA) == "keep"
    return {number: _paired_standards(part, new, old, keep_outliers) for number, part in parts.items()}


def standards_from_lab(
    model: Predictor, targets: list[str], table: Table, outliers: Outliers, asked: bool
) -> tuple[dict[int, Standards], list[str]]:
    """Prepare the standards (the samples that a transfer is fitted on) from new scans that have lab values.

    A target cannot be transferred in this way if it has classes, or if the table lacks it. It is refused if the user
    ``asked`` for the ``targets`` by name, and is otherwise left out. Data errors are treated as ``outliers`` says.

    Returns:
        The standards of each task, by its position in ``model.parts``; and the targets that can be transferred.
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
        could_use_lab_values = not classes.issuperset(set(targets) - set(usable))
        other_cure = ", or their lab values with --join" if could_use_lab_values else ""
        raise InputError(
            f"The model cannot be corrected: {'; '.join(reasons)}. The model predicts "
            f"{first_few(model.targets)}, and the table has {first_few(table.facts) or 'only bands'}. "
            f"Add the old instrument's scans of these samples with --old{other_cure}."
        )
    if reasons:
        table.note(f"The new model predicts only {first_few(usable)}: {'; '.join(reasons)}.")
    table = screen_values(table, usable, outliers)
    lab = pd.DataFrame({name: table.numbers(name) for name in usable})
    parts = _parts_with_targets(model, usable)
    table = _screen_bands_in_use(table, parts.values(), outliers, paired=False)
    return {number: _lab_standards(part, table, lab) for number, part in parts.items()}, usable


def _parts_with_targets(model: Predictor, targets: list[str]) -> dict[int, TaskModel]:
    """Return the task models that predict any of ``targets``, by their position in ``model.parts``."""
    return {
        number: part for number, part in enumerate(model.parts) if {*part.model.task.targets} & {*targets}
    }


def _screen_bands_in_use(table: Table, parts: Iterable[TaskModel], outliers: Outliers, paired: bool) -> Table:
    """Look for faulty spectra in the bands that the models ``parts`` read, and treat them as ``outliers`` says.

    With ``paired`` (the same samples were scanned on both instruments), the table may cover a shorter range of
    wavelengths than the models.
    """
    if not len(table.bands):
        table.require_spectra()
    in_use = np.zeros(len(table.bands), bool)
    for part in parts:
        in_use[Regridding.from_table(part.input_check, table, paired).columns] = True
    return screen_spectra(table, outliers, in_use=in_use)


def _keep_shared_ids(new: Table, old: Table) -> tuple[Table, Table]:
    """Return both tables with only the rows whose id is in the other table too. Refuse too few shared ids."""
    new_keys = _id_keys(new)
    old_keys = _id_keys(old)
    in_old = (new_keys.notna() & new_keys.isin(old_keys)).to_numpy()
    in_new = (old_keys.notna() & old_keys.isin(new_keys)).to_numpy()
    shared = new_keys[in_old].nunique()
    if shared < min(_MIN_STANDARDS, new_keys.nunique(), old_keys.nunique()) or not shared:
        raise InputError(
            f"The ids do not match: {new.source} and {old.source} have {shared or 'none'} in common. --new has "
            f"{first_few(new_keys[~in_old].dropna().index.unique(), 3)}, and --old has "
            f"{first_few(old_keys[~in_new].dropna().index.unique(), 3)}. Give a sample the same id in both, or name "
            "a column that they share with --id."
        )
    if not in_old.all():
        unmatched = new_keys.index[~in_old].dropna().unique()
        new.note(
            f"Left out {(~in_old).sum():,} new scans whose id is empty or not in {old.source}: {first_few(unmatched)}."
        )
    return new.take(in_old), old.take(in_new)


def _paired_standards(part: TaskModel, new: Table, old: Table, keep_outliers: bool) -> Standards:
    """Prepare one model's transfer standards: the samples that were scanned on both instruments.

    New scans that look like another sample than their id says are left out. If they are many, an error is raised.

    The reference is the model's prediction from each sample's mean old scan. That prediction is unreliable if many old
    scans are unlike the training spectra, so they are then refused, unless ``keep_outliers`` is set.
    """
    grid = Regridding.from_table(part.input_check, new, paired=True)
    new, x, rows = part.input_check.prepare_table(new, grid.matching)
    old_x, old_rows = part.input_check.prepare_spectra(old, part.matching(old.bands, old.source))
    means = pd.DataFrame(old_x).groupby(_id_keys(old).to_numpy()[old_rows]).mean()
    both = _id_keys(new).iloc[rows].isin(means.index).to_numpy()
    keys = _id_keys(new).iloc[rows[both]]
    _require_enough(keys.nunique(), f"{new.source} and {old.source} have", "scanned on both instruments")
    _check_old_scans(part.input_check, old_x, x, old, new, keep_outliers)
    measured = new.spectra[rows[both]][:, grid.columns]
    record = _extend_record(part, grid, measured, old_x[:, part.input_check.used], [])
    wrong, is_confirmed = _find_mispaired(grid, measured, keys, means)
    mispaired = tuple(keys.index[wrong].unique())
    if are_many_wrong(len(mispaired), keys.nunique()):
        raise InputError(
            f"The ids do not pair the same samples: for {len(mispaired)} of the {keys.nunique()} standards "
            f"({first_few(mispaired)}), the scan in {new.source} is much more like another sample's scan in "
            f"{old.source} than like its own. Are the ids one row off, or in another order? Correct them."
        )
    if mispaired:
        new.note(
            f"Left out the new scans of {first_few(mispaired)}: they look like other samples' old scans."
        )
        keys = keys[~wrong]
        measured = measured[~wrong]
        _require_enough(keys.nunique(), f"{new.source} and {old.source} have", "that are correctly paired")
    old_x = means.loc[keys].to_numpy()
    return Standards(
        grid=grid,
        names=keys.index.to_numpy(),
        samples=pd.factorize(keys, sort=True)[0],
        measured=measured,
        reference=part(old_x),
        record=record,
        old=old_x,
        mispaired=mispaired,
        is_confirmed=is_confirmed,
    )


def _check_old_scans(
    check: InputCheck, old_x: np.ndarray, new_x: np.ndarray, old: Table, new: Table, keep_outliers: bool
) -> None:
    """Refuse the old instrument's scans if many are unlike the training spectra. With ``keep_outliers``, add a note.

    ``old_x`` and ``new_x`` (rows, model's bands) are the spectra of the tables ``old`` and ``new``.
    """
    share = check.outside(old_x).mean()
    if share <= _MAX_OUTSIDE_SHARE:
        return
    message = f"{share:.0%} of the standards' scans in --old ({old.source}) are unlike the training spectra."
    if keep_outliers:
        new.note(f"{message} They are kept, because you set outliers=keep.")
        return
    if check.outside(new_x).mean() < share / 2:
        message += " Those in --new are like them: are the two swapped?"
    raise InputError(
        f"{message} --old must be from the instrument that the model was trained on, and from no other: choose "
        "its rows with --old-where. If it is from that instrument, use more typical samples, or add outliers=keep."
    )


def are_many_wrong(wrong: int, standards: int) -> bool:
    """Whether so many samples are wrong that two swapped labels cannot explain it: over 2, and over 10% of them."""
    return wrong > max(2, standards / 10)


def _find_mispaired(
    grid: Regridding, measured: np.ndarray, keys: pd.Series, old: pd.DataFrame
) -> tuple[np.ndarray, bool]:
    """Find new scans that belong to another sample than their id says.

    The samples are paired again from their spectra alone, with the smallest sum of squared distances. A sample is
    mispaired if its partner by id is clearly farther away than its partner by spectrum. If two scans of one sample
    differ nearly as much as different samples do, as after another grinding, none is marked.

    Args:
        grid: The resampling between the two instruments.
        measured: (rows, new bands) the new scans.
        keys: (rows,) their ids.
        old: The mean old scan of each id, in the model's bands.

    Returns:
        A mask (rows,) of the mispaired scans; and whether the spectra confirm that most pairs are correct.
    """
    new_means = pd.DataFrame(measured).groupby(keys.to_numpy()).mean()
    new_x = new_means.to_numpy()
    old_x = grid.to_new_bands(old.loc[new_means.index].to_numpy()[:, grid.old.used])
    # Remove the mean difference between the instruments, then measure from each new scan to each old scan.
    scores = spectral_scores(np.vstack([new_x - new_x.mean(0) + old_x.mean(0), old_x]), grid.bands)
    distances = cdist(*np.split(scores, 2))
    nearest = distances[linear_sum_assignment(np.square(distances))]
    can_tell = np.median(nearest) < _DISTINCT_RATIO * np.median(distances)
    wrong = can_tell & (distances.diagonal() > _MISPAIRED_RATIO * nearest + 1e-6)
    is_confirmed = np.median(distances.diagonal()) < _DISTINCT_RATIO * np.median(distances)
    return keys.isin(new_means.index[wrong]).to_numpy(), bool(is_confirmed)


def _extend_record(
    part: TaskModel, grid: Regridding, measured: np.ndarray, old_scans: np.ndarray, assays: list[np.ndarray]
) -> TrainingRecord:
    """Return a transferred model's training record: the fingerprints by which its training rows are recognised.

    The standards (the samples that the transfer was fitted on) are added, so that they cannot later validate the model.
    Their new scans ``measured`` (rows, new bands) and ``old_scans`` (rows, used bands) are stored as *sketches*, which
    are a few random projections. ``assays`` are hashes of their ids with their lab values.
    """
    assert part.record is not None
    earlier = replace(
        part.record,
        sketches=np.vstack([part.record.sketches, sketch_spectra(old_scans)]),
        assays=np.concatenate([part.record.assays, *assays]),
    )
    moved = replace(earlier, sketches=sketch_spectra(measured), other_bands=())
    return moved.merge_with_earlier(earlier, grid.bands, grid.old.bands[grid.old.used])


def _lab_standards(part: TaskModel, new: Table, lab: pd.DataFrame) -> Standards:
    """Prepare one model's transfer standards: the ``new`` instrument's scans of samples that have lab values.

    ``lab`` has a row for each row of ``new``, and a column for each target to transfer. Too few values are refused, and
    so are values that seem to be in another unit.
    """
    grid = Regridding.from_table(part.input_check, new, paired=False)
    new, x, rows = part.input_check.prepare_table(new, grid.matching)
    values = lab.reindex(columns=list(part.model.task.targets)).to_numpy(float)[rows]
    has_value = ~np.isnan(values).all(1)
    x = x[has_value]
    rows = rows[has_value]
    values = values[has_value]
    samples = pd.factorize(group_names(new, None)[rows], sort=True)[0]
    assays = []
    for column, target in enumerate(part.model.task.targets):
        if target not in lab:
            continue
        known = ~np.isnan(values[:, column])
        _require_enough(
            len(np.unique(samples[known])), f"{new.source} has", f"with a lab value for {target!r}"
        )
        factor = lab_unit_factor(part, column, values[known, column], part(x[known])[:, column])
        if factor:
            source = new.joined.get(new.column(target), new.origin).source
            raise InputError(
                f"The values of {target!r} in {source} {describe_unit_factor(factor)}, and transfer again."
            )
        assays.append(
            assay_digests(target, None if new.ids is None else new.ids[rows[known]], values[known, column])
        )
    names = new.rows.astype(str) if new.ids is None else new.ids
    measured = new.spectra[rows][:, grid.columns]
    record = _extend_record(part, grid, measured, x[:0, part.input_check.used], assays)
    return Standards(grid, names[rows], samples, measured, values, record)


def _id_keys(table: Table) -> pd.Series:
    """Return the normalised form of each row's id, by which scans are paired, indexed by the id as written."""
    if table.ids is None:
        raise InputError(
            f"{table.source} has no column named 'id', so its scans cannot be paired. Name the column of sample "
            f"names with --id. The table has {first_few(table.facts) or 'only bands'}."
        )
    return pd.Series([name and label_key(name) for name in table.ids], table.ids, object)


def _require_enough(count: int, subject: str, kind: str) -> None:
    """Refuse an instrument transfer with fewer than five standards (samples to fit it on).

    ``subject`` and ``kind`` complete the message, as in "new.csv has" 3 samples "with a lab value".
    """
    if count < _MIN_STANDARDS:
        raise InputError(
            f"Too few standards: {subject} {count} {'sample' if count == 1 else 'samples'} {kind}. A transfer needs at "
            f"least {_MIN_STANDARDS}, and 15 are better. The command hsinet sample picks suitable samples."
        )


def training_samples(study: Study, part: TaskModel) -> Samples:
    """Return the data in ``study`` that the model ``part`` was trained on, so that it can be trained again.

    They are recognised by their targets, their bands and each band's SD. A study without them is refused.
    """
    task = part.model.task
    check = part.input_check
    for samples in study.tasks:
        found = samples.task
        same_outputs = found.targets == task.targets and found.classes == task.classes
        if same_outputs and found.bands.headers == task.bands.headers:
            std = samples.x[samples.known][:, check.used].std(0)
            varying = std > 0.02 * std.mean()  # the stored SDs of the other bands were raised to a floor
            if np.allclose(std[varying], check.domain.std[varying], rtol=1e-5, atol=0):
                return samples
    raise InputError(f"{study.table.source} does not hold the spectra that the model was trained on.")
