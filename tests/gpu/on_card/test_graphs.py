"""Replayed epochs against eager ones."""

import itertools
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from hsinet.config.compose import compose_settings, group_options
from hsinet.evaluation.splits import Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.training.dispatch import Dispatcher, FitRequest
from hsinet.training.epoch import TrainingLoop
from hsinet.training.graphs import STREAMS
from hsinet.training.settings import FitSettings

RNG = np.random.default_rng(0)
X, GROUPS = RNG.normal(size=(44, 20)).cumsum(1), np.repeat(np.arange(7), [2, 3, 4, 6, 7, 9, 13])
BANDS = Bands.from_wavelengths(np.arange(20) + 400)
VALUES = Samples(Task(BANDS, ("a", "b")), X, X[:, [5, 15]] + RNG.normal(size=(44, 2)), GROUPS)
VALUES.y[::9, 1] = np.nan
CLASSES = Samples(Task(BANDS, ("c",), ("x", "y")), X, np.eye(2)[(X[:, 9] > 0) * 1], GROUPS)
MEMBERS = Splitter(3).members(GROUPS, 0)  # they differ in their count of batches
MIXED = [
    {},
    {"activation": "tanh", "optimizer": "rmsprop", "dropout": 0.3},
    {"patience": None, "weight_decay": 1},
]
MODELS = {name: compose_settings("train", [f"model={name}"])["model"] for name in group_options("model")}
NETWORKS = [name for name, model in MODELS.items() if "activation" in model]
MODULES = [name for name, model in MODELS.items() if "module" in model]
TICKS = itertools.count()


def configured(model="mlp", module=None, **changes):
    config = compose_settings("train", [f"model={model}"])
    if module:
        node = {"_target_": f"{__name__}.{module.__name__}", "_partial_": True}
        config["model"] = {"_target_": "hsinet.models.own_module.OwnModule", "name": "own", "module": node}
    config["model"] |= {"batch_size": 10, "lr": 0.03, "patience": 2, "tune": False}
    config["trainer"] |= {"max_epochs": 5}
    for key, value in changes.items():
        config["trainer" if key in config["trainer"] else "model"][key] = value
    return config


def fit(config, samples=VALUES, members=MEMBERS, graphs=True):
    config = config | {"trainer": config["trainer"] | {"cuda_graphs": graphs}}
    return Dispatcher().fit_members(FitSettings.from_config(config), samples, members, keep=[0])


def assert_same(one, other, atol=0):
    assert np.isfinite(one.predictions).any((1, 2))[-1]
    np.testing.assert_allclose(one.predictions, other.predictions, rtol=0, atol=atol)
    for ours, theirs in zip(one.diagnostics, other.diagnostics, strict=True):
        np.testing.assert_allclose(ours["losses"], theirs["losses"], rtol=atol, atol=atol)
        assert ours["epochs"] == theirs["epochs"]


def assert_replays_as_eager(machine, config, samples=VALUES, members=MEMBERS):
    eager = fit(config, samples, members, graphs=False)
    assert not machine.captures
    assert_same(fit(config, samples, members), eager)
    assert len(machine.replays) >= (config["trainer"]["max_epochs"] or config["model"]["steps"]) - 1


@pytest.mark.parametrize("model", NETWORKS)
def test_every_network_replays_with_dropout_a_schedule_stopping_and_mixed_settings(machine, model):
    members = [replace(member, settings=own) for member, own in zip(MEMBERS, MIXED, strict=True)]
    assert_replays_as_eager(machine, configured(model, dropout=0.1, scheduler="cosine"), members=members)


@pytest.mark.parametrize("model", MODULES)
def test_every_reference_architecture_replays_its_trials_and_its_fit(machine, model):
    config = compose_settings("train", [f"model={model}", "model.steps=3", "model.ensemble=1"])
    assert_replays_as_eager(machine, config, members=MEMBERS[:2])
    assert (len(machine.captures), len(machine.replays)) == (2, 4)


