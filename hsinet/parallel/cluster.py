"""The connection to a Dask cluster: a running one, one made of batch jobs, or one started on this machine."""

import importlib
import logging
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster, UploadFile
from distributed.cfexecutor import ClientExecutor

from hsinet.errors import InputError, one_of, whole
from hsinet.parallel.machine import worker_environments

_PRIVATE = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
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
            if not shutil.which(submit := cluster.job_cls.submit_command):
                raise InputError(f"launcher.jobqueue={jobqueue} needs {submit}. Run hsinet on a login node.")
            cluster.scale(jobs=count or 4)
        elif not address:
            cluster = stack.enter_context(_local_cluster(count))
        try:
            client = stack.enter_context(Client(cluster or str(address), timeout=10, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at launcher.address={address}: {error}") from error
        if not client.nthreads():
            logging.getLogger("hsinet").info("The work starts when the cluster's first worker does.")
        try:
            yield Workers(client, len(cluster.worker_spec) if cluster else 0)
        except KilledWorker as error:
            raise InputError(
                "One piece of work ended every worker that tried it, most likely for lack of memory. "
                "Give the workers more, or lower trainer.pack_gigabytes."
            ) from error


def job_cluster(jobqueue: str, gpu: bool, job: Mapping[str, Any]) -> Any:
    """A dask-jobqueue cluster with no jobs yet. A job is one worker, which gives all its cores to one task."""
    from dask_jobqueue import PBSCluster, SLURMCluster

    threads = whole("launcher.job.cores", job["cores"])
    required: dict[str, Any] = {
        "worker_extra_args": ["--nthreads", "1", "--no-dashboard"],
        "job_script_prologue": [f"export OMP_NUM_THREADS={threads}"],
    }
    if one_of("launcher.gpu", gpu, (True, False)) and jobqueue == "slurm":
        required["job_extra_directives"] = ["--gres=gpu:1"]
    options = {"processes": 1, "nanny": False, "job_name": "hsinet", **job}
    options |= {name: [*lines, *job.get(name, ())] for name, lines in required.items()}
    options["scheduler_options"] = _PRIVATE | job.get("scheduler_options", {})
    if gpu and jobqueue == "pbs":
        options.setdefault("resource_spec", f"select=1:ncpus={threads}:mem={job['memory']}:ngpus=1")
    make: Callable[..., Any] = SLURMCluster if jobqueue == "slurm" else PBSCluster
    try:
        return make(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"dask-jobqueue cannot use launcher.job: {error}") from error


def _local_cluster(count: int) -> SpecCluster:
    here = {"host": "127.0.0.1", **_PRIVATE}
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
