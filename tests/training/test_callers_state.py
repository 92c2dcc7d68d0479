"""hsinet works in the calling program's modes and threads, and leaves its global state unchanged."""

import logging
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir, version
from hydra.core.utils import JobRuntime
from torch.utils.data import DataLoader

import hsinet
from hsinet.simulation.trial import simulate_trial

SHORT = ["model=mlp", "trainer.max_epochs=2", "split.folds=2"]


def process_state():
    return (
        torch.get_deterministic_debug_mode(),
        torch.backends.cudnn.benchmark,
        torch.is_anomaly_enabled(),
        torch.get_rng_state().tolist(),
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        logging.getLogger("lightning.pytorch").level,
        DataLoader.__init__,
    )


def test_trainer_settings_end_with_the_call(trial_table):
    before = process_state()
    flags = ["+trainer.deterministic=true", "+trainer.benchmark=true", "+trainer.detect_anomaly=true"]
    hsinet.train(trial_table, "lignin", group="family", overrides=[*SHORT, *flags])
    assert process_state() == before


def test_a_hydra_app_keeps_its_own_state(trial_table, tmp_path):
    (tmp_path / "app.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), job_name="my_app", version_base="1.2"):
        hsinet.train(trial_table, "lignin", group="family", overrides=["model=pls", "seed=4217"])
        assert (str(version.getbase()), JobRuntime().get("name")) == ("1.2", "my_app")
        assert compose("app").answer == 42


def test_fits_on_many_threads_equal_those_on_one(trial_table):
    spectra, lignin = trial_table.filter(regex=r"^\d"), trial_table["lignin"]

    def fit(number):
        overrides = ["trainer.max_epochs=2", f"model.lr=0.0{number % 4 + 1}17"]
        return (
            hsinet.SpectralRegressor("mlp", overrides, random_state=0).fit(spectra, lignin).predict(spectra)
        )

    before, interval = process_state(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with warnings.catch_warnings(), ThreadPoolExecutor(8) as pool:
            together = list(pool.map(fit, range(16)))
    finally:
        sys.setswitchinterval(interval)
    assert process_state() == before
    np.testing.assert_array_equal(together, [fit(number) for number in range(4)] * 4)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("model", [SHORT, ["model=pls"], ["model=rank_head", "model.loss=logistic"]], ids=str)
def test_training_works_with_gradients_switched_off(mode, model, trial_table):
    def outcome():
        run = hsinet.train(trial_table, "lignin", group="family", overrides=model)
        return run.model.predict(trial_table), run.importance

    with mode():
        predicted, importance = outcome()
    expected = outcome()
    assert predicted.equals(expected[0])
    assert importance.equals(expected[1])


def test_select_works_in_inference_mode():
    table = simulate_trial(families=10, trees=4, bands=12).table
    overrides = [
        "split.folds=2",
        "split.repeats=1",
        "split.inner_folds=2",
        "gate.partitions=1",
        "comparators=[]",
    ]

    def ranking():
        return hsinet.select(table, ["heartwood_lignin"], "family", "block", overrides=overrides).ranking

    with torch.inference_mode():
        inside = ranking()
    assert inside.equals(ranking())
