"""Functions of fixed tensors as CUDA graphs, and the few streams on which packs overlap."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import cycle

import torch
from torch import Tensor

from hsinet.numerics.execution import is_out_of_memory
from hsinet.progress import log

STREAMS = 6  # each keeps workspaces of its own for good, so they are few and reused


def on_gpu(device: torch.device) -> bool:
    """Whether the device has CUDA's streams and graphs."""
    return device.type != "cpu" and torch.cuda.is_available()


def stream_for(device: torch.device) -> torch.cuda.Stream | None:
    """The next stream in turn, which has waited for the work so far. None on a CPU."""
    if not on_gpu(device):
        return None
    stream = next(_streams(device))
    stream.wait_stream(torch.cuda.current_stream())
    return stream


@cache
def _streams(device: torch.device) -> Iterator[torch.cuda.Stream]:
    return cycle([torch.cuda.Stream(device) for _ in range(STREAMS)])


@cache  # a sweep would say it for each pack
def note_eager(reason: str) -> None:
    log.info(f"A network trains without CUDA graphs, and so more slowly, since {reason}.")


def capture(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Record ``work`` on the current stream, which runs nothing.

    ``with torch.cuda.graph`` would also wait for the other streams and empty the cache.
    """
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as afterwards:
        if gc.isenabled():
            gc.disable()  # collecting an older graph would spoil the capture
            afterwards.callback(gc.enable)
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return graph


class Replayer:
    """Runs functions that write only to ``state``: eagerly at first, and from then on as graphs if that is safe.

    A failed capture spoils the process's random numbers, so none may be tried. A function's first call runs with
    every wait for the device forbidden, which finds what a capture would refuse. Its second call is captured, and
    compared with an eager call, which finds Python values that change. If either test fails, ``refusal`` says why,
    and all functions run eagerly from then on. Each call has the effect of exactly one eager call.
    """

    def __init__(self, state: Sequence[Tensor]) -> None:
        self.state, self.refusal = state, ""
        self.graphs: dict[Callable[[], None], torch.cuda.CUDAGraph | None] = {}

    def run(self, work: Callable[[], None]) -> None:
        if self.refusal:
            work()
        elif work not in self.graphs:
            self._warm_up(work)
        else:
            try:
                self._replay(work)
            except BaseException as error:
                # A notebook keeps the last error, whose frames would keep the graph after its pack has ended.
                traceback.clear_frames(error.__traceback__)
                raise

    def _replay(self, work: Callable[[], None]) -> None:
        graph = self.graphs[work]
        if graph is None:
            self._capture(work)
        else:
            graph.replay()

    def _warm_up(self, work: Callable[[], None]) -> None:
        before, self.graphs[work] = self._copy(), None
        try:
            with _no_waiting():
                work()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.refusal = "it waits for the GPU"  # any other fault comes again in the eager call
        if self.refusal:
            self._restore(before)
            work()

    def _capture(self, work: Callable[[], None]) -> None:
        before = self._copy()
        self.graphs[work] = graph = capture(work)
        graph.replay()
        replayed = self._copy()
        self._restore(before)
        work()
        pairs = zip(replayed, self.state, strict=True)
        if not torch.stack([a.isclose(b, rtol=1e-6, atol=0, equal_nan=True).all() for a, b in pairs]).all():
            self.refusal = "a replay differs from an eager epoch"

    def _copy(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.state]

    def _restore(self, copy: Sequence[Tensor]) -> None:
        for tensor, kept in zip(self.state, copy, strict=True):
            tensor.copy_(kept)


@contextmanager
def _no_waiting() -> Iterator[None]:
    callers = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(callers)
