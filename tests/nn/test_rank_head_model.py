import numpy as np
import pytest
from sklearn.linear_model import Ridge

import hsinet
from hsinet.simulation.trial import simulate_trial

TRAITS = ["lignin", "cellulose", "hemicellulose"]


@pytest.fixture
def table():
    table = simulate_trial(bands=40, tissues=()).table
    table.loc[::4, "cellulose"] = np.nan
    return table


def trained(table, *overrides, **flags):
    return hsinet.train(table, TRAITS, group="family", overrides=[*overrides, "split.folds=3"], **flags)


def test_without_a_pair_loss_it_is_ridge_on_each_targets_own_rows(table):
    run = trained(table, "model=rank_head", "model.eta=0", "model.alpha=3")
    x, known = table.iloc[:, 6:], table.cellulose.notna()
    z = (x - x.mean()) / x.std()
    expected = Ridge(3).fit(z[known], table.cellulose[known]).predict(z)
    np.testing.assert_allclose(run.model.predict(table).cellulose, expected)


def test_a_cut_rank_holds_and_the_saved_model_agrees(table, tmp_path):
    run = trained(table, "model=rank_head", "model.loss=logistic", "model.rank=2", out=tmp_path / "run")
    predicted = hsinet.load(tmp_path / "run").predict(table)[TRAITS]
    np.testing.assert_allclose(predicted, run.model.predict(table)[TRAITS])
    assert np.linalg.matrix_rank(predicted - predicted.mean(), tol=1e-6) == 2
    assert run.metrics["models"]["rank_head"]["lignin"]["spearman"] > 0.75


def test_held_out_targets_do_not_reach_their_predictions(table):
    changed = table.assign(lignin=table.lignin.where(table.family != "F01", 0))
    before, after = (
        trained(each, "model=rank_head", "model.loss=logistic", "outliers=keep").predictions
        for each in (table, changed)
    )
    np.testing.assert_allclose(before.predicted[before.group == "F01"], after.predicted[after.group == "F01"])


@pytest.mark.parametrize("model", ["mlp_rank", "conv1d_rank"])
def test_it_trains_end_to_end_on_top_of_a_network(table, model, tmp_path):
    run = trained(table, f"model={model}", "trainer.max_epochs=30", "model.lr=0.01", out=tmp_path / "run")
    assert run.metrics["models"][model]["lignin"]["spearman"] > 0.6
    assert hsinet.load(tmp_path / "run").predict(table).equals(run.model.predict(table))


@pytest.mark.parametrize("model", ["rank_head", "mlp_rank"])
def test_classes_are_refused(table, model):
    with pytest.raises(hsinet.InputError, match="holds classes"):
        hsinet.train(table, "block", group="family", overrides=[f"model={model}"])
