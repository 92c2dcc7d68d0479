import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import hsinet
from hsinet import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.saved_model import SavedModel
from hsinet.inference.saving import serialise_predictor
from hsinet.simulation.discs import simulate_disc

pytestmark = pytest.mark.usefixtures("without_pictures")

NM = np.arange(1000.0, 1600, 4)


def leaves(nm=NM, rows=120, seed=0, noise=2e-4):
    """Smooth reflectance spectra that can be evaluated on any grid."""
    amounts = np.random.default_rng(seed).normal(1, 0.1, (rows, 4))
    peaks = np.exp(-0.5 * ((nm - np.array([[1100], [1250], [1400], [1480]])) / 50) ** 2)
    spectra = 10 ** -(0.2 + 0.3 * amounts @ peaks) + np.random.default_rng(seed).normal(
        0, noise, (rows, len(nm))
    )
    facts = {"id": [f"{row:03d}" for row in range(rows)], "y": 10 * amounts[:, 1]}
    return pd.DataFrame(spectra, columns=nm).assign(**facts)


def changed(table, change):
    return pd.concat([table[["id"]], change(table.drop(columns=["id", "y"]))], axis=1)


def trained(table, *overrides, out=None):
    return hsinet.train(table, "y", overrides=["model=pls", "model.components=5", *overrides], out=out)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(leaves(), out=tmp_path_factory.mktemp("saved") / "run")


def test_the_command_writes_what_the_model_in_memory_gives(cli, run, tmp_path):
    leaves(seed=1).to_csv(tmp_path / "new.csv", index=False)
    for _ in range(2):  # earlier predictions are replaced
        assert cli("predict", run.folder, "new.csv", "--out", "out.csv").status == 0
    written = pd.read_csv(tmp_path / "out.csv", dtype={"id": str})
    pd.testing.assert_frame_equal(written, run.model.predict(leaves(seed=1)), rtol=1e-12)
    assert list(written) == ["id", "y", "y_lower", "y_upper", "outside", "distance"]
    refused = cli("predict", run.folder, "new.csv", "--out", "new.csv")
    assert refused.status == 2 and "is an input" in refused.err


def test_a_model_of_numbered_bands_takes_as_many_wavelengths(run):
    model = trained(leaves().rename(columns={nm: f"band_{i}" for i, nm in enumerate(NM, 1)}))
    found = hsinet.predict(model, leaves(seed=1))
    np.testing.assert_allclose(found.predictions["y"], run.model.predict(leaves(seed=1))["y"])
    assert "matched by position" in " ".join(found.notes)
    with pytest.raises(InputError, match="150 bands only by number"):
        hsinet.predict(model, leaves(NM[1:]))


def test_a_few_rows_are_printed(cli, run, tmp_path):
    leaves(rows=2).to_csv(tmp_path / "new.csv", index=False)
    _, first, _ = cli("predict", run.folder, "new.csv").out.splitlines()
    assert first.split()[:2] == ["000", f"{run.model.predict(leaves(rows=2))['y'][0]:.4g}"]


def test_the_users_own_names_are_carried_into_predictions(run):
    spectra = leaves(rows=3).drop(columns=["id", "y"])
    named = hsinet.predict(run, spectra.assign(family="F1", **{"Sample Name": ["007", "b", "c"]})).predictions
    assert named["id"].tolist() == ["007", "b", "c"]
    assert list(named)[:2] == ["id", "y"]
    for header, names in [("", ["s1", "s2", "s3"]), ("Code 2", ["01", "02", "03"])]:
        first_column = pd.concat([pd.Series(names, name=header), spectra], axis=1)
        assert hsinet.predict(run, first_column).predictions["id"].tolist() == names
    repeats = hsinet.predict(run, spectra.assign(plot=["07", "07", "08"])).predictions
    assert repeats["plot"].tolist() == ["07", "07", "08"]

    trays = spectra.assign(id=["T1_A1", "T1_A2", "T2_A1"], tray=["T1", "T1", "T2"], well=["A1", "A2", "A1"])
    layout = pd.DataFrame(
        {
            "tray": ["T2", "T1"],
            "well": "A01",
            "id": ["k2", "k1"],
            "variety": ["Rex", "Ida"],
            "mass": [0.3, 0.4],
        }
    )
    joined = hsinet.predict(run, trays, join=layout, id="tray:well").predictions
    assert list(joined)[:6] == ["id", "tray", "well", "sheet_id", "variety", "y"]
    assert joined.iloc[2, :5].tolist() == ["T2_A1", "T2", "A1", "k2", "Rex"]


