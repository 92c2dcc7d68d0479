"""Divide fits into packs (sets of fits that run together), and run them in this process or on a cluster."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from hsinet.building import Config, build, user_python_files
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.numerics.arrays import even_slices
from hsinet.training.engine import FitResults, PackJob, fit_pack, fit_packs, plan_packs
from hsinet.training.monitoring import Advance, logged_run
from hsinet.training.settings import FitSettings

if TYPE_CHECKING:
    from hsinet.parallel.cluster import Workers


@dataclass(frozen=True, eq=False)
class FitRequest:
    """A request for several fits (members) of one model on one task. They may run together, in sets called packs."""

    settings: FitSettings
    samples: Samples
    members: Sequence[Member]
    keep: Collection[int] = ()  # the numbers of the members whose fitted tensors are wanted
    #: The numbers of members to skip. They still count when packs are planned, so the other packs do not change.
    done: Collection[int] = ()

    def job(self, chosen: Sequence[int]) -> PackJob:
        """Return the job that runs the fits (members) with the numbers ``chosen`` together."""
        keep = [position for position, index in enumerate(chosen) if index in self.keep]
        return PackJob(self.settings, self.samples, [self.members[index] for index in chosen], keep)


@dataclass
class Dispatcher:
    """Divides fits into packs (sets that run together), and runs them on the ``workers`` or else in this process."""

    workers: "Workers | None" = None
    logs: Path | None = None  # where a logger writes
    _shared: WeakKeyDictionary[Samples, object] = field(default_factory=WeakKeyDictionary)

    def fit(
        self, requests: Sequence[FitRequest], advance: Advance
    ) -> Iterator[tuple[int, list[int], FitResults]]:
        """Run all requested fits (members) in packs (sets that run together), and yield each pack when it is done.

        ``advance`` receives the progress.

        Yields:
            The number of the pack's request, the numbers of its members in that request, and their results.
        """
        packs = []
        for number, (request, plan) in enumerate(zip(requests, self._plan_packs(requests), strict=True)):
            for part in plan:
                chosen = [index for index in range(part.start, part.stop) if index not in request.done]
                if chosen:
                    packs.append((number, chosen))
        jobs = [requests[number].job(chosen) for number, chosen in packs]
        if self.workers is None:
            for (number, chosen), fitted in zip(packs, fit_packs(jobs, advance), strict=True):
                yield number, chosen, fitted
            return
        futures = (self._submit(fit_pack, job.settings, job.samples, job.members, job.keep) for job in jobs)
        pending = dict(zip(futures, packs, strict=True))
        for future in as_completed(pending):
            number, chosen = pending.pop(future)
            advance(len(chosen))
            yield number, chosen, future.result()

    def fit_all(self, requests: Sequence[FitRequest], advance: Advance) -> list[FitResults]:
        """Fit requests that share their settings, one for each task, and return each request's results.

        If the settings name an experiment logger, all the fits are logged as one run.
        """
        with logged_run(requests[0].settings, requests[0].samples.task, self.logs) as log_curves:
            packs = sorted(self.fit(requests, advance), key=lambda pack: pack[1])
            fitted = [
                FitResults.concatenate([fit for pack_request, _, fit in packs if pack_request == number])
                for number in range(len(requests))
            ]
            log_curves(
                {request.samples.task: fit.diagnostics for request, fit in zip(requests, fitted, strict=True)}
            )
        return fitted

    def fit_members(
        self, settings: FitSettings, samples: Samples, members: Sequence[Member], keep: Collection[int] = ()
    ) -> FitResults:
        """Fit one model for each of ``members``, which give a fit's training rows and seed. No progress bar is shown.

        ``keep`` lists the numbers of the members whose fitted tensors are returned too.
        """
        return self.fit_all([FitRequest(settings, samples, members, keep)], lambda _: None)[0]

    def _plan_packs(self, requests: Sequence[FitRequest]) -> list[list[slice]]:
        """Return, for each request, the slices of its fits that run together. On a cluster, a worker decides."""
        if self.workers is None:
            return [
                plan_packs(request.settings, request.samples, len(request.members)) for request in requests
            ]
        workers_each = ceil(len(self.workers) / max(len(requests), 1))
        futures = [
            self._submit(
                _plan_on_worker, request.settings, request.samples, len(request.members), workers_each
            )
            for request in requests
        ]
        return [future.result() for future in futures]

    def _submit(
        self, work: Callable[..., object], settings: FitSettings, samples: Samples, *arguments: object
    ) -> Future[Any]:
        """Start ``work(settings, samples, *arguments)`` on a worker. The samples are sent to the cluster only once."""
        assert self.workers is not None
        if samples not in self._shared:
            self._shared[samples] = self.workers.share(samples)
        return self.workers.submit(_Call(work, settings, arguments), self._shared[samples])


@contextmanager
def open_dispatcher(
    launcher: Config, config_dir: Path | str | None, logs: Path | None
) -> Iterator[Dispatcher]:
    """Start the configured ``launcher``, and provide a :class:`Dispatcher` for it in this block.

    A cluster's workers are sent the Python files in ``config_dir``. ``logs`` is the folder for an experiment logger.
    """
    with build(launcher) as executor:
        if isinstance(executor, ThreadPoolExecutor):  # no pool is needed, since fitting uses all cores
            yield Dispatcher(logs=logs)
            return
        for file in user_python_files(config_dir):
            executor.install(file)
        yield Dispatcher(executor, logs)


@dataclass(frozen=True, eq=False)
class _Call:
    """A function call for a worker, wrapped in one object so that Dask does not search its arguments for task keys."""

    work: Callable[..., object]
    settings: FitSettings
    arguments: tuple[object, ...]

    def __call__(self, samples: Samples) -> object:
        return self.work(self.settings, samples, *self.arguments)


def _plan_on_worker(settings: FitSettings, samples: Samples, members: int, workers: int) -> list[slice]:
    """Divide ``members`` fits into packs (sets that run together), within the memory of the worker that runs this.

    A closed-form model is split further, so that each of the ``workers`` gets a pack. Networks are not split
    further: a pack's size can change the rounding, which training would then magnify.
    """
    plan = plan_packs(settings, samples, members)
    if len(plan) >= workers or settings.spec.build(samples.task).iterative:
        return plan
    return even_slices(members, min(plan[0].stop, ceil(members / workers)))
