"""A user's ``LightningModule`` in hsinet's commands, where its own ``training_step`` and optimisers train it."""

from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hsinet.errors import InputError
from hsinet.evaluation.study import Task
from hsinet.models.base import Model
from hsinet.nn.own_module import Factory, ModuleBody, move_attributes
from hsinet.numerics.arrays import centre_targets, inverse_sd
from hsinet.numerics.execution import as_tensor
from hsinet.preprocessing.pipeline import Preprocess

#: Starts the names of the module's tensors in a saved model.
PREFIX = "weights.module."


def trains_itself(module: nn.Module) -> bool:
    return isinstance(module, LightningModule) and is_overridden("training_step", module, LightningModule)


class OwnLightning(Model):
    """A user's LightningModule between hsinet's preprocessing and the traits' units. Its packs have one member.

    Args:
        module: Called as ``module(bands, outputs)``, as for :class:`~hsinet.models.own_module.OwnModule`.
        preprocess, batch_size, patience: As for any network.
    """

    iterative = True
    #: Those of a network's settings that apply. Its own steps replace the others.
    settings = ("module", "preprocess", "batch_size", "patience")
    target_mean: Tensor  # (1, outputs)
    target_std: Tensor  # (1, outputs)

    def __init__(
        self, module: Factory, preprocess: Preprocess, batch_size: int, patience: int | None
    ) -> None:
        super().__init__(preprocess)
        self.factory, self.batch_size, self.patience = module, batch_size, patience
        self.history: dict[str, np.ndarray] = {}

    def bind(self, task: Task) -> None:
        super().bind(task)
        self.body = ModuleBody(self.factory, self.preprocess.width, task.outputs)
        self.module = self.body.module
        if not is_overridden("configure_optimizers", self.module, LightningModule):
            raise InputError(
                f"{type(self.module).__name__} has a training_step, and so needs configure_optimizers."
            )

    def begin(self) -> tuple[TensorDataset, TensorDataset | None]:
        """Make the member's module, and its training and validation rows: standardised spectra with their targets."""
        (member,), pack = self.members, self.make_pack()
        self.pack = pack
        # Only the state dict is saved. Any other random tensor must be the one that a loaded model gets.
        self.module = self.body.new_module(0, pack.x.device)
        self.module.load_state_dict(self.body.new_module(member.seed).state_dict())
        self.preprocess.fit(pack.x, pack.train)
        x = self.preprocess(pack.x, torch.float32)[0].cpu()
        if (labels := self.samples.labels) is not None:
            y = as_tensor(labels)
        else:
            _, mean, variance = centre_targets(pack.y, pack.train)
            self.remember(target_mean=mean, target_std=variance.sqrt())
            with torch.no_grad():  # a loss would silently broadcast (batch,) against (batch, 1)
                shape = self.module.eval()(x[:2].to(pack.x.device)).shape[1:]
            y = ((pack.y - mean) * inverse_sd(variance)).float().reshape(-1, *shape).cpu()
        self.module.train()
        folds = self.samples.inner_folds(member)
        spare = self.samples.spare_folds(folds) if self.patience or self.validates else np.zeros(0, int)
        held = as_tensor(np.isin(folds, spare[:1]))
        learnt = pack.train[0].cpu() & ~held
        return TensorDataset(x[learnt], y[learnt]), TensorDataset(x[held], y[held]) if held.any() else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Torch's hook for every move, which also takes the module's plain attributes along."""
        super()._apply(fn, recurse)
        if hasattr(self, "module"):
            move_attributes(self.module, next(self.module.parameters()).device)
        return self

    @property
    def validates(self) -> bool:
        return is_overridden("validation_step", self.module, LightningModule)

    def forward(self, x: Tensor) -> Tensor:
        output = self.module(self.preprocess(x, torch.float32)[0]).reshape(1, len(x), -1).to(x.dtype)
        return output.softmax(-1) if self.task.classes else output * self.target_std + self.target_mean

    def row_floats(self) -> int:
        return 2 * len(self.task.bands) + self.body.floats

    def best_pack_size(self, device: torch.device) -> int:
        return 1

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def diagnostics(self) -> dict[str, np.ndarray]:
        return {name: values[None] for name, values in self.history.items()}

    def member_state(self, index: int) -> dict[str, Tensor]:
        state = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("module.")}
        state |= {PREFIX + name: tensor[None] for name, tensor in self.module.state_dict().items()}
        return {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.module.load_state_dict(
            {name.removeprefix(PREFIX): state[name][0] for name in state if name.startswith(PREFIX)}
        )
        super().restore({name: state[name] for name in state if not name.startswith(PREFIX)})
