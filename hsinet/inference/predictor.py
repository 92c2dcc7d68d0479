"""A fitted model as its user meets it: spectra in; values with intervals, or classes, out."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from hsinet.data.names import sample_names
from hsinet.errors import InputError, number, some
from hsinet.evaluation.conformal import LEVELS
from hsinet.evaluation.study import output_columns
from hsinet.formats.bands import Bands
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.labels import header_key
from hsinet.inference.corrected import Corrected, unwrapped
from hsinet.inference.input_check import BandMatching, Conversion, InputCheck, interpolation, unreadable_rows
from hsinet.inference.training_record import TrainingRecord
from hsinet.numerics.execution import as_tensor
from hsinet.parallel.machine import in_threads

if TYPE_CHECKING:
    from hsinet.inference.exporting import TrainedModel
    from hsinet.solvers.model import TorchModel

_CHUNK_FLOATS = 2**21
_USUAL_ERROR = 0.25  # of a probability, or as a share of the SD of a trait
_VERY_FAR = 100  # a distance that noise like that of the training spectra does not reach


@dataclass(frozen=True, eq=False)
class TaskModel:
    """The refitted model of one task."""

    settings: Mapping[str, Any]  # its "model" and "preprocess" configs
    model: "TorchModel | Corrected"
    input_check: InputCheck
    margins: np.ndarray  # (numeric targets, levels) the intervals' half-widths
    record: TrainingRecord | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Matched spectra (rows, bands) to (rows, outputs)."""
        return self.model.predict(as_tensor(x, self.model.device).double())[0].cpu().numpy()

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """The same for any number of rows, a piece at a time."""
        is_tall = len(x) > 20 * x.shape[1]
        if is_tall and self.model.device.type == "cpu" and (linear := self.model.linear()):
            return x @ linear[0].numpy() + linear[1].numpy()  # one pass, and no copy of the spectra
        return np.vstack([self(piece) for piece in _pieces(x)])

    def matching(self, given: Bands, source: str) -> BandMatching:
        """Match the bands, and refuse a grid so coarse that resampling would itself spoil the predictions."""
        check = self.input_check
        matching = check.matching(given, source)
        used = check.bands[check.used]
        read = len(matching.bands_read)
        if read >= 0.9 * len(used) or not len(check.domain.variances):
            return matching
        typical = np.zeros((2 * len(check.domain.variances), len(check.bands)))
        typical[:, check.used] = check.domain.typical()
        coarse = typical.copy()
        for tissue in used.tissues.values():
            columns = check.used[tissue]
            nm = used.wavelengths[tissue]
            sources = matching.rows[np.isin(matching.columns, columns)]
            grid = np.unique(given.wavelengths[sources].clip(nm[0], nm[-1]))
            on_grid = np.array([np.interp(grid, nm, spectrum) for spectrum in typical[:, columns]])
            coarse[:, columns] = interpolation(grid, nm, source).apply(on_grid)
        answers = self(typical)
        shift = np.sqrt(np.mean(np.square(self(coarse) - answers), 0))
        if (shift > self._usual_error(answers) + 1e-12).any():
            raise InputError(
                f"{source} has {read} bands where the model learnt from {len(used)}. The detail that is lost "
                "would shift the predictions by more than their usual error. Train on spectra of this resolution, "
                "or move the model to this instrument with hsinet transfer."
            )
        return matching

    def _usual_error(self, answers: np.ndarray) -> np.ndarray | float:
        """For each output. A checkpoint has no intervals, so a share of the SD of its ``answers`` stands in."""
        if self.model.task.classes:
            return _USUAL_ERROR
        margins = self.margins[:, np.searchsorted(LEVELS, 0.68)]
        return np.where(np.isnan(margins), _USUAL_ERROR * answers.std(0), margins)


