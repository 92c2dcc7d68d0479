"""A user's own ``torch.nn.Module`` as a model on the member axis.

Each member has its own parameters, buffers and random numbers. The pack runs as one ``torch.func.vmap`` call if
the module allows that, and otherwise member by member; the optimiser serves the whole pack either way.

What else hsinet must know of a module, it finds by trying a copy of it on the CPU.
"""

import copy
import inspect
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import is_dataclass
from functools import cached_property, partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from hsinet.building import named_arguments
from hsinet.errors import InputError
from hsinet.evaluation.study import Task
from hsinet.formats.stored.settings import VERSION_1_DEFAULTS
from hsinet.nn.losses import Loss
from hsinet.nn.network import (
    PATIENCE,
    STATE,
    TWO_VIEWS,
    Head,
    Initial,
    NetworkModel,
    NoLayer,
    Weights,
    uniforms,
)
from hsinet.numerics.arrays import centre_targets, inverse_sd
from hsinet.numerics.execution import CPU, as_tensor, seeded
from hsinet.preprocessing.augmentation import Augment, Auto
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import Pack, State, TorchModel

Factory = Callable[[int, int], nn.Module]  # from the counts of bands and outputs
#: The names of the attributes that torch gives every module.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_OFFSETS = 2**20
_ORDERLESS = (nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm, nn.PReLU)
#: Starts the names of the module's tensors in a saved model.
PREFIX = "weights.module."


