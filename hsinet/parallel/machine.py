"""This machine's cores and GPUs, and each worker's share of them."""

import os
import shutil
import subprocess


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_environments(count: int) -> list[dict[str, str]]:
    """For each worker on this machine, its share of the cores and its own GPU. A count of 0 fills the machine."""
    gpus = _gpus()
    count = count or len(gpus) or cores()
    threads = {"OMP_NUM_THREADS": str(max(1, cores() // count))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {}) for n in range(count)]


def _gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True)
        listed = ",".join(found.stdout.split()) if found.returncode == 0 else ""
    return [gpu for gpu in (listed or "").split(",") if gpu not in ("", "-1")]
