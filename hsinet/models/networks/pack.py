"""A network's members made ready for training: their standardised data, their plans, and the loops that run them."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError
from hsinet.models.base import Pack
from hsinet.models.networks.layers import CPU_STEP_BYTES, NetworkLayers
from hsinet.models.networks.recipe import (
    PATIENCE,
    epoch_steps,
    member_pilot,
    pilot_rows,
    suited_decay,
    suited_lr,
    variant_count,
)
from hsinet.nn.own_module import seeded
from hsinet.nn.training import graphs
from hsinet.nn.training.batches import TrainingData
from hsinet.nn.training.draws import LIMIT
from hsinet.nn.training.epoch import NetworkPlan
from hsinet.nn.training.loop import History, LoopSettings, TrainingLoop
from hsinet.nn.training.optimizer import FUSED
from hsinet.nn.training.updates import UpdateSettings
from hsinet.numerics.arrays import even_slices, inverse_sd
from hsinet.numerics.execution import CPU, as_tensor
from hsinet.preprocessing.augmentation import Change

STEP_SECONDS = (
    0.1  # a Trainer's step costs as much as a small epoch, so unless it is watched it holds several
)


class PackTraining:
    """All networks of a model's pack in training. On a CPU, as many as fit the cache take their epoch in turn."""

    def __init__(self, model: NetworkLayers, pack: Pack, settings: LoopSettings) -> None:
        batch_size, generators = settings.batch_size, model.generators()
        self.data = _training_data(model, pack, *model.prepare(pack, generators))
        plans = _plans(model, self.data, settings, generators)
        self.data = _with_variants(model, pack, self.data)
        at_once = len(plans)
        if not graphs.on_gpu(settings.device):
            at_once = max(1, CPU_STEP_BYTES // model.step_bytes(batch_size)) * model.ensemble
        weights = model.named_weights()
        learnable = [name for name, weight in weights.items() if weight.requires_grad]
        self.loops = [
            TrainingLoop(
                model.body,
                model.head,
                {name: weight.detach()[part] for name, weight in weights.items()},
                learnable,
                self.data[part],
                plans[part],
                settings,
            )
            for part in even_slices(len(plans), at_once)
        ]
        self.histories = [history for loop in self.loops for history in loop.histories]

    @property
    def running(self) -> list[TrainingLoop]:
        return [loop for loop in self.loops if loop.active and loop.done < loop.settings.epochs]

    @property
    def epochs_done(self) -> int:
        return max(loop.done for loop in self.loops)

    def collect(self) -> None:
        """Give the model what has been learnt so far."""
        for loop in self.loops:
            loop.collect()

    def close(self) -> None:
        """Collect, and keep only the data and the histories."""
        self.collect()
        self.release()

    def release(self) -> None:
        """End the loops and free their graphs, also in the middle of training."""
        while self.loops:
            self.loops.pop().release()


def train_for(seconds: float, packs: Sequence[PackTraining]) -> bool:
    """Run one epoch, and more while the time lasts. Says whether training is over.

    Every pack starts its epoch before any is waited for, so on a GPU they overlap.
    """
    until = time.perf_counter() + seconds
    while loops := [loop for pack in packs for loop in pack.running]:
        for loop in loops:
            loop.run_epoch()
        for loop in loops:
            loop.catch_up()
        if time.perf_counter() >= until:
            break
    return not any(pack.running for pack in packs)


def curves(histories: Sequence[History]) -> np.ndarray:
    """Training and validation losses (networks, epochs, 2); NaN once a network has stopped."""
    losses = np.full((len(histories), max(len(history.losses) for history in histories), 2), np.nan)
    for curve, history in zip(losses, histories, strict=True):
        curve[: len(history.losses)] = np.reshape(history.losses, (-1, 2))
    return losses


def class_weights(pack: Pack) -> Tensor:
    """Weights (members, 1, classes) under which each class of a member's training rows counts the same."""
    return 1 / (pack.train.to(pack.y.dtype) @ pack.y.nan_to_num()).clamp(min=1)[:, None]


def weighted_targets(
    model: NetworkLayers, y: Tensor, known: Tensor, by_class: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What the loss compares the output with, and each entry's weight: both (networks, rows, outputs).

    ``y`` (rows, outputs) is in the traits' units or one-hot. Only what ``known`` (members, rows, outputs) marks counts.
    """
    if not model.task.classes:
        y = (y - model.target_mean[:, None]) * inverse_sd(model.target_std.square())[:, None]
    target, weight = torch.where(known, y, 0), known.to(y.dtype)
    if by_class is not None:
        weight = weight * (target * by_class).sum(-1, keepdim=True)
    return model.each_network(target.float()), model.each_network(weight.float())


def _training_data(
    model: NetworkLayers, pack: Pack, spectra: Tensor, mean: Tensor, gain: Tensor
) -> TrainingData:
    known = pack.train[..., None] & ~pack.y.isnan()
    targets = weighted_targets(model, pack.y, known, class_weights(pack) if model.balanced else None)
    first_row = torch.arange(len(pack.train), device=pack.x.device)[:, None] % len(spectra) * len(pack.x)
    scaling = (first_row, gain[:, None].float(), -(mean * gain)[:, None].float())
    first_row, gain, shift = map(model.each_network, scaling)
    return TrainingData(spectra.float().flatten(0, 1), first_row, gain, shift, *targets)


def changed(change: Change, x: Tensor) -> Tensor:
    """Augmented spectra. The change may be the user's own."""
    try:
        result = change(x.clone())
    except Exception as error:
        raise InputError(
            f"augment failed: {type(error).__name__}: {error}. It is called as augment(spectra)."
        ) from error
    if not (isinstance(result, Tensor) and result.shape == x.shape):
        raise InputError("augment must give a tensor of the shape that it was given, (rows, bands).")
    return result.detach().to(x.dtype)


def _with_variants(model: NetworkLayers, pack: Pack, data: TrainingData) -> TrainingData:
    """With augmented copies of each member's training rows: to preprocess each batch would cost too much."""
    (rows, _), blocks = pack.x.shape, []
    count, everything = variant_count(rows), torch.arange(rows, device=pack.x.device)
    for index, (member, train) in enumerate(zip(model.members, pack.train, strict=True)):
        if (change := model.change(x := pack.x[train])) is None:
            return data
        block = data.inputs_of(index * model.ensemble, everything).repeat(1 + count, 1, 1)
        with seeded(member.seed, CPU), seeded(member.seed, x.device):
            for variant in block[1:]:
                variant[train] = model.preprocess.for_member(changed(change, x), index).float()
        blocks.append(block.flatten(0, 1))
    first_row = torch.arange(len(blocks), device=pack.x.device)[:, None] * len(blocks[0])
    scaling = {"gain": torch.ones_like(data.gain), "shift": torch.zeros_like(data.shift)}
    return replace(
        data, spectra=torch.cat(blocks), first_row=model.each_network(first_row), variants=count, **scaling
    )


def suited(
    model: NetworkLayers, index: int, inputs: Callable[[Tensor], Tensor]
) -> tuple[UpdateSettings, float]:
    """A member's recipe and input noise, with each ``auto`` worked out. ``inputs`` gives those of some of its rows."""
    member, noise = model.members[index], model.augment.noise
    optimizer, lr, decay = (
        member.settings.get(name, getattr(model, name)) for name in ("optimizer", "lr", "weight_decay")
    )
    if lr == "auto":
        lr = suited_lr(model.evenly_scaled, model.schedule is not None)
        lr = min(lr, model.fine_tuning.highest_lr(model.task)) if model.fine_tuning else lr
    recipe = UpdateSettings(optimizer, lr, 0.0 if decay == "auto" else decay, model.schedule)
    suits_decay = decay == "auto" and optimizer in FUSED  # other optimisers may mean another thing by decay
    if suits_decay or noise == "auto":
        rows = pilot_rows(model.samples, member)
        found = member_pilot(model.samples, member, rows, inputs(as_tensor(rows, model.device)))
        noise = found.noise if noise == "auto" else noise
        count = int((member.train & model.samples.known).sum())
        recipe = replace(
            recipe, suited_decay=suits_decay * suited_decay(found, count, bool(model.task.classes))
        )
    return recipe, float(noise)


def _plans(
    model: NetworkLayers,
    data: TrainingData,
    settings: LoopSettings,
    generators: Sequence[np.random.Generator],
) -> list[NetworkPlan]:
    plans: list[NetworkPlan] = []
    by_member = zip(model.members, *map(model.setting, ("activation", "dropout", "patience")), strict=True)
    for index, (member, activation, dropout, patience) in enumerate(by_member):
        recipe, noise = suited(model, index, partial(data.inputs_of, len(plans)))
        if patience == "auto":
            patience = None if settings.budgeted else PATIENCE
        train = member.train & model.samples.known
        folds = model.samples.inner_folds(member) if patience else np.full(len(train), -1)
        spare = model.samples.spare_folds(folds)
        for seed in range(model.ensemble):
            validation = folds == spare[seed % len(spare)] if len(spare) else np.zeros_like(train)
            rows, rng = train & ~validation, generators[len(plans)]
            key, generator = (
                (0, rng) if member.settings.get("first_release") else (int(rng.integers(LIMIT)), None)
            )
            count, waits = int(rows.sum()), patience if validation.any() else None
            steps = (
                epoch_steps(model.steps, count)
                if settings.budgeted
                else math.ceil(count / settings.batch_size)
            )
            plans.append(
                NetworkPlan(
                    key, rows, validation, steps, recipe, activation, dropout, waits, generator, noise
                )
            )
    return plans
