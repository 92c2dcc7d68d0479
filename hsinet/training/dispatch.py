"""The dispatcher, which sends packs where the launcher says: to this process, or to a cluster's workers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from hsinet.building import Config, build, own_code
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.numerics.arrays import even_slices
from hsinet.training.engine import Fitted, PackJob, fit_pack, fit_packs, plan_packs
from hsinet.training.monitoring import Advance, logged_run
from hsinet.training.settings import FitSettings

if TYPE_CHECKING:
    from hsinet.parallel.cluster import Workers


@dataclass(frozen=True, eq=False)
class FitRequest:
    """Members of one model on one task, which may share packs."""

    settings: FitSettings
    samples: Samples
    members: Sequence[Member]
    keep: Collection[int] = ()  # those whose states are wanted
    done: Collection[int] = ()  # those to skip. They count in the plan, so the other packs stay as they were

    def job(self, chosen: Sequence[int]) -> PackJob:
        """The pack of the members with these numbers."""
        keep = [place for place, index in enumerate(chosen) if index in self.keep]
        return PackJob(self.settings, self.samples, [self.members[index] for index in chosen], keep)


@dataclass
class Dispatcher:
    """The one place where members are cut into packs. Without ``workers``, it fits them in this process."""

    workers: "Workers | None" = None
    logs: Path | None = None  # where a logger writes
    _shared: WeakKeyDictionary[Samples, object] = field(default_factory=WeakKeyDictionary)

    def fit(
        self, requests: Sequence[FitRequest], advance: Advance
    ) -> Iterator[tuple[int, list[int], Fitted]]:
        """Each pack as soon as it is done: its request's number, its members' numbers there, and their fit."""
        packs = [
            (number, chosen)
            for number, (request, plan) in enumerate(zip(requests, self._plans(requests), strict=True))
            for part in plan
            if (chosen := [index for index in range(part.start, part.stop) if index not in request.done])
        ]
        jobs = [requests[number].job(chosen) for number, chosen in packs]
        if self.workers is None:
            for (number, chosen), fitted in zip(packs, fit_packs(jobs, advance), strict=True):
                yield number, chosen, fitted
            return
        calls = [(_Call(fit_pack, job.settings, (job.members, job.keep)), job.samples) for job in jobs]
        futures = (self.workers.submit(call, self._share(samples)) for call, samples in calls)
        pending = dict(zip(futures, packs, strict=True))
        for future in as_completed(pending):
            number, chosen = pending.pop(future)
            advance(len(chosen))
            yield number, chosen, future.result()

    def fit_all(self, requests: Sequence[FitRequest], advance: Advance) -> list[Fitted]:
        """One setting's requests, a task each, as one run of its logger."""
        with logged_run(requests[0].settings, requests[0].samples.task, self.logs) as log_curves:
            packs = sorted(self.fit(requests, advance), key=lambda pack: pack[1])
            fitted = [
                Fitted.joined([fit for request, _, fit in packs if request == n])
                for n in range(len(requests))
            ]
            log_curves(
                {request.samples.task: fit.diagnostics for request, fit in zip(requests, fitted, strict=True)}
            )
        return fitted

    def fit_members(
        self, settings: FitSettings, samples: Samples, members: Sequence[Member], keep: Collection[int] = ()
    ) -> Fitted:
        """One model's members, with no progress shown. ``keep`` numbers those whose states are wanted."""
        return self.fit_all([FitRequest(settings, samples, members, keep)], lambda _: None)[0]

    def _plans(self, requests: Sequence[FitRequest]) -> list[list[slice]]:
        if self.workers is None:
            return [
                plan_packs(request.settings, request.samples, len(request.members)) for request in requests
            ]
        pieces = ceil(len(self.workers) / max(len(requests), 1))
        calls = [
            (_Call(_plan_on_worker, request.settings, (len(request.members), pieces)), request.samples)
            for request in requests
        ]
        futures = [self.workers.submit(call, self._share(samples)) for call, samples in calls]
        return [future.result() for future in futures]

    def _share(self, samples: Samples) -> object:
        assert self.workers is not None
        if samples not in self._shared:
            self._shared[samples] = self.workers.share(samples)
        return self._shared[samples]


@contextmanager
def dispatching(launcher: Config, config_dir: Path | str | None, logs: Path | None) -> Iterator[Dispatcher]:
    """The dispatcher for a ``launcher`` node. Workers are sent the Python files in ``config_dir``."""
    with build(launcher) as executor:
        if isinstance(executor, ThreadPoolExecutor):  # a pack spreads over the cores by itself
            yield Dispatcher(logs=logs)
            return
        for file in own_code(config_dir):
            executor.install(file)
        yield Dispatcher(executor, logs)


@dataclass(frozen=True, eq=False)
class _Call:
    """A task as one object, so that Dask does not search its arguments for keys."""

    work: Callable[..., object]
    settings: FitSettings
    arguments: tuple[object, ...]

    def __call__(self, samples: Samples) -> object:
        return self.work(self.settings, samples, *self.arguments)


def _plan_on_worker(settings: FitSettings, samples: Samples, members: int, pieces: int) -> list[slice]:
    """Plan on a worker, whose memory and GPU are what count. Closed-form models are cut up for idle workers.

    Networks are not: a pack's size can change the rounding, which training would then magnify.
    """
    plan = plan_packs(settings, samples, members)
    if len(plan) >= pieces or settings.spec.build(samples.task).iterative:
        return plan
    return even_slices(members, min(plan[0].stop, ceil(members / pieces)))
