"""Optimisers, schedules and gradient clipping for a pack: networks that train together, each with its own settings."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer, lr_scheduler

from hsinet.errors import InputError
from hsinet.nn.network import OptimizerFactory, SchedulerFactory

Apply = Callable[[Sequence[Tensor]], None]  # updates the pack's first networks, given their gradients


class FusedAdam(Optimizer):
    """AdamW through torch's fused kernel. It updates each number independently, so networks can share a tensor.

    It also serves as RMSprop, which is Adam without momentum and without bias correction. For that, the step counter
    starts at a ``head_start`` of several thousand, where the correction has become negligible.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        head_start: int = 0,
    ) -> None:
        settings = {"weight_decay": weight_decay, "betas": betas, "eps": eps, "head_start": head_start}
        super().__init__(params, {"lr": lr, **settings})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all weights that have a gradient, and return the result of ``closure`` if one is given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            for weight in weights:
                state = self.state[weight]
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                    state["step"] = torch.tensor(float(group["head_start"]))
                state["step"] = state["step"].to(weight.device, torch.float32) + 1
            self.kernel(group, weights)([weight.grad for weight in weights])
        return loss

    def kernel(self, group: dict[str, Any], weights: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None]:
        """Return a function that takes gradients and applies one AdamW update to these ``weights`` of a group.

        The caller must increase each weight's step counter before each update.
        """
        values = [weight.detach() for weight in weights]
        first_moments, second_moments, steps = (
            [self.state[weight][name] for weight in weights] for name in ("exp_avg", "exp_avg_sq", "step")
        )

        def apply(gradients: Sequence[Tensor]) -> None:
            # The kernel of torch.optim.AdamW(fused=True), whose own checks take longer than a small update.
            torch._fused_adamw_(
                values, list(gradients), first_moments, second_moments, [], steps,
                lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
                weight_decay=group["weight_decay"], amsgrad=False, maximize=False,
            )  # fmt: skip

        return apply


#: The optimisers that run as :class:`FusedAdam`, and so can update a whole pack in one call.
FUSED: dict[str, OptimizerFactory] = {
    "adam": FusedAdam,
    "adamw": FusedAdam,
    "rmsprop": partial(FusedAdam, betas=(0.0, 0.9), eps=1e-7, head_start=10_000),
}
#: A new optimiser or scheduler is also listed in ``nn/network.py``, which checks the settings.
OPTIMIZERS = FUSED | {"sgd": partial(SGD, momentum=0.9)}
SCHEDULERS: dict[str, Callable[[Optimizer, int], Any]] = {
    "warmup_cosine": lambda optimizer, epochs: lr_scheduler.LambdaLR(
        optimizer, partial(_warmup_cosine_factor, epochs)
    ),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "linear": lambda optimizer, epochs: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs),
    "plateau": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=5),
}


def _warmup_cosine_factor(epochs: int, epoch: int) -> float:
    """Return the factor on the learning rate in ``epoch``: a linear warm-up times a cosine decay over ``epochs``.

    The warm-up lasts an eighth of the epochs, and at most 6.
    """
    middle = epoch + 0.5
    return min(1, middle / min(6, epochs / 8)) * (1 + math.cos(math.pi * middle / epochs)) / 2


def make_optimizer(
    optimizer: str | OptimizerFactory, weights: Iterable[Tensor], lr: float, weight_decay: float
) -> Optimizer:
    """Build an optimiser from its name or class. A weight decay of 0 is not passed, since some classes take none."""
    factory = OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
    decay = {"weight_decay": weight_decay} if weight_decay else {}
    try:
        return factory(weights, lr=lr, **decay)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"model.optimizer failed: {error}. hsinet makes it as Optimizer(parameters, lr=..., **settings)."
        ) from error


def make_scheduler(scheduler: str | SchedulerFactory, optimizer: Optimizer, epochs: int) -> Any:
    """Build a learning-rate scheduler from its name or class. A named scheduler is spread over ``epochs`` steps."""
    try:
        return (
            SCHEDULERS[scheduler](optimizer, epochs) if isinstance(scheduler, str) else scheduler(optimizer)
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"model.scheduler failed: {error}. hsinet makes it as Scheduler(optimizer, **settings)."
        ) from error


def step_scheduler(scheduler: Any, loss: float) -> None:
    """Advance a learning-rate scheduler by one epoch. Only ``ReduceLROnPlateau`` is given the ``loss``."""
    try:
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(loss)
        else:
            scheduler.step()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"model.scheduler failed: {error}. hsinet calls its step() once after each epoch."
        ) from error


