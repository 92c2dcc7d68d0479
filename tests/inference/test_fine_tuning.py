"""model.init_from and model.freeze."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

import hsinet
from hsinet import InputError
from hsinet.config.compose import compose_settings
from hsinet.datamodules import TableDataModule
from hsinet.inference.saving import serialise_predictor
from hsinet.models import MLP
from hsinet.simulation.trial import simulate_trial
from hsinet.tuning.journal import canonical_config

pytestmark = pytest.mark.usefixtures("without_pictures")

QUICK = ["model=mlp", "model.hidden=[8,6]", "model.ensemble=2", "model.steps=50"]
STORED = Path(__file__).parents[1] / "stored" / "0.1"
TABLE = simulate_trial(families=16, trees=4, bands=60, tissues=(), seed=2).table
OLD, NEW = TABLE[:40], TABLE[40:]
BANDS = hsinet.read_table(TABLE).bands.headers


def train(table, *overrides, target="lignin", group="family", save=None, **flags):
    folds = [] if "test" in flags else ["split.folds=2"]
    run = hsinet.train(table, target, group=group, overrides=[*QUICK, *folds, *overrides], **flags)
    if save:
        serialise_predictor(run.model).write(save)
    return run


def weights(model):
    return model.parts[0].model.named_weights()


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "Kernholz (2024), 'Ä' ${x}"
    train(OLD, save=folder)
    return folder


def test_it_starts_as_the_saved_network_and_loads_without_it(first, tmp_path):
    expected = hsinet.load(first).predict(NEW)["lignin"]
    copy = shutil.copytree(first, tmp_path / "copy")
    run = train(NEW, f"model.init_from={copy}", "model.lr=0", "model.ensemble=4", save=tmp_path / "second")
    np.testing.assert_allclose(run.predictions["predicted"], expected, atol=1e-4)
    shutil.rmtree(copy)
    np.testing.assert_allclose(hsinet.load(tmp_path / "second").predict(NEW)["lignin"], expected, atol=1e-4)


@pytest.mark.parametrize("freeze", ["false", "true"])
@pytest.mark.parametrize(("factor", "shift"), [(1, 50), (0.1, 0), (10, 0)])
def test_it_follows_a_trait_whose_mean_or_scale_has_moved(first, freeze, factor, shift):
    def errors(table):
        rows = train(table, f"model.init_from={first}", f"model.freeze={freeze}").predictions
        return np.sqrt(np.mean((rows["predicted"] - rows["observed"]) ** 2))

    assert errors(NEW.assign(lignin=factor * NEW["lignin"] + shift)) < 1.2 * factor * errors(NEW)


def test_held_out_values_do_not_move_the_start(first):
    table = NEW.assign(lignin=NEW["lignin"] + 50, held=(NEW.index >= 56).astype(int))
    changed = table.assign(lignin=table["lignin"] + 40 * table["held"])
    one, other = (train(rows, f"model.init_from={first}", test="held=1") for rows in (table, changed))
    np.testing.assert_array_equal(one.predictions["predicted"], other.predictions["predicted"])


def test_a_users_trainer_starts_from_it_too(first):
    model = MLP(hidden=[8, 6], init_from=first, freeze=True, lr=0)
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, datamodule=TableDataModule(NEW, target="lignin", group="family", test_fold=0))
    assert [name for name, weight in model.torch_model.named_parameters() if weight.requires_grad] == [
        "weights.head_weight",
        "weights.head_bias",
    ]
    saved = weights(hsinet.load(first))["dense1_weight"]
    assert torch.equal(model.named_weights()["dense1_weight"][:2], saved)


def test_other_wavelengths_give_nearly_the_saved_answers(first, tmp_path):
    expected = hsinet.load(first).predict(NEW)["lignin"]
    nm, spectra = hsinet.read_table(NEW).bands.wavelengths, NEW[BANDS].to_numpy()
    grid = np.linspace(nm[1], nm[-2], 171)
    other = NEW.drop(columns=BANDS).copy()
    other = other.join(type(other)([np.interp(grid, nm, row) for row in spectra], NEW.index, grid.round(2)))
    train(other, f"model.init_from={first}", "model.lr=0", save=tmp_path / "second")
    model = hsinet.load(tmp_path / "second")
    assert len(model.to_torch().bands) == 171
    assert np.std(model.predict(other)["lignin"] - expected) < 0.3 * expected.std()


@pytest.mark.parametrize(("freeze", "kept"), [("false", 0), ("1", 2), ("true", 4)])
def test_frozen_layers_stay_for_other_targets(first, freeze, kept):
    table = NEW.assign(grade=np.resize(["a", "b", "c"], len(NEW)))
    new = weights(train(table, f"model.init_from={first}", f"model.freeze={freeze}", target="grade").model)
    old = weights(hsinet.load(first))
    same = [name for name in old if torch.equal(old[name], new[name])]
    assert sorted(same) == ["dense0_bias", "dense0_weight", "dense1_bias", "dense1_weight"][:kept]


def test_a_users_frozen_batch_norm_keeps_its_statistics(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/normed.yaml").write_text(
        "defaults: [/training/module, _self_]\nname: normed\nmodule:\n  _target_: tuned_nets.Normed\n"
    )
    (tmp_path / "tuned_nets.py").write_text(
        "from torch import nn\n"
        "class Normed(nn.Module):\n"
        "    def __init__(self, bands, outputs):\n"
        "        super().__init__()\n"
        "        self.last, self.first = nn.Linear(4, outputs), nn.Sequential(nn.Linear(bands, 4), nn.BatchNorm1d(4))\n"
        "    def forward(self, x):\n"
        "        return self.last(self.first(x))\n"
    )
    common = {"group": "family", "config_dir": tmp_path}
    lines = ["model=normed", "model.steps=10", "split.folds=2"]
    old = hsinet.train(OLD, "lignin", overrides=lines, **common).model
    serialise_predictor(old).write(tmp_path / "first")
    lines += [f"model.init_from={tmp_path / 'first'}", "model.freeze=true"]
    new = hsinet.train(NEW, ["lignin", "cellulose"], overrides=lines, **common).model
    before, after = (model.to_torch().networks[0] for model in (old, new))
    torch.testing.assert_close(after.first.state_dict(), before.first.state_dict(), rtol=0, atol=0)
    assert after.last.out_features == 2
    torch.testing.assert_close(new.parts[0].model.body.module.state_dict(), after.state_dict())


def test_nothing_that_an_earlier_run_learnt_from_is_held_out(first, tmp_path):
    start, seen = f"model.init_from={first}", OLD["family"].iloc[0]
    relatives = NEW.assign(family=NEW["family"].replace(NEW["family"].iloc[0], seen))
    with pytest.raises(InputError, match=f"trained on the groups '?{seen}"):
        train(relatives, start)
    with pytest.raises(InputError, match="40 of the samples"):  # the same spectra
        train(OLD.drop(columns=["id", "family"]), start, target="cellulose", group="none")
    with pytest.raises(InputError, match="40 of the samples"):  # the same assays
        train(OLD.assign(**{band: OLD[band] * 1.05 for band in BANDS}), start, group="none")
    train(TABLE.assign(new=TABLE.index // 56), start, test="new=1")
    train(NEW, start, save=tmp_path / "second")
    with pytest.raises(InputError, match="trained on the groups"):
        train(OLD, f"model.init_from={tmp_path / 'second'}")


@pytest.mark.parametrize(
    ("table", "line", "message"),
    [
        (NEW, "model.hidden=[4]", r"Add 'model.hidden=\[8,6\]'"),
        (NEW, "preprocess.derivative=2", "Add 'preprocess.derivative=1'"),
        (NEW, "model.freeze=3", "has 2 before it"),
        (NEW.drop(columns=BANDS[20:]), "seed=0", "less than half"),
        (NEW.assign(**{band: NEW[band] * 100 for band in BANDS}), "seed=0", "percent"),
    ],
)
def test_a_start_that_does_not_suit_is_refused(first, table, line, message):
    with pytest.raises(InputError, match=message):
        train(table, f"model.init_from={first}", line)


def test_only_a_recorded_network_is_a_start(tmp_path):
    for run, message in [
        (STORED / "pls", "needs a network"),
        (STORED / "mlp", "0.1"),
        (tmp_path, "no saved model"),
    ]:
        with pytest.raises(InputError, match=message):
            train(NEW, f"model.init_from={run}")
    with pytest.raises(InputError, match=r"Add model\.init_from"):
        train(NEW, "model.freeze=true")


def test_a_sweep_tries_starts_and_knows_them_by_content(first, tmp_path):
    def key(run):
        return canonical_config(compose_settings("train", ["model=mlp", f"model.init_from={run}"])["model"])

    copy = shutil.copytree(first, tmp_path / "copy")
    assert key(copy) == key(first)
    lines = [*QUICK, "split.folds=2", "split.inner_folds=2", f"model.init_from=null,{copy}"]
    swept = hsinet.sweep(NEW, "lignin", group="family", overrides=lines)
    assert swept.trials["model.init_from"].nunique(dropna=False) == 2
    shutil.rmtree(copy)
    train(OLD, "seed=1", save=copy)
    assert key(copy) != key(first)
