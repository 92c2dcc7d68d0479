"""Packs of different shapes in one ``Trainer.fit``, each on a stream of its own, so that together they fill a GPU."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

from lightning.pytorch import LightningModule

from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.models.network import Network
from hsinet.models.networks.pack import STEP_SECONDS, train_for
from hsinet.nn.training import graphs
from hsinet.training import engine
from hsinet.training.settings import FitSettings
from hsinet.training.trainer import run_trainer


class PackJob(NamedTuple):
    """The arguments of :func:`~hsinet.training.engine.fit_pack`."""

    settings: FitSettings
    samples: Samples
    members: Sequence[Member]
    keep: Collection[int]


def fit_packs(jobs: Sequence[PackJob], advance: engine.Advance) -> Iterator[engine.Fitted]:
    """Each job's fit, in order. Neighbours overlap where they can, and then share the seconds by their members."""
    for group in _groups(jobs):
        fitted = None
        if len(group) > 1:
            device = group[0].settings.trainer.device
            fitted = engine.fit_within_memory(partial(_fit_together, group, advance), device)
        yield from fitted or (engine.fit_pack(*job, advance) for job in group)


def _groups(jobs: Sequence[PackJob]) -> Iterator[list[PackJob]]:
    """Runs of packs of one kind of network under the same ``trainer``, which fit the memory budget together."""
    group: list[PackJob] = []
    free, last = 0.0, None
    for job in jobs:
        kind, size = (job.settings.spec.name, job.settings.trainer), _bytes_if_overlapping(job)
        if group and (size is None or kind != last or size > free or len(group) == graphs.STREAMS):
            yield group
            group = []
        if size is None:
            yield [job]
            continue
        free = (free if group else engine.memory_budget(job.settings.trainer)) - size
        group, last = [*group, job], kind
    if group:
        yield group


def _bytes_if_overlapping(job: PackJob) -> int | None:
    trainer = job.settings.trainer
    if not (graphs.on_gpu(trainer.device) and trainer.cuda_graphs) or job.settings.callbacks:
        return None
    model = job.settings.spec.build(job.samples.task)
    if getattr(type(model), "training_step", None) is not Network.training_step:
        return None
    return 3 * job.samples.x.nbytes + len(job.members) * model.member_bytes(job.samples)


def _fit_together(group: Sequence[PackJob], advance: engine.Advance) -> list[engine.Fitted]:
    started = time.perf_counter()
    trainer = group[0].settings.trainer
    members = sum(len(job.members) for job in group)
    models = [cast(Network, engine.prepared(job.settings, job.samples, job.members)) for job in group]
    epochs = max(model.epochs(trainer.max_epochs) for model in models)
    with engine.dropping_graphs(models):
        run_trainer(_Together(models), trainer, epochs, [engine.Progress(advance, members, epochs)])
    fitted = [
        engine.collected(model, trainer.device, job.keep, started)
        for model, job in zip(models, group, strict=True)
    ]
    for fit in fitted:
        fit.seconds = fitted[-1].seconds * len(fit.predictions) / members
    return fitted


class _Together(LightningModule):
    """Several packs of networks as one module."""

    def __init__(self, models: Sequence[Network]) -> None:
        super().__init__()
        self.automatic_optimization, self.models = False, models
        for index, model in enumerate(models):
            self.add_module(f"pack{index}", model)  # Lightning gives its children the Trainer and the device

    def train_dataloader(self) -> Iterable[int]:
        return range(1)

    def configure_optimizers(self) -> None:
        return None

    def on_train_start(self) -> None:
        for model in self.models:
            model.on_fit_start()
            model.on_train_start()

    def training_step(self, batch: int) -> None:
        packs = [model.pack_training for model in self.models]
        self.trainer.should_stop = train_for(STEP_SECONDS, packs)
        self.epochs_done = max(pack.epochs_done for pack in packs)

    def on_train_end(self) -> None:
        for model in self.models:
            model.on_train_end()
