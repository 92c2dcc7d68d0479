"""What a user's module does that hsinet must know of, found by trying a copy of it on the CPU."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.nn.own_module import MODULE_ATTRIBUTES, ModuleBody, move_module, seeded
from hsinet.numerics.execution import CPU

_ORDERLESS = (nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm, nn.PReLU)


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
        if isinstance(layer, nn.Linear):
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
