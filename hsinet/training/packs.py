"""Set up a pack (fits, or members, that train together): its data, each network's plan, and the training loops.

A pack trains in up to three stages. With ``model.tune``, trial networks first choose each member's *recipe*
(learning rate, noise and weight decay) among those that ``recipe.py`` offers. The member's networks then train with
that recipe. Last, they may be blended with a ridge regression.
"""

import math
from collections.abc import Iterator, Sequence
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
    HASH_LIMIT,
    PATIENCE,
    Net,
    NetworkModel,
    Weights,
    budget_epochs,
    variant_count,
)
from hsinet.numerics.arrays import even_slices, fold_sizes, inverse_sd, padded_rows, targets_by_known_rows
from hsinet.numerics.execution import CPU, as_tensor, fixed_torch_seed, parallel_map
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
    train_to_end,
)
from hsinet.training.optimizer import UpdateSettings
from hsinet.training.recipe import (
    RECIPE_RECORD,
    Recipe,
    as_diagnostic,
    auto_decay,
    epoch_steps,
    folds_to_choose_on,
    is_underfitted,
    pilot_rows,
    recipes_to_try,
    relative_error,
    resolve_auto_settings,
    table_size_factor,
)
from hsinet.training.settings import FitSettings

#: A fine-tuned model drops its saved ridge regression if that raises the squared training error above this ratio.
_MAX_RIDGE_ERROR_RATIO = 1.5
# The networks of ``mlp_blend``.
_VIEW_BATCH_SIZE = 64
_VIEW_LR = 0.01
_CPU_VIEW_NETWORKS = 40  # how many train in one loop on a CPU, so that they fit in a core's cache


def make_pack(
    samples: Samples, members: Sequence[Member], device: torch.device, cuda_graphs: bool = True
) -> Pack:
    """Return a pack: the samples on the device, with a mask of training rows for each fit (member).

    Rows without a target are never training rows. ``cuda_graphs`` lets the networks of ``mlp_blend`` use CUDA graphs on
    a GPU, which changes only their speed.
    """
    train = np.stack([member.train for member in members]) & samples.known
    x, y, mask = (as_tensor(array, device) for array in (samples.x, samples.y, train))
    return Pack(samples, members, x, y, mask, partial(train_view_networks, cuda_graphs=cuda_graphs))


