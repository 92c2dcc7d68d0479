"""Capture and replay training work as CUDA graphs, and provide the CUDA streams on which networks train at once."""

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

STREAMS = 6  # each stream keeps its workspace memory for ever, so a few streams are reused


def on_gpu(device: torch.device) -> bool:
    """Return whether the device is a GPU with CUDA's streams and graphs."""
    return device.type != "cpu" and torch.cuda.is_available()


def next_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Return the device's next CUDA stream in rotation, set to wait for all work so far. For a CPU, return None."""
    if not on_gpu(device):
        return None
    stream = next(_streams(device))
    stream.wait_stream(torch.cuda.current_stream())
    return stream


@cache
def _streams(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Return an endless cycle over the device's ``STREAMS`` CUDA streams, which are created on first use."""
    return cycle([torch.cuda.Stream(device) for _ in range(STREAMS)])


@cache  # logs each reason once, and not for every fit of a sweep
def log_eager_fallback(reason: str) -> None:
    """Tell the user that a network trains without CUDA graphs, and why."""
    log.info(f"A network trains without CUDA graphs, which is slower, because {reason}.")


def capture(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Record the GPU operations of ``work`` on the current stream as a CUDA graph, without running them.

    ``with torch.cuda.graph`` is not used, because it would also wait for the other streams and empty the memory
    cache.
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
    """Runs functions as CUDA graphs where that is safe, and otherwise directly (eagerly). The effect is the same.

    The functions may write only to the tensors in ``state``. A failed capture breaks CUDA's random numbers for the
    whole process, so each function is tested first:

    - Its first call is eager, with an error on any wait for the GPU. That finds what would make a capture fail.
    - Its second call is captured, and the replay is compared with an eager call. That finds Python values that
      change.

    If either test fails, ``refusal`` says why, and all functions run eagerly from then on.
    """

    def __init__(self, state: Sequence[Tensor]) -> None:
        self.state = state
        self.refusal = ""
        self.graphs: dict[Callable[[], None], torch.cuda.CUDAGraph | None] = {}

    def run(self, work: Callable[[], None]) -> None:
        """Run ``work`` once: eagerly on its first call or after a refusal, and otherwise as a CUDA graph."""
        if self.refusal:
            work()
        elif work not in self.graphs:
            self._warm_up(work)
        else:
            try:
                self._replay(work)
            except BaseException as error:
                # A notebook keeps the last error, whose frames would keep the graph after training has ended.
                traceback.clear_frames(error.__traceback__)
                raise

    def _replay(self, work: Callable[[], None]) -> None:
        """Replay the graph of ``work``, or capture it if that has not been done yet."""
        graph = self.graphs[work]
        if graph is None:
            self._capture(work)
        else:
            graph.replay()

    def _warm_up(self, work: Callable[[], None]) -> None:
        """Run ``work`` without a graph for the first time, and test whether it makes the CPU wait for the GPU.

        If it does, it cannot be captured: ``refusal`` gets the reason, and ``work`` is run again from
        the earlier state.
        """
        before = self._copy_state()
        self.graphs[work] = None
        try:
            with _forbid_synchronisation():
                work()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # An error with any other cause is raised again by the eager call below.
            self.refusal = "its training step makes the CPU wait for the GPU"
        if self.refusal:
            self._restore_state(before)
            work()

    def _capture(self, work: Callable[[], None]) -> None:
        """Capture ``work`` as a CUDA graph, and compare the graph's result with that of a direct call.

        If they differ, ``refusal`` gets the reason, which turns graphs off. The tensors keep the direct call's result.
        """
        before = self._copy_state()
        self.graphs[work] = graph = capture(work)
        graph.replay()
        replayed = self._copy_state()
        self._restore_state(before)
        work()
        pairs = zip(replayed, self.state, strict=True)
        if not torch.stack([a.isclose(b, rtol=1e-6, atol=0, equal_nan=True).all() for a, b in pairs]).all():
            self.refusal = "an epoch gives a different result with a graph than without one"

    def _copy_state(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.state]

    def _restore_state(self, copy: Sequence[Tensor]) -> None:
        for tensor, kept in zip(self.state, copy, strict=True):
            tensor.copy_(kept)


@contextmanager
def _forbid_synchronisation() -> Iterator[None]:
    """Make any operation in this block that waits for the GPU raise ``RuntimeError``."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
