"""Run fits (members) with Lightning in packs: sets of fits that share one ``Trainer.fit``.

On a GPU, packs of different shapes share one ``Trainer.fit``, each on its own CUDA stream, so that together they
keep the GPU busy. A user's own LightningModule gets an ordinary Trainer instead, for one member at a time.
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

from hsinet.datamodules.rows import shuffled_loader
from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.nn.network import NetworkModel
from hsinet.nn.own_module import OwnLightningModel, refuse_mixed_rows
from hsinet.numerics.arrays import even_slices
from hsinet.numerics.execution import (
    CPU,
    SharedContext,
    autograd_enabled,
    device_lock,
    exact_float32,
    fixed_torch_seed,
    is_out_of_memory,
)
from hsinet.parallel.machine import free_memory
from hsinet.solvers.model import Pack, TorchModel
from hsinet.training import graphs
from hsinet.training.epoch import TrainingLoop, run_epochs
from hsinet.training.monitoring import Advance, EpochRecord, Progress, make_callback
from hsinet.training.packs import PackTraining, make_pack
from hsinet.training.settings import FitSettings, TrainerSettings

Result = TypeVar("Result")
#: One Trainer step runs epochs for this many seconds, because a step's overhead is as large as a small epoch.
#: With callbacks, each step is one epoch.
STEP_SECONDS = 0.1
_QUICK_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_ENVIRONMENT_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_DEVICE_ORDER",
    _QUICK_CUDA_CHECK,
)  # restored after a fit
_LOADER_LOCK = threading.RLock()


class PackJob(NamedTuple):
    """One pack (a set of fits that run together): the arguments of :func:`fit_pack`."""

    settings: FitSettings
    samples: Samples
    members: Sequence[Member]
    keep: Collection[int]


@dataclass
class FitResults:
    """The results of several fits (members): held-out predictions, diagnostics and, if asked for, fitted tensors."""

    predictions: np.ndarray  # (members, rows, outputs); NaN in a member's training rows, or if it diverged
    diagnostics: list[dict[str, np.ndarray]]
    #: The fitted tensors of the members in ``keep``, by member number.
    states: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    seconds: float = 0.0

    @classmethod
    def concatenate(cls, packs: Sequence["FitResults"]) -> "FitResults":
        """Concatenate the results of several sets of fits (packs), with the fits numbered consecutively."""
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
    """The LightningModule that runs one pack (a set of fits) for each of its models. One step runs whole epochs."""

    def __init__(self, models: Sequence[TorchModel], jobs: Sequence[PackJob]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.models: Any = nn.ModuleList(models)
        self.jobs = jobs
        self.packs: list[Pack] = []
        self.trainings: list[PackTraining] = []  # empty for closed-form models

    @property
    def loops(self) -> list[TrainingLoop]:
        """The training loops of all networks."""
        return [loop for training in self.trainings for loop in training.loops]

    def train_dataloader(self) -> Iterable[int]:
        """Return one dummy batch for each Trainer epoch. The real data stay on the device."""
        return range(1)

    def configure_optimizers(self) -> None:
        """Give Lightning no optimiser, because each training loop has its own."""

    def on_train_start(self) -> None:
        """Move each job's data to the device. Fit closed-form models at once, and set networks up for training."""
        for model, job in zip(self.models, self.jobs, strict=True):
            pack = make_pack(job.samples, job.members, self.device, job.settings.trainer.cuda_graphs)
            self.packs.append(pack)
            if isinstance(model, NetworkModel):
                self.trainings.append(PackTraining(model, pack, job.settings))
            else:
                with torch.no_grad():
                    model.solve(pack)

    def training_step(self, batch: int) -> None:
        """Run epochs of all networks for a short time, or one epoch if there are callbacks. Stop when all are done."""
        callbacks = self.jobs[0].settings.callbacks
        run_epochs(self.loops, 0 if callbacks else STEP_SECONDS)
        self.trainer.should_stop |= not any(loop.is_running for loop in self.loops)
        self.epochs_done = max((loop.done for loop in self.loops), default=1)
        if callbacks:
            self._collect()

    def on_train_end(self) -> None:
        self._collect()

    def curves(self) -> np.ndarray:
        """Return each fit's training and validation losses so far (members, epochs, 2), for use in callbacks."""
        return self.trainings[0].curves()

    def close(self) -> None:
        """Free the CUDA graphs of every model's training, even if that fails for one of them."""
        with ExitStack() as every_pack:
            for training in self.trainings:
                every_pack.callback(training.close)

    def _collect(self) -> None:
        """Copy every loop's losses and best weights so far back to its model."""
        for loop in self.loops:
            loop.collect()


