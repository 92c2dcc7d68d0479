import json
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn.linear_model import Ridge

import hsinet
from hsinet.calibration.transfer_methods import pds_matrix
from hsinet.formats.bands import Bands

NM = np.arange(1100, 1400, 5.0)
STORED = Path(__file__).parents[1] / "stored/0.1"


def scanned(rows, nm=NM, shift=0.0, gain=1.0, tilt=0.0, drift=0.0, seed=0):
    """Mixtures of three peaks on an instrument with its own wavelength error, gain, baseline and unsteady peak."""
    amounts = np.random.default_rng(1).normal(1, 0.1, (300, 3))[rows]
    peaks = np.exp(-(((nm + shift - np.c_[[1180, 1240, 1310, 1200]]) / 30) ** 2))
    rng = np.random.default_rng(seed)
    x = (
        0.5
        + gain * amounts @ peaks[:3]
        + tilt * (nm - 1000) / 400
        + rng.normal(0, 1e-3, (len(amounts), len(nm)))
    )
    x += drift * rng.normal(1, 1, (len(x), 1)) * peaks[3]
    lab = 100 * amounts + np.random.default_rng(2).normal(0, 0.5, (300, 3))[rows]
    facts = {"id": [f"s{row}" for row in np.arange(300)[rows]], "oil": lab[:, 0], "protein": lab[:, 1]}
    facts["grade"] = np.where(amounts[:, 0] > 1, "high", "low")
    return pd.DataFrame(facts).join(pd.DataFrame(x, columns=[f"{band:g}" for band in nm]))


