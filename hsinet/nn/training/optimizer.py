"""Optimisers and schedules, by name or the user's own, and gradient clipping over the member axis."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer, lr_scheduler

from hsinet.errors import InputError

OptimizerFactory = Callable[..., Optimizer]  # called as (parameters, lr=...)
SchedulerFactory = Callable[[Optimizer], Any]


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
    """The scheduler, which is to take one step after each epoch."""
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
