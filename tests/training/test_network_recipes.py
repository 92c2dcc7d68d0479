"""A network under the user's own recipe, in a user's Trainer and in a pack, against plain torch.nn."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import hsinet
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.formats.stored.settings import VERSION_1_DEFAULTS
from hsinet.models import MLP, Conv1D, OwnModule
from hsinet.models.network import Network
from hsinet.nn.architectures import ConvBody
from hsinet.nn.network import HASH_LIMIT, hash_random
from hsinet.nn.rank_head import LowRankHead
from hsinet.preprocessing.augmentation import Augment
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.training.engine import PackJob, fit_models
from hsinet.training.settings import FitSettings, TrainerSettings
from hsinet.tuning.journal import Journal

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(36, 12)).cumsum(1)
Y, LABELS = X[:, [3, 9]] + RNG.normal(size=(36, 2)), np.digitize(X[:, 6], [-1, 1])
BANDS, GROUPS, EPOCHS = Bands.from_wavelengths(np.arange(12) + 400), np.arange(36) // 3, 4
NUMBERS = Samples(Task(BANDS, ("a", "b")), X, Y, GROUPS)
CLASSES = Samples(Task(BANDS, ("c",), ("x", "y", "z")), X, np.eye(3)[LABELS], GROUPS)
MEMBERS = [Member(np.arange(36) < rows, seed) for seed, rows in enumerate((19, 36, 27))]


def rmse(output, target):
    return (output - target).square().mean().sqrt()


STEPPED = partial(lr_scheduler.StepLR, step_size=2)
CYCLING = partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=8)  # it changes Adam's β₁ too
IMPATIENT = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.5)
# The model's settings; then torch's loss, optimiser and scheduler, and the longest gradient.
RECIPES = {
    "default": ({}, nn.MSELoss(), torch.optim.Adam, None, None),
    "named": (
        {"loss": "huber", "scheduler": "cosine", "weight_decay": 0.5},
        nn.HuberLoss(),
        partial(torch.optim.AdamW, weight_decay=0.5),
        partial(lr_scheduler.CosineAnnealingLR, T_max=EPOCHS),
        None,
    ),
    "clipped": ({"optimizer": "sgd"}, nn.MSELoss(), partial(torch.optim.SGD, momentum=0.9), None, 0.5),
    "own": (
        {"loss": rmse, "optimizer": torch.optim.NAdam, "scheduler": STEPPED},
        rmse,
        torch.optim.NAdam,
        STEPPED,
        None,
    ),
    "cycling": ({"scheduler": CYCLING}, nn.MSELoss(), torch.optim.Adam, CYCLING, None),
    "plateau": ({"scheduler": IMPATIENT}, nn.MSELoss(), torch.optim.Adam, IMPATIENT, None),
    "classes": (
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.2)},
        nn.CrossEntropyLoss(label_smoothing=0.2),
        torch.optim.Adam,
        None,
        None,
    ),
}


def trainer(**settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**quiet | {"max_epochs": EPOCHS} | settings, enable_model_summary=False, accelerator="cpu")


def fit_as_pack(model, samples, members, callbacks=(), max_epochs=EPOCHS, clip=None):
    """The torch model of a model that is built already, after the engine has fitted it."""
    model = model.torch_model
    model.bind(samples.task)
    settings = FitSettings(
        None, TrainerSettings("cpu", max_epochs, "32-true", None, gradient_clip_val=clip), callbacks=callbacks
    )
    fit_models([model], [PackJob(settings, samples, members, ())], lambda _: None)
    return model


def loader(labels=False):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(LABELS if labels else Y)), batch_size=8)


def mlp(**settings):
    plain = VERSION_1_DEFAULTS["mlp"] | {"hidden": [5], "activation": "tanh", "lr": 0.02, "batch_size": 8}
    return MLP(preprocess=Preprocess(), augment=Augment(), **plain | {"patience": None} | settings)


def by_plain_torch(recipe, model, member, batches):
    """The predictions for all rows of torch.nn layers, trained from the member's starting weights."""
    _, loss, make_optimizer, make_scheduler, clip = RECIPES[recipe]
    rng, train, outputs = np.random.default_rng([member.seed, 0]), member.train, model.task.outputs
    network = nn.Sequential(nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, outputs))
    start = model.body.initial(rng) | model.head.initial(5, outputs, rng)
    for parameter, weight in zip(network.parameters(), start.values(), strict=True):
        parameter.data = torch.tensor(weight.T).reshape(parameter.shape).contiguous()
    x, y = (torch.tensor((a - a[train].mean(0)) / a[train].std(0, ddof=1)).float() for a in (X, Y))
    y = torch.tensor(LABELS) if model.task.classes else y
    optimizer, key = make_optimizer(network.parameters(), lr=0.02), torch.tensor(rng.integers(HASH_LIMIT))
    scheduler = make_scheduler and make_scheduler(optimizer)
    for epoch in range(EPOCHS):
        total = 0
        for rows in batches(key, epoch, train.sum()).split(8):
            optimizer.zero_grad()
            (error := loss(network(x[rows]), y[rows])).backward()
            nn.utils.clip_grad_norm_(network.parameters(), clip or np.inf)
            optimizer.step()
            total += error.item() * len(rows) / train.sum()
        if scheduler:
            scheduler.step(*[total] * (recipe == "plateau"))
    output = network(x).detach().double()
    return (
        output.softmax(1)
        if model.task.classes
        else output.numpy() * Y[train].std(0, ddof=1) + Y[train].mean(0)
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_in_a_users_trainer_a_network_equals_plain_torch(recipe):
    model, fitter = mlp(**RECIPES[recipe][0]), trainer(gradient_clip_val=RECIPES[recipe][4])
    fitter.fit(model, loader(recipe == "classes"))
    assert isinstance(fitter.optimizers[0], torch.optim.Optimizer)
    expected = by_plain_torch(recipe, model, model.members[0], lambda key, epoch, rows: torch.arange(rows))
    np.testing.assert_allclose(model(torch.tensor(X)).detach(), expected, atol=2e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_in_a_pack_each_member_equals_plain_torch(recipe):
    samples = CLASSES if recipe == "classes" else NUMBERS
    model = fit_as_pack(mlp(**RECIPES[recipe][0]), samples, MEMBERS, clip=RECIPES[recipe][4])
    assert all(len(weight) == len(MEMBERS) for weight in model.parameters())
    for member, predicted in zip(MEMBERS, model.predict(torch.tensor(X)), strict=True):
        expected = by_plain_torch(
            recipe,
            model,
            member,
            lambda key, epoch, rows: hash_random(hash_random(key, epoch), torch.arange(rows)).argsort(),
        )
        np.testing.assert_allclose(predicted, expected, atol=2e-5)


def test_a_users_optimiser_keeps_its_state_when_other_members_stop():
    def fitted(members):
        model = mlp(optimizer=torch.optim.Adafactor)  # it would mix the members of a stacked weight
        return fit_as_pack(model, NUMBERS, members).predict(torch.tensor(X))

    together = fitted([replace(MEMBERS[1], settings={"patience": 1, "lr": 0.0}), *MEMBERS[::2]])
    torch.testing.assert_close(together[2], fitted(MEMBERS[2:])[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("patience", [None, 30])
def test_a_pack_that_is_stopped_from_outside_keeps_what_it_has_learnt(patience):
    def fitted(**settings):
        model = MLP([5], lr=0.02, patience=patience, scheduler=None)
        return fit_as_pack(model, NUMBERS, MEMBERS, **settings).predict(torch.tensor(X))

    def stop_after_three(run, _):
        run.should_stop = run.current_epoch == 2

    stop = {"_target_": "lightning.pytorch.callbacks.LambdaCallback", "on_train_epoch_end": stop_after_three}
    stopped = fitted(max_epochs=50, callbacks=[stop])
    assert torch.equal(stopped, fitted(max_epochs=3)) and stopped.std(1).min() > 0.01


def normed(bands, outputs):
    return nn.Sequential(nn.Linear(bands, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, outputs))


@pytest.mark.parametrize(
    "make", [partial(Conv1D, ensemble=2), partial(OwnModule, normed, head=LowRankHead())]
)
def test_a_resumed_fit_ends_as_an_unbroken_one_and_its_rate_is_logged(make, tmp_path):
    def fitted(checkpoint=None, **settings):
        torch.manual_seed(0)
        model = make(scheduler="cosine", lr=0.02, augment=Augment())
        trainer(enable_checkpointing=True, **settings).fit(model, loader(), ckpt_path=checkpoint)
        return model(torch.tensor(X))

    callbacks = [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), LearningRateMonitor("epoch")]
    unbroken = fitted(callbacks=callbacks, logger=CSVLogger(tmp_path, "", ""))
    assert torch.equal(fitted(tmp_path / "epoch=1.ckpt", default_root_dir=tmp_path), unbroken)
    rates = pd.read_csv(tmp_path / "metrics.csv").filter(like="lr-").dropna().to_numpy().ravel()
    np.testing.assert_allclose(rates, 0.01 * (1 + np.cos(np.pi * np.arange(EPOCHS) / EPOCHS)), rtol=1e-6)


@pytest.mark.parametrize(("bands", "kernel", "stride", "pool"), [(41, 5, 2, 2), (30, 9, 1, 3), (4, 9, 3, 2)])
def test_both_forms_of_convolution_give_the_same_features_and_gradients(bands, kernel, stride, pool):
    body, activations = ConvBody(bands, [3, 4], [5], kernel, stride, pool), ["tanh", "relu"]
    generator = torch.Generator().manual_seed(0)
    normal = partial(torch.randn, generator=generator, dtype=torch.float64, requires_grad=True)
    weights = {
        name: normal(2, *weight.shape) for name, weight in body.initial(np.random.default_rng(0)).items()
    }
    x, slope = normal(2, 7, bands), normal(2, 7, body.features)
    results = [form(weights, x, activations) for form in (body.by_groups, body.by_products)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(out, [*weights.values()], slope) for out in results))


def test_draws_put_each_row_in_each_place_equally_often():
    keys = hash_random(torch.tensor([[[0]], [[1]]]), torch.arange(4000)[:, None])
    order = hash_random(keys, torch.arange(8)).argsort(-1)
    counts = nn.functional.one_hot(order).sum(1)
    assert ((counts - 500).square() / 500).sum() < 160  # χ² of 98 degrees of freedom, times 8/7
    for other in (order.flip(0), order.roll(1, 1)):
        assert (order == other).double().mean() == pytest.approx(1 / 8, abs=0.01)


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Attending(nn.Module):
    """Without batch_first, it attends across the rows. Its last layer starts at zero."""

    def __init__(self, bands, outputs, batch_first=False):
        super().__init__()
        self.attend = nn.TransformerEncoderLayer(4, 1, 4, batch_first=batch_first)
        self.last = nn.Linear(bands, outputs)
        nn.init.zeros_(self.last.weight)

    def forward(self, x):
        return self.last(self.attend(x.unflatten(1, (-1, 4))).flatten(1))


def untracked(bands, outputs):
    return nn.Sequential(nn.BatchNorm1d(bands, track_running_stats=False), nn.Linear(bands, outputs))


def test_a_module_that_mixes_rows_is_refused():
    for module in (Centring, Attending, untracked):
        with pytest.raises(hsinet.InputError, match="mixes the rows of a batch"):
            trainer().fit(OwnModule(module), loader())
    trainer(max_epochs=1).fit(OwnModule(partial(Attending, batch_first=True)), loader())


def test_a_recipe_by_target_trains_and_is_saved_without_its_code(trial_table, tmp_path):
    def run(*recipe, **flags):
        overrides = ["model=mlp", "trainer.max_epochs=3", "split.folds=2", *recipe]
        return hsinet.train(trial_table, "lignin", group="family", overrides=overrides, **flags)

    own = run(
        "+model.loss._target_=torch.nn.functional.l1_loss",
        "model.optimizer={_target_:torch.optim.SGD,momentum:0.9,lr:0.01}",
        "+model.scheduler={_target_:torch.optim.lr_scheduler.CosineAnnealingLR,T_max:3}",
        out=tmp_path / "run",
    )
    named = run("model.loss=mae", "model.optimizer=sgd", "model.lr=0.01", "model.scheduler=cosine")
    np.testing.assert_allclose(own.predictions["predicted"], named.predictions["predicted"], rtol=1e-6)
    loaded, refitted = (
        model.predict(trial_table)["lignin"] for model in (hsinet.load(tmp_path / "run"), named.model)
    )
    np.testing.assert_allclose(loaded, refitted, rtol=1e-6)
    with pytest.raises(hsinet.InputError, match="lr=1 has no effect"):
        run("model.optimizer={_target_:torch.optim.SGD,lr:0.01}", "model.lr=1")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "cross_entropy"}, "not for numbers"),
        ({"loss": nn.CrossEntropyLoss()}, "not for numbers"),
        ({"loss": "hubber"}, "Did you mean 'huber'"),
        ({"loss": lambda output: output}, r"loss\(output, target\)"),
        ({"loss": "mae", "head": LowRankHead()}, "no effect when model.head is set"),
        ({"optimizer": partial(torch.optim.SGD, beta=1)}, "model.optimizer failed"),
        ({"scheduler": lr_scheduler.StepLR}, "model.scheduler failed"),
    ],
)
def test_a_wrong_recipe_is_explained(settings, message):
    with pytest.raises(hsinet.InputError, match=message):
        trainer().fit(mlp(**settings), loader())