def fit_packs(jobs: Sequence[PackJob], advance: Advance) -> Iterator[FitResults]:
    """Run each job, which is a pack (a set of fits that run together), and yield the results in the jobs' order.

    On a GPU, consecutive packs of networks run at the same time if they fit in memory together.
    """
    for group in _concurrent_groups(jobs):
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
) -> FitResults:
    """Run all fits (``members``) in one ``Trainer.fit``. If memory runs out, run each half of them in turn.

    The arguments and the result can be pickled, so this can run on a cluster's worker.

    Args:
        keep: The numbers of the members whose fitted tensors are returned too.
        advance: Receives the progress, as a number of members.
    """
    fit = partial(_fit, [PackJob(settings, samples, members, keep)], advance or (lambda _: None))
    fitted = fit_within_memory(fit, settings.trainer.device)
    if fitted is not None:
        return fitted[0]
    if len(members) == 1:
        raise InputError(
            f"One {settings.spec.name} model of {len(samples.x):,} rows × {samples.x.shape[1]:,} bands does not "
            "fit in memory. Make the model smaller, or keep fewer bands, as in preprocess.keep=[[1000,1600]]."
        )
    half = len(members) // 2
    first = fit_pack(settings, samples, members[:half], [i for i in keep if i < half], advance)
    second = fit_pack(settings, samples, members[half:], [i - half for i in keep if i >= half], advance)
    return FitResults.concatenate([first, second])


def _fit(jobs: Sequence[PackJob], advance: Advance) -> list[FitResults]:
    """Build each job's model, and fit all of them in one ``Trainer.fit``."""
    return fit_models([job.settings.spec.build(job.samples.task) for job in jobs], jobs, advance)


def fit_models(models: Sequence[TorchModel], jobs: Sequence[PackJob], advance: Advance) -> list[FitResults]:
    """Run each job's fits (members) on that job's model in one ``Trainer.fit``, and return each model's results.

    The models are fitted in place. There may be several only if all are networks. The time taken is shared among them
    in proportion to their numbers of fits.
    """
    started = time.perf_counter()
    settings = jobs[0].settings
    first = models[0]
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
        packs = module.packs
        trainings = module.trainings
        del module.packs, module.trainings
    fitted = [_collect_results(*fit) for fit in zip_longest(models, jobs, packs, trainings)]
    for fit in fitted:
        fit.seconds = (time.perf_counter() - started) * len(fit.predictions) / members
    return fitted


def _collect_results(
    model: TorchModel, job: PackJob, pack: Pack, training: PackTraining | None
) -> FitResults:
    """Return a fitted model's held-out predictions and diagnostics, and the tensors of the fits in ``job.keep``.

    ``training`` is None unless the model is made of networks that trained together. On a GPU, the model's tensors are
    then freed, so the model cannot be used again.
    """
    model.to(pack.x.device).eval()
    held_out, training_diagnostics = training.finish() if training else (model.predict_held_out(pack), {})
    predictions = held_out.double().cpu().numpy()
    predictions[np.stack([member.train for member in job.members])] = np.nan
    by_name = model.diagnostics() | training_diagnostics
    diagnostics = [
        {name: values[index] for name, values in by_name.items()} for index in range(len(predictions))
    ]
    states = {index: model.member_state(index) for index in job.keep}
    if pack.x.device.type != "cpu":
        model.to("meta")  # frees the GPU's memory now
    return FitResults(predictions, diagnostics, states)


def _fit_own_lightning(
    model: OwnLightningModel, pack: Pack, settings: TrainerSettings, callbacks: Sequence[Callback]
) -> None:
    """Train a user's LightningModule in an ordinary Trainer, with its fit's seed, and keep its best weights."""
    refuse_mixed_rows(model.body)
    training, validation = model.to(settings.device).prepare(pack)
    module = cast(LightningModule, model.module)
    seed = model.members[0].seed
    loaders = [shuffled_loader(training, model.batch_size)]
    if validation and model.has_validation_step:
        loaders.append(DataLoader(validation, batch_size=model.batch_size))
    record = EpochRecord(training, validation, model.patience)
    with TemporaryDirectory() as folder, fixed_torch_seed(seed, CPU), fixed_torch_seed(seed, pack.x.device):
        options = {
            "gradient_clip_val": settings.gradient_clip_val,
            "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
            "default_root_dir": folder,
            "logger": DummyLogger(),  # ``record`` collects what the module logs
        }
        try:
            run_trainer(
                module, settings, model.epochs(settings.max_epochs), [record, *callbacks], loaders, **options
            )
        except MisconfigurationException as error:
            raise InputError(
                f"Lightning cannot train {type(module).__name__} with these settings: {error}"
            ) from error
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.monitor and callback.best_model_path:
                best = torch.load(callback.best_model_path, CPU, weights_only=False)  # written just now
                module.load_state_dict(best["state_dict"])
                record.kept = best["epoch"]
    model.history = record.history()