class OwnModuleModel(NetworkModel):
    """A network made from a plain module. :class:`hsinet.models.OwnModule` describes the arguments."""

    default_preprocess = TWO_VIEWS
    #: Settings of other networks that are the module's own affair.
    refused = ("activation", "dropout")
    body: "ModuleBody"

    def __init__(
        self, module: Factory | None = None, *, pca: bool | Auto = "auto", tune: bool = True, **settings: Any
    ) -> None:
        known = inspect.signature(NetworkModel).parameters.keys() - self.refused
        if unknown := sorted(settings.keys() - known):
            raise InputError(f"model.{unknown[0]} is not a training setting. Put it under model.module.")
        if isinstance(module, nn.Module):
            name = type(module).__name__
            raise InputError(
                f"OwnModule takes a class or a function, not a {name} that is already made: its shapes come from "
                f"the data. Give the class, or functools.partial({name}, ...) with its settings."
            )
        if not (module is None or callable(module)):
            raise InputError("model.module needs a _target_ that names your class, such as my_nets.Tiny.")
        super().__init__(pca=pca, tune=tune, **settings)
        self.factory = nn.Linear if module is None else module

    def make_body(self, bands: int) -> "ModuleBody":
        return ModuleBody(_with_wavelengths(self.factory, self.preprocess), bands, self.task.outputs)

    def takes_components(self) -> bool:
        if asks_for_wavelengths(self.factory):
            return False
        try:  # one that is made for a fixed count of bands fails here
            return is_dense(self.make_body(self.preprocess.treated_width)) and is_dense(self.make_body(2))
        except InputError:
            return False

    def make_head(self, loss: Loss) -> Head:
        return _OnOutputs(self.given_head) if self.given_head else NoLayer(loss)

    def for_commands(self, settings: Mapping[str, Any], state: Mapping[str, Tensor] | None) -> TorchModel:
        """Itself or, if its module has a ``training_step``, a model that uses it. 0.1 saved such modules as plain."""
        is_saved_plain = state and not any(name.startswith(PREFIX) for name in state)
        if not trains_itself(self.body.module) or is_saved_plain:
            return self
        defaults = named_arguments(NetworkModel.__init__)
        own_defaults = defaults | named_arguments(OwnModuleModel.__init__)
        plain = defaults | VERSION_1_DEFAULTS["module"]  # which protocol=plain sets
        for name in settings.keys() & defaults.keys() - set(OwnLightningModel.settings):
            if name == "augment":
                is_typed = vars(self)["own_change"] or self.augment not in (
                    OwnModuleModel().augment,
                    Augment(),
                )
            else:
                is_typed = settings[name] not in (defaults[name], own_defaults[name], plain[name])
            if is_typed:
                key = name if name == "augment" else f"model.{name}"
                raise InputError(
                    f"{key} has no effect on {type(self.body.module).__name__}, which has its own "
                    "training_step and optimiser. Leave it out, or make it an argument, under model.module."
                )
        patience = PATIENCE if self.patience == "auto" else self.patience
        model = OwnLightningModel(self.factory, self.preprocess, self.batch_size, patience)
        model.bind(self.task)
        return model

    def prepare(self, pack: Pack, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
        refuse_mixed_rows(self.body)
        return super().prepare(pack, generators)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        if any(f"weights.{name}" in state for name in self.body.names.values()):
            self.body.module = move_module(self.body.trained(self.named_weights(), 0), CPU)

    def input_dtype(self) -> torch.dtype:
        return next(chain(self.weights.parameters(), *map(nn.Module.parameters, self.body.instances))).dtype

    def unpack(self) -> list[nn.Module]:
        """Move each network's weights out of the pack, into an instance of the module. The caller registers those."""
        weights = self.named_weights()
        instances = [self.body.trained(weights, network) for network in range(self.ensemble)]
        for name, stored in self.body.names.items():
            for instance in instances:
                _tensors(instance)[name].requires_grad_(weights[stored].requires_grad)
            delattr(self.weights, stored)
        self.body.instances = instances
        return instances

    def own_modules(self) -> list[nn.Module]:
        if not self.body.instances:
            self.weights.add_module("networks", nn.ModuleList(self.unpack()))
        return list(self.body.instances)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Torch's hook for every move, which also takes the instances' plain attributes along."""
        super()._apply(fn, recurse)
        for instance in self.body.instances if hasattr(self, "body") else ():
            move_attributes(instance, self.device)
        return self

    def reason_against_graphs(self) -> str:
        if has_python_state(self.body):
            return "its module keeps state in Python"
        self.body.needs_seeds = not self.body.batched and may_draw(self.body)
        return "its module draws random numbers or reads its data's values" if self.body.needs_seeds else ""


class _OnOutputs:
    """A head on the module's outputs. A rank head starts by handing them on, as far as its rank allows."""

    def __init__(self, head: Head) -> None:
        self.head = head

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        weights = self.head.initial(features, outputs, rng)
        return weights | {"head_u": weights["head_v"].T.copy()} if "head_v" in weights else weights

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return self.head(weights, features)

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        return self.head.loss(weights, output, target, share)


class OwnLightningModel(TorchModel):
    """A user's LightningModule between hsinet's preprocessing and the traits' units. Its packs have one member.

    Args:
        module: Called as ``module(bands, outputs)``, as for :class:`hsinet.models.OwnModule`.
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
        factory = _with_wavelengths(self.factory, self.preprocess)
        self.body = ModuleBody(factory, self.preprocess.width, task.outputs)
        self.module = self.body.module
        if not overrides_hook(self.module, "configure_optimizers"):
            raise InputError(
                f"{type(self.module).__name__} has a training_step, and so needs configure_optimizers."
            )

    def prepare(self, pack: Pack) -> tuple[TensorDataset, TensorDataset | None]:
        """Make the member's module, and its training and validation rows: standardised spectra with their targets."""
        (member,) = pack.members
        # Only the state dict is saved. Any other random tensor must be the one that a loaded model gets.
        self.module = self.body.new_module(0, pack.x.device)
        self.module.load_state_dict(self.body.new_module(member.seed).state_dict())
        self.preprocess.fit(pack.x, pack.train)
        x = self.preprocess(pack.x, torch.float32)[0].cpu()
        if (labels := pack.samples.labels) is not None:
            y = as_tensor(labels)
        else:
            _, mean, variance = centre_targets(pack.y, pack.train)
            self.remember(target_mean=mean, target_std=variance.sqrt())
            with torch.no_grad():  # a loss would silently broadcast (batch,) against (batch, 1)
                shape = self.module.eval()(x[:2].to(pack.x.device)).shape[1:]
            y = ((pack.y - mean) * inverse_sd(variance)).float().reshape(-1, *shape).cpu()
        self.module.train()
        folds = pack.samples.inner_folds(member)
        spare = pack.samples.spare_folds(folds) if self.patience or self.validates else np.zeros(0, int)
        held = as_tensor(np.isin(folds, spare[:1]))
        learnt = pack.train[0].cpu() & ~held
        training = [x[learnt], y[learnt]]
        spectra, missing = pack.samples.unlabelled_rows(member.train & ~held.numpy())
        if len(spectra):
            more = self.preprocess(as_tensor(spectra, pack.x.device), torch.float32)[0].cpu()
            training[0] = torch.cat([training[0], more])
            training[1] = torch.cat([training[1], as_tensor(missing).to(y.dtype).reshape(-1, *y.shape[1:])])
        return TensorDataset(*training), TensorDataset(x[held], y[held]) if held.any() else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Torch's hook for every move, which also takes the module's plain attributes along."""
        super()._apply(fn, recurse)
        if hasattr(self, "module"):
            move_attributes(self.module, next(self.module.parameters()).device)
        return self

    @property
    def validates(self) -> bool:
        return overrides_hook(self.module, "validation_step")

    def forward(self, x: Tensor) -> Tensor:
        output = self.module(self.preprocess(x, torch.float32)[0]).reshape(1, len(x), -1).to(x.dtype)
        return output.softmax(-1) if self.task.classes else output * self.target_std + self.target_mean

    def own_modules(self) -> list[nn.Module]:
        return [self.module]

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


def asks_for_wavelengths(factory: Factory) -> bool:
    """Whether a module has an argument ``wavelengths``, after the two counts, to which no setting gives a value."""
    try:
        arguments = list(inspect.signature(factory).parameters.values())[2:]
    except ValueError:  # compiled code has no signature
        return False
    return any(
        argument.name == "wavelengths" and (argument.default is None or argument.default is argument.empty)
        for argument in arguments
    )


def _with_wavelengths(factory: Factory, preprocess: Preprocess) -> Factory:
    """What makes the module, and gives it the wavelength of each of its inputs if it asks for them."""
    if not asks_for_wavelengths(factory):
        return factory
    if preprocess.width < preprocess.treated_width:
        raise InputError(
            "model.module asks for wavelengths, and principal components have none. Leave preprocess.components out."
        )
    return partial(_make_with_wavelengths, factory, preprocess.treated_wavelengths)


def _make_with_wavelengths(factory: Any, wavelengths: np.ndarray, bands: int, outputs: int) -> nn.Module:
    return factory(bands, outputs, wavelengths=torch.tensor(wavelengths, dtype=torch.float32))


def trains_itself(module: nn.Module) -> bool:
    return overrides_hook(module, "training_step")


def overrides_hook(module: nn.Module, hook: str) -> bool:
    """Whether it is a ``LightningModule`` with its own version of a hook. If so, Lightning is imported already."""
    base = getattr(sys.modules.get("lightning.pytorch"), "LightningModule", ())
    return isinstance(module, base) and getattr(type(module), hook) is not getattr(base, hook)


class ModuleBody:
    """A whole network as a :class:`~hsinet.nn.network.Body`: its features are the outputs."""

    #: Whether it may draw random numbers when it runs member by member. Seeding them makes the host wait.
    needs_seeds = True
    #: Layers that stay in evaluation mode, so that a frozen batch norm keeps its statistics.
    frozen: Sequence[str] = ()
    #: Ordinary modules that hold the networks' weights and are called in their place, once the pack is unpacked.
    instances: Sequence[nn.Module] = ()
    #: ``module`` stays on the CPU. This is the device that the weights were last on otherwise, and a module there.
    _moved: tuple[torch.device, nn.Module] | None = None

    def __init__(self, factory: Factory, bands: int, outputs: int) -> None:
        self.factory, self.bands, self.features = factory, bands, outputs
        self.module, self.floats = self._made(0)
        tensors = _tensors(self.module)
        if not any(tensor.requires_grad for tensor in tensors.values()):
            raise InputError(f"{type(self.module).__name__} has no parameters to train.")
        self.kinds = {name: tensor.dtype for name, tensor in tensors.items()}
        # A dot would make the name a path among the saved model's buffers.
        self.names = {
            name: ("" if tensor.requires_grad else STATE) + name.replace(".", ":")
            for name, tensor in tensors.items()
        }
        # Following tied weights slows a small step, so it is done only if there are any.
        with_repeats = chain(
            self.module.named_parameters(remove_duplicate=False),
            self.module.named_buffers(remove_duplicate=False),
        )
        self.has_ties = len(list(with_repeats)) > len(tensors)
        self.state = [name for name, tensor in tensors.items() if not tensor.requires_grad]
        # Kept as (inputs, outputs), the order in which vmap gives their gradients: that spares a copy each step.
        linear = {layer.weight for layer in self.module.modules() if type(layer) is nn.Linear}
        self.transposed = [
            name for name, tensor in tensors.items() if tensor in linear and tensor.requires_grad
        ]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_moved": None}  # a copy may be used where there is no GPU

    def new_module(self, seed: int, device: torch.device = CPU) -> nn.Module:
        """A module in evaluation mode, whose random starting values come from this seed."""
        module = self._made(seed)[0]
        if device == CPU:
            return module
        try:
            self._move_and_try(module, device)
        except InputError:
            # A cache that moving does not reach, such as lru_cache's, must be filled on the device.
            with seeded(seed, CPU), CPU:
                module = self.factory(self.bands, self.features).eval()
            self._move_and_try(module, device)
        return module

    def _move_and_try(self, module: nn.Module, device: torch.device) -> None:
        move_module(module, device)
        with seeded(0, device), torch.no_grad():
            try:
                module(torch.zeros(2, self.bands, device=device))
            except Exception as error:
                raise InputError(
                    f"{type(module).__name__} runs on the CPU, but failed on {device}{_place(error)}: {error}. Keep "
                    "its constant tensors in buffers (self.register_buffer), or set trainer.accelerator=cpu."
                ) from error

    @torch.no_grad()
    def trained(self, weights: Weights, network: int) -> nn.Module:
        """A module of its own, in evaluation mode, that holds one network's weights on their device."""
        module = self.new_module(0, next(iter(weights.values())).device)
        for name, tensor in _tensors(module).items():
            learnt = weights[self.names[name]][network]
            tensor.copy_(learnt.T if name in self.transposed else learnt)
        return module

    def layers(self) -> dict[str, list[str]]:
        """The stored names of each layer's tensors, by its path in the module, in the order of the layers' calls."""
        module, called = self.new_module(0), list[str]()
        for path, layer in module.named_modules():
            if list(layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(lambda *_, path=path: called.append(path))
        with seeded(0, CPU), torch.no_grad():
            module(torch.zeros(2, self.bands, device="cpu"))
        layers: dict[str, list[str]] = {path: [] for path in reversed(dict.fromkeys(reversed(called)))} or {
            "": []
        }
        for name, stored in self.names.items():  # a part that is never called counts with what holds it
            owners = [path for path in layers if name.startswith(f"{path}.") or not path]
            layers[max(owners, key=len, default=next(iter(layers)))].append(stored)
        return layers

    def freeze(self, count: int) -> None:
        """Keep the first layers in evaluation mode."""
        self.frozen = list(self.layers())[:count]
        self.module.eval()
        self._moved = None

    def set_mode(self, module: nn.Module, training: bool) -> None:
        """``module.train(training)``, but for the frozen layers."""
        module.train(training)
        for path in filter(None, self.frozen):
            module.get_submodule(path).training = False

    def initial(self, rng: np.random.Generator) -> Initial:
        module = self.new_module(int(rng.integers(2**63)))
        tensors = _tensors(module)
        tensors |= {name: tensors[name].T.contiguous() for name in self.transposed}
        return {stored: tensors[name].detach().float().numpy() for name, stored in self.names.items()}

    def __call__(self, weights: Weights, x: Tensor, activations: Sequence[str] = ()) -> Tensor:
        if self.instances:
            outputs = [instance(x[network]) for network, instance in enumerate(self.instances)]
            return torch.stack([output.reshape(-1, self.features) for output in outputs])
        return self._run(weights, x, x.new_zeros(len(x), dtype=torch.long), False, self.batched)[0]

    def training_pass(self, weights: Weights, x: Tensor, seeds: Tensor) -> Tensor:
        """A training pass. Buffers change in place, except for members that sit this step out: their seed is 0."""
        if self.instances:
            return self(weights, x)
        output, state = self._run(weights, x, seeds, True, self.batched)
        live = seeds > 0
        for name, new in state.items():
            old = weights[self.names[name]]
            old.copy_(torch.where(live.view(-1, *[1] * (old.ndim - 1)), new.detach(), old))
        return output

    @cached_property
    def batched(self) -> bool:
        """Whether vmap can take the module. It refuses random numbers other than dropout's, and ``.item()``."""
        weights = {
            name: torch.from_numpy(np.stack([array, array])).requires_grad_(not name.startswith(STATE))
            for name, array in self.initial(np.random.default_rng(0)).items()
        }
        x, seeds = torch.ones(2, 3, self.bands, device="cpu"), torch.arange(2, device="cpu")
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.filterwarnings("error", "There is a performance drop")
            try:
                self._run(weights, x, seeds, True, True)[0].sum().backward()
                with torch.no_grad():
                    self._run(weights, x, seeds, False, True)
            except Exception:
                return False
        return True

    def _run(
        self, weights: Weights, x: Tensor, seeds: Tensor, training: bool, batched: bool
    ) -> tuple[Tensor, State]:
        module = self._module_on(x.device)
        if module.training != training:
            self.set_mode(module, training)
        named = {name: weights[stored] for name, stored in self.names.items()}
        # A diverged member is NaN throughout, which as an index would stop the whole pack.
        kinds = {name: x.dtype if kind == torch.float32 else kind for name, kind in self.kinds.items()}
        named |= {
            name: named[name].nan_to_num(0, torch.inf, -torch.inf).to(kinds[name]) for name in self.state
        }
        named |= {
            name: named[name].mT if batched else named[name].mT.contiguous() for name in self.transposed
        }
        if batched:
            return vmap(partial(self._with_own_dropout, module))(named, x, seeds)
        results = []
        numbers = seeds.tolist() if self.needs_seeds else [0] * len(x)
        for inputs, seed, *tensors in zip(x, numbers, *named.values(), strict=True):
            member = dict(zip(named, tensors, strict=True))
            with seeded(seed, x.device) if self.needs_seeds else nullcontext():
                results.append(
                    self._one(module, member | {name: member[name].clone() for name in self.state}, inputs)
                )
        outputs, states = zip(*results, strict=True)
        return torch.stack(outputs), {
            name: torch.stack([state[name] for state in states]) for name in self.state
        }

    def _module_on(self, device: torch.device) -> nn.Module:
        """The module to call with weights on this device, where its other tensors and its ``self.device`` must be."""
        if device == CPU:
            return self.module
        if self._moved is None or self._moved[0] != device:
            with torch.inference_mode(False):  # a validation step may be the first to ask
                self._moved = (device, self.new_module(0, device))
        return self._moved[1]

    def _with_own_dropout(
        self, module: nn.Module, tensors: State, x: Tensor, seed: Tensor
    ) -> tuple[Tensor, State]:
        with _OwnDropout(seed):
            return self._one(module, tensors, x)

    def _one(self, module: nn.Module, tensors: State, x: Tensor) -> tuple[Tensor, State]:
        output = functional_call(module, tensors, (x,), tie_weights=self.has_ties)
        return output.reshape(len(x), self.features), {name: tensors[name] for name in self.state}

    def _made(self, seed: int) -> tuple[nn.Module, int]:
        """A new module, tried on one batch, and how many numbers its layers give per spectrum."""
        sizes = [self.bands]
        with seeded(seed, CPU), CPU, torch.no_grad():
            try:
                module = move_module(self.factory(self.bands, self.features), CPU)  # it may have chosen a GPU
                hooks = [
                    layer.register_forward_hook(
                        lambda _, __, out: sizes.append(getattr(out, "nbytes", 0) // 8)
                    )
                    for layer in module.modules()
                ]
                output = module.eval()(torch.zeros(2, self.bands))  # this also gives lazy layers their shapes
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"model.module failed on {self.bands} bands{_place(error)}: {type(error).__name__}: {error}. "
                    "It is made as Module(bands, outputs, **settings), and called on a tensor of shape (batch, bands)."
                ) from error
        for hook in hooks:
            hook.remove()
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if shape != (2, self.features) and (shape, self.features) != ((2,), 1):
            raise InputError(
                f"{type(module).__name__} must give a tensor of shape (batch, outputs), here (2, {self.features}), "
                f"but gives {shape}."
            )
        return module, 2 * sum(sizes)


class _OwnDropout(TorchFunctionMode):
    """Dropout from the member's seed. vmap's own random numbers depend on the member's place in its pack."""

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self.seed = seed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._dropout if func is nn.functional.dropout else func)(*args, **kwargs or {})

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or p == 0:
            return x
        self.seed = (self.seed * 48271 + 11) % (2**31 - 1)  # so that each call has a mask of its own
        drawn = uniforms(self.seed % _OFFSETS, x.numel(), _OFFSETS).view(x.shape)
        mask = (drawn >= p).to(x.dtype) * (1 / (1 - p) if p < 1 else 0)
        return x.mul_(mask) if inplace else x * mask


def move_module(module: nn.Module, device: torch.device) -> nn.Module:
    """``module.to(device)``, and also for what that leaves behind: see :func:`move_attributes`."""
    move_attributes(module.to(device), device)
    return module


def move_attributes(module: nn.Module, device: torch.device, seen: set[int] | None = None) -> None:
    """Move the tensors that a module and its layers hold in plain attributes, and set their ``self.device``.

    Such a tensor is a constant that was not registered as a buffer, or a cache that the first call has filled. It may
    lie in a list, a dict or a helper object. Moving it, rather than making it again, keeps any random values in it.

    Args:
        module: It is changed in place.
        device: Where its parameters are.
        seen: The ids of the objects that are being moved already, since they may refer to each other.
    """
    seen = set() if seen is None else seen
    for layer in module.modules():
        seen.add(id(layer))
        own = {name: value for name, value in vars(layer).items() if name not in MODULE_ATTRIBUTES}
        constants = {name: value for name, value in vars(type(layer)).items() if isinstance(value, Tensor)}
        for name, value in (constants | own).items():
            if "dev" in name and _names_a_device(value):
                vars(layer)[name] = str(device)
            else:
                vars(layer)[name] = _on_device(value, device, type(layer).__module__, seen)


def _names_a_device(value: object) -> bool:
    """Whether a value is text such as ``"cuda:0"``."""
    try:
        return isinstance(value, str) and bool(torch.device(value))
    except RuntimeError:
        return False


def _on_device(value: Any, device: torch.device, home: str, seen: set[int]) -> Any:
    """An attribute's value on the device. ``home`` names the Python module whose classes count as helpers.

    A list, dict or helper that has to change is copied, since other modules may share it.
    """
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, torch.device):
        return device
    if id(value) in seen or isinstance(value, type):
        return value
    if isinstance(value, nn.Module):
        move_attributes(value.to(device), device, seen)
        return value

    is_helper = is_dataclass(value) or isinstance(value, SimpleNamespace) or type(value).__module__ == home
    if isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif isinstance(value, dict):
        items = value
    elif is_helper and hasattr(value, "__dict__"):
        items = vars(value)
    else:
        return value
    seen.add(id(value))
    moved = {key: _on_device(item, device, home, seen) for key, item in items.items()}
    seen.remove(id(value))
    changed = {key: item for key, item in moved.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(moved.values())  # a named tuple stays one
    result = copy.copy(value)
    holder = result if isinstance(result, list | dict) else vars(result)
    for key, item in changed.items():
        holder[key] = item
    return result


def _tensors(module: nn.Module) -> State:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _place(error: Exception) -> str:
    """The last line of the user's code that an error passed through."""
    others = (__file__, *torch.__path__)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(others)
    ]
    return f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""


