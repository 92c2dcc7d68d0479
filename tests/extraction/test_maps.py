from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from spectral.io import envi

import hsinet
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.corrections import Corrections, Stroke, corrections_file, write_corrections

NM = np.arange(1000, 1400, 10)
SHAPES = np.sin(np.outer([1, 2, 3], NM / 130))


def spectra(random, *shape):
    return 0.5 + random.normal(0, 0.03, (*shape, 3)) @ SHAPES + random.normal(0, 0.001, (*shape, len(NM)))


def table_of(values):
    return pd.DataFrame(values, columns=map(str, NM))


def trained(targets, *overrides):
    x = spectra(np.random.default_rng(0), 60)
    table = table_of(x).assign(**{"N (%)/g": 40 * x[:, 5], "kind": np.where(x[:, 20] > 0.5, "a, b", "c")})
    return hsinet.train(
        table, target=targets, overrides=["model=pls", "model.components=3", "split.folds=3", *overrides]
    ).model


@pytest.fixture
def reflectance(monkeypatch, tmp_path):
    """Of ``cube.hdr``, which has references beside it, one saturated pixel and one dead element."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(1)
    dark, signal = (random.integers(low, 2 * low, (1, 12, len(NM)), np.uint16) for low in (100, 10_000))
    counts = (dark + spectra(random, 10, 12) * signal).astype(np.uint16)
    values = (counts - dark) / signal
    counts[4, 4, 9], values[4, 4] = 65535, np.nan
    signal[0, 6, 7], values[:, 6, 7] = 0, (values[:, 6, 6] + values[:, 6, 8]) / 2
    place = {"map info": ["UTM", "1", "1", "441371.0", "4855941.7", "0.04", "0.04", "15", "North"]}
    for name, stored in {"cube": counts, "WHITEREF_cube": dark + signal, "DARKREF_cube": dark}.items():
        write_envi(f"{name}.hdr", stored, NM, place)
    return values


@pytest.mark.parametrize(
    ("targets", "overrides", "columns"),
    [
        (["N (%)/g"], ["preprocess=savgol1"], ["N (%)/g"]),
        (["N (%)/g", "kind"], ["preprocess=snv"], ["N (%)/g", "p_a, b", "p_c"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Image data contains NaN")
def test_a_map_holds_what_predict_gives_for_each_pixel_under_the_mask(
    reflectance, targets, overrides, columns
):
    model, mask = trained(targets, *overrides), np.zeros((10, 12), np.uint8)
    mask[2:9, 3:] = 1
    Image.fromarray(mask).save("mask.png")
    files = hsinet.predict(model, "cube.hdr", out="map.hdr", mask="mask.png").files
    image, kept = envi.open("map.hdr"), (mask > 0) & ~np.isnan(reflectance[..., 0])
    values, expected = np.array(image.open_memmap()), model.predict(table_of(reflectance[kept]))[columns]
    np.testing.assert_allclose(values[kept][:, :-1], expected, rtol=2e-5, atol=2e-5)
    assert np.isnan(values[~kept]).all()
    assert image.metadata["band names"] == [name.replace(",", "") for name in [*columns, "outside"]]
    assert image.metadata["map info"][3] == "441371.0"
    assert [file.name for file in files[1:-1]] == [
        "map_N_g.png",
        "map_p_a_b.png",
        "map_p_c.png",
        "map_kind.png",
    ][: len(files) - 2]
    assert all(len(Image.open(file).getcolors()) > 3 for file in files[1:])
    assert len(files) == 2 + len(columns) + ("kind" in targets)


def test_a_map_replaces_nothing_unasked_and_refuses_raw_counts(reflectance):
    model = trained(["N (%)/g"])
    Path("map_N_g.png").write_text("mine")
    with pytest.raises(hsinet.InputError, match="--overwrite"):
        hsinet.predict(model, "cube.hdr", out="map.hdr")
    with pytest.raises(hsinet.InputError, match="the scan itself"):
        hsinet.predict(model, "cube.hdr", out="WHITEREF_cube.hdr", overwrite=True)
    Path("WHITEREF_cube.hdr").unlink()
    with pytest.raises(hsinet.InputError, match="another scale"):
        hsinet.predict(model, "cube.hdr", out="other.hdr")
    assert not list(Path().glob("map.*")) + list(Path().glob("other*"))


def test_a_folder_gets_a_map_of_each_cube(reflectance):
    model = trained(["N (%)/g"])
    for name in "ab":
        write_envi(f"many/{name}.hdr", spectra(np.random.default_rng(ord(name)), 6, 5).astype("f4"), NM)
    with pytest.raises(hsinet.InputError, match=r"has 2.*\{scan\}"):
        hsinet.predict(model, "many", out="map.hdr")
    hsinet.predict(model, "many", out="maps/{scan}.hdr")
    hsinet.predict(model, "many/b.hdr", out="b.hdr")
    assert Path("maps/b.img").read_bytes() == Path("b.img").read_bytes() != Path("maps/a.img").read_bytes()
    with pytest.raises(hsinet.InputError, match="the scan itself"):
        hsinet.predict(model, "many", out="many/{scan}.hdr", overwrite=True)


def test_an_extracted_table_is_mapped_under_its_corrections(reflectance):
    for name in ("other.hdr", "other.img"):
        Path(name).write_bytes(Path(name.replace("other", "cube")).read_bytes())
    references = {"white": "WHITEREF_cube.hdr", "dark": "DARKREF_cube.hdr"}
    hsinet.extract(["cube.hdr", "other.hdr"], out="t.csv", **references)
    painted = Corrections((10, 12), strokes=(Stroke(((2, 2), (9, 2)), 1.5),))
    for name, each in {"cube": painted, "other": Corrections(verdict="rejected")}.items():
        write_corrections(corrections_file(Path("t.csv"), name), each)
    result = hsinet.predict(trained(["N (%)/g"]), "t.csv", out="maps/{scan}.hdr")
    assert result._repr_html_().count("<img") == 2
    assert [file.name for file in result.files] == ["cube.hdr", "cube_N_g.png", "cube_outside.png"]
    blank = np.isnan(envi.open("maps/cube.hdr").open_memmap()[..., 0])
    np.testing.assert_array_equal(blank, painted.painted((10, 12)) | np.isnan(reflectance[..., 0]))


def test_a_trait_of_two_tissues_does_not_cost_the_others_their_maps(reflectance):
    x = spectra(np.random.default_rng(0), 40)
    table = table_of(x).add_prefix("leaf_").join(table_of(x[::-1]).add_prefix("stem_"))
    table = table.assign(leaf_n=x[:, 5], height=x[:, 9])
    model = hsinet.train(table, ["leaf_n", "height"], overrides=["model=pls", "model.components=3"]).model
    assert hsinet.predict(model, "cube.hdr", out="m.hdr").files[:-1] == [Path("m.hdr"), Path("m_leaf_n.png")]
    model = hsinet.train(table, "height", overrides=["model=pls", "model.components=3"]).model
    with pytest.raises(hsinet.InputError, match="No map of 'height'"):
        hsinet.predict(model, "cube.hdr", out="n.hdr")


@pytest.mark.parametrize("overrides", [[], ["preprocess.drop=[[1100,1150]]"], ["preprocess=snv"]])
@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (0, 100), (2, 100)])
def test_a_map_marks_unlike_and_faint_pixels_in_any_unit_and_grid(
    monkeypatch, tmp_path, overrides, shift, unit
):
    """Brightness varies so widely in training that only the test of faintness can find the dark pixels."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    x = spectra(random, 120) * random.uniform(0.1, 2, (120, 1))
    settings = ["model=pls", "model.components=3", "split.folds=3", "outliers=keep", *overrides]
    model = hsinet.train(table_of(unit * x).assign(y=x[:, 5]), "y", overrides=settings).model
    pixels, expected = spectra(random, 10, 12), np.zeros((10, 12))
    pixels[2, 3:6] *= 0.01
    pixels[7, 1, 25:30] += 0.5
    expected[2, 3:6] = expected[7, 1] = 1
    write_envi("cube.hdr", pixels.astype("f4"), NM + shift, {"reflectance scale factor": 1})
    hsinet.predict(model, "cube.hdr", out="map.hdr", overrides=["roi=whole"])
    values = np.array(envi.open("map.hdr").open_memmap())
    rows = pd.DataFrame(unit * pixels.reshape(120, -1), columns=map(str, NM + shift))
    np.testing.assert_allclose(values[..., 0].ravel(), model.predict(rows)["y"], atol=2e-5)
    np.testing.assert_array_equal(values[..., 1], expected)
