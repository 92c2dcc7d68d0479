"""A trained module as an ONNX graph for any count of rows, traced from the model's own ``forward``."""

import builtins
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

INPUT, OUTPUT = "spectra", "predictions"
OPSET = 18
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "rdiv", "clamp")


def onnx_graph(module: nn.Module, example: Tensor) -> Any:
    """The ``onnx.ModelProto`` of a module from (rows, bands) to (rows, outputs). ``example`` has several rows."""
    rows = ({0: torch.export.Dim.DYNAMIC},)
    with _quiet(), torch.no_grad(), patch("torch.fx.config.do_not_emit_stack_traces", True, create=True):
        program = torch.export.export(_Fixed(module), (example,), dynamic_shapes=rows, strict=False)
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

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.answer: Callable[[Tensor], Tensor] = lambda spectra: module(spectra)

    def forward(self, spectra: Tensor) -> Tensor:
        with _Folding(), patch("builtins.len", _length):
            return self.answer(spectra)


def _length(sized: Any, plain: Callable[[Any], int] = builtins.len) -> int:
    """Python's own ``len`` must give an int, which would fix the count of rows in the graph."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else plain(sized)


class _Folding(TorchFunctionMode):
    """Computes at once whatever does not depend on the spectra, and leaves the rest to be traced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(_traced, tree_leaves((args, kwargs)))):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = (args[0], tree_map_only(Tensor, _places, args[1]), *args[2:])
        if func in (torch.sort, torch.argsort, Tensor.sort, Tensor.argsort):
            kwargs.pop("stable", None)  # ONNX's sort always is, but the exporter refuses the word
        if args and isinstance(args[0], Tensor) and args[0].dtype == torch.float64:
            if getattr(func, "__name__", "").strip("_") in _ARITHMETIC:
                args, kwargs = tree_map_only(float, _double, (args, kwargs))
            func = _IN_DOUBLE.get(func, func)
        return func(*args, **kwargs)


def _traced(value: object) -> bool:
    if isinstance(value, slice):
        return any(map(_traced, (value.start, value.stop, value.step)))
    return isinstance(value, torch.SymInt | torch.SymFloat) or (isinstance(value, Tensor) and is_fake(value))


def _places(index: Tensor) -> Tensor:
    """A fixed mask as its positions, so that the tracer knows how many it picks."""
    if is_fake(index) or index.dtype != torch.bool or index.ndim != 1:
        return index
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return index.nonzero()[:, 0]


def _double(number: float) -> Tensor:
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
