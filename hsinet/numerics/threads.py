"""Spread many small, independent pieces of work over the cores, and keep a GPU to one thread."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch

from hsinet.numerics.masks import even_slices

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU = torch.device("cpu")
CACHE_FLOATS = 2**18  # of a batch that stays near one core
_GPU_TURN = threading.RLock()
_OUT_OF_MEMORY = (
    "allocate memory",
    "out of memory",
    "_ALLOC_FAILED",
)  # torch on a CPU; CUDA; cuBLAS and cuSOLVER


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
