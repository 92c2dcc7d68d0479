import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import confusion_matrix

import hsinet
from hsinet import InputError

PLS = ["model=pls", "model.components=3", "split.folds=3"]
BANDS = [str(nm) for nm in range(1000, 1120, 10)]
RELEASED = Path(__file__).parents[1] / "stored/0.1"


def assayed(rows, seed):
    """Three constituents, and a lab that errs by 0.5."""
    random = np.random.default_rng(seed)
    amounts = random.normal(size=(rows, 3))
    spectra = (
        1
        + 0.05 * amounts @ np.random.default_rng(0).normal(size=(3, 12))
        + random.normal(0, 1e-3, (rows, 12))
    )
    y = 20 + 3 * amounts[:, 0] + random.normal(0, 0.5, rows)
    facts = {"id": [f"s{seed}-{row}" for row in range(rows)], "y": y, "kind": np.where(y > 20, "oak", "ash")}
    return pd.DataFrame(facts).join(pd.DataFrame(spectra, columns=BANDS))


OLD, NEW = assayed(120, 1), assayed(40, 2)


@pytest.fixture(scope="module")
def run():
    return hsinet.train(OLD, ["y", "kind"], overrides=PLS)


def test_the_figures_are_those_of_scipy(run):
    predicted = run.model.predict(NEW)
    errors, line = predicted["y"] - NEW["y"], stats.linregress(predicted["y"], NEW["y"])
    rmse, expected = np.sqrt(np.mean(errors**2)), run.metrics["models"]["pls"]["y"]["rmse"]
    reference = {
        "rmse": rmse,
        "bias": errors.mean(),
        "sep": errors.std(),
        "slope": line.slope,
        "rpd": NEW["y"].std() / rmse,
        "rpiq": stats.iqr(NEW["y"]) / rmse,
        "coverage": (inside := NEW["y"].between(predicted["y_lower"], predicted["y_upper"])).mean(),
        "expected_rmse": expected,
        "bias_p": stats.ttest_1samp(errors, 0).pvalue,
        "slope_p": 2 * stats.t.sf(abs(line.slope - 1) / line.stderr, 38),
        "sep_p": stats.f.sf(errors.var() / expected**2, 39, 120),
        "coverage_p": stats.binom.cdf(inside.sum(), 40, 0.9),
    }
    metrics = hsinet.validate(run, NEW).metrics
    assert {key: metrics["models"]["pls"]["y"][key] for key in reference} == pytest.approx(reference)
    counts = pd.DataFrame(metrics["confusion"]["kind"]).T
    assert (counts.to_numpy() == confusion_matrix(NEW["kind"], predicted["kind"])).all()
    assert metrics["holds"] == {"y": True, "kind": True}


def test_train_gives_the_same_figures(run):
    held, figures = run.predictions.query("target == 'y'"), run.metrics["models"]["pls"]["y"]
    observed, predicted = held[["observed", "predicted"]].to_numpy(float).T
    assert figures["sep"] == pytest.approx(np.std(predicted - observed, ddof=1))
    assert figures["slope"] == pytest.approx(stats.linregress(predicted, observed).slope)
    assert figures["bias_p"] == pytest.approx(stats.ttest_rel(predicted, observed).pvalue)
    assert 0.85 < figures["coverage"] < 0.95


@pytest.mark.parametrize(
    ("lab", "fault", "advice"),
    [
        (NEW["y"] + 1, "too low", "hsinet transfer"),
        (20 + 1.4 * (NEW["y"] - 20) - 0.4 * (NEW["y"].mean() - 20), "understates", "no longer holds"),
        (NEW["y"] + np.random.default_rng(0).normal(0, 1.5, 40), "scatter has grown", "train again"),
        (NEW["y"] + 8 * (NEW.index == 4), "scatter has grown", "suspect samples first"),
    ],
)
def test_a_fault_is_named_with_its_cure(run, lab, fault, advice):
    checked = hsinet.validate(run, NEW.assign(y=lab), "y")
    assert checked.metrics["holds"] == {"y": False}
    assert fault in checked.answer()[0] and advice in checked.answer()[0]


def test_another_instrument_is_one_fault_and_not_forty_scans(run):
    other = NEW.copy()
    other[BANDS[:4]] += 0.3
    answer = hsinet.validate(run, other, "y").answer()
    assert len(answer) == 2 and answer[1].startswith("100% of the spectra are unlike")


