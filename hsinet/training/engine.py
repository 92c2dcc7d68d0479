"""The engine: how many members a pack holds, and the one ``Trainer.fit`` that fits them."""

import gc
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.models.base import Model
from hsinet.models.lightning.own import OwnLightning
from hsinet.models.network import Network
from hsinet.numerics.arrays import even_slices
from hsinet.numerics.execution import exact_float32, is_out_of_memory, ordinary_autograd, turn_on
from hsinet.parallel.machine import free_memory
from hsinet.training.callbacks import make_callback
from hsinet.training.own_lightning import fit_own
from hsinet.training.settings import FitSettings, TrainerSettings
from hsinet.training.trainer import run_trainer

Advance = Callable[[float], None]  # told how many members' worth of work was just done
Result = TypeVar("Result")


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


def fit_pack(
    settings: FitSettings,
    samples: Samples,
    members: Sequence[Member],
    keep: Collection[int] = (),
    advance: Advance | None = None,
) -> Fitted:
    """One ``Trainer.fit``, or two halves if memory runs out all the same. Arguments and result can be pickled."""
    fit = partial(_fit, settings, samples, members, keep, advance or (lambda _: None))
    fitted = fit_within_memory(fit, settings.trainer.device)
    if fitted is not None:
        return fitted
    if len(members) == 1:
        raise InputError(
            f"One {settings.spec.name} model of {len(samples.x):,} rows × {samples.x.shape[1]:,} bands does not "
            "fit in memory. Make the model smaller, or keep fewer bands with preprocess.keep."
        )
    half = len(members) // 2
    first = fit_pack(settings, samples, members[:half], [i for i in keep if i < half], advance)
    second = fit_pack(settings, samples, members[half:], [i - half for i in keep if i >= half], advance)
    return Fitted.joined([first, second])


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


@contextmanager
def dropping_graphs(models: Sequence[Model]) -> Iterator[None]:
    """However the block ends, these models have no CUDA graphs afterwards."""
    try:
        yield
    finally:
        with ExitStack() as every_model:  # which goes on after an error
            for model in models:
                if isinstance(model, Network) and hasattr(model, "pack_training"):
                    every_model.callback(model.pack_training.release)


def prepared(settings: FitSettings, samples: Samples, members: Sequence[Member]) -> Model:
    """The model that a Trainer is to fit these members of."""
    model = settings.spec.build(samples.task)
    model.set_members(samples, members)
    model.cuda_graphs, model.gradient_clip_val = (
        settings.trainer.cuda_graphs,
        settings.trainer.gradient_clip_val,
    )
    model.watched, model.budgeted = bool(settings.callbacks), settings.trainer.max_epochs is None
    return model


def collected(model: Model, where: torch.device, keep: Collection[int], started: float) -> Fitted:
    """What a fitted pack leaves behind. ``started`` is the ``time.perf_counter()`` before its fit."""
    predictions = model.to(where).eval().predict_held_out(model.pack).double().cpu().numpy()
    predictions[np.stack([member.train for member in model.members])] = np.nan
    by_name = model.diagnostics()
    diagnostics = [
        {name: values[index] for name, values in by_name.items()} for index in range(len(predictions))
    ]
    states = {index: model.member_state(index) for index in keep}
    # The Trainer and the model refer to each other, and would hold their memory until the garbage collector runs.
    del model.pack
    if where.type != "cpu":
        model.to("meta")
    return Fitted(predictions, diagnostics, states, time.perf_counter() - started)


class Progress(Callback):
    """Tells ``advance`` how much of the work on so many members each epoch has done."""

    def __init__(self, advance: Advance, members: int, epochs: int) -> None:
        self.advance, self.members, self.epochs, self.told = advance, members, epochs, 0

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._tell(getattr(module, "epochs_done", self.told + 1))  # a pack's step may hold several epochs

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._tell(self.epochs)

    def _tell(self, done: int) -> None:
        self.advance(self.members * (done - self.told) / self.epochs)
        self.told = done


def _fit(
    settings: FitSettings,
    samples: Samples,
    members: Sequence[Member],
    keep: Collection[int],
    advance: Advance,
) -> Fitted:
    started, model = time.perf_counter(), prepared(settings, samples, members)
    epochs = model.epochs(settings.trainer.max_epochs)
    on_pack = not isinstance(model, OwnLightning)
    callbacks = [make_callback(node, on_pack) for node in settings.callbacks if model.iterative]
    callbacks.append(Progress(advance, len(members), epochs))
    if isinstance(model, OwnLightning):
        fit_own(model, settings.trainer, callbacks)
    else:
        with dropping_graphs([model]):
            run_trainer(model, settings.trainer, epochs, callbacks)
    return collected(model, settings.trainer.device, keep, started)
