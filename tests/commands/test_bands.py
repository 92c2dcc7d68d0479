"""``hsinet bands``, and the search behind it."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

import hsinet
from hsinet.solvers.band_search import Targets, predict_from_bands, search_bands

NM = np.arange(400, 1000, 10)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = 0.5 + 0.01 * rng.normal(size=(90, len(NM))) + 0.03 * rng.normal(size=(90, 1))
    y = 100 * (x[:, 10] - x[:, 40]) + 0.1 * rng.normal(size=90)
    columns = {"y": y, "sign": np.where(y > 0, "up", "down"), "noise": rng.normal(size=90)}
    return pd.DataFrame(x, columns=NM.astype(str)).assign(**columns, family=np.arange(90) // 5)


def standardised(values, train):
    return (values - values[train].mean(0)) / values[train].std(0, ddof=1)


def test_no_single_exchange_improves_a_choice_and_the_fits_equal_scikit_learns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 9)).cumsum(1)
    y = x @ rng.normal(size=(9, 2)) + rng.normal(size=(40, 2))
    train, penalty = rng.random((2, 40)) < 0.8, np.array([0.05, 1e-9])
    targets = [Targets(torch.tensor(y[:, [column]])) for column in range(2)]
    tensors = torch.tensor(train), torch.tensor(penalty)
    chosen = list(search_bands(torch.tensor(x), targets, *tensors, 3, torch.arange(9)[:, None].repeat(1, 2)))[
        -1
    ]
    predicted = predict_from_bands(torch.tensor(x), targets[0], *tensors, chosen)

    for rows, share, columns, found in zip(train, penalty, chosen.tolist(), predicted, strict=True):
        z, t, ridge = standardised(x, rows), standardised(y, rows)[rows], Ridge(share * (rows.sum() - 1))

        def loss(columns, z=z[rows], t=t, ridge=ridge):
            errors = ridge.fit(z[:, columns], t).predict(z[:, columns]) - t
            return np.square(errors).sum() + ridge.alpha * np.square(ridge.coef_).sum()

        for old, new in product(columns, set(range(9)) - set(columns)):
            assert loss(columns) <= loss([new if column == old else column for column in columns])
        expected = ridge.fit(z[rows][:, columns], y[rows, 0]).predict(z[:, columns])
        np.testing.assert_allclose(found[:, 0], expected, atol=1e-8)

    labels = np.digitize(y[:, 0], np.quantile(y[:, 0], [0.3, 0.6]))
    classes = Targets(torch.tensor(np.eye(3)[labels]), classes=True)
    found = predict_from_bands(torch.tensor(x), classes, *tensors, chosen)[1]
    lda = LinearDiscriminantAnalysis(solver="lsqr").fit(x[rows][:, columns], labels[rows])
    np.testing.assert_allclose(found, lda.predict_proba(x[:, columns]), atol=1e-5)


def test_it_finds_the_two_bands_and_a_model_of_them_needs_no_others(cli, table, tmp_path):
    table.to_csv(tmp_path / "table.csv", index=False)
    done = cli("bands", "table.csv", "--target", "y", "--target", "sign", "-n", 3, "--out", "run")
    assert "Use 2 bands: 500 and 800 nm." in done.out.splitlines()[0]
    assert {500, 800} < set(pd.read_csv(tmp_path / "run" / "bands.csv")["wavelength"])
    scores = (
        pd.read_csv(tmp_path / "run" / "scores.csv").query("target == 'y'").set_index(["method", "count"])
    )
    assert scores["rmse"]["chosen", 2] < 0.15 < scores["rmse"]["full", 60] < scores["rmse"]["even", 2]
    keep = done.out.split("'")[1]
    model = hsinet.train(table, "y", model="pls", overrides=[keep]).model
    sensor = table[["500", "800"]].add_suffix(" nm")
    assert np.corrcoef(model.predict(sensor)["y"], table["y"])[0, 1] > 0.99


def test_few_training_rows_in_a_tall_table_all_count(table, monkeypatch):
    monkeypatch.setattr("hsinet.calibration.few_bands._SEARCH_ROWS", 4)
    found = hsinet.bands(table.assign(is_new=table["family"] > 7), "y", 2, test="is_new=True")
    assert NM[found.chosen[-1].fold_columns[0]].tolist() == [500, 800]


def test_it_finds_no_skill_in_noise(table):
    found = hsinet.bands(table, "noise", 4)
    assert found.answer()[0].startswith("Do not choose a sensor's bands")
    assert (found.scores.query("method == 'chosen'")["r2"] < 0.02).all()


def test_held_out_rows_and_other_bands_have_no_say(table):
    def choose(changed):
        found = hsinet.bands(changed, "y", 2, test=["family=0", "family=1"], overrides=["spacing=400"])
        return found.chosen[-1].fold_columns[0], found.chosen[-1].held_out[0].predicted

    columns, predicted = choose(table)
    assert np.ptp(NM[columns]) >= 400
    changed = table.copy()
    changed.loc[:9, "y"] = -table["y"][:10]
    changed.loc[:9, np.delete(NM, columns).astype(str)] *= 1.02
    np.testing.assert_allclose(choose(changed)[1], predicted, atol=1e-9)


@pytest.mark.parametrize(
    ("n", "overrides", "words"),
    [
        (3, ["preprocess=snv"], "only its own bands"),
        (3, ["preprocess.keep=[400,410]"], "only 2"),
        (0, [], "-n"),
    ],
)
def test_what_cannot_be_done_is_refused(table, n, overrides, words):
    with pytest.raises(hsinet.InputError, match=words):
        hsinet.bands(table, "y", n, overrides=overrides)
