"""A network's parameters and forward pass: all but how it is trained."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.evaluation.study import Samples, Task
from hsinet.models.base import Pack
from hsinet.models.networks.recipe import CLASS_MIXUP, variant_count
from hsinet.models.networks.settings import NetworkSettings
from hsinet.nn.architectures import Body
from hsinet.nn.heads import Head, LinearHead
from hsinet.nn.layers import STATE, Initial
from hsinet.nn.losses import Loss, loss_for
from hsinet.nn.net import Net
from hsinet.numerics.arrays import centre_targets

#: The settings of the networks' default preprocessing.
TWO_VIEWS = {"scatter": "both", "derivative": 1, "window": 0.03, "max_bands": 256}
CPU_STEP_BYTES = 24 * 2**20  # a larger step gains nothing on a CPU, and loses the cache
_CPU_PACK_BYTES = 8 * CPU_STEP_BYTES  # more would share the set-up, but a killed sweep would lose more


class NetworkLayers(NetworkSettings):
    """A network's parameters, which lead with the member axis, and its forward pass."""

    renamed_buffers: ClassVar = {"level": "target_mean", "spread": "target_std"}
    target_mean: Tensor  # (members, outputs) over the training rows
    target_std: Tensor  # (members, outputs)

    def make_body(self, bands: int) -> Body:
        raise NotImplementedError

    def make_head(self, loss: Loss) -> Head:
        return self.given_head or LinearHead(loss)

    def takes_components(self) -> bool:
        """Whether its layers can do without the order of the bands."""
        return False

    @property
    def evenly_scaled(self) -> bool:
        """Whether its dense layers' inputs have one length whatever the bands, and so bear a high learning rate."""
        return self.on_components

    def bind(self, task: Task) -> None:
        if self.fine_tuning:
            self.fine_tuning.bind(self, task)
        super().bind(task)
        if self.given_head and task.classes:
            raise InputError(
                f"A rank head orders numbers, but {task.targets[0]!r} holds classes. Use model=mlp."
            )
        self.balanced = bool(task.classes and self.class_weight)
        self.mixup = CLASS_MIXUP * bool(task.classes) if self.augment.mixup == "auto" else self.augment.mixup
        self.on_components = self.pca and self.takes_components()
        self.preprocess.bind(task.bands, self.pca, in_order=not self.on_components)
        self.body = self.make_body(self.preprocess.width)
        loss = loss_for(vars(self)["given_loss"], task.outputs, bool(task.classes), self.balanced)
        self.head = self.make_head(loss)

    def generators(self) -> list[np.random.Generator]:
        """Each network's random numbers, which only its member's seed decides."""
        seeds = range(self.ensemble)
        return [np.random.default_rng([member.seed, seed]) for member in self.members for seed in seeds]

    def initialise(self, pack: Pack) -> None:
        self.prepare(pack, self.generators())

    def prepare(self, pack: Pack, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
        """Learn the scales of spectra and targets, and draw the starting weights. Gives ``Preprocess.fit``'s result."""
        if not self.task.classes:
            _, target_mean, variance = centre_targets(pack.y, pack.train)
            self.remember(target_mean=target_mean, target_std=variance.sqrt())
        starts = [self._initial(rng) for rng in generators]
        for name in starts[0]:
            self._hold(
                name, torch.as_tensor(np.stack([start[name] for start in starts]), device=pack.x.device)
            )
        fitted = self.preprocess.fit(pack.x, pack.train)
        if self.fine_tuning:
            self.fine_tuning.start(self, pack, fitted[0][0])
        return fitted

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore({name: state[name] for name in state if not name.startswith("weights.")})
        for name, tensor in state.items():
            if name.startswith("weights."):
                self._hold(name.removeprefix("weights."), tensor)

    def named_weights(self) -> dict[str, Tensor]:
        """What the body and the head are called with. Gradients change those that require them."""
        return dict(self.weights.named_parameters()) | dict(self.weights.named_buffers())

    def forward(self, x: Tensor) -> Tensor:
        return self.outputs(self.inputs(x), x.dtype)

    def inputs(self, x: Tensor) -> Tensor:
        """Raw spectra (rows, bands) to each network's standardised ones (networks, rows, width)."""
        return self.each_network(self.preprocess(x, next(self.weights.parameters()).dtype))

    def outputs(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """:meth:`inputs` to (members, rows, outputs)."""
        net = Net(
            self.body, self.head, [name for name in self.setting("activation") for _ in range(self.ensemble)]
        )
        output = net(self.named_weights(), inputs).unflatten(0, (-1, self.ensemble))
        if self.task.classes:
            return output.to(dtype).softmax(-1).mean(1)
        return output.to(dtype).mean(1) * self.target_std[:, None] + self.target_mean[:, None]

    def each_network(self, tensor: Tensor) -> Tensor:
        """(members, ...) to (networks, ...)."""
        return tensor[:, None].expand(-1, self.ensemble, *tensor.shape[1:]).flatten(0, 1)

    def row_floats(self) -> int:
        return self.ensemble * (2 * len(self.task.bands) + self.body.floats)

    def parameter_count(self) -> int:
        initial = self._initial(np.random.default_rng(0))
        return self.ensemble * sum(
            weight.size for name, weight in initial.items() if not name.startswith(STATE)
        )

    def step_bytes(self, batch_size: int) -> int:
        """Roughly the memory that one member's step goes through."""
        return 16 * self.parameter_count() + 4 * self.ensemble * batch_size * self.body.floats

    def member_bytes(self, samples: Samples) -> int:
        rows, bands = samples.x.shape
        spectra = 28 * rows * bands if self.preprocess.per_member else 0
        if self.preprocess.projections:
            spectra += 8 * (rows + bands) * self.preprocess.width
        if self.augment.changes_spectra or vars(self)["own_change"]:
            spectra += 8 * (1 + variant_count(rows)) * rows * self.preprocess.width
        targets = 48 * self.ensemble * rows * (samples.task.outputs + 2)
        return spectra + targets + 2 * self.step_bytes(min(self.batch_size, rows))

    def best_pack_size(self, device: torch.device) -> int | None:
        return max(1, _CPU_PACK_BYTES // self.step_bytes(self.batch_size)) if device.type == "cpu" else None

    def _initial(self, rng: np.random.Generator) -> Initial:
        return self.body.initial(rng) | self.head.initial(self.body.features, self.task.outputs, rng)

    def _hold(self, name: str, tensor: Tensor) -> None:
        if name.startswith(STATE):
            self.weights.register_buffer(name, tensor)
        else:
            self.weights.register_parameter(name, nn.Parameter(tensor))