@pytest.mark.parametrize(
    "chosen", ["+model.optimizer._target_=torch.optim.SGD", "model.optimizer={_target_:torch.optim.SGD}"]
)
def test_the_settings_of_a_users_optimiser_can_be_swept(trial_table, chosen):
    overrides = [
        "model=mlp",
        "trainer.max_epochs=2",
        "split.folds=2",
        chosen,
        "+model.optimizer.momentum=0,0.9",
    ]
    trials = hsinet.sweep(trial_table, "lignin", group="family", overrides=overrides).trials
    assert trials["loss"].notna().all() and trials["loss"].nunique() == 2


def test_an_optimiser_that_needs_a_closure_is_refused_in_a_pack():
    model = mlp(optimizer=torch.optim.LBFGS)
    with pytest.raises(hsinet.InputError, match="LBFGS evaluates the loss by itself"):
        fit_as_pack(model, NUMBERS, MEMBERS)


def test_a_module_with_buffers_trains_and_loads_in_float64(tmp_path):
    model, fitter = OwnModule(normed, head=LowRankHead()), trainer(precision="64-true")
    fitter.fit(model, loader())
    fitter.save_checkpoint(tmp_path / "model.ckpt")
    loaded = OwnModule.load_from_checkpoint(tmp_path / "model.ckpt", module=normed)
    assert torch.equal(loaded(torch.tensor(X)), model(torch.tensor(X)))