def normed(bands, outputs):
    return nn.Sequential(
        nn.Linear(bands, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Dropout(0.2), nn.Linear(6, outputs)
    )


class Recurrent(nn.Module):
    """vmap refuses it, so it runs member by member."""

    def __init__(self, bands, outputs):
        super().__init__()
        self.memory = nn.GRU(bands // 2, outputs, batch_first=True)

    def forward(self, x):
        return self.memory(x.unflatten(1, (2, -1)))[0][:, -1]


STEPPED = {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 3}
RANKING = {"_target_": "hsinet.nn.rank_head.LowRankHead"}


@pytest.mark.parametrize(
    ("samples", "changes"),
    [
        (CLASSES, {"model": "conv1d", "precision": "bf16-mixed", "class_weight": "balanced"}),
        (VALUES, {"scheduler": STEPPED, "gradient_clip_val": 0.1, "loss": {"_target_": "torch.nn.L1Loss"}}),
        (VALUES, {"module": normed, "head": RANKING, "ensemble": 2}),
        (VALUES, {"module": Recurrent, "batch_size": 20}),
        (CLASSES, {"module": normed, "precision": "bf16-mixed"}),
    ],
)
def test_other_recipes_and_a_users_module_replay(machine, samples, changes):
    assert_replays_as_eager(machine, configured(**changes), samples)


def test_a_long_epoch_replays_a_few_small_pieces(machine, monkeypatch):
    config = configured(batch_size=2, max_epochs=3, dropout=0.2, scheduler="linear")
    whole = fit(config)
    (operations,), machine.captures = machine.captures, []
    monkeypatch.setattr("hsinet.training.epoch.PIECE_STEPS", 3)
    assert_same(fit(config), whole, atol=1e-6)
    assert max(machine.captures) < operations / 4 and sum(machine.captures) < operations


def test_stopped_networks_are_masked_then_dropped_and_end_as_on_a_cpu(machine, monkeypatch):
    members = [replace(member, settings={"patience": None}) for member in MEMBERS[:1]]
    members = [replace(MEMBERS[0], settings={"lr": 1e30}), *MEMBERS, *members]
    config = configured(max_epochs=16, patience=1, scheduler="cosine")
    on_cpu = fit(config | {"trainer": config["trainer"] | {"accelerator": "cpu"}}, members=members)
    assert np.isnan(on_cpu.predictions[0]).all()
    assert_same(fit(config, members=members), on_cpu, atol=1e-4)
    assert len(machine.captures) == 1
    monkeypatch.setattr("hsinet.training.epoch.GPU_MIN_DROPPED", 1)
    assert_same(fit(config, members=members), on_cpu, atol=1e-4)
    assert len(machine.captures) == 3 and machine.captures[2] < machine.captures[1]


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 if self.calls < 10 else 0.5)  # too late for the first replay to show


class CountingElsewhere(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 + 0.01 * next(TICKS))


class Listing(nn.Linear):
    def forward(self, x):
        return super().forward(x * x.new_tensor([2.0]))


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + 0.1 * self.training * torch.randn_like(x))


@pytest.mark.parametrize(
    "changes",
    [
        {"module": Counting},
        {"module": Listing},
        {"module": Noisy},
        {"optimizer": {"_target_": "torch.optim.RAdam"}},
        {"scheduler": "plateau"},
        {"loss": {"_target_": "torch.nn.functional.l1_loss"}},
    ],
    ids=str,
)
def test_what_a_graph_cannot_hold_trains_eagerly_and_no_capture_is_tried(machine, changes):
    config = configured(max_epochs=4, **changes)
    assert_same(fit(config), fit(config, graphs=False))
    assert not machine.captures


def test_python_state_outside_the_module_is_found_by_the_first_replay(machine, caplog):
    with caplog.at_level(logging.INFO, "hsinet"):
        fit(configured(module=CountingElsewhere))
    assert len(machine.replays) == 1
    assert "an epoch gives a different result with a graph" in caplog.text


@pytest.mark.parametrize("graphs", [True, False])
def test_the_host_waits_once_in_ten_epochs_and_never_inside_one(machine, monkeypatch, graphs):
    waits = {"run_epoch": [], "drop_stopped_networks": []}
    for name, seen in waits.items():
        work = getattr(TrainingLoop, name)

        def counted(loop, work=work, seen=seen):
            before = len(machine.waits)
            work(loop)
            seen += [loop.done] * (len(machine.waits) - before)

        monkeypatch.setattr(TrainingLoop, name, counted)
    fit(configured(max_epochs=21, patience=30, batch_size=40, dropout=0.1, scheduler="cosine"), graphs=graphs)
    assert waits == {
        "run_epoch": [2] * graphs,
        "drop_stopped_networks": [10, 20],
    }  # the first replay's verdict is read


def test_packs_of_different_shapes_overlap_on_a_few_streams_and_end_as_alone(machine):
    configs = [configured(hidden=[2 + width], batch_size=40, max_epochs=4) for width in range(STREAMS + 2)]
    requests = [
        FitRequest(FitSettings.from_config(config), VALUES, MEMBERS[:2], keep=[1]) for config in configs
    ]
    done = []
    together = Dispatcher().fit_all(requests, done.append)
    assert len(set(machine.replays[:STREAMS])) == len(set(machine.replays)) == STREAMS
    assert sum(done) == pytest.approx(2 * len(configs))
    for index in (0, STREAMS - 1, STREAMS + 1):
        assert_same(together[index], fit(configs[index], members=MEMBERS[:2], graphs=False))
        assert list(together[index].states) == [1]


def test_a_budget_of_steps_replays_with_every_augmentation(machine):
    config = compose_settings("train", ["model=mlp", "augment=shift", "model.steps=4"])
    assert_replays_as_eager(machine, config, CLASSES)


def test_the_blend_replays(machine):
    overrides = ["model=mlp_blend", "model.steps=4", "model.ranges=0"]
    eager, replayed = (
        fit(compose_settings("train", overrides), members=MEMBERS[:1], graphs=on) for on in (False, True)
    )
    np.testing.assert_array_equal(replayed.predictions, eager.predictions)
    assert machine.replays and np.isfinite(eager.predictions).any()
