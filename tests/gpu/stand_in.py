"""A simulated machine with two CUDA GPUs, for tests on a machine with none.

:func:`install` adds the torch device ``card``. A tensor on a card is a real tensor of torch's spare backend
(``PrivateUse1``), whose memory is a block of the host's. Each operation is checked against CUDA's rules and then
computed by the CPU's kernel. So the rules also hold in backward passes, under ``vmap`` and in every thread.

It has separate memories with a size limit, a current card, streams, graphs, the sync debug mode and autocast for
matrix products. It cannot show races, a GPU's rounding, cuDNN, CUDA's random generators, or speed.

Installing cannot be undone, so it needs a process of its own::

    pytest tests/gpu/on_card
    python -m tests.gpu.stand_in train table.csv --target lignin    # as the hsinet command

It replaces parts of ``torch.cuda`` and of Lightning, and one function of hsinet: see :func:`install`.
"""

import atexit
import json
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils import backend_registration

aten = torch.ops.aten

DEVICE_TYPE = "card"
TOTAL_MEMORY = 32 * 2**30  # bytes on each card
CPU = torch.device("cpu")
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

#: CUDA has these for floating-point numbers only.
MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
#: On CUDA these read an error code or a size back to the host, although torch's tags do not say so.
UNTAGGED_WAITS = {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "equal"}
WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


# The machine


@dataclass(eq=False)
class Card:
    """One GPU. Tests may set its ``capability``, and its ``memory_limit``: the bytes that other programs leave."""

    index: int
    memory_limit: int = TOTAL_MEMORY
    capability: tuple[int, int] = (9, 0)
    used_memory: int = 0
    peak_memory: int = 0
    operations: int = 0

    @property
    def device(self):
        return torch.device(DEVICE_TYPE, self.index)

    def allocate(self, memory):
        """Count a block of the host's memory as this card's, for as long as the block lives."""
        size = memory.nbytes()
        if self.used_memory + size > self.memory_limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.used_memory += size
        self.peak_memory = max(self.peak_memory, self.used_memory)
        memory.allocation = _Allocation(self, size)


@dataclass
class _Allocation:
    card: Card
    size: int

    def __del__(self):
        self.card.used_memory -= self.size


@dataclass
class Machine:
    """The cards, and a record of what they were asked to do."""

    cards: list[Card] = field(default_factory=lambda: [Card(0), Card(1)])
    architectures: list[str] = field(default_factory=lambda: ["sm_75", "sm_80", "sm_90", "compute_90"])
    captures: list[int] = field(default_factory=list)  # each graph's count of operations
    replays: list["Stream"] = field(default_factory=list)  # each replay's stream
    waits: list[str] = field(default_factory=list)  # what made the host wait for a card
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)  # those that are not yet freed
    threads: set[int] = field(default_factory=set)  # those that have used a card
    observers: list[Callable] = field(
        default_factory=list
    )  # each is called with an operation's name and arguments
    capturing: "Graph | None" = None
    sync_debug_mode: int | str = 0

    def reset(self):
        """Forget the record and the tests' settings. Memory that is in use stays counted."""
        vars(self).update(vars(Machine(self.cards, graphs=self.graphs)))
        for card in self.cards:
            vars(card).update(vars(Card(card.index, used_memory=card.used_memory)))
        _thread.card = 0


class _ThreadState(threading.local):
    """CUDA keeps these for each thread."""

    card = 0
    stream = None  # None is the default stream


machine = Machine()
_thread = _ThreadState()


