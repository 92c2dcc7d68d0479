"""Connect to a Dask cluster: a running one, one made of Slurm or PBS jobs, or one started on this machine."""

import asyncio
import getpass
import importlib
import logging
import queue
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_bytes
from dask_jobqueue import PBSCluster, SLURMCluster
from dask_jobqueue.pbs import pbs_format_bytes_ceil
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster, Status, UploadFile
from distributed.cfexecutor import ClientExecutor

from hsinet.errors import InputError, check_choice, check_integer, first_few
from hsinet.parallel.machine import worker_environments
from hsinet.progress import log

_NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
_LIST_JOBS_COMMANDS = {"slurm": ["squeue", "--noheader", "--format=%i", "--user"], "pbs": ["qstat", "-u"]}


def job_cluster(jobqueue: str, gpu: bool, job: Mapping[str, Any]) -> Any:
    """Return a dask-jobqueue cluster with no jobs yet. Each job is one worker that gives all cores to one task.

    Args:
        jobqueue: ``slurm`` or ``pbs``.
        gpu: Request one GPU for each job.
        job: Arguments for dask-jobqueue, from ``launcher.job``.
    """
    threads = check_integer("launcher.job.cores", job["cores"])
    wants_gpu = check_choice("launcher.gpu", gpu, (True, False))
    # dask-jobqueue reads the site's jobqueue.yaml only for arguments left at None, so its lists are joined here.
    site = dask.config.get(f"jobqueue.{job.get('config_name', jobqueue)}", {})
    extra_lines = {
        "worker_extra_args": ["--nthreads", "1", "--no-dashboard"],
        "job_script_prologue": [f"export OMP_NUM_THREADS={threads}"],
        "job_extra_directives": ["--gres=gpu:1"] if wants_gpu and jobqueue == "slurm" else [],
    }
    options = {"processes": 1, "nanny": False, "job_name": "hsinet", **job}
    for name, lines in extra_lines.items():
        options[name] = [*(site.get(name.replace("_", "-")) or ()), *lines, *job.get(name, ())]
    options["scheduler_options"] = (
        _NO_DASHBOARD | (site.get("scheduler-options") or {}) | job.get("scheduler_options", {})
    )
    memory = _memory_bytes(job.get("memory") or site.get("memory"))
    options["memory"] = f"{memory}B"
    if wants_gpu and jobqueue == "pbs":
        resources = f"select=1:ncpus={threads}:mem={pbs_format_bytes_ceil(memory)}:ngpus=1"
        options["resource_spec"] = job.get("resource_spec") or resources
    cluster_class: Any = SLURMCluster if jobqueue == "slurm" else PBSCluster
    try:
        return cluster_class(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"dask-jobqueue cannot use launcher.job: {error}") from error


def _memory_bytes(memory: object) -> int:
    """Parse a job's memory into bytes. ``16GB`` and ``16G`` are 16·10⁹ bytes, and ``16GiB`` is 16·2³⁰."""
    try:
        size = parse_bytes(str(memory))
    except ValueError:
        size = 0
    if size < 10**7:  # too little for Python itself. Dask takes a bare 16 for 16 bytes, and Slurm for 16 MB
        raise InputError(
            f"launcher.job.memory must be a job's memory with its unit, such as 16GB, not {memory!r}."
        )
    return size


def submit(cluster: Any, count: int) -> list[str]:
    """Submit ``count`` jobs, and return the ids of those that the queue accepted.

    Raise ``InputError`` if it accepted none, and log a warning if it refused some.
    """
    command = cluster.job_cls.submit_command
    if not shutil.which(command):
        raise InputError(
            f"launcher.jobqueue needs {command}, but that program was not found. "
            "Run hsinet on a login node of the cluster."
        )
    submissions: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    class ReportingJob(cluster.job_cls):
        """A job that reports its id or its error. Dask submits in the background, and would only log the error."""

        async def start(self) -> None:
            try:
                await super().start()
                submissions.put(self.job_id)
            except Exception as error:
                self.status = Status.running  # so that Dask neither logs it nor submits it again
                submissions.put(error)

        async def close(self) -> None:
            await super().close()
            self.status = Status.closed  # Dask asserts this of a job that an error still refers to

    cluster.new_spec["cls"] = ReportingJob
    cluster.scale(jobs=count)
    outcomes = [submissions.get() for _ in range(count)]
    ids = [outcome for outcome in outcomes if isinstance(outcome, str)]
    refusals = [str(outcome).rpartition("stderr:")[2].strip() for outcome in outcomes if outcome not in ids]
    if not ids:
        raise InputError(
            f"{command} refused the job:\n{refusals[0]}\n"
            "Check launcher.job.account, .queue, .cores, .memory and .walltime against the site's rules."
        )
    if refusals:
        log.warning(f"{command} took {len(ids)} of {count} jobs. It refused the others with: {refusals[0]}")
    return ids