def learning_rates(
    scheduler: str | SchedulerFactory, optimizer: Optimizer, epochs: int
) -> list[float] | None:
    """Return the learning rate of each epoch, found by running the scheduler on an optimiser without gradients.

    The result is None if the scheduler depends on the loss, or changes other settings than the learning rate.
    """
    (group,) = optimizer.param_groups
    other_settings = {name: group[name] for name in optimizer.defaults if name != "lr"}
    schedule = make_scheduler(scheduler, optimizer, epochs)
    if isinstance(schedule, lr_scheduler.ReduceLROnPlateau):
        return None
    optimizer.step()  # without gradients it does nothing, but torch warns of a schedule that steps first
    rates = []
    for epoch in range(epochs):
        if epoch:
            step_scheduler(schedule, 0.0)
        if any(group[name] != value for name, value in other_settings.items()):
            return None
        rates.append(float(group["lr"]))
    return rates


def clip_by_member(gradients: Sequence[Tensor], max_norm: float) -> list[Tensor]:
    """Clip each network's gradient to the norm ``max_norm``, measured over all its tensors (networks, ...)."""
    norms = torch.stack([gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients])
    scale = (max_norm / (norms.norm(dim=0) + 1e-6)).clamp(max=1)
    return [gradient * scale.view(-1, *[1] * (gradient.ndim - 1)) for gradient in gradients]


@dataclass(frozen=True)
class UpdateSettings:
    """One network's optimiser, learning rate, weight decay and scheduler. Equal settings share an optimiser."""

    optimizer: str | OptimizerFactory
    lr: float
    weight_decay: float
    scheduler: str | SchedulerFactory | None = None
    #: Extra weight decay that was derived from a fit's targets. It is left out of comparisons: which networks share
    #: an optimiser affects rounding, and so must not depend on another fit's targets.
    auto_decay: float = field(default=0.0, compare=False)
    #: The fit whose tuning chose the learning rate, if any. For the same reason, its weights are updated separately.
    chosen_by: int | None = field(default=None, compare=False)

    def make_optimizer_for(self, weights: Sequence[Tensor]) -> Any:
        """Build the optimiser for these weights. The caller applies each network's extra decay, ``auto_decay``."""
        return make_optimizer(self.optimizer, weights, self.lr, self.weight_decay)

    def optimizer_with_all_decay(self, weights: Sequence[Tensor]) -> Any:
        """Build the optimiser for these weights, with ``auto_decay`` added to its weight decay."""
        return make_optimizer(self.optimizer, weights, self.lr, self.weight_decay + self.auto_decay)


class Updates(Protocol):
    """The optimisers and schedulers of networks that train together. They change the weights in place."""

    def make_update(self, step: int) -> Apply:
        """Return the function that applies gradients, for use from this ``step`` of an epoch on.

        It updates only the networks that have more than ``step`` steps in an epoch. When one of them has taken its
        last step, a new function is needed.
        """

    def begin_epoch(self, epoch: Tensor) -> None:
        """Set the learning rates for an epoch, if they come from a table on the device."""

    def end_epoch(self, losses: Sequence[float]) -> None:
        """Step the schedulers that run on the CPU, given each network's latest loss."""

    def keep(self, weights: Sequence[Tensor], positions: list[int]) -> None:
        """Continue with only the networks at these ``positions``, whose tensors are now ``weights``."""

    def state(self) -> list[Tensor]:
        """Return the tensors that an update changes, other than the weights."""


def make_updates(
    weights: Sequence[Tensor], recipes: list[UpdateSettings], steps: list[int], epochs: int
) -> Updates:
    """Return the optimisers of several networks: one fused update for all if possible, or else one optimiser each.

    Fusing needs optimisers in ``FUSED``, and learning rates that are known in advance.

    Args:
        weights: The trainable tensors, each (networks, ...).
        recipes: Each network's optimiser settings.
        steps: Each network's number of steps in an epoch.
        epochs: The number of epochs over which a scheduler runs.
    """
    if all(recipe.optimizer in FUSED for recipe in recipes):
        rates = {
            recipe: learning_rates(recipe.scheduler, recipe.make_optimizer_for([torch.zeros(1)]), epochs)
            for recipe in set(recipes)
            if recipe.scheduler
        }
        tables = {recipe: weights[0].new_tensor(table) for recipe, table in rates.items() if table}
        if tables or not rates:
            return FusedUpdates(weights, recipes, steps, tables)
    return SeparateUpdates(weights, recipes, steps, epochs)


class _WeightSlice(NamedTuple):
    """The part of one weight tensor that belongs to one run of adjacent networks with the same settings."""

    steps: int  # that the run takes in an epoch
    weight_index: int
    run_index: int
    values: Tensor


