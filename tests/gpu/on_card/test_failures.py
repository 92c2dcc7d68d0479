"""A pack that fails leaves neither memory nor graphs on the card."""

import gc
import signal

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

from hsinet import InputError
from hsinet.config.compose import compose_settings
from hsinet.datamodules import TableDataModule
from hsinet.evaluation.splits import Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.models import MLPBlend
from hsinet.simulation.trial import simulate_trial
from hsinet.training import engine
from hsinet.training.dispatch import Dispatcher, FitRequest
from hsinet.training.settings import FitSettings
from tests.gpu import stand_in

pytestmark = [
    pytest.mark.usefixtures("no_garbage_collector"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]

X = np.random.default_rng(0).normal(size=(32, 40)).cumsum(1)
GROUPS = np.arange(32) // 4
SAMPLES = Samples(Task(Bands.from_wavelengths(np.arange(40) + 400), ("a",)), X, np.sin(X[:, [5]]), GROUPS)
MEMBERS = Splitter(4).members(GROUPS, 0)
MLP = "model=mlp trainer.max_epochs=4 model.patience=null model.weight_decay=0 augment=none"
PACKS = {
    "one pack": [f"{MLP} model.hidden=[200]"],
    "overlapping packs": [f"{MLP} model.hidden=[{width}]" for width in (200, 201, 202)],
    "eager pack": [f"{MLP} model.hidden=[100,100] trainer.cuda_graphs=false"],
    "closed form": ["model=pls preprocess=autoscale model.components=2"],
    "blend": ["model=mlp_blend model.steps=8 model.ranges=0"],
}


def fit(kind):
    requests = [
        FitRequest(FitSettings.from_config(compose_settings("train", line.split())), SAMPLES, MEMBERS)
        for line in PACKS[kind]
    ]
    return np.stack([fitted.predictions for fitted in Dispatcher().fit_all(requests, lambda _: None)])


def fail_once(monkeypatch, owner, name, error, when):
    """Make a method raise the first time that ``when()`` holds."""
    method = getattr(owner, name)

    def failing(self, *args):
        if when():
            monkeypatch.setattr(owner, name, method)
            raise error()
        return method(self, *args)

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture
def memory_at_starts(machine, monkeypatch):
    """The card's memory in use whenever a pack's fit starts."""
    used = []
    fit_models = engine.fit_models

    def noting(models, *arguments):
        used.extend([machine.cards[0].used_memory] * len(models))
        return fit_models(models, *arguments)

    monkeypatch.setattr(engine, "fit_models", noting)
    return used


@pytest.mark.parametrize("kind", ["one pack", "overlapping packs", "eager pack", "closed form"])
def test_a_pack_that_runs_out_of_memory_is_freed_before_its_parts_are_tried(kind, machine, memory_at_starts):
    card = machine.cards[0]
    fit(kind)  # which leaves tables of random numbers on the card for good
    gc.collect()
    idle = card.peak_memory = card.used_memory
    expected = fit(kind)
    needed = card.peak_memory - idle
    gc.collect()
    card.memory_limit = idle + int(0.8 * needed)
    memory_at_starts.clear()
    np.testing.assert_allclose(fit(kind), expected, atol=1e-5)
    assert memory_at_starts[len(PACKS[kind])] == idle  # the first start after the failure
    assert max(memory_at_starts) - idle < 0.05 * needed  # parts that succeed leave only a few small tensors


def test_one_member_that_does_not_fit_is_refused_and_freed(machine):
    card = machine.cards[0]
    idle = card.used_memory
    card.memory_limit = idle + 60_000
    with pytest.raises(InputError, match="does not fit in memory") as kept:
        fit("one pack")
    assert kept.tb and card.used_memory == idle


def caused_by_lack_of_memory():
    error = InputError("augment failed")
    error.__cause__ = torch.OutOfMemoryError()
    return error


@pytest.mark.parametrize(
    "error",
    [
        lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        lambda: RuntimeError("CUDA error: out of memory"),
        caused_by_lack_of_memory,
    ],
)
def test_other_reports_of_a_full_card_in_the_first_epoch_also_halve_the_pack(error, machine, monkeypatch):
    fail_once(monkeypatch, stand_in.Card, "allocate", error, lambda: machine.sync_debug_mode)
    assert np.isfinite(fit("one pack")).any()
    assert len(machine.captures) == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("moment", ["capture", "replay", "reading the losses"])
@pytest.mark.parametrize("kind", ["one pack", "overlapping packs", "blend"])
def test_graphs_are_dropped_however_their_pack_ends(kind, moment, error, machine, monkeypatch):
    count = len(PACKS[kind])
    owner, name, when = {
        "capture": (stand_in.Graph, "record", lambda: len(machine.graphs) == count),
        "replay": (stand_in.Graph, "replay", lambda: len(machine.replays) > count),
        "reading the losses": (torch.Tensor, "tolist", lambda: len(machine.graphs) == count),
    }[moment]
    fail_once(monkeypatch, owner, name, error, when)
    on_interrupt = signal.getsignal(signal.SIGINT)
    with pytest.raises(error) as kept:  # as a notebook keeps the last error
        fit(kind)
    assert kept.tb and not machine.graphs
    assert not machine.sync_debug_mode and signal.getsignal(signal.SIGINT) is on_interrupt


def test_the_blend_drops_its_graphs_in_a_users_trainer_too(machine, monkeypatch):
    table = simulate_trial(families=8, trees=4, bands=12, tissues=()).table
    fail_once(monkeypatch, stand_in.Graph, "replay", ValueError, lambda: machine.replays)
    with pytest.raises(ValueError) as kept:
        Trainer(devices=1, barebones=True).fit(
            MLPBlend(steps=8, ranges=0), datamodule=TableDataModule(table, target="lignin", group="family")
        )
    assert kept.tb and not machine.graphs
