"""The network of a saved run, as the start of another. It is read as numbers, so none of its code is needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError, some
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.formats.stored.saved_model import SavedModel, described_bands
from hsinet.formats.tables.labels import header_key
from hsinet.inference.input_check import InputCheck
from hsinet.inference.training_record import TrainingRecord, assay_digests, group_digests
from hsinet.preprocessing.pipeline import Regrid

_LEAST_COVERED = 0.5  # of the saved network's bands


@dataclass(frozen=True, eq=False)
class SavedNetwork:
    """The part of a saved run that suits a new task best."""

    run: Path
    settings: Mapping[str, Any]  # "model" and "preprocess", as stored
    task: Task
    state: Mapping[str, Tensor]
    input_check: InputCheck
    record: TrainingRecord
    grid: np.ndarray  # for ``Regrid``, from the new task's bands

    @classmethod
    def read(cls, run: Path, task: Task) -> "SavedNetwork":
        """Of a run's parts, the first that has the task's tissues and shares most targets with it."""
        saved = SavedModel.read(run)
        parts = saved.description["parts"] if saved.description["kind"] == "predictor" else []
        if not parts or not saved.under("0/model/weights.") or any("corrections" in part for part in parts):
            raise InputError(
                f"model.init_from needs a network as train or sweep saved it, such as model=mlp. {run} holds "
                "another kind of model, or one that transfer has moved."
            )
        tasks = [
            Task(described_bands(part), tuple(part["targets"]), tuple(part["classes"])) for part in parts
        ]
        tissues = [_tissue_numbers(old.bands, task.bands) for old in tasks]
        if not (suited := [index for index, numbers in enumerate(tissues) if numbers is not None]):
            raise InputError(
                f"The network in {run} takes {_spectra(tasks[0].bands)}, and {some(task.targets)} is predicted "
                f"from {_spectra(task.bands)}. Start from a run on these tissues."
            )
        index = max(suited, key=lambda index: len(set(tasks[index].targets) & set(task.targets)))
        if (record := TrainingRecord.restored(saved.under(f"{index}/record/"))) is None:
            raise InputError(
                f"{run} was saved by hsinet 0.1, which kept no record of the rows that it trained on. So they "
                "could not be kept out of this run's scores. Train it again, and start from that run."
            )
        old, arrays = tasks[index], saved.under(f"{index}/model/")
        check = InputCheck.restored(old.bands, saved.under(f"{index}/intake/"))
        mean = np.interp(np.arange(len(old.bands)), check.used, check.domain.mean)
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        grid = np.stack([old.bands.wavelengths, np.array(tissues[index]), mean])
        network = cls(run, parts[index]["settings"], old, state, check, record, grid)
        network._refuse_other_range(task.bands)
        return network

    def same_outputs(self, task: Task) -> bool:
        keys = [[header_key(name) for name in either.targets] for either in (self.task, task)]
        return keys[0] == keys[1] and self.task.classes == task.classes

    def continued(self, record: TrainingRecord, used: Bands) -> TrainingRecord:
        """The record of a model that started from this network and reads the ``used`` bands, with this one's."""
        return record.after(self.record, used, self.task.bands[self.input_check.used])

    def refuse_unsuited(self, samples: Samples, held_out: np.ndarray) -> None:
        """Refuse spectra in another unit, and ``held_out`` (rows,) that this network has learnt from."""
        regrid, known = Regrid.of(samples.task.bands, self.grid), samples.known
        x = regrid.transform(torch.tensor(samples.x[known]), {}).numpy()
        if not self.input_check.is_in_unit(x):
            self.input_check.conversion(x, "this table", None)
        if not held_out.any():
            return
        seen = np.zeros(len(known), bool)
        seen[known] = self.record.holds(x[:, self.input_check.used])
        seen |= self.record.holds_on_other_bands(samples.x, samples.task.bands) & known
        if samples.ids is not None and samples.labels is None:  # the same samples, scanned again
            for target, values in zip(samples.task.targets, samples.y.T, strict=True):
                seen |= np.isin(assay_digests(target, samples.ids, values), self.record.assays) & ~np.isnan(
                    values
                )
        what = f"{np.count_nonzero(seen & held_out):,} of the samples"
        if samples.group_names is not None:
            related = np.isin(group_digests(samples.group_names), self.record.groups) & held_out & known
            if related.any():
                seen, what = related, f"the groups {some(np.unique(samples.group_names[related]).tolist())}"
        if (seen & held_out).any():
            raise InputError(
                f"{self.run} was trained on {what}, which this run holds out, so its scores would flatter it. "
                "Leave them out of either run with --where, or hold out only others with --test. "
                "Groups that merely share their names need other names."
            )

    def _refuse_other_range(self, bands: Bands) -> None:
        nm, numbers, _ = self.grid[:, self.input_check.used]
        ends = np.array([bands.wavelengths[part][[0, -1]] for part in bands.tissues.values()])
        first, last = ends[numbers.astype(int)].T
        if np.mean((first <= nm) & (nm <= last)) < _LEAST_COVERED:
            raise InputError(
                f"The network in {self.run} reads {nm.min():g} to {nm.max():g} nm. This table, from {first.min():g} "
                f"to {last.max():g} nm, covers less than half of that. Start from a run on this range."
            )


def _tissue_numbers(old: Bands, new: Bands) -> list[int] | None:
    """For each old band, its tissue's number among the new ones. A lone spectrum stands for any other."""
    names = [name.casefold() for name in new.tissues]
    if len(old.tissues) == len(names) == 1:
        return [0] * len(old)
    if not {name.casefold() for name in old.tissues} <= set(names):
        return None
    return [names.index(name.casefold()) for name in old.tissue]


def _spectra(bands: Bands) -> str:
    return f"the spectra of {some(bands.tissues)}" if len(bands.tissues) > 1 else "one spectrum"