def _card_of(device=None):
    """The card that a device or a number names. Without an index, that is the current one."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return machine.cards[_thread.card if index is None else index]


def _wait_for_card(reason):
    if machine.capturing is not None:
        # Not a RuntimeError, which the code under test might catch. A real card is of no use after this.
        raise AssertionError(f"{reason} waits for the card during a capture")
    if machine.sync_debug_mode:
        raise RuntimeError(f"called a synchronizing CUDA operation: {reason}")
    machine.waits.append(reason)


# One block of memory, as a card's tensor and as the host's


def _card_storage(memory, card):
    """A storage on the card over ``memory``, which is a storage on the host."""
    if not hasattr(memory, "allocation"):
        card.allocate(memory)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), card.device, memory.nbytes())
    storage.host_memory = memory
    return storage


class _Placeholder(Tensor):
    """Torch makes a tensor without memory on any device only for a subclass such as this."""

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return NotImplemented


@cache
def _empty_tensor(card, dtype):
    with torch.inference_mode(False), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        placeholder = Tensor._make_wrapper_subclass(_Placeholder, (0,), dtype=dtype, device=card.device)
        return aten.view.default.redispatch(CPU_KERNELS, placeholder, (0,))


def _card_view(host, card, tensor=None):
    """The host tensor's memory as a tensor on the card: a new one, or ``tensor`` changed in place."""
    if tensor is None:
        tensor = aten.view.default.redispatch(CPU_KERNELS, _empty_tensor(card, host.dtype), (0,))
    storage = _card_storage(host.untyped_storage(), card)
    return aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNELS, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )


def _host_view(tensor):
    """The card tensor's memory as a tensor on the host."""
    memory = tensor.untyped_storage().host_memory
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _support_copying_and_saving():
    """``deepcopy``, ``torch.save`` and ``torch.load`` work on storages, for which the card has no allocator."""
    host_clone = torch.UntypedStorage.clone
    host_cpu = torch.UntypedStorage.cpu

    def clone(storage):
        if storage.device.type != DEVICE_TYPE:
            return host_clone(storage)
        return _card_storage(host_clone(storage.host_memory), _card_of(storage.device))

    def cpu(storage):
        return host_clone(storage.host_memory) if storage.device.type == DEVICE_TYPE else host_cpu(storage)

    def restore(memory, location):
        return _card_storage(memory, _card_of(location)) if location.startswith(DEVICE_TYPE) else None

    torch.UntypedStorage.clone = clone
    torch.UntypedStorage.cpu = cpu
    torch.serialization.register_package(0, lambda storage: None, restore)


# Operations


class _Kernel:
    """One of torch's operations on a card: CUDA's rules, then the CPU's kernel on the same memory."""

    def __init__(self, operation):
        self.operation = operation
        self.name = operation.overloadpacket.__name__
        arguments = operation._schema.arguments
        self.tensor_places = [
            place for place, argument in enumerate(arguments) if str(argument.type) == "Tensor"
        ]
        # CUDA takes a host tensor without axes as one side of a binary operation, or as a value to fill in.
        tensor_names = {arguments[place].name for place in self.tensor_places}
        self.takes_host_scalars = bool(tensor_names & {"other", "exponent", "value", "values"})
        self.waits = self.name in UNTAGGED_WAITS or bool(WAITING_TAGS & set(operation.tags))

    def __call__(self, *args, **kwargs):
        call = _Arguments()
        host_args = [call.to_host(arg) for arg in args]
        host_kwargs = {name: call.to_host(value) for name, value in kwargs.items()}
        card = self._check(call, args)
        card.operations += 1
        machine.threads.add(threading.get_ident())
        for observer in machine.observers:
            observer(self.name, args)

        operation = self.operation
        if any(not isinstance(args[place], Tensor) for place in self.tensor_places if place < len(args)):
            operation = operation.overloadpacket  # which finds the form that takes a Python number
        if machine.capturing is None:
            result = operation(*host_args, **host_kwargs)
        else:
            result = machine.capturing.record(card, operation, host_args, host_kwargs, call.views())
        return call.to_card(result, card)

    def _check(self, call, args):
        """Raise where CUDA would, and return the card that computes."""
        if self.name == "copy_":
            if call.host_tensors and args[0].numel():
                _wait_for_card("a copy between the host and a card")
            return call.cards[0]

        host_tensors = call.host_tensors
        if self.name in INDEXING:
            host_tensors = self._check_indices(args[0], args[1], host_tensors)
        elif self.waits:
            _wait_for_card(self.name)
        if len(call.cards) > 1 or any(tensor.ndim or not self.takes_host_scalars for tensor in host_tensors):
            devices = [str(card.device) for card in call.cards] + ["cpu"] * bool(host_tensors)
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.name} got {devices}"
            )
        if self.name in MATRIX_PRODUCTS and not args[0].is_floating_point():
            raise RuntimeError(f'"{self.name}_cuda" not implemented for {args[0].dtype}')
        if self.name == "_fused_adamw_":
            self._check_layouts(*args[:4])
        return call.cards[0]

    def _check_indices(self, indexed, indices, host_tensors):
        """The host may give the indices of a card's tensor. Returns the host's other tensors."""
        if indexed.is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        indices = [index for index in indices if index is not None]
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            _wait_for_card(self.name)
        index_ids = set(map(id, indices))
        return [tensor for tensor in host_tensors if id(tensor) not in index_ids]

    def _check_layouts(self, *tensor_lists):
        """A fused optimiser goes through a weight, its gradient and its moments in the order of their memory."""
        for tensors in zip(*tensor_lists, strict=True):
            if len({(tensor.dtype, tensor.shape, tensor.squeeze().stride()) for tensor in tensors}) > 1:
                raise RuntimeError(f"{self.name} needs tensors of the same dtype, device and layout")