@dataclass(frozen=True, eq=False)
class Predictor:
    """A fitted model for all of a run's targets, as ``hsinet.load`` and a run's ``.model`` give it."""

    parts: Sequence[TaskModel]
    targets: Sequence[str]  # in the user's order
    scan_method: ScanMethod | None = None  # how its training table was extracted

    def __repr__(self) -> str:
        return f"Predictor({self.parts[0].settings['model']['name']} for {some(self.targets)})"

    @property
    def tissues(self) -> list[str]:
        return list(
            dict.fromkeys(name for part in self.parts for name in part.input_check.bands.tissues if name)
        )

    def targets_named(self, names: Sequence[str]) -> list[str]:
        """These targets as the model spells them, each once. Case and spaces are forgiven."""
        spelling = {header_key(name): name for name in self.targets} | {name: name for name in self.targets}
        for name in names:
            if name not in spelling and header_key(name) not in spelling:
                raise InputError(
                    f"The model does not predict {name!r}. Its targets are {some(self.targets)}. "
                    "Name one of those, or train a model for it."
                )
        return list(dict.fromkeys(spelling.get(name) or spelling[header_key(name)] for name in names))

    def to(self, device: torch.device | str) -> "Predictor":
        """A copy that computes on ``device``, such as ``"cuda"``. Its inputs and results stay on the CPU."""
        parts = []
        for part in self.parts:
            model = deepcopy(part.model).to(device)
            # A Lightning module inside another would keep its old ``device``.
            if isinstance(model, Corrected):
                unwrapped(model)[0].to(device)
            parts.append(replace(part, model=model))
        return replace(self, parts=parts)

    def predict(self, table: Table | pd.DataFrame | Path | str, level: float = 0.9) -> pd.DataFrame:
        """A row per row: ``id``, each target with its interval or probabilities, ``outside`` and ``distance``.

        Args:
            table: Spectra, as a file or a DataFrame. Their bands are matched to the model's by wavelength.
            level: The share of new values that the intervals are to cover.
        """
        level = number("The intervals' level", level, least=0.5, below=1)
        table = self._read(table)
        by_target = {}
        distance = np.full(len(table), np.nan)
        names = output_columns([part.model.task for part in self.parts])
        for part in self.parts:
            outputs, from_part = _predict(part, table)
            task = part.model.task
            empty = np.isnan(outputs[:, 0])
            distance = np.fmax(distance, from_part)
            if np.isnan(part.margins).any():
                table.note("A checkpoint has no held-out errors, so there are no intervals.")
            for column, target in enumerate(task.targets):
                if task.classes:
                    best = np.array(task.classes, object)[outputs.argmax(1)]
                    values = [np.where(empty, None, best), *outputs.T]
                else:
                    value = outputs[:, column]
                    margin = np.interp(level, LEVELS, part.margins[column])
                    values = [value, value - margin, value + margin]
                by_target[target] = zip(names[target], values, strict=True)
        if np.isnan(distance).all():
            raise InputError(f"{table.source}: no row has the spectra that the model needs.")
        columns = [
            ("id", pd.array(_ids(table), "str")),
            *(column for target in self.targets for column in by_target[target]),
            ("outside", ~(distance <= 1)),
            ("spectral_distance" if "distance" in self.targets else "distance", distance),
        ]
        return pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)

    def to_torch(self) -> "TrainedModel":
        """A trained copy as a plain ``nn.Module``, from spectra as measured (rows, bands) to (rows, outputs).

        Its ``bands`` and ``outputs`` name the columns. Unlike :meth:`predict`, it takes the spectra unchecked.
        """
        from hsinet.inference.exporting import TrainedModel

        return TrainedModel([part.model for part in self.parts], self.targets)

    def embed(self, table: Table | pd.DataFrame | Path | str) -> pd.DataFrame:
        """A network's features, which are what its last layer is given: a row per row, indexed by id.

        The networks of an ensemble, and those of several tasks, stand side by side.

        Args:
            table: Spectra, as for :meth:`predict`. A row that lacks its spectrum gets NaN.
        """
        from hsinet.inference.exporting import features

        table = self._read(table)
        frames = []
        for part in self.parts:
            x, rows = part.input_check.admit(table, part.matching(table.bands, table.source))
            spectra = as_tensor(x if len(x) else np.zeros((1, x.shape[1])), part.model.device).double()
            values = features(part.model, spectra)[: len(x)].cpu().numpy()
            frames.append(pd.DataFrame(values, rows).reindex(range(len(table))))
        joined = pd.concat(frames, axis=1, ignore_index=True).add_prefix("feature_")
        return joined.set_axis(pd.Index(_ids(table), name="id"))

    def _read(self, table: Table | pd.DataFrame | Path | str) -> Table:
        table = table if isinstance(table, Table) else read_table(table, copy=False)
        if not len(table.bands):
            table.require_spectra()
        if len(self.tissues) > 1 and "" in table.bands.tissues:
            raise InputError(
                f"The model needs the spectra of {some(self.tissues)}, named like {self.tissues[0]}_1069.5. "
                f"{table.source} has one without a tissue's name."
            )
        return table

    def coefficients(self) -> pd.DataFrame:
        """A linear model as a table: a row for the intercept and each band as measured, a column per target."""
        frames = []
        for part in self.parts:
            if (linear := part.model.linear()) is None:
                raise InputError("Only a regression that is linear in the raw spectra has coefficients.")
            values = np.vstack([linear[1].cpu().numpy(), linear[0].cpu().numpy()])
            frames.append(
                pd.DataFrame(values, ["intercept", *part.input_check.bands.headers], part.model.task.targets)
            )
        return pd.concat(frames, axis=1).fillna(0)[list(self.targets)].rename_axis("band")

    def for_pixels(
        self, bands: Bands, sample: np.ndarray, tissue: str | None = None, quantity: str = "relative"
    ) -> "PixelModel":
        """The model for a cube's pixels.

        Args:
            bands: The cube's.
            sample: (pixels, bands) some of its pixels, whose unit is checked.
            tissue: Only the targets that are predicted from this tissue.
            quantity: What the pixels are. ``"reflectance"`` is converted to the model's unit.
        """
        parts = [part for part in self.parts if tissue is None or tissue in part.input_check.bands.tissues]
        if not parts or any(len(part.input_check.bands.tissues) > 1 for part in parts):
            raise InputError(
                "A pixel has one spectrum, so a model of several tissues together cannot draw a map."
            )
        matchings = [part.matching(bands, "the cube") for part in parts]
        conversion = None
        for part, matching in zip(parts, matchings, strict=True):
            x = matching.apply(sample)
            x = x[np.isfinite(x).all(1)]
            if len(x) and not part.input_check.is_in_unit(mean := x.mean(0, float, keepdims=True)):
                conversion = part.input_check.conversion(mean, "the cube", quantity) or conversion
        return PixelModel(parts, matchings, conversion)


