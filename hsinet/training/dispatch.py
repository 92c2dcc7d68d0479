"""Send packs to where the launcher says: one after another in this process, or to a cluster's workers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from hsinet.building import Config, build, own_code
from hsinet.evaluation.splits import Member
from hsinet.models.samples import Samples
from hsinet.numerics.masks import even_slices
from hsinet.training.engine import Advance, Fitted, build_model, fit_pack, plan_packs

if TYPE_CHECKING:
    from hsinet.parallel.cluster import Workers


@dataclass(frozen=True, eq=False)
class Order:
    """Members that may share packs."""

    config: Config
    samples: Samples
    members: Sequence[Member]
    keep: Collection[int] = ()  # those whose states are wanted
    done: Collection[int] = ()  # those to skip. They count in the plan, so the other packs stay as they were


@dataclass
class Dispatch:
    workers: "Workers | None" = None
    logs: Path | None = None  # for the logger of packs that are fitted in this process
    _shared: dict[Samples, object] = field(default_factory=dict)

    def fit(self, orders: Sequence[Order], advance: Advance) -> Iterator[tuple[int, list[int], Fitted]]:
        """Each pack as soon as it is done: its order's number, its members' numbers there, and their fit."""
        packs = [
            (number, chosen)
            for number, (order, plan) in enumerate(zip(orders, self._plans(orders), strict=True))
            for part in plan
            if (chosen := [index for index in range(part.start, part.stop) if index not in order.done])
        ]
        pending = {}
        for number, chosen in packs:
            order = orders[number]
            members = [order.members[index] for index in chosen]
            keep = [place for place, index in enumerate(chosen) if index in order.keep]
            if self.workers is None:
                yield number, chosen, fit_pack(order.config, order.samples, members, keep, advance, self.logs)
            else:
                call = _Call(fit_pack, order.config, (members, keep))
                pending[self.workers.submit(call, self._share(order.samples))] = number, chosen
        for future in as_completed(pending):
            number, chosen = pending.pop(future)
            advance(len(chosen))
            yield number, chosen, future.result()

    def fit_all(self, orders: Sequence[Order], advance: Advance) -> list[Fitted]:
        packs = sorted(self.fit(orders, advance), key=lambda pack: pack[1])
        return [Fitted.joined([fit for own, _, fit in packs if own == n]) for n in range(len(orders))]

    def _plans(self, orders: Sequence[Order]) -> list[list[slice]]:
        if self.workers is None:
            return [plan_packs(each.config, each.samples, len(each.members)) for each in orders]
        pieces = -(-len(self.workers) // max(len(orders), 1))
        calls = [(_Call(_spread, each.config, (len(each.members), pieces)), each.samples) for each in orders]
        futures = [self.workers.submit(call, self._share(samples)) for call, samples in calls]
        return [future.result() for future in futures]

    def _share(self, samples: Samples) -> object:
        assert self.workers is not None
        if samples not in self._shared:
            self._shared[samples] = self.workers.share(samples)
        return self._shared[samples]


@contextmanager
def dispatching(config: Config, config_dir: Path | str | None, logs: Path | None) -> Iterator[Dispatch]:
    with build(config["launcher"]) as executor:
        if isinstance(executor, ThreadPoolExecutor):  # a pack spreads over the cores by itself
            yield Dispatch(logs=logs)
            return
        for file in own_code(config_dir):
            executor.install(file)
        yield Dispatch(executor)


@dataclass(frozen=True, eq=False)
class _Call:
    """A task as one object, so that Dask does not search its arguments for keys."""

    work: Callable[..., object]
    config: Config
    arguments: tuple[object, ...]

    def __call__(self, samples: Samples) -> object:
        return self.work(self.config, samples, *self.arguments)


def _spread(config: Config, samples: Samples, members: int, pieces: int) -> list[slice]:
    """Plan on a worker, whose memory and GPU are what count. Closed-form models are cut up for idle workers.

    Networks are not: a pack's size can change the rounding, which training would then magnify.
    """
    plan = plan_packs(config, samples, members)
    if len(plan) >= pieces or build_model(config, samples.task).iterative:
        return plan
    return even_slices(members, min(plan[0].stop, -(-members // pieces)))
