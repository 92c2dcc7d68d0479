"""How the closed forms use a machine: python -m benchmarks.studies.closed_forms [calls] [threads] [growth]

calls    Tensor calls of auto and select on the route that a GPU takes, counted on the tests' stand-in for one.
threads  Their speed on two threads against one, and the share of one thread's time that is spent inside tensor calls,
         which release the GIL. This needs an idle machine.
growth   The time of kernel_ridge on ten times the rows.

To measure another version, copy the folders ``benchmarks`` and ``tests/gpu`` into its checkout.
"""

import sys
import time
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hsinet
from benchmarks.trials import trial
from hsinet.simulation.trial import simulate_trial
from tests.gpu import stand_in

ON_CPU = "trainer.accelerator=cpu"


class TensorCalls(TorchDispatchMode):
    """Counts and times this thread's tensor calls. Views count too."""

    def __init__(self):
        super().__init__()
        self.count, self.seconds = 0, 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        started = time.thread_time()
        result = func(*args, **kwargs or {})
        self.count, self.seconds = self.count + 1, self.seconds + time.thread_time() - started
        return result


def training(model, rows, bands, where=ON_CPU):
    return partial(
        hsinet.train, trial(rows, bands), "lignin", group="family", overrides=[f"model={model}", where]
    )


def jobs(where=ON_CPU):
    simulated = simulate_trial(24, seed=2027)
    select = partial(hsinet.select, simulated.table, simulated.traits, "family", "block", overrides=[where])
    return {
        "auto, 1,000 × 2,150": training("auto", 1000, 2150, where),
        "select, 24 families × 8 trees": select,
    }


def seconds(work, threads, clock=time.perf_counter, runs=3):
    torch.set_num_threads(threads)
    times = []
    for _ in range(runs):
        started = clock()
        work()
        times.append(clock() - started)
    return min(times)


def calls():
    stand_in.install()
    for name, work in jobs("trainer.accelerator=gpu").items():
        with TensorCalls() as seen:
            work()
        print(f"{name}: {seen.count:,} tensor calls", flush=True)


def threads():
    for name, work in jobs().items():
        two, one = seconds(work, 2), seconds(work, 1)
        with TensorCalls() as seen:
            work()
        shown = f"{one:.2f} s on one thread, {two:.2f} s on two, {one / two:.2f}×"
        print(f"{name}: {shown}; {seen.seconds / one:.0%} in tensor calls", flush=True)


def growth():
    for bands in (181, 2150):
        for count, clock in ((1, time.process_time), (2, time.perf_counter)):
            few, many = (
                seconds(training("kernel_ridge", rows, bands), count, clock, 2) for rows in (240, 2400)
            )
            shown = f"{few:.2f} s on 240 rows, {many:.2f} s on 2,400, {many / few:.0f}×"
            print(f"kernel_ridge, {bands:,} bands, {count} thread(s): {shown}", flush=True)


if __name__ == "__main__":
    for study in (threads, growth, calls):  # the stand-in stays for good, so it comes last
        if study.__name__ in sys.argv[1:] or not sys.argv[1:]:
            study()
