"""How arithmetic runs: spread over the cores, in full precision, and with the same result on every run.

A GPU adds in no fixed order in ``index_add_`` and ``scatter_add``, and so in the gradients of ``gather`` and
``index_select``. No fit may use them.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.numerics.arrays import even_slices

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU = torch.device("cpu")
CACHE_FLOATS = 2**18  # of a batch that stays near one core
_GPU_TURN = threading.RLock()
_GLOBAL_RANDOM = threading.RLock()  # a cluster's worker may fit several packs at once
#: The words of torch on a CPU, of CUDA, and of cuBLAS and cuSOLVER.
_OUT_OF_MEMORY = ("allocate memory", "out of memory", "_ALLOC_FAILED")


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item], device: torch.device) -> list[Result]:
    """``work`` on each item, one item per thread, on as many threads as torch may use.

    A small decomposition barely gains from a second core, whereas two of them run twice as fast. Calls nest:
    only the outermost one with several items spreads out.

    ``device`` is where the work computes. Anywhere but on the CPU, the calling thread does it all: a GPU gains
    nothing from threads, and torch crashes if several make the first call of its CUDA solvers.
    """
    threads = torch.get_num_threads()
    if device.type != "cpu" or min(threads, len(items)) < 2:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # new threads inherit the count that was set last


def card_bytes() -> int:
    """The memory for one batch on a GPU. It goes by the card's size, not by what is free, so that results repeat."""
    size = torch.cuda.get_device_properties().total_memory if torch.cuda.is_initialized() else 2**35
    return min(2**32, size // 8)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether a lack of memory is this error or led to it, on the host, on a GPU or in one of CUDA's libraries."""
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY):
        return True
    return is_out_of_memory(error.__cause__)


def batches(count: int, item_bytes: int, device: torch.device, on_cpu: int) -> list[slice]:
    """Cut so many items into runs that are each solved in one call.

    A GPU takes all that fit. A CPU takes at most ``on_cpu`` at a time, since it works through a batch on one core:
    the runs then go :func:`side_by_side`.
    """
    return even_slices(count, max(1, on_cpu if device.type == "cpu" else card_bytes() // item_bytes))


def turn_on(device: torch.device) -> AbstractContextManager[object]:
    """Makes threads that are not hsinet's own, such as a Dask worker's, use a GPU one after another."""
    return nullcontext() if device.type == "cpu" else _GPU_TURN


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
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Torch's global random numbers from this seed, and then the caller's again."""
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    with _GLOBAL_RANDOM:
        callers = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(callers)


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """``module.eval()``, and then each layer's own mode again."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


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


def as_tensor(array: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """Share an array's memory where possible. pandas hands out read-only arrays, and models only read them."""
    array = np.ascontiguousarray(array)
    with nullcontext() if array.flags.writeable else _read_only_arrays:
        return torch.from_numpy(array).to(device)


_read_only_arrays = SharedContext(lambda: warnings.catch_warnings(action="ignore", category=UserWarning))
