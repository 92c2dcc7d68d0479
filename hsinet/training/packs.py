"""A pack made ready for training: its data on the device, each network's plan, and the loops that run them.

A pack trains in up to three stages. Trials choose each member's recipe among those that ``recipe.py`` offers. Its
networks then train by that recipe. Last, they may be blended with a ridge regression.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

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
    Net,
    NetworkModel,
    Weights,
    budget_epochs,
    variant_count,
)
from hsinet.nn.rank_head import same_gaps
from hsinet.numerics.arrays import even_slices, inverse_sd, padded_rows
from hsinet.numerics.execution import CPU, as_tensor, seeded, side_by_side
from hsinet.preprocessing.augmentation import Change
from hsinet.solvers.blend import ridge_on_views, stacking_weights
from hsinet.solvers.model import Pack, State, TrainingSet
from hsinet.solvers.ridge import Pilot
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
from hsinet.training.optimizer import UpdateSettings
from hsinet.training.recipe import (
    RECORD,
    Recipe,
    as_diagnostic,
    auto_decay,
    epoch_steps,
    folds_to_choose_on,
    growth,
    is_underfitted,
    pilot_rows,
    recipes_to_try,
    relative_error,
    resolve_auto_settings,
)
from hsinet.training.settings import FitSettings

_HARMLESS = (
    1.5  # the most that a saved ridge regression may multiply the squared error on the training rows by
)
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
    """All networks of a model's pack in training. On a CPU, as many as fit the cache take their epoch in turn.

    Making it runs the trials of any recipes. The caller then runs the ``loops``, and calls :meth:`finish`.
    """

    def __init__(self, model: NetworkModel, pack: Pack, settings: FitSettings) -> None:
        self.model = model
        self.pack = pack
        self.trainer = trainer = settings.trainer
        device = pack.x.device
        reason = model.reason_against_graphs() if trainer.cuda_graphs and graphs.on_gpu(device) else ""
        if reason:
            graphs.note_eager(reason)
        self.loop_settings = LoopSettings(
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
        self.members = [
            MemberPlan(model, pack, index, data, trainer.max_epochs) for index in range(len(pack.members))
        ]
        self.data = _with_variants(model, pack, data)
        self.keys = [int(generator.integers(LIMIT)) for generator in generators]
        self._choose_recipes()
        self.plans = [
            member.network_plan(self.keys[member.first_network + seed], member.recipe, member.left_out(seed))
            for member in self.members
            for seed in range(model.ensemble)
        ]
        self.loops = list(self._make_loops(model.named_weights(), self.data, self.plans))
        #: Of each member's first network.
        self.histories = [history for loop in self.loops for history in loop.histories][:: model.ensemble]

    def _make_loops(
        self, weights: Weights, data: TrainingData, plans: Sequence[NetworkPlan]
    ) -> Iterator[TrainingLoop]:
        """The loops that train these networks, and write their results into ``weights``."""
        model, settings = self.model, self.loop_settings
        at_once = len(plans)
        if not graphs.on_gpu(settings.device):
            at_once = max(1, CPU_STEP_BYTES // model.step_bytes(settings.batch_size)) * model.ensemble
        learnable = [name for name, weight in model.named_weights().items() if weight.requires_grad]
        for part in even_slices(len(plans), at_once):
            own = {name: weight.detach()[part] for name, weight in weights.items()}
            yield TrainingLoop(model.body, model.head, own, learnable, data[part], plans[part], settings)

    def _choose_recipes(self) -> None:
        """Train each member's candidate recipes without one of its inner folds, and keep the best on that fold.

        All trials are one pack. Those of a member share their starting weights and their batches.
        """
        model, device = self.model, self.pack.x.device
        tuned = [member for member in self.members if len(member.candidates) > 1]
        trials = [(member, recipe) for member in tuned for recipe in member.candidates]
        if not trials:
            return
        networks = torch.tensor([member.first_network for member, _ in trials], device=device)
        weights = {name: weight.detach()[networks] for name, weight in model.named_weights().items()}
        data = self.data[networks]
        plans = [
            member.network_plan(self.keys[member.first_network], recipe, member.spare[0])
            for member, recipe in trials
        ]
        with torch.autocast(device.type, torch.bfloat16, enabled=self.trainer.precision == "bf16-mixed"):
            for loop in self._make_loops(weights, data, plans):
                with closing(loop):
                    run_epochs([loop])
                    loop.collect()

        rows, real = padded_rows(as_tensor(np.stack([member.spare[0] for member, _ in trials]), device))
        net = Net(model.body, model.head, [plan.activation for plan in plans])
        losses = iter(data.loss(net, weights, rows, data.targets(rows, real)).tolist())
        for member in tuned:
            member.choose([next(losses) for _ in member.candidates])

    def close(self) -> None:
        """End the loops and free their graphs, also in the middle of training."""
        while self.loops:
            self.loops.pop().close()

    @torch.no_grad()
    def finish(self) -> tuple[Tensor, dict[str, Any]]:
        """Blend the trained networks with their ridge regressions, if they have any, and predict.

        Returns:
            What :meth:`TorchModel.predict_held_out` gives, and the diagnostics by member: ``losses`` as :meth:`curves`
            gives them, ``epochs``, the count kept, and each member's record of its recipe.
        """
        model, pack = self.model, self.pack
        predicted = alone = self._held_out_by_networks()
        seen, real = padded_rows(as_tensor(np.stack([member.seen for member in self.members]), pack.x.device))
        in_training = pack.y.new_zeros(len(seen), model.ensemble, 0, pack.y.shape[1])
        in_training = torch.cat([in_training, *self._network_outputs(seen)], 2)

        if model.fine_tuning and model.ridge_blend == "auto":
            model.fine_tuning.inherit_ridge(model, pack)
        shares = np.zeros((len(self.members), len(model.task.targets)))
        if model.has_ridge or any(member.blends for member in self.members):
            views = model.preprocess.ridge_views(pack.x, model.preprocess.transform(pack.x))
            if model.has_ridge:
                self._drop_harmful_ridge(views, in_training.mean(1), seen, real)
            else:
                fits = [member.fit_ridge(views, in_training[member.index]) for member in self.members]
                model.remember(**{name: torch.stack([fit[name] for fit in fits]) for name in fits[0]})
            predicted = model.blend_with_ridge(alone, views)
            shares = model.ridge_share.cpu().numpy()

        on_host = zip(in_training.mean(1).cpu().numpy(), alone.cpu().numpy(), shares, strict=True)
        records = [
            as_diagnostic(self._settings(member) | member.describe_fit(*outputs))
            for member, outputs in zip(self.members, on_host, strict=True)
        ]
        kept = np.array([history.best_epoch + 1 for history in self.histories])
        return predicted, {"losses": self.curves(), "epochs": kept, RECORD: records}

    def _network_outputs(self, rows: Tensor) -> Iterator[Tensor]:
        """(members, ensemble, rows, outputs) for each member's own ``rows`` (members, rows), a few rows at a time."""
        model = self.model
        if rows.numel():
            for piece in self.data.pieces(model.each_network(rows), model.body.floats):
                yield model.network_outputs(piece, self.pack.y.dtype)

    def _held_out_by_networks(self) -> Tensor:
        """The networks' mean outputs (members, rows, outputs), of which only a member's held-out rows are right."""
        pack = self.pack
        predicted = pack.y.new_zeros(len(pack.train), *pack.y.shape)
        rows, _ = padded_rows(~pack.train)
        if rows.numel():
            member = torch.arange(len(rows), device=rows.device)[:, None]
            predicted[member, rows] = torch.cat([piece.mean(1) for piece in self._network_outputs(rows)], 1)
        return predicted

    def _drop_harmful_ridge(
        self, views: Sequence[Tensor], by_networks: Tensor, rows: Tensor, real: Tensor
    ) -> None:
        """An inherited ridge regression learns nothing, so it loses its share if it spoils the fit to the new rows.

        ``by_networks`` are the mean outputs for the ``rows`` (members, rows), of which the ``real`` ones count.
        """
        model = self.model
        member = torch.arange(len(rows), device=rows.device)[:, None]

        def squared_errors(outputs: Tensor) -> Tensor:
            return ((outputs - self.pack.y[rows]).square() * real[..., None]).nansum(1)

        blended = model.blend_with_ridge(by_networks, [view[member % len(view), rows] for view in views])
        is_harmless = squared_errors(blended) <= _HARMLESS * squared_errors(by_networks)
        model.remember(ridge_share=model.ridge_share * is_harmless)

    def _settings(self, member: "MemberPlan") -> dict[str, Any]:
        """A member's place, and what each of its ``auto`` settings became."""
        plan, recipe = self.plans[member.first_network], member.recipe
        scheduler = recipe.updates.scheduler
        return {
            "repeat": member.member.repeat,
            "fold": "refit" if member.member.train.all() else member.member.fold,
            "recipe": recipe.name,
            "lr": recipe.updates.lr,
            "weight_decay": recipe.updates.weight_decay + recipe.updates.auto_decay,
            "noise": recipe.noise,
            "mixup": self.model.mixup,
            "scheduler": "own" if callable(scheduler) else scheduler,
            "patience": plan.patience,
            "steps": plan.steps * len(self.histories[member.index].losses),
            "pca": self.model.whitened,
            "inner_losses": "; ".join(f"{name}: {loss:.4g}" for name, loss in member.inner_losses.items()),
        }

    def curves(self) -> np.ndarray:
        """Training and validation losses so far (members, epochs, 2); NaN once a network has stopped."""
        epochs = max(len(history.losses) for history in self.histories)
        losses = np.full((len(self.histories), epochs, 2), np.nan)
        for curve, history in zip(losses, self.histories, strict=True):
            curve[: len(history.losses)] = np.reshape(history.losses, (-1, 2))
        return losses


