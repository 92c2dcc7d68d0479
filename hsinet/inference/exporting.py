"""Export a fitted model as a plain torch module or an ONNX graph, and extract a network's features."""

import builtins
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy
from io import StringIO
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from hsinet.errors import InputError
from hsinet.evaluation.study import output_columns
from hsinet.formats.bands import Bands
from hsinet.inference.corrected import CorrectedModel, unwrap_corrections
from hsinet.numerics.execution import autograd_enabled
from hsinet.solvers.model import TorchModel

INPUT = "spectra"
OUTPUT = "predictions"
OPSET = 18
# The operations whose plain float arguments are turned into float64 tensors during export.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "rdiv", "clamp")


class TrainedModel(nn.Module):
    """A fitted model as a plain torch module, from raw spectra (rows, bands) to predictions (rows, outputs).

    The predictions have the dtype of the spectra. ``hsinet.load(run).to_torch()`` returns such a module.

    Attributes:
        bands: The input's columns; ``bands.headers`` names them, and ``bands.wavelengths`` has them in nm.
        outputs: The output's columns, named as ``predict`` names them: traits, and classes' probabilities.
        networks: The trained instances of your own module, if it has any. They take standardised spectra.
    """

    columns: Tensor  # the parts' bands, one after another, as columns of the input
    order: Tensor  # the outputs, as columns of the parts' concatenated predictions
    precision: (
        Tensor  # an empty tensor that tracks the dtype of the preprocessing, which ``.float()`` changes
    )

    @autograd_enabled()
    def __init__(self, models: Sequence[TorchModel | CorrectedModel], targets: Sequence[str]) -> None:
        """Combine copies of the fitted ``models`` into one module."""
        super().__init__()
        self.parts = nn.ModuleList(map(_standalone_copy, models))
        tasks = [model.task for model in models]
        # A band is a pair of (tissue, wavelength). The input has each band once, even if several tasks use it.
        task_bands = [
            band for task in tasks for band in zip(task.bands.tissue, task.bands.wavelengths, strict=True)
        ]
        tissues = list(dict.fromkeys(tissue for tissue, _ in task_bands))
        bands = sorted(set(task_bands), key=lambda band: (tissues.index(band[0]), band[1]))
        self.bands = Bands(np.array([nm for _, nm in bands]), np.array([tissue for tissue, _ in bands]))
        self.widths = [len(task.bands) for task in tasks]
        column = {band: number for number, band in enumerate(bands)}

        # The outputs follow the order of ``targets``, which may differ from the order of the tasks.
        names = output_columns(tasks)
        output_names: list[str] = []
        target_positions: list[int] = []
        for task in tasks:
            for target in task.targets:
                target_outputs = names[target][1:] if task.classes else [target]
                output_names += target_outputs
                target_positions += [targets.index(target)] * len(target_outputs)
        order = sorted(range(len(output_names)), key=target_positions.__getitem__)
        self.outputs = [output_names[number] for number in order]
        device = models[0].device
        self.register_buffer("columns", torch.tensor([column[band] for band in task_bands], device=device))
        self.register_buffer("order", torch.tensor(order, device=device))
        self.register_buffer("precision", torch.zeros(0, dtype=torch.float64, device=device))
        self.eval()

    @property
    def networks(self) -> list[nn.Module]:
        """The trained instances of the user's own module. The list is empty for hsinet's own models."""
        return [module for part in self.parts for module in _own_modules(part)]

    def forward(self, spectra: Tensor) -> Tensor:
        """Predict (rows, outputs) from raw spectra (rows, bands). Only their shape is checked."""
        if spectra.ndim != 2 or spectra.shape[1] != len(self.bands):
            raise InputError(
                f"The model takes spectra of shape (rows, {len(self.bands)}), not {tuple(spectra.shape)}. "
                "Its .bands.headers names the columns."
            )
        x = spectra.to(self.precision.dtype)
        inputs = [x] if len(self.parts) == 1 else x[:, self.columns].split(self.widths, 1)
        predictions = torch.cat([part.forward(x)[0] for part, x in zip(self.parts, inputs, strict=True)], 1)
        return predictions[:, self.order].to(spectra.dtype if spectra.is_floating_point() else x.dtype)


@torch.no_grad()
def extract_features(model: TorchModel | CorrectedModel, spectra: Tensor) -> Tensor:
    """Return the inputs of each network's last layer for ``spectra`` (rows, bands), as (rows, features).

    The features of an ensemble's networks are concatenated. A model that is not a network is refused.
    """
    model = _standalone_copy(model)
    network: Any = unwrap_corrections(model)[0]
    layer_inputs: dict[object, Tensor] = {}
    modules = _own_modules(model)
    if modules:
        for module in modules:
            for layer in module.modules():
                if list(
                    layer.parameters(recurse=False)
                ):  # each layer overwrites the entry, so the last layer's input remains
                    layer.register_forward_pre_hook(lambda _, x, key=module: layer_inputs.update({key: x[0]}))
    elif network.iterative:
        head = network.head  # the last layer

        def record_input(weights: Any, x: Tensor) -> Tensor:
            layer_inputs[head] = x.transpose(0, 1)
            return head(weights, x)

        network.head = record_input
    else:
        raise InputError(
            "Only a network has features, which are the outputs of its last hidden layer. This model is of another "
            "kind, or is a blend of several models. Train with model=mlp."
        )
    batches = []
    for batch in spectra.split(256):
        model.forward(batch)
        batches.append(torch.cat([x.reshape(len(batch), -1) for x in layer_inputs.values()], 1))
    return torch.cat(batches)


