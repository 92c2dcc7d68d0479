"""A fitted model for other programs: as a plain torch module, as features, or as an ONNX graph."""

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
from hsinet.inference.corrected import Corrected, unwrapped
from hsinet.numerics.execution import ordinary_autograd
from hsinet.solvers.model import TorchModel

INPUT = "spectra"
OUTPUT = "predictions"
OPSET = 18
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "rdiv", "clamp")


class TrainedModel(nn.Module):
    """Spectra as measured (rows, bands) to answers (rows, outputs), in the spectra's dtype.

    Attributes:
        bands: The input's columns; ``bands.headers`` names them, and ``bands.wavelengths`` has them in nm.
        outputs: The output's columns, named as ``predict`` names them: traits, and classes' probabilities.
        networks: The trained instances of your own module, if it has any. They take standardised spectra.
    """

    columns: Tensor  # the parts' bands, one after another, as columns of the input
    order: Tensor  # the outputs, as columns of the parts' answers
    precision: Tensor  # empty; has the dtype of the preprocessing, and so follows ``.float()``

    @ordinary_autograd()
    def __init__(self, models: Sequence[TorchModel | Corrected], targets: Sequence[str]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(map(_plain_copy, models))
        tasks = [model.task for model in models]
        read = [
            band for task in tasks for band in zip(task.bands.tissue, task.bands.wavelengths, strict=True)
        ]
        tissues = list(dict.fromkeys(tissue for tissue, _ in read))
        bands = sorted(set(read), key=lambda band: (tissues.index(band[0]), band[1]))
        self.bands = Bands(np.array([nm for _, nm in bands]), np.array([tissue for tissue, _ in bands]))
        self.widths = [len(task.bands) for task in tasks]
        column = {band: number for number, band in enumerate(bands)}
        names = output_columns(tasks)
        answers = [
            (targets.index(target), name)
            for task in tasks
            for target in task.targets
            for name in (names[target][1:] if task.classes else [target])
        ]
        order = sorted(range(len(answers)), key=lambda number: answers[number][0])
        self.outputs = [answers[number][1] for number in order]
        device = models[0].device
        self.register_buffer("columns", torch.tensor([column[band] for band in read], device=device))
        self.register_buffer("order", torch.tensor(order, device=device))
        self.register_buffer("precision", torch.zeros(0, dtype=torch.float64, device=device))
        self.eval()

    @property
    def networks(self) -> list[nn.Module]:
        return [module for part in self.parts for module in _own_modules(part)]

    def forward(self, spectra: Tensor) -> Tensor:
        if spectra.ndim != 2 or spectra.shape[1] != len(self.bands):
            raise InputError(
                f"The model takes spectra of shape (rows, {len(self.bands)}), not {tuple(spectra.shape)}. "
                "Its .bands.headers names the columns."
            )
        x = spectra.to(self.precision.dtype)
        inputs = [x] if len(self.parts) == 1 else x[:, self.columns].split(self.widths, 1)
        answers = torch.cat([part.forward(x)[0] for part, x in zip(self.parts, inputs, strict=True)], 1)
        return answers[:, self.order].to(spectra.dtype if spectra.is_floating_point() else x.dtype)


@torch.no_grad()
def features(model: TorchModel | Corrected, spectra: Tensor) -> Tensor:
    """What the last layers of a model's networks are given, side by side: (rows, features)."""
    model = _plain_copy(model)
    network: Any = unwrapped(model)[0]
    given: dict[object, Tensor] = {}
    if modules := _own_modules(model):
        for module in modules:
            for layer in module.modules():
                if list(layer.parameters(recurse=False)):  # the one that is called last leaves its input
                    layer.register_forward_pre_hook(lambda _, x, key=module: given.update({key: x[0]}))
    elif network.iterative:
        head = network.head

        def noting(weights: Any, x: Tensor) -> Tensor:
            given[head] = x.transpose(0, 1)
            return head(weights, x)

        network.head = noting
    else:
        raise InputError("Only a network has features, and no blend does. Train one, such as model=mlp.")
    pieces = []
    for piece in spectra.split(256):
        model.forward(piece)
        pieces.append(torch.cat([x.reshape(len(piece), -1) for x in given.values()], 1))
    return torch.cat(pieces)


def _plain_copy(model: TorchModel | Corrected) -> TorchModel | Corrected:
    """A copy in which a user's modules hold their own parameters, rather than the pack."""
    copy = deepcopy(model)
    _own_modules(copy)
    return copy


def _own_modules(part: Any) -> list[nn.Module]:
    return unwrapped(part)[0].own_modules()


def onnx_graph(module: nn.Module, example: Tensor) -> Any:
    """The ``onnx.ModelProto`` of a module from (rows, bands) to (rows, outputs). ``example`` has several rows."""
    from unittest.mock import patch  # slow to import, and predicting does not need it

    rows = ({0: torch.export.Dim.DYNAMIC},)
    with _quiet(), torch.no_grad(), patch("torch.fx.config.do_not_emit_stack_traces", True, create=True):
        # A user's module may call len(spectra) too, and torch has no public way to keep that count variable.
        fixed = _Fixed(patch("builtins.len", _length)(lambda spectra: module(spectra)))
        program = torch.export.export(fixed, (example,), dynamic_shapes=rows, strict=False)
        exported: Any = torch.onnx.export(
            program, input_names=[INPUT], output_names=[OUTPUT], opset_version=OPSET, verbose=False
        )
    graph = exported.model_proto
    for value in (*graph.graph.input, *graph.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return graph


class _Fixed(nn.Module):
    """A module whose tensors the exporter does not see, so that they keep their values while it traces.

    Models read such values as they go: which views ``auto`` kept, or which targets share a fit.
    """

    def __init__(self, answer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.answer = answer

    def forward(self, spectra: Tensor) -> Tensor:
        with _Folding():
            return self.answer(spectra)


def _length(sized: Any, plain: Callable[[Any], int] = builtins.len) -> int:
    """Python's own ``len`` must give an int, which would fix the count of rows in the graph."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else plain(sized)


class _Folding(TorchFunctionMode):
    """Computes at once whatever does not depend on the spectra, and leaves the rest to be traced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(_is_traced, tree_leaves((args, kwargs)))):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = (args[0], tree_map_only(Tensor, _mask_as_positions, args[1]), *args[2:])
        if func in (torch.sort, torch.argsort, Tensor.sort, Tensor.argsort):
            kwargs.pop("stable", None)  # ONNX's sort always is, but the exporter refuses the word
        if args and isinstance(args[0], Tensor) and args[0].dtype == torch.float64:
            if getattr(func, "__name__", "").strip("_") in _ARITHMETIC:
                args, kwargs = tree_map_only(float, _as_double_tensor, (args, kwargs))
            func = _IN_DOUBLE.get(func, func)
        return func(*args, **kwargs)


def _is_traced(value: object) -> bool:
    if isinstance(value, slice):
        return any(map(_is_traced, (value.start, value.stop, value.step)))
    return isinstance(value, torch.SymInt | torch.SymFloat) or (isinstance(value, Tensor) and is_fake(value))


def _mask_as_positions(index: Tensor) -> Tensor:
    """A fixed mask as its positions, so that the tracer knows how many it picks."""
    if is_fake(index) or index.dtype != torch.bool or index.ndim != 1:
        return index
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return index.nonzero()[:, 0]


def _as_double_tensor(number: float) -> Tensor:
    """The exporter would round a plain number to float32, which a kernel's large weights magnify."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return torch.tensor(number, dtype=torch.float64)


def _asinh(x: Tensor) -> Tensor:
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


def _average_pool(x: Tensor, step: int, ceil_mode: bool = False) -> Tensor:
    whole = x.shape[-1] // step * step
    means = x[..., :whole].unflatten(-1, (-1, step)).mean(-1)
    if not ceil_mode or whole == x.shape[-1]:
        return means
    return torch.cat([means, x[..., whole:].mean(-1, keepdim=True)], -1)


#: What onnxruntime has only in float32, in terms of what it has in float64.
_IN_DOUBLE: dict[Any, Callable[..., Tensor]] = {Tensor.asinh: _asinh, torch.avg_pool1d: _average_pool}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs, warns and prints about its own workings."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)
