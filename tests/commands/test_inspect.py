"""``inspect``: spectra by group, their components, and the odd scans by name."""

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA

import hsinet
from tests.commands.test_predict import NM, leaves


@pytest.fixture
def table():
    spectra = leaves(rows=60).drop(columns="y").rename(columns={"id": "Sample Name"})
    return spectra.assign(variety=np.resize(["V10", "V2", None], 60))


def test_means_and_scores_equal_those_of_pandas_and_scikit_learn(table):
    found = hsinet.inspect(table, by="variety")
    assert found.answer()[0].startswith("All 60 scans look sound.")
    groups = table[NM].groupby(table["variety"].fillna("(empty)"))
    for statistic, expected in (("mean", groups.mean()), ("sd", groups.std())):
        np.testing.assert_allclose(
            found.spectra[statistic], expected.loc[["V2", "V10", "(empty)"]].to_numpy().ravel()
        )
    pca = PCA(3, svd_solver="full").fit(table[NM].to_numpy())
    scores = pca.transform(table[NM].to_numpy())
    np.testing.assert_allclose(found.scores[["pc1", "pc2", "pc3"]].abs(), np.abs(scores), atol=1e-9)
    np.testing.assert_allclose(found.loadings["share"].unique()[:3], pca.explained_variance_ratio_)


def test_odd_scans_are_named_and_kept_out_of_the_means(cli, table, tmp_path):
    table.loc[3, NM] *= 100
    table.loc[5, NM[20]] = -9999
    table.loc[8, NM[40]] = np.nan
    table.loc[13, NM] += 0.05 * np.sin(NM / 9)
    table.loc[21, NM] = np.nan
    table.loc[30, NM] = table.loc[31, NM]
    table.to_csv(tmp_path / "scans.csv", index=False)
    done = cli("inspect", "scans.csv", "--out", "look")
    assert "Correct or repeat 3 of 59 scans, and check 1 more." in done.out
    assert "Rows without a spectrum: 1 ('021')" in done.out and "'031' equals '030'" in done.out
    odd = pd.read_csv(tmp_path / "look/outliers.csv", dtype=str).set_index("id")["reason"]
    assert odd.index.tolist() == ["003", "005", "008", "013"]
    assert odd["005"] == "it has -9999 at band 1080"
    means = pd.read_csv(tmp_path / "look/spectra.csv")["mean"]
    np.testing.assert_allclose(means, table[NM].drop([3, 5, 8, 13, 21]).mean())
    assert "013" in (tmp_path / "look/report.html").read_text(encoding="utf-8")


def test_tissues_are_looked_at_apart_and_a_measurement_is_cut_into_quarters(table):
    heartwood = table[NM].where(pd.Series(table.index >= 10), axis=0).add_prefix("heartwood_")
    discs = pd.concat([heartwood, table[NM].add_prefix("sapwood_")], axis=1).assign(
        width=np.arange(60) + 1000.25
    )
    found = hsinet.inspect(discs, by="width")
    assert found.outliers.empty
    assert found.scores[["heartwood_pc1", "sapwood_pc1"]].count().tolist() == [50, 60]
    assert found.summary()["scans"].tolist() == [15] * 4
    assert found.summary()["width"].iloc[0] == "1000 to 1015"


def test_a_repeat_scan_is_named_by_its_sample(table):
    table["Sample Name"] = [f"s{row // 2}" for row in range(60)]
    table.loc[7, NM] = 0
    assert hsinet.inspect(table).outliers[["id", "row"]].to_numpy().tolist() == [["s3", 7]]


def test_copies_of_one_scan_are_not_called_sound(table):
    table[NM] = table[NM].to_numpy()[[0] * 60]
    assert hsinet.inspect(table).answer()[0].startswith("Check the scans that are copies")


@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_scans_are_not_called_sound(table, rows):
    assert "not compared with each other" in hsinet.inspect(table[:rows], by="variety").page().html()
