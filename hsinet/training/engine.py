"""The engine: how many members a pack holds, and the one ``Trainer.fit`` that fits them."""

import logging
import signal
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from hsinet.building import build
from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.models.base import Model
from hsinet.models.samples import Samples, Task
from hsinet.models.spec import ModelSpec
from hsinet.numerics.masks import even_slices
from hsinet.numerics.repeatable import exact_float32
from hsinet.numerics.threads import turn_on
from hsinet.training.settings import FitSettings, TrainerSettings

Advance = Callable[[float], None]  # told how many members' worth of work was just done


@dataclass
class Fitted:
    """What fitting leaves behind, member by member."""

    predictions: np.ndarray  # (members, rows, outputs); NaN in a member's training rows, or if it diverged
    diagnostics: list[dict[str, np.ndarray]]
    states: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # of the members that were to be kept
    seconds: float = 0.0

    @classmethod
    def joined(cls, packs: Sequence["Fitted"]) -> "Fitted":
        diagnostics: list[dict[str, np.ndarray]] = []
        states: dict[int, dict[str, Tensor]] = {}
        for pack in packs:
            states |= {len(diagnostics) + index: state for index, state in pack.states.items()}
            diagnostics += pack.diagnostics
        predictions = np.concatenate([pack.predictions for pack in packs])
        return cls(predictions, diagnostics, states, sum(pack.seconds for pack in packs))


def plan_packs(settings: FitSettings, samples: Samples, members: int) -> list[slice]:
    """Cut the members into packs of even size that fit the memory budget."""
    model, where = settings.spec.build(samples.task), settings.trainer.device
    if settings.trainer.pack_gigabytes is not None:
        budget = settings.trainer.pack_gigabytes * 2**30
    elif where.type == "cuda":
        budget = torch.cuda.mem_get_info(where)[0] / 2
    else:
        budget = min(2**31, psutil.virtual_memory().available / 2)
    most = min(max(1, int(budget // model.member_bytes(samples))), model.best_pack_size(where) or members)
    return even_slices(members, most)


def fit_pack(
    settings: FitSettings,
    samples: Samples,
    members: Sequence[Member],
    keep: Collection[int] = (),
    advance: Advance | None = None,
    logs: Path | None = None,
) -> Fitted:
    """One ``Trainer.fit``, or two halves if memory runs out all the same. Arguments and result can be pickled."""
    try:
        with turn_on(settings.trainer.device), exact_float32:
            return _fit(settings, samples, members, keep, advance or (lambda _: None), logs)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)):
            raise
    if len(members) == 1:
        raise InputError(
            f"One {settings.spec.name} model of {len(samples.x):,} rows × {samples.x.shape[1]:,} bands does not "
            "fit in memory. Make the model smaller, or keep fewer bands with preprocess.keep."
        )
    half = len(members) // 2
    first = fit_pack(settings, samples, members[:half], [i for i in keep if i < half], advance, logs)
    second = fit_pack(settings, samples, members[half:], [i - half for i in keep if i >= half], advance, logs)
    return Fitted.joined([first, second])


def _fit(
    settings: FitSettings,
    samples: Samples,
    members: Sequence[Member],
    keep: Collection[int],
    advance: Advance,
    logs: Path | None,
) -> Fitted:
    started = time.perf_counter()
    model, where = settings.spec.build(samples.task), settings.trainer.device
    model.set_members(samples, members)
    epochs = settings.trainer.max_epochs if model.iterative else 1

    def epoch_done(trainer: Trainer, _: LightningModule) -> None:
        advance(len(members) / epochs * (epochs - trainer.current_epoch if trainer.should_stop else 1))

    with _quiet():
        trainer = Trainer(
            accelerator=where.type,
            max_epochs=epochs,
            precision=settings.trainer.precision,
            deterministic=settings.trainer.deterministic,
            benchmark=settings.trainer.benchmark,
            detect_anomaly=settings.trainer.detect_anomaly,
            logger=build(settings.logger, save_dir=logs) if logs and settings.logger else False,
            callbacks=[LambdaCallback(on_train_epoch_end=epoch_done)],
            plugins=[LightningEnvironment()],  # a pack is one process, also inside a Slurm job
            devices=1,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        _run(trainer, model)
    predictions = model.to(where).eval().predict_held_out(model.pack).double().cpu().numpy()
    predictions[np.stack([member.train for member in members])] = np.nan
    by_name = model.diagnostics()
    diagnostics = [{name: values[index] for name, values in by_name.items()} for index in range(len(members))]
    states = {index: model.member_state(index) for index in keep}
    del model.pack  # the trainer and the model refer to each other, and would hold the data until collected
    return Fitted(predictions, diagnostics, states, time.perf_counter() - started)


def _run(trainer: Trainer, model: Model) -> None:
    """Fit, and undo Lightning's way with signals: it exits on Ctrl-C, and exits with status 0 on SIGTERM."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(model)
    except SystemExit:
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM) from None
        signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None
    if trainer.received_sigterm:
        raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def _quiet() -> Iterator[None]:
    logs = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [log.level for log in logs]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for log in logs:
            log.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for log, level in zip(logs, levels, strict=True):
                log.setLevel(level)


def build_model(config: Any, task: Task, state: Any = None) -> Model:
    return ModelSpec.of(config).build(task, state)


def device(config: Any) -> torch.device:
    return TrainerSettings.of(config["trainer"]).device


def fit_members(
    config: Any, samples: Samples, members: Sequence[Member], keep: Collection[int] = ()
) -> Fitted:
    from hsinet.training.dispatch import Dispatcher

    return Dispatcher().fit_members(FitSettings.of(config), samples, members, keep)
