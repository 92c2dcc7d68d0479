"""Control of how tensor arithmetic runs: threads, batch sizes, precision, seeds and repeatable results.

A GPU adds in no fixed order in ``index_add_`` and ``scatter_add``, and so also in the gradients of ``gather`` and
``index_select``. Fits must not use these operations, or their results would differ from run to run.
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
CACHE_FLOATS = 2**18  # about how many numbers fit in the cache of one CPU core
_GPU_LOCK = threading.RLock()
_RANDOM_STATE_LOCK = threading.RLock()  # a cluster's worker may run several fits at once
#: Parts of the out-of-memory messages of torch on a CPU, of CUDA, and of cuBLAS and cuSOLVER.
_OUT_OF_MEMORY = ("allocate memory", "out of memory", "_ALLOC_FAILED")


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item], device: torch.device) -> list[Result]:
    """Return ``[work(item) for item in items]``, computed in parallel on as many threads as torch may use.

    A small matrix decomposition hardly gains from a second core, but two of them at once run twice as fast. If calls
    are nested, only the outermost call with several items starts threads.

    ``device`` is where ``work`` computes. For a GPU no threads are started: a GPU gains nothing from them, and torch
    crashes if several threads make the first call of its CUDA solvers.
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


def gpu_batch_bytes() -> int:
    """Return how many bytes one batch may use on a GPU: an eighth of its memory, and at most 4 GiB.

    The limit depends on the total memory and not on the free memory, so that results are repeatable.
    """
    # Before CUDA has started, assume a GPU with 32 GiB.
    size = torch.cuda.get_device_properties().total_memory if torch.cuda.is_initialized() else 2**35
    return min(2**32, size // 8)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an exception, or one of its causes, says that the CPU or a GPU ran out of memory."""
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY):
        return True
    return is_out_of_memory(error.__cause__)


def batch_slices(count: int, item_bytes: int, device: torch.device, cpu_batch_size: int) -> list[slice]:
    """Split ``range(count)`` into batches of a size that suits the device.

    On a GPU, a batch has as many items of ``item_bytes`` each as fit in memory. On a CPU it has at most
    ``cpu_batch_size`` items, because one core solves a whole batch and other cores should get batches too.
    """
    return even_slices(
        count, max(1, cpu_batch_size if device.type == "cpu" else gpu_batch_bytes() // item_bytes)
    )


def device_lock(device: torch.device) -> AbstractContextManager[object]:
    """Return a context manager that lets only one thread at a time use a GPU. For the CPU it does nothing.

    It is needed for threads that hsinet did not start, such as those of a Dask worker.
    """
    return nullcontext() if device.type == "cpu" else _GPU_LOCK


def group_sums(x: Tensor, groups: Tensor, count: int) -> Tensor:
    """Sum the rows of ``x`` (rows, ...) by their codes in ``groups`` (rows,), into ``count`` sums (count, ...).

    Use it for float64 only: a CPU's threads would add float32 values in no fixed order.
    """
    return x.new_zeros(count, *x.shape[1:]).index_put_((groups,), x, accumulate=True)


class SharedContext:
    """A thread-safe wrapper for a context manager that changes a setting of the whole process.

    The first thread that enters applies the change, and the last thread that leaves undoes it.
    """

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._entered = 0  # how many ``with`` blocks are open
        self._held = ExitStack()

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
def autograd_enabled() -> Iterator[None]:
    """Enable gradients in this block, even inside a caller's ``torch.inference_mode()`` or ``no_grad()``.

    It can also be used as a decorator.
    """
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def fixed_torch_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global random generator for the device in this block, and restore its state afterwards."""
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    with _RANDOM_STATE_LOCK:
        previous_state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(previous_state)


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode in this block, and restore each layer's own mode afterwards."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Turn off TF32 rounding and cuDNN's non-deterministic algorithms in this block, and restore them afterwards.

    Torch has a legacy flag and a newer flag for TF32, and raises an error if they disagree. So both are set.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operations = (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn)
    precisions = [operation.fp32_precision for operation in operations]
    matmul_precision = _read_legacy_flag(torch.get_float32_matmul_precision, "highest")
    cudnn_flags = _read_legacy_flag(lambda: cudnn.allow_tf32, True), cudnn.deterministic, cudnn.benchmark
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    cudnn.deterministic = True
    cudnn.benchmark = False
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark = cudnn_flags
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = "none"  # "none" inherits the backend's setting, so try it first
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


#: Within ``with``, no product or convolution rounds to TF32, and cuDNN keeps to repeatable algorithms.
exact_float32 = SharedContext(_disable_tf32)


def _read_legacy_flag(read: Callable[[], Any], default: object) -> Any:
    """Return ``read()``, the value of a legacy TF32 flag, or ``default`` if torch refuses to give it.

    Torch refuses once the program has set the newer flag. The legacy flag then still has its default value.
    """
    try:
        return read()
    except RuntimeError:
        return default


def as_tensor(array: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """Convert a NumPy array to a tensor on the device, without a copy where possible.

    Read-only arrays, which pandas often returns, are accepted without a warning. Do not write to such a tensor.
    """
    array = np.ascontiguousarray(array)
    with nullcontext() if array.flags.writeable else _ignore_read_only_warning:
        return torch.from_numpy(array).to(device)


_ignore_read_only_warning = SharedContext(
    lambda: warnings.catch_warnings(action="ignore", category=UserWarning)
)
