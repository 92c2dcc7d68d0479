"""The GPU's path, on the stand-in. Each test starts a process, since the stand-in changes torch for good."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hsinet

CHECKOUT = Path(__file__).parents[2]


def run_module(*words):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, words)], cwd=CHECKOUT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_tests_on_the_card_pass():
    run_module("pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", "tests/gpu/on_card")


@pytest.mark.parametrize("model", ["auto", "mlp", "conv1d"])
def test_train_with_default_settings_runs_on_the_card_and_agrees_with_the_cpu(model, shared, tmp_path):
    table = shared / "data/tables/ely_crops_leaf/data.csv.gz"
    # mlp shows that a whole budget of steps agrees, so conv1d needs only a short one.
    overrides = {"auto": [], "mlp": ["model=mlp"], "conv1d": ["model=conv1d", "model.steps=50"]}[model]
    out = tmp_path / "run"
    flags = ["--target", "nitrogen", "--group", "species", "--out", out]
    done = run_module("tests.gpu.stand_in", "train", table, *flags, *overrides)

    record = json.loads(done.stderr.splitlines()[-1])
    assert json.loads((out / "provenance.json").read_text())["device"] == "card"
    assert record["operations"][0] > 1000 and record["threads"] == 1
    if model != "auto":  # which has no network
        assert record["captures"] == 1 and record["replays"] > 10

    on_cpu = hsinet.train(
        table, "nitrogen", group="species", overrides=[*overrides, "trainer.accelerator=cpu"]
    )
    tolerance = 1e-3 * on_cpu.predictions["observed"].std()
    held_out = pd.read_csv(out / "predictions.csv")
    np.testing.assert_allclose(held_out["predicted"], on_cpu.predictions["predicted"], atol=tolerance)
    refitted = hsinet.load(out).predict(table)
    np.testing.assert_allclose(refitted["nitrogen"], on_cpu.model.predict(table)["nitrogen"], atol=tolerance)
