"""The connection to a Dask cluster: a running one, one made of batch jobs, or one started on this machine."""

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

from hsinet.errors import InputError, one_of, some, whole
from hsinet.parallel.machine import worker_environments
from hsinet.progress import log

PRIVATE = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
_LISTINGS = {"slurm": ["squeue", "--noheader", "--format=%i", "--user"], "pbs": ["qstat", "-u"]}


def job_cluster(jobqueue: str, gpu: bool, job: Mapping[str, Any]) -> Any:
    """A dask-jobqueue cluster with no jobs yet. A job is one worker, which gives all its cores to one task."""
    threads = whole("launcher.job.cores", job["cores"])
    wants_gpu = one_of("launcher.gpu", gpu, (True, False))
    # dask-jobqueue reads the site's jobqueue.yaml only for arguments left at None, so its lists are joined here.
    site = dask.config.get(f"jobqueue.{job.get('config_name', jobqueue)}", {})
    ours = {
        "worker_extra_args": ["--nthreads", "1", "--no-dashboard"],
        "job_script_prologue": [f"export OMP_NUM_THREADS={threads}"],
        "job_extra_directives": ["--gres=gpu:1"] if wants_gpu and jobqueue == "slurm" else [],
    }
    options = {"processes": 1, "nanny": False, "job_name": "hsinet", **job}
    for name, lines in ours.items():
        options[name] = [*(site.get(name.replace("_", "-")) or ()), *lines, *job.get(name, ())]
    options["scheduler_options"] = (
        PRIVATE | (site.get("scheduler-options") or {}) | job.get("scheduler_options", {})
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
    """A job's memory in bytes. Dask reads the units: ``16GB`` and ``16G`` are 16·10⁹ bytes, and ``16GiB`` 16·2³⁰."""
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
    """Submit so many jobs, and return the ids of those that the queue took. If it took none, say why."""
    command = cluster.job_cls.submit_command
    if not shutil.which(command):
        raise InputError(f"launcher.jobqueue needs {command}. Run hsinet on a login node.")
    answers: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    class ReportingJob(cluster.job_cls):
        """Dask submits in the background, where a refusal would only be logged."""

        async def start(self) -> None:
            try:
                await super().start()
                answers.put(self.job_id)
            except Exception as error:
                self.status = Status.running  # so that Dask neither logs it nor submits it again
                answers.put(error)

        async def close(self) -> None:
            await super().close()
            self.status = Status.closed  # Dask asserts this of a job that an error still refers to

    cluster.new_spec["cls"] = ReportingJob
    cluster.scale(jobs=count)
    outcomes = [answers.get() for _ in range(count)]
    ids = [outcome for outcome in outcomes if isinstance(outcome, str)]
    refusals = [str(outcome).rpartition("stderr:")[2].strip() for outcome in outcomes if outcome not in ids]
    if not ids:
        raise InputError(
            f"{command} refused the job:\n{refusals[0]}\n"
            "Check launcher.job.account, .queue, .cores, .memory and .walltime against the site's rules."
        )
    if refusals:
        log.warning(f"{command} took {len(ids)} of {count} jobs, and said of the rest: {refusals[0]}")
    return ids


def all_ended(jobqueue: str, ids: list[str]) -> bool:
    """Whether the queue says that none of these jobs waits or runs. A queue that does not answer says nothing."""
    try:
        listing = subprocess.check_output(
            [*_LISTINGS[jobqueue], getpass.getuser()], text=True, stderr=subprocess.DEVNULL, timeout=60
        )
    except (OSError, KeyError, subprocess.SubprocessError):
        return False
    return set(ids).isdisjoint(re.findall(r"^\s*(\d+)", listing, re.MULTILINE))


_QUEUE_POLL_SECONDS = 30.0
_DASK_SETTINGS = {
    "distributed.admin.large-graph-warning-threshold": "100GB",  # see Workers.share
    "distributed.nanny.pre-spawn-environ": {},  # it would leave OMP_NUM_THREADS=1 in this process too
}


class Workers(ClientExecutor):
    """Dask's executor, with ways to send data and code to workers that share no disk with this process."""

    def __init__(self, client: Client, expected: int) -> None:
        super().__init__(client, pure=False)
        self.client, self.expected = client, expected

    def __len__(self) -> int:
        return max(self.expected, len(self.client.nthreads()))

    def share(self, data: object) -> object:
        """A stand-in for ``data`` in ``submit``, so that each worker receives it once.

        Scattered data is lost with the worker that holds it. The scheduler keeps a task's, and sends it again.
        """
        return self.client.submit(_same, data, pure=False)

    def install(self, file: Path) -> None:
        """Make a Python file importable on every worker, also on those that join later, without running it."""
        self.client.register_plugin(UploadFile(str(file), load=False), name=f"hsinet-{file.name}")
        self.client.run(_forget, file.stem)


@contextmanager
def connect(
    address: str | None, jobqueue: str | None, workers: int | None, gpu: bool, job: Mapping[str, Any]
) -> Iterator[Workers]:
    """The settings are those of ``configs/launcher/dask.yaml``. A cluster that starts here also ends here."""
    one_of("launcher.jobqueue", jobqueue, (None, "slurm", "pbs"))
    count = 0 if workers is None else whole("launcher.workers", workers, most=10_000)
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
            stack.enter_context(_while_jobs_last(client, jobqueue, ids))
        if not client.nthreads():
            logging.getLogger("hsinet").info("The work starts when the cluster's first worker does.")
        try:
            yield Workers(client, len(cluster.worker_spec) if cluster else 0)
        except KilledWorker as error:
            raise InputError(
                "One piece of work ended every worker that tried it, most likely for lack of memory. "
                "Give the workers more, or lower trainer.pack_gigabytes."
            ) from error


@contextmanager
def _while_jobs_last(client: Client, jobqueue: str, ids: list[str]) -> Iterator[None]:
    """Stop waiting for results once no job is left to give any."""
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
            f"The jobs ({some(ids)}) ended before the work did. Their logs say why; keep those with "
            "+launcher.job.log_directory=logs. If they ran out of time, raise launcher.job.walltime and give "
            "the command again: a sweep or benchmark resumes."
        ) from error
    finally:
        finished.set()


def _local_cluster(count: int) -> SpecCluster:
    here = {"host": "127.0.0.1", **PRIVATE}
    worker = here | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    return SpecCluster(
        {
            n: {"cls": Nanny, "options": worker | {"env": env}}
            for n, env in enumerate(worker_environments(count))
        },
        {"cls": Scheduler, "options": here | {"port": 0}},
        silence_logs=logging.ERROR,
    )


def _forget(module: str) -> None:
    """A worker that outlives a run must not go on with an earlier version of the user's code."""
    if cached := getattr(sys.modules.pop(module, None), "__cached__", None):
        Path(cached).unlink(missing_ok=True)
    importlib.invalidate_caches()


def _same(data: object) -> object:
    return data