def test_bands_are_matched_by_wavelength(run):
    new = leaves(seed=1, noise=0)
    expected = run.model.predict(new)
    pd.testing.assert_frame_equal(run.model.predict(new[new.columns[::-1]]), expected)
    for nm in (np.arange(990.5, 1610, 3), np.arange(1000, 1601, 10), 1e7 / np.arange(10_100, 6200, -25)):
        resampled = hsinet.predict(run, leaves(nm, seed=1, noise=0))
        np.testing.assert_allclose(resampled.predictions["y"], expected["y"], atol=0.005)
        assert any("resampled" in note for note in resampled.notes)


@pytest.mark.parametrize(
    ("nm", "message"),
    [
        (NM[:-10], "does not cover 1560 to 1596 nm"),
        (np.delete(NM, slice(50, 70)), "does not cover 1204 to 1272 nm"),
        (np.arange(1000, 1601, 120), "detail that is lost"),
    ],
)
def test_a_grid_that_lacks_what_the_model_needs_is_refused(run, nm, message):
    with pytest.raises(InputError, match=message):
        run.model.predict(leaves(nm))


def test_dropped_bands_are_not_needed():
    model = trained(leaves(), "preprocess.drop=[1550,1600]").model
    pd.testing.assert_frame_equal(model.predict(leaves().drop(columns=NM[-10:])), model.predict(leaves()))


@pytest.mark.parametrize("preprocess", ["autoscale", "snv"])
@pytest.mark.parametrize(
    ("learnt", "given", "message"),
    [
        (lambda r: r, lambda r: 100 * r, "like percent"),
        (lambda r: 100 * r, lambda r: r, "like fractions"),
        (lambda r: r, lambda r: -np.log10(r), "like absorbance"),
        (lambda r: 100 * r, lambda r: -np.log10(r), "like absorbance"),
        (lambda r: -np.log10(r), lambda r: r, "like reflectance"),
        (lambda r: r, lambda r: 4096 * r, "another scale"),
    ],
)
def test_another_unit_is_refused_with_the_cause(preprocess, learnt, given, message):
    model = trained(changed(leaves(), learnt).assign(y=leaves()["y"]), f"preprocess={preprocess}").model
    for rows in (1, 30):
        with pytest.raises(InputError, match=message):
            model.predict(changed(leaves(rows=rows, seed=1), given))


def test_intervals_cover_and_strange_spectra_are_outside(run):
    new = leaves(rows=2000, seed=1)
    for level in (0.9, 0.6):
        predicted = run.model.predict(new, level)
        assert new["y"].between(predicted["y_lower"], predicted["y_upper"]).mean() == pytest.approx(
            level, abs=0.06
        )
    assert predicted["outside"].mean() < 0.02
    assert run.model.predict(changed(new, lambda r: r + 0.02 * np.sin(NM / 9)))["outside"].all()


def test_a_row_without_a_spectrum_stays_empty_and_a_gap_is_named(run):
    new = leaves(rows=4)
    new.iloc[1, : len(NM)] = np.nan
    assert run.model.predict(new)["y"].isna().tolist() == [False, True, False, False]
    new.iloc[2, 3] = np.nan
    with pytest.raises(InputError, match=r"002.*band 1012"):
        run.model.predict(new)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.safetensors", lambda data: data[:-9], "damaged"),
        ("weights.safetensors", lambda data: data[:-9] + b"\x7f" + data[-8:], "damaged"),
        ("model.json", lambda data: data[:99], "damaged"),
        ("model.json", lambda data: b"[]", "damaged"),
        ("model.json", lambda data: data.replace(b"1004.0", b"1005.0"), "damaged"),
        (
            "model.json",
            lambda data: data.replace(b'"format_version": ', b'"format_version": 9'),
            "newer hsinet",
        ),
    ],
)
def test_a_damaged_or_newer_model_is_refused(run, tmp_path, name, damage, message):
    file = shutil.copytree(run.folder, tmp_path / "run") / "model" / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        hsinet.load(tmp_path / "run")


