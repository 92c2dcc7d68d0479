"""``hsinet export``: write a saved model as an ONNX file, for programs without Python or torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hsinet.errors import InputError, first_few
from hsinet.inference.exporting import INPUT, OUTPUT, TrainedModel, onnx_graph
from hsinet.inference.predictor import Predictor
from hsinet.inference.spec import MODEL_KINDS
from hsinet.runs.loading import load
from hsinet.runs.replacing import Output

_TOLERANCE = 1e-4  # the largest difference from predict; relative to the output's size where that is above 1
# The file is checked on more spectra than it was traced on, to prove that it accepts any number of rows.
_CHECK_ROWS = 17


@dataclass(frozen=True)
class Exported:
    """The result of :func:`hsinet.export`.

    Attributes:
        path: The ONNX file.
        bands: The names of its input's columns.
        outputs: The names of its output's columns.
        difference: The largest difference between its predictions and hsinet's. None if onnxruntime is not installed.
    """

    path: Path
    bands: list[str]
    outputs: list[str]
    difference: float | None

    @property
    def summary(self) -> str:
        """Sentences on the file's input and output, and on how well it agrees with ``predict``."""
        shapes = (
            f"The file takes {INPUT!r}, float32 of shape (rows, {len(self.bands)}): "
            f"{self.bands[0]} to {self.bands[-1]}.\n"
            f"It gives {OUTPUT!r}, of shape (rows, {len(self.outputs)}): {first_few(self.outputs)}."
        )
        if self.difference is None:
            return f"{shapes}\nIt was not checked against predict, since onnxruntime is not installed."
        return f"{shapes}\nIn onnxruntime it differs from predict by {self.difference:.1e} at most."


def export(
    run: Path | str,
    out: Path | str,
    *,
    config_dir: Path | str | None = None,
    model: Callable[..., Any] | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write a saved model as an ONNX file, which maps any number of raw spectra to values or class probabilities.

    If onnxruntime is installed, the file is checked against ``predict`` before it is written.

    Args:
        run: A run folder that ``train``, ``sweep``, ``benchmark`` or ``transfer`` wrote.
        out: The file to write, such as ``model.onnx``.
        config_dir: A folder of your own Hydra configs, if the model is your own.
        model: Your own module's class, if the run was trained with ``model=`` a class in Python.
        overwrite: Whether a file at ``out`` may be replaced even if ``export`` did not write it.

    Returns:
        The file's ``.path``, and the names of its input's columns (``.bands``) and output's columns (``.outputs``).

    Example:
        >>> import hsinet
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=6, trees=4, bands=20, tissues=()).table
        >>> _ = hsinet.train(table, "lignin", group="family", overrides=["model=pls"], out="lignin")
        >>> export("lignin", "lignin.onnx").outputs
        ['lignin']
    """
    if Path(out).suffix.lower() != ".onnx":
        raise InputError(f"export writes ONNX, so --out must end in .onnx, which {out} does not.")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("export needs the onnx and onnxscript packages: pip install 'hsinet[onnx]'.")
    output = Output(out, "export", overwrite)
    predictor = load(run, config_dir, model)
    module = _to_exportable_module(predictor, run)
    spectra = _typical_spectra(predictor, module)
    try:
        graph = onnx_graph(module, torch.from_numpy(spectra[:5]))
        _add_metadata(graph, module)
        content = graph.SerializeToString()
        onnx_predictions = _in_onnxruntime(content, spectra) if find_spec("onnxruntime") else None
    except Exception as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        first_line = str(error).strip().partition("\n")[0]
        raise _export_error(run, f"{type(error).__name__}: {first_line[:300]}") from error
    difference = None
    if onnx_predictions is not None:
        with torch.no_grad():
            expected = module(torch.from_numpy(spectra).double()).numpy()
        differences = np.abs(onnx_predictions - np.vstack([expected, expected[:1]]))
        difference = float(differences.max())
        if not (differences <= _TOLERANCE * np.abs(expected).max(0).clip(1)).all():
            raise _export_error(
                run, f"in onnxruntime its predictions differ from predict's by {difference:.2g}"
            )
    with output.writing() as draft:
        draft.write_bytes(content)
    return Exported(output.path, module.bands.headers, module.outputs, difference)


def _to_exportable_module(predictor: object, run: Path | str) -> TrainedModel:
    """Return a loaded model as a plain torch module. Raise InputError for a run of ``select`` or a tree ensemble."""
    if not isinstance(predictor, Predictor):
        raise InputError(
            f"{run} is a selection, which ranks whole families, and cannot be exported. "
            "Export a model of single spectra, from train."
        )
    if any(part.settings["model"]["_target_"] == MODEL_KINDS.path("forest") for part in predictor.parts):
        raise _export_error(run, "a forest's trees do not run in torch")
    return predictor.to_torch()


def _export_error(run: Path | str, reason: str) -> InputError:
    """Return the error for a model that cannot be exported, with the ``reason`` and what to do instead."""
    return InputError(
        f"The model in {run} cannot be exported to ONNX ({reason}). "
        "Use it through hsinet predict or hsinet.load, or train another, such as model=auto or model=mlp."
    )


def _typical_spectra(predictor: Predictor, module: TrainedModel) -> np.ndarray:
    """Return simulated float32 spectra (rows, the module's bands) that vary as the training spectra did."""
    spectra = np.ones((_CHECK_ROWS, len(module.bands)), np.float32)
    for part, columns in zip(predictor.parts, module.columns.split(module.widths), strict=True):
        # Each part of the model predicts some targets from some bands. Bands that no part uses stay at 1.
        used = part.input_check.used
        spectra[:, columns.numpy()[used]] = part.input_check.simulated(_CHECK_ROWS)[:, used]
    return spectra


def _add_metadata(graph: Any, module: TrainedModel) -> None:
    """Store the wavelengths and the column names in an ONNX graph's metadata, each as a JSON list."""
    columns = {
        "wavelengths": module.bands.wavelengths.tolist(),
        "bands": module.bands.headers,
        "outputs": module.outputs,
    }
    for key, values in columns.items():
        graph.metadata_props.add(key=key, value=json.dumps(values))
    graph.producer_name = "hsinet"
    graph.producer_version = version("hsinet")


def _in_onnxruntime(content: bytes, spectra: np.ndarray) -> np.ndarray:
    """Run a serialised ONNX model on all ``spectra`` and then on the first alone. Returns (rows + 1, outputs)."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # only fatal errors
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return np.vstack([session.run(None, {INPUT: rows})[0] for rows in (spectra, spectra[:1])])
