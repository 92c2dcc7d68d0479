"""``hsinet export``: a saved model as an ONNX file, for programs without Python or torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hsinet.errors import InputError, some
from hsinet.inference.exporting import INPUT, OUTPUT, TrainedModel, onnx_graph
from hsinet.inference.predictor import Predictor
from hsinet.inference.spec import MODEL_KINDS
from hsinet.runs.loading import load
from hsinet.runs.replacing import Output

TOLERANCE = 1e-4  # of an output's size, if that is above 1
_ROWS = 17  # spectra that the file is checked on; it is traced on fewer


@dataclass(frozen=True)
class Exported:
    """An ONNX file: its input's and its output's columns, and how far it was from hsinet's own answers."""

    path: Path
    bands: list[str]
    outputs: list[str]
    difference: float | None  # the largest; None without onnxruntime

    @property
    def summary(self) -> str:
        shapes = (
            f"It takes {INPUT!r}, float32 of shape (rows, {len(self.bands)}): {self.bands[0]} to {self.bands[-1]}.\n"
            f"It gives {OUTPUT!r}, of shape (rows, {len(self.outputs)}): {some(self.outputs)}."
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
    """Write a saved model as ONNX: from spectra as measured, any number at once, to traits or probabilities.

    Args:
        run: A folder that train, sweep, benchmark or transfer wrote.
        out: The file to write, such as ``model.onnx``.
        config_dir: Your own configs, if the model is your own.
        model: The class that the run was trained with, if that was handed over in Python.
        overwrite: Replace a file at ``out`` that export did not write.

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
    module = _exportable(predictor, run)
    spectra = _typical_spectra(predictor, module)
    try:
        graph = onnx_graph(module, torch.from_numpy(spectra[:5]))
        _describe(graph, module)
        content = graph.SerializeToString()
        answers = _in_onnxruntime(content, spectra) if find_spec("onnxruntime") else None
    except Exception as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise _refusal(
            run, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        ) from error
    difference = None
    if answers is not None:
        with torch.no_grad():
            expected = module(torch.from_numpy(spectra).double()).numpy()
        gaps = np.abs(answers - np.vstack([expected, expected[:1]]))
        difference = float(gaps.max())
        if not (gaps <= TOLERANCE * np.abs(expected).max(0).clip(1)).all():
            raise _refusal(run, f"in onnxruntime its answers differ from predict's by {difference:.2g}")
    with output.writing() as draft:
        draft.write_bytes(content)
    return Exported(output.path, module.bands.headers, module.outputs, difference)


def _exportable(predictor: object, run: Path | str) -> TrainedModel:
    if not isinstance(predictor, Predictor):
        raise InputError(
            f"{run} is a selection, which ranks whole families, and cannot be exported. "
            "Export a model of single spectra, from train."
        )
    if any(part.settings["model"]["_target_"] == MODEL_KINDS.path("forest") for part in predictor.parts):
        raise _refusal(run, "a forest's trees do not run in torch")
    return predictor.to_torch()


def _refusal(run: Path | str, reason: str) -> InputError:
    return InputError(
        f"The model in {run} cannot be exported to ONNX ({reason}). "
        "Use it through hsinet predict or hsinet.load, or train another, such as model=auto or model=mlp."
    )


def _typical_spectra(predictor: Predictor, module: TrainedModel) -> np.ndarray:
    """(rows, bands) float32 that vary as the training spectra did."""
    spectra = np.ones((_ROWS, len(module.bands)), np.float32)
    for part, columns in zip(predictor.parts, module.columns.split(module.widths), strict=True):
        used = part.input_check.used
        spectra[:, columns.numpy()[used]] = part.input_check.simulated(_ROWS)[:, used]
    return spectra


def _describe(graph: Any, module: TrainedModel) -> None:
    """Name the columns in the file's metadata, each as a JSON list."""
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
    """The answers for all spectra at once, and then for the first alone."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return np.vstack([session.run(None, {INPUT: rows})[0] for rows in (spectra, spectra[:1])])