TRAINING, STANDARDS, LATER = slice(0, 60), slice(0, 15), slice(100, 300)
OTHER = {"shift": 3, "gain": 1.2, "tilt": 0.2, "seed": 5}
OLD, NEW = scanned(TRAINING), scanned(STANDARDS, **OTHER)
QUICK = ["model=pls", "split.folds=2", "model.max_components=6"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transfer")
    OLD.to_csv(folder / "old.csv", index=False)
    hsinet.train(folder / "old.csv", ["oil", "protein"], overrides=QUICK, out=folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return hsinet.load(run)


def rmse(model, table, target="oil"):
    return np.sqrt(np.mean((model.predict(table)[target] - table[target]) ** 2))


class SemiSupervised(LightningModule):
    brightness: ClassVar[list[float]] = []  # of each batch's unlabelled spectra, once they are standardised

    def __init__(self, bands, outputs):
        super().__init__()
        self.line = torch.nn.Linear(bands, outputs)

    def forward(self, x):
        return self.line(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        known = ~y[:, 0].isnan()
        self.brightness.extend(x[~known].mean(1).tolist())
        return (self(x)[known] - y[known]).square().sum() / len(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.005)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_refit_moves_the_unlabelled_spectra_to_the_new_instrument_too():
    table = OLD.assign(oil=OLD["oil"].mask(OLD.index >= 45))
    settings = (
        "data.unlabelled=true preprocess=autoscale split.folds=2 trainer.max_epochs=3 model.patience=null"
    )
    run = hsinet.train(table, "oil", model=SemiSupervised, overrides=settings.split())
    SemiSupervised.brightness.clear()
    moved = hsinet.transfer(run, scanned(STANDARDS, tilt=2, seed=5), OLD, method="refit")
    assert moved.metrics["targets"]["oil"]["method"] == "refit"
    assert SemiSupervised.brightness and abs(np.mean(SemiSupervised.brightness)) < 1


def test_piecewise_standardisation_equals_a_ridge_regression_for_each_band():
    new, old = np.random.default_rng(0).normal(size=(2, 9, 14)).cumsum(2)
    matrix = pds_matrix(new, old, 0.01).toarray()
    for band in range(14):
        window, expected = slice(max(band - 5, 0), band + 6), np.eye(14)[band]
        ridge = Ridge(0.01 * 9 * new[:, window].var(0).sum()).fit(new[:, window], (old - new)[:, band])
        expected[window] += ridge.coef_
        np.testing.assert_allclose(matrix[:, band], expected, atol=1e-9)


@pytest.mark.parametrize("nm", [NM, np.arange(1098, 1410, 12.0), np.arange(1130, 1380, 2.0)], ids=len)
def test_paired_standards_restore_the_error_the_intervals_and_the_limits_on_any_grid(model, nm):
    moved = hsinet.transfer(model, scanned(STANDARDS, nm, **OTHER), OLD).model
    later = scanned(LATER, nm, **OTHER)
    predicted = moved.predict(later)
    assert rmse(model, scanned(LATER, **OTHER)) > 10
    assert rmse(moved, later) < 1.3 * rmse(model, scanned(LATER))
    assert later["oil"].between(predicted["oil_lower"], predicted["oil_upper"]).mean() > 0.8
    assert predicted["outside"].mean() < 0.05
    assert moved.predict(scanned(LATER, nm))["outside"].mean() > 0.9  # the old instrument is now the stranger


def test_the_command_writes_a_run_for_predict_validate_and_maps(run, cli):
    NEW[::-1].to_csv("new.csv", index=False)
    (later := scanned(LATER, **OTHER)).to_csv("later.csv", index=False)
    done = cli("transfer", run, "--new", "new.csv", "--old", run.parent / "old.csv", "--out", "moved")
    assert done.status == 0 and "RMSE refit" in done.out
    moved, spectra = hsinet.load("moved"), later.filter(regex=r"^\d").to_numpy()
    expected = moved.predict(later)[["oil", "protein"]]
    assert rmse(moved, later) < 1
    assert hsinet.validate("moved", later).metrics["models"]["pls"]["oil"]["rmse"] == pytest.approx(
        rmse(moved, later)
    )
    pixels = moved.for_pixels(Bands.from_wavelengths(NM), spectra)
    np.testing.assert_allclose(pixels(spectra), expected[pixels.names])
    folded = np.hstack([spectra @ weights + intercepts for weights, intercepts in pixels.linear])
    np.testing.assert_allclose(folded, expected[pixels.names])
    assert json.loads(Path("moved/metrics.json").read_text())["targets"]["oil"]["method"] == "pds"


def test_a_refit_learns_to_ignore_what_varies_between_the_instruments(run):
    unsteady = {"drift": 0.05, "seed": 5}
    result = hsinet.transfer(run, scanned(STANDARDS, **unsteady), OLD, target="oil", method="refit")
    offset = hsinet.transfer(run, scanned(STANDARDS, **unsteady), OLD, method="offset")
    assert result.model.targets == ["oil"] and rmse(offset.model, scanned(LATER, **unsteady)) > 2
    assert rmse(result.model, scanned(LATER, **unsteady)) < 1


def test_a_refit_never_uses_other_rows_than_the_model_learnt_from(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    provenance = json.loads((copy / "provenance.json").read_text())
    OLD.assign(oil=OLD["oil"] + 1).to_csv(tmp_path / "old.csv", index=False)
    provenance["inputs"] = {"old.csv": next(iter(provenance["inputs"].values()))}
    (copy / "provenance.json").write_text(json.dumps(provenance))
    result = hsinet.transfer(copy, NEW, OLD)
    assert "refit" not in result.metrics["targets"]["oil"]["rmse"] and "has changed since" in result.notes[-1]
    for training, fault in [
        (None, "has changed"),
        (tmp_path / "old.csv", "'oil'"),
        (scanned(TRAINING, gain=2), "spectra"),
    ]:
        with pytest.raises(hsinet.InputError, match=fault):
            hsinet.transfer(copy, NEW, OLD, method="refit", training=training)
    assert "refit" in hsinet.transfer(copy, NEW, OLD, training=OLD[::-1]).metrics["targets"]["oil"]["rmse"]


def test_a_like_instrument_changes_nothing(model):
    again, later = scanned(slice(60, 75), seed=9), scanned(LATER)
    for result in (hsinet.transfer(model, OLD[STANDARDS], OLD), hsinet.transfer(model, again)):
        assert {target["method"] for target in result.metrics["targets"].values()} == {"none"}
        np.testing.assert_allclose(result.model.predict(later)["oil"], model.predict(later)["oil"])


def test_lab_values_give_the_least_squares_line_and_drop_the_targets_without_any(model):
    other = {"gain": 1.5, "tilt": 0.1, "seed": 5}
    new, later = scanned(STANDARDS, **other).drop(columns="protein"), scanned(LATER, **other)
    result = hsinet.transfer(model, new)
    answers, predicted = model.predict(new)["oil"], result.model.predict(later)
    line = np.polyfit(answers, new["oil"], 1)
    np.testing.assert_allclose(predicted["oil"], np.polyval(line, model.predict(later)["oil"]))
    first = np.polyval(np.polyfit(answers[1:], new["oil"][1:], 1), answers[0])
    assert result.standards["corrected"][0] == pytest.approx(first)
    assert "protein" not in predicted and predicted["outside"].mean() < 0.1


def test_a_transferred_model_can_move_on(model, tmp_path):
    third = {"tilt": -0.1, "gain": 1.2, "shift": 3, "seed": 6}
    hsinet.transfer(
        hsinet.transfer(model, NEW, OLD), scanned(STANDARDS, **third), NEW, out=tmp_path / "third"
    )
    assert rmse(hsinet.load(tmp_path / "third"), scanned(LATER, **third)) < 1


def test_classes_and_networks_are_moved_by_pairs():
    # On spectra as measured: the default's SNV and derivative would leave the transfer little to do.
    network = ["model=mlp", "preprocess=autoscale", "split.folds=2", "trainer.max_epochs=15"]
    run = hsinet.train(OLD, ["grade", "oil"], overrides=network)
    result, later = hsinet.transfer(run, NEW, OLD), scanned(LATER, **OTHER)
    assert (run.model.predict(later)["grade"] == later["grade"]).mean() < 0.7
    assert (result.model.predict(later)["grade"] == later["grade"]).mean() > 0.85
    assert (
        "refit" in result.metrics["targets"]["grade"]["rmse"]
        and "get the old instrument" in result.page().html()
    )
    with pytest.raises(hsinet.InputError, match="has classes"):
        hsinet.transfer(run, NEW, target="grade")


@pytest.mark.parametrize("kind", ["auto", "conv1d", "lda", "random_forest", "rank_head", "run"])
def test_models_of_the_first_release_are_moved(kind):
    old, model = pd.read_csv(STORED / "trial.csv"), hsinet.load(STORED / kind)
    new = old.assign(**{band: old[band] + 0.05 for band in old.filter(regex=r"\d$")})
    moved = hsinet.transfer(model, new[:10], old, method="offset").model
    pd.testing.assert_frame_equal(
        moved.predict(new)[model.targets], model.predict(old)[model.targets], rtol=1e-4
    )


def test_a_wrong_label_is_named(model):
    new = scanned(slice(0, 30), tilt=0.2, seed=5)
    new.loc[3, "oil"] += 15
    assert hsinet.transfer(model, new).metrics["targets"]["oil"]["suspects"] == ["s3"]
    swapped = NEW.assign(id=NEW["id"].replace({"s1": "s8", "s8": "s1"}))
    assert hsinet.transfer(model, swapped, OLD).metrics["targets"]["oil"]["suspects"] == ["s8", "s1"]
    assert not hsinet.transfer(model, NEW, OLD).metrics["targets"]["oil"]["suspects"]


@pytest.mark.parametrize(
    ("new", "old", "flags", "message"),
    [
        (NEW[:3], OLD, [], "Too few standards"),
        (NEW[:4], None, [], "Too few standards"),
        (NEW.assign(id="x" + NEW["id"]), OLD, [], "ids do not match"),
        (NEW.drop(columns="id"), OLD, [], "no column named 'id'"),
        (NEW, OLD, ["--target", "starch"], "does not predict 'starch'"),
        (NEW.rename(columns={"oil": "fat", "protein": "N"}), None, [], "no values for 'oil'"),
        (OLD, NEW, [], "swapped"),
        (NEW, pd.concat([OLD, NEW]), [], "--old-where"),
        (NEW.iloc[:, :20], OLD, [], "the range that both have"),
        (NEW, None, ["--method", "pds"], "Add --old"),
    ],
)
def test_mistakes_end_with_a_message(run, cli, new, old, flags, message):
    new.to_csv("new.csv", index=False)
    if old is not None:
        old.to_csv("old.csv", index=False)
    done = cli(
        "transfer",
        run,
        "--new",
        "new.csv",
        *([] if old is None else ["--old", "old.csv"]),
        *flags,
        "--out",
        "x",
    )
    assert done.status == 2 and message in done.err and not Path("x").exists()
