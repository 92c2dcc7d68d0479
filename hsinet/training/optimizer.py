"""Optimisers, schedules and gradient clipping, for a pack whose networks each have their own settings."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer, lr_scheduler

from hsinet.errors import InputError
from hsinet.nn.network import OptimizerFactory, SchedulerFactory

Apply = Callable[[Sequence[Tensor]], None]  # takes the gradients of the pack's first networks


class FusedAdam(Optimizer):
    """AdamW through its fused kernel. It treats each number alone, so members that share a tensor stay apart.

    RMSprop is Adam with no momentum and no bias correction, and the correction has died away after a
    ``head_start`` of some thousand steps. One kernel therefore serves both.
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
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            for weight in weights:
                if not (state := self.state[weight]):
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                    state["step"] = torch.tensor(float(group["head_start"]))
                state["step"] = state["step"].to(weight.device, torch.float32) + 1
            self.kernel(group, weights)([weight.grad for weight in weights])
        return loss

    def kernel(self, group: dict[str, Any], weights: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None]:
        """The function that applies gradients to some of a group's weights. Their steps must be counted first."""
        values = [weight.detach() for weight in weights]
        first, second, steps = (
            [self.state[weight][name] for weight in weights] for name in ("exp_avg", "exp_avg_sq", "step")
        )

        def apply(gradients: Sequence[Tensor]) -> None:
            # The kernel of torch.optim.AdamW(fused=True), whose own checks take longer than a small update.
            torch._fused_adamw_(
                values, list(gradients), first, second, [], steps,
                lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
                weight_decay=group["weight_decay"], amsgrad=False, maximize=False,
            )  # fmt: skip

        return apply


FUSED: dict[str, OptimizerFactory] = {
    "adam": FusedAdam,
    "adamw": FusedAdam,
    "rmsprop": partial(FusedAdam, betas=(0.0, 0.9), eps=1e-7, head_start=10_000),
}
#: A new optimiser or scheduler is also listed in ``nn/network.py``, which checks the settings.
OPTIMIZERS = FUSED | {"sgd": partial(SGD, momentum=0.9)}
SCHEDULERS: dict[str, Callable[[Optimizer, int], Any]] = {
    "warmup_cosine": lambda optimizer, epochs: lr_scheduler.LambdaLR(optimizer, partial(_warm, epochs)),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "linear": lambda optimizer, epochs: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs),
    "plateau": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=5),
}


def _warm(epochs: int, epoch: int) -> float:
    """The rate's factor: it rises for an eighth of the epochs or 6, and falls as a cosine."""
    middle = epoch + 0.5
    return min(1, middle / min(6, epochs / 8)) * (1 + math.cos(math.pi * middle / epochs)) / 2


def make_optimizer(
    optimizer: str | OptimizerFactory, weights: Iterable[Tensor], lr: float, weight_decay: float
) -> Optimizer:
    factory = OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
    try:
        return factory(weights, lr=lr, **{"weight_decay": weight_decay} if weight_decay else {})
    except (TypeError, ValueError) as error:
        raise InputError(
            f"model.optimizer failed: {error}. It is made as Optimizer(parameters, lr=..., **settings)."
        ) from error


def make_scheduler(scheduler: str | SchedulerFactory, optimizer: Optimizer, epochs: int) -> Any:
    """The scheduler, which is to take ``epochs`` steps."""
    try:
        return (
            SCHEDULERS[scheduler](optimizer, epochs) if isinstance(scheduler, str) else scheduler(optimizer)
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"model.scheduler failed: {error}. It is made as Scheduler(optimizer, **settings)."
        ) from error


