"""Every model in a Trainer of the user's own."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.model_summary import ModelSummary
from scipy.special import softmax
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import accuracy_score, r2_score, root_mean_squared_error
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from hsinet import InputError, models
from hsinet.datamodules import TableDataModule
from hsinet.inference.spec import ModelSpec
from hsinet.models import LDA, MLP, PLS, OwnModule, RankHead
from hsinet.models.one_by_one import OneByOne
from hsinet.nn.rank_head import LowRankHead
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.simulation.trial import simulate_trial

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(scope="module")
def table():
    table = simulate_trial(families=15, bands=48, tissues=()).table
    return table.assign(grade=np.where(table["lignin"] > table["lignin"].median(), "high", "low"))


def trainer(folder, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**quiet | settings, default_root_dir=folder, accelerator="cpu")


@pytest.mark.parametrize("target", ["lignin", "grade"])
@pytest.mark.parametrize("name", models.__all__)
def test_a_model_fits_tests_and_loads(name, target, table, tmp_path):
    seed_everything(0, verbose=False)
    data = TableDataModule(table, target=target, group="family", test_fold=0, batch_size=32)
    kind, best = getattr(models, name), ModelCheckpoint(monitor="val_loss")
    model = kind(steps=20) if name == "MLPBlend" else kind()
    fitter = trainer(tmp_path, max_epochs=3, callbacks=[EarlyStopping("val_loss"), best])
    fitter.fit(model, datamodule=data)
    (scores,) = fitter.test(model, datamodule=data, ckpt_path="best", verbose=False)

    spectra, observed = data.test_dataloader().dataset.tensors
    loaded = kind.load_from_checkpoint(best.best_model_path, weights_only=True).eval()
    predicted = loaded(spectra).detach()
    assert (predicted.shape, predicted.dtype) == ((len(spectra), 1 + (target == "grade")), torch.float32)
    torch.testing.assert_close(loaded(spectra.double()).detach(), predicted.double(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(torch.cat(fitter.predict(model, datamodule=data)), predicted)
    if target == "grade":
        assert scores["test_accuracy"] == pytest.approx(accuracy_score(observed, predicted.argmax(1)))
    else:
        assert scores["test_rmse"] == pytest.approx(root_mean_squared_error(observed, predicted), rel=1e-4)
        assert scores["test_r2"] == pytest.approx(r2_score(observed, predicted), abs=1e-4)


def lignin(table, **settings):
    return TableDataModule(table, **{"target": "lignin", "group": "family"} | settings)


def fitted(model, data, folder, **settings):
    fitter = trainer(folder, **{"max_epochs": 2, "enable_checkpointing": False} | settings)
    fitter.fit(model, data)
    return fitter


def test_the_three_sets_of_rows_share_no_family(table):
    data = lignin(table, test_fold=3)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    families = [set(table["family"].iloc[loader.dataset.rows]) for loader in loaders]
    assert all(families)
    assert sum(map(len, families)) == len(set.union(*families)) == 15


@pytest.mark.parametrize("kind", [PLS, MLP])
def test_only_the_training_rows_are_learnt_from(kind, table, tmp_path):
    changed, others = (
        table.copy(),
        np.setdiff1d(range(len(table)), lignin(table).train_dataloader().dataset.rows),
    )
    changed.iloc[others, changed.columns.str.match(r"lignin|\d")] *= 1.03
    states = []
    for version in (table, changed):
        seed_everything(0, verbose=False)
        fitted(model := kind(), lignin(version), tmp_path)
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=1e-5, atol=1e-6)


def test_plain_dataloaders_give_scikit_learns_pls_and_solve_it_once(table, tmp_path, monkeypatch):
    x, y = torch.tensor(table.filter(regex=r"^\d").to_numpy()), torch.tensor(table["lignin"].to_numpy())
    model, solved = PLS(components=4), []
    monkeypatch.setattr(
        model.torch_model, "solve", lambda pack: solved.append(PLS.torch_class.solve(model.torch_model, pack))
    )
    fitted(
        model, DataLoader(TensorDataset(x[:80], y[:80]), batch_size=7, shuffle=True), tmp_path, min_epochs=2
    )
    expected = PLSRegression(4).fit(x[:80].numpy(), y[:80].numpy()).predict(x[80:].numpy())
    np.testing.assert_allclose(model(x[80:])[:, 0], expected, rtol=1e-8)
    assert len(solved) == 1


def test_lda_on_numbers_is_the_expected_mean_of_a_quintile(table, tmp_path):
    x, y = table.filter(regex=r"^\d").to_numpy()[:, ::8], table["lignin"]
    fitted(model := LDA(shrinkage=0), DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y))), tmp_path)
    quintile = pd.qcut(y, 5, labels=False)
    scores = LinearDiscriminantAnalysis("lsqr").fit(x, quintile).decision_function(x)
    scores *= (len(x) - 5) / len(x)  # it divides the covariance by n; the priors are equal
    expected = softmax(scores, 1) @ y.groupby(quintile).mean()
    np.testing.assert_allclose(model(x)[:, 0], expected, rtol=1e-6)


def test_rank_head_on_classes_is_a_ridge_classifier_without_its_pair_loss(table, tmp_path):
    data, model = lignin(table, target="grade"), RankHead(Preprocess(scale=False), eta=0, alpha=0.01)
    fitted(model, data, tmp_path)
    rows, spectra = data.train_dataloader().dataset.rows, table.filter(regex=r"^\d")
    reference = RidgeClassifier(0.01).fit(spectra.iloc[rows], table["grade"].iloc[rows])
    log_odds = model(spectra).log().diff()[:, 0]
    np.testing.assert_allclose(log_odds / model.sharpness, reference.decision_function(spectra), atol=1e-6)


def test_a_loader_that_samples_some_rows_teaches_those_alone(table, tmp_path):
    rows, first, second = lignin(table).train_dataloader().dataset, PLS(components=3), PLS(components=3)
    fitted(first, DataLoader(rows, batch_size=8, sampler=range(30)), tmp_path)
    fitted(second, DataLoader(TensorDataset(*rows[:30]), batch_size=8), tmp_path)
    torch.testing.assert_close(first(rows.tensors[0]), second(rows.tensors[0]))


def test_scores_skip_gaps_and_do_not_depend_on_the_unit(table, tmp_path):
    gappy = table.assign(lignin=table["lignin"].mask(table.index % 3 == 0) * 1e-6)
    data, model = lignin(gappy, target=["lignin", "cellulose"], batch_size=5), PLS(components=3)
    (scores,) = fitted(model, data, tmp_path).test(model, data, verbose=False)
    spectra, observed = data.test_dataloader().dataset.tensors
    for column, target in enumerate(["lignin", "cellulose"]):
        known = ~observed[:, column].isnan()
        expected = r2_score(observed[known, column].double(), model(spectra.double())[known, column])
        assert scores[f"test_r2/{target}"] == pytest.approx(expected, abs=1e-5)
    assert scores["test_r2"] == pytest.approx((scores["test_r2/lignin"] + scores["test_r2/cellulose"]) / 2)


def test_a_class_that_was_never_learnt_counts_as_wrong(table, tmp_path):
    spectra, codes = lignin(table, target="grade").train_dataloader().dataset.tensors
    fitter = fitted(model := PLS(), DataLoader(TensorDataset(spectra, codes), batch_size=32), tmp_path)
    strangers = DataLoader(TensorDataset(spectra, torch.full_like(codes, 2)), batch_size=32)
    assert fitter.test(model, strangers, verbose=False)[0]["test_accuracy"] == 0


class StatefulLoader(DataLoader):
    place = 0

    def __iter__(self):
        for batch in list(DataLoader(self.dataset, self.batch_size))[self.place :]:
            self.place += 1
            yield batch
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("settings", [{}, {"scheduler": "cosine", "scheduler_interval": "step"}])
def test_a_fit_resumed_within_an_epoch_goes_on_at_the_loaders_place(settings, table, tmp_path):
    rows = lignin(table).train_dataloader().dataset
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    unbroken, resumed = MLP(**settings), MLP(**settings)
    trainer(tmp_path, max_epochs=2, callbacks=[saver]).fit(unbroken, StatefulLoader(rows, 16))
    trainer(tmp_path, max_epochs=2).fit(resumed, StatefulLoader(rows, 16), ckpt_path=tmp_path / "step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_resumed_fit_ends_where_an_unbroken_one_does(table, tmp_path):
    loader = DataLoader(lignin(table).train_dataloader().dataset, batch_size=16)
    seed_everything(1, verbose=False)
    fitted(unbroken := MLP(lr=0.01), loader, tmp_path, max_epochs=4)
    seed_everything(1, verbose=False)
    fitted(MLP(lr=0.01), loader, tmp_path).save_checkpoint(tmp_path / "half.ckpt")
    trainer(tmp_path, max_epochs=4).fit(resumed := MLP(lr=0.01), loader, ckpt_path=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [MLP, PLS])
def test_a_logger_gets_hyperparameters_scores_and_learning_rates(kind, table, tmp_path):
    logger, model = CSVLogger(tmp_path), kind(preprocess=Preprocess(scatter="snv"))
    fitted(model, lignin(table), tmp_path, logger=logger, callbacks=[LearningRateMonitor("epoch")])
    settings = yaml.safe_load((tmp_path / logger.log_dir / "hparams.yaml").read_text())
    logged = pd.read_csv(tmp_path / logger.log_dir / "metrics.csv")
    assert settings["preprocess"]["scatter"] == "snv"
    assert logged["val_r2"].notna().any()
    if kind is MLP:
        assert (settings["lr"], logged.filter(like="lr-").max().item()) == ("auto", 0.003)


def test_the_trainer_clips_and_accumulates_a_networks_gradients(table, tmp_path):
    model, data = MLP(optimizer="sgd", lr=1.0, ensemble=1), lignin(table, batch_size=40)
    fitter = fitted(model, data, tmp_path, max_epochs=1, gradient_clip_val=0.01, accumulate_grad_batches=2)
    assert (len(data.train_dataloader()), fitter.global_step) == (2, 1)
    head = torch.cat([model.weights.head_weight.flatten(), model.weights.head_bias.flatten()])
    assert head.norm().item() == pytest.approx(0.01, rel=1e-3)  # it starts at zero


def test_the_learning_rate_finder_runs(table, tmp_path):
    finder = Tuner(trainer(tmp_path)).lr_find(MLP(), lignin(table), num_training=6, update_attr=False)
    assert np.isfinite(finder.results["loss"]).all()


def test_a_checkpoint_rebuilds_preprocessing_and_head(table, tmp_path):
    preprocess = Preprocess(keep=[[1100, 2000]], scatter="msc", components=6)
    model, data = MLP([5], preprocess=preprocess, head=LowRankHead(eta=2), ensemble=2), lignin(table)
    fitted(model, data, tmp_path).save_checkpoint(path := tmp_path / "model.ckpt")
    loaded, spectra = MLP.load_from_checkpoint(path, weights_only=True), table.filter(regex=r"^\d")
    assert torch.equal(loaded.eval()(spectra), model.eval()(spectra))
    assert (loaded.hparams, loaded.head.eta) == (model.hparams, 2)


def test_a_checkpoint_asks_again_for_the_users_code_where_it_is_needed(table, tmp_path):
    model, data, spectra = OwnModule(nn.Linear, loss=nn.L1Loss()), lignin(table), table.filter(regex=r"^\d")
    fitted(model, data, tmp_path).save_checkpoint(path := tmp_path / "model.ckpt")
    with pytest.raises(InputError, match=r"module=\.\.\."):
        OwnModule.load_from_checkpoint(path, weights_only=True)
    loaded = OwnModule.load_from_checkpoint(path, weights_only=True, module=nn.Linear)
    assert torch.equal(loaded.eval()(spectra), model.eval()(spectra))
    with pytest.raises(InputError, match=r"L1Loss.*loss=\.\.\."):
        fitted(loaded, data, tmp_path)


class Shrunk(OneByOne):
    def __init__(self, share):
        super().__init__()
        self.share = share

    def learn(self, train):
        return {"mean": train.y.mean(0)}

    def answer(self, state, x):
        return self.share * state["mean"].expand(len(x), -1)


def test_a_users_closed_form_is_a_lightning_module_too(table, tmp_path):
    data = lignin(table, test_fold=None, validate=False)
    fitted(Shrunk(0.5), data, tmp_path).save_checkpoint(path := tmp_path / "model.ckpt")
    predicted = Shrunk.load_from_checkpoint(path)(table.filter(regex=r"^\d"))
    np.testing.assert_allclose(predicted, table["lignin"].mean() / 2)


class OneLayer(MLP.torch_class):
    def __init__(self, width=4, **settings):
        super().__init__(hidden=[width], activation="relu", **settings)


def test_a_users_torch_class_with_its_own_constructor_loads_from_a_checkpoint(table, tmp_path):
    kind = type("Mine", (MLP,), {"torch_class": OneLayer})
    model, data = kind(width=5, ensemble=2), lignin(table)
    fitted(model, data, tmp_path).save_checkpoint(tmp_path / "mine.ckpt")
    spectra = data.test_dataloader().dataset.tensors[0]
    torch.testing.assert_close(kind.load_from_checkpoint(tmp_path / "mine.ckpt")(spectra), model(spectra))
    inheriting = type("Mine", (MLP,), {"torch_class": type("Same", (MLP.torch_class,), {})})
    assert inheriting().hparams == MLP().hparams


def test_mistakes_are_named(table, tmp_path):
    with pytest.raises(InputError, match="not been fitted"):
        PLS()(torch.zeros(2, 48))
    with pytest.raises(InputError, match="needs a datamodule"):
        fitted(PLS(), None, tmp_path)
    with pytest.raises(InputError, match="test_fold"):
        lignin(table, test_fold=5).test_dataloader()
    with pytest.raises(InputError, match="a data module for each"):
        lignin(table, target=["lignin", "grade"]).train_dataloader()
    plain = DataLoader(TensorDataset(*lignin(table).train_dataloader().dataset.tensors))
    with pytest.raises(InputError, match="need wavelengths"):
        fitted(PLS(Preprocess(drop=[1400, 1500])), plain, tmp_path)
    fitter = fitted(model := PLS(), lignin(table), tmp_path)
    with pytest.raises(InputError, match=r"\(rows, 48\), not \(2, 47\)"):
        model(torch.zeros(2, 47))
    with pytest.raises(InputError, match="fitted on 'lignin', but the data have 'cellulose'"):
        fitter.test(model, lignin(table, target="cellulose"))


def test_a_closed_form_takes_a_trainer_that_is_set_up_for_networks(table, tmp_path):
    fitter = trainer(tmp_path, max_epochs=3, gradient_clip_val=0.5, accumulate_grad_batches=2)
    fitter.fit(PLS(), datamodule=lignin(table))
    assert (fitter.current_epoch, fitter.global_step) == (1, 1)


class Convolving(nn.Module):
    def __init__(self, bands, outputs):
        super().__init__()
        self.filters = nn.Conv1d(1, 2, 5, padding=2)
        self.rest = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(2 * bands, outputs))
        self.register_buffer("offset", torch.randn(bands), persistent=False)

    def forward(self, x):
        return self.rest(self.filters((x + self.offset)[:, None]).relu())


def test_a_users_module_is_an_ordinary_submodule(table, tmp_path):
    model, spectra = OwnModule(Convolving, ensemble=2), table.filter(regex=r"^\d")
    fitted(model, lignin(table), tmp_path).save_checkpoint(path := tmp_path / "model.ckpt")
    instances = [module for module in model.modules() if isinstance(module, Convolving)]
    assert len(instances) == 2 and "network_1.filters.weight" in model.state_dict()
    assert {id(weight) for weight in model.parameters()} == {
        id(w) for one in instances for w in one.parameters()
    }
    assert ModelSummary(model).layer_types.count("Convolving") == 2
    loaded = OwnModule.load_from_checkpoint(path, module=Convolving)
    assert torch.equal(
        loaded(spectra), model(spectra)
    )  # without dropout, although neither is in evaluation mode
    with torch.no_grad():
        instances[0].rest[2].bias.add_(1)
    assert (model(spectra) > loaded(spectra)).all()


def test_each_instance_of_a_users_module_is_clipped_by_itself(table, tmp_path):
    def trained(lr):
        seed_everything(0, verbose=False)
        model = OwnModule(nn.Linear, optimizer="sgd", lr=lr, ensemble=2)
        fitted(model, lignin(table), tmp_path, max_steps=1, gradient_clip_val=0.01)
        return torch.stack(
            [parameters_to_vector(one.parameters()) for one in (model.network_0, model.network_1)]
        )

    assert (trained(1.0) - trained(0.0)).norm(dim=1).tolist() == pytest.approx([0.01, 0.01], rel=1e-3)


def test_a_users_convolutions_train_in_mixed_precision(table, tmp_path):
    data, losses = lignin(table), []
    for precision in ("32-true", "bf16-mixed"):
        seed_everything(0, verbose=False)
        fitter = fitted(OwnModule(Convolving, ensemble=1), data, tmp_path, precision=precision)
        losses.append(fitter.callback_metrics["val_loss"].item())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.2)


@pytest.mark.filterwarnings("ignore:You're using the WeightAveraging")
@pytest.mark.parametrize("make", [MLP, partial(OwnModule, Convolving)])
def test_weight_averaging_leaves_the_mean_of_each_steps_weights(make, table, tmp_path):
    model, steps = make(), []
    note = LambdaCallback(
        on_train_batch_end=lambda *_: steps.append(parameters_to_vector(model.parameters()))
    )
    fitted(model, lignin(table), tmp_path, callbacks=[note, WeightAveraging()])
    assert not torch.allclose(steps[0], steps[-1])
    torch.testing.assert_close(parameters_to_vector(model.parameters()), torch.stack(steps).mean(0))


def test_what_cannot_work_in_a_trainer_is_refused_in_words(table, tmp_path):
    with pytest.raises(InputError, match="Use 'bf16-mixed'"):
        fitted(MLP(), lignin(table), tmp_path, precision="bf16-true")
    with pytest.raises(InputError, match="no training steps"), warnings.catch_warnings(action="ignore"):
        fitted(PLS(), lignin(table), tmp_path, callbacks=[WeightAveraging()])
    with pytest.raises(InputError, match="Use WeightAveraging"):
        fitted(MLP(), lignin(table), tmp_path, callbacks=[StochasticWeightAveraging(0.01)])
    with pytest.raises(InputError, match="not a Linear that is already made"):
        OwnModule(nn.Linear(48, 1))
    with pytest.raises(TypeError, match=r"make_body would have no effect.*MLPModel"):
        type("Mine", (MLP,), {"make_body": None})
    with pytest.raises(TypeError, match="make_body would have no effect"):
        type("Mine", (type("Mixin", (), {"make_body": None}), MLP), {})
    with pytest.raises(InputError, match="BatchSizeFinder has no training steps"):
        Tuner(trainer(tmp_path)).scale_batch_size(PLS(), datamodule=lignin(table))
    with pytest.raises(InputError, match="can be read only once"):
        trainer(tmp_path, max_epochs=2).fit(MLP(), (batch for batch in lignin(table).train_dataloader()))


def test_hyperparameters_hold_only_what_takes_effect():
    assert not {"steps", "batch_size", "patience"} & MLP(steps=5, patience=3).hparams.keys()
    assert not {"activation", "dropout"} & OwnModule().hparams.keys()
    assert (MLP().hparams["ensemble"], models.Conv1D().hparams["ensemble"]) == (3, 2)
    assert models.MLPBlend(steps=5).hparams["steps"] == 5


def test_a_scheduler_may_step_by_batch(table, tmp_path):
    rates, data = [], lignin(table)
    note = LambdaCallback(
        on_train_batch_start=lambda run, *_: rates.append(run.optimizers[0].param_groups[0]["lr"])
    )
    fitted(MLP(lr=0.02, scheduler="cosine", scheduler_interval="step"), data, tmp_path, callbacks=[note])
    steps = 2 * len(data.train_dataloader())
    np.testing.assert_allclose(rates, 0.01 * (1 + np.cos(np.pi * np.arange(steps) / steps)), rtol=1e-6)
    spec = ModelSpec(
        {"_target_": "hsinet.models.mlp.MLP", "scheduler_interval": "step"},
        {"_target_": f"{Preprocess.__module__}.Preprocess"},
    )
    with pytest.raises(InputError, match="only in your own Trainer"):
        spec.build(data.study.tasks[0].task)


def test_a_setting_that_is_changed_on_the_module_takes_effect(table, tmp_path):
    model = MLP()
    model.lr = 0.05  # as the learning-rate finder does
    assert fitted(model, lignin(table), tmp_path).optimizers[0].param_groups[0]["lr"] == 0.05
