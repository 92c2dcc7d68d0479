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
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Iterator[Result]]:
    """Start NumPy work on the items, with a thread for each core, and give the results in their order.

    Inside the block BLAS has one thread, so that its threads do not compete with these.
    """
    if len(items) <= 1:
        yield map(work, items)
        return
    from threadpoolctl import threadpool_limits

    pool = ThreadPoolExecutor(cores())
    with threadpool_limits(1, "blas"):
        try:
            yield pool.map(work, items)
        finally:
            pool.shutdown(cancel_futures=True)


def free_memory() -> int:
    """The bytes that this process may still take, within its container's, job's or Dask worker's limit."""
    import psutil

    limits = _cgroup_limits()
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # outside a worker
            limits.append(distributed.get_worker().memory_manager.memory_limit)
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit in limits if limit)])


def worker_environments(count: int) -> list[dict[str, str]]:
    """For each worker on this machine, its share of the cores and its own GPU. A count of 0 fills the machine."""
    gpus = _gpus()
    count = count or len(gpus) or cores()
    threads = {"OMP_NUM_THREADS": str(max(1, cores() // count))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {}) for n in range(count)]


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's control group and of those above it, which is where Slurm sets them."""
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((_CGROUPS / controllers / folder / file).read_text()))
    return limits


def _gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True)
        listed = ",".join(found.stdout.split()) if found.returncode == 0 else ""
    return [gpu for gpu in (listed or "").split(",") if gpu not in ("", "-1")]