class FusedUpdates:
    """Updates all networks that have the same optimiser settings in one :class:`FusedAdam` call per step.

    All state is on the device, so a CUDA graph can replay the updates. Adjacent networks with the same settings and
    number of steps form a *run*, whose weights go to the optimiser as one slice. The methods are those of
    :class:`Updates`.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        recipes: list[UpdateSettings],
        steps: list[int],
        rates: dict[UpdateSettings, Tensor],
    ) -> None:
        """Start Adam's moments at zero, and build the optimisers.

        ``recipes`` and ``steps`` are each network's optimiser settings and steps per epoch. ``rates`` has each epoch's
        learning rate, for the settings that have a scheduler.
        """
        self.recipes = recipes
        self.steps = steps
        self.rates = rates
        self.moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
        # head_start is an optimiser's initial step count.
        starts = {
            recipe: recipe.make_optimizer_for(weights).defaults["head_start"] for recipe in set(recipes)
        }
        self.step_counts = weights[0].new_tensor([starts[recipe] for recipe in recipes])
        self._build_optimizers(weights)

    def _build_optimizers(self, weights: Sequence[Tensor]) -> None:
        """Build one optimiser for each distinct set of optimiser settings (recipe).

        The weights and Adam's moments are cut into runs: adjacent networks with the same settings and number of steps.
        """
        keys = [
            (recipe, steps, recipe.chosen_by) for recipe, steps in zip(self.recipes, self.steps, strict=True)
        ]
        runs = [(recipe, steps, len(list(run))) for (recipe, steps, _), run in groupby(keys)]
        self.run_sizes = [size for *_, size in runs]
        has_auto_decay = any(recipe.auto_decay for recipe in self.recipes)
        self.decayed = [weight.detach() for weight in weights] if has_auto_decay else []
        self.decay = self.step_counts.new_tensor([recipe.auto_decay for recipe in self.recipes])
        # Each network's learning rate in this epoch.
        self.rate = self.step_counts.new_tensor([recipe.lr for recipe in self.recipes])
        self.uses_recipe = {
            recipe: self.step_counts.new_tensor([other == recipe for other in self.recipes])
            for recipe in set(self.recipes)
        }
        self.slices: dict[UpdateSettings, list[_WeightSlice]] = {}
        states = {}
        for run_index, ((recipe, steps, size), stop) in enumerate(
            zip(runs, accumulate(self.run_sizes), strict=True)
        ):
            networks = slice(stop - size, stop)
            for weight_index, (weight, first, second) in enumerate(zip(weights, *self.moments, strict=True)):
                values = weight[networks]
                self.slices.setdefault(recipe, []).append(
                    _WeightSlice(steps, weight_index, run_index, values)
                )
                moments = {"exp_avg": first[networks], "exp_avg_sq": second[networks]}
                states[values] = moments | {"step": self.step_counts[networks.start]}
        self.optimizers = {}
        for recipe, slices in self.slices.items():
            optimizer = recipe.make_optimizer_for([part.values for part in slices])
            optimizer.state.update({part.values: states[part.values] for part in slices})
            if recipe in self.rates:
                optimizer.param_groups[0]["lr"] = self.rates[recipe][0].clone()
            self.optimizers[recipe] = optimizer

    def make_update(self, step: int) -> Apply:
        """Return the function that applies gradients to the networks that have more than ``step`` steps per epoch."""
        is_updated = self.step_counts.new_tensor([steps > step for steps in self.steps])
        calls = []  # each optimiser's kernel, and the slices that it updates
        for recipe, optimizer in self.optimizers.items():
            slices = [part for part in self.slices[recipe] if part.steps > step]
            if slices:
                kernel = optimizer.kernel(optimizer.param_groups[0], [part.values for part in slices])
                calls.append((kernel, [(part.weight_index, part.run_index) for part in slices]))
        last_run = max(run for _, positions in calls for _, run in positions)
        sizes = self.run_sizes[: last_run + 1]

        # auto_decay differs between networks that share an optimiser, so it is applied here instead.
        decay = self.decay * is_updated
        ones = torch.ones_like(is_updated)
        shrinkage = ones.clone()  # 1 - rate * decay
        factors = [shrinkage.view(-1, *[1] * (weight.ndim - 1)) for weight in self.decayed]

        def apply(gradients: Sequence[Tensor]) -> None:
            """Apply each network's extra weight decay, and then one optimiser step with these gradients."""
            if factors:
                torch.addcmul(ones, self.rate, decay, value=-1, out=shrinkage)
            for weight, factor in zip(self.decayed, factors, strict=True):
                weight.mul_(factor)
            ordered = [gradient.contiguous() for gradient in gradients]  # the kernel follows memory order
            by_run = [gradient.split_with_sizes(sizes) if last_run else (gradient,) for gradient in ordered]
            self.step_counts.add_(is_updated)
            for kernel, positions in calls:
                kernel([by_run[weight][run] for weight, run in positions])

        return apply

    def begin_epoch(self, epoch: Tensor) -> None:
        """Look up this epoch's learning rates on the device, for the optimisers and for each network's decay."""
        for recipe, rate in self._current_rates().items():
            rate.copy_(self.rates[recipe][epoch][0])
            torch.where(self.uses_recipe[recipe] > 0, rate, self.rate, out=self.rate)

    def end_epoch(self, losses: Sequence[float]) -> None:
        """Do nothing: the learning rates of all epochs are known in advance."""

    def keep(self, weights: Sequence[Tensor], positions: list[int]) -> None:
        """Continue with only the networks at these ``positions``, whose tensors are now ``weights``."""
        kept = torch.tensor(positions, device=self.step_counts.device)
        self.recipes = [self.recipes[position] for position in positions]
        self.steps = [self.steps[position] for position in positions]
        self.moments = [[tensor[kept] for tensor in moment] for moment in self.moments]
        self.step_counts = self.step_counts[kept]
        self._build_optimizers(weights)

    def state(self) -> list[Tensor]:
        """Return the tensors other than the weights that an update changes: moments, step counts and learning rates."""
        return [
            *self.moments[0],
            *self.moments[1],
            self.step_counts,
            self.rate,
            *self._current_rates().values(),
        ]

    def _current_rates(self) -> dict[UpdateSettings, Tensor]:
        """Return the tensor that holds the current learning rate of each optimiser that has a scheduler."""
        scheduled = (recipe for recipe in self.optimizers if recipe in self.rates)
        return {recipe: self.optimizers[recipe].param_groups[0]["lr"] for recipe in scheduled}


