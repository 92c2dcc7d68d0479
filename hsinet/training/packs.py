"""A pack made ready for training: its data on the device, each network's plan, and the loops that run them.

The settings that are ``auto`` (learning rate, decay, noise and patience) are resolved here, from each member's own
training rows.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.nn.mlp_blend import ViewNetworks
from hsinet.nn.network import (
    CPU_STEP_BYTES,
    LIMIT,
    PATIENCE,
    NetworkModel,
    SchedulerFactory,
    budget_epochs,
    variant_count,
)
from hsinet.nn.rank_head import same_gaps
from hsinet.numerics.arrays import even_slices, inverse_sd, padded_rows
from hsinet.numerics.execution import CPU, as_tensor, seeded, side_by_side
from hsinet.preprocessing.augmentation import Change
from hsinet.solvers.model import Pack, State, TrainingSet
from hsinet.solvers.ridge import ROWS, UNKNOWN, Pilot, pilot
from hsinet.training import graphs
from hsinet.training.epoch import (
    GPU_READ_EVERY,
    BudgetEpoch,
    Epoch,
    LoopSettings,
    NetworkPlan,
    TrainingData,
    TrainingLoop,
    run_epochs,
)
from hsinet.training.optimizer import FUSED, UpdateSettings
from hsinet.training.settings import FitSettings

_DECAY_PER_ERROR, _CLASS_DECAY = 6.0, 0.3
_VIEW_BATCH_SIZE, _VIEW_LR = 64, 0.01  # of the networks of ``mlp_blend``
_CPU_VIEW_NETWORKS = 40  # in one loop: what fits a core's cache


def make_pack(
    samples: Samples, members: Sequence[Member], device: torch.device, cuda_graphs: bool = True
) -> Pack:
    """The data of one fit, on the device."""
    train = np.stack([member.train for member in members]) & samples.known
    x, y, mask = (as_tensor(array, device) for array in (samples.x, samples.y, train))
    return Pack(samples, members, x, y, mask, partial(train_view_networks, cuda_graphs=cuda_graphs))


class PackTraining:
    """All networks of a model's pack in training. On a CPU, as many as fit the cache take their epoch in turn."""

    def __init__(self, model: NetworkModel, pack: Pack, settings: FitSettings) -> None:
        self.model, self.pack = model, pack
        trainer, device = settings.trainer, pack.x.device
        reason = model.reason_against_graphs() if trainer.cuda_graphs and graphs.on_gpu(device) else ""
        if reason:
            graphs.note_eager(reason)
        loop_settings = LoopSettings(
            epoch_class=Epoch if trainer.max_epochs else BudgetEpoch,
            batch_size=min(model.batch_size, len(pack.x)),
            epochs=model.epochs(trainer.max_epochs),
            device=device,
            cuda_graphs=trainer.cuda_graphs and not reason,
            clip=trainer.gradient_clip_val,
            mixup=model.mixup,
            gpu_read_every=1 if settings.callbacks else GPU_READ_EVERY,
        )
        generators = model.generators()
        data = _training_data(model, pack, *model.prepare(pack, generators))
        plans = _plans(model, pack, data, trainer.max_epochs, generators)
        self.data = data = _with_variants(model, pack, data)
        at_once = len(plans)
        if not graphs.on_gpu(device):
            at_once = max(1, CPU_STEP_BYTES // model.step_bytes(loop_settings.batch_size)) * model.ensemble
        weights = model.named_weights()
        learnable = [name for name, weight in weights.items() if weight.requires_grad]
        self.loops = [
            TrainingLoop(
                model.body,
                model.head,
                {name: weight.detach()[part] for name, weight in weights.items()},
                learnable,
                data[part],
                plans[part],
                loop_settings,
            )
            for part in even_slices(len(plans), at_once)
        ]
        #: Of each member's first network.
        self.histories = [history for loop in self.loops for history in loop.histories][:: model.ensemble]

    def close(self) -> None:
        """End the loops and free their graphs, also in the middle of training."""
        while self.loops:
            self.loops.pop().close()

    @torch.no_grad()
    def predict_held_out(self) -> Tensor:
        """As :meth:`TorchModel.predict_held_out`, from the spectra that were preprocessed for training."""
        model, pack = self.model, self.pack
        predicted = pack.y.new_zeros(len(pack.train), *pack.y.shape)
        rows, _ = padded_rows(~pack.train)
        if rows.numel():
            pieces = self.data.pieces(model.each_network(rows), model.body.floats)
            member = torch.arange(len(rows), device=rows.device)[:, None]
            predicted[member, rows] = torch.cat([model.outputs(piece, pack.y.dtype) for piece in pieces], 1)
        return predicted

    def curves(self) -> np.ndarray:
        """Training and validation losses so far (members, epochs, 2); NaN once a network has stopped."""
        epochs = max(len(history.losses) for history in self.histories)
        losses = np.full((len(self.histories), epochs, 2), np.nan)
        for curve, history in zip(losses, self.histories, strict=True):
            curve[: len(history.losses)] = np.reshape(history.losses, (-1, 2))
        return losses

    def diagnostics(self) -> dict[str, np.ndarray]:
        """``losses`` as :meth:`curves` gives them, and ``epochs``, the count kept."""
        kept = [history.best_epoch + 1 for history in self.histories]
        return {"losses": self.curves(), "epochs": np.array(kept)}


def _plans(
    model: NetworkModel,
    pack: Pack,
    data: TrainingData,
    max_epochs: int | None,
    generators: Sequence[np.random.Generator],
) -> list[NetworkPlan]:
    """Each network's plan. Without ``max_epochs``, it trains for ``model.steps``."""
    plans: list[NetworkPlan] = []
    samples, batch_size = pack.samples, min(model.batch_size, len(pack.x))
    scheduler = "warmup_cosine" if model.scheduler == "auto" else model.scheduler
    by_member = zip(pack.members, *map(model.setting, ("activation", "dropout", "patience")), strict=True)
    for member, activation, dropout, patience in by_member:
        inputs = partial(data.inputs_of, len(plans))
        recipe, noise = resolve_auto_settings(model, pack, member, scheduler, inputs)
        if patience == "auto":
            patience = PATIENCE if max_epochs else None
        train = member.train & samples.known
        folds = samples.inner_folds(member) if patience else np.full(len(train), -1)
        spare = samples.spare_folds(folds)
        for seed in range(model.ensemble):
            validation = folds == spare[seed % len(spare)] if len(spare) else np.zeros_like(train)
            rows = train & ~validation
            count = int(rows.sum())
            plan = NetworkPlan(
                key=int(generators[len(plans)].integers(LIMIT)),
                rows=rows,
                validation_rows=validation,
                steps=math.ceil(count / batch_size) if max_epochs else epoch_steps(model.steps, count),
                recipe=recipe,
                activation=activation,
                dropout=dropout,
                patience=patience if validation.any() else None,
                noise=noise,
            )
            plans.append(plan)
    return plans


def resolve_auto_settings(
    model: NetworkModel,
    pack: Pack,
    member: Member,
    scheduler: str | SchedulerFactory | None,
    inputs: Callable[[Tensor], Tensor],
) -> tuple[UpdateSettings, float]:
    """A member's optimiser settings and the SD of its input noise, with a number for each ``auto``.

    ``inputs`` gives the network's inputs (rows, width) for the numbers of some rows.
    """
    samples, noise = pack.samples, model.augment.noise
    optimizer, lr, decay = (
        member.settings.get(name, getattr(model, name)) for name in ("optimizer", "lr", "weight_decay")
    )
    if lr == "auto":
        lr = (0.003 if scheduler is None else 0.01) if model.evenly_scaled else 0.001
        lr = min(lr, model.fine_tuning.highest_lr(model.task)) if model.fine_tuning else lr
    recipe = UpdateSettings(optimizer, lr, 0.0 if decay == "auto" else decay, scheduler)
    needs_decay = decay == "auto" and optimizer in FUSED  # other optimisers may mean another thing by decay
    if needs_decay or noise == "auto":
        rows = pilot_rows(samples, member)
        found = member_pilot(samples, member, rows, inputs(as_tensor(rows, pack.x.device)))
        noise = found.noise if noise == "auto" else noise
        if needs_decay:
            count = int((member.train & samples.known).sum())
            recipe = replace(recipe, auto_decay=auto_decay(found, count, bool(model.task.classes)))
    return recipe, float(noise)


def auto_decay(found: Pilot, rows: int, classes: bool) -> float:
    """The less that spectra tell of a trait, the more decay."""
    return (_CLASS_DECAY if classes else _DECAY_PER_ERROR * found.error) / growth(rows) ** 2


def growth(rows: int) -> float:
    """The factor by which a large table lengthens a budget of steps, and weakens the decay."""
    return max(1.0, math.sqrt(rows / ROWS))


def epoch_steps(steps: int, rows: int) -> int:
    """The steps in each epoch of a budget."""
    return round(steps * growth(rows) / budget_epochs(steps))


def pilot_rows(samples: Samples, member: Member) -> np.ndarray:
    """The training rows that a member's pilot sees."""
    rows = np.flatnonzero(member.train & samples.known)
    return np.sort(np.random.default_rng([member.seed, ROWS]).permutation(rows)[:ROWS])


def member_pilot(samples: Samples, member: Member, rows: np.ndarray, inputs: Tensor) -> Pilot:
    """The pilot of a member whose :func:`pilot_rows` have these inputs (rows, width)."""
    if np.ptp(samples.groups[rows]) == 0:  # with one group to learn from, only its rows can be held out
        samples = replace(samples, groups=np.arange(len(samples.x)))
    folds = samples.inner_folds(member)[rows]
    order = folds.argsort(kind="stable")
    x, y = inputs[as_tensor(order, inputs.device)], as_tensor(samples.y[rows[order]], inputs.device)
    found = []
    for known, targets in same_gaps(y):
        sizes = np.unique(folds[order][known.cpu().numpy()], return_counts=True)[1].tolist()
        found += [pilot(x[known], y[known][:, targets], sizes, bool(samples.task.classes))] * len(targets)
    noise, error = np.exp(np.log(found or [UNKNOWN]).mean(0)).tolist()
    return Pilot(noise / growth(int((member.train & samples.known).sum())), error)


def class_weights(pack: Pack) -> Tensor:
    """Weights (members, 1, classes) under which each class of a member's training rows counts the same."""
    return 1 / (pack.train.to(pack.y.dtype) @ pack.y.nan_to_num()).clamp(min=1)[:, None]


def weighted_targets(
    model: NetworkModel, y: Tensor, known: Tensor, by_class: Tensor | None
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
    model: NetworkModel, pack: Pack, spectra: Tensor, mean: Tensor, gain: Tensor
) -> TrainingData:
    known = pack.train[..., None] & ~pack.y.isnan()
    targets = weighted_targets(model, pack.y, known, class_weights(pack) if model.balanced else None)
    first_row = torch.arange(len(pack.train), device=pack.x.device)[:, None] % len(spectra) * len(pack.x)
    scaling = (first_row, gain[:, None].float(), -(mean * gain)[:, None].float())
    first_row, gain, shift = map(model.each_network, scaling)
    return TrainingData(spectra.float().flatten(0, 1), first_row, gain, shift, *targets)


def augmented(change: Change, x: Tensor) -> Tensor:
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


def _with_variants(model: NetworkModel, pack: Pack, data: TrainingData) -> TrainingData:
    """With augmented copies of each member's training rows: to preprocess each batch would cost too much."""
    (rows, _), blocks = pack.x.shape, []
    count, everything = variant_count(rows), torch.arange(rows, device=pack.x.device)
    for index, (member, train) in enumerate(zip(model.members, pack.train, strict=True)):
        if (change := model.change(x := pack.x[train])) is None:
            return data
        block = data.inputs_of(index * model.ensemble, everything).repeat(1 + count, 1, 1)
        with seeded(member.seed, CPU), seeded(member.seed, x.device):
            for variant in block[1:]:
                variant[train] = model.preprocess.for_member(augmented(change, x), index).float()
        blocks.append(block.flatten(0, 1))
    first_row = torch.arange(len(blocks), device=pack.x.device)[:, None] * len(blocks[0])
    scaling = {"gain": torch.ones_like(data.gain), "shift": torch.zeros_like(data.shift)}
    return replace(
        data, spectra=torch.cat(blocks), first_row=model.each_network(first_row), variants=count, **scaling
    )


def train_view_networks(
    networks: ViewNetworks,
    train: TrainingSet,
    y: Tensor,
    scores: Tensor,
    pilots: Sequence[Pilot],
    cuda_graphs: bool,
) -> State:
    """Train the networks of ``mlp_blend``: for each view, one without each inner fold.

    Args:
        y: (rows, outputs) standardised or one-hot.
        scores: (views, rows, width) each view's inputs.
        pilots: Of each view.

    Returns:
        The weights (views × folds, ...).
    """
    folds, device = np.unique(train.folds), y.device
    body, head, steps = networks.body, networks.head, epoch_steps(networks.steps, len(y))
    plans, starts = [], []
    for view, found in enumerate(pilots):
        decay, noise = auto_decay(found, len(y), networks.classes), found.noise / growth(len(y))
        recipe = UpdateSettings("adam", _VIEW_LR, 0.0, "warmup_cosine", decay)
        for fold in folds:
            rng = np.random.default_rng([train.seed, view, fold])
            rows = (train.folds != fold) | (len(folds) < 2)
            starts.append(body.initial(rng) | head.initial(body.features, y.shape[1], rng))
            key = int(rng.integers(LIMIT))
            plans.append(NetworkPlan(key, rows, np.zeros_like(rows), steps, recipe, "silu", 0.0, None, noise))
    weights = {name: as_tensor(np.stack([start[name] for start in starts]), device) for name in starts[0]}
    data = _view_data(scores, y.float(), len(folds))
    batch_size = min(_VIEW_BATCH_SIZE, len(y))
    settings = LoopSettings(BudgetEpoch, batch_size, budget_epochs(networks.steps), device, cuda_graphs)

    def train_part(part: slice) -> None:
        own = {name: weight[part] for name, weight in weights.items()}
        with closing(TrainingLoop(body, head, own, list(own), data[part], plans[part], settings)) as loop:
            run_epochs([loop])
            loop.collect()

    at_once = len(plans) if graphs.on_gpu(device) else _CPU_VIEW_NETWORKS
    side_by_side(train_part, even_slices(len(plans), at_once), device)
    return weights


def _view_data(scores: Tensor, y: Tensor, folds: int) -> TrainingData:
    """For so many networks on each view's scores (views, rows, width)."""
    views, rows, width = scores.shape
    first_row = torch.arange(views * folds, device=y.device)[:, None] // folds * rows
    gain, target = scores.new_ones(views * folds, 1, width), y.expand(views * folds, -1, -1)
    return TrainingData(
        scores.flatten(0, 1), first_row, gain, 0 * gain, target, torch.ones_like(y).expand_as(target)
    )
