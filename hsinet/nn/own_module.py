"""A user's plain ``torch.nn.Module`` on the member axis.

Each member has its own parameters, buffers and random numbers. The pack runs as one ``torch.func.vmap`` call if
the module allows that, and otherwise member by member; the optimiser serves the whole pack either way.
"""

import copy
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.overrides import TorchFunctionMode

from hsinet.errors import InputError
from hsinet.nn.layers import STATE, Initial, Weights
from hsinet.nn.training.draws import uniforms
from hsinet.numerics.execution import CPU

Factory = Callable[[int, int], nn.Module]  # from the counts of bands and outputs
State = dict[str, Tensor]

#: The names of the attributes that torch gives every module.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))

_OFFSETS = 2**20
_GLOBAL_RANDOM = threading.RLock()  # a cluster's worker may fit several packs at once


class ModuleBody:
    """A whole network as a :class:`~hsinet.nn.architectures.Body`: its features are the outputs."""

    #: Whether it may draw random numbers when it runs member by member. Seeding them makes the host wait.
    needs_seeds = True
    #: Layers that stay in evaluation mode, so that a frozen batch norm keeps its statistics.
    frozen: Sequence[str] = ()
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
        except (
            InputError
        ):  # a cache that moving does not reach, such as lru_cache's, must be filled on the device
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

    def initial(self, rng: np.random.Generator) -> Initial:
        module = self.new_module(int(rng.integers(2**63)))
        tensors = _tensors(module)
        tensors |= {name: tensors[name].T.contiguous() for name in self.transposed}
        return {stored: tensors[name].detach().float().numpy() for name, stored in self.names.items()}

    def __call__(self, weights: Weights, x: Tensor, activations: Sequence[str] = ()) -> Tensor:
        return self._run(weights, x, x.new_zeros(len(x), dtype=torch.long), False, self.batched)[0]

    def training_pass(self, weights: Weights, x: Tensor, seeds: Tensor) -> Tensor:
        """A training pass. Buffers change in place, except for members that sit this step out: their seed is 0."""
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
            module.train(training)
            for path in filter(None, self.frozen):
                module.get_submodule(path).training = False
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
        output = functional_call(module, tensors, (x,)).reshape(len(x), self.features)
        return output, {name: tensors[name] for name in self.state}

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


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Torch's global random numbers from this seed, and then the caller's again."""
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    with _GLOBAL_RANDOM:
        callers = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(callers)
