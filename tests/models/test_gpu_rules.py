"""What a fit must keep to on a GPU, checked on the CPU with tensors that say they are on a card."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hsinet
from benchmarks.card import CARD, OnACard
from hsinet.commands.settings.compose import settings
from hsinet.evaluation.splits import Splitter
from hsinet.formats.bands import Bands
from hsinet.models.data.samples import Samples, Task
from hsinet.models.spec import ModelSpec
from hsinet.nn.pairs import Pairs
from hsinet.numerics.repeatable import exact_float32
from hsinet.numerics.threads import CPU, side_by_side, turn_on
from hsinet.simulation.trial import simulate_trial
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

# The gradients of gather, index_select and repeat_interleave are made of these.
UNREPEATABLE = {"index_add", "index_reduce", "index_copy", "scatter", "scatter_add", "scatter_reduce", "put"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}

X = np.random.default_rng(0).normal(size=(72, 24)).cumsum(1)
BANDS, GROUPS = Bands.of(np.arange(24) + 400), np.arange(72) // 4
TASKS = {
    "numbers": Samples(Task(BANDS, ("a", "b")), X, X[:, [5, 20]] ** 2, GROUPS),
    "classes": Samples(Task(BANDS, ("c",), ("x", "y")), X, np.eye(2)[(X[:, 9] > 0) * 1], GROUPS),
}
TASKS["numbers"].y[::11] = np.nan
MODELS = sorted(
    file.name.removesuffix(".yaml") for file in files("hsinet.configs").joinpath("model").iterdir()
)
JOBS = [
    (model, task, [])
    for model in MODELS
    for task in TASKS
    if not (model == "lda" if task == "numbers" else "rank" in model)
] + [
    ("auto", "numbers", ["model.screen_rows=32", "model.landmarks=16"]),
    ("pls", "numbers", ["model.choose_by=groups", "preprocess=msc"]),
    ("rank_head", "numbers", ["model.loss=logistic", "model.rank=1"]),
]


class Operations(TorchDispatchMode):
    """Notes the thread's operations, forward and backward, and those that a GPU would run in TF32."""

    def __init__(self):
        super().__init__()
        self.names, self.coarse = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(name := func.overloadpacket.__name__.rstrip("_"))
        if name in PRODUCTS and args[0].dtype == torch.float32 and flags()[:4] != ["ieee"] * 3 + [True]:
            self.coarse.add(name)
        return func(*args, **kwargs or {})


def flags():
    cudnn = torch.backends.cudnn
    precisions = [op.fp32_precision for op in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]
    return [*precisions, cudnn.deterministic, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()]


@contextmanager
def watched():
    """Work as on a card beside two cores. Gives the operations here and in other threads, and those threads."""
    seen = SimpleNamespace(here=Operations(), elsewhere=set(), threads=[])
    cores, run = torch.get_num_threads(), threading.Thread.run

    def run_watched(thread):
        seen.threads.append(thread)
        with Operations() as operations:
            run(thread)
        seen.elsewhere |= operations.names

    torch.set_num_threads(2)
    try:
        with pytest.MonkeyPatch.context() as patch, seen.here, OnACard():
            patch.setattr(threading.Thread, "run", run_watched)
            patch.setattr(
                "hsinet.nn.training.graphs.stream_for", lambda device: None
            )  # tests/nn has their stand-in
            yield seen
    finally:
        torch.set_num_threads(cores)