@pytest.mark.parametrize("key", ["_target_", "components"])
def test_loading_runs_nothing_that_the_file_names(run, tmp_path, key):
    saved, marker = SavedModel.read(run.folder), tmp_path / "marker"
    description = json.loads(json.dumps(saved.description))
    call = {"_target_": "os.mkdir", "path": str(marker)}
    description["parts"][0]["settings"]["model"] |= call if key == "_target_" else {key: [call]}
    SavedModel(description, saved.arrays).write(tmp_path / "model")
    with pytest.raises(InputError, match="not part of hsinet"):
        hsinet.load(tmp_path)
    assert not marker.exists()


@pytest.mark.parametrize("name", ["0/margins", "0/intake/used", "0/intake/axes"])
def test_arrays_that_do_not_suit_the_model_are_refused_on_loading(run, tmp_path, name):
    saved = SavedModel.read(run.folder)
    SavedModel(saved.description, {**saved.arrays, name: saved.arrays[name][1:]}).write(tmp_path / "model")
    with pytest.raises(InputError, match="damaged"):
        hsinet.load(tmp_path)


def test_fractions_are_told_from_percent_with_few_bands_of_widely_varying_brightness():
    rng = np.random.default_rng(0)
    spectra = np.array([5, 12, 8, 30, 45]) * rng.lognormal(0, 0.5, (200, 1)) * rng.lognormal(0, 0.3, (200, 5))
    table = pd.DataFrame(spectra, columns=[450, 560, 650, 730, 840])
    model = trained(table.assign(y=spectra[:, 4])).model
    with pytest.raises(InputError, match="like fractions"):
        model.predict(table / 100)
    assert model.predict(pd.concat([table[:3] / 100, table]))["outside"][:3].all()


def test_rows_of_several_tables_without_ids_are_told_apart(cli, run, tmp_path):
    for name in ("a.csv", "b.csv"):
        leaves(rows=2).drop(columns="id").to_csv(tmp_path / name, index=False)
    done = cli("predict", run.folder, "a.csv", "b.csv", "--out", "out.csv")
    assert "--id" in done.out + done.err
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == ["a.csv:0", "a.csv:1", "b.csv:0", "b.csv:1"]


def test_a_scan_that_does_not_suit_the_model_is_named(run, shared):
    with pytest.raises(InputError, match=r"PE1800\.DX does not cover"):
        hsinet.predict(run, shared / "data/spectrometers/jcamp/PE1800.DX")


def test_a_model_of_heartwood_reads_the_heartwood_of_a_cube(tmp_path):
    table = leaves()
    spectra = table[NM].to_numpy()
    both = pd.concat([table[NM].add_prefix(f"{tissue}_") for tissue in ("heartwood", "sapwood")], axis=1)
    model = hsinet.train(both.assign(heartwood_y=table["y"]), "heartwood_y", overrides=["model=pls"]).model
    disc = simulate_disc(96, NM, spectra[0], 1.4 * spectra[0], 0)
    write_envi(cube := tmp_path / "disc.hdr", disc.cube.astype(np.float32), NM)
    implied, given = (hsinet.predict(model, cube, overrides=each).predictions for each in ([], ["roi=disc"]))
    pd.testing.assert_frame_equal(implied, given)


@pytest.mark.parametrize("link", [(0, 0), (0, 10**6), (10**6, 1), (-1, 10**6)])
def test_a_forest_whose_links_lead_astray_is_refused(tmp_path, link):
    run = hsinet.train(leaves(rows=20), "y", overrides=["model=extra_trees", "model.trees=2"])
    saved = serialise_predictor(run.model)
    saved.arrays["0/model/links"][0, 0, 0, 0] = link
    saved.write(tmp_path / "model")
    with pytest.raises(InputError, match="damaged"):
        hsinet.load(tmp_path)


def test_a_bare_array_is_told_what_it_lacks(run):
    with pytest.raises(InputError, match="columns=wavelengths"):
        hsinet.predict(run, np.ones((3, len(NM))))


@pytest.mark.parametrize("preprocess", ["autoscale", "savgol1", "snv"])
def test_a_tall_table_gets_the_answers_of_a_short_one_in_any_mode_of_torch(trial_table, preprocess):
    overrides = ["model=pls", f"preprocess={preprocess}"]
    model = hsinet.train(trial_table, ["lignin", "cellulose"], group="family", overrides=overrides).model
    short = trial_table.drop(columns="id")
    expected = model.predict(short)[["lignin", "cellulose"]].to_numpy()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            tall = model.predict(pd.concat([short] * 20, ignore_index=True))
        np.testing.assert_allclose(tall[["lignin", "cellulose"]], np.tile(expected, (20, 1)), rtol=1e-10)