def _standalone_copy(model: TorchModel | CorrectedModel) -> TorchModel | CorrectedModel:
    """Return a copy of a model in which each ``nn.Module`` that the user wrote has its own parameters."""
    copy = deepcopy(model)
    _own_modules(copy)  # the first call moves the stacked weights into the modules
    return copy


def _own_modules(part: Any) -> list[nn.Module]:
    """Return the trained instances of the user's module inside a model. The list is empty for other models.

    The first call moves the trained weights into those instances.
    """
    return unwrap_corrections(part)[0].own_modules()


def onnx_graph(module: nn.Module, example: Tensor) -> Any:
    """Export a module from (rows, bands) to (rows, outputs) as an ``onnx.ModelProto``, for any number of rows.

    ``example`` is the input that is traced. It must have several rows.
    """
    from unittest.mock import patch  # slow to import, and predicting does not need it

    rows = ({0: torch.export.Dim.DYNAMIC},)
    with (
        _silence_exporter(),
        torch.no_grad(),
        patch("torch.fx.config.do_not_emit_stack_traces", True, create=True),
    ):
        # len(spectra) would fix the graph's number of rows. A user's module may call it, so len itself is replaced.
        opaque = _OpaqueModule(patch("builtins.len", _symbolic_len)(lambda spectra: module(spectra)))
        program = torch.export.export(opaque, (example,), dynamic_shapes=rows, strict=False)
        exported: Any = torch.onnx.export(
            program, input_names=[INPUT], output_names=[OUTPUT], opset_version=OPSET, verbose=False
        )
    graph = exported.model_proto
    for value in (*graph.graph.input, *graph.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, which hold local file paths
    return graph


class _OpaqueModule(nn.Module):
    """A wrapper that hides a model's tensors from the exporter, so that they keep their values in tracing.

    Some models branch on their own tensors, such as on which pretreatments ``auto`` kept, or on which targets share a
    fit.
    """

    def __init__(self, predict: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.predict = predict

    def forward(self, spectra: Tensor) -> Tensor:
        with _ConstantFolding():
            return self.predict(spectra)


def _symbolic_len(sized: Any, plain: Callable[[Any], int] = builtins.len) -> int:
    """Replace ``len`` during export. The built-in returns an int, which would fix the graph's number of rows."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else plain(sized)


class _ConstantFolding(TorchFunctionMode):
    """A torch function mode for export, which evaluates operations on constants and traces only the others.

    It also rewrites operations that the exporter cannot translate, or would translate with less precision.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Evaluate ``func`` now if no argument is traced. Otherwise trace it, in a form that exports correctly."""
        kwargs = kwargs or {}
        if not any(map(_is_traced, tree_leaves((args, kwargs)))):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = (args[0], tree_map_only(Tensor, _mask_as_positions, args[1]), *args[2:])
        if func in (torch.sort, torch.argsort, Tensor.sort, Tensor.argsort):
            kwargs.pop("stable", None)  # ONNX's sort is always stable, but the exporter rejects the argument
        if args and isinstance(args[0], Tensor) and args[0].dtype == torch.float64:
            if getattr(func, "__name__", "").strip("_") in _ARITHMETIC:
                args, kwargs = tree_map_only(float, _as_double_tensor, (args, kwargs))
            func = _FLOAT64_REPLACEMENTS.get(func, func)
        return func(*args, **kwargs)


def _is_traced(value: object) -> bool:
    """Return whether a value depends on the traced input: a fake tensor, a symbolic number, or a slice of one."""
    if isinstance(value, slice):
        return any(map(_is_traced, (value.start, value.stop, value.step)))
    return isinstance(value, torch.SymInt | torch.SymFloat) or (isinstance(value, Tensor) and is_fake(value))


def _mask_as_positions(index: Tensor) -> Tensor:
    """Convert a constant 1-D boolean index to integer positions, so that the tracer knows the result's size."""
    if is_fake(index) or index.dtype != torch.bool or index.ndim != 1:
        return index
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return index.nonzero()[:, 0]


def _as_double_tensor(number: float) -> Tensor:
    """Wrap a number in a float64 tensor. The exporter would round a plain number to float32."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return torch.tensor(number, dtype=torch.float64)


def _asinh(x: Tensor) -> Tensor:
    """Compute the inverse hyperbolic sine from operations that onnxruntime supports in float64."""
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


def _average_pool(x: Tensor, step: int, ceil_mode: bool = False) -> Tensor:
    """Compute ``torch.avg_pool1d`` with windows of ``step``, from operations that onnxruntime has in float64."""
    whole = x.shape[-1] // step * step
    means = x[..., :whole].unflatten(-1, (-1, step)).mean(-1)
    if not ceil_mode or whole == x.shape[-1]:
        return means
    return torch.cat([means, x[..., whole:].mean(-1, keepdim=True)], -1)


#: Replacements for operations that onnxruntime supports only in float32.
_FLOAT64_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    Tensor.asinh: _asinh,
    torch.avg_pool1d: _average_pool,
}


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the logs, warnings and printed output of torch's exporter, which a user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)
