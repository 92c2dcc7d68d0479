"""A fitted model ready for use: it takes raw spectra, and returns values with prediction intervals, or classes."""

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
from hsinet.errors import InputError, check_number, first_few
from hsinet.evaluation.conformal import COVERAGE_LEVELS
from hsinet.evaluation.study import output_columns
from hsinet.formats.bands import Bands
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.labels import header_key
from hsinet.inference.corrected import CorrectedModel, unwrap_corrections
from hsinet.inference.input_check import (
    BandMatching,
    Conversion,
    InputCheck,
    interpolate_bands,
    rows_with_impossible_readings,
)
from hsinet.inference.training_record import TrainingRecord
from hsinet.numerics.execution import as_tensor
from hsinet.parallel.machine import map_in_threads

if TYPE_CHECKING:
    from hsinet.inference.exporting import TrainedModel
    from hsinet.solvers.model import TorchModel

_CHUNK_FLOATS = 2**21  # values of spectra that are predicted at once, to bound the memory
# The prediction error that is assumed where none is known: as a class probability, or as a share of a trait's SD.
_ASSUMED_ERROR = 0.25
_EXTREME_DISTANCE = 100  # only spectra this far outside the domain are searched for impossible readings


@dataclass(frozen=True, eq=False)
class TaskModel:
    """The fitted model for one task: a set of numeric targets, or one target with classes.

    It comes with its check of new spectra, its prediction intervals, and what is needed to recognise its training rows.
    """

    settings: Mapping[str, Any]  # its "model" and "preprocess" configs
    model: "TorchModel | CorrectedModel"
    input_check: InputCheck
    margins: np.ndarray  # (numeric targets, levels) the intervals' half-widths
    record: TrainingRecord | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Predict (rows, outputs) from spectra (rows, bands) that are in the model's bands and unit."""
        return self.model.predict(as_tensor(x, self.model.device).double())[0].cpu().numpy()

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """Predict (rows, outputs) from any number of spectra in the model's bands and unit, with bounded memory."""
        # For many rows, a linear model is applied as one matrix product.
        has_many_rows = len(x) > 20 * x.shape[1]
        linear = self.model.linear() if has_many_rows and self.model.device.type == "cpu" else None
        if linear:
            coefficients, intercept = linear
            return x @ coefficients.numpy() + intercept.numpy()  # one pass, and no copy of the spectra
        return np.vstack([self(chunk) for chunk in _row_chunks(x)])

    def matching(self, given: Bands, source: str) -> BandMatching:
        """Return the map from the ``given`` bands to the model's bands.

        Raises:
            InputError: The given bands do not cover the model's, or are so far apart that interpolation would
                change the predictions by more than their usual error. ``source`` names the spectra in the message.
        """
        check = self.input_check
        matching = check.matching(given, source)
        used = check.bands[check.used]
        bands_read = len(matching.bands_read)
        # The resolution is tested only if the given bands are over 10% fewer than the model's.
        if bands_read >= 0.9 * len(used) or not len(check.domain.variances):
            return matching
        # Resample typical training spectra to the coarse bands and back, and see how far their predictions move.
        typical = np.zeros((2 * len(check.domain.variances), len(check.bands)))
        typical[:, check.used] = check.domain.typical_spectra()
        coarse = typical.copy()
        for tissue in used.tissues.values():
            columns = check.used[tissue]
            nm = used.wavelengths[tissue]
            sources = matching.rows[np.isin(matching.columns, columns)]
            grid = np.unique(given.wavelengths[sources].clip(nm[0], nm[-1]))
            on_grid = np.array([np.interp(grid, nm, spectrum) for spectrum in typical[:, columns]])
            coarse[:, columns] = interpolate_bands(grid, nm, source).apply(on_grid)
        predictions = self(typical)
        shift = np.sqrt(np.mean(np.square(self(coarse) - predictions), 0))
        if (shift > self._typical_error(predictions) + 1e-12).any():
            raise InputError(
                f"{source} has {bands_read} bands where the model learnt from {len(used)}. The detail that is lost "
                "would shift the predictions by more than their usual error. Train on spectra of this resolution, "
                "or move the model to this instrument with hsinet transfer."
            )
        return matching

    def _typical_error(self, predictions: np.ndarray) -> np.ndarray | float:
        """Return each output's typical prediction error: the half-width of its 68% interval.

        A model from a checkpoint has no intervals, so its error is taken as a quarter of the SD of ``predictions``
        (rows, outputs). Class probabilities get a fixed value.
        """
        if self.model.task.classes:
            return _ASSUMED_ERROR
        margins = self.margins[:, np.searchsorted(COVERAGE_LEVELS, 0.68)]
        return np.where(np.isnan(margins), _ASSUMED_ERROR * predictions.std(0), margins)