def refuse_mixed_rows(body: ModuleBody) -> None:
    """Refuse a module whose prediction for a row depends on the other rows of its batch."""
    module, kept = body.new_module(0).eval(), slice(3, 5)
    with seeded(0, CPU), torch.no_grad():
        for parameter in module.parameters():  # a layer that starts at zero would hide the mixing
            parameter.add_(0.05 * torch.rand_like(parameter))
        x, others = torch.randn(2, 8, body.bands, device=CPU)
        others[kept] = x[kept]
    outputs = []
    for batch in (x, x, others):
        with seeded(0, CPU), torch.no_grad():
            outputs.append(module(batch.clone())[kept])
    first, again, changed = outputs
    # A module with Python state differs from call to call, and only a larger change counts against it.
    if (changed - again).abs().max() > 1e-6 * first.abs().max() + 4 * (again - first).abs().max():
        raise InputError(
            f"{type(module).__name__} mixes the rows of a batch: its answer for one spectrum changes with the "
            "others, so held-out rows would inform each other. Look for a missing batch_first=True, a mean or "
            "softmax over axis 0, or batch norm with track_running_stats=False."
        )


@torch.no_grad()
def is_dense(body: ModuleBody) -> bool:
    """Whether a module is dense layers on the whole spectrum, to which the order of the bands means nothing."""
    module, seen = body.new_module(0).eval(), []
    for layer in module.modules():
        if type(layer).forward is nn.Linear.forward:  # a subclass with its own may cut the spectrum up
            layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
        elif list(layer.parameters(recurse=False)) and not isinstance(layer, _ORDERLESS):
            return False
    with seeded(0, CPU):
        module(torch.randn(2, body.bands, device=CPU))
    return bool(seen) and seen[0].shape == (2, body.bands) and all(x.ndim == 2 for x in seen)