class PackTraining:
    """The training of a pack (one model's fits that train together), from tuning to the held-out predictions.

    The constructor runs any trials of recipes (learning rate, noise and weight decay). The caller then runs
    the ``loops``, and calls :meth:`finish`. On a CPU there may be several loops, each with as many networks as
    fit in the cache.
    """

    def __init__(self, model: NetworkModel, pack: Pack, settings: FitSettings) -> None:
        """Initialise the networks, choose the training settings of each fit (member), and build the training loops.

        With ``model.tune``, this already trains the trial networks that compare the settings.
        """
        self.model = model
        self.pack = pack
        self.trainer = trainer = settings.trainer
        device = pack.x.device
        reason = model.reason_against_graphs() if trainer.cuda_graphs and graphs.on_gpu(device) else ""
        if reason:
            graphs.log_eager_fallback(reason)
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
        self.data = _add_augmented_copies(model, pack, data)
        self.keys = [int(generator.integers(HASH_LIMIT)) for generator in generators]
        self._choose_recipes()
        self.plans = [
            member.network_plan(self.keys[member.first_network + seed], member.recipe, member.left_out(seed))
            for member in self.members
            for seed in range(model.ensemble)
        ]
        self.loops = list(self._make_loops(model.named_weights(), self.data, self.plans))
        #: The losses of each member's first network.
        self.histories = [history for loop in self.loops for history in loop.histories][:: model.ensemble]

    def _make_loops(
        self, weights: Weights, data: TrainingData, plans: Sequence[NetworkPlan]
    ) -> Iterator[TrainingLoop]:
        """Yield the loops that train the networks in ``plans`` and write their results into ``weights``."""
        model = self.model
        settings = self.loop_settings
        networks_per_loop = len(plans)
        if not graphs.on_gpu(settings.device):
            networks_per_loop = (
                max(1, CPU_STEP_BYTES // model.step_bytes(settings.batch_size)) * model.ensemble
            )
        learnable = [name for name, weight in model.named_weights().items() if weight.requires_grad]
        for part in even_slices(len(plans), networks_per_loop):
            part_weights = {name: weight.detach()[part] for name, weight in weights.items()}
            yield TrainingLoop(
                model.body, model.head, part_weights, learnable, data[part], plans[part], settings
            )

    def _choose_recipes(self) -> None:
        """Choose each fit's (member's) recipe: its learning rate, noise and weight decay.

        Each candidate recipe trains one trial network without one inner fold, and the recipe with the lowest loss on
        that fold is kept. The trials of all members train together. Those of one member share their initial weights
        and their batches.
        """
        model = self.model
        device = self.pack.x.device
        tuned = [member for member in self.members if len(member.candidates) > 1]
        trials = [(member, recipe) for member in tuned for recipe in member.candidates]
        if not trials:
            return
        networks = torch.tensor([member.first_network for member, _ in trials], device=device)
        weights = {name: weight.detach()[networks] for name, weight in model.named_weights().items()}
        data = self.data[networks]
        plans = [
            member.network_plan(self.keys[member.first_network], recipe, member.validation_folds[0])
            for member, recipe in trials
        ]
        with torch.autocast(device.type, torch.bfloat16, enabled=self.trainer.precision == "bf16-mixed"):
            for loop in self._make_loops(weights, data, plans):
                train_to_end(loop)

        rows, real = padded_rows(
            as_tensor(np.stack([member.validation_folds[0] for member, _ in trials]), device)
        )
        net = Net(model.body, model.head, [plan.activation for plan in plans])
        losses = iter(data.loss(net, weights, rows, data.targets(rows, real)).tolist())
        for member in tuned:
            member.choose_recipe([next(losses) for _ in member.candidates])

    def close(self) -> None:
        """End the loops and free their graphs, also in the middle of training."""
        while self.loops:
            self.loops.pop().close()

    @torch.no_grad()
    def finish(self) -> tuple[Tensor, dict[str, Any]]:
        """After training, fit any ridge regressions to blend with, and predict the held-out rows of each fit (member).

        Returns:
            The predictions (members, rows, outputs), which are valid only for held-out rows, and the diagnostics by
            member: ``losses`` from :meth:`curves`, the number of ``epochs`` kept, and its settings and errors.
        """
        model = self.model
        pack = self.pack
        by_networks = self._held_out_by_networks()
        scored = np.stack([member.scored_rows for member in self.members])
        rows, real = padded_rows(as_tensor(scored, pack.x.device))
        no_rows = pack.y.new_zeros(len(rows), model.ensemble, 0, pack.y.shape[1])
        training_outputs = torch.cat([no_rows, *self._network_outputs(rows)], 2)

        if model.fine_tuning and model.ridge_blend == "auto":
            model.fine_tuning.inherit_ridge(model, pack)
        predicted = by_networks
        ridge_shares = np.zeros((len(self.members), len(model.task.targets)))
        if model.has_ridge or any(member.blends_ridge for member in self.members):
            views = model.preprocess.ridge_views(pack.x, model.preprocess.transform(pack.x))
            if model.has_ridge:
                self._drop_harmful_ridge(views, training_outputs.mean(1), rows, real)
            else:
                fits = [member.fit_ridge(views, training_outputs[member.index]) for member in self.members]
                model.remember(**{name: torch.stack([fit[name] for fit in fits]) for name in fits[0]})
            predicted = model.blend_with_ridge(by_networks, views)
            ridge_shares = model.ridge_share.cpu().numpy()

        on_cpu = zip(
            training_outputs.mean(1).cpu().numpy(), by_networks.cpu().numpy(), ridge_shares, strict=True
        )
        records = [
            as_diagnostic(self._resolved_settings(member) | member.describe_fit(*outputs))
            for member, outputs in zip(self.members, on_cpu, strict=True)
        ]
        epochs = np.array([history.best_epoch + 1 for history in self.histories])
        return predicted, {"losses": self.curves(), "epochs": epochs, RECIPE_RECORD: records}

    def _network_outputs(self, rows: Tensor) -> Iterator[Tensor]:
        """Yield the networks' outputs (members, ensemble, rows, outputs) for ``rows`` (members, rows), in chunks."""
        model = self.model
        if rows.numel():
            for chunk in self.data.input_chunks(model.each_network(rows), model.body.floats):
                yield model.network_outputs(chunk, self.pack.y.dtype)

    def _held_out_by_networks(self) -> Tensor:
        """Return the networks' mean prediction (members, rows, outputs) for each member (fit).

        Only the values for a member's held-out rows are valid.
        """
        pack = self.pack
        predicted = pack.y.new_zeros(len(pack.train), *pack.y.shape)
        rows, _ = padded_rows(~pack.train)
        if rows.numel():
            member = torch.arange(len(rows), device=rows.device)[:, None]
            predicted[member, rows] = torch.cat([chunk.mean(1) for chunk in self._network_outputs(rows)], 1)
        return predicted

    def _drop_harmful_ridge(
        self, views: Sequence[Tensor], by_networks: Tensor, rows: Tensor, real: Tensor
    ) -> None:
        """Give a saved ridge regression zero weight wherever it clearly worsens the fit to the new training rows.

        Fine-tuning does not retrain that regression, so it may not suit the new data. ``by_networks`` are the
        networks' mean outputs for ``rows`` (members, rows). A member is one fit. Only the rows that ``real`` marks are
        used. ``views`` are the pretreated spectra that the regression reads.
        """
        model = self.model
        member = torch.arange(len(rows), device=rows.device)[:, None]

        def squared_errors(outputs: Tensor) -> Tensor:
            return ((outputs - self.pack.y[rows]).square() * real[..., None]).nansum(1)

        blended = model.blend_with_ridge(by_networks, [view[member % len(view), rows] for view in views])
        is_harmless = squared_errors(blended) <= _MAX_RIDGE_ERROR_RATIO * squared_errors(by_networks)
        model.remember(ridge_share=model.ridge_share * is_harmless)

    def _resolved_settings(self, member: "MemberPlan") -> dict[str, Any]:
        """Return one fit's repeat and fold, and the training settings that it used, with a value for each ``auto``."""
        plan = self.plans[member.first_network]
        recipe = member.recipe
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
        """Return the training and validation losses so far (members, epochs, 2) of each fit's first network.

        They are NaN after a network has stopped.
        """
        epochs = max(len(history.losses) for history in self.histories)
        losses = np.full((len(self.histories), epochs, 2), np.nan)
        for curve, history in zip(losses, self.histories, strict=True):
            curve[: len(history.losses)] = np.reshape(history.losses, (-1, 2))
        return losses


class MemberPlan:
    """How one fit (member) is trained: its settings (recipe), and the inner folds that its networks leave out."""

    def __init__(
        self, model: NetworkModel, pack: Pack, index: int, data: TrainingData, max_epochs: int | None
    ) -> None:
        """Resolve the ``auto`` settings of the fit (member) number ``index``, and find the inner folds that it needs.

        A recipe is one choice of learning rate, noise and weight decay. Its pilot is the quick ridge regression that
        chose the noise and the decay.
        """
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
        self.blends_ridge = model.blends_with_ridge(int(self.train.sum()))
        self.patience = self.model.member_setting(self.member, "patience")
        if self.patience == "auto":
            self.patience = PATIENCE if max_epochs else None
        if self.patience and len(np.unique(samples.groups[self.train])) < 2:
            self.patience = None  # no group can be held out for early stopping

        #: A mask (rows,) for each inner fold that a network may hold out, for stopping, tuning or blending.
        self.validation_folds: list[np.ndarray] = []
        if self.patience or self.blends_ridge or len(self.candidates) > 1:
            self.folds = folds_to_choose_on(samples, member)
            self.validation_folds = [self.folds == fold for fold in samples.validation_folds(self.folds)]
        if not self.validation_folds:
            self.candidates = [self.recipe]
            self.blends_ridge = False
        #: A mask (rows,) of the training rows on which the trained networks are scored, if that is needed.
        self.scored_rows = np.zeros_like(self.train)
        if self.recipe.pilot or self.blends_ridge or model.fine_tuning:
            self.scored_rows[pilot_rows(samples, member)] = True

    def choose_recipe(self, losses: Sequence[float]) -> None:
        """Adopt the candidate training settings (recipe) with the lowest of these validation ``losses``.

        The loss of a candidate whose training diverged is NaN.
        """
        self.inner_losses = {recipe.name: loss for recipe, loss in zip(self.candidates, losses, strict=True)}
        best = self.candidates[int(np.nan_to_num(losses, nan=np.inf).argmin())]
        self.recipe = replace(best, updates=replace(best.updates, chosen_by=self.index))

    def left_out(self, seed: int) -> np.ndarray:
        """Return the mask (rows,) of the training rows that the ensemble's network number ``seed`` leaves out.

        Those rows are used for early stopping, and to find the network's weight in a blend with a ridge regression. If
        neither is needed, no row is left out.
        """
        if self.validation_folds and (self.patience or self.blends_ridge):
            return self.validation_folds[seed % len(self.validation_folds)]
        return np.zeros_like(self.train)

    def network_plan(self, key: int, recipe: Recipe, left_out: np.ndarray) -> NetworkPlan:
        """Return the plan of one network that trains on this fit's rows, except those ``left_out``.

        ``recipe`` has its optimiser settings and noise, and ``key`` seeds its random numbers. An epoch is one pass
        over the rows if ``max_epochs`` is set, and otherwise a share of ``model.steps``.
        """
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
            activation=self.model.member_setting(self.member, "activation"),
            dropout=self.model.member_setting(self.member, "dropout"),
            patience=self.patience if stops_early else None,
            noise=recipe.noise,
        )

    def fit_ridge(self, views: Sequence[Tensor], by_networks: Tensor) -> State:
        """Fit the ridge regression of this fit (member), and its weight in the blend with the networks.

        Args:
            views: Pretreated versions of all spectra (``Preprocess.ridge_views``), each (1 or members, rows, width).
            by_networks: (ensemble, rows, outputs) the networks' outputs for the ``scored_rows``, followed by padding.

        Returns:
            The buffers ``ridge_weights``, ``ridge_offset`` and ``ridge_share``. They are zero for a member or a target
            that does not blend.
        """
        y = self.pack.y
        views = [view[self.index % len(view)] for view in views]
        weights = y.new_zeros(sum(view.shape[1] for view in views), y.shape[1])
        offset = y.new_zeros(1, y.shape[1])
        share = np.zeros(y.shape[1])
        if self.blends_ridge:
            scored = np.flatnonzero(self.scored_rows)
            by_fold = scored[self.folds[scored].argsort(kind="stable")]
            left_out = np.stack([self.left_out(seed) for seed in range(self.model.ensemble)])
            for known, targets in targets_by_known_rows(as_tensor(self.pack.samples.y[by_fold])):
                rows = by_fold[known.numpy()]
                sizes = fold_sizes(self.folds[rows])
                # Rows that both models predict without training on them.
                is_compared = left_out[:, rows].any(0)
                if len(sizes) < 2 or not is_compared.any():
                    continue
                index = as_tensor(rows, y.device)
                ridge = ridge_on_views([view[index] for view in views], y[index][:, targets], sizes)
                weights[:, targets] = ridge.weights
                offset[:, targets] = ridge.offset

                # Average only those networks that left each row out.
                is_left_out = as_tensor(left_out[:, rows, None], y.device)
                outputs = by_networks[:, as_tensor(np.searchsorted(scored, rows), y.device)]
                held_out = (outputs * is_left_out).sum(0) / is_left_out.sum(0).clamp(min=1)
                residuals = torch.stack([(y[index] - held_out)[:, targets], ridge.residuals]).cpu()
                residuals = residuals[:, torch.as_tensor(is_compared, device="cpu")]
                groups = len(np.unique(self.pack.samples.groups[rows[is_compared]]))
                for column, target in enumerate(targets):
                    share[target] = stacking_weights(residuals[..., [column]], groups)[1]
        return {"ridge_weights": weights, "ridge_offset": offset, "ridge_share": y.new_tensor(share)}

    def describe_fit(
        self, training_outputs: np.ndarray, held_out_outputs: np.ndarray, ridge_share: np.ndarray
    ) -> dict[str, Any]:
        """Return this fit's training and held-out errors without any ridge regression, for the report.

        ``pilot_error`` is the held-out error of a quick ridge regression, which the training error is compared with.

        Args:
            training_outputs: The networks' mean outputs for the ``scored_rows``, followed by padding.
            held_out_outputs: Their mean outputs (rows, outputs), which are valid for the member's held-out rows.
            ridge_share: (targets,) the ridge regression's weight in the blend.
        """
        samples = self.pack.samples
        observed = samples.y[self.scored_rows]
        training_error = relative_error(
            observed, training_outputs[: len(observed)], bool(samples.task.classes)
        )
        pilot_error = self.recipe.pilot.error if self.recipe.pilot else math.nan
        held_out = ~self.member.train & samples.known
        counts = np.array([held_out.sum()])
        rmse = np.array([np.nan])
        if not samples.task.classes:
            errors = held_out_outputs[held_out] - samples.y[held_out]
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


