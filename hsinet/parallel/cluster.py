"""The connection to a Dask cluster: a running one, one made of batch jobs, or one started on this machine."""

import asyncio
import importlib
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster, UploadFile
from distributed.cfexecutor import ClientExecutor

from hsinet.errors import InputError, one_of, some, whole
from hsinet.parallel.jobs import PRIVATE, all_ended, job_cluster, submit
from hsinet.parallel.machine import worker_environments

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