@torch.no_grad()
def has_python_state(body: ModuleBody) -> bool:
    """Whether each call changes an attribute of the module, or draws from Python's or NumPy's generator."""
    module, seen = body.new_module(0), []
    with seeded(0, CPU):
        for _ in range(2):  # what only the first call sets is a cache
            for training in (True, False):
                module.train(training)(torch.randn(3, body.bands, device=CPU))
            attributes = [
                [_described(value) for name, value in vars(layer).items() if name not in MODULE_ATTRIBUTES]
                for layer in module.modules()
            ]
            generator: Any = np.random.get_state()  # noqa: NPY002
            seen.append((attributes, random.getstate(), generator[1].tobytes(), generator[2]))
    return seen[0] != seen[1]


@torch.no_grad()
def may_draw(body: ModuleBody) -> bool:
    """Whether the module draws random numbers, or looks at its data's values and so could decide to."""
    module = body.new_module(0)
    with seeded(0, CPU):
        before = torch.get_rng_state()
        try:
            for device in (CPU, torch.device("meta")):  # which has shapes and no values
                for training in (True, False):
                    move_module(module, device).train(training)(torch.ones(3, body.bands, device=device))
        except Exception:
            return True
        return not torch.equal(before, torch.get_rng_state())


def _described(value: object) -> object:
    if isinstance(value, Tensor):
        return value.double().numpy().tobytes()
    return repr((value, getattr(value, "__dict__", None)))