@dataclass(frozen=True, eq=False)
class PixelModel:
    """A model from pixels (pixels, bands) to layers (pixels, layers): one per numeric target or class."""

    parts: Sequence[TaskModel]
    matchings: Sequence[BandMatching]
    conversion: Conversion | None = None

    def converted(self, values: np.ndarray) -> np.ndarray:
        """The cube's values in the model's unit."""
        return self.conversion.function(values) if self.conversion else values

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        return {task.targets[0]: task.classes for part in self.parts if (task := part.model.task).classes}

    @property
    def names(self) -> list[str]:
        tasks = [part.model.task for part in self.parts]
        return [name for task in tasks for name in [f"p_{label}" for label in task.classes] or task.targets]

    @cached_property
    def linear(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """Each part's weights (used bands, outputs) and intercepts, if all the layers are linear in the pixels."""
        if self.conversion and not self.conversion.is_linear:
            return None
        found = []
        for part in self.parts:
            if (linear := part.model.linear()) is None:
                return None
            found.append((linear[0].cpu().numpy()[part.input_check.used], linear[1].cpu().numpy()))
        return found

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """The layers for pixels that are in the model's unit."""
        pairs = zip(self.parts, self.matchings, strict=True)
        return np.hstack([part(matching.apply(pixels)) for part, matching in pairs])


def _pieces(x: np.ndarray) -> list[np.ndarray]:
    return np.array_split(x, min(len(x), x.size // _CHUNK_FLOATS + 1))


def _ids(table: Table) -> np.ndarray:
    names = sample_names(table)
    return table.rows.astype(str) if names is None else names


def _predict(part: TaskModel, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Outputs and distances for every row. A row without the spectra that this part needs gets NaN."""
    matching = part.matching(table.bands, table.source)
    x, rows = part.input_check.admit(table, matching)
    outputs = np.full((len(table), part.model.task.outputs), np.nan)
    distance = np.full(len(table), np.nan)
    if len(x):
        with in_threads(part.input_check.distance, _pieces(x)) as distances:
            outputs[rows] = part.outputs(x)
            distance[rows] = np.concatenate(list(distances))
    outputs[unreadable_rows(table, np.flatnonzero(distance > _VERY_FAR), matching)] = np.nan
    return outputs, distance