class MemberPlan:
    """How one member of a pack is trained: its recipe, and the inner folds that its networks leave out."""

    def __init__(
        self, model: NetworkModel, pack: Pack, index: int, data: TrainingData, max_epochs: int | None
    ) -> None:
        self.model = model
        self.pack = pack
        self.index = index
        self.first_network = index * model.ensemble
        self.max_epochs = max_epochs
        self.member = member = pack.members[index]
        samples = pack.samples
        self.train = member.train & samples.known

        scheduler = "warmup_cosine" if model.scheduler == "auto" else model.scheduler
        inputs = partial(data.inputs_of, self.first_network)
        self.recipe = resolve_auto_settings(model, pack, member, scheduler, inputs)
        self.candidates = recipes_to_try(model, member, self.recipe)
        self.inner_losses: dict[str, float] = {}
        self.blends = model.blends_with_ridge(int(self.train.sum()))
        self.patience = self._setting("patience")
        if self.patience == "auto":
            self.patience = PATIENCE if max_epochs else None
        if self.patience and len(np.unique(samples.groups[self.train])) < 2:
            self.patience = None  # no group is left to stop on

        #: Masks (rows,) of the inner folds that a network may leave out.
        self.spare: list[np.ndarray] = []
        if self.patience or self.blends or len(self.candidates) > 1:
            self.folds = folds_to_choose_on(samples, member)
            self.spare = [self.folds == fold for fold in samples.spare_folds(self.folds)]
        if not self.spare:
            self.candidates = [self.recipe]
            self.blends = False
        #: A mask (rows,) of the training rows on which the fit is judged afterwards, if anything needs that.
        self.seen = np.zeros_like(self.train)
        if self.recipe.pilot or self.blends or model.fine_tuning:
            self.seen[pilot_rows(samples, member)] = True

    def choose(self, losses: Sequence[float]) -> None:
        """Take the candidate whose loss on the inner fold is least. That of a diverged one is NaN."""
        self.inner_losses = {recipe.name: loss for recipe, loss in zip(self.candidates, losses, strict=True)}
        best = self.candidates[int(np.nan_to_num(losses, nan=np.inf).argmin())]
        self.recipe = replace(best, updates=replace(best.updates, chosen_by=self.index))

    def left_out(self, seed: int) -> np.ndarray:
        """The training rows (rows,) that a network of the ensemble stops on or is weighed on, and never learns from."""
        if self.spare and (self.patience or self.blends):
            return self.spare[seed % len(self.spare)]
        return np.zeros_like(self.train)

    def network_plan(self, key: int, recipe: Recipe, left_out: np.ndarray) -> NetworkPlan:
        """Without ``max_epochs``, the network trains for ``model.steps``."""
        rows = self.train & ~left_out
        count = int(rows.sum())
        batches = math.ceil(count / min(self.model.batch_size, len(rows)))
        stops_early = bool(self.patience and left_out.any())
        return NetworkPlan(
            key=key,
            rows=rows,
            validation_rows=left_out & stops_early,
            steps=batches if self.max_epochs else epoch_steps(self.model.steps, count),
            recipe=recipe.updates,
            activation=self._setting("activation"),
            dropout=self._setting("dropout"),
            patience=self.patience if stops_early else None,
            noise=recipe.noise,
        )

    def fit_ridge(self, views: Sequence[Tensor], by_networks: Tensor) -> State:
        """The member's ridge regression, and its share by the errors on the inner folds that the networks left out.

        Args:
            views: ``Preprocess.ridge_views`` of all rows, each (1 or members, rows, width).
            by_networks: (ensemble, rows, outputs) the networks' outputs for the ``seen`` rows, and padding.
        """
        samples, y = self.pack.samples, self.pack.y
        views = [view[self.index % len(view)] for view in views]
        weights = y.new_zeros(sum(view.shape[1] for view in views), y.shape[1])
        offset = y.new_zeros(1, y.shape[1])
        share = np.zeros(y.shape[1])
        if self.blends:
            seen = np.flatnonzero(self.seen)
            rows = seen[self.folds[seen].argsort(kind="stable")]
            left_out = np.stack([self.left_out(seed) for seed in range(self.model.ensemble)])
            for known, targets in same_gaps(as_tensor(samples.y[rows])):
                own = rows[known.numpy()]
                sizes = np.unique(self.folds[own], return_counts=True)[1].tolist()
                judged = left_out[:, own].any(0)
                if len(sizes) < 2 or not judged.any():
                    continue
                at = as_tensor(own, y.device)
                ridge = ridge_on_views([view[at] for view in views], y[at][:, targets], sizes)
                weights[:, targets] = ridge.weights
                offset[:, targets] = ridge.offset

                unseen = as_tensor(left_out[:, own, None], y.device)
                outputs = by_networks[:, as_tensor(np.searchsorted(seen, own), y.device)]
                held_out = (outputs * unseen).sum(0) / unseen.sum(0).clamp(min=1)
                residuals = torch.stack([(y[at] - held_out)[:, targets], ridge.residuals]).cpu()
                residuals = residuals[:, torch.as_tensor(judged, device="cpu")]
                groups = len(np.unique(samples.groups[own[judged]]))
                for column, target in enumerate(targets):
                    share[target] = stacking_weights(residuals[..., [column]], groups)[1]
        return {"ridge_weights": weights, "ridge_offset": offset, "ridge_share": y.new_tensor(share)}

    def describe_fit(
        self, in_training: np.ndarray, alone: np.ndarray, ridge_share: np.ndarray
    ) -> dict[str, Any]:
        """How well the networks did, from their mean outputs for the ``seen`` rows and for all rows."""
        samples = self.pack.samples
        observed = samples.y[self.seen]
        training_error = relative_error(observed, in_training[: len(observed)], bool(samples.task.classes))
        pilot_error = self.recipe.pilot.error if self.recipe.pilot else math.nan
        held_out = ~self.member.train & samples.known
        counts = np.array([held_out.sum()])
        rmse = np.array([np.nan])
        if not samples.task.classes:
            errors = alone[held_out] - samples.y[held_out]
            counts = np.isfinite(errors).sum(0)
            rmse = np.sqrt(np.nansum(errors**2, 0) / np.where(counts, counts, np.nan))
        return {
            "training_error": training_error,
            "pilot_error": pilot_error,
            "underfitted": is_underfitted(training_error, pilot_error),
            "ridge_share": ridge_share.tolist(),
            "held_out_rows": counts.tolist(),
            "rmse_alone": rmse.tolist(),
        }

    def _setting(self, name: str) -> Any:
        return self.member.settings.get(name, getattr(self.model, name))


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
