"""Models made from a user's own ``torch.nn.Module`` or ``LightningModule``.

A pack is a set of networks that train together. Each network has its own copy of the module's parameters and buffers,
and its own random numbers. All run in one ``torch.func.vmap`` call if the module allows that, and otherwise one after
another. One optimiser call updates the whole pack in both cases.

hsinet finds out what else it needs to know about a module by running a copy of it on the CPU.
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
    STATE_PREFIX,
    TWO_VIEWS,
    Head,
    Initial,
    LossOnlyHead,
    NetworkModel,
    Weights,
    uniforms,
)
from hsinet.numerics.arrays import centre_targets, inverse_sd
from hsinet.numerics.execution import CPU, as_tensor, fixed_torch_seed
from hsinet.preprocessing.augmentation import Augment, Auto
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import Pack, State, TorchModel

Factory = Callable[[int, int], nn.Module]  # makes a module from the numbers of bands and outputs
#: The names of the attributes that torch gives every module.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_DROPOUT_OFFSETS = 2**20  # how many different masks one dropout call can get
#: Layers with parameters that, like dense layers, do not depend on the order of their inputs.
_ORDER_INDEPENDENT_LAYERS = (nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm, nn.PReLU)
#: Starts the names of the module's tensors in a saved model.
MODULE_PREFIX = "weights.module."


class OwnModuleModel(NetworkModel):
    """A network made from a plain module. :class:`hsinet.models.OwnModule` describes the arguments."""

    default_preprocess = TWO_VIEWS
    #: Settings of the built-in networks that do not apply, because the module has its own layers for them.
    refused = ("activation", "dropout")
    body: "ModuleBody"

    def __init__(
        self, module: Factory | None = None, *, pca: bool | Auto = "auto", tune: bool = True, **settings: Any
    ) -> None:
        """Check that ``module`` is a class or function that makes a module, and store the training settings."""
        known = inspect.signature(NetworkModel).parameters.keys() - self.refused
        unknown = sorted(settings.keys() - known)
        if unknown:
            raise InputError(
                f"model.{unknown[0]} is not a training setting. If it is an argument of your module, "
                f"write model.module.{unknown[0]}."
            )
        if isinstance(module, nn.Module):
            name = type(module).__name__
            raise InputError(
                f"OwnModule takes a class or a function, not a {name} that is already made, because the layers' "
                f"sizes depend on the data. Give the class, or functools.partial({name}, ...) with its settings."
            )
        if not (module is None or callable(module)):
            raise InputError("model.module must name your class, as in model.module._target_=my_nets.Tiny.")
        super().__init__(pca=pca, tune=tune, **settings)
        self.factory = nn.Linear if module is None else module

    def make_body(self, bands: int) -> "ModuleBody":
        """Wrap the user's module as the network's layers, for inputs of ``bands`` columns."""
        return ModuleBody(_bind_wavelengths(self.factory, self.preprocess), bands, self.task.outputs)

    def takes_components(self) -> bool:
        """Return whether the module has only dense layers and accepts any input width, so it can take PCA scores."""
        if asks_for_wavelengths(self.factory):
            return False
        try:  # a module that is written for a fixed number of bands fails here
            return is_dense(self.make_body(self.preprocess.treated_width)) and is_dense(self.make_body(2))
        except InputError:
            return False

    def make_head(self, loss: Loss) -> Head:
        """Return the last layer and loss: ``model.head`` on top of the module's outputs, or else only the loss."""
        return _HeadOnModuleOutputs(self.given_head) if self.given_head else LossOnlyHead(loss)

    def for_commands(self, settings: Mapping[str, Any], state: Mapping[str, Tensor] | None) -> TorchModel:
        """Return the model that hsinet's commands should use for the user's module.

        That is an :class:`OwnLightningModel` if the module has its own ``training_step``, and otherwise this model.

        Version 0.1 trained and saved every module as a plain module, so tensors (``state``) that it saved also
        get this model.
        """
        is_saved_plain = state and not any(name.startswith(MODULE_PREFIX) for name in state)
        if not trains_itself(self.body.module) or is_saved_plain:
            return self
        self._refuse_training_settings(settings)
        patience = PATIENCE if self.patience == "auto" else self.patience
        model = OwnLightningModel(self.factory, self.preprocess, self.batch_size, patience)
        model.bind(self.task)
        return model

    def _refuse_training_settings(self, settings: Mapping[str, Any]) -> None:
        """Raise ``InputError`` if the user changed a setting that the module's own ``training_step`` would ignore."""
        defaults = named_arguments(NetworkModel.__init__)
        own_defaults = defaults | named_arguments(OwnModuleModel.__init__)
        plain_defaults = defaults | VERSION_1_DEFAULTS["module"]  # which protocol=plain sets
        ignored = defaults.keys() - set(OwnLightningModel.settings)
        for name in settings.keys() & ignored:
            if name == "augment":
                default_augments = (OwnModuleModel().augment, Augment())
                # own_change is the user's own augmentation function, if any.
                is_changed = vars(self)["own_change"] or self.augment not in default_augments
            else:
                is_changed = settings[name] not in (defaults[name], own_defaults[name], plain_defaults[name])
            if is_changed:
                key = name if name == "augment" else f"model.{name}"
                raise InputError(
                    f"{key} has no effect on {type(self.body.module).__name__}, which has its own training_step and "
                    "optimiser. Leave it out, or make it an argument of your class and set it under model.module."
                )

    def prepare(self, pack: Pack, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
        """Get ready to train as any network does, after checking that the module predicts each row independently."""
        refuse_mixed_rows(self.body)
        return super().prepare(pack, generators)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Load one fit's saved tensors, and copy the weights of its ensemble's first network into ``body.module``."""
        super().restore(state)
        if any(f"weights.{name}" in state for name in self.body.names.values()):
            self.body.module = move_module(self.body.trained_instance(self.named_weights(), 0), CPU)

    def input_dtype(self) -> torch.dtype:
        """Return the dtype of the module's parameters, whether they are still stacked or in separate instances."""
        return next(chain(self.weights.parameters(), *map(nn.Module.parameters, self.body.instances))).dtype

    def unpack(self) -> list[nn.Module]:
        """Return one instance of the user's module for each network, and move that network's weights into it.

        The stacked weights are deleted from this model. The caller must register the instances as submodules.
        """
        weights = self.named_weights()
        instances = [self.body.trained_instance(weights, network) for network in range(self.ensemble)]
        for name, stored in self.body.names.items():
            for instance in instances:
                _named_tensors(instance)[name].requires_grad_(weights[stored].requires_grad)
            delattr(self.weights, stored)
        self.body.instances = instances
        return instances

    def own_modules(self) -> list[nn.Module]:
        """Return one trained instance of the user's module for each network.

        From this call on, the model predicts by calling those instances.
        """
        if not self.body.instances:
            self.weights.add_module("networks", nn.ModuleList(self.unpack()))
        return list(self.body.instances)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Extend ``.to()`` and similar calls, so that they also move tensors in the instances' plain attributes."""
        super()._apply(fn, recurse)
        for instance in self.body.instances if hasattr(self, "body") else ():
            move_attributes(instance, self.device)
        return self

    def reason_against_graphs(self) -> str:
        """Return why the module cannot be trained with CUDA graphs, or an empty string if it can.

        It may also set ``body.needs_seeds``, which says whether torch must be seeded before each network's call.
        """
        if has_python_state(self.body):
            return "its module changes Python attributes, or draws from Python's or NumPy's random generator"
        self.body.needs_seeds = not self.body.batched and may_draw_random_numbers(self.body)
        if self.body.needs_seeds:
            return "its module draws random numbers, or reads tensor values in Python"
        return ""


class _HeadOnModuleOutputs:
    """A head (a last layer with its loss) that is put on top of a module's own outputs.

    A rank head has the low-rank weights UV. Here it starts with U = Vᵀ instead of zero, so that at first it passes the
    outputs on unchanged, as far as its rank allows.
    """

    def __init__(self, head: Head) -> None:
        self.head = head

    def initial(self, features: int, outputs: int, rng: np.random.Generator) -> Initial:
        """Draw the last layer's initial weights. If they are the low-rank product UV, set U = Vᵀ."""
        weights = self.head.initial(features, outputs, rng)
        return weights | {"head_u": weights["head_v"].T.copy()} if "head_v" in weights else weights

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        return self.head(weights, features)

    def loss(self, weights: Weights, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        return self.head.loss(weights, output, target, share)


class OwnLightningModel(TorchModel):
    """A user's LightningModule with its own training steps, wrapped in hsinet's preprocessing and target scaling.

    Each fit (member) is trained by itself, and never together with others.

    Args:
        module: Called as ``module(bands, outputs)``, as for :class:`hsinet.models.OwnModule`.
        preprocess, batch_size, patience: As for any network.
    """

    iterative = True
    #: The network settings that apply. The module's own training steps replace all others.
    settings = ("module", "preprocess", "batch_size", "patience")
    target_mean: Tensor  # (1, outputs)
    target_std: Tensor  # (1, outputs)

    def __init__(
        self, module: Factory, preprocess: Preprocess, batch_size: int, patience: int | None
    ) -> None:
        super().__init__(preprocess)
        self.factory = module
        self.batch_size = batch_size
        self.patience = patience
        self.history: dict[str, np.ndarray] = {}

    def bind(self, task: Task) -> None:
        """Make the user's module for the task's bands and outputs, and check that it defines its optimiser."""
        super().bind(task)
        factory = _bind_wavelengths(self.factory, self.preprocess)
        self.body = ModuleBody(factory, self.preprocess.width, task.outputs)
        self.module = self.body.module
        if not overrides_hook(self.module, "configure_optimizers"):
            raise InputError(
                f"{type(self.module).__name__} has a training_step but no configure_optimizers. Add that method."
            )

    def prepare(self, pack: Pack) -> tuple[TensorDataset, TensorDataset | None]:
        """Make a new module from the fit's seed, fit the preprocessing, and return the data to train the module on.

        ``pack`` has the data and exactly one fit (member). Any unlabelled spectra are added to the training set.

        Returns:
            The training set and, if one is needed and possible, a validation set from one inner fold. Both hold
            standardised spectra, with standardised targets or class codes.
        """
        (member,) = pack.members
        # Only the state dict is saved. So any other random tensor must come from seed 0, as in a loaded model.
        self.module = self.body.new_module(0, pack.x.device)
        self.module.load_state_dict(self.body.new_module(member.seed).state_dict())
        self.preprocess.fit(pack.x, pack.train)
        x = self.preprocess(pack.x, torch.float32)[0].cpu()
        y = self._fit_targets(pack, x)
        self.module.train()

        folds = pack.samples.inner_folds(member)
        needs_validation = self.patience or self.has_validation_step
        spare_folds = pack.samples.validation_folds(folds) if needs_validation else np.zeros(0, int)
        is_validation = as_tensor(np.isin(folds, spare_folds[:1]))
        is_training = pack.train[0].cpu() & ~is_validation
        train_x, train_y = x[is_training], y[is_training]
        unlabelled_spectra, missing = pack.samples.unlabelled_rows(member.train & ~is_validation.numpy())
        if len(unlabelled_spectra):
            unlabelled_x = self.preprocess(as_tensor(unlabelled_spectra, pack.x.device), torch.float32)[
                0
            ].cpu()
            train_x = torch.cat([train_x, unlabelled_x])
            train_y = torch.cat([train_y, as_tensor(missing).to(y.dtype).reshape(-1, *y.shape[1:])])
        validation = TensorDataset(x[is_validation], y[is_validation]) if is_validation.any() else None
        return TensorDataset(train_x, train_y), validation

    def _fit_targets(self, pack: Pack, x: Tensor) -> Tensor:
        """Return all rows' class codes, or fit the targets' scaling and return them standardised.

        Numeric targets get the shape of the module's output, which is found from the standardised spectra ``x``.
        """
        labels = pack.samples.labels
        if labels is not None:
            return as_tensor(labels)
        _, mean, variance = centre_targets(pack.y, pack.train)
        self.remember(target_mean=mean, target_std=variance.sqrt())
        with torch.no_grad():  # a loss would silently broadcast (batch,) against (batch, 1)
            shape = self.module.eval()(x[:2].to(pack.x.device)).shape[1:]
        return ((pack.y - mean) * inverse_sd(variance)).float().reshape(-1, *shape).cpu()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Extend ``.to()`` and similar calls, so that they also move tensors in the module's plain attributes."""
        super()._apply(fn, recurse)
        if hasattr(self, "module"):
            move_attributes(self.module, next(self.module.parameters()).device)
        return self

    @property
    def has_validation_step(self) -> bool:
        return overrides_hook(self.module, "validation_step")

    def forward(self, x: Tensor) -> Tensor:
        """Predict values or class probabilities (1, rows, outputs) from raw spectra (rows, bands)."""
        output = self.module(self.preprocess(x, torch.float32)[0]).reshape(1, len(x), -1).to(x.dtype)
        return output.softmax(-1) if self.task.classes else output * self.target_std + self.target_mean

    def own_modules(self) -> list[nn.Module]:
        return [self.module]

    def row_floats(self) -> int:
        """Estimate how many numbers the model keeps in memory for each row that it predicts."""
        return 2 * len(self.task.bands) + self.body.floats

    def best_pack_size(self, device: torch.device) -> int:
        """Return how many fits to train together: 1, because a user's LightningModule trains by itself."""
        return 1

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def diagnostics(self) -> dict[str, np.ndarray]:
        """Return the training history (losses and logged values by epoch), with a first axis for the one fit."""
        return {name: values[None] for name, values in self.history.items()}

    def member_state(self, index: int) -> dict[str, Tensor]:
        """Return a CPU copy of the tensors to save.

        The tensors of the user's module get a first axis of length 1 (for the one fit), and ``MODULE_PREFIX``
        before their names.
        """
        state = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("module.")}
        state |= {MODULE_PREFIX + name: tensor[None] for name, tensor in self.module.state_dict().items()}
        return {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Load the tensors that :meth:`member_state` returned, into the user's module and the preprocessing."""
        self.module.load_state_dict(
            {
                name.removeprefix(MODULE_PREFIX): state[name][0]
                for name in state
                if name.startswith(MODULE_PREFIX)
            }
        )
        super().restore({name: state[name] for name in state if not name.startswith(MODULE_PREFIX)})


def asks_for_wavelengths(factory: Factory) -> bool:
    """Return whether a module's constructor wants hsinet to pass ``wavelengths``.

    It does if it has an argument of that name, after ``bands`` and ``outputs``, with no value or with None.
    """
    try:
        arguments = list(inspect.signature(factory).parameters.values())[2:]
    except ValueError:  # compiled code has no signature
        return False
    return any(
        argument.name == "wavelengths" and (argument.default is None or argument.default is argument.empty)
        for argument in arguments
    )


def _bind_wavelengths(factory: Factory, preprocess: Preprocess) -> Factory:
    """Return a factory that also passes the wavelength of each input to the module, if the module asks for them."""
    if not asks_for_wavelengths(factory):
        return factory
    if preprocess.width < preprocess.treated_width:
        raise InputError(
            "model.module asks for the wavelengths of its inputs, but principal components have none. "
            "Leave preprocess.components out."
        )
    return partial(_make_with_wavelengths, factory, preprocess.treated_wavelengths)


def _make_with_wavelengths(factory: Any, wavelengths: np.ndarray, bands: int, outputs: int) -> nn.Module:
    """Make the user's module, and pass the wavelengths as a float32 tensor. ``factory`` is its class or function."""
    return factory(bands, outputs, wavelengths=torch.tensor(wavelengths, dtype=torch.float32))


def trains_itself(module: nn.Module) -> bool:
    """Return whether the module is a ``LightningModule`` with its own ``training_step``."""
    return overrides_hook(module, "training_step")


def overrides_hook(module: nn.Module, hook: str) -> bool:
    """Return whether the module is a ``LightningModule`` that overrides the method named ``hook``.

    Importing Lightning is slow, and is not needed: if the module is a ``LightningModule``, Lightning is
    loaded already.
    """
    base = getattr(sys.modules.get("lightning.pytorch"), "LightningModule", ())
    return isinstance(module, base) and getattr(type(module), hook) is not getattr(base, hook)


class ModuleBody:
    """Adapts a user's whole module to the :class:`~hsinet.nn.network.Body` protocol. Its features are the outputs.

    ``module`` is one instance on the CPU. It is called with each network's weights in place of its own.
    """

    #: Whether each network's call must be seeded when vmap is not used. Seeding makes the CPU wait for a GPU.
    needs_seeds = True
    #: Layers that stay in evaluation mode, so that a frozen batch norm keeps its statistics.
    frozen: Sequence[str] = ()
    #: Ordinary modules that hold the networks' weights and are called in their place, after ``unpack`` was called.
    instances: Sequence[nn.Module] = ()
    #: The GPU that was last used, and an instance of the module on it. ``module`` itself stays on the CPU.
    _moved: tuple[torch.device, nn.Module] | None = None

    def __init__(self, factory: Factory, bands: int, outputs: int) -> None:
        """Make one instance of the module, check that it runs, and record the names and kinds of its tensors."""
        self.factory = factory
        self.bands = bands
        self.features = outputs
        self.module, self.floats = self._make_and_check(0)
        tensors = _named_tensors(self.module)
        if not any(tensor.requires_grad for tensor in tensors.values()):
            raise InputError(
                f"{type(self.module).__name__} has no parameters to train. "
                "Assign its layers to attributes, and keep several layers in an nn.ModuleList, not in a list."
            )
        self.kinds = {name: tensor.dtype for name, tensor in tensors.items()}
        # The name under which each tensor is stored. It cannot contain dots, which torch reads as a path.
        self.names = {
            name: ("" if tensor.requires_grad else STATE_PREFIX) + name.replace(".", ":")
            for name, tensor in tensors.items()
        }
        # Following tied weights slows a small step, so it is done only if there are any.
        with_repeats = chain(
            self.module.named_parameters(remove_duplicate=False),
            self.module.named_buffers(remove_duplicate=False),
        )
        self.has_ties = len(list(with_repeats)) > len(tensors)
        self.state = [name for name, tensor in tensors.items() if not tensor.requires_grad]
        # Linear weights are stored as (inputs, outputs), the layout of vmap's gradients. That saves a copy each step.
        linear = {layer.weight for layer in self.module.modules() if type(layer) is nn.Linear}
        self.transposed = [
            name for name, tensor in tensors.items() if tensor in linear and tensor.requires_grad
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes to pickle, without the module's GPU copy, so that they load on any machine."""
        return vars(self) | {"_moved": None}

    def new_module(self, seed: int, device: torch.device = CPU) -> nn.Module:
        """Return a new instance of the module on the device, in evaluation mode and initialised from ``seed``."""
        module = self._make_and_check(seed)[0]
        if device == CPU:
            return module
        try:
            self._move_and_check(module, device)
        except InputError:
            # The first call may have filled a cache that cannot be moved, such as lru_cache's. Make a new
            # instance, whose first call is on the device.
            with fixed_torch_seed(seed, CPU), CPU:
                module = self.factory(self.bands, self.features).eval()
            self._move_and_check(module, device)
        return module

    def _move_and_check(self, module: nn.Module, device: torch.device) -> None:
        """Move a module to the device and run it once. Raise ``InputError`` if it fails there."""
        move_module(module, device)
        with fixed_torch_seed(0, device), torch.no_grad():
            try:
                module(torch.zeros(2, self.bands, device=device))
            except Exception as error:
                raise InputError(
                    f"{type(module).__name__} runs on the CPU, but failed on {device}{_error_location(error)}: "
                    f"{error}. Keep its constant tensors in buffers (self.register_buffer), "
                    "or set trainer.accelerator=cpu."
                ) from error

    @torch.no_grad()
    def trained_instance(self, weights: Weights, network: int) -> nn.Module:
        """Return a new instance of the module in evaluation mode, with a copy of one network's ``weights``."""
        module = self.new_module(0, next(iter(weights.values())).device)
        for name, tensor in _named_tensors(module).items():
            learnt = weights[self.names[name]][network]
            tensor.copy_(learnt.T if name in self.transposed else learnt)
        return module

    def layers(self) -> dict[str, list[str]]:
        """Map the path of each layer that has parameters to the stored names of its tensors.

        The layers are in the order of their last call in a forward pass.
        """
        module = self.new_module(0)
        calls: list[str] = []
        for path, layer in module.named_modules():
            if list(layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(lambda *_, path=path: calls.append(path))
        with fixed_torch_seed(0, CPU), torch.no_grad():
            module(torch.zeros(2, self.bands, device="cpu"))
        paths = list(reversed(dict.fromkeys(reversed(calls)))) or [""]  # "" is the module itself
        layers: dict[str, list[str]] = {path: [] for path in paths}
        for name, stored in self.names.items():
            # A tensor belongs to the innermost called layer that contains it, or else to the first layer.
            owners = [path for path in paths if name.startswith(f"{path}.") or not path]
            layers[max(owners, key=len, default=paths[0])].append(stored)
        return layers

    def freeze(self, count: int) -> None:
        """Keep the first ``count`` layers in evaluation mode in training, so that batch norm keeps its statistics."""
        self.frozen = list(self.layers())[:count]
        self.module.eval()
        self._moved = None

    def set_mode(self, module: nn.Module, training: bool) -> None:
        """Call ``module.train(training)``, but leave the frozen layers in evaluation mode."""
        module.train(training)
        for path in filter(None, self.frozen):
            module.get_submodule(path).training = False

    def initial(self, rng: np.random.Generator) -> Initial:
        """Draw one network's initial weights by making a new module, and return them under their stored names."""
        module = self.new_module(int(rng.integers(2**63)))
        tensors = _named_tensors(module)
        tensors |= {name: tensors[name].T.contiguous() for name in self.transposed}
        return {stored: tensors[name].detach().float().numpy() for name, stored in self.names.items()}

    def __call__(self, weights: Weights, x: Tensor, activations: Sequence[str] = ()) -> Tensor:
        """Run each network in evaluation mode: (networks, batch, bands) to (networks, batch, outputs).

        If each network has its own instance of the module (``instances``), those are called instead, in whichever
        mode they are in.
        """
        if self.instances:
            outputs = [instance(x[network]) for network, instance in enumerate(self.instances)]
            return torch.stack([output.reshape(-1, self.features) for output in outputs])
        seeds = x.new_zeros(len(x), dtype=torch.long)
        return self._run(weights, x, seeds, training=False, batched=self.batched)[0]

    def training_pass(self, weights: Weights, x: Tensor, seeds: Tensor) -> Tensor:
        """Run each network in training mode, and return the outputs (networks, batch, outputs).

        ``seeds`` (networks,) decide each network's random numbers. Buffers such as batch norm's statistics are
        updated in ``weights`` in place, except for networks whose seed is 0, which skip this step.
        """
        if self.instances:
            return self(weights, x)
        output, state = self._run(weights, x, seeds, training=True, batched=self.batched)
        is_training = seeds > 0
        for name, new in state.items():
            old = weights[self.names[name]]
            old.copy_(torch.where(is_training.view(-1, *[1] * (old.ndim - 1)), new.detach(), old))
        return output

    @cached_property
    def batched(self) -> bool:
        """Whether ``vmap`` can run the module, as found by trying it on the CPU.

        ``vmap`` fails on ``.item()`` and on random numbers other than dropout's, for example.
        """
        weights = {
            name: torch.from_numpy(np.stack([array, array])).requires_grad_(not name.startswith(STATE_PREFIX))
            for name, array in self.initial(np.random.default_rng(0)).items()
        }
        x = torch.ones(2, 3, self.bands, device="cpu")
        seeds = torch.arange(2, device="cpu")
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.filterwarnings("error", "There is a performance drop")
            try:
                self._run(weights, x, seeds, training=True, batched=True)[0].sum().backward()
                with torch.no_grad():
                    self._run(weights, x, seeds, training=False, batched=True)
            except Exception:
                return False
        return True

    def _run(
        self, weights: Weights, x: Tensor, seeds: Tensor, training: bool, batched: bool
    ) -> tuple[Tensor, State]:
        """Call the module with each network's weights: in one ``vmap`` call if ``batched``, or else in a loop.

        ``seeds`` (networks,) decide each network's random numbers. ``training`` chooses the module's training or
        evaluation mode.

        Returns:
            The outputs (networks, batch, outputs), and the new values of the module's non-trainable tensors.
        """
        module = self._module_on(x.device)
        if module.training != training:
            self.set_mode(module, training)
        tensors = {name: weights[stored] for name, stored in self.names.items()}
        for name in self.state:
            dtype = x.dtype if self.kinds[name] == torch.float32 else self.kinds[name]
            # All tensors of a diverged network are NaN. Used as an index, NaN would crash all networks.
            tensors[name] = tensors[name].nan_to_num(0, torch.inf, -torch.inf).to(dtype)
        for name in self.transposed:
            tensors[name] = tensors[name].mT if batched else tensors[name].mT.contiguous()
        if batched:
            return vmap(partial(self._call_with_seeded_dropout, module))(tensors, x, seeds)

        results = []
        seed_values = seeds.tolist() if self.needs_seeds else [0] * len(x)
        for inputs, seed, *values in zip(x, seed_values, *tensors.values(), strict=True):
            network = dict(zip(tensors, values, strict=True))
            network |= {name: network[name].clone() for name in self.state}
            with fixed_torch_seed(seed, x.device) if self.needs_seeds else nullcontext():
                results.append(self._call_one(module, network, inputs))
        outputs, states = zip(*results, strict=True)
        output = torch.stack(outputs)
        return output, {name: torch.stack([state[name] for state in states]) for name in self.state}

    def _module_on(self, device: torch.device) -> nn.Module:
        """Return an instance of the module whose constant tensors and ``self.device`` are on this device."""
        if device == CPU:
            return self.module
        if self._moved is None or self._moved[0] != device:
            with torch.inference_mode(False):  # the first call may come from a validation step
                self._moved = (device, self.new_module(0, device))
        return self._moved[1]

    def _call_with_seeded_dropout(
        self, module: nn.Module, tensors: State, x: Tensor, seed: Tensor
    ) -> tuple[Tensor, State]:
        """Call the module with one network's tensors, with dropout masks that depend only on ``seed``."""
        with _SeededDropout(seed):
            return self._call_one(module, tensors, x)

    def _call_one(self, module: nn.Module, tensors: State, x: Tensor) -> tuple[Tensor, State]:
        """Call the module with one network's tensors. Return its output and its updated non-trainable tensors."""
        output = functional_call(module, tensors, (x,), tie_weights=self.has_ties)
        return output.reshape(len(x), self.features), {name: tensors[name] for name in self.state}

    def _make_and_check(self, seed: int) -> tuple[nn.Module, int]:
        """Make a module on the CPU and run it on one batch. Raise ``InputError`` if it fails or has a wrong shape.

        Returns:
            The module in evaluation mode, and an estimate of how many numbers its layers compute for each spectrum.
        """
        sizes = [self.bands]

        def record_size(layer: nn.Module, inputs: object, output: object) -> None:
            sizes.append(getattr(output, "nbytes", 0) // 8)  # 2 rows of 4-byte numbers

        with fixed_torch_seed(seed, CPU), CPU, torch.no_grad():
            try:
                module = move_module(self.factory(self.bands, self.features), CPU)  # it may have chosen a GPU
                hooks = [layer.register_forward_hook(record_size) for layer in module.modules()]
                output = module.eval()(torch.zeros(2, self.bands))  # this also gives lazy layers their shapes
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"model.module failed on {self.bands} bands{_error_location(error)}: "
                    f"{type(error).__name__}: {error}. hsinet makes it as Module(bands, outputs, **settings), "
                    "and calls it on a tensor of shape (batch, bands)."
                ) from error
        for hook in hooks:
            hook.remove()
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        is_single_flat_output = self.features == 1 and shape == (2,)
        if shape != (2, self.features) and not is_single_flat_output:
            raise InputError(
                f"{type(module).__name__} must give a tensor of shape (batch, outputs), here (2, {self.features}), "
                f"but gives {shape}."
            )
        return module, 2 * sum(sizes)


class _SeededDropout(TorchFunctionMode):
    """A context in which torch's dropout takes its masks from one network's seed.

    ``vmap``'s own random numbers would depend on the network's position among the networks that train together.
    """

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self.seed = seed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Send calls of ``nn.functional.dropout`` to :meth:`_dropout`, and run all other torch functions unchanged."""
        return (self._dropout if func is nn.functional.dropout else func)(*args, **kwargs or {})

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Apply dropout as ``nn.functional.dropout`` does, with a mask from this context's seed."""
        if not training or p == 0:
            return x
        self.seed = (self.seed * 48271 + 11) % (2**31 - 1)  # a new pseudo-random seed for each call's mask
        drawn = uniforms(self.seed % _DROPOUT_OFFSETS, x.numel(), _DROPOUT_OFFSETS).view(x.shape)
        mask = (drawn >= p).to(x.dtype) * (1 / (1 - p) if p < 1 else 0)
        return x.mul_(mask) if inplace else x * mask


def move_module(module: nn.Module, device: torch.device) -> nn.Module:
    """Move a module to the device, including tensors in plain attributes, which ``module.to()`` does not move."""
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
            if "dev" in name and _names_a_device(value):  # such as self.device = "cpu"
                vars(layer)[name] = str(device)
            else:
                vars(layer)[name] = _move_value(value, device, type(layer).__module__, seen)


def _names_a_device(value: object) -> bool:
    """Return whether a value is a string that names a torch device, such as ``"cuda:0"``."""
    try:
        return isinstance(value, str) and bool(torch.device(value))
    except RuntimeError:
        return False


def _move_value(value: Any, device: torch.device, source_module: str, seen: set[int]) -> Any:
    """Return an attribute's value with all tensors and devices inside it moved to ``device``.

    Lists, tuples, dicts and helper objects are searched. A helper is a dataclass, a namespace, or an instance of a
    class from the Python module named ``source_module``. A container that has to change is copied, since other
    modules may share it. ``seen`` holds the ids of the objects that are being moved already.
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

    is_helper = (
        is_dataclass(value) or isinstance(value, SimpleNamespace) or type(value).__module__ == source_module
    )
    if isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif isinstance(value, dict):
        items = value
    elif is_helper and hasattr(value, "__dict__"):
        items = vars(value)
    else:
        return value
    seen.add(id(value))
    moved = {key: _move_value(item, device, source_module, seen) for key, item in items.items()}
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


def _named_tensors(module: nn.Module) -> State:
    """Return all parameters and buffers of a module, by name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _error_location(error: Exception) -> str:
    """Return `` at FILE, line N`` for the last line of the user's code in an error's traceback, or an empty string."""
    library_paths = (__file__, *torch.__path__)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(library_paths)
    ]
    return f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""


def refuse_mixed_rows(body: ModuleBody) -> None:
    """Raise ``InputError`` if the module's prediction for a row depends on the other rows of its batch."""
    module = body.new_module(0).eval()
    kept = slice(3, 5)  # the rows that both test batches have in common
    with fixed_torch_seed(0, CPU), torch.no_grad():
        for parameter in module.parameters():  # a layer that starts at zero would hide the mixing
            parameter.add_(0.05 * torch.rand_like(parameter))
        x, others = torch.randn(2, 8, body.bands, device=CPU)
        others[kept] = x[kept]
    outputs = []
    for batch in (x, x, others):
        with fixed_torch_seed(0, CPU), torch.no_grad():
            outputs.append(module(batch.clone())[kept])
    first, again, changed = outputs
    # A module with Python state differs from call to call anyway, so only a clearly larger change is refused.
    if (changed - again).abs().max() > 1e-6 * first.abs().max() + 4 * (again - first).abs().max():
        raise InputError(
            f"{type(module).__name__} mixes the rows of a batch: its prediction for one spectrum depends on "
            "the other spectra, so validation scores would be wrong. "
            "Look for a missing batch_first=True, a mean or "
            "softmax over axis 0, or batch norm with track_running_stats=False."
        )


@torch.no_grad()
def is_dense(body: ModuleBody) -> bool:
    """Return whether a module has only dense layers on the whole spectrum, and so ignores the order of the bands."""
    module = body.new_module(0).eval()
    dense_inputs = []
    for layer in module.modules():
        # A subclass with its own forward may cut the spectrum up.
        if type(layer).forward is nn.Linear.forward:
            layer.register_forward_pre_hook(lambda _, inputs: dense_inputs.append(inputs[0].clone()))
        elif list(layer.parameters(recurse=False)) and not isinstance(layer, _ORDER_INDEPENDENT_LAYERS):
            return False
    with fixed_torch_seed(0, CPU):
        module(torch.randn(2, body.bands, device=CPU))
    return (
        bool(dense_inputs)
        and dense_inputs[0].shape == (2, body.bands)
        and all(x.ndim == 2 for x in dense_inputs)
    )


@torch.no_grad()
def has_python_state(body: ModuleBody) -> bool:
    """Return whether calling the module changes its plain attributes, or draws from Python's or NumPy's generator.

    Plain attributes are those that are not parameters, buffers or layers.
    """
    module = body.new_module(0)
    snapshots = []
    with fixed_torch_seed(0, CPU):
        for _ in range(2):  # compare two rounds, so that a cache which the first call fills is ignored
            for training in (True, False):
                module.train(training)(torch.randn(3, body.bands, device=CPU))
            attributes = [
                [_snapshot(value) for name, value in vars(layer).items() if name not in MODULE_ATTRIBUTES]
                for layer in module.modules()
            ]
            numpy_state: Any = np.random.get_state()  # noqa: NPY002
            snapshots.append((attributes, random.getstate(), numpy_state[1].tobytes(), numpy_state[2]))
    return snapshots[0] != snapshots[1]


@torch.no_grad()
def may_draw_random_numbers(body: ModuleBody) -> bool:
    """Return whether the module may draw torch's random numbers.

    A module that reads its input's values in Python also gives True, because it could draw only for some inputs.
    """
    module = body.new_module(0)
    with fixed_torch_seed(0, CPU):
        before = torch.get_rng_state()
        try:
            for device in (CPU, torch.device("meta")):  # a meta tensor has no values, so reading one fails
                for training in (True, False):
                    move_module(module, device).train(training)(torch.ones(3, body.bands, device=device))
        except Exception:
            return True
        return not torch.equal(before, torch.get_rng_state())


def _snapshot(value: object) -> object:
    """Return a comparable copy of an attribute's present value, by which a later change can be detected."""
    if isinstance(value, Tensor):
        return value.double().numpy().tobytes()
    return repr((value, getattr(value, "__dict__", None)))