class _Arguments:
    """Turns one call's arguments into the host's, and its results into the card's."""

    def __init__(self):
        self.cards = []  # those that the arguments name
        self.host_tensors = []  # arguments that were on the host already
        self.originals = {}  # by the id of a host view: that view, and the card's tensor

    def views(self):
        return [view for view, _ in self.originals.values()]

    def to_host(self, value):
        if isinstance(value, Tensor):
            if value.is_cpu:
                self.host_tensors.append(value)
                return value
            self._note_card(machine.cards[value.get_device()])
            view = _host_view(value)
            self.originals[id(view)] = (view, value)
            return view
        if isinstance(value, list | tuple):
            return [self.to_host(item) for item in value]
        if isinstance(value, torch.device) and value.type == DEVICE_TYPE:
            self._note_card(_card_of(value.index))
            return CPU
        return value

    def to_card(self, result, card):
        if isinstance(result, list | tuple):
            return type(result)([self.to_card(item, card) for item in result])
        if not isinstance(result, Tensor) or any(result is tensor for tensor in self.host_tensors):
            return result
        if id(result) not in self.originals:
            return _card_view(result, card)
        _, original = self.originals[id(result)]
        resized = original.shape != result.shape or original.stride() != result.stride()
        return _card_view(result, card, original) if resized else original

    def _note_card(self, card):
        if card not in self.cards:
            self.cards.append(card)


def _register_kernels(library):
    """Give the card each operation that has a CPU kernel. Torch composes the others from those."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # These are composed too, but from operations that each backend has to supply.
    backend_specific = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::"):
            continue
        native = has_kernel(full_name, "CPU") and not has_kernel(full_name, "CompositeImplicitAutograd")
        if not native and full_name not in backend_specific:
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        operation = getattr(getattr(aten, name), overload or "default")
        if operation.is_view or name in ("set_", "is_set_to"):  # these never read the memory
            library.impl(operation, partial(operation.redispatch, CPU_KERNELS), "PrivateUse1")
        else:
            library.impl(operation, _Kernel(operation), "PrivateUse1")


def _register_recurrent_cells(library):
    """Off the CPU, torch's GRU and LSTM call fused cells that the CPU lacks. Their last result is a workspace."""

    def with_bias(gates, bias):
        return gates if bias is None else gates + bias

    def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
        input_reset, input_update, input_new = with_bias(from_input, input_bias).chunk(3, 1)
        hidden_reset, hidden_update, hidden_new = with_bias(from_hidden, hidden_bias).chunk(3, 1)
        new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
        update = (input_update + hidden_update).sigmoid()
        return new + update * (hidden - new), hidden.new_empty(0)

    def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
        gates = with_bias(from_input, input_bias) + with_bias(from_hidden, hidden_bias)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell, cell.new_empty(0)

    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_thnn_fused_gru_cell", gru_cell, key)
        library.impl("_thnn_fused_lstm_cell", lstm_cell, key)


