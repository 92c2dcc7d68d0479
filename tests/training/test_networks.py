from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import hsinet
from hsinet.config.compose import compose_settings
from hsinet.evaluation.splits import Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.inference.spec import ModelSpec
from hsinet.nn.network import HASH_LIMIT, dropout_masks, hash_random
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 48)).cumsum(1)
GROUPS = np.repeat(np.arange(7), [3, 5, 8, 10, 12, 14, 18])  # so that folds differ in their count of batches
BANDS = Bands.from_wavelengths(np.arange(48) + 400)
VALUES = Samples(Task(BANDS, ("a", "b")), X, X[:, [5, 30]] + RNG.normal(size=(70, 2)), GROUPS)
VALUES.y[::9, 1] = np.nan
CLASSES = Samples(Task(BANDS, ("c",), ("x", "y", "z")), X, np.eye(3)[np.digitize(X[:, 9], [-3, 0])], GROUPS)
MEMBERS = Splitter(3).members(GROUPS, 0)
ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


def plain_network(name, weights, activation):
    """torch.nn layers in the paper's order, holding one member's starting weights."""
    act, outputs = ACTIVATIONS[activation], weights["head_bias"].shape[1]
    if name == "mlp":
        layers = [nn.Linear(48, 12), act(), nn.Linear(12, 6), act()]
    else:
        layers = [nn.Unflatten(1, (1, 48)), nn.Conv1d(1, 8, 5, 2), act(), nn.Conv1d(8, 16, 5, 2), act()]
        layers += [nn.Conv1d(16, 12, 1), act(), nn.Conv1d(12, 6, 1), act(), nn.MaxPool1d(2)]
    network = nn.Sequential(*layers, nn.Linear(len(weights["head_weight"]), outputs))
    learnt = [each for each in network if hasattr(each, "weight")]
    values = [torch.tensor(each) for each in weights.values()]
    for layer, weight, bias in zip(learnt, values[::2], values[1::2], strict=True):
        layer.weight.data = weight[:, :, 0] if weight.ndim == 4 else weight.T.contiguous()
        layer.bias.data = bias[0]
    return network


@pytest.mark.parametrize(
    ("name", "samples", "activation", "optimizer"),
    [
        ("mlp", VALUES, "relu", "adam"),
        ("mlp", CLASSES, "sigmoid", "rmsprop"),
        ("conv1d", VALUES, "tanh", "rmsprop"),
        ("conv1d", CLASSES, "relu", "adam"),
    ],
)
def test_a_member_equals_plain_torch_from_the_same_weights_and_batches(name, samples, activation, optimizer):
    overrides = [f"model={name}", f"model.activation={activation}", f"model.optimizer={optimizer}"]
    overrides += [
        "experiment=plain",
        "preprocess=autoscale",
        "model.hidden=[12,6]",
        "model.batch_size=8",
        "model.patience=null",
    ]
    overrides += ["model.dropout=0", "model.class_weight=balanced", "trainer.max_epochs=4", "model.lr=0.002"]
    config = compose_settings(
        "train", overrides + ["model.kernel_size=5", "model.stride=2"] * (name == "conv1d")
    )
    fitted, model = (
        Dispatcher().fit_members(FitSettings.from_config(config), samples, MEMBERS),
        ModelSpec.from_config(config).build(samples.task),
    )
    for member, packed in zip(MEMBERS, fitted.predictions, strict=True):
        rng, rows = np.random.default_rng([member.seed, 0]), np.flatnonzero(member.train)
        weights = model.body.initial(rng) | model.head.initial(model.body.features, samples.task.outputs, rng)
        network = plain_network(name, weights, activation)
        level, spread = np.nanmean(samples.y[rows], 0), np.nanstd(samples.y[rows], 0, ddof=1)
        x = torch.tensor((X - X[rows].mean(0)) / X[rows].std(0, ddof=1)).float()
        y = torch.tensor((samples.y - level) / spread).float()
        rmsprop = torch.optim.RMSprop(network.parameters(), 0.002, alpha=0.9, eps=1e-7)
        stepper = torch.optim.Adam(network.parameters(), 0.002) if optimizer == "adam" else rmsprop

        def forward(x, network=network):
            features = network[:-1](x)
            return network[-1](features if name == "mlp" else features.mT.flatten(1))

        key = torch.tensor(rng.integers(HASH_LIMIT))
        for epoch in range(4):
            for batch in torch.tensor(rows)[
                hash_random(hash_random(key, epoch), torch.arange(len(rows))).argsort()
            ].split(8):
                stepper.zero_grad()
                if samples is CLASSES:
                    loss = nn.CrossEntropyLoss(torch.tensor(1 / level).float())
                    loss(forward(x[batch]), torch.tensor(samples.labels)[batch]).backward()
                else:
                    known = ~y[batch].isnan()
                    nn.functional.mse_loss(forward(x[batch])[known], y[batch][known]).backward()
                stepper.step()
        output = forward(x[~member.train]).detach()
        expected = output.softmax(1).numpy() if samples is CLASSES else output.numpy() * spread + level
        assert np.ptp(expected, axis=0).min() > 1e-3
        np.testing.assert_allclose(packed[~member.train], expected, atol=2e-5)


