"""Adam and RMSprop for a pack whose members have their own settings and their own count of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

# (β₁, β₂, ε, steps already taken). RMSprop is Adam with no momentum and no bias correction, and the
# correction has died away after so many steps. One fused kernel therefore serves both.
OPTIMIZERS = {"adam": (0.9, 0.999, 1e-8, 0), "rmsprop": (0.0, 0.9, 1e-7, 10_000)}


@dataclass(frozen=True, order=True)
class OptimizerSettings:
    """The optimiser's settings for one member."""

    optimizer: str
    lr: float
    weight_decay: float  # decoupled, as in AdamW
    steps: int  # per epoch; the member sits out the pack's further steps


class PackOptimizer:
    """A pack's optimiser. It updates in place, with one fused call for all members with the same settings."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]

    def keep(self, members: Tensor) -> None:
        """Forget all other members."""
        self.moments = [[tensor[members] for tensor in moment] for moment in self.moments]

    def updater(
        self, weights: Sequence[Tensor], settings: Sequence[OptimizerSettings], epoch: int, step: int
    ) -> Callable[[Sequence[Tensor]], None]:
        """The function that applies gradients, good from this step until some member's epoch ends.

        ``weights`` and ``settings`` may be those of the pack's first members only.
        """
        runs = [(setting, len(list(alike))) for setting, alike in groupby(settings)]
        sizes = [size for _, size in runs]

        def by_run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            return tensors if len(runs) == 1 else [run for t in tensors for run in t.split_with_sizes(sizes)]

        values, first, second = (
            by_run([tensor.detach()[: len(settings)] for tensor in kind]) for kind in (weights, *self.moments)
        )
        taken = [OPTIMIZERS[setting.optimizer][3] + epoch * setting.steps + step for setting, _ in runs]
        counts = values[0].new_tensor(taken)
        state = (values, first, second, counts.unbind() * len(weights))
        places: dict[OptimizerSettings, list[int]] = {}
        for place, (setting, _) in enumerate(runs * len(weights)):
            if step < setting.steps:
                places.setdefault(replace(setting, steps=0), []).append(place)
        calls = [
            (setting, alike, [[kind[i] for i in alike] for kind in state])
            for setting, alike in places.items()
        ]

        def update(gradients: Sequence[Tensor]) -> None:
            gradients = by_run(
                [gradient.contiguous() for gradient in gradients]
            )  # the kernel goes by memory order
            counts.add_(1)
            for setting, alike, (values, first, second, taken) in calls:
                beta1, beta2, eps, _ = OPTIMIZERS[setting.optimizer]
                # The kernel of torch.optim.AdamW(fused=True), whose own checks take longer than a small update.
                torch._fused_adamw_(
                    values, [gradients[i] for i in alike], first, second, [], taken,
                    lr=setting.lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=setting.weight_decay,
                    amsgrad=False, maximize=False,
                )  # fmt: skip

        return update
