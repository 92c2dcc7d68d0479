"""Very many rows go by other routes, which give the same models."""

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.formats.tables import delimited as bulk
from hsinet.formats.tables import read_table
from hsinet.nn import auto
from hsinet.solvers import lda, pls


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    x = 0.5 + random.normal(0, 0.05, (300, 3)) @ random.normal(size=(3, 8)) + random.normal(0, 0.02, (300, 8))
    x[:, 3] = 0.3
    frame = pd.DataFrame(x, columns=map(str, range(900, 980, 10)))
    kind = np.array(list("abc"))[np.digitize(x[:, 1], np.quantile(x[:, 1], [0.3, 0.7]))]
    gaps = np.where(np.arange(300) % 7, x[:, 5], np.nan)
    return frame.assign(family=np.arange(300) // 20, oil=9 * x[:, 0] - x[:, 6], wax=gaps, kind=kind)


@pytest.mark.parametrize(
    ("targets", "settings"),
    [
        (["oil", "wax"], "model=pls"),
        (["oil"], "model=pls model.components=2 preprocess=center"),
        (["kind"], "model=pls"),
        (["kind"], "model=lda"),
        (["kind"], "model=lda model.shrinkage=0"),
    ],
)
def test_the_reduced_rows_give_the_predictions_of_all(table, monkeypatch, targets, settings):
    expected = hsinet.train(table, targets, overrides=settings.split()).predictions
    for module in (lda, pls):
        monkeypatch.setattr(module, "TALL_ROWS", 10)
    monkeypatch.setattr("hsinet.numerics.arrays.CHUNK_ROWS", 70)
    pd.testing.assert_frame_equal(
        hsinet.train(table, targets, overrides=settings.split()).predictions, expected
    )


def test_the_default_model_keeps_a_rare_class_in_its_sample(table, monkeypatch):
    monkeypatch.setattr(auto, "TALL_ROWS", 10)
    monkeypatch.setattr(auto, "_SAMPLED_ROWS", 20)
    monkeypatch.setattr(auto, "_MIN_ROWS_PER_CLASS", 20)
    table.loc[::30, "kind"] = "rare"
    table.loc[::30, "970"] += 1
    predicted = hsinet.train(table, "kind", overrides=["split.folds=2"]).predictions["predicted"]
    assert (predicted == "rare").tolist() == (table["kind"] == "rare").tolist()


@pytest.mark.parametrize("remark", ["plain", 'a "b", c', "two\nlines"])
def test_a_file_that_is_parsed_in_slabs_reads_the_same(table, tmp_path, monkeypatch, remark):
    table.assign(remark=np.where(np.arange(300) % 50 == 49, remark, "x")).to_csv(
        tmp_path / "t.csv", index=False
    )
    expected = read_table(tmp_path / "t.csv")
    monkeypatch.setattr(bulk, "_SLAB_BYTES", 1000)
    sliced = read_table(tmp_path / "t.csv")
    np.testing.assert_array_equal(sliced.spectra, expected.spectra)
    pd.testing.assert_frame_equal(sliced.facts, expected.facts)
