"""The one Trainer, run so that it leaves the calling program as it found it, on whichever thread."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy

from hsinet.numerics.execution import SharedContext
from hsinet.training.settings import TrainerSettings

_QUICK_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_ORDER", _QUICK_CUDA_CHECK)  # which a fit sets
_LOADER_TURN = threading.RLock()


def run_trainer(
    module: LightningModule,
    settings: TrainerSettings,
    epochs: int,
    callbacks: Sequence[Callback] = (),
    loaders: Sequence[Iterable[Any]] = (),
    **options: Any,
) -> None:
    """One ``Trainer.fit``. ``loaders`` serve training and validation rows; ``options`` are the Trainer's."""
    quiet: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "limit_val_batches": None if loaders[1:] else 0,
    }
    device = settings.device
    with _borrowed:
        trainer = Trainer(
            accelerator=device.type,
            strategy=SingleDeviceStrategy(device),  # Lightning would take the first GPU, not the caller's
            max_epochs=epochs,
            precision=settings.precision,
            deterministic=settings.deterministic,
            benchmark=settings.benchmark,
            detect_anomaly=settings.detect_anomaly,
            callbacks=list(callbacks),
            plugins=[LightningEnvironment()],  # a pack is one process, also inside a Slurm job
            devices=1,
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
            **quiet | options,
        )
        # Lightning patches the DataLoader class while it fetches a loader, which two threads cannot do at once.
        for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
            loop.setup_data = _in_turn(loop.setup_data)  # type: ignore[method-assign]
        _fit(trainer, module, loaders)


def _fit(trainer: Trainer, module: LightningModule, loaders: Sequence[Iterable[Any]]) -> None:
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


def _in_turn(work: Callable[[], None]) -> Callable[[], None]:
    def locked() -> None:
        with _LOADER_TURN:
            work()

    return locked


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


_borrowed = SharedContext(_quiet_and_undone)