def test_classes_that_fail_or_are_new(run):
    kinds = NEW["kind"].str.upper().mask(NEW.index < 15, "elm")
    metrics = hsinet.validate(run, NEW.assign(kind=kinds), "kind").metrics
    assert metrics["holds"] == {"kind": False}
    assert sum(metrics["confusion"]["kind"]["elm"].values()) == 15
    assert metrics["models"]["pls"]["kind"]["accuracy"] > 0.5


def test_few_samples_decide_nothing_however_often_they_are_scanned(run):
    once, often = (hsinet.validate(run, pd.concat([NEW[:6]] * times), "y").metrics for times in (1, 9))
    assert once["holds"] == often["holds"] == {"y": None}
    assert often["models"]["pls"]["y"]["bias_p"] == pytest.approx(once["models"]["pls"]["y"]["bias_p"])


def test_training_rows_do_not_pass_for_new_ones(run):
    resaved = OLD.round(5).assign(id="x" + OLD["id"])
    mixed, clean = (hsinet.validate(run, table, "y").metrics for table in (pd.concat([resaved, NEW]), NEW))
    assert mixed["models"] == clean["models"]
    assert mixed["counts"]["pls"]["y"]["training_rows"] == 120
    with pytest.raises(InputError, match=r"120 of the 120 rows .* trained on"):
        hsinet.validate(run, resaved)
    rescanned = OLD.copy()
    rescanned[BANDS] += np.random.default_rng(0).normal(0, 1e-3, (120, 12))
    checked = hsinet.validate(run, pd.concat([rescanned, NEW]), "y")
    assert checked.metrics["holds"] == {"y": None} and "new scans of training samples" in checked.answer()[0]


def test_a_released_run_knows_its_rows_by_their_lab_values():
    new, held = pd.read_csv(RELEASED / "new.csv"), pd.read_csv(RELEASED / "run/predictions.csv")
    held = held.query("target == 'lignin'")[: len(new)]
    table = new[: len(held)].assign(id=held["id"].to_numpy(), lignin=held["observed"].to_numpy())
    with pytest.raises(InputError, match="trained on"):
        hsinet.validate(RELEASED / "run", table, "lignin")


def test_the_command_writes_its_folder_and_refuses_mistakes(cli):
    hsinet.train(OLD, "y", overrides=PLS, out="run")
    pd.concat([OLD[:5], NEW.assign(y=NEW["y"].mask(NEW.index == 3, -999))]).to_csv("new.csv", index=False)
    NEW.drop(columns="y").to_csv("bare.csv", index=False)
    for words, message in {
        ("new.csv", "--target", "kind"): "does not predict 'kind'. Its targets are 'y'",
        ("bare.csv",): "no lab values for 'y'",
        ("new.csv",): "outliers=drop",
        ("new.csv", "model=pls"): "model",
    }.items():
        done = cli("validate", "run", *words, "--out", "checked")
        assert done.status == 2 and message in done.err
    done = cli("validate", "run", "new.csv", "outliers=drop", "--out", "run", "--overwrite")
    assert done.status == 2 and hsinet.load("run").targets == ["y"]
    done = cli("validate", "run", "new.csv", "outliers=drop", "--out", "checked")
    assert done.out.startswith("✓ The calibration for y still holds, and")
    assert json.loads(Path("checked/metrics.json").read_text())["counts"]["pls"]["y"]["rows"] == 39
    assert len(pd.read_csv("checked/predictions.csv")) == 39
    assert "still holds" in Path("checked/report.html").read_text()


def test_cassava_as_saved(shared):
    folder = shared / "data/tables/cassava_ikeogu/original"
    run = hsinet.train(
        folder / "C16Mcal.xlsx", ["DMLAB", "TCCLAB"], overrides=["model=pls", "model.components=8"]
    )
    assert run.outliers.loc[0, ["id", "target", "suspect"]].tolist() == ["C16Mcal_5", "TCCLAB", "lab value"]
    new = hsinet.read_table(folder / "C16Mval.xlsx")
    errors = (run.model.predict(new)["DMLAB"] - new.numbers("DMLAB")).dropna()
    figures = hsinet.validate(run, folder / "C16Mval.xlsx").metrics["models"]["pls"]["DMLAB"]
    assert [figures["bias"], figures["sep"]] == pytest.approx([errors.mean(), errors.std()])