def all_ended(jobqueue: str, ids: list[str]) -> bool:
    """Whether none of these jobs is waiting or running in the queue. False if the queue cannot be listed."""
    try:
        listing = subprocess.check_output(
            [*_LIST_JOBS_COMMANDS[jobqueue], getpass.getuser()],
            text=True,
            stderr=subprocess.DEVNULL,
            timeout=60,
        )
    except (OSError, KeyError, subprocess.SubprocessError):
        return False
    return set(ids).isdisjoint(re.findall(r"^\s*(\d+)", listing, re.MULTILINE))


_QUEUE_POLL_SECONDS = 30.0  # rare enough not to burden a shared queue
_DASK_SETTINGS = {
    "distributed.admin.large-graph-warning-threshold": "100GB",  # see Workers.share
    "distributed.nanny.pre-spawn-environ": {},  # it would leave OMP_NUM_THREADS=1 in this process too
}


class Workers(ClientExecutor):
    """A Dask executor that can also send data and code to workers which share no disk with this process."""

    def __init__(self, client: Client, expected: int) -> None:
        super().__init__(client, pure=False)
        self.client = client
        self.expected = expected  # the number of workers that were asked for

    def __len__(self) -> int:
        """Return the number of workers: those that were asked for, or those that are connected if more."""
        return max(self.expected, len(self.client.nthreads()))

    def share(self, data: object) -> object:
        """Return a future to pass to ``submit`` in place of ``data``, so that each worker receives the data once.

        Dask's ``scatter`` would lose the data with the worker that holds it. A task's result can be computed again.
        """
        return self.client.submit(_identity, data, pure=False)

    def install(self, file: Path) -> None:
        """Make a Python file importable on every worker, also on those that join later, without running it."""
        self.client.register_plugin(UploadFile(str(file), load=False), name=f"hsinet-{file.name}")
        self.client.run(_unload_module, file.stem)


@contextmanager
def connect(
    address: str | None, jobqueue: str | None, workers: int | None, gpu: bool, job: Mapping[str, Any]
) -> Iterator[Workers]:
    """Start or join a Dask cluster, and yield its workers. A cluster that starts here is closed at the end.

    The arguments are the settings in ``configs/launcher/dask.yaml``.
    """
    check_choice("launcher.jobqueue", jobqueue, (None, "slurm", "pbs"))
    count = 0 if workers is None else check_integer("launcher.workers", workers, most=10_000)
    if address and jobqueue:
        raise InputError("Set launcher.address or launcher.jobqueue, not both.")
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_DASK_SETTINGS))
        cluster = None
        if jobqueue:
            cluster = stack.enter_context(job_cluster(jobqueue, gpu, job))
            ids = submit(cluster, count or 4)
        elif not address:
            cluster = stack.enter_context(_local_cluster(count))
        try:
            client = stack.enter_context(Client(cluster or str(address), timeout=10, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at launcher.address={address}: {error}") from error
        if jobqueue:
            stack.enter_context(_stop_when_jobs_end(client, jobqueue, ids))
        if not client.nthreads():
            log.info("Waiting for the cluster's first worker to start.")
        try:
            yield Workers(client, len(cluster.worker_spec) if cluster else 0)
        except KilledWorker as error:
            raise InputError(
                "One task crashed every worker that tried it, most likely for lack of memory. "
                "Give the workers more memory, or lower trainer.pack_gigabytes (the memory for the fits that run "
                "together), as in trainer.pack_gigabytes=1."
            ) from error


@contextmanager
def _stop_when_jobs_end(client: Client, jobqueue: str, ids: list[str]) -> Iterator[None]:
    """Watch the job queue during the block, and raise InputError if all jobs end before the work is done."""
    finished, ended = threading.Event(), threading.Event()

    def watch() -> None:
        while not finished.wait(_QUEUE_POLL_SECONDS):
            if not client.scheduler_info().get("workers") and all_ended(jobqueue, ids):
                ended.set()
                client.close()  # which cancels what the command waits for
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:
        if not ended.is_set():
            raise
        raise InputError(
            f"The jobs ({first_few(ids)}) ended before the work did. To see why, save their logs with "
            "+launcher.job.log_directory=logs. If they ran out of time, raise the limit, as in "
            "launcher.job.walltime=12:00:00, and run the command again. "
            "A sweep or benchmark continues where it stopped."
        ) from error
    finally:
        finished.set()


def _local_cluster(count: int) -> SpecCluster:
    """Start a cluster of ``count`` worker processes on this machine.

    A ``count`` of 0 means one worker for each GPU or, without GPUs, for each core.
    """
    on_localhost = {"host": "127.0.0.1", **_NO_DASHBOARD}
    worker = on_localhost | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    return SpecCluster(
        {
            n: {"cls": Nanny, "options": worker | {"env": env}}
            for n, env in enumerate(worker_environments(count))
        },
        {"cls": Scheduler, "options": on_localhost | {"port": 0}},
        silence_logs=logging.ERROR,
    )


def _unload_module(module: str) -> None:
    """Remove a module and its bytecode on a worker, so that the next import reads the user's latest code."""
    if cached := getattr(sys.modules.pop(module, None), "__cached__", None):
        Path(cached).unlink(missing_ok=True)
    importlib.invalidate_caches()


def _identity(data: object) -> object:
    return data