def test_half_a_journal_of_version_1_is_finished_without_repeating_its_fits(tmp_path, monkeypatch):
    release = Path(__file__).parents[1] / "stored/0.1"
    folder = shutil.copytree(release / "sweep", tmp_path / "sweep")
    (journal,) = folder.glob(".journal1*")
    every_fit = set(Journal(journal).fits)
    for pack in sorted(journal.glob("pack-*"))[1:]:
        pack.unlink()
    finished, fitted, record = set(Journal(journal).fits), set(), Journal.record
    monkeypatch.setattr(Journal, "record", lambda self, pack: (fitted.update(pack), record(self, pack)))
    overrides = json.loads((folder / "overrides.json").read_text())
    hsinet.sweep(release / "trial.csv", "lignin", group="family", overrides=overrides, out=folder / "run")
    assert finished and fitted & every_fit and not fitted & finished


class GatedBody:
    """A user's own layers over the member axis."""

    def __init__(self, bands):
        self.bands, self.features, self.floats = bands, 4, bands + 8

    def initial(self, rng):
        return {name: rng.normal(0, 0.3, (self.bands, 4)).astype(np.float32) for name in ("gate", "value")}

    def __call__(self, weights, x, activations):
        return (x @ weights["gate"]).sigmoid() * (x @ weights["value"])


class Gated(Network):
    def make_body(self, bands):
        return GatedBody(bands)


def test_a_subclass_that_gives_only_a_body_learns_under_both_drivers():
    alone, packed = Gated(lr=0.05), Gated(lr=0.05, patience=None, batch_size=8)
    trainer(max_epochs=12).fit(alone, loader())
    fit_as_pack(packed, NUMBERS, MEMBERS, max_epochs=12)
    for predicted in (alone.predict(torch.tensor(X))[0], packed.predict(torch.tensor(X))[1]):
        assert ((predicted.numpy() - Y).std(0) < 0.6 * Y.std(0)).all()
