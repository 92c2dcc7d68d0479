"""A stand-in for a GPU's separate memory. It computes on the CPU, and notes each call that a real card refuses."""

import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import hsinet

CARD, CPU = torch.device("cuda", 0), torch.device("cpu")
PACKAGE = str(Path(hsinet.__file__).parent)
COPIES = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
INDEXING = {"__getitem__", "__setitem__"}


def memory_of(tensor):
    while is_batchedtensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_card(tensor):
    return getattr(memory_of(tensor), "on_card", False)


def placed(result):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            memory_of(tensor).on_card = True
    return result


def names_card(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


class TwoMemories(TorchFunctionMode):
    """Each tensor lies on the card or on the host, and only ``to`` and ``cpu`` move it."""

    def __init__(self):
        super().__init__()
        self.faults, self.calls_on_card = set(), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__" and on_card(args[0]):
            return {"device": CARD, "is_cpu": False, "is_cuda": True}.get(
                getattr(func.__self__, "__name__", ""), placed(func(*args))
            )
        if name in ("to", "cpu"):
            device, dtype = (CPU, None) if name == "cpu" else _destination(args[1:], kwargs)
            moved = args[0].to(dtype or args[0].dtype)
            if device is None or names_card(device) == on_card(args[0]):
                return placed(moved) if on_card(args[0]) else moved
            return placed(moved.clone()) if names_card(device) else moved.clone()
        if kwargs.get("device") is not None:
            made = func(*args, **kwargs | {"device": CPU})
            return (
                placed(made.clone() if name == "as_tensor" else made)
                if names_card(kwargs["device"])
                else made
            )
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = func(*args, **kwargs)
        if not any(map(on_card, tensors)) or name in COPIES:
            return result
        self.calls_on_card += 1
        hosts = [tensor for tensor in tensors if not on_card(tensor) and tensor.ndim]
        if name in INDEXING:  # the host may give the indices of a tensor on the card
            hosts = [] if on_card(args[0]) else [args[0]] * any(on_card(t) and t.ndim for t in tensors)
        if hosts or _refused(name, args, tensors):
            frame = [frame for frame in traceback.extract_stack() if frame.filename.startswith(PACKAGE)]
            self.faults.add(f"{name} at {frame[-1].filename}:{frame[-1].lineno}" if frame else name)
        return result if name in INDEXING and not on_card(args[0]) else placed(result)


def _refused(name, args, tensors):
    """Whether only the CPU has this call, for these tensors."""
    if name == "_fused_adamw_":
        layouts = [
            {(t.dtype, t.shape, t.squeeze().stride()) for t in alike} for alike in zip(*args[:4], strict=True)
        ]
        return not all(map(on_card, tensors)) or any(len(layout) > 1 for layout in layouts)
    return name in ("numpy", "__array__") or (name in PRODUCTS and not tensors[0].is_floating_point())


def _destination(args, kwargs):
    if args and isinstance(args[0], Tensor):
        return CARD if on_card(args[0]) else CPU, args[0].dtype
    given = [*args, *kwargs.values()]
    kinds = (str | torch.device, torch.dtype)
    return (next((value for value in given if isinstance(value, kind)), None) for kind in kinds)


@contextmanager
def with_a_card():
    """Every Trainer moves its model to the card, and back at the end."""
    with pytest.MonkeyPatch.context() as patch, TwoMemories() as memories:
        patch.setattr("hsinet.training.settings.TrainerSettings.device", CARD)
        patch.setattr("hsinet.training.trainer.Trainer", lambda accelerator, **rest: Trainer(**rest))
        patch.setattr(
            "hsinet.nn.training.graphs.stream_for", lambda device: None
        )  # tests/nn has their stand-in
        patch.setattr(SingleDeviceStrategy, "root_device", CARD)
        patch.setattr(CPUAccelerator, "setup_device", lambda *_: None)
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**35, 2**35))
        patch.setattr(torch.cuda, "default_generators", [torch.default_generator])
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_device_name", lambda *_: "a stand-in")
        patch.setattr(torch, "autocast", partial(_on_the_cpu, torch.autocast))
        yield memories


def _on_the_cpu(autocast, device_type, **settings):
    return autocast("cpu", **settings)