def memory_budget(trainer: TrainerSettings) -> float:
    """Return the bytes of memory that the fits which run at the same time may use.

    That is ``trainer.pack_gigabytes`` if set. Otherwise it is half the free memory, and on a CPU at most 2 GiB.
    """
    if trainer.pack_gigabytes is not None:
        return trainer.pack_gigabytes * 2**30
    if trainer.device.type == "cuda":
        return torch.cuda.mem_get_info(trainer.device)[0] / 2
    return min(2**31, free_memory() / 2)


def plan_packs(settings: FitSettings, samples: Samples, members: int) -> list[slice]:
    """Divide ``members`` fits into packs (sets that run together) of about equal size, within the memory budget."""
    model = settings.spec.build(samples.task)
    fit_in_memory = max(1, int(memory_budget(settings.trainer) // model.member_bytes(samples)))
    fastest = model.best_pack_size(settings.trainer.device) or members
    return even_slices(members, min(fit_in_memory, fastest))


def fit_within_memory(fit: Callable[[], Result], device: torch.device) -> Result | None:
    """Call ``fit`` with gradients on and in full precision, and catch an out-of-memory error on the device.

    Returns:
        Its result, or None if memory ran out. All memory of the failed fit is then free again.
    """
    with device_lock(device):
        try:
            with exact_float32, autograd_enabled(), torch.autocast(device.type, enabled=False):
                return fit()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # The error held the fit's frames until here. The Trainer and the model still refer to each other.
        gc.collect()
        torch.cuda.empty_cache()
    return None


def _concurrent_groups(jobs: Sequence[PackJob]) -> Iterator[list[PackJob]]:
    """Split the jobs, in order, into groups that can run on a GPU at the same time. Other jobs are a group each.

    A group's jobs have the same model name and ``trainer`` settings, and fit in the memory budget together.
    """
    group: list[PackJob] = []
    group_kind = None
    free_bytes = 0.0
    for job in jobs:
        kind = (job.settings.spec.name, job.settings.trainer)
        size = _concurrent_pack_bytes(job)
        if group and (
            size is None or kind != group_kind or size > free_bytes or len(group) == graphs.STREAMS
        ):
            yield group
            group = []
        if size is None:
            yield [job]
            continue
        if not group:
            group_kind = kind
            free_bytes = memory_budget(job.settings.trainer)
        group.append(job)
        free_bytes -= size
    if group:
        yield group


def _concurrent_pack_bytes(job: PackJob) -> int | None:
    """Estimate the GPU memory of a job's fits in bytes, or return None if the job cannot run together with others.

    Jobs can run together only if they train networks with CUDA graphs and without callbacks.
    """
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
    """Run one silent ``Trainer.fit``, and then restore the global settings that Lightning changes.

    ``loaders`` are the training loader and an optional validation loader. ``options`` are further Trainer arguments.
    The function is thread-safe.
    """
    default_options: dict[str, Any] = {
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
            plugins=[LightningEnvironment()],  # train in one process, also inside a Slurm job
            devices=1,
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
            **default_options | options,
        )
        _fit_with_standard_signals(trainer, module, loaders)


def _fit_with_standard_signals(
    trainer: Trainer, module: LightningModule, loaders: Sequence[Iterable[Any]]
) -> None:
    """Call ``trainer.fit``, so that Ctrl-C raises ``KeyboardInterrupt`` and SIGTERM exits with status 143.

    Lightning by itself exits the program on Ctrl-C, and exits with status 0 on SIGTERM.
    """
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
    """A callback that holds a global lock from the start of a fit until training begins.

    Lightning patches the DataLoader class during that time, so only one thread may be there at once.
    """

    def __init__(self) -> None:
        self.held = ExitStack()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.held.enter_context(_LOADER_LOCK)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.close()

    def close(self) -> None:
        self.held.close()


@contextmanager
def _silence_and_restore() -> Iterator[None]:
    """Silence Lightning's logs and warnings in this block, and then restore the global settings that it changes."""
    logs = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [log.level for log in logs]
    variables = {name: os.environ.get(name) for name in _ENVIRONMENT_VARIABLES}
    deterministic_mode = torch.get_deterministic_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for log in logs:
            log.setLevel(logging.ERROR)
        # Lightning turns this check on, and then starts any GPU that it finds, even for a fit on the CPU. The check
        # also finds GPUs whose driver is too old, and starting those fails.
        os.environ[_QUICK_CUDA_CHECK] = "0"
        try:
            yield
        finally:
            for log, level in zip(logs, levels, strict=True):
                log.setLevel(level)
            if torch.get_deterministic_debug_mode() != deterministic_mode:
                torch.use_deterministic_algorithms(deterministic_mode > 0, warn_only=deterministic_mode == 1)
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


_restore_global_state = SharedContext(_silence_and_restore)