class SeparateUpdates:
    """Gives each network its own optimiser and scheduler.

    That is slower than one fused update for all networks, but works with any torch class. The methods are those of
    :class:`Updates`.
    """

    def __init__(
        self, weights: Sequence[Tensor], recipes: list[UpdateSettings], steps: list[int], epochs: int
    ) -> None:
        """Build each network's optimiser and scheduler. The optimiser changes its slice of ``weights`` in place."""
        self.steps = steps
        self.weights = [[weight[i].requires_grad_() for weight in weights] for i in range(len(recipes))]
        self.optimizers = [
            recipe.optimizer_with_all_decay(self.weights[i]) for i, recipe in enumerate(recipes)
        ]
        closure = inspect.signature(self.optimizers[0].step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise InputError(
                f"{type(self.optimizers[0]).__name__} evaluates the loss by itself, which is not possible when "
                "networks train together. Choose another optimiser, such as model.optimizer=adam, "
                "or write your own LightningModule."
            )
        self.schedulers = [
            recipe.scheduler and make_scheduler(recipe.scheduler, optimizer, epochs)
            for recipe, optimizer in zip(recipes, self.optimizers, strict=True)
        ]

    def make_update(self, step: int) -> Apply:
        """Return the function that steps the optimiser of each network that has more than ``step`` steps per epoch."""
        updated = [position for position, steps in enumerate(self.steps) if steps > step]

        def apply(gradients: Sequence[Tensor]) -> None:
            ordered = [gradient.contiguous() for gradient in gradients]
            with torch.autocast(ordered[0].device.type, enabled=False):
                for position in updated:
                    for weight, gradient in zip(self.weights[position], ordered, strict=True):
                        weight.grad = gradient[position]
                    self.optimizers[position].step()

        return apply

    def begin_epoch(self, epoch: Tensor) -> None:
        """Do nothing: the schedulers step on the CPU, at the end of each epoch."""

    def end_epoch(self, losses: Sequence[float]) -> None:
        """Step each network's scheduler, given that network's latest loss."""
        for scheduler, loss in zip(self.schedulers, losses, strict=True):
            if scheduler:
                step_scheduler(scheduler, loss)

    def keep(self, weights: Sequence[Tensor], positions: list[int]) -> None:
        """Continue with only the networks at these ``positions``, and point their optimisers at the new ``weights``."""
        self.steps = [self.steps[i] for i in positions]
        self.weights = [self.weights[i] for i in positions]
        self.optimizers = [self.optimizers[i] for i in positions]
        self.schedulers = [self.schedulers[i] for i in positions]
        for position, network in enumerate(self.weights):
            for view, weight in zip(network, weights, strict=True):
                view.data = weight[position]

    def state(self) -> list[Tensor]:
        """Return no tensors: these optimisers never run in a CUDA graph, so their state need not be listed."""
        return []
