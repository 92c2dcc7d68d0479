import json

import numpy as np
import pandas as pd
import pytest

import hsinet

pytestmark = pytest.mark.usefixtures("without_pictures")

QUICK = ["model.ridge_blend=false", "trainer.max_epochs=3", "model.hidden=[4]"]


def test_each_model_predicts_as_train_does_and_is_saved(cli, trial_table, tmp_path):
    trial_table.to_csv("trial.csv", index=False)
    done = cli(
        "benchmark",
        "trial.csv",
        "--target",
        "lignin",
        "--group",
        "family",
        "--model",
        "mlp",
        *QUICK,
        "benchmark.inputs=null",
        "--out",
        "run",
    )
    assert done.status == 0, done.err
    assert "pls comes first" in done.out
    assert "clearly ahead of mlp" in done.out
    held, board = pd.read_csv("run/predictions.csv"), pd.read_csv("run/leaderboard.csv", index_col="model")
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())["models"]
    for name, folder, overrides in (("pls", "run", []), ("mlp", "run/models/mlp", QUICK)):
        alone = hsinet.train(trial_table, "lignin", group="family", overrides=[f"model={name}", *overrides])
        own = held[held["model"] == name]
        assert list(own["fold"]) == list(alone.predictions["fold"])
        np.testing.assert_allclose(own["predicted"], alone.predictions["predicted"])
        np.testing.assert_allclose(
            hsinet.load(folder).predict(trial_table)["lignin"], alone.model.predict(trial_table)["lignin"]
        )
        assert board.loc[name, "score"] == pytest.approx(metrics[name]["lignin"]["rmse"])
    assert (
        (board["lower"] < board["score"]) & (board["score"] < board["upper"]) & (board["seconds"] > 0)
    ).all()
    assert board.loc["mlp", "parameters"] == 3 * (2 * 40 * 4 + 4 + 4 + 1)  # three seeds, two views


def test_a_difference_within_noise_is_called_so(trial_table):
    overrides = ["model=pls,kernel_ridge", "split.folds=3"]
    run = hsinet.benchmark(trial_table, "lignin", group="batch", overrides=overrides)
    assert "is within noise" in run.answer()[0]
    assert "With so few groups" in run.page().html()


def test_models_that_diverge_or_do_not_suit_are_left_out_with_a_note(trial_table):
    run = hsinet.benchmark(
        trial_table, "lignin", overrides=["benchmark.models=[lda,mlp]", "model.lr=1e30", *QUICK]
    )
    assert list(run.leaderboard["model"]) == ["pls"]
    assert [note.split()[:2] for note in run.notes[-2:]] == [["lda", "is"], ["mlp", "failed:"]]


def test_the_eucalyptus_protocol_tunes_both_networks_against_pls(trial_table):
    overrides = ["experiment=eucalyptus", "trainer.max_epochs=1", "split.repeats=2", "model.batch_size=20"]
    run = hsinet.benchmark(trial_table, "grade", group="none", overrides=overrides)
    assert run.trials["model"].value_counts().to_dict() == {"mlp": 12, "conv1d": 12}
    assert run.predictions.groupby("model").size().to_dict() == {"mlp": 24, "conv1d": 24, "pls": 24}
    board = run.leaderboard.set_index("model")
    for name, scores in run.metrics["models"].items():
        assert (
            board.loc[name, "lower"] <= scores["grade"]["accuracy"] == pytest.approx(board.loc[name, "score"])
        )


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("mpl", [], "There is no model 'mpl'"),
        ("lda", [], "predicts classes"),
        ("kernel_ridge", ["model.hidden=[4]"], "no setting 'model.hidden'"),
        (None, ["benchmark.models=[mlp]", "model.lr=-1"], "model.lr must be"),
    ],
)
def test_a_mistake_is_named(trial_table, model, overrides, message):
    with pytest.raises(hsinet.InputError, match=message):
        hsinet.benchmark(trial_table, "lignin", model=model, overrides=overrides)