@pytest.mark.parametrize("preprocess", ["preprocess=msc", "preprocess.components=6"])
def test_members_that_take_turns_end_as_they_do_together_and_as_they_are_saved(monkeypatch, preprocess):
    overrides = ["model=mlp", preprocess, "model.patience=1", "model.ensemble=2", "trainer.max_epochs=8"]
    config = compose_settings(
        "train", [*overrides, "trainer.accelerator=cpu"]
    )  # on a GPU they never take turns
    together = Dispatcher().fit_members(FitSettings.from_config(config), VALUES, MEMBERS)
    monkeypatch.setattr("hsinet.training.packs.CPU_STEP_BYTES", 1)
    in_turn = Dispatcher().fit_members(FitSettings.from_config(config), VALUES, MEMBERS, keep=[2])
    np.testing.assert_allclose(in_turn.predictions, together.predictions, atol=1e-5)
    saved = ModelSpec.from_config(config).build(VALUES.task, in_turn.states[2]).predict(torch.tensor(X))[0]
    held = ~MEMBERS[2].train
    np.testing.assert_allclose(saved[held], in_turn.predictions[2, held], atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", ["mlp", "conv1d"])
def test_a_member_trains_the_same_in_a_mixed_pack_as_alone(name):
    overrides = [
        "model.patience=2",
        "model.ensemble=2",
        "model.batch_size=8",
        "model.lr=0.01",
        "preprocess=msc",
    ]
    config = compose_settings("train", [f"model={name}", "trainer.max_epochs=12", *overrides])
    own = [
        {},
        {"activation": "tanh", "optimizer": "rmsprop", "dropout": 0.3},
        {"patience": None, "weight_decay": 1},
    ]
    members = [replace(member, settings=each) for member, each in zip(MEMBERS, own, strict=True)]
    diverging = replace(MEMBERS[0], settings={"lr": 1e30})
    packed = Dispatcher().fit_members(FitSettings.from_config(config), VALUES, [diverging, *members])
    assert np.isnan(packed.predictions[0]).all()
    assert len({int(each["epochs"]) for each in packed.diagnostics[1:]}) > 1
    for member, together in zip(members, packed.predictions[1:], strict=True):
        assert np.isfinite(together[~member.train]).all()
        np.testing.assert_allclose(
            together,
            Dispatcher().fit_members(FitSettings.from_config(config), VALUES, [member]).predictions[0],
            atol=1e-4,
        )


def test_early_stopping_goes_back_to_the_best_epoch():
    def run(epochs):
        overrides = [
            "model=mlp",
            "experiment=plain",
            "model.patience=3",
            "model.lr=0.03",
            f"trainer.max_epochs={epochs}",
        ]
        return Dispatcher().fit_members(
            FitSettings.from_config(compose_settings("train", overrides)), VALUES, MEMBERS[:1]
        )

    stopped = run(500)
    losses, best = stopped.diagnostics[0]["losses"], int(stopped.diagnostics[0]["epochs"])
    assert (len(losses), losses[:, 1].argmin() + 1) == (best + 3, best)
    np.testing.assert_array_equal(stopped.predictions, run(best).predictions)


def test_dropout_drops_its_share_and_keeps_the_mean():
    masks = dropout_masks(
        hash_random(torch.tensor([[1], [2]]), torch.arange(500)), torch.tensor([0, 0.3]), 200
    )
    assert (masks[0] == 1).all()
    assert (masks[1] == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert masks[1].mean() == pytest.approx(1, abs=0.02)


def test_early_stopping_does_not_take_away_the_only_group_of_a_class():
    family = np.repeat(np.arange(12), 6)
    kind = np.where(family == 0, 0, 1 + family % 2)
    spectra = np.eye(3)[kind].repeat(3, 1) + np.random.default_rng(0).normal(0, 0.1, (72, 9))
    table = pd.DataFrame(spectra, columns=np.arange(500, 590, 10))
    table = table.assign(family=family, kind=np.array(["a", "b", "c"])[kind])
    run = hsinet.train(table, "kind", group="family", overrides=["model=mlp", "trainer.max_epochs=30"])
    assert run.model.predict(table)["kind"].tolist() == table["kind"].tolist()
