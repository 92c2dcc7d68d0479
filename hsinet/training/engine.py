"""The engine: how many members a pack holds, and the one ``Trainer.fit`` that fits them.

On a GPU, packs of different shapes share that fit, each on a stream of its own, so that together they fill the card.
A user's own LightningModule gets an ordinary Trainer instead, for one member at a time.
"""

import gc
import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from hsinet.datamodules.rows import shuffled
from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.nn.network import NetworkModel
from hsinet.nn.own_module import OwnLightningModel, refuse_mixed_rows
from hsinet.numerics.arrays import even_slices
from hsinet.numerics.execution import (
    CPU,
    SharedContext,
    exact_float32,
    is_out_of_memory,
    ordinary_autograd,
    seeded,
    turn_on,
)
from hsinet.parallel.machine import free_memory
from hsinet.solvers.model import Pack, TorchModel
from hsinet.training import graphs
from hsinet.training.epoch import TrainingLoop, run_epochs
from hsinet.training.monitoring import Advance, EpochRecord, Progress, make_callback
from hsinet.training.packs import PackTraining, make_pack
from hsinet.training.settings import FitSettings, TrainerSettings

Result = TypeVar("Result")
#: A Trainer's step costs as much as a small epoch. So a step holds several, unless callbacks need to see each.
STEP_SECONDS = 0.1
_QUICK_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_ORDER", _QUICK_CUDA_CHECK)  # which a fit sets
_LOADER_TURN = threading.RLock()


class PackJob(NamedTuple):
    """The arguments of :func:`fit_pack`."""

    settings: FitSettings
    samples: Samples
    members: Sequence[Member]
    keep: Collection[int]


@dataclass
class Fitted:
    """What fitting leaves behind, member by member."""

    predictions: np.ndarray  # (members, rows, outputs); NaN in a member's training rows, or if it diverged
    diagnostics: list[dict[str, np.ndarray]]
    states: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # of the members that were to be kept
    seconds: float = 0.0

    @classmethod
    def joined(cls, packs: Sequence["Fitted"]) -> "Fitted":
        if len(packs) == 1:
            return packs[0]
        diagnostics: list[dict[str, np.ndarray]] = []
        states: dict[int, dict[str, Tensor]] = {}
        for pack in packs:
            states |= {len(diagnostics) + index: state for index, state in pack.states.items()}
            diagnostics += pack.diagnostics
        predictions = np.concatenate([pack.predictions for pack in packs])
        return cls(predictions, diagnostics, states, sum(pack.seconds for pack in packs))


