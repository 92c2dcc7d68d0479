"""The launchers, which decide where work runs. Each is a context manager that yields an ``Executor``."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from hsinet.errors import InputError, check_integer
from hsinet.idle import IdleRule
from hsinet.kinds import Kinds
from hsinet.parallel.machine import count_cores


@contextmanager
def local(workers: int | None = None) -> Iterator[Executor]:
    """Yield a pool of threads in this process, by default one per core. Unstarted work is cancelled at the end."""
    pool = ThreadPoolExecutor(
        count_cores() if workers is None else check_integer("launcher.workers", workers, most=1024)
    )
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def dask(**settings: Any) -> Iterator[Executor]:
    """Yield the workers of a Dask cluster. :func:`hsinet.parallel.cluster.connect` takes the settings."""
    if not (find_spec("distributed") and find_spec("dask_jobqueue")):
        raise InputError("launcher=dask needs Dask. Install it with: pip install 'hsinet[dask]'")
    from hsinet.parallel.cluster import connect

    with connect(**settings) as executor:
        yield executor


local.idle_rules = (  # type: ignore[attr-defined]
    IdleRule(
        "launcher.workers",
        lambda use: use.command != "extract",
        "here, since models are fitted on all cores at once. Add launcher=dask, or limit the cores with "
        "an environment variable, such as OMP_NUM_THREADS=4.",
    ),
)
dask.idle_rules = (  # type: ignore[attr-defined]
    IdleRule(
        "launcher.workers",
        lambda use: bool(use["launcher.address"]),
        "with launcher.address, since a running Dask scheduler has its own workers.",
    ),
    IdleRule(
        "launcher.gpu launcher.job.*",
        lambda use: not use["launcher.jobqueue"],
        "without a job queue. Add launcher.jobqueue=slurm or pbs.",
    ),
)
LAUNCHER_KINDS = Kinds({"dask": dask, "local": local}, ("launcher",))
