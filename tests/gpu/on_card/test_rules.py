"""What a fit must keep to on a GPU: one thread, repeatable operations, and full float32."""

import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hsinet
from hsinet.config.compose import compose_settings
from hsinet.evaluation.splits import Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.inference.spec import ModelSpec
from hsinet.nn import auto
from hsinet.numerics.execution import CPU, device_lock, exact_float32, parallel_map
from hsinet.simulation.trial import simulate_trial
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

CARD = torch.device("card", 0)
# The gradients of gather, index_select and repeat_interleave are made of these.
UNREPEATABLE = {"index_add", "index_reduce", "index_copy", "scatter", "scatter_add", "scatter_reduce", "put"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}

X = np.random.default_rng(0).normal(size=(72, 24)).cumsum(1)
BANDS, GROUPS = Bands.from_wavelengths(np.arange(24) + 400), np.arange(72) // 4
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
    ("auto", "classes", ["model.effort=high"]),
    ("pls", "numbers", ["model.choose_by=groups", "preprocess=msc"]),
    ("rank_head", "numbers", ["model.loss=logistic", "model.rank=1"]),
]


def flags():
    cudnn = torch.backends.cudnn
    precisions = [op.fp32_precision for op in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]
    return [*precisions, cudnn.deterministic, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()]


@pytest.fixture
def seen(machine, monkeypatch):
    """Work beside two cores. Notes the card's operations, those that would run in TF32, and the threads started."""
    seen = SimpleNamespace(names=set(), coarse=set(), threads=[])
    cores = torch.get_num_threads()
    start = threading.Thread.start

    def note_operation(name, args):
        seen.names.add(name.rstrip("_"))
        if name in PRODUCTS and args[0].dtype == torch.float32 and flags()[:4] != ["ieee"] * 3 + [True]:
            seen.coarse.add(name)

    def note_thread(thread):
        seen.threads.append(thread)
        start(thread)

    machine.observers.append(note_operation)
    monkeypatch.setattr(threading.Thread, "start", note_thread)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    yield seen
    torch.set_num_threads(cores)


@pytest.mark.parametrize(("model", "task", "more"), JOBS, ids=str)
def test_a_fit_on_a_card_keeps_to_one_thread_repeatable_operations_and_float32(
    model, task, more, seen, machine, monkeypatch
):
    monkeypatch.setattr(auto, "LEARNT", [auto.LEARNT[number] for number in (0, 3, 5)])
    monkeypatch.setattr(auto, "NETWORKS", {"hidden": (8,), "steps": 20, "ranges": 0})
    forest = "trees" in compose_settings("train", [f"model={model}"])["model"]
    overrides = [f"model={model}", "trainer.max_epochs=2", *more]
    config = compose_settings(
        "train", overrides + ["model.trees=30"] * forest + ["model.steps=2"] * (model == "mlp_blend")
    )
    samples, members, callers = TASKS[task], Splitter(4).members(GROUPS, 0)[:2], flags()
    fitted = Dispatcher().fit_members(FitSettings.from_config(config), samples, members, keep=[0])
    refitted = ModelSpec.from_config(config).build(samples.task, fitted.states[0]).to(CARD)
    refitted.predict(torch.tensor(X, device=CARD))
    assert np.isfinite(fitted.predictions[0, ~members[0].train]).all()
    assert bool(seen.threads) == forest  # trees grow on the CPU's cores, without torch
    assert len(machine.threads) == 1
    assert not seen.names & UNREPEATABLE
    assert not seen.coarse
    assert flags() == callers


def test_select_on_a_card_keeps_to_one_thread_and_repeatable_operations(seen, machine):
    table = simulate_trial(families=12, trees=4, bands=24, tissues=(), seed=2).table
    overrides = ["split.repeats=1", "split.folds=2", "model.max_components=3"]
    hsinet.select(table, ["lignin", "cellulose"], "family", overrides=overrides)
    assert "bmm" in seen.names
    assert len(machine.threads) == 1
    assert not seen.names & UNREPEATABLE


def test_the_watch_sees_each_kind_of_breach(seen, machine):
    x = torch.ones(3, 3, device=CARD, requires_grad=True)
    rows = torch.tensor([0, 0], device=CARD)
    parallel_map(torch.linalg.eigh, [x, x], x.device)
    assert not seen.threads
    parallel_map(torch.linalg.eigh, [x, x], CPU)
    (x.gather(0, rows[None]).sum() + (x.index_select(0, rows) @ x).sum()).backward()
    assert seen.threads and len(machine.threads) > 1
    assert seen.names & UNREPEATABLE == {"scatter_add", "index_add"}
    assert seen.coarse == {"mm"}


@pytest.mark.parametrize(("device", "together"), [(CPU, True), (CARD, False)])
def test_a_workers_threads_take_turns_on_a_card_only(device, together):
    def enter():
        with device_lock(device):
            entered.set()

    entered = threading.Event()
    with ThreadPoolExecutor(1) as pool, device_lock(device):
        pool.submit(enter)
        assert entered.wait(30 if together else 0.05) == together
    assert entered.is_set()


@pytest.mark.parametrize("switch", ["older", "newer"])
def test_a_callers_tf32_rests_during_a_fit_and_comes_back(switch, seen):
    config = compose_settings("train", ["model=mlp", "trainer.max_epochs=1", "+trainer.deterministic=true"])
    matmul, before = torch.backends.cuda.matmul, flags()
    try:
        if switch == "older":
            torch.set_float32_matmul_precision("high")
        else:
            matmul.fp32_precision = "tf32"
        callers = flags()
        Dispatcher().fit_members(
            FitSettings.from_config(config), TASKS["numbers"], Splitter(4).members(GROUPS, 0)[:1]
        )
        assert seen.names & PRODUCTS and not seen.coarse
        with exact_float32:  # torch raises here if its two switches disagree
            assert not matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
        assert flags() == callers != before
        assert switch == "newer" or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = before[0]
