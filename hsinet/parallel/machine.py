"""This machine's cores, memory and GPUs, and each worker's share of them."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Iterator[Result]]:
    """Start ``work`` on each item, with one thread per core, and yield an iterator of the results in order.

    Inside the block BLAS is limited to one thread, so that its threads do not compete with these.
    """
    if len(items) <= 1:
        yield map(work, items)
        return
    from threadpoolctl import threadpool_limits

    pool = ThreadPoolExecutor(count_cores())
    with threadpool_limits(1, "blas"):
        try:
            yield pool.map(work, items)
        finally:
            pool.shutdown(cancel_futures=True)


def free_memory() -> int:
    """Return the bytes that this process can still use, within the limit of its container, job or Dask worker."""
    import psutil

    limits = _cgroup_limits()
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # outside a worker
            limits.append(distributed.get_worker().memory_manager.memory_limit)
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit in limits if limit)])


def worker_environments(count: int) -> list[dict[str, str]]:
    """Return the environment variables that give each local worker its share of the cores, and a GPU if any.

    A ``count`` of 0 means one worker for each GPU or, without GPUs, for each core.
    """
    gpus = _list_gpus()
    count = count or len(gpus) or count_cores()
    threads = {"OMP_NUM_THREADS": str(max(1, count_cores() // count))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {}) for n in range(count)]


def _cgroup_limits() -> list[int]:
    """Return the memory limits in bytes of this process's control group and its parents, where Slurm sets them."""
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((_CGROUPS / controllers / folder / file).read_text()))
    return limits


def _list_gpus() -> list[str]:
    """Return the ids of the visible GPUs, from ``CUDA_VISIBLE_DEVICES`` or else from ``nvidia-smi``."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True)
        listed = ",".join(found.stdout.split()) if found.returncode == 0 else ""
    return [gpu for gpu in (listed or "").split(",") if gpu not in ("", "-1")]
