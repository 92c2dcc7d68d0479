"""The commands choose the right device, and no call mixes devices, from the table to the answers."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

import hsinet
from hsinet import InputError, models
from hsinet.datamodules import TableDataModule
from hsinet.simulation.trial import simulate_trial
from tests.gpu.leaves import assert_run_agrees_with_the_cpu, train_arguments

pytestmark = [pytest.mark.filterwarnings("ignore:::lightning"), pytest.mark.usefixtures("without_pictures")]

TABLE = simulate_trial(families=12, trees=4, bands=24, tissues=(), seed=2).table
TABLE["grade"] = np.where(TABLE["lignin"] > TABLE["lignin"].median(), "high", "low")
TRAITS = ["lignin", "cellulose"]
BANDS = [name for name in TABLE if name[0].isdigit()]
TINY_MLP = "model=mlp model.hidden=[2] model.steps=2"


def run(command, line, target="lignin", **flags):
    return command(TABLE, target, group="family", overrides=["split.folds=2", *line.split()], **flags)


COMMANDS = {
    "train": lambda more: run(hsinet.train, f"{TINY_MLP} {more}"),
    "sweep": lambda more: run(hsinet.sweep, f"model=mlp model.hidden=[2],[3] model.steps=2 {more}"),
    "benchmark": lambda more: run(hsinet.benchmark, more, model="pls"),
    "suite": lambda more: run(hsinet.benchmark, more, model="pls", seeds=1),
    "select": lambda more: run(hsinet.select, f"split.repeats=1 {more}", TRAITS),
    "estimator": lambda more: hsinet.SpectralRegressor("pls", more.split()).fit(
        TABLE[BANDS], TABLE["lignin"]
    ),
}


@pytest.mark.parametrize(
    ("target", "line"),
    [
        (TRAITS, "model=auto"),
        ("grade", "model=pls preprocess=emsc"),
        (TRAITS, "model=mlp_rank model.steps=2 model.dropout=0.1"),
        ("grade", "model=conv1d model.steps=2 augment=scatter"),
    ],
    ids=str,
)
def test_train_and_predict(target, line, machine):
    model = run(hsinet.train, line, target).model
    predicted = model.to("card:1").predict(TABLE)
    assert all(card.operations for card in machine.cards)
    pd.testing.assert_frame_equal(predicted, model.predict(TABLE), rtol=1e-4)


# mlp shows that the default number of steps agrees, so conv1d needs only a few.
@pytest.mark.parametrize("overrides", [["model=mlp"], ["model=conv1d", "model.steps=50"]], ids=str)
def test_a_network_with_default_settings_replays_and_agrees_with_the_cpu(
    overrides, cli, machine, shared, tmp_path
):
    done = cli(*train_arguments(shared, tmp_path / "run"), *overrides)
    assert done.status == 0, done.err
    assert machine.cards[0].operations > 1000 and len(machine.threads) == 1
    assert len(machine.captures) == 1 and len(machine.replays) > 10
    assert_run_agrees_with_the_cpu(shared, tmp_path / "run", overrides)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_callers_card_is_used_and_stays_the_current_one(command, machine):
    order = os.environ.get("CUDA_DEVICE_ORDER")
    torch.cuda.set_device(1)
    COMMANDS[command]("")
    assert torch.cuda.current_device() == 1
    assert [bool(card.operations) for card in machine.cards] == [False, True]
    assert os.environ.get("CUDA_DEVICE_ORDER") == order


@pytest.mark.parametrize("command", COMMANDS)
def test_a_card_that_pytorch_has_no_code_for_is_refused_or_else_passed_over(
    command, machine, caplog, monkeypatch
):
    machine.cards[0].capability = (7, 0)
    monkeypatch.setattr(
        torch.cuda, "get_device_name", lambda: f"V100 for {command}"
    )  # no note is given twice
    with pytest.raises(InputError, match=r"accelerator=gpu, but .* no code for this GPU .*capability 7\.0"):
        COMMANDS[command]("trainer.accelerator=gpu")
    COMMANDS[command]("")
    assert caplog.text.count("Running on the CPU") == 1
    assert not any(card.operations for card in machine.cards)


def test_it_is_the_callers_card_that_pytorch_must_have_code_for(machine):
    machine.cards[0].capability = (6, 1)
    torch.cuda.set_device(1)
    run(hsinet.train, "model=pls")
    assert machine.cards[1].operations


def test_predict_follows_the_accelerator(machine):
    trained = run(hsinet.train, "model=kernel_ridge trainer.accelerator=cpu")
    machine.cards[0].capability = (6, 1)
    expected = hsinet.predict(trained, TABLE, overrides=["trainer.accelerator=auto"]).predictions
    torch.cuda.set_device(1)
    predicted = hsinet.predict(trained, TABLE, overrides=["trainer.accelerator=gpu"]).predictions
    assert [bool(card.operations) for card in machine.cards] == [False, True]
    pd.testing.assert_frame_equal(predicted, expected)


@pytest.fixture(scope="module", params=["model=pls", TINY_MLP])
def fitted(request):
    return run(hsinet.train, f"{request.param} trainer.accelerator=cpu").model


def test_a_moved_model_validates_samples_and_becomes_a_torch_module(fitted):
    moved = fitted.to("card:1")
    new = simulate_trial(families=6, trees=4, bands=24, tissues=(), seed=3).table
    new["id"] = "new " + new["id"]
    for command in (
        lambda model: hsinet.validate(model, new).predictions,
        lambda model: hsinet.predict(model, new).predictions,
        lambda model: hsinet.sample(new, 5, model=model).picks,
    ):
        pd.testing.assert_frame_equal(command(moved), command(fitted), rtol=1e-4, atol=1e-3)
    spectra = torch.tensor(new[BANDS].to_numpy())
    answers = moved.to_torch()(spectra.to("card:1")).cpu()
    torch.testing.assert_close(answers, fitted.to_torch()(spectra), rtol=1e-4, atol=0)


@pytest.mark.parametrize("method", ["pds", "slope"])
def test_a_moved_model_is_transferred_and_saved(fitted, method, tmp_path):
    new = TABLE.copy()
    new[BANDS] = 1.05 * TABLE[BANDS] + 0.01
    standards = (new, TABLE) if method == "pds" else (new,)
    expected = hsinet.transfer(fitted, *standards, method=method).model.predict(new)
    hsinet.transfer(fitted.to("card:1"), *standards, method=method, out=tmp_path / "run")
    transferred = hsinet.load(tmp_path / "run")
    pd.testing.assert_frame_equal(transferred.predict(new), expected, rtol=1e-4)
    pd.testing.assert_frame_equal(transferred.to("card").predict(new), expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["MLP", "OwnModule", "PLS"])
def test_a_checkpoint_from_a_card_answers_spectra_wherever_they_lie(name, tmp_path):
    kind = getattr(models, name)
    data = TableDataModule(TABLE, target="lignin", group="family")
    trainer = Trainer(
        max_epochs=1, devices=1, logger=False, enable_progress_bar=False, default_root_dir=tmp_path
    )
    trainer.fit(kind(), datamodule=data)
    loaded = kind.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, "card:0").eval()
    spectra = data.test_dataloader().dataset.tensors[0]
    assert loaded.device == loaded(spectra.to("card")).device == torch.device("card:0")
    assert loaded(spectra).is_cpu
    torch.testing.assert_close(loaded(spectra.numpy()), loaded(spectra))
