"""A saved model meets another unit, wrong standards, its own training rows and an edited run folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import hsinet
from hsinet import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.cubes.files import open_cube
from hsinet.inference.saving import serialise_predictor

NM = np.arange(1100, 1700, 15.0)
BANDS = [f"{nm:g}" for nm in NM]
QUICK = ["model=pls", "model.components=4", "split.folds=3"]
STORED = Path(__file__).parents[1] / "stored/0.1"


def scanned(seed, rows=20, nm=NM, tilt=0.0):
    """Reflectance of four constituents, as fractions. Each ``tilt`` is another instrument, with its own noise."""
    random = np.random.default_rng(seed)
    amounts = random.normal(size=(rows, 4))
    lab = 26 + 2 * amounts[:, 0] + random.normal(0, 0.15, rows)
    peaks = np.exp(-(((nm - np.c_[[1200, 1330, 1460, 1600]]) / 50) ** 2))
    spectra = 0.4 + 0.1 * np.sin(nm / 90) + 0.02 * amounts @ peaks + tilt * (nm - 1000) / 700
    spectra += np.random.default_rng([seed, round(1000 * tilt)]).normal(0, 5e-4, spectra.shape)
    facts = {"id": [f"s{seed}-{row}" for row in range(rows)], "y": lab, "kind": np.where(lab > 26, "a", "b")}
    return pd.DataFrame(facts).join(pd.DataFrame(spectra, columns=[f"{band:g}" for band in nm]))


def converted(table, function):
    return table.assign(**function(table[BANDS]))


def percent(x):
    return 100 * x


def absorbance(x):
    return -np.log10(x)


def trained(table, target="y", *overrides, **flags):
    return hsinet.train(table, target, group="none", overrides=[*QUICK, *overrides], **flags)


TRAINING = scanned(0, 60)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    TRAINING.to_csv(folder / "training.csv", index=False)
    trained(folder / "training.csv", out=folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return hsinet.load(run)


def rmse(model, table):
    return np.sqrt(np.mean((model.predict(table)["y"] - table["y"]) ** 2))


def write_sig(file, fractions):
    lines = [f"{nm} 1 1 {100 * value:.12f}" for nm, value in zip(NM, fractions, strict=True)]
    file.write_text("\n".join(["data=", *lines]))


@pytest.mark.parametrize("unit", [percent, absorbance])
def test_files_that_state_their_unit_are_converted_by_every_command(unit, tmp_path):
    model, new = trained(converted(TRAINING, unit)).model, scanned(1, 12)
    expected = model.predict(converted(new, unit)).set_index("id")["y"]
    (folder := tmp_path / "scans").mkdir()
    for name, spectrum in zip(new["id"], new[BANDS].to_numpy(), strict=True):
        write_sig(folder / f"{name}.sig", spectrum)
    hsinet.extract(folder, out=tmp_path / "extracted.csv")
    for source in (folder, tmp_path / "extracted.csv"):
        result = hsinet.predict(model, source)
        np.testing.assert_allclose(result.predictions["y"], expected[result.predictions["id"]], atol=1e-3)
        assert any("are converted from" in note for note in result.notes)
    assert model.predict(folder / "s1-0.sig")["y"][0] == pytest.approx(expected["s1-0"])

    lab = new[["id", "y"]]
    assert hsinet.validate(model, folder, join=lab).metrics["holds"] == {"y": True}
    moved = hsinet.transfer(model, folder, join=lab.assign(y=lab["y"] + 3)).model
    for table in (new.assign(quantity="reflectance"), converted(new, unit)):
        np.testing.assert_allclose(moved.predict(table)["y"], expected + 3, atol=0.2)
    moved = hsinet.transfer(model, scanned(1, 12, tilt=0.03).assign(quantity="reflectance"), folder).model
    assert rmse(moved, scanned(2, tilt=0.03).assign(quantity="reflectance")) < 0.4
    with pytest.raises(InputError, match="trained on"):
        hsinet.validate(model, TRAINING.assign(quantity="reflectance"))

    write_envi(tmp_path / "cube.hdr", new[BANDS].to_numpy().reshape(3, 4, -1), NM, {})
    flags = {"out": tmp_path / "map.hdr", "overrides": ["roi=whole"]}
    with pytest.raises(InputError, match="scale=1"):
        hsinet.predict(model, tmp_path / "cube.hdr", **flags)
    flags["overrides"].append("scale=1")
    hsinet.predict(model, tmp_path / "cube.hdr", **flags)
    layers = np.array(open_cube(tmp_path / "map.img").values()).reshape(12, 2)
    np.testing.assert_allclose(layers[:, 0], expected, atol=2e-3)
    assert not layers[:, 1].any()


def test_only_a_change_of_unit_is_converted(model):
    new = scanned(1).assign(quantity="reflectance")
    np.testing.assert_allclose(model.predict(converted(new, percent))["y"], model.predict(new)["y"])
    with pytest.raises(InputError, match="another scale"):  # dark scans are no fractions of a percent
        model.predict(converted(new, lambda x: x / 100))
    other_material = converted(new, lambda x: 0.9 - x)
    in_percent = trained(converted(TRAINING, percent)).model
    np.testing.assert_allclose(in_percent.predict(other_material)["y"], model.predict(other_material)["y"])


@pytest.mark.parametrize("noisy_training", [False, True])
def test_noisy_bands_do_not_hide_the_unit_and_the_cure_works(noisy_training):
    def noisy(table, size):
        noise = np.random.default_rng(0).normal(0, size, (len(table), 4))
        return table.assign(**(table[BANDS[:4]] + noise))

    training = converted(noisy(TRAINING, 20 * noisy_training), percent)
    model, new = trained(training, "y", "outliers=keep").model, noisy(scanned(1), 30)
    with pytest.raises(InputError, match=r"look like fractions.*column named 'quantity'|another scale"):
        model.predict(new)
    cured = model.predict(scanned(1).assign(quantity="reflectance"))
    np.testing.assert_allclose(cured["y"], model.predict(converted(scanned(1), percent))["y"])


def test_impossible_readings_get_no_prediction_until_their_bands_are_dropped(model):
    new = scanned(1).assign(quantity="reflectance")
    new.loc[3, ["1385", "1400"]] = [40, -7]
    assert model.predict(new)["y"].isna().tolist() == (new.index == 3).tolist()
    with pytest.raises(InputError, match=r"'s1-3'.*'preprocess.drop=\[\[1365,1420\]\]'"):
        model.predict(new[3:4])
    assert rmse(trained(TRAINING, "y", "preprocess.drop=[[1365,1420]]").model, new) < 0.3


@pytest.mark.parametrize("factor", [10, 100, 0.1, 1e-4, 6.25, 0.45])
def test_lab_values_in_another_unit_are_told_from_a_shifted_mean(model, factor):
    new = scanned(1, tilt=0.03)
    with pytest.raises(InputError, match="another unit"):
        hsinet.transfer(model, new.assign(y=factor * new["y"]))
    assert "another unit" in hsinet.validate(model, new.assign(y=factor * new["y"])).answer()[0]
    shifted = new.assign(y=new["y"] + (factor - 1) * 26)
    assert rmse(hsinet.transfer(model, shifted).model, shifted) < 0.4
    assert "another unit" not in hsinet.validate(model, shifted).answer()[0]


ORDERS = {
    "one row off": np.roll(np.arange(20), 1),
    "shuffled": np.random.default_rng(0).permutation(20),
    "reversed": np.arange(20)[::-1],
    "partly": np.r_[np.roll(np.arange(7), 1), 7:20],
}


@pytest.mark.parametrize("order", ORDERS)
def test_mispaired_standards_are_refused(model, order):
    old, new = scanned(1), scanned(1, tilt=0.03)
    wrong = new.assign(id=new["id"].to_numpy()[ORDERS[order]])
    for moving in (model, trained(TRAINING, "kind").model):
        with pytest.raises(InputError, match="ids do not pair"):
            hsinet.transfer(moving, wrong, old)
    with pytest.raises(InputError, match="ids name the right samples"):
        hsinet.transfer(model, new.assign(y=new["y"].to_numpy()[ORDERS[order]]))


def test_a_sorted_lab_sheet_in_reverse_is_refused_although_a_line_fits(model):
    new = scanned(1, tilt=0.03).sort_values("y")
    with pytest.raises(InputError, match="reverse the model's ranking"):
        hsinet.transfer(model, new.assign(y=new["y"].to_numpy()[::-1]))


@pytest.mark.parametrize("target", ["y", "kind"])
def test_a_transfer_that_does_no_better_than_the_mean_is_refused(target):
    model, old = trained(TRAINING, target).model, scanned(1)
    others = scanned(2, tilt=0.03).assign(id=old["id"])
    with pytest.raises(InputError, match=r"better than giving every sample the mean|ids do not pair"):
        hsinet.transfer(model, others, old)
    with pytest.raises(InputError, match="no better than giving every sample the mean"):
        hsinet.transfer(model, scanned(1, tilt=0.5), old, method="none")


def test_one_swapped_pair_is_named_and_not_learnt_from(model):
    old, new = scanned(1), scanned(1, tilt=0.03)
    swapped = hsinet.transfer(model, new.assign(id=new["id"].replace({"s1-0": "s1-1", "s1-1": "s1-0"})), old)
    assert sorted(swapped.metrics["targets"]["y"]["suspects"]) == ["s1-0", "s1-1"]
    without = hsinet.transfer(model, new[2:], old)
    np.testing.assert_allclose(swapped.model.predict(new)["y"], without.model.predict(new)["y"])


@pytest.mark.parametrize(
    ("name", "sample", "targets", "old", "new"),
    [("corn", "sample", ["oil", "protein"], "m5", "mp5"), ("tablets_idrc2002", "tablet", ["assay"], 1, 2)],
)
def test_honest_standards_of_real_instruments_pass(shared, name, sample, targets, old, new):
    table = pd.read_csv(shared / "data/benchmarks" / name / "data.csv.gz").query("split == 'train'")
    table = table.assign(id=table[sample].astype(str))
    old, new = (table[table["instrument"] == one] for one in (old, new))
    model = hsinet.train(old, targets, group="none", overrides=["model=pls", "outliers=keep"]).model
    for seed in range(3):
        standards = new.sample(15, random_state=seed)
        for result in (hsinet.transfer(model, standards, old), hsinet.transfer(model, standards)):
            assert result.model.targets == targets


def assert_knows(model, table):
    with pytest.raises(InputError, match=f"{len(table)} of the {len(table)} rows .* trained on"):
        hsinet.validate(model, table.assign(id="other " + table["id"]))


@pytest.mark.parametrize("nm", [NM, np.arange(1100, 1686, 5.0)], ids=len)
def test_a_model_that_moved_twice_knows_all_its_rows(model, nm, tmp_path):
    old, new, assayed = scanned(1), scanned(1, nm=nm, tilt=0.03), scanned(2, nm=nm, tilt=0.05)
    moved = hsinet.transfer(hsinet.transfer(model, new, old), assayed).model
    serialise_predictor(moved).write(tmp_path / "moved")
    moved = hsinet.load(tmp_path / "moved")
    for table in (TRAINING, old, new, assayed):
        assert_knows(moved, table)
    mixed = hsinet.validate(moved, pd.concat([assayed, scanned(3, nm=nm, tilt=0.05)])).metrics
    assert mixed["counts"]["pls"]["y"]["rows"] == mixed["counts"]["pls"]["y"]["training_rows"] == 20
    assert "new scans of training" in hsinet.validate(moved, scanned(2, nm=nm, tilt=0.051)).answer()[0]


def test_a_network_that_was_tuned_on_other_bands_knows_its_first_rows(tmp_path):
    lines = ["model=mlp", "model.steps=20", "model.ensemble=1", "split.folds=2"]
    serialise_predictor(hsinet.train(TRAINING, "y", group="none", overrides=lines).model).write(
        tmp_path / "first"
    )
    later = scanned(1, nm=np.arange(1100, 1686, 5.0))
    tuned = hsinet.train(
        later, "y", group="none", overrides=[*lines, f"model.init_from={tmp_path / 'first'}"]
    )
    for table in (TRAINING, later):
        assert_knows(tuned.model, table)


def test_a_moved_model_of_the_first_release_knows_its_rows_by_their_lab_values(tmp_path):
    old = pd.read_csv(STORED / "trial.csv")
    new = old.assign(**{band: old[band] + 0.05 for band in old.filter(regex=r"\d$")})
    hsinet.transfer(STORED / "run", new[:10], old, target="lignin", method="offset", out=tmp_path / "moved")
    with pytest.raises(InputError, match=f"{len(old)} of the {len(old)} rows .* trained on"):
        hsinet.validate(tmp_path / "moved", new)


def refitted(folder):
    return hsinet.transfer(folder, scanned(1, 6, tilt=0.03), scanned(1, 6), method="refit").metrics


@pytest.mark.parametrize(
    "saving", [{"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}, {"sep": "\t", "encoding": "utf-16"}]
)
def test_predictions_that_excel_saved_again_give_the_same_refit(run, tmp_path, saving):
    copy = shutil.copytree(run, tmp_path / "run")
    pd.read_csv(run / "predictions.csv").round(8).to_csv(copy / "predictions.csv", index=False, **saving)
    assert refitted(copy) == refitted(run)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("config.yaml", lambda config: config | {"trainer": None}),
        ("config.yaml", lambda config: config | {"trainer": {"accelerator": "cpu"}}),
        ("config.yaml", lambda config: config | {"data": []}),
        ("config.yaml", lambda config: config | {"data": {"tissues": 5}}),
        ("config.yaml", lambda config: config | {"split": {"inner_folds": "many"}}),
        ("config.yaml", lambda config: config | {"task": [1]}),
        ("config.yaml", lambda config: None),
        ("provenance.json", lambda provenance: provenance | {"flags": None}),
        ("provenance.json", lambda provenance: provenance | {"flags": {"group": 5}}),
        ("provenance.json", lambda provenance: provenance | {"inputs": None}),
        ("predictions.csv", lambda rows: rows.drop(columns="observed")),
        ("predictions.csv", lambda rows: rows.assign(target="z")),
        ("predictions.csv", lambda rows: rows.assign(observed=rows["observed"].round())),
    ],
)
def test_an_edited_file_of_a_run_is_named(run, tmp_path, name, edit):
    file = shutil.copytree(run, tmp_path / "run") / name
    if name.endswith(".csv"):
        edit(pd.read_csv(file)).to_csv(file, index=False)
    else:
        file.write_text(json.dumps(edit(yaml.safe_load(file.read_text()))))
    with pytest.raises(InputError, match=name):
        refitted(file.parent)
    assert name in hsinet.transfer(file.parent, scanned(1, 6, tilt=0.03), scanned(1, 6)).notes[-1]
