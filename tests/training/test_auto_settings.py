"""The networks' default training: its inputs, its budget of steps, its noise and decay, and augmentation."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.signal import savgol_filter
from scipy.stats import zscore
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict
from torch import nn

from hsinet import InputError
from hsinet.config.compose import compose_settings
from hsinet.evaluation.splits import Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.models import MLP, MLPBlend, OwnModule
from hsinet.models.one_by_one import TrainingSet
from hsinet.nn.network import Batch
from hsinet.preprocessing.augmentation import Augment
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.ridge import fit_pilot
from hsinet.training.dispatch import Dispatcher
from hsinet.training.optimizer import UpdateSettings, make_updates
from hsinet.training.packs import train_view_networks
from hsinet.training.settings import FitSettings
from hsinet.tuning.scheduler import Setting

RNG = np.random.default_rng(0)
X = 5 + RNG.normal(size=(90, 40)).cumsum(1) / 4
GROUPS, BANDS = np.arange(90) // 3, Bands.from_wavelengths(np.arange(40) + 400)
SAMPLES = Samples(Task(BANDS, ("y",)), X, np.abs(X[:, [25]] - X[:, [10]]), GROUPS)
MEMBERS = Splitter(3).members(GROUPS, 0)
ALL = torch.ones(1, 90, dtype=torch.bool)


def fitted(*overrides, samples=SAMPLES, members=MEMBERS[:1], **model):
    config = compose_settings("train", ["model=mlp", *overrides])
    config["model"] |= {"steps": 20, "ensemble": 1} | model
    return Dispatcher().fit_members(FitSettings.from_config(config), samples, members)


def test_two_views_are_the_averaged_derivatives_of_a_spectrum_and_of_its_snv():
    preprocess = Preprocess(scatter="both", derivative=1, window=0.2, max_bands=20)
    preprocess.bind(BANDS)
    views = [savgol_filter(x, 9, 2, 1).reshape(90, 20, 2).mean(2) for x in (X, zscore(X, 1, ddof=1))]
    np.testing.assert_allclose(preprocess.transform(torch.tensor(X))[0], np.hstack(views), atol=1e-12)


@pytest.mark.parametrize(("in_order", "power", "length"), [(False, 0.2, 4), (True, 0.5, 40**0.5)])
def test_whitened_inputs_are_scikit_learns_components_rescaled(in_order, power, length):
    preprocess = Preprocess(components=6)
    preprocess.bind(BANDS, True, in_order)
    preprocess.fit(torch.tensor(X), ALL)
    scores = (pca := PCA(6)).fit_transform(zscore(X, ddof=1)) / pca.explained_variance_ ** (power / 2)
    scores *= length / scores.var(0, ddof=1).sum() ** 0.5
    expected = scores @ pca.components_ if in_order else scores
    np.testing.assert_allclose(preprocess(torch.tensor(X))[0], expected, atol=1e-4)


def test_the_pilot_finds_the_noise_at_which_scikit_learns_ridge_is_best():
    x, y = X - X.mean(0), X[:, 20] - X[:, 20].mean() + RNG.normal(size=90)
    found = fit_pilot(torch.tensor(x), torch.tensor(y[:, None]), [30, 30, 30], False)

    def error(noise):
        predicted = cross_val_predict(Ridge(90 * noise**2, fit_intercept=False), x, y - y.mean(), cv=KFold(3))
        return np.sqrt(np.mean((predicted - y + y.mean()) ** 2)) / y.std()

    assert found.error == pytest.approx(error(found.noise))
    assert found.error < min(error(found.noise * 2**0.5), error(found.noise / 2**0.5))


def test_the_pilot_does_not_take_a_bend_for_noise():
    x = torch.tensor(RNG.normal(size=(200, 5)))
    found = fit_pilot(x, x[:, :1] * x[:, 1:2], [100, 100], False)
    assert found.error < 0.05 and found.noise < 0.05


def test_each_networks_auto_decay_is_adamws():
    weights, gradients = torch.ones(2, 3), torch.tensor(RNG.normal(size=(4, 2, 3))).float()
    recipes = [UpdateSettings("adam", 0.1, 0.0, "linear", decay) for decay in (0.5, 2.0)]
    updates = make_updates([weights], recipes, [1, 1], 4)
    step = updates.make_update(0)
    for epoch, gradient in enumerate(gradients):
        updates.begin_epoch(torch.tensor([epoch]))
        step([gradient])
    for network, decay in enumerate((0.5, 2.0)):
        expected = torch.ones(3)
        optimizer = torch.optim.AdamW([expected], weight_decay=decay)
        for epoch, gradient in enumerate(gradients):
            optimizer.param_groups[0]["lr"], expected.grad = 0.1 * (1 - epoch / 4), gradient[network]
            optimizer.step()
        torch.testing.assert_close(weights[network], expected)


def test_a_budget_grows_with_the_rows_and_gives_way_to_max_epochs(monkeypatch):
    def steps(rows, *overrides):
        taken.clear()
        x = RNG.normal(size=(rows, 4))
        samples = Samples(Task(BANDS[:4], ("y",)), x, x[:, :1], np.arange(rows))
        fitted(
            *overrides, samples=samples, members=[replace(MEMBERS[0], train=np.ones(rows, bool), outer=None)]
        )
        return len(taken)

    taken, noisy = [], Batch.with_noise
    monkeypatch.setattr(Batch, "with_noise", lambda *arguments: taken.append(1) or noisy(*arguments))
    assert [steps(30), steps(900), steps(9000)] == [20, 20, 60]
    assert steps(128, "trainer.max_epochs=3", "model.patience=null") == 6


def test_halving_shortens_a_budget():
    setting = Setting.from_config({}, compose_settings("train", ["model=mlp"]), [SAMPLES])
    assert setting.shortened(3).config["model"]["steps"] == 250
    assert (
        setting.key
        != Setting.from_config(
            {}, compose_settings("train", ["model=mlp", "trainer.max_epochs=50"]), [SAMPLES]
        ).key
    )


def test_noise_has_its_sd_and_mixup_moves_inputs_and_targets_alike():
    x, draws = torch.randn(2, 64, 50), torch.tensor(RNG.integers(1, 2**32, (2, 64)))
    share = torch.ones(2, 64, 2)
    share[:, :8, 1] = 0
    batch = Batch(x, x[..., :2] * share, share, draws)
    added = batch.with_noise(torch.tensor([0.1, 2.0])).x - x
    np.testing.assert_allclose(added.std((1, 2)), [0.1, 2.0], rtol=0.05)
    mixed = batch.with_mixup(0.5)
    torch.testing.assert_close(mixed.target, mixed.x[..., :2] * share)
    assert 0.05 < (mixed.x - x).std() < 0.5


@pytest.mark.parametrize("name", ["offset", "slope", "scatter", "shift"])
def test_a_change_has_its_form_and_size(name):
    line = torch.linspace(1, 2, 41, dtype=torch.float64)
    training, x = torch.stack([line - 3, line + 3]), line.expand(4000, -1)
    torch.manual_seed(0)
    changed = Augment(**{name: 0.1}).change(Bands.from_wavelengths(np.arange(41) + 400), training)(x)
    change = (changed / x).log() if name == "scatter" else changed - x
    form = {"offset": 3, "slope": 3 * (2 * line - 3), "scatter": 1, "shift": 1 / 40}[name] * torch.ones(41)
    sizes = change[:, 30] / form[30]
    np.testing.assert_allclose(change[:, 1:-1], sizes[:, None] * form[1:-1], atol=1e-6)
    assert sizes.std() == pytest.approx(0.1, rel=0.05)


def roughened(spectra):
    return spectra + torch.rand_like(spectra)


@pytest.mark.parametrize("augment", ["shift", "own"])
def test_an_augmented_member_is_the_same_in_any_pack_and_ignores_held_out_spectra(augment):
    own = {"augment": {"_target_": f"{__name__}.roughened"}} if augment == "own" else {}
    run, held = partial(fitted, "augment=shift", "preprocess=msc", **own), ~MEMBERS[2].train
    together = run(members=MEMBERS).predictions[2, held]
    others = X.copy()
    others[np.flatnonzero(held)[0]] *= 3
    alone = run(members=MEMBERS[2:], samples=replace(SAMPLES, x=others)).predictions[0, held]
    np.testing.assert_allclose(alone[1:], together[1:], atol=1e-4)
    unchanged = fitted("augment=none" if own else "augment=auto", "preprocess=msc", members=MEMBERS[2:])
    assert np.abs(unchanged.predictions[0, held] - together).max() > 1e-3


def test_a_wrong_augmentation_is_explained():
    with pytest.raises(InputError, match="tensor of the shape"):
        fitted(augment={"_target_": "torch.nn.Flatten", "start_dim": 0})
    with pytest.raises(InputError, match="from 0 to 1"):
        Augment(mixup=2)


def dense(bands, outputs):
    return nn.Sequential(
        nn.Linear(bands, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs)
    )


def convolving(bands, outputs):
    return nn.Sequential(
        nn.Unflatten(1, (1, bands)), nn.Conv1d(1, 1, 1), nn.Flatten(), nn.Linear(bands, outputs)
    )


def test_a_dense_module_gets_the_inputs_of_mlp_and_any_other_a_spectrum():
    inputs = []
    for model in (MLP(), OwnModule(dense), OwnModule(convolving)):
        model.bind(Task(Bands.from_wavelengths(np.arange(80) + 400), ("y",)))
        model.preprocess.fit(x := torch.tensor(np.hstack([X, X[:, ::-1] ** 2])), ALL)
        inputs.append(model.preprocess(x))
    assert torch.equal(inputs[0], inputs[1])
    assert [values.shape[2] for values in inputs] == [96, 96, 160]


def test_a_users_module_has_the_recipe_of_mlp_and_follows_a_protocol(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/own.yaml").write_text("defaults: [/training/module, _self_]")
    for experiment in ([], ["experiment=eucalyptus"]):
        own, mlp = (
            compose_settings("train", [f"model={name}", *experiment], tmp_path) for name in ("own", "mlp")
        )
        shared = own["model"].keys() - {"_target_", "name", "module", "pca", "tune", "ridge_blend"}
        assert {key: own["model"][key] for key in shared} == {key: mlp["model"][key] for key in shared}
        assert own["preprocess"] == mlp["preprocess"]
    assert (own["model"]["batch_size"], own["model"]["augment"]["noise"]) == (10, 0)


def test_the_blend_learns_a_bend_and_its_inner_errors_are_those_of_new_rows():
    x = torch.tensor(np.random.default_rng(1).normal(size=(400, 3)) @ X[:3, :12] + 20)
    y = (x[:, :1] - 20).abs()
    blend = MLPBlend(hidden=[16], steps=150)
    blend.bind(Task(BANDS[:12], ("y",)))
    train = TrainingSet(
        x[:200],
        y[:200],
        np.arange(200),
        np.arange(200) // 100,
        0,
        partial(train_view_networks, cuda_graphs=False),
    )
    state, held_out = blend.learn_held_out(train)
    inner, new = (held_out - y[:200]).std(), (blend.answer(state, x[200:]) - y[200:]).std()
    assert new < 0.4 * y.std()  # a straight line would leave all of it
    assert 0.7 < inner / new < 1.6
    noise = replace(train, y=torch.tensor(RNG.normal(size=(200, 1))))
    assert (blend.learn_held_out(noise).held_out - noise.y).std() > 0.97 * noise.y.std()
