"""What must hold for each file in configs/model."""

from functools import cache
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch

import hsinet
from hsinet.config.compose import compose_settings
from hsinet.inference.saving import serialise_predictor

MODELS = sorted(
    each.name.removesuffix(".yaml") for each in files("hsinet.configs").joinpath("model").iterdir()
)
JOBS = [
    (model, target)
    for model in MODELS
    for target in (["lignin", "cellulose"], ["grade"])
    if not (model == "lda" if len(target) == 2 else "rank" in model)
]


@cache
def small(model):
    """The overrides that make a model quick."""
    given = compose_settings("train", [f"model={model}"])["model"]
    overrides = ["model.trees=20" if "trees" in given else "split.inner_folds=3"]
    overrides += ["model.steps=6", "model.ranges=2"] * (model == "mlp_blend")
    return overrides + [f"trainer.max_epochs={2 if 'module' in given else 6}"] * ("lr" in given)


def train(table, model, target, *more, **flags):
    overrides = [f"model={model}", "outliers=keep", *small(model), *more]
    return hsinet.train(table, target, group="family", fold="batch", overrides=overrides, **flags)


@pytest.fixture(scope="module", params=JOBS, ids=lambda job: f"{job[0]}-{job[1][0]}")
def job(request, trial_table):
    """A model, its targets, and its run."""
    with torch.device("meta"):  # where a tensor lands that does not follow the data
        run = train(trial_table, *request.param)
        return *request.param, run, run.model.predict(trial_table)


def test_a_held_out_folds_targets_do_not_reach_its_predictions(trial_table, job):
    model, target, run, _ = job
    changed, held = trial_table.copy(), trial_table["batch"] == 1
    changed.loc[held, ["lignin", "cellulose"]] *= np.random.default_rng(0).normal(size=(held.sum(), 2)) * 50
    changed.loc[held, "grade"] = "top"
    before, after = (
        each.predictions.drop(columns="observed") for each in (run, train(changed, model, target))
    )
    pd.testing.assert_frame_equal(before.query("fold == 1"), after.query("fold == 1"), check_exact=True)
    assert not before.query("fold == 0").equals(after.query("fold == 0"))


def test_a_saved_model_predicts_as_in_memory_and_no_tensor_is_on_the_default_device(
    trial_table, job, tmp_path
):
    model, target, run, in_memory = job
    serialise_predictor(run.model).write(tmp_path / "model")
    pd.testing.assert_frame_equal(hsinet.load(tmp_path).predict(trial_table), in_memory, check_exact=True)
    apart = train(trial_table, model, target, "trainer.pack_gigabytes=0")  # one member to a pack
    pd.testing.assert_frame_equal(apart.predictions, run.predictions, rtol=1e-5, atol=1e-5)
    pd.testing.assert_frame_equal(apart.model.predict(trial_table), in_memory, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("model", ["auto", "mlp", "random_forest"])
def test_the_same_seed_gives_the_same_files(trial_table, model, tmp_path):
    def files_of(name):
        train(trial_table, model, ["lignin"], "seed=1", out=tmp_path / name)
        found = filter(
            lambda file: file.is_file() and file.name != "provenance.json", (tmp_path / name).rglob("*")
        )
        return {file.name: file.read_bytes() for file in found}

    assert files_of("first") == files_of("again")


def test_another_seed_gives_other_networks(trial_table):
    first, second = (train(trial_table, "mlp", ["lignin"], f"seed={seed}").predictions for seed in (1, 2))
    assert (first["predicted"] != second["predicted"]).all()