@pytest.mark.parametrize(("model", "task", "more"), JOBS, ids=str)
def test_a_fit_on_a_card_keeps_to_one_thread_repeatable_operations_and_float32(model, task, more):
    forest = "trees" in settings("train", [f"model={model}"])["model"]
    overrides = [f"model={model}", "trainer.accelerator=cpu", "trainer.max_epochs=2", *more]
    config = settings(
        "train", overrides + ["model.trees=30"] * forest + ["model.steps=2"] * (model == "mlp_blend")
    )
    samples, members, callers = TASKS[task], Splitter(4).members(GROUPS, 0)[:2], flags()
    with watched() as seen:
        fitted = Dispatcher().fit_members(FitSettings.of(config), samples, members, keep=[0])
        refitted = ModelSpec.of(config).build(samples.task, fitted.states[0])
        refitted.predict(torch.tensor(X))
        refitted.sensitivity(torch.tensor(X))
    assert np.isfinite(fitted.predictions[0, ~members[0].train]).all()
    assert bool(seen.threads) == forest  # trees grow on the CPU's cores, without torch
    assert not seen.elsewhere
    assert not seen.here.names & UNREPEATABLE
    assert not seen.here.coarse
    assert flags() == callers


def test_select_on_a_card_keeps_to_one_thread_and_repeatable_operations():
    table = simulate_trial(families=12, trees=4, bands=24, tissues=(), seed=2).table
    overrides = ["trainer.accelerator=cpu", "split.repeats=1", "split.folds=2", "model.max_components=3"]
    overrides += ["head.loss=logistic", "head.alphas=[1]", "head.etas=[0.5]"]
    with watched() as seen:
        hsinet.select(table, ["lignin", "cellulose"], "family", overrides=overrides)
    assert "softplus_backward" in seen.here.names
    assert not seen.elsewhere
    assert not seen.here.names & UNREPEATABLE


def test_the_watch_sees_each_kind_of_breach():
    x, rows = torch.ones(3, 3, requires_grad=True), torch.tensor([0, 0])
    with watched() as seen:
        side_by_side(torch.linalg.eigh, [x, x], x.device)
        assert not seen.threads
        side_by_side(torch.linalg.eigh, [x, x], CPU)
        (x.gather(0, rows[None]).sum() + (x.index_select(0, rows) @ x).sum()).backward()
    assert seen.threads and "_linalg_eigh" in seen.elsewhere
    assert seen.here.names & UNREPEATABLE == {"scatter_add", "index_add"}
    assert seen.here.coarse == {"mm"}


@pytest.mark.parametrize(("device", "together"), [(CPU, True), (CARD, False)])
def test_a_workers_threads_take_turns_on_a_card_only(device, together):
    def enter():
        with turn_on(device):
            entered.set()

    entered = threading.Event()
    with ThreadPoolExecutor(1) as pool, turn_on(device):
        pool.submit(enter)
        assert entered.wait(30 if together else 0.05) == together
    assert entered.is_set()


@pytest.mark.parametrize("switch", ["older", "newer"])
def test_a_callers_tf32_rests_during_a_fit_and_comes_back(switch):
    config = settings("train", ["model=mlp", "trainer.max_epochs=1", "+trainer.deterministic=true"])
    matmul, before = torch.backends.cuda.matmul, flags()
    try:
        if switch == "older":
            torch.set_float32_matmul_precision("high")
        else:
            matmul.fp32_precision = "tf32"
        callers = flags()
        with Operations() as operations:
            Dispatcher().fit_members(
                FitSettings.of(config), TASKS["numbers"], Splitter(4).members(GROUPS, 0)[:1]
            )
        assert operations.names & PRODUCTS and not operations.coarse
        with exact_float32:  # torch raises here if its two switches disagree
            assert not matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
        assert flags() == callers != before
        assert switch == "newer" or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = before[0]


def test_the_gradient_of_a_sample_of_pairs_with_gaps_and_ties_is_right():
    rng = np.random.default_rng(0)
    y = torch.tensor(np.where(rng.random((2, 12, 2)) < 0.25, np.nan, rng.integers(6, size=(2, 12, 2))))
    y[1, 2:, 1] = torch.nan
    predicted = torch.tensor(rng.normal(size=(2, 2, 12, 2)), requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: Pairs(y, partners=3).logistic(values, 0.5), predicted)
