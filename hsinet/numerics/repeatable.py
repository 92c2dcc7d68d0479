"""Arithmetic that gives the same bits on every run, and full float32, on a GPU as on a CPU.

A GPU adds in no fixed order in ``index_add_`` and ``scatter_add``, and so in the gradients of ``gather`` and
``index_select``. No fit may use them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def group_sums(x: Tensor, groups: Tensor, count: int) -> Tensor:
    """The sums (count, ...) of ``x`` (rows, ...) by the rows' group codes.

    For float64 only: a CPU's threads would add float32 in no fixed order.
    """
    return x.new_zeros(count, *x.shape[1:]).index_put_((groups,), x, accumulate=True)


class SharedContext:
    """A context that changes the whole process, made safe for threads: the first one enters it, and the last leaves."""

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._context = context
        self._lock, self._entered, self._held = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entered:
                self._held.enter_context(self._context())
            self._entered += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                self._held.close()


@contextmanager
def ordinary_autograd() -> Iterator[None]:
    """Undo a caller's ``torch.inference_mode()`` or ``no_grad()``. Also a decorator."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def _exact_flags() -> Iterator[None]:
    """Torch has an older and a newer switch for TF32, and raises where they disagree. So both are set."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operations = (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn)
    precisions = [operation.fp32_precision for operation in operations]
    matmul = _older_switch(torch.get_float32_matmul_precision, "highest")
    callers = _older_switch(lambda: cudnn.allow_tf32, True), cudnn.deterministic, cudnn.benchmark
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark = False, True, False
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark = callers
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = "none"  # follow the backend's setting, if that is what it did
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


#: Within ``with``, no product or convolution rounds to TF32, and cuDNN keeps to repeatable algorithms.
exact_float32 = SharedContext(_exact_flags)


def _older_switch(read: Callable[[], Any], default: object) -> Any:
    """Torch refuses to read it once the caller has used the newer one, which leaves it at its default."""
    try:
        return read()
    except RuntimeError:
        return default