def _register_autocast(library, fallbacks):
    """Under autocast, matrix products and convolutions take their float32 inputs in the lower precision."""
    autocast_key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

    def in_lower_precision(operation, *args, **kwargs):
        if machine.capturing is not None and torch.is_autocast_cache_enabled():
            raise AssertionError("autocast's cache would keep an earlier step's weights in the graph")
        dtype = torch.get_autocast_dtype(DEVICE_TYPE)
        with torch._C._ExcludeDispatchKeyGuard(autocast_key):
            cast = [arg.to(dtype) if getattr(arg, "dtype", None) == torch.float32 else arg for arg in args]
            return operation(*cast, **kwargs)

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "conv1d", "convolution"):
        operation = getattr(aten, name).default
        library.impl(operation, partial(in_lower_precision, operation), "AutocastPrivateUse1")


# Streams and graphs


class Stream:
    """As ``torch.cuda.Stream``. Work is done at once, so no stream is ever behind another."""

    def __init__(self, device=None):
        self.device = _card_of(device).device

    def wait_stream(self, other):
        assert other.device == self.device, "waited for the stream of another card"

    def synchronize(self):
        _wait_for_card("synchronize")


@contextmanager
def _use_stream(stream):
    outer_stream = _thread.stream
    with _use_card(stream.device):
        _thread.stream = stream
        try:
            yield
        finally:
            _thread.stream = outer_stream


def _set_card(device):
    _thread.card = _card_of(device).index


@contextmanager
def _use_card(device):
    outer_card = _thread.card
    _set_card(device)
    try:
        yield
    finally:
        _thread.card = outer_card


class Graph:
    """As ``torch.cuda.CUDAGraph``. A capture changes no memory. A replay repeats its kernels, and runs no Python.

    Freeing a graph also frees the cuBLAS workspace of its stream (PyTorch issue 193402). So the other graphs of that
    stream must not be replayed afterwards.
    """

    def __init__(self):
        self.stream = None
        self.calls = []
        self.lost_workspace = False
        self._before = {}  # by address: a block of memory, and a copy of what it held before the capture

    def capture_begin(self):
        assert _thread.stream is not None, "a capture needs a stream of its own"
        self.stream = _thread.stream
        machine.capturing = self
        machine.graphs.add(self)

    def record(self, card, operation, args, kwargs, inputs):
        """Run one operation of the capture, since Python needs the shapes of its results, and note it."""
        assert card.device == self.stream.device, "captured work on another card than the stream's"
        for tensor in inputs:
            memory = tensor.untyped_storage()
            if memory.nbytes() and memory.data_ptr() not in self._before:
                self._before[memory.data_ptr()] = (memory, memory.clone())
        result = operation(*args, **kwargs)
        if not operation.__name__.startswith(("empty", "resize")):
            self.calls.append((operation, args, kwargs, _tensors_in(result)))
        return result

    def capture_end(self):
        machine.capturing = None
        for memory, content in self._before.values():
            memory.copy_(content)
        self._before.clear()
        machine.captures.append(len(self.calls))

    @torch.no_grad()
    def replay(self):
        assert _thread.stream is self.stream, "replayed on another stream than that of the capture"
        assert not self.lost_workspace, "another graph of this stream was freed"
        machine.replays.append(self.stream)
        for operation, args, kwargs, outputs in self.calls:
            for output, new in zip(outputs, _tensors_in(operation(*args, **kwargs)), strict=True):
                if new is not output:
                    output.copy_(new)

    def __del__(self):
        for graph in machine.graphs:
            if graph.stream is self.stream:
                graph.lost_workspace = True


def _tensors_in(result):
    results = result if isinstance(result, list | tuple) else [result]
    return [item for item in results if isinstance(item, Tensor)]