def step_scheduler(scheduler: Any, loss: float) -> None:
    try:
        scheduler.step(*[loss] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    except (TypeError, ValueError) as error:
        raise InputError(f"model.scheduler failed: {error}. It takes one step after each epoch.") from error


def learning_rates(
    scheduler: str | SchedulerFactory, optimizer: Optimizer, epochs: int
) -> list[float] | None:
    """Each epoch's rate, from a dry run. None if the scheduler watches the loss, or changes more than the rate."""
    (group,) = optimizer.param_groups
    others = {name: group[name] for name in optimizer.defaults if name != "lr"}
    schedule = make_scheduler(scheduler, optimizer, epochs)
    if isinstance(schedule, lr_scheduler.ReduceLROnPlateau):
        return None
    optimizer.step()  # without gradients it does nothing, but torch warns of a schedule that steps first
    rates = []
    for epoch in range(epochs):
        if epoch:
            step_scheduler(schedule, 0.0)
        if any(group[name] != value for name, value in others.items()):
            return None
        rates.append(float(group["lr"]))
    return rates


def clip_by_member(gradients: Sequence[Tensor], most: float) -> list[Tensor]:
    """The gradients (members, ...), scaled down for each member whose whole gradient is longer than ``most``."""
    lengths = torch.stack([gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients])
    scale = (most / (lengths.norm(dim=0) + 1e-6)).clamp(max=1)
    return [gradient * scale.view(-1, *[1] * (gradient.ndim - 1)) for gradient in gradients]


@dataclass(frozen=True)
class UpdateSettings:
    """How one network is optimised."""

    optimizer: str | OptimizerFactory
    lr: float
    weight_decay: float
    scheduler: str | SchedulerFactory | None = None
    #: Further decay, found from a member's targets. It must not decide who shares a kernel, as that changes rounding.
    auto_decay: float = field(default=0.0, compare=False)
    #: The member whose targets chose the rate, if any did. For the same reason, it shares no tensor with another.
    chosen_by: int | None = field(default=None, compare=False)

    def optimizer_for(self, weights: Sequence[Tensor]) -> Any:
        return make_optimizer(self.optimizer, weights, self.lr, self.weight_decay)

    def optimizer_with_all_decay(self, weights: Sequence[Tensor]) -> Any:
        """An optimiser that serves one network, and so applies all of its decay."""
        return make_optimizer(self.optimizer, weights, self.lr, self.weight_decay + self.auto_decay)


class Updates(Protocol):
    """What changes a pack's weights, in place."""

    def stepper(self, step: int) -> Apply:
        """The update at this step of an epoch and on, until some network's epoch ends. Finished ones sit out."""

    def begin_epoch(self, epoch: Tensor) -> None:
        """Follow the schedule on the device."""

    def end_epoch(self, losses: Sequence[float]) -> None:
        """Follow the schedule on the host, with each network's loss."""

    def keep(self, weights: Sequence[Tensor], places: list[int]) -> None:
        """Go on with the networks at these places, whose weights are now these."""

    def state(self) -> list[Tensor]:
        """The tensors that a step changes, besides the weights."""


def updates_for(
    weights: Sequence[Tensor], recipes: list[UpdateSettings], steps: list[int], epochs: int
) -> Updates:
    """Fused updates if every recipe allows them. ``steps`` is each network's count in an epoch."""
    if all(recipe.optimizer in FUSED for recipe in recipes):
        rates = {
            recipe: learning_rates(recipe.scheduler, recipe.optimizer_for([torch.zeros(1)]), epochs)
            for recipe in set(recipes)
            if recipe.scheduler
        }
        if tables := {recipe: weights[0].new_tensor(table) for recipe, table in rates.items() if table}:
            return FusedUpdates(weights, recipes, steps, tables)
        if not rates:
            return FusedUpdates(weights, recipes, steps, {})
    return SeparateUpdates(weights, recipes, steps, epochs)


class FusedUpdates:
    """One :class:`FusedAdam`, and one call a step, for all networks of a recipe. All its state is on the device.

    Neighbours with the same recipe and count of steps are a *run*, and share each tensor that the kernel is given.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        recipes: list[UpdateSettings],
        steps: list[int],
        rates: dict[UpdateSettings, Tensor],
    ) -> None:
        self.recipes, self.steps, self.rates = recipes, steps, rates
        self.moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
        starts = {recipe: recipe.optimizer_for(weights).defaults["head_start"] for recipe in set(recipes)}
        self.taken = weights[0].new_tensor([starts[recipe] for recipe in recipes])
        self._attach(weights)

    def _attach(self, weights: Sequence[Tensor]) -> None:
        keys = [
            (recipe, steps, recipe.chosen_by) for recipe, steps in zip(self.recipes, self.steps, strict=True)
        ]
        runs = [(recipe, steps, len(list(run))) for (recipe, steps, _), run in groupby(keys)]
        self.sizes = [size for *_, size in runs]
        self.decayed = [weight.detach() for weight in weights if any(r.auto_decay for r in self.recipes)]
        self.decay = self.taken.new_tensor([recipe.auto_decay for recipe in self.recipes])
        # Each network's learning rate in this epoch.
        self.rate = self.taken.new_tensor([recipe.lr for recipe in self.recipes])
        self.places = {
            recipe: self.taken.new_tensor([other == recipe for other in self.recipes])
            for recipe in set(self.recipes)
        }
        # For each recipe: a run's count of steps, which weight, which run, and that stretch of the weight.
        self.parts: dict[UpdateSettings, list[tuple[int, int, int, Tensor]]] = {}
        states = {}
        for run, ((recipe, steps, size), stop) in enumerate(zip(runs, accumulate(self.sizes), strict=True)):
            networks = slice(stop - size, stop)
            for index, (weight, first, second) in enumerate(zip(weights, *self.moments, strict=True)):
                self.parts.setdefault(recipe, []).append((steps, index, run, part := weight[networks]))
                moments = {"exp_avg": first[networks], "exp_avg_sq": second[networks]}
                states[part] = moments | {"step": self.taken[networks.start]}
        self.optimizers = {}
        for recipe, parts in self.parts.items():
            self.optimizers[recipe] = optimizer = recipe.optimizer_for([part for *_, part in parts])
            optimizer.state.update({part: states[part] for *_, part in parts})
            if recipe in self.rates:
                optimizer.param_groups[0]["lr"] = self.rates[recipe][0].clone()

    def stepper(self, step: int) -> Apply:
        stepping = self.taken.new_tensor([steps > step for steps in self.steps])
        calls = []
        for recipe, optimizer in self.optimizers.items():
            if live := [part for part in self.parts[recipe] if part[0] > step]:
                kernel = optimizer.kernel(optimizer.param_groups[0], [part for *_, part in live])
                calls.append((kernel, [(index, run) for _, index, run, _ in live]))
        sizes = self.sizes[: 1 + max(run for _, places in calls for _, run in places)]

        decay, ones = self.decay * stepping, torch.ones_like(stepping)
        kept = ones.clone()
        factors = [kept.view(-1, *[1] * (weight.ndim - 1)) for weight in self.decayed]

        def apply(gradients: Sequence[Tensor]) -> None:
            if factors:
                torch.addcmul(ones, self.rate, decay, value=-1, out=kept)
            for weight, factor in zip(self.decayed, factors, strict=True):
                weight.mul_(factor)
            ordered = [gradient.contiguous() for gradient in gradients]  # the kernel goes by memory order
            by_run = [gradient.split_with_sizes(sizes) if sizes[1:] else (gradient,) for gradient in ordered]
            self.taken.add_(stepping)
            for kernel, places in calls:
                kernel([by_run[index][run] for index, run in places])

        return apply

    def begin_epoch(self, epoch: Tensor) -> None:
        for recipe, rate in self._rates_now().items():
            rate.copy_(self.rates[recipe][epoch][0])
            torch.where(self.places[recipe] > 0, rate, self.rate, out=self.rate)

    def end_epoch(self, losses: Sequence[float]) -> None:
        pass

    def keep(self, weights: Sequence[Tensor], places: list[int]) -> None:
        kept = torch.tensor(places, device=self.taken.device)
        self.recipes, self.steps = [self.recipes[i] for i in places], [self.steps[i] for i in places]
        self.moments = [[tensor[kept] for tensor in moment] for moment in self.moments]
        self.taken = self.taken[kept]
        self._attach(weights)

    def state(self) -> list[Tensor]:
        return [*self.moments[0], *self.moments[1], self.taken, self.rate, *self._rates_now().values()]

    def _rates_now(self) -> dict[UpdateSettings, Tensor]:
        scheduled = (recipe for recipe in self.optimizers if recipe in self.rates)
        return {recipe: self.optimizers[recipe].param_groups[0]["lr"] for recipe in scheduled}


class SeparateUpdates:
    """An optimiser and a scheduler for each network. Any of torch's kind will do, as none sees another network."""

    def __init__(
        self, weights: Sequence[Tensor], recipes: list[UpdateSettings], steps: list[int], epochs: int
    ) -> None:
        self.steps = steps
        self.weights = [[weight[i].requires_grad_() for weight in weights] for i in range(len(recipes))]
        self.optimizers = [
            recipe.optimizer_with_all_decay(self.weights[i]) for i, recipe in enumerate(recipes)
        ]
        closure = inspect.signature(self.optimizers[0].step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise InputError(
                f"{type(self.optimizers[0]).__name__} evaluates the loss by itself, which it cannot do in a pack. "
                "Choose another model.optimizer, or write a LightningModule."
            )
        self.schedulers = [
            recipe.scheduler and make_scheduler(recipe.scheduler, optimizer, epochs)
            for recipe, optimizer in zip(recipes, self.optimizers, strict=True)
        ]

    def stepper(self, step: int) -> Apply:
        live = [place for place, steps in enumerate(self.steps) if steps > step]

        def apply(gradients: Sequence[Tensor]) -> None:
            ordered = [gradient.contiguous() for gradient in gradients]
            with torch.autocast(ordered[0].device.type, enabled=False):
                for place in live:
                    for weight, gradient in zip(self.weights[place], ordered, strict=True):
                        weight.grad = gradient[place]
                    self.optimizers[place].step()

        return apply

    def begin_epoch(self, epoch: Tensor) -> None:
        pass

    def end_epoch(self, losses: Sequence[float]) -> None:
        for scheduler, loss in zip(self.schedulers, losses, strict=True):
            if scheduler:
                step_scheduler(scheduler, loss)

    def keep(self, weights: Sequence[Tensor], places: list[int]) -> None:
        self.steps, self.weights = [self.steps[i] for i in places], [self.weights[i] for i in places]
        self.optimizers = [self.optimizers[i] for i in places]
        self.schedulers = [self.schedulers[i] for i in places]
        for place, network in enumerate(self.weights):
            for part, weight in zip(network, weights, strict=True):
                part.data = weight[place]

    def state(self) -> list[Tensor]:
        return []
