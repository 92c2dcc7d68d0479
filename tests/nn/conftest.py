"""A stand-in for CUDA's streams and graphs, which holds work on the CPU to a real graph's rules."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hsinet.nn.training import graphs

aten = torch.ops.aten
DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
CHECKED_ON_HOST = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd, aten.equal, aten.allclose}


class HostCalls(TorchFunctionMode):
    """Reports each call that would copy between the host and a card."""

    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        from_host = name in ("tensor", "as_tensor", "new_tensor") and not torch.is_tensor(args[-1])
        if from_host or name in ("tolist", "numpy", "cpu", "item", "__array__"):
            self.report(name)
        return func(*args, **kwargs or {})


class DeviceWaits(TorchDispatchMode):
    """Reports each operation that needs a value on the host."""

    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kind = func.overloadpacket
        if kind in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            listed = kind is aten.lift_fresh and args[0].ndim
            waits = listed or kind in CHECKED_ON_HOST or DATA_DEPENDENT & set(func.tags)
        if waits:
            self.report(str(func))
        return func(*args, **kwargs or {})


def waits_reported(report):
    stack = ExitStack()
    stack.enter_context(HostCalls(report))
    stack.enter_context(DeviceWaits(report))
    return stack


class Recording(TorchDispatchMode):
    """Notes each operation with its very tensors and numbers, and what their memory held before."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            if (memory := tensor.untyped_storage()).data_ptr() not in self.before:
                self.before[memory.data_ptr()] = memory, memory.clone()
        result = func(*args, **kwargs or {})
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            call = (func, args, kwargs or {}, result)
            self.calls.append(tree_map_only(torch.Tensor, torch.detach, call))  # as they are shaped now
        return result


class Graph:
    """A capture runs nothing. A replay runs the same operations on the same memory, and no Python."""

    def __init__(self, card):
        self.card = card

    def capture_begin(self):
        assert self.card.stream is not None, "a capture needs a stream of its own"
        assert not (torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled())
        self.stream, self.modes = (
            self.card.stream,
            waits_reported(lambda name: pytest.fail(f"captured {name}")),
        )
        self.recording = self.modes.enter_context(Recording())

    def capture_end(self):
        self.modes.close()
        for memory, held in self.recording.before.values():
            memory.copy_(held)
        self.card.captures.append(len(self.recording.calls))

    def replay(self):
        assert self.card.stream is self.stream
        self.card.replays.append(self.stream)
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.recording.calls:
                again = func(*args, **kwargs)
                pairs = (
                    [(result, again)]
                    if torch.is_tensor(result)
                    else zip(result or (), again or (), strict=True)
                )
                for kept, new in pairs:
                    if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


class Stream:
    def __init__(self, device):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class Card:
    """``captures`` has each graph's count of operations, and ``replays`` each replay's stream."""

    waits_reported = staticmethod(waits_reported)

    def __init__(self):
        self.stream, self.forbidden, self.captures, self.replays = None, ExitStack(), [], []

    @contextmanager
    def on(self, stream):
        outer, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = outer

    def set_sync_debug_mode(self, mode):
        def refuse(name):
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")

        self.forbidden.close()
        if mode == "error":
            self.forbidden = waits_reported(refuse)


@pytest.fixture
def card(monkeypatch):
    """Makes networks on the CPU take the path that they take on a GPU."""
    card = Card()
    monkeypatch.setattr(graphs, "on_gpu", lambda device: True)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", card.on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: card.stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: Graph(card))
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", card.set_sync_debug_mode)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: False), raising=False)
    return card