def class_weights(pack: Pack) -> Tensor:
    """Return weights (members, 1, classes) that balance each fit's classes: 1 / a class's training row count."""
    return 1 / (pack.train.to(pack.y.dtype) @ pack.y.nan_to_num()).clamp(min=1)[:, None]


def weighted_targets(
    model: NetworkModel, y: Tensor, known: Tensor, by_class: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the targets as the loss needs them, standardised or one-hot, and each entry's weight in the loss.

    Args:
        y: (rows, outputs) in the traits' units, or one-hot.
        known: (members, rows, outputs) bool. Other entries get a target and a weight of zero.
        by_class: (members, 1, classes) class weights, or None.

    Returns:
        Two float32 tensors (networks, rows, outputs).
    """
    if not model.task.classes:
        y = (y - model.target_mean[:, None]) * inverse_sd(model.target_std.square())[:, None]
    target = torch.where(known, y, 0)
    weight = known.to(y.dtype)
    if by_class is not None:
        weight = weight * (target * by_class).sum(-1, keepdim=True)
    return model.each_network(target.float()), model.each_network(weight.float())


def _training_data(
    model: NetworkModel, pack: Pack, spectra: Tensor, mean: Tensor, gain: Tensor
) -> TrainingData:
    """Return all networks' inputs and targets. Standardised spectra are ``(spectra - mean) * gain``."""
    known = pack.train[..., None] & ~pack.y.isnan()
    targets = weighted_targets(model, pack.y, known, class_weights(pack) if model.balanced else None)
    first_row = torch.arange(len(pack.train), device=pack.x.device)[:, None] % len(spectra) * len(pack.x)
    scaling = (first_row, gain[:, None].float(), -(mean * gain)[:, None].float())
    first_row, gain, shift = map(model.each_network, scaling)
    return TrainingData(spectra.float().flatten(0, 1), first_row, gain, shift, *targets)


def apply_augmentation(change: Change, x: Tensor) -> Tensor:
    """Apply an augmentation, which may be a user's own function, to a copy of the spectra, and check its result."""
    try:
        result = change(x.clone())
    except Exception as error:
        raise InputError(
            f"augment failed: {type(error).__name__}: {error}. It is called as augment(spectra)."
        ) from error
    if not (isinstance(result, Tensor) and result.shape == x.shape):
        raise InputError(
            "The augment function must return a tensor of the shape of its input, (rows, bands)."
        )
    return result.detach().to(x.dtype)


def _add_augmented_copies(model: NetworkModel, pack: Pack, data: TrainingData) -> TrainingData:
    """Return the data with several augmented and preprocessed copies of each fit's training rows.

    The copies are made once, because preprocessing every batch would be slow. Without augmentation of the raw
    spectra, ``data`` is returned unchanged.
    """
    copies = variant_count(len(pack.x))
    all_rows = torch.arange(len(pack.x), device=pack.x.device)
    blocks = []
    for index, (member, train) in enumerate(zip(model.members, pack.train, strict=True)):
        x = pack.x[train]
        change = model.change(x)
        if change is None:
            return data
        block = data.inputs_of(index * model.ensemble, all_rows).repeat(1 + copies, 1, 1)
        with fixed_torch_seed(member.seed, CPU), fixed_torch_seed(member.seed, x.device):
            for variant in block[1:]:
                variant[train] = model.preprocess.for_member(apply_augmentation(change, x), index).float()
        blocks.append(block.flatten(0, 1))
    first_row = torch.arange(len(blocks), device=pack.x.device)[:, None] * len(blocks[0])
    # The blocks are standardised already.
    scaling = {"gain": torch.ones_like(data.gain), "shift": torch.zeros_like(data.shift)}
    return replace(
        data, spectra=torch.cat(blocks), first_row=model.each_network(first_row), variants=copies, **scaling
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

    A view is one pretreatment and wavelength range of the spectrum.

    Args:
        y: (rows, outputs) standardised or one-hot.
        scores: (views, rows, width) each view's inputs.
        pilots: The result of a quick ridge regression on each view, which sets its noise and weight decay.

    Returns:
        The weights (views × folds, ...).
    """
    folds = np.unique(train.folds)
    device = y.device
    body = networks.body
    head = networks.head
    steps = epoch_steps(networks.steps, len(y))
    plans, initial_weights = [], []
    for view, pilot in enumerate(pilots):
        decay = auto_decay(pilot, len(y), networks.classes)
        noise = pilot.noise / table_size_factor(len(y))
        recipe = UpdateSettings("adam", _VIEW_LR, 0.0, "warmup_cosine", decay)
        for fold in folds:
            rng = np.random.default_rng([train.seed, view, fold])
            rows = (train.folds != fold) | (len(folds) < 2)
            initial_weights.append(body.initial(rng) | head.initial(body.features, y.shape[1], rng))
            key = int(rng.integers(HASH_LIMIT))
            no_rows = np.zeros_like(rows)
            plan = NetworkPlan(
                key, rows, no_rows, steps, recipe, "silu", dropout=0.0, patience=None, noise=noise
            )
            plans.append(plan)
    weights = {
        name: as_tensor(np.stack([initial[name] for initial in initial_weights]), device)
        for name in initial_weights[0]
    }
    data = _view_data(scores, y.float(), len(folds))
    batch_size = min(_VIEW_BATCH_SIZE, len(y))
    settings = LoopSettings(BudgetEpoch, batch_size, budget_epochs(networks.steps), device, cuda_graphs)

    def train_part(part: slice) -> None:
        """Train one slice of the networks to the end, and write their results into ``weights``."""
        part_weights = {name: weight[part] for name, weight in weights.items()}
        train_to_end(
            TrainingLoop(body, head, part_weights, list(part_weights), data[part], plans[part], settings)
        )

    networks_per_loop = len(plans) if graphs.on_gpu(device) else _CPU_VIEW_NETWORKS
    parallel_map(train_part, even_slices(len(plans), networks_per_loop), device)
    return weights


def _view_data(scores: Tensor, y: Tensor, folds: int) -> TrainingData:
    """Return the training data for ``folds`` networks on each view (a pretreatment and wavelength range).

    ``scores`` (views, rows, width) are the networks' inputs.
    """
    views, rows, width = scores.shape
    first_row = torch.arange(views * folds, device=y.device)[:, None] // folds * rows
    gain = scores.new_ones(views * folds, 1, width)
    target = y.expand(views * folds, -1, -1)
    return TrainingData(
        scores.flatten(0, 1), first_row, gain, 0 * gain, target, torch.ones_like(y).expand_as(target)
    )
