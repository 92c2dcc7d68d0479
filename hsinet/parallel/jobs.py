"""Workers as batch jobs of Slurm or PBS: their script, their submission, and whether any is still in the queue."""

import getpass
import queue
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

import dask
from dask.utils import parse_bytes
from dask_jobqueue import PBSCluster, SLURMCluster
from dask_jobqueue.pbs import pbs_format_bytes_ceil
from distributed import Status

from hsinet.errors import InputError, one_of, whole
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