class _PackModule(LightningModule):
    """The Lightning module that fits the packs of some models. One of its steps holds whole epochs."""

    def __init__(self, models: Sequence[TorchModel], jobs: Sequence[PackJob]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.models: Any = nn.ModuleList(models)
        self.jobs = jobs
        self.packs: list[Pack] = []
        self.trainings: list[PackTraining] = []  # none for a closed form

    @property
    def loops(self) -> list[TrainingLoop]:
        return [loop for training in self.trainings for loop in training.loops]

    def train_dataloader(self) -> Iterable[int]:
        return range(1)  # the data stay on the device

    def configure_optimizers(self) -> None:
        """Each loop has optimisers of its own."""

    def on_train_start(self) -> None:
        for model, job in zip(self.models, self.jobs, strict=True):
            pack = make_pack(job.samples, job.members, self.device, job.settings.trainer.cuda_graphs)
            self.packs.append(pack)
            if isinstance(model, NetworkModel):
                self.trainings.append(PackTraining(model, pack, job.settings))
            else:
                with torch.no_grad():
                    model.solve(pack)

    def training_step(self, batch: int) -> None:
        callbacks = self.jobs[0].settings.callbacks
        run_epochs(self.loops, 0 if callbacks else STEP_SECONDS)
        self.trainer.should_stop |= not any(loop.is_running for loop in self.loops)
        self.epochs_done = max((loop.done for loop in self.loops), default=1)
        if callbacks:
            self._collect()

    def on_train_end(self) -> None:
        self._collect()

    def curves(self) -> np.ndarray:
        """For callbacks: each member's training and validation losses so far (members, epochs, 2)."""
        return self.trainings[0].curves()

    def close(self) -> None:
        """Free every pack's CUDA graphs, even if that fails for one of them."""
        with ExitStack() as every_pack:
            for training in self.trainings:
                every_pack.callback(training.close)

    def _collect(self) -> None:
        for loop in self.loops:
            loop.collect()


def fit_packs(jobs: Sequence[PackJob], advance: Advance) -> Iterator[Fitted]:
    """Each job's fit, in order. Neighbours overlap where they can, and then share the seconds by their members."""
    for group in _groups(jobs):
        fitted = None
        if len(group) > 1:
            device = group[0].settings.trainer.device
            fitted = fit_within_memory(partial(_fit, group, advance), device)
        yield from fitted or (fit_pack(*job, advance) for job in group)


def fit_pack(
    settings: FitSettings,
    samples: Samples,
    members: Sequence[Member],
    keep: Collection[int] = (),
    advance: Advance | None = None,
) -> Fitted:
    """One ``Trainer.fit``, or two halves if memory runs out all the same. Arguments and result can be pickled."""
    fit = partial(_fit, [PackJob(settings, samples, members, keep)], advance or (lambda _: None))
    fitted = fit_within_memory(fit, settings.trainer.device)
    if fitted is not None:
        return fitted[0]
    if len(members) == 1:
        raise InputError(
            f"One {settings.spec.name} model of {len(samples.x):,} rows × {samples.x.shape[1]:,} bands does not "
            "fit in memory. Make the model smaller, or keep fewer bands with preprocess.keep."
        )
    half = len(members) // 2
    first = fit_pack(settings, samples, members[:half], [i for i in keep if i < half], advance)
    second = fit_pack(settings, samples, members[half:], [i - half for i in keep if i >= half], advance)
    return Fitted.joined([first, second])


def _fit(jobs: Sequence[PackJob], advance: Advance) -> list[Fitted]:
    return fit_models([job.settings.spec.build(job.samples.task) for job in jobs], jobs, advance)


def fit_models(models: Sequence[TorchModel], jobs: Sequence[PackJob], advance: Advance) -> list[Fitted]:
    """Fit each model to its job's members, in one ``Trainer.fit``. Only networks may be several."""
    started = time.perf_counter()
    settings, first = jobs[0].settings, models[0]
    for model, job in zip(models, jobs, strict=True):
        model.members = job.members
    members = sum(len(job.members) for job in jobs)
    epochs = max(model.epochs(settings.trainer.max_epochs) for model in models)
    on_pack = not isinstance(first, OwnLightningModel)
    callbacks = [make_callback(node, on_pack) for node in settings.callbacks if first.iterative]
    callbacks.append(Progress(advance, members, epochs))
    if isinstance(first, OwnLightningModel):
        packs = [make_pack(jobs[0].samples, jobs[0].members, settings.trainer.device)]
        trainings = []
        _fit_own_lightning(first, packs[0], settings.trainer, callbacks)
    else:
        with closing(_PackModule(models, jobs)) as module:
            run_trainer(module, settings.trainer, epochs, callbacks)
        # The Trainer and the module refer to each other, and would hold these until the garbage collector runs.
        packs, trainings = module.packs, module.trainings
        del module.packs, module.trainings
    fitted = [_collect_results(*fit) for fit in zip_longest(models, jobs, packs, trainings)]
    for fit in fitted:
        fit.seconds = (time.perf_counter() - started) * len(fit.predictions) / members
    return fitted


def _collect_results(model: TorchModel, job: PackJob, pack: Pack, training: PackTraining | None) -> Fitted:
    model.to(pack.x.device).eval()
    held_out, of_training = training.finish() if training else (model.predict_held_out(pack), {})
    predictions = held_out.double().cpu().numpy()
    predictions[np.stack([member.train for member in job.members])] = np.nan
    by_name = model.diagnostics() | of_training
    diagnostics = [
        {name: values[index] for name, values in by_name.items()} for index in range(len(predictions))
    ]
    states = {index: model.member_state(index) for index in job.keep}
    if pack.x.device.type != "cpu":
        model.to("meta")  # frees the GPU's memory now
    return Fitted(predictions, diagnostics, states)


def _fit_own_lightning(
    model: OwnLightningModel, pack: Pack, settings: TrainerSettings, callbacks: Sequence[Callback]
) -> None:
    """Train a user's LightningModule, batch by batch. Its seed decides all of torch's random numbers."""
    refuse_mixed_rows(model.body)
    training, validation = model.to(settings.device).prepare(pack)
    module, seed = cast(LightningModule, model.module), model.members[0].seed
    loaders = [shuffled(training, model.batch_size)]
    if validation and model.validates:
        loaders.append(DataLoader(validation, batch_size=model.batch_size))
    record = EpochRecord(training, validation, model.patience)
    with TemporaryDirectory() as folder, seeded(seed, CPU), seeded(seed, pack.x.device):
        options = {
            "gradient_clip_val": settings.gradient_clip_val,
            "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
            "default_root_dir": folder,
            "logger": DummyLogger(),  # the record takes what is logged
        }
        try:
            run_trainer(
                module, settings, model.epochs(settings.max_epochs), [record, *callbacks], loaders, **options
            )
        except MisconfigurationException as error:
            raise InputError(f"Lightning cannot train {type(module).__name__} so: {error}") from error
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.monitor and callback.best_model_path:
                best = torch.load(callback.best_model_path, CPU, weights_only=False)  # written just now
                module.load_state_dict(best["state_dict"])
                record.kept = best["epoch"]
    model.history = record.history()


def memory_budget(trainer: TrainerSettings) -> float:
    """The bytes that the packs in training may take."""
    if trainer.pack_gigabytes is not None:
        return trainer.pack_gigabytes * 2**30
    if trainer.device.type == "cuda":
        return torch.cuda.mem_get_info(trainer.device)[0] / 2
    return min(2**31, free_memory() / 2)


def plan_packs(settings: FitSettings, samples: Samples, members: int) -> list[slice]:
    """Cut the members into packs of even size that fit the memory budget."""
    model, where = settings.spec.build(samples.task), settings.trainer.device
    budget = memory_budget(settings.trainer)
    most = min(max(1, int(budget // model.member_bytes(samples))), model.best_pack_size(where) or members)
    return even_slices(members, most)


def fit_within_memory(fit: Callable[[], Result], where: torch.device) -> Result | None:
    """Call ``fit`` with gradients and in full precision, whatever the caller's modes are.

    Returns:
        Its result, or None if memory ran out. All memory of the failed fit is then free again.
    """
    with turn_on(where):
        try:
            with exact_float32, ordinary_autograd(), torch.autocast(where.type, enabled=False):
                return fit()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # The error held the fit's frames until here. The Trainer and the model still refer to each other.
        gc.collect()
        torch.cuda.empty_cache()
    return None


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
        free = (free if group else memory_budget(job.settings.trainer)) - size
        group, last = [*group, job], kind
    if group:
        yield group


def _bytes_if_overlapping(job: PackJob) -> int | None:
    trainer = job.settings.trainer
    if not (graphs.on_gpu(trainer.device) and trainer.cuda_graphs) or job.settings.callbacks:
        return None
    model = job.settings.spec.build(job.samples.task)
    if not isinstance(model, NetworkModel):
        return None
    return 3 * job.samples.x.nbytes + len(job.members) * model.member_bytes(job.samples)


def run_trainer(
    module: LightningModule,
    settings: TrainerSettings,
    epochs: int,
    callbacks: Sequence[Callback] = (),
    loaders: Sequence[Iterable[Any]] = (),
    **options: Any,
) -> None:
    """One ``Trainer.fit``, which leaves the calling program as it found it, on whichever thread.

    ``loaders`` serve training and validation rows, and ``options`` are the Trainer's.
    """
    quiet: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "limit_val_batches": None if loaders[1:] else 0,
    }
    device = settings.device
    with _restore_global_state, closing(_LoaderLock()) as lock:
        trainer = Trainer(
            accelerator=device.type,
            strategy=SingleDeviceStrategy(device),  # Lightning would take the first GPU, not the caller's
            max_epochs=epochs,
            precision=settings.precision,
            deterministic=settings.deterministic,
            benchmark=settings.benchmark,
            detect_anomaly=settings.detect_anomaly,
            callbacks=[lock, *callbacks],
            plugins=[LightningEnvironment()],  # a pack is one process, also inside a Slurm job
            devices=1,
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
            **quiet | options,
        )
        _fit_with_usual_signals(trainer, module, loaders)


def _fit_with_usual_signals(
    trainer: Trainer, module: LightningModule, loaders: Sequence[Iterable[Any]]
) -> None:
    """Fit, and undo Lightning's way with signals: it exits on Ctrl-C, and exits with status 0 on SIGTERM."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(module, *loaders[:2])  # type: ignore[arg-type]
    except SystemExit:
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM) from None
        signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None
    if trainer.received_sigterm:
        raise SystemExit(128 + signal.SIGTERM)


class _LoaderLock(Callback):
    """Lightning patches the DataLoader class while it fetches a fit's loaders, so threads must take turns at that."""

    def __init__(self) -> None:
        self.held = ExitStack()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.held.enter_context(_LOADER_TURN)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.close()

    def close(self) -> None:
        self.held.close()


@contextmanager
def _quiet_and_undone() -> Iterator[None]:
    """Silence Lightning, and afterwards undo what it has set for the whole process."""
    logs = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [log.level for log in logs]
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    strictness = torch.get_deterministic_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for log in logs:
            log.setLevel(logging.ERROR)
        # Lightning turns this check on, and starts any GPU that it finds, also for a fit on the CPU. The check also
        # finds a GPU whose driver is too old to start.
        os.environ[_QUICK_CUDA_CHECK] = "0"
        try:
            yield
        finally:
            for log, level in zip(logs, levels, strict=True):
                log.setLevel(level)
            if torch.get_deterministic_debug_mode() != strictness:
                torch.use_deterministic_algorithms(strictness > 0, warn_only=strictness == 1)
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


_restore_global_state = SharedContext(_quiet_and_undone)