# Installing


class _Backend(backend_registration._DummyBackendModule):
    """``torch.card``, which torch asks about the device."""

    device = staticmethod(_use_card)
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))

    def current_device(self):
        return _thread.card

    def device_count(self):
        return len(machine.cards)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _keep_backward_in_its_thread():
    """Autograd would hand a backward pass to the card's own thread, and it has one for the first card only."""
    run_backward = torch.autograd._engine_run_backward

    def run_here(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_here


def _keep_new_tensors_on_their_card():
    """``new_tensor`` relies on torch's switch of the current device, which this backend does not get."""
    new_tensor = Tensor.new_tensor

    def new_tensor_here(tensor, data, **options):
        return new_tensor(tensor, data, **{"device": tensor.device} | options)

    Tensor.new_tensor = new_tensor_here


def _replace_torch_cuda():
    def mem_get_info(device=None):
        card = _card_of(device)
        return card.memory_limit - card.used_memory, TOTAL_MEMORY

    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: len(machine.cards),
        "current_device": lambda: _thread.card,
        "set_device": _set_card,
        "device": _use_card,
        "get_arch_list": lambda: machine.architectures,
        "get_device_name": lambda device=None: "stand-in",
        "get_device_capability": lambda device=None: _card_of(device).capability,
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=TOTAL_MEMORY),
        "mem_get_info": mem_get_info,
        "empty_cache": lambda: None,
        "get_rng_state": _Backend.get_rng_state,
        "set_rng_state": _Backend.set_rng_state,
        "get_rng_state_all": list,
        "Stream": Stream,
        "stream": _use_stream,
        "current_stream": lambda device=None: _thread.stream or Stream(device),
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: machine.capturing is not None,
        "get_sync_debug_mode": lambda: machine.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, machine, "sync_debug_mode"),
    }
    vars(torch.cuda).update(replacements)


def _replace_lightnings_cuda():
    """Lightning's own CUDA accelerator then chooses among the cards, and makes its choice the current one."""
    from lightning.pytorch.accelerators import CUDAAccelerator
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

    connect = _AcceleratorConnector.__init__

    def connect_card_as_cuda(self, accelerator="auto", **options):
        connect(self, accelerator="cuda" if accelerator == DEVICE_TYPE else accelerator, **options)
        if isinstance(self.precision_plugin, MixedPrecision) and self.precision_plugin.device == "cuda":
            self.precision_plugin.device = DEVICE_TYPE

    _AcceleratorConnector.__init__ = connect_card_as_cuda
    CUDAAccelerator.get_parallel_devices = staticmethod(lambda indices: [_card_of(i).device for i in indices])
    CUDAAccelerator.setup_device = staticmethod(_set_card)


@cache
def install():
    """Add the cards to this process. Returns torch's libraries of kernels, which the cache keeps alive."""
    # Imported first, since some of torch's and Lightning's modules look for CUDA when they are imported.
    from hsinet.training import settings

    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, _Backend())
    library = torch.library.Library("aten", "IMPL")
    fallbacks = torch.library.Library("_", "IMPL")
    _register_kernels(library)
    _register_recurrent_cells(library)
    _register_autocast(library, fallbacks)
    _support_copying_and_saving()
    _keep_backward_in_its_thread()
    _keep_new_tensors_on_their_card()
    _replace_torch_cuda()
    _replace_lightnings_cuda()

    # The one change to hsinet, since no other backend may have the name "cuda".
    assert hasattr(settings, "current_gpu")
    settings.current_gpu = lambda: _card_of().device
    return library, fallbacks


def _print_record():
    record = {
        "operations": [card.operations for card in machine.cards],
        "captures": len(machine.captures),
        "replays": len(machine.replays),
        "waits": Counter(machine.waits),
        "threads": len(machine.threads),
    }
    print(json.dumps(record), file=sys.stderr)


if __name__ == "__main__":
    from hsinet.cli import main

    install()
    atexit.register(_print_record)
    sys.argv[0] = "hsinet"
    main()