@dataclass(frozen=True, eq=False)
class Predictor:
    """A fitted model for all of a run's targets. ``hsinet.load`` and a run's ``.model`` return one.

    Attributes:
        parts: One fitted model for each task. A task is a set of numeric targets, or one target with classes.
        targets: The names of all targets, in the order in which the user gave them.
        scan_method: The settings with which the training table was extracted from scans, if it was.
    """

    parts: Sequence[TaskModel]
    targets: Sequence[str]
    scan_method: ScanMethod | None = None

    def __repr__(self) -> str:
        return f"Predictor({self.parts[0].settings['model']['name']} for {first_few(self.targets)})"

    @property
    def tissues(self) -> list[str]:
        """The names of the tissues whose spectra the model needs. It is empty if the spectrum has no name."""
        return list(
            dict.fromkeys(name for part in self.parts for name in part.input_check.bands.tissues if name)
        )

    def resolve_targets(self, names: Sequence[str]) -> list[str]:
        """Return the model's own spelling of the named targets, without repeats. Case and spaces are ignored."""
        spelling = {header_key(name): name for name in self.targets} | {name: name for name in self.targets}
        for name in names:
            if name not in spelling and header_key(name) not in spelling:
                raise InputError(
                    f"The model does not predict {name!r}. Its targets are {first_few(self.targets)}. "
                    "Name one of those, or train a model for it."
                )
        return list(dict.fromkeys(spelling.get(name) or spelling[header_key(name)] for name in names))

    def to(self, device: torch.device | str) -> "Predictor":
        """Return a copy that computes on ``device``, such as ``"cuda"``. Its inputs and results stay on the CPU."""
        parts = []
        for part in self.parts:
            model = deepcopy(part.model).to(device)
            # A Lightning module inside another would keep its old ``device``.
            if isinstance(model, CorrectedModel):
                unwrap_corrections(model)[0].to(device)
            parts.append(replace(part, model=model))
        return replace(self, parts=parts)

    def predict(self, table: Table | pd.DataFrame | Path | str, level: float = 0.9) -> pd.DataFrame:
        """Predict all targets for each row of a table of spectra.

        Args:
            table: Spectra, as a file or a DataFrame. Their bands are matched to the model's by wavelength.
            level: The share of new values that the prediction intervals should cover.

        Returns:
            A row for each row of ``table``. The columns are ``id``; each target with its interval or its class
                probabilities; ``outside``, which marks spectra unlike the training spectra; and their ``distance``,
                which is above 1 for those. A row without the spectrum that a target needs gets NaN for it.
        """
        level = check_number("The intervals' level", level, least=0.5, below=1)
        table = self._read_spectra(table)
        by_target = {}
        distance = np.full(len(table), np.nan)
        names = output_columns([part.model.task for part in self.parts])
        for part in self.parts:
            outputs, task_distance = _predict_task(part, table)
            task = part.model.task
            empty = np.isnan(outputs[:, 0])
            distance = np.fmax(distance, task_distance)
            if np.isnan(part.margins).any():
                table.note(
                    "The model is from a checkpoint, which has no held-out errors, so there are no intervals."
                )
            for column, target in enumerate(task.targets):
                if task.classes:
                    best = np.array(task.classes, object)[outputs.argmax(1)]
                    values = [np.where(empty, None, best), *outputs.T]
                else:
                    value = outputs[:, column]
                    margin = np.interp(level, COVERAGE_LEVELS, part.margins[column])
                    values = [value, value - margin, value + margin]
                by_target[target] = zip(names[target], values, strict=True)
        if np.isnan(distance).all():
            raise InputError(f"{table.source}: no row has the spectra that the model needs.")
        columns = [
            ("id", pd.array(_row_ids(table), "str")),
            *(column for target in self.targets for column in by_target[target]),
            ("outside", ~(distance <= 1)),
            ("spectral_distance" if "distance" in self.targets else "distance", distance),
        ]
        return pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)

    def to_torch(self) -> "TrainedModel":
        """Return a copy of the model as a plain ``nn.Module``, from raw spectra (rows, bands) to (rows, outputs).

        The module's ``bands`` and ``outputs`` name the columns. Unlike :meth:`predict`, it does not check the spectra's
        bands or unit.
        """
        from hsinet.inference.exporting import TrainedModel

        return TrainedModel([part.model for part in self.parts], self.targets)

    def embed(self, table: Table | pd.DataFrame | Path | str) -> pd.DataFrame:
        """Return a network's features for each spectrum: the values that its last layer receives.

        Args:
            table: Spectra, as a file or a DataFrame. Their bands are matched to the model's by wavelength.

        Returns:
            A row for each row of ``table``, indexed by id. The features of an ensemble's networks, and of the
                networks for different targets, are concatenated. A row without a spectrum gets NaN.
        """
        from hsinet.inference.exporting import extract_features

        table = self._read_spectra(table)
        frames = []
        for part in self.parts:
            x, rows = part.input_check.prepare_spectra(table, part.matching(table.bands, table.source))
            spectra = as_tensor(x if len(x) else np.zeros((1, x.shape[1])), part.model.device).double()
            values = extract_features(part.model, spectra)[: len(x)].cpu().numpy()
            frames.append(pd.DataFrame(values, rows).reindex(range(len(table))))
        joined = pd.concat(frames, axis=1, ignore_index=True).add_prefix("feature_")
        return joined.set_axis(pd.Index(_row_ids(table), name="id"))

    def _read_spectra(self, table: Table | pd.DataFrame | Path | str) -> Table:
        """Read a table, and refuse it if it has no bands, or does not name the tissues that the model needs."""
        table = table if isinstance(table, Table) else read_table(table, copy=False)
        if not len(table.bands):
            table.require_spectra()
        if len(self.tissues) > 1 and "" in table.bands.tissues:
            raise InputError(
                f"The model needs the spectra of {first_few(self.tissues)}, named like {self.tissues[0]}_1069.5. "
                f"{table.source} has one without a tissue's name."
            )
        return table

    def coefficients(self) -> pd.DataFrame:
        """Return a linear model's coefficients for raw spectra. A nonlinear model is refused.

        The table has a row for the intercept, a row for each band, and a column for each target.
        """
        frames = []
        for part in self.parts:
            linear = part.model.linear()
            if linear is None:
                raise InputError("Only a regression that is linear in the raw spectra has coefficients.")
            coefficients, intercept = linear
            values = np.vstack([intercept.cpu().numpy(), coefficients.cpu().numpy()])
            frames.append(
                pd.DataFrame(values, ["intercept", *part.input_check.bands.headers], part.model.task.targets)
            )
        return pd.concat(frames, axis=1).fillna(0)[list(self.targets)].rename_axis("band")

    def for_pixels(
        self, bands: Bands, sample: np.ndarray, tissue: str | None = None, quantity: str = "relative"
    ) -> "PixelModel":
        """Return a model that predicts from each pixel of a cube, to draw maps.

        Args:
            bands: The cube's bands.
            sample: (pixels, bands) some of the cube's pixels, from which its unit is checked.
            tissue: If given, only the targets that are predicted from this tissue are kept.
            quantity: What the pixels measure. If it is ``"reflectance"``, they are converted to the model's unit.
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
            if not len(x):
                continue
            mean = x.mean(0, float, keepdims=True)
            if not part.input_check.is_in_unit(mean):
                conversion = part.input_check.conversion(mean, "the cube", quantity) or conversion
        return PixelModel(parts, matchings, conversion)


@dataclass(frozen=True, eq=False)
class PixelModel:
    """A fitted model for a cube's pixels. Each output is a layer of a map: a numeric target or a class probability."""

    parts: Sequence[TaskModel]
    matchings: Sequence[BandMatching]
    conversion: Conversion | None = None

    def converted(self, values: np.ndarray) -> np.ndarray:
        """Convert the cube's values to the unit of the model's training spectra."""
        return self.conversion.function(values) if self.conversion else values

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        """The class names of each target that has classes."""
        tasks = [part.model.task for part in self.parts]
        return {task.targets[0]: task.classes for task in tasks if task.classes}

    @property
    def names(self) -> list[str]:
        """The names of the map's layers: each numeric target's name, and ``p_CLASS`` for each class."""
        names: list[str] = []
        for part in self.parts:
            task = part.model.task
            names += [f"p_{label}" for label in task.classes] or task.targets
        return names

    @cached_property
    def linear(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """The coefficients (used bands, outputs) and intercepts of each fitted model, or None if any is nonlinear."""
        if self.conversion and not self.conversion.is_linear:
            return None
        by_task = []
        for part in self.parts:
            linear = part.model.linear()
            if linear is None:
                return None
            coefficients, intercept = linear
            by_task.append((coefficients.cpu().numpy()[part.input_check.used], intercept.cpu().numpy()))
        return by_task

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Predict (pixels, map layers) from pixels (pixels, cube's bands) that are already in the model's unit."""
        pairs = zip(self.parts, self.matchings, strict=True)
        return np.hstack([part(matching.apply(pixels)) for part, matching in pairs])


def _row_chunks(x: np.ndarray) -> list[np.ndarray]:
    """Split spectra (rows, bands) into chunks of rows that are small enough to predict at once."""
    return np.array_split(x, min(len(x), x.size // _CHUNK_FLOATS + 1))


def _row_ids(table: Table) -> np.ndarray:
    """Return each row's sample name, or its row number as text if the table has no names."""
    names = sample_names(table)
    return table.rows.astype(str) if names is None else names


def _predict_task(part: TaskModel, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Apply one fitted model to a table, and return its outputs and each row's distance from the training spectra.

    The shapes are (rows, outputs) and (rows,). A row that lacks the needed spectrum gets NaN in both. A row with
    impossible readings gets NaN outputs. Both cases add a note to the table.
    """
    matching = part.matching(table.bands, table.source)
    x, rows = part.input_check.prepare_spectra(table, matching)
    outputs = np.full((len(table), part.model.task.outputs), np.nan)
    distance = np.full(len(table), np.nan)
    if len(x):
        with map_in_threads(part.input_check.distance, _row_chunks(x)) as distances:
            outputs[rows] = part.outputs(x)
            distance[rows] = np.concatenate(list(distances))
    outputs[rows_with_impossible_readings(table, np.flatnonzero(distance > _EXTREME_DISTANCE), matching)] = (
        np.nan
    )
    return outputs, distance
