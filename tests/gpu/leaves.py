"""Training on the public table of crop leaves, on the simulated GPU and on the CPU."""

import json

import numpy as np
import pandas as pd

import hsinet

TABLE = "data/tables/ely_crops_leaf/data.csv.gz"


def train_arguments(shared, out):
    """Return the arguments of the hsinet command that trains on the leaves and writes the run folder ``out``."""
    return ["train", shared / TABLE, "--target", "nitrogen", "--group", "species", "--out", out]


def assert_run_agrees_with_the_cpu(shared, out, overrides=()):
    """Check that the run in ``out`` used the simulated GPU, and predicts what the same run on the CPU does."""
    assert json.loads((out / "provenance.json").read_text())["device"] == "card"
    table = shared / TABLE
    on_cpu = hsinet.train(
        table, "nitrogen", group="species", overrides=[*overrides, "trainer.accelerator=cpu"]
    )
    tolerance = 1e-3 * on_cpu.predictions["observed"].std()
    held_out = pd.read_csv(out / "predictions.csv")
    np.testing.assert_allclose(held_out["predicted"], on_cpu.predictions["predicted"], atol=tolerance)
    refitted = hsinet.load(out).predict(table)
    np.testing.assert_allclose(refitted["nitrogen"], on_cpu.model.predict(table)["nitrogen"], atol=tolerance)
